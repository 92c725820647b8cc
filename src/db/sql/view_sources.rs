//! Finds the tables that a view reads, for databases that show only its definition.
//!
//! A table counts as read if the words of its name appear anywhere in the text. That can name too many tables, which
//! only leaves the view out until a rule names it, but no way of quoting or commenting can make it miss one.

use std::collections::HashSet;

use crate::model::catalog::{Sources, Table};

pub struct SourceFinder {
    tables: Vec<Vec<String>>,
    opaque: Vec<Vec<String>>,
}

impl SourceFinder {
    /// `opaque` names what a view can read through besides the tables, such as functions and synonyms.
    pub fn new<'a>(tables: &[Table], opaque: impl IntoIterator<Item = &'a str>) -> Self {
        let tables = tables.iter().map(|table| words(&table.name).collect()).collect();
        Self { tables, opaque: opaque.into_iter().map(|name| words(name).collect()).collect() }
    }

    /// The definition is empty where the database withholds it.
    pub fn sources(&self, definition: &str) -> Sources {
        let present: HashSet<_> = words(definition).collect();
        let is_mentioned = |name: &Vec<String>| name.iter().all(|word| present.contains(word));
        if definition.is_empty() || self.opaque.iter().any(is_mentioned) {
            return Sources::Unknown;
        }
        Sources::Tables((0..self.tables.len()).filter(|&position| is_mentioned(&self.tables[position])).collect())
    }
}

fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty()).map(str::to_lowercase)
}
