//! Builds and validates the `deferrable` rule: which tables' writes can be undone, and on what terms.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::catalog::{KeyAction, UnseenCascade};
use super::settings::Settings;
use super::{ForeignKey, Model, Table};
use crate::event::Op;
use crate::problem::{ErrorScope, Problems, Span};
use crate::rules::{HoldRule, OnConflict, UndoCompare, UndoSetting};

/// A checkpoint stores the rules of a transaction that it interrupts, so this JSON may change only with the format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Deferral {
    pub window: Duration,
    pub hold: HoldRule,
    /// A change set awaits review if it updates or deletes more rows of the table than this.
    pub hold_over: Option<u64>,
    pub approver_role: Option<String>,
    /// The role that may see and undo the change sets of other programs.
    pub undo_role: String,
    pub self_approve: bool,
    pub stacks: bool,
    /// For these two, `None` leaves the choice to the kind of change set.
    pub on_conflict: Option<OnConflict>,
    pub compare: Option<UndoCompare>,
    #[serde(skip)]
    span: Option<Span>,
}

const DEFAULT_UNDO_ROLE: &str = "operator";

impl Deferral {
    pub fn may_hold(&self) -> bool {
        self.hold != HoldRule::None || self.hold_over.is_some()
    }

    pub fn may_need_review(&self) -> bool {
        self.hold == HoldRule::UntilApproved || self.hold_over.is_some()
    }

    /// Returns the `deferrable` declaration.
    pub fn span(&self) -> Option<Span> {
        self.span
    }
}

pub(super) fn rule(table: &Table, settings: &Settings, problems: &mut Problems) -> Option<Deferral> {
    let mut rule = Deferral {
        window: Duration::ZERO,
        hold: HoldRule::None,
        hold_over: None,
        approver_role: None,
        undo_role: DEFAULT_UNDO_ROLE.into(),
        self_approve: true,
        stacks: false,
        on_conflict: None,
        compare: None,
        span: None,
    };
    let mut barred = None;
    let mut held = None;
    for setting in &settings.deferring {
        match setting.value {
            UndoSetting::Enabled => rule.span = Some(setting.span),
            UndoSetting::Window(window) => rule.window = *window,
            UndoSetting::Hold(hold) => {
                rule.hold = *hold;
                held = Some(setting.span);
            }
            UndoSetting::ApproverRole(role) => rule.approver_role = Some(role.clone()),
            UndoSetting::HoldOver(rows) => rule.hold_over = Some(*rows as u64),
            UndoSetting::UndoRole(role) => rule.undo_role.clone_from(role),
            UndoSetting::Compare(compare) => rule.compare = Some(*compare),
            UndoSetting::SelfApprove(is_allowed) => {
                rule.self_approve = *is_allowed;
                barred = Some(setting.span).filter(|_| !is_allowed);
            }
            UndoSetting::Stack => rule.stacks = true,
            UndoSetting::Conflicts(choice) => rule.on_conflict = Some(*choice),
        }
    }
    let name = &table.aggregate;
    if let Some(span) = held {
        if rule.span.is_none() {
            problems.error(span, format!("`{name}` holds events and is not deferrable"), "add `deferrable: enabled`");
        }
        if rule.hold == HoldRule::UntilApproved && rule.approver_role.is_none() {
            let message = format!("`{name}` waits for approval and has no `approver-role`");
            problems.error(span, message, "name the role that decides");
        }
        if table.events.is_none() {
            problems.warn(span, format!("`{name}` holds events and emits none"), "add `emit-events`");
        }
    }
    let span = rule.span?;
    let is_logged = settings.logged.is_some();
    if let Some(span) = barred.filter(|_| is_logged) {
        let hint = "the actor that a writer declares proves nothing: drop this key, or use `capture: api`";
        problems.error(span, format!("`{name}` has `self-approve: false` and is captured from the log"), hint);
    }
    if is_logged && table.key.is_empty() {
        problems.error(
            span,
            format!("`{name}` is deferrable and has no primary key"),
            "an undo finds rows by it: add one",
        );
    }
    let records = |op| settings.history.as_ref().is_some_and(|ops| ops.value.contains(&op));
    let tracks_all = settings
        .history_columns
        .is_none_or(|named| table.column_names().all(|column| named.iter().any(|it| it.matches(column))));
    for (is_met, key, hint) in [
        (!rule.window.is_zero(), "undo-window", "say for how long a write can be undone, such as `undo-window: 7d`"),
        (
            is_logged || table.guards.token.is_some(),
            "concurrency-token",
            "name a column that each update advances, such as a new `version integer NOT NULL DEFAULT 1`",
        ),
        (
            is_logged || records(Op::Update) && records(Op::Delete) && tracks_all,
            "history",
            "write `history: enabled`, since it must record updates and deletes, over all columns",
        ),
    ] {
        if !is_met {
            problems.error(span, format!("`{name}` is deferrable without a fitting `{key}`"), hint);
        }
    }
    Some(rule)
}

impl Table {
    /// Returns the `deferrable` rule, whichever capture the table has.
    pub fn undo_rule(&self) -> Option<&Deferral> {
        self.deferral.as_ref().or(self.log_deferral.as_deref())
    }

