//! Finds which of a set's rows are still as it left them.

use std::collections::{HashMap, HashSet};

use super::rows::{Changed, Contents, Delta, RowState};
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

/// Sets each row's state, apart from what follows from the other rows. `contents` are those of the `sets`. If there
/// are several, undos of other sets count as no change, whatever `undo-stack` says.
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
    let reversals = earlier_reversals(model, transaction, contents).await?;
    let mut filled = filled_new_columns(model, transaction, contents).await?;
    for (table, places) in contents.by_table() {
        // A row that the set has left without a parent has no tenant, and is no other tenant's.
        let via_parent = table.tenant_via.as_ref().map(|key| context.caller.pointing_at_others(table, key));
        if let Some(foreign) = via_parent.or_else(|| context.caller.other_tenants(table)) {
            for (place, _) in contents.select(transaction, &places, foreign, &[], None).await? {
                contents.rows[place].is_foreign = true;
            }
        }
    }
    let mut tables = sets.iter().flat_map(|set| set.existing_tables(model));
    let any_stacks = tables.any(|table| table.deferral.as_ref().is_some_and(|rule| rule.stacks));
    let is_begun = sets.iter().any(|set| set.state == sets::UNDOING);
    for (place, earlier) in reversals.iter().enumerate() {
        let row = &contents.rows[place];
        let stacks = sets.len() > 1 || row.table.deferral.as_ref().map_or(any_stacks, |rule| rule.stacks);
        let comparison = Comparison { model, contents, row, earlier };
        contents.rows[place].state = comparison.state(is_begun, stacks, filled.remove(&place).unwrap_or_default());
    }
    Ok(())
}

/// Marks only the rows that an earlier undo of their one set took back.
pub async fn mark_reversed(
    model: &Model,
    transaction: &mut dyn Transaction,
    contents: &mut Contents<'_>,
) -> Result<()> {
    for (place, earlier) in earlier_reversals(model, transaction, contents).await?.iter().enumerate() {
        if (Comparison { model, contents, row: &contents.rows[place], earlier }).is_reversed() {
            contents.rows[place].state = RowState::Reversed;
        }
    }
    Ok(())
}

/// For each row, what undos of any set have recorded of it.
async fn earlier_reversals(
    model: &Model,
    transaction: &mut dyn Transaction,
    contents: &Contents<'_>,
) -> Result<Vec<Vec<Row>>> {
    let hashes = Vec::from_iter(contents.rows.iter().map(|row| vec![row.hash()]));
    let matching = Matching::on(&[reversals::ROW_HASH], &hashes);
    let select =
        Select::matching(&sets::system_tables(model)?.reversals, matching, Filter::EVERYTHING, &reversals::ALL);
    let mut earlier = vec![Vec::new(); hashes.len()];
    for (place, reversal) in transaction.select(&select).await? {
        earlier[place].push(reversal);
    }
    Ok(earlier)
}

/// For each row that an undo would delete, the columns added since that hold something other than what they began with.
async fn filled_new_columns(
    model: &Model,
    transaction: &mut dyn Transaction,
    contents: &Contents<'_>,
) -> Result<HashMap<usize, Vec<usize>>> {
    let mut filled: HashMap<usize, Vec<usize>> = HashMap::new();
    for (table, mut places) in contents.by_table() {
        places.retain(|&place| contents.first(&contents.rows[place]).before.is_none());
        for (column, shape) in table.columns.iter().enumerate().filter(|(_, shape)| !shape.is_computed) {
            let lacks_column = |&place: &usize| {
                let row = &contents.rows[place];
                row.stored.is_some() && contents.last(row).after.as_ref().is_some_and(|image| image[column].is_none())
            };
            let suspects = Vec::from_iter(places.iter().copied().filter(lacks_column));
            // Some databases show only the present default, which need not be the one that the rows got.
            let first_seen = history_of(model, table, column).and_then(|it| it.initial_sql.as_ref());
            let initial = if first_seen.is_some() && first_seen == shape.initial_sql.as_ref() {
                Filter::HoldsInitial(column)
            } else {
                Filter::IsNull(column)
            };
            let untouched = contents.select(transaction, &suspects, initial, &[], None).await?;
            let untouched = HashSet::<usize>::from_iter(untouched.into_iter().map(|(place, _)| place));
            for place in suspects.into_iter().filter(|place| !untouched.contains(place)) {
                filled.entry(place).or_default().push(column);
            }
        }
    }
    Ok(filled)
}

struct Comparison<'a> {
    model: &'a Model,
    contents: &'a Contents<'a>,
    row: &'a Changed<'a>,
    /// The row's reversals.
    earlier: &'a [Row],
}

