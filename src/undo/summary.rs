//! Renders what is known of a change set without loading its deltas, leaving out whatever the caller may not see.

use indicatif::HumanCount;
use jiff::Timestamp;

use super::permissions;
use super::sets::ChangeSet;
use super::view::{number, object, string, visible_name};
use crate::api::caller::{Context, Reveal};
use crate::event::Op;
use crate::model::schema_history::{ResolvedColumn, ResolvedTable};
use crate::model::{CombinedRules, Table, TableChanges};
use crate::rules::{HoldRule, OnConflict};
use crate::store::Decision;
use crate::value::Json;

/// Renders a `ChangeSet` whose deltas were not asked for.
pub fn without_deltas(context: Context, set: &ChangeSet) -> Json {
    let own = [("canUndo", Json::Bool(permissions::can_undo(context, set))), ("deltas", Json::List(Vec::new()))];
    object("ChangeSet", members(context, set).into_iter().chain(own))
}

/// Returns the members that a `ChangeSet` and an entry of the review queue share.
pub fn members(context: Context, set: &ChangeSet) -> Vec<(&'static str, Json)> {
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
    let shows_writers = set.is_external() || set.resolve_tables(context.model).all(may_know_writers);
    let writer =
        |user: &Option<String>| string(user.as_ref().filter(|_| shows_writers || *user == context.caller.user));
    let decision = |decision: &Decision| {
        let members = [
            ("decision", string(Some(&decision.name))),
            ("by", if decision.is_review() { string(decision.by.as_ref()) } else { writer(&decision.by) }),
            ("at", string(decision.at.and_then(|micros| Timestamp::from_microsecond(micros).ok()))),
            ("reason", string(decision.reason.as_ref())),
            ("partial", Json::Bool(decision.is_partial)),
        ];
        object("ChangeSetDecision", members)
    };
    let review = set.decisions.last_review();
    let declared_reason = set.log.as_ref().and_then(|it| it.details.reason.as_ref());
    vec![
        ("id", string(Some(set.id))),
        ("changeSetId", string(Some(set.id))),
        ("state", string(Some(&set.state))),
        ("requester", writer(&set.requester)),
        ("tenant", string(set.tenant.as_ref())),
        ("tables", Json::List(tables.map(|name| string(Some(name))).collect())),
        ("createdAt", string(set.created_at)),
        ("expiresAt", string(set.expires_at)),
        ("awaitsReview", Json::Bool(set.awaits_review())),
        ("decision", string(review.map(|it| &it.name))),
        ("decidedBy", string(review.and_then(|it| it.by.as_ref()))),
        ("reason", string(review.and_then(|it| it.reason.as_ref()).or(declared_reason))),
        ("txid", string(set.log.as_ref().and_then(|it| it.txid.as_ref()))),
        ("rowCount", number(row_count)),
        ("summary", Json::String(description)),
        ("refusal", string(refusal)),
        ("decisions", Json::List(set.decisions.0.iter().map(decision).collect())),
    ]
}

/// The reason names tables, which the caller of an API write may not be allowed to know.
pub fn visible_refusal<'a>(context: Context, set: &ChangeSet, reason: &'a str) -> &'a str {
    if set.spans_tenants_for(context.caller) || context.caller.bypasses_policies() {
        reason
    } else {
        "the log does not contain all of its changes"
    }
}

/// Returns whether the set's changes to this table are a reason for its review, by the current rules.
pub fn needs_review(set: &ChangeSet, table: &Table) -> bool {
    let (Some(rule), Some(_)) = (table.undo_rule(), &set.terms.approver_roles) else { return false };
    let unknown = TableChanges::default();
    let changes = set.changes.iter().find(|changes| table.all_names().any(|name| name == changes.name));
    let mut rules = CombinedRules::default();
    rules.add(rule, changes.unwrap_or(&unknown), OnConflict::Skip);
    rules.hold == HoldRule::UntilApproved
}

/// Returns whether the caller may know of the column's name and changes. They may still see only a mask of its values.
pub fn can_name_column(context: Context, table: &Table, column: usize) -> bool {
    !table.hidden_columns[column] && context.reveal(table, column).is_ok()
}

