//! Pooled SQL Server connections, configured so that nothing depends on the server's defaults.

use std::time::{Duration, Instant};

use deadpool::managed::{self, Metrics, RecycleError, RecycleResult};

use super::address::{Address, Client};
use super::{babelfish, errors};
use crate::db::sql::quote;
use crate::error::{Error, Result};

const CHECK_TIMEOUT: Duration = Duration::from_secs(10);

/// Without these options, writes to a table with a filtered index fail, and long text is silently truncated.
pub const OPTIONS: &str = "SET QUOTED_IDENTIFIER ON; SET ANSI_NULLS ON; SET ANSI_PADDING ON; SET ANSI_WARNINGS ON; \
    SET ARITHABORT ON; SET CONCAT_NULL_YIELDS_NULL ON; SET NUMERIC_ROUNDABORT OFF";
/// A failed statement must leave its transaction open, so that an undo can continue with its other rows.
const TRANSACTIONS: &str = "SET XACT_ABORT OFF; SET IMPLICIT_TRANSACTIONS OFF; SET NOCOUNT ON; SET TEXTSIZE 2147483647";
/// Error messages are parsed as English. A language also sets how dates are read and which day starts the week, and
/// triggers and defaults may rely on the login's, so those two are put back.
const ENGLISH: &str = "DECLARE @first int = @@DATEFIRST, \
    @format nvarchar(3) = COALESCE((SELECT dateformat FROM sys.syslanguages WHERE langid = @@LANGID), N'mdy'); \
    SET LANGUAGE us_english; SET DATEFIRST @first; SET DATEFORMAT @format";
const PREFLIGHT: &str = "SELECT DB_NAME(), CAST(snapshot_isolation_state AS int), CAST(compatibility_level AS int), \
    CAST(SERVERPROPERTY('Babelfish') AS int) FROM sys.databases WHERE name = DB_NAME()";
/// The lowest compatibility level that supports OPENJSON.
const MIN_COMPATIBILITY_LEVEL: i32 = 130;

pub struct Connection {
    pub client: Client,
    pub is_babelfish: bool,
    /// The statements that last set the connection's isolation level and deadlock priority.
    pub mode: [&'static str; 2],
    pub used_at: Instant,
}

impl Connection {
    async fn open(address: &Address) -> Result<Self> {
        let mut client = address.connect().await?;
        let row = query_row(&mut client, &format!("{OPTIONS}; {TRANSACTIONS}; {PREFLIGHT}")).await?;
        let number = |at: usize| row.as_ref().and_then(|row| row.try_get::<i32, _>(at).ok()?).unwrap_or(0);
        let name = quote(row.as_ref().and_then(|row| row.try_get(0).ok()?).unwrap_or_default());
        let is_babelfish = number(3) == 1;
        if number(1) != 1 {
            return Err(Error::unavailable(format!(
                "the database allows no snapshots, without which a read waits for uncommitted rows and can pass over \
                 events: run `ALTER DATABASE {name} SET ALLOW_SNAPSHOT_ISOLATION ON`, which changes no other program's reads"
            )));
        }
        if number(2) < MIN_COMPATIBILITY_LEVEL && !is_babelfish {
            return Err(Error::unavailable(format!(
                "Afterword needs SQL Server 2016 or later, and `ALTER DATABASE {name} SET COMPATIBILITY_LEVEL = {MIN_COMPATIBILITY_LEVEL}` or higher"
            )));
        }
        query_row(&mut client, if is_babelfish { babelfish::SETUP } else { ENGLISH }).await?;
        Ok(Self { client, is_babelfish, mode: [""; 2], used_at: Instant::now() })
    }
}

async fn query_row(client: &mut Client, text: &str) -> Result<Option<tiberius::Row>> {
    let answer = tokio::time::timeout(CHECK_TIMEOUT, async { client.simple_query(text).await?.into_row().await }).await;
    answer.map_err(|_| Error::unavailable("the server did not answer in time"))?.map_err(errors::unavailable)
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
            query_row(&mut connection.client, "SELECT 1").await.map_err(RecycleError::Backend)?;
        }
        Ok(())
    }

    fn detach(&self, _: &mut Connection) {
        self.ping_policy.record_discard();
    }
}
