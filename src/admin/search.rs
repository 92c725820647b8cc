//! Pages through the events that match a selector.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;

use super::{Cursors, KnownSink, Operator, TableAdmin, no_capture_error};
use crate::error::{Code, Error, Result, excerpt};
use crate::event::Event;
use crate::model::Model;
use crate::problem::suggest;
use crate::source::SourceKind;
use crate::store::{BatchLimit, DeliveryStatus, EventFilter, EventProgress, IdCursor, IdSet};

/// Kept small, because replaying a page also blocks the dispatchers from recording deliveries.
pub(super) const PAGE: BatchLimit = BatchLimit { events: 1000, bytes: 4 << 20 };

pub(super) const MAX_CAUSES: usize = 100;

/// Selects events. An event must match every field that is set.
#[derive(Clone, Default)]
pub struct Selector {
    /// Event ids as consumers see them.
    pub ids: Vec<String>,
    /// The name of a capture.
    pub capture: Option<String>,
    /// Row ids in the capture's table of events.
    pub rows: Option<Vec<i64>>,
    pub is_dead: bool,
    /// Pending or retrying.
    pub is_pending: bool,
    /// The last error of the dead letters at `sink`.
    pub error: Option<String>,
    /// The dead letters with `error` that the user was shown. A replay or a discard touches no others.
    pub seen: Option<Seen>,
    pub state: Option<DeliveryStatus>,
    pub sink: Option<String>,
    /// `table` or `schema.table`.
    pub table: Option<String>,
    /// A row's key, as in an event's subject.
    pub key: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// A transaction in the log, as in an event's `txid`.
    pub txid: Option<String>,
    /// For each capture, the last id to act on, so that an action goes no further than its dry run did.
    pub through: Cursors,
    /// A replay or a discard only counts the events.
    pub is_dry_run: bool,
    /// Whether a replay also sends the dead letters that later events have superseded.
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

    pub(super) fn filters_by_event(&self) -> bool {
        let Self { ids, rows, table, key, since, until, txid, .. } = self;
        !ids.is_empty()
            || rows.is_some()
            || table.is_some()
            || key.is_some()
            || txid.is_some()
            || since.or(*until).is_some()
    }
}

/// Returns the table's name in events. An unknown name is returned unchanged, since other programs write events too.
pub(super) fn aggregate(model: &Model, name: &str) -> String {
    model.find_table(name).or_else(|| model.find_table(name.trim())).map_or(name, |table| &table.aggregate).to_owned()
}

/// A selector translated for the store, with the position that paging has reached.
pub(super) struct Search<'a> {
    pub admin: &'a TableAdmin<'a>,
    pub selector: &'a Selector,
    pub selection: EventFilter,
    pub sinks: Vec<&'a KnownSink>,
    pub walk: IdCursor,
    pub limit: BatchLimit,
    /// If set, each page scans only the next batch of these events, however few of them match.
    pub among: Option<IdSet>,
    /// How many events of `among` have been scanned.
    pub scanned: usize,
    /// The selector's key also matches without the white space around it.
    pub trims_key: bool,
}

impl Operator<'_> {
    /// Returns the captures that match the selector's capture name and know its sink. Fails if there are none.
    pub(super) fn admins_for(&self, selector: &Selector) -> Result<Vec<&TableAdmin<'_>>> {
        let mut admins = Vec::from_iter(&self.admins);
        let first = *admins.first().ok_or_else(no_capture_error)?;
        let missing = |what: &str, name: &str, hint: String| {
            Err(Error::new(Code::NotFound, format!("there is no {what} `{}`: {hint}", excerpt(name))))
        };
        if let Some(name) = &selector.capture {
            admins.retain(|admin| admin.capture.name == *name);
            if admins.is_empty() {
                return missing("capture", name, suggest(name, self.admins.iter().map(|admin| &*admin.capture.name)));
            }
        }
        if let Some(name) = &selector.sink {
            admins.retain(|admin| admin.sinks.iter().any(|sink| name.eq_ignore_ascii_case(&sink.name)));
            if admins.is_empty() {
                return missing("sink", name, suggest(name, first.sinks.iter().map(|sink| &*sink.name)));
            }
        }
        Ok(admins)
    }
}

