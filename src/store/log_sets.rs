//! The change sets that come from the log, and the holds in which their events wait.
//!
//! Times are in microseconds since 1970. The JSON of these types may change only with the format version.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Bitmap, Bitmaps, Member};
use crate::db::Page;
use crate::error::{Error, Result};
use crate::event::{Lsn, Op};
use crate::model::system_tables::change_sets::sets::UNDONE;
use crate::model::{CombinedRules, TableChanges, catalog};
use crate::value::Row;

/// An id is a time in microseconds since 2020, so the capture can assign the same one again after a crash, with no
/// query. The ids of the API's own change sets are below this range, or above it after a failover.
pub const LOG_SET_IDS: Range<i64> = 100_000_000_000_000..1_700_000_000_000_000;
const MICROS_BEFORE_2020: i64 = 1_577_836_800_000_000;

/// The `LogSet::release_at` of a set that awaits review.
pub const AFTER_REVIEW: i64 = i64::MAX;

/// Returns the id for a transaction that committed at this time. It is even; a write through the API gets an odd one.
pub fn log_set_id(micros: i64) -> i64 {
    micros.saturating_sub(MICROS_BEFORE_2020).clamp(LOG_SET_IDS.start, LOG_SET_IDS.end) & !1
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LogSet {
    pub id: i64,
    pub commit: Lsn,
    /// The set's entries in the journal lie between these ids, among others.
    pub first_event: i64,
    pub last_event: i64,
    pub created_at: i64,
    pub expires_at: i64,
    /// When the set's hold ends, while it has one.
    pub release_at: Option<i64>,
    /// A set without a hold stays `held` here after its window has closed, which saves a write for each set.
    pub state: String,
    pub requester: Option<String>,
    pub tenant: Option<String>,
    pub txid: Option<String>,
    pub details: SetDetails,
    #[serde(default)]
    pub decisions: Decisions,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SetDetails {
    /// The set is a write through the API, and belongs to its `requester` and `tenant`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_owned: bool,
    /// The revision of the schema history whose names `tables` uses.
    pub revision: i64,
    pub tables: Vec<TableChanges>,
    /// The `hash_name` of each table that has been renamed.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub hash_names: BTreeMap<String, String>,
    pub rules: CombinedRules,
    /// The reason that the writer declared.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Why the set cannot be undone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
}

impl LogSet {
    pub fn row_count(&self) -> u64 {
        self.details.tables.iter().map(TableChanges::rows).sum()
    }
}

/// A review or an undo of a change set, whether from the API or from the log.
#[derive(Clone, Serialize, Deserialize)]
pub struct Decision {
    /// `approved`, `rejected`, `force-rejected` or `undone`.
    pub name: String,
    pub by: Option<String>,
    pub reason: Option<String>,
    pub at: Option<i64>,
    /// Some of the set's rows did not go back.
    #[serde(default)]
    pub is_partial: bool,
}

impl Decision {
    pub fn is_review(&self) -> bool {
        self.name != UNDONE
    }

    pub fn to_line(&self) -> Result<String> {
        Ok(serde_json::to_string(self).map_err(Error::internal)? + "\n")
    }
}

/// A set's decisions, oldest first. Each is stored as one line of JSON, so that SQL can append it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Decisions(pub Vec<Decision>);

impl Decisions {
    pub fn parse(lines: &str) -> Option<Self> {
        lines.lines().map(|line| serde_json::from_str(line).ok()).collect::<Option<_>>().map(Self)
    }

    pub fn last_review(&self) -> Option<&Decision> {
        self.0.iter().rfind(|decision| decision.is_review())
    }
}

/// What an undo, a decision or the end of a window does to some sets.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settlement {
    pub sets: Vec<i64>,
    pub state: String,
    pub decision: Option<Decision>,
    /// `None` if the sets stay open, and keep their holds.
    pub outcome: Option<HoldOutcome>,
}

/// A queue of events in the journal that wait for a change set: its own, and later ones of the same keys.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hold {
    /// The id of the set's first event in the queue, so that holds sort in the order of the log.
    pub id: i64,
    pub set: i64,
    pub outcome: Option<HoldOutcome>,
}

/// What becomes of a set's own events when its hold ends. The numbers are stored.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum HoldOutcome {
    Released = 1,
    Suppressed = 2,
}

