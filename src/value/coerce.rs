//! Converts a caller's JSON input to a value of a column's kind.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Kind, LazyJson, Value, number, temporal};
use crate::error::excerpt;

impl Value {
    /// On failure, returns a message that completes the sentence "the column …".
    pub fn from_input(input: &LazyJson, kind: &Kind) -> Result<Self, String> {
        coerce(input, kind)
            .ok_or_else(|| format!("takes {}, not {}", describe_expected(kind), excerpt(&input.to_json())))
    }
}

fn coerce(input: &LazyJson, kind: &Kind) -> Option<Value> {
    match (kind, input) {
        (_, LazyJson::Null) => Some(Value::Null),
        (Kind::Json, _) => input.numbers().all(number::is_valid).then(|| Value::Json(input.to_json().into())),
        (Kind::Array(element), LazyJson::List(items)) => {
            let mut text = String::from("[");
            for (index, item) in items.clone().enumerate() {
                let is_subarray = matches!(item, LazyJson::List(_)) && **element != Kind::Json;
                text.push_str(if index > 0 { "," } else { "" });
                coerce(&item, if is_subarray { kind } else { element })?.write_json(&mut text);
            }
            Some(Value::Json((text + "]").into()))
        }
        (Kind::Bool, LazyJson::Bool(value)) => Some(Value::Bool(*value)),
        (_, LazyJson::Number(digits)) => from_number(digits, kind),
        (_, LazyJson::String(text)) => from_string(text, kind),
        _ => None,
    }
}

/// `text` is a JSON number, or the content of a JSON string that should contain a number.
fn from_number(text: &str, kind: &Kind) -> Option<Value> {
    match kind {
        Kind::Int | Kind::BigInt => number::to_integer(text).map(Value::Int),
        Kind::Unsigned => number::to_integer(text)
            .map(Value::Int)
            .or_else(|| Some(Value::Number(number::to_integer::<u64>(text)?.to_string().into()))),
        Kind::Float if !text.parse().is_ok_and(f64::is_finite) => None,
        Kind::Decimal | Kind::Float | Kind::Untyped => number::is_valid(text).then(|| Value::Number(text.into())),
        Kind::Other => Some(Value::text(text)),
        _ => None,
    }
}

fn from_string(text: &str, kind: &Kind) -> Option<Value> {
    match kind {
        Kind::Decimal | Kind::Float if matches!(text, "NaN" | "Infinity" | "-Infinity") => Some(Value::text(text)),
        Kind::Bool => text.parse().ok().map(Value::Bool),
        Kind::Text | Kind::Other | Kind::Untyped => Some(Value::text(text)),
        Kind::Timestamp | Kind::TimestampTz | Kind::Date | Kind::Time => {
            temporal::is_valid(text, kind).then(|| Value::text(text))
        }
        Kind::Bytes => BASE64_STANDARD.decode(text).is_ok().then(|| Value::text(text)),
        _ => from_number(text, kind),
    }
}

fn describe_expected(kind: &Kind) -> String {
    let limit = number::MAX_EXPONENT;
    match kind {
        Kind::Int | Kind::BigInt | Kind::Unsigned => "a whole number of at most 64 bits".into(),
        Kind::Decimal => format!("a number such as 12.50, with any exponent within ±{limit}"),
        Kind::Float => "a 64-bit floating-point number, \"NaN\", \"Infinity\" or \"-Infinity\"".into(),
        Kind::Bool => "true or false".into(),
        Kind::Text | Kind::Other | Kind::Native(_) => "a string".into(),
        Kind::Untyped => "a number or a string".into(),
        Kind::Timestamp => "a timestamp without an offset, such as \"2026-07-11T22:04:11\"".into(),
        Kind::TimestampTz => "a timestamp with an offset, such as \"2026-07-11T22:04:11Z\"".into(),
        Kind::Date => "a date such as \"2026-07-11\"".into(),
        Kind::Time => "a time such as \"22:04:11\"".into(),
        Kind::Json => format!("JSON with any exponent within ±{limit}"),
        Kind::Bytes => "padded base64".into(),
        Kind::Array(element) => format!("a list, each item {}", describe_expected(element)),
    }
}
