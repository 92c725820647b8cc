//! The preflight checks of the server, the user and the tables.

use mysql_async::{BinlogStreamRequest, Conn, Opts, OptsBuilder};

use super::items_on;
use crate::log::{LOG_ALL, after};
use crate::support::{Cluster, Project, assert_contains, eventually};

#[tokio::test]
async fn each_wrong_setting_and_missing_grant_comes_with_the_sql_that_fixes_it() {
    let mut server =
        Cluster::mysql("--binlog-format=MIXED --binlog-row-image=MINIMAL --binlog-row-metadata=MINIMAL").await;
    let url = format!("mysql://reader:p%40ss@{}/shop", server.server.address());
    let project = items_on(&server).await.with(&format!("database.url = '{url}'\nlog.state-url = 'sqlite:state.db'"));
    project
        .db
        .run("CREATE USER reader@localhost IDENTIFIED BY 'p@ss'; GRANT SELECT ON shop.* TO reader@localhost")
        .await;
    let report = project.fail(&["migrate"]);
    assert_contains(
        &report,
        &["`binlog_format` is MIXED", "`binlog_row_image`", "`binlog_row_metadata`", "GRANT REPLICATION SLAVE"],
    );
    for statement in report.split("run `").skip(1) {
        project.db.run(statement.split('`').next().unwrap()).await;
    }
    let mut app = project.serve().await;
    app.await_log_read().await;
    app.db = server.connect().await;
    assert_eq!(after(&app, "INSERT INTO items VALUES (1, 1)", 1).await, ["insert 1 {id:1,n:1}"]);

    // MariaDB does not list a foreign key's actions to a user who may only read.
    let parts =
        "CREATE TABLE parts (id {key}, item integer, FOREIGN KEY (item) REFERENCES items (id) ON DELETE SET NULL)";
    app.db.run(&format!("{parts}; INSERT INTO parts VALUES (1, 1)")).await;
    app.receiver.await_requests(1, |request| request.body.contains("parts")).await;
    app.logged_events().await;
    let sent = after(&app, "DELETE FROM items", 2).await;
    assert_eq!(sent, ["delete 1 {id:1,n:1}", "update 1 {id:1,item:null}"]);

    app.process.kill();
    app.db.run("SET GLOBAL read_only = ON").await;
    app.succeed(&["check"]);
    // RDS is recognised by its table of settings.
    app.db
        .run(
            "SET sql_log_bin = 0; CREATE TABLE mysql.rds_configuration (name varchar(100), value varchar(100));
             INSERT INTO mysql.rds_configuration VALUES ('binlog retention hours', NULL);
             GRANT SELECT ON mysql.rds_configuration TO reader@localhost",
        )
        .await;
    assert_contains(&app.run(&["check"]).stderr, &["`binlog retention hours` is not set", "rds_set_configuration("]);
    app.db.run("UPDATE mysql.rds_configuration SET value = 168; SET GLOBAL binlog_row_metadata = MINIMAL").await;
    let report = app.fail(&["check"]);
    assert_contains(&report, &["set `binlog_row_metadata` to FULL in the RDS parameter group"]);
    assert!(!report.contains("retention"), "{report}");

    for (option, words) in [
        ("--binlog-ignore-db=shop", "out of its binlog"),
        ("--skip-log-bin --skip-log-slave-updates", "keeps no binlog"),
    ] {
        server.server.crash();
        server.start_with(option).await;
        assert_contains(&app.fail(&["check"]), &[words]);
    }
}

/// A server ends a replica's dump when another connects with the same server id.
#[tokio::test]
async fn the_capture_connects_with_the_server_id_that_is_set() {
    let id = fastrand::u32(1 << 31..);
    let project = Project::binlogged(crate::log::ITEMS, LOG_ALL).await.with(&format!("log.server-id = {id}"));
    let app = project.serve().await;
    assert_eq!(after(&app, "INSERT INTO items VALUES (1, 1)", 1).await.len(), 1);
    app.await_log_read().await;
    let dumps = "information_schema.PROCESSLIST WHERE DB = database() AND COMMAND LIKE 'Binlog Dump%'";
    let dump = eventually("one dump", async || {
        Some(app.db.rows(&format!("SELECT ID FROM {dumps}")).await).filter(|ids| ids.len() == 1)
    });
    let dump = dump.await.concat();

    let position = app.db.binlog_position().await;
    let (file, offset) = position.split_once(':').unwrap();
    let options = OptsBuilder::from_opts(Opts::from_url(&app.db.url).unwrap()).prefer_socket(false);
    let request = BinlogStreamRequest::new(id).with_filename(file.as_bytes()).with_pos(offset.parse().unwrap());
    let _rival = Conn::new(options).await.unwrap().get_binlog_stream(request).await.unwrap();
    app.db.await_count(&format!("{dumps} AND ID = {dump}"), 0).await;
    assert_eq!(after(&app, "INSERT INTO items VALUES (2, 2)", 1).await, ["insert 2 {id:2,n:2}"]);
}

#[tokio::test]
async fn a_table_that_the_binlog_cannot_give_is_refused() {
    let mut tables = vec![("(id integer PRIMARY KEY) ENGINE = MyISAM", "ENGINE = InnoDB"), ("(id integer)", "key")];
    let project = Project::binlogged("", LOG_ALL.replace('*', "odd").as_str()).await;
    if project.db.is_mariadb().await {
        tables.push(("(id integer PRIMARY KEY) WITH SYSTEM VERSIONING", "system-versioned"));
        tables.push(("(id integer PRIMARY KEY, body blob COMPRESSED)", "is compressed"));
    }
    for (definition, words) in tables {
        project.db.run(&format!("DROP TABLE IF EXISTS odd; CREATE TABLE odd {definition}")).await;
        assert_contains(&project.fail(&["migrate"]), &["odd", words]);
    }
}
