//! Tests of the real binary against real databases. `scripts/test` starts the servers.

/// Defines a test once for each listed database. With `; condition`, also for SQL Server, where it runs if that is
/// true.
macro_rules! on {
    ($test:ident, $($name:ident $engine:ident),* $(; $applies:expr)?) => {
        mod $test {
            $(#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
            async fn $name() {
                super::$test(crate::support::Engine::$engine).await;
            })*
            $(#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
            #[ignore = "no server in AFTERWORD_TEST_SQLSERVER"]
            async fn sqlserver() {
                if $applies {
                    super::$test(crate::support::Engine::SqlServer).await;
                }
            })?
        }
    };
}

macro_rules! on_every_database {
    ($($test:ident),* $(,)?) => {
        $(on!($test, sqlite Sqlite, postgres Postgres, mysql Mysql; true);)*
    };
}

/// For schemas with multiple or cyclic cascade paths, which Microsoft SQL Server rejects and Babelfish accepts.
macro_rules! wherever_cascades_may_meet {
    ($($test:ident),* $(,)?) => {
        $(on!($test, sqlite Sqlite, postgres Postgres, mysql Mysql; crate::support::tsql::is_babelfish().await);)*
    };
}

/// For schemas that neither MySQL nor SQL Server supports.
macro_rules! on_sqlite_and_postgres {
    ($($test:ident),* $(,)?) => {
        $(on!($test, sqlite Sqlite, postgres Postgres);)*
    };
}

/// For the databases whose log can be read.
macro_rules! on_every_log {
    ($($test:ident),* $(,)?) => {
        $(on!($test, postgres Postgres, mysql Mysql);)*
    };
}

mod any_writer;
mod auth;
mod binlog;
mod chaos;
mod commands;
mod conformance;
mod console;
mod examples;
mod failover;
mod http;
mod kafka;
mod keys;
mod layering;
mod loading;
mod log;
mod manual;
mod monitoring;
mod mysql;
mod nats;
mod postgres;
mod reconnecting;
mod sinks;
mod sqlite;
mod sqlserver;
mod support;
mod upgrading;
