//! Turns the messages of a replication stream (WAL or binlog) into events. Nothing in this folder does I/O.
//!
//! `ChangeDecoder`, in this file, tracks the current transaction and passes each change that is due to be sent to its
//! table's decoder. `table_decoder` applies the rules to a table, and `rows` builds the events. `deferred_keys`
//! reorders changes under non-unique keys, and `recent_tenants` supplies old tenant values that the log omits.
//! `recorder` and `history` build deltas and history entries, and `context` parses what a writer declares.

mod context;
mod deferred_keys;
mod history;
mod recent_tenants;
mod recorder;
mod rows;
mod table_decoder;

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::checkpoint::LastCommit;
use super::markers::marker;
use super::partitions;
use super::protocol::{ChangeStream, Image, LargeValues, Message, PartitionStatement, Relation};
use super::rename_history::RenameHistory;
use super::snapshot::{SnapshotKind, now_micros};
use super::stream_position::StreamPosition;
use crate::event::{Audience, Event, EventOp, LogDetails, Op, Position, WriteContext};
use crate::model::system_tables::SYSTEM_TABLE_PREFIX;
use crate::problem::without_controls;
use crate::source::{CaptureSettings, GuardedColumn};
use crate::store::{ContextMessage, MarkToken};
use crate::value::temporal;
use deferred_keys::{BufferedChange, BufferedRow, ChangePosition, DeferredKeys};
use recent_tenants::RecentTenants;
use rows::RowEvents;

pub use table_decoder::{ChangeContext, TableDecoder};

/// The row before and after a change.
type OldAndNew<'a> = (Option<&'a Image>, Option<&'a Image>);

/// Each change takes two values of `Position::ordinal`, because a change of key or tenant produces two events.
const ORDINALS_PER_CHANGE: u64 = 2;

const WARNING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct ChangeDecoder {
    decoders: HashMap<u32, TableDecoder>,
    /// The relation ids of Afterword's system tables, which a publication `FOR ALL TABLES` includes.
    system_tables: HashSet<u32>,
    /// The transaction and position of the next change.
    pub context: ChangeContext,
    deferred_keys: DeferredKeys,
    recent_tenants: RecentTenants,
    /// The last two relations that the stream has described since the last change, newest first.
    recent_relations: [Option<u32>; 2],
    /// The TOAST values to fetch for the relation that was just described, until the stream has been told.
    large_values: Option<(u32, LargeValues)>,
    pub events: Vec<Event>,
    /// A newer model might decode one of this stream's relations differently, so a reload must restart the stream.
    pub restarts_on_reload: bool,
    /// Why this stream cannot continue, if the log has reported that.
    pub lost_reason: Option<&'static str>,
    /// The mark in the last message, for the reader to verify.
    pub mark: Option<MarkToken>,
    /// How many ordinals of this transaction have gone to compensations, which the binlog's own ordinals do not count.
    extra_ordinals: u64,
    warned_at: Option<Instant>,
}

