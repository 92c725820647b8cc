//! Recognises the row whose delivery was recorded last.
//!
//! Ids that start again may reach the recorded one between two checks, and not every server shows that a table was
//! truncated. Another row under that id does.

use jiff::civil::DateTime;

use super::{Observation, SqlEpochs};
use crate::db::sql::{Driver, Query, Session, join, qualified};
use crate::error::Result;
use crate::event::stable_hash;
use crate::model::catalog::Column;
use crate::value::{Kind, Row, Value};

/// What tells a row from a later one with its id.
pub(super) enum Fingerprint {
    /// Preferred, since an operator may edit the payload of a dead row.
    CreationTime(Box<Column>),
    Content(Vec<Column>),
}

impl Fingerprint {
    fn columns(&self) -> &[Column] {
        match self {
            Self::CreationTime(column) => std::slice::from_ref(column),
            Self::Content(columns) => columns,
        }
    }

    /// What a stored fingerprint begins with. One of other columns or types cannot be compared.
    fn prefix(&self) -> String {
        format!("{:x}:", stable_hash(self.columns().iter().flat_map(|column| [&*column.name, &column.sql_type])))
    }

    fn of(&self, row: &Row) -> String {
        let texts = Vec::from_iter(row.iter().map(|cell| cell.as_text().unwrap_or_default()));
        match self {
            Self::CreationTime(_) => self.prefix() + texts[0].trim_end_matches('Z'),
            Self::Content(_) => format!("{}{:x}", self.prefix(), stable_hash(texts.iter().map(|text| &**text))),
        }
    }

    fn is_of_a_later_row(&self, found: &str, recorded: &str) -> bool {
        let prefix = self.prefix();
        let Some((found, recorded)) = found.strip_prefix(&prefix).zip(recorded.strip_prefix(&prefix)) else {
            return false;
        };
        match self {
            Self::CreationTime(_) => found.parse::<DateTime>().ok() > recorded.parse().ok(),
            Self::Content(_) => found != recorded,
        }
    }
}

impl<D: Driver> SqlEpochs<'_, D> {
    /// `None` if no row has the id.
    pub(super) async fn read_fingerprint(&self, session: &mut D::Session, id: i64) -> Result<Option<String>> {
        let Some((sql, fingerprint)) = self.series.sql().zip(self.series.fingerprint.as_ref()) else {
            return Ok(None);
        };
        let mut params = Vec::new();
        let columns = fingerprint.columns();
        let outputs = join(columns.iter().map(|column| D::output(column, &qualified(column))), ", ");
        let text = format!("SELECT {outputs} FROM {} WHERE {} = {}", sql.by_id, sql.id, D::integer(&mut params, id));
        let kinds = columns.iter().map(|column| column.kind.clone()).collect();
        Ok(session.query(Query::new(text, params, kinds)).await?.pop().map(|row| fingerprint.of(&row)))
    }

    /// Whether the recorded id now belongs to a row of a table that was emptied since.
    pub(super) async fn has_reused_recorded_id(&self, session: &mut D::Session, now: &Observation) -> Result<bool> {
        let Some(recorded) = &now.latest.fingerprint else { return Ok(false) };
        Ok(self.has_later_row(session, now.latest.recorded, recorded).await?
            && !self.begins_with_finished_row(session).await?)
    }

    /// Whether the id belongs to a later row than the one that had the fingerprint `earlier`.
    pub(super) async fn has_later_row(&self, session: &mut D::Session, id: i64, earlier: &str) -> Result<bool> {
        let found = self.series.fingerprint.as_ref().zip(self.read_fingerprint(session, id).await?);
        Ok(found.is_some_and(|(fingerprint, found)| fingerprint.is_of_a_later_row(&found, earlier)))
    }

    /// Whether the row with the lowest id is no longer pending. After the table was emptied, that row is pending until
    /// delivery has gone on.
    pub(super) async fn begins_with_finished_row(&self, session: &mut D::Session) -> Result<bool> {
        let Some(sql) = self.series.sql() else { return Ok(false) };
        let id = &sql.id;
        let is_pending = D::flag(&sql.is_pending);
        let query = format!("{is_pending} FROM {} WHERE {id} IS NOT NULL ORDER BY {id}", sql.by_id);
        let rows = session.query(Query::new(D::select_first(1, &query), Vec::new(), vec![Kind::Bool])).await?;
        Ok(rows.first().is_some_and(|row| row[0] != Value::Bool(true)))
    }
}
