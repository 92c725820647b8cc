//! Retires a sink without waiting for `retire-after`.

use super::{KnownSink, Operator, TableAdmin};
use crate::error::{Code, Error, Result, excerpt};
use crate::problem::suggest;

impl Operator<'_> {
    /// Gives how many events were waiting for the sink. It may be another deployment's.
    pub async fn retire(&self, name: &str) -> Result<u64> {
        let active = || {
            let sinks = self.desks.iter().flat_map(|desk| desk.sinks.iter().map(move |sink| (desk, sink)));
            sinks.filter(|(_, sink)| sink.is_registered && !sink.is_retired)
        };
        let named: Vec<(&TableAdmin, &KnownSink)> = active().filter(|(_, sink)| sink.name == name).collect();
        if named.is_empty() {
            let hint = suggest(name, active().map(|(_, sink)| &*sink.name));
            return Err(Error::new(Code::NotFound, format!("events wait for no sink `{}`: {hint}", excerpt(name))));
        }
        let is_served = || {
            let advice = "remove it from every instance's files, or stop those instances, and wait for their leases";
            Error::new(Code::Conflict, format!("an instance still serves `{}`: {advice}", excerpt(name)))
        };
        for (desk, sink) in &named {
            if desk.capture.outbox.live_leases().await?.iter().any(|lease| lease.sink == sink.id) {
                return Err(is_served());
            }
        }
        let mut events = 0;
        for (desk, sink) in named {
            let outbox = &desk.capture.outbox;
            events += outbox.backlog(sink.id, None).await?.events;
            if !outbox.retire(sink.id).await? {
                return Err(is_served());
            }
            outbox.clear_retired().await?;
        }
        Ok(events)
    }
}
