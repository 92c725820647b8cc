//! Which different texts a column's type treats as equal. Tenants and row scopes need the same comparison outside the
//! database, because system tables and events contain their values as text.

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
    /// Returns the canonical form that all texts equal to `text` share.
    pub fn canonical(self, text: &str) -> Cow<'_, str> {
        match self {
            Self::Padded => text.trim_end_matches(' ').into(),
            // Fold only ASCII. Other letters depend on the database's locale, and two tenants must never merge.
            Self::Caseless => text.to_ascii_lowercase().into(),
            Self::Uuid => canonical_uuid(text).map_or(text.into(), Cow::Owned),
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

/// Returns a UUID in lower case with standard hyphens. Databases also accept braces, and hyphens in other places.
fn canonical_uuid(text: &str) -> Option<String> {
    let bare = text.strip_prefix('{').and_then(|it| it.strip_suffix('}')).unwrap_or(text);
    let digits = bare.replace('-', "").to_ascii_lowercase();
    let is_uuid = digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_uuid.then(|| [&digits[..8], &digits[8..12], &digits[12..16], &digits[16..20], &digits[20..]].join("-"))
}
