//! What one connection is doing, and for how long it has kept the server waiting.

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

/// Each request carries its connection's as an extension.
pub struct Client {
    pub(super) shared: Arc<Shared>,
    state: Mutex<State>,
    close: Notify,
}

struct State {
    phase: Phase,
    /// When the phase began, a part of a body arrived, or a part of a response left. Parts of headers do not count, so
    /// that sending them slowly gains nothing.
    active_at: Instant,
    /// Set while the client takes no more of a response.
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
    /// The response has been ready since this time. Once it has left, the connection is idle.
    Answered(Instant),
}

/// Lets a request execute, until it is dropped.
pub struct Execution {
    _permit: OwnedSemaphorePermit,
}

impl Client {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let state = State { phase: Phase::New, active_at: Instant::now(), blocked_since: None };
        Self { shared, state: Mutex::new(state), close: Notify::new() }
    }

    fn enter(&self, phase: Phase) {
        let mut state = self.state.lock();
        (state.phase, state.active_at) = (phase, Instant::now());
    }

    pub(super) fn note_request(&self) {
        self.enter(Phase::Handling);
    }

    pub(super) fn note_upload(&self) {
        self.state.lock().active_at = Instant::now();
    }

    /// Waits while too many requests execute. The connection is then kept until its response is ready.
    pub(super) async fn begin_execution(&self) -> Option<Execution> {
        let permit = self.shared.executing.clone().acquire_owned().await.ok()?;
        self.enter(Phase::Executing);
        Some(Execution { _permit: permit })
    }

    pub(super) fn note_response(&self) {
        self.enter(Phase::Answered(Instant::now()));
    }

    fn note_write(&self, outcome: Poll<Result<usize>>) -> Poll<Result<usize>> {
        let mut state = self.state.lock();
        let now = Instant::now();
        if outcome.is_ready() {
            (state.active_at, state.blocked_since) = (now, None);
        } else {
            state.blocked_since.get_or_insert(now);
        }
        outcome
    }

    /// When it was last active. `None` if no other connection may take its place.
    pub(super) fn replaceable_since(&self) -> Option<Instant> {
        let state = self.state.lock();
        (state.phase != Phase::Executing).then_some(state.active_at)
    }

    pub(super) fn is_overdue(&self) -> bool {
        let state = self.state.lock();
        let Shared { client_timeout, idle_timeout, responses, .. } = &*self.shared;
        match (state.phase, state.blocked_since) {
            (_, Some(since)) if since.elapsed() > *client_timeout => true,
            // A client that reads slowly may take its time only while nobody waits for the memory of its response.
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

/// A socket that tells its `Client` whether writes get through.
pub(super) struct WatchedStream {
    stream: TcpStream,
    client: Arc<Client>,
}

impl WatchedStream {
    pub fn new(stream: TcpStream, client: Arc<Client>) -> Self {
        _ = stream.set_nodelay(true);
        // Otherwise the kernel takes megabytes at once, and a client that reads slowly looks like one that has stopped.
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
        self.client.note_write(outcome)
    }

    fn poll_write_vectored(mut self: Pin<&mut Self>, context: &mut Context, slices: &[IoSlice]) -> Poll<Result<usize>> {
        let outcome = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.client.note_write(outcome)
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
