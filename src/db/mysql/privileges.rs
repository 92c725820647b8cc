//! The grants of MySQL and MariaDB.
//!
//! Only two things show what a user has through its roles and through patterns of databases: the `PRIVILEGES` of a
//! column in `information_schema`, and whether the server agrees to explain a statement.

use async_trait::async_trait;

use super::Mysql;
use super::catalog::{backquoted, portable_name};
use super::connection::Flavour;
use super::listing::{
    Rows, decoded_name, has_process_privilege, is_granted, own_grants, query_sorted, text, try_query,
};
use super::session::Session;
use super::values::quoted;
use crate::db::privileges::{Existence, Grant, Object, Privileges, RowAccess, by_table, unquoted_name};
use crate::db::sql::Credentials;
use crate::error::{Code, Result};
use crate::model::privileges::{DatabasePrivilege, Needs, Reason, SchemaNeed, TablePrivilege};

const QUOTES: [(char, char); 3] = [('\'', '\''), ('`', '`'), ('"', '"')];
const COLUMNS: &str = "SELECT COLUMN_NAME, PRIVILEGES, COLUMN_DEFAULT FROM information_schema.COLUMNS";
const SHOWN_VIEWS: &str = "SELECT TABLE_NAME FROM information_schema.VIEWS";

#[async_trait]
impl Privileges for Mysql {
    async fn grants(&self, needs: &Needs) -> Result<Vec<Grant>> {
        let session = &mut self.autocommit().await?;
        // A read-only server refuses even to explain a delete, and no grant would change that.
        let is_read_only = ["1", "ON"].contains(&&*first_text(session, "SELECT CAST(@@read_only AS char)").await?);
        let mut grants = Vec::new();
        for ((schema, name), needs) in by_table(needs) {
            let is_needed = |privilege| needs.iter().any(|need| need.privilege == privilege);
            let is_table = is_table(schema, name);
            let columns = rows(session, format!("{COLUMNS} {is_table}")).await?;
            let having = |privilege| {
                let allowed = columns.iter().filter(|row| text(&row[1]).contains(privilege));
                Vec::from_iter(allowed.map(|row| text(&row[0]).to_owned()))
            };
            let access = RowAccess {
                selectable: having("select"),
                insertable: having("insert"),
                updatable: having("update"),
                may_delete: is_needed(TablePrivilege::Delete)
                    && !columns.is_empty()
                    && (is_read_only || may_delete(session, schema, name).await?),
            };
            let is_shown = is_needed(TablePrivilege::SeeDefinition)
                && !rows(session, format!("{SHOWN_VIEWS} {is_table} AND VIEW_DEFINITION <> ''")).await?.is_empty();
            let is_read = is_needed(TablePrivilege::Select);
            for need in needs {
                if need.privilege == TablePrivilege::Insert {
                    grants.extend(on_sequences(session, &columns, need.reason).await?);
                }
                let object = Object::table(portable_name(schema, name), need);
                grants.extend(match need.privilege {
                    // This is the one privilege that lists a table's columns and gives no access to its rows.
                    TablePrivilege::List => {
                        (!is_read).then(|| Grant::new(object, "REFERENCES", need.reason, !columns.is_empty()))
                    }
                    TablePrivilege::SeeDefinition => Some(Grant::new(object, "SHOW VIEW", need.reason, is_shown)),
                    privilege => access.grant(object, privilege, need),
                });
            }
        }
        let lines = own_grants(session).await?;
        let database = first_text(session, "SELECT database()").await?;
        for &(privilege, reason) in &needs.database {
            let (privilege, schema, object) = match privilege {
                DatabasePrivilege::SeeCascades | DatabasePrivilege::SeeWriters => ("PROCESS", "*", whole_server()),
                DatabasePrivilege::SeeTriggers => ("TRIGGER", &*database, whole_database(&database)),
                DatabasePrivilege::WriteContext => continue,
            };
            grants.push(Grant::new(object, privilege, reason, is_granted(&lines, privilege, schema)));
        }
        for need in &needs.schemas {
            let is_met = is_granted(&lines, "PROCESS", "*") || reads_every_table(session, &need.schema).await?;
            grants.push(for_later_tables(need, is_met));
        }
        Ok(grants)
    }

