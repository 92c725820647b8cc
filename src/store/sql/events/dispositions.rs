//! Stores, reads and prunes dispositions. See `store/dispositions.rs` for what they mean.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::{BYTES_PER_STATEMENT, SqlEvents, batches, commit_after, to_json};
use crate::db::Access;
use crate::db::sql::{Driver, Query, Session};
use crate::error::Result;
use crate::store::sql::statements::dispositions::{BUCKET, DispositionRow, Entries, bucket_of};
use crate::store::{
    Delivery, DeliveryState, Disposition, DispositionRecord, DispositionWrite, EventDispositions, EventProgress,
    Finished, IdRanges, RegisteredSink,
};
use crate::value::{Value, row_size};

const BUCKETS_PER_QUERY: usize = 256;
/// A bucket can have a row for each of its ids.
const BUCKETS_PER_DELETE: usize = 4;

fn shifted(ids: &IdRanges, by: i64) -> IdRanges {
    IdRanges::from_ranges(ids.ranges().map(|range| range.start + by..range.end.saturating_add(by)))
}

/// Returns each entry of the row as a record, with the ids of its events.
fn records(row: DispositionRow) -> impl Iterator<Item = (DispositionRecord, IdRanges)> {
    let DispositionRow { bucket, at, discarded_by, entries } = row;
    entries.0.into_iter().map(move |(disposition, slots, offsets)| {
        let record = DispositionRecord { disposition, slots, at, discarded_by: discarded_by.clone() };
        (record, shifted(&offsets, bucket * BUCKET))
    })
}

/// Returns what to store for events that sinks have finished without parking them.
pub(super) fn of_finished(finished: &Finished, sinks: &HashMap<i64, &RegisteredSink>) -> Vec<DispositionWrite> {
    let write = |disposition, sinks, events| DispositionWrite { disposition, sinks, events };
    let mut writes = Vec::new();
    for sink in finished.sinks.iter().filter_map(|id| sinks.get(id)) {
        let earlier = finished.events.iter().copied().take_while(|event| sink.is_before_first(*event));
        writes.push(write(Disposition::Delivered, vec![sink.id], earlier.collect()));
    }
    let filtered = finished.filtered.iter().map(|(event, _)| *event).collect();
    writes.push(write(Disposition::Filtered, finished.sinks.clone(), filtered));
    let mut accepted = BTreeMap::<i64, IdRanges>::new();
    for (event, sinks) in &finished.filtered {
        for sink in sinks {
            accepted.entry(*sink).or_default().push(*event..event.saturating_add(1));
        }
    }
    writes.extend(accepted.into_iter().map(|(sink, events)| write(Disposition::Delivered, vec![sink], events)));
    writes
}

/// Returns what to store for the parked events that a sink has finished. A replay may override an earlier disposition,
/// so delivered events are included.
pub(super) fn of_parked(sink: i64, deliveries: &[Delivery]) -> [DispositionWrite; 2] {
    [(Disposition::Delivered, true), (Disposition::Filtered, false)].map(|(disposition, was_sent)| {
        let finished = deliveries.iter().filter(|it| it.state == DeliveryState::Accepted && it.was_sent == was_sent);
        DispositionWrite { disposition, sinks: vec![sink], events: finished.map(|it| it.event).collect() }
    })
}

impl<D: Driver> SqlEvents<D> {
    /// Runs no statement if the writes name no event.
    pub(super) async fn store_dispositions(
        &self,
        session: &mut D::Session,
        sinks: &[RegisteredSink],
        writes: &[DispositionWrite],
        discarded_by: Option<&str>,
    ) -> Result<()> {
        for query in self.disposition_inserts(sinks, writes, discarded_by)? {
            session.query(query).await?;
        }
        Ok(())
    }

