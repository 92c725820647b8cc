//! Decides which tenant owns each table's rows. A table has a tenant column, takes its tenant from a parent table, is
//! shared, or is undecided: the rules do not say, so it is left out of the API.

use std::sync::Arc;

use super::catalog::{self, Column, Enforcement, KeyAction};
use super::settings::Settings;
use super::{ForeignKey, Model, Table, TableId, names};
use crate::problem::{ErrorScope, Problems, Span, quoted};
use crate::rules::{Name, TenantFilter};
use crate::value::{Equality, Value};

/// A foreign key to the parent row that decides a row's tenant.
#[derive(Clone)]
pub struct TenantKey {
    pub fk: ForeignKey,
    pub parent: catalog::Table,
    /// Other tables inherit from the parent. A foreign key never references their rows.
    pub parent_has_descendants: bool,
    /// Each value matches at most one parent row. That can be false, because MySQL allows a foreign key to non-unique
    /// columns, and SQLite allows one between columns of different types.
    pub is_unambiguous: bool,
    pub parent_tenant: TenantSource,
}

#[derive(Clone)]
pub enum TenantSource {
    Column(usize),
    Key(Arc<TenantKey>),
}

impl TenantKey {
    /// Returns the tenant column at the end of the chain of foreign keys.
    pub fn tenant_column(&self) -> &Column {
        match &self.parent_tenant {
            TenantSource::Column(column) => &self.parent.columns[*column],
            TenantSource::Key(key) => key.tenant_column(),
        }
    }
}

impl Table {
    /// Returns the column that contains the tenant of this table's rows, which may be in a parent table.
    pub fn tenant_column(&self) -> Option<&Column> {
        let own = self.tenant.map(|column| &self.columns[column]);
        own.or_else(|| self.tenant_via.as_deref().map(TenantKey::tenant_column))
    }

    /// Returns whether the table's rows may belong to different tenants.
    pub fn has_tenants(&self) -> bool {
        self.tenant_column().is_some() || !self.possible_tenant_keys.is_empty()
    }

    /// Returns whether `fk` can reference a parent row of a different tenant than the table's other keys lead to.
    pub(super) fn may_cross_tenants(&self, fk: &ForeignKey) -> bool {
        let mut keys = self.tenant_via.iter().chain(&self.possible_tenant_keys);
        keys.any(|key| !key.is_unambiguous || !key.fk.is_same_key(fk))
    }

    /// Returns whether the database would allow deleting a row from which other rows still take their tenant.
    pub fn may_leave_orphans(&self) -> bool {
        self.orphan_keys.iter().any(|(_, enforcement)| *enforcement == Enforcement::Partial)
    }

    /// Returns the canonical form of the value in the row's own tenant column.
    pub fn tenant_in(&self, row: &[Value]) -> Option<String> {
        Some(self.tenant_equality()?.canonical(&row[self.tenant?].as_text()?).into_owned())
    }

    /// Returns how the tenants of the table's events are compared, if it has a tenant column.
    pub fn tenant_equality(&self) -> Option<Equality> {
        let relayed = self.relay.as_ref().and_then(|relay| relay.tenant).map(|column| &self.columns[column]);
        relayed.or_else(|| self.tenant_column()).map(|column| column.equality)
    }
}

impl ForeignKey {
    pub fn is_same_key(&self, other: &Self) -> bool {
        let is_in_other = |pair| other.pairs().any(|it| it == pair);
        self.parent == other.parent && self.columns.len() == other.columns.len() && self.pairs().all(is_in_other)
    }

    /// Returns each child column with the parent column that it references.
    pub fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        self.columns.iter().copied().zip(self.referenced.iter().copied())
    }

    /// Returns whether the key leads from a shared parent table to child rows whose tenant is undecided.
    pub fn has_undecided_child(&self, tables: &[Table]) -> bool {
        let parent = &tables[self.parent];
        tables[self.child].is_tenant_undecided && parent.tenant_column().is_none() && !parent.is_tenant_undecided
    }

    /// Returns whether the database itself keeps child and parent in one tenant. The key must include the tenant
    /// column, and compare it as strictly as tenants are compared, which a collation may prevent.
    pub fn carries_tenant(&self, tables: &[Table]) -> bool {
        let child = &tables[self.child];
        let parent = &tables[self.parent];
        let Some(pair) = child.tenant.zip(parent.tenant).filter(|pair| self.pairs().any(|it| it == *pair)) else {
            return false;
        };
        let own = &child.columns[pair.0];
        let theirs = &parent.columns[pair.1];
        let has_collation = own.collation.is_some() || theirs.collation.is_some() || parent.has_unlisted_collations;
        own.kind.is_integer() && theirs.kind.is_integer()
            || own.kind == theirs.kind && own.equality == theirs.equality && !has_collation
    }

    /// Returns false for SET DEFAULT, which would move the row to whichever tenant owns the default parent.
    fn can_decide_tenant(&self) -> bool {
        ![self.on_delete, self.on_update].contains(&KeyAction::SetDefault)
    }
}

