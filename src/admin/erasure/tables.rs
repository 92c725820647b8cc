//! Searches and rewrites the outboxes, the history tables, the API's change sets, and the stored answers.
//!
//! The tables are found in the catalog and not through the rules, since one keeps its records after its rule is gone.

use std::collections::BTreeSet;

use super::matching::Match;
use super::record_tables::{ID, RecordTable, TABLE, project};
use super::rows::ErasedRows;
use super::scan::{BYTES_PER_PAGE, scan};
use super::{Eraser, StoreCounts, StoreKind};
use crate::api::idempotency::ShownRows;
use crate::db::{Access, Deadline, Filter, Lock, Matching, Page, Select};
use crate::error::{Result, excerpt};
use crate::model::catalog::Table;
use crate::model::system_tables::answers::ANSWERS;
use crate::model::system_tables::change_sets::{DELTAS, REVERSALS, SETS};
use crate::model::system_tables::{HISTORY, OUTBOX, looks_like};
use crate::value::{Row, Value};

const ROWS_PER_TRANSACTION: usize = 256;

/// The records that still have values.
#[derive(Default)]
pub struct FoundInTables {
    records: Vec<(RecordTable, Vec<i64>)>,
    /// Each table of change sets, with the ids of the sets whose deltas are among the `records`.
    sets: Vec<(Table, Vec<Row>)>,
    /// Tables with the keys of some rows, and the columns to set to NULL in those.
    cleared: Vec<(Table, Vec<Row>, &'static [usize])>,
    /// The other outboxes that have unsent events. Only a deployment that delivers those can stop its sinks for them.
    pub other_outboxes: Vec<String>,
    /// The records without a key, as the names of their table and of the system table.
    pub keyless: BTreeSet<[String; 2]>,
}

impl FoundInTables {
    fn of_outbox(&self, outbox: Option<&Table>) -> Option<&(RecordTable, Vec<i64>)> {
        self.records.iter().find(|(it, _)| outbox.is_some_and(|outbox| outbox.full_name() == it.table.full_name()))
    }

    pub fn ids_in(&self, outbox: Option<&Table>) -> &[i64] {
        self.of_outbox(outbox).map_or(&[], |(_, ids)| ids)
    }
}

fn id_rows(ids: &[i64]) -> Vec<Row> {
    ids.iter().map(|&id| vec![Value::Int(id)]).collect()
}

impl Eraser<'_> {
    fn stores(&self) -> impl Iterator<Item = (StoreKind, &Table)> {
        let kinds = [(StoreKind::Outbox, &OUTBOX), (StoreKind::History, &HISTORY), (StoreKind::ChangeSets, &DELTAS)];
        let kinds = kinds.into_iter().chain([(StoreKind::StoredAnswers, &ANSWERS)]);
        kinds.flat_map(move |(store, definition)| {
            let tables = self.catalog.tables.iter().filter(|table| looks_like(self.catalog, table, definition));
            tables.map(move |table| (store, table))
        })
    }

    pub(super) fn inaccessible_tables(&self) -> impl Iterator<Item = String> {
        self.stores().filter(|(_, table)| table.is_inaccessible).map(|(_, table)| table.full_name())
    }

    /// Describes the records whose table is gone, or is none: another program can name an event as it likes.
    pub(super) async fn records_of_no_table(&self, rows: &ErasedRows<'_>) -> Result<Vec<String>> {
        let of_no_table =
            Filter::In(TABLE, rows.present_table_names().into_iter().map(Value::text).collect()).negated();
        let mut places = Vec::new();
        for (store, table) in
            self.stores().filter(|(store, it)| *store != StoreKind::StoredAnswers && !it.is_inaccessible)
        {
            let records = RecordTable::new(self.catalog, store, table);
            let select = Select::filtered(&records.table, &of_no_table, &[TABLE]);
            for row in self.database().read(&Select { page: Some(Page { limit: 1, offset: 0 }), ..select }).await? {
                let (place, name) = (table.full_name(), row[0].as_text().unwrap_or_default());
                places
                    .push(format!("the records in `{place}` that name no present table, such as `{}`", excerpt(&name)));
            }
        }
        Ok(places)
    }

