//! What the rules add to a write and demand of it, once its stored rows are known. No I/O.
//! Every insert, update and delete passes through here.

use std::borrow::Cow;

use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

use crate::api::caller::Context;
use crate::error::{Code, Error, Result};
use crate::model::Table;
use crate::model::catalog::Column;
use crate::rules::{Permission, Stamp};
use crate::value::{Kind, Lazy, Row, Value, temporal};

/// The values for one statement. Cells before the last `columns.len()` of a row are its key.
pub struct Block<'a> {
    pub columns: Cow<'a, [usize]>,
    pub rows: Cow<'a, [Row]>,
}

impl<'a> Block<'a> {
    pub fn new(columns: &'a [usize], rows: &'a [Row]) -> Self {
        Self { columns: columns.into(), rows: rows.into() }
    }

    /// Removes a column, and gives its value in each row.
    fn take(&mut self, column: usize) -> Option<Vec<Value>> {
        let place = self.columns.iter().position(|&given| given == column)?;
        let from_end = self.columns.len() - place;
        self.columns.to_mut().remove(place);
        Some(self.rows.to_mut().iter_mut().map(|row| row.remove(row.len() - from_end)).collect())
    }

    fn put(&mut self, column: usize, values: impl IntoIterator<Item = Value>) {
        self.columns.to_mut().push(column);
        self.rows.to_mut().iter_mut().zip(values).for_each(|(row, value)| row.push(value));
    }

    /// The value that one of its rows gives a column.
    pub fn value(&self, row: usize, column: usize) -> Option<&Value> {
        let from_end = self.columns.iter().rev().position(|&given| given == column)?;
        self.rows.get(row)?.iter().nth_back(from_end)
    }

    /// Whether any row's value for the column is not the stored one.
    pub fn changes(&self, table: &Table, column: usize, stored: &[&Row]) -> bool {
        let from_end = self.columns.iter().rev().position(|&given| given == column);
        let differs = |(row, stored): (&Row, &&Row)| {
            from_end
                .is_some_and(|back| !row[row.len() - 1 - back].same_as(&stored[column], &table.columns[column].kind))
        };
        self.rows.iter().zip(stored).any(differs)
    }
}

pub fn insert<'a>(context: Context, table: &Table, mut block: Block<'a>) -> Result<Block<'a>> {
    context.caller.may(table, Permission::Create)?;
    for &column in block.columns.iter() {
        if !table.columns[column].is_writable {
            let name = &table.columns[column].name;
            return Err(Error::bad_input(format!(
                "the database generates `{name}` of `{}`: leave it out of a new row",
                table.aggregate
            )));
        }
        if table.tenant != Some(column) {
            context.caller.may_write_column(table, column)?;
        }
    }
    if let Some(token) = table.guards.token.filter(|&it| !block.columns.contains(&it) && !table.columns[it].has_default)
    {
        block.put(token, std::iter::repeat(next_token(table, token, &Value::Null, context.now)?));
    }
    if let Some(flag) =
        table.guards.soft_delete.filter(|&it| !table.columns[it].is_nullable && !table.columns[it].has_default)
    {
        let live = if table.columns[flag].kind == Kind::Bool { Value::Bool(false) } else { Value::Int(0) };
        block.put(flag, std::iter::repeat(live));
    }
    encrypt(context, table, &mut block, &[])?;
    stamp(context, table, &mut block, &[Permission::Create, Permission::Update])?;
    Ok(block)
}

/// `None` if it leaves nothing to write.
pub fn update<'a>(context: Context, table: &Table, mut block: Block<'a>, stored: &[&Row]) -> Result<Option<Block<'a>>> {
    context.caller.may(table, Permission::Update)?;
    if let Some(token) = table.guards.token {
        check_token(table, token, &block.take(token).ok_or_else(|| token_missing(table, token))?, stored)?;
    }
    table.tenant.into_iter().for_each(|tenant| _ = block.take(tenant));
    // An upsert or a sync may repeat such a value, as it cannot know whether the row is new.
    for &column in &table.guards.frozen {
        let mut given = block.take(column).into_iter().flatten().zip(stored);
        if given.any(|(value, row)| !is_stored(context, table, column, &value, row)) {
            let name = &table.columns[column].name;
            return Err(Error::denied(format!("`{name}` of `{}` cannot change after the insert", table.aggregate)));
        }
    }
    if block.columns.is_empty() {
        return Ok(None);
    }
    encrypt(context, table, &mut block, stored)?;
    advance(context, table, &mut block, tokens(table, stored), &[Permission::Update])?;
    Ok(Some(block))
}

