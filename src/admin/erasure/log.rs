//! Searches and rewrites what a log capture stores: the journal, the retry store, undos' restored rows, and the
//! cascade indexes.

use std::collections::BTreeSet;

use super::images::{Image, delta_images};
use super::layouts::Origin;
use super::matching::{ErasedRecord, Match, event_images};
use super::rows::ErasedRows;
use super::{Eraser, StoreCounts, StoreKind};
use crate::error::Result;
use crate::event::Event;
use crate::source::log::{IndexedValues, LogCapture};
use crate::store::RestoredRow;

/// The records that still have values.
#[derive(Default)]
pub struct FoundInLog {
    /// Each event's id, with the last id of its block if it is in the journal. An event may be in both stores.
    pub events: Vec<(i64, Option<i64>)>,
    /// The last ids of the blocks in which only deltas may have values.
    blocks_with_deltas: Vec<i64>,
    restored_blocks: Vec<i64>,
    pub indexed: IndexedValues,
    /// The tables with events that lack their present key.
    pub keyless: BTreeSet<String>,
    /// The tables that are gone, and still have events.
    pub dropped: BTreeSet<String>,
}

/// The first is the row's key.
fn restored_images(row: &RestoredRow) -> Vec<Image<'_>> {
    let originals = row.events.iter().flat_map(|it| [Some(&it.original.payload), it.original.previous.as_ref()]);
    let all = [Some(&row.key), row.payload.as_ref()].into_iter().chain(originals);
    all.flatten().map(|text| Image::Payload(text, None)).collect()
}

fn erase_restored_row(rows: &ErasedRows, row: &mut RestoredRow) {
    let found = rows.identify(Origin::new(&row.table, None), &restored_images(row)).erased();
    let Some(ErasedRecord { layout, .. }) = found else { return };
    let erase = |payload: &mut String| *payload = layout.erase(Image::Payload(payload, None), None);
    row.payload.iter_mut().for_each(erase);
    row.fields.clear();
    for event in &mut row.events {
        erase(&mut event.original.payload);
        event.original.previous = None;
    }
}

/// Returns whether the event has values of an erased row, and whether its delta has.
fn inspect(rows: &mut ErasedRows, event: &Event, found: &mut FoundInLog) -> Result<[bool; 2]> {
    let all_images = event_images(event);
    // A relayed payload's fields are not its row's columns.
    let images = if event.relayed.is_none() { &all_images[..] } else { &[] };
    rows.follow(Origin::of_event(event), images)?;
    let record = match rows.identify_event_by(event, &all_images) {
        Match::Erased(record) => record,
        Match::Other => return Ok([false; 2]),
        Match::Keyless => {
            found.keyless.insert(event.aggregate.to_string());
            return Ok([false; 2]);
        }
    };
    let has_values = [record.layout.event_has_values(event), record.layout.has_values(&delta_images(event))];
    if has_values.contains(&true) {
        rows.note_erased(&record, images);
    }
    Ok(has_values)
}

