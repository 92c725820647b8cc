//! The benchmark harness: databases, processes, clients and meters that the workloads share.

mod brokers;
mod client;
mod meter;
pub mod peers;
mod process;
mod receiver;
mod search_engine;
mod setup;
mod sql;
mod workspace;

pub use brokers::Broker;
pub use client::Client;
pub use meter::{Meter, Sample, processor_time};
pub use process::{Process, Server, output_of};
pub use receiver::{Receiver, STUCK_KEY};
pub use search_engine::SearchEngine;
pub use setup::Setup;
pub use sql::{Engine, Sql};
pub use workspace::{CONNECTIONS, EVENTS_FILE, FILE_SINK, NO_SINK, NO_SNAPSHOT, Workspace};

use std::time::Duration;

const TIMEOUT: Duration = Duration::from_mins(5);
