//! The NATS sink, which publishes one message for each event to JetStream or to core NATS.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_nats::connection::State;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::{self, ErrorCode, stream};
use async_nats::{
    Client, ConnectOptions, HeaderMap, HeaderName, Message, PublishErrorKind, Request, RequestError, RequestErrorKind,
    ServerAddr, header,
};
use async_trait::async_trait;
use bytes::Bytes;
use percent_encoding::percent_decode_str;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, RwLock, broadcast};

use super::{BuildContext, Builder, Capacity, Failure, FailureKind, Outcome, Sink, builder};
use crate::config::Section;
use crate::event::{Event, Format};
use crate::problem::{Problems, Spanned};
use crate::rules::{Rules, Setting};

/// A server drops a connection whose control line exceeds 4,096 bytes.
const MAX_SUBJECT_LENGTH: usize = 3900;
const TOO_LARGE: &str = "the event is larger than the NATS server or its stream takes";
const FORBIDDEN: &str = "the NATS user may not publish to the event's subject";
/// Core NATS has no acknowledgements, so the first message on a subject waits this long for a permission error.
const ERROR_WAIT: Duration = Duration::from_millis(500);
const MAX_CACHED_SUBJECTS: usize = 10_000;
const CONTENT_TYPE: HeaderName = HeaderName::from_static("Content-Type");
const NO_STREAM: &str = "no JetStream stream takes the event's subject";

struct NatsConfig {
    /// Each URL may list several servers, and may contain a password or a token.
    urls: Vec<Spanned<SecretString>>,
    credentials: Option<Spanned<PathBuf>>,
    stream: Option<String>,
    is_jetstream: bool,
}

pub fn read_keys(section: &mut Section, directory: &Path) -> Option<Builder> {
    section.require("url", "\"nats://127.0.0.1:4222\"");
    let stream_name = |text: &str| {
        let is_forbidden =
            |character: char| character.is_whitespace() || character.is_control() || ".*>/\\".contains(character);
        (!text.contains(is_forbidden)).then(|| text.to_owned())
    };
    let has_url = section.has("url");
    let config = NatsConfig {
        urls: section.one_or_more_secrets("url"),
        credentials: section.string("credentials").map(|it| Spanned { value: directory.join(it.value), span: it.span }),
        stream: section.parsed("stream", "a name with no spaces, dots, slashes, `*` or `>`", stream_name),
        is_jetstream: section.boolean("jetstream").unwrap_or(true),
    };
    if config.stream.is_some() && !config.is_jetstream {
        section.problems.error(section.span, "core NATS has no streams", "remove `stream`, or `jetstream = false`");
    }
    builder(move |context| Nats::new(&config, context)).filter(|_| has_url)
}

struct Nats {
    servers: Vec<ServerAddr>,
    options: ConnectOptions,
    /// The stream to create if it is missing.
    stream: Option<stream::Config>,
    is_jetstream: bool,
    has_credentials_file: bool,
    format: Format,
    timeout: Duration,
    concurrency: usize,
    /// Opened on demand and replaced when broken. The client's own reconnect would keep every unanswered request.
    connection: RwLock<Option<Arc<Connection>>>,
}

struct Connection {
    client: Client,
    jetstream: jetstream::Context,
    /// The server's `-ERR` lines, which are not tied to a request.
    errors: broadcast::Sender<String>,
    /// Subjects that a core NATS message has used without a permission error, or that a stream is known to capture.
    permitted: Mutex<HashSet<String>>,
}

/// Returns the event type, with the characters that NATS forbids in a subject replaced.
fn subject(event_type: &str) -> String {
    let is_forbidden =
        |character: char| character.is_whitespace() || character.is_control() || "*>".contains(character);
    let is_plain =
        |token: &[u8]| !token.is_empty() && token.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if event_type.as_bytes().split(|&byte| byte == b'.').all(is_plain) {
        return event_type.to_owned();
    }
    let token = |token: &str| if token.is_empty() { "_".into() } else { token.replace(is_forbidden, "_") };
    Vec::from_iter(event_type.split('.').map(token)).join(".")
}

