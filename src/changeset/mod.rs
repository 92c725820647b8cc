//! Undo, review and release. Each begins by locking the set's own row, so of any that race, one wins.

mod compare;
mod events;
mod inverses;
mod parser;
mod related;
pub mod release;
mod review;
mod rows;
mod sets;
mod undo;
mod view;

pub use view::Detail;

use crate::caller::Context;
use crate::db::{Access, Page, Target, Transaction};
use crate::error::{Error, Result};
use crate::memory::Reservation;
use crate::rules::OnConflict;
use crate::value::Json;
use crate::write;

/// What the API and the commands can ask. Each runs in a transaction of its own.
pub enum Request {
    Show {
        id: i64,
        detail: Detail,
    },
    List {
        state: Option<String>,
        page: Page,
        detail: Detail,
    },
    /// As a `List` of summaries with no total, which costs the same however many sets there are.
    Recent {
        state: Option<String>,
        last: Option<i64>,
        limit: usize,
    },
    Queue {
        limit: usize,
    },
    /// The sets go back as one, newest first.
    Undo {
        ids: Vec<i64>,
        options: UndoOptions,
    },
    Approve {
        id: i64,
        reason: Option<String>,
    },
    Reject {
        ids: Vec<i64>,
        options: UndoOptions,
        reason: Option<String>,
        is_forced: bool,
    },
}

#[derive(Clone, Copy)]
pub struct UndoOptions {
    /// Without it, the sets' `undo-conflicts` rules decide.
    pub on_conflict: Option<OnConflict>,
    /// The undo runs in full, and is then rolled back.
    pub is_dry_run: bool,
}

struct Answer {
    json: Json,
    /// Otherwise its transaction is rolled back.
    commits: bool,
}

impl Request {
    pub fn writes(&self) -> bool {
        matches!(self, Self::Undo { .. } | Self::Approve { .. } | Self::Reject { .. })
    }

    /// As `run`, and counts what a query reads in `memory`. A decision is not counted: it may follow one that has
    /// committed, and their request could then not be run again.
    pub async fn run_within(&self, context: Context<'_>, memory: &Reservation) -> Result<Json> {
        if self.writes() { self.run(context).await } else { memory.count_rows(self.run(context)).await }
    }

    /// The answer, with a `__typename` in each object.
    pub async fn run(&self, context: Context<'_>) -> Result<Json> {
        if let Self::List { page: Page { limit, .. }, .. } | Self::Recent { limit, .. } | Self::Queue { limit } = self
            && *limit > context.limits.page_rows
        {
            return Err(Error::too_large("page-rows", context.limits.page_rows, "ask for fewer sets"));
        }
        write::retrying(context, self.target(), |_| async move {
            let mut transaction = context
                .database
                .begin(if self.writes() { Access::Write } else { Access::Snapshot }, context.deadline)
                .await?;
            match self.answer(context, &mut *transaction).await {
                Ok(Answer { json, commits: true }) => transaction.commit().await.map(|()| json),
                outcome => {
                    transaction.rollback().await;
                    outcome.map(|answer| answer.json)
                }
            }
        })
        .await
    }

    fn target(&self) -> Target {
        let locked_set = match self {
            Self::Undo { ids, .. } | Self::Reject { ids, .. } => ids.iter().max(),
            Self::Approve { id, .. } => Some(id),
            Self::Show { .. } | Self::List { .. } | Self::Recent { .. } | Self::Queue { .. } => None,
        };
        Target::table("change sets").with_row(locked_set)
    }

    async fn answer(&self, context: Context<'_>, transaction: &mut dyn Transaction) -> Result<Answer> {
        let json = match self {
            Self::Show { id, detail } => view::one(context, transaction, *id, *detail).await,
            Self::List { state, page, detail } => {
                view::page(context, transaction, state.as_deref(), *page, *detail).await
            }
            Self::Recent { state, last, limit } => {
                view::recent(context, transaction, state.as_deref(), *last, *limit).await
            }
            Self::Queue { limit } => review::queue(context, transaction, *limit).await,
            Self::Undo { ids, options } => return undo::undo(context, transaction, ids, *options).await,
            Self::Approve { id, reason } => review::approve(context, transaction, *id, reason.as_deref()).await,
            Self::Reject { ids, options, reason, is_forced } => {
                return review::reject(context, transaction, ids, *options, reason.as_deref(), *is_forced).await;
            }
        };
        json.map(|json| Answer { json, commits: true })
    }
}
