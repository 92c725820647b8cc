//! A simulated consumer, which builds a copy of the tables and checks that ids are unique and events are in order.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::database::TABLES;
use crate::event::{Event, EventOp};

#[derive(Default)]
pub struct Consumer {
    /// The table, subject and payload received under each event id.
    seen: HashMap<String, (String, Option<String>, String)>,
    pub rows: [BTreeMap<u8, u64>; 3],
    /// For each table and subject: the last epoch, version and sequence.
    latest: HashMap<(usize, Option<String>), (u64, u64, String)>,
    /// The epochs in which the database lost a commit that was read, so that order is not checked. A crash can leave
    /// the checkpoint before that commit, and the new log's commits up to there are sent before the capture notices.
    pub broken_epochs: BTreeSet<u64>,
    /// For each table in a resync, the keys that were read or changed since `resync-begin`.
    resyncs: [Option<BTreeSet<u8>>; 3],
}

impl Consumer {
    pub fn count(&self) -> u64 {
        self.seen.len() as u64
    }

    pub fn receive(&mut self, event: &Event) -> Result<(), String> {
        let content = (event.aggregate.to_string(), event.subject.clone(), event.payload.clone());
        if let Some(earlier) = self.seen.insert(event.public_id().to_string(), content.clone()) {
            return if earlier == content { Ok(()) } else { Err(format!("{earlier:?} and {content:?} share an id")) };
        }
        let table = TABLES.iter().position(|table| **table == *event.aggregate).unwrap();
        let epoch = event.logged.as_ref().unwrap().epoch;
        let version = event.payload.parse().unwrap_or(0);
        let now = (epoch, version, event.sequence().to_string());
        if let Some(earlier) = self.latest.insert((table, event.subject.clone()), now.clone())
            && !self.broken_epochs.contains(&epoch)
            && ((earlier.0, earlier.1) > (now.0, now.1) || earlier.2 >= now.2)
        {
            return Err(format!("{content:?} went back from {earlier:?} to {now:?}"));
        }
        let rows = &mut self.rows[table];
        let resync = &mut self.resyncs[table];
        match (&event.op, event.subject.as_ref().map(|key| key.parse().unwrap())) {
            (EventOp::Truncate, _) => rows.clear(),
            (EventOp::ResyncBegin, _) => *resync = Some(BTreeSet::new()),
            (EventOp::ResyncEnd, _) => {
                if let Some(present) = resync.take() {
                    rows.retain(|key, _| present.contains(key));
                }
            }
            (EventOp::Delete, Some(key)) => _ = rows.remove(&key),
            (_, key) => {
                rows.insert(key.unwrap(), version);
                if let Some(present) = resync {
                    present.extend(key);
                }
            }
        }
        Ok(())
    }
}
