//! Tracks which captured tables are in the PostgreSQL publication, according to the watcher's last report. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::health::CaptureError;
use super::stream_position::StreamPosition;
use super::watcher::Memberships;
use crate::problem::without_controls;

pub struct PublicationStatus {
    pub published: BTreeSet<String>,
    /// Maps each unpublished table to the reason.
    unpublished: BTreeMap<String, String>,
    missing_old_rows: Option<String>,
}

impl PublicationStatus {
    /// Also resyncs each table that was out of the publication for a time, or was replaced by another.
    pub fn new(memberships: Memberships, position: &mut StreamPosition) -> Self {
        let mut published = BTreeSet::new();
        let mut unpublished = BTreeMap::new();
        for (table, membership) in memberships.tables {
            let Some(earlier) = position.checkpoint.tables.get(&table).map(|record| record.membership) else {
                unpublished.extend(membership.err().map(|cause| (table, cause)));
                continue;
            };
            // No real id is 0, so storing 0 makes the table count as published anew when it returns.
            let now = membership.as_ref().map_or(earlier.and(Some(0)), |membership| Some(*membership));
            if now != earlier
                && let Some(record) = position.checkpoint.record(&table)
            {
                record.membership = now;
            }
            match membership {
                Ok(_) if earlier.is_some() && now != earlier => {
                    let name = without_controls(&table);
                    tracing::warn!(table = name, "the table has been replaced or published anew, so it is read again");
                    position.restart_as_resync(&table);
                    published.insert(table);
                }
                Ok(_) => _ = published.insert(table),
                Err(cause) => _ = unpublished.insert(table, cause),
            }
        }
        Self { published, unpublished, missing_old_rows: memberships.missing_old_rows }
    }

    pub fn trouble(&self) -> Option<CaptureError> {
        let unpublished = self.unpublished.first_key_value().map(|(table, cause)| CaptureError::stopped(table, cause));
        unpublished.or_else(|| self.missing_old_rows.clone().map(CaptureError::missing_old_rows))
    }
}
