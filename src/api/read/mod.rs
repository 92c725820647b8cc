//! Runs read plans, with one statement for each list, total and relationship, however many rows there are.

mod plan;
mod render;

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::Write;

use futures_util::future::BoxFuture;

use super::caller::Context;
use super::idempotency::ShownRows;
use crate::db::{self, Access, Matching, RowSource, Select, Transaction};
use crate::error::Result;
use crate::model::{ForeignKey, Model};
use crate::value::json::write_string;
use crate::value::{JsonChunks, Row, pick, row_size};
use plan::{Related, RowField};
use render::RelatedJson;

pub use plan::{Page, PageField, PageRequest, RowPlan};
pub use render::Budget;

/// Above this many bytes, rendering JSON takes long enough to delay the other requests on the same thread.
const LARGE_RENDER_BYTES: usize = 4 << 20;

/// Returns the JSON of each page. All pages come from one consistent read.
pub async fn run(context: Context<'_>, pages: &[Page<'_>]) -> Result<Vec<JsonChunks>> {
    let Some(Page { table, filter, .. }) = pages.first() else { return Ok(Vec::new()) };
    let is_single = pages.iter().map(Page::statement_count).sum::<usize>() <= 1;
    let is_lookup = is_single && pages.len() == 1 && filter.is_lookup_in(table);
    let access = if is_single { Access::SingleRead } else { Access::ConsistentRead };
    let target = if is_lookup { db::Target::lookup(&table.aggregate) } else { db::Target::table(&table.aggregate) };
    let database = context.database;
    let deadline = context.deadline;
    let work = || async move {
        let begun = if is_lookup { database.begin_lookup(table, deadline) } else { database.begin(access, deadline) };
        read_all(context, begun.await?, pages).await
    };
    context.admit(target, work).await
}

