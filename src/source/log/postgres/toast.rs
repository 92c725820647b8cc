//! Fetches large (TOAST) values from their table. The log omits such a value if an update did not change it, unless the
//! replica identity puts it in the old row.
//!
//! The table has only the row's current state, so a fetched value is used only if no later change wrote it. To check
//! that, the stream is read ahead: to the transaction in the row's `xmin`, or else to where the log ended when the row
//! was fetched. If a later change did write the value, it stays missing here, and that change's event contains it.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::pgoutput::{self, Cell, Decoded, Fields, Malformed};
use super::watermarks::end_of_log;
use super::wire::{Incoming, Purpose, Wire};
use crate::db::postgres::Postgres;
use crate::db::postgres::dialect::literal;
use crate::db::sql::{join, quote};
use crate::error::{Error, Result};
use crate::event::{Lsn, Op};
use crate::source::log::protocol::{LargeValues, RunningTransactions};

/// Limits the bytes of read-ahead messages and, separately, of fetched values whose change has yet to be returned.
const MAX_BYTES: usize = 16 << 20;
const MAX_BATCH: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

type Key = Vec<Vec<u8>>;

/// Which large values to fetch from one table. `names` are its columns as the log describes them.
pub struct Lookup {
    pub relation: u32,
    pub names: Vec<String>,
    pub wanted: LargeValues,
}

/// The values that were fetched for one change.
#[derive(Default)]
pub struct Fetched {
    /// Pairs of column position and value.
    pub values: Vec<(usize, Bytes)>,
    /// A value is still missing, and no later change is known to contain it.
    pub is_incomplete: bool,
}

/// The replication stream, with a queue of the messages that have been read ahead.
pub struct Lookahead {
    pub incoming: Incoming,
    queue: VecDeque<Bytes>,
    queued_bytes: usize,
    /// The sequence number of the next message that `try_next` returns.
    next_number: u64,
    /// Whether the queue ends inside a transaction. Every commit before `reached` has been received.
    is_in_transaction: bool,
    reached: Lsn,
    /// Keyed by the sequence number of the change's message.
    fetched: HashMap<u64, Fetched>,
    batch_size: usize,
    connection: Option<Wire>,
}

/// A queued change that lacks large values.
struct Pending {
    number: u64,
    txid: u32,
    key: Key,
    missing: Vec<usize>,
}

/// A row as it was fetched from the table.
struct TableRow {
    xmin: u32,
    /// In the order of `LargeValues::columns`.
    cells: Vec<Option<Bytes>>,
}

/// What the queued messages show about a pending change and the later changes of its row.
struct Evidence {
    /// The missing columns that no later change wrote.
    untouched: Vec<usize>,
    /// One of these changes left the row equal to the fetched row.
    is_matched: bool,
    /// The matching change belongs to the fetched row's `xmin` transaction, and that transaction's commit is queued.
    is_certain: bool,
}

fn cells(tuple: Option<Fields<'_>>) -> Vec<Cell<'_>> {
    tuple.into_iter().flat_map(Fields::tuple).flatten().collect()
}

fn bytes_at<'a>(cells: &[Cell<'a>], column: usize) -> Option<&'a [u8]> {
    match cells.get(column)? {
        Cell::Text(bytes) => Some(bytes),
        _ => None,
    }
}

impl Lookup {
    /// Returns the wanted columns that are in neither the old nor the new row of a change.
    pub fn missing(&self, op: Op, old: Option<Fields>, new: Option<Fields>) -> Vec<usize> {
        let is_wanted = self.wanted.is_for_every_update || op == Op::Insert || old.is_some();
        if !is_wanted || !new.into_iter().flat_map(Fields::tuple).any(|cell| matches!(cell, Ok(Cell::Unchanged))) {
            return Vec::new();
        }
        let old = cells(old);
        let new = cells(new);
        let is_missing = |at: &usize| matches!(new.get(*at), Some(Cell::Unchanged)) && bytes_at(&old, *at).is_none();
        self.wanted.columns.iter().copied().filter(is_missing).collect()
    }

    /// Returns the key of `row`, taking missing values from the change's `other` row. A TOASTed key is only in the old
    /// row, and an unchanged key is only in the new row.
    fn key(&self, row: &[Cell], other: &[Cell]) -> Key {
        let value = |&at: &usize| bytes_at(row, at).or(bytes_at(other, at)).unwrap_or_default().to_vec();
        self.wanted.key.iter().map(value).collect()
    }

