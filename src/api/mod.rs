//! The GraphQL API: authentication, access rules, and the plans that read and write the user's tables.

pub mod auth;
pub mod caller;
pub mod change_sets;
pub mod graphql;
pub mod idempotency;
pub mod read;
pub mod write;
