//! Converts column values from the binlog's binary formats to JSON, in the same form as Afterword's API returns them.

use std::fmt::Write;
use std::net::{Ipv4Addr, Ipv6Addr};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::bytes::Bytes;
use super::charsets::TextDecoder;
use super::{binary_json, gtids};
use crate::db::mysql::values;
use crate::source::log::protocol::Verbatim;
use crate::value::Value;
use crate::value::json::{self, write_string};

/// How a column's values are stored in a row event.
///
/// - `width` is the size in bytes of the value or, for a variable-length value such as `BinaryJson`, of its length.
/// - `Decimal` has the number of digits before and after the point.
/// - `Timestamp`, `Datetime` and `Time` have the number of fractional digits. The `Old` formats predate MySQL 5.6.
/// - `Bytes` values are logged without trailing zeros, and are padded back to `min_len`.
pub enum Format {
    Integer { width: usize, is_unsigned: bool },
    Flag,
    Float,
    Double,
    Decimal { whole: usize, fraction: usize },
    Bits(usize),
    Year,
    Date,
    Timestamp(usize),
    Datetime { digits: usize, suffix: &'static str },
    Time(usize),
    OldTimestamp,
    OldDatetime,
    OldTime,
    Text { width: usize, decoder: TextDecoder },
    TextJson { width: usize, decoder: TextDecoder },
    BinaryJson(usize),
    Bytes { width: usize, min_len: usize, rendering: Rendering },
    Enum { width: usize, labels: Vec<String> },
    Set { width: usize, labels: Vec<String> },
}

/// How a binary value is written as a JSON string.
#[derive(Clone, Copy)]
pub enum Rendering {
    Base64,
    Uuid,
    Address,
}

impl Format {
    /// Returns the bytes of the value at the start of `row`, if its JSON may not convert back to them: several codes of
    /// a character set can mean one character, and JSON in an event has no line breaks.
    pub fn verbatim(&self, mut row: Bytes) -> Option<Verbatim> {
        let (Self::Text { width, decoder } | Self::TextJson { width, decoder }) = self else { return None };
        let bytes = row.prefixed(*width)?;
        let is_padded = || bytes.trim_ascii() != bytes || bytes.iter().any(|it| b"\n\r".contains(it));
        let is_lossy = !matches!(decoder, TextDecoder::Standard(_)) && !bytes.is_ascii()
            || matches!(self, Self::TextJson { .. }) && is_padded();
        is_lossy.then(|| Verbatim::Native(hex::encode(bytes)))
    }

    pub fn write(&self, row: &mut Bytes, out: &mut String) -> Option<()> {
        match *self {
            Self::Integer { width, is_unsigned: true } => _ = write!(out, "{}", row.uint_le(width)?),
            Self::Integer { width, .. } => _ = write!(out, "{}", row.int_le(width)?),
            Self::Flag => values::bool_or_int(row.int_le(1)?).write_json(out),
            Self::Float => Value::float32(f32::from_bits(row.uint_le(4)? as u32)).write_json(out),
            Self::Double => Value::float(f64::from_bits(row.uint_le(8)?)).write_json(out),
            Self::Decimal { whole, fraction } => write_decimal(row, whole, fraction, out)?,
            Self::Bits(count) => _ = write!(out, "\"{:0count$b}\"", row.uint_be(count.div_ceil(8))?),
            Self::Year => _ = write!(out, "{}", row.uint_le(1).map(|year| if year == 0 { 0 } else { 1900 + year })?),
            Self::Date => {
                let date = row.uint_le(3)?;
                _ = write!(out, "\"{:04}-{:02}-{:02}\"", date >> 9, date >> 5 & 15, date & 31);
            }
            Self::Timestamp(digits) => {
                values::from_unix_micros((row.uint_be(4)? * 1_000_000 + micros(row, digits)?).into()).write_json(out)
            }
            Self::OldTimestamp => values::from_unix_micros((row.uint_le(4)? * 1_000_000).into()).write_json(out),
            Self::Datetime { digits, suffix } => {
                let packed = row.uint_be(5)? & !(1 << 39);
                _ = write!(out, "\"{}T{}", date(packed >> 17), clock(packed & 0x1_ffff));
                write_fraction(micros(row, digits)?, out);
                out.extend([suffix, "\""]);
            }
            Self::OldDatetime => {
                let digits = row.uint_le(8)?;
                let [month, day, hour, minute, second] = [8, 6, 4, 2, 0].map(|place| digits / 10_u64.pow(place) % 100);
                let year = digits / 10_u64.pow(10);
                _ = write!(out, "\"{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}\"");
            }
            Self::Time(digits) => {
                // The time and its fraction form one integer, biased so that zero is the middle of its range.
                let width = digits.div_ceil(2);
                let signed = row.uint_be(3 + width)?.cast_signed() - (1 << (23 + 8 * width));
                let sign = if signed < 0 { "-" } else { "" };
                let span = signed.unsigned_abs();
                _ = write!(out, "\"{sign}{}", clock(span >> (8 * width)));
                write_fraction((span & ((1 << (8 * width)) - 1)) * 100_u64.pow(3 - width as u32), out);
                out.push('"');
            }
            Self::OldTime => {
                let signed = row.int_le(3)?;
                let sign = if signed < 0 { "-" } else { "" };
                let digits = signed.unsigned_abs();
                _ = write!(out, "\"{sign}{:02}:{:02}:{:02}\"", digits / 10_000, digits / 100 % 100, digits % 100);
            }
            Self::Text { width, ref decoder } => write_string(out, &decoder.decode(row.prefixed(width)?)),
            Self::TextJson { width, ref decoder } => {
                let text = decoder.decode(row.prefixed(width)?);
                match json::to_single_line(&text) {
                    Some(json) => out.push_str(&json),
                    None => write_string(out, &text),
                }
            }
            Self::BinaryJson(width) => binary_json::write(row.prefixed(width)?, out)?,
            Self::Bytes { width, min_len, rendering } => {
                let mut bytes = row.prefixed(width)?.to_vec();
                bytes.resize(bytes.len().max(min_len), 0);
                write_string(out, &rendering.text(&bytes)?);
            }
            Self::Enum { width, ref labels } => {
                let label = (row.uint_le(width)? as usize).checked_sub(1).and_then(|at| labels.get(at));
                write_string(out, label.map_or("", String::as_str));
            }
            Self::Set { width, ref labels } => {
                let bits = row.uint_le(width)?;
                let members = labels.iter().zip(0..64).filter(|(_, bit)| bits >> bit & 1 == 1);
                write_string(out, &Vec::from_iter(members.map(|(label, _)| &**label)).join(","));
            }
        }
        Some(())
    }
}

impl Rendering {
    fn text(self, bytes: &[u8]) -> Option<String> {
        Some(match (self, <[u8; 4]>::try_from(bytes)) {
            (Self::Base64, _) => BASE64_STANDARD.encode(bytes),
            (Self::Uuid, _) => gtids::uuid(u128::from_be_bytes(bytes.try_into().ok()?)).to_string(),
            (Self::Address, Ok(short)) => Ipv4Addr::from(short).to_string(),
            (Self::Address, Err(_)) => ipv6(Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?)),
        })
    }
}

