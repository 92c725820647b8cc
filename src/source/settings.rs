//! The configuration, rules and model that the sources use, and which columns must be kept out of events.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use serde::{Deserialize, Serialize};

use super::backfill::BackfillStores;
use crate::config::Config;
use crate::error::Result;
use crate::model::subscription::Subscription;
use crate::model::{Model, Table};
use crate::rules::Rules;
use crate::store::Store;

/// A reload replaces these as a whole.
pub struct CaptureSettings {
    pub config: Arc<Config>,
    pub rules: Arc<Rules>,
    pub model: Arc<Model>,
    /// The subscription in the rules' `:root`, which applies to every sink.
    pub subscription: Subscription,
    /// Each sink's own subscription, by sink name.
    pub subscriptions: BTreeMap<String, Arc<Subscription>>,
    /// The files were reloaded on SIGHUP, so an operator has confirmed what they expose.
    pub is_reloaded: bool,
    /// The database that `model` describes.
    pub store: Arc<dyn Store>,
    pub backfills: BackfillStores,
    /// The latest `Database::schema_version` that is known to have the model's catalog.
    pub schema_version: AtomicI64,
    /// The latest time at which the database still had that version, in microseconds since the Unix epoch.
    pub unchanged_at: AtomicI64,
}

/// Identifies a guarded (hidden, redacted, encrypted or tenant) column across renames. Stored in the log's checkpoint.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct GuardedColumn {
    table: String,
    column: String,
    object_id: Option<i64>,
    number: Option<i16>,
}

impl GuardedColumn {
    pub fn missing_message(column: &str) -> String {
        format!(
            "the hidden, redacted, encrypted or tenant column `{column}` is gone: \
             if it was renamed, add the new name to the rule; then send SIGHUP"
        )
    }

    pub fn stop_reason(&self) -> String {
        Self::missing_message(&format!("{}.{}", self.table, self.column))
    }
}

impl CaptureSettings {
    /// Returns whether the log is decoded to the same events under `other`, which has the same model and other sinks.
    pub fn decodes_like(&self, other: &Self) -> bool {
        let needs = |settings: &Self, table: &Table| {
            let any =
                |test: fn(&Subscription, &Table) -> bool| settings.subscriptions.values().any(|it| test(it, table));
            let secrets = Vec::from_iter(settings.secret_columns(table).map(str::to_owned));
            (secrets, any(Subscription::needs_tenant_of), any(Subscription::filters_data_of))
        };
        self.model.tables.iter().all(|table| needs(self, table) == needs(other, table))
    }

    pub fn schema_version(&self) -> i64 {
        self.schema_version.load(Ordering::Relaxed)
    }

    /// Call when a later version turns out to have the same catalog, as after a change of a publication.
    pub fn accept_schema_version(&self, version: i64) {
        self.schema_version.store(version, Ordering::Relaxed);
    }

    pub async fn current_schema_version(&self) -> Result<i64> {
        let asked_at = jiff::Timestamp::now().as_microsecond();
        let version = self.store.database().schema_version(&self.rules.schemas()).await?;
        if version == self.schema_version() {
            self.unchanged_at.fetch_max(asked_at, Ordering::Relaxed);
        }
        Ok(version)
    }

    pub async fn has_schema_changed(&self) -> Result<bool> {
        Ok(self.current_schema_version().await? != self.schema_version())
    }

    /// Returns the columns that are hidden, encrypted, or redacted for some sink.
    pub fn secret_columns<'a>(&'a self, table: &'a Table) -> impl Iterator<Item = &'a str> {
        let is_secret = |(at, name): &(usize, &str)| {
            table.hidden_columns[*at]
                || table.guards.encrypted.contains_key(at)
                || self.subscriptions.values().any(|it| it.redacts(table, name))
        };
        table.column_names().enumerate().filter(is_secret).map(|(_, name)| name)
    }

    /// Returns the secret columns and the tenant column.
    pub fn guarded_columns<'a>(&'a self, table: &'a Table) -> impl Iterator<Item = &'a str> {
        self.secret_columns(table).chain(table.tenant.map(|column| &*table.columns[column].name))
    }

    pub fn guarded_identities<'a>(&'a self, table: &'a Table) -> impl Iterator<Item = GuardedColumn> {
        self.guarded_columns(table).map(|name| GuardedColumn {
            table: table.aggregate.clone(),
            column: name.to_owned(),
            object_id: table.object_id,
            number: table.column_named(name).and_then(|column| column.number),
        })
    }

    /// Returns the table that now exposes the column, if the table or the column was renamed and no rule guards it.
    pub fn table_exposing(&self, earlier: &GuardedColumn) -> Option<&Table> {
        let table = self.model.table_by_object_id(earlier.object_id)?;
        let name = &table.column_numbered(earlier.number?)?.name;
        let is_renamed = (&table.aggregate, name) != (&earlier.table, &earlier.column);
        let is_shown = !table.is_hidden || table.has_events();
        (is_renamed && is_shown && !self.guarded_columns(table).any(|it| it == name)).then_some(table)
    }

    /// Returns a guarded column that `new` exposes, or that is missing from `new` and so may have been renamed.
    pub fn secret_lost_in(&self, new: &Self) -> Option<GuardedColumn> {
        let tables = self.model.tables.iter().filter(|table| table.history_of.is_none());
        tables.flat_map(|table| self.guarded_identities(table)).find(|it| {
            let is_gone = new.model.table_named(&it.table).is_some_and(|now| now.column_named(&it.column).is_none());
            is_gone || new.table_exposing(it).is_some()
        })
    }
}
