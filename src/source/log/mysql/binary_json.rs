//! MySQL's stored form of JSON, written as the server itself writes it.

use std::fmt::Write;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::bytes::Bytes;
use super::cells::{clock, date, write_decimal};
use crate::value::json::write_string;

/// The server's own limit.
const DEPTH: usize = 101;
/// More than any value grows by as text. Only entries that share their bytes pass it.
const MOST_GROWTH: usize = 16;

#[derive(Clone, Copy)]
struct BatchLimit {
    depth: usize,
    /// The length that the text must stay within.
    end: usize,
}

pub fn write(document: &[u8], out: &mut String) -> Option<()> {
    // A NOT NULL column that was added to a table is empty in the rows that it had.
    let (kind, value) = document.split_first().unwrap_or((&4, &[0]));
    write_value(*kind, Bytes(value), BatchLimit { depth: DEPTH, end: out.len() + MOST_GROWTH * document.len() }, out)
}

fn write_value(kind: u8, mut value: Bytes, room: BatchLimit, out: &mut String) -> Option<()> {
    match kind {
        0..=3 => write_container(value.0, kind < 2, if kind & 1 == 0 { 2 } else { 4 }, room, out)?,
        4 => out.push_str(["null", "true", "false"].get(usize::from(value.byte()?))?),
        5 | 7 | 9 => _ = write!(out, "{}", value.signed(1 << (kind / 2 - 1))?),
        6 | 8 | 10 => _ = write!(out, "{}", value.little(1 << (kind / 2 - 2))?),
        11 => write_double(f64::from_bits(value.little(8)?), out)?,
        12 => write_string(out, &String::from_utf8_lossy(counted(&mut value)?)),
        15 => write_opaque(value.byte()?, Bytes(counted(&mut value)?), out)?,
        _ => return None,
    }
    Some(())
}

/// Its length comes in groups of seven bits.
fn counted<'a>(value: &mut Bytes<'a>) -> Option<&'a [u8]> {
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

/// A count and a size, an entry for each key and for each value, and what the entries point at.
fn write_container(whole: &[u8], is_object: bool, width: usize, room: BatchLimit, out: &mut String) -> Option<()> {
    let room = BatchLimit { depth: room.depth.checked_sub(1)?, ..room };
    let mut entries = Bytes(whole);
    let count = entries.little(width)? as usize;
    let _size = entries.little(width)?;
    let mut keys = Bytes(entries.take(if is_object { count.checked_mul(width + 2)? } else { 0 })?);
    out.push(if is_object { '{' } else { '[' });
    for place in 0..count {
        out.push_str(if place > 0 { ", " } else { "" });
        if is_object {
            let name = Bytes(whole.get(keys.little(width)? as usize..)?).take(keys.little(2)? as usize)?;
            write_string(out, &String::from_utf8_lossy(name));
            out.push_str(": ");
        }
        let kind = entries.byte()?;
        let mut field = Bytes(entries.take(width)?);
        let is_inline = matches!(kind, 4..=6) || width == 4 && matches!(kind, 7 | 8);
        let value =
            if is_inline { field } else { Bytes(whole.get(field.little(width).filter(|it| *it > 0)? as usize..)?) };
        write_value(kind, value, room, out).filter(|()| out.len() <= room.end)?;
    }
    out.push(if is_object { '}' } else { ']' });
    Some(())
}

fn write_double(number: f64, out: &mut String) -> Option<()> {
    let scientific = format!("{number:e}");
    let (digits, exponent) = scientific.split_once('e')?;
    let count = digits.bytes().filter(u8::is_ascii_digit).count() as i32;
    let point = exponent.parse::<i32>().ok()? + 1;
    match point >= -14 && (point <= 15 || count > point) {
        true if count > point => _ = write!(out, "{number}"),
        true => _ = write!(out, "{number}.0"),
        false => out.push_str(&scientific),
    }
    Some(())
}

/// An SQL value of a type that JSON lacks.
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
    let signed = value.signed(8)?;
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