/// Leaves the keys alone, or for a soft delete the keys and the stamps to write.
pub fn delete<'a>(context: Context, table: &Table, mut block: Block<'a>, stored: &[&Row]) -> Result<Block<'a>> {
    context.caller.may(table, Permission::Delete)?;
    if let Some((token, given)) = table.guards.token.and_then(|token| Some((token, block.take(token)?))) {
        check_token(table, token, &given, stored)?;
    }
    if table.guards.soft_delete.is_some() {
        advance(context, table, &mut block, tokens(table, stored), &[Permission::Update, Permission::Delete])?;
    }
    Ok(block)
}

/// An undo writes old values as they were stored. Only the token, from `tokens` on, and the stamps of an update move.
pub fn restore<'a, 'v>(
    context: Context,
    table: &Table,
    mut block: Block<'a>,
    tokens: impl Iterator<Item = &'v Value>,
) -> Result<Block<'a>> {
    advance(context, table, &mut block, tokens, &[Permission::Update]).map(|()| block)
}

/// Whether a given value is the stored one. For a value that the caller may not read the answer is
/// always no, or the outcome of the write would confirm a guess. A mask stands for whatever is stored.
pub fn is_stored(context: Context, table: &Table, column: usize, given: &Value, row: &Row) -> bool {
    if table.guards.encrypted.get(&column).is_some_and(|encrypted| encrypted.is_mask(given)) {
        return true;
    }
    context.caller.knows(table, column)
        && match (table.guards.encrypted.get(&column), given, &row[column]) {
            (Some(encrypted), Value::Text(given), Value::Text(stored)) => {
                encrypted.open(stored).is_ok_and(|it| it == **given)
            }
            (_, _, stored) => given.same_as(stored, &table.columns[column].kind),
        }
}

/// Checks the row as stored, since a default or a trigger may have set the column.
pub fn check_row_scope(context: Context, table: &Table, rows: &[Option<Row>]) -> Result<()> {
    let Some((position, own)) = context.caller.row_scope_in(table)? else { return Ok(()) };
    let column = &table.columns[position];
    if rows.iter().flatten().all(|row| column.equates(&row[position], &own)) {
        return Ok(());
    }
    Err(Error::denied(format!("`{}` of `{}` must hold the caller's own value", column.name, table.aggregate)))
}

pub fn token_missing(table: &Table, token: usize) -> Error {
    Error::bad_input(format!(
        "an update of `{}` needs the `{}` that was read",
        table.aggregate, table.columns[token].name
    ))
}

fn check_token(table: &Table, token: usize, given: &[Value], stored: &[&Row]) -> Result<()> {
    let column = &table.columns[token];
    if given.iter().zip(stored).all(|(given, row)| given.same_as(&row[token], &column.kind)) {
        return Ok(());
    }
    let message =
        format!("a row of `{}` has changed since its `{}` was read: read it again", table.aggregate, column.name);
    Err(Error::new(Code::Conflict, message))
}

pub fn tokens<'v>(table: &'v Table, stored: &'v [&'v Row]) -> impl Iterator<Item = &'v Value> {
    stored.iter().filter_map(|row| Some(&row[table.guards.token?]))
}

fn advance<'v>(
    context: Context,
    table: &Table,
    block: &mut Block,
    tokens: impl Iterator<Item = &'v Value>,
    writes: &[Permission],
) -> Result<()> {
    if let Some(token) = table.guards.token {
        let next = tokens.map(|last| next_token(table, token, last, context.now));
        block.put(token, next.collect::<Result<Vec<_>>>()?);
    }
    stamp(context, table, block, writes)
}

