//! The system table of epochs, which keep ids unique when a restore or a failover takes the database back in time.

use super::change_sets::SETS;
use super::definitions::column;
use super::{ColumnType, Location, SystemTables, TableDefinition};
use crate::model::catalog::Catalog;
use crate::problem::Problems;

/// The epochs of each outbox, polled relay and change set table.
pub const EPOCHS: TableDefinition = TableDefinition {
    name: "__afterword_epochs",
    columns: &[
        column("name", ColumnType::Text),
        column("epoch", ColumnType::BigInt),
        column("began_ms", ColumnType::BigInt),
        // Identifies one copy of the database during one run of one server.
        column("server", ColumnType::Text),
        // An identity that survives a restart, but changes with a failover or a restore.
        column("origin", ColumnType::Text),
        column("table_id", ColumnType::Text),
        column("id_column", ColumnType::Text),
        column("after_id", ColumnType::BigInt),
        column("max_id", ColumnType::BigInt),
        // The highest id with a recorded delivery, and when it was recorded.
        column("recorded_id", ColumnType::BigInt),
        column("recorded_ms", ColumnType::BigInt),
        // Distinguishes the row with `recorded_id` from a later row that reuses the id.
        column("fingerprint", ColumnType::OptionalText),
        column("diverged", ColumnType::Flag),
        column("lost_id", ColumnType::OptionalBigInt),
        column("error", ColumnType::OptionalText),
    ],
    key: "name, epoch",
    indexes: &[],
};

impl SystemTables {
    /// Requires an epochs table beside the outbox and beside the change sets.
    pub fn require_epochs(&mut self, catalog: &Catalog, problems: &mut Problems) {
        let needs_epochs = |location: &&Location| location.name == SETS.name;
        let others = self.inspected.iter().map(|(location, _)| location).filter(needs_epochs);
        let locations = Vec::from_iter(self.outbox_place.iter().chain(others).map(|it| it.beside(EPOCHS.name)));
        for location in locations {
            self.require(catalog, &location, &EPOCHS, problems);
        }
    }
}
