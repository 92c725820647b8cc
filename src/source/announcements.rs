//! Publishes this instance's subscriptions to the others, for rolling updates. See `outbox/rollout.rs`.

use std::collections::{HashMap, HashSet};

use super::{CaptureSettings, SourceKind, Sources};
use crate::error::{Code, Result};
use crate::model::subscription::RenamedFields;
use crate::model::{EventRule, Table};
use crate::store::EmittedTables;

impl CaptureSettings {
    /// The tables whose changes the API writes to the outbox.
    fn emitting_tables(&self) -> impl Iterator<Item = (&Table, &EventRule)> {
        let with_rules = self.model.tables.iter().filter_map(|table| Some((table, table.events.as_ref()?)));
        with_rules.filter(|(_, rule)| rule.logged.is_none())
    }

    pub fn renamed_fields(&self) -> RenamedFields {
        let mut renamed = RenamedFields::new();
        for (table, rule) in self.emitting_tables() {
            let fields = rule.fields.iter().filter(|field| field.name != table.columns[field.column].name);
            renamed.extend(fields.map(|field| (table.aggregate.clone(), field.name.clone())));
        }
        renamed
    }

    /// Returns the current and former field names of each table that emits events to the outbox.
    pub fn known_fields(&self) -> HashMap<String, HashSet<String>> {
        let known = |(table, rule): (&Table, &EventRule)| {
            let names =
                rule.fields.iter().map(|it| &it.name).chain(table.identity.former_columns.iter().map(|it| &it.name));
            (table.aggregate.clone(), names.cloned().collect())
        };
        self.emitting_tables().map(known).collect()
    }
}

impl Sources {
    /// Must be called before the API's first write under this configuration and these rules.
    pub async fn announce(&self) -> Result<()> {
        match self.store_announcements().await {
            // An instance on a read-only replica, or with a read-only role, writes no events either.
            Err(error) if matches!(error.code, Code::Unavailable | Code::AccessDenied) => {
                tracing::warn!(cause = error.to_string(), "cannot announce the subscriptions to the other instances");
                Ok(())
            }
            outcome => outcome,
        }
    }

    async fn store_announcements(&self) -> Result<()> {
        self.extend_pauses().await?;
        let settings = &self.settings;
        for table in &self.polled {
            let registry = &table.stores.registry;
            for sink in &table.sinks {
                let selector = settings.subscriptions[&sink.name].selector(settings.renamed_fields());
                registry.announce_subscription(sink, &selector).await?;
            }
            if table.sinks.is_empty() && table.kind == SourceKind::Outbox {
                let name = settings.config.name.as_deref().unwrap_or_default();
                let tables = settings.emitting_tables().map(|(table, _)| table.aggregate.clone()).collect();
                registry.announce_emitting(name, &EmittedTables { tables, renamed: settings.renamed_fields() }).await?;
            }
        }
        Ok(())
    }
}
