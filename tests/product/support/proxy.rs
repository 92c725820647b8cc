//! Stands between Afterword and its database, so that a test can act between two statements.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::{Database, eventually};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    Watching,
    Holding,
    Released,
}

pub struct Proxy {
    pub url: String,
    progress: watch::Sender<Progress>,
    listening: JoinHandle<()>,
}

impl Proxy {
    /// Holds back the statements that contain all of `parts`, until `release`. The connections must be without TLS.
    pub async fn holding(database: &Database, parts: &'static [&'static str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut url = reqwest::Url::parse(&database.url).unwrap();
        let server_port = url.port().unwrap();
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        let progress = watch::Sender::new(Progress::Watching);
        let shared = progress.clone();
        let listening = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let server = TcpStream::connect(("127.0.0.1", server_port)).await.unwrap();
                let ((from_client, mut to_client), (mut from_server, to_server)) =
                    (client.into_split(), server.into_split());
                tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
                tokio::spawn(forward(from_client, to_server, parts, shared.clone()));
            }
        });
        Self { url: url.into(), progress, listening }
    }

    pub async fn await_statement(&self) {
        eventually("the statement", async || (*self.progress.borrow() == Progress::Holding).then_some(())).await;
    }

    pub fn release(&self) {
        self.progress.send_replace(Progress::Released);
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
    progress: watch::Sender<Progress>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    while let length @ 1.. = client.read(&mut buffer).await? {
        let text = String::from_utf8_lossy(&buffer[..length]);
        if parts.iter().all(|part| text.contains(part)) {
            progress.send_modify(|now| *now = Progress::Holding.max(*now));
            _ = progress.subscribe().wait_for(|now| *now == Progress::Released).await;
        }
        server.write_all(&buffer[..length]).await?;
    }
    Ok(())
}