impl Model {
    /// Reports logged tables that take their tenant from a parent: the log contains only the changed row, so their
    /// events have no tenant. `needs_tenant` returns whether some sink filters a table's events by tenant.
    pub fn check_logged_tenants(&self, needs_tenant: impl Fn(&Table) -> bool, problems: &mut Problems) {
        for table in self.tables.iter().filter(|table| table.tenant.is_none() && table.tenant_via.is_some()) {
            let Some(span) = table.logged() else { continue };
            let message = format!("the events of `{}` have no tenant, since the log lacks its parent", table.aggregate);
            if needs_tenant(table) {
                let hint =
                    "give it a tenant column, use `capture: api`, or keep it from the sinks that filter by tenant";
                problems
                    .scoped(|| ErrorScope::Tables(vec![table.aggregate.clone()]), |it| it.error(span, message, hint));
            } else {
                problems.warn(span, message, "if consumers need one, give it a tenant column or use `capture: api`");
            }
        }
    }
}

/// Returns the deployment-wide tenant equality: two spellings are the same tenant only if every table agrees.
pub(super) fn common_equality(tables: &[Table]) -> Equality {
    let all = tables.iter().filter_map(Table::tenant_equality);
    all.reduce(|a, b| if a == b { a } else { Equality::Exact }).unwrap_or_default()
}

/// Fills in `tenant_via`, `possible_tenant_keys` and `orphan_keys`. `settings` is indexed by table id.
pub(super) fn follow_keys(tables: &mut [Table], fks: &[ForeignKey], settings: &[&Settings], problems: &mut Problems) {
    debug_assert_eq!(tables.len(), settings.len());
    let mut resolver = Resolver { is_owned: tenant_owned(tables, fks, settings), tables, fks, settings, problems };
    let mut is_visited = vec![false; settings.len()];
    for id in 0..settings.len() {
        resolver.resolve(id, &mut is_visited);
    }
    for (id, settings) in settings.iter().enumerate() {
        let table = &tables[id];
        if settings.tenant.is_none() && table.tenant_via.is_none() && !table.is_inaccessible {
            let keys = distinct_keys(table, fks).into_iter().filter_map(|fk| tenant_key(tables, fk.clone()));
            tables[id].possible_tenant_keys = keys.collect();
        }
        if let Some((key, enforcement)) = orphan_key(tables, fks, id) {
            tables[key.fk.parent].orphan_keys.push((key, enforcement));
        }
    }
}

/// Returns the table's tenant key and its weakest enforcement, unless the database rules out orphans. An ancestor's key
/// also covers its descendants, since a query on the ancestor includes their rows.
fn orphan_key(tables: &[Table], fks: &[ForeignKey], id: TableId) -> Option<(Arc<TenantKey>, Enforcement)> {
    let readable_key = |&id: &TableId| {
        let table = &tables[id];
        let is_readable = |key: &Arc<TenantKey>| key.fk.columns.iter().all(|&at| table.columns[at].is_readable);
        table.tenant_via.clone().filter(|key| !table.is_inaccessible && is_readable(key))
    };
    let key = readable_key(&id).filter(|_| tables[id].ancestors.iter().find_map(readable_key).is_none())?;
    let enforcement_in = |&id: &TableId| {
        let is_via = |fk: &&ForeignKey| tables[id].tenant_via.as_ref().is_some_and(|key| key.fk.is_same_key(fk));
        let declared = tables[id].parents.iter().map(|&fk| &fks[fk]).filter(is_via);
        declared.map(|fk| fk.enforcement).max().unwrap_or(Enforcement::Partial)
    };
    let enforcement = [id].iter().chain(&tables[id].descendants).map(enforcement_in).min()?;
    (enforcement != Enforcement::Full).then_some((key, enforcement))
}

/// Returns the table's foreign keys without duplicates. Among duplicates, keeps one that cannot decide a tenant.
fn distinct_keys<'a>(table: &Table, fks: &'a [ForeignKey]) -> Vec<&'a ForeignKey> {
    let mut keys: Vec<&ForeignKey> = Vec::new();
    for fk in table.parents.iter().map(|&fk| &fks[fk]) {
        match keys.iter_mut().find(|key| key.is_same_key(fk)) {
            Some(key) if !fk.can_decide_tenant() => *key = fk,
            Some(_) => {}
            None => keys.push(fk),
        }
    }
    keys
}

