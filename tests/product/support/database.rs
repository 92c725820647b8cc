//! A database that one test owns. The test accesses it with plain SQL, as another program would.

use std::path::Path;
use std::sync::Mutex;

use mysql_async::prelude::Queryable;
use rusqlite::types::ValueRef;
use tokio_postgres::{NoTls, SimpleQueryMessage};

use super::{Engine, PATIENCE, eventually, tsql};

/// Makes quotes, `||` and backslashes follow standard SQL, and allows long recursive queries.
const MYSQL_SESSION: &str = "SET sql_mode = 'ANSI_QUOTES,PIPES_AS_CONCAT,NO_BACKSLASH_ESCAPES,STRICT_ALL_TABLES', \
    time_zone = '+00:00' /*M! , max_recursive_iterations = 1000000 */ /*!80000 , cte_max_recursion_depth = 1000000 */";

pub struct Database {
    pub engine: Engine,
    pub url: String,
    connection: Connection,
    owns_database: bool,
}

enum Connection {
    Sqlite(Mutex<rusqlite::Connection>),
    Postgres(tokio_postgres::Client),
    Mysql(tokio::sync::Mutex<mysql_async::Conn>),
    SqlServer(Box<tokio::sync::Mutex<tsql::Connection>>),
}

/// Queues a SQL Server database to be dropped. The other engines' servers are deleted whole after the suite.
impl Drop for Database {
    fn drop(&mut self) {
        if self.engine == Engine::SqlServer && self.owns_database {
            tsql::TO_DROP.lock().unwrap().push(self.name().to_owned());
        }
    }
}

impl Database {
    pub fn server_url(engine: Engine) -> String {
        let name = if engine == Engine::Mysql { "AFTERWORD_TEST_MYSQL" } else { "AFTERWORD_TEST_POSTGRES" };
        std::env::var(name).expect("a database server is missing: run the tests with scripts/test")
    }

    pub fn name(&self) -> &str {
        self.url.split('?').next().unwrap().rsplit('/').next().unwrap()
    }

    /// Replaces `{schema}` with the name of the default schema.
    pub fn expand_schema(&self, text: &str) -> String {
        text.replace("{schema}", self.engine.pick("main", "public", self.name(), "dbo"))
    }

    pub async fn create(engine: Engine, directory: &Path) -> Self {
        if engine == Engine::Sqlite {
            return Self::connect(engine, format!("sqlite:{}", directory.join("test.db").display())).await;
        }
        if engine == Engine::SqlServer {
            let mut database = Self::connect(engine, tsql::create_database().await).await;
            database.owns_database = true;
            return database;
        }

        let name = format!("test_{:x}", fastrand::u64(..));
        let server = Self::server_url(engine);
        let admin = Self::connect(engine, format!("{server}/{}", engine.pick("", "postgres", "mysql", ""))).await;
        admin.run(&format!("CREATE DATABASE {name}")).await;
        Self::connect(engine, format!("{server}/{name}")).await
    }

    pub async fn connect(engine: Engine, url: String) -> Self {
        let connection = match url.strip_prefix("sqlite:") {
            Some(path) => {
                let connection = rusqlite::Connection::open(path).unwrap();
                connection.busy_timeout(PATIENCE).unwrap();
                Connection::Sqlite(Mutex::new(connection))
            }
            None if engine == Engine::SqlServer => {
                Connection::SqlServer(Box::new(tsql::Connection::open(&url).await.into()))
            }
            None if engine == Engine::Mysql => {
                let mut connection = mysql_async::Conn::from_url(format!("{url}?prefer_socket=false")).await.unwrap();
                connection.query_drop(MYSQL_SESSION).await.unwrap();
                Connection::Mysql(connection.into())
            }
            None => {
                let (client, connection) = tokio_postgres::connect(&url, NoTls).await.unwrap();
                tokio::spawn(connection);
                Connection::Postgres(client)
            }
        };
        Self { engine, url, connection, owns_database: false }
    }