async fn read_all(
    context: Context<'_>,
    mut transaction: Box<dyn Transaction>,
    pages: &[Page<'_>],
) -> Result<Vec<JsonChunks>> {
    let budget = &mut Budget::new(context.limits);
    let mut reader = Reader { model: context.model, transaction: &mut *transaction, budget, shown_rows: None };
    let texts = async {
        let mut texts = Vec::new();
        for page in pages {
            texts.extend(reader.pages(page, None, &[1]).await?);
        }
        Ok(texts)
    };
    let texts = texts.await;
    transaction.rollback().await;
    texts
}

/// Renders a row that a write has just stored. Its relationships are read in the write's transaction.
pub async fn render_stored_row(
    model: &Model,
    transaction: &mut dyn Transaction,
    budget: &mut Budget<'_>,
    mut shown_rows: Option<&mut ShownRows>,
    plan: &RowPlan<'_>,
    row: &Row,
) -> Result<String> {
    if let Some(shown) = &mut shown_rows {
        shown.add(plan.table, plan.table.key.iter().map(|&column| &row[column]));
    }
    let rows = vec![pick(row, plan.columns())];
    Ok(Reader { model, transaction, budget, shown_rows }.objects(plan, rows, &[1]).await?.remove(0).into_string())
}

struct Reader<'a, 'b> {
    model: &'a Model,
    transaction: &'a mut dyn Transaction,
    budget: &'a mut Budget<'b>,
    /// Collects the keys of the fetched rows, if the answer is to be stored.
    shown_rows: Option<&'a mut ShownRows>,
}

impl Reader<'_, '_> {
    /// Returns the JSON of one page for each value in `matching`, or of a single page if `matching` is `None`.
    async fn pages(
        &mut self,
        page: &Page<'_>,
        matching: Option<Matching<'_>>,
        weights: &[usize],
    ) -> Result<Vec<JsonChunks>> {
        let source = RowSource { table: page.table, matching, filter: &page.filter };
        let mut parts: Vec<Vec<JsonChunks>> = Vec::new();
        for (_, part) in &page.parts {
            parts.push(match part {
                PageField::Total => {
                    self.transaction.count(&source).await?.iter().map(|count| count.to_string().into()).collect()
                }
                PageField::Data(plan) => {
                    self.fetch(source, Some(page), plan, weights).await?.into_iter().map(JsonChunks::list).collect()
                }
                PageField::Offset | PageField::Limit | PageField::Constant(_) => Vec::new(),
            });
        }
        let overhead: usize = page.parts.iter().map(|(name, _)| name.len() + 8).sum();
        self.budget.spend_bytes(overhead, weights.iter().sum())?;
        let render = |index: usize| {
            let copied = parts.iter().filter_map(|it| it.get(index)).map(JsonChunks::copied_len).sum::<usize>();
            let mut object = JsonChunks::with_prefix("{", overhead + copied);
            for (position, ((name, part), fetched)) in page.parts.iter().zip(&mut parts).enumerate() {
                let out = object.member(position, name);
                match part {
                    PageField::Total | PageField::Data(_) => object.append(std::mem::take(&mut fetched[index])),
                    PageField::Offset => _ = write!(out, "{}", page.window.offset),
                    PageField::Limit => _ = write!(out, "{}", page.window.limit),
                    PageField::Constant(text) => write_string(out, text),
                }
            }
            object.tail().push('}');
            object
        };
        Ok((0..weights.len()).map(render).collect())
    }

    /// Returns the JSON objects of the selected rows, grouped by the value in `source.matching` that they match.
    async fn fetch(
        &mut self,
        source: RowSource<'_>,
        page: Option<&Page<'_>>,
        plan: &RowPlan<'_>,
        weights: &[usize],
    ) -> Result<Vec<Vec<JsonChunks>>> {
        let key = &plan.table.key;
        let mut columns = Cow::Borrowed(plan.columns());
        if self.shown_rows.is_some() {
            columns.to_mut().extend(key.iter().filter(|column| !plan.columns().contains(column)));
        }
        let select = Select {
            source,
            columns: &columns,
            sort: page.map_or(&[], |page| &page.sort),
            page: page.map(|page| page.window),
            max_rows: Some(self.budget.rows + 1),
            max_bytes: self.budget.bytes + 1,
            lock: None,
        };
        let (matches, rows): (Vec<usize>, Vec<Row>) = self.transaction.select(&select).await?.into_iter().unzip();
        if rows.iter().map(row_size).sum::<usize>() >= select.max_bytes {
            return Err(self.budget.too_many_bytes());
        }
        if let Some(shown) = &mut self.shown_rows {
            let slots = Vec::from_iter(key.iter().filter_map(|column| columns.iter().position(|it| it == column)));
            for row in &rows {
                shown.add(plan.table, slots.iter().map(|&slot| &row[slot]));
            }
        }
        let row_weights: Vec<_> = matches.iter().map(|&matched| weights[matched]).collect();
        self.budget.spend_rows(row_weights.iter().sum())?;
        let mut grouped = vec![Vec::new(); weights.len()];
        for (matched, object) in matches.into_iter().zip(self.objects(plan, rows, &row_weights).await?) {
            grouped[matched].push(object);
        }
        Ok(grouped)
    }

    fn objects<'s>(
        &'s mut self,
        plan: &'s RowPlan,
        rows: Vec<Row>,
        weights: &'s [usize],
    ) -> BoxFuture<'s, Result<Vec<JsonChunks>>> {
        Box::pin(async move {
            let mut related = Vec::new();
            for (_, member) in &plan.members {
                if let RowField::Relationship { from, fk, target } = member {
                    let (indexes, values, weights) = distinct_values(&rows, from, weights);
                    let texts = self.fetch_related(fk, target, &values, &weights).await?;
                    related.push(RelatedJson::new(indexes, texts));
                }
            }
            let is_large = rows.iter().map(row_size).sum::<usize>() > LARGE_RENDER_BYTES;
            let render = || self.budget.objects(plan, rows, weights, related);
            if is_large { tokio::task::block_in_place(render) } else { render() }
        })
    }

    async fn fetch_related(
        &mut self,
        fk: &ForeignKey,
        target: &Related<'_>,
        values: &[Row],
        weights: &[usize],
    ) -> Result<Vec<JsonChunks>> {
        match target {
            Related::Children(page) => {
                self.pages(page, Some(Matching::children(self.model, fk, values)), weights).await
            }
            Related::Parent { table, scope, plan } => {
                let source = RowSource { table, matching: Some(Matching::on(&fk.referenced, values)), filter: scope };
                let parents = self.fetch(source, None, plan, weights).await?;
                let or_null = |mut found: Vec<JsonChunks>| found.pop().unwrap_or_else(|| "null".to_owned().into());
                Ok(parents.into_iter().map(or_null).collect())
            }
        }
    }
}

/// Deduplicates the rows' values at `columns`. Returns each row's index into the distinct values, those values, and the
/// total weight of each.
fn distinct_values(rows: &[Row], columns: &[usize], weights: &[usize]) -> (Vec<usize>, Vec<Row>, Vec<usize>) {
    let mut seen = HashMap::new();
    let mut values = Vec::new();
    let mut summed = Vec::new();
    let index_of = |(row, weight): (&Row, &usize)| {
        let index = *seen.entry(pick(row, columns)).or_insert_with_key(|value: &Row| {
            values.push(value.clone());
            summed.push(0);
            values.len() - 1
        });
        summed[index] += weight;
        index
    };
    let indexes = rows.iter().zip(weights).map(index_of).collect();
    (indexes, values, summed)
}
