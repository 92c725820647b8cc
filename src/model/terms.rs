//! Summarizes what a change set did to each table, and combines its tables' rules into the terms of the whole set.
//!
//! Change sets store these types, so their JSON may change only with the format version.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Deferral;
use crate::event::{Op, is_default};
use crate::rules::{HoldRule, OnConflict};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TableChanges {
    /// `schema.table`
    pub name: String,
    /// How many rows were inserted, updated and deleted, in the order of `Op::ALL`.
    pub counts: [u64; 3],
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_truncated: bool,
    /// The columns that an update changed.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub columns: BTreeSet<String>,
    /// For each operation that changed only one row, that row's key, as in an event's subject.
    #[serde(skip_serializing_if = "is_default")]
    pub keys: [Option<Box<str>>; 3],
}

/// A longer key would not fit a summary's line.
const MAX_KEY_BYTES: usize = 64;

impl TableChanges {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    /// Counts a row change. `key` is called only for the first of its operation.
    pub fn add<'a>(
        &mut self,
        op: Op,
        changed: impl IntoIterator<Item = &'a str>,
        key: impl FnOnce() -> Option<String>,
    ) {
        self.counts[op as usize] += 1;
        let key = if self.count(op) == 1 { key() } else { None };
        self.keys[op as usize] = key.filter(|key| (1..=MAX_KEY_BYTES).contains(&key.len())).map(Box::from);
        for column in changed {
            if !self.columns.contains(column) {
                self.columns.insert(column.to_owned());
            }
        }
    }

    pub fn count(&self, op: Op) -> u64 {
        self.counts[op as usize]
    }

    pub fn rows(&self) -> u64 {
        self.counts.iter().sum()
    }
}

/// The strictest of the rules of a change set's tables.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CombinedRules {
    #[serde(skip)]
    pub window: Option<Duration>,
    #[serde(skip_serializing_if = "is_default")]
    pub hold: HoldRule,
    /// The set exceeds a table's `hold-over`.
    #[serde(skip_serializing_if = "is_default")]
    pub is_over_limit: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub approver_roles: BTreeSet<String>,
    pub undo_roles: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub bars_requester: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub refuses_conflicts: bool,
}

impl CombinedRules {
    /// `on_conflict` applies unless the rule has `undo-conflicts`. A truncate exceeds any `hold-over`, since the log
    /// does not say how many rows it deleted.
    pub fn add(&mut self, rule: &Deferral, changes: &TableChanges, on_conflict: OnConflict) {
        let rows = changes.count(Op::Update) + changes.count(Op::Delete);
        let is_over_limit = rule.hold_over.is_some_and(|limit| rows > limit || changes.is_truncated);
        self.window = Some(self.window.map_or(rule.window, |window| window.min(rule.window)));
        self.hold = self.hold.max(if is_over_limit { HoldRule::UntilApproved } else { rule.hold });
        self.is_over_limit |= is_over_limit;
        self.approver_roles.extend(rule.approver_role.clone().or(is_over_limit.then(|| rule.undo_role.clone())));
        self.undo_roles.insert(rule.undo_role.clone());
        self.bars_requester |= !rule.self_approve;
        self.refuses_conflicts |= rule.on_conflict.unwrap_or(on_conflict) == OnConflict::Refuse;
    }
}
