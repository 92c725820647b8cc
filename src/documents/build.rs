//! Builds documents from the current rows, with one statement for each table of a plan.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::plan::{Link, Node, readable_fields};
use super::{Indexer, MAX_BATCH, Stale, ids};
use crate::db::{Access, Deadline, Filter, Matching, Numbered, SchemaCheck, Select, Sort, Transaction};
use crate::error::{Code, Error, Result, Retry};
use crate::event::{Event, EventOp};
use crate::model::{Field, Model, Table};
use crate::sink::search::{Document, Refusal};
use crate::undo::Released;
use crate::value::json::{self, ObjectWriter, write_list};
use crate::value::{Row, Value, pick, row_size, widen};

/// The most bytes that several documents may take together, as rows and again as JSON.
const BATCH_BYTES: usize = 8 << 20;
/// The same for one document on its own.
const DOCUMENT_BYTES: usize = 64 << 20;

/// What the index should have for some stale documents.
#[derive(Default)]
pub struct Built {
    pub documents: Vec<Document>,
    /// For each of `documents`, the hashes of its embedded rows.
    pub embedded: Vec<BTreeSet<String>>,
    /// The ids of the documents that must not exist.
    pub absent: Vec<String>,
    /// The documents that cannot be built.
    pub refusals: Vec<Refusal>,
    /// The ids of rows whose state before a held change is not stored. An event follows when the hold ends.
    pub unknown: Vec<String>,
}

enum Stop {
    TooLarge,
    /// A key's type refuses one of the values, as it may for a document that another program has written.
    InvalidKey,
    Failed(Error),
}

impl Stop {
    /// Interprets the failure of a read by key.
    fn blaming_keys(self) -> Self {
        if matches!(&self, Self::Failed(error) if error.code == Code::BadInput) { Self::InvalidKey } else { self }
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        // A timeout has the same code.
        if (error.code, error.retry) == (Code::TooLarge, Retry::Never) { Self::TooLarge } else { Self::Failed(error) }
    }
}

/// The rows of one node. Each is as wide as its table, with NULL in the columns that were not read.
struct Rows {
    rows: Vec<Row>,
    /// For each link: the rows at its end, and which of them belong to each of `rows`.
    linked: Vec<(Rows, Vec<Range<usize>>)>,
}

