//! Retires a sink without waiting for `retire-after`.

use super::{KnownSink, Operator, TableAdmin};
use crate::error::{Code, Error, Result, excerpt};
use crate::problem::suggest;

impl Operator<'_> {
    /// Returns how many events were waiting for the sink, which may belong to another deployment.
    pub async fn retire(&self, name: &str) -> Result<u64> {
        let active = || {
            let sinks = self.admins.iter().flat_map(|admin| admin.sinks.iter().map(move |sink| (admin, sink)));
            sinks.filter(|(_, sink)| sink.is_registered && !sink.is_retired)
        };
        let named: Vec<(&TableAdmin, &KnownSink)> = active().filter(|(_, sink)| sink.name == name).collect();
        if named.is_empty() {
            let hint = suggest(name, active().map(|(_, sink)| &*sink.name));
            return Err(Error::new(Code::NotFound, format!("events wait for no sink `{}`: {hint}", excerpt(name))));
        }
        let still_served = || {
            let advice = "remove it from every instance's files, or stop those instances, and wait for their leases";
            Error::new(Code::Conflict, format!("an instance still serves `{}`: {advice}", excerpt(name)))
        };
        for (admin, sink) in &named {
            if admin.capture.stores.admin.live_leases().await?.iter().any(|lease| lease.sink == sink.id) {
                return Err(still_served());
            }
        }
        let mut events = 0;
        for (admin, sink) in named {
            let stores = &admin.capture.stores;
            events += stores.admin.backlog(sink.id, None).await?.events;
            if !stores.registry.retire(sink.id).await? {
                return Err(still_served());
            }
            stores.registry.clear_retired().await?;
        }
        Ok(events)
    }
}
