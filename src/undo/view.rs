//! Renders change sets as the JSON of the API's types, leaving out whatever the caller may not see.

use indicatif::HumanCount;

use super::Undo;
use super::compare::compare;
use super::related::spread_conflicts;
use super::revert::Outcome;
use super::rows::{ChangedRow, Contents, Delta, UnlocatedRow};
use super::sets::{self, ChangeSet};
use crate::api::caller::Context;
use crate::api::change_sets::Detail;
use crate::api::write::conflict::Conflict;
use crate::db::Transaction;
use crate::error::{Error, Result};
use crate::event::Op;
use crate::model::Table;
use crate::model::schema_history::{ResolvedColumn, ResolvedTable};
use crate::value::json::MAX_DEPTH;
use crate::value::{Json, Value};

pub fn object(type_name: &str, members: impl IntoIterator<Item = (&'static str, Json)>) -> Json {
    let members = [("__typename", string(Some(type_name)))].into_iter().chain(members);
    Json::Object(members.map(|(name, value)| (name.to_owned(), value)).collect())
}

fn string(text: Option<impl ToString>) -> Json {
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
fn visible_name<'a>(context: Context, name: &'a str, then: &ResolvedTable<'a>, spans_tenants: bool) -> Option<&'a str> {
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

/// Renders a `ChangeSet`, or an entry of the review queue if `deltas` is `None`.
pub fn summary(context: Context, set: &ChangeSet, deltas: Option<Vec<Json>>) -> Json {
    let named = set.tables.iter().flatten().zip(set.resolve_tables(context.model));
    let spans_tenants = set.spans_tenants_for(context.caller);
    let tables = named.filter_map(|(name, then)| visible_name(context, name, &then, spans_tenants));
    let (row_count, description) = describe_changes(context, set);
    let refusal = set.log.as_ref().and_then(|it| it.details.refusal.as_ref());
    let refusal = refusal.map(|reason| visible_refusal(context, set, reason));
    let may_know_writers = |then| {
        let ResolvedTable::Exists(table, _) = then else { return false };
        table.denial.is_none() && context.caller.may_know_writers(table).is_ok()
    };
    let shows_requester = set.is_external()
        || set.requester == context.caller.user
        || set.resolve_tables(context.model).all(may_know_writers);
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
        ("txid", string(set.log.as_ref().and_then(|it| it.txid.as_ref()))),
        ("rowCount", number(row_count)),
        ("summary", Json::String(description)),
        ("refusal", string(refusal)),
    ];
    let type_name = if deltas.is_some() { "ChangeSet" } else { "DeferredReviewItem" };
    object(type_name, members.into_iter().chain(deltas.map(|deltas| ("deltas", Json::List(deltas)))))
}

/// The reason names tables, which the caller of an API write may not be allowed to know.
pub fn visible_refusal<'a>(context: Context, set: &ChangeSet, reason: &'a str) -> &'a str {
    if set.spans_tenants_for(context.caller) || context.caller.bypasses_policies() {
        reason
    } else {
        "the log does not contain all of its changes"
    }
}

/// Returns how many row changes the caller may know of, and a line such as `updated 48,210 orders (status)`.
fn describe_changes(context: Context, set: &ChangeSet) -> (u64, String) {
    let model = context.model;
    let spans_tenants = set.spans_tenants_for(context.caller);
    let mut parts = Vec::new();
    let mut total = 0;
    for changes in &set.changes {
        let resolved = model.resolve_table(&changes.name, set.terms.revision);
        let Some(name) = visible_name(context, &changes.name, &resolved, spans_tenants) else { continue };
        let name = name.strip_prefix(&model.default_schema).and_then(|it| it.strip_prefix('.')).unwrap_or(name);
        let visible_column = |column: &String| {
            let ResolvedTable::Exists(table, then) = resolved else { return None };
            let ResolvedColumn::Kept(at) = model.resolve_column(table, then, column) else { return None };
            (!table.hidden_columns[at] && context.reveal(table, at).is_ok()).then_some(&*table.columns[at].name)
        };
        let columns = Vec::from_iter(changes.columns.iter().filter_map(visible_column)).join(", ");
        for (op, verb) in
            Op::ALL.into_iter().zip(["inserted", "updated", "deleted"]).filter(|(op, _)| changes.count(*op) > 0)
        {
            let detail = if op == Op::Update && !columns.is_empty() { format!(" ({columns})") } else { String::new() };
            parts.push(format!("{verb} {} {name}{detail}", HumanCount(changes.count(op))));
        }
        parts.extend(changes.is_truncated.then(|| format!("truncated {name}")));
        total += changes.rows();
    }
    if let Some(rows) = set.row_count.filter(|_| set.changes.is_empty()) {
        return (rows, format!("changed {} row{}", HumanCount(rows), if rows == 1 { "" } else { "s" }));
    }
    (total, parts.join(", "))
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
        return Ok(summary(context, set, Some(Vec::new())));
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
        [&delta.before, &delta.after].map(|image| {
            let known = image
                .as_ref()
                .map(|image| (0..).zip(image).filter_map(|(column, value)| Some((column, value.as_ref()?))));
            known.map_or(Json::Null, |known| cells(context, &contents, table, known))
        })
    }));
    let is_shown = Vec::from_iter(contents.rows.iter().map(|row| can_see_row(context, &contents, row)));
    if detail == Detail::Conflicts {
        compare(context, transaction, &[set], &mut contents, None).await?;
        spread_conflicts(context.model, &mut contents);
    }
    let delta = |(delta, [before, after]): (&Delta, [Json; 2])| {
        let row = &contents.rows[delta.row];
        let conflicts = Json::Bool(row.conflict().is_some() && set.state != sets::UNDONE);
        let change =
            [("op", string(Some(delta.op.as_str()))), ("before", before), ("after", after), ("conflicts", conflicts)];
        object("ChangeSetDelta", table_and_key(context, &contents, row).into_iter().chain(change))
    };
    let deltas = contents.deltas.iter().zip(images).filter(|(delta, _)| is_shown[delta.row]).map(delta);
    Ok(summary(context, set, Some(deltas.collect())))
}