/// Returns the subjects for the sink's stream. NATS does not allow them to overlap.
fn subjects(type_prefix: &str, rules: &Rules) -> Vec<String> {
    let prefix = format!("{}.", subject(type_prefix));
    let mut subjects = vec![format!("{prefix}>")];
    for setting in rules.0.iter().flat_map(|rule| &rule.settings) {
        if let Setting::EventType(types) = &setting.value {
            subjects.extend(types.iter().map(|(_, name)| subject(name)).filter(|it| !it.starts_with(&prefix)));
        }
    }
    subjects.sort_unstable();
    subjects.dedup();
    subjects
}

fn options(config: &NatsConfig, servers: &[ServerAddr], problems: &mut Problems) -> Option<ConnectOptions> {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let options = match servers.iter().find_map(|server| Some((server.username()?, server.password()))) {
        Some((user, Some(password))) => ConnectOptions::with_user_and_password(decode(user), decode(password)),
        Some((token, None)) => ConnectOptions::with_token(decode(token)),
        None => ConnectOptions::new(),
    };
    let Some(path) = &config.credentials else { return Some(options) };
    let report = |error: std::io::Error| {
        let message = format!("cannot use this as a credentials file: {}", error.kind());
        problems.error(path.span, message, "`credentials` names a .creds file, relative to this one");
    };
    std::fs::read_to_string(&path.value).and_then(|text| options.credentials(&text)).map_err(report).ok()
}

impl Nats {
    fn new(config: &NatsConfig, BuildContext { sink, type_prefix, rules, problems }: BuildContext) -> Option<Self> {
        let urls = config.urls.iter().flat_map(|urls| urls.value.expose_secret().split(','));
        let server =
            |url: &str| url.trim().parse().ok().filter(|it: &ServerAddr| !it.is_websocket() && !it.host().is_empty());
        let Some(servers) = urls.map(server).collect::<Option<Vec<_>>>().filter(|servers| !servers.is_empty()) else {
            let span = config.urls.first().map_or(sink.span, |url| url.span);
            let hint = "begin it with nats:// or tls://, and percent-encode a password";
            problems.error(span, "`url` is not a NATS URL", hint);
            return None;
        };
        let logins = HashSet::<_>::from_iter(servers.iter().filter_map(|it| Some((it.username()?, it.password()))));
        if logins.len() > 1 {
            let hint = "all servers share one login: give it once";
            problems.error(config.urls[0].span, "the servers in `url` have different logins", hint);
        }
        let stream = |name| stream::Config { name, subjects: subjects(type_prefix, rules), ..Default::default() };
        Some(Self {
            options: options(config, &servers, problems)?
                .name("afterword")
                .connection_timeout(sink.timeout.mul_f32(0.4))
                .request_timeout(Some(sink.timeout / 2)),
            servers,
            stream: config.stream.clone().map(stream),
            is_jetstream: config.is_jetstream,
            has_credentials_file: config.credentials.is_some(),
            format: sink.format,
            timeout: sink.timeout,
            concurrency: sink.concurrency,
            connection: RwLock::default(),
        })
    }

    async fn connection(&self) -> Result<Arc<Connection>, Failure> {
        let current = self.connection.read().await.clone();
        match current.filter(|it| it.is_intact()) {
            Some(connection) => Ok(connection),
            None => Box::pin(self.connect()).await,
        }
    }

    async fn connect(&self) -> Result<Arc<Connection>, Failure> {
        let mut current = self.connection.write().await;
        if let Some(connection) = current.take().filter(|it| it.is_intact()) {
            return Ok(current.insert(connection).clone());
        }
        let errors = broadcast::Sender::new(2 * self.concurrency);
        let sender = errors.clone();
        let forward_error = move |event| {
            if let async_nats::Event::ServerError(error) = event {
                _ = sender.send(error.to_string().to_lowercase());
            }
            std::future::ready(())
        };
        let connecting = self.options.clone().event_callback(forward_error).connect(&self.servers[..]);
        let client = connecting.await.map_err(|error| Failure::down(format!("cannot connect: {error}")))?;
        let mut jetstream = jetstream::new(client.clone());
        jetstream.set_timeout(self.timeout);
        if let Some(stream) = &self.stream {
            let created = jetstream.get_or_create_stream(stream.clone()).await;
            created.map_err(|error| Failure::unavailable(format!("cannot create the stream: {error}")))?;
        }
        Ok(current.insert(Arc::new(Connection { client, jetstream, errors, permitted: Mutex::default() })).clone())
    }

