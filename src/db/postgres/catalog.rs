//! Builds the `Catalog` from queries on `pg_catalog`. User-created objects have oids from 16384 up.

use std::collections::HashMap;

use tokio_postgres::Row;

use super::epochs::{ROW_SECURITY_FIX, may_hide_rows};
use super::session::Session;
use crate::db::expression::{Bracket, Expression};
use crate::error::Result;
use crate::event::Op;
use crate::model::catalog::{
    Catalog, Column, Enforcement, ForeignKey, GeneratedIds, KeyAction, ListedIndex, RowOrigin, Table, ValueUse,
    is_literal,
};
use crate::value::{Equality, Kind};

type Oid = u32;

const SCHEMAS: &str = "
    SELECT nspname::text, coalesce(current_schema(), 'public')::text, current_database()::text FROM pg_namespace
    WHERE nspname !~ '^pg_' AND nspname <> 'information_schema' AND has_schema_privilege(oid, 'USAGE') ORDER BY 1";

/// Partitions are listed as their parent, whose `tgtype` trigger bits include theirs. A table gets all bits (28) if it
/// has a rule, which may do anything, or if other tables inherit from it, since its key need not be unique across them.
const TABLES: &str = "
    SELECT c.oid, n.nspname::text, c.relname::text, c.relkind NOT IN ('r', 'p'),
      CASE WHEN c.relhasrules OR c.relkind = 'r' AND c.relhassubclass THEN 28 ELSE
        (SELECT coalesce(bit_or(g.tgtype::int), 0) FROM pg_trigger g WHERE NOT g.tgisinternal
          AND g.tgrelid = ANY(c.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)))) END,
      has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT, INSERT'),
      has_any_column_privilege(c.oid, 'SELECT') AND has_any_column_privilege(c.oid, 'UPDATE'), row_security_active(c.oid),
      c.relfilenode::int8
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT c.relispartition
      AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'
    ORDER BY 2, 3";
const TRIGGER_BITS: [(i32, Op); 3] = [(4, Op::Insert), (8, Op::Delete), (16, Op::Update)];

const COLUMNS: &str = "
    SELECT a.attrelid, a.attnum, a.attname::text, a.atttypid, NOT a.attnotnull,
      a.atthasdef OR a.attidentity <> '', a.attgenerated = '' AND a.attidentity <> 'a',
      has_column_privilege(a.attrelid, a.attnum, 'SELECT') OR NOT has_any_column_privilege(a.attrelid, 'SELECT'),
      a.atttypmod, a.attgenerated <> '', a.attidentity <> '' OR a.atthasdef AND a.attgenerated = '' AND EXISTS
        (SELECT 1 FROM pg_attrdef d WHERE d.adrelid = a.attrelid AND d.adnum = a.attnum AND pg_get_expr(d.adbin, d.adrelid) ~ '^nextval'),
      (SELECT collname::text FROM pg_collation WHERE oid = a.attcollation AND NOT collisdeterministic),
      a.xmin::text::int8,
      (SELECT array_agg(enumlabel::text ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = a.atttypid)
    FROM pg_attribute a WHERE a.attnum > 0 AND NOT a.attisdropped AND a.attrelid >= 16384 ORDER BY 1, 2";

/// Type names have no length, because a cast to a type with a length truncates a value that an INSERT would reject.
pub const TYPES: &str = "
    SELECT oid, format_type(oid, -1), typcategory = 'S', typbasetype,
      CASE WHEN typinput = 'array_in'::regproc THEN typelem ELSE 0::oid END, typtypmod FROM pg_type";

const INDEXES: &str = "
    SELECT i.indrelid, c.relname::text, (i.indkey::int2[])[0:i.indnkeyatts - 1], i.indisprimary,
      i.indisunique OR i.indisexclusion, i.indexprs IS NOT NULL, pg_get_expr(i.indpred, i.indrelid),
      i.indisreplident AND i.indisvalid
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid";

/// A foreign key declared on a partition counts for the parent. Columns go by name, since their numbers may differ.
const FOREIGN_KEYS: &str = "
    SELECT coalesce(pg_partition_root(conrelid)::oid, conrelid),
      ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY(conkey)
        ORDER BY array_position(conkey, attnum)),
      coalesce(pg_partition_root(confrelid)::oid, confrelid),
      ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = confrelid AND attnum = ANY(confkey)
        ORDER BY array_position(confkey, attnum)),
      confdeltype::text, confupdtype::text, convalidated AND coalesce(pg_partition_root(conrelid)::oid, conrelid) = conrelid
    FROM pg_constraint WHERE contype = 'f' AND conparentid = 0 ORDER BY conname";

