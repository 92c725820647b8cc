//! Lists the rows that a stored answer shows, so that a row's values can be found without reading the answers.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::event;
use crate::model::Table;
use crate::value::{Json, Value};

/// Bounds the list. Past this, the answer counts as showing any row of the table.
const MAX_KEYS_PER_TABLE: usize = 1000;

/// For each `schema.table`, the rows' keys as in an event's subject, or `None` if the answer may show any of its rows.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ShownRows(BTreeMap<String, Option<BTreeSet<String>>>);

impl ShownRows {
    /// `key` has the values of the table's primary key.
    pub fn add<'a>(&mut self, table: &Table, key: impl Iterator<Item = &'a Value>) {
        let listed = self.0.entry(table.aggregate.clone()).or_insert_with(|| Some(BTreeSet::new()));
        let Some(keys) = listed else { return };
        keys.insert(event::subject(&Vec::from_iter(key.filter_map(Value::as_text))));
        if table.key.is_empty() || keys.len() > MAX_KEYS_PER_TABLE {
            *listed = None;
        }
    }

    /// Returns whether any table and key pass the test. The key is `None` where the answer may show any row.
    pub fn any(&self, test: impl Fn(&str, Option<&str>) -> bool) -> bool {
        self.0.iter().any(|(table, keys)| match keys {
            Some(keys) => keys.iter().any(|key| test(table, Some(key))),
            None => test(table, None),
        })
    }

    /// Adds the tables of the conflicts in a decision's result. A conflict's key omits hidden columns, so it is no use.
    pub fn add_conflicts(&mut self, result: &Json) {
        let Some(Json::List(conflicts)) = member(result, "conflicts") else { return };
        for conflict in conflicts {
            if let Some(Json::String(table)) = member(conflict, "table") {
                self.0.insert(table.clone(), None);
            }
        }
    }
}

fn member<'a>(object: &'a Json, name: &str) -> Option<&'a Json> {
    let Json::Object(members) = object else { return None };
    members.iter().find(|(known, _)| known == name).map(|(_, value)| value)
}
