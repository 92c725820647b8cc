//! The leader's main loop. It reads the replication stream, decodes it into events, merges in snapshot rows, and pushes
//! the events to the buffer that feeds the sinks. It also reconnects, applies reloads and publishes the health.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use super::cascades::{self, Cascades};
use super::checkpoint::{Checkpoint, WENT_BACK};
use super::decode::ChangeDecoder;
use super::health::{CaptureError, CaptureErrorKind, Health};
use super::partitions::PendingLooks;
use super::protocol::{BinlogPositions, Changes, Following, PositionTracking, SlotReader, Slots};
use super::publication_status::PublicationStatus;
use super::session::Session;
use super::snapshot::SnapshotCoordinator;
use super::snapshot::task::BATCH;
use super::stream_position::StreamPosition;
use super::watcher::Report;
use crate::error::Result;
use crate::event::{Event, Position};
use crate::problem::without_controls;
use crate::source::CaptureSettings;
use crate::store::Requests;

const RETRY: Duration = Duration::from_secs(1);
/// How often the checkpoint advances while the log contains no change of a captured table.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a repeated failure stays reported, unless the stream gets past it.
const LASTING_TROUBLE: Duration = Duration::from_secs(10);
const EVICTION_LOOKS: u32 = 100;

struct Reader {
    session: Arc<Session>,
    /// The settings that `position` was last updated for.
    settings: Arc<CaptureSettings>,
    position: StreamPosition,
    /// `None` until the watcher's first report.
    publication: Option<PublicationStatus>,
    partition_looks: PendingLooks,
    snapshots: SnapshotCoordinator,
    decoder: ChangeDecoder,
    /// `None` if the log itself contains the changes that foreign key actions make.
    cascades: Option<Cascades>,
    stream: Option<Box<dyn Changes>>,
    /// Why the stream cannot be read. The next attempt is at `retry_at`.
    trouble: Option<CaptureError>,
    retry_at: Instant,
    last_failure: Option<StreamFailure>,
    has_started: bool,
}

struct StreamFailure {
    trouble: CaptureError,
    /// The furthest position that a stream reached before it failed with this error.
    position: Position,
    time: Instant,
    /// The next stream is likely to fail in the same way.
    is_lasting: bool,
}

impl StreamFailure {
    fn is_recent(&self) -> bool {
        self.time.elapsed() < LASTING_TROUBLE
    }
}

pub async fn run(session: Arc<Session>, checkpoint: Option<Checkpoint>, mut watched: mpsc::Receiver<Report>) {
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
            report = snapshots.next_report() => snapshots.take(report, position),
            // A snapshot batch may be waiting for room in the buffer.
            () = session.flushed.notified(), if position.snapshotting().is_some() => {}
            Some(report) = watched.recv() => reader.take_report(report),
            Ok(()) = reloads.changed() => {}
            Ok(()) = requests.changed() => note_requests(&requests.borrow_and_update(), position),
            () = sleep_until(idle_at) => {
                idle_at = Instant::now() + IDLE_INTERVAL;
                reader.note_wait_for_stream();
                reader.push(Vec::new()).await;
            }
        }
    }
}

