//! `afterword demo`: serves a sample shop in SQLite as an ordinary deployment, with a local webhook receiver.

mod receiver;
mod tour;

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};

use super::{random_secret, say};
use crate::api::auth::{self, Identity};
use crate::cli::loading;
use crate::db;
use crate::deployment::Deployment;
use crate::model::system_tables::MissingTables;
use crate::server::{Server, Signals};
use tour::Tour;

const CONFIG: &str = "afterword.toml";
const RULES: &str = "afterword.rules";
const DATABASE: &str = "shop.db";
const DEFAULT_PORT: u16 = 8080;

pub async fn run(listen: Option<SocketAddr>, directory: Option<PathBuf>, once: bool) -> anyhow::Result<()> {
    let signals = Signals::listen()?;
    let stop = &signals.stop;
    let temporary = tempfile::Builder::new().prefix("afterword-demo-").tempdir()?;
    let directory = directory.unwrap_or_else(|| temporary.path().to_owned());
    let webhook_secret = random_secret()?;
    let (receiver, events) = receiver::start(&webhook_secret).await?;
    let listen = listen.unwrap_or_else(|| {
        let use_default = !once && TcpListener::bind((Ipv4Addr::LOCALHOST, DEFAULT_PORT)).is_ok();
        (Ipv4Addr::LOCALHOST, if use_default { DEFAULT_PORT } else { 0 }).into()
    });
    let config = format!(
        include_str!("shop.toml"),
        listen = listen,
        receiver = receiver,
        jwt_secret = random_secret()?,
        webhook_secret = webhook_secret
    );
    let deployment = set_up_shop(&directory, &config)
        .await
        .with_context(|| format!("cannot set up the shop in {}", directory.display()))?;

    let identity = Identity { subject: "demo", tenant: None, roles: &["finance", "operator"].map(str::to_owned) };
    let auth = deployment.config.auth.as_ref().context("the demo has no [auth]")?;
    let token = auth::issue(auth, &deployment.rules, &identity, Duration::from_hours(24))?;
    let server = Server::bind(deployment).await?;
    let mut address = server.address()?;
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let mut tour = Tour::new(format!("http://{address}/graphql").parse()?, token, events)?;
    say(format!("The shop is in {}.\nIts events go to a receiver that checks each signature.", directory.display()))?;

    let touring = async {
        let outcome = stop.run_until_cancelled(run_tour(&mut tour, once)).await;
        stop.cancel();
        outcome.unwrap_or(Ok(()))
    };
    tokio::try_join!(Box::pin(server.run(&signals)), touring).map(drop)
}

/// Creates and migrates the shop. Reuses the directory of an earlier demo, but never overwrites any other files.
async fn set_up_shop(directory: &Path, config: &str) -> anyhow::Result<Deployment> {
    fs::create_dir_all(directory)?;
    let path = directory.join(CONFIG);
    let is_earlier_demo = fs::read_to_string(&path).is_ok_and(|text| text.lines().next() == config.lines().next());
    for name in [CONFIG, RULES, DATABASE] {
        ensure!(is_earlier_demo || !directory.join(name).exists(), "its {name} is not the demo's");
    }
    fs::write(&path, config)?;
    fs::write(directory.join(RULES), include_str!("shop.rules"))?;
    db::create_sqlite(&directory.join(DATABASE), include_str!("shop.sql"))?;
    let unmigrated = loading::load(&path, MissingTables::Allow).await?;
    unmigrated.store.migrate(&unmigrated.system_tables).await?;
    loading::load_to_serve(&path).await
}

async fn run_tour(tour: &mut Tour, once: bool) -> anyhow::Result<()> {
    tour.run().await?;
    if once {
        return Ok(());
    }
    tour.seed_console().await?;
    let Tour { url, token, .. } = &*tour;
    let console = tour.url.join("console")?;
    say(format!(
        "\nYour turn. Events appear here as they arrive; Ctrl-C stops.\n\n\
         The console:\n   {console}#token={token}\n\n\
         The query editor:\n   {url}#token={token}\n\n\
         In another terminal:\n   curl {url} -H 'Content-Type: application/json' \\\n     \
         -H 'Authorization: Bearer {token}' \\\n     \
         -d '{{\"query\": \"mutation {{ customers(insert: {{name: \\\"You\\\"}}) }}\"}}'\n\n\
         On your own database:\n   afterword init --database postgres://user@host/database\n"
    ))?;
    while let Some(event) = tour.events.recv().await {
        tour::print_event(&event)?;
    }
    Ok(())
}
