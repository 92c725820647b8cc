//! Implements `Epochs`. This file checks whether the latest epoch is still current, and `transition` begins the next.
//!
//! An epoch is current while the server, the table and its id column are the ones that it began with, and nothing
//! shows that the database has gone back: neither the table's ids, nor a comparison with this machine's `LocalState`.

mod fingerprint;
mod local_state;
mod renumbering;
mod statements;
pub mod transition;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::statements::{TableSql, relay};
use crate::db::sql::{Dialect, Driver, Probe, Query, SqlDatabase, Workload, qualified};
use crate::db::{Access, Deadline};
use crate::error::{Error, Result};
use crate::model::catalog::{GeneratedIds, Table};
use crate::model::relay::Assigner;
use crate::model::system_tables::EPOCHS;
use crate::store::{Epoch, Epochs, Millis, NO_ID, SourceTable};
use crate::value::Kind;
use fingerprint::Fingerprint;
use local_state::{LastRead, LocalState, LocalStateCell};

pub use local_state::LocalStates;

/// How often an idle table's epoch is checked.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);

/// A table whose ids must never be issued twice.
pub struct TrackedTable<D> {
    /// The name under which its epochs are stored.
    name: String,
    /// The table of epochs: its quoted name, and as a table to probe, of which only the schema and name are set.
    epochs: String,
    epochs_table: Table,
    table: Table,
    id_column: String,
    role: Role<D>,
    /// Whether the database generates the ids, in increasing order.
    has_generator: bool,
    /// An expression over `t` for the time at which the database stored a row.
    stored_at: Option<String>,
    /// `None` unless this is an event table whose ids the database generates.
    fingerprint: Option<Fingerprint>,
    local: Arc<LocalStateCell>,
}

enum Role<D> {
    /// A new epoch advances its id generator, and renumbers the new rows that were given old ids.
    Outbox(TableSql<D>),
    /// Its ids are the application's, and are never changed.
    Relay(TableSql<D>),
    /// A new epoch advances its id generator. No other program writes to it.
    ChangeSets,
}

/// The present state of the server, of the table, and of its latest epoch.
pub struct Observation {
    identity: Identity,
    started_at: Option<Millis>,
    generated: Option<i64>,
    /// A different row now has the recorded id.
    has_reused_id: bool,
    now: Millis,
    latest: LatestEpoch,
}

/// A restore recreates the table of epochs along with the tracked table. A migration or a truncation does not.
#[derive(Clone)]
pub struct Identity {
    server: String,
    epochs_table: String,
    table: String,
}

impl Identity {
    /// Identifies one copy of the database during one run of its server.
    fn server_run(&self) -> String {
        self.on_server(&self.server)
    }

    fn on_server(&self, server: &str) -> String {
        format!("{server}/{}", self.epochs_table)
    }
}

struct LatestEpoch {
    number: i64,
    server: String,
    origin: String,
    table: String,
    id_column: String,
    /// The highest id with a recorded delivery, and when it was recorded.
    recorded: i64,
    recorded_at: Millis,
    /// The fingerprint of the row with that id.
    fingerprint: Option<String>,
    is_blocked: bool,
}

impl Observation {
    /// Returns whether the generator issues ids that have recorded deliveries, as after `TRUNCATE … RESTART IDENTITY`.
    fn has_restarted_ids(&self) -> bool {
        self.has_reused_id || self.generated.is_some_and(|generated| generated < self.latest.recorded)
    }

    /// Returns whether the database is behind what this machine has `seen`, which must predate this observation.
    fn is_behind(&self, seen: &LocalState) -> bool {
        // An id inserted by hand can be above the generator, and a generator may take back ids that were never used.
        let has_lower_ids = self.generated.is_some_and(|generated| generated < seen.generated.min(seen.highest));
        self.latest.number < seen.epoch
            || self.latest.number == seen.epoch && (self.latest.recorded < seen.recorded || has_lower_ids)
    }

    fn local_state(&self) -> LocalState {
        let LatestEpoch { number: epoch, recorded, .. } = self.latest;
        LocalState { epoch, highest: recorded, generated: self.generated.unwrap_or(NO_ID), recorded, at: self.now }
    }
}

