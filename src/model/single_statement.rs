//! Decides which tables can be written by one statement, with no query before or after it.

use super::Table;
use super::guards::Guards;
use crate::event::Op;

impl Table {
    /// Returns whether nothing about the table itself calls for a transaction around this operation.
    ///
    /// The pattern names every field, so a new feature of tables does not compile until it has been considered here.
    pub fn allows_single_statement(&self, op: Op) -> bool {
        let Self {
            guards: Guards { stamps, frozen, token, encrypted, soft_delete, policy: _ },
            deferral,
            log_deferral,
            descendants,
            // `keeps_history` and `emits` read these.
            history: _,
            log_capture: _,
            events: _,
            // `api::write::single_statement` checks these for each request, since they depend on its caller or columns.
            tenant: _,
            tenant_via: _,
            orphan_keys: _,
            parents: _,
            children: _,
            // These are checked before any write is planned, or have no bearing on how it is carried out.
            id: _,
            raw: _,
            aggregate: _,
            all_columns: _,
            is_hidden: _,
            is_hidden_by_rule: _,
            lacks_tenant_filter: _,
            is_tenant_undecided: _,
            denial: _,
            is_capture_denied: _,
            identity: _,
            hidden_columns: _,
            shown_columns: _,
            unsent_columns: _,
            possible_tenant_keys: _,
            is_named: _,
            base_tables: _,
            guarded_bases: _,
            relay: _,
            history_of: _,
            is_reversible: _,
            batch_max_size: _,
            default_limit: _,
            ancestors: _,
            stricter_descendants: _,
            is_in_cycle: _,
        } = self;
        let is_recorded_apart = self.keeps_history(op).is_some() || deferral.is_some() || log_deferral.is_some();
        let has_fixed_event = self
            .emits(op)
            .is_none_or(|rule| rule.fixed_fields(op).is_some() && (op == Op::Insert || !rule.keeps_previous));
        let needs_stored_row = op != Op::Insert
            && (!stamps.is_empty()
                || !frozen.is_empty()
                || token.is_some()
                || soft_delete.is_some()
                || !descendants.is_empty());
        !self.has_trigger(op) && !is_recorded_apart && has_fixed_event && encrypted.is_empty() && !needs_stored_row
    }
}
