//! Parses a SQL Server URL and opens connections to it, with verified TLS unless the URL says otherwise.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;
use reqwest::Url;
use socket2::{SockRef, TcpKeepalive};
use tiberius::{AuthMethod, Config, EncryptionLevel};
use tokio::net::TcpStream;
use tokio_util::compat::{Compat, TokioAsyncWriteCompatExt};

use super::errors;
use crate::db::sql::connections::PingPolicy;
use crate::error::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const KEEPALIVE: Duration = Duration::from_secs(30);

pub type Client = tiberius::Client<Compat<TcpStream>>;

#[derive(Clone)]
pub struct Address {
    config: Config,
    pub ping_policy: PingPolicy,
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

impl Address {
    /// `address` is the URL after its `://`.
    pub fn parse(address: &str, directory: &Path) -> anyhow::Result<Self> {
        let unreadable = || {
            anyhow!(
                "it has a bad host or port, an instance's name in place of its port, or a password that needs percent-encoding"
            )
        };
        let url = Url::parse(&format!("sqlserver://{address}")).map_err(|_| unreadable())?;
        let host = url.host_str().filter(|host| !host.contains([';', '%']) && url.fragment().is_none());
        let host = host.ok_or_else(unreadable)?;
        let database = decoded(url.path().trim_start_matches('/'));
        ensure!(!database.is_empty(), "it names no database: end it with `/NAME`");
        ensure!(!url.username().is_empty(), "it names no login, and Windows authentication is not supported");

        let mut config = Config::new();
        config.host(host.trim_matches(['[', ']']));
        config.port(url.port().unwrap_or(1433));
        config.database(database);
        config.authentication(AuthMethod::sql_server(decoded(url.username()), decoded(url.password().unwrap_or(""))));
        config.application_name("afterword");
        config.encryption(EncryptionLevel::Required);
        // Each session enforces its own deadline.
        config.command_timeout(None);
        // An `nvarchar` may end in half of a surrogate pair.
        config.lossy_utf16_decoding(true);
        configure_tls(&mut config, &url, directory)?;
        Ok(Self { config, ping_policy: PingPolicy::default() })
    }

    pub async fn connect(&self) -> Result<Client> {
        let connect = async {
            match connect(self.config.clone()).await {
                // A redirect from the Azure SQL gateway, or from the listener of an availability group.
                Err(tiberius::error::Error::Routing { host, port }) => {
                    let mut config = self.config.clone();
                    config.host(host.split('\\').next().unwrap_or_default());
                    config.port(port);
                    connect(config).await
                }
                outcome => outcome,
            }
        };
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, Box::pin(connect)).await;
        connected.map_err(|_| Error::unavailable("the server did not answer in time"))?.map_err(errors::unavailable)
    }
}

fn configure_tls(config: &mut Config, url: &Url, directory: &Path) -> anyhow::Result<()> {
    let mut trusts_any = false;
    let mut authority = None;
    for (name, value) in url.query_pairs() {
        match (&*name.to_lowercase().replace(['-', '_'], ""), &*value.to_lowercase()) {
            ("encrypt", "true") => config.encryption(EncryptionLevel::Required),
            ("encrypt", "strict") => config.encryption(EncryptionLevel::Strict),
            ("encrypt", "false") => config.encryption(EncryptionLevel::NotSupported),
            ("encrypt", _) => bail!("`encrypt` is none of `true`, `strict` and `false`"),
            ("trustservercertificate", choice @ ("true" | "false")) => trusts_any = choice == "true",
            ("trustservercertificate", _) => bail!("`trustServerCertificate` is neither `true` nor `false`"),
            ("hostnameincertificate", _) => config.hostname_in_certificate(value),
            ("ca", _) => authority = Some(value),
            _ => bail!("its options can only be `encrypt`, `ca`, `hostNameInCertificate` and `trustServerCertificate`"),
        }
    }
    match (authority, trusts_any) {
        (Some(_), true) => bail!("`ca` would not be checked with `trustServerCertificate`: drop one of them"),
        (Some(name), false) => config.trust_cert_ca_bundle(
            std::fs::read(directory.join(&*name)).with_context(|| format!("cannot read {name}"))?,
        ),
        (None, true) => config.trust_cert(),
        (None, false) => {}
    }
    Ok(())
}

async fn connect(config: Config) -> tiberius::Result<Client> {
    let stream = TcpStream::connect(config.get_addr()).await?;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    Client::connect(config, stream.compat_write()).await
}
