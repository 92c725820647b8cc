//! Finds a MySQL table's high-water mark: the id up to which no more rows can appear.
//!
//! The server does not list a table's writers, but a dirty read shows their uncommitted rows. That misses only a
//! statement that has taken an id and not yet stored its row. So a candidate id is checked only after every write
//! statement that was running when it was seen has ended. Seeing other users' statements takes the PROCESS privilege;
//! without it, no id ever becomes safe.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Mysql;
use super::listing::has_process_privilege;
use super::session::{RowFormat, Session};
use crate::db::sql::{Dialect, SerialTable, quote};
use crate::error::Result;
use crate::value::{Kind, Row};

/// How old a candidate must be before it is checked, because the server reports a statement's age in whole seconds.
const MIN_AGE: Duration = Duration::from_secs(3);
const IDS_PER_QUERY: usize = 10_000;
const NEWEST_IDS: usize = 256;

#[derive(Default)]
pub struct HighWaterMarks(Mutex<HashMap<String, Progress>>);

#[derive(Clone, Copy)]
struct Progress {
    safe_id: Option<i64>,
    /// The next id to prove safe, which was first seen at `seen_at`.
    candidate: i64,
    seen_at: Instant,
}

impl HighWaterMarks {
    pub async fn safe_id(&self, database: &Mysql, table: &SerialTable<'_>, max_id: i64) -> Result<Option<i64>> {
        let fresh = Progress { safe_id: None, candidate: max_id, seen_at: Instant::now() };
        // A truncated table may start its ids over, so forget a safe id that is above the current maximum.
        let known = self.0.lock().get(table.name).copied().filter(|known| known.safe_id <= Some(max_id));
        let mut progress = known.unwrap_or(fresh);
        if progress.safe_id >= Some(progress.candidate) {
            progress = Progress { safe_id: progress.safe_id, ..fresh };
        } else if progress.seen_at.elapsed() >= MIN_AGE {
            let mut session = database.autocommit().await?;
            if !has_process_privilege(&mut session).await? {
                progress.seen_at = Instant::now();
            } else if !has_statement_since(&mut session, progress.seen_at).await? {
                progress.safe_id = Some(committed_through(&mut session, table, progress).await?);
            }
        }
        self.0.lock().insert(table.name.to_owned(), progress);
        Ok(progress.safe_id)
    }
}

async fn has_statement_since(session: &mut Session, time: Instant) -> Result<bool> {
    const COMMAND: usize = 4;
    const SECONDS: usize = 5;
    const TEXT: usize = 7;
    let kinds = [vec![Kind::Text; SECONDS], vec![Kind::BigInt]].concat();
    let threads = session.rows("SHOW PROCESSLIST".into(), RowFormat::new(&kinds)).await?;
    let age = time.elapsed().as_secs().cast_signed() - 1;
    let may_write = |thread: &Row| {
        let text = thread[TEXT].as_text().unwrap_or_default().trim_start().to_lowercase();
        matches!(thread[COMMAND].as_text().as_deref(), Some("Query" | "Execute")) && !text.starts_with("select")
    };
    Ok(threads.iter().any(|thread| may_write(thread) && thread[SECONDS].as_int() >= Some(age)))
}

/// Returns the highest id, up to the candidate, with no uncommitted row at or below it. The query goes by id, because a
/// row that waits on a constraint is already in the table but not yet in its secondary indexes.
async fn committed_through(
    session: &mut Session,
    table: &SerialTable<'_>,
    Progress { safe_id, candidate, .. }: Progress,
) -> Result<i64> {
    let id = format!("t.{}", quote(table.id));
    let [pending, is_pending] = table.pending_rows;
    let name = table.name;
    let limit = format!("ORDER BY {id} LIMIT {IDS_PER_QUERY}");
    let query = match safe_id {
        Some(safe_id) => format!("SELECT {id} FROM {name} t WHERE {id} > {safe_id} AND {id} <= {candidate} {limit}"),
        // There may be millions of delivered rows, so the first check covers only the pending and the newest ones.
        None => format!(
            "(SELECT {id} FROM {pending} WHERE {is_pending} AND {id} <= {candidate} {limit}) \
             UNION (SELECT {id} FROM {name} t WHERE {id} <= {candidate} ORDER BY {id} DESC LIMIT {NEWEST_IDS}) ORDER BY 1 LIMIT {IDS_PER_QUERY}"
        ),
    };
    session.prepend("SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED");
    let written = session.integers(query).await?;
    let in_list = Mysql::in_list(&mut Vec::new(), &id, &written);
    let committed = session.integers(format!("SELECT {id} FROM {name} t WHERE {in_list} {limit}")).await?;
    Ok(match written.iter().find(|id| committed.binary_search(id).is_err()) {
        Some(uncommitted) => uncommitted - 1,
        None => written.get(IDS_PER_QUERY - 1).copied().unwrap_or(candidate),
    })
}
