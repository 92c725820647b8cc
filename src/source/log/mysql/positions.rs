//! Resolves binlog positions: the current end, one that an operator typed, or the one stored in the checkpoint.
//!
//! A stored position may be invalid because the server has purged or reset its binlog, or is a different server after a
//! failover. It is then found again by its GTIDs, or else the reason why capture cannot resume is returned.

use async_trait::async_trait;

use super::Binlog;
use super::dump::{Dump, FIRST_OFFSET, Until, file_number, lsn, shift_of};
use super::gtids::Gtids;
use crate::db::mysql::connection::Flavour;
use crate::db::mysql::session::{RowFormat, Session};
use crate::error::{Code, Error, Result, excerpt};
use crate::event::Lsn;
use crate::source::log::protocol::{BinlogPosition, BinlogPositions};
use crate::value::{Kind, Value};

const PURGED: &str = "the server has purged binlog that was not yet read";
const RESET: &str = "the binlog has been reset, or the database has gone back to an earlier time";
const BEHIND: &str = "this server lacks transactions that were read from another";
const BEHIND_OR_PURGED: &str =
    "this server lacks transactions that were read from another, or has purged some that were not";
const OTHER_SERVER: &str = "this is another server's binlog, in which only GTIDs could tell the position";

/// The server's binlog files with their sizes, oldest first. Never empty.
pub struct Files(Vec<(String, u64)>);

impl Files {
    pub async fn list(session: &mut Session) -> Result<Self> {
        let rows = session.rows("SHOW BINARY LOGS".into(), RowFormat::new(&[Kind::Text, Kind::BigInt])).await?;
        let file = |row: &Vec<Value>| Some((row[0].as_text()?.into_owned(), row[1].as_int()?.cast_unsigned()));
        let files = Vec::from_iter(rows.iter().filter_map(file));
        if files.is_empty() { Err(Error::unavailable("the server has no binlog")) } else { Ok(Self(files)) }
    }

    pub fn names(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.0.iter().map(|(name, _)| &**name)
    }

    fn size(&self, file: &str) -> Option<u64> {
        self.0.iter().find(|(name, _)| name == file).map(|(_, size)| *size)
    }
}

/// Returns the file and offset at which the next transaction will be written.
pub async fn end_of_log(session: &mut Session) -> Result<(String, u32)> {
    status(session).await.map(|(file, offset, _)| (file, offset))
}

/// Returns `binlog_do_db` and `binlog_ignore_db`: the databases that are logged, and those that are not.
pub async fn filters(session: &mut Session) -> Result<[String; 2]> {
    status(session).await.map(|(_, _, filters)| filters)
}

async fn status(session: &mut Session) -> Result<(String, u32, [String; 2])> {
    let statement = if session.flavour == Flavour::Mysql && session.version >= [8, 2] {
        "SHOW BINARY LOG STATUS"
    } else {
        "SHOW MASTER STATUS"
    };
    let row = session.rows(statement.into(), RowFormat::new(&[Kind::Text, Kind::BigInt])).await?.pop();
    let row = row.ok_or_else(|| Error::unavailable("the server has no binlog"))?;
    let [file, logged, ignored] = [0, 2, 3].map(|at| row[at].clone().into_text().unwrap_or_default());
    Ok((file, row[1].as_int().unwrap_or(0) as u32, [logged, ignored]))
}

async fn variable(session: &mut Session, name: &str) -> Result<String> {
    let rows = session.rows(format!("SELECT @@global.{name}"), RowFormat::TEXTS).await?;
    Ok(rows.into_iter().flatten().find_map(Value::into_text).unwrap_or_default())
}

/// Returns a position without a file id or GTIDs, which is enough to start a dump.
pub fn bare_position(file: &str, offset: u32, shift: i64) -> BinlogPosition {
    BinlogPosition { lsn: lsn(file, offset, shift), file: file.into(), file_id: [0; 2], gtids: None }
}