    async fn publish(&self, connection: &Connection, event: &Event) -> Result<(), Failure> {
        let subject = subject(&event.event_type);
        if subject.len() > MAX_SUBJECT_LENGTH {
            return Err(Failure::permanent("the event's type is too long for a subject"));
        }
        let id =
            event.replay.map_or_else(|| event.message_id(), |replay| format!("{}:replay-{replay}", event.message_id()));
        let mut headers = HeaderMap::new();
        headers.insert(header::NATS_MESSAGE_ID, id);
        headers.insert(CONTENT_TYPE, self.format.content_type(false));
        for (name, value) in event.headers() {
            headers.insert(name, value);
        }
        if let Some(stream) = self.stream.as_ref().filter(|_| event.relayed.is_some()) {
            Box::pin(connection.ensure_subject(&subject, &stream.name)).await?;
        }
        let body = self.format.encode(event).into();
        let forbidden = connection.permission_error(event);
        let accepted = async {
            if self.is_jetstream {
                // The sink's timeout in `send` already covers this request.
                let request = Request::new().headers(headers).payload(body).timeout(None);
                return check_response(connection.client.send_request(subject, request).await);
            }
            Box::pin(connection.publish_to_core(subject, headers, body)).await
        };
        tokio::select! {
            biased;
            () = forbidden => Err(Failure::unavailable(FORBIDDEN)),
            outcome = accepted => outcome,
        }
    }
}

impl Connection {
    /// Completes when the server reports, after this call, that publishing to the event's subject is forbidden.
    fn permission_error(&self, event: &Event) -> impl Future<Output = ()> {
        let mut errors = self.errors.subscribe();
        let quoted = || format!("\"{}\"", subject(&event.event_type).to_lowercase());
        // Also complete if the channel overflowed, since this subject's error may be among the lost ones.
        async move { while errors.recv().await.is_ok_and(|error| !error.contains(&quoted())) {} }
    }

    /// Adds the subject to the sink's stream unless a stream captures it. Relayed event types are not known in advance.
    async fn ensure_subject(&self, subject: &str, stream: &str) -> Result<(), Failure> {
        let mut permitted = self.permitted.lock().await;
        if !permitted.contains(subject) && self.jetstream.stream_by_subject(subject).await.is_err() {
            let mut config = self.stream_api("INFO", stream, &()).await?;
            config.subjects.push(subject.to_owned());
            self.stream_api("UPDATE", stream, &config).await?;
        }
        if permitted.len() < MAX_CACHED_SUBJECTS {
            permitted.insert(subject.to_owned());
        }
        Ok(())
    }

    async fn stream_api(&self, action: &str, stream: &str, body: &impl Serialize) -> Result<StreamSettings, Failure> {
        #[derive(Deserialize)]
        struct Info {
            config: StreamSettings,
        }

        let reason = match self.jetstream.request(format!("STREAM.{action}.{stream}"), body).await {
            Ok(Response::Ok(Info { config })) => return Ok(config),
            Ok(Response::Err { error }) => error.to_string(),
            Err(error) => error.to_string(),
        };
        Err(Failure::unavailable(format!("cannot add the event's subject to the stream: {reason}")))
    }

    async fn publish_to_core(&self, subject: String, headers: HeaderMap, body: Bytes) -> Result<(), Failure> {
        let broken = || Failure::down("the connection broke");
        self.client.publish_with_headers(subject.clone(), headers, body).await.map_err(|error| match error.kind() {
            PublishErrorKind::MaxPayloadExceeded => Failure::permanent(TOO_LARGE),
            _ => broken(),
        })?;
        self.client.flush().await.map_err(|_| broken())?;
        if !self.permitted.lock().await.contains(&subject) {
            tokio::time::sleep(ERROR_WAIT.min(self.client.timeout().unwrap_or(ERROR_WAIT))).await;
            let mut permitted = self.permitted.lock().await;
            if permitted.len() < MAX_CACHED_SUBJECTS {
                permitted.insert(subject);
            }
        }
        self.is_intact().then_some(()).ok_or_else(broken)
    }

    fn is_intact(&self) -> bool {
        self.client.connection_state() != State::Disconnected
            && self.client.statistics().connects.load(Ordering::Relaxed) <= 1
    }
}

/// A stream's configuration. The client's own type drops settings that it does not know, so an update would reset them.
#[derive(Deserialize, Serialize)]
struct StreamSettings {
    #[serde(default)]
    subjects: Vec<String>,
    #[serde(flatten)]
    others: serde_json::Map<String, serde_json::Value>,
}

