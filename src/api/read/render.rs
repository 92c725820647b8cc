//! Renders fetched rows as JSON, and enforces the limits on a response's rows and bytes.

use bytesize::ByteSize;

use super::plan::{RowField, RowPlan};
use crate::api::caller::Reveal;
use crate::config::Limits;
use crate::error::{Error, Result};
use crate::runtime::memory::{Reservation, UNIT};
use crate::value::json::write_string;
use crate::value::{JsonChunks, Row, row_size};

/// The rows and bytes that a response may still use. A row's weight is the number of times that relationships repeat it
/// in the response, and it is charged that many times.
pub struct Budget<'a> {
    limits: &'a Limits,
    pub(super) rows: usize,
    pub(super) bytes: usize,
    memory: Option<Reservation>,
    /// The bytes of the response that `memory` is known to cover.
    reserved: usize,
}

/// The rendered JSON of one relationship, for a list of rows.
pub(super) struct RelatedJson {
    /// For each row, its index into `texts`.
    indexes: Vec<usize>,
    /// Each text with the number of rows that still need it, so that the last one can move it instead of cloning.
    texts: Vec<(JsonChunks, usize)>,
}

impl RelatedJson {
    pub fn new(indexes: Vec<usize>, texts: Vec<JsonChunks>) -> Self {
        let mut texts = Vec::from_iter(texts.into_iter().map(|text| (text, 0)));
        for &slot in &indexes {
            texts[slot].1 += 1;
        }
        Self { indexes, texts }
    }

    fn take_for_row(&mut self, row: usize) -> JsonChunks {
        let (text, uses) = &mut self.texts[self.indexes[row]];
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

    /// Renders each row. `related` has one entry for each relationship, whose bytes have already been charged.
    pub(super) fn objects(
        &mut self,
        plan: &RowPlan,
        rows: Vec<Row>,
        weights: &[usize],
        mut related: Vec<RelatedJson>,
    ) -> Result<Vec<JsonChunks>> {
        let mut objects = Vec::with_capacity(rows.len());
        let overhead: usize = plan.members.iter().map(|(name, _)| name.len() + 16).sum();
        for (index, (row, &weight)) in rows.into_iter().zip(weights).enumerate() {
            let mut object = JsonChunks::with_prefix("{", overhead + row_size(&row));
            let mut relationships = related.iter_mut();
            for (position, (name, member)) in plan.members.iter().enumerate() {
                let out = object.member(position, name);
                let start = out.len();
                match member {
                    RowField::Column(slot, reveal) => reveal.write_json(&row[*slot], out)?,
                    RowField::TimedColumn(slot, time, reveal) => {
                        reveal.write_json_at(&row[*slot], row[*time].as_text().as_deref(), out)?
                    }
                    RowField::Constant(text) => write_string(out, text),
                    RowField::Relationship { .. } => {
                        let json = relationships.next().map(|json| json.take_for_row(index));
                        object.append(json.unwrap_or_else(|| "null".to_owned().into()));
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

impl RowPlan<'_> {
    /// Returns whether the plan shows only the row's own columns, as stored, and none of them twice.
    pub fn is_plain(&self) -> bool {
        let shown = self.members.iter().filter(|(_, member)| !matches!(member, RowField::Constant(_)));
        shown.clone().all(|(_, member)| matches!(member, RowField::Column(_, Reveal::AsStored)))
            && shown.count() == self.columns.len()
    }

    /// Renders a row for a plan that `is_plain`. No size limit applies, because the row's write has already committed.
    pub fn render_committed(&self, limits: &Limits, row: Row) -> Result<String> {
        debug_assert!(self.is_plain());
        let mut budget = Budget { bytes: usize::MAX, memory: None, ..Budget::new(limits) };
        Ok(budget.objects(self, vec![row], &[1], Vec::new())?.remove(0).into_string())
    }
}
