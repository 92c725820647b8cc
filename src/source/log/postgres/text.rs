//! Converts values from PostgreSQL's text output format to JSON, in the same form as Afterword's API returns them.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::pgoutput::{Cell, Malformed};
use crate::db::postgres::values::delimiter;
use crate::model::catalog::Column;
use crate::source::log::protocol::{Image, Verbatim};
use crate::value::json::write_string;
use crate::value::{Kind, temporal, without_exponent};

/// Fills `image` from a row's cells. The log also sends NULL for the columns that it omits, so `is_null_real` says for
/// which columns a NULL is the row's actual value.
pub fn read_row<'a>(
    cells: impl Iterator<Item = Result<Cell<'a>, Malformed>>,
    columns: &[Column],
    is_null_real: impl Fn(usize) -> bool,
    image: &mut Image,
) -> Result<(), Malformed> {
    image.clear();
    for (position, cell) in cells.enumerate() {
        let cell = cell?;
        let column = columns.get(position).ok_or(Malformed)?;
        if matches!(cell, Cell::Unchanged) || matches!(cell, Cell::Null) && !is_null_real(position) {
            image.push_missing();
        } else if let Some(text) = cell.text() {
            image.push(|out| write(&column.kind, &column.sql_type, &text, out));
            if let Some(verbatim) = verbatim(&column.kind, &text) {
                image.set_verbatim(verbatim);
            }
        } else {
            image.push(|_| {});
        }
    }
    Ok(())
}

/// JSON loses negative zero, array bounds, the difference between SQL NULL and JSON null in an array, and line breaks.
fn verbatim(kind: &Kind, text: &str) -> Option<Verbatim> {
    match kind {
        Kind::Json if text.contains(['\n', '\r']) || text.trim() != text => Some(Verbatim::Json(text.to_owned())),
        Kind::Float if text == "-0" => Some(Verbatim::Native(text.to_owned())),
        Kind::Array(element) if matches!(**element, Kind::Json | Kind::Float) || text.starts_with('[') => {
            Some(Verbatim::Native(text.to_owned()))
        }
        _ => None,
    }
}

pub fn json(column: &Column, text: &str) -> String {
    let mut json = String::new();
    write(&column.kind, &column.sql_type, text, &mut json);
    json
}

fn write(kind: &Kind, sql_type: &str, text: &str, out: &mut String) {
    let is_number = text.ends_with(|last: char| last.is_ascii_digit());
    match kind {
        Kind::Float if text == "-0" => out.push('0'),
        Kind::Float if is_number => out.push_str(&without_exponent(text)),
        Kind::Int | Kind::BigInt | Kind::Decimal if is_number => out.push_str(text),
        Kind::Bool => out.push_str(if text == "t" { "true" } else { "false" }),
        // In valid JSON a line break can only be white space.
        Kind::Json => out.push_str(&text.trim().replace(['\n', '\r'], " ")),
        Kind::Timestamp => write_string(out, &text.replacen(' ', "T", 1)),
        Kind::TimestampTz => match text.strip_suffix("+00").and_then(|utc| utc.split_once(' ')) {
            Some((date, time)) => out.extend(["\"", date, "T", time, "Z\""]),
            None => write_string(out, temporal::unix_micros(text).map(temporal::format_utc).as_deref().unwrap_or(text)),
        },
        Kind::Bytes => {
            let bytes = text.strip_prefix("\\x").and_then(|digits| hex::decode(digits).ok());
            write_string(out, &BASE64_STANDARD.encode(bytes.as_deref().unwrap_or(text.as_bytes())));
        }
        Kind::Array(element) => write_array(element, delimiter(sql_type), text, out),
        _ => write_string(out, text),
    }
}

fn write_array(element: &Kind, delimiter: char, text: &str, out: &mut String) {
    // Skips explicit bounds such as `[0:2]=`, which JSON cannot express.
    let mut characters = text.chars().skip_while(|character| *character != '{').peekable();
    let mut item = String::new();
    while let Some(character) = characters.next() {
        item.clear();
        match character {
            '{' => out.push('['),
            '}' => out.push(']'),
            _ if character == delimiter => out.push(','),
            '"' => {
                while let Some(next) = characters.next().filter(|next| *next != '"') {
                    item.extend(if next == '\\' { characters.next() } else { Some(next) });
                }
                write(element, "", &item, out);
            }
            _ => {
                item.push(character);
                item.extend(std::iter::from_fn(|| characters.next_if(|next| *next != delimiter && *next != '}')));
                if item == "NULL" { out.push_str("null") } else { write(element, "", &item, out) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_gives_a_value_on_one_line() {
        let mut random = fastrand::Rng::with_seed(1);
        let pieces = [
            "{",
            "}",
            ",",
            "\"",
            "\\",
            "NULL",
            "-",
            "+",
            ":",
            ".",
            " ",
            " BC",
            "e",
            "9",
            "2024",
            "01",
            "99999999999",
            "é",
        ];
        for _ in 0..20_000 {
            let text: String = (0..random.u8(..12)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            for kind in [Kind::Float, Kind::TimestampTz, Kind::Bytes, Kind::Array(Box::new(Kind::TimestampTz))] {
                let mut out = String::new();
                write(&kind, "", &text, &mut out);
                let is_string = matches!(kind, Kind::TimestampTz | Kind::Bytes) && !text.contains(['"', '\\']);
                assert!(!out.contains('\n') && (!is_string || crate::value::json::is_valid(&out)), "{text}: {out}");
            }
        }
    }
}
