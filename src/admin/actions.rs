//! Replays and discards the events that a selector matches, and says why it leaves any alone.

use std::collections::{BTreeMap, HashMap, HashSet};

use jiff::Timestamp;

use super::search::{MAX_CAUSES, Search, Selector, aggregate};
use super::{Cursors, KnownSink, Operator, TableAdmin};
use crate::db::Deadline;
use crate::error::{Code, Error, Result};
use crate::event::{Event, EventOp};
use crate::problem::quoted;
use crate::source::SourceKind;
use crate::store::{AdminAction, AdminRequest, DeliveryStatus, EventProgress, IdCursor};

/// Why an action does not apply to an event at a sink. An event is counted under the first of its reasons.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SkipReason {
    Erased,
    Superseded,
    Unsubscribed,
    Held,
    TakenBack,
    Waiting,
    Marker,
    OtherSink,
    NotDead,
}

impl SkipReason {
    fn describe(self) -> &'static str {
        match self {
            Self::Superseded => {
                "superseded by later events and left dead: discard them, or send them with --superseded"
            }
            Self::Erased => "erased",
            Self::Unsubscribed => "outside the sink's subscription",
            Self::Held => "held by a change set",
            Self::TakenBack => "suppressed or compensated by an undo",
            Self::Waiting => "still waiting to be sent",
            Self::Marker => "marking a resync, which is right only around its own rows",
            Self::OtherSink => "dead only at another sink, such as a removed one or another deployment's",
            Self::NotDead => "not dead",
        }
    }
}

/// What a replay or a discard did, or would do.
#[derive(Default)]
pub struct Counts {
    pub applied: usize,
    /// The events to which the action applied at no sink, and those that stay dead at any because they are superseded.
    skipped: BTreeMap<SkipReason, usize>,
    /// Why events that the selector is meant for could not be found.
    unstored: Option<String>,
    /// The last id that was considered in each capture.
    pub through: Cursors,
}

impl Counts {
    /// Returns a line for each reason for which events were left out.
    pub fn reasons(&self) -> Vec<String> {
        let line = |(reason, count): (&SkipReason, &usize)| format!("{count} {}", reason.describe());
        self.skipped.iter().map(line).chain(self.unstored.clone()).collect()
    }
}

impl Operator<'_> {
    /// Queues dead or finished events again, oldest first.
    pub async fn replay(&self, selector: &Selector) -> Result<Counts> {
        let action = if selector.wants_dead() { AdminAction::ReplayDead } else { AdminAction::ReplayDeadOrFinished };
        self.apply(action, selector, "").await
    }

    /// Gives up dead letters or, if the selector says so, pending events.
    pub async fn discard(&self, selector: &Selector, user: &str) -> Result<Counts> {
        if !selector.is_pending {
            return self.apply(AdminAction::DiscardDead, selector, user).await;
        }
        let mut sinks = Vec::new();
        for admin in self.admins_for(selector)? {
            let targets =
                admin.targets(AdminAction::DiscardPending, &admin.search(selector, IdCursor::Above(i64::MIN)))?;
            if !targets.is_empty() {
                admin.await_stored_events(selector).await?;
            }
            sinks.extend(targets.into_iter().map(|sink| (admin, sink)));
        }
        let discard = self.apply(AdminAction::DiscardPending, selector, user);
        // The instances have pending events in memory, and let go of those only for a pause.
        if selector.is_dry_run { discard.await } else { self.while_paused(&sinks, user, discard).await }
    }

    async fn apply(&self, action: AdminAction, selector: &Selector, user: &str) -> Result<Counts> {
        let admins = self.admins_for(selector)?;
        let mut captures_with_id = 0;
        for admin in admins.iter().filter(|_| !selector.ids.is_empty() && admins.len() > 1) {
            captures_with_id += admin.list(selector, 1, false).await?.len();
        }
        if captures_with_id > 1 {
            return Err(Error::bad_input("more than one capture has such an id: choose with `--table`"));
        }
        let mut counts = Counts::default();
        for admin in admins {
            admin.apply(action, selector, user, &mut counts).await?;
        }
        if counts.through.is_empty() {
            let message = "no such sink has been served yet, or it has been removed: run `afterword serve` with it";
            return Err(Error::bad_input(message));
        }
        if counts.applied == 0 {
            self.check_table(selector).await?;
        }
        Ok(counts)
    }
}

