//! Reads the events in the queues of some holds from the journal, for `waiting`.

use std::collections::{HashMap, HashSet, VecDeque};

use parking_lot::Mutex;

use super::LogUndo;
use crate::error::Result;
use crate::event::Event;
use crate::model::Model;
use crate::store::{KeyHasher, Member};

/// 8 MiB. Rows with serial keys share words, and others have one each.
const MAX_CACHED_WORDS: usize = 1 << 20;
/// A smaller block is not worth remembering.
const MIN_CACHED_EVENTS: usize = 64;

/// Which keys the journal's blocks have. Without it, each batch of a backfill would read the whole of a large hold.
#[derive(Default)]
pub struct BlockKeys(Mutex<Cached>);

#[derive(Default)]
struct Cached {
    /// By a hold's set and the id of one of its events, the end of that event's block and the block's `Member::word`s.
    /// A restore of the database can reuse the id of an event, but not that of a set.
    blocks: HashMap<(i64, i64), (i64, Vec<i64>)>,
    words: usize,
}

pub struct QueueReader<'a> {
    log: &'a LogUndo,
    model: &'a Model,
    /// The set of each hold.
    holds: &'a HashMap<i64, i64>,
    /// The next queued events, each with its hold.
    queued: VecDeque<(i64, i64)>,
    /// The first id that has not been read.
    from: i64,
}

impl<'a> QueueReader<'a> {
    pub fn new(log: &'a LogUndo, model: &'a Model, holds: &'a HashMap<i64, i64>) -> Self {
        Self { log, model, holds, queued: VecDeque::new(), from: 0 }
    }

    /// Returns the queued events of the next block. It may skip a block that has none of the `words`, which are those
    /// of keys, and for a barrier that of its table's "has a barrier". A queue that is emptied meanwhile ends early.
    pub async fn next(&mut self, words: &HashSet<i64>) -> Result<Option<Vec<Event>>> {
        while let Some((first, hold)) = self.next_queued().await? {
            let place = (self.holds[&hold], first);
            if let Some(end) = self.log.block_keys.end_if_without(place, words) {
                self.take_until(end);
                continue;
            }
            let mut block = self.log.stores.journal.read_kept(first).await?;
            let end = block.last().map_or(first, |event| event.id) + 1;
            if block.len() >= MIN_CACHED_EVENTS {
                self.log.block_keys.insert(place, (end, words_of(self.model, &block)), self.holds);
            }
            let ids = self.take_until(end);
            block.retain(|event| ids.binary_search(&event.id).is_ok());
            return Ok(Some(block));
        }
        Ok(None)
    }

    async fn next_queued(&mut self) -> Result<Option<(i64, i64)>> {
        if self.queued.is_empty() && !self.holds.is_empty() {
            let holds = Vec::from_iter(self.holds.keys().copied());
            let words = self.log.stores.sets.queued_events(&holds, self.from).await?;
            self.queued = words.events().filter(|(id, _)| *id >= self.from).collect();
            self.queued.make_contiguous().sort_unstable();
        }
        Ok(self.queued.front().copied())
    }

    fn take_until(&mut self, end: i64) -> Vec<i64> {
        let ids = Vec::from_iter(self.queued.drain(..self.queued.partition_point(|(id, _)| *id < end)).map(|it| it.0));
        self.from = ids.last().map_or(end, |last| last + 1);
        ids
    }
}

fn words_of(model: &Model, block: &[Event]) -> Vec<i64> {
    let mut hasher = KeyHasher::default();
    let word = |event: &Event| {
        let table = model.hash_name_of(&event.aggregate);
        if event.is_barrier() {
            Member::of_table(table)[1].word
        } else {
            hasher.member(table, event.subject.as_deref().unwrap_or_default()).word
        }
    };
    HashSet::<_>::from_iter(block.iter().map(word)).into_iter().collect()
}

impl BlockKeys {
    /// Returns the end of the block, if it is known to have none of the words.
    fn end_if_without(&self, place: (i64, i64), words: &HashSet<i64>) -> Option<i64> {
        let cached = self.0.lock();
        let (end, own) = cached.blocks.get(&place)?;
        (!own.iter().any(|word| words.contains(word))).then_some(*end)
    }

    /// When the cache is full, it keeps only the blocks of these holds.
    fn insert(&self, place: (i64, i64), block: (i64, Vec<i64>), holds: &HashMap<i64, i64>) {
        let cached = &mut *self.0.lock();
        if cached.words >= MAX_CACHED_WORDS {
            let sets = HashSet::<_>::from_iter(holds.values());
            cached.blocks.retain(|(set, _), _| sets.contains(set));
            cached.words = cached.blocks.values().map(|(_, words)| words.len()).sum();
        }
        if cached.words < MAX_CACHED_WORDS && !cached.blocks.contains_key(&place) {
            cached.words += block.1.len();
            cached.blocks.insert(place, block);
        }
    }
}
