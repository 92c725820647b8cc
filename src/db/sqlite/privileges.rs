//! SQLite has no roles. What a process may do depends on the permissions of the file and of its directory.

use std::fs::OpenOptions;
use std::io::ErrorKind;
use std::path::PathBuf;

use async_trait::async_trait;

use super::Sqlite;
use crate::db::privileges::{Grant, Privileges};
use crate::db::sql::{Credentials, Driver, Workload};
use crate::db::{Access, Deadline};
use crate::error::{Error, Result};
use crate::model::privileges::Needs;

#[async_trait]
impl Privileges for Sqlite {
    async fn grants(&self, _: &Needs) -> Result<Vec<Grant>> {
        Ok(Vec::new())
    }

    fn credentials(&self) -> Option<&Credentials> {
        None
    }

    async fn own_grantee(&self) -> Result<Option<String>> {
        Ok(None)
    }

    fn grantee(&self, _: &str) -> Result<Option<String>> {
        Ok(None)
    }

    async fn unwritable_path(&self) -> Result<Option<PathBuf>> {
        // SQLite is asked about the file itself, since closing a second descriptor would release its locks.
        let mut session = self.session(Access::SingleRead, Workload::Requests, Deadline::distant()).await?;
        if session.run(|connection| connection.is_readonly(rusqlite::MAIN_DB)).await? {
            return Ok(Some(self.path.clone()));
        }
        // The log of writes goes beside the file that any symbolic link leads to.
        let path = self.path.canonicalize().map_err(Error::unavailable)?;
        let mut log = path.clone().into_os_string();
        log.push("-wal");
        if OpenOptions::new().write(true).open(&log).is_err_and(|error| error.kind() != ErrorKind::NotFound) {
            return Ok(Some(log.into()));
        }
        Ok(path.parent().filter(|directory| tempfile::tempfile_in(directory).is_err()).map(PathBuf::from))
    }
}
