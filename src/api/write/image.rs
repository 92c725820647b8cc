//! A whole row as the JSON of a delta, and back.

use std::collections::{BTreeMap, HashMap};

use serde_json::value::RawValue;

use super::records::object;
use crate::error::Result;
use crate::model::Table;
use crate::model::schema_history::Fate;
use crate::value::cipher::is_ciphertext;
use crate::value::json::{self, ObjectWriter};
use crate::value::{Kind, Row, Value};

/// The member that holds JSON columns as text, where the image would lose something of them: JSON's
/// null looks like SQL's, and a store of `jsonb` reorders members.
const EXACT: &str = "__afterword_exact";

/// The member that holds cells in their database's own terms, where their values would come back as others.
const NATIVE: &str = "__afterword_native";

/// The member that holds the delta's `Cause`, unless that is `Write`.
const CAUSE: &str = "__afterword_cause";

/// A row with `None` for the columns that its table has gained since.
pub type Image = Vec<Option<Value>>;
/// By column.
pub type NativeCells = BTreeMap<usize, Value>;

/// What changed a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Write,
    /// A foreign key's action.
    Cascade,
    /// A trigger on another row of the set.
    Trigger,
}

impl Cause {
    const NAMED: [(&str, Self); 2] = [("cascade", Self::Cascade), ("trigger", Self::Trigger)];
}

/// A stored image, laid out for its table as that is now.
pub struct Decoded {
    pub image: Image,
    pub native: NativeCells,
    pub cause: Cause,
    /// The names of the members whose columns may have been renamed or dropped.
    pub unresolved: Vec<String>,
}

pub fn encode(table: &Table, row: &Row, native: &NativeCells, cause: Cause) -> Result<Value> {
    let image = object(table, row, table.column_names().zip(0..))?.into_text().unwrap_or_default();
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

fn texts(member: Option<&RawValue>) -> HashMap<String, String> {
    member.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
}

/// `fate` tells what became of the column that a member names. `None` if the text is no JSON object.
pub fn decode(table: &Table, text: &str, fate: &mut dyn FnMut(&str) -> Fate) -> Option<Decoded> {
    let members = json::members(text).ok()?;
    let member = |wanted: &str| members.iter().find(|(name, _)| name == wanted).map(|(_, raw)| *raw);
    let mut exact = texts(member(EXACT));
    let mut native = texts(member(NATIVE));
    let cause =
        member(CAUSE).and_then(|raw| Cause::NAMED.iter().find(|(name, _)| raw.get().trim_matches('"') == *name));
    let mut decoded = Decoded {
        image: vec![None; table.columns.len()],
        native: NativeCells::new(),
        cause: cause.map_or(Cause::Write, |(_, cause)| *cause),
        unresolved: Vec::new(),
    };
    for (name, raw) in members.iter().filter(|(name, _)| ![EXACT, NATIVE, CAUSE].contains(&&**name)) {
        let column = match fate(name) {
            Fate::Kept(column) => column,
            Fate::Dropped => continue,
            Fate::Unknown => {
                decoded.unresolved.push(name.to_string());
                continue;
            }
        };
        decoded.image[column] = Some(match exact.remove(&**name) {
            Some(text) => Value::Json(text.into()),
            None => cell(raw.get(), &table.columns[column].kind)?,
        });
        // A native cell would put plaintext into a column that has been encrypted since.
        if let Some(text) = native.remove(&**name).filter(|_| !table.guards.encrypted.contains_key(&column)) {
            decoded.native.insert(column, Value::Native(text.into()));
        }
    }
    Some(decoded)
}

fn cell(json: &str, kind: &Kind) -> Option<Value> {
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

/// An image's value as it is to be stored. One from before its column was encrypted is still plaintext.
pub fn storable(table: &Table, column: usize, value: &Value) -> Result<Value> {
    match table.guards.encrypted.get(&column).zip(value.as_text()) {
        Some((encrypted, plain)) if !is_ciphertext(&plain) => encrypted.seal_stored(&plain).map(Value::text),
        _ => Ok(value.clone()),
    }
}

/// The columns in which a row is not as in the image. Those that the image lacks do not count, and neither do those
/// that follow from others.
pub fn differences(table: &Table, row: &Row, image: &Image) -> Vec<usize> {
    let differs = |&column: &usize| {
        let is_derived = table.columns[column].is_computed && !table.columns[column].moves_by_itself;
        !is_derived && image[column].as_ref().is_some_and(|then| !same(table, column, then, &row[column]))
    };
    table.all_columns.iter().copied().filter(differs).collect()
}

/// Whether every write of a row gives the column a new value, an undo's too.
pub fn moves_on(table: &Table, column: usize) -> bool {
    table.guards.moves_on(column) || table.columns[column].moves_by_itself
}

/// Whether two stored values of a column mean the same. A delta seals what its row held in the clear.
pub fn same(table: &Table, column: usize, a: &Value, b: &Value) -> bool {
    match (table.guards.encrypted.get(&column), a, b) {
        (Some(encrypted), Value::Text(a), Value::Text(b)) if a != b => {
            encrypted.open(a).is_ok_and(|a| encrypted.open(b).is_ok_and(|b| a == b))
        }
        // Such a column keeps its text, so other spacing is somebody's change.
        _ if table.columns[column].kind == Kind::Json && table.columns[column].sql_type != "jsonb" => {
            a.is_null() == b.is_null() && a.to_json() == b.to_json()
        }
        // An image has the text of a number that SQLite keeps in a text column.
        _ if table.columns[column].kind == Kind::Text => a.as_text() == b.as_text(),
        _ => a.same_as(b, &table.columns[column].kind),
    }
}
