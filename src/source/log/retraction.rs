//! Retracts the events of the rows that an undo has restored, when the reader comes to the undo's mark.
//!
//! An undo's mark comes before its changes. Each event of a row that it restored is then either in a hold's queue or
//! unclaimed, and is suppressed, or may have gone to a sink, and gets a compensation. The compensations take positions
//! in the undo's transaction as if they were changes, so they resume after a crash, and keep their ids.
//!
//! A sink that reads rows may have seen a change whose event is suppressed. It gets a `reread` event instead or, once
//! the hold has ended, a copy of a queued one.

use std::collections::HashSet;
use std::sync::Arc;

use super::decode::{ChangeContext, ChangeDecoder};
use super::session::Session;
use super::stream_position::StreamPosition;
use crate::event::{
    Audience, COMPENSATE, Compensated, Event, EventOp, EventSchema, LogDetails, LogExtras, Op, OrderKey, Position,
};
use crate::model::subscription::REREAD;
use crate::model::{EventRule, Model, Table};
use crate::source::{CaptureSettings, event_schema};
use crate::store::{Bitmap, Bitmaps, KeyHasher, Member, RestoredRow, SetWrites};

/// Returns whether the entry is an event for the sinks that read rows, and for no other. Any other entry without an
/// audience carries a delta.
pub fn is_for_row_readers(entry: &Event) -> bool {
    !entry.is_sendable() && entry.delta().is_none()
}

impl Session {
    /// Asks the database, since such a sink may be missing from the configuration for a while.
    pub(super) async fn has_row_readers(&self) -> bool {
        let sinks = self.task.retry_forever("read the sinks", || self.capture.table.stores.admin.sinks()).await;
        sinks.iter().any(|sink| sink.is_active && sink.reads_rows)
    }

    /// Suppresses or compensates the events of one block of restored rows. Returns `false` if a table has to wait, in
    /// which case the stream will return to this mark.
    pub(super) async fn retract_events(
        &self,
        block: i64,
        decoder: &mut ChangeDecoder,
        position: &mut StreamPosition,
    ) -> bool {
        let settings = self.settings();
        let mut rows = self.restored_rows(block).await;
        let ids = Vec::from_iter(rows.iter().flat_map(|row| &row.events).map(|event| Member::event(event.id)));
        self.repeat_corrections(&mut rows, &ids).await;
        let mut bitmaps = self.bitmap_words(Bitmap::Queue, &ids, i64::MIN..=i64::MAX).await;
        bitmaps.0.append(&mut self.bitmap_words(Bitmap::Suppressed, &ids, i64::MIN..=i64::MAX).await.0);
        let has_row_readers = self.has_row_readers().await;
        let mut claims = self.claims.pause().await;
        let mut unsent = UnsentEvents { bitmaps, block, first_unclaimed: claims.first_unclaimed, has_unclaimed: false };
        let later_sets = self.later_sets(&settings.model, &rows, &unsent).await;

        let mut is_whole = true;
        for rows in rows.chunk_by(|a, b| a.table == b.table) {
            let table = settings.model.table_by_any_name(&rows[0].table);
            let name = table.map_or(&rows[0].table, |table| &table.aggregate);
            let builder = table.and_then(|table| EventBuilder::new(&settings, table, has_row_readers));
            let record = position.checkpoint.tables.get(name);
            let (last_read, last_resync) = record.map(|it| (it.last_read, it.last_resync)).unwrap_or_default();
            let is_being_read = position.snapshotting() == Some(name);
            let mut outdates_resync = false;
            for row in rows {
                let at = decoder.take_positions(row.events.len() as u64 + 1);
                if position.admits(name, at) {
                    let is_in_later_set = later_sets.contains(&row.first_entry);
                    let has_later_events = row.has_later_changes || last_read > Some(row.first_entry);
                    // Later events that are not held go as they are, and need the undone ones before them.
                    let suppresses_unclaimed = !has_later_events && !is_in_later_set && !is_being_read;
                    let (sent, is_waiting) = unsent.suppress(row, suppresses_unclaimed, &mut position.sets.writes);
                    let is_put_back = is_waiting && row.has_changed_existence && row.payload.is_some();
                    outdates_resync |= is_put_back && (is_being_read || last_resync > Some(row.first_entry));
                    if let Some(builder) = &builder {
                        let has_later_events = has_later_events || is_in_later_set && sent.is_empty();
                        let (context, out) = (&decoder.context, &mut decoder.events);
                        builder.retract(row, &sent, (has_later_events, is_waiting), (context, at), out);
                    }
                } else {
                    is_whole &= at < position.table_position(name);
                }
                position.advance(decoder.context.logged.position);
            }
            // The end of that resync would make consumers delete the rows, although they never heard of the delete.
            if outdates_resync {
                position.restart_as_resync(name);
                if let Some(record) = position.checkpoint.record_mut(name) {
                    record.obsolete_resyncs = Some(self.buffer.lock().end_id());
                }
            }
        }

        let events = std::mem::take(&mut decoder.events);
        if unsent.has_unclaimed {
            *claims.suppressed_end = self.buffer.lock().end_id();
            // The paused sinks cannot make room in the buffer.
            self.expedite_flush();
            self.store_position(events, position).await;
        } else {
            drop(claims);
            self.push_position(events, position).await;
        }
        is_whole
    }

