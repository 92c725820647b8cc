//! The values of the keys that guard a table's rows and columns.

use super::keys::Reader;
use super::selector::Name;
use super::syntax::Text;
use crate::problem::Spanned;

pub enum Guard {
    /// Each with the one role that it is for, if any.
    Actions(Vec<(Permission, Option<String>)>),
    ReadDeny(Vec<Name>),
    ReadDenyRoles(Vec<String>),
    WriteDeny(Vec<Name>),
    /// A column, and the claim that it must equal.
    RowScope(Name, String),
    RowScopeRoles(Vec<String>),
    SoftDelete(Name),
    SoftDeleteBy(Name),
    Token(Name),
    Populate(Stamp),
    Frozen,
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

/// What a column records, of which write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stamp {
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
    /// Whether it can keep a row or a value from a reader.
    pub fn restricts_reads(&self) -> bool {
        !matches!(self, Self::SoftDeleteBy(_) | Self::Token(_) | Self::Populate(_) | Self::Frozen)
    }
}

impl Permission {
    const ALL: [Self; 4] = [Self::Read, Self::Create, Self::Update, Self::Delete];

    pub fn as_str(self) -> &'static str {
        ["read", "create", "update", "delete"][self as usize]
    }
}

impl Stamp {
    pub(super) const NAMED: [(&str, Self); 6] = [
        ("created-on", Self::Time(Permission::Create)),
        ("created-by", Self::User(Permission::Create)),
        ("updated-on", Self::Time(Permission::Update)),
        ("updated-by", Self::User(Permission::Update)),
        ("deleted-on", Self::Time(Permission::Delete)),
        ("deleted-by", Self::User(Permission::Delete)),
    ];

    pub fn write(self) -> Permission {
        let (Self::Time(write) | Self::User(write)) = self;
        write
    }
}

impl Mask {
    pub(super) const NAMED: [(&str, Self); 3] =
        [("redact", Self::Redact), ("last4", Self::LastFour), ("email", Self::Email)];
}

impl<'a> Reader<'a> {
    pub(super) fn role(&mut self) -> Option<String> {
        if self.text.text.contains([',', '(', ')']) {
            return self.refuse("name one role here; for several, write `delete(finance), delete(support)`");
        }
        self.string().map(|role| role.value)
    }

    pub(super) fn action(&mut self) -> Option<(Permission, Option<String>)> {
        let (word, role) = self.text.split_once('(').map_or((self.text, None), |(word, rest)| (word, Some(rest)));
        let permission = self.part(word, |word| word.keyword(&Permission::ALL.map(|it| (it.as_str(), it))))?;
        match role.map(|rest| before(rest, ')')) {
            None => Some((permission, None)),
            Some(Some(role)) => Some((permission, Some(self.part(role, Self::role)?))),
            Some(None) => self.refuse("write `delete(finance)`, once for each role"),
        }
    }

    pub(super) fn row_scope(&mut self) -> Option<Guard> {
        let claim =
            |text: Text<'a>| before(text, '}').filter(|it| it.text.starts_with('{')).map(|it| it.from(1).trim());
        let parts = self.bare().split_once('=').and_then(|(column, rest)| Some((column, claim(rest)?)));
        let Some((column, claim)) = parts.filter(|(_, claim)| !claim.text.contains(['{', '}'])) else {
            return self.refuse("write one `column = {claim}`, such as `owner_id = {user_id}`");
        };
        Some(Guard::RowScope(self.part(column, Self::name)?, self.part(claim, Self::string)?.value))
    }
}

/// What comes before `last`, if the text ends in it.
fn before(text: Text<'_>, last: char) -> Option<Text<'_>> {
    text.text.strip_suffix(last).map(|inner| text.slice(0, inner.len()).trim())
}
