//! Which actions and columns a caller is allowed. A table's history answers to that table's policy.

use super::{Caller, Context};
use crate::error::{Error, Result};
use crate::model::system_tables::HistoryColumn;
use crate::model::{Policy, Table};
use crate::rules::{Permission, Stamp};

const ADMIN: &str = "admin";

impl Caller {
    /// The table's policy, unless it has none or the caller passes all of them.
    pub(super) fn policy<'a>(&self, table: &'a Table) -> Option<&'a Policy> {
        table.guards.policy.as_ref().filter(|_| !self.has_role(ADMIN))
    }

    pub fn passes_policies(&self) -> bool {
        self.has_role(ADMIN)
    }

    /// The same user and tenant, for writes whose policies have been checked already.
    pub fn passing_policies(&self) -> Self {
        Self { roles: vec![ADMIN.to_owned()], ..self.clone() }
    }

    pub fn may(&self, table: &Table, permission: Permission) -> Result<()> {
        table.check_not_denied()?;
        let allows = |(allowed, role): &(_, Option<String>)| {
            *allowed == permission && role.as_deref().is_none_or(|role| self.has_role(role))
        };
        match self.policy(table).is_none_or(|policy| policy.actions.iter().any(allows)) {
            true => Ok(()),
            false => Err(Error::denied(format!(
                "the policy of `{}` does not let the caller {}",
                table.aggregate,
                permission.as_str()
            ))),
        }
    }

    pub(super) fn is_read_denied(&self, table: &Table, column: usize) -> bool {
        self.policy(table)
            .is_some_and(|policy| policy.read_deny.contains(&column) && self.is_among(&policy.read_deny_roles))
    }

    pub fn may_read_column(&self, table: &Table, column: usize) -> Result<()> {
        if self.is_read_denied(table, column) { Err(column_denied(table, column, "read")) } else { Ok(()) }
    }

    pub fn may_write_column(&self, table: &Table, column: usize) -> Result<()> {
        let is_denied = self.policy(table).is_some_and(|policy| policy.write_deny.contains(&column));
        if is_denied { Err(column_denied(table, column, "write")) } else { Ok(()) }
    }

    /// Who wrote a row is as secret as the columns that record it.
    pub fn may_know_writers(&self, table: &Table) -> Result<()> {
        if table.hides_writers() {
            return Err(Error::denied(format!("the writers of `{}` are hidden", table.aggregate)));
        }
        let mut naming = table.guards.stamps.iter().filter(|(_, stamp)| matches!(stamp, Stamp::User(_)));
        naming.try_for_each(|(&column, _)| self.may_read_column(table, column))
    }

    /// Whether the caller could read the column's true value, so that comparing with it tells nothing new.
    pub fn knows(&self, table: &Table, column: usize) -> bool {
        self.may(table, Permission::Read).is_ok()
            && !self.is_read_denied(table, column)
            && table.guards.encrypted.get(&column).is_none_or(|encrypted| self.unmasks(encrypted))
    }
}

impl Context<'_> {
    pub fn may_read(&self, table: &Table) -> Result<()> {
        let Some(subject) = self.model.subject_of(table) else { return self.caller.may(table, Permission::Read) };
        // Every entry names its row.
        subject.key.iter().try_for_each(|&column| self.caller.may_read_column(subject, column))?;
        self.caller.may(subject, Permission::Read)
    }

    pub(super) fn may_read_column(&self, table: &Table, column: usize) -> Result<()> {
        match self.model.subject_of(table).filter(|_| column == HistoryColumn::Actor as usize) {
            Some(subject) => self.caller.may_know_writers(subject),
            None => self.caller.may_read_column(table, column),
        }
    }

    /// For filtering and sorting, which give a value away as surely as selecting it.
    pub fn may_compare(&self, table: &Table, column: usize) -> Result<()> {
        self.may_read_column(table, column)?;
        let holds_hidden_key = |subject: &Table| {
            subject.visible_key().len() < subject.key.len() && column == HistoryColumn::EntityId as usize
        };
        match table.is_comparable(column) && !self.model.subject_of(table).is_some_and(holds_hidden_key) {
            true => Ok(()),
            false => Err(Error::bad_input(format!("`{}` cannot be filtered or sorted by", table.columns[column].name))),
        }
    }
}

fn column_denied(table: &Table, column: usize, verb: &str) -> Error {
    Error::denied(format!(
        "the policy of `{}` does not let the caller {verb} `{}`",
        table.aggregate, table.columns[column].name
    ))
}
