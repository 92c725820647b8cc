//! Reads a change set's entries from the journal, and parses their deltas.

use std::collections::{HashMap, HashSet};

use super::LogUndo;
use crate::api::caller::Context;
use crate::api::write::conflict::Conflict;
use crate::api::write::image::Cause;
use crate::error::{Error, Result};
use crate::event::{Event, LogDelta, Op};
use crate::model::{Model, TableId};
use crate::store::{Bitmap, Member};
use crate::undo::parser::{Parsed, Parser, StoredDelta};
use crate::undo::rows::{Contents, RowState, UnlocatedRow};
use crate::undo::sets::{self, ChangeSet};

/// Reads the entries of some sets in the order of the log, one block of the journal at a time.
pub struct EntryReader<'a> {
    log: &'a LogUndo,
    /// The ranges of ids that are still to be read, the last one first.
    ranges: Vec<(i64, i64)>,
    /// By set, how many of its deltas are still to come.
    missing: HashMap<i64, i64>,
    checks_reversals: bool,
}

impl<'a> EntryReader<'a> {
    pub fn new(log: &'a LogUndo, sets: &[&ChangeSet]) -> Self {
        let stored = || sets.iter().filter_map(|set| set.log.as_deref());
        let mut ranges =
            Vec::from_iter(stored().map(|set| (set.first_event, set.last_event)).filter(|(first, last)| first <= last));
        ranges.sort_unstable_by(|a, b| b.cmp(a));
        let whole =
            |set: &crate::store::LogSet| if set.details.refusal.is_none() { set.row_count().cast_signed() } else { 0 };
        let missing = stored().map(|set| (set.id, whole(set))).collect();
        Self { log, ranges, missing, checks_reversals: sets.iter().any(|set| set.state != sets::HELD) }
    }

    /// Returns the next entries, each with whether an earlier undo has reversed it. Fails at the end if any is missing.
    pub async fn next(&mut self) -> Result<Option<Vec<(Event, bool)>>> {
        let mut block = Vec::new();
        if let Some(&(first, _)) = self.ranges.last() {
            block = self.log.stores.journal.read_kept(first).await?;
        }
        let Some(end) = block.last().map(|event| event.id + 1) else {
            let Some((set, _)) = self.missing.iter().find(|(_, missing)| **missing > 0) else { return Ok(None) };
            return Err(Error::constraint(format!("the journal no longer has all of the changes of change set {set}")));
        };
        let mut reach = 0;
        while let Some((_, last)) = self.ranges.pop_if(|(first, _)| *first < end) {
            reach = reach.max(last);
        }
        self.ranges.extend((reach >= end).then_some((end, reach)));

        block.retain(|event| {
            let is_original =
                event.compensates.is_none() && event.logged.as_ref().is_some_and(|it| it.copy_of.is_none());
            let missing = event.change_set.filter(|_| is_original).and_then(|set| self.missing.get_mut(&set));
            missing.map(|missing| *missing -= i64::from(event.delta().is_some())).is_some() && event.subject.is_some()
        });
        let ids = Vec::from_iter(block.iter().filter(|_| self.checks_reversals).map(|event| Member::event(event.id)));
        let reversed = self.log.stores.sets.bitmap_words(Bitmap::Reversed, &ids, i64::MIN..=i64::MAX).await?;
        let with_flag = |event: Event| {
            let is_reversed = reversed.contains(Bitmap::Reversed, Member::event(event.id));
            (event, is_reversed)
        };
        Ok(Some(block.into_iter().map(with_flag).collect()))
    }
}

pub fn op_of(delta: &LogDelta) -> Op {
    match (delta.before.is_empty(), delta.after.is_empty()) {
        (true, _) => Op::Insert,
        (false, false) => Op::Update,
        (false, true) => Op::Delete,
    }
}

pub struct EntryParser<'a> {
    model: &'a Model,
    /// By schema revision.
    parsers: HashMap<i64, Parser<'a>>,
    external_sets: HashSet<i64>,
    /// The tables whose updates may have come from a trigger, as a total does from one on its items.
    parents_of_triggers: HashSet<TableId>,
}

impl<'a> EntryParser<'a> {
    pub fn new(model: &'a Model, sets: &[&ChangeSet]) -> Self {
        let triggered =
            sets.iter().flat_map(|set| set.existing_tables(model)).filter(|table| !table.triggered_by.is_empty());
        let fks = triggered.flat_map(|table| &table.parents).map(|&id| &model.foreign_keys[id]);
        Self {
            model,
            parsers: HashMap::new(),
            external_sets: sets.iter().filter(|set| set.is_external()).map(|set| set.id).collect(),
            parents_of_triggers: fks.filter(|fk| fk.parent != fk.child).map(|fk| fk.parent).collect(),
        }
    }

    /// Returns a conflict if the delta's row cannot be identified.
    pub fn parse(&mut self, (id, set): (i64, i64), table: &str, delta: &LogDelta) -> Result<Parsed<'a>, Conflict> {
        let [before, after] = [&*delta.before, &*delta.after].map(|image| Some(image).filter(|it| !it.is_empty()));
        let stored = StoredDelta { id, set, table, op: op_of(delta).as_str(), key: None, before, after };
        let parser = self.parsers.entry(delta.revision);
        parser.or_insert_with(|| Parser::new(self.model, Some(delta.revision))).parse(&stored)
    }

    /// Adds an entry's delta. Returns the index of its row, or else the row that cannot be located.
    pub fn add(
        &mut self,
        contents: &mut Contents<'a>,
        (id, set): (i64, i64),
        table: &str,
        delta: &LogDelta,
    ) -> Result<usize, UnlocatedRow<'a>> {
        let mut parsed = self.parse((id, set), table, delta).map_err(|conflict| UnlocatedRow {
            set,
            name: table.to_owned(),
            then: self.model.resolve_table(table, Some(delta.revision)),
            conflict,
        })?;
        parsed.delta.is_external = self.external_sets.contains(&set);
        if parsed.delta.op == Op::Update && self.parents_of_triggers.contains(&parsed.table.id) {
            parsed.delta.cause = Cause::PossiblyTrigger;
        }
        Ok(contents.add(parsed))
    }
}

impl LogUndo {
    /// Loads the set's first deltas. Fails if they are larger than an answer may be.
    pub(in crate::undo) async fn load<'a>(
        &self,
        context: Context<'a>,
        set: &ChangeSet,
        max_deltas: usize,
    ) -> Result<Contents<'a>> {
        set.check_tables_are_known(context.model)?;
        let mut reader = EntryReader::new(self, &[set]);
        let mut parser = EntryParser::new(context.model, &[set]);
        let mut contents = Contents::from_log(false);
        let (mut count, mut bytes) = (0, 0);
        while let Some(entries) = reader.next().await? {
            for (entry, is_reversed) in &entries {
                let Some(delta) = entry.delta() else { continue };
                match parser.add(&mut contents, (entry.id, set.id), &entry.aggregate, delta) {
                    Ok(index) if *is_reversed => contents.rows[index].state = RowState::Reversed,
                    Ok(_) => {}
                    Err(row) => contents.unlocated.push(row),
                }
                (count, bytes) = (count + 1, bytes + delta.before.len() + delta.after.len());
                if count >= max_deltas {
                    return Ok(contents);
                }
                if bytes > context.limits.response_size {
                    let limit = bytesize::ByteSize::b(context.limits.response_size as u64);
                    return Err(Error::too_large("response-size", limit, "ask for the set without its deltas"));
                }
            }
        }
        Ok(contents)
    }
}
