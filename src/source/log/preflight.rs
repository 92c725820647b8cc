//! The preflight checks of the log capture: whether the database, slot and tables can supply what the rules need.

use super::protocol::{Finding, Inspection, TableInspection};
use super::{LogCapture, cascades, replica_identity};
use crate::error::{Error, Result};
use crate::event::Op;
use crate::model::catalog::KeyAction;
use crate::model::relay::Relay;
use crate::model::system_tables::MissingTables;
use crate::model::{Model, Table, UnrecordedCascade};
use crate::problem::{ErrorScope, Problems, Span, quoted};
use crate::rules::PayloadMode;

fn report_all<'a>(findings: impl IntoIterator<Item = &'a Finding>, span: Span, problems: &mut Problems) {
    for Finding { is_error, message, hint } in findings {
        (if *is_error { Problems::error } else { Problems::warn })(problems, span, message, hint);
    }
}

impl LogCapture {
    /// Changing the `slot` setting leaves the old slot behind, where it retains WAL.
    async fn warn_of_unread_slots(&self, span: Span, problems: &mut Problems) {
        let Some(slots) = self.slots() else { return };
        for (name, _) in slots.other_slots().await.unwrap_or_default().into_iter().filter(|(_, is_read)| !is_read) {
            let message = format!("nothing reads the slot `{name}`, which keeps the server from removing its log");
            let hint = format!("unless its reader is coming back, run `SELECT pg_drop_replication_slot('{name}');`");
            problems.warn(span, message, hint);
        }
    }

