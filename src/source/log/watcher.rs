//! A background task of the leader that polls the catalog. It keeps the captured tables published with the replica
//! identity that they need, reports partition changes to the reader, and warns when too much log is retained or a table
//! is left out.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use tokio::sync::mpsc;

use super::LogCapture;
use super::partitions::PartitionReport;
use super::preflight::unpublished_op;
use super::protocol::{Log, PartitionQuery, PositionTracking, Slots};
use super::publishing::ready_tables;
use super::replica_identity::{self, MissingOldRows};
use super::session::Session;
use crate::db::privileges::{Existence, explain_left_out};
use crate::error::{Code, Result};
use crate::event::Op;
use crate::model::Model;
use crate::model::catalog::Table;
use crate::problem::without_controls;
use crate::source::CaptureSettings;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_mins(1);
/// The session ends after this many failed connections in a row. A server that is shutting down refuses connections,
/// but waits until all of its log is confirmed or the reader disconnects.
const MAX_FAILED_CONNECTIONS: u32 = 3;
/// Beyond this many, a table that is left out may be reported again.
const MAX_CHECKED_TABLES: usize = 10_000;

/// Short, because the application's queries queue behind each wait for a table lock, and the next poll retries.
const LOCK_TIMEOUT: Duration = Duration::from_millis(100);

pub struct WatcherReport {
    pub publication: PublicationReport,
    pub partitions: Vec<PartitionReport>,
}

pub struct PublicationReport {
    /// For each captured table that exists, its `TableRecord::publication_id`, or why it is not published.
    pub tables: Vec<(String, Result<i64, String>)>,
    /// Describes a table that lacks required old rows, with the suggested fix.
    pub missing_old_rows: Option<String>,
}

pub async fn run(session: Arc<Session>, reports: mpsc::Sender<WatcherReport>) {
    let source = &*session.capture.source;
    let mut reloads = session.reloads.clone();
    let mut warned_at = None::<Instant>;
    // Counting starts only once the server has answered, so that one outage ends only one session.
    let mut failures = None;
    let mut failed_poll = None;
    let mut checked_tables = HashSet::new();
    loop {
        let operation = failed_poll.take().unwrap_or_else(|| session.task.begin("query the publication"));
        let settings = reloads.borrow_and_update().clone();
        let found = async {
            Ok(WatcherReport {
                publication: poll_publication(source, &settings).await?,
                partitions: poll_partitions(&session, &settings.model).await?,
            })
        };
        let found: Result<WatcherReport> = found.await;
        let is_unavailable = found.as_ref().is_err_and(|error| error.code == Code::Unavailable);
        failures = if is_unavailable { failures.map(|count| count + 1) } else { Some(0) };
        match found {
            Ok(report) => {
                drop(operation);
                _ = reports.try_send(report);
            }
            Err(error) if failures == Some(MAX_FAILED_CONNECTIONS) => return session.end(error),
            Err(error) => {
                tracing::warn!(cause = error.to_string(), "cannot look at the publication");
                operation.record_failure(error);
                failed_poll = Some(operation);
            }
        }
        if let Err(error) = warn_of_hidden_tables(source, &settings, &mut checked_tables).await {
            tracing::warn!(cause = error.to_string(), "cannot tell whether a table is left out");
        }
        let retained = retained_bytes(&session.capture).await.ok().flatten().unwrap_or(0);
        if retained > settings.config.log.warn_lag && warned_at.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL) {
            tracing::warn!(retained = ByteSize(retained).to_string(), "the slot retains more log than `warn-lag`");
            warned_at = Some(Instant::now());
        }
        tokio::select! {
            Ok(()) = reloads.changed() => {}
            () = tokio::time::sleep(POLL_INTERVAL) => {}
        }
    }
}

/// Warns once of each table that a wildcard would capture, and that only the log shows, since the role may not use it.
async fn warn_of_hidden_tables(
    source: &dyn Log,
    settings: &CaptureSettings,
    checked: &mut HashSet<(String, String)>,
) -> Result<()> {
    let privileges = settings.store.database().privileges();
    for names in source.take_skipped_tables() {
        let table = Table::unlisted(&names.0, &names.1);
        if checked.contains(&names) || !settings.model.would_log_unlisted(&settings.rules, &table) {
            continue;
        }
        // The table may just be newer than the model.
        if !matches!(privileges.find_unlisted(&table.schema, &table.name).await?, Existence::Absent) {
            let (message, hint) = explain_left_out(privileges, &[&table]).await?;
            tracing::warn!("{}", without_controls(&format!("{message}: {hint}")));
        }
        if checked.len() == MAX_CHECKED_TABLES {
            checked.clear();
        }
        checked.insert(names);
    }
    Ok(())
}

