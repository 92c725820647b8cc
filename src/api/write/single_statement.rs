//! The single-statement write: a fast path for a mutation that needs no query before or after its write. The write and
//! its events go in one statement, in place of four round trips.

use super::cascade::{self, Effect};
use super::guard::{self, Batch};
use super::plan::{Mutation, Output, Verb, Work};
use super::{cross_row_checks, orphans};
use crate::api::caller::Context;
use crate::db::{EventTemplate, EventTenant, Write};
use crate::error::Result;
use crate::event::Op;
use crate::model::ForeignKey;
use crate::value::Equality;

/// Returns the mutation's JSON result, or `None` if the mutation needs a full transaction.
pub async fn run(context: Context<'_>, mutation: &Mutation<'_>) -> Result<Option<String>> {
    let Mutation { table, work: Work::Steps(steps), output } = mutation else { return Ok(None) };
    let [step] = &steps[..] else { return Ok(None) };
    let cascades = |effect| cascade::watched_fks(context.model, table, effect).next().is_some();
    let is_one_row = step.rows.len() == 1;
    let mut batch = Batch::new(&step.columns, &step.rows);
    let op = match step.verb {
        Verb::Insert => Op::Insert,
        Verb::Update if is_one_row && !step.columns.is_empty() && !cascades(Effect::Update(&step.columns)) => {
            Op::Update
        }
        Verb::Delete if is_one_row && !cascades(Effect::Delete) => Op::Delete,
        _ => return Ok(None),
    };
    if !table.allows_single_statement(op) || context.caller.row_scope_in(table)?.is_some() {
        return Ok(None);
    }
    if op == Op::Insert {
        batch = guard::insert(context, table, batch)?;
    }
    let returning = match output {
        Output::Count => &[],
        Output::Key(column) => std::slice::from_ref(column),
        Output::Row(row_plan) if row_plan.is_plain() => row_plan.columns(),
        Output::Row(_) => return Ok(None),
    };
    let may_change =
        |fk: &ForeignKey| op == Op::Insert || fk.columns.iter().any(|column| batch.columns.contains(column));
    if cross_row_checks::fks_to_check(context.model, table, op, &batch.columns).next().is_some()
        || cross_row_checks::soft_deleting_parents(context.model, table).any(may_change)
        || orphans::needs_check(table, op, &batch.columns)
    {
        return Ok(None);
    }
    let mut emission = None;
    let tenant = context.tenant_for(table);
    let tenant_column = table.tenant.filter(|&column| table.columns[column].equality == Equality::Exact);
    if let Some(rule) = table.emits(op) {
        let (Some(fields), Some(outbox)) = (rule.fixed_fields(op), &context.model.outbox) else { return Ok(None) };
        emission = Some(EventTemplate {
            outbox,
            aggregate: &table.aggregate,
            fields: fields.map(|field| (&*field.name, field.column)).collect(),
            tenant: tenant_column.map_or(EventTenant::Caller(tenant.as_deref()), EventTenant::Column),
            details: context.outbox_details(None),
        });
    }

    let scope = context.scope(table)?;
    let write = Write { table, op, columns: &batch.columns, rows: &batch.rows, scope: &scope, returning };
    let Some(mut rows) =
        context.database.write_single_statement(&write, emission.as_ref(), context.deadline).await.transpose()?
    else {
        return Ok(None);
    };
    Ok(Some(match (output, rows.len(), rows.pop()) {
        (Output::Count, count, _) => count.to_string(),
        (Output::Key(_), _, Some((_, row))) => row[0].to_json(),
        (Output::Row(row_plan), _, Some((_, row))) => row_plan.render_committed(context.limits, row)?,
        (_, _, None) => "null".to_owned(),
    }))
}
