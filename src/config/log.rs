//! The `[log]` section of the configuration: settings for capturing the PostgreSQL WAL or the MySQL binlog.

use std::time::Duration;

use secrecy::SecretString;

use super::section::Section;
use crate::problem::{Span, Spanned};

pub const DEFAULT_SLOT: &str = "afterword";
/// PostgreSQL truncates longer identifiers.
const MAX_NAME_BYTES: usize = 63;

pub struct LogConfig {
    pub span: Span,
    pub slot: String,
    pub publication: String,
    /// The replica id under which the MySQL binlog is read. Other databases ignore it.
    pub server_id: Option<u32>,
    /// Whether to take a snapshot of a table's existing rows when its capture begins.
    pub initial_snapshot: bool,
    /// The lag, in bytes of log, above which to warn.
    pub warn_lag: u64,
    /// How long delivered events are kept for replays.
    pub retain: Option<Duration>,
    pub url: Option<Spanned<SecretString>>,
    pub state_url: Option<Spanned<SecretString>>,
}

pub fn read(section: &mut Section) -> LogConfig {
    let parse_slot = |text: &str| {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        (is_plain && text.len() <= MAX_NAME_BYTES).then(|| text.to_lowercase())
    };
    let parse_publication =
        |text: &str| (text.len() <= MAX_NAME_BYTES && !text.contains(char::is_control)).then(|| text.to_owned());
    let parse_size = |text: &str| text.parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64());
    let server_id = section.count("server-id", 1..=u32::MAX as usize).map(|id| id as u32);
    let slot = section.parsed("slot", "up to 63 letters, digits and underscores", parse_slot);
    let publication = section.parsed("publication", "a name of up to 63 bytes", parse_publication);
    LogConfig {
        server_id,
        span: section.span,
        slot: slot.unwrap_or(DEFAULT_SLOT.into()),
        publication: publication.unwrap_or("afterword".into()),
        initial_snapshot: section.keyword("snapshot", &[("initial", true), ("never", false)]).unwrap_or(true),
        warn_lag: section.parsed("warn-lag", "a size, such as \"1GB\"", parse_size).unwrap_or(1_000_000_000),
        retain: section.duration("retain"),
        url: section.secret("url"),
        state_url: section.secret("state-url"),
    }
}
