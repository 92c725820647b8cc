//! Renders change sets as the JSON of the API's types, leaving out whatever the caller may not see.

use super::compare::compare;
use super::related::spread_conflicts;
use super::revert::Outcome;
use super::rows::{ChangedRow, Contents, UnlocatedRow};
use super::sets::{self, ChangeSet};
use crate::api::caller::Context;
use crate::api::change_sets::Detail;
use crate::api::write::conflict::Conflict;
use crate::api::write::image::Image;
use crate::db::{Comparison, Filter, Page, RowSource, Transaction};
use crate::error::{Error, Result};
use crate::model::Table;
use crate::model::schema_history::ResolvedTable;
use crate::model::system_tables::change_sets::{deltas, sets::ID, sets::REQUESTER, sets::STATE};
use crate::value::json::MAX_DEPTH;
use crate::value::{Json, Value};

fn object(type_name: &str, members: impl IntoIterator<Item = (&'static str, Json)>) -> Json {
    let members = [("__typename", string(Some(type_name)))].into_iter().chain(members);
    Json::Object(members.map(|(name, value)| (name.to_owned(), value)).collect())
}

fn string(text: Option<impl ToString>) -> Json {
    text.map_or(Json::Null, |text| Json::String(text.to_string()))
}

fn number(count: impl ToString) -> Json {
    Json::Number(count.to_string())
}

fn can_see_table(context: Context, table: &Table) -> bool {
    !table.is_hidden && context.may_read(table).is_ok()
}

/// Matches the sets of the caller's tenant that they requested, or that contain a row which they may read.
fn visibility_filter(context: Context) -> Result<Filter> {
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
        let has_row = Filter::ReferencedBy { column: ID, from, by: deltas::SET, filter: Box::new(Filter::Any(scoped)) };
        let is_own = context.caller.user.as_deref().map(|user| sets::equal(REQUESTER, Value::text(user)));
        all.push(Filter::Any(is_own.into_iter().chain([has_row]).collect()));
    }
    Ok(Filter::All(all))
}

/// Returns whether the caller may read the row's table and owns every image of the row in the set.
fn can_see_row(context: Context, contents: &Contents, row: &ChangedRow) -> bool {
    can_see_table(context, row.table) && contents.images_of(row).all(|image| context.caller.owns(row.table, image))
}

/// Omits values that cannot be rendered (a lost encryption key, too deep nesting), so that the set stays usable.
fn cells<'v>(context: Context, table: &Table, cells: impl Iterator<Item = (usize, &'v Value)>) -> Json {
    let shown = |(column, value): (usize, &Value)| {
        let mut text = String::new();
        context.reveal(table, column).ok()?.write_json(value, &mut text).ok()?;
        Some((table.columns[column].name.clone(), Json::parse(&text, MAX_DEPTH - 1).ok()?))
    };
    Json::Object(cells.filter(|(column, _)| !table.hidden_columns[*column]).filter_map(shown).collect())
}

