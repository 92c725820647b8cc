//! Checks a table's policy: which actions and columns a caller may use. The policy also covers the table's history.

use super::{Caller, Context};
use crate::error::{Error, Result};
use crate::model::system_tables::HistoryColumn;
use crate::model::{Policy, Table};
use crate::rules::{AuditValue, Permission};

const ADMIN: &str = "admin";

impl Caller {
    /// Returns the table's policy, or `None` if it has none or the caller bypasses policies.
    pub(super) fn policy<'a>(&self, table: &'a Table) -> Option<&'a Policy> {
        table.guards.policy.as_ref().filter(|_| !self.has_role(ADMIN))
    }

    pub fn bypasses_policies(&self) -> bool {
        self.has_role(ADMIN)
    }

    /// Returns the same user and tenant as an admin, for writes that have already been checked against the policies.
    pub fn with_policy_bypass(&self) -> Self {
        Self { roles: vec![ADMIN.to_owned()], ..self.clone() }
    }

    pub fn may(&self, table: &Table, permission: Permission) -> Result<()> {
        table.check_not_denied()?;
        let allows = |(allowed, role): &(_, Option<String>)| {
            *allowed == permission && role.as_deref().is_none_or(|role| self.has_role(role))
        };
        if self.policy(table).is_none_or(|policy| policy.actions.iter().any(allows)) {
            return Ok(());
        }
        let action = permission.as_str();
        Err(Error::denied(format!("the policy of `{}` does not let the caller {}", table.aggregate, action)))
    }

    pub(super) fn is_read_denied(&self, table: &Table, column: usize) -> bool {
        self.policy(table)
            .is_some_and(|policy| policy.read_deny.contains(&column) && self.is_restricted_by(&policy.read_deny_roles))
    }

    pub fn may_read_column(&self, table: &Table, column: usize) -> Result<()> {
        if self.is_read_denied(table, column) { Err(column_denied(table, column, "read")) } else { Ok(()) }
    }

    pub fn may_write_column(&self, table: &Table, column: usize) -> Result<()> {
        let is_denied = self.policy(table).is_some_and(|policy| policy.write_deny.contains(&column));
        if is_denied { Err(column_denied(table, column, "write")) } else { Ok(()) }
    }

    /// Checks that the caller may see who wrote a row, which takes access to every audit column that records a user.
    pub fn may_know_writers(&self, table: &Table) -> Result<()> {
        if table.hides_writers() {
            return Err(Error::denied(format!("the writers of `{}` are hidden", table.aggregate)));
        }
        let mut user_stamps = table.guards.stamps.iter().filter(|(_, stamp)| matches!(stamp, AuditValue::User(_)));
        user_stamps.try_for_each(|(&column, _)| self.may_read_column(table, column))
    }

    /// Returns whether the caller may read the column unmasked, in which case comparing with its value leaks nothing.
    pub fn sees_value(&self, table: &Table, column: usize) -> bool {
        self.may(table, Permission::Read).is_ok()
            && !self.is_read_denied(table, column)
            && table.guards.encrypted.get(&column).is_none_or(|encrypted| self.unmasks(encrypted))
    }
}

impl Context<'_> {
    pub fn may_read(&self, table: &Table) -> Result<()> {
        let Some(subject) = self.model.history_subject(table) else { return self.caller.may(table, Permission::Read) };
        // Every history entry contains its row's key.
        subject.key.iter().try_for_each(|&column| self.caller.may_read_column(subject, column))?;
        self.caller.may(subject, Permission::Read)
    }

    pub(super) fn may_read_column(&self, table: &Table, column: usize) -> Result<()> {
        match self.model.history_subject(table).filter(|_| column == HistoryColumn::Actor as usize) {
            Some(subject) => self.caller.may_know_writers(subject),
            None => self.caller.may_read_column(table, column),
        }
    }

    /// Checks that the caller may filter or sort by the column. Either one can leak a value, just as selecting it does.
    pub fn may_compare(&self, table: &Table, column: usize) -> Result<()> {
        self.may_read_column(table, column)?;
        let has_hidden_key = |subject: &Table| {
            subject.visible_key().len() < subject.key.len() && column == HistoryColumn::EntityId as usize
        };
        if table.is_comparable(column) && !self.model.history_subject(table).is_some_and(has_hidden_key) {
            return Ok(());
        }
        Err(Error::bad_input(format!("`{}` cannot be filtered or sorted by", table.columns[column].name)))
    }
}

fn column_denied(table: &Table, column: usize, verb: &str) -> Error {
    let name = &table.columns[column].name;
    Error::denied(format!("the policy of `{}` does not let the caller {verb} `{}`", table.aggregate, name))
}
