//! The guards that need a look at other rows.

use std::collections::HashSet;

use super::inheritance::stored_in;
use super::restore::RowSet;
use super::writer::Writer;
use crate::db::{Filter, Lock, Matching, Select};
use crate::error::{Error, Result};
use crate::event::Op;
use crate::model::{ForeignKey, Model, Table};
use crate::value::{Row, Value, pick};

/// The foreign keys that a write could point at another tenant's row, at one that row security hides, or into a denied
/// table. One that carries the tenant column along cannot.
pub fn links_to_check<'a>(
    model: &'a Model,
    table: &'a Table,
    op: Op,
    written: &'a [usize],
) -> impl Iterator<Item = &'a ForeignKey> {
    // An inherited key to the tenant is not among the table's own.
    let own = table.parents.iter().map(|&link| &model.links[link]).filter(|link| !decides_tenant(table, link));
    table.tenant_via.iter().map(|key| &key.link).chain(own).filter(move |link| {
        let parent = &model.tables[link.parent];
        // A default, a trigger or a generated column may set what the caller did not.
        let may_move =
            |column: &usize| written.contains(column) || table.has_trigger(op) || !table.columns[*column].is_writable;
        // A denied table may have lost its tenant filter.
        let may_have_tenants = parent.has_tenants() || parent.denial.is_some();
        let may_be_foreign =
            may_have_tenants && (op == Op::Insert || op == Op::Update && link.columns.iter().any(may_move));
        !link.carries_tenant(&model.tables) && (may_be_foreign || may_be_hidden(parent, link, op, written))
    })
}

fn decides_tenant(table: &Table, link: &ForeignKey) -> bool {
    table.tenant_via.as_ref().is_some_and(|key| key.link.is_same_key(link))
}

/// The database's own check of a foreign key ignores row security.
fn may_be_hidden(parent: &Table, link: &ForeignKey, op: Op, written: &[usize]) -> bool {
    parent.has_row_security
        && !parent.is_off_limits
        && link.referenced.iter().all(|&column| parent.columns[column].is_readable)
        && (op == Op::Insert || op == Op::Update && link.columns.iter().any(|column| written.contains(column)))
}

pub fn soft_deleting_parents<'a>(model: &'a Model, table: &'a Table) -> impl Iterator<Item = &'a ForeignKey> {
    let links = table.parents.iter().map(|&link| &model.links[link]);
    links.filter(|link| model.tables[link.parent].guards.soft_delete.is_some())
}

/// The rows of the descendants that have guards of their own, which a write through `table` would skip.
fn in_stricter_descendants(model: &Model, table: &Table) -> impl Iterator<Item = Filter> {
    table.stricter_descendants.iter().filter_map(|&(id, _)| model.tables[id].object_id).map(Filter::StoredIn)
}

