//! An event's old values, as filters see them and as a sink with `previous = true` gets them.

use std::borrow::Cow;

use super::Event;
use super::supersession::RowChange;
use crate::value::json::{self, ObjectWriter, write_list, write_string};

impl Event {
    /// Returns the row before and after the change, or `None` if the event does not describe a row.
    fn row_images(&self) -> Option<[Option<&str>; 2]> {
        Some(match self.row_change()? {
            RowChange::Insert => [None, Some(&self.payload)],
            RowChange::Update => [self.previous.as_deref(), Some(&self.payload)],
            RowChange::Delete => [Some(self.previous.as_ref().unwrap_or(&self.payload)), None],
        })
    }

    pub fn old_row(&self) -> Option<&str> {
        self.row_images()?[0]
    }

    /// Returns the fields whose values differ. All do if the row is new or gone, or if its old values are unknown.
    pub fn changed_fields(&self) -> Vec<Cow<'_, str>> {
        let [before, after] = self.row_images().unwrap_or_default().map(|row| json::members(row?).ok());
        let Some(after) = after else { return before.into_iter().flatten().map(|(name, _)| name).collect() };
        let before = foldhash::HashMap::from_iter(before.into_iter().flatten().map(|(name, raw)| (name, raw.get())));
        after.into_iter().filter(|(name, raw)| before.get(name) != Some(&raw.get())).map(|(name, _)| name).collect()
    }

    /// Writes `{"before": …, "after": …, "changed": […]}`, or the payload if the event does not describe a row.
    pub(super) fn write_with_previous(&self, out: &mut String) {
        let Some([before, after]) = self.row_images() else { return out.push_str(&self.payload) };
        let mut object = ObjectWriter::open(out);
        object.const_member("before").push_str(before.unwrap_or("null"));
        object.const_member("after").push_str(after.unwrap_or("null"));
        write_list(object.const_member("changed"), self.changed_fields(), |out, name| write_string(out, &name));
        object.close();
    }
}
