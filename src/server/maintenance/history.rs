//! Applies `history-retention`.
//!
//! A history table has no index by time, and may be shared by tables with different retentions. So each retention
//! scans it by id, up to the first batch that has no old entry, and the next pass begins at the first recent one.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use super::{SECOND, WASTED_SCAN_BACKOFF, delete_rows, warn};
use crate::db::{Comparison, Database, Filter, Page, Select, Sort};
use crate::deployment::Deployment;
use crate::error::Result;
use crate::model::catalog;
use crate::model::system_tables::HistoryColumn;
use crate::server::ServerState;
use crate::value::Value;

const BATCH: usize = 1000;
const ID: usize = 0;
/// A scan starts over after this long, to find entries that committed late, or that someone has imported.
const RESCAN_AFTER: Duration = Duration::from_hours(24);

/// The entries of one history table that have the same retention.
struct Scan<'a> {
    table: &'a catalog::Table,
    retention: Duration,
    /// The present and former names of the tables whose entries these are.
    entities: HashSet<&'a str>,
    next_id: i64,
}

pub async fn apply_retention(running: &ServerState) {
    let mut generations = running.current.subscribe();
    loop {
        let deployment = generations.borrow_and_update().deployment.clone();
        tokio::select! {
            _ = timeout(RESCAN_AFTER, keep_pruning(&deployment)) => {}
            _ = generations.changed() => {}
        }
    }
}

async fn keep_pruning(deployment: &Deployment) {
    let mut scans = scans(deployment);
    let Some(shortest) = scans.iter().map(|scan| scan.retention).min() else { return std::future::pending().await };
    loop {
        let mut wasted = Duration::ZERO;
        for scan in &mut scans {
            match scan.prune(deployment.store.database()).await {
                Ok(time) => wasted += time,
                Err(error) => warn("history retention", error),
            }
        }
        let backoff = (wasted * WASTED_SCAN_BACKOFF).min(Duration::from_hours(1));
        sleep((shortest / 10).clamp(SECOND, 60 * SECOND).max(backoff)).await;
    }
}

fn scans(deployment: &Deployment) -> Vec<Scan<'_>> {
    // After a rename, for example, a rule that keeps a table's history for longer may no longer select the table.
    if deployment.denials().next().is_some() || !deployment.table_errors.is_empty() {
        return Vec::new();
    }
    let mut scans = BTreeMap::new();
    for subject in &deployment.model.tables {
        let Some((table, retention)) = subject.history.as_ref().and_then(|it| Some((&it.table, it.retention?))) else {
            continue;
        };
        let new = || Scan { table, retention, entities: HashSet::new(), next_id: 0 };
        scans.entry((table.full_name(), retention)).or_insert_with(new).entities.extend(subject.all_names());
    }
    scans.into_values().collect()
}

impl Scan<'_> {
    /// Returns the time spent on batches that it deleted nothing from, and that the next pass will read again.
    async fn prune(&mut self, database: &dyn Database) -> Result<Duration> {
        let cutoff = Value::timestamp(Timestamp::now().checked_sub(self.retention).unwrap_or(Timestamp::UNIX_EPOCH));
        let id_is = |comparison, id| Filter::Compare(ID, comparison, Value::Int(id));
        let mut from = self.next_id;
        let mut wasted = Duration::ZERO;
        loop {
            let started = Instant::now();
            let (sort, page) = (&[Sort { column: ID, is_descending: false }], Some(Page { limit: BATCH, offset: 0 }));
            let columns = [ID, HistoryColumn::Entity as usize];
            let remaining = id_is(Comparison::AtLeast, from);
            let batch =
                database.read(&Select { sort, page, ..Select::filtered(self.table, &remaining, &columns) }).await?;
            let Some(last) = batch.last().and_then(|entry| entry[0].as_int()) else { return Ok(wasted) };
            let is_old = Filter::Compare(HistoryColumn::ChangedAt as usize, Comparison::Less, cutoff.clone());
            let is_old = Filter::All(vec![id_is(Comparison::AtLeast, from), id_is(Comparison::AtMost, last), is_old]);
            let old = database.read(&Select { sort, page, ..Select::filtered(self.table, &is_old, &[ID]) }).await?;
            let old = HashSet::<i64>::from_iter(old.iter().filter_map(|entry| entry[0].as_int()));

            let own =
                batch.iter().filter(|entry| entry[1].as_text().is_some_and(|name| self.entities.contains(&*name)));
            let expired = own.filter_map(|entry| entry[0].as_int()).filter(|id| old.contains(id));
            let expired = Vec::from_iter(expired.map(|id| vec![Value::Int(id)]));
            delete_rows(database, self.table, &expired, Filter::EVERYTHING).await?;

            let is_last = batch.len() < BATCH || old.is_empty();
            if from == self.next_id {
                let first_recent = batch.iter().filter_map(|entry| entry[0].as_int()).find(|id| !old.contains(id));
                self.next_id = first_recent.unwrap_or(last.saturating_add(1));
            } else if expired.is_empty() && !is_last {
                wasted += started.elapsed();
            }
            if is_last {
                return Ok(wasted);
            }
            from = last.saturating_add(1);
            // Pause, so that writers and dispatchers get their turn.
            sleep(started.elapsed()).await;
        }
    }
}
