//! Tests of the real binary against real databases. `scripts/test` starts the servers.

// `test_with` reads these variables while it compiles. Naming them here makes cargo compile again when one changes.
const _: [Option<&str>; 4] = [
    option_env!("AFTERWORD_TEST_SQLSERVER"),
    option_env!("AFTERWORD_TEST_BABELFISH"),
    option_env!("AFTERWORD_TEST_MYSQLD"),
    option_env!("AFTERWORD_TEST_POSTGRES_BEFORE_15"),
];

/// Defines a test once for each listed database. An attribute before a database can have the test ignored there.
/// `; true` at the end adds SQL Server, if there is one.
macro_rules! on {
    ($test:ident, $($(#[$condition:meta])* $name:ident $engine:ident),*; true) => {
        on!($test, $($(#[$condition])* $name $engine,)* #[test_with::env(AFTERWORD_TEST_SQLSERVER)] sqlserver SqlServer);
    };
    ($test:ident, $($(#[$condition:meta])* $name:ident $engine:ident),* $(,)?) => {
        mod $test {
            $($(#[$condition])*
            #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
            async fn $name() {
                super::$test(crate::support::Engine::$engine).await;
            })*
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
        $(on!(
            $test, sqlite Sqlite, postgres Postgres, mysql Mysql,
            #[test_with::env(AFTERWORD_TEST_SQLSERVER, AFTERWORD_TEST_BABELFISH)] sqlserver SqlServer
        );)*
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
mod init;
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
mod privileges;
mod reconnecting;
mod search;
mod sinks;
mod sqlite;
mod sqlserver;
mod support;
mod upgrading;
mod urls;
