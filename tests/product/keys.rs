//! Every rule key on every kind of table either takes effect or is rejected at load.

use std::collections::BTreeSet;

use regex::Regex;
use serde_json::{Value, json};

use crate::support::{App, Engine, Project, assert_contains};

on_every_database!(
    each_key_loads_only_where_it_can_apply,
    each_key_that_loads_changes_what_the_api_or_the_events_show,
    a_key_is_refused_without_the_key_that_it_depends_on,
    a_wildcard_passes_over_a_relay_unless_that_would_leak,
);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Ordinary,
    Hidden,
    Keyless,
    View,
    Logged,
    LoggedKeyless,
    Polled,
    RelayedByLog,
    SystemTable,
}

const KINDS: [Kind; 9] = [
    Kind::Ordinary,
    Kind::Hidden,
    Kind::Keyless,
    Kind::View,
    Kind::Logged,
    Kind::LoggedKeyless,
    Kind::Polled,
    Kind::RelayedByLog,
    Kind::SystemTable,
];

const EMIT: &str = "@ { emit-events: insert, update, delete }";
const HISTORY: &str = "@ { history: enabled }";
const UNDO_NEEDS: &str = "@ { undo-window: 1h; concurrency-token: version; history: enabled }";
const UNDO: &str = "@ { deferrable: enabled; undo-window: 1h; concurrency-token: version; history: enabled }";
const REVIEW: &str = "@ { deferrable: enabled; undo-window: 1h; concurrency-token: version; history: enabled; \
    hold-events: until-approved; approver-role: clerk }";
const POLICY: &str = "@ { policy-actions: read, create, update, delete }";
const DENY: &str = "@ { policy-actions: read, create, update, delete; policy-read-deny: a }";
const SCOPE: &str = "@ { policy-actions: read, create, update, delete; policy-row-scope: a = {user_id} }";
const ENCRYPT: &str = "@.a { encrypt: aes-256-gcm; key-ref: main }";

/// A rule for the table `@`; the rules that it builds on; and for each of `KINDS`, whether it loads (`+`), is
/// refused (`-`), or loads and is a default or a limit that the calls of `observe` do not meet (`=`).
const CELLS: &[(&str, &str, &str)] = &[
    ("@ { emit-events: insert }", "", "+=--++---"),
    ("@ { event-sink: outbox }", EMIT, "==-------"),
    ("@ { event-payload: keys }", EMIT, "+=--++---"),
    ("@ { event-previous: enabled }", EMIT, "==--==---"),
    ("@ { event-type: insert = Made }", EMIT, "+=--++---"),
    ("@ { event-fields: id, b = a }", EMIT, "+=--++---"),
    ("@ { event-key: a }", EMIT, "-----+---"),
    ("@ { capture: api }", "", "=====----"),
    ("@ { relay: poll }", "", "==----==-"),
    ("@ { relay-id: a }", "", "------++-"),
    ("@ { relay-key: a }", "", "------++-"),
    ("@ { relay-type: a }", "", "------++-"),
    ("@ { relay-payload: a }", "", "------++-"),
    ("@ { relay-aggregate: a }", "", "------==-"),
    ("@ { relay-tenant: a }", "", "------++-"),
    ("@ { relay-order: version }", "", "------==-"),
    ("@ { relay-done: gone }", "", "------==-"),
    ("@ { relay-done: delete }", "", "------=--"),
    ("@ { relay-headers: a }", "", "------++-"),
    ("@ { relay-start: now }", "", "------==-"),
    ("@ { tenant-filter: a }", "", "+=++++++-"),
    ("@ { tenant-filter: none }", "", "========-"),
    ("@ { visibility: hidden }", "", "+=++++==="),
    ("@ { visibility: visible }", "", "=+====---"),
    ("@.payload { visibility: hidden }", "", "+=++++--="),
    ("@ { batch-max-size: 1 }", "", "+=+=++---"),
    ("@ { default-limit: 1 }", "", "+=++++---"),
    ("@ { policy-actions: create }", "", "+=++++---"),
    ("@ { policy-read-deny: a }", POLICY, "+=++++---"),
    ("@ { policy-read-deny-roles: other }", DENY, "+=++++---"),
    ("@ { policy-write-deny: a }", POLICY, "+=+=++---"),
    ("@ { policy-row-scope: a = {user_id} }", POLICY, "+=++++---"),
    ("@ { policy-row-scope-roles: other }", SCOPE, "+=++++---"),
    ("@ { soft-delete: gone }", "", "+=++++---"),
    ("@ { soft-delete-by: a }", "@ { soft-delete: gone }", "+=--+----"),
    ("@ { concurrency-token: version }", "", "+=--+----"),
    ("@.a { populate: created-by }", "", "+=+-++---"),
    ("@.a { update: none }", "", "+===+=---"),
    ("@.a { encrypt: aes-256-gcm; key-ref: main }", "", "+=++++---"),
    ("@.a { key-ref: main }", ENCRYPT, "======---"),
    ("@.a { mask: last4 }", ENCRYPT, "+=++++---"),
    ("@.a { unmask-role: clerk }", ENCRYPT, "+=++++---"),
    ("@ { history: enabled }", "", "+=--=----"),
    ("@ { history-columns: version }", HISTORY, "+=--=----"),
    ("@ { history-table: audit }", HISTORY, "==--=----"),
    ("@ { history-retention: 30d }", HISTORY, "==--=----"),
    ("@ { deferrable: enabled; undo-window: 1h }", "@ { concurrency-token: version; history: enabled }", "+=--=----"),
    ("@ { undo-window: 2h }", UNDO, "==--=----"),
    ("@ { undo-stack: enabled }", UNDO, "==--=----"),
    ("@ { undo-conflicts: refuse }", UNDO, "==--=----"),
    ("@ { hold-events: enabled }", UNDO, "==--=----"),
    ("@ { hold-over: 100 }", UNDO, "==--=----"),
    ("@ { undo-compare: columns }", UNDO, "==--=----"),
    ("@ { undo-role: dba }", UNDO, "==--=----"),
    ("@ { approver-role: other }", REVIEW, "==--=----"),
    ("@ { self-approve: false }", REVIEW, "==-------"),
    ("@ { user-audit-key: name }", "", "---------"),
    ("@ { outbox-table: other }", "", "---------"),
    ("@ { webhook-secret: other }", "", "---------"),
    ("@ { subscription-tables: other }", "", "---------"),
    ("@ { subscription-tenant: acme }", "", "---------"),
    ("@ { subscription-redact: a }", "", "---------"),
    ("@ { tenant-context-key: org }", "", "---------"),
];

