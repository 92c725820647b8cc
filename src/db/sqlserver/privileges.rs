//! SQL Server's permissions. `HAS_PERMS_BY_NAME` does the testing, so roles, schemas and DENY count.

use async_trait::async_trait;

use super::SqlServer;
use crate::db::privileges::{Existence, Grant, Object, Privileges, RowAccess, by_table, unquoted_name};
use crate::db::sql::{Credentials, Dialect};
use crate::error::{Error, Result};
use crate::model::privileges::{DatabasePrivilege, Needs, TableNeed, TablePrivilege};
use crate::value::{Row, Value};

const DATABASE: &str = "SELECT USER_NAME(), HAS_PERMS_BY_NAME(QUOTENAME(DB_NAME()), 'DATABASE', 'VIEW DEFINITION')";
const DATABASE_NAME: &str = "the database";
/// The database's owner may do everything in it.
const OWNER: &str = "dbo";

/// A row of `DATABASE`.
struct User {
    name: String,
    /// The catalog shows the user every table.
    sees_all: bool,
}

/// A row of `access_query`. A permission on the table counts for each of its columns.
struct ColumnAccess {
    name: String,
    may_select: bool,
    may_update: bool,
    may_insert: bool,
    may_delete: bool,
    may_alter: bool,
}

/// What the user may do with one table.
struct TableAccess {
    rows: RowAccess,
    may_alter: bool,
    is_listed: bool,
}

#[async_trait]
impl Privileges for SqlServer {
    async fn grants(&self, needs: &Needs) -> Result<Vec<Grant>> {
        let User { name: user, sees_all } = self.user().await?;
        let mut session = self.autocommit().await?;
        let mut grants = Vec::new();
        for ((schema, name), needs) in by_table(needs) {
            let access = TableAccess::from_rows(session.list(&access_query(schema, name)).await?)?;
            grants.extend(needs.into_iter().filter_map(|need| access.grant(need, sees_all)));
        }
        for &(privilege, reason) in &needs.database {
            let object = |description: &str| Object { sql: String::new(), description: description.into() };
            grants.push(match privilege {
                DatabasePrivilege::SeeCascades => {
                    Grant::new(object(DATABASE_NAME), "VIEW DEFINITION", reason, sees_all)
                }
                // It is optional, so `check` does not ask whether it is held.
                DatabasePrivilege::SeeWriters => Grant::new(object("the server"), "VIEW SERVER STATE", reason, false),
                DatabasePrivilege::WriteContext | DatabasePrivilege::SeeTriggers => continue,
            });
        }
        for grant in &mut grants {
            grant.is_held |= user == OWNER;
        }
        Ok(grants)
    }

    fn credentials(&self) -> Option<&Credentials> {
        Some(&self.pool.manager().credentials)
    }

    async fn own_grantee(&self) -> Result<Option<String>> {
        Ok(Some(bracketed(&self.user().await?.name)))
    }

    fn grantee(&self, typed: &str) -> Result<Option<String>> {
        Ok(Some(bracketed(&unquoted_name(typed, &[('[', ']'), ('"', '"')])?)))
    }

    async fn find_unlisted(&self, _: &str, _: &str) -> Result<Existence> {
        Ok(if self.user().await?.sees_all { Existence::Absent } else { Existence::Unknown })
    }
}

impl SqlServer {
    async fn user(&self) -> Result<User> {
        let row = self.autocommit().await?.list(DATABASE).await?.pop().unwrap_or_default();
        let (name, [may_view_definitions]) = name_and_flags(row)?;
        Ok(User { sees_all: name == OWNER || may_view_definitions, name })
    }
}

/// Reads a row that has a name, followed by results of `HAS_PERMS_BY_NAME`. Such a result is NULL for an unknown object.
fn name_and_flags<const N: usize>(row: Row) -> Result<(String, [bool; N])> {
    let mut cells = row.into_iter();
    let name = cells.next().and_then(Value::into_text);
    let flags = Vec::from_iter(cells.map(|cell| cell.as_int() == Some(1))).try_into().ok();
    name.zip(flags).ok_or_else(|| Error::internal("the server described a permission in an unexpected form"))
}

