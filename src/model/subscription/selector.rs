//! Describes which events a subscription selects, in a form that instances can exchange and compare.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatchPattern;

use super::Subscription;
use crate::event::stable_hash;

/// The names that `event-fields` gives to columns, as pairs of `schema.table` and field name.
pub type RenamedFields = BTreeSet<(String, String)>;

/// Stored as JSON in the system tables, so the field names must not change.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventSelector {
    /// Patterns of `schema.table`. An event's table must match one in each list.
    tables: Vec<Vec<String>>,
    /// A hash of the tenants and the filter, if there are any.
    condition: Option<i64>,
    /// The fields that the instance's rules rename. Other instances cannot find a key or redact a field by such a name.
    pub renamed: RenamedFields,
}

impl Subscription {
    pub fn selector(&self, renamed: RenamedFields) -> EventSelector {
        let filter = self.filter.iter().map(|filter| &*filter.source);
        let parts = Vec::from_iter(self.tenants.iter().map(String::as_str).chain(filter));
        EventSelector {
            tables: self.lists.iter().map(|list| list.iter().map(ToString::to_string).collect()).collect(),
            condition: (!parts.is_empty()).then(|| stable_hash(parts)),
            renamed,
        }
    }
}

fn is_listed(list: &[String], name: &str) -> bool {
    list.iter().any(|pattern| WildMatchPattern::<'*', '\0'>::new_case_insensitive(pattern).matches(name))
}

impl EventSelector {
    /// Returns whether the events of `table`, given as `schema.table`, are selected.
    pub fn has_table(&self, table: &str) -> bool {
        self.tables.iter().all(|list| is_listed(list, table))
    }

    /// Returns whether this certainly selects every event that `other` does, and knows its renamed fields. Two
    /// different CEL filters never include each other.
    pub fn includes(&self, other: &Self) -> bool {
        // A pattern that matches the text of another pattern also matches every table that the other does.
        let is_implied =
            |own: &Vec<String>| other.tables.iter().any(|list| list.iter().all(|pattern| is_listed(own, pattern)));
        let has_tables = self.tables.iter().all(|own| is_listed(own, "*.*") || is_implied(own));
        let has_rows = self.condition.is_none() || self.condition == other.condition;
        has_tables && has_rows && self.renamed.is_superset(&other.renamed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selector(lists: &[&str], condition: Option<i64>) -> EventSelector {
        let tables = lists.iter().map(|list| list.split(' ').map(String::from).collect()).collect();
        EventSelector { tables, condition, renamed: RenamedFields::new() }
    }

    #[test]
    fn each_includes_only_those_after_it() {
        let widest_first = [
            selector(&[], None),
            selector(&["s.*"], None),
            selector(&["s.*", "s.a* s.b"], None),
            selector(&["s.ab s.b"], None),
            selector(&["s.B"], None),
            selector(&["s.b"], Some(1)),
        ];
        for (place, one) in widest_first.iter().enumerate() {
            for (other_place, other) in widest_first.iter().enumerate() {
                assert_eq!(one.includes(other), place <= other_place, "{place} and {other_place}");
            }
        }
        assert!(!selector(&[], Some(1)).includes(&selector(&[], Some(2))));
    }
}
