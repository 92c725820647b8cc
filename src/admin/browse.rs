//! Looks at events a bounded step at a time, and says what holds each one up.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use super::search::{MOST_CAUSES, PAGE, Search, Selector, aggregate};
use super::{EventView, KnownSink, Operator, TableAdmin};
use crate::error::{Code, Error, Result};
use crate::event::{Event, OrderKey};
use crate::model::system_tables::RELAY_PREFIX;
use crate::source::SourceKind;
use crate::store::{Among, DeliveryStatus, Progress, Walk};

const SHOWN: usize = 50;
/// No index gives events by table, key or time. So a first step answers at once, and later ones go further.
const FIRST_REACH: usize = 1000;
const REACH: usize = 50_000;

/// By id.
type Events = BTreeMap<i64, (Event, Progress)>;

/// One step of a search, newest first.
#[derive(Serialize)]
pub struct Found {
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
    compensates: Option<i64>,
    #[serde(flatten)]
    view: EventView,
    /// By sink, where the event's own state does not tell.
    hindrances: BTreeMap<String, Hindrance>,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Hindrance {
    /// By the subscription as it is now.
    Filtered,
    Behind {
        id: serde_json::Value,
        row: i64,
        state: DeliveryStatus,
    },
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
    /// Without a capture in the selector, the one that gives its table's events.
    fn desk_for(&self, selector: &Selector) -> Result<&TableAdmin<'_>> {
        let desks = self.desks_for(selector)?;
        let model = &self.sources.settings.model;
        let name = selector.table.as_deref().map(|name| aggregate(model, name)).unwrap_or_default();
        let gives = |desk: &&&TableAdmin| match desk.capture.holding {
            SourceKind::Outbox => false,
            SourceKind::Relay(_) => desk.capture.name.strip_prefix(RELAY_PREFIX) == Some(&name),
            SourceKind::Log => model.logs(&name),
        };
        Ok(desks.iter().find(gives).unwrap_or(&desks[0]))
    }

    pub async fn browse(&self, selector: &Selector, before: Option<i64>) -> Result<Found> {
        let mut search = self.desk_for(selector)?.search(selector, Walk::Below(before.unwrap_or(i64::MAX)));
        let (events, next) = search.step(before.is_none()).await?;
        Ok(search.found(&events, &Events::new(), next, false))
    }

    /// As `browse` for a table and a key, with the key's parked events however old they are.
    pub async fn timeline(&self, selector: &Selector, before: Option<i64>) -> Result<Found> {
        let (Some(table), Some(key)) = (&selector.table, &selector.key) else {
            return Err(Error::bad_input("a timeline needs a table and a key"));
        };
        let desk = self.desk_for(selector)?;
        let mut search = desk.search(selector, Walk::Below(before.unwrap_or(i64::MAX)));
        let (mut events, next) = search.step(before.is_none()).await?;
        let model = &self.sources.settings.model;
        let from_outbox = model.table_called(table).filter(|it| it.logged().is_none() && it.relay.is_none());
        let name = from_outbox.map_or_else(|| aggregate(model, table), |it| it.hash_name().to_owned());
        events.extend(desk.stuck(OrderKey::of(&name, Some(key)), SHOWN).await?);
        Ok(search.found(&events, &events, next, false))
    }

    /// The one event that the selector names, with its payload.
    pub async fn event(&self, selector: &Selector) -> Result<Found> {
        let desk = self.desk_for(selector)?;
        let mut search = desk.search(selector, Walk::Below(i64::MAX));
        let Some((event, progress)) = search.next_page().await?.and_then(|page| page.into_iter().next()) else {
            return Err(Error::new(Code::NotFound, "there is no such event, or no longer"));
        };
        let ahead = desk.stuck(event.key, 1).await?;
        Ok(search.found(&Events::from([(event.id, (event, progress))]), &ahead, None, true))
    }

