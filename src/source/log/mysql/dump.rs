//! A binlog dump: the connection on which the server sends its binlog to a replica. [`Dump`] returns the events one by
//! one, marks those that begin or end a transaction, and tracks the current file, offset and GTID set.
//!
//! The rest of the capture orders positions by `Lsn`. Here that is the file's number plus a `shift` in the high 32
//! bits, and the offset in the low 32. After a failover, the shift is chosen so that the new server's positions keep
//! rising.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use mysql_async::binlog::events::{Event, GtidEvent};
use mysql_async::prelude::Queryable;
use mysql_async::{BinlogStream, BinlogStreamRequest};

use super::bytes::Bytes;
use super::charsets::Charsets;
use super::gtids::{Gtid, Gtids};
use super::integrity::Integrity;
use super::statement::Statement;
use crate::db::mysql::address::Address;
use crate::db::mysql::connection::{Connection, Flavour};
use crate::db::mysql::errors;
use crate::db::mysql::values::quoted;
use crate::error::{Code, Error, Result};
use crate::event::{BinlogCoordinates, Lsn};
use crate::source::log::protocol::BinlogPosition;

pub mod kind {
    pub const QUERY: u8 = 2;
    pub const ROTATE: u8 = 4;
    pub const FORMAT: u8 = 15;
    pub const XID: u8 = 16;
    pub const LOAD_QUERY: u8 = 18;
    pub const TABLE_MAP: u8 = 19;
    pub const INCIDENT: u8 = 26;
    pub const HEARTBEATS: [u8; 2] = [27, 41];
    pub const GTID: u8 = 33;
    pub const ANONYMOUS_GTID: u8 = 34;
    pub const PREVIOUS_GTIDS: u8 = 35;
    pub const XA_PREPARE: u8 = 38;
    pub const PARTIAL_UPDATE: u8 = 39;
    pub const COMPRESSED_TRANSACTION: u8 = 40;
    pub const TAGGED_GTID: u8 = 42;
    pub const MARIADB_GTID: u8 = 162;
    pub const GTID_LIST: u8 = 163;
    pub const COMPRESSED_QUERY: u8 = 165;

    pub fn has_rows(kind: u8) -> bool {
        matches!(kind, 23..=25 | 30..=32 | PARTIAL_UPDATE | 166..=171)
    }
}

pub const FIRST_OFFSET: u32 = 4;
/// The error code for a position from which the server cannot send the binlog.
const NO_SUCH_POSITION: u16 = 1236;
const ARTIFICIAL: u16 = 0x20;
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// Requests a heartbeat every five seconds, and a long write timeout, since reading pauses while the sinks are slow.
const SETTINGS: &str = "SET @master_heartbeat_period = 5000000000, @source_heartbeat_period = 5000000000, \
    @mariadb_slave_capability = 4, net_write_timeout = 3600";

#[derive(Clone, Copy)]
pub enum Until {
    /// The dump stops at the current end of the binlog.
    EndOfLog,
    /// The dump waits for new events until it is dropped. It connects with this server id, or a random one.
    Dropped(Option<u32>),
}

pub struct Transaction {
    pub lsn: Lsn,
    pub micros: i64,
    file: Arc<str>,
    offset: u32,
    server_id: u32,
    gtid: Option<Gtid>,
    /// The server's transaction id, from the XID event at the commit.
    pub xid: u64,
    /// The transaction began with BEGIN or XA START, so it does not end with its first statement.
    is_multi_statement: bool,
    xa_name: Option<String>,
}

pub enum Outcome {
    Commit,
    Rollback,
    /// This variant and the next two contain the name of an XA transaction.
    Prepare(String),
    CommitPrepared(String),
    RollBackPrepared(String),
}

/// A binlog event, with whether it begins or ends a transaction.
pub struct DumpEvent {
    pub event: Event,
    pub kind: u8,
    pub statement: Option<Statement>,
    pub begins: bool,
    pub ends: Option<(Transaction, Outcome)>,
}

