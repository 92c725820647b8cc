//! Remembers how far the capture has got, apart from the checkpoint.
//!
//! A checkpoint lags behind what was sent, and one that is stored in the captured database goes back in time with it.
//! This memory does neither. It outlasts the process as a file in the temporary directory, where that does.

use std::fs::{File, OpenOptions};
use std::io::{BufReader, Read, Seek, Write};

use parking_lot::Mutex;
use serde::Deserialize;

use super::checkpoint::Sent;

#[derive(Default)]
pub struct CommitMemory(Mutex<Option<Remembered>>);

struct Remembered {
    /// That of the checkpoints.
    id: u64,
    sent: Sent,
    file: Option<File>,
}

/// The part of a stored checkpoint that is remembered.
#[derive(Deserialize)]
struct Stored {
    id: u64,
    sent: Sent,
}

impl Remembered {
    fn open(id: u64) -> Self {
        let path = std::env::temp_dir().join(format!("afterword-{id:016x}.sent"));
        let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path).ok();
        // The end of an earlier and longer text may follow the first value.
        let first = |file: &File| {
            serde_json::Deserializer::from_reader(BufReader::new(file.take(1 << 20))).into_iter().next()?.ok()
        };
        Self { id, sent: file.as_ref().and_then(first).unwrap_or_default(), file }
    }
}

impl CommitMemory {
    /// Adds to what is remembered, and gives all of it.
    pub(super) fn note(&self, id: u64, sent: &Sent) -> Sent {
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

    /// For an instance that stands by, and reads the leader's checkpoint.
    pub fn note_stored(&self, checkpoint: &str) {
        if let Ok(Stored { id, sent }) = serde_json::from_str(checkpoint) {
            self.note(id, &sent);
        }
    }
}
