//! Builds the filters that confine a caller to their own rows: by tenant, by row scope and by soft delete.

use std::borrow::Cow;
use std::sync::Arc;

use super::{Caller, Context, claims};
use crate::db::{Comparison, Filter, Fold};
use crate::error::{Error, Result};
use crate::event::Op;
use crate::model::catalog::Column;
use crate::model::system_tables::HistoryColumn;
use crate::model::{Strictness, Table, TenantKey, TenantSource};
use crate::value::{Equality, Kind, LazyJson, Value};

/// A tenant or row scope column, and the value that it has in the caller's rows.
type OwnerValue = (usize, Value);

/// Converts a token claim to a column's type. Returns `None` if the column would not store it unchanged.
pub(super) fn exact_value(claim: &str, kind: &Kind) -> Option<Value> {
    // A database would read "007" as 7, or trim trailing spaces, and so merge two identities.
    let is_noncanonical = *kind != Kind::Text
        && claim.trim().parse::<f64>().is_ok()
        && !claim.parse::<i64>().is_ok_and(|number| number.to_string() == claim);
    Value::from_input(&LazyJson::String(claim.into()), kind).ok().filter(|_| !is_noncanonical && !claim.ends_with(' '))
}

/// Like `exact_value`, but denies access on failure. `column` is in `table`, or in the parent that decides its tenant.
fn claim_value(table: &Table, column: &Column, what: &str, claim: Option<&str>) -> Result<Value> {
    let denied =
        |why: &str| Error::denied(format!("`{}` is divided by {what}, and the token's {why}", table.aggregate));
    exact_value(claim.ok_or_else(|| denied("is missing"))?, &column.kind)
        .ok_or_else(|| denied("cannot be stored there as it is"))
}

fn owner_value(table: &Table, column: usize, what: &str, claim: Option<&str>) -> Result<OwnerValue> {
    Ok((column, claim_value(table, &table.columns[column], what, claim)?))
}

fn equal((column, value): OwnerValue) -> Filter {
    Filter::Compare(column, Comparison::Identical, value)
}

fn not_equal(owned: OwnerValue) -> Filter {
    Filter::Any(vec![Filter::IsNull(owned.0), equal(owned).negated()])
}

/// Matches the rows that lack the owner value. Matches all rows if the caller's token has no usable value.
fn not_owned(owned: Result<Option<OwnerValue>>) -> Option<Filter> {
    owned.map_or(Some(Filter::EVERYTHING.clone()), |owned| owned.map(not_equal))
}

/// Matches the rows whose foreign key references a parent that passes `filter`.
fn pointing_at(key: &Arc<TenantKey>, filter: Filter) -> Filter {
    Filter::References { columns: key.fk.columns.clone(), key: key.clone(), filter: Box::new(filter) }
}

/// Matches the rows whose chain of foreign keys leads to the tenant, and to no other.
fn of_tenant(key: &Arc<TenantKey>, tenant: &Value) -> Filter {
    let parent_filter = match &key.parent_tenant {
        TenantSource::Column(column) => equal((*column, tenant.clone())),
        TenantSource::Key(next) => of_tenant(next, tenant),
    };
    let own = pointing_at(key, parent_filter);
    if key.is_unambiguous { own } else { Filter::All(vec![own, of_other_tenant(key, tenant).negated()]) }
}

/// Matches the rows whose foreign key references a parent that is not the tenant's.
fn of_other_tenant(key: &Arc<TenantKey>, tenant: &Value) -> Filter {
    let others = match &key.parent_tenant {
        TenantSource::Column(column) => not_equal((*column, tenant.clone())),
        TenantSource::Key(next) => of_tenant(next, tenant).negated(),
    };
    pointing_at(key, others)
}

/// Matches a system table's rows that record `value`, as text in the column `stored` or in a JSON `member` of it.
fn recorded_as(stored: usize, member: Option<&str>, equality: Equality, value: Value) -> Filter {
    let text = equality.canonical(&value.as_text().unwrap_or_default()).into_owned();
    let member = member.map(str::to_owned);
    match (equality, member) {
        (Equality::Padded, member) => Filter::Folded { column: stored, member, fold: Fold::TrailingSpaces, text },
        (Equality::Caseless, member) => Filter::Folded { column: stored, member, fold: Fold::Case, text },
        (_, None) => equal((stored, Value::text(text))),
        (Equality::Uuid, Some(member)) => Filter::JsonMember(stored, member, Value::text(text)),
        (Equality::Exact | Equality::Decimal, Some(member)) => Filter::JsonMember(stored, member, value),
    }
}

