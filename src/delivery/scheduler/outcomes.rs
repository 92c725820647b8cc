//! Handles the outcome of a request: acknowledges its events, splits its batch, schedules a retry, or makes an event a
//! dead letter. Only a failure that is the event's fault counts towards `max-attempts` or `retry-for`, unless
//! `on-outage` is `spend`.

use super::attribution::Fault;
use super::backoff::FAST_PROBES_PER_FLOOR;
use super::key_queues::Origin;
use super::spilling::ParkingBudget;
use super::{FailedAttempt, Request, RequestId, Scheduler, TryKind};
use crate::config::{OnOutage, RetryLimit};
use crate::delivery::clock::millis;
use crate::event::OrderKey;
use crate::sink::{Failure, FailureKind, Outcome};
use crate::store::{Delivery, DeliveryState, Millis, Tries};

impl Scheduler {
    pub fn on_sent(&mut self, now: Millis, id: RequestId, outcome: &Outcome) -> Vec<FailedAttempt> {
        let Some(request) = self.requests.remove(&id) else { return Vec::new() };
        self.ready[request.kind as usize].in_flight -= 1;
        self.priority.in_flight -= usize::from(request.is_priority);
        let failure = outcome.first_failure();
        // The sink is up if it has accepted anything.
        let result = failure.filter(|_| outcome.accepted_count(request.event_count) == 0).map_or(Ok(()), Err);
        match result.map_err(|failure| failure.kind) {
            Ok(()) if request.is_priority => {}
            Ok(()) => self.priority.on_backlog_accepted(now),
            Err(FailureKind::Timeout) => self.priority.on_timeout(now, request.sent_at, request.ready_at),
            Err(_) => self.priority.on_other_failure(),
        }
        let is_down = self.settings.has_journal && result.is_err_and(|failure| failure.is_sink_wide);
        self.parking_budget =
            is_down.then(|| self.parking_budget.take().unwrap_or(ParkingBudget { down_since: now, parked: 0 }));
        let Err(failure) = result else {
            for ready in &mut self.ready {
                ready.close_breaker();
            }
            for suspect in self.attribution.on_accepted(now, &request) {
                self.pending_acks.update(now, Delivery { due: Some(now), ..suspect });
            }
            if let Outcome::Each(results) = outcome {
                return self.on_results(now, &request, results);
            }
            for key in request.keys {
                self.accept(now, key);
            }
            return Vec::new();
        };
        let fault = self.attribute(now, &request, failure);
        if failure.kind == FailureKind::Permanent || fault == Fault::Undecided {
            self.ready[request.kind as usize].on_inconclusive(now, request.is_probe);
        } else {
            self.update_breaker(now, &request, failure);
        }
        let is_batch = request.event_count > 1;
        if is_batch && let Outcome::Each(results) = outcome {
            return self.on_results(now, &request, results);
        }
        if fault == Fault::Undecided || fault == Fault::Event && is_batch && failure.retry_after.is_none() {
            self.split(&request);
            return Vec::new();
        }
        let is_attempt = fault == Fault::Event && !is_batch;
        request.keys.into_iter().filter_map(|key| self.fail(now, key, failure, is_attempt)).collect()
    }

    /// Acknowledges each key's events up to the first that failed, and parks the key from there. The sink has reported
    /// a result for each event, so the batch need not be split to find the bad one.
    fn on_results(
        &mut self,
        now: Millis,
        request: &Request,
        mut results: &[Result<(), Failure>],
    ) -> Vec<FailedAttempt> {
        assert_eq!(results.len(), request.event_count, "a sink answers for each event of a request");
        let mut failures = Vec::new();
        for &key in &request.keys {
            let Some(queue) = self.queues.get_mut(key) else { continue };
            let key_results = results.split_off(..queue.in_flight).unwrap_or_default();
            queue.in_flight = key_results.iter().take_while(|result| result.is_ok()).count();
            if let Some(Err(failure)) = key_results.get(queue.in_flight) {
                self.acknowledge(now, key);
                failures.extend(self.fail(now, key, failure, self.always_counts(failure)));
            } else {
                self.accept(now, key);
            }
        }
        failures
    }

    /// Returns whether the failure counts as an attempt regardless of what `Attribution` would decide.
    fn always_counts(&self, failure: &Failure) -> bool {
        failure.is_rejection() || self.settings.on_outage == OnOutage::Spend
    }

    fn attribute(&mut self, now: Millis, request: &Request, failure: &Failure) -> Fault {
        let always_counts = self.always_counts(failure);
        let first = self.queues.get_mut(request.keys[0]).and_then(|queue| queue.events.front());
        match (failure.kind, first) {
            _ if always_counts => Fault::Event,
            (FailureKind::Reset | FailureKind::Timeout, Some(event)) => {
                self.attribution.on_reset(now, request, event, failure.kind, self.last_request)
            }
            _ => {
                self.attribution.on_unavailable();
                Fault::Sink
            }
        }
    }

