//! Reads, locks and updates change sets in their system tables.

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;
use jiff::tz::Offset;

use super::Undo;
use crate::api::caller::{Caller, Context};
use crate::db::{Comparison, Filter, Lock, Matching, Page, RowSource, Select, Sort, Transaction};
use crate::error::{Code, Error, Result};
use crate::model::schema_history::ResolvedTable;
use crate::model::system_tables::change_sets::{ChangeSetTables, sets, terms};
use crate::model::{Model, Table, TableChanges};
use crate::rules::{HoldRule, OnConflict};
use crate::store::{Decision, Decisions, LogSet, SetDetails};
use crate::value::{Row, Value, temporal};

pub use crate::model::system_tables::change_sets::{
    sets::APPROVED, sets::FORCED, sets::HELD, sets::PARTIAL, sets::REJECTED, sets::RELEASED, sets::UNDOING,
    sets::UNDONE,
};

#[derive(Clone)]
pub struct ChangeSet {
    pub id: i64,
    pub state: String,
    /// `None` if the stored value is not a valid time.
    pub expires_at: Option<Timestamp>,
    stored_expiry: Value,
    pub created_at: Option<Timestamp>,
    pub requester: Option<String>,
    pub tenant: Option<String>,
    /// `None` if the stored value is not a JSON list of names.
    pub tables: Option<Vec<String>>,
    pub terms: Terms,
    pub decisions: Decisions,
    /// Empty for a set of storage format 1 or of another program.
    pub changes: Vec<TableChanges>,
    pub row_count: Option<u64>,
    /// Set if it comes from the log.
    pub log: Option<Box<LogSet>>,
}

/// The rules in force when the set was created.
#[derive(Clone, Default)]
pub struct Terms {
    /// `Some` if the set needs a review. The reviewer must have all of these roles.
    pub approver_roles: Option<BTreeSet<String>>,
    /// The requester may not review the set: the rule `self-approve: false`.
    pub bars_requester: bool,
    /// Whether an undo changes nothing if any row conflicts. A request's `onConflict` overrides this.
    pub refuses_conflicts: bool,
    /// The schema history revision whose names the set uses. `None` for sets of storage format 1 or another program.
    pub revision: Option<i64>,
    /// The set awaits review because of `hold-over`.
    pub is_over_limit: bool,
    pub is_stored: bool,
}

pub const OLDEST_FIRST: &[Sort] = &[Sort { column: sets::ID, is_descending: false }];

pub fn system_tables(model: &Model) -> Result<&ChangeSetTables> {
    model.change_sets.as_ref().ok_or_else(|| Error::bad_input("no table is deferrable"))
}

pub fn equal(column: usize, value: Value) -> Filter {
    Filter::Compare(column, Comparison::Identical, value)
}

/// The ids above the first and below the second, where given.
pub type IdBounds = (Option<i64>, Option<i64>);

pub fn id_bounds(column: usize, (above, below): IdBounds) -> Vec<Filter> {
    let bounds = [(Comparison::Greater, above), (Comparison::Less, below)];
    bounds.into_iter().filter_map(|(test, id)| Some(Filter::Compare(column, test, Value::Int(id?)))).collect()
}

/// Matches the sets of the caller's tenant. A caller without a tenant matches only the sets without one.
pub fn tenant_filter(context: Context) -> Filter {
    let Some((claimed, canonical)) = context.caller.tenant.as_deref().zip(context.tenant()) else {
        return Filter::IsNull(sets::TENANT);
    };
    // A set created before the tenant columns had their current type stores the tenant as the token claim spelled it.
    let spellings = BTreeSet::from([claimed, &canonical]);
    Filter::Any(spellings.into_iter().map(|tenant| equal(sets::TENANT, Value::text(tenant))).collect())
}

fn parse_time(value: &Value) -> Option<Timestamp> {
    Offset::UTC.to_timestamp(temporal::to_utc(&value.as_text()?)?).ok()
}

