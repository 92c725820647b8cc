//! Compares the model with the schema history, denies the tables that have lost a guard, and stores what is new.

use std::collections::{BTreeSet, HashMap};

use super::guard_records::{self, Subscriptions};
use crate::db::{Access, Comparison, Database, Deadline, Filter, Select, Sort, Source};
use crate::error::{Code, Error, Result};
use crate::model::schema_history::{GuardRecord, Revision, SchemaHistory, TableSchema};
use crate::model::{Model, Table, TableId, catalog};
use crate::value::Value;

const STORE_TIME: std::time::Duration = std::time::Duration::from_mins(1);

/// The table that holds the history, with its database.
#[derive(Clone, Copy)]
pub struct HistoryStore<'a> {
    pub database: &'a dyn Database,
    pub table: &'a catalog::Table,
}

impl HistoryStore<'_> {
    pub async fn load(self) -> Result<SchemaHistory> {
        let filter = &Filter::Compare(0, Comparison::Greater, Value::Int(0));
        let select = Select {
            source: Source { table: self.table, matching: None, filter },
            columns: &[0, 1],
            sort: &[Sort { column: 0, is_descending: false }],
            page: None,
            max_rows: None,
            max_bytes: usize::MAX,
            lock: None,
        };
        let mut transaction = self.database.begin(Access::SingleRead, Deadline::after(STORE_TIME)).await?;
        let rows = transaction.select(&select).await;
        let mut history = SchemaHistory::default();
        for (_, row) in transaction.conclude(rows).await? {
            let number = history.revision() + 1;
            let revision = row[1].as_text().and_then(|json| serde_json::from_str(&json).ok());
            revision.filter(|_| row[0].as_int() == Some(number)).and_then(|it| history.push(it)).ok_or_else(|| {
                Error::internal(format!("revision {number} of `{}` is missing or damaged", self.table.full_name()))
            })?;
        }
        Ok(history)
    }

    /// `false` if another instance has stored a revision with this number first.
    pub async fn add(self, number: i64, json: &str) -> Result<bool> {
        let mut transaction = self.database.begin(Access::Write, Deadline::after(STORE_TIME)).await?;
        let added = transaction.add(self.table, &[0, 1], &[vec![Value::Int(number), Value::text(json)]], &[]).await;
        match transaction.conclude(added).await {
            Ok(_) => Ok(true),
            Err(error) if error.code == Code::Constraint => Ok(false),
            Err(error) => Err(error),
        }
    }
}

pub struct Comparing<'a> {
    pub history: SchemaHistory,
    pub store_id: Option<i64>,
    /// A digest of the rules.
    pub rules: i64,
    pub subscriptions: &'a Subscriptions<'a>,
    /// An operator has asked for these rules over this schema, so no guard counts as lost.
    pub is_confirmed: bool,
}

pub struct Compared {
    /// The history's new revision as JSON, if there is one.
    pub unstored: Option<String>,
    pub has_lost_a_relay: bool,
}

