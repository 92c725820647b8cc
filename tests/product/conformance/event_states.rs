//! What the commands say about an event that was never sent, and `events discard --pending`.

use std::io::{PipeWriter, Write};
use std::process::Command;

use serde_json::{Value, json};

use super::captures::{Capture, await_sink, ordered_numbers};
use crate::support::{Answer, Engine, Process, Project, Receiver, assert_contains, eventually};

on_every_capture!(an_event_that_was_not_sent_never_counts_as_delivered, pending_events_are_counted_and_then_discarded);
on_every_database!(dispositions_go_with_their_events);
on_every_log!(the_log_says_what_it_has_not_kept, a_discard_covers_what_is_only_in_the_leaders_memory);

/// Returns the sorted numbers of the events that `events show` finds.
fn numbers(project: &Project, selectors: &str) -> Vec<u64> {
    let shown = project.run(&Vec::from_iter(format!("events show --json {selectors}").split(' '))).stdout;
    let events: Vec<Value> = serde_json::from_str(&shown).unwrap_or_default();
    let mut numbers = Vec::from_iter(events.iter().map(|event| event["payload"]["n"].as_u64().unwrap()));
    numbers.sort_unstable();
    numbers
}

async fn await_numbers(project: &Project, selectors: &str, expected: &[u64]) {
    eventually(&format!("{expected:?} with {selectors}"), async || {
        (numbers(project, selectors) == expected).then_some(())
    })
    .await;
}

/// `events discard --pending` on a terminal, waiting for its confirmation.
struct Prompt {
    process: Process,
    keyboard: PipeWriter,
}

impl Prompt {
    async fn open(project: &Project, selectors: &str) -> Self {
        let (input, keyboard) = std::io::pipe().unwrap();
        let line = format!("\"$PROGRAM\" events discard --pending --user ann {selectors}");
        // util-linux's `script` runs the line on a pseudo-terminal, and returns its exit status.
        let mut script = Command::new("script");
        script.args(["--quiet", "--return", "--command", &line, "/dev/null"]).stdin(input);
        script.env("PROGRAM", env!("CARGO_BIN_EXE_afterword")).env("SHELL", "/bin/sh");
        script.current_dir(&project.directory).env_remove("AFTERWORD_CONFIG").env("TMPDIR", project.directory.path());
        let mut process = Process::spawn(&mut script, project.path("prompt.log"));
        eventually("the question", async || {
            assert!(process.is_running(), "{}", process.output());
            process.output().contains("Discard them? [y/N]").then_some(())
        })
        .await;
        Self { process, keyboard }
    }

    /// Types the answer, and checks the exit status and what the terminal shows.
    async fn answer(mut self, answer: &str, status: i32, parts: &[&str]) {
        writeln!(self.keyboard, "{answer}").unwrap();
        assert_eq!(self.process.exit_status().await, Some(status), "{}", self.process.output());
        assert_contains(&self.process.output(), parts);
    }
}

