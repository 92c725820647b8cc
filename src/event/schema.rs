//! The event schema: a table's names, field types and key, which Debezium's format needs beyond the JSON values.

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct EventSchema {
    pub engine: String,
    /// The `type-prefix` setting, which takes the place of Debezium's `topic.prefix`.
    pub prefix: String,
    pub database: String,
    pub schema: String,
    pub table: String,
    pub fields: Vec<SchemaField>,
    /// The indexes in `fields` of the key's fields, in key order.
    pub key: Vec<usize>,
}

/// A field's name, and how Debezium's format encodes its values.
#[derive(Debug, Serialize, Deserialize)]
pub struct SchemaField(pub String, pub Encoding);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Encoding {
    AsIs,
    Integer,
    /// Contains the declared scale, if the column has one.
    Decimal(Option<i32>),
    Date,
    /// `Time` and `Timestamp` are written as integers. Each contains the size of its unit in microseconds.
    Time(i64),
    Timestamp(i64),
    Zoned,
    /// A timestamp with a time zone, padded to this many fractional digits. `Zoned` pads to six.
    ZonedTo(u32),
    /// A boolean as 0 or 1.
    Digit,
    Interval,
    Json,
    Bytes,
    Bit,
    Bits,
    Array(Box<Encoding>),
}