impl Indexer {
    /// Builds as many of the `stale` documents as fit in memory, at least one. Removes those from the list, and
    /// returns them too.
    pub(super) async fn build_next<'a>(&self, root: &Node, stale: &mut &'a [Stale]) -> Result<(&'a [Stale], Built)> {
        let mut count = self.batch_size.load(Ordering::Relaxed).min(stale.len());
        let built = loop {
            match (self.build(root, &stale[..count]).await, count) {
                (Ok(built), _) => break built,
                (Err(Stop::TooLarge), 1) => {
                    let reason = format!("it is larger than {} MiB", DOCUMENT_BYTES >> 20);
                    break Built { refusals: vec![Refusal { id: stale[0].id.clone(), reason }], ..Built::default() };
                }
                (Err(Stop::TooLarge), _) => self.batch_size.store(count / 2, Ordering::Relaxed),
                (Err(Stop::Failed(error)), _) => return Err(error),
                // A column that has been dropped can cause the same error.
                (Err(Stop::InvalidKey), 1) => {
                    let mut transaction = self.begin().await?;
                    let checked = self.check_schema(&mut *transaction, root).await;
                    transaction.finish(checked).await?;
                    break Built { absent: vec![stale[0].id.clone()], ..Built::default() };
                }
                (Err(Stop::InvalidKey), _) => {}
            }
            count /= 2;
        };
        self.batch_size.fetch_max((count + count.div_ceil(4)).min(MAX_BATCH), Ordering::Relaxed);
        Ok((stale.split_off(..count).unwrap_or_default(), built))
    }

    async fn begin(&self) -> Result<Box<dyn Transaction>> {
        self.store.database().begin(Access::ConsistentRead, Deadline::distant()).await
    }

    /// With a stale model, a document could lack a new column, or show a secret one that has taken another's name.
    async fn check_schema(&self, transaction: &mut dyn Transaction, root: &Node) -> Result<()> {
        let tables = Vec::from_iter(root.descendants().iter().map(|node| &*self.model.tables[node.table]));
        let is_current = transaction.is_schema_current(&tables, SchemaCheck::Columns).await?;
        is_current.then_some(()).ok_or_else(|| Error::unavailable("the schema has changed, and is not loaded yet"))
    }

    async fn build(&self, root: &Node, stale: &[Stale]) -> Result<Built, Stop> {
        let table = &self.model.tables[root.table];
        let subjects = stale.iter().filter_map(|it| it.subject.as_deref());
        let keys = Vec::from_iter(subjects.flat_map(|subject| self.keys_of(table, subject)));
        let budget = if stale.len() == 1 { DOCUMENT_BYTES } else { BATCH_BYTES };
        let mut columns = needed_columns(table, root);
        if self.selection.filters_data_of(table) {
            columns =
                BTreeSet::from_iter(readable_fields(table).map(|it| it.column).chain(columns)).into_iter().collect();
        }
        let released = self.released_rows(root, &keys, &columns, budget).await;
        let released = released.map_err(|error| Stop::from(error).blaming_keys())?;
        let mut unknown = HashSet::new();
        let released = released.map(|rows| {
            let mut found = Vec::new();
            for (input, row) in rows.into_iter().enumerate() {
                match row {
                    Released::Row(row) => found.push((input, row)),
                    Released::Absent => {}
                    Released::Unknown => {
                        unknown.extend(ids::subject(&keys[input]).map(|it| ids::document_id(table, &it)))
                    }
                }
            }
            found
        });

        let mut transaction = self.begin().await?;
        let mut reader = Reader { model: &self.model, transaction: &mut *transaction, budget };
        let read = async {
            let found = match released {
                Some(rows) => reader.admit(table, &columns, rows)?,
                None => {
                    let by_key = Matching::on(ids::key_columns(table), &keys);
                    reader.select(table, by_key, &columns, &[]).await.map_err(Stop::blaming_keys)?
                }
            };
            let rows = reader.with_links(root, found.into_iter().map(|(_, row)| row).collect()).await?;
            self.check_schema(reader.transaction, root).await?;
            Ok::<_, Stop>(rows)
        };
        let rows = read.await;
        transaction.rollback().await;
        let mut built = self.render(root, &rows?, stale, budget)?;
        built.unknown = built.absent.extract_if(.., |id| unknown.contains(id)).collect();
        Ok(built)
    }

    /// A row's id can differ from the one that was asked for, if the key's collation treats two texts as equal.
    fn render(&self, root: &Node, rows: &Rows, stale: &[Stale], mut budget: usize) -> Result<Built, Stop> {
        let table = &self.model.tables[root.table];
        let mut built = Built::default();
        let mut present = HashSet::new();
        for (position, row) in rows.rows.iter().enumerate() {
            let Some(subject) = ids::subject_of(table, row) else { continue };
            let id = ids::document_id(table, &subject);
            let is_selected = self.is_selected(table, row);
            if is_selected == Ok(false) || !present.insert(id.clone()) {
                continue;
            }
            if let Err(reason) = is_selected {
                built.refusals.push(Refusal { id, reason });
                continue;
            }
            let mut renderer = Renderer { model: &self.model, embedded: BTreeSet::new(), budget };
            let mut json = String::with_capacity(row_size(row) + 24 * row.len());
            renderer.write(root, rows, position, None, &mut json);
            budget = budget.checked_sub(json.len()).ok_or(Stop::TooLarge)?;
            built.documents.push(Document { id, json });
            built.embedded.push(renderer.embedded);
        }
        built.absent = stale.iter().filter(|it| !present.contains(&it.id)).map(|it| it.id.clone()).collect();
        Ok(built)
    }

    /// Applies the sink's `tenant` and `filter`, as if the row were a `read` event.
    fn is_selected(&self, table: &Table, row: &Row) -> Result<bool, String> {
        if !self.selection.selects_rows() {
            return Ok(true);
        }
        let mut payload = String::new();
        let mut object = ObjectWriter::open(&mut payload);
        write_fields(&mut object, readable_fields(table), row);
        object.close();
        let aggregate = table.aggregate.as_str().into();
        let mut event =
            Arc::new(Event { aggregate, op: EventOp::Read, tenant: table.tenant_in(row), payload, ..Event::default() });
        let is_selected = self.selection.admit(&mut event);
        event.send_error.clone().map_or(Ok(is_selected), Err)
    }
}

fn needed_columns(table: &Table, node: &Node) -> Vec<usize> {
    let mut columns = BTreeSet::from_iter(node.fields.iter().map(|field| field.column));
    columns.extend(ids::key_columns(table).iter().chain(&table.tenant).chain(&table.guards.soft_delete));
    columns.extend(node.links.iter().flat_map(|link| link.columns().0));
    columns.into_iter().collect()
}

struct Reader<'a> {
    model: &'a Model,
    transaction: &'a mut dyn Transaction,
    /// How many more bytes may be read.
    budget: usize,
}

