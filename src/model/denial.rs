//! Denies tables, so that no caller can use them, when a schema change has left their rules no longer applying.

use super::{Model, Table, TableId, foreign_keys};
use crate::error::{Error, Result};

impl Table {
    /// Fails if the table is denied. The cause may name hidden columns, so it is logged but not sent to the caller.
    pub fn check_not_denied(&self) -> Result<()> {
        let Some(cause) = &self.denial else { return Ok(()) };
        let message = format!(
            "`{}` no longer fits its rules since a change of the schema: \
             update the rules as the server's log says, then send SIGHUP",
            self.aggregate
        );
        Err(Error::denied(message).caused_by(cause))
    }
}

impl Model {
    /// Denies the table to callers, and also stops the log capture of it and of its relatives by inheritance.
    pub fn deny(&mut self, id: TableId, cause: &str) {
        self.deny_to_callers(id, cause);
        let table = &self.tables[id];
        for relative in [&[id][..], &table.ancestors, &table.descendants].concat() {
            self.tables[relative].is_capture_denied = true;
        }
    }

    /// Denies the table to callers, while its log capture continues. An earlier cause is kept. Also denies its
    /// relatives by inheritance, which share its rows, and views that were served only because it seemed to have no
    /// guards.
    pub fn deny_to_callers(&mut self, id: TableId, cause: &str) {
        let table = &self.tables[id];
        let relatives = [&[id][..], &table.ancestors, &table.descendants].concat();
        for relative in [self.unnamed_views_over(&relatives), relatives].concat() {
            self.tables[relative].denial.get_or_insert_with(|| cause.to_owned());
        }
        foreign_keys::mark_tracked(&self.tables, &mut self.foreign_keys);
    }
}
