//! Which rows a caller reaches.

use std::borrow::Cow;
use std::sync::Arc;

use super::{Caller, Context, claims};
use crate::db::{Comparison, Filter, Fold};
use crate::error::{Error, Result};
use crate::event::Op;
use crate::model::catalog::Column;
use crate::model::system_tables::HistoryColumn;
use crate::model::{Strictness, Table, TenantKey, TenantSource};
use crate::value::{Equality, Kind, Lazy, Value};

/// A column, and the value that the caller's rows hold there.
type Owned = (usize, Value);

/// A claim as a value of the column, if the column would store it unchanged.
pub(super) fn exactly(claim: &str, kind: &Kind) -> Option<Value> {
    // A database would take "007" for 7, or cut off trailing spaces, and so merge two identities.
    let is_odd_number = *kind != Kind::Text
        && claim.trim().parse::<f64>().is_ok()
        && !claim.parse::<i64>().is_ok_and(|number| number.to_string() == claim);
    Value::from_input(&Lazy::String(claim.into()), kind).ok().filter(|_| !is_odd_number && !claim.ends_with(' '))
}

/// `column` is that of `table`, or of the parent from which it takes its tenant.
fn claimed(table: &Table, column: &Column, what: &str, claim: Option<&str>) -> Result<Value> {
    let denied =
        |why: &str| Error::denied(format!("`{}` is divided by {what}, and the token's {why}", table.aggregate));
    exactly(claim.ok_or_else(|| denied("is missing"))?, &column.kind)
        .ok_or_else(|| denied("cannot be stored there as it is"))
}

fn owned(table: &Table, column: usize, what: &str, claim: Option<&str>) -> Result<Owned> {
    Ok((column, claimed(table, &table.columns[column], what, claim)?))
}

fn equal((column, value): Owned) -> Filter {
    Filter::Compare(column, Comparison::Identical, value)
}

fn unlike(owned: Owned) -> Filter {
    Filter::Any(vec![Filter::IsNull(owned.0), equal(owned).negated()])
}

/// The rows that do not hold the value; all of them if the caller has none.
fn others(owned: Result<Option<Owned>>) -> Option<Filter> {
    owned.map_or(Some(Filter::EVERYTHING.clone()), |owned| owned.map(unlike))
}

/// The rows whose key points at a parent that passes the filter.
fn pointing_at(key: &Arc<TenantKey>, filter: Filter) -> Filter {
    Filter::PointsAt { columns: key.link.columns.clone(), key: key.clone(), filter: Box::new(filter) }
}

/// The rows whose key leads to the tenant, and to no other.
fn leading_to(key: &Arc<TenantKey>, tenant: &Value) -> Filter {
    let own = pointing_at(
        key,
        match &key.parent_tenant {
            TenantSource::Column(column) => equal((*column, tenant.clone())),
            TenantSource::Key(next) => leading_to(next, tenant),
        },
    );
    if key.is_unambiguous { own } else { Filter::All(vec![own, leading_elsewhere(key, tenant).negated()]) }
}

/// The rows whose key points at a parent that is not the tenant's.
fn leading_elsewhere(key: &Arc<TenantKey>, tenant: &Value) -> Filter {
    let others = match &key.parent_tenant {
        TenantSource::Column(column) => unlike((*column, tenant.clone())),
        TenantSource::Key(next) => leading_to(next, tenant).negated(),
    };
    pointing_at(key, others)
}

/// For a store that has a column's value as text in `stored`, or in the `member` of the JSON object there.
fn recorded_as(stored: usize, member: Option<&str>, equality: Equality, value: Value) -> Filter {
    let text = equality.canonical(&value.as_text().unwrap_or_default()).into_owned();
    let member = member.map(str::to_owned);
    match (equality, member) {
        (Equality::Padded, member) => Filter::Folded { column: stored, member, fold: Fold::TrailingSpaces, text },
        (Equality::Caseless, member) => Filter::Folded { column: stored, member, fold: Fold::Case, text },
        (_, None) => equal((stored, Value::text(text))),
        (Equality::Uuid, Some(member)) => Filter::Member(stored, member, Value::text(text)),
        (Equality::Exact | Equality::Decimal, Some(member)) => Filter::Member(stored, member, value),
    }
}

/// The column's name, and those of its former names that no other column has had.
fn recorded_names(table: &Table, column: usize) -> impl Iterator<Item = &str> {
    let is_unambiguous = move |name: &&str| {
        let mut namesakes = table.past.columns.iter().filter(|former| former.name == *name);
        table.column_named(name).is_none() && namesakes.all(|former| former.position == Some(column))
    };
    table.past.columns.iter().map(|former| &*former.name).filter(is_unambiguous).chain([&*table.columns[column].name])
}

impl Caller {
    pub fn tenant_in(&self, table: &Table) -> Result<Option<Owned>> {
        table.tenant.map(|column| owned(table, column, "tenant", self.tenant.as_deref())).transpose()
    }

