//! Decides which tables get a snapshot, and has their changes wait for it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::condition::Trouble;
use super::course::Course;
use super::session::Session;
use super::snapshot::{self, Piece, Tables};
use super::watcher::Memberships;
use crate::db::Requests;
use crate::deployment::Deployment;
use crate::event::{Event, Lsn};

/// After a round that left a table unread.
const PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Rounds {
    /// The tables that are known to be published, once the watcher has looked. No other can be read without a gap.
    published: Option<BTreeSet<String>>,
    unpublished: BTreeMap<String, String>,
    stopped: BTreeMap<String, String>,
    missing_old_rows: Option<String>,
    /// A new model may have mended what stopped them.
    has_new_model: bool,
    /// With the table at fault, which then goes last.
    failure: Option<(Option<String>, String)>,
    next_at: Option<Instant>,
    current: Option<Round>,
}

/// One snapshot, of all tables that were owed one when it began.
struct Round {
    /// Each with the `wanted` that it will have served.
    tables: BTreeMap<String, u64>,
    pieces: mpsc::Receiver<Piece>,
    is_open: bool,
    waiting: Option<(Lsn, oneshot::Sender<Tables>)>,
    _task: JoinSet<()>,
}

impl Rounds {
    /// Whether it is settled from which position on each table is captured.
    pub fn has_begun(&self) -> bool {
        self.published.is_some() && self.current.as_ref().is_none_or(|round| round.is_open)
    }

    pub fn trouble(&self) -> Option<Trouble> {
        let stopped =
            self.stopped.iter().chain(&self.unpublished).next().map(|(table, why)| Trouble::stopped(table, why));
        stopped
            .or_else(|| self.missing_old_rows.clone().map(Trouble::missing_old_rows))
            .or_else(|| self.failure.as_ref().map(|(_, why)| Trouble::failing(format!("a snapshot failed: {why}"))))
    }

    pub fn stop(&mut self, table: String, why: String, course: &mut Course) {
        course.hold(&table);
        self.stopped.insert(table, why);
    }

    pub fn note_model(&mut self, course: &mut Course, deployment: &Deployment) {
        self.has_new_model = true;
        self.stop_the_exposed(course, deployment);
    }

    fn stop_the_exposed(&mut self, course: &mut Course, deployment: &Deployment) {
        for table in deployment.model.logged_tables().filter(|table| table.is_capture_denied) {
            if let Some(cause) = &table.denial {
                self.stop(table.aggregate.clone(), cause.clone(), course);
            }
        }
        for earlier in course.bookmark.guarded.clone().iter() {
            if let Some(table) = deployment.table_exposing(earlier).filter(|table| table.logged().is_some()) {
                self.stop(table.aggregate.clone(), earlier.why_it_stops(), course);
            }
        }
    }

    /// Never during a round, whose tables must keep the limits that it gave them.
    pub fn retry_the_stopped(&mut self, course: &mut Course, deployment: &Deployment) {
        if self.current.is_none() && std::mem::take(&mut self.has_new_model) {
            std::mem::take(&mut self.stopped).keys().for_each(|table| course.release(table));
            self.stop_the_exposed(course, deployment);
        }
    }

    pub fn note_memberships(&mut self, memberships: Memberships, course: &mut Course) {
        let published = self.published.insert(BTreeSet::new());
        self.unpublished.clear();
        self.missing_old_rows = memberships.missing_old_rows;
        for (table, membership) in memberships.tables {
            match (membership, course.bookmark.mark(&table)) {
                (Ok(membership), Some(mark)) => {
                    if mark.membership.replace(membership).is_some_and(|earlier| earlier != membership) {
                        let table = crate::problem::without_controls(&table);
                        tracing::warn!(table, "the table has been replaced or published anew, so it is read again");
                        mark.wanted += 1;
                    }
                    published.insert(table);
                }
                (Ok(_), None) => {}
                (Err(why), mark) => {
                    // So that it counts as published anew once it is mended.
                    mark.into_iter().for_each(|mark| mark.membership = mark.membership.and(Some(0)));
                    self.unpublished.insert(table, why);
                }
            }
        }
    }

    pub fn note_requests(requests: &Requests, course: &mut Course) {
        for (table, &count) in requests {
            if course.bookmark.tables.get(table).is_some_and(|mark| mark.requested != count)
                && let Some(mark) = course.bookmark.mark(table)
            {
                (mark.wanted, mark.requested) = (mark.wanted + 1, count);
            }
        }
    }

