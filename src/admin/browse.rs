//! The console's event search. It scans a bounded number of events per step, and reports what blocks each event.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use super::events::newest_first;
use super::search::{MAX_CAUSES, PAGE, Search, Selector, aggregate};
use super::{EventView, KnownSink, Operator, TableAdmin};
use crate::error::{Code, Error, Result};
use crate::event::{Event, OrderKey};
use crate::model::system_tables::RELAY_PREFIX;
use crate::source::SourceKind;
use crate::store::{AdminAction, DeliveryStatus, EventProgress, IdCursor, IdSet};

const MAX_RESULTS: usize = 50;
/// No index finds events by table, key or time, so a search scans. The first step is short, to answer quickly.
const FIRST_SCAN_LIMIT: usize = 1000;
const SCAN_LIMIT: usize = 50_000;

/// Keyed by event id.
type Events = BTreeMap<i64, (Event, EventProgress)>;

/// An event id for each of some captures, by name.
pub type Cursors = BTreeMap<String, i64>;

/// One step of a search, newest first.
#[derive(Default, Serialize)]
pub struct SearchResult {
    events: Vec<Entry>,
    looked_at: usize,
    /// Where the next step starts in each capture that has more events. `None` after the last step.
    next: Option<Cursors>,
    /// The newest id of each capture as a first step began. A page sends these back when it repeats that step, which
    /// then covers the events that have been written since.
    newest: Cursors,
    /// There were too many of those for one step.
    has_gap: bool,
    /// What may be wrong with a search that finds nothing.
    hint: Option<String>,
}

