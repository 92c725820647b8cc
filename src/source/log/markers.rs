//! Builds markers: the barriers that Afterword makes itself, as opposed to a logged `truncate`. `purge` says that a
//! partition's rows are gone. `resync-begin` and `resync-end` enclose a full resend of a table, so consumers can drop
//! other rows.

use std::sync::Arc;

use super::snapshot::now_micros;
use crate::event::{Event, EventOp, Op, OrderKey};
use crate::source::CaptureSettings;
use crate::value::temporal;

/// Returns the marker, which still needs `StreamPosition::assign_positions`. `None` unless the table emits deletes.
pub fn marker(settings: &CaptureSettings, table: &str, op: EventOp) -> Option<Event> {
    let rule = settings.model.table_named(table)?.events.as_ref().filter(|rule| rule.ops.contains(&Op::Delete))?;
    Some(Event {
        key: OrderKey::new(table, None),
        origin: settings.config.name.as_deref().map(Arc::from),
        aggregate: table.into(),
        event_type: rule.type_of(&settings.config.dispatch.type_prefix, table, op.as_str()).into(),
        op,
        time: Some(temporal::format_utc(now_micros().into()).into()),
        payload: "null".into(),
        ..Event::default()
    })
}
