//! Recognises the row whose delivery was recorded last.
//!
//! Ids that restart may reach the recorded one between two checks, and not every server shows that a table was
//! truncated. Finding a different row under that id does show it.

use jiff::civil::DateTime;

use super::{Observation, SqlEpochs};
use crate::db::sql::{Driver, Session};
use crate::error::Result;
use crate::event::stable_hash;
use crate::model::catalog::Column;
use crate::value::Row;

/// What distinguishes a row from a later row with the same id.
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

    /// Identifies the columns and their types. Fingerprints with different prefixes cannot be compared.
    fn prefix(&self) -> String {
        format!("{:x}:", stable_hash(self.columns().iter().flat_map(|column| [&*column.name, &column.sql_type])))
    }

    fn compute(&self, row: &Row) -> String {
        let texts = Vec::from_iter(row.iter().map(|cell| cell.as_text().unwrap_or_default()));
        match self {
            Self::CreationTime(_) => self.prefix() + texts[0].trim_end_matches('Z'),
            Self::Content(_) => format!("{}{:x}", self.prefix(), stable_hash(texts.iter().map(|text| &**text))),
        }
    }

    fn is_later(&self, found: &str, recorded: &str) -> bool {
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

impl<D: Driver> SqlEpochs<D> {
    /// Returns `None` if no row has the id, or the table has no fingerprint.
    pub(super) async fn read_fingerprint(&self, session: &mut D::Session, id: i64) -> Result<Option<String>> {
        let Some((sql, fingerprint)) = self.tracked.sql().zip(self.tracked.fingerprint.as_ref()) else {
            return Ok(None);
        };
        let row = session.query(sql.fingerprint_cells(fingerprint.columns(), id)).await?.pop();
        Ok(row.map(|row| fingerprint.compute(&row)))
    }

    /// Returns whether the table has been emptied, and the recorded id now belongs to a new row.
    pub(super) async fn has_reused_recorded_id(&self, session: &mut D::Session, now: &Observation) -> Result<bool> {
        let Some(recorded) = &now.latest.fingerprint else { return Ok(false) };
        Ok(self.has_later_row(session, now.latest.recorded, recorded).await?
            && !self.is_first_row_finished(session).await?)
    }

    /// Returns whether the id belongs to a later row than the one that had the fingerprint `earlier`.
    pub(super) async fn has_later_row(&self, session: &mut D::Session, id: i64, earlier: &str) -> Result<bool> {
        let found = self.tracked.fingerprint.as_ref().zip(self.read_fingerprint(session, id).await?);
        Ok(found.is_some_and(|(fingerprint, found)| fingerprint.is_later(&found, earlier)))
    }

    /// Returns whether the row with the lowest id is no longer pending. In a table that was emptied, that row stays
    /// pending until delivery resumes.
    pub(super) async fn is_first_row_finished(&self, session: &mut D::Session) -> Result<bool> {
        let Some(sql) = self.tracked.sql() else { return Ok(false) };
        let is_pending = sql.is_first_row_pending().fetch_optional(session).await?;
        Ok(is_pending.is_some_and(|is_pending| is_pending != Some(true)))
    }
}
