//! The settings that guard a table's rows and columns: policies, soft deletes, audit columns and encryption.

use super::keys::Reader;
use super::selector::Name;
use super::syntax::Text;
use crate::problem::Spanned;

pub enum Guard {
    /// The permitted actions, each with the role that it is limited to, if any.
    Actions(Vec<(Permission, Option<String>)>),
    ReadDeny(Vec<Name>),
    ReadDenyRoles(Vec<String>),
    WriteDeny(Vec<Name>),
    /// A column, and the token claim that its value must equal.
    RowScope(Name, String),
    RowScopeRoles(Vec<String>),
    SoftDelete(Name),
    SoftDeleteBy(Name),
    ConcurrencyToken(Name),
    Populate(AuditValue),
    Immutable,
    Encrypt,
    KeyRef(Spanned<String>),
    Mask(Mask),
    UnmaskRole(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    Read,
    Create,
    Update,
    Delete,
}

/// What a `populate` column records (the time or the user), and for which kind of write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AuditValue {
    Time(Permission),
    User(Permission),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mask {
    Redact,
    LastFour,
    Email,
}

impl Guard {
    /// Returns whether the guard can hide a row or a value from a reader.
    pub fn restricts_reads(&self) -> bool {
        !matches!(self, Self::SoftDeleteBy(_) | Self::ConcurrencyToken(_) | Self::Populate(_) | Self::Immutable)
    }
}

impl Permission {
    const ALL: [Self; 4] = [Self::Read, Self::Create, Self::Update, Self::Delete];

    pub fn as_str(self) -> &'static str {
        ["read", "create", "update", "delete"][self as usize]
    }
}

impl AuditValue {
    pub(super) const NAMED: [(&str, Self); 6] = [
        ("created-on", Self::Time(Permission::Create)),
        ("created-by", Self::User(Permission::Create)),
        ("updated-on", Self::Time(Permission::Update)),
        ("updated-by", Self::User(Permission::Update)),
        ("deleted-on", Self::Time(Permission::Delete)),
        ("deleted-by", Self::User(Permission::Delete)),
    ];

    pub fn operation(self) -> Permission {
        let (Self::Time(operation) | Self::User(operation)) = self;
        operation
    }
}

impl Mask {
    pub(super) const NAMED: [(&str, Self); 3] =
        [("redact", Self::Redact), ("last4", Self::LastFour), ("email", Self::Email)];
}

impl<'a> Reader<'a> {
    pub(super) fn role(&mut self) -> Option<String> {
        if self.text.text.contains([',', '(', ')']) {
            return self.reject("name one role here; for several, write `delete(finance), delete(support)`");
        }
        self.string().map(|role| role.value)
    }

    pub(super) fn action(&mut self) -> Option<(Permission, Option<String>)> {
        let (word, rest) = self.text.split_once('(').map_or((self.text, None), |(word, rest)| (word, Some(rest)));
        let permission = self.read_part(word, |word| word.keyword(&Permission::ALL.map(|it| (it.as_str(), it))))?;
        let Some(rest) = rest else { return Some((permission, None)) };
        let role = strip_last(rest, ')').or_else(|| self.reject("write `delete(finance)`, once for each role"))?;
        Some((permission, Some(self.read_part(role, Self::role)?)))
    }

    pub(super) fn row_scope(&mut self) -> Option<Guard> {
        let in_braces = |text: Text<'a>| {
            strip_last(text, '}').filter(|it| it.text.starts_with('{')).map(|it| it.slice_from(1).trim())
        };
        let parts =
            self.without_backticks().split_once('=').and_then(|(column, rest)| Some((column, in_braces(rest)?)));
        let Some((column, claim)) = parts.filter(|(_, claim)| !claim.text.contains(['{', '}'])) else {
            return self.reject("write one `column = {claim}`, such as `owner_id = {user_id}`");
        };
        Some(Guard::RowScope(self.read_part(column, Self::name)?, self.read_part(claim, Self::string)?.value))
    }
}

/// Returns the trimmed text without its final character, or `None` if that is not `last`.
fn strip_last(text: Text<'_>, last: char) -> Option<Text<'_>> {
    text.text.strip_suffix(last).map(|inner| text.slice(0, inner.len()).trim())
}
