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
use super::session::{Reading, Session};
use crate::db::sql::{Dialect, Growing, quote};
use crate::error::Result;
use crate::value::{Kind, Row};

/// How old a candidate must be before it is checked, because the server reports a statement's age in whole seconds.
const GRACE: Duration = Duration::from_secs(3);
const IDS_PER_LOOK: usize = 10_000;
const NEWEST_AT_FIRST: usize = 256;

#[derive(Default)]
pub struct HighWaterMarks(Mutex<HashMap<String, HighWaterMark>>);

#[derive(Clone, Copy)]
struct HighWaterMark {
    settled: Option<i64>,
    /// The next id to prove safe, which was first seen at `seen_at`.
    mark: i64,
    seen_at: Instant,
}

impl HighWaterMarks {
    pub async fn settled(&self, database: &Mysql, table: &Growing<'_>, max_id: i64) -> Result<Option<i64>> {
        let fresh = HighWaterMark { settled: None, mark: max_id, seen_at: Instant::now() };
        // A truncated table may start its ids over, so forget a safe id that is above the current maximum.
        let known = self.0.lock().get(table.name).copied().filter(|known| known.settled <= Some(max_id));
        let mut high_water_mark = known.unwrap_or(fresh);
        if high_water_mark.settled >= Some(high_water_mark.mark) {
            high_water_mark = HighWaterMark { settled: high_water_mark.settled, ..fresh };
        } else if high_water_mark.seen_at.elapsed() >= GRACE {
            let mut session = database.autocommit().await?;
            if !has_process_privilege(&mut session).await? {
                high_water_mark.seen_at = Instant::now();
            } else if !has_statement_since(&mut session, high_water_mark.seen_at).await? {
                high_water_mark.settled = Some(committed_through(&mut session, table, high_water_mark).await?);
            }
        }
        self.0.lock().insert(table.name.to_owned(), high_water_mark);
        Ok(high_water_mark.settled)
    }
}

async fn has_statement_since(session: &mut Session, time: Instant) -> Result<bool> {
    const COMMAND: usize = 4;
    const SECONDS: usize = 5;
    const TEXT: usize = 7;
    let kinds = [vec![Kind::Text; SECONDS], vec![Kind::BigInt]].concat();
    let threads = session.rows("SHOW PROCESSLIST".into(), Reading::of(&kinds)).await?;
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
    table: &Growing<'_>,
    HighWaterMark { settled, mark, .. }: HighWaterMark,
) -> Result<i64> {
    let id = format!("t.{}", quote(table.id));
    let [pending, is_pending] = table.pending;
    let name = table.name;
    let first = format!("ORDER BY {id} LIMIT {IDS_PER_LOOK}");
    let look = match settled {
        Some(settled) => format!("SELECT {id} FROM {name} t WHERE {id} > {settled} AND {id} <= {mark} {first}"),
        // There may be millions of delivered rows, so the first check covers only the pending and the newest ones.
        None => format!(
            "(SELECT {id} FROM {pending} WHERE {is_pending} AND {id} <= {mark} {first}) \
             UNION (SELECT {id} FROM {name} t WHERE {id} <= {mark} ORDER BY {id} DESC LIMIT {NEWEST_AT_FIRST}) ORDER BY 1 LIMIT {IDS_PER_LOOK}"
        ),
    };
    session.defer("SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED");
    let written = session.integers(look).await?;
    let among = Mysql::among(&mut Vec::new(), &id, &written);
    let committed = session.integers(format!("SELECT {id} FROM {name} t WHERE {among} {first}")).await?;
    Ok(match written.iter().find(|id| committed.binary_search(id).is_err()) {
        Some(open) => open - 1,
        None => written.get(IDS_PER_LOOK - 1).copied().unwrap_or(mark),
    })
}
