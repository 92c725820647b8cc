//! What a backfill from the outbox needs in order to lock every row.

use super::*;
use crate::support::{App, assert_contains, eventually};

#[tokio::test]
async fn a_backfill_that_could_not_lock_every_row_is_refused_or_fails() {
    let schema = "CREATE TABLE items (id integer PRIMARY KEY); INSERT INTO items VALUES (1), (2)";
    let rules = "items { emit-events: insert; policy-actions: read, create }";
    let mut project = Project::new(Engine::Postgres, schema, rules).await;
    let login = Login::create(&project).await;
    assert_eq!(granted_on(&migrate_and_grant(&project, &login.typed).await, "items"), "SELECT INSERT");
    login.connect(&mut project);
    let request = ["sinks", "backfill", "hook"];
    assert_contains(&project.fail(&request), &["GRANT UPDATE ON", "items"]);
    let grant = format!("GRANT UPDATE ON items TO {}", login.grantee);
    project.db.run(&grant).await;
    assert_contains(&project.fail(&request), &["is stored"]);

    project.db.run(&format!("REVOKE UPDATE ON items FROM {}", login.grantee)).await;
    let mut app = App::launch(project).await;
    let await_failure = async |app: &App, fix: &str| {
        let failed = async || Some(app.json("status")["backfills"][0].clone()).filter(|it| it["phase"] == "failed");
        assert_contains(&eventually("the failure", failed).await["error"].to_string(), &[fix]);
    };
    await_failure(&app, "GRANT UPDATE ON").await;

    app.db.run(&grant).await;
    app.process.stop("TERM");
    assert_contains(&app.fail(&request), &["is stored"]);
    let policies = "ALTER TABLE items ENABLE ROW LEVEL SECURITY; CREATE POLICY reads ON items FOR SELECT USING (true);
        CREATE POLICY updates ON items FOR UPDATE USING (id = 1)";
    app.db.run(policies).await;
    assert_contains(&app.fail(&request), &["row security", "BYPASSRLS"]);
    app.restart().await;
    await_failure(&app, "BYPASSRLS").await;
    assert_eq!(app.receiver.requests().len(), 0);

    let (owner, search) = (app.db.url.clone(), app.receiver.url.clone());
    app.set_rules("items { emit-events: insert, update, delete; policy-actions: read, create }");
    app.configure(&format!("database.url = '{owner}'"));
    app.configure(&format!("sinks.search = {{ type = 'meilisearch', url = '{search}', tables = ['items'] }}"));
    let script = app.succeed(&["migrate", "--print", "--grant-to", &login.typed]);
    assert_eq!(granted_on(&script, "items"), "SELECT INSERT UPDATE");
}
