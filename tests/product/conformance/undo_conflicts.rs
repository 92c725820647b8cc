//! Conflicts leave consistent data, and callers choose what an undo does about them.

use serde_json::{Value, json};

use super::undo::{DEFERRABLE, REVIEWED, assert_conflicts, run_undo, undo, write};
use crate::support::{App, EMIT_ALL, Engine, Project, assert_contains};

on_every_database!(
    lines_stay_with_an_order_that_conflicts,
    a_set_holds_the_whole_tree_of_a_sync,
    an_undo_that_refuses_conflicts_changes_nothing,
    a_dry_run_gives_the_result_and_changes_nothing,
    several_sets_go_back_as_one,
    a_row_or_a_tree_that_several_sets_hold_conflicts_as_a_whole,
    the_commands_take_several_sets_and_the_same_options,
    a_long_list_of_conflicts_is_cut_short,
    a_conflict_shows_only_what_the_caller_may_read,
    a_reviewer_decides_only_within_their_row_scope,
);
// PostgreSQL compares keys exactly by default.
on!(rows_are_related_as_their_collation_says, sqlite Sqlite, mysql Mysql; true);

const SHOP: &str = "CREATE TABLE orders (id {key}, status text, version integer);
    CREATE TABLE items (id {key}, order_id integer NOT NULL REFERENCES orders, n integer);
    CREATE TABLE parts (id {key}, item integer NOT NULL REFERENCES items ON DELETE CASCADE)";
const ACCOUNTS: &str = "CREATE TABLE accounts (id {key}, owner text, pin text, cents integer, version integer);
    INSERT INTO accounts (owner, pin, cents, version) VALUES ('ann', '1111', 100, 1), ('bob', '2222', 0, 1)";
const TRANSFER: &str =
    "accounts_batch(actions: [{update: {id: 1, cents: 70, version: 1}}, {update: {id: 2, cents: 30, version: 1}}])";
const RESULT: &str = "{ undoneRows conflictRows refused conflicts { key reason columns current } }";

async fn shop(engine: Engine) -> App {
    App::start(engine, SHOP, &format!("orders {{ {DEFERRABLE} }} items {{ emit-events: insert, delete }}")).await
}

async fn accounts(engine: Engine, more: &str) -> App {
    App::start(engine, ACCOUNTS, &format!("{EMIT_ALL} accounts {{ {DEFERRABLE}; {more} }}")).await
}

async fn balances(app: &App) -> Vec<String> {
    app.db.rows("SELECT cents FROM accounts ORDER BY id").await
}

/// Returns the rows of every table that an undo could write.
async fn everything(app: &App) -> Vec<Vec<String>> {
    let mut tables = Vec::new();
    for table in ["accounts", "change_sets", "__history", "__afterword_reversals", "__afterword_terms"] {
        tables.push(app.db.rows(&format!("SELECT * FROM {table} ORDER BY 1")).await);
    }
    tables.push(app.db.rows("SELECT id, state FROM __outbox ORDER BY id").await);
    tables
}

async fn lines_stay_with_an_order_that_conflicts(engine: Engine) {
    let app = shop(engine).await;
    let set = write(&app, "orders(sync: {items: [{n: 1}, {n: 2, parts: [{}]}]})").await;
    app.db.run("UPDATE orders SET status = 'paid'").await;
    let related = ["items 1 RELATED_ROW", "items 2 RELATED_ROW", "orders 1 CHANGED status", "parts 1 RELATED_ROW"];
    assert_conflicts(&app, &set, &related).await;
    app.db.run("UPDATE orders SET status = NULL; UPDATE items SET n = 5 WHERE id = 1").await;
    let related = ["items 1 CHANGED n", "items 2 RELATED_ROW", "orders 1 DEPENDENTS", "parts 1 RELATED_ROW"];
    assert_conflicts(&app, &set, &related).await;
    app.db.run("UPDATE items SET n = 1 WHERE id = 1").await;
    assert_eq!(undo(&app, &set).await, [4, 0]);
}