/// Returns the column's name, and those of its former names that no other column has had.
fn recorded_names(table: &Table, column: usize) -> impl Iterator<Item = &str> {
    let is_unambiguous = move |name: &&str| {
        let mut same_named = table.identity.former_columns.iter().filter(|former| former.name == *name);
        table.column_named(name).is_none() && same_named.all(|former| former.position == Some(column))
    };
    table
        .identity
        .former_columns
        .iter()
        .map(|former| &*former.name)
        .filter(is_unambiguous)
        .chain([&*table.columns[column].name])
}

impl Caller {
    pub fn tenant_in(&self, table: &Table) -> Result<Option<OwnerValue>> {
        table.tenant.map(|column| owner_value(table, column, "tenant", self.tenant.as_deref())).transpose()
    }

    pub fn row_scope_in(&self, table: &Table) -> Result<Option<OwnerValue>> {
        let policy = self.policy(table).filter(|policy| self.is_restricted_by(&policy.row_scope_roles));
        let Some((column, claim)) = policy.and_then(|policy| policy.row_scope.as_ref()) else { return Ok(None) };
        let text =
            if claim.eq_ignore_ascii_case("user_id") { self.user.clone() } else { claims::text(&self.claims, claim) };
        owner_value(table, *column, &format!("`{claim}`"), text.as_deref()).map(Some)
    }

    /// Converts the caller's tenant to the type of the tenant column, which may be in a parent table.
    fn tenant_value(&self, table: &Table, column: &Column) -> Result<Value> {
        claim_value(table, column, "tenant", self.tenant.as_deref())
    }

    /// Returns a filter for the caller's rows, or `None` unless the table takes its tenant from a parent.
    fn rows_via_parent(&self, table: &Table) -> Result<Option<Filter>> {
        let Some(key) = &table.tenant_via else { return Ok(None) };
        Ok(Some(of_tenant(key, &self.tenant_value(table, key.tenant_column())?)))
    }

    /// Returns whether a row in memory, such as a delta's image, is within the caller's tenant and row scope. If the
    /// tenant comes from a parent, the row does not contain it, so this checks only that the caller has a tenant.
    pub fn owns(&self, table: &Table, row: &[Option<Value>]) -> bool {
        let has_value = |(column, own): OwnerValue| {
            row[column].as_ref().is_some_and(|it| table.columns[column].values_equal(it, &own))
        };
        let owned = [self.tenant_in(table), self.row_scope_in(table)];
        owned.into_iter().all(|owned| owned.is_ok_and(|it| it.is_none_or(has_value))) && self.has_tenant_for(table)
    }

    /// Returns whether the caller's tenant fits the table's tenant column. True if the table has no tenants.
    pub(super) fn has_tenant_for(&self, table: &Table) -> bool {
        table.tenant_column().is_none_or(|column| self.tenant_value(table, column).is_ok())
    }

    /// Applies the row scope to a system table whose `images` columns contain rows of `table` as JSON. Both images must
    /// match, or the record of a row that changed owner would show the other owner's values.
    pub fn images_in_row_scope(&self, table: &Table, images: [usize; 2]) -> Result<Vec<Filter>> {
        let Some((column, value)) = self.row_scope_in(table)? else { return Ok(Vec::new()) };
        let is_own = |image: usize| {
            let has_value = |name| recorded_as(image, Some(name), table.columns[column].equality, value.clone());
            Filter::Any(recorded_names(table, column).map(has_value).chain([Filter::IsNull(image)]).collect())
        };
        Ok(images.map(is_own).into())
    }

    /// Converts the caller's user id to the type of an audit column. Returns NULL for an anonymous caller.
    pub fn user_in(&self, table: &Table, column: usize) -> Result<Value> {
        self.user.as_deref().map_or(Ok(Value::Null), |user| Ok(owner_value(table, column, "user", Some(user))?.1))
    }

    /// Returns a filter for the rows of other tenants, or `None` if the table has no tenants.
    pub fn other_tenants(&self, table: &Table) -> Option<Filter> {
        let via = self.rows_via_parent(table).map_or(Some(Filter::EVERYTHING.clone()), |own| own.map(Filter::negated));
        let direct = not_owned(self.tenant_in(table));
        let parts = Vec::from_iter(direct.into_iter().chain(via).chain(self.maybe_other_tenants(table)));
        (!parts.is_empty()).then_some(Filter::Any(parts))
    }

