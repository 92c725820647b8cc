//! The statements that prepare an application's outbox table for polling, and that number its new rows.

mod order;
mod row_checks;

use std::marker::PhantomData;

use super::table_name;
use crate::db::sql::typed::Typed;
use crate::db::sql::{Dialect, Index, NewRows, Query, Upsert, join, qualified, quote, select};
use crate::model::catalog::Column;
use crate::model::relay::{ARRIVAL_COLUMN, Assigner, DoneMarker, RelayIndex, Status, was_relayed};
use crate::model::system_tables::{
    ColumnType, DELIVERIES, EPOCHS, PolledTable, RELAY_PREFIX, RELAYS, RelayObject, SystemColumn,
};
use crate::store::NO_ID;
use crate::value::{Kind, Row, Value};

pub use row_checks::{failing_row, unexplained_marker_among};

/// More than one read takes, so that a read which returns fewer rows than its limit has seen them all.
const ROWS_PER_NUMBERING: usize = 8192;

fn relays_table<D: Dialect>(polled: &PolledTable) -> String {
    format!("{} AS r", D::table(&polled.system_schema, RELAYS.name))
}

fn is_relay_row<D: Dialect>(polled: &PolledTable) -> String {
    format!("r.name = {}", D::literal(&polled.table.full_name()))
}

/// The text after FROM for the table's row in `RELAYS`.
pub(super) fn relay_row<D: Dialect>(polled: &PolledTable) -> String {
    format!("{} WHERE {}", relays_table::<D>(polled), is_relay_row::<D>(polled))
}

pub(super) fn update_relay_row<D: Dialect>(polled: &PolledTable, changes: &str) -> String {
    format!("{} WHERE {}", D::update("r", &relays_table::<D>(polled), changes), is_relay_row::<D>(polled))
}

/// Selects an `id` from the first of `rows`, which is the text after FROM.
fn select_id<D: Dialect>(id: &Column, expression: &str, rows: &str) -> Query<D> {
    let text = D::select_first(1, &format!("{} FROM {rows}", D::output(id, expression)));
    Query::new(text, Vec::new(), vec![id.kind.clone()])
}

/// Returns the column that marks a row as delivered, its value for a delivered row, and its value for a pending one.
pub fn marker<D: Dialect>(done: &DoneMarker) -> Option<[String; 3]> {
    match done {
        DoneMarker::Time(column) | DoneMarker::UndeclaredTime(column) => {
            Some([quote(column), D::NOW.into(), "NULL".into()])
        }
        DoneMarker::Flag(column) => Some([quote(column), D::boolean(true).into(), D::boolean(false).into()]),
        DoneMarker::Number(column) => Some([quote(column), "1".into(), "0".into()]),
        DoneMarker::Status(Status { column, pending, done, .. }) => {
            Some([quote(column), status_literal::<D>(done.first()?), status_literal::<D>(pending)])
        }
        DoneMarker::Delete | DoneMarker::Absent => None,
    }
}

fn status_literal<D: Dialect>(status: &Value) -> String {
    match status {
        Value::Null => "NULL".into(),
        Value::Bool(flag) => D::boolean(*flag).into(),
        Value::Int(number) => number.to_string(),
        text => D::literal(&text.as_text().unwrap_or_default()),
    }
}

/// Returns the condition that a row is not marked as delivered, if there is a marker. `qualifier` is `t.` or empty.
fn is_unmarked<D: Dialect>(polled: &PolledTable, qualifier: &str) -> Option<String> {
    let name = polled.relay.done.column()?;
    let marker = qualifier.to_owned() + &quote(name);
    let column = polled.table.column_named(name);
    let or_null = |condition: String| {
        if column.is_some_and(|it| it.is_nullable) { format!("({condition} OR {marker} IS NULL)") } else { condition }
    };
    Some(match &polled.relay.done {
        DoneMarker::Time(_) => format!("{marker} IS NULL"),
        DoneMarker::UndeclaredTime(_) => format!("{marker} IS NOT TRUE"),
        DoneMarker::Flag(_) => D::is_unset(column?, &marker),
        DoneMarker::Number(_) => or_null(format!("{marker} = 0")),
        DoneMarker::Status(Status { done, .. }) => {
            or_null(format!("{marker} NOT IN ({})", join(done.iter().map(status_literal::<D>), ", ")))
        }
        DoneMarker::Delete | DoneMarker::Absent => return None,
    })
}