    pub(super) fn set_undo_rule(&mut self, rule: Option<Deferral>) {
        if self.log_capture.is_some() {
            self.log_deferral = rule.map(Arc::new);
        } else {
            self.deferral = rule;
        }
    }

    /// Returns whether the table's change sets or history come from the log, which then has to contain whole rows.
    pub fn is_recorded_from_log(&self) -> bool {
        self.log_deferral.is_some() || self.log_capture.is_some() && self.history.is_some()
    }

    /// Returns whether a row image contains every column, and a primary key that identifies the row.
    pub fn has_full_images(&self) -> bool {
        !self.key.is_empty()
            && !self.is_inaccessible
            && !self.has_unlisted_columns
            && self.columns.iter().all(|column| column.is_readable)
    }
}

/// A foreign key action whose changes no change set from the log records, because its child table is not deferrable.
pub struct UnrecordedCascade {
    pub child: String,
    pub follows_deletes: bool,
    /// The columns of the parent whose update fires the action.
    pub follows_columns: Vec<String>,
}

impl Model {
    pub fn unrecorded_cascades(&self, parent: &Table) -> Vec<UnrecordedCascade> {
        let names = |columns: &[usize]| Vec::from_iter(parent.columns_at(columns).iter().map(|it| it.name.clone()));
        let fks = parent.children.iter().map(|&id| &self.foreign_keys[id]);
        let mut found =
            Vec::from_iter(fks.filter(|fk| self.tables[fk.child].log_deferral.is_none()).map(|fk| UnrecordedCascade {
                child: self.tables[fk.child].aggregate.clone(),
                follows_deletes: fk.on_delete != KeyAction::Restrict,
                follows_columns: if fk.on_update == KeyAction::Restrict { Vec::new() } else { names(&fk.referenced) },
            }));
        if let Some(UnseenCascade::To(child)) = &parent.unseen_cascade {
            let unique = parent.columns.iter().filter(|it| it.is_in_unique_key).map(|it| it.name.clone());
            let follows_columns = unique.chain(names(&parent.key)).collect();
            found.push(UnrecordedCascade { child: child.clone(), follows_deletes: true, follows_columns });
        }
        found.retain(|it| it.follows_deletes || !it.follows_columns.is_empty());
        found
    }

    /// Returns the name under which the keys of the table with this current or former name are hashed.
    pub fn hash_name_of<'a>(&'a self, aggregate: &'a str) -> &'a str {
        self.table_by_any_name(aggregate).map_or(aggregate, Table::hash_name)
    }
}

/// Sets `is_reversible` on the deferrable tables, and on all that their writes reach through cascades or inheritance.
/// Errors found here deny no table after a schema change, because each write that reaches such a row fails anyway.
pub(super) fn mark_reversible(tables: &mut [Table], fks: &[ForeignKey], problems: &mut Problems) {
    let deferrable =
        |table: &Table| Some((table.id, table.guards.soft_delete.is_none(), table.deferral.as_ref()?.span?));
    let mut pending: Vec<_> = tables.iter().filter_map(deferrable).collect();
    let mut seen = HashSet::new();
    while let Some((id, can_delete, span)) = pending.pop() {
        if !seen.insert((id, can_delete)) {
            continue;
        }
        let table = &mut tables[id];
        if table.log_deferral.is_some() {
            let message = format!(
                "deferrable writes through the API cascade to `{}`, whose change sets come from the log",
                table.aggregate
            );
            let hint = "one change set cannot span both: give these tables the same `capture`";
            problems.scoped(|| ErrorScope::Tables(Vec::new()), |problems| problems.error(span, message, hint));
        }
        table.is_reversible = true;
        problems
            .scoped(|| ErrorScope::Tables(Vec::new()), |problems| check_reversible(table, can_delete, span, problems));
        for fk in table.children.iter().map(|&fk| &fks[fk]) {
            if [fk.on_delete, fk.on_update] != [KeyAction::Restrict; 2] {
                pending.push((fk.child, can_delete && fk.on_delete == KeyAction::Cascade, span));
            }
        }
        if table.deferral.is_some() {
            pending.extend(table.descendants.iter().map(|&descendant| (descendant, can_delete, span)));
        }
    }
}

/// `can_delete` is true if a change set can delete rows of the table, which an undo must then insert again.
fn check_reversible(table: &Table, can_delete: bool, span: Span, problems: &mut Problems) {
    let name = &table.aggregate;
    if !table.has_full_images() {
        let hint = "that table needs a primary key, and the role must be able to read all of its columns";
        problems.error(span, format!("an undo could have to restore rows of `{name}`, and cannot"), hint);
    } else if let Some(fix) = table.refuses_inserts.filter(|_| can_delete) {
        problems.error(span, format!("an undo could have to insert rows into `{name}`, and cannot"), fix);
    }
    match &table.unseen_cascade {
        Some(UnseenCascade::To(child)) => problems.error(
            span,
            format!("writes to `{name}` cascade to `{child}`, which an undo could not see"),
            "grant the role SELECT, INSERT, UPDATE and DELETE on it, and name its schema in a rule",
        ),
        Some(UnseenCascade::Possible(hint)) => {
            problems.warn(span, format!("an undo could cascade from `{name}` to tables that it cannot see"), *hint);
        }
        None => {}
    }
}
