//! Cross-row checks: the guards that have to query other rows, for tenant isolation and for soft-deleted parents.

use std::collections::HashSet;

use super::inheritance::stored_in;
use super::restore::RowSet;
use super::writer::Writer;
use crate::db::{Filter, Lock, Matching, Select};
use crate::error::{Error, Result};
use crate::event::Op;
use crate::model::{ForeignKey, Model, Table};
use crate::value::{Row, Value, pick};

/// Returns the foreign keys with which a write could reference another tenant's row, a row hidden by row security, or a
/// denied table. A foreign key that includes the tenant column is left out, since the database enforces it.
pub fn fks_to_check<'a>(
    model: &'a Model,
    table: &'a Table,
    op: Op,
    written: &'a [usize],
) -> impl Iterator<Item = &'a ForeignKey> {
    // The foreign key that decides the tenant may be inherited and so missing from `parents`. Add it separately.
    let own = table.parents.iter().map(|&id| &model.foreign_keys[id]).filter(|fk| !decides_tenant(table, fk));
    table.tenant_via.iter().map(|key| &key.fk).chain(own).filter(move |fk| {
        let parent = &model.tables[fk.parent];
        // A default, a trigger or a generated column may set what the caller did not.
        let may_change =
            |column: &usize| written.contains(column) || table.has_trigger(op) || !table.columns[*column].is_writable;
        // A denied table may have lost its tenant filter.
        let may_have_tenants = parent.has_tenants() || parent.denial.is_some();
        let may_cross_tenants =
            may_have_tenants && (op == Op::Insert || op == Op::Update && fk.columns.iter().any(may_change));
        !fk.carries_tenant(&model.tables) && (may_cross_tenants || may_be_hidden(parent, fk, op, written))
    })
}

fn decides_tenant(table: &Table, fk: &ForeignKey) -> bool {
    table.tenant_via.as_ref().is_some_and(|key| key.fk.is_same_key(fk))
}

/// Returns whether the write could reference a row hidden by row security, which the database's own check ignores.
fn may_be_hidden(parent: &Table, fk: &ForeignKey, op: Op, written: &[usize]) -> bool {
    parent.has_row_security
        && !parent.is_inaccessible
        && fk.referenced.iter().all(|&column| parent.columns[column].is_readable)
        && (op == Op::Insert || op == Op::Update && fk.columns.iter().any(|column| written.contains(column)))
}

pub fn soft_deleting_parents<'a>(model: &'a Model, table: &'a Table) -> impl Iterator<Item = &'a ForeignKey> {
    let fks = table.parents.iter().map(|&id| &model.foreign_keys[id]);
    fks.filter(|fk| model.tables[fk.parent].guards.soft_delete.is_some())
}

/// Matches the rows of descendant tables with stricter guards, which a write through `table` would bypass.
fn in_stricter_descendants(model: &Model, table: &Table) -> impl Iterator<Item = Filter> {
    table.stricter_descendants.iter().filter_map(|&(id, _)| model.tables[id].object_id).map(Filter::StoredIn)
}

