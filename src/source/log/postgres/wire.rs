//! A minimal client for PostgreSQL's wire protocol: TLS, authentication, message framing and simple queries.
//!
//! It exists because `tokio_postgres` cannot open a replication connection. Snapshots and TOAST lookups use it too, so
//! that their values arrive in the same text format as those of the replication stream.

use std::io;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::frontend;
use rustls::ClientConfig;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::TcpStream;
use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, Host, SslMode, SslNegotiation};

use super::pgoutput::{self, Cell, Fields, Malformed};
use crate::db::Deadline;
use crate::db::postgres::connection::{Connections, SET_TEXT_FORMATS};
use crate::db::postgres::encoding::Encoding;
use crate::db::postgres::hosts::{Failure, SERVER_STATE, ServerState};
use crate::db::postgres::session::Session;
use crate::db::postgres::tls::{binding_hash, is_tls_error};
use crate::error::{Error, Result};

/// The `application_name`, by which an instance tells other Afterword instances from unrelated clients.
pub const APPLICATION_NAME: &str = "afterword log";
const READ_SIZE: usize = 256 << 10;
/// With `row_security` off, a policy makes a snapshot fail rather than silently hide rows.
const SETTINGS: &str = "SET bytea_output = hex; SET row_security = off; SET statement_timeout = 0; \
    SET lock_timeout = 0; SET idle_in_transaction_session_timeout = 0; \
    SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'transaction_timeout'";
/// Makes the server send and accept text in the database's own encoding, without conversion.
const NO_CONVERSION: &str = "SELECT set_config('client_encoding', getdatabaseencoding(), false)";

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Replication,
    /// An ordinary connection, which does not use up a WAL sender.
    Queries,
}

pub struct Wire {
    pub incoming: Incoming,
    pub outgoing: WriteHalf<Box<dyn Socket>>,
}

pub struct Incoming {
    socket: ReadHalf<Box<dyn Socket>>,
    buffer: BytesMut,
    /// The connection's encoding. `try_next` converts messages, so its callers see only UTF-8.
    encoding: Arc<Encoding>,
    /// The SQLSTATE of the last ErrorResponse.
    error_state: String,
}

pub type TextRow = Vec<Option<String>>;

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::unavailable(error)
    }
}

impl From<Malformed> for Error {
    fn from(Malformed: Malformed) -> Self {
        Self::internal("the server sent a message that cannot be read")
    }
}

impl Incoming {
    /// Reads from the socket and returns the number of bytes read. Cancel safe.
    pub async fn fill(&mut self) -> Result<usize> {
        if self.buffer.capacity() - self.buffer.len() < READ_SIZE / 4 {
            self.buffer.reserve(READ_SIZE);
        }
        match self.socket.read_buf(&mut self.buffer).await? {
            0 => Err(Error::unavailable("the server closed the replication connection")),
            count => Ok(count),
        }
    }

    /// Returns the next message's type and body if it has arrived in full. An ErrorResponse becomes an `Err`.
    pub fn try_next(&mut self) -> Result<Option<(u8, Bytes)>> {
        let [kind, a, b, c, d, ..] = self.buffer[..] else { return Ok(None) };
        let length = (u32::from_be_bytes([a, b, c, d]) as usize).checked_sub(4).ok_or(Malformed)?;
        if self.buffer.len() - 5 < length {
            return Ok(None);
        }
        self.buffer.advance(5);
        let body = self.buffer.split_to(length).freeze();
        if kind != b'E' {
            let body = match (&*self.encoding, kind) {
                (Encoding::Mapped(_), b'D') => pgoutput::row_in_utf8(&body, &self.encoding)?.into(),
                (Encoding::Mapped(_), b'd') => pgoutput::message_in_utf8(&body, &self.encoding)?.into(),
                _ => body,
            };
            return Ok(Some((kind, body)));
        }
        // Only the message and the SQLSTATE are reported, because the other fields may contain row data.
        let field = |code| body.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(&[code]));
        let [message, state] = [b'M', b'C'].map(|code| self.encoding.decode(field(code).unwrap_or_default()));
        // A publication's row filter can raise a data exception (class 22) whose message quotes the value.
        let message = if state.starts_with("22") { crate::db::redaction::before_values(&message) } else { &message };
        self.error_state = state.to_string();
        Err(Error::unavailable(format!("{message} (SQLSTATE {state})")))
    }

    pub async fn next(&mut self) -> Result<(u8, Bytes)> {
        loop {
            if let Some(message) = self.try_next()? {
                return Ok(message);
            }
            self.fill().await?;
        }
    }
}

