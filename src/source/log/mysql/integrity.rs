//! Detects a corrupt binlog, by verifying each event's checksum and that compressed transactions unpack in full.
//!
//! Nothing else does: by default the server sends events unchecked, and the driver verifies no checksums and silently
//! returns no events for a compressed transaction that it cannot unpack.

use mysql_async::binlog::BinlogChecksumAlg;
use mysql_async::binlog::events::{Event, TransactionPayloadEvent};

use super::dump::kind;
use crate::error::{Error, Result};

#[derive(Default)]
pub struct Integrity {
    /// The bytes of events that are still expected from the current compressed transaction.
    unread: u64,
}

fn damaged(what: &str) -> Error {
    Error::internal(format!("the binlog is damaged: {what}"))
}

impl Integrity {
    /// Must be called with every event in order, and with `None` at the end of the dump.
    pub fn check(&mut self, event: Option<&Event>) -> Result<()> {
        let not_unpacked = || damaged("a compressed transaction cannot be unpacked");
        let Some(event) = event else { return if self.unread > 0 { Err(not_unpacked()) } else { Ok(()) } };
        let header = event.header();
        let kind = header.event_type_raw();
        // Events within a compressed transaction have no checksums of their own.
        if self.unread > 0 {
            let unread = self.unread.checked_sub(header.event_size().into());
            self.unread = unread.filter(|_| !comes_between_transactions(kind)).ok_or_else(not_unpacked)?;
            return Ok(());
        }
        // The server modifies or synthesizes some of the events between transactions, so those are not checked.
        if !comes_between_transactions(kind) && !has_right_checksum(event) {
            return Err(damaged(&format!("the event that ends at offset {} fails its checksum", header.log_pos())));
        }
        if kind == kind::COMPRESSED_TRANSACTION {
            let payload = event.read_event::<TransactionPayloadEvent>().map_err(|_| not_unpacked())?;
            // A payload that is not actually compressed states only its payload size.
            self.unread = Some(payload.uncompressed_size()).filter(|size| *size > 0).unwrap_or(payload.payload_size());
            if self.unread == 0 {
                return Err(not_unpacked());
            }
        }
        Ok(())
    }
}

fn comes_between_transactions(kind: u8) -> bool {
    use kind::*;
    [ROTATE, FORMAT, GTID, ANONYMOUS_GTID, TAGGED_GTID, PREVIOUS_GTIDS, MARIADB_GTID, GTID_LIST].contains(&kind)
        || HEARTBEATS.contains(&kind)
}

fn has_right_checksum(event: &Event) -> bool {
    let computed = || event.calc_checksum(BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32);
    event.checksum().is_none_or(|stored| u32::from_le_bytes(stored) == computed())
}

#[cfg(test)]
mod tests {
    use mysql_async::binlog::BinlogVersion;
    use mysql_async::binlog::events::{BinlogEventFooter, FormatDescriptionEvent};

    use super::*;

    /// Builds an event as the driver would return it, after applying `damage` to its bytes.
    fn event(kind: u8, data: &[u8], damage: impl FnOnce(&mut [u8])) -> Event {
        let size = (19 + data.len() as u32 + 4).to_le_bytes();
        let mut bytes = [&[0; 4][..], &[kind], &[0; 4], &size, &[0; 6], data].concat();
        let mut checksum = flate2::Crc::new();
        checksum.update(&bytes);
        bytes.extend(checksum.sum().to_le_bytes());
        damage(&mut bytes);
        let footer = BinlogEventFooter::new(BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32);
        Event::read(&FormatDescriptionEvent::new(BinlogVersion::Version4).with_footer(footer), &bytes[..]).unwrap()
    }

    fn passes(events: &[&Event]) -> bool {
        let mut integrity = Integrity::default();
        events.iter().copied().map(Some).chain([None]).all(|event| integrity.check(event).is_ok())
    }

    #[test]
    fn a_compressed_transaction_must_give_all_of_its_events() {
        // Three bytes of zstd, which stand for two events of 31 bytes.
        let header = [2, 1, 0, 3, 1, 62, 1, 1, 3, 0, 7, 7, 7];
        let compressed = event(kind::COMPRESSED_TRANSACTION, &header, |_| {});
        let [inner, next] = [kind::XID, kind::GTID].map(|kind| event(kind, &[0; 8], |_| {}));
        assert!(passes(&[&compressed, &inner, &inner, &next]));
        assert!(!passes(&[&compressed]) && !passes(&[&compressed, &inner]));
        assert!(!passes(&[&compressed, &next, &next]));
        assert!(!passes(&[&event(kind::COMPRESSED_TRANSACTION, &header[3..], |_| {}), &inner, &inner]));
        assert!(!passes(&[&event(kind::COMPRESSED_TRANSACTION, &header, |bytes| bytes[30] ^= 1), &inner, &inner]));
    }
}