/// Selects a `ColumnAccess` for each of the table's columns.
fn access_query(schema: &str, name: &str) -> String {
    let path = SqlServer::literal(&format!("{}.{}", bracketed(schema), bracketed(name)));
    let on_column =
        |permission| format!("HAS_PERMS_BY_NAME({path}, 'OBJECT', '{permission}', QUOTENAME(name), 'COLUMN')");
    let on_table = |permission| format!("HAS_PERMS_BY_NAME({path}, 'OBJECT', '{permission}')");
    format!(
        "SELECT CAST(name AS nvarchar(128)), {}, {} FROM sys.columns WHERE object_id = OBJECT_ID({path})",
        ["SELECT", "UPDATE"].map(on_column).join(", "),
        ["SELECT", "UPDATE", "INSERT", "DELETE", "ALTER"].map(on_table).join(", "),
    )
}

impl ColumnAccess {
    fn from_row(row: Row) -> Result<Self> {
        let (name, [select_column, update_column, select, update, may_insert, may_delete, may_alter]) =
            name_and_flags(row)?;
        let (may_select, may_update) = (select_column || select, update_column || update);
        Ok(Self { name, may_select, may_update, may_insert, may_delete, may_alter })
    }
}

impl TableAccess {
    /// `rows` is the result of `access_query`.
    fn from_rows(rows: Vec<Row>) -> Result<Self> {
        let columns = rows.into_iter().map(ColumnAccess::from_row).collect::<Result<Vec<_>>>()?;
        let names_where = |is_allowed: fn(&ColumnAccess) -> bool| {
            Vec::from_iter(columns.iter().filter(|column| is_allowed(column)).map(|column| column.name.clone()))
        };
        Ok(Self {
            rows: RowAccess {
                selectable: names_where(|column| column.may_select),
                updatable: names_where(|column| column.may_update),
                insertable: names_where(|column| column.may_insert),
                may_delete: columns.iter().any(|column| column.may_delete),
            },
            may_alter: columns.iter().any(|column| column.may_alter),
            is_listed: !columns.is_empty(),
        })
    }

    fn grant(&self, need: &TableNeed, sees_all: bool) -> Option<Grant> {
        let table = Object::table(format!("OBJECT::{}.{}", bracketed(&need.schema), bracketed(&need.name)), need);
        let database = Object { sql: String::new(), description: DATABASE_NAME.into() };
        match need.privilege {
            // `IDENTITY_INSERT` takes ALTER.
            TablePrivilege::SetIds | TablePrivilege::MoveIds => {
                Some(Grant::new(table, "ALTER", need.reason, self.may_alter))
            }
            TablePrivilege::List => Some(Grant::new(table, "VIEW DEFINITION", need.reason, self.is_listed)),
            TablePrivilege::SeeDefinition => Some(Grant::new(database, "VIEW DEFINITION", need.reason, sees_all)),
            privilege => self.rows.grant(table, privilege, need),
        }
    }
}

/// Unlike double quotes, brackets do not depend on the session's settings.
fn bracketed(name: &str) -> String {
    format!("[{}]", name.replace(']', "]]"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::db::privileges::ObjectGrants;
    use crate::model::privileges::Reason;
    use crate::model::privileges::TablePrivilege::{Delete, Insert, Lock, MoveIds, Select, Update};

    #[test]
    fn the_permissions_that_the_server_denies_are_granted_under_quoted_names() {
        let row = |name, flags: [i64; 7]| Row::from_iter([Value::text(name)].into_iter().chain(flags.map(Value::Int)));
        let rows = vec![row("id", [1, 0, 0, 0, 1, 0, 0]), row("note", [1, 1, 0, 0, 1, 0, 0])];
        let access = TableAccess::from_rows(rows).unwrap();
        let need = |privilege| TableNeed {
            columns: vec!["id".into(), "note".into()],
            ..TableNeed::new("dbo", "a]b", privilege, Reason::required(""))
        };
        let grants = [Select, Insert, Update, Delete, Lock, MoveIds].map(|it| access.grant(&need(it), false));
        let missing = ObjectGrants::group(grants.iter().flatten().filter(|grant| !grant.is_held));
        let statements = Vec::from_iter(missing.iter().map(|it| it.statement(&bracketed("x]; --"))));
        assert_eq!(statements, ["GRANT UPDATE, DELETE, ALTER ON OBJECT::[dbo].[a]]b] TO [x]]; --];"]);
    }
}
