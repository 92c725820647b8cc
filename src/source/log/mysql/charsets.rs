//! Converts binlog strings, which are in their column's character set, to UTF-8. Unicode and latin1 are decoded
//! directly. For any other character set, the server is asked once to convert every character, and the mapping is
//! cached.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use encoding_rs::Encoding;
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use crate::db::mysql::Mysql;
use crate::db::mysql::session::RowFormat;
use crate::error::Result;
use crate::value::CharacterMap;

pub const BINARY: &str = "binary";
const UNKNOWN: &str = "unknown";

/// Converts a column's bytes to the text that a SELECT would return.
#[derive(Clone)]
pub enum TextDecoder {
    /// A character set that the server converts exactly as the WHATWG Encoding Standard does.
    Standard(&'static Encoding),
    /// Each code point as a big-endian number of this many bytes.
    CodePoints(usize),
    Learned {
        map: Arc<CharacterMap>,
        is_gb18030: bool,
    },
}

#[derive(Clone, Default)]
pub struct Charsets {
    /// Character set names, by collation id.
    names: HashMap<usize, String>,
    learned: HashMap<String, TextDecoder>,
}

impl Charsets {
    pub async fn read(conn: &mut Conn) -> mysql_async::Result<Self> {
        let text = "SELECT ID, CHARACTER_SET_NAME FROM information_schema.COLLATIONS WHERE ID IS NOT NULL";
        Ok(Self { names: conn.query(text).await?.into_iter().collect(), learned: HashMap::new() })
    }

    pub fn name(&self, collation: usize) -> &str {
        // MariaDB lists its UCA 14 collations without ids. Each character set has a range of 256 ids for them.
        let by_range =
            || ["utf8mb3", "utf8mb4", "ucs2", "utf16", "utf32"].get(collation.checked_sub(2048)? / 256).copied();
        let fallback = if collation == 63 { BINARY } else { UNKNOWN };
        self.names.get(&collation).map(String::as_str).or_else(by_range).unwrap_or(fallback)
    }

    /// Returns `None` for `BINARY`, and for a character set that `learn` has not yet loaded.
    pub fn decoder(&self, charset: &str) -> Option<TextDecoder> {
        match charset {
            "utf8" | "utf8mb3" | "utf8mb4" | "utf16" | "utf16le" | "latin1" => {
                encoding(charset).map(TextDecoder::Standard)
            }
            "ucs2" => Some(TextDecoder::CodePoints(2)),
            "utf32" => Some(TextDecoder::CodePoints(4)),
            _ => self.learned.get(charset).cloned(),
        }
    }

    /// Loads the mapping of the collation's character set from the server, unless there is a decoder for it already.
    pub async fn learn(&mut self, database: &Mysql, collation: usize) -> Result<()> {
        let charset = self.name(collation).to_owned();
        if matches!(&*charset, BINARY | UNKNOWN) || self.decoder(&charset).is_some() {
            return Ok(());
        }
        let rows = database.autocommit().await?.rows(characters_query(&charset), RowFormat::TEXTS).await?;
        let pairs = rows.iter().filter_map(|row| {
            let [code, text] = [&row[0], &row[1]].map(|cell| hex::decode(&*cell.as_text()?).ok());
            Some((code?, String::from_utf8_lossy(&text?).into_owned()))
        });
        let decoder =
            TextDecoder::Learned { map: Arc::new(CharacterMap::new(pairs)), is_gb18030: charset == "gb18030" };
        self.learned.insert(charset, decoder);
        Ok(())
    }
}

/// Returns a query for each valid code in the character set and its UTF-8, both in hex. Unmappable codes become `?`.
fn characters_query(charset: &str) -> String {
    let digits = Vec::from_iter((0..16).map(|digit| format!("SELECT {digit} AS n"))).join(" UNION ALL ");
    let is_multibyte =
        format!("(SELECT MAXLEN FROM information_schema.CHARACTER_SETS WHERE CHARACTER_SET_NAME = '{charset}') > 1");
    let longer = match charset {
        "ujis" | "eucjpms" => {
            "UNION ALL SELECT CHAR(143, a.n, b.n) FROM bytes a, bytes b WHERE a.n > 160 AND b.n > 160"
        }
        // The other four-byte codes map linearly to the supplementary planes, so `decode` computes them.
        "gb18030" => {
            "UNION ALL SELECT CHAR(129 + a.n, 48 + b.n, c.n, 48 + d.n) FROM digits a, digits b, bytes c, digits d \
             WHERE a.n < 4 AND b.n < 10 AND c.n > 128 AND d.n < 10"
        }
        _ => "",
    };
    let text = format!("CONVERT(code USING {charset})");
    format!(
        "WITH digits AS ({digits}), bytes AS (SELECT 16 * a.n + b.n AS n FROM digits a, digits b), \
         codes AS (SELECT CHAR(n) AS code FROM bytes \
           UNION ALL SELECT CHAR(a.n, b.n) FROM bytes a, bytes b WHERE a.n > 127 AND {is_multibyte} {longer}) \
         SELECT HEX(code), HEX(CONVERT({text} USING utf8mb4)) FROM codes \
         WHERE CHAR_LENGTH({text}) = 1 AND HEX({text}) = HEX(code)"
    )
}

impl TextDecoder {
    pub fn decode<'a>(&self, bytes: &'a [u8]) -> Cow<'a, str> {
        match self {
            Self::Standard(encoding) => encoding.decode_without_bom_handling(bytes).0,
            Self::CodePoints(width) => {
                let number = |unit: &[u8]| unit.iter().fold(0, |number, byte| number << 8 | u32::from(*byte));
                let mut text = String::with_capacity(bytes.len());
                for unit in bytes.chunks(*width) {
                    match char::from_u32(number(unit)) {
                        Some(character) => text.push(character),
                        // The server sends half of a surrogate pair as three bytes that are not UTF-8.
                        None => text.push_str("\u{fffd}\u{fffd}\u{fffd}"),
                    }
                }
                text.into()
            }
            Self::Learned { map, is_gb18030 } => map.decode(bytes, |rest| match rest {
                [_, b'0'..=b'9', _, _, ..] if *is_gb18030 => {
                    let text = encoding_rs::GB18030.decode_without_bom_handling_and_without_replacement(&rest[..4]);
                    (text.and_then(|text| text.chars().next()).unwrap_or('?'), 4)
                }
                _ => ('?', 1),
            }),
        }
    }
}

/// Returns the closest WHATWG encoding, which is accurate enough for finding names in a statement.
pub fn encoding(charset: &str) -> Option<&'static Encoding> {
    let label = match charset {
        "utf8" | "utf8mb3" | "utf8mb4" => "utf-8",
        "ucs2" | "utf16" => "utf-16be",
        "utf16le" => "utf-16le",
        "cp932" => "sjis",
        "ujis" | "eucjpms" => "euc-jp",
        "euckr" => "euc-kr",
        "koi8r" => "koi8-r",
        "koi8u" => "koi8-u",
        "latin7" => "iso-8859-13",
        "macroman" => "macintosh",
        "tis620" => "tis-620",
        // MySQL's latin1 is Windows-1252, as is the web's.
        same => same,
    };
    Encoding::for_label(label.as_bytes())
}
