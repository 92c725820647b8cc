//! Works out one released row from its changes that wait, oldest first, and from its current values. No I/O.

use super::Released;
use crate::api::write::conflict::Reason;
use crate::api::write::image::Image;
use crate::model::Table;
use crate::undo::parser::Parsed;
use crate::value::Row;

#[derive(Clone)]
pub enum Change {
    Insert,
    /// The before-image, and the columns that changed.
    Update(Image, Vec<usize>),
    Delete(Image),
    /// A truncate or a purge of the table, which may have removed the row.
    Removal,
    Erased,
    /// A change without a usable before-image.
    Unknown,
}

impl Change {
    /// `table` is the delta's own table or an ancestor of it.
    pub fn new(table: &Table, Parsed { table: storing, delta, image_conflict, .. }: Parsed) -> Self {
        let Some(mut before) = delta.before else { return Self::Insert };
        let mut changed = delta.changed;
        if let Some(conflict) = image_conflict {
            return if conflict.reason == Reason::Erased { Self::Erased } else { Self::Unknown };
        }
        if storing.id != table.id {
            before = table.column_names().map(|name| before[storing.column_position(name)?].clone()).collect();
            changed = changed.iter().filter_map(|&at| table.column_position(&storing.columns[at].name)).collect();
        }
        if delta.after.is_some() { Self::Update(before, changed) } else { Self::Delete(before) }
    }
}

#[derive(Clone, Default)]
pub struct WaitingRow {
    /// An undo has restored the row. A before-image may then show an undone change, so it counts only for the columns
    /// that its own change wrote.
    is_restored: bool,
    earlier: Earlier,
}

/// The row before the changes that have been added so far.
#[derive(Clone, Default)]
enum Earlier {
    #[default]
    Current,
    /// The row is current if it exists, since it cannot have come back without a further change.
    CurrentUnlessGone,
    /// The image has the columns that are flagged, and the others are current.
    Columns(Image, Vec<bool>),
    Absent,
    Unknown,
}

impl WaitingRow {
    pub fn new(is_restored: bool) -> Self {
        Self { is_restored, earlier: Earlier::Current }
    }

    /// Returns the approximate number of bytes of the values that it keeps.
    pub fn size(&self) -> usize {
        let Earlier::Columns(image, _) = &self.earlier else { return 0 };
        image.iter().flatten().map(|value| value.as_text().map_or(0, |text| text.len())).sum()
    }

    /// Returns whether later changes make no difference.
    pub fn is_decided(&self) -> bool {
        match &self.earlier {
            Earlier::Current | Earlier::CurrentUnlessGone => false,
            Earlier::Columns(_, is_known) => !is_known.contains(&false),
            Earlier::Absent | Earlier::Unknown => true,
        }
    }

    pub fn add(&mut self, change: Change) {
        if self.is_decided() {
            return;
        }
        self.earlier = match (std::mem::take(&mut self.earlier), change) {
            (Earlier::Current | Earlier::CurrentUnlessGone, Change::Removal) => Earlier::CurrentUnlessGone,
            (Earlier::Current, Change::Insert) | (_, Change::Erased) => Earlier::Absent,
            (Earlier::CurrentUnlessGone, _) | (_, Change::Removal | Change::Unknown) => Earlier::Unknown,
            // A move to another tenant is one update with two events, of which the second is an insert.
            (earlier, Change::Insert) => earlier,
            (earlier, Change::Update(before, changed)) if self.is_restored => {
                earlier.with(before, |column| changed.contains(&column))
            }
            (earlier, Change::Update(before, _) | Change::Delete(before)) => earlier.with(before, |_| true),
        };
    }

    /// `current` has the values of `columns`.
    pub fn released(self, current: Option<Row>, columns: &[usize]) -> Released {
        match self.earlier {
            Earlier::Current => current.map_or(Released::Absent, Released::Row),
            Earlier::CurrentUnlessGone => current.map_or(Released::Unknown, Released::Row),
            Earlier::Columns(image, is_known) => {
                let value = |(at, &column): (usize, &usize)| {
                    if is_known[column] { image[column].clone() } else { Some(current.as_ref()?[at].clone()) }
                };
                columns.iter().enumerate().map(value).collect::<Option<_>>().map_or(Released::Unknown, Released::Row)
            }
            Earlier::Absent => Released::Absent,
            Earlier::Unknown => Released::Unknown,
        }
    }
}

impl Earlier {
    /// Takes the columns that `is_written` from the image, unless an earlier change has supplied them. One that the
    /// image lacks stays without a value: the log omits generated columns, whose current values may show the change.
    fn with(self, before: Image, is_written: impl Fn(usize) -> bool) -> Self {
        let (mut image, mut is_known) = match self {
            Self::Columns(image, is_known) => (image, is_known),
            _ => (vec![None; before.len()], vec![false; before.len()]),
        };
        for (column, value) in before.into_iter().enumerate() {
            if !is_known[column] && (is_written(column) || value.is_none()) {
                (image[column], is_known[column]) = (value, true);
            }
        }
        Self::Columns(image, is_known)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::Value;

    fn image(values: [i64; 2]) -> Image {
        values.map(|value| Some(Value::Int(value))).into()
    }

    fn released(is_restored: bool, changes: Vec<Change>, current: Option<[i64; 2]>) -> Released {
        let mut row = WaitingRow::new(is_restored);
        for change in changes {
            row.add(change);
        }
        row.released(current.map(|values| values.map(Value::Int).into()), &[0, 1])
    }

    fn row(values: [i64; 2]) -> Released {
        Released::Row(values.map(Value::Int).into())
    }

    #[test]
    fn a_before_image_never_brings_back_an_undone_value() {
        // The 9 was written before the update that waits, and has been undone since.
        let update = || Change::Update(image([9, 1]), vec![1]);
        assert_eq!(released(false, vec![update()], Some([9, 2])), row([9, 1]));
        assert_eq!(released(true, vec![update()], Some([0, 2])), row([0, 1]));
        assert_eq!(released(true, vec![update(), Change::Delete(image([0, 2]))], None), row([0, 1]));
    }

    #[test]
    fn what_is_not_stored_is_unknown_and_never_current() {
        let lacking = || Change::Update(vec![Some(Value::Int(1)), None], vec![0]);
        for is_restored in [false, true] {
            assert_eq!(released(is_restored, vec![lacking()], Some([2, 4])), Released::Unknown);
        }
        assert_eq!(released(false, vec![Change::Removal], None), Released::Unknown);
        assert_eq!(released(false, vec![Change::Removal], Some([1, 1])), row([1, 1]));
        assert_eq!(released(false, vec![Change::Removal, Change::Insert], Some([1, 1])), Released::Unknown);
        assert_eq!(released(false, vec![Change::Delete(image([1, 2])), Change::Removal], None), row([1, 2]));
        assert_eq!(released(false, vec![Change::Erased], Some([1, 1])), Released::Absent);
    }
}
