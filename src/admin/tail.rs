//! Follows new events for `afterword tail`, and returns each once a sink has accepted it. Writes nothing.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::db::HighWaterMark;
use crate::error::Result;
use crate::event::Event;
use crate::source::EventTable;
use crate::source::outbox::{Cursor, apply_epoch};
use crate::store::{BatchLimit, DeliveryState, EventFilter, EventProgress, IdCursor};

const BATCH: BatchLimit = BatchLimit { events: 2000, bytes: 4 << 20 };
/// Beyond this many undelivered events, the oldest are no longer followed.
const MAX_AWAITED: usize = 1_000_000;
/// The assumed bound on a transaction's duration, if the database does not show its open writers.
const LONGEST_TRANSACTION: Duration = Duration::from_mins(1);

pub struct Tail<'a> {
    capture: &'a EventTable,
    cursor: Cursor,
    /// The ids that have been read, and that the cursor may come back to.
    seen: BTreeSet<i64>,
    awaited: BTreeSet<i64>,
    /// The older awaited events are polled in rotation. The next poll starts at this id.
    rotation: i64,
    /// Delivered, but not yet returned by `next`.
    ready: BTreeSet<i64>,
    /// An id that the cursor had reached, and when. It becomes the assumed high-water mark.
    reached: (i64, Instant),
}

fn is_delivered(progress: &EventProgress) -> bool {
    let is_accepted = progress.deliveries.iter().any(|(_, it)| it.state == DeliveryState::Accepted);
    (is_accepted || progress.is_done) && !progress.is_held && !progress.is_suppressed
}

impl<'a> Tail<'a> {
    pub async fn start(capture: &'a EventTable) -> Result<Self> {
        let newest = capture.stores.admin.newest_id().await?;
        let cursor = Cursor::starting_at(newest.saturating_add(1));
        let reached = (newest, Instant::now());
        Ok(Self {
            capture,
            cursor,
            seen: BTreeSet::new(),
            awaited: BTreeSet::new(),
            rotation: i64::MIN,
            ready: BTreeSet::new(),
            reached,
        })
    }

    /// Returns delivered events, and whether to call again at once. It is safe to call again after an error.
    pub async fn next(&mut self) -> Result<(Vec<Event>, bool)> {
        let has_more = !self.ready.is_empty() || self.poll().await?;
        if self.ready.is_empty() {
            return Ok((Vec::new(), has_more));
        }
        let capture = self.capture;
        let selection = EventFilter { ids: Some(self.ready.iter().copied().collect()), ..EventFilter::default() };
        let rows = capture.stores.admin.next_rows(&selection, IdCursor::Above(i64::MIN), BATCH).await?;
        let epochs = match &capture.epochs {
            Some(epochs) => epochs.list().await?,
            None => Vec::new(),
        };
        self.ready.retain(|id| rows.last().is_some_and(|(last, _)| last.id < *id));
        let mut events = Vec::from_iter(rows.into_iter().map(|(row, _)| capture.mapper.to_event(row)));
        for event in &mut events {
            apply_epoch(event, &epochs);
        }
        Ok((events, true))
    }

    /// Returns a high-water mark based on elapsed time. Without one, the cursor would have to remember every id.
    fn assumed_mark(&mut self) -> Option<HighWaterMark> {
        let (max_id, since) = self.reached;
        (since.elapsed() > LONGEST_TRANSACTION).then(|| {
            self.reached = (self.cursor.unread([].into_iter()).from.saturating_sub(1), Instant::now());
            HighWaterMark { max_id, writers: Vec::new() }
        })
    }

    /// Reads new ids, and moves delivered ones from `awaited` to `ready`. Returns whether there may be more new ids.
    async fn poll(&mut self) -> Result<bool> {
        let stores = &self.capture.stores;
        if self.cursor.has_gaps() {
            let high_water_mark = stores.pending.high_water_mark().await?;
            if let Some(high_water_mark) = high_water_mark.or_else(|| self.assumed_mark()) {
                self.cursor.observe(high_water_mark);
            }
        }
        let new = stores.admin.ids(&self.cursor.unread(self.seen.iter().copied()), BATCH.events).await?;
        self.cursor.advance(&new, new.len() < BATCH.events);
        self.seen.extend(&new);
        self.seen = self.seen.split_off(&self.cursor.first_unread());
        self.awaited.extend(&new);
        while self.awaited.len() > MAX_AWAITED {
            self.awaited.pop_first();
        }

        let older: Vec<_> = self.awaited.range(self.rotation..).take(BATCH.events).copied().collect();
        self.rotation = older.get(BATCH.events - 1).copied().unwrap_or(i64::MIN);
        let polled: BTreeSet<_> = self.awaited.iter().rev().take(BATCH.events).copied().chain(older).collect();
        if !polled.is_empty() {
            let found = stores.admin.progress(&Vec::from_iter(polled.iter().copied())).await?;
            for id in &polled {
                self.awaited.remove(id);
            }
            for (id, progress) in found {
                if is_delivered(&progress) {
                    self.ready.insert(id);
                } else if !progress.is_suppressed {
                    self.awaited.insert(id);
                }
            }
        }
        Ok(new.len() == BATCH.events)
    }
}
