//! Restores a set's intact rows: finds an order of writes that succeeds, verifies the result, and marks conflicts.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::related::spread_conflicts;
use super::rows::{ChangedRow, Contents, Delta, RowState};
use crate::api::caller::Context;
use crate::api::write::conflict::{Conflict, Reason};
use crate::api::write::image::{self, Cause, Image};
use crate::api::write::{RestoreTarget, Restorer, RowSet, Strategy};
use crate::db::{Savepoint, Transaction};
use crate::error::{Code, Result};
use crate::event::Op;
use crate::model::Model;
use crate::model::catalog::KeyAction;
use crate::value::{Row, Value, temporal};

/// A corrective write can fire triggers that make another one necessary, as with totals of totals.
pub const CORRECTION_ROUNDS: usize = 8;

/// Writes in execution order, each with its row's index in `Contents::rows`.
type Plan<'a> = Vec<(usize, RestoreTarget<'a>)>;
/// Keyed by index in `Contents::rows`.
type Conflicts = BTreeMap<usize, Conflict>;

/// The rows after a verified restore. Both vectors are indexed like `Contents::rows`.
pub struct Restored {
    pub stored: Vec<Option<Row>>,
    /// The time columns that the database set to the current time instead of the restored one.
    pub restamped: Vec<Vec<usize>>,
}

enum Attempt {
    Restored(Restored),
    Conflicted(Conflicts),
    /// Every write succeeded, but a deferred constraint would fail the commit. Strict mode finds the rows at fault.
    DeferredViolation,
}

/// Restores the intact rows exactly. Marks the rows that cannot be restored as conflicting, and retries without them.
pub async fn apply(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    contents: &mut Contents<'_>,
) -> Result<Restored> {
    let tokens: Vec<_> = contents.rows.iter().map(|row| highest_token(contents, row)).collect();
    let mut is_strict = false;
    loop {
        spread_conflicts(context.model, contents);
        let direct = direct_plan(contents, &tokens);
        if !is_strict && let Some(restored) = try_independent(context, transaction, contents, &direct).await? {
            return Ok(restored);
        }
        let mut failures = Vec::new();
        for plan in candidate_plans(context.model, contents, &tokens, &direct) {
            transaction.savepoint(Savepoint::Set).await?;
            match try_plan(context, transaction, contents, plan, &direct, is_strict).await? {
                Attempt::Restored(restored) => {
                    return transaction.savepoint(Savepoint::Release).await.map(|()| restored);
                }
                Attempt::Conflicted(conflicts) => failures.push(conflicts),
                Attempt::DeferredViolation => {}
            }
            transaction.savepoint(Savepoint::RollBack).await?;
        }
        if let Some(restored) = try_key_changes(context, transaction, contents, &direct, is_strict).await? {
            return Ok(restored);
        }
        failures.sort_by_key(Conflicts::len);
        let Some(mut fewest) = failures.first().cloned() else {
            is_strict = true;
            continue;
        };
        // A row that conflicts in only some plans may be restorable once the real conflicts are left out.
        let fails_in_all = |index: &usize| failures.iter().all(|conflicts| conflicts.contains_key(index));
        if fewest.keys().any(fails_in_all) {
            fewest.retain(|index, _| fails_in_all(index));
        }
        for (index, conflict) in fewest {
            contents.rows[index].state = RowState::Conflicting(conflict);
        }
    }
}

