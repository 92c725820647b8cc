//! Stores backfills: what was requested, and how far each has got. `source::backfill` carries them out.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{IdRanges, Store};
use crate::db::{Access, Comparison, Deadline, Filter, Lock, Page, Select, Sort, Transaction};
use crate::error::{Code, Error, Result, Retry};
use crate::event::{Recipient, stable_hash};
use crate::model::catalog::Table;
use crate::model::system_tables::backfills::{BACKFILL, ID, IS_RUNNING, TABLE, VERSION};
use crate::model::system_tables::change_sets::sets;
use crate::value::{Row, Value};

/// A backfill goes through these in order, unless it fails or is cancelled.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BackfillPhase {
    #[default]
    Requested,
    /// The sink has yet to accept `resync-begin`.
    Beginning,
    Reading,
    /// All rows are read. Changes that were held by then may still be undone, which would bring rows back.
    AwaitingHolds,
    /// The sink has yet to accept some rows.
    Delivering,
    /// The sink has yet to accept `resync-end`.
    Ending,
    Done,
    Failed,
    Cancelled,
}

/// Its JSON may change only with the format version.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Backfill {
    pub deployment: String,
    pub sink: String,
    /// As `schema.table`.
    pub table: String,
    /// Distinguishes this backfill from earlier and later ones of the same table and sink.
    pub request: i64,
    /// The operator's `--where`. It may contain personal data, so it is dropped at the end, like `cursor`.
    pub condition: Option<String>,
    /// That of the last `Sources::ensure_backfills`, which an operator's request keeps.
    pub fingerprint: Option<i64>,
    /// A hash of all that the progress depends on. The backfill starts over when it differs, or has been cleared.
    pub basis: Option<i64>,
    pub phase: BackfillPhase,
    /// `resync-begin` was sent, so `resync-end` has to follow.
    pub is_enclosed: bool,
    /// The key of the last row read, in the capture's own form.
    pub cursor: Option<serde_json::Value>,
    pub rows: u64,
    pub estimated_rows: Option<u64>,
    /// Every event that has been sent has an id from `first_id` on and below `end_id`.
    pub first_id: i64,
    pub end_id: i64,
    /// In the outbox, the events that the sink may not have finished yet.
    pub unfinished: IdRanges,
    /// In the outbox, the transactions that were writing when the sink had accepted `resync-begin`, and are still open.
    pub writers: Option<Vec<String>>,
    /// In the log, some row waits behind a held event.
    pub has_held_rows: bool,
    /// The API's newest change set when the backfill ended. The rows cannot show the changes of later ones.
    pub last_set: Option<i64>,
    pub waits_for: Option<String>,
    pub dead: DeadLetters,
    /// Why the last step failed.
    pub error: Option<String>,
    #[serde(skip)]
    pub version: i64,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct DeadLetters {
    pub count: u64,
    /// The first few ids, as consumers see them.
    pub ids: Vec<String>,
    /// One of them is `resync-begin` or `resync-end`.
    pub has_marker: bool,
}

impl DeadLetters {
    const NAMED: usize = 10;

    pub fn add(&mut self, id: impl ToString, is_marker: bool) {
        self.count += 1;
        self.has_marker |= is_marker;
        if self.ids.len() < Self::NAMED {
            self.ids.push(id.to_string());
        }
    }
}

impl Backfill {
    pub fn new(deployment: &str, sink: &str, table: &str) -> Self {
        let [deployment, sink, table] = [deployment, sink, table].map(str::to_owned);
        Self { deployment, sink, table, request: fastrand::i64(..), ..Self::default() }
    }

    /// Returns the same request without its progress. The sink still has to finish the events that have been sent.
    pub fn started_over(&self, basis: i64) -> Self {
        let Self { deployment, sink, table, request, condition, fingerprint, unfinished, version, .. } = self.clone();
        let basis = Some(basis);
        Self { deployment, sink, table, request, condition, fingerprint, basis, unfinished, version, ..Self::default() }
    }

    pub fn id(&self) -> i64 {
        stable_hash([&*self.deployment, &self.sink, &self.table])
    }

    pub fn recipient(&self) -> Recipient {
        Recipient::new(&self.deployment, &self.sink)
    }

    pub fn is_running(&self) -> bool {
        !matches!(self.phase, BackfillPhase::Done | BackfillPhase::Failed | BackfillPhase::Cancelled)
    }

    /// Returns the backfills of these tables, of any deployment. `table` is the system table.
    pub async fn of_tables(transaction: &mut dyn Transaction, table: &Table, names: &[&str]) -> Result<Vec<Self>> {
        let filter = Filter::In(TABLE, names.iter().map(|name| Value::text(*name)).collect());
        let rows = transaction.select(&Select::filtered(table, &filter, &READ)).await?;
        rows.iter().map(|(_, row)| Self::from_row(row)).collect()
    }

    fn from_row(row: &Row) -> Result<Self> {
        let unreadable = |_| Error::internal("a stored backfill cannot be read");
        let stored = serde_json::from_str(&row[1].as_text().unwrap_or_default()).map_err(unreadable)?;
        Ok(Self { version: row[0].as_int().unwrap_or(0), ..stored })
    }
}

