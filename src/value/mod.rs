//! Database-independent SQL values and column kinds, and their conversion to and from JSON.

mod character_map;
mod chunks;
pub mod cipher;
mod coerce;
mod equality;
pub mod json;
pub mod lazy;
mod number;
pub mod temporal;

use std::borrow::Cow;
use std::collections::BTreeMap;

pub use character_map::CharacterMap;
pub use chunks::JsonChunks;
pub use equality::Equality;
pub use json::Json;
pub use lazy::LazyJson;
pub use number::without_exponent;

/// How a column's values are written in JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Fits GraphQL's 32-bit `Int`.
    Int,
    BigInt,
    /// An unsigned 64-bit integer. A value above `i64::MAX` is represented as a `Value::Number`.
    Unsigned,
    Decimal,
    Float,
    Bool,
    Text,
    Timestamp,
    TimestampTz,
    Date,
    Time,
    Json,
    Bytes,
    /// Any other type, carried as the database's own text.
    Other,
    /// A SQLite column with no declared type: a number or a text.
    Untyped,
    Array(Box<Kind>),
    /// A column of the inner kind that is read as a `Value::Native`. It is read as NULL instead if its ordinary value
    /// can be written back without loss.
    Native(Box<Kind>),
}

impl Kind {
    pub fn is_integer(&self) -> bool {
        matches!(self, Self::Int | Self::BigInt | Self::Unsigned)
    }
}

/// One column value, in the form that the API and events show. Bytes are base64 `Text`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Value {
    Null,
    Bool(bool),
    Int(i64),
    /// A JSON number with all of its digits.
    Number(Box<str>),
    Text(Box<str>),
    /// Valid JSON: the content of a JSON column, or an array.
    Json(Box<str>),
    /// A value in the database's own representation. It is never shown, only written back to the database.
    Native(Box<str>),
}

pub type Row = Vec<Value>;

impl Value {
    pub fn text(text: impl Into<Box<str>>) -> Self {
        Self::Text(text.into())
    }

    pub fn optional_text(text: Option<impl Into<Box<str>>>) -> Self {
        text.map_or(Self::Null, Self::text)
    }

    /// Formats a timestamp with microsecond precision, which the system tables keep on every database.
    pub fn timestamp(time: jiff::Timestamp) -> Self {
        Self::text(format!("{time:.6}"))
    }

    /// Converts a 32-bit float, using the fewest digits that distinguish it from other 32-bit floats.
    pub fn float32(number: f32) -> Self {
        Self::float(number.to_string().parse().unwrap_or(number.into()))
    }

    pub fn float(number: f64) -> Self {
        match serde_json::Number::from_f64(number) {
            Some(finite) => Self::Number(finite.to_string().into()),
            None if number.is_nan() => Self::text("NaN"),
            None if number > 0.0 => Self::text("Infinity"),
            None => Self::text("-Infinity"),
        }
    }

    pub fn is_null(&self) -> bool {
        *self == Self::Null
    }

    pub fn as_int(&self) -> Option<i64> {
        match self {
            Self::Int(number) => Some(*number),
            _ => None,
        }
    }

    /// Returns the value as text, without JSON quoting, or `None` for NULL.
    pub fn as_text(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Null => None,
            Self::Bool(value) => Some(value.to_string().into()),
            Self::Int(number) => Some(number.to_string().into()),
            Self::Number(text) | Self::Text(text) | Self::Json(text) | Self::Native(text) => Some(Cow::Borrowed(text)),
        }
    }

    pub fn into_text(self) -> Option<String> {
        match self {
            Self::Number(text) | Self::Text(text) | Self::Json(text) | Self::Native(text) => Some(text.into()),
            other => other.as_text().map(Cow::into_owned),
        }
    }

    /// Returns the number of bytes that the value owns on the heap.
    fn heap_size(&self) -> usize {
        match self {
            Self::Number(text) | Self::Text(text) | Self::Json(text) | Self::Native(text) => text.len(),
            _ => 0,
        }
    }

    pub fn write_json(&self, out: &mut String) {
        match self {
            Self::Null => out.push_str("null"),
            Self::Bool(value) => out.push_str(if *value { "true" } else { "false" }),
            Self::Int(number) => out.push_str(itoa::Buffer::new().format(*number)),
            Self::Number(text) | Self::Json(text) => out.push_str(text),
            Self::Text(text) | Self::Native(text) => json::write_string(out, text),
        }
    }

    pub fn to_json(&self) -> String {
        let mut text = String::new();
        self.write_json(&mut text);
        text
    }

    /// Returns whether two values of a column are equal in meaning, as `1.5` and `1.50` are.
    pub fn same_as(&self, other: &Self, kind: &Kind) -> bool {
        if self == other || self.is_null() || other.is_null() {
            return self == other;
        }
        let texts = [self, other].map(Self::to_json);
        let [a, b] = texts.each_ref().map(|text| LazyJson::parse(text, json::MAX_DEPTH).ok());
        a.zip(b).is_some_and(|(a, b)| same_json(a, b, kind))
    }
}

