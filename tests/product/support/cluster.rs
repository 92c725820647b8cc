//! Database servers that a test may stop, and PgBouncer.

use std::time::UNIX_EPOCH;

use tokio_postgres::config::Host;

use super::{Database, Engine, Server, eventually};

pub struct Cluster {
    pub server: Server,
    pub(super) engine: Engine,
    /// The command-line options of the last start.
    pub(super) options: String,
    /// MySQL's `server_id`.
    pub(super) server_id: u16,
    /// The Unix time, in seconds, at which MySQL's last start had finished.
    started_by: u64,
}

fn current_second() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

impl Cluster {
    pub(super) fn new(engine: Engine) -> Self {
        let server = Server::new(engine.pick("", "QUIT", "KILL", ""));
        Self { engine, options: String::new(), server_id: server.port, started_by: 0, server }
    }

    pub async fn create() -> Self {
        let mut cluster = Self::new(Engine::Postgres);
        cluster.server.run_unprivileged("initdb -D data -U postgres -A trust -E UTF8 --locale C --no-sync");
        cluster.start().await;
        cluster
    }

    /// Starts PostgreSQL with these `synchronous_standby_names`. Only sessions with `synchronous_commit = on` wait.
    pub async fn with_synchronous_standbys(names: &str) -> Self {
        let mut cluster = Self::create().await;
        cluster.server.stop("INT");
        let options = format!("-c wal_level=logical -c synchronous_standby_names={names} -c synchronous_commit=local");
        cluster.start_with(&options).await;
        cluster
    }

    /// Starts a standby that follows this server until it is promoted. On MySQL it reads the binlog from the start.
    pub async fn standby(&self) -> Self {
        if self.engine == Engine::Mysql {
            let standby = Self::mysql(&self.options).await;
            let replica = standby.connect().await;
            let follow = if replica.is_mariadb().await {
                "CHANGE MASTER TO master_host = '127.0.0.1', master_user = 'root', master_use_gtid = slave_pos, master_port"
            } else {
                "CHANGE REPLICATION SOURCE TO source_host = '127.0.0.1', source_user = 'root', source_ssl = 1, \
                 source_auto_position = 1, source_port"
            };
            replica.run(&format!("{follow} = {}; START REPLICA", self.server.port)).await;
            return standby;
        }
        let mut standby = Self::new(Engine::Postgres);
        standby.server.run_unprivileged(&format!("{} -R", self.base_backup_command()));
        standby.start_with(&self.options).await;
        standby
    }

    pub(super) fn base_backup_command(&self) -> String {
        format!("pg_basebackup -D data -h 127.0.0.1 -p {} -U postgres -c fast --no-sync", self.server.port)
    }

    /// Starts MariaDB, or the MySQL in `AFTERWORD_TEST_MYSQLD`, with a database `shop` whose creation is not logged.
    pub async fn mysql(options: &str) -> Self {
        let mut cluster = Self::new(Engine::Mysql);
        let line = match std::env::var("AFTERWORD_TEST_MYSQLD") {
            Ok(mysqld) => format!("{mysqld} {} --initialize-insecure", cluster.mysql_files()),
            Err(_) => format!("mariadb-install-db {} --auth-root-authentication-method=normal", cluster.mysql_files()),
        };
        cluster.server.run(&line);
        cluster.start_with(options).await;
        let admin = Database::connect(Engine::Mysql, format!("mysql://root@{}/mysql", cluster.server.address())).await;
        admin.run("SET sql_log_bin = 0; CREATE DATABASE shop CHARACTER SET utf8mb4").await;
        cluster
    }

    fn mysql_files(&self) -> String {
        let user = if self.server.is_run_by_root() { "--user=root" } else { "" };
        format!(
            "--no-defaults {user} --datadir={} --tmpdir={} --innodb-log-buffer-size=2M --loose-innodb-log-file-size=16M",
            self.server.path("data").display(),
            self.server.path("").display()
        )
    }

    pub async fn start(&mut self) {
        self.start_with(self.engine.pick("", "-c wal_level=logical", "", "")).await;
    }

    pub async fn start_with(&mut self, options: &str) {
        self.options = options.to_owned();
        if self.engine == Engine::Mysql {
            let mysqld = std::env::var("AFTERWORD_TEST_MYSQLD")
                .map(|it| it + " @ --mysqlx=OFF --gtid-mode=ON --enforce-gtid-consistency");
            let line = format!(
                "{} --bind-address=127.0.0.1 --port={} --socket=socket --server-id={} --log-bin=binlog --binlog-format=ROW \
 --binlog-row-metadata=FULL --log-slave-updates --innodb-flush-log-at-trx-commit=2 --sync-binlog=0 {options}",
                mysqld.unwrap_or("mariadbd @".into()).replace('@', &self.mysql_files()),
                self.server.port,
                self.server_id,
            );
            let command = self.server.command(&line);
            // Restarts of MySQL are detected by its uptime, which is in whole seconds.
            eventually("the next second", async || (current_second() > self.started_by).then_some(())).await;
            self.server.start(command).await.await_log("ready for connections").await;
            self.started_by = current_second();
            return;
        }
        let line = format!(
            "postgres -D data -h 127.0.0.1 -p {} -c unix_socket_directories= -c fsync=off {options}",
            self.server.port
        );
        let command = self.server.unprivileged_command(&line);
        self.server.start(command).await.await_log("database system is ready to accept").await;
    }

    pub async fn connect(&self) -> Database {
        let (user, database) =
            if self.engine == Engine::Mysql { ("mysql://root", "shop") } else { ("postgres://postgres", "postgres") };
        Database::connect(self.engine, format!("{user}@{}/{database}", self.server.address())).await
    }
}

/// Starts PgBouncer in transaction mode, with so few connections that clients must share them. Also returns its URL.
pub async fn pooler(database: &Database) -> (Server, String) {
    let mut server = Server::new("KILL");
    let config: tokio_postgres::Config = database.url.parse().unwrap();
    let Host::Tcp(host) = &config.get_hosts()[0] else { panic!("the tests' PostgreSQL has no TCP address") };
    let settings = format!(
        "[databases]\npooled = host={host} port={} dbname={} user={} password={}\n\
         [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\n\
         auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n",
        config.get_ports()[0],
        config.get_dbname().unwrap(),
        config.get_user().unwrap(),
        String::from_utf8_lossy(config.get_password().unwrap()),
        server.port,
    );
    std::fs::write(server.path("pgbouncer.ini"), settings).unwrap();
    let command = server.unprivileged_command("pgbouncer pgbouncer.ini");
    server.start(command).await;
    let url = format!("postgres://postgres@{}/pooled", server.address());
    (server, url)
}
