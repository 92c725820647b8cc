//! Schema changes while the binlog is being captured.

use crate::log::{ITEMS, LOG_ALL, after, summaries};
use crate::support::{App, Project, assert_contains};

async fn without_snapshots(more: &str) -> App {
    let app =
        Project::binlogged(&format!("{ITEMS}; {more}"), LOG_ALL).await.with("log.snapshot = 'never'").serve().await;
    app.await_log_read().await;
    app
}

#[tokio::test]
async fn each_change_has_the_columns_of_its_own_time() {
    let mut app = without_snapshots("").await;
    app.process.kill();
    app.db
        .run(
            "INSERT INTO items VALUES (1, 1); ALTER TABLE items ADD note text FIRST; INSERT INTO items VALUES ('a', 2, 2);
             ALTER TABLE items RENAME COLUMN id TO number, DROP n; INSERT INTO items VALUES ('b', 3)",
        )
        .await;
    app.restart().await;
    let script = "ALTER TABLE items MODIFY note blob; UPDATE items SET note = 'c' WHERE number = 1";
    let expected = [
        "insert 1 {id:1,n:1}",
        "update 1 {note:Yw==,number:1}",
        "insert 2 {id:2,n:2,note:a}",
        "insert 3 {note:b,number:3}",
    ];
    assert_eq!(after(&app, script, 4).await, expected);
}

#[tokio::test]
async fn a_table_that_is_swapped_in_or_created_is_followed() {
    let app = Project::binlogged(ITEMS, "items, new_* { capture: log; emit-events: insert }").await.serve().await;
    app.await_log_read().await;
    let swap = "CREATE TABLE ghost LIKE items; ALTER TABLE ghost ADD note text; INSERT INTO ghost VALUES (1, 1, 'a');
        RENAME TABLE items TO former, ghost TO items; INSERT INTO former VALUES (9, 9)";
    assert_eq!(after(&app, swap, 1).await, ["read 1 {id:1,n:1,note:a}"]);
    assert_eq!(after(&app, "INSERT INTO items VALUES (2, 2, 'b')", 1).await, ["insert 2 {id:2,n:2,note:b}"]);
    assert_eq!(
        after(&app, "CREATE TABLE new_one (id integer PRIMARY KEY); INSERT INTO new_one VALUES (3)", 1).await,
        ["read 3 {id:3}"]
    );
    assert_eq!(after(&app, "INSERT INTO new_one VALUES (4)", 1).await, ["insert 4 {id:4}"]);
}

#[tokio::test]
async fn a_hidden_column_that_is_renamed_stops_its_table_and_loses_nothing() {
    let rules = |name| format!("{LOG_ALL} {{schema}}.items.{name} {{ visibility: hidden }}");
    let mut app = Project::binlogged(ITEMS, &rules("n")).await.serve().await;
    app.await_log_read().await;
    let script =
        "ALTER TABLE items RENAME COLUMN n TO m; INSERT INTO items VALUES (1, 1); INSERT INTO others VALUES (2, 2)";
    assert_eq!(after(&app, script, 1).await, ["insert 2 {id:2,n:2}"]);
    app.await_unready("has stopped").await;
    assert_contains(&app.log(), &["`n` is gone"]);
    app.set_rules_without_outbox(&rules("m"));
    assert!(app.reload().await);
    assert_eq!(summaries(app.logged_events().await), ["insert 1 {id:1}"]);
}

#[tokio::test]
async fn keys_partitions_and_the_servers_own_columns_are_as_declared() {
    let schema = "CREATE TABLE parted (a integer, b varchar(9), twice integer AS (2 * a) VIRTUAL, PRIMARY KEY (b(3), a))
        ENGINE = InnoDB PARTITION BY HASH (a) PARTITIONS 2; CREATE TABLE hashed (id integer PRIMARY KEY, body longtext)";
    let project = Project::binlogged(schema, LOG_ALL).await;
    let index = if project.db.is_mariadb().await { "body" } else { "(length(body))" };
    project.db.run(&format!("CREATE UNIQUE INDEX long_values ON hashed ({index})")).await;
    let app = project.serve().await;
    app.await_log_read().await;
    let script = "INSERT INTO hashed VALUES (1, 'x'); INSERT INTO parted (a, b) VALUES (1, 'long'); DELETE FROM parted";
    let expected =
        ["insert 1 {body:x,id:1}", "insert long:1 {a:1,b:long,twice:2}", "delete long:1 {a:1,b:long,twice:2}"];
    assert_eq!(after(&app, script, 3).await, expected);
}

#[tokio::test]
async fn a_hidden_column_is_not_shown_under_a_new_name_when_another_takes_its_own() {
    let app = Project::binlogged(ITEMS, &format!("{LOG_ALL} {{schema}}.items.n {{ visibility: hidden }}"))
        .await
        .serve()
        .await;
    app.await_log_read().await;
    let script = "ALTER TABLE items CHANGE n former integer, ADD n integer; INSERT INTO items VALUES (1, 1, 1); INSERT INTO others VALUES (2, 2)";
    assert_eq!(after(&app, script, 1).await, ["insert 2 {id:2,n:2}"]);
    app.await_unready("has stopped").await;
    assert_eq!(app.receiver.take_accepted().len(), 0);
}

#[tokio::test]
async fn a_table_that_is_behind_loses_nothing_when_another_leaves_the_rules() {
    let rules =
        |tables, column| format!("{} {{schema}}.items.{column} {{ visibility: hidden }}", LOG_ALL.replace('*', tables));
    let mut app = Project::binlogged(ITEMS, &rules("items, others", "n")).await.serve().await;
    app.await_log_read().await;
    let script = "ALTER TABLE items DROP n;
        BEGIN; INSERT INTO others VALUES (1, 1), (2, 2), (3, 3); INSERT INTO items VALUES (1), (2); COMMIT";
    assert_eq!(after(&app, script, 3).await.len(), 3);
    app.await_unready("has stopped").await;
    app.process.stop("TERM");
    app.db.run("ALTER TABLE items ADD m integer").await;
    app.set_rules_without_outbox(&rules("items", "m"));
    app.restart().await;
    assert_eq!(summaries(app.logged_events().await), ["insert 1 {id:1}", "insert 2 {id:2}"]);
}

#[tokio::test]
async fn a_type_that_only_the_catalog_knows_is_followed() {
    let app = without_snapshots("ALTER TABLE items MODIFY n boolean").await;
    assert_eq!(after(&app, "INSERT INTO items VALUES (1, 1)", 1).await, ["insert 1 {id:1,n:true}"]);
    let script = "ALTER TABLE items MODIFY n tinyint; INSERT INTO items VALUES (2, 1)";
    assert_eq!(after(&app, script, 1).await, ["insert 2 {id:2,n:1}"]);
}
