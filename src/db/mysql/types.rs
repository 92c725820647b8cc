//! Maps MySQL's column types to `Column` properties.

use crate::model::catalog::Column;
use crate::value::{Equality, Kind};

/// The column comment that marks a DATETIME as UTC. System tables use such columns, since TIMESTAMP ends in 2038.
pub const UTC_COMMENT: &str = "afterword: UTC";

pub fn is_utc(column: &Column) -> bool {
    column.sql_type != "timestamp"
}

/// `declared` is the type as `information_schema` shows it, such as `decimal(10,2) unsigned`.
pub fn column(name: &str, declared: &str, comment: &str) -> Column {
    let sql_type = declared.split(['(', ' ']).next().unwrap_or_default();
    let arguments = declared.split(['(', ')']).nth(1).unwrap_or_default();
    let size = arguments.rsplit(',').next().and_then(|last| last.parse::<i32>().ok());
    let is_unsigned = declared.contains(" unsigned");
    let kind = match sql_type {
        "tinyint" if size == Some(1) && !is_unsigned => Kind::Bool,
        "bit" if size == Some(1) => Kind::Bool,
        "int" if is_unsigned => Kind::BigInt,
        "tinyint" | "smallint" | "mediumint" | "int" | "year" => Kind::Int,
        "bigint" if is_unsigned => Kind::Unsigned,
        "bigint" => Kind::BigInt,
        "decimal" => Kind::Decimal,
        "float" | "double" => Kind::Float,
        "date" => Kind::Date,
        "datetime" if comment != UTC_COMMENT => Kind::Timestamp,
        "datetime" | "timestamp" => Kind::TimestampTz,
        "json" => Kind::Json,
        // A TIME is a duration of up to ±838 hours, not a time of day.
        "time" | "bit" | "enum" | "set" | "uuid" | "inet4" | "inet6" => Kind::Other,
        _ if sql_type.ends_with("char") || sql_type.ends_with("text") => Kind::Text,
        _ => Kind::Bytes,
    };
    let has_fraction = matches!(sql_type, "datetime" | "timestamp" | "time");
    let plain = Column::new(name, kind, sql_type);
    Column {
        equality: if sql_type == "uuid" { Equality::Uuid } else { plain.equality },
        size: size.filter(|_| matches!(sql_type, "decimal" | "bit" | "binary")),
        fraction_digits: if has_fraction { size.unwrap_or(0).cast_unsigned() } else { 6 },
        is_unbounded: sql_type.ends_with("text") || sql_type.ends_with("blob") || sql_type == "json",
        labels: matches!(sql_type, "enum" | "set")
            .then(|| declared.split('\'').skip(1).step_by(2).map(str::to_owned).collect()),
        ..plain
    }
}
