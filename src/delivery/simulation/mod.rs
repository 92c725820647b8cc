//! Deterministic, seeded tests of delivery. They run the real router, schedulers and read cursor against a simulated
//! `database` and simulated sinks, in simulated time. `world` is the harness, and `checker` verifies the guarantees.
//! The tests are in `scenarios` (one kind of failure each), `routing` (several sinks) and `faults` (random failures).

mod checker;
mod database;
mod faults;
mod routing;
mod scenarios;
mod world;
