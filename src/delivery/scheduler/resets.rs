//! Decides whether a request that got no answer was the event's fault or the sink's. No I/O.
//!
//! A receiver may reset the connection on one body, or hang on it. So does one that is restarting or overloaded, and a
//! load balancer with a dead backend. A reset, which here includes a timeout, therefore counts as an outage unless all
//! of these hold:
//!
//! - The sink has just accepted another event, which was sent after this one last failed.
//! - It has not lately accepted an event that it had reset, as an unsteady sink does.
//! - This event has been reset many times in a row.

use foldhash::HashMap;

use super::Ticket;
use crate::event::{Event, OrderKey, Shards};
use crate::store::{Delivery, Millis};

/// How long an accepted request shows that the sink is up.
const PROOF_LASTS: Millis = 500;
/// How long the sink counts as unsteady after it has accepted an event that it had reset.
const UNSTEADY_FOR: Millis = 10_000;
/// With half of the backends dead, one event in 4,096 has this much bad luck.
const RESETS_BEFORE_BLAME: u32 = 12;
/// A timeout counts as this many resets, since each holds up its key and makes the receiver work.
const TIMEOUT_WEIGHT: u32 = 3;
/// No receiver is taken to have a lower limit on bodies.
const SMALLEST_LIMIT: usize = 64 << 10;
/// The resets of further keys count as an outage.
const MOST_SUSPECTS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    Sink,
    /// It is sent again at once, to rule out bad luck.
    Undecided,
    Event,
}

/// A request that got no answer.
pub struct Unanswered<'a> {
    pub ticket: Ticket,
    pub sent_at: Millis,
    /// Its first event, and whether that was its only one.
    pub event: &'a Event,
    pub is_alone: bool,
    pub is_timeout: bool,
}

/// What has failed since the sink last accepted a request, in a way that its size does not explain.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Failing {
    #[default]
    Nothing,
    Only(OrderKey),
    Sink,
}

#[derive(Default)]
pub struct Resets {
    suspects: HashMap<OrderKey, Suspect>,
    /// The latest request that the sink has accepted, and when it last accepted one.
    accepted: Ticket,
    accepted_at: Millis,
    largest_accepted: usize,
    failing: Failing,
    unsteady_until: Millis,
    /// The parked suspects that lack only the proof that the sink is up.
    awaiting_proof: HashMap<OrderKey, Delivery>,
}

/// The first event of a key, whose last request was reset.
struct Suspect {
    event: i64,
    resets: u32,
    first_ticket: Ticket,
    first_sent_at: Millis,
    /// The last request that had been sent when the event was last parked.
    parked_after: Ticket,
}

impl Resets {
    /// `newest` is the last request that has been sent, to any key.
    pub fn on_reset(&mut self, now: Millis, request: Unanswered, newest: Ticket) -> Blame {
        let Unanswered { ticket, sent_at, event, is_alone, is_timeout } = request;
        let is_oversized = event.size() > SMALLEST_LIMIT.max(2 * self.largest_accepted);
        let failed_before = self.failing;
        let is_only_failure = [Failing::Nothing, Failing::Only(event.key)].contains(&failed_before);
        if !is_oversized {
            self.failing = if is_only_failure { Failing::Only(event.key) } else { Failing::Sink };
        }
        if self.suspects.len() >= MOST_SUSPECTS && !self.suspects.contains_key(&event.key) {
            return Blame::Sink;
        }
        let new = || Suspect {
            event: event.id,
            resets: 0,
            first_ticket: ticket,
            first_sent_at: sent_at,
            parked_after: newest,
        };
        let suspect = self.suspects.entry(event.key).or_insert_with(new);
        if suspect.event != event.id {
            *suspect = new();
        }
        // A request that timed out may have been stuck from the start.
        let failed_at = if is_timeout { sent_at } else { now };
        let is_sink_up = self.accepted > suspect.parked_after && failed_at - self.accepted_at <= PROOF_LASTS;
        // A quiet sink gives no new proof. An older one will do for a body unlike any that it has taken, and for the
        // one event that hangs while later ones were answered.
        let is_too_large =
            is_oversized && failed_before == Failing::Nothing && self.accepted_at > suspect.first_sent_at;
        let hangs_alone = is_timeout && is_only_failure && self.accepted > suspect.first_ticket;
        let blame = if !is_alone || failed_at < self.unsteady_until || !(is_sink_up || is_too_large || hangs_alone) {
            Blame::Sink
        } else {
            suspect.resets = suspect.resets.saturating_add(if is_timeout { TIMEOUT_WEIGHT } else { 1 });
            if suspect.resets < RESETS_BEFORE_BLAME { Blame::Undecided } else { Blame::Event }
        };
        if blame != Blame::Undecided {
            suspect.parked_after = newest;
        }
        blame
    }

    /// For an event whose reset was blamed on the sink. It is tried again as soon as the sink accepts another.
    pub fn await_proof(&mut self, now: Millis, parked: &Delivery) {
        if now >= self.unsteady_until && self.suspects.contains_key(&parked.key) {
            self.awaiting_proof.insert(parked.key, parked.clone());
        }
    }

    /// The key's parked event has been loaded, so the record that `await_proof` kept is out of date.
    pub fn on_loaded(&mut self, key: OrderKey) {
        if !self.awaiting_proof.is_empty() {
            self.awaiting_proof.remove(&key);
        }
    }

    pub fn on_outage(&mut self) {
        (self.failing, self.accepted) = (Failing::Sink, 0);
    }

    /// Gives the records of the parked events that are now to be tried again.
    pub fn on_accepted(&mut self, now: Millis, ticket: Ticket, keys: &[OrderKey], bytes: usize) -> Vec<Delivery> {
        (self.accepted, self.accepted_at, self.failing) = (self.accepted.max(ticket), now, Failing::Nothing);
        self.largest_accepted = self.largest_accepted.max(bytes);
        if self.suspects.is_empty() {
            return Vec::new();
        }
        for key in keys {
            if self.suspects.remove(key).is_some() {
                self.unsteady_until = now + UNSTEADY_FOR;
            }
        }
        let is_proven = |key: &OrderKey| self.suspects.get(key).is_none_or(|suspect| ticket > suspect.parked_after);
        let mut due = Vec::from_iter(self.awaiting_proof.extract_if(|key, _| is_proven(key)).map(|(_, it)| it));
        // A run must depend only on its inputs.
        due.sort_unstable_by_key(|delivery| delivery.event);
        due
    }

    /// The key's first event is dead, or is not to be sent after all.
    pub fn forget(&mut self, key: OrderKey) {
        self.suspects.remove(&key);
        self.awaiting_proof.remove(&key);
    }

    /// As `forget`, unless the suspect is another event of the key, as the one for which a replay waits is.
    pub fn forget_event(&mut self, key: OrderKey, event: i64) {
        if self.suspects.get(&key).is_none_or(|suspect| suspect.event == event) {
            self.forget(key);
        }
    }

    pub fn keep_only(&mut self, shards: Shards) {
        self.suspects.retain(|key, _| key.is_in(shards));
        self.awaiting_proof.retain(|key, _| key.is_in(shards));
    }
}