    /// Returns the tables that the capture does not know under any name, and with `includes_pending` also those that
    /// wait for a snapshot which no operator has requested.
    pub async fn new_tables<'a>(&self, tables: Vec<&'a Table>, includes_pending: bool) -> Result<Vec<&'a Table>> {
        let checkpoint = if self.has_system_tables && !tables.is_empty() { self.checkpoint().await? } else { None };
        let is_known = |table: &Table| {
            let mut records = checkpoint.iter().flat_map(|checkpoint| checkpoint.tables.iter());
            let found = records.find(|(name, it)| **name == table.aggregate || it.rename_history.is_same_object(table));
            found.is_some_and(|(_, record)| {
                let is_pending = record.snapshots.first().is_some_and(|it| !it.is_by_operator);
                !(includes_pending && is_pending)
            })
        };
        Ok(tables.into_iter().filter(|table| !is_known(table)).collect())
    }

    /// Reports problems, and returns the SQL that sets replica identities and publishes tables. `span` is `[log]`'s.
    pub async fn check(
        &self,
        model: &Model,
        span: Span,
        missing: MissingTables,
        problems: &mut Problems,
    ) -> Result<Vec<String>> {
        let tables = Vec::from_iter(model.logged_tables());
        let slot = &self.slot;
        self.warn_of_unread_slots(span, problems).await;
        let Some(first) = tables.first().and_then(|table| table.logged()) else {
            // Ignore an error: a role that may not query slots has no slot of its own.
            if self.slot().await.ok().flatten().is_some_and(|slot| slot.is_compatible && slot.reader.is_none()) {
                let message = format!("no rule uses the slot `{slot}`, which keeps the server from removing its log");
                problems.warn(span, message, "unless another deployment reads it, run `afterword log drop`");
            }
            return Ok(Vec::new());
        };
        let definitions = Vec::from_iter(tables.iter().map(|table| &***table));
        let (missing_old_rows, inspection) = match self.slots() {
            Some(slots) => {
                let found = replica_identity::find_missing(slots, model).await?;
                let full = Vec::from_iter(found.iter().filter(|it| it.is_safe()).map(|it| &*it.table.aggregate));
                let inspection = slots.inspect_as_if_full(&definitions, &full).await?;
                (found, inspection)
            }
            None => (Vec::new(), self.source.inspect(&definitions).await?),
        };
        report_all(&inspection.findings, first, problems);
        for (table, log) in tables.iter().zip(&inspection.tables) {
            // The watcher reports these problems too, and the capture resumes by itself once they are fixed.
            let is_readable =
                problems.scoped(|| ErrorScope::Tables(Vec::new()), |it| check_table(table, log, &inspection, it));
            if is_readable {
                problems
                    .scoped(|| ErrorScope::Tables(vec![table.aggregate.clone()]), |it| check_columns(table, log, it));
            }
        }
        replica_identity::report(&missing_old_rows, missing, problems);
        cascades::check(&*self.source, model, first, problems).await?;
        let omits_cascades = model.log_deferrals().next().is_some() && self.source.omits_cascades().await?;
        for (table, log) in tables.iter().zip(&inspection.tables) {
            let Some(span) = table.log_deferral.as_ref().and_then(|rule| rule.span()) else { continue };
            if inspection.lacks_messages {
                problems.error(
                    span,
                    format!("`{}` is deferrable, and this server is too old for that", table.aggregate),
                    "use PostgreSQL 14 or later",
                );
            }
            check_undoable(model, (table, log), span, omits_cascades, problems);
        }

        let script = replica_identity::script(&missing_old_rows, inspection.statements);
        let statements = Vec::from_iter(script.iter().map(|statement| format!("{statement};"))).join(" ");
        let has_begun = self.has_system_tables && self.checkpoint().await?.is_some();
        if let Err(Error { message, .. }) = self.require_ownership().await {
            problems.warn(span, message, "give this deployment its own `slot`, under [log]");
        }
        match (self.slot().await?, inspection.missing_privilege) {
            (Some(found), _) if !found.is_compatible => {
                let message = format!("the slot `{slot}` is another database's, or does not use `pgoutput`");
                problems.error(span, message, "name another in `slot`, under [log]");
            }
            (Some(found), _) if found.is_two_phase => {
                let message = format!("the slot `{slot}` has `two_phase`, so it sends transactions before they commit");
                let hint = "name a new slot in `slot`, under [log]; its snapshots stand for what this one has not sent";
                problems.error(span, message, hint);
            }
            (Some(_), _) if !inspection.has_publication && !has_begun => {
                let hint =
                    "set `publication` to the one that the slot was read with, such as Debezium's `dbz_publication`";
                let message = format!("the slot `{slot}` is older than its publication, and could not be read");
                problems.error(span, message, hint);
            }
            (_, Some(refusal)) => {
                let report = if missing == MissingTables::Refuse { Problems::error } else { Problems::warn };
                let message = format!("a table is not published, and {refusal}");
                let hint = format!("have an owner run `{statements}`");
                // A new table must not keep the others from being served while it waits for its owner.
                let scope = || if has_begun { ErrorScope::Tables(Vec::new()) } else { ErrorScope::Everything };
                problems.scoped(scope, |problems| report(problems, first, message, hint));
            }
            _ if self.slots().is_some() && !inspection.has_publication && missing == MissingTables::Refuse => {
                problems.error(first, "the database lacks the publication", "run `afterword migrate`");
            }
            _ => {}
        }
        Ok(script)
    }
}

/// Returns an operation that the table's events or change sets need but that is not `published`.
pub fn unpublished_op(table: &Table, published: &[Op]) -> Option<Op> {
    let emitted = table.events.as_ref().map_or(&[Op::Insert][..], |rule| &rule.ops);
    let ops = if table.is_recorded_from_log() { &Op::ALL } else { emitted };
    ops.iter().copied().find(|op| !published.contains(op))
}

/// Returns whether the table can be read from the log at all.
fn check_table(table: &Table, log: &TableInspection, inspection: &Inspection, problems: &mut Problems) -> bool {
    let (Some(span), name) = (table.logged(), &table.aggregate) else { return false };
    if let Some(op) = unpublished_op(table, &inspection.ops) {
        let hint = "name another in `publication`, or set this one's `publish = 'insert, update, delete, truncate'`";
        problems.error(span, format!("the publication leaves out each {} of `{name}`", op.as_str()), hint);
    }
    // The missing key has already been reported.
    if table.events.as_ref().is_some_and(|rule| rule.key.is_empty()) {
        return false;
    }
    if let Some(error) = &log.error {
        report_all([error], span, problems);
        return false;
    }
    report_all(&log.warnings, span, problems);
    true
}

