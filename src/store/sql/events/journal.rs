//! The journal: the log's events that a sink has yet to get, in compressed blocks of consecutive ids.
//!
//! A block is stored as base64, which every database takes, and in parts that each fit one statement.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::statements::{integer as integer_column, text};
use super::table_sql::moment;
use super::{SqlOutbox, commit_after};
use crate::db::Access;
use crate::db::sql::{Driver, NewRows, Query, Upsert};
use crate::error::{Error, Result};
use crate::event::{Event, StoredEncoder, StoredEvent, stable_hash};
use crate::model::catalog::Column;
use crate::store::sql::{integer, integers};
use crate::store::{Backlog, Checkpoints};
use crate::value::{Kind, Row, Value};

/// Escaped, this is still well within the smallest `max_allowed_packet` that MySQL or MariaDB has by default.
pub(super) const BYTES_PER_STATEMENT: usize = 1 << 20;
/// A larger event is alone in its block, so that a row of the retry store can refer to it.
pub(super) const LARGE_EVENT: usize = 128 << 10;
const EVENTS_PER_BLOCK: usize = 4096;
const BYTES_PER_BLOCK: usize = 1 << 20;
const BLOCKS_PER_DELETE: usize = 256;

pub(super) fn time_column() -> Column {
    Column::new("", Kind::TimestampTz, "timestamptz")
}

fn blocks(mut events: &[Arc<Event>]) -> impl Iterator<Item = &[Arc<Event>]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fits = |event: &&Arc<Event>| {
            bytes += event.size();
            event.size() <= LARGE_EVENT && bytes <= BYTES_PER_BLOCK
        };
        events.split_off(..events.iter().take(EVENTS_PER_BLOCK).take_while(fits).count().max(1))
    })
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::internal(format!("a block of the journal cannot be read: {cause}"))
}

impl<D: Driver> SqlOutbox<D> {
    /// The captures of all slots share the journal.
    pub(super) fn capture_id(&self) -> i64 {
        stable_hash([&*self.sql.name])
    }

    /// The statements that add the events, whose ids are consecutive unless each is large.
    pub(super) async fn journal_insertions(&self, events: &[Arc<Event>]) -> Result<Vec<Query<D>>> {
        if events.is_empty() {
            return Ok(Vec::new());
        }
        let events = events.to_vec();
        let capture = self.capture_id();
        let encoded = tokio::task::spawn_blocking(move || {
            let mut encoder = StoredEncoder::default();
            let mut rows = Vec::<Row>::new();
            for block in blocks(&events) {
                let first = &block[0];
                let last = &block[block.len() - 1];
                for (bytes, part) in encoder.encode_block(block)?.chunks(BYTES_PER_STATEMENT / 4 * 3).zip(0..) {
                    let numbers = [capture, last.id, part, first.id].map(Value::Int);
                    let rest =
                        [Value::optional_text(first.time.as_deref()), Value::text(BASE64_STANDARD.encode(bytes))];
                    rows.push(numbers.into_iter().chain(rest).collect());
                }
            }
            std::io::Result::Ok((encoder, rows))
        });
        let (encoder, rows) = encoded.await.map_err(Error::internal)?.map_err(Error::internal)?;
        let integer = &integer_column();
        let mut queries = self.schema_insertions(encoder);
        let columns = [integer, integer, integer, integer, &time_column(), &text()];
        let names = ["capture, last_id, part", "capture, last_id, part, first_id, created_at, events"];
        queries.extend(rows.into_iter().map(|row| Self::insertion(&self.sql.journal, names, &columns, &[row])));
        Ok(queries)
    }

    pub(super) fn schema_insertions(&self, encoder: StoredEncoder) -> Vec<Query<D>> {
        let mut schemas = encoder.into_schemas();
        let columns = [&integer_column(), &text()];
        schemas.sort_by_key(|schema| schema.id);
        schemas.dedup_by_key(|schema| schema.id);
        let rows = schemas.into_iter().map(|schema| vec![Value::Int(schema.id), Value::text(schema.json)]);
        rows.map(|row| Self::insertion(&self.sql.event_schemas, ["id", "id, definition"], &columns, &[row])).collect()
    }

    /// Inserts the rows that the table lacks.
    pub(super) fn insertion(table: &str, [key, names]: [&str; 2], columns: &[&Column], rows: &[Row]) -> Query<D> {
        let mut params = Vec::new();
        let outputs = Vec::from_iter((0..columns.len()).map(|at| format!("c{at}"))).join(", ");
        let rows = format!("{outputs} FROM {} m", D::many_rows(&mut params, columns, rows));
        let text = D::upsert(&Upsert { table, key, columns: names, rows: NewRows::Selected(&rows), changes: None });
        Query::command(text, params)
    }

    /// What follows SELECT for some `outputs` of the block that has the id, or else of the next.
    fn first_block_from(&self, params: &mut Vec<D::Param>, outputs: &str, id: i64) -> String {
        let journal = &self.sql.journal;
        let capture = self.capture_id();
        let id = D::integer(params, id);
        format!(
            "{outputs} FROM {journal} b WHERE capture = {capture} AND last_id >= {id} ORDER BY capture, last_id, part"
        )
    }

