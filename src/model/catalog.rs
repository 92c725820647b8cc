//! The catalog: the database's own description of its tables, before any rule is applied.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use crate::event::Op;
use crate::problem::{Problems, Span};
use crate::value::{Equality, Kind, Value};

#[derive(PartialEq)]
pub struct Catalog {
    /// The kind of database, such as `postgresql`.
    pub engine: &'static str,
    pub name: String,
    pub default_schema: String,
    pub schemas: Vec<String>,
    /// Table and column names are case-insensitive.
    pub ignores_case: bool,
    /// Any column accepts any value, whatever its declared type (SQLite).
    pub is_loosely_typed: bool,
    pub has_partial_indexes: bool,
    /// The database has a boolean type. Without one, a flag is compared with 1 or 0.
    pub has_booleans: bool,
    pub tables: Vec<Table>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Table {
    pub schema: String,
    pub name: String,
    /// The database's id for the table. Like a column's `number`, it survives a rename. Not every database has ids.
    pub object_id: Option<i64>,
    /// SQLite's root page, which changes only when the table is rebuilt. Until then, new columns are always appended.
    pub root_page: Option<i64>,
    /// On PostgreSQL, the id of the table's data file, which changes when the table is rewritten.
    pub relfilenode: Option<i64>,
    pub fingerprint: Fingerprint,
    /// The catalog positions of the tables that this one directly inherits from. Partitions are not listed as tables.
    pub inherits: Vec<usize>,
    /// The object ids of the table's partitions, at any depth.
    pub partitions: Vec<i64>,
    /// On PostgreSQL, the publications that have only some of the table's rows or columns.
    pub partial_publications: Vec<String>,
    pub is_view: bool,
    pub row_origin: RowOrigin,
    pub columns: Vec<Column>,
    /// The primary key, as positions in `columns`.
    pub key: Vec<usize>,
    /// On PostgreSQL, the columns of the unique index that is the table's replica identity.
    pub identity_index: Vec<usize>,
    pub foreign_keys: Vec<ForeignKey>,
    /// On PostgreSQL and SQLite, only partial indexes are listed.
    pub indexes: Vec<ListedIndex>,
    /// If the table's storage engine cannot roll back a write, the statement that fixes that.
    pub lacks_transactions: Option<String>,
    /// The operations on which a trigger or a rule may do more than the statement says.
    pub triggered_by: Vec<Op>,
    /// The source text of the update triggers in lower case, as far as the database reveals it.
    pub update_triggers: String,
    /// The suggested fix, if a deleted row could not be inserted again.
    pub refuses_inserts: Option<&'static str>,
    /// The role can neither read nor write the table, which is listed only because foreign keys lead through it.
    pub is_inaccessible: bool,
    /// The suggested fix, if the role cannot see and lock all of the table's rows.
    pub lacks_row_access: Option<&'static str>,
    /// Row security may hide some rows from the role.
    pub has_row_security: bool,
    /// The suggested fix, if row security applies and does not clearly let the role see and update every row.
    pub hides_rows: Option<&'static str>,
    /// The table has columns that the role cannot even list.
    pub has_unlisted_columns: bool,
    /// Any column may have a collation that `Column::collation` does not show.
    pub has_unlisted_collations: bool,
    /// On MySQL, a table that is missing from the catalog and whose writes cascade to this one.
    pub unlisted_parent: Option<String>,
    /// Set if writes to this table cascade, or may cascade, to a table that is missing from the catalog.
    pub unseen_cascade: Option<UnseenCascade>,
    /// A constraint has a conflict clause, such as `ON CONFLICT REPLACE`, that silently skips a write or replaces rows.
    pub resolves_conflicts: bool,
    pub generated_ids: GeneratedIds,
    /// A pseudo-column that sorts rows in insertion order, such as SQLite's rowid.
    pub insertion_order: Option<&'static str>,
    /// Rows are stored in primary key order, so their insertion order cannot be recovered.
    pub is_clustered: bool,
    /// A column that can be set to itself with no side effect, to lock a row where only an update can do so.
    pub lock_column: Option<String>,
    /// A trigger or a rule runs instead of each insert, so the database does not return the inserted row.
    pub intercepts_inserts: bool,
}

/// Where a table's rows come from.
#[derive(Clone, Default, PartialEq)]
pub enum RowOrigin {
    #[default]
    Itself,
    /// A view that reads no tables and views but these, as positions in the catalog.
    Tables(Vec<usize>),
    /// A view or a foreign table that may read anything.
    Unknown,
}

#[derive(Clone, PartialEq)]
pub struct Column {
    pub name: String,
    pub number: Option<i16>,
    /// On PostgreSQL, the last transaction to alter the column. A table rewrite counts if it was added with a default.
    pub version: Option<i64>,
    pub kind: Kind,
    /// The type's name in the database, without a length or precision.
    pub sql_type: String,
    pub equality: Equality,
    /// A text column's collation, if comparisons must apply it explicitly. On PostgreSQL, only a nondeterministic one.
    /// On SQLite, only that of a key.
    pub collation: Option<String>,
    /// Values can be too long for an index to contain in full.
    pub is_unbounded: bool,
    /// The default expression, unless it is NULL.
    pub default_sql: Option<String>,
    /// The SQL constant that existing rows got if the column was added later. `None` means NULL or unknown.
    pub initial_sql: Option<String>,
    /// The labels of an enum. On MySQL, a label that contains a quote is split into several entries.
    pub labels: Option<Vec<String>>,
    /// For a timestamp, the number of digits of fractional seconds.
    pub fraction_digits: u32,
    /// The declared scale of a decimal, or length of a bit string.
    pub size: Option<i32>,
    pub is_nullable: bool,
    pub has_default: bool,
    /// The default is the next value of a sequence or an auto-increment counter.
    pub is_serial: bool,
    pub is_readable: bool,
    pub is_writable: bool,
    /// Computed from other columns. A column that is neither computed nor writable is an identity, which undo may set.
    pub is_computed: bool,
    /// The columns that a computed column's expression uses, or all columns if the role cannot see the expression.
    pub computed_from: Vec<usize>,
    /// The database assigns a new value on every write to the row, including an undo. An example is `rowversion`.
    pub changes_on_write: bool,
    /// An update that changes the row without setting this column sets it to the current time (MySQL's `ON UPDATE`).
    pub has_update_default: bool,
    /// Part of a unique or exclusion constraint, so the order of two writes can decide whether they succeed.
    pub is_in_unique_key: bool,
    /// One way in which the database itself uses the column's values. Any such use rules out encrypting the column.
    pub value_use: Option<ValueUse>,
    /// Different stored values can decode to the same `Value`, such as one instant in two time zone offsets.
    pub decodes_lossily: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ValueUse {
    /// A unique or exclusion constraint compares the values, in its key or its predicate.
    Unique,
    /// The column has a default other than NULL.
    Default,
    /// A generated column is computed from the values.
    Generated,
}

impl Column {
    pub fn new(name: &str, kind: Kind, sql_type: &str) -> Self {
        Self {
            name: name.to_owned(),
            number: None,
            equality: if kind == Kind::Decimal { Equality::Decimal } else { Equality::Exact },
            kind,
            sql_type: sql_type.to_owned(),
            collation: None,
            is_unbounded: false,
            default_sql: None,
            initial_sql: None,
            labels: None,
            version: None,
            fraction_digits: 6,
            size: None,
            is_serial: false,
            is_nullable: true,
            has_default: false,
            is_readable: true,
            is_writable: true,
            is_computed: false,
            computed_from: Vec::new(),
            changes_on_write: false,
            has_update_default: false,
            is_in_unique_key: false,
            value_use: None,
            decodes_lossily: false,
        }
    }

