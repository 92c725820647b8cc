//! Encodes and decodes row images, the JSON of a whole row in a delta, and compares them with stored rows.

use std::collections::{BTreeMap, HashMap};

use serde_json::value::RawValue;

use super::records::row_json;
use crate::error::Result;
use crate::event::ERASED;
use crate::model::Table;
use crate::model::schema_history::ResolvedColumn;
use crate::model::system_tables::change_sets::deltas::{EXACT, NATIVE};
use crate::value::cipher::is_ciphertext;
use crate::value::json::{self, ObjectWriter};
use crate::value::{Kind, Row, Value};

/// The image member that contains the delta's `Cause`. It is omitted for `Write`.
pub const CAUSE: &str = "__afterword_cause";

/// A row's values by column, with `None` for the columns that were added to the table later.
pub type Image = Vec<Option<Value>>;
/// By column, the database's own form of cells that a `Value` cannot round-trip, such as two spellings of one time.
pub type NativeCells = BTreeMap<usize, Value>;

/// What changed a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Write,
    /// A foreign key's action.
    Cascade,
    /// A trigger that fired for another row of the change set.
    Trigger,
    /// The log does not say, and a trigger of a child table may have.
    PossiblyTrigger,
}

impl Cause {
    pub fn may_be_trigger(self) -> bool {
        matches!(self, Self::Trigger | Self::PossiblyTrigger)
    }

    const NAMED: [(&str, Self); 2] = [("cascade", Self::Cascade), ("trigger", Self::Trigger)];
}

/// A stored image, mapped to the current columns of its table.
pub struct DecodedImage {
    pub image: Image,
    pub native: NativeCells,
    pub cause: Cause,
    /// An erasure has left only the key and the tenant.
    pub is_erased: bool,
    /// The members that could not be mapped, because it is unknown whether their column was renamed or dropped.
    pub unresolved: Vec<String>,
}

pub fn encode(table: &Table, row: &Row, native: &NativeCells, cause: Cause) -> Result<Value> {
    let image = row_json(table, row, table.column_names().zip(0..))?.into_text().unwrap_or_default();
    let needs_text = |&(column, value): &(usize, &Value)| {
        let column = &table.columns[column];
        column.kind == Kind::Json
            && matches!(value, Value::Json(text) if &**text == "null" || column.sql_type != "jsonb")
    };
    let exact = row.iter().enumerate().filter(needs_text).collect();
    let mut text = String::from("{");
    if let Some((name, _)) = Cause::NAMED.iter().find(|(_, named)| *named == cause) {
        text += &format!("\"{CAUSE}\":\"{name}\",");
    }
    for (member, cells) in [(EXACT, exact), (NATIVE, Vec::from_iter(native.iter().map(|(at, cell)| (*at, cell))))] {
        if !cells.is_empty() {
            text += &format!("\"{member}\":");
            let mut texts = ObjectWriter::open(&mut text);
            for (column, cell) in cells {
                texts.string(&table.columns[column].name, &cell.as_text().unwrap_or_default());
            }
            texts.close();
            text.push(',');
        }
    }
    Ok(Value::Json((text + &image[1..]).into()))
}

fn string_map(member: Option<&RawValue>) -> HashMap<String, String> {
    member.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
}

