//! Undo and review after the schema or the rules have changed while the change set was open.

use serde_json::{Value, json};

use super::undo::{DEFERRABLE, REVIEWED, assert_conflicts, run_undo, undo, write};
use crate::support::{App, EMIT_ALL, Engine, Project, assert_contains};

on_every_database!(
    a_value_comes_back_under_its_columns_new_name,
    a_column_that_is_dropped_as_another_is_added_is_never_taken_for_it,
    a_set_can_be_decided_after_its_table_and_key_are_renamed,
    a_set_can_be_approved_before_the_rules_follow_a_rename,
    a_set_can_be_decided_after_its_table_is_dropped,
    a_write_sees_a_column_that_was_just_added,
    an_undo_sees_a_child_table_that_was_just_created,
    a_new_column_conflicts_only_once_it_is_changed,
    a_value_from_before_its_encryption_comes_back_as_ciphertext,
    a_value_whose_key_is_gone_is_a_conflict,
);
// SQLite cannot change a column's type.
on!(a_value_that_no_longer_fits_is_a_conflict_of_its_own_row, postgres Postgres, mysql Mysql);
on!(a_text_is_never_restored_into_a_json_column, postgres Postgres, mysql Mysql);
on!(a_default_that_came_later_hides_no_change, postgres Postgres, mysql Mysql);
on!(a_key_that_no_longer_fits_is_a_conflict_of_its_own_row, postgres Postgres);
on!(an_undo_sees_a_new_foreign_key_to_a_partition, postgres Postgres);
on!(changes_that_keep_every_name_and_type_are_seen, mysql Mysql);

const ORDERS: &str = "CREATE TABLE orders (id {key}, coupon varchar(200), n integer, version integer);
    INSERT INTO orders (coupon, n, version) VALUES ('SPRING', 1, 1), ('A', 2, 1);";
const KEYS: [&str; 2] =
    ["AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=", "AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgI="];

fn rules(table: &str, more: &str) -> String {
    format!("{EMIT_ALL} {table} {{ {DEFERRABLE}; {more} }}")
}

async fn orders(engine: Engine, more: &str) -> App {
    App::start(engine, ORDERS, &rules("orders", more)).await
}

async fn as_reviewer(app: &App, query: &str) -> Value {
    app.with_token(&App::sign(&json!({"sub": "rev", "roles": ["finance"]})), query).await.data()
}

