//! Builds the history entries for one table's row changes, so that they equal those of the same write through the API.

use std::sync::Arc;

use super::ChangeContext;
use super::recorder::{RecordedTable, Row};
use super::rows::is_live;
use crate::event::Op;
use crate::model::{Table, catalog};
use crate::value::{self, Equality, Value, json};

pub struct HistoryRecorder {
    /// The table that stores the entries.
    pub table: Arc<catalog::Table>,
    ops: Vec<Op>,
    /// As in `HistoryRule`, as positions in the relation.
    tracked: Vec<usize>,
    image_columns: Vec<usize>,
    tenant: Option<(usize, Equality)>,
    soft_delete: Option<usize>,
}

impl HistoryRecorder {
    pub fn new(logged: &Table, known: &Table) -> Option<Self> {
        let rule = known.history.as_ref()?;
        let in_relation = |columns: &[usize]| {
            let is_listed = |at: &usize| {
                let known_at = known.column_position(&logged.columns[*at].name);
                known_at.map_or(columns.len() == known.columns.len(), |at| columns.contains(&at))
            };
            logged.all_columns.iter().copied().filter(is_listed).collect()
        };
        Some(Self {
            table: Arc::new(rule.table.clone()),
            ops: rule.ops.clone(),
            tracked: in_relation(&rule.tracked),
            image_columns: in_relation(&rule.image_columns),
            tenant: logged.tenant.zip(logged.tenant_equality()),
            soft_delete: logged.guards.soft_delete,
        })
    }

    fn tenant_of(&self, row: Row) -> Option<String> {
        let (column, equality) = self.tenant?;
        Some(equality.canonical(&json::scalar_text(row.json(column)?)?).into_owned())
    }

    /// Returns rows with the columns of `HistoryColumn::WRITTEN`. A row that changes its key or its tenant gets a
    /// delete and an insert, so that no tenant sees another's values.
    pub fn entries(
        &self,
        table: &RecordedTable,
        op: Op,
        (before, after): (Option<Row>, Option<Row>),
        context: &ChangeContext,
    ) -> Result<Vec<value::Row>, String> {
        let existed = op != Op::Insert && before.is_none_or(|row| is_live(self.soft_delete, row));
        let has_moved = before.zip(after).is_some_and(|(old, new)| {
            table.key.iter().any(|&at| old.differs_from(new, at)) || self.tenant_of(old) != self.tenant_of(new)
        });
        let changes = match (existed, after.filter(|row| is_live(self.soft_delete, *row))) {
            (true, Some(_)) if has_moved => vec![(Op::Delete, before, None), (Op::Insert, None, after)],
            (true, Some(_)) => vec![(Op::Update, before, after)],
            (true, None) => vec![(Op::Delete, before.or(after), None)],
            (false, Some(_)) => vec![(Op::Insert, None, after)],
            (false, None) => Vec::new(),
        };
        let mut entries = Vec::new();
        for (op, before, after) in changes.into_iter().filter(|(op, ..)| self.ops.contains(op)) {
            let has_changed = |&&at: &&usize| before.zip(after).is_none_or(|(old, new)| old.differs_from(new, at));
            let changed = Vec::from_iter(self.tracked.iter().filter(has_changed).map(|&at| &*table.columns[at].name));
            let Some(row) = after.or(before).filter(|_| !changed.is_empty()) else { continue };
            let image = |row: Option<Row>, columns: &[usize]| {
                let text = row.map(|row| table.to_json(row, columns.iter().copied())).transpose()?;
                Ok::<_, String>(text.map_or(Value::Null, |text| Value::Json(without_nul(text).into())))
            };
            entries.push(vec![
                Value::text(&*table.name),
                image(Some(row), &table.key)?,
                Value::text(op.as_str()),
                Value::optional_text(context.writer.as_ref().and_then(|it| it.actor.as_deref())),
                Value::optional_text(context.time.as_deref()),
                image(before, &self.image_columns)?,
                image(after, &self.image_columns)?,
                Value::Json(serde_json::Value::from(changed).to_string().into()),
                Value::optional_text(self.tenant_of(row)),
            ]);
        }
        Ok(entries)
    }
}

/// A `json` column can contain `\u0000`, but the history's `jsonb` cannot, and an entry that fails stops the capture.
fn without_nul(json: String) -> String {
    if !json.contains(r"\u0000") {
        return json;
    }
    Vec::from_iter(json.split(r"\\").map(|part| part.replace(r"\u0000", r"\ufffd"))).join(r"\\")
}
