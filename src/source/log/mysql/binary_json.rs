//! Converts the binary format of MySQL's JSON columns to JSON text, formatted exactly as the server prints it.

use std::fmt::Write;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::bytes::Bytes;
use super::cells::{clock, date, write_decimal};
use crate::value::json::write_string;

/// The server's own limit on nesting.
const MAX_DEPTH: usize = 101;
/// No valid document grows by this factor as text. Only a corrupt one whose entries share bytes can exceed it.
const MAX_GROWTH: usize = 16;

#[derive(Clone, Copy)]
struct Limits {
    depth: usize,
    /// The length that the output must not exceed.
    end: usize,
}

pub fn write(document: &[u8], out: &mut String) -> Option<()> {
    // When a NOT NULL column is added to a table, the existing rows get an empty document, which means `null`.
    let (kind, value) = document.split_first().unwrap_or((&4, &[0]));
    write_value(*kind, Bytes(value), Limits { depth: MAX_DEPTH, end: out.len() + MAX_GROWTH * document.len() }, out)
}

fn write_value(kind: u8, mut value: Bytes, limits: Limits, out: &mut String) -> Option<()> {
    match kind {
        0..=3 => write_container(value.0, kind < 2, if kind & 1 == 0 { 2 } else { 4 }, limits, out)?,
        4 => out.push_str(["null", "true", "false"].get(usize::from(value.byte()?))?),
        5 | 7 | 9 => _ = write!(out, "{}", value.int_le(1 << (kind / 2 - 1))?),
        6 | 8 | 10 => _ = write!(out, "{}", value.uint_le(1 << (kind / 2 - 2))?),
        11 => write_double(f64::from_bits(value.uint_le(8)?), out)?,
        12 => write_string(out, &String::from_utf8_lossy(varint_prefixed(&mut value)?)),
        15 => write_opaque(value.byte()?, Bytes(varint_prefixed(&mut value)?), out)?,
        _ => return None,
    }
    Some(())
}

/// Reads a byte string whose length prefix is a varint, with seven bits per byte.
fn varint_prefixed<'a>(value: &mut Bytes<'a>) -> Option<&'a [u8]> {
    let mut length = 0;
    for shift in (0..35).step_by(7) {
        let byte = value.byte()?;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return value.take(length);
        }
    }
    None
}

/// Writes an object or array. Its layout is a count, a size, the key entries, the value entries, and then their data.
fn write_container(whole: &[u8], is_object: bool, width: usize, limits: Limits, out: &mut String) -> Option<()> {
    let limits = Limits { depth: limits.depth.checked_sub(1)?, ..limits };
    let mut entries = Bytes(whole);
    let count = entries.uint_le(width)? as usize;
    let _size = entries.uint_le(width)?;
    let mut keys = Bytes(entries.take(if is_object { count.checked_mul(width + 2)? } else { 0 })?);
    out.push(if is_object { '{' } else { '[' });
    for index in 0..count {
        out.push_str(if index > 0 { ", " } else { "" });
        if is_object {
            let name = Bytes(whole.get(keys.uint_le(width)? as usize..)?).take(keys.uint_le(2)? as usize)?;
            write_string(out, &String::from_utf8_lossy(name));
            out.push_str(": ");
        }
        let kind = entries.byte()?;
        let mut field = Bytes(entries.take(width)?);
        let is_inline = matches!(kind, 4..=6) || width == 4 && matches!(kind, 7 | 8);
        let value =
            if is_inline { field } else { Bytes(whole.get(field.uint_le(width).filter(|it| *it > 0)? as usize..)?) };
        write_value(kind, value, limits, out).filter(|()| out.len() <= limits.end)?;
    }
    out.push(if is_object { '}' } else { ']' });
    Some(())
}

fn write_double(number: f64, out: &mut String) -> Option<()> {
    let scientific = format!("{number:e}");
    let (digits, exponent) = scientific.split_once('e')?;
    let count = digits.bytes().filter(u8::is_ascii_digit).count() as i32;
    let point = exponent.parse::<i32>().ok()? + 1;
    if point < -14 || point > 15 && count <= point {
        out.push_str(&scientific);
    } else {
        _ = write!(out, "{number}{}", if count > point { "" } else { ".0" });
    }
    Some(())
}

/// Writes an opaque value: one of an SQL type that JSON lacks, such as DECIMAL or DATE.
fn write_opaque(sql_type: u8, mut value: Bytes, out: &mut String) -> Option<()> {
    if sql_type == 246 {
        let digits = value.byte()?;
        let fraction = value.byte()?;
        return write_decimal(&mut value, digits.checked_sub(fraction)?.into(), fraction.into(), out);
    }
    if !matches!(sql_type, 7 | 10..=12) {
        let base64 = BASE64_STANDARD.encode(value.0);
        let lines = Vec::from_iter(base64.as_bytes().chunks(76).map(String::from_utf8_lossy));
        write_string(out, &format!("base64:type{sql_type}:{}", lines.join("\n")));
        return Some(());
    }
    let signed = value.int_le(8)?;
    let whole = signed.unsigned_abs() >> 24;
    let micros = signed.unsigned_abs() & 0xff_ffff;
    match sql_type {
        10 => write!(out, "\"{}\"", date(whole >> 17)),
        11 => write!(out, "\"{}{}.{micros:06}\"", if signed < 0 { "-" } else { "" }, clock(whole)),
        _ => write!(out, "\"{} {}.{micros:06}\"", date(whole >> 17), clock(whole & 0x1_ffff)),
    }
    .ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::json;

    #[test]
    fn entries_that_share_their_bytes_are_refused() {
        // Each level is an array whose two items are both the next level.
        let levels = [2, 0, 0, 0, 2, 10, 0, 2, 10, 0].repeat(90);
        assert!(write(&[&[2][..], &levels, &[0; 4]].concat(), &mut String::new()).is_none());
    }

    #[test]
    fn any_bytes_give_json_or_an_error() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut decoded = 0;
        for _ in 0..200_000 {
            let length = random.usize(1..40);
            let mut byte = || [0, random.u8(..4), random.u8(..16), random.u8(..)][random.usize(..4)];
            let document = Vec::from_iter((0..length).map(|_| byte()));
            let mut out = String::new();
            if write(&document, &mut out).is_some() {
                assert!(json::is_valid(&out), "{out} from {document:?}");
                decoded += 1;
            }
        }
        assert!(decoded > 20_000, "{decoded}");
    }
}
