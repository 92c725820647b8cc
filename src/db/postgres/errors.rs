//! Translates PostgreSQL's errors into API errors. DETAIL quotes rows, so it is never passed on. Messages can contain
//! values too, and not only the caller's: a generated column or a view can fail on a hidden column's value.

use tokio_postgres::error::{DbError, ErrorPosition, Severity};

use crate::db::redaction::before_values;
use crate::error::{Code, Error, Retry, error_chain};

pub fn describe(error: &tokio_postgres::Error) -> String {
    error.as_db_error().map_or_else(|| error_chain(error), summary)
}

/// Returns the message for the log, cut off before any value unless it can contain only object names.
fn summary(error: &DbError) -> String {
    let code = error.code().code();
    // Values are bound as parameters, so an error with a position in Afterword's own statement is about a name.
    let has_only_names = error.parsed_severity() != Some(Severity::Error)
        || matches!(error.position(), Some(ErrorPosition::Original(_))) && code.starts_with("42")
        || ["25", "28", "2B", "3D", "40", "53", "55", "57", "58"].iter().any(|class| code.starts_with(class))
        || ["42501", "42701", "42710", "42P06", "42P07"].contains(&code);
    let message = if has_only_names { error.message() } else { before_values(error.message()) };
    format!("{message} (SQLSTATE {code})")
}

/// Returns the API error if the server replied, and so rolled the statement back, or `None` if the connection was lost.
pub fn server_error(error: &tokio_postgres::Error) -> Option<Error> {
    let error = error.as_db_error().filter(|error| error.parsed_severity() == Some(Severity::Error))?;
    let code = error.code().code();
    Some(match (code.get(..2)?, code) {
        ("08", _) => return None,
        (_, "40001" | "40P01") => Error::unavailable(summary(error)).with_retry(Retry::Always),
        // Raised by the user's own trigger, whose message is meant for the API caller.
        (class, _) if class == "P0" || error.routine() == Some("exec_stmt_raise") => {
            Error::constraint(format!("the database refused the write: {}", error.message()))
        }
        ("23", _) => constraint(error),
        ("22", _) => bad_value(error),
        // A syntax error in a value, such as a tsquery. One in the statement itself would have a position.
        (_, "42601" | "42602") if error.position().is_none() => bad_value(error),
        ("0A", _) => {
            Error::bad_input("the database does not support this on that table or column").caused_by(summary(error))
        }
        (_, "42883") if error.message().contains("operator") => {
            Error::bad_input("a column of this type cannot be compared or sorted that way")
        }
        (_, "42501") => Error::denied("the database does not allow this to Afterword's role").caused_by(summary(error)),
        ("54", _) => Error::new(Code::TooLarge, format!("past a limit of the database: {}", summary(error))),
        ("25" | "53" | "55" | "57" | "58", _) => Error::unavailable(summary(error)),
        _ => Error::internal(summary(error)),
    })
}

/// Translates a data exception. A value can appear anywhere in its message, even unquoted, so most are reworded.
fn bad_value(error: &DbError) -> Error {
    /// Each prefix is followed by a type's name, and then by a colon or the end of the message.
    const TYPE_NAME_PREFIXES: [&str; 3] =
        ["invalid input syntax for type ", "invalid input value for enum ", "value too long for type "];
    let message = error.message();
    let code = error.code().code();
    let fault = match code {
        _ if TYPE_NAME_PREFIXES.iter().any(|start| message.starts_with(start)) => {
            message.split(':').next().unwrap_or_default()
        }
        "22001" | "22026" => "a value's length does not fit its type",
        "22003" | "22008" | "22009" | "22015" => "a value is out of its type's range",
        "22012" => "an expression divides by zero",
        "22021" | "22P05" => "a text has a character that the database cannot store",
        _ => "a value is not valid for its type, or for an expression that uses it",
    };
    Error::bad_input(format!("{fault} (SQLSTATE {code})"))
}

fn constraint(error: &DbError) -> Error {
    let name = error.constraint().or(error.column()).or(error.datatype()).unwrap_or("?");
    let table = error.table().map_or(String::new(), |table| format!(" of `{table}`"));
    let what = match error.code().code() {
        "23502" => return Error::constraint(format!("`{name}`{table} is NOT NULL: give it a value")),
        "23505" => "unique constraint",
        "23503" | "23001" => "foreign key",
        "23514" => "check constraint",
        _ => "constraint",
    };
    let retry = if error.code().code() == "23505" { Retry::IfUpsert } else { Retry::Never };
    Error::constraint(format!("the write breaks the {what} `{name}`{table}")).with_retry(retry)
}
