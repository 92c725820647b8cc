//! Decides whether a stored record is about one of an erasure's rows. No I/O.

use std::sync::Arc;

use super::images::{Image, delta_images, payloads};
use super::keys::{Key, parse_subject};
use super::layouts::{Layout, Origin};
use super::rows::ErasedRows;
use crate::event::Event;

pub enum Match<T> {
    Erased(T),
    /// The record is about another row.
    Other,
    /// The record does not say which row it is about.
    Keyless,
}

pub struct ErasedRecord<'a> {
    pub layout: Arc<Layout<'a>>,
    /// Its row's present key.
    pub key: Key,
    /// The record may have another layout, in which it is about another row.
    pub is_ambiguous: bool,
}

impl<T> Match<T> {
    pub fn erased(self) -> Option<T> {
        if let Self::Erased(found) = self { Some(found) } else { None }
    }
}

pub fn event_images(event: &Event) -> Vec<Image<'_>> {
    [payloads(event), delta_images(event)].concat()
}

impl<'a> ErasedRows<'a> {
    /// Combines the results of `key_of` for each layout that the record may have.
    pub fn match_layouts(
        &self,
        origin: Origin,
        images: &[Image],
        key_of: impl Fn(&Layout) -> Match<Key>,
    ) -> Match<ErasedRecord<'a>> {
        let mut erased = None;
        let (mut may_be_other, mut is_keyless) = (false, false);
        for layout in self.layouts.of(origin, images) {
            match layout.map(|layout| (layout, key_of(layout))) {
                Some((layout, Match::Erased(key))) => _ = erased.get_or_insert((layout.clone(), key)),
                Some((_, Match::Keyless)) => is_keyless = true,
                Some((_, Match::Other)) | None => may_be_other = true,
            }
        }
        match erased {
            Some((layout, key)) => Match::Erased(ErasedRecord { layout, key, is_ambiguous: may_be_other }),
            None if is_keyless && !may_be_other => Match::Keyless,
            None => Match::Other,
        }
    }

    /// The key that it returns is in the form of `comparable_key`.
    pub fn identify(&self, origin: Origin, images: &[Image]) -> Match<ErasedRecord<'a>> {
        self.match_layouts(origin, images, |layout| self.key_in_images(layout, images))
    }

    pub fn identify_event(&self, event: &Event) -> Match<ErasedRecord<'a>> {
        self.identify_event_by(event, &event_images(event))
    }

    /// `images` are the `event_images`. A subject from the log is quicker to read than they are, but may be of a former
    /// key.
    pub fn identify_event_by(&self, event: &Event, images: &[Image]) -> Match<ErasedRecord<'a>> {
        let origin = Origin::of_event(event);
        if event.logged.is_none() {
            return self.identify(origin, images);
        }
        let Some(subject) = &event.subject else { return Match::Other };
        self.match_layouts(origin, images, |layout| {
            if event.relayed.is_some() || event.schema.as_ref().is_some_and(|schema| layout.has_key_of(schema)) {
                self.key_in_subject(layout, subject)
            } else {
                self.key_in_images(layout, images)
            }
        })
    }

    /// Returns whether a subject from any time, or else any row at all, may be that of an erased row.
    pub fn may_include(&self, table: &str, subject: Option<&str>) -> bool {
        self.layouts.named(table).any(|layout| match subject {
            Some(subject) => self.key_in_subject(layout, subject).erased().is_some(),
            None => self.has_rows_in(layout.table),
        })
    }

    fn key_in_images(&self, layout: &Layout, images: &[Image]) -> Match<Key> {
        self.key_of(layout, |columns| images.iter().find_map(|image| layout.values(*image, columns)))
    }

    fn key_in_subject(&self, layout: &Layout, subject: &str) -> Match<Key> {
        self.key_of(layout, |columns| parse_subject(layout.table, columns, subject))
    }
}
