//! The JSON formats in which events are sent to sinks.

use std::fmt::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{Compensated, Debezium, Event, PayloadKind, attribute_name, subject};
use crate::value::json::{ObjectWriter, write_string};

/// The characters to percent-encode in a URI path segment. CloudEvents requires `source` to be a URI reference.
pub(super) const URI_SEGMENT_ESCAPES: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b'-').remove(b'~').remove(b'$');

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    CloudEvents(Additions),
    Plain(Additions),
    Debezium(Debezium),
}

/// What a sink gets only if it asks for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Additions {
    pub actor: bool,
    pub previous: bool,
}

impl Additions {
    fn write_context(self, event: &Event, object: &mut ObjectWriter, write_text: WriteText) {
        let actor = event.declared("actor", |it| &it.actor).filter(|_| self.actor);
        for (name, value) in event.declared("traceparent", |it| &it.traceparent).into_iter().chain(actor) {
            write_text(object.const_member(name), value);
        }
    }

    fn write_payload(self, event: &Event, out: &mut String) {
        if self.previous { event.write_with_previous(out) } else { out.push_str(&event.payload) }
    }
}

impl Format {
    /// Appends the event as one line of JSON, without a trailing newline.
    pub fn write(self, event: &Event, out: &mut String) {
        let (write_envelope, additions): (fn(&Event, Additions, &mut ObjectWriter), _) = match self {
            Self::CloudEvents(additions) => (write_cloud_event, additions),
            Self::Plain(additions) => (write_plain, additions),
            Self::Debezium(debezium) => return debezium.write(event, out),
        };
        let mut object = ObjectWriter::open(out);
        write_envelope(event, additions, &mut object);
        object.close();
    }

    pub fn additions(self) -> Additions {
        match self {
            Self::CloudEvents(additions) | Self::Plain(additions) => additions,
            Self::Debezium(_) => Additions::default(),
        }
    }

    /// Returns a buffer capacity that is enough to encode a typical event.
    pub fn capacity_for(event: &Event) -> usize {
        event.size() + 432
    }

    pub fn encode(self, event: &Event) -> String {
        let mut text = String::with_capacity(Self::capacity_for(event));
        self.write(event, &mut text);
        text
    }

    pub fn content_type(self, is_batch: bool) -> &'static str {
        match (self, is_batch) {
            (Self::CloudEvents(_), false) => "application/cloudevents+json",
            (Self::CloudEvents(_), true) => "application/cloudevents-batch+json",
            (Self::Plain(_) | Self::Debezium(_), _) => "application/json",
        }
    }
}

/// Appends a user's text as a JSON string.
type WriteText = fn(&mut String, &str);

/// CloudEvents forbids control characters in attributes, so they are percent-encoded as in a subject.
fn write_attribute(out: &mut String, text: &str) {
    if text.contains(|character: char| character == '%' || character.is_control()) {
        write_string(out, &subject(&[text.into()]));
    } else {
        write_string(out, text);
    }
}

fn write_cloud_event(event: &Event, additions: Additions, object: &mut ObjectWriter) {
    object.const_member("specversion").push_str("\"1.0\"");
    write_public_id(event, object, write_attribute);
    let source =
        utf8_percent_encode(if event.aggregate.is_empty() { "-" } else { &event.aggregate }, URI_SEGMENT_ESCAPES);
    let origin = event.origin.iter().flat_map(|name| [name, "/"]);
    object.const_member("source").extend(["\""].into_iter().chain(origin).chain(source).chain(["\""]));
    write_attribute(object.const_member("type"), &event.event_type);
    // CloudEvents forbids an empty subject.
    if let Some(subject) = event.subject.as_ref().filter(|subject| !subject.is_empty()) {
        write_string(object.const_member("subject"), subject);
    }
    if let Some(time) = &event.time {
        write_string(object.const_member("time"), time);
    }
    let binary = base64_payload(event);
    let media_type = if binary.is_some() { r#""application/octet-stream""# } else { r#""application/json""# };
    object.const_member("datacontenttype").push_str(media_type);
    if let Some(tenant) = &event.tenant {
        write_attribute(object.const_member("tenant"), tenant);
    }
    write_extensions(event, object, write_attribute);
    additions.write_context(event, object, write_attribute);
    for (name, value) in event.relayed.iter().flat_map(|relayed| &relayed.headers) {
        write_attribute(object.member(&attribute_name(name)), value);
    }
    match binary {
        Some(base64) => write_string(object.const_member("data_base64"), &base64),
        None => additions.write_payload(event, object.const_member("data")),
    }
}

fn write_public_id(event: &Event, object: &mut ObjectWriter, write_text: WriteText) {
    match &event.relayed {
        Some(relayed) => write_text(object.const_member("id"), &relayed.id),
        None => _ = write!(object.const_member("id"), "\"{}\"", event.public_id()),
    }
}

/// Returns the payload in base64 if it is relayed text or bytes, and `None` if it is JSON.
fn base64_payload(event: &Event) -> Option<String> {
    let text = || serde_json::from_str::<String>(&event.payload).ok();
    match event.relayed.as_ref()?.content {
        PayloadKind::Json | PayloadKind::Null => None,
        PayloadKind::Text => text().map(|text| BASE64_STANDARD.encode(text)),
        PayloadKind::Base64 => text(),
    }
}

fn write_plain(event: &Event, additions: Additions, object: &mut ObjectWriter) {
    match (&event.relayed, &event.logged) {
        (None, None) => _ = write!(object.const_member("id"), "{}", event.id),
        _ => write_public_id(event, object, write_string),
    }
    write_string(object.const_member("aggregate"), &event.aggregate);
    write_string(object.const_member("op"), event.op.as_str());
    for (name, text) in [("tenant", event.tenant.as_deref()), ("created_at", event.time.as_deref())] {
        match text {
            Some(text) => write_string(object.member(name), text),
            None => object.member(name).push_str("null"),
        }
    }
    write_extensions(event, object, write_string);
    additions.write_context(event, object, write_string);
    if let Some(relayed) = &event.relayed {
        write_string(object.const_member("type"), &event.event_type);
        object.const_member("key").push_str(&relayed.key);
        let mut headers = ObjectWriter::open(object.const_member("headers"));
        for (name, value) in &relayed.headers {
            headers.string(name, value);
        }
        headers.close();
    }
    match base64_payload(event) {
        Some(base64) => write_string(object.const_member("payload_base64"), &base64),
        None => additions.write_payload(event, object.const_member("payload")),
    }
}

fn write_extensions(event: &Event, object: &mut ObjectWriter, write_text: WriteText) {
    _ = write!(object.const_member("sequence"), "\"{}\"", event.sequence());
    if let Some(logged) = &event.logged {
        match &logged.coordinates {
            Some(at) => write_string(
                object.const_member("lsn"),
                &[&*at.file, ":", itoa::Buffer::new().format(at.offset)].concat(),
            ),
            None => _ = write!(object.const_member("lsn"), "\"{}\"", logged.position.lsn),
        }
        if let Some(gtid) = logged.coordinates.as_ref().and_then(|at| at.gtid.as_deref()) {
            write_string(object.const_member("txid"), gtid);
        } else if let Some(txid) = logged.txid {
            _ = write!(object.const_member("txid"), "\"{txid}\"");
        }
    }
    if let Some(id) = event.change_set {
        write_string(object.const_member("changeset"), &id.to_string());
    }
    if let Some(Compensated { id, op, .. }) = &event.compensates {
        write_string(object.const_member("compensates"), id);
        write_text(object.const_member("compensatedop"), op);
    }
}
