//! The privileges that `serve` needs on the system tables, including those that `migrate` has yet to create.

use super::TablePrivilege::{self, Delete, Insert, List, MoveIds, Select, TakeIds, Update};
use super::{Needs, Reason, TableNeed, stored_columns};
use crate::model::Model;
use crate::model::catalog::Catalog;
use crate::model::system_tables::change_sets::{DELTAS, REVERSALS, SETS};
use crate::model::system_tables::erasures::ERASURES;
use crate::model::system_tables::{
    ColumnType, DISPOSITIONS, EPOCHS, EVENT_SCHEMAS, FORMAT, INDEX_LEASES, LOGS, Location, MissingObject, RELAYS,
    SCHEMAS, STALLS, SystemTables, TableDefinition,
};

/// The tables that need less than all of `EVERYTHING`.
const EXCEPTIONS: [(&TableDefinition, &[TablePrivilege]); 11] = [
    (&FORMAT, &[Select]),
    (&SCHEMAS, &[Select, Insert]),
    (&RELAYS, &[Select, Update]),
    (&EPOCHS, &[Select, Insert, Update]),
    (&INDEX_LEASES, &[Select, Insert, Update]),
    (&LOGS, &[Select, Insert, Update]),
    // MySQL skips an existing row by updating it.
    (&EVENT_SCHEMAS, &[Select, Insert, Update]),
    (&DISPOSITIONS, &[Select, Insert, Delete]),
    (&STALLS, &[Select, Insert, Delete]),
    (&DELTAS, &[Select, Insert, Delete]),
    (&REVERSALS, &[Select, Insert, Delete]),
];
const EVERYTHING: &[TablePrivilege] = &[Select, Insert, Update, Delete];

const OWN_RECORDS: Reason = Reason::required("Afterword's own records");

impl Needs {
    /// `catalog` is that of the database which has the system tables.
    pub fn of_system_tables(system_tables: &SystemTables, catalog: &Catalog, model: &Model) -> Self {
        let mut needs = Self::default();
        for location in system_tables.locations() {
            let existing = catalog.table(&location.schema, &location.name);
            for (privilege, reason) in privileges(system_tables, location, model) {
                needs.tables.push(match existing {
                    Some(table) => TableNeed::of_columns(table, privilege, &stored_columns(table), reason),
                    None => TableNeed::new(&location.schema, &location.name, privilege, reason),
                });
            }
        }
        for (location, gap) in &system_tables.missing {
            if let MissingObject::Table(new) = gap
                && new.columns.iter().any(|column| column.column_type == ColumnType::Serial)
            {
                needs.tables.push(TableNeed::new(&location.schema, &location.name, TakeIds, OWN_RECORDS));
            }
        }
        needs
    }
}

fn privileges(system_tables: &SystemTables, location: &Location, model: &Model) -> Vec<(TablePrivilege, Reason)> {
    let is_here = |schema: &str, name: &str| schema == location.schema && name == location.name;
    let rules = model.tables.iter().filter_map(|table| table.history.as_ref());
    let mut history = rules.filter(|rule| is_here(&rule.table.schema, &rule.table.name)).peekable();
    if history.peek().is_some() {
        let pruning = history.any(|rule| rule.retention.is_some());
        let keeping = [Select, Insert].map(|privilege| (privilege, Reason::required("`history`")));
        return keeping
            .into_iter()
            .chain(pruning.then_some((Delete, Reason::required("`history-retention`"))))
            .collect();
    }
    // Only `erase` uses this table. A role that cannot find it would be told that it is missing.
    if location.name == ERASURES.name {
        return vec![(List, Reason::expected("seeing that it exists"))];
    }
    let is_outbox = system_tables.outbox_place().is_some_and(|outbox| is_here(&outbox.schema, &outbox.name));
    let exception = EXCEPTIONS.iter().find(|(definition, _)| definition.name == location.name);
    let on_rows = exception.map_or(EVERYTHING, |(_, privileges)| privileges);
    let has_epochs = is_outbox || location.name == SETS.name;
    let moving = has_epochs.then_some((MoveIds, Reason::required("moving the ids after a failover or a restore")));
    on_rows.iter().map(|&privilege| (privilege, OWN_RECORDS)).chain(moving).collect()
}
