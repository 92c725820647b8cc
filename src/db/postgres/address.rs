//! Reads the options of a PostgreSQL URL: libpq's, and those that frameworks and JDBC add.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};

use super::environment::{self, home_file};
use super::tls::Tls;
use crate::db::sql::{Credentials, quote};
use crate::db::url::{Options, ServerUrl, Style, host_and_port};

/// Options that tune a client's own behaviour, and tags that hosts add. Afterword always exchanges text in UTF-8.
const IGNORED: &str = "client_encoding max_protocol_version min_messages prepared_statement_cache_size \
    supa workaround \
    prepareThreshold preparedStatementCacheQueries preparedStatementCacheSizeMiB preferQueryMode autosave stringtype \
    reWriteBatchedInserts defaultRowFetchSize binaryTransfer tcpKeepAlive tcpNoDelay hostRecheckSeconds \
    assumeMinServerVersion loggerLevel logUnclosedConnections logServerErrorDetail useUnicode characterEncoding";
/// Where Linux distributions put the server's socket. PostgreSQL's own builds use `/tmp`.
pub(super) const DEFAULT_SOCKET_DIRECTORY: &str =
    if cfg!(target_os = "linux") { "/var/run/postgresql" } else { "/tmp" };

pub struct Address {
    pub(super) hosts: Vec<Host>,
    pub(super) shuffles_hosts: bool,
    /// The kinds of server to look for, in order of preference.
    pub(super) targets: &'static [Target],
    /// The settings that all hosts share, other than the credentials.
    pub(super) config: Config,
    pub credentials: Credentials,
    pub(super) connect_timeout: Duration,
    /// Used if no password is given.
    pub(super) password_file: Option<PathBuf>,
    pub tls: Tls,
    /// Schemas to search before those of the role, in the syntax of `search_path`. The first is the default schema.
    pub(super) schemas: Option<String>,
    /// The URL says that it leads to a pooler.
    pub(super) names_pooler: bool,
}

pub(super) struct Host {
    /// A host's name, an IP address, or the directory of a Unix socket.
    pub name: String,
    /// Used instead of looking the name up.
    pub address: Option<IpAddr>,
    pub port: u16,
}

/// A value of `target_session_attrs`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Target {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
}

impl Address {
    pub fn parse(ServerUrl { style, mut options }: ServerUrl) -> anyhow::Result<Self> {
        environment::add_defaults(&mut options)?;
        options.refuse("require_auth", "is not supported: `channel_binding=require` allows only SCRAM, over TLS")?;
        options.refuse("requirepeer", "is not supported")?;
        options.refuse_unless("min_protocol_version", "3.0", "is above 3.0, which Afterword speaks")?;
        let hosts = hosts(&mut options, style)?;
        let tls = Tls::parse(&mut options, style)?;
        let user = options.text("user username").or_else(|| whoami::username().ok()).context("it names no user")?;
        let config = config(&mut options, &user, tls.mode)?;
        let password_file = options.path("passfile").or_else(|| home_file(".pgpass"));
        let one_schema = options.text("schema").map(|name| quote(&name));
        let address = Self {
            shuffles_hosts: options.choice("load_balance_hosts", &[("disable false", false), ("random true", true)])?
                == Some(true),
            targets: targets(&mut options, hosts.len())?,
            hosts,
            connect_timeout: options.seconds("connect_timeout loginTimeout")?.unwrap_or(Duration::from_secs(10)),
            password_file,
            credentials: Credentials::new(user, options.text("password")),
            config,
            tls,
            schemas: options.text("currentSchema search_path schema_search_path").or(one_schema),
            names_pooler: options.flag("pgbouncer")? == Some(true),
        };
        options.ignore(IGNORED);
        options.finish()?;
        Ok(address)
    }
}

