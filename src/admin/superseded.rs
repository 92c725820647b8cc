//! Finds the dead letters that a replay leaves alone, because their sinks have got newer states.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::search::PAGE;
use super::{KnownSink, TableAdmin};
use crate::error::Result;
use crate::event::{Event, OrderKey};
use crate::source::SourceKind;
use crate::store::{DeliveryStatus, Progress, Selection, Walk};

impl TableAdmin<'_> {
    /// Gives each as its id and its sink's.
    pub(super) async fn superseded(
        &self,
        page: &[(Event, Progress)],
        sinks: &[&KnownSink],
    ) -> Result<HashSet<(i64, i64)>> {
        let outbox = &self.capture.outbox;
        let mut superseded = HashSet::new();
        for sink in sinks {
            let dead = page.iter().filter(|(_, progress)| progress.standing(sink.id) == DeliveryStatus::Dead);
            let dead = Vec::from_iter(dead.map(|(event, _)| event));
            let ids = Vec::from_iter(dead.iter().map(|event| event.id));
            let mut known = outbox.later_events(sink.id, &ids).await?;
            let untracked = dead.iter().filter(|event| known.get(&event.id).is_some_and(|it| !it.is_tracked));
            let untracked = Vec::from_iter(untracked.copied());
            if !untracked.is_empty() && self.capture.holding == SourceKind::Outbox {
                self.note_later_events(sink, &untracked).await?;
                known = outbox.later_events(sink.id, &ids).await?;
            }
            for event in dead {
                let Some(uncovered) = known.get(&event.id).and_then(|it| it.uncovered.as_ref()) else { continue };
                let mut rest = event.clone();
                if let Some(subscription) = self.subscription(sink) {
                    subscription.redact(&mut rest);
                }
                if !rest.keep_uncovered(uncovered) {
                    superseded.insert((event.id, sink.id));
                }
            }
        }
        Ok(superseded)
    }

    /// For dead letters from format 1, reads the rest of the outbox for what the sink has got since.
    async fn note_later_events(&self, sink: &KnownSink, dead: &[&Event]) -> Result<()> {
        let outbox = &self.capture.outbox;
        let mut first_by_table = HashMap::<&str, i64>::new();
        for event in dead {
            first_by_table.entry(&event.aggregate).or_insert(event.id);
        }
        let keys = HashSet::<OrderKey>::from_iter(dead.iter().map(|event| event.key));
        let newest = outbox.newest_id().await?;
        for (table, mut after) in first_by_table {
            let selection = Selection { aggregate: Some(table.to_owned()), ..Selection::default() };
            while after < newest {
                let entries = outbox.entries(&selection, Walk::Above(after), PAGE).await?;
                after = entries.last().map_or(newest, |(row, _)| row.id);
                let mut supersessions = Vec::new();
                for (row, _) in entries.into_iter().filter(|(_, it)| it.standing(sink.id) == DeliveryStatus::Delivered)
                {
                    let mut event = Arc::new(self.capture.describer.event(row));
                    if keys.contains(&event.key) && self.subscription(sink).is_none_or(|it| it.admit(&mut event)) {
                        supersessions.extend(event.supersession());
                    }
                }
                outbox.supersede(sink.id, &supersessions).await?;
            }
        }
        Ok(())
    }
}