impl<D: Dialect> TrackedTable<D> {
    pub fn for_events(source: SourceTable, local: &LocalStates) -> Self {
        let (table, schema, sql, created_at, has_generator) = match source {
            SourceTable::Outbox(table) => {
                let has_generator = table.generated_ids != GeneratedIds::Reused;
                (table, &table.schema, TableSql::for_outbox(table), table.column_named("created_at"), has_generator)
            }
            SourceTable::Relay(polled) => {
                let created_at = polled.relay.time.map(|column| &polled.table.columns[column]);
                let has_generator = relay::assigner(polled) == Some(Assigner::Sequence);
                (&polled.table, &polled.system_schema, TableSql::for_relay(polled), created_at, has_generator)
            }
        };
        let fingerprint = match (created_at, source) {
            _ if !has_generator => None,
            (Some(column), _) if column.has_default => Some(Fingerprint::CreationTime(column.clone().into())),
            (_, SourceTable::Relay(polled)) => {
                Some(Fingerprint::Content(table.columns_at(&polled.relay.columns()).into_iter().cloned().collect()))
            }
            (_, SourceTable::Outbox(_)) => None,
        };
        Self {
            name: sql.name.clone(),
            epochs: D::table(schema, EPOCHS.name),
            epochs_table: epochs_table(schema),
            fingerprint,
            table: table.clone(),
            id_column: sql.id_column.clone(),
            has_generator,
            // A time without a zone, or from the application's clock, cannot be compared with the server's.
            stored_at: created_at.filter(|it| it.kind == Kind::TimestampTz && it.has_default).map(qualified),
            local: local.for_table(&format!("{schema}.{}", sql.name)),
            role: if matches!(source, SourceTable::Outbox(_)) { Role::Outbox(sql) } else { Role::Relay(sql) },
        }
    }

    pub fn for_change_sets(sets: &Table, local: &LocalStates) -> Self {
        Self {
            name: sets.name.clone(),
            epochs: D::table(&sets.schema, EPOCHS.name),
            epochs_table: epochs_table(&sets.schema),
            fingerprint: None,
            table: sets.clone(),
            id_column: "id".into(),
            role: Role::ChangeSets,
            has_generator: sets.generated_ids != GeneratedIds::Reused,
            stored_at: None,
            local: local.for_table(&sets.full_name()),
        }
    }

    fn sql(&self) -> Option<&TableSql<D>> {
        match &self.role {
            Role::Outbox(sql) | Role::Relay(sql) => Some(sql),
            Role::ChangeSets => None,
        }
    }

    fn has_gone_back(&self, now: &Observation, seen: Option<LocalState>) -> bool {
        now.latest.is_blocked || now.has_restarted_ids() || seen.is_some_and(|seen| now.is_behind(&seen))
    }

    fn is_current(&self, now: &Observation, seen: Option<LocalState>) -> bool {
        let LatestEpoch { server, table, id_column, .. } = &now.latest;
        [server, table, id_column] == [&now.identity.server_run(), &now.identity.table, &self.id_column]
            && !self.has_gone_back(now, seen)
    }
}

fn epochs_table(schema: &str) -> Table {
    Table { schema: schema.to_owned(), name: EPOCHS.name.to_owned(), ..Table::default() }
}

pub struct SqlEpochs<D> {
    pub database: Arc<SqlDatabase<D>>,
    pub tracked: TrackedTable<D>,
}

pub struct Recording<D: Dialect> {
    /// Raises the epoch's highest recorded id. If the database goes back in time then so does that id, which reveals it
    /// whatever else has been written since.
    pub update: Option<Query<D>>,
    seen: LocalState,
}

impl<D: Driver> SqlEpochs<D> {
    async fn session(&self, access: Access) -> Result<D::Session> {
        self.database.0.session(access, Workload::Delivery, Deadline::distant()).await
    }

    /// Returns the probes of the tracked table and of the table of epochs.
    fn probes(&self, session: &D::Session) -> [Probe; 2] {
        let TrackedTable { table, epochs_table, id_column, has_generator, .. } = &self.tracked;
        let driver = &self.database.0;
        [driver.probe(session, table, has_generator.then_some(id_column)), driver.probe(session, epochs_table, None)]
    }

    /// Returns `None` if the table has no epoch yet. Fails while row security may hide rows of the table.
    async fn observe(&self, session: &mut D::Session) -> Result<Option<Observation>> {
        let tracked = &self.tracked;
        let query = tracked.observe(&self.probes(session));
        let Some((mut now, pending_row, fix)) = query.fetch_optional(session).await? else { return Ok(None) };
        if let Some(fix) = fix.filter(|_| tracked.sql().is_some()) {
            return Err(Error::denied(format!("row security may hide rows of `{}`: {fix}", tracked.table.full_name())));
        }
        if pending_row.is_some() && now.latest.id_column == tracked.id_column {
            now.has_reused_id = self.has_reused_recorded_id(session, &now).await?;
        }
        Ok(Some(now))
    }

    /// Returns `None` if the epoch is over.
    async fn check(&self, session: &mut D::Session, epoch: i64) -> Result<Option<LocalState>> {
        let seen = self.tracked.local.get();
        let now = self.observe(session).await?;
        let now = now.filter(|now| now.latest.number == epoch && self.tracked.is_current(now, seen));
        if now.is_none() {
            self.tracked.local.expire();
        }
        Ok(now.map(|now| now.local_state()))
    }

