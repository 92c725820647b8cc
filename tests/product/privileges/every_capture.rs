//! A deployment with every capture, run by a role that has exactly the printed grants.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Login, granted, granted_on, migrate_and_grant};
use crate::support::{App, Engine, Project, Reply, assert_contains, eventually};

on_every_log!(the_printed_grants_are_enough_to_serve, check_names_each_grant_that_is_revoked);

const SCHEMA: &str = "
    CREATE TABLE accounts (id {key}, org text);
    CREATE TABLE orders (id {key}, account_id integer NOT NULL, status text, version integer,
        FOREIGN KEY (account_id) REFERENCES accounts (id));
    CREATE TABLE order_items (id {key}, order_id integer NOT NULL,
        FOREIGN KEY (order_id) REFERENCES orders (id) ON DELETE CASCADE);
    CREATE TABLE prices (id {key}, cents integer);
    CREATE TABLE visits (id {key}, page text);
    CREATE TABLE secrets (id {key}, secret text);
    CREATE TABLE outbox (id {key}, aggregate_id text, type text, payload text);
    CREATE TABLE queue (id varchar(20) PRIMARY KEY, aggregate_id text, type text, payload text, created_at timestamp);
    CREATE TABLE stock (id integer PRIMARY KEY, n integer);
    CREATE VIEW dear AS SELECT id FROM prices WHERE cents > 5;
    INSERT INTO accounts (org) VALUES ('acme'); INSERT INTO prices (cents) VALUES (9); INSERT INTO stock VALUES (1, 1)";

const RULES: &str = "
    * { emit-events: insert, update, delete }
    accounts { tenant-filter: org }
    prices, visits, stock, dear { tenant-filter: none }
    accounts, order_items, secrets { visibility: hidden }
    orders { deferrable: enabled; undo-window: 1d; concurrency-token: version; history: enabled; history-retention: 1d }
    prices { policy-actions: read }
    visits { policy-actions: read, create }
    outbox { relay: poll }
    queue { relay: poll; relay-done: delete }
    stock { capture: log; deferrable: enabled; undo-window: 1h; history: enabled; history-table: stock_history }";

/// Returns a project that connects as a new login, and the script that has set up the database for that.
async fn project(engine: Engine) -> (Project, Login, String) {
    let mut project = crate::log::logged(engine, SCHEMA, "").await.with("dispatch.max-attempts = 1");
    project.set_rules(RULES);
    let login = Login::create(&project).await;
    let script = migrate_and_grant(&project, &login.typed).await;
    let as_owner = project.run(&["check"]).stderr;
    login.connect(&mut project);
    let as_login = project.run(&["check"]);
    assert_eq!((as_login.status, as_login.stderr), (Some(0), as_owner), "{script}");
    (project, login, script)
}