/// The short way for a mass update from the log: see `Restorer::restore_independent`.
async fn try_independent<'a>(
    context: Context<'a>,
    transaction: &'a mut dyn Transaction,
    contents: &Contents<'_>,
    direct: &Plan<'a>,
) -> Result<Option<Restored>> {
    let has_triggers = contents.rows.iter().any(|row| !row.table.triggered_by.is_empty());
    let rows = direct.iter().map(|(index, target)| Some((target, contents.rows[*index].stored.as_ref()?)));
    let Some(rows) = rows.collect::<Option<Vec<_>>>().filter(|_| contents.is_freshly_read && !has_triggers) else {
        return Ok(None);
    };
    transaction.savepoint(Savepoint::Set).await?;
    let mut restorer = Restorer::new(context, transaction, RowSet::new(), Strategy::default());
    let mut written = restorer.restore_independent(&rows).await?;
    written.take_if(|written| {
        rows.iter().zip(written).any(|((target, _), row)| verify(&restorer, target, row.as_ref()).is_err())
    });
    if written.is_some() {
        match restorer.transaction().check_deferred().await {
            Err(error) if error.code == Code::Constraint => written = None,
            outcome => outcome?,
        }
    }
    restorer.transaction().savepoint(if written.is_some() { Savepoint::Release } else { Savepoint::RollBack }).await?;
    Ok(written.map(|written| {
        let mut stored = vec![None; contents.rows.len()];
        for ((index, _), row) in direct.iter().zip(written) {
            stored[*index] = row;
        }
        Restored { restamped: vec![Vec::new(); stored.len()], stored }
    }))
}

/// The last resort for a set from the log, which has a change of key as a delete and an insert in adjacent entries:
/// changes those keys back first.
async fn try_key_changes<'a>(
    context: Context<'a>,
    transaction: &'a mut dyn Transaction,
    contents: &Contents<'a>,
    direct: &Plan<'a>,
    is_strict: bool,
) -> Result<Option<Restored>> {
    let mut deltas = Vec::from_iter(intact_deltas(contents).filter(|it| contents.is_from_log && it.op != Op::Update));
    deltas.sort_by_key(|delta| delta.id);
    let mut changes = Vec::new();
    let mut rest = deltas.iter().peekable();
    while let Some(first) = rest.next() {
        let is_pair = |it: &&&Delta| {
            it.id == first.id + 1
                && it.op != first.op
                && contents.rows[it.row].table.id == contents.rows[first.row].table.id
        };
        changes.extend(
            rest.next_if(is_pair).map(|second| if first.op == Op::Insert { [first, second] } else { [second, first] }),
        );
    }
    if changes.is_empty() {
        return Ok(None);
    }
    transaction.savepoint(Savepoint::Set).await?;
    let mut restorer = Restorer::new(context, transaction, own_rows(direct), Strategy::default());
    let mut has_changed_all = true;
    for [new, old] in changes.into_iter().map(|pair| pair.map(|delta| &contents.rows[delta.row])) {
        has_changed_all = has_changed_all && restorer.change_key(new.table, &new.key, &old.key).await?;
    }
    drop(restorer);
    if has_changed_all
        && let Attempt::Restored(restored) =
            try_plan(context, transaction, contents, direct.clone(), direct, is_strict).await?
    {
        return transaction.savepoint(Savepoint::Release).await.map(|()| Some(restored));
    }
    transaction.savepoint(Savepoint::RollBack).await.map(|()| None)
}

fn own_rows(plan: &Plan) -> RowSet {
    plan.iter().map(|(_, target)| (target.table.id, target.key.clone())).collect()
}

/// Executes `plan`, then reads every row back and corrects those that differ from their targets in `direct`.
async fn try_plan<'a>(
    context: Context<'a>,
    transaction: &'a mut dyn Transaction,
    contents: &Contents<'_>,
    mut plan: Plan<'a>,
    direct: &Plan<'a>,
    is_strict: bool,
) -> Result<Attempt> {
    let mut restorer = Restorer::new(
        context,
        transaction,
        own_rows(direct),
        Strategy { is_strict, prefers_batches: contents.is_from_log },
    );
    let mut mismatches = Conflicts::new();
    for _ in 0..=CORRECTION_ROUNDS {
        let (indexes, targets): (Vec<_>, Vec<_>) = plan.into_iter().unzip();
        let failed = restorer.restore(&targets).await?;
        if !failed.is_empty() {
            return Ok(Attempt::Conflicted(failed.into_iter().map(|(at, conflict)| (indexes[at], conflict)).collect()));
        }
        // Deferred triggers run here, so that the comparison sees their work too.
        match restorer.transaction().check_deferred().await {
            Err(error) if error.code == Code::Constraint && !is_strict => return Ok(Attempt::DeferredViolation),
            outcome => outcome?,
        }
        let stored = contents.read_stored(restorer.transaction(), None).await?;
        let mut restamped = vec![Vec::new(); stored.len()];
        let previous = std::mem::take(&mut mismatches);
        for (index, target) in direct {
            match verify(&restorer, target, stored[*index].as_ref()) {
                Ok(columns) => restamped[*index] = columns,
                Err(conflict) => _ = mismatches.insert(*index, conflict),
            }
        }
        if mismatches.is_empty() {
            return Ok(Attempt::Restored(Restored { stored, restamped }));
        }
        if mismatches == previous {
            break;
        }
        plan = direct.iter().filter(|(index, _)| mismatches.contains_key(index)).map(correction).collect();
    }
    Ok(Attempt::Conflicted(mismatches))
}

