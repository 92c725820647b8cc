//! Dates and times as ISO 8601 text.

use jiff::Timestamp;
use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::temporal::{DateTimePrinter, Pieces};
use jiff::tz::Offset;

use super::Kind;

/// In microseconds.
pub const DAY: i128 = 86_400_000_000;
/// The calendar repeats after 400 years, which carries it past the years that `jiff` has.
const CYCLE: i128 = 146_097 * DAY;
const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);

pub const ZERO_DATE: &str = "0000-00-00";

/// Whether `text` is unambiguous ISO 8601 for the kind, or something that a database writes
/// beyond it: `infinity`, a year past 9999 or before the era, the time `24:00:00`, the zero date.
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
    // ISO 8601 has compact and local spellings too, which SQLite would store as they are.
    let is_extended = rest.get(8..9).is_none_or(|separator| separator == ":") && !rest.contains(',');
    // The database judges the leap days of such years.
    let year = if is_bc || year.len() > 4 { "2000" } else { year };
    Pieces::parse(&format!("{year}-{rest}")).is_ok_and(|pieces| {
        is_extended
            && pieces.time_zone_annotation().is_none()
            && pieces.offset().is_some() == (*kind == Kind::TimestampTz)
            && (*kind != Kind::Date || pieces.time().is_none())
    })
}

/// The moment in UTC; a text without an offset is taken to be in UTC already.
pub fn to_utc(text: &str) -> Option<DateTime> {
    let pieces = Pieces::parse(text).ok()?;
    let local = pieces.date().to_datetime(pieces.time().unwrap_or(Time::midnight()));
    let offset = pieces.to_numeric_offset().unwrap_or(Offset::UTC);
    local.checked_sub(offset.duration_since(Offset::UTC)).ok()
}

/// Of `[±]H[:MM[:SS[.F]]]`, with any number of hours.
pub fn micros_of_clock(text: &str) -> Option<i128> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let mut micros = i128::from(format!("{fraction:0<6.6}").parse::<u32>().ok()?);
    let mut units = [3_600_000_000, 60_000_000, 1_000_000].into_iter();
    for part in whole.trim_start_matches('-').split(':') {
        micros += i128::from(part.parse::<u64>().ok()?) * units.next()?;
    }
    Some(if text.starts_with('-') { -micros } else { micros })
}

/// Since 1970, of a date or a timestamp with or without an offset, in any year that PostgreSQL has.
pub fn micros(text: &str) -> Option<i128> {
    let (text, is_bc) = text.strip_suffix(" BC").map_or((text, false), |text| (text, true));
    let (date, time) = text.split_once(['T', ' ']).unwrap_or((text, "0"));
    let (clock, offset) = time.find(['+', '-']).map_or((time.trim_end_matches('Z'), "0"), |sign| time.split_at(sign));
    let (year, rest) = date.split_once('-')?;
    let year = i128::from(year.parse::<u32>().ok()?);
    let (month, day) = rest.split_once('-')?;
    let year = if is_bc { 1 - year } else { year };
    let date = Date::new(year.rem_euclid(400) as i16, month.parse().ok()?, day.parse().ok()?).ok()?;
    let midnight = date.duration_since(EPOCH.date()).as_micros() + year.div_euclid(400) * CYCLE;
    Some(midnight + micros_of_clock(clock)? - micros_of_clock(offset)?)
}

/// The moment as events show it.
pub fn utc_text(micros: i128) -> String {
    if (0..20 * CYCLE).contains(&micros)
        && let Ok(moment) = Timestamp::from_microsecond(micros as i64)
    {
        return DateTimePrinter::new().timestamp_to_string(&moment);
    }
    let within = EPOCH.saturating_add(jiff::SignedDuration::from_micros(micros.rem_euclid(CYCLE) as i64));
    let year = i128::from(within.year()) + 400 * micros.div_euclid(CYCLE);
    let (year, era) = if year > 0 { (year, "") } else { (1 - year, " BC") };
    format!("{year:04}{}Z{era}", &within.to_string()[4..])
}

pub(super) fn same(a: &str, b: &str, kind: &Kind) -> bool {
    match kind {
        Kind::Timestamp | Kind::TimestampTz => to_utc(a).is_some_and(|a| Some(a) == to_utc(b)),
        Kind::Time => a.parse::<Time>().is_ok_and(|a| b.parse().ok() == Some(a)),
        _ => false,
    }
}
