//! Builds and validates the `relay` rule, which says how to read an application's own outbox table.

use super::catalog::{Catalog, Column, GeneratedIds, Table};
use super::settings::Settings;
use super::{applicability, names};
use crate::event::{attribute_name, is_reserved_header, stable_hash};
use crate::problem::{Problems, Span, quoted};
use crate::rules::{Name, RelayField, RelayMode, RelaySetting};
use crate::value::Kind;

/// The column that `migrate` adds to number the rows of a table that has no suitable integer column.
const ADDED_NUMBER: &str = "afterword_order";
const INDEX_PREFIX: &str = "afterword_";
const DEFAULT_DONE: &str = "published_at";

#[derive(Clone)]
pub struct Relay {
    pub span: Span,
    pub id: usize,
    pub key: usize,
    pub event_type: usize,
    pub payload: usize,
    /// The payload column may contain bytes whatever its declared type, so it is read as bytes.
    pub is_payload_untyped: bool,
    pub aggregate: Option<usize>,
    pub tenant: Option<usize>,
    pub time: Option<usize>,
    pub headers: Vec<usize>,
    pub order: Option<usize>,
    pub done: DoneMarker,
    pub starts_now: bool,
    /// `None` for `relay: log`.
    pub numbering: Option<Numbering>,
}

/// How a row is marked as delivered. `migrate` adds a missing column.
#[derive(Clone)]
pub enum DoneMarker {
    Time(String),
    Flag(String),
    Delete,
}

/// The unique integer column by which polling and the system tables identify a row.
#[derive(Clone)]
pub struct Numbering {
    pub column: String,
    pub assigner: Assigner,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Assigner {
    /// The database gives each row a higher number than all earlier rows.
    Sequence,
    /// Afterword numbers the rows as it finds them, in the relay's sort order.
    Afterword,
}

/// The rows that an index of a polled table covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RelayIndex {
    Pending,
    Numbered,
    Unnumbered,
}

impl DoneMarker {
    pub fn column(&self) -> Option<&str> {
        match self {
            Self::Time(name) | Self::Flag(name) => Some(name),
            Self::Delete => None,
        }
    }
}

impl Relay {
    /// Returns the columns that an event is built from.
    pub fn columns(&self) -> Vec<usize> {
        let optional = [self.aggregate, self.tenant, self.time].into_iter().flatten();
        [self.id, self.key, self.event_type, self.payload]
            .into_iter()
            .chain(optional)
            .chain(self.headers.clone())
            .collect()
    }

    /// Returns whether events show the column's value. The tenant and the time do not count.
    pub fn sends(&self, column: usize) -> bool {
        let parts = [self.id, self.key, self.event_type, self.payload];
        parts.iter().chain(&self.aggregate).chain(&self.headers).any(|sent| *sent == column)
    }

    /// Returns a polled relay of a table's first three columns, for which `migrate` adds everything that it can.
    #[cfg(test)]
    #[allow(dead_code)]
    pub fn example(span: Span) -> Self {
        Self {
            span,
            id: 0,
            key: 1,
            event_type: 1,
            payload: 2,
            is_payload_untyped: false,
            aggregate: None,
            tenant: None,
            time: None,
            headers: Vec::new(),
            order: None,
            done: DoneMarker::Time(DEFAULT_DONE.into()),
            starts_now: true,
            numbering: Some(Numbering { column: ADDED_NUMBER.into(), assigner: Assigner::Afterword }),
        }
    }

    /// Returns the columns by which rows are ordered. An integer id breaks ties.
    pub fn sort_columns<'t>(&self, table: &'t Table) -> Vec<&'t Column> {
        let id = Some(self.id).filter(|&id| self.order != Some(id) && table.columns[id].kind.is_integer());
        self.order.into_iter().chain(id).map(|column| &table.columns[column]).collect()
    }

    /// Returns whether the id is an integer that the application, or SQLite, may give to a later row once it is free.
    pub fn reuses_ids(&self, table: &Table) -> bool {
        table.columns[self.id].kind.is_integer() && !never_repeats(table, self.id)
    }

    pub fn indexes(&self, table: &Table) -> Vec<RelayIndex> {
        let Some(Numbering { column, assigner }) = &self.numbering else { return Vec::new() };
        let is_key = matches!(table.key[..], [only] if table.columns[only].name == *column);
        let needs = [
            (RelayIndex::Pending, self.done.column().is_some()),
            (RelayIndex::Numbered, !is_key),
            (RelayIndex::Unnumbered, *assigner == Assigner::Afterword),
        ];
        needs.into_iter().filter_map(|(index, is_needed)| is_needed.then_some(index)).collect()
    }

    /// Returns the index's name if it exists. A migration may have dropped it, and an index hint would then fail.
    pub fn existing_index(&self, table: &Table, index: RelayIndex) -> Option<String> {
        Some(self.index_name(table, index)).filter(|name| table.indexes.iter().any(|it| it.name == *name))
    }

    /// Returns a name that is short enough for any table, and that changes when the rules name other columns.
    pub fn index_name(&self, table: &Table, index: RelayIndex) -> String {
        let number = self.numbering.as_ref().map(|it| &*it.column);
        let order = self.order.map(|column| &*table.columns[column].name);
        let hash = stable_hash([Some(&*table.name), number, order, self.done.column()].map(Option::unwrap_or_default));
        let suffix = match index {
            RelayIndex::Pending => "pending",
            RelayIndex::Numbered => "numbered",
            RelayIndex::Unnumbered => "unnumbered",
        };
        format!("{INDEX_PREFIX}{:08x}_{suffix}", hash as u32)
    }
}

