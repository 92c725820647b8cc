//! Tables that nobody can use, because a change of the schema has taken them out from under their rules.

use super::{Model, Table, TableId, foreign_keys};
use crate::error::{Error, Result};

impl Table {
    /// The cause may name hidden columns, so it goes to the log and not to the caller.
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
    /// Keeps the first cause. Inheritance shows one table's rows in another, so those relatives are denied too.
    /// So are the views that were served only because the table seemed to have no guards.
    pub fn deny(&mut self, id: TableId, cause: &str) {
        self.deny_to_callers(id, cause);
        let table = &self.tables[id];
        for relative in [&[id][..], &table.ancestors, &table.descendants].concat() {
            self.tables[relative].is_capture_denied = true;
        }
    }

    /// Its changes are still read from the log.
    pub fn deny_to_callers(&mut self, id: TableId, cause: &str) {
        let table = &self.tables[id];
        let relatives = [&[id][..], &table.ancestors, &table.descendants].concat();
        for relative in [self.unnamed_views_over(&relatives), relatives].concat() {
            self.tables[relative].denial.get_or_insert_with(|| cause.to_owned());
        }
        foreign_keys::watch(&self.tables, &mut self.links);
    }
}
