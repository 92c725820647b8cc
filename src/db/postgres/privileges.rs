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
use crate::db::sql::{Credentials, Dialect, join, quote};
use crate::error::{Error, Result};
use crate::model::privileges::{DatabasePrivilege, Needs, Reason, TableNeed, TablePrivilege};

const MAX_NAME_BYTES: usize = 63;

/// Selects a `TableAccess` for each given table, even one that does not exist.
const ACCESS: &str = "
    SELECT oid IS NOT NULL AS exists, coalesce(has_schema_privilege(namespace, 'USAGE'), false) AS may_use_schema,
      coalesce(has_table_privilege(oid, 'DELETE'), false) AS may_delete, may.* FROM given, LATERAL (
      SELECT coalesce(array_agg(attname::text) FILTER (WHERE has_column_privilege(oid, attnum, 'SELECT')), '{}'),
        coalesce(array_agg(attname::text) FILTER (WHERE has_column_privilege(oid, attnum, 'INSERT')), '{}'),
        coalesce(array_agg(attname::text) FILTER (WHERE has_column_privilege(oid, attnum, 'UPDATE')), '{}')
      FROM pg_attribute WHERE attrelid = oid AND attnum > 0 AND NOT attisdropped) may(selectable, insertable, updatable)
    ORDER BY place";

/// Selects a `Dependency` for each other object that using a table involves, with the table's `place` among the given
/// ones and the `use`, which is a `Use` in words. Values are cast to their base types by name, which takes USAGE on the
/// schema. Functions that everyone may call are left out. A default from an old dump names its sequence as text, for
/// which the server records no dependency.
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
      SELECT place, CASE WHEN attgenerated = '' THEN 'insert' ELSE 'insert or update' END, 'pg_attrdef'::regclass, d.oid
        FROM given JOIN pg_attrdef d ON adrelid = given.oid JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
      UNION ALL SELECT place, 'insert or update', 'pg_constraint', c.oid FROM written
        JOIN pg_constraint c ON conrelid = written.oid AND contype = 'c'
      UNION ALL SELECT place, 'insert or update', 'pg_constraint', c.oid FROM types JOIN pg_constraint c ON contypid = types.oid
      UNION ALL SELECT place, 'insert', 'pg_type', t.oid FROM given
        JOIN pg_attribute ON attrelid = given.oid AND NOT atthasdef AND NOT attisdropped
        JOIN pg_type t ON t.oid = atttypid AND typdefaultbin IS NOT NULL
      UNION ALL SELECT place, 'select', 'pg_operator', o.oid FROM types
        JOIN pg_operator o ON oprleft = types.oid AND oprname IN ('=', '<>', '<', '<=', '>', '>=', '~~')
      UNION ALL SELECT place, 'insert or update', 'pg_class', indexrelid FROM written JOIN pg_index ON indrelid = oid
      UNION ALL SELECT place, 'select', 'pg_rewrite', r.oid FROM read
        JOIN pg_rewrite r ON ev_class = read.oid AND ev_type = '1'),
    used AS (SELECT place, use, refclassid, refobjid FROM expressions JOIN pg_depend ON (classid, objid) = (class, oid)),
    owned AS (SELECT place, objid, attname, attidentity FROM given
      JOIN pg_depend ON (classid, refclassid, refobjid) = ('pg_class'::regclass, 'pg_class'::regclass, oid)
      JOIN pg_attribute ON (attrelid, attnum) = (oid, refobjsubid) WHERE deptype IN ('a', 'i')),
    sequences(place, use, oid, any_of_privileges) AS (
      SELECT place, use, refobjid, 'USAGE, UPDATE' FROM used WHERE refclassid = 'pg_class'::regclass AND use = 'insert'
      UNION SELECT place, 'insert', s.oid, 'USAGE, UPDATE' FROM given JOIN pg_attrdef ON adrelid = given.oid,
        regexp_match(pg_get_expr(adbin, adrelid), 'nextval[(][(]''([^'']+)''::text') AS named,
        pg_class s JOIN pg_namespace n ON n.oid = s.relnamespace
        WHERE s.relkind = 'S' AND named[1] IN (s.oid::regclass::text, format('%I.%I', nspname, s.relname))
      UNION SELECT place, 'take ids', objid, 'USAGE, UPDATE' FROM owned WHERE attidentity <> ''
      UNION SELECT place, 'read the last id', objid, 'USAGE, SELECT' FROM owned WHERE attname = 'id'
      UNION SELECT place, 'set the next id', objid, 'UPDATE' FROM owned WHERE attname = 'id')
    SELECT place, use, 'SEQUENCE' AS kind, nspname::text AS schema, relname::text AS name, '' AS arguments,
        has_sequence_privilege(c.oid, any_of_privileges) AS is_held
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

