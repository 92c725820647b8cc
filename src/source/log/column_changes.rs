//! Detects schema changes that alter the values of existing rows, such as a new column with a default or a type change.
//! The log contains no row changes for these, so the table is resynced (sent again in full).

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::protocol::Relation;
use super::stream_position::StreamPosition;
use crate::event::{Op, Position, stable_hash};
use crate::model::Table;
use crate::model::catalog::Column;
use crate::problem::without_controls;
use crate::source::CaptureSettings;

/// A table's columns in the last model. Stored in the checkpoint.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct KnownColumns {
    by_name: BTreeMap<String, KnownColumn>,
    /// The columns of the events' key.
    key: Vec<String>,
    /// The table's object id and storage file, as in `Table`.
    object_id: Option<i64>,
    file: Option<i64>,
    /// The columns that have appeared in the log but not yet in any model.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    only_logged: BTreeSet<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct KnownColumn {
    /// A hash of the column's number and type. 0 if the log has shown a change that no model reflects yet.
    definition: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<i64>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    labels: BTreeSet<i64>,
}

impl KnownColumn {
    fn new(column: &Column) -> Self {
        let Column { number, sql_type, size, fraction_digits, .. } = column;
        let definition = serde_json::json!([number, sql_type, size, fraction_digits]).to_string();
        let labels = column.labels.iter().flatten().map(|label| stable_hash([label.as_str()])).collect();
        Self { definition: stable_hash([definition.as_str()]), version: column.version, labels }
    }
}

impl KnownColumns {
    fn new(table: &Table) -> Self {
        let key = table.events.iter().flat_map(|rule| &rule.key);
        Self {
            by_name: table.columns.iter().map(|column| (column.name.clone(), KnownColumn::new(column))).collect(),
            key: key.map(|&column| table.columns[column].name.clone()).collect(),
            object_id: table.object_id,
            file: table.relfilenode,
            only_logged: BTreeSet::new(),
        }
    }

    /// Returns whether the column's values may differ `now` from those that were sent.
    fn has_changed(&self, column: &Column, now: &Self) -> bool {
        let present = &now.by_name[&column.name];
        let is_rewritten = self.file != now.file;
        let Some(earlier) = self.by_name.get(&column.name) else {
            // Only PostgreSQL reports renames, so any new column may be a missing one under a new name.
            let may_be_renamed =
                self.by_name.keys().chain(&self.only_logged).any(|name| !now.by_name.contains_key(name));
            let has_values = !column.is_nullable || column.has_default || column.initial_sql.is_some();
            return may_be_renamed || has_values || is_rewritten;
        };
        // Column versions of different tables are not comparable. The watcher resyncs a table that was swapped.
        let is_same_table = self.object_id == now.object_id;
        earlier.definition != present.definition
            || !earlier.labels.is_subset(&present.labels)
            || is_same_table && is_rewritten && earlier.version.is_some() && earlier.version != present.version
    }
}

fn sent_columns(table: &Table) -> impl Iterator<Item = &Column> {
    let fields = table.events.iter().filter_map(|rule| rule.fixed_fields(Op::Insert)).flatten();
    fields.map(|field| &table.columns[field.column])
}

impl StreamPosition {
    /// Resyncs each table whose key or sent columns have changed since the last model.
    pub fn check_columns(&mut self, settings: &CaptureSettings) {
        for table in settings.model.logged_tables() {
            let Some(record) = self.checkpoint.record_mut(&table.aggregate) else { continue };
            let earlier = std::mem::replace(&mut record.columns, KnownColumns::new(table));
            let now = &mut record.columns;
            if !earlier.by_name.is_empty()
                && (earlier.key != now.key || sent_columns(table).any(|column| earlier.has_changed(column, now)))
            {
                self.resync_altered(table, settings);
            } else {
                // Keep these columns, since this model may have been loaded before the log showed them.
                now.only_logged = earlier.only_logged.into_iter().filter(|it| !now.by_name.contains_key(it)).collect();
            }
        }
    }

    /// Detects a column that was added, written and renamed between two models. To the second model it looks new and
    /// empty, but its values were sent under a name that only the log shows. A binlog needs no such check, because it
    /// contains the rename statement.
    pub fn check_logged_columns(&mut self, relation: &Relation, at: Position, settings: &CaptureSettings) {
        let Relation { table: logged, current, .. } = relation;
        let Some(table) = settings.model.table_named(&logged.full_name()) else { return };
        let history = self.checkpoint.tables.get(&table.aggregate).map(|record| &record.rename_history);
        let Some(history) = history.filter(|history| history.is_same_object(logged)) else { return };
        let unknown = Vec::from_iter(logged.column_names().filter(|name| !history.has_had_column(name)));
        if unknown.is_empty() || !self.admits(&table.aggregate, at) {
            return;
        }
        let is_model_outdated =
            current.iter().flat_map(|it| it.column_names()).any(|it| table.column_named(it).is_none());
        if is_model_outdated && let Some(record) = self.checkpoint.record_mut(&table.aggregate) {
            record.columns.only_logged.extend(unknown.into_iter().map(str::to_owned));
        } else if sent_columns(table).any(|column| logged.column_named(&column.name).is_none()) {
            self.resync_altered(table, settings);
        }
    }

    /// Handles a logged statement that may have changed a column's values, even if the catalog does not show that.
    pub fn handle_altered_column(&mut self, table: &str, column: &str, settings: &CaptureSettings) {
        let Some(table) = settings.model.table_named(table) else { return };
        let has_name = |it: &Column| it.name.eq_ignore_ascii_case(column);
        if sent_columns(table).any(has_name) {
            self.resync_altered(table, settings);
        } else if !table.columns.iter().any(has_name)
            && let Some(record) = self.checkpoint.record_mut(&table.aggregate)
        {
            record.columns.by_name.insert(column.to_owned(), KnownColumn::default());
        }
    }

    fn resync_altered(&mut self, table: &Table, settings: &CaptureSettings) {
        if settings.config.log.initial_snapshot
            && table.relay.is_none()
            && !self.is_covered_by_snapshot(&table.aggregate)
        {
            let name = without_controls(&table.aggregate);
            tracing::info!(table = name, "its columns have changed, so the table is read again");
            self.restart_as_resync(&table.aggregate);
        }
    }
}
