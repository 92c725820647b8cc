//! Backs up and restores a database with its server's own tools, so that a test can lose committed transactions.

use std::fs::File;
use std::process::Output;

use super::{Cluster, Engine, eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    /// A standby or replica stops following, and is later promoted.
    Standby,
    /// `pg_basebackup` or `mariadb-backup`.
    BaseBackup,
    /// A copy of a running server's files, like a disk snapshot.
    DiskCopy,
    /// A dump that is loaded into a new server.
    Dump,
    /// A dump that is loaded over the tables, while their server keeps running.
    DumpInPlace,
}

/// A backup of the database, and the method by which it is restored.
pub struct Backup {
    recovery: Recovery,
    /// A stopped server whose directory contains the backup's files.
    spare: Cluster,
}

impl Recovery {
    pub const ALL: [Self; 5] = [Self::Standby, Self::BaseBackup, Self::DiskCopy, Self::Dump, Self::DumpInPlace];
}

impl Cluster {
    /// Takes a backup. The server keeps running, and its connections stay open.
    pub async fn back_up(&mut self, recovery: Recovery) -> Backup {
        let port = self.server.port;
        let is_mysql = self.engine == Engine::Mysql;
        let mut spare = Self::new(self.engine);
        let data = self.server.path("data").display().to_string();
        match recovery {
            Recovery::Standby => {
                spare = self.standby().await;
                spare.catch_up_with(self).await;
                spare.server.stop(if is_mysql { "TERM" } else { "INT" });
            }
            Recovery::BaseBackup if is_mysql => {
                let tool = "mariadb-backup --no-defaults --target-dir=data";
                spare
                    .server
                    .run(&format!("{tool} --backup --host=127.0.0.1 --port={port} --user=root --datadir={data}"));
                spare.server.run(&format!("{tool} --prepare"));
            }
            Recovery::BaseBackup => spare.server.run_unprivileged(&self.base_backup_command()),
            Recovery::DiskCopy => {
                if !is_mysql {
                    // A slot's position reaches the disk at a checkpoint.
                    self.connect().await.run("CHECKPOINT").await;
                }
                self.server.while_frozen(|| spare.server.run(&format!("cp -a {data} data")));
                _ = std::fs::remove_file(spare.server.path("data/postmaster.pid"));
            }
            Recovery::Dump | Recovery::DumpInPlace if is_mysql => spare.server.run(&format!(
                "mariadb-dump --no-defaults -h 127.0.0.1 -P {port} -u root --single-transaction -r dump.sql shop"
            )),
            Recovery::Dump | Recovery::DumpInPlace => spare
                .server
                .run(&format!("pg_dump -h 127.0.0.1 -p {port} -U postgres --clean --if-exists -f dump.sql postgres")),
        }
        Backup { recovery, spare }
    }

    /// Restores the backup at this server's address. The test must reopen its own connections afterwards.
    pub async fn restore(&mut self, Backup { recovery, spare }: Backup) {
        match recovery {
            Recovery::Standby => self.fail_over_to(spare).await,
            Recovery::BaseBackup | Recovery::DiskCopy => self.start_on_files_of(spare).await,
            Recovery::DumpInPlace => {
                self.connect().await.await_later_second_than_creation().await;
                self.load_dump_of(&spare);
            }
            Recovery::Dump => {
                let new = match self.engine {
                    Engine::Mysql => Self::mysql(&self.options).await,
                    _ => Self::create().await,
                };
                new.load_dump_of(&spare);
                self.start_on_files_of(new).await;
            }
        }
    }

    /// Waits until this standby has applied all that `primary` has committed so far.
    pub async fn catch_up_with(&self, primary: &Self) {
        let primary = primary.connect().await;
        let standby = self.connect().await;
        let (position, has_reached) = match self.engine {
            Engine::Mysql if primary.is_mariadb().await => ("@@gtid_binlog_pos", "master_gtid_wait('?', 1) = 0"),
            Engine::Mysql => ("@@gtid_executed", "gtid_subset('?', @@gtid_executed)"),
            _ => ("pg_current_wal_lsn()", "(pg_last_wal_replay_lsn() >= '?')::int"),
        };
        let position = primary.rows(&format!("SELECT {position}")).await.remove(0);
        let query = format!("SELECT {}", has_reached.replace('?', &position));
        eventually("the standby", async || (standby.rows(&query).await == ["1"]).then_some(())).await;
    }

    /// Crashes this server, and promotes the standby at its address.
    pub async fn fail_over_to(&mut self, standby: Self) {
        self.server_id = standby.server_id;
        if self.engine == Engine::Mysql {
            self.start_on_files_of(standby).await;
            self.connect().await.run("STOP REPLICA; RESET REPLICA ALL").await;
        } else {
            // The standby would otherwise follow itself.
            std::fs::write(standby.server.path("data/postgresql.auto.conf"), "").unwrap();
            self.start_on_files_of(standby).await;
            assert_eq!(self.connect().await.rows("SELECT pg_promote()").await, ["t"]);
        }
    }

    async fn start_on_files_of(&mut self, mut other: Self) {
        self.server.crash();
        other.server.stop(if self.engine == Engine::Mysql { "TERM" } else { "INT" });
        std::fs::remove_dir_all(self.server.path("data")).unwrap();
        std::fs::rename(other.server.path("data"), self.server.path("data")).unwrap();
        self.start_with(&self.options.clone()).await;
    }

    fn load_dump_of(&self, spare: &Self) {
        let port = self.server.port;
        let mut command = self.server.command(&match self.engine {
            Engine::Mysql => format!("mariadb --no-defaults -h 127.0.0.1 -P {port} -u root shop"),
            _ => format!("psql -X -h 127.0.0.1 -p {port} -U postgres -v ON_ERROR_STOP=1 -1 -f - postgres"),
        });
        // The load can deadlock with any client that reads two tables. PostgreSQL then rolls it back, so try again.
        let mut load = || command.stdin(File::open(spare.server.path("dump.sql")).unwrap()).output().unwrap();
        let is_deadlock = |output: &Output| String::from_utf8_lossy(&output.stderr).contains("deadlock detected");
        let output = (0..10).map(|_| load()).find(|output| !is_deadlock(output)).expect("every load met a deadlock");
        assert!(output.status.success(), "{output:?}");
    }
}
