//! Builds the `EventSchema` of a table's events: each field's name and encoding, and which fields form the key.

use std::sync::Arc;

use crate::config::Config;
use crate::event::{Encoding, EventSchema, SchemaField};
use crate::model::catalog::{Column, Table};
use crate::model::{Field, Model};
use crate::value::Kind;

pub fn build(config: &Config, model: &Model, table: &Table, fields: &[Field], key: &[usize]) -> Arc<EventSchema> {
    let field = |field: &Field| {
        let column = &table.columns[field.column];
        SchemaField(field.name.clone(), encoding(&column.kind, column))
    };
    Arc::new(EventSchema {
        engine: model.engine.to_owned(),
        prefix: config.dispatch.type_prefix.clone(),
        database: model.database.clone(),
        schema: table.schema.clone(),
        table: table.name.clone(),
        fields: fields.iter().map(field).collect(),
        key: key.iter().filter_map(|&column| fields.iter().position(|field| field.column == column)).collect(),
    })
}

fn encoding(kind: &Kind, column: &Column) -> Encoding {
    let micros_per_unit = if column.fraction_digits <= 3 { 1000 } else { 1 };
    match (kind, column.sql_type.trim_end_matches("[]").trim_matches('"')) {
        (Kind::Array(element), _) => Encoding::Array(Box::new(encoding(element, column))),
        (Kind::Int | Kind::BigInt | Kind::Unsigned, _) => Encoding::Integer,
        (Kind::Decimal, _) => Encoding::Decimal(column.size),
        (Kind::Date, _) => Encoding::Date,
        (Kind::Time, _) => Encoding::Time(micros_per_unit),
        (Kind::Timestamp, _) => Encoding::Timestamp(micros_per_unit),
        (Kind::TimestampTz, "timestamp" | "datetime") => Encoding::ZonedTo(column.fraction_digits),
        (Kind::TimestampTz, _) => Encoding::Zoned,
        (Kind::Bool, "tinyint") => Encoding::Digit,
        (_, "time") => Encoding::Time(1),
        (Kind::Json, _) => Encoding::Json,
        (Kind::Bytes, _) => Encoding::Bytes,
        (_, "interval") => Encoding::Interval,
        (Kind::Bool, _) => Encoding::AsIs,
        (_, "bit" | "bit varying") if column.size == Some(1) => Encoding::Bit,
        (_, "bit" | "bit varying") => Encoding::Bits,
        _ => Encoding::AsIs,
    }
}
