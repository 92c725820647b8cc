//! A consumer that keeps a copy of tables, as the manual describes one.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Map, Value};

use super::op;

#[derive(Default)]
pub struct Consumer {
    /// The subject of each event id received.
    seen: HashMap<String, Value>,
    /// The rows, by table and subject.
    pub tables: HashMap<String, BTreeMap<String, Map<String, Value>>>,
    sequences: HashMap<(String, String), String>,
    /// For each table in a resync, the subjects that were read or changed since its begin.
    resyncs: HashMap<String, HashSet<String>>,
}

impl Consumer {
    /// Applies the events, and returns those that were not duplicates.
    pub fn apply(&mut self, mut events: Vec<Value>) -> Vec<Value> {
        events.retain(|event| self.apply_one(event));
        events
    }

    fn apply_one(&mut self, event: &Value) -> bool {
        let text = |name: &str| event[name].as_str().unwrap_or_default().to_owned();
        if let Some(earlier) = self.seen.insert(text("id"), event["subject"].clone()) {
            assert_eq!(earlier, event["subject"], "two events share the id of {event}");
            return false;
        }
        let (table, subject) = (text("source").rsplit('.').next().unwrap().to_owned(), text("subject"));
        let earlier = self.sequences.insert((table.clone(), subject.clone()), text("sequence"));
        assert!(earlier < Some(text("sequence")), "the sequence went from {earlier:?} to that of {event}");
        let rows = self.tables.entry(table.clone()).or_default();
        match op(event) {
            "truncate" => rows.clear(),
            "purge" => {
                rows.retain(|_, row| !event["data"]["bounds"].as_array().unwrap().iter().all(|it| is_within(row, it)))
            }
            "resync-begin" => _ = self.resyncs.insert(table, HashSet::new()),
            "resync-end" => {
                let present = self.resyncs.remove(&table).expect("an end follows its begin");
                rows.retain(|subject, _| present.contains(subject));
            }
            "delete" => _ = rows.remove(&subject),
            "compensate" if event["compensatedop"] == "insert" => _ = rows.remove(&subject),
            other => {
                self.resyncs.get_mut(&table).into_iter().for_each(|present| _ = present.insert(subject.clone()));
                let row = rows.entry(subject).or_default();
                row.retain(|_, _| other == "update" || event["compensatedop"] == "update");
                row.extend(event["data"].as_object().unwrap().clone());
            }
        }
        true
    }

    /// Returns the sorted rows, each as the values of `columns` joined by `|`.
    pub fn rows(&self, table: &str, columns: &[&str]) -> Vec<String> {
        let cell = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
        let row = |row: &Map<_, _>| {
            Vec::from_iter(columns.iter().map(|it| cell(row.get(*it).unwrap_or(&Value::Null)))).join("|")
        };
        let mut rows = Vec::from_iter(self.tables.get(table).into_iter().flat_map(BTreeMap::values).map(row));
        rows.sort();
        rows
    }
}

fn is_within(row: &Map<String, Value>, bound: &Value) -> bool {
    let values = Vec::from_iter(bound["columns"].as_array().unwrap().iter().map(|name| &row[name.as_str().unwrap()]));
    let compare = |other: &Value| {
        let pairs = values.iter().zip(other.as_array()?);
        let order = pairs.map(|(a, b)| a.as_i64().cmp(&b.as_i64()).then(a.as_str().cmp(&b.as_str())));
        Some(order.fold(Ordering::Equal, Ordering::then))
    };
    match bound["in"].as_array() {
        Some(listed) => listed.iter().any(|other| compare(other) == Some(Ordering::Equal)),
        None => {
            compare(&bound["from"]).is_none_or(Ordering::is_ge) && compare(&bound["to"]).is_none_or(Ordering::is_lt)
        }
    }
}
