//! Reads a replication slot and turns its `pgoutput` messages into the database-independent [`Message`]s.
//!
//! A background task reports the confirmed position to the server. Two kinds of message need a query first: a table's
//! description is completed from the catalog, and a change may need its large (TOAST) values read from the table. The
//! query runs as a task, so that cancelling `fill` loses nothing, and `next` returns `None` until it has finished.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::partition_identity::PartitionIdentities;
use super::pgoutput::{self, Cell, Decoded, Malformed};
use super::setup::STREAMS_MESSAGES;
use super::toast::{Fetched, Lookahead, Lookup};
use super::wire::Wire;
use super::{describe, text};
use crate::db::postgres::Postgres;
use crate::db::sql::quote;
use crate::error::{Error, Result};
use crate::event::{Lsn, WriteContext};
use crate::model::catalog::Column;
use crate::source::log::protocol::{ChangeStream, Image, LargeValues, Message, Relation};

/// How often the confirmed position is reported. Far below any practical `wal_sender_timeout`.
const REPORT_INTERVAL: Duration = Duration::from_millis(500);
/// After a read smaller than this, `fill` pauses to let data accumulate, which saves both ends a wake-up per row.
const SMALL_READ: usize = 32 << 10;
const PAUSE: Duration = Duration::from_millis(1);
/// While the stream lags anyway, a longer pause lets messages accumulate in the server's socket. That halves the
/// server's cost per message, and the server is the bottleneck when catching up.
const PAUSE_WHILE_BEHIND: Duration = Duration::from_millis(20);
const LAG_MICROS: i64 = 500_000;
/// A stream that delivers no more than this many bytes per `PAUSE` is read without pausing.
const LOW_TRAFFIC: usize = 2 << 10;

const UNDEFINED_OBJECT: &str = "(SQLSTATE 42704)";

/// What the last Relation message said about a table.
struct KnownTable {
    columns: Vec<Column>,
    in_old_rows: Vec<bool>,
    lookup: Option<Arc<Lookup>>,
}

pub struct Stream {
    database: Arc<Postgres>,
    /// `None` while the task in `lookup_task` owns it.
    messages: Option<Lookahead>,
    lookup_task: JoinSet<Result<Lookahead>>,
    /// Keeps reporting while the stream is not being read, so that the server does not disconnect a slow reader.
    _reporter: JoinSet<std::io::Result<()>>,
    /// The size of the last read. `None` until the first `fill`, which does not read: messages may already be buffered.
    last_read: Option<usize>,
    /// The start of the current interval of length `PAUSE`, and the bytes read since then.
    recent: (Instant, usize),
    is_behind: bool,
    is_in_transaction: bool,
    txid: u32,
    tables: HashMap<u32, KnownTable>,
    partitions: PartitionIdentities,
    /// The id in the last Relation message, unless a change or a Begin has followed it.
    just_declared: Option<u32>,
    /// Completes a Relation message from the catalog. `fill` moves the result to `described`, and `next` returns it.
    describe_task: JoinSet<Result<Relation>>,
    described: Option<Relation>,
    old: Image,
    new: Image,
}

impl Stream {
    pub async fn start(
        database: Arc<Postgres>,
        mut wire: Wire,
        (slot, publication): (&str, &str),
        from: Lsn,
        confirmed: watch::Receiver<Lsn>,
    ) -> Result<Self> {
        let names = quote(publication).replace('\'', "''");
        let version = wire.query("SELECT current_setting('server_version_num')").await?.concat().pop().flatten();
        let has_messages = version.and_then(|it| it.parse().ok()) >= Some(STREAMS_MESSAGES);
        let messages = if has_messages { ", messages 'true'" } else { "" };
        let options = format!("proto_version '1', publication_names '{names}'{messages}");
        wire.send_query(&format!("START_REPLICATION SLOT {} LOGICAL {from} ({options})", quote(slot))).await?;
        while wire.incoming.next().await?.0 != b'W' {}
        let mut reporter = JoinSet::new();
        reporter.spawn(report_position(wire.outgoing, confirmed));
        Ok(Self {
            database,
            messages: Some(Lookahead::new(wire.incoming)),
            lookup_task: JoinSet::new(),
            _reporter: reporter,
            last_read: None,
            recent: (Instant::now(), 0),
            is_behind: false,
            is_in_transaction: false,
            txid: 0,
            tables: HashMap::new(),
            partitions: PartitionIdentities::default(),
            just_declared: None,
            describe_task: JoinSet::new(),
            described: None,
            old: Image::default(),
            new: Image::default(),
        })
    }
}

/// Sends standby status updates. Each one requests a keepalive, which says how far the server has decoded the WAL.
async fn report_position(mut socket: impl AsyncWrite + Unpin, confirmed: watch::Receiver<Lsn>) -> std::io::Result<()> {
    loop {
        let position = confirmed.borrow().0.to_be_bytes();
        let body = [&b"r"[..], &position, &position, &position, &[0; 8], &[1]].concat();
        socket.write_all(&[&b"d"[..], &(4 + body.len() as u32).to_be_bytes(), &body].concat()).await?;
        socket.flush().await?;
        tokio::time::sleep(REPORT_INTERVAL).await;
    }
}

