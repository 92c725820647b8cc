//! Builds and validates the `deferrable` rule: which tables' writes can be undone, and on what terms.

use std::collections::HashSet;
use std::time::Duration;

use super::catalog::{KeyAction, UnseenCascade};
use super::settings::Settings;
use super::{ForeignKey, Table};
use crate::event::Op;
use crate::problem::{ErrorScope, Problems, Span};
use crate::rules::{Hold, OnConflict, UndoSetting};

pub struct Deferral {
    pub window: Duration,
    pub hold: Hold,
    pub approver_role: Option<String>,
    pub self_approve: bool,
    pub stacks: bool,
    pub on_conflict: OnConflict,
    span: Span,
}

pub(super) fn rule(table: &Table, settings: &Settings, problems: &mut Problems) -> Option<Deferral> {
    let last = settings.deferring.last()?.span;
    let mut rule = Deferral {
        window: Duration::ZERO,
        hold: Hold::None,
        approver_role: None,
        self_approve: true,
        stacks: false,
        on_conflict: OnConflict::Skip,
        span: last,
    };
    let mut enabled = None;
    let mut held = None;
    for setting in &settings.deferring {
        match setting.value {
            UndoSetting::Enabled => enabled = Some(setting.span),
            UndoSetting::Window(window) => rule.window = *window,
            UndoSetting::Hold(hold) => {
                rule.hold = *hold;
                held = Some(setting.span);
            }
            UndoSetting::ApproverRole(role) => rule.approver_role = Some(role.clone()),
            UndoSetting::SelfApprove(is_allowed) => rule.self_approve = *is_allowed,
            UndoSetting::Stack => rule.stacks = true,
            UndoSetting::Conflicts(choice) => rule.on_conflict = *choice,
        }
    }
    let name = &table.aggregate;
    if let Some(span) = held {
        if enabled.is_none() {
            problems.error(span, format!("`{name}` holds events and is not deferrable"), "add `deferrable: enabled`");
        }
        if rule.hold == Hold::UntilApproved && rule.approver_role.is_none() {
            let message = format!("`{name}` waits for approval and has no `approver-role`");
            problems.error(span, message, "name the role that decides");
        }
        if settings.logged.is_some() {
            let hint = "the log has a change as soon as it commits: use `capture: api`, or drop `hold-events`";
            problems.error(span, format!("`{name}` holds events and is captured from the log"), hint);
        }
        if table.events.is_none() {
            problems.warn(span, format!("`{name}` holds events and emits none"), "add `emit-events`");
        }
    }
    rule.span = enabled?;
    let records = |op| settings.history.as_ref().is_some_and(|ops| ops.value.contains(&op));
    let tracks_all = settings
        .history_columns
        .is_none_or(|named| table.column_names().all(|column| named.iter().any(|it| it.matches(column))));
    for (is_met, key, hint) in [
        (!rule.window.is_zero(), "undo-window", "say for how long a write can be undone, such as `undo-window: 7d`"),
        (
            table.guards.token.is_some(),
            "concurrency-token",
            "name a column that each update advances, such as a new `version integer NOT NULL DEFAULT 1`",
        ),
        (
            records(Op::Update) && records(Op::Delete) && tracks_all,
            "history",
            "write `history: enabled`, since it must record updates and deletes, over all columns",
        ),
    ] {
        if !is_met {
            problems.error(rule.span, format!("`{name}` is deferrable without a fitting `{key}`"), hint);
        }
    }
    Some(rule)
}

impl Table {
    /// Returns whether a row image contains every column, and a primary key that identifies the row.
    pub fn has_full_images(&self) -> bool {
        !self.key.is_empty()
            && !self.is_inaccessible
            && !self.has_unlisted_columns
            && self.columns.iter().all(|column| column.is_readable)
    }
}

/// Sets `is_reversible` on the deferrable tables, and on all that their writes reach through cascades or inheritance.
/// Errors found here deny no table after a schema change, because each write that reaches such a row fails anyway.
pub(super) fn mark_reversible(tables: &mut [Table], fks: &[ForeignKey], problems: &mut Problems) {
    let deferrable =
        |table: &Table| Some((table.id, table.guards.soft_delete.is_none(), table.deferral.as_ref()?.span));
    let mut pending: Vec<_> = tables.iter().filter_map(deferrable).collect();
    let mut seen = HashSet::new();
    while let Some((id, can_delete, span)) = pending.pop() {
        if !seen.insert((id, can_delete)) {
            continue;
        }
        let table = &mut tables[id];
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
