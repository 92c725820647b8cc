//! Maps each kind of column to a GraphQL scalar, and lists the filter operators.

use crate::db::Comparison;
use crate::value::Kind;

/// The result type of a write to a table with a non-integer key: the key, or for a delete the row count.
pub const KEY_OR_COUNT: &str = "KeyOrCount";

pub const CUSTOM: [(&str, &str); 6] = [
    ("BigInt", "A 64-bit integer, with every digit. Input may also be a string."),
    ("Decimal", "An exact number, or NaN, Infinity or -Infinity as a string. Input may also be a string."),
    ("DateTime", "ISO 8601 with no offset, such as 2026-07-11T22:04:11."),
    ("DateTimeOffset", "RFC 3339, such as 2026-07-11T22:04:11Z. Output is in UTC."),
    ("JSON", "Any JSON value."),
    (KEY_OR_COUNT, "The key of the written row, or for a delete the number of rows."),
];

/// The scalars that a column can have. Each has its own filter type.
pub const COLUMN_TYPES: [&str; 9] =
    ["Int", "BigInt", "Decimal", "Float", "Boolean", "String", "DateTime", "DateTimeOffset", "JSON"];

pub fn for_kind(kind: &Kind) -> &'static str {
    match kind {
        Kind::Int => "Int",
        Kind::BigInt | Kind::Unsigned => "BigInt",
        Kind::Decimal => "Decimal",
        Kind::Float => "Float",
        Kind::Bool => "Boolean",
        Kind::Text | Kind::Other | Kind::Date | Kind::Time | Kind::Bytes | Kind::Native(_) => "String",
        Kind::Timestamp => "DateTime",
        Kind::TimestampTz => "DateTimeOffset",
        // A GraphQL list type has a fixed number of dimensions, and an array column does not.
        Kind::Json | Kind::Untyped | Kind::Array(_) => "JSON",
    }
}

/// Returns the scalar that replaces `name` during validation, if any. This lets a number be written as a string, and a
/// variable keep its type when a column is widened. Values are checked against their columns later.
pub fn lenient(name: &str) -> Option<&'static str> {
    match name {
        "ID" | "Int" | "Short" | "Byte" | "BigInt" | "Float" => Some("Decimal"),
        "DateTime" | "DateTimeOffset" => Some("String"),
        _ => None,
    }
}

pub fn filter_type(scalar: &str) -> String {
    format!("FilterType{scalar}Input")
}

#[derive(Clone, Copy)]
pub enum Test {
    Compare(Comparison),
    In,
    Between,
    Null,
    /// A LIKE pattern: the wildcards that go before and after the escaped text.
    Text(&'static str, &'static str),
    Like,
}

/// Each filter operator's name, its test, and whether that is negated.
pub const OPERATORS: [(&str, Test, bool); 19] = [
    ("_eq", Test::Compare(Comparison::Equal), false),
    ("_neq", Test::Compare(Comparison::Equal), true),
    ("_gt", Test::Compare(Comparison::Greater), false),
    ("_gte", Test::Compare(Comparison::AtLeast), false),
    ("_lt", Test::Compare(Comparison::Less), false),
    ("_lte", Test::Compare(Comparison::AtMost), false),
    ("_in", Test::In, false),
    ("_nin", Test::In, true),
    ("_between", Test::Between, false),
    ("_nbetween", Test::Between, true),
    ("_null", Test::Null, false),
    ("_contains", Test::Text("%", "%"), false),
    ("_ncontains", Test::Text("%", "%"), true),
    ("_starts_with", Test::Text("", "%"), false),
    ("_nstarts_with", Test::Text("", "%"), true),
    ("_ends_with", Test::Text("%", ""), false),
    ("_nends_with", Test::Text("%", ""), true),
    ("_like", Test::Like, false),
    ("_nlike", Test::Like, true),
];

impl Test {
    /// Returns the operand's type on a column of `scalar`, or `None` if the test does not apply to that scalar.
    pub fn operand(self, scalar: &str) -> Option<String> {
        match self {
            Self::Compare(_) => Some(scalar.to_owned()),
            Self::In | Self::Between => Some(format!("[{scalar}]")),
            Self::Null => Some("Boolean".to_owned()),
            Self::Text(..) | Self::Like => (scalar == "String").then(|| scalar.to_owned()),
        }
    }
}
