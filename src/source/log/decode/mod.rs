//! Turns the messages of a replication stream (WAL or binlog) into events. Nothing in this folder does I/O.
//!
//! `ChangeDecoder`, in this file, tracks the current transaction and passes each change that is due to be sent to its
//! table's decoder. `table_decoder` applies the rules to a table, and `rows` builds the events. `deferred_keys`
//! reorders changes under non-unique keys, and `recent_tenants` supplies old tenant values that the log omits.

pub mod deferred_keys;
pub mod recent_tenants;
pub mod rows;
pub mod table_decoder;

use foldhash::{HashMap, HashSet};

use super::checkpoint::LastCommit;
use super::markers::marker;
use super::partitions;
use super::protocol::{Changes, Image, LargeValues, Message, PartitionStatement, Relation};
use super::rename_history::RenameHistory;
use super::snapshot::merge::now_micros;
use super::snapshot::queue::SnapshotKind;
use super::stream_position::StreamPosition;
use crate::event::{Audience, Event, Logged, Op, RESYNC_BEGIN, RESYNC_END};
use crate::model::system_tables::SYSTEM_TABLE_PREFIX;
use crate::problem::without_controls;
use crate::source::{CaptureSettings, Guarded};
use crate::value::temporal;
use deferred_keys::{Arrival, Buffered, DeferredKeys, Written};
use recent_tenants::RecentTenants;
use rows::RowEvents;
use table_decoder::{Origin, TableDecoder};

/// Each change takes two places in its transaction, because a change of key or tenant produces two events.
const PLACES_PER_CHANGE: u64 = 2;

#[derive(Default)]
pub struct ChangeDecoder {
    table_decoders: HashMap<u32, TableDecoder>,
    /// The relation ids of Afterword's system tables, which a publication `FOR ALL TABLES` includes.
    system_tables: HashSet<u32>,
    /// The transaction and position of the next change.
    pub origin: Origin,
    deferred_keys: DeferredKeys,
    recent_tenants: RecentTenants,
    /// The last two relations that the stream has described since the last change, newest first.
    just_declared: [Option<u32>; 2],
    /// The TOAST values to fetch for the relation that was just described, until the stream has been told.
    large_values: Option<(u32, LargeValues)>,
    pub events: Vec<Event>,
    /// A newer model might decode one of this stream's relations differently, so a reload must restart the stream.
    pub has_doubts: bool,
    /// Why this stream cannot continue, if the log has reported that.
    pub loss: Option<&'static str>,
}

