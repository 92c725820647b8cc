//! Implements `Journal`: the log's events, in compressed blocks of consecutive ids.
//!
//! A block is stored as base64, which every database accepts, and in parts that each fit one statement.

use std::collections::{BTreeSet, HashMap};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::{BYTES_PER_STATEMENT, SqlEvents, batches, commit_after};
use crate::db::Access;
use crate::db::sql::{Driver, Query, Session};
use crate::error::{Error, Result};
use crate::event::{Event, StoredEncoder, StoredEvent};
use crate::store::sql::statements::log::BlockHeader;
use crate::store::{Backlog, BufferedEvents, IdCursor, IdRanges, Journal, JournalCursor};

/// An event larger than this gets a block of its own, so that a row of the retry store can refer to it.
pub(super) const LARGE_EVENT: usize = 128 << 10;
const EVENTS_PER_BLOCK: usize = 4096;
const BYTES_PER_BLOCK: usize = 1 << 20;
/// As base64, a part fills one statement.
pub(super) const BYTES_PER_PART: usize = BYTES_PER_STATEMENT / 4 * 3;
const BLOCKS_PER_DELETE: usize = 256;
const IDS_PER_DISCARD_QUERY: i64 = 1 << 18;

pub(super) fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::internal(format!("a block of the journal cannot be read: {cause}"))
}

/// Each part has the block's first id, its last id and a piece of its text. Returns the block's ids and its bytes.
pub(super) fn join_parts(parts: Vec<(i64, i64, String)>) -> Result<Option<(RangeInclusive<i64>, Vec<u8>)>> {
    let ids = parts.first().map(|&(first, last, _)| first..=last);
    let mut block = Vec::new();
    for (.., base64) in parts {
        BASE64_STANDARD.decode_vec(base64, &mut block).map_err(unreadable)?;
    }
    Ok(ids.map(|ids| (ids, block)))
}

pub(super) async fn decode_block((ids, block): (RangeInclusive<i64>, Vec<u8>)) -> Result<Vec<StoredEvent>> {
    let decoded = tokio::task::spawn_blocking(move || {
        let mut events = StoredEvent::from_block(&block).map_err(|error| unreadable(error.kind()))?;
        if events.len() != ids.clone().count() {
            return Err(unreadable("it has the wrong number of events"));
        }
        for (stored, id) in events.iter_mut().zip(ids) {
            stored.event.id = id;
        }
        Ok(events)
    });
    decoded.await.map_err(Error::internal)?
}

impl<D: Driver> SqlEvents<D> {
    /// Returns the statements that add the events. Their ids must be consecutive, unless every event is large.
    pub(super) async fn journal_inserts(&self, events: &[Arc<Event>]) -> Result<Vec<Query<D>>> {
        if events.is_empty() {
            return Ok(Vec::new());
        }
        let events = events.to_vec();
        let encoded = tokio::task::spawn_blocking(move || {
            let mut encoder = StoredEncoder::default();
            let mut blocks = Vec::new();
            // A large event counts as more than a block, so that it shares its block with no other.
            let size = |event: &Arc<Event>| if event.size() > LARGE_EVENT { BYTES_PER_BLOCK + 1 } else { event.size() };
            for block in batches(&events, EVENTS_PER_BLOCK, BYTES_PER_BLOCK, size) {
                let is_kept = block.iter().any(|event| event.is_kept());
                let header = BlockHeader {
                    ids: block[0].id..=block[block.len() - 1].id,
                    time: block[0].time.clone(),
                    kept_at: is_kept.then(|| jiff::Timestamp::now().as_millisecond()),
                };
                blocks.push((header, encoder.encode_block(block)?));
            }
            std::io::Result::Ok((encoder, blocks))
        });
        let (encoder, blocks) = encoded.await.map_err(Error::internal)?.map_err(Error::internal)?;
        let mut queries = self.schema_inserts(encoder);
        for (header, bytes) in blocks {
            queries.extend(self.block_inserts(self.sql.capture_id(), &header, &bytes));
        }
        Ok(queries)
    }

    pub(super) fn block_inserts(&self, capture: i64, header: &BlockHeader, bytes: &[u8]) -> Vec<Query<D>> {
        let parts = bytes.chunks(BYTES_PER_PART).zip(0..);
        parts
            .map(|(bytes, part)| self.sql.insert_block_part(capture, header, part, BASE64_STANDARD.encode(bytes)))
            .collect()
    }

    pub(super) fn schema_inserts(&self, encoder: StoredEncoder) -> Vec<Query<D>> {
        let mut schemas = encoder.into_schemas();
        schemas.sort_by_key(|schema| schema.id);
        schemas.dedup_by_key(|schema| schema.id);
        schemas.iter().map(|schema| self.sql.insert_event_schema(schema.id, &schema.json)).collect()
    }

    /// Returns the ids and the bytes of the first block that ends at the id or later.
    pub(super) async fn next_block(
        &self,
        capture: i64,
        id: i64,
        is_kept: bool,
    ) -> Result<Option<(RangeInclusive<i64>, Vec<u8>)>> {
        join_parts(self.read(self.sql.block_parts(capture, id, is_kept)).await?)
    }

    /// Returns the events of the block that contains the id, if there is one.
    pub(super) async fn read_block(&self, id: i64) -> Result<Option<Vec<StoredEvent>>> {
        match self.next_block(self.sql.capture_id(), id, false).await?.filter(|(ids, _)| ids.contains(&id)) {
            Some(block) => decode_block(block).await.map(Some),
            None => Ok(None),
        }
    }

    async fn delete_blocks(&self, last_ids: &[i64]) -> Result<()> {
        if last_ids.is_empty() {
            return Ok(());
        }
        commit_after(self.session(Access::Write).await?, vec![self.sql.delete_blocks(last_ids)]).await
    }

