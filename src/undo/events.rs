//! Releases, suppresses or compensates the outbox events of change sets.

use std::collections::{HashMap, HashSet};

use super::rows::{ChangedRow, Contents};
use super::sets::{self, ChangeSet, equal};
use super::{backfills, corrections, rereads};
use crate::api::caller::Context;
use crate::api::write::image::{self, Image};
use crate::api::write::{inheritance, row_json};
use crate::db::{Filter, Lock, Matching, Select, Sort, Transaction};
use crate::error::{Code, Error, Result};
use crate::event::{COMPENSATE, EventOp, Op};
use crate::model::schema_history::ResolvedTable;
use crate::model::system_tables::change_sets::{claims, deliveries, outbox};
use crate::model::{KeyFields, Model, Table};
use crate::rules::PayloadMode;
use crate::store::{HELD, UNTRIED};
use crate::value::{Row, Value, json};

/// Locks and returns the sets' events. While they are locked, the dispatcher can neither claim them nor park them.
async fn lock_events(
    model: &Model,
    transaction: &mut dyn Transaction,
    sets: &[i64],
    filter: &Filter,
    columns: &[usize],
) -> Result<Vec<Row>> {
    let Some(table) = &model.outbox else { return Ok(Vec::new()) };
    let sets: Vec<_> = sets.iter().map(|&id| vec![Value::Int(id)]).collect();
    let select = Select {
        sort: &[Sort { column: outbox::ID, is_descending: false }],
        lock: Some(Lock::Row),
        ..Select::matching(table, Matching::on(&[outbox::SET], &sets), filter, columns)
    };
    Ok(transaction.select(&select).await?.into_iter().map(|(_, row)| row).collect())
}

fn is_held() -> Filter {
    equal(outbox::STATE, Value::text(outbox::HELD))
}

pub async fn release_held(model: &Model, transaction: &mut dyn Transaction, sets: &[i64]) -> Result<()> {
    let ids = lock_events(model, transaction, sets, &is_held(), &[outbox::ID]).await?;
    set_state(model, transaction, &ids, outbox::PENDING).await
}

/// For a forced rejection, which leaves the events' rows as they are.
pub async fn suppress_held(context: Context<'_>, transaction: &mut dyn Transaction, sets: &[i64]) -> Result<()> {
    let events = lock_events(context.model, transaction, sets, &is_held(), &rereads::COLUMNS).await?;
    // A backfill's `read` shows the row as it stays, and its `resync-end` would delete a row that the sink never got.
    let (reads, changes): (Vec<_>, Vec<_>) =
        events.iter().partition(|event| event[outbox::OP].as_text().is_some_and(|op| op == EventOp::Read.as_str()));
    let reads = Vec::from_iter(reads.iter().map(|event| vec![event[outbox::ID].clone()]));
    set_state(context.model, transaction, &reads, outbox::PENDING).await?;
    suppress(context, transaction, &changes).await
}

async fn suppress(context: Context<'_>, transaction: &mut dyn Transaction, events: &[&Row]) -> Result<()> {
    let ids = Vec::from_iter(events.iter().map(|event| vec![event[outbox::ID].clone()]));
    set_state(context.model, transaction, &ids, outbox::SUPPRESSED).await?;
    rereads::add(context, transaction, events).await
}

/// Sets the events' state. Those that a sink has parked as held become due, which unblocks their keys.
pub async fn set_state(model: &Model, transaction: &mut dyn Transaction, ids: &[Row], state: &str) -> Result<()> {
    let (Some(table), Some((_, parked))) = (&model.outbox, &sets::system_tables(model)?.delivery) else {
        return Ok(());
    };
    let with = |row: &Row, value: Value| [&row[..], &[value]].concat();
    let updates = Vec::from_iter(ids.iter().map(|id| with(id, Value::text(state))));
    transaction.update(table, &[outbox::STATE], &updates).await?;
    let is_parked_as_held = equal(deliveries::DUE, Value::Int(HELD));
    let matching = Matching::on(&[deliveries::EVENT], ids);
    let select = Select::matching(parked, matching, &is_parked_as_held, &[deliveries::EVENT, deliveries::SINK]);
    let due: Vec<_> =
        transaction.select(&select).await?.iter().map(|(_, key)| with(key, Value::Int(UNTRIED))).collect();
    transaction.update(parked, &[deliveries::DUE], &due).await
}

