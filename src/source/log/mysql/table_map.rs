//! A table as the binlog declares it ahead of its rows, under `binlog_row_metadata = FULL`.

use super::bytes::Bytes;
use super::cells::{Cell, Raw};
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

/// MariaDB's own column for a unique constraint on long values.
const HASH_PREFIX: &str = "DB_ROW_HASH_";

pub struct TableMap {
    pub table: Table,
    /// One for each column of a row, and whether the table shows it.
    pub cells: Vec<(Cell, bool)>,
}

/// The event's id for the table, its schema and its name, and what follows these.
pub fn heading(mut event: Bytes<'_>) -> Option<(u64, [&[u8]; 2], Bytes<'_>)> {
    let id = event.little(6)?;
    let _flags = event.take(2)?;
    let schema = event.counted(1)?;
    let _ = event.byte()?;
    let name = event.counted(1)?;
    let _ = event.byte()?;
    Some((id, [schema, name], event))
}

/// A column's type and the two bytes that qualify it.
#[derive(Clone, Copy)]
struct Physical(u8, [u8; 2]);

impl Physical {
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

/// The optional parts of the event, each of which is about some of the columns, in their order.
struct Metadata<'a>([Bytes<'a>; 12]);

impl<'a> Metadata<'a> {
    fn read(mut rest: Bytes<'a>) -> Option<Self> {
        let mut parts = [Bytes(&[]); 12];
        while let Some(kind) = rest.byte() {
            let part = Bytes(rest.packed_bytes()?);
            parts.get_mut(usize::from(kind)).into_iter().for_each(|slot| *slot = part);
        }
        Some(Self(parts))
    }

    fn part(&mut self, kind: u8) -> &mut Bytes<'a> {
        &mut self.0[usize::from(kind)]
    }

    fn numbers(&mut self, kind: u8) -> Vec<usize> {
        std::iter::from_fn(|| self.part(kind).packed()).collect()
    }

    /// They come as a default with its exceptions, or one by one.
    fn collations(&mut self, kinds: [u8; 2]) -> impl Iterator<Item = usize> + use<> {
        let [by_default, each] = kinds.map(|kind| self.numbers(kind));
        (0..).map_while(move |at| match by_default.split_first() {
            Some((default, others)) => Some(others.chunks_exact(2).find(|it| it[0] == at).map_or(*default, |it| it[1])),
            None => each.get(at).copied(),
        })
    }

    fn labels(&mut self, kind: u8, decoder: &TextDecoder) -> Option<Vec<String>> {
        let part = self.part(kind);
        (0..part.packed()?).map(|_| Some(decoder.decode(part.packed_bytes()?).into_owned())).collect()
    }
}

/// The binlog does not say which columns are generated, or from what.
fn copy_sources(table: &mut Table, present: &Table) {
    for now in present.columns.iter().filter(|column| column.is_computed) {
        let sources = present.columns_at(&now.computed_from).into_iter();
        let sources = sources.filter_map(|source| table.column_position(&source.name)).collect();
        if let Some(column) = table.column_position(&now.name) {
            table.columns[column].computed_from = sources;
        }
    }
}

impl TableMap {
    /// The ids of its columns' collations, whose character sets `read` must know.
    pub fn collations(event: Bytes) -> Vec<usize> {
        let Some((physical, mut metadata)) = heading(event).and_then(|(_, _, rest)| columns(rest)) else {
            return Vec::new();
        };
        [TEXT_CHARSETS, LABEL_CHARSETS]
            .into_iter()
            .flat_map(|kinds| metadata.collations(kinds).take(physical.len()))
            .collect()
    }

    /// `present` is the table as it is now, which alone knows a few of the types. Fails with why its rows cannot be read.
    pub fn read(event: Bytes, flavour: Flavour, charsets: &Charsets, present: Option<&Table>) -> Result<Self, String> {
        let corrupt = || "the binlog's description of it cannot be read".to_owned();
        let (_, [schema, name], rest) = heading(event).ok_or_else(corrupt)?;
        let (physical, mut metadata) = columns(rest).ok_or_else(corrupt)?;
        if metadata.part(NAMES).0.is_empty() {
            return Err("a change of it was logged while `binlog_row_metadata` was not FULL".into());
        }
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let mut map =
            Self { table: Table { schema: text(schema), name: text(name), ..Table::default() }, cells: Vec::new() };
        let mut signs =
            metadata.part(SIGNEDNESS).0.iter().flat_map(|byte| (0..8).rev().map(move |bit| byte >> bit & 1 == 1));
        let mut of_texts = metadata.collations(TEXT_CHARSETS);
        let mut of_labels = metadata.collations(LABEL_CHARSETS);
        for column in physical {
            let name = text(metadata.part(NAMES).packed_bytes().ok_or_else(corrupt)?);
            let collation = match column.0 {
                ENUM | SET => of_labels.next(),
                _ => column.has_charset(flavour).then(|| of_texts.next()).flatten(),
            };
            let charset = collation.map_or(BINARY, |id| charsets.name(id));
            let decoder = charsets.decoder(charset);
            if decoder.is_none() && charset != BINARY {
                return Err(format!(
                    "the character set `{charset}` of its column `{name}` cannot be read from the binlog"
                ));
            }
            let is_unsigned = column.has_sign() && signs.next().ok_or_else(corrupt)?;
            let (declared, mut cell) = cell(column, is_unsigned, decoder, &mut metadata)
                .ok_or_else(|| format!("the type of its column `{name}` cannot be read from the binlog"))?;
            let mut column = types::column(&name, &declared, "");
            present
                .and_then(|it| it.column_named(&name))
                .into_iter()
                .for_each(|now| refine(&mut column, &mut cell, now));
            let is_shown = !(flavour == Flavour::Mariadb && name.starts_with(HASH_PREFIX));
            map.table.columns.extend(is_shown.then_some(column));
            map.cells.push((cell, is_shown));
        }
        present.into_iter().for_each(|now| copy_sources(&mut map.table, now));
        map.table.key = metadata
            .numbers(KEY)
            .into_iter()
            .chain(metadata.numbers(KEY_WITH_PREFIXES).into_iter().step_by(2))
            .collect();
        if map.table.key.iter().any(|at| *at >= map.table.columns.len()) { Err(corrupt()) } else { Ok(map) }
    }
}

