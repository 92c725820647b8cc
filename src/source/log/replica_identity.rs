//! Decides which PostgreSQL tables need REPLICA IDENTITY FULL to get their old rows into the WAL, and sets it.

use std::collections::BTreeMap;
use std::iter::zip;
use std::time::Duration;

use super::protocol::{IdentityBlocker, ReplicaIdentity, Slots};
use crate::error::Result;
use crate::event::Op;
use crate::model::system_tables::MissingTables;
use crate::model::{Model, Table};
use crate::problem::{ErrorScope, Problems, quoted};
use crate::rules::PayloadMode;
use crate::value::Kind;

/// Queries on the table queue behind `ALTER TABLE`'s wait for the lock. This is long enough to cancel an autovacuum.
pub const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// A table whose rules need old values that the log does not carry.
pub struct MissingOldRows<'a> {
    pub table: &'a Table,
    pub identity: ReplicaIdentity,
    /// Without the old values a consumer's copy would be wrong, or the table could not be published.
    pub is_required: bool,
    consequence: String,
}

pub async fn find_missing<'a>(slots: &dyn Slots, model: &'a Model) -> Result<Vec<MissingOldRows<'a>>> {
    let has_key = |table: &&Table| {
        table.events.as_ref().map_or(table.relay.is_none() && !table.key.is_empty(), |rule| !rule.key.is_empty())
    };
    let tables = Vec::from_iter(model.logged_tables().filter(has_key));
    if tables.is_empty() {
        return Ok(Vec::new());
    }
    let identities = slots.replica_identities(&Vec::from_iter(tables.iter().map(|table| &***table))).await?;
    Ok(zip(tables, identities).filter_map(|(table, identity)| MissingOldRows::new(table, identity)).collect())
}

impl<'a> MissingOldRows<'a> {
    /// Returns `None` if the table's replica identity covers everything that its rules need.
    fn new(table: &'a Table, mut identity: ReplicaIdentity) -> Option<Self> {
        if let Some(rule) = table.events.as_ref().filter(|rule| rule.is_key_implied) {
            let names = Vec::from_iter(rule.key.iter().map(|&at| &*table.columns[at].name));
            identity.blocker = Some(IdentityBlocker::IsKey(names.join(", ")));
        }
        let old = identity.old_columns.as_ref()?;
        if table.is_recorded_from_log() {
            let consequence =
                if table.log_deferral.is_some() { "its changes cannot be undone" } else { "its history lacks them" };
            return Some(Self { table, identity, is_required: true, consequence: consequence.into() });
        }
        let rule = table.events.as_ref()?;
        let is_unknown = |column: usize| !old.contains(&table.columns[column].name);
        let emits_updates = rule.ops.contains(&Op::Update);
        let emits_deletes = rule.ops.contains(&Op::Delete);
        let tracks_rows = emits_updates || emits_deletes;
        let lacks_tenant = table.tenant.is_some_and(is_unknown);
        let required = [
            (identity.is_absent, "publishing it would make its updates and deletes fail"),
            (tracks_rows && rule.key.iter().copied().any(is_unknown), "its replica identity does not cover its key"),
            (tracks_rows && rule.keeps_previous, "its events have no old values"),
            (emits_deletes && lacks_tenant, "a delete has no tenant, and cannot reach that tenant's sinks"),
        ];
        if let Some((_, consequence)) = required.into_iter().find(|(applies, _)| *applies) {
            return Some(Self { table, identity, is_required: true, consequence: consequence.into() });
        }
        let unknown = Vec::from_iter(rule.fields.iter().map(|field| field.column).filter(|&at| is_unknown(at)));
        let lacks = |mode| rule.mode == mode && !unknown.is_empty();
        let may_be_large = |&at: &usize| {
            matches!(table.columns[at].kind, Kind::Text | Kind::Json | Kind::Bytes | Kind::Array(_) | Kind::Other)
        };
        let wanted = [
            (emits_deletes && lacks(PayloadMode::Full), "a delete has only the key"),
            (
                emits_updates && lacks(PayloadMode::Full) && unknown.iter().any(may_be_large),
                "large values that an update left alone are read from the table",
            ),
            (emits_updates && lacks(PayloadMode::Changed), "an update has its unchanged columns too"),
            (emits_updates && lacks_tenant, "a change of tenant comes as an update"),
            (tracks_rows && table.guards.soft_delete.is_some_and(is_unknown), "a restored row comes as an update"),
        ];
        let consequences = Vec::from_iter(wanted.into_iter().filter_map(|(applies, what)| applies.then_some(what)));
        let consequence = consequences.join("; ");
        (!consequences.is_empty()).then_some(Self { table, identity, is_required: false, consequence })
    }

