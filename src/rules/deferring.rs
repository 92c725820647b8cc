//! The values of the keys for change sets.

use std::time::Duration;

use super::keys::Reader;

pub enum Deferring {
    Enabled,
    Window(Duration),
    Stack,
    Conflicts(OnConflict),
    Hold(Hold),
    ApproverRole(String),
    SelfApprove(bool),
}

/// What an undo does with the other rows when some conflict.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnConflict {
    /// They go back.
    Skip,
    /// Nothing changes.
    Refuse,
}

impl OnConflict {
    pub const NAMED: [(&str, Self); 2] = [("skip", Self::Skip), ("refuse", Self::Refuse)];

    /// In any letter case, as GraphQL's enum is in capitals.
    pub fn named(word: &str) -> Option<Self> {
        Self::NAMED.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(word)).map(|(_, choice)| choice)
    }
}

/// From the mildest to the strictest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    None,
    Window,
    UntilApproved,
}

const LONGEST_WINDOW: Duration = Duration::from_hours(100 * 365 * 24);

impl Reader<'_> {
    pub(super) fn window(&mut self) -> Option<Duration> {
        let text = self.string()?.value.to_lowercase();
        let (digits, unit) = text.split_at(text.find(|it: char| !it.is_ascii_digit()).unwrap_or(text.len()));
        let seconds = match unit.trim_start() {
            "d" => 86_400,
            "h" => 3600,
            "min" => 60,
            "s" => 1,
            "m" => return self.refuse("`m` could mean minutes or months: write `min`, or a number of days"),
            _ => 0,
        };
        let window = Duration::from_secs(digits.parse::<u64>().map_or(0, |count| count.saturating_mul(seconds)));
        if window.is_zero() || window > LONGEST_WINDOW {
            return self.refuse("write a positive whole number and `d`, `h`, `min` or `s`, up to 36500d");
        }
        Some(window)
    }
}
