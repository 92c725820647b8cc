//! Runs a loaded deployment: the HTTP server, delivery, reloads and maintenance.

mod assets;
mod console;
mod editor;
mod graphql;
mod health;
mod http;
mod log;
mod maintenance;
mod polled;
mod reload;
mod search;
mod signals;
mod stalls;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::http::{HeaderMap, HeaderValue, Method, header};
use futures_util::FutureExt;
use futures_util::future::{OptionFuture, join_all};
use tokio::net::TcpListener;
use tokio::sync::{Mutex, watch};
use tower_http::cors::{AllowOrigin, CorsLayer};

use crate::api::auth::Authenticator;
use crate::config::{ServerConfig, SinkConfig};
use crate::delivery::InstrumentedSink;
use crate::deployment::Deployment;
use crate::runtime::instance::Instance;
use crate::runtime::metrics::Metrics;
use crate::sink::Target;
use crate::source::EventTable;
use crate::source::log::Health;
use graphql::Endpoint;

pub use signals::Signals;

/// Added to the longest request or sink timeout, to give the time limit for a graceful shutdown.
const STOP_GRACE: Duration = Duration::from_secs(5);
/// The limit at `metrics-listen`, where only scrapers and probes connect.
const MAX_PROBE_CONNECTIONS: usize = 64;

pub struct Server {
    deployment: Arc<Deployment>,
    listener: TcpListener,
    metrics_listener: Option<TcpListener>,
}

/// What the parts of a running server share.
struct ServerState {
    current: watch::Sender<Generation>,
    /// Tells the dispatchers of writes in this process.
    commits: watch::Sender<()>,
    reloads: Mutex<reload::ReloadState>,
    instance: Arc<Instance>,
    has_started: AtomicBool,
    log_health: watch::Sender<Health>,
    metrics: Metrics,
}

/// Everything that a reload replaces, atomically. Work in progress finishes with the generation that it began with.
#[derive(Clone)]
struct Generation {
    deployment: Arc<Deployment>,
    /// What the log capture uses: `deployment`, or an earlier one while the rules do not match the schema.
    for_log: Arc<Deployment>,
    /// `None` without `[auth]`.
    authenticator: Option<Arc<Authenticator>>,
    endpoint: Option<Arc<Endpoint>>,
}

impl Generation {
    /// If the files are unchanged, reuses the `earlier` authenticator, with the signing keys that it has fetched.
    fn new(deployment: Arc<Deployment>, commits: &watch::Sender<()>, earlier: Option<&Self>) -> anyhow::Result<Self> {
        let earlier = earlier.filter(|it| Arc::ptr_eq(&it.deployment.files, &deployment.files));
        let authenticator = match earlier {
            Some(earlier) => earlier.authenticator.clone(),
            None => {
                let auth = deployment.config.auth.as_ref();
                auth.map(|auth| Authenticator::new(auth, &deployment.rules).map(Arc::new)).transpose()?
            }
        };
        let endpoint = || {
            let authenticator = authenticator.clone().context("the API is on, and [auth] is not set")?;
            Endpoint::new(deployment.clone(), authenticator, commits.clone())
        };
        let endpoint = deployment.config.server.graphql.then(endpoint).transpose()?;
        Ok(Self { for_log: deployment.clone(), deployment, authenticator, endpoint })
    }
}

impl ServerState {
    fn instrumented(&self, deployment: &Deployment, table: &EventTable, sink: &SinkConfig) -> InstrumentedSink {
        let rate_store = deployment.sources.rate_store(table, sink);
        let target = match &deployment.sinks[&sink.name] {
            Target::Events(target) => target.clone(),
            Target::Search(_) => Arc::new(search::LatestIndexer {
                name: sink.name.clone(),
                generations: self.current.subscribe(),
                instance: self.instance.clone(),
            }),
        };
        InstrumentedSink::new(sink, target, rate_store, self.metrics.sink(&table.name, &sink.name))
    }

    fn deployment(&self) -> Arc<Deployment> {
        self.current.borrow().deployment.clone()
    }
}

