//! The workloads. `docs/performance.md` describes the method of each.

pub mod aged;
pub mod any_writer;
pub mod batch;
pub mod binlog;
pub mod brokers;
pub mod change_sets;
pub mod console;
pub mod delivery;
pub mod drain;
pub mod erasure;
pub mod growth;
pub mod latency;
mod load;
pub mod log;
pub mod outage;
pub mod queues;
pub mod reads;
pub mod search;
pub mod sinks;
pub mod snapshot;
pub mod writes;
