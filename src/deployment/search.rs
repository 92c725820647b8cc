//! Loads the search sinks, which need the model and the database.

use std::collections::HashMap;
use std::sync::Arc;

use super::Files;
use crate::config::SinkConfig;
use crate::documents::{Indexer, Planner, RowSources, SinkPlan};
use crate::event::stable_hash;
use crate::model::Model;
use crate::model::subscription::Subscription;
use crate::model::system_tables::SystemTables;
use crate::problem::{ErrorScope, Problems};
use crate::store::Store;

/// After a schema change, such an error stops the sink and denies no table.
fn this_sink_only() -> ErrorScope {
    ErrorScope::Tables(Vec::new())
}

/// `subscriptions` has one for each sink, in the order of the configuration.
pub fn plan<'a>(
    files: &'a Files,
    model: &Model,
    root: &Subscription,
    subscriptions: &mut [Subscription],
    problems: &mut Problems,
) -> Vec<(&'a SinkConfig, SinkPlan)> {
    let mut plans = Vec::new();
    let mut writers = HashMap::new();
    for (config, subscription) in files.config.sinks.iter().zip(subscriptions) {
        let Some(sink) = files.search_sink(&config.name) else { continue };
        let publication = &files.config.log.publication;
        let (mut plan, widened) = problems.scoped(this_sink_only, |problems| {
            SinkPlan::new(Planner { model, config, sink, subscription, root_subscription: root, publication, problems })
        });
        *subscription = widened;
        let is_taken = |index: &&str| writers.insert((&sink.server, (*index).to_owned()), &config.name).is_some();
        // Each table's sink would delete the other's documents.
        let shared = Vec::from_iter(plan.index_names().filter(is_taken).map(str::to_owned));
        for index in shared {
            let message = format!("the index `{index}` would have the rows of more than one table or sink");
            let hint = "give each its own, with `{schema}` and `{table}` in `index`";
            problems.scoped(this_sink_only, |problems| problems.error(config.span, &message, hint));
            plan.stop(message);
        }
        plans.push((config, plan));
    }
    plans
}

/// Returns no sink until `migrate` has created the table of their leases.
pub fn connect<'a>(
    files: &Files,
    plans: Vec<(&SinkConfig, SinkPlan)>,
    sources: &RowSources,
    mut system_tables: impl Iterator<Item = (&'a SystemTables, &'a Arc<dyn Store>)>,
) -> HashMap<String, Indexer> {
    let leases = system_tables.find_map(|(tables, store)| Some((tables.index_leases.as_ref()?, store)));
    let Some((table, store)) = leases else { return HashMap::new() };
    let config = &files.config;
    let connect = |(sink, plan): (&SinkConfig, SinkPlan)| {
        let open_lease = |index: &str, definition| {
            let id = stable_hash([&*sink.name, index].into_iter().chain(config.name.as_deref()));
            store.clone().index_lease(table, id, definition)
        };
        (sink.name.clone(), plan.into_indexer(sources.clone(), open_lease, config.dispatch.lease))
    };
    plans.into_iter().map(connect).collect()
}
