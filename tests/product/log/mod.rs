//! `capture: log` and `relay: log`, on PostgreSQL.

mod alterations;
pub mod consumer;
mod copying;
mod debezium;
mod deferred_keys;
mod delivery;
mod encodings;
mod events;
mod identities;
mod large_values;
pub mod leaks;
mod moved_secrets;
mod partitions;
mod recovery;
mod relaying;
mod reloading;
mod resyncs;
mod schemas;
mod setup;
mod slots;
mod snapshots;

use serde_json::Value;

use crate::support::{App, Engine, Project};

pub const ITEMS: &str =
    "CREATE TABLE items (id integer PRIMARY KEY, n integer); CREATE TABLE others (id integer PRIMARY KEY, n integer)";
pub const LOG_ALL: &str = "* { capture: log; emit-events: insert, update, delete }";

async fn items(settings: &str) -> App {
    Project::logged(ITEMS, LOG_ALL).await.with(settings).serve().await
}

pub async fn logged(engine: Engine, schema: &str, rules: &str) -> Project {
    if engine == Engine::Mysql { Project::binlogged(schema, rules).await } else { Project::logged(schema, rules).await }
}

async fn is_at_least(project: &Project, version: u32) -> bool {
    project.db.count(&format!("pg_settings WHERE name = 'server_version_num' AND setting >= '{version}'")).await == 1
}

pub fn op(event: &Value) -> &str {
    event["type"].as_str().unwrap().rsplit('.').next().unwrap()
}

/// Formats each event as `op subject data`. Sorts by table and key, and keeps the order of arrival within a key.
pub fn summaries(mut events: Vec<Value>) -> Vec<String> {
    events.sort_by_key(|event| (event["source"].to_string(), event["subject"].to_string()));
    events.iter().map(summary).collect()
}

pub fn summary(event: &Value) -> String {
    format!("{} {} {}", op(event), event["subject"].as_str().unwrap_or("-"), event["data"]).replace('"', "")
}

/// Returns the `summaries` of a resync of one table, plus those of a second, empty table if `beside_empty`.
pub fn resynced(reads: &[&str], beside_empty: bool) -> Vec<String> {
    let markers = ["resync-begin - null", "resync-end - null"];
    let all = reads.iter().chain(&markers).chain(markers.iter().filter(|_| beside_empty));
    all.map(|summary| summary.to_string()).collect()
}

/// Runs the script, and returns the summaries of the next `count` events.
pub async fn after(app: &App, script: &str, count: usize) -> Vec<String> {
    app.db.run(script).await;
    summaries(app.receiver.await_accepted(count).await)
}

pub async fn restart_unready(app: &mut App) {
    app.process.kill();
    app.process = app.spawn();
    app.url = app.process.await_log("listening on ").await;
}
