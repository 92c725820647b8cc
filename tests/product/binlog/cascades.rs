//! Foreign key cascades into captured tables, which MariaDB does not write to its binlog.

use serde_json::Value;

use crate::log::consumer::Consumer;
use crate::log::leaks::{sent_to, sink};
use crate::log::{op, summaries};
use crate::support::{App, Project, assert_contains, eventually};

const CAPTURED: &str = "{ capture: log; emit-events: insert, update, delete }";

const SHOP: &str = "CREATE TABLE customers (id integer PRIMARY KEY);
    CREATE TABLE orders (id integer PRIMARY KEY, customer integer, secret varchar(20),
        FOREIGN KEY (customer) REFERENCES customers (id) ON DELETE CASCADE);
    CREATE TABLE parts (id integer PRIMARY KEY, org varchar(9), n integer, order_id integer,
        FOREIGN KEY (order_id) REFERENCES orders (id) ON DELETE CASCADE);
    CREATE TABLE notes (id integer PRIMARY KEY, body text, pin varchar(20), author integer, reader integer,
        FOREIGN KEY (author) REFERENCES customers (id) ON DELETE SET NULL ON UPDATE CASCADE,
        FOREIGN KEY (reader) REFERENCES customers (id) ON DELETE SET NULL ON UPDATE CASCADE);
    INSERT INTO customers VALUES (1), (2), (3);
    INSERT INTO orders VALUES (10, 1, 'classified'), (20, 2, 'classified');
    INSERT INTO parts VALUES (11, 'a', 1, 10), (12, 'b', 2, 10), (21, 'a', 3, 20);
    INSERT INTO notes VALUES (1, 'hi', 'classified', 1, 1), (2, 'ho', 'classified', 3, 2)";

async fn omits_cascades(project: &Project) -> bool {
    let query = "SHOW VARIABLES WHERE variable_name = 'innodb_native_foreign_keys' AND value = 'OFF'";
    project.db.rows(query).await.is_empty()
}

/// Runs the script, and returns the events that are new to the consumer.
async fn run(app: &App, consumer: &mut Consumer, script: &str) -> Vec<Value> {
    app.db.run(script).await;
    consumer.apply(app.logged_events().await)
}

