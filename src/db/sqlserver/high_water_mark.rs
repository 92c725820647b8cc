//! Lists the transactions that may still add rows to a table, for its high-water mark.

use super::babelfish;
use super::input::{Param, bind};
use super::session::Session;
use crate::db::sql::Query;
use crate::error::{Code, Result};
use crate::value::{Kind, Value};

/// Returns the transactions that hold a write lock on the table, or `None` if the user may not see the server's locks.
/// An insert locks the table before it takes an id, and holds that lock until its rows are visible.
pub async fn open_writers(session: &mut Session, table: &str) -> Result<Option<Vec<String>>> {
    let mut params = Vec::new();
    let table = format!("OBJECT_ID({})", bind(&mut params, Param::Text(table.to_owned())));
    let text = if session.is_babelfish {
        format!("{} {table}", babelfish::OPEN_WRITERS)
    } else {
        format!(
            "SELECT DISTINCT CAST(request_owner_id AS nvarchar(20)) FROM sys.dm_tran_locks \
             WHERE resource_type = 'OBJECT' AND resource_database_id = DB_ID() AND resource_associated_entity_id = {table} \
             AND request_mode IN ('IX', 'SIX', 'UIX', 'X', 'BU')"
        )
    };
    match session.run(Query::new(text, params, vec![Kind::Text])).await {
        Ok(rows) => Ok(rows.into_iter().flatten().map(Value::into_text).collect()),
        Err(error) if error.code == Code::AccessDenied => Ok(None),
        Err(error) => Err(error),
    }
}
