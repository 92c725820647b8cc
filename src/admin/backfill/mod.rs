//! The operator's side of backfills: requesting, cancelling and watching them. `outbox` does the work for the tables
//! that the API captures, with `access` and `keyset`. See `source::backfill` for the whole.

mod access;
mod keyset;
mod outbox;

use serde::Serialize;

use crate::db::{Access, Deadline, Filter, Page, Select, SqlCondition};
use crate::error::{Code, Error, Result, excerpt};
use crate::model::Table;
use crate::problem::suggest;
use crate::source::{SourceKind, Sources};
use crate::store::{Backfill, BackfillPhase, Backfills};
use keyset::KeyScan;

pub use outbox::OutboxBackfills;

#[derive(Serialize)]
pub struct BackfillStatus {
    pub sink: String,
    pub table: String,
    pub phase: BackfillPhase,
    /// How many rows have been read.
    pub rows: u64,
    pub estimated_rows: Option<u64>,
    pub waits_for: Option<String>,
    pub dead: u64,
    pub error: Option<String>,
}

impl From<Backfill> for BackfillStatus {
    fn from(Backfill { sink, table, phase, rows, estimated_rows, waits_for, dead, error, .. }: Backfill) -> Self {
        let estimated_rows = estimated_rows.filter(|estimate| *estimate >= rows.max(1));
        Self { sink, table, phase, rows, estimated_rows, waits_for, dead: dead.count, error }
    }
}

/// Returns the backfills that are running or have failed.
pub(super) async fn statuses(sources: &Sources) -> Result<Vec<BackfillStatus>> {
    let settings = &sources.settings;
    let mut statuses = Vec::new();
    for (store, is_logged) in [(&settings.backfills.outbox, false), (&settings.backfills.log, true)] {
        let Some(store) = store else { continue };
        let is_shown = |backfill: &Backfill| {
            settings.backfilled_table(backfill).is_some_and(|table| table.logged().is_some() == is_logged)
                && (backfill.is_running() || backfill.phase == BackfillPhase::Failed)
        };
        statuses.extend(store.all().await?.into_iter().filter(is_shown).map(BackfillStatus::from));
    }
    statuses.sort_by(|a, b| (&a.sink, &a.table).cmp(&(&b.sink, &b.table)));
    Ok(statuses)
}

/// The backfills of some tables to one sink.
pub struct SinkBackfills<'a> {
    sources: &'a Sources,
    pub sink: &'a str,
    tables: Vec<(&'a Table, &'a Backfills)>,
}

impl<'a> SinkBackfills<'a> {
    /// Without a `table`, selects all that the sink subscribes to.
    pub fn find(sources: &'a Sources, sink: &str, table: Option<&str>) -> Result<Self> {
        let settings = &sources.settings;
        let mut names = settings.config.sinks.iter().map(|sink| &*sink.name);
        let hint = suggest(sink, names.clone());
        let unknown = || Error::new(Code::NotFound, format!("there is no sink `{}`: {hint}", excerpt(sink)));
        let sink = names.find(|name| name.eq_ignore_ascii_case(sink.trim())).ok_or_else(unknown)?;
        let mut tables = sources.backfillable_tables(sink);
        if let Some(name) = table.map(str::trim) {
            let named = settings.model.find_table(name);
            let hint = match named {
                Some(table) if table.relay.is_some() => "its rows are relayed: use `afterword events replay`".into(),
                Some(table) if table.events.is_none() => "it has no `emit-events`".into(),
                Some(_) => "the sink gets none of its rows".into(),
                None => {
                    let full_name = format!("{}.{name}", settings.model.default_schema);
                    suggest(&full_name, tables.iter().map(|table| &*table.aggregate))
                }
            };
            tables.retain(|table| named.is_some_and(|named| named.id == table.id));
            if tables.is_empty() {
                return Err(Error::bad_input(format!("`{}` cannot be backfilled to `{sink}`: {hint}", excerpt(name))));
            }
        } else if tables.is_empty() {
            return Err(Error::bad_input(format!("`{sink}` subscribes to no table that can be backfilled")));
        }
        let tables = tables.into_iter().map(|table| Ok((table, settings.backfills_of(table)?)));
        Ok(Self { sources, sink, tables: tables.collect::<Result<_>>()? })
    }

    /// Has the database parse the condition for the table, without reading a row.
    async fn check_condition(&self, table: &Table, condition: &SqlCondition) -> Result<()> {
        let filter = Filter::All(vec![Filter::Any(Vec::new()), Filter::Sql(condition.clone())]);
        let select = Select { page: Some(Page { limit: 1, offset: 0 }), ..Select::filtered(table, &filter, &[]) };
        let database = self.sources.settings.store.database();
        let mut reading = database.begin(Access::ConsistentRead, Deadline::distant()).await?;
        let found = reading.select(&select).await;
        reading.rollback().await;
        let refusal = |error| Error::bad_input(format!("`--where` is no condition on `{}`: {error}", table.aggregate));
        found.map(drop).map_err(refusal)
    }

