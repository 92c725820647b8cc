//! Searches the change sets in steps, newest first, so that the cost of a call does not grow with their number.

use std::cmp::Reverse;

use jiff::{SignedDuration, Timestamp};

use super::cursor::{Cursor, merge};
use super::search::Search;
use super::sets::{self, ChangeSet};
use super::{Undo, summary, view};
use crate::api::caller::Context;
use crate::api::change_sets::SetSelector;
use crate::db::{Filter, Page, Transaction};
use crate::error::Result;
use crate::model::system_tables::change_sets::sets::ID;
use crate::store::{LogSetQuery, Visibility};
use crate::value::Json;

/// How many sets of each kind one step examines.
const STEP: usize = 10_000;
/// Ids follow time only roughly, so a search for `since` goes on until the sets are this much older.
const MAX_DISORDER: SignedDuration = SignedDuration::from_hours(24);

enum Item {
    Match(ChangeSet),
    /// The oldest set that the step has examined, where older ones may match.
    End(ChangeSet),
}

impl Item {
    fn set(&self) -> &ChangeSet {
        let (Self::Match(set) | Self::End(set)) = self;
        set
    }
}

/// How many of the newest sets of one kind a step examines. A few usually fill the page, and finding the end of a whole
/// `STEP` would then cost more than the page.
struct Examined {
    count: usize,
    wanted: usize,
}

impl Examined {
    fn first(page: Page) -> Self {
        Self { count: STEP.min(2 * page.limit), wanted: page.limit }
    }

    /// Selects the oldest of the examined sets.
    fn last(&self) -> Page {
        Page { limit: 1, offset: self.count - 1 }
    }

    /// Returns the step's items, or `None` if it has to be repeated with more sets.
    fn finish(&mut self, found: Vec<ChangeSet>, end: Option<ChangeSet>, since: Option<Timestamp>) -> Option<Vec<Item>> {
        if found.len() < self.wanted && end.is_some() && self.count < STEP {
            self.count = STEP;
            return None;
        }
        let is_past_since = |end: &ChangeSet| {
            since.zip(end.created_at).is_some_and(|(since, time)| since.duration_since(time) > MAX_DISORDER)
        };
        Some(found.into_iter().map(Item::Match).chain(end.filter(|end| !is_past_since(end)).map(Item::End)).collect())
    }
}

/// Returns up to `limit` matching `sets`, and the cursor of the `next` step unless the search is complete. A step that
/// ends before it has enough sets says how far back it has `searchedTo`.
pub async fn step(
    undo: &Undo,
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    selector: &SetSelector,
    (mut cursor, limit): (Cursor, usize),
) -> Result<Json> {
    let model = context.model;
    let search = Search::new(undo, context, selector)?;
    let page = Page { limit: limit + 1, offset: 0 };
    let mut of_api = Vec::new();
    if search.has_api {
        let mut examined = Examined::first(page);
        of_api = loop {
            let mut indexed = sets::id_bounds(ID, (None, cursor.api));
            indexed.extend(search.state_filter());
            let (indexed, order) = (Filter::All(indexed), search.api_order());
            let end = sets::select(model, transaction, &indexed, order, Some(examined.last()), None).await?.pop();
            let filter = search.api_filter((end.as_ref().map(|end| end.id - 1), cursor.api))?;
            let found = sets::select(model, transaction, &filter, order, Some(page), None).await?;
            if let Some(items) = examined.finish(found, end, selector.since) {
                break items;
            }
        };
    }
    let mut of_log = Vec::new();
    if let Some((log, query)) = undo.log.as_ref().zip(search.log) {
        let mut examined = Examined::first(page);
        of_log = loop {
            let mut end = None;
            if !query.is_indexed() {
                let all =
                    LogSetQuery { visible: vec![Visibility::All], below_id: cursor.log, ..LogSetQuery::default() };
                end = log.find(context, &all, examined.last()).await?.pop();
            }
            let above_id = end.as_ref().map(|end| end.id - 1);
            let found =
                log.find(context, &LogSetQuery { above_id, below_id: cursor.log, ..query.clone() }, page).await?;
            if let Some(items) = examined.finish(found, end, selector.since) {
                break items;
            }
        };
    }

    let mut listed = Vec::new();
    let mut next = None;
    let mut searched_to = None;
    for item in merge(of_log, of_api, |item| Reverse(item.set().created_at)) {
        if listed.len() == limit {
            next = Some(cursor);
            break;
        }
        cursor.pass(item.set().id);
        match item {
            Item::Match(set) => listed.push(summary::without_deltas(context, &set)),
            Item::End(set) => {
                next = Some(cursor);
                searched_to = set.created_at;
                break;
            }
        }
    }
    let members =
        [("sets", Json::List(listed)), ("next", view::string(next)), ("searchedTo", view::string(searched_to))];
    Ok(view::object("ChangeSetSearch", members))
}
