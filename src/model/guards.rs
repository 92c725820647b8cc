//! Builds and validates a table's guards: its access policy, and the columns that Afterword fills, freezes or encrypts.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::catalog::{Catalog, Table, ValueUse};
use super::names;
use crate::error::Result;
use crate::problem::{Problems, Span, Spanned, suggest};
use crate::rules::{AuditValue, Guard, Mask, Name, Permission};
use crate::value::cipher::Keyring;
use crate::value::{Equality, Kind, Value};

#[derive(Default)]
pub struct Guards {
    pub policy: Option<Policy>,
    pub soft_delete: Option<usize>,
    /// The columns that Afterword fills with the time or the user, including the soft-delete columns.
    pub stamps: BTreeMap<usize, AuditValue>,
    /// The columns that cannot be written after the insert.
    pub frozen: Vec<usize>,
    pub token: Option<usize>,
    pub encrypted: BTreeMap<usize, Encrypted>,
}

#[derive(Default)]
pub struct Policy {
    pub actions: Vec<(Permission, Option<String>)>,
    pub read_deny: Vec<usize>,
    pub write_deny: Vec<usize>,
    pub row_scope: Option<(usize, String)>,
    /// The roles that `read_deny` applies to. Empty means everyone, as it does in `row_scope_roles`.
    pub read_deny_roles: Vec<String>,
    pub row_scope_roles: Vec<String>,
}

#[derive(Clone)]
pub struct Encrypted {
    pub keys: Arc<Keyring>,
    pub mask: Mask,
    pub unmask_role: Option<String>,
    is_padded: bool,
}

impl Encrypted {
    /// Returns the plaintext of a stored value. A value from before the `encrypt` rule may be plaintext already.
    pub fn open(&self, stored: &str) -> Result<String> {
        self.keys.open(self.unpadded(stored))
    }

    /// Encrypts a value stored before the `encrypt` rule. Trims `char(n)` padding, or the ciphertext would not fit.
    pub fn seal_stored(&self, stored: &str) -> Result<String> {
        self.keys.seal(self.unpadded(stored))
    }

    fn unpadded<'a>(&self, stored: &'a str) -> &'a str {
        if self.is_padded { stored.trim_end_matches(' ') } else { stored }
    }
}

/// A declared guard that no later rule overrides, with its column if it is set on one.
pub type DeclaredGuard<'a> = (Option<usize>, Spanned<&'a Guard>);

impl Guards {
    /// Returns whether an undo sets the column to a new value instead of restoring the old one.
    pub fn advances_on_undo(&self, column: usize) -> bool {
        self.token == Some(column)
            || self.stamps.get(&column).is_some_and(|stamp| stamp.operation() == Permission::Update)
    }

    pub fn is_soft_deleted(&self, row: &[Value]) -> bool {
        self.soft_delete.is_some_and(|column| !matches!(row[column], Value::Null | Value::Bool(false) | Value::Int(0)))
    }
}

pub struct Builder<'a> {
    pub catalog: &'a Catalog,
    pub table: &'a Table,
    pub tenant: Option<usize>,
    pub hidden_columns: &'a [bool],
    pub keyrings: &'a [Arc<Keyring>],
    pub problems: &'a mut Problems,
}

