//! A table's partitions, whose rows can come and go without a change in the log for each.
//!
//! These types are stored with the checkpoint, so their JSON may change only with the format version.

use serde::{Deserialize, Serialize};

use crate::event::Lsn;
use crate::model::catalog::{Column, Table};
use crate::value::{Equality, Kind};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Partitions {
    /// Of the table, and different after a change that may rewrite its rows. Both are PostgreSQL's alone.
    pub table_id: i64,
    pub column_types: String,
    /// Those that hold rows.
    pub leaves: Vec<Partition>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    pub name: String,
    /// One for each level of partitioning. `None` if they cannot be stated in columns.
    pub bounds: Option<Vec<Bound>>,
    /// The rest is PostgreSQL's alone, whose log says nothing of what happens to a partition.
    pub id: i64,
    /// A truncate or a rewrite changes it. It is `id` until then.
    pub file: i64,
    /// Different once it has been detached and attached again.
    pub attachment: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bound {
    pub columns: Vec<String>,
    pub values: BoundValues,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum BoundValues {
    /// From the first, inclusive, to the second, exclusive. Each has values for the leading columns, and none if that
    /// end is open.
    Range(Vec<BoundValue>, Vec<BoundValue>),
    /// Each has a value for each column.
    List(Vec<Vec<BoundValue>>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BoundValue {
    /// As the database reads it, and as events have it.
    pub text: String,
    pub json: String,
}

/// A table that is to be looked at, with what is known of it.
pub struct PartitionQuery<'a> {
    pub table: &'a Table,
    pub known: Option<&'a Partitions>,
    /// That of the last look which found the `known` ones.
    pub oldest_txid: Option<u64>,
    /// The stream has shown that the known ones may be out of date.
    pub is_in_doubt: bool,
}

/// What a look at the catalog found.
pub struct PartitionLook {
    /// `None` if they are as known.
    pub change: Option<PartitionChange>,
    /// On PostgreSQL, the oldest transaction that was running.
    pub oldest_txid: Option<u64>,
}

pub struct PartitionChange {
    pub now: Partitions,
    /// The look saw what committed before the first, and nothing from the second on.
    pub between: (Lsn, Lsn),
    /// On PostgreSQL, one for each leaf.
    pub histories: Vec<PartitionHistory>,
}

#[derive(Default)]
pub struct PartitionHistory {
    /// It was a table of its own before, and may have brought rows.
    pub was_attached: bool,
    /// It has a new file, and rows from before the last look, so it was rewritten and not truncated.
    pub has_kept_rows: bool,
    /// The transaction that last changed it.
    pub txid: u32,
}

/// What a statement in the binlog did to a table's partitions, with their names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PartitionStatement {
    Truncate(Vec<String>),
    Drop(Vec<String>),
    /// Others have taken their place and their rows, or have been added.
    Reorganize(Vec<String>),
    /// Any of them may have other bounds.
    Redefine,
}

/// A constant in a partition's definition.
#[derive(PartialEq)]
pub enum Constant {
    Text(String),
    Null,
    Lowest,
    Highest,
}

impl Bound {
    /// `None` if a consumer could not tell by the events' values which rows lie within. `value` converts a constant.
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
                    // The lowest value after others is the same as to compare only those.
                    Constant::Lowest if !values.is_empty() => break,
                    _ => return (values.is_empty() && *constant == open).then_some(values),
                }
            }
            Some(values)
        };
        Self::over(columns, BoundValues::Range(end(from, Constant::Lowest)?, end(to, Constant::Highest)?))
    }

    /// Likewise. A key is never NULL, so that constant is left out.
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
        Self::over(columns, BoundValues::List(rows))
    }

    fn over(columns: &[&Column], values: BoundValues) -> Option<Self> {
        let names = columns.iter().map(|column| (!column.is_nullable).then(|| column.name.clone()));
        Some(Self { columns: names.collect::<Option<_>>()?, values })
    }
}

/// The constants within each pair of parentheses. Words outside them are passed over.
pub fn constant_groups(mut text: &str) -> Option<Vec<Vec<Constant>>> {
    let mut groups = Vec::new();
    while let Some((_, inside)) = text.split_once('(') {
        let mut group = Vec::new();
        text = inside;
        loop {
            let (constant, rest) = constant(text.trim_start())?;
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

/// The constant with which the text begins, and what follows it.
fn constant(mut text: &str) -> Option<(Constant, &str)> {
    if !text.starts_with('\'') {
        let (word, rest) = text.split_at(text.find(|it: char| !it.is_ascii_alphanumeric() && !"+-.".contains(it))?);
        let constant = match word {
            "" | "DEFAULT" => return None,
            "NULL" => Constant::Null,
            "MINVALUE" => Constant::Lowest,
            "MAXVALUE" => Constant::Highest,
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
    // What a backslash means depends on the session.
    Some((Constant::Text(Some(parts.join("'")).filter(|it| !it.contains('\\'))?), text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn constants_are_found_whatever_their_texts_hold() {
        let text = |text: &str| Constant::Text(text.into());
        let groups = constant_groups("FOR VALUES FROM ('it''s), (', -1.5) TO (MAXVALUE,NULL)").unwrap();
        assert!(groups == [[text("it's), ("), text("-1.5")], [Constant::Highest, Constant::Null]]);
        for unclear in ["FOR VALUES WITH (modulus 4, remainder 0)", r"('a\'')", "(DEFAULT)", "('é", "(_utf8'a')", "(é)"]
        {
            assert!(constant_groups(unclear).is_none(), "{unclear}");
        }
    }
}
