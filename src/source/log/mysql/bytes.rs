//! A cursor that reads the integers and strings of a binlog event. Each method returns `None` if the bytes run out.

#[derive(Clone, Copy)]
pub struct Bytes<'a>(pub &'a [u8]);

impl<'a> Bytes<'a> {
    pub fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn uint_le(&mut self, length: usize) -> Option<u64> {
        Some(self.take(length)?.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    pub fn uint_be(&mut self, length: usize) -> Option<u64> {
        Some(self.take(length)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    pub fn int_le(&mut self, length: usize) -> Option<i64> {
        let unused = 64 - 8 * length.clamp(1, 8) as u32;
        Some((self.uint_le(length)? << unused).cast_signed() >> unused)
    }

    /// Reads a length-encoded integer, which takes one, three, four or nine bytes.
    pub fn packed_int(&mut self) -> Option<usize> {
        let number = match self.byte()? {
            252 => self.uint_le(2)?,
            253 => self.uint_le(3)?,
            254 => self.uint_le(8)?,
            small => small.into(),
        };
        number.try_into().ok()
    }

    /// Reads a byte string that is prefixed with its length, as an integer of `width` bytes.
    pub fn prefixed(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.uint_le(width)?;
        self.take(length.try_into().ok()?)
    }

    pub fn packed_bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.packed_int()?;
        self.take(length)
    }

    /// Decompresses the remaining bytes, which MariaDB's `log_bin_compress` has compressed.
    pub fn decompress(mut self) -> Option<Vec<u8>> {
        use std::io::Read;
        let width = self.byte()? & 7;
        let mut plain = Vec::new();
        let length = self.uint_be(width.into())?;
        flate2::read::ZlibDecoder::new(self.0).take(length).read_to_end(&mut plain).ok().map(|_| plain)
    }
}

pub fn has_bit(bitmap: &[u8], index: usize) -> bool {
    bitmap.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
}