/// Tables that own, or take a default from, a sequence with `CACHE` above 1.
const CACHED_IDS: &str = "
    SELECT d.refobjid FROM pg_sequence s JOIN pg_depend d ON d.objid = s.seqrelid AND d.classid = 'pg_class'::regclass
    WHERE s.seqcache > 1
    UNION SELECT a.adrelid FROM pg_sequence s
      JOIN pg_depend d ON d.refobjid = s.seqrelid AND d.classid = 'pg_attrdef'::regclass JOIN pg_attrdef a ON a.oid = d.objid
    WHERE s.seqcache > 1";

/// The terms and predicates of unique and exclusion constraints, and the names and expressions of generated columns. A
/// partition's rows are attributed to its parent.
const VALUE_USES: &str = "
    SELECT coalesce(pg_partition_root(i.indrelid)::oid, i.indrelid), NULL::text, concat_ws(',', pg_get_expr(i.indpred, i.indrelid),
      (SELECT string_agg(pg_get_indexdef(i.indexrelid, n, false), ',') FROM generate_series(1, i.indnkeyatts::int) n))
    FROM pg_index i WHERE i.indrelid >= 16384 AND (i.indisunique OR i.indisexclusion)
    UNION ALL SELECT coalesce(pg_partition_root(d.adrelid)::oid, d.adrelid), a.attname::text, coalesce(pg_get_expr(d.adbin, d.adrelid), '')
    FROM pg_attrdef d JOIN pg_attribute a ON a.attrelid = d.adrelid AND a.attnum = d.adnum WHERE a.attgenerated <> ''
    ORDER BY 1, 2, 3";

/// The default of each column that has one, either its own or its domain's.
const DEFAULTS: &str = "
    SELECT a.attrelid, a.attnum, coalesce(pg_get_expr(d.adbin, d.adrelid), t.typdefault, 'NULL'), t.typcategory = 'S'
    FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid LEFT JOIN pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
    WHERE a.attrelid >= 16384 AND (a.atthasdef OR t.typdefault IS NOT NULL)";

const PARTITIONS: &str = "
    SELECT pg_partition_root(oid)::oid, oid::int8 FROM pg_class WHERE relispartition AND relkind IN ('r', 'p', 'f') ORDER BY 2";

const PARENTS: &str = "SELECT inhrelid, inhparent FROM pg_inherits ORDER BY inhrelid, inhseqno";

/// Each view with the relations that it reads, and whether it calls a function that may read others. `pg_depend` omits
/// built-in objects, so both come from the view's parse tree. An extension's immutable functions read no tables.
const VIEW_SOURCES: &str = "
    SELECT r.ev_class,
      ARRAY(SELECT DISTINCT coalesce(pg_partition_root(m[1]::oid)::oid, m[1]::oid)
        FROM regexp_matches(r.ev_action::text, ':relid ([1-9][0-9]*)', 'g') m ORDER BY 1),
      EXISTS (SELECT 1 FROM regexp_matches(r.ev_action::text, ':(?:funcid|opfuncid|aggfnoid|winfnoid) ([0-9]+)', 'g') m
        JOIN pg_proc p ON p.oid = m[1]::oid
        WHERE p.proname ~ '_to_xml|^(ts_stat|ts_rewrite|pg_read_|pg_logical_|pg_stat_get_)' OR p.oid >= 16384
          AND NOT (p.provolatile = 'i' AND EXISTS (SELECT 1 FROM pg_depend d
            WHERE d.classid = 'pg_proc'::regclass AND d.objid = p.oid AND d.deptype = 'e')))
    FROM pg_rewrite r WHERE r.ev_type = '1' AND r.ev_class >= 16384";

