//! Parses a TABLE_MAP event, which precedes a table's row events and describes its columns. Column names, character
//! sets and the primary key are in the event's optional metadata, which requires `binlog_row_metadata = FULL`.

use super::bytes::Bytes;
use super::cells::{Format, Rendering};
use super::charsets::{BINARY, Charsets, TextDecoder};
use crate::db::mysql::connection::Flavour;
use crate::db::mysql::types;
use crate::model::catalog::{Column, Table};
use crate::value::Kind;

const SIGNEDNESS: u8 = 1;
const TEXT_CHARSETS: [u8; 2] = [2, 3];
const NAMES: u8 = 4;
const SET_LABELS: u8 = 5;
const ENUM_LABELS: u8 = 6;
const KEY: u8 = 8;
const KEY_WITH_PREFIXES: u8 = 9;
const LABEL_CHARSETS: [u8; 2] = [10, 11];

const STRING: u8 = 254;
const ENUM: u8 = 247;
const SET: u8 = 248;
const GEOMETRY: u8 = 255;

/// The name prefix of the hidden column that MariaDB adds for a unique constraint on long values.
const HASH_PREFIX: &str = "DB_ROW_HASH_";

pub struct TableMap {
    pub table: Table,
    /// The format of each column in a row event, and whether the column is visible (and so is in `table`).
    pub formats: Vec<(Format, bool)>,
}

/// Returns the table id, the schema and table names, and the rest of the event.
pub fn header(mut event: Bytes<'_>) -> Option<(u64, [&[u8]; 2], Bytes<'_>)> {
    let id = event.uint_le(6)?;
    let _flags = event.take(2)?;
    let schema = event.prefixed(1)?;
    let _ = event.byte()?;
    let name = event.prefixed(1)?;
    let _ = event.byte()?;
    Some((id, [schema, name], event))
}

/// A column's type code and its metadata, which takes up to two bytes.
#[derive(Clone, Copy)]
struct ColumnType(u8, [u8; 2]);

impl ColumnType {
    fn read(code: u8, metadata: &mut Bytes) -> Option<Self> {
        let mut bytes = [0; 2];
        let length = match code {
            4 | 5 | 17..=19 | 141 | 242 | 245 | 252 | GEOMETRY => 1,
            15 | 16 | 140 | 246 | STRING => 2,
            _ => 0,
        };
        bytes[..length].copy_from_slice(metadata.take(length)?);
        Some(Self(if code == STRING && matches!(bytes[0], ENUM | SET) { bytes[0] } else { code }, bytes))
    }

    fn has_sign(self) -> bool {
        matches!(self.0, 1..=5 | 8 | 9 | 13 | 246)
    }

    fn has_charset(self, flavour: Flavour) -> bool {
        matches!(self.0, 15 | 242 | 252 | STRING) || self.0 == GEOMETRY && flavour == Flavour::Mariadb
    }
}

/// The optional metadata fields, indexed by field type. Each lists values for the columns it applies to, in order.
struct Metadata<'a>([Bytes<'a>; 12]);

impl<'a> Metadata<'a> {
    fn read(mut rest: Bytes<'a>) -> Option<Self> {
        let mut parts = [Bytes(&[]); 12];
        while let Some(kind) = rest.byte() {
            let part = Bytes(rest.packed_bytes()?);
            if let Some(slot) = parts.get_mut(usize::from(kind)) {
                *slot = part;
            }
        }
        Some(Self(parts))
    }

    fn part(&mut self, kind: u8) -> &mut Bytes<'a> {
        &mut self.0[usize::from(kind)]
    }

    fn numbers(&mut self, kind: u8) -> Vec<usize> {
        std::iter::from_fn(|| self.part(kind).packed_int()).collect()
    }

    /// Returns collation ids in column order. The event has either a default with exceptions, or one id per column.
    fn collations(&mut self, kinds: [u8; 2]) -> impl Iterator<Item = usize> + use<> {
        let [by_default, each] = kinds.map(|kind| self.numbers(kind));
        (0..).map_while(move |at| match by_default.split_first() {
            Some((default, others)) => Some(others.chunks_exact(2).find(|it| it[0] == at).map_or(*default, |it| it[1])),
            None => each.get(at).copied(),
        })
    }

    fn labels(&mut self, kind: u8, decoder: &TextDecoder) -> Option<Vec<String>> {
        let part = self.part(kind);
        (0..part.packed_int()?).map(|_| Some(decoder.decode(part.packed_bytes()?).into_owned())).collect()
    }
}

