//! Filters the events of a binlog down to the committed changes of the tables that are being captured.
//!
//! A transaction's relevant events are buffered until it ends. A commit releases them, and a rollback discards them. XA
//! PREPARE moves them to a temporary file, where they wait for the matching XA COMMIT or XA ROLLBACK.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::bytes::Bytes;
use super::dump::{DumpEvent, Outcome, Transaction, corrupt, kind};
use super::statement::{Effect, Statement};
use super::table_map;
use super::transaction_buffer::TransactionBuffer;
use crate::error::{Error, Result};

/// Limits the prepared XA transactions with captured changes, since each keeps a temporary file open.
const MAX_PREPARED: usize = 500;
const MAX_UNRELATED: usize = 100_000;
/// An upper bound on zlib's compression ratio.
const MAX_COMPRESSION: u64 = 1100;
const MAX_SKIPPED_TABLES: usize = 10_000;

/// The uncaptured tables that the binlog has rows of. Maps each `schema.table` to the length of its schema.
#[derive(Clone, Default)]
pub struct SkippedTables(Arc<Mutex<HashMap<String, usize>>>);

impl SkippedTables {
    fn add(&self, full_name: &str, schema_length: usize) {
        let mut tables = self.0.lock();
        if tables.len() < MAX_SKIPPED_TABLES && !tables.contains_key(full_name) {
            tables.insert(full_name.to_owned(), schema_length);
        }
    }

    pub fn take(&self) -> Vec<(String, String)> {
        let tables = std::mem::take(&mut *self.0.lock());
        tables.iter().map(|(name, &dot)| (name[..dot].to_owned(), name[dot + 1..].to_owned())).collect()
    }
}

#[derive(Default)]
pub struct CommitFilter {
    /// The captured tables, as `schema.table`.
    pub tables: HashSet<String>,
    /// Statements may spell a table's name in another letter case.
    ignores_case: bool,
    /// The binlog table ids that the current transaction has mapped to captured tables.
    table_ids: HashSet<u64>,
    buffer: TransactionBuffer,
    next_ordinal: u64,
    prepared: HashMap<String, TransactionBuffer>,
    /// The names of prepared XA transactions that changed no captured table.
    unrelated: HashSet<String>,
    skipped: SkippedTables,
    name_scratch: String,
}

/// A committed transaction's changes to the captured tables.
pub enum Committed {
    Changes(TransactionBuffer),
    /// The name of an XA transaction whose changes are unknown, because this dump has not seen its XA PREPARE.
    PreparedEarlier(String),
}

pub fn spill_error(error: std::io::Error) -> Error {
    Error::unavailable(format!("a transaction cannot be kept in a temporary file: {error}"))
}

impl CommitFilter {
    pub fn new(tables: HashSet<String>, ignores_case: bool, skipped: SkippedTables) -> Self {
        Self { tables, ignores_case, skipped, ..Self::default() }
    }

    pub fn for_same_tables(&self) -> Self {
        Self::new(self.tables.clone(), self.ignores_case, self.skipped.clone())
    }

    pub fn take_prepared(&mut self, name: &str) -> Option<TransactionBuffer> {
        self.prepared.remove(name).or_else(|| self.unrelated.remove(name).then(TransactionBuffer::default))
    }

    /// Returns a buffer that marks every captured table as replaced, for a transaction whose changes are unknown.
    pub fn all_replaced(&self) -> Result<TransactionBuffer> {
        let mut buffer = TransactionBuffer::default();
        for table in &self.tables {
            let json = serde_json::to_vec(&(Effect::Replaced, table)).map_err(Error::internal)?;
            buffer.add(kind::QUERY, 0, &json).map_err(spill_error)?;
        }
        Ok(buffer)
    }

    /// Returns whether prepared XA changes await their outcome. A new dump would have to start before those changes.
    pub fn has_pending_xa(&self) -> bool {
        !self.prepared.is_empty()
    }

