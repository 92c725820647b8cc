//! Remembers a table's object id and former column names, so that log entries from before a rename can be matched to
//! the current rules and do not expose a secret column. Stored in the checkpoint.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::event::Lsn;
use crate::model::{Table, catalog};
use crate::source::CaptureSettings;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RenameHistory {
    object_id: Option<i64>,
    /// Since when that object has been this table. After two tables swap names, only the log can tell.
    since: Option<Lsn>,
    /// Maps each name that a column has ever had to the column's number.
    numbers: BTreeMap<String, i16>,
    pub key: Vec<String>,
    /// The names of all columns that have ever been hidden, encrypted or redacted.
    pub secrets: BTreeSet<String>,
}

impl RenameHistory {
    pub fn update_from_model(&mut self, settings: &CaptureSettings, table: &Table) {
        if !self.is_same_object(table) {
            (self.since, self.object_id) = (self.object_id.is_none().then_some(Lsn(0)), table.object_id);
            self.numbers.clear();
        }
        self.numbers.extend(table.columns.iter().filter_map(|column| Some((column.name.clone(), column.number?))));
        self.secrets.extend(settings.secret_columns(table).map(str::to_owned));
        if self.key.is_empty() {
            self.set_key(table);
        }
    }

    pub fn set_key(&mut self, table: &catalog::Table) {
        self.key = table.columns_at(&table.key).iter().map(|column| column.name.clone()).collect();
    }

    /// Records that the log described `logged` under this table's own name at `at`.
    pub fn observe(&mut self, logged: &catalog::Table, at: Lsn) {
        self.since = self.since.or(self.is_same_object(logged).then_some(at));
    }

    /// Returns whether `table` has this table's object id, under whatever name.
    pub fn is_same_object(&self, table: &catalog::Table) -> bool {
        self.object_id.is_some() && self.object_id == table.object_id
    }

    pub fn has_had_column(&self, name: &str) -> bool {
        self.numbers.contains_key(name)
    }

    /// Returns whether `logged`, under whatever name, was this table at that position.
    pub fn was_this_table(&self, logged: &catalog::Table, at: Lsn) -> bool {
        self.is_same_object(logged) && self.since.is_some_and(|since| since <= at)
    }

    /// Renames the columns of `logged` to their current names, which the rules use.
    pub fn rename_columns(&self, logged: &mut catalog::Table, known: &Table) {
        if !self.is_same_object(logged) || !self.is_same_object(known) {
            return;
        }
        for at in 0..logged.columns.len() {
            let name = &logged.columns[at].name;
            let now = self.numbers.get(name).and_then(|number| known.column_numbered(*number));
            if let Some(now) =
                now.filter(|now| known.column_named(name).is_none() && logged.column_named(&now.name).is_none())
            {
                logged.columns[at].name.clone_from(&now.name);
            }
        }
    }
}
