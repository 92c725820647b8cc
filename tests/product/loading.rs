//! The errors and warnings that `check` reports for the configuration and the rules.

use serde_json::json;

use crate::support::Engine::Sqlite;
use crate::support::{App, Engine, JWT_SECRET, Project, SHOP, WEBHOOK_SECRET, assert_contains};

on_every_database!(
    files_saved_on_windows_load_as_clean_ones,
    each_mistake_in_the_rules_is_refused_with_its_line_and_a_hint
);

async fn files_saved_on_windows_load_as_clean_ones(engine: Engine) {
    let project = Project::new(engine, SHOP, "").await;
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let rules = format!(
        ":ROOT {{\n\tOUTBOX-TABLE: {}.__outbox\n\tWEBHOOK-SECRET: {WEBHOOK_SECRET}\n}}\n\n/* é */\n\
         ORDERS,\nCustomers\n{{\n\tEMIT-EVENTS: INSERT,\n\t\tUPDATE\n\tEvent-Payload : KEYS ;\n\tCAPTURE: API; EVENT-SINK: OUTBOX\n}}\n",
        project.db.expand_schema("{schema}").to_uppercase()
    );
    project.write("afterword.rules", &windows(&rules));
    let config = project
        .read("afterword.toml")
        .replace("[database]", "[Database]")
        .replace("type = \"webhook\"", "TYPE = \"Webhook\"");
    project.write("afterword.toml", &windows(&config.replace("10ms", "10MS")));
    let app: App = project.serve().await;
    app.mutate("a: orders(insert: {}) b: orders(update: {id: 1, note: null}) c: orders(delete: {id: 1})").await.data();
    assert_eq!(app.payloads().await, json!([{"id": 1}, {"id": 1}]));
}

/// Each case is a line of the rules, and what its report must say.
const MISTAKES: &[(&str, &[&str])] = &[
    ("orders { emit-event: insert }", &["unknown key `emit-event`", "did you mean `emit-events`?"]),
    ("orders { relay-key: status }", &["is not a table that is relayed"]),
    ("orders { undo-window: 5m }", &["minutes or months"]),
    ("orders { undo-window: 0s }", &["a positive whole number"]),
    ("orders { hold-events: enabled }", &["is not deferrable"]),
    (":root { subscription-tables: ordres }", &["there is no table `", ".orders`?"]),
    (":root { subscription-redact: emial }", &["there is no column `emial`", "did you mean `email`?"]),
    ("orders { subscription-tenant: acme }", &["cannot be set on a table"]),
    ("orders { emit-events: insert, upsate }", &["unknown value `upsate`", "did you mean `update`?"]),
    ("orders { capture: wal }", &["unknown value `wal`"]),
    ("orders { event-payload: }", &["has no value"]),
    ("orders { event-type: OrderPlaced }", &["insert = OrderPlaced"]),
    ("orders { batch-max-size: 10,000 }", &["digits alone"]),
    ("orders { outbox-table: x }", &["cannot be set on a table", "`:root`"]),
    ("{schema}.orders.note { emit-events: insert }", &["cannot be set on a column"]),
    ("ordres { visibility: hidden }", &["matches nothing", ".orders`?"]),
    ("orders.note { visibility: hidden }", &["three parts"]),
    ("{schema}.orders.notes { visibility: hidden }", &["did you mean `note`?"]),
    ("orders|has(tenant) { visibility: hidden }", &["matches nothing"]),
    ("orders { tenant-filter: tenant_id }", &["has no column `tenant_id`"]),
    ("order_items { emit-events: insert; event-fields: sku }", &["does not cover the key"]),
    ("customers { emit-events: insert; event-fields: id, mail = emial }", &["did you mean `email`?"]),
    ("keyless { emit-events: insert }", &["keyless` emits events and has no primary key"]),
    ("{schema}.order_items.id { visibility: hidden }", &["key column `id`"]),
    ("orders { policy-actions: read, remove }", &["unknown value `remove`"]),
    ("orders { policy-actions: delete(finance }", &["once for each role"]),
    ("orders { policy-row-scope: note = user_id }", &["`column = {claim}`"]),
    ("orders { policy-read-deny: notes }", &["did you mean `note`?"]),
    ("orders { soft-delete: status }", &["must allow NULL"]),
    ("order_items { soft-delete-by: sku }", &["needs `soft-delete`"]),
    ("customers { concurrency-token: name }", &["an integer or a timestamp"]),
    ("{schema}.orders.id { populate: created-on }", &["holds the key"]),
    ("{schema}.customers.email { mask: email }", &["go with `encrypt"]),
    ("{schema}.customers.name { encrypt: aes-256-gcm; key-ref: main }", &["[encryption.keys] has no `main`"]),
    ("{schema}.order_items.qty { encrypt: aes-256-gcm; key-ref: main }", &["needs a text column"]),
    ("keyless { history: enabled }", &["keeps history and has no primary key"]),
    ("__outbox { visibility: visible }", &["system tables"]),
    (":root { tenant-context-key: ${AFTERWORD_UNSET} }", &["`AFTERWORD_UNSET` is not set"]),
    ("orders { visibility hidden }", &["`key: value`"]),
    ("orders { visibility: hidden", &["never closed"]),
];

