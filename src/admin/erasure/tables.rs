//! Searches and rewrites the system tables that have a row for each record: outboxes, history tables, the API's
//! change sets, and stored answers.
//!
//! The tables are found in the catalog and not through the rules, since one keeps its records after its rule is gone.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::images::{Image, Layout, erasure_of};
use super::rows::ErasedRows;
use super::scan::{BYTES_PER_PAGE, read, scan};
use super::{Eraser, StoreCounts, StoreKind};
use crate::api::idempotency::ShownRows;
use crate::db::{Access, Deadline, Filter, Lock, Matching, Select};
use crate::error::{Error, Result};
use crate::event::OutboxDetails;
use crate::model::catalog::Table;
use crate::model::system_tables::answers::ANSWERS;
use crate::model::system_tables::change_sets::{DELTAS, REVERSALS, SETS};
use crate::model::system_tables::{HISTORY, OUTBOX, OUTBOX_DETAILS, looks_like};
use crate::source::SourceKind;
use crate::store::OutboxRow;
use crate::value::{Row, Value};

const ROWS_PER_TRANSACTION: usize = 256;

/// Positions in a `RecordTable`.
const ID: usize = 0;
const TABLE: usize = 1;
/// An event's operation, or the key of the row that another record is about.
const OP_OR_KEY: usize = 2;
/// The two columns that an erasure rewrites. An outbox may lack the second.
const IMAGES: [usize; 2] = [3, 4];
/// An event's tenant, or a delta's change set.
const OWNER: usize = 5;

/// An outbox, a history table or a table of deltas, reduced to the columns of `column_names`.
struct RecordTable {
    store: StoreKind,
    table: Table,
}

fn column_names(store: StoreKind) -> &'static [&'static str] {
    match store {
        StoreKind::Outbox => &["id", "aggregate", "op", "payload", OUTBOX_DETAILS, "tenant"],
        StoreKind::History => &["id", "entity", "entity_id", "before", "after"],
        _ => &["id", "table", "pk", "before_image", "after_image", "change_set_id"],
    }
}

/// One row of a `RecordTable`.
struct Record<'r> {
    store: StoreKind,
    cells: &'r Row,
    /// The images that an erasure rewrites. For an outbox, the payload and the old values.
    images: [Option<Cow<'r, str>>; 2],
    /// The row's key, which an outbox has only in the payload.
    key: Option<Cow<'r, str>>,
}

impl<'r> Record<'r> {
    fn new(store: StoreKind, cells: &'r Row) -> Self {
        let [first, mut second] = IMAGES.map(|at| cells.get(at).and_then(Value::as_text));
        if store == StoreKind::Outbox {
            second =
                second.and_then(|json| serde_json::from_str::<OutboxDetails>(&json).ok()?.previous.map(Cow::Owned));
        }
        Self {
            store,
            cells,
            images: [first, second],
            key: cells[OP_OR_KEY].as_text().filter(|_| store != StoreKind::Outbox),
        }
    }

    fn text(&self, column: usize) -> Cow<'r, str> {
        self.cells[column].as_text().unwrap_or_default()
    }

    fn image<'t>(&self, text: &'t str) -> Image<'t> {
        match self.store {
            StoreKind::Outbox => Image::Payload(text),
            StoreKind::History => Image::Row(text),
            _ => Image::Delta(text),
        }
    }

    fn all_images(&self) -> Vec<Image<'_>> {
        self.key.iter().chain(self.images.iter().flatten()).map(|text| self.image(text)).collect()
    }

    /// Returns the layout of the record's table if its row is erased, and whether the record still has values.
    fn inspect<'e, 'a>(&self, rows: &'e ErasedRows<'a>) -> Option<(&'e Layout<'a>, bool)> {
        let images = self.all_images();
        let (layout, _) = rows.identify(&self.text(TABLE), &images)?;
        Some((layout, layout.has_values(&images[usize::from(self.key.is_some())..])))
    }
}

/// The records that still have values.
#[derive(Default)]
pub struct FoundInTables {
    records: Vec<(RecordTable, Vec<i64>)>,
    /// Each table of change sets, with the ids of the sets whose deltas are among the `records`.
    sets: Vec<(Table, Vec<Row>)>,
    /// Tables with the keys of some rows, and the columns to set to NULL in those.
    cleared: Vec<(Table, Vec<Row>, &'static [usize])>,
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
    /// Returns the table with only these columns, as far as it has them. The first `key` columns identify a row.
    fn project(&self, table: &Table, names: &[&str], key: usize) -> Table {
        let column = |name: &&str| table.columns.iter().find(|it| self.catalog.same_name(&it.name, name)).cloned();
        Table {
            schema: table.schema.clone(),
            name: table.name.clone(),
            columns: names.iter().map_while(column).collect(),
            key: (0..key).collect(),
            ..Table::default()
        }
    }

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
        let table = self.project(table, column_names(store), 1);
        let (mut ids, mut deltas, mut sets) = (Vec::new(), Vec::new(), BTreeSet::new());
        let of_tables = Filter::In(TABLE, rows.table_names().into_iter().map(Value::text).collect());
        scan(self.database(), &table, table.columns.len(), of_tables, |cells| {
            let record = Record::new(store, &cells);
            rows.follow(&record.text(TABLE), &record.all_images())?;
            if let Some((_, has_values)) = record.inspect(rows) {
                ids.extend(cells[ID].as_int().filter(|_| has_values));
                if store == StoreKind::ChangeSets {
                    deltas.extend(cells[ID].as_int());
                    sets.extend(cells[OWNER].as_int().filter(|_| has_values));
                }
            }
            Ok(())
        })
        .await?;

        let beside = |name| self.catalog.table(&table.schema, name).filter(|_| store == StoreKind::ChangeSets);
        found.sets.extend(beside(SETS.name).map(|it| (self.project(it, &["id"], 1), id_rows(&Vec::from_iter(sets)))));
        let mut count = ids.len();
        if let Some(reversals) = beside(REVERSALS.name) {
            count += self.search_reversals(reversals, &deltas, found).await?;
        }
        found.records.push((RecordTable { store, table }, ids));
        Ok(count)
    }

