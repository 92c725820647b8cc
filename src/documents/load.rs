//! Plans a search sink at load, and then connects it to the database.

use std::sync::Arc;
use std::time::Duration;

use super::lease::Lease;
use super::plan::{IndexPlan, Planner};
use super::{Indexer, MAX_BATCH};
use crate::event::stable_hash;
use crate::model::Model;
use crate::model::subscription::Subscription;
use crate::sink::search::SearchSink;
use crate::source::log::LogCapture;
use crate::store::{IndexLease, Store};
use crate::undo::Undo;

pub struct SinkPlan {
    sink: Arc<SearchSink>,
    indexes: Result<Vec<IndexPlan>, String>,
    selection: Subscription,
}

/// What a search sink reads rows with.
#[derive(Clone)]
pub struct RowSources {
    pub model: Arc<Model>,
    pub store: Arc<dyn Store>,
    pub log: Option<Arc<LogCapture>>,
    pub undo: Arc<Undo>,
}

impl SinkPlan {
    /// Returns the plan, and the subscription to the events that its documents depend on.
    pub fn new(mut planner: Planner) -> (Self, Subscription) {
        let Planner { model, config, sink, subscription, root_subscription, .. } = planner;
        let earlier_errors = planner.problems.error_count();
        let indexes = planner.indexes();
        let nodes = indexes.iter().flat_map(|index| index.root.descendants());
        let mut tables = Vec::from_iter(nodes.map(|node| &model.tables[node.table]));
        let indexed = Vec::from_iter(indexes.iter().map(|index| &model.tables[index.root.table]));

        let error = planner.problems.errors().nth(earlier_errors).map(|(_, error)| error);
        let denial =
            tables.iter().find_map(|it| Some(format!("`{}` is denied: {}", it.aggregate, it.denial.as_ref()?)));
        let mut names = config.sink_filter.tables.iter().flatten().filter_map(|path| path.last());
        let missing = names.find(|name| !name.is_wildcard() && !indexed.iter().any(|table| name.matches(&table.name)));
        let cause = error.or(denial).or(missing.map(|name| format!("the sink cannot get the table `{}`", name.text)));
        if cause.is_some() {
            // No event may be skipped that the sink will need once it fits again.
            tables = model
                .tables
                .iter()
                .filter(|it| it.events.is_some() && root_subscription.lists(&it.aggregate))
                .collect();
        }
        let widened = subscription.for_documents(&tables, &indexed, config.span);
        (Self { sink: sink.clone(), indexes: cause.map_or(Ok(indexes), Err), selection: subscription.clone() }, widened)
    }

    pub fn stop(&mut self, cause: String) {
        self.indexes = Err(cause);
    }

    pub fn index_names(&self) -> impl Iterator<Item = &str> {
        self.indexes.iter().flatten().map(|index| &*index.name)
    }

    /// `open_lease` gets an index's name, and a hash of what its documents consist of.
    pub fn into_indexer(
        self,
        sources: RowSources,
        open_lease: impl Fn(&str, i64) -> Arc<dyn IndexLease>,
        lease_ttl: Duration,
    ) -> Indexer {
        let Self { sink, indexes, selection } = self;
        let RowSources { model, store, log, undo } = sources;
        let lease = |IndexPlan { name, root, .. }: &IndexPlan| {
            let digest = root.digest(&model).to_string();
            let definition = stable_hash([&*digest].into_iter().chain(selection.row_conditions()));
            (root.table, Lease::new(open_lease(name, definition), lease_ttl))
        };
        let leases = indexes.iter().flatten().map(lease).collect();
        Indexer {
            sink,
            indexes,
            selection,
            model,
            store,
            log,
            undo,
            leases,
            is_prepared: false.into(),
            batch_size: MAX_BATCH.into(),
        }
    }
}
