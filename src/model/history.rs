//! What a table's history records, and the read-only table through which the API shows it.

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
    /// A change of one of these makes an entry.
    pub tracked: Vec<usize>,
    /// Those, the key, and the row scope's column, by which entries are guarded.
    pub imaged: Vec<usize>,
    /// With its columns in the order of `HISTORY`.
    pub store: catalog::Table,
}

/// `None` too while the store is missing.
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
    let scoped = table.guards.policy.as_ref().and_then(|policy| policy.row_scope.as_ref()).map(|(column, _)| *column);
    let is_imaged = |column: &usize| tracked.contains(column) || table.key.contains(column) || scoped == Some(*column);
    let imaged = table.all_columns.iter().copied().filter(is_imaged).collect();
    let store = system_tables.history(catalog, settings.history_table, history.span, problems)?;
    Some(HistoryRule { ops: history.value.to_vec(), tracked, imaged, store })
}

/// The store as a view, which the caller's guards narrow to the entries of `subject`.
pub(super) fn view(id: TableId, subject: &Table) -> Option<Table> {
    let mut shape = catalog::Table { is_view: true, ..subject.history.as_ref()?.store.clone() };
    for (column, defined) in shape.columns.iter_mut().zip(HISTORY.columns) {
        column.name = defined.name.to_owned();
    }
    for column in HistoryColumn::JSON {
        shape.columns[column as usize].kind = Kind::Json;
    }
    shape.columns[HistoryColumn::ChangedAt as usize].kind = Kind::TimestampTz;
    // A store may be shared, so each entry's tenant is shown only under a tenant filter.
    let mut hidden_columns = vec![false; shape.columns.len()];
    hidden_columns[HistoryColumn::Tenant as usize] = subject.tenant_column().is_none();
    hidden_columns[HistoryColumn::Actor as usize] = subject.hides_writers();
    Some(Table {
        history_of: Some(subject.id),
        is_hidden: subject.is_hidden || !subject.has_usable_key(),
        default_limit: subject.default_limit,
        ..Table::plain(id, &shape, hidden_columns, Guards::default())
    })
}
