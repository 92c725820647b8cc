//! Decides which shards this instance owns for each sink. No I/O.
//!
//! The live leases of a sink divide its shards into equal ranges, in the order of their instances. So an instance owns
//! the same shards for every sink, and can finish an event for all of them at once. A lease gives up a shard outside
//! its range as soon as nothing of that shard is in flight or unstored, and takes those in its range as they come free.

use crate::event::Shards;
use crate::store::{LeaseRequest, Millis, ShardAssignment};

const RENEWALS_PER_TERM: Millis = 4;
const CHECK_INTERVAL: Millis = 250;
/// The interval while a lease waits for shards that another is giving up.
const EAGER_CHECK_INTERVAL: Millis = 40;

/// One sink's lease.
pub struct Lease {
    pub id: i64,
    owned: Shards,
    /// Among `owned`. Once here, a shard is served again only after it has been released.
    releasing: Shards,
    take: Shards,
    evicts: bool,
    state: State,
    pub is_leaving: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The database may not have it yet.
    New,
    Stored,
    /// A check did not find it. The next request will tell whether it has been evicted.
    Missing,
    /// The request that deletes it has been made.
    Ending,
}

/// The range of the lease that has `rank` of `count` leases ahead of it.
fn range(rank: usize, count: usize) -> Shards {
    let start = |rank: usize| rank * (Shards::BITS as usize / count) + rank.min(Shards::BITS as usize % count);
    ((1_u128 << start(rank + 1)) - (1 << start(rank))) as Shards
}

impl Lease {
    pub fn new(id: i64) -> Self {
        Self { id, owned: 0, releasing: 0, take: 0, evicts: false, state: State::New, is_leaving: false }
    }

    /// The shards whose events may be read and sent.
    pub fn served(&self) -> Shards {
        self.owned & !self.releasing
    }

    pub fn releasing(&self) -> Shards {
        self.releasing
    }

    pub fn leave(&mut self) {
        self.is_leaving = true;
        self.releasing = self.owned;
    }

    pub fn is_ending(&self) -> bool {
        self.state == State::Ending
    }

    /// Returns whether it has a change to ask for, beside the release of shards.
    pub fn has_request(&self) -> bool {
        self.take != 0 || self.evicts || matches!(self.state, State::New | State::Missing)
    }

    /// Releases the shards that it can, given those that are `busy`.
    pub fn request(&mut self, busy: Shards) -> LeaseRequest {
        self.owned &= !self.releasing | busy;
        self.releasing &= busy;
        let take = std::mem::take(&mut self.take);
        let request = LeaseRequest {
            lease: self.id,
            is_new: self.state == State::New,
            is_leaving: self.is_leaving,
            keep: self.owned,
            take: if self.is_leaving { 0 } else { take },
            evicts: std::mem::take(&mut self.evicts),
        };
        self.state = if request.ends_lease() { State::Ending } else { State::Stored };
        request
    }

    pub fn on_granted(&mut self, shards: Shards) {
        self.owned = shards;
        if self.is_leaving {
            self.releasing = shards;
        }
    }

    /// Takes all of the sink's leases. Returns whether it has to wait for shards that another lease still owns.
    pub fn on_assignments(&mut self, instance: i64, leases: &[ShardAssignment]) -> bool {
        let own = leases.iter().find(|lease| lease.lease == self.id);
        let others = || leases.iter().filter(|lease| lease.lease != self.id);
        let staying = || others().filter(|lease| lease.is_live && !lease.is_leaving);
        let rank = staying().filter(|lease| (lease.instance, lease.lease) < (instance, self.id)).count();
        // An instance keeps only its lease if the sink is paused, or it must yield to another subscription (see
        // `source::outbox::rollout`).
        let must_yield = own.is_some_and(|own| own.is_leaving);
        let target = if must_yield || self.is_leaving { 0 } else { range(rank, staying().count() + 1) };

        let free = others().filter(|lease| lease.is_live).fold(!self.owned, |free, lease| free & !lease.shards);
        self.take = free & target;
        self.releasing |= self.owned & !target;
        self.evicts = !self.is_leaving && others().any(|lease| !lease.is_live);
        if own.is_none() && self.state == State::Stored {
            self.state = State::Missing;
        }
        self.served() | self.take != target
    }
}

/// When the leases of all sinks are checked and renewed, which they are together, one statement at a time.
pub struct LeaseTimer {
    term: Millis,
    /// When the unanswered check or request was made.
    asked_at: Option<Millis>,
    valid_until: Millis,
    renew_at: Millis,
    check_at: Millis,
}

#[derive(PartialEq, Eq)]
pub enum LeaseStep {
    /// Reads every instance's leases.
    Check,
    /// Renews this instance's leases, and changes their shards.
    Request,
}

impl LeaseTimer {
    pub fn new(term: Millis) -> Self {
        Self { term, asked_at: None, valid_until: Millis::MIN, renew_at: Millis::MAX, check_at: Millis::MIN }
    }

    /// The term counts from before the database was asked, so it ends here before it ends there.
    pub fn is_valid(&self, now: Millis) -> bool {
        now < self.valid_until
    }

    pub fn wake_at(&self) -> Option<Millis> {
        self.asked_at.is_none().then(|| self.renew_at.min(self.check_at))
    }

    pub fn check_now(&mut self) {
        self.check_at = Millis::MIN;
    }

    pub fn request_now(&mut self) {
        self.renew_at = Millis::MIN;
    }

    pub fn stop_checking(&mut self) {
        self.check_at = Millis::MAX;
    }

    pub fn next(&mut self, now: Millis) -> Option<LeaseStep> {
        self.wake_at().filter(|&time| time <= now)?;
        self.asked_at = Some(now);
        if now >= self.renew_at {
            self.renew_at = now + self.term / RENEWALS_PER_TERM;
            Some(LeaseStep::Request)
        } else {
            self.check_at = Millis::MAX;
            Some(LeaseStep::Check)
        }
    }

    pub fn on_checked(&mut self, now: Millis, awaits_shards: bool) {
        let interval = if awaits_shards { EAGER_CHECK_INTERVAL } else { CHECK_INTERVAL };
        self.asked_at = None;
        self.check_at = self.check_at.min(now + interval.min(self.term / RENEWALS_PER_TERM));
    }

    pub fn on_granted(&mut self) {
        self.valid_until = self.asked_at.take().map_or(Millis::MIN, |asked_at| asked_at + self.term);
    }
}
