//! DDL that changes or removes rows without writing row changes to the log.

use super::consumer::Consumer;
use super::{ITEMS, logged, summaries};
use crate::support::{Engine, eventually};

on!(a_copy_follows_each_alteration, postgres Postgres, mysql Mysql);
on!(a_column_that_is_renamed_right_after_its_first_write_keeps_its_values, postgres Postgres, mysql Mysql);
on!(an_alteration_that_leaves_the_events_values_alone_causes_no_resync, postgres Postgres, mysql Mysql);

const RULES: &str = "items, others { capture: log; emit-events: insert, update, delete }";
const ROWS: &str = "INSERT INTO items VALUES (1, 1), (2, 1); INSERT INTO others VALUES (1, 1)";

const ON_BOTH: [&str; 5] = [
    "ALTER TABLE items ADD a integer DEFAULT 7; ALTER TABLE items ALTER a DROP DEFAULT",
    "ALTER TABLE items RENAME COLUMN a TO b",
    "ALTER TABLE items RENAME COLUMN b TO c; ALTER TABLE items RENAME COLUMN n TO b; ALTER TABLE items RENAME COLUMN c TO n",
    "ALTER TABLE items DROP b, ADD b integer",
    "ALTER TABLE items ADD e integer; UPDATE items SET e = 5; ALTER TABLE items RENAME COLUMN e TO f",
];
const ON_POSTGRES: [&str; 8] = [
    "ALTER TABLE items ADD d integer DEFAULT 7",
    "ALTER TABLE items ALTER d TYPE integer USING d * 10",
    "ALTER TABLE items ALTER n TYPE numeric(5, 1)",
    "ALTER TABLE items ALTER n TYPE numeric(5, 1) USING n * 10",
    "ALTER TABLE items ADD u uuid DEFAULT gen_random_uuid(); ALTER TABLE items ALTER u DROP DEFAULT",
    "CREATE TYPE mood AS ENUM ('sad'); ALTER TABLE items ADD mood mood DEFAULT 'sad'",
    "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
    "ALTER TABLE items DROP CONSTRAINT items_pkey, ADD PRIMARY KEY (id, n); DELETE FROM items WHERE id = 2",
];
const ON_MYSQL: [&str; 9] = [
    "SET @strict = @@sql_mode, sql_mode = ''; ALTER TABLE items MODIFY b integer NOT NULL; SET sql_mode = @strict",
    "ALTER TABLE items ADD word varchar(9) CHARACTER SET utf8mb4 DEFAULT '日'; ALTER TABLE items ALTER word DROP DEFAULT",
    "SET @strict = @@sql_mode, sql_mode = ''; ALTER TABLE items CONVERT TO CHARACTER SET latin1; SET sql_mode = @strict",
    "ALTER TABLE items MODIFY n numeric(5, 1)",
    "ALTER TABLE items ADD mood enum('sad') DEFAULT 'sad', ADD g integer AS (id + 1) STORED",
    "ALTER TABLE items MODIFY mood enum('SAD')",
    "ALTER TABLE items MODIFY g integer AS (id + 2) STORED",
    "ALTER TABLE items DROP PRIMARY KEY, ADD PRIMARY KEY (id, n)",
    "/*M! ALTER IGNORE TABLE items ADD UNIQUE (n) */",
];

async fn a_copy_follows_each_alteration(engine: Engine) {
    let mut app = logged(engine, &format!("{ITEMS}; {ROWS}"), RULES).await.serve().await;
    let mut consumer = Consumer::default();
    let schema = engine.pick("", "current_schema()", "database()", "");
    let names = format!(
        "SELECT column_name FROM information_schema.columns WHERE table_schema = {schema} AND table_name = 'items'"
    );
    for (step, script) in
        ON_BOTH.iter().chain(if engine == Engine::Mysql { &ON_MYSQL[..] } else { &ON_POSTGRES }).enumerate()
    {
        consumer.apply(app.logged_events().await);
        // The first alteration happens under a running instance, and the others while it is stopped.
        if step > 0 {
            app.process.stop("TERM");
        }
        app.db.run(script).await;
        if step > 0 {
            app.restart().await;
        }
        let columns = app.db.rows(&names).await;
        let mut stored = app.db.rows(&format!("SELECT {} FROM items", columns.join(", "))).await;
        stored.sort();
        eventually(script, async || {
            consumer.apply(app.logged_events().await);
            (consumer.rows("items", &Vec::from_iter(columns.iter().map(String::as_str))) == stored).then_some(())
        })
        .await;
    }
}

async fn a_column_that_is_renamed_right_after_its_first_write_keeps_its_values(engine: Engine) {
    let app = logged(engine, &format!("{ITEMS}; {ROWS}"), RULES).await.serve().await;
    let mut consumer = Consumer::default();
    for (script, column) in [
        ("ALTER TABLE items ADD a integer; UPDATE items SET a = 5", "a"),
        ("ALTER TABLE items RENAME COLUMN a TO b", "b"),
    ] {
        app.db.run(script).await;
        let stored = app.db.rows(&format!("SELECT id, {column} FROM items ORDER BY id")).await;
        eventually(script, async || {
            consumer.apply(app.logged_events().await);
            (consumer.rows("items", &["id", column]) == stored).then_some(())
        })
        .await;
    }
}

async fn an_alteration_that_leaves_the_events_values_alone_causes_no_resync(engine: Engine) {
    let schema = format!("{ITEMS}; {ROWS}; ALTER TABLE items ADD flag integer, ALTER n SET DEFAULT 1");
    let mut app = logged(engine, &schema, &format!("{RULES} others {{ event-payload: keys }}")).await.serve().await;
    app.logged_events().await;
    for script in [
        "ALTER TABLE others ADD flag integer DEFAULT 7; ALTER TABLE items ADD note text, ALTER n SET DEFAULT 3",
        engine.pick("", "VACUUM FULL items", "ALTER TABLE items FORCE, ADD INDEX (n)", ""),
        "ALTER TABLE items DROP note",
    ] {
        app.process.stop("TERM");
        app.db.run(script).await;
        app.restart().await;
        assert_eq!(summaries(app.logged_events().await), [""; 0], "{script}");
    }
}
