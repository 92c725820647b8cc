//! Serializes log events for storage: one per row in the retry store, or in compressed blocks in the journal.
//!
//! A stored event refers to its event schema by id, so that each schema is stored only once. The serialized form may
//! change only with the format version.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Compensated, Erasure, Event, EventSchema, LogDelta, LogDetails, Recipient, RelayDetails, WriteContext, stable_hash,
};

const FORMAT_VERSION: u8 = 2;
/// The fastest of zstd's regular levels, because the log reader waits while a block is compressed.
pub const ZSTD_LEVEL: i32 = 1;

/// The JSON of a stored event. Format 1 has no `version`, and embeds the schema as `shape` rather than an id.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Record<'a> {
    version: u8,
    aggregate: Cow<'a, str>,
    op: Cow<'a, str>,
    event_type: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    subject: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    time: Option<Cow<'a, str>>,
    /// The console searches the retry store by this member.
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<Cow<'a, str>>,
    /// Empty in a block. There the payload follows on the next line, so that it needs no escaping.
    #[serde(skip_serializing_if = "str::is_empty")]
    payload: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    previous: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    schema: Option<i64>,
    #[serde(skip_serializing, rename = "shape")]
    inline_schema: Option<Arc<EventSchema>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logged: Option<Cow<'a, LogDetails>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    relayed: Option<Cow<'a, RelayDetails>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    change_set: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    compensates: Option<Cow<'a, Compensated>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<Arc<WriteContext>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    erasure: Option<Box<Erasure>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    recipient: Option<Recipient>,
    /// In a block, the revision of the event's delta. Its two images then follow the payload, each on a line.
    #[serde(skip_serializing_if = "Option::is_none")]
    revision: Option<i64>,
    /// Set if the event is too large for a row. It is then stored alone in the journal block that has its id.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_in_journal: bool,
}

/// A deserialized event. The caller must still fill in its id, its key and its schema.
pub struct StoredEvent {
    pub event: Event,
    pub schema_id: Option<i64>,
    pub is_in_journal: bool,
}

/// Encodes events, and collects the schemas that must be stored with them.
#[derive(Default)]
pub struct StoredEncoder {
    schemas: Vec<StoredSchema>,
}

pub struct StoredSchema {
    schema: Arc<EventSchema>,
    pub id: i64,
    pub json: String,
}

impl StoredEncoder {
    pub fn into_schemas(self) -> Vec<StoredSchema> {
        self.schemas
    }

    fn schema_id(&mut self, schema: &Arc<EventSchema>) -> io::Result<i64> {
        if let Some(known) = self.schemas.iter().rfind(|it| Arc::ptr_eq(&it.schema, schema)) {
            return Ok(known.id);
        }
        let json = serde_json::to_string(schema)?;
        let id = stable_hash([&*json]);
        self.schemas.push(StoredSchema { schema: schema.clone(), id, json });
        Ok(id)
    }

    fn record<'a>(&mut self, event: &'a Event) -> io::Result<Record<'a>> {
        Ok(Record {
            version: FORMAT_VERSION,
            aggregate: Cow::Borrowed(&event.aggregate),
            op: Cow::Borrowed(event.op.as_str()),
            event_type: Cow::Borrowed(&event.event_type),
            subject: event.subject.as_deref().map(Cow::Borrowed),
            time: event.time.as_deref().map(Cow::Borrowed),
            tenant: event.tenant.as_deref().map(Cow::Borrowed),
            schema: event.schema.as_ref().map(|schema| self.schema_id(schema)).transpose()?,
            logged: event.logged.as_ref().map(Cow::Borrowed),
            relayed: event.relayed.as_deref().map(Cow::Borrowed),
            previous: event.previous.as_deref().map(Cow::Borrowed),
            change_set: event.change_set,
            compensates: event.compensates.as_ref().map(Cow::Borrowed),
            context: event.context.clone(),
            erasure: event.erasure.clone(),
            recipient: event.recipient,
            ..Record::default()
        })
    }

    pub fn encode_row(&mut self, event: &Event) -> io::Result<String> {
        Ok(serde_json::to_string(&Record { payload: Cow::Borrowed(&event.payload), ..self.record(event)? })?)
    }

    /// Encodes the placeholder row of an event that is stored in a journal block of its own.
    pub fn placeholder_row(event: &Event) -> io::Result<String> {
        let tenant = event.tenant.as_deref().map(Cow::Borrowed);
        let record = Record { version: FORMAT_VERSION, tenant, is_in_journal: true, ..Record::default() };
        Ok(serde_json::to_string(&record)?)
    }

    pub fn encode_block(&mut self, events: &[Arc<Event>]) -> io::Result<Vec<u8>> {
        let mut compressor = zstd::Encoder::new(Vec::new(), ZSTD_LEVEL)?;
        compressor.include_checksum(true)?;
        let mut out = BufWriter::with_capacity(64 << 10, compressor);
        for event in events {
            let revision = event.delta().map(|delta| delta.revision);
            serde_json::to_writer(&mut out, &Record { revision, ..self.record(event)? })?;
            let images = event.delta().into_iter().flat_map(|delta| [&delta.before, &delta.after]);
            for line in [&event.payload].into_iter().chain(images) {
                out.write_all(b"\n")?;
                out.write_all(line.as_bytes())?;
            }
            out.write_all(b"\n")?;
        }
        out.into_inner()?.finish()
    }
}

