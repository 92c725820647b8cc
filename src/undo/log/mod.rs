//! Undo, review and release of the change sets that come from the log.
//!
//! These sets are stored with the log's checkpoint, which may be in another database than their rows. So they differ
//! from the API's own in three ways:
//!
//! - One lock in the captured database orders all undos and decisions. Its holder first waits for the capture to catch
//!   up, and then knows the outcome of every earlier undo.
//! - An undo stores its result under a mark, and puts the mark into the log. The commit of its transaction is all that
//!   decides it. The capture reads the mark, and settles the sets and their events.
//! - A set can have any size, so it is undone in chunks (`revert`), from a temporary file (`work_file`).

mod entries;
mod order;
mod queues;
mod restored;
mod revert;
mod waiting;
mod work_file;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::sets::{self, ChangeSet};
use crate::api::caller::Context;
use crate::db::sql::MAX_ROW_LOCKS;
use crate::db::{Access, Deadline, Page, Transaction};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::store::{
    Bitmap, CatchUpTimeout, ContextMessage, Decision, HoldOutcome, LogSetQuery, LogStores, Mark, MarkToken, Member,
    Purpose, Settlement, Store, Visibility, log_set_id,
};

const PING_INTERVAL: Duration = Duration::from_secs(2);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);
const RELEASE_TIMEOUT: Duration = Duration::from_mins(5);

pub struct LogUndo {
    stores: LogStores,
    /// The captured database, over another pool than that of the request, whose transaction is open during a ping.
    captured: Arc<dyn Store>,
    block_keys: queues::BlockKeys,
    pub progress: watch::Sender<Progress>,
}

/// How far the latest undo has got.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub step: &'static str,
    pub done: u64,
    pub total: u64,
}

/// An undo whose mark is stored, and whose transaction is yet to end.
pub struct PreparedUndo {
    id: i64,
    settlements: Vec<Settlement>,
}

impl LogUndo {
    pub fn new(stores: LogStores, captured: Arc<dyn Store>) -> Self {
        Self { stores, captured, block_keys: queues::BlockKeys::default(), progress: watch::Sender::default() }
    }

    pub(super) async fn find(&self, context: Context<'_>, query: &LogSetQuery, page: Page) -> Result<Vec<ChangeSet>> {
        let found = self.stores.sets.find_sets(query, page).await?;
        Ok(found.into_iter().map(|set| ChangeSet::from_log(set, context.now)).collect())
    }

    pub(super) async fn count(&self, query: &LogSetQuery) -> Result<u64> {
        self.stores.sets.count_sets(query).await
    }

    /// Returns the sets that hold events of these keys from before the event `first_event`.
    pub(super) async fn sets_holding(
        &self,
        context: Context<'_>,
        keys: &[Member],
        first_event: i64,
    ) -> Result<Vec<ChangeSet>> {
        let held = self.stores.sets.bitmap_words(Bitmap::HeldKeys, keys, i64::MIN..=first_event - 1).await?;
        let holds = BTreeSet::from_iter(keys.iter().flat_map(|&key| held.owners(Bitmap::HeldKeys, key)));
        if holds.is_empty() {
            return Ok(Vec::new());
        }
        let holds = Some(holds.into_iter().rev().take(MAX_ROW_LOCKS).collect());
        let query = LogSetQuery { visible: vec![Visibility::All], holds, ..LogSetQuery::default() };
        let mut sets = self.find(context, &query, Page { limit: MAX_ROW_LOCKS, offset: 0 }).await?;
        sets.reverse();
        Ok(sets)
    }

    /// Returns the sets, newest first. Fails unless each is within the caller's reach, or one that the caller reviews.
    pub(super) async fn reachable_sets(&self, context: Context<'_>, ids: &[i64]) -> Result<Vec<ChangeSet>> {
        let query = LogSetQuery { visible: vec![Visibility::All], ids: Some(ids.to_vec()), ..LogSetQuery::default() };
        let page = Page { limit: ids.len(), offset: 0 };
        let mut sets = self.find(context, &query, page).await?;
        let first_missing = |sets: &[ChangeSet]| {
            let found = std::collections::HashSet::<i64>::from_iter(sets.iter().map(|set| set.id));
            ids.iter().copied().find(|id| !found.contains(id))
        };
        // The API returns the id of a write's set before the capture has stored the set.
        if let Some(id) = first_missing(&sets) {
            if self.stores.marks.mark(id).await?.is_some() {
                self.catch_up(context.model, context.deadline).await?;
            }
            sets = self.find(context, &query, page).await?;
        }
        sets.retain(|set| set.is_visible(context));
        if let Some(id) = first_missing(&sets) {
            return Err(sets::not_found(id));
        }
        sets.sort_by_key(|set| std::cmp::Reverse(set.log.as_ref().map(|it| it.first_event)));
        Ok(sets)
    }

    /// Like `reachable_sets`, and keeps the sets from changing until the transaction ends.
    pub(super) async fn lock_sets(
        &self,
        context: Context<'_>,
        transaction: &mut dyn Transaction,
        ids: &[i64],
    ) -> Result<Vec<ChangeSet>> {
        // A caller who has no right to the sets must not make others wait.
        self.reachable_sets(context, ids).await?;
        transaction.lock_log_sets(context.model.context_table.as_ref()).await?;
        self.catch_up(context.model, context.deadline).await?;
        self.clear_failed_undos().await?;
        self.reachable_sets(Context { now: Timestamp::now(), ..context }, ids).await
    }

