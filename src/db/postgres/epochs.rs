//! Epoch support for PostgreSQL: identifies the server, and checks and advances a system table's sequence.

use std::time::{Duration, Instant};

use super::dialect::literal;
use super::session::Session;
use super::values::Param;
use super::{OPEN_WRITERS, Postgres};
use crate::db::sql::{Dialect, Probe, Query, Session as _};
use crate::error::{Code, Error, Result};
use crate::model::catalog::Table;
use crate::value::{Kind, Value};

/// The system identifier and the timeline, which is the first eight characters of a WAL file's name.
const ORIGIN: &str =
    "SELECT system_identifier || ':' || left(pg_walfile_name(pg_current_wal_lsn()), 8) FROM pg_control_system()";
/// The last replayed commit counts too, because a promoted standby may have started long before that commit.
const STARTED: &str =
    "ceil(extract(epoch FROM greatest(pg_postmaster_start_time(), pg_last_xact_replay_timestamp())) * 1000)::int8";
pub const ROW_SECURITY_FIX: &str = "give the role BYPASSRLS, or a policy `USING (true)` on it";
const MAX_WAIT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

fn table_name(table: &Table) -> String {
    Postgres::table(&table.schema, &table.name)
}

fn sequence(table: &Table, column: &str) -> String {
    format!("pg_get_serial_sequence({}, {})::regclass", literal(&table_name(table)), literal(column))
}

pub fn probe(table: &Table, serial_column: Option<&str>) -> Probe {
    let last_value = |column| {
        format!(
            "(SELECT pg_sequence_last_value(s) FROM CAST({} AS regclass) s WHERE has_sequence_privilege(s, 'SELECT, USAGE'))",
            sequence(table, column)
        )
    };
    let oid = format!("{}::regclass::oid", literal(&table_name(table)));
    // Restarting a sequence gives it a new file node, which can be read without any privilege on the sequence.
    let stored =
        serial_column.map_or(oid.clone(), |column| format!("coalesce({}::oid, {oid})", sequence(table, column)));
    Probe {
        server: "extract(epoch FROM pg_postmaster_start_time())::text".into(),
        started_at: STARTED.into(),
        table: format!("concat({oid}, ':', pg_relation_filenode({stored}))"),
        last_id: serial_column.map_or("NULL::int8".into(), last_value),
        row_security_fix: format!("CASE WHEN {} THEN {} END", may_hide_rows(&oid), literal(ROW_SECURITY_FIX)),
    }
}

/// Returns the SQL condition that row security applies to the role, and that no policy plainly lets it read and update
/// every row of the table.
pub fn may_hide_rows(oid: &str) -> String {
    let policies = format!(
        "SELECT 1 FROM pg_policy p, unnest(p.polroles) r WHERE p.polrelid = {oid} \
         AND CASE WHEN r = 0 THEN true ELSE pg_has_role(r, 'USAGE') END"
    );
    let is_open = "pg_get_expr(p.polqual, p.polrelid) = 'true'";
    let [reads, updates] = ['r', 'w'].map(|command| {
        format!("EXISTS ({policies} AND p.polpermissive AND p.polcmd IN ('*', '{command}') AND {is_open})")
    });
    let restricts =
        format!("EXISTS ({policies} AND NOT p.polpermissive AND p.polcmd IN ('*', 'r', 'w') AND NOT {is_open})");
    format!("CASE WHEN row_security_active({oid}) THEN {restricts} OR NOT ({reads} AND {updates}) ELSE false END")
}

/// Returns an empty string on a managed server that denies access to the functions in `ORIGIN`.
pub async fn origin(session: &mut Session) -> Result<String> {
    match session.query(Query::new(ORIGIN.into(), Vec::new(), vec![Kind::Text])).await {
        Ok(rows) => Ok(rows.into_iter().flatten().find_map(Value::into_text).unwrap_or_default()),
        Err(error) if error.code == Code::Unavailable => Err(error),
        Err(_) => Ok(String::new()),
    }
}

pub async fn check_sequence(session: &mut Session, table: &Table) -> Result<Option<String>> {
    let text = format!(
        "SELECT seqrelid::regclass::text, quote_ident(current_user), has_sequence_privilege(seqrelid, 'UPDATE'), \
         seqmax >= 2 ^ 53 AND atttypid NOT IN ('int2'::regtype, 'int4'::regtype) \
         FROM pg_sequence, pg_attribute WHERE seqrelid = {} AND attrelid = {}::regclass AND attname = 'id'",
        sequence(table, "id"),
        literal(&table_name(table)),
    );
    let kinds = vec![Kind::Text, Kind::Text, Kind::Bool, Kind::Bool];
    let Some(row) = session.query(Query::new(text, Vec::new(), kinds)).await?.pop() else {
        return Ok(Some(format!(
            "give it a sequence of its own, with `ALTER SEQUENCE … OWNED BY {}.id`",
            table_name(table)
        )));
    };
    let [sequence, role] = [0, 1].map(|at| row[at].as_text().unwrap_or_default());
    let mut fixes = Vec::new();
    if row[3] != Value::Bool(true) {
        fixes.push(format!("ALTER TABLE {} ALTER id TYPE bigint", table_name(table)));
        fixes.push(format!("ALTER SEQUENCE {sequence} AS bigint NO MAXVALUE"));
    }
    if row[2] != Value::Bool(true) {
        fixes.push(format!("GRANT UPDATE ON SEQUENCE {sequence} TO {role}"));
    }
    Ok((!fixes.is_empty()).then(|| format!("run `{}`", fixes.join("; "))))
}

/// Sets the sequence to `id`, then waits for transactions that may own a lower id, since reads skip uncommitted rows.
pub async fn advance_sequence(session: &mut Session, table: &Table, id: i64) -> Result<()> {
    let text = format!("SELECT setval({}, $1)", sequence(table, "id"));
    session.query(Query::of_integers(text, vec![Param::Integer(id)], 1)).await?;
    let started = Instant::now();
    let mut awaited = other_writers(session, table).await?;
    while !awaited.is_empty() {
        if started.elapsed() > MAX_WAIT {
            let name = table.full_name();
            return Err(Error::unavailable(format!(
                "an open transaction may hold an id of `{name}` that was used before"
            )));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        let open = other_writers(session, table).await?;
        // A prepared transaction is listed as NULL, so it could be any of the awaited ones.
        awaited.retain(|writer| open.contains(writer) || open.contains(&Value::Null));
    }
    Ok(())
}

async fn other_writers(session: &mut Session, table: &Table) -> Result<Vec<Value>> {
    let params = [table_name(table), "id".into()].map(|name| Param::Text(Some(name)));
    let text = format!("{} AND pid IS DISTINCT FROM pg_backend_pid()", OPEN_WRITERS.trim_start());
    Ok(session.query(Query::new(text, params.into(), vec![Kind::Text])).await?.into_iter().flatten().collect())
}