impl ChangeDecoder {
    pub fn decode(&mut self, message: Message, position: &mut StreamPosition, settings: &CaptureSettings) {
        match message {
            Message::Begin { commit, txid, micros, coordinates, end } => {
                let logged = LogDetails {
                    position: commit.into(),
                    commit_micros: Some(micros),
                    epoch: position.checkpoint.sent.epoch,
                    txid: Some(txid),
                    coordinates,
                    ..LogDetails::default()
                };
                self.context = ChangeContext {
                    logged,
                    time: Some(temporal::format_utc(micros.into()).into()),
                    ..ChangeContext::default()
                };
                self.extra_ordinals = 0;
                position.begin(LastCommit { lsn: commit, micros: Some(micros), binlog_position: end });
            }
            Message::Reached(lsn) => {
                self.commit(position);
                position.advance(lsn.into());
            }
            Message::MissingLargeValue(relation) => {
                self.request_snapshot(relation, SnapshotKind::WHOLE_TABLE, "a large value could not be read", position)
            }
            Message::Lost(why) => self.lost_reason = Some(why),
            Message::ForeignKeysAltered { .. } => {}
            Message::Ordinal(ordinal) => self.context.logged.position.ordinal = ordinal + self.extra_ordinals,
            Message::Context(bytes) => self.set_context(&bytes),
            Message::ReachedBinlog { binlog_position, has_pending_xa } => {
                self.commit(position);
                position.advance_binlog(binlog_position, has_pending_xa);
            }
            Message::ColumnRenamed { table, old_name, new_name, still_exists } => {
                let known = settings.model.table_named(&table);
                let is_guarded = |column: &str| {
                    known.is_some_and(|it| settings.guarded_columns(it).any(|it| it.eq_ignore_ascii_case(column)))
                };
                let Some(record) = position.checkpoint.record_mut(&table) else { return };
                if is_guarded(&old_name) || record.rename_history.secrets.contains(&old_name) {
                    record.rename_history.secrets.insert(new_name.clone());
                    if still_exists && !is_guarded(&new_name) && position.admits(&table, self.context.logged.position) {
                        self.stop(&table, GuardedColumn::missing_message(&old_name), position);
                    }
                }
            }
            Message::ColumnAltered { table, column } => {
                if position.admits(&table, self.context.logged.position) {
                    position.handle_altered_column(&table, &column, settings);
                }
            }
            Message::RowsReplaced(table) => {
                if position.admits(&table, self.context.logged.position) {
                    let new_name = without_controls(&table);
                    tracing::warn!(table = new_name, "the table has been replaced, so it is read again");
                    position.restart_as_resync(&table);
                    self.repartition(&table, PartitionStatement::Redefine, position, settings);
                }
            }
            Message::Repartitioned { table, statement } => {
                if position.admits(&table, self.context.logged.position) {
                    self.context.logged.position.ordinal += ORDINALS_PER_CHANGE;
                    position.advance(self.context.logged.position);
                    self.repartition(&table, statement, position, settings);
                }
            }
            Message::Unreadable { table, why } => {
                if position.admits(&table, self.context.logged.position) {
                    self.stop(&table, format!("{why}: fix that, remove the table from the rules, send SIGHUP, add it back, and send SIGHUP again"), position);
                }
            }
            Message::Relation(relation) => self.add_relation(relation, position, settings),
            Message::Change { relation, written_at, op, old, new, .. } => {
                self.context.logged.written_at = written_at;
                self.track_partition(relation, position);
                self.change(relation, op, (old, new), position);
                position.advance(self.context.logged.position);
            }
            Message::Truncate { relations, written_at } => {
                self.recent_relations = [None; 2];
                let released = self.deferred_keys.release(|it| relations.contains(&it));
                self.emit_buffered_rows(released, position);
                self.context.logged.written_at = written_at;
                for relation in relations {
                    self.truncate(relation, position, settings);
                }
                position.advance(self.context.logged.position);
            }
        }
    }