impl Reader<'_> {
    async fn select(
        &mut self,
        table: &Table,
        matching: Matching<'_>,
        columns: &[usize],
        sort: &[Sort],
    ) -> Result<Vec<Numbered>, Stop> {
        if matching.values.is_empty() {
            return Ok(Vec::new());
        }
        let max_rows = Some(self.budget / row_overhead(table) + 1);
        let select = Select::matching(table, matching, Filter::EVERYTHING, columns);
        let found = self.transaction.select(&Select { sort, max_rows, max_bytes: self.budget, ..select }).await?;
        self.admit(table, columns, found)
    }

    /// Counts the rows against the budget, which any result that was cut short exceeds. Returns those that are not
    /// soft-deleted, each widened to all of the table's columns.
    fn admit(&mut self, table: &Table, columns: &[usize], mut found: Vec<Numbered>) -> Result<Vec<Numbered>, Stop> {
        let bytes = found.iter().map(|(_, row)| row_size(row) + row_overhead(table)).sum();
        self.budget = self.budget.checked_sub(bytes).ok_or(Stop::TooLarge)?;
        for (_, row) in found.iter_mut().filter(|_| columns.len() < table.columns.len()) {
            *row = widen(std::mem::take(row), columns, table.columns.len());
        }
        found.retain(|(_, row)| !table.guards.is_soft_deleted(row));
        Ok(found)
    }

    fn with_links<'a>(&'a mut self, node: &'a Node, rows: Vec<Row>) -> BoxFuture<'a, Result<Rows, Stop>> {
        async move {
            let mut linked = Vec::new();
            for link in &node.links {
                let (found, ranges) = self.follow(link, &rows).await?;
                linked.push((self.with_links(&link.node, found).await?, ranges));
            }
            Ok(Rows { rows, linked })
        }
        .boxed()
    }

    /// Returns the rows at the end of the link, each once, and which of them belong to each of `rows`.
    async fn follow(&mut self, link: &Link, rows: &[Row]) -> Result<(Vec<Row>, Vec<Range<usize>>), Stop> {
        let model = self.model;
        let table = &model.tables[link.node.table];
        let (own, others) = link.columns();
        let mut values = Vec::new();
        let mut positions = HashMap::new();
        let mut input_of = |row: &Row| {
            let value = Some(pick(row, own)).filter(|value| !value.iter().any(Value::is_null))?;
            Some(*positions.entry(value).or_insert_with_key(|value| {
                values.push(value.clone());
                values.len() - 1
            }))
        };
        let inputs = Vec::from_iter(rows.iter().map(&mut input_of));
        let matching = if link.is_to_children {
            Matching::children(model, &link.foreign_key, &values)
        } else {
            Matching::on(others, &values)
        };
        let sort = Sort::ascending(ids::key_columns(table));
        let found = self.select(table, matching, &needed_columns(table, &link.node), &sort).await?;
        let range = |input: usize| found.partition_point(|it| it.0 < input)..found.partition_point(|it| it.0 <= input);
        let ranges = inputs.into_iter().map(|input| input.map_or(0..0, range)).collect();
        Ok((found.into_iter().map(|(_, row)| row).collect(), ranges))
    }
}

fn row_overhead(table: &Table) -> usize {
    size_of::<Numbered>() + size_of::<Value>() * table.columns.len()
}

/// Writes one document.
struct Renderer<'a> {
    model: &'a Model,
    embedded: BTreeSet<String>,
    /// Rows are no longer embedded once the document is larger than this, since one row can be embedded many times.
    budget: usize,
}

impl Renderer<'_> {
    /// `owner` is the outermost row around this one that has a tenant column. No other tenant's rows are embedded in it.
    fn write(&mut self, node: &Node, rows: &Rows, position: usize, owner: Option<(&Table, &Row)>, out: &mut String) {
        let own_table = &self.model.tables[node.table];
        let row = &rows.rows[position];
        let owner = owner.or(own_table.tenant.map(|_| (own_table, row)));
        let mut object = ObjectWriter::open(out);
        write_fields(&mut object, &node.fields, row);
        for (link, (linked, ranges)) in node.links.iter().zip(&rows.linked) {
            let table = &self.model.tables[link.node.table];
            let tenant = owner.filter(|_| table.tenant.is_some()).map(|(table, row)| table.tenant_in(row));
            let is_own =
                |&at: &usize| tenant.as_ref().is_none_or(|tenant| *tenant == table.tenant_in(&linked.rows[at]));
            let positions = Vec::from_iter(ranges[position].clone().filter(is_own));
            let mut embed = |out: &mut String, at: usize| {
                if out.len() <= self.budget {
                    let subject = ids::subject_of(table, &linked.rows[at]);
                    self.embedded.extend(subject.map(|subject| ids::row_hash(table, &subject)));
                    self.write(&link.node, linked, at, owner, out);
                }
            };
            let out = object.member(&link.name);
            match positions[..] {
                _ if link.is_to_children => write_list(out, positions, embed),
                [first, ..] => embed(out, first),
                [] => out.push_str("null"),
            }
        }
        object.close();
    }
}

fn write_fields<'a>(object: &mut ObjectWriter, fields: impl IntoIterator<Item = &'a Field>, row: &Row) {
    for field in fields {
        let out = object.member(&field.name);
        match &row[field.column] {
            Value::Json(text) => match json::to_single_line(text) {
                Some(line) => out.push_str(&line),
                None => json::write_string(out, text),
            },
            value => value.write_json(out),
        }
    }
}