    /// Some answers do not list their rows. Only the first search counts those, or new ones could keep it from ending.
    pub(super) async fn search_tables(
        &self,
        rows: &mut ErasedRows<'_>,
        is_first: bool,
        counts: &mut StoreCounts,
    ) -> Result<FoundInTables> {
        let mut found = FoundInTables::default();
        for (store, table) in self.stores().filter(|(_, table)| !table.is_inaccessible) {
            let count = if store == StoreKind::StoredAnswers {
                self.search_answers(table, rows, is_first, &mut found).await?
            } else {
                self.search_records(store, table, rows, &mut found).await?
            };
            counts.add(store, count);
        }
        Ok(found)
    }

    async fn search_records(
        &self,
        store: StoreKind,
        table: &Table,
        rows: &mut ErasedRows<'_>,
        found: &mut FoundInTables,
    ) -> Result<usize> {
        let records = RecordTable::new(self.catalog, store, table);
        let is_own = self.sources.settings.model.outbox.as_ref().is_some_and(|it| it.full_name() == table.full_name());
        let (mut ids, mut deltas, mut sets) = (Vec::new(), Vec::new(), BTreeSet::new());
        let mut has_left_events = false;
        let of_tables = Filter::In(TABLE, rows.table_names().into_iter().map(Value::text).collect());
        scan(self.database(), &records.table, records.table.columns.len(), of_tables, |cells| {
            let record = records.record(&cells);
            let (origin, images) = (record.origin(), record.all_images());
            rows.follow(origin, &images)?;
            let erased = match rows.identify(origin, &images) {
                Match::Erased(erased) => erased,
                Match::Other => return Ok(()),
                Match::Keyless => {
                    found.keyless.insert([origin.table.to_owned(), table.full_name()]);
                    return Ok(());
                }
            };
            let has_values = record.has_values(&erased.layout);
            if !is_own && record.is_unsent() {
                has_left_events |= has_values;
                return Ok(());
            }
            if has_values {
                rows.note_erased(&erased, &images);
                ids.extend(cells[ID].as_int());
            }
            if store == StoreKind::ChangeSets {
                deltas.extend(cells[ID].as_int());
                sets.extend(record.change_set().filter(|_| has_values));
            }
            Ok(())
        })
        .await?;
        found.other_outboxes.extend(has_left_events.then(|| table.full_name()));

        let beside = |name| self.catalog.table(&table.schema, name).filter(|_| store == StoreKind::ChangeSets);
        found.sets.extend(
            beside(SETS.name).map(|it| (project(self.catalog, it, &["id"], 1), id_rows(&Vec::from_iter(sets)))),
        );
        let mut count = ids.len();
        if let Some(reversals) = beside(REVERSALS.name) {
            count += self.search_reversals(reversals, &deltas, found).await?;
        }
        found.records.push((records, ids));
        Ok(count)
    }

    /// An undo stores the concurrency tokens and the timestamps of the rows that it has restored.
    async fn search_reversals(&self, table: &Table, deltas: &[i64], found: &mut FoundInTables) -> Result<usize> {
        const VALUES: &[usize] = &[2, 3, 4];
        let table =
            project(self.catalog, table, &["row_hash", "delta_id", "first_token", "left_token", "left_times"], 2);
        let has_values = Filter::All(VALUES.iter().copied().map(Filter::IsNull).collect()).negated();
        let mut keys = Vec::new();
        for deltas in id_rows(deltas).chunks(ROWS_PER_TRANSACTION) {
            let select = Select::matching(&table, Matching::on(&[1], deltas), &has_values, &table.key);
            keys.extend(self.database().read(&select).await?);
        }
        let count = keys.len();
        found.cleared.push((table, keys, VALUES));
        Ok(count)
    }

