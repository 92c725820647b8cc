//! Parses a PostgreSQL URL, and builds connection pools for it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow};
use deadpool::managed::QueueMode;
use deadpool_postgres::{ClientWrapper, Hook, HookError, Manager, Pool};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use tokio::sync::OnceCell;
use tokio_postgres::Config;
use tokio_postgres::config::TargetSessionAttrs;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::encoding::Encoding;
use super::pooled_connection::Pipelines;
use super::tls::TlsOptions;

pub struct Connections {
    pub pool: Pool,
    pub pipelines: Pipelines,
    pub config: Config,
    pub tls_config: Arc<rustls::ClientConfig>,
    pub tls: MakeRustlsConnect,
    /// Set behind a pooler such as PgBouncer, where no session state may outlive a transaction.
    pub is_behind_pooler: Arc<AtomicBool>,
    /// Set when the first connection opens.
    pub encoding: Arc<OnceCell<Arc<Encoding>>>,
    /// Every pool for this database, including `pool`.
    pools: Arc<Mutex<Vec<Pool>>>,
}

impl Connections {
    pub fn with_own_pool(&self, size: usize) -> anyhow::Result<Self> {
        let pool = pool(&self.config, &self.tls, &self.is_behind_pooler, &self.encoding, size)?;
        self.pools.lock().push(pool.clone());
        Ok(Self {
            pool,
            pipelines: Pipelines::default(),
            config: self.config.clone(),
            tls_config: self.tls_config.clone(),
            tls: self.tls.clone(),
            is_behind_pooler: self.is_behind_pooler.clone(),
            encoding: self.encoding.clone(),
            pools: self.pools.clone(),
        })
    }

    /// Drops the prepared statements of every pool.
    pub fn clear_statement_caches(&self) {
        for pool in self.pools.lock().iter() {
            pool.manager().statement_caches.clear();
        }
    }
}

/// Detects a pooler, which sets its client's `application_name` after login, so that the `source` is not `client`.
const DETECT_POOLER: &str = "SELECT source = 'client', setting, current_setting('extra_float_digits')::int > 0
    FROM pg_settings WHERE name = 'application_name'";

/// Makes text output exact and predictable. `DateStyle` matters for dates inside ranges and composite values.
pub const SET_TEXT_FORMATS: &str = "SET extra_float_digits = 3; SET DateStyle = ISO";

pub fn open(address: &str, size: usize, directory: &Path) -> anyhow::Result<Connections> {
    // The driver rejects most of libpq's TLS options, so they are taken out of the URL and handled here.
    let (base, query) = address.split_once('?').unwrap_or((address, ""));
    let mut options = TlsOptions::default();
    let mut others = Vec::new();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        if !options.apply(key, &percent_decode_str(value).decode_utf8_lossy(), directory)? {
            others.push(pair);
        }
    }
    // The driver's own message may quote a part of the password.
    let mut config: Config = format!("postgres://{base}?{}", others.join("&"))
        .parse()
        .map_err(|_| anyhow!("it has an unknown option, a bad port, or a password that needs percent-encoding"))?;
    config.ssl_mode(options.driver_mode());
    fill_defaults(&mut config);

    let tls_config = options.client_config()?;
    let tls = MakeRustlsConnect::new(tls_config.clone());
    let tls_config = Arc::new(tls_config);
    let is_behind_pooler = Arc::default();
    let encoding = Arc::default();
    let pool = pool(&config, &tls, &is_behind_pooler, &encoding, size)?;
    let pools = Arc::new(Mutex::new(vec![pool.clone()]));
    Ok(Connections {
        pool,
        pipelines: Pipelines::default(),
        config,
        tls_config,
        tls,
        is_behind_pooler,
        encoding,
        pools,
    })
}

fn pool(
    config: &Config,
    tls: &MakeRustlsConnect,
    is_pooled: &Arc<AtomicBool>,
    encoding: &Arc<OnceCell<Arc<Encoding>>>,
    size: usize,
) -> anyhow::Result<Pool> {
    let name = config.get_application_name().unwrap_or_default().to_owned();
    let pooler_flag = is_pooled.clone();
    let prepare = Hook::async_fn(move |client: &mut ClientWrapper, _| {
        Box::pin(prepare(client, name.clone(), pooler_flag.clone()))
    });
    let encoding = encoding.clone();
    let detect_encoding = Hook::async_fn(move |client: &mut ClientWrapper, _| {
        let encoding = encoding.clone();
        Box::pin(async move {
            let detect = async || Encoding::detect(client).await.map(Arc::new);
            encoding.get_or_try_init(detect).await.map(drop).map_err(HookError::Backend)
        })
    });
    let builder = Pool::builder(Manager::new(config.clone(), tls.clone())).max_size(size);
    let builder = builder.post_create(prepare).post_create(detect_encoding);
    // LIFO, because the server process of the most recently used connection is still in the CPU's caches.
    builder.queue_mode(QueueMode::Lifo).build().context("the pool cannot be built")
}

async fn prepare(client: &ClientWrapper, name: String, is_pooled: Arc<AtomicBool>) -> Result<(), HookError> {
    let row = client.query_typed_one(DETECT_POOLER, &[]).await.map_err(HookError::Backend)?;
    let (is_direct, has_exact_floats) = (row.get(0) && row.get::<_, &str>(1) == name, row.get(2));
    is_pooled.fetch_or(!is_direct, Ordering::SeqCst);
    match (has_exact_floats, is_direct) {
        (_, true) => client.batch_execute(SET_TEXT_FORMATS).await.map_err(HookError::Backend),
        (true, false) => Ok(()),
        (false, false) => Err(HookError::message(
            "the server rounds floats, which cannot be changed through a pooler: \
             run `ALTER ROLE … SET extra_float_digits = 1` and have the pooler reconnect",
        )),
    }
}

/// Without these defaults, a vanished server would be waited on for hours, and a standby mistaken for the primary.
fn fill_defaults(config: &mut Config) {
    if config.get_connect_timeout().is_none() {
        config.connect_timeout(Duration::from_secs(10));
    }
    if config.get_tcp_user_timeout().is_none() {
        config.tcp_user_timeout(Duration::from_secs(60));
    }
    if config.get_keepalives_idle() == Config::new().get_keepalives_idle() {
        config.keepalives_idle(Duration::from_secs(30));
    }
    if config.get_hosts().len() > 1 && config.get_target_session_attrs() == TargetSessionAttrs::Any {
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
    }
    if config.get_application_name().is_none() {
        config.application_name("afterword");
    }
}
