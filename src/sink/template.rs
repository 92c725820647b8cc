//! Templates for the names of topics, routing keys, streams and indexes.

use std::fmt::Write;

use crate::event::Event;
use crate::problem::{Problems, Spanned};

/// Stands for a schema or a tenant that an event lacks.
const MISSING: &str = "_";
/// No escaped tenant contains these, so they show where it begins and ends.
const TENANT_SEPARATORS: [char; 3] = ['.', ':', '/'];
const PLACEHOLDERS: [(&str, Placeholder); 5] = [
    ("{schema}", Placeholder::Schema),
    ("{table}", Placeholder::Table),
    ("{type}", Placeholder::Type),
    ("{op}", Placeholder::Op),
    ("{tenant}", Placeholder::Tenant),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Placeholder {
    Schema,
    Table,
    Type,
    Op,
    Tenant,
}

/// What a template names, and how its receiver allows that to be spelled.
#[derive(Clone, Copy)]
pub struct Naming {
    /// Completes "this is not …", such as "a topic's name".
    pub what: &'static str,
    pub default: &'static str,
    pub is_legal: fn(char) -> bool,
    /// Describes the legal characters to the user.
    pub legal: &'static str,
    /// Whether the name may depend on the event. Otherwise it has only `{prefix}`, `{schema}` and `{table}`.
    pub is_per_event: bool,
}

pub struct Template {
    /// Each placeholder with the text before it. `{prefix}` is already part of that text.
    parts: Vec<(String, Placeholder)>,
    end: String,
    is_legal: fn(char) -> bool,
}

/// Replaces each character that the receiver does not allow in a name with an underscore.
pub fn sanitize(text: &str, is_legal: fn(char) -> bool) -> String {
    text.replace(|character| !is_legal(character), "_")
}

/// Appends a spelling that no other tenant has, since a name may decide who gets to read an event. Letters, digits, `-`
/// and an `_` before one of those stay. Any other byte becomes `__` and two hexadecimal digits.
fn push_tenant(name: &mut String, tenant: &str) {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'-';
    let mut bytes = tenant.bytes().peekable();
    while let Some(byte) = bytes.next() {
        if is_plain(&byte) || byte == b'_' && bytes.peek().is_some_and(is_plain) {
            name.push(byte.into());
        } else {
            _ = write!(name, "__{byte:02X}");
        }
    }
}

impl Template {
    /// Parses the configured text, or else the default, and reports what is wrong with the former.
    pub fn new(text: Option<&Spanned<String>>, naming: Naming, prefix: &str, problems: &mut Problems) -> Option<Self> {
        let parsed = Self::parse(text.map_or(naming.default, |text| &text.value), naming, prefix);
        if let (Err(hint), Some(text)) = (&parsed, text) {
            problems.error(text.span, format!("this is not {}", naming.what), hint.clone());
        }
        parsed.ok()
    }

    /// The error is a hint for the user.
    fn parse(mut text: &str, naming: Naming, prefix: &str) -> Result<Self, String> {
        let Naming { is_legal, legal, is_per_event, .. } = naming;
        let allowed = if is_per_event { &PLACEHOLDERS[..] } else { &PLACEHOLDERS[..2] };
        let mut template = Self { parts: Vec::new(), end: String::new(), is_legal };
        while let Some(character) = text.chars().next() {
            if let Some(rest) = text.strip_prefix("{prefix}") {
                template.end += &sanitize(prefix, is_legal);
                text = rest;
            } else if let Some((name, placeholder)) = allowed.iter().find(|(name, _)| text.starts_with(name)) {
                template.parts.push((std::mem::take(&mut template.end), *placeholder));
                text = &text[name.len()..];
            } else if is_legal(character) && !"{}".contains(character) {
                template.end.push(character);
                text = &text[character.len_utf8()..];
            } else {
                let names = String::from_iter(allowed.iter().map(|(name, _)| format!(", `{name}`")));
                return Err(format!("use {legal}, and the placeholders `{{prefix}}`{names}"));
            }
        }
        let is_ambiguous = |pair: &[(String, Placeholder)]| {
            pair.iter().any(|part| part.1 == Placeholder::Tenant) && !pair[1].0.contains(TENANT_SEPARATORS)
        };
        if template.parts.windows(2).any(is_ambiguous) {
            return Err("put a `.` between `{tenant}` and other placeholders, or two tenants could share a name".into());
        }
        Ok(template)
    }

    /// Returns the name, if it is the same for all events.
    #[cfg(feature = "kafka")]
    pub fn constant(&self) -> Option<&str> {
        self.parts.is_empty().then_some(&self.end)
    }

    pub fn render(&self, event: &Event) -> String {
        let (schema, table) = event.aggregate.split_once('.').unwrap_or((MISSING, &event.aggregate));
        self.fill(schema, table, Some(event))
    }

    /// Renders a template whose naming is not `is_per_event`.
    pub fn render_table(&self, schema: &str, table: &str) -> String {
        self.fill(schema, table, None)
    }

    fn fill(&self, schema: &str, table: &str, event: Option<&Event>) -> String {
        let mut name = String::with_capacity(64);
        for (before, placeholder) in &self.parts {
            name += before;
            let value = match (placeholder, event) {
                (Placeholder::Schema, _) => schema,
                (Placeholder::Table, _) => table,
                (Placeholder::Type, Some(event)) => &event.event_type,
                (Placeholder::Op, Some(event)) => event.op.as_str(),
                (Placeholder::Tenant, Some(Event { tenant: Some(tenant), .. })) => {
                    push_tenant(&mut name, tenant);
                    continue;
                }
                _ => MISSING,
            };
            name.extend(value.chars().map(|character| if (self.is_legal)(character) { character } else { '_' }));
        }
        name + &self.end
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const NAMING: Naming =
        Naming { what: "a name", default: "", is_legal: |it| it != ' ', legal: "no spaces", is_per_event: true };

    #[test]
    fn a_value_that_looks_like_a_placeholder_stays_text() {
        let template = Template::parse("{prefix}.{schema}.{table}.{type}.{op}.{tenant}!", NAMING, "{op} ").unwrap();
        let event = Event {
            aggregate: "{table}.{type}".into(),
            event_type: "{tenant} é".into(),
            op: "insert".into(),
            ..Event::default()
        };
        assert_eq!(template.render(&event), "{op}_.{table}.{type}.{tenant}_é.insert._!");
    }

    #[test]
    fn no_two_tenants_share_a_name() {
        let template = Template::parse("{tenant}", NAMING, "").unwrap();
        let name =
            |tenant: Option<&str>| template.render(&Event { tenant: tenant.map(Into::into), ..Event::default() });
        assert_eq!(name(Some("org_7-a.é")), "org_7-a__2E__C3__A9");
        let mut names = HashSet::from([name(None)]);
        let mut tenants = vec![String::new()];
        for _ in 0..6 {
            for tenant in &tenants {
                assert!(names.insert(name(Some(tenant))), "{tenant}");
            }
            let longer = |tenant: &String| ['_', '.', ' ', '2', 'E', '5', 'F'].map(|next| format!("{tenant}{next}"));
            tenants = tenants.iter().flat_map(longer).collect();
        }
    }

    #[test]
    fn unknown_placeholders_and_an_unseparated_tenant_are_refused() {
        for text in ["{tabel}", "a b", "{table", "{tenant}_{table}", "{op}-{tenant}"] {
            assert!(Template::parse(text, NAMING, "").is_err(), "{text}");
        }
        assert!(Template::parse("{prefix}-{tenant}:{table}_{op}", NAMING, "").is_ok());
        let per_table = Naming { is_per_event: false, ..NAMING };
        assert!(Template::parse("{op}", per_table, "").is_err());
        assert_eq!(Template::parse("{schema}_{table}", per_table, "").unwrap().render_table("a.b", "c d"), "a.b_c_d");
    }
}
