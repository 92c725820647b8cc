//! Sends the rows that an undo has restored to the sinks that a backfill may have shown the undone change.
//!
//! No compensation reaches such a sink unless it has claimed the change's own event, which it has not if the event was
//! suppressed, was filtered out, or is older than the sink.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::events::{build_payload, set_state};
use super::rows::{ChangedRow, Contents};
use super::sets::ChangeSet;
use crate::api::write::inheritance::project_row;
use crate::api::write::{addressed, held};
use crate::db::Transaction;
use crate::error::Result;
use crate::event::{EventOp, Op, Recipient};
use crate::model::system_tables::change_sets::outbox;
use crate::model::{Model, Table};
use crate::store::Backfill;
use crate::value::{Row, Value};

/// The rows of one table to send again.
pub struct Corrections<'a> {
    table: &'a Table,
    /// For each sink, indexes into `Contents::rows`.
    rows: HashMap<Recipient, BTreeSet<usize>>,
    /// The subjects of the rows whose insert is held, so that no sink has heard of them.
    unannounced: HashSet<String>,
}

/// Call this before the undone events are retracted. It suppresses the rows' held `read` events, which show them too.
pub async fn find<'a>(
    model: &'a Model,
    transaction: &mut dyn Transaction,
    contents: &Contents<'_>,
) -> Result<Vec<Corrections<'a>>> {
    let Some(system_table) = &model.backfills else { return Ok(Vec::new()) };
    let undone = || contents.rows.iter().enumerate().filter(|(_, row)| row.is_being_undone());
    let tables = BTreeSet::from_iter(undone().flat_map(|(_, row)| row.table.ancestors.iter().chain([&row.table.id])));
    let tables = Vec::from_iter(tables.into_iter().map(|&id| &model.tables[id]).filter(|it| it.events.is_some()));
    if tables.is_empty() {
        return Ok(Vec::new());
    }
    let names = Vec::from_iter(tables.iter().flat_map(|table| table.all_names()));
    let backfills = Backfill::of_tables(transaction, system_table, &names).await?;
    let mut found = Vec::new();
    for table in tables {
        let backfills = Vec::from_iter(backfills.iter().filter(|it| table.all_names().any(|name| name == it.table)));
        if backfills.is_empty() {
            continue;
        }
        let guarded = Vec::from_iter(addressed::guarded_descendants(table));
        let is_shown = |id| (id == table.id || table.descendants.contains(&id)) && !guarded.contains(&id);
        let shown = undone().filter(|(_, row)| is_shown(row.table.id));
        let indexes: HashMap<_, _> = shown.map(|(index, row)| (row.subject(), index)).collect();
        let mut corrections = Corrections { table, rows: HashMap::new(), unannounced: HashSet::new() };
        for backfill in backfills {
            let may_show = |index: &&usize| {
                backfill.last_set.is_none_or(|last| contents.first(&contents.rows[**index]).set <= last)
            };
            corrections.rows.entry(backfill.recipient()).or_default().extend(indexes.values().filter(may_show));
        }
        let mut reads = Vec::new();
        let subjects = indexes.keys().map(String::as_str).collect();
        for event in held::lock_events(model, transaction, table, &subjects).await? {
            if let Some(recipient) = event.recipient {
                corrections.rows.entry(recipient).or_default().insert(indexes[&event.subject]);
                reads.push(vec![Value::Int(event.id)]);
            } else if event.op == EventOp::Insert {
                corrections.unannounced.insert(event.subject);
            }
        }
        set_state(model, transaction, &reads, outbox::SUPPRESSED).await?;
        found.push(corrections);
    }
    Ok(found)
}

impl Corrections<'_> {
    /// `stored` contains each row as the undo left it.
    pub async fn send(
        &self,
        model: &Model,
        transaction: &mut dyn Transaction,
        sets: &[&ChangeSet],
        contents: &Contents<'_>,
        stored: &[Option<Row>],
    ) -> Result<()> {
        let table = self.table;
        for (&recipient, indexes) in &self.rows {
            let mut live = Vec::new();
            let mut deletes = Vec::new();
            for &index in indexes {
                let row = &contents.rows[index];
                match stored[index].as_ref().filter(|stored| !row.table.guards.is_soft_deleted(stored)) {
                    Some(stored) => live.push(project_row(table, row.table, stored).into_owned()),
                    None if table.emits(Op::Delete).is_some() && !self.unannounced.contains(&row.subject()) => {
                        let key = build_payload(table, contents, row, None, false)?;
                        deletes.push(addressed::delete(table, &key, last_tenant(sets, contents, row), recipient));
                    }
                    None => {}
                }
            }
            addressed::insert(model, transaction, &deletes).await?;
            addressed::insert_reads(model, transaction, table, &live, recipient).await?;
        }
        Ok(())
    }
}

/// Returns the tenant that a row had before the undo removed it.
fn last_tenant(sets: &[&ChangeSet], contents: &Contents, row: &ChangedRow) -> Option<String> {
    let delta = contents.last(row);
    let tenant = match row.table.tenant {
        Some(column) => delta.after.as_ref()?[column].as_ref()?.as_text()?,
        None => sets.iter().find(|set| set.id == delta.set)?.tenant.as_deref()?.into(),
    };
    Some(row.table.tenant_equality()?.canonical(&tenant).into_owned())
}
