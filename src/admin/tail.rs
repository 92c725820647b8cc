//! Follows new events until a sink has them. It only reads.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::db::HighWaterMark;
use crate::error::Result;
use crate::event::Event;
use crate::source::EventTable;
use crate::source::outbox::{Cursor, place_in_epoch};
use crate::store::{BatchLimit, DeliveryState, Progress, Selection, Walk};

const STEP: BatchLimit = BatchLimit { events: 2000, bytes: 4 << 20 };
/// Beyond this many undelivered events, the oldest are no longer followed.
const MOST_AWAITED: usize = 1_000_000;
/// What is assumed where the database does not show its open writers.
const LONGEST_TRANSACTION: Duration = Duration::from_mins(1);

pub struct Tail<'a> {
    capture: &'a EventTable,
    cursor: Cursor,
    awaited: BTreeSet<i64>,
    /// The older awaited events are asked about in turn, from here on.
    turn: i64,
    /// Delivered, and not yet given out.
    ready: BTreeSet<i64>,
    /// An id that had been reached, and when.
    mark: (i64, Instant),
}

fn is_delivered(progress: &Progress) -> bool {
    let is_accepted = progress.deliveries.iter().any(|(_, it)| it.state == DeliveryState::Accepted);
    (is_accepted || progress.is_done) && !progress.is_held && !progress.is_suppressed
}

impl<'a> Tail<'a> {
    pub async fn start(capture: &'a EventTable) -> Result<Self> {
        let newest = capture.outbox.newest_id().await?;
        let cursor = Cursor::starting_at(newest.saturating_add(1));
        let mark = (newest, Instant::now());
        Ok(Self { capture, cursor, awaited: BTreeSet::new(), turn: i64::MIN, ready: BTreeSet::new(), mark })
    }

    /// Events, and whether to ask again at once. After an error it may be called again.
    pub async fn next(&mut self) -> Result<(Vec<Event>, bool)> {
        let has_more = !self.ready.is_empty() || self.look().await?;
        if self.ready.is_empty() {
            return Ok((Vec::new(), has_more));
        }
        let capture = self.capture;
        let selection = Selection { ids: Some(self.ready.iter().copied().collect()), ..Selection::default() };
        let rows = capture.outbox.entries(&selection, Walk::Above(i64::MIN), STEP).await?;
        let epochs = match &capture.epochs {
            Some(epochs) => epochs.list().await?,
            None => Vec::new(),
        };
        self.ready.retain(|id| rows.last().is_some_and(|(last, _)| last.id < *id));
        let mut events = Vec::from_iter(rows.into_iter().map(|(row, _)| capture.describer.event(row)));
        for event in &mut events {
            place_in_epoch(event, &epochs);
        }
        Ok((events, true))
    }

    /// Without any horizon, every id that was printed would have to be remembered.
    fn assumed_mark(&mut self) -> Option<HighWaterMark> {
        let (max_id, since) = self.mark;
        (since.elapsed() > LONGEST_TRANSACTION).then(|| {
            self.mark = (self.cursor.unread().from.saturating_sub(1), Instant::now());
            HighWaterMark { max_id, writers: Vec::new() }
        })
    }

    /// Says whether there may be more new ids.
    async fn look(&mut self) -> Result<bool> {
        let outbox = &self.capture.outbox;
        if self.cursor.has_gaps() {
            let high_water_mark = outbox.high_water_mark().await?;
            if let Some(high_water_mark) = high_water_mark.or_else(|| self.assumed_mark()) {
                self.cursor.observe(high_water_mark);
            }
        }
        let new = outbox.ids(&self.cursor.unread(), STEP.events).await?;
        self.cursor.advance(&new, new.len() < STEP.events);
        self.cursor.release_closed();
        self.awaited.extend(&new);
        while self.awaited.len() > MOST_AWAITED {
            self.awaited.pop_first();
        }

        let older: Vec<_> = self.awaited.range(self.turn..).take(STEP.events).copied().collect();
        self.turn = older.get(STEP.events - 1).copied().unwrap_or(i64::MIN);
        let asked: BTreeSet<_> = self.awaited.iter().rev().take(STEP.events).copied().chain(older).collect();
        if !asked.is_empty() {
            let found = outbox.progress(&Vec::from_iter(asked.iter().copied())).await?;
            asked.iter().for_each(|id| _ = self.awaited.remove(id));
            for (id, progress) in found {
                if is_delivered(&progress) {
                    self.ready.insert(id);
                } else if !progress.is_suppressed {
                    self.awaited.insert(id);
                }
            }
        }
        Ok(new.len() == STEP.events)
    }
}
