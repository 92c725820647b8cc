//! Polls PostgreSQL's catalog for the partitions of the captured tables, because the log does not report that a
//! partition was attached, detached or truncated. Also builds the SQL conditions that limit a snapshot to one
//! partition.

use std::collections::HashMap;

use super::scan_plan::{cell, with_literals};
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
    Bound, BoundValue, BoundValues, Partition, PartitionChange, PartitionHistory, PartitionPoll, PartitionQuery,
    Partitions, parse_constants,
};
use crate::value::Kind;

/// Selects a row per leaf partition (or one row for a partitioned table without any), and takes no lock. The last
/// column detects ATTACH PARTITION, which updates the `pg_attribute` rows of user columns. In a table that was created
/// as a partition, those rows come from the same command as the rows of the system columns.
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

/// Selects each partition at any level with its parent, its bound and the parent's partition key. A key column's name
/// is NULL if it is an expression, or has another operator class or collation than the column's default.
const BOUNDS: &str = "
    WITH RECURSIVE tree(id, parent) AS (SELECT $1::oid, 0::oid UNION ALL
      SELECT inhrelid, id FROM pg_inherits JOIN tree ON inhparent = id)
    SELECT id, parent, pg_get_expr(relpartbound, 0), (SELECT json_agg(CASE WHEN opcdefault AND collation_id = attcollation
        THEN attname END ORDER BY place)
      FROM unnest(partattrs::int2[], partclass::oid[], partcollation::oid[]) WITH ORDINALITY k(number, class, collation_id, place)
        JOIN pg_opclass o ON o.oid = class LEFT JOIN pg_attribute ON attrelid = parent AND attnum = number)
    FROM tree JOIN pg_class c ON c.oid = id JOIN pg_partitioned_table ON partrelid = parent";

