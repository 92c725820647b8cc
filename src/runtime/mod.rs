//! Facilities of the process that any module may use: its identity, memory budget, metrics and stall detection.

pub mod activity;
pub mod environment;
pub mod http_client;
pub mod instance;
pub mod memory;
pub mod metrics;
pub mod stall;
