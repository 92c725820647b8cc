//! Compares a row with its deltas column by column, so that later changes of other columns survive an undo.
//!
//! The deltas are *rebased* onto the stored row: from the newest to the oldest, each gets the row's state as its
//! after-image, and that state with its own columns reverted as its before-image. The rest of the undo then works with
//! whole rows, as if nothing had happened in between.

use std::borrow::Cow;

use super::rows::{ChangedRow, Contents, Delta, RowState};
use crate::api::caller::Context;
use crate::api::write::conflict::{Conflict, Reason};
use crate::api::write::image::{self, Image, NativeCells};
use crate::api::write::{RestoreTarget, Restorer, Strategy};
use crate::db::{Savepoint, Transaction};
use crate::error::Result;
use crate::event::Op;
use crate::model::Table;
use crate::rules::UndoCompare;
use crate::value::{Kind, Value};

fn compares_columns(table: &Table, delta: &Delta) -> bool {
    table.undo_rule().and_then(|rule| rule.compare).map_or(delta.is_external, |it| it == UndoCompare::Columns)
}

/// Returns whether the row is compared here. Sets from the log always are, since they have no reversal records.
pub fn applies_to(contents: &Contents, row: &ChangedRow) -> bool {
    contents.is_from_log || compares_columns(row.table, contents.first(row))
}

/// Rebases the intact rows to which this module applies, or marks them as conflicting. If the transaction cannot
/// write, a time column that a trigger may set at every update is assumed to be one.
pub async fn compare(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    contents: &mut Contents<'_>,
    stacks: bool,
    can_write: bool,
) -> Result<()> {
    let mut suspects = Vec::new();
    for index in 0..contents.rows.len() {
        let row = &contents.rows[index];
        if row.is_intact() && applies_to(contents, row) {
            let table = row.table;
            let Err(conflict) = rebase(contents, index, stacks) else { continue };
            if !conflict.columns.is_empty() && conflict.columns.iter().all(|&column| may_be_restamped(table, column)) {
                suspects.push((index, conflict.columns.clone()));
            }
            contents.rows[index].state = RowState::Conflicting(conflict);
        }
    }
    if can_write && !suspects.is_empty() {
        keep_restamped(context, transaction, contents, &mut suspects).await?;
    }
    for (index, columns) in suspects {
        contents.rows[index].restamped = columns;
        contents.rows[index].state =
            rebase(contents, index, stacks).map_or_else(RowState::Conflicting, |()| RowState::Intact);
    }
    Ok(())
}

fn may_be_restamped(table: &Table, column: usize) -> bool {
    let definition = &table.columns[column];
    let is_named = table.update_triggers.is_empty() || table.update_triggers.contains(&definition.name.to_lowercase());
    let is_time = matches!(definition.kind, Kind::Timestamp | Kind::TimestampTz | Kind::Date);
    table.has_trigger(Op::Update) && (is_time || is_named && definition.kind.is_integer())
}

/// Keeps the suspects whose columns the database does set again at every update. To find out, it tries to write older
/// values to only those columns, and rolls back.
async fn keep_restamped(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    contents: &Contents<'_>,
    suspects: &mut Vec<(usize, Vec<usize>)>,
) -> Result<()> {
    suspects.retain(|(index, _)| contents.rows[*index].stored.is_some());
    let native = &NativeCells::new();
    let targets = Vec::from_iter(suspects.iter().map(|(index, columns)| {
        let row @ ChangedRow { table, key, stored, .. } = &contents.rows[*index];
        let mut image: Image = vec![None; table.columns.len()];
        for &column in columns {
            let mut older = contents.images_of(row).filter_map(|image| image[column].as_ref());
            image[column] = older.find(|value| stored.as_ref().is_some_and(|it| it[column] != **value)).cloned();
        }
        let image = Some(Cow::Owned(image));
        RestoreTarget { table, key, image, native, token: &Value::Null, is_correction: true, is_cascaded: false }
    }));
    let mut caller = context.caller.with_policy_bypass();
    caller.is_unguarded = true;
    let rows = targets.iter().map(|target| (target.table.id, target.key.clone())).collect();
    transaction.savepoint(Savepoint::Set).await?;
    let strategy = Strategy { prefers_batches: true, ..Strategy::default() };
    let mut restorer = Restorer::new(Context { caller: &caller, ..context }, transaction, rows, strategy);
    restorer.restore(&targets).await?;
    suspects.retain(|(index, columns)| {
        let row = &contents.rows[*index];
        columns.iter().all(|&column| restorer.restamps(row.table, &row.key, column))
    });
    transaction.savepoint(Savepoint::RollBack).await
}

