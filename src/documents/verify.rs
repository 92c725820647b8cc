//! Compares a search sink's indexes with their tables, and repairs them.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::Value;
use serde_json::value::RawValue;

use super::paging::{DocumentPages, RowPages};
use super::plan::IndexPlan;
use super::stale::{Stale, StaleSet};
use super::{Indexer, ids};
use crate::runtime::instance::Instance;
use crate::sink::Failure;
use crate::sink::search::{ID_FIELD, Listing};

/// A document may differ only because its event is on its way. So up to this many are looked at again, a few times.
const MAX_RECHECKED: usize = 1000;
const RECHECKS: u32 = 4;
const FIRST_RECHECK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Difference {
    /// The row has no document.
    Missing,
    /// The document has no row.
    Extra,
    Different,
}

/// What a verification has found, and what it has done about it.
#[derive(Default)]
pub struct Verified {
    /// How many documents the indexes have.
    pub documents: usize,
    pub differences: usize,
    /// How many of the differences could not be repaired.
    pub refused: usize,
}

pub enum Finding<'a> {
    Differs { index: &'a str, id: &'a str, difference: Difference },
    Refused { cause: &'a str },
}

/// A document that did not equal its row when it was compared.
struct Suspect {
    document: Stale,
    difference: Difference,
    /// What the index had.
    stored: Option<Box<RawValue>>,
}

/// Reports differences, but keeps the first ones back, in case there are few enough to look at again.
struct Collector<'a> {
    index: &'a IndexPlan,
    suspects: Vec<Suspect>,
    reported: StaleSet,
    count: usize,
    report: &'a mut dyn FnMut(Finding),
}

impl Collector<'_> {
    fn add(&mut self, suspects: Vec<Suspect>) -> Result<(), Failure> {
        self.suspects.extend(suspects);
        if self.count > 0 || self.suspects.len() > MAX_RECHECKED { self.report_suspects() } else { Ok(()) }
    }

    fn report_suspects(&mut self) -> Result<(), Failure> {
        for Suspect { document, difference, .. } in self.suspects.drain(..) {
            for new in self.reported.add([document])? {
                self.count += 1;
                (self.report)(Finding::Differs { index: &self.index.name, id: &new.id, difference });
            }
        }
        Ok(())
    }
}

impl Indexer {
    pub async fn verify(
        &self,
        instance: &Instance,
        repairs: bool,
        report: &mut dyn FnMut(Finding),
    ) -> Result<Verified, Failure> {
        if repairs {
            self.prepare().await?;
        }
        let mut verified = Verified::default();
        for index in self.indexes()? {
            let mut collector = Collector { index, suspects: Vec::new(), reported: StaleSet::new()?, count: 0, report };
            let seen = &StaleSet::new()?;
            let listing = &tokio::sync::Mutex::new(&mut collector);
            let compare = |_| async move { self.compare_index(seen, *listing.lock().await).await };
            verified.documents += if self.sink.engine.lists_a_snapshot() {
                compare(0).await?
            } else {
                self.lease(index).run(instance, compare).await?
            };
            self.find_missing(seen, &mut collector).await?;
            self.recheck(index, &mut collector.suspects).await?;
            collector.report_suspects()?;
            verified.differences += collector.count;
            if repairs {
                let Collector { reported, report, .. } = collector;
                self.rewrite(index, &reported, instance, |refused| {
                    verified.refused += 1;
                    report(Finding::Refused { cause: &refused.cause(index) });
                })
                .await?;
            }
        }
        Ok(verified)
    }

    /// Compares each document of the index with its row, and adds it to `seen`. Returns how many there are.
    async fn compare_index(&self, seen: &StaleSet, collector: &mut Collector<'_>) -> Result<usize, Failure> {
        let index = collector.index;
        let mut count = 0;
        let mut pages = DocumentPages::new(&*self.sink.engine, &index.name, Listing::Documents);
        while let Some(page) = pages.next().await? {
            count += page.len();
            let listed = seen.add(self.identify(index, page.iter().map(|(id, _)| id.clone()).collect()).await?)?;
            let no_source = || Failure::down("the index does not keep its documents' `_source`");
            let stored = page.into_iter().map(|(id, document)| Ok((id, document.ok_or_else(no_source)?)));
            collector.add(self.compare(index, &listed, stored.collect::<Result<_, Failure>>()?).await?)?;
        }
        Ok(count)
    }