fn same_json(a: LazyJson, b: LazyJson, kind: &Kind) -> bool {
    match (a, b, kind) {
        (a, b, Kind::Array(element)) => same_json(a, b, element),
        (LazyJson::Number(a), LazyJson::Number(b), _) => number::same(a, b),
        (LazyJson::String(a), LazyJson::String(b), Kind::Other) if is_uuid(&a) => a.eq_ignore_ascii_case(&b),
        (LazyJson::String(a), LazyJson::String(b), _) => a == b || temporal::same(&a, &b, kind),
        (LazyJson::List(mut a), LazyJson::List(mut b), _) => {
            a.all(|a| b.next().is_some_and(|b| same_json(a, b, kind))) && b.next().is_none()
        }
        (LazyJson::Object(a), LazyJson::Object(b), _) => {
            let a = BTreeMap::from_iter(a);
            let b = BTreeMap::from_iter(b);
            a.keys().eq(b.keys()) && a.into_values().zip(b.into_values()).all(|(a, b)| same_json(a, b, kind))
        }
        (a, b, _) => a == b,
    }
}

fn is_uuid(text: &str) -> bool {
    text.len() == 36 && text.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}

pub fn row_size(row: &Row) -> usize {
    row.iter().map(Value::heap_size).sum()
}

/// Reverses `pick`, for a table of `width` columns. The others are NULL.
pub fn widen(values: Row, columns: &[usize], width: usize) -> Row {
    let mut row = vec![Value::Null; width];
    for (&column, value) in columns.iter().zip(values) {
        row[column] = value;
    }
    row
}

/// Returns the values of `row` at the positions in `columns`.
pub fn pick(row: &[Value], columns: &[usize]) -> Row {
    columns.iter().map(|&column| row[column].clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn coerced(kind: &Kind, json: &str) -> Result<Value, String> {
        Value::from_input(&LazyJson::parse(json, 8).unwrap(), kind)
    }

    #[test]
    fn spellings_of_one_value_are_the_same() {
        for (kind, a, b, expected) in [
            (Kind::Decimal, "1.50", "15e-1", true),
            (Kind::Decimal, "100", "1e2", true),
            (Kind::Decimal, "0.0", "-0", true),
            (Kind::Decimal, "9007199254740993", "9007199254740992", false),
            (Kind::Decimal, "-1", "1", false),
            (Kind::TimestampTz, r#""2024-01-01T12:00:00+02:00""#, r#""2024-01-01T10:00:00.0Z""#, true),
            (Kind::Text, r#""10:00:00""#, r#""10:00:00.0""#, false),
            (Kind::Json, r#"{"a":1,"b":[2.0]}"#, r#"{"b":[2],"a":1}"#, true),
            (Kind::Json, r#"{"a":1}"#, r#"{"a":1,"b":null}"#, false),
        ] {
            let a = coerced(&kind, a).unwrap();
            let b = coerced(&kind, b).unwrap();
            assert_eq!(a.same_as(&b, &kind), expected, "{a:?} and {b:?}");
        }
    }

    #[test]
    fn any_text_is_refused_or_gives_a_value_that_comes_back_the_same() {
        use Kind::{BigInt, Bytes, Date, Decimal, Float, Time, Timestamp, TimestampTz, Unsigned};
        let pieces = Vec::from_iter(
            "0|1|9|00|59|-|+|.|e|E|:|T|Z| | BC|=|é|2024-02-29|9999-12-31|0000-01-01|T23:59:60|10:00:00|+25:59|[UTC]|9223372036854775807"
                .split('|'),
        );
        let mut random = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for _ in 0..30_000 {
            let text: String = (0..random.u8(..7)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            if let Some(micros) = temporal::unix_micros(&text) {
                temporal::format_utc(micros);
            }
            for kind in [BigInt, Unsigned, Decimal, Float, Date, Time, Timestamp, TimestampTz, Bytes] {
                let Ok(value) = Value::from_input(&LazyJson::String(text.as_str().into()), &kind) else { continue };
                assert!(coerced(&kind, &value.to_json()).is_ok_and(|again| again.same_as(&value, &kind)), "{text}");
                assert!(kind != Decimal || number::same(&without_exponent(&text), &text), "{text}");
                accepted += 1;
            }
        }
        assert!(accepted > 5000, "{accepted}");
    }

    #[test]
    fn ambiguous_or_lossy_input_is_refused() {
        for (kind, json) in [
            (Kind::BigInt, "1.5"),
            (Kind::BigInt, "9223372036854775808"),
            (Kind::Decimal, r#""1,5""#),
            (Kind::Decimal, "1e100000"),
            (Kind::Json, "[1e100000]"),
            (Kind::Float, "1e999"),
            (Kind::Date, r#""01/02/2024""#),
            (Kind::Date, r#""2023-02-29""#),
            (Kind::Date, r#""2024-01-01T10:00:00""#),
            (Kind::Timestamp, r#""2024-01-01T10:00:00+02:00""#),
            (Kind::TimestampTz, r#""2024-01-01T10:00:00""#),
            (Kind::Timestamp, r#""2024-01-01T1030""#),
            (Kind::Time, r#""noon""#),
            (Kind::Bytes, r#""not base64""#),
            (Kind::Array(Box::new(Kind::Int)), r#"[1, "x"]"#),
        ] {
            assert!(coerced(&kind, json).is_err(), "{kind:?} took {json}");
        }
    }
}
