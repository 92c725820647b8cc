//! The Redis sink, which adds each event to a stream with `XADD`. It serves Valkey too.

use std::path::Path;

use async_trait::async_trait;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, ServerError, Value};
use secrecy::ExposeSecret;

use super::pipeline::{Answers, Broker, Message, Pipeline};
use super::template::{Naming, Template};
use super::{BuildContext, Builder, Failure, builder};
use crate::config::Section;

const STREAM: Naming = Naming {
    what: "a stream's name",
    default: "{prefix}.{schema}.{table}",
    is_legal: |character| !character.is_control(),
    legal: "any characters but braces and control characters",
    is_per_event: true,
};
/// Redis closes the connection of a client that sends a value over either of these settings.
const SIZE_LIMITS: [(&str, usize); 2] = [("proto-max-bulk-len", 0), ("client-query-buffer-limit", "\r\n".len())];
/// The codes of the errors that concern one stream. Any other error is the whole server's.
const STREAM_ERRORS: [&str; 5] = ["WRONGTYPE", "NOPERM", "MOVED", "ASK", "ERR"];

struct Redis {
    client: Client,
    max_length: Option<usize>,
}

pub fn read_keys(section: &mut Section, _: &Path) -> Option<Builder> {
    section.require("url", "\"redis://127.0.0.1:6379\"");
    let url = section.secret("url");
    let stream = section.string("stream");
    let max_length = section.count("max-length", 1..=u32::MAX as usize);
    let url = url?;
    builder(move |BuildContext { sink, type_prefix, problems, .. }| {
        let stream = Template::new(stream.as_ref(), STREAM, type_prefix, problems);
        let Some(client) = parse_url(url.value.expose_secret()) else {
            let hint = "write it as redis://host:6379/0 or rediss://…, with no `?`, and percent-encode a password";
            problems.error(url.span, "`url` is not a Redis URL", hint);
            return None;
        };
        Some(Pipeline::new(Redis { client, max_length }, stream?, sink))
    })
}

fn parse_url(text: &str) -> Option<Client> {
    // Each is part of a password that is not encoded, or the client's `#insecure`, or an option that it would ignore.
    let url = url::Url::parse(text).ok().filter(|url| !url[url::Position::BeforePath..].contains(['#', '@', '?']))?;
    Client::open(url.as_str()).ok()
}

/// Cuts off the arguments that Redis quotes for an unknown command, which would show a payload or a password.
fn without_arguments(error: &str) -> &str {
    error.split(", with args").next().unwrap_or_default()
}

fn classify(error: &ServerError, stream: &str) -> Failure {
    let (code, details) = (error.code(), without_arguments(error.details().unwrap_or_default()));
    if STREAM_ERRORS.contains(&code) {
        Failure::unavailable(format!("Redis: {code} {details}, for the stream {stream}"))
    } else {
        Failure::down(format!("Redis: {code} {details}"))
    }
}

/// Fails if the server's settings show that it would refuse the message. A hosted server may hide its settings.
async fn check_size(connection: &mut MultiplexedConnection, message: &Message<'_>) -> Result<(), Failure> {
    for (setting, overhead) in SIZE_LIMITS {
        match redis::cmd("CONFIG").arg("GET").arg(setting).query_async::<Value>(connection).await {
            Ok(answer) => {
                let pairs = redis::from_redis_value::<Vec<(String, usize)>>(answer).unwrap_or_default();
                if let Some((_, limit)) = pairs.first().filter(|(_, limit)| message.body.len() + overhead > *limit) {
                    return Err(Failure::permanent(format!("the event is larger than Redis's {setting} of {limit}")));
                }
            }
            Err(error) if error.code().is_some() => {}
            Err(error) => return Err(Failure::down(format!("the connection broke: {error}"))),
        }
    }
    Ok(())
}

impl Redis {
    fn xadd(&self, message: &Message) -> Cmd {
        let Message { destination, id, body, .. } = message;
        let mut command = Cmd::with_capacity(10, 48 + destination.len() + id.len() + body.len());
        command.arg("XADD").arg(destination);
        if let Some(length) = self.max_length {
            command.arg("MAXLEN").arg("~").arg(length);
        }
        command.arg("*").arg("id").arg(id).arg("event").arg(body);
        command
    }
}

#[async_trait]
impl Broker for Redis {
    type Session = MultiplexedConnection;
    const DESTINATION: &str = "stream name";
    const MAX_DESTINATION_BYTES: usize = 1024;

    async fn open(&self) -> Result<MultiplexedConnection, Failure> {
        // The sink's `timeout` replaces the client's, which are a second or less.
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let connection = self.client.get_multiplexed_async_connection_with_config(&config).await;
        connection.map_err(|error| Failure::down(format!("cannot connect: {}", without_arguments(&error.to_string()))))
    }

    async fn publish(&self, session: &mut MultiplexedConnection, messages: &[Message<'_>]) -> Result<Answers, Failure> {
        let large = messages.first().filter(|message| message.is_large());
        if let Some(message) = large {
            check_size(session, message).await?;
        }
        let mut commands = redis::Pipeline::with_capacity(messages.len());
        for message in messages {
            commands.add_command(self.xadd(message));
        }
        let replies = session.send_packed_commands(&commands, 0, messages.len()).await.map_err(|error| {
            let cause = format!("the connection broke: {error}");
            // A limit that the server hides may be the reason.
            if large.is_some() { Failure::reset(cause) } else { Failure::down(cause) }
        })?;
        let mut answers = Vec::with_capacity(messages.len());
        for (reply, message) in replies.iter().zip(messages) {
            answers.push(match reply {
                Value::BulkString(_) => Ok(()),
                Value::ServerError(error) if error.details() == Some("Protocol error: invalid bulk length") => {
                    return Err(Failure::permanent("the event is larger than Redis's proto-max-bulk-len"));
                }
                Value::ServerError(error) => Err(classify(error, &message.destination)),
                _ => Err(Failure::down("something other than Redis answered")),
            });
        }
        Ok(answers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_that_could_be_misread_is_refused() {
        for url in ["redis://host", "rediss://ann:a%40b@host:1/2", " redis://:secret@[::1]/\n"] {
            assert!(parse_url(url).is_some(), "{url}");
        }
        for url in
            ["host:6379", "redis://host/x", "redis://host?db=5", "rediss://host#insecure", "redis://ann:12?34@host"]
        {
            assert!(parse_url(url).is_none(), "{url}");
        }
    }
}
