//! Acts on the outcome of a request: acknowledges its events, splits its batch, or schedules a retry.

use super::backoff::FIRST_TRIES_PER_FLOOR;
use super::outage::Outage;
use super::queue::Queue;
use super::resets::{Blame, Unanswered};
use super::window::Origin;
use super::{Class, FailedAttempt, Request, Scheduler, Ticket};
use crate::config::OnOutage;
use crate::event::OrderKey;
use crate::sink::{Failure, FailureKind, Outcome};
use crate::store::{Delivery, DeliveryState, Millis, Tries};

impl Scheduler {
    pub fn on_sent(&mut self, now: Millis, ticket: Ticket, answer: &Outcome) -> Vec<FailedAttempt> {
        let Some(request) = self.requests.remove(&ticket) else { return Vec::new() };
        self.queues[request.class as usize].in_flight -= 1;
        self.reserve.in_flight -= usize::from(request.is_reserved);
        let failure = answer.first_failure();
        // The sink is up if it has accepted anything.
        let outcome = failure.filter(|_| answer.accepted(request.size) == 0).map_or(Ok(()), Err);
        match outcome.map_err(|failure| failure.kind) {
            Ok(()) if request.is_reserved => {}
            Ok(()) => self.reserve.on_backlog_accepted(now),
            Err(FailureKind::Timeout) => self.reserve.on_timeout(now, request.sent_at, request.ready_at),
            Err(_) => self.reserve.on_other_failure(),
        }
        let is_down = self.settings.has_journal && outcome.is_err_and(|failure| failure.is_of_whole_sink);
        self.outage = is_down.then(|| self.outage.take().unwrap_or(Outage::starting(now)));
        let Err(failure) = outcome else {
            self.queues.iter_mut().for_each(Queue::recover);
            for suspect in self.resets.on_accepted(now, ticket, &request.keys, request.largest) {
                self.pending_acks.update(now, Delivery { due: Some(now), ..suspect });
            }
            if let Outcome::Each(results) = answer {
                return self.settle_each(now, &request, results);
            }
            for key in request.keys {
                self.accept(now, key);
            }
            return Vec::new();
        };
        let blame = self.blame(now, ticket, &request, failure);
        if failure.kind == FailureKind::Permanent || blame == Blame::Undecided {
            self.queues[request.class as usize].passed_over(now, request.is_probe);
        } else {
            self.note_failure(now, &request, failure);
        }
        let spends = blame == Blame::Event;
        if let (Outcome::Each(results), true) = (answer, spends) {
            return self.settle_each(now, &request, results);
        }
        if blame == Blame::Undecided || spends && request.size > 1 && failure.retry_after.is_none() {
            self.split(&request);
            return Vec::new();
        }
        let spends = spends && request.size == 1;
        request.keys.into_iter().filter_map(|key| self.fail(now, key, failure, spends)).collect()
    }

    /// Accepts each key's events up to the first that failed, and parks the key there. The sink has said which event
    /// that was, so the batch need not be split to find out.
    fn settle_each(
        &mut self,
        now: Millis,
        request: &Request,
        mut results: &[Result<(), Failure>],
    ) -> Vec<FailedAttempt> {
        assert_eq!(results.len(), request.size, "a sink answers for each event of a request");
        let mut failures = Vec::new();
        for &key in &request.keys {
            let Some(lane) = self.window.lane(key) else { continue };
            let own = results.split_off(..lane.in_flight).unwrap_or_default();
            lane.in_flight = own.iter().take_while(|result| result.is_ok()).count();
            if let Some(Err(failure)) = own.get(lane.in_flight) {
                let is_own_fault = matches!(failure.kind, FailureKind::Refused | FailureKind::Permanent);
                self.acknowledge(now, key);
                failures.extend(self.fail(
                    now,
                    key,
                    failure,
                    is_own_fault || self.settings.on_outage == OnOutage::Spend,
                ));
            } else {
                self.accept(now, key);
            }
        }
        failures
    }

    fn blame(&mut self, now: Millis, ticket: Ticket, request: &Request, failure: &Failure) -> Blame {
        let first = self.window.lane(request.keys[0]).and_then(|lane| lane.events.front());
        match (failure.kind, first) {
            _ if self.settings.on_outage == OnOutage::Spend => Blame::Event,
            (FailureKind::Refused | FailureKind::Permanent, _) => Blame::Event,
            (FailureKind::Reset | FailureKind::Timeout, Some(event)) => {
                let sent_at = request.sent_at;
                let is_alone = request.size == 1;
                let is_timeout = failure.kind == FailureKind::Timeout;
                self.resets.on_reset(now, Unanswered { ticket, sent_at, event, is_alone, is_timeout }, self.tickets)
            }
            (FailureKind::Outage | FailureKind::Reset | FailureKind::Timeout, _) => {
                self.resets.on_outage();
                Blame::Sink
            }
        }
    }

