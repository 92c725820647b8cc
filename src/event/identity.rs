//! The ids and sequence values by which a consumer deduplicates and orders events.

use std::fmt;

use percent_encoding::utf8_percent_encode;

use super::format::URI_SEGMENT_ESCAPES;
use super::{Event, LogDetails, Position, RelayDetails, stable_hash};

impl Event {
    /// Returns the id that consumers see. It is the same on every delivery of the event.
    pub fn public_id(&self) -> impl fmt::Display {
        fmt::from_fn(|f| match (&self.relayed, &self.logged) {
            (Some(relayed), _) => f.write_str(&relayed.id),
            (
                None,
                Some(LogDetails { position: Position { lsn, ordinal }, is_snapshot, commit_micros, cascaded, .. }),
            ) => {
                write_hex(f, "", lsn.0, 16)?;
                write_hex(f, if *is_snapshot { "-R" } else { "-" }, *ordinal, 8)?;
                commit_micros.map_or(Ok(()), |micros| write_hex(f, "-", micros.cast_unsigned(), 1))?;
                let row = cascaded.map(|it| it.row.wrapping_add(it.number.into()));
                row.map_or(Ok(()), |row| write_hex(f, "-", row.cast_unsigned(), 1))
            }
            (None, None) => write!(f, "{}", self.id),
        })
    }

    /// Returns the CloudEvents `sequence`. It increases for each key when compared as a string, and needs no escaping.
    pub fn sequence(&self) -> impl fmt::Display {
        fmt::from_fn(|f| match (&self.logged, &self.relayed) {
            (Some(LogDetails { epoch, position, sorts_after, cascaded, .. }), _) => {
                let Position { lsn, ordinal } = sorts_after.unwrap_or(*position);
                write_hex(f, "", *epoch, 8)?;
                write_hex(f, "-", lsn.0, 16)?;
                write_hex(f, "-", ordinal, 16)?;
                let suffix = sorts_after.map(|_| position.ordinal).or(cascaded.map(|it| it.number.into()));
                suffix.map_or(Ok(()), |suffix| write_hex(f, "-", suffix, 16))
            }
            // The application's numbers may be negative. Flipping the sign bit makes those sort first.
            (None, Some(relayed)) => write!(f, "{:016X}-{:016X}", relayed.epoch, self.id ^ i64::MIN),
            (None, None) => write!(f, "{:016X}", self.id.max(0)),
        })
    }

    /// Returns a deduplication id that is unique across deployments and captures, and is safe to put in a header.
    pub fn message_id(&self) -> String {
        let id = match &self.relayed {
            Some(relayed) => self.relayed_message_id(relayed),
            None => self.public_id().to_string(),
        };
        match &self.origin {
            Some(name) => format!("{name}:{id}"),
            None => id,
        }
    }

    /// A database that is rewound (by a restore or failover) reissues the application's ids, so a hash of the event is
    /// appended. The hash covers only what this sink receives, because a redacted value could be guessed from it.
    fn relayed_message_id(&self, relayed: &RelayDetails) -> String {
        let [table, id] = [&*self.aggregate, &relayed.id].map(|it| utf8_percent_encode(it, URI_SEGMENT_ESCAPES));
        let Some(salt) = relayed.salt.filter(|_| !is_uuid(&relayed.id)) else { return format!("{table}:{id}") };
        let salt = salt.to_string();
        let parts = [&*salt, &relayed.key, &self.event_type, self.tenant.as_deref().unwrap_or_default(), &self.payload];
        let headers = relayed.headers.iter().map(|(_, value)| &**value);
        format!("{table}:{id}:{:016x}", stable_hash(parts.into_iter().chain(headers)))
    }
}

/// Writes `prefix`, then `number` as `{:0width$X}` would. The standard formatter pads too slowly for this hot path.
fn write_hex(f: &mut fmt::Formatter, prefix: &str, number: u64, width: usize) -> fmt::Result {
    debug_assert!((1..=16).contains(&width));
    let digits: [u8; 16] = std::array::from_fn(|at| b"0123456789ABCDEF"[(number >> (60 - 4 * at)) as usize & 15]);
    let skipped_zeros = (number.leading_zeros() as usize / 4).min(16 - width);
    f.write_str(prefix)?;
    f.write_str(str::from_utf8(&digits[skipped_zeros..]).map_err(|_| fmt::Error)?)
}

fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && text.bytes().all(|it| it == b'-' || it.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn relayed(id: &str, payload: &str) -> Event {
        let relayed = RelayDetails { id: id.into(), salt: Some(0), ..RelayDetails::default() };
        Event { aggregate: "t".into(), payload: payload.into(), relayed: Some(relayed.into()), ..Event::default() }
    }

    #[test]
    fn hex_is_as_the_standard_library_writes_it() {
        for (number, width) in [(0, 1), (0, 16), (0xAB, 8), (1 << 32, 8), (u64::MAX, 1)] {
            assert_eq!(fmt::from_fn(|f| write_hex(f, "-", number, width)).to_string(), format!("-{number:0width$X}"));
        }
    }

    #[test]
    fn a_relayed_id_that_can_repeat_is_followed_by_a_hash() {
        assert_ne!(relayed("1", "{}").message_id(), relayed("1", "[]").message_id());
        let uuid = "00112233-4455-6677-8899-aabbccddeeff";
        assert_eq!(relayed(uuid, "{}").message_id(), format!("t:{uuid}"));
    }

    #[test]
    fn a_relayed_sequence_sorts_by_epoch_and_then_by_number() {
        let sequence = |(epoch, id)| {
            let relayed = Some(RelayDetails { epoch, ..RelayDetails::default() }.into());
            Event { id, relayed, ..Event::default() }.sequence().to_string()
        };
        assert!([(0, -2), (0, -1), (0, 9), (0, 16), (0, i64::MAX), (1, 1)].map(sequence).is_sorted_by(|a, b| a < b));
    }
}
