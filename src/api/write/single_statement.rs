//! The shortcut for a mutation that needs nothing between its write and its events: one statement
//! in place of four round trips.

use super::cascade::{self, Effect};
use super::guard::{self, Block};
use super::plan::{Answer, Mutation, Verb, Work};
use super::{cross_row_checks, orphans};
use crate::api::caller::Context;
use crate::db::{Emission, EventTenant, Write};
use crate::error::Result;
use crate::event::Op;
use crate::model::ForeignKey;
use crate::value::Equality;

/// The mutation's answer, or `None` if it takes a transaction.
pub async fn run(context: Context<'_>, mutation: &Mutation<'_>) -> Result<Option<String>> {
    let Mutation { table, work: Work::Steps(steps), answer } = mutation else { return Ok(None) };
    let [step] = &steps[..] else { return Ok(None) };
    let cascades = |effect| cascade::links(context.model, table, effect).next().is_some();
    // Guards that compare with the stored row need to read it first, and some to check it after.
    let is_blind = step.rows.len() == 1 && !table.guards.shapes_writes() && table.descendants.is_empty();
    let mut block = Block::new(&step.columns, &step.rows);
    let op = match step.verb {
        Verb::Insert if table.guards.encrypted.is_empty() => Op::Insert,
        Verb::Update if is_blind && !step.columns.is_empty() && !cascades(Effect::Update(&step.columns)) => Op::Update,
        Verb::Delete if is_blind && !cascades(Effect::Delete) => Op::Delete,
        _ => return Ok(None),
    };
    if table.has_trigger(op)
        || table.keeps_history(op).is_some()
        || table.deferral.is_some()
        || context.caller.row_scope_in(table)?.is_some()
    {
        return Ok(None);
    }
    if op == Op::Insert {
        block = guard::insert(context, table, block)?;
    }
    let returning = match answer {
        Answer::Count => &[],
        Answer::Key(column) => std::slice::from_ref(column),
        Answer::Row(shape) if shape.is_plain() => shape.columns(),
        Answer::Row(_) => return Ok(None),
    };
    let may_move =
        |link: &ForeignKey| op == Op::Insert || link.columns.iter().any(|column| block.columns.contains(column));
    if cross_row_checks::links_to_check(context.model, table, op, &block.columns).next().is_some()
        || cross_row_checks::soft_deleting_parents(context.model, table).any(may_move)
        || orphans::needs_check(table, op, &block.columns)
    {
        return Ok(None);
    }
    let mut emission = None;
    let tenant = context.tenant_for(table);
    let tenant_column = table.tenant.filter(|&column| table.columns[column].equality == Equality::Exact);
    if let Some(rule) = table.emits(op) {
        let (Some(fields), Some(outbox)) = (rule.fixed_fields(op), &context.model.outbox) else { return Ok(None) };
        emission = Some(Emission {
            outbox,
            aggregate: &table.aggregate,
            fields: fields.map(|field| (&*field.name, field.column)).collect(),
            tenant: tenant_column.map_or(EventTenant::Caller(tenant.as_deref()), EventTenant::Column),
        });
    }

    let scope = context.scope(table)?;
    let write = Write { table, op, columns: &block.columns, rows: &block.rows, scope: &scope, returning };
    let Some(mut rows) =
        context.database.write_single_statement(&write, emission.as_ref(), context.deadline).await.transpose()?
    else {
        return Ok(None);
    };
    Ok(Some(match (answer, rows.len(), rows.pop()) {
        (Answer::Count, count, _) => count.to_string(),
        (Answer::Key(_), _, Some((_, row))) => row[0].to_json(),
        (Answer::Row(shape), _, Some((_, row))) => shape.render_committed(context.limits, row)?,
        (_, _, None) => "null".to_owned(),
    }))
}
