//! Accepts HTTP connections, and keeps any one client from exhausting the resources of other clients and of delivery.
//!
//! The number of connections is bounded. At the limit, a new connection evicts the one that has been inactive for
//! longest. A connection whose request is executing is never evicted, and only three quarters of the connections may be
//! executing, so a health check can always connect.

mod bodies;
mod client;
mod draining;

use std::collections::HashMap;
use std::io::ErrorKind;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::config::ServerConfig;
use crate::runtime::memory::MemoryBudget;
use client::WatchedStream;

pub use bodies::{ReceiveError, Received, response_body};
pub use client::Client;

/// The size of each connection's buffer, which also bounds a request's headers.
const BUFFER_SIZE: usize = 64 << 10;
/// A connection gets this long to send its request before a newer one may evict it.
const EVICTION_GRACE: Duration = Duration::from_millis(100);
const BACKLOG: i32 = 4096;
/// The limit on open files to assume if the real one cannot be read.
const DEFAULT_FILE_LIMIT: u64 = 1024;

/// What all connections share.
struct Shared {
    client_timeout: Duration,
    idle_timeout: Duration,
    /// One permit for each request that may execute.
    executing: Arc<Semaphore>,
    bodies: Arc<MemoryBudget>,
    responses: Arc<MemoryBudget>,
}

struct Connections {
    shared: Arc<Shared>,
    /// One permit for each connection that may be open.
    permits: Arc<Semaphore>,
    open: Mutex<HashMap<u64, Arc<Client>>>,
}

/// Serves until `stop` is cancelled, then until the requests in flight have been answered.
pub async fn serve(listener: TcpListener, router: Router, settings: &ServerConfig, stop: &CancellationToken) {
    let limit = max_connections(settings);
    // With the default backlog of 128, a burst of connections makes the next client wait a second to retry its SYN.
    _ = socket2::SockRef::from(&listener).listen(BACKLOG);
    let shared = Shared {
        client_timeout: settings.client_timeout,
        idle_timeout: settings.idle_timeout,
        executing: Arc::new(Semaphore::new(limit * 3 / 4)),
        bodies: MemoryBudget::new(),
        responses: MemoryBudget::new(),
    };
    let connections = Arc::new(Connections {
        shared: Arc::new(shared),
        permits: Arc::new(Semaphore::new(limit)),
        open: Mutex::default(),
    });
    let serve = async {
        stop.run_until_cancelled(connections.accept(listener, &router, stop)).await;
        _ = connections.permits.acquire_many(limit as u32).await;
    };
    tokio::select! {
        () = serve => {}
        () = connections.close_timed_out() => {}
        () = return_freed_memory() => {}
    }
}

/// Raises the limit on open files to the maximum, and leaves half of them for delivery and the databases.
fn max_connections(settings: &ServerConfig) -> usize {
    let files = rlimit::increase_nofile_limit(u64::MAX).unwrap_or_else(|error| {
        tracing::warn!(cause = error.to_string(), "cannot raise the limit on open files");
        DEFAULT_FILE_LIMIT
    });
    let allowed = usize::try_from(files / 2).unwrap_or(usize::MAX);
    if allowed < settings.max_connections {
        tracing::info!("the limit of {files} open files allows {allowed} HTTP connections");
    }
    allowed.min(settings.max_connections)
}

/// The allocator returns memory to the OS only when it is called, so an idle server would stay at its peak usage.
async fn return_freed_memory() {
    loop {
        sleep(Duration::from_secs(1)).await;
        mimalloc::collect(false);
    }
}

impl Connections {
    async fn accept(self: &Arc<Self>, listener: TcpListener, router: &Router, stop: &CancellationToken) {
        for id in 0.. {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let permit = self.acquire_permit().await;
                    let client = Arc::new(Client::new(self.shared.clone()));
                    self.open.lock().insert(id, client.clone());
                    let registration = Registration { connections: self.clone(), id, _permit: permit };
                    tokio::spawn(serve_connection(stream, client, router.clone(), stop.clone(), registration));
                }
                Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
                Err(error) => {
                    tracing::warn!(cause = error.to_string(), "cannot accept a connection");
                    self.evict_least_active();
                    sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    async fn acquire_permit(&self) -> OwnedSemaphorePermit {
        loop {
            if self.permits.available_permits() == 0 {
                self.evict_least_active();
            }
            if let Ok(Ok(permit)) = timeout(EVICTION_GRACE / 4, self.permits.clone().acquire_owned()).await {
                return permit;
            }
        }
    }

    fn evict_least_active(&self) {
        let open = self.open.lock();
        let evictable = open.values().filter_map(|client| Some((client.evictable_since()?, client)));
        if let Some((since, client)) = evictable.min_by_key(|(since, _)| *since)
            && since.elapsed() >= EVICTION_GRACE
        {
            client.close();
        }
    }

    /// Closes the connections that have timed out. One task checks them all, so requests need no timers of their own.
    async fn close_timed_out(&self) {
        let interval = self.shared.client_timeout.min(self.shared.idle_timeout) / 10;
        loop {
            sleep(interval.min(Duration::from_secs(1))).await;
            for client in self.open.lock().values().filter(|client| client.has_timed_out()) {
                client.close();
            }
        }
    }
}

/// Frees a connection's permit however its task ends.
struct Registration {
    connections: Arc<Connections>,
    id: u64,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.connections.open.lock().remove(&self.id);
    }
}

async fn serve_connection(
    stream: TcpStream,
    client: Arc<Client>,
    router: Router,
    stop: CancellationToken,
    _registration: Registration,
) {
    let router = TowerToHyperService::new(router);
    let client = &client;
    let service = service_fn(|mut request: hyper::Request<Incoming>| {
        client.on_request();
        request.extensions_mut().insert(client.clone());
        let response = router.call(draining::drain_on_drop(request));
        async move { response.await.inspect(|_| client.on_response()) }
    });
    let stream = TokioIo::new(WatchedStream::new(stream, client.clone()));
    let connection =
        http1::Builder::new().header_read_timeout(None).max_buf_size(BUFFER_SIZE).serve_connection(stream, service);
    let serve = async {
        let mut connection = pin!(connection);
        // Use a child token, or every wake-up of every connection would contend for the lock of the shared one.
        if stop.child_token().run_until_cancelled(&mut connection).await.is_none() {
            connection.as_mut().graceful_shutdown();
            _ = connection.await;
        }
    };
    tokio::select! {
        () = serve => {}
        () = client.closed() => {}
    }
}
