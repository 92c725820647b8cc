//! Checks that the server's settings, the user's privileges and the tables allow capture from the binlog, and reports
//! each problem with a suggested fix.

use std::collections::HashMap;

use super::hosting::{Hosting, RDS_RETENTION, RDS_TABLE};
use super::positions;
use crate::db::mysql::catalog::portable_name;
use crate::db::mysql::connection::Flavour;
use crate::db::mysql::listing::{is_granted, own_grants};
use crate::db::mysql::privileges::own_account;
use crate::db::mysql::session::{RowFormat, Session};
use crate::db::mysql::values::quoted;
use crate::error::{Code, Result};
use crate::event::Op;
use crate::model::catalog::Table;
use crate::source::log::protocol::{Finding, Inspection, TableInspection};
use crate::value::{Row, Value};

const VARIABLES: &str = "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('log_bin', 'binlog_format', 'binlog_row_image', \
    'binlog_row_metadata', 'binlog_row_value_options', 'read_only', 'log_slave_updates', 'version', 'basedir', \
    'aurora_version')";
const REQUIRED_SETTINGS: [(&str, &str); 4] = [
    ("binlog_format", "ROW"),
    ("binlog_row_image", "FULL"),
    ("binlog_row_metadata", "FULL"),
    ("binlog_row_value_options", ""),
];

/// These two queries find MariaDB storage formats that the binlog does not describe. A schema name is appended to each.
const VERSIONED: &str =
    "SELECT TABLE_NAME FROM information_schema.TABLES WHERE TABLE_TYPE = 'SYSTEM VERSIONED' AND TABLE_SCHEMA = ";
const UNSUPPORTED_COLUMNS: &str = "SELECT TABLE_NAME, COLUMN_NAME FROM information_schema.COLUMNS \
    WHERE (COLUMN_TYPE LIKE '%COMPRESSED*/' OR COLUMN_TYPE LIKE '%) /* mariadb-5.3 */') AND TABLE_SCHEMA = ";

async fn text_rows(session: &mut Session, query: &str) -> Result<Vec<Vec<String>>> {
    let cells = |row: Row| row.into_iter().map(|cell| Value::into_text(cell).unwrap_or_default()).collect();
    Ok(session.rows(query.into(), RowFormat::TEXTS).await?.into_iter().map(cells).collect())
}

/// InnoDB does not log foreign key actions. From MySQL 9.6 on, the server can run them instead, and then logs them.
pub async fn omits_cascades(session: &mut Session) -> Result<bool> {
    let setting = text_rows(session, "SHOW GLOBAL VARIABLES LIKE 'innodb_native_foreign_keys'").await?;
    Ok(setting.iter().all(|row| row[1] != "OFF"))
}

pub async fn inspect(session: &mut Session, tables: &[&Table]) -> Result<Inspection> {
    let variables = text_rows(session, VARIABLES).await?;
    let variables = HashMap::from_iter(variables.into_iter().map(|row| (row[0].clone(), row[1].clone())));
    let grants = own_grants(session).await?;
    let user = own_account(session).await?;
    let has_rds_table = !text_rows(session, RDS_TABLE).await?.is_empty();
    let retention = if has_rds_table { text_rows(session, RDS_RETENTION).await.ok() } else { None };
    let retention = retention.map(|rows| rows.concat().concat());
    let hosting = Hosting::detect(&variables, session.flavour, has_rds_table);
    let mut findings = check_settings(&variables, hosting);
    findings.extend(check_privileges(&grants, &user, session.flavour));
    let filters = if findings.is_empty() { positions::filters(session).await? } else { Default::default() };
    findings.extend(hosting.check_retention(retention.as_deref(), &user));

    let mut results = Vec::new();
    let mut by_schema = HashMap::new();
    for table in tables {
        if session.flavour == Flavour::Mariadb && !by_schema.contains_key(&table.schema) {
            let [versioned, columns] =
                [VERSIONED, UNSUPPORTED_COLUMNS].map(|query| query.to_owned() + &quoted(&table.schema));
            let rows = [text_rows(session, &versioned).await?, text_rows(session, &columns).await?].concat();
            by_schema.insert(table.schema.clone(), rows);
        }
        let unsupported = by_schema.get(&table.schema).and_then(|rows| rows.iter().find(|row| row[0] == table.name));
        // No catalog table shows the privileges that come from roles.
        let explain = format!("EXPLAIN DELETE FROM {} WHERE 1 = 0", portable_name(&table.schema, &table.name));
        results.push(TableInspection {
            refuses_deletes: text_rows(session, &explain).await.is_err_and(|error| error.code == Code::AccessDenied),
            error: table_error(table, unsupported, &filters, &user),
            ..TableInspection::default()
        });
    }
    Ok(Inspection { findings, ops: vec![Op::Insert, Op::Update, Op::Delete], tables: results, ..Inspection::default() })
}

