//! The RabbitMQ sink, which publishes each event as a persistent, mandatory message and waits for its confirm.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::join_all;
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::uri::AMQPUri;
use lapin::{BasicProperties, Channel, Confirmation, Connection, ConnectionProperties, ErrorKind};
use secrecy::ExposeSecret;
use tokio::sync::Mutex;

use super::pipeline::{Answers, Broker, Message, Pipeline};
use super::template::{Naming, Template};
use super::{BuildContext, Builder, Failure, builder};
use crate::config::Section;

const ROUTING_KEY: Naming = Naming {
    what: "a routing key",
    default: "{type}",
    is_legal: |character| !character.is_control(),
    legal: "any characters but braces and control characters",
    is_per_event: true,
};
/// What RabbitMQ's own tools call the exchange whose name is empty.
const DEFAULT_EXCHANGE: &str = "amq.default";
const PERSISTENT: u8 = 2;
/// RabbitMQ takes these headers for further routing keys.
const ROUTING_HEADERS: [&str; 2] = ["CC", "BCC"];
/// The most that a message's header frame holds besides its `headers`.
const HEADER_FRAME_OVERHEAD: usize = 512;
/// What a header takes in that frame besides its name and its value.
const HEADER_OVERHEAD: usize = 6;
const BLOCKED: &str = "RabbitMQ blocks publishers, because it is low on memory or disk space";

struct RabbitMq {
    uri: AMQPUri,
    exchange: ShortString,
    content_type: &'static str,
    connection: Mutex<Option<Arc<Connection>>>,
}

struct Session {
    connection: Arc<Connection>,
    channel: Channel,
}

pub fn read_keys(section: &mut Section, _: &Path) -> Option<Builder> {
    section.require("url", "\"amqp://user:password@127.0.0.1:5672\"");
    section.require("exchange", "\"events\"");
    let url = section.secret("url");
    let exchange = section.parsed("exchange", "a name of at most 255 bytes", |name| {
        ShortString::try_new(if name == DEFAULT_EXCHANGE { "" } else { name }).ok()
    });
    let routing_key = section.string("routing-key");
    let (url, exchange) = (url?, exchange?);
    builder(move |BuildContext { sink, type_prefix, problems, .. }| {
        let routing_key = Template::new(routing_key.as_ref(), ROUTING_KEY, type_prefix, problems);
        let Some(uri) = parse_url(url.value.expose_secret()) else {
            let hint = "begin it with amqp:// or amqps://, and percent-encode a password and a virtual host";
            problems.error(url.span, "`url` is not a RabbitMQ URL", hint);
            return None;
        };
        let content_type = sink.format.content_type(false);
        let broker = RabbitMq { uri, exchange, content_type, connection: Mutex::default() };
        Some(Pipeline::new(broker, routing_key?, sink))
    })
}

fn parse_url(text: &str) -> Option<AMQPUri> {
    // An `@` after the host means that a password has an unencoded `/` or `?`.
    let url = url::Url::parse(text).ok()?;
    if !url.has_host() || url[url::Position::BeforePath..].contains('@') {
        return None;
    }
    let mut uri: AMQPUri = text.parse().ok()?;
    // By the specification a trailing slash names a virtual host with an empty name, which nobody means.
    if uri.vhost.is_empty() {
        uri.vhost = "/".into();
    }
    Some(uri)
}

/// Classifies the error that closed a channel. The server's texts name limits and resources, and never a payload.
fn classify(error: &lapin::Error) -> Failure {
    let ErrorKind::ProtocolError(error) = error.kind() else {
        return Failure::down(format!("the connection broke: {error}"));
    };
    let text = error.get_message().as_str();
    let cause = format!("RabbitMQ: {text}");
    match error.kind() {
        AMQPErrorKind::Soft(AMQPSoftError::PRECONDITIONFAILED) if text.contains("larger than") => {
            Failure::permanent(cause)
        }
        AMQPErrorKind::Soft(AMQPSoftError::PRECONDITIONFAILED) => Failure::rejected(cause),
        // A topic permission applies to single routing keys.
        AMQPErrorKind::Soft(AMQPSoftError::ACCESSREFUSED) if text.contains("access to topic") => {
            Failure::unavailable(cause)
        }
        _ => Failure::down(cause),
    }
}

impl RabbitMq {
    async fn connection(&self) -> lapin::Result<Arc<Connection>> {
        let mut current = self.connection.lock().await;
        let connection = match current.take().filter(|connection| connection.status().connected()) {
            Some(connection) => connection,
            None => {
                let properties = ConnectionProperties::default().with_connection_name("afterword".into());
                Arc::new(Connection::connect_uri(self.uri.clone(), properties).await?)
            }
        };
        Ok(current.insert(connection).clone())
    }