    fn set_context(&mut self, bytes: &[u8]) {
        match context::parse(bytes) {
            Ok(ContextMessage { context, mark }) => {
                self.context.writer = (context != WriteContext::default()).then(|| Arc::new(context));
                self.mark = mark;
            }
            Err(cause) if self.warned_at.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL) => {
                tracing::warn!(txid = self.context.logged.txid, cause, "a context message is ignored");
                self.warned_at = Some(Instant::now());
            }
            Err(_) => {}
        }
    }

    /// Takes the positions of events that are not in the log, as if they were changes. Returns the first.
    pub fn take_positions(&mut self, events: u64) -> Position {
        let first = self.context.logged.position;
        self.context.logged.position.ordinal += events;
        self.extra_ordinals += events;
        first
    }

    fn repartition(
        &mut self,
        table: &str,
        statement: PartitionStatement,
        position: &mut StreamPosition,
        settings: &CaptureSettings,
    ) {
        let at = self.context.logged.position.lsn;
        partitions::apply_statement(table, statement, at, position, settings, &mut self.events);
    }

    /// PostgreSQL describes a partition right after its parent, and then sends the change under the parent's id.
    fn track_partition(&mut self, relation: u32, position: &mut StreamPosition) {
        let [Some(partition), parent] = std::mem::take(&mut self.recent_relations) else { return };
        let at = self.context.logged.position;
        if let Some(decoder) = self.decoders.get(&relation)
            && (if partition == relation { decoder.is_partition } else { parent == Some(relation) })
            && position.checkpoint.binlog_position.is_none()
            && position.admits(&decoder.aggregate, at)
        {
            partitions::track_partition(&decoder.aggregate, partition.into(), at.lsn, position);
        }
    }

    fn truncate(&mut self, relation: u32, position: &mut StreamPosition, settings: &CaptureSettings) {
        let earlier = self.events.len();
        let is_sent = self.emit(relation, position, |decoder, context, out, _| decoder.truncate(context, out));
        if is_sent {
            self.add_truncate_markers(relation, earlier, position, settings);
        }
        if let Some(recorder) = self.decoders.get(&relation).and_then(|it| it.recorder.as_ref()).filter(|_| is_sent) {
            recorder.truncate(&self.context, &mut self.events[earlier..], position);
        }
    }

    /// A sink that is bound to a tenant gets an empty resync instead of the `truncate`, which is at `earlier`.
    fn add_truncate_markers(
        &mut self,
        relation: u32,
        earlier: usize,
        position: &mut StreamPosition,
        settings: &CaptureSettings,
    ) {
        let Some(decoder) = self.decoders.get(&relation).filter(|decoder| !decoder.is_partition) else { return };
        position.interrupt_snapshot(&decoder.aggregate);
        partitions::track_truncate(&decoder.aggregate, self.context.logged.txid.unwrap_or(0), position);
        if decoder.rows().is_some_and(RowEvents::has_tenants)
            && let Some(truncate) = self.events.get_mut(earlier).and_then(|event| event.logged.as_mut())
        {
            truncate.audience = Audience::Unbound;
            position.advance(self.context.logged.position);
            let markers = [EventOp::ResyncBegin, EventOp::ResyncEnd].map(|op| marker(settings, &decoder.aggregate, op));
            let mut markers = Vec::from_iter(markers.into_iter().flatten());
            position.assign_positions(&decoder.aggregate, &mut markers, Audience::BoundToTenant, now_micros());
            self.events.extend(markers);
        }
    }

    pub fn has_deferred_rows(&self) -> bool {
        !self.deferred_keys.is_empty()
    }

    /// Tells the stream which TOAST values to fetch. Call this after each message.
    pub fn ask_for_large_values(&mut self, stream: &mut dyn ChangeStream) {
        if let Some((relation, wanted)) = self.large_values.take() {
            stream.read_large_values(relation, wanted);
        }
    }

    fn add_relation(&mut self, mut relation: Box<Relation>, position: &mut StreamPosition, settings: &CaptureSettings) {
        self.recent_relations = [Some(relation.id), self.recent_relations[0]];
        self.system_tables.extend(relation.table.name.starts_with(SYSTEM_TABLE_PREFIX).then_some(relation.id));
        if self.deferred_keys.update_columns(&relation) {
            let released = self.deferred_keys.release(|it| it == relation.id);
            self.emit_buffered_rows(released, position);
        }
        let Some(decoder) = self.build_decoder(&mut relation, position, settings) else {
            self.decoders.remove(&relation.id);
            return;
        };
        position.check_logged_columns(&relation, self.context.logged.position, settings);
        self.restarts_on_reload |= decoder.stop_reason().is_some()
            || decoder.recorder.is_some()
            || !settings.model.is_logged(&decoder.aggregate);
        if let Some(rows) = decoder.rows() {
            self.large_values = rows.large_values().map(|wanted| (relation.id, wanted));
            if rows.lacks_old_tenant {
                self.recent_tenants.watch(&decoder.aggregate);
            }
        }
        self.decoders.insert(relation.id, decoder);
    }

    fn change(&mut self, relation: u32, op: Op, (old, new): OldAndNew, position: &mut StreamPosition) {
        if !self.system_tables.contains(&relation) {
            position.record_commit();
        }
        let decoder = self.decoders.get(&relation);
        let watched = decoder.filter(|it| self.recent_tenants.watches(&it.aggregate));
        let columns = watched.and_then(|it| it.rows()?.key_and_tenant());
        let completed = columns.and_then(|it| self.recent_tenants.restore_old_tenant(relation, it, op, (old, new)));
        let old = completed.as_ref().or(old);
        let Some(key) = decoder.and_then(TableDecoder::deferred_key) else {
            return self.emit_change(relation, op, (old, new), position);
        };
        let written =
            ChangePosition { place: self.context.logged.position.ordinal, lsn: self.context.logged.written_at };
        let send_now = self.deferred_keys.push((relation, key), written, old, new, op);
        if op != Op::Insert && self.deferred_keys.take_overflow(relation) {
            let cause = "a transaction moved too many rows onto deferrable keys";
            self.request_snapshot(relation, SnapshotKind::RESYNC, cause, position);
        }
        match send_now {
            Some(op) => self.emit_change(relation, op, (old, new.filter(|_| op == Op::Update)), position),
            None => _ = self.emit(relation, position, |_, _, _, _| Ok(())),
        }
        let released = self.deferred_keys.release_if_full();
        self.emit_buffered_rows(released, position);
    }

    /// Emits the rows that were buffered until the commit. Each change's new place is derived from its original place,
    /// so that its event id does not depend on which other tables are stopped.
    fn commit(&mut self, position: &mut StreamPosition) {
        let released = self.deferred_keys.commit();
        let end = self.context.logged.position.ordinal;
        let mut changes = Vec::from_iter(released.iter().flat_map(BufferedRow::changes));
        changes.sort_by_key(|change| change.written.place);
        for change in changes {
            self.context.logged.position.ordinal = end + change.written.place;
            self.emit_buffered(change, position);
        }
        position.finish_set(&self.context);
    }

    fn emit_buffered_rows(&mut self, released: Vec<BufferedRow>, position: &mut StreamPosition) {
        for change in released.iter().flat_map(BufferedRow::changes) {
            self.emit_buffered(change, position);
        }
    }

    fn emit_buffered(&mut self, change: BufferedChange, position: &mut StreamPosition) {
        let BufferedChange { relation, written, old, new, former_subject } = change;
        let op = if old.is_some() { Op::Update } else { Op::Insert };
        self.context.logged.written_at = written.lsn;
        let first = self.events.len();
        self.emit_change(relation, op, (old, Some(new)), position);
        let sendable = self.events[first..].iter_mut().filter(|event| event.is_sendable());
        for (logged, former) in sendable.filter_map(|event| event.logged.as_mut().zip(former_subject)) {
            logged.extras.get_or_insert_default().former_subject = Some(former.to_owned());
        }
        position.advance(self.context.logged.position);
    }

    /// Requests a snapshot, to repair a consumer's copy where the events alone may leave it wrong.
    fn request_snapshot(&self, relation: u32, kind: SnapshotKind, cause: &str, position: &mut StreamPosition) {
        if let Some(TableDecoder { aggregate, .. }) = self.decoders.get(&relation)
            && position.admits(aggregate, self.context.logged.position)
            && position.request_snapshot(aggregate, kind)
        {
            tracing::warn!(table = without_controls(aggregate), cause, "the table is read again");
        }
    }

    /// A renamed table's changes use the name in the rules, unless another captured table has the logged name.
    fn build_decoder(
        &mut self,
        relation: &mut Relation,
        position: &mut StreamPosition,
        settings: &CaptureSettings,
    ) -> Option<TableDecoder> {
        let model = &settings.model;
        let name = relation.table.full_name();
        let at = self.context.logged.position.lsn;
        let by_object = model.table_by_object_id(relation.table.object_id);
        if let Some(known) = by_object.filter(|known| known.aggregate != name && !model.is_logged(&name)) {
            self.restarts_on_reload = true;
            let record = position.checkpoint.tables.get(&known.aggregate).filter(|_| known.logged().is_some());
            if record.is_some_and(|record| record.rename_history.was_this_table(&relation.table, at)) {
                if relation.current.as_ref().is_none_or(|present| present.full_name() != known.aggregate) {
                    let why = format!("it has been renamed to `{name}`: correct the rules, and send SIGHUP");
                    return Some(TableDecoder::stopped(known, why));
                }
                (relation.table.schema, relation.table.name) = (known.schema.clone(), known.name.clone());
            } else if settings.guarded_columns(known).next().is_some() {
                return None;
            }
        }
        let record = position.checkpoint.record_mut(&relation.table.full_name());
        let unknown = &mut RenameHistory::default();
        let rename_history = record.map_or(unknown, |record| &mut record.rename_history);
        rename_history.observe(&relation.table, at);
        TableDecoder::new(settings, relation, rename_history)
    }

    fn emit_change(&mut self, relation: u32, op: Op, rows: OldAndNew, position: &mut StreamPosition) {
        let is_sent = self.emit(relation, position, |decoder, context, out, position| {
            let first = out.len();
            decoder.change(op, rows, context, out)?;
            decoder.recorder.as_ref().map_or(Ok(()), |it| it.change(op, rows, context, (out, first), position))
        });
        if is_sent
            && position.table_being_read().is_some()
            && let Some((decoder, events)) = self.decoders.get(&relation).and_then(|it| Some((it, it.rows()?)))
        {
            position.update_overlay(&decoder.aggregate, |it| events.update_overlay(op, rows, &self.context, it));
        }
    }

    /// Runs `write` if the change is due, and stops the table if that fails. Returns whether it ran and succeeded.
    fn emit(
        &mut self,
        relation: u32,
        position: &mut StreamPosition,
        write: impl FnOnce(&TableDecoder, &ChangeContext, &mut Vec<Event>, &mut StreamPosition) -> Result<(), String>,
    ) -> bool {
        let at = self.context.logged.position;
        let earlier = self.events.len();
        let decoder = self.decoders.get(&relation).filter(|decoder| position.admits(&decoder.aggregate, at));
        let outcome = decoder.map(|decoder| write(decoder, &self.context, &mut self.events, position));
        if let Some((decoder, Err(why))) = decoder.zip(outcome.clone()) {
            self.events.truncate(earlier);
            self.stop(&decoder.aggregate, why, position);
        }
        self.context.logged.position.ordinal += ORDINALS_PER_CHANGE;
        outcome == Some(Ok(()))
    }

    /// Stops the table, and records the current change as its first unsent one.
    fn stop(&self, table: &str, why: String, position: &mut StreamPosition) {
        position.stop(table, why);
        position.admits(table, self.context.logged.position);
    }
}
