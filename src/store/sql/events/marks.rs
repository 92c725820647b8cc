//! Implements `Marks`. An undo's restored rows are stored as compressed blocks in the journal's table.

use async_trait::async_trait;

use super::journal::unreadable;
use super::{SqlEvents, commit_after};
use crate::db::Access;
use crate::db::sql::{Driver, MAX_ROW_LOCKS, Query, Session};
use crate::error::{Code, Error, Result};
use crate::event::{Lsn, ZSTD_LEVEL};
use crate::store::sql::statements::log::BlockHeader;
use crate::store::sql::to_json;
use crate::store::{
    Bitmap, Bitmaps, FIRST_UNDO_ID, Mark, MarkToken, Marks, Millis, Purpose, RestoredRow, Settlement, blocks_of_undo,
};

pub(super) async fn encode_restored_rows(rows: Vec<RestoredRow>) -> Result<Vec<u8>> {
    let encoded = tokio::task::spawn_blocking(move || zstd::encode_all(&serde_json::to_vec(&rows)?[..], ZSTD_LEVEL));
    encoded.await.map_err(Error::internal)?.map_err(Error::internal)
}

pub(super) async fn decode_restored_rows(bytes: Vec<u8>) -> Result<Vec<RestoredRow>> {
    let decoded = tokio::task::spawn_blocking(move || {
        let json = zstd::decode_all(&bytes[..]).map_err(|error| unreadable(error.kind()))?;
        serde_json::from_slice(&json).map_err(|_| unreadable("it is not a list of restored rows"))
    });
    decoded.await.map_err(Error::internal)?
}

impl<D: Driver> SqlEvents<D> {
    /// The session must have locked the sinks, which orders this against every other settlement.
    pub(super) async fn apply_undo_in(
        &self,
        session: &mut D::Session,
        undo: i64,
        settlements: &[Settlement],
        ends_holds: bool,
    ) -> Result<()> {
        let sets_states = session.affects_rows(self.sql.set_mark_flag(undo, "is_applied")).await?;
        let ends_holds = ends_holds && session.affects_rows(self.sql.set_mark_flag(undo, "is_settled")).await?;
        for settlement in settlements {
            let states = if sets_states { self.state_updates(settlement)? } else { Vec::new() };
            let holds = if ends_holds { self.hold_updates(settlement) } else { Vec::new() };
            for query in states.into_iter().chain(holds) {
                session.query(query).await?;
            }
        }
        Ok(())
    }

    fn restored_row_deletes(&self, mark: i64) -> Vec<Query<D>> {
        if mark < FIRST_UNDO_ID {
            return Vec::new();
        }
        let blocks = blocks_of_undo(mark);
        let bitmaps = self.sql.delete_bitmaps_between(
            &[Bitmap::RestoredKeys, Bitmap::Reversed, Bitmap::Suppressed, Bitmap::Corrected],
            &blocks,
        );
        vec![bitmaps, self.sql.delete_restored_blocks(&blocks)]
    }

    async fn delete_marks(&self, ids: &[i64]) -> Result<()> {
        let mut queries = Vec::from_iter(ids.iter().flat_map(|id| self.restored_row_deletes(*id)));
        queries.push(self.sql.delete_by_id(&self.sql.marks, ids));
        commit_after(self.session(Access::Write).await?, queries).await
    }
}

#[async_trait]
impl<D: Driver> Marks for SqlEvents<D> {
    async fn insert_mark(&self, token: &MarkToken, purpose: &Purpose) -> Result<bool> {
        let insert = self.sql.insert_mark(token, &to_json(purpose)?);
        match commit_after(self.session(Access::Write).await?, vec![insert]).await {
            Err(error) if error.code == Code::Constraint => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    async fn update_mark(&self, id: i64, purpose: &Purpose) -> Result<()> {
        // The lock waits for any replay that began before the undo had stored which events it reverses.
        let mut session = self.sinks_locked_session().await?;
        if !session.affects_rows(self.sql.update_mark(id, &to_json(purpose)?)).await? {
            return Err(Error::unavailable("another undo has taken this one for failed, so nothing was undone"));
        }
        session.commit().await
    }

    async fn mark(&self, id: i64) -> Result<Option<Mark>> {
        self.sql.mark(id).fetch_optional(&mut self.session(Access::SingleRead).await?).await
    }

    async fn unsettled_undos(&self) -> Result<Vec<Mark>> {
        self.read(self.sql.unsettled_undos()).await
    }

    async fn delete_mark(&self, id: i64) -> Result<()> {
        self.delete_marks(&[id]).await
    }

    async fn delete_restored_rows(&self, undo: i64) -> Result<()> {
        commit_after(self.session(Access::Write).await?, self.restored_row_deletes(undo)).await
    }

    async fn apply_undo(&self, undo: i64, settlements: &[Settlement], ends_holds: bool) -> Result<()> {
        let mut session = self.sinks_locked_session().await?;
        self.apply_undo_in(&mut session, undo, settlements, ends_holds).await?;
        session.commit().await
    }

    async fn store_restored_rows(&self, block: i64, rows: Vec<RestoredRow>, bitmaps: Bitmaps) -> Result<()> {
        let bytes = encode_restored_rows(rows).await?;
        let header = BlockHeader { ids: block..=block, time: None, kept_at: None };
        let mut queries = self.block_inserts(self.sql.undo_capture_id(), &header, &bytes);
        queries.extend(self.bit_inserts(&bitmaps));
        commit_after(self.session(Access::Write).await?, queries).await
    }

    async fn restored_rows(&self, block: i64) -> Result<Vec<RestoredRow>> {
        let found = self.next_block(self.sql.undo_capture_id(), block, false).await?;
        let (_, bytes) = found.filter(|(ids, _)| ids.contains(&block)).ok_or_else(|| unreadable("it is missing"))?;
        decode_restored_rows(bytes).await
    }

    async fn prune_marks(&self, position: Lsn, time: Millis, first_needed: i64) -> Result<bool> {
        let ids = self.read(self.sql.prunable_marks(position, time, first_needed, MAX_ROW_LOCKS)).await?;
        if !ids.is_empty() {
            self.delete_marks(&ids).await?;
        }
        Ok(ids.len() == MAX_ROW_LOCKS)
    }
}
