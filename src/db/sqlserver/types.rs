//! Maps SQL Server's column types to `Column` properties.

use crate::db::sql::quote;
use crate::model::catalog::Column;
use crate::value::{Equality, Kind};

/// `length` is in bytes, and -1 for `max`.
pub fn column(name: &str, sql_type: &str, length: i64, scale: i64) -> Column {
    let sql_type = match sql_type {
        "timestamp" => "rowversion",
        "sysname" => "nvarchar",
        other => other,
    };
    let kind = match sql_type {
        "bit" => Kind::Bool,
        "tinyint" | "smallint" | "int" => Kind::Int,
        "bigint" => Kind::BigInt,
        "decimal" | "numeric" | "money" | "smallmoney" => Kind::Decimal,
        "float" | "real" => Kind::Float,
        "date" => Kind::Date,
        "time" => Kind::Time,
        "datetime" | "datetime2" | "smalldatetime" => Kind::Timestamp,
        "datetimeoffset" => Kind::TimestampTz,
        "char" | "varchar" | "text" | "nchar" | "nvarchar" | "ntext" => Kind::Text,
        "json" => Kind::Json,
        "uniqueidentifier" | "xml" | "hierarchyid" | "vector" | "sql_variant" => Kind::Other,
        // Spatial values are read as bytes, because their text would lose the spatial reference system.
        _ => Kind::Bytes,
    };
    Column {
        equality: match sql_type {
            "char" | "nchar" => Equality::Padded,
            "uniqueidentifier" => Equality::Uuid,
            _ if kind == Kind::Decimal => Equality::Decimal,
            _ => Equality::Exact,
        },
        size: (kind == Kind::Decimal).then_some(scale as i32),
        fraction_digits: match sql_type {
            "datetime2" | "datetimeoffset" | "time" => scale as u32,
            // `datetime` counts in ticks of 1/300 second, so only adding a hundredth is sure to give a later value.
            "datetime" => 2,
            _ => 6,
        },
        is_unbounded: length < 0 || is_incomparable(sql_type),
        is_computed: sql_type == "rowversion",
        changes_on_write: sql_type == "rowversion",
        decodes_lossily: matches!(sql_type, "datetimeoffset" | "json"),
        // No single representation of a `sql_variant` preserves both its value and its type.
        is_readable: sql_type != "sql_variant",
        ..Column::new(name, kind, sql_type)
    }
}

pub fn is_incomparable(sql_type: &str) -> bool {
    matches!(sql_type, "text" | "ntext" | "image" | "xml" | "json" | "vector" | "geography" | "geometry")
}

/// Returns whether the column stores non-Unicode text, whose code page may lack some characters.
pub fn is_non_unicode(column: &Column) -> bool {
    column.collation.is_some() && matches!(&*column.sql_type, "char" | "varchar" | "text")
}

pub fn is_uuid(column: &Column) -> bool {
    column.sql_type == "uniqueidentifier"
}

/// Converts the ticks of a `datetime`, each 1/300 second, to milliseconds as the server shows them.
pub fn ticks_to_millis(ticks: i64) -> i64 {
    (ticks * 10 + 1) / 3
}

/// Returns whether the column is an IDENTITY, which accepts a value only under IDENTITY_INSERT.
pub fn is_identity(column: &Column) -> bool {
    !column.is_writable && !column.is_computed
}

/// Returns a type that can store every value of the column unchanged.
pub fn widened(column: &Column) -> String {
    match &*column.sql_type {
        "decimal" | "numeric" => format!("decimal(38, {})", column.size.unwrap_or(0)),
        "char" | "varchar" | "text" | "nchar" | "nvarchar" | "ntext" | "vector" => "nvarchar(max)".into(),
        "binary" | "varbinary" | "image" | "rowversion" => "varbinary(max)".into(),
        other if other.bytes().all(|byte| byte.is_ascii_alphanumeric()) => other.to_owned(),
        other => quote(other),
    }
}
