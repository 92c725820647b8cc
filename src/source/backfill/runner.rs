//! Takes one capture's backfills through their phases, a step at a time and in turns.
//!
//! Every instance may run this. A step is stored only if the backfill has not changed since it was read, and an
//! instance leaves a backfill alone while another is storing steps of it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;

use super::continuity;
use crate::db::{Deadline, SqlCondition, Transaction};
use crate::error::{Code, Result};
use crate::event::{EventOp, Op};
use crate::model::Table;
use crate::problem::without_controls;
use crate::source::log::LogCapture;
use crate::source::{CaptureSettings, EventTable};
use crate::store::{Backfill, BackfillPhase as Phase, Backfills, DeadLetters, SinkScope};

/// The pause between two looks at the backfills grows from the first of these to the second while none advances.
const MIN_PAUSE: Duration = Duration::from_millis(5);
const MAX_PAUSE: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_millis(500);
/// How long after another instance's step this one takes over.
const TAKEOVER_DELAY: Duration = Duration::from_secs(2);
/// A backfill fails once its condition or a missing privilege has caused an error this many times in a row.
const ATTEMPTS: u32 = 3;

pub const WAITS_FOR_SINK: &str = "the sink to accept its events";

pub enum Outcome {
    Advanced,
    WaitsFor(String),
}

impl Outcome {
    pub fn waits_for(what: &str) -> Self {
        Self::WaitsFor(what.to_owned())
    }
}

/// What the sink has not accepted of the events that have been sent.
pub enum Undelivered {
    Waiting,
    /// Nothing but these, which may be none.
    Dead(DeadLetters),
}

