//! Applies undos to the events that no sink has had: drops those of the undone changes, and corrects later ones.
//!
//! An event is unsent if it is in a hold's queue, or if no sink has *claimed* it by reading it. Sinks read in order, so
//! one id divides the claimed events from the others. The reader stores that id with an undo's mark, while no sink
//! reads. From then on it decides, also after a crash, which events `marks` compensates and which the sinks skip.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use tokio::sync::{RwLock, RwLockReadGuard};

use super::holds::EventKey;
use super::session::Session;
use super::stream_position::StreamPosition;
use crate::error::Result;
use crate::event::{Event, EventOp, Lsn, replace_members};
use crate::store::{Bitmap, MarkRead, Member, RestoredRow, undo_of_block};

pub struct Claims {
    /// The id after the last event that a sink may have had.
    end: AtomicI64,
    /// The id of the first event after the last undo. Sinks hold the read lock while they claim events.
    last_undo: RwLock<i64>,
    /// The end of the log when this session first connected. A former leader may have sent any change before it.
    pub start_of_session: OnceLock<Lsn>,
}

impl Claims {
    /// `first_id` is the id of the session's first event.
    pub fn new(first_id: i64) -> Self {
        Self { end: first_id.into(), last_undo: first_id.into(), start_of_session: OnceLock::new() }
    }

    pub async fn begin(&self) -> Claiming<'_> {
        Claiming { end: &self.end, last_undo: self.last_undo.read().await }
    }

    /// Claims those of the events that a former leader may have sent. Their ids will count from `first_id`.
    pub fn claim_repeats(&self, events: &[Event], first_id: i64) {
        let may_repeat = |event: &Event| {
            let position = event.position_in_log().filter(|_| event.is_sendable());
            position.is_some_and(|at| self.start_of_session.get().is_none_or(|start| at.lsn < *start))
        };
        if let Some(last) = events.iter().rposition(may_repeat) {
            self.end.fetch_max(first_id + last as i64 + 1, Relaxed);
        }
    }
}

/// While this exists, the reader records no undo.
pub struct Claiming<'a> {
    end: &'a AtomicI64,
    last_undo: RwLockReadGuard<'a, i64>,
}

impl Claiming<'_> {
    pub fn claim(&self, event: &Event) {
        self.end.fetch_max(event.id + 1, Relaxed);
    }
}

/// How an undo's mark is known to have come before an event was sent.
#[derive(Clone, Copy)]
pub enum Unsent {
    Queued,
    Unclaimed,
}

impl Session {
    /// Stores that the stream has reached the undo's mark. Returns the id of the first event that was unclaimed then.
    pub(super) async fn record_undo(&self, undo: i64, commit: Lsn, position: &mut StreamPosition) -> i64 {
        let mut last_undo = self.claims.last_undo.write().await;
        let read = MarkRead {
            commit,
            next_event: self.buffer.lock().end_id(),
            first_unclaimed: self.claims.end.load(Relaxed),
        };
        position.sets.writes.marks.insert(undo, read);
        self.store_position(Vec::new(), position).await;
        *last_undo = read.next_event;
        read.first_unclaimed
    }

    /// Prepares events for a sink that is about to claim them. Returns the ids of those that it must skip.
    pub(super) async fn skip_undone(
        &self,
        claiming: &Claiming<'_>,
        events: &mut [Arc<Event>],
    ) -> Result<BTreeSet<i64>> {
        if !self.capture.has_sets || events.iter().all(|event| event.id >= *claiming.last_undo) {
            return Ok(BTreeSet::new());
        }
        let entries = Vec::from_iter(events.iter().map(|event| Member::event(event.entry_id())));
        let reversed = self.capture.stores.sets.bitmap_words(Bitmap::Reversed, &entries, i64::MIN..=i64::MAX).await?;
        let mut unclaimed = HashMap::new();
        for undo in BTreeSet::from_iter(reversed.0.keys().map(|(.., block)| undo_of_block(*block))) {
            unclaimed.insert(undo, self.unsent_at(undo, Unsent::Unclaimed).await?);
        }
        let is_undone = |event: &Event| {
            let mut blocks = reversed.owners(Bitmap::Reversed, Member::event(event.entry_id()));
            blocks.any(|block| unclaimed[&undo_of_block(block)].contains(&event.entry_id()))
        };
        let (undone, mut others): (Vec<_>, Vec<_>) = events.iter_mut().partition(|event| is_undone(event));
        let dropped = self.correct_later_events(&mut others, Unsent::Unclaimed).await?;
        Ok(undone.into_iter().map(|event| event.id).chain(dropped.into_keys()).collect())
    }

