//! Builds a [`Relation`], the capture's description of a table, from `pgoutput`'s Relation message. That message has
//! only the table's name, its columns' names and type ids, and its replica identity. The catalog supplies the rest: the
//! types, the primary key, the partition root and the tables that it inherits from.

use std::time::{Duration, Instant};

use tokio_postgres::Row;

use super::pgoutput::RawRelation;
use crate::db::Deadline;
use crate::db::postgres::{Postgres, catalog};
use crate::db::sql::join;
use crate::error::{Error, Result};
use crate::model::catalog::{Column, Table};
use crate::source::log::protocol::Relation;
use crate::value::Kind;

/// Selects the current OID, schema, name, column names and column numbers of table `{id}`, or of its root if it is a
/// partition. Then the primary key (column names, and each one's rank in column order), whether it is deferrable, and
/// the ancestors' OIDs.
const CURRENT_TABLE: &str = "
    WITH key AS (SELECT a.attname, place, rank() OVER (ORDER BY a.attnum) AS rank
      FROM pg_constraint k, unnest(k.conkey) WITH ORDINALITY u(attnum, place), pg_attribute a
      WHERE k.conrelid = {id} AND k.contype = 'p' AND a.attrelid = k.conrelid AND a.attnum = u.attnum)
    SELECT r.oid::int8, n.nspname::text, r.relname::text, a.names, a.numbers,
      ARRAY(SELECT attname::text FROM key ORDER BY place), ARRAY(SELECT rank FROM key ORDER BY place),
      EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND NOT indimmediate),
      ARRAY(WITH RECURSIVE up(id) AS (SELECT r.oid UNION SELECT inhparent FROM pg_inherits JOIN up ON inhrelid = id)
        SELECT id::int8 FROM up WHERE id <> r.oid)
    FROM pg_class c JOIN pg_class r ON r.oid = coalesce(pg_partition_root(c.oid), c.oid)
      JOIN pg_namespace n ON n.oid = r.relnamespace,
      LATERAL (SELECT coalesce(array_agg(attname::text), '{}'), coalesce(array_agg(attnum), '{}') FROM pg_attribute
        WHERE attrelid = r.oid AND attnum > 0 AND NOT attisdropped) a(names, numbers)
    WHERE c.oid = {id}";

/// Returns a row while the transaction `{txid}` still holds an ACCESS EXCLUSIVE lock, as DDL does. The row says whether
/// the server may count Afterword as a synchronous standby. The `age` condition skips the scan of `pg_locks` if the
/// transaction is older than all that are running.
const UNFINISHED_DDL: &str = "
    SELECT strpos(current_setting('synchronous_standby_names'), '*') > 0 FROM pg_locks
    WHERE age('{txid}'::xid) <= age(pg_snapshot_xmin(pg_current_snapshot())::xid)
    GROUP BY virtualtransaction
    HAVING bool_or(transactionid = '{txid}'::xid AND mode = 'ExclusiveLock')
      AND bool_or(locktype = 'relation' AND mode = 'AccessExclusiveLock')";

const DDL_TIMEOUT: Duration = Duration::from_secs(5);
const DDL_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Waits until the catalog shows any DDL of the transaction that is being decoded.
///
/// While a commit waits for a synchronous standby, it is in the log but invisible to other sessions. A table that it
/// created or altered would be described without its ancestors, and so without their rules, such as hidden columns.
pub async fn await_ddl(database: &Postgres, txid: u32) -> Result<()> {
    let mut session = database.autocommit(Deadline::distant()).await?;
    let query = UNFINISHED_DDL.replace("{txid}", &txid.to_string());
    let started = Instant::now();
    while let Some(row) = session.raw_rows(&query).await?.pop() {
        if started.elapsed() > DDL_TIMEOUT {
            // If the commit is waiting for Afterword itself, waiting any longer would keep the table locked forever.
            let takes_any_standby = row.get(0);
            if takes_any_standby {
                break;
            }
            return Err(Error::unavailable("a commit that changed the schema is still waiting for a standby"));
        }
        tokio::time::sleep(DDL_POLL_INTERVAL).await;
    }
    Ok(())
}

pub async fn relation(database: &Postgres, declared: &RawRelation) -> Result<Relation> {
    let mut session = database.autocommit(Deadline::distant()).await?;
    let ids = join(declared.columns.iter().map(|column| column.type_id.to_string()), ",");
    let types = format!(
        "WITH RECURSIVE used(id) AS (SELECT unnest('{{{ids}}}'::oid[]) \
           UNION SELECT unnest(ARRAY[typbasetype, typelem]) FROM pg_type JOIN used ON oid = id) {} WHERE oid IN (TABLE used)",
        catalog::TYPES,
    );
    let types = session.raw_rows(&types).await?;
    let types = types.iter().map(|row| (row.get(0), row)).collect();
    let current = session.raw_rows(&CURRENT_TABLE.replace("{id}", &format!("{}::oid", declared.id))).await?.pop();

    // A type that is no longer in the catalog cannot have been a built-in type.
    let columns = Vec::from_iter(declared.columns.iter().map(|it| {
        catalog::column(&it.name, it.type_id, it.modifier, &types)
            .unwrap_or_else(|| Column::new(&it.name, Kind::Other, ""))
    }));
    let identity = Vec::from_iter((0..columns.len()).filter(|&at| declared.columns[at].is_in_identity));
    let (names, ranks): (Vec<&str>, Vec<i64>) =
        current.as_ref().map(|row| (row.get(5), row.get(6))).unwrap_or_default();
    let key = match declared.identity {
        // The log flags the key's columns, even if they were renamed since, but only the catalog has their order.
        b'd' if ranks.len() == identity.len() => {
            ranks.iter().map(|rank| identity.get(*rank as usize - 1).copied()).collect()
        }
        b'd' if !identity.is_empty() => Some(identity),
        _ => names.iter().map(|name| columns.iter().position(|column| column.name == *name)).collect(),
    };
    let key: Vec<_> = key.unwrap_or_default();
    let defers_key = declared.identity == b'f' && key.is_empty() || current.as_ref().is_some_and(|row| row.get(7));
    let in_old_rows = declared.columns.iter().map(|column| column.is_in_identity).collect();
    let ancestors = current.as_ref().map(|row| row.get(8)).unwrap_or_default();
    let current = current.as_ref().map(current_table);
    let object_id = Some(declared.id.into());
    let parent = current.as_ref().filter(|it| it.object_id != object_id);
    let own = Table { schema: declared.schema.clone(), name: declared.name.clone(), object_id, ..Table::default() };
    let table = Table { columns, key, ..parent.cloned().unwrap_or(own) };
    Ok(Relation { id: declared.id, table, is_partition: parent.is_some(), ancestors, defers_key, in_old_rows, current })
}

fn current_table(row: &Row) -> Table {
    let columns = row.get::<_, Vec<&str>>(3).into_iter().zip(row.get::<_, Vec<_>>(4));
    Table {
        object_id: row.get(0),
        schema: row.get(1),
        name: row.get(2),
        columns: columns.map(|(name, number)| Column { number, ..Column::new(name, Kind::Other, "") }).collect(),
        ..Table::default()
    }
}
