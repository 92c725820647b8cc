//! Gives the restored values to held events that show a change which has been undone since.
//!
//! The journal keeps such an event as it was read. `Bitmap::Corrected` records which undos corrected it, so that its
//! compensation, if it is undone later too, goes to the sinks that got the corrected event.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::holds::EventKey;
use super::session::Session;
use crate::event::{Event, EventOp, replace_members};
use crate::model::Model;
use crate::store::{Bitmap, Member, RestoredRow, SetWrites, undo_of_block};

fn by_key<'a>(model: &'a Model, rows: &'a [RestoredRow]) -> HashMap<(&'a str, &'a str), &'a RestoredRow> {
    rows.iter().map(|row| ((model.hash_name_of(&row.table), &*row.subject), row)).collect()
}

/// A snapshot's row is `is_read`, and may have another form than the payloads of the undone events.
fn show_restored_values<'i>(
    row: &RestoredRow,
    is_read: bool,
    images: impl IntoIterator<Item = &'i mut String>,
    tenant: &mut Option<String>,
) {
    let restored = row.payload.as_deref().unwrap_or_default();
    let undone = Vec::from_iter(row.events.iter().filter(|_| !is_read).map(|it| &*it.original.payload));
    for image in images {
        replace_members(image, &row.fields, restored, &undone);
    }
    if row.has_changed_tenant {
        tenant.clone_from(&row.tenant);
    }
}

impl Session {
    pub(super) async fn restored_rows(&self, block: i64) -> Vec<RestoredRow> {
        self.task.retry_forever("read an undo", || self.capture.stores.marks.restored_rows(block)).await
    }

    /// Returns the events whose row should never have existed, each with the undone set.
    pub(super) async fn correct_held_events(
        &self,
        events: &mut [Event],
        keys: &[EventKey],
        writes: &mut SetWrites,
    ) -> HashMap<i64, i64> {
        let marks = &self.capture.stores.marks;
        let members = Vec::from_iter(keys.iter().filter_map(|key| key.key));
        let restored = self.bitmap_words(Bitmap::RestoredKeys, &members, i64::MIN..=i64::MAX).await;
        let mut by_block = BTreeMap::<i64, Vec<usize>>::new();
        for (at, key) in keys.iter().enumerate().filter_map(|(at, key)| Some((at, key.key?))) {
            for block in restored.owners(Bitmap::RestoredKeys, key) {
                by_block.entry(block).or_default().push(at);
            }
        }
        let model = &self.settings().model;
        let mut dropped = HashMap::new();
        for (block, candidates) in by_block {
            // An undo that the stream has not reached may yet fail.
            let mark = self.task.retry_forever("read an undo", || marks.mark(undo_of_block(block))).await;
            let Some(end) = mark.and_then(|it| it.event).filter(|end| events[candidates[0]].id < *end) else {
                continue;
            };
            let rows = self.restored_rows(block).await;
            let rows = by_key(model, &rows);
            for at in candidates {
                let event = &mut events[at];
                let key = (model.hash_name_of(&event.aggregate), event.subject.as_deref().unwrap_or_default());
                match rows.get(&key).copied().filter(|row| row.first_entry < event.id && event.id < end) {
                    Some(row) if row.payload.is_some() => {
                        let before = event.logged.as_mut().and_then(|it| it.extras.as_mut()?.before.as_mut());
                        let images = [Some(&mut event.payload), event.previous.as_mut(), before].into_iter().flatten();
                        show_restored_values(row, event.op == EventOp::Read, images, &mut event.tenant);
                        writes.bitmaps.insert(Bitmap::Corrected, block, Member::event(event.id));
                    }
                    // A row that was gone already keeps its events. A compensation is owed in any case.
                    Some(row) if row.has_changed_existence && event.compensates.is_none() => {
                        _ = dropped.insert(event.id, row.set)
                    }
                    _ => {}
                }
            }
        }
        dropped
    }

    /// Makes the rows' events what they were when they were sent. `ids` are the ids of all of them.
    pub(super) async fn repeat_corrections(&self, rows: &mut [RestoredRow], ids: &[Member]) {
        let model = &self.settings().model;
        let corrected = self.bitmap_words(Bitmap::Corrected, ids, i64::MIN..=i64::MAX).await;
        for block in BTreeSet::from_iter(corrected.0.keys().map(|(.., block)| *block)) {
            let earlier = self.restored_rows(block).await;
            let earlier = by_key(model, &earlier);
            for row in rows.iter_mut() {
                let Some(earlier) = earlier.get(&(model.hash_name_of(&row.table), &*row.subject)).copied() else {
                    continue;
                };
                for event in &mut row.events {
                    if corrected.owners(Bitmap::Corrected, Member::event(event.id)).any(|owner| owner == block) {
                        let images = [&mut event.original.payload].into_iter().chain(&mut event.original.previous);
                        show_restored_values(earlier, false, images, &mut event.tenant);
                    }
                }
            }
        }
    }
}