impl Wire {
    /// Connects to the first of the URL's hosts that accepts the connection and meets `target_session_attrs`.
    pub async fn connect(connections: &Connections, purpose: Purpose) -> Result<Self> {
        let server = &connections.server;
        let opened = server.address.connect(|config| Self::open(config, &server.address.tls.config, purpose)).await;
        let mut wire = opened.map_err(|why| Error::unavailable(format!("no replication connection: {why}")))?;
        let encoding = match server.encoding.get() {
            Some(known) => known.clone(),
            None => Session::acquire(connections, Deadline::distant()).await?.encoding(),
        };
        // The names of types must be written as the pool's connections write them.
        if let Some(search_path) = server.search_path_statement(false).filter(|_| !server.is_behind_pooler()) {
            wire.query(&search_path).await?;
        }
        if !matches!(*encoding, Encoding::Utf8) {
            wire.query(NO_CONVERSION).await?;
            wire.incoming.encoding = encoding;
        }
        Ok(wire)
    }

    async fn open(config: Config, tls: &Arc<ClientConfig>, purpose: Purpose) -> Result<(Self, ServerState), Failure> {
        let (socket, binding) = open_socket(&config, tls).await?;
        let (socket, outgoing) = tokio::io::split(socket);
        let encoding = Arc::new(Encoding::Utf8);
        let incoming = Incoming { socket, buffer: BytesMut::new(), encoding, error_state: String::new() };
        let mut wire = Self { incoming, outgoing };
        match wire.log_in(&config, binding, purpose).await {
            Err(error) if wire.incoming.error_state == "28000" => return Err(Failure::NotAdmitted(error)),
            outcome => outcome?,
        }
        let row = wire.query(&format!("{SET_TEXT_FORMATS}; {SETTINGS}; {SERVER_STATE}")).await?.pop();
        let is_true = |column: usize| row.as_ref().and_then(|row| row.get(column)?.as_deref()) != Some("f");
        Ok((wire, ServerState { is_standby: is_true(0), is_read_only: is_true(1) }))
    }

    async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut message = BytesMut::new();
        write(&mut message)?;
        self.outgoing.write_all(&message).await?;
        Ok(self.outgoing.flush().await?)
    }

    async fn log_in(&mut self, config: &Config, binding: Option<Vec<u8>>, purpose: Purpose) -> Result<()> {
        let user = config.get_user().ok_or_else(|| Error::unavailable("the URL names no user"))?;
        let parameters = [
            ("user", user),
            ("database", config.get_dbname().unwrap_or(user)),
            ("options", config.get_options().unwrap_or_default()),
            ("replication", if purpose == Purpose::Replication { "database" } else { "" }),
            ("application_name", APPLICATION_NAME),
            ("client_encoding", "UTF8"),
        ];
        self.send(|out| frontend::startup_message(parameters.into_iter().filter(|it| !it.1.is_empty()), out)).await?;
        let password = || config.get_password().ok_or_else(|| Error::unavailable("the server asks for a password"));
        let mut scram = None;
        let mut must_bind = config.get_channel_binding() == ChannelBinding::Require;
        let mut binding = binding.filter(|_| config.get_channel_binding() != ChannelBinding::Disable);
        loop {
            let (kind, body) = self.incoming.next().await?;
            let mut fields = Fields(&body);
            let request = match kind {
                b'R' => fields.u32()?,
                b'Z' if scram.is_none() && !must_bind => return Ok(()),
                b'Z' => {
                    return Err(Error::unavailable(
                        "the server did not complete SCRAM authentication or channel binding",
                    ));
                }
                _ => continue,
            };
            // Authentication requests: 0 is success, 3 a cleartext password, 5 MD5, and 10 to 12 the steps of SASL.
            match (request, &mut scram) {
                (0, _) => {}
                (3, None) if !must_bind => {
                    let password = password()?;
                    self.send(|out| frontend::password_message(password, out)).await?;
                }
                (5, None) if !must_bind => {
                    let hash = md5_hash(user.as_bytes(), password()?, fields.u32()?.to_be_bytes());
                    self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
                }
                (10, None) => {
                    let offers_plus =
                        fields.0.split(|byte| *byte == 0).any(|it| it == sasl::SCRAM_SHA_256_PLUS.as_bytes());
                    let (mechanism, binding) = match binding.take() {
                        Some(hash) if offers_plus => {
                            (sasl::SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash))
                        }
                        _ if must_bind => return Err(Error::unavailable("the server offers no channel binding")),
                        Some(_) => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
                        None => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
                    };
                    let exchange = scram.insert(sasl::ScramSha256::new(password()?, binding));
                    self.send(|out| frontend::sasl_initial_response(mechanism, exchange.message(), out)).await?;
                }
                (11, Some(exchange)) => {
                    exchange.update(fields.0)?;
                    self.send(|out| frontend::sasl_response(exchange.message(), out)).await?;
                }
                (12, Some(exchange)) => {
                    exchange.finish(fields.0)?;
                    (scram, must_bind) = (None, false);
                }
                _ => return Err(Error::unavailable("the server asks for a way of logging in that is not supported")),
            }
        }
    }

    /// Sends a simple query. The caller must read the response.
    pub async fn send_query(&mut self, text: &str) -> Result<()> {
        let text = self.incoming.encoding.encode(text).filter(|text| !text.contains(&0));
        let text = text.ok_or_else(|| Error::unavailable("a statement has a character that the database lacks"))?;
        self.send(|out| {
            out.put_u8(b'Q');
            out.put_i32(i32::try_from(text.len() + 5).map_err(io::Error::other)?);
            out.put_slice(&text);
            out.put_u8(0);
            Ok(())
        })
        .await
    }

    /// Runs a simple query and returns the rows of all of its statements.
    pub async fn query(&mut self, text: &str) -> Result<Vec<TextRow>> {
        self.send_query(text).await?;
        let mut rows = Vec::new();
        loop {
            match self.incoming.next().await? {
                (b'D', body) => {
                    let text = |cell: Cell| cell.text().map(Into::into);
                    rows.push(Fields(&body).row().map(|cell| cell.map(text)).collect::<Result<_, _>>()?);
                }
                (b'Z', _) => return Ok(rows),
                _ => {}
            }
        }
    }
}

