//! Converts values to and from MySQL. They are sent as text, and none depends on the session's time zone.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::dialect::collated;
use super::types::is_utc;
use crate::model::catalog::Column;
use crate::value::temporal::{self, ZERO_DATE};
use crate::value::{Kind, Row, Value, json, without_exponent};

/// Prefixes a selected number that must be decoded with the precision of a 32-bit float.
const FLOAT32_PREFIX: char = 'f';
/// The UTC offset of the session's time zone.
pub const OFFSET: &str = "INTERVAL TIMESTAMPDIFF(SECOND, UTC_TIMESTAMP(), NOW()) SECOND";

/// Returns a string literal. Quotes are doubled, so that they cannot end the string under any `sql_mode`.
pub fn quoted(text: &str) -> String {
    let mut literal = String::with_capacity(text.len() + 2);
    literal.push('\'');
    for part in text.split_inclusive(['\'', '\\', '\0']) {
        literal.push_str(part.trim_end_matches('\0'));
        literal.push_str(match part.as_bytes().last() {
            Some(b'\'') => "'",
            Some(b'\\') => "\\",
            Some(0) => "\\0",
            _ => "",
        });
    }
    literal + "'"
}

pub fn is_numeric(column: &Column) -> bool {
    column.kind.is_integer() || matches!(column.kind, Kind::Decimal | Kind::Float | Kind::Bool)
}

/// Returns the value as text that MySQL parses (`None` for NULL), or a message if the column cannot represent it.
pub fn input_text<'a>(column: &Column, value: &'a Value) -> Result<Option<Cow<'a, str>>, String> {
    let Some(text) = value.as_text() else { return Ok(None) };
    let consists_of =
        |allowed: &[u8]| !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit() || allowed.contains(&it));
    let plain = match (&column.kind, value) {
        (_, Value::Bool(value)) if is_numeric(column) => Some(if *value { "1" } else { "0" }.into()),
        _ if is_numeric(column) && !(consists_of(b"+-.eE") && json::is_valid(&text)) => None,
        (Kind::Decimal, _) => Some(without_exponent(&text).into_owned().into()),
        (Kind::Float, _) if column.sql_type == "float" => {
            text.parse().ok().filter(|it: &f32| it.is_finite()).map(|it| format!("{:e}", f64::from(it)).into())
        }
        (Kind::TimestampTz, _) if text.starts_with(ZERO_DATE) => Some(ZERO_DATE.into()),
        // An undo must be able to restore invalid dates, such as February 30.
        (Kind::Timestamp | Kind::Date, _) if consists_of(b"-T:.") && temporal::to_utc(&text).is_none() => {
            Some(text.replace('T', " ").into())
        }
        // The server would interpret a number as the index of an ENUM or SET label.
        (Kind::Other, _)
            if consists_of(b" +") && column.labels.as_ref().is_some_and(|all| !all.iter().any(|it| *it == text)) =>
        {
            None
        }
        (Kind::Date, _) => temporal::to_utc(&text).map(|moment| moment.date().to_string().into()),
        (Kind::Timestamp | Kind::TimestampTz, _) => {
            temporal::to_utc(&text).map(|it| format!("{it:.6}").replace('T', " ").into())
        }
        (Kind::Other, _) if column.sql_type == "bit" => {
            u64::from_str_radix(&text, 2).ok().map(|it| it.to_string().into())
        }
        (Kind::Other, _) if column.sql_type == "time" && !(consists_of(b"-:.") && text.contains(':')) => None,
        _ => Some(text),
    };
    let invalid = || format!("`{}` is of the type {}, which has no such value", column.name, column.sql_type);
    plain.map(Some).ok_or_else(invalid)
}

pub fn literal(column: &Column, value: &Value) -> Result<String, String> {
    if let Value::Native(bytes) = value {
        return hex::decode(&**bytes)
            .map(|_| format!("X'{bytes}'"))
            .map_err(|_| format!("`{}` has no such value", column.name));
    }
    let Some(text) = input_text(column, value)? else { return Ok("NULL".into()) };
    Ok(match (&column.kind, &*column.sql_type) {
        (Kind::Float, _) if !text.contains(['e', 'E']) => format!("{text}e0"),
        (_, "bit") => text.into_owned(),
        _ if is_numeric(column) => text.into_owned(),
        (Kind::Bytes, _) => format!("FROM_BASE64({})", quoted(&text)),
        (_, "timestamp") if !text.starts_with(ZERO_DATE) => format!("(TIMESTAMP{} + {OFFSET})", quoted(&text)),
        _ => quoted(&text),
    })
}