    /// An outbox's rows are older than anything in the log, so its changes wait from the start.
    pub fn hold_outboxes(&self, course: &mut Course, deployment: &Deployment) {
        for table in deployment.model.logged_tables().filter(|table| table.relay.is_some()) {
            if course.bookmark.tables.get(&table.aggregate).is_some_and(|mark| mark.is_owed_a_snapshot()) {
                course.hold(&table.aggregate);
            }
        }
    }

    pub fn start_if_due(&mut self, course: &mut Course, session: &Arc<Session>) {
        let is_due = self.current.is_none() && self.next_at.is_none_or(|time| time <= Instant::now());
        let Some(published) = self.published.as_ref().filter(|_| is_due) else { return };
        let owed = course.bookmark.tables.iter().filter(|(table, mark)| {
            mark.is_owed_a_snapshot() && published.contains(*table) && !self.stopped.contains_key(*table)
        });
        let tables = BTreeMap::from_iter(owed.map(|(table, mark)| (table.clone(), mark.wanted)));
        if tables.is_empty() {
            (course.bookmark.is_fresh, self.failure) = (false, None);
            return;
        }
        // Held before the snapshot's position is known, since the stream could pass it first.
        tables.keys().for_each(|table| course.hold(table));
        let ((sender, pieces), mut task) = (mpsc::channel(1), JoinSet::new());
        task.spawn(snapshot::read(session.clone(), course.bookmark.anchor.clone(), sender));
        self.current = Some(Round { tables, pieces, is_open: false, waiting: None, _task: task });
    }

    pub fn is_waiting_at(&self) -> Option<Lsn> {
        self.current.as_ref()?.waiting.as_ref().map(|(at, _)| *at)
    }

    pub fn proceed(&mut self, course: &Course) {
        let Some(Round { tables, waiting, .. }) = &mut self.current else { return };
        let readable = tables.keys().filter(|table| !self.stopped.contains_key(*table));
        let mut tables: Tables =
            readable.filter_map(|it| Some((it.clone(), course.bookmark.tables.get(it)?.lineage.clone()))).collect();
        tables
            .sort_by_key(|(table, _)| self.failure.as_ref().is_some_and(|(failed, _)| failed.as_ref() == Some(table)));
        waiting.take().into_iter().for_each(|(_, go)| _ = go.send(std::mem::take(&mut tables)));
    }

    /// `None` at the end of a round.
    pub async fn next_piece(&mut self) -> Option<Piece> {
        match &mut self.current {
            Some(round) => round.pieces.recv().await,
            None => std::future::pending().await,
        }
    }

    /// Gives the events in it.
    pub fn take(&mut self, piece: Option<Piece>, course: &mut Course, deployment: &Deployment) -> Vec<Event> {
        let Some(round) = &mut self.current else { return Vec::new() };
        course.bookmark.reading = None;
        match piece {
            Some(Piece::Opened(at, go)) => {
                let has_rows = |table: &&str| deployment.model.table_named(table).is_some_and(|it| it.relay.is_none());
                let tables = Vec::from_iter(round.tables.keys().map(String::as_str).filter(has_rows));
                tables.iter().filter(|it| !self.stopped.contains_key(**it)).for_each(|table| course.limit(table, at));
                if course.bookmark.is_fresh {
                    course.skip_to(at, &tables);
                }
                (round.is_open, round.waiting) = (true, Some((at, go)));
            }
            Some(Piece::Rows(events, reading)) => {
                course.bookmark.reading = Some(reading);
                return events;
            }
            Some(Piece::Done(table)) => {
                course
                    .bookmark
                    .mark(&table)
                    .zip(round.tables.get(&table))
                    .into_iter()
                    .for_each(|(mark, wanted)| mark.served = *wanted);
                self.failure.take_if(|(failed, _)| failed.as_ref().is_none_or(|failed| *failed == table));
            }
            Some(Piece::Stopped(table, why)) => self.stop(table, why, course),
            Some(Piece::Failed(table, error)) => self.failure = Some((table, error.to_string())),
            None => {
                round
                    .tables
                    .keys()
                    .filter(|table| !self.stopped.contains_key(*table))
                    .for_each(|table| course.release(table));
                let is_unread = |(table, wanted): (&String, &u64)| {
                    course.bookmark.tables.get(table).is_some_and(|it| it.served != *wanted)
                };
                self.next_at = round.tables.iter().any(is_unread).then(|| Instant::now() + PAUSE);
                self.current = None;
            }
        }
        Vec::new()
    }
}
