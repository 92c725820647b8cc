//! What an erasure tells the operator: its counts, why it needs `--force`, and what it cannot reach.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::rows::ErasedRows;
use super::unsent::UnsentEvents;
use super::{Eraser, Found};
use crate::admin::count_events;
use crate::model::system_tables::{RETRY_STORE, retry_store_name};
use crate::problem::quoted;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum StoreKind {
    Outbox,
    RetryStore,
    Journal,
    History,
    ChangeSets,
    StoredAnswers,
    CascadeIndexes,
}

impl std::fmt::Display for StoreKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// How many records with values each store has.
#[derive(Default, Serialize)]
pub struct StoreCounts(pub BTreeMap<StoreKind, u64>);

impl StoreCounts {
    pub(super) fn add(&mut self, store: StoreKind, count: usize) {
        if count > 0 {
            *self.0.entry(store).or_default() += count as u64;
        }
    }
}

/// What an erasure did, or would do.
#[derive(Default, Serialize)]
pub struct ErasureReport {
    /// How many rows of each table it covers.
    pub rows: BTreeMap<String, u64>,
    pub stores: StoreCounts,
    /// The unsent events that have nothing left to send.
    pub discarded: u64,
    /// The unsent events of rows that still exist.
    pub unsent_of_existing_rows: u64,
    /// The unsent deletes that sinks outside this configuration wait for.
    pub unsent_deletes_of_other_sinks: u64,
    /// The tables with records that may be another row's.
    pub ambiguous_tables: BTreeSet<String>,
    /// Where else the values may be.
    pub unreachable: Vec<String>,
}

impl ErasureReport {
    pub(super) fn add(&mut self, counts: &StoreCounts, unsent: &UnsentEvents) {
        for (&store, &count) in &counts.0 {
            self.stores.add(store, count as usize);
        }
        self.discarded += unsent.discarded;
        self.unsent_of_existing_rows += unsent.of_existing_rows;
        self.unsent_deletes_of_other_sinks += unsent.for_other_sinks;
    }

    /// Says why the erasure needs `--force`, if it does.
    pub fn reason_to_force(&self) -> Option<String> {
        let mut reasons = Vec::new();
        if self.unsent_of_existing_rows > 0 {
            reasons.push(format!("a row that still exists has {} unsent", count_events(self.unsent_of_existing_rows)));
        }
        if self.unsent_deletes_of_other_sinks > 0 {
            let deletes = count_events(self.unsent_deletes_of_other_sinks);
            reasons.push(format!(
                "a sink outside this configuration waits for {deletes}, and its filter may need the values"
            ));
        }
        if !self.ambiguous_tables.is_empty() {
            let tables = quoted(&self.ambiguous_tables);
            reasons.push(format!(
                "some records of {tables} may be another row's, since a name or a unique value was reused"
            ));
        }
        (!reasons.is_empty()).then(|| reasons.join(", and "))
    }
}

impl Eraser<'_> {
    /// Describes where else the values may be.
    pub(super) fn unreachable(
        &self,
        rows: &ErasedRows,
        Found { live, tables, log, .. }: &Found,
        of_no_table: &[String],
    ) -> Vec<String> {
        let settings = &self.sources.settings;
        let mut places = Vec::new();
        if live.stored > 0 {
            places.push(format!("your own tables, which still have {}", crate::undo::count_rows(live.stored)));
        }
        places.extend(rows.unmatched_records());
        places.extend(rows.unmatched_children());
        for [name, store] in &tables.keyless {
            places.push(format!("the records of `{name}` in `{store}` that have no key"));
        }
        places.extend(log.keyless.iter().map(|name| format!("the events of `{name}` that have only a former key")));
        places.extend(log.dropped.iter().map(|name| format!("the events of `{name}`, which is no present table")));
        places.extend_from_slice(of_no_table);
        for name in &log.indexed.outdated {
            places.push(format!("the cascade index of `{name}`, until `serve` has rebuilt it for these rules"));
        }
        for name in &tables.other_outboxes {
            places.push(format!("the unsent events in `{name}`: run `erase` with that `outbox-table` too"));
        }
        let is_subscribed = |sink: &&String| rows.tables().any(|it| settings.subscriptions[*sink].lists(&it.aggregate));
        let sinks = Vec::from_iter(settings.subscriptions.keys().filter(is_subscribed));
        if !sinks.is_empty() {
            places.push(format!("the files, brokers and receivers behind {}", quoted(sinks)));
        }
        for table in settings.model.tables.iter().filter(|table| table.relay.is_some() && !rows.covers(table)) {
            places.push(format!("the events that your application writes to `{}`", table.aggregate));
        }
        let has_own = self.sources.any_log.is_some() && settings.config.log.state_url.is_none();
        let own = has_own.then(|| retry_store_name(&settings.config.log.slot));
        let of_slots = self.catalog.tables.iter().filter(|table| table.name.starts_with(RETRY_STORE.name));
        if of_slots.filter(|table| table.schema == self.catalog.default_schema).any(|it| Some(&it.name) != own.as_ref())
        {
            places.push("the events of another slot: run `erase` with that deployment's configuration too".into());
        }
        places.extend(self.inaccessible_tables().map(|name| format!("`{name}`, which the role cannot read")));
        places.push("the database's own log, and its backups".into());
        places
    }
}
