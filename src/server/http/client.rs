//! Tracks each connection's phase and last activity, to decide when it times out or may be evicted.

use std::io::{IoSlice, Result};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio::time::Instant;

use super::Shared;

/// The state of one connection. Each of its requests carries it as an extension.
pub struct Client {
    pub(super) shared: Arc<Shared>,
    state: Mutex<State>,
    close: Notify,
}

struct State {
    phase: Phase,
    /// When the phase began, or part of a request body or response was last transferred. Partial headers do not count,
    /// so a client cannot keep a connection by sending them slowly.
    active_at: Instant,
    /// Set while writes block because the client is not reading the response.
    blocked_since: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The first request's headers are not complete.
    New,
    /// A handler has the request, and applies its own timeouts.
    Handling,
    /// The request may be writing, so closing the connection would leave its caller in doubt.
    Executing,
    /// The response has been ready since this time. Once it has been sent, the connection is idle.
    Answered(Instant),
}

/// Allows a request to execute until it is dropped.
pub struct ExecutionPermit {
    _permit: OwnedSemaphorePermit,
}

impl Client {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let state = State { phase: Phase::New, active_at: Instant::now(), blocked_since: None };
        Self { shared, state: Mutex::new(state), close: Notify::new() }
    }

    fn enter(&self, phase: Phase) {
        let mut state = self.state.lock();
        state.phase = phase;
        state.active_at = Instant::now();
    }

    pub(super) fn on_request(&self) {
        self.enter(Phase::Handling);
    }

    pub(super) fn on_upload(&self) {
        self.state.lock().active_at = Instant::now();
    }

    /// Waits while too many requests are executing. The connection then cannot be evicted until its response is ready.
    pub(super) async fn begin_execution(&self) -> Option<ExecutionPermit> {
        let permit = self.shared.executing.clone().acquire_owned().await.ok()?;
        self.enter(Phase::Executing);
        Some(ExecutionPermit { _permit: permit })
    }

    pub(super) fn on_response(&self) {
        self.enter(Phase::Answered(Instant::now()));
    }

    fn on_write(&self, outcome: Poll<Result<usize>>) -> Poll<Result<usize>> {
        let mut state = self.state.lock();
        let now = Instant::now();
        if outcome.is_ready() {
            state.active_at = now;
            state.blocked_since = None;
        } else {
            state.blocked_since.get_or_insert(now);
        }
        outcome
    }

    /// Returns when the connection was last active, or `None` if it must not be evicted.
    pub(super) fn evictable_since(&self) -> Option<Instant> {
        let state = self.state.lock();
        (state.phase != Phase::Executing).then_some(state.active_at)
    }

    pub(super) fn has_timed_out(&self) -> bool {
        let state = self.state.lock();
        let Shared { client_timeout, idle_timeout, responses, .. } = &*self.shared;
        match (state.phase, state.blocked_since) {
            (_, Some(since)) if since.elapsed() > *client_timeout => true,
            // A slow reader is tolerated only while no other request waits for response memory.
            (Phase::Answered(at), Some(_)) => responses.has_waiters() && at.elapsed() > 2 * *client_timeout,
            (Phase::Answered(_), None) => state.active_at.elapsed() > *idle_timeout,
            (Phase::New, _) => state.active_at.elapsed() > *client_timeout,
            (Phase::Handling | Phase::Executing, _) => false,
        }
    }

    pub(super) fn close(&self) {
        self.close.notify_one();
    }

    pub(super) async fn closed(&self) {
        self.close.notified().await;
    }
}

/// A socket that tells its `Client` whether writes are blocked.
pub(super) struct WatchedStream {
    stream: TcpStream,
    client: Arc<Client>,
}

impl WatchedStream {
    pub fn new(stream: TcpStream, client: Arc<Client>) -> Self {
        _ = stream.set_nodelay(true);
        // Without this the kernel buffers megabytes at once, and a slow reader looks like one that has stopped.
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(128 << 10);
        Self { stream, client }
    }
}

impl AsyncRead for WatchedStream {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for WatchedStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<Result<usize>> {
        let outcome = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.client.on_write(outcome)
    }

    fn poll_write_vectored(mut self: Pin<&mut Self>, context: &mut Context, slices: &[IoSlice]) -> Poll<Result<usize>> {
        let outcome = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.client.on_write(outcome)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