    pub(super) async fn with_schemas(&self, events: Vec<StoredEvent>) -> Result<Vec<Event>> {
        let ids = BTreeSet::from_iter(events.iter().filter_map(|it| it.schema_id));
        let mut schemas = HashMap::new();
        if !ids.is_empty() {
            for (id, json) in self.read(self.sql.event_schemas(&Vec::from_iter(ids))).await? {
                schemas.extend(serde_json::from_str(&json).ok().map(|schema| (id, Arc::new(schema))));
            }
        }
        let complete = |StoredEvent { mut event, schema_id, .. }| {
            if let Some(id) = schema_id {
                event.schema = schemas.get(&id).cloned();
                event.send_error =
                    event.schema.is_none().then(|| "the stored schema of its table cannot be read".into());
            }
            event
        };
        Ok(events.into_iter().map(complete).collect())
    }

    /// Adds the events that the sink has yet to get from the journal and from the leader's memory, including those that
    /// it will filter out. Neither knows its events' tenants, so for one tenant only their age is added.
    pub(super) async fn add_unparked_backlog(&self, sink: i64, is_counted: bool, backlog: &mut Backlog) -> Result<()> {
        let mut session = self.session(Access::ConsistentRead).await?;
        let cursors = self.read_cursors(&mut session).await?.unwrap_or_default();
        let buffered = self.sql.buffered_events().fetch_optional(&mut session).await?.flatten();
        session.commit().await?;
        let buffered = buffered.and_then(|json| serde_json::from_str::<HashMap<i64, BufferedEvents>>(&json).ok());
        let BufferedEvents { mut events, oldest } = buffered.and_then(|mut it| it.remove(&sink)).unwrap_or_default();
        let mut oldest = oldest.map(|time| time.to_string());
        if let Some(cursor) = cursors.sinks.get(&sink)
            && let (count, Some(first)) = self.unhandled_in_journal(sink, cursor, cursors.end).await?
        {
            events += count;
            oldest = self.read(self.sql.block_time(first)).await?.pop().and_then(|time| time.0);
        }
        backlog.events += if is_counted { events } else { 0 };
        let times = backlog.oldest.take().into_iter().chain(oldest);
        backlog.oldest = times.min_by_key(|time| time.parse::<jiff::Timestamp>().ok());
        Ok(())
    }

    /// Returns how many ids before `end` the sink still needs and has not had discarded, and the first of them.
    async fn unhandled_in_journal(&self, sink: i64, cursor: &JournalCursor, end: i64) -> Result<(u64, Option<i64>)> {
        let discarded_end = self.read_discarded_end(cursor.next).await?.unwrap_or(cursor.next);
        let (mut count, mut first) = (0, None);
        let mut start = cursor.next;
        while start < end {
            let has_discards = start < discarded_end;
            let step = start..if has_discards { end.min(start + IDS_PER_DISCARD_QUERY) } else { end };
            let discarded =
                if has_discards { self.read_discarded(sink, step.clone()).await? } else { IdRanges::default() };
            let handled = IdRanges::from_ranges(cursor.finished.iter().cloned().chain(discarded.ranges()));
            for range in handled.within(step.clone()).ranges().chain(std::iter::once(step.end..step.end)) {
                first = first.or((start < range.start).then_some(start));
                count += (range.start - start).cast_unsigned();
                start = range.end;
            }
        }
        Ok((count, first))
    }
}

#[async_trait]
impl<D: Driver> Journal for SqlEvents<D> {
    async fn first_kept_id(&self) -> Result<Option<i64>> {
        Ok(self
            .read(self.sql.listed_blocks(IdCursor::Above(0), None, i64::MAX, 1))
            .await?
            .pop()
            .map(|(first, ..)| first))
    }

    async fn read_journal(&self, id: i64) -> Result<Vec<Event>> {
        let missing = || Error::internal(format!("the journal lacks the event {id}, which a sink has yet to get"));
        self.with_schemas(self.read_block(id).await?.ok_or_else(missing)?).await
    }

    async fn read_kept(&self, from: i64) -> Result<Vec<Event>> {
        let Some(block) = self.next_block(self.sql.capture_id(), from, true).await? else { return Ok(Vec::new()) };
        self.with_schemas(decode_block(block).await?).await
    }

    async fn discarded_end(&self, from: i64) -> Result<Option<i64>> {
        self.read_discarded_end(from).await
    }

    async fn discarded(&self, sink: i64, ids: Range<i64>) -> Result<IdRanges> {
        self.read_discarded(sink, ids).await
    }

    async fn prune_dispositions(&self) -> Result<()> {
        self.delete_unneeded_dispositions().await
    }

    async fn prune_journal(&self, ids: Range<i64>) -> Result<Option<i64>> {
        let blocks = self.read(self.sql.prunable_blocks(ids, false, BLOCKS_PER_DELETE)).await?;
        self.delete_blocks(&Vec::from_iter(blocks.iter().map(|(id, _)| *id))).await?;
        Ok(blocks.get(BLOCKS_PER_DELETE - 1).map(|(id, _)| *id))
    }

    async fn prune_kept(&self, below: i64, age: Duration) -> Result<bool> {
        let blocks = self.read(self.sql.prunable_blocks(0..below, true, BLOCKS_PER_DELETE)).await?;
        let cutoff = jiff::Timestamp::now().as_millisecond() - age.as_millis() as i64;
        let old = Vec::from_iter(blocks.iter().filter(|(_, kept_at)| *kept_at <= Some(cutoff)).map(|(id, _)| *id));
        self.delete_blocks(&old).await?;
        Ok(old.len() == BLOCKS_PER_DELETE)
    }
}
