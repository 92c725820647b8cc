//! The Kafka sink, which produces one record for each event, keyed by the event's subject.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer as _};
use rdkafka::{ClientConfig, ClientContext, Offset};
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::RwLock;

use super::template::{Naming, Template, sanitize};
use super::{BuildContext, Builder, Capacity, Failure, Outcome, Sink, builder};
use crate::config::{Section, SinkConfig};
use crate::event::{Debezium, Event, Format};
use crate::problem::{Problems, Spanned};

const TOPIC: Naming = Naming {
    what: "a topic's name",
    default: "{prefix}.{schema}.{table}",
    is_legal,
    legal: "letters, digits, `.`, `_`, `-`",
    is_per_event: true,
};
const RELAYED_TOPIC_PREFIX: &str = "outbox.event.";
const MAX_TOPIC_LENGTH: usize = 249;
const BROKERS: &str = "bootstrap.servers";
/// Ordering and durability depend on these properties, so users cannot change them.
const FIXED: [(&str, &str); 2] = [("enable.idempotence", "true"), ("acks", "all")];
const RESERVED: [&str; 7] = [
    BROKERS,
    "delivery.report.only.error",
    "metadata.broker.list",
    "request.required.acks",
    "transactional.id",
    "message.timeout.ms",
    "delivery.timeout.ms",
];
const DEFAULTS: [(&str, &str); 4] = [
    ("client.id", "afterword"),
    // Partitions keys as Java clients do.
    ("partitioner", "murmur2_random"),
    // A key's next event waits for this one's acknowledgement.
    ("linger.ms", "0"),
    // Records for a missing topic would otherwise occupy all of the sink's concurrency until they time out.
    ("topic.metadata.propagation.max.ms", "500"),
];

type Producer = FutureProducer<LastError>;

struct KafkaConfig {
    brokers: String,
    topic: Option<Spanned<String>>,
    properties: Vec<(Spanned<String>, SecretString)>,
}

pub fn read_keys(section: &mut Section, _: &Path) -> Option<Builder> {
    let brokers: Vec<_> = section.one_or_more_strings("brokers").into_iter().map(|broker| broker.value).collect();
    if brokers.is_empty() {
        section.problems.error(section.span, "this sink has no `brokers`", "add `brokers = [\"127.0.0.1:9092\"]`");
    }
    let config = KafkaConfig {
        brokers: brokers.join(","),
        topic: section.string("topic"),
        properties: section.section("properties", |section| properties(section, "")),
    };
    builder(move |context| Kafka::new(&config, context))
}

/// Flattens the nested tables that TOML makes of unquoted names with dots.
fn properties(section: &mut Section, prefix: &str) -> Vec<(Spanned<String>, SecretString)> {
    let mut found = Vec::new();
    for key in section.keys() {
        let name = format!("{prefix}{}", key.value.to_lowercase());
        if section.is_table(key.value) {
            found.extend(section.section(key.value, |inner| properties(inner, &format!("{name}."))));
        } else if let Some(value) = section.secret_scalar(key.value) {
            found.push((Spanned { value: name, span: key.span }, value.value));
        }
    }
    found
}

struct Kafka {
    config: ClientConfig,
    topic: Template,
    /// Whether `topic` was set in the configuration, in which case it applies to relayed events too.
    has_explicit_topic: bool,
    format: Format,
    concurrency: usize,
    /// Created on demand, and again after a fatal error.
    producer: Mutex<Option<Arc<Producer>>>,
    last_error: LastError,
    /// Every send takes this lock shared. A record that must be in a batch of its own takes it exclusively.
    batch_lock: RwLock<()>,
}

/// The client's most recent connection error, which explains why a record timed out.
#[derive(Clone, Default)]
struct LastError(Arc<Mutex<Option<String>>>);

impl ClientContext for LastError {
    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(Code::AllBrokersDown) {
            *self.0.lock() = Some(reason.to_owned());
        }
    }
}

fn is_legal(character: char) -> bool {
    character.is_ascii_alphanumeric() || "._-".contains(character)
}

