//! The faults of a relay that only its rows can show, each with the refusal that it leads to.

use super::{ARRIVAL_COLUMN, DEFAULT_DONE, DoneMarker, Relay};
use crate::error::{Error, excerpt};
use crate::model::catalog::Table;
use crate::model::system_tables::RELAYS;
use crate::problem::without_controls;

/// A search for a row that the relay would send twice, skip, overwrite or send out of order.
pub enum RowCheck {
    /// The marker has a value that its declared type does not explain, which SQLite allows.
    MarkerValues,
    /// An unsent row cannot be placed among the others of its key.
    Order,
    /// The rules name no marker, and this column of the application's shows a row as sent.
    UnnamedMarker(DoneMarker),
    /// An unsent row was marked under the previous `relay-done`.
    FormerMarker(DoneMarker),
}

pub struct Refusal {
    pub message: String,
    pub hint: String,
}

impl From<Refusal> for Error {
    fn from(Refusal { message, hint }: Refusal) -> Self {
        Self::constraint(format!("{message}: {hint}"))
    }
}

impl Relay {
    /// Returns the checks for the rows that the relay finds when it starts.
    pub fn row_checks(&self) -> Vec<RowCheck> {
        let former = self.former_marker.clone().map(RowCheck::FormerMarker);
        let unnamed = self.unnamed_markers.iter().cloned().map(RowCheck::UnnamedMarker);
        [RowCheck::MarkerValues].into_iter().chain(former).chain(unnamed).chain([RowCheck::Order]).collect()
    }
}

impl RowCheck {
    /// `id` is that of the row which the check has found.
    pub fn refusal(&self, table: &Table, relay: &Relay, id: &str) -> Refusal {
        let name = table.full_name();
        let row = format!("the row `{}` of `{name}`", without_controls(&excerpt(id)));
        let marker = relay.done.column().unwrap_or_default();
        let (message, hint) = match self {
            Self::MarkerValues if matches!(relay.done, DoneMarker::Time(_)) => (
                format!("`{marker}` is neither NULL nor a time in {row}"),
                "set it to NULL in the rows that are to be sent, and to a time in the others".into(),
            ),
            Self::MarkerValues => (
                format!("`{marker}` contains a word in {row}, which does not tell whether the row is sent"),
                format!("give the status with its values, as in `relay-done: {marker} from new to sent`"),
            ),
            Self::Order => {
                (format!("the order of {row} among the others of its key is unknown"), order_hint(table, relay))
            }
            Self::UnnamedMarker(unnamed) => {
                let column = unnamed.column().unwrap_or_default();
                let values = if matches!(unnamed, DoneMarker::Status(_)) { ", with `from` and `to`" } else { "" };
                (
                    format!("`{column}` shows that {row} is sent, and the relay would send it again"),
                    format!(
                        "name `{column}` in `relay-done`{values}, or write `relay-done: {DEFAULT_DONE}` to send every row"
                    ),
                )
            }
            Self::FormerMarker(_) => (
                format!("`relay-done` has changed, so {row} would be sent again"),
                format!(
                    "stop Afterword, and mark or delete the sent rows as the new setting says; or to send them again, \
                     run `UPDATE {} SET marker = NULL WHERE name = '{}'`",
                    RELAYS.name,
                    name.replace('\'', "''"),
                ),
            ),
        };
        Refusal { message, hint }
    }
}

fn order_hint(table: &Table, relay: &Relay) -> String {
    if table.column_named(ARRIVAL_COLUMN).is_some() && relay.numbering.is_some() {
        format!(
            "give `{ARRIVAL_COLUMN}` rising values in that key's pending rows, and have each insert name its columns"
        )
    } else {
        "let the application send the pending rows first, or name the column that orders them in `relay-order`".into()
    }
}
