//! The requests about change sets. The `undo` module answers them, through the `ChangeSets` trait.

use async_trait::async_trait;

use super::caller::Context;
use crate::db::Page;
use crate::error::Result;
use crate::rules::OnConflict;
use crate::runtime::memory::Reservation;
use crate::value::Json;

#[async_trait]
pub trait ChangeSets: Send + Sync {
    /// Runs the request in a transaction of its own. Each object in the answer has a `__typename`.
    async fn run(&self, request: &Request, context: Context<'_>) -> Result<Json>;
}

/// What the API and the commands can ask.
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

/// How much of each set is wanted. Each level costs more than the one before.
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

    /// Runs the request, and counts the rows that a query reads against `memory`. A write is not counted: it may
    /// follow one that has committed, and the GraphQL request could then not be run again.
    pub async fn run_within(&self, context: Context<'_>, memory: &Reservation) -> Result<Json> {
        let answer = context.change_sets.run(self, context);
        if self.writes() { answer.await } else { memory.count_rows(answer).await }
    }
}
