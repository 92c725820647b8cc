//! Marks: how Afterword tells the capture, through the log, that a transaction is one of its own.
//!
//! A mark is stored first, with the hash of a random token. The transaction then puts the mark's id and the token into
//! the log. The capture accepts the token once, so no other writer can forge a mark or repeat one. The JSON of these
//! types may change only with the format version.

use std::ops::RangeInclusive;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Bitmaps, Millis, Settlement};
use crate::error::{Error, Result};
use crate::event::{Lsn, OriginalEvent, WriteContext, stable_hash};

/// An undo's id is a time in milliseconds shifted by this much, and the ids of its blocks count up from it.
const BLOCK_BITS: u32 = 20;

/// The JSON that a transaction puts into the log.
#[derive(Default, Serialize, Deserialize)]
pub struct ContextMessage {
    #[serde(flatten)]
    pub context: WriteContext,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mark: Option<MarkToken>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct MarkToken {
    pub id: i64,
    secret: String,
}

impl MarkToken {
    pub fn new(id: i64) -> Result<Self> {
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).map_err(Error::internal)?;
        Ok(Self { id, secret: hex::encode(secret) })
    }

    pub fn for_undo() -> Result<Self> {
        Self::new(jiff::Timestamp::now().as_millisecond() << BLOCK_BITS)
    }

    pub fn for_ping() -> Result<Self> {
        Self::new(fastrand::i64(..0))
    }

    pub fn hash(&self) -> i64 {
        stable_hash([&*self.secret])
    }
}

/// Returns the ids that an undo's blocks can have.
pub fn blocks_of_undo(undo: i64) -> RangeInclusive<i64> {
    undo..=undo | ((1 << BLOCK_BITS) - 1)
}

pub fn undo_of_block(block: i64) -> i64 {
    block >> BLOCK_BITS << BLOCK_BITS
}

/// Above the id of every other kind of mark.
pub const FIRST_UNDO_ID: i64 = 1 << 56;

#[derive(Clone, Serialize, Deserialize)]
pub enum Purpose {
    /// The capture deletes the mark once it has recorded every earlier transaction.
    Ping,
    /// A write through the API. The mark's id becomes that of its change set.
    Write { user: Option<String>, tenant: Option<String> },
    /// An undo, which has stored this many blocks of `RestoredRow`s. Both fields are final before it commits.
    Undo { blocks: i64, settlements: Vec<Settlement> },
}

pub struct Mark {
    pub id: i64,
    pub token_hash: i64,
    pub purpose: Purpose,
    /// For these two, `None` until the capture has read the mark. The event is the first after it.
    pub commit: Option<Lsn>,
    pub event: Option<i64>,
    /// The sets of an undo have their new states, which proves that it has committed.
    pub is_applied: bool,
}

/// What the capture needs to know about a row that an undo has restored, to deal with the row's events.
#[derive(Serialize, Deserialize)]
pub struct RestoredRow {
    pub table: String,
    pub subject: String,
    /// The id of the first journal entry that the undo reverses, and its change set.
    pub first_entry: i64,
    pub set: i64,
    /// The row's events in the undone sets, newest first.
    pub events: Vec<UndoneEvent>,
    /// The row's key, and the row as the undo left it, in the form of payloads. The row is `None` if it is gone.
    pub key: String,
    pub payload: Option<String>,
    pub tenant: Option<String>,
    /// The fields that the undo changed, if the row existed both before and after it.
    pub fields: Vec<String>,
    /// The undo inserted or deleted the row, if only softly; or it gave the row back to another tenant.
    pub has_changed_existence: bool,
    pub has_changed_tenant: bool,
    /// The row was changed again after the undone sets.
    pub has_later_changes: bool,
}

#[derive(Serialize, Deserialize)]
pub struct UndoneEvent {
    pub id: i64,
    pub public_id: String,
    pub set: i64,
    pub op: String,
    pub tenant: Option<String>,
    pub original: OriginalEvent,
}

#[async_trait]
pub trait Marks: Send + Sync {
    /// Returns `false` if another mark has the id.
    async fn insert_mark(&self, token: &MarkToken, purpose: &Purpose) -> Result<bool>;

    async fn update_mark(&self, id: i64, purpose: &Purpose) -> Result<()>;

    async fn mark(&self, id: i64) -> Result<Option<Mark>>;

    /// Returns the undos that the capture has not finished with. They may be running, or have failed.
    async fn unsettled_undos(&self) -> Result<Vec<Mark>>;

    /// Deletes a mark, with all that an undo has stored under it.
    async fn delete_mark(&self, id: i64) -> Result<()>;

    /// Deletes only what the undo has stored, so that it can begin again.
    async fn delete_restored_rows(&self, undo: i64) -> Result<()>;

    /// Gives the sets of a committed undo their new states, unless the capture has done so. With `ends_holds`, also
    /// does the capture's part, for an undo that the capture will never read.
    async fn apply_undo(&self, undo: i64, settlements: &[Settlement], ends_holds: bool) -> Result<()>;

    async fn store_restored_rows(&self, block: i64, rows: Vec<RestoredRow>, bitmaps: Bitmaps) -> Result<()>;

    async fn restored_rows(&self, block: i64) -> Result<Vec<RestoredRow>>;

    /// Deletes some of the marks that the capture is past: those that it read before `position`, and any from before
    /// `time`. An undo's stays while a journal entry before it is needed. Returns whether more may be left.
    async fn prune_marks(&self, position: Lsn, time: Millis, first_needed: i64) -> Result<bool>;
}
