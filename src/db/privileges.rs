//! Translates what `serve` needs (`model::privileges`) into a database's grants, and tests whether the role has them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use async_trait::async_trait;

use super::sql::Credentials;
use crate::error::{Error, Result};
use crate::model::catalog::Table;
use crate::model::privileges::{Needs, Reason, TableNeed, TablePrivilege};
use crate::problem::quoted;

/// None of these methods changes anything in the database.
#[async_trait]
pub trait Privileges: Send + Sync {
    /// Returns the grants that meet the needs. Nothing is held on a table that the role cannot find.
    async fn grants(&self, needs: &Needs) -> Result<Vec<Grant>>;
    /// Returns the connected role as a GRANT names it, or `None` if the database has no roles.
    async fn own_grantee(&self) -> Result<Option<String>>;
    /// Returns what the connected role logs in with, or `None` if the database has no roles.
    fn credentials(&self) -> Option<&Credentials>;
    /// Returns a role that the user has typed as a GRANT names it, or `None` if the database has no roles.
    fn grantee(&self, typed: &str) -> Result<Option<String>>;

    /// Looks for a table that is not in the catalog. The default is for a catalog that lists every table.
    async fn find_unlisted(&self, _schema: &str, _name: &str) -> Result<Existence> {
        Ok(Existence::Absent)
    }

    /// Returns the names of the schema's tables that the catalog may hide from the role, as far as it can find them out.
    async fn unlisted_tables(&self, _schema: &str) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Returns the statements that let a role read the schema's later tables, where that takes more than a GRANT.
    async fn default_privileges(&self, _schema: &str, _grantee: &str) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Returns a statement that makes the following grants fail if their role does not exist, where one is needed.
    async fn before_grants(&self) -> Result<Option<&'static str>> {
        Ok(None)
    }

    /// Returns a file or directory that a write would need to change, and that this process cannot.
    async fn unwritable_path(&self) -> Result<Option<PathBuf>> {
        Ok(None)
    }
}

pub enum Existence {
    /// The table's schema and name as the database spells them.
    Present(String, String),
    Absent,
    /// The database does not tell this role.
    Unknown,
}

/// What a privilege is granted on.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Object {
    /// The text after ON. It is empty if the GRANT has no such clause.
    pub sql: String,
    /// The object's name in a message.
    pub description: String,
}

impl Object {
    pub fn table(sql: String, need: &TableNeed) -> Self {
        Self { sql, description: format!("`{}.{}`", need.schema, need.name) }
    }
}

#[derive(Clone)]
pub struct Grant {
    pub object: Object,
    /// The privilege's name in SQL.
    pub privilege: &'static str,
    pub reason: Reason,
    pub is_held: bool,
    /// If the role has the privilege on some columns, the needed ones that those leave out.
    pub lacking_columns: Vec<String>,
}

impl Grant {
    pub fn new(object: Object, privilege: &'static str, reason: Reason, is_held: bool) -> Self {
        Self { object, privilege, reason, is_held, lacking_columns: Vec::new() }
    }

    /// Returns whether the two differ at most in why they are needed.
    pub fn is_same(&self, other: &Self) -> bool {
        self.object == other.object && self.privilege == other.privilege
    }
}

/// What the role may do with one table's rows, whether by a grant on the table, on its columns, or to another role.
pub struct RowAccess {
    pub selectable: Vec<String>,
    pub insertable: Vec<String>,
    pub updatable: Vec<String>,
    pub may_delete: bool,
}

impl RowAccess {
    /// Returns `None` unless `privilege` is one of the four that every database has.
    pub fn grant(&self, object: Object, privilege: TablePrivilege, need: &TableNeed) -> Option<Grant> {
        let (name, allowed) = match privilege {
            TablePrivilege::Select => ("SELECT", &self.selectable),
            TablePrivilege::Insert => ("INSERT", &self.insertable),
            TablePrivilege::Update => ("UPDATE", &self.updatable),
            TablePrivilege::Delete => return Some(Grant::new(object, "DELETE", need.reason, self.may_delete)),
            _ => return None,
        };
        let lacking = need.columns.iter().filter(|column| !allowed.is_empty() && !allowed.contains(column));
        let lacking_columns = Vec::from_iter(lacking.cloned());
        let is_held = !allowed.is_empty() && lacking_columns.is_empty();
        Some(Grant { object, privilege: name, reason: need.reason, is_held, lacking_columns })
    }
}

