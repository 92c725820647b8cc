//! Epoch support for SQLite: detects that the database file has been replaced or restored.

use std::path::Path;
use std::sync::LazyLock;
use std::time::UNIX_EPOCH;

use super::Sqlite;
use crate::db::sql::{Dialect, Probe};
use crate::model::catalog::Table;

/// Restoring a disk image keeps the inodes, but reboots the machine. Only Linux has a boot id.
static BOOT_ID: LazyLock<String> =
    LazyLock::new(|| std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());

/// A copy of the file has a different inode or creation time. A copy written over the original changes neither, and is
/// detected only by comparison with the locally saved epoch state.
#[derive(Clone)]
pub struct FileIdentity {
    inode: u64,
    created_at: Option<i64>,
}

impl FileIdentity {
    pub fn read(path: &Path) -> std::io::Result<Self> {
        let metadata = path.metadata()?;
        let age = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        #[cfg(unix)]
        let inode = std::os::unix::fs::MetadataExt::ino(&metadata);
        #[cfg(not(unix))]
        let inode = 0;
        Ok(Self { inode, created_at: age.map(|age| age.as_millis() as i64) })
    }

    pub fn origin(&self) -> String {
        format!("{}:{}", self.inode, self.created_at.unwrap_or_default())
    }

    pub fn probe(&self, table: &Table, is_serial: bool) -> Probe {
        let last =
            format!("coalesce((SELECT seq FROM sqlite_sequence WHERE name = {}), 0)", Sqlite::literal(&table.name));
        Probe {
            server: Sqlite::literal(&format!("{}:{}", self.origin(), BOOT_ID.trim())),
            started_at: self.created_at.map_or("NULL".into(), |time| time.to_string()),
            table: "''".into(),
            last_id: if is_serial { last } else { "NULL".into() },
            row_security_fix: "NULL".into(),
        }
    }
}