fn topic_template(topic: Option<&Spanned<String>>, type_prefix: &str, problems: &mut Problems) -> Option<Template> {
    let template = Template::new(topic, TOPIC, type_prefix, problems)?;
    if let (Some("." | ".."), Some(topic)) = (template.constant(), topic) {
        problems.error(topic.span, "this is not a topic's name", "use more than dots");
        return None;
    }
    Some(template)
}

/// Leaves out the brokers, so that the configuration can be validated without connecting. The client's own error
/// messages are not shown for properties, because they quote values that may be secret.
fn client_config(sink: &SinkConfig, kafka: &KafkaConfig, problems: &mut Problems) -> Option<ClientConfig> {
    let mut config = ClientConfig::from_iter(
        DEFAULTS.iter().chain(&FIXED).map(|(name, value)| (name.to_string(), value.to_string())),
    );
    config.set("message.timeout.ms", sink.timeout.min(Duration::from_hours(24)).as_millis().to_string());
    if !kafka.properties.iter().any(|(name, _)| name.value.starts_with("ssl.ca.")) {
        // The bundled OpenSSL does not know where this system keeps its CA certificates.
        config.set("ssl.ca.location", "probe");
    }
    let errors = problems.error_count();
    for (Spanned { value: name, span }, value) in &kafka.properties {
        let value = value.expose_secret();
        // The client also accepts topic properties with this prefix.
        let bare = name.strip_prefix("topic.").unwrap_or(name);
        if RESERVED.contains(&bare) || FIXED.iter().any(|fixed| fixed.0 == bare && !fixed.1.eq_ignore_ascii_case(value))
        {
            let hint = "remove it: records are idempotent with `acks=all`, under the sink's `brokers` and `timeout`";
            problems.error(*span, format!("the property `{name}` is set by Afterword"), hint);
        } else if ClientConfig::new().set(name, value).create_native_config().is_err() {
            let hint = "use the names and values of librdkafka's CONFIGURATION.md";
            problems.error(*span, format!("the Kafka client has no property `{name}`, or refuses its value"), hint);
        }
        // Remove the property's alias, since it is undefined which of the two would apply.
        config.remove(if name == "queue.buffering.max.ms" { "linger.ms" } else { bare }).set(name, value);
    }
    if problems.error_count() > errors {
        return None;
    }
    if let Err(error) = config.create_with_context::<_, Producer>(LastError::default()) {
        let message = format!("the Kafka client cannot start: {}", describe(&error));
        problems.error(sink.span, message, "correct `properties`");
        return None;
    }
    Some(config)
}

fn describe(error: &KafkaError) -> String {
    match error {
        KafkaError::ClientCreation(why) => why.clone(),
        KafkaError::ClientConfig(_, _, name, _) => format!("it refuses `{name}`"),
        _ => error.rdkafka_error_code().map_or("an unknown error".into(), |code| code.to_string()),
    }
}

impl Kafka {
    fn new(kafka: &KafkaConfig, BuildContext { sink, type_prefix, problems, .. }: BuildContext) -> Option<Self> {
        let topic = topic_template(kafka.topic.as_ref(), type_prefix, problems);
        let mut config = client_config(sink, kafka, problems)?;
        config.set(BROKERS, &kafka.brokers);
        Some(Self {
            config,
            topic: topic?,
            has_explicit_topic: kafka.topic.is_some(),
            format: sink.format,
            concurrency: sink.concurrency,
            producer: Mutex::default(),
            last_error: LastError::default(),
            batch_lock: RwLock::default(),
        })
    }

    fn producer(&self) -> Result<Arc<Producer>, KafkaError> {
        let mut current = self.producer.lock();
        let producer = match current.take().filter(|producer| producer.client().fatal_error().is_none()) {
            Some(producer) => producer,
            None => Arc::new(self.config.create_with_context(self.last_error.clone())?),
        };
        Ok(current.insert(producer).clone())
    }

