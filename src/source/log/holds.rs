//! Decides, as events are pushed to the buffer, which of them have to wait, and indexes the change sets.
//!
//! An event that waits goes only to the journal, and joins the queue of a *hold*. A held change set has a hold for its
//! own events. A later event joins the latest hold that has an event of its key. A barrier joins the latest hold that
//! has an event of its table, and that hold then blocks the whole table. When a hold ends, `release` puts each event
//! of its queue through the same test again, so the events of a key leave the last queue in their original order.
//!
//! Invariant: an event of a set reaches no sink before it is known whether the set is held. So a set that is still
//! open when its events are pushed gets a hold too, which ends at the commit unless the set turns out to be held.

use std::collections::{HashMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::open_sets::OpenSet;
use super::session::Session;
use super::stream_position::StreamPosition;
use crate::event::{Event, EventOp};
use crate::model::Model;
use crate::store::{Bitmap, Bitmaps, Hold, HoldOutcome, KeyHasher, Member, SetWrites, blocks_of_undo};

/// The `SetWrites` that have been pushed and are not yet stored, each with the size of its history entries.
#[derive(Default)]
pub struct UnstoredWrites {
    stored: u64,
    queue: VecDeque<(Arc<SetWrites>, usize)>,
}

impl UnstoredWrites {
    pub fn count(&self) -> u64 {
        self.stored + self.queue.len() as u64
    }

    pub fn history_bytes(&self) -> usize {
        self.queue.iter().map(|(_, bytes)| bytes).sum()
    }

    /// Returns those among the first `count` that are not stored.
    pub fn up_to(&self, count: u64) -> Vec<Arc<SetWrites>> {
        self.queue.iter().take(count.saturating_sub(self.stored) as usize).map(|(writes, _)| writes.clone()).collect()
    }

    pub fn mark_stored(&mut self, count: u64) {
        self.queue.drain(..count.saturating_sub(self.stored) as usize);
        self.stored = self.stored.max(count);
    }
}

/// What an event is in the bitmaps of keys.
#[derive(Clone, Copy)]
pub struct EventKey {
    /// `None` for a barrier.
    pub key: Option<Member>,
    /// The key that the row had before this event. The event's payload may show a change that is held under it.
    former: Option<Member>,
    has_event: Member,
    has_barrier: Member,
}

impl EventKey {
    pub fn of_each(model: &Model, events: &[Event]) -> Vec<Self> {
        let mut hasher = KeyHasher::default();
        let mut keys = Vec::with_capacity(events.len());
        for run in events.chunk_by(|a, b| a.aggregate == b.aggregate) {
            let table = model.hash_name_of(&run[0].aggregate);
            let [has_event, has_barrier] = Member::of_table(table);
            keys.extend(run.iter().map(|event| {
                let key =
                    (!event.is_barrier()).then(|| hasher.member(table, event.subject.as_deref().unwrap_or_default()));
                let former =
                    event.extras().and_then(|it| it.former_subject.as_deref()).map(|it| Member::key(table, it));
                Self { key, former, has_event, has_barrier }
            }));
        }
        keys
    }

    /// Returns the members of `Bitmap::HeldKeys` that block the event.
    pub fn blockers(self) -> impl Iterator<Item = Member> {
        [self.key.unwrap_or(self.has_event), self.has_barrier].into_iter().chain(self.former)
    }

    /// Returns the latest hold before the event `id` that blocks it, according to any of the bitmaps.
    pub fn blocking_hold(self, id: i64, bitmaps: [&Bitmaps; 2], ignored: &[Hold]) -> Option<i64> {
        let latest = |(bitmaps, member): (&Bitmaps, Member)| {
            let mut holds = bitmaps.owners_among(Bitmap::HeldKeys, member, i64::MIN..=id);
            holds.rfind(|hold| ignored.binary_search_by_key(hold, |it| it.id).is_err())
        };
        bitmaps.into_iter().flat_map(|it| self.blockers().map(move |member| (it, member))).filter_map(latest).max()
    }

    pub fn enqueue(self, id: i64, hold: i64, writes: &mut SetWrites) {
        writes.bitmaps.insert(Bitmap::Queue, hold, Member::event(id));
        *writes.queued.entry(hold).or_default() += 1;
        if self.key.is_none() {
            writes.bitmaps.insert(Bitmap::HeldKeys, hold, self.has_barrier);
        }
        if let Some(key) = self.former.and(self.key) {
            writes.bitmaps.insert(Bitmap::HeldKeys, hold, key);
        }
    }
}

impl Session {
    /// Returns the words in which the members would be, including what has been pushed but not yet stored.
    pub(super) async fn bitmap_words(&self, kind: Bitmap, members: &[Member], owners: RangeInclusive<i64>) -> Bitmaps {
        // These are taken before the query, so that none is missed by being stored in between.
        let unstored = self.set_writes.lock().up_to(u64::MAX);
        let query = || self.capture.stores.sets.bitmap_words(kind, members, owners.clone());
        let mut found = self.task.retry_forever("read the change sets' index", query).await;
        let mut words = Vec::from_iter(members.iter().map(|member| member.word));
        words.sort_unstable();
        words.dedup();
        for writes in unstored {
            for &word in &words {
                found.copy_word(&writes.bitmaps, kind, word);
            }
        }
        found
    }

    /// Removes the events of the rows that an undo has restored. Those of other rows, which its triggers changed, stay.
    async fn drop_restored_rows(&self, events: &mut Vec<Event>, model: &Model) {
        let undo_of = |event: &Event| event.logged.as_ref()?.undo;
        let mut undos = Vec::from_iter(events.iter().filter_map(undo_of));
        undos.dedup();
        for undo in undos {
            let keys = EventKey::of_each(model, events);
            let own_key = |(event, key): (&Event, &EventKey)| key.key.filter(|_| undo_of(event) == Some(undo));
            let keys = Vec::from_iter(events.iter().zip(&keys).map(own_key));
            let members = Vec::from_iter(keys.iter().flatten().copied());
            let restored = self.bitmap_words(Bitmap::RestoredKeys, &members, blocks_of_undo(undo)).await;
            let mut keys = keys.into_iter();
            events.retain(|_| keys.next().flatten().is_none_or(|key| !restored.contains(Bitmap::RestoredKeys, key)));
        }
    }

    /// Prepares events that have just been decoded for the buffer, where they have to be the next.
    pub(super) async fn admit(&self, events: &mut Vec<Event>, position: &mut StreamPosition) {
        let settings = self.settings();
        let model = &settings.model;
        if settings.config.log.retain.is_some() {
            for logged in events.iter_mut().filter_map(|event| event.logged.as_mut()) {
                logged.is_kept = true;
            }
        }
        if !self.capture.has_sets {
            return;
        }
        self.drop_restored_rows(events, model).await;
        let first_id = self.buffer.lock().end_id();
        self.claims.claim_repeats(events, first_id);
        let keys = EventKey::of_each(model, events);
        let holds_open_sets = model.log_deferrals().any(|(_, rule)| rule.may_hold());
        let StreamPosition { checkpoint, sets: pending, .. } = position;
        let open =
            Arc::make_mut(&mut checkpoint.open_sets).iter_mut().map(|it| (holds_open_sets || it.may_be_held(), it));
        let finished = pending.finished.iter_mut().map(|it| (it.set.release_at.is_some() || it.hold.is_some(), it));
        let mut sets: HashMap<_, _> = open.chain(finished).map(|(is_held, it)| (it.set.id, (is_held, it))).collect();
        let own_set = |event: &Event| event.change_set.filter(|_| event.compensates.is_none());

        let mut held_keys = Bitmaps::default();
        if self.has_holds.load(Relaxed) {
            let is_free =
                |event: &Event| own_set(event).and_then(|id| sets.get(&id)).is_none_or(|(is_held, _)| !is_held);
            let free = events.iter().zip(&keys).filter(|(event, _)| event.is_sendable() && is_free(event));
            let members = Vec::from_iter(free.flat_map(|(_, key)| key.blockers()));
            held_keys = self.bitmap_words(Bitmap::HeldKeys, &members, i64::MIN..=i64::MAX).await;
        }

        let writes = &mut pending.writes;
        let mut barriers = Vec::new();
        for ((event, key), id) in events.iter_mut().zip(keys).zip(first_id..) {
            let mut hold = None;
            if let Some((is_held, open)) = own_set(event).and_then(|id| sets.get_mut(&id)) {
                hold = add_to_set(open, *is_held && event.is_sendable(), key, id, writes);
            }
            if hold.is_none() && event.is_sendable() && held_keys.0.len() + writes.queued.len() > 0 {
                hold = key.blocking_hold(id, [&held_keys, &writes.bitmaps], &[]);
            }
            if let Some(hold) = hold {
                key.enqueue(id, hold, writes);
            }
            if event.is_barrier() {
                barriers.push((event.aggregate.clone(), id, event.op == EventOp::ResyncEnd));
            }
            if let Some(logged) = &mut event.logged {
                logged.is_held = hold.is_some();
                logged.is_kept |= hold.is_some() || event.change_set.is_some();
            }
        }
        for (table, id, ends_resync) in barriers {
            if let Some(record) = checkpoint.record_mut(&table).filter(|record| record.is_recorded) {
                record.last_read = Some(id);
                record.last_resync = ends_resync.then_some(id).or(record.last_resync);
            }
        }
        self.has_holds.fetch_or(!writes.holds.is_empty(), Relaxed);
        writes.sets.reserve_exact(pending.finished.len());
        for open in std::mem::take(&mut pending.finished) {
            self.store_set(open, first_id, model, writes);
        }
    }

    /// The events of an abandoned set are suppressed: its transaction is read again, or the tables are resynced.
    fn store_set(
        &self,
        OpenSet { mut set, hold, is_abandoned, .. }: OpenSet,
        first_id: i64,
        model: &Model,
        writes: &mut SetWrites,
    ) {
        if let Some(id) = hold.filter(|_| is_abandoned || set.release_at.is_none()) {
            let outcome = Some(if is_abandoned { HoldOutcome::Suppressed } else { HoldOutcome::Released });
            writes.holds.insert(id, Hold { id, set: set.id, outcome });
            self.has_ended_holds.store(true, Relaxed);
        }
        if is_abandoned {
            set.details.refusal = Some("the log started again in the middle of its transaction".into());
            set.release_at = None;
        }
        if set.first_event == 0 {
            (set.first_event, set.last_event) = (first_id, first_id - 1);
        }
        let details = &mut set.details;
        details.revision = model.schema_history.revision();
        for table in details.tables.iter().filter(|it| model.hash_name_of(&it.name) != it.name) {
            details.hash_names.insert(table.name.clone(), model.hash_name_of(&table.name).to_owned());
        }
        writes.sets.push(set);
    }

    /// Queues what `position` has gathered, to be stored with the next checkpoint that is pushed.
    pub(super) fn queue_set_writes(&self, position: &mut StreamPosition) {
        let pending = &mut position.sets;
        if !pending.writes.is_empty() {
            let writes = Arc::new(std::mem::take(&mut pending.writes));
            self.set_writes.lock().queue.push_back((writes, std::mem::take(&mut pending.history_bytes)));
        }
    }
}

/// Records that the journal entry `id` belongs to the set. Returns the set's hold if the entry `is_held`.
fn add_to_set(open: &mut OpenSet, is_held: bool, key: EventKey, id: i64, writes: &mut SetWrites) -> Option<i64> {
    let set = &mut open.set;
    if set.first_event == 0 {
        set.first_event = id;
    }
    set.last_event = id;
    if let Some(member) = key.key {
        writes.bitmaps.insert(Bitmap::SetKeys, set.id, member);
    }
    if !is_held {
        return None;
    }
    let hold = *open.hold.get_or_insert_with(|| {
        writes.holds.insert(id, Hold { id, set: set.id, outcome: None });
        id
    });
    for member in key.key.into_iter().chain([key.has_event]) {
        writes.bitmaps.insert(Bitmap::HeldKeys, hold, member);
    }
    Some(hold)
}