impl Builder<'_> {
    pub fn build(mut self, declared: &[DeclaredGuard]) -> Guards {
        let mut guards = Guards::default();
        for (column, Spanned { value: guard, span }) in declared {
            match (guard, *column) {
                (Guard::SoftDelete(name), _) => {
                    guards.soft_delete = self.column(name);
                    if let Some(column) = guards.soft_delete {
                        self.add_stamp(&mut guards, column, AuditValue::Time(Permission::Delete), *span);
                    }
                }
                (Guard::SoftDeleteBy(name), _) => {
                    if let Some(column) = self.column(name) {
                        self.add_stamp(&mut guards, column, AuditValue::User(Permission::Delete), *span);
                    }
                    if !declared.iter().any(|(_, other)| matches!(other.value, Guard::SoftDelete(_))) {
                        let hint = "name the column for the time too";
                        self.problems.error(*span, "`soft-delete-by` needs `soft-delete`", hint);
                    }
                }
                (Guard::Populate(stamp), Some(column)) => self.add_stamp(&mut guards, column, *stamp, *span),
                (Guard::Immutable, Some(column)) => guards.frozen.push(column),
                (Guard::ConcurrencyToken(name), _) => {
                    guards.token = self.column(name).filter(|&column| self.can_be_token(column, name.span))
                }
                _ => self.add_to_policy(&mut guards.policy, guard),
            }
        }
        // Callers cannot write a stamped column anyway, and a token's next value takes precedence over a stamp.
        guards.frozen.retain(|column| !guards.stamps.contains_key(column) && guards.token != Some(*column));
        guards.stamps.retain(|column, _| guards.token != Some(*column));
        for column in 0..self.table.columns.len() {
            let of_column: Vec<_> =
                declared.iter().filter(|(on, _)| *on == Some(column)).map(|(_, guard)| guard).collect();
            let encrypted = self.encrypted(&guards, column, &of_column);
            guards.encrypted.extend(encrypted.map(|it| (column, it)));
        }
        if guards.policy.as_ref().is_some_and(|policy| policy.actions.is_empty())
            && let Some((_, first)) = declared.iter().find(|(column, _)| column.is_none())
        {
            let message = format!(
                "`{}` has a policy without `policy-actions`, so only `admin` can use it",
                self.table.full_name()
            );
            let hint = "list what is allowed: `policy-actions: read, create, update, delete`";
            self.problems.warn(first.span, message, hint);
        }
        guards
    }

    fn column(&mut self, name: &Name) -> Option<usize> {
        names::column(self.table, name, self.problems)
    }

    fn columns(&mut self, names: &[Name]) -> Vec<usize> {
        names.iter().filter_map(|name| self.column(name)).collect()
    }

    /// Reports the hint of the first objection whose condition is true. Returns whether there was none.
    fn validate(&mut self, column: usize, span: Span, purpose: &str, objections: &[(bool, &str)]) -> bool {
        let objection = objections.iter().find(|(applies, _)| *applies);
        if let Some((_, hint)) = objection {
            let message =
                format!("`{}` of `{}` cannot be {purpose}", self.table.columns[column].name, self.table.full_name());
            self.problems.error(span, message, *hint);
        }
        objection.is_none()
    }

    /// Returns the objection to a column that Afterword must not overwrite.
    fn reserved_objection(&self, column: usize) -> (bool, &'static str) {
        let is_reserved =
            !self.table.columns[column].is_writable || self.table.key.contains(&column) || self.tenant == Some(column);
        (is_reserved && !self.table.is_view, "it is generated, or holds the key or the tenant: choose another column")
    }

    fn add_to_policy(&mut self, policy: &mut Option<Policy>, guard: &Guard) {
        match guard {
            Guard::Actions(actions) => policy.get_or_insert_default().actions.clone_from(actions),
            Guard::ReadDeny(names) => policy.get_or_insert_default().read_deny = self.columns(names),
            Guard::WriteDeny(names) => policy.get_or_insert_default().write_deny = self.columns(names),
            Guard::RowScope(name, claim) => {
                policy.get_or_insert_default().row_scope = self.column(name).map(|it| (it, claim.clone()))
            }
            Guard::ReadDenyRoles(roles) => policy.get_or_insert_default().read_deny_roles.clone_from(roles),
            Guard::RowScopeRoles(roles) => policy.get_or_insert_default().row_scope_roles.clone_from(roles),
            _ => {}
        }
    }

    fn add_stamp(&mut self, guards: &mut Guards, column: usize, stamp: AuditValue, span: Span) {
        let raw = &self.table.columns[column];
        let is_number_or_text = raw.kind.is_integer() || matches!(raw.kind, Kind::Text | Kind::Untyped);
        let is_flag = guards.soft_delete == Some(column) && (raw.kind == Kind::Bool || raw.kind.is_integer());
        let wrong_type = match stamp {
            AuditValue::Time(_) => (
                !(is_number_or_text || is_flag || matches!(raw.kind, Kind::Timestamp | Kind::TimestampTz | Kind::Date)),
                "a time goes in a timestamp, a date, a text or an integer",
            ),
            AuditValue::User(_) => {
                (!(is_number_or_text || raw.kind == Kind::Other), "a user goes in a text, a uuid or an integer")
            }
        };
        let objections = [
            self.reserved_objection(column),
            wrong_type,
            (
                guards.soft_delete == Some(column) && !is_flag && !raw.is_nullable,
                "it must allow NULL, which marks a live row",
            ),
            (
                guards.stamps.get(&column).is_some_and(|other| *other != stamp),
                "another rule fills it with something else",
            ),
        ];
        if self.validate(column, span, "filled in", &objections) {
            guards.stamps.insert(column, stamp);
        }
    }

    fn can_be_token(&mut self, column: usize, span: Span) -> bool {
        let kind = &self.table.columns[column].kind;
        let objections = [
            self.reserved_objection(column),
            (
                !kind.is_integer() && !matches!(kind, Kind::Decimal | Kind::Timestamp | Kind::TimestampTz),
                "use an integer or a timestamp",
            ),
            (self.table.columns[column].sql_type == "smalldatetime", "it keeps only minutes: use `datetime2`"),
            (self.hidden_columns[column], "callers have to read it: make it visible"),
        ];
        self.validate(column, span, "a concurrency token", &objections)
    }

    fn encrypted(&mut self, guards: &Guards, column: usize, declared: &[&Spanned<&Guard>]) -> Option<Encrypted> {
        let mut encrypt = None;
        let mut key_ref = None;
        let mut mask = Mask::Redact;
        let mut unmask_role = None;
        let mut last = None;
        for Spanned { value: guard, span } in declared {
            match guard {
                Guard::Encrypt => encrypt = Some(*span),
                Guard::KeyRef(name) => key_ref = Some(name),
                Guard::Mask(chosen) => mask = *chosen,
                Guard::UnmaskRole(role) => unmask_role = Some(role.clone()),
                _ => continue,
            }
            last = Some(*span);
        }
        let table = self.table;
        let references_column = |other: &Table| {
            let keys = other.foreign_keys.iter();
            keys.filter(|key| std::ptr::eq(&self.catalog.tables[key.parent], table))
                .any(|key| key.referenced.contains(&column))
        };
        let needs_plaintext = table.foreign_keys.iter().any(|key| key.columns.contains(&column))
            || last.is_some() && self.catalog.tables.iter().any(references_column)
            || guards.stamps.contains_key(&column)
            || guards.policy.iter().filter_map(|policy| policy.row_scope.as_ref()).any(|(scoped, _)| *scoped == column);
        let value_use = table.columns[column].value_use.filter(|_| !table.is_view);
        let objections = [
            (encrypt.is_none(), "`key-ref`, `mask` and `unmask-role` go with `encrypt: aes-256-gcm`"),
            (key_ref.is_none(), "add `key-ref`, with a name from [encryption.keys]"),
            self.reserved_objection(column),
            (table.columns[column].kind != Kind::Text, "ciphertext needs a text column"),
            (needs_plaintext, "a foreign key, a row scope, `populate` or `soft-delete` needs it in the clear"),
            (
                value_use == Some(ValueUse::Unique),
                "a unique or exclusion constraint cannot compare ciphertext: drop it",
            ),
            (value_use == Some(ValueUse::Default), "its default would be stored in the clear: drop the default"),
            (value_use == Some(ValueUse::Generated), "a generated column would be computed from ciphertext: drop that"),
        ];
        let key_ref = self.validate(column, encrypt.or(last)?, "encrypted", &objections).then_some(key_ref)??;
        let Some(keys) = self.keyrings.iter().find(|keys| keys.name().eq_ignore_ascii_case(&key_ref.value)) else {
            let hint = suggest(&key_ref.value, self.keyrings.iter().map(|keys| keys.name()));
            self.problems.error(key_ref.span, format!("[encryption.keys] has no `{}`", key_ref.value), hint);
            return None;
        };
        let is_padded = table.columns[column].equality == Equality::Padded;
        Some(Encrypted { keys: keys.clone(), mask, unmask_role, is_padded })
    }
}