    async fn find_missing(&self, seen: &StaleSet, collector: &mut Collector<'_>) -> Result<(), Failure> {
        let table = &self.model.tables[collector.index.root.table];
        let mut pages = RowPages::new(&self.model, table, None, ids::key_columns(table))?;
        while let Some(rows) = pages.next(self.store.database()).await? {
            let unseen = seen.add(Stale::of_keys(table, &rows))?;
            collector.add(self.compare(collector.index, &unseen, HashMap::new()).await?)?;
        }
        Ok(())
    }

    /// `stored` has what the index has of the `documents`, by id.
    async fn compare(
        &self,
        index: &IndexPlan,
        mut documents: &[Stale],
        mut stored: HashMap<String, Box<RawValue>>,
    ) -> Result<Vec<Suspect>, Failure> {
        let mut suspects = Vec::new();
        while !documents.is_empty() {
            let (batch, built) = self.build_next(&index.root, &mut documents).await?;
            // A document that cannot be built equals nothing.
            let unbuilt = built.refusals.iter().map(|it| (&it.id, ""));
            let expected =
                HashMap::<_, _>::from_iter(built.documents.iter().map(|it| (&it.id, &*it.json)).chain(unbuilt));
            for document in batch.iter().filter(|it| !built.unknown.contains(&it.id)) {
                let stored = stored.remove(&document.id);
                let difference = match (expected.get(&document.id), &stored) {
                    (Some(_), None) => Difference::Missing,
                    (None, Some(_)) => Difference::Extra,
                    (Some(expected), Some(stored)) if !is_same_document(expected, stored.get()) => {
                        Difference::Different
                    }
                    _ => continue,
                };
                suspects.push(Suspect { document: document.clone(), difference, stored });
            }
        }
        Ok(suspects)
    }

    /// Clears the suspects that now equal their rows, and those that the sink has written since, as it keeps doing for
    /// a row that keeps changing.
    async fn recheck(&self, index: &IndexPlan, suspects: &mut Vec<Suspect>) -> Result<(), Failure> {
        for round in 0..RECHECKS {
            if suspects.is_empty() {
                break;
            }
            tokio::time::sleep(FIRST_RECHECK * (1 << round)).await;
            let mut unchanged = Vec::new();
            let mut stored = HashMap::new();
            for suspect in suspects.drain(..) {
                let now = self.sink.engine.get(&index.name, &suspect.document.id).await?;
                if now.as_deref().map(parse) == suspect.stored.as_deref().map(parse) {
                    stored.extend(now.map(|now| (suspect.document.id.clone(), now)));
                    unchanged.push(suspect.document);
                }
            }
            *suspects = self.compare(index, &unchanged, stored).await?;
        }
        Ok(())
    }
}

fn parse(document: &RawValue) -> Option<Value> {
    serde_json::from_str(document.get()).ok()
}

fn is_same_document(expected: &str, stored: &str) -> bool {
    let fields = |json| {
        let mut fields = serde_json::from_str::<serde_json::Map<_, _>>(json).ok()?;
        fields.remove(ID_FIELD);
        Some(Value::Object(fields))
    };
    expected == stored || fields(expected).zip(fields(stored)).is_some_and(|(a, b)| is_same(&a, &b))
}

/// Meilisearch keeps a number with a fraction as a 64-bit float, which it does not always round correctly.
fn is_same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => {
            a.as_f64().zip(b.as_f64()).is_some_and(|(a, b)| (a - b).abs() <= 4.0 * f64::EPSILON * a.abs())
        }
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(name, a)| b.get(name).is_some_and(|b| is_same(a, b)))
        }
        _ => a == b,
    }
}
