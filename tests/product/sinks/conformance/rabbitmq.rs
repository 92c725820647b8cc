//! A RabbitMQ queue as a destination, and what is particular to RabbitMQ.

use lapin::BasicProperties;
use lapin::message::Delivery;
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::types::{AMQPValue, FieldTable};
use serde_json::Value;

use super::{Contents, Destination, Login, add_event_with_long_name, await_outage, causes_of_death, serve};
use crate::conformance::delivery::{assert_complete, first_deliveries, ids};
use crate::support::Engine::Sqlite;
use crate::support::{App, Project, RabbitMq, assert_contains, url_with_login};

const QUEUE: &str = "events";
/// The queue refuses messages beyond this many.
const QUEUE_LENGTH: i32 = 300;

struct Queue {
    rabbitmq: RabbitMq,
    events: Vec<Value>,
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn conforms_and_routes() {
    let rabbitmq = RabbitMq::create("max_message_size = 100000").await;
    events_wait_for_an_exchange_and_through_an_alarm(&rabbitmq).await;
    a_returned_or_forbidden_message_holds_up_the_rest_of_its_key_and_no_other(&rabbitmq).await;
    a_message_over_a_low_limit_dies_alone(&rabbitmq).await;
    relayed_text_stays_text(&rabbitmq).await;

    let mut limits = FieldTable::default();
    limits.insert("x-max-length".into(), AMQPValue::LongInt(QUEUE_LENGTH));
    limits.insert("x-overflow".into(), AMQPValue::LongString("reject-publish".into()));
    rabbitmq.declare(QUEUE, &["afterword.main.counters.update"], limits).await;
    super::run(&mut Queue { rabbitmq, events: Vec::new() }).await;
}

fn sink(rabbitmq: &RabbitMq, exchange: &str) -> String {
    format!("type = 'rabbitmq'\nurl = '{}'\nexchange = '{exchange}'", rabbitmq.url())
}

/// Leaves out the empty messages that fill a queue.
fn events(messages: &[Delivery]) -> Vec<Value> {
    messages.iter().filter(|it| !it.data.is_empty()).map(|it| serde_json::from_slice(&it.data).unwrap()).collect()
}

impl Destination for Queue {
    const TOO_LARGE: Option<&str> = Some("larger than");
    const WRONG_PASSWORD: Option<&str> = Some("ACCESS_REFUSED");

    fn settings(&self) -> String {
        sink(&self.rabbitmq, QUEUE)
    }

    async fn contents(&mut self) -> Contents {
        self.make_room().await;
        Contents::Events(self.events.clone())
    }

    async fn crash(&mut self) -> Option<&'static str> {
        self.rabbitmq.server.crash();
        Some("refused")
    }

    async fn start(&mut self) {
        self.rabbitmq.start().await;
    }

    fn hang(&mut self) {
        self.rabbitmq.server.signal("STOP");
    }

    async fn fill(&mut self) -> Option<&'static str> {
        let channel = self.rabbitmq.channel().await;
        channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
        for _ in 30..QUEUE_LENGTH {
            let (options, properties) = (BasicPublishOptions::default(), BasicProperties::default());
            channel.basic_publish("".into(), QUEUE.into(), options, b"", properties).await.unwrap();
        }
        channel.wait_for_confirms().await.unwrap();
        Some("is full")
    }

    async fn make_room(&mut self) {
        self.events.extend(events(&self.rabbitmq.take(QUEUE).await));
    }

    async fn add_undeliverable(&mut self, app: &App) -> Option<&'static str> {
        add_event_with_long_name(app).await;
        Some("routing key is longer than 255 bytes")
    }

    fn secure_settings(&self, Login { host, password, .. }: &Login) -> String {
        format!("url = '{}'", url_with_login("amqps", password, host, self.rabbitmq.tls_port))
    }
}

async fn events_wait_for_an_exchange_and_through_an_alarm(rabbitmq: &RabbitMq) {
    let mut app = serve(&sink(rabbitmq, "late")).await;
    app.db.add_events(30, "n % 10", 0).await;
    await_outage(&app, "no exchange").await;
    rabbitmq.declare("late", &["#"], FieldTable::default()).await;
    app.await_delivery().await;

    app.configure("sinks.out.timeout = '1s'");
    assert!(app.reload().await);
    rabbitmq.evaluate("rabbit_alarm:set_alarm({{resource_limit, memory, node()}, []})");
    app.db.add_events(100, "n % 10", 0).await;
    await_outage(&app, "low on memory").await;
    rabbitmq.evaluate("rabbit_alarm:clear_alarm({resource_limit, memory, node()})");
    app.await_delivery().await;

    let messages = rabbitmq.take("late").await;
    for (message, event) in messages.iter().zip(events(&messages)) {
        let properties = &message.properties;
        assert_eq!(message.routing_key.as_str(), event["type"]);
        assert_eq!(properties.message_id().as_ref().unwrap().as_str(), event["id"]);
        assert_eq!(properties.content_type().as_ref().unwrap().as_str(), "application/cloudevents+json");
        assert_eq!(*properties.delivery_mode(), Some(2));
    }
    assert_complete(events(&messages), 130);
}

