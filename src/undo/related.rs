//! Keeps together the rows of a set that would make no sense apart, when one of them conflicts.

use std::collections::HashMap;

use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use super::rows::{Changed, Contents, RowState, Unlocated};
use crate::api::write::conflict::{Conflict, Reason};
use crate::api::write::image::{Cause, Image};
use crate::event::Op;
use crate::model::{ForeignKeyId, Model};

/// A foreign key, and the values in its columns.
type Pointer = (ForeignKeyId, Vec<String>);

/// Ignores all that a collation or a type may. Where it does not, that only keeps a few more rows together.
fn folded(text: &str) -> String {
    let text = if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text };
    text.trim_end_matches(' ').nfd().filter(|it| !is_combining_mark(*it)).flat_map(char::to_lowercase).collect()
}

fn pointer(image: &Image, link: ForeignKeyId, columns: &[usize]) -> Option<Pointer> {
    let values = columns.iter().map(|&column| image[column].as_ref()?.as_text().map(|text| folded(&text)));
    Some((link, values.collect::<Option<_>>()?))
}

/// The values by which the row has pointed at parents.
fn as_child(model: &Model, contents: &Contents, row: &Changed) -> Vec<Pointer> {
    let of_link = |&link: &ForeignKeyId| {
        contents.images_of(row).filter_map(move |it| pointer(it, link, &model.links[link].columns))
    };
    row.table.parents.iter().flat_map(of_link).collect()
}

/// The values by which children could point at the row.
fn as_parent(model: &Model, contents: &Contents, row: &Changed) -> Vec<Pointer> {
    let of_link = |&link: &ForeignKeyId| {
        contents.images_of(row).filter_map(move |it| pointer(it, link, &model.links[link].referenced))
    };
    row.table.children.iter().flat_map(of_link).collect()
}

fn is_deleted(contents: &Contents, row: &Changed) -> bool {
    contents.first(row).before.is_some() && contents.last(row).after.is_none()
}

/// Marks as conflicting the intact rows that depend on a conflicting one:
///
/// - its children, such as the lines of an order that stays;
/// - its deleted parent, if it has an insert trigger, since the parent's image may hold a total that counts it;
/// - for the same reason, the rows that the set's triggers changed, if it has triggers at all.
pub fn spread_conflicts(model: &Model, contents: &mut Contents) {
    let mut open = Vec::from_iter((0..contents.rows.len()).filter(|&place| contents.rows[place].conflict().is_some()));
    // It cannot be told how the other rows are related to one that was not found.
    if contents.unlocated.iter().any(Unlocated::may_have_related_rows) {
        let all = Vec::from_iter(0..contents.rows.len());
        return mark(contents, &all, "another row of the set cannot be found since a change of the schema", &mut open);
    }
    if open.is_empty() {
        return;
    }
    let (mut children, mut deleted_parents) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
    let mut changed_by_triggers = Vec::new();
    for (place, row) in contents.rows.iter().enumerate().filter(|(_, row)| row.is_intact()) {
        for pointer in as_child(model, contents, row) {
            children.entry(pointer).or_default().push(place);
        }
        if is_deleted(contents, row) {
            for pointer in as_parent(model, contents, row) {
                deleted_parents.entry(pointer).or_default().push(place);
            }
        }
        if contents.first(row).before.is_some() && contents.deltas_of(row).any(|delta| delta.cause == Cause::Trigger) {
            changed_by_triggers.push(place);
        }
    }
    while let Some(place) = open.pop() {
        let row = &contents.rows[place];
        let take = |rows: &mut HashMap<Pointer, Vec<usize>>, pointers: Vec<Pointer>| {
            Vec::from_iter(pointers.iter().filter_map(|pointer| rows.remove(pointer)).flatten())
        };
        let below = take(&mut children, as_parent(model, contents, row));
        let mut counting = Vec::new();
        if is_deleted(contents, row) && row.table.has_trigger(Op::Insert) {
            counting = take(&mut deleted_parents, as_child(model, contents, row));
        }
        if !row.table.triggered_by.is_empty() {
            counting.append(&mut changed_by_triggers);
        }
        mark(contents, &below, "its parent conflicts, and it stays with its parent", &mut open);
        mark(contents, &counting, "a trigger may tie it to a row that conflicts", &mut open);
    }
}

fn mark(contents: &mut Contents, places: &[usize], message: &str, marked: &mut Vec<usize>) {
    for &place in places {
        if contents.rows[place].is_intact() {
            contents.rows[place].state = RowState::Conflicting(Conflict::new(Reason::RelatedRow, message));
            marked.push(place);
        }
    }
}
