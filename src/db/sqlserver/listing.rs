//! Reads raw rows from SQL Server's catalog views. Most rows begin with their table's object id.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::babelfish;
use super::session::Session;
use crate::error::Result;
use crate::model::catalog::digest;
use crate::value::Row;

/// Without VIEW DEFINITION, a user sees neither the tables on which it has no permission nor any default's text.
const DATABASE: &str = "
    SELECT DB_NAME(), coalesce(SCHEMA_NAME(), N'dbo'),
      CASE WHEN USER_NAME() = N'dbo' THEN 1 ELSE HAS_PERMS_BY_NAME(QUOTENAME(DB_NAME()), 'DATABASE', 'VIEW DEFINITION') END,
      HAS_PERMS_BY_NAME(QUOTENAME(DB_NAME()), 'DATABASE', 'UNMASK')";
const SCHEMAS: &str = "SELECT name FROM sys.schemas WHERE name NOT IN (N'sys', N'INFORMATION_SCHEMA') ORDER BY name";
/// Omits memory-optimized tables, which take no locks, and temporal history tables, which would bypass the guards.
const TABLES: &str = "
    SELECT object_id, schema_name, CAST(name AS nvarchar(128)), is_view, HAS_PERMS_BY_NAME(path, 'OBJECT', 'SELECT'),
      HAS_PERMS_BY_NAME(path, 'OBJECT', 'INSERT'), HAS_PERMS_BY_NAME(path, 'OBJECT', 'UPDATE'),
      HAS_PERMS_BY_NAME(path, 'OBJECT', 'ALTER')
    FROM (
      SELECT object_id, SCHEMA_NAME(schema_id) AS schema_name, name, is_view,
        QUOTENAME(SCHEMA_NAME(schema_id)) + N'.' + QUOTENAME(name) AS path
      FROM (
        SELECT object_id, schema_id, name, 0 AS is_view FROM sys.tables
        WHERE is_ms_shipped = 0 AND is_memory_optimized = 0 AND temporal_type <> 1
        UNION ALL SELECT object_id, schema_id, name, 1 FROM sys.views WHERE is_ms_shipped = 0) u) o
    ORDER BY 2, 3";
const TYPES: &str = "
    SELECT user_type_id, name, system_type_id, CASE WHEN is_user_defined = 1 AND is_assembly_type = 0 THEN 1 ELSE 0 END
    FROM sys.types ORDER BY user_type_id";
/// Omits hidden columns, which are internal to the server, except for the period columns of a temporal table.
const COLUMNS: &str = "
    SELECT object_id, column_id, CAST(name AS nvarchar(128)), user_type_id, max_length, scale, collation_name, is_nullable, is_identity,
      CASE WHEN is_computed = 1 OR is_column_set = 1 THEN 1 ELSE 0 END, generated_always_type, default_object_id,
      is_masked, encryption_type
    FROM sys.columns WHERE is_hidden = 0 OR generated_always_type <> 0 ORDER BY object_id, column_id";
const DEFAULTS: &str =
    "SELECT parent_object_id, parent_column_id, definition FROM sys.default_constraints ORDER BY 1, 2";
const COMPUTED: &str = "SELECT object_id, column_id, definition FROM sys.computed_columns ORDER BY 1, 2";
const CHECKS: &str = "
    SELECT parent_object_id, parent_column_id, definition FROM sys.check_constraints
    WHERE parent_column_id <> 0 AND is_disabled = 0 ORDER BY object_id";
const INDEXES: &str = "
    SELECT object_id, index_id, name, is_primary_key, is_unique, filter_definition, ignore_dup_key FROM sys.indexes
    WHERE name IS NOT NULL AND is_disabled = 0 AND is_hypothetical = 0 ORDER BY object_id, index_id";
const INDEX_COLUMNS: &str = "SELECT object_id, index_id, column_id, key_ordinal FROM sys.index_columns ORDER BY object_id, index_id, key_ordinal, column_id";
const FOREIGN_KEYS: &str = "
    SELECT parent_object_id, object_id, referenced_object_id, delete_referential_action, update_referential_action
    FROM sys.foreign_keys WHERE is_disabled = 0 ORDER BY object_id";
const KEY_COLUMNS: &str = "
    SELECT constraint_object_id, parent_column_id, referenced_column_id FROM sys.foreign_key_columns
    ORDER BY constraint_object_id, constraint_column_id";
const TRIGGERS: &str = "
    SELECT g.parent_id, e.type_desc, g.is_instead_of_trigger FROM sys.triggers g
    JOIN sys.trigger_events e ON e.object_id = g.object_id WHERE g.is_disabled = 0 ORDER BY g.object_id, e.type";
const FILTERED_TABLES: &str = "
    SELECT p.target_object_id FROM sys.security_predicates p JOIN sys.security_policies s ON s.object_id = p.object_id
    WHERE s.is_enabled = 1 AND p.predicate_type = 0 ORDER BY 1";
/// Returns NULL before SQL Server 2022, which introduced ledger tables.
const HAS_LEDGER: &str = "SELECT COL_LENGTH('sys.tables', 'ledger_type')";
/// The history tables, views and dropped remains of ledger tables, which would expose rows without their guards.
const LEDGER_COPIES: &str = "
    SELECT object_id FROM sys.tables WHERE ledger_type = 1 OR is_dropped_ledger_table = 1
    UNION SELECT object_id FROM sys.views WHERE ledger_view_type = 1 OR is_dropped_ledger_view = 1 ORDER BY 1";
/// A definition is NULL if it is encrypted, or without VIEW DEFINITION.
const VIEWS: &str = "
    SELECT m.object_id, m.definition FROM sys.sql_modules m JOIN sys.views v ON v.object_id = m.object_id
    WHERE v.is_ms_shipped = 0 ORDER BY 1";