pub fn is_pending<D: Dialect>(polled: &PolledTable) -> String {
    is_unmarked::<D>(polled, "t.").unwrap_or_else(|| {
        let number = quote(polled.number_column());
        format!("t.{number} > coalesce((SELECT skipped FROM {}), {NO_ID})", relay_row::<D>(polled))
    })
}

/// Like `is_pending`, but also true for a row that has no number yet, and valid before `migrate` has added any column.
fn is_unsent<D: Dialect>(polled: &PolledTable) -> String {
    let PolledTable { table, relay, .. } = polled;
    match (&relay.done, table.column_named(relay.done.column().unwrap_or(polled.number_column()))) {
        (DoneMarker::Absent, _) | (_, None) => "1 = 1".into(),
        // Only a relay that has started, and so has its row in `RELAYS`, can have skipped rows.
        (DoneMarker::Delete, Some(_)) if relay.former_marker.is_none() => "1 = 1".into(),
        (DoneMarker::Delete, Some(number)) => format!("({} IS NULL OR {})", qualified(number), is_pending::<D>(polled)),
        (_, Some(_)) => is_pending::<D>(polled),
    }
}

fn is_unnumbered<D: Dialect>(polled: &PolledTable) -> String {
    let has_no_number = format!("{} IS NULL", quote(polled.number_column()));
    join([has_no_number].into_iter().chain(is_unmarked::<D>(polled, "")), " AND ")
}

pub fn assigner(polled: &PolledTable) -> Option<Assigner> {
    polled.relay.numbering.as_ref().map(|numbering| numbering.assigner)
}

fn arrival_column<D: Dialect>() -> Option<&'static str> {
    D::NEEDS_ARRIVAL_COLUMN.then_some(ARRIVAL_COLUMN)
}

/// The column that orders the rows from before `ARRIVAL_COLUMN`, which all have the same value there.
fn creation_column<D: Dialect>(polled: &PolledTable) -> Option<&Column> {
    arrival_column::<D>().and(polled.relay.creation_order).map(|column| &polled.table.columns[column])
}

pub fn create<D: Dialect>(polled: &PolledTable, object: RelayObject) -> Vec<String> {
    let table = table_name::<D>(&polled.table);
    let number = polled.number_column();
    let relay = &polled.relay;
    let add = |column: &str, definition: &str| {
        vec![format!("ALTER TABLE {table} {} {} {definition}{}", D::ADD_COLUMN, quote(column), D::INVISIBLE)]
    };
    let add_typed = |column, column_type| add(column, D::system_column(SystemColumn { name: "", column_type }, true));
    match object {
        // Unlike a serial column, an identity needs no further privilege for the role that inserts the rows.
        RelayObject::Number if assigner(polled) == Some(Assigner::Sequence) => {
            order::renumber_backlog::<D>(polled, add(number, "bigint GENERATED BY DEFAULT AS IDENTITY"))
        }
        RelayObject::Number => {
            let added = add_typed(number, ColumnType::OptionalBigInt);
            keep_ids_as_numbers::<D>(polled, [D::add_arrival_column(&polled.table, ARRIVAL_COLUMN), added].concat())
        }
        RelayObject::Done => add_typed(relay.done.column().unwrap_or_default(), ColumnType::OptionalTime),
        RelayObject::Index(index) => {
            let done = relay.done.column();
            let order = relay.order.map(|column| &*polled.table.columns[column].name);
            let created = creation_column::<D>(polled).map(|column| &*column.name);
            let (full_columns, predicate) = match index {
                RelayIndex::Pending => (vec![done, Some(number)], is_unmarked::<D>(polled, "").unwrap_or_default()),
                RelayIndex::Numbered => (vec![Some(number)], format!("{} IS NOT NULL", quote(number))),
                RelayIndex::Unnumbered => {
                    (vec![Some(number), done, order, arrival_column::<D>(), created], is_unnumbered::<D>(polled))
                }
            };
            let index = Index {
                name: &relay.index_name(&polled.table, index),
                columns: &quote(order.filter(|_| index == RelayIndex::Unnumbered).unwrap_or(number)),
                predicate: &predicate,
                full_columns: full_columns.into_iter().flatten().collect(),
                unbounded: polled.table.unbounded_columns(),
                is_user_table: true,
            };
            vec![D::create_index(&table, &index)]
        }
        RelayObject::Start => [start_relaying::<D>(polled), create::<D>(polled, RelayObject::Marker)].concat(),
        RelayObject::Marker => {
            vec![update_relay_row::<D>(polled, &format!("marker = {}", D::literal(&relay.done.to_stored())))]
        }
    }
}

