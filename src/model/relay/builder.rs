//! Builds and validates a table's `relay` rule.

use super::{
    ADDED_NUMBER, Assigner, Attribute, DEFAULT_DONE, DoneMarker, Numbering, Relay, conventions, done, never_repeats,
};
use crate::event::{attribute_name, is_reserved_header};
use crate::model::catalog::{Catalog, GeneratedIds, Table};
use crate::model::settings::Settings;
use crate::model::{applicability, names};
use crate::problem::{Problems, Span, quoted};
use crate::rules::{Name, RelayColumn, RelayField, RelayMode, RelaySetting};
use crate::value::Kind;

const DEFAULT_KEYS: &[&str] = &["aggregate_id", "aggregateid"];

struct Builder<'a> {
    catalog: &'a Catalog,
    table: &'a Table,
    named: Vec<(RelayField, &'a RelayColumn)>,
    span: Span,
    problems: &'a mut Problems,
}

pub(in crate::model) fn rule(
    catalog: &Catalog,
    table: &Table,
    settings: &Settings,
    problems: &mut Problems,
) -> Option<Relay> {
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
    let filter_column = applicability::declared_tenant(table, settings).cloned().map(RelayColumn::Whole);
    named.extend(filter_column.iter().map(|column| (RelayField::Tenant, column)));
    let mut builder = Builder { catalog, table, named, span, problems };
    let id = builder.required(RelayField::Id, "relay-id", &["id"]);
    let key = builder.attribute(RelayField::Key, DEFAULT_KEYS);
    let event_type = builder.attribute(RelayField::Type, &["type"]);
    let payload = builder.required(RelayField::Payload, "relay-payload", &["payload"]);
    let aggregate = builder.attribute(RelayField::Aggregate, &["aggregate_type", "aggregatetype"]);
    let tenant = builder.column(RelayField::Tenant, &[]);
    let order = builder.column(RelayField::Order, &[]);
    let headers = builder.headers(headers);
    let done = if deletes { DoneMarker::Delete } else { builder.done(mode) };
    let (id, payload) = (id?, payload?);
    let mut unmatched_keys = Vec::new();
    for (part, name, found) in [(RelayField::Key, "relay-key", &key), (RelayField::Type, "relay-type", &event_type)] {
        match (found, builder.declared(part)) {
            (Some(_), _) | (None, Some(RelayColumn::Absent)) => {}
            (None, Some(_)) => return None,
            (None, None) => unmatched_keys.push(name),
        }
    }
    let order = order.or(table.columns[id].kind.is_integer().then_some(id));
    let time = builder.find_column(&["created_at"]).filter(|&column| table.columns[column].kind == Kind::TimestampTz);
    let numbering = (mode == RelayMode::Poll).then(|| builder.numbering(order, deletes && starts_now));
    let has_marker = done.column().is_some_and(|name| table.column_named(name).is_some());
    let sends_every_row = !has_marker && !deletes && !starts_now && builder.declared(RelayField::Done).is_none();
    let unnamed_markers =
        if sends_every_row { conventions::markers(table, catalog.is_loosely_typed) } else { Vec::new() };
    if unmatched_keys.contains(&"relay-key") {
        let (name, defaults) = (table.full_name(), quoted(DEFAULT_KEYS));
        let message = format!("`{name}` has no column called {defaults}, so its events are all sent in one order");
        problems.warn(span, message, "name the column that orders them in `relay-key`, or say `relay-key: none`");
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
        unmatched_keys,
        payload,
        is_payload_untyped: catalog.is_loosely_typed,
        aggregate,
        tenant,
        time,
        headers,
        order,
        creation_order: conventions::creation_order(table).filter(|_| order.is_none()),
        done,
        unnamed_markers,
        former_marker: None,
        starts_now,
        numbering,
    })
}

impl<'a> Builder<'a> {
    fn find_column(&self, defaults: &[&str]) -> Option<usize> {
        defaults
            .iter()
            .find_map(|default| self.table.column_names().position(|name| name.eq_ignore_ascii_case(default)))
    }

    fn declared(&self, part: RelayField) -> Option<&'a RelayColumn> {
        self.named.iter().find(|(named, _)| *named == part).map(|(_, column)| *column)
    }

    fn column(&mut self, part: RelayField, defaults: &[&str]) -> Option<usize> {
        let column = match self.declared(part) {
            Some(declared) => names::column(self.table, declared.name()?, self.problems),
            None => self.find_column(defaults),
        }?;
        if !self.table.columns[column].is_readable {
            self.column_error(column, "cannot be read", "grant the role SELECT on it");
        }
        Some(column)
    }

    fn attribute(&mut self, part: RelayField, defaults: &[&str]) -> Option<Attribute> {
        let column = self.column(part, defaults)?;
        let Some(RelayColumn::Member(_, members)) = self.declared(part) else {
            return Some(Attribute { column, members: Vec::new() });
        };
        let may_be_json = matches!(self.table.columns[column].kind, Kind::Json | Kind::Text | Kind::Bytes);
        if !may_be_json && !self.catalog.is_loosely_typed {
            self.column_error(column, "has no members", "name a JSON, text or binary column before the dot");
        }
        Some(Attribute { column, members: members.clone() })
    }

    fn required(&mut self, part: RelayField, key: &str, defaults: &[&str]) -> Option<usize> {
        let column = self.column(part, defaults);
        if column.is_none() && self.declared(part).is_none() {
            let message = format!("`{}` has no column called {}", self.table.full_name(), quoted(defaults));
            self.problems.error(self.span, message, format!("name the one to use in `{key}`"));
        }
        column
    }

    fn column_error(&mut self, column: usize, fault: &str, hint: &str) {
        let message = format!("`{}` of `{}` {fault}", self.table.columns[column].name, self.table.full_name());
        let mut names = self.named.iter().filter_map(|(_, declared)| declared.name());
        let named = names.find(|name| name.matches(&self.table.columns[column].name));
        self.problems.error(named.map_or(self.span, |name| name.span), message, hint);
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
        let declared = self.declared(RelayField::Done);
        // `migrate` adds the default column, also if the rules name it.
        let is_to_be_added = matches!(declared, Some(RelayColumn::Whole(name)) if name.text == DEFAULT_DONE)
            && self.find_column(&[DEFAULT_DONE]).is_none();
        let position = if is_to_be_added { None } else { self.column(RelayField::Done, &[DEFAULT_DONE]) };
        let Some(position) = position else { return DoneMarker::Time(DEFAULT_DONE.into()) };
        let statuses = match declared {
            Some(RelayColumn::Status(_, statuses)) => Some(statuses),
            _ => None,
        };
        match done::marker(&self.table.columns[position], statuses, mode, self.catalog.is_loosely_typed) {
            Ok(marker) => return marker,
            // The log needs no marker, and a column that has only the default name means something else.
            Err(_) if mode == RelayMode::Log && declared.is_none() => {}
            Err(hint) => self.column_error(position, "cannot mark a row as delivered", &hint),
        }
        DoneMarker::Absent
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
        } else if assigner == Assigner::Afterword && table.row_key().is_empty() && table.insertion_order.is_none() {
            self.problems.error(self.span, format!("`{name}` has no primary key"), "add one, or drop `relay-order`");
        }
        Numbering { column: existing.map_or(ADDED_NUMBER, |column| &table.columns[column].name).to_owned(), assigner }
    }
}
