//! Lists events, and replays or discards them.

use std::collections::HashSet;

use jiff::Timestamp;

use super::search::{MAX_CAUSES, PAGE, Selector, aggregate};
use super::{EventView, KnownSink, Operator, TableAdmin};
use crate::error::{Code, Error, Result, excerpt};
use crate::event::{Event, EventOp};
use crate::problem::suggest;
use crate::store::{AdminAction, BatchLimit, EventFilter, EventProgress, IdCursor, SupersededPolicy};

/// How many events a replay or a discard affected.
#[derive(Default)]
pub struct Counts {
    pub applied: usize,
    /// The events that stay dead at one or more sinks, because later events have superseded them.
    pub superseded: usize,
}

impl Operator<'_> {
    /// Lists the matching events of all captures, newest first.
    pub async fn list(&self, selector: &Selector, limit: usize, with_payloads: bool) -> Result<Vec<EventView>> {
        let mut lists = Vec::new();
        for admin in self.admins_for(selector)? {
            lists.push(admin.list(selector, limit, with_payloads).await?.into_iter().peekable());
        }
        // Merge the lists instead of sorting by time, which would not preserve the order within each capture.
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

    /// Queues dead or delivered events again, oldest first.
    pub async fn replay(&self, selector: &Selector) -> Result<Counts> {
        let action = if selector.wants_dead() { AdminAction::ReplayDead } else { AdminAction::ReplayDeadOrDelivered };
        self.apply(action, selector).await
    }

    /// Discards dead letters permanently.
    pub async fn discard(&self, selector: &Selector) -> Result<Counts> {
        self.apply(AdminAction::Discard, selector).await
    }

    async fn apply(&self, action: AdminAction, selector: &Selector) -> Result<Counts> {
        let admins = self.admins_for(selector)?;
        let mut counts = Vec::new();
        let mut captures_with_id = 0;
        for admin in admins.iter().filter(|_| !selector.ids.is_empty() && admins.len() > 1) {
            captures_with_id += admin.list(selector, 1, false).await?.len();
        }
        if captures_with_id > 1 {
            return Err(Error::bad_input("more than one capture has such an id: choose with `--table`"));
        }
        for admin in admins {
            counts.extend(admin.apply(action, selector).await?);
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

    /// Fails if the selector's table is neither in the model nor in any event, which other programs can write too.
    async fn check_table(&self, selector: &Selector) -> Result<()> {
        let Some(name) = &selector.table else { return Ok(()) };
        let model = &self.sources.settings.model;
        let selection = EventFilter { aggregate: Some(aggregate(model, name)), ..EventFilter::default() };
        if model.table_named(&aggregate(model, name)).is_some() {
            return Ok(());
        }
        for admin in &self.admins {
            let one = BatchLimit { events: 1, ..PAGE };
            if !admin.capture.stores.admin.next_rows(&selection, IdCursor::Below(i64::MAX), one).await?.is_empty() {
                return Ok(());
            }
        }
        let hint = suggest(&format!("{}.{name}", model.default_schema), model.tables.iter().map(|it| &*it.aggregate));
        Err(Error::new(Code::NotFound, format!("there is no table `{}`: {hint}", excerpt(name))))
    }
}

impl TableAdmin<'_> {
    async fn list(&self, selector: &Selector, limit: usize, with_payloads: bool) -> Result<Vec<EventView>> {
        let mut search = self.search(selector, IdCursor::Below(i64::MAX));
        let mut views = Vec::new();
        while views.len() < limit
            && let Some(page) = search.next_page().await?
        {
            let wanted = page.into_iter().take(limit - views.len());
            views.extend(wanted.map(|(event, progress)| search.view(event, &progress, with_payloads)));
        }
        Ok(views)
    }

    /// Returns `None` if this capture has no sink that the action could apply to.
    async fn apply(&self, action: AdminAction, selector: &Selector) -> Result<Option<Counts>> {
        let mut search = self.search(selector, IdCursor::Above(i64::MIN));
        search.selection.is_dead |= action == AdminAction::Discard;
        // A deployment that no longer runs cannot discard its own dead letters, so another one may.
        let is_abandoned =
            |sink: &KnownSink| selector.sink.is_some() && sink.is_retired && action == AdminAction::Discard;
        let may_touch = |sink: &KnownSink| sink.is_own || is_abandoned(sink);
        if let Some(sink) = search.sinks.iter().find(|sink| selector.sink.is_some() && !may_touch(sink)) {
            let message = format!("`{}` is another deployment's sink: use its configuration", sink.name);
            return Err(Error::bad_input(message));
        }
        let is_usable = |sink: &KnownSink| sink.is_registered && (!sink.is_retired || action == AdminAction::Discard);
        search.sinks.retain(|sink| may_touch(sink) && is_usable(sink));
        let sinks: Vec<_> = search.sinks.iter().map(|sink| sink.id).collect();
        if sinks.is_empty() {
            return Ok(None);
        }
        if let Some(seen) = selector.seen {
            let groups =
                self.capture.stores.admin.dead_groups(self.tenant().as_deref(), seen.newest, MAX_CAUSES).await?;
            let mut named =
                groups.iter().filter(|it| sinks.contains(&it.sink) && Some(&it.error) == selector.error.as_ref());
            if named.any(|group| group.events > seen.events) {
                return Err(Error::new(Code::Conflict, "more events have died of this cause since they were shown"));
            }
        }
        // Fix the upper bound now, so that the loop ends however fast new events arrive.
        let newest =
            self.capture.stores.admin.newest_id().await?.min(selector.seen.map_or(i64::MAX, |seen| seen.newest));
        let mut counts = Counts::default();
        while search.walk.position() < newest
            && let Some(mut page) = search.next_page().await?
        {
            page.retain(|(event, progress)| event.id <= newest && sinks.iter().any(|&it| action.applies(progress, it)));
            let superseded = if selector.superseded || action == AdminAction::Discard {
                SupersededPolicy::Send
            } else {
                let skipped = self.superseded(&page, &search.sinks).await?;
                counts.superseded += HashSet::<i64>::from_iter(skipped.iter().map(|(event, _)| *event)).len();
                SupersededPolicy::Skip(skipped)
            };
            let applies = |(event, progress): &(Event, EventProgress)| {
                // A resync's markers are right only around its own rows, so they are sent again only if they are dead.
                let is_marker = matches!(event.op, EventOp::ResyncBegin | EventOp::ResyncEnd) && event.is_barrier();
                let action = if is_marker && action != AdminAction::Discard { AdminAction::ReplayDead } else { action };
                sinks.iter().any(|&sink| action.applies(progress, sink) && !superseded.skips(event.id, sink))
            };
            let events = Vec::from_iter(page.into_iter().filter(applies).map(|(event, _)| event));
            if selector.is_dry_run {
                counts.applied += events.len();
            } else if !events.is_empty() {
                counts.applied += self.capture.stores.admin.apply(action, &sinks, &events, &superseded).await?;
            }
        }
        // A dead letter whose event row was deleted has no table, key, time or tenant, so it matches no such filter.
        if action == AdminAction::Discard && !selector.filters_by_event() && self.tenant().is_none() {
            counts.applied += self.capture.stores.admin.discard_orphans(&sinks, selector.error.as_deref()).await?;
        }
        Ok(Some(counts))
    }
}