/// A table whose ids can be reused may have had its rows identified by them: in format 1, or while they were serial.
/// The existing rows then keep their ids as their numbers. Returns `add_columns` with the statements for that around it.
fn keep_ids_as_numbers<D: Dialect>(polled: &PolledTable, add_columns: Vec<String>) -> Vec<String> {
    let relay = &polled.relay;
    if !relay.reuses_ids(&polled.table) || relay.order != Some(relay.id) {
        return add_columns;
    }
    let table = table_name::<D>(&polled.table);
    let [number, id] = [polled.number_column(), &polled.table.columns[relay.id].name].map(quote);
    let [relays, deliveries, epochs] =
        [RELAYS.name, DELIVERIES.name, EPOCHS.name].map(|name| D::table(&polled.system_schema, name));
    // `skipped` is NULL only if Afterword has never numbered the table.
    let used_ids = format!("name = {} AND skipped IS NULL", D::literal(&polled.table.full_name()));
    // A row that the application has deleted may have left a delivery row, which no new row must inherit.
    let ids = format!("SELECT max({id}) AS id FROM {table} UNION ALL SELECT max(event_id) AS id FROM {deliveries}");
    let highest = format!("coalesce((SELECT max(id) FROM ({ids}) m), 0)");
    let [name, old_column, new_column] = [
        &*format!("{RELAY_PREFIX}{}", polled.table.full_name()),
        &polled.table.columns[relay.id].name,
        polled.number_column(),
    ]
    .map(D::literal);
    // MySQL commits each DDL statement, so the ids are reserved first in case the migration is interrupted.
    let mut statements = vec![format!("UPDATE {relays} SET numbered = {highest} WHERE {used_ids}")];
    statements.extend(add_columns);
    statements.extend([
        format!("UPDATE {table} SET {number} = {id} WHERE EXISTS (SELECT 1 FROM {relays} WHERE {used_ids})"),
        format!("UPDATE {relays} SET skipped = {NO_ID}, numbered = {highest} WHERE {used_ids}"),
        // The numbers have not changed, so the table's epoch goes on.
        format!("UPDATE {epochs} SET id_column = {new_column} WHERE name = {name} AND id_column = {old_column}"),
    ]);
    statements
}

/// Applies `relay-start`. Skipped rows are marked as delivered or, where that would delete them, noted in `RELAYS`.
fn start_relaying<D: Dialect>(polled: &PolledTable) -> Vec<String> {
    let table = table_name::<D>(&polled.table);
    let number = quote(polled.number_column());
    let is_first_time = format!("NOT EXISTS (SELECT 1 FROM {})", relay_row::<D>(polled));
    let highest = format!("(SELECT max({number}) FROM {table})");
    let is_numbered_here = assigner(polled) == Some(Assigner::Afterword);
    let mut statements = Vec::new();
    let mut skipped = if is_numbered_here { "0" } else { "NULL" };
    match marker::<D>(&polled.relay.done).zip(is_unmarked::<D>(polled, "")) {
        _ if !polled.relay.starts_now || was_relayed(&polled.table) => {}
        Some(([column, done, _], is_unmarked)) => {
            statements.push(format!("UPDATE {table} SET {column} = {done} WHERE {is_unmarked} AND {is_first_time}"));
        }
        None if is_numbered_here => {
            statements.push(format!("UPDATE {table} SET {number} = 0 WHERE {number} IS NULL AND {is_first_time}"));
        }
        None => skipped = &highest,
    }
    statements.push(D::upsert(&Upsert {
        table: &D::table(&polled.system_schema, RELAYS.name),
        key: "name",
        columns: "name, skipped, numbered",
        rows: NewRows::One(&format!("{}, {skipped}, coalesce({highest}, 0)", D::literal(&polled.table.full_name()))),
        changes: None,
    }));
    statements
}

/// The statements that number the rows of a relay which are inserted without a number.
pub struct Numberer<D> {
    polled: PolledTable,
    /// The columns that identify an unnumbered row.
    key: Vec<Column>,
    /// Built once, because it runs at every poll.
    unnumbered_keys: String,
    dialect: PhantomData<D>,
}