/// Reads a row of the terms. One of storage format 1 has only its latest review.
fn decisions_in(row: &Row) -> Decisions {
    let text = |column: usize| row[column].clone().into_text();
    let latest_review = |name: String| Decision {
        is_partial: name == FORCED,
        name,
        by: text(terms::DECIDED_BY),
        reason: text(terms::REASON),
        at: parse_time(&row[terms::DECIDED_AT]).map(|time| time.as_microsecond()),
    };
    let all = text(terms::DECISIONS).and_then(|lines| Decisions::parse(&lines));
    all.unwrap_or_else(|| Decisions(Vec::from_iter(text(terms::DECISION).map(latest_review))))
}

impl ChangeSet {
    pub fn from_log(set: LogSet, now: Timestamp) -> Self {
        let SetDetails { tables, rules, revision, .. } = &set.details;
        let mut converted = Self {
            id: set.id,
            state: set.state.clone(),
            expires_at: Timestamp::from_microsecond(set.expires_at).ok(),
            stored_expiry: Value::Null,
            created_at: Timestamp::from_microsecond(set.created_at).ok(),
            requester: set.requester.clone(),
            tenant: set.tenant.clone(),
            tables: Some(tables.iter().map(|table| table.name.clone()).collect()),
            terms: Terms {
                approver_roles: (rules.hold == HoldRule::UntilApproved).then(|| rules.approver_roles.clone()),
                bars_requester: false,
                refuses_conflicts: rules.refuses_conflicts,
                revision: Some(*revision),
                is_over_limit: rules.is_over_limit,
                is_stored: true,
            },
            decisions: set.decisions.clone(),
            changes: tables.clone(),
            row_count: Some(set.row_count()),
            log: None,
        };
        if converted.is_open() && set.release_at.is_none() && set.expires_at <= now.as_microsecond() {
            converted.state = RELEASED.into();
        }
        Self { log: Some(Box::new(set)), ..converted }
    }

    /// Returns whether another program made the set, so that it can span tenants and belongs to no caller.
    pub fn is_external(&self) -> bool {
        self.log.as_ref().is_some_and(|set| !set.details.is_owned)
    }

    /// Returns whether the caller may decide the set whoever made it, as a reviewer of mass changes may.
    pub fn is_reviewed_by(&self, caller: &Caller) -> bool {
        let has_roles = |roles: &BTreeSet<String>| !roles.is_empty() && roles.iter().all(|role| caller.has_role(role));
        self.terms.is_over_limit && caller.is_tenantless && self.terms.approver_roles.as_ref().is_some_and(has_roles)
    }

    /// Returns whether the caller deals with the set as a whole, without regard to who owns its rows.
    pub fn spans_tenants_for(&self, caller: &Caller) -> bool {
        self.is_external() || self.is_reviewed_by(caller)
    }

    /// Returns whether the set is of the caller's tenant, or is another program's and the caller has its undo roles.
    pub fn is_within_reach(&self, context: Context) -> bool {
        let caller = context.caller;
        match self.log.as_ref().filter(|_| self.is_external()) {
            Some(set) => caller.is_tenantless && set.details.rules.undo_roles.iter().all(|role| caller.has_role(role)),
            None => self.tenant == caller.tenant || self.tenant.as_deref() == context.tenant().as_deref(),
        }
    }

    /// Returns whether the caller may know that the set exists.
    pub fn is_visible(&self, context: Context) -> bool {
        self.is_within_reach(context) || self.is_reviewed_by(context.caller)
    }

    /// Returns whether the set has yet to be fully undone, released or force-rejected.
    pub fn is_open(&self) -> bool {
        [HELD, PARTIAL].contains(&&*self.state) && self.decisions.last_review().is_none_or(|it| it.name != FORCED)
    }

    /// Returns whether it is certain that no sink has had an event of the set.
    pub fn holds_events(&self) -> bool {
        self.awaits_review() || self.log.as_ref().is_some_and(|set| set.release_at.is_some())
    }

    pub fn awaits_review(&self) -> bool {
        self.is_open() && self.terms.approver_roles.is_some()
    }