/// Always later than `last`, also when the clock is behind it or the column is coarser than the clock.
fn next_token(table: &Table, token: usize, last: &Value, now: Timestamp) -> Result<Value> {
    let column = &table.columns[token];
    let next = match (&column.kind, last.as_text()) {
        (Kind::Timestamp | Kind::TimestampTz, last) => {
            let tick = SignedDuration::from_micros(10_i64.pow(6 - column.fraction_digits.min(6)));
            let soonest = last.map_or(Some(DateTime::MIN), |last| temporal::to_utc(&last)?.checked_add(tick).ok());
            soonest.map(|soonest| moment(column, soonest.max(utc(now))))
        }
        (_, None) => Some(Value::Int(1)),
        (_, Some(last)) => {
            let last = Value::from_input(&Lazy::String(last), &Kind::BigInt).ok();
            last.and_then(|last| last.as_int()?.checked_add(1)).map(Value::Int)
        }
    };
    next.ok_or_else(|| {
        Error::constraint(format!("the stored `{}` of `{}` has no next value", column.name, table.aggregate))
    })
}

/// To the microsecond, which is all that databases keep.
fn utc(now: Timestamp) -> DateTime {
    Offset::UTC.to_datetime(Timestamp::from_microsecond(now.as_microsecond()).unwrap_or(now))
}

fn moment(column: &Column, utc: DateTime) -> Value {
    match column.kind {
        Kind::Timestamp => Value::text(utc.to_string()),
        Kind::Date => Value::text(utc.date().to_string()),
        _ => Value::text(format!("{utc}Z")),
    }
}

fn stamp(context: Context, table: &Table, block: &mut Block, writes: &[Permission]) -> Result<()> {
    for (&position, stamp) in table.guards.stamps.iter().filter(|(_, stamp)| writes.contains(&stamp.write())) {
        let column = &table.columns[position];
        let value = match (stamp, &column.kind) {
            (Stamp::User(_), _) => context.caller.user_in(table, position)?,
            (Stamp::Time(_), Kind::Bool) => Value::Bool(true),
            (Stamp::Time(_), Kind::Int | Kind::BigInt | Kind::Unsigned)
                if table.guards.soft_delete == Some(position) =>
            {
                Value::Int(1)
            }
            (Stamp::Time(_), Kind::Int | Kind::BigInt | Kind::Unsigned) => Value::Int(context.now.as_second()),
            (Stamp::Time(_), _) => moment(column, utc(context.now)),
        };
        block.put(position, std::iter::repeat(value));
    }
    Ok(())
}

/// `stored` is empty for an insert. A mask that is written back keeps the stored value. So does a value that is
/// written again, so that it does not count as changed; unless that would confirm a guess.
fn encrypt(context: Context, table: &Table, block: &mut Block, stored: &[&Row]) -> Result<()> {
    for (&column, encrypted) in &table.guards.encrypted {
        let Some(given) = block.take(column) else { continue };
        let is_left_alone = !stored.is_empty() && given.iter().all(|value| encrypted.is_mask(value));
        if is_left_alone && !block.columns.is_empty() {
            continue;
        }
        let may_compare = context.caller.knows(table, column);
        let seal = |(index, value): (usize, &Value)| {
            let kept = stored.get(index).map(|row| &row[column]);
            if encrypted.is_mask(value) {
                return kept.cloned().ok_or_else(|| mask_in_new_row(table, column));
            }
            match (value.as_text(), kept) {
                (None, _) => Ok(Value::Null),
                (Some(plain), Some(Value::Text(kept))) if may_compare && encrypted.keys.is_current(kept, &plain) => {
                    Ok(Value::text(&**kept))
                }
                (Some(plain), _) => encrypted.keys.seal(&plain).map(Value::text),
            }
        };
        block.put(column, given.iter().enumerate().map(seal).collect::<Result<Vec<_>>>()?);
    }
    Ok(())
}

fn mask_in_new_row(table: &Table, column: usize) -> Error {
    let name = &table.columns[column].name;
    Error::bad_input(format!("`{name}` of `{}` is given as a mask: a new row needs the value itself", table.aggregate))
}
