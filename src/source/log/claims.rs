//! Tracks which events a sink may have had, so that an undo can suppress the others instead of compensating them.
//!
//! A sink *claims* an event by reading it. Sinks read in order, so one id divides the claimed events from the others.
//! Invariant: no sink reads between the reader's decision to suppress an unclaimed event and the storing of that.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::LogCapture;
use crate::error::Result;
use crate::event::{Event, Lsn};
use crate::store::{Bitmap, Member};

pub struct Claims {
    /// The id after the last event that a sink may have had.
    end: AtomicI64,
    /// No event from this id on has been suppressed while it was unclaimed.
    suppressed_end: RwLock<i64>,
    /// The end of the log when this session first connected. A former leader may have sent any change before it.
    pub start_of_session: OnceLock<Lsn>,
}

/// Lets a sink claim events.
pub struct Claiming<'a> {
    end: &'a AtomicI64,
    suppressed_end: RwLockReadGuard<'a, i64>,
}

/// Keeps all sinks from claiming events.
pub struct PausedClaims<'a> {
    pub first_unclaimed: i64,
    pub suppressed_end: RwLockWriteGuard<'a, i64>,
}

impl Claims {
    /// `first_id` is the id of the session's first event.
    pub fn new(first_id: i64) -> Self {
        Self { end: first_id.into(), suppressed_end: first_id.into(), start_of_session: OnceLock::new() }
    }

    pub async fn begin(&self) -> Claiming<'_> {
        Claiming { end: &self.end, suppressed_end: self.suppressed_end.read().await }
    }

    pub async fn pause(&self) -> PausedClaims<'_> {
        let suppressed_end = self.suppressed_end.write().await;
        PausedClaims { first_unclaimed: self.end.load(Relaxed), suppressed_end }
    }

    /// Claims those of the events that a former leader may have sent. Their ids will count from `first_id`.
    pub fn claim_repeats(&self, events: &[Event], first_id: i64) {
        let may_repeat = |event: &Event| {
            let position = event.position_in_log().filter(|_| event.is_sendable());
            position.is_some_and(|at| self.start_of_session.get().is_none_or(|start| at.lsn < *start))
        };
        if let Some(last) = events.iter().rposition(may_repeat) {
            self.end.fetch_max(first_id + last as i64 + 1, Relaxed);
        }
    }
}

impl Claiming<'_> {
    /// Returns the ids of those of the events that the sink must skip.
    pub async fn suppressed(&self, capture: &LogCapture, events: &[Arc<Event>]) -> Result<BTreeSet<i64>> {
        let may_be = |event: &&Arc<Event>| {
            capture.has_sets && event.id < *self.suppressed_end && event.change_set.is_some() && event.is_for_sinks()
        };
        let member = |event: &Arc<Event>| Member::event(event.entry_id());
        let members = Vec::from_iter(events.iter().filter(may_be).map(member));
        let found = capture.stores.sets.bitmap_words(Bitmap::Suppressed, &members, i64::MIN..=i64::MAX).await?;
        Ok(events.iter().filter(|it| found.contains(Bitmap::Suppressed, member(it))).map(|it| it.id).collect())
    }

    pub fn claim(&self, event: &Event) {
        self.end.fetch_max(event.id + 1, Relaxed);
    }
}
