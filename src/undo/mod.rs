//! Undo, review and release of change sets.
//!
//! A write to a deferrable table commits at once, and creates a change set with one delta for each row change.
//! The API stores the set in its own transaction. For a table with `capture: log`, the log capture does, and `log` has
//! what differs for such sets.
//!
//! # States
//!
//! - `held`: the initial state. The set can be undone, or awaits review.
//! - `partial`: an undo or a rejection left conflicting rows. The set can still be undone or released, as if `held`. A
//!   forced rejection leaves it in this state but suppresses its held events, and it is then never released.
//! - `undone`: an undo or a rejection (`revert`, `review`) restored every row. Final.
//! - `released`: the undo window closed (`release`), or a reviewer approved the set (`review`). Final.
//! - `undoing`: another program began an undo. Afterword never sets this state, but an undo finishes such a set.
//!
//! # Invariants
//!
//! - Every transition first locks the set's own row, so of an undo, a decision and a release that race, one wins.
//! - A transition is one transaction: the rows, the events and the state change together or not at all.
//! - A row is restored exactly, apart from the columns that every write changes, or it conflicts and is left alone.
//! - An undone row's event is suppressed if no sink has claimed it, and otherwise gets exactly one compensation.
//! - A sink that reads rows gets an event for each row whose events are suppressed (`rereads`).
//! - Each review and undo is appended to the set's decisions (`decisions`), with the transition that it causes.
//! - The closing of the undo window never releases a set that awaits review.

mod backfills;
mod blockers;
mod browse;
mod columns;
mod compare;
mod corrections;
mod cursor;
mod decisions;
mod events;
mod inverses;
mod log;
mod parser;
mod permissions;
mod queue;
mod related;
pub mod release;
mod released;
mod rereads;
mod revert;
mod review;
mod rows;
mod search;
mod sets;
mod summary;
mod view;

use async_trait::async_trait;

use crate::api::caller::Context;
use crate::api::change_sets::{ChangeSets, QueuePage, Request};
use crate::api::write;
use crate::db::{Access, Deadline, Page, Target, Transaction};
use crate::error::{Error, Result};
use crate::store::{LOG_SET_IDS, MarkToken};
use crate::value::Json;
use cursor::Cursor;
use log::PreparedUndo;
use revert::Rejection;
use rows::Contents;
use sets::ChangeSet;
use view::DeltaLimit;

pub use log::{LogUndo, Progress};
pub use released::{Released, ReleasedRows};
pub use summary::count_rows;

struct Answer {
    json: Json,
    /// `false` rolls the transaction back, as for a dry run or a refused undo.
    should_commit: bool,
    log_undo: Option<PreparedUndo>,
}

pub struct Undo {
    /// `None` unless the system tables of the log's change sets exist.
    pub log: Option<LogUndo>,
}

impl Undo {
    /// Returns `None` unless the set with this id comes from the log.
    fn log_of(&self, id: i64) -> Option<&LogUndo> {
        self.log.as_ref().filter(|_| LOG_SET_IDS.contains(&id))
    }

    /// Without any kind of set, this is true, so that a request fails with the reason.
    fn has_api_sets(&self, context: Context) -> bool {
        context.model.change_sets.is_some() || self.log.is_none()
    }

    /// Of a set from the log, which can have any size, loads at most `max_deltas`.
    async fn load<'a>(
        &self,
        context: Context<'a>,
        transaction: &mut dyn Transaction,
        set: &ChangeSet,
        max_deltas: usize,
    ) -> Result<Contents<'a>> {
        let mut contents = match self.log_of(set.id) {
            Some(log) => log.load(context, set, max_deltas).await?,
            None => Contents::load(context.model, transaction, set).await?,
        };
        contents.spans_tenants = set.spans_tenants_for(context.caller);
        Ok(contents)
    }
}

