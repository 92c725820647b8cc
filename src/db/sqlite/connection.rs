//! Opens SQLite connections, and enforces deadlines on their statements.

use std::path::Path;
use std::time::Duration;

use rusqlite::functions::FunctionFlags;
use rusqlite::{Connection, OpenFlags};
use tokio::time::Instant;

use super::values;
use crate::db::Deadline;
use crate::db::sql::CACHED_STATEMENTS;

pub fn open(path: &Path, pragmas: &str, deadline: Deadline) -> rusqlite::Result<Connection> {
    let mut connection =
        Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    set_deadline(&mut connection, Some(deadline))?;
    connection.execute_batch(pragmas)?;
    connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
    connection.create_scalar_function(values::INSTANT, 1, flags, |call| Ok(values::instant(call.get_raw(0))))?;
    Ok(connection)
}

/// Interrupts statements at `deadline`. `None` lets them run to the end, as a commit or a rollback must.
pub fn set_deadline(connection: &mut Connection, deadline: Option<Deadline>) -> rusqlite::Result<()> {
    const STEPS_BETWEEN_CHECKS: i32 = 10_000;
    const MAX_LOCK_WAIT: Duration = Duration::from_secs(30);
    if let Some(deadline) = deadline {
        connection.busy_timeout(deadline.at.saturating_duration_since(Instant::now()).min(MAX_LOCK_WAIT))?;
    }
    connection.progress_handler(STEPS_BETWEEN_CHECKS, deadline.map(|deadline| move || Instant::now() >= deadline.at))
}

/// Returns whether the open transaction violates a deferred foreign key, so that its commit would fail.
#[expect(unsafe_code, reason = "rusqlite does not wrap sqlite3_db_status")]
pub fn violates_deferred_key(connection: &Connection) -> bool {
    use rusqlite::ffi::{SQLITE_DBSTATUS_DEFERRED_FKS, sqlite3_db_status};
    let mut current = 0;
    let mut highest = 0;
    // SAFETY: the handle is open while the connection is borrowed, and the call only writes the two integers.
    unsafe { sqlite3_db_status(connection.handle(), SQLITE_DBSTATUS_DEFERRED_FKS, &mut current, &mut highest, 0) };
    current != 0
}
