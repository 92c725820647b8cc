//! Detects conflicts by comparing a set's rows with what is stored now.

use std::collections::{HashMap, HashSet};

use super::columns;
use super::rows::{ChangedRow, Contents, Delta, RowState};
use super::sets::{self, ChangeSet};
use crate::api::caller::Context;
use crate::api::write::conflict::{Conflict, Reason};
use crate::api::write::image::{self, Image};
use crate::db::{Filter, Lock, Matching, Select, Transaction};
use crate::error::Result;
use crate::model::schema_history::ColumnSchema;
use crate::model::system_tables::change_sets::reversals;
use crate::model::{Model, Table};
use crate::value::cipher::is_ciphertext;
use crate::value::{Row, Value};

/// Sets the state of each row in `contents`, which were loaded from `sets`. Conflicts that follow from other rows are
/// left to `related`. With several sets, undos of other sets never count as changes, whatever `undo-stack` says.
pub async fn compare(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    sets: &[&ChangeSet],
    contents: &mut Contents<'_>,
    lock: Option<Lock>,
) -> Result<()> {
    let model = context.model;
    let stored = contents.read_stored(transaction, lock).await?;
    for (row, stored) in contents.rows.iter_mut().zip(stored) {
        row.stored = stored;
    }
    let mut by_row = vec![Vec::new(); contents.rows.len()];
    if !contents.is_from_log {
        by_row = load_reversals(model, transaction, contents).await?;
    }
    let spans_tenants = contents.spans_tenants;
    let mut filled = filled_new_columns(model, transaction, contents).await?;
    for (table, indexes) in contents.by_table().into_iter().filter(|_| !spans_tenants) {
        // A row that the set left without a parent has no tenant, so it must not count as another tenant's.
        let via_parent = table.tenant_via.as_ref().map(|key| context.caller.pointing_at_others(table, key));
        if let Some(other_tenants) = via_parent.or_else(|| context.caller.other_tenants(table)) {
            for (index, _) in contents.select(transaction, &indexes, other_tenants, &[], None).await? {
                contents.rows[index].is_other_tenant = true;
            }
        }
    }
    let mut tables = sets.iter().flat_map(|set| set.existing_tables(model));
    let any_stacks = tables.any(|table| table.deferral.as_ref().is_some_and(|rule| rule.stacks));
    let is_undoing = sets.iter().any(|set| set.state == sets::UNDOING);
    for (index, reversals) in by_row.iter().enumerate() {
        let row = &contents.rows[index];
        let stacks = sets.len() > 1 || row.table.deferral.as_ref().map_or(any_stacks, |rule| rule.stacks);
        let check = RowCheck { model, contents, row, reversals };
        contents.rows[index].state = check.state(is_undoing, stacks, filled.remove(&index).unwrap_or_default());
    }
    columns::compare(context, transaction, contents, sets.len() > 1, lock.is_some()).await
}

/// Marks the rows that an earlier undo has already restored. `contents` must come from a single set.
pub async fn mark_reversed(
    model: &Model,
    transaction: &mut dyn Transaction,
    contents: &mut Contents<'_>,
) -> Result<()> {
    for (index, reversals) in load_reversals(model, transaction, contents).await?.iter().enumerate() {
        if (RowCheck { model, contents, row: &contents.rows[index], reversals }).is_reversed() {
            contents.rows[index].state = RowState::Reversed;
        }
    }
    Ok(())
}

/// Returns each row's reversal records, from undos of any set.
async fn load_reversals(
    model: &Model,
    transaction: &mut dyn Transaction,
    contents: &Contents<'_>,
) -> Result<Vec<Vec<Row>>> {
    let hashes = Vec::from_iter(contents.rows.iter().map(|row| vec![row.hash()]));
    let matching = Matching::on(&[reversals::ROW_HASH], &hashes);
    let select =
        Select::matching(&sets::system_tables(model)?.reversals, matching, Filter::EVERYTHING, &reversals::ALL);
    let mut earlier = vec![Vec::new(); hashes.len()];
    for (index, reversal) in transaction.select(&select).await? {
        earlier[index].push(reversal);
    }
    Ok(earlier)
}

