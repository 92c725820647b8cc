//! Finds a table's held events in the outbox.

use std::collections::HashSet;

use crate::db::{Comparison, Filter, Lock, Matching, Page, Select, Sort, Transaction};
use crate::error::Result;
use crate::event::{EventOp, Op, Recipient};
use crate::model::system_tables::change_sets::{outbox, sets};
use crate::model::{KeyFields, Model, Table};
use crate::value::{Row, Value, json};

const PAGE: Page = Page { limit: 2000, offset: 0 };
const PAGE_BYTES: usize = 4 << 20;
const FIRST: Page = Page { limit: 1, offset: 0 };

fn equals(column: usize, text: &str) -> Filter {
    Filter::Compare(column, Comparison::Equal, Value::text(text))
}

pub fn is_of_table(table: &Table) -> Filter {
    Filter::Any(table.all_names().map(|name| equals(outbox::AGGREGATE, name)).collect())
}

/// Returns the condition that an outbox row is a held event of the table, or `None` if no change set is open. It goes by
/// the sets, since an event that every sink filters out is dispatched even while it is held.
async fn is_held(model: &Model, transaction: &mut dyn Transaction, table: &Table) -> Result<Option<Filter>> {
    let Some(tables) = &model.change_sets else { return Ok(None) };
    let mut oldest = Vec::new();
    for state in [sets::HELD, sets::PARTIAL] {
        let filter = equals(sets::STATE, state);
        let select = Select::filtered(&tables.sets, &filter, &[sets::ID]);
        let select = Select { sort: &Sort::ascending(&[sets::ID]), page: Some(FIRST), ..select };
        oldest.extend(transaction.select(&select).await?.first().and_then(|(_, row)| row[0].as_int()));
    }
    Ok(oldest.into_iter().min().map(|oldest| {
        let may_be_open = Filter::Compare(outbox::SET, Comparison::AtLeast, Value::Int(oldest));
        Filter::All(vec![may_be_open, equals(outbox::STATE, outbox::HELD), is_of_table(table)])
    }))
}

/// Returns whether a delete from the table is held, among the events below this id.
pub async fn has_delete(model: &Model, transaction: &mut dyn Transaction, table: &Table, end_id: i64) -> Result<bool> {
    let Some((outbox, is_held)) = model.outbox.as_ref().zip(is_held(model, transaction, table).await?) else {
        return Ok(false);
    };
    let is_earlier = Filter::Compare(outbox::ID, Comparison::Less, Value::Int(end_id));
    let filter = Filter::All(vec![is_held, is_earlier, equals(outbox::OP, Op::Delete.as_str())]);
    let select = Select { page: Some(FIRST), ..Select::filtered(outbox, &filter, &[]) };
    Ok(!transaction.select(&select).await?.is_empty())
}

pub struct HeldEvent {
    pub id: i64,
    pub set: i64,
    pub op: EventOp,
    pub subject: String,
    pub recipient: Option<Recipient>,
}

/// Returns the held events of these rows, which must be locked, in the order of their sets. None of those sets is released
/// before the transaction ends.
pub async fn lock_events(
    model: &Model,
    transaction: &mut dyn Transaction,
    table: &Table,
    subjects: &HashSet<&str>,
) -> Result<Vec<HeldEvent>> {
    const COLUMNS: [usize; 4] = [outbox::SET, outbox::ID, outbox::OP, outbox::PAYLOAD];
    let is_held = is_held(model, transaction, table).await?;
    let (Some(outbox), Some(tables), Some(is_held)) = (&model.outbox, &model.change_sets, is_held) else {
        return Ok(Vec::new());
    };
    let key = KeyFields::new(table);
    let parse = |row: &Row| {
        let payload = row[3].as_text()?;
        let members = json::members(&payload).ok()?;
        let subject = key.subject(&members).filter(|subject| subjects.contains(&**subject))?;
        let (set, id, op) = (row[0].as_int()?, row[1].as_int()?, (*row[2].as_text()?).into());
        Some(HeldEvent { id, set, op, subject, recipient: Recipient::among(&members) })
    };
    let mut found = Vec::new();
    let mut last = Row::new();
    loop {
        let filter = Filter::All(vec![is_held.clone(), Filter::after(&COLUMNS[..2], &last)]);
        let select = Select::filtered(outbox, &filter, &COLUMNS);
        let select =
            Select { sort: &Sort::ascending(&COLUMNS[..2]), page: Some(PAGE), max_bytes: PAGE_BYTES, ..select };
        let page = transaction.select(&select).await?;
        let Some((_, row)) = page.last() else { break };
        last = row[..2].to_vec();
        found.extend(page.iter().filter_map(|(_, row)| parse(row)));
    }
    // A release locks its set, and then looks for the set's held events.
    let mut ids = Vec::from_iter(found.iter().map(|event| vec![Value::Int(event.set)]));
    ids.dedup();
    let select = Select::matching(&tables.sets, Matching::on(&[sets::ID], &ids), Filter::EVERYTHING, &[]);
    transaction.select(&Select { lock: Some(Lock::Row), ..select }).await?;
    let ids = Vec::from_iter(found.iter().map(|event| vec![Value::Int(event.id)]));
    let filter = equals(outbox::STATE, outbox::HELD);
    let select = Select::matching(outbox, Matching::on(&[outbox::ID], &ids), &filter, &[]);
    let still_held = HashSet::<usize>::from_iter(transaction.select(&select).await?.into_iter().map(|(at, _)| at));
    Ok(found.into_iter().enumerate().filter(|(at, _)| still_held.contains(at)).map(|(_, event)| event).collect())
}