/// The source code of each table's update triggers. 16 is the UPDATE bit of `tgtype`.
const UPDATE_TRIGGERS: &str = "
    SELECT coalesce(pg_partition_root(g.tgrelid)::oid, g.tgrelid), lower(string_agg(DISTINCT p.prosrc, ' '))
    FROM pg_trigger g JOIN pg_proc p ON p.oid = g.tgfoid WHERE NOT g.tgisinternal AND g.tgtype & 16 > 0 GROUP BY 1";

/// Tables that the role cannot insert into, and why. An INSTEAD rule does not count on a table with child tables, which
/// is then filled through them.
const DENIED_INSERTS: &str = "
    SELECT attrelid, 'privilege' FROM pg_attribute
    WHERE attrelid >= 16384 AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
      AND NOT has_column_privilege(attrelid, attnum, 'INSERT')
    UNION SELECT c.oid, 'policy' FROM pg_class c WHERE c.relrowsecurity AND row_security_active(c.oid) AND NOT EXISTS
      (SELECT 1 FROM pg_policy p, unnest(p.polroles) r WHERE p.polrelid = c.oid AND p.polpermissive AND p.polcmd IN ('a', '*')
        AND CASE WHEN r = 0 THEN true ELSE pg_has_role(r, 'USAGE') END)
    UNION SELECT c.oid, 'rule' FROM pg_rewrite r JOIN pg_class c ON c.oid = r.ev_class
    WHERE r.ev_type = '3' AND r.is_instead AND r.ev_qual::text = '<>' AND NOT c.relhassubclass ORDER BY 1, 2";

/// Tables whose inserts may go elsewhere. PostgreSQL rejects `INSERT … RETURNING` on a table with an INSTEAD rule,
/// whether or not the rule's condition is true. A BEFORE INSERT row trigger (bits 7) can pass rows on to child tables,
/// which it may create as it needs them.
const INTERCEPTED_INSERTS: &str = "
    SELECT ev_class FROM pg_rewrite WHERE ev_type = '3' AND is_instead
    UNION SELECT c.oid FROM pg_trigger g JOIN pg_class c ON c.oid = g.tgrelid JOIN pg_proc p ON p.oid = g.tgfoid
    WHERE g.tgtype & 7 = 7 AND c.relkind = 'r' AND (c.relhassubclass OR p.prosrc ILIKE '%inherit%')";

/// The value that existing rows got when a column was added. A table rewrite discards that record, after which only a
/// NOT NULL column is known to have been filled from its default.
const INITIAL_VALUES: &str = "
    SELECT a.attrelid, a.attnum, format_type(a.atttypid, a.atttypmod),
      CASE WHEN a.atthasmissing THEN quote_literal(array_to_string(a.attmissingval, '')) ELSE pg_get_expr(d.adbin, d.adrelid) END
    FROM pg_attribute a LEFT JOIN pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
    WHERE a.attrelid >= 16384 AND NOT a.attisdropped AND a.attgenerated = '' AND (a.atthasmissing OR a.attnotnull AND a.atthasdef)";

/// Computes each table's fingerprint; the caller appends a condition on `c`. Foreign keys that reference the table are
/// covered through the internal triggers that they put on it.
pub const FINGERPRINTS: &str = "
    SELECT c.oid::int8, (hashtext(concat_ws('.', c.relnamespace, c.relname, c.relhasrules, row_security_active(c.oid)))
      + (SELECT coalesce(sum(xmin::text::int8), 0) FROM (
        SELECT xmin FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
        UNION ALL SELECT xmin FROM pg_trigger WHERE tgrelid = c.oid
        UNION ALL SELECT g.xmin FROM pg_partition_tree(CASE c.relkind WHEN 'p' THEN c.oid END) p
          JOIN pg_trigger g ON g.tgrelid = p.relid
        UNION ALL SELECT xmin FROM pg_inherits WHERE inhparent = c.oid AND c.relkind = 'r') AS versions))::int8
    FROM pg_class c WHERE ";

