//! Several instances on one database.

use std::collections::HashSet;

use super::delivery::{assert_complete, assert_ordered, counters, ids, second_sink};
use super::undo::{DEFERRABLE, undo, write};
use crate::support::{Answer, App, EMIT_ALL, Engine, Instance, Project, Receiver};

on_every_database!(
    instances_share_the_keys_and_send_each_event_once,
    sigterm_hands_shards_over_at_once,
    a_dead_instances_shards_are_reassigned_when_its_lease_expires,
    an_old_instance_cannot_finish_what_a_new_sink_needs,
    an_instance_that_knows_nothing_of_holds_sends_no_held_event,
    a_suppressed_event_strands_no_sink_s_queue,
    deployments_with_names_each_get_every_event,
);

/// Starts another instance, whose webhook requests carry `name` in the `Sender` header.
async fn join(app: &mut App, name: &str) -> Instance {
    app.configure(&format!("sinks.hook.headers.Sender = '{name}'"));
    Instance::start(app, name).await
}

async fn instances_share_the_keys_and_send_each_event_once(engine: Engine) {
    let mut app = counters(engine, "").await;
    app.db.add_events(1500, "n % 100", 0).await;
    let _others = [join(&mut app, "b").await, join(&mut app, "c").await];
    app.await_instances(3).await;
    app.db.add_events(1500, "n % 100", 0).await;
    app.await_delivery().await;
    let (events, requests) = (app.receiver.take_accepted(), app.receiver.requests());
    assert_ordered(&events);
    assert_eq!(events.len(), 3000);
    assert_eq!(
        HashSet::from_iter(requests.iter().map(|request| request.header("sender"))),
        HashSet::from(["", "b", "c"])
    );
}

async fn sigterm_hands_shards_over_at_once(engine: Engine) {
    let mut app = counters(engine, "dispatch.lease = '1h'").await;
    let mut other = join(&mut app, "b").await;
    app.await_instances(2).await;
    app.receiver.answer(|request| if request.header("sender") == "b" { Answer::Hang } else { Answer::Status(200) });
    app.db.add_events(200, "n % 50", 0).await;
    app.receiver.await_requests(1, |request| request.header("sender") == "b").await;
    other.process.signal("TERM");
    other.process.await_log("finishing").await;
    app.receiver.accept_all();
    assert_eq!(other.process.exit_status().await, Some(0));
    app.await_delivery().await;
    let events = app.receiver.take_accepted();
    assert_ordered(&events);
    assert_eq!(events.len(), 200);
}

async fn a_dead_instances_shards_are_reassigned_when_its_lease_expires(engine: Engine) {
    let mut app = counters(engine, "dispatch.lease = '2s'").await;
    let mut other = join(&mut app, "b").await;
    app.await_instances(2).await;
    app.receiver.refuse(503, |request| request.header("sender") == "b");
    app.db.add_events(200, "n % 50", 0).await;
    app.receiver.await_requests(5, |request| request.header("sender") == "b").await;
    other.process.kill();
    app.await_delivery().await;
    assert_complete(app.receiver.take_accepted(), 200);
    app.await_instances(1).await;
}

async fn an_old_instance_cannot_finish_what_a_new_sink_needs(engine: Engine) {
    let (mut app, second) = (counters(engine, "").await, Receiver::unreachable());
    app.configure(&second_sink(&second));
    let _new = join(&mut app, "b").await;
    app.db.add_events(200, "n % 50", 0).await;
    app.db.await_count("__afterword_deliveries WHERE state = 'accepted'", 200).await;
    assert_eq!(app.db.count("__outbox WHERE dispatched_at IS NOT NULL").await, 0);
    assert!(app.receiver.requests().iter().any(|request| request.header("sender").is_empty()));
    second.listen();
    app.await_delivery().await;
    assert_complete(second.take_accepted(), 200);
}

async fn an_instance_that_knows_nothing_of_holds_sends_no_held_event(engine: Engine) {
    let schema = "CREATE TABLE refunds (id {key}, version integer, former text)";
    let mut app = App::start(engine, schema, &format!("{EMIT_ALL} refunds {{ policy-write-deny: former }}")).await;
    // The running instance's rules no longer match the schema, so it keeps its old model.
    app.db.run("ALTER TABLE refunds DROP COLUMN former").await;
    app.set_rules(&format!("{EMIT_ALL} refunds {{ {DEFERRABLE}; hold-events: enabled }}"));
    app.succeed(&["migrate"]);
    app.db
        .run("INSERT INTO __outbox (aggregate, op, payload, state) VALUES ('a', 'insert', '{}', 'pending_hold')")
        .await;
    app.process.await_log("has gained change sets").await;
    assert!(app.reload().await);
    app.write_one("refunds(insert: {})").await;
    app.db.await_count("__afterword_deliveries", 2).await;
    assert!(app.receiver.requests().is_empty());
}

async fn a_suppressed_event_strands_no_sink_s_queue(engine: Engine) {
    let schema = "CREATE TABLE refunds (id {key}, version integer)";
    let (rules, second) = (format!("{EMIT_ALL} refunds {{ {DEFERRABLE}; hold-events: enabled }}"), Receiver::start());
    let mut app = Project::new(engine, schema, &rules).await.with(&second_sink(&second)).serve().await;
    let set = write(&app, "refunds(insert: {})").await;
    app.db
        .run(r#"INSERT INTO __outbox (aggregate, op, payload) VALUES ('{schema}.refunds', 'update', '{"id": 1}')"#)
        .await;
    app.db.await_count("__afterword_deliveries", 4).await;

    // One sink moves past the suppressed event while the other is missing from the configuration.
    app.configure("sinks.second = {}\ndispatch.lease = '1h'");
    app.restart().await;
    assert_eq!(undo(&app, &set).await, [1, 0]);
    app.db.await_count("__afterword_deliveries WHERE event_id = 2 AND state = 'accepted'", 1).await;
    app.configure(&second_sink(&second));
    app.restart().await;
    assert_eq!(ids(&second.await_accepted(1).await), [2]);
}

async fn deployments_with_names_each_get_every_event(engine: Engine) {
    let (mut app, second) = (counters(engine, "name = 'billing'").await, Receiver::start());
    app.configure(&format!("name = 'search'\nsinks.hook.url = '{}'", second.url));
    let _other = Instance::start(&app, "b").await;
    app.db.add_events(20, "1", 0).await;
    app.await_delivery().await;
    for (name, receiver) in [("billing", &app.receiver), ("search", &second)] {
        assert_eq!(ids(&receiver.take_accepted()), Vec::from_iter(1..=20));
        let first = &receiver.requests()[0];
        assert_eq!(first.events[0]["source"], app.db.expand_schema(&format!("{name}/{{schema}}.counters")));
        assert_eq!([first.header("webhook-id"), first.header("idempotency-key")], [&format!("{name}:1"); 2]);
    }
    let status = app.json("status");
    assert_eq!([0, 1].map(|at| status["sinks"][at]["name"].clone()), ["billing/hook", "hook"]);
}
