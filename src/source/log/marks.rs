//! Acts on the marks that Afterword's own transactions put into the log: pings, writes through the API, and undos.
//!
//! An undo's mark comes before its changes. Each event of a row that it restored is then either unsent (see
//! `unsent`), and is suppressed, or may have gone to a sink, and gets a compensation. The compensations take positions
//! in the undo's transaction as if they were changes, so they resume after a crash, and keep their ids.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::decode::{ChangeContext, ChangeDecoder};
use super::session::Session;
use super::stream_position::StreamPosition;
use crate::event::{
    COMPENSATE, Compensated, Event, EventOp, EventSchema, LogDetails, LogExtras, Lsn, Op, OrderKey, Position,
};
use crate::model::{EventRule, Table};
use crate::source::{CaptureSettings, event_schema};
use crate::store::{Bitmap, Bitmaps, LogSet, MarkRead, MarkToken, Member, Purpose, RestoredRow, SetDetails};

/// The marks that this session has read, with their transactions, since the stored ones may not say so yet.
#[derive(Default)]
pub struct ReadMarks(HashMap<i64, Lsn>);

const MAX_READ_MARKS: usize = 10_000;

impl Session {
    /// Does nothing unless the token is that of a stored mark which no other transaction has used.
    pub(super) async fn handle_mark(
        &self,
        token: MarkToken,
        read: &mut ReadMarks,
        decoder: &mut ChangeDecoder,
        position: &mut StreamPosition,
    ) {
        if !self.capture.has_sets {
            return;
        }
        if read.0.len() >= MAX_READ_MARKS {
            self.store_position(std::mem::take(&mut decoder.events), position).await;
            read.0.clear();
        }
        let commit = decoder.context.logged.position.lsn;
        let mark = self.task.retry_forever("read a mark", || self.capture.stores.marks.mark(token.id)).await;
        let Some(mark) = mark.filter(|mark| mark.token_hash == token.hash()) else { return };
        if *read.0.entry(mark.id).or_insert(mark.commit.unwrap_or(commit)) != commit {
            return;
        }
        let earlier_read = mark.read();
        match mark.purpose {
            Purpose::Ping if position.has_skipped_recorded_changes() => {}
            Purpose::Ping => {
                position.sets.writes.answered_pings.push(mark.id);
                self.push_position(std::mem::take(&mut decoder.events), position).await;
                self.has_ended_holds.fetch_or(self.has_holds.load(Relaxed), Relaxed);
                self.expedite_flush();
            }
            Purpose::Write { user, tenant } => {
                position.sets.writes.marks.insert(mark.id, MarkRead { commit, ..MarkRead::default() });
                let details = SetDetails { is_owned: true, ..SetDetails::default() };
                let set = || Arc::new(LogSet { id: mark.id, requester: user, tenant, details, ..LogSet::default() });
                decoder.context.known_set.get_or_insert_with(set);
            }
            Purpose::Undo { blocks, settlements } => {
                self.push_position(std::mem::take(&mut decoder.events), position).await;
                let first_unclaimed = match earlier_read {
                    Some(read) => read.first_unclaimed,
                    None => self.record_undo(mark.id, commit, position).await,
                };
                let mut is_whole = true;
                for block in mark.id..mark.id + blocks {
                    is_whole &= self.retract_events(block, first_unclaimed, decoder, position).await;
                    self.push_position(std::mem::take(&mut decoder.events), position).await;
                }
                decoder.context.logged.undo = Some(mark.id);
                position.sets.writes.undos.extend(is_whole.then_some((mark.id, settlements)));
                self.has_ended_holds.fetch_or(self.has_holds.load(Relaxed), Relaxed);
                self.store_position(Vec::new(), position).await;
            }
        }
    }

