//! Finds the change sets that a caller may see, among those of the API and those from the log.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::Undo;
use super::cursor::merge;
use super::sets::{self, ChangeSet, IdBounds};
use super::view::{self, DeltaLimit, can_see_table};
use crate::api::caller::Context;
use crate::api::change_sets::{Detail, SetSelector};
use crate::db::{Comparison, Filter, Fold, Page, RowSource, Sort, Transaction};
use crate::error::{Code, Error, Result, excerpt};
use crate::event::split_subject;
use crate::model::Table;
use crate::model::system_tables::change_sets::sets::{CREATED_AT, ID, REQUESTER, STATE};
use crate::model::system_tables::change_sets::{deltas, terms};
use crate::problem::suggest;
use crate::store::{LogSetQuery, Member, Visibility};
use crate::value::{Json, Value};

/// Where both kinds of set exist, a page is merged in memory from all the sets up to its end.
pub const MAX_MERGED: usize = 100_000;
/// Each role nests the SQL of a search one level deeper.
const MAX_ROLES: usize = 32;

/// Matches the sets of the caller's tenant that they requested, or that contain a row which they may read.
fn visibility_filter(context: Context, ids: IdBounds) -> Result<Filter> {
    let mut unscoped = Vec::new();
    let mut scoped = Vec::new();
    let mut is_restricted = false;
    for table in context.model.tables.iter().filter(|table| table.history_of.is_none()) {
        let names = Vec::from_iter(table.all_names().map(Value::text));
        match context.caller.images_in_row_scope(table, [deltas::BEFORE, deltas::AFTER]) {
            Ok(scope) if can_see_table(context, table) && scope.is_empty() => {
                unscoped.extend(names);
                continue;
            }
            Ok(scope) if can_see_table(context, table) => {
                scoped.push(Filter::All([Filter::In(deltas::TABLE, names)].into_iter().chain(scope).collect()));
            }
            _ => {}
        }
        is_restricted = true;
    }
    let mut all = vec![sets::tenant_filter(context)];
    if is_restricted {
        scoped.push(Filter::In(deltas::TABLE, unscoped));
        let from = Box::new(sets::system_tables(context.model)?.deltas.clone());
        let mut of_delta = sets::id_bounds(deltas::SET, ids);
        of_delta.push(Filter::Any(scoped));
        let has_row =
            Filter::ReferencedBy { column: ID, from, by: deltas::SET, filter: Box::new(Filter::All(of_delta)) };
        let is_own = context.caller.user.as_deref().map(|user| sets::equal(REQUESTER, Value::text(user)));
        all.push(Filter::Any(is_own.into_iter().chain([has_row]).collect()));
    }
    Ok(Filter::All(all))
}

/// Returns the table that a user named. One that the caller may not know of gets the same error as an unknown one.
pub fn find_table<'a>(context: Context<'a>, name: &str) -> Result<&'a Table> {
    let Context { model, caller, .. } = context;
    let may_undo = |table: &Table| {
        table.log_deferral.as_ref().is_some_and(|it| caller.is_tenantless && caller.has_role(&it.undo_role))
    };
    let may_know = |table: &&Table| can_see_table(context, table) || may_undo(table);
    let table = [name, name.trim()].into_iter().find_map(|name| model.find_table(name).filter(may_know));
    table.ok_or_else(|| {
        // The names are compared as the user writes them, with or without the default schema.
        let omitted = if name.contains('.') { String::new() } else { format!("{}.", model.default_schema) };
        let known = model.tables.iter().filter(may_know).filter(|table| table.history_of.is_none());
        let hint = suggest(name.trim(), known.map(|it| it.aggregate.strip_prefix(&omitted).unwrap_or(&it.aggregate)));
        Error::bad_input(format!("the caller has no table `{}`: {hint}", excerpt(name)))
    })
}

/// A selector, checked and translated for each kind of set.
pub struct Search<'a> {
    context: Context<'a>,
    selector: &'a SetSelector,
    table: Option<&'a Table>,
    /// A set of the API can match.
    pub has_api: bool,
    /// `None` if there are no sets from the log.
    pub log: Option<LogSetQuery>,
}

