//! Builds, buffers and inserts the outbox events and history entries for a transaction's row changes.

use super::image::Cause;
use super::inheritance::project_row;
use super::writer::Writer;
use crate::db::SystemInsert;
use crate::error::{Error, Result};
use crate::event::Op;
use crate::model::system_tables::change_sets::outbox;
use crate::model::system_tables::{HistoryColumn, outbox_written};
use crate::model::{Table, catalog};
use crate::rules::PayloadMode;
use crate::value::cipher::is_ciphertext;
use crate::value::json::{ObjectWriter, write_list, write_string};
use crate::value::{Row, Value, pick};

const BUFFERED_ROWS: usize = 10_000;

/// The rows that are waiting to be inserted into one system table.
pub struct RecordBuffer<'a> {
    table: &'a catalog::Table,
    kind: RecordKind,
    /// Each row with whether it belongs to the open change set.
    rows: Vec<(Row, bool)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RecordKind {
    Event,
    History,
}

/// One row's change as consumers see it. `row` is its latest stored state.
struct Change<'r> {
    op: Op,
    before: Option<&'r Row>,
    row: &'r Row,
}

impl<'r> Change<'r> {
    /// Returns `None` if the row is absent or soft-deleted both before and after, so that consumers see no change.
    fn between(table: &Table, before: Option<&'r Row>, after: Option<&'r Row>) -> Option<Self> {
        let is_live = |row: &&Row| !table.guards.is_soft_deleted(row);
        Some(match (before.filter(is_live), after.filter(is_live)) {
            (None, None) => return None,
            (None, Some(row)) => Self { op: Op::Insert, before: None, row },
            (Some(old), None) => Self { op: Op::Delete, before, row: after.unwrap_or(old) },
            (Some(_), Some(row)) => Self { op: Op::Update, before, row },
        })
    }

    fn has_changed(&self, column: usize) -> bool {
        self.op != Op::Update || self.before.is_none_or(|before| before[column] != self.row[column])
    }
}

impl<'a> Writer<'a> {
    /// Records a row's change as an event, a history entry and a delta, as far as its table's rules ask for each.
    pub fn record(&mut self, table: &'a Table, before: Option<&Row>, after: Option<&Row>) -> Result<()> {
        self.record_as(table, before, after, self.joins_set(table).then_some(Cause::Write))
    }

    /// Like `record`, but the change joins the change set only if it has a `cause`.
    pub(super) fn record_as(
        &mut self,
        table: &'a Table,
        before: Option<&Row>,
        after: Option<&Row>,
        cause: Option<Cause>,
    ) -> Result<()> {
        // Consumers identify a row by its key, so a change of key is recorded as a delete and an insert.
        if before.zip(after).is_some_and(|(old, new)| table.key.iter().any(|&column| old[column] != new[column])) {
            self.record_as(table, before, None, cause)?;
            return self.record_as(table, None, after, cause);
        }
        // An undo records its history later, in `record_undone`, once it has verified the rows.
        if let Some(own) = &self.undoing {
            let is_other = |row: &Row| !own.contains(&(table.id, pick(row, &table.key)));
            self.has_changed_other_rows |= after.or(before).is_some_and(is_other);
            return Ok(());
        }
        self.has_changed_log_set |= table.log_deferral.is_some() && before != after;
        if let Some(known) = self.watch.track(table, before, after, cause.is_some()) {
            self.add_records(table, Some(&known), before, Some(Cause::Trigger))?;
        }
        self.add_records(table, before, after, cause)
    }

    fn add_records(
        &mut self,
        table: &'a Table,
        before: Option<&Row>,
        after: Option<&Row>,
        cause: Option<Cause>,
    ) -> Result<()> {
        if let Some(cause) = cause {
            self.add_delta(table, before, after, cause)?;
        }
        let named = self.named_ancestor(table).unwrap_or(table);
        let [before, after] = [before, after].map(|row| row.map(|row| project_row(named, table, row)));
        let Some(change) = Change::between(named, before.as_deref(), after.as_deref()) else { return Ok(()) };
        self.add_event(named, &change, cause.is_some())?;
        self.add_history(named, &change, cause.is_some())
    }

    /// Adds the history entry for an undone row of `table`. `named` is the table that the original write named.
    pub async fn record_undone(
        &mut self,
        named: &'a Table,
        table: &Table,
        before: Option<&Row>,
        after: Option<&Row>,
    ) -> Result<()> {
        let [before, after] = [before, after].map(|row| row.map(|row| project_row(named, table, row)));
        if let Some(change) = Change::between(named, before.as_deref(), after.as_deref()) {
            self.add_history(named, &change, false)?;
        }
        self.flush_if_many().await
    }

    fn add_event(&mut self, table: &Table, change: &Change, is_in_set: bool) -> Result<()> {
        let Some(rule) = table.emits(change.op) else { return Ok(()) };
        let fields: Vec<_> = match rule.fixed_fields(change.op) {
            Some(fields) => fields.collect(),
            None => rule.fields.iter().filter(|field| field.is_key || change.has_changed(field.column)).collect(),
        };
        let payload = row_json(table, change.row, fields.iter().map(|field| (&*field.name, field.column)))?;
        let tenant = self.context.tenant_of(table, change.row);
        // One tenant must not see the values that a row had while it was another's.
        let previous = change.before.filter(|row| rule.keeps_previous && self.context.tenant_of(table, row) == tenant);
        let old = rule
            .fields
            .iter()
            .filter(|it| change.has_changed(it.column) || rule.mode != PayloadMode::Full && !it.is_key);
        let previous = previous.map(|row| row_json(table, row, old.map(|it| (&*it.name, it.column)))).transpose()?;
        let details = self.context.outbox_details(previous.and_then(Value::into_text));
        let missing = || Error::internal("cannot emit an event: there is no outbox");
        let outbox = self.context.model.outbox.as_ref().ok_or_else(missing)?;
        let mut row = vec![
            Value::text(&*table.aggregate),
            Value::text(change.op.as_str()),
            payload,
            Value::optional_text(tenant),
            details,
        ];
        row.truncate(outbox_written(outbox).len());
        self.buffer(outbox, RecordKind::Event, row, is_in_set);
        Ok(())
    }