#[async_trait]
impl ChangeSets for Undo {
    async fn run(&self, request: &Request, context: Context<'_>) -> Result<Json> {
        if let Request::List { page: Page { limit, .. }, .. }
        | Request::Browse { limit, .. }
        | Request::ReviewQueue(QueuePage { page: Page { limit, .. }, .. }) = request
            && *limit > context.limits.page_rows
        {
            return Err(Error::too_large("page-rows", context.limits.page_rows, "ask for fewer sets"));
        }
        if let (Request::List { catches_up: true, .. }, Some(log)) = (request, &self.log) {
            log.catch_up(context.model, context.deadline).await?;
        }
        // A transaction is idle while the capture catches up, and while the journal is read.
        let deadline = context.deadline;
        let deadline = Deadline {
            idle: if self.log.is_some() { deadline.idle.max(deadline.allowed) } else { deadline.idle },
            ..deadline
        };
        write::retrying(context, admission_target(request), |_| async move {
            let access = if request.writes() { Access::Write } else { Access::ConsistentRead };
            let mut transaction = context.database.begin(access, deadline).await?;
            let answer = async {
                context.insert_idempotency_key(&mut *transaction).await?;
                dispatch(self, request, context, &mut *transaction).await
            };
            let answer = match answer.await {
                Ok(answer) => answer,
                Err(error) => return transaction.finish(Err(error)).await,
            };
            let stored =
                if answer.should_commit { context.store_answer(&mut *transaction, &answer.json).await } else { Ok(()) };
            let should_commit = answer.should_commit && stored.is_ok();
            if should_commit {
                transaction.commit().await?;
            } else {
                transaction.rollback().await;
            }
            if let Some((log, prepared)) = self.log.as_ref().zip(answer.log_undo) {
                log.conclude(prepared, should_commit).await;
            }
            stored.map(|()| answer.json)
        })
        .await
    }

    async fn reserve_log_set(&self, context: Context<'_>) -> Result<MarkToken> {
        let missing = || Error::unavailable("the database lacks the tables of change sets: run `afterword migrate`");
        self.log.as_ref().ok_or_else(missing)?.reserve_set(context).await
    }
}

fn admission_target(request: &Request) -> Target {
    let locked_set = match request {
        Request::Undo { ids, .. } | Request::Reject { ids, .. } => ids.iter().max(),
        Request::Approve { id, .. } => Some(id),
        Request::Show { .. } | Request::List { .. } | Request::Browse { .. } | Request::ReviewQueue(_) => None,
    };
    Target::table("change sets").with_row(locked_set)
}

async fn dispatch(
    undo: &Undo,
    request: &Request,
    context: Context<'_>,
    transaction: &mut dyn Transaction,
) -> Result<Answer> {
    let json = match request {
        Request::Show { id, detail, max_deltas } => {
            let set = search::find(undo, context, transaction, *id).await?;
            let mut limit = max_deltas.map_or(DeltaLimit::Counted(0), DeltaLimit::First);
            view::describe(undo, context, transaction, (&set, *detail), &mut limit).await
        }
        Request::List { selector, page, detail, .. } => {
            search::list(undo, context, transaction, selector, (*page, *detail)).await
        }
        Request::Browse { selector, before, limit } => {
            browse::step(undo, context, transaction, selector, (Cursor::parse(before.as_deref())?, *limit)).await
        }
        Request::ReviewQueue(page) => queue::list(undo, context, transaction, page).await,
        Request::Undo { ids, row, options } => {
            return revert::undo(undo, context, transaction, (ids, row.as_ref()), *options).await;
        }
        Request::Approve { id, reason } => review::approve(undo, context, transaction, *id, reason.as_deref()).await,
        Request::Reject { ids, options, reason, is_forced } => {
            let rejection = Rejection { reason: reason.as_deref(), is_forced: *is_forced };
            return review::reject(undo, context, transaction, ids, *options, rejection).await;
        }
    };
    json.map(|json| Answer { json, should_commit: true, log_undo: None })
}
