//! Finds the changes that wait in the log's holds, for `released`.
//!
//! The holds lag behind the rows, and may be in another database. So an attempt reads the rows, waits for the capture
//! to catch up, and then reads the holds. It is repeated for a key in two cases:
//!
//! - One of its holds has ended. The sinks get that hold's events before it is deleted, so no event would follow to
//!   replace a before-image.
//! - An undo may have restored the row since it was read, so that it shows a change which no hold has any more.

use std::collections::{BTreeSet, HashMap, HashSet};

use tokio::time::Instant;

use super::LogUndo;
use super::entries::EntryParser;
use super::queues::QueueReader;
use crate::error::{Error, Result};
use crate::event::{Event, EventOp};
use crate::model::{Model, Table};
use crate::store::{Bitmap, Bitmaps, KeyHasher, Member};
use crate::undo::released::row::{Change, WaitingRow};
use crate::undo::released::{Released, ReleasedRows, Wanted, subject_of};
use crate::value::Row;

impl LogUndo {
    pub(in crate::undo) async fn released_rows(
        &self,
        rows: ReleasedRows<'_>,
        wanted: Wanted<'_>,
    ) -> Result<Vec<Released>> {
        if !rows.model.may_hold(wanted.table) && !self.has_holds_of(wanted.table).await? {
            return rows.plain(wanted).await;
        }
        let mut released = vec![None; wanted.keys.len()];
        loop {
            let open = Vec::from_iter((0..released.len()).filter(|&index| released[index].is_none()));
            if open.is_empty() {
                return Ok(released.into_iter().flatten().collect());
            }
            if Instant::now() >= rows.deadline.at {
                return Err(Error::unavailable("the holds of some rows keep changing"));
            }
            let keys = Vec::from_iter(open.iter().map(|&index| wanted.keys[index].clone()));
            for (index, row) in open.into_iter().zip(self.attempt(rows, Wanted { keys: &keys, ..wanted }).await?) {
                released[index] = row;
            }
        }
    }

    /// Returns whether a hold has an event of the table.
    pub(in crate::undo) async fn has_holds_of(&self, table: &Table) -> Result<bool> {
        Ok(!self.words(Bitmap::HeldKeys, &Member::of_table(table.hash_name())).await?.0.is_empty())
    }

    async fn words(&self, kind: Bitmap, members: &[Member]) -> Result<Bitmaps> {
        self.stores.sets.bitmap_words(kind, members, i64::MIN..=i64::MAX).await
    }

    /// Returns those of the holds that have not ended, each with its set.
    async fn lasting_holds(&self, holds: BTreeSet<i64>) -> Result<HashMap<i64, i64>> {
        let holds = self.stores.sets.lasting_holds(&Vec::from_iter(holds)).await?;
        Ok(holds.into_iter().map(|hold| (hold.id, hold.set)).collect())
    }

    /// Returns `None` for each key that needs another attempt.
    async fn attempt(&self, rows: ReleasedRows<'_>, wanted: Wanted<'_>) -> Result<Vec<Option<Released>>> {
        let Wanted { table, keys, columns, .. } = wanted;
        let subjects = Vec::from_iter(keys.iter().map(|key| subject_of(key)));
        let mut hasher = KeyHasher::default();
        let members = Vec::from_iter(subjects.iter().map(|subject| hasher.member(table.hash_name(), subject)));
        let [_, has_barrier] = Member::of_table(table.hash_name());

        // An undo stores its keys before it commits. So one that commits after the read either stores them later than
        // this, or has a hold that still exists now.
        let restored = self.words(Bitmap::RestoredKeys, &members).await?;
        let is_restored = |member: &Member| restored.contains(Bitmap::RestoredKeys, *member);
        let restored_members = Vec::from_iter(members.iter().copied().filter(is_restored));
        let held_before = self.words(Bitmap::HeldKeys, &restored_members).await?;
        let current = rows.current(wanted).await?;
        self.catch_up(rows.model, rows.deadline).await?;

        let held = self.words(Bitmap::HeldKeys, &[&members[..], &[has_barrier]].concat()).await?;
        let needed_holds = |member: &Member| {
            let own = held.owners(Bitmap::HeldKeys, *member).take(if is_restored(member) { usize::MAX } else { 1 });
            let earlier = held_before.owners(Bitmap::HeldKeys, *member).filter(|_| is_restored(member));
            Vec::from_iter(own.chain(earlier).chain(held.owners(Bitmap::HeldKeys, has_barrier)))
        };
        let needed = Vec::from_iter(members.iter().map(needed_holds));
        let holds = self.lasting_holds(needed.iter().flatten().copied().collect()).await?;

        let mut waiting = HashMap::new();
        let mut words = HashSet::from([has_barrier.word]);
        for ((subject, member), _) in subjects.iter().zip(&members).zip(&needed).filter(|(_, it)| !it.is_empty()) {
            waiting.insert(&**subject, WaitingRow::new(is_restored(member)));
            words.insert(member.word);
        }
        let mut reader = QueueReader::new(self, rows.model, &holds);
        while !waiting.values().all(WaitingRow::is_decided)
            && let Some(events) = reader.next(&words).await?
        {
            add_changes(rows.model, table, &events, &mut waiting);
            wanted.check_size(waiting.values().map(WaitingRow::size).sum())?;
        }

        let lasting = self.lasting_holds(holds.keys().copied().collect()).await?;
        let restored_after = self.words(Bitmap::RestoredKeys, &members).await?;
        let released = |(index, current): (usize, Option<Row>)| {
            let [before, after] =
                [&restored, &restored_after].map(|it| it.owners(Bitmap::RestoredKeys, members[index]));
            let is_valid = before.eq(after) && needed[index].iter().all(|hold| lasting.contains_key(hold));
            is_valid.then(|| waiting.get(&*subjects[index]).cloned().unwrap_or_default().released(current, columns))
        };
        Ok(current.into_iter().enumerate().map(released).collect())
    }
}

/// Adds the events' changes to those of the table's rows that are in `waiting`, by subject.
fn add_changes(model: &Model, table: &Table, events: &[Event], waiting: &mut HashMap<&str, WaitingRow>) {
    let mut parser = EntryParser::new(model, &[]);
    for event in events.iter().filter(|event| model.hash_name_of(&event.aggregate) == table.hash_name()) {
        if matches!(event.op, EventOp::Truncate | EventOp::Purge) {
            for row in waiting.values_mut() {
                row.add(Change::Removal);
            }
        }
        // A snapshot's rows, compensations and corrections are no changes.
        let is_change = event.change_set.is_some() && event.compensates.is_none();
        let Some(row) = event.subject.as_deref().filter(|_| is_change).and_then(|it| waiting.get_mut(it)) else {
            continue;
        };
        row.add(match event.delta().map(|delta| parser.parse((event.id, 0), &event.aggregate, delta)) {
            Some(Ok(parsed)) => Change::new(table, parsed),
            None if event.op == EventOp::Insert => Change::Insert,
            _ => Change::Unknown,
        });
    }
}
