//! `Epochs` for any driver: whether the current epoch still holds. `transition` begins the next.

mod fingerprint;
mod local_state;
mod renumbering;
mod transition;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::events::TableSql;
use super::{SqlStore, integer};
use crate::db::sql::{Dialect, Driver, Probe, Query, Session, Workload, qualified, quote};
use crate::db::{Access, Deadline};
use crate::error::{Error, Result};
use crate::model::catalog::{GeneratedIds, Table};
use crate::model::relay::Assigner;
use crate::model::system_tables::EPOCHS;
use crate::store::{Divergence, Epoch, Epochs, Millis, NO_ID, Queue};
use crate::value::{Kind, Row, Value};
use fingerprint::Fingerprint;
use local_state::{LastRead, LocalState, LocalStateCell};

pub use local_state::LocalStates;

/// How often an idle table's epoch is checked.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);

/// A table whose ids must not be given out twice.
pub struct Series<D> {
    /// What its epochs are stored under.
    name: String,
    /// The store of epochs, quoted.
    epochs: String,
    /// The store of epochs as a table to probe. Only its schema and name are set.
    store: Table,
    table: Table,
    id_column: String,
    role: Role<D>,
    /// Whether the database gives out its ids, in rising order.
    has_generator: bool,
    /// An expression over `t` for when the database stored a row.
    stored_at: Option<String>,
    /// `None` unless the database gives out the ids of events.
    fingerprint: Option<Fingerprint>,
    checkpoint: Arc<LocalStateCell>,
}

enum Role<D> {
    /// Its ids are moved, and so are the rows that were given old ones.
    Outbox(TableSql<D>),
    /// Its ids are the application's, and stay.
    Relay(TableSql<D>),
    /// Its ids are moved. Nothing else writes to it.
    ChangeSets,
}

/// The present state of the server, of the table, and of its latest epoch.
struct Observation {
    identity: Identity,
    started_at: Option<Millis>,
    generated: Option<i64>,
    /// Another row has the recorded id.
    has_reused_id: bool,
    now: Millis,
    latest: Latest,
}

/// A restore makes the store of epochs anew along with the table. A migration or a truncation leaves it alone.
#[derive(Clone)]
struct Identity {
    server: String,
    store: String,
    table: String,
}

impl Identity {
    /// The row begins with `SqlEpochs::identity`.
    fn of(row: &Row) -> Self {
        Self { server: text_at(row, 0), store: text_at(row, 1), table: text_at(row, 2) }
    }

    /// One copy of the database, in one run of its server.
    fn run(&self) -> String {
        self.on(&self.server)
    }

    fn on(&self, server: &str) -> String {
        format!("{server}/{}", self.store)
    }
}

struct Latest {
    number: i64,
    server: String,
    origin: String,
    table: String,
    id_column: String,
    /// The highest id of which a delivery has been recorded, and when that was.
    recorded: i64,
    recorded_at: Millis,
    /// Of the row with that id.
    fingerprint: Option<String>,
    is_blocked: bool,
}

impl Observation {
    /// The generator gives out ids of which deliveries have been recorded, as after `TRUNCATE … RESTART IDENTITY`.
    fn has_restarted_ids(&self) -> bool {
        self.has_reused_id || self.generated.is_some_and(|generated| generated < self.latest.recorded)
    }

    /// `seen` must be from before this observation.
    fn is_behind(&self, seen: &LocalState) -> bool {
        // An id that was chosen by hand can be above the generator, and ids that were never used may be taken back.
        let has_lower_ids = self.generated.is_some_and(|generated| generated < seen.generated.min(seen.highest));
        self.latest.number < seen.epoch
            || self.latest.number == seen.epoch && (self.latest.recorded < seen.recorded || has_lower_ids)
    }

    fn checkpoint(&self) -> LocalState {
        let Latest { number: epoch, recorded, .. } = self.latest;
        LocalState { epoch, highest: recorded, generated: self.generated.unwrap_or(NO_ID), recorded, at: self.now }
    }
}

