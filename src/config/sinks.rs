//! `[sinks.*]`, and the retry settings that they share with `[dispatch]`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use secrecy::{ExposeSecret, SecretString};

use super::brokers::{self, KafkaConfig, NatsConfig};
use super::section::Section;
use super::{CelFilter, http_url};
use crate::event::{Debezium, Format};
use crate::problem::{Span, Spanned};
use crate::rules::Name;

pub struct SinkConfig {
    pub name: String,
    pub span: Span,
    pub target: SinkTarget,
    pub format: Format,
    pub timeout: Duration,
    pub concurrency: usize,
    pub on_dead: OnDead,
    pub on_outage: OnOutage,
    pub retries: Retries,
    pub sink_filter: SinkFilter,
}

/// What a sink's own keys say. Each name is given as its parts.
#[derive(Default)]
pub struct SinkFilter {
    pub tables: Option<Vec<Vec<Name>>>,
    pub tenant: Option<String>,
    pub redact: Vec<Vec<Name>>,
    pub filter: Option<Arc<CelFilter>>,
    /// Its format has no form for a `purge`, nor for the markers of a resync.
    pub omits_markers: bool,
}

impl SinkFilter {
    /// The parts of the names of its tables and its redacted columns.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tables.iter().flatten().chain(&self.redact).flatten().map(|name| &*name.text)
    }
}

pub enum SinkTarget {
    Webhook(Box<WebhookConfig>),
    Nats(NatsConfig),
    Kafka(KafkaConfig),
    File(PathBuf),
    Stdout,
}

