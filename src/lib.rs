//! Afterword: reliable change events and reversible writes for the database you already have.
//!
//! The product is the `afterword` command, and [`main`] is this library's only public item.
//! `docs/architecture.md` describes the modules.

// Some of the shared code serves only one of the clients.
#![cfg_attr(not(all(feature = "kafka", feature = "sqlserver")), allow(dead_code, unused_imports))]

mod activity;
mod auth;
mod caller;
mod capture;
mod changeset;
mod cipher;
mod cli;
mod config;
mod db;
mod deployment;
mod dispatch;
mod environment;
mod error;
mod event;
mod graphql;
mod http_client;
mod instance;
mod memory;
mod metrics;
mod model;
mod operator;
mod problem;
mod read;
mod rules;
mod server;
mod sink;
mod stall;
mod subscription;
mod value;
mod write;

pub use cli::main;