impl Comparing<'_> {
    /// Leaves the model with the history, and with its denials.
    pub fn apply_to(mut self, model: &mut Model) -> Result<Compared> {
        let tables = Vec::from_iter(model.tables.iter().filter(|table| table.history_of.is_none()));
        let mut schemas = Vec::from_iter(tables.iter().map(|table| guard_records::schema(table, self.subscriptions)));
        let dropped = self.history.identify(&mut schemas, self.store_id);
        let noticed_at = jiff::Timestamp::now().as_microsecond();
        let mut revision =
            Revision { noticed_at, store_id: self.store_id, dropped, rules: self.rules, ..Revision::default() };

        let mut losses: HashMap<TableId, (GuardRecord, TableSchema)> = HashMap::new();
        let mut has_lost_a_relay = false;
        for (table, schema) in tables.into_iter().zip(schemas) {
            let present = guard_records::in_force(table, &schema, self.subscriptions);
            let recorded = self.history.guards(self.rules, schema.id);
            let is_missed = |guard: &GuardRecord| guard_records::is_missed(guard, model, table, &schema, &self.history);
            let mut lookalikes = self.of_lookalikes(&schema, &present, &revision.dropped);
            // A denial would stop the writes that cascade to a copy which shows nothing, such as a schema tool's.
            lookalikes.retain(|it| it.rule != guard_records::COPY || !table.is_hidden || table.gives_events());
            let attached = self.of_attached_partitions(table, (&schema, &present), &revision.dropped);
            let mut lost = match recorded {
                _ if self.is_confirmed => Vec::new(),
                Some(recorded) => recorded.difference(&present).filter(|it| is_missed(it)).cloned().collect(),
                None => self.lost_under_new_rules(&schema, &present, is_missed).chain(lookalikes.clone()).collect(),
            };
            if !attached.is_empty() && !self.is_confirmed {
                lookalikes.extend(recorded.into_iter().flatten().chain(&attached).cloned());
                lost.extend(attached);
            }
            has_lost_a_relay |= lost.iter().any(|guard| guard.rule == guard_records::RELAY);
            let has_changed = self.history.table(schema.id) != Some(&schema);
            // A lost guard stays on record, so that the table is still denied after a restart.
            if lost.is_empty() && (has_changed || recorded != Some(&present)) {
                revision.guards.insert(schema.id, present);
            } else if !lost.is_empty() && !lookalikes.is_empty() {
                revision.guards.insert(schema.id, lookalikes);
            }
            losses.extend(
                lost.into_iter()
                    .min_by_key(|it| it.rule == guard_records::COPY)
                    .map(|guard| (table.id, (guard, schema.clone()))),
            );
            if has_changed {
                revision.tables.push(schema);
            }
        }

        let mut unstored = None;
        if !self.history.covers(&revision) {
            unstored = Some(serde_json::to_string(&revision).map_err(Error::internal)?);
            self.history.push(revision).ok_or_else(|| Error::internal("a revision does not fit the schema history"))?;
        }
        for (id, (guard, schema)) in &losses {
            let deny = if guard.rule == guard_records::COPY { Model::deny_to_callers } else { Model::deny };
            deny(model, *id, &guard_records::explain(guard, schema, &self.history));
        }
        model.attach(self.history);
        Ok(Compared { unstored, has_lost_a_relay })
    }

    /// New rules may drop a guard on purpose. Where a rename may be the cause instead, the table is expected to keep
    /// as many guards of each kind as it had.
    fn lost_under_new_rules(
        &self,
        table: &TableSchema,
        present: &BTreeSet<GuardRecord>,
        is_missed: impl Fn(&GuardRecord) -> bool,
    ) -> impl Iterator<Item = GuardRecord> {
        let mut lost = Vec::new();
        if let Some((earlier, _)) = self.history.last_guards(table.id).filter(|(_, then)| table.is_renamed_since(then))
        {
            let mut replacements = Vec::from_iter(present.difference(earlier));
            for guard in earlier.difference(present).filter(|guard| is_missed(guard)) {
                match replacements.iter().position(|it| it.rule == guard.rule) {
                    Some(at) => _ = replacements.swap_remove(at),
                    None => lost.push(guard.clone()),
                }
            }
        }
        lost.into_iter()
    }

    /// A partition is served under its parent's rules alone, so the parent is expected to have its guards.
    fn of_attached_partitions(
        &self,
        table: &Table,
        parent: (&TableSchema, &BTreeSet<GuardRecord>),
        dropped: &[usize],
    ) -> Vec<GuardRecord> {
        let is_attached = |it: &&TableSchema| it.object_id.is_some_and(|id| table.partitions.contains(&id));
        let is_stricter = |it: &&TableSchema| {
            let guards = self.history.last_guards(it.id);
            guards.is_some_and(|(guards, _)| guard_records::is_stricter_than_parent((it, guards), parent))
        };
        let attached = dropped.iter().filter_map(|&id| self.history.table(id)).filter(is_attached);
        attached.filter(is_stricter).map(|it| guard_records::of_lookalike(it, true)).collect()
    }

    /// A new table may be a dropped one that was renamed and altered at once, or a copy of one that is still there.
    /// It is expected to have each kind of guard that the original had.
    fn of_lookalikes(
        &self,
        new: &TableSchema,
        present: &BTreeSet<GuardRecord>,
        dropped: &[usize],
    ) -> BTreeSet<GuardRecord> {
        if self.history.table(new.id).is_some() {
            return BTreeSet::new();
        }
        let had_more = |original: &&TableSchema| {
            let is_dropped = dropped.contains(&original.id);
            let recorded = self.history.guards(self.rules, original.id);
            let mut guards = recorded.or_else(|| Some(self.history.last_guards(original.id)?.0)).into_iter().flatten();
            (if is_dropped { original.resembles(new) } else { new.may_be_copy_of(original) })
                && guards.any(|guard| {
                    (is_dropped || guard_records::keeps_secret(guard)) && present.iter().all(|it| it.rule != guard.rule)
                })
        };
        self.history
            .present_tables()
            .filter(had_more)
            .map(|it| guard_records::of_lookalike(it, dropped.contains(&it.id)))
            .collect()
    }
}
