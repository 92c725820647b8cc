//! Guards still apply after a table or column is renamed, both to its rows and to their history and events.

use serde_json::{Value, json};

use super::delivery::second_sink;
use crate::support::{App, EMIT_ALL, Engine, Project, Receiver, assert_contains, eventually};

on_every_database!(
    a_table_that_loses_a_guard_is_denied_until_sighup,
    a_renamed_table_is_denied_and_the_others_are_served,
    a_table_that_loses_its_parents_tenant_or_becomes_shared_is_denied,
    a_row_scope_does_not_go_by_an_earlier_column_of_its_name,
    columns_that_trade_names_are_denied,
    a_copy_of_a_guarded_table_is_denied,
    changes_that_lift_no_guard_deny_nothing,
    new_rules_do_not_excuse_a_guard_that_a_rename_lifted,
    guards_apply_without_any_system_table,
    pending_events_stay_redacted,
    pending_events_stay_redacted_when_a_column_is_dropped_or_its_field_or_table_renamed,
    an_encrypted_column_that_is_renamed_denies_only_its_table,
    records_answer_to_the_guards_of_a_renamed_column,
    a_name_that_is_used_again_shows_nothing_of_its_former_column,
    a_renamed_table_keeps_its_history_and_its_guards,
);
on!(a_parent_that_lacks_an_attached_partitions_guard_is_denied, postgres Postgres);

const KEY: &str = "encryption.keys.main = 'AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE='";
pub const OTHERS: &str = "CREATE TABLE others (id {key});";
const ALL: &str = "policy-actions: read, create, update, delete";
const SECRET: &str = "s3cret";

pub async fn serve(engine: Engine, schema: &str, rules: &str) -> App {
    Project::new(engine, &[OTHERS, schema].concat(), rules).await.with(KEY).serve().await
}

/// Changes the schema, in one transaction if the database can, and waits until the server has loaded the change.
pub async fn migrate(app: &App, script: &str) {
    let marker = format!("marker{}", fastrand::u32(..));
    app.db.run(&format!("BEGIN; {script}; ALTER TABLE others ADD {marker} integer; COMMIT")).await;
    let query = format!("{{ others {{ data {{ {marker} }} }} }}");
    eventually("the new schema", async || app.query(&query).await.json["data"].is_object().then_some(())).await;
}

pub async fn assert_denied(app: &App, table: &str) {
    for call in [
        "{ @ { total } }",
        "{ @(filter: {id: {_eq: 1}}) { data { id } } }",
        "mutation { @(insert: {id: 2}) }",
        "mutation { @(upsert: {id: 1}) }",
        "mutation { @_batch(actions: [{delete: {id: 1}}]) }",
        "mutation { @(delete: {id: 1}) }",
    ] {
        let reply = app.as_user("ann", &["admin"], &call.replace('@', table)).await;
        assert_contains(&reply.error("ACCESS_DENIED"), &[table, "SIGHUP"]);
    }
    assert_eq!(app.db.count(table).await, 1);
}

async fn assert_ready(app: &App) {
    assert_eq!(app.get("/readyz").await.status, 200);
    app.write_one("others(insert: {})").await;
}

pub async fn total(app: &App, table: &str) -> Value {
    app.as_user("ann", &[], &format!("{{ {table} {{ total }} }}")).await.data()[table]["total"].take()
}