    /// The commonest first.
    pub async fn dead_causes(&self) -> Result<Vec<DeadCause>> {
        let mut causes = Vec::new();
        for desk in &self.desks {
            for group in desk.capture.outbox.dead_groups(desk.tenant().as_deref(), i64::MAX, MOST_CAUSES).await? {
                causes.extend(desk.sinks.iter().find(|sink| sink.id == group.sink).map(|sink| DeadCause {
                    capture: desk.capture.name.clone(),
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
    /// The key's first events that wait at each sink, and its first dead ones.
    async fn stuck(&self, key: OrderKey, each: usize) -> Result<Events> {
        let start = Walk::Above(i64::MIN);
        let mut rows = Vec::new();
        for sink in &self.sinks {
            for is_dead in [false, true] {
                rows.extend(
                    self.capture.outbox.stretch(&Among::Queue { sink: sink.id, key, is_dead }, start, each).await?,
                );
            }
        }
        let selector = Selector { rows: Some(rows), ..Selector::default() };
        let page = self.search(&selector, start).next_page().await?.unwrap_or_default();
        Ok(page.into_iter().map(|(event, progress)| (event.id, (event, progress))).collect())
    }

    fn filters_out(&self, sink: &KnownSink, event: &Event) -> bool {
        self.subscription(sink).is_some_and(|subscription| !subscription.admit(&mut Arc::new(event.clone())))
    }

    /// `of_key` are events of the same key.
    fn hindrance(&self, sink: &KnownSink, event: &Event, progress: &Progress, of_key: &Events) -> Option<Hindrance> {
        let standing = progress.standing(sink.id);
        if matches!(standing, DeliveryStatus::Delivered | DeliveryStatus::Pending | DeliveryStatus::Held)
            && self.filters_out(sink, event)
        {
            return Some(Hindrance::Filtered);
        }
        let holds_up = |(ahead, progress): &&(Event, Progress)| match progress.standing(sink.id) {
            DeliveryStatus::Delivered | DeliveryStatus::Suppressed => false,
            DeliveryStatus::Dead => sink.dead_blocks,
            DeliveryStatus::Retrying => true,
            DeliveryStatus::Pending | DeliveryStatus::Held => !self.filters_out(sink, ahead),
        };
        let earlier = of_key.range(..event.id).map(|(_, found)| found);
        let (ahead, progress) = earlier.filter(|_| standing == DeliveryStatus::Pending).find(holds_up)?;
        Some(Hindrance::Behind { id: self.public_id(ahead), row: ahead.id, state: progress.standing(sink.id) })
    }
}

impl Search<'_> {
    /// The next events, and where to go on from.
    async fn step(&mut self, is_first: bool) -> Result<(Events, Option<i64>)> {
        let Selector { state, key, .. } = self.selector;
        if self.among.is_none() && self.selection.ids.is_none() {
            let is_pending =
                matches!(state, Some(DeliveryStatus::Pending | DeliveryStatus::Held | DeliveryStatus::Retrying));
            self.among = Some(if is_pending { Among::Pending } else { Among::All });
        }
        // One more than is shown tells whether there are more.
        self.room.events = if state.is_none() && key.is_none() { SHOWN + 1 } else { PAGE.events };
        let mut events = Events::new();
        while self.looked_at < if is_first { FIRST_REACH } else { REACH } {
            let Some(page) = self.next_page().await? else { return Ok((events, None)) };
            for (event, progress) in page {
                if events.len() == SHOWN {
                    let last = events.keys().next().copied();
                    return Ok((events, last));
                }
                events.insert(event.id, (event, progress));
            }
        }
        Ok((events, Some(self.walk.at())))
    }

    fn found(&self, events: &Events, of_key: &Events, next: Option<i64>, has_payloads: bool) -> Found {
        let entry = |(event, progress): &(Event, Progress)| {
            let hindrance =
                |sink: &KnownSink| Some((sink.name.clone(), self.desk.hindrance(sink, event, progress, of_key)?));
            Entry {
                row: event.id,
                event_type: event.event_type.clone(),
                compensates: event.compensates.as_ref().map(|original| original.id),
                view: self.view(event.clone(), progress, has_payloads),
                hindrances: self.concerned(progress).filter_map(hindrance).collect(),
            }
        };
        let capture = self.desk.capture.name.clone();
        let events = events.values().rev().map(entry).collect();
        Found { capture, events, looked_at: self.looked_at, next }
    }
}