async fn each_mistake_in_the_rules_is_refused_with_its_line_and_a_hint(engine: Engine) {
    let project =
        Project::new(engine, &[SHOP, "CREATE TABLE keyless (n integer)"].concat(), "orders { history: enabled }")
            .await
            .migrated();
    project.set_rules(&Vec::from_iter(MISTAKES.iter().map(|(line, _)| *line)).join("\n"));
    let project = project.with("server.lisen = 1");
    let report = project.fail(&["check"]);
    for ((line, expected), number) in MISTAKES.iter().zip(2..) {
        let place = format!("afterword.rules:{number}:");
        let problem = report.split("\n\n").find(|problem| problem.starts_with("error") && problem.contains(&place));
        assert_contains(
            problem.unwrap_or_else(|| panic!("nothing on {line} in:\n{report}")),
            &[expected, &["help: "][..]].concat(),
        );
    }
    assert_contains(
        &report,
        &["afterword.toml:", "did you mean `listen`?", &format!("there are {} problems", MISTAKES.len() + 1)],
    );
    assert_eq!(project.fail(&["serve"]), report);
}

#[tokio::test]
async fn each_mistake_in_the_configuration_is_refused() {
    let mut project = Project::new(Sqlite, SHOP, "").await.migrated();
    let clean = project.settings.clone();
    for (settings, expected) in [
        ("name = 'billing/eu'", "up to 64 letters"),
        ("server.console = 1", "true or false"),
        ("dispatch.retention = 'always'", "\"forever\", or a duration"),
        ("dispatch.lease = '10ms'", "from 200ms to 1h"),
        ("sinks.hook.filter = 'op =='", "not valid CEL"),
        ("sinks.hook.filter = 'dta.n > 1'", "did you mean `data`?"),
        ("sinks.hook.filter = 'op'", "other than true or false"),
        ("sinks.hook.filter = 'op > 3'", "fails on any event"),
        ("sinks.bus = { type = 'nats', url = ['nats://one@a', 'nats://two@b'] }", "different logins"),
        ("sinks.hook.tables = ['ordres']", "there is no table `main.ordres`"),
        ("sinks.hook.redact = ['customers.email']", "this is not a column's name"),
        ("sinks.hook.decimals = 'string'", "belong to another format"),
        ("log.slot = 'my slot'", "letters, digits and underscores"),
        ("log.state-url = 'sqlite:state.db'", "`afterword migrate` has not made"),
        ("sinks.bus = { type = 'nats', url = 'http://127.0.0.1' }", "not a NATS URL"),
        ("sinks.bus = { type = 'nats', url = 'x', stream = 'a', jetstream = false }", "core NATS has no streams"),
        ("sinks.bus = { type = 'nats', url = 'x', credentials = 'missing' }", "as a credentials file"),
        ("sinks.bus = { type = 'rabbitmq', url = 'amqp://127.0.0.1:1' }", "`exchange`"),
        ("sinks.bus = { type = 'rabbitmq', url = '127.0.0.1:1', exchange = 'a' }", "not a RabbitMQ URL"),
        ("sinks.bus = { type = 'redis', url = 'http://127.0.0.1:1' }", "not a Redis URL"),
        ("sinks.bus = { type = 'redis', url = 'redis://127.0.0.1:1', stream = '{tenant}_{op}' }", "two tenants could"),
        ("sinks.bus.type = 'kafka'", "has no `brokers`"),
        ("sinks.bus = { type = 'kafka', brokers = 'x', topic = '{tabel}' }", "not a topic's name"),
        ("sinks.bus = { type = 'kafka', brokers = 'x', properties.acks = 1 }", "`acks` is set by Afterword"),
        ("sinks.bus = { type = 'kafka', brokers = 'x', properties.topic.message.timeout.ms = 0 }", "is set by"),
        ("sinks.bus = { type = 'kafka', brokers = 'x', properties.delivery.report.only.error = true }", "is set by"),
        ("sinks.bus = { type = 'kafka', brokers = 'x', properties.linger.msec = 1 }", "no property `linger.msec`"),
        ("sinks.hook.path = 'x'", "unknown key `path`"),
        ("sinks.hook.url = 'ftp://x'", "not an HTTP URL"),
        ("sinks.hook.secrets = []", "no secret to sign with"),
        ("sinks.hook.secrets = 'one'", "a list of strings"),
        ("sinks.hook.secrets = ['whsec_!']", "not base64"),
        ("sinks.hook.headers.Webhook-Id = 'x'", "is set by Afterword"),
        ("sinks.hook.headers.X = \"a\\nb\"", "not a header value"),
        ("sinks.out = { type = 'file', path = 'missing/x' }", "a directory that exists"),
        ("sinks.out.type = 'file'", "[sinks.out] has no `path`"),
        ("dispatch.poll = 100", "such as 50ms"),
        ("dispatch.backoff-floor = '1h'", "is above `backoff-ceiling`"),
        ("database.pool = 0", "from 1 to"),
        ("database.url = 'unknown:db'", "none of `postgres://`, `mysql://`, `sqlserver://` and"),
        ("database.url = 'sqlite:missing.db'", "there is no file missing.db"),
        ("database.url = '${AFTERWORD_UNSET}'", "`AFTERWORD_UNSET` is not set"),
        ("database = {}", "[database] has no `url`"),
        ("server.listen = '8080'", "an address and a port"),
        ("server.cors-origins = ['app.example']", "is not an origin"),
        ("auth = {}", "does not say how callers are checked"),
        ("auth.disabled = true", "more than one way"),
        ("auth.jwt-secret = ''", "not empty"),
        ("auth = { jwt-secret = {}, jwks-url = 'https://issuer.example/keys' }", "has no `audience`"),
        ("auth = { jwt-secret = {}, jwks-url = 'http://issuer.example/keys', audience = 'a' }", "not an https:// URL"),
        ("encryption.keys.main = 'c2hvcnQ='", "not 32 bytes in base64"),
        ("limits.body = 'large'", "such as \"16MiB\""),
        ("rules = 'other.rules'", "cannot read other.rules"),
    ] {
        project.settings = clean.clone();
        project.configure(settings);
        assert_contains(&project.fail(&["check"]), &[expected, "afterword.toml:", "help: "]);
    }
    assert!(!project.path("missing.db").exists());
}

