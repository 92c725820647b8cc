//! Builds the `Catalog` from SQLite's pragma functions.

use rusqlite::{Connection, Result, Row};

use super::values;
use crate::db::expression::{Bracket, Expression};
use crate::db::sql::SourceFinder;
use crate::event::Op;
use crate::model::catalog::{
    Catalog, Column, Enforcement, Fingerprint, ForeignKey, GeneratedIds, KeyAction, ListedIndex, RowOrigin, Table,
    ValueUse, is_literal,
};

const SCHEMA: &str = "main";

/// Virtual tables do not support RETURNING, so they are treated as views.
const TABLES: &str = "
    SELECT l.name, l.type <> 'table', upper(s.sql), l.wr,
      (SELECT lower(group_concat(g.sql, ' ')) FROM sqlite_schema g WHERE g.type = 'trigger' AND g.tbl_name = l.name COLLATE NOCASE),
      s.rootpage, (SELECT schema_version FROM pragma_schema_version)
    FROM pragma_table_list l JOIN sqlite_schema s ON s.name = l.name AND s.type IN ('table', 'view')
    WHERE l.schema = ?1 AND l.type <> 'shadow' AND l.name NOT LIKE 'sqlite\\_%' ESCAPE '\\' ORDER BY l.name";

const VIEWS: &str = "SELECT name, sql FROM sqlite_schema WHERE type = ?1";

/// Internal tables that contain copies of other tables' values.
const SHADOW_TABLES: &str = "
    SELECT name FROM pragma_table_list WHERE schema = ?1 AND type = 'shadow' UNION VALUES ('sqlite_stat4'), ('sqlite_dbpage')";

const COLUMNS: &str = r#"
    SELECT name, type, "notnull", coalesce(upper(dflt_value), 'NULL') <> 'NULL', pk, hidden > 1, dflt_value
    FROM pragma_table_xinfo(?1) WHERE hidden <> 1 ORDER BY cid"#;

/// The columns of unique indexes. NULL means an expression or a partial index, which may involve any column.
const UNIQUE_COLUMNS: &str = r#"
    SELECT CASE WHEN NOT l.partial THEN i.name END FROM pragma_index_list(?1) l, pragma_index_info(l.name) i WHERE l."unique""#;

/// Each plain column of a unique index, with the `CREATE INDEX` statement unless a constraint created the index.
const UNIQUE_TERMS: &str = r#"
    SELECT i.name, s.sql FROM pragma_index_list(?1) l JOIN pragma_index_info(l.name) i
      LEFT JOIN sqlite_schema s ON s.name = l.name AND s.type = 'index' WHERE l."unique""#;

/// The columns of the primary key and of unique constraints that are not compared byte by byte.
const KEY_COLLATIONS: &str = "
    SELECT i.name, upper(i.coll) FROM pragma_index_list(?1) l, pragma_index_xinfo(l.name) i
    WHERE l.origin <> 'c' AND i.key AND upper(i.coll) <> 'BINARY'";

const DEFINITION: &str = "SELECT sql FROM sqlite_schema WHERE name = ?1 AND type = 'table'";

const PARTIAL_INDEXES: &str = "
    SELECT l.name, s.sql FROM pragma_index_list(?1) l JOIN sqlite_schema s ON s.name = l.name AND s.type = 'index' WHERE l.partial";

const FOREIGN_KEYS: &str = r#"
    SELECT id, "table", "from", "to", on_delete, on_update FROM pragma_foreign_key_list(?1) ORDER BY id DESC, seq"#;

fn rows<T>(connection: &Connection, text: &str, name: &str, read: impl FnMut(&Row) -> Result<T>) -> Result<Vec<T>> {
    connection.prepare(text)?.query_map([name], read)?.collect()
}

