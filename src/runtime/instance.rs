//! This process among the instances of a deployment.
//!
//! Each holds a lock on a temporary file for as long as it lives. One that finds another's file
//! unlocked knows that it is dead, and need not wait for its leases to lapse.

use std::fs::File;
use std::path::PathBuf;

use parking_lot::Mutex;

/// Any beyond these are evicted when their leases lapse.
const REMEMBERED_DEATHS: usize = 64;

pub struct Instance {
    pub id: i64,
    /// For people.
    pub label: String,
    /// `None` where there is no temporary directory to write to.
    _lock: Option<File>,
    departed: Mutex<Vec<i64>>,
}

pub struct LeaseOwner {
    pub instance: i64,
    /// For people.
    pub label: String,
    /// Instances that are known to have died, whose leases need not be waited out.
    pub departed: Vec<i64>,
}

fn lock_path(instance: i64) -> PathBuf {
    std::env::temp_dir().join(format!("afterword-{instance:016x}.lock"))
}

/// This process as `host:pid`.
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
        Ok(Self { id, label: label(), _lock: lock, departed: Mutex::default() })
    }

    /// `false` also if there is no telling.
    pub fn has_died(&self, other: i64) -> bool {
        let mut departed = self.departed.lock();
        if other != self.id && File::open(lock_path(other)).is_ok_and(|file| file.try_lock_shared().is_ok()) {
            _ = std::fs::remove_file(lock_path(other));
            departed.insert(0, other);
            departed.truncate(REMEMBERED_DEATHS);
        }
        departed.contains(&other)
    }

    pub fn owner(&self) -> LeaseOwner {
        let departed = self.departed.lock().clone();
        LeaseOwner { instance: self.id, label: self.label.clone(), departed }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        _ = std::fs::remove_file(lock_path(self.id));
    }
}
