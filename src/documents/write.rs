//! Rewrites stale documents, and keeps the include index in step with them.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde::Deserialize;
use serde_json::json;

use super::Indexer;
use super::build::Built;
use super::paging::DocumentPages;
use super::plan::IndexPlan;
use super::stale::{Stale, StaleSet};
use crate::error::excerpt;
use crate::runtime::instance::Instance;
use crate::sink::Failure;
use crate::sink::search::{Changes, Document, Listing, ROWS_FIELD, Refusal};

/// The hashes of the rows in one document.
type Embedded = BTreeSet<String>;

/// A document that could not be written.
pub struct Refused {
    pub id: String,
    pub subject: Option<String>,
    reason: String,
    /// The rows that it embeds, or did.
    pub embedded: Embedded,
}

impl Refused {
    pub fn cause(&self, index: &IndexPlan) -> String {
        format!("the document {} cannot be written to the index `{}`: {}", excerpt(&self.id), index.name, self.reason)
    }
}

/// Returns the include index's entry for a document.
fn entry(id: &str, rows: &Embedded) -> Document {
    Document { id: id.to_owned(), json: json!({ ROWS_FIELD: rows }).to_string() }
}

impl Indexer {
    /// Gives up the lease between batches, so that other events and instances get their turn.
    pub(super) async fn rewrite(
        &self,
        index: &IndexPlan,
        stale: &StaleSet,
        instance: &Instance,
        mut on_refused: impl FnMut(&Refused),
    ) -> Result<(), Failure> {
        for batch in stale.batches() {
            let batch = batch?;
            let mut rest = &batch[..];
            while !rest.is_empty() {
                let (count, refused) =
                    self.lease(index).run(instance, |version| self.write_some(index, rest, version)).await?;
                rest = &rest[count..];
                for document in &refused {
                    on_refused(document);
                }
            }
        }
        Ok(())
    }

    /// Returns how many of the first `stale` documents it has dealt with.
    async fn write_some(
        &self,
        index: &IndexPlan,
        mut stale: &[Stale],
        version: i64,
    ) -> Result<(usize, Vec<Refused>), Failure> {
        let (batch, built) = self.build_next(&index.root, &mut stale).await?;
        let mut listed = HashMap::new();
        if let Some(name) = &index.include_index {
            listed = self.extend_entries(name, batch, &built, version).await?;
        }
        let changes = Changes { documents: &built.documents, deleted: &built.absent };
        let refusals = self.sink.engine.write(&index.name, version, changes).await?;
        // An earlier state could show what has since been hidden, deleted or given to another tenant.
        let deleted = &Vec::from_iter(refusals.iter().chain(&built.refusals).map(|refusal| refusal.id.clone()));
        self.sink.engine.write(&index.name, version, Changes { documents: &[], deleted }).await?;
        if let Some(name) = &index.include_index {
            self.trim_entries(name, &built, &refusals, &listed, version).await?;
        }
        if refusals.is_empty() && built.refusals.is_empty() {
            return Ok((batch.len(), Vec::new()));
        }
        let subjects = HashMap::<_, _>::from_iter(batch.iter().map(|it| (&it.id, &it.subject)));
        let refused = refusals.into_iter().chain(built.refusals).map(|Refusal { id, reason }| Refused {
            subject: subjects.get(&id).and_then(|subject| (*subject).clone()),
            embedded: listed.remove(&id).unwrap_or_default(),
            id,
            reason,
        });
        Ok((batch.len(), refused.collect()))
    }

    /// Lists each document's new rows beside its old ones, so that the entry is right whether or not the document is
    /// then written. Returns what is listed now.
    async fn extend_entries(
        &self,
        include_index: &str,
        batch: &[Stale],
        built: &Built,
        version: i64,
    ) -> Result<HashMap<String, Embedded>, Failure> {
        #[derive(Default, Deserialize)]
        struct Entry {
            rows: Embedded,
        }
        let ids = BTreeSet::from_iter(batch.iter().map(|it| &it.id).chain(built.documents.iter().map(|it| &it.id)));
        let ids = Vec::from_iter(ids.into_iter().cloned());
        let mut listed = HashMap::new();
        let mut pages = DocumentPages::new(&*self.sink.engine, include_index, Listing::EntriesOf(&ids));
        while let Some(page) = pages.next().await? {
            for (id, json) in page {
                let Entry { rows } = json.and_then(|json| serde_json::from_str(json.get()).ok()).unwrap_or_default();
                listed.insert(id, rows);
            }
        }
        let mut extended = Vec::new();
        for (Document { id, .. }, embedded) in built.documents.iter().zip(&built.embedded) {
            if !embedded.is_empty() && !listed.get(id).is_some_and(|rows: &Embedded| rows.is_superset(embedded)) {
                let rows = listed.entry(id.clone()).or_default();
                rows.extend(embedded.iter().cloned());
                extended.push(entry(id, rows));
            }
        }
        self.write_entries(include_index, Changes { documents: &extended, deleted: &[] }, version).await?;
        Ok(listed)
    }

    /// Removes the rows that the written documents no longer embed, and the entries of those that were deleted.
    async fn trim_entries(
        &self,
        include_index: &str,
        built: &Built,
        refusals: &[Refusal],
        listed: &HashMap<String, Embedded>,
        version: i64,
    ) -> Result<(), Failure> {
        let refused = HashSet::<_>::from_iter(refusals.iter().map(|refusal| &refusal.id));
        let written = built.documents.iter().zip(&built.embedded).filter(|(it, _)| !refused.contains(&it.id));
        let shrunk = written.filter(|(it, embedded)| listed.get(&it.id).is_some_and(|rows| rows != *embedded));
        let documents = &Vec::from_iter(shrunk.map(|(document, embedded)| entry(&document.id, embedded)));
        let deleted = &Vec::from_iter(built.absent.iter().filter(|id| listed.contains_key(*id)).cloned());
        self.write_entries(include_index, Changes { documents, deleted }, version).await
    }

    async fn write_entries(&self, include_index: &str, changes: Changes<'_>, version: i64) -> Result<(), Failure> {
        match self.sink.engine.write(include_index, version, changes).await?.pop() {
            Some(Refusal { reason, .. }) => Err(Failure::rejected(format!("the index `{include_index}`: {reason}"))),
            None => Ok(()),
        }
    }
}
