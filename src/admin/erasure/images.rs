//! Reads and removes the values in the JSON objects in which rows are stored: payloads and row images. No I/O.

use std::borrow::Cow;

use serde_json::value::RawValue;

use super::keys::{Key, key_columns};
use super::layouts::Layout;
use crate::api::write::image::CAUSE;
use crate::event::{ERASED, Erasure, Event, EventSchema, OriginalEvent, PayloadKind};
use crate::model::schema_history::TableSchema;
use crate::model::system_tables::SYSTEM_TABLE_PREFIX;
use crate::source::CaptureSettings;
use crate::value::json::{self, ObjectWriter};

#[derive(Clone, Copy)]
pub enum Image<'a> {
    /// A row in an event, whose members are named by `event-fields`. The log stores the schema that names its key.
    Payload(&'a str, Option<&'a EventSchema>),
    /// A row whose members are named by its columns.
    Row(&'a str),
    /// The same, in a change set. Its tenant stays, since that decides who may see the delta.
    Delta(&'a str),
}

type Members<'a> = Vec<(Cow<'a, str>, &'a RawValue)>;

impl<'a> Image<'a> {
    /// Text that is no JSON object has no members.
    fn members(self) -> Members<'a> {
        let (Self::Payload(text, _) | Self::Row(text) | Self::Delta(text)) = self;
        json::members(text).unwrap_or_default()
    }

    pub fn has_only_columns_of(self, schema: &TableSchema) -> bool {
        let is_column = |name: &str| schema.columns.iter().any(|it| it.name == name || it.fields.contains(name));
        self.members().iter().all(|(name, _)| name.starts_with(SYSTEM_TABLE_PREFIX) || is_column(name))
    }
}

impl Layout<'_> {
    fn position(&self, image: Image, members: &Members, column: usize) -> Option<usize> {
        let names = if let Image::Payload(..) = image { &self.fields[column] } else { &self.columns[column] };
        names.iter().find_map(|name| members.iter().position(|(member, _)| member == name))
    }

    /// Returns `None` if the image lacks one of the columns, or has NULL in it.
    pub fn values(&self, image: Image, columns: &[usize]) -> Option<Key> {
        let members = image.members();
        let value = |&column: &usize| json::scalar_text(members[self.position(image, &members, column)?].1.get());
        let values: Option<Key> = columns.iter().map(|column| value(column).map(Cow::into_owned)).collect();
        values.filter(|values| !values.is_empty())
    }

    /// Returns whether the image has all the columns, if only as NULL.
    pub fn has_columns(&self, image: Image, columns: &[usize]) -> bool {
        let members = image.members();
        columns.iter().all(|&column| self.position(image, &members, column).is_some())
    }

    /// Returns whether an event's subject consists of the columns that name its row now.
    pub fn has_key_of(&self, schema: &EventSchema) -> bool {
        let key = key_columns(self.table);
        let is_same = |(&column, &at): (&usize, &usize)| {
            schema.fields.get(at).is_some_and(|field| self.fields[column].contains(&&*field.0))
        };
        self.former_key.is_none() && key.len() == schema.key.len() && key.iter().zip(&schema.key).all(is_same)
    }

    /// Returns the members that stay, and whether there are others.
    fn split<'i>(&self, image: Image<'i>) -> (Members<'i>, bool) {
        let mut members = image.members();
        members.retain(|(name, _)| name != ERASED);
        let tenant = self.table.tenant.filter(|_| matches!(image, Image::Delta(_)));
        let position = |column: &usize| self.position(image, &members, *column);
        let key = key_columns(self.table);
        let former_key = self.former_key.iter().filter(|_| key.iter().any(|column| position(column).is_none()));
        let kept = Vec::from_iter(key.iter().chain(former_key.flatten()).chain(&tenant).filter_map(position));
        let is_event_key = |name: &str| match image {
            Image::Payload(_, Some(schema)) => {
                schema.key.iter().any(|&at| schema.fields.get(at).is_some_and(|field| field.0 == name))
            }
            _ => false,
        };
        let (kept, values): (Vec<_>, Vec<_>) = (members.into_iter().enumerate())
            .partition(|(at, (name, _))| kept.contains(at) || name == CAUSE || is_event_key(name));
        (kept.into_iter().map(|(_, member)| member).collect(), !values.is_empty())
    }

    pub fn has_values(&self, images: &[Image]) -> bool {
        images.iter().any(|image| self.split(*image).1)
    }

    /// Returns the image without its values. `marker` is the JSON of the member `ERASED`.
    pub fn erase(&self, image: Image, marker: Option<&str>) -> String {
        let mut text = String::new();
        let mut object = ObjectWriter::open(&mut text);
        for (name, value) in self.split(image).0 {
            object.member(&name).push_str(value.get());
        }
        if let Some(marker) = marker {
            object.member(ERASED).push_str(marker);
        }
        object.close();
        text
    }

    pub fn event_has_values(&self, event: &Event) -> bool {
        if event.relayed.is_some() { event.erasure.is_none() } else { self.has_values(&payloads(event)) }
    }

    /// Erases an event from the log, with its delta.
    pub fn erase_event(&self, event: &mut Event, settings: &CaptureSettings) {
        if self.has_values(&delta_images(event))
            && let Some(delta) = event.logged.as_mut().and_then(|logged| logged.delta.as_mut())
        {
            for image in [&mut delta.before, &mut delta.after].into_iter().filter(|image| !image.is_empty()) {
                *image = self.erase(Image::Delta(image), Some("true"));
            }
        }
        if !self.event_has_values(event) {
            return;
        }
        event.erasure = Some(Box::new(erasure_of(event, settings)));
        let erase = |payload: &str| self.erase(Image::Payload(payload, event.schema.as_deref()), None);
        event.payload = erase(&event.payload);
        event.previous = None;
        if let Some(extras) = event.logged.as_mut().and_then(|logged| logged.extras.as_mut()) {
            extras.before = None;
            // A filter that reads no row still needs the original, to tell whether its sink got that.
            extras.original =
                extras.original.as_ref().map(|it| OriginalEvent { payload: erase(&it.payload), previous: None });
            extras.json_nulls = Default::default();
        }
        if let Some(relayed) = &mut event.relayed {
            relayed.headers.clear();
            relayed.content = PayloadKind::Null;
            event.payload = "null".into();
        }
    }
}

/// Only a delete is still sent, so only its filters' results are worth keeping.
pub fn erasure_of(event: &Event, settings: &CaptureSettings) -> Erasure {
    let mut erasure = Erasure::default();
    for subscription in settings.subscriptions.values().filter(|_| event.removes_row()) {
        subscription.record_filter_result(event, &mut erasure);
    }
    erasure
}

/// Returns each version of its row that an event has.
pub fn payloads(event: &Event) -> Vec<Image<'_>> {
    let extras = event.extras();
    let original = extras.and_then(|extras| extras.original.as_ref());
    let all = [
        Some(&event.payload),
        event.previous.as_ref(),
        extras.and_then(|extras| extras.before.as_ref()),
        original.map(|original| &original.payload),
        original.and_then(|original| original.previous.as_ref()),
    ];
    all.into_iter().flatten().map(|text| Image::Payload(text, event.schema.as_deref())).collect()
}

pub fn delta_images(event: &Event) -> Vec<Image<'_>> {
    event.delta().into_iter().flat_map(|delta| [Image::Delta(&delta.before), Image::Delta(&delta.after)]).collect()
}