impl Server {
    pub async fn bind(deployment: Deployment) -> anyhow::Result<Self> {
        let bind =
            async |address| TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"));
        let settings = &deployment.config.server;
        let listener = bind(settings.listen).await?;
        let metrics_listener = OptionFuture::from(settings.metrics_listen.map(bind)).await.transpose()?;
        Ok(Self { deployment: Arc::new(deployment), listener, metrics_listener })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves until a stop signal arrives, then lets requests and deliveries in flight finish.
    pub async fn run(self, signals: &Signals) -> anyhow::Result<()> {
        let Self { deployment, listener, metrics_listener } = self;
        let stop = &signals.stop;
        let settings = deployment.config.server.clone();
        let commits = watch::Sender::new(());
        let running = Arc::new(ServerState {
            reloads: Mutex::new(reload::ReloadState::new(&deployment)),
            current: watch::Sender::new(Generation::new(deployment, &commits, None)?),
            commits,
            instance: Arc::new(Instance::start()?),
            has_started: AtomicBool::new(false),
            log_health: watch::Sender::default(),
            metrics: Metrics::new(),
        });
        let probes = health::routes(running.clone());
        let mut router = if metrics_listener.is_some() { Router::new() } else { probes.clone() };
        if settings.graphql {
            router = router.merge(graphql::routes(running.clone())).merge(editor::routes());
        }
        router = with_cors(router, &settings.cors_origins)?;
        // Added after the CORS layer, since no other origin may call the console.
        if settings.console {
            router = router.merge(console::routes(running.clone()));
        }

        tracing::info!("listening on http://{}", listener.local_addr()?);
        let probe_settings = ServerConfig { max_connections: MAX_PROBE_CONNECTIONS, ..settings.clone() };
        let mut listeners = vec![(listener, router, &settings)];
        if let Some(listener) = metrics_listener {
            tracing::info!("serving the metrics and the probes at http://{}", listener.local_addr()?);
            listeners.push((listener, probes, &probe_settings));
        }
        let serve = |(listener, router, settings)| http::serve(listener, router, settings, stop);
        let http = join_all(listeners.into_iter().map(serve)).map(Ok);
        let instance = running.instance.clone();
        let background = async {
            tokio::join!(
                Box::pin(maintenance::run(&running)),
                reload::run(&running, &signals.reload),
                Box::pin(search::maintain_indexes(&running)),
                stalls::publish(&running, &instance)
            )
        };
        let background = async { anyhow::Ok(stop.run_until_cancelled(background).await) };

        let captures =
            async { tokio::try_join!(polled::run(&running, &instance, stop), log::run(&running, &instance, stop)) };

        let shutdown_timeout = async {
            stop.cancelled().await;
            tracing::info!("finishing the work in flight");
            let config = &running.deployment().config;
            let longest = config.sinks.iter().map(|sink| sink.timeout).fold(config.limits.request_time, Duration::max);
            tokio::time::sleep(longest + STOP_GRACE).await;
            tracing::warn!("stopping with work unfinished; unrecorded events will be sent again");
        };
        tokio::select! {
            finished = async { tokio::try_join!(http, captures, background) } => finished.map(drop)?,
            () = shutdown_timeout => return Ok(()),
        }
        log::skip_own_writes(&running).await;
        Ok(())
    }
}

fn header_text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

fn with_cors(router: Router, origins: &[String]) -> anyhow::Result<Router> {
    let allowed = match origins {
        [] => return Ok(router),
        _ if origins.iter().any(|origin| origin == "*") => AllowOrigin::any(),
        _ => AllowOrigin::list(origins.iter().map(|origin| origin.parse()).collect::<Result<Vec<HeaderValue>, _>>()?),
    };
    let headers = [header::AUTHORIZATION, header::CONTENT_TYPE, graphql::IDEMPOTENCY_KEY];
    Ok(router.layer(
        CorsLayer::new().allow_origin(allowed).allow_methods([Method::GET, Method::POST]).allow_headers(headers),
    ))
}