/// Selects each table with a publication that has a row filter or a column list for it. Servers before 15 have neither.
const PARTIAL_PUBLICATIONS: &str = "
    SELECT coalesce(pg_partition_root(prrelid)::oid, prrelid), pubname::text
    FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
    WHERE coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL ORDER BY 2";

/// A schema change gives a catalog row a new `xmin`, while ANALYZE and VACUUM do not. A table counts once more while its
/// row security applies to the role, which BYPASSRLS changes.
pub const SCHEMA_VERSION: &str = "
    WITH tables AS (SELECT oid, xmin FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't')
    SELECT (count(*) + sum(xmin::text::int8))::int8 FROM (
      SELECT xmin FROM tables
      UNION ALL SELECT xmin FROM pg_attribute WHERE attrelid IN (SELECT oid FROM tables) AND attrelid >= 16384 AND attnum > 0
      UNION ALL SELECT xmin FROM pg_constraint WHERE conrelid IN (SELECT oid FROM tables)
      UNION ALL SELECT xmin FROM pg_trigger WHERE tgrelid IN (SELECT oid FROM tables)
      UNION ALL SELECT xmin FROM pg_inherits WHERE inhrelid IN (SELECT oid FROM tables)
      UNION ALL SELECT xmin FROM pg_rewrite WHERE ev_class IN (SELECT oid FROM tables)
      UNION ALL SELECT xmin FROM pg_sequence WHERE seqrelid IN (SELECT oid FROM tables)
      UNION ALL SELECT xmin FROM pg_type WHERE oid >= 16384 AND typrelid = 0 AND typelem = 0
      UNION ALL SELECT xmin FROM pg_enum
      UNION ALL SELECT xmin FROM pg_class WHERE relrowsecurity AND row_security_active(oid)
      UNION ALL SELECT xmin FROM pg_publication_rel
      UNION ALL SELECT xmin FROM pg_namespace WHERE nspname !~ '^pg_'
      UNION ALL SELECT xmin FROM pg_auth_members) AS versions";

#[derive(Default)]
struct Builder {
    tables: Vec<Table>,
    table_positions: HashMap<Oid, usize>,
    column_positions: HashMap<(Oid, i16), usize>,
}

