//! Pooled PostgreSQL connections, and what the pools of one database share.

use std::error::Error as _;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use deadpool::managed::{self, Metrics, RecycleError, RecycleResult};
use deadpool_postgres::{ClientWrapper, StatementCache};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_postgres::Config;
use tokio_postgres::error::SqlState;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::address::Address;
use super::dialect::literal;
use super::encoding::Encoding;
use super::errors;
use super::hosts::{Failure, SERVER_STATE, ServerState};
use super::pooled_connection::Pipelines;
use super::tls::is_tls_error;
use crate::db::sql::connections;
use crate::error::{Error, Result};

/// Detects a pooler, which sets its client's `application_name` after login, so that the `source` is not `client`.
const DETECT_POOLER: &str = "SELECT source = 'client', setting, current_setting('extra_float_digits')::int > 0
    FROM pg_settings WHERE name = 'application_name'";

/// Makes text output exact and predictable. `DateStyle` matters for dates inside ranges and composite values.
pub const SET_TEXT_FORMATS: &str = "SET extra_float_digits = 3; SET DateStyle = ISO";

pub type Object = managed::Object<Manager>;

pub struct Connections {
    pub pool: managed::Pool<Manager>,
    pub pipelines: Pipelines,
    pub server: Arc<Server>,
}

pub struct Server {
    pub address: Address,
    pub tls: MakeRustlsConnect,
    is_behind_pooler: AtomicBool,
    /// Set when the first connection opens.
    pub encoding: OnceCell<Arc<Encoding>>,
    /// The prepared statements of each connection, in every pool.
    statement_caches: Mutex<Vec<Weak<StatementCache>>>,
}

impl Connections {
    pub fn open(address: Address, size: usize) -> anyhow::Result<Self> {
        let server = Server {
            tls: MakeRustlsConnect::new((*address.tls.config).clone()),
            is_behind_pooler: address.names_pooler.into(),
            address,
            encoding: OnceCell::new(),
            statement_caches: Mutex::default(),
        };
        Self::to(Arc::new(server), size)
    }

    pub fn to(server: Arc<Server>, size: usize) -> anyhow::Result<Self> {
        Ok(Self { pool: connections::pool(Manager(server.clone()), size)?, pipelines: Pipelines::default(), server })
    }
}

impl Server {
    /// Behind a pooler such as PgBouncer, no session state may outlive a transaction.
    pub fn is_behind_pooler(&self) -> bool {
        self.is_behind_pooler.load(Ordering::SeqCst)
    }

    pub fn clear_statement_caches(&self) {
        for cache in self.statement_caches.lock().iter().filter_map(Weak::upgrade) {
            cache.clear();
        }
    }

    /// Returns the statement that puts the URL's schemas first in the search path, until the end of the transaction if
    /// `is_local`. The role's own schemas stay after them, since its extensions' operators are found there.
    pub fn search_path_statement(&self, is_local: bool) -> Option<String> {
        let first = literal(self.address.schemas.as_ref()?);
        let path = format!("concat_ws(', ', {first}, nullif(current_setting('search_path'), ''))");
        Some(format!("SELECT set_config('search_path', {path}, {is_local})"))
    }

    async fn log_in(&self, config: Config) -> Result<(ClientWrapper, ServerState), Failure> {
        let (client, connection) = config.connect(self.tls.clone()).await.map_err(login_failure)?;
        // An error also fails the statements that are in flight, which report it.
        let client = ClientWrapper::new(client, tokio::spawn(async { _ = connection.await }));
        let row = client.query_typed_one(SERVER_STATE, &[]).await.map_err(unavailable)?;
        Ok((client, ServerState { is_standby: row.get(0), is_read_only: row.get(1) }))
    }

    async fn set_up(&self, client: &ClientWrapper) -> Result<()> {
        let row = client.query_typed_one(DETECT_POOLER, &[]).await.map_err(unavailable)?;
        let is_direct = row.get(0) && Some(row.get(1)) == self.address.config.get_application_name();
        let has_exact_floats: bool = row.get(2);
        self.is_behind_pooler.fetch_or(!is_direct, Ordering::SeqCst);
        if is_direct {
            let search_path = self.search_path_statement(false).filter(|_| !self.is_behind_pooler());
            let settings = format!("{SET_TEXT_FORMATS}; {}", search_path.unwrap_or_default());
            client.batch_execute(&settings).await.map_err(unavailable)?;
        } else if !has_exact_floats {
            return Err(Error::unavailable(
                "the server rounds floats, which cannot be changed through a pooler: \
                 run `ALTER ROLE … SET extra_float_digits = 1` and have the pooler reconnect",
            ));
        }
        let detect = || async { Encoding::detect(client).await.map(Arc::new) };
        self.encoding.get_or_try_init(detect).await.map(drop).map_err(unavailable)
    }
}

fn unavailable(error: tokio_postgres::Error) -> Error {
    Error::unavailable(errors::describe(&error))
}

fn login_failure(error: tokio_postgres::Error) -> Failure {
    if error.source().and_then(|cause| cause.downcast_ref()).is_some_and(is_tls_error) {
        Failure::Handshake(unavailable(error))
    } else if error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) {
        Failure::NotAdmitted(unavailable(error))
    } else {
        Failure::Other(unavailable(error))
    }
}

pub struct Manager(Arc<Server>);

impl managed::Manager for Manager {
    type Type = ClientWrapper;
    type Error = Error;

    async fn create(&self) -> Result<ClientWrapper> {
        let Self(server) = self;
        // Boxed, because every request's future would otherwise have room for a login.
        let client = Box::pin(server.address.connect(|config| server.log_in(config))).await?;
        Box::pin(server.set_up(&client)).await?;
        let mut caches = server.statement_caches.lock();
        caches.retain(|cache| cache.strong_count() > 0);
        caches.push(Arc::downgrade(&client.statement_cache));
        Ok(client)
    }

    async fn recycle(&self, client: &mut ClientWrapper, metrics: &Metrics) -> RecycleResult<Error> {
        self.0.address.credentials.check_connection(metrics)?;
        if client.is_closed() { Err(RecycleError::message("the connection is closed")) } else { Ok(()) }
    }
}
