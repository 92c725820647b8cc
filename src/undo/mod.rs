//! Undo, review and release of change sets.
//!
//! A write to a deferrable table commits at once, and creates a change set with one delta for each row change.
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
//! - The closing of the undo window never releases a set that awaits review.

mod compare;
mod events;
mod inverses;
mod parser;
mod related;
pub mod release;
mod revert;
mod review;
mod rows;
mod sets;
mod view;

use async_trait::async_trait;

use crate::api::caller::Context;
use crate::api::change_sets::{ChangeSets, Request};
use crate::api::write;
use crate::db::{Access, Page, Target, Transaction};
use crate::error::{Error, Result};
use crate::value::Json;

struct Answer {
    json: Json,
    /// `false` rolls the transaction back, as for a dry run or a refused undo.
    should_commit: bool,
}

pub struct Undo;

#[async_trait]
impl ChangeSets for Undo {
    async fn run(&self, request: &Request, context: Context<'_>) -> Result<Json> {
        if let Request::List { page: Page { limit, .. }, .. }
        | Request::Recent { limit, .. }
        | Request::ReviewQueue { limit } = request
            && *limit > context.limits.page_rows
        {
            return Err(Error::too_large("page-rows", context.limits.page_rows, "ask for fewer sets"));
        }
        write::retrying(context, admission_target(request), |_| async move {
            let access = if request.writes() { Access::Write } else { Access::ConsistentRead };
            let mut transaction = context.database.begin(access, context.deadline).await?;
            match dispatch(request, context, &mut *transaction).await {
                Ok(Answer { json, should_commit: true }) => transaction.commit().await.map(|()| json),
                outcome => {
                    transaction.rollback().await;
                    outcome.map(|answer| answer.json)
                }
            }
        })
        .await
    }
}

fn admission_target(request: &Request) -> Target {
    let locked_set = match request {
        Request::Undo { ids, .. } | Request::Reject { ids, .. } => ids.iter().max(),
        Request::Approve { id, .. } => Some(id),
        Request::Show { .. } | Request::List { .. } | Request::Recent { .. } | Request::ReviewQueue { .. } => None,
    };
    Target::table("change sets").with_row(locked_set)
}

async fn dispatch(request: &Request, context: Context<'_>, transaction: &mut dyn Transaction) -> Result<Answer> {
    let json = match request {
        Request::Show { id, detail } => view::show(context, transaction, *id, *detail).await,
        Request::List { state, page, detail } => {
            view::list(context, transaction, state.as_deref(), *page, *detail).await
        }
        Request::Recent { state, last, limit } => {
            view::recent(context, transaction, state.as_deref(), *last, *limit).await
        }
        Request::ReviewQueue { limit } => review::queue(context, transaction, *limit).await,
        Request::Undo { ids, options } => return revert::undo(context, transaction, ids, *options).await,
        Request::Approve { id, reason } => review::approve(context, transaction, *id, reason.as_deref()).await,
        Request::Reject { ids, options, reason, is_forced } => {
            return review::reject(context, transaction, ids, *options, reason.as_deref(), *is_forced).await;
        }
    };
    json.map(|json| Answer { json, should_commit: true })
}