    pub fn row_scope_in(&self, table: &Table) -> Result<Option<Owned>> {
        let policy = self.policy(table).filter(|policy| self.is_among(&policy.row_scope_roles));
        let Some((column, claim)) = policy.and_then(|policy| policy.row_scope.as_ref()) else { return Ok(None) };
        let text =
            if claim.eq_ignore_ascii_case("user_id") { self.user.clone() } else { claims::text(&self.claims, claim) };
        owned(table, *column, &format!("`{claim}`"), text.as_deref()).map(Some)
    }

    /// The caller's tenant as a value of the column that decides it, wherever that is.
    fn tenant_value(&self, table: &Table, column: &Column) -> Result<Value> {
        claimed(table, column, "tenant", self.tenant.as_deref())
    }

    /// The caller's rows of a table that takes its tenant from a parent.
    fn rows_via_parent(&self, table: &Table) -> Result<Option<Filter>> {
        let Some(key) = &table.tenant_via else { return Ok(None) };
        Ok(Some(leading_to(key, &self.tenant_value(table, key.tenant_column())?)))
    }

    /// Whether a row that is not in the table, such as a delta's, is within tenant and row scope. A tenant that a
    /// parent decides is not in the row, so of that it checks only that the caller has one.
    pub fn owns(&self, table: &Table, row: &[Option<Value>]) -> bool {
        let holds =
            |(column, own): Owned| row[column].as_ref().is_some_and(|it| table.columns[column].equates(it, &own));
        let owned = [self.tenant_in(table), self.row_scope_in(table)];
        owned.into_iter().all(|owned| owned.is_ok_and(|it| it.is_none_or(holds))) && self.has_tenant_for(table)
    }

    /// Whether the caller has a tenant that the table's rows can have, if it needs one.
    pub(super) fn has_tenant_for(&self, table: &Table) -> bool {
        table.tenant_column().is_none_or(|column| self.tenant_value(table, column).is_ok())
    }

    /// For a store that has a row of `table` as JSON in these columns. Both images count, or the record
    /// of a row that changed hands would show the other's values.
    pub fn images_in_row_scope(&self, table: &Table, images: [usize; 2]) -> Result<Vec<Filter>> {
        let Some((column, value)) = self.row_scope_in(table)? else { return Ok(Vec::new()) };
        let is_own = |image: usize| {
            let holds = |name| recorded_as(image, Some(name), table.columns[column].equality, value.clone());
            Filter::Any(recorded_names(table, column).map(holds).chain([Filter::IsNull(image)]).collect())
        };
        Ok(images.map(is_own).into())
    }

    /// The caller as a value of an audit column: NULL if anonymous.
    pub fn user_in(&self, table: &Table, column: usize) -> Result<Value> {
        self.user.as_deref().map_or(Ok(Value::Null), |user| Ok(owned(table, column, "user", Some(user))?.1))
    }

    /// `None` if the table has no tenants.
    pub fn other_tenants(&self, table: &Table) -> Option<Filter> {
        let via = self.rows_via_parent(table).map_or(Some(Filter::EVERYTHING.clone()), |own| own.map(Filter::negated));
        let parts =
            Vec::from_iter(others(self.tenant_in(table)).into_iter().chain(via).chain(self.possibly_others(table)));
        (!parts.is_empty()).then_some(Filter::Any(parts))
    }

    /// In a table that no rule ties to a tenant, the rows that point at a row which is not the caller's.
    fn possibly_others(&self, table: &Table) -> impl Iterator<Item = Filter> {
        table.possible_tenant_keys.iter().map(move |key| self.pointing_at_others(table, key))
    }

    /// In such a table, the rows that point at none of the caller's.
    pub fn unclaimed_rows(&self, table: &Table) -> Filter {
        let own = |key: &Arc<TenantKey>| Some(leading_to(key, &self.tenant_value(table, key.tenant_column()).ok()?));
        Filter::All(table.possible_tenant_keys.iter().filter_map(own).map(Filter::negated).collect())
    }

    /// The rows whose key points at a row which is not the caller's.
    pub fn pointing_at_others(&self, table: &Table, key: &Arc<TenantKey>) -> Filter {
        match self.tenant_value(table, key.tenant_column()) {
            Ok(tenant) => leading_elsewhere(key, &tenant),
            Err(_) => pointing_at(key, Filter::EVERYTHING.clone()),
        }
    }

    /// The rows of other tenants, and those outside the row scope.
    pub fn others_rows(&self, table: &Table) -> Option<Filter> {
        let parts: Vec<_> = self.other_tenants(table).into_iter().chain(others(self.row_scope_in(table))).collect();
        (!parts.is_empty()).then_some(Filter::Any(parts))
    }
}