/// Polls the partitions of the captured tables, except of relay tables, whose deletes produce no events.
async fn poll_partitions(session: &Session, model: &Model) -> Result<Vec<PartitionReport>> {
    let checkpoint = session.checkpoint.subscribe().wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
    let checkpoint = checkpoint.unwrap_or_default();
    let mut names = Vec::new();
    let mut queries = Vec::new();
    for table in model.logged_tables().filter(|table| table.relay.is_none()) {
        let known = checkpoint.partitions.get(&table.aggregate);
        names.push((table.aggregate.clone(), known.map(|it| it.known.clone())));
        queries.push(PartitionQuery {
            table,
            known: known.map(|it| &*it.known),
            oldest_txid: checkpoint.tables.get(&table.aggregate).and_then(|record| record.oldest_txid),
            may_be_stale: known.is_some_and(|it| it.may_be_stale()),
        });
    }
    let results = session.capture.source.partitions(&queries, checkpoint.binlog_position.as_ref()).await?;
    let polled = names.into_iter().zip(results).filter_map(|(name, result)| Some((name, result?)));
    Ok(polled.map(|((table, compared_with), result)| PartitionReport { table, compared_with, result }).collect())
}

async fn retained_bytes(capture: &LogCapture) -> Result<Option<u64>> {
    match capture.source.position_tracking() {
        PositionTracking::Slots(slots) => Ok(slots.slot().await?.map(|slot| slot.retained_bytes)),
        PositionTracking::BinlogPositions(binlog) => {
            match capture.checkpoint().await?.and_then(|it| it.binlog_position) {
                Some(position) => binlog.bytes_after(&position).await.map(Some),
                None => Ok(None),
            }
        }
    }
}

/// Publishes any captured table that is missing from the publication, and reports each table's status.
async fn poll_publication(source: &dyn Log, settings: &CaptureSettings) -> Result<PublicationReport> {
    let model = &settings.model;
    let PositionTracking::Slots(slots) = source.position_tracking() else {
        let tables = model.logged_tables().map(|table| (table.aggregate.clone(), Ok(1))).collect();
        return Ok(PublicationReport { tables, missing_old_rows: None });
    };
    let captured: Vec<&Table> = model.logged_tables().map(|table| &**table).collect();
    let found = slots.publication_entry_ids(&captured).await?;
    let unready = set_identities(slots, model, &found).await?;
    let missing_old_rows = unready.first().map(|it| format!("{}: {}", it.describe(), it.suggested_fix()));
    let all = found.into_iter().collect::<Option<Vec<_>>>();
    if let Some((all, ops)) = all.zip(slots.published_ops().await?) {
        let tables = model.logged_tables().zip(all).map(|(table, id)| {
            let why = |op: Op| format!("the publication leaves out each {}: see `afterword check`", op.as_str());
            (table.aggregate.clone(), unpublished_op(table, &ops).map(why).map_or(Ok(id), Err))
        });
        return Ok(PublicationReport { tables: tables.collect(), missing_old_rows });
    }
    let ready = ready_tables(model, &unready);
    let inspection = source.inspect(&ready).await?;
    let refusal = match inspection.missing_privilege {
        // Recreating it would not help: the slot cannot be read past a time when there was no publication.
        _ if !inspection.has_publication => {
            Some("the publication is gone, which takes `afterword log reset`".to_owned())
        }
        Some(refusal) => Some(refusal.to_owned()),
        None => slots.run_ddl(&inspection.statements).await.err().map(|error| error.to_string()),
    };
    let names = ready.iter().map(|table| table.full_name());
    let found =
        names.zip(slots.publication_entry_ids(&ready).await?).zip(inspection.tables).filter(|(_, log)| !log.is_missing);
    let why = |log: super::protocol::TableInspection| match log.error {
        Some(error) => format!("{}; {}", error.message, error.hint),
        None => format!(
            "it is not published, as {}: see `afterword check`",
            refusal.as_deref().unwrap_or("it has just changed")
        ),
    };
    let tables = found.map(|((name, id), log)| (name, id.ok_or_else(|| why(log)))).collect();
    Ok(PublicationReport { tables, missing_old_rows })
}

/// Sets REPLICA IDENTITY FULL on new partitions, and on tables that are about to be published or that require it. Other
/// tables keep what their owner chose. Returns the tables that require it and still lack it.
async fn set_identities<'a>(
    slots: &dyn Slots,
    model: &'a Model,
    publication_ids: &[Option<i64>],
) -> Result<Vec<MissingOldRows<'a>>> {
    let unpublished = model.logged_tables().zip(publication_ids).filter(|(_, id)| id.is_none());
    let unpublished = Vec::from_iter(unpublished.map(|(table, _)| table.id));
    let mut unready = Vec::new();
    for missing in replica_identity::find_missing(slots, model).await? {
        let is_due =
            missing.is_required || missing.identity.is_full_on_parent || unpublished.contains(&missing.table.id);
        if is_due && missing.identity.blocker.is_none() {
            let table = without_controls(&missing.table.aggregate);
            match missing.set_full(slots, LOCK_TIMEOUT).await {
                Ok(()) => {
                    tracing::info!(table, "set REPLICA IDENTITY FULL, since the rules need old rows");
                    continue;
                }
                Err(error) => tracing::warn!(table, cause = error.to_string(), "cannot set REPLICA IDENTITY FULL"),
            }
        }
        unready.extend(missing.is_required.then_some(missing));
    }
    Ok(unready)
}