fn hosts(options: &mut Options, style: Style) -> anyhow::Result<Vec<Host>> {
    let mut list = |names| {
        options.text(names).map_or(Vec::new(), |list| Vec::from_iter(list.split(',').map(|it| it.trim().to_owned())))
    };
    let [names, addresses, ports] = ["host", "hostaddr", "port"].map(&mut list);
    let count = names.len().max(addresses.len()).max(1);
    ensure!(
        [0, count].contains(&names.len()) && [0, count].contains(&addresses.len()),
        "`host` and `hostaddr` list different numbers of hosts"
    );
    ensure!(
        [0, 1, count].contains(&ports.len()) || ports.iter().all(String::is_empty),
        "it lists different numbers of hosts and ports"
    );
    let default_host = if style == Style::Jdbc { "localhost" } else { DEFAULT_SOCKET_DIRECTORY };
    let host = |index: usize| {
        let item = |list: &[String]| list.get(index).filter(|it| !it.is_empty()).cloned();
        let address = item(&addresses).map(|it| it.parse()).transpose().ok().context("`hostaddr` is no IP address")?;
        let mut name = item(&names).or_else(|| item(&addresses)).unwrap_or(default_host.into());
        let mut port = if ports.len() == 1 { ports.first().cloned() } else { item(&ports) };
        // SQLAlchemy writes `host=name:port`.
        if !Path::new(&name).is_absolute()
            && let Some((own_name, own_port)) = host_and_port(&name).filter(|(_, port)| !port.is_empty())
        {
            (name, port) = (own_name, Some(own_port));
        }
        Ok(Host { name, address, port: port.map_or(Ok(5432), |it| it.parse()).ok().context("it has a bad port")? })
    };
    (0..count).map(host).collect()
}

/// With several hosts, a writable one is required by default and preferred under `any`.
fn targets(options: &mut Options, host_count: usize) -> anyhow::Result<&'static [Target]> {
    use Target::*;
    let any: &[Target] = if host_count > 1 { &[ReadWrite, Any] } else { &[Any] };
    let choices: [(&str, &[Target]); 7] = [
        ("any", any),
        ("read-write", &[ReadWrite]),
        ("read-only", &[ReadOnly]),
        ("primary master", &[Primary]),
        ("standby secondary slave", &[Standby]),
        ("prefer-standby preferSecondary preferSlave", &[Standby, Any]),
        ("preferPrimary", &[Primary, Any]),
    ];
    Ok(options.choice("target_session_attrs targetServerType", &choices)?.unwrap_or(&any[..1]))
}

fn config(options: &mut Options, user: &str, ssl_mode: SslMode) -> anyhow::Result<Config> {
    let mut config = Config::new();
    config.dbname(options.text("dbname database").unwrap_or_else(|| user.to_owned()));
    if let Some(switches) = options.text("options") {
        // Python and JavaScript encode the space as a `+`, which the server would refuse in this place.
        config.options(if switches.starts_with("-c+") { switches.replace('+', " ") } else { switches });
    }
    let fallback_name = options.text("fallback_application_name");
    config.application_name(options.text("application_name").or(fallback_name).unwrap_or("afterword".into()));

    let bindings = [
        ("disable", ChannelBinding::Disable),
        ("prefer", ChannelBinding::Prefer),
        ("require", ChannelBinding::Require),
    ];
    config.channel_binding(options.choice("channel_binding", &bindings)?.unwrap_or(ChannelBinding::Prefer));
    if options.choice("sslnegotiation", &[("postgres", false), ("direct", true)])? == Some(true) {
        ensure!(ssl_mode == SslMode::Require, "`sslnegotiation=direct` needs `sslmode=require` or a stricter mode");
        config.ssl_negotiation(SslNegotiation::Direct);
    }
    config.ssl_mode(ssl_mode);

    // Without these defaults, a vanished server would be waited on for hours.
    config.tcp_user_timeout(Duration::from_millis(options.count("tcp_user_timeout")?.unwrap_or(60_000).into()));
    config.keepalives(options.flag("keepalives")? != Some(false));
    config.keepalives_idle(options.seconds("keepalives_idle")?.unwrap_or(Duration::from_secs(30)));
    if let Some(interval) = options.seconds("keepalives_interval")? {
        config.keepalives_interval(interval);
    }
    if let Some(count) = options.count("keepalives_count keepalives_retries")? {
        config.keepalives_retries(count);
    }
    Ok(config)
}
