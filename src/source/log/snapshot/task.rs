//! The background task that reads one table in chunks, converts its rows to events, and sends them to the coordinator.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::merge::{Batch, now_micros};
use super::queue::{Snapshot, SnapshotKind};
use crate::error::{Error, Result};
use crate::event::{Event, EventOp, LogDetails, Lsn, Position};
use crate::model::catalog::Column;
use crate::model::relay::Refusal;
use crate::source::log::cascades::{Node, RowReader};
use crate::source::log::decode::{ChangeContext, TableDecoder};
use crate::source::log::markers::marker;
use crate::source::log::protocol::{
    BinlogPosition, Chunk, Image, OpenOutcome, Relation, RowOrder, Scan, TableReader, Visibility,
};
use crate::source::log::rename_history::RenameHistory;
use crate::source::log::session::Session;
use crate::source::{BatchLimit, CaptureSettings};
use crate::value::temporal;

/// A chunk's maximum rows and target bytes. No more snapshot rows than this are sent ahead of the stored checkpoint, so
/// a crash repeats at most one chunk.
pub const CHUNK: BatchLimit = BatchLimit { events: 8000, bytes: 8 << 20 };
pub const BATCH: BatchLimit = BatchLimit { events: CHUNK.events / 8, bytes: CHUNK.bytes / 8 };
/// The first chunk is small, because the size of the rows is not known yet.
const FIRST_CHUNK_ROWS: usize = 250;
const WAIT_POLL: Duration = Duration::from_millis(10);
/// A shorter wait is not reported.
const WAIT_REPORT: Duration = Duration::from_millis(250);

pub enum TaskReport {
    Batch(Box<Batch>),
    /// What the task is waiting for, and the commits that the next chunk is certain to see.
    Waiting(String, Option<Arc<Visibility>>),
    /// The table is gone, unpublished or being altered. This report and the two below end the task.
    Postponed,
    Stopped(String),
    Failed(Error),
}

pub struct SnapshotTask {
    pub session: Arc<Session>,
    pub table: String,
    /// Set if the task builds a cascade index: the table's node, and the settings that the node was built from.
    pub index: Option<(Arc<Node>, Arc<CaptureSettings>)>,
    pub snapshot: Snapshot,
    pub is_backfill: bool,
    pub rename_history: RenameHistory,
    pub binlog_position: Option<BinlogPosition>,
    /// The table's changes before this position have been sent, and are not in the overlay.
    pub sent_before: Lsn,
    /// Keeps the connection from one table to the next.
    pub idle_reader: Arc<Mutex<Option<Box<dyn TableReader>>>>,
    pub reports: mpsc::Sender<TaskReport>,
}

/// Converts a chunk's rows to events, or to entries of a cascade index.
enum Converter {
    Events(TableDecoder),
    Index(RowReader),
}

impl Converter {
    /// Fails with the report that ends the task.
    fn convert(&self, row: &Image, context: &ChangeContext, out: &mut Vec<Event>) -> Result<(), TaskReport> {
        match self {
            Self::Events(decoder) => decoder.read(row, context, out).map_err(TaskReport::Stopped),
            Self::Index(reader) => reader.snapshot_row(row).map(|row| out.push(row)).ok_or(TaskReport::Postponed),
        }
    }
}

impl SnapshotTask {
    pub async fn run(mut self) {
        let end = self.read().await.unwrap_or_else(TaskReport::Failed);
        _ = self.reports.send(end).await;
    }

    async fn start(&self) -> Result<Option<Box<dyn TableReader>>> {
        let settings = self.session.settings();
        // The stream may have passed the drop of a foreign key that the model still has.
        if let Some((_, known)) = &self.index
            && known.has_schema_changed().await?
        {
            return Ok(None);
        }
        let node = self.index.as_ref().map(|(node, _)| node);
        let Some(table) = settings.model.table_named(node.map_or(&self.table, |node| &node.table)) else {
            return Ok(None);
        };
        let names = |columns: Vec<&Column>| columns.iter().map(|it| it.name.clone()).collect();
        let order = match (node, &table.relay, &table.events) {
            (Some(node), ..) => RowOrder::Key(node.key.iter().map(|&at| node.columns[at].name.clone()).collect()),
            (_, Some(relay), _) => {
                let created = relay.creation_order.map(|column| &table.columns[column]);
                RowOrder::WriteTime(names(relay.sort_columns(table).into_iter().chain(created).collect()))
            }
            (_, None, rule) => RowOrder::Key(names(table.columns_at(rule.as_ref().map_or(&[], |rule| &rule.key)))),
        };
        let idle = self.idle_reader.lock().take();
        let mut reader = match idle {
            Some(reader) => reader,
            None => self.session.capture.source.table_reader(self.binlog_position.as_ref()).await?,
        };
        reader.start(Scan {
            schema: table.schema.clone(),
            name: table.name.clone(),
            order,
            scope: self.snapshot.kind.scope().clone(),
            after: self.snapshot.progress.as_ref().and_then(|progress| progress.after.clone()),
            sent_before: self.sent_before,
        });
        let mut reported_at = Instant::now();
        while let Some((cause, visibility)) = reader.blocking_writer().await? {
            if reported_at.elapsed() >= WAIT_REPORT {
                _ = self.reports.send(TaskReport::Waiting(cause, Some(Arc::new(visibility)))).await;
                reported_at = Instant::now();
            }
            tokio::time::sleep(WAIT_POLL).await;
        }
        Ok(Some(reader))
    }

