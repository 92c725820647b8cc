//! Replays and discards events, a page in each transaction.

use std::collections::BTreeMap;

use super::SqlEvents;
use crate::db::sql::{Driver, Query, Session};
use crate::error::{Code, Error, Result};
use crate::event::Event;
use crate::store::{
    AdminAction, AdminRequest, Delivery, DeliveryState, DeliveryStatus, Disposition, DispositionWrite, EventProgress,
    Finished, RegisteredSink,
};

/// An event, and the sinks at which the action still applies now that it is locked.
struct Target<'a> {
    event: &'a Event,
    sinks: Vec<i64>,
    progress: EventProgress,
}

impl<D: Driver> SqlEvents<D> {
    pub(super) async fn apply_request(&self, request: &AdminRequest<'_>) -> Result<usize> {
        let mut session = self.exclusive_session().await?;
        let sinks = self.sql.registered_sinks().fetch(&mut session).await?;
        if request.action == AdminAction::DiscardPending {
            for sink in &sinks {
                let is_target = request.targets.iter().any(|(_, sinks)| sinks.contains(&sink.id));
                if is_target && !self.is_stopped(&mut session, sink).await? {
                    return Err(Error::new(Code::Conflict, format!("`{}` was resumed during the discard", sink.name)));
                }
            }
        }
        let (targets, unstored) = self.lock_targets(&mut session, &sinks, request).await?;
        let count = targets.len();
        if request.action.is_discard() {
            let write = |sink: &RegisteredSink| DispositionWrite {
                disposition: Disposition::Discarded,
                sinks: vec![sink.id],
                events: targets.iter().filter(|it| it.sinks.contains(&sink.id)).map(|it| it.event.id).collect(),
            };
            let writes = Vec::from_iter(sinks.iter().map(write));
            self.store_dispositions(&mut session, &sinks, &writes, Some(request.user)).await?;
        } else {
            self.insert_kept(&mut session, unstored).await?;
        }

        let ids = Vec::from_iter(targets.iter().map(|target| target.event.id));
        let mut queries = Vec::from_iter(self.sql.reopen_events(&ids));
        let mut finished = BTreeMap::new();
        for sink in &sinks {
            queries.extend(self.action_queries(sink, request, &targets, &mut finished));
        }
        for query in queries {
            session.query(query).await?;
        }
        let finished =
            finished.into_iter().map(|(event, sinks)| Finished { sinks, events: vec![event], filtered: Vec::new() });
        let finished = Vec::from_iter(finished);
        let pending = self.lock_events(&mut session, &ids).await?;
        self.settle(&mut session, &sinks, [&ids, &pending], &Vec::from_iter(&finished)).await?;
        session.commit().await.map(|()| count)
    }

    /// Locks the events, so that an undo cannot compensate them and retention cannot delete them. Returns the targets,
    /// and those of their events that are only in the journal.
    async fn lock_targets<'a>(
        &self,
        session: &mut D::Session,
        sinks: &[RegisteredSink],
        request: &AdminRequest<'a>,
    ) -> Result<(Vec<Target<'a>>, Vec<&'a Event>)> {
        let events = Vec::from_iter(request.targets.iter().map(|(event, _)| event));
        let ids = Vec::from_iter(events.iter().map(|event| event.id));
        session.query(self.sql.lock_events(&ids).query).await?;
        let mut found = self.read_progress(session, &ids).await?;
        let mut unstored = Vec::new();
        // After a crash, the log repeats the events from here on under other ids, which no disposition would name.
        let mut checkpoint_end = i64::MAX;
        if self.sql.is_retry_store() {
            unstored = self.add_kept_progress(session, &events, &mut found).await?;
            checkpoint_end = self.read_cursors(session).await?.map_or(0, |cursors| cursors.end);
        }
        let mut by_id = Vec::from_iter(found.iter_mut().map(|(id, progress)| (*id, progress)));
        self.add_dispositions(session, &mut by_id).await?;

        let usable = sinks.iter().filter(|sink| sink.is_active || request.action == AdminAction::DiscardDead);
        let usable = Vec::from_iter(usable.map(|sink| sink.id));
        let mut targets = Vec::new();
        for (id, progress) in found {
            let Ok(at) = ids.binary_search(&id) else { continue };
            let (event, wanted) = &request.targets[at];
            let applies = |sink: &i64| {
                usable.contains(sink)
                    && request.action.applies(&progress, *sink)
                    && (id < checkpoint_end || progress.delivery(*sink).is_some())
            };
            let sinks = Vec::from_iter(wanted.iter().copied().filter(applies));
            targets.extend((!sinks.is_empty()).then_some(Target { event, sinks, progress }));
        }
        unstored.retain(|event| targets.binary_search_by_key(&event.id, |target| target.event.id).is_ok());
        Ok((targets, unstored))
    }

    /// Returns the statements for one sink. A finished event becomes pending again, so a sink that is not to get it
    /// needs its status recorded: in `finished`, if that sink had finished the event.
    fn action_queries(
        &self,
        sink: &RegisteredSink,
        request: &AdminRequest<'_>,
        targets: &[Target],
        finished: &mut BTreeMap<i64, Vec<i64>>,
    ) -> Vec<Query<D>> {
        let mut deliveries = Vec::new();
        // The replays that are sent even if superseded, and those that are checked again before they are sent.
        let mut whole = Vec::new();
        let mut checked = Vec::new();
        for Target { event, sinks, progress } in targets {
            let delivery = progress.delivery(sink.id);
            let is_target = sinks.contains(&sink.id);
            let is_dead = progress.status(sink.id) == DeliveryStatus::Dead;
            let state = if is_target && !request.action.is_discard() {
                if request.sends_superseded || !is_dead { &mut whole } else { &mut checked }.push(event.id);
                DeliveryState::Waiting
            } else if is_target && delivery.is_some() {
                DeliveryState::Accepted
            } else if !is_target && (delivery.is_some() || !progress.is_finished() || !sink.is_active) {
                continue;
            } else if !is_target && is_dead {
                DeliveryState::Dead
            } else {
                finished.entry(event.id).or_default().push(sink.id);
                continue;
            };
            // A parked event blocks the key under which it was parked, whatever the rules say now.
            let key = delivery.filter(|it| it.state != DeliveryState::Accepted).map_or(event.key, |it| it.key);
            deliveries.push(Delivery::new(event.id, key, state));
        }
        if deliveries.is_empty() {
            return Vec::new();
        }
        vec![
            self.sql.store_deliveries(sink.id, &deliveries),
            self.sql.mark_replayed(sink.id, &whole, true),
            self.sql.mark_replayed(sink.id, &checked, false),
            self.advance_queues(sink, &deliveries),
        ]
    }
}
