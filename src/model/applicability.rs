//! Checks that each rule key can take effect on the tables that it selects, so that no rule is silently ignored.
//!
//! A key that a rule sets on a table by name is an error unless the table meets all of the key's requirements. A
//! wildcard skips such a table, except where that would leak a value. A restriction on something that
//! cannot happen, such as `policy-write-deny` on a view, is trivially satisfied and is not an error.

use std::collections::{BTreeMap, HashSet};

use super::settings::Settings;
use super::{Table, TableId};
use crate::problem::{ErrorScope, Problems, Span, Spanned};
use crate::rules::{
    AuditValue, Capture, Guard, HoldRule, Name, Permission, RelayField, RelaySetting, Setting, TenantFilter,
    UndoSetting,
};

/// A setting that a rule gives to a table, or to one of its columns.
#[derive(Clone, Copy)]
pub struct Declaration<'a> {
    pub setting: &'a Spanned<Setting>,
    pub column: Option<usize>,
    pub is_by_wildcard: bool,
}

#[derive(Clone, Copy)]
enum Requirement<'a> {
    NotRelayed,
    NotView,
    /// The table does not have `capture: none`.
    Captured,
    /// The table has a primary key, so the API can update and delete its rows.
    PrimaryKey,
    Events,
    History,
    Deferrable,
    /// Some table has `hold-events: until-approved` or `hold-over`. Any will do: a change set combines the terms of all
    /// its tables.
    Reviews,
    ReadDeny,
    RowScope,
    SoftDelete,
    /// The table's events go through the outbox.
    Outbox,
    /// The table emits events, keeps history or is deferrable.
    Recorded,
    Polled,
    /// If the table is relayed, its events do not contain the column.
    NotSent,
    /// If the table is relayed, its events take their tenant from this column.
    RelayedTenant(&'a Name),
    /// The table has no primary key, or one of exactly these columns.
    EventKey(&'a [Name]),
    /// The column is not a concurrency token whose values would conflict with this stamp's.
    Stampable(AuditValue),
}

/// Returns a setting's rule key, and what it requires of a table. The code that builds each feature checks the rest,
/// such as a primary key for `emit-events` or `encrypt` for `mask`.
fn requirements(setting: &Setting) -> (&'static str, Vec<Requirement<'_>>) {
    use Requirement::*;
    match setting {
        Setting::EmitEvents(_) => ("emit-events", vec![NotRelayed, NotView, Captured]),
        Setting::EventPayload(_) => ("event-payload", vec![NotRelayed, NotView, Events]),
        Setting::EventPrevious => ("event-previous", vec![NotRelayed, NotView, Events]),
        Setting::EventType(_) => ("event-type", vec![NotRelayed, NotView, Events]),
        Setting::EventFields(_) => ("event-fields", vec![NotRelayed, NotView, Events]),
        Setting::EventKey(names) => ("event-key", vec![NotRelayed, NotView, Events, EventKey(names)]),
        Setting::NoOp => ("event-sink", vec![NotRelayed, NotView, Events, Outbox]),
        Setting::Capture(Capture::Log) => ("capture", vec![NotRelayed, NotView, Recorded]),
        Setting::Capture(Capture::Api | Capture::None) => ("capture", vec![NotRelayed]),
        Setting::Relaying(RelaySetting::Mode(_)) => ("relay", vec![NotView]),
        Setting::Relaying(RelaySetting::Column(part, _)) => (relay_key(*part), vec![NotView]),
        Setting::Relaying(RelaySetting::Deletes) => ("relay-done", vec![NotView, Polled]),
        Setting::Relaying(RelaySetting::Headers(_)) => ("relay-headers", vec![NotView]),
        Setting::Relaying(RelaySetting::StartsNow(_)) => ("relay-start", vec![NotView]),
        Setting::TenantFilter(TenantFilter::Column(column)) => ("tenant-filter", vec![RelayedTenant(column)]),
        Setting::TenantFilter(TenantFilter::Via(_)) => ("tenant-filter", vec![NotRelayed]),
        Setting::TenantFilter(TenantFilter::Shared) => ("tenant-filter", vec![]),
        Setting::Hidden(true) => ("visibility", vec![NotSent]),
        Setting::Hidden(false) => ("visibility", vec![NotRelayed]),
        Setting::BatchMaxSize(_) => ("batch-max-size", vec![NotRelayed]),
        Setting::DefaultLimit(_) => ("default-limit", vec![NotRelayed]),
        Setting::Guard(guard) => match guard {
            Guard::Actions(_) => ("policy-actions", vec![NotRelayed]),
            Guard::ReadDeny(_) => ("policy-read-deny", vec![NotRelayed]),
            Guard::ReadDenyRoles(_) => ("policy-read-deny-roles", vec![NotRelayed, ReadDeny]),
            Guard::WriteDeny(_) => ("policy-write-deny", vec![NotRelayed]),
            Guard::RowScope(..) => ("policy-row-scope", vec![NotRelayed]),
            Guard::RowScopeRoles(_) => ("policy-row-scope-roles", vec![NotRelayed, RowScope]),
            Guard::SoftDelete(_) => ("soft-delete", vec![NotRelayed]),
            Guard::SoftDeleteBy(_) => ("soft-delete-by", vec![NotRelayed, NotView, PrimaryKey]),
            Guard::ConcurrencyToken(_) => ("concurrency-token", vec![NotRelayed, NotView, PrimaryKey]),
            Guard::Populate(stamp) if stamp.operation() == Permission::Delete => {
                ("populate", vec![NotRelayed, NotView, PrimaryKey, SoftDelete, Stampable(*stamp)])
            }
            Guard::Populate(stamp) => ("populate", vec![NotRelayed, NotView, Stampable(*stamp)]),
            Guard::Immutable => ("update", vec![NotRelayed]),
            Guard::Encrypt => ("encrypt", vec![NotSent, NotRelayed]),
            Guard::KeyRef(_) => ("key-ref", vec![NotRelayed]),
            Guard::Mask(_) => ("mask", vec![NotRelayed]),
            Guard::UnmaskRole(_) => ("unmask-role", vec![NotRelayed]),
        },
        Setting::History(_) => ("history", vec![NotRelayed, NotView, Captured]),
        Setting::HistoryColumns(_) => ("history-columns", vec![NotRelayed, NotView, History]),
        Setting::HistoryRetention(_) => ("history-retention", vec![NotRelayed, NotView, History]),
        Setting::HistoryTable(_) => ("history-table", vec![NotRelayed, NotView, History]),
        Setting::Deferring(deferring) => match deferring {
            UndoSetting::Enabled => ("deferrable", vec![NotRelayed, NotView, Captured]),
            UndoSetting::Window(_) => ("undo-window", vec![NotRelayed, NotView, Deferrable]),
            UndoSetting::Stack => ("undo-stack", vec![NotRelayed, NotView, Deferrable]),
            UndoSetting::Conflicts(_) => ("undo-conflicts", vec![NotRelayed, NotView, Deferrable]),
            UndoSetting::Compare(_) => ("undo-compare", vec![NotRelayed, NotView, Deferrable]),
            UndoSetting::UndoRole(_) => ("undo-role", vec![NotRelayed, NotView, Deferrable]),
            UndoSetting::HoldOver(_) => ("hold-over", vec![NotRelayed, NotView, Deferrable]),
            UndoSetting::Hold(_) => ("hold-events", vec![NotRelayed, NotView, Captured]),
            UndoSetting::ApproverRole(_) => ("approver-role", vec![NotRelayed, NotView, Deferrable, Reviews]),
            UndoSetting::SelfApprove(_) => ("self-approve", vec![NotRelayed, NotView, Deferrable, Reviews]),
        },
        // The parser accepts these only on `:root`.
        Setting::OutboxTable(_)
        | Setting::WebhookSecret(_)
        | Setting::SubscriptionTables(_)
        | Setting::SubscriptionTenant(_)
        | Setting::SubscriptionRedact(_)
        | Setting::TenantContextKey(_)
        | Setting::UserAuditKey(_) => (":root", vec![]),
    }
}

fn relay_key(part: RelayField) -> &'static str {
    match part {
        RelayField::Id => "relay-id",
        RelayField::Key => "relay-key",
        RelayField::Type => "relay-type",
        RelayField::Payload => "relay-payload",
        RelayField::Aggregate => "relay-aggregate",
        RelayField::Tenant => "relay-tenant",
        RelayField::Order => "relay-order",
        RelayField::Done => "relay-done",
    }
}