/// Returns the select-list expression whose result `decode` reads.
pub fn output(column: &Column, expression: &str) -> String {
    match (&column.kind, &*column.sql_type) {
        _ if !column.is_readable => "NULL".into(),
        (Kind::Native(kind), _) => {
            let is_plain = match **kind {
                Kind::Json => format!(r"{expression} NOT REGEXP '[\\n\\r]|^[ \\t]|[ \\t]$'"),
                _ => format!(
                    "HEX({}) = HEX({expression})",
                    collated(column, &format!("CONVERT({expression} USING utf8mb4)"))
                ),
            };
            format!("IF({is_plain}, NULL, HEX({expression}))")
        }
        // The server would print only six digits, or as many decimals as were declared, so widen to a double.
        (Kind::Float, "float") => format!("CONCAT('{FLOAT32_PREFIX}', {expression} * 1e0)"),
        (Kind::Float, _) => format!("{expression} * 1e0"),
        (Kind::Bool, "bit") => format!("{expression} + 0"),
        (_, "bit") => format!("LPAD(BIN({expression} + 0), {}, '0')", column.size.unwrap_or(1)),
        (_, "time") => {
            format!("TRIM(TRAILING '.' FROM TRIM(TRAILING '0' FROM CAST(CAST({expression} AS time(6)) AS char)))")
        }
        (Kind::TimestampTz, _) if !is_utc(column) => format!("UNIX_TIMESTAMP({expression})"),
        _ => expression.to_owned(),
    }
}

/// Decodes a row. Columns beyond `kinds` are text.
pub fn decode_row(row: mysql_async::Row, kinds: &[Kind]) -> Row {
    let kinds = kinds.iter().chain(std::iter::repeat(&Kind::Text));
    let cell = |(cell, kind)| match cell {
        mysql_async::Value::Bytes(bytes) => decode(&bytes, kind),
        _ => Value::Null,
    };
    row.unwrap().into_iter().zip(kinds).map(cell).collect()
}

pub fn decode(bytes: &[u8], kind: &Kind) -> Value {
    if *kind == Kind::Bytes {
        return Value::text(BASE64_STANDARD.encode(bytes));
    }
    let text = String::from_utf8_lossy(bytes);
    let value = match kind {
        Kind::Int | Kind::BigInt | Kind::Unsigned => text.parse().map(Value::Int).ok().or_else(|| Some(decimal(&text))),
        Kind::Bool => text.parse().ok().map(bool_or_int),
        Kind::Decimal => Some(decimal(&text)),
        Kind::Float => match text.strip_prefix(FLOAT32_PREFIX) {
            Some(digits) => digits.parse().ok().map(|wide: f64| Value::float32(wide as f32)),
            None => text.parse().ok().map(Value::float),
        },
        Kind::TimestampTz if !text.contains('-') => temporal::time_micros(&format!("0:0:{text}")).map(from_unix_micros),
        Kind::Timestamp => Some(Value::text(timestamp(&text))),
        Kind::TimestampTz => Some(Value::text(timestamp(&text) + "Z")),
        Kind::Json => json::to_single_line(&text).map(|json| Value::Json(json.into())),
        Kind::Native(_) => return Value::Native(text.into()),
        _ => None,
    };
    value.unwrap_or_else(|| Value::text(text))
}

/// Returns a boolean for 0 and 1, and an integer for the other numbers that a `tinyint(1)` can contain.
pub fn bool_or_int(number: i64) -> Value {
    if matches!(number, 0 | 1) { Value::Bool(number == 1) } else { Value::Int(number) }
}

/// Returns the number without the leading zeros of ZEROFILL.
fn decimal(text: &str) -> Value {
    let zeros = text.as_bytes().windows(2).take_while(|pair| pair[0] == b'0' && pair[1] != b'.').count();
    Value::Number(text[zeros..].into())
}

/// Formats a TIMESTAMP given in microseconds since 1970. Zero means the zero date.
pub fn from_unix_micros(micros: i128) -> Value {
    Value::text(if micros == 0 { format!("{ZERO_DATE}T00:00:00Z") } else { temporal::format_utc(micros) })
}

fn timestamp(text: &str) -> String {
    let text = if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text };
    text.replacen(' ', "T", 1)
}
