//! Turns what a transaction held into messages.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};

use super::bytes::Bytes;
use super::cells::Cell;
use super::charsets::Charsets;
use super::dump::{Dump, corrupt, kind};
use super::rows;
use super::statement::Effect;
use super::table_map::{self, TableMap};
use super::transaction_buffer::Record;
use crate::db::mysql::connection::Flavour;
use crate::db::mysql::{Mysql, catalog};
use crate::error::Result;
use crate::event::{Lsn, Op};
use crate::model::catalog::Table;
use crate::source::log::protocol::{Image, Message, Relation};

const AS_STATEMENT: &str = "a change of it is missing from the binlog, or was logged as a statement";
const AS_PATCH: &str = "a change of it was logged under `binlog_row_value_options = PARTIAL_JSON`";

/// A `Message` that owns its rows.
pub enum Item {
    Change { relation: u32, op: Op, old: Option<Image>, new: Option<Image>, checks_foreign_keys: bool },
    Other(Message<'static>),
}

struct Declared {
    name: String,
    table_id: u64,
    /// Its last description, and what that gave.
    description: Vec<u8>,
    cells: Result<Vec<(Cell, bool)>, String>,
}

pub struct Decoder {
    database: Arc<Mysql>,
    flavour: Flavour,
    charsets: Charsets,
    /// A place in it is the id of a relation.
    declared: Vec<Declared>,
    relations: HashMap<String, u32>,
    /// By the ids of the current transaction.
    mapped: HashMap<u64, u32>,
}

impl Decoder {
    pub fn new(database: Arc<Mysql>, dump: &Dump) -> Self {
        let flavour = dump.flavour;
        let charsets = dump.charsets.clone();
        Self { database, flavour, charsets, declared: Vec::new(), relations: HashMap::new(), mapped: HashMap::new() }
    }

    pub fn begin(&mut self) {
        self.mapped.clear();
    }

    pub async fn decode(&mut self, record: Record, at: Lsn, out: &mut Vec<Item>) -> Result<()> {
        let unreadable =
            |table: &str, why: &str| Item::Other(Message::Unreadable { table: table.into(), why: why.into() });
        let Record { kind, place, data } = record;
        out.extend((kind != kind::TABLE_MAP).then_some(Item::Other(Message::Place(place))));
        match kind {
            kind::TABLE_MAP => self.declare(&data, out).await?,
            kind::QUERY => {
                let (effect, table) = serde_json::from_slice(&data).map_err(|_| corrupt())?;
                Box::pin(self.follow(effect, table, at, out)).await?;
            }
            _ => {
                let relation =
                    Bytes(&data).little(6).and_then(|id| self.mapped.get(&id).copied()).ok_or_else(corrupt)?;
                let Declared { name, cells, .. } = &self.declared[relation as usize];
                match cells {
                    Err(why) => out.push(unreadable(name, why)),
                    Ok(_) if kind == kind::PARTIAL_UPDATE => out.push(unreadable(name, AS_PATCH)),
                    Ok(cells) => {
                        let earlier = out.len();
                        let checks_foreign_keys = rows::checks_foreign_keys(&data);
                        let each =
                            |op, old, new| out.push(Item::Change { relation, op, old, new, checks_foreign_keys });
                        if rows::read(kind, Bytes(&data), cells, each).is_none() {
                            out.truncate(earlier);
                            out.push(unreadable(name, "the binlog has a row of it that cannot be read"));
                        }
                    }
                }
            }
        }
        Ok(())
    }

    async fn follow(&mut self, effect: Effect, table: String, at: Lsn, out: &mut Vec<Item>) -> Result<()> {
        let message = match effect {
            Effect::Written => Message::Unreadable { table, why: AS_STATEMENT.into() },
            Effect::ColumnAltered(column) => Message::ColumnAltered { table, column },
            Effect::Replaced => Message::Replaced(table),
            Effect::ForeignKeysAltered { adds_action } => Message::ForeignKeysAltered { table, adds_action },
            Effect::Repartitioned(statement) => Message::Repartitioned { table, statement },
            Effect::Renamed(former, name) => {
                let has_still = self.present(&table).await?.is_some_and(|it| it.column_named(&name).is_some());
                out.push(Item::Other(Message::ColumnAltered { table: table.clone(), column: name.clone() }));
                Message::Renamed { table, former, name, has_still }
            }
            Effect::Truncated => {
                let id = self.relation_of(&table);
                if self.declared[id as usize].description.is_empty()
                    && let Some(present) = self.present(&table).await?
                {
                    out.push(Item::Other(Message::Relation(Box::new(Relation::of_whole_rows(
                        id,
                        present.clone(),
                        Some(present),
                    )))));
                }
                Message::Truncate { relations: vec![id], written_at: at }
            }
        };
        out.push(Item::Other(message));
        Ok(())
    }

    async fn present(&self, table: &str) -> Result<Option<Table>> {
        let (schema, name) = table.split_once('.').unwrap_or_default();
        catalog::table(&mut self.database.autocommit().await?, schema, name).await
    }

    fn relation_of(&mut self, name: &str) -> u32 {
        if let Some(id) = self.relations.get(name) {
            return *id;
        }
        self.relations.insert(name.to_owned(), self.declared.len() as u32);
        self.declared.push(Declared {
            name: name.to_owned(),
            table_id: 0,
            description: Vec::new(),
            cells: Ok(Vec::new()),
        });
        self.declared.len() as u32 - 1
    }

    async fn declare(&mut self, event: &[u8], out: &mut Vec<Item>) -> Result<()> {
        let (table_id, names, Bytes(description)) = table_map::heading(Bytes(event)).ok_or_else(corrupt)?;
        let [schema, name] = names.map(String::from_utf8_lossy);
        let id = self.relation_of(&[&*schema, &name].join("."));
        self.mapped.insert(table_id, id);
        let declared = &mut self.declared[id as usize];
        // An ALTER gives the table another id, also where the description does not show it.
        if std::mem::replace(&mut declared.table_id, table_id) != table_id || declared.description != description {
            let look = async { catalog::table(&mut self.database.autocommit().await?, &schema, &name).await };
            let present = Box::pin(look).await?;
            for collation in TableMap::collations(Bytes(event)) {
                Box::pin(self.charsets.learn(&self.database, collation)).await?;
            }
            declared.description = description.to_vec();
            declared.cells = TableMap::read(Bytes(event), self.flavour, &self.charsets, present.as_ref()).map(|map| {
                out.push(Item::Other(Message::Relation(Box::new(Relation::of_whole_rows(id, map.table, present)))));
                map.cells
            });
        }
        Ok(())
    }
}
