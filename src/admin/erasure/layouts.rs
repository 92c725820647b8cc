//! Says which table a stored record is about, and how it names that table's columns. Both depend on when it was
//! written, since names can be swapped or reused, and a primary key can change. No I/O.

use std::sync::Arc;

use super::images::Image;
use super::keys::key_columns;
use crate::event::Event;
use crate::model::schema_history::{ColumnSchema, TableSchema, VersionPeriod};
use crate::model::{Model, Table};
use crate::value::temporal;

/// The `schema.table` under which a record is stored, and when it was written.
#[derive(Clone, Copy)]
pub struct Origin<'r> {
    pub table: &'r str,
    pub time: Time<'r>,
}

#[derive(Clone, Copy)]
pub enum Time<'r> {
    /// It is parsed only if the name has had several meanings.
    Text(&'r str),
    Micros(i64),
    Unknown,
}

impl<'r> Origin<'r> {
    pub fn new(table: &'r str, time: Option<&'r str>) -> Self {
        Self { table, time: time.map_or(Time::Unknown, Time::Text) }
    }

    /// For a row as it is now.
    pub fn present(table: &'r str) -> Self {
        Self { table, time: Time::Micros(i64::MAX) }
    }

    pub fn of_event(event: &'r Event) -> Self {
        Self::new(&event.aggregate, event.time.as_deref())
    }

    fn micros(self) -> Option<i64> {
        match self.time {
            Time::Text(text) => temporal::unix_micros(text)?.try_into().ok(),
            Time::Micros(micros) => Some(micros),
            Time::Unknown => None,
        }
    }
}

/// How the records of one version of a table name its present columns.
pub struct Layout<'a> {
    pub table: &'a Table,
    /// For each column, its possible names in a payload and in a row image, in order of preference.
    pub fields: Vec<Vec<&'a str>>,
    pub columns: Vec<Vec<&'a str>>,
    /// The primary key of that version, if it was another. Empty if one of its columns is gone.
    pub former_key: Option<Vec<usize>>,
}

/// Returns where a column of an earlier version is now. A migration widens a column by copying it to a new one that
/// takes its name, and dropping it. While the old one remains, the new one may have other values.
fn position_now(then: &TableSchema, now: &TableSchema, column: &ColumnSchema) -> Option<usize> {
    let is_replacement = |new: &ColumnSchema| {
        let are_integers = [column, new].iter().all(|it| it.sql_type.to_ascii_lowercase().contains("int"));
        let is_added = then.columns.iter().all(|it| it.id != new.id);
        is_added && new.name == column.name && (new.sql_type == column.sql_type || are_integers)
    };
    now.columns.iter().position(|it| it.id == column.id).or_else(|| now.columns.iter().position(is_replacement))
}

impl<'a> Layout<'a> {
    fn new(table: &'a Table, then: &'a TableSchema, now: &TableSchema) -> Self {
        let positions = Vec::from_iter(then.columns.iter().map(|column| position_now(then, now, column)));
        let names = |column: usize, is_payload: bool| {
            let names_then = |is_own: bool| {
                let columns =
                    then.columns.iter().zip(&positions).filter(move |(_, at)| (**at == Some(column)) == is_own);
                columns.flat_map(move |(it, _)| it.fields.iter().filter(move |_| is_payload).chain([&it.name]))
            };
            // A change is detected some time after it is made, so a record can have the names of another version.
            let fields = table.events.iter().flat_map(|rule| &rule.fields);
            let fields = fields.filter(|field| is_payload && field.column == column).map(|field| &field.name);
            let former = table.identity.former_columns.iter().filter(|it| it.position == Some(column));
            let others = fields.chain([&table.columns[column].name]).chain(former.map(|it| &it.name));
            let others = others.filter(|name| names_then(false).all(|taken| taken != *name));
            Vec::from_iter(names_then(true).chain(others).map(String::as_str))
        };
        let key = then.key.iter().map(|&at| positions[at]).collect::<Option<Vec<_>>>().unwrap_or_default();
        let has_other_key =
            key != now.key && !then.key.is_empty() && table.relay.is_none() && key != key_columns(table);
        Self {
            table,
            fields: table.all_columns.iter().map(|&column| names(column, true)).collect(),
            columns: table.all_columns.iter().map(|&column| names(column, false)).collect(),
            former_key: has_other_key.then_some(key),
        }
    }
}

pub fn is_recorded(table: &Table) -> bool {
    table.events.is_some() || table.history.is_some()
}

/// The time in which one version of a table had a name.
struct Period<'a> {
    version: VersionPeriod<'a>,
    /// `None` for a table that the erasure does not cover.
    layout: Option<Arc<Layout<'a>>>,
}

/// For each name that a covered table has had, the tables that have had it, oldest first.
pub struct Layouts<'a>(foldhash::HashMap<&'a str, Vec<Period<'a>>>);

impl<'a> Layouts<'a> {
    /// A table that is gone, or is no longer recorded, leaves its records to the one that has taken its name. That is
    /// how a migration replaces a table with its copy.
    pub fn new(model: &'a Model, is_covered: impl Fn(&Table) -> bool) -> Self {
        static UNKNOWN: std::sync::LazyLock<TableSchema> = std::sync::LazyLock::new(TableSchema::default);
        let mut by_name = foldhash::HashMap::<_, Vec<_>>::default();
        for table in model.tables.iter().filter(|it| is_covered(it) || is_recorded(it)) {
            let mut versions = model.versions_of(table);
            if versions.is_empty() {
                versions.push(VersionPeriod { schema: &UNKNOWN, since: 0, until: i64::MAX });
            }
            let now = versions[versions.len() - 1].schema;
            for version in versions {
                let name = if version.until == i64::MAX { &table.aggregate } else { &version.schema.name };
                let layout = is_covered(table).then(|| Arc::new(Layout::new(table, version.schema, now)));
                by_name.entry(&**name).or_default().push(Period { version, layout });
            }
        }
        by_name.retain(|_, periods| periods.iter().any(|it| it.layout.is_some()));
        for periods in by_name.values_mut() {
            periods.sort_by_key(|it| it.version.until);
        }
        Self(by_name)
    }

    pub fn names(&self) -> impl Iterator<Item = &'a str> {
        self.0.keys().copied()
    }

    /// Returns every layout that a record with this name may have.
    pub fn named(&self, name: &str) -> impl Iterator<Item = &Arc<Layout<'a>>> {
        self.0.get(name).into_iter().flatten().filter_map(|period| period.layout.as_ref())
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Layout<'a>>> {
        self.0.values().flatten().filter_map(|period| period.layout.as_ref())
    }

    /// Returns each layout that a record may have, and `None` for a table that is not covered. There are several if it
    /// was written between a change of the schema and its detection, and its columns fit both versions.
    pub fn of(&self, origin: Origin, images: &[Image]) -> impl Iterator<Item = Option<&Arc<Layout<'a>>>> {
        let mut periods = self.0.get(origin.table).map_or(&[][..], Vec::as_slice);
        if periods.len() > 1
            && let Some(time) = origin.micros()
        {
            periods = &periods[periods.partition_point(|it| it.version.until <= time).min(periods.len() - 1)..];
            periods = &periods[..=periods.iter().rposition(|it| it.version.since <= time).unwrap_or(0)];
        }
        let fits = |period: &Period| images.iter().all(|image| image.has_only_columns_of(period.version.schema));
        let can_narrow = periods.len() > 1 && periods.iter().any(fits);
        periods.iter().filter(move |it| !can_narrow || fits(it)).map(|it| it.layout.as_ref())
    }
}