/// Connects to the one host of `config`. With TLS, also returns the hash of its certificate, for channel binding.
async fn open_socket(config: &Config, tls: &Arc<ClientConfig>) -> Result<(Box<dyn Socket>, Option<Vec<u8>>), Failure> {
    let (name, address) = match (config.get_hosts(), config.get_hostaddrs(), config.get_ports()) {
        ([Host::Tcp(name)], &[address], &[port]) => (name, (address, port)),
        #[cfg(unix)]
        ([Host::Unix(directory)], [], [port]) => {
            let socket = tokio::net::UnixStream::connect(directory.join(format!(".s.PGSQL.{port}"))).await?;
            return Ok((Box::new(socket), None));
        }
        _ => return Err(Error::unavailable("a socket's directory cannot have a `hostaddr`").into()),
    };
    let mut socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    if config.get_keepalives() {
        let keepalive = TcpKeepalive::new().with_time(config.get_keepalives_idle());
        let keepalive = config.get_keepalives_interval().into_iter().fold(keepalive, TcpKeepalive::with_interval);
        let keepalive = config.get_keepalives_retries().into_iter().fold(keepalive, TcpKeepalive::with_retries);
        SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
    }
    #[cfg(target_os = "linux")]
    SockRef::from(&socket).set_tcp_user_timeout(config.get_tcp_user_timeout().copied())?;

    let has_tls = match (config.get_ssl_mode(), config.get_ssl_negotiation()) {
        (SslMode::Disable, _) => false,
        (_, SslNegotiation::Direct) => true,
        _ => {
            let mut request = BytesMut::new();
            frontend::ssl_request(&mut request);
            socket.write_all(&request).await?;
            socket.read_u8().await? == b'S'
        }
    };
    if !has_tls {
        return match config.get_ssl_mode() {
            SslMode::Disable | SslMode::Prefer => Ok((Box::new(socket), None)),
            _ => Err(Error::unavailable("the server does not support TLS").into()),
        };
    }
    let name = rustls::pki_types::ServerName::try_from(name.to_owned()).map_err(Error::unavailable)?;
    let socket = tokio_rustls::TlsConnector::from(tls.clone()).connect(name, socket).await;
    let socket =
        socket.map_err(|error| if is_tls_error(&error) { Failure::Handshake(error.into()) } else { error.into() })?;
    let hash = socket.get_ref().1.peer_certificates().and_then(|chain| binding_hash(chain.first()?));
    Ok((Box::new(socket), hash))
}
