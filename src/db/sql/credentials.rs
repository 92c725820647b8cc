//! The user and the password with which new connections log in. A reload can replace them.

use std::sync::Arc;
use std::time::Instant;

use deadpool::managed::{Metrics, RecycleError, RecycleResult};
use parking_lot::RwLock;

use crate::error::Error;

#[derive(Clone, PartialEq)]
pub struct Login {
    pub user: String,
    pub password: Option<String>,
}

struct State {
    login: Login,
    replaced_at: Option<Instant>,
}

/// All pools of one URL share these. They are replaced in place, so that work in progress can still reconnect.
#[derive(Clone)]
pub struct Credentials(Arc<RwLock<State>>);

impl Credentials {
    pub fn new(user: String, password: Option<String>) -> Self {
        Self(Arc::new(RwLock::new(State { login: Login { user, password }, replaced_at: None })))
    }

    pub fn login(&self) -> Login {
        self.0.read().login.clone()
    }

    pub fn replace(&self, login: Login) {
        *self.0.write() = State { login, replaced_at: Some(Instant::now()) };
    }

    /// Keeps a pool from reusing a connection of an earlier login, whose user may be about to lose its privileges.
    pub fn check_connection(&self, connection: &Metrics) -> RecycleResult<Error> {
        let is_outdated = self.0.read().replaced_at.is_some_and(|at| connection.created <= at);
        if is_outdated { Err(RecycleError::message("the credentials have been replaced")) } else { Ok(()) }
    }
}