impl<D: Dialect> Series<D> {
    pub fn of_queue(queue: Queue, checkpoints: &LocalStates) -> Self {
        let (table, home, sql, created_at, has_generator) = match queue {
            Queue::Outbox(table) => {
                let has_generator = table.generated_ids != GeneratedIds::Reused;
                (table, &table.schema, TableSql::of_outbox(table), table.column_named("created_at"), has_generator)
            }
            Queue::Relay(polled) => {
                let created_at = polled.relay.time.map(|column| &polled.table.columns[column]);
                let has_generator = super::relay::assigner(polled) == Some(Assigner::Sequence);
                (&polled.table, &polled.system_schema, TableSql::of_relay(polled), created_at, has_generator)
            }
        };
        let fingerprint = match (created_at, queue) {
            _ if !has_generator => None,
            (Some(column), _) if column.has_default => Some(Fingerprint::CreationTime(column.clone().into())),
            (_, Queue::Relay(polled)) => {
                Some(Fingerprint::Content(table.columns_at(&polled.relay.columns()).into_iter().cloned().collect()))
            }
            (_, Queue::Outbox(_)) => None,
        };
        Self {
            name: sql.name.clone(),
            epochs: D::table(home, EPOCHS.name),
            store: store_in(home),
            fingerprint,
            table: table.clone(),
            id_column: sql.id_column.clone(),
            has_generator,
            // A time without a zone, or from the application's clock, cannot be compared with the server's.
            stored_at: created_at.filter(|it| it.kind == Kind::TimestampTz && it.has_default).map(qualified),
            checkpoint: checkpoints.of(&format!("{home}.{}", sql.name)),
            role: if matches!(queue, Queue::Outbox(_)) { Role::Outbox(sql) } else { Role::Relay(sql) },
        }
    }

    pub fn of_change_sets(sets: &Table, checkpoints: &LocalStates) -> Self {
        Self {
            name: sets.name.clone(),
            epochs: D::table(&sets.schema, EPOCHS.name),
            store: store_in(&sets.schema),
            fingerprint: None,
            table: sets.clone(),
            id_column: "id".into(),
            role: Role::ChangeSets,
            has_generator: sets.generated_ids != GeneratedIds::Reused,
            stored_at: None,
            checkpoint: checkpoints.of(&sets.full_name()),
        }
    }

    fn sql(&self) -> Option<&TableSql<D>> {
        match &self.role {
            Role::Outbox(sql) | Role::Relay(sql) => Some(sql),
            Role::ChangeSets => None,
        }
    }

    fn quoted_table(&self) -> String {
        D::table(&self.table.schema, &self.table.name)
    }

    fn id(&self) -> String {
        format!("t.{}", quote(&self.id_column))
    }

    /// The condition that a row of the store of epochs is one of this table's.
    fn is_own(&self) -> String {
        format!("name = {}", D::literal(&self.name))
    }

    fn has_gone_back(&self, now: &Observation, seen: Option<LocalState>) -> bool {
        now.latest.is_blocked || now.has_restarted_ids() || seen.is_some_and(|seen| now.is_behind(&seen))
    }

    fn is_current(&self, now: &Observation, seen: Option<LocalState>) -> bool {
        let Latest { server, table, id_column, .. } = &now.latest;
        [server, table, id_column] == [&now.identity.run(), &now.identity.table, &self.id_column]
            && !self.has_gone_back(now, seen)
    }
}

fn store_in(schema: &str) -> Table {
    Table { schema: schema.to_owned(), name: EPOCHS.name.to_owned(), ..Table::default() }
}

pub struct SqlEpochs<'a, D> {
    pub database: &'a SqlStore<D>,
    pub series: &'a Series<D>,
}

pub struct Recording<D: Dialect> {
    /// Raises the epoch's highest recorded id. A database that goes back takes that with it, which shows whatever
    /// else has been written since.
    pub mark: Option<Query<D>>,
    seen: LocalState,
}

pub struct TableEpochs<D> {
    pub database: Arc<SqlStore<D>>,
    pub series: Series<D>,
}

impl<D> TableEpochs<D> {
    fn borrowed(&self) -> SqlEpochs<'_, D> {
        SqlEpochs { database: &self.database, series: &self.series }
    }
}