/// Returns, by table id, whether rows belong to tenants: the table has a filter, or its required keys lead to one.
fn tenant_owned(tables: &[Table], fks: &[ForeignKey], settings: &[&Settings]) -> Vec<bool> {
    let has_filter = |id: &TableId| settings[*id].tenant_filter().is_some();
    let mut pending = Vec::from_iter((0..tables.len()).filter(has_filter));
    let mut is_owned = vec![false; tables.len()];
    while let Some(id) = pending.pop() {
        if std::mem::replace(&mut is_owned[id], true) {
            continue;
        }
        let keys = tables[id].children.iter().map(|&fk| &fks[fk]);
        let follows = |fk: &&ForeignKey| settings[fk.child].tenant.is_none() && is_required(tables, fk);
        pending.extend(keys.filter(follows).map(|fk| fk.child));
        pending.extend(&tables[id].descendants);
    }
    is_owned
}

/// Returns whether every child row must have a parent through this key, and can take its tenant from that parent.
fn is_required(tables: &[Table], fk: &ForeignKey) -> bool {
    let child = &tables[fk.child];
    // SQLite reports a primary key as nullable unless it is declared NOT NULL.
    let is_not_null = |column: &usize| !child.columns[*column].is_nullable || child.key.contains(column);
    fk.parent != fk.child && !child.is_inaccessible && fk.can_decide_tenant() && fk.columns.iter().all(is_not_null)
}

/// Returns `None` if the parent has no tenant.
fn tenant_key(tables: &[Table], fk: ForeignKey) -> Option<Arc<TenantKey>> {
    let child = &tables[fk.child];
    let parent = &tables[fk.parent];
    let parent_tenant = parent.tenant.map(TenantSource::Column).or(parent.tenant_via.clone().map(TenantSource::Key))?;
    let covers_key = !parent.key.is_empty() && parent.key.iter().all(|column| fk.referenced.contains(column));
    let has_same_type = |(&own, &theirs): (&usize, &usize)| {
        let own = &child.columns[own].kind;
        let theirs = &parent.columns[theirs].kind;
        own == theirs || own.is_integer() && theirs.is_integer()
    };
    Some(Arc::new(TenantKey {
        parent: parent.raw.clone(),
        parent_has_descendants: !parent.descendants.is_empty(),
        is_unambiguous: covers_key && fk.columns.iter().zip(&fk.referenced).all(has_same_type),
        parent_tenant,
        fk,
    }))
}

struct Resolver<'a> {
    tables: &'a mut [Table],
    fks: &'a [ForeignKey],
    settings: &'a [&'a Settings<'a>],
    is_owned: Vec<bool>,
    problems: &'a mut Problems,
}