    /// An undo stores the concurrency tokens and the timestamps of the rows that it has restored.
    async fn search_reversals(&self, table: &Table, deltas: &[i64], found: &mut FoundInTables) -> Result<usize> {
        const VALUES: &[usize] = &[2, 3, 4];
        let table = self.project(table, &["row_hash", "delta_id", "first_token", "left_token", "left_times"], 2);
        let has_values = Filter::All(VALUES.iter().copied().map(Filter::IsNull).collect()).negated();
        let mut keys = Vec::new();
        for deltas in id_rows(deltas).chunks(ROWS_PER_TRANSACTION) {
            let select = Select::matching(&table, Matching::on(&[1], deltas), &has_values, &table.key);
            keys.extend(read(self.database(), &select).await?.into_iter().map(|(_, key)| key));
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
        let table = self.project(table, &["key_hash", "part", "shown_rows", "answer"], 2);
        let is_erased = |table: &str, subject: Option<&str>| match subject {
            Some(subject) => rows.identify_subject(table, subject).is_some(),
            None => includes_unlisted && rows.has_rows_in(table),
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
                let mut writing = self.database().begin(Access::Write, Deadline::distant()).await?;
                let updated = writing.update(table, columns, &updates).await;
                writing.finish(updated).await?;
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
        let RecordTable { store, table } = records;
        let columns = Vec::from_iter(0..table.columns.len());
        let written = Vec::from_iter(IMAGES.into_iter().filter(|at| columns.contains(at)));
        while !ids.is_empty() {
            let keys = id_rows(&ids[..ids.len().min(ROWS_PER_TRANSACTION)]);
            let select = Select::matching(table, Matching::on(&[ID], &keys), Filter::EVERYTHING, &columns);
            let mut writing = self.database().begin(Access::Write, Deadline::distant()).await?;
            let locked = writing.select(&Select { lock: Some(Lock::Row), max_bytes: BYTES_PER_PAGE, ..select }).await?;
            let mut updates = Vec::new();
            for (_, cells) in &locked {
                let record = Record::new(*store, cells);
                if let Some((layout, true)) = record.inspect(rows) {
                    let mut update = vec![cells[ID].clone()];
                    update.extend(self.erased_images(&record, layout)?.into_iter().take(written.len()));
                    updates.push(update);
                }
            }
            let updated = writing.update(table, &written, &updates).await;
            writing.finish(updated).await?;
            ids = &ids[locked.last().map_or(keys.len(), |(at, _)| at + 1)..];
        }
        Ok(())
    }

    /// Returns the new values of `IMAGES`. An image is never set to NULL, which would mean that there was no row.
    fn erased_images(&self, record: &Record, layout: &Layout) -> Result<[Value; 2]> {
        let erase = |text: &Option<Cow<str>>, marker| {
            text.as_ref().map_or(Value::Null, |text| Value::Json(layout.erase(record.image(text), marker).into()))
        };
        if record.store != StoreKind::Outbox {
            let marker = (record.store == StoreKind::ChangeSets).then_some("true");
            return Ok(record.images.each_ref().map(|image| erase(image, marker)));
        }
        let details = record.cells.get(IMAGES[1]).and_then(Value::as_text);
        let row = OutboxRow {
            aggregate: record.text(TABLE).into(),
            op: record.text(OP_OR_KEY).into(),
            tenant: record.cells.get(OWNER).and_then(Value::as_text).map(String::from),
            payload: record.images[0].as_deref().map(String::from),
            details: details.as_deref().map(String::from),
            ..OutboxRow::default()
        };
        let outbox = self.sources.polled.iter().find(|capture| capture.kind == SourceKind::Outbox);
        let erasure = outbox.map(|outbox| erasure_of(&outbox.mapper.to_event(row), &self.sources.settings));
        let marker = serde_json::to_string(&erasure.unwrap_or_default()).map_err(Error::internal)?;
        let details = details.and_then(|json| serde_json::from_str::<OutboxDetails>(&json).ok());
        let details = details.and_then(|it| serde_json::to_string(&OutboxDetails { previous: None, ..it }).ok());
        Ok([erase(&record.images[0], Some(&marker)), Value::optional_text(details)])
    }
}