async fn a_table_that_loses_a_guard_is_denied_until_sighup(engine: Engine) {
    // `@` stands for the table, and `$` for the column that is renamed.
    let guards = [
        "@*|has($) { policy-actions: read, delete; policy-row-scope: $ = {user_id} }",
        "@*|has($) { policy-actions: read(staff) }",
        "@*|has($) { tenant-filter: $ }",
        "@*|has($) { visibility: hidden }",
        "@*|has($) { soft-delete: $ }",
        "@*|has($) { history: enabled }",
        "@ { tenant-filter: $ }",
        "@ { policy-actions: read; policy-read-deny: $ }",
        "*.@.$ { visibility: hidden }",
        "{schema}.@.$ { visibility: hidden }",
        "*.@.$ { encrypt: aes-256-gcm; key-ref: main }",
        "*.@.$ { populate: created-by }",
        "*.@.$ { update: none }",
        "@ { emit-events: insert } @*|has($) { emit-events: insert, delete }",
        "@ { emit-events: insert } @*|has($) { event-payload: keys }",
        "@ { emit-events: insert } @*|has($) { event-fields: id }",
    ];
    let tables = Vec::from_iter((0..guards.len()).map(|at| format!("t{at}x")));
    let each = |text: &str| Vec::from_iter(tables.iter().map(|table| text.replace('@', table))).join(";");
    let rules = |column: &str| {
        let lines = guards.iter().zip(&tables).map(|(guard, table)| guard.replace('@', table).replace('$', column));
        format!("* {{ tenant-filter: none }} {}", Vec::from_iter(lines).join("\n"))
    };
    let schema = each("CREATE TABLE @ (id {key}, owner_id text); INSERT INTO @ (owner_id) VALUES ('bob')");
    let mut app = serve(engine, &schema, &rules("owner_id")).await;
    migrate(&app, &each("ALTER TABLE @ RENAME COLUMN owner_id TO author")).await;
    for _ in 0..2 {
        for table in &tables {
            assert_denied(&app, table).await;
            app.process.await_log(&format!(".{table}` is denied")).await;
        }
        assert_ready(&app).await;
        assert_contains(&app.get("/metrics").await.text, &["afterword_reload_failed 1"]);
        app.restart().await;
    }

    app.set_rules(&rules("author"));
    assert!(app.reload().await);
    for _ in 0..2 {
        for (table, rows) in [("t0x", 0), ("t2x", 0), ("t4x", 0), ("t6x", 0), ("t8x", 1), ("t10x", 1)] {
            assert_eq!(total(&app, table).await, rows, "{table}");
        }
        assert_contains(&app.get("/metrics").await.text, &["afterword_reload_failed 0"]);
        app.restart().await;
    }
}

async fn a_renamed_table_is_denied_and_the_others_are_served(engine: Engine) {
    let tables = ["hidden", "scoped", "masked", "listed"];
    let each = |text: &str| tables.map(|table| text.replace('@', table)).join(";");
    let schema = each("CREATE TABLE @ (id {key}, @_a text, @_b text); INSERT INTO @ (@_a) VALUES ('bob')");
    let rules = format!(
        "{EMIT_ALL} hidden {{ visibility: hidden }} scoped* {{ {ALL}; policy-row-scope: scoped_a = {{user_id}} }}
         {{schema}}.masked.masked_a {{ encrypt: aes-256-gcm; key-ref: main }}"
    );
    let project = Project::new(engine, &[OTHERS, &schema].concat(), &rules).await;
    let mut app = project.with(KEY).with("sinks.hook.tables = ['others', 'listed']").serve().await;
    migrate(&app, &each("ALTER TABLE @ RENAME TO new_@")).await;
    for _ in 0..2 {
        for table in tables {
            assert_denied(&app, &format!("new_{table}")).await;
        }
        assert_ready(&app).await;
        assert_eq!(app.events().await.len(), 1);
        app.restart().await;
    }
    migrate(&app, &each("ALTER TABLE new_@ RENAME TO @")).await;
    assert_eq!([total(&app, "scoped").await, total(&app, "masked").await, total(&app, "listed").await], [0, 1, 1]);
}

async fn a_table_that_loses_its_parents_tenant_or_becomes_shared_is_denied(engine: Engine) {
    let schema = "CREATE TABLE orders (id {key}, org text); INSERT INTO orders (org) VALUES ('globex');
        CREATE TABLE shared_items (id {key}, order_id integer REFERENCES orders);
        INSERT INTO shared_items (order_id) VALUES (1);
        CREATE TABLE invoices (id {key}, n integer); INSERT INTO invoices (n) VALUES (1);
        CREATE TABLE notes (id {key}, note text)";
    let rules = "others, shared_* { tenant-filter: none } *|has(org) { tenant-filter: org }
        *|has(order_id) { tenant-filter: via order_id }";
    let mut app = serve(engine, schema, rules).await;
    let script = "ALTER TABLE shared_items RENAME COLUMN order_id TO parent;
        ALTER TABLE invoices RENAME TO shared_invoices; ALTER TABLE notes ADD org text";
    migrate(&app, script).await;
    for _ in 0..2 {
        for table in ["shared_items", "shared_invoices"] {
            assert_denied(&app, table).await;
        }
        assert_eq!(total(&app, "notes").await, 0);
        app.restart().await;
    }
}

