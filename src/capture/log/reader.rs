//! Fills the buffer from the log and from snapshots.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use super::bookmark::Bookmark;
use super::condition::{Condition, Trouble};
use super::course::Course;
use super::rounds::Rounds;
use super::session::Session;
use super::snapshot::BATCH;
use super::transcriber::Transcriber;
use super::watcher::Memberships;
use crate::db::{Changes, Following, PlaceKeeping, SlotReader, Slots};
use crate::deployment::Deployment;
use crate::error::Result;
use crate::problem::without_controls;

const RETRY: Duration = Duration::from_secs(1);
/// How often the bookmark follows a log that has nothing for the captured tables.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
const EVICTION_LOOKS: u32 = 100;

struct Reader {
    session: Arc<Session>,
    /// The one that the course has followed.
    deployment: Arc<Deployment>,
    course: Course,
    rounds: Rounds,
    transcriber: Transcriber,
    stream: Option<Box<dyn Changes>>,
    /// What keeps the stream from being read, until `retry_at`.
    trouble: Option<Trouble>,
    retry_at: Instant,
    /// The log was found to follow on from the bookmark.
    is_sound: bool,
    has_started: bool,
}

pub async fn run(session: Arc<Session>, bookmark: Option<Bookmark>, mut memberships: mpsc::Receiver<Memberships>) {
    let mut reader = Reader::new(session.clone(), bookmark).await;
    let (mut deployments, mut requests) = (session.deployments.clone(), session.requests.subscribe());
    let mut idle_at = Instant::now();
    requests.mark_changed();
    loop {
        reader.prepare().await;
        let Reader { stream, rounds, course, deployment, .. } = &mut reader;
        let filled = async {
            match stream {
                Some(stream) => stream.fill().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            filled = filled => reader.drain(filled).await,
            piece = rounds.next_piece() => {
                let events = rounds.take(piece, course, deployment);
                session.push(events, course.settled()).await;
            }
            Some(memberships) = memberships.recv() => {
                reader.follow_the_model();
                reader.rounds.note_memberships(memberships, &mut reader.course);
            }
            Ok(()) = deployments.changed() => {}
            Ok(()) = requests.changed() => Rounds::note_requests(&requests.borrow_and_update(), course),
            () = sleep_until(idle_at) => {
                idle_at = Instant::now() + IDLE_INTERVAL;
                reader.push().await;
            }
        }
    }
}

impl Reader {
    async fn new(session: Arc<Session>, known: Option<Bookmark>) -> Self {
        let (deployment, is_new) = (session.deployment(), known.is_none());
        let mut bookmark = match known {
            Some(known) => known,
            None => loop {
                match session.capture.begin_or_adopt(&deployment).await {
                    Ok(first) => break first,
                    Err(error) => Condition::Troubled(error.into()).publish(&session.condition),
                }
                sleep(RETRY).await;
            },
        };
        bookmark.enrol(&deployment);
        for (table, mark) in Arc::make_mut(&mut bookmark.tables).extract_if(.., |name, _| !deployment.model.logs(name))
        {
            if mark.behind.is_some() {
                tracing::warn!(table = without_controls(&table), "the table has left the rules, with changes unsent");
            }
        }
        bookmark.reading = None;
        if is_new {
            session.push(Vec::new(), bookmark.clone()).await;
            session.flush().await;
        }
        let (mut course, mut rounds) = (Course::new(bookmark), Rounds::default());
        rounds.note_model(&mut course, &deployment);
        Self {
            session,
            deployment,
            course,
            rounds,
            transcriber: Transcriber::default(),
            stream: None,
            trouble: None,
            retry_at: Instant::now(),
            is_sound: false,
            has_started: false,
        }
    }

    fn follow_the_model(&mut self) {
        let earlier = std::mem::replace(&mut self.deployment, self.session.deployment());
        if !Arc::ptr_eq(&earlier, &self.deployment) {
            let guarded = self.course.bookmark.guarded.clone();
            let (count, is_renamed) = (self.course.bookmark.tables.len(), self.course.enrol(&self.deployment));
            // Without a publication, a stream has only the tables that it began with.
            let lacks_a_table = self.course.bookmark.anchor.is_some() && self.course.bookmark.tables.len() > count;
            // A table can gain a guard through another, and the stream would not declare it again for that.
            let has_new_guards = guarded != self.course.bookmark.guarded;
            if is_renamed || lacks_a_table || has_new_guards || self.transcriber.has_doubts {
                self.stream = None;
            }
            self.rounds.note_model(&mut self.course, &self.deployment);
        }
    }

    /// Does what is due before the next wait.
    async fn prepare(&mut self) {
        self.follow_the_model();
        self.rounds.retry_the_stopped(&mut self.course, &self.deployment);
        self.rounds.hold_outboxes(&mut self.course, &self.deployment);
        if self.course.needs_rewind() {
            self.stream = None;
        }
        if self.stream.is_none() && self.retry_at <= Instant::now() {
            self.trouble = self.connect().await.err();
            self.retry_at = Instant::now() + if self.trouble.is_some() { RETRY } else { Duration::ZERO };
        }
        if self.is_sound {
            self.rounds.start_if_due(&mut self.course, &self.session);
        }
        if self.stream.is_some() && self.rounds.is_waiting_at().is_some_and(|at| self.course.has_reached(at)) {
            // Or after a crash, a change that is older than a row of the snapshot could follow it.
            self.push().await;
            self.session.flush().await;
            self.rounds.proceed(&self.course);
        }
        self.has_started |= self.stream.is_some() && self.rounds.has_begun();
        let well = if self.has_started { Condition::Well } else { Condition::Starting };
        self.trouble
            .clone()
            .or_else(|| self.rounds.trouble())
            .map_or(well, Condition::Troubled)
            .publish(&self.session.condition);
    }

    async fn connect(&mut self) -> Result<(), Trouble> {
        let source = self.session.capture.source.clone();
        self.is_sound = false;
        match source.place_keeping() {
            PlaceKeeping::Slots(slots) => self.claim_slot(slots).await?,
            PlaceKeeping::Anchors(anchors) => {
                let anchor = self.course.bookmark.find_anchor(anchors).await?.map_err(Trouble::lost)?;
                if self.course.bookmark.anchor.as_ref() != Some(&anchor) {
                    tracing::info!(
                        position = without_controls(&anchor.to_string()),
                        "the position has been found again by its GTIDs"
                    );
                    self.course.move_to(anchor);
                }
            }
        }
        self.is_sound = true;
        self.rounds.start_if_due(&mut self.course, &self.session);
        if !self.course.bookmark.is_fresh {
            let (from, Bookmark { tables, anchor, .. }) = (self.course.rewind(), &self.course.bookmark);
            let following =
                Following { tables: tables.keys().cloned().collect(), confirmed: self.session.confirmed.subscribe() };
            self.stream = Some(source.stream(from, anchor.as_ref(), following).await?);
            self.transcriber = Transcriber::default();
        }
        Ok(())
    }

    async fn claim_slot(&mut self, slots: &dyn Slots) -> Result<(), Trouble> {
        for _ in 0..EVICTION_LOOKS {
            let slot = slots.slot().await?;
            if let Some(why) = self.course.bookmark.gap(slot.as_ref()) {
                return Err(Trouble::lost(why));
            }
            // This instance has the lease, so another's connection is one that was left behind.
            if slot.is_none_or(|slot| slot.reader != Some(SlotReader::Afterword)) {
                break;
            }
            slots.evict_reader().await?;
            sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    async fn drain(&mut self, filled: Result<()>) {
        let Some(mut stream) = self.stream.take() else { return };
        let outcome = if filled.is_ok() { self.transcribe(&mut *stream).await } else { filled };
        if !self.transcriber.events.is_empty() {
            self.push().await;
        }
        for (table, why) in std::mem::take(&mut self.transcriber.stopped) {
            self.rounds.stop(table, why, &mut self.course);
        }
        match outcome {
            Ok(()) => self.stream = Some(stream),
            Err(error) => (self.trouble, self.retry_at) = (Some(error.into()), Instant::now() + RETRY),
        }
    }

    async fn transcribe(&mut self, stream: &mut dyn Changes) -> Result<()> {
        while let Some(message) = stream.next()? {
            if let Some(truncates) = self.transcriber.take(message, &mut self.course, &self.deployment) {
                // It is ordered against all of its table, so it must never be read again among other changes.
                self.push().await;
                self.session.flush().await;
                self.transcriber.events = truncates.events;
                self.course.advance(truncates.end);
                self.push().await;
                self.session.flush().await;
            } else if self.transcriber.events.len() >= BATCH.events {
                self.push().await;
            }
            self.transcriber.ask_for_large_values(stream);
        }
        Ok(())
    }

    async fn push(&mut self) {
        self.session.push(std::mem::take(&mut self.transcriber.events), self.course.settled()).await;
    }
}
