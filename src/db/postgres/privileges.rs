//! PostgreSQL's grants: on tables, and on the schemas, sequences and functions that using those tables involves.
//!
//! The server's `has_…_privilege` functions do the testing, so inherited roles and grants to PUBLIC count.

use async_trait::async_trait;
use tokio_postgres::Row;

use super::Postgres;
use super::dialect::literal;
use super::session::Session;
use crate::db::Deadline;
use crate::db::privileges::{Grant, Object, Privileges, RowAccess, by_table, unquoted_name};
use crate::db::sql::{Dialect, join, quote};
use crate::error::Result;
use crate::model::privileges::{DatabasePrivilege, Needs, Reason, TableNeed, TablePrivilege};

const MAX_NAME_BYTES: usize = 63;

/// Selects a row for each given table, even one that does not exist.
const ACCESS: &str = "
    SELECT oid IS NOT NULL, coalesce(has_schema_privilege(namespace, 'USAGE'), false),
      coalesce(has_table_privilege(oid, 'DELETE'), false), may.* FROM given, LATERAL (
      SELECT coalesce(array_agg(attname::text) FILTER (WHERE has_column_privilege(oid, attnum, 'SELECT')), '{}'),
        coalesce(array_agg(attname::text) FILTER (WHERE has_column_privilege(oid, attnum, 'INSERT')), '{}'),
        coalesce(array_agg(attname::text) FILTER (WHERE has_column_privilege(oid, attnum, 'UPDATE')), '{}')
      FROM pg_attribute WHERE attrelid = oid AND attnum > 0 AND NOT attisdropped) may
    ORDER BY place";

/// Selects the other objects that using each table involves: the table's place, the use, the kind of object, its
/// schema, name and arguments, and whether the role has the privilege. See `involves` for the uses. Values are
/// cast to their base types by name, which takes USAGE on the schema. Functions that everyone may call are left out. A
/// default from an old dump names its sequence as text, for which the server records no dependency.
const DEPENDENCIES: &str = "
    , types(place, oid) AS (
      SELECT place, atttypid FROM given JOIN pg_attribute ON attrelid = oid AND attnum > 0 AND NOT attisdropped
      UNION SELECT place, typbasetype FROM types JOIN pg_type t ON t.oid = types.oid AND typbasetype <> 0),
    read(place, oid, is_read_as_caller) AS (
      SELECT place, oid, false FROM given
      UNION SELECT place, refobjid, coalesce(v.reloptions::text ~* 'security_invoker=(t|on|y|1)', false) FROM read
        JOIN pg_class v ON v.oid = read.oid AND relkind = 'v' JOIN pg_rewrite r ON r.ev_class = v.oid AND ev_type = '1'
        JOIN pg_depend ON (classid, objid, refclassid) = ('pg_rewrite'::regclass, r.oid, 'pg_class'::regclass)
        WHERE refobjid <> v.oid),
    written(place, oid) AS (
      SELECT place, oid FROM given UNION SELECT place, inhrelid FROM written JOIN pg_inherits ON inhparent = oid),
    expressions(place, use, class, oid) AS (
      SELECT place, CASE WHEN attgenerated = '' THEN 'insert' ELSE 'write' END, 'pg_attrdef'::regclass, d.oid
        FROM given JOIN pg_attrdef d ON adrelid = given.oid JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
      UNION ALL SELECT place, 'write', 'pg_constraint', c.oid FROM written
        JOIN pg_constraint c ON conrelid = written.oid AND contype = 'c'
      UNION ALL SELECT place, 'write', 'pg_constraint', c.oid FROM types JOIN pg_constraint c ON contypid = types.oid
      UNION ALL SELECT place, 'insert', 'pg_type', t.oid FROM given
        JOIN pg_attribute ON attrelid = given.oid AND NOT atthasdef AND NOT attisdropped
        JOIN pg_type t ON t.oid = atttypid AND typdefaultbin IS NOT NULL
      UNION ALL SELECT place, 'select', 'pg_operator', o.oid FROM types
        JOIN pg_operator o ON oprleft = types.oid AND oprname IN ('=', '<>', '<', '<=', '>', '>=', '~~')
      UNION ALL SELECT place, 'write', 'pg_class', indexrelid FROM written JOIN pg_index ON indrelid = oid
      UNION ALL SELECT place, 'select', 'pg_rewrite', r.oid FROM read
        JOIN pg_rewrite r ON ev_class = read.oid AND ev_type = '1'),
    used AS (SELECT place, use, refclassid, refobjid FROM expressions JOIN pg_depend ON (classid, objid) = (class, oid)),
    owned AS (SELECT place, objid, attname, attidentity FROM given
      JOIN pg_depend ON (classid, refclassid, refobjid) = ('pg_class'::regclass, 'pg_class'::regclass, oid)
      JOIN pg_attribute ON (attrelid, attnum) = (oid, refobjsubid) WHERE deptype IN ('a', 'i')),
    sequences(place, use, oid, privileges) AS (
      SELECT place, use, refobjid, 'USAGE, UPDATE' FROM used WHERE refclassid = 'pg_class'::regclass AND use = 'insert'
      UNION SELECT place, 'insert', s.oid, 'USAGE, UPDATE' FROM given JOIN pg_attrdef ON adrelid = given.oid,
        regexp_match(pg_get_expr(adbin, adrelid), 'nextval[(][(]''([^'']+)''::text') AS named,
        pg_class s JOIN pg_namespace n ON n.oid = s.relnamespace
        WHERE s.relkind = 'S' AND named[1] IN (s.oid::regclass::text, format('%I.%I', nspname, s.relname))
      UNION SELECT place, 'take', objid, 'USAGE, UPDATE' FROM owned WHERE attidentity <> ''
      UNION SELECT place, 'watch', objid, 'USAGE, SELECT' FROM owned WHERE attname = 'id'
      UNION SELECT place, 'move', objid, 'UPDATE' FROM owned WHERE attname = 'id')
    SELECT place, use, 'SEQUENCE', nspname::text, relname::text, '', has_sequence_privilege(c.oid, privileges)
      FROM sequences JOIN pg_class c ON c.oid = sequences.oid AND relkind = 'S' JOIN pg_namespace n ON n.oid = relnamespace
    UNION SELECT place, use, 'FUNCTION', nspname::text, proname::text, oidvectortypes(proargtypes),
        has_function_privilege(p.oid, 'EXECUTE')
      FROM used JOIN pg_proc p ON refclassid = 'pg_proc'::regclass AND p.oid = refobjid
      JOIN pg_namespace n ON n.oid = pronamespace WHERE NOT has_function_privilege('public', p.oid, 'EXECUTE')
    UNION SELECT place, 'select', 'SCHEMA', nspname::text, '', '', has_schema_privilege(n.oid, 'USAGE')
      FROM types JOIN pg_type t ON t.oid = types.oid AND typbasetype = 0 JOIN pg_namespace n ON n.oid = typnamespace
      WHERE nspname <> 'pg_catalog'
    UNION SELECT place, 'select', 'TABLE', nspname::text, relname::text, '', has_any_column_privilege(c.oid, 'SELECT')
      FROM read JOIN pg_class c ON c.oid = read.oid AND relkind <> 'S' AND is_read_as_caller
      JOIN pg_namespace n ON n.oid = relnamespace";

