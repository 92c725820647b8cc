//! Derives from the model what `serve` must be allowed to do in the database.
//!
//! This is the only such list. `db::privileges` translates it into a database's grants, which `check` tests and
//! `migrate --print --grant-to` prints. The privileges for reading the log itself come from `source::log`.

mod system_tables;
mod user_tables;

use std::collections::HashSet;

use super::catalog::{Catalog, Table};
use super::{Model, log_wildcards};
use crate::rules::Rules;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TablePrivilege {
    Select,
    Insert,
    Update,
    Delete,
    /// To lock rows in order to delete them, or to keep them from being deleted.
    Lock,
    /// To find the table and its columns in the catalog.
    List,
    /// To see which tables a view reads.
    SeeDefinition,
    /// To take an id from the table's generator, whether or not a column's default does so.
    TakeIds,
    /// To give an identity column a value of one's own.
    SetIds,
    /// To read and advance the id generator, after a failover or a restore.
    MoveIds,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DatabasePrivilege {
    /// To put a message into the log.
    WriteContext,
    /// To see the foreign keys of tables on which the role has no privilege.
    SeeCascades,
    /// To see which transactions are writing.
    SeeWriters,
    SeeTriggers,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Necessity {
    /// It only makes `serve` faster. `check` ignores it, and its grant is printed as a comment.
    Optional,
    /// `serve` would use it, but no rule asks for that, so it may be withheld on purpose. `check` warns.
    Expected,
    Required,
}

#[derive(Clone, Copy)]
pub struct Reason {
    pub necessity: Necessity,
    /// Completes the words "it is needed for".
    pub purpose: &'static str,
}

impl Reason {
    pub const fn required(purpose: &'static str) -> Self {
        Self { necessity: Necessity::Required, purpose }
    }

    pub const fn expected(purpose: &'static str) -> Self {
        Self { necessity: Necessity::Expected, purpose }
    }

    const fn optional(purpose: &'static str) -> Self {
        Self { necessity: Necessity::Optional, purpose }
    }
}

#[derive(Clone)]
pub struct TableNeed {
    pub schema: String,
    pub name: String,
    pub privilege: TablePrivilege,
    /// Grants on single columns are enough if they cover these, and at least one.
    pub columns: Vec<String>,
    pub reason: Reason,
}

impl TableNeed {
    pub fn new(schema: &str, name: &str, privilege: TablePrivilege, reason: Reason) -> Self {
        Self { schema: schema.to_owned(), name: name.to_owned(), privilege, columns: Vec::new(), reason }
    }

    fn of_columns(table: &Table, privilege: TablePrivilege, columns: &[usize], reason: Reason) -> Self {
        let columns = table.columns_at(columns).iter().map(|column| column.name.clone()).collect();
        Self { columns, ..Self::new(&table.schema, &table.name, privilege, reason) }
    }

    /// What a backfill needs on a table that the API captures, whose rows it locks.
    pub fn of_backfill(table: &Table) -> [Self; 2] {
        let reason = Reason::required("locking the rows that a backfill reads");
        [TablePrivilege::Select, TablePrivilege::Update].map(|it| Self::new(&table.schema, &table.name, it, reason))
    }

    pub fn is_write(&self) -> bool {
        matches!(self.privilege, TablePrivilege::Insert | TablePrivilege::Update | TablePrivilege::Delete)
    }
}

/// A wildcard with `capture: log` can match tables that are created in this schema later. The role must be able to read
/// them, or else to find out that they exist.
#[derive(Clone)]
pub struct SchemaNeed {
    pub schema: String,
    /// A wildcard matches every table of the schema.
    pub is_covered: bool,
    /// The schema has a table that the role has no need to read.
    pub has_unread_table: bool,
}

/// What `serve` needs in one database. The same privilege may be listed for several reasons.
#[derive(Clone, Default)]
pub struct Needs {
    pub tables: Vec<TableNeed>,
    pub schemas: Vec<SchemaNeed>,
    pub database: Vec<(DatabasePrivilege, Reason)>,
}

impl Needs {
    pub fn of_tables(tables: impl IntoIterator<Item = TableNeed>) -> Self {
        Self { tables: tables.into_iter().collect(), ..Self::default() }
    }

    /// Call once the needs of the user's tables are complete.
    pub fn add_schemas(&mut self, catalog: &Catalog, model: &Model, rules: &Rules) {
        for schema in &catalog.schemas {
            let wildcards = log_wildcards(catalog, rules, schema);
            if wildcards.is_empty() {
                continue;
            }
            let selected =
                self.tables.iter().filter(|it| it.privilege == TablePrivilege::Select && it.schema == *schema);
            let selected = HashSet::<_>::from_iter(selected.map(|need| &need.name));
            let mut tables = model.tables.iter().filter(|table| table.schema == *schema && table.history_of.is_none());
            self.schemas.push(SchemaNeed {
                schema: schema.clone(),
                is_covered: wildcards.iter().any(|selector| selector.covers_schemas()),
                has_unread_table: tables.any(|table| !selected.contains(&table.name)),
            });
        }
    }
}

/// Returns the columns that an insert or an update can set.
fn stored_columns(table: &Table) -> Vec<usize> {
    (0..table.columns.len()).filter(|&at| !table.columns[at].is_computed).collect()
}