/// `resolve` maps a member's name to its column's current position. Returns `None` if the text is not a valid image.
pub fn decode(table: &Table, text: &str, resolve: &mut dyn FnMut(&str) -> ResolvedColumn) -> Option<DecodedImage> {
    let members = json::members(text).ok()?;
    let member = |wanted: &str| members.iter().find(|(name, _)| name == wanted).map(|(_, raw)| *raw);
    let mut exact = string_map(member(EXACT));
    let mut native = string_map(member(NATIVE));
    let cause =
        member(CAUSE).and_then(|raw| Cause::NAMED.iter().find(|(name, _)| raw.get().trim_matches('"') == *name));
    let mut decoded = DecodedImage {
        image: vec![None; table.columns.len()],
        native: NativeCells::new(),
        cause: cause.map_or(Cause::Write, |(_, cause)| *cause),
        is_erased: member(ERASED).is_some(),
        unresolved: Vec::new(),
    };
    for (name, raw) in members.iter().filter(|(name, _)| ![EXACT, NATIVE, CAUSE, ERASED].contains(&&**name)) {
        let column = match resolve(name) {
            ResolvedColumn::Kept(column) => column,
            ResolvedColumn::Dropped => continue,
            ResolvedColumn::Unknown => {
                decoded.unresolved.push(name.to_string());
                continue;
            }
        };
        decoded.image[column] = Some(match exact.remove(&**name) {
            Some(text) => Value::Json(text.into()),
            None => parse_cell(raw.get(), &table.columns[column].kind)?,
        });
        // Skip a native cell if its column has been encrypted since, because restoring it would store plaintext.
        if let Some(text) = native.remove(&**name).filter(|_| !table.guards.encrypted.contains_key(&column)) {
            decoded.native.insert(column, Value::Native(text.into()));
        }
    }
    Some(decoded)
}

fn parse_cell(json: &str, kind: &Kind) -> Option<Value> {
    Some(match (json, kind) {
        ("null", _) => Value::Null,
        (_, Kind::Json | Kind::Array(_)) => Value::Json(json.into()),
        _ if json.starts_with('"') => Value::text(serde_json::from_str::<String>(json).ok()?),
        // The column had another type when the image was made.
        _ if *kind == Kind::Text || json.starts_with(['{', '[']) => Value::text(json),
        ("true" | "false", _) => Value::Bool(json == "true"),
        (_, Kind::Decimal | Kind::Float) => Value::Number(json.into()),
        _ => json.parse().map_or_else(|_| Value::Number(json.into()), Value::Int),
    })
}

/// Returns an image's value ready for storing. Encrypts it if the image predates the encryption of its column.
pub fn storable(table: &Table, column: usize, value: &Value) -> Result<Value> {
    match table.guards.encrypted.get(&column).zip(value.as_text()) {
        Some((encrypted, plain)) if !is_ciphertext(&plain) => encrypted.seal_stored(&plain).map(Value::text),
        _ => Ok(value.clone()),
    }
}

/// Returns the columns in which a row differs from the image. Ignores those that the image lacks, and those that are
/// computed from other columns.
pub fn differences(table: &Table, row: &Row, image: &Image) -> Vec<usize> {
    let differs = |&column: &usize| {
        let is_derived = table.columns[column].is_computed && !table.columns[column].changes_on_write;
        !is_derived && image[column].as_ref().is_some_and(|then| !same_value(table, column, then, &row[column]))
    };
    table.all_columns.iter().copied().filter(differs).collect()
}

/// Returns whether every write of a row, including an undo, sets the column to a new value.
pub fn changes_on_write(table: &Table, column: usize) -> bool {
    table.guards.advances_on_undo(column) || table.columns[column].changes_on_write
}

/// Returns whether two stored values of a column are equal. Encrypted columns compare by plaintext, since a delta
/// encrypts a value that its row may still store in the clear.
pub fn same_value(table: &Table, column: usize, a: &Value, b: &Value) -> bool {
    match (table.guards.encrypted.get(&column), a, b) {
        (Some(encrypted), Value::Text(a), Value::Text(b)) if a != b => {
            encrypted.open(a).is_ok_and(|a| encrypted.open(b).is_ok_and(|b| a == b))
        }
        // A JSON column other than `jsonb` stores its text verbatim, so different whitespace is a real change.
        _ if table.columns[column].kind == Kind::Json && table.columns[column].sql_type != "jsonb" => {
            a.is_null() == b.is_null() && a.to_json() == b.to_json()
        }
        // SQLite can store a number in a text column, which an image decodes as text.
        _ if table.columns[column].kind == Kind::Text => a.as_text() == b.as_text(),
        _ => a.same_as(b, &table.columns[column].kind),
    }
}