    fn columns_change_in(&self, message: &Decoded) -> bool {
        matches!(message, Decoded::Relation(declared)
            if declared.id == self.relation && declared.columns.iter().map(|column| &column.name).ne(&self.names))
    }

    fn matches(&self, logged: &[Cell], current: &TableRow) -> bool {
        self.wanted.columns.iter().zip(&current.cells).all(|(&at, cell)| {
            matches!(logged.get(at), Some(Cell::Unchanged)) || bytes_at(logged, at) == cell.as_deref()
        })
    }

    fn select(&self, table: &str, key: &Key) -> String {
        let columns = join(self.wanted.columns.iter().map(|&at| quote(&self.names[at])), ", ");
        let equals = |(&at, value): (&usize, &Vec<u8>)| {
            format!("{} = {}", quote(&self.names[at]), literal(&String::from_utf8_lossy(value)))
        };
        let condition = join(self.wanted.key.iter().zip(key).map(equals), " AND ");
        format!("SELECT xmin, {columns} FROM {table} WHERE {condition} LIMIT 1")
    }
}

impl Lookahead {
    pub fn new(incoming: Incoming) -> Self {
        Self {
            incoming,
            queue: VecDeque::new(),
            queued_bytes: 0,
            next_number: 0,
            is_in_transaction: false,
            reached: Lsn(0),
            fetched: HashMap::new(),
            batch_size: 16,
            connection: None,
        }
    }

    /// Returns the next message if one has arrived, with any values that were fetched for it.
    pub fn try_next(&mut self) -> Result<Option<(Bytes, Option<Fetched>)>> {
        let body = match self.queue.pop_front() {
            Some(body) => {
                self.queued_bytes -= body.len();
                body
            }
            None => match self.receive()? {
                Some(body) => body,
                None => return Ok(None),
            },
        };
        let fetched = if self.fetched.is_empty() { None } else { self.fetched.remove(&self.next_number) };
        self.next_number += 1;
        Ok(Some((body, fetched)))
    }

    /// Undoes the `try_next` that returned a change.
    pub fn put_back(&mut self, body: Bytes, fetched: Option<Fetched>) {
        self.is_in_transaction |= self.queue.is_empty();
        self.next_number -= 1;
        self.queued_bytes += body.len();
        self.queue.push_front(body);
        self.fetched.extend(fetched.map(|fetched| (self.next_number, fetched)));
    }

    fn receive(&mut self) -> Result<Option<Bytes>> {
        loop {
            match self.incoming.try_next()? {
                None => return Ok(None),
                Some((b'd', body)) => return Ok(Some(body)),
                Some((b'c' | b'C', _)) => return Err(Error::unavailable("the server ended the replication stream")),
                Some(_) => {}
            }
        }
    }

    fn is_full(&self) -> bool {
        self.queued_bytes >= MAX_BYTES
    }

    /// Reads until the queue has every commit before `to` and ends between transactions, or is full, or times out.
    async fn read_ahead(&mut self, to: Lsn) -> Result<()> {
        let deadline = tokio::time::Instant::now() + TIMEOUT;
        while !self.is_full() {
            let Some(body) = self.receive()? else {
                if !self.is_in_transaction && self.reached >= to {
                    break;
                }
                // The rest of a transaction is sure to come, since it has committed.
                match tokio::time::timeout_at(deadline, self.incoming.fill()).await {
                    Ok(read) => _ = read?,
                    Err(_) if self.is_in_transaction => _ = self.incoming.fill().await?,
                    Err(_) => break,
                }
                continue;
            };
            match pgoutput::decode(&body)? {
                Decoded::Begin { .. } => self.is_in_transaction = true,
                Decoded::Commit { end } => (self.is_in_transaction, self.reached) = (false, end),
                Decoded::Keepalive(end) if !self.is_in_transaction => self.reached = end,
                _ => {}
            }
            self.queued_bytes += body.len();
            self.queue.push_back(body);
        }
        Ok(())
    }

