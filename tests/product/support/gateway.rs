//! Forwards TCP connections to a server, so that a test can give it TLS, or cut it off.

use std::net::Ipv4Addr;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

use super::server::free_port;

pub struct Gateway {
    pub port: u16,
    target: String,
    tls: Option<TlsAcceptor>,
    listening: Option<JoinHandle<()>>,
}

/// Returns the path of a file that `make_certificates` of `scripts/servers.sh` has written.
pub fn certificate(name: &str) -> String {
    format!("{}/{name}", std::env::var("AFTERWORD_TEST_CERTIFICATES").unwrap())
}

impl Gateway {
    /// `target` is a host and a port.
    pub async fn plain(target: &str) -> Self {
        Self::new(target, None).await
    }

    /// Accepts TLS with the certificate for `localhost` that `ca.crt` signs.
    pub async fn tls(target: &str) -> Self {
        let chain = vec![CertificateDer::from_pem_file(certificate("server.crt")).unwrap()];
        let key = PrivateKeyDer::from_pem_file(certificate("server.key")).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config = config.unwrap().with_no_client_auth().with_single_cert(chain, key).unwrap();
        Self::new(target, Some(TlsAcceptor::from(Arc::new(config)))).await
    }

    async fn new(target: &str, tls: Option<TlsAcceptor>) -> Self {
        let mut gateway = Self { port: free_port(), target: target.to_owned(), tls, listening: None };
        gateway.open().await;
        gateway
    }

    pub async fn open(&mut self) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, self.port)).await.unwrap();
        let (target, tls) = (self.target.clone(), self.tls.clone());
        self.listening = Some(tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                let (target, tls) = (target.clone(), tls.clone());
                connections.spawn(async move {
                    let mut server = TcpStream::connect(target).await?;
                    match tls {
                        Some(tls) => copy_bidirectional(&mut tls.accept(client).await?, &mut server).await,
                        None => copy_bidirectional(&mut client, &mut server).await,
                    }
                });
            }
        }));
    }

    /// Breaks all connections, and refuses new ones.
    pub async fn close(&mut self) {
        let listening = self.listening.take().unwrap();
        listening.abort();
        _ = listening.await;
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.listening.iter().for_each(JoinHandle::abort);
    }
}
