//! The console's delivery calls for a sink that is a message broker.

use async_nats::jetstream::{self, stream};
use serde_json::{Value, json};

use super::{await_answer, operator, pluck};
use crate::conformance::delivery::{counters, ids};
use crate::support::{Engine, Nats, assert_contains, eventually};

on_every_database!(a_stream_is_retried_paused_and_given_its_dead_letters);

async fn a_stream_is_retried_paused_and_given_its_dead_letters(engine: Engine) {
    let nats = Nats::create("").await;
    // No retry happens by itself while the test runs.
    let backoff = "dispatch = { backoff-floor = '1h', backoff-ceiling = '1h' }";
    let app = counters(engine, &format!("{backoff}\nsinks.hook = {{}}\n{}", nats.sink(""))).await;
    let ask = async |call: &str, input| app.console(&operator(None), &format!("delivery.{call}"), input).await;
    let bus = || json!({"sink": "bus"});
    let await_stream = async |expected: &[i64]| {
        let has_all = async || Some(ids(&nats.events("OWN").await)).filter(|ids| ids.len() >= expected.len());
        assert_eq!(eventually("the stream", has_all).await, expected);
    };
    let at_bus = |event: &Value, member: &str| event["sinks"][0][member].clone();

    // The event waits for a stream, until a retry ends its backoff.
    app.db.add_events(1, "1", 0).await;
    let is_retrying = |it: &Value| at_bus(&it["events"][0], "state") == "retrying";
    let events = await_answer(&app, "delivery.events", bus(), is_retrying).await["events"].take();
    assert_contains(at_bus(&events[0], "error").as_str().unwrap(), &["no JetStream stream"]);
    let streams = jetstream::new(nats.client().await);
    let subjects = vec!["afterword.>".into()];
    let config = stream::Config { name: "OWN".into(), subjects, max_message_size: 2000, ..Default::default() };
    streams.create_stream(&config).await.unwrap();
    assert_eq!(ask("retry", bus()).await.ok_json(), 1);
    await_stream(&[1]).await;

    // The stream refuses a large event for good.
    app.db.add_events(1, "2", 3000).await;
    app.await_dead(1).await;
    let cause = ask("causes", json!({})).await.ok_json()[0].take();
    assert_eq!([&cause["sink"], &cause["events"]], [&json!("bus"), &json!(1)]);
    assert_contains(cause["error"].as_str().unwrap(), &["larger than"]);
    assert_eq!(pluck(&ask("events", json!({"state": "dead"})).await.ok_json()["events"], "key"), json!(["2"]));
    let page = ask("event", json!({"rows": [2]})).await;
    assert_contains(&page.text, &[&"x".repeat(3000)]);
    assert_eq!(at_bus(&page.ok_json()["events"][0], "state"), "dead");

    // A paused sink gets neither a replay nor a new event until it is resumed.
    streams.update_stream(stream::Config { max_message_size: -1, ..config }).await.unwrap();
    ask("pause", bus()).await.ok_json();
    let whole = json!({"capture": cause["capture"], "sink": "bus", "error": cause["error"]});
    assert_eq!(ask("replay", whole).await.ok_json()["applied"], 1);
    app.db.add_events(1, "2", 0).await;
    assert_eq!(ask("retry", bus()).await.status, 409);
    let sink = ask("overview", json!({})).await.ok_json()["sinks"][0].take();
    assert_eq!(["health", "backlog", "dead"].map(|it| sink[it].clone()), [json!("paused"), json!(2), json!(0)]);
    assert_eq!(ids(&nats.events("OWN").await), [1]);
    ask("resume", bus()).await.ok_json();
    await_stream(&[1, 2, 3]).await;

    // The stream keeps the replay of an event that it already has.
    app.await_delivery().await;
    let first = json!({"capture": cause["capture"], "sink": "bus", "rows": [1]});
    assert_eq!(ask("replay", first).await.ok_json()["applied"], 1);
    await_stream(&[1, 2, 3, 1]).await;
    let states = |it: &Value| Vec::from_iter(it["events"].as_array().unwrap().iter().map(|it| at_bus(it, "state")));
    await_answer(&app, "delivery.events", json!({}), |it| states(it) == ["delivered"; 3]).await;
}