    fn credentials(&self) -> Option<&Credentials> {
        Some(&self.pool.manager().credentials)
    }

    async fn own_grantee(&self) -> Result<Option<String>> {
        own_account(&mut self.autocommit().await?).await.map(Some)
    }

    /// Takes `user@host`, or a name alone for a role or for a user of any host. Either part may be quoted.
    fn grantee(&self, typed: &str) -> Result<Option<String>> {
        let is_one_quoted_name = unquoted_name(typed, &QUOTES)? != typed;
        let parts = match typed.rsplit_once('@') {
            Some((user, host)) if !is_one_quoted_name => vec![user, host],
            _ => vec![typed],
        };
        let parts = parts.into_iter().map(|part| Ok(account_part(&unquoted_name(part, &QUOTES)?)));
        Ok(Some(parts.collect::<Result<Vec<_>>>()?.join("@")))
    }

    async fn find_unlisted(&self, schema: &str, name: &str) -> Result<Existence> {
        let session = &mut self.autocommit().await?;
        if !is_denied(session, schema, name).await? {
            return Ok(Existence::Absent);
        }
        if !has_process_privilege(session).await? {
            return Ok(Existence::Unknown);
        }
        let found = try_query(session, innodb_tables(session.flavour, schema, Some(name))).await?;
        Ok(found.map_or(Existence::Unknown, |rows| match rows.first() {
            Some(row) => Existence::Present(text(&row[0]).to_owned(), text(&row[1]).to_owned()),
            None => Existence::Absent,
        }))
    }

    async fn unlisted_tables(&self, schema: &str) -> Result<Vec<String>> {
        let session = &mut self.autocommit().await?;
        if reads_every_table(session, schema).await? || !has_process_privilege(session).await? {
            return Ok(Vec::new());
        }
        let found = try_query(session, innodb_tables(session.flavour, schema, None)).await?.unwrap_or_default();
        let names = found.iter().filter(|row| text(&row[0]) == schema).map(|row| text(&row[1]));
        // InnoDB has tables of its own, for full-text indexes and for a running ALTER TABLE.
        let is_internal = |name: &str| ["FTS_0", "fts_0", "#sql"].iter().any(|prefix| name.starts_with(prefix));
        Ok(names.filter(|name| !name.is_empty() && !is_internal(name)).map(str::to_owned).collect())
    }

    /// Under another `sql_mode`, MariaDB would create an unknown user, with no password.
    async fn before_grants(&self) -> Result<Option<&'static str>> {
        let statement = "SET sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'NO_AUTO_CREATE_USER');";
        Ok((self.autocommit().await?.flavour == Flavour::Mariadb).then_some(statement))
    }
}

/// Returns the connected user as a GRANT names it.
pub async fn own_account(session: &mut Session) -> Result<String> {
    let account = first_text(session, "SELECT current_user()").await?;
    let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
    Ok(format!("{}@{}", account_part(user), account_part(host)))
}

fn whole_server() -> Object {
    Object { sql: "*.*".into(), description: "the server".into() }
}

fn whole_database(name: &str) -> Object {
    // Here `_` and `%` are wildcards unless they are escaped.
    let pattern = name.replace('_', "\\_").replace('%', "\\%");
    Object { sql: format!("{}.*", backquoted(&pattern)), description: format!("the database `{name}`") }
}

/// A user who may not read a new table is not shown that it exists, except in InnoDB's list, which takes PROCESS. So
/// either grant will do, and the one on the database is chosen only if it opens no table that the user does not need.
fn for_later_tables(need: &SchemaNeed, is_held: bool) -> Grant {
    if need.is_covered && !need.has_unread_table {
        let purpose =
            "capturing the tables that are hidden from it or created later, unless it has PROCESS to name them";
        Grant::new(whole_database(&need.schema), "SELECT", Reason::expected(purpose), is_held)
    } else {
        let purpose = "naming the tables that a wildcard would capture, and that are hidden from it";
        Grant::new(whole_server(), "PROCESS", Reason::expected(purpose), is_held)
    }
}