    /// Returns whether the column's type considers the two values equal.
    pub fn values_equal(&self, a: &Value, b: &Value) -> bool {
        self.equality.same(a, b, &self.kind)
    }
}

/// Digests of a table's definition, which a transaction compares to detect that the catalog is out of date.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Fingerprint {
    /// Covers at least the columns.
    pub columns: i64,
    /// Covers the triggers and the foreign keys that reference the table, where those are costlier to query.
    pub dependents: i64,
}

/// Returns a digest of catalog rows that does not depend on their order.
pub fn digest<T: Hash>(rows: impl IntoIterator<Item = T>) -> i64 {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    rows.into_iter().fold(0, |sum: i64, row| sum.wrapping_add(hasher.hash_one(row).cast_signed()))
}

/// Returns whether a default is a literal, so that evaluating it again has the same result and no side effect.
pub fn is_literal(expression: &str) -> bool {
    let unquoted = expression.split('\'').step_by(2).collect::<Vec<_>>().join("'").to_lowercase();
    let calls_function = unquoted.match_indices('(').any(|(at, _)| {
        unquoted[..at].ends_with(|before: char| before.is_alphanumeric() || matches!(before, '_' | '"' | '`' | ']'))
    });
    !calls_function && !["current_", "localtime", "next value"].iter().any(|keyword| unquoted.contains(keyword))
}

#[derive(Clone, PartialEq)]
pub enum UnseenCascade {
    /// The table that the cascade reaches, as `schema.table`.
    To(String),
    /// The role cannot tell whether there is a cascade. Contains the suggested fix.
    Possible(&'static str),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum GeneratedIds {
    #[default]
    Increasing,
    /// A deleted row's id may be assigned again.
    Reused,
    /// Each connection caches a block of ids, so a later row can get a lower id.
    Cached,
}

#[derive(Clone, PartialEq)]
pub struct ForeignKey {
    pub columns: Vec<usize>,
    /// The referenced table, as a position in `Catalog::tables`.
    pub parent: usize,
    pub referenced: Vec<usize>,
    pub on_delete: KeyAction,
    pub on_update: KeyAction,
    pub enforcement: Enforcement,
}

/// How far the database guarantees that every row has the parent that its foreign key references.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Enforcement {
    /// The key has not been validated, or some of the table's partitions or descendants lack it.
    Partial,
    /// Any connection can turn the key's checks off, which leaves no trace.
    Optional,
    Full,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyAction {
    /// `RESTRICT` or `NO ACTION`.
    Restrict,
    Cascade,
    SetNull,
    SetDefault,
}

#[derive(Clone, PartialEq)]
pub struct ListedIndex {
    pub name: String,
    /// A partial index's predicate, or a full index's first column.
    pub predicate: String,
}

impl Catalog {
    pub fn same_name(&self, a: &str, b: &str) -> bool {
        a == b || self.ignores_case && a.eq_ignore_ascii_case(b)
    }