impl<D: Driver> SqlEpochs<'_, D> {
    async fn session(&self, access: Access) -> Result<D::Session> {
        self.database.driver().session(access, Workload::Delivery, Deadline::distant()).await
    }

    fn probe(&self, session: &D::Session) -> Probe {
        let Series { table, id_column, has_generator, .. } = self.series;
        self.database.driver().probe(session, table, has_generator.then_some(id_column))
    }

    /// The select list of an `Identity`.
    fn identity(&self, session: &D::Session) -> String {
        let Probe { server, table, .. } = self.probe(session);
        format!("{server}, {}, {table}", self.database.driver().probe(session, &self.series.store, None).table)
    }

    /// `None` if the table has no epoch yet. It fails while the role may miss rows of the table.
    async fn observe(&self, session: &mut D::Session) -> Result<Option<Observation>> {
        let Probe { started_at: started, last_id: generated, row_security_fix: row_security, .. } = self.probe(session);
        let series = self.series;
        // Nothing has been sent since the ids started again, so only a pending row can be a new one.
        let is_pending = series.sql().filter(|_| series.fingerprint.is_some()).map_or("NULL".into(), |sql| {
            let TableSql { by_id, id, is_pending, .. } = sql;
            format!("({})", D::select_first(1, &format!("1 FROM {by_id} WHERE {id} = e.recorded_id AND {is_pending}")))
        });
        let text = format!(
            "SELECT {identity}, {started}, {generated}, {now}, e.epoch, e.server, e.origin, e.table_id, e.id_column, \
             e.recorded_id, e.recorded_ms, e.fingerprint, e.error, {is_pending}, {row_security} FROM {epochs} e \
             WHERE {is_own} AND e.epoch = (SELECT max(epoch) FROM {epochs} WHERE {is_own})",
            identity = self.identity(session),
            now = D::NOW_MILLIS,
            epochs = series.epochs,
            is_own = series.is_own(),
        );
        let t = || Kind::Text;
        let n = || Kind::BigInt;
        let kinds = vec![t(), t(), t(), n(), n(), n(), n(), t(), t(), t(), t(), n(), n(), t(), t(), n(), t()];
        let Some(row) = session.query(Query::new(text, Vec::new(), kinds)).await?.pop() else { return Ok(None) };
        if let Some(fix) = row[16].as_text().filter(|_| series.sql().is_some()) {
            return Err(Error::denied(format!("row security may hide rows of `{}`: {fix}", series.table.full_name())));
        }
        let mut now = Observation {
            identity: Identity::of(&row),
            started_at: row[3].as_int(),
            generated: row[4].as_int(),
            has_reused_id: false,
            now: integer(&row[5]),
            latest: Latest {
                number: integer(&row[6]),
                server: text_at(&row, 7),
                origin: text_at(&row, 8),
                table: text_at(&row, 9),
                id_column: text_at(&row, 10),
                recorded: integer(&row[11]),
                recorded_at: integer(&row[12]),
                fingerprint: row[13].clone().into_text(),
                is_blocked: row[14] != Value::Null,
            },
        };
        if row[15] != Value::Null && now.latest.id_column == series.id_column {
            now.has_reused_id = self.has_reused_recorded_id(session, &now).await?;
        }
        Ok(Some(now))
    }

    /// `None` if the epoch is over.
    async fn check(&self, session: &mut D::Session, epoch: i64) -> Result<Option<LocalState>> {
        let seen = self.series.checkpoint.get();
        let now = self.observe(session).await?;
        let now = now.filter(|now| now.latest.number == epoch && self.series.is_current(now, seen));
        if now.is_none() {
            self.series.checkpoint.expire();
        }
        Ok(now.map(|now| now.checkpoint()))
    }

    /// For the transaction that records events up to the id `highest`. `None` if the epoch is over.
    pub async fn begin_recording(
        &self,
        session: &mut D::Session,
        epoch: i64,
        highest: Option<i64>,
    ) -> Result<Option<Recording<D>>> {
        let Some(seen) = self.check(session, epoch).await? else { return Ok(None) };
        // An id that was chosen by hand must not look like a generator that went back.
        let limit = if seen.generated == NO_ID { i64::MAX } else { seen.generated };
        let Some(id) = highest.map(|id| id.min(limit)).filter(|id| *id > seen.recorded) else {
            return Ok(Some(Recording { mark: None, seen }));
        };
        let fingerprint = self.read_fingerprint(session, id).await?;
        let mut params = Vec::new();
        let [epoch, recorded] = [epoch, id].map(|number| D::integer(&mut params, number));
        let fingerprint = fingerprint.map_or("NULL".into(), |text| D::text(&mut params, &text));
        let text = format!(
            "UPDATE {} SET recorded_id = {recorded}, recorded_ms = {}, fingerprint = {fingerprint} \
             WHERE {} AND epoch = {epoch} AND recorded_id < {recorded}",
            self.series.epochs,
            D::NOW_MILLIS,
            self.series.is_own(),
        );
        Ok(Some(Recording {
            mark: Some(Query::command(text, params)),
            seen: LocalState { recorded: id, highest: id, ..seen },
        }))
    }

    /// Call once the transaction has committed.
    pub fn finish_recording(&self, recording: Recording<D>) {
        self.series.checkpoint.advance(recording.seen);
    }

    async fn load_checkpoint(&self) -> Result<()> {
        let mut epochs = self.list().await?;
        if epochs.is_empty() {
            self.insert_first(false).await?;
            epochs = self.list().await?;
        }
        let first = epochs.first().ok_or_else(|| Error::unavailable("the first epoch was not stored"))?;
        let cell = &self.series.checkpoint;
        let Some((mut checkpoint, last_read)) = cell.open(&self.series.name, first.began_at) else { return Ok(()) };
        if let Some(LastRead { id, fingerprint }) = last_read.as_ref().filter(|last| last.id > checkpoint.recorded)
            && self.has_later_row(&mut self.session(Access::SingleRead).await?, *id, fingerprint).await?
        {
            // The row may have been sent. Counting it as recorded shows that the database is behind.
            checkpoint.recorded = *id;
        }
        cell.resume(checkpoint, last_read);
        Ok(())
    }

    /// The number of the latest epoch, if that is current.
    async fn join_latest(&self) -> Result<Option<i64>> {
        let cell = &self.series.checkpoint;
        let mut session = self.session(Access::SingleRead).await?;
        let seen = cell.get();
        let Some(now) = self.observe(&mut session).await?.filter(|now| self.series.is_current(now, seen)) else {
            return Ok(None);
        };
        if seen.is_some_and(|seen| seen.epoch == now.latest.number) {
            cell.advance(now.checkpoint());
        } else {
            cell.replace(now.checkpoint());
        }
        cell.note_identity(now.identity);
        Ok(Some(now.latest.number))
    }

    pub async fn enter(&self) -> Result<i64> {
        let cell = &self.series.checkpoint;
        if cell.get().is_some()
            && let Some(epoch) = self.join_latest().await?
        {
            return Ok(epoch);
        }
        let _entering = cell.entering.lock().await;
        self.load_checkpoint().await?;
        if let Some(epoch) = self.join_latest().await? {
            return Ok(epoch);
        }
        Box::pin(self.begin_next()).await?;
        self.join_latest().await?.ok_or_else(|| Error::unavailable("the server changed again as a new epoch began"))
    }

    async fn list(&self) -> Result<Vec<Epoch>> {
        let text = format!(
            "SELECT epoch, began_ms, after_id, max_id, lost_id, diverged, error FROM {} WHERE {} ORDER BY epoch",
            self.series.epochs,
            self.series.is_own(),
        );
        let kinds = [vec![Kind::BigInt; 5], vec![Kind::Bool, Kind::Text]].concat();
        let rows = self.session(Access::SingleRead).await?.query(Query::new(text, Vec::new(), kinds)).await?;
        let epoch = |row: &Row| Epoch {
            number: integer(&row[0]),
            began_at: integer(&row[1]),
            after_id: integer(&row[2]),
            max_id: integer(&row[3]),
            divergence: (row[5] == Value::Bool(true))
                .then(|| row[4].as_int().map_or(Divergence::Possible, Divergence::LostThrough)),
            error: row[6].clone().into_text(),
        };
        Ok(rows.iter().map(epoch).collect())
    }
}