async fn the_printed_grants_are_enough_to_serve(engine: Engine) {
    let (project, _, script) = project(engine).await;
    for (table, privileges) in [
        ("accounts", "SELECT"),
        ("order_items", "SELECT INSERT UPDATE"),
        ("prices", "SELECT"),
        ("visits", "SELECT INSERT"),
        ("secrets", engine.pick("", "", "REFERENCES", "")),
        ("outbox", "SELECT UPDATE"),
        ("queue", "SELECT UPDATE DELETE"),
        ("__history", "SELECT INSERT DELETE"),
        ("stock_history", "SELECT INSERT"),
        ("__afterword_format", "SELECT"),
    ] {
        assert_eq!(granted_on(&script, table), privileges, "{table} in {script}");
    }

    let mut app = App::launch(project).await;
    let write = async |field: &str| app.as_tenant("acme", &format!("mutation {{ result: {field} }}")).await;
    let await_event = async |ending: &str| {
        let has_type = |event: &Value| event["type"].as_str().unwrap().ends_with(ending);
        app.receiver.await_requests(1, |request| request.is_accepted && request.events.iter().any(has_type)).await;
    };
    // This is the snapshot of `stock`.
    app.receiver.await_accepted(1).await;
    assert_eq!(app.as_tenant("acme", "{ prices { total } dear { total } }").await.data()["dear"]["total"], 1);

    // The API, with a cascade, history and undos.
    write(r#"orders(insert: {account_id: 1, status: "placed"})"#).await.data();
    app.db.run("INSERT INTO order_items (order_id) VALUES (1)").await;
    write("orders(delete: {id: 1, version: 1})").await.data();
    await_event("order_items.delete").await;
    assert_eq!(write("undo(changeSetId: 2) { undoneRows }").await.data()["result"]["undoneRows"], 2);
    write(r#"orders(insert: {account_id: 1, status: "mistaken"})"#).await.data();
    let last_set = app.db.rows("SELECT max(id) FROM change_sets").await.remove(0);
    assert_eq!(
        write(&format!("undo(changeSetId: {last_set}) {{ undoneRows }}")).await.data()["result"]["undoneRows"],
        1
    );
    assert_eq!((app.db.count("orders").await, app.db.count("order_items").await), (1, 1));
    for _ in 0..2 {
        let request = app.post(json!({"query": r#"mutation { visits(insert: {page: "a"}) }"#}).to_string());
        let request = request.bearer_auth(App::sign(&json!({"sub": "ann"}))).header("idempotency-key", "once");
        assert_eq!(Reply::fetch(request).await.data()["visits"], 1);
    }
    app.await_delivery().await;

    // Each capture parks an event, which the console then replays.
    app.receiver.refuse(400, |_| true);
    write(r#"visits(insert: {page: "b"})"#).await.data();
    app.db.run("INSERT INTO outbox (aggregate_id, type, payload) VALUES ('1', 'from.outbox', '{}')").await;
    app.db.run("INSERT INTO queue (id, aggregate_id, type, payload) VALUES ('a', '1', 'from.queue', '{}')").await;
    app.db.run("UPDATE stock SET n = 2").await;
    app.await_dead(4).await;
    app.receiver.accept_all();
    let operator = json!({"sub": "olga", "roles": ["operator"]});
    let ask = async |call: &str, input| app.console(&operator, call, input).await.ok_json();
    for call in ["delivery.pause", "delivery.resume", "delivery.retry"] {
        ask(call, json!({"sink": "hook"})).await;
    }
    for cause in ask("delivery.causes", json!({})).await.as_array().unwrap() {
        let whole = json!({"capture": cause["capture"], "sink": "hook", "error": cause["error"]});
        assert_eq!(ask("delivery.replay", whole).await["applied"], 1);
    }
    for ending in ["from.outbox", "from.queue", "stock.update"] {
        await_event(ending).await;
    }
    app.db.await_count("queue", 0).await;

    // An undo of another program's write, from the log.
    let logged_set = async || ask("sets.list", json!({})).await["sets"][0]["id"].as_str().map(str::to_owned);
    let id = eventually("the change set", logged_set).await;
    assert_eq!(ask("sets.undo", json!({ "id": id })).await["undoneRows"], 1);
    await_event("stock.compensate").await;
    assert_eq!(app.db.rows("SELECT n FROM stock").await, ["1"]);
    app.db.await_count("stock_history", 2).await;

    // Retention.
    let long_ago = "'2020-01-01T00:00:00Z'";
    app.db.run(&format!("UPDATE change_sets SET undo_window_expires_at = {long_ago}")).await;
    app.db.run(&format!("UPDATE __history SET changed_at = {long_ago}")).await;
    app.configure("dispatch.retention = '1ms'");
    assert!(app.reload().await);
    for table in ["__outbox", "change_sets", "__history"] {
        app.db.await_count(table, 0).await;
    }
    // The ids move past those that were used.
    if engine == Engine::Postgres {
        app.db.run("TRUNCATE __outbox RESTART IDENTITY").await;
        app.db.await_count("__outbox_id_seq WHERE last_value > 1000000", 1).await;
    }
    let log = app.log();
    assert!(!log.contains("denied") && !log.contains("does not allow"), "{log}");
}

async fn check_names_each_grant_that_is_revoked(engine: Engine) {
    let (project, Login { grantee, .. }, script) = project(engine).await;
    let is_mariadb = project.db.is_mariadb().await;
    // To save time, one run covers a privilege to write on all tables, and one covers reading all system tables.
    let mut runs = BTreeMap::<_, Vec<_>>::new();
    for (privilege, object) in granted(&script).into_iter().filter(|(privilege, _)| *privilege != "CONNECT") {
        let is_shared =
            ["INSERT", "UPDATE", "DELETE"].contains(&privilege) || privilege == "SELECT" && object.contains("__");
        runs.entry((privilege, if is_shared { "" } else { object })).or_default().push((privilege, object));
    }
    for revoked in runs.into_values() {
        let statements = |verb: &str, preposition: &str| {
            let statement = |(privilege, object): &_| format!("{verb} {privilege} ON {object} {preposition} {grantee}");
            Vec::from_iter(revoked.iter().map(statement))
        };
        project.db.run(&statements("REVOKE", "FROM").join("; ")).await;
        let mut outcome = project.run(&["check"]);
        // What else a hidden table needs shows only once MySQL lists it.
        let listing = format!("REFERENCES ON {}", revoked[0].1);
        if revoked[0].0 == "SELECT" && outcome.stderr.contains(&format!("GRANT {listing} TO")) {
            assert_eq!(outcome.status, Some(1));
            project.db.run(&format!("GRANT {listing} TO {grantee}")).await;
            outcome = project.run(&["check"]);
        }
        let fixes = statements("GRANT", "TO");
        assert_contains(&outcome.stderr, &Vec::from_iter(fixes.iter().map(String::as_str)));
        assert!(!outcome.stderr.contains("the database lacks"), "{revoked:?}: {}", outcome.stderr);
        // These only show more of the catalog, except that MySQL's snapshots need PROCESS.
        let (privilege, object) = revoked[0];
        let is_warning =
            privilege == "SHOW VIEW" || object.ends_with("erasures") || privilege == "PROCESS" && is_mariadb;
        let status = i32::from(!is_warning);
        assert_eq!(outcome.status, Some(status), "{revoked:?}: {}", outcome.stderr);
        project.db.run(&fixes.join("; ")).await;
    }
    if engine == Engine::Postgres {
        project.db.run(&format!("ALTER ROLE {grantee} NOREPLICATION")).await;
        let fix = script.lines().find(|line| line.starts_with("ALTER ROLE")).unwrap();
        assert_contains(&project.fail(&["check"]), &[&fix.replace('"', "")]);
        project.db.run(fix).await;
    }
    project.succeed(&["check"]);
}
