//! An operator's controls over a sink: `sinks pause`, `resume` and `retry`, and the keys `retry-for` and `rate`.

use std::time::Duration;

use super::captures::{Capture, await_sink, ordered_numbers};
use super::delivery::second_sink;
use crate::support::{Answer, COUNTERS, Engine, Instance, Process, Project, Receiver, assert_contains};

on_every_capture!(
    a_pause_binds_all_instances_outlasts_restarts_and_loses_nothing,
    a_retry_ends_all_backoff_and_retry_for_outlasts_max_attempts,
);
on_every_log!(a_pause_and_a_rate_cover_every_capture_and_instance);

async fn a_pause_binds_all_instances_outlasts_restarts_and_loses_nothing(engine: Engine, capture: Capture) {
    let second = Receiver::start();
    let project = capture.project(engine).await.with(&second_sink(&second)).with("dispatch.lease = '4s'");
    let mut app = project.serve().await;
    let mut other = Instance::start(&app, "other").await;

    // The command returns only once the requests in flight have been answered.
    app.receiver.answer(|_| Answer::Hang);
    capture.write(&app, 1..=6).await;
    app.receiver.await_requests(3, |_| true).await;
    let mut pausing =
        Process::spawn(&mut app.command(&["sinks", "pause", "hook", "--user", "ann"]), app.path("pause.log"));
    assert_eq!(await_sink(&app, "hook", |sink| sink["health"] == "paused").await["paused"]["by"], "ann");
    pausing.assert_running();
    app.receiver.accept_all();
    assert_eq!(pausing.exit_status().await, Some(0));
    let requests = app.receiver.requests().len();

    capture.write(&app, 7..=20).await;
    assert_eq!(ordered_numbers(second.await_accepted(20).await), Vec::from_iter(1..=20));
    other.process.stop("TERM");
    app.restart().await;
    capture.write(&app, 21..=30).await;
    second.await_requests(1, |request| request.events[0]["data"]["n"] == 30).await;
    if capture == Capture::Log {
        app.await_log_read().await;
    }
    let paused = await_sink(&app, "hook", |sink| sink["backlog"] == 30 - requests).await;
    assert_eq!((&paused["retrying"], &paused["dead"]), (&0.into(), &0.into()));
    assert_contains(
        &app.get("/metrics").await.text,
        &[r#"afterword_sink_paused{sink="hook"} 1"#, r#"afterword_health{state="paused"} 1"#],
    );
    assert_contains(&app.fail(&["sinks", "retry", "hook"]), &["is paused"]);
    assert_contains(&app.fail(&["sinks", "pause", "hok"]), &["did you mean `hook`"]);
    assert_eq!(app.receiver.requests().len(), requests);

    assert_eq!(app.succeed(&["sinks", "resume", "hook"]), "resumed hook\n");
    await_sink(&app, "hook", |sink| sink["health"] == "healthy" && sink["backlog"] == 0).await;
    assert_eq!(ordered_numbers(app.receiver.await_accepted(30).await), Vec::from_iter(1..=30));
}

/// Writes one event for each of 40 new keys.
async fn write_new_keys(project: &Project, capture: Capture) {
    let rows = |row: fn(u32) -> String| Vec::from_iter((10..50).map(row)).join(", ");
    let sql = match capture {
        Capture::Outbox => return project.db.add_events(40, "n", 0).await,
        Capture::Relay => {
            format!("INSERT INTO items (aggregate_id, payload) VALUES {}", rows(|id| format!("('{id}', '{{}}')")))
        }
        Capture::Log => {
            format!(
                "INSERT INTO items VALUES {}; UPDATE items SET n = 1 WHERE id >= 10",
                rows(|id| format!("({id}, 0)"))
            )
        }
    };
    project.db.run(&sql).await;
}

async fn a_retry_ends_all_backoff_and_retry_for_outlasts_max_attempts(engine: Engine, capture: Capture) {
    let second = Receiver::start();
    let settings = format!(
        "dispatch.max-attempts = 1
         sinks.hook = {{ backoff-floor = '1h', backoff-ceiling = '1h', retry-for = '1m' }}
         sinks.second = {{ type = 'webhook', url = '{}', retry-for = '600ms' }}",
        second.url
    );
    let project = capture.project(engine).await.with(&settings);
    project.db.run(COUNTERS).await;
    let mut app = project.serve().await;
    for receiver in [&app.receiver, &second] {
        receiver.refuse(400, |_| true);
    }
    capture.write(&app, 1..=1).await;
    await_sink(&app, "second", |sink| sink["dead"] == 1).await;
    let tries = second.requests();
    assert!(
        tries.len() > 6 && tries[tries.len() - 1].at - tries[0].at >= Duration::from_millis(590),
        "{}",
        tries.len()
    );

    // The time that a retry skips does not count, so the event does not die although its delay was all of `retry-for`.
    for attempts in 1..=2 {
        app.db
            .await_count(&format!("__afterword_deliveries WHERE state = 'waiting' AND attempts = {attempts}"), 1)
            .await;
        assert_eq!(app.succeed(&["sinks", "retry", "hook"]), "ended the backoff of hook, for 1 event\n");
    }
    app.db.await_count("__afterword_deliveries WHERE state = 'waiting' AND attempts = 3", 1).await;

    // So many keys fail that only probes are sent, an hour apart.
    second.accept_all();
    app.receiver.refuse(503, |_| true);
    app.configure("sinks.hook.concurrency = 1");
    assert!(app.reload().await);
    write_new_keys(&app, capture).await;
    await_sink(&app, "hook", |sink| sink["retrying"].as_u64() > Some(16)).await;
    app.receiver.accept_all();
    app.succeed(&["sinks", "retry", "hook"]);
    app.receiver.await_accepted(41).await;

    app.configure("sinks.hook = { max-attempts = 3, rate = 'fast' }");
    assert_contains(
        &app.fail(&["check"]),
        &["`retry-for` takes the place of `max-attempts`", "wrong value for `rate`"],
    );
}

async fn a_pause_and_a_rate_cover_every_capture_and_instance(engine: Engine) {
    let project: Project = Capture::Log.project(engine).await.with("sinks.hook.rate = '40/s'").migrated();
    project.succeed(&["sinks", "pause", "hook"]);
    // The outbox is added during the pause.
    project.set_rules("items { capture: log; emit-events: update }");
    let app = project.serve().await;
    let _other = Instance::start(&app, "other").await;
    app.db.add_events(40, "n", 0).await;
    Capture::Log.write(&app, 1..=40).await;
    await_sink(&app, "hook", |sink| sink["backlog"] == 80).await;
    assert!(app.receiver.requests().is_empty());

    let resumed_at = std::time::Instant::now();
    app.succeed(&["sinks", "resume", "hook"]);
    app.receiver.await_accepted(80).await;
    for (earlier, request) in app.receiver.requests().iter().enumerate() {
        assert!(request.at - resumed_at >= Duration::from_millis(25) * earlier.saturating_sub(1) as u32, "{earlier}");
    }
}