    pub fn table(&self, schema: &str, name: &str) -> Option<&Table> {
        self.tables.iter().find(|table| table.schema == schema && self.same_name(&table.name, name))
    }
}

impl Table {
    /// Returns `schema.table`.
    pub fn full_name(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }

    pub fn require_transactions(&self, span: Span, problems: &mut Problems) {
        if let Some(fix) = &self.lacks_transactions {
            problems.error(span, format!("the engine of `{}` has no transactions", self.full_name()), fix);
        }
    }

    /// Returns the primary key, or else the columns of `identity_index`.
    pub fn row_key(&self) -> &[usize] {
        if self.key.is_empty() { &self.identity_index } else { &self.key }
    }

    pub fn is_read_only(&self) -> bool {
        self.is_view || self.lacks_transactions.is_some()
    }

    pub fn unbounded_columns(&self) -> Vec<&str> {
        self.columns.iter().filter(|column| column.is_unbounded).map(|column| &*column.name).collect()
    }

    pub fn has_trigger(&self, op: Op) -> bool {
        self.triggered_by.contains(&op)
    }

    /// Returns whether an update trigger may read the column's old value, as it must to keep the column from changing.
    /// Returns true if the triggers' source text is unknown.
    pub fn trigger_reads_old(&self, column: usize) -> bool {
        let name = self.columns[column].name.to_lowercase();
        let is_name = |rest: &str| {
            let after = rest.trim_start_matches(['"', '`', '[']).strip_prefix(&name);
            after.is_some_and(|after| !after.starts_with(|it: char| it.is_alphanumeric() || it == '_'))
        };
        self.update_triggers.is_empty() || self.update_triggers.split("old.").skip(1).any(is_name)
    }

    pub fn column_position(&self, name: &str) -> Option<usize> {
        self.column_names().position(|it| it == name)
    }

    pub fn column_names(&self) -> impl Iterator<Item = &str> + Clone {
        self.columns.iter().map(|column| column.name.as_str())
    }

    pub fn column_named(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn column_numbered(&self, number: i16) -> Option<&Column> {
        self.columns.iter().find(|column| column.number == Some(number))
    }

    pub fn columns_at(&self, positions: &[usize]) -> Vec<&Column> {
        positions.iter().map(|&position| &self.columns[position]).collect()
    }
}
