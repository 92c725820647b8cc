//! Which events a subscription selects, in a form that instances with different files can exchange and compare.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatchPattern;

use super::Subscription;
use crate::event::stable_hash;

/// The names that `event-fields` gives to columns, each after its `schema.table`.
pub type RenamedFields = BTreeSet<(String, String)>;

/// The system tables hold it as JSON.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    /// Patterns of `schema.table`. An event's table must match one in each list.
    tables: Vec<Vec<String>>,
    /// A hash of the tenants and the filter, if there are any.
    condition: Option<i64>,
    /// Those of the instance's rules. Without them, no other can find such a key or redact such a field.
    pub renamed: RenamedFields,
}

impl Subscription {
    pub fn coverage(&self, renamed: RenamedFields) -> Coverage {
        let filter = self.filter.iter().map(|filter| &*filter.source);
        let parts = Vec::from_iter(self.tenants.iter().map(String::as_str).chain(filter));
        Coverage {
            tables: self.lists.iter().map(|list| list.iter().map(ToString::to_string).collect()).collect(),
            condition: (!parts.is_empty()).then(|| stable_hash(parts)),
            renamed,
        }
    }
}

fn is_listed(list: &[String], name: &str) -> bool {
    list.iter().any(|pattern| WildMatchPattern::<'*', '\0'>::new_case_insensitive(pattern).matches(name))
}

impl Coverage {
    /// `table` is `schema.table`.
    pub fn has_table(&self, table: &str) -> bool {
        self.tables.iter().all(|list| is_listed(list, table))
    }

    /// Whether it is sure to select and understand all that `other` does. Two different filters never include each other.
    pub fn includes(&self, other: &Self) -> bool {
        // A pattern that matches the text of another matches all that the other does.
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

    fn of(lists: &[&str], condition: Option<i64>) -> Coverage {
        let tables = lists.iter().map(|list| list.split(' ').map(String::from).collect()).collect();
        Coverage { tables, condition, renamed: RenamedFields::new() }
    }

    #[test]
    fn each_includes_only_those_after_it() {
        let sink_filter = [
            of(&[], None),
            of(&["s.*"], None),
            of(&["s.*", "s.a* s.b"], None),
            of(&["s.ab s.b"], None),
            of(&["s.B"], None),
            of(&["s.b"], Some(1)),
        ];
        for (place, one) in sink_filter.iter().enumerate() {
            for (other_place, other) in sink_filter.iter().enumerate() {
                assert_eq!(one.includes(other), place <= other_place, "{place} and {other_place}");
            }
        }
        assert!(!of(&[], Some(1)).includes(&of(&[], Some(2))));
    }
}
