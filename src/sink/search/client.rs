//! The HTTP requests that both search engines share.

use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use reqwest::{Method, StatusCode, Url};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::config::SinkConfig;
use crate::problem::{Problems, Spanned};
use crate::runtime::http_client;
use crate::sink::{Failure, http};

/// How much of an engine's explanation is kept.
const MAX_REASON_CHARS: usize = 300;
const LARGE_BODY_BYTES: usize = 32 << 10;

pub struct Client {
    pooled: reqwest::Client,
    /// Meilisearch leaves a body that is too large unread, and then never answers on that connection again.
    for_large_bodies: reqwest::Client,
    /// May contain a user and a password, which `reqwest` turns into a header.
    url: Url,
    authorization: Option<HeaderValue>,
}

pub struct Answer {
    pub status: StatusCode,
    pub body: bytes::Bytes,
}

impl Client {
    /// `api_key` comes with its authentication scheme.
    pub fn new(
        url: Url,
        api_key: Option<(&str, &Spanned<SecretString>)>,
        sink: &SinkConfig,
        problems: &mut Problems,
    ) -> Option<Self> {
        let mut authorization = None;
        if let Some((scheme, key)) = api_key {
            if !url.username().is_empty() {
                problems.error(key.span, "the sink has an `api-key`, and a user in its `url`", "remove one of them");
            }
            let Ok(mut value) = HeaderValue::try_from(format!("{scheme} {}", key.value.expose_secret().trim())) else {
                problems.error(key.span, "not an API key", "remove its line breaks and control characters");
                return None;
            };
            value.set_sensitive(true);
            authorization = Some(value);
        }
        let builder = || http_client::builder(&url, sink.timeout);
        let pooled = http::client(builder(), sink, problems)?;
        let for_large_bodies = http::client(builder().pool_max_idle_per_host(0), sink, problems)?;
        Some(Self { pooled, for_large_bodies, url, authorization })
    }

    /// The segments of `path` follow any that the sink's URL has. `body` comes with its media type.
    async fn exchange(
        &self,
        method: Method,
        path: &[&str],
        query: &str,
        body: Option<(&str, String)>,
    ) -> Result<Answer, Failure> {
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        url.set_query(Some(query).filter(|query| !query.is_empty()));
        let is_large = body.as_ref().is_some_and(|(_, body)| body.len() >= LARGE_BODY_BYTES);
        let mut request = if is_large { &self.for_large_bodies } else { &self.pooled }.request(method, url);
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        if let Some((media_type, body)) = body {
            request = request.header(CONTENT_TYPE, media_type).body(body);
        }
        let response = request.send().await.map_err(http::transport_failure)?;
        Ok(Answer { status: response.status(), body: response.bytes().await.map_err(http::transport_failure)? })
    }

    pub async fn get(&self, path: &[&str], query: &str) -> Result<Answer, Failure> {
        self.exchange(Method::GET, path, query, None).await.map_err(not_caused_by_events)
    }

    pub async fn send_json(
        &self,
        method: Method,
        path: &[&str],
        query: &str,
        body: serde_json::Value,
    ) -> Result<Answer, Failure> {
        self.exchange(method, path, query, Some(("application/json", body.to_string())))
            .await
            .map_err(not_caused_by_events)
    }

    /// A server may close the connection on a body that is too large, so this can fail because of a document.
    pub async fn post_lines(&self, path: &[&str], query: &str, lines: String) -> Result<Answer, Failure> {
        self.exchange(Method::POST, path, query, Some(("application/x-ndjson", lines))).await
    }
}

fn not_caused_by_events(failure: Failure) -> Failure {
    Failure::down(failure.cause)
}

impl Answer {
    /// Fails unless the status is a success and the body is a `T`. `explain` reads the engine's body for an error.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self, explain: fn(&[u8]) -> Option<String>) -> Result<T, Failure> {
        let status = self.status;
        if !status.is_success() {
            let reason = explain(&self.body).unwrap_or_else(|| "is the sink's `url` that of the engine?".into());
            return Err(Failure::down(format!("HTTP {status}: {reason}")));
        }
        serde_json::from_slice(&self.body)
            .map_err(|_| Failure::down("the server at `url` does not answer as the sink's `type` would"))
    }
}

/// Returns an engine's code and its message, up to where that may begin to quote a document's values.
pub fn reason(code: &str, message: &str) -> String {
    let end = [" '", "['", "\"", ": ", " got ", " found "].iter().filter_map(|start| message.find(start)).min();
    let message = String::from_iter(message[..end.unwrap_or(message.len())].chars().take(MAX_REASON_CHARS));
    format!("{code}: {}", message.trim_end())
}

#[test]
fn a_reason_ends_before_any_value() {
    let parse_error = "failed to parse field [n] of type [long] in document with id '1'. Preview of field's value: 'x'";
    assert_eq!(reason("code", parse_error), "code: failed to parse field [n] of type [long] in document with id");
    assert_eq!(
        reason("code", "Was expecting a number but instead got `12`."),
        "code: Was expecting a number but instead"
    );
}
