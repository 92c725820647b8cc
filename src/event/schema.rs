//! What Debezium's format needs to know of a table, beyond the JSON of its values.

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct EventSchema {
    pub engine: String,
    /// `type-prefix`, which stands for Debezium's `topic.prefix`.
    pub prefix: String,
    pub database: String,
    pub schema: String,
    pub table: String,
    pub fields: Vec<SchemaField>,
    /// Positions in `fields`, in the key's order.
    pub key: Vec<usize>,
}

/// A name and an encoding.
#[derive(Debug, Serialize, Deserialize)]
pub struct SchemaField(pub String, pub Encoding);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Encoding {
    AsIs,
    Integer,
    /// With its declared scale.
    Decimal(Option<i32>),
    Date,
    /// These two with the microseconds in their unit.
    Time(i64),
    Timestamp(i64),
    Zoned,
    /// With so many decimals, where `Zoned` has six.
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
