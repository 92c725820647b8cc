//! Corrects the outbox events of later changes that an undo has left in place, since their payloads show the undone
//! values. `source::log::marks` does the same for the log.

use std::collections::HashMap;

use super::events::build_payload;
use super::rows::Contents;
use super::sets::equal;
use crate::api::caller::Context;
use crate::db::{Comparison, Filter, Page, RowSource, Select, Sort, Transaction};
use crate::error::Result;
use crate::event::{Op, OutboxDetails, replace_members};
use crate::model::system_tables::change_sets::outbox;
use crate::model::system_tables::outbox_written;
use crate::model::{KeyFields, Table};
use crate::value::{Row, Value, json};

const EVENTS_PER_PAGE: usize = 1000;
const BYTES_PER_PAGE: usize = 4 << 20;

/// A restored row as a payload, and the fields that the undo changed.
struct Correction {
    payload: String,
    fields: Vec<String>,
    /// The undone sets that changed the row.
    sets: Vec<i64>,
}

/// Gives unsent events the restored values, and adds an `update` for the sinks that may have had one already. `stored`
/// contains each row as the undo left it.
pub async fn correct_later_events(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    contents: &Contents<'_>,
    stored: &[Option<Row>],
) -> Result<()> {
    let Some(outbox) = &context.model.outbox else { return Ok(()) };
    let mut by_table = HashMap::<_, HashMap<_, _>>::new();
    let mut updates = Vec::new();
    for (row, now) in contents.rows.iter().zip(stored).filter(|(row, _)| row.is_being_undone() && row.has_later_changes)
    {
        let table = row.table;
        let (Some(rule), Some(now)) = (table.emits(Op::Update), now) else { continue };
        let shown = rule.fixed_fields(Op::Update).into_iter().flatten();
        let restored = shown.filter(|field| contents.deltas_of(row).any(|delta| delta.changed.contains(&field.column)));
        let fields = Vec::from_iter(restored.map(|field| field.name.clone()));
        if fields.is_empty() || table.guards.is_soft_deleted(now) {
            continue;
        }
        let payload = build_payload(table, contents, row, Some(now), false)?;
        let correction = Correction {
            payload: payload.as_text().unwrap_or_default().into_owned(),
            fields,
            sets: contents.deltas_of(row).map(|delta| delta.set).collect(),
        };
        by_table.entry(table.id).or_default().insert(row.subject(), correction);
        let [aggregate, op] = [&*table.aggregate, Op::Update.as_str()].map(Value::text);
        let tenant = Value::optional_text(context.tenant_of(table, now));
        // The update only repeats the row, so none of its old values differs.
        let details = context.outbox_details(rule.keeps_previous.then(|| "{}".into()));
        updates.push(vec![aggregate, op, payload, tenant, details]);
    }
    for (table, corrections) in by_table {
        rewrite_unsent(transaction, outbox, &context.model.tables[table], &corrections).await?;
    }
    transaction.insert(outbox, outbox_written(outbox), &updates, &[]).await.map(drop)
}

/// Rewrites the rows' events that are not dispatched and that wait behind one of the undone set.
async fn rewrite_unsent(
    transaction: &mut dyn Transaction,
    outbox: &crate::model::catalog::Table,
    table: &Table,
    corrections: &HashMap<String, Correction>,
) -> Result<()> {
    let key = KeyFields::new(table);
    let mut undone = HashMap::<_, Vec<String>>::new();
    let mut last = Value::Int(i64::MIN);
    loop {
        let filter = Filter::All(vec![
            Filter::IsNull(outbox::DISPATCHED_AT),
            Filter::Compare(outbox::ID, Comparison::Greater, last),
            equal(outbox::AGGREGATE, Value::text(&*table.aggregate)),
        ]);
        let select = Select {
            source: RowSource { table: outbox, matching: None, filter: &filter },
            columns: &[outbox::ID, outbox::PAYLOAD, outbox::DETAILS, outbox::SET],
            sort: &[Sort { column: outbox::ID, is_descending: false }],
            page: Some(Page { limit: EVENTS_PER_PAGE, offset: 0 }),
            max_rows: None,
            max_bytes: BYTES_PER_PAGE,
            lock: None,
        };
        let events = transaction.select(&select).await?;
        let Some((_, event)) = events.last() else { return Ok(()) };
        last = event[0].clone();
        let mut rewritten = Vec::new();
        for (_, event) in events {
            let mut payload = event[1].as_text().unwrap_or_default().into_owned();
            let subject = json::members(&payload).ok().and_then(|members| key.subject(&members));
            let Some((subject, correction)) = subject.and_then(|it| corrections.get_key_value(&it)) else { continue };
            if event[3].as_int().is_some_and(|set| correction.sets.contains(&set)) {
                undone.entry(subject).or_default().push(payload);
            } else if let Some(undone) = undone.get(subject) {
                let undone = Vec::from_iter(undone.iter().map(String::as_str));
                replace_members(&mut payload, &correction.fields, &correction.payload, &undone);
                let mut details: Option<OutboxDetails> =
                    event[2].as_text().and_then(|it| serde_json::from_str(&it).ok());
                if let Some(previous) = details.as_mut().and_then(|it| it.previous.as_mut()) {
                    replace_members(previous, &correction.fields, &correction.payload, &undone);
                }
                let details = Value::optional_text(details.and_then(|it| serde_json::to_string(&it).ok()));
                rewritten.push(vec![event[0].clone(), Value::Json(payload.into()), details]);
            }
        }
        transaction.update(outbox, &[outbox::PAYLOAD, outbox::DETAILS], &rewritten).await?;
    }
}
