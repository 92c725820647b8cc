//! Validates, compares and converts JSON numbers as decimal text, so that no precision is lost.

use std::borrow::Cow;

/// Databases expand an exponent into digits, so a large exponent would turn a few bytes of input into many.
pub const MAX_EXPONENT: u64 = 1000;

/// A JSON number as sign × digits × 10^exponent. `digits` has no leading or trailing zeros.
#[derive(PartialEq)]
struct Normalized {
    is_negative: bool,
    digits: String,
    exponent: i64,
}

fn split_exponent(number: &str) -> Option<(&str, i64)> {
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let exponent: i64 = exponent.parse().ok()?;
    (exponent.unsigned_abs() <= MAX_EXPONENT).then_some((mantissa, exponent))
}

fn normalize(number: &str) -> Option<Normalized> {
    let (mantissa, exponent) = split_exponent(number)?;
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let all_digits = [whole.trim_start_matches('-'), fraction].concat();
    let significant = all_digits.trim_end_matches('0');
    let exponent = exponent + (all_digits.len() - significant.len()) as i64 - fraction.len() as i64;
    let is_zero = significant.is_empty();
    Some(Normalized {
        is_negative: !is_zero && whole.starts_with('-'),
        digits: significant.trim_start_matches('0').to_owned(),
        exponent: if is_zero { 0 } else { exponent },
    })
}

pub fn is_valid(text: &str) -> bool {
    text.starts_with(|first: char| first == '-' || first.is_ascii_digit())
        && text.ends_with(|last: char| last.is_ascii_digit())
        && super::json::is_valid(text)
        && split_exponent(text).is_some()
}

pub fn same(a: &str, b: &str) -> bool {
    a == b || normalize(a).is_some_and(|a| Some(a) == normalize(b))
}

/// Parses an integer. Also accepts `7.0` and `7e3`, which is how some clients write whole numbers.
pub fn to_integer<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.parse().ok().or_else(|| {
        let Normalized { is_negative, digits, exponent } = is_valid(text).then(|| normalize(text))??;
        let sign = if is_negative { "-" } else { "" };
        format!("{sign}0{digits}{}", "0".repeat(exponent.try_into().ok()?)).parse().ok()
    })
}

/// Returns the number in plain decimal notation. An invalid number is returned unchanged.
pub fn without_exponent(number: &str) -> Cow<'_, str> {
    let normalized = number.contains(['e', 'E']).then(|| normalize(number)).flatten();
    let Some(Normalized { is_negative, digits, exponent }) = normalized else { return number.into() };
    let sign = if is_negative { "-" } else { "" };
    let places = exponent.unsigned_abs() as usize;
    if exponent >= 0 {
        return format!("{sign}{digits:0>1}{}", "0".repeat(places)).into();
    }
    let padded = "0".repeat((places + 1).saturating_sub(digits.chars().count())) + &digits;
    let point = padded.floor_char_boundary(padded.len() - places);
    format!("{sign}{}.{}", &padded[..point], &padded[point..]).into()
}
