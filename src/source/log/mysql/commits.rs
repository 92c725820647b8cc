//! Picks out of a dump what commits in the captured tables.

use std::collections::{HashMap, HashSet};

use super::bytes::Bytes;
use super::dump::{Ending, Step, Transaction, corrupt, kind};
use super::statement::{Effect, Statement};
use super::table_map;
use super::transaction_buffer::Held;
use crate::error::{Error, Result};

/// Each has a temporary file.
const MOST_PREPARED: usize = 500;
const MOST_IDLE: usize = 100_000;
/// More than zlib can reach.
const MOST_COMPRESSION: u64 = 1100;

#[derive(Default)]
pub struct Commits {
    /// Each as `schema.table`.
    pub tables: HashSet<String>,
    /// Statements may spell a table's name in another letter case.
    ignores_case: bool,
    /// What the current transaction calls the captured tables.
    ids: HashSet<u64>,
    held: Held,
    place: u64,
    prepared: HashMap<String, Held>,
    /// The prepared ones that have nothing of the tables.
    idle: HashSet<String>,
    name: String,
}

/// What a transaction that commits has of the tables.
pub enum Committed {
    Changes(Held),
    /// It is an XA transaction of this name, whose prepare the dump has not given.
    PreparedEarlier(String),
}

pub fn unheld(error: std::io::Error) -> Error {
    Error::unavailable(format!("a transaction cannot be kept in a temporary file: {error}"))
}

impl Commits {
    pub fn new(tables: HashSet<String>, ignores_case: bool) -> Self {
        Self { tables, ignores_case, ..Self::default() }
    }

    pub fn for_same_tables(&self) -> Self {
        Self::new(self.tables.clone(), self.ignores_case)
    }

    pub fn take_prepared(&mut self, name: &str) -> Option<Held> {
        self.prepared.remove(name).or_else(|| self.idle.remove(name).then(Held::default))
    }

    /// For a transaction whose changes are not known.
    pub fn all_replaced(&self) -> Result<Held> {
        let mut held = Held::default();
        for table in &self.tables {
            let json = serde_json::to_vec(&(Effect::Replaced, table)).map_err(Error::internal)?;
            held.add(kind::QUERY, 0, &json).map_err(unheld)?;
        }
        Ok(held)
    }

    /// A new dump would then have to start before the changes that are waiting.
    pub fn awaits_outcome(&self) -> bool {
        !self.prepared.is_empty()
    }

    /// Gives a transaction at its commit, if it may have anything of the tables.
    pub fn take(&mut self, mut step: Step) -> Result<Option<(Transaction, Committed)>> {
        if step.begins {
            self.ids.clear();
            (self.held, self.place) = (Held::default(), 0);
        }
        self.hold(&mut step)?;
        let Some((transaction, ending)) = step.ends else { return Ok(None) };
        let mut held = std::mem::take(&mut self.held);
        let committed = match ending {
            Ending::Commit => Some(held),
            Ending::CommitPrepared(name) => match self.take_prepared(&name) {
                None => return Ok(Some((transaction, Committed::PreparedEarlier(name)))),
                held => held,
            },
            Ending::RollBackPrepared(name) => self.take_prepared(&name).and(None),
            Ending::Prepare(_) if self.prepared.len() >= MOST_PREPARED => {
                return Err(Error::unavailable(format!(
                    "more than {MOST_PREPARED} XA transactions are prepared at once"
                )));
            }
            Ending::Prepare(name) if !held.is_empty() => {
                held.leave_memory().map_err(unheld)?;
                self.prepared.insert(name, held).and(None)
            }
            Ending::Prepare(name) => {
                self.idle.extend((self.idle.len() < MOST_IDLE).then_some(name));
                None
            }
            Ending::Rollback => None,
        };
        Ok(committed.filter(|held| !held.is_empty()).map(|held| (transaction, Committed::Changes(held))))
    }

    fn hold(&mut self, step: &mut Step) -> Result<()> {
        let data = step.event.data();
        let is_wanted = match step.kind {
            kind::TABLE_MAP => {
                let (id, [schema, name], _) = table_map::heading(Bytes(data)).ok_or_else(corrupt)?;
                self.name.clear();
                self.name.extend([&*String::from_utf8_lossy(schema), ".", &String::from_utf8_lossy(name)]);
                let is_captured = self.tables.contains(&self.name);
                _ = if is_captured { self.ids.insert(id) } else { self.ids.remove(&id) };
                is_captured
            }
            rows if kind::has_rows(rows) => self.ids.contains(&Bytes(data).little(6).ok_or_else(corrupt)?),
            _ => false,
        };
        // Places must not depend on which tables are captured, so each event takes as many as it could have rows.
        let place = self.place;
        if kind::has_rows(step.kind) || step.statement.is_some() {
            self.place += 2 * data.len() as u64 * if step.kind > kind::COMPRESSED_QUERY { MOST_COMPRESSION } else { 1 };
        }
        let effects = match step.statement.take() {
            _ if is_wanted => return self.held.add(step.kind, place, data).map_err(unheld),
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
            Some(Statement::RollbackTo(name)) => return self.held.roll_back_to(&name).map_err(unheld),
            Some(Statement::Savepoint(name)) => {
                self.held.set_savepoint(name);
                return Ok(());
            }
            _ => return Ok(()),
        };
        for (effect, name) in effects {
            let is_same = |table: &&String| self.ignores_case && table.to_lowercase() == name.to_lowercase();
            if let Some(table) = self.tables.get(&name).or_else(|| self.tables.iter().find(is_same)) {
                let json = serde_json::to_vec(&(effect, table)).map_err(Error::internal)?;
                self.held.add(kind::QUERY, place, &json).map_err(unheld)?;
            }
        }
        Ok(())
    }
}
