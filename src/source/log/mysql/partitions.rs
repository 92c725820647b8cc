//! Reads a table's partitions and their bounds from `information_schema`. They must be known in advance: when a
//! partition is dropped or truncated, the binlog has only its name, which does not say which rows were removed.

use super::Binlog;
use crate::db::mysql::session::{RowFormat, Session};
use crate::db::mysql::values::{self, quoted};
use crate::error::Result;
use crate::model::catalog::{Column, Table};
use crate::source::log::protocol::{
    BinlogPosition, BinlogPositions, Bound, BoundValue, Constant, Partition, PartitionChange, PartitionPoll,
    PartitionQuery, Partitions, parse_constants,
};
use crate::value::Value;

impl Binlog {
    pub(super) async fn poll_partitions(
        &self,
        queries: &[PartitionQuery<'_>],
        binlog_position: &BinlogPosition,
    ) -> Result<Vec<Option<PartitionPoll>>> {
        let is_due = |query: &PartitionQuery| query.known.is_none() || query.may_be_stale;
        if !queries.iter().any(is_due) {
            return Ok(queries.iter().map(|_| None).collect());
        }
        let low = self.end_of_log(binlog_position).await?;
        let mut session = self.database.autocommit().await?;
        let mut found = Vec::new();
        for query in queries {
            found.push(if is_due(query) { Some(read_partitions(&mut session, query.table).await?) } else { None });
        }
        drop(session);
        let between = (low, self.end_of_log(binlog_position).await?);
        let poll = |leaves| {
            let current = Partitions { leaves, ..Partitions::default() };
            PartitionPoll {
                change: Some(PartitionChange { current, between, histories: Vec::new() }),
                oldest_txid: None,
            }
        };
        Ok(found.into_iter().map(|leaves| leaves.map(poll)).collect())
    }
}

async fn read_partitions(session: &mut Session, table: &Table) -> Result<Vec<Partition>> {
    let query = format!(
        "SELECT PARTITION_NAME, PARTITION_METHOD, PARTITION_EXPRESSION, PARTITION_DESCRIPTION FROM information_schema.PARTITIONS \
         WHERE TABLE_SCHEMA = {} AND TABLE_NAME = {} AND PARTITION_NAME IS NOT NULL \
         AND coalesce(SUBPARTITION_ORDINAL_POSITION, 1) = 1 ORDER BY PARTITION_ORDINAL_POSITION",
        quoted(&table.schema),
        quoted(&table.name),
    );
    let mut leaves = Vec::new();
    let mut previous = Some(vec![Constant::MinValue]);
    for row in session.rows(query, RowFormat::TEXTS).await? {
        let [name, method, expression, description] =
            [0, 1, 2, 3].map(|at| row[at].as_text().unwrap_or_default().into_owned());
        let column = |name: &str| table.column_named(name.strip_prefix(['`', '"'])?.strip_suffix(['`', '"'])?);
        let columns = expression.split(',').map(column).collect::<Option<Vec<_>>>();
        let groups =
            parse_constants(&if description.starts_with('(') { description } else { format!("({description})") });
        let bound = match (method.split(' ').next(), columns, groups) {
            (Some("RANGE"), Some(columns), groups) => {
                let from = std::mem::replace(&mut previous, groups.and_then(|mut groups| groups.pop()));
                from.zip(previous.as_ref()).and_then(|(from, to)| Bound::range(&columns, [&from, to], value))
            }
            (Some("LIST"), Some(columns), Some(groups)) => {
                Bound::list(&columns, &Vec::from_iter(groups.iter().flat_map(|it| it.chunks(columns.len()))), value)
            }
            _ => None,
        };
        leaves.push(Partition { name, bounds: bound.map(|bound| vec![bound]), ..Partition::default() });
    }
    Ok(leaves)
}

fn value(column: &Column, constant: &str) -> Option<BoundValue> {
    let given = Value::text(constant);
    let text = values::input_text(column, &given).ok()??;
    Some(BoundValue { json: values::decode(text.as_bytes(), &column.kind).to_json(), text: text.into_owned() })
}
