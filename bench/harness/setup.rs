//! A database, with the workspace that runs Afterword on it.

use std::ops::Deref;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{EVENTS_FILE, Engine, Sql, TIMEOUT, Workspace};

pub struct Setup {
    pub engine: Engine,
    pub sql: Sql,
    /// The schema's name in events.
    pub schema: String,
    workspace: Workspace,
}

impl Deref for Setup {
    type Target = Workspace;

    fn deref(&self) -> &Workspace {
        &self.workspace
    }
}

impl Setup {
    /// Returns the server's URL, without a database name.
    pub fn server(engine: Engine) -> Result<String> {
        std::env::var(engine.pick("AFTERWORD_TEST_POSTGRES", "AFTERWORD_TEST_MYSQL", ""))
            .context("run the benchmark with bench/run")
    }

    /// Returns the CREATE TABLE for a table with the columns of `orders`.
    pub fn table(engine: Engine, name: &str) -> String {
        let [key, text, timestamp] = engine.pick(
            ["bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "text", "timestamptz NOT NULL DEFAULT now()"],
            ["bigint AUTO_INCREMENT PRIMARY KEY", "varchar(20)", "timestamp(6) NOT NULL DEFAULT now(6)"],
            ["integer PRIMARY KEY", "text", "timestamp NOT NULL DEFAULT current_timestamp"],
        );
        format!(
            "CREATE TABLE {name} (id {key}, customer_id integer NOT NULL, status {text} NOT NULL,
               total numeric(12, 2) NOT NULL, created_at {timestamp});"
        )
    }

    /// Creates a database with `orders`, whose inserts through the API emit events to the outbox.
    pub async fn emitting(engine: Engine, database: &str) -> Result<Self> {
        let rules = ":root { outbox-table: __outbox } orders { emit-events: insert }";
        Self::new(engine, database, &Self::table(engine, "orders"), rules).await
    }

    /// Creates a database with `orders`, whose inserts are captured from the log.
    pub async fn logging(engine: Engine, database: &str) -> Result<Self> {
        let rules = ":root { outbox-table: __outbox } orders { capture: log; emit-events: insert }";
        Self::new(engine, database, &Self::table(engine, "orders"), rules).await
    }

    /// Creates a database and runs the script `tables`, which must create a table called `orders`.
    pub async fn new(engine: Engine, database: &str, tables: &str, rules: &str) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let url = if engine == Engine::Sqlite {
            format!("sqlite:{}", directory.path().join("bench.db").display())
        } else {
            let server = Self::server(engine)?;
            Sql::connect(&server).await?.run(&format!("CREATE DATABASE {database}")).await?;
            format!("{server}/{database}")
        };
        let sql = Sql::connect(&url).await?;
        sql.run(tables).await?;
        let schema = engine.pick("public", database, "main").to_owned();
        Ok(Self { engine, sql, schema, workspace: Workspace::migrated(directory, url, rules)? })
    }

    /// Drops all replication slots, because their names are server-wide and each one retains WAL.
    pub async fn drop_slots(&self) -> Result<()> {
        if self.engine == Engine::Postgres {
            self.await_count("pg_replication_slots WHERE active", 0).await?;
            self.sql.run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots").await?;
        }
        Ok(())
    }

    /// Empties the tables and the events file, then runs the script `fill`.
    pub async fn reset(&self, fill: &str) -> Result<()> {
        std::fs::write(self.path(EVENTS_FILE), "")?;
        let tables = ["orders", "__outbox", "__afterword_deliveries", "__afterword_leases", "__afterword_sinks"];
        let empty = self.engine.pick(
            format!("TRUNCATE {} RESTART IDENTITY", tables.join(", ")),
            tables.map(|table| format!("TRUNCATE {table}")).join(";"),
            tables.map(|table| format!("DELETE FROM {table}")).join(";"),
        );
        self.sql.run(&empty).await?;
        // Ids that restart within an epoch would look like a restore, and every pending row would get a new id.
        self.sql.run("DELETE FROM __afterword_epochs").await?;
        self.migrate()?;
        self.sql.run(fill).await?;
        self.settle().await
    }

    /// Flushes dirty pages, so that the next run does not pay for earlier writes.
    pub async fn settle(&self) -> Result<()> {
        let flush = "FLUSH TABLES orders, __outbox FOR EXPORT; UNLOCK TABLES";
        self.sql.run(self.engine.pick("CHECKPOINT", flush, "PRAGMA wal_checkpoint(TRUNCATE)")).await
    }

    /// Returns an INSERT of `count` orders.
    pub fn orders(&self, count: usize) -> String {
        let numbers = self.engine.numbers(count);
        format!("INSERT INTO orders (customer_id, status, total) SELECT n % 100000, 'placed', 19.99 FROM {numbers}")
    }

    /// Returns an INSERT of `count` outbox events. `table` and `key` are SQL expressions over `n`, which counts from 1.
    pub fn events_of(&self, table: &str, count: usize, key: &str) -> String {
        format!(
            "INSERT INTO __outbox (aggregate, op, payload)
             SELECT concat('{}.', {table}), 'insert', {}('id', {key}, 'customer_id', n % 100000, 'status', 'placed',
               'total', 19.99, 'created_at', '2026-07-11T22:04:11.52Z') FROM {}",
            self.schema,
            self.engine.pick("jsonb_build_object", "json_object", "json_object"),
            self.engine.numbers(count),
        )
    }

    pub fn events(&self, count: usize, key: &str) -> String {
        self.events_of("'orders'", count, key)
    }

    /// Resets the tables, and fills the outbox by running the statement `events`.
    pub async fn backlog(&self, events: &str) -> Result<()> {
        let analyze = self.engine.pick("; ANALYZE __outbox", "; ANALYZE TABLE __outbox", "");
        self.reset(&format!("{events}{analyze}")).await
    }

    pub async fn await_count(&self, rows: &str, expected: usize) -> Result<()> {
        let started = Instant::now();
        while self.sql.count(rows).await? != expected {
            ensure!(started.elapsed() < TIMEOUT, "there never were {expected} of {rows}");
            tokio::time::sleep(Duration::from_millis(200).min(started.elapsed())).await;
        }
        Ok(())
    }

    /// Waits until the outbox is drained. Polls the newest row first, which is a cheap lookup by key, and then all
    /// rows.
    pub async fn await_delivery(&self) -> Result<()> {
        const LAST: &str = "(SELECT * FROM __outbox ORDER BY id DESC LIMIT 1) AS newest WHERE dispatched_at IS NULL";
        let pending = self.engine.pick("NOT dead", "dead = 0", "dead = 0");
        self.await_none(LAST).await?;
        self.await_none(&format!("__outbox WHERE dispatched_at IS NULL AND {pending}")).await
    }

    /// Waits until the FROM clause `rows` has no rows. Polls often, because this wait ends a timed run.
    pub async fn await_none(&self, rows: &str) -> Result<()> {
        let started = Instant::now();
        while self.sql.count(rows).await? > 0 {
            ensure!(started.elapsed() < TIMEOUT, "there are still rows of {rows}");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    pub async fn check_written(&self, expected: usize) -> Result<()> {
        let counts = [self.sql.count("orders").await?, self.sql.count("__outbox").await?];
        ensure!(counts == [expected; 2], "{counts:?} rows and events were stored for {expected}");
        Ok(())
    }
}