pub struct Dump {
    pub flavour: Flavour,
    pub charsets: Charsets,
    events: BinlogStream,
    integrity: Integrity,
    file: Arc<str>,
    shift: i64,
    /// The offset just after the last event.
    offset: u32,
    lsn: Lsn,
    /// The file has passed 4 GiB, where its 32-bit offsets wrap around and become useless.
    has_wrapped: bool,
    /// As in `BinlogPosition`. `None` until the file's format description event has been read.
    file_id: Option<[u32; 2]>,
    gtids: Option<Gtids>,
    current: Option<Transaction>,
}

pub fn file_number(file: &str) -> u32 {
    file.rsplit('.').next().and_then(|digits| digits.parse().ok()).unwrap_or(0)
}

pub fn shift_of(position: &BinlogPosition) -> i64 {
    (position.lsn.0 >> 32).cast_signed() - i64::from(file_number(&position.file))
}

pub fn lsn(file: &str, offset: u32, shift: i64) -> Lsn {
    Lsn((i64::from(file_number(file)) + shift).cast_unsigned() << 32 | u64::from(offset))
}

pub fn corrupt() -> Error {
    Error::internal("the binlog has an event that cannot be read")
}

/// Converts a driver error. A position that the server does not have becomes `Code::NotFound`.
fn dump_error(error: mysql_async::Error) -> Error {
    match errors::code(&error) {
        Some(NO_SUCH_POSITION) => Error::new(Code::NotFound, errors::describe(&error)),
        _ => errors::unavailable(error),
    }
}

impl Transaction {
    pub fn coordinates(&self) -> BinlogCoordinates {
        let file = self.file.clone();
        let gtid = self.gtid.map(|gtid| gtid.to_string());
        BinlogCoordinates { file, offset: self.offset, server_id: self.server_id, gtid }
    }

    pub fn offset(&self) -> u32 {
        self.offset
    }
}

impl Dump {
    /// Starts a dump at `start`, without checking its `file_id`.
    pub async fn at(address: &Address, start: &BinlogPosition, until: Until) -> Result<Self> {
        let request = request(until).with_filename(start.file.as_bytes()).with_pos(start.offset().into());
        let mut dump = Self::start(Connection::open(address).await?, SETTINGS, request).await?;
        (dump.file, dump.offset) = (start.file.clone(), start.offset());
        (dump.lsn, dump.shift) = (start.lsn, shift_of(start));
        dump.gtids = start.gtids.as_deref().and_then(Gtids::parse);
        // Skips the initial ROTATE event, whose file name may have a checksum attached.
        dump.read().await?;
        dump.next().await?.filter(|step| step.kind == kind::FORMAT).ok_or_else(corrupt)?;
        Ok(dump)
    }

    /// Dumps from the first transaction that is not in `gtids` to the end. `files` lists the server's binlog files.
    pub async fn after(address: &Address, gtids: &str, files: &[&str]) -> Result<Self> {
        let connection = Connection::open(address).await?;
        let request = request(Until::EndOfLog);
        let mut dump = match connection.flavour {
            Flavour::Mariadb => {
                Self::start(connection, &format!("{SETTINGS}, @slave_connect_state = {}", quoted(gtids)), request)
                    .await?
            }
            Flavour::Mysql => {
                let sources = gtids.split(',').filter_map(|source| source.parse().ok());
                Self::start(connection, SETTINGS, request.with_gtid().with_gtid_set(sources)).await?
            }
        };
        let first = dump.read().await?.ok_or_else(corrupt)?;
        let named =
            files.iter().find(|file| first.data().get(8..).is_some_and(|name| name.starts_with(file.as_bytes())));
        dump.file = (*named.ok_or_else(corrupt)?).into();
        Ok(dump)
    }

    async fn start(mut connection: Connection, settings: &str, request: BinlogStreamRequest<'_>) -> Result<Self> {
        connection.conn.query_drop(settings).await.map_err(dump_error)?;
        let flavour = connection.flavour;
        let charsets = Charsets::read(&mut connection.conn).await.map_err(dump_error)?;
        let events = connection.conn.get_binlog_stream(request).await.map_err(dump_error)?;
        Ok(Self {
            flavour,
            charsets,
            events,
            integrity: Integrity::default(),
            file: Arc::default(),
            shift: 0,
            offset: FIRST_OFFSET,
            lsn: Lsn(0),
            has_wrapped: false,
            file_id: None,
            gtids: None,
            current: None,
        })
    }

