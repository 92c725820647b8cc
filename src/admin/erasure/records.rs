//! The record of each erasure: who erased which rows, and when.
//!
//! It is written before anything is erased, since a later `--cascade` needs the foreign keys that an erasure removes.
//! The rows of an interrupted cascade are found again through it, and so is a row that was erased without its children.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::Serialize;

use super::keys::{key_columns, parse_subject, subject};
use super::layouts::{Origin, Time};
use super::rows::ErasedRows;
use super::scan::scan;
use super::{ErasureRequest, StoreCounts};
use crate::db::{Access, Comparison, Database, Deadline, Filter, Page, Select, Sort};
use crate::error::{Error, Result};
use crate::model::catalog::Table;
use crate::model::system_tables::erasures::{COUNTS, ERASED_BY, FINISHED, KEY, NUMBER, PARENT_HASHES, STARTED, TABLE};
use crate::value::{Row, Value};

const ROWS_PER_INSERT: usize = 1000;

#[derive(Clone, Copy)]
pub struct ErasureRecords<'a> {
    pub table: &'a Table,
    pub database: &'a dyn Database,
}

#[derive(Serialize)]
pub struct ErasureRecord {
    pub started_at: Option<String>,
    /// `None` if it was interrupted, or is running.
    pub finished_at: Option<String>,
    pub table: String,
    pub key: String,
    pub by: String,
    /// The `StoreCounts`.
    pub stores: serde_json::Value,
}

/// The record of the erasure that is running.
pub struct OpenRecord<'a> {
    records: ErasureRecords<'a>,
    user: &'a str,
    started: i64,
    /// The unfinished erasures of the same row, which this one completes.
    interrupted: Vec<i64>,
    stored_rows: usize,
    stored_hashes: usize,
    /// The earlier erasures whose rows this one cascades from. Their hashes are not needed afterwards.
    continued: BTreeSet<i64>,
}

fn equals(column: usize, value: Value) -> Filter {
    Filter::Compare(column, Comparison::Equal, value)
}

impl<'a> ErasureRecords<'a> {
    /// Returns the latest erasures, newest first.
    pub async fn list(&self, limit: usize) -> Result<Vec<ErasureRecord>> {
        let rows = self.named_rows(Filter::EVERYTHING.clone(), limit).await?;
        let record = |row: Row| {
            let time = |at: usize| Some(format!("{:.0}", Timestamp::from_microsecond(row[at].as_int()?).ok()?));
            let [table, key, by, counts] =
                [TABLE, KEY, ERASED_BY, COUNTS].map(|at| row[at].as_text().unwrap_or_default().into_owned());
            let stores = serde_json::from_str(&counts).unwrap_or_default();
            ErasureRecord { started_at: time(STARTED), finished_at: time(FINISHED), table, key, by, stores }
        };
        Ok(rows.into_iter().map(record).collect())
    }

    async fn named_rows(&self, filter: Filter, limit: usize) -> Result<Vec<Row>> {
        let filter = &Filter::All(vec![equals(NUMBER, Value::Int(0)), filter]);
        let columns = Vec::from_iter(0..=COUNTS);
        let select = Select {
            sort: &[Sort { column: STARTED, is_descending: true }],
            page: Some(Page { limit, offset: 0 }),
            ..Select::filtered(self.table, filter, &columns)
        };
        self.database.read(&select).await
    }

    /// Adds to `rows` those of interrupted erasures of the same row. Writes nothing.
    pub(super) async fn prepare(
        self,
        rows: &mut ErasedRows<'_>,
        request: &ErasureRequest<'a>,
    ) -> Result<OpenRecord<'a>> {
        let mut interrupted = Vec::new();
        for record in self.named_rows(Filter::IsNull(FINISHED), ROWS_PER_INSERT).await? {
            let [table, key] = [TABLE, KEY].map(|at| record[at].as_text().unwrap_or_default());
            let is_named = rows.may_include(&table, Some(&key));
            interrupted.extend(record[STARTED].as_int().filter(|_| is_named));
        }
        let mut completed = Vec::new();
        for started in interrupted {
            let mut is_covered = true;
            scan(self.database, self.table, KEY + 1, equals(STARTED, Value::Int(started)), |record| {
                let [name, key] = [TABLE, KEY].map(|at| record[at].as_text().unwrap_or_default());
                let table = rows.tables().find(|table| table.all_names().any(|it| it == name));
                let row = table.and_then(|table| Some((table, parse_subject(table, key_columns(table), &key)?)));
                match row.filter(|_| request.cascades) {
                    Some((table, key)) => _ = rows.add(table, key)?,
                    None => is_covered &= record[NUMBER] == Value::Int(0),
                }
                Ok(())
            })
            .await?;
            completed.extend(is_covered.then_some(started));
        }
        let started = Timestamp::now().as_microsecond();
        Ok(OpenRecord {
            records: self,
            user: request.user,
            started,
            interrupted: completed,
            stored_rows: 0,
            stored_hashes: 0,
            continued: BTreeSet::new(),
        })
    }

    async fn update(&self, columns: &[usize], updates: &[Row]) -> Result<()> {
        self.database.update(self.table, columns, updates).await
    }
}

