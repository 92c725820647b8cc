//! Makes a catalog of a listing.

use std::collections::HashMap;

use super::connection::Flavour;
use super::dialect::charset;
use super::listing::{Listing, Schema, text};
use super::session::Session;
use super::values::quoted;
use super::{fingerprint, types, views};
use crate::db::expression::{Bracket, Expression};
use crate::error::Result;
use crate::event::Op;
use crate::model::catalog::{
    Catalog, Column, Enforcement, ForeignKey, KeyAction, ListedIndex, Sources, Table, UnseenCascade, ValueUse,
    is_literal,
};
use crate::value::Kind;

/// Their tables show the rows of other tables.
const BORROWING_ENGINES: [&str; 4] = ["MRG_MyISAM", "FEDERATED", "CONNECT", "SPIDER"];

/// One table as it is now, without its foreign keys.
pub async fn table(session: &mut Session, schema: &str, name: &str) -> Result<Option<Table>> {
    let listing = Listing::of(session, |it, _| it == schema, Some(name)).await?;
    Ok(of(&listing).tables.into_iter().find(|table| table.name == name))
}

pub fn of(listing: &Listing) -> Catalog {
    let mut builder = Builder { listing, tables: Vec::new(), positions: HashMap::new() };
    for schema in &listing.schemas {
        schema.tables.iter().filter(|row| text(&row[1]) != "SEQUENCE").for_each(|row| builder.add_table(schema, row));
        schema.columns.iter().for_each(|row| _ = builder.add_column(schema, row));
        schema.columns.iter().for_each(|row| _ = builder.add_sources(schema, row));
        schema.indexes.iter().for_each(|row| _ = builder.add_index_part(schema, row));
        schema.triggers.iter().for_each(|row| _ = builder.add_trigger(schema, row));
        schema.json_checks.iter().for_each(|row| _ = builder.add_check(schema, row));
        schema.key_columns.iter().for_each(|row| _ = builder.add_reference(schema, row));
    }
    for schema in &listing.schemas {
        schema
            .key_columns
            .chunk_by(|a, b| a[..2] == b[..2])
            .for_each(|parts| _ = builder.add_foreign_key(schema, parts));
    }
    for schema in &listing.schemas {
        schema.cascades.iter().flatten().for_each(|row| _ = builder.add_cascade(schema, row));
    }
    views::add_sources(listing, &mut builder.tables);
    let default = listing.names.first().map_or("", |row| text(&row[1]));
    let spellings = listing.schemas.iter().map(|it| &*it.name).filter(|it| it.eq_ignore_ascii_case(default));
    let default = spellings.min_by_key(|it| *it != default).unwrap_or(default);
    Catalog {
        engine: "mysql",
        name: default.to_owned(),
        default_schema: default.to_owned(),
        schemas: listing.names.iter().map(|row| text(&row[0]).to_owned()).collect(),
        ignores_case: true,
        is_loosely_typed: false,
        has_partial_indexes: false,
        has_booleans: true,
        tables: builder.tables,
    }
}

/// A `tinyint(1)` that names a row is no boolean.
fn make_identifying(column: &mut Column) {
    if column.sql_type == "tinyint" {
        column.kind = Kind::Int;
    }
}

struct Builder<'a> {
    listing: &'a Listing,
    tables: Vec<Table>,
    positions: HashMap<(&'a str, &'a str), usize>,
}

/// Each `add_` passes over a row about a table that is not listed.
impl<'a> Builder<'a> {
    fn table(&mut self, schema: &'a Schema, row: &'a [Option<String>]) -> Option<&mut Table> {
        self.positions.get(&(&*schema.name, text(&row[0]))).map(|&position| &mut self.tables[position])
    }

    fn add_table(&mut self, schema: &'a Schema, row: &'a [Option<String>]) {
        let name = text(&row[0]);
        let is_view = text(&row[1]).ends_with("VIEW");
        let has_transactions = is_view || self.listing.engines.iter().any(|engine| engine[0] == row[2]);
        let remedy = || format!("run `ALTER TABLE {} ENGINE = InnoDB`", for_people(&schema.name, name));
        let is_borrowed = BORROWING_ENGINES.iter().any(|engine| engine.eq_ignore_ascii_case(text(&row[2])));
        self.positions.insert((&schema.name, name), self.tables.len());
        let mut table = Table {
            schema: schema.name.clone(),
            name: name.to_owned(),
            is_view,
            sources: if is_view || is_borrowed { Sources::Unknown } else { Sources::Itself },
            lacks_transactions: (!has_transactions).then(remedy),
            // Those that the user cannot see may be anywhere.
            triggered_by: if schema.sees_all_triggers { Vec::new() } else { vec![Op::Insert, Op::Update, Op::Delete] },
            is_off_limits: true,
            is_clustered: true,
            has_unlisted_columns: schema.partly_listed.iter().any(|it| it == name),
            unseen_cascade: schema
                .cascades
                .is_none()
                .then_some(UnseenCascade::Possible("grant the user PROCESS, with which it can tell")),
            blind_spot: Some("grant the user SELECT and UPDATE on it"),
            ..Table::default()
        };
        table.fingerprint = fingerprint::listed(schema, &table);
        self.tables.push(table);
    }