impl TableAdmin<'_> {
    pub(super) fn filters_out(&self, sink: &KnownSink, event: &Event) -> bool {
        self.subscription(sink).is_some_and(|subscription| !subscription.admit(&mut Arc::new(event.clone())))
    }

    /// Returns the event's state at the sink, which is what every list, page and filter goes by.
    pub(super) fn state_at(&self, sink: &KnownSink, event: &Event, progress: &EventProgress) -> DeliveryStatus {
        let status = progress.status(sink.id);
        let is_unknown = status == DeliveryStatus::Delivered && progress.dispositions.is_unrecorded(sink.id);
        if is_unknown && self.filters_out(sink, event) { DeliveryStatus::Filtered } else { status }
    }

    pub(super) fn search<'a>(&'a self, selector: &'a Selector, walk: IdCursor) -> Search<'a> {
        let is_named =
            |sink: &&KnownSink| selector.sink.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(&sink.name));
        let sinks: Vec<_> = self.sinks.iter().filter(is_named).collect();
        let ids = Some(&selector.ids).filter(|ids| !ids.is_empty());
        let is_outbox = self.capture.kind == SourceKind::Outbox;
        let numbers = ids.filter(|_| is_outbox).map(|ids| ids.iter().filter_map(|id| id.trim().parse().ok()).collect());
        let selection = EventFilter {
            ids: selector.rows.clone().or(numbers),
            names: ids
                .filter(|_| !is_outbox)
                .map(|ids| ids.iter().flat_map(|id| [id, id.trim()]).map(String::from).collect()),
            is_dead: selector.wants_dead(),
            aggregate: selector.table.as_deref().map(|name| aggregate(&self.sources.settings.model, name)),
            since: selector.since,
            until: selector.until,
            tenant: self.tenant().map(String::from),
            retain: self.sources.settings.config.log.retain,
        };
        let cause = selector.error.clone().zip(sinks.first()).filter(|_| selection.ids.is_none());
        let is_waiting = selector.is_pending
            || matches!(
                selector.state,
                Some(DeliveryStatus::Pending | DeliveryStatus::Held | DeliveryStatus::Retrying)
            );
        let pending = (is_waiting && selection.ids.is_none()).then_some(IdSet::Pending);
        let among = cause.map(|(error, sink)| IdSet::DeadWithError { sink: sink.id, error }).or(pending);
        Search { admin: self, selector, selection, sinks, walk, limit: PAGE, among, scanned: 0, trims_key: true }
    }
}

impl Search<'_> {
    /// Returns the next page, which may be empty, or `None` at the end.
    pub async fn next_page(&mut self) -> Result<Option<Vec<(Event, EventProgress)>>> {
        let capture = self.admin.capture;
        if let Some(among) = &self.among {
            self.selection.ids = Some(capture.stores.admin.next_ids(among, self.walk, PAGE.events).await?);
        }
        let rows = capture.stores.admin.next_rows(&self.selection, self.walk, self.limit).await?;
        let batch = self.among.as_ref().and(self.selection.ids.as_deref()).unwrap_or_default();
        let Some(end) = rows.last().map(|(row, _)| row.id).or(batch.last().copied()) else { return Ok(None) };
        self.scanned += batch.iter().position(|id| *id == end).map_or(0, |at| at + 1);
        self.walk.advance_to(end);
        let events = rows.into_iter().map(|(row, progress)| (capture.mapper.to_event(row), progress));
        Ok(Some(events.filter(|(event, progress)| self.matches(event, progress)).collect()))
    }

    fn matches(&self, event: &Event, progress: &EventProgress) -> bool {
        let has = |state| self.relevant_sinks(progress).any(|sink| self.admin.state_at(sink, event, progress) == state);
        let is_in = |state| self.state(event, progress) == state || state != DeliveryStatus::Delivered && has(state);
        let has_key =
            |key: &String| event.subject.as_ref().is_some_and(|it| it == key || self.trims_key && it == key.trim());
        (!self.selection.is_dead || has(DeliveryStatus::Dead) || self.sinks.is_empty())
            && self.selector.key.as_ref().is_none_or(has_key)
            && (!self.selector.is_pending || is_in(DeliveryStatus::Pending) || is_in(DeliveryStatus::Retrying))
            && self.selector.state.is_none_or(is_in)
            && (self.selector.txid.is_none() || event.txid() == self.selector.txid)
            && (self.selection.tenant.is_none() || event.tenant == self.selection.tenant)
    }

    /// Returns the sinks that the event is relevant to. A retired sink counts only for its dead letters.
    pub fn relevant_sinks(&self, progress: &EventProgress) -> impl Iterator<Item = &KnownSink> {
        self.sinks.iter().copied().filter(|sink| !sink.is_retired || progress.status(sink.id) == DeliveryStatus::Dead)
    }

    /// Returns the state that stands for all relevant sinks. With none, the event's own row decides.
    pub fn state(&self, event: &Event, progress: &EventProgress) -> DeliveryStatus {
        let states = self.relevant_sinks(progress).map(|sink| self.admin.state_at(sink, event, progress));
        states.max().unwrap_or_else(|| match progress.status(0) {
            DeliveryStatus::BeforeSink if self.admin.tenant().is_some() => DeliveryStatus::Filtered,
            DeliveryStatus::BeforeSink => DeliveryStatus::Delivered,
            other => other,
        })
    }
}
