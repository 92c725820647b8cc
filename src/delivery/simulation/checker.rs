//! Judges one sink's history by the promises of delivery. It knows events as two numbers, and nothing of the product.

use std::collections::{HashMap, HashSet};

#[derive(Debug, PartialEq, Eq)]
pub enum Violation {
    /// Marked as delivered, or left at the end, with no sink having accepted it.
    Lost(i64),
    /// Sent while the one before it in its key was still undecided.
    Reordered(i64),
    /// Sent without having been committed.
    Invented(i64),
    /// A request was begun for an event that the database had finished with.
    Revived(i64),
    /// Sent although the next event of its key is stored as delivered, and so will not follow it again.
    Stale(i64),
    /// A dead letter is not noted as superseded, though the next event of its key is marked as delivered.
    Replayable(i64),
}

#[derive(Default)]
pub struct Checker {
    /// Each committed event, with the one before it in its key.
    ahead: HashMap<i64, Option<i64>>,
    latest: HashMap<i64, i64>,
    /// The events whose successors in their keys are marked as delivered.
    passed: HashSet<i64>,
    accepted: HashSet<i64>,
    dead: HashSet<i64>,
    finished: HashSet<i64>,
    pub violations: Vec<Violation>,
}

impl Checker {
    pub fn committed(&mut self, event: i64, key: i64) {
        self.ahead.insert(event, self.latest.insert(key, event));
    }

    /// When an instance decides on a request. A frozen one may send it much later.
    pub fn began(&mut self, batch: &[i64]) {
        for (place, &event) in batch.iter().enumerate() {
            let is_decided =
                |it| self.accepted.contains(&it) || self.dead.contains(&it) || batch[..place].contains(&it);
            match self.ahead.get(&event) {
                None => self.violations.push(Violation::Invented(event)),
                Some(ahead) if !ahead.is_none_or(is_decided) => self.violations.push(Violation::Reordered(event)),
                Some(_) if self.finished.contains(&event) => self.violations.push(Violation::Revived(event)),
                Some(_) if self.passed.contains(&event) => self.violations.push(Violation::Stale(event)),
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
        self.passed.extend(self.ahead.get(&event).copied().flatten());
        let dead_ahead = self.ahead.get(&event).copied().flatten().filter(|ahead| self.dead.contains(ahead));
        self.violations.extend(dead_ahead.filter(|ahead| !superseded.contains(ahead)).map(Violation::Replayable));
        if !self.accepted.contains(&event) {
            self.violations.push(Violation::Lost(event));
        }
    }

    /// Once faults have stopped, and there has been time to recover.
    pub fn conclude(&mut self) {
        let unfinished = self.ahead.keys().filter(|event| !self.finished.contains(event));
        self.violations.extend(unfinished.min().map(|&event| Violation::Lost(event)));
    }
}
