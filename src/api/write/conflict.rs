//! Undo conflicts: the reasons why a row cannot be restored.

use serde::{Deserialize, Serialize};

use crate::error::{Code, Error};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    /// Somebody has changed the row since.
    Changed,
    /// The database or a guard rejects the old row.
    Constraint,
    /// Restoring the row would delete, change or orphan a row that is not in the change set.
    Dependents,
    /// The row can only be restored together with another row of the change set, which has a conflict.
    RelatedRow,
    /// A trigger prevents the row from being restored exactly.
    Trigger,
    /// The row's image no longer fits its table.
    Schema,
    /// The row's image contains ciphertext that no configured key can decrypt.
    EncryptionKey,
    /// The row's old values have been erased.
    Erased,
}

impl Reason {
    pub const ALL: [Self; 8] = [
        Self::Changed,
        Self::Constraint,
        Self::Dependents,
        Self::RelatedRow,
        Self::Trigger,
        Self::Schema,
        Self::EncryptionKey,
        Self::Erased,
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
            Self::Erased => "ERASED",
        }
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Conflict {
    pub reason: Reason,
    /// Shown to the caller, so it must not contain a stored value.
    pub message: String,
    /// The positions of the conflicting columns. A caller is shown only those that they may read.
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

/// Why restoring a row failed. A conflict affects only that row, whereas an error aborts the whole undo.
pub enum Failure {
    Conflict(Conflict),
    Error(Error),
}

impl From<Conflict> for Failure {
    fn from(conflict: Conflict) -> Self {
        Self::Conflict(conflict)
    }
}

/// An error with a `cause`, such as a missing privilege, is the operator's to fix, and so is not a conflict of the row.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match (error.code, &error.cause) {
            (Code::Constraint, _) | (Code::AccessDenied, None) => {
                Conflict::new(Reason::Constraint, error.message).into()
            }
            // Replace the database's message, which could quote the value.
            (Code::BadInput, None) => Conflict::new(Reason::Schema, "an old value no longer fits its column").into(),
            _ => Self::Error(error),
        }
    }
}
