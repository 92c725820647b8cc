//! A webhook receiver that records only when each order's event arrived.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use tokio::net::TcpSocket;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::TIMEOUT;

/// Events with this key always get HTTP 500.
pub const STUCK_KEY: &str = "-1";

pub struct Receiver {
    port: u16,
    /// The `customer_id` of each event that was accepted, and when.
    accepted: watch::Sender<Vec<(u32, Instant)>>,
    /// Bound but not listening: reserves the port while connections to it are refused.
    socket: Option<TcpSocket>,
    /// While true, every request gets HTTP 503.
    is_unavailable: Arc<AtomicBool>,
    server: JoinSet<std::io::Result<()>>,
}

fn customers(body: &str) -> impl Iterator<Item = u32> {
    body.split(r#""customer_id":"#).skip(1).filter_map(|rest| rest.split([',', '}']).next()?.trim().parse().ok())
}

impl Receiver {
    pub fn down() -> Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let port = socket.local_addr()?.port();
        let accepted = watch::Sender::default();
        Ok(Self { port, accepted, socket: Some(socket), is_unavailable: Arc::default(), server: JoinSet::new() })
    }

    pub fn unavailable() -> Result<Self> {
        let receiver = Self::answering_after(Duration::ZERO)?;
        receiver.is_unavailable.store(true, Ordering::Relaxed);
        Ok(receiver)
    }

    pub fn answering_after(delay: Duration) -> Result<Self> {
        let mut receiver = Self::down()?;
        receiver.listen(delay).map(|()| receiver)
    }

    /// Makes a receiver that was `down` or `unavailable` accept events.
    pub fn recover(&mut self) -> Result<()> {
        self.is_unavailable.store(false, Ordering::Relaxed);
        if self.socket.is_some() { self.listen(Duration::ZERO) } else { Ok(()) }
    }

    fn listen(&mut self, delay: Duration) -> Result<()> {
        let accepted = self.accepted.clone();
        let stuck = format!(r#""subject":"{STUCK_KEY}""#);
        let is_unavailable = self.is_unavailable.clone();
        let receive = async move |body: String| {
            if is_unavailable.load(Ordering::Relaxed) {
                return StatusCode::SERVICE_UNAVAILABLE;
            }
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            if body.contains(&stuck) {
                return StatusCode::INTERNAL_SERVER_ERROR;
            }
            let now = Instant::now();
            accepted.send_modify(|all| all.extend(customers(&body).map(|customer| (customer, now))));
            StatusCode::OK
        };
        let listener = self.socket.take().context("no socket")?.listen(1024)?;
        let router = Router::new().fallback(receive).layer(DefaultBodyLimit::disable());
        self.server.spawn(axum::serve(listener, router).into_future());
        Ok(())
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn sink(&self, name: &str, more: &str) -> String {
        let url = self.url();
        format!("[sinks.{name}]\ntype = 'webhook'\nurl = '{url}'\nsecrets = ['bench']\nmax-attempts = 1000\n{more}\n")
    }

    /// Waits for `count` events since the last call, and returns them. Fails if more have arrived.
    pub async fn await_events(&self, count: usize) -> Result<Vec<(u32, Instant)>> {
        let mut accepted = self.accepted.subscribe();
        let mut arrived = Vec::new();
        drop(tokio::time::timeout(TIMEOUT, accepted.wait_for(|so_far| so_far.len() >= count)).await??);
        self.accepted.send_modify(|all| arrived = std::mem::take(all));
        ensure!(arrived.len() == count, "{} events arrived for {count}", arrived.len());
        Ok(arrived)
    }
}
