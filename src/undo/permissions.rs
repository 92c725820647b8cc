//! Checks who may undo a change set, and each of its rows.

use super::revert::UndoMode;
use super::rows::{ChangedRow, Contents, RowState};
use super::sets::{self, ChangeSet};
use crate::api::caller::{Caller, Context};
use crate::api::write::image::{self, Cause};
use crate::error::{Code, Error, Result};
use crate::event::Op;
use crate::model::TableChanges;
use crate::model::schema_history::ResolvedTable;
use crate::rules::Permission;

pub fn check_may_undo(context: Context, set: &ChangeSet) -> Result<()> {
    if !set.is_within_reach(context) {
        return Err(Error::denied("as its reviewer, the caller can only approve or reject this set"));
    }
    if !set.is_external()
        && set.terms.approver_roles.is_some()
        && (set.requester.is_none() || set.requester != context.caller.user)
    {
        return Err(Error::denied("only its requester can undo a set that awaits review: a reviewer can reject it"));
    }
    if !set.is_external()
        && set.requester != context.caller.user
        && set.existing_tables(context.model).all(|table| table.is_hidden)
    {
        return Err(Error::denied("only its requester can undo a set whose tables are all hidden"));
    }
    let is_in_window = set.expires_at.is_some_and(|end| context.now < end);
    if set.state == sets::RELEASED || !is_in_window && ![sets::UNDONE, sets::UNDOING].contains(&&*set.state) {
        return Err(Error::new(Code::Expired, format!("change set {} can no longer be undone", set.id)));
    }
    Ok(())
}

/// Returns whether an undo by the caller can work, as far as that shows without the set's rows.
pub fn can_undo(context: Context, set: &ChangeSet) -> bool {
    let may_reverse = |changes: &TableChanges| {
        let ResolvedTable::Exists(table, _) = context.model.resolve_table(&changes.name, set.terms.revision) else {
            return true;
        };
        // This is the permission that is needed for certain. A row's several changes may add up to any one of them.
        let permission = match Op::ALL.map(|op| changes.count(op) > 0) {
            [true, _, false] => Permission::Delete,
            [false, _, true] if table.guards.soft_delete.is_none() => Permission::Create,
            [false, true, false] => Permission::Update,
            _ => {
                let any = [Permission::Create, Permission::Update, Permission::Delete];
                return any.into_iter().any(|permission| context.caller.may(table, permission).is_ok());
            }
        };
        context.caller.may(table, permission).is_ok()
    };
    // A table that only triggers changed is not among the set's `tables`, and needs no permission.
    let mut written = set.changes.iter().filter(|it| set.tables.iter().flatten().any(|name| *name == it.name));
    [sets::HELD, sets::PARTIAL, sets::UNDOING].contains(&&*set.state)
        && set.log.as_ref().is_none_or(|it| it.details.refusal.is_none())
        && check_may_undo(context, set).is_ok()
        && (set.is_external() || written.all(may_reverse))
}

/// Like `can_undo`, and also checks each row of `contents` that is still to be undone.
pub fn can_undo_rows(context: Context, set: &ChangeSet, contents: &Contents) -> bool {
    can_undo(context, set) && check_rows(context, &[set], contents).is_ok()
}

/// Returns the caller who writes the restored rows, once the real caller's permissions have been checked.
pub fn writing_caller(caller: &Caller, sets: &[&ChangeSet]) -> Caller {
    Caller { is_unguarded: sets.iter().any(|set| set.spans_tenants_for(caller)), ..caller.with_policy_bypass() }
}

/// Checks the permissions for each row that is still to be undone. `writing` is for `writing_caller`.
pub fn check_all_permissions(
    context: Context,
    writing: Context,
    sets: &[&ChangeSet],
    contents: &Contents,
    mode: UndoMode,
) -> Result<()> {
    if mode.rejection.is_some() && writing.caller.is_unguarded {
        return Ok(());
    }
    check_rows(if mode.rejection.is_some() { writing } else { context }, sets, contents)
}

fn check_rows(context: Context, sets: &[&ChangeSet], contents: &Contents) -> Result<()> {
    let is_requester = sets.iter().all(|set| set.requester.is_some() && set.requester == context.caller.user);
    let mut rows = contents.rows.iter().filter(|row| !matches!(row.state, RowState::Reversed | RowState::Skipped));
    rows.try_for_each(|row| check_permissions(context, contents, row, is_requester))
}

/// Checks the permissions that the row's inverse would need as an ordinary write. Changes made by triggers need none.
fn check_permissions(context: Context, contents: &Contents, row: &ChangedRow, is_requester: bool) -> Result<()> {
    let table = row.table;
    let caller = context.caller;
    let written = || contents.deltas_of(row).filter(|delta| delta.cause != Cause::Trigger && !delta.is_external);
    if written().next().is_none() {
        return Ok(());
    }
    let first = contents.first(row).before.as_ref();
    let last = contents.last(row).after.as_ref();
    // With a conflict in its images the row's owner may be unknown. The row is left unchanged, but its set is not, so
    // under a row scope only the caller who made the change may go on.
    let is_exempt = row.image_conflict.is_some() && (is_requester || matches!(caller.row_scope_in(table), Ok(None)));
    if !is_exempt && ![first, last].into_iter().flatten().all(|image| caller.owns(table, image)) {
        return Err(Error::denied(format!("the set holds rows of `{}` that are not the caller's", table.aggregate)));
    }
    let (Some(first), Some(last)) = (first, last) else {
        return caller.may(table, if first.is_some() { Permission::Create } else { Permission::Delete });
    };
    caller.may(table, Permission::Update)?;
    let differs = |column: usize, a: &image::Image, b: &image::Image| {
        a[column].as_ref().zip(b[column].as_ref()).is_some_and(|(a, b)| !image::same_value(table, column, a, b))
    };
    let is_written = |&column: &usize| {
        let images = || written().map(|delta| delta.before.as_ref().zip(delta.after.as_ref()));
        differs(column, first, last) && images().any(|images| images.is_none_or(|(a, b)| differs(column, a, b)))
    };
    let is_automatic =
        |column: &usize| image::changes_on_write(table, *column) || table.guards.stamps.contains_key(column);
    for column in (0..first.len()).filter(|column| is_written(column) && !is_automatic(column)) {
        caller.may_write_column(table, column)?;
    }
    Ok(())
}
