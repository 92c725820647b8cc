//! Tries a URL's hosts in turn, as libpq does. The pool and the replication client both connect through this module, so
//! they choose the same server, password and encryption.

use std::net::IpAddr;
use std::path::Path;

use tokio::net::lookup_host;
use tokio::time::timeout;
use tokio_postgres::Config;
use tokio_postgres::config::{SslMode, SslNegotiation};

use super::address::{Address, DEFAULT_SOCKET_DIRECTORY, Host, Target};
use super::password_file;
use crate::db::sql::Login;
use crate::error::{Error, Result};

/// Selects the fields of a `ServerState`.
pub const SERVER_STATE: &str = "SELECT pg_is_in_recovery(), current_setting('transaction_read_only')::bool";

#[derive(Clone, Copy)]
pub struct ServerState {
    pub is_standby: bool,
    pub is_read_only: bool,
}

/// Why one attempt to connect failed.
pub enum Failure {
    /// SQLSTATE 28000: `pg_hba.conf` does not admit this connection, though it may admit one without TLS.
    NotAdmitted(Error),
    Handshake(Error),
    Other(Error),
}

impl<T: Into<Error>> From<T> for Failure {
    fn from(error: T) -> Self {
        Self::Other(error.into())
    }
}

impl Failure {
    fn into_error(self) -> Error {
        let (Self::NotAdmitted(error) | Self::Handshake(error) | Self::Other(error)) = self;
        error
    }
}

impl Target {
    fn check(self, state: ServerState) -> Result<()> {
        let mismatch = match self {
            Self::ReadWrite if state.is_read_only => "the server does not allow writes",
            Self::ReadOnly if !state.is_read_only => "the server is not read-only",
            Self::Primary if state.is_standby => "the server is a standby",
            Self::Standby if !state.is_standby => "the server is not a standby",
            _ => return Ok(()),
        };
        Err(Error::unavailable(mismatch))
    }
}

impl Address {
    /// Returns the first connection that `open` makes to a server of the wanted kind, or else the last error. `open` is
    /// given the settings for one address of one host.
    pub async fn connect<C, F>(&self, open: impl Fn(Config) -> F) -> Result<C>
    where
        F: Future<Output = Result<(C, ServerState), Failure>>,
    {
        let mut hosts = Vec::from_iter(&self.hosts);
        self.shuffle(&mut hosts);
        let mut outcome = Err(Error::unavailable("the host has no address"));
        for target in self.targets {
            for host in &hosts {
                let addresses = self.addresses(host).await.unwrap_or_else(|error| {
                    outcome = Err(error);
                    Vec::new()
                });
                for address in addresses {
                    match self.log_in(host, address, &open).await {
                        Ok((connection, state)) => outcome = target.check(state).map(|()| connection),
                        Err(error) => outcome = Err(error),
                    }
                    if outcome.is_ok() {
                        return outcome;
                    }
                }
            }
        }
        outcome
    }

    fn shuffle<T>(&self, items: &mut [T]) {
        if self.shuffles_hosts {
            fastrand::shuffle(items);
        }
    }

    /// Returns the host's IP addresses, or a single `None` for a Unix socket.
    async fn addresses(&self, host: &Host) -> Result<Vec<Option<IpAddr>>> {
        if host.address.is_some() || Path::new(&host.name).is_absolute() {
            return Ok(vec![host.address]);
        }
        let found = lookup_host((&*host.name, host.port)).await.map_err(Error::unavailable)?;
        let mut addresses = Vec::from_iter(found.map(|it| Some(it.ip())));
        self.shuffle(&mut addresses);
        Ok(addresses)
    }

    async fn log_in<T, F>(&self, host: &Host, address: Option<IpAddr>, open: &impl Fn(Config) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let mut config = self.config.clone();
        config.host(&host.name).port(host.port).connect_timeout(self.connect_timeout);
        match address {
            Some(address) => config.hostaddr(address),
            // The server offers no TLS on a Unix socket, where libpq ignores `sslmode`.
            None => config.ssl_mode(SslMode::Disable).ssl_negotiation(SslNegotiation::Postgres),
        };
        // A password file that cannot be used matters only if the login then fails.
        let remark = self.add_login(&mut config, host).err().unwrap_or_default();
        let attempt = |config| {
            let opening = timeout(self.connect_timeout, open(config));
            async {
                opening.await.unwrap_or_else(|_| Err(Error::unavailable("the server did not answer in time").into()))
            }
        };
        let failure = match attempt(config.clone()).await {
            Ok(connection) => return Ok(connection),
            Err(failure) => failure,
        };
        // A certificate that fails the user's check is never a reason to go on without TLS.
        let may_drop_tls = match failure {
            Failure::NotAdmitted(_) => true,
            Failure::Handshake(_) => !self.tls.checks_chain,
            Failure::Other(_) => false,
        };
        let mut message = failure.into_error().to_string();
        if may_drop_tls && config.get_ssl_mode() == SslMode::Prefer {
            config.ssl_mode(SslMode::Disable);
            match attempt(config).await.map_err(|it| it.into_error().to_string()) {
                Ok(connection) => return Ok(connection),
                Err(second) if second != message => message += &format!("; without TLS: {second}"),
                Err(_) => {}
            }
        }
        Err(Error::unavailable(message + &remark))
    }

    /// Sets the user, and the given password or else the password file's. An error says why that file is unusable.
    fn add_login(&self, config: &mut Config, host: &Host) -> Result<(), String> {
        let Login { user, password } = self.credentials.login();
        config.user(&user);
        if let Some(password) = password {
            config.password(password);
            return Ok(());
        }
        let Some(path) = &self.password_file else { return Ok(()) };
        let name = if host.name == DEFAULT_SOCKET_DIRECTORY { "localhost" } else { &host.name };
        let database = self.config.get_dbname().unwrap_or_default();
        let found = password_file::look_up(path, [name, &host.port.to_string(), database, &user]);
        if let Some(password) = found.map_err(|why| format!("; {} was not used: {why}", path.display()))? {
            config.password(password);
        }
        Ok(())
    }
}