/// Returns the needs of each table, by its schema and name.
pub fn by_table(needs: &Needs) -> BTreeMap<(&str, &str), Vec<&TableNeed>> {
    let mut tables = BTreeMap::<_, Vec<_>>::new();
    for need in &needs.tables {
        tables.entry((&*need.schema, &*need.name)).or_default().push(need);
    }
    tables
}

/// The grants on one object, which one statement makes.
pub struct ObjectGrants<'a> {
    pub object: &'a Object,
    pub grants: Vec<&'a Grant>,
}

impl<'a> ObjectGrants<'a> {
    pub fn group(grants: impl IntoIterator<Item = &'a Grant>) -> Vec<Self> {
        let mut objects = BTreeMap::<_, Vec<_>>::new();
        for grant in grants {
            objects.entry(&grant.object).or_default().push(grant);
        }
        objects.into_iter().map(|(object, grants)| Self { object, grants }).collect()
    }

    pub fn privileges(&self) -> String {
        let usual_place = |name: &str| ["DELETE", "UPDATE", "INSERT", "SELECT"].iter().position(|it| *it == name);
        let names = self.grants.iter().map(|grant| (usual_place(grant.privilege), grant.privilege));
        Vec::from_iter(BTreeSet::from_iter(names).into_iter().rev().map(|(_, name)| name)).join(", ")
    }

    pub fn purposes(&self) -> String {
        Vec::from_iter(BTreeSet::from_iter(self.grants.iter().map(|grant| grant.reason.purpose))).join("; and for ")
    }

    pub fn statement(&self, grantee: &str) -> String {
        let on = if self.object.sql.is_empty() { "" } else { " ON " };
        format!("GRANT {}{on}{} TO {grantee};", self.privileges(), self.object.sql)
    }
}

/// Returns the advice to run the grants that the connected role lacks for these needs.
pub async fn suggest_grants(privileges: &dyn Privileges, needs: impl IntoIterator<Item = TableNeed>) -> Result<String> {
    let mut grants = privileges.grants(&Needs::of_tables(needs)).await?;
    // Grants on single columns can meet a need, and still hide the other columns.
    if grants.iter().any(|grant| !grant.is_held) {
        grants.retain(|grant| !grant.is_held);
    }
    let grantee = privileges.own_grantee().await?.unwrap_or_default();
    let statements = Vec::from_iter(ObjectGrants::group(&grants).iter().map(|it| it.statement(&grantee)));
    Ok(format!("run `{}`", statements.join(" ")))
}

/// Returns the message and the suggested fix for tables that a wildcard would capture if the role could use them.
pub async fn explain_left_out(privileges: &dyn Privileges, tables: &[&Table]) -> Result<(String, String)> {
    let reason = Reason::expected("capturing it");
    let needs = tables.iter().map(|table| TableNeed::new(&table.schema, &table.name, TablePrivilege::Select, reason));
    let fix = suggest_grants(privileges, Vec::from_iter(needs)).await?;
    let names = quoted(tables.iter().map(|table| table.full_name()));
    Ok((
        format!("no change of {names} is captured, since the role may not use it"),
        format!("{fix}; or, to leave a table out on purpose, give it `capture: none; visibility: hidden`"),
    ))
}

/// Returns a role's name, or a part of it, without the `quotes` that may enclose it as they would in SQL.
pub fn unquoted_name(typed: &str, quotes: &[(char, char)]) -> Result<String> {
    let inner = |&(open, close): &(char, char)| {
        let doubled = String::from_iter([close; 2]);
        let inner = typed.strip_prefix(open)?.strip_suffix(close)?;
        (!inner.replace(&doubled, "").contains(close)).then(|| inner.replace(&doubled, &close.to_string()))
    };
    let name = quotes.iter().find_map(inner).unwrap_or_else(|| typed.to_owned());
    if name.trim().is_empty() || name.contains(char::is_control) {
        return Err(Error::bad_input("a role's name must not be empty, or contain a control character"));
    }
    if name.eq_ignore_ascii_case("public") {
        return Err(Error::bad_input("`public` stands for every role: name one of Afterword's own"));
    }
    Ok(name)
}
