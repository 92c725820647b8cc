//! Translates MySQL's errors into API errors. Many messages quote values, which are never passed on.

use mysql_async::{DriverError, ServerError};

use crate::db::redaction::before_values;
use crate::error::{Code, Error, Retry, error_chain};

const DEADLOCK: u16 = 1213;
pub const INTERRUPTED: u16 = 1317;

pub fn code(error: &mysql_async::Error) -> Option<u16> {
    if let mysql_async::Error::Server(error) = error { Some(error.code) } else { None }
}

pub fn describe(error: &mysql_async::Error) -> String {
    match error {
        mysql_async::Error::Server(error) => summary(error),
        mysql_async::Error::Io(error) => error.to_string(),
        // Displaying this error would print the packet, which may contain values.
        mysql_async::Error::Driver(DriverError::UnexpectedPacket { .. }) => "the server broke its protocol".into(),
        error => error_chain(error),
    }
}

pub fn unavailable(error: mysql_async::Error) -> Error {
    Error::unavailable(describe(&error))
}

/// Returns the message for the log, without any values.
fn summary(ServerError { code, message, state }: &ServerError) -> String {
    // The SQLSTATE classes for bad data, and the errors of other classes that quote a pattern or a value.
    if ["01", "22", "23"].iter().any(|class| state.starts_with(class)) || [1139, 1231, 1300, 1411].contains(code) {
        return format!("{} (error {code})", without_values(message));
    }
    // A syntax error goes on to quote the statement.
    format!("{} (error {code})", message.split(" near '").next().unwrap_or_default())
}

/// Returns the API error if the server replied, and so rolled the statement back, or `None` if the connection was lost.
pub fn server_error(error: &mysql_async::Error) -> Option<Error> {
    let mysql_async::Error::Server(error @ ServerError { code, message, state }) = error else { return None };
    let broken = |what: &str, name: &str| Error::constraint(format!("the write breaks the {what} `{name}`"));
    Some(match (*code, state.get(..2)?) {
        (1153 | 1301 | 1118 | 1436 | 3157, _) => {
            Error::new(Code::TooLarge, format!("past a limit of the database: {}", without_values(message)))
        }
        (1927 | 4031 | 1180, _) | (_, "08") => return None,
        (DEADLOCK | 1020, _) => Error::unavailable(summary(error)).with_retry(Retry::Always),
        // Raised by the user's own trigger, whose message is meant for the API caller.
        (1643 | 1644, _) | (_, "45") => Error::constraint(format!("the database refused the write: {message}")),
        (1062 | 1586, _) => {
            let index = name_after(message, "for key ").rsplit('.').next().unwrap_or_default();
            broken("unique constraint", index).with_retry(Retry::IfUpsert)
        }
        (1451 | 1452, _) => broken("foreign key", name_after(message, "CONSTRAINT ")),
        (4025, _) => broken("check constraint", name_after(message, "CONSTRAINT ")),
        (3819, _) => broken("check constraint", name_after(message, "constraint ")),
        (1048 | 1364, _) => {
            let column = message.split('\'').nth(1).unwrap_or("?");
            Error::constraint(format!("`{column}` is NOT NULL: give it a value"))
        }
        (1526, _) => Error::constraint("the table has no partition for that value"),
        (_, "23") => Error::constraint("the write breaks a constraint"),
        (1267 | 1270 | 1271 | 1300 | 3854 | 3988, _) => {
            Error::bad_input("a text has a character that the column's character set lacks")
        }
        (1265 | 1366 | 1525 | 3140, _) | (_, "22") => Error::bad_input(without_values(message)),
        (1044 | 1142 | 1143 | 1227 | 1370, _) => {
            Error::denied("the database does not allow this to Afterword's user").caused_by(summary(error))
        }
        (1021 | 1037 | 1038 | 1041 | 1114 | 1205 | 1206 | 1290 | 1412 | 1665 | 1836 | 3024, _) | (_, "25" | "70") => {
            Error::unavailable(summary(error))
        }
        (_, "42") => Error::internal(summary(error)),
        _ => Error::internal(format!("{} (error {code})", without_values(message))),
    })
}

/// Returns the quoted name after the last occurrence of `words`.
fn name_after<'a>(message: &'a str, words: &str) -> &'a str {
    let rest = message.rsplit_once(words).map_or("", |(_, rest)| rest);
    rest.split(['\'', '"', '`']).nth(1).unwrap_or("?")
}

/// Returns the start of a message up to any value, plus the column if the message ends by naming one.
fn without_values(message: &str) -> String {
    let cause = before_values(message.split(" for column ").next().unwrap_or_default());
    // A value could contain " at row " too, but would then be followed by a closing quote rather than only digits.
    let ending = message.rsplit_once(" at row ").filter(|(_, row)| row.bytes().all(|byte| byte.is_ascii_digit()));
    let named = ending.map(|(start, _)| start).or_else(|| message.strip_suffix("'."));
    let column = named.and_then(|it| it.rsplit_once(" for column ")).and_then(|(_, path)| path.rsplit('.').next());
    match column {
        Some(name) => format!("{cause} for column `{}`", name.trim_matches(['\'', '"', '`'])),
        None => cause.to_owned(),
    }
}
