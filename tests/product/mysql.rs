//! Behaviour specific to MySQL and MariaDB.

mod certificates;

use futures_util::future::join_all;
use serde_json::json;

use crate::conformance::delivery::{counters, ids};
use crate::conformance::undo::{DEFERRABLE, undo, write};
use crate::support::Engine::Mysql;
use crate::support::{App, COUNTERS, Cluster, EMIT_ALL, Project, assert_contains};

#[tokio::test]
async fn a_key_in_another_letter_case_names_the_stored_row() {
    let schema = "CREATE TABLE tags (name varchar(9) CHARACTER SET latin1 PRIMARY KEY, n integer);
        CREATE TABLE uses (id {key}, tag varchar(9) CHARACTER SET latin1 REFERENCES tags (name) ON DELETE CASCADE);
        INSERT INTO tags VALUES ('Café', 0), ('?', 0); INSERT INTO uses VALUES (1, 'CAFÉ')";
    let app = App::start(Mysql, schema, EMIT_ALL).await;
    let batch = r#"tags_batch(actions: [{upsert: {name: "café", n: 1}}, {update: {name: "CAFÉ ", n: 2}}, {delete: {name: "日"}}, {delete: {name: "本"}}])"#;
    assert_eq!(app.write_one(batch).await, 2);
    assert_eq!(app.write_one(r#"tags(delete: {name: "日"})"#).await, 0);
    assert_eq!(app.write_one(r#"tags(delete: {name: "cAFé"})"#).await, 1);
    let row = |n| json!({"name": "Café", "n": n});
    assert_eq!(app.payloads().await, json!([row(1), row(2), {"id": 1, "tag": "CAFÉ"}, row(2)]));
    assert_contains(&app.mutate(r#"tags(insert: {name: "日"})"#).await.error("BAD_INPUT"), &["`name`"]);
    let twice = r#"tags_batch(actions: [{upsert: {name: "new", n: 1}}, {upsert: {name: "NEW", n: 2}}])"#;
    assert_eq!(app.write_one(twice).await, 2);
    assert_eq!(app.db.rows("SELECT name, n FROM tags ORDER BY n").await, ["?|0", "new|2"]);
}

#[tokio::test]
async fn a_tenant_in_another_letter_case_is_another_tenant() {
    let schema = "CREATE TABLE notes (id {key}, org varchar(9), n integer); INSERT INTO notes VALUES (1, 'acme', 0)";
    let app = App::start(Mysql, schema, "notes { tenant-filter: org }").await;
    for (tenant, count) in [("ACME", 0), ("ácme", 0), ("acme", 1)] {
        assert_eq!(app.as_tenant(tenant, "{ notes { total } }").await.data()["notes"]["total"], count);
        app.as_tenant(tenant, "mutation { notes(update: {id: 1, n: 1}) }").await.data();
        assert_eq!(app.db.count("notes WHERE n = 1").await, count);
    }
}

#[tokio::test]
async fn generated_keys_are_read_and_never_worked_out() {
    let server = Cluster::mysql("--auto-increment-increment=7 --innodb-autoinc-lock-mode=2").await;
    let schema = format!("{COUNTERS}; CREATE TABLE tokens (id char(36) PRIMARY KEY DEFAULT (uuid()), n integer)");
    let app = Project::on(&server, &schema, EMIT_ALL).await.serve().await;
    let insert = async |(writer, table): (usize, &str)| {
        let actions = String::from_iter((0..50).map(|n| format!("{{insert: {{n: {}}}}}", 50 * writer + n)));
        app.write_one(&format!("{table}_batch(actions: [{actions}])")).await
    };
    join_all(["counters", "counters", "counters", "tokens"].into_iter().enumerate().map(insert)).await;
    let mut sent = Vec::from_iter(
        app.events().await.iter().map(|it| format!("{}|{}", it["subject"].as_str().unwrap(), it["data"]["n"])),
    );
    let mut stored = [app.db.rows("SELECT * FROM counters").await, app.db.rows("SELECT * FROM tokens").await].concat();
    [&mut sent, &mut stored].into_iter().for_each(|rows| rows.sort());
    assert_eq!((sent.len(), sent), (200, stored));
}

#[tokio::test]
async fn a_value_is_refused_and_not_cut_whatever_the_servers_mode() {
    let schema = "CREATE TABLE tight (id {key}, a char(2), b tinyint unsigned, c double, d timestamptz, e enum('x'), f time, g bit(2))";
    let app = App::start(Mysql, schema, "").await;
    for cell in [
        r#"a: "secret""#,
        "b: -1",
        r#"c: "NaN""#,
        r#"d: "1900-01-01T00:00:00Z""#,
        r#"e: "secret""#,
        r#"e: "1""#,
        r#"f: "secret""#,
        r#"g: "111""#,
    ] {
        let message = app.mutate(&format!("tight(insert: {{{cell}}})")).await.error("BAD_INPUT");
        assert!(message.contains(&format!("`{}`", &cell[..1])) && !message.contains("secret"), "{message}");
    }
    assert_eq!(app.db.count("tight").await, 0);
}

#[tokio::test]
async fn a_default_reads_the_clock_in_the_servers_zone() {
    let schema = "CREATE TABLE stamps (id {key}, local timestamp DEFAULT now(), zoned timestamptz DEFAULT now(), given timestamptz);
        CREATE VIEW recent AS SELECT id FROM stamps WHERE local <= now(6)";
    let app = App::start(Mysql, schema, "stamps { emit-events: insert }").await;
    let given = app.write_one(r#"stamps_returning(insert: {given: "2024-01-01T00:00:00Z"}) { given }"#).await;
    assert_eq!(given, json!({"given": "2024-01-01T00:00:00Z"}));
    let stored = app.db.rows("SELECT timestampdiff(MINUTE, zoned, local), given FROM stamps").await;
    assert_eq!(stored, ["345|2024-01-01 00:00:00.000000"]);
    assert_eq!(app.query("{ recent { total } }").await.data()["recent"]["total"], 1);
    let sent: jiff::Timestamp = app.events().await[0]["time"].as_str().unwrap().parse().unwrap();
    assert!(jiff::Timestamp::now().duration_since(sent).abs().as_mins() < 10, "{sent}");
}

#[tokio::test]
async fn a_write_that_loses_a_deadlock_is_run_again_whole() {
    let schema = format!("{COUNTERS}; INSERT INTO counters (n) VALUES (0), (0); CREATE TABLE ballast (n integer)");
    let app = App::start(Mysql, &schema, "counters { emit-events: update }").await;
    let other = app.db.second_connection().await;
    // The server rolls back the transaction that has changed fewer rows.
    other
        .run(&format!("BEGIN; {} UPDATE counters SET n = 7 WHERE id = 2", "INSERT INTO ballast VALUES (1);".repeat(50)))
        .await;
    let cross = async {
        app.db
            .await_count(
                "information_schema.processlist WHERE db = database() AND info LIKE '%SELECT 2 AS c0%FOR UPDATE'",
                1,
            )
            .await;
        other.run("UPDATE counters SET n = 7 WHERE id = 1; COMMIT").await;
    };
    tokio::join!(app.mutate("a: counters(update: {id: 1, n: 1}) b: counters(update: {id: 2, n: 1})"), cross).0.data();
    assert_eq!(app.payloads().await, json!([{"id": 1, "n": 1}, {"id": 2, "n": 1}]));
}

#[tokio::test]
async fn after_one_lost_connection_no_request_gets_another_that_was_closed() {
    let cluster = Cluster::mysql("").await;
    let app = Project::on(&cluster, COUNTERS, EMIT_ALL).await.serve().await;
    // Writes that wait at the same time each leave a connection in the pool.
    app.db.run("INSERT INTO counters (n) VALUES (0); BEGIN; UPDATE counters SET n = 1").await;
    let release = async {
        app.db.await_count("information_schema.processlist WHERE info LIKE '%counters%FOR UPDATE'", 4).await;
        app.db.run("COMMIT").await;
    };
    tokio::join!(join_all((0..4).map(|_| app.write_one("counters(update: {id: 1, n: 2})"))), release);
    for id in
        app.db.rows("SELECT id FROM information_schema.processlist WHERE db = 'shop' AND id <> connection_id()").await
    {
        app.db.run(&format!("KILL {id}")).await;
    }

    app.query("{ counters { total } }").await;
    for _ in 0..4 {
        assert_eq!(app.query("{ counters { total } }").await.data()["counters"]["total"], 1);
    }
}

/// Simulates an insert that stalls after taking its id, by inserting that id explicitly much later.
#[tokio::test]
async fn without_process_an_insert_that_stalls_keeps_its_place() {
    let mut project = Project::new(Mysql, COUNTERS, EMIT_ALL).await.migrated();
    project.db.run("CREATE USER {schema}@'127.0.0.1'; GRANT ALL ON {schema}.* TO {schema}@'127.0.0.1'").await;
    let (_, address) = project.db.url.split_once('@').unwrap();
    project.configure(&format!("database.url = 'mysql://{{schema}}@{address}'"));
    let insert = |ids: [u8; 2]| {
        let rows = ids.map(|id| format!("({id}, '{{schema}}.counters', 'update', '{{\"id\": 1}}')"));
        format!("INSERT INTO __outbox (id, aggregate, op, payload) VALUES {}", rows.join(", "))
    };
    project.db.run(&insert([1, 3])).await;
    let app = project.serve().await;
    app.receiver.await_accepted(2).await;
    // Wait long enough for the id gap to close, if nothing kept it open.
    app.db.await_count("__outbox WHERE dispatched_at < utc_timestamp() - INTERVAL 5 SECOND", 2).await;
    app.db.run(&insert([2, 4])).await;
    assert_eq!(ids(&app.receiver.await_accepted(2).await), [2, 4]);
}

#[tokio::test]
async fn an_event_that_commits_late_is_sent_and_holds_up_no_other() {
    let app = counters(Mysql, "").await;
    let late = app.db.second_connection().await;
    late.run("BEGIN").await;
    late.add_events(1, "0", 0).await;
    app.db.add_events(2, "n", 0).await;
    assert_eq!(app.receiver.await_accepted(2).await.len(), 2);
    // Wait long enough for the id gap to close, if nothing kept it open.
    app.db.await_count("__outbox WHERE dispatched_at < utc_timestamp() - INTERVAL 5 SECOND", 2).await;
    late.run("COMMIT").await;
    app.db.add_events(1, "0", 0).await;
    assert_eq!(ids(&app.receiver.await_accepted(2).await), [1, 4]);
}

#[tokio::test]
async fn a_table_without_transactions_can_only_be_read() {
    let schema =
        "CREATE TABLE loose (id integer PRIMARY KEY) ENGINE = MyISAM; CREATE TABLE firm (id integer PRIMARY KEY)";
    let project = Project::new(Mysql, schema, EMIT_ALL).await;
    assert_contains(&project.fail(&["migrate"]), &["has no transactions", ".loose ENGINE = InnoDB"]);
    project.set_rules("firm { emit-events: insert }");
    let app = project.serve().await;
    app.query("{ loose { total } }").await.data();
    app.mutate("loose(insert: {id: 1})").await.error("BAD_INPUT");
}

#[tokio::test]
async fn another_database_is_served_only_if_a_rule_names_it() {
    let schema = "CREATE DATABASE {schema}_b; CREATE TABLE {schema}_b.far (id {key}); CREATE TABLE near (id {key})";
    let mut app = App::start(Mysql, schema, EMIT_ALL).await;
    let fields = "{ __schema { queryType { fields { name } } } }";
    assert!(!app.query(fields).await.text.contains("far"));
    app.set_rules("{schema}_B.far { emit-events: insert }");
    assert!(app.reload().await);
    app.write_one(&app.db.expand_schema("{schema}_b_far(insert: {})")).await;
    assert_eq!(app.events().await[0]["source"], app.db.expand_schema("{schema}_b.far"));
}

#[tokio::test]
async fn tls_is_as_the_url_asks() {
    let mut project = Project::new(Mysql, COUNTERS, "").await.migrated();
    let user = project.db.name().to_owned();
    project.db.run("CREATE USER {schema}@'127.0.0.1' IDENTIFIED BY 'pw' REQUIRE SSL; GRANT ALL ON {schema}.* TO {schema}@'127.0.0.1'").await;
    let (directory, port) =
        (std::env::var("AFTERWORD_TEST_CERTIFICATES").unwrap(), project.db.rows("SELECT @@port").await.concat());
    for (host, options, refusal) in [
        ("127.0.0.1", String::new(), None),
        ("127.0.0.1", "ssl-mode=REQUIRED".into(), None),
        ("localhost", format!("sslMode=verify_identity&ssl-ca={directory}/ca.crt"), None),
        ("127.0.0.1", "ssl-mode=disabled".into(), Some("Access denied")),
        ("127.0.0.1", format!("ssl-ca={directory}/ca.crt"), Some("certificate")),
        ("localhost", format!("ssl-mode=verify_ca&ssl-ca={directory}/other-ca.crt"), Some("certificate")),
        ("127.0.0.1", format!("ssl-mode=verify_ca&ssl-ca={directory}/other-ca.crt"), Some("certificate")),
        ("127.0.0.1", format!("ssl-mode=verify_ca&ssl-ca={directory}/ca.crt"), None),
        ("127.0.0.1", format!("ssl-mode=verify_ca&ssl-ca={directory}/ca.crt&sslverify=true"), Some("certificate")),
        ("127.0.0.1", "ssl-mode=verify_ca".into(), Some("certificate")),
        ("localhost", "ssl-mode=verify_identity".into(), Some("certificate")),
        ("127.0.0.1", "ssl=true&charset=utf8mb4".into(), None),
        ("127.0.0.1", "sslmode=disable".into(), Some("Access denied")),
        ("127.0.0.1", "useSSL=false&requireSSL=true".into(), None),
        ("localhost", format!("sslaccept=strict&sslcert={directory}/ca.crt"), None),
        ("localhost", format!("sslcert={directory}/other-ca.crt"), Some("certificate")),
        ("localhost", "sslaccept=strict".into(), Some("certificate")),
        ("localhost", "useSSL=true&verifyServerCertificate=true".into(), Some("certificate")),
        ("localhost", "ssl_verify_identity=true".into(), Some("certificate")),
        ("localhost", r#"ssl={"rejectUnauthorized":true}"#.into(), Some("certificate")),
        ("localhost", "tls-version=TLSv1.3".into(), Some("no option `tls-version`")),
    ] {
        project.configure(&format!("database.url = 'mysql://{user}:pw@{host}:{port}/{user}?{options}'"));
        let outcome = project.run(&["check"]);
        assert_eq!(outcome.status, Some(refusal.is_some().into()), "{options}: {}", outcome.stderr);
        assert!(
            outcome.stderr.contains(refusal.unwrap_or("")) && !outcome.stderr.contains(":pw@"),
            "{}",
            outcome.stderr
        );
    }
}

#[tokio::test]
async fn a_key_that_a_trigger_chooses_is_never_taken_for_another_rows() {
    let schema = "CREATE TABLE things (id {key}, n integer);
        CREATE TRIGGER choose BEFORE INSERT ON things FOR EACH ROW SET NEW.id = coalesce(NEW.n, NEW.id)";
    let app = Project::new(Mysql, schema, EMIT_ALL).await.with("database.pool = 1").serve().await;
    assert_eq!(app.write_one("things(insert: {})").await, 1);
    let is_mariadb = app.db.is_mariadb().await;
    for (row, key) in [("n: 500", 500), ("id: 1, n: 600", 600)] {
        let reply = app.mutate(&format!("things(insert: {{{row}}})")).await;
        if is_mariadb { assert_eq!(reply.data()["things"], key) } else { drop(reply.error("BAD_INPUT")) }
    }
    assert_eq!(app.events().await.len(), app.db.count("things").await);
}

#[tokio::test]
async fn a_new_row_is_found_though_it_was_rounded_or_has_no_key() {
    let schema = "CREATE TABLE loose (a varchar(9), p decimal(5, 2), made timestamp DEFAULT now()); INSERT INTO loose VALUES ('x', 1.01, '2001-01-01');
        CREATE TABLE timed (at timestamp(0) PRIMARY KEY)";
    let app = App::start(Mysql, schema, "").await;
    let row = app.write_one(r#"loose_returning(insert: {a: "X", p: 1.005}) { a p made }"#).await;
    assert!(row["a"] == "X" && row["p"] == 1.01 && row["made"].as_str() > Some("2020"), "{row}");
    assert_eq!(app.write_one(r#"timed(insert: {at: "2024-01-01T00:00:00.1"})"#).await, "2024-01-01T00:00:00");
}

#[tokio::test]
async fn a_tinyint_is_a_boolean_only_where_that_loses_nothing() {
    let schema = "CREATE TABLE states (id tinyint(1) PRIMARY KEY); INSERT INTO states VALUES (1), (3);
        CREATE TABLE jobs (id {key}, state tinyint(1) REFERENCES states, level tinyint(1), version integer); INSERT INTO jobs VALUES (1, 3, 1, 1)";
    let app = App::start(Mysql, schema, &format!("jobs {{ {DEFERRABLE} }}")).await;
    let set = write(&app, "jobs(update: {id: 1, version: 1, state: 1})").await;
    app.db.run("UPDATE jobs SET level = 2").await;
    assert_eq!(undo(&app, &set).await, [0, 1]);
    assert_eq!(
        app.query("{ jobs { data { state level } } }").await.data()["jobs"]["data"],
        json!([{"state": 1, "level": 2}])
    );
}

#[tokio::test]
async fn an_undo_never_cascades_to_a_table_that_it_cannot_see() {
    let app =
        App::start(Mysql, "CREATE TABLE orders (id {key}, version integer)", &format!("orders {{ {DEFERRABLE} }}"))
            .await;
    let set = write(&app, "orders(insert: {})").await;
    let elsewhere = "CREATE DATABASE {schema}_b;
        CREATE TABLE {schema}_b.notes (id {key}, order_id integer REFERENCES {schema}.orders (id) ON DELETE CASCADE);
        INSERT INTO {schema}_b.notes VALUES (1, 1)";
    app.db.run(elsewhere).await;
    assert_eq!(undo(&app, &set).await, [0, 1]);
    app.mutate("orders(delete: {id: 1})").await.error("CONSTRAINT");
    assert_eq!(app.db.count("{schema}_b.notes").await, 1);
}

#[tokio::test]
async fn a_table_is_not_deferrable_if_an_undo_could_not_see_all_that_it_changes() {
    let schema = "CREATE TABLE orders (id {key}, version integer, secret integer); CREATE DATABASE {schema}_b;
        CREATE TABLE {schema}_b.notes (id {key}, order_id integer REFERENCES {schema}.orders (id) ON DELETE CASCADE)";
    let mut project = Project::new(Mysql, schema, &format!("orders {{ {DEFERRABLE} }}")).await;
    assert_contains(&project.fail(&["migrate"]), &["_b.notes`, which an undo could not see"]);
    project.set_rules(&format!("orders {{ {DEFERRABLE} }} {{schema}}_b.notes {{ visibility: hidden }}"));
    project.succeed(&["migrate"]);

    project
        .db
        .run("CREATE USER {schema}@'127.0.0.1'; GRANT SELECT (id, version) ON orders TO {schema}@'127.0.0.1'")
        .await;
    let (_, address) = project.db.url.split_once('@').unwrap();
    project.configure(&format!("database.url = 'mysql://{{schema}}@{address}'"));
    assert_contains(&project.fail(&["check"]), &["read all of its columns", "grant the user PROCESS"]);
}

#[tokio::test]
async fn a_relay_leaves_the_applications_statements_as_they_were() {
    let schema =
        format!("{COUNTERS}; CREATE TABLE outbox (id text PRIMARY KEY, aggregate_id text, type text, payload text)");
    let app = Project::new(Mysql, &schema, "outbox { relay: poll }").await.serve().await;
    app.db.run("ALTER TABLE counters AUTO_INCREMENT = 70; INSERT INTO counters (n) VALUES (0); INSERT INTO outbox VALUES ('a', 'k', 'Made', '1')").await;
    assert_eq!(app.db.rows("SELECT last_insert_id(), outbox.* FROM outbox").await, ["70|a|k|Made|1"]);
    assert_eq!(app.receiver.await_accepted(1).await[0]["id"], "a");
}

#[tokio::test]
async fn a_decimal_in_a_list_is_not_rounded_to_match() {
    let schema = "CREATE TABLE sums (id {key}, n decimal(65, 0)); INSERT INTO sums (n) VALUES (0), (1e50)";
    let app = App::start(Mysql, schema, "").await;
    for (test, id) in [("_in", 2), ("_nin", 1)] {
        let found = app
            .query(&format!("{{ sums(filter: {{n: {{{test}: [1e50, 1e-24]}}}}) {{ data {{ id }} }} }}"))
            .await
            .data();
        assert_eq!(found["sums"]["data"], json!([{"id": id}]));
    }
}
