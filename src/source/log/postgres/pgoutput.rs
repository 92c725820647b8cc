//! Parses the messages of `pgoutput` (protocol version 1), PostgreSQL's built-in logical replication plugin, and the
//! rows of query results. Also converts the text in both from the database's encoding to UTF-8. Does no I/O.

use std::borrow::Cow;

use crate::db::postgres::CONTEXT_PREFIX;
use crate::db::postgres::encoding::Encoding;
use crate::db::postgres::values::EPOCH_MICROS;
use crate::event::{Lsn, Op};

#[derive(Debug)]
pub struct Malformed;

/// One message of the stream. `micros` is the commit time and `sent_at` the send time, both by the server's clock.
/// `Other` is a Type or an Origin message, or a logical message that is not a transaction's context.
pub enum Decoded<'a> {
    Keepalive(Lsn),
    Begin { commit: Lsn, micros: i64, txid: u32, sent_at: i64 },
    Commit { end: Lsn },
    Relation(RawRelation),
    Change { written_at: Lsn, relation: u32, op: Op, old: Option<Fields<'a>>, new: Option<Fields<'a>> },
    Truncate { written_at: Lsn, relations: Vec<u32> },
    Context(&'a [u8]),
    Other,
}

pub struct RawRelation {
    pub id: u32,
    pub schema: String,
    pub name: String,
    /// The replica identity, encoded as in `pg_class.relreplident`.
    pub identity: u8,
    pub columns: Vec<RawColumn>,
}

pub struct RawColumn {
    pub is_in_identity: bool,
    pub name: String,
    pub type_id: u32,
    pub modifier: i32,
}

#[derive(Clone, Copy)]
pub enum Cell<'a> {
    Null,
    /// A TOAST value that the update did not change, and that the log therefore omits.
    Unchanged,
    Text(&'a [u8]),
}

impl<'a> Cell<'a> {
    pub fn text(self) -> Option<Cow<'a, str>> {
        match self {
            Self::Text(bytes) => Some(String::from_utf8_lossy(bytes)),
            _ => None,
        }
    }
}

/// A cursor over the unread bytes of a message.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    fn bytes(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..count).ok_or(Malformed)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        self.bytes(N)?.try_into().map_err(|_| Malformed)
    }

    fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    fn lsn(&mut self) -> Result<Lsn, Malformed> {
        self.array().map(u64::from_be_bytes).map(Lsn)
    }

    /// Reads a timestamp, and returns it in microseconds since 1970.
    fn timestamp(&mut self) -> Result<i64, Malformed> {
        Ok(i64::from_be_bytes(self.array()?).saturating_add(EPOCH_MICROS))
    }

    fn string(&mut self) -> Result<String, Malformed> {
        let length = self.0.iter().position(|byte| *byte == 0).ok_or(Malformed)?;
        Ok(String::from_utf8_lossy(&self.bytes(length + 1)?[..length]).into())
    }

    fn text(&mut self) -> Result<Cell<'a>, Malformed> {
        match self.u32()? {
            u32::MAX => Ok(Cell::Null),
            length => self.bytes(length as usize).map(Cell::Text),
        }
    }

    fn tagged_cell(&mut self) -> Result<Cell<'a>, Malformed> {
        match self.u8()? {
            b'n' => Ok(Cell::Null),
            b'u' => Ok(Cell::Unchanged),
            b't' => self.text(),
            _ => Err(Malformed),
        }
    }

    fn cells(
        mut self,
        cell: impl Fn(&mut Self) -> Result<Cell<'a>, Malformed>,
    ) -> impl Iterator<Item = Result<Cell<'a>, Malformed>> {
        // If the cell count is missing, the iterator yields a single error.
        let count = self.u16().ok();
        (0..count.unwrap_or(1)).map(move |_| count.ok_or(Malformed).and_then(|_| cell(&mut self)))
    }

    /// Returns the cells of a query's DataRow message.
    pub fn row(self) -> impl Iterator<Item = Result<Cell<'a>, Malformed>> {
        self.cells(Self::text)
    }

    /// Returns the cells of a row in the log (TupleData).
    pub fn tuple(self) -> impl Iterator<Item = Result<Cell<'a>, Malformed>> {
        self.cells(Self::tagged_cell)
    }

    /// If the next tuple has one of these tags, validates it, moves past it and returns a cursor at its start.
    fn optional_tuple(&mut self, tags: &[u8]) -> Result<Option<Self>, Malformed> {
        if !self.0.first().is_some_and(|tag| tags.contains(tag)) {
            return Ok(None);
        }
        self.u8()?;
        let tuple = *self;
        (0..self.u16()?).try_for_each(|_| self.tagged_cell().map(drop)).map(|()| Some(tuple))
    }

    fn relation(&mut self) -> Result<RawRelation, Malformed> {
        let id = self.u32()?;
        let schema = self.string()?;
        let name = self.string()?;
        let identity = self.u8()?;
        let count = self.u16()?;
        let column = |_| {
            let is_in_identity = self.u8()? & 1 == 1;
            let name = self.string()?;
            Ok(RawColumn { is_in_identity, name, type_id: self.u32()?, modifier: self.u32()?.cast_signed() })
        };
        Ok(RawRelation { id, schema, name, identity, columns: (0..count).map(column).collect::<Result<_, _>>()? })
    }
}

