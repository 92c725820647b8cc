//! Converts values to and from SQLite, where declared types are not enforced and any cell can contain anything.

use base64::prelude::{BASE64_STANDARD, Engine};
use rusqlite::types::{Assign, ToSql, ValueRef};

use crate::value::{Kind, Value, json, temporal};

#[derive(Clone)]
pub enum Param {
    Null,
    Integer(i64),
    Real(f64),
    Text(String),
    /// Text that is not valid UTF-8, which SQLite stores unchanged.
    RawText(Vec<u8>),
    Blob(Vec<u8>),
}

impl Param {
    fn cell(&self) -> ValueRef<'_> {
        match self {
            Self::Null => ValueRef::Null,
            Self::Integer(number) => ValueRef::Integer(*number),
            Self::Real(number) => ValueRef::Real(*number),
            Self::Text(text) => ValueRef::Text(text.as_bytes()),
            Self::RawText(bytes) => ValueRef::Text(bytes),
            Self::Blob(bytes) => ValueRef::Blob(bytes),
        }
    }
}

impl ToSql for Param {
    fn to_sql(&self, assign: Assign) -> rusqlite::Result<()> {
        self.cell().to_sql(assign)
    }
}

/// The name of our SQL function that normalizes timestamps of any format, so that they can be compared.
pub const INSTANT: &str = "afterword_instant";

pub fn instant(cell: ValueRef) -> rusqlite::types::Value {
    match cell.as_str().ok().and_then(temporal::to_utc) {
        Some(utc) => format!("{utc:.9}").into(),
        None => cell.try_into().unwrap_or(rusqlite::types::Value::Null),
    }
}

pub fn input(kind: &Kind, value: &Value) -> Param {
    let number = |digits: &str| digits.parse().map(Param::Integer).or_else(|_| digits.parse().map(Param::Real)).ok();
    match (value, kind) {
        (Value::Null, _) => Param::Null,
        (Value::Bool(value), _) => Param::Integer(i64::from(*value)),
        (Value::Int(number), _) => Param::Integer(*number),
        (Value::Native(native), _) => from_native(native).unwrap_or(Param::Null),
        (Value::Number(digits), _) => number(digits).unwrap_or_else(|| Param::Text(digits.to_string())),
        // NaN stays text, since SQLite would store the float as NULL.
        (Value::Text(text), Kind::Float | Kind::Decimal) if &**text == "Infinity" => Param::Real(f64::INFINITY),
        (Value::Text(text), Kind::Float | Kind::Decimal) if &**text == "-Infinity" => Param::Real(f64::NEG_INFINITY),
        (Value::Text(text), Kind::Bytes) => {
            BASE64_STANDARD.decode(&**text).map_or_else(|_| Param::Text(text.to_string()), Param::Blob)
        }
        // Use the format of CURRENT_TIMESTAMP, so that the application's own text comparisons keep working.
        (Value::Text(text), Kind::Timestamp) if matches!(text.get(10..11), Some("T" | "t")) => {
            Param::Text(text.replacen(['T', 't'], " ", 1))
        }
        (Value::Text(text), Kind::TimestampTz) => Param::Text(in_utc(text)),
        (Value::Text(text) | Value::Json(text), _) => Param::Text(text.to_string()),
    }
}

