//! Reads the options of a SQL Server URL and opens connections to it, with verified TLS unless the URL says otherwise.

use std::time::Duration;

use anyhow::{Context, ensure};
use tiberius::{AuthMethod, Config, EncryptionLevel};
use tokio::io::DuplexStream;
use tokio::net::TcpStream;
use tokio_util::compat::{Compat, TokioAsyncWriteCompatExt};
use tokio_util::either::Either;

use super::tunnel::Tunnel;
use super::{errors, socket};
use crate::db::sql::connections::PingPolicy;
use crate::db::sql::{Credentials, Login};
use crate::db::url::{Options, ServerUrl, Style};
use crate::error::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Options that tune a client's own behaviour. Afterword always tries a host's addresses at once.
const IGNORED: &str = "driver MultiSubnetFailover TransparentNetworkIPResolution MultipleActiveResultSets \
    MARS_Connection LongAsMax tds_version isolationLevel lockTimeout queryTimeout sendStringParametersAsUnicode \
    sendTimeAsDatetime selectMethod responseBuffering packetSize ConnectRetryCount ConnectRetryInterval";

pub type Client = tiberius::Client<Compat<Either<TcpStream, DuplexStream>>>;

#[derive(Clone)]
pub struct Address {
    config: Config,
    host: String,
    port: u16,
    /// Set if the URL names certificates to trust.
    tunnel: Option<Tunnel>,
    connect_timeout: Duration,
    /// Replaces the user's default schema.
    pub schema: Option<String>,
    pub credentials: Credentials,
    pub ping_policy: PingPolicy,
}

impl Address {
    pub fn parse(ServerUrl { style, mut options }: ServerUrl) -> anyhow::Result<Self> {
        let why = "is not supported: Afterword needs a SQL login";
        options.refuse_unless("integratedSecurity Trusted_Connection", "false no", why)?;
        options.refuse_unless("authentication", "SqlPassword NotSpecified", why)?;
        options
            .refuse("odbc_connect", "is not supported: put the login, the host and the database in the URL itself")?;
        let (host, port) = host_and_port(&mut options)?;
        let user = options.text("user username uid");
        let password = options.text("password pwd");
        let database = options.text("database databaseName dbname initial_catalog");

        let mut config = Config::new();
        config.application_name(options.text("applicationName app").unwrap_or("afterword".into()));
        config
            .readonly(options.choice("applicationIntent", &[("ReadWrite", false), ("ReadOnly", true)])? == Some(true));
        // Each session enforces its own deadline.
        config.command_timeout(None);
        // An `nvarchar` may end in half of a surrogate pair.
        config.lossy_utf16_decoding(true);
        let tunnel = configure_tls(&mut config, &mut options, style, &host)?;
        let connect_timeout =
            options.seconds("loginTimeout connectTimeout connectionTimeout")?.unwrap_or(CONNECT_TIMEOUT);
        let schema = options.text("schema");
        options.ignore(IGNORED);
        options.finish()?;
        config.database(database.context("it names no database: end it with `/NAME`")?);
        let user = user.context("it names no login, and Windows authentication is not supported")?;
        let credentials = Credentials::new(user, password);
        Ok(Self {
            config,
            host,
            port,
            tunnel,
            connect_timeout,
            schema,
            credentials,
            ping_policy: PingPolicy::default(),
        })
    }

    pub async fn connect(&self) -> Result<Client> {
        let connect = async {
            match self.connect_to(&self.host, self.port).await {
                // A redirect from the Azure SQL gateway, or from the listener of an availability group.
                Err(tiberius::error::Error::Routing { host, port }) => {
                    self.connect_to(host.split('\\').next().unwrap_or_default(), port).await
                }
                outcome => outcome,
            }
        };
        let connected = tokio::time::timeout(self.connect_timeout, Box::pin(connect)).await;
        connected.map_err(|_| Error::unavailable("the server did not answer in time"))?.map_err(errors::unavailable)
    }

    async fn connect_to(&self, host: &str, port: u16) -> tiberius::Result<Client> {
        let mut config = self.config.clone();
        config.host(host);
        config.port(port);
        let Login { user, password } = self.credentials.login();
        config.authentication(AuthMethod::sql_server(user, password.unwrap_or_default()));
        let socket = socket::open(host, port).await?;
        let Some(tunnel) = &self.tunnel else {
            return Client::connect(config, Either::Left(socket).compat_write()).await;
        };
        let (driver_end, opening) = tunnel.open(socket, host);
        let logging_in = Client::connect(config, Either::Right(driver_end).compat_write());
        // The tunnel goes first, so that its error is reported and not the driver's loss of the stream.
        let ((), client) = tokio::try_join!(biased; async { Ok(opening.await?) }, logging_in)?;
        Ok(client)
    }
}

fn host_and_port(options: &mut Options) -> anyhow::Result<(String, u16)> {
    let (host, port) = options.single_host()?;
    let host = host.context("it names no host")?;
    let (host, instance) = host.split_once('\\').unwrap_or((&host, ""));
    let names_instance = options.take("instanceName").is_some() || !instance.is_empty();
    ensure!(port.is_some() || !names_instance, "it has an instance's name in place of its port");
    Ok((host.to_owned(), port.unwrap_or(1433)))
}

fn configure_tls(
    config: &mut Config,
    options: &mut Options,
    style: Style,
    host: &str,
) -> anyhow::Result<Option<Tunnel>> {
    // Microsoft's drivers still encrypt the login under `false`, so a URL that was written for them must too.
    let if_false = if style == Style::Plain { EncryptionLevel::NotSupported } else { EncryptionLevel::Off };
    let levels = [
        ("true yes mandatory", EncryptionLevel::Required),
        ("strict", EncryptionLevel::Strict),
        ("optional no", EncryptionLevel::Off),
        ("false", if_false),
        ("disable DANGER_PLAINTEXT", EncryptionLevel::NotSupported),
    ];
    let level = options.choice("encrypt", &levels)?.unwrap_or(EncryptionLevel::Required);
    let trusts_any = options.flag("trustServerCertificate")?;
    let trusted = options.path("ca trustServerCertificateCA serverCertificate");
    ensure!(
        trusted.is_none() || trusts_any != Some(true),
        "`ca` would not be checked with `trustServerCertificate`: drop one of them"
    );
    // Azure's URLs give a wildcard. A host under it has a certificate for its own name, and so has the redirect's.
    let name = options.text("hostNameInCertificate");
    let name = name.filter(|name| !name.strip_prefix('*').is_some_and(|domain| host.ends_with(domain)));
    let name = name.map(|name| name.replace('*', "any"));

    if let Some(trusted) = trusted.filter(|_| level != EncryptionLevel::NotSupported) {
        config.encryption(EncryptionLevel::NotSupported);
        return Tunnel::new(&trusted, name, level == EncryptionLevel::Strict).map(Some);
    }
    config.encryption(level);
    if trusts_any.unwrap_or(level == EncryptionLevel::Off && name.is_none()) {
        config.trust_cert();
    }
    if let Some(name) = name {
        config.hostname_in_certificate(name);
    }
    Ok(None)
}
