//! The command line, as a new user meets it.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::json;
use standardwebhooks::Webhook;

use crate::conformance::system_tables::hand_made_outbox;
use crate::support::Engine::Sqlite;
use crate::support::{App, Engine, Project, Reply, SHOP, assert_contains, client};

on_every_database!(from_init_to_a_signed_event);

async fn from_init_to_a_signed_event(engine: Engine) {
    let schema = [
        SHOP,
        &hand_made_outbox(engine).replace("__outbox", "app_outbox"),
        r#"CREATE TABLE "odd */ name" (n integer)"#,
    ]
    .concat();
    let project = Project::without_files(engine, &schema).await;
    project.succeed(&["init", "--database", &project.db.url]);
    let (config, rules) = (project.read("afterword.toml"), project.read("afterword.rules"));
    assert_contains(&project.fail(&["init"]), &["never overwrites"]);
    assert_eq!(project.read("afterword.toml"), config);
    assert_contains(&project.fail(&["check"]), &["there is 1 problem", "afterword migrate"]);

    let uncomment = |line: &str| {
        if line.contains(".customers ") { line.trim_matches(['/', '*']).to_owned() } else { line.to_owned() }
    };
    project.write("afterword.rules", &Vec::from_iter(rules.lines().map(uncomment)).join("\n"));
    let (before, sink) = config.split_once("# [sinks.app]").unwrap();
    let sink = sink
        .split_once("\n\n")
        .unwrap()
        .0
        .replace("# ", "")
        .replace("http://127.0.0.1:3000/events", &project.receiver.url);
    project.write("afterword.toml", &format!("{}[sinks.app]{sink}", before.replace(":8080", ":0")));

    let app: App = project.serve().await;
    let token = app.succeed(&["token", "--sub", "me"]);
    app.with_token(&token, "{ orders { total } }").await.error("BAD_INPUT");
    app.with_token(&token, r#"mutation { customers(insert: {name: "First"}) }"#).await.data();
    assert_eq!(app.receiver.await_accepted(1).await[0]["data"], json!({"id": 1, "name": "First", "email": null}));
    let (request, secret) = (&app.receiver.requests()[0], sink.rsplit('"').nth(1).unwrap());
    Webhook::new(secret).unwrap().verify(request.body.as_bytes(), &request.headers).unwrap();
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

#[tokio::test]
async fn wrong_usage_exits_with_two_and_a_failure_with_one() {
    let project = Project::without_files(Sqlite, "").await;
    for arguments in [&[][..], &["state"], &["token"], &["check", "--json"], &["demo", "--listen", "here"]] {
        assert_eq!(project.run(arguments).status, Some(2), "{arguments:?}");
    }
    assert_contains(&project.fail(&["check"]), &["afterword.toml", "afterword init"]);
}

#[tokio::test]
async fn a_shell_completes_commands_and_flags() {
    let project = Project::without_files(Sqlite, "").await;
    project.write("completions", &project.succeed(&["completions", "bash"]));
    let ask = "source completions; COMP_WORDS=(afterword migrate --p); COMP_CWORD=2; _afterword afterword --p migrate; echo $COMPREPLY";
    let output = Command::new("bash").args(["-c", ask]).current_dir(&project.directory).output().unwrap();
    assert_eq!(output.stdout, b"--print\n", "{output:?}");
    assert_contains(&project.succeed(&["completions", "zsh"]), &["#compdef afterword"]);
}

#[tokio::test]
async fn the_demo_shows_verified_events_and_overwrites_only_its_own_files() {
    let project = Project::new(Sqlite, "", "").await;
    for _ in 0..2 {
        let shown = project.succeed(&["demo", "--once", "--dir", "the shop"]);
        assert_eq!(shown.matches("verified event").count(), 12, "{shown}");
        assert_contains(
            &shown,
            &["OrderPlaced", "CONSTRAINT", "order_items.delete", "prices.compensate", "refunds.insert"],
        );
    }
    assert_contains(&project.fail(&["demo", "--once", "--dir", "."]), &["afterword.toml is not the demo's"]);
}

#[tokio::test]
async fn the_demo_goes_on_serving() {
    let project = Project::without_files(Sqlite, "").await;
    let mut demo = project
        .command(&["demo", "--listen", "127.0.0.1:0", "--dir", "shop"])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines().map(Result::unwrap);
    let link = lines.find(|line| line.contains("/graphql#token=")).unwrap();
    let (url, token) = link.trim().split_once("#token=").unwrap();
    let body = json!({"query": r#"mutation { customers(insert: {name: "Later"}) }"#}).to_string();
    let reply =
        Reply::fetch(client().post(url).bearer_auth(token).header("content-type", "application/json").body(body)).await;
    let shown = reply.json["errors"].is_null().then(|| lines.find(|line| line.contains("Later")));
    demo.kill().unwrap();
    demo.wait().unwrap();
    assert_contains(&shown.flatten().unwrap_or(reply.text), &["verified event", "customers.insert"]);
}