    /// Fetches the values for the change at the front of the queue, which belongs to transaction `txid`, and for a
    /// batch of later changes of the same table.
    pub async fn look_up(mut self, database: Arc<Postgres>, lookup: Arc<Lookup>, txid: u32) -> Result<Self> {
        self.read_ahead(Lsn(0)).await?;
        if self.is_in_transaction && !self.has_commit()? {
            // The rest of the transaction, which may write any of the values, does not fit in the queue.
            let all = self.batch(&lookup, txid, usize::MAX)?;
            return Ok(self.mark_incomplete(&all));
        }
        let mut batch = self.batch(&lookup, txid, self.batch_size)?;
        let (wire, rows) = loop {
            let is_starting = self.connection.is_none();
            let mut wire = match self.connection.take() {
                Some(wire) => wire,
                None => Wire::connect(&database.0, Purpose::Queries).await?,
            };
            let budget = MAX_BYTES.saturating_sub(self.fetched_bytes());
            match read_rows(&mut wire, &lookup, &batch, budget).await {
                Ok(rows) => break (wire, rows),
                // The server may have closed a connection that was idle.
                Err(_) if !is_starting => {}
                Err(error) => {
                    tracing::warn!(cause = error.to_string(), "cannot read a large value from its table");
                    return Ok(self.mark_incomplete(&batch));
                }
            }
        };
        batch.truncate(rows.len());
        self.batch_size = (2 * rows.len()).clamp(16, MAX_BATCH);

        let (mut evidence, _) = self.gather_evidence(&lookup, txid, &batch, &rows)?;
        let mut has_seen_all = false;
        if !self.is_full() && evidence.iter().any(|it| !it.is_certain && !it.untouched.is_empty()) {
            let end = end_of_log(&database).await?;
            self.read_ahead(end).await?;
            (evidence, has_seen_all) = self.gather_evidence(&lookup, txid, &batch, &rows)?;
            has_seen_all &= self.reached >= end;
        }
        for ((pending, row), evidence) in batch.iter().zip(&rows).zip(evidence) {
            self.fetched.insert(pending.number, usable_values(&lookup, row.as_ref(), &evidence, has_seen_all));
        }
        self.connection = Some(wire);
        Ok(self)
    }

    fn mark_incomplete(mut self, batch: &[Pending]) -> Self {
        self.fetched.extend(batch.iter().map(|it| (it.number, Fetched { is_incomplete: true, ..Fetched::default() })));
        self
    }

