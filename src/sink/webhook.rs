//! The webhook sink, which sends one signed HTTP POST for each event or batch.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_lc_rs::digest;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Response, Url};
use secrecy::{ExposeSecret, SecretString};

use super::http::{self, transport_failure};
use super::signature::{Signature, Signer};
use super::{BuildContext, Builder, Capacity, Failure, Outcome, Sink, builder};
use crate::config::{Section, http_url};
use crate::event::{Event, Format};
use crate::problem::Spanned;
use crate::runtime::http_client;
use crate::value::json::write_list;

struct WebhookConfig {
    url: Url,
    /// `None` means that the rules' `webhook-secret` is used.
    secrets: Option<Vec<Spanned<SecretString>>>,
    signature: Signature,
    headers: HeaderMap,
    batch: Option<usize>,
}

pub fn read_keys(section: &mut Section, _: &Path) -> Option<Builder> {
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
    let config = WebhookConfig { url, secrets: has_secrets.then_some(secrets), signature, headers, batch };
    builder(move |context| Webhook::new(&config, context))
}

const RESERVED_HEADERS: [&str; 7] = [
    "content-length",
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
            (Ok(name), _) if RESERVED_HEADERS.contains(&name.as_str()) => {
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

struct Webhook {
    client: Client,
    url: Url,
    headers: HeaderMap,
    signer: Signer,
    format: Format,
    batch: Option<usize>,
    concurrency: usize,
}

impl Webhook {
    fn new(config: &WebhookConfig, BuildContext { sink, rules, problems, .. }: BuildContext) -> Option<Self> {
        let secrets = config.secrets.as_deref().unwrap_or(rules.webhook_secrets());
        if secrets.is_empty() && config.signature != Signature::None {
            let hint = "give it `secrets = [\"…\"]`, set `webhook-secret` in the rules, or say `signature = \"none\"`";
            problems.error(sink.span, format!("the webhook `{}` has no secret to sign with", sink.name), hint);
        }
        let client = http::client(http_client::builder(&config.url, sink.timeout), sink, problems);
        let mut headers = config.headers.clone();
        let content_type = sink.format.content_type(config.batch.is_some());
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static(content_type));
        Some(Self {
            signer: Signer::new(config.signature, secrets, problems),
            client: client?,
            url: config.url.clone(),
            headers,
            format: sink.format,
            batch: config.batch,
            concurrency: sink.concurrency,
        })
    }

    async fn post(&self, events: Vec<Arc<Event>>) -> Result<(), Failure> {
        let message_id = message_id(&events);
        // Standard Webhooks forbids dots in the id, because they separate the parts that are signed.
        let id = message_id.replace('.', "%2E");
        let body = self.body(&events);
        let timestamp = jiff::Timestamp::now().as_second().to_string();
        let mut request = self.client.post(self.url.clone());
        if self.batch.is_none() {
            let event_headers = events.iter().flat_map(|event| event.headers());
            request = event_headers.fold(request, |request, (name, value)| request.header(name, value.as_bytes()));
        }
        // The sink's configured headers replace event headers of the same name.
        request = request.headers(self.headers.clone());
        if let Some((name, signature)) = self.signer.sign(&id, &timestamp, &body) {
            request = request.header(name, signature);
        }
        let request = request
            .header("idempotency-key", message_id)
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp);
        let mut response = request.body(body).send().await.map_err(transport_failure)?;
        let result = check_status(&response);
        // Read and discard the response body, so that the connection can be reused.
        let read = async {
            while response.chunk().await?.is_some() {}
            Ok(())
        };
        result.and(read.await.map_err(transport_failure))
    }

    fn body(&self, events: &[Arc<Event>]) -> String {
        let mut body = String::with_capacity(events.iter().map(|event| Format::capacity_for(event)).sum());
        match events {
            [only] if self.batch.is_none() => self.format.write(only, &mut body),
            _ => write_list(&mut body, events, |out, event| self.format.write(event, out)),
        }
        body
    }
}

/// Returns an id that is equal only for the same list of events. A receiver that deduplicates by id must not lose
/// events when a retry batches them differently.
fn message_id(events: &[Arc<Event>]) -> String {
    if let [only] = events {
        return only.message_id();
    }
    let mut hash = digest::Context::new(&digest::SHA256);
    for event in events {
        hash.update(format!("{},", event.message_id()).as_bytes());
    }
    format!("batch-{}", hex::encode(&hash.finish().as_ref()[..16]))
}

#[async_trait]
impl Sink for Webhook {
    fn capacity(&self) -> Capacity {
        Capacity { concurrency: self.concurrency, batch: self.batch.unwrap_or(1), is_one_per_key: false }
    }

    async fn send(&self, events: Vec<Arc<Event>>) -> Outcome {
        Outcome::All(self.post(events).await)
    }
}

fn check_status(response: &Response) -> Result<(), Failure> {
    let status = response.status();
    let failure = match status.as_u16() {
        200..300 => return Ok(()),
        300..400 => Failure::rejected(format!("HTTP {status}, and redirects are not followed")),
        408 | 429 | 502..=504 => Failure::down(format!("HTTP {status}")),
        _ => Failure::rejected(format!("HTTP {status}")),
    };
    let retry_after = response.headers().get(RETRY_AFTER).and_then(|value| {
        let text = value.to_str().ok()?;
        let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
        text.parse().ok().map(Duration::from_secs).or_else(until_date)
    });
    Err(Failure { retry_after, ..failure })
}
