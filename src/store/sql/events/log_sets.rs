//! Implements `LogSets`, and stores the `SetWrites` of a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use async_trait::async_trait;

use super::{BYTES_PER_STATEMENT, SqlEvents, batches, commit_after};
use crate::db::sql::{Driver, MAX_ROW_LOCKS, Query, Session};
use crate::db::{Access, Filter, Page, Write};
use crate::error::Result;
use crate::event::{Lsn, Op};
use crate::model::system_tables::HistoryColumn;
use crate::store::{Bitmap, Bitmaps, Hold, LogSet, LogSetQuery, LogSets, Member, Pruned, SetWrites, Settlement};
use crate::value::{Row, row_size};

const SETS_PER_STATEMENT: usize = 1000;
/// Twice as many as there are holds, so that a full page always has more than one word.
const QUEUED_WORDS: usize = 2 * SETS_PER_STATEMENT;
/// Small, because it is all that an idle pass of retention reads.
const FIRST_PRUNED_SETS: usize = 100;
/// More sets than can commit while one write through the API waits between picking its id and committing.
const UNORDERED_SETS: usize = 10_000;

fn into_bitmaps(kind: Bitmap, words: Vec<(i64, i64, i64)>) -> Bitmaps {
    let mut bitmaps = Bitmaps::default();
    for (word, owner, bits) in words {
        bitmaps.insert_word((kind, word, owner), bits);
    }
    bitmaps
}

/// Runs the statements in order, and builds each while the database runs the one before.
async fn run_pipelined<D: Driver>(
    session: &mut D::Session,
    mut queries: impl Iterator<Item = Result<Query<D>>> + Send,
) -> Result<()> {
    let mut next = queries.next();
    while let Some(query) = next {
        let build = async {
            tokio::task::yield_now().await;
            queries.next()
        };
        let outcome;
        (outcome, next) = tokio::join!(biased; session.query(query?), build);
        outcome?;
    }
    Ok(())
}

impl<D: Driver> SqlEvents<D> {
    pub(super) fn bit_inserts(&self, bitmaps: &Bitmaps) -> Vec<Query<D>> {
        Vec::from_iter(&bitmaps.0).chunks(MAX_ROW_LOCKS).map(|words| self.sql.add_bits(words)).collect()
    }

    pub(super) fn state_updates(&self, settlement: &Settlement) -> Result<Vec<Query<D>>> {
        settlement.sets.chunks(MAX_ROW_LOCKS).map(|ids| self.sql.settle_sets(ids, settlement)).collect()
    }

    pub(super) fn hold_updates(&self, Settlement { sets, outcome, .. }: &Settlement) -> Vec<Query<D>> {
        sets.chunks(MAX_ROW_LOCKS).filter_map(|ids| Some(self.sql.end_holds(ids, (*outcome)?))).collect()
    }

    /// Merges the writes, so that the number of statements does not grow with the number of batches.
    pub(super) async fn store_set_writes(&self, session: &mut D::Session, writes: &[Arc<SetWrites>]) -> Result<()> {
        let all_sets = writes.iter().flat_map(|it| &it.sets);
        let mut sets = BTreeMap::from_iter(all_sets.map(|set| (set.id, (set, None))));
        let mut bitmaps = Bitmaps::default();
        for (&(kind, word, owner), &mask) in writes.iter().flat_map(|it| &it.bitmaps.0) {
            match sets.get_mut(&owner).filter(|_| kind == Bitmap::SetKeys) {
                // A set of one change is stored only once, and only an insert writes the key.
                Some((set, key @ None)) if set.row_count() == 1 && set.details.refusal.is_none() => {
                    *key = Some(Member { word, mask })
                }
                _ => bitmaps.insert_word((kind, word, owner), mask),
            }
        }
        let sets = Vec::from_iter(sets.into_values());
        run_pipelined(session, sets.chunks(SETS_PER_STATEMENT).map(|it| self.sql.store_sets(it))).await?;
        let words = Vec::from_iter(&bitmaps.0);
        run_pipelined(session, words.chunks(MAX_ROW_LOCKS).map(|words| Ok(self.sql.add_bits(words)))).await?;

        let mut queries = self.hold_writes(writes);
        queries.extend(
            writes
                .iter()
                .flat_map(|it| &it.marks)
                .map(|(&id, &(commit, event))| self.sql.record_mark_read(id, commit, event)),
        );
        let pings = Vec::from_iter(writes.iter().flat_map(|it| &it.answered_pings).copied());
        queries.extend((!pings.is_empty()).then(|| self.sql.delete_by_id(&self.sql.marks, &pings)));
        for query in queries {
            session.query(query).await?;
        }
        for (undo, settlements) in writes.iter().flat_map(|it| &it.undos) {
            self.apply_undo_in(session, *undo, settlements, true).await?;
        }
        let history = Vec::from_iter(writes.iter().flat_map(|it| &it.history));
        for entries in history.chunk_by(|a, b| (&a.0.schema, &a.0.name) == (&b.0.schema, &b.0.name)) {
            let rows = Vec::<Row>::from_iter(entries.iter().map(|(_, row)| row.clone()));
            for rows in batches(&rows, MAX_ROW_LOCKS, BYTES_PER_STATEMENT, row_size) {
                let (table, columns) = (&*entries[0].0, &HistoryColumn::WRITTEN_WITH_SET);
                session
                    .write(&Write { table, op: Op::Insert, columns, rows, scope: Filter::EVERYTHING, returning: &[] })
                    .await?;
            }
        }
        Ok(())
    }