impl<'a> Search<'a> {
    pub fn new(undo: &Undo, context: Context<'a>, selector: &'a SetSelector) -> Result<Self> {
        let table = selector.table.as_deref().map(|name| find_table(context, name)).transpose()?;
        if selector.key.is_some() && table.is_none() {
            return Err(Error::bad_input("a search by key also needs its table"));
        }
        // A search must not confirm a guess at what the caller may not read.
        let caller = context.caller;
        let mut visible =
            context.model.tables.iter().filter(|it| it.undo_rule().is_some() && can_see_table(context, it));
        let may_know_actor = selector.actor.is_none()
            || selector.actor == caller.user
            || visible.all(|it| caller.may_know_writers(it).is_ok());
        let may_know_row = table.is_none_or(|table| {
            let is_readable =
                |&column: &usize| !table.would_reveal(column) && caller.may_read_column(table, column).is_ok();
            can_see_table(context, table) && (selector.key.is_none() || table.key.iter().all(is_readable))
        });
        let includes_own = may_know_actor && may_know_row;
        let has_api = undo.has_api_sets(context) && includes_own && selector.txid.is_none();
        let log = undo.log.as_ref().map(|_| log_query(context, selector, table, includes_own));
        Ok(Self { context, selector, table, has_api, log })
    }

    /// The state is tested as a range, and `api_order` sorts by it, so that only the index by state and id fits. For an
    /// equality, PostgreSQL's generic plan reads the primary key backwards, through every settled set.
    pub fn state_filter(&self) -> Option<Filter> {
        let state = self.selector.state.as_deref()?;
        let bound = |comparison| Filter::Compare(STATE, comparison, Value::text(state));
        Some(Filter::All(vec![bound(Comparison::AtLeast), bound(Comparison::AtMost)]))
    }

    /// Newest first.
    pub fn api_order(&self) -> &'static [Sort] {
        const BY_STATE: &[Sort] =
            &[Sort { column: STATE, is_descending: true }, Sort { column: ID, is_descending: true }];
        if self.selector.state.is_some() { BY_STATE } else { &BY_STATE[1..] }
    }

    /// Each subquery repeats the bounds, since a planner may run it first.
    pub fn api_filter(&self, ids: IdBounds) -> Result<Filter> {
        let Self { context, selector, table, .. } = *self;
        let system_tables = sets::system_tables(context.model)?;
        let mut all = sets::id_bounds(ID, ids);
        all.push(visibility_filter(context, ids)?);
        all.extend(self.state_filter());
        all.extend(selector.actor.as_deref().map(|actor| sets::equal(REQUESTER, Value::text(actor))));
        all.extend(selector.since.map(|time| Filter::Compare(CREATED_AT, Comparison::AtLeast, Value::timestamp(time))));
        all.extend(selector.until.map(|time| Filter::Compare(CREATED_AT, Comparison::Less, Value::timestamp(time))));
        if let Some(rows) = selector.min_rows.filter(|rows| *rows > 1) {
            let bounds = [(Comparison::Greater, 1), (Comparison::AtLeast, rows.min(i64::MAX as u64).cast_signed())];
            let bounds = bounds.map(|(test, rows)| Filter::Compare(terms::ROW_COUNT, test, Value::Int(rows)));
            let filter = Box::new(Filter::All([&bounds[..], &sets::id_bounds(terms::SET, ids)].concat()));
            all.push(Filter::ReferencedBy {
                column: ID,
                from: Box::new(system_tables.terms.clone()),
                by: terms::SET,
                filter,
            });
        }
        let mut of_delta = Vec::from_iter(selector.op.map(|op| sets::equal(deltas::OP, Value::text(op.as_str()))));
        if let Some(table) = table {
            of_delta.push(Filter::In(deltas::TABLE, table.all_names().map(Value::text).collect()));
            of_delta.extend(context.caller.images_in_row_scope(table, [deltas::BEFORE, deltas::AFTER])?);
            of_delta.extend(selector.key.as_deref().map(|subject| key_filter(table, subject)));
        }
        if !of_delta.is_empty() {
            of_delta.extend(sets::id_bounds(deltas::SET, ids));
            let filter = Box::new(Filter::All(of_delta));
            all.push(Filter::ReferencedBy {
                column: ID,
                from: Box::new(system_tables.deltas.clone()),
                by: deltas::SET,
                filter,
            });
        }
        Ok(Filter::All(all))
    }
}

/// Matches the deltas of the row that has this subject.
fn key_filter(table: &Table, subject: &str) -> Filter {
    let Some(values) = split_subject(subject, table.key.len()) else { return Filter::EVERYTHING.clone().negated() };
    let equals = |(&column, text): (&usize, String)| {
        let member = Some(table.columns[column].name.clone());
        Filter::Folded { column: deltas::KEY, member, fold: Fold::TrailingSpaces, text }
    };
    Filter::All(table.key.iter().zip(values).map(equals).collect())
}

