//! Builds the SELECT that reads a PostgreSQL table's existing rows for a snapshot, from the table's current definition.
//! The query returns the columns and rows that the publication covers, sorted so that a read can resume after a key.

use std::sync::Arc;

use super::describe;
use super::partition_catalog::{bounds_filter, partition_filter};
use super::pgoutput::{Fields, Malformed, RawColumn, RawRelation};
use super::wire::{TextRow, Wire};
use crate::db::postgres::Postgres;
use crate::db::postgres::dialect::literal;
use crate::db::sql::{Dialect, join, quote};
use crate::error::Result;
use crate::source::log::protocol::{KeyPosition, Relation, RowOrder, RowScope, Scan};

/// Selects a string that changes whenever the table, its columns, its key or its entry in the publication does.
const FINGERPRINT: &str = "
    SELECT concat_ws('/', id, (SELECT string_agg(xmin::text, ',' ORDER BY attnum) FROM pg_attribute WHERE attrelid = id AND attnum > 0),
      (SELECT conindid FROM pg_constraint WHERE conrelid = id AND contype = 'p'),
      (SELECT indexrelid FROM pg_index WHERE indrelid = id AND indisreplident),
      (SELECT r.oid FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid WHERE prrelid = id AND pubname = $2))
    FROM (SELECT to_regclass($1)::oid AS id) t WHERE id IS NOT NULL";

const TABLE: &str = "
    SELECT c.oid, c.relkind = 'p', sum(greatest(m.reltuples, 0)) FILTER (WHERE m.relkind = 'r')::int8, getdatabaseencoding() = 'UTF8'
    FROM pg_class c JOIN pg_class m ON m.oid = ANY(c.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)))
    WHERE c.oid = to_regclass($1) GROUP BY 1, 2";

/// Selects the publication's row filter, if the server supports them. Returns no row if the table is not published.
const ROW_FILTER: &str = "
    SELECT to_jsonb(t) ->> 'rowfilter' FROM pg_publication_tables t
    WHERE pubname = $1 AND schemaname = $2 AND tablename = $3";

/// Selects the columns that the log also contains. The publication lists them from version 15, generated ones from 18.
const COLUMNS: &str = "
    SELECT attname, atttypid, atttypmod
    FROM pg_attribute, (SELECT to_jsonb(t) -> 'attnames' FROM pg_publication_tables t
      WHERE pubname = $2 AND schemaname = $3 AND tablename = $4) p(listed)
    WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
      AND coalesce(has_column_privilege(attrelid, attnum, 'SELECT'), true)
      AND coalesce(listed ? attname::text, true)
      AND (attgenerated = '' OR current_setting('server_version_num')::int >= 180000)
    ORDER BY attnum";

/// Selects each primary key column's name, its type, a token for its sort order, and whether `>` resolves to the
/// index's operator. That may be false for a type whose schema is outside the search path. Without a primary key,
/// the replica identity's index serves.
const KEY: &str = "
    SELECT attname, format_type(atttypid, atttypmod), concat_ws(':', attnum, atttypid, attcollation),
      has_column_privilege(attrelid, attnum, 'SELECT') AND EXISTS (SELECT FROM pg_opclass c JOIN pg_amop
        ON (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, opcintype, opcintype, 5)
        WHERE c.oid = indclass[place - 1] AND pg_operator_is_visible(amopopr))
    FROM pg_index, unnest(indkey) WITH ORDINALITY k(number, place), pg_attribute
    WHERE indexrelid = (SELECT indexrelid FROM pg_index WHERE indrelid = $1 AND (indisprimary OR indisreplident)
        ORDER BY indisprimary DESC LIMIT 1)
      AND place <= indnkeyatts AND attrelid = indrelid AND attnum = number
    ORDER BY place";

/// Replaces `$1` to `$9` with quoted literals, because `Wire` does not support bind parameters.
pub fn with_literals(statement: &str, values: &[&str]) -> String {
    let mut parts = statement.split('$');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| text + &literal(values[usize::from(part.as_bytes()[0] - b'1')]) + &part[1..])
}

pub fn cell(row: &TextRow, at: usize) -> &str {
    row.get(at).and_then(Option::as_deref).unwrap_or_default()
}

pub struct ScanPlan {
    pub fingerprint: String,
    pub relation: Arc<Relation>,
    pub estimated_rows: u64,
    /// An index returns the rows in order, so a chunk's cost depends only on its own size.
    pub uses_index: bool,
    /// The select list: `xmin`, the relation's columns, and any key expressions that are not among them.
    outputs: Vec<String>,
    source: String,
    order: String,
    /// Empty if the read cannot be resumed.
    key: Vec<KeyPart>,
    /// Identifies the sort order, so that a `KeyPosition` from another order is ignored.
    order_id: String,
    /// If the database is not UTF-8, key values are read as hex, since converting them may lose a character.
    is_utf8: bool,
}

struct KeyPart {
    /// A position in `outputs`.
    output: usize,
    sql_type: String,
}

impl ScanPlan {
    /// The query returns no row if the table does not exist.
    pub fn fingerprint_query(name: &str, publication: &str) -> String {
        with_literals(FINGERPRINT, &[name, publication])
    }

