//! Converts values to and from PostgreSQL. Most are sent as text, so that few types need a codec of their own.

use base64::prelude::{BASE64_STANDARD, Engine};
use postgres_protocol::types::timestamp_from_sql;
use tokio_postgres::types::{FromSql, ToSql, Type};

use super::encoding::Encoding;
use crate::model::catalog::Column;
use crate::value::lazy::Items;
use crate::value::{Kind, LazyJson, Row, Value, json, temporal};

/// The microseconds from the Unix epoch to 2000, which is PostgreSQL's epoch.
pub const EPOCH_MICROS: i64 = 946_684_800_000_000;

pub enum Param {
    Integer(i64),
    Integers(Vec<i64>),
    Text(Option<String>),
    Texts(Vec<Option<String>>),
}

impl Param {
    pub fn typed(&self) -> (&(dyn ToSql + Sync), Type) {
        match self {
            Self::Integer(number) => (number, Type::INT8),
            Self::Integers(numbers) => (numbers, Type::INT8_ARRAY),
            Self::Text(text) => (text, Type::TEXT),
            Self::Texts(texts) => (texts, Type::TEXT_ARRAY),
        }
    }
}

/// Returns the text that the column's type parses as this value, or `None` for NULL.
pub fn input(column: &Column, value: &Value) -> Option<String> {
    let text = value.as_text()?;
    Some(match &column.kind {
        _ if matches!(value, Value::Native(_)) => text.into_owned(),
        Kind::Bytes => bytea(&text),
        Kind::Array(element) => match LazyJson::parse(&text, json::MAX_DEPTH) {
            Ok(LazyJson::List(items)) => array(items, element, delimiter(&column.sql_type)),
            _ => text.to_string(),
        },
        _ => text.into_owned(),
    })
}

/// Returns the delimiter between the items of an array of this type.
pub fn delimiter(sql_type: &str) -> char {
    match sql_type.rsplit('.').next() {
        Some("box[]") => ';',
        Some("geometry[]" | "geography[]") => ':',
        _ => ',',
    }
}

fn bytea(base64: &str) -> String {
    format!("\\x{}", hex::encode(BASE64_STANDARD.decode(base64).unwrap_or_default()))
}

fn array(items: Items, element: &Kind, delimiter: char) -> String {
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
    let mut text = String::from("{");
    for (index, item) in items.enumerate() {
        text.extend((index > 0).then_some(delimiter));
        text += &match (item, element) {
            (LazyJson::Null, _) => "NULL".to_owned(),
            (item, Kind::Json) => quoted(&item.to_json()),
            (LazyJson::List(inner), _) => array(inner, element, delimiter),
            (LazyJson::String(text), Kind::Bytes) => quoted(&bytea(&text)),
            (LazyJson::String(text), _) => quoted(&text),
            (item, _) => item.to_json(),
        };
    }
    text + "}"
}

/// Returns the select-list expression for `decode`. Its result never depends on the session's time zone or date style.
pub fn output(column: &Column, expression: &str) -> String {
    match &column.kind {
        _ if !column.is_readable => "NULL::text".to_owned(),
        Kind::Int
        | Kind::BigInt
        | Kind::Unsigned
        | Kind::Bool
        | Kind::Text
        | Kind::Other
        | Kind::Untyped
        | Kind::Bytes => scalar(&column.kind, &column.sql_type, expression),
        Kind::TimestampTz => ["(", expression, ")::timestamptz"].concat(),
        Kind::Json | Kind::Decimal => ["(", expression, ")::text"].concat(),
        // JSON loses negative zero, array bounds, and the difference between SQL NULL and JSON null.
        Kind::Native(kind) => match &**kind {
            Kind::Array(element) if matches!(**element, Kind::Json | Kind::Float) => format!("({expression})::text"),
            Kind::Array(_) => format!("CASE WHEN array_dims({expression}) ~ '[[](?!1:)' THEN ({expression})::text END"),
            _ => format!("CASE WHEN ({expression})::text = '-0' THEN '-0' END"),
        },
        _ => format!("{}::text", jsonb(column, expression)),
    }
}

