//! Behaviour specific to PostgreSQL.

mod routed_inserts;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::iter;
use serde_json::json;

use crate::conformance::delivery::{counters, ids};
use crate::conformance::values::assert_round_trips;
use crate::support::Engine::Postgres;
use crate::support::{
    App, COUNTERS, Cluster, Database, EMIT_ALL, Project, SHOP, assert_contains, client, eventually, try_mutation,
};

#[tokio::test]
async fn no_type_makes_a_table_unusable() {
    let setup = "CREATE TYPE mood AS ENUM ('glad', 'sad'); CREATE TYPE pair AS (a integer, b text);
        CREATE DOMAIN short AS varchar(3); CREATE DOMAIN moment AS timestamptz; CREATE DOMAIN numbers AS integer[];
        CREATE EXTENSION hstore; CREATE EXTENSION citext;";
    let cases = [
        ("mood", r#""sad""#, ""),
        ("mood[]", r#"["sad",null]"#, ""),
        ("pair", r#""(1,\"a b\")""#, ""),
        ("pair", r#""(,)""#, ""),
        ("pair[]", r#"["(1,a)"]"#, ""),
        ("short", r#""abc""#, ""),
        ("moment[]", r#"["2024-01-01T02:00:00+02:00",null]"#, r#"["2024-01-01T00:00:00Z",null]"#),
        ("numbers", "[1,2]", ""),
        ("numbers[]", r#"["{1,2}"]"#, ""),
        ("hstore", r#""a=>b""#, r#""\"a\"=>\"b\"""#),
        ("citext", r#""MiXed""#, ""),
        ("char(4)", r#""ab""#, r#""ab  ""#),
        ("inet", r#""192.0.2.1""#, ""),
        ("inet[]", r#"["192.0.2.1"]"#, ""),
        ("interval", r#""P1Y2DT3H""#, r#""1 year 2 days 03:00:00""#),
        ("int4range", r#""[1,3]""#, r#""[1,4)""#),
        ("money", r#""12.5""#, r#""$12.50""#),
        ("bit(3)", r#""101""#, ""),
        ("point", r#""(1,2)""#, ""),
        ("box[]", r#"["(1,1),(0,0)","(2,2),(0,0)"]"#, ""),
        ("tsvector", r#""'a' 'b'""#, ""),
        ("oid", r#""7""#, ""),
        ("timetz", r#""10:00:00+02""#, ""),
        ("numeric(6, 2)", "1.5", "1.50"),
        ("real", "0.1", ""),
        ("integer[]", "[[1,null],[3,4]]", ""),
        ("integer[]", "[]", ""),
        ("numeric[]", r#"[1.10,"NaN"]"#, ""),
        ("text[]", r#"["a,b","NULL",null,"\"\\{}",""]"#, ""),
        ("bytea[]", r#"[["AAE=",null],["","Ig=="]]"#, ""),
        ("bytea[]", "[]", ""),
        ("jsonb[]", r#"[{"a":1},[2],"s"]"#, ""),
        ("date[]", r#"["2024-02-03"]"#, ""),
        ("timestamptz", r#""infinity""#, ""),
        ("timestamptz", r#""0044-03-15T12:00:00Z BC""#, ""),
        ("timestamp", r#""12024-01-01T00:00:00""#, ""),
        ("date", r#""-infinity""#, ""),
        ("time", r#""24:00:00""#, ""),
        ("timestamptz", r#""1900-01-01T00:00:00.000001Z""#, ""),
        ("timestamptz", r#""294276-12-31T12:00:00Z""#, ""),
        ("timestamp[]", r#"["0044-03-15T12:00:00 BC"]"#, ""),
        ("tsrange", r#""[\"2024-02-01 00:00:00\",)""#, ""),
        ("double precision", "1e-7", "0.0000001"),
        ("double precision[]", "[1.5e20,-0.0]", "[150000000000000000000,0]"),
        ("boolean[]", "[true,false,null]", ""),
        ("char(2)[]", r#"["a "]"#, ""),
        ("cidr", r#""192.0.2.0/24""#, ""),
        ("xml", r#""<a>b</a>""#, ""),
    ];
    assert_round_trips(Postgres, setup, &cases).await;
}

#[tokio::test]
async fn a_value_that_does_not_fit_is_refused_and_never_cut() {
    let schema = "CREATE DOMAIN short AS varchar(3);
        CREATE TABLE t (id {key}, a varchar(3), b short, c char(2), d bit(2), e smallint, f uuid, g point, h integer[], i tsquery)";
    let app = App::start(Postgres, schema, EMIT_ALL).await;
    for value in [
        r#"a: "four""#,
        r#"b: "four""#,
        r#"c: "abc""#,
        r#"d: "101""#,
        "e: 70000",
        r#"f: "x""#,
        r#"a: "\u0000""#,
        "h: [[1], 2]",
        r#"i: "a b""#,
    ] {
        app.mutate(&format!("t(insert: {{{value}}})")).await.error("BAD_INPUT");
        app.mutate(&format!("t_batch(actions: [{{upsert: {{id: 1, {value}}}}}, {{upsert: {{id: 2, {value}}}}}])"))
            .await
            .error("BAD_INPUT");
    }
    app.query("{ t(sort: [g_asc]) { data { id } } }").await.error("BAD_INPUT");
    assert_eq!(app.db.count("t").await, 0);
}

#[tokio::test]
async fn two_spellings_of_one_key_are_one_row() {
    let app = App::start(
        Postgres,
        "CREATE EXTENSION citext; CREATE TABLE tags (name citext PRIMARY KEY, n integer)",
        EMIT_ALL,
    )
    .await;
    for verb in ["upsert", "update"] {
        let batch =
            format!(r#"tags_batch(actions: [{{{verb}: {{name: "a", n: 1}}}}, {{{verb}: {{name: "A", n: 2}}}}])"#);
        assert_eq!(app.write_one(&batch).await, 2);
        assert_eq!(app.payloads().await, json!([{"name": "a", "n": 1}, {"name": "a", "n": 2}]));
    }
}

#[tokio::test]
async fn other_schemas_and_partitions_are_served() {
    let schema =
        "CREATE SCHEMA billing; CREATE TABLE billing.invoices (id integer PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE billing.early PARTITION OF billing.invoices DEFAULT";
    let app =
        App::start(Postgres, schema, "billing.* { emit-events: insert } :root { outbox-table: billing.events }").await;
    app.write_one("billing_invoices(insert: {id: 1})").await;
    app.query("{ billing_early { total } }").await.error("BAD_INPUT");
    assert_eq!(app.receiver.await_accepted(1).await[0]["type"], "afterword.billing.invoices.insert");
}

#[tokio::test]
async fn names_that_differ_only_by_case_must_be_spelled_out() {
    let project = Project::new(
        Postgres,
        r#"CREATE TABLE "Item" (id {key}); CREATE TABLE item (id {key})"#,
        "ITEM { visibility: hidden }",
    )
    .await;
    assert_contains(&project.fail(&["check"]), &["could mean any of `Item`, `item`"]);
    project.set_rules("Item { visibility: hidden }");
    let app = project.serve().await;
    app.query("{ item { total } }").await.data();
    app.query("{ Item { total } }").await.error("BAD_INPUT");
}

#[tokio::test]
async fn an_outbox_whose_ids_are_cached_is_refused() {
    let project = Project::new(Postgres, COUNTERS, EMIT_ALL).await.migrated();
    project.db.run("ALTER SEQUENCE __outbox_id_seq CACHE 20").await;
    assert_contains(&project.fail(&["check"]), &["CACHE 1"]);
}

/// The key's next event follows the late one at once, so only the cursor's gap can keep their order.
#[tokio::test]
async fn a_transaction_that_commits_late_is_delivered_in_its_keys_order() {
    let app = counters(Postgres, "").await;
    let late = app.db.second_connection().await;
    let insert = r#"INSERT INTO __outbox (aggregate, op, payload) VALUES ('public.counters', 'update', '{"id": 0}');"#;
    let prepared = format!("'{}'", fastrand::u64(..));
    for (open, close) in [
        (String::new(), "COMMIT".to_owned()),
        (format!("PREPARE TRANSACTION {prepared}"), format!("COMMIT PREPARED {prepared}")),
    ] {
        late.run(&format!("BEGIN; {insert} {open}")).await;
        // Each of these rounds lasts longer than one poll of the open write transactions.
        for _ in 0..25 {
            app.db.run(&format!("BEGIN; {insert} ROLLBACK")).await;
            app.write_one("counters(insert: {})").await;
            assert_eq!(app.events().await.len(), 1);
        }
        late.run(&close).await;
        late.run(insert).await;
        let arrived = ids(&app.receiver.await_accepted(2).await);
        assert_eq!(arrived[0] + 51, arrived[1]);
    }
}

#[tokio::test]
async fn a_child_that_commits_while_its_parent_is_deleted_gets_its_event() {
    let app = App::start(Postgres, &[SHOP, "INSERT INTO orders DEFAULT VALUES"].concat(), EMIT_ALL).await;
    let other = app.db.second_connection().await;
    other.run("BEGIN; INSERT INTO order_items (order_id) VALUES (1)").await;
    let commit = async {
        app.db.await_count("pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'", 1).await;
        other.run("COMMIT").await;
    };
    tokio::join!(app.write_one("orders(delete: {id: 1})"), commit);
    assert_eq!(app.changes().await, ["order_items.delete 1", "orders.delete 1"]);
}

#[tokio::test]
async fn lookups_that_share_a_connection_keep_their_own_rows_and_errors() {
    let schema = "CREATE TABLE hosts (address inet PRIMARY KEY, n integer);
        INSERT INTO hosts SELECT '192.0.2.0'::inet + n, n FROM generate_series(0, 255) n";
    let app = Project::new(Postgres, schema, "").await.with("database.pool = 2").serve().await;
    let look_up = async |n: u32| {
        let query = format!(r#"{{ hosts(filter: {{address: {{_eq: "192.0.2.{n}"}}}}) {{ data {{ n }} }} }}"#);
        match app.query(&query).await {
            reply if n < 256 => assert_eq!(reply.data()["hosts"]["data"], json!([{ "n": n }])),
            reply => _ = reply.error("BAD_INPUT"),
        }
    };
    iter(0..300).for_each_concurrent(40, |n| look_up(n * 7 % 300)).await;
}

#[tokio::test]
async fn lookups_that_wait_for_a_lock_hold_up_no_other_table_and_leave_nothing_behind() {
    const WAITING: &str = "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    let project = Project::new(Postgres, &[SHOP, COUNTERS].concat(), "").await;
    let app = project.with(r#"limits.request-time = "3s""#).serve().await;
    let look_up =
        async |table| app.query(&format!("{{ {table}(filter: {{id: {{_eq: 1}}}}) {{ data {{ id }} }} }}")).await;
    let other = app.db.second_connection().await;
    other.run("BEGIN; LOCK TABLE counters").await;
    let elsewhere = async {
        eventually("a lookup to wait", async || (app.db.count(WAITING).await > 0).then_some(())).await;
        look_up("orders").await.data();
    };
    let (replies, ()) = tokio::join!(join_all((0..6).map(|_| look_up("counters"))), elsewhere);
    for reply in replies {
        assert_contains(&reply.error("TOO_LARGE"), &["request-time"]);
    }
    app.db.await_count(WAITING, 0).await;
    other.run("COMMIT").await;
    look_up("counters").await.data();
}

/// A cancel would end the wait with a success, though no standby has the write.
#[tokio::test]
async fn writes_that_wait_for_a_standby_are_not_preempted() {
    let cluster = Cluster::create().await;
    let app = Project::on(&cluster, COUNTERS, "").await.with("database.pool = 2").serve().await;
    let set_standby = async |name| {
        app.db.run(&format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'")).await;
        app.db.run("SELECT pg_reload_conf(), pg_sleep(0.5)").await;
    };
    set_standby("absent").await;
    let meanwhile = async {
        let waiting = "wait_event = 'SyncRep' AND query LIKE '%counters%' AND query_start < now() - interval '1.5s'";
        app.db.await_count(&format!("pg_stat_activity WHERE {waiting}"), 2).await;
        set_standby("").await;
    };
    tokio::join!(join_all((0..2).map(|_| app.write_one("counters(insert: {})"))), meanwhile);
    assert_eq!(app.db.count("counters").await, 2);
}

#[tokio::test]
async fn a_serialization_failure_is_retried_inside() {
    let flaky = "; CREATE SEQUENCE tries; CREATE FUNCTION flaky() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN IF nextval(''tries'') < 3 THEN RAISE serialization_failure; END IF; RETURN NEW; END';
        CREATE TRIGGER flaky BEFORE INSERT ON counters FOR EACH ROW EXECUTE FUNCTION flaky()";
    let app = App::start(Postgres, &[COUNTERS, flaky].concat(), EMIT_ALL).await;
    assert_eq!(app.write_one("counters(insert: {id: 7})").await, 7);
    assert_eq!(app.changes().await, ["counters.insert 7"]);
}

#[tokio::test]
async fn statements_do_not_grow_with_rows() {
    let counted = "INSERT INTO customers (name) SELECT 'c' FROM generate_series(1, 50);
        INSERT INTO orders (customer_id) SELECT id FROM customers;
        INSERT INTO order_items (order_id) SELECT id FROM orders;";
    let project = Project::new(Postgres, &[SHOP, counted].concat(), "").await.migrated();
    // A policy runs its subquery once for each statement that reads the table.
    let counting = "GRANT ALL ON ALL TABLES IN SCHEMA public TO {role};
        ALTER TABLE order_items ENABLE ROW LEVEL SECURITY;
        CREATE POLICY counting ON order_items USING ((SELECT set_config('test.statements',
          (coalesce(nullif(current_setting('test.statements', true), ''), '0')::int + 1)::text, true)) <> '');
        CREATE VIEW statements AS SELECT current_setting('test.statements', true) AS n;
        GRANT SELECT ON statements TO {role}";
    let app = App::launch(as_role(project, counting).await.0).await;
    let data = app
        .query("{ customers { data { orders { data { order_items { data { id } } } } } } statements { data { n } } }")
        .await
        .data();
    assert_eq!(data["customers"]["data"][49]["orders"]["data"][0]["order_items"]["data"], json!([{"id": 50}]));
    assert_eq!(data["statements"]["data"], json!([{"n": "1"}]));
}

#[tokio::test]
async fn a_lost_database_is_reported_and_found_again() {
    let app = counters(Postgres, "").await;
    let server = Database::connect(Postgres, format!("{}/postgres", Database::server_url(Postgres))).await;
    let name = app.db.url.rsplit('/').next().unwrap();
    let ours = format!("pg_stat_activity WHERE datname = '{name}' AND application_name = 'afterword'");

    app.db.run("INSERT INTO counters (n) VALUES (0)").await;
    app.db.run("BEGIN; UPDATE counters SET n = 1").await;
    let cut = async {
        server.await_count(&format!("{ours} AND wait_event_type = 'Lock'"), 1).await;
        server.run(&format!("ALTER DATABASE {name} ALLOW_CONNECTIONS false")).await;
        eventually("all connections to end", async || {
            server.rows(&format!("SELECT pg_terminate_backend(pid) FROM {ours}")).await.is_empty().then_some(())
        })
        .await;
    };
    let (in_doubt, ()) = tokio::join!(app.mutate("counters(update: {id: 1, n: 2})"), cut);
    assert_contains(&in_doubt.error("UNAVAILABLE"), &["outcome is unknown"]);
    app.db.run("COMMIT").await;
    assert!(!app.query("{ counters { total } }").await.error("UNAVAILABLE").contains(name));
    assert_eq!((app.get("/readyz").await.status, app.get("/healthz").await.status), (503, 200));

    server.run(&format!("ALTER DATABASE {name} ALLOW_CONNECTIONS true")).await;
    app.write_one("counters(insert: {})").await;
    assert_eq!(app.changes().await, ["counters.insert 2"]);
    assert_eq!(app.get("/readyz").await.status, 200);
}

#[tokio::test]
async fn tls_is_as_the_url_asks() {
    let certificates = std::env::var("AFTERWORD_TEST_CERTIFICATES").unwrap();
    let view = "CREATE VIEW connection AS SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    let mut app = App::start(Postgres, view, "").await;
    // The server's certificate is for `localhost`, from `ca`.
    for (host, options, is_encrypted) in [
        ("127.0.0.1", "", Some(true)),
        ("127.0.0.1", "sslmode=disable", Some(false)),
        ("127.0.0.1", "sslmode=require&connect_timeout=30", Some(true)),
        ("127.0.0.1", "sslmode=verify-ca&sslrootcert=DIR/ca.crt", Some(true)),
        ("localhost", "sslmode=verify-full&sslrootcert=DIR/ca.crt", Some(true)),
        ("127.0.0.1", "sslmode=verify-full&sslrootcert=DIR/ca.crt", None),
        ("localhost", "sslmode=verify-ca&sslrootcert=DIR/other-ca.crt", None),
        ("localhost", "sslmode=require&sslrootcert=DIR/other-ca.crt", None),
        ("localhost", "sslmode=verify-full", None),
    ] {
        let url = format!("{}?{}", app.db.url.replace("127.0.0.1", host), options.replace("DIR", &certificates));
        app.configure(&format!("database.url = '{url}'"));
        let Some(is_encrypted) = is_encrypted else {
            assert_contains(&app.fail(&["check"]), &["certificate"]);
            continue;
        };
        app.restart().await;
        assert_eq!(
            app.query("{ connection { data { ssl } } }").await.data()["connection"]["data"][0]["ssl"],
            is_encrypted,
            "{options}"
        );
    }
}

/// Makes the project connect as a new role, with access to the system tables and whatever `grants` gives `{role}`.
pub async fn as_role(project: Project, grants: &str) -> (Project, String) {
    let role = format!("role_{:x}", fastrand::u64(..));
    let system_tables = "__outbox, __outbox_id_seq, __afterword_format, __afterword_schemas, __afterword_answers,
        __afterword_dispositions, __afterword_sinks, __afterword_leases, __afterword_deliveries,
        __afterword_epochs, __afterword_stalls, __afterword_backfills";
    let script = format!("CREATE ROLE {role} LOGIN PASSWORD 'p'; GRANT ALL ON {system_tables} TO {role}; {grants}");
    project.db.run(&script.replace("{role}", &role)).await;
    let url = format!("postgres://{role}:p@{}", project.db.url.split_once('@').unwrap().1);
    (project.with(&format!("database.url = '{url}'")), role)
}

#[tokio::test]
async fn a_cascade_that_the_role_cannot_follow_is_refused_at_load() {
    let project = Project::new(Postgres, SHOP, EMIT_ALL).await.migrated();
    let (project, role) = as_role(project, "GRANT ALL ON customers, order_items TO {role}").await;
    assert_contains(&project.fail(&["check"]), &["cascade to `public.orders`", "SELECT and UPDATE"]);
    project.db.run(&format!("GRANT ALL ON orders TO {role}; ALTER TABLE orders ENABLE ROW LEVEL SECURITY")).await;
    assert_contains(&project.fail(&["check"]), &["cascade to `public.orders`", "row security"]);
    project.db.run(&format!("ALTER ROLE {role} BYPASSRLS")).await;
    project.succeed(&["check"]);
}

#[tokio::test]
async fn a_column_that_the_role_cannot_read_is_hidden() {
    let project = Project::new(Postgres, SHOP, EMIT_ALL).await.migrated();
    let app =
        App::launch(as_role(project, "GRANT INSERT, UPDATE, SELECT (id, name) ON customers TO {role}").await.0).await;
    app.mutate(r#"a: customers(upsert: {id: 1, name: "a"}) b: customers(upsert: {id: 1, name: "b"})"#).await.data();
    assert_eq!(app.payloads().await, json!([{"id": 1, "name": "a"}, {"id": 1, "name": "b"}]));
    app.query("{ orders { total } }").await.error("BAD_INPUT");
}

#[tokio::test]
async fn a_foreign_key_of_one_partition_is_followed_and_an_inherited_key_must_be_unique() {
    let schema = "CREATE TABLE owners (id {key}); CREATE TABLE parts (id integer PRIMARY KEY, owner integer) PARTITION BY RANGE (id);
        CREATE TABLE early PARTITION OF parts DEFAULT; ALTER TABLE early ADD FOREIGN KEY (owner) REFERENCES owners ON DELETE CASCADE;
        CREATE TABLE base (id integer PRIMARY KEY, n integer); CREATE TABLE heir () INHERITS (base);
        INSERT INTO owners VALUES (1); INSERT INTO parts VALUES (5, 1); INSERT INTO base VALUES (1); INSERT INTO heir VALUES (1)";
    let app = App::start(Postgres, schema, "parts { emit-events: delete }").await;
    app.write_one("owners(delete: {id: 1})").await;
    assert_eq!(app.changes().await, ["parts.delete 5"]);
    app.mutate("base(update: {id: 1, n: 7})").await.error("CONSTRAINT");
}

#[tokio::test]
async fn a_sync_that_stores_what_was_there_emits_nothing() {
    let app = App::start(Postgres, "CREATE TABLE t (id {key}, a char(5), b interval, c numeric(4, 2))", EMIT_ALL).await;
    for _ in 0..2 {
        app.write_one(r#"t(sync: {id: 1, a: "ab", b: "P1D", c: 1.005})"#).await;
    }
    assert_eq!(app.changes().await, ["t.insert 1"]);
}

#[tokio::test]
async fn an_error_never_quotes_a_stored_value() {
    let schema = "CREATE TABLE t (id {key}, secret text DEFAULT 'hunter2', flag boolean,
        n integer GENERATED ALWAYS AS (CASE WHEN flag THEN secret::integer END) STORED)";
    let app = App::start(Postgres, schema, "public.t.secret { visibility: hidden }").await;
    assert!(!app.mutate("t(insert: {flag: true})").await.error("BAD_INPUT").contains("hunter2"));
}

#[tokio::test]
async fn sigterm_finishes_a_request_in_flight() {
    let mut app = App::start(Postgres, &[COUNTERS, "; INSERT INTO counters (n) VALUES (0)"].concat(), EMIT_ALL).await;
    let other = app.db.second_connection().await;
    other.run("BEGIN; UPDATE counters SET n = 1").await;
    let url = app.url.clone();
    let request = tokio::spawn(async move { try_mutation(&client(), &url, "counters(update: {id: 1, n: 2})").await });
    app.db.await_count("pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'", 1).await;
    app.process.signal("TERM");
    app.process.await_log("finishing").await;
    other.run("COMMIT").await;
    assert!(request.await.unwrap());
    assert_eq!((app.process.exit_status().await, app.db.count("__outbox").await), (Some(0), 1));
}
