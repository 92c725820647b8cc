//! Reorders the changes of a table whose key is deferrable or not enforced, so that two rows can briefly share it.
//!
//! `UPDATE t SET id = id + 1` moves a row onto a key before the previous row has left it. A consumer would apply that
//! row's delete to the newcomer. So a row that arrives at a key is buffered, with its later updates, and sent at the
//! commit. If it leaves the key before then, it is never sent. Full old rows distinguish two rows with the same key.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::recorder::Row;
use crate::event::{Lsn, Op};
use crate::source::log::protocol::{Image, Relation};

const MAX_BYTES: usize = 32 << 20;
/// The approximate memory of a buffered row, excluding its values.
const ROW_OVERHEAD: usize = 256;

type Key = (u32, Vec<Option<String>>);

#[derive(Default)]
pub struct DeferredKeys {
    /// Keyed by order of arrival.
    rows: BTreeMap<u64, BufferedRow>,
    by_key: HashMap<Key, Vec<u64>>,
    count: u64,
    bytes: usize,
    /// For each relation, the names and types of the columns that its buffered rows have.
    columns: HashMap<u32, Vec<(String, String)>>,
    /// The relations whose rows this transaction had to send early, because they exceeded `MAX_BYTES`.
    overflowed: HashSet<u32>,
}

pub struct BufferedRow {
    pub relation: u32,
    /// The row as it arrived at its key, and after each update.
    pub versions: Vec<(ChangePosition, Image)>,
    /// If the row came from another key, the subject under which consumers knew it.
    former_subject: Option<String>,
}

/// A change's place in its transaction, and its position in the log.
#[derive(Clone, Copy)]
pub struct ChangePosition {
    pub place: u64,
    pub lsn: Lsn,
}

/// The insert of a buffered row, or one of its updates.
pub struct BufferedChange<'a> {
    pub relation: u32,
    pub written: ChangePosition,
    pub old: Option<&'a Image>,
    pub new: &'a Image,
    pub former_subject: Option<&'a str>,
}

impl BufferedRow {
    pub fn changes(&self) -> impl Iterator<Item = BufferedChange<'_>> {
        let olds = [None].into_iter().chain(self.versions.iter().map(|(_, row)| Some(row)));
        let relation = self.relation;
        let versions = self.versions.iter().zip(olds);
        versions.map(move |(&(written, ref new), old)| {
            let former_subject = self.former_subject.as_deref().filter(|_| old.is_none());
            BufferedChange { relation, written, old, new, former_subject }
        })
    }

    fn size(&self) -> usize {
        self.versions.iter().map(|(_, row)| row.size() + ROW_OVERHEAD).sum()
    }
}

impl DeferredKeys {
    /// Records the relation's columns. Returns whether they changed, in which case its buffered rows must be sent
    /// first. That is safe, because a table cannot be altered while two of its rows share a key.
    pub fn update_columns(&mut self, relation: &Relation) -> bool {
        let columns = Vec::from_iter(relation.table.columns.iter().map(|it| (it.name.clone(), it.sql_type.clone())));
        self.columns.insert(relation.id, columns.clone()).is_some_and(|earlier| earlier != columns)
    }

    /// Buffers what has to wait, and returns what to send now: an update, the delete of `old`, or nothing.
    pub fn push(
        &mut self,
        (relation, key): (u32, &[usize]),
        written: ChangePosition,
        old: Option<&Image>,
        new: Option<&Image>,
        op: Op,
    ) -> Option<Op> {
        let key_of = |row: &Image| (relation, Vec::from_iter(key.iter().map(|&at| row.json(at).map(str::to_owned))));
        let new = new.map(|new| new.filled_from(old));
        let old_key = old.or(new.as_ref()).filter(|_| op != Op::Insert).map(key_of);
        let is_same_row = |number: &u64| {
            let last = self.rows.get(number).and_then(|buffered_row| buffered_row.versions.last());
            last.is_some_and(|(_, row)| old.is_none_or(|old| old.is_subset_of(row)))
        };
        let buffered = old_key.as_ref().and_then(|key| self.by_key.get(key)?.iter().copied().find(is_same_row));
        let new_key = new.as_ref().map(key_of);
        let size = new.as_ref().map_or(0, |row| row.size() + ROW_OVERHEAD);
        if new_key == old_key {
            let Some(buffered_row) = buffered.and_then(|number| self.rows.get_mut(&number)) else { return Some(op) };
            buffered_row.versions.extend(new.map(|row| (written, row)));
            self.bytes += size;
            return None;
        }
        let mut former_subject = old.and_then(|old| Row(old, None).subject(key));
        if let Some((key, number)) = old_key.as_ref().zip(buffered)
            && let Some(buffered_row) = self.rows.remove(&number)
        {
            self.bytes -= buffered_row.size();
            former_subject = buffered_row.former_subject;
            self.remove_from_key(key, number);
        }
        if let Some((key, row)) = new_key.zip(new) {
            (self.count, self.bytes) = (self.count + 1, self.bytes + size);
            self.by_key.entry(key).or_default().push(self.count);
            self.rows.insert(self.count, BufferedRow { relation, versions: vec![(written, row)], former_subject });
        }
        (old_key.is_some() && buffered.is_none()).then_some(Op::Delete)
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    fn remove_from_key(&mut self, key: &Key, number: u64) {
        if let Some(numbers) = self.by_key.get_mut(key) {
            numbers.retain(|it| *it != number);
            if numbers.is_empty() {
                self.by_key.remove(key);
            }
        }
    }

    /// Removes and returns the buffered rows of the chosen relations, in order of arrival.
    pub fn release(&mut self, is_chosen: impl Fn(u32) -> bool) -> Vec<BufferedRow> {
        if self.rows.is_empty() {
            return Vec::new();
        }
        self.by_key.retain(|(relation, _), _| !is_chosen(*relation));
        let released = Vec::from_iter(self.rows.extract_if(.., |_, it| is_chosen(it.relation)).map(|(_, it)| it));
        self.bytes -= released.iter().map(BufferedRow::size).sum::<usize>();
        released
    }

    pub fn commit(&mut self) -> Vec<BufferedRow> {
        self.overflowed.clear();
        self.release(|_| true)
    }

    /// Releases all buffered rows if they exceed `MAX_BYTES`.
    pub fn release_if_full(&mut self) -> Vec<BufferedRow> {
        let released = if self.bytes > MAX_BYTES { self.release(|_| true) } else { Vec::new() };
        self.overflowed.extend(released.iter().map(|buffered_row| buffered_row.relation));
        released
    }

    /// Returns whether an update or delete could hit a row that was sent early. True once for each overflow.
    pub fn take_overflow(&mut self, relation: u32) -> bool {
        self.overflowed.remove(&relation)
    }
}