#[derive(Serialize)]
struct Entry {
    capture: String,
    row: i64,
    #[serde(rename = "type")]
    event_type: Arc<str>,
    compensates: Option<String>,
    #[serde(flatten)]
    view: EventView,
    /// Keyed by sink name, for the sinks at which the event's own status does not explain what happens to it.
    #[serde(rename = "hindrances")]
    blocked_reasons: BTreeMap<String, BlockedReason>,
    /// The sinks at which a replay would send the event, and those at which it can be discarded. Lists omit both.
    replayable_at: Vec<String>,
    discardable_at: Vec<String>,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum BlockedReason {
    /// The event is still waiting, but the sink's current subscription will filter it out.
    Filtered,
    /// The sink is paused.
    Paused,
    /// The event waits for this earlier event of its key.
    Behind { id: serde_json::Value, row: i64, state: DeliveryStatus },
}

#[derive(Serialize)]
pub struct DeadCause {
    capture: String,
    sink: String,
    error: String,
    events: u64,
    newest: i64,
    is_removed: bool,
    is_own: bool,
    blocks_keys: bool,
}

impl SearchResult {
    fn ending_at(self, next: Cursors, earlier_newest: &Cursors) -> Self {
        let is_short =
            |(name, id): (&String, &i64)| earlier_newest.get(name).is_some_and(|newest| id.saturating_sub(1) > *newest);
        Self { has_gap: next.iter().any(is_short), next: (!next.is_empty()).then_some(next), ..self }
    }
}

/// A page asks for the events that it shows by their rows, to keep them up to date.
fn max_results(selector: &Selector) -> usize {
    selector.rows.as_ref().map_or(MAX_RESULTS, |rows| rows.len().clamp(MAX_RESULTS, PAGE.events))
}

impl Operator<'_> {
    /// Returns the capture of one key or event: the one that the selector names, or else the one that emits its table's events.
    fn admin_for(&self, selector: &Selector) -> Result<&TableAdmin<'_>> {
        let admins = self.admins_for(selector)?;
        let model = &self.sources.settings.model;
        let name = selector.table.as_deref().map(|name| aggregate(model, name)).unwrap_or_default();
        let emits_table = |admin: &&&TableAdmin| match admin.capture.kind {
            SourceKind::Outbox => false,
            SourceKind::Relay => admin.capture.name.strip_prefix(RELAY_PREFIX) == Some(&name),
            SourceKind::Log => model.is_logged(&name) || selector.txid.is_some(),
        };
        Ok(admins.iter().find(emits_table).unwrap_or(&admins[0]))
    }

    /// Takes one step in each capture that `before` names, or the first step in all of them.
    pub async fn browse(
        &self,
        selector: &Selector,
        before: Option<&Cursors>,
        newest: &Cursors,
    ) -> Result<SearchResult> {
        let mut result = SearchResult { hint: self.unknown_table(selector), ..SearchResult::default() };
        let mut lists = Vec::new();
        let mut next = Cursors::new();
        for admin in self.admins_for(selector)?.into_iter().filter(|admin| admin.may_have(selector)) {
            let Some(start) = admin.start(before) else { continue };
            let mut search = admin.search(selector, start);
            let (events, rest) = search.step(before, newest, &mut result).await?;
            next.extend(rest.map(|id| (admin.capture.name.clone(), id)));
            lists.push(search.render(&events, &Events::new(), false));
        }
        result.events = newest_first(lists, |entry| &entry.view).collect();
        // The next step finds again what does not fit.
        for entry in result.events.drain(max_results(selector).min(result.events.len())..).rev() {
            next.insert(entry.capture, entry.row.saturating_add(1));
        }
        Ok(result.ending_at(next, newest))
    }

    /// Like `browse` for one table and key, but also returns the key's first parked events, however old they are.
    pub async fn timeline(
        &self,
        selector: &Selector,
        before: Option<&Cursors>,
        newest: &Cursors,
    ) -> Result<SearchResult> {
        let (Some(table), Some(key)) = (&selector.table, &selector.key) else {
            return Err(Error::bad_input("a timeline needs a table and a key"));
        };
        let admin = self.admin_for(selector)?;
        let start = admin.start(before).unwrap_or(IdCursor::Below(i64::MIN));
        let mut search = Search { trims_key: false, ..admin.search(selector, start) };
        let mut result = SearchResult { hint: self.unknown_table(selector), ..SearchResult::default() };
        let (mut events, next) = search.step(before, newest, &mut result).await?;
        let model = &self.sources.settings.model;
        let from_outbox = model.find_table(table).filter(|it| it.logged().is_none() && it.relay.is_none());
        let name = from_outbox.map_or_else(|| aggregate(model, table), |it| it.hash_name().to_owned());
        events.extend(admin.parked_events(OrderKey::new(&name, Some(key)), MAX_RESULTS).await?);
        result.events = search.render(&events, &events, false);
        Ok(result.ending_at(Cursors::from_iter(next.map(|id| (admin.capture.name.clone(), id))), newest))
    }

    /// Returns the single event that the selector names, with its payload.
    pub async fn event(&self, selector: &Selector) -> Result<SearchResult> {
        let admin = self.admin_for(selector)?;
        let mut search = admin.search(selector, IdCursor::Below(i64::MAX));
        let Some((event, progress)) = search.next_page().await?.and_then(|page| page.into_iter().next()) else {
            return Err(Error::new(Code::NotFound, "there is no such event, or no longer"));
        };
        let ahead = admin.parked_events(event.key, 1).await?;
        let events = search.render(&Events::from([(event.id, (event, progress))]), &ahead, true);
        Ok(SearchResult { events, ..SearchResult::default() })
    }

    /// Groups the dead letters by sink and last error, largest group first.
    pub async fn dead_causes(&self) -> Result<Vec<DeadCause>> {
        let mut causes = Vec::new();
        for admin in &self.admins {
            for group in admin.capture.stores.admin.dead_groups(admin.tenant().as_deref(), i64::MAX, MAX_CAUSES).await?
            {
                causes.extend(admin.sinks.iter().find(|sink| sink.id == group.sink).map(|sink| DeadCause {
                    capture: admin.capture.name.clone(),
                    sink: sink.name.clone(),
                    error: group.error,
                    events: group.events,
                    newest: group.newest,
                    is_removed: sink.is_retired,
                    is_own: sink.is_own,
                    blocks_keys: sink.dead_blocks && !sink.is_retired,
                }));
            }
        }
        causes.sort_by_key(|cause| std::cmp::Reverse(cause.events));
        Ok(causes)
    }
}

