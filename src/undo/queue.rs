//! Lists the change sets that await review, oldest first.

use super::cursor::{Cursor, merge};
use super::review::{self, InScope};
use super::search::MAX_MERGED;
use super::sets::{self, ChangeSet};
use super::{Undo, summary, view};
use crate::api::caller::Context;
use crate::api::change_sets::QueuePage;
use crate::db::{Filter, Page, Transaction};
use crate::error::{Error, Result};
use crate::model::system_tables::change_sets::sets::{ID, SKIPS_REVIEW, STATE};
use crate::store::{LogSetQuery, Visibility};
use crate::value::{Json, Value};

const BATCH: Page = Page { limit: 250, offset: 0 };

struct Entry {
    set: ChangeSet,
    can_decide: bool,
}

struct Scan<'a> {
    undo: &'a Undo,
    context: Context<'a>,
    is_decidable: bool,
    /// How many entries each source has to yield, if it has as many.
    wanted: usize,
}

pub async fn list(
    undo: &Undo,
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    QueuePage { page, after, is_decidable }: &QueuePage,
) -> Result<Json> {
    if page.offset > MAX_MERGED {
        return Err(Error::too_large("offset", MAX_MERGED, "page with `after`"));
    }
    let mut cursor = Cursor::parse(after.as_deref())?;
    let scan = Scan { undo, context, is_decidable: *is_decidable, wanted: page.offset + page.limit };
    let mut of_api = Vec::new();
    if undo.has_api_sets(context) {
        for state in [sets::HELD, sets::PARTIAL] {
            of_api.extend(scan.of_api(transaction, state, cursor.api).await?);
        }
        of_api.sort_by_key(|entry| entry.set.id);
    }
    let of_log = scan.of_log(transaction, cursor.log).await?;

    let mut listed = Vec::new();
    let entries = merge(of_api, of_log, |entry| entry.set.created_at);
    for (at, Entry { set, can_decide }) in entries.into_iter().take(scan.wanted).enumerate() {
        cursor.pass(set.id);
        if at >= page.offset {
            let own = [("canDecide", Json::Bool(can_decide)), ("cursor", view::string(Some(cursor)))];
            listed.push(view::object("DeferredReviewItem", summary::members(context, &set).into_iter().chain(own)));
        }
    }
    Ok(Json::List(listed))
}

impl Scan<'_> {
    async fn of_api(
        &self,
        transaction: &mut dyn Transaction,
        state: &str,
        mut last: Option<i64>,
    ) -> Result<Vec<Entry>> {
        let model = self.context.model;
        let may_wait = [
            sets::equal(SKIPS_REVIEW, Value::Bool(false)),
            sets::equal(STATE, Value::text(state)),
            sets::reviewable_filter(self.context)?,
        ];
        let mut entries = Vec::new();
        loop {
            let filter = Filter::All([&may_wait[..], &sets::id_bounds(ID, (last, None))].concat());
            let found = sets::select(model, transaction, &filter, sets::OLDEST_FIRST, Some(BATCH), None).await?;
            last = self.add(transaction, found, &mut entries).await?;
            if last.is_none() {
                return Ok(entries);
            }
        }
    }

    async fn of_log(&self, transaction: &mut dyn Transaction, mut last: Option<i64>) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let Some(log) = &self.undo.log else { return Ok(entries) };
        loop {
            let visible = vec![Visibility::All];
            let query = LogSetQuery { visible, awaits_review: true, above_id: last, ..LogSetQuery::default() };
            let found = log.find(self.context, &query, BATCH).await?;
            last = self.add(transaction, found, &mut entries).await?;
            if last.is_none() {
                return Ok(entries);
            }
        }
    }

    /// Adds those of a batch that belong in the list. Returns the id after which to read on, if more are needed.
    async fn add(
        &self,
        transaction: &mut dyn Transaction,
        batch: Vec<ChangeSet>,
        entries: &mut Vec<Entry>,
    ) -> Result<Option<i64>> {
        let context = self.context;
        let last = batch.get(BATCH.limit - 1).map(|set| set.id);
        for set in batch {
            if entries.len() == self.wanted {
                return Ok(None);
            }
            let is_listed = set.awaits_review() && set.is_visible(context) && review::may_read_all(context, &set);
            if !is_listed || self.is_decidable && review::check_reviewer(context, &set, InScope::All).is_err() {
                continue;
            }
            let in_scope = review::in_scope(self.undo, context, transaction, &set).await?;
            let can_decide = review::check_reviewer(context, &set, in_scope).is_ok();
            if can_decide || !self.is_decidable && in_scope != InScope::None {
                entries.push(Entry { set, can_decide });
            }
        }
        Ok(last)
    }
}