impl Comparison<'_> {
    fn is_reversed(&self) -> bool {
        let first = Value::Int(self.contents.first(self.row).id);
        self.earlier.iter().any(|reversal| reversal[reversals::DELTA] == first)
    }

    /// `is_begun` says that another program has begun the undo.
    fn state(&self, is_begun: bool, stacks: bool, filled: Vec<usize>) -> RowState {
        let row = self.row;
        if self.is_reversed() {
            return RowState::Reversed;
        }
        match row.misfit.clone().or_else(|| self.outside_write()).or_else(|| self.later_change(stacks, filled)) {
            None => self.unreadable_ciphertext().map_or(RowState::Intact, RowState::Conflicting),
            Some(_) if is_begun && self.is_as_before_the_set() => RowState::FoundReversed,
            Some(conflict) => RowState::Conflicting(conflict),
        }
    }

    /// A write between two of the row's deltas: in a set's own transaction but outside the set, or between two sets.
    fn outside_write(&self) -> Option<Conflict> {
        let table = self.row.table;
        let is_gap = |(earlier, later): (&Delta, &Delta)| {
            let (Some(left), Some(found)) = (&earlier.after, &later.before) else {
                return earlier.after.is_some() != later.before.is_some();
            };
            let differs = |(column, cells): (usize, (&Option<Value>, &Option<Value>))| {
                let (Some(left), Some(found)) = cells else { return false };
                let is_excused = || earlier.set != later.set && self.is_left_by_an_undo(column, found);
                !image::same(table, column, left, found) && !is_excused()
            };
            left.iter().zip(found).enumerate().any(differs)
        };
        let deltas = self.contents.deltas_of(self.row);
        let message = "another write changed the row between two of those that would be undone";
        deltas.clone().zip(deltas.skip(1)).any(is_gap).then(|| Conflict::new(Reason::Changed, message))
    }

    fn later_change(&self, stacks: bool, filled: Vec<usize>) -> Option<Conflict> {
        let changed = |message| Some(Conflict::new(Reason::Changed, message));
        let (stored, left) = match (&self.row.stored, &self.contents.last(self.row).after) {
            (None, None) => return None,
            (None, Some(_)) => return changed("the row has been deleted since"),
            (Some(_), None) => return changed("another row has its key now"),
            (Some(_), Some(_)) if self.row.is_foreign => return changed("the row has changed since"),
            (Some(stored), Some(left)) => (stored, left),
        };
        let mut columns = image::differences(self.row.table, stored, left);
        if stacks && !columns.is_empty() && self.is_only_undone_since(stored, left) {
            columns.retain(|&column| !self.is_left_by_an_undo(column, &stored[column]));
        }
        columns.extend(filled);
        changed("the row has changed since").filter(|_| !columns.is_empty()).map(|it| it.in_columns(columns))
    }

    /// Whether undos alone lead from the row's token back to the one that the set left. True if there is no token.
    fn is_only_undone_since(&self, stored: &Row, left: &Image) -> bool {
        let Some(column) = self.row.table.guards.token else { return !self.earlier.is_empty() };
        let undone: HashMap<_, _> = self.earlier.iter().map(Self::tokens_of).collect();
        let wanted = left[column].as_ref().and_then(Value::as_text).map(String::from);
        let present = stored[column].as_text().map(String::from);
        let steps = std::iter::successors(Some(present), |token| token.as_ref().and(undone.get(token)).cloned());
        steps.skip(1).take(self.earlier.len()).any(|token| token == wanted)
    }

    /// The token that an undo left, and the one that it stands for.
    fn tokens_of(reversal: &Row) -> (Option<String>, Option<String>) {
        (reversal[reversals::LEFT_TOKEN].clone().into_text(), reversal[reversals::FIRST_TOKEN].clone().into_text())
    }

    fn is_left_by_an_undo(&self, column: usize, value: &Value) -> bool {
        let times = self.earlier.iter().filter_map(|reversal| reversal[reversals::LEFT_TIMES].as_text());
        let mut times = times.flat_map(|json| serde_json::from_str::<Vec<String>>(&json).unwrap_or_default());
        image::moves_on(self.row.table, column) || times.any(|time| value.as_text().as_deref() == Some(&time))
    }

    fn is_as_before_the_set(&self) -> bool {
        let table = self.row.table;
        match (&self.row.stored, &self.contents.first(self.row).before) {
            (None, before) => before.is_none(),
            (Some(stored), None) => table.guards.is_soft_deleted(stored),
            (Some(stored), Some(before)) => {
                image::differences(table, stored, before).into_iter().all(|column| image::moves_on(table, column))
            }
        }
    }

    /// Restoring a value that no key opens would make every read of the row fail, or show ciphertext.
    fn unreadable_ciphertext(&self) -> Option<Conflict> {
        let table = self.row.table;
        let before = self.contents.first(self.row).before.as_ref()?;
        let is_unreadable = |&column: &usize| match &before[column] {
            Some(value @ Value::Text(text)) if is_ciphertext(text) => {
                let is_restored = self.row.stored.as_ref().is_none_or(|stored| stored[column] != *value);
                let encrypted = table.guards.encrypted.get(&column);
                let was_secret = history_of(self.model, table, column).is_some_and(|it| it.is_secret);
                is_restored && encrypted.map_or(was_secret, |it| it.keys.open(text).is_err())
            }
            _ => false,
        };
        let columns = Vec::from_iter(table.all_columns.iter().copied().filter(is_unreadable));
        let message = "an old value is encrypted with a key that its column no longer has";
        (!columns.is_empty()).then(|| Conflict::new(Reason::EncryptionKey, message).in_columns(columns))
    }
}

fn history_of<'a>(model: &'a Model, table: &Table, column: usize) -> Option<&'a ColumnSchema> {
    model.schema_history.table(table.past.id?)?.columns.get(column)
}
