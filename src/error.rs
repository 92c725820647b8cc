//! Failures of a request, each with the stable code that callers see.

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

/// Whether running the whole transaction again could end differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    Never,
    /// A deadlock or a lost race, after which nothing was committed.
    Always,
    /// The primary key is taken, which an upsert would now see.
    IfUpsert,
    /// The model is older than the schema. Nothing was committed.
    AfterReload,
    /// Other requests hold the memory that this one needs. Nothing was committed.
    WithMemory,
    /// The request was preempted, and needs a slot for slow requests. Nothing was committed.
    WithSlot,
    /// The time ran out, as in a wait for a lock.
    WithMoreTime,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub code: Code,
    /// Shown to the caller.
    pub message: String,
    /// Shown to the operator alone: it may name hosts, roles and files.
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
        Self::new(Code::Unavailable, message).retried(Retry::AfterReload)
    }

    pub fn unknown_outcome(cause: impl fmt::Display) -> Self {
        let message = "the database did not answer the commit, so its outcome is unknown: \
                       read the rows before you send the write again";
        Self::new(Code::Unavailable, message).caused_by(cause)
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

    /// Whether it may pass without anyone's help.
    pub fn is_transient(&self) -> bool {
        self.code == Code::Unavailable || self.retry == Retry::WithMoreTime
    }

    pub fn retried(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }
}

/// The operator's view.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.cause.as_ref().unwrap_or(&self.message))
    }
}

impl std::error::Error for Error {}

/// An error and its sources on one line.
pub fn with_sources(error: &(dyn std::error::Error + 'static)) -> String {
    let chain: Vec<_> = anyhow::Chain::new(error).map(ToString::to_string).collect();
    chain.join(": ")
}

/// The start of a caller's text, short enough to quote in a message.
pub fn excerpt(text: &str) -> String {
    const SHOWN: usize = 60;
    match text.char_indices().nth(SHOWN) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
