//! Database servers that a test may stop, and PgBouncer.

use std::time::UNIX_EPOCH;

use tokio_postgres::config::Host;

use super::{Database, Engine, Server, eventually};

pub struct Cluster(pub Server, pub(super) Settings);

pub(super) struct Settings {
    pub engine: Engine,
    /// Those of the last start.
    pub options: String,
    /// MySQL's `server_id`.
    pub server_id: u16,
    /// The second by which MySQL had last started.
    started_by: u64,
}

fn current_second() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

impl Cluster {
    pub(super) fn new(engine: Engine) -> Self {
        let server = Server::new(engine.pick("", "QUIT", "KILL", ""));
        let settings = Settings { engine, options: String::new(), server_id: server.port, started_by: 0 };
        Self(server, settings)
    }

    pub async fn create() -> Self {
        let mut cluster = Self::new(Engine::Postgres);
        cluster.0.run_unprivileged("initdb -D data -U postgres -A trust -E UTF8 --locale C --no-sync");
        cluster.start().await;
        cluster
    }

    /// PostgreSQL with `synchronous_standby_names`. Only a session that sets `synchronous_commit = on` waits for them.
    pub async fn with_synchronous_standbys(names: &str) -> Self {
        let mut cluster = Self::create().await;
        cluster.0.stop("INT");
        let options = format!("-c wal_level=logical -c synchronous_standby_names={names} -c synchronous_commit=local");
        cluster.start_with(&options).await;
        cluster
    }

    /// It follows this one until it is promoted. On MySQL it reads the binlog from its start.
    pub async fn standby(&self) -> Self {
        if self.1.engine == Engine::Mysql {
            let standby = Self::mysql(&self.1.options).await;
            let replica = standby.connect().await;
            let follow = if replica.is_mariadb().await {
                "CHANGE MASTER TO master_host = '127.0.0.1', master_user = 'root', master_use_gtid = slave_pos, master_port"
            } else {
                "CHANGE REPLICATION SOURCE TO source_host = '127.0.0.1', source_user = 'root', source_ssl = 1, \
                 source_auto_position = 1, source_port"
            };
            replica.run(&format!("{follow} = {}; START REPLICA", self.0.port)).await;
            return standby;
        }
        let mut standby = Self::new(Engine::Postgres);
        standby.0.run_unprivileged(&format!("{} -R", self.base_backup_command()));
        standby.start_with(&self.1.options).await;
        standby
    }

    pub(super) fn base_backup_command(&self) -> String {
        format!("pg_basebackup -D data -h 127.0.0.1 -p {} -U postgres -c fast --no-sync", self.0.port)
    }

    /// MariaDB, or the MySQL that the tests were given. It has a database `shop`, which its binlog does not create.
    pub async fn mysql(options: &str) -> Self {
        let mut cluster = Self::new(Engine::Mysql);
        let line = match std::env::var("AFTERWORD_TEST_MYSQLD") {
            Ok(mysqld) => format!("{mysqld} {} --initialize-insecure", cluster.mysql_files()),
            Err(_) => format!("mariadb-install-db {} --auth-root-authentication-method=normal", cluster.mysql_files()),
        };
        cluster.0.run(&line);
        cluster.start_with(options).await;
        let first = Database::connect(Engine::Mysql, format!("mysql://root@{}/mysql", cluster.0.address())).await;
        first.run("SET sql_log_bin = 0; CREATE DATABASE shop CHARACTER SET utf8mb4").await;
        cluster
    }

    fn mysql_files(&self) -> String {
        let user = if self.0.is_run_by_root() { "--user=root" } else { "" };
        format!(
            "--no-defaults {user} --datadir={} --tmpdir={} --innodb-log-buffer-size=2M --loose-innodb-log-file-size=16M",
            self.0.path("data").display(),
            self.0.path("").display()
        )
    }

    pub async fn start(&mut self) {
        self.start_with(self.1.engine.pick("", "-c wal_level=logical", "", "")).await;
    }

    pub async fn start_with(&mut self, options: &str) {
        self.1.options = options.to_owned();
        if self.1.engine == Engine::Mysql {
            let mysqld = std::env::var("AFTERWORD_TEST_MYSQLD")
                .map(|it| it + " @ --mysqlx=OFF --gtid-mode=ON --enforce-gtid-consistency");
            let line = format!(
                "{} --bind-address=127.0.0.1 --port={} --socket=socket --server-id={} --log-bin=binlog --binlog-format=ROW \
 --binlog-row-metadata=FULL --log-slave-updates --innodb-flush-log-at-trx-commit=2 --sync-binlog=0 {options}",
                mysqld.unwrap_or("mariadbd @".into()).replace('@', &self.mysql_files()),
                self.0.port,
                self.1.server_id,
            );
            let command = self.0.command(&line);
            // MySQL's uptime, which tells one run from the next, counts whole seconds.
            eventually("the next second", async || (current_second() > self.1.started_by).then_some(())).await;
            self.0.start(command).await.await_log("ready for connections").await;
            self.1.started_by = current_second();
            return;
        }
        let line = format!(
            "postgres -D data -h 127.0.0.1 -p {} -c unix_socket_directories= -c fsync=off {options}",
            self.0.port
        );
        let command = self.0.unprivileged_command(&line);
        self.0.start(command).await.await_log("database system is ready to accept").await;
    }

    pub async fn connect(&self) -> Database {
        let (user, database) =
            if self.1.engine == Engine::Mysql { ("mysql://root", "shop") } else { ("postgres://postgres", "postgres") };
        Database::connect(self.1.engine, format!("{user}@{}/{database}", self.0.address())).await
    }
}

/// PgBouncer in transaction mode, with so few connections that its clients must share them. Gives its URL too.
pub async fn pooler(database: &Database) -> (Server, String) {
    let (mut server, config) = (Server::new("KILL"), database.url.parse::<tokio_postgres::Config>().unwrap());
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
