//! `afterword init`, and the steps that it tells a new user to take.

use serde_json::json;
use standardwebhooks::Webhook;

use crate::conformance::system_tables::hand_made_outbox;
use crate::support::Engine::{self, Sqlite};
use crate::support::{Project, SHOP, assert_contains, client};

on_every_database!(from_init_to_a_signed_event, from_init_to_a_relayed_event, suggested_tenant_rules_separate_tenants);
on_every_log!(from_init_to_an_event_from_the_log);

/// Removes the comment marks from each rule that contains one of `fragments`.
fn uncomment_rules(project: &Project, fragments: &[&str]) {
    let rules = project.read("afterword.rules");
    let is_chosen = |line: &str| line.ends_with("} */") && fragments.iter().any(|fragment| line.contains(fragment));
    let lines = rules.lines().map(|line| if is_chosen(line) { line.trim_matches(['/', '*']) } else { line });
    project.write("afterword.rules", &Vec::from_iter(lines).join("\n"));
}

/// Points the starter's webhook at the project's receiver, and takes a free port. Returns the webhook's secret.
fn uncomment_sink(project: &Project) -> String {
    let config = project.read("afterword.toml").replace(":8080", ":0");
    let (before, sink) = config.split_once("# [sinks.app]").unwrap();
    let sink = sink.split_once("\n\n").unwrap().0.replace("# ", "");
    let sink = sink.replace("http://127.0.0.1:3000/events", &project.receiver.url);
    project.write("afterword.toml", &format!("{before}[sinks.app]{sink}\n"));
    sink.rsplit('"').nth(1).unwrap().to_owned()
}

