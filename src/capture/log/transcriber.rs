//! Turns the messages of a stream into events, as far as the course admits them. No I/O.

use foldhash::HashMap;

use super::course::Course;
use super::deferred_keys::{Arrival, Buffered, DeferredKeys, Written};
use super::layout::{Layout, Origin};
use super::lineage::Lineage;
use super::recent_tenants::RecentTenants;
use crate::db::{Changes, Image, LargeValues, Message, Relation};
use crate::deployment::{Deployment, Guarded};
use crate::event::{Event, Logged, Op, Position};
use crate::problem::without_controls;
use crate::value::temporal;

/// A change of key or of tenant makes two events.
const PLACES_PER_CHANGE: u64 = 2;

#[derive(Default)]
pub struct Transcriber {
    layouts: HashMap<u32, Layout>,
    /// Of the next change.
    origin: Origin,
    deferred_keys: DeferredKeys,
    recent_tenants: RecentTenants,
    /// For the relation that was just declared, until the stream has been told.
    large_values: Option<(u32, LargeValues)>,
    pub events: Vec<Event>,
    /// Tables whose capture has had to stop, each with the reason.
    pub stopped: Vec<(String, String)>,
    /// Another model might make something else of a table that this stream has declared.
    pub has_doubts: bool,
}

/// The events of a TRUNCATE. The course has not yet advanced to `end`.
pub struct Truncates {
    pub events: Vec<Event>,
    pub end: Position,
}

impl Transcriber {
    pub fn take(&mut self, message: Message, course: &mut Course, deployment: &Deployment) -> Option<Truncates> {
        match message {
            Message::Begin { commit, txid, micros, coordinates } => {
                let logged = Logged { position: commit.into(), txid: Some(txid), coordinates, ..Logged::default() };
                self.origin = Origin { logged, time: Some(temporal::utc_text(micros.into()).into()) };
                course.advance(commit.into());
            }
            Message::Reached(lsn) => {
                self.commit(course);
                course.advance(lsn.into());
            }
            Message::Incomplete(relation) => self.read_again(relation, "a large value could not be read", course),
            Message::Place(place) => self.origin.logged.position.place = place,
            Message::Anchored { anchor, is_passing } => {
                self.commit(course);
                course.anchor(anchor, is_passing);
            }
            Message::Renamed { table, former, name, has_still } => {
                let is_guarded = |column: &str| {
                    deployment
                        .model
                        .table_named(&table)
                        .is_some_and(|it| deployment.guarded_columns(it).any(|it| it.eq_ignore_ascii_case(column)))
                };
                let mark = course.bookmark.mark(&table)?;
                if is_guarded(&former) || mark.lineage.secrets.contains(&former) {
                    mark.lineage.secrets.insert(name.clone());
                    if has_still && !is_guarded(&name) && course.admits(&table, self.origin.logged.position) {
                        self.stop(table, Guarded::vanished(&former), course);
                    }
                }
            }
            Message::Replaced(table) => {
                if course.admits(&table, self.origin.logged.position)
                    && let Some(mark) = course.bookmark.mark(&table)
                {
                    tracing::warn!(
                        table = without_controls(&table),
                        "the table has been replaced, so it is read again"
                    );
                    mark.wanted += 1;
                }
            }
            Message::Unreadable { table, why } => {
                if course.admits(&table, self.origin.logged.position) {
                    self.stop(table, format!("{why}: mend that, then take the table out of the rules and put it back, each time with SIGHUP"), course);
                }
            }
            Message::Relation(relation) => self.declare(relation, course, deployment),
            Message::Change { relation, written_at, op, old, new } => {
                self.origin.logged.written_at = written_at;
                self.change(relation, op, (old, new), course);
                course.advance(self.origin.logged.position);
            }
            Message::Truncate { relations, written_at } => {
                let arrivals = self.deferred_keys.release(|it| relations.contains(&it));
                self.add_arrivals(arrivals, course);
                self.origin.logged.written_at = written_at;
                let earlier = self.events.len();
                for relation in relations {
                    self.add(
                        relation,
                        course,
                        |it, origin, out| if it.is_partition { Ok(()) } else { it.truncate(origin, out) },
                    );
                }
                let (events, end) = (self.events.split_off(earlier), self.origin.logged.position);
                if !events.is_empty() {
                    return Some(Truncates { events, end });
                }
                course.advance(end);
            }
        }
        None
    }

    /// To be called after each message.
    pub fn ask_for_large_values(&mut self, stream: &mut dyn Changes) {
        if let Some((relation, wanted)) = self.large_values.take() {
            stream.read_large_values(relation, wanted);
        }
    }

    fn declare(&mut self, mut relation: Box<Relation>, course: &mut Course, deployment: &Deployment) {
        if self.deferred_keys.note_relation(&relation) {
            let arrivals = self.deferred_keys.release(|it| it == relation.id);
            self.add_arrivals(arrivals, course);
        }
        let Some(layout) = self.layout(&mut relation, course, deployment) else {
            self.layouts.remove(&relation.id);
            return;
        };
        self.has_doubts |= layout.is_stopped() || !deployment.model.logs(&layout.aggregate);
        if let Some(rows) = layout.rows() {
            self.large_values = rows.large_values().map(|wanted| (relation.id, wanted));
            if rows.lacks_old_tenant {
                self.recent_tenants.watch(&layout.aggregate);
            }
        }
        self.layouts.insert(relation.id, layout);
    }

