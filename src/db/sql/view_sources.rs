//! Finds the tables that a view reads, on databases that expose only the view's SQL text.
//!
//! A table counts as read if the words of its name appear anywhere in the text, so no quoting or comment can hide one.
//! This may find too many tables, which only keeps the view out of the API until a rule names it.

use std::collections::HashSet;

use crate::model::catalog::{RowOrigin, Table};

pub struct SourceFinder {
    tables: Vec<Vec<String>>,
    opaque: Vec<Vec<String>>,
}

impl SourceFinder {
    /// `opaque` names the other objects through which a view can read data, such as functions and synonyms.
    pub fn new<'a>(tables: &[Table], opaque: impl IntoIterator<Item = &'a str>) -> Self {
        let tables = tables.iter().map(|table| words(&table.name).collect()).collect();
        Self { tables, opaque: opaque.into_iter().map(|name| words(name).collect()).collect() }
    }

    /// `definition` is empty if the database does not show it to this user.
    pub fn sources(&self, definition: &str) -> RowOrigin {
        let used_words: HashSet<_> = words(definition).collect();
        let is_mentioned = |name: &Vec<String>| name.iter().all(|word| used_words.contains(word));
        if definition.is_empty() || self.opaque.iter().any(is_mentioned) {
            return RowOrigin::Unknown;
        }
        RowOrigin::Tables((0..self.tables.len()).filter(|&position| is_mentioned(&self.tables[position])).collect())
    }
}

fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty()).map(str::to_lowercase)
}
