//! Stores, under an undo's mark, what the capture needs to know about the rows that the undo has restored.

use super::LogUndo;
use super::revert::Loaded;
use super::work_file::WorkFile;
use crate::api::write::image;
use crate::error::Result;
use crate::store::{Bitmap, Bitmaps, KeyHasher, Member, RestoredRow};
use crate::undo::events::build_payload;
use crate::undo::rows::{ChangedRow, Contents};
use crate::value::Row;

impl LogUndo {
    /// Stores the intact rows of a chunk in blocks, whose ids count up from `next_block`. `stored` contains each row as
    /// the undo left it.
    pub(super) async fn store_restored(
        &self,
        file: &WorkFile,
        loaded: &Loaded<'_>,
        stored: &[Option<Row>],
        next_block: &mut i64,
    ) -> Result<()> {
        let Loaded { chunk, contents, ranks, subjects, .. } = loaded;
        let mut hasher = KeyHasher::default();
        let mut from = (0, i64::MAX);
        loop {
            let entries = file.events(*chunk, from)?;
            let Some(&(rank, id, _)) = entries.last() else { return Ok(()) };
            from = (rank, id - 1);
            let mut rows = Vec::<(i64, RestoredRow)>::new();
            let mut bitmaps = Bitmaps::default();
            for (rank, id, event) in entries {
                let Some(index) = ranks.binary_search(&rank).ok().filter(|&index| contents.rows[index].is_intact())
                else {
                    continue;
                };
                let row = &contents.rows[index];
                if rows.last().is_none_or(|(last, _)| *last != rank) {
                    bitmaps.insert(
                        Bitmap::RestoredKeys,
                        *next_block,
                        hasher.member(row.table.hash_name(), &subjects[index]),
                    );
                    rows.push((rank, describe(contents, row, &subjects[index], stored[index].as_ref())?));
                }
                bitmaps.insert(Bitmap::Reversed, *next_block, Member::event(id));
                if let Some((_, row)) = rows.last_mut() {
                    row.events.extend(event);
                }
            }
            let rows = rows.into_iter().map(|(_, row)| row).filter(|row| !row.key.is_empty() || !row.events.is_empty());
            self.stores.marks.store_restored_rows(*next_block, rows.collect(), bitmaps).await?;
            *next_block += 1;
        }
    }
}

/// Returns the row without its events. If its table has none, its key and its payload are empty.
fn describe(contents: &Contents, row: &ChangedRow, subject: &str, now: Option<&Row>) -> Result<RestoredRow> {
    let table = row.table;
    let is_live = |row: &&Row| !table.guards.is_soft_deleted(row);
    let earlier = row.stored.as_ref();
    let both = earlier.zip(now);
    let has_changed_existence = earlier.filter(is_live).is_some() != now.filter(is_live).is_some();
    let has_changed_tenant = both.is_some_and(|(earlier, now)| table.tenant_in(earlier) != table.tenant_in(now));
    let payload = |row_now: Option<&Row>| {
        let is_new = has_changed_existence || has_changed_tenant;
        let payload = table.events.as_ref().map(|_| build_payload(table, contents, row, row_now, is_new));
        Result::<_>::Ok(payload.transpose()?.and_then(|it| it.into_text()).unwrap_or_default())
    };
    let shown = table.events.iter().filter_map(|rule| rule.fixed_fields(crate::event::Op::Insert)).flatten();
    // A column that one set changed and a later one changed back is wrong in the events between the two.
    let is_restored = |column: usize| {
        both.is_some_and(|(earlier, now)| {
            contents.deltas_of(row).any(|delta| delta.changed.contains(&column))
                || !image::same_value(table, column, &earlier[column], &now[column])
        })
    };
    let first = contents.first(row);
    Ok(RestoredRow {
        table: table.aggregate.clone(),
        subject: subject.to_owned(),
        first_entry: first.id,
        set: first.set,
        events: Vec::new(),
        key: payload(None)?,
        payload: now.filter(is_live).map(|now| payload(Some(now))).transpose()?,
        tenant: now.or(earlier).and_then(|row| table.tenant_in(row)),
        fields: shown.filter(|field| is_restored(field.column)).map(|field| field.name.clone()).collect(),
        has_changed_existence,
        has_changed_tenant,
        has_later_changes: row.has_later_changes,
    })
}