    /// Stores a request for each table, and returns them. One that is already running with the same condition goes on,
    /// unless it only waits for its dead letters.
    pub async fn request(&self, condition: Option<&str>) -> Result<Vec<Backfill>> {
        let settings = &self.sources.settings;
        let parse = |text| SqlCondition::parse(text, settings.model.engine);
        let refusal = |error| Error::bad_input(format!("`--where` cannot be used: {error}"));
        let condition = condition.map(parse).transpose().map_err(refusal)?;
        let text = condition.clone().map(SqlCondition::into_text);
        let decide = |new: &Backfill, stored: Option<&Backfill>| match stored {
            Some(stored) if stored.is_running() && stored.condition != text => Err(Error::new(
                Code::Conflict,
                format!("another backfill of `{}` to this sink is running: wait, or end it with `--cancel`", new.table),
            )),
            Some(stored) if stored.is_running() && stored.dead.count == 0 => Ok(None),
            _ => {
                let fingerprint = stored.and_then(|stored| stored.fingerprint);
                Ok(Some(Backfill { condition: text.clone(), fingerprint, ..new.clone() }))
            }
        };
        // Nothing is stored unless every table passes.
        for &(table, store) in &self.tables {
            if let Some(cause) = &table.denial {
                return Err(Error::denied(format!("`{}` is denied: {cause}", table.aggregate)));
            }
            if table.logged().is_none() {
                KeyScan::new(&settings.model, table)?;
                access::check(settings.store.database(), settings.model.engine, table).await?;
            }
            if let Some(condition) = &condition {
                self.check_condition(table, condition).await?;
            }
            let new = settings.new_backfill(self.sink, table);
            decide(&new, store.latest(&new).await?.as_ref())?;
        }
        let mut requested = Vec::new();
        for &(table, store) in &self.tables {
            let new = settings.new_backfill(self.sink, table);
            requested.extend(store.replace(&new, |stored| decide(&new, stored)).await?);
        }
        Ok(requested)
    }

    /// Ends the backfills that are running or have failed, and returns them. Their sink and table need not be configured
    /// any more. Events that have been read are still sent.
    pub async fn cancel(sources: &Sources, sink: &str, table: Option<&str>) -> Result<Vec<Backfill>> {
        let settings = &sources.settings;
        let has_name = |stored: &str, name: &str| match settings.model.find_table(name) {
            Some(table) => table.all_names().any(|it| it == stored),
            None => stored == name || stored == format!("{}.{name}", settings.model.default_schema),
        };
        let is_open = |it: &&Backfill| it.is_running() || it.phase == BackfillPhase::Failed;
        let is_meant = |it: &&Backfill| {
            settings.owns(it)
                && it.sink.eq_ignore_ascii_case(sink.trim())
                && table.is_none_or(|name| has_name(&it.table, name.trim()))
        };
        let cancelled = |it: &Backfill| Backfill { phase: BackfillPhase::Cancelled, error: None, ..it.clone() };
        let mut ended = Vec::new();
        for store in [&settings.backfills.outbox, &settings.backfills.log].into_iter().flatten() {
            for backfill in store.all().await?.iter().filter(is_open).filter(is_meant) {
                ended.extend(store.replace(backfill, |stored| Ok(stored.filter(is_open).map(cancelled))).await?);
            }
        }
        Ok(ended)
    }

    /// Returns why the sink is retrying an event, if it is.
    pub async fn sink_error(&self) -> Result<Option<String>> {
        for events in self.sources.event_tables().filter(|events| events.kind != SourceKind::Relay) {
            let Some(scope) = events.sinks.iter().find(|scope| scope.name == self.sink) else { continue };
            if let Some(error) = events.stores.admin.backlog(scope.id, None).await?.error {
                return Ok(Some(error));
            }
        }
        Ok(None)
    }

    /// Returns the stored backfill of the same table, which may be a later request.
    pub async fn latest(&self, backfill: &Backfill) -> Result<Option<Backfill>> {
        match self.tables.iter().find(|(table, _)| table.aggregate == backfill.table) {
            Some((_, store)) => store.latest(backfill).await,
            None => Ok(None),
        }
    }

    /// Returns whether a running instance serves the sink, and whether the sink is paused.
    pub async fn presence(&self) -> Result<(bool, bool)> {
        let (mut is_served, mut is_paused) = (false, false);
        for events in self.sources.event_tables().filter(|events| events.kind != SourceKind::Relay) {
            let Some(scope) = events.sinks.iter().find(|scope| scope.name == self.sink) else { continue };
            let presence = events.stores.registry.sink_presence().await?;
            is_served |= presence.iter().any(|it| it.sink == scope.id && it.is_served);
            is_paused |= events.stores.admin.sinks().await?.iter().any(|it| it.id == scope.id && it.pause.is_some());
        }
        Ok((is_served, is_paused))
    }
}
