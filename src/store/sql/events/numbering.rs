//! Numbers the rows of an application's outbox table that come without a number of their own.

use super::{SqlOutbox, commit_after, statement};
use crate::db::Access;
use crate::db::sql::{Dialect, Driver, MAX_ROW_LOCKS, Query, Session, join, qualified, quote, select};
use crate::error::Result;
use crate::model::catalog::Column;
use crate::model::relay::{Assigner, RelayIndex};
use crate::model::system_tables::{PolledTable, RELAYS};
use crate::store::sql::{integers, relay};
use crate::value::{Kind, Row};

/// More than one read takes, so that a read which comes back short has seen all.
const ROWS_PER_NUMBERING: usize = 8192;

pub struct Numberer {
    /// The keys of the next rows, in their order.
    choice: String,
    /// The last number that was given.
    last: String,
    /// Locks that, and so keeps other instances waiting. It ends in its condition.
    turn: String,
    count: String,
    key: Vec<Column>,
    table: String,
    change: String,
}

impl Numberer {
    /// `None` if the rows come with their numbers.
    pub fn of<D: Dialect>(polled: &PolledTable) -> Option<Self> {
        relay::assigner(polled).filter(|assigner| *assigner == Assigner::Afterword)?;
        let table = relay::table::<D>(polled);
        let number = quote(polled.number_column());
        let index = polled.relay.existing_index(&polled.table, RelayIndex::Unnumbered);
        let hint = index.map(|name| D::index_hint(&name)).unwrap_or_default();
        let unnumbered = format!("FROM {table} AS t{hint} WHERE {}", relay::is_unnumbered::<D>(polled));
        let key = match polled.table.insertion_order {
            Some(hidden) => vec![Column::new(hidden, Kind::BigInt, "bigint")],
            None => polled.table.columns_at(&polled.table.key).into_iter().cloned().collect(),
        };
        let ties = polled.table.insertion_order.or(D::ROUGH_INSERT_ORDER).or(relay::arrival::<D>()).map(str::to_owned);
        let order = join(polled.relay.sort_columns(&polled.table).into_iter().map(qualified).chain(ties), ", ");
        let outputs = join(key.iter().map(|column| D::output(column, &qualified(column))), ", ");
        let relays = format!("{} AS r", D::table(&polled.system_schema, RELAYS.name));
        let name = D::literal(&polled.table.full_name());
        let highest = format!("(SELECT max({number}) FROM {table} WHERE {number} > r.numbered)");
        let count = |to: &str| format!("{} WHERE name = {name}", D::update("r", &relays, &format!("numbered = {to}")));
        let last = format!("SELECT numbered FROM {}", relay::start::<D>(polled));
        Some(Self {
            choice: D::select_first(ROWS_PER_NUMBERING, &format!("{outputs} {unnumbered} ORDER BY {order}")),
            turn: count("r.numbered"),
            count: count(&format!("coalesce({highest}, r.numbered)")),
            key,
            table: format!("{table} AS t{}", D::primary_key_hint(&polled.table)),
            change: format!("{number} = ({last}) + m.n"),
            last,
        })
    }

    fn choice<D: Dialect>(&self) -> Query<D> {
        Query::new(self.choice.clone(), Vec::new(), self.key.iter().map(|column| column.kind.clone()).collect())
    }

    /// Meets a row unless a number has been given since `last`.
    fn turn<D: Dialect>(&self, last: i64) -> Query<D> {
        let mut params = Vec::new();
        Query::command(format!("{} AND r.numbered = {}", self.turn, D::integer(&mut params, last)), params)
    }

    fn numbering<D: Dialect>(&self, keys: &[Row]) -> Query<D> {
        let mut params = Vec::new();
        let key = Vec::from_iter(&self.key);
        let update = D::update_from(&self.table, &self.change, &format!("{} m", D::many_rows(&mut params, &key, keys)));
        Query::command(format!("{update} WHERE {}", select::matches::<D>(&key)), params)
    }
}

impl<D: Driver> SqlOutbox<D> {
    /// The rows are chosen in a snapshot, since a read within a write may wait for uncommitted rows, or see a later
    /// commit and not an earlier one. The choice stands unless another instance has numbered rows since.
    pub(super) async fn number_new_rows(&self) -> Result<()> {
        let Some(numberer) = &self.sql.numberer else { return Ok(()) };
        loop {
            let mut session = self.session(Access::ConsistentRead).await?;
            let keys = session.query(numberer.choice()).await?;
            if keys.is_empty() {
                return session.commit().await;
            }
            let last = integers(session.query(Query::of_integers(numberer.last.clone(), Vec::new(), 1)).await?).pop();
            session.commit().await?;
            let Some(last) = last else { return Ok(()) };

            let mut session = self.session(Access::Write).await?;
            if session.affects_rows(numberer.turn(last)).await? {
                let mut queries = Vec::from_iter(self.sql.courtesy.map(statement));
                let step = |keys| [numberer.numbering(keys), statement(&numberer.count)];
                queries.extend(keys.chunks(MAX_ROW_LOCKS).flat_map(step));
                return commit_after::<D>(session, queries).await;
            }
            session.rollback().await;
        }
    }
}
