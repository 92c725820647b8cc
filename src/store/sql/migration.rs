//! The statements that add what the stores lack.

use super::relay;
use crate::db::sql::{Dialect, Index, NewRows, Upsert, join, quote};
use crate::model::system_tables::{
    FORMAT_VERSION, Gap, Holds, Place, SystemColumn, SystemIndex, SystemTables, whole_columns,
};

pub fn statements<D: Dialect>(system_tables: &SystemTables) -> Vec<String> {
    let first = D::BEFORE_MIGRATION.filter(|_| !system_tables.gaps.is_empty()).map(str::to_owned);
    first.into_iter().chain(system_tables.gaps.iter().flat_map(|(place, gap)| closing::<D>(place, gap))).collect()
}

fn closing<D: Dialect>(place: &Place, gap: &Gap) -> Vec<String> {
    let table = D::table(&place.schema, &place.name);
    let column =
        |column: &SystemColumn, is_indexed| format!("{} {}", quote(column.name), D::system_column(*column, is_indexed));
    let create_index = |index @ SystemIndex { columns, predicate, .. }: &SystemIndex, unbounded| {
        let name = &index.name(&place.name);
        let whole = whole_columns(columns, predicate);
        let predicate = &D::predicate(predicate);
        D::create_index(&table, &Index { name, columns, predicate, whole, unbounded, is_applications: false })
    };
    match gap {
        Gap::Table(store) => {
            // A rising id declares itself the key.
            let has_key = store.columns.iter().any(|column| column.holds == Holds::RisingId);
            let key = (!has_key).then(|| format!("PRIMARY KEY ({})", store.key));
            let in_indexes = store.indexes.iter().flat_map(|index| whole_columns(index.columns, index.predicate));
            let indexed = Vec::from_iter(store.key.split(", ").chain(in_indexes));
            let body =
                join(store.columns.iter().map(|it| column(it, indexed.contains(&it.name))).chain(key), ",\n    ");
            let create = D::create_table(&table, &format!("(\n    {body}\n)"));
            let is_unbounded = |it: &&SystemColumn| it.holds == Holds::Json && !D::BOUNDS_INDEXED_JSON;
            let unbounded = || store.columns.iter().filter(is_unbounded).map(|it| it.name).collect();
            [create].into_iter().chain(store.indexes.iter().map(|index| create_index(index, unbounded()))).collect()
        }
        Gap::Columns(columns) => columns
            .iter()
            .map(|added| format!("ALTER TABLE {table} {} {}", D::ADD_COLUMN, column(added, false)))
            .collect(),
        Gap::Index(index, found) => vec![create_index(index, found.unbounded_columns())],
        Gap::Relay(polled, gap) => relay::closing::<D>(polled, *gap),
        Gap::FormatVersion => {
            let rows = NewRows::One(&FORMAT_VERSION.to_string());
            vec![D::upsert(&Upsert { table: &table, key: "version", columns: "version", rows, changes: None })]
        }
    }
}
