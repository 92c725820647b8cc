//! Change sets and their undo.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::{Answer, App, EMIT_ALL, Engine, Project, assert_contains};

on_every_database!(
    a_delete_comes_back_with_its_id_children_and_pointers,
    an_update_goes_back_and_only_the_token_moves_on,
    a_row_written_several_times_counts_once,
    rows_that_swapped_a_unique_value_go_back,
    each_kind_of_conflict_is_left_alone,
    a_partial_undo_tries_only_the_rest_again,
    overlapping_sets_need_an_undo_stack,
    an_event_in_flight_is_followed_by_its_compensation,
    events_that_were_never_claimed_are_suppressed,
    racing_undos_reverse_once,
    a_closed_window_is_final_unless_an_undo_had_begun,
    an_undo_takes_what_its_inverses_take,
    soft_deletes_and_ciphertext_go_back,
    only_deferrable_writes_are_in_the_set,
    hand_made_system_tables_work,
);

pub const DEFERRABLE: &str = "deferrable: enabled; undo-window: 1h; concurrency-token: version; history: enabled";
pub const REVIEWED: &str = "hold-events: until-approved; approver-role: finance";
pub const CLOSE_WINDOWS: &str = "UPDATE change_sets SET undo_window_expires_at = '2020-01-01T00:00:00Z'";
pub const UNDO_RESULT: &str = "{ undoneRows conflictRows alreadyUndone }";

fn schema(engine: Engine) -> String {
    let always = "integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY";
    let key = engine.pick("{key}", always, "{key}", always);
    format!(
        "CREATE TABLE shops (id {{key}});
         CREATE TABLE orders (id {key}, shop integer REFERENCES shops, code text UNIQUE, n integer, version integer,
            twice integer GENERATED ALWAYS AS (2 * n) STORED);
         CREATE TABLE items (id {{key}}, order_id integer REFERENCES orders ON DELETE CASCADE, doc json);
         CREATE TABLE parts (id {{key}}, item integer REFERENCES items ON DELETE CASCADE);
         CREATE TABLE notes (id {{key}}, order_id integer REFERENCES orders ON DELETE SET NULL);
         INSERT INTO shops (id) VALUES (1);
         INSERT INTO orders (shop, code, n, version) VALUES (1, 'a', 1, 1), (NULL, 'b', NULL, 1);"
    )
}

async fn project(engine: Engine, more: &str) -> Project {
    Project::new(engine, &schema(engine), &format!("{EMIT_ALL} orders {{ {DEFERRABLE}; {more} }}")).await
}

async fn orders(engine: Engine, more: &str) -> App {
    project(engine, more).await.serve().await
}

/// Runs the mutation fields, and returns the change set's id.
pub async fn write(app: &App, fields: &str) -> Value {
    app.mutate(&format!("{fields} changeSetId")).await.data()["changeSetId"].take()
}

/// Returns the numbers of rows undone and in conflict.
pub async fn undo(app: &App, set: &Value) -> [i64; 2] {
    let result = app.write_one(&format!("undo(changeSetId: {set}) {UNDO_RESULT}")).await;
    ["undoneRows", "conflictRows"].map(|count| result[count].as_i64().unwrap())
}

/// Runs an undoing field. Returns the number of rows undone, and each conflict as `table id REASON columns`.
pub async fn run_undo(app: &App, field: &str) -> (i64, Vec<String>) {
    let fields = format!("mutation {{ result: {field} {{ undoneRows conflicts {{ table key reason columns }} }} }}");
    let result = app.with_token(&App::sign(&json!({"sub": "tester", "roles": ["finance"]})), &fields).await.data();
    let line = |conflict: &Value| {
        let table = conflict["table"].as_str().unwrap().rsplit('.').next().unwrap();
        let words = [&conflict["reason"]].into_iter().chain(conflict["columns"].as_array().unwrap());
        format!("{table} {} {}", conflict["key"]["id"], Vec::from_iter(words.map(|it| it.as_str().unwrap())).join(" "))
    };
    let mut conflicts = Vec::from_iter(result["result"]["conflicts"].as_array().unwrap().iter().map(line));
    conflicts.sort();
    (result["result"]["undoneRows"].as_i64().unwrap(), conflicts)
}