async fn a_row_scope_does_not_go_by_an_earlier_column_of_its_name(engine: Engine) {
    let rules = |column: &str| format!("notes {{ history: enabled; {ALL}; policy-row-scope: {column} = {{user_id}} }}");
    let schema = "CREATE TABLE notes (id {key}, owner text, reader text, n integer)";
    let mut app = serve(engine, schema, &rules("owner")).await;
    app.as_user("bob", &[], r#"mutation { notes(insert: {owner: "bob", reader: "ann"}) }"#).await.data();
    migrate(&app, "ALTER TABLE notes RENAME COLUMN reader TO viewer").await;
    migrate(&app, "ALTER TABLE notes RENAME COLUMN owner TO reader").await;
    app.set_rules(&rules("reader"));
    assert!(app.reload().await);
    app.as_user("ann", &[], r#"mutation { notes(insert: {reader: "ann"}) }"#).await.data();
    // As if that insert had come well after the rename.
    app.db.run("UPDATE __history SET changed_at = '2037-01-01T00:00:00Z' WHERE actor = 'ann'").await;
    let history = app.as_user("ann", &[], "{ notesHistory { data { actor } } }").await.data();
    assert_eq!(history["notesHistory"]["data"], json!([{"actor": "ann"}]));
}

async fn columns_that_trade_names_are_denied(engine: Engine) {
    let schema = "CREATE TABLE @ (id {key}, a text, b text); INSERT INTO @ (a, b) VALUES ('a', 'b');";
    let schema = ["one", "two", "three"].map(|table| schema.replace('@', table)).concat();
    let mut app = serve(engine, &schema, "*.one.a, *.two.b, *.three.b { visibility: hidden }").await;
    app.process.kill();
    let swap =
        "ALTER TABLE @ RENAME COLUMN a TO c; ALTER TABLE @ RENAME COLUMN b TO a; ALTER TABLE @ RENAME COLUMN c TO b;";
    app.db.run(&["one", "two"].map(|table| swap.replace('@', table)).concat()).await;
    app.db.run("ALTER TABLE three RENAME COLUMN b TO c; ALTER TABLE three ADD b text").await;
    app.restart().await;
    for table in ["one", "two", "three"] {
        assert_denied(&app, table).await;
    }
}

async fn a_copy_of_a_guarded_table_is_denied(engine: Engine) {
    let table = |name: &str| {
        format!("CREATE TABLE {name} (id integer NOT NULL, pin text); INSERT INTO {name} VALUES (1, '{SECRET}');")
    };
    let mut app = serve(engine, &table("people"), "*.people.pin { visibility: hidden }").await;
    let script = ["ALTER TABLE people RENAME TO people_old;", &table("people"), &table("people_copy")].concat();
    migrate(&app, &(script + "CREATE TABLE people_groups (id {key})")).await;
    for _ in 0..2 {
        for name in ["people_old", "people_copy"] {
            app.query(&format!("{{ {name} {{ total }} }}")).await.error("ACCESS_DENIED");
        }
        assert_eq!([total(&app, "people").await, total(&app, "people_groups").await], [1, 0]);
        app.restart().await;
    }
    app.set_rules("*.people*.pin { visibility: hidden }");
    assert!(app.reload().await);
    assert_eq!(total(&app, "people_copy").await, 1);
}

async fn changes_that_lift_no_guard_deny_nothing(engine: Engine) {
    let schema =
        "CREATE TABLE notes (id {key}, pin text, n integer, note text, code text, gone timestamptz, old integer);
        INSERT INTO notes (pin) VALUES ('1')";
    let rules = format!(
        "{EMIT_ALL} *.*.pin, *.*.code {{ visibility: hidden }} notes {{ {ALL} }}
         :root {{ subscription-tables: *.*; subscription-redact: note }}"
    );
    let mut app = serve(engine, schema, &format!("{rules} notes {{ soft-delete: gone }}")).await;
    for script in ["ALTER TABLE notes RENAME COLUMN n TO m", "ALTER TABLE notes DROP COLUMN code"] {
        migrate(&app, script).await;
        assert_eq!(total(&app, "notes").await, 1, "{script}");
    }

    // An instance with other sinks, and then new rules that drop a guard along with its column.
    app.configure("sinks.hook = {}\nsinks.out = { type = 'file', path = 'out' }");
    app.restart().await;
    assert_eq!(total(&app, "notes").await, 1);
    app.process.kill();
    app.db.run("ALTER TABLE notes DROP COLUMN gone").await;
    app.set_rules(&rules);
    app.restart().await;
    assert_eq!(total(&app, "notes").await, 1);
    let revisions = app.db.count("__afterword_schemas").await;
    app.restart().await;
    assert_eq!(app.db.count("__afterword_schemas").await, revisions);
}

async fn new_rules_do_not_excuse_a_guard_that_a_rename_lifted(engine: Engine) {
    let policy = |column: &str| format!("*|has({column}) {{ {ALL}; policy-row-scope: {column} = {{user_id}} }}");
    let schema = "CREATE TABLE notes (id {key}, owner_id text); INSERT INTO notes (owner_id) VALUES ('bob')";
    let mut app = serve(engine, schema, &policy("owner_id")).await;
    app.process.kill();
    app.db.run("ALTER TABLE notes RENAME COLUMN owner_id TO author").await;
    for limit in [5, 6] {
        app.set_rules(&format!("{} others {{ default-limit: {limit} }}", policy("owner_id")));
        assert_contains(&app.run(&["check"]).stderr, &[".notes` is denied", "`policy-actions`"]);
        app.restart().await;
        assert_denied(&app, "notes").await;
    }
    app.set_rules(&policy("author"));
    app.restart().await;
    assert_eq!(total(&app, "notes").await, 0);

    // SIGHUP confirms the rules as they are.
    migrate(&app, "ALTER TABLE notes RENAME COLUMN author TO writer").await;
    assert_denied(&app, "notes").await;
    assert!(app.reload().await);
    app.restart().await;
    assert_eq!(total(&app, "notes").await, 1);
}

async fn guards_apply_without_any_system_table(engine: Engine) {
    let schema = "CREATE TABLE notes (id {key}, owner_id text); INSERT INTO notes (owner_id) VALUES ('bob')";
    let project = Project::new(engine, &[OTHERS, schema].concat(), "").await.with("sinks = {}");
    project.write("afterword.rules", "*|has(owner_id) { policy-actions: read(staff) }");
    let app = project.serve().await;
    for script in ["ALTER TABLE notes RENAME COLUMN owner_id TO author", "ALTER TABLE notes ADD n integer"] {
        migrate(&app, script).await;
        assert_denied(&app, "notes").await;
    }
}

async fn pending_events_stay_redacted(engine: Engine) {
    let schema = "CREATE TABLE people (id {key}, name text, pin text, email text)";
    for is_restarted in [false, true] {
        let project = Project::new(engine, &[OTHERS, schema].concat(), EMIT_ALL).await;
        let mut app = project.with("sinks.hook.redact = ['{schema}.people.email']").serve().await;
        app.receiver.refuse(503, |_| true);
        app.write_one(r#"people(insert: {name: "Ann", pin: "1234", email: "ann@example.com"})"#).await;
        let renames = "ALTER TABLE people RENAME COLUMN email TO mail; ALTER TABLE people RENAME COLUMN pin TO code";
        migrate(&app, renames).await;
        assert_denied(&app, "people").await;

        // A sink that is added now has never known the old name.
        let second = Receiver::start();
        app.configure(&second_sink(&second));
        app.configure("sinks.hook.redact = ['{schema}.people.mail']\nsinks.second.redact = ['mail']");
        app.set_rules(&format!("{EMIT_ALL} *.*.code {{ visibility: hidden }}"));
        if is_restarted {
            app.restart().await;
        } else {
            assert!(app.reload().await);
        }
        app.receiver.await_requests(1, |request| !request.body.contains(r#""pin""#)).await;
        app.write_one(r#"people(update: {id: 1, mail: "new@example.com"})"#).await;
        // Deliveries in flight finish under the old rules, and may arrive at any time.
        app.receiver.refuse(503, |request| request.body.contains(r#""pin""#));
        let expected = json!([{"id": 1, "name": "Ann"}, {"id": 1, "name": "Ann"}]);
        assert_eq!(app.payloads().await, expected);
        assert_eq!(Value::from_iter(second.take_accepted().iter().map(|event| event["data"].clone())), expected);
        assert_eq!(app.receiver.count(|request| request.body.contains("example.com")), 0);
        assert!(!app.succeed(&["events", "show", "--sink", "hook"]).contains("example.com"));
    }
}

async fn pending_events_stay_redacted_when_a_column_is_dropped_or_its_field_or_table_renamed(engine: Engine) {
    let schema = "CREATE TABLE a (id {key}, pin text); CREATE TABLE b (id {key}, code text, n integer);
        CREATE TABLE c (id {key}, card text, name text)";
    let rules = |field: &str| format!("{EMIT_ALL} b {{ event-fields: id, {field} = code }}");
    let project = Project::new(engine, schema, &rules("former")).await;
    let mut app = project.with("sinks.hook.redact = ['pin', 'code', '{schema}.c.card']").serve().await;
    app.receiver.refuse(503, |_| true);
    app.mutate(r#"a(insert: {pin: "1"}) b(insert: {code: "2"}) c(insert: {card: "3"})"#).await.data();
    app.process.kill();
    app.db.run("ALTER TABLE a DROP COLUMN pin; ALTER TABLE c RENAME TO d").await;
    app.set_rules(&rules("latter"));
    app.configure("sinks.hook.redact = ['code', '{schema}.d.card']");
    app.receiver.accept_all();
    app.restart().await;
    assert_eq!(app.payloads().await, json!([{"id": 1}, {"id": 1}, {"id": 1, "name": null}]));
    assert_eq!(total(&app, "d").await, 1);
}

async fn an_encrypted_column_that_is_renamed_denies_only_its_table(engine: Engine) {
    let rules = |column: &str| {
        format!("{EMIT_ALL} {{schema}}.cards.{column} {{ encrypt: aes-256-gcm; key-ref: main; mask: last4 }}")
    };
    let schema = "CREATE TABLE people (id {key}); INSERT INTO people VALUES (1);
        CREATE TABLE cards (id {key}, person integer REFERENCES people ON DELETE CASCADE, number text)";
    let mut app = serve(engine, schema, &rules("number")).await;
    app.write_one(r#"cards(insert: {person: 1, number: "4111 1234"})"#).await;
    migrate(&app, "ALTER TABLE cards RENAME COLUMN number TO pan").await;
    for _ in 0..2 {
        assert_denied(&app, "cards").await;
        app.query("{ people { data { cards { data { pan } } } } }").await.error("ACCESS_DENIED");
        app.mutate(r#"people(sync: {id: 1, cards: [{pan: "plain"}]})"#).await.error("ACCESS_DENIED");
        app.mutate("people(delete: {id: 1})").await.error("ACCESS_DENIED");
        assert_contains(&app.process.await_log(".cards` is denied").await, &["`pan`", "update the rules"]);
        assert_ready(&app).await;
        app.await_delivery().await;
        app.restart().await;
    }
    assert_contains(&app.fail(&["check"]), &["matches nothing"]);
    assert!(!app.reload().await);

    app.set_rules(&rules("pan"));
    assert!(app.reload().await);
    assert_eq!(app.query("{ cards { data { pan } } }").await.data()["cards"]["data"], json!([{"pan": "••••1234"}]));
}

/// Returns three rules, each of which stops a caller without roles from reading the column.
fn column_guards(table: &str, column: &str) -> [String; 3] {
    [
        format!("*.{table}.{column} {{ visibility: hidden }}"),
        format!("{table} {{ {ALL}; policy-read-deny: {column} }}"),
        format!("*.{table}.{column} {{ encrypt: aes-256-gcm; key-ref: main; unmask-role: auditor }}"),
    ]
}

/// Returns the table's history, and its first event as the console shows it.
async fn records(app: &App, table: &str, role: &str) -> [String; 2] {
    let reader = json!({"sub": "ann", "roles": ["operator", role]});
    let query = format!("{{ {table}History(sort: [id_asc]) {{ data {{ before after changed_columns }} }} }}");
    let history = app.with_token(&App::sign(&reader), &query).await.data();
    let event = app.console(&reader, "delivery.event", json!({"rows": [1]})).await.ok_json();
    [history.to_string(), event.to_string()]
}

#[track_caller]
fn assert_secret_is_kept(records: &[String; 2], guard: &str) {
    for record in records {
        assert!(record.contains("Ann") && !record.contains(SECRET) && !record.contains("aw1:"), "{guard}: {record}");
    }
}

const RECORDED: &str = "*|has(name) { emit-events: insert; history: enabled }";
const PEOPLE: &str = "CREATE TABLE people (id {key}, pin text, name text)";

/// Returns a stopped app whose history and outbox contain the secret, with `guard` in its rules.
async fn stopped_with_records(engine: Engine, guard: &str) -> App {
    let rules = format!("{RECORDED} {guard}");
    let mut app = serve(engine, PEOPLE, if guard.contains("hidden") { RECORDED } else { &rules }).await;
    app.write_one(&format!(r#"people(insert: {{name: "Ann", pin: "{SECRET}"}})"#)).await;
    app.set_rules(&rules);
    assert!(app.reload().await);
    app.process.kill();
    app
}

async fn records_answer_to_the_guards_of_a_renamed_column(engine: Engine) {
    for (before, after) in column_guards("people", "pin").iter().zip(column_guards("people", "code")) {
        let mut app = stopped_with_records(engine, before).await;
        app.db.run("ALTER TABLE people RENAME COLUMN pin TO code").await;
        app.set_rules(&format!("{RECORDED} {after}"));
        app.restart().await;
        assert_secret_is_kept(&records(&app, "people", "clerk").await, before);
        // MySQL's catalog cannot distinguish a renamed column from a new one.
        if before.contains("encrypt") && engine != Engine::Mysql {
            assert_contains(&records(&app, "people", "auditor").await[0], &[SECRET]);
        }

        app.process.kill();
        app.db.run("ALTER TABLE people DROP COLUMN code").await;
        app.set_rules(RECORDED);
        app.restart().await;
        assert_secret_is_kept(&records(&app, "people", "clerk").await, before);
    }
}

async fn a_name_that_is_used_again_shows_nothing_of_its_former_column(engine: Engine) {
    for (before, after) in column_guards("people", "pin").iter().zip(column_guards("people", "code")) {
        let mut app = stopped_with_records(engine, before).await;
        app.db.run("ALTER TABLE people RENAME COLUMN pin TO code; ALTER TABLE people ADD pin text").await;
        app.set_rules(&format!("{RECORDED} {after}"));
        app.restart().await;
        app.write_one(r#"people(update: {id: 1, pin: "public"})"#).await;
        // As if the update had come well after the rename.
        app.db.run("UPDATE __history SET changed_at = '2037-01-01T00:00:00Z' WHERE op = 'update'").await;
        let records = records(&app, "people", "clerk").await;
        assert_secret_is_kept(&records, before);
        assert_contains(&records[0], &[r#""pin":"public""#]);
    }
}

async fn a_renamed_table_keeps_its_history_and_its_guards(engine: Engine) {
    for (before, after) in column_guards("people", "pin").iter().zip(column_guards("folk", "pin")) {
        let mut app = stopped_with_records(engine, before).await;
        app.db.run("ALTER TABLE people RENAME TO folk").await;
        app.set_rules(&format!("{RECORDED} {after}"));
        app.restart().await;
        assert_secret_is_kept(&records(&app, "folk", "clerk").await, before);

        // A table that takes over the name takes over the records, and has no guard.
        app.process.kill();
        app.db.run(&PEOPLE.replace("{key}", "integer NOT NULL UNIQUE").replace("text)", "text, n {key})")).await;
        app.restart().await;
        assert_secret_is_kept(&records(&app, "people", "clerk").await, before);
    }
}

async fn a_parent_that_lacks_an_attached_partitions_guard_is_denied(engine: Engine) {
    let schema = "CREATE TABLE staff (id integer PRIMARY KEY, pin text) PARTITION BY LIST (id);
        CREATE TABLE plain (LIKE staff INCLUDING ALL); CREATE TABLE board (LIKE staff INCLUDING ALL);
        INSERT INTO board VALUES (1, 'secret')";
    let mut app = serve(engine, schema, "*.boar*.pin { visibility: hidden }").await;
    migrate(&app, "ALTER TABLE staff ATTACH PARTITION plain FOR VALUES IN (2)").await;
    assert_eq!(total(&app, "staff").await, 0);
    migrate(&app, "ALTER TABLE staff ATTACH PARTITION board FOR VALUES IN (1)").await;
    assert_denied(&app, "staff").await;
    app.set_rules("*.staff.pin { visibility: hidden }");
    assert!(app.reload().await);
    assert_eq!(total(&app, "staff").await, 1);
}