    fn has_commit(&self) -> Result<bool> {
        for body in &self.queue {
            if matches!(pgoutput::decode(body)?, Decoded::Commit { .. }) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn fetched_bytes(&self) -> usize {
        self.fetched.values().flat_map(|fetched| &fetched.values).map(|(_, value)| value.len()).sum()
    }

    fn batch(&self, lookup: &Lookup, mut txid: u32, limit: usize) -> Result<Vec<Pending>> {
        let mut batch = Vec::new();
        for (body, number) in self.queue.iter().zip(self.next_number..) {
            match pgoutput::decode(body)? {
                message if batch.len() == limit || lookup.columns_change_in(&message) => break,
                Decoded::Begin { txid: next, .. } => txid = next,
                Decoded::Change { relation, op, old, new, .. } if relation == lookup.relation => {
                    let missing = lookup.missing(op, old, new);
                    if !missing.is_empty() {
                        batch.push(Pending { number, txid, key: lookup.key(&cells(new), &cells(old)), missing });
                    }
                }
                _ => {}
            }
        }
        Ok(batch)
    }

    /// Returns the evidence for each pending change, and false if the scan stopped early because the columns changed.
    fn gather_evidence(
        &self,
        lookup: &Lookup,
        mut txid: u32,
        batch: &[Pending],
        rows: &[Option<TableRow>],
    ) -> Result<(Vec<Evidence>, bool)> {
        let initial = |it: &Pending| Evidence { untouched: it.missing.clone(), is_matched: false, is_certain: false };
        let mut evidence = Vec::from_iter(batch.iter().map(initial));
        let mut certain_at_commit = Vec::<usize>::new();
        let mut by_key = HashMap::<&Key, Vec<usize>>::new();
        for (at, pending) in batch.iter().enumerate() {
            by_key.entry(&pending.key).or_default().push(at);
        }
        for (body, number) in self.queue.iter().zip(self.next_number..) {
            match pgoutput::decode(body)? {
                message if lookup.columns_change_in(&message) => return Ok((evidence, false)),
                Decoded::Begin { txid: next, .. } => txid = next,
                Decoded::Commit { .. } => {
                    for at in certain_at_commit.drain(..) {
                        evidence[at].is_certain = true;
                    }
                }
                Decoded::Truncate { relations, .. } if relations.contains(&lookup.relation) => {
                    for (_, evidence) in batch.iter().zip(&mut evidence).filter(|(it, _)| it.number < number) {
                        evidence.untouched.clear();
                    }
                }
                Decoded::Change { relation, op, old, new, .. } if relation == lookup.relation => {
                    let old = cells(old);
                    let new = cells(new);
                    let old_key = lookup.key(&old, &new);
                    let new_key = lookup.key(&new, &old);
                    let keeps_key = op == Op::Update && old_key == new_key;
                    for &at in by_key.get(&old_key).into_iter().flatten().filter(|&&at| batch[at].number < number) {
                        evidence[at].untouched.retain(|&it| keeps_key && matches!(new.get(it), Some(Cell::Unchanged)));
                    }
                    for &at in by_key.get(&new_key).into_iter().flatten().filter(|&&at| batch[at].number <= number) {
                        if let Some(row) = rows[at].as_ref().filter(|row| lookup.matches(&new, row)) {
                            evidence[at].is_matched = true;
                            certain_at_commit.extend((row.xmin == txid).then_some(at));
                        }
                    }
                }
                _ => {}
            }
        }
        Ok((evidence, true))
    }
}

/// Picks the fetched values that are safe to use. `has_seen_all` is true if every change before the fetch was examined.
fn usable_values(lookup: &Lookup, row: Option<&TableRow>, evidence: &Evidence, has_seen_all: bool) -> Fetched {
    let Some(row) = row.filter(|_| !evidence.untouched.is_empty()) else { return Fetched::default() };
    if !(evidence.is_certain || evidence.is_matched && has_seen_all) {
        // If the row matches no queued change, then a later change is still to come in the stream.
        return Fetched { values: Vec::new(), is_incomplete: evidence.is_matched || has_seen_all };
    }
    let untouched = lookup.wanted.columns.iter().zip(&row.cells).filter(|(at, _)| evidence.untouched.contains(at));
    let values = Vec::from_iter(untouched.filter_map(|(at, cell)| Some((*at, cell.clone()?))));
    Fetched { is_incomplete: values.len() < evidence.untouched.len(), values }
}

/// Fetches the current row for each change in `batch`, and stops early once the rows exceed `budget` bytes.
async fn read_rows(
    wire: &mut Wire,
    lookup: &Lookup,
    batch: &[Pending],
    budget: usize,
) -> Result<Vec<Option<TableRow>>> {
    let name_query = format!(
        "SET lock_timeout = {}; SELECT concat(CASE WHEN relkind <> 'p' THEN 'ONLY ' END, oid::regclass), \
         pg_current_snapshot() FROM pg_class WHERE oid = {}",
        TIMEOUT.as_millis(),
        lookup.relation,
    );
    // A commit is in the log a moment before other sessions can see it.
    let started = Instant::now();
    let table = loop {
        let row = wire.query(&name_query).await?.concat();
        let [Some(table), Some(snapshot)] = &row[..] else { return Ok(batch.iter().map(|_| None).collect()) };
        let running = RunningTransactions::parse(snapshot).ok_or(Malformed)?;
        if batch.iter().all(|pending| !running.contains(pending.txid)) {
            break table.clone();
        }
        if started.elapsed() > TIMEOUT {
            return Err(Error::unavailable("the change is not yet visible to other sessions"));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    };
    wire.send_query(&join(batch.iter().map(|pending| lookup.select(&table, &pending.key)), "; ")).await?;
    let mut rows = Vec::new();
    let mut row = None;
    let mut bytes = 0;
    loop {
        match wire.incoming.next().await? {
            (b'D', body) if bytes <= budget => {
                let cells = Fields(&body).row().collect::<Result<Vec<_>, _>>()?;
                let xmin = cells.first().and_then(|cell| cell.text()?.parse().ok()).ok_or(Malformed)?;
                let cells = (1..cells.len()).map(|at| bytes_at(&cells, at).map(Bytes::copy_from_slice)).collect();
                row = Some((TableRow { xmin, cells }, body.len()));
            }
            (b'C', _) if bytes <= budget => {
                bytes += row.as_ref().map_or(0, |(_, size)| *size);
                rows.push(row.take().map(|(row, _)| row));
            }
            (b'Z', _) => return Ok(rows),
            _ => {}
        }
    }
}