    fn add_history(&mut self, table: &'a Table, change: &Change, is_in_set: bool) -> Result<()> {
        let Some(rule) = table.keeps_history(change.op) else { return Ok(()) };
        let changed: Vec<_> = rule.tracked.iter().filter(|&&column| change.has_changed(column)).collect();
        if changed.is_empty() {
            return Ok(());
        }
        let image = |row: Option<&Row>, columns: &[usize]| {
            let named = columns.iter().map(|&column| (&*table.columns[column].name, column));
            row.map_or(Ok(Value::Null), |row| row_json(table, row, named))
        };
        let mut names = String::new();
        write_list(&mut names, changed, |out, &column| write_string(out, &table.columns[column].name));
        let row = vec![
            Value::text(&*table.aggregate),
            image(Some(change.row), &table.key)?,
            Value::text(change.op.as_str()),
            Value::optional_text(self.context.caller.user.as_deref()),
            Value::timestamp(self.context.now),
            image(change.before, &rule.image_columns)?,
            image((change.op != Op::Delete).then_some(change.row), &rule.image_columns)?,
            Value::Json(names.into()),
            Value::optional_text(table.tenant_column().and_then(|_| self.context.tenant_of(table, change.row))),
        ];
        self.buffer(&rule.table, RecordKind::History, row, is_in_set);
        Ok(())
    }

    fn buffer(&mut self, table: &'a catalog::Table, kind: RecordKind, row: Row, is_in_set: bool) {
        match self.buffers.iter_mut().find(|it| it.table.name == table.name && it.table.schema == table.schema) {
            Some(buffer) => buffer.rows.push((row, is_in_set)),
            None => self.buffers.push(RecordBuffer { table, kind, rows: vec![(row, is_in_set)] }),
        }
    }

    /// Flushes large buffers, unless a change set is open: whether its events are held is known only when it ends.
    pub async fn flush_if_many(&mut self) -> Result<()> {
        if self.set.is_empty() && self.buffers.iter().any(|buffer| buffer.rows.len() >= BUFFERED_ROWS) {
            self.flush().await?;
        }
        Ok(())
    }

    /// Inserts the buffered records, and returns the change set's id if there is one. The user's rows are locked before
    /// their records get ids, so for any one key, id order is commit order.
    pub async fn flush(&mut self) -> Result<Option<i64>> {
        if !self.set.is_empty() && self.has_changed_log_set {
            let message = "one change set cannot span deferrable tables with `capture: api` and with \
                           `capture: log`: write them in separate operations";
            return Err(Error::constraint(message));
        }
        if !self.set.is_empty() {
            self.record_last_trigger_effects().await?;
        }
        let (imaged, check) = self.set.schema_check(self.context.model);
        let (set_rows, state) = self.close_set()?.unzip();
        let mut additions = Vec::from_iter(set_rows.into_iter().flatten());
        for RecordBuffer { table, kind, rows } in std::mem::take(&mut self.buffers) {
            let state = state.filter(|_| rows.iter().any(|(_, is_in_set)| *is_in_set));
            let is_event = kind == RecordKind::Event;
            let columns: &[usize] = match (kind, state) {
                (RecordKind::Event, None) => outbox_written(table),
                (RecordKind::Event, Some(_)) => &outbox::WRITTEN,
                (RecordKind::History, None) => &HistoryColumn::WRITTEN,
                (RecordKind::History, Some(_)) => &HistoryColumn::WRITTEN_WITH_SET,
            };
            let with_state = |(mut row, is_in_set): (Row, bool)| {
                if let Some(state) = state {
                    row.extend(is_event.then(|| if is_in_set { Value::text(state) } else { Value::Null }));
                    row.push(if is_in_set { SystemInsert::PARENT_ID } else { Value::Null });
                }
                row
            };
            additions.push(SystemInsert {
                table,
                columns,
                rows: rows.into_iter().map(with_state).collect(),
                ends_in_parent_id: state.is_some(),
            });
        }
        let set = self.transaction.insert_all(additions).await?;
        // With a stale model, the images would lack new columns, and the change set the rows of new cascades.
        if self.transaction.is_schema_current(&imaged, check).await? { Ok(set) } else { Err(Error::stale_model()) }
    }
}

/// Renders columns of a row as a JSON object. Plaintext that predates a column's encryption rule is encrypted here, so
/// that none reaches a system table.
pub fn row_json<'n>(table: &Table, row: &Row, members: impl Iterator<Item = (&'n str, usize)>) -> Result<Value> {
    let mut json = String::new();
    let mut object = ObjectWriter::open(&mut json);
    for (name, column) in members {
        match table.guards.encrypted.get(&column).and_then(|encrypted| Some((encrypted, row[column].as_text()?))) {
            Some((encrypted, plain)) if !is_ciphertext(&plain) => object.string(name, &encrypted.seal_stored(&plain)?),
            _ => row[column].write_json(object.member(name)),
        }
    }
    object.close();
    Ok(Value::Json(json.into()))
}
