//! Decodes a binlog row event (WRITE_ROWS, UPDATE_ROWS or DELETE_ROWS) into the old and new values of each row.

use super::bytes::{Bytes, has_bit};
use super::cells::Format;
use crate::event::Op;
use crate::source::log::protocol::Image;

/// The flag of an event that was written under `foreign_key_checks = 0`.
const NO_FOREIGN_KEY_CHECKS: u8 = 2;

pub fn checks_foreign_keys(event: &[u8]) -> bool {
    event.get(6).is_none_or(|flags| flags & NO_FOREIGN_KEY_CHECKS == 0)
}

/// Calls `each` with every row's operation, old image and new image. Returns `None` if the event is malformed.
pub fn read(
    kind: u8,
    mut event: Bytes,
    formats: &[(Format, bool)],
    mut each: impl FnMut(Op, Option<Image>, Option<Image>),
) -> Option<()> {
    // Event types come in runs of insert, update and delete: versions 1 and 2, then both as MariaDB compresses them.
    let first = [23, 30, 166, 169].into_iter().rfind(|first| *first <= kind)?;
    let op = *[Op::Insert, Op::Update, Op::Delete].get(usize::from(kind - first))?;
    event.take(8)?;
    if matches!(first, 30 | 169) {
        let extra = event.uint_le(2)?.checked_sub(2)?;
        event.take(extra as usize)?;
    }
    let width = event.packed_int().filter(|count| *count == formats.len())?.div_ceil(8);
    let mut columns = |is_present: bool| if is_present { event.take(width).map(Some) } else { Some(None) };
    let in_old = columns(op != Op::Insert)?;
    let in_new = columns(op != Op::Delete)?;
    let inflated = if first >= 166 { Some(event.decompress()?) } else { None };
    let mut rows = Bytes(inflated.as_deref().unwrap_or(event.0));
    while !rows.0.is_empty() {
        let before = rows.0.len();
        let mut next =
            |columns: Option<&[u8]>| columns.map_or(Some(None), |it| read_image(&mut rows, it, formats).map(Some));
        each(op, next(in_old)?, next(in_new)?);
        (rows.0.len() < before).then_some(())?;
    }
    Some(())
}

/// Reads one row. The bitmap `columns` says which columns it has: all, unless the writer changed `binlog_row_image`.
fn read_image(row: &mut Bytes, columns: &[u8], formats: &[(Format, bool)]) -> Option<Image> {
    let count = (0..formats.len()).filter(|at| has_bit(columns, *at)).count();
    let nulls = row.take(count.div_ceil(8))?;
    let mut null_bits = 0..;
    let mut image = Image::with_capacity(formats.len());
    let mut is_valid = true;
    for (at, (format, is_visible)) in formats.iter().enumerate() {
        let is_present = has_bit(columns, at);
        let has_value = is_present && !has_bit(nulls, null_bits.next()?);
        let verbatim = (has_value && *is_visible).then(|| format.verbatim(Bytes(row.0))).flatten();
        let mut write = |out: &mut String| is_valid &= !has_value || format.write(row, out).is_some();
        match (is_visible, is_present) {
            (true, true) => image.push(write),
            (true, false) => image.push_missing(),
            (false, _) => write(&mut String::new()),
        }
        if let Some(verbatim) = verbatim {
            image.set_verbatim(verbatim);
        }
    }
    is_valid.then_some(image)
}

#[cfg(test)]
mod tests {
    use super::super::charsets::Charsets;
    use super::super::statement::Statement;
    use super::super::table_map::TableMap;
    use super::*;
    use crate::db::mysql::connection::Flavour;
    use crate::value::json;

    /// Builds a TABLE_MAP event with one column of this type, no character set, and `x` as its only ENUM or SET label.
    fn table_map(code: u8, metadata: [u8; 2]) -> Vec<u8> {
        let optional = [1, 1, 0x80, 4, 2, 1, b'c', 5, 3, 1, 1, b'x', 6, 3, 1, 1, b'x'];
        [&[0; 8][..], b"\x01s\0\x01t\0\x01", &[code, 2], &metadata, &[0], &optional].concat()
    }

    #[test]
    fn any_bytes_give_json_or_an_error() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut decoded = 0;
        for _ in 0..200_000 {
            let mut byte = || if random.bool() { random.u8(..8) } else { random.u8(..) };
            let code = byte() % 20 + if byte() < 4 { 236 } else { 0 };
            let length = usize::from(byte() % 24);
            let mut declared = table_map(code, [byte(), byte()]);
            let noise = Vec::from_iter((0..length).map(|_| byte()));
            if byte() == 0 {
                declared.splice(usize::from(byte()) % declared.len().., noise.clone());
            }
            Statement::from_event(Bytes(&noise), 0, false, &Charsets::default());
            let Ok(map) = TableMap::read(Bytes(&declared), Flavour::Mysql, &Charsets::default(), None) else {
                continue;
            };
            read(23, Bytes(&[&[0; 8][..], &[1, 1, 0], &noise].concat()), &map.formats, |_, _, row| {
                let cell = row.as_ref().and_then(|row| row.json(0)).unwrap();
                assert!(json::is_valid(cell), "{cell} from {noise:?} as {code}");
                decoded += 1;
            });
        }
        assert!(decoded > 20_000, "{decoded}");
    }
}