    fn change(&mut self, relation: u32, op: Op, (old, new): (Option<&Image>, Option<&Image>), course: &mut Course) {
        let layout = self.layouts.get(&relation);
        let watched = layout.filter(|it| self.recent_tenants.watches(&it.aggregate));
        let columns = watched.and_then(|it| it.rows()?.key_and_tenant());
        let completed = columns.and_then(|columns| self.recent_tenants.complete(relation, columns, op, (old, new)));
        let old = completed.as_ref().or(old);
        let Some(key) = layout.and_then(|layout| layout.rows()?.deferred_key()) else {
            return self.add(relation, course, |layout, origin, out| layout.change(op, (old, new), origin, out));
        };
        let written = Written { place: self.origin.logged.position.place, lsn: self.origin.logged.written_at };
        let now = self.deferred_keys.take((relation, key), written, old, new, op);
        if op != Op::Insert && self.deferred_keys.may_mix_rows(relation) {
            self.read_again(relation, "a transaction moved too many rows onto deferrable keys", course);
        }
        self.add(relation, course, |layout, origin, out| match now {
            Some(op) => layout.change(op, (old, new.filter(|_| op == Op::Update)), origin, out),
            None => Ok(()),
        });
        let arrivals = self.deferred_keys.overflow();
        self.add_arrivals(arrivals, course);
    }

    /// Sends the rows that waited for the end of their transaction. Each change's new place is made from its first, so
    /// that its id is the same whichever other tables are stopped.
    fn commit(&mut self, course: &mut Course) {
        let (arrivals, end) = (self.deferred_keys.commit(), self.origin.logged.position.place);
        let mut changes = Vec::from_iter(arrivals.iter().flat_map(Arrival::changes));
        changes.sort_by_key(|change| change.written.place);
        for change in changes {
            self.origin.logged.position.place = end + change.written.place;
            self.add_buffered(change, course);
        }
    }

    fn add_arrivals(&mut self, arrivals: Vec<Arrival>, course: &mut Course) {
        for change in arrivals.iter().flat_map(Arrival::changes) {
            self.add_buffered(change, course);
        }
    }

    fn add_buffered(&mut self, Buffered { relation, written, old, new }: Buffered, course: &mut Course) {
        let op = if old.is_some() { Op::Update } else { Op::Insert };
        self.origin.logged.written_at = written.lsn;
        self.add(relation, course, |layout, origin, out| layout.change(op, (old, Some(new)), origin, out));
        course.advance(self.origin.logged.position);
    }

    /// Asks for a snapshot, which puts a consumer's copy right where the events may not.
    fn read_again(&self, relation: u32, cause: &str, course: &mut Course) {
        if let Some(Layout { aggregate, .. }) = self.layouts.get(&relation)
            && course.admits(aggregate, self.origin.logged.position)
            && let Some(mark) = course.bookmark.mark(aggregate)
        {
            if !mark.is_owed_a_snapshot() {
                tracing::warn!(table = without_controls(aggregate), cause, "the table is read again");
            }
            mark.wanted += 1;
        }
    }

    /// A table's changes go by the name that the rules know it by, unless another captured table has theirs.
    fn layout(&mut self, relation: &mut Relation, course: &mut Course, deployment: &Deployment) -> Option<Layout> {
        let (model, name, at) = (&deployment.model, relation.table.full_name(), self.origin.logged.position.lsn);
        let by_object = model.table_of_object(relation.table.object_id);
        if let Some(known) = by_object.filter(|known| known.aggregate != name && !model.logs(&name)) {
            self.has_doubts = true;
            let mark = course.bookmark.tables.get(&known.aggregate).filter(|_| known.logged().is_some());
            if mark.is_some_and(|mark| mark.lineage.owns(&relation.table, at)) {
                if relation.present.as_ref().is_none_or(|present| present.full_name() != known.aggregate) {
                    let why = format!("it has been renamed to `{name}`: correct the rules, and send SIGHUP");
                    return Some(Layout::stopped(known, why));
                }
                (relation.table.schema, relation.table.name) = (known.schema.clone(), known.name.clone());
            } else if deployment.guarded_columns(known).next().is_some() {
                return None;
            }
        }
        let (mark, unknown) = (course.bookmark.mark(&relation.table.full_name()), &mut Lineage::default());
        let lineage = mark.map_or(unknown, |mark| &mut mark.lineage);
        lineage.note_logged(&relation.table, at);
        Layout::new(deployment, relation, lineage)
    }

    fn add(
        &mut self,
        relation: u32,
        course: &mut Course,
        write: impl FnOnce(&Layout, &Origin, &mut Vec<Event>) -> Result<(), String>,
    ) {
        let (at, earlier) = (self.origin.logged.position, self.events.len());
        if let Some(layout) = self.layouts.get(&relation).filter(|layout| course.admits(&layout.aggregate, at))
            && let Err(why) = write(layout, &self.origin, &mut self.events)
        {
            self.events.truncate(earlier);
            self.stop(layout.aggregate.clone(), why, course);
        }
        self.origin.logged.position.place += PLACES_PER_CHANGE;
    }

    /// Leaves the table behind at the present change.
    fn stop(&mut self, table: String, why: String, course: &mut Course) {
        course.hold(&table);
        course.admits(&table, self.origin.logged.position);
        self.stopped.push((table, why));
    }
}