impl Writer<'_> {
    /// Returns a filter for the rows that the caller may update or delete.
    pub fn write_scope(&self, table: &Table) -> Result<Filter> {
        let scope = self.context.scope(table)?;
        if table.stricter_descendants.is_empty() {
            return Ok(scope);
        }
        let elsewhere = in_stricter_descendants(self.context.model, table).map(Filter::negated);
        Ok(Filter::All(elsewhere.chain([scope]).collect()))
    }

    /// Returns a filter for the rows that the caller may not write, soft-deleted or not. `None` if there can be none.
    fn others_rows(&self, table: &Table) -> Option<Filter> {
        let stricter = in_stricter_descendants(self.context.model, table);
        let parts = Vec::from_iter(self.context.caller.others_rows(table).into_iter().chain(stricter));
        (!parts.is_empty()).then_some(Filter::Any(parts))
    }

    /// Returns a filter that excludes other owners' rows with the same key, since keys can repeat across inheritance.
    pub fn own_rows(&self, table: &Table) -> Filter {
        let others = if table.may_repeat_keys() { self.others_rows(table) } else { None };
        others.map_or(Filter::EVERYTHING.clone(), Filter::negated)
    }

    /// Returns whether a row of another tenant matches.
    pub async fn matches_other_tenant(&mut self, table: &Table, matching: Matching<'_>) -> Result<bool> {
        let others = self.context.caller.other_tenants(table);
        self.row_exists(table, matching, others.map(|others| Filter::All(vec![stored_in(table), others]))).await
    }

    /// Rejects a cascade from the parents with `values` to rows whose tenant cannot be determined.
    pub async fn check_tenant_is_decided(&mut self, fk: &ForeignKey, values: &[Row]) -> Result<()> {
        let model = self.context.model;
        let caller = self.context.caller;
        let child = &model.tables[fk.child];
        let unowned = || Filter::All(vec![stored_in(child), caller.unowned_rows(child)]);
        let filter = fk.has_undecided_child(&model.tables).then(unowned);
        if self.row_exists(child, Matching::children(model, fk, values), filter).await? {
            let name = &child.aggregate;
            return Err(Error::denied(format!(
                "this would change rows of `{name}` that may be another tenant's: it needs a `tenant-filter`"
            )));
        }
        Ok(())
    }

    /// Returns whether one of `keys` identifies a row that the caller may not write, such as another tenant's.
    pub async fn has_others_key(&mut self, table: &Table, keys: &[Row]) -> Result<bool> {
        self.row_exists(table, Matching::on(&table.key, keys), self.others_rows(table)).await
    }

    pub(super) async fn row_exists(
        &mut self,
        table: &Table,
        matching: Matching<'_>,
        filter: Option<Filter>,
    ) -> Result<bool> {
        let Some(filter) = filter else { return Ok(false) };
        let select = Select { max_rows: Some(1), ..Select::matching(table, matching, &filter, &[]) };
        Ok(!self.transaction.select(&select).await?.is_empty())
    }

    /// Rejects a write that adds a reference to a soft-deleted parent. `before` is empty for an insert.
    pub async fn check_parents_are_live(
        &mut self,
        table: &Table,
        before: &[&Row],
        after: &[Option<Row>],
    ) -> Result<()> {
        if self.context.caller.is_unguarded {
            return Ok(());
        }
        let model = self.context.model;
        for fk in soft_deleting_parents(model, table).collect::<Vec<_>>() {
            let parent = &model.tables[fk.parent];
            let reference = |row: &Row| (!table.guards.is_soft_deleted(row)).then(|| pick(row, &fk.columns));
            let is_new =
                |(at, now): &(usize, Row)| before.get(*at).and_then(|row| reference(row)).as_ref() != Some(now);
            let references = after.iter().enumerate().filter_map(|(at, row)| Some((at, reference(row.as_ref()?)?)));
            let references = Vec::from_iter(HashSet::<Row>::from_iter(references.filter(is_new).map(|(_, now)| now)));
            let in_parent = stored_in(parent);
            // The lock waits for a concurrent soft delete, which the database's own foreign key check may not do.
            let select = Select {
                lock: Some(Lock::Key),
                ..Select::matching(parent, Matching::on(&fk.referenced, &references), &in_parent, &parent.all_columns)
            };
            let is_gone = |(_, row): &(usize, Row)| {
                let is_restored = |rows: &RowSet| rows.contains(&(parent.id, pick(row, &parent.key)));
                parent.guards.is_soft_deleted(row) && !self.undoing.as_ref().is_some_and(is_restored)
            };
            if self.transaction.select(&select).await?.iter().any(is_gone) {
                let message = format!("a row of `{}` would point at a deleted `{}`", table.aggregate, parent.aggregate);
                return Err(Error::constraint(message));
            }
        }
        Ok(())
    }

    /// Checks that the written rows, and the parents that they reference, are the caller's. Runs after the write, when
    /// the database's own foreign key check has locked the parents.
    pub async fn check_tenants(
        &mut self,
        table: &Table,
        op: Op,
        written: &[usize],
        rows: &[Option<Row>],
    ) -> Result<()> {
        if self.context.caller.is_unguarded {
            return Ok(());
        }
        let model = self.context.model;
        if table.has_trigger(op) && !table.key.is_empty() {
            let keys: Vec<_> = rows.iter().flatten().map(|row| pick(row, &table.key)).collect();
            if self.has_changed_tenant(table, &keys).await? {
                let message = format!("a trigger would give this row of `{}` to another tenant", table.aggregate);
                return Err(Error::denied(message));
            }
        }
        for fk in fks_to_check(model, table, op, written).collect::<Vec<_>>() {
            let references: HashSet<_> = rows.iter().flatten().map(|row| pick(row, &fk.columns)).collect();
            self.check_references(table, fk, references, may_be_hidden(&model.tables[fk.parent], fk, op, written))
                .await?;
        }
        Ok(())
    }

    /// Returns whether one of `keys` now matches only other tenants' rows. With inheritance, a key can match several.
    async fn has_changed_tenant(&mut self, table: &Table, keys: &[Row]) -> Result<bool> {
        let Some(others) = self.context.caller.other_tenants(table) else { return Ok(false) };
        let matching = Matching::on(&table.key, keys);
        let suspect = self.find_matches(table, matching, &others).await?;
        Ok(!suspect.is_empty() && !suspect.is_subset(&self.find_matches(table, matching, &others.negated()).await?))
    }

    /// Returns the positions of the values in `matching` that match a row.
    async fn find_matches(&mut self, table: &Table, matching: Matching<'_>, filter: &Filter) -> Result<HashSet<usize>> {
        let found = self.transaction.select(&Select::matching(table, matching, filter, &[])).await?;
        Ok(found.into_iter().map(|(position, _)| position).collect())
    }

    async fn check_references(
        &mut self,
        table: &Table,
        fk: &ForeignKey,
        references: HashSet<Row>,
        may_be_hidden: bool,
    ) -> Result<()> {
        let parent = &self.context.model.tables[fk.parent];
        let child_name = &table.aggregate;
        let parent_name = &parent.aggregate;
        let (unset, references): (Vec<_>, Vec<_>) =
            references.into_iter().partition(|it| it.iter().any(Value::is_null));
        let decides_tenant = decides_tenant(table, fk);
        // An undo is exempt: it restores the old row, which an earlier SET NULL may have left without a tenant.
        if decides_tenant && !unset.is_empty() && self.undoing.is_none() {
            let message =
                format!("a row of `{child_name}` takes its tenant from `{parent_name}`, and must point at one");
            return Err(Error::denied(message));
        }
        if references.is_empty() {
            return Ok(());
        }
        parent.check_not_denied()?;
        let matching = Matching::on(&fk.referenced, &references);
        let denied =
            || Error::denied(format!("a row of `{child_name}` may point only at the caller's own `{parent_name}`"));
        if self.matches_other_tenant(parent, matching).await? {
            return Err(denied());
        }
        if !decides_tenant && !may_be_hidden {
            return Ok(());
        }
        if self.find_matches(parent, matching, &stored_in(parent)).await?.len() == references.len() {
            Ok(())
        } else if may_be_hidden {
            Err(denied())
        } else {
            // The constraint is deferred or inherited, so another tenant could still insert the parent and own the row.
            Err(Error::constraint(format!("a row of `{child_name}` points at no row of `{parent_name}`")))
        }
    }
}