    fn add_column(&mut self, schema: &'a Schema, row: &'a [Option<String>]) -> Option<()> {
        let [_, _, name, declared, comment, nullable, default, extra, collation, privileges, _] = row else {
            return None;
        };
        let flavour = self.listing.flavour;
        let table = self.table(schema, row)?;
        let extra = text(extra);
        let default_sql = default.as_deref().and_then(|default| match flavour {
            Flavour::Mariadb => (default != "NULL").then(|| default.to_owned()),
            Flavour::Mysql if extra.contains("DEFAULT_GENERATED") => Some(format!("({})", default.replace("\\'", "'"))),
            Flavour::Mysql => Some(quoted(default)),
        });
        let is_serial = extra.contains("auto_increment");
        let is_computed = extra.contains(" GENERATED");
        let may = |privilege| text(privileges).contains(privilege);
        table.is_off_limits &= !may("select") && !may("insert");
        table.blind_spot.take_if(|_| may("select") && may("update"));
        if !is_computed && !may("insert") {
            table.refuses_inserts = Some("grant the user INSERT on it");
        }
        let mut column = Column {
            initial_sql: default_sql.clone().filter(|it| is_literal(it)),
            collation: collation.clone(),
            is_nullable: text(nullable) == "YES",
            has_default: default_sql.is_some() || is_serial || is_computed,
            value_use: default_sql.is_some().then_some(ValueUse::Default),
            default_sql,
            is_serial,
            is_computed,
            is_writable: !is_computed,
            is_readable: may("select"),
            has_update_default: extra.to_ascii_lowercase().contains("on update"),
            ..types::column(text(name), text(declared), text(comment))
        };
        // Not every byte has a character in Unicode.
        column.has_native_forms =
            column.kind == Kind::Text && charset(&column).is_some_and(|it| !it.starts_with("utf"));
        table.columns.push(column);
        Some(())
    }

    fn add_sources(&mut self, schema: &'a Schema, row: &'a [Option<String>]) -> Option<()> {
        let expression = self.expression(row, 10)?;
        let table = self.table(schema, row)?;
        expression.mark_sources_of(table, table.column_position(text(&row[2]))?);
        Some(())
    }

    /// The one in the cell `at`, if the row has one.
    fn expression(&self, row: &[Option<String>], at: usize) -> Option<Expression> {
        let sql = row.get(at)?.as_deref()?;
        // Quotes inside strings are escaped by backslashes, and MySQL escapes the whole text once more.
        let sql = match self.listing.flavour {
            Flavour::Mariadb => sql.replace(r"\\", "").replace(r"\'", ""),
            Flavour::Mysql => sql.replace(r"\\\\", "").replace(r"\\\'", ""),
        };
        Some(Expression::parse(&sql, Bracket::Subscript))
    }

    fn add_index_part(&mut self, schema: &'a Schema, row: &'a [Option<String>]) -> Option<()> {
        if text(row.get(4)?) == "0"
            && let Some(expression) = self.expression(row, 5)
        {
            expression.mark_columns(self.table(schema, row)?, ValueUse::Unique);
        }
        let (table, [_, index, place, column, non_unique, _]) = (self.table(schema, row)?, row) else { return None };
        let position = table.column_names().position(|name| name == text(column));
        if let Some(at) = position.filter(|_| text(non_unique) == "0") {
            table.columns[at].value_use = Some(ValueUse::Unique);
        }
        // MariaDB adds it to the key of a system-versioned table.
        let is_period_end = position.is_some_and(|at| table.columns[at].is_computed)
            && schema
                .columns
                .iter()
                .any(|it| it[0] == row[0] && it[2] == *column && text(&it[7]).starts_with("ROW END"));
        // A part that is an expression may be over any column.
        for (_, column) in table.columns.iter_mut().enumerate().filter(|(at, _)| position.is_none_or(|it| it == *at)) {
            column.is_contested |= text(non_unique) == "0";
        }
        match (text(index), text(place)) {
            // Some of the key may be missing from the list.
            ("PRIMARY", _)
                if table.has_unlisted_columns
                    && (position.is_none() || text(place) != format!("{:02}", table.key.len() + 1)) =>
            {
                table.key.clear()
            }
            ("PRIMARY", _) if is_period_end => {}
            ("PRIMARY", _) => {
                table.key.push(position?);
                make_identifying(&mut table.columns[position?]);
            }
            (name, "01") => table.indexes.push(ListedIndex { name: name.into(), predicate: text(column).into() }),
            _ => {}
        }
        Some(())
    }

