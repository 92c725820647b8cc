//! The stream of changes from a slot.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::partitions::PartialPartitions;
use super::pgoutput::{self, Cell, Decoded, Malformed};
use super::toast::{Found, Lookahead, Lookup};
use super::wire::Wire;
use super::{describe, text};
use crate::db::postgres::Postgres;
use crate::db::sql::quote;
use crate::error::{Error, Result};
use crate::event::Lsn;
use crate::model::catalog::Column;
use crate::source::log::protocol::{Changes, Image, LargeValues, Message, Relation};

/// Well within any `wal_sender_timeout` that a network allows.
const REPORT_INTERVAL: Duration = Duration::from_millis(500);
/// After a read smaller than this the socket is left to fill, which spares both ends a wake-up for each row.
const SMALL_READ: usize = 32 << 10;
const PAUSE: Duration = Duration::from_millis(1);
/// While changes are late anyway, a longer pause lets the server's messages gather in its own socket. That halves
/// its cost for each, and the server is what limits a backlog.
const PAUSE_WHILE_BEHIND: Duration = Duration::from_millis(20);
const BEHIND_MICROS: i64 = 500_000;
/// A stream that brings less within a pause is read at once.
const TRICKLE: usize = 2 << 10;

const UNDEFINED_OBJECT: &str = "(SQLSTATE 42704)";

/// A table as the log last declared it.
struct Declared {
    columns: Vec<Column>,
    in_old_rows: Vec<bool>,
    lookup: Option<Arc<Lookup>>,
}

pub struct Stream {
    database: Arc<Postgres>,
    /// `None` while `looking_up` has it, which goes on however often `fill` is cancelled.
    messages: Option<Lookahead>,
    looking_up: JoinSet<Result<Lookahead>>,
    /// It goes on while nobody reads, so that the server does not hang up on a slow reader.
    _reporter: JoinSet<std::io::Result<()>>,
    /// `None` until the messages that came with the server's first answer have been taken.
    last_read: Option<usize>,
    /// The bytes that have come since a moment at most a pause before the last read.
    recent: (Instant, usize),
    is_behind: bool,
    is_in_transaction: bool,
    txid: u32,
    tables: HashMap<u32, Declared>,
    partitions: PartialPartitions,
    /// The relation that was declared last, unless a change has come since.
    just_declared: Option<u32>,
    /// A table's declaration waits for the catalog, however often `fill` is cancelled, and then for `next`.
    describing: JoinSet<Result<Relation>>,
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
        let slot = quote(slot);
        let names = quote(publication).replace('\'', "''");
        wire.ask(&format!(
            "START_REPLICATION SLOT {slot} LOGICAL {from} (proto_version '1', publication_names '{names}')"
        ))
        .await?;
        while wire.incoming.next().await?.0 != b'W' {}
        let mut reporter = JoinSet::new();
        reporter.spawn(report(wire.outgoing, confirmed));
        Ok(Self {
            database,
            messages: Some(Lookahead::new(wire.incoming)),
            looking_up: JoinSet::new(),
            _reporter: reporter,
            last_read: None,
            recent: (Instant::now(), 0),
            is_behind: false,
            is_in_transaction: false,
            txid: 0,
            tables: HashMap::new(),
            partitions: PartialPartitions::default(),
            just_declared: None,
            describing: JoinSet::new(),
            described: None,
            old: Image::default(),
            new: Image::default(),
        })
    }
}

/// Each report asks for a keepalive, which tells how far the server has looked.
async fn report(mut socket: impl AsyncWrite + Unpin, confirmed: watch::Receiver<Lsn>) -> std::io::Result<()> {
    loop {
        let position = confirmed.borrow().0.to_be_bytes();
        let body = [&b"r"[..], &position, &position, &position, &[0; 8], &[1]].concat();
        socket.write_all(&[&b"d"[..], &(4 + body.len() as u32).to_be_bytes(), &body].concat()).await?;
        socket.flush().await?;
        tokio::time::sleep(REPORT_INTERVAL).await;
    }
}

#[async_trait]
impl Changes for Stream {
    async fn fill(&mut self) -> Result<()> {
        if let Some(described) = self.describing.join_next().await {
            self.described = Some(described.map_err(Error::internal)??);
            return Ok(());
        }
        if let Some(messages) = self.looking_up.join_next().await {
            self.messages = Some(messages.map_err(Error::internal)??);
            return Ok(());
        }
        let messages = self.messages.as_mut().ok_or_else(|| Error::internal("the stream has failed"))?;
        let Some(last_read) = self.last_read.replace(SMALL_READ) else { return Ok(()) };
        if last_read < SMALL_READ && self.recent.1 > TRICKLE {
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
            self.tables.insert(relation.id, Declared { columns, in_old_rows, lookup: None });
            self.partitions.note(&relation, self.just_declared.replace(relation.id));
            return Ok(Some(Message::Relation(Box::new(relation))));
        }
        while let Some(messages) = self.messages.as_mut().filter(|_| self.describing.is_empty()) {
            let (body, found) = match messages.take() {
                Ok(Some(message)) => message,
                Ok(None) => break,
                // The server looks the publication up as of each change, so making it again does not help.
                Err(error) if error.to_string().ends_with(UNDEFINED_OBJECT) => {
                    return Ok(Some(Message::Lost("the publication was dropped for a while")));
                }
                Err(error) => return Err(error),
            };
            return Ok(Some(match pgoutput::decode(&body)? {
                Decoded::Keepalive(end) if !self.is_in_transaction => Message::Reached(end),
                Decoded::Keepalive(_) | Decoded::Other => continue,
                Decoded::Begin { commit, micros, txid, sent_at } => {
                    (self.is_in_transaction, self.is_behind) = (true, sent_at.saturating_sub(micros) > BEHIND_MICROS);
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
                    self.describing.spawn(async move {
                        describe::await_ddl(&database, txid).await?;
                        describe::relation(&database, &declared).await
                    });
                    break;
                }
                Decoded::Truncate { written_at, relations } => Message::Truncate { relations, written_at },
                Decoded::Change { written_at, relation, op, old, new } => {
                    let Declared { columns, in_old_rows, lookup } = self.tables.get(&relation).ok_or(Malformed)?;
                    if let Some(lookup) =
                        lookup.as_ref().filter(|it| found.is_none() && !it.missing(op, old, new).is_empty())
                    {
                        messages.put_back(body.clone(), None);
                        if let Some(messages) = self.messages.take() {
                            self.looking_up.spawn(messages.look_up(self.database.clone(), lookup.clone(), self.txid));
                        }
                        break;
                    }
                    let Found { values, is_incomplete } = found.unwrap_or_default();
                    if is_incomplete {
                        messages.put_back(body.clone(), Some(Found { values, is_incomplete: false }));
                        return Ok(Some(Message::Incomplete(relation)));
                    }
                    self.just_declared = None;
                    if let Some(old) = old {
                        let is_whole = !self.partitions.may_have_logged(relation, columns, old);
                        text::read_row(old.tuple(), columns, |column| is_whole && in_old_rows[column], &mut self.old)?;
                    }
                    if let Some(new) = new {
                        let completed = new.tuple().enumerate().map(|(column, cell)| {
                            values.iter().find(|(at, _)| *at == column).map_or(cell, |(_, value)| Ok(Cell::Text(value)))
                        });
                        text::read_row(completed, columns, |_| true, &mut self.new)?;
                    }
                    Message::Change {
                        relation,
                        written_at,
                        op,
                        old: old.map(|_| &self.old),
                        new: new.map(|_| &self.new),
                        checks_foreign_keys: true,
                    }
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