/// For each row that an undo would delete, returns the columns added since the set that have left their initial value.
async fn filled_new_columns(
    model: &Model,
    transaction: &mut dyn Transaction,
    contents: &Contents<'_>,
) -> Result<HashMap<usize, Vec<usize>>> {
    let mut filled: HashMap<usize, Vec<usize>> = HashMap::new();
    for (table, mut indexes) in contents.by_table() {
        indexes.retain(|&index| contents.first(&contents.rows[index]).before.is_none());
        for (column, definition) in table.columns.iter().enumerate().filter(|(_, it)| !it.is_computed) {
            let lacks_column = |&index: &usize| {
                let row = &contents.rows[index];
                row.stored.is_some() && contents.last(row).after.as_ref().is_some_and(|image| image[column].is_none())
            };
            let candidates = Vec::from_iter(indexes.iter().copied().filter(lacks_column));
            // Some databases report only the current default, which existing rows may not have been given.
            let first_seen = column_history(model, table, column).and_then(|it| it.initial_sql.as_ref());
            let initial = if first_seen.is_some() && first_seen == definition.initial_sql.as_ref() {
                Filter::HasInitialValue(column)
            } else {
                Filter::IsNull(column)
            };
            let untouched = contents.select(transaction, &candidates, initial, &[], None).await?;
            let untouched = HashSet::<usize>::from_iter(untouched.into_iter().map(|(index, _)| index));
            for index in candidates.into_iter().filter(|index| !untouched.contains(index)) {
                filled.entry(index).or_default().push(column);
            }
        }
    }
    Ok(filled)
}

struct RowCheck<'a> {
    model: &'a Model,
    contents: &'a Contents<'a>,
    row: &'a ChangedRow<'a>,
    reversals: &'a [Row],
}

