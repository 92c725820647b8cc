//! Write plans: checks a caller's actions against the guards, and groups them into steps. No I/O.

use std::collections::HashSet;

use super::guard;
use crate::api::caller::Context;
use crate::api::read::RowPlan;
use crate::error::{Error, Result};
use crate::event::Op;
use crate::model::{ForeignKeyId, Table};
use crate::rules::Permission;
use crate::value::{Row, Value};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Insert,
    Update,
    Upsert,
    Delete,
}

impl Verb {
    /// Returns the operations that the verb can result in.
    pub(super) fn ops(self) -> &'static [Op] {
        match self {
            Self::Insert => &[Op::Insert],
            Self::Update => &[Op::Update],
            Self::Upsert => &[Op::Insert, Op::Update],
            Self::Delete => &[Op::Delete],
        }
    }
}

/// The values that the caller supplied for a row, by column.
pub type Values = std::collections::BTreeMap<usize, Value>;

pub struct Action {
    pub verb: Verb,
    pub values: Values,
}

/// A row of a `sync` tree, with the lists of children that the caller supplied for it.
pub struct SyncNode {
    pub values: Values,
    pub children: Vec<(ForeignKeyId, Vec<SyncNode>)>,
}

/// The plan for one mutation field.
pub struct Mutation<'a> {
    pub(super) table: &'a Table,
    pub(super) work: Work,
    pub(super) output: Output<'a>,
}

pub(super) enum Work {
    Steps(Vec<Step>),
    /// Planned one level at a time during the write, because children need their parents' keys.
    Sync(SyncNode),
}

pub enum Output<'a> {
    Count,
    /// The value of the table's one key column.
    Key(usize),
    Row(RowPlan<'a>),
}

/// Consecutive actions with the same verb and columns, on different rows, which can share a statement.
pub(super) struct Step {
    pub verb: Verb,
    /// The columns to set. Only an insert has key columns among them.
    pub columns: Vec<usize>,
    /// The values for `columns`. Except in an insert, each row begins with its key.
    pub rows: Vec<Row>,
    /// Whether an update that changes nothing still emits an event.
    pub emits_if_unchanged: bool,
}

impl<'a> Mutation<'a> {
    pub fn actions(context: Context, table: &'a Table, actions: Vec<Action>, output: Output<'a>) -> Result<Self> {
        check_size(table, actions.len())?;
        Self::new(context, table, Work::Steps(steps(context, table, actions)?), output)
    }

    pub fn sync(context: Context, table: &'a Table, root: SyncNode, output: Output<'a>) -> Result<Self> {
        check_size(table, root.size())?;
        check_upsert(context, table)?;
        Self::new(context, table, Work::Sync(root), output)
    }

    fn new(context: Context, table: &'a Table, work: Work, output: Output<'a>) -> Result<Self> {
        context.scope(table)?;
        if let Output::Key(column) = output {
            context.caller.may_read_column(table, column)?;
        }
        Ok(Self { table, work, output })
    }
}

impl SyncNode {
    fn size(&self) -> usize {
        1 + self.children.iter().flat_map(|(_, nodes)| nodes).map(Self::size).sum::<usize>()
    }
}

pub fn check_size(table: &Table, rows: usize) -> Result<()> {
    if rows > table.batch_max_size {
        return Err(Error::too_large("batch-max-size", table.batch_max_size, "send the rows in several operations"));
    }
    Ok(())
}

/// Groups the actions into steps, and preserves their order.
pub(super) fn steps(context: Context, table: &Table, actions: Vec<Action>) -> Result<Vec<Step>> {
    let tenant = context.caller.tenant_in(table)?;
    let mut steps: Vec<Step> = Vec::new();
    let mut keys = HashSet::new();
    let mut can_extend = false;
    let is_batch = actions.len() > 1;
    for (index, Action { verb, mut values }) in actions.into_iter().enumerate() {
        let guarded = prepare_values(context, table, tenant.as_ref(), &mut values)
            .and_then(|()| take_key(table, verb, &mut values))
            .and_then(|(verb, key)| check_verb(context, table, verb, &mut values).map(|()| (verb, key)));
        let (verb, key) = guarded.map_err(|error| if is_batch { error.in_action(index) } else { error })?;
        let is_compatible = |step: &Step| step.verb == verb && step.columns.iter().eq(values.keys());
        let needs_own_step = is_order_sensitive(context, table, verb, &values);
        let joins = can_extend && !needs_own_step && steps.last().is_some_and(is_compatible) && !keys.contains(&key);
        can_extend = !needs_own_step;
        if !joins {
            keys = HashSet::new();
            let columns = values.keys().copied().collect();
            steps.push(Step { verb, columns, rows: Vec::new(), emits_if_unchanged: true });
        }
        if verb != Verb::Insert {
            keys.insert(key.clone());
        }
        if let Some(step) = steps.last_mut() {
            step.rows.push(key.into_iter().chain(values.into_values()).collect());
        }
    }
    Ok(steps)
}

