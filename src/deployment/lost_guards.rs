//! Finds the guards that a table is expected to have but lacks, typically after a rename, a swap or a copy.
//!
//! A table is expected to keep its own guards, and to have those of any table whose rows it may contain. A lost guard
//! stays on record until the table has it again, or an operator confirms the loss with SIGHUP.

use super::guard_records::{
    self, EVENT_RULES, NOT_READ, NOT_SHOWN, READS, RECORDING_RULES, REDACT, SHOWS, TENANT, VALUE_RULES,
};
use crate::model::schema_history::{Denial, GuardRecord, GuardRecords, Origin, SchemaHistory, TableSchema};
use crate::model::{Model, Table};
use crate::rules::Rules;

/// Compares one table's current guards with the schema history as it was before this load.
pub struct GuardCheck<'a> {
    pub history: &'a SchemaHistory,
    pub rules: &'a Rules,
    /// The digest of `rules`.
    pub digest: i64,
    /// The ids of the tables that have just been dropped.
    pub dropped: &'a [usize],
    pub model: &'a Model,
    pub table: &'a Table,
    pub schema: &'a TableSchema,
    pub current: &'a GuardRecords,
}

impl GuardCheck<'_> {
    pub fn lost(&self) -> GuardRecords {
        let mut lost = match self.history.guards(self.digest, self.schema.id) {
            Some(recorded) => {
                let missing = recorded.iter().filter(|guard| !self.has(guard, None)).cloned();
                missing.chain(self.new_exposures(recorded)).collect()
            }
            None => self.lost_under_new_rules(),
        };
        if let Some(predecessor) = self.history.predecessor(self.schema, self.digest) {
            lost.extend(self.missing_from(predecessor, false, |_| true));
            lost.extend(self.guards_of(predecessor).into_iter().flat_map(|guards| self.new_exposures(guards)));
        }
        for original in self.dropped.iter().filter_map(|&id| self.history.table(id)) {
            lost.extend(self.missing_from_dropped(original));
        }
        if self.history.table(self.schema.id).is_none() {
            for original in self.history.current_tables().filter(|it| !self.dropped.contains(&it.id)) {
                lost.extend(self.missing_as_copy(original));
            }
        }
        lost.retain(|guard| self.is_relevant(guard));
        lost
    }

    /// Returns the lost guards of an earlier denial that the current rules do not restore.
    pub fn still_lost(&self, denial: &Denial) -> GuardRecords {
        denial
            .lost
            .iter()
            .filter(|guard| !self.has(guard, Some(&denial.kept)) && self.is_relevant(guard))
            .cloned()
            .collect()
    }

    /// Returns whether losing the guard denies the table now. For a table that exposes nothing, the denial is postponed
    /// until it does, since a denial would block the writes that cascade to the table.
    pub fn is_denied_for(&self, guard: &GuardRecord) -> bool {
        if guard.rule == TENANT {
            // Cascades reach hidden tables too. A table that lost its tenant key is left out of the API instead.
            return !(guard_records::is_tenant_key(guard) && self.table.lacks_tenant_filter);
        }
        let is_own_recording = guard.origin.is_none() && RECORDING_RULES.contains(&&*guard.rule);
        !self.table.is_hidden || self.table.has_events() || is_own_recording
    }

    /// Returns the guards that count as lost although the rules have changed. New rules may drop a guard on purpose,
    /// but that excuses neither a loss that is already on record nor one that a schema change may have caused.
    fn lost_under_new_rules(&self) -> GuardRecords {
        let denial = self.history.denial(self.schema.id);
        let mut lost = denial.map(|denial| self.still_lost(denial)).unwrap_or_default();
        let Some((earlier, then)) = self.history.last_guards(self.schema.id) else { return lost };
        let may_have_escaped = self.may_have_escaped_a_rule(then);
        let has_implied_key = self.has_implied_tenant_key();
        let is_suspect =
            |guard: &&GuardRecord| may_have_escaped || has_implied_key && guard_records::is_tenant_key(guard);
        lost.extend(earlier.iter().filter(is_suspect).filter(|guard| !self.has(guard, Some(earlier))).cloned());
        lost.extend(
            self.new_exposures(earlier).filter(|it| it.rule == NOT_SHOWN && then.position(&it.detail).is_none()),
        );
        lost
    }

    /// Returns whether, since `then`, the table had a rename, or lost an ancestor or a column that rules select by.
    fn may_have_escaped_a_rule(&self, then: &TableSchema) -> bool {
        let mut dropped = then.columns.iter().filter(|column| self.schema.position(&column.name).is_none());
        let selects = |column: &str| self.rules.table_selectors().flat_map(|it| &it.has).any(|it| it.matches(column));
        self.schema.is_renamed_since(then)
            || self.schema.ancestor_count < then.ancestor_count
            || dropped.any(|column| selects(&column.name))
    }

    /// Returns whether the table's tenant key was inferred from the schema instead of being named in a rule.
    fn has_implied_tenant_key(&self) -> bool {
        let is_named = |&column: &usize| self.rules.is_via_column(&self.table.columns[column].name);
        self.table.tenant_via.as_ref().is_some_and(|key| !key.fk.columns.iter().any(is_named))
    }

    /// Returns a lost pseudo-guard for each guarded table or column that a view exposes beyond those in `earlier`.
    fn new_exposures<'b>(&'b self, earlier: &'b GuardRecords) -> impl Iterator<Item = GuardRecord> {
        self.current.difference(earlier).filter_map(|gained| {
            let (_, rule) = [(READS, NOT_READ), (SHOWS, NOT_SHOWN)].into_iter().find(|(it, _)| gained.rule == *it)?;
            Some(GuardRecord { rule: rule.to_owned(), ..gained.clone() })
        })
    }

    /// Returns the guards missing from a dropped table that may now be a partition of this one, or be this one renamed.
    fn missing_from_dropped(&self, original: &TableSchema) -> Vec<GuardRecord> {
        let limits_reading =
            |it: &GuardRecord| guard_records::restricts_reads(it) || [TENANT, REDACT].contains(&&*it.rule);
        if original.object_id.is_some_and(|id| self.table.partitions.contains(&id)) {
            // A table is often hidden only until it is attached.
            return self.missing_from(original, false, |it| {
                limits_reading(it) && (it.rule != "visibility" || it.column.is_some())
            });
        }
        let may_have_its_rows = match self.history.table(self.schema.id) {
            None => original.resembles(self.schema),
            // Without object ids, a table that is renamed to replace another is mistaken for the replaced one.
            Some(before) => original.has_same_columns(self.schema) && !before.has_same_columns(self.schema),
        };
        if !may_have_its_rows {
            return Vec::new();
        }
        let is_alike = original.closely_resembles(self.schema);
        self.missing_from(original, false, |it| is_alike || limits_reading(it) || EVENT_RULES.contains(&&*it.rule))
    }

    fn missing_as_copy(&self, original: &TableSchema) -> Vec<GuardRecord> {
        let mut parents = self.table.parents.iter().map(|&fk| &self.model.tables[self.model.foreign_keys[fk].parent]);
        let is_child = parents.any(|parent| parent.aggregate == original.name);
        if self.schema.is_named_as_copy_of(original, is_child) {
            let has_column = |guard: &GuardRecord| {
                let column = original.columns.iter().find(|column| Some(column.id) == guard.column);
                column.is_none_or(|it| self.schema.position(&it.name).is_some()) || original.has_same_types(self.schema)
            };
            self.missing_from(original, true, |it| {
                guard_records::restricts_reads(it) && (!VALUE_RULES.contains(&&*it.rule) || has_column(it))
            })
        } else if !self.table.is_named && !self.table.is_view && self.schema.has_columns_of_copy(original) {
            // Column guards are not expected here, because `Model::guard_copies` hides those columns.
            self.missing_from(original, true, |it| {
                guard_records::restricts_reads(it) && (it.column.is_none() || !VALUE_RULES.contains(&&*it.rule))
            })
        } else {
            Vec::new()
        }
    }

    fn guards_of(&self, other: &TableSchema) -> Option<&GuardRecords> {
        self.history.guards(self.digest, other.id).or_else(|| Some(self.history.last_guards(other.id)?.0))
    }

    /// Returns the guards of `other` that satisfy `is_expected` and that this table lacks.
    fn missing_from(
        &self,
        other: &TableSchema,
        is_copy: bool,
        is_expected: impl Fn(&GuardRecord) -> bool,
    ) -> Vec<GuardRecord> {
        let with_origin = |guard: &GuardRecord| {
            let origin = guard.origin.unwrap_or(Origin { table: other.id, is_copy });
            GuardRecord { origin: Some(Origin { is_copy: is_copy || origin.is_copy, ..origin }), ..guard.clone() }
        };
        let expected = self.guards_of(other).into_iter().flatten().filter(|guard| is_expected(guard));
        expected.map(with_origin).filter(|guard| !self.has(guard, None)).collect()
    }

    /// Returns whether the table has the guard or an equivalent. If the rules have changed, `earlier` contains the
    /// table's guards from before, and a newly added guard can replace a lost one with the same rule key.
    fn has(&self, guard: &GuardRecord, earlier: Option<&GuardRecords>) -> bool {
        if let Some((_, rule)) = [(NOT_READ, READS), (NOT_SHOWN, SHOWS)].into_iter().find(|(it, _)| guard.rule == *it) {
            return !self.current.iter().any(|own| own.rule == rule && own.detail == guard.detail);
        }
        if self.current.contains(guard) {
            return true;
        }
        // A tenant key to the same parent is recognized after a rename, even on a database without column ids.
        if guard.origin.is_none() && earlier.is_none() && !guard_records::is_tenant_key(guard) {
            return false;
        }
        let is_added = |own: &GuardRecord| {
            // A redaction's `detail` is its sink, and redacting for another sink is no replacement.
            let can_replace =
                own.rule != REDACT && !(guard_records::is_tenant_key(own) && self.has_implied_tenant_key());
            can_replace && earlier.is_some_and(|it| !it.contains(own))
        };
        let same_rule = || self.current.iter().filter(|own| own.rule == guard.rule);
        let is_on = |column: Option<usize>| {
            same_rule().any(|own| own.column == column && (own.detail == guard.detail || is_added(own)))
        };
        let Some(column) = guard.column else { return is_on(None) };
        let owner = guard.origin.map_or(self.schema.id, |origin| origin.table);
        let successors = self.history.successors(owner, column, self.schema);
        let is_guarded = |&at: &usize| is_on(Some(self.schema.columns[at].id));
        if VALUE_RULES.contains(&&*guard.rule) {
            return successors.iter().all(|at| is_guarded(at) || !self.table.columns[*at].is_readable);
        }
        // A rule that still uses the old name has not been updated, even though it now matches another column.
        let has_old_name = |own: &GuardRecord| {
            let now = self.schema.columns.iter().find(|it| Some(it.id) == own.column);
            now.is_some_and(|now| self.history.column_names(owner, column).any(|name| name == now.name))
        };
        successors.iter().any(is_guarded) || same_rule().any(|own| is_added(own) && !has_old_name(own))
    }

    /// Returns false if there is nothing left for the guard to protect.
    fn is_relevant(&self, guard: &GuardRecord) -> bool {
        let rule = &*guard.rule;
        let now = self.schema;
        if [READS, SHOWS].contains(&rule) || EVENT_RULES.contains(&rule) && self.table.events.is_none() {
            return false;
        }
        if guard.origin.is_some() {
            return true;
        }
        if let Some(id) = guard.column.filter(|_| VALUE_RULES.contains(&rule)) {
            return match now.columns.iter().position(|column| column.id == id) {
                Some(at) => self.table.columns[at].is_readable,
                None => now.maybe_renamed.contains(&id),
            };
        }
        // After a swap by rename, it is the table that took over the name whose writes must be recorded.
        let earlier_name = self.history.table(now.id).map(|earlier| &earlier.name).filter(|name| **name != now.name);
        !RECORDING_RULES.contains(&rule) || earlier_name.is_none_or(|name| self.model.table_named(name).is_none())
    }
}