/// Parses the body of a CopyData message.
pub fn decode(body: &[u8]) -> Result<Decoded<'_>, Malformed> {
    let mut fields = Fields(body);
    let written_at = match (fields.u8()?, fields.lsn()?) {
        (b'k', end) => return Ok(Decoded::Keepalive(end)),
        (b'w', start) => start,
        _ => return Err(Malformed),
    };
    let _end_of_log = fields.lsn()?;
    let sent_at = fields.timestamp()?;
    let op = match fields.u8()? {
        b'I' => Op::Insert,
        b'U' => Op::Update,
        b'D' => Op::Delete,
        b'B' => {
            let commit = fields.lsn()?;
            let micros = fields.timestamp()?;
            return Ok(Decoded::Begin { commit, micros, txid: fields.u32()?, sent_at });
        }
        b'C' => return fields.bytes(9).and_then(|_| fields.lsn()).map(|end| Decoded::Commit { end }),
        b'R' => return fields.relation().map(Decoded::Relation),
        b'T' => {
            let count = fields.u32()?;
            let _options = fields.u8()?;
            let relations = (0..count).map(|_| fields.u32()).collect::<Result<_, _>>()?;
            return Ok(Decoded::Truncate { written_at, relations });
        }
        b'M' => {
            let is_transactional = fields.u8()? & 1 == 1;
            fields.lsn()?;
            let is_context = fields.string()? == CONTEXT_PREFIX && is_transactional;
            return Ok(match fields.text()? {
                Cell::Text(content) if is_context => Decoded::Context(content),
                _ => Decoded::Other,
            });
        }
        b'Y' | b'O' => return Ok(Decoded::Other),
        _ => return Err(Malformed),
    };
    let relation = fields.u32()?;
    let old = fields.optional_tuple(b"KO")?;
    let new = fields.optional_tuple(b"N")?;
    match (op, old, new) {
        (Op::Insert, None, Some(_)) | (Op::Update, _, Some(_)) | (Op::Delete, Some(_), None) => {
            Ok(Decoded::Change { written_at, relation, op, old, new })
        }
        _ => Err(Malformed),
    }
}

/// Copies a message while converting its strings to UTF-8.
struct Converter<'a> {
    fields: Fields<'a>,
    encoding: &'a Encoding,
    out: Vec<u8>,
}

impl<'a> Converter<'a> {
    fn new(body: &'a [u8], encoding: &'a Encoding) -> Self {
        Self { fields: Fields(body), encoding, out: Vec::with_capacity(body.len()) }
    }

    fn copy<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        self.fields.array().inspect(|bytes| self.out.extend(bytes))
    }

    fn name(&mut self) -> Result<(), Malformed> {
        let length = self.fields.0.iter().position(|byte| *byte == 0).ok_or(Malformed)?;
        self.out.extend(self.encoding.decode(self.fields.bytes(length + 1)?).as_bytes());
        Ok(())
    }

    fn text(&mut self) -> Result<(), Malformed> {
        if let Cell::Text(stored) = self.fields.text()? {
            let text = self.encoding.decode(stored);
            self.out.extend(u32::try_from(text.len()).map_err(|_| Malformed)?.to_be_bytes());
            self.out.extend(text.as_bytes());
        } else {
            self.out.extend(u32::MAX.to_be_bytes());
        }
        Ok(())
    }
}

