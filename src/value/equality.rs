//! Which spellings a column's type takes for one value. Tenants and row scopes compare this way outside the database
//! too, where stores and events hold them as text.

use std::borrow::Cow;

use super::{Kind, Value};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Equality {
    #[default]
    Exact,
    /// `char(n)`, which the database pads with spaces.
    Padded,
    /// PostgreSQL's `citext`.
    Caseless,
    Uuid,
    /// A decimal, which the database pads with zeros to its scale.
    Decimal,
}

impl Equality {
    /// The one spelling that stands for all that are equal to `text`.
    pub fn canonical(self, text: &str) -> Cow<'_, str> {
        match self {
            Self::Padded => text.trim_end_matches(' ').into(),
            // Whether other letters fold depends on the database's locale, and two tenants must never merge.
            Self::Caseless => text.to_ascii_lowercase().into(),
            Self::Uuid => uuid(text).map_or(text.into(), Cow::Owned),
            Self::Decimal if text.contains('.') && !text.contains(['e', 'E']) => {
                text.trim_end_matches('0').trim_end_matches('.').into()
            }
            Self::Exact | Self::Decimal => text.into(),
        }
    }

    pub fn same_text(self, a: &str, b: &str) -> bool {
        a == b || self != Self::Exact && self.canonical(a) == self.canonical(b)
    }

    pub fn same(self, a: &Value, b: &Value, kind: &Kind) -> bool {
        a.same_as(b, kind)
            || self != Self::Exact && a.as_text().zip(b.as_text()).is_some_and(|(a, b)| self.same_text(&a, &b))
    }
}

/// Databases also take one in braces, or with its hyphens elsewhere.
fn uuid(text: &str) -> Option<String> {
    let bare = text.strip_prefix('{').and_then(|it| it.strip_suffix('}')).unwrap_or(text);
    let digits = bare.replace('-', "").to_ascii_lowercase();
    let is_uuid = digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_uuid.then(|| [&digits[..8], &digits[8..12], &digits[12..16], &digits[16..20], &digits[20..]].join("-"))
}
