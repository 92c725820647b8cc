//! Describes a table's partitions and their bounds, and parses the constants in a partition's SQL definition.
//!
//! Attaching, dropping or truncating a partition adds or removes rows without logging row changes, so the capture polls
//! the catalog for partitions. The serializable types are stored in the checkpoint, so their JSON may change only with
//! the checkpoint's format version.

use serde::{Deserialize, Serialize};

use crate::event::Lsn;
use crate::model::catalog::{Column, Table};
use crate::value::{Equality, Kind};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Partitions {
    /// PostgreSQL only: the table's OID, and a summary of its column types, whose change may mean a table rewrite.
    pub table_id: i64,
    pub column_types: String,
    /// The leaf partitions, which are the ones that store rows.
    pub leaves: Vec<Partition>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    pub name: String,
    /// One bound per level of partitioning. `None` if the bounds cannot be expressed as column values.
    pub bounds: Option<Vec<Bound>>,
    /// The partition's OID. This field and those below are for PostgreSQL only, whose log omits partition DDL.
    pub id: i64,
    /// The `relfilenode`, which equals `id` until a truncate or a rewrite changes it.
    pub file: i64,
    /// A token that changes when the partition is detached and attached again.
    pub attachment: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bound {
    pub columns: Vec<String>,
    pub values: BoundValues,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum BoundValues {
    /// The lower (inclusive) and upper (exclusive) values of the leading columns. An empty end is unbounded.
    Range(Vec<BoundValue>, Vec<BoundValue>),
    /// The listed tuples, each with one value per column.
    List(Vec<Vec<BoundValue>>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BoundValue {
    /// The value as text for use in SQL. `json` is the same value as it appears in events.
    pub text: String,
    pub json: String,
}

/// A table whose partitions are to be polled, with what earlier polls found.
pub struct PartitionQuery<'a> {
    pub table: &'a Table,
    pub known: Option<&'a Partitions>,
    /// The `PartitionPoll::oldest_txid` of the last poll that found the `known` partitions.
    pub oldest_txid: Option<u64>,
    /// The stream has shown that `known` may be out of date.
    pub may_be_stale: bool,
}

/// The result of polling the catalog for one table's partitions.
pub struct PartitionPoll {
    /// `None` if the partitions equal `PartitionQuery::known`.
    pub change: Option<PartitionChange>,
    /// On PostgreSQL, the oldest transaction that was running.
    pub oldest_txid: Option<u64>,
}

pub struct PartitionChange {
    pub current: Partitions,
    /// The poll saw every commit before the first position, and none at or after the second.
    pub between: (Lsn, Lsn),
    /// On PostgreSQL, one entry per leaf partition.
    pub histories: Vec<PartitionHistory>,
}

#[derive(Default)]
pub struct PartitionHistory {
    /// The partition was a standalone table before it was attached, so it may have brought rows with it.
    pub was_attached: bool,
    /// The partition has a new file but contains rows older than the last poll, so it was rewritten, not truncated.
    pub was_rewritten: bool,
    /// The transaction that last changed the partition's `pg_class` row.
    pub txid: u32,
}

/// What a DDL statement in the binlog did to a table's partitions. The strings are partition names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PartitionStatement {
    Truncate(Vec<String>),
    Drop(Vec<String>),
    /// These partitions' rows were moved to new partitions, or partitions were added.
    Reorganize(Vec<String>),
    /// The partitioning was redefined, so any partition may have new bounds.
    Redefine,
}

/// A constant in a partition's definition.
#[derive(PartialEq)]
pub enum Constant {
    Text(String),
    Null,
    MinValue,
    MaxValue,
}

impl Bound {
    /// Returns a range bound, or `None` if a consumer could not tell from an event's values whether a row is inside it.
    /// `value` converts one constant.
    pub fn range(
        columns: &[&Column],
        [from, to]: [&[Constant]; 2],
        value: impl Fn(&Column, &str) -> Option<BoundValue>,
    ) -> Option<Self> {
        use Kind::*;
        let is_ordered =
            |it: &&Column| matches!(it.kind, Int | BigInt | Unsigned | Decimal | Date | Timestamp | TimestampTz);
        columns.iter().all(is_ordered).then_some(())?;
        let end = |constants: &[Constant], open: Constant| {
            let mut values = Vec::new();
            for (constant, column) in constants.iter().zip(columns) {
                match constant {
                    Constant::Text(text) => values.push(value(column, text)?),
                    // A trailing MINVALUE is equivalent to comparing only the columns before it.
                    Constant::MinValue if !values.is_empty() => break,
                    _ => return (values.is_empty() && *constant == open).then_some(values),
                }
            }
            Some(values)
        };
        Self::on_columns(columns, BoundValues::Range(end(from, Constant::MinValue)?, end(to, Constant::MaxValue)?))
    }

    /// Like `range`, for a list bound. Tuples that contain NULL are left out, since a key is never NULL.
    pub fn list(
        columns: &[&Column],
        rows: &[&[Constant]],
        value: impl Fn(&Column, &str) -> Option<BoundValue>,
    ) -> Option<Self> {
        let is_binary = |column: &Column| column.collation.as_ref().is_none_or(|name| name.ends_with("_bin"));
        columns.iter().all(|column| column.equality == Equality::default() && is_binary(column)).then_some(())?;
        let cell = |(constant, column): (&Constant, &&Column)| match constant {
            Constant::Text(text) => value(column, text),
            _ => None,
        };
        let rows = rows.iter().filter(|row| !row.contains(&Constant::Null));
        let rows = rows.map(|row| row.iter().zip(columns).map(cell).collect()).collect::<Option<_>>()?;
        Self::on_columns(columns, BoundValues::List(rows))
    }

    fn on_columns(columns: &[&Column], values: BoundValues) -> Option<Self> {
        let names = columns.iter().map(|column| (!column.is_nullable).then(|| column.name.clone()));
        Some(Self { columns: names.collect::<Option<_>>()?, values })
    }
}

/// Parses each parenthesized list of constants, and skips the words between the lists.
pub fn parse_constants(mut text: &str) -> Option<Vec<Vec<Constant>>> {
    let mut groups = Vec::new();
    while let Some((_, inside)) = text.split_once('(') {
        let mut group = Vec::new();
        text = inside;
        loop {
            let (constant, rest) = parse_constant(text.trim_start())?;
            group.push(constant);
            let separator;
            (separator, text) = rest.trim_start().split_at_checked(1)?;
            match separator {
                "," => {}
                ")" => break,
                _ => return None,
            }
        }
        groups.push(group);
    }
    Some(groups)
}

/// Parses the constant at the start of `text`, and returns it with the rest of the text.
fn parse_constant(mut text: &str) -> Option<(Constant, &str)> {
    if !text.starts_with('\'') {
        let (word, rest) = text.split_at(text.find(|it: char| !it.is_ascii_alphanumeric() && !"+-.".contains(it))?);
        let constant = match word {
            "" | "DEFAULT" => return None,
            "NULL" => Constant::Null,
            "MINVALUE" => Constant::MinValue,
            "MAXVALUE" => Constant::MaxValue,
            _ => Constant::Text(word.to_owned()),
        };
        return Some((constant, rest));
    }
    let mut parts = Vec::new();
    while let Some(inside) = text.strip_prefix('\'') {
        let part;
        (part, text) = inside.split_once('\'')?;
        parts.push(part);
    }
    // Strings with a backslash are not parsed, because its meaning depends on the session's settings.
    Some((Constant::Text(Some(parts.join("'")).filter(|it| !it.contains('\\'))?), text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn constants_are_found_whatever_their_texts_hold() {
        let text = |text: &str| Constant::Text(text.into());
        let groups = parse_constants("FOR VALUES FROM ('it''s), (', -1.5) TO (MAXVALUE,NULL)").unwrap();
        assert!(groups == [[text("it's), ("), text("-1.5")], [Constant::MaxValue, Constant::Null]]);
        for unclear in ["FOR VALUES WITH (modulus 4, remainder 0)", r"('a\'')", "(DEFAULT)", "('é", "(_utf8'a')", "(é)"]
        {
            assert!(parse_constants(unclear).is_none(), "{unclear}");
        }
    }
}
