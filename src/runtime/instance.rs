//! The identity of this process among the instances of a deployment, and detection of dead instances.
//!
//! Each instance holds a lock on a temporary file while it runs. An instance that finds another's file unlocked knows
//! that the other has died, and need not wait for its leases to expire.

use std::fs::File;
use std::path::PathBuf;

use parking_lot::Mutex;

/// How many dead instances are remembered. Any others lose their leases only when those expire.
const MAX_DEAD_INSTANCES: usize = 64;

pub struct Instance {
    pub id: i64,
    /// The `host:pid` that operators see.
    pub label: String,
    /// `None` if the lock file could not be created or locked, as when there is no writable temporary directory.
    _lock: Option<File>,
    known_dead: Mutex<Vec<i64>>,
}

pub struct LeaseOwner {
    pub instance: i64,
    /// The `host:pid` that operators see.
    pub label: String,
    /// Instances that are known to have died. Their leases can be taken before they expire.
    pub known_dead: Vec<i64>,
}

fn lock_path(instance: i64) -> PathBuf {
    std::env::temp_dir().join(format!("afterword-{instance:016x}.lock"))
}

/// Returns `host:pid` for this process.
pub fn label() -> String {
    format!("{}:{}", gethostname::gethostname().to_string_lossy(), std::process::id())
}

impl Instance {
    pub fn start() -> anyhow::Result<Self> {
        let id = getrandom::u64()?.cast_signed();
        let lock = File::create_new(lock_path(id)).ok().filter(|file| file.try_lock().is_ok());
        if lock.is_none() {
            _ = std::fs::remove_file(lock_path(id));
        }
        Ok(Self { id, label: label(), _lock: lock, known_dead: Mutex::default() })
    }

    /// Returns whether the other instance is known to have died, and `false` if that cannot be determined.
    pub fn has_died(&self, other: i64) -> bool {
        let mut departed = self.known_dead.lock();
        if other != self.id && File::open(lock_path(other)).is_ok_and(|file| file.try_lock_shared().is_ok()) {
            _ = std::fs::remove_file(lock_path(other));
            departed.insert(0, other);
            departed.truncate(MAX_DEAD_INSTANCES);
        }
        departed.contains(&other)
    }

    pub fn owner(&self) -> LeaseOwner {
        let known_dead = self.known_dead.lock().clone();
        LeaseOwner { instance: self.id, label: self.label.clone(), known_dead }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        _ = std::fs::remove_file(lock_path(self.id));
    }
}
