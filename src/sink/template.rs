//! Templates for topic names, with placeholders that are filled in from each event.

use crate::event::Event;

pub struct Template {
    /// `{prefix}` is already substituted.
    text: String,
    is_legal: fn(char) -> bool,
}

/// Replaces each character that the broker does not allow in a name with an underscore.
pub fn sanitize(text: &str, is_legal: fn(char) -> bool) -> String {
    text.replace(|character| !is_legal(character), "_")
}

impl Template {
    /// Returns `None` if the text has an illegal character outside `{prefix}`, `{schema}` and `{table}`.
    pub fn parse(text: &str, type_prefix: &str, is_legal: fn(char) -> bool) -> Option<Self> {
        let text = text.replace("{prefix}", &sanitize(type_prefix, is_legal));
        let is_valid = text.replace("{schema}", "").replace("{table}", "").chars().all(is_legal);
        is_valid.then_some(Self { text, is_legal })
    }

    pub fn render(&self, event: &Event) -> String {
        let (schema, table) = event.aggregate.split_once('.').unwrap_or(("_", &event.aggregate));
        let [schema, table] = [schema, table].map(|name| sanitize(name, self.is_legal));
        self.text.replace("{schema}", &schema).replace("{table}", &table)
    }
}
