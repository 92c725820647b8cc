//! Parses stored deltas into their table's current layout, following the renames and type changes made since.

use std::collections::HashMap;

use super::rows::Delta;
use crate::api::write::conflict::{Conflict, Reason};
use crate::api::write::image::{self, Cause};
use crate::event::Op;
use crate::model::catalog::Column;
use crate::model::schema_history::{ResolvedColumn, ResolvedTable, TableSchema};
use crate::model::system_tables::change_sets::deltas;
use crate::model::{Model, Table, TableId};
use crate::value::{Equality, LazyJson, Row, Value};

/// A stored delta whose row has been identified.
pub struct Parsed<'a> {
    pub table: &'a Table,
    pub key: Row,
    pub delta: Delta,
    pub image_conflict: Option<Conflict>,
}

/// A delta as the table of deltas or the journal stores it.
pub struct StoredDelta<'s> {
    pub id: i64,
    pub set: i64,
    pub table: &'s str,
    pub op: &'s str,
    /// `None` in the journal. The key is then taken from an image, and `after` has only the changed columns.
    pub key: Option<&'s str>,
    pub before: Option<&'s str>,
    pub after: Option<&'s str>,
}

/// Turns the stored deltas of one schema revision into images.
pub struct Parser<'a> {
    model: &'a Model,
    revision: Option<i64>,
    /// Caches what became of each column, by table and then by the column's name in the images.
    mappings: HashMap<TableId, foldhash::HashMap<String, ResolvedColumn>>,
    retyped: HashMap<TableId, Vec<(usize, &'a str)>>,
}

impl<'a> Parser<'a> {
    pub fn new(model: &'a Model, revision: Option<i64>) -> Self {
        Self { model, revision, mappings: HashMap::new(), retyped: HashMap::new() }
    }

    /// Parses a row of the table of deltas, which has the columns up to `deltas::AFTER`.
    pub fn parse_row(&mut self, stored: &Row) -> Result<Parsed<'a>, Conflict> {
        let [table, op, key, before, after] =
            [deltas::TABLE, deltas::OP, deltas::KEY, deltas::BEFORE, deltas::AFTER].map(|it| stored[it].as_text());
        self.parse(&StoredDelta {
            id: stored[deltas::ID].as_int().unwrap_or(0),
            set: stored[deltas::SET].as_int().unwrap_or(0),
            table: table.as_deref().unwrap_or_default(),
            op: op.as_deref().unwrap_or_default(),
            key: Some(key.as_deref().unwrap_or_default()),
            before: before.as_deref(),
            after: after.as_deref(),
        })
    }

    /// Returns a conflict if the row cannot be identified.
    pub fn parse(&mut self, stored: &StoredDelta) -> Result<Parsed<'a>, Conflict> {
        let conflict = |message: &str| Conflict::new(Reason::Schema, message);
        let (table, schema) = match self.model.resolve_table(stored.table, self.revision) {
            ResolvedTable::Exists(table, schema) => (table, schema),
            ResolvedTable::Replaced(_) => {
                return Err(conflict("its table was renamed, and another table has taken the name"));
            }
            ResolvedTable::Dropped(_) | ResolvedTable::Unknown => {
                return Err(conflict("its table is gone, or was renamed in a way that cannot be followed"));
            }
        };
        let model = self.model;
        let mappings = self.mappings.entry(table.id).or_default();
        let mut map_column = |column: &str| match mappings.get(column) {
            Some(mapping) => *mapping,
            None => *mappings.entry(column.to_owned()).or_insert(model.resolve_column(table, schema, column)),
        };
        let malformed = || conflict("its delta is malformed");
        let mut decode = |text: Option<&str>| {
            text.map(|text| image::decode(table, text, &mut map_column).ok_or_else(malformed)).transpose()
        };
        let stored_pk = decode(stored.key)?;
        let mut before = decode(stored.before)?;
        let mut after = decode(stored.after)?;
        let has_same_key = match &stored_pk {
            Some(key) => table.key.len() == key.image.iter().flatten().count(),
            None => schema.is_none_or(|then| {
                then.key
                    .iter()
                    .map(|&at| map_column(&then.columns[at].name))
                    .eq(table.key.iter().map(|&at| ResolvedColumn::Kept(at)))
            }),
        };
        let stored_pk = stored_pk.as_ref().or(before.as_ref()).or(after.as_ref()).ok_or_else(malformed)?;
        let key = table.key.iter().map(|&column| stored_pk.image[column].clone()).collect::<Option<Row>>();
        let Some(key) = key.filter(|key| !key.is_empty() && has_same_key) else {
            let renamed = unresolved_conflict(model, table, schema, &stored_pk.unresolved);
            return Err(renamed.unwrap_or_else(|| conflict("its table has another primary key now")));
        };
        let retyped = self.retyped.entry(table.id).or_insert_with(|| retyped_columns(model, table, schema));
        let is_unusable = |&(column, old_type): &(usize, &str)| {
            let current = &table.columns[column];
            let fits = |value| is_encoded_alike(old_type, &current.sql_type) && is_valid_for(current, value);
            table.key.contains(&column) && stored_pk.image[column].as_ref().is_some_and(|value| !fits(value))
        };
        if retyped.iter().any(is_unusable) {
            return Err(conflict("its key no longer fits the key's column"));
        }
        let op = Op::ALL.into_iter().find(|op| op.as_str() == stored.op).unwrap_or(Op::Delete);
        // An update without a before-image is malformed: its inverse would be mistaken for a delete.
        let any_image = before.as_ref().or(after.as_ref()).filter(|_| before.is_none() == (op == Op::Insert));
        let any_image = any_image.ok_or_else(malformed)?;
        let is_unconverted = |&&(column, old_type): &&(usize, &str)| {
            !is_encoded_alike(old_type, &table.columns[column].sql_type)
                && before.iter().chain(&after).any(|it| it.image[column].as_ref().is_some_and(|it| !it.is_null()))
        };
        let unconverted = Vec::from_iter(retyped.iter().filter(is_unconverted).map(|(column, _)| *column));
        let type_conflict = (!unconverted.is_empty())
            .then(|| conflict("an old value cannot be converted to its column's new type").in_columns(unconverted));
        let erased = any_image.is_erased.then(|| Conflict::new(Reason::Erased, "the row's values have been erased"));
        let image_conflict =
            erased.or_else(|| unresolved_conflict(model, table, schema, &any_image.unresolved)).or(type_conflict);
        // Storage format 1 records no cause. In its sets, only a cascade could change a table that is not deferrable.
        let cause = if self.revision.is_none() && table.deferral.is_none() { Cause::Cascade } else { any_image.cause };
        let mut changed = Vec::new();
        if let Some((before, after)) = before.as_ref().zip(after.as_mut()) {
            for (column, (old, new)) in before.image.iter().zip(&mut after.image).enumerate() {
                changed.extend((new.is_some() && (stored.key.is_none() || old != new)).then_some(column));
                if stored.key.is_none() && new.is_none() {
                    new.clone_from(old);
                }
            }
        }
        let delta = Delta {
            id: stored.id,
            set: stored.set,
            row: 0,
            op,
            changed,
            is_external: false,
            cause,
            native: before.as_mut().map(|it| std::mem::take(&mut it.native)).unwrap_or_default(),
            before: before.map(|it| it.image),
            after: after.map(|it| it.image),
        };
        Ok(Parsed { table, key, delta, image_conflict })
    }
}

