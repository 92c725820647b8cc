//! SQLite's errors as the API's. Those of constraints name only columns, but a function's can quote a value.

use rusqlite::{ErrorCode, ffi};

use crate::db::Deadline;
use crate::error::{Code, Error, Retry};

/// SQLite does not say which one.
pub fn foreign_key() -> Error {
    Error::constraint("the write breaks a FOREIGN KEY constraint: a parent row is missing, or still has children")
}

pub fn translate(error: &rusqlite::Error, deadline: Deadline) -> Error {
    let (failure, message) = match error {
        rusqlite::Error::SqliteFailure(failure, _) if failure.code == ErrorCode::Unknown => {
            (failure, error.to_string().split(['\'', '"']).next().unwrap_or_default().to_owned())
        }
        rusqlite::Error::SqliteFailure(failure, _) => (failure, error.to_string()),
        // Displaying this one would show the statement.
        rusqlite::Error::SqlInputError { error, msg, .. } => (error, msg.clone()),
        _ => return Error::internal(error),
    };
    match failure.code {
        ErrorCode::ConstraintViolation if message.starts_with("FOREIGN KEY") => foreign_key(),
        ErrorCode::ConstraintViolation if failure.extended_code.get() == ffi::SQLITE_CONSTRAINT_DATATYPE => {
            Error::bad_input(message)
        }
        // An upsert's lookup cannot be overtaken here, so a taken key is final.
        ErrorCode::ConstraintViolation => Error::constraint(format!("the database refused the write: {message}")),
        ErrorCode::TypeMismatch => Error::bad_input("a key that is an INTEGER takes only whole numbers"),
        ErrorCode::OperationInterrupted => deadline.passed(),
        ErrorCode::TooBig => Error::new(Code::TooLarge, format!("past a limit of the database: {message}")),
        ErrorCode::Unknown if message.contains("pattern too complex") => {
            Error::new(Code::TooLarge, "past a limit of the database: the pattern is too long")
        }
        ErrorCode::Unknown if message == "malformed JSON" || message == "integer overflow" => Error::bad_input(message),
        ErrorCode::Unknown if message.starts_with("bad JSON path") => Error::bad_input("bad JSON path"),
        ErrorCode::DatabaseLocked => Error::unavailable(message).retried(Retry::Always),
        ErrorCode::Unknown | ErrorCode::ApiMisuse | ErrorCode::ParameterOutOfRange => Error::internal(message),
        _ => Error::unavailable(message),
    }
}