pub async fn read(session: &mut Session) -> Result<Catalog> {
    let schemas = session.raw_rows(SCHEMAS).await?;
    let types = session.raw_rows(TYPES).await?;
    let types = types.iter().map(|row| (row.get(0), row)).collect();
    let mut builder = Builder::default();
    for row in session.raw_rows(TABLES).await? {
        builder.add_table(&row);
    }
    builder.add_rows(&session.raw_rows(COLUMNS).await?, |builder, row| builder.add_column(row, &types));
    builder.add_rows(&session.raw_rows(INDEXES).await?, Builder::add_index);
    builder.add_rows(&session.raw_rows(FOREIGN_KEYS).await?, Builder::add_foreign_key);
    builder.add_rows(&session.raw_rows(DEFAULTS).await?, Builder::add_default);
    builder.update_tables(&session.raw_rows(VALUE_USES).await?, |table, row| {
        let expression = Expression::parse(row.get(2), Bracket::Subscript);
        match row.get::<_, Option<&str>>(1).and_then(|name| table.column_position(name)) {
            Some(generated) => expression.mark_generated_from(table, generated),
            None => expression.mark_columns(table, ValueUse::Unique),
        }
    });
    builder.add_rows(&session.raw_rows(PARENTS).await?, Builder::add_parent);
    builder.inherit_keys();
    for row in session.raw_rows(PARTITIONS).await? {
        if let Some(table) = row.get::<_, Option<Oid>>(0).and_then(|root| builder.table(root)) {
            table.partitions.push(row.get(1));
        }
    }
    builder.add_rows(&session.raw_rows(VIEW_SOURCES).await?, Builder::add_view_sources);
    builder.add_rows(&session.raw_rows(INITIAL_VALUES).await?, Builder::add_initial_value);
    builder.update_tables(&session.raw_rows(UPDATE_TRIGGERS).await?, |table, row| table.update_triggers = row.get(1));
    builder.update_tables(&session.raw_rows(INTERCEPTED_INSERTS).await?, |table, _| table.intercepts_inserts = true);
    let filtered = format!("SELECT c.oid FROM pg_class c WHERE c.relrowsecurity AND {}", may_hide_rows("c.oid"));
    builder.update_tables(&session.raw_rows(&filtered).await?, |table, _| table.hides_rows = Some(ROW_SECURITY_FIX));
    builder.update_tables(&session.raw_rows(DENIED_INSERTS).await?, |table, row| {
        table.refuses_inserts = Some(match row.get(1) {
            "rule" => "drop its `ON INSERT DO INSTEAD` rule",
            "policy" => "give the role a row security policy for INSERT on it",
            _ => "grant the role INSERT on it",
        });
    });
    for row in session.raw_rows(&format!("{FINGERPRINTS} c.oid >= 16384 AND c.relkind IN ('r', 'p', 'f')")).await? {
        if let Some(table) = Oid::try_from(row.get::<_, i64>(0)).ok().and_then(|oid| builder.table(oid)) {
            table.fingerprint.columns = row.get(1);
        }
    }
    builder.update_tables(&session.raw_rows(PARTIAL_PUBLICATIONS).await?, |table, row| {
        table.partial_publications.push(row.get(1))
    });
    builder.update_tables(&session.raw_rows(CACHED_IDS).await?, |table, _| table.generated_ids = GeneratedIds::Cached);
    Ok(Catalog {
        engine: "postgresql",
        name: schemas.first().map_or(String::new(), |row| row.get(2)),
        default_schema: schemas.first().map_or("public".into(), |row| row.get(1)),
        schemas: schemas.iter().map(|row| row.get(0)).collect(),
        ignores_case: false,
        is_loosely_typed: false,
        has_partial_indexes: true,
        has_booleans: true,
        tables: builder.tables,
    })
}

/// Each `add_` method ignores a row whose table is not in the catalog.
impl Builder {
    fn table(&mut self, oid: Oid) -> Option<&mut Table> {
        self.table_positions.get(&oid).map(|&position| &mut self.tables[position])
    }

    fn add_rows(&mut self, rows: &[Row], add: impl Fn(&mut Self, &Row) -> Option<()>) {
        for row in rows {
            add(self, row);
        }
    }

    /// Calls `update` for each row, with the table whose oid is in the row's first column.
    fn update_tables(&mut self, rows: &[Row], update: impl Fn(&mut Table, &Row)) {
        self.add_rows(rows, |builder, row| builder.table(row.get(0)).map(|table| update(table, row)));
    }

    fn columns(&self, table: Oid, numbers: Vec<i16>) -> Vec<usize> {
        numbers.into_iter().filter_map(|number| self.column_positions.get(&(table, number)).copied()).collect()
    }

    fn add_table(&mut self, row: &Row) {
        self.table_positions.insert(row.get(0), self.tables.len());
        let (is_usable, can_lock, has_row_security): (bool, bool, bool) = (row.get(5), row.get(6), row.get(7));
        let fires = |&(bit, op): &(i32, Op)| (row.get::<_, i32>(4) & bit != 0).then_some(op);
        self.tables.push(Table {
            schema: row.get(1),
            name: row.get(2),
            object_id: Some(row.get::<_, Oid>(0).into()),
            is_view: row.get(3),
            row_origin: if row.get(3) { RowOrigin::Unknown } else { RowOrigin::Itself },
            has_row_security,
            triggered_by: TRIGGER_BITS.iter().filter_map(fires).collect(),
            relfilenode: row.get(8),
            is_inaccessible: !is_usable,
            lacks_row_access: match (is_usable && can_lock, has_row_security) {
                (false, _) => Some("grant the role SELECT and UPDATE on it"),
                (true, true) => Some("its row security may hide rows: give the role BYPASSRLS"),
                (true, false) => None,
            },
            ..Table::default()
        });
    }

