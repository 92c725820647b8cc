//! Looks up the partitions of the captured tables, since the log is silent when one is attached, detached or emptied.

use std::collections::HashMap;

use super::scan_plan::{cell, filled};
use super::watermarks::end_of_log;
use super::wire::{Purpose, TextRow, Wire};
use super::{PostgresLog, text};
use crate::db::postgres::Postgres;
use crate::db::postgres::dialect::literal;
use crate::db::sql::{Dialect, join, quote};
use crate::error::Result;
use crate::event::Lsn;
use crate::model::catalog::{Column, Table};
use crate::source::log::protocol::{
    Bound, BoundValue, BoundValues, Partition, PartitionChange, PartitionHistory, PartitionLook, PartitionQuery,
    Partitions, constant_groups,
};
use crate::value::Kind;

/// A row for each partitioned table, and one for each of its leaves. It takes no lock. A table that was made as a
/// partition got its own columns in the same command as the system's, where attaching one updates them.
const LEAVES: &str = "
    SELECT place, id::int8, (SELECT string_agg(concat_ws(':', attnum, atttypid, atttypmod), ',' ORDER BY attnum)
        FROM pg_attribute WHERE attrelid = id AND attnum > 0),
      pg_snapshot_xmin(pg_current_snapshot())::text::int8, head::text,
      c.oid::int8, c.relnamespace::regnamespace::text, c.relname::text, c.relfilenode::int8, attachment, c.xmin::text::int8,
      EXISTS (SELECT FROM unnest(path) member WHERE NOT EXISTS (SELECT FROM pg_attribute a JOIN pg_attribute s
        ON s.attrelid = a.attrelid AND s.attnum = -1 AND (a.xmin::text, a.cmin::text) = (s.xmin::text, s.cmin::text)
        WHERE a.attrelid = member AND a.attnum > 0))
    FROM given JOIN pg_partitioned_table ON partrelid = id
      CROSS JOIN coalesce(CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END)
        AS head
      LEFT JOIN LATERAL (WITH RECURSIVE tree(leaf, path, attachment) AS (SELECT id, '{}'::oid[], '' UNION ALL
          SELECT inhrelid, path || inhrelid, attachment || '/' || i.xmin FROM pg_inherits i JOIN tree ON inhparent = leaf)
        SELECT * FROM tree JOIN pg_class k ON k.oid = leaf AND k.relkind = 'r') t ON true
      LEFT JOIN pg_class c ON c.oid = t.leaf
    ORDER BY place, c.oid";

/// For each partition at any level: its parent, its bound, and its parent's key. That has no name for an expression, or
/// for a column that is compared in another way than its own.
const BOUNDS: &str = "
    WITH RECURSIVE tree(id, parent) AS (SELECT $1::oid, 0::oid UNION ALL
      SELECT inhrelid, id FROM pg_inherits JOIN tree ON inhparent = id)
    SELECT id, parent, pg_get_expr(relpartbound, 0), (SELECT json_agg(CASE WHEN opcdefault AND collation_id = attcollation
        THEN attname END ORDER BY place)
      FROM unnest(partattrs::int2[], partclass::oid[], partcollation::oid[]) WITH ORDINALITY k(number, class, collation_id, place)
        JOIN pg_opclass o ON o.oid = class LEFT JOIN pg_attribute ON attrelid = parent AND attnum = number)
    FROM tree JOIN pg_class c ON c.oid = id JOIN pg_partitioned_table ON partrelid = parent";