/// Returns whether the caller may see the keys that the set's `changes[index]` has stored.
fn can_see_keys(context: Context, set: &ChangeSet, index: usize, resolved: &ResolvedTable) -> bool {
    let &ResolvedTable::Exists(table, Some(then)) = resolved else { return false };
    let caller = context.caller;
    let stored_key = then.key.iter().map(|&at| context.model.resolve_column(table, Some(then), &then.columns[at].name));
    let is_plain = |&at: &usize| !table.hidden_columns[at] && matches!(context.reveal(table, at), Ok(Reveal::AsStored));
    let is_own = !set.is_external() && set.requester.is_some() && set.requester == caller.user;
    // The log does not tell a write from its cascades, which may reach the rows of others. The write comes first.
    let may_be_cascade = set.log.is_some() && !set.is_external() && index > 0;
    context.may_read(table).is_ok()
        && stored_key.eq(table.key.iter().map(|&at| ResolvedColumn::Kept(at)))
        && table.key.iter().all(is_plain)
        && (is_own || matches!(caller.row_scope_in(table), Ok(None)))
        && !may_be_cascade
}

/// One operation on one table, such as `deleted` and `3 lines`.
struct Phrase {
    verb: &'static str,
    object: String,
    /// Lowest first: the tables that need review, then those with a named row.
    rank: (bool, bool),
}

pub fn count_rows(count: u64) -> String {
    format!("{} row{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

/// Returns how many row changes the caller may know of, and a line such as `deleted order 27 and 3 lines`.
fn describe_changes(context: Context, set: &ChangeSet) -> (u64, String) {
    if let Some(rows) = set.row_count.filter(|_| set.changes.is_empty()) {
        return (rows, format!("changed {}", count_rows(rows)));
    }
    let model = context.model;
    let spans_tenants = set.spans_tenants_for(context.caller);
    let mut phrases = Vec::new();
    let mut total = 0;
    for (index, changes) in set.changes.iter().enumerate() {
        let resolved = model.resolve_table(&changes.name, set.terms.revision);
        let Some(name) = visible_name(context, &changes.name, &resolved, spans_tenants) else { continue };
        let name = name.strip_prefix(&model.default_schema).and_then(|it| it.strip_prefix('.')).unwrap_or(name);
        let visible_column = |column: &String| {
            let ResolvedTable::Exists(table, then) = resolved else { return None };
            let ResolvedColumn::Kept(at) = model.resolve_column(table, then, column) else { return None };
            can_name_column(context, table, at).then_some(&*table.columns[at].name)
        };
        let columns = Vec::from_iter(changes.columns.iter().filter_map(visible_column)).join(", ");
        let shows_keys = changes.keys.iter().any(Option::is_some) && can_see_keys(context, set, index, &resolved);
        let is_reviewed = matches!(resolved, ResolvedTable::Exists(table, _) if needs_review(set, table));
        let rank = (!is_reviewed, !shows_keys);
        for (op, verb) in Op::ALL.into_iter().zip(["inserted", "updated", "deleted"]) {
            let rows = match (changes.count(op), changes.keys[op as usize].as_ref().filter(|_| shows_keys)) {
                (0, _) => continue,
                (1, Some(key)) => format!("{} {key}", singular(name)),
                (1, None) => format!("1 {}", singular(name)),
                (count, _) => format!("{} {name}", HumanCount(count)),
            };
            let object = if op == Op::Update && !columns.is_empty() { format!("{rows} ({columns})") } else { rows };
            phrases.push(Phrase { verb, object, rank });
        }
        phrases.extend(changes.is_truncated.then(|| Phrase { verb: "truncated", object: name.to_owned(), rank }));
        total += changes.rows();
    }
    phrases.sort_by_key(|phrase| phrase.rank);
    let clause = |alike: &[Phrase]| {
        let objects = Vec::from_iter(alike.iter().map(|phrase| &*phrase.object));
        match objects.split_last() {
            Some((last, others @ [_, ..])) => format!("{} {} and {last}", alike[0].verb, others.join(", ")),
            _ => format!("{} {}", alike[0].verb, alike[0].object),
        }
    };
    (total, Vec::from_iter(phrases.chunk_by(|a, b| a.verb == b.verb).map(clause)).join(", "))
}

/// Drops the ending of a regular English plural. A name whose singular is in doubt stays as it is.
fn singular(name: &str) -> &str {
    let ends_in = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    if ends_in(&["sses", "xes", "shes"]) {
        &name[..name.len() - "es".len()]
    } else if ends_in(&["ss", "us", "is", "ias", "vas", "ies", "oes", "ses", "ves", "ches", "news", "ics"]) {
        name
    } else {
        name.strip_suffix('s').filter(|stem| stem.len() > 2).unwrap_or(name)
    }
}

#[test]
fn only_a_regular_plural_loses_its_ending() {
    let names = ["orders", "order_lines", "addresses", "boxes", "status", "movies", "people", "news", "dns"];
    let singulars = ["order", "order_line", "address", "box", "status", "movies", "people", "news", "dns"];
    assert_eq!(names.map(singular), singulars);
}
