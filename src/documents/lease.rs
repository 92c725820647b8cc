//! Makes one process at a time the writer of an index.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use crate::error::Result;
use crate::runtime::instance::Instance;
use crate::sink::Failure;
use crate::store::{Acquisition, IndexLease};

/// How often a process that waits for the lease asks for it.
const POLL: Duration = Duration::from_millis(20);
/// A process that has kept taking the lease for this long pauses, so that a waiting one gets it.
const TURN: Duration = Duration::from_secs(1);
const PAUSE: Duration = POLL.saturating_add(Duration::from_millis(10));

pub struct Lease {
    store: Arc<dyn IndexLease>,
    ttl: Duration,
    /// Queues the requests of this process.
    turn: Mutex<Turn>,
}

/// A span in which this process has used the lease without a pause.
struct Turn {
    began: Instant,
    released: Instant,
}

impl Lease {
    pub fn new(store: Arc<dyn IndexLease>, ttl: Duration) -> Self {
        Self { store, ttl, turn: Mutex::new(Turn { began: Instant::now(), released: Instant::now() }) }
    }

    pub async fn generation(&self) -> Result<i64> {
        self.store.generation().await
    }

    /// Runs `work` under the lease, and gives it a version that is higher than any before. If another process has taken
    /// the lease meanwhile, `work` may have overwritten a later state, so it runs again.
    pub async fn run<T, F>(&self, instance: &Instance, work: impl Fn(i64) -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let mut turn = self.turn.lock().await;
        if turn.began.elapsed() > TURN {
            sleep(PAUSE.saturating_sub(turn.released.elapsed())).await;
            turn.began = Instant::now();
        }
        loop {
            let version = self.acquire(instance).await?;
            let outcome = tokio::select! {
                outcome = work(version) => Some(outcome),
                lost = self.keep(version) => lost.err().map(|error| Err(error.into())),
            };
            let was_kept = self.store.release(version).await?;
            turn.released = Instant::now();
            if let Some(outcome) = outcome.filter(|_| was_kept) {
                return outcome;
            }
        }
    }

    async fn acquire(&self, instance: &Instance) -> Result<i64> {
        loop {
            match self.store.acquire(&instance.owner(), self.ttl).await? {
                Acquisition::Granted { version } => return Ok(version),
                Acquisition::Taken { instance: other } => {
                    // The next attempt can take the lease of an instance that is known to be dead.
                    instance.has_died(other);
                    sleep(POLL).await;
                }
            }
        }
    }

    /// Renews the lease, and returns once it is lost.
    async fn keep(&self, version: i64) -> Result<()> {
        loop {
            sleep(self.ttl / 3).await;
            if !self.store.renew(version, self.ttl).await? {
                return Ok(());
            }
        }
    }
}
