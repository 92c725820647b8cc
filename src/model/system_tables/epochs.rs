//! The store of epochs, by which ids stay unique when the database goes back in time.

use super::change_sets::SETS;
use super::definitions::column;
use super::{Holds, Place, RELAYS, SystemTables, TableDefinition};
use crate::model::catalog::Catalog;
use crate::problem::Problems;

/// The epochs of each outbox, polled relay and store of change sets.
pub const EPOCHS: TableDefinition = TableDefinition {
    name: "__afterword_epochs",
    columns: &[
        column("name", Holds::Text),
        column("epoch", Holds::BigInt),
        column("began_ms", Holds::BigInt),
        // One copy of the database, in one run of one server.
        column("server", Holds::Text),
        // What a restart keeps, and a failover or a restore changes.
        column("origin", Holds::Text),
        column("table_id", Holds::Text),
        column("id_column", Holds::Text),
        column("after_id", Holds::BigInt),
        column("max_id", Holds::BigInt),
        // The highest id of which a delivery has been recorded, and when that was.
        column("recorded_id", Holds::BigInt),
        column("recorded_ms", Holds::BigInt),
        // Tells the row with that id from a later one.
        column("fingerprint", Holds::OptionalText),
        column("diverged", Holds::Flag),
        column("lost_id", Holds::OptionalBigInt),
        column("error", Holds::OptionalText),
    ],
    key: "name, epoch",
    indexes: &[],
};

impl SystemTables {
    /// Call it after the relays have required their stores.
    pub fn require_epochs(&mut self, catalog: &Catalog, problems: &mut Problems) {
        let needs_them = |place: &&Place| [SETS.name, RELAYS.name].contains(&&*place.name);
        let others = self.inspected.iter().map(|(place, _)| place).filter(needs_them);
        let places = Vec::from_iter(self.outbox_place.iter().chain(others).map(|place| place.beside(EPOCHS.name)));
        for place in places {
            self.require(catalog, &place, &EPOCHS, problems);
        }
    }
}
