//! A TCP proxy between Afterword and its database, which lets a test act between two statements.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::{Database, eventually};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Watching,
    Paused,
    Released,
}

pub struct Proxy {
    pub url: String,
    state: watch::Sender<State>,
    listening: JoinHandle<()>,
}

impl Proxy {
    /// Pauses every statement that contains all of `parts` until `release` is called. Does not work with TLS.
    pub async fn pausing(database: &Database, parts: &'static [&'static str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut url = reqwest::Url::parse(&database.url).unwrap();
        let server_port = url.port().unwrap();
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        let state = watch::Sender::new(State::Watching);
        let shared = state.clone();
        let listening = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let server = TcpStream::connect(("127.0.0.1", server_port)).await.unwrap();
                let (from_client, mut to_client) = client.into_split();
                let (mut from_server, to_server) = server.into_split();
                tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
                tokio::spawn(forward(from_client, to_server, parts, shared.clone()));
            }
        });
        Self { url: url.into(), state, listening }
    }

    pub async fn await_statement(&self) {
        eventually("the statement", async || (*self.state.borrow() == State::Paused).then_some(())).await;
    }

    pub fn release(&self) {
        self.state.send_replace(State::Released);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.listening.abort();
    }
}

async fn forward(
    mut client: OwnedReadHalf,
    mut server: OwnedWriteHalf,
    parts: &[&str],
    state: watch::Sender<State>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    while let length @ 1.. = client.read(&mut buffer).await? {
        let text = String::from_utf8_lossy(&buffer[..length]);
        if parts.iter().all(|part| text.contains(part)) {
            state.send_modify(|now| *now = State::Paused.max(*now));
            _ = state.subscribe().wait_for(|now| *now == State::Released).await;
        }
        server.write_all(&buffer[..length]).await?;
    }
    Ok(())
}
