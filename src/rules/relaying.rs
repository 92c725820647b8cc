//! The `relay` settings, which declare a table to be an application's own outbox.

use super::Name;
use super::keys::Reader;
use super::syntax::Text;
use crate::problem::Spanned;

pub enum RelaySetting {
    Mode(RelayMode),
    Column(RelayField, RelayColumn),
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

/// The value of a key that names a column.
pub enum RelayColumn {
    /// `none`
    Absent,
    Whole(Name),
    /// `headers.type`: a column that contains JSON, and the path to one of its members.
    Member(Name, Vec<String>),
    /// `status from new to sent`
    Status(Name, Statuses),
}

pub struct Statuses {
    /// `None` stands for NULL.
    pub pending: Option<Spanned<String>>,
    pub done: Vec<Spanned<String>>,
}

impl RelayColumn {
    pub fn name(&self) -> Option<&Name> {
        match self {
            Self::Absent => None,
            Self::Whole(name) | Self::Member(name, _) | Self::Status(name, _) => Some(name),
        }
    }
}

fn is_word(name: &Name, word: &str) -> bool {
    !name.is_quoted && name.text.eq_ignore_ascii_case(word)
}

/// Returns the text after its first word, if that is `word`.
fn after_word<'a>(text: Text<'a>, word: &str) -> Option<Text<'a>> {
    text.split_once(' ').filter(|(first, _)| first.text.eq_ignore_ascii_case(word)).map(|(_, rest)| rest)
}

impl Reader<'_> {
    pub(super) fn relay_column(&mut self, part: RelayField) -> Option<RelaySetting> {
        Some(RelaySetting::Column(part, RelayColumn::Whole(self.name()?)))
    }

    /// Reads a column, a member of a JSON column, or `none`.
    pub(super) fn relay_attribute(&mut self, part: RelayField) -> Option<RelaySetting> {
        let mut path = self.path()?.into_iter();
        let name = path.next()?;
        let members = Vec::from_iter(path.map(|member| member.text));
        let column = match members[..] {
            [] if is_word(&name, "none") => RelayColumn::Absent,
            [] => RelayColumn::Whole(name),
            _ => RelayColumn::Member(name, members),
        };
        Some(RelaySetting::Column(part, column))
    }

    pub(super) fn relay_done(&mut self) -> Option<RelaySetting> {
        let Some((name, rest)) = self.without_backticks().split_once(' ') else {
            let name = self.name()?;
            let column = |name| RelaySetting::Column(RelayField::Done, RelayColumn::Whole(name));
            return Some(if is_word(&name, "delete") { RelaySetting::Deletes } else { column(name) });
        };
        let parts = after_word(rest, "from").and_then(|rest| rest.split_once(' '));
        let parts = parts.and_then(|(pending, rest)| Some((pending, after_word(rest, "to")?)));
        let Some((pending, done)) = parts.filter(|(_, done)| !done.items().is_empty()) else {
            return self.reject("write a column, `delete`, or a status with its values: `status from new to sent`");
        };
        let is_null = pending.text.eq_ignore_ascii_case("null");
        let statuses = Statuses {
            pending: if is_null { None } else { Some(self.read_part(pending, Self::status)?) },
            done: self.read_part(done, |done| done.list(Self::status))?,
        };
        Some(RelaySetting::Column(RelayField::Done, RelayColumn::Status(self.read_part(name, Self::name)?, statuses)))
    }

    /// A status may be quoted as in SQL.
    fn status(&mut self) -> Option<Spanned<String>> {
        if self.text.split_once(' ').is_some() {
            return self.reject("separate values with commas, and put double quotes around one with spaces");
        }
        self.read_part(self.text.strip_quotes('\'').unwrap_or(self.text), Self::string)
    }
}
