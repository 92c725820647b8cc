//! Converts a row of a relay (an application's own outbox table) to an event, whether polled or read from the log.

use std::borrow::Cow;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::table::RowMapper;
use crate::config::Config;
use crate::event::{self, Event, Op, OrderKey, PayloadKind, RelayDetails, stable_hash};
use crate::model::catalog::Table;
use crate::model::relay::{Attribute, Relay};
use crate::store::OutboxRow;
use crate::value::{Equality, Kind, Row, Value, json};

pub struct RelayMapper {
    origin: Option<Arc<str>>,
    aggregate: Arc<str>,
    /// The event type of a row whose type column is NULL or empty.
    default_type: Arc<str>,
    relay: Relay,
    header_names: Vec<String>,
    is_binary: bool,
    /// The columns whose cells are base64.
    encoded_columns: Vec<usize>,
    reuses_ids: bool,
    tenant_equality: Equality,
}

impl RelayMapper {
    pub fn new(config: &Config, table: &Table, relay: &Relay) -> Self {
        Self {
            origin: config.name.as_deref().map(Arc::from),
            aggregate: table.full_name().into(),
            default_type: [&*config.dispatch.type_prefix, &table.full_name(), Op::Insert.as_str()].join(".").into(),
            relay: relay.clone(),
            header_names: table.columns_at(&relay.headers).iter().map(|column| column.name.clone()).collect(),
            is_binary: table.columns[relay.payload].kind == Kind::Bytes,
            encoded_columns: Vec::from_iter(relay.columns().into_iter().filter(|&column| {
                table.columns[column].kind == Kind::Bytes || relay.is_payload_untyped && column == relay.payload
            })),
            reuses_ids: relay.reuses_ids(table),
            tenant_equality: relay.tenant.map(|column| table.columns[column].equality).unwrap_or_default(),
        }
    }

    /// `cells` are in the order of `Relay::columns`.
    pub fn map_cells(&self, cells: Row) -> Event {
        let mut cells = cells.into_iter();
        let mut next = |is_read: bool| is_read.then(|| cells.next()).flatten().unwrap_or(Value::Null);
        let relay = &self.relay;
        let id = next(true);
        let [key, event_type] = [&relay.key, &relay.event_type].map(|it| self.attribute(it, next(it.is_some())));
        let payload = next(true);
        let aggregate_type = self.attribute(&relay.aggregate, next(relay.aggregate.is_some())).into_text();
        let aggregate_type = aggregate_type.filter(|it| !it.is_empty());
        let [tenant, time] = [relay.tenant, relay.time].map(|column| next(column.is_some()).into_text());
        let header = |(name, cell): (&String, Value)| Some((name.clone(), cell.into_text()?));
        let headers = self.header_names.iter().zip(cells).filter_map(header).collect();
        let (content, payload) = self.payload(payload);
        let subject = key.as_text().map(|key| event::subject(&[key]));
        let id = id.into_text().filter(|id| !id.is_empty());
        let event_type = event_type.into_text().filter(|it| !it.is_empty());
        Event {
            key: OrderKey::new(&self.aggregate, subject.as_deref()),
            origin: self.origin.clone(),
            aggregate: self.aggregate.clone(),
            op: Op::Insert.into(),
            event_type: event_type.map_or_else(|| self.default_type.clone(), Arc::from),
            subject,
            time: time.as_deref().filter(|time| time.ends_with('Z')).map(Arc::from),
            tenant: tenant.map(|tenant| self.tenant_equality.canonical(&tenant).into_owned()),
            payload,
            relayed: Some(Box::new(RelayDetails {
                id: id.unwrap_or_default(),
                key: key.to_json(),
                aggregate_type,
                headers,
                content,
                salt: Some(stable_hash(time.as_deref())),
                epoch: 0,
            })),
            ..Event::default()
        }
    }

    /// Returns NULL for a member that is missing, or whose column does not contain JSON.
    fn attribute(&self, attribute: &Option<Attribute>, cell: Value) -> Value {
        let Some(Attribute { column, members }) = attribute.as_ref().filter(|it| !it.members.is_empty()) else {
            return cell;
        };
        let Some(document) = self.text(*column, &cell) else { return Value::Null };
        let member = members.iter().try_fold(&*document, |object, name| {
            let (_, value) = json::members(object).ok()?.into_iter().rfind(|(member, _)| member == name)?;
            Some(value.get())
        });
        match member {
            None | Some("null") => Value::Null,
            Some(string) if string.starts_with('"') => Value::optional_text(json::scalar_text(string)),
            Some(other) => Value::Json(other.replace(['\n', '\r'], " ").into()),
        }
    }

    /// Returns `None` for NULL, and for bytes that are not UTF-8.
    fn text<'c>(&self, column: usize, cell: &'c Value) -> Option<Cow<'c, str>> {
        match cell {
            Value::Text(base64) if self.encoded_columns.contains(&column) => {
                String::from_utf8(BASE64_STANDARD.decode(&**base64).ok()?).ok().map(Cow::Owned)
            }
            other => other.as_text(),
        }
    }

    fn payload(&self, cell: Value) -> (PayloadKind, String) {
        if cell.is_null() {
            return (PayloadKind::Null, cell.to_json());
        }
        let text = self.text(self.relay.payload, &cell);
        // A short binary payload can happen to be a valid JSON number, so bytes count only as an object or an array.
        let is_json = |text: &str| (!self.is_binary || text.starts_with(['{', '['])) && json::is_valid(text);
        match text {
            // In valid JSON a line break can only be white space.
            Some(text) if is_json(&text) => (PayloadKind::Json, text.replace(['\n', '\r'], " ")),
            Some(text) if !self.is_binary => (PayloadKind::Text, Value::text(text).to_json()),
            _ => (PayloadKind::Base64, cell.to_json()),
        }
    }
}

impl RowMapper for RelayMapper {
    fn to_event(&self, row: OutboxRow) -> Event {
        let mut event = Event { id: row.id, ..self.map_cells(row.cells) };
        if let Some(relayed) = &mut event.relayed {
            if self.reuses_ids {
                // Only the row's number distinguishes it from an identical earlier row with the same id.
                relayed.salt = relayed.salt.map(|salt| stable_hash([&*salt.to_string(), &row.id.to_string()]));
            }
            if relayed.id.is_empty() {
                relayed.id = format!("row-{}", row.id);
            }
        }
        event
    }
}