async fn from_init_to_a_signed_event(engine: Engine) {
    let schema = [
        SHOP,
        &hand_made_outbox(engine).replace("__outbox", "app_outbox"),
        r#"CREATE TABLE "odd */ name" (n integer)"#,
    ]
    .concat();
    let project = Project::without_files(engine, &schema).await;
    project.succeed(&["init", "--database", &project.db.url]);
    let config = project.read("afterword.toml");
    assert_contains(&project.fail(&["init"]), &["never overwrites"]);
    assert_eq!(project.read("afterword.toml"), config);
    assert_contains(&project.fail(&["check"]), &["there is 1 problem", "afterword migrate"]);

    uncomment_rules(&project, &[".customers "]);
    let secret = uncomment_sink(&project);
    let app = project.serve().await;
    let token = app.succeed(&["token", "--sub", "me"]);
    app.with_token(&token, "{ orders { total } }").await.error("BAD_INPUT");
    app.with_token(&token, r#"mutation { customers(insert: {name: "First"}) }"#).await.data();
    assert_eq!(app.receiver.await_accepted(1).await[0]["data"], json!({"id": 1, "name": "First", "email": null}));
    let request = &app.receiver.requests()[0];
    Webhook::new(&secret).unwrap().verify(request.body.as_bytes(), &request.headers).unwrap();
    app.db.await_count("app_outbox WHERE dispatched_at IS NOT NULL", 1).await;
}

#[tokio::test]
async fn init_defaults_to_sqlite_and_paths_follow_the_configuration() {
    let project = Project::without_files(Sqlite, "").await;
    assert_contains(&project.succeed(&["init"]), &["afterword.db"]);
    let elsewhere = tempfile::tempdir().unwrap();
    let config = project.path("afterword.toml");
    let by_flag =
        project.command(&["migrate", "-c", config.to_str().unwrap()]).current_dir(&elsewhere).output().unwrap();
    let by_variable =
        project.command(&["check"]).env("AFTERWORD_CONFIG", &config).current_dir(&elsewhere).output().unwrap();
    assert!(by_flag.status.success() && by_variable.status.success(), "{by_flag:?} {by_variable:?}");
}

const TENANTS: &str = "
    CREATE TABLE firms (id integer PRIMARY KEY);
    CREATE TABLE sites (id integer PRIMARY KEY, owner integer NOT NULL, FOREIGN KEY (owner) REFERENCES firms (id));
    CREATE TABLE staff (id integer PRIMARY KEY, owner integer NOT NULL, FOREIGN KEY (owner) REFERENCES firms (id));
    CREATE TABLE pages (id integer PRIMARY KEY, site integer NOT NULL, FOREIGN KEY (site) REFERENCES sites (id));
    CREATE TABLE notes (id integer PRIMARY KEY);
    INSERT INTO firms VALUES (1), (2); INSERT INTO sites VALUES (1, 1), (2, 2); INSERT INTO pages VALUES (1, 1), (2, 2)";

async fn suggested_tenant_rules_separate_tenants(engine: Engine) {
    // The rules for `tenant_id` apply without being uncommented.
    for (column, uncommented) in [("tenant_id", &["visible"][..]), ("org_id", &["visible", "tenant-filter"])] {
        let project = Project::without_files(engine, &TENANTS.replace("owner", column)).await;
        project.succeed(&["init", "--database", &project.db.url]);
        uncomment_sink(&project);
        project.succeed(&["migrate"]);
        project.succeed(&["check", "--strict"]);
        uncomment_rules(&project, uncommented);

        let app = project.serve().await;
        let token = app.succeed(&["token", "--sub", "me", "--tenant", "2"]);
        let read = app.with_token(&token, "{ firms { total } sites { total } pages { total } }").await;
        assert_eq!(read.data(), json!({"firms": {"total": 1}, "sites": {"total": 1}, "pages": {"total": 1}}));
        app.with_token(&token, "{ notes { total } }").await.error("BAD_INPUT");
        app.succeed(&["check"]);
        assert_contains(&app.fail(&["check", "--strict"]), &["notes", "`--strict` allows none"]);
    }
}

async fn from_init_to_an_event_from_the_log(engine: Engine) {
    let project = Project::without_files(engine, &TENANTS.replace("owner", "tenant_id")).await;
    project.succeed(&["init", "--capture", "log", "--database", &project.db.url]);
    uncomment_rules(&project, &[".staff "]);
    uncomment_sink(&project);
    let slot = format!("[log]\nslot = '{}'\n", project.slot());
    project.write("afterword.toml", &(project.read("afterword.toml") + &slot));

    let app = project.serve().await;
    app.db.run("INSERT INTO staff VALUES (7, 2)").await;
    let event = &app.receiver.await_accepted(1).await[0];
    assert_eq!((&event["data"], &event["tenant"]), (&json!({"id": 7, "tenant_id": 2}), &json!("2")));
    assert_eq!(client().post(format!("{}/graphql", app.url)).send().await.unwrap().status(), 404);
    assert!(!app.run(&["check"]).stderr.contains("tenant-filter"));
}

async fn from_init_to_a_relayed_event(engine: Engine) {
    let schema = "CREATE TABLE others (id integer PRIMARY KEY);
        CREATE TABLE messages (id varchar(36) PRIMARY KEY, aggregate_id varchar(9), type varchar(9),
                               payload varchar(99), tenant_id varchar(9))";
    let project = Project::without_files(engine, schema).await;
    project.succeed(&["init", "--capture", "relay", "--database", &project.db.url]);
    uncomment_rules(&project, &["relay"]);
    uncomment_sink(&project);

    let app = project.serve().await;
    let insert =
        "INSERT INTO messages (id, aggregate_id, type, payload, tenant_id) VALUES ('a', 'k', 'paid', '[1]', 't')";
    app.db.run(insert).await;
    let event = &app.receiver.await_accepted(1).await[0];
    assert_eq!([&event["type"], &event["data"], &event["tenant"]], [&json!("paid"), &json!([1]), &json!("t")]);
    assert_eq!(client().post(format!("{}/graphql", app.url)).send().await.unwrap().status(), 404);
}

#[tokio::test]
async fn init_writes_nothing_for_a_database_without_a_log() {
    let project = Project::without_files(Sqlite, "").await;
    assert_contains(&project.fail(&["init", "--capture", "log"]), &["PostgreSQL, MySQL or MariaDB"]);
    assert!(!project.path("afterword.toml").exists() && !project.path("afterword.db").exists());
}