    /// Processes one event. At a commit, returns the transaction if it may have changed a captured table.
    pub fn push(&mut self, mut step: DumpEvent) -> Result<Option<(Transaction, Committed)>> {
        if step.begins {
            self.table_ids.clear();
            (self.buffer, self.next_ordinal) = (TransactionBuffer::default(), 0);
        }
        self.buffer_event(&mut step)?;
        let Some((transaction, outcome)) = step.ends else { return Ok(None) };
        let mut buffer = std::mem::take(&mut self.buffer);
        let committed = match outcome {
            Outcome::Commit => Some(buffer),
            Outcome::CommitPrepared(name) => match self.take_prepared(&name) {
                None => return Ok(Some((transaction, Committed::PreparedEarlier(name)))),
                buffer => buffer,
            },
            Outcome::RollBackPrepared(name) => self.take_prepared(&name).and(None),
            Outcome::Prepare(_) if self.prepared.len() >= MAX_PREPARED => {
                let message = format!("more than {MAX_PREPARED} XA transactions are prepared at once");
                return Err(Error::unavailable(message));
            }
            Outcome::Prepare(name) if !buffer.is_empty() => {
                buffer.spill().map_err(spill_error)?;
                self.prepared.insert(name, buffer).and(None)
            }
            Outcome::Prepare(name) => {
                self.unrelated.extend((self.unrelated.len() < MAX_UNRELATED).then_some(name));
                None
            }
            Outcome::Rollback => None,
        };
        Ok(committed.filter(|buffer| !buffer.is_empty()).map(|buffer| (transaction, Committed::Changes(buffer))))
    }

    fn buffer_event(&mut self, step: &mut DumpEvent) -> Result<()> {
        let data = step.event.data();
        let is_wanted = match step.kind {
            kind::TABLE_MAP => {
                let (id, [schema, name], _) = table_map::header(Bytes(data)).ok_or_else(corrupt)?;
                self.name_scratch.clear();
                let schema = String::from_utf8_lossy(schema);
                self.name_scratch.extend([&*schema, ".", &String::from_utf8_lossy(name)]);
                let is_captured = self.tables.contains(&self.name_scratch);
                if is_captured {
                    self.table_ids.insert(id);
                } else {
                    self.table_ids.remove(&id);
                    self.skipped.add(&self.name_scratch, schema.len());
                }
                is_captured
            }
            rows if kind::has_rows(rows) => self.table_ids.contains(&Bytes(data).uint_le(6).ok_or_else(corrupt)?),
            _ => false,
        };
        // A change's ordinal in its transaction must not depend on which tables are captured. So every event reserves
        // as many ordinals as it could possibly have rows.
        let ordinal = self.next_ordinal;
        if kind::has_rows(step.kind) || step.statement.is_some() {
            let ratio = if step.kind > kind::COMPRESSED_QUERY { MAX_COMPRESSION } else { 1 };
            self.next_ordinal += 2 * data.len() as u64 * ratio;
        }
        let effects = match step.statement.take() {
            _ if is_wanted => return self.buffer.add(step.kind, ordinal, data).map_err(spill_error),
            _ if step.kind == kind::INCIDENT => {
                self.tables.iter().map(|table| (Effect::Written, table.clone())).collect()
            }
            Some(Statement::Affects(effects)) => effects,
            Some(Statement::DropsSchema(schema)) => {
                let is_in_it = |table: &&String| match table.split_once('.') {
                    Some((own, _)) if self.ignores_case => own.to_lowercase() == schema.to_lowercase(),
                    parts => parts.is_some_and(|(own, _)| own == schema),
                };
                self.tables.iter().filter(is_in_it).map(|table| (Effect::Replaced, table.clone())).collect()
            }
            Some(Statement::RollbackTo(name)) => return self.buffer.roll_back_to(&name).map_err(spill_error),
            Some(Statement::Savepoint(name)) => {
                self.buffer.set_savepoint(name);
                return Ok(());
            }
            _ => return Ok(()),
        };
        for (effect, name) in effects {
            let is_same = |table: &&String| self.ignores_case && table.to_lowercase() == name.to_lowercase();
            if let Some(table) = self.tables.get(&name).or_else(|| self.tables.iter().find(is_same)) {
                let json = serde_json::to_vec(&(effect, table)).map_err(Error::internal)?;
                self.buffer.add(kind::QUERY, ordinal, &json).map_err(spill_error)?;
            }
        }
        Ok(())
    }
}
