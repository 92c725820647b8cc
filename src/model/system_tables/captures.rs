//! The system tables, columns and indexes that relays and the log capture require. Their system tables are in the
//! default schema, so that no change of the rules moves them.

use std::collections::HashMap;

use super::backfills::BACKFILLS;
use super::epochs::EPOCHS;
use super::{
    CASCADES, DELIVERIES, DISPOSITIONS, EVENT_SCHEMAS, FORMAT, JOURNAL, LEASES, LOGS, Location, MissingObject, RELAYS,
    RETRY_STORE, SCHEMAS, SINKS, SystemTables,
};
use crate::config::DEFAULT_SLOT;
use crate::event::stable_hash;
use crate::model::Model;
use crate::model::catalog::{Catalog, Table};
use crate::model::relay::{DoneMarker, Relay, RelayIndex};
use crate::problem::{Problems, Span};

/// Something that `migrate` adds to a polled table.
#[derive(Clone, Copy)]
pub enum RelayObject {
    Number,
    Done,
    Index(RelayIndex),
    /// The table's row in `RELAYS`. Inserting it is what applies `relay-start`.
    Start,
    /// The record in that row of a new `relay-done`.
    Marker,
}

/// A polled relay table, with the schema that contains its system tables.
#[derive(Clone)]
pub struct PolledTable {
    pub table: Table,
    pub relay: Relay,
    pub system_schema: String,
}

impl PolledTable {
    pub fn all(model: &Model) -> impl Iterator<Item = Self> {
        let home = &model.default_schema;
        model.polled_tables().map(|(table, relay)| Self {
            table: (**table).clone(),
            relay: relay.clone(),
            system_schema: home.clone(),
        })
    }

    /// Returns the name of the integer column that identifies a row.
    pub fn number_column(&self) -> &str {
        self.relay.numbering.as_ref().map_or("", |numbering| &numbering.column)
    }

    pub(super) fn describe(&self, gap: RelayObject) -> String {
        let name = self.table.full_name();
        match gap {
            RelayObject::Number => format!("the column `{}` of `{name}`", self.number_column()),
            RelayObject::Done => format!("the column `{}` of `{name}`", self.relay.done.column().unwrap_or_default()),
            RelayObject::Index(index) => {
                format!("the index `{}` of `{name}`", self.relay.index_name(&self.table, index))
            }
            RelayObject::Start => format!("the start of relaying `{name}`"),
            RelayObject::Marker => format!("the record of the `relay-done` of `{name}`"),
        }
    }
}

pub fn retry_store_name(slot: &str) -> String {
    match slot {
        DEFAULT_SLOT => RETRY_STORE.name.to_owned(),
        _ => format!("{}_{:08x}", RETRY_STORE.name, stable_hash([slot]) as u32),
    }
}

impl SystemTables {
    pub(super) fn require_common(&mut self, catalog: &Catalog, span: Span, problems: &mut Problems) -> Location {
        let home = Location { schema: catalog.default_schema.clone(), name: FORMAT.name.to_owned(), span };
        if self.format.is_none() {
            self.require(catalog, &home, &FORMAT, problems);
            self.schemas = self.require(catalog, &home.beside(SCHEMAS.name), &SCHEMAS, problems);
            self.format = Some(home.clone());
        }
        for definition in [&SINKS, &LEASES, &DISPOSITIONS, &DELIVERIES] {
            self.require(catalog, &home.beside(definition.name), definition, problems);
        }
        home
    }

    pub fn require_log(&mut self, catalog: &Catalog, slot: &str, span: Span, problems: &mut Problems) {
        let home = self.require_common(catalog, span, problems);
        for definition in [&LOGS, &JOURNAL, &EVENT_SCHEMAS] {
            self.require(catalog, &home.beside(definition.name), definition, problems);
        }
        self.require(catalog, &home.beside(&retry_store_name(slot)), &RETRY_STORE, problems);
        self.log_backfills = self.require(catalog, &home.beside(BACKFILLS.name), &BACKFILLS, problems);
    }

    pub fn require_binlog(&mut self, catalog: &Catalog, span: Span, problems: &mut Problems) {
        let home = self.require_common(catalog, span, problems);
        self.require(catalog, &home.beside(CASCADES.name), &CASCADES, problems);
    }

    /// `started` has the tables that have a row in `RELAYS`, each with its stored marker.
    pub fn require_relays(
        &mut self,
        catalog: &Catalog,
        model: &Model,
        started: &HashMap<String, Option<String>>,
        problems: &mut Problems,
    ) {
        for mut polled in PolledTable::all(model) {
            let stored = started.get(&polled.table.full_name());
            let outdated = stored.filter(|stored| **stored != Some(polled.relay.done.to_stored()));
            polled.relay.former_marker = outdated
                .and_then(|stored| DoneMarker::from_stored(stored.as_ref()?, &polled.table, catalog.is_loosely_typed));
            let PolledTable { table, relay, .. } = &polled;
            let home = self.require_common(catalog, relay.span, problems);
            for definition in [&RELAYS, &EPOCHS] {
                self.require(catalog, &home.beside(definition.name), definition, problems);
            }
            let lacks = |name: &str| !table.column_names().any(|it| catalog.same_name(it, name));
            let lacks_index =
                |index: &RelayIndex| !table.indexes.iter().any(|it| it.name == relay.index_name(table, *index));
            let gaps = [
                (RelayObject::Number, lacks(polled.number_column())),
                (RelayObject::Done, relay.done.column().is_some_and(lacks)),
                (RelayObject::Start, stored.is_none()),
                (RelayObject::Marker, outdated.is_some()),
            ];
            let gaps = gaps.into_iter().filter_map(|(gap, is_missing)| is_missing.then_some(gap));
            let indexes = relay.indexes(table).into_iter().filter(lacks_index).map(RelayObject::Index);
            let location = Location { schema: table.schema.clone(), name: table.name.clone(), span: relay.span };
            self.missing.extend(
                gaps.chain(indexes).map(|gap| (location.clone(), MissingObject::Relay(Box::new(polled.clone()), gap))),
            );
        }
    }
}
