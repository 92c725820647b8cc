//! Checks that the server, the role, the publication and the tables are set up for logical replication.
//!
//! Reports each problem with a suggested fix, and builds (but does not run) the SQL that publishes the missing tables.

use tokio_postgres::Row;

use super::PostgresLog;
use super::hosting::{Hosting, SERVICE_ROLE};
use crate::db::postgres::Postgres;
use crate::db::postgres::dialect::literal;
use crate::db::sql::{Dialect, join, quote};
use crate::error::Result;
use crate::event::Op;
use crate::model::catalog::Table;
use crate::source::log::protocol::{Finding, IdentityBlocker, Inspection, ReplicaIdentity, TableInspection};

const SERVER: &str = "
    SELECT current_setting('server_version_num')::int AS version, current_setting('wal_level') = 'logical' AS is_logical,
      current_setting('max_replication_slots')::int > 1 AS has_slots, current_setting('max_wal_senders')::int > 1 AS has_senders,
      coalesce(current_setting('max_slot_wal_keep_size', true) = '-1', false) AS is_unbounded,
      strpos(current_setting('synchronous_standby_names'), '*') > 0 AS takes_any_standby,
      rolsuper OR rolreplication OR EXISTS (SELECT 1 FROM pg_roles g WHERE g.rolname = 'rds_replication'
        AND pg_has_role(g.oid, 'MEMBER')) AS may_replicate,
      has_database_privilege(current_database(), 'CREATE') AS may_create, quote_ident(rolname) AS role
    FROM pg_roles WHERE rolname = session_user";

const PUBLICATION: &str = "
    SELECT pubinsert, pubupdate, pubdelete AND pubtruncate, pubviaroot, puballtables, pg_has_role(pubowner, 'USAGE') AS is_own,
      coalesce(to_jsonb(p) ->> 'pubgencols' = 's', false) AS has_generated
    FROM pg_publication p WHERE pubname = ";

/// Selects a row for each table, followed by a row for each of its leaf partitions.
const TABLES_AND_LEAVES: &str = "
    SELECT place, c.relkind = 'p' AS is_partitioned,
      c.relkind IN ('r', 'p') AND c.relpersistence = 'p' AS is_logged,
      pg_has_role(c.relowner, 'USAGE') AS is_own, row_security_active(c.oid) AS has_row_security,
      has_table_privilege(c.oid, 'DELETE') AS may_delete,
      ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 's' AND NOT attisdropped) AS stored,
      ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped) AS virtual
    FROM given JOIN pg_class c ON c.oid = ANY(id || ARRAY(SELECT relid::oid FROM pg_partition_tree(id) WHERE isleaf))
    ORDER BY place, c.oid <> id";

/// Selects the fields of an `Entry`. `to_jsonb` reads catalog columns that older servers lack. Before version
/// 18, decoding fails on a change made while the publication did not exist. From 18 on the server skips such changes,
/// so the id includes the publication's OID, and changes when the publication is recreated.
const PUBLICATION_ENTRIES: &str = "
    SELECT id::int8 # coalesce((SELECT oid::int8 << 32 FROM pg_publication
        WHERE pubname = (TABLE publication) AND current_setting('server_version_num')::int >= 180000), 0),
      r.oid::int8, ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = id AND attnum > 0 AND NOT attisdropped
        AND to_jsonb(r) ->> 'prattrs' !~ ('\\m' || attnum || '\\M')),
      coalesce(id IN (SELECT format('%I.%I', schemaname, tablename)::regclass::oid FROM pg_publication_tables
        WHERE pubname = (TABLE publication) AND has_schema_privilege(schemaname, 'USAGE'))
        AND id NOT IN (SELECT coalesce(pg_partition_root(oid)::oid, 0) FROM pg_class
          WHERE relispartition AND (relkind = 'f' OR relkind = 'r' AND relpersistence = 'u')), false),
      to_jsonb(r) ->> 'prqual' IS NOT NULL
    FROM given LEFT JOIN pg_publication_rel r
      ON r.prrelid = id AND r.prpubid = (SELECT oid FROM pg_publication WHERE pubname = (TABLE publication))
    ORDER BY place";

/// One table's entry in the publication.
pub struct Entry {
    /// Replaces `id` for a table that is published through its schema or FOR ALL TABLES.
    pub fallback_id: Option<i64>,
    /// The OID of the table's row in `pg_publication_rel`.
    pub id: Option<i64>,
    /// The columns that the publication's column list leaves out.
    unlisted: Vec<String>,
    /// The table is published in any of these ways, and has no foreign or unlogged partition.
    pub is_published: bool,
    has_row_filter: bool,
}

