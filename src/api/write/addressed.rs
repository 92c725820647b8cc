//! Inserts the outbox rows that go to one sink: those of a backfill, and those that correct it after an undo.

use std::collections::HashMap;

use super::inheritance::stored_in;
use super::{held, row_json};
use crate::db::{Matching, Select, Transaction};
use crate::error::{Error, Result};
use crate::event::{EventOp, Op, Recipient};
use crate::model::system_tables::change_sets::outbox::{AGGREGATE, HELD, ID, OP, PAYLOAD, SET, STATE, TENANT};
use crate::model::{KeyFields, Model, Strictness, Table, TableId, TenantSource};
use crate::value::{Row, Value, json, pick};

/// The outbox's columns that such a row sets. Only a `read` may have the last two.
const COLUMNS: [usize; 6] = [AGGREGATE, OP, PAYLOAD, TENANT, STATE, SET];

fn outbox_row(table: &Table, op: EventOp, recipient: Recipient, payload: &str, tenant: Option<String>) -> Row {
    let payload = Value::Json(recipient.add_to(payload).into());
    vec![Value::text(&*table.aggregate), Value::text(op.as_str()), payload, Value::optional_text(tenant)]
}

pub fn marker(table: &Table, op: EventOp, recipient: Recipient) -> Row {
    outbox_row(table, op, recipient, "{}", None)
}

pub fn delete(table: &Table, key: &Value, tenant: Option<String>, recipient: Recipient) -> Row {
    outbox_row(table, EventOp::Delete, recipient, &key.as_text().unwrap_or_default(), tenant)
}

/// Returns the descendants whose rows must not be sent as the table's, since they have guards of their own.
pub fn guarded_descendants(table: &Table) -> impl Iterator<Item = TableId> {
    table.stricter_descendants.iter().filter(|(_, it)| !matches!(it, Strictness::ReadOnly)).map(|&(id, _)| id)
}

/// Inserts markers, deletes or reads, and returns their ids.
pub async fn insert(model: &Model, transaction: &mut dyn Transaction, events: &[Row]) -> Result<Vec<i64>> {
    let outbox = model.outbox.as_ref().ok_or_else(|| Error::internal("there is no outbox"))?;
    let columns = &COLUMNS[..events.first().map_or(0, Vec::len)];
    let inserted = transaction.insert(outbox, columns, events, &[ID]).await?;
    Ok(inserted.iter().filter_map(|(_, row)| row[0].as_int()).collect())
}

/// Inserts a `read` for each of the rows, which must be locked, and returns the ids. The event of a row that has held
/// events joins the change set of the latest, so it is released or suppressed with them.
pub async fn insert_reads(
    model: &Model,
    transaction: &mut dyn Transaction,
    table: &Table,
    rows: &[Row],
    recipient: Recipient,
) -> Result<Vec<i64>> {
    let mut events = Vec::new();
    for (row, tenant) in rows.iter().zip(tenants_of(model, transaction, table, rows).await?) {
        let fields = table.events.iter().filter_map(|rule| rule.fixed_fields(Op::Insert)).flatten();
        let payload = row_json(table, row, fields.map(|field| (&*field.name, field.column)))?;
        events.push(outbox_row(table, EventOp::Read, recipient, &payload.as_text().unwrap_or_default(), tenant));
    }
    if model.change_sets.is_some() && !events.is_empty() {
        let key = KeyFields::new(table);
        let subject = |event: &Row| key.subject(&json::members(&event[2].as_text()?).ok()?);
        let subjects = Vec::from_iter(events.iter().map(subject));
        let wanted = subjects.iter().flatten().map(String::as_str).collect();
        let held = held::lock_events(model, transaction, table, &wanted).await?;
        let sets: HashMap<_, _> = held.into_iter().map(|event| (event.subject, event.set)).collect();
        for (event, subject) in events.iter_mut().zip(&subjects) {
            let set = subject.as_ref().and_then(|subject| sets.get(subject));
            event.extend(set.map_or([Value::Null, Value::Null], |&set| [Value::text(HELD), Value::Int(set)]));
        }
    }
    insert(model, transaction, &events).await
}

/// Returns the tenant of each row. If that comes from a parent, it is looked up there.
async fn tenants_of(
    model: &Model,
    transaction: &mut dyn Transaction,
    table: &Table,
    rows: &[Row],
) -> Result<Vec<Option<String>>> {
    let Some(column) = table.tenant_column() else { return Ok(vec![None; rows.len()]) };
    let mut key = table.tenant_via.as_deref().filter(|_| table.tenant.is_none());
    let columns = key.map_or(table.tenant.as_slice(), |key| &key.fk.columns);
    // For each row, its reference to the next parent, and in the end its tenant.
    let mut values = Vec::from_iter(rows.iter().map(|row| pick(row, columns)));
    while let Some(current) = key {
        let (columns, next) = match &current.parent_tenant {
            TenantSource::Column(column) => (vec![*column], None),
            TenantSource::Key(next) => (next.fk.columns.clone(), Some(&**next)),
        };
        let filter = stored_in(&model.tables[current.fk.parent]);
        let select =
            Select::matching(&current.parent, Matching::on(&current.fk.referenced, &values), &filter, &columns);
        let mut parents = vec![None; rows.len()];
        let none = vec![Value::Null; columns.len()];
        for (at, parent) in transaction.select(&select).await? {
            // A row whose parents disagree belongs to no tenant.
            let is_ambiguous = parents[at].as_ref().is_some_and(|other| *other != parent);
            parents[at] = Some(if is_ambiguous { none.clone() } else { parent });
        }
        values = parents.into_iter().map(|parent| parent.unwrap_or_else(|| none.clone())).collect();
        key = next;
    }
    Ok(values.iter().map(|value| Some(column.equality.canonical(&value[0].as_text()?).into_owned())).collect())
}