    /// Tells the breaker.
    fn note_failure(&mut self, now: Millis, request: &Request, failure: &Failure) {
        let trickles =
            request.class == Class::FirstTry && failure.kind == FailureKind::Refused && failure.retry_after.is_none();
        let queue = &mut self.queues[request.class as usize];
        let failed_probes = queue.failed(now, request.keys[0], request.is_probe, |failed| match trickles {
            true => self.backoff.before_first_try(),
            false => self.backoff.before_probe(failed, failure.retry_after),
        });
        // Each retry of a very large event reads it from the database again, which would slow the other sinks.
        if request.class == Class::Retry && failure.is_of_whole_sink && request.largest >= self.settings.chunk.bytes {
            queue.probe_from(now + self.backoff.before_probe(0, failure.retry_after));
        }
        let has_probed_enough = failed_probes.is_some_and(|failed| !trickles || failed % FIRST_TRIES_PER_FLOOR == 0);
        if has_probed_enough && request.class == Class::FirstTry && self.window.room(Origin::Fresh).is_none() {
            self.shed(now);
        }
    }

    /// Acknowledges the key's events in flight. Returns whether it has further events in memory.
    fn acknowledge(&mut self, now: Millis, key: OrderKey) -> bool {
        self.window.finish(key, |event, origin, tries| {
            for supersession in self.dead_keys.supersessions(event).into_iter().flatten() {
                self.pending_acks.supersede(key, supersession);
            }
            if origin == Origin::Fresh {
                self.pending_acks.pass(now, event.id, key);
                // A snapshot goes on only as its rows are acknowledged.
                if event.is_snapshot() {
                    self.pending_acks.store_by(key, now);
                }
            } else {
                self.pending_acks
                    .update(now, Delivery { tries, ..Delivery::new(event.id, key, DeliveryState::Accepted) });
            }
        })
    }

    fn accept(&mut self, now: Millis, key: OrderKey) {
        if self.acknowledge(now, key)
            && !self.drop_if_foreign(key)
            && let Some(lane) = self.window.lane(key)
        {
            lane.batch_limit = (2 * lane.batch_limit).min(self.settings.capacity.batch);
            lane.ready_at = now;
            self.enqueue(key);
        }
    }

    /// Tries a request again at once, a batch in halves, at no cost to its events.
    fn split(&mut self, request: &Request) {
        for &key in request.keys.iter().rev() {
            if !self.drop_if_foreign(key)
                && let Some(lane) = self.window.lane(key)
            {
                (lane.in_flight, lane.batch_limit) = (0, (request.size / 2).max(1));
                self.queues[request.class as usize].keys.push_front(key);
            }
        }
    }

    /// Parks the key. Even past a dead event it goes on only once that death is recorded.
    pub(super) fn fail(
        &mut self,
        now: Millis,
        key: OrderKey,
        failure: &Failure,
        spends: bool,
    ) -> Option<FailedAttempt> {
        let lane = self.window.remove(key)?;
        let event = lane.events.front()?.clone();
        let tries = Tries {
            attempts: lane.tries.attempts + u32::from(spends),
            failures: lane.tries.failures.saturating_add(1),
        };
        let is_dead =
            spends && (failure.kind == FailureKind::Permanent || tries.attempts >= self.settings.retries.max_attempts);
        let is_reset = matches!(failure.kind, FailureKind::Reset | FailureKind::Timeout);
        // The resets that it took to blame the event do not lengthen its waits.
        let steps = if is_reset && spends { tries.attempts } else { tries.failures };
        let first = Delivery {
            tries,
            due: (!is_dead).then(|| now + self.backoff.after(steps, failure.retry_after)),
            error: Some(failure.cause.clone()),
            ..Delivery::new(event.id, key, if is_dead { DeliveryState::Dead } else { DeliveryState::Waiting })
        };
        if is_dead {
            self.dead_keys.on_death(key);
        }
        if is_dead || !key.is_in(self.shards) {
            self.resets.forget(key);
        } else if is_reset && !spends {
            self.resets.await_proof(now, &first);
        }
        if lane.origin == Origin::Fresh {
            self.park(now, &lane);
            self.pending_acks.park(now, first);
        } else {
            self.pending_acks.update(now, first);
        }
        Some(FailedAttempt { event, attempts: tries.attempts, is_dead, cause: failure.cause.clone() })
    }
}