fn text_at(row: &Row, at: usize) -> String {
    row[at].clone().into_text().unwrap_or_default()
}

#[async_trait]
impl<D: Driver> Epochs for TableEpochs<D> {
    async fn begin_first(&self) -> Result<()> {
        self.borrowed().load_checkpoint().await?;
        self.borrowed().join_latest().await.map(drop)
    }

    async fn begin_as_successor(&self) -> Result<()> {
        if self.list().await?.is_empty() {
            self.borrowed().insert_first(true).await
        } else {
            self.borrowed().interrupt().await
        }
    }

    async fn enter(&self) -> Result<i64> {
        self.borrowed().enter().await
    }

    async fn confirm(&self, epoch: i64, read_through: Option<i64>) -> Result<bool> {
        let cell = &self.series.checkpoint;
        if read_through.is_none() && cell.epoch_confirmed_within(IDLE_INTERVAL) == Some(epoch) {
            return Ok(true);
        }
        let mut session = self.borrowed().session(Access::SingleRead).await?;
        let Some(seen) = self.borrowed().check(&mut session, epoch).await? else { return Ok(false) };
        if let Some(id) = read_through.filter(|id| cell.wants_read(*id))
            && let Some(fingerprint) = self.borrowed().read_fingerprint(&mut session, id).await?
        {
            cell.note_read(epoch, LastRead { id, fingerprint });
        }
        cell.advance(LocalState { highest: seen.highest.max(read_through.unwrap_or(NO_ID)), ..seen });
        Ok(true)
    }

    async fn list(&self) -> Result<Vec<Epoch>> {
        self.borrowed().list().await
    }
}