fn never_repeats(table: &Table, column: usize) -> bool {
    let Column { kind, is_serial, .. } = &table.columns[column];
    kind.is_integer() && *is_serial && table.generated_ids != GeneratedIds::Reused
}

/// Returns whether the table has relay indexes, which shows that it was relayed before, possibly under another name.
pub fn was_relayed(table: &Table) -> bool {
    table.indexes.iter().any(|index| index.name.starts_with(INDEX_PREFIX))
}

struct Builder<'a> {
    catalog: &'a Catalog,
    table: &'a Table,
    named: Vec<(RelayField, &'a Name)>,
    span: Span,
    problems: &'a mut Problems,
}

pub(super) fn rule(catalog: &Catalog, table: &Table, settings: &Settings, problems: &mut Problems) -> Option<Relay> {
    let first = settings.relaying.first()?.span;
    let mut mode = None;
    let mut named = Vec::new();
    let mut headers = &[][..];
    let mut deletes = false;
    let mut starts_now = false;
    for setting in &settings.relaying {
        match setting.value {
            RelaySetting::Mode(chosen) => mode = Some((*chosen, setting.span)),
            RelaySetting::Column(part, name) => {
                named.insert(0, (*part, name));
                deletes &= *part != RelayField::Done;
            }
            RelaySetting::Headers(names) => headers = names,
            RelaySetting::Deletes => deletes = true,
            RelaySetting::StartsNow(is_now) => starts_now = *is_now,
        }
    }
    let Some((mode, span)) = mode.filter(|_| !table.is_view) else {
        let hint = "`relay-*` keys go on a table that has `relay: poll` or `relay: log`";
        problems.error(first, format!("`{}` is not a table that is relayed", table.full_name()), hint);
        return None;
    };

    // `tenant-filter` supplies the tenant column. `relay-tenant` wins over it, because it is earlier in `named`.
    named.extend(applicability::declared_tenant(table, settings).map(|name| (RelayField::Tenant, name)));
    let mut builder = Builder { catalog, table, named, span, problems };
    let required = [
        builder.required(RelayField::Id, "relay-id", &["id"]),
        builder.required(RelayField::Key, "relay-key", &["aggregate_id", "aggregateid"]),
        builder.required(RelayField::Type, "relay-type", &["type"]),
        builder.required(RelayField::Payload, "relay-payload", &["payload"]),
    ];
    let aggregate = builder.column(RelayField::Aggregate, &["aggregate_type", "aggregatetype"]);
    let tenant = builder.column(RelayField::Tenant, &[]);
    let order = builder.column(RelayField::Order, &[]);
    let headers = builder.headers(headers);
    let done = if deletes { DoneMarker::Delete } else { builder.done(mode) };
    let [Some(id), Some(key), Some(event_type), Some(payload)] = required else { return None };
    let order = order.or(table.columns[id].kind.is_integer().then_some(id));
    let time = builder.find_column(&["created_at"]).filter(|&column| table.columns[column].kind == Kind::TimestampTz);
    let numbering = (mode == RelayMode::Poll).then(|| builder.numbering(order, deletes && starts_now));
    let is_numbered = table.columns.iter().any(|column| column.name == ADDED_NUMBER);
    if table.is_clustered && order.is_none() && !starts_now && !is_numbered {
        let message = format!(
            "`{}` keeps no order of its rows, so those that are pending at the start go by their key",
            table.full_name()
        );
        problems.warn(span, message, "name a column in `relay-order`, or start while none is pending");
    }
    if let Some(hint) = table.lacks_row_access.filter(|_| mode == RelayMode::Poll) {
        problems.error(span, format!("the role cannot see and mark every row of `{}`", table.full_name()), hint);
    }
    if deletes && table.columns[id].is_serial && table.generated_ids == GeneratedIds::Reused {
        let message = format!("`{}` reuses an id once its newest row is deleted", table.full_name());
        let hint = "declare the id with AUTOINCREMENT, or have consumers drop duplicates by the message id";
        problems.warn(span, message, hint);
    }
    Some(Relay {
        span,
        id,
        key,
        event_type,
        payload,
        is_payload_untyped: catalog.is_loosely_typed,
        aggregate,
        tenant,
        time,
        headers,
        order,
        done,
        starts_now,
        numbering,
    })
}

