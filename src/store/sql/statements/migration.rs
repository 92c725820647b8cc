//! The statements by which `migrate` adds missing tables, columns and indexes.

use super::relay;
use crate::db::sql::{Dialect, Index, NewRows, Upsert, join, quote};
use crate::model::system_tables::change_sets::{DELTAS, TERMS};
use crate::model::system_tables::{
    ColumnType, FORMAT_VERSION, Location, MissingObject, SystemColumn, SystemIndex, SystemTables, full_index_columns,
};

pub fn statements<D: Dialect>(SystemTables { missing, .. }: &SystemTables) -> Vec<String> {
    let settings = D::BEFORE_MIGRATION.filter(|_| !missing.is_empty()).map(str::to_owned);
    settings.into_iter().chain(missing.iter().flat_map(|(location, object)| create::<D>(location, object))).collect()
}

fn create<D: Dialect>(location: &Location, object: &MissingObject) -> Vec<String> {
    let table = D::table(&location.schema, &location.name);
    let column =
        |column: &SystemColumn, is_indexed| format!("{} {}", quote(column.name), D::system_column(*column, is_indexed));
    let create_index = |index @ SystemIndex { columns, predicate, .. }: &SystemIndex, unbounded| {
        let name = &index.name(&location.name);
        let full_columns = full_index_columns(columns, predicate);
        let predicate = &D::predicate(predicate);
        D::create_index(&table, &Index { name, columns, predicate, full_columns, unbounded, is_user_table: false })
    };
    match object {
        MissingObject::Table(new) => {
            // The definition of a serial column already makes it the primary key.
            let has_key = new.columns.iter().any(|column| column.column_type == ColumnType::Serial);
            let key = (!has_key).then(|| format!("PRIMARY KEY ({})", new.key));
            let in_indexes = new.indexes.iter().flat_map(|index| full_index_columns(index.columns, index.predicate));
            let indexed = Vec::from_iter(new.key.split(", ").chain(in_indexes));
            let body = join(new.columns.iter().map(|it| column(it, indexed.contains(&it.name))).chain(key), ",\n    ");
            let create = D::create_table(&table, &format!("(\n    {body}\n)"));
            let is_unbounded = |it: &&SystemColumn| it.column_type == ColumnType::Json && !D::BOUNDS_INDEXED_JSON;
            let unbounded = || new.columns.iter().filter(is_unbounded).map(|it| it.name).collect();
            [create].into_iter().chain(new.indexes.iter().map(|index| create_index(index, unbounded()))).collect()
        }
        MissingObject::Columns(new) => {
            let added = new.iter().map(|it| format!("ALTER TABLE {table} {} {}", D::ADD_COLUMN, column(it, false)));
            let counts_rows = location.name == TERMS.name && new.iter().any(|it| it.name == "row_count");
            let deltas = D::table(&location.schema, DELTAS.name);
            let count = format!("SELECT count(*) FROM {deltas} d WHERE d.change_set_id = t.change_set_id");
            added
                .chain(counts_rows.then(|| D::update("t", &format!("{table} AS t"), &format!("row_count = ({count})"))))
                .collect()
        }
        MissingObject::Index(index, existing) => vec![create_index(index, existing.unbounded_columns())],
        MissingObject::Relay(polled, object) => relay::create::<D>(polled, *object),
        MissingObject::FormatVersion => {
            let rows = NewRows::One(&FORMAT_VERSION.to_string());
            vec![D::upsert(&Upsert { table: &table, key: "version", columns: "version", rows, changes: None })]
        }
    }
}
