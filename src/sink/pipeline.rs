//! The part that the RabbitMQ and Redis sinks share: it sends many messages at once, and gets an answer for each.
//!
//! A broker can refuse one message and accept the next. So a request holds at most one event of each key, which also
//! means that its messages may be sent in any order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::template::Template;
use super::{Capacity, Failure, Outcome, Sink};
use crate::config::SinkConfig;
use crate::event::{Event, Format};

const MAX_SESSIONS: usize = 8;
const MESSAGES_PER_REQUEST: usize = 512;
/// A broker ends a session for a message that is too large, which would leave the others of its pipeline in doubt. So a
/// message over this size is sent alone. No limit of Redis can be lower, and RabbitMQ's seldom is.
const MAX_PIPELINED_BYTES: usize = 512 << 10;
/// A session is not reused after this time, since a server or a firewall may have closed it unnoticed.
const MAX_IDLE: Duration = Duration::from_secs(20);

pub struct Message<'a> {
    /// The event's position in the request.
    index: usize,
    #[cfg_attr(not(feature = "rabbitmq"), allow(dead_code))]
    pub event: &'a Event,
    /// The routing key or the stream.
    pub destination: String,
    pub id: String,
    pub body: String,
}

impl Message<'_> {
    pub fn is_large(&self) -> bool {
        self.id.len() + self.body.len() > MAX_PIPELINED_BYTES
    }
}

pub type Answers = Vec<Result<(), Failure>>;

#[async_trait]
pub trait Broker: Send + Sync {
    /// A channel or a connection, which one request uses at a time.
    type Session: Send;
    /// What a message's destination is called.
    const DESTINATION: &str;
    const MAX_DESTINATION_BYTES: usize;

    async fn open(&self) -> Result<Self::Session, Failure>;
    /// Returns an answer for each message, or the failure that ended the session. Unless that failure is sink-wide, one
    /// of the messages has caused it. A large message comes alone.
    async fn publish(&self, session: &mut Self::Session, messages: &[Message<'_>]) -> Result<Answers, Failure>;
    /// Returns the failure of a request that has timed out. No event can make a broker hang.
    fn on_timeout(&self) -> Failure {
        Failure::down("timed out")
    }
}

pub struct Pipeline<B: Broker> {
    broker: B,
    destination: Template,
    format: Format,
    timeout: Duration,
    capacity: Capacity,
    /// Each session with the time of its last use.
    idle: Mutex<Vec<(B::Session, Instant)>>,
}

impl<B: Broker> Pipeline<B> {
    pub fn new(broker: B, destination: Template, sink: &SinkConfig) -> Self {
        // A `rate` counts requests, and with every broker it is to count events.
        let batch = if sink.request_interval.is_some() { 1 } else { MESSAGES_PER_REQUEST };
        let capacity = Capacity { concurrency: sink.concurrency.min(MAX_SESSIONS), batch, is_one_per_key: true };
        Self { broker, destination, format: sink.format, timeout: sink.timeout, capacity, idle: Mutex::default() }
    }

    fn message<'a>(&self, index: usize, event: &'a Event) -> Result<Message<'a>, Failure> {
        let destination = self.destination.render(event);
        if destination.len() > B::MAX_DESTINATION_BYTES {
            let (what, limit) = (B::DESTINATION, B::MAX_DESTINATION_BYTES);
            return Err(Failure::permanent(format!("the event's {what} is longer than {limit} bytes")));
        }
        Ok(Message { index, event, destination, id: event.message_id(), body: self.format.encode(event) })
    }

    fn take_idle(&self) -> Option<B::Session> {
        let mut idle = self.idle.lock();
        idle.retain(|(_, since)| since.elapsed() < MAX_IDLE);
        idle.pop().map(|(session, _)| session)
    }

    async fn publish(&self, messages: &[Message<'_>]) -> Result<Answers, Failure> {
        let mut session = match self.take_idle() {
            Some(session) => session,
            None => self.broker.open().await?,
        };
        let answers = self.broker.publish(&mut session, messages).await?;
        self.idle.lock().push((session, Instant::now()));
        Ok(answers)
    }
}

#[async_trait]
impl<B: Broker> Sink for Pipeline<B> {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    async fn send(&self, events: Vec<Arc<Event>>) -> Outcome {
        let deadline = Instant::now() + self.timeout;
        let mut results = Vec::with_capacity(events.len());
        let (mut small, mut large) = (Vec::with_capacity(events.len()), Vec::new());
        for (index, event) in events.iter().enumerate() {
            match self.message(index, event) {
                Ok(message) if message.is_large() => large.push(message),
                Ok(message) => small.push(message),
                Err(failure) => results.push((index, Err(failure))),
            }
        }
        let mut groups = VecDeque::from_iter(small.chunks(MESSAGES_PER_REQUEST).chain(large.chunks(1)));
        let mut outage: Option<Failure> = None;
        while let Some(group) = groups.pop_front() {
            let answers = match outage.clone() {
                Some(failure) => Err(failure),
                None => {
                    timeout_at(deadline, self.publish(group)).await.unwrap_or_else(|_| Err(self.broker.on_timeout()))
                }
            };
            let answers = match answers {
                Err(failure) if group.len() > 1 && !failure.is_sink_wide => {
                    groups.extend(group.chunks(1));
                    continue;
                }
                Err(failure) => vec![Err(failure); group.len()],
                Ok(answers) => answers,
            };
            outage = answers.iter().filter_map(|it| it.as_ref().err()).find(|it| it.is_sink_wide).cloned();
            results.extend(group.iter().map(|message| message.index).zip(answers));
        }
        if outage.is_some() {
            // The other sessions are probably broken too, or lead to a server that is no longer the primary.
            self.idle.lock().clear();
        }
        results.sort_by_key(|(index, _)| *index);
        Outcome::Each(results.into_iter().map(|(_, result)| result).collect())
    }
}
