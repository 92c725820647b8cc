//! Extends the operator's searches and replays from the retry store to the journal: the events that it keeps, and
//! those that a lagging sink has yet to get.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;

use super::SqlEvents;
use crate::db::Access;
use crate::db::sql::{Driver, MAX_ROW_LOCKS, Session};
use crate::error::Result;
use crate::event::Event;
use crate::store::*;

/// How far the clocks of the database and of an instance may differ without a search missing events.
const CLOCK_SKEW: Millis = 3_600_000;
const BLOCKS_PER_QUERY: usize = 64;

fn is_beyond(cursor: IdCursor, id: i64) -> bool {
    match cursor {
        IdCursor::Above(at) => id > at,
        IdCursor::Below(at) => id < at,
    }
}

fn in_scan_order<T>(cursor: IdCursor, ascending: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(ascending);
    if !cursor.ascends() {
        items.reverse();
    }
    items
}

fn is_listed(event: &Event, is_retained_or_needed: bool) -> bool {
    event.logged.as_ref().is_some_and(|logged| logged.is_held) || is_retained_or_needed && event.is_for_sinks()
}

fn matches(filter: &EventFilter, event: &Event) -> bool {
    let time = || event.time.as_deref()?.parse::<Timestamp>().ok();
    filter.aggregate.as_deref().is_none_or(|name| *name == *event.aggregate)
        && (filter.tenant.is_none() || filter.tenant == event.tenant)
        && filter.since.is_none_or(|since| time().is_some_and(|time| time >= since))
        && filter.until.is_none_or(|until| time().is_some_and(|time| time < until))
        && filter.names.as_ref().is_none_or(|names| names.contains(&event.public_id().to_string()))
}

impl<D: Driver> SqlEvents<D> {
    /// Merges the journal's next ids into the retry store's. Some of them may be of entries that are no events.
    pub(super) async fn add_kept_ids(&self, mut ids: Vec<i64>, cursor: IdCursor, limit: usize) -> Result<Vec<i64>> {
        let first_needed = self.cursors().await?.first_needed();
        let blocks = self.read(self.sql.listed_blocks(cursor, None, first_needed, limit)).await?;
        let kept = blocks.into_iter().flat_map(|(first, last, _)| in_scan_order(cursor, first..=last));
        ids.extend(kept.filter(|id| is_beyond(cursor, *id)).take(limit));
        ids.sort_unstable();
        ids.dedup();
        Ok(in_scan_order(cursor, ids).into_iter().take(limit).collect())
    }

    /// Merges the journal's next matching events into `rows`, which are the retry store's.
    pub(super) async fn add_kept_rows(
        &self,
        rows: Vec<(OutboxRow, EventProgress)>,
        filter: &EventFilter,
        cursor: IdCursor,
        limit: BatchLimit,
    ) -> Result<Vec<(OutboxRow, EventProgress)>> {
        let mut end = rows.last().map(|(row, _)| row.id);
        let mut merged = BTreeMap::new();
        let mut next = cursor;
        // A held event that has been released is listed as its copy, so a whole batch can turn out to be empty.
        while merged.is_empty() {
            let events = self.next_kept(filter, next, end, limit).await?;
            let Some(last) = events.last().map(|event| event.id) else { break };
            next.advance_to(last);
            let mut session = self.session(Access::ConsistentRead).await?;
            let progress = self.kept_progress(&mut session, &Vec::from_iter(&events)).await?;
            session.commit().await?;
            for (event, progress) in events.into_iter().zip(progress) {
                let id = event.id;
                let row = OutboxRow { id, stored: Some(Box::new(event)), ..OutboxRow::default() };
                merged.extend(progress.map(|progress| (id, (row, progress))));
            }
        }
        if !merged.is_empty() {
            end = Some(next.position());
        }
        let is_reached = |id: i64| end.is_none_or(|end| !is_beyond(cursor.at(end), id));
        merged.extend(rows.into_iter().filter(|(row, _)| is_reached(row.id)).map(|found| (found.0.id, found)));
        Ok(in_scan_order(cursor, merged.into_values()))
    }

