//! Implements `LogRewrites`. A rewrite locks only what it changes, so delivery and checkpoints go on meanwhile.

use std::ops::RangeInclusive;
use std::sync::Arc;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::journal::{BYTES_PER_PART, decode_block, join_parts, unreadable};
use super::marks::{decode_restored_rows, encode_restored_rows};
use super::{SqlEvents, commit_after};
use crate::db::Access;
use crate::db::sql::{Driver, Query, Session};
use crate::error::{Error, Result};
use crate::event::{Event, StoredEncoder, StoredEvent};
use crate::store::sql::statements::log::BlockHeader;
use crate::store::{Edit, IndexKey, LogRewrites, RestoredRow};

/// A row of the retry store or of a cascade index has at most 256 KiB.
const ROWS_PER_PAGE: usize = 128;

/// A block of the journal's table, with the transaction that has locked it.
struct LockedBlock<D: Driver> {
    session: D::Session,
    capture: i64,
    header: BlockHeader,
}

impl<D: Driver> SqlEvents<D> {
    /// Also returns the block's bytes.
    async fn lock_block(&self, capture: i64, last_id: i64) -> Result<Option<(LockedBlock<D>, Vec<u8>)>> {
        let mut session = self.session(Access::Write).await?;
        let Some(kept_at) = self.sql.lock_block(capture, last_id).fetch_optional(&mut session).await? else {
            session.rollback().await;
            return Ok(None);
        };
        let parts = self.sql.block_parts(capture, last_id, false).fetch(&mut session).await?;
        let (ids, bytes): (RangeInclusive<i64>, _) = join_parts(parts)?.ok_or_else(|| unreadable("it is missing"))?;
        Ok(Some((LockedBlock { session, capture, header: BlockHeader { ids, time: None, kept_at } }, bytes)))
    }

    /// The first part is updated rather than inserted again, so that whoever waits for its lock still finds it.
    async fn replace_block(&self, block: LockedBlock<D>, bytes: &[u8], mut queries: Vec<Query<D>>) -> Result<()> {
        let LockedBlock { session, capture, header } = block;
        let last_id = *header.ids.end();
        let first_part = BASE64_STANDARD.encode(&bytes[..bytes.len().min(BYTES_PER_PART)]);
        queries.push(self.sql.update_first_part(capture, last_id, &first_part));
        queries.push(self.sql.delete_later_parts(capture, last_id));
        queries.extend(self.block_inserts(capture, &header, bytes).into_iter().skip(1));
        commit_after(session, queries).await
    }
}

fn decode_row((id, json): (i64, String)) -> Result<StoredEvent> {
    let unreadable = |_| Error::internal(format!("the row {id} of the retry store cannot be read"));
    let mut stored = StoredEvent::from_row(&json).map_err(unreadable)?;
    stored.event.id = id;
    Ok(stored)
}

#[async_trait]
impl<D: Driver> LogRewrites for SqlEvents<D> {
    async fn block_after(&self, id: i64) -> Result<Vec<Event>> {
        let Some(block) = self.next_block(self.sql.capture_id(), id + 1, false).await? else { return Ok(Vec::new()) };
        self.with_schemas(decode_block(block).await?).await
    }

    async fn rewrite_block(&self, last_id: i64, edit: Edit<'_, Event>) -> Result<()> {
        let Some((block, bytes)) = self.lock_block(self.sql.capture_id(), last_id).await? else { return Ok(()) };
        let mut events = self.with_schemas(decode_block((block.header.ids.clone(), bytes)).await?).await?;
        for event in &mut events {
            edit(event);
        }
        let mut encoder = StoredEncoder::default();
        let bytes = encoder.encode_block(&Vec::from_iter(events.into_iter().map(Arc::new))).map_err(Error::internal)?;
        self.replace_block(block, &bytes, self.schema_inserts(encoder)).await
    }

    async fn parked_after(&self, table: &str, id: i64) -> Result<Vec<Event>> {
        let rows = self.read(self.sql.parked_events_after(table, id, ROWS_PER_PAGE)).await?;
        self.with_schemas(rows.into_iter().map(decode_row).collect::<Result<_>>()?).await
    }

    async fn rewrite_parked(&self, ids: &[i64], edit: Edit<'_, Event>) -> Result<()> {
        for ids in ids.chunks(ROWS_PER_PAGE) {
            let mut session = self.session(Access::Write).await?;
            let rows = self.sql.lock_parked_events(ids).fetch(&mut session).await?;
            let mut stored = rows.into_iter().map(decode_row).collect::<Result<Vec<_>>>()?;
            stored.retain(|it| !it.is_in_journal);
            let mut encoder = StoredEncoder::default();
            let mut queries = Vec::new();
            for mut event in self.with_schemas(stored).await? {
                edit(&mut event);
                queries.push(
                    self.sql.update_parked_event(event.id, &encoder.encode_row(&event).map_err(Error::internal)?),
                );
            }
            queries.extend(self.schema_inserts(encoder));
            commit_after(session, queries).await?;
        }
        Ok(())
    }

    async fn restored_rows_after(&self, block: i64) -> Result<Option<(i64, Vec<RestoredRow>)>> {
        match self.next_block(self.sql.undo_capture_id(), block + 1, false).await? {
            Some((ids, bytes)) => Ok(Some((*ids.end(), decode_restored_rows(bytes).await?))),
            None => Ok(None),
        }
    }

    async fn rewrite_restored_rows(&self, block: i64, edit: Edit<'_, RestoredRow>) -> Result<()> {
        let Some((block, bytes)) = self.lock_block(self.sql.undo_capture_id(), block).await? else { return Ok(()) };
        let mut rows = decode_restored_rows(bytes).await?;
        for row in &mut rows {
            edit(row);
        }
        self.replace_block(block, &encode_restored_rows(rows).await?, Vec::new()).await
    }

    async fn index_entries_after(&self, key: &IndexKey) -> Result<Vec<(String, String)>> {
        self.read(self.sql.index_entries_after(key, ROWS_PER_PAGE)).await
    }

    async fn rewrite_index_entry(&self, key: &IndexKey, old: &str, new: &str) -> Result<()> {
        commit_after(self.session(Access::Write).await?, vec![self.sql.update_index_entry(key, old, new)]).await
    }
}
