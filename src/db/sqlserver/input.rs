//! Encodes values for SQL Server. All but integers and bytes are sent as text, in formats that no setting affects.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::fmt::temporal::Pieces;
use tiberius::{ColumnData, ToSql};

use super::types::{is_non_unicode, is_uuid, ticks_to_millis};
use crate::db::sql::join;
use crate::model::catalog::Column;
use crate::value::{Kind, Value, json, temporal, without_exponent};

/// The server allows 2,100, two of which are the statement and its declarations. Any further values are inlined.
const MAX_PARAMETERS: usize = 2000;
const MAX_DIGITS: usize = 38;
/// The longest `nvarchar` that is not `max`.
pub const SHORT_TEXT: usize = 4000;

#[derive(Debug)]
pub enum Param {
    Integer(i64),
    Text(String),
    Bytes(Vec<u8>),
    /// A value that its column cannot represent, with the error message.
    Invalid(String),
    /// A no-op UPDATE that locks the rows on Babelfish, which ignores lock hints. It is not run on Microsoft's server,
    /// where it would block readers and show up in change tracking.
    LockByWriting(String),
}

impl ToSql for Param {
    fn to_sql(&self) -> ColumnData<'_> {
        match self {
            Self::Integer(number) => ColumnData::I64(Some(*number)),
            Self::Text(text) => ColumnData::String(Some(text.into())),
            Self::Bytes(bytes) => ColumnData::Binary(Some(bytes.into())),
            Self::Invalid(_) | Self::LockByWriting(_) => ColumnData::I64(Some(0)),
        }
    }
}

pub fn bind(params: &mut Vec<Param>, param: Param) -> String {
    match param {
        Param::Integer(number) if params.len() >= MAX_PARAMETERS => format!("CAST({number} AS bigint)"),
        Param::Text(text) if params.len() >= MAX_PARAMETERS => literal(&text),
        Param::Bytes(bytes) if params.len() >= MAX_PARAMETERS => format!("0x{}", hex::encode(bytes)),
        param => {
            params.push(param);
            format!("@P{}", params.len())
        }
    }
}

pub fn literal(text: &str) -> String {
    let quoted = |text: &str| format!("N'{}'", text.replace('\'', "''"));
    // T-SQL treats a backslash before a line break as a line continuation, so split the literal there.
    if text.contains("\\\n") || text.contains("\\\r") {
        format!("(CAST(N'' AS nvarchar(max)) + {})", join(text.split_inclusive('\\').map(quoted), " + "))
    } else {
        quoted(text)
    }
}

/// Returns the text that the server parses as this value, or `None` for NULL or a value that the column cannot store.
fn input_text<'a>(column: &Column, value: &'a Value) -> Option<Cow<'a, str>> {
    let text = value.as_text()?;
    let is_number = || text.starts_with(|it: char| it == '-' || it.is_ascii_digit()) && json::is_valid(&text);
    match &column.kind {
        Kind::Bool => ["0", "1", "false", "true"].iter().position(|it| *it == text).map(|at| ["0", "1"][at % 2].into()),
        Kind::Int | Kind::BigInt => text.parse::<i64>().ok().map(|_| text),
        Kind::Decimal => {
            let digits = is_number().then(|| without_exponent(&text).into_owned())?;
            (whole_digits(&digits) <= MAX_DIGITS).then_some(digits.into())
        }
        Kind::Float => is_number().then_some(text),
        Kind::Date | Kind::Timestamp | Kind::TimestampTz => date_time_text(column, &text).map(Cow::Owned),
        Kind::Time => text.parse::<jiff::civil::Time>().ok().map(|time| format!("{time:.7}").into()),
        Kind::Bytes => BASE64_STANDARD.decode(&*text).ok().map(|bytes| hex::encode(bytes).into()),
        // Validated here, because the server would ignore any text after a UUID.
        Kind::Other if is_uuid(column) => {
            let is_hex = |part: &str| part.bytes().all(|byte| byte.is_ascii_hexdigit());
            (text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && text.split('-').all(is_hex)).then_some(text)
        }
        _ => Some(text),
    }
}