/// Selects the function that `Transaction::write_context` calls, unless everyone may call it.
const EMIT_MESSAGE: &str = "
    SELECT 0::int8, '', 'FUNCTION', 'pg_catalog', proname::text, oidvectortypes(proargtypes),
      has_function_privilege(oid, 'EXECUTE')
    FROM pg_proc WHERE proname = 'pg_logical_emit_message' AND pronamespace = 'pg_catalog'::regnamespace
      AND proargtypes[2] = 'text'::regtype AND NOT has_function_privilege('public', oid, 'EXECUTE')";

const CLOSED_DATABASE: &str =
    "SELECT current_database()::text WHERE NOT has_database_privilege('public', current_database(), 'CONNECT')";

#[async_trait]
impl Privileges for Postgres {
    async fn grants(&self, needs: &Needs) -> Result<Vec<Grant>> {
        let mut session = self.autocommit(Deadline::distant()).await?;
        let tables = by_table(needs);
        let [schemas, names] =
            [0, 1].map(|part| join(tables.keys().map(|&(schema, name)| literal([schema, name][part])), ", "));
        // Looking a table up by its qualified name would fail without USAGE on the schema.
        let given = format!(
            "WITH RECURSIVE given AS (SELECT place - 1 AS place, n.oid AS namespace, c.oid
             FROM unnest(ARRAY[{schemas}]::name[], ARRAY[{names}]::name[]) WITH ORDINALITY u(nspname, relname, place)
             LEFT JOIN pg_namespace n USING (nspname)
             LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = u.relname)"
        );
        let mut grants = Vec::new();
        let access_rows = session.raw_rows(&format!("{given} {ACCESS}")).await?;
        for (needs, row) in tables.values().zip(&access_rows) {
            let access = RowAccess {
                may_delete: row.get(2),
                selectable: row.get(3),
                insertable: row.get(4),
                updatable: row.get(5),
            };
            for need in needs {
                grants.push(Grant::new(schema(&need.schema), "USAGE", need.reason, row.get(1)));
                // Every lock on a row takes UPDATE.
                let is_lock = need.privilege == TablePrivilege::Lock;
                let privilege = if is_lock { TablePrivilege::Update } else { need.privilege };
                grants.extend(access.grant(relation("TABLE", &need.schema, &need.name), privilege, need));
                if !row.get::<_, bool>(0) {
                    grants.extend(on_future_sequence(&mut session, need).await?);
                }
            }
        }
        let tables = Vec::from_iter(tables.values());
        for row in session.raw_rows(&format!("{given} {DEPENDENCIES}")).await? {
            let needs = tables[row.get::<_, i64>(0) as usize].iter().filter(|need| involves(need, row.get(1)));
            grants.extend(needs.map(|need| on_dependency(&row, need.reason)));
        }
        for (_, reason) in needs.database.iter().filter(|(it, _)| *it == DatabasePrivilege::WriteContext) {
            grants.extend(session.raw_rows(EMIT_MESSAGE).await?.iter().map(|row| on_dependency(row, *reason)));
        }
        for row in session.raw_rows(CLOSED_DATABASE).await? {
            let name: &str = row.get(0);
            let object = Object { sql: format!("DATABASE {}", quote(name)), description: format!("`{name}`") };
            grants.push(Grant::new(object, "CONNECT", Reason::required("connecting"), true));
        }
        Ok(grants)
    }

    async fn own_grantee(&self) -> Result<Option<String>> {
        let rows = self.autocommit(Deadline::distant()).await?.raw_rows("SELECT current_user::text").await?;
        Ok(rows.first().map(|row| quote(row.get(0))))
    }

    fn grantee(&self, typed: &str) -> Result<Option<String>> {
        Ok(Some(quote(&unquoted_name(typed, &[('"', '"')])?)))
    }
}

