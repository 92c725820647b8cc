//! Reloads that change only sinks, which keep the capture and the other sinks running.

use super::{ITEMS, LOG_ALL};
use crate::conformance::delivery::second_sink;
use crate::support::{Answer, Project, Receiver};

fn insert(ids: &str) -> String {
    format!("INSERT INTO items SELECT id, 0 FROM generate_series({ids}) id")
}

/// Waits for exactly these rows, once each.
async fn await_rows(receiver: &Receiver, expected: std::ops::RangeInclusive<u64>) {
    let events = receiver.await_accepted(expected.clone().count()).await;
    let mut rows = Vec::from_iter(events.iter().map(|event| event["data"]["id"].as_u64().unwrap()));
    rows.sort_unstable();
    assert_eq!(rows, Vec::from_iter(expected));
}

#[tokio::test]
async fn sinks_are_added_changed_and_removed_while_another_hangs() {
    let mut app = Project::logged(ITEMS, LOG_ALL).await.with("sinks.hook.timeout = '1h'").serve().await;
    app.await_log_read().await;
    app.receiver.answer(|_| Answer::Hang);
    app.db.run(&insert("1, 10")).await;
    app.receiver.await_requests(10, |_| true).await;
    app.await_log_read().await;

    let first = Receiver::start();
    app.configure(&second_sink(&first));
    assert!(app.reload().await);
    app.db.await_count("__afterword_leases", 2).await;
    app.db.run(&insert("11, 20")).await;
    await_rows(&first, 11..=20).await;

    // What the old receiver has not accepted goes to the new one.
    first.refuse(503, |_| true);
    app.db.run(&insert("21, 500")).await;
    first.await_requests(11, |_| true).await;
    let second = Receiver::start();
    app.configure(&format!("sinks.second.url = '{}'", second.url));
    assert!(app.reload().await);
    await_rows(&second, 21..=500).await;

    // Its events wait in the journal while it is away.
    app.configure("sinks.second = {}");
    assert!(app.reload().await);
    app.db.await_count("__afterword_leases", 1).await;
    app.db.run(&insert("501, 510")).await;
    app.await_log_read().await;
    app.configure(&second_sink(&second));
    assert!(app.reload().await);
    await_rows(&second, 501..=510).await;

    app.receiver.accept_all();
    await_rows(&app.receiver, 1..=510).await;
    assert_eq!(app.log().matches("this instance reads the log").count(), 1);
}
