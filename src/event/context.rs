//! What a writer declares about its changes: who made them, why, and in which trace. Nothing here is authenticated.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WriteContext {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub actor: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// A W3C Trace Context header.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
}

/// The JSON in the outbox's column `afterword_details`. It may change only with the format version.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OutboxDetails {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub actor: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
    /// A JSON object of the old values, without those that the payload has unchanged. The database may respell a
    /// payload, so equal values could not be recognised otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous: Option<String>,
}

impl WriteContext {
    /// The most bytes of JSON in which a transaction can declare its context.
    pub const MAX_BYTES: usize = 4096;

    /// Returns whether the text is a `traceparent` as W3C Trace Context defines it. A version after 00 may add fields.
    pub fn is_traceparent(text: &str) -> bool {
        let is_hex = |field: &str| field.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
        let is_id = |field: &str, length| field.len() == length && field.bytes().any(|it| it != b'0');
        let fields = Vec::from_iter(text.split('-').take(8));
        let [version, trace, parent, flags, more @ ..] = &fields[..] else { return false };
        text.len() <= 128
            && text.split('-').all(is_hex)
            && version.len() == 2
            && *version != "ff"
            && is_id(trace, 32)
            && is_id(parent, 16)
            && flags.len() == 2
            && (*version != "00" || more.is_empty())
    }
}

#[test]
fn only_a_well_formed_traceparent_is_accepted() {
    let valid = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    assert!(WriteContext::is_traceparent(valid));
    assert!(WriteContext::is_traceparent(&format!("01{}-ab", &valid[2..])));
    let zero_parent = valid.replace("00f067aa0ba902b7", &"0".repeat(16));
    for text in ["", "00", &valid.to_uppercase(), &format!("{valid}-ab"), &format!("{valid}\r\nx: y"), &zero_parent] {
        assert!(!WriteContext::is_traceparent(text), "{text}");
    }
}
