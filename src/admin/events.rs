//! Lists events, and replays or discards them.

use std::collections::HashSet;

use jiff::Timestamp;

use super::search::{MOST_CAUSES, PAGE, Selector, aggregate};
use super::{EventView, KnownSink, Operator, TableAdmin};
use crate::error::{Code, Error, Result, excerpt};
use crate::problem::suggest;
use crate::store::{BatchLimit, Remedy, Selection, Superseded, Walk};

/// How many events a replay or a discard has met.
#[derive(Default)]
pub struct Counts {
    pub applied: usize,
    /// Those that are left dead at one sink or more.
    pub superseded: usize,
}

impl Operator<'_> {
    /// The newest first.
    pub async fn list(&self, selector: &Selector, limit: usize, has_payloads: bool) -> Result<Vec<EventView>> {
        let mut lists = Vec::new();
        for desk in self.desks_for(selector)? {
            lists.push(desk.list(selector, limit, has_payloads).await?.into_iter().peekable());
        }
        // Each list keeps its own order, which times alone would not give.
        let time = |view: &EventView| view.created_at.as_ref().and_then(|time| time.parse::<Timestamp>().ok());
        let newest = || {
            let heads = lists.iter_mut().filter_map(|list| Some((time(list.peek()?), list)));
            heads.max_by_key(|(time, _)| *time)?.1.next()
        };
        let views = Vec::from_iter(std::iter::from_fn(newest).take(limit));
        if views.is_empty() {
            self.check_table(selector).await?;
        }
        Ok(views)
    }

    /// Queues dead or delivered events again, the oldest first.
    pub async fn replay(&self, selector: &Selector) -> Result<Counts> {
        self.apply(if selector.wants_dead() { Remedy::ReplayDead } else { Remedy::ReplayDeadOrDelivered }, selector)
            .await
    }

    /// Gives up on dead events for good.
    pub async fn discard(&self, selector: &Selector) -> Result<Counts> {
        self.apply(Remedy::Discard, selector).await
    }

    async fn apply(&self, remedy: Remedy, selector: &Selector) -> Result<Counts> {
        let desks = self.desks_for(selector)?;
        let mut counts = Vec::new();
        let mut with_the_ids = 0;
        for desk in desks.iter().filter(|_| !selector.ids.is_empty() && desks.len() > 1) {
            with_the_ids += desk.list(selector, 1, false).await?.len();
        }
        if with_the_ids > 1 {
            return Err(Error::bad_input("more than one capture has such an id: choose with `--table`"));
        }
        for desk in desks {
            counts.extend(desk.apply(remedy, selector).await?);
        }
        if counts.is_empty() {
            let message = "no such sink has been served yet, or it has been removed: run `afterword serve` with it";
            return Err(Error::bad_input(message));
        }
        let applied = counts.iter().map(|it| it.applied).sum();
        if applied == 0 {
            self.check_table(selector).await?;
        }
        Ok(Counts { applied, superseded: counts.iter().map(|it| it.superseded).sum() })
    }

    /// Other programs write events too, so a name is mistyped only if no event has it either.
    async fn check_table(&self, selector: &Selector) -> Result<()> {
        let (model, Some(name)) = (&self.sources.settings.model, &selector.table) else { return Ok(()) };
        let selection = Selection { aggregate: Some(aggregate(model, name)), ..Selection::default() };
        let mut is_known = model.table_named(&aggregate(model, name)).is_some();
        for desk in &self.desks {
            let one = BatchLimit { events: 1, ..PAGE };
            is_known =
                is_known || !desk.capture.outbox.entries(&selection, Walk::Below(i64::MAX), one).await?.is_empty();
        }
        let hint =
            || suggest(&format!("{}.{name}", model.default_schema), model.tables.iter().map(|it| &*it.aggregate));
        match is_known {
            true => Ok(()),
            false => Err(Error::new(Code::NotFound, format!("there is no table `{}`: {}", excerpt(name), hint()))),
        }
    }
}

impl TableAdmin<'_> {
    async fn list(&self, selector: &Selector, limit: usize, has_payloads: bool) -> Result<Vec<EventView>> {
        let mut search = self.search(selector, Walk::Below(i64::MAX));
        let mut views = Vec::new();
        while views.len() < limit
            && let Some(page) = search.next_page().await?
        {
            let wanted = page.into_iter().take(limit - views.len());
            views.extend(wanted.map(|(event, progress)| search.view(event, &progress, has_payloads)));
        }
        Ok(views)
    }

    /// `None` if no sink is served here to which it could apply.
    async fn apply(&self, remedy: Remedy, selector: &Selector) -> Result<Option<Counts>> {
        let mut search = self.search(selector, Walk::Above(i64::MIN));
        search.selection.is_dead |= remedy == Remedy::Discard;
        // A deployment that is gone cannot discard its own dead letters.
        let is_abandoned = |sink: &KnownSink| selector.sink.is_some() && sink.is_retired && remedy == Remedy::Discard;
        let may_touch = |sink: &KnownSink| sink.is_own || is_abandoned(sink);
        if let Some(sink) = search.sinks.iter().find(|sink| selector.sink.is_some() && !may_touch(sink)) {
            return Err(Error::bad_input(format!(
                "`{}` is another deployment's sink: use its configuration",
                sink.name
            )));
        }
        search
            .sinks
            .retain(|sink| may_touch(sink) && sink.is_registered && (!sink.is_retired || remedy == Remedy::Discard));
        let sinks: Vec<_> = search.sinks.iter().map(|sink| sink.id).collect();
        if sinks.is_empty() {
            return Ok(None);
        }
        if let Some(seen) = selector.seen {
            let groups = self.capture.outbox.dead_groups(self.tenant().as_deref(), seen.newest, MOST_CAUSES).await?;
            let mut named =
                groups.iter().filter(|it| sinks.contains(&it.sink) && Some(&it.error) == selector.error.as_ref());
            if named.any(|group| group.events > seen.events) {
                return Err(Error::new(Code::Conflict, "more events have died of this cause since they were shown"));
            }
        }
        // The walk ends, however fast new events are delivered.
        let newest = self.capture.outbox.newest_id().await?.min(selector.seen.map_or(i64::MAX, |seen| seen.newest));
        let mut counts = Counts::default();
        while search.walk.at() < newest
            && let Some(mut page) = search.next_page().await?
        {
            page.retain(|(event, progress)| event.id <= newest && sinks.iter().any(|&it| remedy.applies(progress, it)));
            let superseded = if selector.superseded || remedy == Remedy::Discard {
                Superseded::Send
            } else {
                let left = self.superseded(&page, &search.sinks).await?;
                counts.superseded += HashSet::<i64>::from_iter(left.iter().map(|(event, _)| *event)).len();
                Superseded::Leave(left)
            };
            let events: Vec<_> = page.iter().map(|(event, _)| (event.id, event.key)).collect();
            if !events.is_empty() {
                counts.applied += self.capture.outbox.apply(remedy, &sinks, &events, &superseded).await?;
            }
        }
        // Nothing else is known of an event whose row is gone.
        if remedy == Remedy::Discard && !selector.asks_about_rows() && self.tenant().is_none() {
            counts.applied += self.capture.outbox.discard_orphans(&sinks, selector.error.as_deref()).await?;
        }
        Ok(Some(counts))
    }
}
