//! A RabbitMQ or a Redis that one test owns. Each requires the login of `ann`, and has a second port for TLS.

use lapin::options::{BasicGetOptions, ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions};
use lapin::types::FieldTable;
use lapin::{Channel, Connection, ConnectionProperties, ExchangeKind};
use redis::FromRedisValue;

use super::rabbitmq_node::{self, Ports};
use super::server::free_port;
use super::{Process, Server, certificate, eventually};

/// The password of the user `ann`. A URL must encode it.
pub const PASSWORD: &str = "hunter2@right";

pub fn url_with_login(scheme: &str, password: &str, host: &str, port: u16) -> String {
    format!("{scheme}://ann:{}@{host}:{port}", password.replace('@', "%40"))
}

/// A start takes seven seconds of CPU time, so one test covers all that concerns RabbitMQ.
pub struct RabbitMq {
    pub server: Server,
    pub tls_port: u16,
    ports: Ports,
    settings: String,
    _port_mapper: Process,
}

impl RabbitMq {
    /// `settings` are added to `rabbitmq.conf`.
    pub async fn create(settings: &str) -> Self {
        let server = Server::new("KILL");
        let ports = Ports { amqp: server.port, epmd: free_port(), distribution: free_port() };
        let tls_port = free_port();
        let settings = format!(
            "default_user = ann\ndefault_pass = {PASSWORD}\nlog.console.level = warning\ndisk_free_limit.absolute = 1MB\n\
             listeners.ssl.1 = 127.0.0.1:{tls_port}\nssl_options.certfile = {}\nssl_options.keyfile = {}\n\
             ssl_options.verify = verify_none\n{settings}",
            certificate("server.crt"),
            certificate("server.key"),
        );
        let _port_mapper = Process::spawn(&mut rabbitmq_node::port_mapper(&ports), server.path("epmd.log"));
        let mut rabbitmq = Self { server, tls_port, ports, settings, _port_mapper };
        rabbitmq.start().await;
        rabbitmq
    }

    pub async fn start(&mut self) {
        let command = rabbitmq_node::node(&self.server.path(""), &self.ports, &self.settings).unwrap();
        self.server.start(command).await;
    }

    pub fn url(&self) -> String {
        url_with_login("amqp", PASSWORD, "127.0.0.1", self.server.port)
    }

    pub async fn channel(&self) -> Channel {
        let connect = async || Connection::connect(&self.url(), ConnectionProperties::default()).await.ok();
        eventually("RabbitMQ to accept a login", connect).await.create_channel().await.unwrap()
    }

    /// Creates a topic exchange and a queue, both durable and called `name`, and binds them by each of the patterns.
    pub async fn declare(&self, name: &str, patterns: &[&str], queue_arguments: FieldTable) {
        let (channel, none) = (self.channel().await, FieldTable::default);
        let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
        channel.exchange_declare(name.into(), ExchangeKind::Topic, durable, none()).await.unwrap();
        let durable = QueueDeclareOptions { durable: true, ..Default::default() };
        channel.queue_declare(name.into(), durable, queue_arguments).await.unwrap();
        for &pattern in patterns {
            let options = QueueBindOptions::default();
            channel.queue_bind(name.into(), name.into(), pattern.into(), options, none()).await.unwrap();
        }
    }

    /// Removes and returns the queue's messages.
    pub async fn take(&self, queue: &str) -> Vec<lapin::message::Delivery> {
        let (channel, mut messages) = (self.channel().await, Vec::new());
        while let Some(message) = channel.basic_get(queue.into(), BasicGetOptions { no_ack: true }).await.unwrap() {
            messages.push(message.delivery);
        }
        messages
    }

    /// Evaluates an Erlang expression in the node, which is far quicker than `rabbitmqctl`. It must return `ok`.
    pub fn evaluate(&self, expression: &str) {
        let script = self.server.path("expression");
        std::fs::write(&script, format!("{expression}.\n")).unwrap();
        let mut command =
            self.server.command(&format!("erl_call -address 127.0.0.1:{} -R -e", self.ports.distribution));
        command.env("HOME", self.server.path("")).stdin(std::fs::File::open(script).unwrap());
        let output = command.output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), "{ok, ok}", "{output:?}");
    }
}

pub struct Redis {
    pub server: Server,
    pub tls_port: u16,
}

impl Redis {
    /// `settings` are added to `redis.conf`.
    pub async fn create(settings: &str) -> Self {
        let mut redis = Self { server: Server::new("KILL"), tls_port: free_port() };
        let settings = format!(
            "bind 127.0.0.1\nport {}\nappendonly yes\nappendfsync no\nauto-aof-rewrite-percentage 0\nsave ''\n\
             user default off\nuser ann on >{PASSWORD} ~* +@all\n\
             tls-port {}\ntls-cert-file '{}'\ntls-key-file '{}'\ntls-auth-clients no\n{settings}",
            redis.server.port,
            redis.tls_port,
            certificate("server.crt"),
            certificate("server.key"),
        );
        std::fs::write(redis.server.path("redis.conf"), settings).unwrap();
        redis.start().await;
        redis
    }

    pub async fn start(&mut self) {
        self.server.start(self.server.command("redis-server redis.conf")).await;
        eventually("Redis to load its data", async || self.try_query::<usize>("DBSIZE").ok()).await;
    }

    pub fn url(&self) -> String {
        url_with_login("redis", PASSWORD, "127.0.0.1", self.server.port)
    }

    fn try_query<T: FromRedisValue>(&self, line: &str) -> redis::RedisResult<T> {
        let mut connection = redis::Client::open(self.url())?.get_connection()?;
        redis::Cmd::new().arg(Vec::from_iter(line.split(' '))).query(&mut connection)
    }

    /// `line` is split at spaces.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, line: &str) -> T {
        self.try_query(line).unwrap()
    }

    #[track_caller]
    pub fn run(&self, line: &str) {
        self.query::<redis::Value>(line);
    }

    /// Returns the names and the values of each entry's fields, in one list.
    pub fn entries(&self, stream: &str) -> Vec<Vec<String>> {
        let entries: Vec<redis::Value> = self.query(&format!("XRANGE {stream} - +"));
        entries.into_iter().map(|entry| redis::from_redis_value::<(String, Vec<String>)>(entry).unwrap().1).collect()
    }
}
