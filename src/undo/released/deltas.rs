//! Finds the changes that wait in the API's change sets. A set commits, is released and is undone together with its
//! rows, so one MVCC snapshot shows both exactly.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::row::{Change, WaitingRow};
use super::{Released, ReleasedRows, Wanted, subject_of};
use crate::db::{Access, Filter, Matching, Page, Select, Sort, Transaction};
use crate::error::Result;
use crate::event::OrderKey;
use crate::model::system_tables::change_sets::{deltas, outbox, reversals, sets as set_columns, terms};
use crate::model::{Model, Table, catalog};
use crate::undo::parser::{Parsed, Parser};
use crate::undo::sets::{self, equal};
use crate::value::{Row, Value};

const OLDEST_FIRST: &[Sort] = &[Sort { column: deltas::ID, is_descending: false }];
const COLUMNS: &[usize] = &[
    deltas::ID,
    deltas::SET,
    deltas::TABLE,
    deltas::KEY,
    deltas::OP,
    deltas::INVERSE_OP,
    deltas::BEFORE,
    deltas::AFTER,
];

struct Snapshot<'a> {
    model: &'a Model,
    transaction: &'a mut dyn Transaction,
}

/// A delta that waits. `parsed` is `None` if it no longer fits its table.
struct Found<'a> {
    set: i64,
    /// Its row's `OrderKey`.
    hash: i64,
    parsed: Option<Parsed<'a>>,
}

pub async fn released_rows(rows: ReleasedRows<'_>, wanted: Wanted<'_>) -> Result<Vec<Released>> {
    let mut transaction = rows.database.begin(Access::ConsistentRead, rows.deadline).await?;
    let released = Snapshot { model: rows.model, transaction: &mut *transaction }.released_rows(wanted).await;
    transaction.finish(released).await
}

pub async fn has_waiting(rows: ReleasedRows<'_>, table: &Table) -> Result<bool> {
    let mut transaction = rows.database.begin(Access::ConsistentRead, rows.deadline).await?;
    let found = Snapshot { model: rows.model, transaction: &mut *transaction }.has_waiting(table).await;
    transaction.finish(found).await
}

/// Returns the table and its descendants, in which its rows may be stored.
fn family<'a>(model: &'a Model, table: &'a Table) -> impl Iterator<Item = &'a Table> {
    [table].into_iter().chain(table.descendants.iter().map(|&id| &model.tables[id]))
}

fn referenced(column: usize, from: &catalog::Table, by: usize, filter: Filter) -> Filter {
    Filter::ReferencedBy { column, from: Box::new(from.clone()), by, filter: Box::new(filter) }
}

fn is_unsettled() -> Filter {
    Filter::In(set_columns::STATE, [sets::HELD, sets::PARTIAL, sets::UNDOING].map(Value::text).into())
}

fn as_keys(numbers: impl IntoIterator<Item = i64>) -> Vec<Row> {
    numbers.into_iter().map(|number| vec![Value::Int(number)]).collect()
}

impl<'a> Snapshot<'a> {
    async fn released_rows(&mut self, wanted: Wanted<'_>) -> Result<Vec<Released>> {
        let Wanted { table, keys, columns, .. } = wanted;
        let current = wanted.current(self.transaction).await?;
        let mut indexes = HashMap::<i64, Vec<usize>>::new();
        for (index, subject) in keys.iter().map(|key| subject_of(key)).enumerate() {
            for storing in family(self.model, table) {
                indexes.entry(OrderKey::new(storing.hash_name(), Some(&subject)).0).or_default().push(index);
            }
        }

        let mut found = self.by_key(wanted, indexes.keys().copied(), Some(Page { limit: 1, offset: 0 })).await?;
        found.extend(self.without_held_keys(table).await?.into_iter().filter(|(_, it)| indexes.contains_key(&it.hash)));
        let reversed = self.reversals(found.values().map(|it| it.hash)).await?;
        found.extend(self.by_key(wanted, reversed.keys().copied(), None).await?);
        // A reversal names only the first of a row's deltas in a set.
        let is_reversed = |(id, it): &(&i64, &Found)| reversed.get(&it.hash).is_some_and(|ids| ids.contains(id));
        let undone = HashSet::<_>::from_iter(found.iter().filter(is_reversed).map(|(_, it)| (it.set, it.hash)));

        let mut waiting = vec![WaitingRow::default(); keys.len()];
        for &index in reversed.keys().flat_map(|hash| &indexes[hash]) {
            waiting[index] = WaitingRow::new(true);
        }
        for Found { hash, parsed, .. } in found.into_values().filter(|it| !undone.contains(&(it.set, it.hash))) {
            let change = parsed.map_or(Change::Unknown, |parsed| Change::new(table, parsed));
            for &index in &indexes[&hash] {
                waiting[index].add(change.clone());
            }
        }
        Ok(waiting.into_iter().zip(current).map(|(row, current)| row.released(current, columns)).collect())
    }