impl Binlog {
    /// Returns the full position at `file:offset`. The GTIDs are collected by reading the file from its start, because
    /// the server does not report its GTID set and its position as of the same instant.
    async fn position_at(&self, file: &str, offset: u32, shift: i64) -> Result<BinlogPosition> {
        let mut session = self.database.autocommit().await?;
        let flavour = session.flavour;
        let gtids = match flavour {
            Flavour::Mariadb => Some(String::new()),
            Flavour::Mysql if variable(&mut session, "gtid_mode").await? == "ON" => {
                Some(variable(&mut session, "gtid_purged").await?)
            }
            Flavour::Mysql => None,
        };
        drop(session);
        let start = BinlogPosition { gtids, ..bare_position(file, FIRST_OFFSET, shift) };
        let mut dump = Dump::at(self.address(), &start, Until::EndOfLog).await?;
        let target = lsn(file, offset, shift);
        // The file's second event lists the GTIDs of all earlier files.
        let mut is_at_end = dump.next().await?.is_none();
        let is_in_header = target <= dump.lsn();
        while !is_at_end && dump.lsn() < target {
            is_at_end = dump.next().await?.is_none();
        }
        let position = dump.binlog_position().filter(|position| is_in_header || position.lsn == target);
        position.ok_or_else(|| Error::bad_input(format!("no transaction of the binlog begins at {file}:{offset}")))
    }

    pub(super) async fn file_id(&self, file: &str) -> Result<Option<[u32; 2]>> {
        let dump = Dump::at(self.address(), &bare_position(file, FIRST_OFFSET, 0), Until::EndOfLog).await?;
        Ok(dump.binlog_position().map(|position| position.file_id))
    }

    /// Returns whether this server has the position's file (by file id, not only by name), at least up to its offset.
    async fn has_position(&self, position: &BinlogPosition, files: &Files) -> Result<bool> {
        let is_long_enough = files.size(&position.file).is_some_and(|size| size >= position.offset().into());
        Ok(is_long_enough && self.file_id(&position.file).await? == Some(position.file_id))
    }

    /// Returns the file and offset of the first transaction that is not in `gtids`, or else of the binlog's end.
    async fn offset_after(&self, gtids: &str, files: &Files) -> Result<(String, u32)> {
        let (file, offset) = end_of_log(&mut self.database.autocommit().await?).await?;
        let names = Vec::from_iter(files.names().chain([&*file]));
        let mut dump = Dump::after(self.address(), gtids, &names).await?;
        while let Some(step) = dump.next().await? {
            if step.begins {
                return Ok((dump.file_offset().0.to_owned(), dump.file_offset().1));
            }
        }
        Ok((file, offset))
    }
}

#[async_trait]
impl BinlogPositions for Binlog {
    async fn resolve(&self, at: Option<&str>) -> Result<BinlogPosition> {
        let mut session = self.database.autocommit().await?;
        let Some(at) = at else {
            let (file, offset) = end_of_log(&mut session).await?;
            drop(session);
            return self.position_at(&file, offset, 0).await;
        };
        let files = Files::list(&mut session).await?;
        let location = match (at.trim().rsplit_once(':').filter(|(file, _)| file.contains('.')), Gtids::parse(at)) {
            (Some((file, _)), _) if files.size(file).is_none() => {
                let message = format!("the server has no file `{}`: its oldest is {}", excerpt(file), files.0[0].0);
                return Err(Error::bad_input(message));
            }
            (Some((file, offset)), _) => offset.parse().ok().map(|offset| (file.to_owned(), offset)),
            (None, Some(gtids)) if !gtids.is_within(&executed_gtids(&mut session).await?) => {
                return Err(Error::bad_input("the server lacks some of these GTIDs"));
            }
            (None, Some(gtids)) if !gtids.to_string().is_empty() => {
                Some(self.offset_after(&gtids.to_string(), &files).await?)
            }
            _ => None,
        };
        drop(session);
        let message =
            || format!("`{}` is neither a position such as binlog.000042:1234 nor a set of GTIDs", excerpt(at));
        let (file, offset) = location.ok_or_else(|| Error::bad_input(message()))?;
        self.position_at(&file, offset, 0).await
    }