pub fn decode(cell: ValueRef, kind: &Kind) -> Value {
    match (cell, kind) {
        (ValueRef::Null, _) => Value::Null,
        (_, Kind::Native(kind)) if round_trips(cell, kind) => Value::Null,
        (_, Kind::Native(_)) => Value::Native(to_native(cell).into()),
        (ValueRef::Integer(number), Kind::Bool) => Value::Bool(number != 0),
        (ValueRef::Integer(number), Kind::Other) => Value::text(number.to_string()),
        (ValueRef::Real(number), Kind::Other) => Value::text(number.to_string()),
        (ValueRef::Integer(number), _) => Value::Int(number),
        (ValueRef::Real(number), _) => Value::float(number),
        (ValueRef::Blob(bytes), _) | (ValueRef::Text(bytes), Kind::Bytes) => Value::text(BASE64_STANDARD.encode(bytes)),
        (ValueRef::Text(bytes), _) => {
            let text = String::from_utf8_lossy(bytes);
            match kind {
                Kind::Json if json::is_valid(&text) => Value::Json(text.into()),
                Kind::Timestamp if temporal::to_utc(&text).is_some() => {
                    Value::text(text.trim_end_matches('Z').replacen(' ', "T", 1))
                }
                Kind::TimestampTz => Value::text(in_utc(&text)),
                _ => Value::text(text),
            }
        }
    }
}

/// Returns whether decoding the cell and writing the value back would store exactly the same cell.
fn round_trips(cell: ValueRef, kind: &Kind) -> bool {
    let value = decode(cell, kind);
    // In a row image, text that is not valid JSON cannot be told apart from a JSON string.
    !matches!((&value, kind), (Value::Text(_), Kind::Json)) && input(kind, &value).cell() == cell
}

/// Encodes a cell's storage class and content. Deltas store this format, so it must stay readable.
fn to_native(cell: ValueRef) -> String {
    match cell {
        ValueRef::Null => "null:".to_owned(),
        ValueRef::Integer(number) => format!("integer:{number}"),
        ValueRef::Real(number) => format!("real:{number}"),
        ValueRef::Text(bytes) => match str::from_utf8(bytes) {
            Ok(text) => format!("text:{text}"),
            Err(_) => format!("raw-text:{}", BASE64_STANDARD.encode(bytes)),
        },
        ValueRef::Blob(bytes) => format!("blob:{}", BASE64_STANDARD.encode(bytes)),
    }
}

fn from_native(native: &str) -> Option<Param> {
    match native.split_once(':')? {
        ("integer", digits) => digits.parse().ok().map(Param::Integer),
        ("real", digits) => digits.parse().ok().map(Param::Real),
        ("text", text) => Some(Param::Text(text.to_owned())),
        ("raw-text", base64) => BASE64_STANDARD.decode(base64).ok().map(Param::RawText),
        ("blob", base64) => BASE64_STANDARD.decode(base64).ok().map(Param::Blob),
        _ => None,
    }
}

fn in_utc(text: &str) -> String {
    temporal::to_utc(text).map_or_else(|| text.to_owned(), |utc| format!("{utc}Z"))
}

/// Returns the kind for a declared type, consistent with SQLite's type affinity rules.
pub fn kind(declared: &str) -> Kind {
    let declared = declared.to_uppercase();
    let has = |part| declared.contains(part);
    match declared.split('(').next().unwrap_or_default().trim() {
        "" | "ANY" => Kind::Untyped,
        "BOOLEAN" | "BOOL" | "BIT" => Kind::Bool,
        "JSON" | "JSONB" => Kind::Json,
        "DATE" => Kind::Date,
        "TIME" => Kind::Time,
        "TIMESTAMPTZ" | "DATETIMEOFFSET" => Kind::TimestampTz,
        "DECIMAL" | "NUMERIC" | "NUMBER" | "MONEY" => Kind::Decimal,
        "INTERVAL" | "POINT" => Kind::Other,
        "BYTEA" | "BINARY" | "VARBINARY" => Kind::Bytes,
        _ if has("TIMESTAMP") && has("WITH TIME ZONE") => Kind::TimestampTz,
        _ if has("TIMESTAMP") || has("DATETIME") => Kind::Timestamp,
        _ if has("INT") => Kind::BigInt,
        _ if has("CHAR") || has("CLOB") || has("TEXT") => Kind::Text,
        _ if has("BLOB") => Kind::Bytes,
        _ if has("REAL") || has("FLOA") || has("DOUB") => Kind::Float,
        _ => Kind::Other,
    }
}