#[async_trait]
impl ChangeStream for Stream {
    async fn fill(&mut self) -> Result<()> {
        if let Some(described) = self.describe_task.join_next().await {
            self.described = Some(described.map_err(Error::internal)??);
            return Ok(());
        }
        if let Some(messages) = self.lookup_task.join_next().await {
            self.messages = Some(messages.map_err(Error::internal)??);
            return Ok(());
        }
        let messages = self.messages.as_mut().ok_or_else(|| Error::internal("the stream has failed"))?;
        let Some(last_read) = self.last_read.replace(SMALL_READ) else { return Ok(()) };
        if last_read < SMALL_READ && self.recent.1 > LOW_TRAFFIC {
            tokio::time::sleep(if self.is_behind { PAUSE_WHILE_BEHIND } else { PAUSE }).await;
        }
        let read = messages.incoming.fill().await?;
        if self.recent.0.elapsed() > PAUSE {
            self.recent = (Instant::now(), 0);
        }
        (self.last_read, self.recent.1) = (Some(read), self.recent.1 + read);
        Ok(())
    }

    fn next(&mut self) -> Result<Option<Message<'_>>> {
        if let Some(relation) = self.described.take() {
            let columns = relation.table.columns.clone();
            let in_old_rows = relation.in_old_rows.clone();
            self.tables.insert(relation.id, KnownTable { columns, in_old_rows, lookup: None });
            self.partitions.record(&relation, self.just_declared.replace(relation.id));
            return Ok(Some(Message::Relation(Box::new(relation))));
        }
        while let Some(messages) = self.messages.as_mut().filter(|_| self.describe_task.is_empty()) {
            let (body, fetched) = match messages.try_next() {
                Ok(Some(message)) => message,
                Ok(None) => break,
                // The server reads the publication as of each change, so recreating the publication does not help.
                Err(error) if error.to_string().ends_with(UNDEFINED_OBJECT) => {
                    return Ok(Some(Message::Lost("the publication was dropped for a while")));
                }
                Err(error) => return Err(error),
            };
            return Ok(Some(match pgoutput::decode(&body)? {
                Decoded::Keepalive(end) if !self.is_in_transaction => Message::Reached(end),
                Decoded::Keepalive(_) | Decoded::Other => continue,
                Decoded::Begin { commit, micros, txid, sent_at } => {
                    (self.is_in_transaction, self.is_behind) = (true, sent_at.saturating_sub(micros) > LAG_MICROS);
                    (self.txid, self.just_declared) = (txid, None);
                    Message::Begin { commit, txid: txid.into(), micros, coordinates: None, end: None }
                }
                Decoded::Commit { end } => {
                    self.is_in_transaction = false;
                    Message::Reached(end)
                }
                Decoded::Relation(declared) => {
                    let database = self.database.clone();
                    let txid = self.txid;
                    self.describe_task.spawn(async move {
                        describe::await_ddl(&database, txid).await?;
                        describe::relation(&database, &declared).await
                    });
                    break;
                }
                // One byte more than the limit is enough to show that a message is too long.
                Decoded::Context(content) => {
                    Message::Context(content[..content.len().min(WriteContext::MAX_BYTES + 1)].to_vec())
                }
                Decoded::Truncate { written_at, relations } => Message::Truncate { relations, written_at },
                Decoded::Change { written_at, relation, op, old, new } => {
                    let KnownTable { columns, in_old_rows, lookup } = self.tables.get(&relation).ok_or(Malformed)?;
                    let is_needed = |it: &&Arc<Lookup>| fetched.is_none() && !it.missing(op, old, new).is_empty();
                    if let Some(lookup) = lookup.as_ref().filter(is_needed) {
                        messages.put_back(body.clone(), None);
                        if let Some(messages) = self.messages.take() {
                            self.lookup_task.spawn(messages.look_up(self.database.clone(), lookup.clone(), self.txid));
                        }
                        break;
                    }
                    let Fetched { values, is_incomplete } = fetched.unwrap_or_default();
                    if is_incomplete {
                        messages.put_back(body.clone(), Some(Fetched { values, is_incomplete: false }));
                        return Ok(Some(Message::MissingLargeValue(relation)));
                    }
                    self.just_declared = None;
                    if let Some(old) = old {
                        let is_whole = !self.partitions.may_be_partial(relation, columns, old);
                        text::read_row(old.tuple(), columns, |column| is_whole && in_old_rows[column], &mut self.old)?;
                    }
                    if let Some(new) = new {
                        let completed = new.tuple().enumerate().map(|(column, cell)| {
                            values.iter().find(|(at, _)| *at == column).map_or(cell, |(_, value)| Ok(Cell::Text(value)))
                        });
                        text::read_row(completed, columns, |_| true, &mut self.new)?;
                    }
                    let old = old.map(|_| &self.old);
                    let new = new.map(|_| &self.new);
                    Message::Change { relation, written_at, op, old, new, checks_foreign_keys: true }
                }
            }));
        }
        Ok(None)
    }

    fn has_keepalives(&self) -> bool {
        true
    }

    fn read_large_values(&mut self, relation: u32, wanted: LargeValues) {
        if let Some(declared) = self.tables.get_mut(&relation) {
            let names = declared.columns.iter().map(|column| column.name.clone()).collect();
            declared.lookup = Some(Arc::new(Lookup { relation, names, wanted }));
        }
    }
}
