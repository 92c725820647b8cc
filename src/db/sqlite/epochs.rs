//! What tells one SQLite file from the next.

use std::path::Path;
use std::sync::LazyLock;
use std::time::UNIX_EPOCH;

use super::Sqlite;
use crate::db::sql::{Dialect, Probe};
use crate::model::catalog::Table;
use crate::store::Millis;

/// A disk that is rolled back to a snapshot keeps its inodes, but the machine starts again. Only Linux has this.
static BOOT: LazyLock<String> =
    LazyLock::new(|| std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());

/// A copy has another inode or another time of creation. One that is written over the file has neither, and shows
/// only against the checkpoint.
#[derive(Clone)]
pub struct FileIdentity {
    inode: u64,
    created_at: Option<Millis>,
}

impl FileIdentity {
    pub fn of(path: &Path) -> std::io::Result<Self> {
        let found = path.metadata()?;
        let age = found.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        #[cfg(unix)]
        let inode = std::os::unix::fs::MetadataExt::ino(&found);
        #[cfg(not(unix))]
        let inode = 0;
        Ok(Self { inode, created_at: age.map(|age| age.as_millis() as Millis) })
    }

    pub fn origin(&self) -> String {
        format!("{}:{}", self.inode, self.created_at.unwrap_or_default())
    }

    pub fn probe(&self, table: &Table, is_serial: bool) -> Probe {
        let last =
            format!("coalesce((SELECT seq FROM sqlite_sequence WHERE name = {}), 0)", Sqlite::literal(&table.name));
        Probe {
            server: Sqlite::literal(&format!("{}:{}", self.origin(), BOOT.trim())),
            started: self.created_at.map_or("NULL".into(), |time| time.to_string()),
            table: "''".into(),
            generated: if is_serial { last } else { "NULL".into() },
            row_security: "NULL".into(),
        }
    }
}
