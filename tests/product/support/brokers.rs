//! Message brokers that one test owns: a NATS server, and Tansu for Kafka.

use async_nats::jetstream;
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use serde_json::Value;

use super::{PATIENCE, Server};

pub struct Nats {
    pub server: Server,
}

impl Nats {
    /// `settings` is the server's configuration file.
    pub async fn create(settings: &str) -> Self {
        let mut nats = Self { server: Server::new("KILL") };
        std::fs::write(nats.server.path("nats.conf"), settings).unwrap();
        nats.start().await;
        nats
    }

    pub async fn start(&mut self) {
        let line = format!("nats-server -a 127.0.0.1 -p {} -js -sd store -c nats.conf", self.server.port);
        let command = self.server.command(&line);
        self.server.start(command).await.await_log("Server is ready").await;
    }

    /// Returns the configuration of a sink called `bus`, followed by the keys in `more`.
    pub fn sink(&self, more: &str) -> String {
        format!("[sinks.bus]\ntype = 'nats'\nurl = 'nats://{}'\n{more}", self.server.address())
    }

    pub async fn client(&self) -> async_nats::Client {
        async_nats::connect(self.server.address()).await.unwrap()
    }

    pub async fn messages(&self, stream: &str) -> Vec<jetstream::message::StreamMessage> {
        let stream = jetstream::new(self.client().await).get_stream(stream).await.unwrap();
        let mut messages = Vec::new();
        for sequence in 1..=stream.cached_info().state.last_sequence {
            messages.push(stream.get_raw_message(sequence).await.unwrap());
        }
        messages
    }

    pub async fn events(&self, stream: &str) -> Vec<Value> {
        self.messages(stream).await.iter().map(|message| serde_json::from_slice(&message.payload).unwrap()).collect()
    }
}

pub struct Tansu {
    pub server: Server,
}

impl Tansu {
    pub async fn with_topic(topic: &str, partitions: i32) -> Self {
        let mut tansu = Self { server: Server::new("KILL") };
        tansu.start().await;
        let admin: AdminClient<_> =
            ClientConfig::new().set("bootstrap.servers", tansu.server.address()).create().unwrap();
        let topic = NewTopic::new(topic, partitions, TopicReplication::Fixed(1));
        let options = AdminOptions::new().request_timeout(Some(PATIENCE));
        admin.create_topics([&topic], &options).await.unwrap().remove(0).unwrap();
        tansu
    }

    pub async fn start(&mut self) {
        self.start_behind(&self.server.address(), "").await;
    }

    /// Starts a broker that tells clients to connect to `advertised`. It uses SQLite storage, because Tansu's in-memory
    /// storage skips records.
    pub async fn start_behind(&mut self, advertised: &str, options: &str) {
        let command = self.server.command(&format!(
            "tansu broker --listener-url tcp://{} --advertised-listener-url tcp://{advertised} \
             --storage-engine sqlite://tansu.db {options}",
            self.server.address()
        ));
        self.server.start(command).await;
    }
}