/// The server says that a table is missing only to a user who would have been allowed to read it.
async fn is_denied(session: &mut Session, schema: &str, name: &str) -> Result<bool> {
    match try_query(session, format!("SELECT 1 FROM {} LIMIT 0", portable_name(schema, name))).await {
        Ok(None) => Ok(true),
        Err(error) if error.code == Code::Unavailable => Err(error),
        Ok(Some(_)) | Err(_) => Ok(false),
    }
}

async fn reads_every_table(session: &mut Session, schema: &str) -> Result<bool> {
    Ok(!is_denied(session, schema, "__afterword_no_such_table").await?)
}

fn is_table(schema: &str, name: &str) -> String {
    format!("WHERE TABLE_SCHEMA = {} AND TABLE_NAME = {}", quoted(schema), quoted(name))
}

/// Returns the grants on the MariaDB sequences that defaults call. `columns` are rows of `COLUMNS`.
async fn on_sequences(session: &mut Session, columns: &Rows, reason: Reason) -> Result<Vec<Grant>> {
    let mut grants = Vec::new();
    for call in columns.iter().flat_map(|column| text(&column[2]).split("nextval(").skip(1)) {
        // The server writes the argument as `schema`.`name`, with the quotes of the session's `sql_mode`.
        let quote = if call.starts_with('"') { "\"" } else { "`" };
        let argument = call.strip_prefix(quote).and_then(|it| it.split_once(&format!("{quote})")));
        let Some(parts) = argument.and_then(|(it, _)| it.split_once(&format!("{quote}.{quote}"))) else { continue };
        let [schema, name] = [parts.0, parts.1].map(|part| part.replace(&quote.repeat(2), quote));
        let held = rows(session, format!("{COLUMNS} {}", is_table(&schema, &name))).await?;
        let object =
            Object { sql: portable_name(&schema, &name), description: format!("the sequence `{schema}.{name}`") };
        for privilege in ["SELECT", "INSERT"] {
            let is_held = held.iter().any(|column| text(&column[1]).contains(&privilege.to_lowercase()));
            grants.push(Grant::new(object.clone(), privilege, reason, is_held));
        }
    }
    Ok(grants)
}

async fn may_delete(session: &mut Session, schema: &str, name: &str) -> Result<bool> {
    let explain = format!("EXPLAIN DELETE FROM {} WHERE 1 = 0", portable_name(schema, name));
    Ok(try_query(session, explain).await?.is_some())
}

async fn rows(session: &mut Session, query: String) -> Result<Rows> {
    Ok(query_sorted(session, &[query]).await?.concat())
}

async fn first_text(session: &mut Session, query: &str) -> Result<String> {
    Ok(rows(session, query.into()).await?.into_iter().flatten().flatten().next().unwrap_or_default())
}

/// Selects tables' schemas and names from InnoDB's own list, which has every table and partition on the server.
fn innodb_tables(flavour: Flavour, schema: &str, name: Option<&str>) -> String {
    let [found_schema, found_name] = [1, -1].map(|side| {
        let part = format!("SUBSTRING_INDEX(SUBSTRING_INDEX(SUBSTRING_INDEX(NAME, '#P#', 1), '#p#', 1), '/', {side})");
        decoded_name(flavour, &part)
    });
    let view = if flavour == Flavour::Mariadb { "INNODB_SYS_TABLES" } else { "INNODB_TABLES" };
    let has_name = name.map(|name| format!(" AND LOWER({found_name}) = LOWER({})", quoted(name))).unwrap_or_default();
    format!(
        "SELECT DISTINCT {found_schema}, {found_name} FROM information_schema.{view} \
         WHERE LOWER({found_schema}) = LOWER({}){has_name}",
        quoted(schema)
    )
}

/// Quotes a user or a host so that it means the same under any `sql_mode`.
fn account_part(name: &str) -> String {
    if name.contains('\\') { backquoted(name) } else { format!("'{}'", name.replace('\'', "''")) }
}