async fn assert_copied(app: &App, consumer: &mut Consumer, table: &str, columns: &[&str]) {
    let mut stored = app.db.rows(&format!("SELECT {} FROM {table}", columns.join(", "))).await;
    stored.sort();
    eventually(&format!("the copy of {table}"), async || {
        consumer.apply(app.logged_events().await);
        (consumer.rows(table, columns) == stored).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_delete_reaches_captured_children_through_tables_that_are_not() {
    for settings in ["", "log.state-url = 'sqlite:state.db'\nlog.snapshot = 'never'"] {
        let rules =
            format!("parts, notes {CAPTURED} parts {{ tenant-filter: org }} *.notes.pin {{ visibility: hidden }}");
        let mut app = Project::binlogged(SHOP, &rules).await.with(settings).serve().await;
        let mut consumer = Consumer::default();
        let first = summaries(consumer.apply(app.logged_events().await));
        assert!(
            first.iter().all(|it| it.starts_with("read")) && first.len() == if settings.is_empty() { 5 } else { 0 }
        );

        app.db.run("INSERT INTO parts VALUES (13, 'a', 4, 10); UPDATE parts SET order_id = 20 WHERE id = 12").await;
        consumer.apply(app.logged_events().await);
        app.process.stop("TERM");
        app.db.run("UPDATE notes SET body = 'hey' WHERE id = 1; DELETE FROM customers WHERE id = 1").await;
        app.restart().await;
        let events = consumer.apply(app.logged_events().await);
        let deletes = events.iter().filter(|event| op(event) == "delete");
        assert_eq!(Vec::from_iter(deletes.map(|event| event["tenant"].as_str())), [Some("a"); 2]);
        let sent = summaries(events);
        assert_eq!(sent[2], "update 1 {author:null,body:hey,id:1,reader:null}");
        assert!(sent.len() == 5 && sent[3].starts_with("delete 11 ") && sent[4].starts_with("delete 13 "), "{sent:?}");

        let moved =
            run(&app, &mut consumer, "UPDATE customers SET id = 4 WHERE id = 3; DELETE FROM customers WHERE id = 4")
                .await;
        assert_eq!(
            summaries(moved),
            ["update 2 {author:4,body:ho,id:2,reader:2}", "update 2 {author:null,body:ho,id:2,reader:2}"]
        );
        let unchecked = "SET foreign_key_checks = 0; DELETE FROM orders; SET foreign_key_checks = 1";
        assert_eq!(run(&app, &mut consumer, unchecked).await.len(), 0);
        if settings.is_empty() {
            assert_eq!(app.db.count("__afterword_cascades WHERE cells LIKE '%classified%'").await, 0);
        }
    }
}

#[tokio::test]
async fn a_filter_sees_the_row_that_a_cascade_deletes() {
    let project = Project::binlogged(SHOP, &format!("parts {CAPTURED}")).await;
    let large = sink(&project.receiver.url, "large", "filter = 'data.n > 1'");
    let app = project.with(&large).serve().await;
    app.logged_events().await;
    app.db.run("DELETE FROM orders WHERE id = 10").await;
    app.logged_events().await;
    let deletes = sent_to(&app, "large").into_iter().filter(|event| op(event) == "delete");
    assert_eq!(summaries(deletes.collect()), ["delete 12 {id:12,n:2,order_id:10,org:b}"]);
}

#[tokio::test]
async fn a_wide_and_cyclic_cascade_sends_each_delete_through_a_kill() {
    let schema = "CREATE TABLE tree (id integer PRIMARY KEY, parent integer, FOREIGN KEY (parent) REFERENCES tree (id) ON DELETE CASCADE);
        CREATE TABLE digits (d integer); INSERT INTO digits WITH RECURSIVE n(d) AS (SELECT 0 UNION ALL SELECT d + 1 FROM n WHERE d < 99) SELECT d FROM n;
        INSERT INTO tree VALUES (1, 1), (2, 1), (3, NULL);
        INSERT INTO tree SELECT 100 + 100 * a.d + b.d, 2 FROM digits a, digits b WHERE a.d < 50";
    let project = Project::binlogged(schema, &format!("tree {CAPTURED}")).await;
    let (mut app, mut consumer) = (project.with("sinks.hook.batch = 500").serve().await, Consumer::default());
    consumer.apply(app.logged_events().await);
    let before = app.receiver.requests().len();
    app.db.run("DELETE FROM tree WHERE id = 1").await;
    app.receiver.await_requests(before + 3, |_| true).await;
    app.process.kill();
    app.restart().await;
    let events = consumer.apply(app.logged_events().await);
    assert!(events.iter().all(|event| op(event) == "delete"));
    // MySQL 9.6 logs the delete of the row that refers to itself twice.
    assert_eq!(events.iter().filter(|event| event["subject"] != "1").count(), 5001);
    assert_eq!(consumer.rows("tree", &["id"]), ["3"]);
    app.db.await_count("__afterword_cascades", 0).await;
}

#[tokio::test]
async fn a_cascade_that_the_index_cannot_resolve_causes_a_resync() {
    let schema = "CREATE TABLE tags (name varchar(20) COLLATE utf8mb4_general_ci PRIMARY KEY);
        CREATE TABLE uses (tag varchar(20) COLLATE utf8mb4_general_ci, n integer, note text, PRIMARY KEY (tag, n),
            CONSTRAINT of_tag FOREIGN KEY (tag) REFERENCES tags (name) ON DELETE CASCADE ON UPDATE CASCADE);
        INSERT INTO tags VALUES ('café'), ('tea'), ('milk'), ('rum'), ('gin');
        INSERT INTO uses VALUES ('CAFE', 1, 'x'), ('tea', 1, 'x'), ('milk', 1, 'x'), ('rum', 1, 'x'), ('gin', 1, 'x')";
    let app = Project::binlogged(schema, &format!("uses {CAPTURED}")).await.serve().await;
    let mut consumer = Consumer::default();
    for script in [
        "DO 0",
        "DELETE FROM tags WHERE name = 'café'",
        "UPDATE tags SET name = 'chai' WHERE name = 'tea'",
        "DELETE FROM tags WHERE name = 'chai'",
    ] {
        app.db.run(script).await;
        assert_copied(&app, &mut consumer, "uses", &["tag", "n", "note"]).await;
    }

    // A dropped foreign key cascades nothing, even if the parent row is deleted right afterwards.
    let dropped =
        run(&app, &mut consumer, "ALTER TABLE uses DROP FOREIGN KEY of_tag; DELETE FROM tags WHERE name = 'milk'")
            .await;
    assert!(dropped.iter().all(|event| op(event) != "delete"), "{dropped:?}");
    app.db.await_count("__afterword_cascades", 0).await;
    let added = "DELETE FROM uses WHERE tag = 'milk'; ALTER TABLE uses ADD FOREIGN KEY (tag) REFERENCES tags (name) ON DELETE CASCADE";
    for script in [&*format!("{added}; DELETE FROM tags WHERE name = 'rum'"), "DELETE FROM tags"] {
        app.db.run(script).await;
        assert_copied(&app, &mut consumer, "uses", &["tag", "n", "note"]).await;
    }
}

#[tokio::test]
async fn a_cascade_from_a_database_that_no_rule_names_is_refused() {
    let (other, project) = (
        Project::binlogged("CREATE TABLE owners (id integer PRIMARY KEY)", "").await,
        Project::binlogged("", "").await,
    );
    let owners = format!("{}.owners", other.db.name());
    let pets = format!(
        "CREATE TABLE pets (id integer PRIMARY KEY, owner integer, FOREIGN KEY (owner) REFERENCES {owners} (id) ON DELETE CASCADE)"
    );
    project.db.run(&format!("{pets}; INSERT INTO {owners} VALUES (1); INSERT INTO pets VALUES (7, 1)")).await;
    project.set_rules_without_outbox(&format!("pets {CAPTURED}"));
    if omits_cascades(&project).await {
        assert_contains(&project.fail(&["migrate"]), &[&owners, "name it in a rule"]);
    }
    project.set_rules_without_outbox(&format!("pets {CAPTURED} {owners} {{ visibility: hidden }}"));
    let app = project.serve().await;
    app.logged_events().await;
    app.db.run(&format!("DELETE FROM {owners}")).await;
    assert_eq!(summaries(app.logged_events().await), ["delete 7 {id:7,owner:1}"]);
    app.db.run("DROP TABLE pets").await;
}

#[tokio::test]
async fn a_cascade_reaches_the_copy_however_the_child_spells_its_key_and_whenever_its_foreign_key_goes() {
    let tables = |name: &str, collation: &str, parent: &str, child: &str| {
        format!(
            "CREATE TABLE {name}_parents (name varchar(9) COLLATE {collation} PRIMARY KEY);
            CREATE TABLE {name} (id integer PRIMARY KEY, name char(9) COLLATE {collation},
                CONSTRAINT of_{name} FOREIGN KEY (name) REFERENCES {name}_parents (name) ON DELETE CASCADE);
            INSERT INTO {name}_parents VALUES ('{parent}'); INSERT INTO {name} VALUES (1, '{child}');"
        )
    };
    let schema = tables("towns", "utf8mb4_unicode_520_ci", "Łódź", "Lodz")
        + &tables("people", "latin1_swedish_ci", "Myller", "Müller")
        + &tables("freed", "utf8mb4_bin", "a", "a");
    let mut app = Project::binlogged(&schema, &format!("towns, people, freed {CAPTURED}")).await.serve().await;
    let mut consumer = Consumer::default();
    assert_eq!(consumer.apply(app.logged_events().await).len(), 3);
    app.db.run("DELETE FROM towns_parents; DELETE FROM people_parents").await;
    for table in ["towns", "people"] {
        assert_copied(&app, &mut consumer, table, &["id"]).await;
    }
    app.process.stop("TERM");
    app.db.run("DELETE FROM freed_parents; ALTER TABLE freed DROP FOREIGN KEY of_freed").await;
    app.restart().await;
    assert_copied(&app, &mut consumer, "freed", &["id"]).await;
}

#[tokio::test]
async fn a_generated_column_follows_the_key_that_a_cascade_sets() {
    let schema = "CREATE TABLE parents (id integer PRIMARY KEY);
        CREATE TABLE children (id integer PRIMARY KEY, parent integer, orphan integer AS (parent IS NULL) VIRTUAL,
            FOREIGN KEY (parent) REFERENCES parents (id) ON DELETE SET NULL);
        INSERT INTO parents VALUES (1); INSERT INTO children (id, parent) VALUES (1, 1)";
    let (app, mut consumer) =
        (Project::binlogged(schema, &format!("children {CAPTURED}")).await.serve().await, Consumer::default());
    consumer.apply(app.logged_events().await);
    app.db.run("DELETE FROM parents").await;
    assert_copied(&app, &mut consumer, "children", &["id", "parent", "orphan"]).await;
}