    async fn produce(&self, topic: &str, event: &Event) -> Result<(), KafkaError> {
        let (key, own_header, has_tombstone) = match self.format {
            Format::Debezium(debezium) => {
                (debezium.key(event), debezium.header(event), Debezium::needs_tombstone(event))
            }
            // Events with no subject are ordered within their aggregate.
            _ => (Some(event.subject.as_deref().unwrap_or(&event.aggregate).to_owned()), None, false),
        };
        let own_header = own_header.iter().map(|(name, value)| (*name, &**value));
        let headers =
            [("content-type", self.format.content_type(false))].into_iter().chain(own_header).chain(event.headers());
        let headers =
            headers.fold(OwnedHeaders::new(), |all, (key, value)| all.insert(Header { key, value: Some(value) }));
        let body = self.format.encode(event);
        for payload in [Some(&body)].into_iter().chain(has_tombstone.then_some(None)) {
            let record =
                FutureRecord { key: key.as_ref(), payload, ..FutureRecord::to(topic).headers(headers.clone()) };
            let delivery = self.producer()?.send(record, Duration::ZERO).await.map_err(|(error, _)| error)?;
            // The client treats a later batch's success as proof that a timed-out batch was stored. That is wrong if
            // the broker has not checked sequence numbers, so only a record with an offset counts as stored.
            if Offset::from_raw(delivery.offset) == Offset::Invalid {
                return Err(KafkaError::MessageProduction(Code::RequestTimedOut));
            }
        }
        Ok(())
    }

    fn topic(&self, event: &Event) -> String {
        if let Some(relayed) = event.relayed.as_ref().filter(|_| !self.has_explicit_topic) {
            return RELAYED_TOPIC_PREFIX.to_owned()
                + &sanitize(relayed.aggregate_type.as_deref().unwrap_or(&event.event_type), is_legal);
        }
        self.topic.render(event)
    }

    async fn deliver(&self, event: &Event) -> Result<(), Failure> {
        let topic = self.topic(event);
        if topic.len() > MAX_TOPIC_LENGTH {
            return Err(Failure::permanent("the name of the event's topic is too long"));
        }
        let shared = self.batch_lock.read().await;
        let mut outcome = self.produce(&topic, event).await;
        drop(shared);
        // A broker rejects a whole batch for its size or for one bad record, so retry this record on its own.
        if let Err(error) = &outcome
            && (is_too_large(error) || error.rdkafka_error_code() == Some(Code::InvalidRecord))
        {
            let _exclusive = self.batch_lock.write().await;
            outcome = self.produce(&topic, event).await;
        }
        outcome.map_err(|error| self.classify(&error, &topic))?;
        *self.last_error.0.lock() = None;
        Ok(())
    }

    fn classify(&self, error: &KafkaError, topic: &str) -> Failure {
        let cause = format!("{}, for the topic {topic}", describe(error));
        match error.rdkafka_error_code() {
            _ if is_too_large(error) => {
                Failure::permanent(format!("the event is larger than the client or the topic {topic} takes"))
            }
            Some(Code::InvalidRecord | Code::InvalidMessage | Code::InvalidTopic | Code::InvalidTimestamp)
            | Some(Code::PolicyViolation | Code::TopicAuthorizationFailed) => Failure::rejected(cause),
            // The client retries transient errors, so its timeout means that no broker could accept the record.
            _ => match self.last_error.0.lock().as_ref() {
                Some(why) => Failure::down(format!("{cause}: {why}")),
                None => Failure::unavailable(cause),
            },
        }
    }
}

fn is_too_large(error: &KafkaError) -> bool {
    matches!(error.rdkafka_error_code(), Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge))
}

#[async_trait]
impl Sink for Kafka {
    /// A broker can reject one record and accept the next, so a key's next event must wait for the response. The client
    /// itself batches the records of different keys.
    fn capacity(&self) -> Capacity {
        Capacity { concurrency: self.concurrency, batch: 1, is_one_per_key: true }
    }

    async fn send(&self, events: Vec<Arc<Event>>) -> Outcome {
        debug_assert_eq!(events.len(), 1, "a later event of a key could pass one that is rejected");
        let mut results = Vec::new();
        for event in &events {
            results.push(self.deliver(event).await);
        }
        Outcome::Each(results)
    }

    fn reads_files(&self) -> bool {
        let is_path = |(name, value): (&&str, &&str)| name.ends_with(".location") && *value != "probe";
        self.config.config_map().iter().any(is_path)
    }
}
