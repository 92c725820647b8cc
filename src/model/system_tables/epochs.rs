//! The system table of epochs, which keep ids unique when a restore or a failover takes the database back in time.

use super::change_sets::SETS;
use super::definitions::column;
use super::{Holds, Place, RELAYS, SystemTables, TableDefinition};
use crate::model::catalog::Catalog;
use crate::problem::Problems;

/// The epochs of each outbox, polled relay and change set table.
pub const EPOCHS: TableDefinition = TableDefinition {
    name: "__afterword_epochs",
    columns: &[
        column("name", Holds::Text),
        column("epoch", Holds::BigInt),
        column("began_ms", Holds::BigInt),
        // Identifies one copy of the database during one run of one server.
        column("server", Holds::Text),
        // An identity that survives a restart, but changes with a failover or a restore.
        column("origin", Holds::Text),
        column("table_id", Holds::Text),
        column("id_column", Holds::Text),
        column("after_id", Holds::BigInt),
        column("max_id", Holds::BigInt),
        // The highest id with a recorded delivery, and when it was recorded.
        column("recorded_id", Holds::BigInt),
        column("recorded_ms", Holds::BigInt),
        // Distinguishes the row with `recorded_id` from a later row that reuses the id.
        column("fingerprint", Holds::OptionalText),
        column("diverged", Holds::Flag),
        column("lost_id", Holds::OptionalBigInt),
        column("error", Holds::OptionalText),
    ],
    key: "name, epoch",
    indexes: &[],
};

impl SystemTables {
    /// Call after `require_relays`, so that the relays' schema gets an epochs table too.
    pub fn require_epochs(&mut self, catalog: &Catalog, problems: &mut Problems) {
        let needs_epochs = |location: &&Place| [SETS.name, RELAYS.name].contains(&&*location.name);
        let others = self.inspected.iter().map(|(location, _)| location).filter(needs_epochs);
        let locations = Vec::from_iter(self.outbox_place.iter().chain(others).map(|it| it.beside(EPOCHS.name)));
        for location in locations {
            self.require(catalog, &location, &EPOCHS, problems);
        }
    }
}
