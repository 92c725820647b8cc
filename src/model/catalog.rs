//! What a database says of its own tables, before any rule is applied.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use crate::event::Op;
use crate::problem::{Problems, Span};
use crate::value::{Equality, Kind, Value};

#[derive(PartialEq)]
pub struct Catalog {
    /// The kind of database, and this one's name.
    pub engine: &'static str,
    pub name: String,
    pub default_schema: String,
    pub schemas: Vec<String>,
    /// Whether SQL finds a table or column by its name in any letter case.
    pub ignores_case: bool,
    /// Whether any column takes any value, whatever its declared type.
    pub is_loosely_typed: bool,
    pub has_partial_indexes: bool,
    /// Otherwise a flag is compared with 1 or 0.
    pub has_booleans: bool,
    pub tables: Vec<Table>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Table {
    pub schema: String,
    pub name: String,
    /// It stays the same under a new name, as does a column's `number`. Not every database has them.
    pub object_id: Option<i64>,
    /// SQLite's root page. It stays the same until the table is rebuilt, and new columns go last until then.
    pub root_page: Option<i64>,
    /// On PostgreSQL, the file with its rows, which is another once they have been written anew.
    pub file: Option<i64>,
    pub fingerprint: Fingerprint,
    /// The tables that it inherits from directly, as positions in the catalog. Partitions are not listed as tables.
    pub inherits: Vec<usize>,
    /// The object ids of its partitions, at any depth.
    pub partitions: Vec<i64>,
    pub is_view: bool,
    pub sources: Sources,
    pub columns: Vec<Column>,
    /// The primary key, as positions in `columns`.
    pub key: Vec<usize>,
    pub foreign_keys: Vec<ForeignKey>,
    /// On PostgreSQL and SQLite, only the partial ones.
    pub indexes: Vec<ListedIndex>,
    /// Set if its storage cannot roll a write back, to the statement that changes that.
    pub lacks_transactions: Option<String>,
    /// The operations on which a trigger or a rule may do more than the statement says.
    pub triggered_by: Vec<Op>,
    /// The source of its update triggers in lower case, as far as the database shows it.
    pub update_triggers: String,
    /// Set if a deleted row could not be inserted again, to the suggested fix.
    pub refuses_inserts: Option<&'static str>,
    /// The role may neither read nor fill it. It is known only because foreign keys lead through it.
    pub is_off_limits: bool,
    /// Why the role cannot see and lock all of its rows, if so.
    pub blind_spot: Option<&'static str>,
    /// Row security may hide some of its rows from the role.
    pub has_row_security: bool,
    /// The suggested fix if row security applies, and its policies do not plainly let the role see and update every row.
    pub hides_rows: Option<&'static str>,
    /// It has columns that the role cannot even list.
    pub has_unlisted_columns: bool,
    /// Any of its columns may have a collation that `Column::collation` does not show.
    pub has_unlisted_collations: bool,
    /// On MySQL, a table that the catalog lacks and whose writes cascade to this one.
    pub unlisted_parent: Option<String>,
    /// Writes to it cascade, or may, to a table that the catalog lacks.
    pub unseen_cascade: Option<UnseenCascade>,
    /// A constraint's own clause would skip a write or replace other rows without a word.
    pub resolves_conflicts: bool,
    pub generated_ids: GeneratedIds,
    /// A hidden column by which rows sort as they were inserted.
    pub insertion_order: Option<&'static str>,
    /// Its rows are kept in the order of its key, which leaves no trace of that of their insertion.
    pub is_clustered: bool,
    /// A column that can be set to itself to no effect, for a database that takes no other lock.
    pub spare_column: Option<String>,
    /// A trigger or a rule runs in place of its inserts, so the database does not say what one stored.
    pub hides_inserts: bool,
}

/// Where a table's rows come from.
#[derive(Clone, Default, PartialEq)]
pub enum Sources {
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
    /// On PostgreSQL, the transaction that last altered it. A rewrite alters a column that was added with a default.
    pub version: Option<i64>,
    pub kind: Kind,
    /// The type's name in the database, without a length or precision.
    pub sql_type: String,
    pub equality: Equality,
    /// That of a text, where a value has to be given it before the two can be compared. On PostgreSQL, only one that
    /// takes different texts for equal.
    pub collation: Option<String>,
    /// It holds values too long for an index to take whole.
    pub is_unbounded: bool,
    /// The expression of its default, where a row cannot be found again without evaluating that first.
    pub default_sql: Option<String>,
    /// The constant that existing rows got if the column was added to them, as SQL. `None` stands for NULL or unknown.
    pub initial_sql: Option<String>,
    /// The labels of an enumeration. On MySQL, one with a quote is in pieces.
    pub labels: Option<Vec<String>>,
    /// Of a second, for a timestamp.
    pub fraction_digits: u32,
    /// The declared scale of a decimal, or length of a bit string.
    pub size: Option<i32>,
    pub is_nullable: bool,
    pub has_default: bool,
    /// Its default is the next of a series.
    pub is_serial: bool,
    pub is_readable: bool,
    pub is_writable: bool,
    /// From other columns. One that is neither this nor writable is an identity, which an undo may set.
    pub is_computed: bool,
    /// The columns that its expression names, or all of them if the role cannot see that.
    pub computed_from: Vec<usize>,
    /// The database gives it a new value at every write of its row, and so at an undo.
    pub moves_by_itself: bool,
    /// An update that changes its row and does not set it gives it the present time.
    pub has_update_default: bool,
    /// In a unique or exclusion constraint, where the order of two writes can decide the outcome.
    pub is_contested: bool,
    /// One of the ways in which the database itself uses its values, which rules out encrypting it.
    pub value_use: Option<ValueUse>,
    /// It can hold cells that their values do not tell apart, such as two spellings of one moment.
    pub has_native_forms: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ValueUse {
    /// A unique or exclusion constraint compares them, in its key or its predicate.
    Unique,
    /// It has a default other than NULL.
    Default,
    /// A generated column is computed from them.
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
            moves_by_itself: false,
            has_update_default: false,
            is_contested: false,
            value_use: None,
            has_native_forms: false,
        }
    }

