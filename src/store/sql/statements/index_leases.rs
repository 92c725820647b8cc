//! The statements on one search index's row in the table of index leases.

use std::marker::PhantomData;
use std::time::Duration;

use super::expiry;
use crate::db::sql::typed::Typed;
use crate::db::sql::{Dialect, NewRows, Query, Upsert};
use crate::runtime::instance::LeaseOwner;

pub struct IndexLeaseSql<D> {
    table: String,
    index: i64,
    /// A hash of what this process writes to the index.
    definition: i64,
    dialect: PhantomData<fn() -> D>,
}

impl<D: Dialect> IndexLeaseSql<D> {
    pub fn new(table: String, index: i64, definition: i64) -> Self {
        Self { table, index, definition, dialect: PhantomData }
    }

    pub fn insert_if_missing(&self) -> Query<D> {
        let text = D::upsert(&Upsert {
            table: &self.table,
            key: "index_id",
            columns: "index_id, version, instance_id, expires_ms, definition, generation",
            rows: NewRows::One(&format!("{}, 0, 0, 0, 0, 0", self.index)),
            changes: None,
        });
        Query::command(text, Vec::new())
    }

    /// Selects no row if the index has another definition.
    pub fn generation(&self) -> Typed<D, i64> {
        let Self { table, index, definition, .. } = self;
        Typed::new(
            format!("SELECT generation FROM {table} WHERE index_id = {index} AND definition = {definition}"),
            Vec::new(),
        )
    }

    pub fn set_definition(&self) -> Query<D> {
        let Self { table, index, .. } = self;
        Query::command(format!("UPDATE {table} SET {} WHERE index_id = {index}", self.new_definition()), Vec::new())
    }

    /// A SET list. MySQL assigns from left to right, so `definition` comes last.
    fn new_definition(&self) -> String {
        let definition = self.definition;
        format!(
            "generation = generation + CASE WHEN definition = {definition} THEN 0 ELSE 1 END, definition = {definition}"
        )
    }

    /// Updates one row if the lease has expired, or belongs to a dead instance. The version is at least the time in
    /// microseconds, so that it does not go back with a database that is restored.
    pub fn acquire(&self, owner: &LeaseOwner, ttl: Duration) -> Query<D> {
        let Self { table, index, .. } = self;
        let mut params = Vec::new();
        let text = format!(
            "UPDATE {table} SET version = CASE WHEN version < ({now}) * 1000 THEN ({now}) * 1000 ELSE version + 1 END, \
               instance_id = {instance}, expires_ms = {expiry}, {new_definition} \
             WHERE index_id = {index} AND (expires_ms <= {now} OR {is_dead})",
            now = D::NOW_MILLIS,
            new_definition = self.new_definition(),
            instance = D::integer(&mut params, owner.instance),
            expiry = expiry::<D>(ttl),
            is_dead = D::in_list(&mut params, "instance_id", &owner.known_dead),
        );
        Query::command(text, params)
    }

    /// Selects the lease's version and instance.
    pub fn current(&self) -> Typed<D, (i64, i64)> {
        Typed::new(
            format!("SELECT version, instance_id FROM {} WHERE index_id = {}", self.table, self.index),
            Vec::new(),
        )
    }

    pub fn renew(&self, version: i64, ttl: Duration) -> Query<D> {
        self.set_expiry(version, &expiry::<D>(ttl))
    }

    pub fn release(&self, version: i64) -> Query<D> {
        self.set_expiry(version, "0")
    }

    /// Updates one row, or none if another process has taken the lease.
    fn set_expiry(&self, version: i64, expiry: &str) -> Query<D> {
        let Self { table, index, .. } = self;
        let mut params = Vec::new();
        let version = D::integer(&mut params, version);
        Query::command(
            format!("UPDATE {table} SET expires_ms = {expiry} WHERE index_id = {index} AND version = {version}"),
            params,
        )
    }
}