/// Changes nothing if the row conflicts. `stacks` says that several sets are undone as one.
pub fn rebase(contents: &mut Contents, index: usize, stacks: bool) -> Result<(), Conflict> {
    let row = &contents.rows[index];
    let table = row.table;
    let stacks = stacks || table.undo_rule().is_some_and(|rule| rule.stacks);
    let changed = |message| Conflict::new(Reason::Changed, message);
    let mut state: Option<Image> = row.stored.as_ref().map(|stored| stored.iter().cloned().map(Some).collect());
    let mut native = NativeCells::new();
    let mut rebased = Vec::with_capacity(row.deltas.len());
    let mut conflicting = Vec::new();
    let mut has_later_changes = false;
    for delta in row.deltas.iter().rev().map(|&at| &contents.deltas[at]) {
        let before = match (&delta.before, &delta.after, &state) {
            (_, None, Some(_)) => return Err(changed("another row has its key now")),
            (Some(_), Some(_), None) if delta.changed.is_empty() => None,
            (_, Some(_), None) => return Err(changed("the row has been deleted since")),
            (before, None, None) => {
                native.clone_from(&delta.native);
                before.clone()
            }
            (before, Some(after), Some(now)) => {
                let by_column = compares_columns(table, delta);
                let is_automatic = |column: usize| {
                    let definition = &table.columns[column];
                    row.restamped.contains(&column)
                        || definition.is_computed && !definition.changes_on_write
                        || (by_column || stacks)
                            && (definition.has_update_default || image::changes_on_write(table, column))
                };
                let differs = |column: &usize| {
                    after[*column]
                        .as_ref()
                        .zip(now[*column].as_ref())
                        .is_some_and(|(a, b)| a != b && !image::same_value(table, *column, a, b))
                };
                let differing = Vec::from_iter((0..now.len()).filter(differs));
                let is_compared = |column: usize| !by_column || before.is_none() || delta.changed.contains(&column);
                conflicting.extend(differing.iter().filter(|&&column| is_compared(column) && !is_automatic(column)));
                has_later_changes |= differing.iter().any(|&column| !is_automatic(column));
                before.as_ref().map(|before| {
                    let mut reverted = now.clone();
                    for &column in delta.changed.iter().filter(|column| !differing.contains(column)) {
                        reverted[column].clone_from(&before[column]);
                        native.remove(&column);
                        native.extend(delta.native.get(&column).map(|cell| (column, cell.clone())));
                    }
                    reverted
                })
            }
        };
        let is_oldest = rebased.len() + 1 == row.deltas.len();
        let after = std::mem::replace(&mut state, if is_oldest { None } else { before.clone() });
        rebased.push((before, after, native.clone()));
    }
    if !conflicting.is_empty() {
        conflicting.sort_unstable();
        conflicting.dedup();
        return Err(changed("the row has changed since").in_columns(conflicting));
    }
    for (&at, images) in row.deltas.iter().rev().zip(rebased) {
        let delta = &mut contents.deltas[at];
        (delta.before, delta.after, delta.native) = images;
    }
    contents.rows[index].has_later_changes = has_later_changes;
    Ok(())
}
