//! Finds the table in which a deployment's instances report stalled work.

use std::path::Path;
use std::sync::Arc;

use super::Deployment;
use super::connections::Connections;
use super::files::parse_files;
use crate::config::Config;
use crate::model::system_tables::{MissingTables, SystemTables, named_outbox};
use crate::problem::Problems;
use crate::store::{StallStore, Store};

pub fn store(
    config: &Config,
    system_tables: &SystemTables,
    state: Option<&(SystemTables, Arc<dyn Store>)>,
    connections: &Connections,
) -> Option<Arc<dyn StallStore>> {
    let (table, store) = match &system_tables.stalls {
        Some(table) => (table, &connections.for_health_checks),
        None => state.and_then(|(tables, store)| Some((tables.stalls.as_ref()?, store)))?,
    };
    Some(store.clone().stall_store(Some(&table.schema), config.name.as_deref().unwrap_or_default()))
}

impl Deployment {
    /// Returns each place where stalls may be stored, without reading the catalog, which a lock on any table can block.
    pub fn possible_stall_stores(path: &Path) -> Vec<Arc<dyn StallStore>> {
        let problems = &mut Problems::default();
        let Ok(Some((config, rules, _))) = parse_files(path, problems) else { return Vec::new() };
        let Some(connections) = Connections::open(&config, MissingTables::Refuse, problems) else { return Vec::new() };
        let name = config.name.as_deref().unwrap_or_default();
        let schema = named_outbox(&rules).and_then(|outbox| outbox.schema.as_ref()).map(|schema| &*schema.text);
        let in_state = connections.state.map(|store| store.stall_store(None, name));
        [connections.database.stall_store(schema, name)].into_iter().chain(in_state).collect()
    }
}
