//! A position in a list that merges the change sets of the API with those from the log.

use std::fmt;

use crate::error::{Error, Result, excerpt};
use crate::store::LOG_SET_IDS;

/// The id of the last set of each kind that has been passed. Each kind is listed in the order of its ids, which follow
/// time only roughly, so a time could not tell where to continue.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    pub api: Option<i64>,
    pub log: Option<i64>,
}

impl Cursor {
    /// `None` is the start of the list.
    pub fn parse(text: Option<&str>) -> Result<Self> {
        let mut cursor = Self::default();
        for id in text.into_iter().flat_map(|text| text.split(',')) {
            cursor.pass(id.parse().map_err(|_| Error::bad_input(format!("`{}` is not a cursor", excerpt(id))))?);
        }
        Ok(cursor)
    }

    pub fn pass(&mut self, id: i64) {
        let position = if LOG_SET_IDS.contains(&id) { &mut self.log } else { &mut self.api };
        *position = Some(id);
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.api.iter().chain(&self.log).map(i64::to_string)).join(","))
    }
}

/// Merges two lists by `key`, lowest first, and keeps the order within each. Of equal items, those of `first` lead.
pub fn merge<T, K: Ord>(first: Vec<T>, second: Vec<T>, key: impl Fn(&T) -> K) -> Vec<T> {
    let mut lists = [first, second].map(|list| list.into_iter().peekable());
    let lowest = || {
        let heads = lists.iter_mut().filter_map(|list| Some((key(list.peek()?), list)));
        heads.min_by(|(a, _), (b, _)| a.cmp(b))?.1.next()
    };
    std::iter::from_fn(lowest).collect()
}
