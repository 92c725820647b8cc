//! The preflight checks of the server, the user and the tables.

use super::items_on;
use crate::log::{LOG_ALL, after};
use crate::support::{Cluster, Project, assert_contains};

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
    for (option, words) in [
        ("--binlog-ignore-db=shop", "out of its binlog"),
        ("--skip-log-bin --skip-log-slave-updates", "keeps no binlog"),
    ] {
        server.server.crash();
        server.start_with(option).await;
        assert_contains(&app.fail(&["check"]), &[words]);
    }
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
