//! Renders an event and its delivery status for an operator.

use jiff::Timestamp;
use serde::Serialize;
use serde_json::value::RawValue;

use super::search::Search;
use super::{KnownSink, TableAdmin};
use crate::api::caller::Reveal;
use crate::event::Event;
use crate::source::SourceKind;
use crate::store::{DeliveryStatus, EventProgress, HELD, UNTRIED};
use crate::value::Value;

#[derive(Serialize)]
pub struct EventView {
    /// A number for the outbox, and otherwise a string.
    pub id: serde_json::Value,
    pub table: String,
    pub op: String,
    pub key: Option<String>,
    pub tenant: Option<String>,
    pub created_at: Option<String>,
    pub dispatched_at: Option<String>,
    pub change_set: Option<i64>,
    pub txid: Option<String>,
    /// The state that stands for all of the event's sinks.
    pub state: DeliveryStatus,
    pub attempts: u32,
    pub sinks: Vec<DeliveryView>,
    /// The row's values have been erased.
    #[serde(rename = "erased", skip_serializing_if = "std::ops::Not::not")]
    pub is_erased: bool,
    /// Absent unless it was requested and the viewer may see it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload: Option<Box<RawValue>>,
}

#[derive(Serialize)]
pub struct DeliveryView {
    pub name: String,
    pub state: DeliveryStatus,
    /// The count for each sink is stored only until all sinks have finished with the event.
    pub attempts: Option<u32>,
    pub error: Option<String>,
    pub next_try: Option<String>,
    /// These two are set in the state `discarded`. A viewer with a tenant is not told the user.
    pub discarded_at: Option<String>,
    pub discarded_by: Option<String>,
}

impl Search<'_> {
    pub fn view(&self, mut event: Event, progress: &EventProgress, with_payload: bool) -> EventView {
        let delivery = |sink: &KnownSink| {
            let record = progress.delivery(sink.id);
            let due = record.and_then(|it| it.due).filter(|due| ![UNTRIED, HELD].contains(due));
            let state = self.admin.state_at(sink, &event, progress);
            let discard = progress.dispositions.latest(sink.id).filter(|_| state == DeliveryStatus::Discarded);
            let time = |millis| Timestamp::from_millisecond(millis).ok().map(|time| time.to_string());
            DeliveryView {
                name: sink.name.clone(),
                state,
                discarded_at: discard.and_then(|it| time(it.at)),
                discarded_by: discard.filter(|_| self.admin.tenant().is_none()).and_then(|it| it.discarded_by.clone()),
                attempts: record.map(|it| it.tries.attempts),
                error: record.and_then(|it| it.error.clone()),
                next_try: due.and_then(time),
            }
        };
        let sinks = self.relevant_sinks(progress).map(delivery).collect();
        let state = self.state(&event, progress);
        let payload = with_payload.then(|| self.payload(&mut event)).flatten();
        EventView {
            id: self.admin.public_id(&event),
            txid: event.txid(),
            state,
            sinks,
            is_erased: event.erasure.is_some(),
            table: event.aggregate.to_string(),
            op: event.op.as_str().to_owned(),
            key: event.subject,
            tenant: event.tenant,
            created_at: event.time.map(|time| time.to_string()),
            change_set: event.change_set,
            attempts: progress.attempts,
            dispatched_at: progress.dispatched_at.clone(),
            payload: payload.and_then(|text| RawValue::from_string(text).ok()),
        }
    }

    /// Returns the redacted payload. A viewer sees no field that any sink redacts, or that the API hides from them.
    fn payload(&self, event: &mut Event) -> Option<String> {
        let admin = self.admin;
        let settings = &admin.sources.settings;
        let named = self.selector.sink.as_ref().and_then(|_| admin.subscription(self.sinks.first()?));
        named.unwrap_or(&settings.subscription).redact(event);
        if let Some(viewer) = admin.viewer {
            for subscription in settings.subscriptions.values() {
                subscription.redact(event);
            }
            let reveal = viewer.reveal_payload(&event.aggregate).ok()?;
            if !matches!(reveal, Reveal::AsStored) {
                let mut shown = String::new();
                reveal.write_json_at(&Value::text(&*event.payload), event.time.as_deref(), &mut shown).ok()?;
                return Some(shown);
            }
        }
        Some(std::mem::take(&mut event.payload))
    }
}

impl TableAdmin<'_> {
    pub(super) fn public_id(&self, event: &Event) -> serde_json::Value {
        if self.capture.kind == SourceKind::Outbox { event.id.into() } else { event.public_id().to_string().into() }
    }
}
