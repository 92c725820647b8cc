//! A temporary SQLite database in which an undo groups the journal's entries by row, and keeps each row's progress.
//!
//! SQLite keeps it in memory while it is small, and deletes the file when the connection closes or the process dies.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use parking_lot::Mutex;
use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};

use super::entries::op_of;
use crate::api::write::conflict::Conflict;
use crate::api::write::image::{Image, NativeCells};
use crate::error::{Error, Result};
use crate::event::{Event, LogDelta, OriginalEvent};
use crate::model::TableId;
use crate::store::{Member, UndoneEvent};
use crate::value::Row;

const ROWS_PER_CHUNK: usize = 4096;
const BYTES_PER_CHUNK: i64 = 4 << 20;

const SCHEMA: &str = "
    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -16384; PRAGMA temp_store = FILE; BEGIN;
    CREATE TABLE entries (id INTEGER PRIMARY KEY, set_id, table_index, subject, revision, before, after,
      public_id, op, tenant, payload, previous);
    CREATE TABLE keys (row INTEGER, id INTEGER, depth, op, size, PRIMARY KEY (row, id)) WITHOUT ROWID;
    CREATE TABLE rows (rank INTEGER PRIMARY KEY, row, size, state DEFAULT 0, conflict, compared, restored);
    CREATE TABLE steps (id INTEGER PRIMARY KEY, step);
    CREATE TABLE links (row INTEGER PRIMARY KEY, own, parent);
    CREATE TABLE dependencies (hash INTEGER PRIMARY KEY)";

/// Gives each row of a table that references itself the number of its ancestors among the rows. A cycle gets none.
const FIND_LEVELS: &str = "
    CREATE INDEX links_own ON links (own); CREATE INDEX links_parent ON links (parent);
    CREATE TABLE levels (row INTEGER PRIMARY KEY, level);
    INSERT OR IGNORE INTO levels WITH RECURSIVE tree (row, own, level) AS (
        SELECT row, own, 0 FROM links c
        WHERE NOT EXISTS (SELECT 1 FROM links p WHERE p.own = c.parent AND p.row <> c.row)
        UNION ALL SELECT c.row, c.own, level + 1 FROM tree JOIN links c ON c.parent = tree.own AND c.row <> tree.row
        LIMIT (SELECT count(*) FROM links))
    SELECT row, level FROM tree";

/// Lists the rows in an order that their foreign keys usually allow: inserted again parents first, then updated newest
/// first, then deleted children first. `?1` puts the deletes first instead. `op` counts from 1 in the order of `Op`.
const ORDER_ROWS: &str = "
    INSERT INTO rows (row, size)
    SELECT row, size FROM (
      SELECT row, sum(size) AS size, max(depth) AS depth, min(id) AS first, max(id) AS last,
        CASE WHEN min(nullif(op, 0) + 4 * id) % 4 = 1 THEN 3 - 3 * ?1
             WHEN max(nullif(op, 0) + 4 * id) % 4 = 3 THEN 1 ELSE 2 END AS step
      FROM keys GROUP BY row) r
    ORDER BY step, CASE step WHEN 1 THEN depth ELSE -depth END,
             CASE WHEN step <> 2 THEN iif(step = 1, 1, -1) * (SELECT level FROM levels l WHERE l.row = r.row) END,
             CASE step WHEN 1 THEN first ELSE -last END";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// The row is yet to be restored, or has been.
    Intact = 0,
    /// The row conflicts, but may not once the rows of other chunks are restored.
    Blocked = 1,
    Conflicting = 2,
}

/// The rows in one state among some consecutive ranks.
#[derive(Clone, Copy)]
pub struct Chunk {
    first: i64,
    pub last: i64,
    state: Stage,
}

pub struct Entry<'a> {
    /// The row's position in the order of restoring.
    pub rank: i64,
    pub id: i64,
    pub set: i64,
    /// An index into the names that were given to `add`.
    pub table: usize,
    pub subject: &'a str,
    pub delta: &'a LogDelta,
}

/// What has been saved about a row.
#[derive(Default, Serialize, Deserialize)]
pub struct Saved {
    pub conflict: Option<Conflict>,
    pub compared: Option<Compared>,
    /// The row as the undo left it.
    pub restored: Option<Row>,
}

/// The row before the undo wrote anything, and its `ChangedRow::restamped`.
#[derive(Serialize, Deserialize)]
pub struct Compared {
    pub stored: Option<Row>,
    pub restamped: Vec<usize>,
}

/// A row as it was before one of its updates.
#[derive(Serialize, Deserialize)]
pub struct Step {
    pub table: TableId,
    pub key: Row,
    pub image: Image,
    pub native: NativeCells,
}

pub struct NewEntry {
    pub entry: Event,
    /// An index into the names of the tables, and the table's depth by its foreign keys.
    pub table: usize,
    pub depth: usize,
    pub key: Member,
    /// If the table references itself, hashes of the values by which the row is referenced, and references its parent.
    pub link: Option<[i64; 2]>,
}

pub struct WorkFile(Arc<Mutex<Connection>>);

