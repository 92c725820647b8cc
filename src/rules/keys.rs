//! The keys of the rules file: the levels at which each is allowed, and how its value is parsed into a `Setting`.

use std::time::Duration;

use secrecy::SecretString;

use super::deferring::{HoldRule, OnConflict, UndoSetting};
use super::guards::{AuditValue, Guard, Mask};
use super::relaying::{RelayField, RelayMode, RelaySetting};
use super::selector::{Level, Name};
use super::syntax::Text;
use super::{MAX_ROWS, UndoCompare};
use crate::event::Op;
use crate::problem::{Problems, Spanned};
use crate::runtime::environment;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PayloadMode {
    Full,
    Changed,
    Keys,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Capture {
    Api,
    Log,
    /// The table has no events, history or change sets, whatever a wildcard rule says.
    None,
}

pub enum Setting {
    EmitEvents(Vec<Op>),
    EventPayload(PayloadMode),
    EventPrevious,
    EventType(Vec<(Op, String)>),
    /// Pairs of a payload field and the column that it comes from.
    EventFields(Vec<(Name, Name)>),
    EventKey(Vec<Name>),
    Capture(Capture),
    Relaying(RelaySetting),
    TenantFilter(TenantFilter),
    Hidden(bool),
    BatchMaxSize(usize),
    DefaultLimit(usize),
    Guard(Guard),
    Deferring(UndoSetting),
    History(Vec<Op>),
    HistoryColumns(Vec<Name>),
    HistoryTable(TableName),
    /// `None` is `forever`.
    HistoryRetention(Option<Duration>),
    OutboxTable(TableName),
    WebhookSecret(Vec<Spanned<SecretString>>),
    /// Each entry is a dotted path, split into its names.
    SubscriptionTables(Vec<Vec<Name>>),
    SubscriptionTenant(String),
    SubscriptionRedact(Vec<Vec<Name>>),
    TenantContextKey(String),
    UserAuditKey(String),
    /// The key accepts only its default value, so setting it has no effect.
    NoOp,
}

pub enum TenantFilter {
    /// `none`: every tenant may see all rows.
    Shared,
    Column(Name),
    /// The columns of a foreign key. A row has the tenant of the row that this foreign key references.
    Via(Vec<Name>),
}

pub struct TableName {
    pub schema: Option<Name>,
    pub table: Name,
}

pub struct Key {
    pub name: &'static str,
    pub levels: &'static [Level],
    read: fn(&mut Reader) -> Option<Setting>,
}

const ROOT: &[Level] = &[Level::Root];
const TABLE: &[Level] = &[Level::Table];
const COLUMN: &[Level] = &[Level::Column];
const TABLE_OR_ROOT: &[Level] = &[Level::Table, Level::Root];
const SECRET_KEY: &str = "webhook-secret";
/// The only key whose list may be empty.
const TABLES_KEY: &str = "subscription-tables";

const fn key(name: &'static str, levels: &'static [Level], read: fn(&mut Reader) -> Option<Setting>) -> Key {
    Key { name, levels, read }
}

fn guard<T>(value: Option<T>, into: fn(T) -> Guard) -> Option<Setting> {
    value.map(into).map(Setting::Guard)
}

fn deferring<T>(value: Option<T>, into: fn(T) -> UndoSetting) -> Option<Setting> {
    value.map(into).map(Setting::Deferring)
}

fn relaying<T>(value: Option<T>, into: fn(T) -> RelaySetting) -> Option<Setting> {
    value.map(into).map(Setting::Relaying)
}

pub const KEYS: &[Key] = &[
    key("emit-events", TABLE, |value| value.list(Reader::op).map(Setting::EmitEvents)),
    key("event-sink", TABLE, |value| value.keyword(&[("outbox", ())]).map(|()| Setting::NoOp)),
    key("event-payload", TABLE, |value| {
        let modes = [("full", PayloadMode::Full), ("changed", PayloadMode::Changed), ("keys", PayloadMode::Keys)];
        value.keyword(&modes).map(Setting::EventPayload)
    }),
    key("event-previous", TABLE, |value| value.keyword(&[("enabled", ())]).map(|()| Setting::EventPrevious)),
    key("event-type", TABLE, |value| value.event_types().map(Setting::EventType)),
    key("event-fields", TABLE, |value| value.list(Reader::event_field).map(Setting::EventFields)),
    key("event-key", TABLE, |value| value.list(Reader::name).map(Setting::EventKey)),
    key("capture", TABLE, |value| {
        value.keyword(&[("api", Capture::Api), ("log", Capture::Log), ("none", Capture::None)]).map(Setting::Capture)
    }),
    key("relay", TABLE, |value| {
        relaying(value.keyword(&[("poll", RelayMode::Poll), ("log", RelayMode::Log)]), RelaySetting::Mode)
    }),
    key("relay-id", TABLE, |value| value.relay_column(RelayField::Id).map(Setting::Relaying)),
    key("relay-key", TABLE, |value| value.relay_attribute(RelayField::Key).map(Setting::Relaying)),
    key("relay-type", TABLE, |value| value.relay_attribute(RelayField::Type).map(Setting::Relaying)),
    key("relay-payload", TABLE, |value| value.relay_column(RelayField::Payload).map(Setting::Relaying)),
    key("relay-aggregate", TABLE, |value| value.relay_attribute(RelayField::Aggregate).map(Setting::Relaying)),
    key("relay-tenant", TABLE, |value| value.relay_column(RelayField::Tenant).map(Setting::Relaying)),
    key("relay-order", TABLE, |value| value.relay_column(RelayField::Order).map(Setting::Relaying)),
    key("relay-done", TABLE, |value| value.relay_done().map(Setting::Relaying)),
    key("relay-headers", TABLE, |value| relaying(value.list(Reader::name), RelaySetting::Headers)),
    key("relay-start", TABLE, |value| {
        relaying(value.keyword(&[("beginning", false), ("now", true)]), RelaySetting::StartsNow)
    }),
    key("tenant-filter", TABLE, |value| value.tenant_filter().map(Setting::TenantFilter)),
    key("visibility", &[Level::Table, Level::Column], |value| {
        value.keyword(&[("hidden", true), ("visible", false)]).map(Setting::Hidden)
    }),
    key("batch-max-size", TABLE_OR_ROOT, |value| value.count().map(Setting::BatchMaxSize)),
    key("default-limit", TABLE_OR_ROOT, |value| value.count().map(Setting::DefaultLimit)),
    key("policy-actions", TABLE, |value| guard(value.list(Reader::action), Guard::Actions)),
    key("policy-read-deny", TABLE, |value| guard(value.list(Reader::name), Guard::ReadDeny)),
    key("policy-read-deny-roles", TABLE, |value| guard(value.list(Reader::role), Guard::ReadDenyRoles)),
    key("policy-write-deny", TABLE, |value| guard(value.list(Reader::name), Guard::WriteDeny)),
    key("policy-row-scope", TABLE, |value| value.row_scope().map(Setting::Guard)),
    key("policy-row-scope-roles", TABLE, |value| guard(value.list(Reader::role), Guard::RowScopeRoles)),
    key("soft-delete", TABLE, |value| guard(value.name(), Guard::SoftDelete)),
    key("soft-delete-by", TABLE, |value| guard(value.name(), Guard::SoftDeleteBy)),
    key("concurrency-token", TABLE, |value| guard(value.name(), Guard::ConcurrencyToken)),
    key("populate", COLUMN, |value| guard(value.keyword(&AuditValue::NAMED), Guard::Populate)),
    key("update", COLUMN, |value| guard(value.keyword(&[("none", ())]), |()| Guard::Immutable)),
    key("encrypt", COLUMN, |value| guard(value.keyword(&[("aes-256-gcm", ())]), |()| Guard::Encrypt)),
    key("key-ref", COLUMN, |value| guard(value.string(), Guard::KeyRef)),
    key("mask", COLUMN, |value| guard(value.keyword(&Mask::NAMED), Guard::Mask)),
    key("unmask-role", COLUMN, |value| guard(value.role(), Guard::UnmaskRole)),
    key("history", TABLE, |value| value.list(Reader::history_ops).map(|ops| Setting::History(ops.concat()))),
    key("history-columns", TABLE, |value| value.list(Reader::name).map(Setting::HistoryColumns)),
    key("history-table", TABLE_OR_ROOT, |value| value.table_name().map(Setting::HistoryTable)),
    key("history-retention", TABLE_OR_ROOT, |value| value.retention().map(Setting::HistoryRetention)),
    key("deferrable", TABLE, |value| deferring(value.keyword(&[("enabled", ())]), |()| UndoSetting::Enabled)),
    key("undo-window", TABLE, |value| deferring(value.window(), UndoSetting::Window)),
    key("undo-stack", TABLE, |value| deferring(value.keyword(&[("enabled", ())]), |()| UndoSetting::Stack)),
    key("undo-conflicts", TABLE, |value| deferring(value.keyword(&OnConflict::NAMED), UndoSetting::Conflicts)),
    key("hold-events", TABLE, |value| {
        deferring(
            value.keyword(&[("enabled", HoldRule::Window), ("until-approved", HoldRule::UntilApproved)]),
            UndoSetting::Hold,
        )
    }),
    key("undo-compare", TABLE, |value| {
        deferring(value.keyword(&[("columns", UndoCompare::Columns), ("row", UndoCompare::Row)]), UndoSetting::Compare)
    }),
    key("undo-role", TABLE, |value| deferring(value.role(), UndoSetting::UndoRole)),
    key("hold-over", TABLE, |value| deferring(value.count(), UndoSetting::HoldOver)),
    key("approver-role", TABLE, |value| deferring(value.role(), UndoSetting::ApproverRole)),
    key("self-approve", TABLE, |value| {
        deferring(value.keyword(&[("true", true), ("false", false)]), UndoSetting::SelfApprove)
    }),
    key("user-audit-key", ROOT, |value| value.string().map(|claim| Setting::UserAuditKey(claim.value))),
    key("outbox-table", ROOT, |value| value.table_name().map(Setting::OutboxTable)),
    key(SECRET_KEY, ROOT, |value| value.list(Reader::secret).map(Setting::WebhookSecret)),
    key(TABLES_KEY, ROOT, |value| value.list(Reader::path).map(Setting::SubscriptionTables)),
    key("subscription-tenant", ROOT, |value| value.tenant().map(Setting::SubscriptionTenant)),
    key("subscription-redact", ROOT, |value| value.list(Reader::path).map(Setting::SubscriptionRedact)),
    key("tenant-context-key", ROOT, |value| value.string().map(|claim| Setting::TenantContextKey(claim.value))),
];

impl Key {
    pub(super) fn read(&self, text: Text, problems: &mut Problems) -> Option<Setting> {
        // Keep the value masked if it may contain a secret. A missing `;` can put one inside another key's value.
        if self.name != SECRET_KEY && !text.text.to_lowercase().contains("secret:") {
            problems.reveal(text.span);
        } else if self.name != SECRET_KEY {
            problems.error(text.span, "two declarations run together", "put `;` between them");
            return None;
        }
        if text.items().is_empty() && self.name != TABLES_KEY {
            let hint = "write it after the colon, on the same line";
            problems.error(text.span, format!("`{}` has no value", self.name), hint);
            return None;
        }
        (self.read)(&mut Reader { key: self.name, text, problems })
    }
}

/// Parses the value of one declaration. Its methods report a problem and return `None` if the value is invalid.
pub(super) struct Reader<'a> {
    key: &'static str,
    pub(super) text: Text<'a>,
    problems: &'a mut Problems,
}