impl<'a> Context<'a> {
    /// The caller's tenant as stores record it, where no table decides how tenants compare.
    pub fn tenant(&self) -> Option<Cow<'a, str>> {
        self.caller.tenant.as_deref().map(|tenant| self.model.tenant_equality.canonical(tenant))
    }

    /// The caller's tenant as the events and the history of the table record it.
    pub fn tenant_for(&self, table: &Table) -> Option<Cow<'a, str>> {
        let equality = table.tenant_equality().unwrap_or(self.model.tenant_equality);
        self.caller.tenant.as_deref().map(|tenant| equality.canonical(tenant))
    }

    /// The tenant of a row that the caller's write has changed. A parent that decides it may be gone by now, but the
    /// write was allowed only because that parent was the caller's.
    pub fn tenant_of(&self, table: &Table, row: &[Value]) -> Option<String> {
        let Some(column) = table.tenant else { return self.tenant_for(table).map(Cow::into_owned) };
        Some(table.columns[column].equality.canonical(&row[column].as_text()?).into_owned())
    }

    /// The rows that the caller may read. `Writer::write_scope` has those that it may write.
    pub fn scope(&self, table: &Table) -> Result<Filter> {
        if let Some(subject) = self.model.subject_of(table) {
            return self.history_scope(subject);
        }
        let mut all = self.own_conditions(table)?;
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

    fn own_conditions(&self, table: &Table) -> Result<Vec<Filter>> {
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

    /// The descendant's rows that the caller may reach through its ancestor, in terms of the ancestor's columns. `None`
    /// if the ancestor would show more of a row than the descendant does, or lacks a column that its guards test.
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
        let mut all = self.own_conditions(descendant).ok()?;
        all.extend(self.caller.possibly_others(descendant).map(Filter::negated));
        renumbered(Filter::All(all), &|column| ancestor.column_position(&descendant.columns[column].name))
    }

    fn history_scope(&self, subject: &Table) -> Result<Filter> {
        let is_entity = |name: &str| equal((HistoryColumn::Entity as usize, Value::text(name)));
        let mut all = vec![Filter::Any(subject.all_names().map(is_entity).collect())];
        if let Some(column) = subject.tenant_column() {
            let tenant = self.caller.tenant_value(subject, column)?;
            all.push(recorded_as(HistoryColumn::Tenant as usize, None, column.equality, tenant));
        }
        all.extend(
            self.caller
                .images_in_row_scope(subject, [HistoryColumn::Before as usize, HistoryColumn::After as usize])?,
        );
        if let Some((column, _)) = self.caller.row_scope_in(subject)? {
            // An earlier entry has another column's value under this name.
            let namesakes = subject.past.columns.iter().filter(|it| it.name == subject.columns[column].name);
            let last_use = namesakes.map(|it| it.last_use()).max().map(Value::moment);
            all.extend(last_use.map(|it| Filter::Compare(HistoryColumn::ChangedAt as usize, Comparison::Greater, it)));
        }
        all.extend(self.visible_updates(subject));
        Ok(Filter::All(all))
    }

    /// An entry for an update of denied columns alone would tell whether a guess at their values was right. Columns
    /// that move at every update do not make it worth showing. `None` if the caller is denied no column.
    fn visible_updates(&self, subject: &Table) -> Option<Filter> {
        let is_denied = |column: usize| self.caller.is_read_denied(subject, column);
        subject.all_columns.iter().find(|&&column| is_denied(column))?;
        let is_news = |&&column: &&usize| {
            let Column { moves_by_itself, has_update_default, .. } = subject.columns[column];
            let always_moves = moves_by_itself || has_update_default || subject.guards.moves_on(column);
            !is_denied(column) && !subject.hidden_columns[column] && !always_moves
        };
        let news = subject.all_columns.iter().filter(is_news).flat_map(|&column| recorded_names(subject, column));
        let lists = |name: &str| {
            let pattern = Value::text(name).to_json().replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_");
            Filter::Like(HistoryColumn::ChangedColumns as usize, format!("%{pattern}%"))
        };
        let is_no_update = equal((HistoryColumn::Op as usize, Value::text(Op::Update.as_str()))).negated();
        Some(Filter::Any(news.map(lists).chain([is_no_update]).collect()))
    }
}

/// A scope's filter for another table, which has its columns at other positions. `None` if it lacks one.
fn renumbered(filter: Filter, position: &dyn Fn(usize) -> Option<usize>) -> Option<Filter> {
    let each = |parts: Vec<Filter>| parts.into_iter().map(|part| renumbered(part, position)).collect::<Option<_>>();
    Some(match filter {
        Filter::All(parts) => Filter::All(each(parts)?),
        Filter::Any(parts) => Filter::Any(each(parts)?),
        Filter::Not(inner) => renumbered(*inner, position)?.negated(),
        Filter::Compare(column, comparison, value) => Filter::Compare(position(column)?, comparison, value),
        Filter::IsNull(column) => Filter::IsNull(position(column)?),
        Filter::PointsAt { columns, key, filter } => {
            Filter::PointsAt { columns: columns.into_iter().map(position).collect::<Option<_>>()?, key, filter }
        }
        _ => return None,
    })
}