    /// Looks up each of the set's tables in the schema history, since it may have been renamed or dropped.
    pub fn resolve_tables<'a>(&self, model: &'a Model) -> impl Iterator<Item = ResolvedTable<'a>> {
        let named = self.tables.iter().flatten().map(|name| model.resolve_table(name, self.terms.revision));
        named.chain(self.tables.is_none().then_some(ResolvedTable::Unknown))
    }

    /// Returns the set's tables that still exist, renamed or not.
    pub fn existing_tables<'a>(&self, model: &'a Model) -> impl Iterator<Item = &'a Table> {
        self.resolve_tables(model)
            .filter_map(|resolved| if let ResolvedTable::Exists(table, _) = resolved { Some(table) } else { None })
    }

    /// Fails with a stale-model error if the set names a table from a newer schema than this instance has loaded.
    pub fn check_tables_are_known(&self, model: &Model) -> Result<()> {
        let is_newer = self.terms.revision > Some(model.schema_history.revision());
        let is_missing = |resolved| matches!(resolved, ResolvedTable::Unknown | ResolvedTable::Dropped(_));
        if is_newer && self.resolve_tables(model).any(is_missing) { Err(Error::stale_model()) } else { Ok(()) }
    }

    /// Derives terms from the current rules, for a set that another program created without storing any.
    fn terms_from_rules(&self, model: &Model) -> Terms {
        let rules: Vec<_> = self.existing_tables(model).filter_map(|table| table.deferral.as_ref()).collect();
        let is_reviewed = rules.iter().any(|rule| rule.hold == HoldRule::UntilApproved);
        Terms {
            approver_roles: is_reviewed.then(|| rules.iter().filter_map(|rule| rule.approver_role.clone()).collect()),
            bars_requester: rules.iter().any(|rule| !rule.self_approve),
            refuses_conflicts: rules.iter().any(|rule| rule.on_conflict == Some(OnConflict::Refuse)),
            ..Terms::default()
        }
    }
}

/// Matches the sets of the caller's tenant and, if the caller has none, those of any that exceed a `hold-over`.
pub fn reviewable_filter(context: Context) -> Result<Filter> {
    let own = tenant_filter(context);
    if !context.caller.is_tenantless {
        return Ok(own);
    }
    let from = Box::new(system_tables(context.model)?.terms.clone());
    let filter = Box::new(equal(terms::IS_OVER_LIMIT, Value::Bool(true)));
    Ok(Filter::Any(vec![own, Filter::ReferencedBy { column: sets::ID, from, by: terms::SET, filter }]))
}

/// Locks and returns the sets, newest first. The fixed order keeps two undos from deadlocking. Each is within the
/// caller's reach, or else one that the caller reviews.
pub async fn lock_all(
    undo: &Undo,
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    ids: &[i64],
) -> Result<Vec<ChangeSet>> {
    if ids.is_empty() {
        return Err(Error::bad_input("give the id of at least one change set"));
    }
    if ids.len() > context.limits.page_rows {
        return Err(Error::too_large("page-rows", context.limits.page_rows, "undo fewer sets at once"));
    }
    let (of_log, of_api): (Vec<i64>, Vec<i64>) =
        BTreeSet::from_iter(ids).into_iter().rev().partition(|id| undo.log_of(**id).is_some());
    let mut sets = Vec::new();
    if let Some(log) = undo.log.as_ref().filter(|_| !of_log.is_empty()) {
        sets = log.lock_sets(context, transaction, &of_log).await?;
    }
    for id in of_api {
        if !undo.has_api_sets(context) {
            return Err(not_found(id));
        }
        let set = find(context.model, transaction, id, reviewable_filter(context)?, Some(Lock::Row)).await?;
        sets.push(Some(set).filter(|set| set.is_visible(context)).ok_or_else(|| not_found(id))?);
    }
    Ok(sets)
}

pub fn not_found(id: i64) -> Error {
    Error::new(Code::NotFound, format!("the caller has no change set {id}"))
}

pub async fn find(
    model: &Model,
    transaction: &mut dyn Transaction,
    id: i64,
    scope: Filter,
    lock: Option<Lock>,
) -> Result<ChangeSet> {
    let filter = Filter::All(vec![equal(sets::ID, Value::Int(id)), scope]);
    let found = select(model, transaction, &filter, &[], None, lock).await?.pop();
    found.ok_or_else(|| not_found(id))
}

