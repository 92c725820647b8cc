//! Finds the documents that a batch of events makes stale.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::paging::{DocumentPages, RowPages};
use super::plan::{IndexPlan, Link, Node};
use super::stale::{Stale, StaleSet};
use super::write::Refused;
use super::{Indexer, ids};
use crate::db::Matching;
use crate::event::{self, Event, EventOp};
use crate::model::{Model, Table, TableId};
use crate::runtime::instance::Instance;
use crate::sink::Failure;
use crate::sink::search::Listing;
use crate::value::{Row, Value, json};

/// What a batch of events says has changed. An event is identified by its position in the batch.
#[derive(Default)]
pub struct Changed<'a> {
    /// Each table's events, with their subjects.
    rows: BTreeMap<TableId, Vec<(usize, &'a str)>>,
    /// The tables that have lost rows which no event names.
    swept: BTreeSet<TableId>,
    /// Events that another program has written to the outbox without a key.
    pub keyless: Vec<usize>,
}

impl<'a> Changed<'a> {
    pub fn new(model: &Model, events: &'a [Arc<Event>]) -> Self {
        let mut changed = Self::default();
        let mut tables = HashMap::new();
        for (position, event) in events.iter().enumerate() {
            let name = &*event.aggregate;
            let by_former_name = || model.tables.iter().find(|it| it.identity.former_names.iter().any(|it| it == name));
            let Some(table) = tables.entry(name).or_insert_with(|| model.table_named(name).or_else(by_former_name))
            else {
                continue;
            };
            match (&event.op, &event.subject) {
                (EventOp::ResyncBegin, _) => {}
                (EventOp::Truncate | EventOp::Purge | EventOp::ResyncEnd, _) => _ = changed.swept.insert(table.id),
                (_, Some(subject)) => changed.rows.entry(table.id).or_default().push((position, subject)),
                (_, None) => changed.keyless.push(position),
            }
        }
        changed
    }

    fn subjects(&self, table: TableId) -> impl Iterator<Item = &'a str> {
        self.rows.get(&table).into_iter().flatten().map(|(_, subject)| *subject)
    }

    /// Returns the events of the refused document's own row, or else those of the rows that it embeds.
    pub fn events_behind(&self, model: &Model, index: &IndexPlan, refused: &Refused) -> Vec<usize> {
        let events_of = |table: &Table, is_behind: &dyn Fn(&str) -> bool| {
            let events = self.rows.get(&table.id).into_iter().flatten();
            Vec::from_iter(events.filter(|(_, subject)| is_behind(subject)).map(|(position, _)| *position))
        };
        let root = &model.tables[index.root.table];
        let mut events = events_of(root, &|subject| Some(subject) == refused.subject.as_deref());
        if events.is_empty() {
            for table in index.root.included_tables().into_iter().map(|id| &model.tables[id]) {
                events.extend(events_of(table, &|subject| refused.embedded.contains(&ids::row_hash(table, subject))));
            }
        }
        events
    }
}

impl Indexer {
    pub(super) async fn affected_documents(
        &self,
        index: &IndexPlan,
        changed: &Changed<'_>,
        instance: &Instance,
    ) -> Result<StaleSet, Failure> {
        let root = &self.model.tables[index.root.table];
        let included = index.root.included_tables();
        let documents = StaleSet::new()?;
        let stale = &documents;
        stale.add(changed.subjects(root.id).map(|subject| Stale::of_row(root, subject)))?;

        // The index is listed under the lease, since a write in flight could be adding a row that is now gone.
        if !included.is_disjoint(&changed.swept) {
            self.lease(index).run(instance, |_| self.add_listed(index, &index.name, Listing::Ids, stale)).await?;
        } else if changed.swept.contains(&root.id) {
            self.lease(index).run(instance, |_| self.add_documents_without_rows(index, stale)).await?;
        }
        let mut hashes = Vec::new();
        for table in included.into_iter().map(|id| &self.model.tables[id]) {
            let subjects = BTreeSet::from_iter(changed.subjects(table.id));
            hashes.extend(subjects.iter().map(|subject| ids::row_hash(table, subject)));
            let keys = Vec::from_iter(subjects.iter().flat_map(|subject| self.keys_of(table, subject)));
            for path in index.root.paths_to(table.id).iter().filter(|_| !keys.is_empty()) {
                let by_key = Matching::on(ids::key_columns(table), &keys);
                self.add_roots_of(&index.root, path, by_key, stale).await?;
            }
        }
        if let Some(name) = index.include_index.as_ref().filter(|_| !hashes.is_empty()) {
            self.lease(index)
                .run(instance, |_| self.add_listed(index, name, Listing::IdsWithRows(&hashes), stale))
                .await?;
        }
        Ok(documents)
    }

