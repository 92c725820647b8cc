//! The error type of requests. Each error has a stable code that API callers see.

use std::fmt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    BadInput,
    Unauthenticated,
    AccessDenied,
    NotFound,
    Conflict,
    Expired,
    Constraint,
    TooLarge,
    Unavailable,
    Internal,
}

impl Code {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::BadInput => "BAD_INPUT",
            Self::Unauthenticated => "UNAUTHENTICATED",
            Self::AccessDenied => "ACCESS_DENIED",
            Self::NotFound => "NOT_FOUND",
            Self::Expired => "EXPIRED",
            Self::Conflict => "CONFLICT",
            Self::Constraint => "CONSTRAINT",
            Self::TooLarge => "TOO_LARGE",
            Self::Unavailable => "UNAVAILABLE",
            Self::Internal => "INTERNAL",
        }
    }
}

/// The condition under which a retry of the whole transaction could succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    Never,
    /// The transaction hit a deadlock or lost a race. Nothing was committed.
    Always,
    /// The primary key already exists. A retried upsert would now find that row.
    IfUpsert,
    /// The commit may have gone through, so only a request with an idempotency key can be repeated.
    IfIdempotent,
    /// The schema has changed since the model was loaded. Nothing was committed.
    AfterReload,
    /// Other requests have reserved the memory that this one needs. Nothing was committed.
    WithMemory,
    /// The request was preempted, and needs a slot for slow requests. Nothing was committed.
    WithSlot,
    /// The request timed out, for example while it waited for a lock.
    WithMoreTime,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub code: Code,
    /// Shown to the caller.
    pub message: String,
    /// Shown only to the operator, because it may name hosts, roles and files.
    pub cause: Option<String>,
    pub retry: Retry,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), cause: None, retry: Retry::Never }
    }

    pub fn bad_input(message: impl Into<String>) -> Self {
        Self::new(Code::BadInput, message)
    }

    pub fn denied(message: impl Into<String>) -> Self {
        Self::new(Code::AccessDenied, message)
    }

    pub fn constraint(message: impl Into<String>) -> Self {
        Self::new(Code::Constraint, message)
    }

    pub fn too_large(limit: &str, allowed: impl fmt::Display, advice: &str) -> Self {
        Self::new(Code::TooLarge, format!("past the limit `{limit}` of {allowed}: {advice}"))
    }

    pub fn unavailable(cause: impl fmt::Display) -> Self {
        Self::new(Code::Unavailable, "the database is unreachable or too busy").caused_by(cause)
    }

    pub fn stale_model() -> Self {
        let message = "the schema has changed and is not loaded yet, so nothing was written: \
                       try again, or see the server's log for why the reload is refused";
        Self::new(Code::Unavailable, message).with_retry(Retry::AfterReload)
    }

    pub fn commit_in_doubt(cause: impl fmt::Display) -> Self {
        let message = "the database did not answer the commit, so its outcome is unknown: \
                       read the rows before you send the write again";
        Self::new(Code::Unavailable, message).caused_by(cause).with_retry(Retry::IfIdempotent)
    }

    pub fn internal(cause: impl fmt::Display) -> Self {
        Self::new(Code::Internal, "an internal error, detailed in the server's log").caused_by(cause)
    }

    pub fn caused_by(self, cause: impl fmt::Display) -> Self {
        Self { cause: Some(cause.to_string()), ..self }
    }

    pub fn in_action(self, index: usize) -> Self {
        Self { message: format!("actions[{index}]: {}", self.message), ..self }
    }

    /// Returns whether the error may go away without an operator's action.
    pub fn is_transient(&self) -> bool {
        self.code == Code::Unavailable || self.retry == Retry::WithMoreTime
    }

    /// Returns whether the commit may have gone through.
    pub fn is_in_doubt(&self) -> bool {
        self.retry == Retry::IfIdempotent
    }

    pub fn with_retry(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }
}

/// Formats the error for the operator: the cause if there is one, otherwise the message.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.cause.as_ref().unwrap_or(&self.message))
    }
}

impl std::error::Error for Error {}

/// Formats an error and its chain of sources on one line.
pub fn error_chain(error: &(dyn std::error::Error + 'static)) -> String {
    let chain: Vec<_> = anyhow::Chain::new(error).map(ToString::to_string).collect();
    chain.join(": ")
}

/// Truncates a caller's text so that it is short enough to quote in a message.
pub fn excerpt(text: &str) -> String {
    const MAX_CHARS: usize = 60;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
