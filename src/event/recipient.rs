//! Addresses an event to one sink, as a backfill does.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::stable_hash;

/// The member of an outbox payload that has the `Recipient`. Not every outbox has a column to spare for it.
pub const RECIPIENT: &str = "__afterword_sink";

/// Identifies a sink of a deployment, in all of its captures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Recipient(i64);

impl Recipient {
    /// `deployment` is the configured `name`, or empty.
    pub fn new(deployment: &str, sink: &str) -> Self {
        Self(stable_hash([deployment, sink]))
    }

    /// Adds the recipient to a JSON object, as a string, since a database may round a long number.
    pub fn add_to(self, object: &str) -> String {
        let separator = if object == "{}" { "" } else { "," };
        format!(r#"{{"{RECIPIENT}":"{}"{separator}{}"#, self.0, &object[1..])
    }

    pub fn among(members: &[(Cow<str>, &RawValue)]) -> Option<Self> {
        let (_, raw) = members.iter().find(|(name, _)| name == RECIPIENT)?;
        raw.get().trim_matches('"').parse().ok().map(Self)
    }
}
