//! Handles the side effects of an undo's triggers: overwritten timestamps, extra writes and generated children.

use std::collections::HashSet;

use jiff::Timestamp;
use jiff::tz::Offset;

use super::conflict::{Conflict, Failure, Reason};
use super::guard::Batch;
use super::inheritance::stored_in;
use super::restore::{RestoreTarget, Restorer};
use crate::db::{Matching, Savepoint, Select, Write};
use crate::error::Result;
use crate::event::Op;
use crate::model::Table;
use crate::value::{Kind, Row, Value, pick, temporal};

/// How many seconds the database's clock may differ from ours.
const CLOCK_SKEW: i64 = 60;
const QUARTER_HOUR: i64 = 15 * 60;
/// The largest offset of any time zone from UTC, in seconds.
const MAX_UTC_OFFSET: i64 = 14 * 3600;

/// Returns whether an update that tried to restore the column stored the current time instead. A trigger that keeps a
/// recent time from changing looks the same, but can be told apart because it has to read the old value.
pub fn is_restamped(table: &Table, column: usize, before: &Row, after: &Row, began: Timestamp) -> bool {
    is_present_time(&after[column], &table.columns[column].kind, began)
        && (after[column] != before[column] || !table.trigger_reads_old(column))
}

/// Returns whether the value is a time since `began`: in UTC, in any time zone, or in Unix seconds or milliseconds.
fn is_present_time(value: &Value, kind: &Kind, began: Timestamp) -> bool {
    let span = began.as_second() - CLOCK_SKEW..=Timestamp::now().as_second() + CLOCK_SKEW;
    if let Value::Int(number) = value {
        return span.contains(number) || span.contains(&(number / 1000));
    }
    let time = value.as_text().and_then(|text| Offset::UTC.to_timestamp(temporal::to_utc(&text)?).ok());
    let Some(second) = time.map(Timestamp::as_second) else { return false };
    match kind {
        Kind::TimestampTz => span.contains(&second),
        Kind::Date => (span.start() - MAX_UTC_OFFSET - 24 * 3600..=span.end() + MAX_UTC_OFFSET).contains(&second),
        _ => (-MAX_UTC_OFFSET..=MAX_UTC_OFFSET).step_by(QUARTER_HOUR as usize).any(|it| span.contains(&(second + it))),
    }
}

/// The state before restoring a row whose original cascade fired no triggers, kept to detect their writes now.
pub struct TriggerAudit<'a> {
    statements: i64,
    /// The row's parents in the change set. A trigger may change these, since the undo corrects them afterwards.
    parents: Vec<(&'a Table, Row)>,
}