/// Asserts that an undo restores no row, and has just these conflicts.
pub async fn assert_conflicts(app: &App, set: &Value, expected: &[&str]) {
    let (undone, conflicts) = run_undo(app, &format!("undo(changeSetId: {set})")).await;
    assert_eq!((undone, Vec::from_iter(conflicts.iter().map(String::as_str))), (0, expected.to_vec()));
}

async fn stored(app: &App) -> Vec<String> {
    app.db.rows("SELECT id, code, n, twice FROM orders ORDER BY id").await
}

const AT_FIRST: [&str; 2] = ["1|a|1|2", "2|b|null|null"];

async fn a_delete_comes_back_with_its_id_children_and_pointers(engine: Engine) {
    let app = orders(engine, "").await;
    app.db
        .run(
            r#"INSERT INTO items (order_id, doc) VALUES (1, 'null'), (1, NULL), (1, '{"b":1, "a":2}');
                INSERT INTO parts (item) VALUES (1), (2); INSERT INTO notes (order_id) VALUES (1)"#,
        )
        .await;
    let everything = "SELECT i.id, i.doc IS NULL, i.doc, p.id, n.order_id FROM items i LEFT JOIN parts p ON p.item = i.id, notes n ORDER BY i.id";
    let (before, set) = (app.db.rows(everything).await, write(&app, "orders(delete: {id: 1})").await);
    let sent = app.events().await;
    assert!(sent.len() == 7 && sent.iter().all(|event| event["changeset"] == set));
    assert_eq!(undo(&app, &set).await, [7, 0]);
    assert_eq!((stored(&app).await, app.db.rows(everything).await), (AT_FIRST.map(String::from).into(), before));

    let compensations = app.events().await;
    assert_eq!(
        Vec::from_iter(compensations.iter().map(|it| &it["compensates"])),
        Vec::from_iter(sent.iter().rev().map(|it| &it["id"]))
    );
    let first = &compensations[0];
    assert_eq!(
        json!([first["type"], first["compensatedop"], first["subject"]]),
        json!([app.db.expand_schema("afterword.{schema}.orders.compensate"), "delete", "1"])
    );
    assert_eq!(first["data"], json!({"id": 1, "shop": 1, "code": "a", "n": 1, "twice": 2, "version": 2}));
    assert_eq!(app.db.rows("SELECT op FROM __history ORDER BY id").await, ["delete", "insert"]);
    assert_eq!(app.db.rows("SELECT state FROM change_sets WHERE reversed_at IS NOT NULL").await, ["undone"]);
}

async fn an_update_goes_back_and_only_the_token_moves_on(engine: Engine) {
    let app = orders(engine, "event-payload: changed").await;
    let set = write(&app, "orders(update: {id: 2, n: 5, version: 1})").await;
    app.events().await;
    assert_eq!(undo(&app, &set).await, [1, 0]);
    assert_eq!(stored(&app).await, AT_FIRST);
    assert_eq!(app.payloads().await, json!([{"id": 2, "n": null, "twice": null, "version": 3}]));
}

async fn a_row_written_several_times_counts_once(engine: Engine) {
    let app = orders(engine, "").await;
    let set = write(&app, "orders_batch(actions: [{update: {id: 1, n: 2, version: 1}}, {update: {id: 1, n: 3, version: 2}}, {delete: {id: 1}}])").await;
    assert_eq!(undo(&app, &set).await, [1, 0]);
    assert_eq!(stored(&app).await, AT_FIRST);
    assert_eq!(app.db.rows("SELECT version FROM orders WHERE id = 1").await, ["4"]);
}

async fn rows_that_swapped_a_unique_value_go_back(engine: Engine) {
    let app = orders(engine, "").await;
    let swap = r#"{update: {id: 1, code: "x", version: 1}} {update: {id: 2, code: "a", version: 1}} {update: {id: 1, code: "b", version: 2}}"#;
    assert_eq!(undo(&app, &write(&app, &format!("orders_batch(actions: [{swap}])")).await).await, [2, 0]);
    assert_eq!(stored(&app).await, AT_FIRST);
}

