//! SQL Server's permissions. `HAS_PERMS_BY_NAME` does the testing, so roles, schemas and DENY count.

use async_trait::async_trait;

use super::SqlServer;
use super::listing::{number, text};
use crate::db::privileges::{Existence, Grant, Object, Privileges, RowAccess, by_table, unquoted_name};
use crate::db::sql::Dialect;
use crate::error::Result;
use crate::model::privileges::{DatabasePrivilege, Needs, TableNeed, TablePrivilege};
use crate::value::Row;

const DATABASE: &str = "SELECT USER_NAME(), HAS_PERMS_BY_NAME(QUOTENAME(DB_NAME()), 'DATABASE', 'VIEW DEFINITION')";
const DATABASE_NAME: &str = "the database";
/// The database's owner may do everything in it.
const OWNER: &str = "dbo";

/// What the user may do with one table.
struct TableAccess {
    rows: RowAccess,
    may_alter: bool,
    is_listed: bool,
}

#[async_trait]
impl Privileges for SqlServer {
    async fn grants(&self, needs: &Needs) -> Result<Vec<Grant>> {
        let (user, sees_all) = self.user().await?;
        let mut session = self.autocommit().await?;
        let mut grants = Vec::new();
        for ((schema, name), needs) in by_table(needs) {
            let access = TableAccess::from_rows(&session.list(&access_query(schema, name)).await?);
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

    async fn own_grantee(&self) -> Result<Option<String>> {
        Ok(Some(bracketed(&self.user().await?.0)))
    }

    fn grantee(&self, typed: &str) -> Result<Option<String>> {
        Ok(Some(bracketed(&unquoted_name(typed, &[('[', ']'), ('"', '"')])?)))
    }

    async fn find_unlisted(&self, _: &str, _: &str) -> Result<Existence> {
        Ok(if self.user().await?.1 { Existence::Absent } else { Existence::Unknown })
    }
}

impl SqlServer {
    /// Returns the user's name, and whether the catalog shows it every table.
    async fn user(&self) -> Result<(String, bool)> {
        let rows = self.autocommit().await?.list(DATABASE).await?;
        let name = rows.first().map(|row| text(row, 0)).unwrap_or_default();
        let sees_all = name == OWNER || rows.iter().any(|row| number(row, 1) == 1);
        Ok((name, sees_all))
    }
}

/// Selects each column's name and whether it may be selected and updated, then the permissions on the whole table.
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

impl TableAccess {
    /// `rows` is the result of `access_query`.
    fn from_rows(rows: &[Row]) -> Self {
        let having = |cells: &[usize]| {
            let allowed = rows.iter().filter(|row| cells.iter().any(|&at| number(row, at) == 1));
            Vec::from_iter(allowed.map(|row| text(row, 0)))
        };
        Self {
            rows: RowAccess {
                selectable: having(&[1, 3]),
                updatable: having(&[2, 4]),
                insertable: having(&[5]),
                may_delete: !having(&[6]).is_empty(),
            },
            may_alter: !having(&[7]).is_empty(),
            is_listed: !rows.is_empty(),
        }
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
    use crate::value::Value;

    #[test]
    fn the_permissions_that_the_server_denies_are_granted_under_quoted_names() {
        let row = |name, flags: [i64; 7]| Row::from_iter([Value::text(name)].into_iter().chain(flags.map(Value::Int)));
        let access = TableAccess::from_rows(&[row("id", [1, 0, 0, 0, 1, 0, 0]), row("note", [1, 1, 0, 0, 1, 0, 0])]);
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