/// Converts a DataRow message from the database's encoding to UTF-8.
pub fn row_in_utf8(body: &[u8], encoding: &Encoding) -> Result<Vec<u8>, Malformed> {
    let mut row = Converter::new(body, encoding);
    for _ in 0..u16::from_be_bytes(row.copy()?) {
        row.text()?;
    }
    Ok(row.out)
}

/// Converts the body of a CopyData message to UTF-8, ready for `decode`.
pub fn message_in_utf8(body: &[u8], encoding: &Encoding) -> Result<Vec<u8>, Malformed> {
    let mut message = Converter::new(body, encoding);
    match message.copy::<26>() {
        Ok([b'w', .., b'R']) => {
            message.copy::<4>()?;
            message.name()?;
            message.name()?;
            let [_identity, count @ ..] = message.copy::<3>()?;
            for _ in 0..u16::from_be_bytes(count) {
                message.copy::<1>()?;
                message.name()?;
                message.copy::<8>()?;
            }
        }
        Ok([b'w', .., b'I' | b'U' | b'D']) => {
            message.copy::<4>()?;
            while !message.fields.0.is_empty() {
                let [_tag, count @ ..] = message.copy::<3>()?;
                for _ in 0..u16::from_be_bytes(count) {
                    if message.copy()? == *b"t" {
                        message.text()?;
                    }
                }
            }
        }
        Ok([b'w', .., b'M']) => {
            message.copy::<9>()?;
            message.name()?;
            message.text()?;
        }
        _ => return Ok(body.to_vec()),
    }
    Ok(message.out)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn data(message: &[u8]) -> Vec<u8> {
        [&b"w"[..], &[0; 24], message].concat()
    }

    fn samples() -> Vec<Vec<u8>> {
        let tuple = b"\0\x03t\0\0\0\x0242nu";
        vec![
            data(&[&b"B"[..], &[1; 20]].concat()),
            data(&[&b"C"[..], &[1; 17]].concat()),
            data(b"R\0\0\0\x07public\0orders\0d\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff"),
            data(&[&b"I\0\0\0\x07N"[..], tuple].concat()),
            data(&[&b"U\0\0\0\x07K"[..], tuple, b"N", tuple].concat()),
            data(&[&b"D\0\0\0\x07O"[..], tuple].concat()),
            data(b"T\0\0\0\x02\0\0\0\0\x07\0\0\0\x08"),
        ]
    }

    #[test]
    fn a_message_that_is_cut_short_is_refused() {
        for sample in samples() {
            assert!(decode(&sample).is_ok());
            assert_eq!(message_in_utf8(&sample, &Encoding::Unchecked).unwrap(), sample);
            assert!((0..sample.len()).all(|length| decode(&sample[..length]).is_err()), "{sample:?}");
        }
    }

    #[test]
    fn any_bytes_give_a_message_with_readable_rows_or_a_refusal() {
        let mut random = fastrand::Rng::with_seed(1);
        let samples = samples();
        let mut accepted = 0;
        for _ in 0..200_000 {
            let mut bytes = random.choice(&samples).unwrap().clone();
            for _ in 0..random.u8(1..6) {
                let at = random.usize(..bytes.len());
                let byte = [0, 255, random.u8(..)][random.usize(..3)];
                match random.u8(..3) {
                    0 => bytes.insert(at, byte),
                    1 => _ = bytes.remove(at),
                    _ => bytes[at] = byte,
                }
            }
            if let Ok(Decoded::Change { old, new, .. }) = decode(&bytes) {
                assert!(old.into_iter().chain(new).flat_map(Fields::tuple).all(|cell| cell.is_ok()));
                accepted += 1;
            }
            assert!(Fields(&bytes[1..]).row().take_while(Result::is_ok).count() <= bytes.len());
        }
        assert!(accepted > 1000);
    }
}
