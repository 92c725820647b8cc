//! Reads the options of a MySQL URL and opens connections to it. `tls` reads the options that concern encryption.

use std::time::Duration;

use anyhow::{Context, ensure};
use mysql_async::{Conn, DriverError, Opts, OptsBuilder};

use super::errors;
use super::tls::Tls;
use crate::db::sql::connections::PingPolicy;
use crate::db::sql::{Credentials, Login};
use crate::db::url::{Options, ServerUrl, Style};
use crate::error::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The highest possible `max_allowed_packet`. The server enforces its own, lower limit.
const MAX_PACKET: usize = 1 << 30;

/// Options that tune a client's own behaviour. Afterword sets the character set and the time zone that it needs.
const IGNORED: &str = "prefer_socket read_timeout write_timeout use_unicode binary_prefix local_infile use_pure \
    compress parseTime loc timezone \
    characterEncoding characterSetResults connectionCollation serverTimezone connectionTimeZone \
    useLegacyDatetimeCode useJDBCCompliantTimezoneShift zeroDateTimeBehavior tinyInt1isBit autoReconnect \
    failOverReadOnly maxReconnects allowMultiQueries rewriteBatchedStatements cachePrepStmts prepStmtCacheSize \
    prepStmtCacheSqlLimit useServerPrepStmts useCursorFetch useAffectedRows useCompression tcpKeepAlive \
    createDatabaseIfNotExist nullCatalogMeansCurrent permitMysqlScheme";

#[derive(Clone)]
pub struct Address {
    options: Opts,
    /// Whether to connect without TLS if the server does not support it.
    allows_plaintext: bool,
    connect_timeout: Duration,
    pub credentials: Credentials,
    pub ping_policy: PingPolicy,
}

impl Address {
    pub fn parse(ServerUrl { style, mut options }: ServerUrl) -> anyhow::Result<Self> {
        let (host, port) = options.single_host()?;
        // Prisma allows parentheses around the socket's path, and Django has the path as the host.
        let socket = options.text("socket unix_socket socketPath").map(|it| it.trim_matches(['(', ')']).to_owned());
        let socket = socket.or_else(|| host.clone().filter(|it| it.starts_with('/')));
        ensure!(host.is_some() || socket.is_some(), "it names no host");
        let tls = Tls::parse(&mut options)?;
        let builder = OptsBuilder::default()
            .ip_or_hostname(host.unwrap_or("localhost".into()))
            .tcp_port(port.unwrap_or(3306))
            .db_name(options.text("database dbname"))
            .ssl_opts(tls.options.filter(|_| socket.is_none()))
            .socket(socket)
            .prefer_socket(false)
            .client_found_rows(true)
            .max_allowed_packet(Some(MAX_PACKET))
            .tcp_keepalive(Some(Duration::from_secs(30)))
            .connect_attribute("program_name", "afterword");
        let address = Self {
            options: builder.into(),
            allows_plaintext: tls.is_optional,
            connect_timeout: connect_timeout(&mut options, style)?.unwrap_or(CONNECT_TIMEOUT),
            credentials: Credentials::new(options.text("user username").unwrap_or_default(), options.text("password")),
            ping_policy: PingPolicy::default(),
        };
        options.ignore(IGNORED);
        options.finish()?;
        address.options.db_name().context("it names no database: end it with `/NAME`")?;
        Ok(address)
    }

    pub async fn connect(&self) -> Result<Conn> {
        let Login { user, password } = self.credentials.login();
        let options = OptsBuilder::from_opts(self.options.clone()).user(Some(user)).pass(password);
        let connect = async {
            match Conn::new(options.clone()).await {
                Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer)) if self.allows_plaintext => {
                    Conn::new(options.ssl_opts(None)).await
                }
                outcome => outcome,
            }
        };
        let connected = tokio::time::timeout(self.connect_timeout, connect).await;
        connected.map_err(|_| Error::unavailable("the server did not answer in time"))?.map_err(errors::unavailable)
    }
}

/// Java's and Node's `connectTimeout` is in milliseconds, and everyone else's `connect_timeout` in seconds.
fn connect_timeout(options: &mut Options, style: Style) -> anyhow::Result<Option<Duration>> {
    let Some(setting) = options.take("connect_timeout") else { return Ok(None) };
    let is_in_millis = style == Style::Jdbc || setting.name == "connectTimeout";
    let unit = if is_in_millis { Duration::from_millis(1) } else { Duration::from_secs(1) };
    Ok(setting.count()?.map(|count| unit * count))
}