fn check_settings(variables: &HashMap<String, String>, hosting: Hosting) -> Vec<Finding> {
    let is = |name: &str, value: &str| variables.get(name).is_some_and(|it| it == value);
    let mut findings = Vec::new();
    if !is("log_bin", "ON") {
        findings.push(Finding::error("the server keeps no binlog", hosting.enable_binlog()));
    }
    if is("read_only", "ON") && is("log_slave_updates", "OFF") {
        let message = "the server is read-only, and leaves what it replicates out of its binlog";
        findings.push(Finding::error(message, hosting.turn_on_and_restart("`log_slave_updates`")));
    }
    for (name, wanted) in REQUIRED_SETTINGS {
        if let Some(value) = variables.get(name).filter(|value| *value != wanted) {
            findings.push(Finding::error(format!("the server's `{name}` is {value}"), hosting.set(name, wanted)));
        }
    }
    findings
}

/// Returns each global privilege that the capture needs, and what it allows.
pub fn privileges(flavour: Flavour) -> impl Iterator<Item = &'static (&'static str, &'static str)> {
    let of_flavour: &[(&str, &str)] = match flavour {
        Flavour::Mariadb => &[("BINLOG MONITOR", "see where the binlog ends")],
        Flavour::Mysql => {
            &[("REPLICATION CLIENT", "see where the binlog ends"), ("PROCESS", "take a snapshot without a lock")]
        }
    };
    [("REPLICATION SLAVE", "read the binlog")].iter().chain(of_flavour)
}

fn check_privileges(grants: &[String], user: &str, flavour: Flavour) -> Vec<Finding> {
    let finding = |(privilege, purpose): &(&str, &str)| {
        Finding::error(format!("the user may not {purpose}"), format!("run `GRANT {privilege} ON *.* TO {user}`"))
    };
    privileges(flavour).filter(|(privilege, _)| !is_granted(grants, privilege, "*")).map(finding).collect()
}

/// Returns why the table cannot be captured. `unsupported` is its row from `VERSIONED` or `UNSUPPORTED_COLUMNS`.
fn table_error(
    table: &Table,
    unsupported: Option<&Vec<String>>,
    [logged, ignored]: &[String; 2],
    user: &str,
) -> Option<Finding> {
    let name = table.full_name();
    let sql_name = portable_name(&table.schema, &table.name);
    let lists = |schemas: &str| schemas.split(',').any(|schema| schema == table.schema);
    Some(match unsupported.map(|row| row.get(1)) {
        _ if table.is_view => {
            Finding::error(format!("`{name}` is a view, so the binlog has no changes for it"), "capture its tables")
        }
        _ if table.has_unlisted_columns || table.columns.iter().any(|column| !column.is_readable) => Finding::error(
            format!("the user may not read all of `{name}`"),
            format!("run `GRANT SELECT ON {sql_name} TO {user}`"),
        ),
        _ if if logged.is_empty() { lists(ignored) } else { !lists(logged) } => Finding::error(
            format!("the server leaves the database of `{name}` out of its binlog"),
            "change `binlog_do_db` or `binlog_ignore_db` in its option file, and restart it",
        ),
        Some(None) => Finding::error(
            format!("`{name}` is system-versioned, so the binlog has its history among its rows"),
            "use `capture: api`",
        ),
        Some(Some(column)) => Finding::error(
            format!(
                "`{column}` of `{name}` is compressed or in the format of MariaDB 5.3, which cannot be read from the binlog"
            ),
            format!("redefine it with `ALTER TABLE {sql_name} MODIFY …`"),
        ),
        None => return None,
    })
}