    /// Call in the transaction that records events up to the id `highest`. Returns `None` if the epoch is over.
    pub async fn begin_recording(
        &self,
        session: &mut D::Session,
        epoch: i64,
        highest: Option<i64>,
    ) -> Result<Option<Recording<D>>> {
        let Some(seen) = self.check(session, epoch).await? else { return Ok(None) };
        // An id inserted by hand must not look like a generator that went back.
        let limit = if seen.generated == NO_ID { i64::MAX } else { seen.generated };
        let Some(id) = highest.map(|id| id.min(limit)).filter(|id| *id > seen.recorded) else {
            return Ok(Some(Recording { update: None, seen }));
        };
        let fingerprint = self.read_fingerprint(session, id).await?;
        let update = Some(self.tracked.raise_recorded_id(epoch, id, fingerprint.as_deref()));
        Ok(Some(Recording { update, seen: LocalState { recorded: id, highest: id, ..seen } }))
    }

    /// Call once the transaction has committed.
    pub fn finish_recording(&self, recording: Recording<D>) {
        self.tracked.local.advance(recording.seen);
    }

    async fn load_local_state(&self) -> Result<()> {
        let mut epochs = self.list().await?;
        if epochs.is_empty() {
            self.insert_first(false).await?;
            epochs = self.list().await?;
        }
        let first = epochs.first().ok_or_else(|| Error::unavailable("the first epoch was not stored"))?;
        let cell = &self.tracked.local;
        let Some((mut state, last_read)) = cell.open(&self.tracked.name, first.began_at) else { return Ok(()) };
        if let Some(LastRead { id, fingerprint }) = last_read.as_ref().filter(|last| last.id > state.recorded)
            && self.has_later_row(&mut self.session(Access::SingleRead).await?, *id, fingerprint).await?
        {
            // The row may have been sent. Counting it as recorded shows that the database is behind.
            state.recorded = *id;
        }
        cell.resume(state, last_read);
        Ok(())
    }

    /// Returns the number of the latest epoch, if it is current.
    async fn join_latest(&self) -> Result<Option<i64>> {
        let cell = &self.tracked.local;
        let mut session = self.session(Access::SingleRead).await?;
        let seen = cell.get();
        let Some(now) = self.observe(&mut session).await?.filter(|now| self.tracked.is_current(now, seen)) else {
            return Ok(None);
        };
        if seen.is_some_and(|seen| seen.epoch == now.latest.number) {
            cell.advance(now.local_state());
        } else {
            cell.replace(now.local_state());
        }
        cell.set_identity(now.identity);
        Ok(Some(now.latest.number))
    }
}

#[async_trait]
impl<D: Driver> Epochs for SqlEpochs<D> {
    async fn begin_first(&self) -> Result<()> {
        self.load_local_state().await?;
        self.join_latest().await.map(drop)
    }

    async fn begin_as_successor(&self) -> Result<()> {
        if self.list().await?.is_empty() { self.insert_first(true).await } else { self.interrupt().await }
    }

    async fn enter(&self) -> Result<i64> {
        let cell = &self.tracked.local;
        if cell.get().is_some()
            && let Some(epoch) = self.join_latest().await?
        {
            return Ok(epoch);
        }
        let _entering = cell.entry_lock.lock().await;
        self.load_local_state().await?;
        if let Some(epoch) = self.join_latest().await? {
            return Ok(epoch);
        }
        Box::pin(self.begin_next()).await?;
        self.join_latest().await?.ok_or_else(|| Error::unavailable("the server changed again as a new epoch began"))
    }

    async fn confirm(&self, epoch: i64, read_through: Option<i64>) -> Result<bool> {
        let cell = &self.tracked.local;
        if read_through.is_none() && cell.epoch_confirmed_within(IDLE_INTERVAL) == Some(epoch) {
            return Ok(true);
        }
        let mut session = self.session(Access::SingleRead).await?;
        let Some(seen) = self.check(&mut session, epoch).await? else { return Ok(false) };
        if let Some(id) = read_through.filter(|id| cell.wants_read(*id))
            && let Some(fingerprint) = self.read_fingerprint(&mut session, id).await?
        {
            cell.record_read(epoch, LastRead { id, fingerprint });
        }
        cell.advance(LocalState { highest: seen.highest.max(read_through.unwrap_or(NO_ID)), ..seen });
        Ok(true)
    }

    async fn list(&self) -> Result<Vec<Epoch>> {
        self.tracked.list_epochs().fetch(&mut self.session(Access::SingleRead).await?).await
    }
}