impl StoredEvent {
    pub fn from_row(json: &str) -> io::Result<Self> {
        let record: Record = serde_json::from_str(json)?;
        if record.version > FORMAT_VERSION {
            return Err(io::Error::other("a later version of Afterword stored it"));
        }
        let delta = record.revision.map(|revision| LogDelta { revision, before: String::new(), after: String::new() });
        let event = Event {
            change_set: record.change_set,
            compensates: record.compensates.map(Cow::into_owned),
            context: record.context,
            erasure: record.erasure,
            recipient: record.recipient,
            aggregate: record.aggregate.into(),
            op: (*record.op).into(),
            event_type: record.event_type.into(),
            subject: record.subject.map(Cow::into_owned),
            time: record.time.map(Arc::from),
            tenant: record.tenant.map(Cow::into_owned),
            payload: record.payload.into_owned(),
            previous: record.previous.map(Cow::into_owned),
            schema: record.inline_schema,
            logged: record.logged.map(|it| LogDetails { delta: delta.map(Box::new), ..it.into_owned() }),
            relayed: record.relayed.map(|relayed| Box::new(relayed.into_owned())),
            ..Event::default()
        };
        Ok(Self { event, schema_id: record.schema, is_in_journal: record.is_in_journal })
    }

    pub fn from_block(block: &[u8]) -> io::Result<Vec<Self>> {
        let mut lines = BufReader::new(zstd::Decoder::with_buffer(block)?).lines();
        let mut events = Vec::new();
        while let Some(record) = lines.next() {
            let mut stored = Self::from_row(&record?)?;
            let mut next_line = || lines.next().ok_or(io::ErrorKind::UnexpectedEof)?;
            stored.event.payload = next_line()?;
            if let Some(delta) = stored.event.logged.as_mut().and_then(|logged| logged.delta.as_mut()) {
                (delta.before, delta.after) = (next_line()?, next_line()?);
            }
            events.push(stored);
        }
        Ok(events)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = concat!(
        r#"{"aggregate":"public.items","op":"update","event_type":"t","subject":"7","time":"2026-01-02T03:04:05Z","#,
        r#""tenant":"acme","payload":"{\"a\":\"\\n\"}","shape":{"engine":"postgresql","prefix":"p","database":"d","#,
        r#""schema":"public","table":"items","fields":[["id","Integer"],["prices",{"Array":{"Decimal":2}}]],"key":[0]},"#,
        r#""logged":{"position":{"lsn":9,"place":2},"is_snapshot":false,"#,
        r#""written_at":8,"txid":5,"extras":{"before":"{}","missing":["doc"],"json_nulls":[["a"],[]],"other_key":"{}"}},"#,
        r#""relayed":{"id":"e","key":"7","aggregate_type":"order","headers":[["h","v"]],"content":"Json"}}"#,
    );

    #[test]
    fn an_event_of_format_1_opens_whole_and_survives_a_row_and_a_block() {
        let event = Arc::new(StoredEvent::from_row(FORMAT_1).unwrap().event);
        let mut encoder = StoredEncoder::default();
        let row = encoder.encode_row(&event).unwrap();
        let block = encoder.encode_block(&[event.clone(), event.clone()]).unwrap();
        let [schema] = &encoder.into_schemas()[..] else { panic!("the schema is not stored once") };

        let mut members: serde_json::Value = serde_json::from_str(FORMAT_1).unwrap();
        assert_eq!(members["shape"].take(), serde_json::from_str::<serde_json::Value>(&schema.json).unwrap());
        members.as_object_mut().unwrap().remove("shape");
        members["version"] = 2.into();
        members["schema"] = schema.id.into();
        assert_eq!(serde_json::from_str::<serde_json::Value>(&row).unwrap(), members);

        let mut read_back = StoredEvent::from_block(&block).unwrap();
        read_back.push(StoredEvent::from_row(&row).unwrap());
        assert_eq!(read_back.len(), 3);
        for stored in read_back {
            assert_eq!(stored.schema_id, Some(schema.id));
            assert_eq!(format!("{:?}", Event { schema: event.schema.clone(), ..stored.event }), format!("{event:?}"));
        }
        assert!((1..block.len()).all(|length| StoredEvent::from_block(&block[..length]).is_err()));
    }
}