    /// In a table without a tenant rule, matches the rows that reference a parent which is not the caller's.
    fn maybe_other_tenants(&self, table: &Table) -> impl Iterator<Item = Filter> {
        table.possible_tenant_keys.iter().map(move |key| self.pointing_at_others(table, key))
    }

    /// In a table without a tenant rule, matches the rows that reference none of the caller's rows.
    pub fn unowned_rows(&self, table: &Table) -> Filter {
        let own = |key: &Arc<TenantKey>| Some(of_tenant(key, &self.tenant_value(table, key.tenant_column()).ok()?));
        Filter::All(table.possible_tenant_keys.iter().filter_map(own).map(Filter::negated).collect())
    }

    /// Matches the rows whose foreign key references a parent that is not the caller's.
    pub fn pointing_at_others(&self, table: &Table, key: &Arc<TenantKey>) -> Filter {
        match self.tenant_value(table, key.tenant_column()) {
            Ok(tenant) => of_other_tenant(key, &tenant),
            Err(_) => pointing_at(key, Filter::EVERYTHING.clone()),
        }
    }

    /// Returns a filter for the rows of other tenants or outside the row scope, or `None` if neither applies.
    pub fn others_rows(&self, table: &Table) -> Option<Filter> {
        let parts: Vec<_> = self.other_tenants(table).into_iter().chain(not_owned(self.row_scope_in(table))).collect();
        (!parts.is_empty()).then_some(Filter::Any(parts))
    }
}

