//! Validates, parses and formats dates and times as ISO 8601 text.

use jiff::Timestamp;
use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::temporal::{DateTimePrinter, Pieces};
use jiff::tz::Offset;

use super::Kind;

pub const DAY_MICROS: i128 = 86_400_000_000;
/// The Gregorian calendar repeats every 400 years. Shifting by whole cycles handles years outside `jiff`'s range.
const CYCLE_MICROS: i128 = 146_097 * DAY_MICROS;
const UNIX_EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);

pub const ZERO_DATE: &str = "0000-00-00";

/// Returns whether `text` is unambiguous ISO 8601 for `kind`, or one of the extensions that databases produce:
/// `infinity`, a year after 9999 or BC, the time `24:00:00`, or MySQL's zero date.
pub fn is_valid(text: &str, kind: &Kind) -> bool {
    if *kind == Kind::Time {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_digit() || b":.".contains(&byte));
        return text == "24:00:00" || is_plain && text.contains(':') && text.parse::<Time>().is_ok();
    }
    let zero_time = match kind {
        Kind::Date => "",
        Kind::Timestamp => "T00:00:00",
        _ => "T00:00:00Z",
    };
    if matches!(text, "infinity" | "-infinity") || text.strip_prefix(ZERO_DATE) == Some(zero_time) {
        return true;
    }
    let (text, is_bc) = text.strip_suffix(" BC").map_or((text, false), |text| (text, true));
    let Some((year, rest)) = text.split_once('-') else { return false };
    if !(4..=7).contains(&year.len()) || !year.bytes().all(|byte| byte.is_ascii_digit()) {
        return false;
    }
    // Reject ISO 8601's compact format and decimal comma, which SQLite would store without normalizing them.
    let is_extended = rest.get(8..9).is_none_or(|separator| separator == ":") && !rest.contains(',');
    // For a BC year or one after 9999, substitute a leap year and let the database validate February 29.
    let year = if is_bc || year.len() > 4 { "2000" } else { year };
    Pieces::parse(&format!("{year}-{rest}")).is_ok_and(|pieces| {
        is_extended
            && pieces.time_zone_annotation().is_none()
            && pieces.offset().is_some() == (*kind == Kind::TimestampTz)
            && (*kind != Kind::Date || pieces.time().is_none())
    })
}

/// Parses a timestamp and converts it to UTC. A text without an offset is assumed to be in UTC already.
pub fn to_utc(text: &str) -> Option<DateTime> {
    let pieces = Pieces::parse(text).ok()?;
    let local = pieces.date().to_datetime(pieces.time().unwrap_or(Time::midnight()));
    let offset = pieces.to_numeric_offset().unwrap_or(Offset::UTC);
    local.checked_sub(offset.duration_since(Offset::UTC)).ok()
}

/// Parses `[±]H[:MM[:SS[.F]]]`, with any number of hours, into microseconds.
pub fn time_micros(text: &str) -> Option<i128> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let mut micros = i128::from(format!("{fraction:0<6.6}").parse::<u32>().ok()?);
    let mut units = [3_600_000_000, 60_000_000, 1_000_000].into_iter();
    for part in whole.trim_start_matches('-').split(':') {
        micros += i128::from(part.parse::<u64>().ok()?) * units.next()?;
    }
    Some(if text.starts_with('-') { -micros } else { micros })
}

/// Parses a date or a timestamp (offset optional, any year that PostgreSQL supports) into microseconds since 1970.
pub fn unix_micros(text: &str) -> Option<i128> {
    let (text, is_bc) = text.strip_suffix(" BC").map_or((text, false), |text| (text, true));
    let (date, time) = text.split_once(['T', ' ']).unwrap_or((text, "0"));
    let (clock, offset) = time.find(['+', '-']).map_or((time.trim_end_matches('Z'), "0"), |sign| time.split_at(sign));
    let (year, rest) = date.split_once('-')?;
    let year = i128::from(year.parse::<u32>().ok()?);
    let (month, day) = rest.split_once('-')?;
    let year = if is_bc { 1 - year } else { year };
    let date = Date::new(year.rem_euclid(400) as i16, month.parse().ok()?, day.parse().ok()?).ok()?;
    let midnight = date.duration_since(UNIX_EPOCH.date()).as_micros() + year.div_euclid(400) * CYCLE_MICROS;
    Some(midnight + time_micros(clock)? - time_micros(offset)?)
}

/// Formats microseconds since 1970 as the UTC timestamp that events show.
pub fn format_utc(micros: i128) -> String {
    if (0..20 * CYCLE_MICROS).contains(&micros)
        && let Ok(timestamp) = Timestamp::from_microsecond(micros as i64)
    {
        return DateTimePrinter::new().timestamp_to_string(&timestamp);
    }
    let in_cycle = UNIX_EPOCH.saturating_add(jiff::SignedDuration::from_micros(micros.rem_euclid(CYCLE_MICROS) as i64));
    let year = i128::from(in_cycle.year()) + 400 * micros.div_euclid(CYCLE_MICROS);
    let (year, era) = if year > 0 { (year, "") } else { (1 - year, " BC") };
    format!("{year:04}{}Z{era}", &in_cycle.to_string()[4..])
}

pub(super) fn same(a: &str, b: &str, kind: &Kind) -> bool {
    match kind {
        Kind::Timestamp | Kind::TimestampTz => to_utc(a).is_some_and(|a| Some(a) == to_utc(b)),
        Kind::Time => a.parse::<Time>().is_ok_and(|a| b.parse().ok() == Some(a)),
        _ => false,
    }
}
