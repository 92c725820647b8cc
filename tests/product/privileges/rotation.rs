//! Credentials that change while the server runs.

use serde_json::Value;

use super::{Login, migrate_and_grant};
use crate::support::{App, Database, Engine, Project, assert_contains, eventually};

on_every_log!(sighup_applies_credentials_that_work);

impl Login {
    async fn set_password(&self, db: &Database, password: &str) {
        let clause = db.engine.pick("", "PASSWORD", "IDENTIFIED BY", "");
        db.run(&format!("ALTER USER {} {clause} '{password}'", self.grantee)).await;
    }

    /// Ends the login's connections, so that nothing works on without logging in again.
    async fn disconnect(&self, db: &Database) {
        let name = &self.name;
        if db.engine == Engine::Postgres {
            db.rows(&format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{name}'")).await;
            return;
        }
        for id in db.rows(&format!("SELECT id FROM information_schema.processlist WHERE user = '{name}'")).await {
            // The connection may have ended by itself.
            db.try_transaction(&format!("KILL {id}")).await;
        }
    }
}

/// Waits until a write through the API, and one that only the log shows, have reached the sink.
async fn assert_serves(app: &App, id: usize) {
    let insert = format!("notes(upsert: {{id: {id}}})");
    eventually("a write", async || app.mutate(&insert).await.json.get("errors").is_none().then_some(())).await;
    app.db.run(&format!("INSERT INTO stock VALUES ({id})")).await;
    for table in ["notes.", "stock."] {
        let is_it = |event: &Value| event["type"].as_str().unwrap().contains(table) && event["data"]["id"] == id;
        app.receiver.await_requests(1, |request| request.events.iter().any(is_it)).await;
    }
}

async fn sighup_applies_credentials_that_work(engine: Engine) {
    let schema = "CREATE TABLE notes (id integer PRIMARY KEY); CREATE TABLE stock (id integer PRIMARY KEY)";
    let rules = "notes { emit-events: insert } stock { capture: log; emit-events: insert }";
    let project = Project::new(engine, schema, rules).await.with_own_slot().with("dispatch.lease = '1s'");
    let state = Database::create(engine, project.directory.path()).await;
    let mut project = project.with(&format!("log.state-url = '{}'", state.url));
    let [first, reader, second] =
        [Login::create(&project).await, Login::create(&project).await, Login::create(&project).await];
    let script = migrate_and_grant(&project, &first.typed).await;
    state.run(&script.split_once("`state-url`:").unwrap().1.replace("\n-- ", "\n")).await;
    migrate_and_grant(&project, &reader.typed).await;

    let (url, state_url) = (project.db.url.clone(), state.url.clone());
    let write_secrets = |project: &Project, login: &Login, passwords: [&str; 3]| {
        let files = [("main", login.at(&url)), ("log", reader.at(&url)), ("state", first.at(&state_url))];
        for ((file, url), password) in files.iter().zip(passwords) {
            project.write(file, &url.replace(":p@", &format!(":{password}@")));
        }
    };
    write_secrets(&project, &first, ["p"; 3]);
    project.configure("database.url = '${file:main}'\nlog = { url = '${file:log}', state-url = '${file:state}' }");
    let mut app = App::launch(project).await;
    assert_serves(&app, 1).await;

    // If one of the new passwords is wrong, none is applied.
    write_secrets(&app, &first, ["p", "mistyped-secret", "p"]);
    assert!(!app.reload().await);
    assert_contains(&app.log(), &["cannot log in with the new credentials of the log's `url`"]);
    app.write("main", &first.at(&state_url));
    assert!(!app.reload().await);
    assert_contains(&app.log(), &["other than of its user or its password, takes a restart"]);

    // The passwords are applied although the rules do not fit the schema.
    for login in [&first, &reader] {
        login.set_password(&app.db, "rotated-secret").await;
        login.disconnect(&app.db).await;
    }
    write_secrets(&app, &first, ["rotated-secret"; 3]);
    app.set_rules(&format!("{rules} notes {{ soft-delete: gone }}"));
    assert!(!app.reload().await);
    assert_serves(&app, 2).await;
    app.set_rules(rules);

    // Another user must also have the privileges.
    let grants = script.lines().filter(|line| !line.starts_with("--") && line.contains(&first.grantee));
    app.db.run(&String::from_iter(grants).replace(&first.grantee, &second.grantee)).await;
    app.db.run(&format!("REVOKE INSERT ON notes FROM {}", second.grantee)).await;
    write_secrets(&app, &second, ["p", "rotated-secret", "rotated-secret"]);
    assert!(!app.reload().await);
    assert_contains(&app.log(), &["the role lacks INSERT on"]);
    assert_serves(&app, 3).await;
    app.db.run(&format!("GRANT INSERT ON notes TO {}", second.grantee)).await;
    assert!(app.reload().await, "{}", app.log());
    app.db.run(&format!("REVOKE INSERT ON notes FROM {}", first.grantee)).await;
    assert_serves(&app, 4).await;
    assert!(["mistyped", "rotated"].iter().all(|secret| !app.log().contains(secret)), "{}", app.log());
}