/// Returns the ways in which the caller may see sets from the log.
pub fn log_visibility(context: Context, includes_own: bool) -> Vec<Visibility> {
    let Context { model, caller, .. } = context;
    let is_unscoped = |table: &&Table| can_see_table(context, table) && matches!(caller.row_scope_in(table), Ok(None));
    let own = includes_own.then(|| Visibility::Owned {
        tenant: context.tenant().map(String::from),
        requester: caller.user.clone(),
        tables: model.logged_tables().filter(is_unscoped).map(|table| table.hash_name().to_owned()).collect(),
    });
    // A set stores its roles as the rules spelled them.
    let spelled = model
        .log_deferrals()
        .map(|(_, rule)| &rule.undo_role)
        .chain(&caller.roles)
        .filter(|role| caller.has_role(role));
    let mut seen = HashSet::new();
    let roles = spelled.filter(|role| seen.insert(*role)).take(MAX_ROLES).cloned().collect();
    own.into_iter().chain(caller.is_tenantless.then_some(Visibility::UndoRoles(roles))).collect()
}

fn log_query(context: Context, selector: &SetSelector, table: Option<&Table>, includes_own: bool) -> LogSetQuery {
    LogSetQuery {
        visible: log_visibility(context, includes_own),
        state: selector.state.clone().map(|state| (state, context.now.as_microsecond())),
        table: table.map(|table| table.hash_name().to_owned()),
        op: selector.op,
        key: table.zip(selector.key.as_deref()).map(|(table, key)| Member::key(table.hash_name(), key)),
        requester: selector.actor.clone(),
        txid: selector.txid.clone(),
        since: selector.since.map(|time| time.as_microsecond()),
        until: selector.until.map(|time| time.as_microsecond()),
        min_rows: selector.min_rows,
        ..LogSetQuery::default()
    }
}

/// Returns a set that the caller could list, or reviews.
pub async fn find(undo: &Undo, context: Context<'_>, transaction: &mut dyn Transaction, id: i64) -> Result<ChangeSet> {
    let caller = context.caller;
    let Some(log) = undo.log_of(id) else {
        if !undo.has_api_sets(context) {
            return Err(sets::not_found(id));
        }
        return match sets::find(context.model, transaction, id, visibility_filter(context, (None, None))?, None).await {
            Err(error) if error.code == Code::NotFound && caller.is_tenantless => {
                let set = sets::find(context.model, transaction, id, sets::reviewable_filter(context)?, None).await?;
                if set.is_reviewed_by(caller) { Ok(set) } else { Err(error) }
            }
            found => found,
        };
    };
    let set = log.reachable_sets(context, &[id]).await?.remove(0);
    if set.spans_tenants_for(caller) || set.requester.is_some() && set.requester == caller.user {
        return Ok(set);
    }
    let contents = undo.load(context, transaction, &set, context.limits.page_rows).await?;
    if contents.rows.iter().any(|row| view::can_see_row(context, &contents, row)) {
        Ok(set)
    } else {
        Err(sets::not_found(id))
    }
}

/// Lists the sets by offset, newest first, with their total count.
pub async fn list(
    undo: &Undo,
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    selector: &SetSelector,
    (page, detail): (Page, Detail),
) -> Result<Json> {
    let search = Search::new(undo, context, selector)?;
    let api = search.has_api.then(|| search.api_filter((None, None))).transpose()?;
    let log = undo.log.as_ref().zip(search.log.as_ref());
    let mut totals = [0, 0];
    if let Some(filter) = &api {
        let table = &sets::system_tables(context.model)?.sets;
        totals[0] = transaction.count(&RowSource { table, matching: None, filter }).await?[0].cast_unsigned();
    }
    if let Some((log, query)) = log {
        totals[1] = log.count(query).await?;
    }
    let is_merged = !totals.contains(&0);
    let read = if is_merged { Page { limit: page.offset + page.limit, offset: 0 } } else { page };
    if is_merged && read.limit > MAX_MERGED {
        return Err(Error::too_large("offset", MAX_MERGED, "narrow the search, for example with `until`"));
    }
    let mut found = Vec::new();
    if let Some(filter) = api.as_ref().filter(|_| totals[0] > 0) {
        found = sets::select(context.model, transaction, filter, search.api_order(), Some(read), None).await?;
    }
    if let Some((log, query)) = log.filter(|_| totals[1] > 0) {
        found = merge(log.find(context, query, read).await?, found, |set| Reverse(set.created_at));
    }
    let mut data = Vec::new();
    let mut limit = DeltaLimit::Counted(0);
    for set in found.iter().skip(page.offset - read.offset).take(page.limit) {
        data.push(view::describe(undo, context, transaction, (set, detail), &mut limit).await?);
    }
    let members = [
        ("total", view::number(totals[0] + totals[1])),
        ("offset", view::number(page.offset)),
        ("limit", view::number(page.limit)),
        ("data", Json::List(data)),
    ];
    Ok(view::object("ChangeSet_paged", members))
}
