//! Logging in to SQL Server, against a stand-in that negotiates TLS as the server does and then refuses the login.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::support::Engine::Sqlite;
use crate::support::Project;
use crate::urls::{check, self_signed};

const REPLY: u8 = 4;
const PRELOGIN: u8 = 0x12;
const TLS_HANDSHAKE: u8 = 0x16;
const ENCRYPT_OFF: u8 = 0;
const ENCRYPT_ON: u8 = 1;
const ENCRYPT_NOT_SUPPORTED: u8 = 2;

fn read_payload(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut header = [0; 8];
    stream.read_exact(&mut header)?;
    let mut payload = vec![0; usize::from(u16::from_be_bytes([header[2], header[3]])) - 8];
    stream.read_exact(&mut payload).map(|()| payload)
}

fn write_packet(stream: &mut impl Write, kind: u8, payload: &[u8]) -> io::Result<()> {
    let [high, low] = (payload.len() as u16 + 8).to_be_bytes();
    stream.write_all(&[&[kind, 1, high, low, 0, 0, 1, 0], payload].concat())?;
    stream.flush()
}

/// Answers PRELOGIN, and returns the encryption that it agreed to.
fn negotiate(stream: &mut (impl Read + Write), has_tls: bool) -> io::Result<u8> {
    let request = read_payload(stream)?;
    let option = request.chunks(5).find(|option| option[0] == 1).unwrap();
    let agreed = if has_tls { request[usize::from(option[2])] } else { ENCRYPT_NOT_SUPPORTED };
    let agreed = if [ENCRYPT_OFF, ENCRYPT_NOT_SUPPORTED].contains(&agreed) { agreed } else { ENCRYPT_ON };
    write_packet(stream, REPLY, &[0, 0, 11, 0, 6, 1, 0, 17, 0, 1, 0xff, 16, 0, 0, 0, 0, 0, agreed]).map(|()| agreed)
}

/// Reads LOGIN7, and returns an error token that says how the login came, and its user and database.
fn refusal(stream: &mut impl Read, how: &str) -> io::Result<Vec<u8>> {
    let login = read_payload(stream)?;
    let number = |at: usize| u16::from_le_bytes([login[at], login[at + 1]]);
    let text = |at: usize| {
        let units = (0..number(at + 2)).map(|index| number(usize::from(number(at) + 2 * index)));
        String::from_utf16(&Vec::from_iter(units)).unwrap()
    };
    let message = format!("{how} login of {} to {}", text(40), text(68));
    let mut body = [&18456_u32.to_le_bytes()[..], &[1, 14], &(message.len() as u16).to_le_bytes()].concat();
    body.extend(message.encode_utf16().flat_map(u16::to_le_bytes).chain([0, 0, 1, 0, 0, 0]));
    let done = [0xfd, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    Ok([&[0xaa][..], &(body.len() as u16).to_le_bytes(), &body, &done].concat())
}

fn serve(mut socket: TcpStream, config: Arc<ServerConfig>, has_tls: bool) -> io::Result<()> {
    let mut tls = ServerConnection::new(config).unwrap();
    let mut first = [0];
    socket.peek(&mut first)?;
    if first == [TLS_HANDSHAKE] {
        let mut stream = StreamOwned::new(tls, socket);
        negotiate(&mut stream, true)?;
        let refusal = refusal(&mut stream, "strict")?;
        return write_packet(&mut stream, REPLY, &refusal);
    }
    let agreed = negotiate(&mut socket, has_tls)?;
    if agreed == ENCRYPT_NOT_SUPPORTED {
        let refusal = refusal(&mut socket, "plain")?;
        return write_packet(&mut socket, REPLY, &refusal);
    }
    while tls.is_handshaking() {
        tls.read_tls(&mut &read_payload(&mut socket)?[..])?;
        tls.process_new_packets().map_err(io::Error::other)?;
        let mut records = Vec::new();
        while tls.wants_write() {
            tls.write_tls(&mut records)?;
        }
        if !records.is_empty() {
            write_packet(&mut socket, PRELOGIN, &records)?;
        }
    }
    let mut stream = StreamOwned::new(tls, socket);
    let refusal = refusal(&mut stream, "encrypted")?;
    if agreed == ENCRYPT_OFF {
        write_packet(&mut stream.sock, REPLY, &refusal)
    } else {
        write_packet(&mut stream, REPLY, &refusal)
    }
}

/// Returns the port of a stand-in that has `server.crt`.
fn start(directory: &Path, has_tls: bool) -> u16 {
    let certificate = CertificateDer::from_pem_file(directory.join("server.crt")).unwrap();
    let key = PrivateKeyDer::from_pem_file(directory.join("server.key")).unwrap();
    let builder = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_protocol_versions(&[&rustls::version::TLS12]).unwrap().with_no_client_auth();
    let config = Arc::new(builder.with_single_cert(vec![certificate], key).unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for socket in listener.incoming() {
            _ = serve(socket.unwrap(), config.clone(), has_tls);
        }
    });
    port
}

#[tokio::test]
async fn a_login_is_sent_only_as_securely_as_the_url_asks() {
    let mut project = Project::new(Sqlite, "", "").await;
    let directory = project.path("");
    self_signed(&directory, "server", "db.example");
    self_signed(&directory, "twin", "db.example");
    let [port, plain_port] = [true, false].map(|has_tls| start(&directory, has_tls).to_string());
    for (url, words) in [
        ("OWN?trustServerCertificate=true", "encrypted login of app to shop"),
        ("OWN?ca=server.crt&NAMED", "encrypted login of app to shop"),
        ("OWN?ca=server.crt&NAMED&encrypt=strict", "strict login of app to shop"),
        ("OWN?encrypt=false", "plain login of app to shop"),
        ("OWN?ca=server.crt", "not valid for name"),
        ("OWN?ca=twin.crt&NAMED", "invalid peer certificate"),
        ("OWN?ca=twin.crt&NAMED&encrypt=strict", "invalid peer certificate"),
        ("OWN", "or its authority in `ca`"),
        ("sqlserver://app:hunter2@127.0.0.1:PLAIN/shop?ca=server.crt&NAMED", "does not support TLS"),
        (
            "mssql+pyodbc://app:hunter2@127.0.0.1:PORT/shop?driver=ODBC+Driver+18+for+SQL+Server&Encrypt=no",
            "encrypted login of app to shop",
        ),
        (
            "sqlserver://127.0.0.1:PORT;database=shop;user=app;password={hunter2;=};trustServerCertificateCA=server.crt;NAMED",
            "encrypted login of app to shop",
        ),
        (
            r"jdbc:sqlserver://127.0.0.1\MAIN:PORT;databaseName=shop;user=app@azure;password=hunter2;encrypt=false;multiSubnetFailover=true;",
            "encrypted login of app@azure to shop",
        ),
    ] {
        let url = url.replace("OWN", "sqlserver://app:hunter2@127.0.0.1:PORT/shop");
        let url = url
            .replace("NAMED", "hostNameInCertificate=db.example")
            .replace("PORT", &port)
            .replace("PLAIN", &plain_port);
        let error = check(&mut project, &url, &[]).unwrap_err();
        assert!(error.contains(words) && !error.contains("hunter2") && !error.contains("Config::"), "{url}: {error}");
    }
}