/// Copies each generated column's source columns from the current definition, because the binlog does not have them.
fn copy_computed_from(table: &mut Table, current: &Table) {
    for now in current.columns.iter().filter(|column| column.is_computed) {
        let sources = current.columns_at(&now.computed_from).into_iter();
        let sources = sources.filter_map(|source| table.column_position(&source.name)).collect();
        if let Some(column) = table.column_position(&now.name) {
            table.columns[column].computed_from = sources;
        }
    }
}

impl TableMap {
    /// Returns the columns' collation ids. `Charsets::learn` must be called for each of them before `read`.
    pub fn collations(event: Bytes) -> Vec<usize> {
        let Some((column_types, mut metadata)) = header(event).and_then(|(_, _, rest)| columns(rest)) else {
            return Vec::new();
        };
        let fields = [TEXT_CHARSETS, LABEL_CHARSETS].into_iter();
        fields.flat_map(|kinds| metadata.collations(kinds).take(column_types.len())).collect()
    }

    /// Parses the event, or returns why the table's rows cannot be decoded. `current` is the table in the catalog,
    /// which is needed for the types that the binlog does not distinguish.
    pub fn read(event: Bytes, flavour: Flavour, charsets: &Charsets, current: Option<&Table>) -> Result<Self, String> {
        let corrupt = || "the binlog's description of it cannot be read".to_owned();
        let (_, [schema, name], rest) = header(event).ok_or_else(corrupt)?;
        let (column_types, mut metadata) = columns(rest).ok_or_else(corrupt)?;
        if metadata.part(NAMES).0.is_empty() {
            return Err("a change of it was logged while `binlog_row_metadata` was not FULL".into());
        }
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let mut map =
            Self { table: Table { schema: text(schema), name: text(name), ..Table::default() }, formats: Vec::new() };
        let mut signs =
            metadata.part(SIGNEDNESS).0.iter().flat_map(|byte| (0..8).rev().map(move |bit| byte >> bit & 1 == 1));
        let mut text_collations = metadata.collations(TEXT_CHARSETS);
        let mut label_collations = metadata.collations(LABEL_CHARSETS);
        for column in column_types {
            let name = text(metadata.part(NAMES).packed_bytes().ok_or_else(corrupt)?);
            let collation = match column.0 {
                ENUM | SET => label_collations.next(),
                _ => column.has_charset(flavour).then(|| text_collations.next()).flatten(),
            };
            let charset = collation.map_or(BINARY, |id| charsets.name(id));
            let decoder = charsets.decoder(charset);
            if decoder.is_none() && charset != BINARY {
                return Err(format!(
                    "the character set `{charset}` of its column `{name}` cannot be read from the binlog"
                ));
            }
            let is_unsigned = column.has_sign() && signs.next().ok_or_else(corrupt)?;
            let (sql_type, mut format) = column_format(column, is_unsigned, decoder, &mut metadata)
                .ok_or_else(|| format!("the type of its column `{name}` cannot be read from the binlog"))?;
            let mut column = types::column(&name, &sql_type, "");
            if let Some(now) = current.and_then(|it| it.column_named(&name)) {
                refine(&mut column, &mut format, now);
            }
            let is_visible = !(flavour == Flavour::Mariadb && name.starts_with(HASH_PREFIX));
            map.table.columns.extend(is_visible.then_some(column));
            map.formats.push((format, is_visible));
        }
        if let Some(current) = current {
            copy_computed_from(&mut map.table, current);
        }
        map.table.key = metadata.numbers(KEY);
        map.table.key.extend(metadata.numbers(KEY_WITH_PREFIXES).into_iter().step_by(2));
        if map.table.key.iter().any(|at| *at >= map.table.columns.len()) { Err(corrupt()) } else { Ok(map) }
    }
}

fn columns(mut event: Bytes<'_>) -> Option<(Vec<ColumnType>, Metadata<'_>)> {
    let codes = event.packed_bytes()?;
    let mut metadata = Bytes(event.packed_bytes()?);
    let _nullable = event.take(codes.len().div_ceil(8))?;
    let types = codes.iter().map(|code| ColumnType::read(*code, &mut metadata)).collect::<Option<_>>()?;
    Some((types, Metadata::read(event)?))
}

