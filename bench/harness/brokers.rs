//! A message broker that stores its data on disk: a NATS server, Tansu for Kafka, RabbitMQ or Redis.

#[path = "../../tests/product/support/rabbitmq_node.rs"]
mod rabbitmq_node;

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::{Process, TIMEOUT};

pub struct Broker {
    pub address: String,
    _process: Process,
    _port_mapper: Option<Process>,
    _directory: TempDir,
}

impl Broker {
    pub fn nats() -> Result<Self> {
        Self::start("nats-server -a 127.0.0.1 -p {port} -js -sd store")
    }

    pub fn kafka() -> Result<Self> {
        Self::start(
            "tansu broker --listener-url tcp://127.0.0.1:{port} --advertised-listener-url tcp://127.0.0.1:{port} \
             --storage-engine sqlite://tansu.db",
        )
    }

    /// Syncs its log before it answers, as the file sink does.
    pub fn redis() -> Result<Self> {
        Self::start("redis-server --bind 127.0.0.1 --port {port} --appendonly yes --appendfsync always")
    }

    /// Takes the login `guest`.
    pub fn rabbitmq() -> Result<Self> {
        let [amqp, epmd, distribution] = free_ports()?;
        let ports = rabbitmq_node::Ports { amqp, epmd, distribution };
        let directory = tempfile::tempdir()?;
        let port_mapper = Process::start(&mut rabbitmq_node::port_mapper(&ports))?;
        let broker = Self::run(&mut rabbitmq_node::node(directory.path(), &ports, "")?, amqp, directory)?;
        Ok(Self { _port_mapper: Some(port_mapper), ..broker })
    }

    fn start(line: &str) -> Result<Self> {
        let [port] = free_ports()?;
        let line = line.replace("{port}", &port.to_string());
        let words = Vec::from_iter(line.split(' '));
        Self::run(Command::new(words[0]).args(&words[1..]), port, tempfile::tempdir()?)
    }

    fn run(command: &mut Command, port: u16, directory: TempDir) -> Result<Self> {
        let address = format!("127.0.0.1:{port}");
        let process = Process::start(command.current_dir(&directory))?;
        let started = Instant::now();
        while TcpStream::connect(&address).is_err() {
            ensure!(started.elapsed() < TIMEOUT, "{:?} did not start", command.get_program());
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(Self { address, _process: process, _port_mapper: None, _directory: directory })
    }
}

fn free_ports<const COUNT: usize>() -> Result<[u16; COUNT]> {
    let mut ports = [0; COUNT];
    let mut listeners = Vec::new();
    for port in &mut ports {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        *port = listener.local_addr()?.port();
        listeners.push(listener);
    }
    Ok(ports)
}
