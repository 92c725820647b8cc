//! Checks one sink's history against the delivery guarantees: no event is lost, reordered or invented. The checker sees
//! an event only as an id and a key, and shares no code with the product.

use std::collections::{HashMap, HashSet};

#[derive(Debug, PartialEq, Eq)]
pub enum Violation {
    /// Marked as delivered although the sink never accepted it, or still unfinished at the end of the run.
    Lost(i64),
    /// Sent before the previous event of its key was accepted or made a dead letter.
    Reordered(i64),
    /// Sent without having been committed.
    Invented(i64),
    /// Sent although the database already has it as delivered or dead.
    Revived(i64),
    /// Sent although the next event of its key is stored as delivered, so the sink would be left with older data.
    Stale(i64),
    /// A dead letter is not marked as superseded, although the next event of its key is marked as delivered.
    Replayable(i64),
}

#[derive(Default)]
pub struct Checker {
    /// For each committed event, the previous event of its key.
    previous: HashMap<i64, Option<i64>>,
    latest: HashMap<i64, i64>,
    has_delivered_successor: HashSet<i64>,
    accepted: HashSet<i64>,
    dead: HashSet<i64>,
    finished: HashSet<i64>,
    pub violations: Vec<Violation>,
}

impl Checker {
    pub fn committed(&mut self, event: i64, key: i64) {
        self.previous.insert(event, self.latest.insert(key, event));
    }

    /// Call this when an instance decides to send a request. A frozen instance may actually send it much later.
    pub fn began(&mut self, batch: &[i64]) {
        for (index, &event) in batch.iter().enumerate() {
            let is_decided =
                |it| self.accepted.contains(&it) || self.dead.contains(&it) || batch[..index].contains(&it);
            match self.previous.get(&event) {
                None => self.violations.push(Violation::Invented(event)),
                Some(previous) if !previous.is_none_or(is_decided) => self.violations.push(Violation::Reordered(event)),
                Some(_) if self.finished.contains(&event) => self.violations.push(Violation::Revived(event)),
                Some(_) if self.has_delivered_successor.contains(&event) => {
                    self.violations.push(Violation::Stale(event))
                }
                Some(_) => {}
            }
        }
    }

    pub fn accepted(&mut self, batch: &[i64]) {
        self.accepted.extend(batch);
    }

    pub fn marked_dead(&mut self, event: i64) {
        self.dead.insert(event);
        self.finished.insert(event);
    }

    pub fn marked_delivered(&mut self, event: i64, superseded: &HashSet<i64>) {
        self.finished.insert(event);
        let previous = self.previous.get(&event).copied().flatten();
        self.has_delivered_successor.extend(previous);
        let replayable = previous.filter(|it| self.dead.contains(it) && !superseded.contains(it));
        self.violations.extend(replayable.map(Violation::Replayable));
        if !self.accepted.contains(&event) {
            self.violations.push(Violation::Lost(event));
        }
    }

    /// Reports the oldest unfinished event as lost.
    pub fn conclude(&mut self) {
        let unfinished = self.previous.keys().filter(|event| !self.finished.contains(event));
        self.violations.extend(unfinished.min().map(|&event| Violation::Lost(event)));
    }
}
