//! The form in which a cascade index stores one row, and the hashes that match a child row with its parent. No I/O.
//!
//! The JSON of a row and the hashes are stored, so they may change only with the format version.

use aws_lc_rs::digest;
use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use super::graph::{CascadeKey, IndexedColumn, Node};
use crate::error::{Error, Result};
use crate::event::stable_hash;
use crate::model::catalog::Table;
use crate::source::log::protocol::Image;
use crate::store::IndexEntry;
use crate::value::cipher::is_ciphertext;
use crate::value::json;

/// A larger row is stored without its payload.
pub const MAX_ENTRY_BYTES: usize = 256 << 10;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct IndexedRow {
    /// One cell for each of `Node::columns`. `None` if the value is unknown.
    pub cells: Vec<Option<Cell>>,
    /// How many cascades have updated the row since its last direct write. Distinguishes the events of one change.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub updates: u32,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Cell {
    Json(String),
    /// `Cell::exact_hash` and `Cell::collation_hash` of a secret value that is not NULL.
    Hashed(String, i64),
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

/// Returns 128 bits in hex, enough to rule out collisions.
fn long_hash(text: &str) -> String {
    hex::encode(&digest::digest(&digest::SHA256, text.as_bytes()).as_ref()[..16])
}

/// A `tinyint(1)` may be a boolean on one side of a foreign key, and a number on the other.
fn canonical(json: &str) -> &str {
    match json {
        "true" => "1",
        "false" => "0",
        other => other,
    }
}

impl Cell {
    pub fn null() -> Self {
        Self::Json("null".into())
    }

    pub fn json(&self) -> Option<&str> {
        match self {
            Self::Json(json) => Some(json),
            Self::Hashed(..) => None,
        }
    }

    pub fn is_null(&self) -> bool {
        self.json() == Some("null")
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self == other || self.exact_hash() == other.exact_hash()
    }

    fn exact_hash(&self) -> String {
        match self {
            Self::Json(json) => long_hash(canonical(json)),
            Self::Hashed(exact, _) => exact.clone(),
        }
    }

    /// Returns a hash that is equal for strings whose characters have the same weights in the column's collation.
    fn collation_hash(&self, column: &IndexedColumn) -> i64 {
        let text = match self {
            Self::Json(json) => json::scalar_text(canonical(json)).unwrap_or_default(),
            Self::Hashed(_, hash) => return *hash,
        };
        let text = text.trim_end_matches(' ');
        let Some(weights) = &column.collation else { return stable_hash([text]) };
        let weight = |character| weights.get(&character).map_or("", |weight| &**weight);
        stable_hash([&*String::from_iter(text.nfc().map(weight))])
    }

    /// Returns the value as the column would store it: a `char` column drops trailing spaces.
    pub fn assigned_to(&self, column: &IndexedColumn) -> Self {
        match self.json().filter(|_| column.is_padded).and_then(|json| json.strip_suffix('"')) {
            Some(open) => Self::Json(format!("{}\"", open.trim_end_matches(' '))),
            None => self.clone(),
        }
    }

    /// Returns the cell as it may be stored. A secret value is hashed if it is required, and otherwise omitted.
    fn stored(&self, column: &IndexedColumn) -> Option<Self> {
        let is_plaintext = |json| column.is_encrypted && json::scalar_text(json).is_some_and(|it| !is_ciphertext(&it));
        match self.json() {
            Some(json) if json != "null" && (!column.is_shown || is_plaintext(json)) => {
                column.is_required.then(|| Self::Hashed(self.exact_hash(), self.collation_hash(column)))
            }
            _ => Some(self.clone()),
        }
    }
}

/// Returns the position of each of the node's columns in `table`.
pub fn column_positions(node: &Node, table: &Table) -> Vec<Option<usize>> {
    node.columns.iter().map(|column| table.column_position(&column.name)).collect()
}

/// Returns the hash under which the index lists the children that reference these values. `None` if one is NULL.
pub fn parent_hash(key: &CascadeKey, child: &Node, values: &[&Cell]) -> Option<i64> {
    let hash =
        |(cell, &at): (&&Cell, &usize)| (!cell.is_null()).then(|| cell.collation_hash(&child.columns[at]).to_string());
    let hashes = values.iter().zip(&key.columns).map(hash).collect::<Option<Vec<_>>>()?;
    Some(stable_hash(hashes.iter().map(String::as_str)) ^ key.signature)
}

impl IndexedRow {
    pub fn parse(json: &str, node: &Node) -> Result<Self> {
        let row = serde_json::from_str::<Self>(json).ok().filter(|row| row.cells.len() == node.columns.len());
        row.ok_or_else(|| Error::internal("the cascade index cannot be read: run `afterword log reset`"))
    }

    /// `earlier` supplies the unchanged values that the log omits from an update.
    pub fn read(positions: &[Option<usize>], image: &Image, earlier: Option<&Image>) -> Self {
        let cell = |at: usize| image.json(at).or_else(|| earlier?.json(at)).map(|json| Cell::Json(json.to_owned()));
        Self { cells: positions.iter().map(|at| cell((*at)?)).collect(), updates: 0 }
    }

    /// Returns the values of the columns, or `None` if one is unknown.
    pub fn values(&self, columns: &[usize]) -> Option<Vec<&Cell>> {
        columns.iter().map(|&at| self.cells.get(at)?.as_ref()).collect()
    }

    /// Returns whether one of the columns has a known value that differs from `earlier`.
    pub fn differs_from(&self, earlier: &Self, columns: &[usize]) -> bool {
        let differs = |at: usize| {
            let now = self.cells[at].as_ref();
            now.is_some_and(|now| earlier.cells[at].as_ref().is_none_or(|earlier| !earlier.is_same(now)))
        };
        columns.iter().copied().any(differs)
    }

    pub fn has_required_columns(&self, node: &Node) -> bool {
        self.cells.iter().zip(&node.columns).all(|(cell, column)| cell.is_some() || !column.is_required)
    }

    pub fn has_payload(&self, node: &Node) -> bool {
        let is_there = |(cell, column): (&Option<Cell>, &IndexedColumn)| {
            !column.is_shown || cell.as_ref().is_some_and(|cell| cell.json().is_some())
        };
        node.stores_payload && self.cells.iter().zip(&node.columns).all(is_there)
    }

    pub fn id(&self, node: &Node) -> Option<String> {
        Some(long_hash(&String::from_iter(self.values(&node.key)?.into_iter().map(Cell::exact_hash))))
    }

    /// Returns the row's index entry, or `None` if it has no parent.
    pub fn entry(&self, node: &Node) -> Option<IndexEntry> {
        let indexed = node.parents.iter().filter(|key| key.is_indexed());
        let parents = Vec::from_iter(indexed.filter_map(|key| parent_hash(key, node, &self.values(&key.columns)?)));
        let json = |has_payload: bool| {
            let kept = |(cell, column): (&Option<Cell>, &IndexedColumn)| {
                cell.as_ref().filter(|_| has_payload || column.is_required)?.stored(column)
            };
            let cells = self.cells.iter().zip(&node.columns).map(kept).collect();
            serde_json::to_string(&Self { cells, updates: self.updates }).ok()
        };
        (!parents.is_empty()).then_some(())?;
        let row = json(true).filter(|json| json.len() <= MAX_ENTRY_BYTES).or_else(|| json(false))?;
        Some(IndexEntry { parents, row })
    }

    pub fn without_payload(&self, node: &Node) -> Self {
        let cells =
            self.cells.iter().zip(&node.columns).map(|(cell, column)| cell.clone().filter(|_| column.is_required));
        Self { cells: cells.collect(), updates: self.updates }
    }

    /// Returns the values that are stored in the clear, as a JSON object.
    pub fn to_object(&self, node: &Node) -> String {
        let mut text = String::new();
        let mut object = json::ObjectWriter::open(&mut text);
        for (cell, column) in self.cells.iter().zip(&node.columns) {
            if let Some(json) = cell.as_ref().and_then(Cell::json) {
                object.member(&column.name).push_str(json);
            }
        }
        object.close();
        text
    }

    /// Converts this to a row of the table, omitting the values that are stored only as hashes.
    pub fn image(&self, node: &Node, table: &Table) -> Image {
        let json = |name: &str| self.cells[node.columns.iter().position(|it| it.name == name)?].as_ref()?.json();
        Image::from_json(table.column_names().map(json))
    }
}
