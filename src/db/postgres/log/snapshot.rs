//! Reads tables as they were at one position of the log.

use std::sync::Arc;

use async_trait::async_trait;

use super::super::Postgres;
use super::super::dialect::literal;
use super::pgoutput::{Declaration, DeclaredColumn, Fields, Malformed};
use super::wire::{TextRow, Wire};
use super::{describe, text};
use crate::db::sql::{Dialect, join, quote};
use crate::db::{Image, Relation, RowOrder, Snapshot};
use crate::error::Result;
use crate::model::catalog::{Column, Table};

/// The catalog's tables answer as of the snapshot, and its functions as of now. A table that has been rewritten in
/// between would look empty.
const TABLE: &str = "
    SELECT c.oid, c.relkind = 'p', sum(greatest(m.reltuples, 0)) FILTER (WHERE m.relkind = 'r')::int8,
      c.oid = to_regclass($1) AND bool_and(m.relkind <> 'r' OR m.relfilenode = pg_relation_filenode(m.oid))
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
      JOIN pg_class m ON m.oid = ANY(c.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)))
    WHERE n.nspname = $2 AND c.relname = $3 GROUP BY 1, 2";

/// The publication's row filter, on a server that has those. No row if the table is not published.
const ROW_FILTER: &str = "
    SELECT to_jsonb(t) ->> 'rowfilter' FROM pg_publication_tables t
    WHERE pubname = $1 AND schemaname = $2 AND tablename = $3";

/// Those that the log carries too. From 15 on the publication lists them, and from 18 on that includes generated ones.
const COLUMNS: &str = "
    SELECT attname, atttypid, atttypmod,
      attname = (pg_identify_object_as_address('pg_class'::regclass, attrelid, attnum)).object_names[3]
    FROM pg_attribute, (SELECT to_jsonb(t) -> 'attnames' FROM pg_publication_tables t
      WHERE pubname = $2 AND schemaname = $3 AND tablename = $4) p(listed)
    WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
      AND coalesce(has_column_privilege(attrelid, attnum, 'SELECT'), true)
      AND coalesce(listed ? attname::text, true)
      AND (attgenerated = '' OR current_setting('server_version_num')::int >= 180000)
    ORDER BY attnum";

/// The connection takes no parameters.
fn filled(statement: &str, values: &[&str]) -> String {
    let mut parts = statement.split('$');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| text + &literal(values[usize::from(part.as_bytes()[0] - b'1')]) + &part[1..])
}

fn cell(row: &TextRow, at: usize) -> &str {
    row.get(at).and_then(Option::as_deref).unwrap_or_default()
}

pub struct Reader {
    database: Arc<Postgres>,
    publication: String,
    /// In the snapshot's transaction, just after a savepoint called `between_tables`.
    wire: Wire,
    columns: Vec<Column>,
    image: Image,
}

impl Reader {
    pub async fn new(database: Arc<Postgres>, publication: &str, mut wire: Wire) -> Result<Self> {
        wire.query("SAVEPOINT between_tables").await?;
        Ok(Self { database, publication: publication.to_owned(), wire, columns: Vec::new(), image: Image::default() })
    }
}

#[async_trait]
impl Snapshot for Reader {
    async fn open(&mut self, table: &Table, order: RowOrder<'_>) -> Result<Option<(Relation, u64)>> {
        let name = Postgres::table(&table.schema, &table.name);
        // Lets go of the last table's lock, and takes this one's.
        self.wire.query(&format!("ROLLBACK TO between_tables; SELECT FROM {name} LIMIT 0")).await?;
        let found = self.wire.query(&filled(TABLE, &[&name, &table.schema, &table.name])).await?.pop();
        let Some(found) = found.filter(|row| cell(row, 3) == "t") else { return Ok(None) };
        let filter = self.wire.query(&filled(ROW_FILTER, &[&self.publication, &table.schema, &table.name])).await?;
        let Some(filter) = filter.first() else { return Ok(None) };
        let names = [cell(&found, 0), &self.publication, &table.schema, &table.name];
        let columns = self.wire.query(&filled(COLUMNS, &names)).await?;
        if columns.iter().any(|row| cell(row, 3) != "t") {
            return Ok(None);
        }
        let column = |row: &TextRow| {
            let (type_id, modifier) = (cell(row, 1).parse().ok()?, cell(row, 2).parse().ok()?);
            Some(DeclaredColumn { is_in_identity: true, name: cell(row, 0).into(), type_id, modifier })
        };
        let declared = Declaration {
            id: cell(&found, 0).parse().map_err(|_| Malformed)?,
            schema: table.schema.clone(),
            name: table.name.clone(),
            identity: b'f',
            columns: columns.iter().map(column).collect::<Option<_>>().ok_or(Malformed)?,
        };
        let relation = describe::relation(&self.database, &declared).await?;
        self.columns.clone_from(&relation.table.columns);

        let names = join(relation.table.column_names().map(quote), ", ");
        // A table that inherits has its changes logged under its own name.
        let only = if cell(&found, 1) == "t" { "" } else { "ONLY " };
        let order = match order {
            RowOrder::Any => String::new(),
            RowOrder::By(columns) => {
                let named = columns.iter().map(|column| quote(&column.name));
                format!(" ORDER BY {}", join(named.chain(Postgres::ROUGH_ORDER.map(str::to_owned)), ", "))
            }
        };
        let filter = Some(cell(filter, 0)).filter(|filter| !filter.is_empty()).unwrap_or("true");
        self.wire.ask(&format!("SELECT {names} FROM {only}{name} WHERE {filter}{order}")).await?;
        Ok(Some((relation, cell(&found, 2).parse().unwrap_or(0))))
    }

    async fn row(&mut self) -> Result<Option<&Image>> {
        loop {
            match self.wire.incoming.next().await? {
                (b'D', body) => {
                    text::read_row(Fields(&body).row(), &self.columns, |_| true, &mut self.image)?;
                    return Ok(Some(&self.image));
                }
                (b'Z', _) => return Ok(None),
                _ => {}
            }
        }
    }
}