impl TableAdmin<'_> {
    /// Returns `false` if the selector rules out all of this capture's events, which spares it a scan.
    fn may_have(&self, selector: &Selector) -> bool {
        let table = selector.table.as_deref().map(|name| aggregate(&self.sources.settings.model, name));
        let relayed = self.capture.name.strip_prefix(RELAY_PREFIX).filter(|_| self.capture.kind == SourceKind::Relay);
        (selector.txid.is_none() || self.capture.kind == SourceKind::Log)
            && table.zip(relayed).is_none_or(|(table, relayed)| table == relayed)
    }

    /// Returns where a step starts in this capture, or `None` if an earlier one has reached its end.
    fn start(&self, before: Option<&Cursors>) -> Option<IdCursor> {
        before.map_or(Some(i64::MAX), |cursors| cursors.get(&self.capture.name).copied()).map(IdCursor::Below)
    }

    /// Returns the key's first `limit` waiting events and its first `limit` dead letters at each sink.
    async fn parked_events(&self, key: OrderKey, limit: usize) -> Result<Events> {
        let start = IdCursor::Above(i64::MIN);
        let mut rows = Vec::new();
        for sink in &self.sinks {
            for is_dead in [false, true] {
                let queue = IdSet::Queue { sink: sink.id, key, is_dead };
                rows.extend(self.capture.stores.admin.next_ids(&queue, start, limit).await?);
            }
        }
        let selector = Selector { rows: Some(rows), ..Selector::default() };
        let page = self.search(&selector, start).next_page().await?.unwrap_or_default();
        Ok(page.into_iter().map(|(event, progress)| (event.id, (event, progress))).collect())
    }

    /// Returns why the sink does not get the event, if it is filtered out or waits for an earlier event in `of_key`.
    fn blocker(
        &self,
        sink: &KnownSink,
        event: &Event,
        progress: &EventProgress,
        of_key: &Events,
    ) -> Option<BlockedReason> {
        let status = progress.status(sink.id);
        if matches!(status, DeliveryStatus::Pending | DeliveryStatus::Held) && self.filters_out(sink, event) {
            return Some(BlockedReason::Filtered);
        }
        if matches!(status, DeliveryStatus::Pending | DeliveryStatus::Retrying) && sink.pause.is_some() {
            return Some(BlockedReason::Paused);
        }
        let is_blocking = |(ahead, progress): &&(Event, EventProgress)| match progress.status(sink.id) {
            DeliveryStatus::Dead => sink.dead_blocks,
            DeliveryStatus::Retrying => true,
            DeliveryStatus::Pending | DeliveryStatus::Held => !self.filters_out(sink, ahead),
            _ => false,
        };
        let earlier = of_key.range(..event.id).map(|(_, found)| found);
        let (ahead, progress) = earlier.filter(|_| status == DeliveryStatus::Pending).find(is_blocking)?;
        Some(BlockedReason::Behind { id: self.public_id(ahead), row: ahead.id, state: progress.status(sink.id) })
    }
}

impl Search<'_> {
    /// Returns the next matching events, and the id to continue from unless the search is finished. Notes in `result`
    /// which events it has covered.
    async fn step(
        &mut self,
        before: Option<&Cursors>,
        earlier_newest: &Cursors,
        result: &mut SearchResult,
    ) -> Result<(Events, Option<i64>)> {
        let capture = self.admin.capture;
        let mut floor = i64::MIN;
        if before.is_none() {
            floor = earlier_newest.get(&capture.name).copied().unwrap_or(i64::MAX);
            result.newest.insert(capture.name.clone(), capture.stores.admin.newest_id().await?);
        }
        let found = self.scan(floor).await?;
        result.looked_at += self.scanned;
        Ok(found)
    }

    /// Scans `FIRST_SCAN_LIMIT` events, and then up to `SCAN_LIMIT` while their ids are above `floor`.
    async fn scan(&mut self, floor: i64) -> Result<(Events, Option<i64>)> {
        let Selector { state, key, txid, .. } = self.selector;
        let max_results = max_results(self.selector);
        if self.among.is_none() && self.selection.ids.is_none() {
            self.among = Some(IdSet::All);
        }
        // Fetch one more event than is shown, to learn whether there are more.
        self.limit.events =
            if state.is_none() && key.is_none() && txid.is_none() { max_results + 1 } else { PAGE.events };
        let mut events = Events::new();
        while self.scanned < if self.walk.position() > floor { SCAN_LIMIT } else { FIRST_SCAN_LIMIT } {
            let Some(page) = self.next_page().await? else { return Ok((events, None)) };
            for (event, progress) in page {
                if events.len() == max_results {
                    let last = events.keys().next().copied();
                    return Ok((events, last));
                }
                events.insert(event.id, (event, progress));
            }
        }
        Ok((events, Some(self.walk.position())))
    }

    fn render(&self, events: &Events, of_key: &Events, with_payloads: bool) -> Vec<Entry> {
        let entry = |(event, progress): &(Event, EventProgress)| {
            let reason = |sink: &KnownSink| self.admin.blocker(sink, event, progress, of_key);
            let reasons = self.relevant_sinks(progress).filter_map(|sink| Some((sink.name.clone(), reason(sink)?)));
            let sinks_for = |action: AdminAction| {
                let is_wanted = |sink: &KnownSink| !sink.is_retired && !self.admin.filters_out(sink, event);
                let own =
                    self.relevant_sinks(progress).filter(|sink| with_payloads && sink.is_own && sink.is_registered);
                let usable =
                    own.filter(|sink| action.applies(progress, sink.id) && (action.is_discard() || is_wanted(sink)));
                usable.map(|sink| sink.name.clone()).collect()
            };
            Entry {
                capture: self.admin.capture.name.clone(),
                replayable_at: sinks_for(AdminAction::ReplayDeadOrFinished),
                discardable_at: sinks_for(AdminAction::DiscardDead),
                row: event.id,
                event_type: event.event_type.clone(),
                compensates: event.compensates.as_ref().map(|original| original.id.clone()),
                view: self.view(event.clone(), progress, with_payloads),
                blocked_reasons: reasons.collect(),
            }
        };
        events.values().rev().map(entry).collect()
    }
}
