//! Accepts HTTP connections, and keeps any client from holding what the others and delivery need.
//!
//! The number of connections is bounded. When all are taken, a new one replaces the one that has been quiet for
//! longest. A connection whose request is executing is never replaced, and only three quarters may be in that state,
//! so a health check always gets in.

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

pub use bodies::{Received, Refusal, response_body};
pub use client::Client;

/// For each connection. It also bounds a request's headers.
const BUFFER: usize = 64 << 10;
/// A connection gets this long to send its request before a newer one may replace it.
const SHORTEST_STAY: Duration = Duration::from_millis(100);
const BACKLOG: i32 = 4096;
/// The limit on open files where it cannot be read.
const USUAL_FILES: u64 = 1024;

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
    places: Arc<Semaphore>,
    open: Mutex<HashMap<u64, Arc<Client>>>,
}

/// Serves until `stop`, and then until the requests under way are answered.
pub async fn serve(listener: TcpListener, router: Router, settings: &ServerConfig, stop: &CancellationToken) {
    let most = max_connections(settings);
    // With the usual backlog of 128, a burst of connections makes the next caller's wait a second for its retry.
    _ = socket2::SockRef::from(&listener).listen(BACKLOG);
    let shared = Shared {
        client_timeout: settings.client_timeout,
        idle_timeout: settings.idle_timeout,
        executing: Arc::new(Semaphore::new(most * 3 / 4)),
        bodies: MemoryBudget::new(),
        responses: MemoryBudget::new(),
    };
    let connections = Arc::new(Connections {
        shared: Arc::new(shared),
        places: Arc::new(Semaphore::new(most)),
        open: Mutex::default(),
    });
    let serve = async {
        stop.run_until_cancelled(connections.accept(listener, &router, stop)).await;
        _ = connections.places.acquire_many(most as u32).await;
    };
    tokio::select! {
        () = serve => {}
        () = connections.close_overdue() => {}
        () = return_freed_memory() => {}
    }
}

/// Raises the limit on open files as far as it may, and leaves half of them to delivery and the databases.
fn max_connections(settings: &ServerConfig) -> usize {
    let files = rlimit::increase_nofile_limit(u64::MAX).unwrap_or_else(|error| {
        tracing::warn!(cause = error.to_string(), "cannot raise the limit on open files");
        USUAL_FILES
    });
    let affordable = usize::try_from(files / 2).unwrap_or(usize::MAX);
    if affordable < settings.max_connections {
        tracing::info!("the limit of {files} open files allows {affordable} HTTP connections");
    }
    affordable.min(settings.max_connections)
}

/// The allocator gives memory back to the system only while it is in use, so a quiet server would keep its peak.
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
                    let place = self.find_place().await;
                    let client = Arc::new(Client::new(self.shared.clone()));
                    self.open.lock().insert(id, client.clone());
                    let registration = Registration { connections: self.clone(), id, _place: place };
                    tokio::spawn(serve_connection(stream, client, router.clone(), stop.clone(), registration));
                }
                Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
                Err(error) => {
                    tracing::warn!(cause = error.to_string(), "cannot accept a connection");
                    self.close_quietest();
                    sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    async fn find_place(&self) -> OwnedSemaphorePermit {
        loop {
            if self.places.available_permits() == 0 {
                self.close_quietest();
            }
            if let Ok(Ok(place)) = timeout(SHORTEST_STAY / 4, self.places.clone().acquire_owned()).await {
                return place;
            }
        }
    }

    fn close_quietest(&self) {
        let open = self.open.lock();
        let replaceable = open.values().filter_map(|client| Some((client.replaceable_since()?, client)));
        if let Some((since, client)) = replaceable.min_by_key(|(since, _)| *since)
            && since.elapsed() >= SHORTEST_STAY
        {
            client.close();
        }
    }

    /// One task watches all connections, which spares each request its timers.
    async fn close_overdue(&self) {
        let interval = self.shared.client_timeout.min(self.shared.idle_timeout) / 10;
        loop {
            sleep(interval.min(Duration::from_secs(1))).await;
            for client in self.open.lock().values().filter(|client| client.is_overdue()) {
                client.close();
            }
        }
    }
}

/// Frees a connection's place however its task ends.
struct Registration {
    connections: Arc<Connections>,
    id: u64,
    _place: OwnedSemaphorePermit,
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
        client.note_request();
        request.extensions_mut().insert(client.clone());
        let response = router.call(draining::drain_on_drop(request));
        async move { response.await.inspect(|_| client.note_response()) }
    });
    let stream = TokioIo::new(WatchedStream::new(stream, client.clone()));
    let connection =
        http1::Builder::new().header_read_timeout(None).max_buf_size(BUFFER).serve_connection(stream, service);
    let serve = async {
        let mut connection = pin!(connection);
        // A child token, or every wake-up of every connection would lock the same one.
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
