//! Delivery guarantees of the outbox: order, retries, dead letters and restarts.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde_json::Value;

use crate::support::{Answer, App, COUNTERS, EMIT_ALL, Engine, Project, Receiver};

on_every_database!(
    a_backoff_and_the_order_behind_it_survive_a_restart,
    deliveries_in_flight_at_a_kill_are_sent_again,
    sigterm_finishes_deliveries_in_flight,
    an_unreachable_receiver_kills_nothing,
    a_dead_event_is_kept_and_its_key_goes_on,
    a_dead_event_can_block_its_key,
    sinks_do_not_wait_for_each_other,
    events_wait_for_a_sink_and_not_for_a_removed_one,
    a_parked_event_that_is_deleted_frees_its_key,
    a_row_with_an_earlier_id_is_delivered,
    a_write_wakes_the_dispatcher,
);

pub async fn counters(engine: Engine, settings: &str) -> App {
    Project::new(engine, COUNTERS, EMIT_ALL).await.with(settings).serve().await
}

pub fn ids(events: &[Value]) -> Vec<i64> {
    events.iter().map(|event| event["id"].as_str().unwrap().parse().unwrap()).collect()
}

/// Asserts that each key's events arrived once and in order.
#[track_caller]
pub fn assert_ordered(events: &[Value]) {
    let mut last = HashMap::new();
    for (event, id) in events.iter().zip(ids(events)) {
        let before = last.insert(event["subject"].as_str(), id);
        assert!(before < Some(id), "{id} came after {before:?}");
    }
}

/// Drops repeats, as a consumer would.
pub fn first_deliveries(mut events: Vec<Value>) -> Vec<Value> {
    let mut seen = HashSet::new();
    events.retain(|event| seen.insert(event["id"].to_string()));
    events
}

/// Asserts that, without duplicates, the events have the ids 1 to `count` and are in order for each key.
#[track_caller]
pub fn assert_complete(events: Vec<Value>, count: i64) {
    let events = first_deliveries(events);
    assert_ordered(&events);
    assert_eq!(BTreeSet::from_iter(ids(&events)), BTreeSet::from_iter(1..=count));
}

