//! The authenticated caller, and what the rules allow that caller to do and see.

pub mod claims;
mod policy;
mod reveal;
pub mod roles;
mod scope;

use super::change_sets::ChangeSets;
use super::idempotency::KeyedCommit;
use crate::config::Limits;
use crate::db::{Admission, Database, Deadline, Target, Transaction};
use crate::error::{Error, Result};
use crate::event::{OutboxDetails, WriteContext};
use crate::model::Model;
use crate::store::{ContextMessage, Store};
use crate::value::{Json, Value};

pub use reveal::Reveal;

#[derive(Clone, Default)]
pub struct Caller {
    pub user: Option<String>,
    pub tenant: Option<String>,
    /// The token has no tenant claim at all. An invalid one also leaves `tenant` empty, but must grant nothing.
    pub is_tenantless: bool,
    /// No guard applies to the caller's writes. Only an undo sets this, after checks of its own.
    pub is_unguarded: bool,
    pub roles: Vec<String>,
    /// All token claims, since a row scope can refer to any of them.
    pub claims: serde_json::Value,
}

/// The dependencies and settings of one request.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub model: &'a Model,
    pub database: &'a dyn Database,
    pub store: &'a dyn Store,
    pub change_sets: &'a dyn ChangeSets,
    /// Admits requests to the pool of `database`. `None` for SQLite, which has no locks on rows or tables.
    pub admission: Option<&'a Admission>,
    pub limits: &'a Limits,
    pub caller: &'a Caller,
    pub deadline: Deadline,
    /// The timestamp that all of the request's writes share.
    pub now: jiff::Timestamp,
    /// The request's W3C Trace Context header, if it is valid.
    pub traceparent: Option<&'a str>,
    /// Some sink has `actor = true`.
    pub sends_actor: bool,
    /// Set while an undo, an approval or a rejection runs for a request that has an idempotency key.
    pub keyed_decision: Option<&'a KeyedCommit<'a, Json>>,
}

impl Context<'_> {
    /// Returns the request's context for the log. It leaves out what would make the message invalid.
    pub fn write_context(&self, reason: Option<&str>) -> WriteContext {
        let fits = |text: &&str| text.len() <= WriteContext::MAX_BYTES / 8 && !text.contains(char::is_control);
        let [actor, reason] = [self.caller.user.as_deref(), reason].map(|text| text.filter(fits).map(str::to_owned));
        WriteContext { actor, reason, traceparent: self.traceparent.map(str::to_owned) }
    }

    /// Returns the `afterword_details` of an event that the request adds to the outbox.
    pub fn outbox_details(&self, previous: Option<String>) -> Value {
        let WriteContext { actor, traceparent, .. } = self.write_context(None);
        let details = Some(OutboxDetails { actor, traceparent, previous }).filter(|it| *it != OutboxDetails::default());
        Value::optional_text(details.and_then(|details| serde_json::to_string(&details).ok()))
    }

    pub async fn send_to_log(&self, transaction: &mut dyn Transaction, message: &ContextMessage) -> Result<()> {
        let json = serde_json::to_string(message).map_err(Error::internal)?;
        transaction.write_context(self.model.context_table.as_ref(), &json).await
    }

    /// Runs `work` through `Admission::run`, or directly if the database has no admission control.
    pub async fn admit<T, F: Future<Output = Result<T>>>(self, target: Target, work: impl Fn() -> F) -> Result<T> {
        let Some(admission) = self.admission else { return Box::pin(work()).await };
        admission.run(target, self.deadline, || Box::pin(work())).await
    }
}

impl Caller {
    pub fn new(claims: serde_json::Value, [user_claim, tenant_claim]: [&str; 2], roles: Vec<String>) -> Self {
        Self {
            user: claims::text(&claims, user_claim),
            tenant: claims::text(&claims, tenant_claim),
            is_tenantless: claims::find(&claims, tenant_claim).is_none_or(serde_json::Value::is_null),
            is_unguarded: false,
            roles,
            claims,
        }
    }

    pub fn has_role(&self, role: &str) -> bool {
        self.roles.iter().any(|own| roles::grants(own, role))
    }

    /// Returns whether a restriction on the `named` roles applies to the caller. An empty list means everyone.
    fn is_restricted_by(&self, named: &[String]) -> bool {
        named.is_empty() || named.iter().any(|role| self.roles.iter().any(|own| roles::restricts(own, role)))
    }
}
