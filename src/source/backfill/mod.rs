//! Backfills: sending a table's existing rows to one sink, as `read` events.
//!
//! A request is a row of a system table (`store::Backfill`), which also records its progress. `runner` takes each
//! backfill through its phases, for either capture: `source::log` reads the rows with a snapshot, and
//! `admin::backfill` copies them into the outbox.
//!
//! Invariant: `resync-begin` is accepted before the first row is read. `resync-end` is sent only once the sink has
//! accepted every row, and every change that was held during the read has been released or undone. If the
//! sink may have missed an event in between, the backfill starts over.

mod runner;

use super::log::LogCapture;
use super::{CaptureSettings, EventTable, SourceKind, Sources};
use crate::error::{Error, Result};
use crate::event::{Op, stable_hash};
use crate::model::Table;
use crate::store::{Backfill, Backfills};

pub use runner::{BackfillSource, Job, Outcome, Undelivered, WAITS_FOR_SINK, run};

/// Each is `None` unless its capture is in use.
pub struct BackfillStores {
    pub outbox: Option<Backfills>,
    pub log: Option<Backfills>,
}

impl CaptureSettings {
    pub fn backfills_of(&self, table: &Table) -> Result<&Backfills> {
        let store = if table.logged().is_some() { &self.backfills.log } else { &self.backfills.outbox };
        store.as_ref().ok_or_else(|| Error::unavailable("there is no table for backfills: run `afterword migrate`"))
    }

    pub fn new_backfill(&self, sink: &str, table: &Table) -> Backfill {
        Backfill::new(self.config.name.as_deref().unwrap_or_default(), sink, &table.aggregate)
    }

    pub fn owns(&self, backfill: &Backfill) -> bool {
        backfill.deployment == self.config.name.as_deref().unwrap_or_default()
    }

    /// Returns a hash of what decides which of the table's events the sink gets, and what a cursor means.
    fn backfill_basis(&self, sink: &str, table: &Table, continuity: &str) -> i64 {
        let conditions = Vec::from_iter(self.subscriptions.get(sink).into_iter().flat_map(|it| it.row_conditions()));
        let key = table.columns_at(table.row_key());
        let key = Vec::from_iter(key.iter().map(|it| (&it.name, it.number, &it.sql_type, &it.collation, &it.labels)));
        let fields = table.events.iter().flat_map(|rule| &rule.fields);
        let key_fields = Vec::from_iter(fields.filter(|field| field.is_key).map(|field| &field.name));
        let ops = Op::ALL.map(|op| table.events.as_ref().is_some_and(|rule| rule.ops.contains(&op)));
        let tenant = table.tenant_column().map(|column| &column.name);
        let identity = (table.object_id, table.hash_name());
        stable_hash([continuity, &serde_json::json!([conditions, identity, key, key_fields, ops, tenant]).to_string()])
    }

    /// Returns the backfill's table, if the backfill is this deployment's and its sink and table are still configured.
    pub fn backfilled_table(&self, backfill: &Backfill) -> Option<&Table> {
        let is_own = self.owns(backfill);
        let is_listed = self.subscriptions.get(&backfill.sink)?.lists(&backfill.table);
        self.model.table_named(&backfill.table).filter(|table| is_own && is_listed && table.events.is_some())
    }
}

impl Sources {
    /// Returns the tables that can be backfilled to the sink. A relay is none of them, since its rows are messages.
    pub fn backfillable_tables(&self, sink: &str) -> Vec<&Table> {
        let Some(subscription) = self.settings.subscriptions.get(sink) else { return Vec::new() };
        let with_events = self.settings.model.tables.iter().filter(|it| it.events.is_some() && it.relay.is_none());
        with_events
            .filter(|table| subscription.may_select_rows_of(table) && !subscription.only_includes(table))
            .collect()
    }

    /// For a sink that backfills itself. Requests a backfill of each of the tables, given as `schema.table` with a
    /// fingerprint, unless it has had one with that fingerprint and cannot have missed an event since. A new request
    /// replaces any that is running. If nothing has changed, this costs three small reads for each capture.
    pub async fn ensure_backfills(&self, sink: &str, tables: &[(&str, i64)]) -> Result<()> {
        let settings = &self.settings;
        for events in self.event_tables().filter(|events| events.kind != SourceKind::Relay) {
            let is_logged = events.kind == SourceKind::Log;
            let store = if is_logged { &settings.backfills.log } else { &settings.backfills.outbox };
            let Some((store, scope)) = store.as_ref().zip(events.sinks.iter().find(|it| it.name == sink)) else {
                continue;
            };
            let log = self.monitored_log().map(|log| &**log);
            let Some(continuity) = continuity(events, log, scope.id).await? else { continue };
            let is_captured_here = |name: &str| {
                settings
                    .model
                    .table_named(name)
                    .is_some_and(|it| it.events.is_some() && it.logged().is_some() == is_logged)
            };
            let deployment = settings.config.name.as_deref().unwrap_or_default();
            let mut stored = store.all().await?;
            stored.retain(|it| it.deployment == deployment && it.sink == sink);
            for &(table, fingerprint) in tables.iter().filter(|(table, _)| is_captured_here(table)) {
                let fingerprint = Some(stable_hash([&*fingerprint.to_string(), &events.name, &continuity]));
                let new = Backfill { fingerprint, ..Backfill::new(deployment, sink, table) };
                let is_outdated = |stored: Option<&Backfill>| stored.is_none_or(|it| it.fingerprint != fingerprint);
                if is_outdated(stored.iter().find(|it| it.table == table)) {
                    store.replace(&new, |stored| Ok(is_outdated(stored).then(|| new.clone()))).await?;
                }
            }
            // The sink misses the events of its former tables, so one that comes back needs another backfill.
            let is_former =
                |it: &&Backfill| it.fingerprint.is_some() && tables.iter().all(|(name, _)| *name != it.table);
            for former in stored.iter().filter(is_former) {
                store
                    .replace(former, |stored| Ok(stored.map(|it| Backfill { fingerprint: None, ..it.clone() })))
                    .await?;
            }
        }
        Ok(())
    }
}

/// Returns a text that changes when the sink may have missed events of this capture, or got some that the database has
/// lost. `None` until the capture has begun and has registered the sink.
async fn continuity(events: &EventTable, log: Option<&LogCapture>, sink: i64) -> Result<Option<String>> {
    let registered = events.stores.admin.sinks().await?.into_iter().find(|it| it.id == sink && it.is_active);
    let epoch = match (&events.epochs, log) {
        (Some(epochs), _) => {
            let diverged = epochs.list().await?.into_iter().rfind(|epoch| epoch.divergence.is_some());
            Some(diverged.map_or(0, |epoch| epoch.number.cast_unsigned()))
        }
        (None, Some(log)) => log.epoch().await?,
        (None, None) => None,
    };
    Ok(registered.zip(epoch).map(|(sink, epoch)| format!("{}/{epoch}", sink.added_at.unwrap_or(0))))
}