impl PostgresLog {
    pub(super) async fn poll_partitions(&self, queries: &[PartitionQuery<'_>]) -> Result<Vec<Option<PartitionPoll>>> {
        let rows = self.query_tables(&Vec::from_iter(queries.iter().map(|query| query.table)), LEAVES).await?;
        let mut polls = Vec::from_iter(queries.iter().map(|_| None));
        for rows in rows.chunk_by(|a, b| a.get::<_, i64>(0) == b.get::<_, i64>(0)) {
            let table = &rows[0];
            let at = table.get::<_, i64>(0) as usize - 1;
            let query = &queries[at];
            let mut current = Partitions { table_id: table.get(1), column_types: table.get(2), leaves: Vec::new() };
            let mut histories = Vec::new();
            for row in rows.iter().filter(|row| row.get::<_, Option<i64>>(5).is_some()) {
                let name = [row.get::<_, &str>(6).trim_matches('"'), row.get(7)].join(".");
                let attachment = row.get(9);
                current.leaves.push(Partition { name, bounds: None, id: row.get(5), file: row.get(8), attachment });
                let txid = row.get::<_, i64>(10) as u32;
                histories.push(PartitionHistory { was_attached: row.get(11), was_rewritten: false, txid });
            }
            let mut change = None;
            if query.may_be_stale || query.known.is_none_or(|known| !is_unchanged(known, &current, query.table)) {
                self.add_details(query, &mut current, &mut histories).await?;
                // The first poll only sets a baseline, so nothing has to wait for the stream.
                let high = if query.known.is_some() { end_of_log(&self.database).await? } else { Lsn(0) };
                let low = Lsn::parse(table.get(4)).unwrap_or_default();
                change = Some(PartitionChange { current, between: (low, high), histories });
            }
            polls[at] = Some(PartitionPoll { change, oldest_txid: Some(table.get::<_, i64>(3).cast_unsigned()) });
        }
        Ok(polls)
    }

    /// Fills in `bounds` and `was_rewritten`. Uses a `Wire`, so that values have the same text format as in the stream.
    async fn add_details(
        &self,
        query: &PartitionQuery<'_>,
        now: &mut Partitions,
        histories: &mut [PartitionHistory],
    ) -> Result<()> {
        let mut wire = Wire::connect(&self.database.0, Purpose::Queries).await?;
        wire.query("SET lock_timeout = '10s'").await?;
        let levels = wire.query(&with_literals(BOUNDS, &[&now.table_id.to_string()])).await?;
        let levels = HashMap::<&str, &TextRow>::from_iter(levels.iter().map(|row| (cell(row, 0), row)));
        for (leaf, history) in now.leaves.iter_mut().zip(histories) {
            let path = std::iter::successors(levels.get(&*leaf.id.to_string()), |row| levels.get(cell(row, 1)));
            let mut bounds =
                path.map(|row| parse_bound(query.table, row)).collect::<Option<Vec<_>>>().unwrap_or_default();
            bounds.reverse();
            leaf.bounds = (!bounds.is_empty()).then_some(bounds);

            let known = query.known.and_then(|known| known.leaves.iter().find(|it| it.id == leaf.id));
            if let Some(oldest) = query.oldest_txid.filter(|_| leaf.file != known.map_or(leaf.id, |it| it.file)) {
                let table = Postgres::table(&query.table.schema, &query.table.name);
                let rows = partition_filter(&mut wire, leaf.id).await?;
                let kept =
                    format!("SELECT FROM {table} WHERE {rows} AND age(xmin) > age('{}'::xid) LIMIT 1", oldest as u32);
                history.was_rewritten = !wire.query(&kept).await?.is_empty();
            }
        }
        Ok(())
    }
}

/// Returns whether the partitions are unchanged, and no column that their bounds name has been renamed.
fn is_unchanged(known: &Partitions, now: &Partitions, table: &Table) -> bool {
    let identity = |it: &Partition| (it.id, it.file, it.attachment.clone(), it.name.clone());
    let mut columns =
        known.leaves.iter().flat_map(|leaf| leaf.bounds.iter().flatten()).flat_map(|bound| &bound.columns);
    (known.table_id, &known.column_types) == (now.table_id, &now.column_types)
        && known.leaves.iter().map(identity).eq(now.leaves.iter().map(identity))
        && columns.all(|name| table.column_named(name).is_some())
}

fn parse_bound(table: &Table, level: &TextRow) -> Option<Bound> {
    let names: Vec<String> = serde_json::from_str(cell(level, 3)).ok()?;
    let columns = names.iter().map(|name| table.column_named(name)).collect::<Option<Vec<_>>>()?;
    let value = |column: &Column, constant: &str| {
        let text = if column.kind == Kind::Bool { constant.get(..1)? } else { constant };
        Some(BoundValue { text: text.to_owned(), json: text::json(column, text) })
    };
    match &parse_constants(cell(level, 2))?[..] {
        [from, to] => Bound::range(&columns, [from, to], value),
        [constants] => Bound::list(&columns, &Vec::from_iter(constants.chunks(1)), value),
        _ => None,
    }
}

/// Returns the SQL condition that a row is in this partition, in a form that lets the planner prune the others.
pub async fn partition_filter(wire: &mut Wire, partition: i64) -> Result<String> {
    let query = format!("SELECT pg_get_partition_constraintdef(oid) FROM pg_class WHERE oid = {partition}");
    let constraint = wire.query(&query).await?.concat().pop().flatten();
    Ok(format!("tableoid = {partition} AND {}", constraint.as_deref().unwrap_or("true")))
}

/// Returns the SQL condition that a row lies within the bounds, or `None` if the table lacks one of their columns.
pub fn bounds_filter(table: &Table, bounds: &[Bound]) -> Option<String> {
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
                let matches = rows.iter().filter_map(|row| compare("=", row)).chain(["false".into()]);
                conditions.push(format!("({})", join(matches, " OR ")));
            }
        }
    }
    Some(join(conditions.into_iter().chain(["true".into()]), " AND "))
}
