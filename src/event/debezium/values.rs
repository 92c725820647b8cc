//! Converts a value's JSON to Debezium's default encoding for the value's type.

use std::fmt::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use num_bigint::{BigInt, BigUint};
use serde_json::value::RawValue;

use super::Debezium;
use crate::event::Encoding;
use crate::value::json::{write_list, write_string};
use crate::value::temporal::{self, DAY_MICROS};
use crate::value::without_exponent;

const PLACEHOLDER: &str = "__debezium_unavailable_value";
/// The numbers by which PostgreSQL's JDBC driver represents infinite timestamps.
const INFINITIES: [(&str, i64); 2] =
    [("infinity", 9_223_372_036_825_200_000), ("-infinity", -9_223_372_036_832_400_000)];
/// An average month of 30.4375 days.
const MONTH_MICROS: i128 = DAY_MICROS * 487 / 16;

impl Debezium {
    /// Writes one value. A value that the encoding cannot represent, such as a decimal NaN, is written unchanged.
    pub(super) fn write_value(self, encoding: &Encoding, json: &str, out: &mut String) {
        let text = json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        let infinity = INFINITIES.iter().find(|(name, _)| text == Some(name)).map(|(_, number)| *number);
        let encoded = match (encoding, text) {
            _ if json == "null" => None,
            (Encoding::Date | Encoding::Timestamp(_) | Encoding::ZonedTo(_), Some(text)) if has_zero_part(text) => {
                Some("null".into())
            }
            (Encoding::Json, _) => return write_string(out, json),
            (Encoding::Array(element), _) => match serde_json::from_str::<Vec<&RawValue>>(json) {
                Ok(items) => {
                    let is_subarray = |item: &RawValue| item.get().starts_with('[') && **element != Encoding::Json;
                    return write_list(out, items, |out, item| {
                        self.write_value(if is_subarray(item) { encoding } else { element }, item.get(), out);
                    });
                }
                Err(_) => None,
            },
            (Encoding::Decimal(_), None) if self.string_decimals => Some(format!("\"{}\"", without_exponent(json))),
            (Encoding::Decimal(scale), None) => encode_decimal(&without_exponent(json), *scale),
            (Encoding::Timestamp(_), _) if infinity.is_some() => infinity.map(|number| number.to_string()),
            (Encoding::Date, _) if infinity.is_some() => {
                infinity.map(|number| if number > 0 { i32::MAX } else { i32::MIN }.to_string())
            }
            (Encoding::Date, Some(text)) => to_units(temporal::unix_micros(text), DAY_MICROS),
            (Encoding::Timestamp(unit), Some(text)) => to_units(temporal::unix_micros(text), (*unit).into()),
            (Encoding::Time(unit), Some(text)) => to_units(temporal::time_micros(text), (*unit).into()),
            (Encoding::Interval, Some(text)) => to_units(interval_micros(text), 1),
            (Encoding::Zoned, Some(text)) => encode_zoned(text, 6),
            (Encoding::ZonedTo(digits), Some(text)) => encode_zoned(text, *digits as usize),
            (Encoding::Digit, None) => json.parse::<bool>().ok().map(|flag| u8::from(flag).to_string()),
            (Encoding::Bit, Some(text)) => Some((text == "1").to_string()),
            (Encoding::Bits, Some(text)) => BigUint::parse_bytes(text.as_bytes(), 2).map(|bits| {
                let mut bytes = bits.to_bytes_le();
                bytes.resize(text.len().div_ceil(8), 0);
                format!("\"{}\"", BASE64_STANDARD.encode(bytes))
            }),
            _ => None,
        };
        out.push_str(encoded.as_deref().unwrap_or(json));
    }
}

pub fn write_placeholder(encoding: &Encoding, out: &mut String) {
    match encoding {
        Encoding::Bytes => write_string(out, &BASE64_STANDARD.encode(PLACEHOLDER)),
        Encoding::Array(element) if **element == Encoding::Integer => {
            write_list(out, PLACEHOLDER.bytes(), |out, byte| _ = write!(out, "{byte}"));
        }
        Encoding::Array(element) => write_list(out, [element], |out, element| write_placeholder(element, out)),
        _ => write_string(out, PLACEHOLDER),
    }
}

/// Returns whether a date's month or day is zero. MySQL allows such dates, although they name no real day.
fn has_zero_part(text: &str) -> bool {
    text.get(4..7) == Some("-00") || text.get(7..10) == Some("-00")
}

fn encode_zoned(text: &str, digits: usize) -> Option<String> {
    let local = text.strip_suffix('Z')?;
    let (whole, fraction) = local.split_once('.').unwrap_or((local, ""));
    let point = if digits > 0 || !fraction.is_empty() { "." } else { "" };
    Some(format!("\"{whole}{point}{fraction:0<digits$}Z\""))
}

fn to_units(micros: Option<i128>, unit: i128) -> Option<String> {
    micros?.checked_div_euclid(unit).map(|count| count.clamp(i64::MIN.into(), i64::MAX.into()).to_string())
}

fn encode_decimal(digits: &str, declared_scale: Option<i32>) -> Option<String> {
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let fraction = fraction.trim_end_matches('0');
    let unscaled: BigInt = [whole, fraction].concat().parse().ok()?;
    let base64 = |number: BigInt| BASE64_STANDARD.encode(number.to_signed_bytes_be());
    let Some(scale) = declared_scale else {
        return Some(format!(r#"{{"scale":{},"value":"{}"}}"#, fraction.len(), base64(unscaled)));
    };
    let shift = scale.checked_sub(fraction.len().try_into().ok()?)?;
    let factor = BigInt::from(10).pow(shift.unsigned_abs());
    let is_exact = shift >= 0 || &unscaled % &factor == BigInt::ZERO;
    is_exact.then(|| format!("\"{}\"", base64(if shift >= 0 { unscaled * factor } else { unscaled / factor })))
}

/// Parses PostgreSQL's default interval style, such as `1 year -2 mons +3 days -04:05:06.7`, into microseconds.
fn interval_micros(text: &str) -> Option<i128> {
    let mut words = text.split(' ');
    let mut micros = 0;
    while let Some(word) = words.next() {
        micros += match word.parse::<i32>().map(i128::from) {
            Ok(count) => match words.next()?.trim_end_matches('s') {
                "year" => count * 12 * MONTH_MICROS,
                "mon" => count * MONTH_MICROS,
                "day" => count * DAY_MICROS,
                _ => return None,
            },
            Err(_) => temporal::time_micros(word)?,
        };
    }
    Some(micros)
}
