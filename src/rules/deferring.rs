//! The settings for change sets: undo windows, held events and review.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::keys::Reader;

pub enum UndoSetting {
    Enabled,
    Window(Duration),
    Stack,
    Conflicts(OnConflict),
    Compare(UndoCompare),
    UndoRole(String),
    Hold(HoldRule),
    HoldOver(usize),
    ApproverRole(String),
    SelfApprove(bool),
}

/// What an undo does with the remaining rows when some rows conflict.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnConflict {
    /// The rows without a conflict are reverted.
    Skip,
    /// No row is reverted.
    Refuse,
}

impl OnConflict {
    pub const NAMED: [(&str, Self); 2] = [("skip", Self::Skip), ("refuse", Self::Refuse)];

    /// Returns the choice with this name. Ignores case, because the GraphQL enum is in upper case.
    pub fn named(word: &str) -> Option<Self> {
        Self::NAMED.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(word)).map(|(_, choice)| choice)
    }
}

/// Which later changes of a row keep an update from being undone.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum UndoCompare {
    /// Only changes of the columns that the update changed.
    Columns,
    Row,
}

/// How long a change set's events are held. Ordered from least to most strict.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum HoldRule {
    #[default]
    None,
    Window,
    UntilApproved,
}

const MAX_WINDOW: Duration = Duration::from_hours(100 * 365 * 24);

impl Reader<'_> {
    pub(super) fn window(&mut self) -> Option<Duration> {
        let text = self.string()?.value.to_lowercase();
        let (digits, unit) = text.split_at(text.find(|it: char| !it.is_ascii_digit()).unwrap_or(text.len()));
        let unit_seconds = match unit.trim_start() {
            "d" => 86_400,
            "h" => 3600,
            "min" => 60,
            "s" => 1,
            "m" => return self.reject("`m` could mean minutes or months: write `min`, or a number of days"),
            _ => 0,
        };
        let window = Duration::from_secs(digits.parse::<u64>().map_or(0, |count| count.saturating_mul(unit_seconds)));
        if window.is_zero() || window > MAX_WINDOW {
            return self.reject("write a positive whole number and `d`, `h`, `min` or `s`, up to 36500d");
        }
        Some(window)
    }
}
