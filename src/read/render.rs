//! Turns fetched rows into JSON, within the limits on a response.

use bytesize::ByteSize;

use super::plan::{Member, Shape};
use crate::caller::Reveal;
use crate::config::Limits;
use crate::error::{Error, Result};
use crate::value::Row;
use crate::value::json::{ObjectWriter, write_string};

/// What a response may still hold. A row that links lead to many times counts that many times,
/// which is its weight.
pub struct Budget<'a> {
    limits: &'a Limits,
    pub(super) rows: usize,
    pub(super) bytes: usize,
}

/// One link's JSON for each of many rows.
pub(super) struct Linked {
    /// For each row, its place in `texts`.
    pub places: Vec<usize>,
    pub texts: Vec<String>,
}

impl<'a> Budget<'a> {
    pub fn new(limits: &'a Limits) -> Self {
        Self { limits, rows: limits.response_rows, bytes: limits.response_size }
    }

    pub(super) fn spend_rows(&mut self, rows: usize) -> Result<()> {
        let exceeded = || Error::too_large("response-rows", self.limits.response_rows, "lower the limits of the pages");
        self.rows = self.rows.checked_sub(rows).ok_or_else(exceeded)?;
        Ok(())
    }

    pub(super) fn spend_bytes(&mut self, bytes: usize, weight: usize) -> Result<()> {
        self.bytes = self.bytes.checked_sub(bytes.saturating_mul(weight)).ok_or_else(|| self.too_many_bytes())?;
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
        rows: &[Row],
        weights: &[usize],
        linked: &[Linked],
    ) -> Result<Vec<String>> {
        let mut objects = Vec::with_capacity(rows.len());
        for (index, (row, &weight)) in rows.iter().zip(weights).enumerate() {
            let mut text = String::with_capacity(32 * shape.members.len());
            let mut object = ObjectWriter::open(&mut text);
            let mut links = linked.iter();
            for (name, member) in &shape.members {
                let out = object.member(name);
                let start = out.len();
                match member {
                    Member::Column(place, reveal) => reveal.write_json(&row[*place], out)?,
                    Member::Dated(place, time, reveal) => {
                        reveal.write_record(&row[*place], row[*time].as_text().as_deref(), out)?
                    }
                    Member::Constant(text) => write_string(out, text),
                    Member::Link { .. } => {
                        out.push_str(links.next().map_or("null", |link| &link.texts[link.places[index]]));
                        self.spend_bytes(name.len(), weight)?;
                        continue;
                    }
                }
                self.spend_bytes(name.len() + out.len() - start, weight)?;
            }
            object.close();
            objects.push(text);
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
        let mut budget = Budget { bytes: usize::MAX, ..Budget::new(limits) };
        Ok(budget.objects(self, &[row], &[1], &[])?.concat())
    }
}