fn check_columns(table: &Table, log: &TableInspection, problems: &mut Problems) {
    let (Some(span), name) = (table.logged(), &table.aggregate) else { return };
    let column_name = |column: usize| &table.columns[column].name;
    let relayed = table.relay.iter().flat_map(Relay::columns).map(column_name);
    for column in relayed.filter(|column| log.unlogged_columns.contains(column)) {
        let message = format!("the log does not carry the generated `{column}` of `{name}`");
        problems.error(span, message, "name another column, or use `relay: poll`");
    }
    let keys = table.events.iter().flat_map(|rule| rule.key.iter().copied());
    let needed =
        table.relay.iter().flat_map(Relay::columns).chain(keys).chain(table.tenant).chain(table.guards.soft_delete);
    for column in needed.map(column_name).filter(|column| log.unlisted_columns.contains(column)) {
        let message = format!("the publication leaves out `{column}` of `{name}`, which its events need");
        problems.error(span, message, "add it to the publication's column list");
    }
    if table.is_recorded_from_log() && (log.has_row_filter || !log.unlisted_columns.is_empty()) {
        let message =
            format!("the publication leaves out rows or columns of `{name}`, which its change sets or history need");
        problems.error(span, message, "publish the whole table, or name another publication in `publication`");
    }
    let Some(rule) = &table.events else { return };
    let shown =
        rule.fields.iter().filter(|field| field.is_key || rule.mode != PayloadMode::Keys).map(|field| field.column);
    let unlogged =
        Vec::from_iter(shown.chain(table.tenant).map(column_name).filter(|it| log.unlogged_columns.contains(it)));
    if !unlogged.is_empty() {
        let lacks_key = rule.key.iter().any(|&at| unlogged.contains(&column_name(at)));
        let report = if lacks_key { Problems::error } else { Problems::warn };
        let message = format!("the log does not carry the generated {} of `{name}`", quoted(unlogged));
        report(problems, span, message, "events go without; PostgreSQL 18 can publish stored ones".to_owned());
    }
}

/// Reports what would keep a deferrable table's change sets from being undone.
fn check_undoable(
    model: &Model,
    (table, log): (&Table, &TableInspection),
    span: Span,
    omits_cascades: bool,
    problems: &mut Problems,
) {
    let name = &table.aggregate;
    let unreadable =
        (!table.key.is_empty() && !table.has_full_images()).then_some("grant the role SELECT on all of its columns");
    for fix in [
        unreadable,
        table.lacks_row_access,
        table.refuses_inserts,
        log.refuses_deletes.then_some("grant the role DELETE on it"),
    ]
    .into_iter()
    .flatten()
    {
        problems.warn(span, format!("an undo could not restore rows of `{name}`"), fix);
    }
    for UnrecordedCascade { child, follows_deletes, .. } in model.unrecorded_cascades(table) {
        let change = if follows_deletes { "a delete from" } else { "a change of a key of" };
        let message =
            format!("{change} `{name}` cannot be undone, since it cascades to `{child}`, which is not recorded");
        problems.warn(span, message, format!("make `{child}` deferrable too, with `capture: log`"));
    }
    for fk in table.children.iter().map(|&id| &model.foreign_keys[id]).filter(|fk| fk.on_delete != KeyAction::Restrict)
    {
        let child = &model.tables[fk.child];
        if let Some(fix) = child.lacks_row_access {
            let message = format!(
                "an insert into `{name}` cannot be undone, since its child `{}` cannot be checked",
                child.aggregate
            );
            problems.warn(span, message, fix);
        }
    }
    let acting = table
        .parents
        .iter()
        .map(|&id| &model.foreign_keys[id])
        .filter(|fk| [fk.on_delete, fk.on_update] != [KeyAction::Restrict; 2]);
    for fk in acting.filter(|_| omits_cascades) {
        let parent = &model.tables[fk.parent].aggregate;
        let message = format!(
            "a change of `{parent}` that cascades to rows of `{name}` cannot be undone, \
             since the binlog leaves those out"
        );
        problems.warn(span, message, "have the application change the child rows first, or use MySQL 9.6 or later");
    }
}