/// Suppresses the unclaimed events of the undone rows, and compensates the claimed ones, newest first (the order of
/// `sets`). `stored` contains each row as the undo left it.
pub async fn retract(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    sets: &[&ChangeSet],
    contents: &Contents<'_>,
    stored: &[Option<Row>],
) -> Result<()> {
    let backfilled = backfills::find(context.model, transaction, contents).await?;
    let mut indexes: HashMap<i64, Vec<usize>> = HashMap::new();
    for delta in &contents.deltas {
        indexes.entry(delta.set).or_default().push(delta.row);
    }
    for set in sets {
        let indexes = indexes.remove(&set.id).unwrap_or_default();
        retract_in_set(context, transaction, set, contents, &indexes, stored).await?;
    }
    corrections::correct_later_events(context, transaction, contents, stored).await?;
    for table in backfilled {
        table.send(context.model, transaction, sets, contents, stored).await?;
    }
    Ok(())
}

/// `indexes` locate this set's rows in `contents`.
async fn retract_in_set(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    set: &ChangeSet,
    contents: &Contents<'_>,
    indexes: &[usize],
    stored: &[Option<Row>],
) -> Result<()> {
    let model = context.model;
    let (Some(table), Some((claims_table, _))) = (&model.outbox, &sets::system_tables(model)?.delivery) else {
        return Ok(());
    };
    let not_suppressed = equal(outbox::STATE, Value::text(outbox::SUPPRESSED)).negated();
    let is_retractable = Filter::All(vec![
        equal(outbox::OP, Value::text(COMPENSATE)).negated(),
        Filter::Any(vec![Filter::IsNull(outbox::STATE), not_suppressed]),
    ]);
    let events = lock_events(model, transaction, &[set.id], &is_retractable, &rereads::COLUMNS).await?;
    let retracted = events_of_undone_rows(model, set, contents, indexes, &events)?;
    let ids: Vec<_> = retracted.iter().map(|(event, ..)| vec![event[outbox::ID].clone()]).collect();
    let select = Select::matching(claims_table, Matching::on(&[claims::EVENT], &ids), Filter::EVERYTHING, &[]);
    let claimed: HashSet<_> = transaction.select(&select).await?.into_iter().map(|(index, _)| index).collect();
    let (claimed, unclaimed): (Vec<_>, Vec<_>) = (0..ids.len()).rev().partition(|index| claimed.contains(index));
    suppress(context, transaction, &Vec::from_iter(unclaimed.iter().map(|&at| retracted[at].0))).await?;

    let mut payloads = HashMap::new();
    let mut compensations = Vec::new();
    for &(event, named, index) in claimed.iter().map(|&at| &retracted[at]) {
        let payload = payloads
            .entry((named.id, index))
            .or_insert_with(|| build_payload(named, contents, &contents.rows[index], stored[index].as_ref(), false))
            .clone()?;
        let aggregate = event[outbox::AGGREGATE].clone();
        let tenant = event[outbox::TENANT].clone();
        let state = Value::text(outbox::PENDING);
        compensations.push(vec![
            aggregate,
            Value::text(COMPENSATE),
            payload,
            tenant,
            context.outbox_details(None),
            state,
            Value::Int(set.id),
        ]);
    }
    let added = transaction.insert(table, &outbox::WRITTEN, &compensations, &[outbox::ID]).await?;
    let claim_update = |(at, id): &(usize, Row)| {
        let (event, _, index) = retracted[claimed[*at]];
        let op = event[outbox::OP].as_text().unwrap_or_default();
        let is_gone = stored[index].as_ref().is_none_or(|row| contents.rows[index].table.guards.is_soft_deleted(row));
        let op = [&*op, if is_gone && op != "insert" { claims::GONE } else { "" }].concat();
        vec![event[outbox::ID].clone(), id[0].clone(), Value::text(op)]
    };
    let updates = Vec::from_iter(added.iter().map(claim_update));
    transaction.update(claims_table, &[claims::COMPENSATED_BY, claims::OP], &updates).await
}

