//! The store's SQL. Each statement is built by one named function, whose return type says how its rows are read.
//! Nothing here does I/O. `golden/` shows the statements in full for each dialect.
//!
//! Most are methods of `TableSql`, and alias the event table as `t`. Each visits only the rows that it names: a
//! column is written `column + 0` where the planner must not use an index on it. This file has the statements that
//! concern no particular event table, and `epochs/statements.rs` has those of the epochs.

pub mod admin;
mod controls;
pub mod delivery;
pub mod dispositions;
pub mod index_leases;
pub mod leases;
pub mod log;
mod log_sets;
mod marks;
pub mod migration;
pub mod relay;
pub mod retention;
mod rewrites;
pub mod supersessions;
mod table_sql;

use std::time::Duration;

use crate::db::sql::typed::Typed;
use crate::db::sql::{Dialect, Query, join};
use crate::model::catalog::{Column, Table};
use crate::model::system_tables::change_sets::outbox::SUPPRESSED;
use crate::model::system_tables::{FORMAT, LEASES, RELAYS, SINKS};
use crate::value::Kind;

pub use table_sql::{OnFinish, TableSql};

fn bigint_column() -> Column {
    Column::new("", Kind::BigInt, "bigint")
}

fn text_column() -> Column {
    Column::new("", Kind::Text, "text")
}

fn time_column() -> Column {
    Column::new("", Kind::TimestampTz, "timestamptz")
}

pub fn table_name<D: Dialect>(table: &Table) -> String {
    D::table(&table.schema, &table.name)
}

/// The SET list by which an upsert overwrites these columns.
fn overwrite<D: Dialect>(columns: &[&str]) -> String {
    join(columns.iter().map(|column| format!("{column} = {}", D::proposed_value(column))), ", ")
}

pub fn format_version<D: Dialect>(schema: &str) -> Typed<D, Option<i64>> {
    Typed::new(format!("SELECT max(version) FROM {}", D::table(schema, FORMAT.name)), Vec::new())
}

pub fn started_relays<D: Dialect>(schema: &str) -> Typed<D, String> {
    Typed::new(format!("SELECT name FROM {}", D::table(schema, RELAYS.name)), Vec::new())
}

pub fn relay_markers<D: Dialect>(schema: &str) -> Typed<D, (String, Option<String>)> {
    Typed::new(format!("SELECT name, marker FROM {}", D::table(schema, RELAYS.name)), Vec::new())
}

pub fn count_live_leases_by_source<D: Dialect>(schema: &str, deployment: &str) -> Typed<D, (String, i64)> {
    let mut params = Vec::new();
    let [sinks, leases] = [SINKS.name, LEASES.name].map(|name| D::table(schema, name));
    let deployment = D::text(&mut params, deployment);
    let text = format!(
        "SELECT s.outbox, count(l.lease_id) FROM {sinks} s \
         LEFT JOIN {leases} l ON l.sink_id = s.sink_id AND l.expires_ms > {now} \
         WHERE s.deployment = {deployment} GROUP BY s.outbox",
        now = D::NOW_MILLIS,
    );
    Typed::new(text, params)
}

pub fn any_undelivered_event<D: Dialect>(outbox: &Table) -> Typed<D, i64> {
    let mut query = format!("1 FROM {} t WHERE t.dispatched_at IS NULL", table_name::<D>(outbox));
    if outbox.column_named("state").is_some() {
        query += &format!(" AND coalesce(t.state, '') <> '{SUPPRESSED}'");
    }
    Typed::first(1, query, Vec::new())
}

/// Deletes the instance's row from the table of stalls, along with any expired rows.
pub fn delete_stalls<D: Dialect>(table: &str, instance: i64) -> Query<D> {
    let mut params = Vec::new();
    let instance = D::integer(&mut params, instance);
    let now = D::NOW_MILLIS;
    Query::command(format!("DELETE FROM {table} WHERE instance_id = {instance} OR expires_ms <= {now}"), params)
}

pub fn insert_stalls<D: Dialect>(table: &str, instance: i64, deployment: &str, json: &str, ttl: Duration) -> Query<D> {
    let mut params = Vec::new();
    let instance = D::integer(&mut params, instance);
    let [deployment, json] = [deployment, json].map(|text| D::text(&mut params, text));
    let text = format!(
        "INSERT INTO {table} (instance_id, deployment, stalls, expires_ms) \
         VALUES ({instance}, {deployment}, {json}, {expiry})",
        expiry = expiry::<D>(ttl),
    );
    Query::command(text, params)
}

pub fn live_stalls<D: Dialect>(table: &str, deployment: &str) -> Typed<D, String> {
    let mut params = Vec::new();
    let deployment = D::text(&mut params, deployment);
    let now = D::NOW_MILLIS;
    let condition = format!("deployment = {deployment} AND expires_ms > {now}");
    Typed::new(format!("SELECT stalls FROM {table} WHERE {condition} ORDER BY instance_id"), params)
}

/// The time `ttl` from now by the database's clock, in milliseconds.
fn expiry<D: Dialect>(ttl: Duration) -> String {
    format!("{} + {}", D::NOW_MILLIS, ttl.as_millis())
}
