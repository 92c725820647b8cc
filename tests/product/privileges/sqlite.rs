//! SQLite has file permissions in place of roles.

use std::fs::{Permissions, set_permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use crate::support::Engine::Sqlite;
use crate::support::{COUNTERS, EMIT_ALL, Project, assert_contains};

/// Runs `check` without root's exemption from file permissions. Returns its error, if it fails.
fn check(project: &Project) -> Option<String> {
    let binary = env!("CARGO_BIN_EXE_afterword");
    let is_root = project.directory.path().metadata().unwrap().uid() == 0;
    let mut command = Command::new(if is_root { "setpriv" } else { binary });
    if is_root {
        command.args(["--bounding-set", "-dac_override", binary]);
    }
    let output = command.args(["check", "--config"]).arg(project.path("afterword.toml")).output().unwrap();
    (!output.status.success()).then(|| String::from_utf8(output.stderr).unwrap())
}

#[tokio::test]
async fn there_are_no_roles_and_check_names_what_it_cannot_write() {
    let project = Project::new(Sqlite, COUNTERS, EMIT_ALL).await;
    assert_contains(&project.fail(&["migrate", "--print", "--grant-to", "app"]), &["SQLite has no roles"]);
    let project = project.migrated();
    // This opens the file's log of writes, and keeps it open.
    project.db.run("INSERT INTO counters (n) VALUES (1)").await;
    let directory = project.directory.path().canonicalize().unwrap();
    for path in [directory.join("test.db"), directory.join("test.db-wal"), directory] {
        let mode = path.metadata().unwrap().mode();
        set_permissions(&path, Permissions::from_mode(mode & !0o222)).unwrap();
        let error = check(&project);
        set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        assert_contains(&error.unwrap(), &[&format!("cannot write to {}\n", path.display())]);
    }
    assert_eq!(check(&project), None);
}
