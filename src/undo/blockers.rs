//! Finds the earlier change sets whose held events keep a set's own events waiting, even once it is approved.

use std::collections::BTreeSet;

use super::Undo;
use super::rows::Contents;
use super::sets::{self, ChangeSet, equal};
use crate::api::caller::Context;
use crate::db::{Comparison, Filter, Matching, Page, Select, Sort, Transaction};
use crate::error::Result;
use crate::model::Model;
use crate::model::system_tables::change_sets::{deliveries, outbox, sets::ID};
use crate::store::Member;
use crate::value::Value;

/// How many of the waiting events of the set's rows are examined.
const MAX_EVENTS: usize = 1000;

/// Returns the sets that hold an earlier event of one of the rows in `contents`, or of one of their tables as a whole.
pub async fn find(
    undo: &Undo,
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    set: &ChangeSet,
    contents: &Contents<'_>,
) -> Result<Vec<ChangeSet>> {
    if let Some((log, stored)) = undo.log.as_ref().zip(set.log.as_ref()) {
        let mut keys =
            Vec::from_iter(contents.rows.iter().map(|row| Member::key(row.table.hash_name(), &row.subject())));
        // Every event of a table waits behind its held barrier, and a barrier behind every held event of its table.
        for table in &stored.details.tables {
            let name = stored.details.hash_names.get(&table.name).unwrap_or(&table.name);
            let [has_event, has_barrier] = Member::of_table(name);
            keys.push(has_barrier);
            keys.extend(table.is_truncated.then_some(has_event));
        }
        return log.sets_holding(context, &keys, stored.first_event).await;
    }
    let ids = of_outbox(context.model, transaction, set, contents).await?;
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let filter = Filter::In(ID, ids.into_iter().map(Value::Int).collect());
    sets::select(context.model, transaction, &filter, sets::OLDEST_FIRST, None, None).await
}

/// The outbox has no index by key, but the sinks park each held event under its key.
async fn of_outbox(
    model: &Model,
    transaction: &mut dyn Transaction,
    set: &ChangeSet,
    contents: &Contents<'_>,
) -> Result<BTreeSet<i64>> {
    let (Some(events), Some((_, parked))) = (&model.outbox, &sets::system_tables(model)?.delivery) else {
        return Ok(BTreeSet::new());
    };
    let is_held = equal(outbox::STATE, Value::text(outbox::HELD));
    let own = [vec![Value::Int(set.id)]];
    let select = Select {
        sort: &[Sort { column: outbox::ID, is_descending: true }],
        page: Some(Page { limit: 1, offset: 0 }),
        ..Select::matching(events, Matching::on(&[outbox::SET], &own), &is_held, &[outbox::ID])
    };
    let Some((_, last)) = transaction.select(&select).await?.pop() else { return Ok(BTreeSet::new()) };

    let is_earlier = Filter::All(vec![
        Filter::Compare(deliveries::STATE, Comparison::Equal, Value::text(deliveries::WAITING)),
        Filter::Compare(deliveries::EVENT, Comparison::Less, last[0].clone()),
    ]);
    let keys = Vec::from_iter(contents.rows.iter().map(|row| vec![row.hash()]));
    let select = Select {
        max_rows: Some(MAX_EVENTS),
        ..Select::matching(parked, Matching::on(&[deliveries::KEY], &keys), &is_earlier, &[deliveries::EVENT])
    };
    let earlier = Vec::from_iter(transaction.select(&select).await?.into_iter().map(|(_, event)| event));
    let select = Select::matching(events, Matching::on(&[outbox::ID], &earlier), &is_held, &[outbox::SET]);
    let holders = transaction.select(&select).await?;
    Ok(holders.iter().filter_map(|(_, row)| row[0].as_int()).filter(|id| *id != set.id).collect())
}