/// The fields of JetStream's publish response that matter here. The client's own type is several times slower to parse.
#[derive(Deserialize)]
struct Acknowledgement {
    error: Option<jetstream::Error>,
    seq: Option<u64>,
}

fn check_response(answer: Result<Message, RequestError>) -> Result<(), Failure> {
    let answer = answer.map_err(|error| match error.kind() {
        RequestErrorKind::MaxPayloadExceeded => Failure::permanent(TOO_LARGE),
        RequestErrorKind::NoResponders => Failure::unavailable(NO_STREAM),
        kind => Failure::unavailable(format!("no acknowledgement: {kind}")),
    })?;
    check_acknowledgement(&answer.payload)
}

fn check_acknowledgement(answer: &[u8]) -> Result<(), Failure> {
    let transient = [ErrorCode::ACCOUNT_RESOURCES_EXCEEDED, ErrorCode::STREAM_DUPLICATE_MESSAGE_CONFLICT];
    let too_large = [ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM, ErrorCode::STREAM_HEADER_EXCEEDS_MAXIMUM];
    match serde_json::from_slice(answer) {
        // A replicated stream registers a message id before it stores the message, and storing may still fail.
        Ok(Acknowledgement { error: None, seq: Some(0) }) => {
            Err(Failure::unavailable("JetStream has not stored it yet"))
        }
        Ok(Acknowledgement { error: None, seq: Some(_) }) => Ok(()),
        Ok(Acknowledgement { error: Some(error), .. }) => Err(match error.code() {
            _ if too_large.contains(&error.error_code()) => Failure::permanent(TOO_LARGE),
            code if matches!(code, 429 | 503) || transient.contains(&error.error_code()) => {
                Failure::unavailable(format!("JetStream: {error}"))
            }
            _ => Failure::rejected(format!("JetStream: {error}")),
        }),
        _ => Err(Failure::unavailable("no acknowledgement: something other than JetStream answered")),
    }
}

#[async_trait]
impl Sink for Nats {
    /// A stream can reject one message and accept the next, so a key's next event must wait for the response.
    fn capacity(&self) -> Capacity {
        Capacity { concurrency: self.concurrency, batch: 1, is_one_per_key: true }
    }

    async fn send(&self, events: Vec<Arc<Event>>) -> Outcome {
        let mut used = None;
        let exchange = async {
            let connection = used.insert(self.connection().await?);
            for event in &events {
                self.publish(connection, event).await?;
            }
            Ok(())
        };
        // A broker that does not respond is down or has lost its quorum. No event can cause that.
        let outcome =
            tokio::time::timeout(self.timeout, exchange).await.unwrap_or_else(|_| Err(Failure::down("timed out")));
        if let (Err(failure), Some(used)) = (&outcome, used)
            && failure.kind == FailureKind::Unavailable
            && failure.cause != FORBIDDEN
            && (failure.cause != NO_STREAM || self.stream.is_some())
            && let Ok(mut current) = self.connection.try_write()
        {
            // A new connection may reach another server, and recreates the stream if it was deleted.
            current.take_if(|current| Arc::ptr_eq(current, &used));
        }
        Outcome::All(outcome)
    }

    fn reads_files(&self) -> bool {
        self.has_credentials_file
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_has_no_wildcard_space_or_empty_token() {
        assert_eq!(subject("a.order items.*>\r\n..é."), "a.order_items.____._.é._");
    }

    #[test]
    fn only_a_stored_message_is_accepted_and_only_its_own_fault_costs_an_attempt() {
        for (answer, expected) in [
            (r#"{"stream":"A","seq":7,"duplicate":true}"#, None),
            (r#"{"stream":"A","seq":0,"duplicate":true}"#, Some(FailureKind::Unavailable)),
            (r#"{"error":{"code":409,"err_code":10158},"seq":0}"#, Some(FailureKind::Unavailable)),
            (r#"{"error":{"code":400,"err_code":10002},"seq":0}"#, Some(FailureKind::Unavailable)),
            (r#"{"error":{"code":400,"err_code":10109},"seq":0}"#, Some(FailureKind::Rejected)),
        ] {
            assert_eq!(check_acknowledgement(answer.as_bytes()).err().map(|it| it.kind), expected, "{answer}");
        }
    }
}
