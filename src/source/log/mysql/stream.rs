//! Runs the binlog pipeline (read events, keep committed changes, decode them) in a background task, and passes the
//! resulting messages to the capture in batches. A bounded channel keeps the task at most a few batches ahead.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::commits::{CommitFilter, Committed, spill_error};
use super::decoder::{Decoder, Item};
use super::dump::{Dump, Transaction};
use super::earlier_prepares::EarlierPrepares;
use super::transaction_buffer::TransactionBuffer;
use crate::error::{Error, Result};
use crate::event::Lsn;
use crate::source::log::protocol::{ChangeStream, Message};

/// A batch is sent once it reaches either limit.
const ITEMS_PER_BATCH: usize = 1024;
const BYTES_PER_BATCH: usize = 256 << 10;

pub struct Stream {
    batches: mpsc::Receiver<Result<Vec<Item>>>,
    items: std::vec::IntoIter<Item>,
    /// The change that `next` last returned, whose rows the caller borrows. `commit` is its transaction's position.
    current: Option<Item>,
    commit: Lsn,
    _task: JoinSet<()>,
}

impl Stream {
    /// Starts the task, which skips the transactions that commit before `from`.
    pub fn start(dump: Dump, commits: CommitFilter, earlier: EarlierPrepares, decoder: Decoder, from: Lsn) -> Self {
        let (sender, batches) = mpsc::channel(2);
        let mut task = JoinSet::new();
        let mut reader =
            Reader { dump, commits, earlier, decoder, from, sender, batch: Vec::new(), bytes: 0, reported: Lsn(0) };
        task.spawn(async move {
            let Err(error) = reader.run().await;
            _ = reader.sender.send(Err(error)).await;
        });
        Self { batches, items: Vec::new().into_iter(), current: None, commit: from, _task: task }
    }
}

#[async_trait]
impl ChangeStream for Stream {
    async fn fill(&mut self) -> Result<()> {
        if self.items.len() == 0 {
            let batch = self.batches.recv().await.ok_or_else(|| Error::internal("the binlog's reader has ended"))?;
            self.items = batch?.into_iter();
        }
        Ok(())
    }

    fn next(&mut self) -> Result<Option<Message<'_>>> {
        self.current = self.items.next();
        if let Some(Item::Other(message)) = self.current.take_if(|item| matches!(item, Item::Other(_))) {
            if let Message::Begin { commit, .. } = message {
                self.commit = commit;
            }
            return Ok(Some(message));
        }
        let Some(Item::Change { relation, op, old, new, checks_foreign_keys }) = &self.current else { return Ok(None) };
        Ok(Some(Message::Change {
            relation: *relation,
            written_at: self.commit,
            op: *op,
            old: old.as_ref(),
            new: new.as_ref(),
            checks_foreign_keys: *checks_foreign_keys,
        }))
    }
}

struct Reader {
    dump: Dump,
    commits: CommitFilter,
    earlier: EarlierPrepares,
    decoder: Decoder,
    from: Lsn,
    sender: mpsc::Sender<Result<Vec<Item>>>,
    batch: Vec<Item>,
    bytes: usize,
    /// The last position that was reported to the capture as reached.
    reported: Lsn,
}

impl Reader {
    async fn run(&mut self) -> Result<std::convert::Infallible> {
        loop {
            let step = match self.dump.next().now_or_never() {
                Some(step) => step,
                None => {
                    self.report_position();
                    self.flush().await;
                    self.dump.next().await
                }
            };
            let step = step?.ok_or_else(|| Error::unavailable("the server has ended the binlog's connection"))?;
            if let Some((transaction, committed)) = self.commits.push(step)?.filter(|(it, _)| it.lsn >= self.from) {
                let buffer = match committed {
                    Committed::Changes(buffer) => buffer,
                    Committed::PreparedEarlier(name) => match self.earlier.take(&name, &self.commits).await? {
                        Some(buffer) => buffer,
                        None => self.commits.all_replaced()?,
                    },
                };
                if !buffer.is_empty() {
                    self.decode(&transaction, buffer).await?;
                }
                self.report_position();
            }
        }
    }

    async fn decode(&mut self, transaction: &Transaction, buffer: TransactionBuffer) -> Result<()> {
        let commit = transaction.lsn;
        let coordinates = Some(Arc::new(transaction.coordinates()));
        let end = self.dump.binlog_position().map(Arc::new);
        let Transaction { xid, micros, .. } = *transaction;
        self.batch.push(Item::Other(Message::Begin { commit, txid: xid, micros, coordinates, end }));
        self.decoder.begin();
        for record in buffer.records().map_err(spill_error)? {
            let record = record.map_err(spill_error)?;
            self.bytes += record.data.len();
            if self.batch.len() >= ITEMS_PER_BATCH || self.bytes >= BYTES_PER_BATCH {
                self.flush().await;
            }
            self.decoder.decode(record, commit, &mut self.batch).await?;
        }
        Ok(())
    }

    fn report_position(&mut self) {
        if std::mem::replace(&mut self.reported, self.dump.lsn()) < self.dump.lsn() {
            let has_pending_xa = self.commits.has_pending_xa();
            let reached = |binlog_position| Message::ReachedBinlog { binlog_position, has_pending_xa };
            self.batch.push(Item::Other(self.dump.binlog_position().map_or(Message::Reached(self.reported), reached)));
        }
    }

    async fn flush(&mut self) {
        if !self.batch.is_empty() {
            self.bytes = 0;
            _ = self.sender.send(Ok(std::mem::take(&mut self.batch))).await;
        }
    }
}
