//! Encrypts a connection on the driver's behalf, where the URL names certificates to trust.
//!
//! The driver takes no custom verifier, and its own rejects a typical self-signed certificate. So the driver is set to
//! plain text and given one end of a pipe in memory, and this module carries the other end to the server over TLS.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use rustls::version::{TLS12, TLS13};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, copy, duplex, split};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::db::certificates::{Trust, read_pem};

const PIPE_BYTES: usize = 64 << 10;

// A TDS packet's header has its type, its status, and its length with the header, in two bytes.
const HEADER_BYTES: usize = 8;
const MAX_PAYLOAD_BYTES: usize = 4096 - HEADER_BYTES;
const PRELOGIN: u8 = 0x12;
const END_OF_MESSAGE: u8 = 1;

// The ENCRYPTION option of a PRELOGIN message, and its values.
const ENCRYPTION: u8 = 1;
const ENCRYPT_ON: u8 = 1;
const ENCRYPT_NOT_SUPPORTED: u8 = 2;
const ENCRYPT_REQUIRED: u8 = 3;

#[derive(Clone)]
pub struct Tunnel {
    connector: TlsConnector,
    /// The name to expect in the certificate, if it is not the host's.
    name: Option<String>,
    /// TDS 8.0, in which TLS starts before anything else.
    is_strict: bool,
}

impl Tunnel {
    pub fn new(trusted: &Path, name: Option<String>, is_strict: bool) -> anyhow::Result<Self> {
        let trust = Trust { own: read_pem(trusted)?, uses_system_roots: true, checks_name: true, ..Trust::default() };
        // A handshake inside PRELOGIN packets must end with the server's message, as only a full one of TLS 1.2 does.
        let versions: &[_] = if is_strict { &[&TLS13, &TLS12] } else { &[&TLS12] };
        let mut config = trust.client_config(versions)?.with_no_client_auth();
        config.resumption = Resumption::disabled();
        config.alpn_protocols.extend(is_strict.then(|| b"tds/8.0".to_vec()));
        Ok(Self { connector: Arc::new(config).into(), name, is_strict })
    }

    /// Returns the driver's stream, and a future that must run while the driver logs in. The driver's PRELOGIN gets its
    /// answer only once the server is verified, so the password cannot be sent before that.
    pub fn open(&self, mut socket: TcpStream, host: &str) -> (DuplexStream, impl Future<Output = io::Result<()>>) {
        let (driver_end, mut pipe) = duplex(PIPE_BYTES);
        let name = ServerName::try_from(self.name.as_deref().unwrap_or(host).to_owned());
        let opening = async move {
            let name = name.map_err(io::Error::other)?;
            let mut request = read_packet(&mut pipe).await?;
            *encryption_option(&mut request)? = ENCRYPT_ON;
            if self.is_strict {
                let mut tls = self.connector.connect(name, socket).await?;
                let response = exchange(&mut tls, &request).await?;
                return hand_over(pipe, response, tls).await;
            }
            let mut response = exchange(&mut socket, &request).await?;
            if ![ENCRYPT_ON, ENCRYPT_REQUIRED].contains(encryption_option(&mut response)?) {
                return Err(io::Error::other("the server does not support TLS"));
            }
            let (tls_end, mut records) = duplex(PIPE_BYTES);
            let tls = tokio::select! {
                tls = self.connector.connect(name, tls_end) => tls?,
                error = carry_handshake(&mut records, &mut socket) => return Err(error),
            };
            tokio::spawn(relay(records, socket));
            hand_over(pipe, response, tls).await
        };
        (driver_end, opening)
    }
}

/// Passes the server's PRELOGIN to the driver, as if it had declined TLS, and then connects the two.
async fn hand_over(
    mut pipe: DuplexStream,
    mut response: Vec<u8>,
    tls: impl AsyncRead + AsyncWrite + Send + 'static,
) -> io::Result<()> {
    *encryption_option(&mut response)? = ENCRYPT_NOT_SUPPORTED;
    pipe.write_all(&response).await?;
    tokio::spawn(relay(pipe, tls));
    Ok(())
}

/// Copies both ways, and closes both streams as soon as either ends.
async fn relay(one: impl AsyncRead + AsyncWrite, other: impl AsyncRead + AsyncWrite) {
    let (mut from_one, mut to_one) = split(one);
    let (mut from_other, mut to_other) = split(other);
    tokio::select! {
        _ = copy(&mut from_one, &mut to_other) => {}
        _ = copy(&mut from_other, &mut to_one) => {}
    }
}

/// Carries TLS records to and from the server inside PRELOGIN packets, until it is dropped or fails.
async fn carry_handshake(records: &mut DuplexStream, socket: &mut TcpStream) -> io::Error {
    let (mut from_client, mut to_client) = split(records);
    let (mut from_server, mut to_server) = socket.split();
    let send = async {
        let mut payload = vec![0; MAX_PAYLOAD_BYTES];
        while let count @ 1.. = from_client.read(&mut payload).await? {
            let [high, low] = ((HEADER_BYTES + count) as u16).to_be_bytes();
            let header = [PRELOGIN, END_OF_MESSAGE, high, low, 0, 0, 1, 0];
            to_server.write_all(&[&header, &payload[..count]].concat()).await?;
        }
        Ok(())
    };
    let receive = async {
        loop {
            to_client.write_all(&read_packet(&mut from_server).await?[HEADER_BYTES..]).await?;
        }
    };
    let ended: io::Result<()> = tokio::select! { ended = send => ended, ended = receive => ended };
    ended.err().unwrap_or(io::ErrorKind::UnexpectedEof.into())
}

async fn exchange(stream: &mut (impl AsyncRead + AsyncWrite + Unpin), packet: &[u8]) -> io::Result<Vec<u8>> {
    stream.write_all(packet).await?;
    stream.flush().await?;
    read_packet(stream).await
}

/// Reads one packet, with its header.
async fn read_packet(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut packet = vec![0; HEADER_BYTES];
    stream.read_exact(&mut packet).await?;
    packet.resize(usize::from(u16::from_be_bytes([packet[2], packet[3]])).max(HEADER_BYTES), 0);
    stream.read_exact(&mut packet[HEADER_BYTES..]).await?;
    Ok(packet)
}

/// Finds the option's value in a PRELOGIN packet, which begins with the type, offset and length of each option.
fn encryption_option(packet: &mut [u8]) -> io::Result<&mut u8> {
    const END_OF_OPTIONS: u8 = 0xff;
    let payload = &mut packet[HEADER_BYTES..];
    let mut options = payload.chunks_exact(5).take_while(|option| option[0] != END_OF_OPTIONS);
    let offset = options.find(|option| option[0] == ENCRYPTION).map(|it| u16::from_be_bytes([it[1], it[2]]));
    let value = offset.and_then(|offset| payload.get_mut(usize::from(offset)));
    value.ok_or_else(|| io::Error::other("the server does not speak SQL Server's protocol"))
}