/// Returns the conflict for the unresolved columns `names`, if any. Its message omits hidden or denied columns.
fn unresolved_conflict(
    model: &Model,
    table: &Table,
    schema: Option<&TableSchema>,
    names: &[String],
) -> Option<Conflict> {
    let current = table.identity.id.and_then(|id| model.schema_history.table(id));
    let is_secret = |name: &&String| {
        let former = table.identity.former_columns.iter().filter(|it| it.name == **name).map(|it| &it.column);
        let known = schema.into_iter().chain(current).flat_map(|it| &it.columns).filter(|it| it.name == **name);
        former.chain(known).any(|column| column.is_secret)
    };
    let shown = Vec::from_iter(names.iter().filter(|name| !is_secret(name)));
    let what = if shown.is_empty() { "a column".to_owned() } else { crate::problem::quoted(shown) };
    let message = format!("cannot tell whether {what} was renamed or dropped");
    (!names.is_empty()).then(|| Conflict::new(Reason::Schema, message))
}

/// Returns the columns whose type has changed, each with its former type.
fn retyped_columns<'a>(model: &Model, table: &Table, schema: Option<&'a TableSchema>) -> Vec<(usize, &'a str)> {
    let columns = schema.into_iter().flat_map(|it| &it.columns);
    let kept = columns.filter_map(|column| match model.resolve_column(table, schema, &column.name) {
        ResolvedColumn::Kept(position) => Some((position, &*column.sql_type)),
        ResolvedColumn::Dropped | ResolvedColumn::Unknown => None,
    });
    kept.filter(|(position, sql_type)| table.columns[*position].sql_type != *sql_type).collect()
}

/// Returns whether images encode both types alike. Only the migration knew how to convert JSON, arrays and bytes.
fn is_encoded_alike(a: &str, b: &str) -> bool {
    let encoding = |sql_type: &str| {
        let has = |part| sql_type.to_lowercase().contains(part);
        [has("json"), has("[]"), ["blob", "binary", "bytea"].into_iter().any(has)]
    };
    encoding(a) == encoding(b)
}

/// Returns whether a key value is valid for its column. An invalid one would fail the query for all of the set's rows.
fn is_valid_for(column: &Column, value: &Value) -> bool {
    let is_uuid = |text: &str| text.bytes().filter(u8::is_ascii_hexdigit).count() == 32 && text.len() <= 38;
    LazyJson::parse(&value.to_json(), 2).is_ok_and(|json| Value::from_input(&json, &column.kind).is_ok())
        && (column.equality != Equality::Uuid || value.as_text().is_some_and(|text| is_uuid(&text)))
}