    fn disposition_inserts(
        &self,
        sinks: &[RegisteredSink],
        writes: &[DispositionWrite],
        discarded_by: Option<&str>,
    ) -> Result<Vec<Query<D>>> {
        let slots: HashMap<_, _> = sinks.iter().filter_map(|sink| Some((sink.id, sink.slot? as i64))).collect();
        let mut buckets = BTreeMap::<i64, Entries>::new();
        for DispositionWrite { disposition, sinks, events } in writes.iter().filter(|it| !it.events.is_empty()) {
            let slots = IdRanges::from_iter(sinks.iter().filter_map(|sink| slots.get(sink).copied()));
            let mut offsets = BTreeMap::<i64, IdRanges>::new();
            for range in events.ranges() {
                for bucket in bucket_of(range.start)..=bucket_of(range.end - 1) {
                    let start = bucket * BUCKET;
                    offsets
                        .entry(bucket)
                        .or_default()
                        .push((range.start - start).max(0)..(range.end - start).min(BUCKET));
                }
            }
            for (bucket, offsets) in offsets {
                buckets.entry(bucket).or_default().0.push((*disposition, slots.clone(), offsets));
            }
        }
        let row = |(bucket, entries)| Ok(vec![Value::Int(bucket), Value::text(to_json(&entries)?)]);
        let rows = buckets.into_iter().map(row).collect::<Result<Vec<_>>>()?;
        let batches = batches(&rows, BUCKETS_PER_QUERY, BYTES_PER_STATEMENT, row_size);
        Ok(batches.map(|rows| self.sql.insert_dispositions(rows, discarded_by, fastrand::i64(..))).collect())
    }

    /// Adds their dispositions to events, which must be sorted by id.
    pub(super) async fn add_dispositions(
        &self,
        session: &mut D::Session,
        events: &mut [(i64, &mut EventProgress)],
    ) -> Result<()> {
        if events.is_empty() {
            return Ok(());
        }
        let sinks = self.sql.registered_sinks().fetch(session).await?;
        let sinks = Arc::new(HashMap::from_iter(sinks.into_iter().map(|sink| (sink.id, sink))));
        for (event, progress) in &mut *events {
            progress.dispositions = EventDispositions { event: *event, records: Vec::new(), sinks: sinks.clone() };
        }
        let mut buckets = Vec::from_iter(events.iter().map(|(id, _)| bucket_of(*id)));
        buckets.dedup();
        for buckets in buckets.chunks(BUCKETS_PER_QUERY / 8) {
            let rows = self.sql.dispositions_in(buckets, false).fetch(session).await?;
            for (record, ids) in rows.into_iter().flat_map(records) {
                let record = Arc::new(record);
                for range in ids.ranges() {
                    let [start, end] = [range.start, range.end].map(|id| events.partition_point(|(it, _)| *it < id));
                    for (_, progress) in &mut events[start..end] {
                        progress.dispositions.records.push(record.clone());
                    }
                }
            }
        }
        Ok(())
    }

    pub(super) async fn read_discarded_end(&self, from: i64) -> Result<Option<i64>> {
        Ok(self.read(self.sql.last_discarded_bucket(bucket_of(from))).await?.pop().map(|bucket| (bucket + 1) * BUCKET))
    }

    pub(super) async fn read_discarded(&self, sink: i64, ids: Range<i64>) -> Result<IdRanges> {
        let mut session = self.session(Access::ConsistentRead).await?;
        let sinks = self.sql.registered_sinks().fetch(&mut session).await?;
        let buckets = Vec::from_iter(bucket_of(ids.start)..=bucket_of(ids.end));
        let rows = self.sql.dispositions_in(&buckets, true).fetch(&mut session).await?;
        session.commit().await?;
        let sink = sinks.iter().find(|it| it.id == sink);
        let own = rows.into_iter().flat_map(records).filter(|(record, _)| sink.is_some_and(|it| record.concerns(it)));
        Ok(IdRanges::from_ranges(own.flat_map(|(_, ids)| Vec::from_iter(ids.ranges()))).within(ids))
    }

    /// Deletes the dispositions of the buckets that have no stored event any more.
    pub(super) async fn delete_unneeded_dispositions(&self) -> Result<()> {
        let mut from = i64::MIN;
        while let Some(first) = self.read(self.sql.first_bucket(from)).await?.pop() {
            from = first + BUCKETS_PER_QUERY as i64;
            for buckets in self.read(self.sql.empty_buckets(first..from)).await?.chunks(BUCKETS_PER_DELETE) {
                commit_after(self.session(Access::Write).await?, vec![self.sql.delete_dispositions(buckets)]).await?;
            }
        }
        Ok(())
    }
}