impl ChangeDecoder {
    pub fn take(&mut self, message: Message, position: &mut StreamPosition, settings: &CaptureSettings) {
        match message {
            Message::Begin { commit, txid, micros, coordinates, end } => {
                let logged = Logged {
                    position: commit.into(),
                    commit_micros: Some(micros),
                    epoch: position.checkpoint.sent.epoch,
                    txid: Some(txid),
                    coordinates,
                    ..Logged::default()
                };
                self.origin = Origin { logged, time: Some(temporal::utc_text(micros.into()).into()) };
                position.begin(LastCommit { lsn: commit, micros: Some(micros), binlog_position: end });
            }
            Message::Reached(lsn) => {
                self.commit(position);
                position.advance(lsn.into());
            }
            Message::Incomplete(relation) => {
                self.read_again(relation, SnapshotKind::WHOLE_TABLE, "a large value could not be read", position)
            }
            Message::Lost(why) => self.loss = Some(why),
            Message::ForeignKeysAltered { .. } => {}
            Message::Place(place) => self.origin.logged.position.place = place,
            Message::Anchored { binlog_position, is_passing } => {
                self.commit(position);
                position.binlog_position(binlog_position, is_passing);
            }
            Message::Renamed { table, former, name, has_still } => {
                let is_guarded = |column: &str| {
                    settings
                        .model
                        .table_named(&table)
                        .is_some_and(|it| settings.guarded_columns(it).any(|it| it.eq_ignore_ascii_case(column)))
                };
                let Some(record) = position.checkpoint.record(&table) else { return };
                if is_guarded(&former) || record.rename_history.secrets.contains(&former) {
                    record.rename_history.secrets.insert(name.clone());
                    if has_still && !is_guarded(&name) && position.admits(&table, self.origin.logged.position) {
                        self.stop(&table, Guarded::vanished(&former), position);
                    }
                }
            }
            Message::ColumnAltered { table, column } => {
                if position.admits(&table, self.origin.logged.position) {
                    position.note_altered_column(&table, &column, settings);
                }
            }
            Message::Replaced(table) => {
                if position.admits(&table, self.origin.logged.position) {
                    tracing::warn!(
                        table = without_controls(&table),
                        "the table has been replaced, so it is read again"
                    );
                    position.restart_as_resync(&table);
                    self.repartition(&table, PartitionStatement::Redefine, position, settings);
                }
            }
            Message::Repartitioned { table, statement } => {
                if position.admits(&table, self.origin.logged.position) {
                    self.origin.logged.position.place += PLACES_PER_CHANGE;
                    position.advance(self.origin.logged.position);
                    self.repartition(&table, statement, position, settings);
                }
            }
            Message::Unreadable { table, why } => {
                if position.admits(&table, self.origin.logged.position) {
                    self.stop(&table, format!("{why}: mend that, then take the table out of the rules and put it back, each time with SIGHUP"), position);
                }
            }
            Message::Relation(relation) => self.declare(relation, position, settings),
            Message::Change { relation, written_at, op, old, new, .. } => {
                self.origin.logged.written_at = written_at;
                self.note_partition(relation, position);
                self.change(relation, op, (old, new), position);
                position.advance(self.origin.logged.position);
            }
            Message::Truncate { relations, written_at } => {
                self.just_declared = [None; 2];
                let arrivals = self.deferred_keys.release(|it| relations.contains(&it));
                self.add_arrivals(arrivals, position);
                self.origin.logged.written_at = written_at;
                for relation in relations {
                    self.truncate(relation, position, settings);
                }
                position.advance(self.origin.logged.position);
            }
        }
    }

    fn repartition(
        &mut self,
        table: &str,
        statement: PartitionStatement,
        position: &mut StreamPosition,
        settings: &CaptureSettings,
    ) {
        partitions::alter(table, statement, self.origin.logged.position.lsn, position, settings, &mut self.events);
    }

    /// PostgreSQL describes a partition right after its parent, and then sends the change under the parent's id.
    fn note_partition(&mut self, relation: u32, position: &mut StreamPosition) {
        let [Some(partition), parent] = std::mem::take(&mut self.just_declared) else { return };
        let at = self.origin.logged.position;
        if let Some(table_decoder) = self.table_decoders.get(&relation)
            && (if partition == relation { table_decoder.is_partition } else { parent == Some(relation) })
            && position.checkpoint.binlog_position.is_none()
            && position.admits(&table_decoder.aggregate, at)
        {
            partitions::note_change(&table_decoder.aggregate, partition.into(), at.lsn, position);
        }
    }

    /// A sink that is bound to a tenant gets an empty resync instead of the `truncate`.
    fn truncate(&mut self, relation: u32, position: &mut StreamPosition, settings: &CaptureSettings) {
        let earlier = self.events.len();
        let is_sent = self.add(
            relation,
            position,
            |it, origin, out| if it.is_partition { Ok(()) } else { it.truncate(origin, out) },
        );
        let Some(table_decoder) =
            self.table_decoders.get(&relation).filter(|table_decoder| is_sent && !table_decoder.is_partition)
        else {
            return;
        };
        position.interrupt_snapshot(&table_decoder.aggregate);
        partitions::note_truncate(&table_decoder.aggregate, self.origin.logged.txid.unwrap_or(0), position);
        if table_decoder.rows().is_some_and(RowEvents::has_tenants)
            && let Some(truncate) = self.events.get_mut(earlier).and_then(|event| event.logged.as_mut())
        {
            truncate.audience = Audience::Unbound;
            position.advance(self.origin.logged.position);
            let mut markers = Vec::from_iter(
                [RESYNC_BEGIN, RESYNC_END].iter().filter_map(|op| marker(settings, &table_decoder.aggregate, op)),
            );
            position.place(&table_decoder.aggregate, &mut markers, Audience::BoundToTenant, now_micros());
            self.events.extend(markers);
        }
    }