fn table_and_key(context: Context, row: &ChangedRow) -> [(&'static str, Json); 2] {
    [
        ("table", string(Some(&row.table.aggregate))),
        ("key", cells(context, row.table, row.table.key.iter().copied().zip(&row.key))),
    ]
}

fn explanation(set: i64, conflict: &Conflict) -> [(&'static str, Json); 3] {
    [
        ("changeSetId", string(Some(set))),
        ("reason", string(Some(conflict.reason.as_str()))),
        ("message", string(Some(&conflict.message))),
    ]
}

/// Returns `None` if the row does not conflict, or the caller may not see it.
pub fn conflict(context: Context, contents: &Contents, row: &ChangedRow) -> Option<Json> {
    let table = row.table;
    let conflict = row.conflict().filter(|_| can_see_row(context, contents, row))?;
    let is_shown = |stored: &&Vec<Value>| {
        let image = Vec::from_iter(stored.iter().cloned().map(Some));
        !row.is_other_tenant && !table.guards.is_soft_deleted(stored) && context.caller.owns(table, &image)
    };
    let current = row.stored.as_ref().filter(is_shown);
    // The names of the differing columns reveal something about the stored row, so they are hidden whenever it is.
    let is_named = |&&column: &&usize| {
        (current.is_some() || row.stored.is_none())
            && !table.hidden_columns[column]
            && context.reveal(table, column).is_ok()
    };
    let columns = conflict.columns.iter().filter(is_named).map(|&column| string(Some(&table.columns[column].name)));
    let values = [
        ("columns", Json::List(columns.collect())),
        ("current", current.map_or(Json::Null, |row| cells(context, table, row.iter().enumerate()))),
    ];
    let members = table_and_key(context, row).into_iter().chain(explanation(contents.last(row).set, conflict));
    Some(object("ChangeSetConflict", members.chain(values)))
}

/// Renders the conflict without the row's key, since no rule says any longer which of its values the caller may see.
pub fn unlocated_conflict(context: Context, row: &UnlocatedRow) -> Option<Json> {
    let members = [
        ("table", string(Some(visible_name(context, &row.name, &row.then)?))),
        ("key", Json::Object(Vec::new())),
        ("columns", Json::List(Vec::new())),
        ("current", Json::Null),
    ];
    Some(object("ChangeSetConflict", members.into_iter().chain(explanation(row.set, &row.conflict))))
}

/// Returns the current or last known name of a set's table, or `None` if the table is hidden from the caller.
fn visible_name<'a>(context: Context, name: &'a str, then: &ResolvedTable<'a>) -> Option<&'a str> {
    match then {
        ResolvedTable::Exists(table, _) if table.denial.is_none() => {
            can_see_table(context, table).then_some(&table.aggregate)
        }
        ResolvedTable::Exists(_, Some(then)) | ResolvedTable::Replaced(then) | ResolvedTable::Dropped(then) => {
            (!then.is_restricted).then_some(name)
        }
        ResolvedTable::Exists(_, None) | ResolvedTable::Unknown => None,
    }
}

/// `sets` are as before the undo, newest first. Every conflict is counted, but only the visible ones are listed.
pub fn undo_result(sets: &[ChangeSet], outcome: Outcome, is_refused: bool) -> Json {
    let conflicting = sets.iter().filter(|set| outcome.partial.contains(&set.id));
    let members = [
        ("changeSetId", string(sets.first().map(|set| set.id))),
        ("undoneRows", number(if is_refused { 0 } else { outcome.undone })),
        ("conflictRows", number(outcome.conflicts)),
        ("alreadyUndone", Json::Bool(sets.iter().all(|set| set.state == sets::UNDONE))),
        ("refused", Json::Bool(is_refused)),
        ("conflictingChangeSetIds", Json::List(conflicting.map(|set| string(Some(set.id))).collect())),
        ("conflicts", Json::List(outcome.visible)),
    ];
    object("DeferredUndoResult", members)
}

/// Renders a `ChangeSet`, or an entry of the review queue if `deltas` is `None`.
pub fn summary(context: Context, set: &ChangeSet, deltas: Option<Vec<Json>>) -> Json {
    let named = set.tables.iter().flatten().zip(set.resolve_tables(context.model));
    let tables = named.filter_map(|(name, then)| visible_name(context, name, &then));
    let may_know_writers = |then| {
        let ResolvedTable::Exists(table, _) = then else { return false };
        table.denial.is_none() && context.caller.may_know_writers(table).is_ok()
    };
    let shows_requester =
        set.requester == context.caller.user || set.resolve_tables(context.model).all(may_know_writers);
    let members = [
        ("id", string(Some(set.id))),
        ("changeSetId", string(Some(set.id))),
        ("state", string(Some(&set.state))),
        ("requester", string(set.requester.as_ref().filter(|_| shows_requester))),
        ("tenant", string(set.tenant.as_ref())),
        ("tables", Json::List(tables.map(|name| string(Some(name))).collect())),
        ("createdAt", string(set.created_at)),
        ("expiresAt", string(set.expires_at)),
        ("awaitsReview", Json::Bool(set.awaits_review())),
        ("decision", string(set.terms.decision.as_ref())),
        ("decidedBy", string(set.terms.decided_by.as_ref())),
        ("reason", string(set.terms.reason.as_ref())),
    ];
    let type_name = if deltas.is_some() { "ChangeSet" } else { "DeferredReviewItem" };
    object(type_name, members.into_iter().chain(deltas.map(|deltas| ("deltas", Json::List(deltas)))))
}

async fn describe(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    set: &ChangeSet,
    detail: Detail,
    delta_count: &mut usize,
) -> Result<Json> {
    let mut deltas = Vec::new();
    if detail > Detail::Summary && set.check_tables_are_known(context.model).is_ok() {
        let mut contents = Contents::load(context.model, transaction, set).await?;
        *delta_count += contents.deltas.len();
        if *delta_count > context.limits.response_rows {
            let limit = context.limits.response_rows;
            return Err(Error::too_large("response-rows", limit, "ask for the deltas of fewer sets"));
        }
        if detail == Detail::Conflicts {
            compare(context, transaction, &[set], &mut contents, None).await?;
            spread_conflicts(context.model, &mut contents);
        }
        let is_shown: Vec<_> = contents.rows.iter().map(|row| can_see_row(context, &contents, row)).collect();
        for delta in contents.deltas.iter().filter(|delta| is_shown[delta.row]) {
            let row = &contents.rows[delta.row];
            let image = |image: &Option<Image>| {
                let Some(image) = image else { return Json::Null };
                cells(
                    context,
                    row.table,
                    (0..).zip(image).filter_map(|(column, value)| Some((column, value.as_ref()?))),
                )
            };
            let conflicts = Json::Bool(row.conflict().is_some() && set.state != sets::UNDONE);
            let change = [
                ("op", string(Some(&delta.op))),
                ("before", image(&delta.before)),
                ("after", image(&delta.after)),
                ("conflicts", conflicts),
            ];
            deltas.push(object("ChangeSetDelta", table_and_key(context, row).into_iter().chain(change)));
        }
    }
    Ok(summary(context, set, Some(deltas)))
}

pub async fn show(context: Context<'_>, transaction: &mut dyn Transaction, id: i64, detail: Detail) -> Result<Json> {
    let set = sets::find(context.model, transaction, id, visibility_filter(context)?, None).await?;
    describe(context, transaction, &set, detail, &mut 0).await
}

/// Lists the sets that follow `last` (keyset paging): newest first, or with a `state`, latest undo window first.
pub async fn recent(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    state: Option<&str>,
    last: Option<i64>,
    limit: usize,
) -> Result<Json> {
    let model = context.model;
    let visible = visibility_filter(context)?;
    let (filter, sort) = if let Some(state) = state {
        let last = match last {
            Some(id) => Some(sets::find(model, transaction, id, visible.clone(), None).await?),
            None => None,
        };
        let (filter, sort) = sets::by_expiry(state, &visible, last.as_ref(), true);
        (filter, sort.to_vec())
    } else {
        let is_older = last.map(|id| Filter::Compare(ID, Comparison::Less, Value::Int(id)));
        (Filter::All(is_older.into_iter().chain([visible]).collect()), sets::NEWEST_FIRST.to_vec())
    };
    let found = sets::select(model, transaction, &filter, &sort, Some(Page { limit, offset: 0 }), None).await?;
    Ok(Json::List(found.iter().map(|set| summary(context, set, Some(Vec::new()))).collect()))
}

/// Lists the sets by offset, newest first, with their total count.
pub async fn list(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    state: Option<&str>,
    page: Page,
    detail: Detail,
) -> Result<Json> {
    let in_state = state.map(|state| sets::equal(STATE, Value::text(state)));
    let filter = Filter::All(in_state.into_iter().chain([visibility_filter(context)?]).collect());
    let table = &sets::system_tables(context.model)?.sets;
    let total = transaction.count(&RowSource { table, matching: None, filter: &filter }).await?;
    let mut data = Vec::new();
    let mut delta_count = 0;
    for set in sets::select(context.model, transaction, &filter, sets::NEWEST_FIRST, Some(page), None).await? {
        data.push(describe(context, transaction, &set, detail, &mut delta_count).await?);
    }
    let members = [
        ("total", number(total[0])),
        ("offset", number(page.offset)),
        ("limit", number(page.limit)),
        ("data", Json::List(data)),
    ];
    Ok(object("ChangeSet_paged", members))
}