fn columns(mut event: Bytes<'_>) -> Option<(Vec<Physical>, Metadata<'_>)> {
    let codes = event.packed_bytes()?;
    let mut metadata = Bytes(event.packed_bytes()?);
    let _nullable = event.take(codes.len().div_ceil(8))?;
    Some((
        codes.iter().map(|code| Physical::read(*code, &mut metadata)).collect::<Option<_>>()?,
        Metadata::read(event)?,
    ))
}

/// The type as `information_schema` would name it, and how its values are stored.
fn cell(
    Physical(code, [a, b]): Physical,
    is_unsigned: bool,
    decoder: Option<TextDecoder>,
    metadata: &mut Metadata,
) -> Option<(String, Cell)> {
    let sign = if is_unsigned { " unsigned" } else { "" };
    let integer = |name, width| (format!("{name}{sign}"), Cell::Integer { width, is_unsigned });
    let string = |[text, bytes]: [&str; 2], width, least| match decoder.clone() {
        Some(decoder) => (text.to_owned(), Cell::Text { width, decoder }),
        None => (bytes.to_owned(), Cell::Bytes { width, least, raw: Raw::Base64 }),
    };
    let first = usize::from(a);
    let second = usize::from(b);
    let of_labels = &decoder.clone().unwrap_or(TextDecoder::Standard(encoding_rs::UTF_8));
    Some(match code {
        1 => integer("tinyint", 1),
        2 => integer("smallint", 2),
        9 => integer("mediumint", 3),
        3 => integer("int", 4),
        8 => integer("bigint", 8),
        4 => ("float".into(), Cell::Float),
        5 => ("double".into(), Cell::Double),
        246 if b <= a => (format!("decimal({a},{b})"), Cell::Decimal { whole: first - second, fraction: second }),
        16 if second * 8 + first == 1 => ("bit(1)".into(), Cell::Flag),
        16 if second * 8 + first <= 64 => (format!("bit({})", second * 8 + first), Cell::Bits(second * 8 + first)),
        13 => ("year".into(), Cell::Year),
        10 | 14 => ("date".into(), Cell::Date),
        17 if a <= 6 => (format!("timestamp({a})"), Cell::Timestamp(first)),
        18 if a <= 6 => (format!("datetime({a})"), Cell::Datetime { digits: first, suffix: "" }),
        19 if a <= 6 => (format!("time({a})"), Cell::Time(first)),
        7 => ("timestamp".into(), Cell::OldTimestamp),
        12 => ("datetime".into(), Cell::OldDatetime),
        11 => ("time".into(), Cell::OldTime),
        15 => string(["varchar", "varbinary"], if second > 0 { 2 } else { 1 }, 0),
        STRING => {
            let length = ((first & 0x30) ^ 0x30) << 4 | second;
            string(["char", "binary"], if length > 255 { 2 } else { 1 }, length)
        }
        252 => string(["text", "blob"], first, 0),
        242 | GEOMETRY => ("blob".into(), Cell::Bytes { width: first, least: 0, raw: Raw::Base64 }),
        245 => ("json".into(), Cell::BinaryJson(first)),
        ENUM => ("enum".into(), Cell::Enum { width: second, labels: metadata.labels(ENUM_LABELS, of_labels)? }),
        SET => ("set".into(), Cell::Set { width: second, labels: metadata.labels(SET_LABELS, of_labels)? }),
        _ => return None,
    })
}

/// For the types that are stored as others.
fn refine(column: &mut Column, cell: &mut Cell, now: &Column) {
    *cell = match (&*cell, &now.kind, &*now.sql_type) {
        (Cell::Integer { width: 1, .. }, Kind::Bool, "tinyint") => Cell::Flag,
        (Cell::Text { width, decoder }, Kind::Json, _) => Cell::TextJson { width: *width, decoder: decoder.clone() },
        (&Cell::Datetime { digits, .. }, Kind::TimestampTz, "datetime") => Cell::Datetime { digits, suffix: "Z" },
        (&Cell::Bytes { width, least: least @ 16, .. }, _, "uuid") => Cell::Bytes { width, least, raw: Raw::Uuid },
        (&Cell::Bytes { width, least: least @ (4 | 16), .. }, _, "inet4" | "inet6") => {
            Cell::Bytes { width, least, raw: Raw::Address }
        }
        _ => return,
    };
    (column.kind, column.sql_type) = (now.kind.clone(), now.sql_type.clone());
}
