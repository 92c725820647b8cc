//! Adds `reread` events to the outbox, which stand in for suppressed events at the sinks that read rows.
//!
//! Such a sink can see a change before it has claimed the event, and an undo itself advances the concurrency token. So
//! it has to hear of each row that an undo restores, or that a forced rejection leaves changed.

use std::collections::HashSet;

use super::sets::{self, equal};
use crate::api::caller::Context;
use crate::db::{Select, Transaction};
use crate::error::Result;
use crate::event::retain_members;
use crate::model::subscription::REREAD;
use crate::model::system_tables::change_sets::{outbox, sets::SKIPS_REVIEW};
use crate::model::system_tables::{SINKS, outbox_written};
use crate::model::{KeyFields, Model, catalog};
use crate::value::{Row, Value};

/// The columns that `add` needs of an event.
pub const COLUMNS: [usize; 5] = [outbox::ID, outbox::AGGREGATE, outbox::OP, outbox::PAYLOAD, outbox::TENANT];

/// Adds one event for each row that the suppressed `events` name, if any sink reads rows.
pub async fn add(context: Context<'_>, transaction: &mut dyn Transaction, events: &[&Row]) -> Result<()> {
    let model = context.model;
    let Some(table) = model.outbox.as_ref().filter(|_| !events.is_empty()) else { return Ok(()) };
    if !any_sink_reads_rows(model, transaction).await? {
        return Ok(());
    }
    let mut seen = HashSet::new();
    let mut rereads = Vec::new();
    for events in events.chunk_by(|a, b| a[outbox::AGGREGATE] == b[outbox::AGGREGATE]) {
        let name = events[0][outbox::AGGREGATE].as_text().unwrap_or_default();
        let Some(named) = model.table_by_any_name(&name) else { continue };
        let fields = KeyFields::new(named);
        for event in events {
            let payload = event[outbox::PAYLOAD].as_text().unwrap_or_default();
            let key = retain_members(&payload, |field| fields.contains(field));
            if let Some(key) = key.filter(|key| seen.insert((named.id, key.clone()))) {
                let [name, tenant] = [outbox::AGGREGATE, outbox::TENANT].map(|column| event[column].clone());
                rereads.push(vec![name, Value::text(REREAD), Value::Json(key.into()), tenant, Value::Null]);
            }
        }
    }
    transaction.insert(table, outbox_written(table), &rereads, &[]).await.map(drop)
}

/// Asks the database, since the sink may belong to another deployment, or to a newer configuration.
async fn any_sink_reads_rows(model: &Model, transaction: &mut dyn Transaction) -> Result<bool> {
    let beside = &sets::system_tables(model)?.sets;
    let flag = catalog::Column { name: "reads_rows".into(), ..beside.columns[SKIPS_REVIEW].clone() };
    let sinks = catalog::Table {
        schema: beside.schema.clone(),
        name: SINKS.name.into(),
        columns: vec![flag],
        ..catalog::Table::default()
    };
    Ok(!transaction.select(&Select::filtered(&sinks, &equal(0, Value::Bool(true)), &[0])).await?.is_empty())
}