/// Returns whether the need involves the objects that `DEPENDENCIES` lists with this use.
fn involves(need: &TableNeed, usage: &str) -> bool {
    match need.privilege {
        TablePrivilege::Select => usage == "select",
        TablePrivilege::Insert => usage == "insert" || usage == "write",
        TablePrivilege::Update => usage == "write",
        TablePrivilege::TakeIds => usage == "take",
        TablePrivilege::MoveIds => usage == "watch" || usage == "move",
        _ => false,
    }
}

fn schema(name: &str) -> Object {
    Object { sql: format!("SCHEMA {}", quote(name)), description: format!("the schema `{name}`") }
}

/// `kind` is TABLE or SEQUENCE.
fn relation(kind: &str, schema: &str, name: &str) -> Object {
    let label = if kind == "SEQUENCE" { "the sequence " } else { "" };
    Object {
        sql: format!("{kind} {}", Postgres::table(schema, name)),
        description: format!("{label}`{schema}.{name}`"),
    }
}

/// `row` has the columns of `DEPENDENCIES`.
fn on_dependency(row: &Row, reason: Reason) -> Grant {
    let [usage, kind, namespace, name, arguments]: [&str; 5] = [1, 2, 3, 4, 5].map(|at| row.get(at));
    let (object, privilege) = match kind {
        "SCHEMA" => (schema(namespace), "USAGE"),
        "TABLE" => (relation(kind, namespace, name), "SELECT"),
        "SEQUENCE" => (relation(kind, namespace, name), if usage == "move" { "UPDATE" } else { "USAGE" }),
        _ => {
            let sql = format!("FUNCTION {}({arguments})", Postgres::table(namespace, name));
            (Object { sql, description: format!("the function `{namespace}.{name}`") }, "EXECUTE")
        }
    };
    Grant::new(object, privilege, reason, row.get(6))
}

/// Returns the grants on the sequence that `migrate` will create with a system table. The server names it after the
/// table, shortened to fit, and adds the lowest number that makes the name unique.
async fn on_future_sequence(session: &mut Session, need: &TableNeed) -> Result<Vec<Grant>> {
    let privileges: &[_] = match need.privilege {
        TablePrivilege::TakeIds => &["USAGE"],
        TablePrivilege::MoveIds => &["USAGE", "UPDATE"],
        _ => return Ok(Vec::new()),
    };
    let taken = format!(
        "SELECT relname::text FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace \
         WHERE nspname = {} AND relname ~ '_id_seq[0-9]*$'",
        literal(&need.schema)
    );
    let taken = session.raw_rows(&taken).await?;
    let candidate = |number: usize| {
        let suffix = if number == 0 { "_id_seq".to_owned() } else { format!("_id_seq{number}") };
        format!("{}{suffix}", &need.name[..need.name.floor_char_boundary(MAX_NAME_BYTES - suffix.len())])
    };
    let is_free = |name: &String| !taken.iter().any(|row| row.get::<_, &str>(0) == name);
    let name = (0..=taken.len()).map(candidate).find(is_free).unwrap_or_default();
    let grant = |privilege| Grant::new(relation("SEQUENCE", &need.schema, &name), privilege, need.reason, false);
    Ok(privileges.iter().copied().map(grant).collect())
}
