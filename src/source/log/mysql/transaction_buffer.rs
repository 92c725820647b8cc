//! Buffers a transaction's binlog events, in memory or in a temporary file, until it is known to have committed.
//!
//! Being in the binlog does not imply a commit. A transaction that wrote to a non-transactional table is logged even if
//! it was rolled back, fully or to a savepoint, and an XA transaction is logged when it is prepared.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};

use tempfile::SpooledTempFile;

/// A buffer that grows beyond this moves to a temporary file.
const BYTES_IN_MEMORY: usize = 2 << 20;
const HEADER_SIZE: usize = 13;

/// A binlog event's body or, if `kind` is `QUERY`, a statement's `Effect` and table name as JSON.
pub struct Record {
    pub kind: u8,
    /// The ordinal of the record's first change within the transaction.
    pub ordinal: u64,
    pub data: Vec<u8>,
}

pub struct TransactionBuffer {
    file: SpooledTempFile,
    length: u64,
    savepoints: HashMap<String, u64>,
}

impl Default for TransactionBuffer {
    fn default() -> Self {
        Self { file: SpooledTempFile::new(BYTES_IN_MEMORY), length: 0, savepoints: HashMap::new() }
    }
}

impl TransactionBuffer {
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub fn add(&mut self, kind: u8, ordinal: u64, data: &[u8]) -> io::Result<()> {
        let mut header = [kind; HEADER_SIZE];
        header[1..9].copy_from_slice(&ordinal.to_le_bytes());
        header[9..].copy_from_slice(&(data.len() as u32).to_le_bytes());
        self.length += (HEADER_SIZE + data.len()) as u64;
        self.file.write_all(&header).and_then(|()| self.file.write_all(data))
    }

    pub fn set_savepoint(&mut self, name: String) {
        self.savepoints.insert(name, self.length);
    }

    /// An unknown savepoint was set before the transaction's first change (and so not logged), and discards everything.
    pub fn roll_back_to(&mut self, name: &str) -> io::Result<()> {
        self.length = self.savepoints.get(name).map_or(0, |length| self.length.min(*length));
        self.file.seek(SeekFrom::Start(self.length)).map(drop)
    }

    pub fn spill(&mut self) -> io::Result<()> {
        self.file.roll()
    }

    pub fn records(mut self) -> io::Result<impl Iterator<Item = io::Result<Record>>> {
        self.file.rewind()?;
        let capacity = if self.file.is_rolled() { 64 << 10 } else { 0 };
        let mut source = BufReader::with_capacity(capacity, self.file).take(self.length);
        Ok(std::iter::from_fn(move || (source.limit() > 0).then(|| read_record(&mut source))))
    }
}

fn read_record(source: &mut impl Read) -> io::Result<Record> {
    let mut header = [0; HEADER_SIZE];
    source.read_exact(&mut header)?;
    let [kind, ordinal @ .., a, b, c, d] = header;
    let mut data = vec![0; u32::from_le_bytes([a, b, c, d]) as usize];
    source.read_exact(&mut data).map(|()| Record { kind, ordinal: u64::from_le_bytes(ordinal), data })
}
