//! A webhook receiver as a consumer would write it: it accepts an event only after verifying its signature.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use aws_lc_rs::hmac;
use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{MethodRouter, post};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::net::TcpListener;
use tokio::sync::mpsc;

const TOLERANCE_SECONDS: u64 = 300;

#[derive(Deserialize)]
pub struct Received {
    pub id: String,
    #[serde(rename = "type")]
    pub event_type: String,
    pub data: Box<RawValue>,
}

pub async fn start(secret: &str) -> anyhow::Result<(SocketAddr, mpsc::Receiver<Received>)> {
    let key = hmac::Key::new(hmac::HMAC_SHA256, &BASE64_STANDARD.decode(secret)?);
    let (sender, events) = mpsc::channel(64);
    let receive = move |headers: HeaderMap, body: String| async move {
        if verify_signature(&key, &headers, &body) != Some(true) {
            return StatusCode::UNAUTHORIZED;
        }
        let Ok(event) = serde_json::from_str(&body) else { return StatusCode::BAD_REQUEST };
        sender.send(event).await.map_or(StatusCode::SERVICE_UNAVAILABLE, |()| StatusCode::NO_CONTENT)
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?;
    let router = Router::new().route("/events", post(receive)).route("/warehouse", warehouse());
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok((address, events))
}

/// A sink that fails its first three requests, to leave dead letters that a replay can deliver.
fn warehouse() -> MethodRouter {
    let requests = Arc::new(AtomicUsize::new(0));
    post(async move || match requests.fetch_add(1, Ordering::Relaxed) {
        0 | 1 => StatusCode::UNPROCESSABLE_ENTITY,
        2 => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::NO_CONTENT,
    })
}

fn verify_signature(key: &hmac::Key, headers: &HeaderMap, body: &str) -> Option<bool> {
    let header = |name| headers.get(name)?.to_str().ok();
    let id = header("webhook-id")?;
    let timestamp = header("webhook-timestamp")?;
    let is_recent = jiff::Timestamp::now().as_second().abs_diff(timestamp.parse().ok()?) <= TOLERANCE_SECONDS;
    let signed = format!("{id}.{timestamp}.{body}");
    let mut tags = header("webhook-signature")?
        .split(' ')
        .filter_map(|entry| BASE64_STANDARD.decode(entry.strip_prefix("v1,")?).ok());
    Some(is_recent && tags.any(|tag| hmac::verify(key, signed.as_bytes(), &tag).is_ok()))
}
