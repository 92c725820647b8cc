//! Finds the dead letters that a replay skips, because their sink has since received a newer state of the row.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::search::PAGE;
use super::{KnownSink, TableAdmin};
use crate::error::Result;
use crate::event::{Event, OrderKey};
use crate::source::SourceKind;
use crate::store::{DeliveryStatus, EventFilter, EventProgress, IdCursor};

impl TableAdmin<'_> {
    /// Returns the superseded dead letters in `page`, as (event id, sink id).
    pub(super) async fn superseded(
        &self,
        page: &[(Event, EventProgress)],
        sinks: &[&KnownSink],
    ) -> Result<HashSet<(i64, i64)>> {
        let stores = &self.capture.stores;
        let mut superseded = HashSet::new();
        for sink in sinks {
            let dead = page.iter().filter(|(_, progress)| progress.status(sink.id) == DeliveryStatus::Dead);
            let dead = Vec::from_iter(dead.map(|(event, _)| event));
            let ids = Vec::from_iter(dead.iter().map(|event| event.id));
            let mut later = stores.supersessions.later_events(sink.id, &ids).await?;
            let untracked = dead.iter().filter(|event| later.get(&event.id).is_some_and(|it| !it.is_tracked));
            let untracked = Vec::from_iter(untracked.copied());
            if !untracked.is_empty() && self.capture.kind == SourceKind::Outbox {
                self.record_later_events(sink, &untracked).await?;
                later = stores.supersessions.later_events(sink.id, &ids).await?;
            }
            for event in dead {
                let Some(uncovered) = later.get(&event.id).and_then(|it| it.uncovered.as_ref()) else { continue };
                let mut remainder = event.clone();
                if let Some(subscription) = self.subscription(sink) {
                    subscription.redact(&mut remainder);
                }
                if !remainder.keep_uncovered(uncovered) {
                    superseded.insert((event.id, sink.id));
                }
            }
        }
        Ok(superseded)
    }

    /// Storage format 1 did not track what supersedes a dead letter, so scan the outbox for events delivered since.
    async fn record_later_events(&self, sink: &KnownSink, dead: &[&Event]) -> Result<()> {
        let stores = &self.capture.stores;
        let mut first_by_table = HashMap::<&str, i64>::new();
        for event in dead {
            first_by_table.entry(&event.aggregate).or_insert(event.id);
        }
        let keys = HashSet::<OrderKey>::from_iter(dead.iter().map(|event| event.key));
        let newest = stores.admin.newest_id().await?;
        for (table, mut after) in first_by_table {
            let selection = EventFilter { aggregate: Some(table.to_owned()), ..EventFilter::default() };
            while after < newest {
                let entries = stores.admin.next_rows(&selection, IdCursor::Above(after), PAGE).await?;
                after = entries.last().map_or(newest, |(row, _)| row.id);
                let mut supersessions = Vec::new();
                let is_delivered = |progress: &EventProgress| progress.status(sink.id) == DeliveryStatus::Delivered;
                for (row, _) in entries.into_iter().filter(|(_, progress)| is_delivered(progress)) {
                    let mut event = Arc::new(self.capture.mapper.to_event(row));
                    if keys.contains(&event.key) && self.subscription(sink).is_none_or(|it| it.admit(&mut event)) {
                        supersessions.extend(event.supersession());
                    }
                }
                stores.supersessions.supersede(sink.id, &supersessions).await?;
            }
        }
        Ok(())
    }
}
