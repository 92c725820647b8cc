//! Names of topics and subjects, with placeholders that each event fills in.

use crate::event::Event;

pub struct Template {
    /// With `{prefix}` filled in.
    text: String,
    is_legal: fn(char) -> bool,
}

/// Replaces each character that a broker does not take in a name with an underscore.
pub fn legalize(text: &str, is_legal: fn(char) -> bool) -> String {
    text.replace(|character| !is_legal(character), "_")
}

impl Template {
    /// Returns `None` if the text has an illegal character outside `{prefix}`, `{schema}` and `{table}`.
    pub fn parse(text: &str, type_prefix: &str, is_legal: fn(char) -> bool) -> Option<Self> {
        let text = text.replace("{prefix}", &legalize(type_prefix, is_legal));
        let is_valid = text.replace("{schema}", "").replace("{table}", "").chars().all(is_legal);
        is_valid.then_some(Self { text, is_legal })
    }

    pub fn render(&self, event: &Event) -> String {
        let (schema, table) = event.aggregate.split_once('.').unwrap_or(("_", &event.aggregate));
        let [schema, table] = [schema, table].map(|name| legalize(name, self.is_legal));
        self.text.replace("{schema}", &schema).replace("{table}", &table)
    }
}