/// The work of a backfill that differs between the captures. A method changes `Job::backfill`, which is then stored
/// unless it fails.
#[async_trait]
pub trait BackfillSource: Send + Sync {
    fn settings(&self) -> Arc<CaptureSettings>;
    /// Returns the capture's events and its backfills, or `None` if it is not in use.
    fn stores(&self, settings: &CaptureSettings) -> Option<(Arc<EventTable>, Backfills)>;
    fn captures(&self, table: &Table) -> bool;
    fn log(&self) -> Option<&LogCapture>;
    /// Returns an id below which the capture will create no further event.
    async fn next_id(&self, job: &Job<'_>) -> Result<i64>;
    /// Sends `resync-begin` or `resync-end`, and enters the phase `next`.
    async fn send_marker(&self, job: &mut Job<'_>, op: EventOp, next: Phase) -> Result<Outcome>;
    /// Sends some rows, unless the sink is too far behind, and enters `AwaitingHolds` after the last. An error that
    /// may be the condition's fault has the code `BadInput`, and one that lasts until the role gets more access has
    /// `AccessDenied`.
    async fn send_rows(&self, job: &mut Job<'_>) -> Result<Outcome>;
    /// Returns whether a change is still held that was made before the last row was read, and that matters to the sink.
    async fn has_holds(&self, job: &mut Job<'_>) -> Result<bool>;
    async fn undelivered(&self, job: &mut Job<'_>) -> Result<Undelivered>;
}

/// A backfill during one step.
pub struct Job<'a> {
    pub backfill: Backfill,
    /// The backfill as it is in the database.
    stored: Backfill,
    pub store: &'a Backfills,
    pub settings: &'a CaptureSettings,
    pub events: &'a EventTable,
    pub table: &'a Table,
    pub sink: SinkScope,
    /// How many steps in a row have failed.
    pub failures: u32,
}

impl Job<'_> {
    /// The stored text is checked again, since any program that can write to the system tables could have put it there.
    pub fn condition(&self) -> Result<Option<SqlCondition>> {
        self.backfill.condition.as_ref().map(|text| SqlCondition::parse(text, self.settings.model.engine)).transpose()
    }

    /// Begins a transaction that `commit` ends.
    pub async fn begin(&self, deadline: Deadline) -> Result<Box<dyn Transaction>> {
        self.store.begin_step(&self.stored, deadline).await
    }

    pub async fn commit(&mut self, transaction: Box<dyn Transaction>) -> Result<()> {
        self.store.commit_step(transaction, &mut self.backfill).await?;
        self.stored = self.backfill.clone();
        Ok(())
    }

    /// Fails if another process has changed the backfill.
    pub async fn save(&mut self) -> Result<()> {
        self.commit(self.begin(Deadline::distant()).await?).await
    }

    async fn advance(&mut self, source: &dyn BackfillSource) -> Result<Outcome> {
        if let Some(cause) = &self.table.denial {
            return Ok(Outcome::WaitsFor(format!("the table, which is denied: {cause}")));
        }
        // Events do not wait for a sink that is not registered.
        let Some(continuity) = continuity(self.events, source.log(), self.sink.id).await? else {
            return Ok(Outcome::waits_for(WAITS_FOR_SINK));
        };
        let basis = self.settings.backfill_basis(&self.sink.name, self.table, &continuity);
        if self.backfill.basis != Some(basis) {
            self.backfill = self.backfill.started_over(basis);
        }
        let next = match self.backfill.phase {
            Phase::Requested => {
                let emits_deletes = self.table.events.as_ref().is_some_and(|rule| rule.ops.contains(&Op::Delete));
                self.backfill.is_enclosed = emits_deletes && self.backfill.condition.is_none();
                if self.backfill.is_enclosed {
                    return source.send_marker(self, EventOp::ResyncBegin, Phase::Beginning).await;
                }
                self.backfill.first_id = source.next_id(self).await?;
                self.backfill.end_id = self.backfill.first_id;
                Phase::Reading
            }
            Phase::Reading => return source.send_rows(self).await,
            Phase::AwaitingHolds => {
                if source.has_holds(self).await? {
                    return Ok(Outcome::waits_for("held changes"));
                }
                Phase::Delivering
            }
            phase @ (Phase::Beginning | Phase::Delivering | Phase::Ending) => {
                self.backfill.dead = DeadLetters::default();
                match source.undelivered(self).await? {
                    Undelivered::Waiting => return Ok(Outcome::waits_for(WAITS_FOR_SINK)),
                    Undelivered::Dead(dead) => self.backfill.dead = dead,
                }
                match phase {
                    _ if self.backfill.dead.has_marker => {
                        self.backfill.error = Some("the sink has refused `resync-begin` or `resync-end`".into());
                        Phase::Failed
                    }
                    _ if self.backfill.dead.count > 0 => {
                        return Ok(Outcome::waits_for("its dead letters to be replayed or discarded"));
                    }
                    Phase::Beginning => Phase::Reading,
                    Phase::Delivering if self.backfill.is_enclosed => {
                        return source.send_marker(self, EventOp::ResyncEnd, Phase::Ending).await;
                    }
                    _ => Phase::Done,
                }
            }
            phase @ (Phase::Done | Phase::Failed | Phase::Cancelled) => phase,
        };
        self.backfill.phase = next;
        Ok(Outcome::Advanced)
    }

    /// Takes one step and stores it.
    async fn step(&mut self, source: &dyn BackfillSource) -> Result<Outcome> {
        (self.backfill.error, self.backfill.waits_for) = (None, None);
        let outcome = self.advance(source).await?;
        if let Outcome::WaitsFor(what) = &outcome {
            self.backfill.waits_for = Some(what.clone());
        }
        if self.backfill != self.stored {
            self.save().await?;
        }
        Ok(outcome)
    }
}

/// What this instance remembers of a backfill from one step to the next.
struct Turn {
    version: i64,
    not_before: Instant,
    failures: u32,
    lasting_failures: u32,
}

#[derive(Default)]
struct Runner {
    /// By `Backfill::request`.
    turns: HashMap<i64, Turn>,
}

/// Runs until it is dropped.
pub async fn run(source: &dyn BackfillSource) {
    let mut runner = Runner::default();
    let mut pause = MIN_PAUSE;
    loop {
        let started = Instant::now();
        let has_advanced = runner.pass(source).await.unwrap_or_else(|error| {
            // Delivery reports a database that is down.
            tracing::debug!(cause = error.to_string(), "cannot read the backfills");
            false
        });
        if has_advanced {
            pause = MIN_PAUSE;
        } else {
            pause = if runner.turns.is_empty() { MAX_PAUSE } else { (pause * 3 / 2).min(MAX_PAUSE) };
            tokio::time::sleep(pause.max(started.elapsed().min(10 * MAX_PAUSE))).await;
        }
    }
}

impl Runner {
    /// Gives each backfill one step. Returns whether any has advanced.
    async fn pass(&mut self, source: &dyn BackfillSource) -> Result<bool> {
        let settings = source.settings();
        let stores = source.stores(&settings).filter(|_| !settings.config.sinks.is_empty());
        let Some((events, store)) = &stores else { return Ok(false) };
        let mut running = store.running().await?;
        running.sort_by(|a, b| a.table.cmp(&b.table));
        let mut earlier = std::mem::take(&mut self.turns);
        let mut lagging_sinks = HashSet::new();
        let mut has_advanced = false;
        for backfill in running {
            let table = settings.backfilled_table(&backfill).filter(|table| source.captures(table));
            let sink = settings.config.sinks.iter().find(|sink| sink.name == backfill.sink);
            let Some((table, sink)) = table.zip(sink) else {
                // Events are kept for a sink that only this instance lacks, and its retirement changes the basis.
                let captured = settings.model.table_named(&backfill.table).filter(|it| it.events.is_some());
                let misses_events = sink.is_some() || !captured.is_some_and(|table| source.captures(table));
                if misses_events && settings.owns(&backfill) && backfill.basis.is_some() {
                    let waits_for = Some("the sink to get the table's events again".to_owned());
                    let cleared = |it: &Backfill| Backfill { basis: None, waits_for: waits_for.clone(), ..it.clone() };
                    store.replace(&backfill, |stored| Ok(stored.filter(|it| it.is_running()).map(cleared))).await?;
                }
                continue;
            };
            let now = Instant::now();
            let first = Turn { version: backfill.version, not_before: now, failures: 0, lasting_failures: 0 };
            let turn = earlier.remove(&backfill.request).unwrap_or(first);
            let turn = self.turns.entry(backfill.request).or_insert(turn);
            if std::mem::replace(&mut turn.version, backfill.version) != backfill.version {
                turn.not_before = now + TAKEOVER_DELAY;
            }
            // What waits for a slow sink is bounded however many of its tables are backfilled.
            let is_reading = backfill.phase == Phase::Reading;
            if now < turn.not_before || is_reading && lagging_sinks.contains(&sink.name) {
                continue;
            }
            let mut job = Job {
                stored: backfill.clone(),
                backfill,
                store,
                settings: &settings,
                events,
                table,
                sink: events.scope(&settings.config, sink),
                failures: turn.failures,
            };
            match turn.take(&mut job, source).await {
                Some(Outcome::Advanced) => has_advanced = true,
                Some(Outcome::WaitsFor(what)) if is_reading && what == WAITS_FOR_SINK => {
                    lagging_sinks.insert(&sink.name);
                }
                _ => {}
            }
        }
        Ok(has_advanced)
    }
}

impl Turn {
    /// Returns `None` if the step failed. The error may quote a row's values, so it is stored for the operator and is
    /// not logged.
    async fn take(&mut self, job: &mut Job<'_>, source: &dyn BackfillSource) -> Option<Outcome> {
        let outcome = job.step(source).await;
        if let Err(error) = &outcome {
            self.failures += 1;
            self.lasting_failures += u32::from(matches!(error.code, Code::BadInput | Code::AccessDenied));
            self.not_before = Instant::now() + RETRY_DELAY;
            job.backfill = Backfill { error: Some(error.to_string()), ..job.stored.clone() };
            if self.lasting_failures >= ATTEMPTS {
                job.backfill.phase = Phase::Failed;
            }
            // This fails too if the database is down, or if the step failed because another process came first.
            _ = job.save().await;
        } else {
            (self.failures, self.lasting_failures) = (0, 0);
        }
        self.version = job.stored.version;
        let Backfill { sink, table, rows, phase, .. } = &job.stored;
        match phase {
            Phase::Done => tracing::info!(sink, table = without_controls(table), rows, "a backfill is done"),
            Phase::Failed => {
                tracing::warn!(sink, table = without_controls(table), "a backfill has failed: see `afterword status`");
            }
            _ => {}
        }
        outcome.ok()
    }
}