struct Target<'a> {
    table: &'a Table,
    settings: &'a Settings<'a>,
    has_reviews: bool,
}

impl Target<'_> {
    fn meets(&self, requirement: Requirement, declaration: &Declaration) -> bool {
        let Self { table, settings, has_reviews } = *self;
        let has_guard = |is_wanted: fn(&Guard) -> bool| settings.guards.iter().any(|(_, guard)| is_wanted(guard.value));
        let relay = table.relay.as_ref();
        let column = declaration.column;
        match requirement {
            // A relay sends its columns regardless of the rules, so declaring one of them visible is allowed.
            Requirement::NotRelayed => {
                !settings.relaying.iter().any(|it| matches!(it.value, RelaySetting::Mode(_)))
                    || column.is_some() && matches!(declaration.setting.value, Setting::Hidden(false))
            }
            Requirement::NotView => !table.is_view,
            Requirement::Captured => !settings.is_uncaptured,
            Requirement::PrimaryKey => !table.key.is_empty(),
            Requirement::Events => settings.emit.is_some(),
            Requirement::History => settings.history.is_some(),
            Requirement::Deferrable => settings.deferring.iter().any(|it| matches!(it.value, UndoSetting::Enabled)),
            Requirement::Reviews => has_reviews,
            Requirement::ReadDeny => has_guard(|guard| matches!(guard, Guard::ReadDeny(_))),
            Requirement::RowScope => has_guard(|guard| matches!(guard, Guard::RowScope(..))),
            Requirement::SoftDelete => has_guard(|guard| matches!(guard, Guard::SoftDelete(_))),
            Requirement::Recorded => settings.emit.is_some() || settings.recording().is_some(),
            Requirement::Outbox => settings.logged.is_none() || settings.emit.is_none(),
            Requirement::Polled => relay.is_none_or(|relay| relay.numbering.is_some()),
            // The tenant and time columns are exempt: every event has both, even if those columns are hidden.
            Requirement::NotSent => relay.zip(column).is_none_or(|(relay, column)| !relay.sends(column)),
            Requirement::RelayedTenant(name) => {
                relay.is_none_or(|relay| relay.tenant.is_some_and(|tenant| name.matches(&table.columns[tenant].name)))
            }
            Requirement::EventKey(names) => {
                let is_named = |&key: &usize| names.iter().any(|name| name.matches(&table.columns[key].name));
                table.key.is_empty() || names.len() == table.key.len() && table.key.iter().all(is_named)
            }
            Requirement::Stampable(stamp) => column.filter(|_| table.guards.token == column).is_none_or(|token| {
                stamp == AuditValue::Time(Permission::Update) && !table.columns[token].kind.is_integer()
            }),
        }
    }
}