    /// The caller must have locked the table. Returns `None` if the table is not published.
    pub async fn new(
        database: &Postgres,
        wire: &mut Wire,
        publication: &str,
        scan: &Scan,
        fingerprint: String,
    ) -> Result<Option<Self>> {
        let name = Postgres::table(&scan.schema, &scan.name);
        let Some(table) = wire.query(&with_literals(TABLE, &[&name])).await?.pop() else { return Ok(None) };
        let filter_query = with_literals(ROW_FILTER, &[publication, &scan.schema, &scan.name]);
        let Some(filter) = wire.query(&filter_query).await?.pop() else { return Ok(None) };
        let id = cell(&table, 0);
        let columns = wire.query(&with_literals(COLUMNS, &[id, publication, &scan.schema, &scan.name])).await?;
        let column = |row: &TextRow| {
            let type_id = cell(row, 1).parse().ok()?;
            let modifier = cell(row, 2).parse().ok()?;
            Some(RawColumn { is_in_identity: true, name: cell(row, 0).into(), type_id, modifier })
        };
        let declared = RawRelation {
            id: id.parse().map_err(|_| Malformed)?,
            schema: scan.schema.clone(),
            name: scan.name.clone(),
            identity: b'f',
            columns: columns.iter().map(column).collect::<Option<_>>().ok_or(Malformed)?,
        };
        let relation = describe::relation(database, &declared).await?;

        // ONLY excludes inheritance children, because their changes are logged under their own names.
        let only = if cell(&table, 1) == "t" { "" } else { "ONLY " };
        let filter = Some(cell(&filter, 0)).filter(|filter| !filter.is_empty()).unwrap_or("true");
        let scope = match &scan.scope {
            RowScope::Table => None,
            RowScope::Partition(id) => Some(partition_filter(wire, *id).await?),
            RowScope::Where(condition) => Some(condition.to_string()),
            RowScope::Within(bounds) => bounds_filter(&relation.table, bounds),
        };
        let scope = scope.as_deref().unwrap_or("true");
        let mut plan = Self {
            fingerprint,
            outputs: ["xmin".to_owned()].into_iter().chain(relation.table.column_names().map(quote)).collect(),
            relation: Arc::new(relation),
            estimated_rows: cell(&table, 2).parse().unwrap_or(0),
            uses_index: false,
            source: format!("{only}{name} t WHERE ({filter}) AND ({scope})"),
            order: String::new(),
            key: Vec::new(),
            order_id: id.to_owned(),
            is_utf8: cell(&table, 3) == "t",
        };
        match &scan.order {
            RowOrder::WriteTime(columns) => {
                plan.order = join(
                    columns.iter().map(|it| quote(it)).chain(Postgres::ROUGH_INSERT_ORDER.map(str::to_owned)),
                    ", ",
                );
            }
            RowOrder::Key(event_key) => plan.order_by_key(&wire.query(&with_literals(KEY, &[id])).await?, event_key),
        }
        Ok(Some(plan))
    }

    fn order_by_key(&mut self, primary_key: &[TextRow], event_key: &[String]) {
        self.uses_index = !primary_key.is_empty() && primary_key.iter().all(|row| cell(row, 3) == "t");
        // Without a usable index, the rows are sorted by the key's text, which works for any type and for NULL.
        let as_text = format!(r#"ROW({})::text COLLATE "C""#, join(event_key.iter().map(|name| quote(name)), ", "));
        let parts = if self.uses_index {
            Vec::from_iter(primary_key.iter().map(|row| (quote(cell(row, 0)), cell(row, 1), cell(row, 2))))
        } else {
            vec![(as_text.clone(), "text", &*self.fingerprint)]
        };
        self.order = join(parts.iter().map(|(expression, ..)| expression.clone()), ", ");
        for (mut expression, sql_type, id) in parts {
            if !self.is_utf8 {
                expression = format!("encode(convert_to(({expression})::text, getdatabaseencoding()), 'hex')");
            }
            let output = self.outputs.iter().position(|it| *it == expression).unwrap_or_else(|| {
                self.outputs.push(expression);
                self.outputs.len() - 1
            });
            self.key.push(KeyPart { output, sql_type: sql_type.to_owned() });
            self.order_id += &format!("/{id}");
        }
    }

    pub fn select(&self, after: Option<&KeyPosition>) -> String {
        let after = after.filter(|after| after.order == self.order_id && after.values.len() == self.key.len());
        let values = after.and_then(|after| {
            let cast =
                |(value, part): (&String, &KeyPart)| Some(format!("{}::{}", self.literal(value)?, part.sql_type));
            after.values.iter().zip(&self.key).map(cast).collect::<Option<Vec<_>>>()
        });
        let start = values.map_or(String::new(), |values| format!(" AND ({}) > ({})", self.order, values.join(", ")));
        format!("SELECT {} FROM {}{start} ORDER BY {}", self.outputs.join(", "), self.source, self.order)
    }

    fn literal(&self, value: &str) -> Option<String> {
        if self.is_utf8 {
            return Some(literal(value));
        }
        let bytes = hex::decode(value).ok()?;
        Some(format!("E'{}'", String::from_iter(bytes.iter().map(|byte| format!("\\x{byte:02x}")))))
    }

    pub fn key_position(&self, row: Fields) -> Option<KeyPosition> {
        let value = |part: &KeyPart| row.row().nth(part.output)?.ok()?.text().map(Into::into);
        let values = self.key.iter().map(value).collect::<Option<Vec<_>>>().filter(|values| !values.is_empty())?;
        Some(KeyPosition { order: self.order_id.clone(), values })
    }
}
