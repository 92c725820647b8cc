//! The console's event search. It scans a bounded number of events per step, and reports what blocks each event.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use super::search::{MAX_CAUSES, PAGE, Search, Selector, aggregate};
use super::{EventView, KnownSink, Operator, TableAdmin};
use crate::error::{Code, Error, Result};
use crate::event::{Event, OrderKey};
use crate::model::system_tables::RELAY_PREFIX;
use crate::source::SourceKind;
use crate::store::{DeliveryStatus, EventProgress, IdCursor, IdSet};

const MAX_RESULTS: usize = 50;
/// No index finds events by table, key or time, so a search scans. The first step is short, to answer quickly.
const FIRST_SCAN_LIMIT: usize = 1000;
const SCAN_LIMIT: usize = 50_000;

/// Keyed by event id.
type Events = BTreeMap<i64, (Event, EventProgress)>;

/// One step of a search, newest first.
#[derive(Serialize)]
pub struct SearchResult {
    capture: String,
    events: Vec<Entry>,
    looked_at: usize,
    /// Where the next step starts, unless this was the last.
    next: Option<i64>,
}

#[derive(Serialize)]
struct Entry {
    row: i64,
    #[serde(rename = "type")]
    event_type: Arc<str>,
    compensates: Option<String>,
    #[serde(flatten)]
    view: EventView,
    /// Keyed by sink name, for the sinks at which the event's own status does not explain what happens to it.
    #[serde(rename = "hindrances")]
    blocked_reasons: BTreeMap<String, BlockedReason>,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum BlockedReason {
    /// The sink's current subscription filters the event out.
    Filtered,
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

impl Operator<'_> {
    /// Returns the capture to search: the one that the selector names, or else the one that emits its table's events.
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

    pub async fn browse(&self, selector: &Selector, before: Option<i64>) -> Result<SearchResult> {
        let mut search = self.admin_for(selector)?.search(selector, IdCursor::Below(before.unwrap_or(i64::MAX)));
        let (events, next) = search.step(before.is_none()).await?;
        Ok(search.render(&events, &Events::new(), next, false))
    }

    /// Like `browse` for one table and key, but also returns the key's parked events, however old they are.
    pub async fn timeline(&self, selector: &Selector, before: Option<i64>) -> Result<SearchResult> {
        let (Some(table), Some(key)) = (&selector.table, &selector.key) else {
            return Err(Error::bad_input("a timeline needs a table and a key"));
        };
        let admin = self.admin_for(selector)?;
        let mut search = admin.search(selector, IdCursor::Below(before.unwrap_or(i64::MAX)));
        let (mut events, next) = search.step(before.is_none()).await?;
        let model = &self.sources.settings.model;
        let from_outbox = model.find_table(table).filter(|it| it.logged().is_none() && it.relay.is_none());
        let name = from_outbox.map_or_else(|| aggregate(model, table), |it| it.hash_name().to_owned());
        events.extend(admin.parked_events(OrderKey::new(&name, Some(key)), MAX_RESULTS).await?);
        Ok(search.render(&events, &events, next, false))
    }

    /// Returns the single event that the selector names, with its payload.
    pub async fn event(&self, selector: &Selector) -> Result<SearchResult> {
        let admin = self.admin_for(selector)?;
        let mut search = admin.search(selector, IdCursor::Below(i64::MAX));
        let Some((event, progress)) = search.next_page().await?.and_then(|page| page.into_iter().next()) else {
            return Err(Error::new(Code::NotFound, "there is no such event, or no longer"));
        };
        let ahead = admin.parked_events(event.key, 1).await?;
        Ok(search.render(&Events::from([(event.id, (event, progress))]), &ahead, None, true))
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

    fn filters_out(&self, sink: &KnownSink, event: &Event) -> bool {
        self.subscription(sink).is_some_and(|subscription| !subscription.admit(&mut Arc::new(event.clone())))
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
        if matches!(status, DeliveryStatus::Delivered | DeliveryStatus::Pending | DeliveryStatus::Held)
            && self.filters_out(sink, event)
        {
            return Some(BlockedReason::Filtered);
        }
        let is_blocking = |(ahead, progress): &&(Event, EventProgress)| match progress.status(sink.id) {
            DeliveryStatus::Delivered | DeliveryStatus::Suppressed => false,
            DeliveryStatus::Dead => sink.dead_blocks,
            DeliveryStatus::Retrying => true,
            DeliveryStatus::Pending | DeliveryStatus::Held => !self.filters_out(sink, ahead),
        };
        let earlier = of_key.range(..event.id).map(|(_, found)| found);
        let (ahead, progress) = earlier.filter(|_| status == DeliveryStatus::Pending).find(is_blocking)?;
        Some(BlockedReason::Behind { id: self.public_id(ahead), row: ahead.id, state: progress.status(sink.id) })
    }
}

impl Search<'_> {
    /// Returns the next matching events, and the id to continue from unless the search is finished.
    async fn step(&mut self, is_first: bool) -> Result<(Events, Option<i64>)> {
        let Selector { state, key, txid, .. } = self.selector;
        if self.among.is_none() && self.selection.ids.is_none() {
            let is_pending =
                matches!(state, Some(DeliveryStatus::Pending | DeliveryStatus::Held | DeliveryStatus::Retrying));
            self.among = Some(if is_pending { IdSet::Pending } else { IdSet::All });
        }
        // Fetch one more event than is shown, to learn whether there are more.
        self.limit.events =
            if state.is_none() && key.is_none() && txid.is_none() { MAX_RESULTS + 1 } else { PAGE.events };
        let mut events = Events::new();
        while self.scanned < if is_first { FIRST_SCAN_LIMIT } else { SCAN_LIMIT } {
            let Some(page) = self.next_page().await? else { return Ok((events, None)) };
            for (event, progress) in page {
                if events.len() == MAX_RESULTS {
                    let last = events.keys().next().copied();
                    return Ok((events, last));
                }
                events.insert(event.id, (event, progress));
            }
        }
        Ok((events, Some(self.walk.position())))
    }

    fn render(&self, events: &Events, of_key: &Events, next: Option<i64>, with_payloads: bool) -> SearchResult {
        let entry = |(event, progress): &(Event, EventProgress)| {
            let reason = |sink: &KnownSink| self.admin.blocker(sink, event, progress, of_key);
            let reasons = self.relevant_sinks(progress).filter_map(|sink| Some((sink.name.clone(), reason(sink)?)));
            Entry {
                row: event.id,
                event_type: event.event_type.clone(),
                compensates: event.compensates.as_ref().map(|original| original.id.clone()),
                view: self.view(event.clone(), progress, with_payloads),
                blocked_reasons: reasons.collect(),
            }
        };
        let capture = self.admin.capture.name.clone();
        let events = events.values().rev().map(entry).collect();
        SearchResult { capture, events, looked_at: self.scanned, next }
    }
}