fn note_requests(requests: &Requests, position: &mut StreamPosition) {
    for (table, &count) in requests {
        if position.checkpoint.tables.get(table).is_some_and(|record| record.requested != count)
            && let Some(record) = position.checkpoint.record(table)
        {
            record.requested = count;
            position.restart_as_resync(table);
        }
    }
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
                    Err(error) => Health::Troubled(error.into()).publish(&session.condition),
                }
                sleep(RETRY).await;
            },
        };
        checkpoint.enrol(&settings);
        for table in checkpoint.drop_uncaptured(&settings) {
            tracing::warn!(table = without_controls(&table), "the table has left the rules, with changes unsent");
        }
        checkpoint.reading = None;
        checkpoint.recall(session.commits.note(checkpoint.id, &checkpoint.sent));
        // The checkpoint's id and epoch may be new, and no event may carry them before they are stored.
        session.push(Vec::new(), checkpoint.clone()).await;
        session.flush().await;
        let mut reader = Self {
            session,
            position: StreamPosition::new(checkpoint, relayed_tables(&settings)),
            settings,
            publication: None,
            partition_looks: PendingLooks::default(),
            snapshots: SnapshotCoordinator::default(),
            decoder: ChangeDecoder::default(),
            cascades: None,
            stream: None,
            trouble: None,
            retry_at: Instant::now(),
            last_failure: None,
            has_started: false,
        };
        reader.stop_exposed_tables();
        reader.position.follow_columns(&reader.settings);
        reader
    }

    fn follow_the_model(&mut self) {
        let earlier = std::mem::replace(&mut self.settings, self.session.settings());
        if Arc::ptr_eq(&earlier, &self.settings) {
            return;
        }
        let checkpoint = &mut self.position.checkpoint;
        let guarded = checkpoint.guarded.clone();
        let count = checkpoint.tables.len();
        let renamed = checkpoint.enrol(&self.settings);
        // A binlog stream contains only the tables that it was opened with.
        let lacks_a_table = checkpoint.binlog_position.is_some() && checkpoint.tables.len() > count;
        // A table can inherit a guarded column from another, and the stream would not resend its relation for that.
        let has_new_guards = guarded != checkpoint.guarded;
        if !renamed.is_empty() || lacks_a_table || has_new_guards || self.decoder.has_doubts {
            self.stream = None;
        }
        self.position.follow_tables(relayed_tables(&self.settings), &renamed);
        self.position.resume_stopped();
        self.stop_exposed_tables();
        self.position.follow_columns(&self.settings);
        if let Some(cascades) = &mut self.cascades
            && cascades.set_graph(&self.settings, &mut self.position)
        {
            self.stream = None;
        }
    }

    fn take_report(&mut self, Report { memberships, partitions }: Report) {
        self.follow_the_model();
        self.publication = Some(PublicationStatus::new(memberships, &mut self.position));
        for report in partitions {
            self.partition_looks.add(report, &mut self.position);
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
                self.position.stop(&table.aggregate, earlier.why_it_stops());
            }
        }
    }

    /// Does the work that is due before the loop waits again.
    async fn prepare(&mut self) {
        self.follow_the_model();
        let index = self.position.snapshotting().and_then(|name| self.position.index_id(name));
        if let Some(mut reads) = self.snapshots.next_events(&mut self.position, &self.session) {
            if let Some(index) = index {
                cascades::write_snapshot_rows(index, std::mem::take(&mut reads), &mut self.session.index_writes.lock());
            }
            self.push(reads).await;
            self.limit_index_writes().await;
        }
        if self.position.needs_new_stream() {
            self.stream = None;
        }
        if self.stream.is_none() && self.retry_at <= Instant::now() {
            match self.connect().await {
                Ok(stream) => (self.stream, self.decoder) = (Some(stream), ChangeDecoder::default()),
                Err(trouble) => self.fail(trouble),
            }
        }
        if self.stream.is_some() && self.position.is_verified() {
            if self.has_recovered() {
                self.trouble = None;
            }
            let purges = self.partition_looks.apply(&mut self.position, &self.settings);
            if !purges.is_empty() {
                self.push(purges).await;
            }
            if let Some(publication) = self.publication.as_ref().filter(|_| !self.position.checkpoint.is_fresh) {
                let graph = self.cascades.as_ref().map(|it| &it.graph);
                let position = &mut self.position;
                let begin =
                    self.snapshots.start_if_due(position, &publication.published, graph, &self.settings, &self.session);
                if !begin.is_empty() {
                    self.push(begin).await;
                }
                self.has_started |= self.snapshots.is_past_start();
            }
        }
        let well = if self.has_started { Health::Well } else { Health::Starting };
        self.first_trouble().map_or(well, Health::Troubled).publish(&self.session.condition);
    }

    fn first_trouble(&self) -> Option<CaptureError> {
        let snapshot_failure = |why| CaptureError::failing(format!("a snapshot failed: {why}"));
        (self.trouble.clone())
            .or_else(|| self.position.first_stopped().map(|(table, cause)| CaptureError::stopped(table, cause)))
            .or_else(|| self.publication.as_ref()?.trouble())
            .or_else(|| self.snapshots.failure(&self.position).map(snapshot_failure))
    }

    fn note_wait_for_stream(&mut self) {
        if self.snapshots.awaits_stream(&self.position)
            && let Some(status) = &mut self.position.checkpoint.reading
        {
            status.waits_for = Some("the stream to catch up".into());
        }
    }

    fn fail(&mut self, trouble: CaptureError) {
        (self.trouble, self.retry_at) = (Some(trouble), Instant::now() + RETRY);
        self.snapshots.interrupt(&mut self.position);
        self.partition_looks.clear();
    }

    async fn connect(&mut self) -> Result<Box<dyn Changes>, CaptureError> {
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
            PositionTracking::BinlogPositions(binlog_positions) => self.resume_position(binlog_positions).await?,
        }
        let from = self.position.start_stream();
        let Checkpoint { tables, binlog_position, .. } = &self.position.checkpoint;
        let parents = self.cascades.iter().flat_map(|cascades| cascades.graph.nodes.keys());
        let captured = tables.iter().filter(|(_, record)| record.index.is_none()).map(|(table, _)| table);
        let following = Following {
            tables: captured.chain(parents).cloned().collect(),
            confirmed: self.session.confirmed.subscribe(),
        };
        Ok(source.stream(from, binlog_position.as_ref(), following).await?)
    }

    async fn resume_slot(&mut self, slots: &dyn Slots) -> Result<(), CaptureError> {
        for _ in 0..EVICTION_LOOKS {
            let slot = slots.slot().await?;
            if let Some(why) = self.position.checkpoint.gap(slot.as_ref()) {
                return Err(CaptureError::lost(why));
            }
            if let Some(slot) = slot.filter(|slot| slot.reader != Some(SlotReader::Afterword)) {
                if self.position.resume_slot(slot.confirmed.unwrap_or_default()) {
                    // Store the rewind first, or the old position could be confirmed to a log with other commits there.
                    self.store_checkpoint().await;
                }
                if self.position.checkpoint.is_fresh {
                    self.position.leave_to_snapshots(slot.end_of_log);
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

    async fn resume_position(&mut self, binlog_positions: &dyn BinlogPositions) -> Result<(), CaptureError> {
        let binlog_position = self
            .session
            .capture
            .find_position(&self.position.checkpoint, binlog_positions)
            .await?
            .map_err(CaptureError::lost)?;
        if self.position.checkpoint.binlog_position.as_ref() != Some(&binlog_position) {
            let position = without_controls(&binlog_position.to_string());
            tracing::info!(position, "the position has been found again by its GTIDs");
            let Checkpoint { binlog_position: earlier, position, .. } = &self.position.checkpoint;
            let repeats_changes = earlier.as_ref().is_some_and(|earlier| *position > earlier.lsn.into());
            self.position.move_to(binlog_position.clone());
            if let Some(cascades) = self.cascades.as_ref().filter(|_| repeats_changes) {
                cascades.clear_indexes(&mut self.position);
            }
        }
        if self.position.checkpoint.is_fresh {
            self.position.leave_to_snapshots(binlog_positions.end(&binlog_position).await?);
            self.store_checkpoint().await;
        }
        Ok(())
    }

    async fn store_checkpoint(&mut self) {
        self.push(Vec::new()).await;
        self.session.flush().await;
    }

    async fn drain(&mut self, filled: Result<()>) {
        let Some(mut stream) = self.stream.take() else { return };
        let outcome = if filled.is_ok() { self.transcribe(&mut *stream).await } else { filled };
        if !self.decoder.events.is_empty() || self.position.checkpoint.has_diverged {
            self.push(Vec::new()).await;
        }
        match outcome {
            Ok(()) if self.position.checkpoint.has_diverged => self.fail(CaptureError::lost(WENT_BACK)),
            Ok(()) => match self.decoder.loss {
                Some(why) => self.fail_in_stream(CaptureError::lost(why)),
                None => self.stream = Some(stream),
            },
            Err(error) => self.fail_in_stream(error.into()),
        }
    }

    fn fail_in_stream(&mut self, trouble: CaptureError) {
        let earlier = self.last_failure.take().filter(|last| last.trouble == trouble && last.is_recent());
        self.last_failure = Some(StreamFailure {
            is_lasting: earlier.is_some() || trouble.kind == CaptureErrorKind::Lost,
            position: earlier.map(|last| last.position).unwrap_or_default().max(self.position.checkpoint.position),
            time: Instant::now(),
            trouble: trouble.clone(),
        });
        self.fail(trouble);
    }

    /// Returns whether the last failure is over. Reconnecting proves nothing: the same change may fail again.
    fn has_recovered(&self) -> bool {
        let lasting = self.last_failure.as_ref().filter(|last| last.is_lasting && last.is_recent());
        lasting.is_none_or(|last| self.position.checkpoint.position > last.position)
    }

    async fn transcribe(&mut self, stream: &mut dyn Changes) -> Result<()> {
        while self.decoder.loss.is_none()
            && let Some(message) = stream.next()?
        {
            if let Some(cascades) = &mut self.cascades {
                cascades.follow(&message, &mut self.decoder, &mut self.position, &self.session, &self.settings).await?;
            }
            self.decoder.take(message, &mut self.position, &self.settings);
            self.limit_index_writes().await;
            if self.decoder.events.len() >= BATCH.events {
                self.push(Vec::new()).await;
            }
            self.decoder.ask_for_large_values(stream);
        }
        Ok(())
    }

    /// Pushes the events decoded so far, followed by `events`, to the buffer.
    async fn push(&mut self, mut events: Vec<Event>) {
        if !self.decoder.events.is_empty() {
            let later = std::mem::replace(&mut events, std::mem::take(&mut self.decoder.events));
            events.extend(later);
        }
        self.session.push_position(events, &mut self.position).await;
    }

    async fn limit_index_writes(&mut self) {
        if self.cascades.is_none() {
            return;
        }
        self.session.index_writes.lock().release_stored();
        if self.session.index_writes.lock().is_full() {
            self.session.store_index_writes(std::mem::take(&mut self.decoder.events), &mut self.position).await;
        }
    }
}
