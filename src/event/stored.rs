//! The form in which the log's events are stored: one by one in the retry store, or as compressed blocks in the journal.
//!
//! A stored event names its table's schema by an id, so that the schema is stored only once. Anything here may change
//! only with the format version.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Event, EventSchema, Logged, Relayed, stable_hash};

const VERSION: u8 = 2;
/// The fastest of zstd's regular levels, since the reader of the log waits for it.
const COMPRESSION: i32 = 1;

/// Format 1 has no `version`, and has `shape` in place of `schema`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Fields<'a> {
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
    /// In a block, the payload is on the next line instead, where it needs no escaping.
    #[serde(skip_serializing_if = "str::is_empty")]
    payload: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    schema: Option<i64>,
    #[serde(skip_serializing)]
    shape: Option<Arc<EventSchema>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logged: Option<Cow<'a, Logged>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    relayed: Option<Cow<'a, Relayed>>,
    /// Set where the event is too large for a row. It is then alone in the journal's block of its id.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_in_journal: bool,
}

/// An event as it was read back, which still lacks its id, its key and its schema.
pub struct StoredEvent {
    pub event: Event,
    pub schema: Option<i64>,
    pub is_in_journal: bool,
}

/// Encodes events, and collects the schemas that must be stored with them.
#[derive(Default)]
pub struct StoredEncoder {
    schemas: Vec<StoredSchema>,
}

pub struct StoredSchema {
    shape: Arc<EventSchema>,
    pub id: i64,
    pub json: String,
}

impl StoredEncoder {
    pub fn into_schemas(self) -> Vec<StoredSchema> {
        self.schemas
    }

    fn schema_id(&mut self, shape: &Arc<EventSchema>) -> io::Result<i64> {
        if let Some(known) = self.schemas.iter().rfind(|it| Arc::ptr_eq(&it.shape, shape)) {
            return Ok(known.id);
        }
        let json = serde_json::to_string(shape)?;
        let id = stable_hash([&*json]);
        self.schemas.push(StoredSchema { shape: shape.clone(), id, json });
        Ok(id)
    }

    fn fields<'a>(&mut self, event: &'a Event) -> io::Result<Fields<'a>> {
        Ok(Fields {
            version: VERSION,
            aggregate: Cow::Borrowed(&event.aggregate),
            op: Cow::Borrowed(&event.op),
            event_type: Cow::Borrowed(&event.event_type),
            subject: event.subject.as_deref().map(Cow::Borrowed),
            time: event.time.as_deref().map(Cow::Borrowed),
            tenant: event.tenant.as_deref().map(Cow::Borrowed),
            schema: event.shape.as_ref().map(|shape| self.schema_id(shape)).transpose()?,
            logged: event.logged.as_ref().map(Cow::Borrowed),
            relayed: event.relayed.as_deref().map(Cow::Borrowed),
            ..Fields::default()
        })
    }

    pub fn row(&mut self, event: &Event) -> io::Result<String> {
        Ok(serde_json::to_string(&Fields { payload: Cow::Borrowed(&event.payload), ..self.fields(event)? })?)
    }

    /// The row of an event that is kept in a block of its own.
    pub fn row_for_block(event: &Event) -> io::Result<String> {
        let tenant = event.tenant.as_deref().map(Cow::Borrowed);
        Ok(serde_json::to_string(&Fields { version: VERSION, tenant, is_in_journal: true, ..Fields::default() })?)
    }

    pub fn block(&mut self, events: &[Arc<Event>]) -> io::Result<Vec<u8>> {
        let mut compressor = zstd::Encoder::new(Vec::new(), COMPRESSION)?;
        compressor.include_checksum(true)?;
        let mut out = BufWriter::with_capacity(64 << 10, compressor);
        for event in events {
            serde_json::to_writer(&mut out, &self.fields(event)?)?;
            for part in ["\n", &event.payload, "\n"] {
                out.write_all(part.as_bytes())?;
            }
        }
        out.into_inner()?.finish()
    }
}

impl StoredEvent {
    pub fn from_row(json: &str) -> io::Result<Self> {
        let fields: Fields = serde_json::from_str(json)?;
        if fields.version > VERSION {
            return Err(io::Error::other("a later version of Afterword stored it"));
        }
        let event = Event {
            aggregate: fields.aggregate.into(),
            op: fields.op.into(),
            event_type: fields.event_type.into(),
            subject: fields.subject.map(Cow::into_owned),
            time: fields.time.map(Arc::from),
            tenant: fields.tenant.map(Cow::into_owned),
            payload: fields.payload.into_owned(),
            shape: fields.shape,
            logged: fields.logged.map(Cow::into_owned),
            relayed: fields.relayed.map(|relayed| Box::new(relayed.into_owned())),
            ..Event::default()
        };
        Ok(Self { event, schema: fields.schema, is_in_journal: fields.is_in_journal })
    }

    pub fn from_block(block: &[u8]) -> io::Result<Vec<Self>> {
        let mut lines = BufReader::new(zstd::Decoder::with_buffer(block)?).lines();
        let mut events = Vec::new();
        while let Some(fields) = lines.next() {
            let mut stored = Self::from_row(&fields?)?;
            stored.event.payload = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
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
        let row = encoder.row(&event).unwrap();
        let block = encoder.block(&[event.clone(), event.clone()]).unwrap();
        let [schema] = &encoder.into_schemas()[..] else { panic!("the schema is not stored once") };

        let mut members: serde_json::Value = serde_json::from_str(FORMAT_1).unwrap();
        assert_eq!(members["shape"].take(), serde_json::from_str::<serde_json::Value>(&schema.json).unwrap());
        members.as_object_mut().unwrap().remove("shape");
        (members["version"], members["schema"]) = (2.into(), schema.id.into());
        assert_eq!(serde_json::from_str::<serde_json::Value>(&row).unwrap(), members);

        let mut read_back = StoredEvent::from_block(&block).unwrap();
        read_back.push(StoredEvent::from_row(&row).unwrap());
        assert_eq!(read_back.len(), 3);
        for stored in read_back {
            assert_eq!(stored.schema, Some(schema.id));
            assert_eq!(format!("{:?}", Event { shape: event.shape.clone(), ..stored.event }), format!("{event:?}"));
        }
        assert!((1..block.len()).all(|length| StoredEvent::from_block(&block[..length]).is_err()));
    }
}