    /// Returns the next kept events that match, up to the id `end`, or none if there are no more.
    async fn next_kept(
        &self,
        filter: &EventFilter,
        mut cursor: IdCursor,
        end: Option<i64>,
        limit: BatchLimit,
    ) -> Result<Vec<Event>> {
        let mut ids = filter.ids.clone();
        if let Some(ids) = &mut ids {
            ids.sort_unstable();
        }
        let is_in_range =
            |cursor: IdCursor, id| is_beyond(cursor, id) && end.is_none_or(|end| !is_beyond(cursor.at(end), id));
        let since = filter.since.map(|time| time.as_millisecond() - CLOCK_SKEW);
        let retained_since = filter.retain.map(|age| Timestamp::now().as_millisecond() - age.as_millis() as Millis);
        let cursors = self.cursors().await?;
        let first_needed = cursors.first_needed();
        let is_needed = |id: i64| id < cursors.end && cursors.sinks.values().any(|it| it.needs(id));
        let (mut found, mut bytes) = (Vec::new(), 0);
        loop {
            let mut count = BLOCKS_PER_QUERY;
            if let Some(ids) = &ids {
                let wanted = in_scan_order(cursor, ids.iter().copied().filter(|id| is_in_range(cursor, *id)));
                let Some(&first) = wanted.first() else { return Ok(found) };
                cursor.advance_to(if cursor.ascends() { first.saturating_sub(1) } else { first.saturating_add(1) });
                count = count.min(wanted.len());
            }
            let blocks = self.read(self.sql.listed_blocks(cursor, since, first_needed, count)).await?;
            if blocks.is_empty() {
                return Ok(found);
            }
            for (first, last, kept_at) in blocks {
                let is_wanted =
                    |id: i64| is_in_range(cursor, id) && ids.as_ref().is_none_or(|it| it.binary_search(&id).is_ok());
                // A change set keeps only some of the log's events, and a replay of those alone would be misleading.
                let is_retained = retained_since.is_some_and(|since| kept_at >= Some(since));
                if (is_retained || self.sql.has_log_sets || last >= first_needed) && (first..=last).any(is_wanted) {
                    let events = self.with_schemas(self.read_block(first).await?.unwrap_or_default()).await?;
                    let is_shown = |it: &Event| is_wanted(it.id) && is_listed(it, is_retained || is_needed(it.id));
                    for event in
                        in_scan_order(cursor, events.into_iter().filter(|it| is_shown(it) && matches(filter, it)))
                    {
                        bytes += event.size();
                        found.push(event);
                        if found.len() >= limit.events || bytes >= limit.bytes {
                            return Ok(found);
                        }
                    }
                }
                cursor.advance_to(if cursor.ascends() { last } else { first });
                if end.is_some_and(|end| !is_beyond(cursor, end)) {
                    return Ok(found);
                }
            }
        }
    }

    /// Returns the progress of events in the journal, as if the retry store had no row for them. It is `None` for a
    /// held event that has been released, since its copy stands for it.
    pub(super) async fn kept_progress(
        &self,
        session: &mut D::Session,
        events: &[&Event],
    ) -> Result<Vec<Option<EventProgress>>> {
        let entry = |event: &Event| Member::event(event.entry_id());
        let mut words = Vec::from_iter(events.iter().map(|event| entry(event).word).filter(|_| self.sql.has_log_sets));
        words.dedup();
        let mut bitmaps = Bitmaps::default();
        for kind in [Bitmap::Queue, Bitmap::Suppressed, Bitmap::Reversed] {
            for words in words.chunks(MAX_ROW_LOCKS) {
                for (word, owner, bits) in
                    self.sql.bitmap_words(kind, words, &(i64::MIN..=i64::MAX)).fetch(session).await?
                {
                    bitmaps.insert_word((kind, word, owner), bits);
                }
            }
        }
        let cursors = self.read_cursors(session).await?.unwrap_or_default();
        let progress = |event: &&Event| {
            let was_held = event.logged.as_ref().is_some_and(|logged| logged.is_held);
            let is_queued = was_held && bitmaps.contains(Bitmap::Queue, entry(event));
            let is_suppressed = bitmaps.contains(Bitmap::Suppressed, entry(event));
            let lagging = cursors.sinks.iter().filter(|(_, cursor)| cursor.needs(event.id));
            (!was_held || is_queued || is_suppressed).then(|| EventProgress {
                is_done: true,
                is_held: is_queued && !is_suppressed,
                is_suppressed,
                is_compensated: bitmaps.contains(Bitmap::Reversed, entry(event)),
                lagging_sinks: lagging.map(|(sink, _)| *sink).collect(),
                ..EventProgress::default()
            })
        };
        Ok(events.iter().map(progress).collect())
    }

    /// Completes the progress that the retry store's rows show, and adds that of the events which are only in the
    /// journal. Returns those events.
    pub(super) async fn add_kept_progress<'e>(
        &self,
        session: &mut D::Session,
        events: &[&'e Event],
        found: &mut Vec<(i64, EventProgress)>,
    ) -> Result<Vec<&'e Event>> {
        let mut all = BTreeMap::from_iter(found.drain(..));
        let mut unstored = Vec::new();
        for (&event, kept) in events.iter().zip(self.kept_progress(session, events).await?) {
            match (all.get_mut(&event.id), kept) {
                (Some(stored), Some(kept)) => stored.is_compensated = kept.is_compensated,
                (None, Some(kept)) => {
                    all.insert(event.id, kept);
                    unstored.push(event);
                }
                (_, None) => {}
            }
        }
        found.extend(all);
        Ok(unstored)
    }

    /// Gives events of the journal rows in the retry store, from which a replay is sent.
    pub(super) async fn insert_kept(&self, session: &mut D::Session, events: Vec<&Event>) -> Result<()> {
        let events = Vec::from_iter(events.into_iter().cloned().map(Arc::new));
        for query in self.retry_store_inserts(EventsToPark { events: &events, journal_end: i64::MAX }).await? {
            session.query(query).await?;
        }
        Ok(())
    }
}