    fn add_column(&mut self, row: &Row, types: &HashMap<Oid, &Row>) -> Option<()> {
        let table = self.table(row.get(0))?;
        let typed = column(row.get(2), row.get(3), row.get(8), types)?;
        let position = table.columns.len();
        table.columns.push(Column {
            number: row.get(1),
            is_nullable: row.get(4),
            has_default: row.get(5),
            is_writable: row.get(6),
            is_computed: row.get(9),
            is_readable: row.get(7),
            is_serial: row.get(10),
            collation: row.get(11),
            version: row.get(12),
            labels: row.get(13),
            ..typed
        });
        self.column_positions.insert((row.get(0), row.get(1)), position);
        Some(())
    }

    fn add_default(&mut self, row: &Row) -> Option<()> {
        let position = *self.column_positions.get(&(row.get(0), row.get(1)))?;
        let column = &mut self.table(row.get(0))?.columns[position];
        if !Expression::parse(row.get(2), Bracket::Subscript).is_null() {
            column.default_sql = (!column.is_computed).then(|| row.get(2));
            column.value_use = row.get::<_, bool>(3).then_some(ValueUse::Default);
        }
        Some(())
    }

    fn add_parent(&mut self, row: &Row) -> Option<()> {
        let parent = *self.table_positions.get(&row.get(1))?;
        self.table(row.get(0))?.inherits.push(parent);
        Some(())
    }

    /// A view's sources stay unknown if it reads anything that is not in the catalog, such as a system view.
    fn add_view_sources(&mut self, row: &Row) -> Option<()> {
        let read = row.get::<_, Vec<Oid>>(1).into_iter().map(|oid| self.table_positions.get(&oid).copied());
        let read = read.collect::<Option<_>>().filter(|_| !row.get::<_, bool>(2))?;
        self.table(row.get(0))?.row_origin = RowOrigin::Tables(read);
        Some(())
    }

    /// Gives a keyless child table its nearest ancestor's key. PostgreSQL does not inherit primary keys, but a row is
    /// identified by its parent table's key wherever it is stored.
    fn inherit_keys(&mut self) {
        for child in 0..self.tables.len() {
            let mut ancestors = std::iter::successors(Some(&self.tables[child]), |table| {
                let parents = table.inherits.iter().map(|&parent| &self.tables[parent]);
                parents.min_by_key(|parent| parent.key.is_empty())
            });
            let Some(keyed) = ancestors.find(|table| !table.key.is_empty()) else { continue };
            let key = keyed.key.iter().map(|&column| self.tables[child].column_position(&keyed.columns[column].name));
            self.tables[child].key = key.collect::<Option<_>>().unwrap_or_default();
        }
    }

    fn add_initial_value(&mut self, row: &Row) -> Option<()> {
        let position = *self.column_positions.get(&(row.get(0), row.get(1)))?;
        let literal = row.get::<_, Option<&str>>(3).filter(|expression| is_literal(expression))?;
        self.table(row.get(0))?.columns[position].initial_sql = Some(format!("({literal})::{}", row.get::<_, &str>(2)));
        Some(())
    }

    fn add_index(&mut self, row: &Row) -> Option<()> {
        let columns = self.columns(row.get(0), row.get(2));
        let table = self.table(row.get(0))?;
        let (is_primary, is_unique, has_expressions): (bool, bool, bool) = (row.get(3), row.get(4), row.get(5));
        let predicate: Option<String> = row.get(6);
        for (position, column) in table.columns.iter_mut().enumerate() {
            column.is_in_unique_key |=
                is_unique && (has_expressions || predicate.is_some() || columns.contains(&position));
        }
        if row.get(7) {
            table.identity_index.clone_from(&columns);
        }
        if is_primary {
            table.key = columns;
        }
        table.indexes.extend(predicate.map(|predicate| ListedIndex { name: row.get(1), predicate }));
        Some(())
    }

