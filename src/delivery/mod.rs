//! Gets events from a source to the sinks: routing, order, retries, dead letters and leases.
//!
//! The decisions are made by two state machines that do no I/O and read no clock, so that `simulation` can run them
//! through seeded faults:
//!
//! - A `Scheduler` for each sink decides what it is sent, retried and parked.
//! - A `Router` for each polled table owns the schedulers. It shares the reads, the leases and the acknowledgements
//!   among them.
//!
//! `polled` carries out a router's commands. The log is read once into a buffer, by one instance, so it needs no router:
//! `log` carries out one scheduler's commands against that buffer.
//!
//! # States of an event at one sink
//!
//! | State | Where it is | Next |
//! |---|---|---|
//! | Unread | In the source | In memory, parked, or finished if the sink filters it out |
//! | In memory | In its key's queue in the scheduler, or in a request | Finished, parked or dead |
//! | Parked | In a delivery row, after a failure or behind an event that waits | Finished or dead, once it is due |
//! | Dead | In a delivery row | Parked by a replay, or finished by a discard |
//! | Finished | Accepted or filtered out | Dispatched, once every sink has finished it |
//!
//! # Invariants
//!
//! - A key has at most one request in flight at a sink, and only on the instance whose lease owns its shard.
//! - A key's unfinished events are either all parked or none is, so their order survives a crash.
//! - What a sink has done with a key's events is stored in their order.
//! - A shard passes to another lease only when nothing of it is in flight or unstored.

mod clock;
mod instrumented;
pub mod log;
mod poll_timer;
pub mod polled;
mod router;
mod scheduler;
#[cfg(test)]
mod simulation;

use tokio::task::{JoinError, JoinSet};

pub use instrumented::InstrumentedSink;

/// How many reports are handled before the timers and signals get a turn, which costs more than a report.
const REPORTS_AT_ONCE: usize = 64;

/// Returns `first`, and then the reports of the other tasks that have ended.
fn ready_reports<T: 'static>(first: Option<Result<T, JoinError>>, tasks: &mut JoinSet<T>) -> Vec<Result<T, JoinError>> {
    first.into_iter().chain(std::iter::from_fn(|| tasks.try_join_next())).take(REPORTS_AT_ONCE).collect()
}