async fn a_set_holds_the_whole_tree_of_a_sync(engine: Engine) {
    let app = shop(engine).await;
    write(&app, "orders(sync: {items: [{n: 1}, {n: 2, parts: [{}]}]})").await;
    app.events().await;
    let set = write(&app, "orders(sync: {id: 1, version: 1, items: [{id: 1, n: 7}]})").await;
    assert_eq!(app.events().await[0]["changeset"], set);
    assert_eq!(undo(&app, &set).await, [3, 0]);
    let tree = "SELECT n, parts.id FROM items LEFT JOIN parts ON item = items.id ORDER BY n";
    assert_eq!(app.db.rows(tree).await, ["1|null", "2|1"]);
    assert_eq!(app.changes().await, ["items.compensate 2"]);
}

async fn an_undo_that_refuses_conflicts_changes_nothing(engine: Engine) {
    for (rule, argument) in [("", "onConflict: REFUSE"), ("undo-conflicts: refuse", "")] {
        let app = accounts(engine, rule).await;
        let set = write(&app, TRANSFER).await;
        app.db.run("UPDATE accounts SET cents = 5 WHERE id = 2").await;
        let before = everything(&app).await;
        let current = json!({"id": 2, "owner": "bob", "pin": "2222", "cents": 5, "version": 2});
        let conflict = json!({"key": {"id": 2}, "reason": "CHANGED", "columns": ["cents"], "current": current});
        assert_eq!(
            app.write_one(&format!("undo(changeSetId: {set} {argument}) {RESULT}")).await,
            json!({"undoneRows": 0, "conflictRows": 1, "refused": true, "conflicts": [conflict]})
        );
        assert_eq!(everything(&app).await, before);
        assert_eq!(run_undo(&app, &format!("undo(changeSetId: {set}, onConflict: SKIP)")).await.0, 1);
        assert_eq!(balances(&app).await, ["100", "5"]);
    }
}

