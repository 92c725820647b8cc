//! Runs the real scheduler, leases and cursor against a made-up database and sink, in made-up time.

mod checker;
mod database;
mod faults;
mod scenarios;
mod world;
