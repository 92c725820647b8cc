//! Selects and decodes values from SQL Server.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::SignedDuration;
use jiff::civil::DateTime;
use tiberius::ColumnData;
use tiberius::time::{DateTime2, Time};

use super::types::ticks_to_millis;
use crate::model::catalog::Column;
use crate::value::{Kind, Value, json};

const YEAR_1: DateTime = DateTime::constant(1, 1, 1, 0, 0, 0, 0);
const YEAR_1900: DateTime = DateTime::constant(1900, 1, 1, 0, 0, 0, 0);

/// Returns the `max` type in which text or bytes are read and compared.
pub fn long_type(column: &Column) -> &'static str {
    if column.kind == Kind::Bytes { "varbinary(max)" } else { "nvarchar(max)" }
}

/// Returns the select-list expression for `decode`. The driver cannot decode every code page or every decimal, so both
/// are selected as Unicode text.
pub fn expression(column: &Column, cell: &str) -> String {
    match (&column.kind, &*column.sql_type) {
        _ if !column.is_readable => "NULL".into(),
        // A direct cast of money to text would keep only two decimals.
        (Kind::Decimal, "money" | "smallmoney") => format!("CAST(CAST({cell} AS decimal(19, 4)) AS nvarchar(50))"),
        (Kind::Decimal, _) => format!("CAST({cell} AS nvarchar(50))"),
        (_, "nchar" | "nvarchar" | "binary" | "varbinary" | "uniqueidentifier") => cell.to_owned(),
        (Kind::Text | Kind::Json | Kind::Other | Kind::Bytes, _) => format!("CAST({cell} AS {})", long_type(column)),
        _ => cell.to_owned(),
    }
}

pub fn decode(cell: ColumnData<'_>, kind: &Kind) -> Value {
    let integer = |number: i64| if *kind == Kind::Bool { Value::Bool(number != 0) } else { Value::Int(number) };
    let value = match cell {
        ColumnData::Bit(cell) => cell.map(|it| integer(it.into())),
        ColumnData::U8(cell) => cell.map(|it| integer(it.into())),
        ColumnData::I16(cell) => cell.map(|it| integer(it.into())),
        ColumnData::I32(cell) => cell.map(|it| integer(it.into())),
        ColumnData::I64(cell) => cell.map(integer),
        // The server types an integer literal beyond 32 bits as a decimal.
        ColumnData::Numeric(cell) => cell.and_then(|it| it.int_part().try_into().ok()).map(integer),
        ColumnData::F32(cell) => cell.map(Value::float32),
        ColumnData::F64(cell) => cell.map(Value::float),
        ColumnData::String(cell) => cell.map(|text| from_text(text.into_owned(), kind)),
        ColumnData::Guid(cell) => cell.map(|it| Value::text(it.to_string())),
        ColumnData::Xml(cell) => cell.map(|it| Value::text(it.to_string())),
        ColumnData::Binary(cell) => cell.map(|bytes| Value::text(BASE64_STANDARD.encode(bytes))),
        ColumnData::Date(cell) => cell.map(|it| Value::text(add_time(YEAR_1, it.days().into(), 0).date().to_string())),
        ColumnData::Time(cell) => cell.map(|it| Value::text(add_time(YEAR_1, 0, nanos(it)).time().to_string())),
        ColumnData::SmallDateTime(cell) => cell.map(|it| {
            timestamp(add_time(YEAR_1900, it.days().into(), i64::from(it.seconds_fragments()) * 60_000_000_000), kind)
        }),
        ColumnData::DateTime(cell) => cell.map(|it| {
            let millis = ticks_to_millis(it.seconds_fragments().into());
            timestamp(add_time(YEAR_1900, it.days().into(), millis * 1_000_000), kind)
        }),
        ColumnData::DateTime2(cell) => cell.map(|it| timestamp(civil(it), kind)),
        ColumnData::DateTimeOffset(cell) => cell.map(|it| match (kind, it.offset()) {
            (Kind::Native(_), 0) => Value::Null,
            (Kind::Native(_), minutes) => {
                let local = civil(it.datetime2()).saturating_add(SignedDuration::from_mins(minutes.into()));
                let sign = if minutes < 0 { '-' } else { '+' };
                let minutes = minutes.unsigned_abs();
                Value::Native(format!("{local}{sign}{:02}:{:02}", minutes / 60, minutes % 60).into())
            }
            _ => timestamp(civil(it.datetime2()), &Kind::TimestampTz),
        }),
    };
    value.unwrap_or(Value::Null)
}

fn from_text(text: String, kind: &Kind) -> Value {
    match kind {
        Kind::Decimal => Value::Number(text.into()),
        Kind::Json => json::to_single_line(&text).map_or_else(|| Value::text(text), |json| Value::Json(json.into())),
        Kind::Native(_) if json::to_single_line(&text).is_some_and(|json| json == text) => Value::Null,
        Kind::Native(_) => Value::Native(text.into()),
        _ => Value::text(text),
    }
}

fn add_time(start: DateTime, days: i64, nanos: i64) -> DateTime {
    start.saturating_add(SignedDuration::from_hours(24 * days) + SignedDuration::from_nanos(nanos))
}

fn nanos(time: Time) -> i64 {
    time.increments().cast_signed().saturating_mul(10_i64.pow(9 - u32::from(time.scale().min(9))))
}

fn civil(time: DateTime2) -> DateTime {
    add_time(YEAR_1, time.date().days().into(), nanos(time.time()))
}

/// Appends `Z` for `Kind::TimestampTz`, because system tables store UTC in columns without an offset.
fn timestamp(time: DateTime, kind: &Kind) -> Value {
    Value::text(format!("{time}{}", if *kind == Kind::TimestampTz { "Z" } else { "" }))
}