    /// Opens another connection, for a transaction that stays open while the test runs other statements.
    pub async fn second_connection(&self) -> Self {
        Self::connect(self.engine, self.url.clone()).await
    }

    pub async fn run(&self, script: &str) {
        let script = self.engine.translate(&self.expand_schema(script));
        match &self.connection {
            Connection::Sqlite(connection) => connection.lock().unwrap().execute_batch(&script).unwrap(),
            Connection::Postgres(client) => client.batch_execute(&script).await.unwrap(),
            Connection::SqlServer(connection) => _ = connection.lock().await.run(&script, "READ COMMITTED").await,
            Connection::Mysql(_) if script.trim().is_empty() => {}
            Connection::Mysql(connection) => {
                let outcome = connection.lock().await.query_drop(&script).await;
                outcome.unwrap_or_else(|error| panic!("{error} in {script:.2000}"));
            }
        }
    }

    /// Runs the statements in one transaction. Returns `false` if one fails, and then rolls back.
    pub async fn try_transaction(&self, script: &str) -> bool {
        let script = self.engine.translate(&format!("BEGIN; {script}; COMMIT"));
        let has_committed = match &self.connection {
            Connection::Postgres(client) => client.batch_execute(&script).await.is_ok(),
            Connection::Mysql(connection) => {
                let mut connection = connection.lock().await;
                let mut is_ok = true;
                for statement in script.split(';') {
                    is_ok = is_ok && connection.query_drop(statement).await.is_ok();
                }
                is_ok
            }
            _ => unimplemented!("only the log's tests need this"),
        };
        if !has_committed {
            self.run("ROLLBACK").await;
        }
        has_committed
    }

    /// Returns each row as its cells joined by `|`, with `null` for NULL.
    pub async fn rows(&self, query: &str) -> Vec<String> {
        let query = self.engine.translate(&self.expand_schema(query));
        match &self.connection {
            Connection::Sqlite(connection) => {
                let connection = connection.lock().unwrap();
                let mut statement = connection.prepare(&query).unwrap();
                let width = statement.column_count();
                let row = |row: &rusqlite::Row| {
                    Ok(Vec::from_iter((0..width).map(|at| cell_text(row.get_ref_unwrap(at)))).join("|"))
                };
                statement.query_map([], row).unwrap().map(Result::unwrap).collect()
            }
            Connection::Postgres(client) => {
                let row = |message: &SimpleQueryMessage| match message {
                    SimpleQueryMessage::Row(row) => {
                        Some(Vec::from_iter((0..row.len()).map(|at| row.get(at).unwrap_or("null"))).join("|"))
                    }
                    _ => None,
                };
                client.simple_query(&query).await.unwrap().iter().filter_map(row).collect()
            }
            Connection::SqlServer(connection) => connection.lock().await.run(&query, "SNAPSHOT").await,
            Connection::Mysql(connection) => {
                let cell = |cell| {
                    mysql_async::from_value::<Option<Vec<u8>>>(cell)
                        .map_or("null".into(), |it| String::from_utf8_lossy(&it).into_owned())
                };
                let row = |row: mysql_async::Row| Vec::from_iter(row.unwrap().into_iter().map(cell)).join("|");
                connection.lock().await.query_map(&query, row).await.unwrap()
            }
        }
    }

    /// `rows` is what follows `FROM`.
    pub async fn count(&self, rows: &str) -> usize {
        self.rows(&format!("SELECT count(*) FROM {rows}")).await[0].parse().unwrap()
    }

    pub async fn await_count(&self, rows: &str, expected: usize) {
        eventually(&format!("{expected} of {rows}"), async || (self.count(rows).await == expected).then_some(())).await;
    }

    /// On MySQL, waits for the next second: a replaced table is detected by `CREATE_TIME`, which is in whole seconds.
    pub async fn await_later_second_than_creation(&self) {
        if self.engine == Engine::Mysql {
            self.await_count("information_schema.tables WHERE table_schema = database() AND create_time >= now()", 0)
                .await;
        }
    }