async fn a_returned_or_forbidden_message_holds_up_the_rest_of_its_key_and_no_other(rabbitmq: &RabbitMq) {
    let permit = |keys: &str| {
        let arguments = format!(r#"<<"ann">>, <<"/">>, <<"ops">>, <<"{keys}">>, <<".*">>, <<"test">>"#);
        rabbitmq.evaluate(&format!("rabbit_auth_backend_internal:set_topic_permissions({arguments})"));
    };
    rabbitmq.declare("ops", &["insert", "delete"], FieldTable::default()).await;
    let app = serve(&format!("{}\nrouting-key = '{{op}}'", sink(rabbitmq, "ops"))).await;
    // Every third key begins with an update, and each key ends with a delete.
    let insert = "INSERT INTO __outbox (aggregate, op, payload)
        WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 60)
        SELECT 'main.counters', iif(n > 30, 'delete', iif(n % 3, 'insert', 'update')), json_object('id', n % 30)
        FROM numbers";
    let mut received = Vec::new();
    for (round, cause) in [(0, "no queue takes the routing key update"), (1, "access to topic")] {
        app.db.run(insert).await;
        await_outage(&app, cause).await;
        app.db.await_count("__outbox WHERE dispatched_at IS NOT NULL", 60 * round + 40).await;
        received.extend(events(&rabbitmq.take("ops").await));
        let passed = ids(&first_deliveries(received.clone())).split_off(60 * round);
        assert!(passed.len() == 40 && passed.iter().all(|id| id % 3 != 0), "{passed:?}");
        rabbitmq.declare("ops", &["#"], FieldTable::default()).await;
        permit(".*");
        app.await_delivery().await;
        received.extend(events(&rabbitmq.take("ops").await));
        // A channel remembers a permission for a while, so the next round needs new channels.
        permit("insert|delete");
        rabbitmq.evaluate(r#"rabbit_networking:close_all_connections("test")"#);
    }
    assert_complete(received, 120);
}

async fn a_message_over_a_low_limit_dies_alone(rabbitmq: &RabbitMq) {
    rabbitmq.declare("direct", &[], FieldTable::default()).await;
    let app = serve(&format!("{}\nrouting-key = 'direct'", sink(rabbitmq, "amq.default"))).await;
    app.db.run("BEGIN IMMEDIATE").await;
    for (count, key, padding) in [(10, "n", 0), (1, "20", 200_000), (10, "n + 19", 0)] {
        app.db.add_events(count, key, padding).await;
    }
    app.db.run("COMMIT").await;
    app.await_delivery().await;
    assert_eq!(app.db.rows("SELECT id FROM __outbox WHERE dead").await, ["11"]);
    assert_contains(&causes_of_death(&app).await[0], &["larger than", "100000"]);
    assert_eq!(first_deliveries(events(&rabbitmq.take("direct").await)).len(), 20);
}

async fn relayed_text_stays_text(rabbitmq: &RabbitMq) {
    rabbitmq.declare("relayed", &["#"], FieldTable::default()).await;
    let schema = r#"CREATE TABLE outbox (id text, aggregate_id text, type text, payload text, "CC" text, note text)"#;
    let settings = format!("sinks.hook = {{}}\n[sinks.out]\n{}", sink(rabbitmq, "relayed"));
    let app = Project::new(Sqlite, schema, "outbox { relay: poll; relay-headers: CC, note }").await;
    let app = app.with(&settings).serve().await;
    let rows =
        "('a', '1', 'big', '{}', NULL, hex(zeroblob(100000))), ('b', '1', '{op}.*.# é' || char(0), '{}', 'x', 'y')";
    app.db.run(&format!(r#"INSERT INTO outbox (id, aggregate_id, type, payload, "CC", note) VALUES {rows}"#)).await;
    app.db.await_count("outbox WHERE id = 'b' AND published_at IS NOT NULL", 1).await;
    assert_contains(&app.log(), &["the event is dead", "headers are larger than a frame"]);
    let messages = rabbitmq.take("relayed").await;
    let [message] = &messages[..] else { panic!("{} messages", messages.len()) };
    assert_eq!(message.routing_key.as_str(), "{op}.*.# é_");
    let headers = message.properties.headers().as_ref().unwrap().inner();
    assert_eq!(Vec::from_iter(headers.keys().map(|name| name.as_str())), ["note"]);
}