impl Resolver<'_> {
    /// Sets the table's `tenant_via`, after resolving the tables it depends on. In a cycle, one of them has none yet.
    fn resolve(&mut self, id: TableId, is_visited: &mut [bool]) {
        if std::mem::replace(&mut is_visited[id], true) || !self.is_owned[id] {
            return;
        }
        let mut keys = Vec::new();
        for ancestor in self.tables[id].ancestors.clone() {
            self.resolve(ancestor, is_visited);
            keys.extend(self.inherited_key(id, ancestor));
        }
        match self.settings[id].tenant.as_ref().map(|filter| (filter.value, filter.span)) {
            Some((TenantFilter::Via(columns), span)) => {
                keys.extend(self.named_key(id, columns, span, is_visited));
                if self.tables[id].logged().is_some() {
                    let name = &self.tables[id].aggregate;
                    let message = format!("`{name}` has `capture: log`, whose events cannot take a parent's tenant");
                    self.error(id, span, message, "give it a tenant column, or use `capture: api`");
                }
            }
            None if keys.is_empty() => keys.extend(self.only_required_key(id, is_visited)),
            _ => {}
        }
        if keys.iter().all(|key| key.fk.is_same_key(&keys[0].fk)) {
            self.tables[id].tenant_via = keys.pop();
        } else if let Some(span) = self.settings.iter().find_map(|settings| settings.tenant_filter()) {
            let message = format!("`{}` inherits different keys to its tenant", self.tables[id].aggregate);
            self.error(id, span, message, "give it and the tables that it inherits from the same `tenant-filter`");
        }
    }

    /// Returns the ancestor's tenant key for table `id`, which shares its rows but does not inherit its foreign keys.
    fn inherited_key(&self, id: TableId, ancestor: TableId) -> Option<Arc<TenantKey>> {
        let table = &self.tables[id];
        let ancestor = &self.tables[ancestor];
        let fk = &ancestor.tenant_via.as_ref()?.fk;
        let columns = fk.columns.iter().map(|&column| table.column_position(&ancestor.columns[column].name));
        tenant_key(self.tables, ForeignKey { child: id, columns: columns.collect::<Option<_>>()?, ..fk.clone() })
    }

    fn only_required_key(&mut self, id: TableId, is_visited: &mut [bool]) -> Option<Arc<TenantKey>> {
        let keys = distinct_keys(&self.tables[id], self.fks).into_iter();
        let keys = Vec::from_iter(keys.filter(|fk| self.is_owned[fk.parent] && is_required(self.tables, fk)));
        let [fk] = keys[..] else { return None };
        self.resolve(fk.parent, is_visited);
        tenant_key(self.tables, fk.clone())
    }

    fn named_key(&mut self, id: TableId, via: &[Name], span: Span, is_visited: &mut [bool]) -> Option<Arc<TenantKey>> {
        let table = &self.tables[id];
        let fks = self.fks;
        let name = table.aggregate.clone();
        let columns: Vec<_> =
            via.iter().map(|name| names::column(table, name, self.problems)).collect::<Option<_>>()?;
        let has_columns = |fk: &&ForeignKey| columns.iter().all(|column| fk.columns.contains(column));
        let mut keys = Vec::from_iter(distinct_keys(table, fks).into_iter().filter(has_columns));
        if keys.iter().any(|fk| fk.columns.len() == columns.len()) {
            keys.retain(|fk| fk.columns.len() == columns.len());
        }
        if keys.iter().any(|fk| self.is_owned[fk.parent]) {
            keys.retain(|fk| self.is_owned[fk.parent]);
        }
        let via = quoted(table.columns_at(&columns).iter().map(|column| &column.name));
        let (message, hint) = match keys[..] {
            // A wildcard gives the same rule to a table and its descendants, which inherit the tenant key instead.
            [] if table.ancestors.iter().any(|&ancestor| self.tables[ancestor].tenant_via.is_some()) => return None,
            [] => (format!("`{name}` has no foreign key on {via}"), "add one, or name a tenant column"),
            [fk] if !fk.can_decide_tenant() => (
                format!("the foreign key on {via} of `{name}` can SET DEFAULT, which would move rows between tenants"),
                "give it another action, or name a tenant column",
            ),
            [fk] => {
                self.resolve(fk.parent, is_visited);
                if let Some(key) = tenant_key(self.tables, fk.clone()) {
                    return Some(key);
                }
                let parent = &self.tables[fk.parent].aggregate;
                (
                    format!("`{name}` takes its tenant from `{parent}`, which has none"),
                    "give that table a `tenant-filter` that leads to a tenant column",
                )
            }
            _ => (format!("`{name}` has several foreign keys on {via}"), "list all columns of one of them"),
        };
        self.error(id, span, message, hint);
        None
    }

    fn error(&mut self, id: TableId, span: Span, message: String, hint: &str) {
        let scope = || ErrorScope::Tables(vec![self.tables[id].aggregate.clone()]);
        self.problems.scoped(scope, |problems| problems.error(span, message, hint));
    }
}

/// Hides the tables whose tenant is undecided. Once any rule has a tenant filter (at `span`), they may mix tenants.
pub(super) fn leave_out_undecided(tables: &mut [Table], settings: &[&Settings], span: Span, problems: &mut Problems) {
    for id in 0..tables.len() {
        let table = &tables[id];
        let is_shared = |id: &TableId| settings[*id].is_shared() && !tables[*id].has_tenants();
        // A view among the base tables adds nothing itself, because its own base tables are listed too.
        let adds_no_tenants = |id: &TableId| {
            let base = &tables[*id];
            base.is_view && !base.has_tenants() || is_shared(id) && base.descendants.iter().all(is_shared)
        };
        let shows_only_shared =
            table.is_view && table.base_tables.as_ref().is_some_and(|all| all.iter().all(adds_no_tenants));
        if table.tenant_column().is_some() || is_shared(&id) || shows_only_shared {
            continue;
        }
        // The table's filter has an error, which denies the table with a better message.
        if settings[id].tenant_filter().is_some() {
            continue;
        }
        let takes_rules = !table.is_inaccessible && table.relay.is_none() && !settings[id].is_schema_tool_table;
        tables[id].is_tenant_undecided = takes_rules;
        let table = &tables[id];
        if table.is_hidden {
            continue;
        }
        let message = format!("`{}` has no `tenant-filter`, so it is left out of the API", table.aggregate);
        let via = |key: &Arc<TenantKey>| {
            let columns = Vec::from_iter(table.columns_at(&key.fk.columns).iter().map(|it| it.name.as_str()));
            format!("`tenant-filter: via {}`", columns.join(", "))
        };
        let keys = Vec::from_iter(table.possible_tenant_keys.iter().map(via));
        let filter = if keys.is_empty() { "give it one".to_owned() } else { format!("say {}", keys.join(" or ")) };
        problems.warn(span, message, format!("{filter}, hide it, or say `tenant-filter: none` if it is shared"));
        tables[id].is_hidden = true;
        tables[id].lacks_tenant_filter = true;
    }
}
