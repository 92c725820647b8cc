//! Places in the binlog, and finding one again on a server that may have purged it, or may be another.

use async_trait::async_trait;

use super::Binlog;
use super::dump::{Dump, FIRST_OFFSET, Until, file_number, lsn, shift_of};
use super::gtids::Gtids;
use crate::db::mysql::connection::Flavour;
use crate::db::mysql::session::{Reading, Session};
use crate::error::{Code, Error, Result, excerpt};
use crate::event::Lsn;
use crate::source::log::protocol::{BinlogPosition, BinlogPositions};
use crate::value::{Kind, Value};

const PURGED: &str = "the server has purged binlog that was not yet read";
const RESET: &str = "the binlog has been reset, or the database has gone back to an earlier time";
const BEHIND: &str = "this server lacks transactions that were read from another";
const BEHIND_OR_PURGED: &str =
    "this server lacks transactions that were read from another, or has purged some that were not";
const FOREIGN: &str = "this is another server's binlog, in which only GTIDs could tell the position";

/// The server's files with their sizes, oldest first. There is at least one.
pub struct Files(Vec<(String, u64)>);

impl Files {
    pub async fn list(session: &mut Session) -> Result<Self> {
        let rows = session.rows("SHOW BINARY LOGS".into(), Reading::of(&[Kind::Text, Kind::BigInt])).await?;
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

/// The file and the offset at which the next transaction will be written.
pub async fn end_of_log(session: &mut Session) -> Result<(String, u32)> {
    status(session).await.map(|(file, offset, _)| (file, offset))
}

/// The databases that are logged, and those that are not.
pub async fn filters(session: &mut Session) -> Result<[String; 2]> {
    status(session).await.map(|(_, _, filters)| filters)
}

async fn status(session: &mut Session) -> Result<(String, u32, [String; 2])> {
    let statement = if session.flavour == Flavour::Mysql && session.version >= [8, 2] {
        "SHOW BINARY LOG STATUS"
    } else {
        "SHOW MASTER STATUS"
    };
    let row = session.rows(statement.into(), Reading::of(&[Kind::Text, Kind::BigInt])).await?.pop();
    let row = row.ok_or_else(|| Error::unavailable("the server has no binlog"))?;
    let [file, logged, ignored] = [0, 2, 3].map(|at| row[at].clone().into_text().unwrap_or_default());
    Ok((file, row[1].as_int().unwrap_or(0) as u32, [logged, ignored]))
}

async fn variable(session: &mut Session, name: &str) -> Result<String> {
    let rows = session.rows(format!("SELECT @@global.{name}"), Reading::TEXTS).await?;
    Ok(rows.into_iter().flatten().find_map(Value::into_text).unwrap_or_default())
}

/// One to start a dump from, of which nothing is known but the place.
pub fn bare(file: &str, offset: u32, shift: i64) -> BinlogPosition {
    BinlogPosition { lsn: lsn(file, offset, shift), file: file.into(), origin: [0; 2], gtids: None }
}

impl Binlog {
    /// Reads the file from its start, since the server's own account of its GTIDs is not of the same instant as its position.
    async fn anchor_at(&self, file: &str, offset: u32, shift: i64) -> Result<BinlogPosition> {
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
        let start = BinlogPosition { gtids, ..bare(file, FIRST_OFFSET, shift) };
        let mut dump = Dump::at(self.address(), &start, Until::TheEnd).await?;
        let target = lsn(file, offset, shift);
        // The GTIDs before the file are in its second event.
        let mut is_over = dump.next().await?.is_none();
        let is_in_heading = target <= dump.lsn();
        while !is_over && dump.lsn() < target {
            is_over = dump.next().await?.is_none();
        }
        let binlog_position =
            dump.binlog_position().filter(|binlog_position| is_in_heading || binlog_position.lsn == target);
        binlog_position
            .ok_or_else(|| Error::bad_input(format!("no transaction of the binlog begins at {file}:{offset}")))
    }

    pub(super) async fn origin(&self, file: &str) -> Result<Option<[u32; 2]>> {
        let dump = Dump::at(self.address(), &bare(file, FIRST_OFFSET, 0), Until::TheEnd).await?;
        Ok(dump.binlog_position().map(|binlog_position| binlog_position.origin))
    }

    /// Whether this server has the anchor's own file, at least as far as the anchor.
    async fn has(&self, binlog_position: &BinlogPosition, files: &Files) -> Result<bool> {
        let is_long_enough =
            files.size(&binlog_position.file).is_some_and(|size| size >= binlog_position.offset().into());
        Ok(is_long_enough && self.origin(&binlog_position.file).await? == Some(binlog_position.origin))
    }

    /// Where the first transaction begins that is not among the `gtids`, or else the end.
    async fn place_after(&self, gtids: &str, files: &Files) -> Result<(String, u32)> {
        let (file, offset) = end_of_log(&mut self.database.autocommit().await?).await?;
        let names = Vec::from_iter(files.names().chain([&*file]));
        let mut dump = Dump::after(self.address(), gtids, &names).await?;
        while let Some(step) = dump.next().await? {
            if step.begins {
                return Ok((dump.place().0.to_owned(), dump.place().1));
            }
        }
        Ok((file, offset))
    }
}

#[async_trait]
impl BinlogPositions for Binlog {
    async fn binlog_position(&self, at: Option<&str>) -> Result<BinlogPosition> {
        let mut session = self.database.autocommit().await?;
        let Some(at) = at else {
            let (file, offset) = end_of_log(&mut session).await?;
            drop(session);
            return self.anchor_at(&file, offset, 0).await;
        };
        let files = Files::list(&mut session).await?;
        let place = match (at.trim().rsplit_once(':').filter(|(file, _)| file.contains('.')), Gtids::parse(at)) {
            (Some((file, _)), _) if files.size(file).is_none() => {
                return Err(Error::bad_input(format!(
                    "the server has no file `{}`: its oldest is {}",
                    excerpt(file),
                    files.0[0].0
                )));
            }
            (Some((file, offset)), _) => offset.parse().ok().map(|offset| (file.to_owned(), offset)),
            (None, Some(gtids)) if !gtids.is_within(&executed(&mut session).await?) => {
                return Err(Error::bad_input("the server lacks some of these GTIDs"));
            }
            (None, Some(gtids)) if !gtids.to_string().is_empty() => {
                Some(self.place_after(&gtids.to_string(), &files).await?)
            }
            _ => None,
        };
        drop(session);
        let (file, offset) = place.ok_or_else(|| {
            Error::bad_input(format!(
                "`{}` is neither a position such as binlog.000042:1234 nor a set of GTIDs",
                excerpt(at)
            ))
        })?;
        self.anchor_at(&file, offset, 0).await
    }

    async fn find(
        &self,
        binlog_position: &BinlogPosition,
        latest: Option<&BinlogPosition>,
        reached: Lsn,
    ) -> Result<Result<BinlogPosition, &'static str>> {
        let mut session = self.database.autocommit().await?;
        let files = Files::list(&mut session).await?;
        let shift = shift_of(binlog_position);
        let is_same_server = variable(&mut session, "server_id").await? == binlog_position.origin[0].to_string();
        let executed = executed(&mut session).await?;
        drop(session);
        if let Some((last, end)) = files.0.last()
            && self.has(binlog_position, &files).await?
        {
            let mut is_whole = lsn(last, u32::try_from(*end).unwrap_or(u32::MAX), shift) >= reached;
            // A restored server goes on in a new file, so its binlog may end later and still lack a transaction.
            if let Some(latest) = latest {
                is_whole &= self.has(latest, &files).await?;
            }
            return Ok(if is_whole { Ok(binlog_position.clone()) } else { Err(RESET) });
        }
        // After a reset, the same GTIDs are given to other transactions.
        if is_same_server && file_number(&binlog_position.file) >= file_number(&files.0[0].0) {
            return Ok(Err(RESET));
        }
        let Some(gtids) = &binlog_position.gtids else { return Ok(Err(if is_same_server { PURGED } else { FOREIGN })) };
        let read = latest.unwrap_or(binlog_position).gtids.as_deref().and_then(Gtids::parse);
        if !read.is_some_and(|read| read.is_within(&executed)) {
            return Ok(Err(if is_same_server { RESET } else { BEHIND }));
        }
        // MariaDB's numbers say how many transactions there are, and only the server can say whether they are the same.
        if let Some(read) = latest.and_then(|latest| latest.gtids.as_deref()).filter(|_| !is_same_server)
            && let Err(Error { code: Code::NotFound, .. }) = self.place_after(read, &files).await
        {
            return Ok(Err(BEHIND));
        }
        let (file, offset) = match self.place_after(gtids, &files).await {
            Err(Error { code: Code::NotFound, .. }) => {
                return Ok(Err(if is_same_server { PURGED } else { BEHIND_OR_PURGED }));
            }
            place => place?,
        };
        let beyond = (reached.0 >> 32).cast_signed() + 1 - i64::from(file_number(&file));
        self.anchor_at(&file, offset, if is_same_server { shift } else { beyond }).await.map(Ok)
    }

    async fn after_one_purged(&self, binlog_position: &BinlogPosition) -> Result<Option<BinlogPosition>> {
        let mut session = self.database.autocommit().await?;
        let (oldest, _) = Files::list(&mut session).await?.0.remove(0);
        let is_same_server = variable(&mut session, "server_id").await? == binlog_position.origin[0].to_string();
        let logs_all = filters(&mut session).await?.iter().all(String::is_empty);
        drop(session);
        if !is_same_server || !logs_all || file_number(&oldest) <= file_number(&binlog_position.file) {
            return Ok(None);
        }
        let start = self.anchor_at(&oldest, FIRST_OFFSET, shift_of(binlog_position)).await?;
        let [read, purged] = [binlog_position, &start].map(|it| it.gtids.as_deref().and_then(Gtids::parse));
        let is_one_more =
            |(read, purged): (Gtids, Gtids)| read.is_within(&purged) && purged.count() == read.count() + 1;
        Ok(read.zip(purged).is_some_and(is_one_more).then_some(start))
    }

    async fn end(&self, binlog_position: &BinlogPosition) -> Result<Lsn> {
        let (file, offset) = end_of_log(&mut self.database.autocommit().await?).await?;
        Ok(lsn(&file, offset, shift_of(binlog_position)))
    }

    async fn bytes_after(&self, binlog_position: &BinlogPosition) -> Result<u64> {
        let files = Files::list(&mut self.database.autocommit().await?).await?;
        let later = files.0.iter().skip_while(|(name, _)| **name != *binlog_position.file);
        Ok(later.map(|(_, size)| size).sum::<u64>().saturating_sub(binlog_position.offset().into()))
    }
}

async fn executed(session: &mut Session) -> Result<Gtids> {
    let name = if session.flavour == Flavour::Mariadb { "gtid_binlog_pos" } else { "gtid_executed" };
    Ok(Gtids::parse(&variable(session, name).await?).unwrap_or_default())
}
