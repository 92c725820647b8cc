//! Renders a change set's deltas and conflicts as the JSON of the API's types, leaving out whatever the caller may not see.

use super::compare::compare;
use super::related::spread_conflicts;
use super::revert::Outcome;
use super::rows::{ChangedRow, Contents, Delta, RowState, UnlocatedRow};
use super::sets::{self, ChangeSet};
use super::{Undo, blockers, permissions, review, summary};
use crate::api::caller::Context;
use crate::api::change_sets::Detail;
use crate::api::write::conflict::Conflict;
use crate::api::write::image;
use crate::db::Transaction;
use crate::error::{Error, Result};
use crate::model::Table;
use crate::model::schema_history::ResolvedTable;
use crate::value::json::MAX_DEPTH;
use crate::value::{Json, Value};

pub fn object(type_name: &str, members: impl IntoIterator<Item = (&'static str, Json)>) -> Json {
    let members = [("__typename", string(Some(type_name)))].into_iter().chain(members);
    Json::Object(members.map(|(name, value)| (name.to_owned(), value)).collect())
}

pub fn string(text: Option<impl ToString>) -> Json {
    text.map_or(Json::Null, |text| Json::String(text.to_string()))
}

pub fn number(count: impl ToString) -> Json {
    Json::Number(count.to_string())
}

pub fn can_see_table(context: Context, table: &Table) -> bool {
    !table.is_hidden && context.may_read(table).is_ok()
}

/// Returns whether the caller may read the row's table and owns every image of the row in the set. In a set that spans
/// tenants, nobody owns a row, and a table that the API hides is shown too.
pub fn can_see_row(context: Context, contents: &Contents, row: &ChangedRow) -> bool {
    if contents.spans_tenants {
        return context.may_read(row.table).is_ok() && matches!(context.caller.row_scope_in(row.table), Ok(None));
    }
    can_see_table(context, row.table) && contents.images_of(row).all(|image| context.caller.owns(row.table, image))
}

fn can_see_column(context: Context, contents: &Contents, table: &Table, column: usize) -> bool {
    let is_secret =
        table.hidden_columns[column] || contents.spans_tenants && table.guards.encrypted.contains_key(&column);
    !is_secret && context.reveal(table, column).is_ok()
}

/// Omits values that cannot be rendered (a lost encryption key, too deep nesting), so that the set stays usable.
fn cells<'v>(
    context: Context,
    contents: &Contents,
    table: &Table,
    cells: impl Iterator<Item = (usize, &'v Value)>,
) -> Json {
    let shown = |(column, value): (usize, &Value)| {
        let mut text = String::new();
        context.reveal(table, column).ok()?.write_json(value, &mut text).ok()?;
        Some((table.columns[column].name.clone(), Json::parse(&text, MAX_DEPTH - 1).ok()?))
    };
    Json::Object(
        cells.filter(|(column, _)| can_see_column(context, contents, table, *column)).filter_map(shown).collect(),
    )
}

fn table_and_key(context: Context, contents: &Contents, row: &ChangedRow) -> [(&'static str, Json); 2] {
    [
        ("table", string(Some(&row.table.aggregate))),
        ("key", cells(context, contents, row.table, row.table.key.iter().copied().zip(&row.key))),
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
        contents.spans_tenants
            || !row.is_other_tenant && !table.guards.is_soft_deleted(stored) && context.caller.owns(table, &image)
    };
    let current = row.stored.as_ref().filter(is_shown);
    // The names of the differing columns reveal something about the stored row, so they are hidden whenever it is.
    let is_named = |&&column: &&usize| {
        (current.is_some() || row.stored.is_none()) && can_see_column(context, contents, table, column)
    };
    let columns = conflict.columns.iter().filter(is_named).map(|&column| string(Some(&table.columns[column].name)));
    let values = [
        ("columns", Json::List(columns.collect())),
        ("current", current.map_or(Json::Null, |row| cells(context, contents, table, row.iter().enumerate()))),
        ("laterChangeSetId", string(row.later_set)),
    ];
    let members =
        table_and_key(context, contents, row).into_iter().chain(explanation(contents.last(row).set, conflict));
    Some(object("ChangeSetConflict", members.chain(values)))
}

/// Renders the conflict without the row's key, since no rule says any longer which of its values the caller may see.
pub fn unlocated_conflict(context: Context, contents: &Contents, row: &UnlocatedRow) -> Option<Json> {
    let members = [
        ("table", string(Some(visible_name(context, &row.name, &row.then, contents.spans_tenants)?))),
        ("key", Json::Object(Vec::new())),
        ("columns", Json::List(Vec::new())),
        ("current", Json::Null),
    ];
    Some(object("ChangeSetConflict", members.into_iter().chain(explanation(row.set, &row.conflict))))
}

/// Returns the current or last known name of a set's table, or `None` if the table is hidden from the caller.
pub fn visible_name<'a>(
    context: Context,
    name: &'a str,
    then: &ResolvedTable<'a>,
    spans_tenants: bool,
) -> Option<&'a str> {
    match then {
        ResolvedTable::Exists(table, _) if spans_tenants => Some(&table.aggregate),
        _ if spans_tenants => Some(name),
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
        ("wasHeld", Json::Bool(sets.iter().all(ChangeSet::holds_events))),
        ("conflictingChangeSetIds", Json::List(conflicting.map(|set| string(Some(set.id))).collect())),
        ("conflicts", Json::List(outcome.visible)),
    ];
    object("DeferredUndoResult", members)
}

