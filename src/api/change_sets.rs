//! The change set requests of the API and the CLI. The `undo` module serves them through the `ChangeSets` trait.

use async_trait::async_trait;
use jiff::Timestamp;
use jiff::tz::Offset;

use super::caller::Context;
use crate::db::Page;
use crate::error::{Error, Result};
use crate::event::Op;
use crate::rules::OnConflict;
use crate::runtime::memory::Reservation;
use crate::store::MarkToken;
use crate::value::{Json, temporal};

#[async_trait]
pub trait ChangeSets: Send + Sync {
    /// Runs the request in its own transaction. Each object in the result has a `__typename`.
    async fn run(&self, request: &Request, context: Context<'_>) -> Result<Json>;

    /// Stores the mark that makes a write's change set from the log the caller's own. The mark's id is the set's.
    async fn reserve_log_set(&self, context: Context<'_>) -> Result<MarkToken>;
}

pub enum Request {
    Show {
        id: i64,
        detail: Detail,
        /// Shows only the first deltas. Without this, a set that exceeds `response-rows` is an error.
        max_deltas: Option<usize>,
    },
    List {
        selector: SetSelector,
        /// Waits until every transaction that has committed has its set.
        catches_up: bool,
        page: Page,
        detail: Detail,
    },
    /// One bounded step of a search, whose cost does not grow with the number of change sets.
    Browse {
        selector: SetSelector,
        /// The `next` of the step before.
        before: Option<String>,
        limit: usize,
    },
    ReviewQueue(QueuePage),
    /// Undoes the change sets as one unit, newest first.
    Undo {
        ids: Vec<i64>,
        /// A table and a key: only this row is restored.
        row: Option<(String, String)>,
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

pub struct QueuePage {
    pub page: Page,
    /// The `cursor` of the entry after which the list begins.
    pub after: Option<String>,
    /// Lists only the sets that the caller may approve or reject.
    pub is_decidable: bool,
}

/// A change set must match every field that is set.
#[derive(Clone, Default, PartialEq)]
pub struct SetSelector {
    pub state: Option<String>,
    /// `table` or `schema.table`.
    pub table: Option<String>,
    /// A row's key in that table, as in an event's subject.
    pub key: Option<String>,
    pub op: Option<Op>,
    pub actor: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub txid: Option<String>,
    pub min_rows: Option<u64>,
}

impl SetSelector {
    pub fn parse_op(name: &str) -> Result<Op> {
        let op = Op::ALL.into_iter().find(|op| op.as_str().eq_ignore_ascii_case(name));
        op.ok_or_else(|| Error::bad_input("`op` is `insert`, `update` or `delete`"))
    }

    pub fn parse_time(text: &str) -> Result<Timestamp> {
        let time = temporal::to_utc(text).and_then(|time| Offset::UTC.to_timestamp(time).ok());
        time.ok_or_else(|| Error::bad_input("`since` and `until` take a time such as 2026-07-11T22:00:00Z"))
    }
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
