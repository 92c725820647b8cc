//! The statements that add what the stores lack.

use super::relay;
use crate::db::sql::{Dialect, Index, NewRows, Upsert, join, quote};
use crate::model::system_tables::{
    ColumnType, FORMAT_VERSION, Location, MissingObject, SystemColumn, SystemIndex, SystemTables, full_index_columns,
};

pub fn statements<D: Dialect>(system_tables: &SystemTables) -> Vec<String> {
    let first = D::BEFORE_MIGRATION.filter(|_| !system_tables.missing.is_empty()).map(str::to_owned);
    first.into_iter().chain(system_tables.missing.iter().flat_map(|(place, gap)| closing::<D>(place, gap))).collect()
}

fn closing<D: Dialect>(place: &Location, gap: &MissingObject) -> Vec<String> {
    let table = D::table(&place.schema, &place.name);
    let column =
        |column: &SystemColumn, is_indexed| format!("{} {}", quote(column.name), D::system_column(*column, is_indexed));
    let create_index = |index @ SystemIndex { columns, predicate, .. }: &SystemIndex, unbounded| {
        let name = &index.name(&place.name);
        let whole = full_index_columns(columns, predicate);
        let predicate = &D::predicate(predicate);
        D::create_index(
            &table,
            &Index { name, columns, predicate, full_columns: whole, unbounded, is_user_table: false },
        )
    };
    match gap {
        MissingObject::Table(store) => {
            // A rising id declares itself the key.
            let has_key = store.columns.iter().any(|column| column.column_type == ColumnType::Serial);
            let key = (!has_key).then(|| format!("PRIMARY KEY ({})", store.key));
            let in_indexes = store.indexes.iter().flat_map(|index| full_index_columns(index.columns, index.predicate));
            let indexed = Vec::from_iter(store.key.split(", ").chain(in_indexes));
            let body =
                join(store.columns.iter().map(|it| column(it, indexed.contains(&it.name))).chain(key), ",\n    ");
            let create = D::create_table(&table, &format!("(\n    {body}\n)"));
            let is_unbounded = |it: &&SystemColumn| it.column_type == ColumnType::Json && !D::BOUNDS_INDEXED_JSON;
            let unbounded = || store.columns.iter().filter(is_unbounded).map(|it| it.name).collect();
            [create].into_iter().chain(store.indexes.iter().map(|index| create_index(index, unbounded()))).collect()
        }
        MissingObject::Columns(columns) => columns
            .iter()
            .map(|added| format!("ALTER TABLE {table} {} {}", D::ADD_COLUMN, column(added, false)))
            .collect(),
        MissingObject::Index(index, found) => vec![create_index(index, found.unbounded_columns())],
        MissingObject::Relay(polled, gap) => relay::closing::<D>(polled, *gap),
        MissingObject::FormatVersion => {
            let rows = NewRows::One(&FORMAT_VERSION.to_string());
            vec![D::upsert(&Upsert { table: &table, key: "version", columns: "version", rows, changes: None })]
        }
    }
}
