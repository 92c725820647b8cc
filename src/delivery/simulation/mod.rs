//! Runs the real router, schedulers and cursor against a simulated database and sinks, in simulated time.

mod checker;
mod database;
mod faults;
mod routing;
mod scenarios;
mod world;
