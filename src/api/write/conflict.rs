//! Why an undo leaves a row as it is.

use crate::error::{Code, Error};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// Somebody has changed the row since.
    Changed,
    /// The database or a guard refuses the old row.
    Constraint,
    /// Going back would delete, change or orphan a row that is not in the set.
    Dependents,
    /// The row belongs with another row of the set, which conflicts.
    RelatedRow,
    /// A trigger keeps the row from going back exactly.
    Trigger,
    /// The row's image no longer fits its table.
    Schema,
    /// The row's image holds ciphertext that no configured key opens.
    EncryptionKey,
}

impl Reason {
    pub const ALL: [Self; 7] = [
        Self::Changed,
        Self::Constraint,
        Self::Dependents,
        Self::RelatedRow,
        Self::Trigger,
        Self::Schema,
        Self::EncryptionKey,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Changed => "CHANGED",
            Self::Constraint => "CONSTRAINT",
            Self::Dependents => "DEPENDENTS",
            Self::RelatedRow => "RELATED_ROW",
            Self::Trigger => "TRIGGER",
            Self::Schema => "SCHEMA",
            Self::EncryptionKey => "ENCRYPTION_KEY",
        }
    }
}

#[derive(Clone, PartialEq)]
pub struct Conflict {
    pub reason: Reason,
    /// Shown to the caller, so it holds no stored value.
    pub message: String,
    /// Positions in the row's table. A caller is told only of those that they may read.
    pub columns: Vec<usize>,
}

impl Conflict {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), columns: Vec::new() }
    }

    pub fn in_columns(self, columns: Vec<usize>) -> Self {
        Self { columns, ..self }
    }

    pub fn with_dependents() -> Self {
        Self::new(Reason::Dependents, "going back would delete, change or orphan a row that is not in the set")
    }
}

/// Why restoring a row failed. A conflict concerns that row alone, and an error ends the whole undo.
pub enum Failure {
    Conflict(Conflict),
    Error(Error),
}

impl From<Conflict> for Failure {
    fn from(conflict: Conflict) -> Self {
        Self::Conflict(conflict)
    }
}

/// An error with a cause is for the operator to fix, such as a missing privilege, and says nothing about the row.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match (error.code, &error.cause) {
            (Code::Constraint, _) | (Code::AccessDenied, None) => {
                Conflict::new(Reason::Constraint, error.message).into()
            }
            // The database's own words could quote the value.
            (Code::BadInput, None) => Conflict::new(Reason::Schema, "an old value no longer fits its column").into(),
            _ => Self::Error(error),
        }
    }
}
