//! Undo where restoring the rows is hard: exact values, reused keys, cycles and deferred constraints.

use super::undo::{DEFERRABLE, undo, write};
use crate::support::{App, Engine};

on_every_database!(
    cells_come_back_as_they_were_stored,
    children_do_not_go_back_under_another_row_with_their_parents_key,
    one_conflict_does_not_keep_a_swap_from_going_back,
    a_total_that_a_trigger_keeps_goes_back_with_its_items,
    a_soft_deleted_parent_is_gone,
);
// MySQL, unlike MariaDB, does not keep the whitespace of JSON.
on!(
    a_json_text_that_was_respaced_has_changed, sqlite Sqlite, postgres Postgres,
    #[test_with::no_env(AFTERWORD_TEST_MYSQLD)] mysql Mysql; true
);
wherever_cascades_may_meet!(
    rows_that_pointed_at_each_other_come_back,
    a_write_outside_the_set_is_kept_even_in_its_transaction
);
// MySQL and SQL Server have no deferred constraints.
on_sqlite_and_postgres!(a_deferred_constraint_is_a_conflict_of_its_own_row);

async fn start(engine: Engine, schema: &str, deferrable: &str) -> App {
    App::start(engine, schema, &format!("{deferrable} {{ {DEFERRABLE} }}")).await
}

async fn cells_come_back_as_they_were_stored(engine: Engine) {
    let (columns, cells, exactly) = engine.pick(
        (
            "a datetime, b timestamptz, c, d boolean, e json, f blob, g json, h text",
            "'2024-01-01T10:00:00.000Z', '2024-01-01 12:00:00+02:00', x'00ff', 2, 'not json', 'text', jsonb('[1]'), CAST(x'636166e9' AS text)",
            "quote(a), quote(b), quote(c), quote(d), quote(e), quote(f), quote(g), hex(h)",
        ),
        (
            "a jsonb[], b json[], c float8, d int[], e float8[], f real, g text[]",
            r#"'{null,"null"}', ARRAY['{"b":1, "a":2}'::json], '-0', '[0:1]={1,2}', '{-0}', '-0', '[2:2]={x}'"#,
            "a::text, b::text, c::text, d::text, e::text, f::text, g::text",
        ),
        (
            "a date, b timestamp, c timestamptz, d boolean, e float, f char(1) CHARACTER SET cp1251, g json",
            "'2024-02-00', '0000-00-00', '0000-00-00', 2, 3.402823466e38, x'98', ' [1,\n2]'",
            "a || '', b || '', c || '', d, e * 1e0, hex(f), g",
        ),
        (
            "a datetime, b datetimeoffset(3), c smalldatetime, d money, e real, f json, g json",
            "'2024-01-01T10:00:00.997', '2024-01-01 12:00:00.5 -09:30', '2024-01-01T10:01:00', 1.0001, 3.4e38, 'not json', ' [1,\n2]'",
            "a, b, c, CAST(d AS decimal(19, 4)), e, f, g",
        ),
    );
    let schema = format!(
        "CREATE TABLE odd (id {{key}}, version integer, {columns}); INSERT INTO odd VALUES (1, 1, {cells});
         CREATE TABLE under (id {{key}}, odd integer REFERENCES odd ON DELETE CASCADE, {columns});
         INSERT INTO under VALUES (1, 1, {cells})"
    );
    let app = start(engine, &schema, "odd").await;
    let query = format!("SELECT {exactly} FROM odd UNION ALL SELECT {exactly} FROM under");
    let before = app.db.rows(&query).await;
    let emptied = "odd(update: {id: 1, version: 1, a: null, b: null, c: null, d: null, e: null, f: null, g: null})";
    for (fields, rows) in [(emptied, 1), ("odd(delete: {id: 1})", 2)] {
        assert_eq!(undo(&app, &write(&app, fields).await).await, [rows, 0]);
        assert_eq!(app.db.rows(&query).await, before);
    }
    assert!(!app.query("{ changeSets { data { deltas { before } } } }").await.text.contains("__afterword"));
}