impl Requirement<'_> {
    /// Returns whether failing this is an error even under a wildcard, as skipping would leak a value.
    fn applies_to_wildcards(self) -> bool {
        matches!(self, Self::NotSent)
    }

    /// Returns the message for a table that does not meet the requirement, and a suggested fix.
    fn explain(self) -> (&'static str, &'static str) {
        const LEAVE_OUT: &str = "leave it out of this rule";
        match self {
            Self::NotRelayed => (
                "is relayed",
                "its rows are sent as they are, and it is not in the API: use the `relay-*` keys, or a subscription",
            ),
            Self::NotView => ("is a view", "set the key on the table behind the view"),
            Self::Captured => ("has `capture: none`", "drop that, or this key"),
            Self::PrimaryKey => ("has no primary key to update or delete by", "add one, or leave it out of this rule"),
            Self::Events => ("emits no events", "add `emit-events`, or drop this key"),
            Self::History => ("keeps no history", "add `history`, or drop this key"),
            Self::Deferrable => ("is not deferrable", "add `deferrable: enabled`, or drop this key"),
            Self::Reviews => {
                ("never waits for a reviewer", "add `hold-events: until-approved` or `hold-over`, or drop this key")
            }
            Self::ReadDeny => ("denies no columns", "add `policy-read-deny`, or drop this key"),
            Self::RowScope => ("has no row scope", "add `policy-row-scope`, or drop this key"),
            Self::SoftDelete => ("has no soft delete", "add `soft-delete`, or drop this key"),
            Self::Outbox => ("has `capture: log`, whose events pass through no outbox", LEAVE_OUT),
            Self::Recorded => ("emits no events", "add `emit-events`, `deferrable` or `history`, or drop this key"),
            Self::Polled => ("has `relay: log`, which deletes no rows", "use `relay: poll`, or drop this key"),
            Self::NotSent => (
                "is relayed, and sends that column in its events",
                "narrow the selector; for `visibility`, a later rule can declare the column `visible`",
            ),
            Self::RelayedTenant(_) => ("is relayed with another tenant column", "drop this key or `relay-tenant`"),
            Self::EventKey(_) => ("has a primary key, which its events use", "drop `event-key`"),
            Self::Stampable(_) => ("has that column as its concurrency token", "choose another column"),
        }
    }
}