/// Checks the row against its target, ignoring columns that every write changes. Returns the restamped time columns.
fn verify(restorer: &Restorer, target: &RestoreTarget, stored: Option<&Row>) -> Result<Vec<usize>, Conflict> {
    let table = target.table;
    let (stored, image) = match (stored, &target.image) {
        (Some(row), None) if !table.guards.is_soft_deleted(row) => {
            return Err(Conflict::new(Reason::Trigger, "a trigger keeps the row from being deleted"));
        }
        (_, None) => return Ok(Vec::new()),
        (None, Some(_)) => return Err(Conflict::new(Reason::Trigger, "a trigger deletes the restored row")),
        (Some(stored), Some(image)) => (stored, image),
    };
    let differing =
        image::differences(table, stored, image).into_iter().filter(|&it| !image::changes_on_write(table, it));
    let (restamped, wrong): (Vec<_>, Vec<_>) = differing.partition(|&it| restorer.restamps(table, target.key, it));
    if wrong.is_empty() {
        return Ok(restamped);
    }
    let conflict = if table.triggered_by.is_empty() {
        Conflict::new(Reason::Schema, "the database does not store an old value as it was")
    } else {
        Conflict::new(Reason::Trigger, "a trigger keeps an old value from being restored")
    };
    Err(conflict.in_columns(wrong))
}

fn correction<'a>((index, target): &(usize, RestoreTarget<'a>)) -> (usize, RestoreTarget<'a>) {
    (*index, RestoreTarget { is_correction: true, ..target.clone() })
}

/// Returns the write that restores a row to the delta's before-image.
fn inverse_of<'a>(contents: &'a Contents, tokens: &'a [Value], delta: &'a Delta) -> (usize, RestoreTarget<'a>) {
    let row @ ChangedRow { table, key, .. } = &contents.rows[delta.row];
    let target = RestoreTarget {
        table,
        key,
        image: delta.before.as_ref().map(Cow::Borrowed),
        native: &delta.native,
        token: &tokens[delta.row],
        is_correction: false,
        is_cascaded: contents.deltas_of(row).any(|delta| delta.cause == Cause::Cascade),
    };
    (delta.row, target)
}

fn intact_deltas<'a>(contents: &'a Contents) -> impl Iterator<Item = &'a Delta> {
    contents.deltas.iter().rev().filter(|delta| contents.rows[delta.row].is_intact())
}

/// Returns the simplest plan: one write for each intact row, from the newest change to the oldest.
fn direct_plan<'a>(contents: &'a Contents, tokens: &'a [Value]) -> Plan<'a> {
    let lasts = intact_deltas(contents).filter(|delta| delta.id == contents.last(&contents.rows[delta.row]).id);
    let firsts = lasts.map(|delta| contents.first(&contents.rows[delta.row]));
    let mut plan: Plan = firsts.map(|delta| inverse_of(contents, tokens, delta)).collect();
    if contents.is_from_log {
        plan.sort_by_key(|(index, _)| *index);
    }
    // Restore a total after its items, or their triggers would adjust it again, perhaps violating a constraint.
    plan.sort_by_cached_key(|(index, target)| {
        let row = &contents.rows[*index];
        row.stored.is_some() && target.image.is_some() && contents.deltas_of(row).any(|it| it.cause.may_be_trigger())
    });
    plan
}