const KEY: &str = "encryption.keys.main = 'AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE='";
const COLUMNS: &str = "a text, gone timestamptz, version integer, aggregate_id text, type text, payload text";

impl Kind {
    fn reads_the_log(self) -> bool {
        matches!(self, Self::Logged | Self::LoggedKeyless | Self::RelayedByLog)
    }

    fn schema(self, engine: Engine, name: &str) -> String {
        let sql = match self {
            Self::SystemTable => String::new(),
            Self::View => format!("CREATE VIEW {name} AS SELECT * FROM behind_views;"),
            Self::Keyless | Self::LoggedKeyless => format!("CREATE TABLE {name} (id integer, {COLUMNS});"),
            _ => format!("CREATE TABLE {name} (id integer NOT NULL PRIMARY KEY, {COLUMNS});"),
        };
        let needs_old_rows = engine == Engine::Postgres && self.reads_the_log();
        if needs_old_rows { format!("{sql} ALTER TABLE {name} REPLICA IDENTITY FULL;") } else { sql }
    }

    /// Returns, on one line, the rules that make the table this kind, followed by `rules`.
    fn rules(self, name: &str, rules: &[&str]) -> String {
        let own = match self {
            Self::Ordinary | Self::Keyless | Self::View | Self::SystemTable => "",
            Self::Hidden => "@ { visibility: hidden }",
            Self::Logged => "@ { capture: log; emit-events: insert, delete }",
            Self::LoggedKeyless => "@ { capture: log; emit-events: insert, delete; event-key: id }",
            Self::Polled => "@ { relay: poll }",
            Self::RelayedByLog => "@ { relay: log }",
        };
        let name = if self == Self::SystemTable { "__outbox" } else { name };
        format!("{own} {}\n", rules.join(" ")).replace('@', &format!("{{schema}}.{name}"))
    }
}

fn kinds(engine: Engine) -> impl Iterator<Item = (usize, Kind)> {
    let has_log = matches!(engine, Engine::Postgres | Engine::Mysql);
    KINDS.into_iter().enumerate().filter(move |(_, kind)| has_log || !kind.reads_the_log())
}

async fn project(engine: Engine, schema: &str, rules: &str) -> Project {
    let schema = format!("CREATE TABLE behind_views (id integer, {COLUMNS}); {schema}");
    let project = Project::new(engine, &schema, rules).await.with(KEY);
    if engine == Engine::Sqlite { project } else { project.with_own_slot() }
}

/// Returns the report's errors for the rule at index `place`, counted from the line after `:root`.
fn errors_at(report: &str, place: usize) -> Vec<&str> {
    let line = format!("afterword.rules:{}:", place + 2);
    report.split("\n\n").filter(|problem| problem.starts_with("error") && problem.contains(&line)).collect()
}