    fn properties(&self, message: &Message, frame_max: usize) -> Result<BasicProperties, Failure> {
        let short = |text: &str, what: &str| {
            ShortString::try_new(text).map_err(|_| Failure::permanent(format!("{what} is longer than 255 bytes")))
        };
        let mut headers = FieldTable::default();
        let mut frame_size = HEADER_FRAME_OVERHEAD;
        for (name, value) in message.event.headers().filter(|(name, _)| !ROUTING_HEADERS.contains(name)) {
            frame_size += HEADER_OVERHEAD + name.len() + value.len();
            headers.insert(short(name, "the name of a header")?, AMQPValue::LongString(value.into()));
        }
        // A header frame cannot be split, and one that is too large would end the whole connection.
        if frame_size > frame_max {
            return Err(Failure::permanent(format!(
                "the event's headers are larger than a frame of {frame_max} bytes"
            )));
        }
        let properties = BasicProperties::default()
            .with_delivery_mode(PERSISTENT)
            .with_content_type(self.content_type.into())
            .with_message_id(short(&message.id, "the message id")?);
        Ok(if headers.inner().is_empty() { properties } else { properties.with_headers(headers) })
    }

    /// The inner error is that of a message that cannot be sent at all.
    async fn confirm(&self, session: &Session, message: &Message<'_>) -> lapin::Result<Result<Confirmation, Failure>> {
        let properties = match self.properties(message, session.connection.configuration().frame_max() as usize) {
            Ok(properties) => properties,
            Err(failure) => return Ok(Err(failure)),
        };
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        let (exchange, key) = (self.exchange.clone(), message.destination.as_str().into());
        let sent = session.channel.basic_publish(exchange, key, options, message.body.as_bytes(), properties).await?;
        sent.await.map(Ok)
    }
}

#[async_trait]
impl Broker for RabbitMq {
    type Session = Session;
    const DESTINATION: &str = "routing key";
    const MAX_DESTINATION_BYTES: usize = 255;

    async fn open(&self) -> Result<Session, Failure> {
        let failure = |error: lapin::Error| Failure::down(format!("cannot connect: {error}"));
        let connection = self.connection().await.map_err(failure)?;
        if connection.status().blocked() {
            return Err(Failure::down(BLOCKED));
        }
        let channel = connection.create_channel().await.map_err(failure)?;
        channel.confirm_select(ConfirmSelectOptions::default()).await.map_err(failure)?;
        Ok(Session { connection, channel })
    }

    async fn publish(&self, session: &mut Session, messages: &[Message<'_>]) -> Result<Answers, Failure> {
        let confirms = join_all(messages.iter().map(|message| self.confirm(session, message))).await;
        // Of the errors of a closed channel, only those of the messages that awaited a confirm give the reason.
        let errors = confirms.iter().filter_map(|confirm| confirm.as_ref().err());
        if let Some(error) = errors.max_by_key(|error| error.is_amqp_error()) {
            return Err(classify(error));
        }
        // The client attaches a returned message to the next confirm that arrives, which may be another message's.
        let mut returned = HashSet::new();
        let mut answers = Vec::with_capacity(messages.len());
        for (confirm, message) in confirms.into_iter().flatten().zip(messages) {
            answers.push(confirm.and_then(|confirmation| {
                let is_ack = confirmation.is_ack();
                returned.extend(confirmation.take_message().and_then(|it| it.properties.message_id().clone()));
                let key = &message.destination;
                let cause = || format!("a queue for the routing key {key} is full or unavailable");
                if is_ack { Ok(()) } else { Err(Failure::unavailable(cause())) }
            }));
        }
        for (answer, message) in answers.iter_mut().zip(messages) {
            if returned.contains(message.id.as_str()) {
                *answer = Err(Failure::unavailable(format!("no queue takes the routing key {}", message.destination)));
            }
        }
        Ok(answers)
    }

    fn on_timeout(&self) -> Failure {
        let Ok(mut current) = self.connection.try_lock() else { return Failure::down("timed out") };
        // A blocked connection cannot be closed, and it announces the end of the alarm. Any other may be dead.
        current.take_if(|connection| !connection.status().blocked());
        Failure::down(if current.is_some() { BLOCKED } else { "timed out" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_the_virtual_host_that_its_author_means() {
        let vhost = |url| parse_url(url).map(|uri| uri.vhost);
        for url in ["amqp://host", "amqp://host/", "amqps://a:b%40@host:1/%2f", " amqp://host/?heartbeat=5\n"] {
            assert_eq!(vhost(url).as_deref(), Some("/"), "{url}");
        }
        assert_eq!(vhost("amqp://host/shop").as_deref(), Some("shop"));
        for url in ["host:5672", "amqp://", "http://host", "amqp://ann:12/34@host", "amqp://ann:12?34@host"] {
            assert_eq!(vhost(url), None, "{url}");
        }
    }
}
