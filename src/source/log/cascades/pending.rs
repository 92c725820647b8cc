//! The writes to the cascade indexes that are not stored yet. No I/O.
//!
//! They are stored in one transaction with the first checkpoint that follows them, so that a stored index always fits
//! the position from which the log would be read again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use crate::store::{IndexEntry, IndexKey, IndexWrite};

const MAX_BYTES: usize = 8 << 20;
/// About what a write takes beside its row.
const WRITE_OVERHEAD: usize = 400;

#[derive(Default)]
pub struct PendingWrites {
    /// By their number, which counts from 1.
    writes: BTreeMap<u64, Arc<IndexWrite>>,
    /// The number of each key's last write.
    latest: HashMap<IndexKey, u64>,
    /// For those writes, the index, each parent and the number.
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
    /// How many there have been.
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= MAX_BYTES
    }

    /// `None` deletes the entry.
    pub fn write(&mut self, key: IndexKey, entry: Option<IndexEntry>) {
        self.forget(&key);
        self.count += 1;
        self.latest.insert(key.clone(), self.count);
        let write = IndexWrite { key, entry };
        self.by_parent.extend(parent_keys(&write, self.count));
        self.bytes += size(&write);
        self.writes.insert(self.count, Arc::new(write));
    }

    fn forget(&mut self, key: &IndexKey) {
        let Some(number) = self.latest.remove(key) else { return };
        for parent_key in parent_keys(&self.writes[&number], number) {
            self.by_parent.remove(&parent_key);
        }
    }

    /// The last write of this key, which takes the place of what is stored.
    pub fn get(&self, key: &IndexKey) -> Option<Arc<IndexWrite>> {
        self.latest.get(key).map(|number| self.writes[number].clone())
    }

    /// The ids of the rows that a pending write puts under this parent.
    pub fn children(&self, index: i64, parent: i64) -> Vec<String> {
        let numbers = self.by_parent.range((index, parent, 0)..=(index, parent, u64::MAX));
        numbers.map(|(_, _, number)| self.writes[number].key.row.clone()).collect()
    }

    /// The last write of each key among the first `count`, in the order of the keys, unless it is stored.
    pub fn unstored(&self, count: u64) -> Vec<Arc<IndexWrite>> {
        let writes = self.writes.range(self.stored + 1..).take_while(|(number, _)| **number <= count);
        let mut last = BTreeMap::new();
        last.extend(writes.map(|(_, write)| (&write.key, write.clone())));
        last.into_values().collect()
    }

    pub fn mark_stored(&mut self, count: u64) {
        self.stored = self.stored.max(count);
    }

    /// Lets go of those that are stored. It must not be called while a page that was read from the index is in use,
    /// since that may be older than they are.
    pub fn release_stored(&mut self) {
        while let Some((&number, write)) = self.writes.first_key_value().filter(|(number, _)| **number <= self.stored) {
            let write = write.clone();
            if self.latest.get(&write.key) == Some(&number) {
                self.forget(&write.key);
            }
            self.bytes -= size(&write);
            self.writes.pop_first();
        }
    }
}
