//! The system tables that have a row for each record: outboxes, history tables, and the deltas of the API's change sets.

use std::borrow::Cow;

use super::StoreKind;
use super::images::{Image, erasure_of};
use super::layouts::{Layout, Origin};
use crate::error::{Error, Result};
use crate::event::OutboxDetails;
use crate::model::catalog::{Catalog, Table};
use crate::model::system_tables::OUTBOX_DETAILS;
use crate::model::system_tables::change_sets::outbox::SUPPRESSED;
use crate::source::{SourceKind, Sources};
use crate::store::OutboxRow;
use crate::value::{Row, Value};

/// Indexes into `column_names`. Every table has the columns before the last of `IMAGES`.
pub const ID: usize = 0;
pub const TABLE: usize = 1;
/// An event's operation, or the key of the row that another record is about.
const OP_OR_KEY: usize = 2;
const TIME: usize = 3;
/// The two columns that an erasure rewrites.
const IMAGES: [usize; 2] = [4, 5];
const CHANGE_SET: usize = 6;
const TENANT: usize = 6;
const DISPATCHED_AT: usize = 7;
const STATE: usize = 8;

fn column_names(store: StoreKind) -> &'static [&'static str] {
    match store {
        StoreKind::Outbox => {
            &["id", "aggregate", "op", "created_at", "payload", OUTBOX_DETAILS, "tenant", "dispatched_at", "state"]
        }
        StoreKind::History => &["id", "entity", "entity_id", "changed_at", "before", "after"],
        _ => &["id", "table", "pk", "created_at", "before_image", "after_image", "change_set_id"],
    }
}

/// Returns the table with only these columns, as far as it has them. The first `key` columns identify a row.
pub fn project(catalog: &Catalog, table: &Table, names: &[&str], key: usize) -> Table {
    let column = |name: &&str| table.columns.iter().find(|it| catalog.same_name(&it.name, name)).cloned();
    Table {
        schema: table.schema.clone(),
        name: table.name.clone(),
        columns: names.iter().filter_map(column).collect(),
        key: (0..key).collect(),
        ..Table::default()
    }
}

pub struct RecordTable {
    store: StoreKind,
    /// Reduced to the columns of `column_names`.
    pub table: Table,
    /// Where the table has each of those.
    positions: Vec<Option<usize>>,
}

impl RecordTable {
    pub fn new(catalog: &Catalog, store: StoreKind, table: &Table) -> Self {
        let table = project(catalog, table, column_names(store), 1);
        let position = |name: &&str| table.column_names().position(|it| catalog.same_name(it, name));
        Self { store, positions: column_names(store).iter().map(position).collect(), table }
    }

    /// Returns the columns of `Record::erased`, after its id.
    pub fn rewritten_columns(&self) -> Vec<usize> {
        IMAGES.into_iter().filter_map(|at| self.positions[at]).collect()
    }

    pub fn record<'r>(&'r self, cells: &'r Row) -> Record<'r> {
        let (table, time) = (cells[TABLE].as_text().unwrap_or_default(), cells[TIME].as_text());
        let mut record = Record { of: self, cells, table, time, images: [None, None], key: None };
        record.images = IMAGES.map(|at| record.text(at));
        if self.store == StoreKind::Outbox {
            record.images[1] = record.details().and_then(|details| details.previous).map(Cow::Owned);
        } else {
            record.key = record.text(OP_OR_KEY);
        }
        record
    }
}

/// One row of a `RecordTable`.
pub struct Record<'r> {
    of: &'r RecordTable,
    cells: &'r Row,
    table: Cow<'r, str>,
    time: Option<Cow<'r, str>>,
    /// The images that an erasure rewrites. For an outbox, the payload and the old values.
    images: [Option<Cow<'r, str>>; 2],
    /// The row's key, which an outbox has only in the payload.
    key: Option<Cow<'r, str>>,
}

impl<'r> Record<'r> {
    fn text(&self, column: usize) -> Option<Cow<'r, str>> {
        self.cells[self.of.positions[column]?].as_text()
    }

    fn details(&self) -> Option<OutboxDetails> {
        serde_json::from_str(&self.text(IMAGES[1])?).ok()
    }

    pub fn origin(&self) -> Origin<'_> {
        Origin::new(&self.table, self.time.as_deref())
    }

    /// For a delta.
    pub fn change_set(&self) -> Option<i64> {
        self.cells[CHANGE_SET].as_int()
    }

    /// Returns whether this is an outbox event that is pending, held or dead.
    pub fn is_unsent(&self) -> bool {
        self.of.store == StoreKind::Outbox
            && self.text(DISPATCHED_AT).is_none()
            && self.text(STATE).is_none_or(|state| state != SUPPRESSED)
    }

    fn image<'t>(&self, text: &'t str) -> Image<'t> {
        match self.of.store {
            StoreKind::Outbox => Image::Payload(text, None),
            StoreKind::History => Image::Row(text),
            _ => Image::Delta(text),
        }
    }

    pub fn all_images(&self) -> Vec<Image<'_>> {
        self.key.iter().chain(self.images.iter().flatten()).map(|text| self.image(text)).collect()
    }

    pub fn has_values(&self, layout: &Layout) -> bool {
        layout.has_values(&self.all_images()[usize::from(self.key.is_some())..])
    }

    /// Returns the record's id and its new values. An image is never set to NULL, which would mean that there was no row.
    pub fn erased(&self, layout: &Layout, sources: &Sources) -> Result<Row> {
        let erase = |text: &Option<Cow<str>>, marker| {
            text.as_ref().map_or(Value::Null, |text| Value::Json(layout.erase(self.image(text), marker).into()))
        };
        let id = self.cells[ID].clone();
        if self.of.store != StoreKind::Outbox {
            let marker = (self.of.store == StoreKind::ChangeSets).then_some("true");
            return Ok(vec![id, erase(&self.images[0], marker), erase(&self.images[1], marker)]);
        }
        let row = OutboxRow {
            aggregate: self.table.to_string(),
            op: self.text(OP_OR_KEY).unwrap_or_default().into(),
            tenant: self.text(TENANT).map(String::from),
            payload: self.images[0].as_deref().map(String::from),
            details: self.text(IMAGES[1]).map(String::from),
            ..OutboxRow::default()
        };
        let outbox = sources.polled.iter().find(|capture| capture.kind == SourceKind::Outbox);
        let erasure = outbox.map(|outbox| erasure_of(&outbox.mapper.to_event(row), &sources.settings));
        let marker = serde_json::to_string(&erasure.unwrap_or_default()).map_err(Error::internal)?;
        let details = self.details().and_then(|it| serde_json::to_string(&OutboxDetails { previous: None, ..it }).ok());
        let details = self.of.positions[IMAGES[1]].map(|_| Value::optional_text(details));
        Ok([id, erase(&self.images[0], Some(&marker))].into_iter().chain(details).collect())
    }
}
