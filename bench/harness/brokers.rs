//! A message broker that stores its data on disk: a NATS server, or Tansu for Kafka.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::{Process, TIMEOUT};

pub struct Broker {
    pub address: String,
    _process: Process,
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

    fn start(line: &str) -> Result<Self> {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let directory = tempfile::tempdir()?;
        let line = line.replace("{port}", &address.port().to_string());
        let words = Vec::from_iter(line.split(' '));
        let process = Process::start(Command::new(words[0]).args(&words[1..]).current_dir(&directory))?;
        let started = Instant::now();
        while TcpStream::connect(address).is_err() {
            ensure!(started.elapsed() < TIMEOUT, "{} did not start", words[0]);
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(Self { address: address.to_string(), _process: process, _directory: directory })
    }
}
