//! Translates SQLite's errors into API errors. Constraint errors name only columns, but a function's can quote a value.

use rusqlite::{ErrorCode, ffi};

use crate::db::Deadline;
use crate::error::{Code, Error, Retry};

/// Returns the error for a foreign key violation. SQLite does not say which key was violated.
pub fn foreign_key() -> Error {
    Error::constraint("the write breaks a FOREIGN KEY constraint: a parent row is missing, or still has children")
}

pub fn translate(error: &rusqlite::Error, deadline: Deadline) -> Error {
    let (failure, message) = match error {
        rusqlite::Error::SqliteFailure(failure, _) if failure.code == ErrorCode::Unknown => {
            (failure, error.to_string().split(['\'', '"']).next().unwrap_or_default().to_owned())
        }
        rusqlite::Error::SqliteFailure(failure, _) => (failure, error.to_string()),
        // The `Display` of this variant would include the statement.
        rusqlite::Error::SqlInputError { error, msg, .. } => (error, msg.clone()),
        _ => return Error::internal(error),
    };
    match failure.code {
        ErrorCode::ConstraintViolation if message.starts_with("FOREIGN KEY") => foreign_key(),
        ErrorCode::ConstraintViolation if failure.extended_code.get() == ffi::SQLITE_CONSTRAINT_DATATYPE => {
            Error::bad_input(message)
        }
        // With a single writer, no insert can race an upsert's lookup, so a duplicate key is not worth a retry.
        ErrorCode::ConstraintViolation => Error::constraint(format!("the database refused the write: {message}")),
        ErrorCode::TypeMismatch => Error::bad_input("a key that is an INTEGER takes only whole numbers"),
        ErrorCode::OperationInterrupted => deadline.timeout_error(),
        ErrorCode::TooBig => Error::new(Code::TooLarge, format!("past a limit of the database: {message}")),
        ErrorCode::Unknown if message.contains("pattern too complex") => {
            Error::new(Code::TooLarge, "past a limit of the database: the pattern is too long")
        }
        ErrorCode::Unknown if message == "malformed JSON" || message == "integer overflow" => Error::bad_input(message),
        ErrorCode::Unknown if message.starts_with("bad JSON path") => Error::bad_input("bad JSON path"),
        ErrorCode::DatabaseLocked => Error::unavailable(message).with_retry(Retry::Always),
        ErrorCode::Unknown | ErrorCode::ApiMisuse | ErrorCode::ParameterOutOfRange => Error::internal(message),
        _ => Error::unavailable(message),
    }
}