/// How many deltas an answer may have.
pub enum DeltaLimit {
    /// Each set shows at most this many.
    First(usize),
    /// The answer fails once it has more than `response-rows`. Contains the number so far.
    Counted(usize),
}

pub async fn describe(
    undo: &Undo,
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    (set, detail): (&ChangeSet, Detail),
    limit: &mut DeltaLimit,
) -> Result<Json> {
    if detail == Detail::Summary || set.check_tables_are_known(context.model).is_err() {
        return Ok(summary::without_deltas(context, set));
    }
    let max_rows = context.limits.response_rows;
    let wanted = if let DeltaLimit::First(count) = limit { *count } else { max_rows };
    let mut contents = undo.load(context, transaction, set, wanted + 1).await?;
    if let DeltaLimit::Counted(count) = limit {
        *count += contents.deltas.len();
        if *count > max_rows {
            return Err(Error::too_large("response-rows", max_rows, "ask for the deltas of fewer sets"));
        }
    }
    // A comparison rebases the images, and the answer is to have them as they were.
    let images = Vec::from_iter(contents.deltas.iter().take(wanted).map(|delta| {
        let table = contents.rows[delta.row].table;
        let images = [&delta.before, &delta.after].map(|image| {
            let known = image
                .as_ref()
                .map(|image| (0..).zip(image).filter_map(|(column, value)| Some((column, value.as_ref()?))));
            known.map_or(Json::Null, |known| cells(context, &contents, table, known))
        });
        (images, changed_columns(context, table, delta))
    }));
    let is_shown = Vec::from_iter(contents.rows.iter().map(|row| can_see_row(context, &contents, row)));
    if detail == Detail::Conflicts {
        compare(context, transaction, &[set], &mut contents, None).await?;
        spread_conflicts(context.model, &mut contents);
    }
    let delta = |(delta, ([before, after], changed)): (&Delta, ([Json; 2], Json))| {
        let row = &contents.rows[delta.row];
        let is_undone = set.state == sets::UNDONE || matches!(row.state, RowState::Reversed);
        let change = [
            ("op", string(Some(delta.op.as_str()))),
            ("before", before),
            ("after", after),
            ("changed", changed),
            ("needsReview", Json::Bool(summary::needs_review(set, row.table))),
            ("undone", Json::Bool(is_undone)),
            ("conflicts", Json::Bool(row.conflict().is_some() && !is_undone)),
            ("conflict", conflict(context, &contents, row).filter(|_| !is_undone).unwrap_or(Json::Null)),
        ];
        object("ChangeSetDelta", table_and_key(context, &contents, row).into_iter().chain(change))
    };
    let deltas = contents.deltas.iter().zip(images).filter(|(delta, _)| is_shown[delta.row]).map(delta);
    let mut members = summary::members(context, set);
    if detail == Detail::Conflicts {
        let mut can_decide = false;
        let mut waits_behind = Vec::new();
        if set.awaits_review() {
            let in_scope = review::in_scope(undo, context, transaction, set).await?;
            can_decide = review::check_reviewer(context, set, in_scope).is_ok();
            waits_behind = blockers::find(undo, context, transaction, set, &contents).await?;
        }
        let visible_id = |set: &ChangeSet| string(set.is_visible(context).then_some(set.id));
        members.extend([
            ("canUndo", Json::Bool(permissions::can_undo_rows(context, set, &contents))),
            ("canDecide", Json::Bool(can_decide)),
            ("waitsBehind", Json::List(waits_behind.iter().map(visible_id).collect())),
        ]);
    }
    members.push(("deltas", Json::List(deltas.collect())));
    Ok(object("ChangeSet", members))
}

/// Names the columns that the delta changed, which a caller who sees only masks cannot tell from the images.
fn changed_columns(context: Context, table: &Table, delta: &Delta) -> Json {
    let Some((before, after)) = delta.before.as_ref().zip(delta.after.as_ref()) else { return Json::List(Vec::new()) };
    let is_changed = |&&column: &&usize| {
        let values = before[column].as_ref().zip(after[column].as_ref());
        summary::can_name_column(context, table, column)
            && values.is_none_or(|(old, new)| !image::same_value(table, column, old, new))
    };
    Json::List(delta.changed.iter().filter(is_changed).map(|&at| string(Some(&table.columns[at].name))).collect())
}