    /// Returns the `first_entry` of each row that has an unsent event, and that a set outside the undo changed later.
    /// The undo itself does not notice a row that was changed and changed back, or inserted and deleted again.
    async fn later_sets(&self, model: &Model, rows: &[RestoredRow], unsent: &UnsentEvents) -> HashSet<i64> {
        let mut hasher = KeyHasher::default();
        let rows = Vec::from_iter(rows.iter().filter(|row| row.events.iter().any(|it| unsent.may_contain(it.id))));
        let keys = Vec::from_iter(rows.iter().map(|row| hasher.member(model.hash_name_of(&row.table), &row.subject)));
        let oldest = rows.iter().map(|row| row.set).min().unwrap_or(0);
        let sets = self.bitmap_words(Bitmap::SetKeys, &keys, oldest..=i64::MAX).await;
        let is_changed = |(row, key): &(&RestoredRow, Member)| {
            let mut later = sets.owners_among(Bitmap::SetKeys, *key, row.set + 1..=i64::MAX);
            later.any(|set| row.events.iter().all(|event| event.set != set))
        };
        rows.into_iter().zip(keys).filter(is_changed).map(|(row, _)| row.first_entry).collect()
    }
}

/// Those of one block's events that no sink has had.
struct UnsentEvents {
    /// The events' words of `Bitmap::Queue` and `Bitmap::Suppressed`.
    bitmaps: Bitmaps,
    block: i64,
    first_unclaimed: i64,
    /// An event has been suppressed that the sinks could otherwise read.
    has_unclaimed: bool,
}

impl UnsentEvents {
    fn may_contain(&self, id: i64) -> bool {
        id >= self.first_unclaimed
            || [Bitmap::Queue, Bitmap::Suppressed].iter().any(|kind| self.bitmaps.contains(*kind, Member::event(id)))
    }

    /// Suppresses the row's unsent events. Returns the positions of the others in `RestoredRow::events`, and whether
    /// all were in a queue, so that every later event is too.
    fn suppress(&mut self, row: &RestoredRow, includes_unclaimed: bool, writes: &mut SetWrites) -> (Vec<usize>, bool) {
        let (mut sent, mut queued) = (Vec::new(), 0);
        for (at, event) in row.events.iter().enumerate() {
            let member = Member::event(event.id);
            let was_suppressed = self.bitmaps.contains(Bitmap::Suppressed, member);
            if let Some(hold) = self.bitmaps.owners(Bitmap::Queue, member).next() {
                *writes.queued.entry(hold).or_default() -= i64::from(!was_suppressed);
                queued += 1;
            } else if includes_unclaimed && event.id >= self.first_unclaimed {
                self.has_unclaimed = true;
            } else if !was_suppressed {
                sent.push(at);
                continue;
            }
            writes.bitmaps.insert(Bitmap::Suppressed, self.block, member);
        }
        (sent, queued > 0 && queued == row.events.len())
    }
}

