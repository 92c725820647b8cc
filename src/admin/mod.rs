//! Inspects and repairs delivery for the CLI, the console and the metrics: status, search, pauses, replay,
//! discard and erasure.

mod actions;
mod backfill;
mod browse;
mod divergence;
mod erasure;
mod events;
mod health;
mod metrics;
mod overview;
mod search;
mod sinks;
mod stalls;
mod status;
mod superseded;
mod tail;
mod view;

use std::borrow::Cow;

use crate::api::caller::Context;
use crate::error::{Error, Result};
use crate::model::subscription::Subscription;
use crate::source::{EventTable, Sources};
use crate::store::{Pause, RegisteredSink, SinkScope};

pub use actions::Counts;
pub use backfill::{BackfillStatus, OutboxBackfills, SinkBackfills};
pub use browse::Cursors;
pub use erasure::{Eraser, ErasureRecords, ErasureReport, ErasureRequest};
pub use health::{Finding, Health};
pub use metrics::register_status;
pub use overview::Overview;
pub use search::{Seen, Selector};
pub use stalls::{StatsOrStalls, published_stalls, stats_or_stalls};
pub use status::{SinkStatus, Status};
pub use tail::Tail;
pub use view::EventView;

pub struct Operator<'a> {
    sources: &'a Sources,
    viewer: Option<Context<'a>>,
    admins: Vec<TableAdmin<'a>>,
}

/// The admin operations on one capture's table of events.
struct TableAdmin<'a> {
    sources: &'a Sources,
    capture: &'a EventTable,
    /// The console's user. `None` for CLI commands, which see everything.
    viewer: Option<Context<'a>>,
    /// The sinks registered in the database, then the configured sinks that have never run.
    sinks: Vec<KnownSink>,
}

struct KnownSink {
    id: i64,
    /// `deployment/name` for another deployment's sink.
    name: String,
    /// The sink belongs to this deployment.
    is_own: bool,
    is_registered: bool,
    is_retired: bool,
    dead_blocks: bool,
    pause: Option<Pause>,
}

fn no_capture_error() -> Error {
    Error::bad_input("there is no `outbox-table`, and no table with `relay` or `capture: log`")
}

/// Returns whether a viewer may know of a sink of this deployment. One with a tenant sees only the configured sinks that
/// can get the tenant's events, since another's name may be that of a customer.
pub fn is_visible(sources: &Sources, sink: &str, tenant: Option<&str>) -> bool {
    tenant.is_none_or(|tenant| sources.settings.subscriptions.get(sink).is_some_and(|it| it.may_select_tenant(tenant)))
}

/// Formats a count with its noun, such as "1 event" or "2 events".
pub fn count_events(count: u64) -> String {
    format!("{count} event{}", if count == 1 { "" } else { "s" })
}

impl<'a> Operator<'a> {
    pub async fn new(sources: &'a Sources) -> Result<Self> {
        let operator = Self::as_viewer(sources, None).await?;
        if operator.admins.is_empty() { Err(no_capture_error()) } else { Ok(operator) }
    }

    /// A viewer with a tenant can see and change only that tenant's events.
    pub async fn as_viewer(sources: &'a Sources, viewer: Option<Context<'a>>) -> Result<Self> {
        let mut admins = Vec::new();
        for capture in sources.event_tables() {
            admins.push(TableAdmin::new(sources, capture, viewer).await?);
        }
        Ok(Self { sources, viewer, admins })
    }

    fn tenant(&self) -> Option<Cow<'a, str>> {
        self.viewer?.tenant()
    }
}

impl<'a> TableAdmin<'a> {
    async fn new(sources: &'a Sources, capture: &'a EventTable, viewer: Option<Context<'a>>) -> Result<Self> {
        let own = sources.settings.config.name.as_deref().unwrap_or_default();
        let known = |RegisteredSink { id, deployment, name, is_active, dead_blocks, pause, .. }| KnownSink {
            id,
            is_own: deployment == own,
            name: if deployment == own { name } else { format!("{deployment}/{name}") },
            is_registered: true,
            is_retired: !is_active,
            dead_blocks,
            pause,
        };
        let mut sinks: Vec<_> = capture.stores.admin.sinks().await?.into_iter().map(known).collect();
        for scope in &capture.sinks {
            if !sinks.iter().any(|sink| sink.id == scope.id) {
                let SinkScope { id, name, dead_blocks, .. } = scope.clone();
                sinks.push(KnownSink {
                    id,
                    name,
                    is_own: true,
                    is_registered: false,
                    is_retired: false,
                    dead_blocks,
                    pause: None,
                });
            }
        }
        let tenant = viewer.and_then(|viewer| viewer.tenant());
        sinks.retain(|sink| tenant.is_none() || sink.is_own && is_visible(sources, &sink.name, tenant.as_deref()));
        Ok(Self { sources, capture, viewer, sinks })
    }

    fn tenant(&self) -> Option<Cow<'a, str>> {
        self.viewer?.tenant()
    }

    /// Returns `None` for a sink that is not in this configuration.
    fn subscription(&self, sink: &KnownSink) -> Option<&'a Subscription> {
        self.sources.settings.subscriptions.get(&sink.name).filter(|_| sink.is_own).map(|it| &**it)
    }
}
