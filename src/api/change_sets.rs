//! The change set requests of the API and the CLI. The `undo` module serves them through the `ChangeSets` trait.

use async_trait::async_trait;

use super::caller::Context;
use crate::db::Page;
use crate::error::Result;
use crate::rules::OnConflict;
use crate::runtime::memory::Reservation;
use crate::value::Json;

#[async_trait]
pub trait ChangeSets: Send + Sync {
    /// Runs the request in its own transaction. Each object in the result has a `__typename`.
    async fn run(&self, request: &Request, context: Context<'_>) -> Result<Json>;
}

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
    /// Like a `List` of summaries without the total, so its cost does not grow with the number of change sets.
    Recent {
        state: Option<String>,
        last: Option<i64>,
        limit: usize,
    },
    ReviewQueue {
        limit: usize,
    },
    /// Undoes the change sets as one unit, newest first.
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
    /// If `None`, the `undo-conflicts` rules of the change sets apply.
    pub on_conflict: Option<OnConflict>,
    /// The undo runs in full, and is then rolled back.
    pub is_dry_run: bool,
}

/// How much of each change set to load. Each level costs more than the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    Summary,
    Deltas,
    Conflicts,
}

impl Request {
    pub fn writes(&self) -> bool {
        matches!(self, Self::Undo { .. } | Self::Approve { .. } | Self::Reject { .. })
    }

    /// Runs the request, and counts the rows that a query reads against `memory`. A write is not counted: running out
    /// of memory retries the whole GraphQL request, which is unsafe if an earlier write in it has committed.
    pub async fn run_within(&self, context: Context<'_>, memory: &Reservation) -> Result<Json> {
        let result = context.change_sets.run(self, context);
        if self.writes() { result.await } else { memory.count_rows(result).await }
    }
}