    /// Adds the documents that should now embed the `matching` rows at the end of `path`.
    fn add_roots_of<'a>(
        &'a self,
        root: &'a Node,
        path: &'a [&Link],
        matching: Matching<'a>,
        stale: &'a StaleSet,
    ) -> BoxFuture<'a, Result<(), Failure>> {
        async move {
            let Some((link, rest)) = path.split_last() else {
                let table = &self.model.tables[root.table];
                let mut pages = RowPages::new(&self.model, table, Some(matching), ids::key_columns(table))?;
                while let Some(rows) = pages.next(self.store.database()).await? {
                    stale.add(Stale::of_keys(table, &rows))?;
                }
                return Ok(());
            };
            let (outer, inner) = link.columns();
            let mut pages = RowPages::new(&self.model, &self.model.tables[link.node.table], Some(matching), inner)?;
            while let Some(rows) = pages.next(self.store.database()).await? {
                let values = rows.into_iter().filter(|values| !values.iter().any(Value::is_null));
                let values = Vec::from_iter(HashSet::<Row>::from_iter(values));
                let matching = if link.is_to_children {
                    Matching::on(outer, &values)
                } else {
                    Matching::children(&self.model, &link.foreign_key, &values)
                };
                self.add_roots_of(root, rest, matching, stale).await?;
            }
            Ok(())
        }
        .boxed()
    }

    /// Adds the documents whose ids are listed in `listed`, which is the index itself or its include index.
    async fn add_listed(
        &self,
        index: &IndexPlan,
        listed: &str,
        listing: Listing<'_>,
        stale: &StaleSet,
    ) -> Result<(), Failure> {
        let mut pages = DocumentPages::new(&*self.sink.engine, listed, listing);
        while let Some(page) = pages.next().await? {
            stale.add(self.identify(index, page.into_iter().map(|(id, _)| id).collect()).await?)?;
        }
        Ok(())
    }

    async fn add_documents_without_rows(&self, index: &IndexPlan, stale: &StaleSet) -> Result<(), Failure> {
        let keys_only = Node { table: index.root.table, fields: Vec::new(), links: Vec::new() };
        let mut pages = DocumentPages::new(&*self.sink.engine, &index.name, Listing::Ids);
        while let Some(page) = pages.next().await? {
            let listed = self.identify(index, page.into_iter().map(|(id, _)| id).collect()).await?;
            let mut rest = &listed[..];
            while !rest.is_empty() {
                let (batch, built) = self.build_next(&keys_only, &mut rest).await?;
                let absent = HashSet::<String>::from_iter(built.absent);
                stale.add(batch.iter().filter(|it| absent.contains(&it.id)).cloned())?;
            }
        }
        Ok(())
    }

    /// Finds the subjects for ids of the index. The key behind a hashed id is read from its document.
    pub(super) async fn identify(&self, index: &IndexPlan, ids: Vec<String>) -> Result<Vec<Stale>, Failure> {
        let table = &self.model.tables[index.root.table];
        let mut identified = Vec::with_capacity(ids.len());
        for id in ids {
            let mut subject = ids::subject_in(table, &id);
            if ids::is_hashed(&id) {
                let document = self.sink.engine.get(&index.name, &id).await?;
                subject = document.and_then(|document| subject_in_document(table, document.get()));
            }
            identified.push(Stale { id, subject });
        }
        Ok(identified)
    }
}

fn subject_in_document(table: &Table, document: &str) -> Option<String> {
    let members = json::members(document).ok()?;
    let value = |column: &usize| {
        let field = table.events.as_ref()?.fields.iter().find(|field| field.column == *column)?;
        json::scalar_text(members.iter().find(|(name, _)| *name == field.name)?.1.get())
    };
    Some(event::subject(&ids::key_columns(table).iter().map(value).collect::<Option<Vec<_>>>()?))
}
