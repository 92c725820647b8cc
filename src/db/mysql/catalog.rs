//! Builds the `Catalog` from a `Listing` of `information_schema`.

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
    Catalog, Column, Enforcement, ForeignKey, KeyAction, ListedIndex, RowOrigin, Table, UnseenCascade, ValueUse,
    is_literal,
};
use crate::value::Kind;

/// Storage engines whose tables expose the rows of other tables.
const PROXY_ENGINES: [&str; 4] = ["MRG_MyISAM", "FEDERATED", "CONNECT", "SPIDER"];

/// Reads the current definition of one table, without its foreign keys.
pub async fn read_table(session: &mut Session, schema: &str, name: &str) -> Result<Option<Table>> {
    let listing = Listing::read_matching(session, |it, _| it == schema, Some(name)).await?;
    Ok(build(&listing).tables.into_iter().find(|table| table.name == name))
}

pub fn build(listing: &Listing) -> Catalog {
    let mut builder = Builder { listing, tables: Vec::new(), positions: HashMap::new() };
    for schema in &listing.schemas {
        for row in schema.tables.iter().filter(|row| text(&row[1]) != "SEQUENCE") {
            builder.add_table(schema, row);
        }
        builder.add_rows(schema, &schema.columns, Builder::add_column);
        builder.add_rows(schema, &schema.columns, Builder::add_sources);
        builder.add_rows(schema, &schema.indexes, Builder::add_index_part);
        builder.add_rows(schema, &schema.triggers, Builder::add_trigger);
        builder.add_rows(schema, &schema.json_checks, Builder::add_check);
        builder.add_rows(schema, &schema.key_columns, Builder::add_reference);
    }
    for schema in &listing.schemas {
        for parts in schema.key_columns.chunk_by(|a, b| a[..2] == b[..2]) {
            builder.add_foreign_key(schema, parts);
        }
    }
    for schema in &listing.schemas {
        builder.add_rows(schema, schema.cascades.as_deref().unwrap_or_default(), Builder::add_cascade);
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

/// Treats a `tinyint(1)` in a primary or foreign key as an integer rather than a boolean.
fn treat_as_integer(column: &mut Column) {
    if column.sql_type == "tinyint" {
        column.kind = Kind::Int;
    }
}

type AddRow<'a> = fn(&mut Builder<'a>, &'a Schema, &'a [Option<String>]) -> Option<()>;

struct Builder<'a> {
    listing: &'a Listing,
    tables: Vec<Table>,
    positions: HashMap<(&'a str, &'a str), usize>,
}

/// Each `add_` method ignores a row whose table is not listed.
impl<'a> Builder<'a> {
    fn table(&mut self, schema: &'a Schema, row: &'a [Option<String>]) -> Option<&mut Table> {
        self.positions.get(&(&*schema.name, text(&row[0]))).map(|&position| &mut self.tables[position])
    }

    fn add_rows(&mut self, schema: &'a Schema, rows: &'a [Vec<Option<String>>], add: AddRow<'a>) {
        for row in rows {
            add(self, schema, row);
        }
    }

    fn add_table(&mut self, schema: &'a Schema, row: &'a [Option<String>]) {
        let name = text(&row[0]);
        let is_view = text(&row[1]).ends_with("VIEW");
        let has_transactions = is_view || self.listing.engines.iter().any(|engine| engine[0] == row[2]);
        let fix = || format!("run `ALTER TABLE {} ENGINE = InnoDB`", portable_name(&schema.name, name));
        let is_proxy = PROXY_ENGINES.iter().any(|engine| engine.eq_ignore_ascii_case(text(&row[2])));
        let unknown_cascade = UnseenCascade::Possible("grant the user PROCESS, with which it can tell");
        self.positions.insert((&schema.name, name), self.tables.len());
        let mut table = Table {
            schema: schema.name.clone(),
            name: name.to_owned(),
            is_view,
            row_origin: if is_view || is_proxy { RowOrigin::Unknown } else { RowOrigin::Itself },
            lacks_transactions: (!has_transactions).then(fix),
            // If some triggers are hidden from the user, assume that every operation has one.
            triggered_by: if schema.sees_all_triggers { Vec::new() } else { vec![Op::Insert, Op::Update, Op::Delete] },
            is_inaccessible: true,
            is_clustered: true,
            has_unlisted_columns: schema.partly_listed.iter().any(|it| it == name),
            unseen_cascade: schema.cascades.is_none().then_some(unknown_cascade),
            lacks_row_access: Some("grant the user SELECT and UPDATE on it"),
            ..Table::default()
        };
        table.fingerprint = fingerprint::from_listing(schema, &table);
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
        table.is_inaccessible &= !may("select") && !may("insert");
        table.lacks_row_access.take_if(|_| may("select") && may("update"));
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
        // Outside the Unicode character sets, some bytes have no Unicode equivalent.
        column.decodes_lossily = column.kind == Kind::Text && charset(&column).is_some_and(|it| !it.starts_with("utf"));
        table.columns.push(column);
        Some(())
    }

