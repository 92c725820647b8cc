//! Lays a stored delta out for its table as that is now, through whatever has been renamed or retyped since.

use std::collections::HashMap;

use super::rows::Delta;
use super::sets::ChangeSet;
use crate::api::write::conflict::{Conflict, Reason};
use crate::api::write::image::{self, Cause};
use crate::model::catalog::Column;
use crate::model::schema_history::{Fate, TableSchema, TableThen};
use crate::model::system_tables::change_sets::deltas;
use crate::model::{Model, Table, TableId};
use crate::value::{Equality, Lazy, Row, Value};

/// A stored delta whose row has been identified.
pub struct Parsed<'a> {
    pub table: &'a Table,
    pub key: Row,
    pub delta: Delta,
    pub misfit: Option<Conflict>,
}

/// Turns the stored deltas of one set into images.
pub struct Parser<'a> {
    model: &'a Model,
    set: i64,
    revision: Option<i64>,
    /// By table, then by a column's name in the images.
    fates: HashMap<TableId, foldhash::HashMap<String, Fate>>,
    retyped: HashMap<TableId, Vec<(usize, &'a str)>>,
}

impl<'a> Parser<'a> {
    pub fn new(model: &'a Model, set: &ChangeSet) -> Self {
        Self { model, set: set.id, revision: set.terms.revision, fates: HashMap::new(), retyped: HashMap::new() }
    }

    /// Gives a conflict if the row cannot be identified.
    pub fn parse(&mut self, name: &str, stored: &Row) -> Result<Parsed<'a>, Conflict> {
        let misfit = |message: &str| Conflict::new(Reason::Schema, message);
        let (table, then) = match self.model.table_then(name, self.revision) {
            TableThen::Exists(table, then) => (table, then),
            TableThen::Replaced(_) => {
                return Err(misfit("its table was renamed, and another table has taken the name"));
            }
            TableThen::Dropped(_) | TableThen::Unknown => {
                return Err(misfit("its table is gone, or was renamed in a way that cannot be followed"));
            }
        };
        let model = self.model;
        let fates = self.fates.entry(table.id).or_default();
        let mut fate = |column: &str| match fates.get(column) {
            Some(fate) => *fate,
            None => *fates.entry(column.to_owned()).or_insert(model.fate(table, then, column)),
        };
        let malformed = || misfit("its delta is malformed");
        let mut decoded = |column: usize| {
            stored[column]
                .as_text()
                .map(|text| image::decode(table, &text, &mut fate).ok_or_else(malformed))
                .transpose()
        };
        let named = decoded(deltas::KEY)?.ok_or_else(malformed)?;
        let mut before = decoded(deltas::BEFORE)?;
        let after = decoded(deltas::AFTER)?;
        let key = table.key.iter().map(|&column| named.image[column].clone()).collect::<Option<Row>>();
        let Some(key) = key.filter(|key| !key.is_empty() && key.len() == named.image.iter().flatten().count()) else {
            let renamed = unresolved_conflict(model, table, then, &named.unresolved);
            return Err(renamed.unwrap_or_else(|| misfit("its table has another primary key now")));
        };
        let retyped = self.retyped.entry(table.id).or_insert_with(|| retyped_columns(model, table, then));
        let is_lost = |&(column, was): &(usize, &str)| {
            let shape = &table.columns[column];
            named.image[column]
                .as_ref()
                .is_some_and(|it| !is_encoded_alike(was, &shape.sql_type) || !can_hold(shape, it))
        };
        if retyped.iter().any(is_lost) {
            return Err(misfit("its key no longer fits the key's column"));
        }
        let op = stored[deltas::OP].clone().into_text().unwrap_or_default();
        // Without its first image, the inverse of an update would be taken for a delete.
        let either = before.as_ref().or(after.as_ref()).filter(|_| before.is_none() == (op == "insert"));
        let either = either.ok_or_else(malformed)?;
        let is_unconverted = |&&(column, was): &&(usize, &str)| {
            !is_encoded_alike(was, &table.columns[column].sql_type)
                && before.iter().chain(&after).any(|it| it.image[column].as_ref().is_some_and(|it| !it.is_null()))
        };
        let unconverted = Vec::from_iter(retyped.iter().filter(is_unconverted).map(|(column, _)| *column));
        let retyping = (!unconverted.is_empty())
            .then(|| misfit("an old value cannot be converted to its column's new type").in_columns(unconverted));
        let misfit = unresolved_conflict(model, table, then, &either.unresolved).or(retyping);
        // Format 1 has no causes, and only cascades brought other tables into its sets.
        let cause = if self.revision.is_none() && table.deferral.is_none() { Cause::Cascade } else { either.cause };
        let delta = Delta {
            id: stored[deltas::ID].as_int().unwrap_or(0),
            set: self.set,
            row: 0,
            op,
            cause,
            native: before.as_mut().map(|it| std::mem::take(&mut it.native)).unwrap_or_default(),
            before: before.map(|it| it.image),
            after: after.map(|it| it.image),
        };
        Ok(Parsed { table, key, delta, misfit })
    }
}

/// `None` if there are no `names`. The message leaves out those of columns that were hidden or denied.
fn unresolved_conflict(model: &Model, table: &Table, then: Option<&TableSchema>, names: &[String]) -> Option<Conflict> {
    let now = table.past.id.and_then(|id| model.schema_history.table(id));
    let is_secret = |name: &&String| {
        let former = table.past.columns.iter().filter(|it| it.name == **name).map(|it| &it.column);
        let known = then.into_iter().chain(now).flat_map(|it| &it.columns).filter(|it| it.name == **name);
        former.chain(known).any(|column| column.is_secret)
    };
    let shown = Vec::from_iter(names.iter().filter(|name| !is_secret(name)));
    let what = if shown.is_empty() { "a column".to_owned() } else { crate::problem::quoted(shown) };
    let message = format!("it cannot be told whether {what} was renamed or dropped");
    (!names.is_empty()).then(|| Conflict::new(Reason::Schema, message))
}

/// The columns whose type has changed, each with its former type.
fn retyped_columns<'a>(model: &Model, table: &Table, then: Option<&'a TableSchema>) -> Vec<(usize, &'a str)> {
    let columns = then.into_iter().flat_map(|then| &then.columns);
    let kept = columns.filter_map(|column| match model.fate(table, then, &column.name) {
        Fate::Kept(position) => Some((position, &*column.sql_type)),
        Fate::Dropped | Fate::Unknown => None,
    });
    kept.filter(|(position, sql_type)| table.columns[*position].sql_type != *sql_type).collect()
}

/// Images hold JSON, arrays and bytes in forms of their own. Only the migration knew how to convert those.
fn is_encoded_alike(a: &str, b: &str) -> bool {
    let encoding = |sql_type: &str| {
        let has = |part| sql_type.to_lowercase().contains(part);
        [has("json"), has("[]"), ["blob", "binary", "bytea"].into_iter().any(has)]
    };
    encoding(a) == encoding(b)
}

/// A key that its column cannot hold would fail the statement that looks for all of the set's rows.
fn can_hold(column: &Column, value: &Value) -> bool {
    let is_uuid = |text: &str| text.bytes().filter(u8::is_ascii_hexdigit).count() == 32 && text.len() <= 38;
    Lazy::parse(&value.to_json(), 2).is_ok_and(|json| Value::from_input(&json, &column.kind).is_ok())
        && (column.equality != Equality::Uuid || value.as_text().is_some_and(|text| is_uuid(&text)))
}