    /// Whether its type takes the two for one value.
    pub fn equates(&self, a: &Value, b: &Value) -> bool {
        self.equality.same(a, b, &self.kind)
    }
}

/// Digests of a table's definition, by which a transaction can tell that the catalog is out of date.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Fingerprint {
    /// Covers at least the columns.
    pub columns: i64,
    /// Covers the triggers and the foreign keys that point at the table, where those cost more to look up.
    pub dependents: i64,
}

/// A digest of rows of a catalog, in whatever order they are listed.
pub fn digest<T: Hash>(rows: impl IntoIterator<Item = T>) -> i64 {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    rows.into_iter().fold(0, |sum: i64, row| sum.wrapping_add(hasher.hash_one(row).cast_signed()))
}

/// Whether a default is a literal, so that evaluating it again gives the same value and has no effect.
pub fn is_literal(expression: &str) -> bool {
    let unquoted = expression.split('\'').step_by(2).collect::<Vec<_>>().join("'").to_lowercase();
    let calls_function = unquoted.match_indices('(').any(|(at, _)| {
        unquoted[..at].ends_with(|before: char| before.is_alphanumeric() || matches!(before, '_' | '"' | '`' | ']'))
    });
    !calls_function && !["current_", "localtime", "next value"].iter().any(|keyword| unquoted.contains(keyword))
}

#[derive(Clone, PartialEq)]
pub enum UnseenCascade {
    /// As `schema.table`.
    To(String),
    /// With what would let the role tell.
    Possible(&'static str),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum GeneratedIds {
    #[default]
    Rising,
    /// A deleted row's id may be given out again.
    Reused,
    /// Each connection holds a block of ids, so a later row can get a lower one.
    Cached,
}

#[derive(Clone, PartialEq)]
pub struct ForeignKey {
    pub columns: Vec<usize>,
    /// A position in the catalog's tables.
    pub parent: usize,
    pub referenced: Vec<usize>,
    pub on_delete: KeyAction,
    pub on_update: KeyAction,
    pub enforcement: Enforcement,
}

/// Whether every row of a table has the parent that its foreign key names.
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
    Refuse,
    Cascade,
    SetNull,
    SetDefault,
}

#[derive(Clone, PartialEq)]
pub struct ListedIndex {
    pub name: String,
    /// For an index of all rows, its first column.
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
    /// `schema.table`
    pub fn full_name(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }

    pub fn require_transactions(&self, span: Span, problems: &mut Problems) {
        if let Some(remedy) = &self.lacks_transactions {
            problems.error(span, format!("the engine of `{}` has no transactions", self.full_name()), remedy);
        }
    }

    /// Callers can only read it.
    pub fn is_read_only(&self) -> bool {
        self.is_view || self.lacks_transactions.is_some()
    }

    pub fn unbounded_columns(&self) -> Vec<&str> {
        self.columns.iter().filter(|column| column.is_unbounded).map(|column| &*column.name).collect()
    }

    pub fn has_trigger(&self, op: Op) -> bool {
        self.triggered_by.contains(&op)
    }

    /// Whether an update trigger reads the column's old value, as one that keeps it from changing must. One whose
    /// source is not known may.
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