    /// Returns the reason why the table has to stop, if it is a relay whose rows cannot be sent safely.
    async fn check_relayed_rows(&self) -> Result<Option<String>> {
        let settings = self.session.settings();
        let table = settings.model.table_named(&self.table).filter(|_| self.index.is_none());
        let Some(table) = table else { return Ok(None) };
        let refusal = settings.store.check_logged_relay(&settings.model, table).await?;
        Ok(refusal.map(|Refusal { message, hint }| format!("{message}: {hint}, and send SIGHUP")))
    }

    /// Fails with the reason why the table has to stop.
    fn converter(&mut self, settings: &CaptureSettings, relation: &Relation) -> Result<Converter, String> {
        if let Some((node, _)) = &self.index {
            return Ok(Converter::Index(RowReader::new(node, &relation.table)));
        }
        let decoder = TableDecoder::new(settings, relation, &mut self.rename_history)
            .ok_or("the rules no longer match it: send SIGHUP")?;
        match decoder.stop_reason() {
            Some(cause) => Err(cause.to_owned()),
            None => Ok(Converter::Events(decoder)),
        }
    }

    /// Reads the table, and returns the report that ends the task.
    async fn read(&mut self) -> Result<TaskReport> {
        let Some(mut reader) = self.start().await? else { return Ok(TaskReport::Postponed) };
        let is_resync = matches!(self.snapshot.kind, SnapshotKind::Resync(_));
        if !self.snapshot.is_by_operator
            && let Some(cause) = self.check_relayed_rows().await?
        {
            return Ok(TaskReport::Stopped(cause));
        }
        let mut limit = FIRST_CHUNK_ROWS;
        // `merge` renumbers the rows. This number survives only as the id of a relay row that has none.
        let mut number = now_micros();
        loop {
            let Chunk { relation, estimated_rows, visibility, coordinates } = match reader.open_chunk(limit).await? {
                OpenOutcome::Chunk(chunk) => chunk,
                OpenOutcome::Unreadable => return Ok(TaskReport::Postponed),
                OpenOutcome::Locked => {
                    _ = self.reports.send(TaskReport::Waiting("a lock on the table".into(), None)).await;
                    continue;
                }
            };
            let settings = self.session.settings();
            let converter = match self.converter(&settings, &relation) {
                Ok(converter) => converter,
                Err(cause) => return Ok(TaskReport::Stopped(cause)),
            };
            let time = Some(temporal::format_utc(now_micros().into()).into());
            let logged = LogDetails { is_snapshot: true, coordinates, ..LogDetails::default() };
            let mut context = ChangeContext { logged, time, ..ChangeContext::default() };
            let mut rows = 0;
            let mut bytes = 0;
            let mut has_ended = false;
            while !has_ended {
                // Read the whole chunk before waiting for the sinks, so that its transaction is short.
                let mut batches = Vec::new();
                let max_bytes = bytes + 2 * CHUNK.bytes;
                while !has_ended && bytes < max_bytes {
                    let mut reads = Vec::with_capacity(BATCH.events.min(limit));
                    let end_of_batch = bytes + BATCH.bytes;
                    while reads.len() < BATCH.events && bytes < end_of_batch {
                        let Some(row) = reader.next_row().await? else {
                            has_ended = true;
                            break;
                        };
                        context.logged.position = Position { lsn: self.sent_before, ordinal: number };
                        let earlier = reads.len();
                        if let Err(report) = converter.convert(row, &context, &mut reads) {
                            return Ok(report);
                        }
                        rows += 1;
                        number += 1;
                        bytes += reads.get(earlier).map_or(0, Event::size);
                    }
                    batches.push((reads, reader.key_position()));
                }
                let is_last = has_ended && rows < limit;
                // `resync-end` implies that unread rows are gone, so it must also follow their deletes.
                let high_watermark = reader.high_watermark(is_last && (is_resync || self.is_backfill)).await?;
                let mut batches = Vec::from_iter(batches.into_iter().map(|(reads, after)| Batch {
                    end: None,
                    reads,
                    high_watermark,
                    visibility: visibility.clone(),
                    after,
                    is_last: false,
                    estimated_rows,
                }));
                let last = batches.pop_if(|_| is_last);
                for batch in batches {
                    _ = self.reports.send(TaskReport::Batch(Box::new(batch))).await;
                }
                if let Some(last) = last {
                    *self.idle_reader.lock() = Some(reader);
                    let end = marker(&settings, &self.table, EventOp::ResyncEnd).filter(|_| is_resync);
                    return Ok(TaskReport::Batch(Box::new(Batch { end, is_last, ..last })));
                }
            }
            limit = (CHUNK.bytes.saturating_mul(rows) / bytes.max(1)).clamp(1, CHUNK.events);
        }
    }
}
