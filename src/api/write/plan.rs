//! From what a caller asked to the steps that do it, with the guards applied. No I/O.

use std::collections::HashSet;

use super::guard;
use crate::api::caller::Context;
use crate::api::read::Shape;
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
    /// What it may turn out to be.
    pub(super) fn ops(self) -> &'static [Op] {
        match self {
            Self::Insert => &[Op::Insert],
            Self::Update => &[Op::Update],
            Self::Upsert => &[Op::Insert, Op::Update],
            Self::Delete => &[Op::Delete],
        }
    }
}

/// The given values of a row, by column.
pub type Values = std::collections::BTreeMap<usize, Value>;

pub struct Action {
    pub verb: Verb,
    pub values: Values,
}

/// A row of a `sync` tree, with the lists of children that were given for it.
pub struct Node {
    pub values: Values,
    pub children: Vec<(ForeignKeyId, Vec<Node>)>,
}

/// One field of a mutation.
pub struct Mutation<'a> {
    pub(super) table: &'a Table,
    pub(super) work: Work,
    pub(super) answer: Answer<'a>,
}

pub(super) enum Work {
    Steps(Vec<Step>),
    /// Planned level by level, as each learns its parents' keys.
    Sync(Node),
}

pub enum Answer<'a> {
    Count,
    /// The value of the table's one key column.
    Key(usize),
    Row(Shape<'a>),
}

/// Consecutive actions of one shape, on different rows.
pub(super) struct Step {
    pub verb: Verb,
    /// The columns that get values. Only an insert has key columns among them.
    pub columns: Vec<usize>,
    /// Except in an insert, the key's values come first.
    pub rows: Vec<Row>,
    /// Whether an update that stores what was there already gets an event.
    pub emits_if_unchanged: bool,
}

impl<'a> Mutation<'a> {
    pub fn actions(context: Context, table: &'a Table, actions: Vec<Action>, answer: Answer<'a>) -> Result<Self> {
        check_size(table, actions.len())?;
        Self::new(context, table, Work::Steps(steps(context, table, actions)?), answer)
    }

    pub fn sync(context: Context, table: &'a Table, root: Node, answer: Answer<'a>) -> Result<Self> {
        check_size(table, root.size())?;
        check_upsert(context, table)?;
        Self::new(context, table, Work::Sync(root), answer)
    }

    fn new(context: Context, table: &'a Table, work: Work, answer: Answer<'a>) -> Result<Self> {
        context.scope(table)?;
        if let Answer::Key(column) = answer {
            context.caller.may_read_column(table, column)?;
        }
        Ok(Self { table, work, answer })
    }
}

impl Node {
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

/// The steps keep the actions' order.
pub(super) fn steps(context: Context, table: &Table, actions: Vec<Action>) -> Result<Vec<Step>> {
    let tenant = context.caller.tenant_in(table)?;
    let mut steps: Vec<Step> = Vec::new();
    let mut keys = HashSet::new();
    let mut is_open = false;
    let is_batch = actions.len() > 1;
    for (index, Action { verb, mut values }) in actions.into_iter().enumerate() {
        let guarded = admit(context, table, tenant.as_ref(), &mut values)
            .and_then(|()| take_key(table, verb, &mut values))
            .and_then(|(verb, key)| check_verb(context, table, verb, &mut values).map(|()| (verb, key)));
        let (verb, key) = guarded.map_err(|error| if is_batch { error.in_action(index) } else { error })?;
        let is_same_shape = |step: &Step| step.verb == verb && step.columns.iter().eq(values.keys());
        let stands_alone = depends_on_order(context, table, verb, &values);
        let joins = is_open && !stands_alone && steps.last().is_some_and(is_same_shape) && !keys.contains(&key);
        is_open = !stands_alone;
        if !joins {
            keys = HashSet::new();
            steps.push(Step {
                verb,
                columns: values.keys().copied().collect(),
                rows: Vec::new(),
                emits_if_unchanged: true,
            });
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

/// What can be refused before any row is looked at. The rest is for `guard`.
fn check_verb(context: Context, table: &Table, verb: Verb, values: &mut Values) -> Result<()> {
    let token = table.guards.token;
    match verb {
        Verb::Insert => context.caller.may(table, Permission::Create),
        Verb::Upsert => check_upsert(context, table),
        Verb::Update => {
            context.caller.may(table, Permission::Update)?;
            values.retain(|&column, _| table.tenant != Some(column));
            token
                .filter(|token| !values.contains_key(token))
                .map_or(Ok(()), |token| Err(guard::token_missing(table, token)))
        }
        Verb::Delete => {
            values.retain(|&column, value| token == Some(column) && !value.is_null());
            context.caller.may(table, Permission::Delete)
        }
    }
}

/// Which of the two it needs depends on the row.
fn check_upsert(context: Context, table: &Table) -> Result<()> {
    context.caller.may(table, Permission::Create).or_else(|_| context.caller.may(table, Permission::Update))
}

/// Drops the values that Afterword sets, refuses those that the caller may not, and adds the tenant.
pub(super) fn admit(
    context: Context,
    table: &Table,
    tenant: Option<&(usize, Value)>,
    values: &mut Values,
) -> Result<()> {
    values.retain(|column, _| !table.guards.stamps.contains_key(column));
    let only_names_row =
        |column: usize| table.key.contains(&column) || [table.tenant, table.guards.token].contains(&Some(column));
    values
        .keys()
        .filter(|&&column| !only_names_row(column))
        .try_for_each(|&column| context.caller.may_write_column(table, column))?;
    let Some((column, own)) = tenant else { return Ok(()) };
    match values.insert(*column, own.clone()) {
        Some(named) if !table.columns[*column].equates(&named, own) => Err(Error::denied(format!(
            "`{}` of `{}` is always the caller's own tenant: leave it out",
            table.columns[*column].name, table.aggregate
        ))),
        _ => Ok(()),
    }
}

/// The whole key, if it is given.
pub(super) fn key_of(table: &Table, values: &Values) -> Option<Row> {
    table.key.iter().map(|column| values.get(column).filter(|value| !value.is_null()).cloned()).collect()
}

/// Moves the key out of `values`, unless the row is new. An upsert without one is an insert.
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

/// One statement checks foreign keys, and fires AFTER triggers, only at its end. Rows that have
/// triggers or can point at each other would then not take effect in the order written.
fn depends_on_order(context: Context, table: &Table, verb: Verb, values: &Values) -> bool {
    let ops = if verb == Verb::Delete && table.guards.soft_delete.is_some() { Verb::Update.ops() } else { verb.ops() };
    if ops.iter().any(|&op| table.has_trigger(op)) {
        return true;
    }
    let own_links =
        || table.parents.iter().map(|&link| &context.model.links[link]).filter(|link| link.parent == table.id);
    table.is_in_cycle
        && (verb == Verb::Delete
            || own_links()
                .flat_map(|link| &link.columns)
                .any(|column| values.get(column).is_some_and(|value| !value.is_null())))
}
