//! Epoch support for SQL Server: identifies the server, and checks a system table's IDENTITY.

use super::SqlServer;
use super::types::is_identity;
use crate::db::sql::{Dialect, Probe};
use crate::model::catalog::Table;
use crate::value::Kind;

/// The server's name and recovery fork. A restore, or a failover that loses commits, starts a new fork.
pub const ORIGIN: &str = "CONCAT(@@SERVERNAME, N':', \
    (SELECT CAST(recovery_fork_guid AS nvarchar(36)) FROM sys.database_recovery_status WHERE database_id = DB_ID()))";
/// The server's start in its local time, which is when it last recreated `tempdb`.
const STARTED: &str = "(SELECT create_date FROM sys.databases WHERE name = N'tempdb')";

/// Babelfish has no recovery forks and no real `tempdb`.
pub fn probe(table: &Table, serial_column: Option<&str>, is_babelfish: bool) -> Probe {
    let name = SqlServer::literal(&SqlServer::table(&table.schema, &table.name));
    let has_identity = serial_column.and_then(|column| table.column_named(column)).is_some_and(is_identity);
    let unknown = || "CAST(NULL AS bigint)".to_owned();
    let in_utc = format!("DATEADD(minute, -DATEPART(TZOFFSET, SYSDATETIMEOFFSET()), {STARTED})");
    let server = format!("CONCAT({ORIGIN}, CONVERT(nvarchar(30), {STARTED}, 126))");
    Probe {
        server: if is_babelfish { "N''".into() } else { server },
        started_at: if is_babelfish { unknown() } else { format!("DATEDIFF_BIG(millisecond, '19700101', {in_utc})") },
        table: format!("CAST(OBJECT_ID({name}) AS nvarchar(20))"),
        last_id: if has_identity { format!("CAST(IDENT_CURRENT({name}) AS bigint)") } else { unknown() },
        row_security_fix: "NULL".into(),
    }
}

pub fn check_identity(table: &Table) -> Option<String> {
    let id = &table.columns[0];
    if !is_identity(id) || id.kind != Kind::BigInt {
        return Some("make its `id` a `bigint IDENTITY`".into());
    }
    table.refuses_inserts.map(str::to_owned)
}