#[tokio::test]
async fn reports_never_show_a_secret() {
    let project = Project::new(Sqlite, "", "").await;
    for config in [
        format!("[auth]\njwt-secrt = \"{JWT_SECRET}\""),
        format!("[auth]\njwt-secret = \"{JWT_SECRET}"),
        format!("[auth]\njwt-secret: \"{JWT_SECRET}\""),
        format!("sinks.a = {{ type = 'webhook', url = 'x', secrets = ['{JWT_SECRET}'], batch = 0 }}"),
        "[database]\nurl = 'postgres://user:a secret for tests@127.0.0.1:port/db'".to_owned(),
    ] {
        project.write("afterword.toml", &config);
        let report = project.fail(&["check"]);
        assert!(report.contains("afterword.toml:") && !report.contains("for tests"), "{report}");
    }
}

#[tokio::test]
async fn doubtful_rules_warn_and_events_need_an_outbox() {
    let rules = "orders { tenant-filter: note } {schema}.*.pasword { visibility: hidden }";
    let project = Project::new(Sqlite, SHOP, rules).await.migrated();
    let outcome = project.run(&["check"]);
    assert_eq!((outcome.status, outcome.stderr.matches("warning: ").count()), (Some(0), 2), "{}", outcome.stderr);
    assert_contains(&outcome.stderr, &["`main.customers` has no `tenant-filter`", "matches nothing"]);

    project.write("afterword.rules", "orders { emit-events: insert }");
    assert_contains(&project.fail(&["check"]), &["needs an `outbox-table`", "no secret to sign with"]);
}