    /// Returns the position before which every transaction has been returned in full.
    pub fn lsn(&self) -> Lsn {
        self.current.as_ref().map_or(self.lsn, |current| current.lsn)
    }

    /// Returns the file and offset where the current transaction began, or else where the next one begins.
    pub fn file_offset(&self) -> (&str, u32) {
        (&self.file, self.current.as_ref().map_or(self.offset, Transaction::offset))
    }

    /// Returns the current position, or `None` if a new dump could not start here, as inside a transaction.
    pub fn binlog_position(&self) -> Option<BinlogPosition> {
        let file_id = self.file_id.filter(|_| self.current.is_none() && !self.has_wrapped)?;
        let gtids = self.gtids.as_ref().map(Gtids::to_string);
        Some(BinlogPosition { lsn: self.lsn, file: self.file.clone(), file_id, gtids })
    }

    async fn read(&mut self) -> Result<Option<Event>> {
        // The driver panics on some damaged events, such as a compressed transaction that ends within an event.
        let event = tokio::time::timeout(READ_TIMEOUT, AssertUnwindSafe(self.events.next()).catch_unwind()).await;
        let event = event.map_err(|_| Error::unavailable("the server has stopped sending its binlog"))?;
        let event = event.map_err(|_| corrupt())?.transpose().map_err(dump_error)?;
        self.integrity.check(event.as_ref())?;
        Ok(event)
    }

    /// Returns the next event, or `None` at the end of the dump. Cancel safe.
    pub async fn next(&mut self) -> Result<Option<DumpEvent>> {
        let Some(event) = self.read().await? else { return Ok(None) };
        let kind = event.header().event_type_raw();
        let end = event.header().log_pos();
        let mut step = DumpEvent { event, kind, statement: None, begins: false, ends: None };
        if kind == kind::ROTATE {
            return self.rotate(Bytes(step.event.data())).map(|()| Some(step));
        }
        let outcome = self.interpret(&mut step)?;
        if end > 0 && step.event.header().flags_raw() & ARTIFICIAL == 0 && !kind::HEARTBEATS.contains(&kind) {
            self.has_wrapped |= self.current.is_some() && end < self.offset;
            self.offset = self.offset.max(end);
            self.lsn = if self.has_wrapped { Lsn(self.lsn.0 + 1) } else { lsn(&self.file, self.offset, self.shift) };
        }
        step.ends = outcome.and_then(|outcome| Some((self.current.take()?, outcome)));
        if let Some((transaction, _)) = &step.ends {
            self.gtids = self.gtids.take().zip(transaction.gtid).map(|(mut all, gtid)| {
                all.add(gtid);
                all
            });
        }
        Ok(Some(step))
    }

    fn rotate(&mut self, mut event: Bytes) -> Result<()> {
        event.take(8).ok_or_else(corrupt)?;
        let file = String::from_utf8_lossy(event.0);
        if *file != *self.file {
            if file_number(&file) <= file_number(&self.file) {
                return Err(Error::unavailable("the binlog's file numbering has restarted"));
            }
            // A transaction that a crash cut short did not commit.
            (self.current, self.file_id, self.has_wrapped) = (None, None, false);
            (self.offset, self.lsn) = (FIRST_OFFSET, lsn(&file, FIRST_OFFSET, self.shift));
            self.file = file.into();
        }
        Ok(())
    }