const FAMILY: &str = "CREATE TABLE orders (id {key}, code text UNIQUE, version integer);
    CREATE TABLE items (id {key}, code text REFERENCES orders (code) ON DELETE CASCADE);
    CREATE TABLE parts (id {key}, item integer REFERENCES items ON DELETE CASCADE);
    INSERT INTO orders VALUES (1, 'a', 1), (2, 'b', 1), (3, 'c', 1);";

async fn children_do_not_go_back_under_another_row_with_their_parents_key(engine: Engine) {
    let schema = [FAMILY, "INSERT INTO items VALUES (1, 'a'); INSERT INTO parts VALUES (1, 1)"].concat();
    for newcomer in ["(1, 'a', 1)", "(9, 'a', 1)"] {
        let app = start(engine, &schema, "orders").await;
        let set = write(&app, "orders(delete: {id: 1})").await;
        app.db.run(&format!("INSERT INTO orders VALUES {newcomer}")).await;
        assert_eq!((undo(&app, &set).await, app.db.count("items").await), ([0, 3], 0));
        app.db.run("DELETE FROM orders WHERE code = 'a'").await;
        assert_eq!(undo(&app, &set).await, [3, 0]);
    }
}

async fn a_deferred_constraint_is_a_conflict_of_its_own_row(engine: Engine) {
    let schema = "CREATE TABLE shops (id {key}); INSERT INTO shops VALUES (1), (2);
        CREATE TABLE orders (id {key}, shop integer REFERENCES shops DEFERRABLE INITIALLY DEFERRED, version integer);
        INSERT INTO orders VALUES (1, 1, 1), (2, 2, 1)";
    let app = start(engine, schema, "orders").await;
    let set = write(&app, "orders_batch(actions: [{delete: {id: 1}}, {delete: {id: 2}}])").await;
    app.db.run("DELETE FROM shops WHERE id = 1").await;
    assert_eq!(undo(&app, &set).await, [1, 1]);
    assert_eq!(app.db.rows("SELECT id FROM orders").await, ["2"]);
}

async fn rows_that_pointed_at_each_other_come_back(engine: Engine) {
    let schema = "CREATE TABLE teams (id {key}, version integer);
        CREATE TABLE people (id {key}, team integer NOT NULL REFERENCES teams ON DELETE CASCADE);
        ALTER TABLE teams ADD COLUMN lead integer REFERENCES people ON DELETE SET NULL;
        INSERT INTO teams VALUES (1, 1, NULL); INSERT INTO people VALUES (1, 1), (2, 1); UPDATE teams SET lead = 2";
    let app = start(engine, schema, "teams").await;
    assert_eq!(undo(&app, &write(&app, "teams(delete: {id: 1})").await).await, [3, 0]);
    assert_eq!(app.db.rows("SELECT p.id, lead FROM teams, people p ORDER BY p.id").await, ["1|2", "2|2"]);
}

async fn one_conflict_does_not_keep_a_swap_from_going_back(engine: Engine) {
    let app = start(engine, FAMILY, "orders").await;
    let swap = r#"{update: {id: 1, code: "x", version: 1}} {update: {id: 2, code: "a", version: 1}} {update: {id: 1, code: "b", version: 2}}"#;
    let set = write(&app, &format!("orders_batch(actions: [{swap} {{delete: {{id: 3}}}}])")).await;
    app.db.run("INSERT INTO orders VALUES (9, 'c', 1)").await;
    assert_eq!(undo(&app, &set).await, [2, 1]);
    assert_eq!(app.db.rows("SELECT id, code FROM orders ORDER BY id").await, ["1|a", "2|b", "9|c"]);
}