pub struct WebhookConfig {
    pub url: Url,
    /// `None` leaves the choice to the rules' `webhook-secret`.
    pub secrets: Option<Vec<Spanned<SecretString>>>,
    pub signature: Signature,
    pub headers: HeaderMap,
    pub batch: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signature {
    Standard,
    Bifrost,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnDead {
    Continue,
    Block,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnOutage {
    Wait,
    Spend,
}

#[derive(Clone, Copy, Debug)]
pub struct Retries {
    pub max_attempts: u32,
    pub floor: Duration,
    pub ceiling: Duration,
}

impl Retries {
    pub(super) const DEFAULT: Self =
        Self { max_attempts: 5, floor: Duration::from_secs(1), ceiling: Duration::from_mins(5) };

    pub(super) fn overridden_by(self, section: &mut Section) -> Self {
        let attempts = section.count("max-attempts", 1..=1_000_000);
        let floor = section.duration("backoff-floor");
        let ceiling = section.duration("backoff-ceiling");
        let retries = Self {
            max_attempts: attempts.map_or(self.max_attempts, |count| count as u32),
            floor: floor.unwrap_or(self.floor),
            ceiling: ceiling.unwrap_or(self.ceiling),
        };
        if retries.floor > retries.ceiling && floor.or(ceiling).is_some() {
            let message =
                format!("`backoff-floor` ({:?}) is above `backoff-ceiling` ({:?})", retries.floor, retries.ceiling);
            section.problems.error(section.span, message, "lower the floor or raise the ceiling");
        }
        retries
    }
}

#[derive(Clone, Copy)]
enum SinkType {
    Webhook,
    Nats,
    Kafka,
    File,
    Stdout,
}

pub fn read_all(sinks: &mut Section, retries: Retries, directory: &Path) -> Vec<SinkConfig> {
    let mut configs = Vec::new();
    for Spanned { value: name, .. } in sinks.keys() {
        // A name that differs from an earlier one by case alone has been reported with it.
        if sinks.has(name) {
            configs.extend(sinks.section(name, |section| sink(section, name, retries, directory)));
        }
    }
    configs
}

fn sink(section: &mut Section, name: &str, retries: Retries, directory: &Path) -> Option<SinkConfig> {
    section.require("type", "\"webhook\"");
    let types = [
        ("webhook", SinkType::Webhook),
        ("nats", SinkType::Nats),
        ("kafka", SinkType::Kafka),
        ("file", SinkType::File),
        ("stdout", SinkType::Stdout),
    ];
    let Some(sink_type) = section.keyword("type", &types) else {
        section.skip_rest();
        return None;
    };
    let format = format(section);
    let timeout = section.duration("timeout");
    let concurrency = section.count("concurrency", 1..=1024);
    let on_dead = section.keyword("on-dead", &[("continue", OnDead::Continue), ("block", OnDead::Block)]);
    let on_outage = section.keyword("on-outage", &[("wait", OnOutage::Wait), ("spend", OnOutage::Spend)]);
    let retries = retries.overridden_by(section);
    let sink_filter = sink_filter(section, format);
    let target = match sink_type {
        SinkType::Webhook => SinkTarget::Webhook(Box::new(webhook(section)?)),
        SinkType::Nats => SinkTarget::Nats(brokers::nats(section, directory)?),
        SinkType::Kafka => SinkTarget::Kafka(brokers::kafka(section)),
        SinkType::File => {
            section.require("path", "\"events.jsonl\"");
            SinkTarget::File(directory.join(section.string("path")?.value))
        }
        SinkType::Stdout => SinkTarget::Stdout,
    };
    Some(SinkConfig {
        name: name.to_owned(),
        span: section.span,
        target,
        format,
        timeout: timeout.unwrap_or(Duration::from_secs(10)),
        concurrency: concurrency.unwrap_or(64),
        on_dead: on_dead.unwrap_or(OnDead::Continue),
        on_outage: on_outage.unwrap_or(OnOutage::Wait),
        retries,
        sink_filter,
    })
}

fn format(section: &mut Section) -> Format {
    let has_options = section.has("decimals") || section.has("expand-payload");
    let debezium = Debezium {
        spells_decimals: section.keyword("decimals", &[("precise", false), ("string", true)]).unwrap_or(false),
        expands_payload: section.boolean("expand-payload").unwrap_or(false),
    };
    let formats =
        [("cloudevents", Format::CloudEvents), ("plain", Format::Plain), ("debezium", Format::Debezium(debezium))];
    let format = section.keyword("format", &formats).unwrap_or(Format::CloudEvents);
    if has_options && !matches!(format, Format::Debezium(_)) {
        let hint = "add `format = \"debezium\"`, or remove them";
        section.problems.error(section.span, "`decimals` and `expand-payload` belong to another format", hint);
    }
    format
}

fn sink_filter(section: &mut Section, format: Format) -> SinkFilter {
    let names = |section: &mut Section, key| {
        let strings = section.one_or_more_strings(key);
        Vec::from_iter(strings.iter().filter_map(|string| Name::parse_string(string, section.problems)))
    };
    let has_tables = section.has("tables");
    let tables = names(section, "tables");
    if has_tables && tables.is_empty() {
        section.problems.warn(section.span, "`tables` is empty, so this sink gets nothing", "remove it for all tables");
    }
    SinkFilter {
        tables: has_tables.then_some(tables),
        tenant: section.parsed("tenant", "one tenant, in quotes", |tenant| Some(tenant.to_owned())),
        redact: names(section, "redact"),
        omits_markers: matches!(format, Format::Debezium(_)),
        filter: section.string("filter").and_then(|text| CelFilter::compile(&text, section.problems)).map(Arc::new),
    }
}

fn webhook(section: &mut Section) -> Option<WebhookConfig> {
    section.require("url", "\"https://example.com/events\"");
    let has_secrets = section.has("secrets");
    let secrets = section.secrets("secrets");
    let signatures = [("standard", Signature::Standard), ("bifrost", Signature::Bifrost), ("none", Signature::None)];
    let signature = section.keyword("signature", &signatures).unwrap_or(Signature::Standard);
    let headers = section.section("headers", headers);
    let batch = section.count("batch", 1..=10_000);
    // A webhook's URL often carries a token.
    let text = section.secret("url")?;
    let Some(url) = http_url(text.value.expose_secret()) else {
        section.problems.error(text.span, "`url` is not an HTTP URL", "begin it with https:// or http://");
        return None;
    };
    Some(WebhookConfig { url, secrets: has_secrets.then_some(secrets), signature, headers, batch })
}

const OWN_HEADERS: [&str; 8] = [
    "content-length",
    "content-type",
    "idempotency-key",
    "transfer-encoding",
    "webhook-id",
    "webhook-signature",
    "webhook-timestamp",
    "x-bifrost-signature",
];

fn headers(section: &mut Section) -> HeaderMap {
    let mut headers = HeaderMap::new();
    for key in section.keys() {
        let Some(text) = section.secret(key.value) else { continue };
        match (HeaderName::try_from(key.value), HeaderValue::try_from(text.value.expose_secret())) {
            (Ok(name), _) if OWN_HEADERS.contains(&name.as_str()) => {
                section.problems.error(key.span, format!("the header `{name}` is set by Afterword"), "remove it");
            }
            (Ok(name), Ok(mut value)) => {
                value.set_sensitive(true);
                headers.insert(name, value);
            }
            (Err(_), _) => section.problems.error(key.span, "not a header name", "use letters, digits and hyphens"),
            (_, Err(_)) => {
                section.problems.error(text.span, "not a header value", "remove its line breaks and control characters")
            }
        }
    }
    headers
}