/// Reports the declarations that cannot apply. `ids` and `settings` are indexed by catalog position.
pub(super) fn check(tables: &[Table], ids: &[Option<TableId>], settings: &[Settings], problems: &mut Problems) {
    let mut deferring = settings.iter().flat_map(|it| &it.deferring);
    let has_reviews =
        deferring.any(|it| matches!(it.value, UndoSetting::Hold(HoldRule::UntilApproved) | UndoSetting::HoldOver(_)));
    let mut skipped = BTreeMap::<Span, _>::new();
    let mut in_use = HashSet::new();
    for (table, settings) in ids.iter().zip(settings).filter_map(|(id, settings)| Some((&tables[(*id)?], settings))) {
        let target = Target { table, settings, has_reviews };
        let mut seen = HashSet::new();
        for declaration in settings.declarations.iter().rev() {
            let span = declaration.setting.span;
            let (key, requirements) = requirements(&declaration.setting.value);
            let is_overridden = !seen.insert((key, declaration.column));
            let unmet = requirements.into_iter().find(|it| !is_overridden && !target.meets(*it, declaration));
            let Some(requirement) = unmet else {
                in_use.insert(span);
                continue;
            };
            let (fault, hint) = requirement.explain();
            if declaration.is_by_wildcard && !requirement.applies_to_wildcards() {
                skipped.entry(span).or_insert((key, &table.aggregate, fault, hint));
                continue;
            }
            let column = declaration.column.map(|column| format!(".{}", table.columns[column].name));
            let message = format!(
                "`{key}` cannot apply to `{}{}`: the table {fault}",
                table.aggregate,
                column.unwrap_or_default()
            );
            let scope = || ErrorScope::Tables(vec![table.aggregate.clone()]);
            problems.scoped(scope, |problems| problems.error(span, message, hint));
        }
    }
    for (span, (key, table, fault, hint)) in skipped.into_iter().filter(|(span, _)| !in_use.contains(span)) {
        problems.warn(span, format!("`{key}` applies to none of the tables that it matches: `{table}` {fault}"), hint);
    }
}

/// Returns the column that the last `tenant-filter` names, if the table has that column.
pub(super) fn declared_tenant<'a>(table: &super::catalog::Table, settings: &Settings<'a>) -> Option<&'a Name> {
    let last = settings.declarations.iter().rev().find_map(|declaration| match &declaration.setting.value {
        Setting::TenantFilter(filter) => Some(filter),
        _ => None,
    });
    let TenantFilter::Column(name) = last? else { return None };
    Some(name).filter(|name| table.column_names().any(|column| name.matches(column)))
}
