//! Erases rows' values from everything that Afterword stores, and leaves their keys.
//!
//! An erasure works in rounds. Each one searches every store, and rewrites what still has values. It has succeeded
//! only when a round finds nothing, which also catches whatever an undo, a release or a retry has copied meanwhile.
//! Every step can be repeated, so an interrupted erasure is finished by running it again.
//!
//! - `rows` knows which rows are erased, by their `keys`. `layouts` knows how a record of any age names its table and
//!   its columns, and `images` removes the values from its JSON. None of them does I/O.
//! - `live` looks the rows up in their own tables.
//! - `tables` searches and rewrites the outbox, the history, the API's change sets and the stored answers, and `log`
//!   does the same for a log capture.
//! - `unsent` takes the events that sinks still wait for out of delivery.
//! - `records` leaves the record.

mod images;
mod keys;
mod layouts;
mod live;
mod log;
mod record_tables;
mod records;
mod rows;
mod scan;
mod tables;
mod unsent;

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Operator, count_events};
use crate::db::{Database, Deadline};
use crate::error::{Code, Error, Result};
use crate::model::catalog::Catalog;
use crate::model::system_tables::{RETRY_STORE, retry_store_name};
use crate::source::Sources;
use crate::undo::LogUndo;
use keys::{comparable_key, key_columns};
use live::LiveRows;
use log::FoundInLog;
use rows::ErasedRows;
use tables::FoundInTables;
use unsent::UnsentEvents;

pub use records::ErasureRecords;

const MAX_ROUNDS: usize = 6;

pub struct Eraser<'a> {
    pub sources: &'a Sources,
    /// That of the captured database.
    pub catalog: &'a Catalog,
    pub log_undo: Option<&'a LogUndo>,
    pub records: ErasureRecords<'a>,
}

pub struct ErasureRequest<'a> {
    pub table: &'a str,
    /// As in an event's subject.
    pub key: &'a str,
    pub cascades: bool,
    /// Also erases the unsent events of rows that still exist.
    pub is_forced: bool,
    pub is_dry_run: bool,
    pub user: &'a str,
}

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
    fn add(&mut self, store: StoreKind, count: usize) {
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
    /// Where else the values may be.
    pub unreachable: Vec<String>,
}

/// The result of one search of all stores.
struct Found {
    live: LiveRows,
    tables: FoundInTables,
    log: FoundInLog,
    counts: StoreCounts,
}

impl<'a> Eraser<'a> {
    fn database(&self) -> &'a dyn Database {
        self.sources.settings.store.database()
    }

    pub async fn erase(&self, request: &ErasureRequest<'_>) -> Result<ErasureReport> {
        let mut rows = self.named_row(request).await?;
        let mut record = self.records.prepare(&mut rows, request).await?;
        let mut report = ErasureReport::default();
        for round in 0..MAX_ROUNDS {
            let found = self.search(&mut rows, round == 0).await?;
            let operator = Operator::as_viewer(self.sources, None).await?;
            let unsent = UnsentEvents::find(&operator, &rows, &found).await?;
            report.add(&found.counts, &unsent);
            report.rows = rows.count_by_table();
            report.unreachable = self.unreachable(&rows, &found);
            let (table, key) = &rows.list[0];
            let is_padded = comparable_key(table, key_columns(table), key).iter().any(|it| it != it.trim());
            if round == 0 && is_padded && found.counts.0.is_empty() && found.live.stored == 0 {
                return Err(Error::bad_input("no row has this key, which begins or ends with white space"));
            }
            if request.is_dry_run {
                return Ok(report);
            }
            if let Some(reason) = report.reason_to_force().filter(|_| !request.is_forced) {
                let state = if round > 0 { "the erasure is not finished" } else { "nothing was erased" };
                let advice = "wait for their delivery, or add `--force` to give them up";
                return Err(Error::new(Code::Conflict, format!("{state}, because {reason}: {advice}")));
            }
            record.add_rows(&rows).await?;
            if found.counts.0.is_empty() {
                operator.resume_after_interruption(request.user).await?;
                return record.finish(&report.stores).await.map(|()| report);
            }
            unsent.withdraw(self, &operator, (&rows, &found), request.user).await?;
            self.rewrite_log(&rows, &found.log).await?;
            self.rewrite_tables(&rows, &found.tables).await?;
        }
        let advice =
            "stop what writes to the row, check that no trigger or policy undoes the erasure, and run it again";
        Err(Error::new(Code::Conflict, format!("values are still stored after {MAX_ROUNDS} passes: {advice}")))
    }

    /// A search can find further rows or keys, whose records it may already have passed. So it is repeated until it
    /// learns nothing new.
    async fn search(&self, rows: &mut ErasedRows<'a>, is_first: bool) -> Result<Found> {
        self.await_log(rows).await?;
        self.look_up(rows).await?;
        loop {
            let known = rows.discoveries();
            let mut counts = StoreCounts::default();
            let log = self.search_log(rows, &mut counts).await?;
            let tables = self.search_tables(rows, is_first, &mut counts).await?;
            // This comes last, or the events of a row that was inserted meanwhile would count as a deleted row's.
            let live = self.look_up(rows).await?;
            if rows.discoveries() == known {
                return Ok(Found { live, tables, log, counts });
            }
        }
    }

    /// The changes that the capture has not stored yet have values too, and so may an undo that is running.
    async fn await_log(&self, rows: &ErasedRows<'_>) -> Result<()> {
        let model = &self.sources.settings.model;
        let Some(log) = self.sources.log().filter(|_| rows.tables().any(|table| table.logged().is_some())) else {
            return Ok(());
        };
        match self.log_undo.filter(|_| model.log_deferrals().next().is_some()) {
            Some(undo) => undo.await_undos(model, Deadline::distant()).await,
            None => log.catch_up(Deadline::distant()).await,
        }
    }

    fn unreachable(&self, rows: &ErasedRows, Found { live, tables, .. }: &Found) -> Vec<String> {
        let settings = &self.sources.settings;
        let mut places = Vec::new();
        if live.stored > 0 {
            places.push(format!("your own tables, which still have {}", crate::undo::count_rows(live.stored)));
        }
        places.extend(rows.unmatched_records());
        for name in &tables.other_outboxes {
            places.push(format!("the unsent events in `{name}`: run `erase` with that `outbox-table` too"));
        }
        let is_subscribed = |sink: &&String| rows.tables().any(|it| settings.subscriptions[*sink].lists(&it.aggregate));
        let sinks = Vec::from_iter(settings.subscriptions.keys().filter(is_subscribed));
        if !sinks.is_empty() {
            places.push(format!("the files, brokers and receivers behind {}", crate::problem::quoted(sinks)));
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

impl ErasureReport {
    fn add(&mut self, counts: &StoreCounts, unsent: &UnsentEvents) {
        for (&store, &count) in &counts.0 {
            self.stores.add(store, count as usize);
        }
        self.discarded += unsent.discarded;
        self.unsent_of_existing_rows += unsent.of_existing_rows;
        self.unsent_deletes_of_other_sinks += unsent.for_other_sinks;
    }

    /// Says why the erasure needs `--force`, if it does.
    pub fn reason_to_force(&self) -> Option<String> {
        match (self.unsent_of_existing_rows, self.unsent_deletes_of_other_sinks) {
            (0, 0) => None,
            (0, deletes) => Some(format!(
                "a sink outside this configuration waits for {}, and its filter may need the values",
                count_events(deletes)
            )),
            (events, _) => Some(format!("a row that still exists has {} unsent", count_events(events))),
        }
    }
}