fn date_time_text(column: &Column, text: &str) -> Option<String> {
    let utc = temporal::to_utc(text).filter(|utc| utc.year() >= 1)?;
    match &*column.sql_type {
        "date" => Some(utc.date().to_string()),
        // Round to the type's ticks of 1/300 second, which Babelfish would do only on output.
        "datetime" => {
            let ticks = (i64::from(utc.subsec_nanosecond()) * 3 + 5_000_000) / 10_000_000;
            let whole = utc.with().subsec_nanosecond(0).build().ok()?;
            Some(format!("{:.3}", whole.checked_add(jiff::SignedDuration::from_millis(ticks_to_millis(ticks))).ok()?))
        }
        "datetimeoffset" => {
            let offset = Pieces::parse(text).ok()?.to_numeric_offset().unwrap_or(jiff::tz::Offset::UTC);
            // The type allows only whole minutes up to ±14 hours. Any other offset is converted to UTC.
            let minutes = Some(offset.seconds() / 60).filter(|it| it * 60 == offset.seconds() && it.abs() <= 14 * 60);
            let minutes = minutes.unwrap_or(0);
            let local = utc.checked_add(jiff::SignedDuration::from_mins(minutes.into())).ok()?;
            let sign = if minutes < 0 { '-' } else { '+' };
            Some(format!("{local:.7}{sign}{:02}:{:02}", minutes.abs() / 60, minutes.abs() % 60))
        }
        _ => Some(format!("{utc:.7}")),
    }
}

fn whole_digits(decimal: &str) -> usize {
    decimal.split('.').next().unwrap_or_default().trim_start_matches(['-', '0']).len()
}

/// The input values for one column as text, with `None` for NULL.
pub struct Cells<'a> {
    pub column: &'a Column,
    pub texts: Vec<Option<Cow<'a, str>>>,
}

impl<'a> Cells<'a> {
    pub fn new(params: &mut Vec<Param>, column: &'a Column, values: impl Iterator<Item = &'a Value> + Clone) -> Self {
        let texts = Vec::from_iter(values.clone().map(|value| input_text(column, value)));
        if values.zip(&texts).any(|(value, text)| !value.is_null() && text.is_none()) {
            let Column { name, sql_type, .. } = column;
            params.push(Param::Invalid(format!("`{name}` is of the type {sql_type}, which has no such value")));
        }
        Self { column, texts }
    }

    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.texts.iter().flatten().map(|text| &**text)
    }

    /// Returns whether every text fits in `SHORT_TEXT`, even if escaping doubles its length.
    pub fn are_short(&self) -> bool {
        self.texts().all(|text| 2 * text.len() <= SHORT_TEXT)
    }

    /// Casts the SQL `text` to a type wide enough that only the column itself can truncate, round or reject a value.
    pub fn cast(&self, text: &str) -> String {
        let column = self.column;
        let cast = |sql_type: &str| format!("CAST({text} AS {sql_type})");
        match (&column.kind, &*column.sql_type) {
            (Kind::Int | Kind::BigInt, _) => cast("bigint"),
            (Kind::Decimal, _) => {
                let decimals = |text: &str| text.split_once('.').map_or(0, |(_, it)| it.trim_end_matches('0').len());
                let scale = self.texts().map(decimals).fold(column.size.unwrap_or(0) as usize, usize::max);
                let max_scale = MAX_DIGITS - self.texts().map(whole_digits).max().unwrap_or(0);
                cast(&format!("decimal({MAX_DIGITS}, {})", scale.min(max_scale)))
            }
            // A value read from such a column equals the stored one only after it is rounded to the same type.
            (_, sql_type @ ("datetime" | "smalldatetime")) => format!("CAST({} AS {sql_type})", cast("datetime2")),
            (_, sql_type @ ("bit" | "float" | "real" | "date" | "time" | "datetimeoffset" | "uniqueidentifier")) => {
                cast(sql_type)
            }
            (Kind::Timestamp | Kind::TimestampTz, _) => cast("datetime2"),
            (Kind::Bytes, _) => cast("varbinary(max)"),
            _ => {
                // Compared with an `nvarchar`, a `varchar` column would be converted and its index not used.
                let is_plain = is_non_unicode(column) && self.texts().all(str::is_ascii);
                let length = if self.are_short() { &SHORT_TEXT.to_string() } else { "max" };
                let text = cast(&format!("{}({length})", if is_plain { "varchar" } else { "nvarchar" }));
                column.collation.iter().fold(text, |text, collation| format!("{text} COLLATE {collation}"))
            }
        }
    }

    /// Binds the value in `row` as a parameter, and returns its SQL.
    pub fn bind(&self, params: &mut Vec<Param>, row: usize) -> String {
        let param = self.texts[row].as_deref().map(|text| match (&self.column.kind, text.parse()) {
            (Kind::Int | Kind::BigInt | Kind::Bool, Ok(number)) => Param::Integer(number),
            (Kind::Bytes, _) => Param::Bytes(hex::decode(text).unwrap_or_default()),
            _ => Param::Text(text.to_owned()),
        });
        param.map_or("NULL".into(), |param| bind(params, param))
    }
}

pub fn value(params: &mut Vec<Param>, column: &Column, value: &Value) -> String {
    let cells = Cells::new(params, column, [value].into_iter());
    cells.cast(&cells.bind(params, 0))
}