/// From this version on, `pgoutput` can stream logical messages.
pub const STREAMS_MESSAGES: i32 = 140_000;
/// From this version on, generated columns can be published, and must be if they are in the replica identity.
const PUBLISHES_GENERATED: i32 = 180_000;

pub fn ops(publication: &Row) -> Vec<Op> {
    Op::ALL.into_iter().enumerate().filter(|(at, _)| publication.get(at)).map(|(_, op)| op).collect()
}

impl PostgresLog {
    /// Runs `query` with two CTEs: `given` (each table's OID and 1-based `place` in `tables`) and `publication`.
    pub(super) async fn query_tables(&self, tables: &[&Table], query: &str) -> Result<Vec<Row>> {
        let names = join(tables.iter().map(|table| literal(&Postgres::table(&table.schema, &table.name))), ", ");
        let given = format!(
            "SELECT to_regclass(name)::oid AS id, place FROM unnest(ARRAY[{names}]::text[]) WITH ORDINALITY u(name, place)"
        );
        let publication = literal(&self.publication);
        self.rows(&format!("WITH given AS ({given}), publication AS (SELECT {publication}::name) {query}")).await
    }

    pub(super) async fn entries(&self, tables: &[&Table]) -> Result<Vec<Entry>> {
        let entry = |it: &Row| Entry {
            fallback_id: it.get(0),
            id: it.get(1),
            unlisted: it.get(2),
            is_published: it.get(3),
            has_row_filter: it.get(4),
        };
        Ok(self.query_tables(tables, PUBLICATION_ENTRIES).await?.iter().map(entry).collect())
    }

    pub(super) async fn publication(&self) -> Result<Option<Row>> {
        Ok(self.rows(&format!("{PUBLICATION}{}", literal(&self.publication))).await?.pop())
    }

    pub(super) async fn hosting(&self) -> Result<Hosting> {
        Ok(Hosting::from_service_role(self.rows(SERVICE_ROLE).await?.first().and_then(|row| row.get(0))))
    }

    pub(super) async fn inspection(&self, tables: &[&Table], full: &[&str]) -> Result<Inspection> {
        let Some(server) = self.rows(SERVER).await?.pop() else { return Ok(Inspection::default()) };
        let version = server.get("version");
        let mut findings = server_findings(&server, self.hosting().await?);
        if self.database.0.server.is_behind_pooler() {
            let hint = "give `url` under [log] the address of the server itself";
            findings.push(Finding::warning("a pooler may not pass a replication connection on", hint));
        }
        if version < 130_000 {
            return Ok(Inspection { findings, ..Inspection::default() });
        }
        let publication = self.publication().await?;
        let has_generated = publication.as_ref().map_or(version >= PUBLISHES_GENERATED, |row| row.get("has_generated"));
        let members = self.query_tables(tables, TABLES_AND_LEAVES).await?;
        let entries = self.entries(tables).await?;
        let identities = self.read_identities(tables).await?;

        let name = quote(&self.publication);
        let mut inspections = Vec::new();
        let mut added = Vec::new();
        let mut needs_roots = false;
        let mut owns_tables = true;
        for (index, ((table, entry), identity)) in tables.iter().zip(entries).zip(identities).enumerate() {
            let identity = if full.contains(&&*table.full_name()) { ReplicaIdentity::default() } else { identity };
            let members = Vec::from_iter(members.iter().filter(|row| row.get::<_, i64>("place") == index as i64 + 1));
            let log = inspect_table(table, &entry, &identity, &members, version, has_generated);
            if let (None, false, [root, ..]) = (&log.error, entry.is_published, &members[..]) {
                needs_roots |= root.get::<_, bool>("is_partitioned");
                owns_tables &= root.get::<_, bool>("is_own");
                let qualified = Postgres::table(&table.schema, &table.name);
                added.extend(entry.id.is_none().then(|| format!("ONLY {qualified}")));
            }
            inspections.push(log);
        }
        let mut statements = Vec::new();
        let roots = "publish_via_partition_root = true";
        match &publication {
            None => {
                let generated = if has_generated { ", publish_generated_columns = stored" } else { "" };
                statements.push(format!("CREATE PUBLICATION {name} WITH ({roots}{generated})"));
            }
            // With this option set, a FOR ALL TABLES publication includes the partitioned table itself.
            Some(row) if needs_roots && !row.get::<_, bool>("pubviaroot") => {
                statements.push(format!("ALTER PUBLICATION {name} SET ({roots})"));
                added.retain(|_| !row.get::<_, bool>("puballtables"));
            }
            Some(_) => {}
        }
        statements
            .extend((!added.is_empty()).then(|| format!("ALTER PUBLICATION {name} ADD TABLE {}", added.join(", "))));
        let missing_privilege = match &publication {
            None if !server.get::<_, bool>("may_create") => Some("the role lacks CREATE on the database"),
            Some(row) if !row.get::<_, bool>("is_own") => Some("the role does not own the publication"),
            _ => (!owns_tables).then_some("the role does not own the table"),
        };
        Ok(Inspection {
            findings,
            has_publication: publication.is_some(),
            lacks_messages: version < STREAMS_MESSAGES,
            ops: publication.as_ref().map_or(Op::ALL.into(), ops),
            tables: inspections,
            missing_privilege: missing_privilege.filter(|_| !statements.is_empty()),
            statements,
        })
    }
}