impl<'a> Restorer<'a> {
    /// MySQL's cascades fire no triggers, but an undo's statements do. A trigger's write to another table, such as to a
    /// stock count, would then happen once too often. Returns `None` where that cannot happen.
    pub(super) async fn begin_trigger_audit(
        &mut self,
        target: &RestoreTarget<'a>,
        stored: Option<&Row>,
    ) -> Result<Option<TriggerAudit<'a>>> {
        let model = self.writer.context.model;
        let table = target.table;
        let op = if stored.is_some() { Op::Update } else { Op::Insert };
        let Some(image) = target.image.as_ref().filter(|_| target.is_cascaded && table.has_trigger(op)) else {
            return Ok(None);
        };
        let Some(statements) = self.transaction().write_statement_count().await? else { return Ok(None) };
        let mut parents = Vec::new();
        for fk in table.parents.iter().map(|&id| &model.foreign_keys[id]) {
            let parent = &model.tables[fk.parent];
            let reference = fk.columns.iter().map(|&column| image[column].clone()).collect::<Option<Row>>();
            let references = Vec::from_iter(reference.filter(|_| parent.has_full_images()));
            let filter = stored_in(parent);
            let select =
                Select::matching(parent, Matching::on(&fk.referenced, &references), &filter, &parent.all_columns);
            let found = self.transaction().select(&select).await?;
            parents.extend(found.into_iter().map(|(_, row)| (parent, row)).filter(|(_, row)| self.owns(parent, row)));
        }
        Ok(Some(TriggerAudit { statements, parents }))
    }

    pub(super) async fn finish_trigger_audit(&mut self, audit: TriggerAudit<'a>) -> Result<(), Failure> {
        // Expect the undo's own statement, and one more for each parent that has changed.
        let mut expected = audit.statements + 1;
        for (table, row) in audit.parents {
            let now = self.writer.read_stored(table, &[pick(&row, &table.key)], None).await?;
            expected += i64::from(now != [Some(row)]);
        }
        if self.transaction().write_statement_count().await? <= Some(expected) {
            return Ok(());
        }
        let message = "the cascade that changed the row fired no trigger, and restoring it would fire one that writes \
                       to other rows";
        Err(Conflict::new(Reason::Trigger, message).into())
    }

    /// Reinserts rows, and deletes the children that insert triggers create for them, such as a wallet for a user. The
    /// change set restores the original children.
    pub(super) async fn insert_without_generated_children(
        &mut self,
        table: &'a Table,
        batch: &Batch<'_>,
    ) -> Result<Vec<Row>, Failure> {
        if !table.has_trigger(Op::Insert) || table.children.is_empty() {
            return Ok(self.writer.insert_batch(table, batch).await?.into_iter().flatten().collect());
        }
        self.transaction().savepoint(Savepoint::Set).await?;
        let trial = self.insert_and_find_children(table, batch).await;
        let is_final = trial.as_ref().is_ok_and(|(_, children)| children.is_empty());
        self.transaction().savepoint(if is_final { Savepoint::Release } else { Savepoint::RollBack }).await?;
        let (rows, children) = trial?;
        if is_final {
            return Ok(rows);
        }
        // A child that survives the rollback already existed, and the trigger may have pointed it at the new row.
        let mut older = HashSet::new();
        for (child, row) in children {
            let key = [pick(&row, &child.key)];
            if self.writer.read_stored(child, &key, None).await?.iter().any(Option::is_some) {
                if !self.owns(child, &row) {
                    return Err(Conflict::with_dependents().into());
                }
                older.insert((child.id, key));
            }
        }
        let (rows, children) = self.insert_and_find_children(table, batch).await?;
        for (child, row) in children.into_iter().rev() {
            let key = [pick(&row, &child.key)];
            let scope = stored_in(child);
            if older.contains(&(child.id, key.clone())) {
                continue;
            }
            let delete =
                Write { table: child, op: Op::Delete, columns: &[], rows: &key, scope: &scope, returning: &[] };
            self.transaction().write(&delete).await?;
            if self.writer.read_stored(child, &key, None).await?.iter().any(Option::is_some) {
                return Err(generates_children().into());
            }
        }
        Ok(rows)
    }

    /// Returns the inserted rows, and all rows that reference them directly or indirectly, parents first.
    async fn insert_and_find_children(
        &mut self,
        table: &'a Table,
        batch: &Batch<'_>,
    ) -> Result<(Vec<Row>, Vec<(&'a Table, Row)>), Failure> {
        let model = self.writer.context.model;
        let rows = Vec::from_iter(self.writer.insert_batch(table, batch).await?.into_iter().flatten());
        let mut queue = Vec::from_iter(rows.iter().map(|row| (table, row.clone())));
        let mut seen: HashSet<_> = rows.iter().map(|row| (table.id, pick(row, &table.key))).collect();
        let mut children = Vec::new();
        while let Some((parent, row)) = queue.pop() {
            let fks = parent.children.iter().map(|&id| &model.foreign_keys[id]);
            for fk in fks.filter(|fk| !model.tables[fk.child].is_inaccessible) {
                let child = &model.tables[fk.child];
                for found in self.writer.children_of(fk, &[&row]).await? {
                    if !child.has_full_images() || seen.len() > self.writer.cascade_rows {
                        return Err(generates_children().into());
                    }
                    if seen.insert((child.id, pick(&found, &child.key))) {
                        children.push((child, found.clone()));
                        queue.push((child, found));
                    }
                }
            }
        }
        Ok((rows, children))
    }
}

fn generates_children() -> Conflict {
    Conflict::new(Reason::Trigger, "a trigger would give the row new children, which cannot be removed again")
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;

    #[test]
    fn only_the_present_counts_as_a_restamp() {
        let now = Timestamp::now();
        let ago = |seconds| Value::timestamp(now - SignedDuration::from_secs(seconds));
        for (value, kind, expected) in [
            (ago(0), Kind::TimestampTz, true),
            (ago(3600), Kind::TimestampTz, false),
            (ago(-5 * 3600 - 45 * 60), Kind::Timestamp, true),
            (ago(7 * 60), Kind::Timestamp, false),
            (ago(3 * 24 * 3600), Kind::Date, false),
            (Value::Int(now.as_millisecond()), Kind::BigInt, true),
            (Value::Int(7), Kind::Int, false),
            (Value::text("closed"), Kind::Text, false),
        ] {
            assert_eq!(is_present_time(&value, &kind, now), expected, "{value:?}");
        }
    }
}