/// Returns the events of the undone rows among `indexes`, each with the table that it names and its row's index.
fn events_of_undone_rows<'a>(
    model: &'a Model,
    set: &ChangeSet,
    contents: &Contents,
    indexes: &[usize],
    events: &'a [Row],
) -> Result<Vec<(&'a Row, &'a Table, usize)>> {
    let rows = indexes.iter().map(|&index| (index, &contents.rows[index]));
    let tables =
        HashSet::<_>::from_iter(rows.clone().filter(|(_, row)| row.is_being_undone()).map(|(_, row)| row.table.id));
    let indexes: HashMap<_, _> = rows.map(|(index, row)| ((row.table.id, row.subject()), index)).collect();
    let mut found = Vec::new();
    for event in events {
        let name = event[outbox::AGGREGATE].as_text().unwrap_or_default();
        let ResolvedTable::Exists(table, _) = model.resolve_table(&name, set.terms.revision) else { continue };
        // A write through an inheritance parent can change a row that is stored in a descendant table.
        let family = || [&table.id].into_iter().chain(&table.descendants);
        if !family().any(|id| tables.contains(id)) {
            continue;
        }
        let payload = event[outbox::PAYLOAD].as_text().unwrap_or_default();
        let Some(subject) = json::members(&payload).ok().and_then(|members| KeyFields::new(table).subject(&members))
        else {
            let message = "an event of this set no longer names its row, since `event-fields` has changed: \
                           change it back to undo the set";
            return Err(Error::new(Code::Conflict, message));
        };
        let index = family().find_map(|&id| indexes.get(&(id, subject.clone())));
        let index = index.filter(|&&index| contents.rows[index].is_being_undone());
        found.extend(index.map(|&index| (event, table, index)));
    }
    Ok(found)
}

/// Builds a compensation's payload by the rules of `named`, the row's table or an ancestor. A gone row has only a key.
/// With `is_new`, a consumer may not have the row, so every field counts as changed.
pub fn build_payload(
    named: &Table,
    contents: &Contents,
    row: &ChangedRow,
    stored: Option<&Row>,
    is_new: bool,
) -> Result<Value> {
    let table = row.table;
    let live = stored.filter(|stored| !table.guards.is_soft_deleted(stored));
    // A consumer may have seen any intermediate state of the row, so compare with every after-image.
    let has_differed = |column: usize, now: &Row| {
        let Some(column) = table.column_position(&named.columns[column].name) else { return false };
        let is_current = |image: &Image| {
            image[column].as_ref().is_none_or(|then| image::same_value(table, column, then, &now[column]))
        };
        contents.deltas_of(row).any(|delta| delta.op != Op::Update || !delta.after.as_ref().is_some_and(is_current))
    };
    let mut key_only = vec![Value::Null; table.columns.len()];
    for (&column, value) in table.key.iter().zip(&row.key) {
        key_only[column] = value.clone();
    }
    let values = inheritance::project_row(named, table, live.unwrap_or(&key_only));
    let Some(rule) = &named.events else {
        return row_json(named, &values, named.key.iter().map(|&column| (&*named.columns[column].name, column)));
    };
    let fields = rule.fields.iter().filter(|field| match (live, rule.mode) {
        (None, _) | (_, PayloadMode::Keys) => field.is_key,
        (Some(_), PayloadMode::Full) => true,
        (Some(now), PayloadMode::Changed) => field.is_key || is_new || has_differed(field.column, now),
    });
    row_json(named, &values, fields.map(|field| (&*field.name, field.column)))
}
