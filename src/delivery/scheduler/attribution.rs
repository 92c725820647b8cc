//! Decides whether a request that got no response failed because of its event or because of the sink.
//!
//! A receiver may reset the connection, or hang, on one particular body. But so does a receiver that is restarting or
//! overloaded, and a load balancer with a dead backend. A reset (in this file, also a timeout) is therefore attributed
//! to the sink, and costs the event no attempt, unless all of these are true:
//!
//! - The sink is up: it has just accepted another event, which was sent after this one last failed.
//! - The sink is not flaky: it has not recently accepted an event that it had reset before.
//! - This event has been reset many times in a row.

use foldhash::HashMap;

use super::{Request, RequestId};
use crate::event::{Event, OrderKey, Shards};
use crate::sink::FailureKind;
use crate::store::{Delivery, Millis};

/// How long an accepted request counts as evidence that the sink is up.
const EVIDENCE_TTL: Millis = 500;
/// How long the sink counts as flaky after it has accepted an event that it had reset.
const FLAKY_FOR: Millis = 10_000;
/// With half of the backends dead, only one good event in 4,096 is reset this many times in a row.
const RESET_THRESHOLD: u32 = 12;
/// A timeout counts as this many resets, since each one blocks its key for long and makes the receiver work.
const TIMEOUT_WEIGHT: u32 = 3;
/// Every receiver is assumed to accept a body of this size.
const SAFE_BODY_SIZE: usize = 64 << 10;
/// Beyond this many suspects, the resets of other keys are attributed to the sink.
const MAX_SUSPECTS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Sink,
    /// The event is sent again at once, to rule out chance.
    Undecided,
    Event,
}

/// What has failed since the sink last accepted a request, not counting resets of oversized events.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Failing {
    #[default]
    Nothing,
    Only(OrderKey),
    Sink,
}

#[derive(Default)]
pub struct Attribution {
    suspects: HashMap<OrderKey, Suspect>,
    /// The highest id of an accepted request, or 0 if the sink has been unavailable since.
    accepted: RequestId,
    accepted_at: Millis,
    largest_accepted: usize,
    failing: Failing,
    flaky_until: Millis,
    /// Parked suspects that will be retried as soon as there is evidence that the sink is up.
    awaiting_evidence: HashMap<OrderKey, Delivery>,
}

/// An event that may be causing resets: it is first in its key, and its last request was reset.
struct Suspect {
    event: i64,
    resets: u32,
    first_request: RequestId,
    first_sent_at: Millis,
    /// The last request that had been sent when the event was last parked.
    parked_after: RequestId,
}

impl Attribution {
    /// `event` is the first event of `request`, and `last` is the latest request that has been sent for any key.
    pub fn on_reset(
        &mut self,
        now: Millis,
        request: &Request,
        event: &Event,
        kind: FailureKind,
        last: RequestId,
    ) -> Fault {
        let Request { id, sent_at, .. } = *request;
        let is_timeout = kind == FailureKind::Timeout;
        let is_batch = request.event_count > 1;
        let is_oversized = event.size() > SAFE_BODY_SIZE.max(2 * self.largest_accepted);
        let failed_before = self.failing;
        let is_only_failure = [Failing::Nothing, Failing::Only(event.key)].contains(&failed_before);
        if !is_oversized {
            self.failing = if is_only_failure { Failing::Only(event.key) } else { Failing::Sink };
        }
        if self.suspects.len() >= MAX_SUSPECTS && !self.suspects.contains_key(&event.key) {
            return Fault::Sink;
        }
        let new =
            || Suspect { event: event.id, resets: 0, first_request: id, first_sent_at: sent_at, parked_after: last };
        let suspect = self.suspects.entry(event.key).or_insert_with(new);
        if suspect.event != event.id {
            *suspect = new();
        }
        // A request that timed out may have been stuck from the start.
        let failed_at = if is_timeout { sent_at } else { now };
        let is_sink_up = self.accepted > suspect.parked_after && failed_at - self.accepted_at <= EVIDENCE_TTL;
        // A sink with little traffic provides no recent evidence. Older evidence is enough for a body far larger than
        // any that it has accepted, and for an event that is the only one to hang while later ones were accepted.
        let is_too_large =
            is_oversized && failed_before == Failing::Nothing && self.accepted_at > suspect.first_sent_at;
        let is_only_hang = is_timeout && is_only_failure && self.accepted > suspect.first_request;
        let fault = if is_batch || failed_at < self.flaky_until || !(is_sink_up || is_too_large || is_only_hang) {
            Fault::Sink
        } else {
            suspect.resets = suspect.resets.saturating_add(if is_timeout { TIMEOUT_WEIGHT } else { 1 });
            if suspect.resets < RESET_THRESHOLD { Fault::Undecided } else { Fault::Event }
        };
        if fault != Fault::Undecided {
            suspect.parked_after = last;
        }
        fault
    }

    /// Arranges for an event whose reset was attributed to the sink to be retried when the sink accepts another.
    pub fn await_evidence(&mut self, now: Millis, parked: &Delivery) {
        if now >= self.flaky_until && self.suspects.contains_key(&parked.key) {
            self.awaiting_evidence.insert(parked.key, parked.clone());
        }
    }

    /// Once the key's event is loaded, the `Delivery` that `await_evidence` saved is out of date.
    pub fn on_loaded(&mut self, key: OrderKey) {
        self.awaiting_evidence.remove(&key);
    }

    pub fn on_unavailable(&mut self) {
        (self.failing, self.accepted) = (Failing::Sink, 0);
    }

    /// Returns the deliveries of the parked suspects that should now be retried.
    pub fn on_accepted(&mut self, now: Millis, request: &Request) -> Vec<Delivery> {
        self.accepted = self.accepted.max(request.id);
        self.accepted_at = now;
        self.failing = Failing::Nothing;
        self.largest_accepted = self.largest_accepted.max(request.largest_bytes);
        if self.suspects.is_empty() {
            return Vec::new();
        }
        for key in &request.keys {
            if self.suspects.remove(key).is_some() {
                self.flaky_until = now + FLAKY_FOR;
            }
        }
        let has_evidence = |key: &OrderKey| self.suspects.get(key).is_none_or(|it| request.id > it.parked_after);
        let mut due = Vec::from_iter(self.awaiting_evidence.extract_if(|key, _| has_evidence(key)).map(|(_, it)| it));
        // Hash order would make the simulation nondeterministic.
        due.sort_unstable_by_key(|delivery| delivery.event);
        due
    }

    /// Call this when the key's first event has become a dead letter or will not be sent.
    pub fn forget(&mut self, key: OrderKey) {
        self.suspects.remove(&key);
        self.awaiting_evidence.remove(&key);
    }

    /// Like `forget`, but keeps a suspect that is another event of the key, such as one that a replay is waiting for.
    pub fn forget_event(&mut self, key: OrderKey, event: i64) {
        if self.suspects.get(&key).is_none_or(|suspect| suspect.event == event) {
            self.forget(key);
        }
    }

    pub fn retain_shards(&mut self, shards: Shards) {
        self.suspects.retain(|key, _| key.is_in(shards));
        self.awaiting_evidence.retain(|key, _| key.is_in(shards));
    }
}