/// What the capture stores together with a checkpoint, besides the journal.
#[derive(Default)]
pub struct SetWrites {
    /// Of two with the same id, the later replaces the earlier.
    pub sets: Vec<LogSet>,
    pub bitmaps: Bitmaps,
    /// Each hold that begins or ends, by id.
    pub holds: BTreeMap<i64, Hold>,
    /// By hold, how many events have joined its queue, less those that were suppressed in it.
    pub queued: BTreeMap<i64, i64>,
    /// The holds whose queues have been emptied.
    pub emptied: Vec<i64>,
    /// By id, each mark that was read, with its transaction and the id of the next event.
    pub marks: BTreeMap<i64, (Lsn, i64)>,
    pub answered_pings: Vec<i64>,
    /// The undos whose events have all been suppressed or compensated.
    pub undos: Vec<(i64, Vec<Settlement>)>,
    /// Each row has the columns of `HistoryColumn::WRITTEN_WITH_SET`.
    pub history: Vec<(Arc<catalog::Table>, Row)>,
}

impl SetWrites {
    pub fn is_empty(&self) -> bool {
        let Self { sets, bitmaps, holds, queued, emptied, marks, answered_pings, undos, history } = self;
        let of_holds = holds.len() + queued.len() + emptied.len();
        sets.len() + bitmaps.0.len() + of_holds + marks.len() + answered_pings.len() + undos.len() + history.len() == 0
    }
}

/// A set must match every part that is given.
#[derive(Clone, Default)]
pub struct LogSetQuery {
    /// The set must be visible in one of these ways.
    pub visible: Vec<Visibility>,
    pub ids: Option<Vec<i64>>,
    pub above_id: Option<i64>,
    pub below_id: Option<i64>,
    /// The set has one of these holds, and that has not ended.
    pub holds: Option<Vec<i64>>,
    /// The state, with the time at which to decide whether a window has closed.
    pub state: Option<(String, i64)>,
    pub awaits_review: bool,
    /// A table's `hash_name`.
    pub table: Option<String>,
    pub op: Option<Op>,
    pub key: Option<Member>,
    pub requester: Option<String>,
    pub txid: Option<String>,
    pub since: Option<i64>,
    pub until: Option<i64>,
    pub min_rows: Option<u64>,
}

impl LogSetQuery {
    /// Returns whether an index other than the primary key finds the matching sets.
    pub fn is_indexed(&self) -> bool {
        self.key.is_some() || self.awaits_review || self.min_rows > Some(1)
    }
}

#[derive(Clone)]
pub enum Visibility {
    All,
    /// The sets of other programs whose undo roles are all among these.
    UndoRoles(Vec<String>),
    /// The API's sets of this tenant that have this requester, or one of the tables with these `hash_name`s.
    Owned {
        tenant: Option<String>,
        requester: Option<String>,
        tables: Vec<String>,
    },
}

#[async_trait]
pub trait LogSets: Send + Sync {
    /// Returns a page of the matching sets, newest first, or oldest first if they await review.
    async fn find_sets(&self, query: &LogSetQuery, page: Page) -> Result<Vec<LogSet>>;

    async fn count_sets(&self, query: &LogSetQuery) -> Result<u64>;

    /// Returns the set of the transaction that committed at this position and time.
    async fn set_of_commit(&self, commit: Lsn, micros: i64) -> Result<Option<LogSet>>;

    /// Returns some of the sets whose holds have ended by this time.
    async fn due_for_release(&self, now: i64) -> Result<Vec<i64>>;

    async fn settle_sets(&self, settlement: &Settlement) -> Result<()>;

    /// Deletes some of the sets that were settled before `cutoff`, from the id `from` on.
    async fn prune_sets(&self, cutoff: i64, from: i64) -> Result<super::Pruned>;

    /// Returns the first journal entry that a set or a hold needs.
    async fn first_needed_event(&self) -> Result<Option<i64>>;

    async fn has_holds(&self) -> Result<bool>;

    /// Returns some of the holds that have ended, and whose queues are yet to be emptied.
    async fn ended_holds(&self) -> Result<Vec<Hold>>;

    /// Returns those of these holds that have not ended.
    async fn lasting_holds(&self, ids: &[i64]) -> Result<Vec<Hold>>;

    /// Returns the next words of the holds' queues, from that of the event `from` on. No word is cut short.
    async fn queued_events(&self, holds: &[i64], from: i64) -> Result<Bitmaps>;

    /// Returns the words in which the members would be, for each of these owners.
    async fn bitmap_words(&self, kind: Bitmap, members: &[Member], owners: RangeInclusive<i64>) -> Result<Bitmaps>;
}