    fn hold_writes(&self, writes: &[Arc<SetWrites>]) -> Vec<Query<D>> {
        let mut queued = BTreeMap::<i64, i64>::new();
        for (&hold, events) in writes.iter().flat_map(|it| &it.queued) {
            *queued.entry(hold).or_default() += events;
        }
        let holds = BTreeMap::from_iter(writes.iter().flat_map(|it| &it.holds));
        let holds = Vec::from_iter(holds.into_values().map(|hold| (hold, queued.remove(&hold.id).unwrap_or(0))));
        let mut queries = Vec::from_iter(holds.chunks(MAX_ROW_LOCKS).map(|holds| self.sql.store_holds(holds)));
        queries.extend(queued.into_iter().map(|(hold, events)| self.sql.count_queued(hold, events)));
        for emptied in writes.iter().map(|it| &it.emptied).filter(|it| !it.is_empty()) {
            queries.push(self.sql.delete_bitmaps([Bitmap::Queue, Bitmap::HeldKeys], emptied));
            queries.push(self.sql.delete_by_id(&self.sql.holds, emptied));
        }
        queries
    }
}

#[async_trait]
impl<D: Driver> LogSets for SqlEvents<D> {
    async fn find_sets(&self, query: &LogSetQuery, page: Page) -> Result<Vec<LogSet>> {
        self.read(self.sql.find_sets(query, page)).await
    }

    async fn count_sets(&self, query: &LogSetQuery) -> Result<u64> {
        Ok(self.read(self.sql.count_sets(query)).await?.pop().unwrap_or(0))
    }

    async fn set_of_commit(&self, commit: Lsn, micros: i64) -> Result<Option<LogSet>> {
        Ok(self.read(self.sql.set_of_commit(commit, micros)).await?.pop())
    }

    async fn due_for_release(&self, now: i64) -> Result<Vec<i64>> {
        self.read(self.sql.due_for_release(now, MAX_ROW_LOCKS)).await
    }

    async fn settle_sets(&self, settlement: &Settlement) -> Result<()> {
        let mut queries = self.state_updates(settlement)?;
        queries.extend(self.hold_updates(settlement));
        commit_after(self.sinks_locked_session().await?, queries).await
    }

    async fn prune_sets(&self, cutoff: i64, from: i64) -> Result<Pruned> {
        let limit = if from == i64::MIN { FIRST_PRUNED_SETS } else { SETS_PER_STATEMENT };
        let sets = self.read(self.sql.scan_sets(from, cutoff, limit)).await?;
        let ids = Vec::from_iter(sets.iter().filter(|(.., is_expired)| *is_expired).map(|(id, ..)| *id));
        if !ids.is_empty() {
            let bitmaps = self.sql.delete_bitmaps([Bitmap::SetKeys, Bitmap::Suppressed], &ids);
            let queries = vec![bitmaps, self.sql.delete_by_id(&self.sql.log_sets, &ids)];
            commit_after(self.session(Access::Write).await?, queries).await?;
        }
        let last = sets.get(limit - 1).filter(|(_, created_at, _)| *created_at < cutoff);
        Ok(Pruned { deleted: ids.len(), next: last.map(|(id, ..)| id + 1) })
    }

    async fn first_needed_event(&self) -> Result<Option<i64>> {
        let (of_sets, of_holds) =
            self.read(self.sql.first_needed_events(UNORDERED_SETS)).await?.pop().unwrap_or_default();
        Ok(of_sets.into_iter().chain(of_holds).min())
    }

    async fn has_holds(&self) -> Result<bool> {
        Ok(!self.read(self.sql.any_hold()).await?.is_empty())
    }

    async fn ended_holds(&self) -> Result<Vec<Hold>> {
        self.read(self.sql.ended_holds(SETS_PER_STATEMENT)).await
    }

    async fn lasting_holds(&self, ids: &[i64]) -> Result<Vec<Hold>> {
        let mut holds = Vec::new();
        for ids in ids.chunks(MAX_ROW_LOCKS) {
            holds.extend(self.read(self.sql.lasting_holds(ids)).await?);
        }
        Ok(holds)
    }

    async fn queued_events(&self, holds: &[i64], from: i64) -> Result<Bitmaps> {
        let mut words = self.read(self.sql.queued_words(holds, Member::event(from).word, QUEUED_WORDS)).await?;
        if let Some(&(last, ..)) = words.get(QUEUED_WORDS - 1) {
            words.retain(|(word, ..)| *word < last);
        }
        Ok(into_bitmaps(Bitmap::Queue, words))
    }

    async fn bitmap_words(&self, kind: Bitmap, members: &[Member], owners: RangeInclusive<i64>) -> Result<Bitmaps> {
        let mut found = Vec::new();
        for words in Vec::from_iter(BTreeSet::from_iter(members.iter().map(|it| it.word))).chunks(MAX_ROW_LOCKS) {
            found.extend(self.read(self.sql.bitmap_words(kind, words, &owners)).await?);
        }
        Ok(into_bitmaps(kind, found))
    }
}