impl<D: Dialect> Numberer<D> {
    /// Returns `None` if the rows are inserted with their numbers.
    pub fn new(polled @ PolledTable { table, relay, .. }: &PolledTable) -> Option<Self> {
        assigner(polled).filter(|assigner| *assigner == Assigner::Afterword)?;
        let key = match table.insertion_order {
            Some(hidden) => vec![Column::new(hidden, Kind::BigInt, "bigint")],
            None => table.columns_at(table.row_key()).into_iter().cloned().collect(),
        };
        let tiebreaker = table.insertion_order.or(D::ROUGH_INSERT_ORDER).or(arrival_column::<D>()).map(str::to_owned);
        let tiebreakers = tiebreaker.into_iter().chain(creation_column::<D>(polled).map(qualified));
        let index = relay.existing_index(table, RelayIndex::Unnumbered);
        let query = format!(
            "{outputs} FROM {name} AS t{hint} WHERE {is_unnumbered} ORDER BY {order}",
            outputs = join(key.iter().map(|column| D::output(column, &qualified(column))), ", "),
            name = table_name::<D>(table),
            hint = index.map(|name| D::index_hint(&name)).unwrap_or_default(),
            is_unnumbered = is_unnumbered::<D>(polled),
            order = join(relay.sort_columns(table).into_iter().map(qualified).chain(tiebreakers), ", "),
        );
        let unnumbered_keys = D::select_first(ROWS_PER_NUMBERING, &query);
        Some(Self { polled: polled.clone(), key, unnumbered_keys, dialect: PhantomData })
    }

    /// Selects the keys of the next rows to number, in order. Their types are the application's, so they stay raw.
    pub fn unnumbered_keys(&self) -> Query<D> {
        self.key_query(self.unnumbered_keys.clone())
    }

    /// Takes the place of `unnumbered_keys` while there is `any_without_arrival`, unless the rules give an order.
    pub fn unnumbered_keys_by_creation(&self) -> Option<Query<D>> {
        self.polled.relay.order.is_none().then(|| {
            let query = order::keys_by_creation::<D>(&self.polled, &Vec::from_iter(&self.key));
            self.key_query(D::select_first(ROWS_PER_NUMBERING, &query))
        })
    }

    fn key_query(&self, text: String) -> Query<D> {
        Query::new(text, Vec::new(), self.key.iter().map(|it| it.kind.clone()).collect())
    }

    /// Selects a row if an insert has skipped the arrival number of an unnumbered one. Returns `None` if that cannot
    /// happen, or if an integer id makes up for it.
    pub fn any_without_arrival(&self) -> Option<Typed<D, i64>> {
        let PolledTable { table, relay, .. } = &self.polled;
        (D::MAY_SKIP_ARRIVAL && !table.columns[relay.id].kind.is_integer()).then(|| {
            let hint = relay.existing_index(table, RelayIndex::Unnumbered).map(|name| D::index_hint(&name));
            let rows = format!("{} AS t{}", table_name::<D>(table), hint.unwrap_or_default());
            let is_unnumbered = is_unnumbered::<D>(&self.polled);
            Typed::first(1, format!("1 FROM {rows} WHERE {is_unnumbered} AND {ARRIVAL_COLUMN} IS NULL"), Vec::new())
        })
    }

    pub fn last_number(&self) -> Typed<D, i64> {
        Typed::new(format!("SELECT numbered FROM {}", relay_row::<D>(&self.polled)), Vec::new())
    }

    fn update_last_number(&self, value: &str) -> String {
        update_relay_row::<D>(&self.polled, &format!("numbered = {value}"))
    }

    /// Locks the last number against other instances. Updates one row, or none if it is no longer `last`.
    pub fn lock_last_number(&self, last: i64) -> Query<D> {
        let mut params = Vec::new();
        let last = D::integer(&mut params, last);
        Query::command(format!("{} AND r.numbered = {last}", self.update_last_number("r.numbered")), params)
    }

    pub fn assign_numbers(&self, keys: &[Row]) -> Query<D> {
        let mut params = Vec::new();
        let key = Vec::from_iter(&self.key);
        let table = format!("{} AS t{}", table_name::<D>(&self.polled.table), D::primary_key_hint(&self.polled.table));
        let change = format!("{} = ({}) + m.n", quote(self.polled.number_column()), self.last_number().query.text);
        let update = D::update_from(&table, &change, &format!("{} m", D::many_rows(&mut params, &key, keys)));
        Query::command(format!("{update} WHERE {}", select::matches::<D>(&key)), params)
    }

    pub fn advance_last_number(&self) -> Query<D> {
        let table = table_name::<D>(&self.polled.table);
        let number = quote(self.polled.number_column());
        let highest = format!("coalesce((SELECT max({number}) FROM {table} WHERE {number} > r.numbered), r.numbered)");
        Query::command(self.update_last_number(&highest), Vec::new())
    }
}
