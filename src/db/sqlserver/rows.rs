//! Turns any number of input rows into a subquery, within the server's limit on parameters.

use std::collections::BTreeSet;

use super::dialect::BINARY_COLLATION;
use super::input::{Cells, Param, SHORT_TEXT, bind};
use crate::db::sql::join;
use crate::model::catalog::Column;
use crate::value::{Kind, Row, json};

/// With a letter after it, encodes itself or a character that JSON would escape. Babelfish cannot decode JSON escapes.
const ESCAPE: u8 = b'~';

pub fn many(params: &mut Vec<Param>, columns: &[&Column], rows: &[Row]) -> String {
    let cells_of = |at: usize| Cells::new(params, columns[at], rows.iter().map(move |row| &row[at]));
    let cells = Vec::from_iter((0..columns.len()).map(cells_of));
    // Babelfish cannot convert text to bytes, so binary values cannot go through JSON.
    let has_bytes = !rows.is_empty() && columns.iter().any(|column| column.kind == Kind::Bytes);
    if has_bytes { as_values(params, &cells, rows.len()) } else { as_json(params, &cells, rows.len()) }
}

fn as_values(params: &mut Vec<Param>, cells: &[Cells], count: usize) -> String {
    let tuple = |row: usize| {
        format!("({}, {})", join(cells.iter().map(|cells| cells.cast(&cells.bind(params, row))), ", "), row + 1)
    };
    let names = join((0..cells.len()).map(|at| format!("c{at}")), ", ");
    format!("(SELECT {names}, n FROM (VALUES {}) v ({names}, n))", join((0..count).map(tuple), ", "))
}

/// Passes the rows as one JSON parameter, so that one plan serves. Cells are strings, so that no number is rounded.
fn as_json(params: &mut Vec<Param>, cells: &[Cells], count: usize) -> String {
    let names = Vec::from_iter((0..cells.len()).map(|at| format!("c{at}")));
    let mut document = String::new();
    json::write_list(&mut document, 0..count, |out, row| {
        let mut object = json::ObjectWriter::open(out);
        object.string("n", &(row + 1).to_string());
        for (name, cells) in names.iter().zip(cells) {
            if let Some(text) = &cells.texts[row] {
                object.string(name, &escaped(text));
            }
        }
        object.close();
    });
    let mut declared = String::new();
    let mut texts = Vec::new();
    for (name, cells) in names.iter().zip(cells) {
        // Babelfish truncates a column declared in OPENJSON's WITH, even one of length `max`.
        let cell = if cells.are_short() {
            declared += &format!(", {name} nvarchar({SHORT_TEXT})");
            format!("j.{name}")
        } else {
            format!("(SELECT x.value FROM OPENJSON(r.value) x WHERE x.\"key\" = N'{name}')")
        };
        texts.push(unescaped(&cell, cells));
    }
    let each = if cells.iter().all(Cells::are_short) { "" } else { " r CROSS APPLY OPENJSON(r.value)" };
    let document = bind(params, Param::Text(document));
    let mut source = format!("OPENJSON({document}){each} WITH (n int{declared}) j");
    // Decoding and casting may each add a COLLATE, and one expression cannot have two. A derived table separates them.
    if cells.iter().flat_map(Cells::texts).flat_map(str::bytes).any(|byte| letter(byte).is_some()) {
        let decoded = String::from_iter(names.iter().zip(&texts).map(|(name, text)| format!("{text} AS {name}, ")));
        source = format!("(SELECT {decoded}j.n FROM {source}) j");
        texts = names.iter().map(|name| format!("j.{name}")).collect();
    }
    let output = |at: usize| format!("{} AS {}, ", cells[at].cast(&texts[at]), names[at]);
    format!("(SELECT {}j.n FROM {source})", String::from_iter((0..cells.len()).map(output)))
}

/// Returns the letter that encodes `byte`. That of `ESCAPE` itself sorts last, because it must be decoded last.
fn letter(byte: u8) -> Option<char> {
    match byte {
        0..26 => Some((b'A' + byte).into()),
        26..32 => Some((b'a' + (byte - 26)).into()),
        b'"' => Some('q'),
        b'\\' => Some('s'),
        ESCAPE => Some('z'),
        _ => None,
    }
}

fn escaped(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match u8::try_from(character).ok().and_then(letter) {
            Some(letter) => escaped.extend([ESCAPE.into(), letter]),
            None => escaped.push(character),
        }
    }
    escaped
}

fn unescaped(cell: &str, cells: &Cells) -> String {
    let used = BTreeSet::from_iter(cells.texts().flat_map(str::bytes).filter_map(|byte| Some((letter(byte)?, byte))));
    let start = if used.is_empty() { cell.to_owned() } else { format!("{cell}{BINARY_COLLATION}") };
    used.into_iter().fold(start, |text, (letter, byte)| format!("REPLACE({text}, N'~{letter}', NCHAR({byte}))"))
}
