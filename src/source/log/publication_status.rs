//! Tracks which captured tables are in the PostgreSQL publication, according to the watcher's last report. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::health::CaptureError;
use super::stream_position::StreamPosition;
use super::watcher::PublicationReport;
use crate::problem::without_controls;

pub struct PublicationStatus {
    pub published: BTreeSet<String>,
    /// Maps each unpublished table to the reason.
    unpublished: BTreeMap<String, String>,
    missing_old_rows: Option<String>,
}

impl PublicationStatus {
    /// Also resyncs each table that was out of the publication for a time, or was replaced by another.
    pub fn new(report: PublicationReport, position: &mut StreamPosition) -> Self {
        let mut published = BTreeSet::new();
        let mut unpublished = BTreeMap::new();
        for (table, id) in report.tables {
            let Some(earlier) = position.checkpoint.tables.get(&table).map(|record| record.publication_id) else {
                unpublished.extend(id.err().map(|cause| (table, cause)));
                continue;
            };
            // No real id is 0, so storing 0 makes the table count as newly published when it returns.
            let now = id.as_ref().map_or(earlier.and(Some(0)), |id| Some(*id));
            if now != earlier
                && let Some(record) = position.checkpoint.record_mut(&table)
            {
                record.publication_id = now;
            }
            match id {
                Ok(_) if earlier.is_some() && now != earlier => {
                    let name = without_controls(&table);
                    tracing::warn!(table = name, "the table has been replaced or republished, so it is read again");
                    position.restart_as_resync(&table);
                    published.insert(table);
                }
                Ok(_) => _ = published.insert(table),
                Err(cause) => _ = unpublished.insert(table, cause),
            }
        }
        Self { published, unpublished, missing_old_rows: report.missing_old_rows }
    }

    pub fn error(&self) -> Option<CaptureError> {
        let unpublished = self.unpublished.first_key_value().map(|(table, cause)| CaptureError::stopped(table, cause));
        unpublished.or_else(|| self.missing_old_rows.clone().map(CaptureError::missing_old_rows))
    }
}
