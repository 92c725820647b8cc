//! Keeps a second record, outside the checkpoint, of how far events were sent, to detect a database that lost commits.
//!
//! The checkpoint lags behind what was sent, and a restore of the captured database rolls it back too. This record has
//! neither problem. It survives a restart as a file in the temporary directory, provided that the directory does.

use std::fs::{File, OpenOptions};
use std::io::{BufReader, Read, Seek, Write};

use parking_lot::Mutex;
use serde::Deserialize;

use super::checkpoint::SentProgress;

#[derive(Default)]
pub struct SentTracker(Mutex<Option<Remembered>>);

struct Remembered {
    /// The `Checkpoint::id` that this belongs to.
    id: u64,
    sent: SentProgress,
    file: Option<File>,
}

#[derive(Deserialize)]
struct StoredCheckpoint {
    id: u64,
    sent: SentProgress,
}

impl Remembered {
    fn open(id: u64) -> Self {
        let path = std::env::temp_dir().join(format!("afterword-{id:016x}.sent"));
        let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path).ok();
        // Parse only the first value: the file is overwritten in place, so the tail of an older text may follow.
        let first = |file: &File| {
            serde_json::Deserializer::from_reader(BufReader::new(file.take(1 << 20))).into_iter().next()?.ok()
        };
        Self { id, sent: file.as_ref().and_then(first).unwrap_or_default(), file }
    }
}

impl SentTracker {
    /// Merges `sent` into the record, and returns the result.
    pub(super) fn merge(&self, id: u64, sent: &SentProgress) -> SentProgress {
        let mut remembered = self.0.lock();
        remembered.take_if(|it| it.id != id);
        let remembered = remembered.get_or_insert_with(|| Remembered::open(id));
        let latest = remembered.sent.merged_with(sent);
        if remembered.sent != latest {
            remembered.sent = latest.clone();
            if let Some((file, json)) = remembered.file.as_mut().zip(serde_json::to_vec(&latest).ok()) {
                _ = file.rewind().and_then(|()| file.write_all(&json));
            }
        }
        latest
    }

    /// Merges the leader's stored checkpoint into the record. A standby instance calls this.
    pub fn merge_stored(&self, checkpoint: &str) {
        if let Ok(StoredCheckpoint { id, sent }) = serde_json::from_str(checkpoint) {
            self.merge(id, &sent);
        }
    }
}
