//! The NATS sink, with and without JetStream.

mod security;

use async_nats::jetstream::{self, stream};
use futures_util::StreamExt;
use serde_json::Value;

use crate::conformance::delivery::{assert_ordered, counters, ids};
use crate::support::Engine::Sqlite;
use crate::support::{App, EMIT_ALL, Engine, Nats, PATIENCE, Project};

on_every_database!(the_stream_drops_a_redelivery_and_keeps_a_replay);

async fn serve(engine: Engine, nats: &Nats, more: &str) -> App {
    counters(engine, &format!("sinks.hook = {{}}\n{}", nats.sink(&format!("max-attempts = 1\n{more}")))).await
}

async fn await_cause(app: &App, cause: &str) {
    let rows = format!("(SELECT DISTINCT 1 AS n FROM __afterword_deliveries WHERE error LIKE '%{cause}%') AS one");
    app.db.await_count(&rows, 1).await;
}

async fn the_stream_drops_a_redelivery_and_keeps_a_replay(engine: Engine) {
    let nats = Nats::create("").await;
    let mut app = serve(engine, &nats, "stream = 'EVENTS'").await;
    app.db.add_events(300, "n % 7", 0).await;
    app.await_delivery().await;
    // Simulate a crash after the broker's acknowledgement and before the row is marked dispatched.
    app.db.run("UPDATE __outbox SET dispatched_at = NULL").await;
    app.restart().await;
    app.await_delivery().await;
    let events = nats.events("EVENTS").await;
    assert_ordered(&events);
    assert_eq!(events.len(), 300);

    for _ in 0..2 {
        app.succeed(&["events", "replay", "--id", "1"]);
        app.await_delivery().await;
    }
    assert_eq!(ids(&nats.events("EVENTS").await[300..]), [1, 1]);
}

#[tokio::test]
async fn the_subject_is_the_type_made_fit() {
    let nats = Nats::create("").await;
    let schema = r#"CREATE TABLE "a *> b" (id {key}); CREATE TABLE orders (id {key})"#;
    let project =
        Project::new(Sqlite, schema, &format!("{EMIT_ALL} orders {{ event-type: insert = shop.Placed }}")).await;
    let app = project.with(&nats.sink("stream = 'EVENTS'\nconcurrency = 1")).serve().await;
    app.db.run("INSERT INTO __outbox (aggregate, op, payload) VALUES ('main.a *> b', 'insert', '{\"id\": 1}')").await;
    app.write_one("orders(insert: {})").await;
    let (hooked, messages) = (app.events().await, nats.messages("EVENTS").await);
    assert_eq!([0, 1].map(|at| messages[at].subject.as_str()), ["afterword.main.a____b.insert", "shop.Placed"]);
    let header = |name| messages[1].headers.get(name).unwrap().as_str();
    assert_eq!([header("Nats-Msg-Id"), header("Content-Type")], ["2", "application/cloudevents+json"]);
    assert_eq!(nats.events("EVENTS").await, hooked);
}

#[tokio::test]
async fn events_wait_for_a_stream_and_one_too_large_is_dead_at_once() {
    let nats = Nats::create("").await;
    let app = serve(Sqlite, &nats, "").await;
    app.db.add_events(1, "1", 0).await;
    await_cause(&app, "no JetStream stream").await;
    let subjects = vec!["afterword.>".into()];
    let config = stream::Config { name: "OWN".into(), subjects, max_message_size: 100_000, ..Default::default() };
    jetstream::new(nats.client().await).create_stream(config).await.unwrap();
    for padding in [3_000_000, 200_000, 0] {
        app.db.add_events(1, "1", padding).await;
    }
    app.await_delivery().await;
    assert_eq!(ids(&nats.events("OWN").await), [1, 4]);
    assert_eq!(app.db.count("__afterword_deliveries WHERE state = 'dead' AND error LIKE '%larger than%'").await, 2);
}

#[tokio::test]
async fn a_subscribers_reply_is_not_taken_for_an_acknowledgement() {
    let nats = Nats::create("").await;
    let client = nats.client().await;
    let mut subscription = client.subscribe("afterword.>").await.unwrap();
    // This round trip ensures that the server has registered the subscription.
    client.request("$JS.API.INFO", "".into()).await.unwrap();
    let app = serve(Sqlite, &nats, "").await;
    app.db.add_events(1, "1", 0).await;
    let message = tokio::time::timeout(PATIENCE, subscription.next()).await.unwrap().unwrap();
    client.publish(message.reply.unwrap(), "{}".into()).await.unwrap();
    await_cause(&app, "other than JetStream").await;
    assert_eq!(app.db.count("__outbox WHERE dispatched_at IS NULL AND NOT dead").await, 1);
}

#[tokio::test]
async fn core_nats_needs_no_stream() {
    let nats = Nats::create("").await;
    let client = nats.client().await;
    let subscription = client.subscribe("afterword.main.counters.*").await.unwrap();
    // This round trip ensures that the server has registered the subscription.
    client.request("$JS.API.INFO", "".into()).await.unwrap();
    let app = serve(Sqlite, &nats, "jetstream = false").await;
    app.db.add_events(1, "1", 3_000_000).await;
    app.db.add_events(100, "n % 7", 0).await;
    let events = subscription.take(100).map(|message| serde_json::from_slice::<Value>(&message.payload).unwrap());
    assert_ordered(&tokio::time::timeout(PATIENCE, events.collect::<Vec<_>>()).await.unwrap());
    app.await_delivery().await;
    assert_eq!(app.db.rows("SELECT id FROM __outbox WHERE dead").await, ["1"]);
}

#[tokio::test]
async fn a_subject_that_the_user_may_not_publish_to_is_not_taken_for_delivered() {
    let nats =
        Nats::create("authorization { users: [{user: ann, password: a, permissions: {publish: 'other.>'}}] }").await;
    for mode in ["true", "false"] {
        let login = format!("sinks.bus.url = 'nats://ann:a@{}'", nats.server.address());
        let mut app = serve(Sqlite, &nats, &format!("jetstream = {mode}")).await;
        app.configure(&login);
        app.restart().await;
        app.db.add_events(5, "n", 0).await;
        app.db.await_count("__afterword_deliveries WHERE error LIKE '%may not publish%' AND failures > 1", 5).await;
    }
}