/// Makes the checks that need no stored row. The `guard` module makes the rest.
fn check_verb(context: Context, table: &Table, verb: Verb, values: &mut Values) -> Result<()> {
    let token = table.guards.token;
    match verb {
        Verb::Insert => context.caller.may(table, Permission::Create),
        Verb::Upsert => check_upsert(context, table),
        Verb::Update => {
            context.caller.may(table, Permission::Update)?;
            values.retain(|&column, _| table.tenant != Some(column));
            let missing = token.filter(|token| !values.contains_key(token));
            missing.map_or(Ok(()), |token| Err(guard::token_missing(table, token)))
        }
        Verb::Delete => {
            values.retain(|&column, value| token == Some(column) && !value.is_null());
            context.caller.may(table, Permission::Delete)
        }
    }
}

/// Accepts either permission. Which one the upsert needs is known only once the row has been looked up.
fn check_upsert(context: Context, table: &Table) -> Result<()> {
    context.caller.may(table, Permission::Create).or_else(|_| context.caller.may(table, Permission::Update))
}

/// Drops the values that Afterword sets itself, rejects those that the caller may not write, and adds the tenant.
pub(super) fn prepare_values(
    context: Context,
    table: &Table,
    tenant: Option<&(usize, Value)>,
    values: &mut Values,
) -> Result<()> {
    values.retain(|column, _| !table.guards.stamps.contains_key(column));
    let only_names_row =
        |column: usize| table.key.contains(&column) || [table.tenant, table.guards.token].contains(&Some(column));
    for &column in values.keys().filter(|&&column| !only_names_row(column)) {
        context.caller.may_write_column(table, column)?;
    }
    let Some((column, own)) = tenant else { return Ok(()) };
    match values.insert(*column, own.clone()) {
        Some(named) if !table.columns[*column].values_equal(&named, own) => Err(Error::denied(format!(
            "`{}` of `{}` is always the caller's own tenant: leave it out",
            table.columns[*column].name, table.aggregate
        ))),
        _ => Ok(()),
    }
}

/// Returns the primary key, or `None` if any part of it is missing or null.
pub(super) fn key_of(table: &Table, values: &Values) -> Option<Row> {
    table.key.iter().map(|column| values.get(column).filter(|value| !value.is_null()).cloned()).collect()
}

/// Moves the key out of `values`, except for an insert. An upsert without a key becomes an insert.
fn take_key(table: &Table, verb: Verb, values: &mut Values) -> Result<(Verb, Row)> {
    match (verb, key_of(table, values)) {
        (Verb::Insert, _) | (Verb::Upsert, None) => {
            values.retain(|column, value| !(value.is_null() && table.key.contains(column)));
            Ok((Verb::Insert, Row::new()))
        }
        (_, Some(key)) => {
            values.retain(|column, _| !table.key.contains(column));
            Ok((verb, key))
        }
        (_, None) => {
            let names = table.visible_key().into_iter().map(|column| &table.columns[column].name);
            let names = crate::problem::quoted(names);
            Err(Error::bad_input(format!(
                "give the whole key of `{}` ({names}), in the input or as `_primaryKey`",
                table.aggregate
            )))
        }
    }
}

/// Returns whether the action needs its own statement. A statement checks foreign keys and fires AFTER triggers only at
/// its end, so rows that have triggers or can reference each other would not take effect in the caller's order.
fn is_order_sensitive(context: Context, table: &Table, verb: Verb, values: &Values) -> bool {
    let ops = if verb == Verb::Delete && table.guards.soft_delete.is_some() { Verb::Update.ops() } else { verb.ops() };
    if ops.iter().any(|&op| table.has_trigger(op)) {
        return true;
    }
    let foreign_keys = table.parents.iter().map(|&id| &context.model.foreign_keys[id]);
    let mut self_references = foreign_keys.filter(|fk| fk.parent == table.id).flat_map(|fk| &fk.columns);
    let is_set = |column: &usize| values.get(column).is_some_and(|value| !value.is_null());
    table.is_in_cycle && (verb == Verb::Delete || self_references.any(is_set))
}
