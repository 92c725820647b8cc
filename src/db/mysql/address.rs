//! Parses a MySQL URL and opens connections to it. The TLS options are those of MySQL's own clients.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use mysql_async::{ClientIdentity, Conn, DriverError, Opts, OptsBuilder, SslOpts};
use percent_encoding::percent_decode_str;

use super::errors;
use crate::db::sql::connections::PingPolicy;
use crate::error::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The highest possible `max_allowed_packet`. The server enforces its own, lower limit.
const MAX_PACKET: usize = 1 << 30;

#[derive(Clone)]
pub struct Address {
    options: Opts,
    /// Whether to connect without TLS if the server does not support it.
    allows_plaintext: bool,
    pub ping_policy: PingPolicy,
}

impl Address {
    /// `address` is the URL after its `://`.
    pub fn parse(address: &str, directory: &Path) -> anyhow::Result<Self> {
        let (base, query) = address.split_once('?').unwrap_or((address, ""));
        let mut mode = None;
        let mut authority = None;
        let mut certificate = None;
        let mut key = None;
        let mut socket = None;
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let option = match &*name.to_lowercase().replace(['-', '_'], "") {
                "sslmode" => &mut mode,
                "sslca" => &mut authority,
                "sslcert" => &mut certificate,
                "sslkey" => &mut key,
                "socket" => &mut socket,
                _ => bail!("its options can only be `ssl-mode`, `ssl-ca`, `ssl-cert`, `ssl-key` and `socket`"),
            };
            *option = Some(percent_decode_str(value).decode_utf8_lossy().into_owned());
        }
        let read = |name: String| std::fs::read(directory.join(&name)).with_context(|| format!("cannot read {name}"));
        let identity = match (certificate, key) {
            (None, None) => None,
            (Some(certificate), Some(key)) => Some(ClientIdentity::new(read(certificate)?.into(), read(key)?.into())),
            _ => bail!("`ssl-cert` and `ssl-key` go together"),
        };
        let by_default = if authority.is_some() { "verify_identity" } else { "preferred" };
        let mode = mode.map_or(by_default.into(), |mode| mode.to_lowercase().replace('-', "_"));
        let tls = SslOpts::default().with_client_identity(identity);
        let tls = match (&*mode, authority) {
            ("disabled", _) => None,
            ("preferred" | "required", None) => Some(tls.with_danger_accept_invalid_certs(true)),
            ("preferred" | "required" | "verify_ca" | "verify_identity", Some(authority)) => {
                Some(tls.with_disable_built_in_roots(true).with_root_certs(vec![read(authority)?.into()]))
            }
            ("verify_ca" | "verify_identity", None) => Some(tls),
            _ => bail!("`ssl-mode` is none of DISABLED, PREFERRED, REQUIRED, VERIFY_CA and VERIFY_IDENTITY"),
        };
        // The driver's own message may quote a part of the password.
        let options = Opts::from_url(&format!("mysql://{base}"))
            .map_err(|_| anyhow!("it has a bad host or port, or a password that needs percent-encoding"))?;
        ensure!(options.db_name().is_some(), "it names no database: end it with `/NAME`");
        let options = OptsBuilder::from_opts(options)
            .ssl_opts(tls.filter(|_| socket.is_none()))
            .socket(socket)
            .prefer_socket(false)
            .client_found_rows(true)
            .max_allowed_packet(Some(MAX_PACKET))
            .tcp_keepalive(Some(Duration::from_secs(30)))
            .connect_attribute("program_name", "afterword");
        Ok(Self { options: options.into(), allows_plaintext: mode == "preferred", ping_policy: PingPolicy::default() })
    }

    pub async fn connect(&self) -> Result<Conn> {
        let connect = async {
            match Conn::new(self.options.clone()).await {
                Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer)) if self.allows_plaintext => {
                    Conn::new(OptsBuilder::from_opts(self.options.clone()).ssl_opts(None)).await
                }
                outcome => outcome,
            }
        };
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, connect).await;
        connected.map_err(|_| Error::unavailable("the server did not answer in time"))?.map_err(errors::unavailable)
    }
}