fn failed(error: rusqlite::Error) -> Error {
    Error::unavailable(format!("the undo cannot use its temporary file: {error}"))
}

fn dependency_hash(dependency: &impl Hash) -> i64 {
    foldhash::quality::FixedState::default().hash_one(dependency).cast_signed()
}

impl WorkFile {
    pub fn new() -> Result<Self> {
        let connection = Connection::open("").map_err(failed)?;
        connection.execute_batch(SCHEMA).map_err(failed)?;
        Ok(Self(Arc::new(Mutex::new(connection))))
    }

    /// Runs work that takes too long for an async task.
    async fn in_background<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let connection = self.0.clone();
        tokio::task::spawn_blocking(move || work(&connection.lock())).await.map_err(Error::internal)?.map_err(failed)
    }

    fn with<T>(&self, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        work(&self.0.lock()).map_err(failed)
    }

    pub async fn add(&self, entries: Vec<NewEntry>) -> Result<()> {
        self.in_background(move |connection| {
            let mut add_entry =
                connection.prepare_cached("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?;
            let mut add_key = connection.prepare_cached("INSERT INTO keys VALUES (?, ?, ?, ?, ?)")?;
            for NewEntry { entry, table, depth, key, link } in &entries {
                let delta = entry.delta();
                let event = Some(entry).filter(|it| it.is_sendable());
                add_entry.execute(params![
                    entry.id,
                    entry.change_set,
                    *table as i64,
                    entry.subject,
                    delta.map(|it| it.revision),
                    delta.map(|it| &it.before),
                    delta.map(|it| &it.after),
                    event.map(|it| it.public_id().to_string()),
                    event.map(|it| it.op.as_str()),
                    entry.tenant,
                    entry.payload,
                    entry.previous,
                ])?;
                // Keys of one word get adjacent numbers, so that the index is written and read mostly in order.
                let row = key.word << 6 | i64::from(key.mask.trailing_zeros());
                if let Some([own, parent]) = *link {
                    connection
                        .prepare_cached("INSERT OR IGNORE INTO links VALUES (?, ?, ?)")?
                        .execute([row, own, parent])?;
                }
                let size = delta.map_or(0, |it| it.before.len() + it.after.len()) as i64;
                add_key.execute(params![
                    row,
                    entry.id,
                    *depth as i64,
                    delta.map_or(0, |it| op_of(it) as i64 + 1),
                    size
                ])?;
            }
            Ok(())
        })
        .await
    }

    /// Call this once all entries are added. Returns the number of rows.
    pub async fn order_rows(&self, deletes_first: bool) -> Result<usize> {
        self.in_background(move |connection| {
            connection.execute_batch(FIND_LEVELS)?;
            connection.execute(ORDER_ROWS, [deletes_first])
        })
        .await
    }

    /// Returns the next chunk of the rows that are in `state`, beyond the rank `after`.
    pub fn next_chunk(&self, state: Stage, after: i64) -> Result<Option<Chunk>> {
        self.with(|connection| {
            let mut select = connection
                .prepare_cached("SELECT rank, size FROM rows WHERE rank > ? AND state = ? ORDER BY rank LIMIT ?")?;
            let mut rows = select.query([after, state as i64, ROWS_PER_CHUNK as i64])?;
            let (mut chunk, mut bytes) = (None, 0);
            while let Some(row) = rows.next()?.filter(|_| bytes < BYTES_PER_CHUNK) {
                chunk = Some(Chunk { first: after + 1, last: row.get(0)?, state });
                bytes += row.get::<_, i64>(1)?;
            }
            Ok(chunk)
        })
    }

    /// Visits the chunk's deltas by rank, and within a row oldest first.
    pub fn for_each_delta(&self, Chunk { first, last, state }: Chunk, mut visit: impl FnMut(Entry)) -> Result<()> {
        self.with(|connection| {
            let mut select = connection.prepare_cached(
                "SELECT rank, e.id, set_id, table_index, subject, revision, before, after
                 FROM rows r CROSS JOIN keys k ON k.row = r.row CROSS JOIN entries e ON e.id = k.id
                 WHERE rank BETWEEN ? AND ? AND state = ? AND k.op > 0 ORDER BY rank, k.id",
            )?;
            let mut rows = select.query([first, last, state as i64])?;
            while let Some(row) = rows.next()? {
                let delta = &LogDelta { revision: row.get(5)?, before: row.get(6)?, after: row.get(7)? };
                let table = row.get::<_, i64>(3)? as usize;
                visit(Entry {
                    rank: row.get(0)?,
                    id: row.get(1)?,
                    set: row.get(2)?,
                    table,
                    subject: row.get_ref(4)?.as_str()?,
                    delta,
                });
            }
            Ok(())
        })
    }

    /// Returns the ids of the chunk's next entries, each with its row's rank and its event. They are ordered by rank,
    /// and within a row newest first. `from` is the rank and the id of the first to return.
    pub fn events(&self, chunk: Chunk, (rank, id): (i64, i64)) -> Result<Vec<(i64, i64, Option<UndoneEvent>)>> {
        self.with(|connection| {
            let mut select = connection.prepare_cached(
                "SELECT rank, e.id, set_id, public_id, e.op, tenant, payload, previous
                 FROM rows r CROSS JOIN keys k ON k.row = r.row CROSS JOIN entries e ON e.id = k.id
                 WHERE rank BETWEEN ?1 AND ?2 AND state = 0 AND k.id <= iif(rank = ?1, ?3, 1 << 62)
                 ORDER BY rank, k.id DESC",
            )?;
            let mut rows = select.query([rank.max(chunk.first), chunk.last, id])?;
            let (mut found, mut bytes) = (Vec::new(), 0);
            while bytes < BYTES_PER_CHUNK as usize
                && found.len() < ROWS_PER_CHUNK
                && let Some(row) = rows.next()?
            {
                let id = row.get(1)?;
                let event = row.get::<_, Option<String>>(3)?.map(|public_id| -> rusqlite::Result<_> {
                    let original = OriginalEvent { payload: row.get(6)?, previous: row.get(7)? };
                    bytes += original.payload.len() + original.previous.as_ref().map_or(0, String::len);
                    Ok(UndoneEvent { id, public_id, set: row.get(2)?, op: row.get(4)?, tenant: row.get(5)?, original })
                });
                found.push((row.get(0)?, id, event.transpose()?));
            }
            Ok(found)
        })
    }

    pub fn saved(&self, rank: i64) -> Result<Saved> {
        let select = "SELECT json_object('conflict', json(conflict), 'compared', json(compared),
                      'restored', json(restored)) FROM rows WHERE rank = ?";
        let json: String =
            self.with(|connection| connection.prepare_cached(select)?.query_one([rank], |row| row.get(0)))?;
        serde_json::from_str(&json).map_err(Error::internal)
    }

    fn update(&self, statement: &str, rank: i64, value: &impl Serialize) -> Result<()> {
        let json = serde_json::to_string(value).map_err(Error::internal)?;
        self.with(|connection| connection.prepare_cached(statement)?.execute(params![json, rank]).map(drop))
    }

    pub fn save_compared(&self, rank: i64, compared: &Compared) -> Result<()> {
        self.update("UPDATE rows SET compared = ? WHERE rank = ?", rank, compared)
    }

    pub fn save_restored(&self, rank: i64, row: Option<&Row>) -> Result<()> {
        self.update("UPDATE rows SET restored = ? WHERE rank = ?", rank, &row)
    }

    pub fn set_state(&self, rank: i64, state: Stage, conflict: Option<&Conflict>) -> Result<()> {
        self.update(&format!("UPDATE rows SET state = {}, conflict = ? WHERE rank = ?", state as i64), rank, &conflict)
    }

    /// `id` is that of the update's entry.
    pub fn add_step(&self, id: i64, step: &Step) -> Result<()> {
        self.update("INSERT INTO steps (step, id) VALUES (?, ?)", id, step)
    }

    /// Returns the next steps with their ids, newest first, up to a chunk's size and while they are `wanted`.
    pub fn steps_below(&self, id: i64, mut wanted: impl FnMut(&Step) -> bool) -> Result<Vec<(i64, Step)>> {
        let connection = self.0.lock();
        let select = "SELECT id, step FROM steps WHERE id < ? ORDER BY id DESC LIMIT ?";
        let mut select = connection.prepare_cached(select).map_err(failed)?;
        let rows = select.query_map([id, ROWS_PER_CHUNK as i64], |row| <(i64, String)>::try_from(row));
        let (mut steps, mut bytes) = (Vec::new(), 0);
        for row in rows.map_err(failed)? {
            let (id, json) = row.map_err(failed)?;
            let step = serde_json::from_str(&json).map_err(Error::internal)?;
            if bytes >= BYTES_PER_CHUNK as usize || !wanted(&step) {
                break;
            }
            bytes += json.len();
            steps.push((id, step));
        }
        Ok(steps)
    }

    pub fn clear_steps(&self) -> Result<()> {
        self.with(|connection| connection.execute_batch("DELETE FROM steps"))
    }

    pub fn count_conflicts(&self) -> Result<i64> {
        self.with(|connection| connection.query_one("SELECT count(*) FROM rows WHERE state = 2", [], |row| row.get(0)))
    }

    pub async fn give_up_blocked_rows(&self) -> Result<()> {
        self.in_background(|connection| connection.execute("UPDATE rows SET state = 2 WHERE state = 1", []).map(drop))
            .await
    }

    /// Returns whether the dependency is new.
    pub fn add_dependency(&self, dependency: &impl Hash) -> Result<bool> {
        self.with(|connection| {
            Ok(connection
                .prepare_cached("INSERT OR IGNORE INTO dependencies VALUES (?)")?
                .execute([dependency_hash(dependency)])?
                > 0)
        })
    }

    pub fn has_dependency(&self, dependency: &impl Hash) -> Result<bool> {
        self.with(|connection| {
            connection
                .prepare_cached("SELECT 1 FROM dependencies WHERE hash = ?")?
                .exists([dependency_hash(dependency)])
        })
    }
}
