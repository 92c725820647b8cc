//! Converts an outbox row to its event.

use std::sync::Arc;

use foldhash::HashMap;

use crate::config::Config;
use crate::event::{
    ERASED, Event, EventOp, EventSchema, Op, OrderKey, OutboxDetails, RECIPIENT, Recipient, WriteContext,
    retain_members,
};
use crate::model::{EventRule, KeyFields, Model, Table};
use crate::source::event_schema;
use crate::source::table::RowMapper;
use crate::store::OutboxRow;
use crate::value::{Value, json};

pub struct OutboxMapper {
    origin: Option<Arc<str>>,
    type_prefix: String,
    tables: HashMap<Arc<str>, TableInfo>,
}

struct TableInfo {
    key: KeyFields,
    hash_name: String,
    /// Each operation with the type of its events.
    types: Vec<(EventOp, Arc<str>)>,
    schema: Option<Arc<EventSchema>>,
}

impl OutboxMapper {
    pub fn new(model: &Model, config: &Config) -> Self {
        let known = |table: &Table, name: &str| {
            let rule = table.events.as_ref();
            let prefix = &config.dispatch.type_prefix;
            let named =
                |rule: &EventRule| Op::ALL.map(|op| (op.into(), rule.type_of(prefix, name, op.as_str()).into()));
            let schema = rule.map(|rule| event_schema::build(config, model, table, &rule.fields, &rule.key));
            let types = rule.into_iter().flat_map(named).collect();
            TableInfo { key: KeyFields::new(table), hash_name: table.hash_name().to_owned(), types, schema }
        };
        let names = model.tables.iter().flat_map(|table| table.all_names().map(move |name| (table, name)));
        let tables = names.map(|(table, name)| (name.into(), known(table, name))).collect();
        Self { origin: config.name.as_deref().map(Arc::from), type_prefix: config.dispatch.type_prefix.clone(), tables }
    }
}

/// Completes the stored old values with the payload's unchanged ones.
fn whole_old_row(stored: &str, payload: &str) -> Option<String> {
    let mut old = json::members(stored).ok()?;
    let mut row = String::with_capacity(stored.len() + payload.len());
    let mut object = json::ObjectWriter::open(&mut row);
    for (name, value) in json::members(payload).ok()? {
        let stored = old.iter().position(|(field, _)| *field == name).map(|at| old.remove(at).1);
        object.member(&name).push_str(stored.unwrap_or(value).get());
    }
    for (name, value) in old {
        object.member(&name).push_str(value.get());
    }
    object.close();
    Some(row.replace(['\n', '\r'], " "))
}

impl RowMapper for OutboxMapper {
    fn to_event(&self, row: OutboxRow) -> Event {
        let OutboxRow { id, aggregate, op, payload, tenant, created_at, details, change_set, compensates, .. } = row;
        let (shared, known) = self.tables.get_key_value(&*aggregate).unzip();
        let payload = payload.unwrap_or_else(|| "null".into());
        let (is_json, subject, erasure, recipient) = match json::members(&payload) {
            Ok(members) => {
                let marker = members.iter().find(|(name, _)| name == ERASED);
                let erasure = marker.map(|(_, raw)| serde_json::from_str(raw.get()).unwrap_or_default());
                (true, known.and_then(|known| known.key.subject(&members)), erasure, Recipient::among(&members))
            }
            Err(_) => (json::is_valid(&payload), None, None, None),
        };
        let payload = match payload {
            text if !is_json => Value::text(text).to_json(),
            _ if recipient.is_some() && matches!(op.as_str().into(), EventOp::ResyncBegin | EventOp::ResyncEnd) => {
                "null".into()
            }
            json if erasure.is_some() || recipient.is_some() => {
                let kept = retain_members(&json, |name| name != ERASED && name != RECIPIENT);
                kept.unwrap_or(json).replace(['\n', '\r'], " ")
            }
            // In valid JSON a line break can only be white space.
            json if json.contains('\n') || json.contains('\r') => json.replace(['\n', '\r'], " "),
            json => json,
        };
        let named = known.and_then(|known| known.types.iter().find(|(named, _)| named.as_str() == op));
        let default = || (op.as_str().into(), [&*self.type_prefix, &aggregate, &op].join(".").into());
        let (op, event_type) = named.cloned().unwrap_or_else(default);
        // Other programs can write this column too, and a line break or a bad header must not reach a sink.
        let OutboxDetails { actor, traceparent, previous } =
            details.and_then(|it| serde_json::from_str(&it).ok()).unwrap_or_default();
        let traceparent = traceparent.filter(|it| WriteContext::is_traceparent(it));
        let context =
            Some(WriteContext { actor, traceparent, reason: None }).filter(|it| *it != WriteContext::default());
        Event {
            context: context.map(Arc::new),
            previous: previous.and_then(|changed| whole_old_row(&changed, &payload)),
            id,
            key: OrderKey::new(known.map_or(&*aggregate, |known| &known.hash_name), subject.as_deref()),
            event_type,
            time: created_at.filter(|time| time.ends_with('Z')).map(Arc::from),
            aggregate: shared.cloned().unwrap_or_else(|| aggregate.into()),
            op,
            subject,
            tenant,
            change_set,
            compensates,
            recipient,
            erasure,
            payload,
            origin: self.origin.clone(),
            schema: known.and_then(|known| known.schema.clone()),
            ..Event::default()
        }
    }
}
