//! Keeps column values out of the error messages that reach API callers and the log.

/// Returns the leading words of a database's message, up to the first digit, colon, quote (of any language) or other
/// symbol that may start a value. That value may not be the caller's: a generated column can fail on a hidden column.
pub fn before_values(message: &str) -> &str {
    let is_plain = |it: char| it.is_alphabetic() || " ,_-".contains(it);
    message.split(|it| !is_plain(it)).next().unwrap_or_default().trim_end_matches([' ', ',', '-'])
}
