//! Builds the `Catalog` from a `Listing` of SQL Server's catalog views.

use std::collections::HashMap;

use super::listing::{Listing, number, starting_with, text};
use super::types;
use crate::db::expression::{Bracket, Expression};
use crate::db::sql::SourceFinder;
use crate::event::Op;
use crate::model::catalog::{
    Catalog, Column, Enforcement, Fingerprint, ForeignKey, KeyAction, ListedIndex, RowOrigin, Table, UnseenCascade,
    ValueUse, digest, is_literal,
};
use crate::value::{Kind, Row, Value};

pub fn build(listing: &Listing) -> Catalog {
    let database = listing.database.first().cloned().unwrap_or(vec![Value::Null; 4]);
    let is_served = |row: &&Row| starting_with(&listing.ledger_copies, &[number(row, 0)]).is_empty();
    let mut builder = Builder {
        listing,
        sees_all: number(&database, 2) == 1,
        may_unmask: number(&database, 3) == 1,
        types: listing.types.iter().map(|row| (number(row, 0), row)).collect(),
        table_rows: Vec::from_iter(listing.tables.iter().filter(is_served)),
        tables: Vec::new(),
        table_positions: HashMap::new(),
        column_positions: HashMap::new(),
    };
    for row in listing.tables.iter().filter(is_served) {
        builder.add_table(row);
    }
    builder.add_rows(&listing.columns, Builder::add_column);
    builder.add_rows(&listing.defaults, Builder::add_default);
    assume_all_sources(&mut builder.tables);
    builder.add_rows(&listing.computed, Builder::add_sources);
    builder.add_rows(&listing.checks, Builder::add_check);
    builder.add_rows(&listing.indexes, Builder::add_index);
    builder.add_rows(&listing.foreign_keys, Builder::add_foreign_key);
    builder.add_rows(&listing.triggers, Builder::add_trigger);
    builder.add_view_sources(&text(&database, 0));
    for table in &mut builder.tables {
        table.lock_column = spare_column(table);
    }
    Catalog {
        engine: "sqlserver",
        name: text(&database, 0),
        default_schema: text(&database, 1),
        schemas: listing.schemas.iter().map(|row| text(row, 0)).collect(),
        ignores_case: true,
        is_loosely_typed: false,
        has_partial_indexes: true,
        has_booleans: false,
        tables: builder.tables,
    }
}

/// A view whose definition contains one of these words reads system views or another server.
const OPAQUE_WORDS: [&str; 4] = ["sys", "openquery", "openrowset", "opendatasource"];

/// Returns whether a name of three or more parts begins with something other than the `local` schemas and database.
fn names_another_database(definition: &str, local: &[String]) -> bool {
    let compact = Vec::from_iter(definition.split('.').map(str::trim)).join(".").replace(['[', ']', '"'], "");
    compact.split(|it: char| !it.is_alphanumeric() && !"_.".contains(it)).any(|name| {
        let parts = Vec::from_iter(name.split('.'));
        parts.len() >= 3 && !local.iter().any(|own| own.eq_ignore_ascii_case(parts[0]))
    })
}

fn spare_column(table: &Table) -> Option<String> {
    let update_has_effects =
        table.has_trigger(Op::Update) || table.columns.iter().any(|column| column.changes_on_write);
    let is_spare = |column: &&Column| column.is_writable && !column.is_in_unique_key && !update_has_effects;
    Some(table.columns.iter().filter(is_spare).min_by_key(|column| column.is_unbounded)?.name.clone())
}

struct Builder<'a> {
    listing: &'a Listing,
    sees_all: bool,
    may_unmask: bool,
    types: HashMap<i64, &'a Row>,
    /// The listing's row for each of `tables`.
    table_rows: Vec<&'a Row>,
    tables: Vec<Table>,
    table_positions: HashMap<i64, usize>,
    /// Keyed by table id and column id.
    column_positions: HashMap<[i64; 2], usize>,
}