    fn add_trigger(&mut self, schema: &'a Schema, row: &'a [Option<String>]) -> Option<()> {
        let ops = [Op::Insert, Op::Update, Op::Delete].into_iter();
        let events = text(&row[1]).to_lowercase();
        let table = self.table(schema, row)?;
        table.triggered_by.extend(ops.filter(|op| events.contains(op.as_str())));
        if events.contains(Op::Update.as_str()) {
            table.update_triggers += &format!("{} ", text(&row[2]).to_lowercase());
        }
        Some(())
    }

    fn add_check(&mut self, schema: &'a Schema, row: &'a [Option<String>]) -> Option<()> {
        let name = text(&row[1]).strip_prefix("json_valid(")?.strip_suffix(')')?.trim_matches(['`', '"']);
        let column = self.table(schema, row)?.columns.iter_mut().find(|it| it.name == name && it.kind == Kind::Text)?;
        (column.kind, column.sql_type, column.has_native_forms) = (Kind::Json, "json".into(), true);
        Some(())
    }

    fn add_reference(&mut self, schema: &'a Schema, row: &'a [Option<String>]) -> Option<()> {
        self.table(schema, row)?.columns.iter_mut().find(|column| column.name == text(&row[3])).map(make_identifying)
    }

    fn add_cascade(&mut self, schema: &'a Schema, row: &'a [Option<String>]) -> Option<()> {
        let parent = *self.positions.get(&(&*schema.name, text(&row[0])))?;
        let child = (text(&row[1]), text(&row[2]));
        let is_seen = self
            .positions
            .get(&child)
            .is_some_and(|at| self.tables[*at].foreign_keys.iter().any(|key| key.parent == parent));
        if !is_seen {
            self.tables[parent].unseen_cascade = Some(UnseenCascade::To(format!("{}.{}", child.0, child.1)));
        }
        Some(())
    }

    fn add_foreign_key(&mut self, schema: &'a Schema, parts: &'a [Vec<Option<String>>]) -> Option<()> {
        let first = parts.first()?;
        let actions = &schema.key_actions[schema.key_actions.binary_search_by(|row| row[..2].cmp(&first[..2])).ok()?];
        let action = |at: usize| match text(&actions[at]) {
            "CASCADE" => KeyAction::Cascade,
            "SET NULL" => KeyAction::SetNull,
            _ => KeyAction::Refuse,
        };
        let child = *self.positions.get(&(&*schema.name, text(&first[0])))?;
        let Some(&parent) = self.positions.get(&(text(&first[4]), text(&first[5]))) else {
            if [action(2), action(3)] != [KeyAction::Refuse; 2] {
                self.tables[child].unlisted_parent = Some(format!("{}.{}", text(&first[4]), text(&first[5])));
            }
            return None;
        };
        let columns = |table: usize, at: usize| {
            let position = |part: &Vec<_>| {
                self.tables[table].column_names().position(|it| it.eq_ignore_ascii_case(text(&part[at])))
            };
            parts.iter().map(position).collect::<Option<_>>()
        };
        let (columns, referenced) = (columns(child, 3)?, columns(parent, 6)?);
        let key = ForeignKey {
            columns,
            parent,
            referenced,
            on_delete: action(2),
            on_update: action(3),
            enforcement: Enforcement::Optional,
        };
        if !self.tables[child].foreign_keys.contains(&key) {
            self.tables[child].foreign_keys.push(key);
        }
        Some(())
    }
}

/// A table's name for a statement in a hint, which may be run under any `sql_mode`.
pub fn for_people(schema: &str, name: &str) -> String {
    let part = |name: &str| match name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        true => name.to_owned(),
        false => format!("`{}`", name.replace('`', "``")),
    };
    format!("{}.{}", part(schema), part(name))
}