async fn a_value_comes_back_under_its_columns_new_name(engine: Engine) {
    let app = orders(engine, "").await;
    let deleted = write(&app, "orders(delete: {id: 1})").await;
    let updated = write(&app, r#"orders(update: {id: 2, coupon: "B", version: 1})"#).await;
    app.db.rename_column("orders", "coupon", "code").await;
    if engine == Engine::Mysql {
        // This database's catalog looks the same after `DROP coupon, ADD code … AFTER id`.
        let result = app.write_one(&format!("undo(changeSetId: {deleted}) {{ conflicts {{ reason message }} }}")).await;
        assert_contains(&result.to_string(), &["SCHEMA", "`coupon`"]);
        app.db.rename_column("orders", "code", "coupon").await;
    }
    assert_eq!([undo(&app, &deleted).await, undo(&app, &updated).await], [[1, 0], [1, 0]]);
    let column = engine.pick("code", "code", "coupon", "code");
    assert_eq!(app.db.rows(&format!("SELECT {column} FROM orders ORDER BY id")).await, ["SPRING", "A"]);
}

async fn a_column_that_is_dropped_as_another_is_added_is_never_taken_for_it(engine: Engine) {
    let mut app = orders(engine, "").await;
    let set = write(&app, "orders(delete: {id: 1})").await;
    app.process.kill();
    app.db.run("ALTER TABLE orders DROP COLUMN coupon; ALTER TABLE orders ADD COLUMN remark varchar(200)").await;
    app.restart().await;
    let result = app.write_one(&format!("undo(changeSetId: {set}) {{ conflicts {{ reason message }} }}")).await;
    if let Some(conflict) = result["conflicts"].get(0) {
        assert!(matches!(engine, Engine::Sqlite | Engine::Mysql) && conflict["reason"] == "SCHEMA", "{result}");
        assert_contains(conflict["message"].as_str().unwrap(), &["`coupon`"]);
    } else {
        assert_eq!(app.db.rows("SELECT n, remark FROM orders WHERE id = 1").await, ["1|null"]);
    }
}

async fn a_set_can_be_decided_after_its_table_and_key_are_renamed(engine: Engine) {
    let mut app = orders(engine, REVIEWED).await;
    let mut sets = Vec::new();
    for fields in ["orders(insert: {n: 3})", "orders(delete: {id: 1})", "orders(update: {id: 2, n: 9, version: 1})"] {
        sets.push(write(&app, fields).await);
    }
    app.db.rename_table("orders", "sales").await;
    app.db.rename_column("sales", "id", "number").await;
    app.set_rules(&rules("sales", REVIEWED));
    assert!(app.reload().await);
    let queue = as_reviewer(&app, "{ deferredReviewQueue { tables } }").await;
    assert_eq!(
        queue["deferredReviewQueue"],
        json!(vec![json!({"tables": [app.db.expand_schema("{schema}.sales")]}); 3])
    );

    as_reviewer(&app, &format!("mutation {{ approveDeferredChangeSet(changeSetId: {}) }}", sets[0])).await;
    assert_eq!(run_undo(&app, &format!("rejectDeferredChangeSet(changeSetId: {})", sets[1])).await, (1, Vec::new()));
    assert_eq!(undo(&app, &sets[2]).await, [1, 0]);
    assert_eq!(app.db.rows("SELECT number, n FROM sales ORDER BY number").await, ["1|1", "2|2", "3|3"]);
    app.receiver.await_requests(1, |request| request.events[0]["subject"] == "3").await;
    assert_eq!(app.db.count("__outbox WHERE state = 'suppressed'").await, 2);
}

async fn a_set_can_be_approved_before_the_rules_follow_a_rename(engine: Engine) {
    let mut app = orders(engine, REVIEWED).await;
    let set = write(&app, "orders(insert: {})").await;
    app.db.rename_table("orders", "sales").await;
    app.process.await_log("is denied").await;
    let undo = format!("undo(changeSetId: {set}) {{ undoneRows }}");
    assert_contains(&app.mutate(&undo).await.error("ACCESS_DENIED"), &["update the rules"]);
    assert_eq!(as_reviewer(&app, "{ deferredReviewQueue { id } }").await["deferredReviewQueue"], json!([{"id": set}]));
    as_reviewer(&app, &format!("mutation {{ approveDeferredChangeSet(changeSetId: {set}) }}")).await;
    assert_eq!(app.changes().await, ["orders.insert 3"]);
}

async fn a_set_can_be_decided_after_its_table_is_dropped(engine: Engine) {
    let schema = [ORDERS, "CREATE TABLE refunds (id {key}, version integer)"].concat();
    let mut app = App::start(engine, &schema, &rules("orders, refunds", REVIEWED)).await;
    let set = write(&app, "orders(insert: {})").await;
    app.db.run("DROP TABLE orders").await;
    app.set_rules(&rules("refunds", REVIEWED));
    assert!(app.reload().await);
    let result = run_undo(&app, &format!("rejectDeferredChangeSet(changeSetId: {set}, force: true)")).await;
    assert_eq!(result, (0, vec!["orders null SCHEMA".into()]));
    assert_eq!(app.db.rows("SELECT state FROM __outbox").await, ["suppressed"]);
}

async fn a_write_sees_a_column_that_was_just_added(engine: Engine) {
    let app = orders(engine, "").await;
    app.db.run("ALTER TABLE orders ADD COLUMN extra integer").await;
    app.db.run("UPDATE orders SET extra = 42").await;
    assert_eq!(undo(&app, &write(&app, "orders(delete: {id: 1})").await).await, [1, 0]);
    assert_eq!(app.db.rows("SELECT extra FROM orders WHERE id = 1").await, ["42"]);
}

async fn an_undo_sees_a_child_table_that_was_just_created(engine: Engine) {
    let app = App::start(engine, ORDERS, &format!("orders {{ {DEFERRABLE} }}")).await;
    let set = write(&app, "orders(insert: {})").await;
    app.db.run("CREATE TABLE remarks (order_id integer REFERENCES orders ON DELETE CASCADE)").await;
    app.db.run("INSERT INTO remarks VALUES (3)").await;
    assert_conflicts(&app, &set, &["orders 3 DEPENDENTS"]).await;
    assert_contains(&app.mutate("orders(delete: {id: 3})").await.error("CONSTRAINT"), &["remarks", "primary key"]);
    assert_eq!(app.db.count("remarks").await, 1);
    assert_eq!(undo(&app, &write(&app, "orders(delete: {id: 1})").await).await, [1, 0]);
}

async fn a_new_column_conflicts_only_once_it_is_changed(engine: Engine) {
    let app = orders(engine, "").await;
    let [untouched, changed] = [write(&app, "orders(insert: {})").await, write(&app, "orders(insert: {})").await];
    app.db.run("ALTER TABLE orders ADD COLUMN tier varchar(9) NOT NULL DEFAULT 'basic'").await;
    app.db.run("UPDATE orders SET tier = 'gold' WHERE id = 4").await;
    assert_eq!(undo(&app, &untouched).await, [1, 0]);
    assert_conflicts(&app, &changed, &["orders 4 CHANGED tier"]).await;
}

fn encrypted() -> String {
    rules("orders", "") + " *.orders.coupon { encrypt: aes-256-gcm; key-ref: main; unmask-role: auditor }"
}

async fn with_key(engine: Engine, rules: &str) -> App {
    Project::new(engine, ORDERS, rules).await.with(&format!("encryption.keys.main = '{}'", KEYS[0])).serve().await
}

async fn a_value_from_before_its_encryption_comes_back_as_ciphertext(engine: Engine) {
    let mut app = with_key(engine, &rules("orders", "")).await;
    let set = write(&app, r#"a: orders(delete: {id: 1}) b: orders(update: {id: 2, coupon: "B", version: 1})"#).await;
    app.set_rules(&encrypted());
    assert!(app.reload().await);
    assert_eq!(undo(&app, &set).await, [2, 0]);
    assert_eq!(app.db.count("orders WHERE coupon LIKE 'aw1:%'").await, 2);
    let read = app.as_user("ann", &["auditor"], "{ orders { data { coupon } } }").await.data();
    assert_eq!(read["orders"]["data"], json!([{"coupon": "SPRING"}, {"coupon": "A"}]));
}

async fn a_value_whose_key_is_gone_is_a_conflict(engine: Engine) {
    let mut app = with_key(engine, &encrypted()).await;
    write(&app, r#"orders(insert: {coupon: "secret"})"#).await;
    let set = write(&app, "orders(delete: {id: 3})").await;
    app.configure(&format!("encryption.keys.main = '{}'", KEYS[1]));
    app.restart().await;
    assert_conflicts(&app, &set, &["orders 3 ENCRYPTION_KEY coupon"]).await;
    app.set_rules(&rules("orders", ""));
    assert!(app.reload().await);
    assert_conflicts(&app, &set, &["orders 3 ENCRYPTION_KEY coupon"]).await;
    app.set_rules(&encrypted());
    app.configure(&format!("encryption.keys.main = {:?}", [KEYS[1], KEYS[0]]));
    assert!(app.reload().await);
    assert_eq!(undo(&app, &set).await, [1, 0]);
}

async fn a_value_that_no_longer_fits_is_a_conflict_of_its_own_row(engine: Engine) {
    let prices = "ALTER TABLE orders ADD COLUMN price decimal(6, 2); INSERT INTO orders (coupon, price, version) VALUES ('C', 1.25, 1)";
    let app = App::start(engine, &[ORDERS, prices].concat(), &rules("orders", REVIEWED)).await;
    let set = write(&app, "orders_batch(actions: [{delete: {id: 1}}, {delete: {id: 2}}, {delete: {id: 3}}])").await;
    let narrow = match engine {
        Engine::Mysql => "ALTER TABLE orders MODIFY coupon varchar(2), MODIFY price decimal(6, 1)",
        _ => "ALTER TABLE orders ALTER coupon TYPE varchar(2), ALTER price TYPE decimal(6, 1)",
    };
    app.db.run(narrow).await;
    let result = run_undo(&app, &format!("rejectDeferredChangeSet(changeSetId: {set}, force: true)")).await;
    assert_eq!(result, (1, vec!["orders 1 SCHEMA".into(), "orders 3 SCHEMA price".into()]));
    assert_eq!(app.db.rows("SELECT coupon FROM orders").await, ["A"]);
}

async fn a_text_is_never_restored_into_a_json_column(engine: Engine) {
    let app = orders(engine, "").await;
    app.db.run("UPDATE orders SET coupon = CASE WHEN id = 1 THEN '[1]' END").await;
    let set = write(&app, "orders_batch(actions: [{delete: {id: 1}}, {delete: {id: 2}}])").await;
    let change =
        if engine == Engine::Mysql { "MODIFY coupon json" } else { "ALTER coupon TYPE jsonb USING coupon::jsonb" };
    app.db.run(&format!("ALTER TABLE orders {change}")).await;
    assert_eq!(run_undo(&app, &format!("undo(changeSetId: {set})")).await, (1, vec!["orders 1 SCHEMA coupon".into()]));
}

async fn a_default_that_came_later_hides_no_change(engine: Engine) {
    let mut app = orders(engine, "").await;
    let set = write(&app, "orders(insert: {})").await;
    app.db.run("ALTER TABLE orders ADD COLUMN tier varchar(9)").await;
    assert!(app.reload().await);
    app.db.run("UPDATE orders SET tier = 'gold' WHERE id = 3; ALTER TABLE orders ALTER tier SET DEFAULT 'gold'").await;
    assert_conflicts(&app, &set, &["orders 3 CHANGED tier"]).await;
}

async fn a_key_that_no_longer_fits_is_a_conflict_of_its_own_row(engine: Engine) {
    let uuid = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    let schema = format!(
        "CREATE TABLE tags (id text PRIMARY KEY, version integer); INSERT INTO tags VALUES ('x', 1), ('{uuid}', 1)"
    );
    let app = App::start(engine, &schema, &rules("tags", "")).await;
    let set = write(&app, &format!(r#"a: tags(delete: {{id: "x"}}) b: tags(delete: {{id: "{uuid}"}})"#)).await;
    app.db.run("ALTER TABLE tags ALTER id TYPE uuid USING id::uuid").await;
    assert_eq!(run_undo(&app, &format!("undo(changeSetId: {set})")).await, (1, vec!["tags null SCHEMA".into()]));
}

async fn an_undo_sees_a_new_foreign_key_to_a_partition(engine: Engine) {
    let schema = "CREATE TABLE orders (id integer PRIMARY KEY, version integer) PARTITION BY RANGE (id);
        CREATE TABLE early PARTITION OF orders FOR VALUES FROM (0) TO (9)";
    let app = App::start(engine, schema, &rules("orders", "")).await;
    let set = write(&app, "orders(insert: {id: 1})").await;
    app.db.run("CREATE TABLE notes (id integer PRIMARY KEY REFERENCES early ON DELETE CASCADE); INSERT INTO notes VALUES (1)").await;
    assert_conflicts(&app, &set, &["orders 1 DEPENDENTS"]).await;
}

async fn changes_that_keep_every_name_and_type_are_seen(engine: Engine) {
    let schema = "CREATE TABLE pairs (id {key}, a integer, b integer, twice integer AS (2 * id2) STORED, id2 integer, version integer);
        INSERT INTO pairs (a, b, id2, version) VALUES (1, 2, 3, 1)";
    let app = App::start(engine, schema, &rules("pairs", "")).await;
    app.db.run("ALTER TABLE pairs MODIFY twice integer; UPDATE pairs SET twice = 77").await;
    assert_eq!(undo(&app, &write(&app, "pairs(delete: {id: 1})").await).await, [1, 0]);
    assert_eq!(app.db.rows("SELECT twice FROM pairs").await, ["77"]);
    let set = write(&app, "pairs(delete: {id: 1})").await;
    app.db.run("ALTER TABLE pairs CHANGE a b integer, CHANGE b a integer").await;
    assert_conflicts(&app, &set, &["pairs 1 SCHEMA"]).await;
}
