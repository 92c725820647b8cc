//! Keeps stored values out of the errors that callers and the log get.

/// The plain words with which a database's message begins. A value follows a quote of any language or a
/// colon, or is a number. It need not be the caller's: a generated column can fail on a hidden one.
pub fn before_values(message: &str) -> &str {
    let is_plain = |it: char| it.is_alphabetic() || " ,_-".contains(it);
    message.split(|it| !is_plain(it)).next().unwrap_or_default().trim_end_matches([' ', ',', '-'])
}