#[test]
fn the_cells_cover_every_key() {
    let source = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/src/rules/keys.rs")).unwrap();
    let names = |pattern: &str, text: &str| {
        BTreeSet::from_iter(Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_owned()))
    };
    let keys = names(r#"(?:\bkey\(\s*|_KEY: &str = )"([a-z-]+)""#, &source);
    let rules = Vec::from_iter(CELLS.iter().map(|(rule, ..)| *rule)).concat();
    assert_eq!(names(r"@\S* \{ ([a-z-]+):", &rules), keys);
}

async fn each_key_loads_only_where_it_can_apply(engine: Engine) {
    let mut wrong = Vec::new();
    for (at, kind) in kinds(engine) {
        let schema = String::from_iter((0..CELLS.len()).map(|place| kind.schema(engine, &format!("t{place}"))));
        let line =
            |(place, (rule, base, _)): (usize, &(&str, &str, _))| kind.rules(&format!("t{place}"), &[base, rule]);
        let project = project(engine, &schema, "").await.migrated();
        project.set_rules(&String::from_iter(CELLS.iter().enumerate().map(line)));
        let report = project.fail(&["migrate", "--print"]);
        for (place, (rule, _, cells)) in CELLS.iter().enumerate() {
            let errors = errors_at(&report, place);
            // A keyless SQLite table still has a key: its rowid.
            let has_rowid = engine == Engine::Sqlite && kind == Kind::Keyless && rule.contains("relay: poll");
            if errors.is_empty() == (&cells[at..=at] == "-" && !has_rowid) {
                wrong.push(format!("{kind:?}: {rule}: {errors:?}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

/// Returns the API's responses to a clerk, without the table's name and values that differ between runs.
async fn observe(app: &App, table: &str) -> String {
    let mut answers = String::new();
    for call in [
        "{ @(sort: [id_asc]) { data { id a payload } } }",
        r#"mutation { @_batch(actions: [{insert: {id: 4, a: "acme"}}, {insert: {id: 5, a: "acme"}}]) }"#,
        "{ @(filter: {id: {_eq: 4}}) { data { a } } }",
        r#"mutation { @(update: {id: 4, a: "changed"}) }"#,
        "mutation { @(delete: {id: 5}) }",
        "mutation { @(insert: {id: 6}) changeSetId }",
        "{ @History(sort: [id_asc]) { data { op changed_columns } } }",
    ] {
        let reply = app.as_user("ann", &["clerk"], &call.replace('@', table)).await.json;
        let code = &reply["errors"][0]["extensions"]["code"];
        answers += &json!([reply["data"], code]).to_string();
    }
    let stored = app.db.rows(&format!("SELECT count(*), count(gone), max(a) FROM {table} WHERE id = 5")).await;
    (answers + &stored.concat()).replace(table, "@")
}

/// Each rule gets two tables that are otherwise identical: one `with` the rule, and one `sans` (without) it.
async fn each_key_that_loads_changes_what_the_api_or_the_events_show(engine: Engine) {
    let mut ignored = Vec::new();
    let varying = Regex::new(r#"aw1:[^"]*|20\d\d-[^"]*"#).unwrap();
    for (at, kind) in kinds(engine).filter(|(_, kind)| *kind != Kind::SystemTable) {
        let cells = Vec::from_iter(CELLS.iter().filter(|(_, _, cells)| &cells[at..=at] == "+").enumerate());
        let (mut schema, mut rules, mut tables) = (String::new(), String::new(), Vec::new());
        for (place, (rule, base, _)) in &cells {
            for (table, rule) in [(format!("with{place}x"), *rule), (format!("sans{place}x"), "")] {
                schema += &kind.schema(engine, &table);
                // Tables that say nothing of tenants are left out of the API once another has a filter.
                rules += &kind.rules(&table, &["@ { tenant-filter: none }", base, rule]);
                tables.push(table);
            }
        }
        let app = project(engine, &schema, &rules).await.serve().await;
        if kind.reads_the_log() {
            app.await_log_read().await;
        }
        let filled = if kind == Kind::View { &["behind_views".to_owned()][..] } else { &tables };
        for table in filled {
            app.db
                .run(&format!(
                    "INSERT INTO {table} (id, a, gone, version, aggregate_id, type, payload) VALUES
                     (1, 'acme', NULL, 1, 'k', 'T', '1'), (2, 'some other', NULL, 1, 'k', 'T', '2'),
                     (3, 'third', '2020-01-01T00:00:00Z', 1, 'k', 'T', '3')"
                ))
                .await;
        }
        let mut seen = Vec::new();
        for table in &tables {
            seen.push(observe(&app, table).await);
            if kind == Kind::LoggedKeyless {
                app.db.run(&format!("DELETE FROM {table} WHERE id = 3")).await;
            }
        }
        let events = match kind {
            Kind::Polled => app.receiver.await_accepted(3 * tables.len()).await,
            _ if kind.reads_the_log() => app.logged_events().await,
            _ => app.events().await,
        };
        let events_of = |table: &String| {
            let own = events.iter().filter(|event| event["source"].as_str().unwrap().contains(table.as_str()));
            let stable = |event: &Value| {
                let id = event["id"].as_str().filter(|_| matches!(kind, Kind::Polled | Kind::RelayedByLog));
                let parts = ["type", "subject", "tenant", "data", "data_base64", "a"].map(|name| &event[name]);
                varying.replace_all(&json!([id, parts]).to_string(), "").replace(table.as_str(), "@")
            };
            BTreeSet::from_iter(own.map(stable))
        };
        for (place, (rule, ..)) in cells {
            let [with, sans] = [2 * place, 2 * place + 1].map(|at| (&seen[at], events_of(&tables[at])));
            if with == sans {
                ignored.push(format!("{kind:?}: {rule}: {with:?}"));
            }
        }
    }
    assert!(ignored.is_empty(), "{}", ignored.join("\n"));
}

async fn a_key_is_refused_without_the_key_that_it_depends_on(engine: Engine) {
    let cases = [
        ("@ { event-sink: outbox }", "", "emits no events"),
        ("@ { event-payload: keys }", "", "emits no events"),
        ("@ { event-previous: enabled }", "", "emits no events"),
        ("@ { event-type: insert = Made }", "", "emits no events"),
        ("@ { event-fields: id }", "", "emits no events"),
        ("@ { history-columns: a }", "", "keeps no history"),
        ("@ { history-table: audit }", "", "keeps no history"),
        ("@ { undo-stack: enabled }", "", "is not deferrable"),
        ("@ { undo-conflicts: refuse }", "", "is not deferrable"),
        (UNDO_NEEDS, "", "is not deferrable"),
        ("@ { approver-role: clerk }", UNDO, "never waits for a reviewer"),
        ("@ { self-approve: false }", UNDO, "never waits for a reviewer"),
        ("@ { policy-read-deny-roles: clerk }", POLICY, "denies no columns"),
        ("@ { policy-row-scope-roles: clerk }", POLICY, "has no row scope"),
        ("@.a { populate: deleted-by }", "", "has no soft delete"),
        ("@.version { populate: created-on }", "@ { concurrency-token: version }", "concurrency token"),
    ];
    let schema = String::from_iter((0..cases.len()).map(|place| Kind::Ordinary.schema(engine, &format!("t{place}x"))));
    let project = project(engine, &schema, "").await;
    let rules = |wildcard: &str| {
        let line = |(place, (rule, base, _)): (usize, &(&str, &str, _))| {
            Kind::Ordinary.rules(&format!("t{place}x{wildcard}"), &[base, rule])
        };
        String::from_iter(cases.iter().enumerate().map(line))
    };
    project.set_rules(&rules(""));
    let report = project.fail(&["migrate"]);
    for (place, (_, _, words)) in cases.iter().enumerate() {
        assert_contains(&errors_at(&report, place).concat(), &[words]);
    }
    project.set_rules(&rules("*"));
    let outcome = project.run(&["migrate"]);
    let warnings = outcome.stderr.matches("applies to none of the tables").count();
    assert_eq!((outcome.status, warnings), (Some(0), cases.len()), "{}", outcome.stderr);
}

async fn a_wildcard_passes_over_a_relay_unless_that_would_leak(engine: Engine) {
    let swept = "* { emit-events: insert; event-payload: keys; history: enabled; policy-actions: read }
        *|has(a) { tenant-filter: a } *.*.gone { visibility: hidden } outbox { relay: poll }";
    let project = project(engine, &Kind::Polled.schema(engine, "outbox"), "").await;
    project.db.run("DROP TABLE behind_views").await;
    for guard in ["visibility: hidden", "encrypt: aes-256-gcm; key-ref: main"] {
        project.set_rules(&format!("{swept} *.*.payload {{ {guard} }}"));
        assert_contains(&project.fail(&["migrate"]), &["outbox.payload`", "sends that column"]);
    }
    project.set_rules(&format!(
        "{swept} *.*.payload {{ visibility: hidden }} {{schema}}.outbox.payload {{ visibility: visible }}"
    ));
    let app = project.with("sinks.hook.tenant = 'acme'").serve().await;
    app.db
        .run("INSERT INTO outbox (id, a, aggregate_id, payload) VALUES (1, 'other', 'k', '1'), (2, 'acme', 'k', '2')")
        .await;
    let event = &app.receiver.await_accepted(1).await[0];
    assert_eq!(json!([event["tenant"], event["data"]]), json!(["acme", 2]));
}