    /// Suppresses or compensates the events of one block of restored rows. Returns `false` if a table has to wait, in
    /// which case the stream will return to this mark.
    async fn retract_events(
        &self,
        block: i64,
        first_unclaimed: i64,
        decoder: &mut ChangeDecoder,
        position: &mut StreamPosition,
    ) -> bool {
        let rows = self.task.retry_forever("read an undo", || self.capture.stores.marks.restored_rows(block)).await;
        let ids = Vec::from_iter(rows.iter().flat_map(|row| &row.events).map(|event| Member::event(event.id)));
        let mut bitmaps = self.bitmap_words(Bitmap::Queue, &ids, i64::MIN..=i64::MAX).await;
        bitmaps.0.append(&mut self.bitmap_words(Bitmap::Suppressed, &ids, i64::MIN..=i64::MAX).await.0);
        let unsent = UnsentEvents { bitmaps, first_unclaimed };
        let settings = self.settings();
        let mut is_whole = true;
        for rows in rows.chunk_by(|a, b| a.table == b.table) {
            let table = settings.model.table_by_any_name(&rows[0].table);
            let name = table.map_or(&rows[0].table, |table| &table.aggregate);
            let builder = table.and_then(|table| EventBuilder::new(&settings, table));
            let record = position.checkpoint.tables.get(name);
            let (last_read, last_resync) = record.map(|it| (it.last_read, it.last_resync)).unwrap_or_default();
            let is_being_read = position.snapshotting() == Some(name);
            let mut outdates_resync = false;
            for row in rows {
                let at = decoder.take_positions(row.events.len() as u64 + 1);
                if position.admits(name, at) {
                    let has_later_events = row.has_later_changes || last_read > Some(row.first_entry);
                    let is_waiting = unsent.suppress(row, position);
                    let is_put_back = is_waiting && row.has_changed_existence && row.payload.is_some();
                    outdates_resync |= is_put_back && (is_being_read || last_resync > Some(row.first_entry));
                    if let Some(builder) = &builder {
                        builder.retract(
                            row,
                            &unsent,
                            (has_later_events, is_waiting),
                            (&decoder.context, at),
                            &mut decoder.events,
                        );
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
        is_whole
    }
}

struct UnsentEvents {
    /// The words of `Bitmap::Queue` and `Bitmap::Suppressed` for one block's events.
    bitmaps: Bitmaps,
    first_unclaimed: i64,
}

impl UnsentEvents {
    fn contains(&self, id: i64) -> bool {
        id >= self.first_unclaimed
            || [Bitmap::Queue, Bitmap::Suppressed].iter().any(|kind| self.bitmaps.contains(*kind, Member::event(id)))
    }

    /// Suppresses the row's unsent events. Returns whether every later event of the row is sure to be corrected or
    /// dropped before it is sent. Outside a queue that is not so for a large event, which a retry reads unchanged.
    fn suppress(&self, row: &RestoredRow, position: &mut StreamPosition) -> bool {
        let writes = &mut position.sets.writes;
        let mut blocking = 0;
        for event in row.events.iter().filter(|event| self.contains(event.id)) {
            let member = Member::event(event.id);
            let hold = self.bitmaps.owners(Bitmap::Queue, member).next();
            if let Some(hold) = hold.filter(|_| !self.bitmaps.contains(Bitmap::Suppressed, member)) {
                *writes.queued.entry(hold).or_default() -= 1;
            }
            writes.bitmaps.insert(Bitmap::Suppressed, event.set, member);
            blocking += usize::from(hold.is_some() || row.payload.is_none() && event.id >= self.first_unclaimed);
        }
        blocking > 0 && blocking == row.events.len()
    }
}

struct EventBuilder<'a> {
    rule: &'a EventRule,
    /// The fields that all events of the table share.
    template: Event,
    type_prefix: &'a str,
    compensation: (EventOp, Arc<str>),
}

impl<'a> EventBuilder<'a> {
    fn new(settings: &'a CaptureSettings, table: &'a Table) -> Option<Self> {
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
        Some(Self { rule, template, type_prefix, compensation })
    }

    /// Adds a compensation for each event that was sent, and a correction if a later event may have shown the change.
    fn retract(
        &self,
        row: &RestoredRow,
        unsent: &UnsentEvents,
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
        for (offset, undone) in row.events.iter().enumerate().filter(|(_, undone)| !unsent.contains(undone.id)) {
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
        }
    }
}