    fn add_foreign_key(&mut self, row: &Row) -> Option<()> {
        let action = |index| match row.get(index) {
            "c" => KeyAction::Cascade,
            "n" => KeyAction::SetNull,
            "d" => KeyAction::SetDefault,
            _ => KeyAction::Restrict,
        };
        let child = *self.table_positions.get(&row.get(0))?;
        let parent = *self.table_positions.get(&row.get(2))?;
        let columns = |table: usize, names: Vec<&str>| {
            names.iter().map(|name| self.tables[table].column_names().position(|it| it == *name)).collect::<Option<_>>()
        };
        let (columns, referenced) = (columns(child, row.get(1))?, columns(parent, row.get(3))?);
        let enforcement = if row.get(6) { Enforcement::Full } else { Enforcement::Partial };
        let key = ForeignKey { columns, parent, referenced, on_delete: action(4), on_update: action(5), enforcement };
        let keys = &mut self.tables[child].foreign_keys;
        match keys.iter_mut().find(|it| ForeignKey { enforcement, ..(**it).clone() } == key) {
            Some(same) => same.enforcement = same.enforcement.max(enforcement),
            None => keys.push(key),
        }
        Some(())
    }
}

/// Returns a column with the properties that follow from its type. `types` contains the rows of `TYPES`.
pub fn column(name: &str, type_id: Oid, modifier: i32, types: &HashMap<Oid, &Row>) -> Option<Column> {
    let (kind, sql_type) = resolve_type(type_id, types)?;
    let modifier = Some(modifier.max(types.get(&type_id)?.get(5))).filter(|modifier| *modifier >= 0);
    // A numeric's modifier, less an offset of 4, has the signed scale in its low 11 bits.
    let size = |modifier: i32| if sql_type.starts_with("numeric") { (modifier - 4) << 21 >> 21 } else { modifier };
    Some(Column {
        decodes_lossily: matches!(kind, Kind::Array(_) | Kind::Float),
        fraction_digits: modifier.map_or(6, i32::cast_unsigned),
        size: modifier.map(size),
        // An extension's type is qualified unless its schema is in the search path.
        equality: match sql_type.rsplit('.').next() {
            Some("bpchar") => Equality::Padded,
            Some("citext") => Equality::Caseless,
            Some("uuid") => Equality::Uuid,
            Some("numeric") => Equality::Decimal,
            _ => Equality::Exact,
        },
        ..Column::new(name, kind, sql_type)
    })
}

/// Returns a type's kind and the name to cast to. A domain resolves to its base type.
fn resolve_type<'a>(oid: Oid, types: &HashMap<Oid, &'a Row>) -> Option<(Kind, &'a str)> {
    let row = types.get(&oid)?;
    let (name, is_string, base, element): (&str, bool, Oid, Oid) = (row.get(1), row.get(2), row.get(3), row.get(4));
    if base != 0 {
        return resolve_type(base, types);
    }
    let kind = match name {
        _ if element != 0 => match resolve_type(element, types)?.0 {
            Kind::Array(_) => Kind::Array(Box::new(Kind::Other)),
            kind => Kind::Array(Box::new(kind)),
        },
        "smallint" | "integer" => Kind::Int,
        "bigint" => Kind::BigInt,
        "numeric" => Kind::Decimal,
        "real" | "double precision" => Kind::Float,
        "boolean" => Kind::Bool,
        "timestamp without time zone" => Kind::Timestamp,
        "timestamp with time zone" => Kind::TimestampTz,
        "date" => Kind::Date,
        "time without time zone" => Kind::Time,
        "json" | "jsonb" => Kind::Json,
        "bytea" => Kind::Bytes,
        _ if is_string => Kind::Text,
        _ => Kind::Other,
    };
    Some((kind, name))
}
