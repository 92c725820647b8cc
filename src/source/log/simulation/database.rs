//! A simulated database with a log and a slot. As on PostgreSQL, a commit is in the log before it becomes visible.

use std::collections::BTreeMap;

use crate::event::Lsn;
use crate::source::log::protocol::{RunningTransactions, Slot, Visibility};

pub const TABLES: [&str; 3] = ["a", "b", "c"];
const KEYS: u8 = 8;

#[derive(Clone, Copy)]
pub enum Change {
    Write { key: u8, version: u64 },
    Delete { key: u8, version: u64 },
    Truncate,
}

#[derive(Clone)]
pub struct Commit {
    pub lsn: Lsn,
    pub micros: i64,
    pub txid: u32,
    /// Each change with the index of its table.
    pub changes: Vec<(usize, Change)>,
}

#[derive(Clone, Default)]
pub struct Database {
    pub log: Vec<Commit>,
    pub end: u64,
    pub confirmed: Lsn,
    /// The value that `confirmed` reverts to when the server crashes.
    pub confirmed_on_disk: Lsn,
    /// For each table, the visible version of each row.
    pub rows: [BTreeMap<u8, u64>; 3],
    /// The indexes in `log` of the commits that are not yet visible, and still hold their locks.
    invisible: Vec<usize>,
}

impl Change {
    fn conflicts_with(self, other: Self) -> bool {
        let key = |change| match change {
            Self::Write { key, .. } | Self::Delete { key, .. } => Some(key),
            Self::Truncate => None,
        };
        key(self).zip(key(other)).is_none_or(|(own, other)| own == other)
    }
}

impl Database {
    /// Commits a random transaction. `clock` never decreases, so it serves as both the time and the row version.
    pub fn commit(&mut self, random: &mut fastrand::Rng, clock: &mut u64) {
        let mut changes = Vec::new();
        for _ in 0..random.u8(1..5) {
            *clock += 1;
            let table = random.usize(..TABLES.len());
            let key = random.u8(..KEYS);
            let version = *clock;
            let change = match random.u8(..50) {
                0 => Change::Truncate,
                1..12 => Change::Delete { key, version },
                _ => Change::Write { key, version },
            };
            if !self.locks(table).any(|(_, locked)| locked.conflicts_with(change)) {
                changes.push((table, change));
            }
        }
        if !changes.is_empty() {
            self.invisible.push(self.log.len());
            self.log.push(Commit { lsn: Lsn(self.end), micros: *clock as i64, txid: self.log.len() as u32, changes });
        }
        self.end += 1;
    }

    /// Returns the table's changes that are not yet visible, each with its transaction id.
    pub fn locks(&self, table: usize) -> impl Iterator<Item = (u32, Change)> {
        let commits = self.invisible.iter().map(|&at| &self.log[at]);
        commits.flat_map(move |it| {
            it.changes.iter().filter(move |(of, _)| *of == table).map(|(_, change)| (it.txid, *change))
        })
    }

    pub fn make_one_visible(&mut self, random: &mut fastrand::Rng) {
        if self.invisible.is_empty() {
            return;
        }
        let commit = &self.log[self.invisible.swap_remove(random.usize(..self.invisible.len()))];
        for &(table, change) in &commit.changes {
            match change {
                Change::Write { key, version } => _ = self.rows[table].insert(key, version),
                Change::Delete { key, .. } => _ = self.rows[table].remove(&key),
                Change::Truncate => self.rows[table].clear(),
            }
        }
    }

    pub fn make_all_visible(&mut self, random: &mut fastrand::Rng) {
        while !self.invisible.is_empty() {
            self.make_one_visible(random);
        }
    }

    pub fn visibility(&self) -> Visibility {
        let ids = self.invisible.iter().map(|&at| at as u32).collect();
        Visibility::Except(RunningTransactions { xmax: self.log.len() as u32, ids })
    }

    pub fn slot(&self) -> Slot {
        Slot {
            is_compatible: true,
            is_lost: false,
            is_two_phase: false,
            confirmed: Some(self.confirmed),
            retained_bytes: 0,
            reader: None,
            end_of_log: Lsn(self.end),
        }
    }
}
