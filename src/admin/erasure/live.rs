//! Looks an erasure's rows up in their own tables: which of them still exist, and which rows reference them.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::images::Image;
use super::keys::{Key, key_columns, parse_subject};
use super::layouts::Origin;
use super::rows::{ErasedRows, MAX_ROWS};
use super::{Eraser, ErasureRequest};
use crate::db::{Filter, Matching, Select};
use crate::error::{Code, Error, Result, excerpt};
use crate::model::catalog::Column;
use crate::model::{Table, TableId};
use crate::problem::{quoted, suggest};
use crate::value::json::{self, ObjectWriter};
use crate::value::{Kind, LazyJson, Row, Value};

const KEYS_PER_QUERY: usize = 500;

#[derive(Default)]
pub struct LiveRows {
    /// How many of the rows are in their tables, if only soft-deleted.
    pub stored: u64,
    /// Those that consumers should have, as `ErasedRows::identify` names them.
    existing: HashSet<(TableId, Key)>,
}

impl LiveRows {
    /// A relayed event is about no row, so no delete makes up for its loss.
    pub fn exists(&self, table: &Table, key: &Key) -> bool {
        let mut family = [&table.id].into_iter().chain(&table.ancestors).chain(&table.descendants);
        table.relay.is_some() || family.any(|&id| self.existing.contains(&(id, key.clone())))
    }
}

fn parse_value(column: &Column, text: &str) -> Result<Value> {
    let is_json = matches!(column.kind, Kind::Array(_) | Kind::Json) && json::is_valid(text);
    let json = if is_json { text.to_owned() } else { Value::text(text).to_json() };
    let input = LazyJson::parse(&json, json::MAX_DEPTH).map_err(|_| Error::bad_input("the key is not valid text"))?;
    Value::from_input(&input, &column.kind).map_err(|why| Error::bad_input(format!("`{}` {why}", column.name)))
}

/// Leaves out the keys that do not fit their columns, as after a change of type. No row has such a key.
fn parse_keys(table: &Table, columns: &[usize], keys: &[Key]) -> Vec<Row> {
    let columns = table.columns_at(columns);
    let mut rows = Vec::new();
    for key in keys {
        let row: Option<Row> = columns.iter().zip(key).map(|(column, text)| parse_value(column, text).ok()).collect();
        let Some(row) = row else { continue };
        // In a column without a type SQLite tells a number from its text, which a subject does not.
        let as_number = |((column, text), value): ((&&Column, &String), &Value)| {
            let number = text.parse().ok().filter(|it: &i64| column.kind == Kind::Untyped && it.to_string() == *text);
            number.map_or(value.clone(), Value::Int)
        };
        let with_numbers = Row::from_iter(columns.iter().zip(key).zip(&row).map(as_number));
        rows.extend((with_numbers != row).then_some(with_numbers).into_iter().chain([row]));
    }
    rows
}

fn to_key(row: &[Value]) -> Option<Key> {
    row.iter().map(|value| value.as_text().map(String::from)).collect()
}

impl<'a> Eraser<'a> {
    /// Checks the request, and returns its one row.
    pub(super) async fn named_row(&self, request: &ErasureRequest<'_>) -> Result<ErasedRows<'a>> {
        let table = self.find_table(request.table)?;
        let columns = key_columns(table);
        let Some(mut key) = parse_subject(table, columns, request.key) else {
            let names = quoted(columns.iter().map(|&at| &table.columns[at].name));
            let message = format!("the key of `{}` is {names}: join their values with `:`", table.aggregate);
            return Err(Error::bad_input(message));
        };
        if table.relay.is_none() {
            let parse = |(column, text): (&Column, &String)| {
                parse_value(column, if column.kind == Kind::Text { text } else { text.trim() })
            };
            let typed = [table.columns_at(columns).into_iter().zip(&key).map(parse).collect::<Result<Row>>()?];
            // The database may spell the key in another way than the operator.
            let select = Select::matching(table, Matching::on(columns, &typed), Filter::EVERYTHING, columns);
            let stored = self.database().read(&select).await?.pop();
            key = to_key(stored.as_ref().unwrap_or(&typed[0])).unwrap_or(key);
        }
        let mut rows = ErasedRows::new(&self.sources.settings.model, table, request.cascades);
        rows.add(table, key).map(|_| rows)
    }

    fn find_table(&self, name: &str) -> Result<&'a Table> {
        let model = &*self.sources.settings.model;
        let Some(table) = model.find_table(name).or_else(|| model.find_table(name.trim())) else {
            let qualified =
                if name.contains('.') { name.to_owned() } else { format!("{}.{name}", model.default_schema) };
            let hint = suggest(&qualified, model.tables.iter().map(|table| &*table.aggregate));
            return Err(Error::new(Code::NotFound, format!("there is no table `{}`: {hint}", excerpt(name))));
        };
        let refusal = match &table.relay {
            Some(_) if table.logged().is_none() => "is polled, and no copy of its rows is stored: delete them from it",
            None if table.is_view => "is a view: name the table that has the row",
            None if key_columns(table).is_empty() => "has no primary key",
            _ => return Ok(table),
        };
        Err(Error::bad_input(format!("`{}` {refusal}", table.aggregate)))
    }

