//! The leader's main loop. It reads the replication stream, decodes it into events, merges in snapshot rows, and pushes
//! the events to the buffer that feeds the sinks. It also reconnects, applies reloads and publishes the health.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::timeout_at;
use tokio::time::{Instant, sleep, sleep_until};

use super::backfill::BackfillRequest;
use super::cascades::{self, Cascades};
use super::checkpoint::{Checkpoint, DATABASE_REWOUND};
use super::decode::ChangeDecoder;
use super::health::{CaptureError, CaptureErrorKind, Health};
use super::marks::ReadMarks;
use super::partitions::PendingPartitionChanges;
use super::protocol::{BinlogPositions, ChangeStream, Message, PositionTracking, SlotReader, Slots, StreamOptions};
use super::publication_status::PublicationStatus;
use super::session::Session;
use super::snapshot::task::BATCH;
use super::snapshot::{SnapshotCoordinator, now_micros};
use super::stream_position::StreamPosition;
use super::watcher::WatcherReport;
use crate::error::Result;
use crate::event::{Audience, Event, LogDetails, Position};
use crate::model::Model;
use crate::model::system_tables::CONTEXT;
use crate::problem::without_controls;
use crate::source::CaptureSettings;
use crate::store::{BatchLimit, SnapshotRequests};

const RETRY_DELAY: Duration = Duration::from_secs(1);
/// How often the checkpoint advances while the log contains no change of a captured table.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a repeated failure stays reported, unless the stream gets past it.
const REPEATED_FAILURE_TIME: Duration = Duration::from_secs(10);
const EVICTION_ATTEMPTS: u32 = 100;
/// While a change set may yet be held, its events stay in memory up to these limits. That saves it a hold.
const UNDECIDED: BatchLimit = BatchLimit { events: 4 * BATCH.events, bytes: 4 << 20 };
const UNDECIDED_TIME: Duration = Duration::from_millis(250);

struct Reader {
    session: Arc<Session>,
    /// The settings that `position` was last updated for.
    settings: Arc<CaptureSettings>,
    position: StreamPosition,
    /// `None` until the watcher's first report.
    publication: Option<PublicationStatus>,
    partition_changes: PendingPartitionChanges,
    snapshots: SnapshotCoordinator,
    decoder: ChangeDecoder,
    read_marks: ReadMarks,
    /// `None` if the log itself contains the changes that foreign key actions make.
    cascades: Option<Cascades>,
    stream: Option<Box<dyn ChangeStream>>,
    /// Why the stream cannot be read. The next attempt is at `retry_at`.
    error: Option<CaptureError>,
    retry_at: Instant,
    last_failure: Option<StreamFailure>,
    has_started: bool,
}

struct StreamFailure {
    error: CaptureError,
    /// The furthest position that a stream reached before it failed with this error.
    position: Position,
    time: Instant,
    /// The next stream is likely to fail in the same way.
    is_persistent: bool,
}

impl StreamFailure {
    fn is_recent(&self) -> bool {
        self.time.elapsed() < REPEATED_FAILURE_TIME
    }
}