    pub fn has_deferred_rows(&self) -> bool {
        !self.deferred_keys.is_empty()
    }

    /// Tells the stream which TOAST values to fetch. Call this after each message.
    pub fn ask_for_large_values(&mut self, stream: &mut dyn Changes) {
        if let Some((relation, wanted)) = self.large_values.take() {
            stream.read_large_values(relation, wanted);
        }
    }

    fn declare(&mut self, mut relation: Box<Relation>, position: &mut StreamPosition, settings: &CaptureSettings) {
        self.just_declared = [Some(relation.id), self.just_declared[0]];
        self.system_tables.extend(relation.table.name.starts_with(SYSTEM_TABLE_PREFIX).then_some(relation.id));
        if self.deferred_keys.note_relation(&relation) {
            let arrivals = self.deferred_keys.release(|it| it == relation.id);
            self.add_arrivals(arrivals, position);
        }
        let Some(table_decoder) = self.table_decoder(&mut relation, position, settings) else {
            self.table_decoders.remove(&relation.id);
            return;
        };
        position.note_logged_columns(&relation, self.origin.logged.position, settings);
        self.has_doubts |= table_decoder.cause_of_stop().is_some() || !settings.model.logs(&table_decoder.aggregate);
        if let Some(rows) = table_decoder.rows() {
            self.large_values = rows.large_values().map(|wanted| (relation.id, wanted));
            if rows.lacks_old_tenant {
                self.recent_tenants.watch(&table_decoder.aggregate);
            }
        }
        self.table_decoders.insert(relation.id, table_decoder);
    }

    fn change(
        &mut self,
        relation: u32,
        op: Op,
        (old, new): (Option<&Image>, Option<&Image>),
        position: &mut StreamPosition,
    ) {
        if !self.system_tables.contains(&relation) {
            position.note_change();
        }
        let table_decoder = self.table_decoders.get(&relation);
        let watched = table_decoder.filter(|it| self.recent_tenants.watches(&it.aggregate));
        let columns = watched.and_then(|it| it.rows()?.key_and_tenant());
        let completed = columns.and_then(|columns| self.recent_tenants.complete(relation, columns, op, (old, new)));
        let old = completed.as_ref().or(old);
        let Some(key) = table_decoder.and_then(|table_decoder| table_decoder.rows()?.deferred_key()) else {
            return self.add_change(relation, op, (old, new), position);
        };
        let written = Written { place: self.origin.logged.position.place, lsn: self.origin.logged.written_at };
        let now = self.deferred_keys.take((relation, key), written, old, new, op);
        if op != Op::Insert && self.deferred_keys.may_mix_rows(relation) {
            self.read_again(
                relation,
                SnapshotKind::RESYNC,
                "a transaction moved too many rows onto deferrable keys",
                position,
            );
        }
        match now {
            Some(op) => self.add_change(relation, op, (old, new.filter(|_| op == Op::Update)), position),
            None => _ = self.add(relation, position, |_, _, _| Ok(())),
        }
        let arrivals = self.deferred_keys.overflow();
        self.add_arrivals(arrivals, position);
    }

    /// Emits the rows that were buffered until the commit. Each change's new place is derived from its original place,
    /// so that its event id does not depend on which other tables are stopped.
    fn commit(&mut self, position: &mut StreamPosition) {
        let arrivals = self.deferred_keys.commit();
        let end = self.origin.logged.position.place;
        let mut changes = Vec::from_iter(arrivals.iter().flat_map(Arrival::changes));
        changes.sort_by_key(|change| change.written.place);
        for change in changes {
            self.origin.logged.position.place = end + change.written.place;
            self.add_buffered(change, position);
        }
    }

    fn add_arrivals(&mut self, arrivals: Vec<Arrival>, position: &mut StreamPosition) {
        for change in arrivals.iter().flat_map(Arrival::changes) {
            self.add_buffered(change, position);
        }
    }

