//! The privileges that `check` tests and `migrate --print --grant-to` grants.

mod backfills;
mod every_capture;
mod hidden_tables;
mod kinds_of_grant;
mod rotation;
mod sqlite;

use crate::support::{Engine, Project};

/// A login that one test owns. It has no privileges at first.
struct Login {
    name: String,
    /// The login as a GRANT names it.
    grantee: String,
    /// The login as a user would give it to `--grant-to`.
    typed: String,
}

impl Login {
    async fn create(project: &Project) -> Self {
        let name = format!("role_{:x}", fastrand::u64(..));
        if project.db.engine == Engine::Mysql {
            let grantee = format!("'{name}'@'127.0.0.1'");
            project.db.run(&format!("CREATE USER {grantee} IDENTIFIED BY 'p'")).await;
            return Self { typed: format!("{name}@127.0.0.1"), grantee, name };
        }
        let closed = format!(
            "REVOKE ALL ON SCHEMA public FROM PUBLIC; REVOKE ALL ON DATABASE {} FROM PUBLIC",
            project.db.name()
        );
        project.db.run(&format!("CREATE ROLE {name} LOGIN PASSWORD 'p'; {closed}")).await;
        Self { grantee: format!("\"{name}\""), typed: name.clone(), name }
    }

    /// Returns `url` with this login in place of its own.
    fn at(&self, url: &str) -> String {
        format!("{}://{}:p@{}", url.split_once("://").unwrap().0, self.name, url.split_once('@').unwrap().1)
    }

    fn connect(&self, project: &mut Project) {
        project.configure(&format!("database.url = '{}'", self.at(&project.db.url)));
    }
}

/// Runs what `migrate --print --grant-to` prints, as the database's owner would, and returns it.
async fn migrate_and_grant(project: &Project, role: &str) -> String {
    let script = project.succeed(&["migrate", "--print", "--grant-to", role]);
    // The script changes the settings of its session.
    project.db.second_connection().await.run(&script).await;
    script
}

/// Returns each privilege that the script grants, with its object.
fn granted(script: &str) -> Vec<(&str, &str)> {
    let grants =
        script.lines().filter_map(|line| line.strip_prefix("GRANT ")?.rsplit_once(" TO ")?.0.split_once(" ON "));
    grants.flat_map(|(privileges, object)| privileges.split(", ").map(move |privilege| (privilege, object))).collect()
}

/// Returns the privileges that the script grants on the table, joined by spaces.
fn granted_on(script: &str, table: &str) -> String {
    let is_table = |object: &str| object.rsplit('.').next().unwrap().trim_matches('"') == table;
    Vec::from_iter(granted(script).into_iter().filter(|(_, it)| is_table(it)).map(|(privilege, _)| privilege)).join(" ")
}