    /// Returns whether the table's owner could set REPLICA IDENTITY FULL without breaking the application's writes
    /// or the events' key.
    pub fn is_safe(&self) -> bool {
        !matches!(self.identity.blocker, Some(IdentityBlocker::BreaksWrites(_) | IdentityBlocker::IsKey(_)))
    }

    pub async fn set_full(&self, slots: &dyn Slots, lock_timeout: Duration) -> Result<()> {
        let timeout = format!("SET LOCAL lock_timeout = {}", lock_timeout.as_millis());
        // Use one transaction for each partition, so that none stays locked while waiting for another.
        for statement in &self.identity.statements {
            slots.run_ddl(&[timeout.clone(), statement.clone()]).await?;
        }
        Ok(())
    }

    pub fn describe(&self) -> String {
        describe([&*self.table.aggregate], &self.consequence)
    }

    pub fn suggested_fix(&self) -> String {
        suggested_fix(self.identity.blocker.as_ref(), &self.identity.statements)
    }
}

fn describe<'a>(tables: impl IntoIterator<Item = &'a str>, consequence: &str) -> String {
    format!("the log lacks the old rows of {}, so {consequence}", quoted(tables))
}

fn suggested_fix(refusal: Option<&IdentityBlocker>, statements: &[String]) -> String {
    let sql = statements.join("; ");
    match refusal {
        None => format!("run `afterword migrate`, or `{sql};`"),
        Some(IdentityBlocker::IsKey(key)) => {
            format!("give it the rule `event-key: {key}`, so that `afterword migrate` can replace its replica identity")
        }
        Some(IdentityBlocker::NotAllowed) => format!("have an owner run `{sql};`"),
        Some(IdentityBlocker::BreaksWrites(first)) => format!("{first} first, or updates will fail; then run `{sql};`"),
    }
}

/// Reports the tables that lack old rows. Those with the same problem share a warning, since there are often many.
pub fn report(all: &[MissingOldRows], missing: MissingTables, problems: &mut Problems) {
    let is_migrating = missing == MissingTables::Allow;
    let mut groups = BTreeMap::<_, Vec<&MissingOldRows>>::new();
    for it in all.iter().filter(|it| !is_migrating || it.identity.blocker.is_some()) {
        let Some(span) = it.table.logged() else { continue };
        // `migrate --print` must work for a role that asks the owner to run the statements.
        if it.is_required && it.identity.blocker.is_some() && !(is_migrating && it.is_safe()) {
            // The empty scope keeps this error from disabling any table in the API.
            let fix = it.suggested_fix();
            problems.scoped(|| ErrorScope::Tables(Vec::new()), |problems| problems.error(span, it.describe(), fix));
        } else {
            groups.entry((span, &it.consequence, &it.identity.blocker)).or_default().push(it);
        }
    }
    for ((span, consequence, refusal), tables) in groups {
        let statements = Vec::from_iter(tables.iter().flat_map(|it| it.identity.statements.clone()));
        let message = describe(tables.iter().map(|it| &*it.table.aggregate), consequence);
        problems.warn(span, message, suggested_fix(refusal.as_ref(), &statements));
    }
}

/// Returns the SQL for `migrate --print`. It is one transaction, so that no table is published without its identity.
pub fn script(all: &[MissingOldRows], publishing: Vec<String>) -> Vec<String> {
    let changes = Vec::from_iter(all.iter().filter(|it| it.is_safe()).flat_map(|it| it.identity.statements.clone()));
    if changes.is_empty() {
        return publishing;
    }
    let begin = ["BEGIN".to_owned(), format!("SET LOCAL lock_timeout = '{}s'", LOCK_TIMEOUT.as_secs())];
    begin.into_iter().chain(changes).chain(publishing).chain(["COMMIT".to_owned()]).collect()
}
