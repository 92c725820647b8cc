//! Afterword: reliable change events and reversible writes for the database you already have.
//!
//! The product is the `afterword` command, and [`main`] is this library's only public item.
//! `docs/architecture.md` describes the modules.

// Some of the shared code serves only one of the clients.
#![cfg_attr(not(all(feature = "kafka", feature = "sqlserver")), allow(dead_code, unused_imports))]

mod admin;
mod api;
mod cli;
mod config;
mod db;
mod delivery;
mod deployment;
mod documents;
mod error;
mod event;
mod model;
mod problem;
mod rules;
mod runtime;
mod server;
mod sink;
mod source;
mod store;
mod undo;
mod value;

pub use cli::main;
