//! Recognises events that the log or the journal repeats after a crash although a sink has already parked them.
//!
//! A key's events are accepted or parked in order. So if a sink has parked an event, it has accepted or parked all
//! earlier events of that key. Sending those again could leave the sink with an older state.

use std::collections::HashMap;

use crate::error::Result;
use crate::event::{Event, Lsn, OrderKey, Position};
use crate::store::{JournalCursors, RetryStore, SinkScope};

/// For each key, the last event that an earlier leader parked for one sink.
pub struct DuplicateFilter {
    /// The positions of those after the checkpoint. The log repeats them under new ids.
    positions: HashMap<OrderKey, Position>,
    /// The ids of those after the sink's cursor. The journal repeats the same ids, and snapshot rows have no position.
    ids: HashMap<OrderKey, i64>,
}

impl DuplicateFilter {
    pub async fn load(
        retry_store: &dyn RetryStore,
        sink: &SinkScope,
        from: Lsn,
        cursors: &JournalCursors,
    ) -> Result<Self> {
        let positions = retry_store.parked_since(sink, from).await?;
        let ids = match cursors.sinks.get(&sink.id) {
            Some(cursor) => retry_store.parked_from_id(sink, cursor.next).await?,
            None => Vec::new(),
        };
        Ok(Self { positions: last_of_each_key(positions), ids: last_of_each_key(ids) })
    }

    pub fn is_duplicate(&self, event: &Event) -> bool {
        // Cascading foreign keys can produce several events for one row at one position.
        let may_share_position = || event.logged.as_ref().and_then(|it| it.cascaded).is_some_and(|it| it.number > 0);
        let is_parked = |(last, at): (&Position, Position)| at < *last || at == *last && !may_share_position();
        self.ids.get(&event.key).is_some_and(|last| event.id <= *last)
            || self.positions.get(&event.key).zip(event.position_in_log()).is_some_and(is_parked)
    }
}

fn last_of_each_key<T: Ord>(mut parked: Vec<(OrderKey, T)>) -> HashMap<OrderKey, T> {
    parked.sort_unstable();
    HashMap::from_iter(parked)
}