/// Selects a `Dependency` on the function that `Transaction::write_context` calls, unless everyone may call it.
const EMIT_MESSAGE: &str = "
    SELECT 'FUNCTION' AS kind, 'pg_catalog' AS schema, proname::text AS name, oidvectortypes(proargtypes) AS arguments,
      has_function_privilege(oid, 'EXECUTE') AS is_held
    FROM pg_proc WHERE proname = 'pg_logical_emit_message' AND pronamespace = 'pg_catalog'::regnamespace
      AND proargtypes[2] = 'text'::regtype AND NOT has_function_privilege('public', oid, 'EXECUTE')";

const CLOSED_DATABASE: &str = "
    SELECT current_database()::text AS name WHERE NOT has_database_privilege('public', current_database(), 'CONNECT')";

/// Selects the roles that are likely to create the next tables of a schema, whose name the caller appends: the connected
/// one, and those owners of its present tables that it may act for.
const CREATORS: &str = "
    SELECT current_user::text AS name
    UNION SELECT pg_get_userbyid(relowner)::text FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND pg_has_role(relowner, 'USAGE') AND nspname = ";

struct TableAccess {
    exists: bool,
    may_use_schema: bool,
    rows: RowAccess,
}

impl TableAccess {
    fn from_row(row: &Row) -> Self {
        Self {
            exists: row.get("exists"),
            may_use_schema: row.get("may_use_schema"),
            rows: RowAccess {
                selectable: row.get("selectable"),
                insertable: row.get("insertable"),
                updatable: row.get("updatable"),
                may_delete: row.get("may_delete"),
            },
        }
    }
}

/// What is done with a table when it involves another object.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    Select,
    Insert,
    InsertOrUpdate,
    /// Calling `nextval` on the sequence of an identity column. The column's own default needs no privilege.
    TakeIds,
    /// Reading the sequence of the column `id`, to notice a failover or a restore.
    ReadLastId,
    /// Calling `setval` on that sequence afterwards.
    SetNextId,
}

impl Use {
    fn parse(words: &str) -> Result<Self> {
        Ok(match words {
            "select" => Self::Select,
            "insert" => Self::Insert,
            "insert or update" => Self::InsertOrUpdate,
            "take ids" => Self::TakeIds,
            "read the last id" => Self::ReadLastId,
            "set the next id" => Self::SetNextId,
            _ => return Err(Error::internal(format!("`{words}` is no use of a table"))),
        })
    }

    fn is_part_of(self, privilege: TablePrivilege) -> bool {
        match self {
            Self::Select => privilege == TablePrivilege::Select,
            Self::Insert => privilege == TablePrivilege::Insert,
            Self::InsertOrUpdate => matches!(privilege, TablePrivilege::Insert | TablePrivilege::Update),
            Self::TakeIds => privilege == TablePrivilege::TakeIds,
            Self::ReadLastId | Self::SetNextId => privilege == TablePrivilege::MoveIds,
        }
    }
}

/// A schema, table, sequence or function on which the role needs a privilege.
struct Dependency<'a> {
    /// The kind of object, as a GRANT names it.
    kind: &'a str,
    schema: &'a str,
    name: &'a str,
    /// The types of a function's arguments.
    arguments: &'a str,
    is_held: bool,
}

impl<'a> Dependency<'a> {
    fn from_row(row: &'a Row) -> Self {
        Self {
            kind: row.get("kind"),
            schema: row.get("schema"),
            name: row.get("name"),
            arguments: row.get("arguments"),
            is_held: row.get("is_held"),
        }
    }

