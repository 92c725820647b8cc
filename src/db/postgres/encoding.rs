//! Converts text for databases whose encoding is not UTF-8.
//!
//! Such a database can contain a character with no Unicode equivalent, such as the byte 0x81 in WIN1252. The server
//! fails any statement or replication stream that would have to convert one. So text is fetched as stored and converted
//! here, where such a character becomes U+FFFD.

use std::borrow::Cow;
use std::fmt::Write;

use tokio_postgres::{Client, SimpleQueryMessage};

use super::Postgres;
use super::values::Param;
use crate::db::sql::{Query, join};
use crate::value::{CharacterMap, Kind};

pub enum Encoding {
    /// The server does any conversion, which cannot fail in a UTF-8 database.
    Utf8,
    /// `SQL_ASCII`, where text can be any bytes. They are decoded as UTF-8.
    Unchecked,
    Mapped(CharacterMap),
}

const ENCODING_NAME: &str = "SELECT getdatabaseencoding(), \
    EXISTS (SELECT FROM pg_language WHERE lanname = 'plpgsql' AND has_language_privilege(oid, 'USAGE'))";

/// Lists each non-ASCII character code with its UTF-8, in hex. Every server encoding is either single-byte or
/// structured like EUC. This needs PL/pgSQL, which alone can continue after a failed conversion.
const CHARACTERS: &str = "
    DO $$ DECLARE
      width int := pg_encoding_max_length(pg_char_to_encoding(getdatabaseencoding()));
      code text; utf8 text; pairs text[] := '{}';
    BEGIN
      FOR code IN
        SELECT to_hex(a) FROM generate_series(128, 255) a WHERE width = 1
        UNION ALL SELECT '8e' || to_hex(a) FROM generate_series(161, 254) a WHERE width > 1
        UNION ALL SELECT prefix || to_hex(a) || to_hex(b)
          FROM generate_series(161, 254) a, generate_series(161, 254) b,
            unnest('{\"\",8f,8ea1,8ea2,8ea3,8ea4,8ea5,8ea6,8ea7}'::text[]) prefix
          WHERE width >= 2 + length(prefix) / 2
      LOOP
        BEGIN
          utf8 := encode(convert(decode(code, 'hex'), getdatabaseencoding(), 'UTF8'), 'hex');
        EXCEPTION
          WHEN untranslatable_character THEN utf8 := 'efbfbd';
          WHEN character_not_in_repertoire THEN CONTINUE;
        END;
        pairs := array_append(pairs, code || ':' || utf8);
      END LOOP;
      PERFORM set_config('afterword.characters', array_to_string(pairs, ','), true);
    END $$;
    SELECT current_setting('afterword.characters')";

impl Encoding {
    pub async fn detect(client: &Client) -> Result<Self, tokio_postgres::Error> {
        let row = client.query_typed_one(ENCODING_NAME, &[]).await?;
        match (row.get(0), row.get(1)) {
            ("UTF8", _) => return Ok(Self::Utf8),
            ("SQL_ASCII", _) => return Ok(Self::Unchecked),
            (name, false) => {
                tracing::warn!("without the use of plpgsql, a character of {name} that Unicode lacks cannot be read");
                return Ok(Self::Utf8);
            }
            (_, true) => {}
        }
        let messages = client.simple_query(CHARACTERS).await?;
        let list = messages.iter().find_map(|it| if let SimpleQueryMessage::Row(row) = it { row.get(0) } else { None });
        let non_ascii = list.unwrap_or_default().split(',').filter_map(|pair| {
            let (code, text) = pair.split_once(':')?;
            Some((hex::decode(code).ok()?, String::from_utf8(hex::decode(text).ok()?).ok()?))
        });
        let ascii = (0..=127).map(|byte| (vec![byte], char::from(byte).into()));
        Ok(Self::Mapped(CharacterMap::new(ascii.chain(non_ascii))))
    }

    pub fn decode<'a>(&self, stored: &'a [u8]) -> Cow<'a, str> {
        match self {
            Self::Mapped(map) => map.decode(stored, |_| (char::REPLACEMENT_CHARACTER, 1)),
            Self::Utf8 | Self::Unchecked => String::from_utf8_lossy(stored),
        }
    }

    /// Returns `None` if the encoding lacks a character. U+FFFD maps to the first code with no Unicode equivalent.
    pub fn encode<'a>(&self, text: &'a str) -> Option<Cow<'a, [u8]>> {
        match self {
            Self::Mapped(map) if !text.is_ascii() => {
                map.encode(text).map(|(_, code)| code).collect::<Option<Vec<_>>>().map(|codes| codes.concat().into())
            }
            _ => Some(text.as_bytes().into()),
        }
    }

    /// Rewrites a SELECT to return its text columns as the stored bytes, without conversion.
    pub fn select_stored_bytes(&self, query: &mut Query<Postgres>) {
        let is_text = |kind: &Kind| matches!(kind, Kind::Text | Kind::Other | Kind::Json | Kind::Array(_));
        if matches!(self, Self::Utf8) || !query.text.starts_with("SELECT") || !query.kinds.iter().any(is_text) {
            return;
        }
        let output =
            |(at, kind)| if is_text(kind) { format!("convert_to(c{at}::text, 'SQL_ASCII')") } else { format!("c{at}") };
        let outputs = join(query.kinds.iter().enumerate().map(output), ", ");
        let names = join((0..query.kinds.len()).map(|at| format!("c{at}")), ", ");
        query.text = format!("SELECT {outputs} FROM ({}) AS stored({names})", query.text);
    }

    /// Replaces each character that the encoding lacks with its JSON `\u` escape. A stored event keeps its meaning, and
    /// a sink's error message stays readable.
    pub fn escape_missing_characters(&self, params: &mut [Param]) {
        let Self::Mapped(map) = self else { return };
        let texts = params.iter_mut().flat_map(|param| match param {
            Param::Text(text) => std::slice::from_mut(text),
            Param::Texts(texts) => texts,
            Param::Integer(_) | Param::Integers(_) => &mut [],
        });
        for text in texts.flatten().filter(|text| !text.is_ascii()) {
            let mut escaped = String::with_capacity(text.len());
            for (character, code) in map.encode(text) {
                if code.is_some() && character != "\u{fffd}" {
                    escaped.push_str(character);
                    continue;
                }
                for unit in character.encode_utf16() {
                    _ = write!(escaped, "\\u{unit:04x}");
                }
            }
            *text = escaped;
        }
    }
}