impl RowCheck<'_> {
    fn is_reversed(&self) -> bool {
        let first = Value::Int(self.contents.first(self.row).id);
        self.reversals.iter().any(|reversal| reversal[reversals::DELTA] == first)
    }

    /// `is_undoing` means that another program began the undo. `filled` comes from `filled_new_columns`.
    fn state(&self, is_undoing: bool, stacks: bool, filled: Vec<usize>) -> RowState {
        let row = self.row;
        if self.is_reversed() || matches!(row.state, RowState::Reversed) {
            return RowState::Reversed;
        }
        let change = || {
            if !columns::applies_to(self.contents, row) {
                return self.intervening_write().or_else(|| self.later_change(stacks, filled));
            }
            (row.is_other_tenant || !filled.is_empty())
                .then(|| Conflict::new(Reason::Changed, "the row has changed since").in_columns(filled))
        };
        match row.image_conflict.clone().or_else(change) {
            None => self.unreadable_ciphertext().map_or(RowState::Intact, RowState::Conflicting),
            Some(conflict) if is_undoing && conflict.reason != Reason::Erased && self.matches_before_image() => {
                RowState::FoundReversed
            }
            Some(conflict) => RowState::Conflicting(conflict),
        }
    }

    /// Detects a write between two of the row's deltas: between two sets, or in a set's transaction but not in the set.
    fn intervening_write(&self) -> Option<Conflict> {
        let table = self.row.table;
        let is_gap = |(earlier, later): (&Delta, &Delta)| {
            let (Some(after), Some(before)) = (&earlier.after, &later.before) else {
                return earlier.after.is_some() != later.before.is_some();
            };
            let differs = |(column, cells): (usize, (&Option<Value>, &Option<Value>))| {
                let (Some(after), Some(before)) = cells else { return false };
                let is_excused = || earlier.set != later.set && self.is_set_by_undo(column, before);
                !image::same_value(table, column, after, before) && !is_excused()
            };
            after.iter().zip(before).enumerate().any(differs)
        };
        let deltas = self.contents.deltas_of(self.row);
        let message = "another write changed the row between two of those that would be undone";
        deltas.clone().zip(deltas.skip(1)).any(is_gap).then(|| Conflict::new(Reason::Changed, message))
    }

    fn later_change(&self, stacks: bool, filled: Vec<usize>) -> Option<Conflict> {
        let changed = |message| Some(Conflict::new(Reason::Changed, message));
        let (stored, after) = match (&self.row.stored, &self.contents.last(self.row).after) {
            (None, None) => return None,
            (None, Some(_)) => return changed("the row has been deleted since"),
            (Some(_), None) => return changed("another row has its key now"),
            (Some(_), Some(_)) if self.row.is_other_tenant => return changed("the row has changed since"),
            (Some(stored), Some(after)) => (stored, after),
        };
        let mut columns = image::differences(self.row.table, stored, after);
        if stacks && !columns.is_empty() && self.is_only_undone_since(stored, after) {
            columns.retain(|&column| !self.is_set_by_undo(column, &stored[column]));
        }
        columns.extend(filled);
        changed("the row has changed since").filter(|_| !columns.is_empty()).map(|it| it.in_columns(columns))
    }

    /// Returns whether only undos led from the concurrency token that the set left to the stored one. If the table has
    /// no token, returns whether any undo has touched the row.
    fn is_only_undone_since(&self, stored: &Row, after: &Image) -> bool {
        let Some(column) = self.row.table.guards.token else { return !self.reversals.is_empty() };
        let undone: HashMap<_, _> = self.reversals.iter().map(Self::tokens_of).collect();
        let wanted = after[column].as_ref().and_then(Value::as_text).map(String::from);
        let current = stored[column].as_text().map(String::from);
        let steps = std::iter::successors(Some(current), |token| token.as_ref().and(undone.get(token)).cloned());
        steps.skip(1).take(self.reversals.len()).any(|token| token == wanted)
    }

    /// Returns the concurrency token that an undo wrote, and the original token that it is equivalent to.
    fn tokens_of(reversal: &Row) -> (Option<String>, Option<String>) {
        (reversal[reversals::LEFT_TOKEN].clone().into_text(), reversal[reversals::FIRST_TOKEN].clone().into_text())
    }

    fn is_set_by_undo(&self, column: usize, value: &Value) -> bool {
        let times = self.reversals.iter().filter_map(|reversal| reversal[reversals::LEFT_TIMES].as_text());
        let mut times = times.flat_map(|json| serde_json::from_str::<Vec<String>>(&json).unwrap_or_default());
        image::changes_on_write(self.row.table, column) || times.any(|time| value.as_text().as_deref() == Some(&time))
    }

    fn matches_before_image(&self) -> bool {
        let table = self.row.table;
        match (&self.row.stored, &self.contents.first(self.row).before) {
            (None, before) => before.is_none(),
            (Some(stored), None) => table.guards.is_soft_deleted(stored),
            (Some(stored), Some(before)) => image::differences(table, stored, before)
                .into_iter()
                .all(|column| image::changes_on_write(table, column)),
        }
    }

    /// Detects an old value that no key decrypts. If restored, it would fail every read of the row, or show ciphertext.
    fn unreadable_ciphertext(&self) -> Option<Conflict> {
        let table = self.row.table;
        let before = self.contents.first(self.row).before.as_ref()?;
        let is_unreadable = |&column: &usize| match &before[column] {
            Some(value @ Value::Text(text)) if is_ciphertext(text) => {
                let is_restored = self.row.stored.as_ref().is_none_or(|stored| stored[column] != *value);
                let encrypted = table.guards.encrypted.get(&column);
                let was_secret = column_history(self.model, table, column).is_some_and(|it| it.is_secret);
                is_restored && encrypted.map_or(was_secret, |it| it.keys.open(text).is_err())
            }
            _ => false,
        };
        let columns = Vec::from_iter(table.all_columns.iter().copied().filter(is_unreadable));
        let message = "an old value is encrypted with a key that its column no longer has";
        (!columns.is_empty()).then(|| Conflict::new(Reason::EncryptionKey, message).in_columns(columns))
    }
}

fn column_history<'a>(model: &'a Model, table: &Table, column: usize) -> Option<&'a ColumnSchema> {
    model.schema_history.table(table.identity.id?)?.columns.get(column)
}