    fn interpret(&mut self, step: &mut DumpEvent) -> Result<Option<Outcome>> {
        let header = step.event.header();
        let mut data = Bytes(step.event.data());
        match step.kind {
            kind::FORMAT => self.file_id = Some([header.server_id(), header.timestamp()]),
            kind::GTID_LIST => self.gtids = self.gtids.take().and_then(|mut all| all.add_list(data).map(|()| all)),
            kind::PREVIOUS_GTIDS => self.gtids = self.gtids.take().and_then(|mut all| all.add_set(data).map(|()| all)),
            kind::GTID | kind::ANONYMOUS_GTID | kind::TAGGED_GTID | kind::MARIADB_GTID => {
                step.begins = self.begin(&step.event).map(|()| true).ok_or_else(corrupt)?
            }
            kind::INCIDENT if self.current.is_none() => {
                step.begins = self.begin(&step.event).map(|()| true).ok_or_else(corrupt)?
            }
            kind::QUERY | kind::COMPRESSED_QUERY | kind::LOAD_QUERY => {
                let extra = if step.kind == kind::LOAD_QUERY { 13 } else { 0 };
                let is_compressed = step.kind == kind::COMPRESSED_QUERY;
                let statement = Statement::from_event(data, extra, is_compressed, &self.charsets);
                step.statement = Some(statement.ok_or_else(corrupt)?);
            }
            _ => {}
        }
        let Some(current) = &mut self.current else {
            if step.statement.is_some() || step.kind == kind::TABLE_MAP || kind::has_rows(step.kind) {
                return Err(Error::internal("the binlog position is inside a transaction"));
            }
            return Ok(None);
        };
        Ok(match (step.kind, &step.statement) {
            (kind::XID, _) => {
                current.xid = data.uint_le(8).unwrap_or(0);
                Some(Outcome::Commit)
            }
            (kind::XA_PREPARE, _) if data.byte() == Some(0) => {
                Some(Outcome::Prepare(current.xa_name.take().unwrap_or_default()))
            }
            (kind::XA_PREPARE | kind::INCIDENT, _) | (_, Some(Statement::Commit)) => Some(Outcome::Commit),
            (_, Some(Statement::Rollback)) => Some(Outcome::Rollback),
            (_, Some(Statement::XaCommit(name))) => Some(Outcome::CommitPrepared(name.clone())),
            (_, Some(Statement::XaRollback(name))) => Some(Outcome::RollBackPrepared(name.clone())),
            (_, Some(Statement::XaEnd(name))) => {
                current.xa_name = Some(name.clone());
                None
            }
            (_, Some(Statement::Begin)) => {
                current.is_multi_statement = true;
                None
            }
            (_, Some(_)) => (!current.is_multi_statement).then_some(Outcome::Commit),
            (_, None) => None,
        })
    }

    fn begin(&mut self, event: &Event) -> Option<()> {
        let header = event.header();
        let mut data = Bytes(event.data());
        let kind = event.header().event_type_raw();
        let server_id = header.server_id();
        let mut micros = i64::from(header.timestamp()) * 1_000_000;
        let mut gtid = None;
        let mut is_multi_statement = false;
        if kind == kind::MARIADB_GTID {
            let number = data.uint_le(8)?;
            let domain = data.uint_le(4)? as u32;
            (gtid, is_multi_statement) =
                (Some(Gtid::Mariadb { domain, server: server_id, number }), data.byte()? & 1 == 0);
        } else if let Ok(event) = event.read_event::<GtidEvent>() {
            micros = Some(event.original_commit_timestamp().cast_signed()).filter(|it| *it > 0).unwrap_or(micros);
            gtid = (kind == kind::GTID)
                .then(|| Gtid::Mysql { source: u128::from_be_bytes(event.sid()), number: event.gno() });
        }
        // A dump by GTID skips events, so the offset is taken from this event's header.
        if !self.has_wrapped {
            self.offset = self.offset.max(header.log_pos().saturating_sub(header.event_size()));
            self.lsn = lsn(&self.file, self.offset, self.shift);
        }
        let lsn = self.lsn;
        let file = self.file.clone();
        let offset = self.offset;
        self.current =
            Some(Transaction { lsn, micros, file, offset, server_id, gtid, xid: 0, is_multi_statement, xa_name: None });
        Some(())
    }
}

/// The default id is random, because the server disconnects any other replica that has the same id.
fn request<'a>(until: Until) -> BinlogStreamRequest<'a> {
    let random = fastrand::u32(1 << 30..1 << 31);
    match until {
        Until::EndOfLog => BinlogStreamRequest::new(random).with_non_blocking(),
        Until::Dropped(id) => BinlogStreamRequest::new(id.unwrap_or(random)),
    }
}