/// Returns the plans to try, cheapest first.
fn candidate_plans<'a>(model: &Model, contents: &'a Contents, tokens: &'a [Value], direct: &Plan<'a>) -> Vec<Plan<'a>> {
    let mut plans = vec![direct.clone()];
    // Rows that swapped a unique value can be restored only by reversing each delta in turn.
    if intact_deltas(contents).count() > direct.len() {
        let mut written = Vec::from_iter(
            intact_deltas(contents).filter(|delta| delta.cause != Cause::Trigger || delta.op != Op::Update),
        );
        if contents.is_from_log {
            written.sort_by_key(|delta| std::cmp::Reverse(delta.id));
        }
        plans.push(written.iter().map(|delta| inverse_of(contents, tokens, delta)).collect());
        // The log has a cascaded update after its cause, but it can go back only by the same cascade.
        if contents.is_from_log && written.extract_if(.., |delta| may_be_cascade(model, contents, delta)).count() > 0 {
            plans.push(written.iter().map(|delta| inverse_of(contents, tokens, delta)).collect());
        }
    }
    // Deleted rows that referenced each other are inserted with NULL foreign keys, which a correction then restores.
    let needs_detaching =
        |index: usize| contents.rows[index].table.is_in_cycle && contents.rows[index].stored.is_none();
    if direct.iter().any(|(index, _)| needs_detaching(*index)) {
        let first = |(index, target): &(usize, RestoreTarget<'a>)| {
            (*index, if needs_detaching(*index) { without_cyclic_keys(model, target) } else { target.clone() })
        };
        plans.push(direct.iter().map(first).collect());
    }

    // Inserted rows get NULL in such keys before they are deleted. MySQL cannot delete a row that references itself.
    let detach = |(index, target): &(usize, RestoreTarget<'a>)| {
        let stored =
            contents.rows[*index].stored.as_ref().filter(|_| target.table.is_in_cycle && target.image.is_none())?;
        let image = Cow::Owned(stored.iter().cloned().map(Some).collect());
        let current = RestoreTarget { image: Some(image), ..target.clone() };
        Some((*index, without_cyclic_keys(model, &current))).filter(|(_, detached)| detached.image != current.image)
    };
    let detached = Vec::from_iter(direct.iter().filter_map(detach));
    if !detached.is_empty() {
        let after_detaching = Vec::from_iter(plans.iter().map(|plan| [&detached[..], plan].concat()));
        plans.extend(after_detaching);
    }
    plans
}

/// Returns whether the delta changed only the columns of a foreign key with ON UPDATE CASCADE.
fn may_be_cascade(model: &Model, contents: &Contents, delta: &Delta) -> bool {
    let mut keys = contents.rows[delta.row].table.parents.iter().map(|&id| &model.foreign_keys[id]);
    !delta.changed.is_empty()
        && keys
            .any(|key| key.on_update == KeyAction::Cascade && delta.changed.iter().all(|it| key.columns.contains(it)))
}

fn without_cyclic_keys<'a>(model: &Model, target: &RestoreTarget<'a>) -> RestoreTarget<'a> {
    let table = target.table;
    let mut target = target.clone();
    let foreign_keys = table.parents.iter().map(|&id| &model.foreign_keys[id]);
    let cyclic_keys = foreign_keys.filter(|key| model.tables[key.parent].is_in_cycle);
    let can_be_null = |&&column: &&usize| {
        table.columns[column].is_nullable && !table.key.contains(&column) && table.tenant != Some(column)
    };
    if let Some(image) = &mut target.image {
        for &column in cyclic_keys.flat_map(|key| &key.columns).filter(can_be_null) {
            image.to_mut()[column] = Some(Value::Null);
        }
    }
    target
}

/// Returns the row's highest concurrency token in the set. The last may be lower, since a reinserted row starts over.
fn highest_token(contents: &Contents, row: &ChangedRow) -> Value {
    let tokens = contents.images_of(row).filter_map(|image: &Image| image[row.table.guards.token?].clone());
    let rank = |token: &Value| token.as_text().map(|text| (text.parse::<i64>().ok(), temporal::to_utc(&text)));
    tokens.max_by_key(rank).unwrap_or(Value::Null)
}
