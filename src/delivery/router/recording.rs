//! Gathers the outcomes of all sinks into one record at a time. No I/O.

use foldhash::HashSet;

use super::acks::FinishedGroup;
use super::{Query, Router};
use crate::store::{Acknowledgements, Finished, Millis, SinkOutcomes, SinkRecord, SinkSet};

/// A record takes the outcomes of no further sinks once it has this many full reads of events.
const MAX_READS_PER_RECORD: usize = 16;

impl<S: Clone> Router<S> {
    fn is_record_due(&self, now: Millis) -> bool {
        self.records_all || self.record_at.into_iter().chain(self.acks.due()).any(|time| time <= now)
    }

    pub(super) fn start_record(&mut self, now: Millis) -> Option<Query<S>> {
        if self.recording.is_some() || !self.is_record_due(now) {
            return None;
        }
        let mut records = self.take_records(now);
        let parked_keys = HashSet::from_iter(records.iter().flat_map(|(_, it)| &it.deliveries).map(|it| it.key));
        let groups = self.acks.take(if std::mem::take(&mut self.records_all) { Millis::MAX } else { now }, parked_keys);
        let ids = |sinks: &SinkSet| Vec::from_iter(sinks.iter().map(|index| self.members[index].sink_id));
        let mut others = SinkSet::default();
        let mut finished = Vec::new();
        for FinishedGroup { sinks, events, filtered } in groups {
            others.insert_all(sinks);
            let filtered = filtered.iter().map(|(event, accepted)| (*event, ids(accepted))).collect();
            finished.push(Finished { sinks: ids(sinks), events: events.clone(), filtered });
        }
        self.recording = Some(records.iter().map(|(index, _)| *index).collect());
        if !self.acks.has_unstored() {
            for (_, member) in &mut self.members {
                member.storing_shards = std::mem::take(&mut member.unstored_shards);
            }
        }

        records.retain(|(_, record)| !record.deliveries.is_empty() || !record.supersessions.is_empty());
        others.remove_all(&records.iter().map(|(index, _)| *index).collect());
        records.extend(others.iter().map(|index| (index, self.empty_record(index))));
        if records.is_empty() {
            self.on_recorded(now);
            return None;
        }
        let (handles, sinks) = records.into_iter().map(|(index, it)| (self.members[index].sink.clone(), it)).unzip();
        Some(Query::Record(handles, Acknowledgements { sinks, finished }))
    }

    fn empty_record(&self, index: usize) -> SinkRecord {
        let member = &self.members[index];
        SinkRecord { sink: member.sink_id, lease: member.lease.id, deliveries: Vec::new(), supersessions: Vec::new() }
    }

    /// Takes the schedulers' outcomes, the most urgent first. The events that they accepted go to `Acks`.
    fn take_records(&mut self, now: Millis) -> Vec<(usize, SinkRecord)> {
        let waiting = self.members.iter().filter_map(|(index, member)| Some((member.scheduler.record_at()?, index)));
        let mut waiting = Vec::from_iter(waiting);
        waiting.sort_unstable();
        self.record_at = None;
        let mut rows = 0;
        let mut records = Vec::new();
        for (due, index) in waiting {
            if rows >= MAX_READS_PER_RECORD * self.settings.read_limit.events {
                self.record_at = Some(due);
                break;
            }
            let member = &mut self.members[index];
            member.unstored_shards |= member.scheduler.unrecorded_shards();
            let SinkOutcomes { accepted, deliveries, supersessions } = member.scheduler.take_record();
            rows += deliveries.len();
            for event in accepted {
                self.acks.on_accepted(now, index, event);
            }
            for delivery in &deliveries {
                self.acks.on_parked(now, index, delivery.event);
            }
            records.push((index, SinkRecord { deliveries, supersessions, ..self.empty_record(index) }));
        }
        records
    }

    pub(super) fn on_recorded(&mut self, now: Millis) {
        self.acks.on_stored();
        for index in self.recording.take().unwrap_or_default() {
            self.members[index].scheduler.on_recorded(now);
            self.changed.push(index);
        }
        for (index, member) in &mut self.members {
            member.storing_shards = 0;
            self.changed.extend((member.lease.releasing() != 0).then_some(index));
        }
    }
}
