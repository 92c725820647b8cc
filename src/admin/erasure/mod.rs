//! Erases rows' values from everything that Afterword stores, and leaves their keys.
//!
//! An erasure works in rounds. Each one searches every store, and rewrites what still has values. It has succeeded
//! only when a round finds nothing, which also catches whatever an undo, a release or a retry has copied meanwhile.
//! Every step can be repeated, so an interrupted erasure is finished by running it again.
//!
//! - `rows` knows which rows are erased, by their `keys`, and `cascade` adds those that reference them. `layouts` knows
//!   how a record of any age names its table and its columns, `matching` decides whether it is about one of the rows,
//!   and `images` removes the values from its JSON. None of them does I/O.
//! - `live` looks the rows up in their own tables.
//! - `tables` searches and rewrites the outbox, the history, the API's change sets and the stored answers, and `log`
//!   does the same for a log capture.
//! - `unsent` takes the events that sinks still wait for out of delivery.
//! - `records` leaves the record, and `report` tells the operator.

mod cascade;
mod images;
mod keys;
mod layouts;
mod live;
mod log;
mod matching;
mod record_tables;
mod records;
mod report;
mod rows;
mod scan;
mod tables;
mod unsent;

use super::Operator;
use crate::db::{Database, Deadline};
use crate::error::{Code, Error, Result};
use crate::model::catalog::Catalog;
use crate::source::Sources;
use crate::undo::LogUndo;
use keys::{comparable_key, key_columns};
use live::LiveRows;
use log::FoundInLog;
use records::OpenRecord;
use report::{StoreCounts, StoreKind};
use rows::ErasedRows;
use tables::FoundInTables;
use unsent::UnsentEvents;

pub use records::ErasureRecords;
pub use report::ErasureReport;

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
    /// Goes on despite `ErasureReport::reason_to_force`.
    pub is_forced: bool,
    pub is_dry_run: bool,
    pub user: &'a str,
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
        let of_no_table = self.records_of_no_table(&rows).await?;
        for round in 0..MAX_ROUNDS {
            let found = self.search(&mut rows, &mut record, round == 0).await?;
            let operator = Operator::as_viewer(self.sources, None).await?;
            let unsent = UnsentEvents::find(&operator, &rows, &found).await?;
            report.add(&found.counts, &unsent);
            report.rows = rows.count_by_table();
            report.ambiguous_tables = rows.ambiguous_tables();
            report.unreachable = self.unreachable(&rows, &found, &of_no_table);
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
                let advice = if report.ambiguous_tables.is_empty() {
                    "wait for their delivery, or add `--force` to give them up"
                } else {
                    "add `--force` to erase those too"
                };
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
    async fn search(&self, rows: &mut ErasedRows<'a>, record: &mut OpenRecord<'_>, is_first: bool) -> Result<Found> {
        self.await_log(rows).await?;
        self.look_up(rows).await?;
        loop {
            let known = rows.discoveries();
            record.add_erased_children(rows).await?;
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
}