impl Builder<'_> {
    fn find_column(&self, defaults: &[&str]) -> Option<usize> {
        defaults
            .iter()
            .find_map(|default| self.table.column_names().position(|name| name.eq_ignore_ascii_case(default)))
    }

    fn declared_name(&self, part: RelayField) -> Option<&Name> {
        self.named.iter().find(|(named, _)| *named == part).map(|(_, name)| *name)
    }

    fn column(&mut self, part: RelayField, defaults: &[&str]) -> Option<usize> {
        let column = match self.declared_name(part).cloned() {
            Some(name) => names::column(self.table, &name, self.problems),
            None => self.find_column(defaults),
        }?;
        if !self.table.columns[column].is_readable {
            self.column_error(column, "cannot be read", "grant the role SELECT on it");
        }
        Some(column)
    }

    fn required(&mut self, part: RelayField, key: &str, defaults: &[&str]) -> Option<usize> {
        let column = self.column(part, defaults);
        if column.is_none() && self.declared_name(part).is_none() {
            let message = format!("`{}` has no column called {}", self.table.full_name(), quoted(defaults));
            self.problems.error(self.span, message, format!("name the one to use in `{key}`"));
        }
        column
    }

    fn column_error(&mut self, column: usize, fault: &str, hint: &str) {
        let message = format!("`{}` of `{}` {fault}", self.table.columns[column].name, self.table.full_name());
        let named = self.named.iter().find(|(_, name)| name.matches(&self.table.columns[column].name));
        self.problems.error(named.map_or(self.span, |(_, name)| name.span), message, hint);
    }

    fn headers(&mut self, named: &[Name]) -> Vec<usize> {
        let columns: Vec<_> = named.iter().filter_map(|name| names::column(self.table, name, self.problems)).collect();
        let mut taken = Vec::new();
        for &column in &columns {
            let name = &self.table.columns[column].name;
            let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
            if !is_plain || is_reserved_header(name) || taken.contains(&attribute_name(name)) {
                let hint = "its name must be letters, digits, `-` and `_`, and that of no other attribute or header";
                self.column_error(column, "cannot be passed on as a header", hint);
            }
            taken.push(attribute_name(name));
        }
        columns
    }

    fn done(&mut self, mode: RelayMode) -> DoneMarker {
        let Some(position) = self.column(RelayField::Done, &[DEFAULT_DONE]) else {
            return DoneMarker::Time(DEFAULT_DONE.into());
        };
        let column = &self.table.columns[position];
        let is_loose = self.catalog.is_loosely_typed;
        if column.kind == Kind::Bool || is_loose && column.kind.is_integer() {
            return DoneMarker::Flag(column.name.clone());
        }
        let is_time = is_loose || matches!(column.kind, Kind::Timestamp | Kind::TimestampTz);
        if mode == RelayMode::Poll && (!is_time || !column.is_nullable || column.has_default) {
            let hint = "`relay-done` names a boolean, or a timestamp that is NULL in new rows; or it says `delete`";
            self.column_error(position, "cannot mark a row as delivered", hint);
        }
        DoneMarker::Time(column.name.clone())
    }

    /// With `leaves_rows`, skipped rows stay unmarked, so only their numbers can distinguish them from later rows.
    fn numbering(&mut self, order: Option<usize>, leaves_rows: bool) -> Numbering {
        let table = self.table;
        let added = self.find_column(&[ADDED_NUMBER]);
        let is_set_by_afterword = added.is_some_and(|column| !table.columns[column].is_serial);
        // A reused number would pass the old row's delivery records and `sequence` on to another event.
        let existing = order.filter(|_| !leaves_rows && !is_set_by_afterword).or(added.filter(|_| order.is_none()));
        let existing = existing.filter(|&column| never_repeats(table, column));
        if let Some(column) = existing.filter(|_| table.generated_ids == GeneratedIds::Cached) {
            let fault = "comes from a sequence that caches ids, which would deliver a key's events out of order";
            self.column_error(column, fault, "run `ALTER SEQUENCE … CACHE 1` on it");
        }
        let has_order = order.is_some() || table.insertion_order.is_some() || table.is_clustered;
        let assigner = if existing.is_none() && has_order { Assigner::Afterword } else { Assigner::Sequence };
        let name = table.full_name();
        let added_serial = added.map(|column| table.columns[column].is_serial);
        if existing.is_none() && added_serial.is_some_and(|is_serial| is_serial != (assigner == Assigner::Sequence)) {
            let hint = "once no row is pending, drop that column and run `afterword migrate`";
            let message = format!("`{ADDED_NUMBER}` of `{name}` was made for another `relay-order`");
            self.problems.error(self.span, message, hint);
        } else if existing.is_none() && assigner == Assigner::Sequence && self.catalog.is_loosely_typed {
            let message = format!("`{name}` keeps no order of its rows");
            self.problems.error(self.span, message, "name a column in `relay-order`");
        } else if assigner == Assigner::Afterword && table.key.is_empty() && table.insertion_order.is_none() {
            self.problems.error(self.span, format!("`{name}` has no primary key"), "add one, or drop `relay-order`");
        }
        Numbering { column: existing.map_or(ADDED_NUMBER, |column| &table.columns[column].name).to_owned(), assigner }
    }
}
