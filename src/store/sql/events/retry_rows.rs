//! Writes the log's parked events as rows of the spool, and reads them back.

use super::SqlOutbox;
use super::journal::{BYTES_PER_STATEMENT, LARGE_EVENT, time_column};
use super::statements::{integer, text};
use super::table_sql::Finish;
use crate::db::sql::{Driver, Query};
use crate::error::{Error, Result};
use crate::event::{StoredEncoder, StoredEvent};
use crate::store::{Parkable, Rows};
use crate::value::{Row, Value, row_size};

const EVENTS_PER_STATEMENT: usize = 4096;

impl<D: Driver> SqlOutbox<D> {
    pub(super) async fn retry_store_insertions(
        &self,
        Parkable { events, journal_end }: Parkable<'_>,
    ) -> Result<Vec<Query<D>>> {
        let mut encoder = StoredEncoder::default();
        let mut rows = Vec::<Row>::new();
        let mut for_journal = Vec::new();
        for event in events {
            let is_large = event.size() > LARGE_EVENT;
            let is_in_journal = event.id < journal_end;
            let json = if is_large { StoredEncoder::placeholder_row(event) } else { encoder.encode_row(event) };
            for_journal.extend((is_large && !is_in_journal).then(|| event.clone()));
            // The position is stored only to recognise the event if the log gives it again.
            let at = event.position_in_log().filter(|_| !is_in_journal).unwrap_or_default();
            // A `resync-end` has none, and has the id of its begin there instead.
            let place =
                event.logged.as_ref().and_then(|logged| logged.resync_start).unwrap_or(at.ordinal.cast_signed());
            let numbers = [event.id, at.lsn.0.cast_signed(), place].map(Value::Int);
            let texts = [&*event.public_id().to_string(), &event.aggregate, event.op.as_str()].map(Value::text);
            let rest = [Value::optional_text(event.time.as_deref()), Value::text(json.map_err(Error::internal)?)];
            rows.push(numbers.into_iter().chain(texts).chain(rest).collect());
        }
        let mut queries = self.journal_insertions(&for_journal).await?;
        queries.extend(self.schema_insertions(encoder));

        let integer = &integer();
        let text = &text();
        let mut rest = &rows[..];
        let columns = [integer, integer, integer, text, text, text, &time_column(), text];
        while !rest.is_empty() {
            let mut bytes = 0;
            let fits = |row: &&Row| {
                bytes += row_size(row);
                bytes <= BYTES_PER_STATEMENT
            };
            let (batch, later) = rest.split_at(rest.iter().take(EVENTS_PER_STATEMENT).take_while(fits).count().max(1));
            let names = ["id", "id, lsn, place, name, aggregate, op, created_at, event"];
            queries.push(Self::insertion(&self.sql.outbox, names, &columns, batch));
            rest = later;
        }
        Ok(queries)
    }

    /// Decodes rows of the spool, and leaves any other table's as they are. Large events count towards `max_bytes`.
    pub(super) async fn with_stored_events(&self, mut found: Rows, max_bytes: usize) -> Result<Rows> {
        if !matches!(self.sql.finish, Finish::Unstore) {
            return Ok(found);
        }
        let mut places = Vec::new();
        let mut decoded = Vec::new();
        let mut bytes = 0;
        for at in 0..found.rows.len() {
            if at > 0 && bytes >= max_bytes {
                found.rows.truncate(at);
                found.is_cut = true;
                break;
            }
            let row = &mut found.rows[at];
            let mut stored = row.payload.take().and_then(|json| StoredEvent::from_row(&json).ok());
            if stored.as_ref().is_some_and(|it| it.is_in_journal) {
                stored = self.read_block(row.id).await?.and_then(|mut block| block.pop());
            }
            if let Some(mut stored) = stored {
                stored.event.id = row.id;
                bytes += stored.event.size();
                places.push(at);
                decoded.push(stored);
            }
        }
        for (at, event) in places.into_iter().zip(self.with_schemas(decoded).await?) {
            found.rows[at].stored = Some(Box::new(event));
        }
        Ok(found)
    }
}
