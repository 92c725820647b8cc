//! What is left of an event whose row's values have been erased: its key, and its attributes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::supersession::RowChange;
use super::{Event, EventOp, stable_hash};

/// The member that marks an erased JSON object. In an outbox payload its value is an `Erasure`, and in a row image `true`.
pub const ERASED: &str = "__afterword_erased";

/// It is stored, so its JSON may change only with the format version.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Erasure {
    /// Whether the whole event passed each filter that reads rows, by a hash of the filter. The key alone cannot say.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    filters: BTreeMap<i64, bool>,
}

impl Erasure {
    pub fn record(&mut self, filter: &str, has_passed: bool) {
        self.filters.insert(stable_hash([filter]), has_passed);
    }

    /// Returns `None` if no sink had this filter at the time of the erasure.
    pub fn has_passed(&self, filter: &str) -> Option<bool> {
        self.filters.get(&stable_hash([filter])).copied()
    }
}

impl Event {
    /// Returns whether the event says that its row is gone, for which the key is enough.
    pub fn removes_row(&self) -> bool {
        // An outbox event from before a change of the primary key has no subject.
        self.op == EventOp::Delete && self.relayed.is_none() || matches!(self.row_change(), Some(RowChange::Delete))
    }

    /// Returns whether an erasure has left nothing to send. A consumer would take the key alone for an empty row.
    pub fn lacks_erased_values(&self) -> bool {
        self.erasure.is_some() && !self.removes_row()
    }
}