pub fn read(connection: &Connection) -> Result<Catalog> {
    let mut tables = Vec::new();
    for (mut table, is_without_rowid) in rows(connection, TABLES, SCHEMA, table)? {
        match add_columns(connection, &mut table, is_without_rowid) {
            Ok(()) => tables.push(table),
            // Skip a broken view (over a dropped table) or virtual table (whose module is not loaded).
            Err(_) if table.is_view => {}
            Err(error) => return Err(error),
        }
    }
    for position in 0..tables.len() {
        tables[position].foreign_keys = foreign_keys(connection, &tables[position], &tables)?;
    }
    add_view_sources(connection, &mut tables)?;
    Ok(Catalog {
        engine: "sqlite",
        name: SCHEMA.into(),
        default_schema: SCHEMA.into(),
        schemas: vec![SCHEMA.into()],
        ignores_case: true,
        is_loosely_typed: true,
        has_partial_indexes: true,
        has_booleans: true,
        tables,
    })
}

/// The sources of a virtual table stay unknown.
fn add_view_sources(connection: &Connection, tables: &mut [Table]) -> Result<()> {
    let copies = rows(connection, SHADOW_TABLES, SCHEMA, |row| row.get::<_, String>(0))?;
    let finder = SourceFinder::new(tables, copies.iter().map(String::as_str));
    for (name, definition) in rows(connection, VIEWS, "view", |row| <(String, String)>::try_from(row))? {
        if let Some(view) = tables.iter_mut().find(|table| table.name == name) {
            view.row_origin = finder.sources(&definition);
        }
    }
    Ok(())
}

fn table(row: &Row) -> Result<(Table, bool)> {
    let definition: String = row.get(2)?;
    let triggers: Option<String> = row.get(4)?;
    let table = Table {
        schema: SCHEMA.into(),
        name: row.get(0)?,
        is_view: row.get(1)?,
        row_origin: if row.get(1)? { RowOrigin::Unknown } else { RowOrigin::Itself },
        root_page: row.get(5)?,
        fingerprint: Fingerprint { columns: row.get(6)?, dependents: 0 },
        triggered_by: if triggers.is_some() { Op::ALL.into() } else { Vec::new() },
        update_triggers: triggers.unwrap_or_default(),
        has_unlisted_collations: definition.contains("COLLATE"),
        resolves_conflicts: one_line(&definition).contains("ON CONFLICT"),
        generated_ids: if definition.contains("AUTOINCREMENT") {
            GeneratedIds::Increasing
        } else {
            GeneratedIds::Reused
        },
        ..Table::default()
    };
    Ok((table, row.get(3)?))
}