impl OpenRecord<'_> {
    /// Adds the rows that referenced one of `rows` until an earlier erasure removed their foreign keys.
    pub async fn add_erased_children(&mut self, rows: &mut ErasedRows<'_>) -> Result<()> {
        let references = rows.reference_hashes();
        if references.is_empty() {
            return Ok(());
        }
        let has_hashes = Filter::All(vec![equals(NUMBER, Value::Int(0)), Filter::IsNull(PARENT_HASHES).negated()]);
        scan(self.records.database, self.records.table, PARENT_HASHES + 1, has_hashes, |record| {
            let [table, key, hashes] = [TABLE, KEY, PARENT_HASHES].map(|at| record[at].as_text().unwrap_or_default());
            let origin = Origin { table: &table, time: record[STARTED].as_int().map_or(Time::Unknown, Time::Micros) };
            let hashes: Vec<i64> = serde_json::from_str(&hashes).map_err(Error::internal)?;
            for &id in hashes.iter().filter_map(|hash| references.get(hash)) {
                rows.add_erased_child(id, origin, &key)?;
                self.continued.extend(record[STARTED].as_int());
            }
            Ok(())
        })
        .await
    }

    /// Stores those of the rows, and of their parents' hashes, that the record does not have yet.
    pub async fn add_rows(&mut self, rows: &ErasedRows<'_>) -> Result<()> {
        let ErasureRecords { table, database } = self.records;
        for chunk in rows.list[self.stored_rows..].chunks(ROWS_PER_INSERT) {
            let record = |((table, key), number): (&(&crate::model::Table, _), i64)| {
                let user = Value::optional_text((number == 0).then_some(self.user));
                vec![
                    Value::Int(self.started),
                    Value::Int(number),
                    Value::text(&*table.aggregate),
                    Value::text(subject(key)),
                    user,
                ]
            };
            let records = Vec::from_iter(chunk.iter().zip(self.stored_rows as i64..).map(record));
            let mut writing = database.begin(Access::Write, Deadline::distant()).await?;
            let inserted = writing.insert(table, &[STARTED, NUMBER, TABLE, KEY, ERASED_BY], &records, &[]).await;
            writing.finish(inserted).await?;
            self.stored_rows += chunk.len();
        }
        if self.stored_hashes < rows.references.parent_hashes.len() {
            let hashes = Value::text(serde_json::to_string(&rows.references.parent_hashes).map_err(Error::internal)?);
            self.records.update(&[PARENT_HASHES], &[vec![Value::Int(self.started), Value::Int(0), hashes]]).await?;
            self.stored_hashes = rows.references.parent_hashes.len();
        }
        Ok(())
    }

    pub async fn finish(self, counts: &StoreCounts) -> Result<()> {
        let counts = Value::text(serde_json::to_string(counts).map_err(Error::internal)?);
        let now = Timestamp::now().as_microsecond();
        let all = self.interrupted.iter().map(|&started| (started, Value::Null)).chain([(self.started, counts)]);
        let updates =
            Vec::from_iter(all.map(|(id, counts)| vec![Value::Int(id), Value::Int(0), Value::Int(now), counts]));
        self.records.update(&[FINISHED, COUNTS], &updates).await?;
        let cleared = Vec::from_iter(self.continued.iter().map(|&id| vec![Value::Int(id), Value::Int(0), Value::Null]));
        for chunk in cleared.chunks(ROWS_PER_INSERT) {
            self.records.update(&[PARENT_HASHES], chunk).await?;
        }
        Ok(())
    }
}