/// Returns an expression for the value as `jsonb`, in the form that the API shows.
pub fn jsonb(column: &Column, expression: &str) -> String {
    let Kind::Array(element) = &column.kind else {
        return format!("to_jsonb({})", scalar(&column.kind, &column.sql_type, expression));
    };
    match **element {
        Kind::Text | Kind::Other if !casts_lossily(column.sql_type.trim_end_matches("[]")) => {
            format!("to_jsonb(({expression})::text[])")
        }
        // The array's own JSON, with each item replaced by `%s`, is a template that preserves the dimensions.
        Kind::Bytes | Kind::TimestampTz => format!(
            r#"format(regexp_replace(to_json({expression})::text, E'"([^"\\\\]|\\\\.)*"|null', '%s', 'g'), VARIADIC ARRAY(
               SELECT coalesce(to_json({})::text, 'null') FROM unnest({expression}) AS item))::jsonb"#,
            scalar(element, "", "item")
        ),
        _ => format!("to_jsonb({expression})"),
    }
}

/// Like `jsonb`, for an argument of `jsonb_build_object`, which applies `to_jsonb` itself.
pub fn jsonb_member(column: &Column, expression: &str) -> String {
    match column.kind {
        Kind::Array(_) => jsonb(column, expression),
        _ => scalar(&column.kind, &column.sql_type, expression),
    }
}

/// Returns whether a cast to text changes the value: it trims the padding of `bpchar`, and adds a netmask to `inet`.
fn casts_lossily(sql_type: &str) -> bool {
    matches!(sql_type, "bpchar" | "inet")
}

/// Returns an expression that `to_jsonb` turns into the JSON that the API shows.
fn scalar(kind: &Kind, sql_type: &str, expression: &str) -> String {
    match kind {
        Kind::Text | Kind::Other if casts_lossily(sql_type) => format!("(to_json({expression}) #>> '{{}}')"),
        Kind::Text | Kind::Other | Kind::Untyped => format!("({expression})::text"),
        Kind::Bytes => format!("replace(encode({expression}, 'base64'), chr(10), '')"),
        Kind::TimestampTz => format!(
            "replace(replace((to_jsonb(({expression})::timestamptz AT TIME ZONE 'UTC') #>> '{{}}') || 'Z', \
             ' BCZ', 'Z BC'), 'infinityZ', 'infinity')"
        ),
        _ => expression.to_owned(),
    }
}

pub fn decode(row: &tokio_postgres::Row, kinds: &[Kind], encoding: &Encoding) -> Result<Row, tokio_postgres::Error> {
    let cell = |(index, kind): (usize, &Kind)| {
        let value = match *row.columns()[index].type_() {
            Type::INT8 => row.try_get::<_, Option<i64>>(index)?.map(Value::Int),
            Type::INT4 => row.try_get::<_, Option<i32>>(index)?.map(|number| Value::Int(number.into())),
            Type::INT2 => row.try_get::<_, Option<i16>>(index)?.map(|number| Value::Int(number.into())),
            Type::BOOL => row.try_get::<_, Option<bool>>(index)?.map(Value::Bool),
            Type::TIMESTAMPTZ => row.try_get::<_, Option<TimestampTz>>(index)?.map(|timestamp| timestamp.0),
            Type::BYTEA => row.try_get::<_, Option<&[u8]>>(index)?.map(|text| from_text(&encoding.decode(text), kind)),
            _ => row.try_get::<_, Option<&str>>(index)?.map(|text| from_text(text, kind)),
        };
        Ok(value.unwrap_or(Value::Null))
    };
    kinds.iter().enumerate().map(cell).collect()
}

struct TimestampTz(Value);

impl FromSql<'_> for TimestampTz {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        Ok(Self(match timestamp_from_sql(raw)? {
            i64::MAX => Value::text("infinity"),
            i64::MIN => Value::text("-infinity"),
            micros => Value::text(temporal::format_utc(i128::from(micros) + i128::from(EPOCH_MICROS))),
        }))
    }

    fn accepts(kind: &Type) -> bool {
        *kind == Type::TIMESTAMPTZ
    }
}

fn from_text(text: &str, kind: &Kind) -> Value {
    match kind {
        Kind::Json | Kind::Array(_) => Value::Json(text.into()),
        Kind::Native(_) => Value::Native(text.into()),
        Kind::Decimal if text.ends_with(|last: char| last.is_ascii_digit()) => Value::Number(text.into()),
        // These arrive as JSON, and their strings never contain escapes.
        Kind::Float | Kind::Timestamp | Kind::Date | Kind::Time => {
            if text.starts_with('"') {
                Value::text(text.trim_matches('"'))
            } else {
                Value::Number(text.into())
            }
        }
        _ => Value::text(text),
    }
}
