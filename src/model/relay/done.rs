//! `relay-done`: the column that tells a relay's delivered rows from its pending ones.

use crate::model::catalog::{Column, Table, is_literal};
use crate::problem::quoted;
use crate::rules::{RelayMode, Statuses};
use crate::value::{Kind, Value};

/// How a row is marked as delivered. `migrate` adds a missing column.
#[derive(Clone)]
pub enum DoneMarker {
    Time(String),
    /// A time in a SQLite column that is not declared as one. A row is delivered if the value is a number other than 0,
    /// or begins with one as a date does. A word is refused, by `RowCheck::MarkerValues`.
    UndeclaredTime(String),
    Flag(String),
    /// An integer that is 0 or NULL in a pending row, and is set to 1.
    Number(String),
    Status(Status),
    Delete,
    /// The table is read from the log, and all of its existing rows are sent.
    Absent,
}

/// A row is pending unless its status is one of `done`, so an unforeseen status cannot lose an event.
#[derive(Clone)]
pub struct Status {
    pub column: String,
    pub is_nullable: bool,
    /// What a replay writes.
    pub pending: Value,
    /// Never empty. The first is what delivery writes.
    pub done: Vec<Value>,
}

impl DoneMarker {
    pub fn column(&self) -> Option<&str> {
        match self {
            Self::Time(name) | Self::UndeclaredTime(name) | Self::Flag(name) | Self::Number(name) => Some(name),
            Self::Status(status) => Some(&status.column),
            Self::Delete | Self::Absent => None,
        }
    }

    /// Returns a text that differs whenever the condition for a pending row does, where the column's type does not
    /// decide that.
    pub(super) fn fingerprint(&self) -> Option<String> {
        match self {
            Self::Status(Status { is_nullable, done, .. }) => {
                Some(format!("{is_nullable} {}", Vec::from_iter(done.iter().map(Value::to_json)).join(",")))
            }
            Self::UndeclaredTime(_) => Some("undeclared time".into()),
            _ => None,
        }
    }

    /// Returns whether a row is delivered, given the text of its marker, which is not NULL.
    pub fn is_done(&self, text: &str) -> bool {
        let equals = |done: &Value| match done {
            Value::Bool(flag) => *flag == is_set(text),
            // A `char(n)` is padded.
            _ => done.as_text().as_deref() == Some(text.trim_end_matches(' ')),
        };
        match self {
            Self::Time(_) => true,
            Self::UndeclaredTime(_) => begins_with_nonzero(text),
            Self::Flag(_) | Self::Number(_) => is_set(text),
            Self::Status(status) => status.done.iter().any(equals),
            Self::Delete | Self::Absent => false,
        }
    }

    /// Returns the form that `RELAYS` stores: a JSON array of the column and its statuses, which is empty for `Delete`.
    pub fn to_stored(&self) -> String {
        let statuses = if let Self::Status(status) = self { &status.done[..] } else { &[] };
        let statuses = statuses.iter().map(|status| status.as_text().unwrap_or_default().into_owned());
        serde_json::Value::from_iter(self.column().map(str::to_owned).into_iter().chain(statuses)).to_string()
    }

    /// Returns `None` if the table no longer has such a marker.
    pub fn from_stored(stored: &str, table: &Table, is_loosely_typed: bool) -> Option<Self> {
        let parts: Vec<String> = serde_json::from_str(stored).ok()?;
        let Some((name, statuses)) = parts.split_first() else { return Some(Self::Delete) };
        let column = table.column_named(name).filter(|column| column.is_readable)?;
        if statuses.is_empty() {
            return marker(column, None, RelayMode::Log, is_loosely_typed).ok();
        }
        let done =
            statuses.iter().map(|text| status_value(column, text, is_loosely_typed).ok()).collect::<Option<_>>()?;
        Some(Self::Status(Status { column: name.clone(), is_nullable: column.is_nullable, pending: Value::Null, done }))
    }
}

/// Returns whether SQLite takes the text for true.
fn begins_with_nonzero(text: &str) -> bool {
    let mut number =
        text.trim_start_matches([' ', '+', '-']).chars().take_while(|it| it.is_ascii_digit() || *it == '.');
    number.any(|digit| matches!(digit, '1'..='9'))
}

/// Returns whether the text is neither a number, a date nor blank. `Dialect::is_word` is the same test in SQL.
fn is_word(text: &str) -> bool {
    !begins_with_nonzero(text) && !text.trim_matches(['0', '.', ':', '-', ' ']).is_empty()
}

/// The binlog has a boolean as a number, and MySQL's `ZEROFILL` pads a 0.
fn is_set(text: &str) -> bool {
    text.parse() != Ok(0) && !["f", "false"].iter().any(|unset| text.eq_ignore_ascii_case(unset))
}