/// Each `add_` method ignores a row whose table is not listed.
impl Builder<'_> {
    fn table(&mut self, row: &Row) -> Option<&mut Table> {
        self.table_positions.get(&number(row, 0)).map(|&position| &mut self.tables[position])
    }

    fn column(&mut self, row: &Row) -> Option<&mut Column> {
        let position = *self.column_positions.get(&[number(row, 0), number(row, 1)])?;
        self.table(row).map(|table| &mut table.columns[position])
    }

    fn add_rows(&mut self, rows: &[Row], add: fn(&mut Self, &Row) -> Option<()>) {
        for row in rows {
            add(self, row);
        }
    }

    fn add_table(&mut self, row: &Row) {
        let [id, is_view, may_read, may_insert, may_update] = [0, 3, 4, 5, 6].map(|at| number(row, at));
        let may_read = may_read == 1 || !starting_with(&self.listing.readable_columns, &[id]).is_empty();
        let is_filtered = !starting_with(&self.listing.filtered_tables, &[id]).is_empty();
        let definition = starting_with(&self.listing.definitions, &[id]);
        self.table_positions.insert(id, self.tables.len());
        self.tables.push(Table {
            schema: text(row, 1),
            name: text(row, 2),
            object_id: Some(id),
            fingerprint: Fingerprint { columns: digest(definition), dependents: 0 },
            refuses_inserts: (may_insert != 1).then_some("grant the user INSERT on it"),
            is_view: is_view == 1,
            row_origin: if is_view == 1 { RowOrigin::Unknown } else { RowOrigin::Itself },
            has_row_security: is_filtered,
            is_inaccessible: !may_read && may_insert != 1,
            lacks_row_access: match (may_read && may_update == 1, is_filtered) {
                (false, _) => Some("grant the user SELECT and UPDATE on it"),
                (true, true) => Some("its security policy may hide rows: drop it, or guard the table by rules instead"),
                (true, false) => None,
            },
            unseen_cascade: (!self.sees_all)
                .then_some(UnseenCascade::Possible("grant the user VIEW DEFINITION, with which it can tell")),
            is_clustered: true,
            ..Table::default()
        });
    }

    /// A view's sources stay unknown if the user cannot list every object that the view might read.
    fn add_view_sources(&mut self, database: &str) {
        let Listing { views, readable_objects, schemas, .. } = self.listing;
        let unlisted = readable_objects.iter().filter(|row| !self.table_positions.contains_key(&number(row, 0)));
        let unlisted = Vec::from_iter(unlisted.map(|row| text(row, 1)));
        let finder = SourceFinder::new(&self.tables, unlisted.iter().map(String::as_str).chain(OPAQUE_WORDS));
        let local = Vec::from_iter(schemas.iter().map(|row| text(row, 0)).chain([database.to_owned()]));
        for row in views {
            let definition = text(row, 1);
            if self.sees_all
                && !names_another_database(&definition, &local)
                && let Some(view) = self.table(row)
            {
                view.row_origin = finder.sources(&definition);
            }
        }
    }

    fn add_column(&mut self, row: &Row) -> Option<()> {
        let ids @ [table, _] = [number(row, 0), number(row, 1)];
        let position = *self.table_positions.get(&table)?;
        let declared = self.types.get(&number(row, 3));
        let base = declared.filter(|it| number(it, 3) == 1).and_then(|alias| self.types.get(&number(alias, 2)));
        // An alias type is not listed if the user has no permission on it.
        let sql_type = base.or(declared).map_or("sql_variant".into(), |it| text(it, 1));
        let typed = types::column(&text(row, 2), &sql_type, number(row, 4), number(row, 5));

        let [is_nullable, is_identity, is_computed, is_period, has_default, is_masked, is_encrypted] =
            [7, 8, 9, 10, 11, 12, 13].map(|at| number(row, at) != 0);
        let is_computed = is_computed || is_period || typed.is_computed;
        let may_read = number(self.table_rows[position], 4) == 1
            || !starting_with(&self.listing.readable_columns, &ids).is_empty();
        if is_identity && number(self.table_rows[position], 7) != 1 {
            self.tables[position].refuses_inserts = Some("grant the user ALTER on it, which `IDENTITY_INSERT` takes");
        }
        let is_identifier = |name: &String| name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
        let column = Column {
            number: i16::try_from(number(row, 1)).ok(),
            collation: row[6].clone().into_text().filter(is_identifier),
            is_nullable,
            has_default: has_default || is_identity || is_computed,
            value_use: has_default.then_some(ValueUse::Default),
            is_serial: is_identity,
            is_computed,
            changes_on_write: is_period || typed.changes_on_write,
            is_writable: !is_computed && !is_identity && !is_encrypted,
            // A masked column counts as unreadable, because an undo would store the mask in place of the value.
            is_readable: typed.is_readable && may_read && !is_encrypted && (self.may_unmask || !is_masked),
            ..typed
        };
        self.column_positions.insert(ids, self.tables[position].columns.len());
        self.tables[position].columns.push(column);
        Some(())
    }

    fn add_sources(&mut self, row: &Row) -> Option<()> {
        let column = *self.column_positions.get(&[number(row, 0), number(row, 1)])?;
        let definition = Some(text(row, 2)).filter(|it| !it.is_empty())?;
        Expression::parse(&definition, Bracket::Name).mark_generated_from(self.table(row)?, column);
        Some(())
    }

    fn add_default(&mut self, row: &Row) -> Option<()> {
        let definition = text(row, 2).to_lowercase();
        let is_serial =
            ["next value for ", "nextval("].iter().any(|it| definition.trim_start_matches('(').starts_with(it));
        let column = self.column(row)?;
        column.is_serial = is_serial;
        if Expression::parse(&definition, Bracket::Name).is_null() {
            column.value_use = None;
        } else {
            column.default_sql = Some(text(row, 2)).filter(|it| !it.is_empty());
        }
        // Existing rows get NULL in a new nullable column, whatever its default.
        column.initial_sql = Some(text(row, 2)).filter(|it| !column.is_nullable && !it.is_empty() && is_literal(it));
        Some(())
    }

    /// Treats a text column with an `ISJSON` check constraint as JSON.
    fn add_check(&mut self, row: &Row) -> Option<()> {
        let is_json = text(row, 2).to_lowercase().contains("isjson(");
        let column = self.column(row).filter(|column| is_json && column.kind == Kind::Text)?;
        (column.kind, column.decodes_lossily) = (Kind::Json, true);
        Some(())
    }

    fn add_index(&mut self, row: &Row) -> Option<()> {
        let [id, index, is_primary, is_unique] = [0, 1, 3, 4].map(|at| number(row, at));
        let parts = starting_with(&self.listing.index_columns, &[id, index]).iter().filter(|part| number(part, 3) > 0);
        let columns = parts.map(|part| self.column_positions.get(&[id, number(part, 2)]).copied());
        let columns = columns.collect::<Option<Vec<_>>>()?;
        let filter = row[5].clone().into_text();
        let table = self.table(row)?;
        table.resolves_conflicts |= number(row, 6) == 1;
        let is_derived = filter.is_some() || columns.iter().any(|&at| table.columns[at].is_computed);
        for (position, column) in table.columns.iter_mut().enumerate() {
            column.is_in_unique_key |= is_unique == 1 && (is_derived || columns.contains(&position));
        }
        if is_unique == 1 {
            Expression::parse(filter.as_deref().unwrap_or_default(), Bracket::Name)
                .mark_columns(table, ValueUse::Unique);
            for &column in &columns {
                table.columns[column].value_use = Some(ValueUse::Unique);
            }
        }
        if is_primary == 1 {
            table.key = columns;
        } else {
            let predicate = filter.or(columns.first().map(|&first| table.columns[first].name.clone()))?;
            table.indexes.push(ListedIndex { name: text(row, 2), predicate });
        }
        Some(())
    }

    fn add_foreign_key(&mut self, row: &Row) -> Option<()> {
        let [child, key, parent] = [0, 1, 2].map(|at| number(row, at));
        let [on_delete, on_update] = [3, 4].map(|at| match number(row, at) {
            1 => KeyAction::Cascade,
            2 => KeyAction::SetNull,
            3 => KeyAction::SetDefault,
            _ => KeyAction::Restrict,
        });
        let parts = starting_with(&self.listing.key_columns, &[key]);
        let columns = |table: i64, at: usize| -> Option<Vec<_>> {
            parts.iter().map(|part| self.column_positions.get(&[table, number(part, at)]).copied()).collect()
        };
        let referenced = columns(parent, 2)?;
        let columns = columns(child, 1).filter(|it| !it.is_empty())?;
        let parent = *self.table_positions.get(&parent)?;
        let key = ForeignKey { columns, parent, referenced, on_delete, on_update, enforcement: Enforcement::Optional };
        self.table(row).filter(|table| !table.foreign_keys.contains(&key))?.foreign_keys.push(key);
        Some(())
    }

    fn add_trigger(&mut self, row: &Row) -> Option<()> {
        let op = Op::ALL.into_iter().find(|op| text(row, 1).eq_ignore_ascii_case(op.as_str()))?;
        let table = self.table(row)?;
        table.triggered_by.push(op);
        if op == Op::Insert && number(row, 2) == 1 {
            table.intercepts_inserts = true;
            table.refuses_inserts = Some("replace its `INSTEAD OF INSERT` trigger with an `AFTER` trigger");
        }
        Some(())
    }
}

/// Assumes that each computed column uses every column, until its definition says otherwise. A column set has no
/// definition, and seeing that of a computed column takes `VIEW DEFINITION`.
fn assume_all_sources(tables: &mut [Table]) {
    for table in tables {
        let all = 0..table.columns.len();
        for column in table.columns.iter_mut().filter(|column| column.is_computed && !column.changes_on_write) {
            column.computed_from = all.clone().collect();
        }
    }
}
