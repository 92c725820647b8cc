//! Spreads a conflict to the related rows of the set, so that rows which belong together are not restored apart.

use std::collections::HashMap;

use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use super::rows::{ChangedRow, Contents, RowState, UnlocatedRow};
use crate::api::write::conflict::{Conflict, Reason};
use crate::api::write::image::Image;
use crate::event::Op;
use crate::model::{ForeignKeyId, Model};

/// A foreign key, and the values in its columns.
type Reference = (ForeignKeyId, Vec<String>);

/// Removes the differences that a collation or a type might ignore. Removing too many only spreads a conflict further.
fn normalize(text: &str) -> String {
    let text = if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text };
    text.trim_end_matches(' ').nfd().filter(|it| !is_combining_mark(*it)).flat_map(char::to_lowercase).collect()
}

fn reference(image: &Image, foreign_key: ForeignKeyId, columns: &[usize]) -> Option<Reference> {
    let values = columns.iter().map(|&column| image[column].as_ref()?.as_text().map(|text| normalize(&text)));
    Some((foreign_key, values.collect::<Option<_>>()?))
}

/// Returns the foreign key values by which any image of the row references a parent.
fn as_child(model: &Model, contents: &Contents, row: &ChangedRow) -> Vec<Reference> {
    let of_key =
        |&id: &_| contents.images_of(row).filter_map(move |it| reference(it, id, &model.foreign_keys[id].columns));
    row.table.parents.iter().flat_map(of_key).collect()
}

/// Returns the foreign key values by which children could reference any image of the row.
fn as_parent(model: &Model, contents: &Contents, row: &ChangedRow) -> Vec<Reference> {
    let of_key =
        |&id: &_| contents.images_of(row).filter_map(move |it| reference(it, id, &model.foreign_keys[id].referenced));
    row.table.children.iter().flat_map(of_key).collect()
}

fn is_deleted(contents: &Contents, row: &ChangedRow) -> bool {
    contents.first(row).before.is_some() && contents.last(row).after.is_none()
}

/// How a conflicting row keeps other rows from being restored.
#[derive(PartialEq, Eq, Hash)]
pub enum Dependency {
    /// Its children, such as the lines of an order that is not restored.
    Child(Reference),
    /// Its deleted parent, if the row was deleted too and has an insert trigger: a total in the parent may include it.
    DeletedParent(Reference),
    /// For the same reason, the rows that the set's triggers changed, if the row's table has any trigger.
    ChangedByTrigger,
    /// Every row, since there is no way to tell which are related to an unlocated one.
    Any,
}

impl Dependency {
    pub fn conflict(&self) -> Conflict {
        let message = match self {
            Self::Child(_) => "its parent conflicts, and it stays with its parent",
            Self::DeletedParent(_) | Self::ChangedByTrigger => "a trigger may tie it to a row that conflicts",
            Self::Any => "another row of the set cannot be found since a change of the schema",
        };
        Conflict::new(Reason::RelatedRow, message)
    }
}

/// Returns the dependencies by which a conflict of this row spreads.
pub fn dependencies_from(model: &Model, contents: &Contents, row: &ChangedRow) -> Vec<Dependency> {
    let mut dependencies = Vec::from_iter(as_parent(model, contents, row).into_iter().map(Dependency::Child));
    if is_deleted(contents, row) && row.table.has_trigger(Op::Insert) {
        dependencies.extend(as_child(model, contents, row).into_iter().map(Dependency::DeletedParent));
    }
    dependencies.extend((!row.table.triggered_by.is_empty()).then_some(Dependency::ChangedByTrigger));
    dependencies
}

/// Returns the dependencies by which a conflict reaches this row.
pub fn dependencies_to(model: &Model, contents: &Contents, row: &ChangedRow) -> Vec<Dependency> {
    let mut dependencies = Vec::from_iter(as_child(model, contents, row).into_iter().map(Dependency::Child));
    if is_deleted(contents, row) {
        dependencies.extend(as_parent(model, contents, row).into_iter().map(Dependency::DeletedParent));
    }
    let is_changed_by_trigger =
        contents.first(row).before.is_some() && contents.deltas_of(row).any(|it| it.cause.may_be_trigger());
    dependencies.extend(is_changed_by_trigger.then_some(Dependency::ChangedByTrigger));
    dependencies.push(Dependency::Any);
    dependencies
}

pub fn dependencies_from_unlocated(contents: &Contents) -> Option<Dependency> {
    contents.unlocated.iter().any(UnlocatedRow::may_have_related_rows).then_some(Dependency::Any)
}

/// Marks as conflicting the intact rows that are tied to a conflicting row, directly or indirectly.
pub fn spread_conflicts(model: &Model, contents: &mut Contents) {
    let conflicting = contents.rows.iter().filter(|row| row.conflict().is_some());
    let mut queue = Vec::from_iter(conflicting.flat_map(|row| dependencies_from(model, contents, row)));
    queue.extend(dependencies_from_unlocated(contents));
    if queue.is_empty() {
        return;
    }
    let mut tied = HashMap::<_, Vec<_>>::new();
    for (index, row) in contents.rows.iter().enumerate().filter(|(_, row)| row.is_intact()) {
        for dependency in dependencies_to(model, contents, row) {
            tied.entry(dependency).or_default().push(index);
        }
    }
    while let Some(dependency) = queue.pop() {
        for index in tied.remove(&dependency).unwrap_or_default() {
            if contents.rows[index].is_intact() {
                contents.rows[index].state = RowState::Conflicting(dependency.conflict());
                queue.extend(dependencies_from(model, contents, &contents.rows[index]));
            }
        }
    }
}