impl<'a> Context<'a> {
    /// Returns the caller's tenant in canonical form, for records that span tables, such as a change set.
    pub fn tenant(&self) -> Option<Cow<'a, str>> {
        self.caller.tenant.as_deref().map(|tenant| self.model.tenant_equality.canonical(tenant))
    }

    /// Returns the caller's tenant in the canonical form that the table's events and history use.
    pub fn tenant_for(&self, table: &Table) -> Option<Cow<'a, str>> {
        let equality = table.tenant_equality().unwrap_or(self.model.tenant_equality);
        self.caller.tenant.as_deref().map(|tenant| equality.canonical(tenant))
    }

    /// Returns the tenant of a row that the caller has written. If the tenant comes from a parent, it is the caller's:
    /// that parent may be gone by now, but the write was allowed only because the parent was the caller's.
    pub fn tenant_of(&self, table: &Table, row: &[Value]) -> Option<String> {
        let Some(column) = table.tenant else { return self.tenant_for(table).map(Cow::into_owned) };
        Some(table.columns[column].equality.canonical(&row[column].as_text()?).into_owned())
    }

    /// Returns a filter for the rows that the caller may read. For writes, see `Writer::write_scope`.
    pub fn scope(&self, table: &Table) -> Result<Filter> {
        if let Some(subject) = self.model.history_subject(table) {
            return self.history_scope(subject);
        }
        let mut all = self.guard_filters(table)?;
        for &(id, strictness) in &table.stricter_descendants {
            let descendant = &self.model.tables[id];
            let allowed = match strictness {
                Strictness::ReadOnly => continue,
                Strictness::Filtered => self.descendant_scope(table, descendant),
                Strictness::Hidden => None,
            };
            let is_elsewhere = descendant.object_id.map(|id| Filter::StoredIn(id).negated());
            all.push(Filter::Any(is_elsewhere.into_iter().chain(allowed).collect()));
        }
        Ok(Filter::All(all))
    }

    fn guard_filters(&self, table: &Table) -> Result<Vec<Filter>> {
        let owned = self.caller.tenant_in(table)?.into_iter().chain(self.caller.row_scope_in(table)?);
        let is_live = |column: usize| match table.columns[column].kind {
            Kind::Bool => Filter::Any(vec![Filter::IsNull(column), equal((column, Value::Bool(false)))]),
            Kind::Int | Kind::BigInt | Kind::Unsigned | Kind::Untyped => {
                Filter::Any(vec![Filter::IsNull(column), equal((column, Value::Int(0)))])
            }
            _ => Filter::IsNull(column),
        };
        let via = self.caller.rows_via_parent(table)?;
        Ok(owned.map(equal).chain(via).chain(table.guards.soft_delete.map(is_live)).collect())
    }

    /// Returns a filter, on the ancestor's columns, for the descendant's rows that the caller may read through it.
    /// Returns `None` if the ancestor would show more than the descendant does, or lacks a column that a guard tests.
    fn descendant_scope(&self, ancestor: &Table, descendant: &Table) -> Option<Filter> {
        self.may_read(descendant).ok()?;
        for (column, name) in ancestor.column_names().enumerate().filter(|(at, _)| !ancestor.hidden_columns[*at]) {
            let own = descendant.column_position(name)?;
            let is_denied = self.caller.is_read_denied(descendant, own);
            let is_masked = descendant.guards.encrypted.contains_key(&own);
            if is_denied && !self.caller.is_read_denied(ancestor, column)
                || is_masked && !ancestor.guards.encrypted.contains_key(&column)
            {
                return None;
            }
        }
        let mut all = self.guard_filters(descendant).ok()?;
        all.extend(self.caller.maybe_other_tenants(descendant).map(Filter::negated));
        remap_columns(Filter::All(all), &|column| ancestor.column_position(&descendant.columns[column].name))
    }

    fn history_scope(&self, subject: &Table) -> Result<Filter> {
        let is_entity = |name: &str| equal((HistoryColumn::Entity as usize, Value::text(name)));
        let mut all = vec![Filter::Any(subject.all_names().map(is_entity).collect())];
        if let Some(column) = subject.tenant_column() {
            let tenant = self.caller.tenant_value(subject, column)?;
            all.push(recorded_as(HistoryColumn::Tenant as usize, None, column.equality, tenant));
        }
        let images = [HistoryColumn::Before as usize, HistoryColumn::After as usize];
        all.extend(self.caller.images_in_row_scope(subject, images)?);
        if let Some((column, _)) = self.caller.row_scope_in(subject)? {
            // If the scope column's name was reused, older entries have another column's value under it. Hide those.
            let same_named =
                subject.identity.former_columns.iter().filter(|it| it.name == subject.columns[column].name);
            let last_use = same_named.map(|it| it.last_use()).max().map(Value::timestamp);
            all.extend(last_use.map(|it| Filter::Compare(HistoryColumn::ChangedAt as usize, Comparison::Greater, it)));
        }
        all.extend(self.visible_updates(subject));
        Ok(Filter::All(all))
    }

    /// Hides the history entries of updates that changed only denied columns, which could confirm a guess at their
    /// values. Columns that change on every update are ignored. Returns `None` if no column is denied to the caller.
    fn visible_updates(&self, subject: &Table) -> Option<Filter> {
        let is_denied = |column: usize| self.caller.is_read_denied(subject, column);
        subject.all_columns.iter().find(|&&column| is_denied(column))?;
        let is_relevant = |&&column: &&usize| {
            let Column { changes_on_write, has_update_default, .. } = subject.columns[column];
            let always_moves = changes_on_write || has_update_default || subject.guards.advances_on_undo(column);
            !is_denied(column) && !subject.hidden_columns[column] && !always_moves
        };
        let names = subject.all_columns.iter().filter(is_relevant).flat_map(|&column| recorded_names(subject, column));
        let lists_column = |name: &str| {
            let pattern = Value::text(name).to_json().replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_");
            Filter::Like(HistoryColumn::ChangedColumns as usize, format!("%{pattern}%"))
        };
        let is_no_update = equal((HistoryColumn::Op as usize, Value::text(Op::Update.as_str()))).negated();
        Some(Filter::Any(names.map(lists_column).chain([is_no_update]).collect()))
    }
}

/// Rewrites a scope filter for a table with other column positions. Returns `None` if that table lacks a column.
fn remap_columns(filter: Filter, position: &dyn Fn(usize) -> Option<usize>) -> Option<Filter> {
    let each = |parts: Vec<Filter>| parts.into_iter().map(|part| remap_columns(part, position)).collect::<Option<_>>();
    Some(match filter {
        Filter::All(parts) => Filter::All(each(parts)?),
        Filter::Any(parts) => Filter::Any(each(parts)?),
        Filter::Not(inner) => remap_columns(*inner, position)?.negated(),
        Filter::Compare(column, comparison, value) => Filter::Compare(position(column)?, comparison, value),
        Filter::IsNull(column) => Filter::IsNull(position(column)?),
        Filter::References { columns, key, filter } => {
            Filter::References { columns: columns.into_iter().map(position).collect::<Option<_>>()?, key, filter }
        }
        _ => return None,
    })
}
