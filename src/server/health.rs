//! `/healthz`, `/readyz` and `/metrics`. They need no token, so the cause of a failure is logged but never returned.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::{StatusCode, Uri, header};
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::encoding::prometheus_text;
use tokio::sync::Mutex;

use super::ServerState;
use crate::admin::{Operator, Status, register_status};
use crate::db::Deadline;
use crate::deployment::Deployment;
use crate::error::Result;
use crate::problem::without_controls;
use crate::store::InstanceFaults;

const PING_TIMEOUT: Duration = Duration::from_secs(2);
/// The status is cached for this many times as long as it took to query, which bounds the load from scrapes.
const CACHE_FACTOR: u32 = 20;
/// After waiting this long for a fresh status, a scrape uses the cached one.
const STATUS_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
struct StatusCache {
    /// `None` if the database did not answer.
    latest: parking_lot::Mutex<Option<Arc<Status>>>,
    /// Locked while the status is being queried, so that only one query runs at a time.
    fresh_until: Mutex<Option<Instant>>,
}

pub fn routes(running: Arc<ServerState>) -> Router {
    let for_metrics = running.clone();
    let cache = Arc::new(StatusCache::default());
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(move |uri: Uri| ready(running, uri)))
        .route("/metrics", get(move || scrape(for_metrics, cache)))
}

/// With `?for=api`, captures and sinks do not count, so that their trouble does not take the API out of a load balancer.
async fn ready(running: Arc<ServerState>, uri: Uri) -> impl IntoResponse {
    let query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let is_for_api = match query.filter(|(name, _)| name == "for").last() {
        Some((_, part)) if part != "api" => return (StatusCode::BAD_REQUEST, "`for` can only be `api`\n".into()),
        part => part.is_some(),
    };
    if let Err(error) = running.deployment().ping(Deadline::after(PING_TIMEOUT)).await {
        tracing::warn!(cause = error.to_string(), "the database does not answer");
        return (StatusCode::SERVICE_UNAVAILABLE, "the database does not answer\n".into());
    }
    if is_for_api {
        return (StatusCode::OK, "ready\n".into());
    }
    if let Some(stall) = running.stalls().first() {
        return (StatusCode::SERVICE_UNAVAILABLE, without_controls(&format!("{} is stalled", stall.task)) + "\n");
    }
    let is_starting = !running.has_started.load(Ordering::Relaxed);
    match is_starting.then_some("the outbox capture has not started").or(running.log_health.borrow().not_ready_reason())
    {
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
        None => (StatusCode::OK, "ready\n".into()),
    }
}

async fn scrape(running: Arc<ServerState>, cache: Arc<StatusCache>) -> impl IntoResponse {
    let deployment = running.deployment();
    let is_up = deployment.ping(Deadline::after(PING_TIMEOUT)).await.is_ok();
    if is_up {
        _ = tokio::time::timeout(STATUS_TIMEOUT, tokio::spawn(cache.clone().refresh(deployment, running.faults())))
            .await;
    }
    let latest = cache.latest.lock().clone().filter(|_| is_up);
    let mut registry = running.metrics.registry(is_up, &running.stalls());
    if let Some(status) = &latest {
        register_status(&mut registry, status);
    }
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok::<_, StatusCode>(([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text))
}

impl StatusCache {
    async fn refresh(self: Arc<Self>, deployment: Arc<Deployment>, own: InstanceFaults) {
        let started = Instant::now();
        let Ok(mut fresh_until) = self.fresh_until.try_lock() else { return };
        if fresh_until.is_none_or(|time| time <= started) {
            let status = status(&deployment, &own).await;
            let status = status.map_err(|error| tracing::warn!(cause = error.to_string(), "cannot count the backlog"));
            *fresh_until = Some(started + started.elapsed() * CACHE_FACTOR);
            *self.latest.lock() = status.ok().map(Arc::new);
        }
    }
}

async fn status(deployment: &Deployment, own: &InstanceFaults) -> Result<Status> {
    Operator::as_viewer(&deployment.sources, None).await?.status_with(own).await
}
