//! Builds a table's `history` rule, and the read-only view through which the API shows the history entries.

use std::time::Duration;

use super::catalog::{self, Catalog};
use super::guards::Guards;
use super::settings::Settings;
use super::system_tables::{HISTORY, HistoryColumn, SystemTables};
use super::{Table, TableId, names};
use crate::event::Op;
use crate::problem::Problems;
use crate::value::Kind;

pub struct HistoryRule {
    pub ops: Vec<Op>,
    /// The columns in which a change produces a history entry.
    pub tracked: Vec<usize>,
    /// The columns in an entry's row images: the tracked ones, the key, and the row scope column, which guards entries.
    pub image_columns: Vec<usize>,
    /// The table that stores the entries, with its columns in the order of `HISTORY`.
    pub table: catalog::Table,
    /// How long entries are kept. `None` is forever.
    pub retention: Option<Duration>,
}

/// Returns `None` if the table keeps no history, or if the rule names no fitting history table.
pub(super) fn rule(
    catalog: &Catalog,
    table: &Table,
    settings: &Settings,
    system_tables: &mut SystemTables,
    problems: &mut Problems,
) -> Option<HistoryRule> {
    let history = settings.history.as_ref()?;
    if table.key.is_empty() {
        let hint = "entries name their row by it: add one, or leave the table out of this rule";
        problems.error(history.span, format!("`{}` keeps history and has no primary key", table.aggregate), hint);
    }
    let tracked = match settings.history_columns {
        Some(names) => names.iter().filter_map(|name| names::column(table, name, problems)).collect(),
        None => table.all_columns.clone(),
    };
    let scope = table.guards.policy.as_ref().and_then(|policy| policy.row_scope.as_ref()).map(|(column, _)| *column);
    let is_imaged = |column: &usize| tracked.contains(column) || table.key.contains(column) || scope == Some(*column);
    let image_columns = table.all_columns.iter().copied().filter(is_imaged).collect();
    let store = system_tables.require_history(catalog, settings.history_table, history.span, problems)?;
    Some(HistoryRule {
        ops: history.value.to_vec(),
        tracked,
        image_columns,
        table: store,
        retention: settings.history_retention,
    })
}

/// Returns the history table as a view. At query time, the caller's guards limit it to the entries of `subject`.
pub(super) fn view(id: TableId, subject: &Table) -> Option<Table> {
    let mut raw = catalog::Table { is_view: true, ..subject.history.as_ref()?.table.clone() };
    for (column, defined) in raw.columns.iter_mut().zip(HISTORY.columns) {
        column.name = defined.name.to_owned();
    }
    for column in HistoryColumn::JSON {
        raw.columns[column as usize].kind = Kind::Json;
    }
    raw.columns[HistoryColumn::ChangedAt as usize].kind = Kind::TimestampTz;
    // Tables can share a history table, so an entry's tenant is shown only if the subject has a tenant filter.
    let mut hidden_columns = vec![false; raw.columns.len()];
    hidden_columns[HistoryColumn::Tenant as usize] = subject.tenant_column().is_none();
    hidden_columns[HistoryColumn::Actor as usize] = subject.hides_writers();
    Some(Table {
        history_of: Some(subject.id),
        is_hidden: subject.is_hidden || !subject.has_usable_key(),
        default_limit: subject.default_limit,
        ..Table::plain(id, &raw, hidden_columns, Guards::default())
    })
}
