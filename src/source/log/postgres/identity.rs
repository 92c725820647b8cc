//! Reads the replica identity of tables and their partitions, which decides the old values that an update or delete
//! logs. Also works out whether REPLICA IDENTITY FULL can be set without breaking the application's writes.

use tokio_postgres::Row;

use super::PostgresLog;
use crate::error::Result;
use crate::model::catalog::Table;
use crate::source::log::protocol::{IdentityBlocker, ReplicaIdentity};

/// Selects a row for each table, followed by a row for each of its leaf partitions. Servers before 15 lack `prattrs`.
/// An unpublished generated column makes updates fail only from version 18 on.
const IDENTITIES: &str = "
    SELECT place, c.oid::regclass::text AS name, c.relreplident = 'f' AS is_full, c.relkind = 'p' AS is_partitioned,
      pg_has_role(c.relowner, 'USAGE') AND NOT current_setting('transaction_read_only')::bool AS may_alter,
      EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND indimmediate) AS has_immediate_key,
      ARRAY(SELECT attname::text FROM pg_index i JOIN pg_attribute ON attrelid = i.indrelid
          AND attnum = ANY((i.indkey::int2[])[0:i.indnkeyatts - 1])
        WHERE i.indrelid = c.oid AND i.indimmediate AND i.indisvalid
          AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END ORDER BY 1) AS identity,
      (SELECT min(pubname::text) FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
        WHERE r.prrelid = ANY(lineage) AND to_jsonb(r) ->> 'prattrs' IS NOT NULL) AS lists_columns,
      (SELECT min(attname::text) FROM pg_attribute WHERE attrelid = c.oid AND NOT attisdropped
        AND current_setting('server_version_num')::int >= 180000
        AND CASE attgenerated WHEN 'v' THEN true WHEN 's' THEN EXISTS (SELECT FROM pg_publication p
          WHERE to_jsonb(p) ->> 'pubgencols' <> 's' AND (p.pubname = (TABLE publication) OR p.puballtables
            OR EXISTS (SELECT FROM pg_get_publication_tables(p.pubname::text) t WHERE t.relid = ANY(lineage)))) END
      ) AS unpublished
    FROM given JOIN pg_class c ON c.oid = ANY(id || ARRAY(SELECT relid::oid FROM pg_partition_tree(id) WHERE isleaf)),
      LATERAL (SELECT c.oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid))) l(lineage)
    WHERE c.relkind IN ('r', 'p')
    ORDER BY place, c.oid <> id, c.oid";

impl PostgresLog {
    pub(super) async fn read_identities(&self, tables: &[&Table]) -> Result<Vec<ReplicaIdentity>> {
        let rows = self.query_tables(tables, IDENTITIES).await?;
        let mut identities = Vec::from_iter(tables.iter().map(|_| ReplicaIdentity::default()));
        let place = |row: &Row| row.get::<_, i64>("place");
        for members in rows.chunk_by(|a, b| place(a) == place(b)) {
            identities[place(&members[0]) as usize - 1] = combine(members);
        }
        Ok(identities)
    }
}

/// Combines the rows of a table and its partitions. The table's own row comes first.
fn combine(members: &[Row]) -> ReplicaIdentity {
    let root = &members[0];
    let partial = Vec::from_iter(members.iter().filter(|member| !member.get::<_, bool>("is_full")));
    let own_columns = Vec::from_iter(partial.iter().map(|member| member.get::<_, Vec<String>>("identity")));
    let old_columns = own_columns.iter().cloned().reduce(|mut common, own| {
        common.retain(|column| own.contains(column));
        common
    });
    let first = |field: &str| partial.iter().find_map(|member| member.get::<_, Option<&str>>(field));
    let is_root_full = root.get::<_, bool>("is_full");
    let blocker = if let Some(publication) = first("lists_columns") {
        Some(IdentityBlocker::BreaksWrites(format!("drop the column list of the publication `{publication}`")))
    } else if let Some(column) = first("unpublished") {
        Some(IdentityBlocker::BreaksWrites(format!("drop the generated `{column}` or have it published")))
    } else if root.get("is_partitioned") && !root.get::<_, bool>("has_immediate_key") && !is_root_full {
        Some(IdentityBlocker::BreaksWrites("give it a primary key that is not deferrable".into()))
    } else {
        partial.iter().any(|member| !member.get::<_, bool>("may_alter")).then_some(IdentityBlocker::NotAllowed)
    };
    let statement = |member: &&Row| format!("ALTER TABLE {} REPLICA IDENTITY FULL", member.get::<_, &str>("name"));
    ReplicaIdentity {
        old_columns,
        is_absent: own_columns.iter().any(Vec::is_empty),
        is_full_on_parent: is_root_full,
        statements: partial.iter().map(statement).collect(),
        blocker,
    }
}
