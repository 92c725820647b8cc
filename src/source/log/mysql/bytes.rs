//! Reads the fields of an event. Each function gives `None` if the event ends too soon.

#[derive(Clone, Copy)]
pub struct Bytes<'a>(pub &'a [u8]);

impl<'a> Bytes<'a> {
    pub fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn little(&mut self, length: usize) -> Option<u64> {
        Some(self.take(length)?.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    pub fn big(&mut self, length: usize) -> Option<u64> {
        Some(self.take(length)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    pub fn signed(&mut self, length: usize) -> Option<i64> {
        let unused = 64 - 8 * length.clamp(1, 8) as u32;
        Some((self.little(length)? << unused).cast_signed() >> unused)
    }

    /// A number of one, three, four or nine bytes.
    pub fn packed(&mut self) -> Option<usize> {
        let number = match self.byte()? {
            252 => self.little(2)?,
            253 => self.little(3)?,
            254 => self.little(8)?,
            small => small.into(),
        };
        number.try_into().ok()
    }

    /// As many bytes as a number of `width` bytes ahead of them says.
    pub fn counted(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.little(width)?;
        self.take(length.try_into().ok()?)
    }

    pub fn packed_bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.packed()?;
        self.take(length)
    }

    /// The rest, as MariaDB's `log_bin_compress` left it.
    pub fn inflated(mut self) -> Option<Vec<u8>> {
        use std::io::Read;
        let width = self.byte()? & 7;
        let mut plain = Vec::new();
        let length = self.big(width.into())?;
        flate2::read::ZlibDecoder::new(self.0).take(length).read_to_end(&mut plain).ok().map(|_| plain)
    }
}

pub fn has_bit(bitmap: &[u8], place: usize) -> bool {
    bitmap.get(place / 8).is_some_and(|byte| byte >> (place % 8) & 1 == 1)
}