impl Eraser<'_> {
    /// The log's tables are searched even if no rule reads the log any more.
    fn log(&self) -> Option<&LogCapture> {
        self.sources.any_log.as_deref().filter(|log| log.has_system_tables)
    }

    /// The journal comes first: its events can be parked and then pruned, but never move the other way.
    pub(super) async fn search_log(&self, rows: &mut ErasedRows<'_>, counts: &mut StoreCounts) -> Result<FoundInLog> {
        let mut found = FoundInLog::default();
        let Some(log) = self.log() else { return Ok(found) };
        let stores = &log.stores.rewrites;
        let present = rows.present_table_names();
        let all_names = self.sources.settings.model.schema_history.table_names();
        let dropped = BTreeSet::from_iter(all_names.filter(|name| !present.contains(name)));

        // A busy capture could add blocks faster than they are read, so the search ends at a fixed id. Its second stretch
        // finds the copies of held events that were released, and then pruned, during the first.
        let newest_id = || log.table.stores.admin.newest_id();
        let mut after = i64::MIN;
        for _ in 0..2 {
            let end = newest_id().await?;
            while after < end
                && let events @ [.., last] = &stores.block_after(after).await?[..]
            {
                after = last.id;
                for event in events {
                    let [in_event, in_delta] = inspect(rows, event, &mut found)?;
                    found.dropped.extend(dropped.get(&*event.aggregate).map(|&name| name.to_owned()));
                    found.events.extend(in_event.then_some((event.id, Some(after))));
                    found.blocks_with_deltas.extend(in_delta.then_some(after));
                    counts.add(StoreKind::Journal, in_event.into());
                    counts.add(StoreKind::ChangeSets, in_delta.into());
                }
            }
        }

        for name in dropped {
            found.dropped.extend(stores.parked_after(name, i64::MIN).await?.first().map(|_| name.to_owned()));
        }
        let end = newest_id().await?;
        for table in rows.table_names() {
            let mut after = i64::MIN;
            while after < end
                && let events @ [.., last] = &stores.parked_after(&table, after).await?[..]
            {
                after = last.id;
                for event in events {
                    let [in_event, _] = inspect(rows, event, &mut found)?;
                    found.events.extend(in_event.then_some((event.id, None)));
                    counts.add(StoreKind::RetryStore, in_event.into());
                }
            }
        }

        let mut after = i64::MIN;
        while let Some((block, restored)) = stores.restored_rows_after(after).await? {
            after = block;
            for row in &restored {
                let (origin, images) = (Origin::new(&row.table, None), restored_images(row));
                rows.follow(origin, &images)?;
                let erased = rows.identify(origin, &images).erased();
                if let Some(record) = erased.filter(|it| it.layout.has_values(&images[1..])) {
                    rows.note_erased(&record, &images);
                    found.restored_blocks.push(block);
                    counts.add(StoreKind::ChangeSets, 1);
                }
            }
        }
        found.restored_blocks.dedup();

        found.indexed = self.find_indexed_values(log, rows, false).await?;
        counts.add(StoreKind::CascadeIndexes, found.indexed.entries);
        Ok(found)
    }

    async fn find_indexed_values(
        &self,
        log: &LogCapture,
        rows: &ErasedRows<'_>,
        should_erase: bool,
    ) -> Result<IndexedValues> {
        let is_erased =
            |table: &str, row: &str| rows.identify(Origin::present(table), &[Image::Row(row)]).erased().is_some();
        log.find_indexed_values(&self.sources.settings, &rows.table_names(), should_erase, is_erased).await
    }

    /// Rewrites the events wherever they are now, and these further blocks of the journal.
    pub(super) async fn rewrite_log_events(
        &self,
        rows: &ErasedRows<'_>,
        events: &[(i64, Option<i64>)],
        blocks: &[i64],
    ) -> Result<()> {
        let Some(log) = self.log() else { return Ok(()) };
        let erase = &|event: &mut Event| {
            if let Match::Erased(record) = rows.identify_event(event) {
                record.layout.erase_event(event, &self.sources.settings);
            }
        };
        let blocks = events.iter().filter_map(|(_, block)| *block).chain(blocks.iter().copied());
        for block in BTreeSet::from_iter(blocks) {
            log.stores.rewrites.rewrite_block(block, erase).await?;
        }
        log.stores.rewrites.rewrite_parked(&Vec::from_iter(events.iter().map(|(id, _)| *id)), erase).await
    }

    pub(super) async fn rewrite_log(&self, rows: &ErasedRows<'_>, found: &FoundInLog) -> Result<()> {
        let Some(log) = self.log() else { return Ok(()) };
        self.rewrite_log_events(rows, &found.events, &found.blocks_with_deltas).await?;
        for &block in &found.restored_blocks {
            log.stores.rewrites.rewrite_restored_rows(block, &|row| erase_restored_row(rows, row)).await?;
        }
        if found.indexed.entries > 0 {
            self.find_indexed_values(log, rows, true).await?;
        }
        Ok(())
    }
}
