//! Pooled MySQL connections, configured so that no value depends on the server's defaults.

use std::time::Instant;

use deadpool::managed::{self, Metrics, RecycleError, RecycleResult};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use super::address::Address;
use super::{epochs, errors};
use crate::error::{Error, Result};

/// Standard quoting, and no silent truncation. Zero and invalid dates are allowed, so that an undo can restore them.
pub const MODES: &str = "SET NAMES utf8mb4 COLLATE utf8mb4_bin, time_zone = '+00:00', sql_mode = \
    'ANSI_QUOTES,PIPES_AS_CONCAT,STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION,\
    ERROR_FOR_DIVISION_BY_ZERO,ALLOW_INVALID_DATES'";
/// READ COMMITTED takes no gap locks.
const TRANSACTIONS: &str = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; \
    SET autocommit = 1, completion_type = 0, sql_safe_updates = 0, sql_auto_is_null = 0, sql_select_limit = DEFAULT";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Flavour {
    Mysql,
    Mariadb,
}

pub struct Connection {
    pub conn: Conn,
    pub flavour: Flavour,
    pub version: [u32; 2],
    pub used_at: Instant,
    /// When the session's time zone was set to the server's UTC offset. `None` while it is UTC.
    pub local_since: Option<Instant>,
}

impl Connection {
    pub async fn open(address: &Address) -> Result<Self> {
        let mut conn = address.connect().await?;
        let version: String =
            conn.query_first("SELECT version()").await.map_err(errors::unavailable)?.unwrap_or_default();
        let numbers = Vec::from_iter(version.split(['.', '-']).map_while(|part| part.parse::<u32>().ok()));
        // These settings keep a long id list from causing a table scan, which would wait for locks on unrelated rows.
        let (flavour, min_version, optimizer) = if version.contains("MariaDB") {
            (Flavour::Mariadb, [10, 6, 0], "in_predicate_conversion_threshold = 0, optimizer_max_sel_arg_weight = 0")
        } else {
            (Flavour::Mysql, [8, 0, 23], "range_optimizer_max_mem_size = 0")
        };
        if numbers[..] < min_version[..] {
            let needed = "Afterword needs MySQL 8.0.23, MariaDB 10.6, or later";
            return Err(Error::unavailable(format!("the server is {version}, and {needed}")));
        }
        let epoch_settings = epochs::settings(flavour);
        let setup = format!("{MODES}; {TRANSACTIONS}, {optimizer}; {epoch_settings}");
        conn.query_drop(setup).await.map_err(errors::unavailable)?;
        let version = numbers.first_chunk().copied().unwrap_or_default();
        Ok(Self { conn, flavour, version, used_at: Instant::now(), local_since: None })
    }
}

pub type Pool = managed::Pool<Address>;

impl managed::Manager for Address {
    type Type = Connection;
    type Error = Error;

    async fn create(&self) -> Result<Connection> {
        Connection::open(self).await
    }

    async fn recycle(&self, connection: &mut Connection, metrics: &Metrics) -> RecycleResult<Error> {
        self.credentials.check_connection(metrics)?;
        if self.ping_policy.needs_ping(connection.used_at) {
            connection.conn.ping().await.map_err(|error| RecycleError::Backend(errors::unavailable(error)))?;
        }
        Ok(())
    }

    fn detach(&self, _: &mut Connection) {
        self.ping_policy.record_discard();
    }
}
