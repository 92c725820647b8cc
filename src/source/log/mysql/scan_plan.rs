//! Builds the SELECT that reads a MySQL table's existing rows for a snapshot, from the table's current definition. So
//! that a read can resume after a given row, it sorts by the primary key or, if there is no usable one, by a hash of
//! the columns that identify a row.

use crate::db::mysql::Mysql;
use crate::db::mysql::dialect::collated;
use crate::db::mysql::values::{is_numeric, quoted};
use crate::db::sql::{Dialect, join, qualified};
use crate::model::catalog::{Column, Table};
use crate::source::log::protocol::{KeyPosition, RowOrder, RowScope, Scan};
use crate::value::{Kind, Value};

/// The key types whose index can be searched with a value given as text. ENUM, for example, does not sort by its text.
const NUMBERS: [&str; 6] = ["tinyint", "smallint", "mediumint", "int", "bigint", "decimal"];
const STRINGS: [&str; 4] = ["char", "varchar", "binary", "varbinary"];
const OTHERS: [&str; 5] = ["date", "datetime", "timestamp", "uuid", "inet6"];

pub struct ScanPlan {
    /// The kinds of the table's columns. In each result row, the key's values follow these columns as text.
    pub kinds: Vec<Kind>,
    /// An index returns the rows in order, so a chunk's cost depends only on its own size.
    pub uses_index: bool,
    source: String,
    condition: Option<String>,
    order: String,
    /// Empty if the read cannot be resumed.
    key: Vec<KeyPart>,
    /// Identifies the sort order, so that a `KeyPosition` from another order is ignored.
    order_id: String,
}

struct KeyPart {
    expression: String,
    format: KeyFormat,
}

/// How a key value is selected, and later written back as an SQL literal.
enum KeyFormat {
    Number,
    /// As hex, since converting between character sets may lose information.
    Bytes(Box<Column>),
    Text,
}

impl KeyPart {
    fn for_column(column: &Column) -> Option<Self> {
        let format = match column.sql_type.split(' ').next()? {
            name if NUMBERS.contains(&name) && is_numeric(column) => KeyFormat::Number,
            name if STRINGS.contains(&name) => KeyFormat::Bytes(column.clone().into()),
            name if OTHERS.contains(&name) => KeyFormat::Text,
            _ => return None,
        };
        Some(Self { expression: qualified(column), format })
    }

    fn output(&self) -> String {
        match self.format {
            KeyFormat::Bytes(_) => format!("HEX({})", self.expression),
            KeyFormat::Number | KeyFormat::Text => self.expression.clone(),
        }
    }

    fn literal(&self, value: &str) -> Option<String> {
        let consists_of = |allowed: &str| value.chars().all(|it| it.is_ascii_digit() || allowed.contains(it));
        match &self.format {
            KeyFormat::Number => consists_of("-.").then(|| value.to_owned()),
            KeyFormat::Bytes(_) if !consists_of("ABCDEF") => None,
            KeyFormat::Bytes(column) => Some(collated(column, &format!("X'{value}'"))),
            KeyFormat::Text => Some(quoted(value)),
        }
    }
}

impl ScanPlan {
    pub fn new(table: &Table, scan: &Scan) -> Self {
        let named = |names: &[String]| Vec::from_iter(names.iter().filter_map(|name| table.column_named(name)));
        let primary_key = table.columns_at(&table.key);
        let by_index = primary_key.iter().map(|column| KeyPart::for_column(column)).collect::<Option<Vec<_>>>();
        let (key, sorted_by, uses_index) = match (&scan.order, by_index.filter(|key| !key.is_empty())) {
            (RowOrder::Key(_), Some(key)) => (key, primary_key, true),
            (RowOrder::Key(names), None) => {
                // Sorting by a hash works for values of any type and length, and for NULL.
                let parts =
                    join(named(names).into_iter().map(|it| format!("HEX(CAST({} AS binary))", qualified(it))), ", ");
                let expression = format!("CAST(SHA2(CONCAT_WS(',', '', {parts}), 256) AS binary(64))");
                let format = KeyFormat::Bytes(Column::new("", Kind::Bytes, "binary").into());
                (vec![KeyPart { expression, format }], named(names), false)
            }
            (RowOrder::WriteTime(names), _) => {
                let counter = table.columns.iter().filter(|column| column.is_serial);
                (Vec::new(), named(names).into_iter().chain(counter).collect(), false)
            }
        };
        let order = if key.is_empty() {
            join(sorted_by.iter().map(|column| qualified(column)), ", ")
        } else {
            join(key.iter().map(|part| part.expression.clone()), ", ")
        };
        let id = |column: &&Column| {
            format!("{}:{}:{}", column.name, column.sql_type, column.collation.as_deref().unwrap_or_default())
        };
        let outputs = table.columns.iter().map(|column| Mysql::output(column, &qualified(column)));
        let source = format!(
            "{} FROM {} t{}",
            join(outputs.chain(key.iter().map(KeyPart::output)), ", "),
            Mysql::table(&table.schema, &table.name),
            if uses_index { " FORCE INDEX (PRIMARY)" } else { "" },
        );
        Self {
            kinds: table.columns.iter().map(|column| column.kind.clone()).collect(),
            uses_index,
            source,
            condition: if let RowScope::Where(condition) = &scan.scope { Some(condition.to_string()) } else { None },
            order,
            key,
            order_id: format!("{uses_index}/{}", join(sorted_by.iter().map(id), "/")),
        }
    }

    /// Returns the next query. Without an index each chunk would scan the whole table, so the query then has no LIMIT.
    pub fn select(&self, after: Option<&KeyPosition>, rows: usize) -> String {
        let mut text = format!("SELECT {}", self.source);
        let start = after.and_then(|after| self.after_condition(after)).map(|condition| format!("({condition})"));
        let conditions = join(start.into_iter().chain(self.condition.clone()), " AND ");
        text.extend((!conditions.is_empty()).then(|| format!(" WHERE {conditions}")));
        text.extend((!self.order.is_empty()).then(|| format!(" ORDER BY {}", self.order)));
        text.extend(self.uses_index.then(|| format!(" LIMIT {rows}")));
        text
    }

    /// Returns the SQL condition that a row sorts after `after`. `(a, b) > (x, y)` would not use the index.
    fn after_condition(&self, after: &KeyPosition) -> Option<String> {
        (after.order == self.order_id && after.values.len() == self.key.len()).then_some(())?;
        let mut condition = None;
        for (part, value) in self.key.iter().zip(&after.values).rev() {
            let expression = &part.expression;
            let value = part.literal(value)?;
            let ties = condition.map_or(String::new(), |rest| format!(" OR {expression} = {value} AND ({rest})"));
            condition = Some(format!("{expression} > {value}{ties}"));
        }
        condition
    }

    pub fn key_position(&self, cells: &[Value]) -> Option<KeyPosition> {
        let values = cells.iter().map(|cell| cell.as_text().map(Into::into)).collect::<Option<_>>()?;
        Some(KeyPosition { order: self.order_id.clone(), values })
    }
}