    async fn has_waiting(&mut self, table: &Table) -> Result<bool> {
        let mut is_held = vec![Filter::IsNull(deltas::HELD_KEY).negated()];
        is_held.extend(self.of_unindexed_sets().await?);
        let filter = Filter::All(vec![self.is_of(table), Filter::Any(is_held), self.waits()?]);
        let stored = &sets::system_tables(self.model)?.deltas;
        let select = Select { max_rows: Some(1), ..Select::filtered(stored, &filter, &[deltas::ID]) };
        Ok(!self.transaction.select(&select).await?.is_empty())
    }

    fn is_of(&self, table: &Table) -> Filter {
        Filter::In(deltas::TABLE, family(self.model, table).flat_map(Table::all_names).map(Value::text).collect())
    }

    /// Matches the deltas whose set has been neither released, nor fully undone, nor rejected by force.
    fn waits(&self) -> Result<Filter> {
        let tables = sets::system_tables(self.model)?;
        let is_forced = equal(terms::DECISION, Value::text(sets::FORCED));
        Ok(Filter::All(vec![
            referenced(deltas::SET, &tables.sets, set_columns::ID, is_unsettled()),
            referenced(deltas::SET, &tables.terms, terms::SET, is_forced).negated(),
        ]))
    }

    /// Returns the waiting deltas of the rows with these hashes, by id. `page` applies to each row.
    async fn by_key(
        &mut self,
        wanted: Wanted<'_>,
        hashes: impl Iterator<Item = i64>,
        page: Option<Page>,
    ) -> Result<BTreeMap<i64, Found<'a>>> {
        let hashes = Vec::from_iter(hashes);
        if hashes.is_empty() {
            return Ok(BTreeMap::new());
        }
        let (keys, filter) = (as_keys(hashes.iter().copied()), self.waits()?);
        let (table, matching) = (&sets::system_tables(self.model)?.deltas, Matching::on(&[deltas::HELD_KEY], &keys));
        let select = Select { sort: OLDEST_FIRST, page, ..Select::matching(table, matching, &filter, COLUMNS) };
        let (inputs, stored): (Vec<_>, Vec<_>) = wanted.select(self.transaction, select).await?.into_iter().unzip();
        let parsed = self.parse(&stored).await?;
        let found = |((input, row), parsed): ((usize, &Row), _)| {
            Some((row[deltas::ID].as_int()?, Found { set: row[deltas::SET].as_int()?, hash: hashes[input], parsed }))
        };
        Ok(inputs.into_iter().zip(&stored).zip(parsed).filter_map(found).collect())
    }

    /// Matches the deltas of the held sets that format 1 or another program made, if there are any. They have no
    /// `HELD_KEY`. Such a set's `SKIPS_REVIEW` is false, so this examines few others.
    async fn of_unindexed_sets(&mut self) -> Result<Option<Filter>> {
        let tables = sets::system_tables(self.model)?;
        let Some(events) = &self.model.outbox else { return Ok(None) };
        let filter = Filter::All(vec![
            equal(set_columns::SKIPS_REVIEW, Value::Bool(false)),
            is_unsettled(),
            referenced(set_columns::ID, &tables.terms, terms::SET, Filter::IsNull(terms::CHANGES).negated()).negated(),
        ]);
        let found = self.transaction.select(&Select::filtered(&tables.sets, &filter, &[set_columns::ID])).await?;
        if found.is_empty() {
            return Ok(None);
        }
        let ids = Vec::from_iter(found.into_iter().map(|(_, id)| id));
        let is_held = equal(outbox::STATE, Value::text(outbox::HELD));
        let select = Select {
            page: Some(Page { limit: 1, offset: 0 }),
            ..Select::matching(events, Matching::on(&[outbox::SET], &ids), &is_held, &[outbox::SET])
        };
        let held = Vec::from_iter(self.transaction.select(&select).await?.into_iter().flat_map(|(_, set)| set));
        Ok((!held.is_empty()).then_some(Filter::In(deltas::SET, held)))
    }

    /// Returns all of the table's waiting deltas that `by_key` cannot find.
    async fn without_held_keys(&mut self, table: &Table) -> Result<Vec<(i64, Found<'a>)>> {
        let Some(of_sets) = self.of_unindexed_sets().await? else { return Ok(Vec::new()) };
        let filter = Filter::All(vec![of_sets, self.is_of(table)]);
        let select = Select::filtered(&sets::system_tables(self.model)?.deltas, &filter, COLUMNS);
        let stored = Vec::from_iter(self.transaction.select(&select).await?.into_iter().map(|(_, row)| row));
        let found = |parsed: Parsed<'a>| {
            let hash = OrderKey::new(parsed.table.hash_name(), Some(&subject_of(&parsed.key))).0;
            (parsed.delta.id, Found { set: parsed.delta.set, hash, parsed: Some(parsed) })
        };
        Ok(self.parse(&stored).await?.into_iter().flatten().map(found).collect())
    }

    /// Returns, for each of the rows that an undo has restored, the deltas that its reversals name.
    async fn reversals(&mut self, hashes: impl Iterator<Item = i64>) -> Result<HashMap<i64, HashSet<i64>>> {
        let keys = as_keys(BTreeSet::from_iter(hashes));
        let mut reversed = HashMap::<_, HashSet<_>>::new();
        if keys.is_empty() {
            return Ok(reversed);
        }
        let (table, matching) =
            (&sets::system_tables(self.model)?.reversals, Matching::on(&[reversals::ROW_HASH], &keys));
        let select = Select::matching(table, matching, Filter::EVERYTHING, &[reversals::ROW_HASH, reversals::DELTA]);
        for (_, row) in self.transaction.select(&select).await? {
            reversed.entry(row[0].as_int().unwrap_or(0)).or_default().extend(row[1].as_int());
        }
        Ok(reversed)
    }

    /// Parses each delta under the schema revision of its set.
    async fn parse(&mut self, stored: &[Row]) -> Result<Vec<Option<Parsed<'a>>>> {
        let model = self.model;
        let ids = as_keys(BTreeSet::from_iter(stored.iter().filter_map(|row| row[deltas::SET].as_int())));
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let (table, matching) = (&sets::system_tables(model)?.terms, Matching::on(&[terms::SET], &ids));
        let select = Select::matching(table, matching, Filter::EVERYTHING, &[terms::SET, terms::SCHEMA_REVISION]);
        let terms = self.transaction.select(&select).await?;
        let revisions = HashMap::<_, _>::from_iter(terms.iter().map(|(_, row)| (row[0].as_int(), row[1].as_int())));
        let mut parsers = HashMap::new();
        let parse = |row: &Row| {
            let revision = revisions.get(&row[deltas::SET].as_int()).copied().flatten();
            parsers.entry(revision).or_insert_with(|| Parser::new(model, revision)).parse_row(row).ok()
        };
        Ok(stored.iter().map(parse).collect())
    }
}