impl PostgresLog {
    pub(super) async fn partition_looks(&self, queries: &[PartitionQuery<'_>]) -> Result<Vec<Option<PartitionLook>>> {
        let rows = self.about(&Vec::from_iter(queries.iter().map(|query| query.table)), LEAVES).await?;
        let mut looks = Vec::from_iter(queries.iter().map(|_| None));
        for rows in rows.chunk_by(|a, b| a.get::<_, i64>(0) == b.get::<_, i64>(0)) {
            let (at, table) = (rows[0].get::<_, i64>(0) as usize - 1, &rows[0]);
            let mut now = Partitions { table_id: table.get(1), column_types: table.get(2), leaves: Vec::new() };
            let mut histories = Vec::new();
            for row in rows.iter().filter(|row| row.get::<_, Option<i64>>(5).is_some()) {
                let name = [row.get::<_, &str>(6).trim_matches('"'), row.get(7)].join(".");
                now.leaves.push(Partition {
                    name,
                    bounds: None,
                    id: row.get(5),
                    file: row.get(8),
                    attachment: row.get(9),
                });
                histories.push(PartitionHistory {
                    was_attached: row.get(11),
                    has_kept_rows: false,
                    txid: row.get::<_, i64>(10) as u32,
                });
            }
            let mut change = None;
            if queries[at].is_in_doubt || queries[at].known.is_none_or(|known| !is_same(known, &now, queries[at].table))
            {
                self.complete(&queries[at], &mut now, &mut histories).await?;
                // The first look is only a starting point, so nothing waits for the stream.
                let high = if queries[at].known.is_some() { end_of_log(&self.database).await? } else { Lsn(0) };
                change = Some(PartitionChange {
                    now,
                    between: (Lsn::parse(table.get(4)).unwrap_or_default(), high),
                    histories,
                });
            }
            looks[at] = Some(PartitionLook { change, oldest_txid: Some(table.get::<_, i64>(3).cast_unsigned()) });
        }
        Ok(looks)
    }

    /// Adds what takes more than a look at the catalog. The connection gives values in the text of the stream.
    async fn complete(
        &self,
        query: &PartitionQuery<'_>,
        now: &mut Partitions,
        histories: &mut [PartitionHistory],
    ) -> Result<()> {
        let mut wire = Wire::connect(&self.database.0, Purpose::Queries).await?;
        wire.query("SET lock_timeout = '10s'").await?;
        let levels = wire.query(&filled(BOUNDS, &[&now.table_id.to_string()])).await?;
        let levels = HashMap::<&str, &TextRow>::from_iter(levels.iter().map(|row| (cell(row, 0), row)));
        for (leaf, history) in now.leaves.iter_mut().zip(histories) {
            let path = std::iter::successors(levels.get(&*leaf.id.to_string()), |row| levels.get(cell(row, 1)));
            leaf.bounds =
                path.map(|row| bound(query.table, row)).collect::<Option<Vec<_>>>().filter(|it| !it.is_empty());
            leaf.bounds.iter_mut().for_each(|bounds| bounds.reverse());

            let known = query.known.and_then(|known| known.leaves.iter().find(|it| it.id == leaf.id));
            if let Some(oldest) = query.oldest_txid.filter(|_| leaf.file != known.map_or(leaf.id, |it| it.file)) {
                let table = Postgres::table(&query.table.schema, &query.table.name);
                let rows = rows_of(&mut wire, leaf.id).await?;
                let kept =
                    format!("SELECT FROM {table} WHERE {rows} AND age(xmin) > age('{}'::xid) LIMIT 1", oldest as u32);
                history.has_kept_rows = !wire.query(&kept).await?.is_empty();
            }
        }
        Ok(())
    }
}

/// A column that the bounds name may have been renamed.
fn is_same(known: &Partitions, now: &Partitions, table: &Table) -> bool {
    let identity = |it: &Partition| (it.id, it.file, it.attachment.clone(), it.name.clone());
    let mut columns =
        known.leaves.iter().flat_map(|leaf| leaf.bounds.iter().flatten()).flat_map(|bound| &bound.columns);
    (known.table_id, &known.column_types) == (now.table_id, &now.column_types)
        && known.leaves.iter().map(identity).eq(now.leaves.iter().map(identity))
        && columns.all(|name| table.column_named(name).is_some())
}

fn bound(table: &Table, level: &TextRow) -> Option<Bound> {
    let names: Vec<String> = serde_json::from_str(cell(level, 3)).ok()?;
    let columns = names.iter().map(|name| table.column_named(name)).collect::<Option<Vec<_>>>()?;
    let value = |column: &Column, constant: &str| {
        let text = if column.kind == Kind::Bool { constant.get(..1)? } else { constant };
        Some(BoundValue { text: text.to_owned(), json: text::json(column, text) })
    };
    match &constant_groups(cell(level, 2))?[..] {
        [from, to] => Bound::range(&columns, [from, to], value),
        [constants] => Bound::list(&columns, &Vec::from_iter(constants.chunks(1)), value),
        _ => None,
    }
}

/// The condition that a row of a partitioned table is in this partition. It lets the planner leave out the others.
pub async fn rows_of(wire: &mut Wire, partition: i64) -> Result<String> {
    let query = format!("SELECT pg_get_partition_constraintdef(oid) FROM pg_class WHERE oid = {partition}");
    let constraint = wire.query(&query).await?.concat().pop().flatten();
    Ok(format!("tableoid = {partition} AND {}", constraint.as_deref().unwrap_or("true")))
}

/// The condition that a row lies within the bounds. `None` if the table lacks one of their columns.
pub fn rows_within(table: &Table, bounds: &[Bound]) -> Option<String> {
    let mut conditions = Vec::new();
    for Bound { columns, values } in bounds {
        let names =
            columns.iter().map(|name| table.column_named(name).map(|_| quote(name))).collect::<Option<Vec<_>>>()?;
        let compare = |operator: &str, row: &[BoundValue]| {
            let values = join(row.iter().map(|value| literal(&value.text)), ", ");
            Some(format!("({}) {operator} ({values})", names.get(..row.len())?.join(", "))).filter(|_| !row.is_empty())
        };
        match values {
            BoundValues::Range(from, to) => conditions.extend(compare(">=", from).into_iter().chain(compare("<", to))),
            BoundValues::List(rows) => {
                conditions.push(format!(
                    "({})",
                    join(rows.iter().filter_map(|row| compare("=", row)).chain(["false".into()]), " OR ")
                ));
            }
        }
    }
    Some(join(conditions.into_iter().chain(["true".into()]), " AND "))
}