#[tokio::test]
async fn a_deferrable_table_needs_all_that_an_undo_rests_on() {
    let schema = "CREATE TABLE a (id {key}, n integer, version integer);
        CREATE TABLE b (id {key}, version integer); CREATE TABLE keyless (b integer REFERENCES b ON DELETE CASCADE)";
    let project = Project::new(Sqlite, schema, "").await;
    let (window, token, history) = ("undo-window: 1d", "concurrency-token: version", "history: enabled");
    for (rule, expected) in [
        (format!("a {{ {token}; {history} }}"), "a fitting `undo-window`"),
        (format!("a {{ {window}; {history} }}"), "a fitting `concurrency-token`"),
        (format!("a {{ {window}; {token}; history: insert, update }}"), "a fitting `history`"),
        (format!("a {{ {window}; {token}; {history}; history-columns: n }}"), "a fitting `history`"),
        (format!("a {{ {window}; {token}; {history}; hold-events: until-approved }}"), "has no `approver-role`"),
        (format!("b {{ {window}; {token}; {history} }}"), "restore rows of `main.keyless`"),
    ] {
        project.set_rules(&rule.replacen('{', "{ deferrable: enabled;", 1));
        assert_contains(&project.fail(&["migrate"]), &[expected, "there is 1 problem"]);
    }
    project.set_rules(&format!("a {{ deferrable: enabled; {window}; {token}; {history}; hold-events: enabled }}"));
    assert_contains(&project.migrated().run(&["check"]).stderr, &["warning: `main.a` holds events and emits none"]);
}

#[tokio::test]
async fn accents_and_spaces_in_paths_and_names_are_kept() {
    let project = Project::new(Sqlite, r#"CREATE TABLE "Café crème" (id {key}, "Numéro" text)"#, "").await;
    std::fs::create_dir(project.path("mes règles")).unwrap();
    project.set_rules(r#""CAFÉ CRÈME" { emit-events: insert; event-fields: id, numéro }"#);
    std::fs::rename(project.path("afterword.rules"), project.path("mes règles/a b.rules")).unwrap();
    let settings = "rules = 'mes règles/a b.rules'\nsinks.'café' = { type = 'file', path = 'mes règles/é.jsonl' }";
    let app = project.with(settings).serve().await;
    app.db
        .run(r#"INSERT INTO __outbox (aggregate, op, payload) VALUES ('main.Café crème', 'insert', '{"id":7}')"#)
        .await;
    assert_eq!(app.changes().await, ["Café crème.insert 7"]);
    assert_eq!(app.read("mes règles/é.jsonl").lines().count(), 1);
}

#[tokio::test]
async fn a_file_in_another_encoding_is_refused_by_that_name() {
    let project = Project::new(Sqlite, "", "").await;
    let utf16 = Vec::from_iter("\u{feff}a".encode_utf16().flat_map(u16::to_le_bytes));
    for (name, bytes) in [("afterword.rules", &b"/* caf\xe9 */"[..]), ("afterword.toml", &utf16)] {
        std::fs::write(project.path(name), bytes).unwrap();
        assert_contains(&project.fail(&["check"]), &[name, "UTF-8"]);
    }
}
