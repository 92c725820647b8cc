//! What becomes of a set's events: released, suppressed or compensated.

use std::collections::{HashMap, HashSet};

use super::rows::{Changed, Contents};
use super::sets::{self, ChangeSet, equal};
use crate::api::write::image::{self, Image};
use crate::api::write::{inheritance, object};
use crate::db::{Filter, Lock, Matching, Select, Sort, Transaction};
use crate::error::{Code, Error, Result};
use crate::model::schema_history::TableThen;
use crate::model::system_tables::change_sets::{claims, deliveries, outbox};
use crate::model::{KeyFields, Model, Table};
use crate::rules::PayloadMode;
use crate::store::{HELD, UNTRIED};
use crate::value::{Row, Value, json};

const COMPENSATE: &str = "compensate";

/// Under this lock the dispatcher can neither claim them nor park them as held.
async fn lock(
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

/// Gives the held events of the sets another state.
pub async fn end_hold(model: &Model, transaction: &mut dyn Transaction, sets: &[i64], state: &str) -> Result<()> {
    let ids = lock(model, transaction, sets, &equal(outbox::STATE, Value::text(outbox::HELD)), &[outbox::ID]).await?;
    set_state(model, transaction, &ids, state).await
}

/// Also makes due those that a sink has parked as held, so that their keys go on.
async fn set_state(model: &Model, transaction: &mut dyn Transaction, ids: &[Row], state: &str) -> Result<()> {
    let (Some(table), Some((_, parked))) = (&model.outbox, &sets::system_tables(model)?.delivery) else {
        return Ok(());
    };
    let with = |row: &Row, value: Value| [&row[..], &[value]].concat();
    transaction
        .change(table, &[outbox::STATE], &ids.iter().map(|id| with(id, Value::text(state))).collect::<Vec<_>>())
        .await?;
    let is_held = equal(deliveries::DUE, Value::Int(HELD));
    let select = Select::matching(
        parked,
        Matching::on(&[deliveries::EVENT], ids),
        &is_held,
        &[deliveries::EVENT, deliveries::SINK],
    );
    let due: Vec<_> =
        transaction.select(&select).await?.iter().map(|(_, key)| with(key, Value::Int(UNTRIED))).collect();
    transaction.change(parked, &[deliveries::DUE], &due).await
}

/// Suppresses the unclaimed events of the rows that go back, and compensates the claimed ones, newest first as `sets`
/// are. `stored` has each row as the undo left it.
pub async fn retract(
    model: &Model,
    transaction: &mut dyn Transaction,
    sets: &[&ChangeSet],
    contents: &Contents<'_>,
    stored: &[Option<Row>],
) -> Result<()> {
    let mut places: HashMap<i64, Vec<usize>> = HashMap::new();
    for delta in &contents.deltas {
        places.entry(delta.set).or_default().push(delta.row);
    }
    for set in sets {
        let places = places.remove(&set.id).unwrap_or_default();
        retract_in_set(model, transaction, set, contents, &places, stored).await?;
    }
    Ok(())
}

/// `places` are those of the set's rows.
async fn retract_in_set(
    model: &Model,
    transaction: &mut dyn Transaction,
    set: &ChangeSet,
    contents: &Contents<'_>,
    places: &[usize],
    stored: &[Option<Row>],
) -> Result<()> {
    let (Some(table), Some((claimed, _))) = (&model.outbox, &sets::system_tables(model)?.delivery) else {
        return Ok(());
    };
    let stands = Filter::All(vec![
        equal(outbox::OP, Value::text(COMPENSATE)).negated(),
        Filter::Any(vec![
            Filter::IsNull(outbox::STATE),
            equal(outbox::STATE, Value::text(outbox::SUPPRESSED)).negated(),
        ]),
    ]);
    let events = lock(model, transaction, &[set.id], &stands, &Vec::from_iter(0..=outbox::TENANT)).await?;
    let retracted = of_reversed_rows(model, set, contents, places, &events)?;
    let ids: Vec<_> = retracted.iter().map(|(event, ..)| vec![event[outbox::ID].clone()]).collect();
    let select = Select::matching(claimed, Matching::on(&[claims::EVENT], &ids), Filter::EVERYTHING, &[]);
    let sent: HashSet<_> = transaction.select(&select).await?.into_iter().map(|(place, _)| place).collect();
    let (sent, unsent): (Vec<_>, Vec<_>) = (0..ids.len()).rev().partition(|place| sent.contains(place));
    set_state(model, transaction, &unsent.iter().map(|&at| ids[at].clone()).collect::<Vec<_>>(), outbox::SUPPRESSED)
        .await?;

    let mut payloads = HashMap::new();
    let mut compensations = Vec::new();
    for &(event, named, place) in sent.iter().map(|&at| &retracted[at]) {
        let payload = payloads
            .entry((named.id, place))
            .or_insert_with(|| payload(named, contents, &contents.rows[place], stored[place].as_ref()))
            .clone()?;
        let aggregate = event[outbox::AGGREGATE].clone();
        let tenant = event[outbox::TENANT].clone();
        compensations.push(vec![
            aggregate,
            Value::text(COMPENSATE),
            payload,
            tenant,
            Value::text(outbox::PENDING),
            Value::Int(set.id),
        ]);
    }
    let added = transaction.add(table, &outbox::WRITTEN, &compensations, &[outbox::ID]).await?;
    let link = |(at, id): &(usize, Row)| {
        let (event, _, place) = retracted[sent[*at]];
        let op = event[outbox::OP].as_text().unwrap_or_default();
        let is_gone = stored[place].as_ref().is_none_or(|row| contents.rows[place].table.guards.is_soft_deleted(row));
        let op = [&*op, if is_gone && op != "insert" { claims::GONE } else { "" }].concat();
        vec![event[outbox::ID].clone(), id[0].clone(), Value::text(op)]
    };
    transaction
        .change(claimed, &[claims::COMPENSATED_BY, claims::OP], &added.iter().map(link).collect::<Vec<_>>())
        .await
}

/// The events of the rows at `places` that go back, each with its table and its row's place.
fn of_reversed_rows<'a>(
    model: &'a Model,
    set: &ChangeSet,
    contents: &Contents,
    places: &[usize],
    events: &'a [Row],
) -> Result<Vec<(&'a Row, &'a Table, usize)>> {
    let rows = places.iter().map(|&place| (place, &contents.rows[place]));
    let tables = HashSet::<_>::from_iter(rows.clone().filter(|(_, row)| row.goes_back()).map(|(_, row)| row.table.id));
    let places: HashMap<_, _> = rows.map(|(place, row)| ((row.table.id, row.subject()), place)).collect();
    let mut found = Vec::new();
    for event in events {
        let name = event[outbox::AGGREGATE].as_text().unwrap_or_default();
        let TableThen::Exists(table, _) = model.table_then(&name, set.terms.revision) else { continue };
        // A write through a table can change a row that a descendant stores.
        let storing = || [&table.id].into_iter().chain(&table.descendants);
        if !storing().any(|id| tables.contains(id)) {
            continue;
        }
        let payload = event[outbox::PAYLOAD].as_text().unwrap_or_default();
        let Some(subject) = json::members(&payload).ok().and_then(|members| KeyFields::of(table).subject(&members))
        else {
            let message = "an event of this set no longer names its row, since `event-fields` has changed: \
                           change it back to undo the set";
            return Err(Error::new(Code::Conflict, message));
        };
        let place = storing().find_map(|&id| places.get(&(id, subject.clone())));
        found.extend(place.filter(|&&place| contents.rows[place].goes_back()).map(|&place| (event, table, place)));
    }
    Ok(found)
}

