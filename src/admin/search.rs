//! A walk over the events that a selector matches.

use jiff::Timestamp;
use serde::Deserialize;

use super::{KnownSink, Operator, TableAdmin, no_capture};
use crate::error::{Code, Error, Result, excerpt};
use crate::event::Event;
use crate::model::Model;
use crate::problem::suggest;
use crate::source::SourceKind;
use crate::store::{Among, BatchLimit, DeliveryStatus, Progress, Selection, Walk};

/// A page of a replay also holds up the dispatchers' records.
pub(super) const PAGE: BatchLimit = BatchLimit { events: 1000, bytes: 4 << 20 };

pub(super) const MOST_CAUSES: usize = 100;

/// Each part narrows it.
#[derive(Clone, Default)]
pub struct Selector {
    /// As consumers see them.
    pub ids: Vec<String>,
    /// By its name.
    pub capture: Option<String>,
    /// The ids by which a capture knows its events.
    pub rows: Option<Vec<i64>>,
    pub is_dead: bool,
    /// That with which they died at `sink`.
    pub error: Option<String>,
    /// Of that error's events, all that a replay or a discard may touch.
    pub seen: Option<Seen>,
    pub state: Option<DeliveryStatus>,
    pub sink: Option<String>,
    /// `table` or `schema.table`.
    pub table: Option<String>,
    /// A subject.
    pub key: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// A replay also sends the dead letters that later events have superseded.
    pub superseded: bool,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Seen {
    pub events: u64,
    pub newest: i64,
}

impl Selector {
    pub(super) fn wants_dead(&self) -> bool {
        self.is_dead || self.state == Some(DeliveryStatus::Dead)
    }

    pub(super) fn asks_about_rows(&self) -> bool {
        let Self { ids, rows, table, key, since, until, .. } = self;
        !ids.is_empty() || rows.is_some() || table.is_some() || key.is_some() || since.or(*until).is_some()
    }
}

/// A name that is no table's stays as it is: other programs write events too.
pub(super) fn aggregate(model: &Model, name: &str) -> String {
    model.table_called(name).map_or(name, |table| &table.aggregate).to_owned()
}

/// A selector in the database's terms, with its place in a walk.
pub(super) struct Search<'a> {
    pub desk: &'a TableAdmin<'a>,
    pub selector: &'a Selector,
    pub selection: Selection,
    pub sinks: Vec<&'a KnownSink>,
    pub walk: Walk,
    pub room: BatchLimit,
    /// If it is set, a page looks at one stretch of these events, however few of them match.
    pub among: Option<Among>,
    /// How many events of its stretches it has passed.
    pub looked_at: usize,
}

impl Operator<'_> {
    /// Those of the selector's capture that know its sink; at least one.
    pub(super) fn desks_for(&self, selector: &Selector) -> Result<Vec<&TableAdmin<'_>>> {
        let mut desks = Vec::from_iter(&self.desks);
        let first = *desks.first().ok_or_else(no_capture)?;
        let missing = |what: &str, name: &str, hint: String| {
            Err(Error::new(Code::NotFound, format!("there is no {what} `{}`: {hint}", excerpt(name))))
        };
        if let Some(name) = &selector.capture {
            desks.retain(|desk| desk.capture.name == *name);
            if desks.is_empty() {
                return missing("capture", name, suggest(name, self.desks.iter().map(|desk| &*desk.capture.name)));
            }
        }
        if let Some(name) = &selector.sink {
            desks.retain(|desk| desk.sinks.iter().any(|sink| name.eq_ignore_ascii_case(&sink.name)));
            if desks.is_empty() {
                return missing("sink", name, suggest(name, first.sinks.iter().map(|sink| &*sink.name)));
            }
        }
        Ok(desks)
    }
}

impl TableAdmin<'_> {
    pub(super) fn search<'a>(&'a self, selector: &'a Selector, walk: Walk) -> Search<'a> {
        let is_named =
            |sink: &&KnownSink| selector.sink.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(&sink.name));
        let sinks: Vec<_> = self.sinks.iter().filter(is_named).collect();
        let ids = Some(&selector.ids).filter(|ids| !ids.is_empty());
        let is_outbox = self.capture.holding == SourceKind::Outbox;
        let numbers = ids.filter(|_| is_outbox).map(|ids| ids.iter().filter_map(|id| id.parse().ok()).collect());
        let selection = Selection {
            ids: selector.rows.clone().or(numbers),
            names: ids.filter(|_| !is_outbox).cloned(),
            is_dead: selector.wants_dead(),
            aggregate: selector.table.as_deref().map(|name| aggregate(&self.sources.settings.model, name)),
            since: selector.since,
            until: selector.until,
            tenant: self.tenant().map(String::from),
        };
        let cause = selector.error.clone().zip(sinks.first()).filter(|_| selection.ids.is_none());
        let among = cause.map(|(error, sink)| Among::DeadOf { sink: sink.id, error });
        Search { desk: self, selector, selection, sinks, walk, room: PAGE, among, looked_at: 0 }
    }
}

impl Search<'_> {
    /// `None` at the end. A page may have no match.
    pub async fn next_page(&mut self) -> Result<Option<Vec<(Event, Progress)>>> {
        let capture = self.desk.capture;
        if let Some(among) = &self.among {
            self.selection.ids = Some(capture.outbox.stretch(among, self.walk, PAGE.events).await?);
        }
        let rows = capture.outbox.entries(&self.selection, self.walk, self.room).await?;
        let stretch = self.among.as_ref().and(self.selection.ids.as_deref()).unwrap_or_default();
        let Some(end) = rows.last().map(|(row, _)| row.id).or(stretch.last().copied()) else { return Ok(None) };
        self.looked_at += stretch.iter().position(|id| *id == end).map_or(0, |at| at + 1);
        self.walk.go_to(end);
        let events = rows.into_iter().map(|(row, progress)| (capture.describer.event(row), progress));
        Ok(Some(events.filter(|(event, progress)| self.matches(event, progress)).collect()))
    }

    fn matches(&self, event: &Event, progress: &Progress) -> bool {
        let has = |state| self.concerned(progress).any(|sink| progress.standing(sink.id) == state);
        let is_in = |state| self.state(progress) == state || state != DeliveryStatus::Delivered && has(state);
        (!self.selection.is_dead || has(DeliveryStatus::Dead) || self.sinks.is_empty())
            && self.selector.state.is_none_or(is_in)
            && (self.selector.key.is_none() || event.subject == self.selector.key)
            && (self.selection.tenant.is_none() || event.tenant == self.selection.tenant)
    }

    /// A retired sink counts only for its dead letters.
    pub fn concerned(&self, progress: &Progress) -> impl Iterator<Item = &KnownSink> {
        self.sinks.iter().copied().filter(|sink| !sink.is_retired || progress.standing(sink.id) == DeliveryStatus::Dead)
    }

    /// The worst among its sinks. With none, it stands as it would for a new one.
    pub fn state(&self, progress: &Progress) -> DeliveryStatus {
        self.concerned(progress).map(|sink| progress.standing(sink.id)).max().unwrap_or(progress.standing(0))
    }
}