impl TableAdmin<'_> {
    /// Returns those of the search's sinks at which the action can be taken.
    fn targets<'a>(&self, action: AdminAction, search: &Search<'a>) -> Result<Vec<&'a KnownSink>> {
        let is_named = search.selector.sink.is_some();
        // A deployment that no longer runs cannot discard its own dead letters, so another one may.
        let is_abandoned = |sink: &KnownSink| is_named && sink.is_retired && action == AdminAction::DiscardDead;
        let may_touch = |sink: &KnownSink| sink.is_own || is_abandoned(sink);
        if let Some(sink) = search.sinks.iter().find(|sink| is_named && !may_touch(sink)) {
            let message = format!("`{}` is another deployment's sink: use its configuration", sink.name);
            return Err(Error::bad_input(message));
        }
        let is_usable =
            |sink: &KnownSink| sink.is_registered && (!sink.is_retired || action == AdminAction::DiscardDead);
        Ok(search.sinks.iter().copied().filter(|sink| may_touch(sink) && is_usable(sink)).collect())
    }

    /// Returns whether this is the log's capture, and the selector's table, if it has one, is read from the log.
    fn selects_from_log(&self, selector: &Selector) -> bool {
        let model = &self.sources.settings.model;
        let is_logged = |table: &String| model.is_logged(&aggregate(model, table));
        self.capture.kind == SourceKind::Log && selector.table.as_ref().is_none_or(is_logged)
    }

    /// Waits until a search can find every committed event that the selector may match. The log's newest events are only
    /// in the leader's memory, or have not been read yet.
    async fn await_stored_events(&self, selector: &Selector) -> Result<()> {
        // Retrying events are parked, and those that a dry run has counted are stored.
        let are_stored =
            selector.state == Some(DeliveryStatus::Retrying) || selector.through.contains_key(&self.capture.name);
        match self.sources.log() {
            Some(log) if self.selects_from_log(selector) && !are_stored => log.catch_up(Deadline::distant()).await,
            _ => Ok(()),
        }
    }

    async fn apply(&self, action: AdminAction, selector: &Selector, user: &str, counts: &mut Counts) -> Result<()> {
        let queries = &self.capture.stores.admin;
        let mut search = self.search(selector, IdCursor::Above(i64::MIN));
        search.selection.is_dead |= action == AdminAction::DiscardDead && selector.ids.is_empty();
        let sinks = self.targets(action, &search)?;
        if sinks.is_empty() {
            return Ok(());
        }
        let sink_ids = Vec::from_iter(sinks.iter().map(|sink| sink.id));
        self.check_seen(selector, &sink_ids).await?;
        search.trims_key = self.lacks_untrimmed_key(selector).await?;
        if action == AdminAction::DiscardPending && self.capture.kind == SourceKind::Relay {
            self.capture.stores.pending.number_new_rows().await?;
        }
        if action == AdminAction::DiscardPending && selector.state != Some(DeliveryStatus::Retrying) {
            counts.unstored = counts.unstored.take().or(self.unread_tables(selector).await?);
        }
        // Fix the upper bound now, so that the loop ends however fast new events arrive.
        let bounds = [selector.seen.map(|seen| seen.newest), selector.through.get(&self.capture.name).copied()];
        let newest = bounds.into_iter().flatten().fold(queries.newest_id().await?, i64::min);
        counts.through.insert(self.capture.name.clone(), newest);
        while search.walk.position() < newest
            && let Some(mut page) = search.next_page().await?
        {
            page.retain(|(event, _)| event.id <= newest);
            let targets = self.plan(action, selector, &sinks, page, counts).await?;
            let request = AdminRequest { action, targets: &targets, sends_superseded: selector.superseded, user };
            let is_done = selector.is_dry_run || targets.is_empty();
            counts.applied += if is_done { targets.len() } else { queries.apply(&request).await? };
        }
        // A dead letter whose event row was deleted has no table, key, time or tenant, so it matches no such filter.
        let discards_all = action == AdminAction::DiscardDead && !selector.filters_by_event() && !selector.is_dry_run;
        if discards_all && self.tenant().is_none() {
            counts.applied += queries.discard_orphans(&sink_ids, selector.error.as_deref()).await?;
        }
        if action == AdminAction::ReplayDeadOrFinished && selector.rows.is_none() {
            counts.unstored = counts.unstored.take().or_else(|| self.unstored_reason(selector));
        }
        Ok(())
    }

    /// Fails if the selector's error has more dead letters than the user was shown.
    async fn check_seen(&self, selector: &Selector, sinks: &[i64]) -> Result<()> {
        let Some(seen) = selector.seen else { return Ok(()) };
        let groups = self.capture.stores.admin.dead_groups(self.tenant().as_deref(), seen.newest, MAX_CAUSES).await?;
        let mut named =
            groups.iter().filter(|it| sinks.contains(&it.sink) && Some(&it.error) == selector.error.as_ref());
        if named.any(|group| group.events > seen.events) {
            return Err(Error::new(Code::Conflict, "more events have died of this cause since they were shown"));
        }
        Ok(())
    }

    /// A key with white space around it may be another row's than the key without, so an action prefers it as given.
    async fn lacks_untrimmed_key(&self, selector: &Selector) -> Result<bool> {
        if selector.key.as_ref().is_none_or(|key| key == key.trim()) {
            return Ok(false);
        }
        let mut search = Search { trims_key: false, ..self.search(selector, IdCursor::Above(i64::MIN)) };
        while let Some(page) = search.next_page().await? {
            if !page.is_empty() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Names the selected tables whose snapshots are unfinished, and so will yield further events.
    async fn unread_tables(&self, selector: &Selector) -> Result<Option<String>> {
        let Some(log) = self.sources.log().filter(|_| self.selects_from_log(selector)) else { return Ok(None) };
        let settings = &self.sources.settings;
        let mut tables = log.status(settings).await?.snapshots_owed;
        let selected = selector.table.as_ref().map(|table| aggregate(&settings.model, table));
        tables.retain(|table| settings.model.is_logged(table) && selected.as_ref().is_none_or(|it| it == table));
        let advice = "pause the sink, and discard again once `afterword status` shows no snapshot";
        Ok((!tables.is_empty()).then(|| {
            format!("a snapshot of {} has rows left to read, which are not discarded: {advice}", quoted(&tables))
        }))
    }

    /// Says why the log may have had more events for the selector than it has stored.
    fn unstored_reason(&self, selector: &Selector) -> Option<String> {
        if !self.selects_from_log(selector) {
            return None;
        }
        let advice = "`afterword log snapshot` sends a table's present rows";
        let Some(retain) = self.sources.settings.config.log.retain else {
            return Some(format!(
                "the log's events are not kept after delivery without `retain` under [log]: {advice}"
            ));
        };
        let is_earlier = selector.since.or(selector.until).is_some_and(|time| time < Timestamp::now() - retain);
        is_earlier
            .then(|| format!("the log's events are kept for only {}: {advice}", humantime::format_duration(retain)))
    }

    /// Returns each event with the sinks at which the action applies, and counts the other events.
    async fn plan(
        &self,
        action: AdminAction,
        selector: &Selector,
        sinks: &[&KnownSink],
        page: Vec<(Event, EventProgress)>,
        counts: &mut Counts,
    ) -> Result<Vec<(Event, Vec<i64>)>> {
        let mut superseded = HashSet::new();
        if !action.is_discard() && !selector.superseded {
            superseded = self.superseded(&page, sinks).await?;
        }
        let claimants = self.claimants(&page).await?;
        let mut targets = Vec::new();
        for (event, progress) in page {
            let mut chosen = Vec::new();
            let mut reasons = Vec::new();
            for sink in sinks {
                let lacks_original = claimants.get(&event.id).is_some_and(|sinks| !sinks.contains(&sink.id));
                let reason = skip_reason(action, &event, &progress, sink.id)
                    .or_else(|| superseded.contains(&(event.id, sink.id)).then_some(SkipReason::Superseded))
                    .or_else(|| {
                        let is_unwanted = || lacks_original || self.filters_out(sink, &event);
                        (action != AdminAction::DiscardDead && is_unwanted()).then_some(SkipReason::Unsubscribed)
                    });
                match reason {
                    Some(reason) => reasons.push(reason),
                    None => chosen.push(sink.id),
                }
            }
            // Nobody misses a pending event that was never going to be sent.
            let reason = reasons.into_iter().min().filter(|_| action != AdminAction::DiscardPending);
            if let Some(reason) = reason.filter(|reason| chosen.is_empty() || *reason == SkipReason::Superseded) {
                *counts.skipped.entry(reason).or_default() += 1;
            }
            targets.extend((!chosen.is_empty()).then_some((event, chosen)));
        }
        Ok(targets)
    }

    /// Returns, for each compensation in the outbox, the sinks that may have had its original. Only those get it.
    async fn claimants(&self, page: &[(Event, EventProgress)]) -> Result<HashMap<i64, Vec<i64>>> {
        let compensations = page.iter().filter(|(event, _)| event.compensates.is_some() && event.change_set.is_some());
        let ids = Vec::from_iter(compensations.map(|(event, _)| event.id));
        if ids.is_empty() || self.capture.kind != SourceKind::Outbox {
            return Ok(HashMap::new());
        }
        self.capture.stores.pending.claimants(&ids).await
    }
}

/// Returns why the event's state at the sink rules the action out, if it does.
fn skip_reason(action: AdminAction, event: &Event, progress: &EventProgress, sink: i64) -> Option<SkipReason> {
    if event.lacks_erased_values() && !action.is_discard() {
        return Some(SkipReason::Erased);
    }
    let is_marker = matches!(event.op, EventOp::ResyncBegin | EventOp::ResyncEnd) && event.is_table_wide();
    if action.applies(progress, sink) {
        let is_dead = progress.status(sink) == DeliveryStatus::Dead;
        // Only the log puts a replayed marker back in order with its rows.
        return (is_marker && !(is_dead && event.is_barrier()) && !action.is_discard()).then_some(SkipReason::Marker);
    }
    let is_dead_elsewhere = || progress.deliveries.iter().any(|(it, _)| progress.status(*it) == DeliveryStatus::Dead);
    Some(match action {
        AdminAction::DiscardDead | AdminAction::ReplayDead if progress.status(sink) != DeliveryStatus::Dead => {
            if is_dead_elsewhere() {
                SkipReason::OtherSink
            } else {
                SkipReason::NotDead
            }
        }
        _ if progress.is_suppressed || progress.is_compensated => SkipReason::TakenBack,
        _ if progress.is_held => SkipReason::Held,
        _ => SkipReason::Waiting,
    })
}