/// The restored row by the payload mode of `named`, which is its table or an ancestor. Only its key if it is gone.
fn payload(named: &Table, contents: &Contents, row: &Changed, stored: Option<&Row>) -> Result<Value> {
    let table = row.table;
    let live = stored.filter(|stored| !table.guards.is_soft_deleted(stored));
    // A consumer may have seen any state that the row went through.
    let has_differed = |column: usize, now: &Row| {
        let Some(column) = table.column_position(&named.columns[column].name) else { return false };
        let is_now =
            |image: &Image| image[column].as_ref().is_none_or(|then| image::same(table, column, then, &now[column]));
        contents.deltas_of(row).any(|delta| delta.op != "update" || !delta.after.as_ref().is_some_and(is_now))
    };
    let mut keyed = vec![Value::Null; table.columns.len()];
    for (&column, value) in table.key.iter().zip(&row.key) {
        keyed[column] = value.clone();
    }
    let values = inheritance::shown_by(named, table, live.unwrap_or(&keyed));
    let Some(rule) = &named.events else {
        return object(named, &values, named.key.iter().map(|&column| (&*named.columns[column].name, column)));
    };
    let fields = rule.fields.iter().filter(|field| match (live, rule.mode) {
        (None, _) | (_, PayloadMode::Keys) => field.is_key,
        (Some(_), PayloadMode::Full) => true,
        (Some(now), PayloadMode::Changed) => field.is_key || has_differed(field.column, now),
    });
    object(named, &values, fields.map(|field| (&*field.name, field.column)))
}
