//! Applies the guards to a write once its stored rows are known, without I/O: permissions, concurrency tokens, frozen
//! columns, audit stamps and encryption. Every insert, update and delete of `Writer` passes through here.

use std::borrow::Cow;

use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

use crate::api::caller::Context;
use crate::error::{Code, Error, Result};
use crate::model::Table;
use crate::model::catalog::Column;
use crate::rules::{AuditValue, Permission};
use crate::value::{Kind, LazyJson, Row, Value, temporal};

/// The values for one statement. A row's last `columns.len()` cells are for `columns`. Any before them are its key.
pub struct Batch<'a> {
    pub columns: Cow<'a, [usize]>,
    pub rows: Cow<'a, [Row]>,
}

impl<'a> Batch<'a> {
    pub fn new(columns: &'a [usize], rows: &'a [Row]) -> Self {
        Self { columns: columns.into(), rows: rows.into() }
    }

    /// Removes a column and returns its value in each row, or `None` if the batch lacks the column.
    fn remove_column(&mut self, column: usize) -> Option<Vec<Value>> {
        let position = self.columns.iter().position(|&given| given == column)?;
        let from_end = self.columns.len() - position;
        self.columns.to_mut().remove(position);
        Some(self.rows.to_mut().iter_mut().map(|row| row.remove(row.len() - from_end)).collect())
    }

    fn push_column(&mut self, column: usize, values: impl IntoIterator<Item = Value>) {
        self.columns.to_mut().push(column);
        for (row, value) in self.rows.to_mut().iter_mut().zip(values) {
            row.push(value);
        }
    }

    /// Returns the value that a row sets for a column, or `None` if the batch lacks the column.
    pub fn value(&self, row: usize, column: usize) -> Option<&Value> {
        let from_end = self.columns.iter().rev().position(|&given| given == column)?;
        self.rows.get(row)?.iter().nth_back(from_end)
    }

    /// Returns whether any row's value for the column differs from the stored one.
    pub fn changes(&self, table: &Table, column: usize, stored: &[&Row]) -> bool {
        let kind = &table.columns[column].kind;
        let differs =
            |(at, row): (usize, &&Row)| self.value(at, column).is_some_and(|it| !it.same_as(&row[column], kind));
        stored.iter().enumerate().any(differs)
    }
}

pub fn insert<'a>(context: Context, table: &Table, mut batch: Batch<'a>) -> Result<Batch<'a>> {
    context.caller.may(table, Permission::Create)?;
    for &column in batch.columns.iter() {
        if !table.columns[column].is_writable {
            let name = &table.columns[column].name;
            let message =
                format!("the database generates `{name}` of `{}`: leave it out of a new row", table.aggregate);
            return Err(Error::bad_input(message));
        }
        if table.tenant != Some(column) {
            context.caller.may_write_column(table, column)?;
        }
    }
    if let Some(token) = table.guards.token.filter(|&it| !batch.columns.contains(&it) && !table.columns[it].has_default)
    {
        batch.push_column(token, std::iter::repeat(next_token(table, token, &Value::Null, context.now)?));
    }
    if let Some(flag) =
        table.guards.soft_delete.filter(|&it| !table.columns[it].is_nullable && !table.columns[it].has_default)
    {
        let live = if table.columns[flag].kind == Kind::Bool { Value::Bool(false) } else { Value::Int(0) };
        batch.push_column(flag, std::iter::repeat(live));
    }
    encrypt(context, table, &mut batch, &[])?;
    stamp(context, table, &mut batch, &[Permission::Create, Permission::Update])?;
    Ok(batch)
}

/// Returns `None` if no column is left to write.
pub fn update<'a>(context: Context, table: &Table, mut batch: Batch<'a>, stored: &[&Row]) -> Result<Option<Batch<'a>>> {
    context.caller.may(table, Permission::Update)?;
    if let Some(token) = table.guards.token {
        check_token(table, token, &batch.remove_column(token).ok_or_else(|| token_missing(table, token))?, stored)?;
    }
    if let Some(tenant) = table.tenant {
        batch.remove_column(tenant);
    }
    // A frozen column may be given unchanged, since the sender of an upsert or a sync cannot know if the row is new.
    for &column in &table.guards.frozen {
        let mut given = batch.remove_column(column).into_iter().flatten().zip(stored);
        if given.any(|(value, row)| !is_stored(context, table, column, &value, row)) {
            let name = &table.columns[column].name;
            return Err(Error::denied(format!("`{name}` of `{}` cannot change after the insert", table.aggregate)));
        }
    }
    if batch.columns.is_empty() {
        return Ok(None);
    }
    encrypt(context, table, &mut batch, stored)?;
    bump_and_stamp(context, table, &mut batch, tokens(table, stored), &[Permission::Update])?;
    Ok(Some(batch))
}

/// Returns just the keys, or for a soft delete the keys with the stamps and concurrency token to write.
pub fn delete<'a>(context: Context, table: &Table, mut batch: Batch<'a>, stored: &[&Row]) -> Result<Batch<'a>> {
    context.caller.may(table, Permission::Delete)?;
    if let Some((token, given)) = table.guards.token.and_then(|token| Some((token, batch.remove_column(token)?))) {
        check_token(table, token, &given, stored)?;
    }
    if table.guards.soft_delete.is_some() {
        bump_and_stamp(context, table, &mut batch, tokens(table, stored), &[Permission::Update, Permission::Delete])?;
    }
    Ok(batch)
}

/// For an undo, which writes the old values as stored. Adds only update stamps, and concurrency tokens after `tokens`.
pub fn restore<'a, 'v>(
    context: Context,
    table: &Table,
    mut batch: Batch<'a>,
    tokens: impl Iterator<Item = &'v Value>,
) -> Result<Batch<'a>> {
    bump_and_stamp(context, table, &mut batch, tokens, &[Permission::Update]).map(|()| batch)
}