async fn a_dry_run_gives_the_result_and_changes_nothing(engine: Engine) {
    let app = accounts(engine, REVIEWED).await;
    app.db.run("CREATE UNIQUE INDEX one_balance ON accounts (cents)").await;
    let set = write(&app, TRANSFER).await;
    app.db.run("INSERT INTO accounts (cents) VALUES (0)").await;
    let before = everything(&app).await;
    let expected = (1, vec!["accounts 2 CONSTRAINT".to_owned()]);
    for field in ["undo(", "rejectDeferredChangeSet(force: true, "] {
        assert_eq!(run_undo(&app, &format!("{field}changeSetId: {set}, dryRun: true)")).await, expected);
        assert_eq!(everything(&app).await, before);
    }
    let mistyped = format!("mutation($dry: Boolean) {{ undo(changeSetId: {set}, dryRun: $dry) {{ refused }} }}");
    app.with_variables(&mistyped, r#"{"dry": "true"}"#).await.error("BAD_INPUT");
    assert_eq!(run_undo(&app, &format!("undo(changeSetId: {set})")).await, expected);
}

async fn refund_and_correction(app: &App) -> [Value; 2] {
    let refund = write(app, "accounts(insert: {id: 3, cents: 500})").await;
    [refund, write(app, "accounts(update: {id: 3, cents: 50, version: 1})").await]
}

async fn several_sets_go_back_as_one(engine: Engine) {
    let app = accounts(engine, REVIEWED).await;
    for field in ["undoAll", "rejectAll"] {
        let [refund, correction] = refund_and_correction(&app).await;
        let all = format!("{field}(changeSetIds: [{refund}, {correction}, {refund}])");
        assert_eq!(run_undo(&app, &all).await, (1, Vec::new()));
        assert_eq!(balances(&app).await, ["100", "0"]);
    }
    assert_eq!(app.db.count("__outbox WHERE state = 'suppressed'").await, 4);

    let transfer = write(&app, TRANSFER).await;
    let [refund, correction] = refund_and_correction(&app).await;
    app.db.run("UPDATE accounts SET cents = 5 WHERE id = 2").await;
    let (before, ids) = (everything(&app).await, json!([transfer, refund, correction]));
    let refused = run_undo(&app, &format!("rejectAll(changeSetIds: {ids}, onConflict: REFUSE)")).await;
    assert_eq!(refused, (0, vec!["accounts 2 CHANGED cents".into()]));
    app.mutate(&format!("undoAll(changeSetIds: [{correction}, 0]) {RESULT}")).await.error("NOT_FOUND");
    app.mutate(&format!("undoAll(changeSetIds: []) {RESULT}")).await.error("BAD_INPUT");
    assert_eq!(everything(&app).await, before);
}

async fn the_commands_take_several_sets_and_the_same_options(engine: Engine) {
    let app = accounts(engine, "").await;
    write(&app, TRANSFER).await;
    refund_and_correction(&app).await;
    app.db.run("UPDATE accounts SET cents = 5 WHERE id = 2").await;
    assert_eq!(app.json("changes undo 1 2 3 --dry-run")["undoneRows"], 2);
    let refused = app.run(&["changes", "undo", "1", "2", "3", "--on-conflict", "refuse"]);
    assert_eq!(refused.status, Some(1));
    assert_contains(&refused.stdout, &["undone 0 rows; 1 row in conflict", "reason: CHANGED"]);
    assert_eq!(balances(&app).await, ["70", "5", "50"]);
    assert_eq!(app.json("changes undo 2 3")["undoneRows"], 1);
    assert_eq!(balances(&app).await, ["70", "5"]);
}

async fn a_long_list_of_conflicts_is_cut_short(engine: Engine) {
    let project = Project::new(engine, ACCOUNTS, &format!("accounts {{ {DEFERRABLE} }}")).await;
    let app = project.with("limits.response-size = '2 KiB'").serve().await;
    let set = write(&app, &format!("accounts_batch(actions: [{}])", "{insert: {}} ".repeat(100))).await;
    app.db.run("UPDATE accounts SET cents = 1 WHERE id > 3").await;
    let result = app.write_one(&format!("undo(changeSetId: {set}) {RESULT}")).await;
    assert_eq!([&result["undoneRows"], &result["conflictRows"]], [1, 99]);
    assert!((1..99).contains(&result["conflicts"].as_array().unwrap().len()), "{result}");
}

async fn a_conflict_shows_only_what_the_caller_may_read(engine: Engine) {
    let policy = "policy-actions: read, update; policy-read-deny: pin; policy-row-scope: owner = {user_id}";
    let app = accounts(engine, policy).await;
    let as_ann = async |fields: &str| app.as_user("ann", &[], &format!("mutation {{ {fields} }}")).await.data();
    let set = as_ann("accounts(update: {id: 1, cents: 1, version: 1}) changeSetId").await["changeSetId"].take();
    let undo = format!("undo(changeSetId: {set}) {{ conflicts {{ columns current }} }}");
    app.db.run("UPDATE accounts SET pin = '9999', cents = 2 WHERE id = 1").await;
    let shown = json!({"columns": ["cents"], "current": {"id": 1, "owner": "ann", "cents": 2, "version": 2}});
    assert_eq!(as_ann(&undo).await["undo"]["conflicts"], json!([shown]));
    app.db.run("UPDATE accounts SET owner = 'bob' WHERE id = 1").await;
    assert_eq!(as_ann(&undo).await["undo"]["conflicts"], json!([{"columns": [], "current": null}]));
}

async fn a_reviewer_decides_only_within_their_row_scope(engine: Engine) {
    let policy = format!("{REVIEWED}; policy-actions: read, update; policy-row-scope: owner = {{user_id}}");
    let app = accounts(engine, &policy).await;
    let mut sets = Vec::new();
    for fields in [TRANSFER, "accounts(update: {id: 2, cents: 1, version: 2})"] {
        let written = app.as_user("root", &["admin"], &format!("mutation {{ {fields} changeSetId }}")).await;
        sets.push(written.data()["changeSetId"].take());
    }
    let queue = app.as_user("ann", &["finance"], "{ deferredReviewQueue { id } }").await.data();
    assert_eq!(queue["deferredReviewQueue"], json!([{"id": sets[0]}]));
    for (set, code) in sets.iter().zip(["ACCESS_DENIED", "NOT_FOUND"]) {
        for (field, selection) in [("approveDeferredChangeSet", ""), ("rejectDeferredChangeSet", "{ refused }")] {
            let decision = format!("mutation {{ {field}(changeSetId: {set}) {selection} }}");
            app.as_user("ann", &["finance"], &decision).await.error(code);
        }
    }
    let approval = format!("mutation {{ approveDeferredChangeSet(changeSetId: {}) }}", sets[1]);
    app.as_user("bob", &["finance"], &approval).await.data();
}

async fn a_row_or_a_tree_that_several_sets_hold_conflicts_as_a_whole(engine: Engine) {
    let app = shop(engine).await;
    let tree =
        [write(&app, "orders(insert: {})").await, write(&app, "orders(sync: {id: 1, version: 1, items: [{}]})").await];
    app.db.run("UPDATE orders SET status = 'paid'").await;
    let result = run_undo(&app, &format!("undoAll(changeSetIds: {})", json!(tree))).await;
    assert_eq!(result, (0, vec!["items 1 RELATED_ROW".into(), "orders 1 CHANGED status".into()]));

    let app = accounts(engine, "undo-stack: enabled").await;
    let update = async |cents: i32| {
        let version = &app.db.rows("SELECT version FROM accounts WHERE id = 1").await[0];
        write(&app, &format!("accounts(update: {{id: 1, cents: {cents}, version: {version}}})")).await
    };
    let first = update(1).await;
    app.db.run("UPDATE accounts SET pin = '0' WHERE id = 1").await;
    let [second, third, fourth, fifth] = [update(2).await, update(3).await, update(4).await, update(5).await];
    let all = json!([first, second, third, fourth, fifth]);
    assert_eq!(run_undo(&app, &format!("undoAll(changeSetIds: {all})")).await, (0, vec!["accounts 1 CHANGED".into()]));
    assert_eq!(balances(&app).await[0], "5");
    assert_eq!(run_undo(&app, &format!("undoAll(changeSetIds: [{fourth}, {fifth}])")).await, (1, Vec::new()));
    assert_eq!(undo(&app, &third).await, [1, 0]);
    let sixth = update(6).await;
    assert_eq!(run_undo(&app, &format!("undoAll(changeSetIds: [{second}, {sixth}])")).await, (1, Vec::new()));
    assert_eq!(balances(&app).await[0], "1");
}

async fn rows_are_related_as_their_collation_says(engine: Engine) {
    let code = engine.pick("varchar(9) COLLATE NOCASE", "", "varchar(9)", "varchar(9) COLLATE Latin1_General_CI_AS");
    let schema = format!(
        "CREATE TABLE tags (id {code} PRIMARY KEY, n integer, version integer); INSERT INTO tags VALUES ('a', 1, 1), ('b', 1, 1);
         CREATE TABLE uses (id {{key}}, tag {code} REFERENCES tags ON DELETE CASCADE); INSERT INTO uses (tag) VALUES ('A')"
    );
    let app = App::start(engine, &schema, &format!("tags {{ {DEFERRABLE} }}")).await;
    let set = write(&app, r#"tags(delete: {id: "a"})"#).await;
    app.db.run("INSERT INTO tags VALUES ('a', 9, 1)").await;
    assert_conflicts(&app, &set, &[r#"tags "a" CHANGED"#, "uses 1 RELATED_ROW"]).await;

    let set = write(&app, r#"x: tags(delete: {id: "b"}) y: tags(insert: {id: "B", n: 2})"#).await;
    app.db.run("UPDATE tags SET n = 3 WHERE id = 'B'").await;
    assert_conflicts(&app, &set, &[r#"tags "B" CHANGED n"#, r#"tags "b" CHANGED"#]).await;
    app.db.run("UPDATE tags SET n = 2 WHERE id = 'B'").await;
    assert_eq!(undo(&app, &set).await, [2, 0]);
    assert_eq!(app.db.rows("SELECT id, n FROM tags ORDER BY id").await, ["a|9", "b|1"]);
}