/// Fails with the suggested fix if the column cannot serve as the marker.
pub(super) fn marker(
    column: &Column,
    statuses: Option<&Statuses>,
    mode: RelayMode,
    is_loosely_typed: bool,
) -> Result<DoneMarker, String> {
    let name = column.name.clone();
    let is_time = matches!(column.kind, Kind::Timestamp | Kind::TimestampTz | Kind::Date);
    let advice = format!(
        "`relay-done` names a boolean, an integer that is 0 in new rows, or a timestamp that is NULL in them; \
         or it gives a status with its values, as in `{name} from new to sent`; or it says `delete`"
    );
    let marker = match statuses {
        Some(statuses) => DoneMarker::Status(status(column, statuses, is_loosely_typed)?),
        None if column.kind == Kind::Bool || is_loosely_typed && column.kind.is_integer() => DoneMarker::Flag(name),
        None if column.kind.is_integer() => DoneMarker::Number(name),
        None if is_time && column.is_nullable => DoneMarker::Time(name),
        None if is_loosely_typed && column.is_nullable => DoneMarker::UndeclaredTime(name),
        None => return Err(advice),
    };
    let literal = column.default_sql.as_deref().filter(|it| is_literal(it)).map(literal_text);
    let is_boolean = |text: &str| ["t", "true", "f", "false"].iter().any(|it| text.eq_ignore_ascii_case(it));
    let starts_with_word = literal.is_some_and(|text| match marker {
        DoneMarker::UndeclaredTime(_) => is_word(text),
        DoneMarker::Flag(_) => is_loosely_typed && is_word(text) && !is_boolean(text),
        _ => false,
    });
    if starts_with_word {
        return Err(format!("its default is a word: {advice}"));
    }
    let starts_done = match literal {
        Some(text) => marker.is_done(text),
        None => column.default_sql.is_some() && statuses.is_none(),
    };
    if starts_done || column.is_serial {
        return Err(format!("by its default, a new row would count as delivered: {advice}"));
    }
    if column.has_update_default || mode == RelayMode::Poll && !column.is_writable {
        return Err(format!("the database sets it: {advice}"));
    }
    Ok(marker)
}

/// Returns a SQL literal without its quotes, prefix, parentheses and cast.
fn literal_text(sql: &str) -> &str {
    // MySQL's default for a bit is `b'1'`, which the catalog has quoted again.
    let unwrapped = sql.strip_prefix("'b'").filter(|rest| rest.starts_with('\'')).unwrap_or(sql);
    let bare = || sql.split("::").next().unwrap_or(sql).trim_matches(['(', ')']);
    // SQLite stores the keywords `true` and `false` as numbers, whatever the column's type.
    unwrapped.split('\'').nth(1).unwrap_or_else(|| match bare() {
        keyword if keyword.eq_ignore_ascii_case("true") => "1",
        keyword if keyword.eq_ignore_ascii_case("false") => "0",
        other => other,
    })
}

fn status(column: &Column, Statuses { pending, done }: &Statuses, is_loosely_typed: bool) -> Result<Status, String> {
    let pending = match pending {
        Some(text) => status_value(column, &text.value, is_loosely_typed)?,
        None if column.is_nullable => Value::Null,
        None => return Err("it is NOT NULL: name another value after `from`".into()),
    };
    let done =
        done.iter().map(|text| status_value(column, &text.value, is_loosely_typed)).collect::<Result<Vec<_>, _>>()?;
    // A collation may ignore case.
    let folded = |value: &Value| value.to_json().to_lowercase();
    if done.iter().any(|value| folded(value) == folded(&pending)) {
        return Err("the value after `from` must differ from those after `to`".into());
    }
    Ok(Status { column: column.name.clone(), is_nullable: column.is_nullable, pending, done })
}

fn status_value(column: &Column, text: &str, is_loosely_typed: bool) -> Result<Value, String> {
    if let Some(labels) = &column.labels {
        let is_label = labels.iter().any(|label| label == text);
        return if is_label { Ok(Value::text(text)) } else { Err(format!("its values are {}", quoted(labels))) };
    }
    let number = text.parse().map(Value::Int);
    match &column.kind {
        Kind::Text => Ok(Value::text(text)),
        Kind::Untyped => Ok(number.unwrap_or_else(|_| Value::text(text))),
        Kind::Other | Kind::Decimal if is_loosely_typed => Ok(number.unwrap_or_else(|_| Value::text(text))),
        Kind::Bool => match &*text.to_lowercase() {
            "true" | "1" => Ok(Value::Bool(true)),
            "false" | "0" => Ok(Value::Bool(false)),
            _ if is_loosely_typed => Ok(Value::text(text)),
            _ => Err(format!("`{text}` is neither `true` nor `false`")),
        },
        kind if kind.is_integer() => number.map_err(|_| format!("`{text}` is not an integer")),
        _ => Err("a status is a text, an enum, an integer or a boolean".into()),
    }
}