async fn a_write_outside_the_set_is_kept_even_in_its_transaction(engine: Engine) {
    let notes = "CREATE TABLE notes (id {key}, a integer REFERENCES orders ON DELETE SET NULL,
        b integer REFERENCES orders ON DELETE SET NULL, n integer); INSERT INTO notes VALUES (1, 1, 2, 0)";
    let app = start(engine, &[FAMILY, notes].concat(), "orders").await;
    let set = write(&app, "a: orders(delete: {id: 1}) notes(update: {id: 1, n: 7}) b: orders(delete: {id: 2})").await;
    assert_eq!(undo(&app, &set).await, [2, 1]);
    assert_eq!(app.db.rows("SELECT n FROM notes").await, ["7"]);
}

async fn a_total_that_a_trigger_keeps_goes_back_with_its_items(engine: Engine) {
    let [add, remove] = ["+ NEW.n", "- OLD.n"].map(|change| format!("UPDATE orders SET total = total {change}"));
    let triggers = engine.pick(
        format!("CREATE TRIGGER more AFTER INSERT ON items BEGIN {add}; END; CREATE TRIGGER less AFTER DELETE ON items BEGIN {remove}; END"),
        format!(
            "CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS
               $$ BEGIN IF TG_OP = 'INSERT' THEN {add}; ELSE {remove}; END IF; RETURN NULL; END $$;
             CREATE TRIGGER keep AFTER INSERT OR DELETE ON items FOR EACH ROW EXECUTE FUNCTION keep()"
        ), format!("CREATE TRIGGER more AFTER INSERT ON items FOR EACH ROW {add}; CREATE TRIGGER less AFTER DELETE ON items FOR EACH ROW {remove}"),
        format!(
            "CREATE TRIGGER more ON items AFTER INSERT AS {}; CREATE TRIGGER less ON items AFTER DELETE AS {}",
            add.replace("NEW.n", "(SELECT sum(n) FROM inserted)"),
            remove.replace("OLD.n", "(SELECT sum(n) FROM deleted)"),
        ),
    );
    let schema = format!(
        "CREATE TABLE orders (id {{key}}, note text, total integer, version integer); INSERT INTO orders VALUES (1, NULL, 0, 1);
         CREATE TABLE items (id {{key}}, n integer, version integer); {triggers}"
    );
    let app = start(engine, &schema, "orders, items").await;
    let set = write(&app, r#"orders(update: {id: 1, note: "x", version: 1}) items(insert: {n: 5})"#).await;
    assert_eq!(undo(&app, &set).await, [2, 0]);
    assert_eq!(app.db.rows("SELECT note, total FROM orders").await, ["null|0"]);
}

async fn a_soft_deleted_parent_is_gone(engine: Engine) {
    let schema = "CREATE TABLE shops (id {key}, gone boolean NOT NULL);
        CREATE TABLE orders (id {key}, shop integer REFERENCES shops, version integer);
        CREATE TABLE signs (id {key}, shop integer REFERENCES shops)";
    let app = App::start(engine, schema, &format!("orders {{ {DEFERRABLE} }} shops {{ soft-delete: gone }}")).await;
    write(
        &app,
        "shops(insert: {}) orders_batch(actions: [{insert: {shop: 1}}, {insert: {shop: 1}}]) signs(insert: {})",
    )
    .await;
    let set = write(&app, "orders(delete: {id: 1})").await;
    app.write_one("shops(delete: {id: 1})").await;
    assert_eq!(undo(&app, &set).await, [0, 1]);
    for fields in ["orders(insert: {shop: 1})", "signs(insert: {shop: 1})", "signs(update: {id: 1, shop: 1})"] {
        app.mutate(fields).await.error("CONSTRAINT");
    }
    app.write_one("orders(update: {id: 2, shop: 1, version: 1})").await;
}

async fn a_json_text_that_was_respaced_has_changed(engine: Engine) {
    let app = start(engine, "CREATE TABLE docs (id {key}, body json, version integer)", "docs").await;
    let set = write(&app, "docs(insert: {body: [1, 2]})").await;
    app.db.run("UPDATE docs SET body = '[1.0,2]'").await;
    assert_eq!(undo(&app, &set).await, [0, 1]);
}
