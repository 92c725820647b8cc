//! Turns the buffered binlog events of a committed transaction into the database-independent [`Message`]s. It remembers
//! each table's last TABLE_MAP event, which describes the columns and is needed to decode the row events after it.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};

use super::bytes::Bytes;
use super::cells::Format;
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
use crate::model::system_tables::CONTEXT;
use crate::source::log::protocol::{Image, Message, Relation};
use crate::value::json;

const NOT_ROW_LOGGED: &str = "a change of it is missing from the binlog, or was logged as a statement";
const PARTIAL_JSON: &str = "a change of it was logged under `binlog_row_value_options = PARTIAL_JSON`";

/// The position of `context` among the columns of the context table.
const CONTEXT_COLUMN: usize = 1;

fn is_context_table(table: &str) -> bool {
    table.strip_suffix(CONTEXT.name).is_some_and(|schema| schema.ends_with('.'))
}

/// A `Message` that owns its rows.
pub enum Item {
    Change { relation: u32, op: Op, old: Option<Image>, new: Option<Image>, checks_foreign_keys: bool },
    Other(Message<'static>),
}

struct KnownTable {
    name: String,
    table_id: u64,
    /// The table's last TABLE_MAP event after the header, and the column formats parsed from it or why that failed.
    description: Vec<u8>,
    formats: Result<Vec<(Format, bool)>, String>,
}

pub struct Decoder {
    database: Arc<Mysql>,
    flavour: Flavour,
    charsets: Charsets,
    /// Indexed by relation id.
    tables: Vec<KnownTable>,
    relations: HashMap<String, u32>,
    /// The relation id for each binlog table id that the current transaction has mapped.
    mapped: HashMap<u64, u32>,
}

impl Decoder {
    pub fn new(database: Arc<Mysql>, dump: &Dump) -> Self {
        let flavour = dump.flavour;
        let charsets = dump.charsets.clone();
        Self { database, flavour, charsets, tables: Vec::new(), relations: HashMap::new(), mapped: HashMap::new() }
    }

    pub fn begin(&mut self) {
        self.mapped.clear();
    }

    pub async fn decode(&mut self, record: Record, at: Lsn, out: &mut Vec<Item>) -> Result<()> {
        let unreadable =
            |table: &str, why: &str| Item::Other(Message::Unreadable { table: table.into(), why: why.into() });
        let Record { kind, ordinal, data } = record;
        out.extend((kind != kind::TABLE_MAP).then_some(Item::Other(Message::Ordinal(ordinal))));
        match kind {
            kind::TABLE_MAP => self.decode_table_map(&data, out).await?,
            kind::QUERY => {
                let (effect, table): (_, String) = serde_json::from_slice(&data).map_err(|_| corrupt())?;
                if !is_context_table(&table) {
                    Box::pin(self.decode_effect(effect, table, at, out)).await?;
                }
            }
            _ => {
                let relation =
                    Bytes(&data).uint_le(6).and_then(|id| self.mapped.get(&id).copied()).ok_or_else(corrupt)?;
                let KnownTable { name, formats, .. } = &self.tables[relation as usize];
                match formats {
                    Ok(formats) if is_context_table(name) => {
                        let each = |op, _, new: Option<Image>| {
                            let json =
                                new.as_ref().filter(|_| op == Op::Insert).and_then(|row| row.json(CONTEXT_COLUMN));
                            out.extend(
                                json.and_then(json::scalar_text)
                                    .map(|it| Item::Other(Message::Context(it.as_bytes().into()))),
                            );
                        };
                        rows::read(kind, Bytes(&data), formats, each);
                    }
                    Err(_) if is_context_table(name) => {}
                    Err(why) => out.push(unreadable(name, why)),
                    Ok(_) if kind == kind::PARTIAL_UPDATE => out.push(unreadable(name, PARTIAL_JSON)),
                    Ok(formats) => {
                        let earlier = out.len();
                        let checks_foreign_keys = rows::checks_foreign_keys(&data);
                        let each =
                            |op, old, new| out.push(Item::Change { relation, op, old, new, checks_foreign_keys });
                        if rows::read(kind, Bytes(&data), formats, each).is_none() {
                            out.truncate(earlier);
                            out.push(unreadable(name, "the binlog has a row of it that cannot be read"));
                        }
                    }
                }
            }
        }
        Ok(())
    }

    async fn decode_effect(&mut self, effect: Effect, table: String, at: Lsn, out: &mut Vec<Item>) -> Result<()> {
        let message = match effect {
            Effect::Written => Message::Unreadable { table, why: NOT_ROW_LOGGED.into() },
            Effect::ColumnAltered(column) => Message::ColumnAltered { table, column },
            Effect::Replaced => Message::RowsReplaced(table),
            Effect::ForeignKeysAltered { adds_action } => Message::ForeignKeysAltered { table, adds_action },
            Effect::Repartitioned(statement) => Message::Repartitioned { table, statement },
            Effect::Renamed(old_name, new_name) => {
                let still_exists =
                    self.current_table(&table).await?.is_some_and(|it| it.column_named(&new_name).is_some());
                out.push(Item::Other(Message::ColumnAltered { table: table.clone(), column: new_name.clone() }));
                Message::ColumnRenamed { table, old_name, new_name, still_exists }
            }
            Effect::Truncated => {
                let id = self.relation_id(&table);
                if self.tables[id as usize].description.is_empty()
                    && let Some(current) = self.current_table(&table).await?
                {
                    let relation = Relation::with_full_rows(id, current.clone(), Some(current));
                    out.push(Item::Other(Message::Relation(Box::new(relation))));
                }
                Message::Truncate { relations: vec![id], written_at: at }
            }
        };
        out.push(Item::Other(message));
        Ok(())
    }

    async fn current_table(&self, table: &str) -> Result<Option<Table>> {
        let (schema, name) = table.split_once('.').unwrap_or_default();
        catalog::read_table(&mut self.database.autocommit().await?, schema, name).await
    }

    fn relation_id(&mut self, name: &str) -> u32 {
        if let Some(id) = self.relations.get(name) {
            return *id;
        }
        let id = self.tables.len() as u32;
        self.relations.insert(name.to_owned(), id);
        self.tables.push(KnownTable { name: name.into(), table_id: 0, description: vec![], formats: Ok(vec![]) });
        id
    }

    async fn decode_table_map(&mut self, event: &[u8], out: &mut Vec<Item>) -> Result<()> {
        let (table_id, names, Bytes(description)) = table_map::header(Bytes(event)).ok_or_else(corrupt)?;
        let [schema, name] = names.map(String::from_utf8_lossy);
        let id = self.relation_id(&[&*schema, &name].join("."));
        self.mapped.insert(table_id, id);
        let known = &mut self.tables[id as usize];
        // ALTER TABLE gives the table a new id, even if the TABLE_MAP event is otherwise the same.
        if std::mem::replace(&mut known.table_id, table_id) != table_id || known.description != description {
            let query = async { catalog::read_table(&mut self.database.autocommit().await?, &schema, &name).await };
            let current = Box::pin(query).await?;
            for collation in TableMap::collations(Bytes(event)) {
                Box::pin(self.charsets.learn(&self.database, collation)).await?;
            }
            known.description = description.to_vec();
            known.formats = TableMap::read(Bytes(event), self.flavour, &self.charsets, current.as_ref()).map(|map| {
                out.push(Item::Other(Message::Relation(Box::new(Relation::with_full_rows(id, map.table, current)))));
                map.formats
            });
        }
        Ok(())
    }
}
