//! Epoch support for MySQL: identifies the server, and checks a system table's AUTO_INCREMENT.

use super::catalog::portable_name;
use super::connection::Flavour;
use super::session::{RowFormat, Session};
use super::values::quoted;
use crate::db::sql::Probe;
use crate::error::Result;
use crate::model::catalog::Table;
use crate::value::{Kind, Value};

/// Returns the SET statement for a new connection. It saves the server's start time, which is too slow to query at each
/// poll and fixed for a connection's life. It also stops MySQL from caching a table's `AUTO_INCREMENT` for up to a day.
pub fn settings(flavour: Flavour) -> &'static str {
    match flavour {
        Flavour::Mariadb => {
            "SET @afterword_started = (SELECT CAST(UNIX_TIMESTAMP() - VARIABLE_VALUE AS signed) \
             FROM information_schema.GLOBAL_STATUS WHERE VARIABLE_NAME = 'UPTIME')"
        }
        Flavour::Mysql => {
            "SET information_schema_stats_expiry = 0, @afterword_started = (SELECT CAST(UNIX_TIMESTAMP() - \
             VARIABLE_VALUE AS signed) FROM performance_schema.global_status WHERE VARIABLE_NAME = 'Uptime')"
        }
    }
}

pub fn probe(table: &Table, is_serial: bool) -> Probe {
    let schema = quoted(&table.schema);
    let name = quoted(&table.name);
    let listed = |column: &str| {
        format!(
            "(SELECT {column} FROM information_schema.TABLES WHERE TABLE_SCHEMA = {schema} AND TABLE_NAME = {name})"
        )
    };
    Probe {
        server: "CONCAT_WS(':', @@server_id, @afterword_started)".into(),
        started_at: "@afterword_started * 1000".into(),
        table: listed("CAST(UNIX_TIMESTAMP(CREATE_TIME) AS char)"),
        last_id: if is_serial { listed("CAST(AUTO_INCREMENT AS signed) - 1") } else { "NULL".into() },
        row_security_fix: "NULL".into(),
    }
}

pub async fn origin(session: &mut Session) -> Result<String> {
    let id = if session.flavour == Flavour::Mysql { "@@server_uuid" } else { "CAST(@@server_id AS char)" };
    let rows = session.rows(format!("SELECT {id}"), RowFormat::TEXTS).await?;
    Ok(rows.into_iter().flatten().find_map(Value::into_text).unwrap_or_default())
}

pub fn check_auto_increment(table: &Table) -> Option<String> {
    let id = &table.columns[0];
    (!id.is_serial || id.kind == Kind::Int || id.sql_type.starts_with("int")).then(|| {
        format!(
            "run `ALTER TABLE {} MODIFY id bigint NOT NULL AUTO_INCREMENT`",
            portable_name(&table.schema, &table.name)
        )
    })
}