fn server_findings(server: &Row, hosting: Hosting) -> Vec<Finding> {
    let raise = |setting| hosting.set_and_restart(setting, "10");
    let grant = format!("run `{}`", hosting.grant_replication(server.get("role")));
    let unbounded = Finding::warning(
        "`max_slot_wal_keep_size` is unlimited, so the slot can fill the server's disk while Afterword is stopped",
        hosting.limit_slot_size(),
    );
    let synchronous = Finding::warning(
        "`synchronous_standby_names` has a `*`, so the server may take Afterword for a standby, and commits wait for it",
        "list the standbys by name",
    );
    let too_old = Finding::error("this server's log cannot be read", "use PostgreSQL 13 or later");
    let too_few_slots = Finding::error("`max_replication_slots` is below 2", raise("max_replication_slots"));
    let requirements = [
        (server.get::<_, i32>("version") >= 130_000, too_old),
        (server.get("is_logical"), Finding::error("`wal_level` is not `logical`", hosting.enable_logical_decoding())),
        (server.get("has_slots"), too_few_slots),
        (server.get("has_senders"), Finding::error("`max_wal_senders` is below 2", raise("max_wal_senders"))),
        (server.get("may_replicate"), Finding::error("the role may not read the log", grant)),
        (!server.get::<_, bool>("is_unbounded"), unbounded),
        (!server.get::<_, bool>("takes_any_standby"), synchronous),
    ];
    requirements.into_iter().filter_map(|(is_met, finding)| (!is_met).then_some(finding)).collect()
}

fn inspect_table(
    table: &Table,
    entry: &Entry,
    identity: &ReplicaIdentity,
    members: &[&Row],
    version: i32,
    has_generated: bool,
) -> TableInspection {
    let name = table.full_name();
    let Some(root) = members.first() else {
        return TableInspection { is_missing: true, ..TableInspection::default() };
    };
    let mut unlogged_columns: Vec<String> = root.get("virtual");
    unlogged_columns.extend(root.get::<_, Vec<String>>("stored").into_iter().filter(|_| !has_generated));
    let is_in_identity = |column: &String| identity.old_columns.as_ref().is_none_or(|old| old.contains(column));

    let breaks = |why| format!("publishing `{name}` would make its updates and deletes fail, since {why}");
    let error = if members.iter().any(|member| !member.get::<_, bool>("is_logged")) {
        let hint = "only ordinary tables are: `ALTER TABLE … SET LOGGED` makes one so";
        Some(Finding::error(format!("`{name}` is not written to the log"), hint))
    } else if root.get("is_partitioned") && table.key.is_empty() {
        Some(Finding::error(breaks("a new partition would have no replica identity"), "give it a primary key"))
    } else if identity.is_absent {
        let hint = match &identity.blocker {
            Some(IdentityBlocker::BreaksWrites(_)) => "give it a primary key that is not deferrable".to_owned(),
            _ => format!("give it a primary key that is not deferrable, or run `{};`", identity.statements.join("; ")),
        };
        Some(Finding::error(breaks("it has no replica identity"), hint))
    } else if version >= PUBLISHES_GENERATED && unlogged_columns.iter().any(is_in_identity) {
        let hint = "use another replica identity, or for a stored column set `publish_generated_columns = stored` on the publication";
        Some(Finding::error(breaks("its replica identity has a generated column that is not published"), hint))
    } else if root.get("has_row_security") {
        Some(Finding::error(format!("row security hides rows of `{name}` from a snapshot"), "give the role BYPASSRLS"))
    } else {
        None
    };
    TableInspection {
        error,
        unlogged_columns,
        unlisted_columns: entry.unlisted.clone(),
        has_row_filter: entry.has_row_filter,
        refuses_deletes: !root.get::<_, bool>("may_delete"),
        ..TableInspection::default()
    }
}
