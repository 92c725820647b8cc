//! What the commands say about an event that was never sent, and `events discard --pending`.

use serde_json::{Value, json};

use super::captures::{Capture, await_sink, ordered_numbers};
use crate::support::{Answer, Engine, Project, Receiver, assert_contains, eventually};

on_every_capture!(an_event_that_was_not_sent_never_counts_as_delivered, pending_events_are_counted_and_then_discarded);
on_every_database!(dispositions_go_with_their_events);
on_every_log!(the_log_says_what_it_has_not_kept);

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
    let discarded = app.succeed(&["events", "discard", "--pending", "--key", "1", "--yes"]);
    assert_eq!(discarded, "this gives up 2 events\ndiscarded 2 events\n");
    await_sink(&app, "hook", |sink| sink["health"] == "failing" && sink["backlog"] == 4).await;

    // These have never been read, and the sink stays paused.
    app.succeed(&["sinks", "pause", "hook"]);
    capture.write(&app, 7..=12).await;
    await_numbers(&app, "--pending --sink hook", &[2, 3, 5, 6, 7, 8, 9, 10, 11, 12]).await;
    let discarded = app.succeed(&["events", "discard", "--pending", "--sink", "hook", "--key", "2", "--yes"]);
    assert_contains(&discarded, &["discarded 4 events"]);
    await_sink(&app, "hook", |sink| sink["health"] == "paused" && sink["backlog"] == 6).await;
    assert!(numbers(&app, "--state discarded").ends_with(&[8, 11]));

    app.receiver.accept_all();
    app.restart().await;
    app.succeed(&["sinks", "resume", "hook"]);
    capture.write(&app, 13..=15).await;
    assert_eq!(ordered_numbers(app.receiver.await_accepted(9).await), [3, 6, 7, 9, 10, 12, 13, 14, 15]);
    second.await_requests(1, |request| request.events[0]["data"]["n"] == 15).await;
    await_sink(&app, "second", |sink| sink["backlog"] == 0).await;
    assert_eq!(ordered_numbers(second.await_accepted(15).await), Vec::from_iter(1..=15));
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