    pub(super) async fn newest_journal_id(&self) -> Result<i64> {
        let journal = &self.sql.journal;
        let capture = self.capture_id();
        let query = format!("last_id FROM {journal} b WHERE capture = {capture} ORDER BY capture DESC, last_id DESC");
        Ok(integers(self.read(Query::of_integers(D::select_first(1, &query), Vec::new(), 1)).await?).pop().unwrap_or(0))
    }

    /// The events of the block that has the id.
    pub(super) async fn read_block(&self, id: i64) -> Result<Option<Vec<StoredEvent>>> {
        let mut params = Vec::new();
        let last_id = D::select_first(1, &self.first_block_from(&mut params, "last_id", id));
        let journal = &self.sql.journal;
        let capture = self.capture_id();
        let text = format!(
            "SELECT first_id, last_id, events FROM {journal} t WHERE capture = {capture} AND last_id = ({last_id}) ORDER BY part"
        );
        let parts = self.read(Query::new(text, params, vec![Kind::BigInt, Kind::BigInt, Kind::Text])).await?;
        let Some(ids) = parts.first().map(|row| integer(&row[0])..=integer(&row[1])).filter(|ids| ids.contains(&id))
        else {
            return Ok(None);
        };
        let decoded = tokio::task::spawn_blocking(move || {
            let mut block = Vec::new();
            for part in parts {
                BASE64_STANDARD.decode_vec(&*part[2].as_text().unwrap_or_default(), &mut block).map_err(unreadable)?;
            }
            let mut events = StoredEvent::from_block(&block).map_err(|error| unreadable(error.kind()))?;
            if events.len() != ids.clone().count() {
                return Err(unreadable("it has the wrong number of events"));
            }
            for (stored, id) in events.iter_mut().zip(ids) {
                stored.event.id = id;
            }
            Ok(Some(events))
        });
        decoded.await.map_err(Error::internal)?
    }

    pub(super) async fn with_schemas(&self, events: Vec<StoredEvent>) -> Result<Vec<Event>> {
        let ids = BTreeSet::from_iter(events.iter().filter_map(|it| it.schema_id));
        let mut shapes = HashMap::new();
        if !ids.is_empty() {
            let mut params = Vec::new();
            let among = D::in_list(&mut params, "id", &Vec::from_iter(ids));
            let text = format!("SELECT id, definition FROM {} WHERE {among}", self.sql.event_schemas);
            for row in self.read(Query::new(text, params, vec![Kind::BigInt, Kind::Text])).await? {
                let shape = serde_json::from_str(&row[1].as_text().unwrap_or_default()).ok();
                shapes.extend(shape.map(|shape| (integer(&row[0]), Arc::new(shape))));
            }
        }
        let complete = |StoredEvent { mut event, schema_id: schema, .. }| {
            if let Some(id) = schema {
                event.schema = shapes.get(&id).cloned();
                event.send_error =
                    event.schema.is_none().then(|| "the stored schema of its table cannot be read".into());
            }
            event
        };
        Ok(events.into_iter().map(complete).collect())
    }

    /// Says whether more may be left.
    pub(super) async fn delete_blocks(&self, below: i64) -> Result<bool> {
        let mut params = Vec::new();
        let journal = &self.sql.journal;
        let capture = self.capture_id();
        let query = format!(
            "last_id FROM {journal} b WHERE capture = {capture} AND last_id < {} \
             AND (first_id < last_id OR (SELECT 1 FROM {} t WHERE t.id = b.last_id) IS NULL) ORDER BY capture, last_id",
            D::integer(&mut params, below),
            self.sql.outbox,
        );
        let spent =
            integers(self.read(Query::of_integers(D::select_first(BLOCKS_PER_DELETE, &query), params, 1)).await?);
        if !spent.is_empty() {
            let mut params = Vec::new();
            let text = format!(
                "DELETE FROM {journal} WHERE capture = {capture} AND {}",
                D::in_list(&mut params, "last_id", &spent)
            );
            commit_after::<D>(self.session(Access::Write).await?, vec![Query::command(text, params)]).await?;
        }
        Ok(spent.len() == BLOCKS_PER_DELETE)
    }

    /// Adds what the sink has yet to get from the journal, whether or not it will filter it out.
    pub(super) async fn add_journal_backlog(&self, sink: i64, backlog: &mut Backlog) -> Result<()> {
        let cursors = self.cursors().await?;
        let Some(cursor) = cursors.sinks.get(&sink) else { return Ok(()) };
        let finished: i64 = cursor.finished.iter().map(|range| range.end - range.start).sum();
        backlog.events += (cursors.end - cursor.next - finished).cast_unsigned();
        if backlog.oldest.is_none() {
            let mut params = Vec::new();
            let text =
                D::select_first(1, &self.first_block_from(&mut params, &moment::<D>("b.created_at"), cursor.next));
            let row = self.read(Query::new(text, params, vec![Kind::TimestampTz])).await?.pop();
            backlog.oldest = row.and_then(|mut row| row.pop()?.into_text());
        }
        Ok(())
    }
}
