//! Undo, review and release. Each begins by locking the set's own row, so of any that race, one wins.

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
    /// Otherwise its transaction is rolled back.
    commits: bool,
}

pub struct Undo;

#[async_trait]
impl ChangeSets for Undo {
    async fn run(&self, request: &Request, context: Context<'_>) -> Result<Json> {
        if let Request::List { page: Page { limit, .. }, .. } | Request::Recent { limit, .. } | Request::Queue { limit } =
            request
            && *limit > context.limits.page_rows
        {
            return Err(Error::too_large("page-rows", context.limits.page_rows, "ask for fewer sets"));
        }
        write::retrying(context, target(request), |_| async move {
            let mut transaction = context
                .database
                .begin(if request.writes() { Access::Write } else { Access::ConsistentRead }, context.deadline)
                .await?;
            match answer(request, context, &mut *transaction).await {
                Ok(Answer { json, commits: true }) => transaction.commit().await.map(|()| json),
                outcome => {
                    transaction.rollback().await;
                    outcome.map(|answer| answer.json)
                }
            }
        })
        .await
    }
}

fn target(request: &Request) -> Target {
    let locked_set = match request {
        Request::Undo { ids, .. } | Request::Reject { ids, .. } => ids.iter().max(),
        Request::Approve { id, .. } => Some(id),
        Request::Show { .. } | Request::List { .. } | Request::Recent { .. } | Request::Queue { .. } => None,
    };
    Target::table("change sets").with_row(locked_set)
}

async fn answer(request: &Request, context: Context<'_>, transaction: &mut dyn Transaction) -> Result<Answer> {
    let json = match request {
        Request::Show { id, detail } => view::one(context, transaction, *id, *detail).await,
        Request::List { state, page, detail } => {
            view::page(context, transaction, state.as_deref(), *page, *detail).await
        }
        Request::Recent { state, last, limit } => {
            view::recent(context, transaction, state.as_deref(), *last, *limit).await
        }
        Request::Queue { limit } => review::queue(context, transaction, *limit).await,
        Request::Undo { ids, options } => return revert::undo(context, transaction, ids, *options).await,
        Request::Approve { id, reason } => review::approve(context, transaction, *id, reason.as_deref()).await,
        Request::Reject { ids, options, reason, is_forced } => {
            return review::reject(context, transaction, ids, *options, reason.as_deref(), *is_forced).await;
        }
    };
    json.map(|json| Answer { json, commits: true })
}
