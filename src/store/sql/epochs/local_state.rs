//! How far this machine has seen a table's ids advance. It is kept outside the database, so a restore cannot undo it.
//!
//! A small file carries it across restarts. The file is not synced, and may be missing: it is then not known whether
//! events were lost, but a new server still begins a new epoch.

use std::collections::HashMap;
use std::fs::{File, Metadata, OpenOptions};
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Identity;
use crate::event::stable_hash;
use crate::store::Millis;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalState {
    pub epoch: i64,
    /// The highest id that was read or recorded.
    pub highest: i64,
    /// The last id that the table's generator had issued.
    pub generated: i64,
    /// The highest id with a recorded delivery.
    pub recorded: i64,
    /// When this was observed, by the database's clock. Every row that was read is older.
    pub at: Millis,
}

/// The row with the highest id that was read. A sink may have got it, although the database has no record of that.
#[derive(Clone)]
pub struct LastRead {
    pub id: i64,
    pub fingerprint: String,
}

/// Room for any fingerprint, so that each save overwrites the whole file.
const FINGERPRINT_WIDTH: usize = 64;

/// The local state of each table, shared by all pools and reloads of a process.
pub struct LocalStates {
    /// The start of each file's path.
    prefix: PathBuf,
    /// A SQLite file that is overwritten keeps its identity, so only its rows show that it went back.
    keeps_last_read: bool,
    tables: Mutex<HashMap<String, Arc<LocalStateCell>>>,
}

pub struct LocalStateCell {
    prefix: PathBuf,
    keeps_last_read: bool,
    state: Mutex<State>,
    /// Locked while a task enters an epoch.
    pub entry_lock: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    seen: Option<LocalState>,
    last_read: Option<LastRead>,
    confirmed_at: Option<Instant>,
    /// `None` until this process has itself been in an epoch.
    identity: Option<Identity>,
    file: Option<File>,
}

impl LocalStates {
    /// For a SQLite database. The files are hidden, so that they are not restored along with `shop.db*`.
    pub fn beside(database: &Path) -> Arc<Self> {
        let name = database.file_name().unwrap_or_default().to_string_lossy();
        Self::at(database.with_file_name(format!(".{name}.afterword")), true)
    }

    /// For a server. The configuration's `directory` keeps the deployments of a database and of its clone apart.
    pub fn in_temporary_directory(directory: &Path) -> Arc<Self> {
        let directory = directory.join(".").canonicalize().unwrap_or_default();
        let name = format!("afterword-{:016x}", stable_hash([&*directory.to_string_lossy()]));
        Self::at(std::env::temp_dir().join(name), false)
    }

    fn at(prefix: PathBuf, keeps_last_read: bool) -> Arc<Self> {
        Arc::new(Self { prefix, keeps_last_read, tables: Mutex::default() })
    }

    pub fn for_table(&self, table: &str) -> Arc<LocalStateCell> {
        let new = || {
            Arc::new(LocalStateCell {
                prefix: self.prefix.clone(),
                keeps_last_read: self.keeps_last_read,
                state: Mutex::default(),
                entry_lock: Default::default(),
            })
        };
        self.tables.lock().entry(table.to_owned()).or_insert_with(new).clone()
    }
}

impl LocalStateCell {
    pub fn get(&self) -> Option<LocalState> {
        self.state.lock().seen
    }

    pub(super) fn identity(&self) -> Option<Identity> {
        self.state.lock().identity.clone()
    }

    pub(super) fn set_identity(&self, identity: Identity) {
        self.state.lock().identity = Some(identity);
    }

    /// Returns the epoch, if it was confirmed to be current no longer ago than `age`.
    pub fn epoch_confirmed_within(&self, age: Duration) -> Option<i64> {
        let state = self.state.lock();
        state.seen.filter(|_| state.confirmed_at.is_some_and(|at| at.elapsed() < age)).map(|it| it.epoch)
    }

    /// Returns whether the epoch was confirmed too recently for a failover or a restore to have happened since.
    pub fn is_fresh(&self) -> bool {
        self.epoch_confirmed_within(Duration::from_millis(50)).is_some()
    }

    /// Opens the file and returns its content, unless the state is already loaded. The time at which the table's first
    /// epoch began distinguishes one database from another.
    pub fn open(&self, table: &str, first_began_at: Millis) -> Option<(LocalState, Option<LastRead>)> {
        let mut state = self.state.lock();
        if state.seen.is_some() {
            return None;
        }
        let name = format!("{:016x}", stable_hash([table, &first_began_at.to_string()]));
        state.file = open_private(&self.prefix.with_added_extension(name));
        state.file.as_ref().and_then(read)
    }

