//! Decides which shards one dispatcher holds. No I/O.
//!
//! The live dispatchers of a sink get equal shares. One that has too many gives up each surplus
//! shard as soon as nothing of it is in flight or unrecorded; one that has too few takes free ones.

use crate::event::Shards;
use crate::source::{LeaseRequest, Millis, ShardAssignment};

const RENEWALS_PER_TERM: Millis = 4;
const LOOK_INTERVAL: Millis = 250;
/// While waiting for shards that another is giving up.
const EAGER_LOOK_INTERVAL: Millis = 40;

pub enum Ask {
    Look,
    LeaseRequest(LeaseRequest),
}

pub struct Lease {
    id: i64,
    pub term: Millis,
    held: Shards,
    /// Among `held`. Once here, a shard is served again only after it has been released.
    releasing: Shards,
    take: Shards,
    evicts: bool,
    is_new: bool,
    is_leaving: bool,
    has_ended: bool,
    /// When the unanswered question was put.
    asked_at: Option<Millis>,
    valid_until: Millis,
    renew_at: Millis,
    look_at: Millis,
}

/// The lowest `count` of the shards.
fn some(shards: Shards, count: u32) -> Shards {
    (0..Shards::BITS).map(|shard| shards & 1 << shard).filter(|bit| *bit != 0).take(count as usize).sum()
}

impl Lease {
    pub fn new(id: i64, term: Millis) -> Self {
        Self {
            id,
            term,
            held: 0,
            releasing: 0,
            take: 0,
            evicts: false,
            is_new: true,
            is_leaving: false,
            has_ended: false,
            asked_at: None,
            valid_until: Millis::MIN,
            renew_at: Millis::MAX,
            look_at: Millis::MIN,
        }
    }

    /// The shards whose events may be read and sent.
    pub fn served(&self) -> Shards {
        self.held & !self.releasing
    }

    /// It counts from before the database was asked, so it ends here first.
    pub fn is_valid(&self, now: Millis) -> bool {
        now < self.valid_until
    }

    pub fn leave(&mut self) {
        (self.is_leaving, self.releasing, self.renew_at) = (true, self.held, Millis::MIN);
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended && self.asked_at.is_none()
    }

    pub fn wake_at(&self) -> Option<Millis> {
        let look_at = if self.is_leaving { Millis::MAX } else { self.look_at };
        self.asked_at.is_none().then(|| self.renew_at.min(look_at))
    }

    /// `busy` gives the shards that have work under way.
    pub fn next(&mut self, now: Millis, busy: impl FnOnce() -> Shards) -> Option<Ask> {
        if self.asked_at.is_some() || self.has_ended {
            return None;
        }
        let idle = if self.releasing == 0 { 0 } else { self.releasing & !busy() };
        let ask = if now >= self.renew_at || idle != 0 || self.take != 0 || self.evicts {
            (self.held, self.releasing) = (self.held & !idle, self.releasing & !idle);
            let request_lease = LeaseRequest {
                lease: self.id,
                is_new: self.is_new,
                is_leaving: self.is_leaving,
                keep: self.held,
                take: if self.is_leaving { 0 } else { self.take },
                evicts: self.evicts,
            };
            (self.take, self.evicts, self.has_ended) = (0, false, request_lease.ends_lease());
            self.renew_at = now + self.term / RENEWALS_PER_TERM;
            Ask::LeaseRequest(request_lease)
        } else if now >= self.look_at && !self.is_leaving {
            Ask::Look
        } else {
            return None;
        };
        self.asked_at = Some(now);
        Some(ask)
    }

    pub fn on_granted(&mut self, shards: Shards) {
        self.valid_until = self.asked_at.take().map_or(Millis::MIN, |asked_at| asked_at + self.term);
        (self.held, self.is_new) = (shards, false);
        if self.is_leaving {
            self.releasing = shards;
        }
    }

    pub fn on_shares(&mut self, now: Millis, shares: &[ShardAssignment]) {
        self.asked_at = None;
        let others = || shares.iter().filter(|share| share.lease != self.id);
        let staying = || others().filter(|share| share.is_live && !share.is_leaving);
        let count = staying().count() + 1;
        let rank = staying().filter(|share| share.lease < self.id).count();
        let fair = Shards::BITS / count as u32 + u32::from(rank < Shards::BITS as usize % count);
        // An instance whose subscription has been overtaken keeps its lease, and leaves the shards to the others.
        let quota = if shares.iter().any(|share| share.lease == self.id && share.is_leaving) { 0 } else { fair };

        let served = self.served();
        let free = others().filter(|share| share.is_live).fold(!self.held, |free, share| free & !share.shards);
        self.take = some(free, quota.saturating_sub(served.count_ones()));
        self.releasing |= some(served, served.count_ones().saturating_sub(quota));
        self.evicts = others().any(|share| !share.is_live);
        if others().count() == shares.len() {
            // It is new, or has been evicted, which the answer to a bid will say.
            self.renew_at = now;
        }
        let interval = if (served | self.take).count_ones() < quota { EAGER_LOOK_INTERVAL } else { LOOK_INTERVAL };
        self.look_at = now + interval.min(self.term / RENEWALS_PER_TERM);
    }
}
