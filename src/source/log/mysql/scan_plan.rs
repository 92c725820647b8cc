//! The query by which a snapshot reads a table as it is defined now.

use crate::db::mysql::Mysql;
use crate::db::mysql::dialect::collated;
use crate::db::mysql::values::{is_numeric, quoted};
use crate::db::sql::{Dialect, join, stored};
use crate::model::catalog::{Column, Table};
use crate::source::log::protocol::{KeyPosition, RowOrder, Scan};
use crate::value::{Kind, Value};

/// The types whose index can be entered at a value that is given as text. An enumeration, for one, sorts otherwise.
const NUMBERS: [&str; 6] = ["tinyint", "smallint", "mediumint", "int", "bigint", "decimal"];
const STRINGS: [&str; 4] = ["char", "varchar", "binary", "varbinary"];
const OTHERS: [&str; 5] = ["date", "datetime", "timestamp", "uuid", "inet6"];

pub struct ScanPlan {
    /// Of the table's columns. The key's texts follow them in each row.
    pub kinds: Vec<Kind>,
    /// An index gives the rows in their order, so that a chunk costs no more than its rows.
    pub is_by_index: bool,
    source: String,
    order: String,
    /// Empty if the read cannot be resumed.
    key: Vec<KeyPart>,
    /// Names the order, so that a position in another is not used.
    key_id: String,
}

struct KeyPart {
    expression: String,
    form: Form,
}

/// How a value of the key is read, and written again.
enum Form {
    Number,
    /// As hex, since a character set's conversion may lose something.
    Bytes(Box<Column>),
    Text,
}

impl KeyPart {
    fn of(column: &Column) -> Option<Self> {
        let form = match column.sql_type.split(' ').next()? {
            name if NUMBERS.contains(&name) && is_numeric(column) => Form::Number,
            name if STRINGS.contains(&name) => Form::Bytes(column.clone().into()),
            name if OTHERS.contains(&name) => Form::Text,
            _ => return None,
        };
        Some(Self { expression: stored(column), form })
    }

    fn output(&self) -> String {
        match self.form {
            Form::Bytes(_) => format!("HEX({})", self.expression),
            Form::Number | Form::Text => self.expression.clone(),
        }
    }

    fn literal(&self, value: &str) -> Option<String> {
        let consists_of = |allowed: &str| value.chars().all(|it| it.is_ascii_digit() || allowed.contains(it));
        match &self.form {
            Form::Number => consists_of("-.").then(|| value.to_owned()),
            Form::Bytes(_) if !consists_of("ABCDEF") => None,
            Form::Bytes(column) => Some(collated(column, &format!("X'{value}'"))),
            Form::Text => Some(quoted(value)),
        }
    }
}

impl ScanPlan {
    pub fn new(table: &Table, scan: &Scan) -> Self {
        let named = |names: &[String]| Vec::from_iter(names.iter().filter_map(|name| table.column_named(name)));
        let primary_key = table.columns_at(&table.key);
        let by_index = primary_key.iter().map(|column| KeyPart::of(column)).collect::<Option<Vec<_>>>();
        let (key, sorted_by, is_by_index) = match (&scan.order, by_index.filter(|key| !key.is_empty())) {
            (RowOrder::Key(_), Some(key)) => (key, primary_key, true),
            (RowOrder::Key(names), None) => {
                // Any values can be sorted by their hash, however long they are and NULL included.
                let parts =
                    join(named(names).into_iter().map(|it| format!("HEX(CAST({} AS binary))", stored(it))), ", ");
                let expression = format!("CAST(SHA2(CONCAT_WS(',', '', {parts}), 256) AS binary(64))");
                (
                    vec![KeyPart { expression, form: Form::Bytes(Column::new("", Kind::Bytes, "binary").into()) }],
                    named(names),
                    false,
                )
            }
            (RowOrder::Age(names), _) => {
                let counter = table.columns.iter().filter(|column| column.is_serial);
                (Vec::new(), named(names).into_iter().chain(counter).collect(), false)
            }
        };
        let order = if key.is_empty() {
            join(sorted_by.iter().map(|column| stored(column)), ", ")
        } else {
            join(key.iter().map(|part| part.expression.clone()), ", ")
        };
        let id = |column: &&Column| {
            format!("{}:{}:{}", column.name, column.sql_type, column.collation.as_deref().unwrap_or_default())
        };
        let outputs = table.columns.iter().map(|column| Mysql::output(column, &stored(column)));
        let source = format!(
            "{} FROM {} t{}",
            join(outputs.chain(key.iter().map(KeyPart::output)), ", "),
            Mysql::table(&table.schema, &table.name),
            if is_by_index { " FORCE INDEX (PRIMARY)" } else { "" },
        );
        Self {
            kinds: table.columns.iter().map(|column| column.kind.clone()).collect(),
            is_by_index,
            source,
            order,
            key,
            key_id: format!("{is_by_index}/{}", join(sorted_by.iter().map(id), "/")),
        }
    }

    /// Without an index, each chunk would scan the whole table, so one query gives all that is left.
    pub fn select(&self, after: Option<&KeyPosition>, rows: usize) -> String {
        let mut text = format!("SELECT {}", self.source);
        text.extend(after.and_then(|after| self.follows(after)).map(|condition| format!(" WHERE {condition}")));
        text.extend((!self.order.is_empty()).then(|| format!(" ORDER BY {}", self.order)));
        text.extend(self.is_by_index.then(|| format!(" LIMIT {rows}")));
        text
    }

    /// The condition that a row comes after the position. A comparison of two rows would not use the index.
    fn follows(&self, after: &KeyPosition) -> Option<String> {
        (after.order == self.key_id && after.values.len() == self.key.len()).then_some(())?;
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
        Some(KeyPosition { order: self.key_id.clone(), values })
    }
}