const READ: [usize; 2] = [VERSION, BACKFILL];
const WRITTEN: [usize; 5] = [ID, VERSION, TABLE, IS_RUNNING, BACKFILL];

/// The backfills of the outbox's tables, or of the log's.
#[derive(Clone)]
pub struct Backfills {
    pub store: Arc<dyn Store>,
    pub table: Table,
    /// The API's change sets, for the outbox's backfills.
    pub sets: Option<Table>,
}

fn has_id(backfill: &Backfill) -> Filter {
    Filter::Compare(ID, Comparison::Equal, Value::Int(backfill.id()))
}

impl Backfills {
    async fn read(&self, filter: &Filter) -> Result<Vec<Backfill>> {
        let rows = self.store.database().read(&Select::filtered(&self.table, filter, &READ)).await?;
        rows.iter().map(Backfill::from_row).collect()
    }

    pub async fn all(&self) -> Result<Vec<Backfill>> {
        self.read(Filter::EVERYTHING).await
    }

    pub async fn running(&self) -> Result<Vec<Backfill>> {
        self.read(&Filter::Compare(IS_RUNNING, Comparison::Equal, Value::Bool(true))).await
    }

    /// Returns the stored backfill of the same table and sink.
    pub async fn latest(&self, like: &Backfill) -> Result<Option<Backfill>> {
        Ok(self.read(&has_id(like)).await?.pop())
    }

    async fn lock_latest(&self, transaction: &mut dyn Transaction, like: &Backfill) -> Result<Option<Backfill>> {
        let filter = has_id(like);
        let select = Select { lock: Some(Lock::Row), ..Select::filtered(&self.table, &filter, &READ) };
        transaction.select(&select).await?.first().map(|(_, row)| Backfill::from_row(row)).transpose()
    }

    /// Stores what `decide` makes of the stored backfill of the same table and sink, if anything. Returns what is
    /// stored afterwards.
    pub async fn replace(
        &self,
        like: &Backfill,
        decide: impl Fn(Option<&Backfill>) -> Result<Option<Backfill>>,
    ) -> Result<Option<Backfill>> {
        let attempt = || async {
            let mut transaction = self.store.database().begin(Access::Write, Deadline::distant()).await?;
            let stored = self.lock_latest(&mut *transaction, like).await?;
            let Some(mut new) = decide(stored.as_ref())? else { return transaction.finish(Ok(stored)).await };
            let row = [self.prepare_row(&mut *transaction, &mut new).await?];
            let written = match stored {
                Some(_) => transaction.update(&self.table, &WRITTEN[1..], &row).await,
                None => transaction.insert(&self.table, &WRITTEN, &row, &[]).await.map(drop),
            };
            transaction.finish(written.map(|()| Some(new))).await
        };
        match attempt().await {
            // Another process has inserted the row first.
            Err(error) if error.retry != Retry::Never => attempt().await,
            outcome => outcome,
        }
    }

    /// Begins the transaction of a step. Fails if the backfill has been changed since it was read.
    pub async fn begin_step(&self, backfill: &Backfill, deadline: Deadline) -> Result<Box<dyn Transaction>> {
        let mut transaction = self.store.database().begin(Access::Write, deadline).await?;
        if self.lock_latest(&mut *transaction, backfill).await?.is_none_or(|it| it.version != backfill.version) {
            transaction.rollback().await;
            return Err(Error::new(Code::Conflict, "another process has changed the backfill"));
        }
        Ok(transaction)
    }

    /// Stores the backfill under a new version, and commits.
    pub async fn commit_step(&self, mut transaction: Box<dyn Transaction>, backfill: &mut Backfill) -> Result<()> {
        let row = [self.prepare_row(&mut *transaction, backfill).await?];
        let written = transaction.update(&self.table, &WRITTEN[1..], &row).await;
        transaction.finish(written).await
    }

    async fn prepare_row(&self, transaction: &mut dyn Transaction, backfill: &mut Backfill) -> Result<Row> {
        backfill.version = fastrand::i64(1..);
        if !backfill.is_running() {
            (backfill.condition, backfill.cursor, backfill.waits_for) = (None, None, None);
            if backfill.last_set.is_none() {
                backfill.last_set = Some(self.newest_set(transaction).await?);
            }
        }
        Ok(vec![
            Value::Int(backfill.id()),
            Value::Int(backfill.version),
            Value::text(&*backfill.table),
            Value::Bool(backfill.is_running()),
            Value::text(serde_json::to_string(backfill).map_err(Error::internal)?),
        ])
    }

    async fn newest_set(&self, transaction: &mut dyn Transaction) -> Result<i64> {
        let Some(table) = &self.sets else { return Ok(0) };
        let select = Select {
            sort: &[Sort { column: sets::ID, is_descending: true }],
            page: Some(Page { limit: 1, offset: 0 }),
            ..Select::filtered(table, Filter::EVERYTHING, &[sets::ID])
        };
        Ok(transaction.select(&select).await?.first().and_then(|(_, row)| row[0].as_int()).unwrap_or(0))
    }
}
