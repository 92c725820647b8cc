//! Loads the schema history, compares the model with it, denies tables that have lost a guard, and stores revisions.

use super::guard_records::{self, Subscriptions};
use super::lost_guards::GuardCheck;
use crate::db::{Access, Comparison, Database, Deadline, Filter, Select, Sort};
use crate::error::{Code, Error, Result};
use crate::model::schema_history::{Denial, GuardRecord, GuardRecords, Revision, SchemaHistory};
use crate::model::{Model, catalog};
use crate::rules::Rules;
use crate::value::Value;

const TIMEOUT: std::time::Duration = std::time::Duration::from_mins(1);

/// The system table that stores the schema history, and its database.
#[derive(Clone, Copy)]
pub struct SchemaHistoryTable<'a> {
    pub database: &'a dyn Database,
    pub table: &'a catalog::Table,
}

impl SchemaHistoryTable<'_> {
    pub async fn load(self) -> Result<SchemaHistory> {
        let filter = &Filter::Compare(0, Comparison::Greater, Value::Int(0));
        let sort = &[Sort { column: 0, is_descending: false }];
        let select = Select { sort, ..Select::filtered(self.table, filter, &[0, 1]) };
        let mut transaction = self.database.begin(Access::SingleRead, Deadline::after(TIMEOUT)).await?;
        let rows = transaction.select(&select).await;
        let mut history = SchemaHistory::default();
        for (_, row) in transaction.finish(rows).await? {
            let number = history.revision() + 1;
            let revision = row[1].as_text().and_then(|json| serde_json::from_str(&json).ok());
            revision.filter(|_| row[0].as_int() == Some(number)).and_then(|it| history.push(it)).ok_or_else(|| {
                Error::internal(format!("revision {number} of `{}` is missing or damaged", self.table.full_name()))
            })?;
        }
        Ok(history)
    }

    /// Stores a revision. Returns false if another instance has stored a revision with this number first.
    pub async fn insert(self, number: i64, json: &str) -> Result<bool> {
        let mut transaction = self.database.begin(Access::Write, Deadline::after(TIMEOUT)).await?;
        let added = transaction.insert(self.table, &[0, 1], &[vec![Value::Int(number), Value::text(json)]], &[]).await;
        match transaction.finish(added).await {
            Ok(_) => Ok(true),
            Err(error) if error.code == Code::Constraint => Ok(false),
            Err(error) => Err(error),
        }
    }
}

pub struct SchemaComparison<'a> {
    pub history: SchemaHistory,
    /// The object id of the table that stores the history.
    pub history_oid: Option<i64>,
    pub rules: &'a Rules,
    /// The digest of `rules`.
    pub digest: i64,
    pub subscriptions: &'a Subscriptions<'a>,
    /// An operator has confirmed these rules for this schema with SIGHUP, so no guard counts as lost.
    pub is_confirmed: bool,
    /// As in `Revision`.
    pub unchanged_at: Option<i64>,
}

pub struct ComparisonOutcome {
    /// The new revision as JSON, if there is one. The caller has to store it.
    pub new_revision: Option<String>,
    pub has_lost_a_relay: bool,
}

impl SchemaComparison<'_> {
    /// Denies the model's tables that have lost a guard, and attaches the updated history to the model.
    pub fn apply_to(mut self, model: &mut Model) -> Result<ComparisonOutcome> {
        let tables = Vec::from_iter(model.tables.iter().filter(|table| table.history_of.is_none()));
        let mut schemas =
            Vec::from_iter(tables.iter().map(|table| guard_records::table_schema(table, self.subscriptions)));
        let dropped = self.history.assign_ids(&mut schemas, self.history_oid);
        let noticed_at = jiff::Timestamp::now().as_microsecond();
        let mut revision = Revision {
            noticed_at,
            unchanged_at: self.unchanged_at,
            history_oid: self.history_oid,
            dropped,
            rules: self.digest,
            ..Revision::default()
        };

        let mut losses = Vec::new();
        let mut has_lost_a_relay = false;
        for (table, schema) in tables.into_iter().zip(&schemas) {
            let current = &guard_records::in_force(table, &schemas, self.subscriptions);
            let history = &self.history;
            let rules = self.rules;
            let digest = self.digest;
            let check =
                GuardCheck { history, rules, digest, dropped: &revision.dropped, model, table, schema, current };
            let lost = if self.is_confirmed { GuardRecords::new() } else { check.lost() };
            has_lost_a_relay |= lost.iter().any(|it| it.rule == guard_records::RELAY && it.origin.is_none());
            let cause = lost.iter().filter(|guard| check.is_denied_for(guard)).min_by_key(|guard| is_from_copy(guard));
            losses.extend(cause.map(|guard| (table.id, guard.clone())));

            // A denied table keeps its recorded guards, so that reverting the migration ends the denial.
            let recorded = history.guards(digest, schema.id);
            let expected = recorded.filter(|_| cause.is_some()).unwrap_or(current) | &lost;
            let has_changed = history.table(schema.id) != Some(schema);
            if recorded != Some(&expected) || has_changed && cause.is_none() {
                revision.guards.insert(schema.id, expected);
            }
            let on_record = history.denial(schema.id);
            if !lost.is_empty() {
                let denial = Denial { lost, kept: current.clone() };
                revision.denials.extend((on_record != Some(&denial)).then_some((schema.id, denial)));
            } else if on_record.is_some_and(|denial| self.is_confirmed || check.still_lost(denial).is_empty()) {
                revision.denials.insert(schema.id, Denial::default());
            }
            if has_changed {
                revision.tables.push(schema.clone());
            }
        }

        let mut new_revision = None;
        if !self.history.is_redundant(&revision) {
            new_revision = Some(serde_json::to_string(&revision).map_err(Error::internal)?);
            self.history.push(revision).ok_or_else(|| Error::internal("a revision does not fit the schema history"))?;
        }
        for (id, guard) in losses {
            let deny = if is_from_copy(&guard) { Model::deny_to_callers } else { Model::deny };
            deny(model, id, &guard_records::explain(&guard, &schemas[id], &self.history));
        }
        model.attach_history(self.history);
        Ok(ComparisonOutcome { new_revision, has_lost_a_relay })
    }
}

/// Returns whether the guard is missing from a copy. The log capture of a copy can continue, because
/// `Model::guard_copies` keeps the original's secrets out of its events.
fn is_from_copy(guard: &GuardRecord) -> bool {
    guard.origin.is_some_and(|origin| origin.is_copy)
}