fn one_line(sql: &str) -> String {
    sql.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn add_columns(connection: &Connection, table: &mut Table, is_without_rowid: bool) -> Result<()> {
    let unique = rows(connection, UNIQUE_COLUMNS, &table.name, |row| row.get::<_, Option<String>>(0))?;
    let mut key = Vec::new();
    for (column, key_position) in rows(connection, COLUMNS, &table.name, |row| column(row, &unique))? {
        if key_position > 0 {
            key.push((key_position, table.columns.len()));
        }
        table.columns.push(column);
    }
    for (name, collation) in rows(connection, KEY_COLLATIONS, &table.name, |row| <(String, String)>::try_from(row))? {
        if let Some(position) = table.column_position(&name) {
            table.columns[position].collation = Some(collation);
        }
    }
    key.sort_unstable();
    table.key = key.into_iter().map(|(_, column)| column).collect();
    if let [only] = table.key[..]
        && !is_without_rowid
        && table.columns[only].sql_type.eq_ignore_ascii_case("INTEGER")
    {
        let rowid = &mut table.columns[only];
        (rowid.is_nullable, rowid.has_default, rowid.is_serial) = (false, true, true);
    }
    table.insertion_order = (!is_without_rowid).then_some("_rowid_");
    table.indexes = rows(connection, PARTIAL_INDEXES, &table.name, |row| {
        let definition = one_line(&row.get::<_, String>(1)?).to_uppercase();
        let predicate = definition.split_once("WHERE ").map_or("", |(_, predicate)| predicate);
        Ok(ListedIndex { name: row.get(0)?, predicate: predicate.to_owned() })
    })?;
    add_value_uses(connection, table)
}

fn add_value_uses(connection: &Connection, table: &mut Table) -> Result<()> {
    let terms: Vec<(Option<String>, Option<String>)> =
        rows(connection, UNIQUE_TERMS, &table.name, |row| Ok((row.get(0)?, row.get(1)?)))?;
    for (name, statement) in terms {
        if let Some(column) = name.and_then(|name| table.column_position(&name)) {
            table.columns[column].value_use = Some(ValueUse::Unique);
        }
        let terms = Expression::parse(&statement.unwrap_or_default(), Bracket::Name).index_terms();
        terms.mark_columns(table, ValueUse::Unique);
    }
    if table.columns.iter().any(|column| column.is_computed) {
        for statement in rows(connection, DEFINITION, &table.name, |row| row.get::<_, String>(0))? {
            let generated = Vec::from_iter((0..table.columns.len()).filter(|&at| table.columns[at].is_computed));
            for (term, column) in Expression::parse(&statement, Bracket::Name).generated_terms().iter().zip(generated) {
                term.mark_generated_from(table, column);
            }
        }
    }
    Ok(())
}

fn column(row: &Row, unique: &[Option<String>]) -> Result<(Column, i64)> {
    let (name, declared): (String, String) = (row.get(0)?, row.get(1)?);
    let is_generated: bool = row.get(5)?;
    let column = Column {
        is_nullable: !row.get::<_, bool>(2)?,
        has_default: row.get::<_, bool>(3)? || is_generated,
        initial_sql: row.get::<_, Option<String>>(6)?.filter(|it| is_literal(it) && !it.eq_ignore_ascii_case("NULL")),
        default_sql: row.get::<_, Option<String>>(6)?.filter(|it| !it.eq_ignore_ascii_case("NULL")),
        value_use: row.get::<_, bool>(3)?.then_some(ValueUse::Default),
        is_writable: !is_generated,
        is_computed: is_generated,
        decodes_lossily: true,
        is_in_unique_key: unique.iter().any(|unique| unique.as_ref().is_none_or(|unique| *unique == name)),
        ..Column::new(&name, values::kind(&declared), &declared)
    };
    Ok((column, row.get(4)?))
}

struct KeyPart {
    id: i64,
    parent: String,
    from: String,
    to: Option<String>,
    on_delete: KeyAction,
    on_update: KeyAction,
}

/// Leaves out a foreign key whose parent table does not exist, which SQLite allows.
fn foreign_keys(connection: &Connection, child: &Table, tables: &[Table]) -> Result<Vec<ForeignKey>> {
    let parts = rows(connection, FOREIGN_KEYS, &child.name, |row| {
        let action = |index| {
            row.get::<_, String>(index).map(|action| match &*action {
                "CASCADE" => KeyAction::Cascade,
                "SET NULL" => KeyAction::SetNull,
                "SET DEFAULT" => KeyAction::SetDefault,
                _ => KeyAction::Restrict,
            })
        };
        Ok(KeyPart {
            id: row.get(0)?,
            parent: row.get(1)?,
            from: row.get(2)?,
            to: row.get(3)?,
            on_delete: action(4)?,
            on_update: action(5)?,
        })
    })?;
    let position =
        |table: &Table, name: &str| table.column_names().position(|column| column.eq_ignore_ascii_case(name));
    let key = |parts: &[KeyPart]| {
        let parent = tables.iter().position(|table| table.name.eq_ignore_ascii_case(&parts[0].parent))?;
        let referenced = |(place, part): (usize, &KeyPart)| match &part.to {
            Some(name) => position(&tables[parent], name),
            None => tables[parent].key.get(place).copied(),
        };
        Some(ForeignKey {
            columns: parts.iter().map(|part| position(child, &part.from)).collect::<Option<_>>()?,
            parent,
            referenced: parts.iter().enumerate().map(referenced).collect::<Option<_>>()?,
            on_delete: parts[0].on_delete,
            on_update: parts[0].on_update,
            enforcement: Enforcement::Optional,
        })
    };
    Ok(parts.chunk_by(|a, b| a.id == b.id).filter_map(key).collect())
}
