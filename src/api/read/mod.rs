//! Runs a read plan, with one statement for each page and link in it.

mod plan;
mod render;

use std::collections::HashMap;
use std::fmt::Write;

use futures_util::future::BoxFuture;

use super::caller::Context;
use crate::db::{self, Access, Matching, Select, Source, Transaction};
use crate::error::Result;
use crate::model::{ForeignKey, Model};
use crate::value::json::write_string;
use crate::value::{Chunks, Row, pick, row_size};
use plan::{Member, Target};
use render::Linked;

pub use plan::{Page, PageRequest, Part, Shape};
pub use render::Budget;

/// Writing the JSON of more bytes takes long enough to hold up the other requests on its thread.
const LARGE_ROWS: usize = 4 << 20;

/// The JSON of each page, all from one snapshot.
pub async fn run(context: Context<'_>, pages: &[Page<'_>]) -> Result<Vec<Chunks>> {
    let Some(Page { table, filter, .. }) = pages.first() else { return Ok(Vec::new()) };
    let is_single = pages.iter().map(Page::statements).sum::<usize>() <= 1;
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
) -> Result<Vec<Chunks>> {
    let mut reader =
        Reader { model: context.model, transaction: &mut *transaction, budget: &mut Budget::new(context.limits) };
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

/// The JSON of a row that a write has just stored, with its links as that transaction sees them.
pub async fn stored_row(
    model: &Model,
    transaction: &mut dyn Transaction,
    budget: &mut Budget<'_>,
    shape: &Shape<'_>,
    row: &Row,
) -> Result<String> {
    let rows = vec![pick(row, shape.columns())];
    Ok(Reader { model, transaction, budget }.objects(shape, rows, &[1]).await?.remove(0).into_string())
}

struct Reader<'a, 'b> {
    model: &'a Model,
    transaction: &'a mut dyn Transaction,
    budget: &'a mut Budget<'b>,
}

impl Reader<'_, '_> {
    /// One page for each match, or a single one without matching.
    async fn pages(
        &mut self,
        page: &Page<'_>,
        matching: Option<Matching<'_>>,
        weights: &[usize],
    ) -> Result<Vec<Chunks>> {
        let source = Source { table: page.table, matching, filter: &page.filter };
        let mut parts: Vec<Vec<Chunks>> = Vec::new();
        for (_, part) in &page.parts {
            parts.push(match part {
                Part::Total => {
                    self.transaction.count(&source).await?.iter().map(|count| count.to_string().into()).collect()
                }
                Part::Data(shape) => {
                    self.fetch(source, Some(page), shape, weights).await?.into_iter().map(Chunks::list).collect()
                }
                Part::Offset | Part::Limit | Part::Constant(_) => Vec::new(),
            });
        }
        let overhead: usize = page.parts.iter().map(|(name, _)| name.len() + 8).sum();
        self.budget.spend_bytes(overhead, weights.iter().sum())?;
        let render = |index: usize| {
            let copied = parts.iter().filter_map(|it| it.get(index)).map(Chunks::copied_len).sum::<usize>();
            let mut object = Chunks::opening("{", overhead + copied);
            for (position, ((name, part), fetched)) in page.parts.iter().zip(&mut parts).enumerate() {
                let out = object.member(position, name);
                match part {
                    Part::Total | Part::Data(_) => object.append(std::mem::take(&mut fetched[index])),
                    Part::Offset => _ = write!(out, "{}", page.window.offset),
                    Part::Limit => _ = write!(out, "{}", page.window.limit),
                    Part::Constant(text) => write_string(out, text),
                }
            }
            object.tail().push('}');
            object
        };
        Ok((0..weights.len()).map(render).collect())
    }

    /// For each match, the JSON of its rows.
    async fn fetch(
        &mut self,
        source: Source<'_>,
        page: Option<&Page<'_>>,
        shape: &Shape<'_>,
        weights: &[usize],
    ) -> Result<Vec<Vec<Chunks>>> {
        let select = Select {
            source,
            columns: shape.columns(),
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
        let row_weights: Vec<_> = matches.iter().map(|&matched| weights[matched]).collect();
        self.budget.spend_rows(row_weights.iter().sum())?;
        let mut grouped = vec![Vec::new(); weights.len()];
        for (matched, object) in matches.into_iter().zip(self.objects(shape, rows, &row_weights).await?) {
            grouped[matched].push(object);
        }
        Ok(grouped)
    }

    fn objects<'s>(
        &'s mut self,
        shape: &'s Shape,
        rows: Vec<Row>,
        weights: &'s [usize],
    ) -> BoxFuture<'s, Result<Vec<Chunks>>> {
        Box::pin(async move {
            let mut linked = Vec::new();
            for (_, member) in &shape.members {
                if let Member::ForeignKey { from, link, target } = member {
                    let (places, values, weights) = distinct(&rows, from, weights);
                    let texts = self.follow(link, target, &values, &weights).await?;
                    linked.push(Linked::new(places, texts));
                }
            }
            let is_large = rows.iter().map(row_size).sum::<usize>() > LARGE_ROWS;
            let render = || self.budget.objects(shape, rows, weights, linked);
            if is_large { tokio::task::block_in_place(render) } else { render() }
        })
    }

    async fn follow(
        &mut self,
        link: &ForeignKey,
        target: &Target<'_>,
        values: &[Row],
        weights: &[usize],
    ) -> Result<Vec<Chunks>> {
        match target {
            Target::Children(page) => {
                self.pages(page, Some(Matching::children(self.model, link, values)), weights).await
            }
            Target::Parent { table, scope, shape } => {
                let parents = self
                    .fetch(
                        Source { table, matching: Some(Matching::on(&link.referenced, values)), filter: scope },
                        None,
                        shape,
                        weights,
                    )
                    .await?;
                Ok(parents
                    .into_iter()
                    .map(|mut found| found.pop().unwrap_or_else(|| "null".to_owned().into()))
                    .collect())
            }
        }
    }
}

/// For each row its place among the distinct values at `places`; those values; and their weights.
fn distinct(rows: &[Row], places: &[usize], weights: &[usize]) -> (Vec<usize>, Vec<Row>, Vec<usize>) {
    let mut seen = HashMap::new();
    let mut values = Vec::new();
    let mut summed = Vec::new();
    let place = |(row, weight): (&Row, &usize)| {
        let place = *seen.entry(pick(row, places)).or_insert_with_key(|value: &Row| {
            values.push(value.clone());
            summed.push(0);
            values.len() - 1
        });
        summed[place] += weight;
        place
    };
    let places = rows.iter().zip(weights).map(place).collect();
    (places, values, summed)
}