async fn each_kind_of_conflict_is_left_alone(engine: Engine) {
    let overriding = engine.pick("", "OVERRIDING SYSTEM VALUE", "", "OVERRIDING SYSTEM VALUE");
    let take_key = &*format!("INSERT INTO orders (id) {overriding} VALUES (2)");
    for (fields, meanwhile) in [
        ("orders(update: {id: 1, n: 2, version: 1})", "UPDATE orders SET code = 'by hand' WHERE id = 1"),
        ("orders(update: {id: 1, n: 2, version: 1})", "DELETE FROM orders WHERE id = 1"),
        (r#"orders(update: {id: 1, code: "c", version: 1})"#, "UPDATE orders SET code = 'a' WHERE id = 2"),
        ("orders(delete: {id: 2})", take_key),
        ("orders(delete: {id: 1})", "DELETE FROM shops"),
        ("orders(insert: {})", "INSERT INTO items (order_id) VALUES (3)"),
        ("orders(insert: {})", "INSERT INTO notes (order_id) VALUES (3)"),
    ] {
        let app = orders(engine, "").await;
        let set = write(&app, fields).await;
        app.db.run(meanwhile).await;
        let (before, children) = (stored(&app).await, app.db.count("items").await);
        assert_eq!(undo(&app, &set).await, [0, 1], "{meanwhile}");
        assert_eq!((stored(&app).await, app.db.count("items").await), (before, children));
        assert_eq!(app.changes().await.len(), 1, "the write stands, and so does its event");
    }
}

async fn a_partial_undo_tries_only_the_rest_again(engine: Engine) {
    let app = orders(engine, "").await;
    let set = write(
        &app,
        "orders_batch(actions: [{update: {id: 1, n: 7, version: 1}}, {update: {id: 2, n: 7, version: 1}}])",
    )
    .await;
    app.events().await;
    app.db.run("UPDATE orders SET n = 8 WHERE id = 1").await;
    let shown =
        app.query(&format!("{{ changeSet(id: {set}) {{ state deltas {{ key op conflicts }} }} }}")).await.data();
    let delta = |id: i32| json!({"key": {"id": id}, "op": "update", "conflicts": id == 1});
    assert_eq!(shown["changeSet"], json!({"state": "held", "deltas": [delta(1), delta(2)]}));
    let result = app.write_one(&format!("undo(changeSetId: {set}) {{ undoneRows conflicts {{ table key }} }}")).await;
    assert_eq!(
        result,
        json!({"undoneRows": 1, "conflicts": [{"table": app.db.expand_schema("{schema}.orders"), "key": {"id": 1}}]})
    );
    assert_eq!(app.query(r#"{ changeSets(state: "partial") { total } }"#).await.data()["changeSets"]["total"], 1);

    app.db.run("UPDATE orders SET n = 7 WHERE id = 1; UPDATE orders SET n = 9 WHERE id = 2").await;
    assert_eq!(undo(&app, &set).await, [1, 0]);
    assert_eq!(stored(&app).await, ["1|a|1|2", "2|b|9|18"]);
    assert_eq!(app.changes().await, ["orders.compensate 2", "orders.compensate 1"]);
}

async fn overlapping_sets_need_an_undo_stack(engine: Engine) {
    for (rule, oldest) in [("", [0, 1]), ("undo-stack: enabled", [1, 0])] {
        let app = orders(engine, rule).await;
        let update = async |n: i32, version: i32| {
            write(&app, &format!("orders(update: {{id: 1, n: {n}, version: {version}}})")).await
        };
        let (first, second) = (update(2, 1).await, update(2, 2).await);
        assert_eq!([undo(&app, &first).await, undo(&app, &second).await], [[0, 1], [1, 0]]);
        assert_eq!(undo(&app, &update(4, 4).await).await, [1, 0]);
        assert_eq!(undo(&app, &first).await, oldest);
    }
}

async fn an_event_in_flight_is_followed_by_its_compensation(engine: Engine) {
    let mut app = orders(engine, "").await;
    app.receiver.answer(|_| Answer::Hang);
    let set = write(&app, "orders(insert: {})").await;
    app.receiver.await_requests(1, |_| true).await;
    assert_eq!(undo(&app, &set).await, [1, 0]);
    app.restart().await;
    app.receiver.await_requests(2, |_| true).await;
    app.receiver.accept_all();
    app.await_delivery().await;
    let arrived = Vec::from_iter(app.receiver.requests().into_iter().map(|mut request| request.events.remove(0)));
    assert_eq!(
        Vec::from_iter(arrived.iter().map(|event| &event["compensates"])),
        [&json!(null), &json!(null), &json!("1")]
    );
    assert_eq!(arrived[2]["data"], json!({"id": 3}));
}

async fn events_that_were_never_claimed_are_suppressed(engine: Engine) {
    let app = orders(engine, "").await;
    app.receiver.refuse(503, |_| true);
    write(&app, "orders(update: {id: 1, n: 2, version: 1})").await;
    app.db.await_count("__afterword_deliveries", 1).await;
    let behind = write(&app, "orders(update: {id: 1, n: 3, version: 2})").await;
    app.db.await_count("__afterword_deliveries", 2).await;
    assert_eq!(undo(&app, &behind).await, [1, 0]);
    app.receiver.accept_all();
    app.db.await_count("__afterword_deliveries", 0).await;
    assert_eq!(app.db.rows("SELECT state FROM __outbox WHERE dispatched_at IS NULL").await, ["suppressed"]);
    assert!(app.receiver.requests().iter().all(|request| request.has_id("1")));
}

async fn racing_undos_reverse_once(engine: Engine) {
    let app = orders(engine, "").await;
    let set = write(&app, "orders(delete: {id: 1})").await;
    app.events().await;
    let results =
        join_all((0..8).map(async |_| app.write_one(&format!("undo(changeSetId: {set}) {UNDO_RESULT}")).await)).await;
    assert_eq!(
        results.iter().filter(|it| **it == json!({"undoneRows": 0, "conflictRows": 0, "alreadyUndone": true})).count(),
        7
    );
    assert_eq!(app.changes().await, ["orders.compensate 1"]);
}

async fn a_closed_window_is_final_unless_an_undo_had_begun(engine: Engine) {
    let app = orders(engine, "").await;
    let closed = write(&app, "orders(insert: {})").await;
    let begun = write(
        &app,
        "orders_batch(actions: [{update: {id: 1, n: 7, version: 1}}, {update: {id: 2, n: 7, version: 1}}])",
    )
    .await;
    app.db
        .run("UPDATE change_sets SET state = 'undoing' WHERE id = 2; UPDATE orders SET n = 1, version = 3 WHERE id = 1")
        .await;
    app.db.run("UPDATE change_sets SET undo_window_expires_at = '2020-01-01T00:00:00Z'").await;
    app.mutate(&format!("undo(changeSetId: {closed}) {UNDO_RESULT}")).await.error("EXPIRED");
    app.db.await_count("change_sets WHERE state = 'released'", 1).await;
    assert_eq!(undo(&app, &begun).await, [1, 0]);
    assert_eq!(stored(&app).await[..2], AT_FIRST);
    app.mutate(&format!("undo(changeSetId: 99) {UNDO_RESULT}")).await.error("NOT_FOUND");
    app.mutate(&format!("shops(insert: {{}}) undo(changeSetId: {begun}) {UNDO_RESULT}")).await.error("BAD_INPUT");
    let second_fails = app
        .mutate(&format!("a: undo(changeSetId: {begun}) {{ alreadyUndone }} b: undo(changeSetId: 99) {{ undoneRows }}"))
        .await
        .json;
    assert_eq!(
        json!([second_fails["data"], second_fails["errors"][0]["path"]]),
        json!([{"a": {"alreadyUndone": true}, "b": null}, ["b"]])
    );
}

async fn an_undo_takes_what_its_inverses_take(engine: Engine) {
    let policy = "policy-actions: read, create(maker), update(editor), delete(remover); policy-write-deny: code";
    let app = orders(engine, policy).await;
    let as_roles =
        async |roles: &[&str], fields: &str| app.as_user("ann", roles, &format!("mutation {{ {fields} }}")).await;
    for (fields, role) in [
        ("orders(insert: {})", "remover"),
        ("orders(update: {id: 1, n: 5, version: 1})", "editor"),
        (r#"orders(update: {id: 1, code: "z", version: 3})"#, "admin"),
        ("orders(delete: {id: 2})", "maker"),
    ] {
        let set = as_roles(&["admin"], &format!("{fields} changeSetId")).await.data()["changeSetId"].take();
        let (undo, before) = (format!("undo(changeSetId: {set}) {UNDO_RESULT}"), stored(&app).await);
        let others = Vec::from_iter(["maker", "editor", "remover"].into_iter().filter(|other| *other != role));
        as_roles(&others, &undo).await.error("ACCESS_DENIED");
        app.mutate(&undo).await.error("NOT_FOUND");
        assert_eq!(stored(&app).await, before);
        assert_eq!(as_roles(&[role], &undo).await.data()["undo"]["undoneRows"], 1);
    }
    assert_eq!(stored(&app).await, AT_FIRST);
}

async fn soft_deletes_and_ciphertext_go_back(engine: Engine) {
    let schema = "CREATE TABLE cards (id {key}, pan text, code text, gone timestamptz, changer text, version integer)";
    let rules = format!(
        "cards {{ {DEFERRABLE}; soft-delete: gone }} *.*.changer {{ populate: updated-by }}
         *.*.pan {{ encrypt: aes-256-gcm; key-ref: main; unmask-role: auditor }}"
    );
    let key = "encryption.keys.main = 'AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE='";
    let app = Project::new(engine, schema, &rules).await.with(key).serve().await;
    write(&app, r#"cards(insert: {pan: "secret one"})"#).await;
    for fields in [
        r#"cards(update: {id: 1, pan: "secret two", version: 1})"#,
        "cards(delete: {id: 1})",
        r#"cards(insert: {pan: "secret"})"#,
    ] {
        let set = write(&app, fields).await;
        let shown = app.query(&format!("{{ changeSet(id: {set}) {{ deltas {{ before after }} }} }}")).await.text;
        assert!(shown.contains("••••••") && !shown.contains("secret") && !shown.contains("aw1:"), "{shown}");
        app.with_token(
            &App::sign(&json!({"sub": "undoer"})),
            &format!("mutation {{ undo(changeSetId: {set}) {UNDO_RESULT} }}"),
        )
        .await
        .data();
        let cards = app.as_user("ann", &["auditor"], "{ cards { data { pan changer } } }").await.data();
        assert_eq!(cards["cards"]["data"], json!([{"pan": "secret one", "changer": "undoer"}]), "{fields}");
    }
    assert_eq!(app.db.count("cards WHERE gone IS NOT NULL").await, 1);
    assert!(!app.db.rows("SELECT * FROM change_set_deltas").await.concat().contains("secret"));
}

async fn only_deferrable_writes_are_in_the_set(engine: Engine) {
    let app = orders(engine, "").await;
    assert_eq!(write(&app, "items(insert: {order_id: 1})").await, json!(null));
    let set =
        write(&app, "shops(insert: {id: 2}) orders(update: {id: 1, shop: 2, version: 1}) items(delete: {id: 1})").await;
    assert_eq!(
        Vec::from_iter(app.events().await.iter().map(|event| event["changeset"].clone())),
        [json!(null), json!(null), set.clone(), json!(null)]
    );
    assert_eq!(undo(&app, &set).await, [1, 0]);
    assert_eq!((app.db.count("shops").await, app.db.count("items").await), (2, 0));

    app.db.run("DROP TABLE change_set_deltas").await;
    app.mutate("orders(delete: {id: 2})").await.error("INTERNAL");
    assert_eq!(stored(&app).await, AT_FIRST);
}

async fn hand_made_system_tables_work(engine: Engine) {
    let project = project(engine, "").await;
    let time = engine.pick("text", "timestamp", "timestamp", "timestamp");
    let system_tables = format!(
        r#"{} CREATE TABLE change_sets (id {{key}}, state text NOT NULL, undo_window_expires_at {time} NOT NULL, requester text,
            tenant text, tables text NOT NULL, created_at {time} NOT NULL, applied_at {time}, reversed_at {time});
        CREATE TABLE change_set_deltas (id {{key}}, change_set_id integer NOT NULL REFERENCES change_sets, "table" text NOT NULL, pk text NOT NULL,
            op text NOT NULL, inverse_op text NOT NULL, before_image text, after_image text, created_at {time} NOT NULL)"#,
        super::system_tables::hand_made_outbox(engine)
    );
    project.db.run(&system_tables).await;
    assert_contains(&project.fail(&["check"]), &["`state`, `change_set_id`", "afterword migrate"]);
    let app = project.serve().await;
    let set = write(&app, "orders(delete: {id: 1})").await;
    app.events().await;
    assert_eq!(app.db.rows("SELECT pk, op, inverse_op FROM change_set_deltas").await, [r#"{"id":1}|delete|restore"#]);
    assert_eq!(undo(&app, &set).await, [1, 0]);
    assert_eq!(app.changes().await, ["orders.compensate 1"]);
}