    /// Reports a failure to the circuit breaker. If probes keep failing while memory is full, parks the unsent events.
    fn update_breaker(&mut self, now: Millis, request: &Request, failure: &Failure) {
        let is_retry = request.kind == TryKind::Retry;
        let retry_after = failure.retry_after;
        let is_fast = !is_retry && failure.kind == FailureKind::Rejected && retry_after.is_none();
        let ready = &mut self.ready[request.kind as usize];
        let failed_probes = ready.on_failure(now, request.keys[0], request.is_probe, |failed| {
            if is_fast { self.backoff.before_fast_probe() } else { self.backoff.before_probe(failed, retry_after) }
        });
        // Each retry reloads a very large event from the database, which would slow the other sinks. So only probe.
        if is_retry && failure.is_sink_wide && request.largest_bytes >= self.settings.read_limit.bytes {
            ready.open_breaker(now + self.backoff.before_probe(0, retry_after));
        }
        let has_probed_enough = failed_probes.is_some_and(|failed| !is_fast || failed % FAST_PROBES_PER_FLOOR == 0);
        if has_probed_enough && !is_retry && self.queues.free_capacity(Origin::Fresh).is_none() {
            self.park_unsent(now);
        }
    }

    /// Acknowledges the key's events in flight. Returns whether the key has more events in memory.
    fn acknowledge(&mut self, now: Millis, key: OrderKey) -> bool {
        self.queues.remove_in_flight(key, |event, origin, tries| {
            for supersession in self.dead_keys.supersessions(event).into_iter().flatten() {
                self.pending_acks.supersede(key, supersession);
            }
            if origin == Origin::Fresh {
                self.pending_acks.acknowledge(now, event.id, key);
                // A snapshot advances only as its rows are acknowledged, so record them without delay.
                if event.is_snapshot() {
                    self.pending_acks.store_by(key, now);
                }
            } else {
                let accepted = Delivery::new(event.id, key, DeliveryState::Accepted);
                self.pending_acks.update(now, Delivery { tries, was_sent: true, ..accepted });
            }
        })
    }

    fn accept(&mut self, now: Millis, key: OrderKey) {
        if self.acknowledge(now, key)
            && !self.drop_if_unassigned(key)
            && let Some(queue) = self.queues.get_mut(key)
        {
            queue.max_batch = (2 * queue.max_batch).min(self.settings.capacity.batch);
            queue.ready_at = now;
            self.enqueue(key);
        }
    }

    /// Requeues a request's keys for an immediate retry in batches of half the size. No attempt is counted.
    fn split(&mut self, request: &Request) {
        for &key in request.keys.iter().rev() {
            if !self.drop_if_unassigned(key)
                && let Some(queue) = self.queues.get_mut(key)
            {
                (queue.in_flight, queue.max_batch) = (0, (request.event_count / 2).max(1));
                self.ready[request.kind as usize].keys.push_front(key);
            }
        }
    }

    /// Parks the key after its first event has failed. That event is scheduled for a retry or becomes a dead letter. In
    /// the latter case the key's next event is sent only after the dead letter is recorded.
    pub(super) fn fail(
        &mut self,
        now: Millis,
        key: OrderKey,
        failure: &Failure,
        is_attempt: bool,
    ) -> Option<FailedAttempt> {
        let queue = self.queues.remove(key)?;
        let event = queue.events.front()?.clone();
        let attempts = queue.tries.attempts + u32::from(is_attempt);
        let mut tries = Tries { attempts, failures: queue.tries.failures.saturating_add(1), ..queue.tries };
        let is_reset = matches!(failure.kind, FailureKind::Reset | FailureKind::Timeout);
        // The resets that were needed to attribute the fault to the event do not lengthen its backoff.
        let steps = if is_reset && is_attempt { attempts } else { tries.failures };
        let time_left = match self.settings.retries.limit {
            _ if !is_attempt => Millis::MAX,
            _ if failure.kind == FailureKind::Permanent => 0,
            RetryLimit::Attempts(most) if attempts >= most => 0,
            RetryLimit::Attempts(_) => Millis::MAX,
            RetryLimit::Time(time) => millis(time) - tries.backoff,
        };
        let is_dead = time_left <= 0;
        let delay = (!is_dead).then(|| self.backoff.after(steps, failure.retry_after).min(time_left));
        tries.backoff = tries.backoff.saturating_add(delay.filter(|_| is_attempt).unwrap_or(0));
        let first = Delivery {
            tries,
            due: delay.map(|delay| now + delay),
            error: Some(failure.cause.clone()),
            ..Delivery::new(event.id, key, if is_dead { DeliveryState::Dead } else { DeliveryState::Waiting })
        };
        if is_dead {
            self.dead_keys.on_dead_letter(key);
        }
        if is_dead || !key.is_in(self.shards) {
            self.attribution.forget(key);
        } else if is_reset && !is_attempt {
            self.attribution.await_evidence(now, &first);
        }
        if queue.origin == Origin::Fresh {
            self.park(now, &queue.events);
            self.pending_acks.park(now, first);
        } else {
            self.pending_acks.update(now, first);
        }
        Some(FailedAttempt { event, attempts, is_dead, cause: failure.cause.clone() })
    }
}