async fn a_backoff_and_the_order_behind_it_survive_a_restart(engine: Engine) {
    let mut app = counters(engine, r#"dispatch = { backoff-floor = "1h", backoff-ceiling = "1h" }"#).await;
    app.receiver.refuse(500, |request| request.has_id("1"));
    app.db.add_events(2, "1", 0).await;
    app.db.await_count("__outbox WHERE attempts = 1", 1).await;
    app.process.kill();
    app.receiver.accept_all();
    app.db.add_events(2, "n", 0).await;
    app.restart().await;
    app.db.await_count("__outbox WHERE dispatched_at IS NOT NULL", 1).await;
    app.db.await_count("__afterword_deliveries", 3).await;
    assert_eq!(ids(&app.receiver.take_accepted()), [4]);

    app.db.run("UPDATE __afterword_deliveries SET due_ms = 1 WHERE event_id = 1").await;
    assert_eq!(ids(&app.receiver.await_accepted(3).await), [1, 2, 3]);
    app.db.await_count("__afterword_deliveries", 0).await;
    assert_eq!(
        app.db.rows("SELECT attempts FROM __outbox WHERE dispatched_at IS NOT NULL ORDER BY id").await,
        ["1", "0", "0", "0"]
    );
}

async fn deliveries_in_flight_at_a_kill_are_sent_again(engine: Engine) {
    let mut app = counters(engine, "").await;
    app.receiver.answer(|_| Answer::Hang);
    app.db.add_events(30, "n % 10", 0).await;
    app.receiver.await_requests(10, |_| true).await;
    assert_eq!(app.db.count("__outbox WHERE dispatched_at IS NOT NULL").await, 0);
    app.restart().await;
    app.receiver.await_requests(20, |_| true).await;
    app.receiver.accept_all();
    app.await_delivery().await;
    let resent = &app.receiver.requests()[10..];
    assert_eq!(resent.len(), 30);
    assert_ordered(&Vec::from_iter(resent.iter().map(|request| request.events[0].clone())));
}

async fn sigterm_finishes_deliveries_in_flight(engine: Engine) {
    let mut app = counters(engine, "").await;
    app.receiver.answer(|_| Answer::Hang);
    app.db.add_events(2, "1", 0).await;
    app.receiver.await_requests(1, |_| true).await;
    app.process.signal("TERM");
    app.process.await_log("finishing").await;
    app.receiver.accept_all();
    assert_eq!(app.process.exit_status().await, Some(0));
    assert_eq!(app.db.rows("SELECT id FROM __outbox WHERE dispatched_at IS NOT NULL").await, ["1"]);
}

async fn an_unreachable_receiver_kills_nothing(engine: Engine) {
    let receiver = Receiver::unreachable();
    let app = counters(engine, &format!(r#"sinks.hook = {{ url = "{}", max-attempts = 1 }}"#, receiver.url)).await;
    app.db.add_events(60, "n % 3", 0).await;
    app.db.await_count("__afterword_deliveries WHERE failures > 4", 3).await;
    receiver.listen();
    assert_ordered(&receiver.await_accepted(60).await);
    app.db.await_count("__outbox WHERE dispatched_at IS NOT NULL AND attempts = 0 AND NOT dead", 60).await;
}

async fn a_dead_event_is_kept_and_its_key_goes_on(engine: Engine) {
    let mut app = counters(engine, "dispatch.max-attempts = 3").await;
    app.receiver.refuse(400, |request| request.has_id("2"));
    app.db.add_events(3, "1", 0).await;
    assert_eq!(ids(&app.events().await), [1, 3]);
    assert_eq!(app.db.rows("SELECT id, attempts, dispatched_at FROM __outbox WHERE dead").await, ["2|3|null"]);
    assert_eq!(app.db.rows("SELECT state, error FROM __afterword_deliveries").await, ["dead|HTTP 400 Bad Request"]);
    app.restart().await;
    app.db.add_events(1, "1", 0).await;
    app.await_delivery().await;
    assert_eq!(
        Vec::from_iter(app.receiver.requests().iter().flat_map(|request| ids(&request.events))),
        [1, 2, 2, 2, 3, 4]
    );
}

async fn a_dead_event_can_block_its_key(engine: Engine) {
    let mut app = counters(engine, r#"sinks.hook = { on-dead = "block", max-attempts = 1 }"#).await;
    app.receiver.refuse(400, |request| request.has_id("1"));
    app.db.add_events(1, "1", 0).await;
    app.db.await_count("__outbox WHERE dead", 1).await;
    app.restart().await;
    app.db.add_events(4, "n % 2", 0).await;
    app.db.await_count("__outbox WHERE dispatched_at IS NOT NULL", 2).await;
    app.db.await_count("__afterword_deliveries WHERE state = 'waiting' AND due_ms IS NULL", 2).await;
    assert_eq!(ids(&app.receiver.take_accepted()), [3, 5]);
    app.configure(r#"sinks.hook.on-dead = "continue""#);
    app.restart().await;
    assert_eq!(ids(&app.receiver.await_accepted(2).await), [2, 4]);
}

pub fn second_sink(receiver: &Receiver) -> String {
    format!(r#"sinks.second = {{ type = "webhook", url = "{}", max-attempts = 2 }}"#, receiver.url)
}

async fn sinks_do_not_wait_for_each_other(engine: Engine) {
    let second = Receiver::unreachable();
    let mut app = counters(engine, &second_sink(&second)).await;
    app.db.add_events(200, "n % 7", 0).await;
    assert_ordered(&app.receiver.await_accepted(200).await);
    app.db.await_count("__afterword_deliveries WHERE state = 'accepted'", 200).await;
    assert_eq!(app.db.count("__outbox WHERE dispatched_at IS NOT NULL").await, 0);

    app.restart().await;
    second.refuse(500, |request| request.has_id("5"));
    second.listen();
    app.db.add_events(300, "n % 7", 0).await;
    assert_ordered(&second.await_accepted(499).await);
    assert_eq!(ids(&app.events().await), Vec::from_iter(201..=500));
    assert_eq!(app.db.rows("SELECT id, attempts FROM __outbox WHERE dispatched_at IS NULL AND dead").await, ["5|2"]);
    assert_eq!(app.db.count("__afterword_deliveries WHERE event_id <> 5").await, 0);

    app.configure("sinks.second = {}\ndispatch = { lease = '1s', retire-after = '1s' }");
    app.restart().await;
    app.db.await_count("__afterword_sinks WHERE state = 'retired'", 1).await;
    assert_eq!((app.db.count("__outbox WHERE dead").await, app.db.count("__afterword_deliveries").await), (1, 2));
}

async fn events_wait_for_a_sink_and_not_for_a_removed_one(engine: Engine) {
    let mut app = counters(engine, "sinks = {}\ndispatch = { lease = '2s', retire-after = '1s' }").await;
    app.write_one("counters(insert: {})").await;
    let (first, second) =
        (format!(r#"sinks.hook = {{ type = "webhook", url = "{}" }}"#, app.receiver.url), Receiver::unreachable());
    app.configure(&[first, second_sink(&second)].join("\n"));
    app.restart().await;
    app.db.await_count("__afterword_deliveries", 2).await;
    app.configure("sinks.second = {}");
    app.restart().await;
    assert_eq!(ids(&app.events().await), [1]);
    assert_eq!(app.db.count("__afterword_deliveries").await, 0);
    app.db.await_count("__afterword_sinks", 1).await;
}

async fn a_parked_event_that_is_deleted_frees_its_key(engine: Engine) {
    let app = counters(engine, "").await;
    app.receiver.refuse(503, |request| request.has_id("1"));
    app.db.add_events(2, "1", 0).await;
    app.db.await_count("__afterword_deliveries", 2).await;
    app.db.run("DELETE FROM __outbox WHERE id = 1").await;
    assert_eq!(ids(&app.events().await), [2]);
    assert_eq!(app.db.count("__afterword_deliveries").await, 0);
}

async fn a_row_with_an_earlier_id_is_delivered(engine: Engine) {
    let mut app = counters(engine, "").await;
    for id in [11, 10] {
        app.db
            .run(&format!("INSERT INTO __outbox (id, aggregate, op, payload) VALUES ({id}, 'a', 'insert', '{{}}')"))
            .await;
        assert_eq!(ids(&app.events().await), [id]);
        if id == 11 {
            // On startup, every id gap that no open transaction can fill is closed.
            app.restart().await;
        }
    }
}

async fn a_write_wakes_the_dispatcher(engine: Engine) {
    let app = counters(engine, r#"dispatch.poll = "1h""#).await;
    for id in 1..=5 {
        app.write_one("counters(insert: {})").await;
        assert_eq!(ids(&app.events().await), [id]);
    }
}
