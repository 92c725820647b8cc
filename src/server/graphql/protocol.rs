//! Reads what GraphQL over HTTP puts outside the body: the accepted media types, a GET's parameters, and the
//! idempotency key.

use std::collections::BTreeMap;

use axum::http::{HeaderMap, HeaderName, header};
use headers_accept::Accept;
use mediatype::{MediaType, WriteParams, media_type, names};
use serde_json::value::{RawValue, to_raw_value};

use crate::error::{Error, Result};

pub const JSON: &str = "application/json";
pub const GRAPHQL_RESPONSE: &str = "application/graphql-response+json";
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
const MAX_KEY_LENGTH: usize = 255;

const JSON_TYPE: MediaType = media_type!(APPLICATION / JSON);
const HTML_TYPE: MediaType = media_type!(TEXT / HTML);
const GRAPHQL_RESPONSE_TYPE: MediaType = MediaType::from_parts(
    names::APPLICATION,
    mediatype::Name::new_unchecked("graphql-response"),
    Some(names::JSON),
    &[],
);

/// Returns the type that `Accept` prefers. That is the first one if it says nothing about any of them.
fn negotiate<'a>(headers: &HeaderMap, offered: &'a [MediaType<'static>]) -> &'a MediaType<'static> {
    let values = Vec::from_iter(headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok()));
    let Ok(accept) = values.join(",").parse::<Accept>() else { return &offered[0] };
    // A range with a parameter would match only a type that has it too, and every response is in UTF-8.
    let ranges = accept.media_types().map(|range| {
        let mut range = range.to_ref();
        range.remove_params(names::CHARSET);
        range
    });
    Accept::from_iter(ranges).negotiate(offered).unwrap_or(&offered[0])
}

pub fn response_type(headers: &HeaderMap) -> &'static str {
    if *negotiate(headers, &[JSON_TYPE, GRAPHQL_RESPONSE_TYPE]) == JSON_TYPE { JSON } else { GRAPHQL_RESPONSE }
}

/// Returns whether a GET is for the query editor: it has no `query`, and does not ask for JSON.
pub fn is_for_editor(headers: &HeaderMap, parameters: &str) -> bool {
    !url::form_urlencoded::parse(parameters.as_bytes()).any(|(name, _)| name == "query")
        && *negotiate(headers, &[HTML_TYPE, JSON_TYPE, GRAPHQL_RESPONSE_TYPE]) == HTML_TYPE
}

/// Converts the parameters of a GET to the body of the same request as a POST.
pub fn body_from_parameters(parameters: &str) -> Result<String> {
    if percent_encoding::percent_decode_str(parameters).decode_utf8().is_err() {
        return Err(Error::bad_input("the URL's parameters are not in UTF-8"));
    }
    let mut body = BTreeMap::new();
    for (name, value) in url::form_urlencoded::parse(parameters.as_bytes()).filter(|(_, value)| !value.is_empty()) {
        let json = match &*name {
            "query" | "operationName" => to_raw_value(&value),
            "variables" | "extensions" => RawValue::from_string(value.into_owned()),
            _ => continue,
        };
        let json = json.map_err(|_| Error::bad_input(format!("the parameter `{name}` is not JSON")))?;
        if body.insert(name.clone(), json).is_some() {
            return Err(Error::bad_input(format!("the parameter `{name}` is given twice")));
        }
    }
    if !body.contains_key("query") {
        return Err(Error::bad_input("give the parameter `query`, or send the request with POST"));
    }
    serde_json::to_string(&body).map_err(Error::internal)
}

/// An invalid key is an error, because ignoring it could let the mutation commit twice.
pub fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>> {
    let mut values = headers.get_all(IDEMPOTENCY_KEY).iter();
    let Some(value) = values.next() else { return Ok(None) };
    let key = value.to_str().unwrap_or_default();
    // The IETF's draft puts the key in double quotes, and most clients do not.
    let key = key.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(key);
    if key.is_empty() || key.len() > MAX_KEY_LENGTH || values.next().is_some() {
        let message = format!("send one `Idempotency-Key` of 1 to {MAX_KEY_LENGTH} ASCII characters, such as a UUID");
        return Err(Error::bad_input(message));
    }
    Ok(Some(key.to_owned()))
}
