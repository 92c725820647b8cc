//! A plain connection to any of the databases.

use std::time::Duration;

use anyhow::{Context, Result};
use mysql_async::prelude::Queryable;
use tokio::sync::Mutex;
use tokio_postgres::{NoTls, SimpleQueryMessage};

#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    Postgres,
    Mariadb,
    Sqlite,
}

pub enum Sql {
    Postgres(tokio_postgres::Client),
    Mariadb(Mutex<mysql_async::Conn>),
    Sqlite(rusqlite::Connection),
}

impl Engine {
    pub const ALL: [Self; 3] = [Self::Postgres, Self::Mariadb, Self::Sqlite];

    pub fn name(self) -> &'static str {
        self.pick("postgres", "mariadb", "sqlite")
    }

    pub fn pick<T>(self, postgres: T, mariadb: T, sqlite: T) -> T {
        match self {
            Self::Postgres => postgres,
            Self::Mariadb => mariadb,
            Self::Sqlite => sqlite,
        }
    }

    /// Returns `ratio` on PostgreSQL and `None` otherwise, because most targets are set only for PostgreSQL.
    pub fn target(self, ratio: f64) -> Option<f64> {
        self.pick(Some(ratio), None, None)
    }

    /// Returns a FROM clause whose column `n` counts from 1 to `count`.
    pub fn numbers(self, count: usize) -> String {
        self.pick(
            format!("generate_series(1, {count}) AS n"),
            format!("(SELECT seq AS n FROM seq_1_to_{count}) AS numbers"),
            format!(
                "(WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {count}) SELECT n FROM s)"
            ),
        )
    }
}

impl Sql {
    pub async fn connect(url: &str) -> Result<Self> {
        if let Some(path) = url.strip_prefix("sqlite:") {
            let connection = rusqlite::Connection::open(path)?;
            connection.busy_timeout(Duration::from_mins(1))?;
            connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")?;
            return Ok(Self::Sqlite(connection));
        }
        if url.starts_with("mysql://") {
            return Ok(Self::Mariadb(mysql_async::Conn::from_url(format!("{url}?prefer_socket=false")).await?.into()));
        }
        let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
        tokio::spawn(connection);
        Ok(Self::Postgres(client))
    }

    pub async fn run(&self, statements: &str) -> Result<()> {
        match self {
            _ if statements.is_empty() => {}
            Self::Postgres(client) => client.batch_execute(statements).await?,
            Self::Mariadb(connection) => connection.lock().await.query_drop(statements).await?,
            Self::Sqlite(connection) => connection.execute_batch(statements)?,
        }
        Ok(())
    }

    /// Runs a statement that is prepared once and has at most one parameter. Returns the number of result rows.
    pub async fn run_prepared(&self, statement: &str, parameter: Option<u32>) -> Result<usize> {
        Ok(match self {
            Self::Postgres(_) => anyhow::bail!("pgbench is PostgreSQL's plain client"),
            Self::Mariadb(connection) => {
                let rows: Vec<mysql_async::Row> =
                    connection.lock().await.exec(statement, Vec::from_iter(parameter)).await?;
                rows.len()
            }
            Self::Sqlite(connection) => {
                let mut prepared = connection.prepare_cached(statement)?;
                let rows = prepared.query_map(rusqlite::params_from_iter(parameter), |_| Ok(()))?;
                rows.collect::<Result<Vec<_>, _>>()?.len()
            }
        })
    }

    /// Returns the first column of each row, as text.
    pub async fn texts(&self, query: &str) -> Result<Vec<String>> {
        Ok(match self {
            Self::Postgres(client) => {
                let first = |message| match message {
                    SimpleQueryMessage::Row(row) => row.get(0).map(str::to_owned),
                    _ => None,
                };
                client.simple_query(query).await?.into_iter().filter_map(first).collect()
            }
            Self::Mariadb(connection) => {
                let first = |mut row: mysql_async::Row| row.take(0).unwrap_or_default();
                connection.lock().await.query_map(query, first).await?
            }
            Self::Sqlite(connection) => {
                connection.prepare(query)?.query_map((), |row| row.get(0))?.collect::<Result<_, _>>()?
            }
        })
    }

    pub async fn text(&self, query: &str) -> Result<String> {
        self.texts(query).await?.pop().with_context(|| format!("no row from {query}"))
    }

    pub async fn count(&self, rows: &str) -> Result<usize> {
        Ok(self.text(&format!("SELECT concat(count(*)) FROM {rows}")).await?.parse()?)
    }

    pub async fn version(&self) -> Result<String> {
        self.text(match self {
            Self::Postgres(_) => "SELECT 'PostgreSQL ' || current_setting('server_version')",
            Self::Mariadb(_) => "SELECT version()",
            Self::Sqlite(_) => "SELECT 'SQLite ' || sqlite_version()",
        })
        .await
    }
}
