//! A Kafka topic as a destination. Tansu checks SCRAM logins but does not speak TLS, so a gateway terminates that.
//! It has no quota to fill, and `crate::kafka` covers the refusals of a cluster.

use rdkafka::Message;
use rdkafka::message::Headers;
use serde_json::Value;

use super::{Contents, Destination, Login, add_event_with_long_name};
use crate::kafka::{PARTITIONS, records};
use crate::support::{App, Gateway, PASSWORD, Tansu};

const TOPIC: &str = "counters";

struct Topic {
    broker: Tansu,
    tls: Gateway,
    is_secure: bool,
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn conforms() {
    let broker = Tansu::with_topic(TOPIC, PARTITIONS).await;
    let tls = Gateway::tls(&broker.server.address()).await;
    super::run(&mut Topic { broker, tls, is_secure: false }).await;
}

impl Destination for Topic {
    const TOO_LARGE: Option<&str> = Some("larger than");
    const WRONG_PASSWORD: Option<&str> = Some("auth");
    // After a timeout the client raises its epoch, which crashes Tansu.
    const CAN_HANG: bool = false;

    fn settings(&self) -> String {
        format!("type = 'kafka'\nbrokers = '{}'\ntopic = '{{table}}'", self.broker.server.address())
    }

    async fn contents(&mut self) -> Contents {
        if self.is_secure {
            self.broker.server.crash();
            self.broker.start().await;
        }
        let mut events = Vec::new();
        for record in records(&self.broker.server.address(), TOPIC).await {
            let event: Value = serde_json::from_slice(record.payload().unwrap()).unwrap();
            let header = record.headers().unwrap().get(0);
            assert_eq!(record.key(), event["subject"].as_str().map(str::as_bytes));
            assert_eq!((header.key, header.value), ("content-type", Some(&b"application/cloudevents+json"[..])));
            events.push(event);
        }
        Contents::Events(events)
    }

    async fn crash(&mut self) -> Option<&'static str> {
        self.broker.server.crash();
        None
    }

    async fn start(&mut self) {
        self.broker.start().await;
    }

    async fn add_undeliverable(&mut self, app: &App) -> Option<&'static str> {
        add_event_with_long_name(app).await;
        Some("topic is too long")
    }

    async fn secure(&mut self) -> bool {
        let address = self.broker.server.address();
        self.broker
            .server
            .run(&format!("tansu user create --broker tcp://{address} --mechanism scram512 ann {PASSWORD}"));
        self.broker.server.crash();
        self.broker.start_behind(&format!("localhost:{}", self.tls.port), "--authentication").await;
        self.is_secure = true;
        true
    }

    fn secure_settings(&self, Login { host, authority, password }: &Login) -> String {
        format!(
            "brokers = '{host}:{}'
             [sinks.out.properties]
             broker.address.family = 'v4'
             security.protocol = 'SASL_SSL'
             ssl.ca.location = '{authority}'
             sasl = {{ mechanism = 'SCRAM-SHA-512', username = 'ann', password = '{password}' }}",
            self.tls.port
        )
    }
}