async fn an_event_that_was_not_sent_never_counts_as_delivered(engine: Engine, capture: Capture) {
    let [picky, late] = [Receiver::start(), Receiver::start()];
    let settings = format!(
        "log.retain = '1h'
         sinks.hook.max-attempts = 1
         sinks.picky = {{ type = 'webhook', url = '{}', filter = 'data.n in [2, 4]' }}",
        picky.url
    );
    let mut app = capture.project(engine).await.with(&settings).serve().await;
    app.receiver.refuse(400, |request| request.events[0]["data"]["n"] == 3);
    capture.write(&app, 1..=4).await;
    await_numbers(&app, "--sink picky --state filtered", &[1, 3]).await;
    await_numbers(&app, "--state delivered", &[1, 2, 4]).await;
    await_numbers(&app, "--dead", &[3]).await;
    assert_eq!(app.succeed(&["events", "discard", "--dead", "--user", "ann"]), "discarded 1 event\n");

    app.configure(&format!(
        "sinks.picky.filter = 'data.n in [1, 6]'\nsinks.late = {{ type = 'webhook', url = '{}' }}",
        late.url
    ));
    assert!(app.reload().await);
    await_sink(&app, "late", |sink| sink["health"] == "healthy").await;
    capture.write(&app, 5..=6).await;
    await_numbers(&app, "--sink picky --state filtered", &[1, 3, 5]).await;
    await_numbers(&app, "--sink picky --state delivered", &[2, 4, 6]).await;
    await_numbers(&app, "--sink late --state delivered", &[5, 6]).await;
    await_numbers(&app, "--state delivered", &[1, 2, 4, 5, 6]).await;
    assert_eq!(numbers(&app, "--sink late --state before-sink"), [1, 2, 3, 4]);
    let discarded = app.json("events list --state discarded")[0].take();
    let at_hook = &discarded["sinks"][0];
    assert_eq!(
        json!([discarded["state"], at_hook["name"], at_hook["discarded_by"]]),
        json!(["discarded", "hook", "ann"])
    );
    assert!(at_hook["discarded_at"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok());

    // A replay counts what it will send, and changes the state only of that.
    picky.await_accepted(3).await;
    let replayed = app.succeed(&["events", "replay", "--sink", "picky", "--table", "items"]);
    assert_eq!(replayed, "replayed 2 events\n4 outside the sink's subscription\n");
    assert_eq!(ordered_numbers(picky.await_accepted(2).await), [1, 6]);
    await_numbers(&app, "--sink picky --state delivered", &[1, 2, 4, 6]).await;
    let refused = app.fail(&["events", "replay", "--sink", "picky", "--key", "2 "]);
    assert_contains(&refused, &["nothing was replayed: 2 outside the sink's subscription"]);
    assert_contains(&app.fail(&["events", "replay", "--dead"]), &["nothing was replayed: no event matches"]);
    app.succeed(&["events", "replay", "--sink", "late", "--key", "0"]);
    await_numbers(&app, "--sink late --state delivered", &[3, 5, 6]).await;
    assert_eq!(numbers(&app, "--sink late --state before-sink"), [1, 2, 4]);
    assert_eq!(numbers(&app, "--state discarded"), [3]);
}

async fn pending_events_are_counted_and_then_discarded(engine: Engine, capture: Capture) {
    let second = Receiver::start();
    let mut app = capture.project(engine).await.with(&super::delivery::second_sink(&second)).serve().await;
    app.receiver.answer(|_| Answer::Status(503));
    capture.write(&app, 1..=6).await;
    await_sink(&app, "hook", |sink| sink["retrying"] == 3 && sink["backlog"] == 6).await;
    await_sink(&app, "second", |sink| sink["backlog"] == 0).await;

    // These events are being retried, so the command pauses the sink while it works.
    assert_contains(&app.fail(&["events", "discard", "--state", "retrying", "--yes"]), &["add `--pending`"]);
    let unconfirmed = app.run(&["events", "discard", "--pending", "--key", "1"]);
    assert_eq!((unconfirmed.status, &*unconfirmed.stdout), (Some(1), "this gives up 2 events\n"));
    assert_contains(&unconfirmed.stderr, &["nothing was discarded", "--yes"]);
    Prompt::open(&app, "--key 1").await.answer("n", 1, &["this gives up 2 events", "nothing was discarded"]).await;
    let discarded = app.succeed(&["events", "discard", "--pending", "--key", "1", "--yes"]);
    assert_eq!(discarded, "this gives up 2 events\ndiscarded 2 events\n");
    await_sink(&app, "hook", |sink| sink["health"] == "failing" && sink["backlog"] == 4).await;

    // While the question is open, another operator pauses the sink, and the key gets more events. Both stay.
    let prompt = Prompt::open(&app, "--sink hook --key 0").await;
    app.succeed(&["sinks", "pause", "hook", "--user", "bob"]);
    capture.write(&app, 7..=12).await;
    await_numbers(&app, "--pending --sink hook", &[2, 3, 5, 6, 7, 8, 9, 10, 11, 12]).await;
    prompt.answer("y", 0, &["this gives up 2 events", "discarded 2 events"]).await;
    assert_eq!(app.json("sinks list")[0]["paused"]["by"], "bob");

    // Some of these have never been read, and the sink stays paused.
    let discarded = app.succeed(&["events", "discard", "--pending", "--sink", "hook", "--key", "2", "--yes"]);
    assert_contains(&discarded, &["discarded 4 events"]);
    await_sink(&app, "hook", |sink| sink["health"] == "paused" && sink["backlog"] == 4).await;
    assert!(numbers(&app, "--state discarded").ends_with(&[8, 11]));

    app.receiver.accept_all();
    app.restart().await;
    app.succeed(&["sinks", "resume", "hook"]);
    capture.write(&app, 13..=15).await;
    assert_eq!(ordered_numbers(app.receiver.await_accepted(7).await), [7, 9, 10, 12, 13, 14, 15]);
    second.await_requests(1, |request| request.events[0]["data"]["n"] == 15).await;
    await_sink(&app, "second", |sink| sink["backlog"] == 0).await;
    assert_eq!(ordered_numbers(second.await_accepted(15).await), Vec::from_iter(1..=15));
}

/// The sink is slow but never fails, so nothing makes the leader store its events.
async fn a_discard_covers_what_is_only_in_the_leaders_memory(engine: Engine) {
    const DISCARD: &[&str] = &["events", "discard", "--pending", "--yes", "--user", "ann"];
    let mut app = Capture::Log.project(engine).await.with("sinks.hook.rate = '10/s'").serve().await;
    Capture::Log.write(&app, 1..=300).await;
    let report = app.succeed(DISCARD);
    let sent = app.receiver.take_accepted().len();
    assert!(sent < 300 && report.ends_with(&format!("discarded {} events\n", 300 - sent)), "{sent}: {report}");
    Capture::Log.write(&app, 301..=303).await;
    assert_eq!(ordered_numbers(app.receiver.await_accepted(3).await), [301, 302, 303]);

    // A request that hangs keeps the command in its pause, which a kill leaves behind.
    app.receiver.answer(|_| Answer::Hang);
    Capture::Log.write(&app, 304..=304).await;
    app.receiver.await_requests(1, |request| request.events[0]["data"]["n"] == 304).await;
    let mut discarding = Process::spawn(&mut app.command(DISCARD), app.path("discard.log"));
    await_sink(&app, "hook", |sink| sink["paused"]["by"] == "ann (for a discard or an erasure)").await;
    discarding.kill();
    app.receiver.accept_all();
    app.receiver.await_accepted(1).await;
    app.process.stop("TERM");

    Capture::Log.write(&app, 305..=305).await;
    assert_contains(&app.fail(DISCARD), &["no instance reads the log"]);

    // A capture that is added does not inherit the command's pause, which only covers what the command knew of.
    app.set_rules("items { capture: log; emit-events: update }");
    app.succeed(&["migrate"]);
    app.restart().await;
    app.db.add_events(1, "n", 0).await;
    assert_eq!(ordered_numbers(app.receiver.await_accepted(1).await), [1]);
}

async fn dispositions_go_with_their_events(engine: Engine) {
    let app = Capture::Outbox.project(engine).await.with("sinks.hook.filter = 'op == \"delete\"'").serve().await;
    app.db.add_events(2100, "n", 0).await;
    app.await_delivery().await;
    app.db.run("DELETE FROM __outbox WHERE id <> 1500; UPDATE __afterword_dispositions SET recorded_ms = recorded_ms - 10000").await;
    app.db.run("UPDATE __afterword_sinks SET added_ms = added_ms - 10000").await;
    let mut app = app;
    app.restart().await;
    app.db.await_count("__afterword_dispositions WHERE bucket <> 1", 0).await;
    assert_eq!(app.json("events list")[0]["state"], "filtered");
}

async fn the_log_says_what_it_has_not_kept(engine: Engine) {
    let picky = Receiver::start();
    let settings = format!(
        "sinks.hook.max-attempts = 1\nsinks.picky = {{ type = 'webhook', url = '{}', filter = 'data.n == 2' }}",
        picky.url
    );
    let app = Capture::Log.project(engine).await.with(&settings).serve().await;
    Capture::Log.write(&app, 1..=3).await;
    app.logged_events().await;
    assert_contains(
        &app.fail(&["events", "replay", "--since", "1h"]),
        &["nothing was replayed", "not kept", "`retain`"],
    );

    app.receiver.refuse(400, |_| true);
    Capture::Log.write(&app, 4..=4).await;
    await_numbers(&app, "--sink picky --state filtered", &[4]).await;
}
