//! Dates the rows of a relay, so that its health can tell how late it is even if they have no usable time.
//!
//! The instances note the highest row number now and then. A row is at least as old as the first note that covers it.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{SqlEvents, commit_after};
use crate::db::sql::typed::Lenient;
use crate::db::sql::{Driver, Session};
use crate::db::{Access, Deadline};
use crate::error::Result;
use crate::store::Millis;
use crate::store::sql::to_json;

const MAX_NOTES: usize = 32;
/// Short, so that a lock on the application's table does not take a connection from delivery.
const TIMEOUT: Duration = Duration::from_secs(2);

/// Row numbers, each with a time at which all rows up to it existed. Both ascend.
#[derive(Default, Serialize, Deserialize)]
struct Arrivals(Vec<(i64, Millis)>);

impl Arrivals {
    /// A damaged value only loses the ages, and the next note replaces it.
    fn parse(json: Option<String>) -> Self {
        json.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default()
    }

    fn first_seen(&self, row: i64) -> Option<Millis> {
        self.0.iter().find(|(newest, _)| *newest >= row).map(|(_, time)| *time)
    }

    /// Returns whether anything has changed.
    fn note(&mut self, newest: i64, now: Millis) -> bool {
        if self.0.last().is_some_and(|(last, _)| *last == newest) {
            return false;
        }
        // Higher numbers are gone, and a table that is made again may use them for new rows.
        let time = self.first_seen(newest).unwrap_or(now);
        self.0.retain(|(row, _)| *row < newest);
        self.0.push((newest, time));
        if self.0.len() > MAX_NOTES {
            // Without a note, its rows count as young as the next one's. Drop the one whose rows lose the smallest
            // share of their age.
            let share = |at: &usize| (self.0[at + 1].1 - self.0[at - 1].1) * 1000 / (now - self.0[at - 1].1).max(1);
            self.0.remove((1..MAX_NOTES).min_by_key(share).unwrap_or(1));
        }
        true
    }
}

impl<D: Driver> SqlEvents<D> {
    pub(super) async fn first_seen(&self, row: i64) -> Result<Option<Timestamp>> {
        let Some(query) = self.sql.arrivals() else { return Ok(None) };
        let time = Arrivals::parse(self.read(query).await?.pop().flatten()).first_seen(row);
        Ok(time.and_then(|time| Timestamp::from_millisecond(time).ok()))
    }

    /// Two instances may overwrite each other's note, which only makes a few rows seem younger.
    pub(super) async fn note_newest_row(&self) -> Result<()> {
        let Some(query) = self.sql.arrivals() else { return Ok(()) };
        let mut session = self.session_until(Access::ConsistentRead, Deadline::after(TIMEOUT)).await?;
        let mut arrivals = Arrivals::parse(query.fetch_optional(&mut session).await?.flatten());
        let newest = self.sql.max_id().fetch_optional(&mut session).await?.map_or(0, Lenient::or_default);
        session.commit().await?;
        if !arrivals.note(newest, Timestamp::now().as_millisecond()) {
            return Ok(());
        }
        let update = self.sql.set_arrivals(&to_json(&arrivals)?);
        commit_after(self.session_until(Access::Write, Deadline::after(TIMEOUT)).await?, Vec::from_iter(update)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_never_seems_older_than_it_is_nor_much_younger() {
        let mut arrivals = Arrivals::default();
        let end = 10_000;
        for row in 1..=end {
            arrivals.note(row, row * 1000);
        }
        assert_eq!(arrivals.0.len(), MAX_NOTES);
        for row in 1..=end {
            let seeming_age = end - arrivals.first_seen(row).unwrap() / 1000;
            assert!(((end - row) / 2..=end - row).contains(&seeming_age), "{row} seems {seeming_age} old");
        }
    }

    #[test]
    fn numbers_that_come_back_are_dated_anew() {
        let mut arrivals = Arrivals::default();
        let changes = [(9, 1), (9, 2), (4, 3), (7, 4)].map(|(newest, now)| arrivals.note(newest, now));
        assert_eq!(changes, [true, false, true, true]);
        assert_eq!([4, 5, 8].map(|row| arrivals.first_seen(row)), [Some(1), Some(4), None]);
    }
}
