//! Collects the conflicts of all chunks, the later sets that caused them, and the dependencies that spread them.

use std::collections::{HashMap, HashSet};

use super::{Loaded, Run};
use crate::api::caller::Context;
use crate::api::write::conflict::Reason;
use crate::db::{Page, Transaction};
use crate::error::Result;
use crate::event::Op;
use crate::store::{Bitmap, LogSetQuery, Member};
use crate::undo::compare::compare;
use crate::undo::log::work_file::Stage;
use crate::undo::related::{Dependency, dependencies_from, dependencies_from_unlocated};
use crate::undo::revert::Outcome;
use crate::undo::rows::RowState;
use crate::undo::search;
use crate::undo::sets::{self};

/// How many of the latest sets of a conflicting row are candidates for having caused the conflict.
const LATER_SETS: usize = 8;

impl Run<'_> {
    /// Returns the conflicts, and whether they may spread to rows of other chunks that have been restored.
    pub(super) async fn collect_conflicts(&mut self, transaction: &mut dyn Transaction) -> Result<(Outcome, bool)> {
        let Context { model, limits, .. } = self.context;
        let mut outcome = Outcome::default();
        let mut has_new_dependencies = false;
        let mut rank = 0;
        while let Some(mut loaded) = self.next_chunk(Stage::Conflicting, &mut rank, "listing conflicts")? {
            let contents = &mut loaded.contents;
            if outcome.visible.len() < limits.page_rows {
                // The comparison finds the rows as they are now, and whose they are.
                compare(self.context, transaction, self.sets, contents, None).await?;
            }
            for (row, &rank) in contents.rows.iter_mut().zip(&loaded.ranks) {
                row.state = self.file.saved(rank)?.conflict.map_or(RowState::Skipped, RowState::Conflicting);
            }
            if self.is_chunked {
                let dependencies = contents
                    .rows
                    .iter()
                    .flat_map(|row| dependencies_from(model, contents, row))
                    .chain(dependencies_from_unlocated(contents));
                for dependency in dependencies.filter(|dependency| self.may_reach_a_row(dependency)) {
                    has_new_dependencies |= self.file.add_dependency(&dependency)?;
                }
            }
            if outcome.visible.len() < limits.page_rows {
                self.name_later_sets(&mut loaded).await?;
            }
            outcome.add(Outcome::new(self.context, &loaded.contents), limits.page_rows);
        }
        Ok((outcome, has_new_dependencies))
    }

    fn may_reach_a_row(&self, dependency: &Dependency) -> bool {
        let fks = &self.context.model.foreign_keys;
        match dependency {
            Dependency::Child((fk, _)) => self.tables.contains_key(&fks[*fk].child),
            Dependency::DeletedParent((fk, _)) => self.tables.contains_key(&fks[*fk].parent),
            Dependency::ChangedByTrigger => self.tables.len() > 1,
            Dependency::Any => true,
        }
    }

    /// For each row that has changed since, finds the latest set that the caller may see and that can be the cause.
    async fn name_later_sets(&self, Loaded { contents, subjects, .. }: &mut Loaded<'_>) -> Result<()> {
        let has_changed =
            |index: &usize| contents.rows[*index].conflict().is_some_and(|it| it.reason == Reason::Changed);
        let changed = Vec::from_iter((0..contents.rows.len()).filter(has_changed));
        let keys = Vec::from_iter(
            changed.iter().map(|&index| Member::key(contents.rows[index].table.hash_name(), &subjects[index])),
        );
        let own = HashSet::<i64>::from_iter(self.sets.iter().map(|set| set.id));
        // The API picks a set's id before it commits, so a later set can have a slightly lower one.
        let oldest = own.iter().min().map_or(0, |id| id - 60_000_000);
        let index = self.log.stores.sets.bitmap_words(Bitmap::SetKeys, &keys, oldest..=i64::MAX).await?;
        let candidates =
            |key: Member| index.owners(Bitmap::SetKeys, key).rev().filter(|id| !own.contains(id)).take(LATER_SETS);
        let ids = Vec::from_iter(HashSet::<i64>::from_iter(keys.iter().flat_map(|&key| candidates(key))));
        if ids.is_empty() {
            return Ok(());
        }
        let page = Page { limit: ids.len(), offset: 0 };
        let query = LogSetQuery {
            visible: search::log_visibility(self.context, true),
            ids: Some(ids),
            ..LogSetQuery::default()
        };
        let found = self.log.stores.sets.find_sets(&query, page).await?;
        let found: HashMap<_, _> =
            found.iter().filter(|set| set.state != sets::UNDONE).map(|set| (set.id, set)).collect();
        for (index, key) in changed.into_iter().zip(keys) {
            let row = &contents.rows[index];
            let columns = row.conflict().map_or(&[][..], |it| &it.columns);
            let is_cause = |set: &&&crate::store::LogSet| {
                let has_column = |name: &String| columns.iter().any(|&at| row.table.columns[at].name == *name);
                let explains = |it: &crate::model::TableChanges| {
                    columns.is_empty() || it.count(Op::Insert) > 0 || it.columns.iter().any(has_column)
                };
                set.first_event > contents.first(row).id && set.details.tables.iter().any(explains)
            };
            let later_set = candidates(key).filter_map(|id| found.get(&id)).find(is_cause).map(|set| set.id);
            contents.rows[index].later_set = later_set;
        }
        Ok(())
    }
}