/// Every object through which a view can read data: tables, views, synonyms and functions.
const READABLE_OBJECTS: &str = "
    SELECT object_id, CAST(name AS nvarchar(128)) FROM sys.objects
    WHERE is_ms_shipped = 0 AND type IN ('U', 'ET', 'V', 'SN', 'FN', 'IF', 'TF', 'FS', 'FT', 'AF') ORDER BY 1";
/// The columns that the user may read, in tables that have column-level permissions.
const READABLE_COLUMNS: &str = "
    SELECT object_id, column_id FROM (
      SELECT object_id, column_id, name, QUOTENAME(OBJECT_SCHEMA_NAME(object_id)) + N'.' + QUOTENAME(OBJECT_NAME(object_id)) AS path
      FROM sys.columns WHERE object_id IN (SELECT major_id FROM sys.database_permissions WHERE class = 1 AND minor_id > 0)) c
    WHERE HAS_PERMS_BY_NAME(path, 'OBJECT', 'SELECT', QUOTENAME(name), 'COLUMN') = 1 ORDER BY 1, 2";

/// The inputs of a table's fingerprint: its name, columns and triggers, and the foreign keys that reference it.
const DEFINITIONS: &str = "
    SELECT object_id AS id, 1 AS kind, schema_id AS a, 0 AS b, CAST(name AS nvarchar(128)) AS name FROM sys.tables
    UNION ALL SELECT object_id, 2, column_id, user_type_id, CAST(name AS nvarchar(128)) FROM sys.columns
    UNION ALL SELECT parent_id, 3, object_id, 0, NULL FROM sys.triggers WHERE is_disabled = 0
    UNION ALL SELECT referenced_object_id, 4, object_id, 0, NULL FROM sys.foreign_keys WHERE is_disabled = 0";

/// Returns the `DEFINITIONS` rows of the tables whose `id` meets the condition, sorted by id.
pub async fn definitions(session: &mut Session, condition: &str) -> Result<Vec<Row>> {
    let parts = if session.is_babelfish { babelfish::DEFINITIONS } else { DEFINITIONS };
    let mut rows = session.list(&format!("SELECT * FROM ({parts}) d WHERE {condition}")).await?;
    rows.sort_by_cached_key(|row| (number(row, 0), digest([row])));
    Ok(rows)
}

/// Returns the rows that begin with the numbers in `start`. `rows` must be sorted by those columns.
pub fn starting_with<'a>(rows: &'a [Row], start: &[i64]) -> &'a [Row] {
    let order = |row: &Row| (0..start.len()).map(|at| number(row, at)).cmp(start.iter().copied());
    &rows[rows.partition_point(|row| order(row).is_lt())..rows.partition_point(|row| order(row).is_le())]
}

#[derive(Default, Hash)]
pub struct Listing {
    /// Read first, so that after a concurrent schema change the fingerprints are older than the rest, never newer.
    pub definitions: Vec<Row>,
    pub database: Vec<Row>,
    pub schemas: Vec<Row>,
    pub tables: Vec<Row>,
    pub types: Vec<Row>,
    pub columns: Vec<Row>,
    pub defaults: Vec<Row>,
    pub computed: Vec<Row>,
    pub checks: Vec<Row>,
    pub indexes: Vec<Row>,
    pub index_columns: Vec<Row>,
    pub foreign_keys: Vec<Row>,
    pub key_columns: Vec<Row>,
    pub triggers: Vec<Row>,
    pub filtered_tables: Vec<Row>,
    pub readable_columns: Vec<Row>,
    pub ledger_copies: Vec<Row>,
    pub views: Vec<Row>,
    /// Empty if there are no views.
    pub readable_objects: Vec<Row>,
}

impl Listing {
    pub async fn read(session: &mut Session) -> Result<Self> {
        let mut listing = Self {
            definitions: definitions(session, "id > 0").await?,
            database: session.list(DATABASE).await?,
            schemas: session.list(SCHEMAS).await?,
            tables: session.list(TABLES).await?,
            types: session.list(TYPES).await?,
            columns: session.list(COLUMNS).await?,
            defaults: session.list(DEFAULTS).await?,
            computed: session.list(COMPUTED).await?,
            checks: session.list(CHECKS).await?,
            indexes: session.list(INDEXES).await?,
            index_columns: session.list(INDEX_COLUMNS).await?,
            foreign_keys: session.list(FOREIGN_KEYS).await?,
            key_columns: session.list(KEY_COLUMNS).await?,
            triggers: session.list(TRIGGERS).await?,
            views: session.list(VIEWS).await?,
            ..Self::default()
        };
        if !listing.views.is_empty() {
            listing.readable_objects = session.list(READABLE_OBJECTS).await?;
        }
        if session.is_babelfish {
            babelfish::correct_listing(session, &mut listing).await?;
        } else {
            listing.filtered_tables = session.list(FILTERED_TABLES).await?;
            listing.readable_columns = session.list(READABLE_COLUMNS).await?;
            if session.list(HAS_LEDGER).await?.iter().any(|row| number(row, 0) > 0) {
                listing.ledger_copies = session.list(LEDGER_COPIES).await?;
            }
        }
        Ok(listing)
    }

    pub fn digest(&self) -> i64 {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish().cast_signed()
    }
}

/// Reads an id, flag or size, for which NULL can be treated as 0.
pub fn number(row: &Row, at: usize) -> i64 {
    row[at].as_int().unwrap_or(0)
}

pub fn text(row: &Row, at: usize) -> String {
    row[at].clone().into_text().unwrap_or_default()
}
