//! Translates SQL Server's errors into API errors. Many messages quote values, which are never passed on.

use tiberius::error::{Error as DriverError, TokenError};

use crate::db::redaction::before_values;
use crate::error::{Code, Error, Retry};

/// From this severity on, the server closes the connection.
const FATAL: u8 = 20;
/// From this severity on, the server is short of a resource.
const RESOURCE_ERROR: u8 = 17;
/// The number that Babelfish gives to an error with no Microsoft equivalent.
const UNNUMBERED: u32 = 33_557_097;

pub fn describe(error: &DriverError) -> String {
    match error {
        DriverError::Server(error) => summary(error),
        // The driver goes on to advise calls of its own functions.
        DriverError::Tls(message) if message.contains("`Config::") => format!(
            "{} Name the server's certificate or its authority in `ca`, or set `trustServerCertificate=true`.",
            message.split(" To connect anyway").next().unwrap_or_default()
        ),
        DriverError::Io { message, .. } => message.clone(),
        error => error.to_string(),
    }
}

pub fn unavailable(error: DriverError) -> Error {
    Error::unavailable(describe(&error))
}

fn summary(error: &TokenError) -> String {
    format!("{} (error {})", error.message(), error.code())
}

/// Returns the API error if the server replied, and so rolled the statement back, or `None` if the connection was lost.
pub fn server_error(error: &DriverError) -> Option<Error> {
    match error {
        DriverError::Server(error) if error.class() < FATAL => {
            Some(translate(error.code(), error.class(), error.message()))
        }
        _ => None,
    }
}

fn translate(code: u32, severity: u8, message: &str) -> Error {
    let summary = || format!("{message} (error {code})");
    let broken = |what: &str| Error::constraint(format!("the write breaks the {what} `{}`", constraint(message)));
    match code {
        // A deadlock victim, a read whose MVCC snapshot was invalidated by a schema change, or a write to a temporal
        // table's row that a later transaction has changed.
        1205 | 3960 | 3961 | 539 | 13535 => Error::unavailable(summary()).with_retry(Retry::Always),
        2601 | 2627 => broken("unique constraint").with_retry(Retry::IfUpsert),
        547 if message.to_lowercase().contains("check constraint") => broken("check constraint"),
        547 => broken("foreign key"),
        515 => Error::constraint(format!("`{}` is NOT NULL: give it a value", first_quoted(message))),
        3609 => Error::constraint("a trigger rolled the write back"),
        2628 | 8152 => Error::bad_input("a text or a binary value is too long for its column"),
        220 | 232 | 242 | 244 | 248 | 281 | 517 | 8115 => Error::bad_input("a value is out of its column's range"),
        235 | 241 | 245 | 293 | 295 | 8114 | 8169 | 6522 | 9400..=9499 | 13609 => {
            Error::bad_input("a value is not of its column's type")
        }
        8134 => Error::bad_input("a computed column or a constraint divides by zero"),
        191 | 511 | 1946 | 8003 | 8618 | 8621 | 8623 | 8631 | 8632 => {
            Error::new(Code::TooLarge, format!("past a limit of the database: {}", before_values(message)))
        }
        229 | 230 | 262 | 297 | 300 | 1088 | 33504 => {
            Error::denied("the database does not allow this to Afterword's user").caused_by(summary())
        }
        // A trigger that is newer than the catalog, a lock timeout, or a database that is read-only or failing over.
        334 | 1222 | 976 | 983 | 3906 | 3952 | 3956 | 10928 | 10929 | 40197 | 40501 | 40613 | 49918..=49920 => {
            Error::unavailable(summary())
        }
        // Raised by the user's own trigger, whose message is meant for the API caller.
        50_000.. if code != UNNUMBERED => Error::constraint(format!("the database refused the write: {message}")),
        _ if severity >= RESOURCE_ERROR => Error::unavailable(summary()),
        // These messages quote only object names, so they can be logged in full.
        207 | 208 | 1913 | 2714 | 8622 => Error::internal(summary()),
        _ => Error::internal(format!("{} (error {code})", before_values(message))),
    }
}

fn first_quoted(message: &str) -> &str {
    message.split(['\'', '"']).nth(1).unwrap_or("?")
}

/// Returns the name of the constraint or index, which comes before any value in the message.
fn constraint(message: &str) -> &str {
    let start = ["constraint ", "index "].iter().filter_map(|word| message.find(word)).min();
    first_quoted(&message[start.unwrap_or(0)..])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The messages are from Microsoft's documentation, because Babelfish words them differently.
    #[test]
    fn errors_name_their_constraint_and_no_value() {
        for (code, message, expected, name) in [
            (
                2627,
                "Violation of UNIQUE KEY constraint 'unique_email'. Cannot insert duplicate key in object 'dbo.customers'. \
                 The duplicate key value is (secret).",
                Code::Constraint,
                "unique constraint `unique_email`",
            ),
            (
                2601,
                "Cannot insert duplicate key row in object 'dbo.customers' with unique index 'by_email'. \
                 The duplicate key value is (constraint 'secret').",
                Code::Constraint,
                "`by_email`",
            ),
            (
                547,
                r#"The DELETE statement conflicted with the REFERENCE constraint "fk"."#,
                Code::Constraint,
                "key `fk`",
            ),
            (
                547,
                r#"The INSERT statement conflicted with the CHECK constraint "ck"."#,
                Code::Constraint,
                "check constraint `ck`",
            ),
            (515, "Cannot insert the value NULL into column 'name', table 'a.dbo.b'", Code::Constraint, "`name`"),
            (2628, "String or binary data would be truncated. Truncated value: 'secret'.", Code::BadInput, "too long"),
            (245, "Conversion failed when converting the nvarchar value 'secret'", Code::BadInput, "type"),
            (9999, "Something about 'secret'", Code::Internal, "log"),
        ] {
            let error = translate(code, 16, message);
            assert!(error.code == expected && error.message.contains(name), "{error:?}");
            assert!(!format!("{error:?}").contains("secret"), "{error:?}");
        }
        assert_eq!(translate(1205, 13, "deadlock victim").retry, Retry::Always);
        assert_eq!(translate(13535, 16, "transaction time was earlier than period start time").retry, Retry::Always);
    }
}
