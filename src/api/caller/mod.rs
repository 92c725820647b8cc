//! The authenticated caller, and what the rules allow that caller to do and see.

pub mod claims;
mod policy;
mod reveal;
pub mod roles;
mod scope;

use super::change_sets::ChangeSets;
use crate::config::Limits;
use crate::db::{Admission, Database, Deadline, Target};
use crate::error::Result;
use crate::model::Model;
use crate::store::Store;

pub use reveal::Reveal;

#[derive(Clone, Default)]
pub struct Caller {
    pub user: Option<String>,
    pub tenant: Option<String>,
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
}

impl Context<'_> {
    /// Runs `work` through `Admission::run`, or directly if the database has no admission control.
    pub async fn admit<T, F: Future<Output = Result<T>>>(self, target: Target, work: impl Fn() -> F) -> Result<T> {
        let Some(admission) = self.admission else { return Box::pin(work()).await };
        admission.run(target, self.deadline, || Box::pin(work())).await
    }
}

impl Caller {
    pub fn has_role(&self, role: &str) -> bool {
        self.roles.iter().any(|own| roles::grants(own, role))
    }

    /// Returns whether a restriction on the `named` roles applies to the caller. An empty list means everyone.
    fn is_restricted_by(&self, named: &[String]) -> bool {
        named.is_empty() || named.iter().any(|role| self.roles.iter().any(|own| roles::restricts(own, role)))
    }
}