impl<'a> Reader<'a> {
    /// Runs `read` on `text`, which is a part of the current value, and then restores the current value.
    pub(super) fn read_part<T>(&mut self, text: Text<'a>, read: impl FnOnce(&mut Self) -> T) -> T {
        let whole = std::mem::replace(&mut self.text, text);
        let value = read(self);
        self.text = whole;
        value
    }

    /// Reads a comma-separated list. Continues after an invalid item, so that all of them are reported.
    pub(super) fn list<T>(&mut self, read: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let items: Vec<_> = self.text.items().into_iter().map(|item| self.read_part(item, &read)).collect();
        items.into_iter().collect()
    }

    pub(super) fn reject<T>(&mut self, hint: &str) -> Option<T> {
        self.problems.error(self.text.span, format!("wrong value for `{}`", self.key), hint);
        None
    }

    pub(super) fn without_backticks(&self) -> Text<'a> {
        self.text.strip_quotes('`').unwrap_or(self.text)
    }

    pub(super) fn string(&mut self) -> Option<Spanned<String>> {
        let inner = self.text.strip_quotes('`').or(self.text.strip_quotes('"')).unwrap_or(self.text);
        let value = environment::expand(inner.text, self.text.span, self.problems)?;
        if value.is_empty() {
            return self.reject("it may not be empty");
        }
        Some(Spanned { value, span: self.text.span })
    }

    fn secret(&mut self) -> Option<Spanned<SecretString>> {
        let is_quoted = self.text.text.starts_with(['`', '"']);
        if !is_quoted && self.text.text.contains(char::is_whitespace) {
            return self.reject("separate secrets with commas, and put backticks around one that holds spaces");
        }
        self.string().map(|text| Spanned { value: text.value.into(), span: text.span })
    }

    pub(super) fn name(&mut self) -> Option<Name> {
        Name::parse(self.without_backticks(), self.problems)
    }

    pub(super) fn keyword<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        self.string()?.keyword(self.key, choices, self.problems)
    }

    fn op(&mut self) -> Option<Op> {
        self.keyword(&Op::ALL.map(|op| (op.as_str(), op)))
    }

    fn history_ops(&mut self) -> Option<&'static [Op]> {
        self.keyword(&[
            ("enabled", &Op::ALL[..]),
            ("insert", &[Op::Insert]),
            ("update", &[Op::Update]),
            ("delete", &[Op::Delete]),
        ])
    }

    fn retention(&mut self) -> Option<Option<Duration>> {
        if self.string()?.value.eq_ignore_ascii_case("forever") { Some(None) } else { self.window().map(Some) }
    }

    fn count(&mut self) -> Option<usize> {
        let count = self.string()?.value.parse().ok().filter(|count| (1..=MAX_ROWS).contains(count));
        count.or_else(|| self.reject("write a positive whole number in digits alone, such as 10000"))
    }

    fn event_types(&mut self) -> Option<Vec<(Op, String)>> {
        let types = self.list(Self::event_type)?;
        let is_repeated = |op: &Op| types.iter().filter(|(named, _)| named == op).count() > 1;
        if Op::ALL.iter().any(is_repeated) { self.reject("name each operation once") } else { Some(types) }
    }

    fn event_type(&mut self) -> Option<(Op, String)> {
        let Some((op, name)) = self.text.split_once('=').filter(|(_, name)| name.split_once('=').is_none()) else {
            return self.reject("write `insert = OrderPlaced, update = OrderChanged`");
        };
        Some((self.read_part(op, Self::op)?, self.read_part(name, Self::string)?.value))
    }

    fn event_field(&mut self) -> Option<(Name, Name)> {
        let (field, column) = self.text.split_once('=').unwrap_or((self.text, self.text));
        Some((self.read_part(field, Self::name)?, self.read_part(column, Self::name)?))
    }

    fn tenant_filter(&mut self) -> Option<TenantFilter> {
        let text = self.without_backticks();
        if let Some((word, _)) = text.text.split_once(char::is_whitespace)
            && word.eq_ignore_ascii_case("via")
        {
            let columns = self.read_part(text.slice_from(word.len()), |rest| rest.list(Self::name))?;
            if columns.is_empty() {
                return self.reject("name the column of a foreign key: `via order_id`");
            }
            return Some(TenantFilter::Via(columns));
        }
        let column = self.name()?;
        let is_none = !column.is_quoted && column.text.eq_ignore_ascii_case("none");
        Some(if is_none { TenantFilter::Shared } else { TenantFilter::Column(column) })
    }

    fn tenant(&mut self) -> Option<String> {
        match self.text.items().len() {
            1 => self.string().map(|tenant| tenant.value),
            _ => self.reject("name one tenant, in double quotes if it has a comma"),
        }
    }

    pub(super) fn path(&mut self) -> Option<Vec<Name>> {
        Name::parse_path(self.without_backticks(), self.problems)
    }

    fn table_name(&mut self) -> Option<TableName> {
        let mut names = self.path()?;
        let table = names.pop()?;
        let schema = names.pop();
        if !names.is_empty() || schema.iter().chain([&table]).any(Name::is_wildcard) {
            return self.reject("write `table` or `schema.table`, without wildcards");
        }
        Some(TableName { schema, table })
    }
}
