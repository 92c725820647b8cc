//! `capture: log` and `relay: log`, on MySQL and MariaDB.

mod cascades;
mod events;
mod positions;
mod schemas;
mod setup;
mod values;

use crate::log::{ITEMS, LOG_ALL};
use crate::support::{App, Cluster, Project};

/// Serves `items` and `others`, and waits until their empty snapshots are complete.
async fn items(more: &str) -> App {
    let app =
        Project::binlogged(&format!("{ITEMS}; {more}"), &LOG_ALL.replace('*', "items, others")).await.serve().await;
    app.await_log_read().await;
    app
}

async fn items_on(server: &Cluster) -> Project {
    let project = Project::on(server, ITEMS, "").await;
    project.set_rules_without_outbox(LOG_ALL);
    project
}
