//! Checks that the role can read and lock every row of a table that the API captures.

use crate::db::privileges::suggest_grants;
use crate::db::{Access, Database, Deadline, Filter, Lock, Select};
use crate::error::{Code, Error, Result};
use crate::model::catalog::Table;
use crate::model::privileges::TableNeed;

/// Fails with `AccessDenied`, and names the fix, if a backfill would be refused or could miss rows.
pub async fn check(database: &dyn Database, engine: &str, table: &Table) -> Result<()> {
    check_row_security(engine, table)?;
    let nothing = Filter::Any(Vec::new());
    let select = Select { lock: Some(Lock::Row), ..Select::filtered(table, &nothing, &table.key) };
    let mut transaction = database.begin(Access::Write, Deadline::distant()).await?;
    let found = transaction.select(&select).await;
    transaction.rollback().await;
    match found {
        Err(error) if error.code == Code::AccessDenied => {
            let fix = suggest_grants(database.privileges(), TableNeed::of_backfill(table)).await?;
            Err(Error::denied(format!(
                "a backfill locks the rows of `{}`, which the role may not: {fix}",
                table.full_name()
            )))
        }
        found => found.map(drop),
    }
}

/// A locking read silently leaves out the rows that a policy does not let the role update.
pub fn check_row_security(engine: &str, table: &Table) -> Result<()> {
    // Only PostgreSQL's catalog tells harmless policies from others.
    let fix = if engine == "postgresql" {
        table.hides_rows
    } else {
        table.lacks_row_access.filter(|_| table.has_row_security)
    };
    let refusal = |fix| format!("row security may hide rows of `{}` from a backfill: {fix}", table.full_name());
    fix.map_or(Ok(()), |fix| Err(Error::denied(refusal(fix))))
}

/// Like `check_row_security`, with the table's present policies, which may have changed since the model was loaded.
pub async fn check_present_row_security(database: &dyn Database, engine: &str, table: &Table) -> Result<()> {
    if matches!(engine, "sqlite" | "mysql") {
        return Ok(());
    }
    let catalog = database.catalog(std::slice::from_ref(&table.schema)).await?;
    check_row_security(engine, catalog.table(&table.schema, &table.name).unwrap_or(table))
}