    fn add_sources(&mut self, schema: &'a Schema, row: &'a [Option<String>]) -> Option<()> {
        let expression = self.expression(row, 10)?;
        let table = self.table(schema, row)?;
        expression.mark_generated_from(table, table.column_position(text(&row[2]))?);
        Some(())
    }

    /// Parses the expression in cell `at`. Returns `None` if that cell is missing or NULL.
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
        let (table, [_, index, ordinal, column, non_unique, _]) = (self.table(schema, row)?, row) else { return None };
        let position = table.column_names().position(|name| name == text(column));
        if let Some(at) = position.filter(|_| text(non_unique) == "0") {
            table.columns[at].value_use = Some(ValueUse::Unique);
        }
        // MariaDB adds the `ROW END` column to the primary key of a system-versioned table.
        let is_row_end = |it: &Vec<_>| it[0] == row[0] && it[2] == *column && text(&it[7]).starts_with("ROW END");
        let is_period_end =
            position.is_some_and(|at| table.columns[at].is_computed) && schema.columns.iter().any(is_row_end);
        // An index part that is an expression may involve any column.
        for (_, column) in table.columns.iter_mut().enumerate().filter(|(at, _)| position.is_none_or(|it| it == *at)) {
            column.is_in_unique_key |= text(non_unique) == "0";
        }
        match (text(index), text(ordinal)) {
            // Part of the key is hidden from the user, so treat the table as having no key.
            ("PRIMARY", _)
                if table.has_unlisted_columns
                    && (position.is_none() || text(ordinal) != format!("{:02}", table.key.len() + 1)) =>
            {
                table.key.clear()
            }
            ("PRIMARY", _) if is_period_end => {}
            ("PRIMARY", _) => {
                table.key.push(position?);
                treat_as_integer(&mut table.columns[position?]);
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
        (column.kind, column.sql_type, column.decodes_lossily) = (Kind::Json, "json".into(), true);
        Some(())
    }

    fn add_reference(&mut self, schema: &'a Schema, row: &'a [Option<String>]) -> Option<()> {
        self.table(schema, row)?.columns.iter_mut().find(|column| column.name == text(&row[3])).map(treat_as_integer)
    }

    fn add_cascade(&mut self, schema: &'a Schema, row: &'a [Option<String>]) -> Option<()> {
        let parent = *self.positions.get(&(&*schema.name, text(&row[0])))?;
        let child = (text(&row[1]), text(&row[2]));
        let references_parent = |at: &usize| self.tables[*at].foreign_keys.iter().any(|key| key.parent == parent);
        if !self.positions.get(&child).is_some_and(references_parent) {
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
            _ => KeyAction::Restrict,
        };
        let child = *self.positions.get(&(&*schema.name, text(&first[0])))?;
        let Some(&parent) = self.positions.get(&(text(&first[4]), text(&first[5]))) else {
            if [action(2), action(3)] != [KeyAction::Restrict; 2] {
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
        let referenced = columns(parent, 6)?;
        let columns = columns(child, 3)?;
        let enforcement = Enforcement::Optional;
        let key = ForeignKey { columns, parent, referenced, on_delete: action(2), on_update: action(3), enforcement };
        if !self.tables[child].foreign_keys.contains(&key) {
            self.tables[child].foreign_keys.push(key);
        }
        Some(())
    }
}

/// Returns a table's name for the SQL of a suggested fix, quoted so that it works under any `sql_mode`.
pub fn portable_name(schema: &str, name: &str) -> String {
    let is_plain = |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let part = |name: &str| if is_plain(name) { name.to_owned() } else { backquoted(name) };
    format!("{}.{}", part(schema), part(name))
}

pub fn backquoted(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}
