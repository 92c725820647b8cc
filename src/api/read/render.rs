//! Turns fetched rows into JSON, within the limits on a response.

use bytesize::ByteSize;

use super::plan::{Member, Shape};
use crate::api::caller::Reveal;
use crate::config::Limits;
use crate::error::{Error, Result};
use crate::runtime::memory::{Reservation, UNIT};
use crate::value::json::write_string;
use crate::value::{Chunks, Row, row_size};

/// What a response may still hold. A row that links lead to many times counts that many times,
/// which is its weight.
pub struct Budget<'a> {
    limits: &'a Limits,
    pub(super) rows: usize,
    pub(super) bytes: usize,
    memory: Option<Reservation>,
    /// The bytes of the response that `memory` is known to cover.
    reserved: usize,
}

/// One link's JSON for each of many rows.
pub(super) struct Linked {
    /// For each row, its place in `texts`.
    places: Vec<usize>,
    /// Each with the number of rows that have yet to take it.
    texts: Vec<(Chunks, usize)>,
}

impl Linked {
    pub fn new(places: Vec<usize>, texts: Vec<Chunks>) -> Self {
        let mut texts = Vec::from_iter(texts.into_iter().map(|text| (text, 0)));
        for &place in &places {
            texts[place].1 += 1;
        }
        Self { places, texts }
    }

    fn take(&mut self, row: usize) -> Chunks {
        let (text, uses) = &mut self.texts[self.places[row]];
        *uses -= 1;
        if *uses == 0 { std::mem::take(text) } else { text.clone() }
    }
}

impl<'a> Budget<'a> {
    pub fn new(limits: &'a Limits) -> Self {
        let memory = Reservation::current();
        Self { limits, rows: limits.response_rows, bytes: limits.response_size, memory, reserved: UNIT }
    }

    pub(super) fn spend_rows(&mut self, rows: usize) -> Result<()> {
        let exceeded = || Error::too_large("response-rows", self.limits.response_rows, "lower the limits of the pages");
        self.rows = self.rows.checked_sub(rows).ok_or_else(exceeded)?;
        Ok(())
    }

    pub(super) fn spend_bytes(&mut self, bytes: usize, weight: usize) -> Result<()> {
        self.bytes = self.bytes.checked_sub(bytes.saturating_mul(weight)).ok_or_else(|| self.too_many_bytes())?;
        // Rows are freed as their JSON is written, so the JSON takes over the memory that was reserved for them.
        let spent = self.limits.response_size.saturating_sub(self.bytes);
        if let Some(memory) = self.memory.as_ref().filter(|_| spent > self.reserved) {
            self.reserved = spent + UNIT;
            memory.grow_to(self.reserved)?;
        }
        Ok(())
    }

    pub(super) fn too_many_bytes(&self) -> Error {
        let allowed = ByteSize::b(self.limits.response_size as u64);
        Error::too_large("response-size", allowed, "ask for fewer rows or columns")
    }

    /// `linked` has an entry for each of the shape's links, whose bytes are paid for already.
    pub(super) fn objects(
        &mut self,
        shape: &Shape,
        rows: Vec<Row>,
        weights: &[usize],
        mut linked: Vec<Linked>,
    ) -> Result<Vec<Chunks>> {
        let mut objects = Vec::with_capacity(rows.len());
        let overhead: usize = shape.members.iter().map(|(name, _)| name.len() + 16).sum();
        for (index, (row, &weight)) in rows.into_iter().zip(weights).enumerate() {
            let mut object = Chunks::opening("{", overhead + row_size(&row));
            let mut links = linked.iter_mut();
            for (position, (name, member)) in shape.members.iter().enumerate() {
                let out = object.member(position, name);
                let start = out.len();
                match member {
                    Member::Column(place, reveal) => reveal.write_json(&row[*place], out)?,
                    Member::Dated(place, time, reveal) => {
                        reveal.write_record(&row[*place], row[*time].as_text().as_deref(), out)?
                    }
                    Member::Constant(text) => write_string(out, text),
                    Member::ForeignKey { .. } => {
                        object.append(links.next().map_or_else(|| "null".to_owned().into(), |link| link.take(index)));
                        self.spend_bytes(name.len(), weight)?;
                        continue;
                    }
                }
                self.spend_bytes(name.len() + out.len() - start, weight)?;
            }
            object.tail().push('}');
            objects.push(object);
        }
        Ok(objects)
    }
}

impl Shape<'_> {
    /// Whether it shows only the row's own columns as they are stored, none of them twice.
    pub fn is_plain(&self) -> bool {
        let shown = self.members.iter().filter(|(_, member)| !matches!(member, Member::Constant(_)));
        shown.clone().all(|(_, member)| matches!(member, Member::Column(_, Reveal::AsStored)))
            && shown.count() == self.columns.len()
    }

    /// A plain shape's row, which is never refused for its size since its write has committed.
    pub fn render_committed(&self, limits: &Limits, row: Row) -> Result<String> {
        let mut budget = Budget { bytes: usize::MAX, memory: None, ..Budget::new(limits) };
        Ok(budget.objects(self, vec![row], &[1], Vec::new())?.remove(0).into_string())
    }
}