    /// With `--cascade`, this adds the rows that reference erased ones now, at any depth.
    pub(super) async fn look_up(&self, rows: &mut ErasedRows<'a>) -> Result<LiveRows> {
        let mut live = LiveRows::default();
        let mut visited = 0;
        while visited < rows.list.len() || !rows.references.unvisited.is_empty() {
            let mut by_table = BTreeMap::<TableId, (&Table, Vec<Key>)>::new();
            for (table, key) in rows.list[visited..].iter().filter(|(it, _)| it.relay.is_none() && !it.is_inaccessible)
            {
                by_table.entry(table.id).or_insert((table, Vec::new())).1.push(key.clone());
            }
            visited = rows.list.len();
            for (table, keys) in by_table.into_values() {
                for keys in keys.chunks(KEYS_PER_QUERY) {
                    self.read_rows(table, keys, rows, &mut live).await?;
                }
            }
            self.add_children(rows).await?;
        }
        Ok(live)
    }

    async fn read_rows(
        &self,
        table: &'a Table,
        keys: &[Key],
        rows: &mut ErasedRows<'a>,
        live: &mut LiveRows,
    ) -> Result<()> {
        let key = key_columns(table);
        let columns = key.iter().chain(rows.telling_columns(table)).chain(&table.guards.soft_delete);
        let columns = BTreeSet::from_iter(columns.copied());
        let columns = Vec::from_iter(columns);
        let keys = parse_keys(table, key, keys);
        let select = Select::matching(table, Matching::on(key, &keys), Filter::EVERYTHING, &columns);
        for cells in self.database().read(&select).await? {
            let mut json = String::new();
            let mut object = ObjectWriter::open(&mut json);
            let mut row = vec![Value::Null; table.columns.len()];
            for (&column, cell) in columns.iter().zip(cells) {
                cell.write_json(object.member(&table.columns[column].name));
                row[column] = cell;
            }
            object.close();
            let (origin, image) = (Origin::present(&table.aggregate), [Image::Row(&json)]);
            rows.follow(origin, &image)?;
            live.stored += 1;
            let found = rows.identify(origin, &image).erased().filter(|_| !table.guards.is_soft_deleted(&row));
            live.existing.extend(found.map(|it| (table.id, it.key)));
        }
        Ok(())
    }

    async fn add_children(&self, rows: &mut ErasedRows<'a>) -> Result<()> {
        let model = &*self.sources.settings.model;
        for (id, values) in std::mem::take(&mut rows.references.unvisited) {
            let fk = &model.foreign_keys[id];
            let (parent, child) = (&model.tables[fk.parent], &model.tables[fk.child]);
            for values in values.chunks(KEYS_PER_QUERY).filter(|_| !child.is_inaccessible) {
                let values = parse_keys(parent, &fk.referenced, values);
                if rows.references_other_columns(id) && !parent.is_inaccessible {
                    let matching = Matching::on(&fk.referenced, &values);
                    let select = Select::matching(parent, matching, Filter::EVERYTHING, key_columns(parent));
                    for key in self.database().read(&select).await?.iter().filter_map(|row| to_key(row)) {
                        rows.add_owner(id, &key);
                    }
                }
                let matching = Matching::children(model, fk, &values);
                let select = Select::matching(child, matching, Filter::EVERYTHING, key_columns(child));
                let found = self.database().read(&Select { max_rows: Some(MAX_ROWS + 1), ..select }).await?;
                for key in found.iter().filter_map(|row| to_key(row)) {
                    rows.add(child, key)?;
                }
            }
        }
        Ok(())
    }
}