/// Returns the column's type as `information_schema` names it, and the format of its values.
fn column_format(
    ColumnType(code, [a, b]): ColumnType,
    is_unsigned: bool,
    decoder: Option<TextDecoder>,
    metadata: &mut Metadata,
) -> Option<(String, Format)> {
    let sign = if is_unsigned { " unsigned" } else { "" };
    let integer = |name, width| (format!("{name}{sign}"), Format::Integer { width, is_unsigned });
    let string = |[text, bytes]: [&str; 2], width, min_len| match decoder.clone() {
        Some(decoder) => (text.to_owned(), Format::Text { width, decoder }),
        None => (bytes.to_owned(), Format::Bytes { width, min_len, rendering: Rendering::Base64 }),
    };
    let first = usize::from(a);
    let second = usize::from(b);
    let labels = &decoder.clone().unwrap_or(TextDecoder::Standard(encoding_rs::UTF_8));
    Some(match code {
        1 => integer("tinyint", 1),
        2 => integer("smallint", 2),
        9 => integer("mediumint", 3),
        3 => integer("int", 4),
        8 => integer("bigint", 8),
        4 => ("float".into(), Format::Float),
        5 => ("double".into(), Format::Double),
        246 if b <= a => (format!("decimal({a},{b})"), Format::Decimal { whole: first - second, fraction: second }),
        16 if second * 8 + first == 1 => ("bit(1)".into(), Format::Flag),
        16 if second * 8 + first <= 64 => (format!("bit({})", second * 8 + first), Format::Bits(second * 8 + first)),
        13 => ("year".into(), Format::Year),
        10 | 14 => ("date".into(), Format::Date),
        17 if a <= 6 => (format!("timestamp({a})"), Format::Timestamp(first)),
        18 if a <= 6 => (format!("datetime({a})"), Format::Datetime { digits: first, suffix: "" }),
        19 if a <= 6 => (format!("time({a})"), Format::Time(first)),
        7 => ("timestamp".into(), Format::OldTimestamp),
        12 => ("datetime".into(), Format::OldDatetime),
        11 => ("time".into(), Format::OldTime),
        15 => string(["varchar", "varbinary"], if second > 0 { 2 } else { 1 }, 0),
        STRING => {
            let length = ((first & 0x30) ^ 0x30) << 4 | second;
            string(["char", "binary"], if length > 255 { 2 } else { 1 }, length)
        }
        252 => string(["text", "blob"], first, 0),
        242 | GEOMETRY => ("blob".into(), Format::Bytes { width: first, min_len: 0, rendering: Rendering::Base64 }),
        245 => ("json".into(), Format::BinaryJson(first)),
        ENUM => ("enum".into(), Format::Enum { width: second, labels: metadata.labels(ENUM_LABELS, labels)? }),
        SET => ("set".into(), Format::Set { width: second, labels: metadata.labels(SET_LABELS, labels)? }),
        _ => return None,
    })
}

/// Corrects the types that the binlog stores as other types, such as BOOLEAN and UUID, from the current definition.
fn refine(column: &mut Column, format: &mut Format, now: &Column) {
    *format = match (&*format, &now.kind, &*now.sql_type) {
        (Format::Integer { width: 1, .. }, Kind::Bool, "tinyint") => Format::Flag,
        (Format::Text { width, decoder }, Kind::Json, _) => {
            Format::TextJson { width: *width, decoder: decoder.clone() }
        }
        (&Format::Datetime { digits, .. }, Kind::TimestampTz, "datetime") => Format::Datetime { digits, suffix: "Z" },
        (&Format::Bytes { width, min_len: min_len @ 16, .. }, _, "uuid") => {
            Format::Bytes { width, min_len, rendering: Rendering::Uuid }
        }
        (&Format::Bytes { width, min_len: min_len @ (4 | 16), .. }, _, "inet4" | "inet6") => {
            Format::Bytes { width, min_len, rendering: Rendering::Address }
        }
        _ => return,
    };
    (column.kind, column.sql_type) = (now.kind.clone(), now.sql_type.clone());
}