    /// Returns the ids that were unsent at the undo's mark: none until the stream has reached it, as the undo may fail.
    async fn unsent_at(&self, undo: i64, unsent: Unsent) -> Result<Range<i64>> {
        let read = self.capture.stores.marks.mark(undo).await?.and_then(|mark| mark.read());
        Ok(read.map_or(0..0, |read| match unsent {
            Unsent::Queued => 0..read.next_event,
            Unsent::Unclaimed => read.first_unclaimed..read.next_event,
        }))
    }

    /// Corrects the events that show a change which has been undone since. Returns those whose row should never have
    /// existed, each with the undone set.
    pub(super) async fn correct_later_events(
        &self,
        events: &mut [&mut Arc<Event>],
        unsent: Unsent,
    ) -> Result<HashMap<i64, i64>> {
        let (model, stores) = (&self.settings().model, &self.capture.stores);
        let keys = EventKey::of_each(model, events.iter().map(|event| &***event));
        let members = Vec::from_iter(keys.iter().filter_map(|key| key.key));
        let restored = stores.sets.bitmap_words(Bitmap::RestoredKeys, &members, i64::MIN..=i64::MAX).await?;
        let mut by_block = BTreeMap::<i64, Vec<usize>>::new();
        for (at, key) in keys.iter().enumerate().filter_map(|(at, key)| Some((at, key.key?))) {
            for block in restored.owners(Bitmap::RestoredKeys, key) {
                by_block.entry(block).or_default().push(at);
            }
        }
        let mut dropped = HashMap::new();
        for (block, mut candidates) in by_block {
            let ids = self.unsent_at(undo_of_block(block), unsent).await?;
            candidates.retain(|&at| ids.contains(&events[at].entry_id()) && ids.contains(&events[at].id));
            if candidates.is_empty() {
                continue;
            }
            let rows = stores.marks.restored_rows(block).await?;
            let rows: HashMap<_, _> =
                rows.iter().map(|row| ((model.hash_name_of(&row.table), &*row.subject), row)).collect();
            for at in candidates {
                let event = &mut *events[at];
                let key = (model.hash_name_of(&event.aggregate), event.subject.as_deref().unwrap_or_default());
                match rows.get(&key).copied().filter(|row| row.first_entry < event.entry_id()) {
                    Some(row) if row.payload.is_some() => show_restored_values(Arc::make_mut(event), row),
                    // A compensation is owed for an event that was sent.
                    Some(row) if event.compensates.is_none() => _ = dropped.insert(event.id, row.set),
                    _ => {}
                }
            }
        }
        Ok(dropped)
    }
}

fn show_restored_values(event: &mut Event, row: &RestoredRow) {
    let restored = row.payload.as_deref().unwrap_or_default();
    let undone =
        Vec::from_iter(row.events.iter().filter(|_| event.op != EventOp::Read).map(|it| &*it.original.payload));
    let before = event.logged.as_mut().and_then(|it| it.extras.as_mut()?.before.as_mut());
    for image in [Some(&mut event.payload), event.previous.as_mut(), before].into_iter().flatten() {
        replace_members(image, &row.fields, restored, &undone);
    }
    if row.has_changed_tenant {
        event.tenant.clone_from(&row.tenant);
    }
}
