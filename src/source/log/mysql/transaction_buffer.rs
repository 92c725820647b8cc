//! The events of a transaction, until it is known to commit.
//!
//! The binlog also has transactions that were rolled back, wholly or to a savepoint, if they touched a table that
//! cannot be; and XA transactions long before their outcome.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};

use tempfile::SpooledTempFile;

/// Beyond this they go to a temporary file.
const BYTES_IN_MEMORY: usize = 2 << 20;
const HEADING: usize = 13;

/// An event; or under the kind of a query, an effect and its table as JSON.
pub struct Record {
    pub kind: u8,
    /// Of its first change in the transaction.
    pub place: u64,
    pub data: Vec<u8>,
}

pub struct Held {
    file: SpooledTempFile,
    length: u64,
    savepoints: HashMap<String, u64>,
}

impl Default for Held {
    fn default() -> Self {
        Self { file: SpooledTempFile::new(BYTES_IN_MEMORY), length: 0, savepoints: HashMap::new() }
    }
}

impl Held {
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub fn add(&mut self, kind: u8, place: u64, data: &[u8]) -> io::Result<()> {
        let mut heading = [kind; HEADING];
        heading[1..9].copy_from_slice(&place.to_le_bytes());
        heading[9..].copy_from_slice(&(data.len() as u32).to_le_bytes());
        self.length += (HEADING + data.len()) as u64;
        self.file.write_all(&heading).and_then(|()| self.file.write_all(data))
    }

    pub fn set_savepoint(&mut self, name: String) {
        self.savepoints.insert(name, self.length);
    }

    /// One that was set before the transaction's first change is not logged.
    pub fn roll_back_to(&mut self, name: &str) -> io::Result<()> {
        self.length = self.savepoints.get(name).map_or(0, |length| self.length.min(*length));
        self.file.seek(SeekFrom::Start(self.length)).map(drop)
    }

    pub fn leave_memory(&mut self) -> io::Result<()> {
        self.file.roll()
    }

    pub fn records(mut self) -> io::Result<impl Iterator<Item = io::Result<Record>>> {
        self.file.rewind()?;
        let capacity = if self.file.is_rolled() { 64 << 10 } else { 0 };
        let mut source = BufReader::with_capacity(capacity, self.file).take(self.length);
        Ok(std::iter::from_fn(move || (source.limit() > 0).then(|| read(&mut source))))
    }
}

fn read(source: &mut impl Read) -> io::Result<Record> {
    let mut heading = [0; HEADING];
    source.read_exact(&mut heading)?;
    let [kind, place @ .., a, b, c, d] = heading;
    let mut data = vec![0; u32::from_le_bytes([a, b, c, d]) as usize];
    source.read_exact(&mut data).map(|()| Record { kind, place: u64::from_le_bytes(place), data })
}