    async fn find_resume_position(
        &self,
        position: &BinlogPosition,
        latest: Option<&BinlogPosition>,
        reached: Lsn,
    ) -> Result<Result<BinlogPosition, &'static str>> {
        let mut session = self.database.autocommit().await?;
        let files = Files::list(&mut session).await?;
        let shift = shift_of(position);
        let is_same_server = variable(&mut session, "server_id").await? == position.file_id[0].to_string();
        let executed = executed_gtids(&mut session).await?;
        drop(session);
        if let Some((last, end)) = files.0.last()
            && self.has_position(position, &files).await?
        {
            let mut is_complete = lsn(last, u32::try_from(*end).unwrap_or(u32::MAX), shift) >= reached;
            // A restored server continues in a new file, so its binlog may end later and still lack a transaction.
            if let Some(latest) = latest {
                is_complete &= self.has_position(latest, &files).await?;
            }
            return Ok(if is_complete { Ok(position.clone()) } else { Err(RESET) });
        }
        // After a reset, the same GTIDs are given to other transactions.
        if is_same_server && file_number(&position.file) >= file_number(&files.0[0].0) {
            return Ok(Err(RESET));
        }
        let Some(gtids) = &position.gtids else { return Ok(Err(if is_same_server { PURGED } else { OTHER_SERVER })) };
        let read = latest.unwrap_or(position).gtids.as_deref().and_then(Gtids::parse);
        if !read.is_some_and(|read| read.is_within(&executed)) {
            return Ok(Err(if is_same_server { RESET } else { BEHIND }));
        }
        // MariaDB's sequence numbers only count transactions. Only the server can say if they are the same ones.
        if let Some(read) = latest.and_then(|latest| latest.gtids.as_deref()).filter(|_| !is_same_server)
            && let Err(Error { code: Code::NotFound, .. }) = self.offset_after(read, &files).await
        {
            return Ok(Err(BEHIND));
        }
        let (file, offset) = match self.offset_after(gtids, &files).await {
            Err(Error { code: Code::NotFound, .. }) => {
                return Ok(Err(if is_same_server { PURGED } else { BEHIND_OR_PURGED }));
            }
            location => location?,
        };
        let new_shift = (reached.0 >> 32).cast_signed() + 1 - i64::from(file_number(&file));
        self.position_at(&file, offset, if is_same_server { shift } else { new_shift }).await.map(Ok)
    }

    async fn after_one_purged(&self, position: &BinlogPosition) -> Result<Option<BinlogPosition>> {
        let mut session = self.database.autocommit().await?;
        let (oldest, _) = Files::list(&mut session).await?.0.remove(0);
        let is_same_server = variable(&mut session, "server_id").await? == position.file_id[0].to_string();
        let logs_all = filters(&mut session).await?.iter().all(String::is_empty);
        drop(session);
        if !is_same_server || !logs_all || file_number(&oldest) <= file_number(&position.file) {
            return Ok(None);
        }
        let start = self.position_at(&oldest, FIRST_OFFSET, shift_of(position)).await?;
        let [read, purged] = [position, &start].map(|it| it.gtids.as_deref().and_then(Gtids::parse));
        let is_one_more =
            |(read, purged): (Gtids, Gtids)| read.is_within(&purged) && purged.count() == read.count() + 1;
        Ok(read.zip(purged).is_some_and(is_one_more).then_some(start))
    }

    async fn end_of_log(&self, position: &BinlogPosition) -> Result<Lsn> {
        let (file, offset) = end_of_log(&mut self.database.autocommit().await?).await?;
        Ok(lsn(&file, offset, shift_of(position)))
    }

    async fn bytes_after(&self, position: &BinlogPosition) -> Result<u64> {
        let files = Files::list(&mut self.database.autocommit().await?).await?;
        let later = files.0.iter().skip_while(|(name, _)| **name != *position.file);
        Ok(later.map(|(_, size)| size).sum::<u64>().saturating_sub(position.offset().into()))
    }
}

async fn executed_gtids(session: &mut Session) -> Result<Gtids> {
    let name = if session.flavour == Flavour::Mariadb { "gtid_binlog_pos" } else { "gtid_executed" };
    Ok(Gtids::parse(&variable(session, name).await?).unwrap_or_default())
}
