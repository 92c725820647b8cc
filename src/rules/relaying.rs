//! The `relay` settings, which declare a table to be an application's own outbox.

use super::Name;
use super::keys::Reader;

pub enum RelaySetting {
    Mode(RelayMode),
    Column(RelayField, Name),
    Headers(Vec<Name>),
    /// `relay-done: delete`
    Deletes,
    StartsNow(bool),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RelayMode {
    Poll,
    Log,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RelayField {
    Id,
    Key,
    Type,
    Payload,
    Aggregate,
    Tenant,
    Order,
    Done,
}

impl Reader<'_> {
    pub(super) fn relay_column(&mut self, part: RelayField) -> Option<RelaySetting> {
        let name = self.name()?;
        let deletes = part == RelayField::Done && !name.is_quoted && name.text.eq_ignore_ascii_case("delete");
        Some(if deletes { RelaySetting::Deletes } else { RelaySetting::Column(part, name) })
    }
}