pub async fn run(
    session: Arc<Session>,
    checkpoint: Option<Checkpoint>,
    mut reports: mpsc::Receiver<WatcherReport>,
    mut backfills: mpsc::Receiver<BackfillRequest>,
) {
    let mut reader = Reader::new(session.clone(), checkpoint).await;
    let mut reloads = session.reloads.clone();
    let mut requests = session.requests.subscribe();
    let mut idle_at = Instant::now();
    requests.mark_changed();
    let mut reading = None;
    loop {
        reader.prepare().await;
        if reader.stream.as_ref().is_none_or(|stream| !stream.has_keepalives()) {
            reading = None;
        } else if reading.is_none() {
            reading = Some(session.task.begin("read the log"));
        }
        let Reader { stream, snapshots, position, .. } = &mut reader;
        let filled = async {
            match stream {
                Some(stream) => stream.fill().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            filled = filled => {
                reading = None;
                reader.drain(filled).await;
            }
            report = snapshots.next_report() => snapshots.handle_report(report, position),
            // A snapshot batch may be waiting for room in the buffer.
            () = session.flushed.notified(), if position.table_being_read().is_some() => {}
            Some(report) = reports.recv() => reader.handle_report(report),
            Some(request) = backfills.recv() => reader.handle_backfill(request).await,
            Ok(()) = reloads.changed() => {}
            Ok(()) = requests.changed() => {
                apply_requests(&requests.borrow_and_update(), position);
                session.expedite_flush();
            }
            () = sleep_until(idle_at) => {
                idle_at = Instant::now() + IDLE_INTERVAL;
                reader.report_wait_for_stream();
                reader.push(Vec::new()).await;
                if session.has_holds.load(Relaxed) {
                    session.release_ended_holds(&mut reader.position).await;
                }
            }
        }
    }
}

/// Starts a resync of each table for which the operator has requested a new snapshot.
fn apply_requests(requests: &SnapshotRequests, position: &mut StreamPosition) {
    for (table, &count) in requests {
        if position.checkpoint.tables.get(table).is_some_and(|record| record.requested != count)
            && let Some(record) = position.checkpoint.record_mut(table)
        {
            record.requested = count;
            position.restart_as_resync(table);
            if let Some(record) = position.checkpoint.record_mut(table) {
                record.snapshots.attribute_last_to_operator();
            }
        }
    }
}

pub fn context_table(model: &Model) -> String {
    format!("{}.{}", model.default_schema, CONTEXT.name)
}

fn relayed_tables(settings: &CaptureSettings) -> Vec<String> {
    settings.model.logged_tables().filter(|table| table.relay.is_some()).map(|it| it.aggregate.clone()).collect()
}

impl Reader {
    async fn new(session: Arc<Session>, stored: Option<Checkpoint>) -> Self {
        let settings = session.settings();
        let mut checkpoint = match stored {
            Some(stored) => stored,
            None => loop {
                match session.capture.begin_or_adopt(&settings).await {
                    Ok(first) => break first,
                    Err(error) => Health::Unhealthy(error.into()).publish(&session.health),
                }
                sleep(RETRY_DELAY).await;
            },
        };
        checkpoint.register_tables(&settings);
        for table in checkpoint.drop_uncaptured(&settings) {
            tracing::warn!(table = without_controls(&table), "the table has left the rules, with changes unsent");
        }
        checkpoint.running_snapshot = None;
        checkpoint.restore_sent(session.sent_tracker.merge(checkpoint.id, &checkpoint.sent));
        // The checkpoint's id and epoch may be new, and no event may carry them before they are stored.
        session.push(Vec::new(), checkpoint.clone()).await;
        session.flush().await;
        let mut reader = Self {
            session,
            position: StreamPosition::new(checkpoint, relayed_tables(&settings)),
            settings,
            publication: None,
            partition_changes: PendingPartitionChanges::default(),
            snapshots: SnapshotCoordinator::default(),
            decoder: ChangeDecoder::default(),
            read_marks: ReadMarks::default(),
            cascades: None,
            stream: None,
            error: None,
            retry_at: Instant::now(),
            last_failure: None,
            has_started: false,
        };
        reader.stop_exposed_tables();
        reader.position.check_columns(&reader.settings);
        reader
    }

    /// Applies new rules or a new schema, and drops the stream if it has to restart for them.
    fn apply_reload(&mut self) {
        let earlier = std::mem::replace(&mut self.settings, self.session.settings());
        if Arc::ptr_eq(&earlier, &self.settings) {
            return;
        }
        let checkpoint = &mut self.position.checkpoint;
        let guarded = checkpoint.guarded.clone();
        let count = checkpoint.tables.len();
        let renamed = checkpoint.register_tables(&self.settings);
        // A binlog stream contains only the tables that it was opened with.
        let lacks_a_table = checkpoint.binlog_position.is_some() && checkpoint.tables.len() > count;
        // A table can inherit a guarded column from another, and the stream would not resend its relation for that.
        let has_new_guards = guarded != checkpoint.guarded;
        if !renamed.is_empty() || lacks_a_table || has_new_guards || self.decoder.restarts_on_reload {
            self.stream = None;
        }
        self.position.sync_tables(relayed_tables(&self.settings), &renamed);
        self.position.resume_stopped();
        self.stop_exposed_tables();
        self.position.check_columns(&self.settings);
        if let Some(cascades) = &mut self.cascades
            && cascades.set_graph(&self.settings, &mut self.position)
        {
            self.stream = None;
        }
    }

    fn handle_report(&mut self, WatcherReport { publication, partitions }: WatcherReport) {
        self.apply_reload();
        self.publication = Some(PublicationStatus::new(publication, &mut self.position));
        for report in partitions {
            self.partition_changes.add(report, &mut self.position);
        }
    }

    /// Drops a request that cannot be served now.
    async fn handle_backfill(&mut self, request: BackfillRequest) {
        self.apply_reload();
        let Some(publication) = self.publication.as_ref().filter(|_| self.stream.is_some()) else { return };
        let published = &publication.published;
        match request {
            BackfillRequest::Read(read) => {
                self.snapshots.start_backfill(read, &mut self.position, published, &self.session)
            }
            BackfillRequest::Marker(marker, answer) => {
                let table = marker.aggregate.clone();
                if !self.position.may_backfill(&table, published) {
                    return;
                }
                self.push(Vec::new()).await;
                if self.session.holds_barrier(&table).await {
                    return;
                }
                let mut events = vec![*marker];
                self.position.assign_positions(&table, &mut events, Audience::All, now_micros());
                let id = self.session.buffer.lock().end_id();
                // In a hold, the marker would block the table for every sink.
                self.session.push_admitted(events, &mut self.position).await;
                _ = answer.send(id);
            }
        }
    }

    /// Stops each table in which a schema change has exposed a secret or tenant column, as by renaming it.
    fn stop_exposed_tables(&mut self) {
        for table in self.settings.model.logged_tables().filter(|table| table.is_capture_denied) {
            if let Some(cause) = &table.denial {
                self.position.stop(&table.aggregate, cause.clone());
            }
        }
        for earlier in self.position.checkpoint.guarded.clone().iter() {
            if let Some(table) = self.settings.table_exposing(earlier).filter(|table| table.logged().is_some()) {
                self.position.stop(&table.aggregate, earlier.stop_reason());
            }
        }
    }

    /// Does the work that is due before the loop waits again.
    async fn prepare(&mut self) {
        if self.session.has_ended_holds.load(Relaxed) {
            self.session.release_ended_holds(&mut self.position).await;
        }
        self.apply_reload();
        let index = self.position.snapshotting().and_then(|name| self.position.index_id(name));
        let table = self.position.snapshotting().map(str::to_owned);
        if let Some(mut reads) = self.snapshots.next_events(&mut self.position, &self.session) {
            if let Some(record) =
                table.and_then(|it| self.position.checkpoint.record_mut(&it)).filter(|it| it.is_recorded)
            {
                record.last_read = Some(self.session.buffer.lock().end_id() + reads.len() as i64);
            }
            if let Some(index) = index {
                cascades::write_snapshot_rows(index, std::mem::take(&mut reads), &mut self.session.index_writes.lock());
            }
            self.push(reads).await;
            self.limit_index_writes().await;
        }
        if self.snapshots.has_backfill_batch() {
            if !self.decoder.events.is_empty() {
                self.push(Vec::new()).await;
            }
            self.snapshots.push_backfill_batch(&mut self.position, &self.session).await;
        }
        if self.position.needs_new_stream() {
            self.stream = None;
        }
        if self.stream.is_none() && self.retry_at <= Instant::now() {
            match self.connect().await {
                Ok(stream) => (self.stream, self.decoder) = (Some(stream), ChangeDecoder::default()),
                Err(error) => self.fail(error),
            }
        }
        if self.stream.is_some() && self.position.is_verified() {
            if self.has_recovered() {
                self.error = None;
            }
            let purges = self.partition_changes.apply(&mut self.position, &self.settings);
            if !purges.is_empty() {
                self.push(purges).await;
            }
            if let Some(publication) = self.publication.as_ref().filter(|_| !self.position.checkpoint.is_starting) {
                let graph = self.cascades.as_ref().map(|it| &it.graph);
                let position = &mut self.position;
                let begin =
                    self.snapshots.start_if_due(position, &publication.published, graph, &self.settings, &self.session);
                if !begin.is_empty() {
                    self.push(begin).await;
                }
                self.has_started |= self.snapshots.has_finished_startup();
            }
        }
        let healthy = if self.has_started { Health::Healthy } else { Health::Starting };
        self.first_error().map_or(healthy, Health::Unhealthy).publish(&self.session.health);
    }

    fn first_error(&self) -> Option<CaptureError> {
        let snapshot_failure = |why| CaptureError::failing(format!("a snapshot failed: {why}"));
        (self.error.clone())
            .or_else(|| self.position.first_stopped().map(|(table, cause)| CaptureError::stopped(table, cause)))
            .or_else(|| self.publication.as_ref()?.error())
            .or_else(|| self.snapshots.failure(&self.position).map(snapshot_failure))
    }

    fn report_wait_for_stream(&mut self) {
        if self.snapshots.awaits_stream(&self.position)
            && let Some(status) = &mut self.position.checkpoint.running_snapshot
        {
            status.waits_for = Some("the stream to catch up".into());
        }
    }

    fn fail(&mut self, error: CaptureError) {
        (self.error, self.retry_at) = (Some(error), Instant::now() + RETRY_DELAY);
        self.snapshots.interrupt(&mut self.position);
        self.partition_changes.clear();
    }

    async fn connect(&mut self) -> Result<Box<dyn ChangeStream>, CaptureError> {
        let source = self.session.capture.source.clone();
        let task = self.session.task.clone();
        let _connecting = task.begin("connect to the log");
        if source.omits_cascades().await? {
            let cascades = self.cascades.get_or_insert_default();
            cascades.start_stream(&*source, &self.settings, &mut self.position).await?;
        } else {
            self.cascades = None;
            self.position.remove_indexes();
        }
        match source.position_tracking() {
            PositionTracking::Slots(slots) => self.resume_slot(slots).await?,
            PositionTracking::BinlogPositions(binlog) => self.resume_binlog(binlog).await?,
        }
        if self.position.has_skipped_recorded_changes() {
            // The stream will look up the sets of the transactions that it reads again.
            self.store_checkpoint().await;
        }
        let from = self.position.start_stream();
        let Checkpoint { tables, binlog_position, .. } = &self.position.checkpoint;
        let parents = self.cascades.iter().flat_map(|cascades| cascades.graph.nodes.keys());
        let captured = tables.iter().filter(|(_, record)| record.index.is_none()).map(|(table, _)| table);
        let following = StreamOptions {
            tables: captured.chain(parents).cloned().chain([context_table(&self.settings.model)]).collect(),
            confirmed: self.session.confirmed.subscribe(),
        };
        Ok(source.stream(from, binlog_position.as_ref(), following).await?)
    }

    async fn resume_slot(&mut self, slots: &dyn Slots) -> Result<(), CaptureError> {
        for _ in 0..EVICTION_ATTEMPTS {
            let slot = slots.slot().await?;
            if let Some(why) = self.position.checkpoint.gap_reason(slot.as_ref()) {
                return Err(CaptureError::lost(why));
            }
            if let Some(slot) = slot.filter(|slot| slot.reader != Some(SlotReader::Afterword)) {
                _ = self.session.claims.start_of_session.set(slot.end_of_log);
                if self.position.resume_slot(slot.confirmed.unwrap_or_default()) {
                    // Store the rewind first, or the old position could be confirmed to a log with other commits there.
                    self.store_checkpoint().await;
                }
                if self.position.checkpoint.is_starting {
                    self.position.set_fresh_until(slot.end_of_log);
                    self.store_checkpoint().await;
                }
                return Ok(());
            }
            // This instance has the lease, so another instance's connection to the slot is stale.
            slots.evict_reader().await?;
            sleep(Duration::from_millis(20)).await;
        }
        Err(CaptureError::failing("an earlier connection to the slot does not end"))
    }

    async fn resume_binlog(&mut self, binlog: &dyn BinlogPositions) -> Result<(), CaptureError> {
        let found = self.session.capture.find_position(&self.position.checkpoint, binlog).await?;
        let found = found.map_err(CaptureError::lost)?;
        if self.position.checkpoint.binlog_position.as_ref() != Some(&found) {
            let position = without_controls(&found.to_string());
            tracing::info!(position, "the position has been found again by its GTIDs");
            let Checkpoint { binlog_position: earlier, position, .. } = &self.position.checkpoint;
            let repeats_changes = earlier.as_ref().is_some_and(|earlier| *position > earlier.lsn.into());
            self.position.relocate(found.clone());
            if let Some(cascades) = self.cascades.as_ref().filter(|_| repeats_changes) {
                cascades.clear_indexes(&mut self.position);
            }
        }
        if self.session.capture.has_sets && self.session.claims.start_of_session.get().is_none() {
            _ = self.session.claims.start_of_session.set(binlog.end_of_log(&found).await?);
        }
        if self.position.checkpoint.is_starting {
            self.position.set_fresh_until(binlog.end_of_log(&found).await?);
            self.store_checkpoint().await;
        }
        Ok(())
    }

    async fn store_checkpoint(&mut self) {
        self.push(Vec::new()).await;
        self.session.flush().await;
    }

    /// Decodes and pushes the messages that the stream has received. Drops the stream if it has failed.
    async fn drain(&mut self, filled: Result<()>) {
        let Some(mut stream) = self.stream.take() else { return };
        let mut outcome = if filled.is_ok() { self.decode_messages(&mut *stream).await } else { filled };
        // The rest of a transaction is sure to come, since it has committed.
        let deadline = Instant::now() + UNDECIDED_TIME;
        while outcome.is_ok()
            && self.decoder.lost_reason.is_none()
            && self.is_undecided()
            && self.decoder.events.iter().map(Event::size).sum::<usize>() < UNDECIDED.bytes
            && Instant::now() < deadline
            && let Ok(filled) = timeout_at(deadline, stream.fill()).await
        {
            outcome = if filled.is_ok() { self.decode_messages(&mut *stream).await } else { filled };
        }
        if !self.decoder.events.is_empty() || !self.position.sets.is_empty() || self.position.checkpoint.has_diverged {
            self.push(Vec::new()).await;
        }
        match outcome {
            Ok(()) if self.position.checkpoint.has_diverged => self.fail(CaptureError::lost(DATABASE_REWOUND)),
            Ok(()) => match self.decoder.lost_reason {
                Some(why) => self.fail_in_stream(CaptureError::lost(why)),
                None => self.stream = Some(stream),
            },
            Err(error) => self.fail_in_stream(error.into()),
        }
    }

    fn fail_in_stream(&mut self, error: CaptureError) {
        let earlier = self.last_failure.take().filter(|last| last.error == error && last.is_recent());
        self.last_failure = Some(StreamFailure {
            is_persistent: earlier.is_some() || error.kind == CaptureErrorKind::Lost,
            position: earlier.map(|last| last.position).unwrap_or_default().max(self.position.checkpoint.position),
            time: Instant::now(),
            error: error.clone(),
        });
        self.fail(error);
    }

    /// Returns whether the last failure is over. Reconnecting proves nothing: the same change may fail again.
    fn has_recovered(&self) -> bool {
        let persistent = self.last_failure.as_ref().filter(|last| last.is_persistent && last.is_recent());
        persistent.is_none_or(|last| self.position.checkpoint.position > last.position)
    }

    async fn decode_messages(&mut self, stream: &mut dyn ChangeStream) -> Result<()> {
        while self.decoder.lost_reason.is_none()
            && let Some(message) = stream.next()?
        {
            if let Some(cascades) = &mut self.cascades {
                cascades
                    .process(&message, &mut self.decoder, &mut self.position, &self.session, &self.settings)
                    .await?;
            }
            let begins = matches!(message, Message::Begin { .. });
            self.decoder.decode(message, &mut self.position, &self.settings);
            if begins {
                self.find_stored_set().await?;
            }
            if let Some(token) = self.decoder.mark.take() {
                self.session.handle_mark(token, &mut self.read_marks, &mut self.decoder, &mut self.position).await;
            }
            self.limit_index_writes().await;
            if self.decoder.events.len() >= BATCH.events && !self.is_undecided()
                || self.position.sets.history_bytes >= BATCH.bytes
            {
                self.push(Vec::new()).await;
            }
            self.decoder.ask_for_large_values(stream);
        }
        Ok(())
    }

    /// Returns whether the events decoded so far should wait in memory for the commit of their change set.
    fn is_undecided(&self) -> bool {
        self.decoder.events.len() < UNDECIDED.events
            && self.position.checkpoint.current_set(&self.decoder.context).is_some_and(|open| open.hold.is_none())
            && self.settings.model.log_deferrals().any(|(_, rule)| rule.may_hold())
    }

    /// A transaction that is read again, for a table that was behind, adds to the set that it already has.
    async fn find_stored_set(&mut self) -> Result<()> {
        let LogDetails { position: at, commit_micros, .. } = self.decoder.context.logged;
        if self.session.capture.has_sets && at.lsn < self.position.checkpoint.position.lsn {
            let stored = self.session.capture.stores.sets.set_of_commit(at.lsn, commit_micros.unwrap_or(0)).await?;
            self.decoder.context.known_set = stored.map(Arc::new);
        }
        Ok(())
    }

    /// Pushes the events decoded so far, followed by `events`, to the buffer.
    async fn push(&mut self, mut events: Vec<Event>) {
        if !self.decoder.events.is_empty() {
            let later = std::mem::replace(&mut events, std::mem::take(&mut self.decoder.events));
            events.extend(later);
        }
        let end_id = self.session.buffer.lock().end_id() + events.len() as i64;
        self.position.note_backfilled(end_id);
        self.session.push_position(events, &mut self.position).await;
    }

    /// Bounds the memory of pending cascade index writes, by waiting for a checkpoint once it is full.
    async fn limit_index_writes(&mut self) {
        if self.cascades.is_none() {
            return;
        }
        self.session.index_writes.lock().release_stored();
        if self.session.index_writes.lock().is_full() {
            self.session.store_position(std::mem::take(&mut self.decoder.events), &mut self.position).await;
        }
    }
}