    async fn search_answers(
        &self,
        table: &Table,
        rows: &ErasedRows<'_>,
        includes_unlisted: bool,
        found: &mut FoundInTables,
    ) -> Result<usize> {
        const ANSWER: usize = 3;
        let table = project(self.catalog, table, &["key_hash", "part", "shown_rows", "answer"], 2);
        let is_erased = |table: &str, subject: Option<&str>| {
            (subject.is_some() || includes_unlisted) && rows.may_include(table, subject)
        };
        let mut keys = Vec::new();
        scan(self.database(), &table, ANSWER, Filter::IsNull(ANSWER).negated(), |mut row| {
            let shown = row.pop().and_then(|it| serde_json::from_str::<ShownRows>(&it.into_text()?).ok());
            keys.extend(shown.is_none_or(|shown| shown.any(is_erased)).then_some(row));
            Ok(())
        })
        .await?;
        let count = keys.len();
        found.cleared.push((table, keys, &[ANSWER]));
        Ok(count)
    }

    pub(super) async fn rewrite_tables(&self, rows: &ErasedRows<'_>, found: &FoundInTables) -> Result<()> {
        for (table, ids) in &found.records {
            self.rewrite_records(table, ids, rows).await?;
        }
        for (table, keys, columns) in &found.cleared {
            for keys in keys.chunks(ROWS_PER_TRANSACTION) {
                let nulls = vec![Value::Null; columns.len()];
                let updates = Vec::from_iter(keys.iter().map(|key| [&key[..], &nulls].concat()));
                self.database().update(table, columns, &updates).await?;
            }
        }
        // An undo that read the deltas before they were erased has its set locked. The next round finds what it wrote.
        for (table, sets) in &found.sets {
            for set in sets {
                let matching = Matching::on(&[ID], std::slice::from_ref(set));
                let select =
                    Select { lock: Some(Lock::Row), ..Select::matching(table, matching, Filter::EVERYTHING, &[ID]) };
                let mut waiting = self.database().begin(Access::Write, Deadline::distant()).await?;
                let locked = waiting.select(&select).await;
                waiting.rollback().await;
                locked?;
            }
        }
        Ok(())
    }

    pub(super) async fn rewrite_outbox_events(
        &self,
        rows: &ErasedRows<'_>,
        found: &FoundInTables,
        ids: &[i64],
    ) -> Result<()> {
        match found.of_outbox(self.sources.settings.model.outbox.as_ref()) {
            Some((outbox, _)) => self.rewrite_records(outbox, ids, rows).await,
            None => Ok(()),
        }
    }

    async fn rewrite_records(&self, records: &RecordTable, mut ids: &[i64], rows: &ErasedRows<'_>) -> Result<()> {
        let table = &records.table;
        let columns = Vec::from_iter(0..table.columns.len());
        let written = records.rewritten_columns();
        while !ids.is_empty() {
            let keys = id_rows(&ids[..ids.len().min(ROWS_PER_TRANSACTION)]);
            let select = Select::matching(table, Matching::on(&[ID], &keys), Filter::EVERYTHING, &columns);
            let mut writing = self.database().begin(Access::Write, Deadline::distant()).await?;
            let locked = writing.select(&Select { lock: Some(Lock::Row), max_bytes: BYTES_PER_PAGE, ..select }).await?;
            let mut updates = Vec::new();
            for (_, cells) in &locked {
                let record = records.record(cells);
                let erased = rows.identify(record.origin(), &record.all_images()).erased();
                if let Some(erased) = erased.filter(|it| record.has_values(&it.layout)) {
                    updates.push(record.erased(&erased.layout, self.sources)?);
                }
            }
            let updated = writing.update(table, &written, &updates).await;
            writing.finish(updated).await?;
            ids = &ids[locked.last().map_or(keys.len(), |(at, _)| at + 1)..];
        }
        Ok(())
    }
}