    pub async fn rename_column(&self, table: &str, from: &str, to: &str) {
        let standard = format!("ALTER TABLE {table} RENAME COLUMN {from} TO {to}");
        let tsql = format!("EXEC sp_rename '{table}.{from}', '{to}', 'COLUMN'");
        self.run(if self.engine == Engine::SqlServer { &tsql } else { &standard }).await;
    }

    pub async fn rename_table(&self, from: &str, to: &str) {
        let standard = format!("ALTER TABLE {from} RENAME TO {to}");
        let tsql = format!("EXEC sp_rename '{from}', '{to}'");
        self.run(if self.engine == Engine::SqlServer { &tsql } else { &standard }).await;
    }

    pub async fn is_mariadb(&self) -> bool {
        self.rows("SELECT version()").await[0].contains("MariaDB")
    }

    /// Returns the end of the binlog as `file:offset`.
    pub async fn binlog_position(&self) -> String {
        let last = self.rows("SHOW BINARY LOGS").await.pop().unwrap();
        Vec::from_iter(last.split('|').take(2)).join(":")
    }

    /// Returns how many of the table's rows all connections have read so far.
    pub async fn mysql_rows_read(&self, table: &str) -> usize {
        let counts = if self.is_mariadb().await {
            "rows_read FROM information_schema.table_statistics WHERE (table_schema, table_name)"
        } else {
            "count_fetch FROM performance_schema.table_io_waits_summary_by_table WHERE (object_schema, object_name)"
        };
        self.rows(&format!("SELECT {counts} = (database(), '{table}')")).await[0].parse().unwrap()
    }

    /// Adds `count` events for `counters` to the outbox. `key` is a SQL expression over `n`, which counts from 1.
    pub async fn add_events(&self, count: usize, key: &str, padding: usize) {
        let numbers =
            format!("WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})");
        if self.engine == Engine::SqlServer {
            let pad = format!("replicate(CAST('x' AS nvarchar(max)), {padding})");
            let insert = format!(
                r#"{} INSERT INTO __outbox (aggregate, op, payload)
                   SELECT 'dbo.counters', 'update', concat('{{"id":', {key}, ',"n":', n, ',"pad":"', {pad}, '"}}')
                   FROM numbers ORDER BY n OPTION (MAXRECURSION 0)"#,
                numbers.replace("RECURSIVE ", ""),
            );
            return self.run(&insert).await;
        }
        if self.engine == Engine::Mysql {
            // On MySQL, INSERT … SELECT would leave gaps in the ids.
            let starts =
                self.rows(&format!(r#"{numbers} SELECT '{{"id":' || ({key}) || ',"n":' || n FROM numbers"#)).await;
            let rows =
                Vec::from_iter(starts.iter().map(|start| format!("(@table, 'update', '{start}' || @end)"))).join(",");
            let parts = format!(r#"SET @table = '{{schema}}.counters', @end = ',"pad":"{}"}}'"#, "x".repeat(padding));
            return self.run(&format!("{parts}; INSERT INTO __outbox (aggregate, op, payload) VALUES {rows}")).await;
        }
        self.run(&format!(
            r#"INSERT INTO __outbox (aggregate, op, payload) {numbers}
               SELECT '{{schema}}.counters', 'update', ('{{"id":' || ({key}) || ',"n":' || n || ',"pad":"{}"}}'){} FROM numbers"#,
            "x".repeat(padding),
            self.engine.pick("", "::jsonb", "", ""),
        ))
        .await;
    }
}

fn cell_text(cell: ValueRef) -> String {
    match cell {
        ValueRef::Null => "null".into(),
        ValueRef::Integer(number) => number.to_string(),
        ValueRef::Real(number) => number.to_string(),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => String::from_utf8_lossy(bytes).into(),
    }
}
