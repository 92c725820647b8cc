//! Buffers writes to the cascade indexes until they are stored. No I/O.
//!
//! Each write is stored in one transaction with the first checkpoint that follows it, so that a stored index always
//! matches the position from which the log would be read after a restart.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use crate::store::{IndexEntry, IndexKey, IndexWrite};

const MAX_BYTES: usize = 8 << 20;
/// The approximate memory of a write, excluding its row.
const WRITE_OVERHEAD: usize = 400;

#[derive(Default)]
pub struct PendingWrites {
    /// Keyed by sequence number, starting at 1.
    writes: BTreeMap<u64, Arc<IndexWrite>>,
    /// The sequence number of each key's last write.
    latest: HashMap<IndexKey, u64>,
    /// The index id, parent hash and sequence number, for each parent of each write in `latest`.
    by_parent: BTreeSet<(i64, i64, u64)>,
    count: u64,
    stored: u64,
    bytes: usize,
}

fn size(write: &IndexWrite) -> usize {
    WRITE_OVERHEAD + write.entry.as_ref().map_or(0, |entry| entry.row.len())
}

fn parent_keys(write: &IndexWrite, number: u64) -> impl Iterator<Item = (i64, i64, u64)> {
    write.entry.iter().flat_map(|entry| &entry.parents).map(move |&parent| (write.key.index, parent, number))
}

impl PendingWrites {
    /// Returns the sequence number of the last write.
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= MAX_BYTES
    }

    /// `None` deletes the entry.
    pub fn write(&mut self, key: IndexKey, entry: Option<IndexEntry>) {
        self.remove_latest(&key);
        self.count += 1;
        self.latest.insert(key.clone(), self.count);
        let write = IndexWrite { key, entry };
        self.by_parent.extend(parent_keys(&write, self.count));
        self.bytes += size(&write);
        self.writes.insert(self.count, Arc::new(write));
    }

    fn remove_latest(&mut self, key: &IndexKey) {
        let Some(number) = self.latest.remove(key) else { return };
        for parent_key in parent_keys(&self.writes[&number], number) {
            self.by_parent.remove(&parent_key);
        }
    }

    /// Returns the key's last pending write, which overrides the stored entry.
    pub fn get(&self, key: &IndexKey) -> Option<Arc<IndexWrite>> {
        self.latest.get(key).map(|number| self.writes[number].clone())
    }

    /// Returns the ids of the rows that pending writes put under this parent.
    pub fn children(&self, index: i64, parent: i64) -> Vec<String> {
        let numbers = self.by_parent.range((index, parent, 0)..=(index, parent, u64::MAX));
        numbers.map(|(_, _, number)| self.writes[number].key.row.clone()).collect()
    }

    /// Returns each key's last unstored write among the first `count`, ordered by key.
    pub fn unstored(&self, count: u64) -> Vec<Arc<IndexWrite>> {
        let writes = self.writes.range(self.stored + 1..).take_while(|(number, _)| **number <= count);
        let mut last = BTreeMap::new();
        last.extend(writes.map(|(_, write)| (&write.key, write.clone())));
        last.into_values().collect()
    }

    pub fn mark_stored(&mut self, count: u64) {
        self.stored = self.stored.max(count);
    }

    /// Drops the writes that are stored. Do not call this while using a page read from the index, which may be older.
    pub fn release_stored(&mut self) {
        while let Some((&number, write)) = self.writes.first_key_value().filter(|(number, _)| **number <= self.stored) {
            let write = write.clone();
            if self.latest.get(&write.key) == Some(&number) {
                self.remove_latest(&write.key);
            }
            self.bytes -= size(&write);
            self.writes.pop_first();
        }
    }
}