    fn grant(&self, usage: Use, reason: Reason) -> Grant {
        let Self { kind, schema: namespace, name, arguments, is_held } = *self;
        let (object, privilege) = match kind {
            "SCHEMA" => (schema(namespace), "USAGE"),
            "TABLE" => (relation(kind, namespace, name), "SELECT"),
            "SEQUENCE" => (relation(kind, namespace, name), if usage == Use::SetNextId { "UPDATE" } else { "USAGE" }),
            _ => {
                let sql = format!("FUNCTION {}({arguments})", Postgres::table(namespace, name));
                (Object { sql, description: format!("the function `{namespace}.{name}`") }, "EXECUTE")
            }
        };
        Grant::new(object, privilege, reason, is_held)
    }
}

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
            let access = TableAccess::from_row(row);
            for need in needs {
                grants.push(Grant::new(schema(&need.schema), "USAGE", need.reason, access.may_use_schema));
                // Every lock on a row takes UPDATE.
                let is_lock = need.privilege == TablePrivilege::Lock;
                let privilege = if is_lock { TablePrivilege::Update } else { need.privilege };
                grants.extend(access.rows.grant(relation("TABLE", &need.schema, &need.name), privilege, need));
                if !access.exists {
                    grants.extend(on_future_sequence(&mut session, need).await?);
                }
            }
        }
        let tables = Vec::from_iter(tables.values());
        for row in session.raw_rows(&format!("{given} {DEPENDENCIES}")).await? {
            let usage = Use::parse(row.get("use"))?;
            let needs = tables[row.get::<_, i64>("place") as usize].iter().filter(|it| usage.is_part_of(it.privilege));
            grants.extend(needs.map(|need| Dependency::from_row(&row).grant(usage, need.reason)));
        }
        // The catalog lists only the schemas that the role may use, so these are held.
        for need in needs.schemas.iter().filter(|need| need.is_covered) {
            grants.push(Grant::new(schema(&need.schema), "USAGE", Reason::expected("capturing later tables"), true));
        }
        for (_, reason) in needs.database.iter().filter(|(it, _)| *it == DatabasePrivilege::WriteContext) {
            let functions = session.raw_rows(EMIT_MESSAGE).await?;
            grants.extend(functions.iter().map(|row| Dependency::from_row(row).grant(Use::Select, *reason)));
        }
        for row in session.raw_rows(CLOSED_DATABASE).await? {
            let name: &str = row.get("name");
            let object = Object { sql: format!("DATABASE {}", quote(name)), description: format!("`{name}`") };
            grants.push(Grant::new(object, "CONNECT", Reason::required("connecting"), true));
        }
        Ok(grants)
    }

    fn credentials(&self) -> Option<&Credentials> {
        Some(&self.0.server.address.credentials)
    }

    async fn own_grantee(&self) -> Result<Option<String>> {
        let rows = self.autocommit(Deadline::distant()).await?.raw_rows("SELECT current_user::text AS name").await?;
        Ok(rows.first().map(|row| quote(row.get("name"))))
    }

    fn grantee(&self, typed: &str) -> Result<Option<String>> {
        Ok(Some(quote(&unquoted_name(typed, &[('"', '"')])?)))
    }

    async fn default_privileges(&self, schema: &str, grantee: &str) -> Result<Vec<String>> {
        let query = format!("{CREATORS}{} ORDER BY 1", literal(schema));
        let creators = self.autocommit(Deadline::distant()).await?.raw_rows(&query).await?;
        let creators = join(creators.iter().map(|row| quote(row.get("name"))), ", ");
        let scope = format!("FOR ROLE {creators} IN SCHEMA {}", quote(schema));
        Ok(vec![format!("ALTER DEFAULT PRIVILEGES {scope} GRANT SELECT ON TABLES TO {grantee};")])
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
    let is_free = |name: &String| !taken.iter().any(|row| row.get::<_, &str>("relname") == name);
    let name = (0..=taken.len()).map(candidate).find(is_free).unwrap_or_default();
    let grant = |privilege| Grant::new(relation("SEQUENCE", &need.schema, &name), privilege, need.reason, false);
    Ok(privileges.iter().copied().map(grant).collect())
}