/// Formats as MariaDB does: it also shortens a single zero group, and uses dotted IPv4 form after 96 zero bits.
fn ipv6(address: Ipv6Addr) -> String {
    let text = address.to_string();
    match (address.segments(), address.to_ipv4()) {
        ([0, 0, 0, 0, 0, 0, 1..=0xffff, _], Some(short)) => format!("::{short}"),
        (words, _)
            if !text.contains("::")
                && let Some(at) = words.iter().position(|word| *word == 0) =>
        {
            let hex = |words: &[u16]| Vec::from_iter(words.iter().map(|word| format!("{word:x}"))).join(":");
            format!("{}::{}", hex(&words[..at]), hex(&words[at + 1..]))
        }
        _ => text,
    }
}

fn micros(row: &mut Bytes, digits: usize) -> Option<u64> {
    let width = digits.div_ceil(2);
    Some(row.uint_be(width)? * 100_u64.pow(3 - width as u32))
}

pub fn date(packed: u64) -> impl std::fmt::Display {
    std::fmt::from_fn(move |f| write!(f, "{:04}-{:02}-{:02}", (packed >> 5) / 13, (packed >> 5) % 13, packed & 31))
}

pub fn clock(packed: u64) -> impl std::fmt::Display {
    std::fmt::from_fn(move |f| write!(f, "{:02}:{:02}:{:02}", packed >> 12, packed >> 6 & 63, packed & 63))
}

fn write_fraction(micros: u64, out: &mut String) {
    if micros > 0 {
        _ = write!(out, ".{micros:06}");
        out.truncate(out.trim_end_matches('0').len());
    }
}

/// Decodes a DECIMAL, which packs nine digits into four bytes. The first bit is set if the number is positive, and a
/// negative number has all of its bits inverted.
pub fn write_decimal(row: &mut Bytes, whole: usize, fraction: usize, out: &mut String) -> Option<()> {
    const WIDTHS: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];
    let is_negative = row.0.first()? & 0x80 == 0;
    let mut is_first = true;
    let mut group = |digits: usize| {
        let bits = 8 * WIDTHS[digits];
        let sign_bit = if std::mem::take(&mut is_first) { 1 << (bits - 1) } else { 0 };
        Some(row.uint_be(WIDTHS[digits])? ^ sign_bit ^ if is_negative { (1 << bits) - 1 } else { 0 })
    };
    let nines = |digits: usize| std::iter::repeat_n(9, digits / 9);
    out.push_str(if is_negative { "-" } else { "" });
    let start = out.len();
    for digits in [whole % 9].into_iter().chain(nines(whole)).filter(|digits| *digits > 0) {
        match (group(digits)?, out.len() == start) {
            (0, true) => {}
            (number, true) => _ = write!(out, "{number}"),
            (number, false) => _ = write!(out, "{number:09}"),
        }
    }
    out.extend([if out.len() == start { "0" } else { "" }, if fraction > 0 { "." } else { "" }]);
    for digits in nines(fraction).chain([fraction % 9]).filter(|digits| *digits > 0) {
        _ = write!(out, "{:0digits$}", group(digits)?);
    }
    Some(())
}
