//! Makes a sink's pause and its `rate` apply across its sources, although each source registers the sink by itself.

use std::sync::Arc;

use super::{EventTable, Sources};
use crate::config::SinkConfig;
use crate::error::Result;
use crate::store::SinkControls;

impl Sources {
    /// Returns the store, and the sink's id there, from which the requests for `table` are reserved. Every source uses
    /// the first one's.
    pub fn rate_store(&self, table: &EventTable, sink: &SinkConfig) -> (Arc<dyn SinkControls>, i64) {
        let first = self.polled.first().map_or(table, |first| first);
        (first.stores.controls.clone(), first.scope(&self.settings.config, sink).id)
    }

    /// Registers each sink that an operator has paused as paused with the sources that are new to it. Call it before they
    /// deliver. A temporary pause is not extended, since its command does not know of them and would not resume them.
    pub(super) async fn extend_pauses(&self) -> Result<()> {
        let mut registered = Vec::new();
        for table in self.polled.iter().chain(self.log().map(|log| &log.table)) {
            registered.push((table, table.stores.admin.sinks().await?));
        }
        for (table, known) in &registered {
            for scope in table.sinks.iter().filter(|scope| !known.iter().any(|it| it.id == scope.id && it.is_active)) {
                let all = registered.iter().flat_map(|(_, sinks)| sinks);
                let mut same = all.filter(|it| it.deployment == scope.deployment && it.name == scope.name);
                if let Some(pause) = same.find_map(|it| it.pause.as_ref().filter(|pause| !pause.is_temporary())) {
                    table.stores.registry.register(std::slice::from_ref(scope)).await?;
                    table.stores.controls.pause(scope.id, &pause.by).await?;
                }
            }
        }
        Ok(())
    }
}