struct EventBuilder<'a> {
    rule: &'a EventRule,
    /// The fields that all events of the table share.
    template: Event,
    type_prefix: &'a str,
    compensation: (EventOp, Arc<str>),
    has_row_readers: bool,
}

impl<'a> EventBuilder<'a> {
    fn new(settings: &'a CaptureSettings, table: &'a Table, has_row_readers: bool) -> Option<Self> {
        let CaptureSettings { config, model, .. } = settings;
        let rule = table.events.as_ref()?;
        let schema: Arc<EventSchema> = event_schema::build(config, model, table, &rule.fields, &rule.key);
        let template = Event {
            aggregate: table.aggregate.as_str().into(),
            origin: config.name.as_deref().map(Arc::from),
            schema: Some(schema),
            ..Event::default()
        };
        let type_prefix = &config.dispatch.type_prefix;
        let compensation = (COMPENSATE.into(), rule.type_of(type_prefix, &table.aggregate, COMPENSATE).into());
        Some(Self { rule, template, type_prefix, compensation, has_row_readers })
    }

    /// Adds a compensation for each event that was sent, and a correction if a later event may have shown the change.
    fn retract(
        &self,
        row: &RestoredRow,
        sent: &[usize],
        (has_later_events, is_waiting): (bool, bool),
        (context, at): (&ChangeContext, Position),
        out: &mut Vec<Event>,
    ) {
        let event = |offset: usize, (op, event_type), payload: &str, extras: Option<LogExtras>| Event {
            key: OrderKey::new(&self.template.aggregate, Some(&row.subject)),
            op,
            event_type,
            subject: Some(row.subject.clone()),
            time: context.time.clone(),
            tenant: row.tenant.clone(),
            context: context.writer.clone(),
            payload: payload.to_owned(),
            logged: Some(LogDetails {
                position: Position { ordinal: at.ordinal + offset as u64, ..at },
                written_at: at.lsn,
                extras: extras.map(Box::new),
                ..context.logged.clone()
            }),
            ..self.template.clone()
        };
        for (offset, undone) in sent.iter().map(|&offset| (offset, &row.events[offset])) {
            // A row that has gone back to another tenant is gone for the tenant of this event.
            let payload = row.payload.as_deref().filter(|_| undone.tenant == row.tenant);
            let is_row_gone = payload.is_none() && undone.op != Op::Insert.as_str();
            let extras = LogExtras { original: Some(undone.original.clone()), ..LogExtras::default() };
            out.push(Event {
                tenant: undone.tenant.clone(),
                change_set: Some(undone.set),
                compensates: Some(Compensated { id: undone.public_id.clone(), op: undone.op.clone(), is_row_gone }),
                ..event(offset, self.compensation.clone(), payload.unwrap_or(&row.key), Some(extras))
            });
        }

        // A later event that waits goes with the restored values. But no event may have told the row's own tenant of
        // the changes made while the row was soft-deleted or another tenant's.
        let was_hidden = row.payload.is_some() && (row.has_changed_existence || row.has_changed_tenant);
        let was_shown = !is_waiting && (row.payload.is_none() || !row.fields.is_empty());
        let op = match row.payload {
            Some(_) if was_hidden && self.rule.ops.contains(&Op::Insert) => Op::Insert,
            Some(_) => Op::Update,
            None => Op::Delete,
        };
        if has_later_events && (was_hidden || was_shown) && self.rule.ops.contains(&op) {
            let event_type = self.rule.type_of(self.type_prefix, &self.template.aggregate, op.as_str());
            let payload = row.payload.as_ref().unwrap_or(&row.key);
            // The compensation has reported the change, and this only repeats the row.
            let previous = (self.rule.keeps_previous && op == Op::Update).then(|| payload.clone());
            out.push(Event { previous, ..event(row.events.len(), (op.into(), event_type.into()), payload, None) });
        } else if self.has_row_readers && sent.is_empty() && !is_waiting {
            let event_type = self.rule.type_of(self.type_prefix, &self.template.aggregate, REREAD);
            let mut reread = event(row.events.len(), (REREAD.into(), event_type.into()), &row.key, None);
            reread.logged.get_or_insert_default().audience = Audience::Nobody;
            out.push(reread);
        }
    }
}