pub async fn select(
    model: &Model,
    transaction: &mut dyn Transaction,
    filter: &Filter,
    sort: &[Sort],
    page: Option<Page>,
    lock: Option<Lock>,
) -> Result<Vec<ChangeSet>> {
    let system_tables = system_tables(model)?;
    let select = Select {
        source: RowSource { table: &system_tables.sets, matching: None, filter },
        columns: &Vec::from_iter(0..=sets::CREATED_AT),
        sort,
        page,
        max_rows: None,
        max_bytes: usize::MAX,
        lock,
    };
    let rows = transaction.select(&select).await?;
    let ids: Vec<Row> = rows.iter().map(|(_, row)| vec![row[sets::ID].clone()]).collect();
    let columns = Vec::from_iter(0..=terms::DECISIONS);
    let select =
        Select::matching(&system_tables.terms, Matching::on(&[terms::SET], &ids), Filter::EVERYTHING, &columns);
    let stored_terms: HashMap<_, _> = transaction.select(&select).await?.into_iter().collect();

    let text = |row: &Row, column: usize| row[column].clone().into_text();
    let set = |(index, (_, row)): (usize, &(usize, Row))| {
        let mut set = ChangeSet {
            id: row[sets::ID].as_int().unwrap_or(0),
            state: text(row, sets::STATE).unwrap_or_default(),
            expires_at: parse_time(&row[sets::EXPIRES_AT]),
            stored_expiry: row[sets::EXPIRES_AT].clone(),
            created_at: parse_time(&row[sets::CREATED_AT]),
            requester: text(row, sets::REQUESTER),
            tenant: text(row, sets::TENANT),
            tables: text(row, sets::TABLES).and_then(|json| serde_json::from_str(&json).ok()),
            terms: Terms::default(),
            decisions: stored_terms.get(&index).map(decisions_in).unwrap_or_default(),
            changes: stored_terms
                .get(&index)
                .and_then(|row| serde_json::from_str(&text(row, terms::CHANGES)?).ok())
                .unwrap_or_default(),
            row_count: stored_terms.get(&index).and_then(|row| row[terms::ROW_COUNT].as_int()).map(i64::cast_unsigned),
            log: None,
        };
        set.terms = stored_terms.get(&index).map_or_else(
            || set.terms_from_rules(model),
            |row| Terms {
                approver_roles: text(row, terms::APPROVER_ROLES)
                    .map(|json| serde_json::from_str(&json).unwrap_or_default()),
                bars_requester: row[terms::BARS_REQUESTER] == Value::Bool(true),
                refuses_conflicts: text(row, terms::ON_CONFLICT).as_deref().and_then(OnConflict::named)
                    == Some(OnConflict::Refuse),
                revision: row[terms::SCHEMA_REVISION].as_int(),
                is_over_limit: row[terms::IS_OVER_LIMIT] == Value::Bool(true),
                is_stored: true,
            },
        );
        set
    };
    Ok(rows.iter().enumerate().map(set).collect())
}

/// Returns the page of sets in `state` that follows `last`, ordered by the end of the undo window.
pub async fn next_page(
    model: &Model,
    transaction: &mut dyn Transaction,
    state: &str,
    extra: &Filter,
    last: Option<&ChangeSet>,
) -> Result<Vec<ChangeSet>> {
    let mut filter = vec![equal(sets::STATE, Value::text(state)), extra.clone()];
    if let Some(last) = last {
        let expires = |comparison| Filter::Compare(sets::EXPIRES_AT, comparison, last.stored_expiry.clone());
        let breaks_tie = Filter::Compare(sets::ID, Comparison::Greater, Value::Int(last.id));
        filter.extend([expires(Comparison::AtLeast), Filter::Any(vec![expires(Comparison::Greater), breaks_tie])]);
    }
    let sort = [sets::EXPIRES_AT, sets::ID].map(|column| Sort { column, is_descending: false });
    select(model, transaction, &Filter::All(filter), &sort, Some(Page { limit: 1000, offset: 0 }), None).await
}

pub async fn set_state(model: &Model, transaction: &mut dyn Transaction, ids: &[i64], state: &str) -> Result<()> {
    let rows: Vec<_> = ids.iter().map(|&id| vec![Value::Int(id), Value::text(state)]).collect();
    transaction.update(&system_tables(model)?.sets, &[sets::STATE], &rows).await
}