    /// The caller must hold the lock, and the capture must have caught up since it was taken.
    async fn clear_failed_undos(&self) -> Result<()> {
        let marks = &self.stores.marks;
        for Mark { id, purpose, is_applied, commit, .. } in marks.unsettled_undos().await? {
            match purpose {
                // The undo has committed, but a reset of the log has skipped it. The tables are resynced instead.
                Purpose::Undo { mut settlements, .. } if is_applied || commit.is_some() => {
                    for outcome in settlements.iter_mut().filter_map(|it| it.outcome.as_mut()) {
                        *outcome = HoldOutcome::Suppressed;
                    }
                    marks.apply_undo(id, &settlements, true).await?;
                }
                _ => marks.delete_mark(id).await?,
            }
        }
        Ok(())
    }

    /// Puts a ping into the log, which makes the capture store its checkpoint and look for holds that have ended.
    async fn ping(&self, model: &Model, deadline: Deadline) -> Result<i64> {
        let mark = MarkToken::for_ping()?;
        let id = mark.id;
        self.stores.marks.insert_mark(&mark, &Purpose::Ping).await?;
        let json = serde_json::to_string(&ContextMessage { mark: Some(mark), ..ContextMessage::default() })
            .map_err(Error::internal)?;
        let mut transaction = self.captured.database().begin(Access::Write, deadline).await?;
        let written = transaction.write_context(model.context_table.as_ref(), &json).await;
        transaction.finish(written).await.map(|()| id)
    }

    /// Waits until the capture has stored every transaction that has committed by now.
    pub(super) async fn catch_up(&self, model: &Model, deadline: Deadline) -> Result<()> {
        self.progress.send_replace(Progress { step: "waiting for the capture to catch up", ..Progress::default() });
        let mut pings = vec![self.ping(model, deadline).await?];
        let mut checked_at = Instant::now();
        let mut timeout = CatchUpTimeout::start();
        let mut pause = Duration::from_millis(1);
        loop {
            sleep(pause).await;
            pause = (pause * 3 / 2).min(MAX_POLL_INTERVAL);
            for &ping in &pings {
                if self.stores.marks.mark(ping).await?.is_none() {
                    return Ok(());
                }
            }
            let is_out_of_time = Instant::now() + pause >= deadline.at;
            if checked_at.elapsed() >= PING_INTERVAL || is_out_of_time {
                timeout.check(self.stores.leadership.leader().await?.as_ref(), is_out_of_time)?;
                // The capture ignores a ping while a table is behind. The first stays, for a capture that only lags.
                pings.truncate(1);
                pings.push(self.ping(model, deadline).await?);
                checked_at = Instant::now();
            }
        }
    }

    /// Waits until every undo that has begun has ended, and the capture has stored all that has committed by then.
    pub async fn await_undos(&self, model: &Model, deadline: Deadline) -> Result<()> {
        let mut transaction = self.captured.database().begin(Access::Write, deadline).await?;
        transaction.lock_log_sets(model.context_table.as_ref()).await?;
        transaction.rollback().await;
        self.catch_up(model, deadline).await
    }

    pub(super) async fn reserve_set(&self, context: Context<'_>) -> Result<MarkToken> {
        let purpose = Purpose::Write { user: context.caller.user.clone(), tenant: context.tenant().map(String::from) };
        loop {
            let token = MarkToken::new(log_set_id(Timestamp::now().as_microsecond()) | 1)?;
            if self.stores.marks.insert_mark(&token, &purpose).await? {
                return Ok(token);
            }
        }
    }

    /// The caller must have locked the set.
    pub(super) async fn approve(&self, context: Context<'_>, id: i64, decision: Decision) -> Result<()> {
        self.release(vec![id], Some(decision)).await?;
        // Without the ping, the capture notices within a second.
        _ = self.ping(context.model, context.deadline).await;
        Ok(())
    }

    async fn release(&self, sets: Vec<i64>, decision: Option<Decision>) -> Result<()> {
        let settlement =
            Settlement { sets, state: sets::RELEASED.into(), decision, outcome: Some(HoldOutcome::Released) };
        self.stores.sets.settle_sets(&settlement).await
    }

    /// Releases the sets whose events are held until their window closes, and returns how many.
    pub async fn release_expired(&self, model: &Model) -> Result<usize> {
        let due = || self.stores.sets.due_for_release(Timestamp::now().as_microsecond());
        if due().await?.is_empty() {
            return Ok(0);
        }
        let deadline = Deadline { idle: RELEASE_TIMEOUT, ..Deadline::after(RELEASE_TIMEOUT) };
        let mut transaction = self.captured.database().begin(Access::Write, deadline).await?;
        transaction.lock_log_sets(model.context_table.as_ref()).await?;
        if !self.stores.marks.unsettled_undos().await?.is_empty() {
            self.catch_up(model, deadline).await?;
            self.clear_failed_undos().await?;
        }
        let mut released = 0;
        while let Some(ids) = Some(due().await?).filter(|ids| !ids.is_empty() && Instant::now() < deadline.at) {
            released += ids.len();
            self.release(ids, None).await?;
        }
        transaction.rollback().await;
        Ok(released)
    }

    /// Shows the undo's result at once. If this fails, the capture does the same when it reads the mark, or else the
    /// next undo deletes the mark.
    pub(super) async fn conclude(&self, PreparedUndo { id, settlements }: PreparedUndo, has_committed: bool) {
        let marks = &self.stores.marks;
        _ = if has_committed { marks.apply_undo(id, &settlements, false).await } else { marks.delete_mark(id).await };
    }
}