    fn add_buffered(&mut self, Buffered { relation, written, old, new }: Buffered, position: &mut StreamPosition) {
        let op = if old.is_some() { Op::Update } else { Op::Insert };
        self.origin.logged.written_at = written.lsn;
        self.add_change(relation, op, (old, Some(new)), position);
        position.advance(self.origin.logged.position);
    }

    /// Requests a snapshot, to repair a consumer's copy where the events alone may leave it wrong.
    fn read_again(&self, relation: u32, kind: SnapshotKind, cause: &str, position: &mut StreamPosition) {
        if let Some(TableDecoder { aggregate, .. }) = self.table_decoders.get(&relation)
            && position.admits(aggregate, self.origin.logged.position)
            && position.request_snapshot(aggregate, kind)
        {
            tracing::warn!(table = without_controls(aggregate), cause, "the table is read again");
        }
    }

    /// A renamed table's changes use the name in the rules, unless another captured table has the logged name.
    fn table_decoder(
        &mut self,
        relation: &mut Relation,
        position: &mut StreamPosition,
        settings: &CaptureSettings,
    ) -> Option<TableDecoder> {
        let model = &settings.model;
        let name = relation.table.full_name();
        let at = self.origin.logged.position.lsn;
        let by_object = model.table_of_object(relation.table.object_id);
        if let Some(known) = by_object.filter(|known| known.aggregate != name && !model.logs(&name)) {
            self.has_doubts = true;
            let record = position.checkpoint.tables.get(&known.aggregate).filter(|_| known.logged().is_some());
            if record.is_some_and(|record| record.rename_history.owns(&relation.table, at)) {
                if relation.present.as_ref().is_none_or(|present| present.full_name() != known.aggregate) {
                    let why = format!("it has been renamed to `{name}`: correct the rules, and send SIGHUP");
                    return Some(TableDecoder::stopped(known, why));
                }
                (relation.table.schema, relation.table.name) = (known.schema.clone(), known.name.clone());
            } else if settings.guarded_columns(known).next().is_some() {
                return None;
            }
        }
        let record = position.checkpoint.record(&relation.table.full_name());
        let unknown = &mut RenameHistory::default();
        let rename_history = record.map_or(unknown, |record| &mut record.rename_history);
        rename_history.note_logged(&relation.table, at);
        TableDecoder::new(settings, relation, rename_history)
    }

    fn add_change(
        &mut self,
        relation: u32,
        op: Op,
        rows: (Option<&Image>, Option<&Image>),
        position: &mut StreamPosition,
    ) {
        let is_sent =
            self.add(relation, position, |table_decoder, origin, out| table_decoder.change(op, rows, origin, out));
        if is_sent
            && position.snapshotting().is_some()
            && let Some((table_decoder, events)) =
                self.table_decoders.get(&relation).and_then(|it| Some((it, it.rows()?)))
        {
            position.update_overlay(&table_decoder.aggregate, |overlay| events.record(op, rows, &self.origin, overlay));
        }
    }

    /// Runs `write` if the change is due, and stops the table if that fails. Returns whether it ran and succeeded.
    fn add(
        &mut self,
        relation: u32,
        position: &mut StreamPosition,
        write: impl FnOnce(&TableDecoder, &Origin, &mut Vec<Event>) -> Result<(), String>,
    ) -> bool {
        let at = self.origin.logged.position;
        let earlier = self.events.len();
        let table_decoder =
            self.table_decoders.get(&relation).filter(|table_decoder| position.admits(&table_decoder.aggregate, at));
        let outcome = table_decoder.map(|table_decoder| write(table_decoder, &self.origin, &mut self.events));
        if let Some((table_decoder, Err(why))) = table_decoder.zip(outcome.clone()) {
            self.events.truncate(earlier);
            self.stop(&table_decoder.aggregate, why, position);
        }
        self.origin.logged.position.place += PLACES_PER_CHANGE;
        outcome == Some(Ok(()))
    }

    /// Stops the table, and records the current change as its first unsent one.
    fn stop(&self, table: &str, why: String, position: &mut StreamPosition) {
        position.stop(table, why);
        position.admits(table, self.origin.logged.position);
    }
}