impl Writer<'_> {
    /// The rows that the caller may update or delete.
    pub fn write_scope(&self, table: &Table) -> Result<Filter> {
        let scope = self.context.scope(table)?;
        if table.stricter_descendants.is_empty() {
            return Ok(scope);
        }
        let elsewhere = in_stricter_descendants(self.context.model, table).map(Filter::negated);
        Ok(Filter::All(elsewhere.chain([scope]).collect()))
    }

    /// The rows that are not the caller's to write, whether or not they are soft-deleted.
    fn others_rows(&self, table: &Table) -> Option<Filter> {
        let stricter = in_stricter_descendants(self.context.model, table);
        let parts = Vec::from_iter(self.context.caller.others_rows(table).into_iter().chain(stricter));
        (!parts.is_empty()).then_some(Filter::Any(parts))
    }

    /// Tells the caller's row from another with the same key, since a key is not unique across inheritance.
    pub fn own_rows(&self, table: &Table) -> Filter {
        let others = if table.may_repeat_keys() { self.others_rows(table) } else { None };
        others.map_or(Filter::EVERYTHING.clone(), Filter::negated)
    }

    /// Whether a foreign key to or from a row of another tenant matches.
    pub async fn finds_foreign(&mut self, table: &Table, matching: Matching<'_>) -> Result<bool> {
        let foreign = self.context.caller.other_tenants(table);
        self.finds(table, matching, foreign.map(|foreign| Filter::All(vec![stored_in(table), foreign]))).await
    }

    /// Refuses a cascade from the parents that hold `values` to rows whose tenant cannot be told.
    pub async fn check_tenant_is_decided(&mut self, link: &ForeignKey, values: &[Row]) -> Result<()> {
        let model = self.context.model;
        let caller = self.context.caller;
        let child = &model.tables[link.child];
        let unclaimed = || Filter::All(vec![stored_in(child), caller.unclaimed_rows(child)]);
        let filter = link.reaches_undecided_rows(&model.tables).then(unclaimed);
        if self.finds(child, Matching::children(model, link, values), filter).await? {
            let name = &child.aggregate;
            return Err(Error::denied(format!(
                "this would change rows of `{name}` that may be another tenant's: it needs a `tenant-filter`"
            )));
        }
        Ok(())
    }

    /// Whether one of `keys` names a row of another tenant, or one that is otherwise not the caller's to write.
    pub async fn finds_others_key(&mut self, table: &Table, keys: &[Row]) -> Result<bool> {
        self.finds(table, Matching::on(&table.key, keys), self.others_rows(table)).await
    }

    pub(super) async fn finds(
        &mut self,
        table: &Table,
        matching: Matching<'_>,
        filter: Option<Filter>,
    ) -> Result<bool> {
        let Some(foreign) = filter else { return Ok(false) };
        let select = Select { max_rows: Some(1), ..Select::matching(table, matching, &foreign, &[]) };
        Ok(!self.transaction.select(&select).await?.is_empty())
    }

    /// A soft-deleted row is gone, and gets no new children. `before` is empty for an insert.
    pub async fn check_parents_are_live(
        &mut self,
        table: &Table,
        before: &[&Row],
        after: &[Option<Row>],
    ) -> Result<()> {
        let model = self.context.model;
        for link in soft_deleting_parents(model, table).collect::<Vec<_>>() {
            let parent = &model.tables[link.parent];
            let pointer = |row: &Row| (!table.guards.is_soft_deleted(row)).then(|| pick(row, &link.columns));
            let is_new =
                |(place, now): &(usize, Row)| before.get(*place).and_then(|row| pointer(row)).as_ref() != Some(now);
            let pointers = after.iter().enumerate().filter_map(|(place, row)| Some((place, pointer(row.as_ref()?)?)));
            let pointers = Vec::from_iter(HashSet::<Row>::from_iter(pointers.filter(is_new).map(|(_, now)| now)));
            let in_parent = stored_in(parent);
            // The lock waits for a soft delete that is under way, which a foreign key's own check may not.
            let select = Select {
                lock: Some(Lock::Key),
                ..Select::matching(parent, Matching::on(&link.referenced, &pointers), &in_parent, &parent.all_columns)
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

    /// Runs after the write, when the database's own check holds the parents in place.
    pub async fn check_tenants(
        &mut self,
        table: &Table,
        op: Op,
        written: &[usize],
        rows: &[Option<Row>],
    ) -> Result<()> {
        let model = self.context.model;
        if table.has_trigger(op) && !table.key.is_empty() {
            let keys: Vec<_> = rows.iter().flatten().map(|row| pick(row, &table.key)).collect();
            if self.has_changed_tenant(table, &keys).await? {
                return Err(Error::denied(format!(
                    "a trigger would give this row of `{}` to another tenant",
                    table.aggregate
                )));
            }
        }
        for link in links_to_check(model, table, op, written).collect::<Vec<_>>() {
            let pointers: HashSet<_> = rows.iter().flatten().map(|row| pick(row, &link.columns)).collect();
            self.check_pointers(table, link, pointers, may_be_hidden(&model.tables[link.parent], link, op, written))
                .await?;
        }
        Ok(())
    }

    /// Whether one of `keys` now names only rows of another tenant. Across inheritance it may name several rows.
    async fn has_changed_tenant(&mut self, table: &Table, keys: &[Row]) -> Result<bool> {
        let Some(foreign) = self.context.caller.other_tenants(table) else { return Ok(false) };
        let matching = Matching::on(&table.key, keys);
        let suspect = self.matched(table, matching, &foreign).await?;
        Ok(!suspect.is_empty() && !suspect.is_subset(&self.matched(table, matching, &foreign.negated()).await?))
    }

    /// The positions of the inputs that match a row.
    async fn matched(&mut self, table: &Table, matching: Matching<'_>, filter: &Filter) -> Result<HashSet<usize>> {
        let found = self.transaction.select(&Select::matching(table, matching, filter, &[])).await?;
        Ok(found.into_iter().map(|(position, _)| position).collect())
    }

    async fn check_pointers(
        &mut self,
        table: &Table,
        link: &ForeignKey,
        pointers: HashSet<Row>,
        may_be_hidden: bool,
    ) -> Result<()> {
        let parent = &self.context.model.tables[link.parent];
        let child_name = &table.aggregate;
        let parent_name = &parent.aggregate;
        let (unset, pointers): (Vec<_>, Vec<_>) = pointers.into_iter().partition(|it| it.iter().any(Value::is_null));
        let decides_tenant = decides_tenant(table, link);
        // An undo puts back what was there, which a key's SET NULL may have left without a tenant.
        if decides_tenant && !unset.is_empty() && self.undoing.is_none() {
            let message =
                format!("a row of `{child_name}` takes its tenant from `{parent_name}`, and must point at one");
            return Err(Error::denied(message));
        }
        if pointers.is_empty() {
            return Ok(());
        }
        parent.check_not_denied()?;
        let matching = Matching::on(&link.referenced, &pointers);
        let denied =
            || Error::denied(format!("a row of `{child_name}` may point only at the caller's own `{parent_name}`"));
        if self.finds_foreign(parent, matching).await? {
            return Err(denied());
        }
        if !decides_tenant && !may_be_hidden {
            return Ok(());
        }
        if self.matched(parent, matching, &stored_in(parent)).await?.len() == pointers.len() {
            Ok(())
        } else if may_be_hidden {
            Err(denied())
        } else {
            // The key is deferred or inherited, so another tenant could yet insert that parent and gain the row.
            Err(Error::constraint(format!("a row of `{child_name}` points at no row of `{parent_name}`")))
        }
    }
}