/// Returns whether `given` equals the stored value. A mask always does. Otherwise this is false for a column that the
/// caller may not read, or the outcome of the write would confirm a guess.
pub fn is_stored(context: Context, table: &Table, column: usize, given: &Value, row: &Row) -> bool {
    if table.guards.encrypted.get(&column).is_some_and(|encrypted| encrypted.is_mask(given)) {
        return true;
    }
    context.caller.sees_value(table, column)
        && match (table.guards.encrypted.get(&column), given, &row[column]) {
            (Some(encrypted), Value::Text(given), Value::Text(stored)) => {
                encrypted.open(stored).is_ok_and(|it| it == **given)
            }
            (_, _, stored) => given.same_as(stored, &table.columns[column].kind),
        }
}

/// Checks the row scope on the rows as stored, since a default or a trigger may have set the column.
pub fn check_row_scope(context: Context, table: &Table, rows: &[Option<Row>]) -> Result<()> {
    let Some((position, own)) = context.caller.row_scope_in(table)? else { return Ok(()) };
    let column = &table.columns[position];
    if rows.iter().flatten().all(|row| column.values_equal(&row[position], &own)) {
        return Ok(());
    }
    Err(Error::denied(format!("`{}` of `{}` must hold the caller's own value", column.name, table.aggregate)))
}

pub fn token_missing(table: &Table, token: usize) -> Error {
    let name = &table.columns[token].name;
    Error::bad_input(format!("an update of `{}` needs the `{}` that was read", table.aggregate, name))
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

fn bump_and_stamp<'v>(
    context: Context,
    table: &Table,
    batch: &mut Batch,
    tokens: impl Iterator<Item = &'v Value>,
    writes: &[Permission],
) -> Result<()> {
    if let Some(token) = table.guards.token {
        let next = tokens.map(|last| next_token(table, token, last, context.now));
        batch.push_column(token, next.collect::<Result<Vec<_>>>()?);
    }
    stamp(context, table, batch, writes)
}

/// Returns a concurrency token greater than `last`, even if the clock is behind or the column is too coarse.
fn next_token(table: &Table, token: usize, last: &Value, now: Timestamp) -> Result<Value> {
    let column = &table.columns[token];
    let next = match (&column.kind, last.as_text()) {
        (Kind::Timestamp | Kind::TimestampTz, last) => {
            let tick = SignedDuration::from_micros(10_i64.pow(6 - column.fraction_digits.min(6)));
            let soonest = last.map_or(Some(DateTime::MIN), |last| temporal::to_utc(&last)?.checked_add(tick).ok());
            soonest.map(|soonest| time_value(column, soonest.max(utc(now))))
        }
        (_, None) => Some(Value::Int(1)),
        (_, Some(last)) => {
            let last = Value::from_input(&LazyJson::String(last), &Kind::BigInt).ok();
            last.and_then(|last| last.as_int()?.checked_add(1)).map(Value::Int)
        }
    };
    next.ok_or_else(|| {
        Error::constraint(format!("the stored `{}` of `{}` has no next value", column.name, table.aggregate))
    })
}

/// Converts to UTC and truncates to microseconds, the precision that databases keep.
fn utc(now: Timestamp) -> DateTime {
    Offset::UTC.to_datetime(Timestamp::from_microsecond(now.as_microsecond()).unwrap_or(now))
}

fn time_value(column: &Column, utc: DateTime) -> Value {
    match column.kind {
        Kind::Timestamp => Value::text(utc.to_string()),
        Kind::Date => Value::text(utc.date().to_string()),
        _ => Value::text(format!("{utc}Z")),
    }
}

fn stamp(context: Context, table: &Table, batch: &mut Batch, writes: &[Permission]) -> Result<()> {
    for (&position, stamp) in table.guards.stamps.iter().filter(|(_, stamp)| writes.contains(&stamp.operation())) {
        let column = &table.columns[position];
        let value = match (stamp, &column.kind) {
            (AuditValue::User(_), _) => context.caller.user_in(table, position)?,
            (AuditValue::Time(_), Kind::Bool) => Value::Bool(true),
            (AuditValue::Time(_), Kind::Int | Kind::BigInt | Kind::Unsigned)
                if table.guards.soft_delete == Some(position) =>
            {
                Value::Int(1)
            }
            (AuditValue::Time(_), Kind::Int | Kind::BigInt | Kind::Unsigned) => Value::Int(context.now.as_second()),
            (AuditValue::Time(_), _) => time_value(column, utc(context.now)),
        };
        batch.push_column(position, std::iter::repeat(value));
    }
    Ok(())
}

/// Encrypts the batch's values. `stored` is empty for an insert. Writing back a mask keeps the stored ciphertext. So
/// does rewriting the same plaintext, so that it does not count as a change, unless that would confirm a guess.
fn encrypt(context: Context, table: &Table, batch: &mut Batch, stored: &[&Row]) -> Result<()> {
    for (&column, encrypted) in &table.guards.encrypted {
        let Some(given) = batch.remove_column(column) else { continue };
        let is_left_alone = !stored.is_empty() && given.iter().all(|value| encrypted.is_mask(value));
        if is_left_alone && !batch.columns.is_empty() {
            continue;
        }
        let may_compare = context.caller.sees_value(table, column);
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
        batch.push_column(column, given.iter().enumerate().map(seal).collect::<Result<Vec<_>>>()?);
    }
    Ok(())
}

fn mask_in_new_row(table: &Table, column: usize) -> Error {
    let name = &table.columns[column].name;
    Error::bad_input(format!("`{name}` of `{}` is given as a mask: a new row needs the value itself", table.aggregate))
}
