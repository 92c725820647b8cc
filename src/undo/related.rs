//! Spreads a conflict to the related rows of the set, so that rows which belong together are not restored apart.

use std::collections::HashMap;

use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use super::rows::{ChangedRow, Contents, RowState, UnlocatedRow};
use crate::api::write::conflict::{Conflict, Reason};
use crate::api::write::image::{Cause, Image};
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

/// Marks as conflicting the intact rows that depend on a conflicting row:
///
/// - its children, such as the lines of an order that is not restored;
/// - its deleted parent, if the row was deleted too and has an insert trigger: a total in the parent may include it;
/// - for the same reason, the rows that the set's triggers changed, if the row's table has any trigger.
pub fn spread_conflicts(model: &Model, contents: &mut Contents) {
    let mut queue = Vec::from_iter((0..contents.rows.len()).filter(|&index| contents.rows[index].conflict().is_some()));
    // There is no way to tell which rows are related to an unlocated row, so all of them conflict.
    if contents.unlocated.iter().any(UnlocatedRow::may_have_related_rows) {
        let all = Vec::from_iter(0..contents.rows.len());
        return mark(contents, &all, "another row of the set cannot be found since a change of the schema", &mut queue);
    }
    if queue.is_empty() {
        return;
    }
    let (mut children, mut deleted_parents) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
    let mut changed_by_triggers = Vec::new();
    for (index, row) in contents.rows.iter().enumerate().filter(|(_, row)| row.is_intact()) {
        for reference in as_child(model, contents, row) {
            children.entry(reference).or_default().push(index);
        }
        if is_deleted(contents, row) {
            for reference in as_parent(model, contents, row) {
                deleted_parents.entry(reference).or_default().push(index);
            }
        }
        if contents.first(row).before.is_some() && contents.deltas_of(row).any(|delta| delta.cause == Cause::Trigger) {
            changed_by_triggers.push(index);
        }
    }
    while let Some(index) = queue.pop() {
        let row = &contents.rows[index];
        let remove_all = |rows: &mut HashMap<Reference, Vec<usize>>, references: Vec<Reference>| {
            Vec::from_iter(references.iter().filter_map(|reference| rows.remove(reference)).flatten())
        };
        let its_children = remove_all(&mut children, as_parent(model, contents, row));
        let mut totals = Vec::new();
        if is_deleted(contents, row) && row.table.has_trigger(Op::Insert) {
            totals = remove_all(&mut deleted_parents, as_child(model, contents, row));
        }
        if !row.table.triggered_by.is_empty() {
            totals.append(&mut changed_by_triggers);
        }
        mark(contents, &its_children, "its parent conflicts, and it stays with its parent", &mut queue);
        mark(contents, &totals, "a trigger may tie it to a row that conflicts", &mut queue);
    }
}

fn mark(contents: &mut Contents, indexes: &[usize], message: &str, marked: &mut Vec<usize>) {
    for &index in indexes {
        if contents.rows[index].is_intact() {
            contents.rows[index].state = RowState::Conflicting(Conflict::new(Reason::RelatedRow, message));
            marked.push(index);
        }
    }
}
