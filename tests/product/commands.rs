//! The command line, as a new user meets it.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::Engine::Sqlite;
use crate::support::{Project, Reply, assert_contains, client};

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
