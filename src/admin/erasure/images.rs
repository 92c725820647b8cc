//! Reads and removes the values in the JSON objects in which rows are stored: payloads and row images. No I/O.

use std::borrow::Cow;

use serde_json::value::RawValue;

use super::rows::{Key, key_columns};
use crate::api::write::image::CAUSE;
use crate::event::{ERASED, Erasure, Event, PayloadKind};
use crate::model::Table;
use crate::source::CaptureSettings;
use crate::value::json::{self, ObjectWriter};

#[derive(Clone, Copy)]
pub enum Image<'a> {
    /// A row in an event, whose members are named by `event-fields`.
    Payload(&'a str),
    /// A row whose members are named by its columns.
    Row(&'a str),
    /// The same, in a change set. Its tenant stays, since that decides who may see the delta.
    Delta(&'a str),
}

type Members<'a> = Vec<(Cow<'a, str>, &'a RawValue)>;

impl<'a> Image<'a> {
    /// Text that is no JSON object has no members.
    fn members(self) -> Members<'a> {
        let (Self::Payload(text) | Self::Row(text) | Self::Delta(text)) = self;
        json::members(text).unwrap_or_default()
    }
}

/// The names under which each of a table's columns may be stored, in order of preference.
pub struct Layout<'a> {
    pub table: &'a Table,
    fields: Vec<Vec<&'a str>>,
    columns: Vec<Vec<&'a str>>,
}

impl<'a> Layout<'a> {
    pub fn new(table: &'a Table) -> Self {
        let column_names = |column: usize| {
            let former = table.identity.former_columns.iter().filter(move |it| it.position == Some(column));
            std::iter::once(&*table.columns[column].name).chain(former.map(|it| &*it.name))
        };
        let field_names = |&column: &usize| {
            let fields = table.events.iter().flat_map(|rule| &rule.fields).filter(|field| field.column == column);
            fields.map(|field| &*field.name).chain(column_names(column)).collect()
        };
        Self {
            table,
            fields: table.all_columns.iter().map(field_names).collect(),
            columns: table.all_columns.iter().map(|&column| column_names(column).collect()).collect(),
        }
    }

    fn position(&self, image: Image, members: &Members, column: usize) -> Option<usize> {
        let names = if let Image::Payload(_) = image { &self.fields[column] } else { &self.columns[column] };
        names.iter().find_map(|name| members.iter().position(|(member, _)| member == name))
    }

    /// Returns `None` if the image lacks one of the columns, or has NULL in it.
    pub fn values(&self, image: Image, columns: &[usize]) -> Option<Key> {
        let members = image.members();
        let value = |&column: &usize| json::scalar_text(members[self.position(image, &members, column)?].1.get());
        columns.iter().map(|column| value(column).map(Cow::into_owned)).collect()
    }

    /// Returns the members that stay, and whether there are others.
    fn split<'i>(&self, image: Image<'i>) -> (Members<'i>, bool) {
        let mut members = image.members();
        members.retain(|(name, _)| name != ERASED);
        let tenant = self.table.tenant.filter(|_| matches!(image, Image::Delta(_)));
        let kept = key_columns(self.table).iter().copied().chain(tenant);
        let kept = Vec::from_iter(kept.filter_map(|column| self.position(image, &members, column)));
        let (kept, values): (Vec<_>, Vec<_>) =
            members.into_iter().enumerate().partition(|(at, (name, _))| kept.contains(at) || name == CAUSE);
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
        event.payload = self.erase(Image::Payload(&event.payload), None);
        event.previous = None;
        if let Some(extras) = event.logged.as_mut().and_then(|logged| logged.extras.as_mut()) {
            extras.before = None;
            extras.original = None;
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
    all.into_iter().flatten().map(|text| Image::Payload(text)).collect()
}

pub fn delta_images(event: &Event) -> Vec<Image<'_>> {
    event.delta().into_iter().flat_map(|delta| [Image::Delta(&delta.before), Image::Delta(&delta.after)]).collect()
}
