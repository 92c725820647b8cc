//! Which rows a caller reaches.

use super::{Caller, Context};
use crate::auth::claims;
use crate::db::{Comparison, Filter};
use crate::error::{Error, Result};
use crate::event::Op;
use crate::model::Table;
use crate::model::stores::HistoryColumn;
use crate::value::{Json, Kind, Value};

/// A column, and the value that the caller's rows hold there.
type Owned = (usize, Value);

/// A claim as a value of the column, if the column would store it unchanged.
pub(super) fn exactly(claim: &str, kind: &Kind) -> Option<Value> {
    // A database would take "007" for 7, or cut off trailing spaces, and so merge two identities.
    let is_odd_number = *kind != Kind::Text
        && claim.trim().parse::<f64>().is_ok()
        && !claim.parse::<i64>().is_ok_and(|number| number.to_string() == claim);
    Value::from_input(&Json::String(claim.to_owned()), kind).ok().filter(|_| !is_odd_number && !claim.ends_with(' '))
}

fn owned(table: &Table, column: usize, what: &str, claim: Option<&str>) -> Result<Owned> {
    let denied =
        |why: &str| Error::denied(format!("`{}` is divided by {what}, and the token's {why}", table.aggregate));
    let value = exactly(claim.ok_or_else(|| denied("is missing"))?, &table.columns[column].kind);
    Ok((column, value.ok_or_else(|| denied("cannot be stored there as it is"))?))
}

fn equal((column, value): Owned) -> Filter {
    Filter::Compare(column, Comparison::Identical, value)
}

/// The rows that do not hold the value; all of them if the caller has none.
fn others(owned: Result<Option<Owned>>) -> Option<Filter> {
    let unlike = |owned: Owned| Filter::Any(vec![Filter::IsNull(owned.0), equal(owned).negated()]);
    owned.map_or(Some(Filter::EVERYTHING.clone()), |owned| owned.map(unlike))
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

    /// Whether a row that is not in the table, such as a delta's, is within tenant and row scope.
    pub fn owns(&self, table: &Table, row: &[Option<Value>]) -> bool {
        let holds =
            |(column, own): Owned| row[column].as_ref().is_some_and(|it| it.same_as(&own, &table.columns[column].kind));
        [self.tenant_in(table), self.row_scope_in(table)]
            .into_iter()
            .all(|owned| owned.is_ok_and(|it| it.is_none_or(holds)))
    }

    /// For a store that has a row of `table` as JSON in these columns. Both images count, or the record
    /// of a row that changed hands would show the other's values.
    pub fn images_in_row_scope(&self, table: &Table, images: [usize; 2]) -> Result<Vec<Filter>> {
        let Some((column, value)) = self.row_scope_in(table)? else { return Ok(Vec::new()) };
        let is_own = |image: usize| {
            let holds = |value| Filter::Member(image, table.columns[column].name.clone(), value);
            Filter::Any(as_stored(table, column, value.clone()).map(holds).chain([Filter::IsNull(image)]).collect())
        };
        Ok(images.map(is_own).into())
    }

    /// The caller as a value of an audit column: NULL if anonymous.
    pub fn user_in(&self, table: &Table, column: usize) -> Result<Value> {
        self.user.as_deref().map_or(Ok(Value::Null), |user| Ok(owned(table, column, "user", Some(user))?.1))
    }

    /// `None` if the table has no tenants.
    pub fn other_tenants(&self, table: &Table) -> Option<Filter> {
        others(self.tenant_in(table))
    }

    /// The rows of other tenants, and those outside the row scope.
    pub fn others_rows(&self, table: &Table) -> Option<Filter> {
        let parts: Vec<_> = self.other_tenants(table).into_iter().chain(others(self.row_scope_in(table))).collect();
        (!parts.is_empty()).then_some(Filter::Any(parts))
    }
}

impl Context<'_> {
    /// The rows that the caller may read and write.
    pub fn scope(&self, table: &Table) -> Result<Filter> {
        if let Some(subject) = self.model.subject_of(table) {
            return self.history_scope(subject);
        }
        let owned = self.caller.tenant_in(table)?.into_iter().chain(self.caller.row_scope_in(table)?);
        let is_live = |column: usize| match table.columns[column].kind {
            Kind::Bool => Filter::Any(vec![Filter::IsNull(column), equal((column, Value::Bool(false)))]),
            Kind::Int | Kind::BigInt | Kind::Unsigned | Kind::Untyped => {
                Filter::Any(vec![Filter::IsNull(column), equal((column, Value::Int(0)))])
            }
            _ => Filter::IsNull(column),
        };
        Ok(Filter::All(owned.map(equal).chain(table.guards.soft_delete.map(is_live)).collect()))
    }

    fn history_scope(&self, subject: &Table) -> Result<Filter> {
        let is_entity = |name: &str| equal((HistoryColumn::Entity as usize, Value::text(name)));
        let mut all = vec![Filter::Any(subject.all_names().map(is_entity).collect())];
        if let Some((column, tenant)) = self.caller.tenant_in(subject)? {
            let as_text = |tenant: Value| {
                equal((HistoryColumn::Tenant as usize, Value::text(tenant.into_text().unwrap_or_default())))
            };
            all.push(Filter::Any(as_stored(subject, column, tenant).map(as_text).collect()));
        }
        all.extend(
            self.caller
                .images_in_row_scope(subject, [HistoryColumn::Before as usize, HistoryColumn::After as usize])?,
        );
        // An update of denied columns alone would tell, by leaving an entry or not, whether a guess was right.
        let (denied, readable): (Vec<_>, Vec<_>) =
            subject.all_columns.iter().partition(|&&column| self.caller.is_read_denied(subject, column));
        if !denied.is_empty() {
            let lists = |&column: &usize| {
                let name = Value::text(&*subject.columns[column].name).to_json();
                let pattern = name.replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_");
                Filter::Like(HistoryColumn::ChangedColumns as usize, format!("%{pattern}%"))
            };
            let is_no_update = equal((HistoryColumn::Op as usize, Value::text(Op::Update.as_str()))).negated();
            all.push(Filter::Any(readable.into_iter().map(lists).chain([is_no_update]).collect()));
        }
        Ok(Filter::All(all))
    }
}

/// The spellings that a claim's value may have in a store: a database gives a UUID back in lower case.
fn as_stored(table: &Table, column: usize, value: Value) -> impl Iterator<Item = Value> {
    let lower = value.as_text().map(|text| Value::text(text.to_lowercase()));
    let lower = lower.filter(|it| *it != value && it.same_as(&value, &table.columns[column].kind));
    lower.into_iter().chain([value])
}