    /// Starts from what `open` returned, unless another task has already set the state.
    pub fn resume(&self, seen: LocalState, last_read: Option<LastRead>) {
        let mut state = self.state.lock();
        if state.seen.is_none() {
            (state.seen, state.last_read) = (Some(seen), last_read);
        }
    }

    /// Returns whether `record_read` would keep a row with this id.
    pub fn wants_read(&self, id: i64) -> bool {
        self.keeps_last_read && self.state.lock().is_beyond_last_read(id)
    }

    pub fn record_read(&self, epoch: i64, row: LastRead) {
        let mut state = self.state.lock();
        if state.seen.is_some_and(|known| known.epoch == epoch) && state.is_beyond_last_read(row.id) {
            state.last_read = Some(row);
            state.save();
        }
    }

    /// Stores the first observation of an epoch, which may be an earlier epoch than the last one seen.
    pub fn replace(&self, seen: LocalState) {
        let mut state = self.state.lock();
        (state.seen, state.confirmed_at) = (Some(seen), Some(Instant::now()));
        state.last_read = None;
        state.save();
    }

    /// Merges in a later observation of the same epoch.
    pub fn advance(&self, seen: LocalState) {
        self.update(|state, known| {
            if known.epoch == seen.epoch {
                known.highest = known.highest.max(seen.highest);
                known.generated = known.generated.max(seen.generated);
                known.recorded = known.recorded.max(seen.recorded);
                known.at = known.at.max(seen.at);
                state.confirmed_at = Some(Instant::now());
            }
        });
    }

    /// Records an id that the generator issued to this process.
    pub fn record_generated(&self, id: i64) {
        self.update(|_, known| (known.highest, known.generated) = (known.highest.max(id), known.generated.max(id)));
    }

    pub fn expire(&self) {
        self.state.lock().confirmed_at = None;
    }

    fn update(&self, change: impl FnOnce(&mut State, &mut LocalState)) {
        let mut state = self.state.lock();
        let Some(before) = state.seen else { return };
        let mut after = before;
        change(&mut state, &mut after);
        state.seen = Some(after);
        // An idle table writes nothing.
        if after != (LocalState { at: after.at, ..before }) {
            state.save();
        }
    }
}

impl State {
    fn is_beyond_last_read(&self, id: i64) -> bool {
        self.last_read.as_ref().is_none_or(|last| last.id < id)
    }

    fn save(&self) {
        if let (Some(mut file), Some(LocalState { epoch, highest, generated, recorded, at })) =
            (self.file.as_ref(), self.seen)
        {
            let (id, fingerprint) = self.last_read.as_ref().map_or((0, ""), |last| (last.id, &last.fingerprint));
            let numbers = [epoch, highest, generated, recorded, at, id].map(i64::to_be_bytes);
            let content = [numbers.as_flattened(), format!("{fingerprint:FINGERPRINT_WIDTH$}").as_bytes()].concat();
            _ = file.rewind().and_then(|()| file.write_all(&content));
        }
    }
}

fn read(mut file: &File) -> Option<(LocalState, Option<LastRead>)> {
    let mut numbers = [[0; 8]; 6];
    file.read_exact(numbers.as_flattened_mut()).ok()?;
    let [epoch, highest, generated, recorded, at, id] = numbers.map(i64::from_be_bytes);
    let fingerprint = std::io::read_to_string(file).ok()?.trim_end().to_owned();
    let last_read = (!fingerprint.is_empty()).then_some(LastRead { id, fingerprint });
    Some((LocalState { epoch, highest, generated, recorded, at }, last_read))
}

/// Other users can write to the temporary directory, so a symlink, or a file that they could change, is not used.
fn open_private(path: &Path) -> Option<File> {
    let mut options = OpenOptions::new();
    options.read(true).write(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    if path.symlink_metadata().is_ok_and(|found| found.is_file() && is_private(&found))
        && let Ok(file) = options.open(path)
    {
        return Some(file);
    }
    // Another user may have run `migrate`.
    _ = std::fs::remove_file(path);
    options.create_new(true).open(path).ok()
}

#[cfg(unix)]
fn is_private(file: &Metadata) -> bool {
    std::os::unix::fs::MetadataExt::mode(file) & 0o077 == 0
}

#[cfg(not(unix))]
fn is_private(_: &Metadata) -> bool {
    true
}
