//! `afterword init`: writes a starter configuration, and rules for the tables that the database contains.

mod rules;

use std::fs::OpenOptions;
use std::io::Write as _;
use std::path::Path;

use anyhow::{Context, ensure};
use clap::ValueEnum;

use super::{random_secret, say};
use crate::config::DEFAULT_POOL;
use crate::db::url::DatabaseUrl;
use crate::{db, store};

const CONFIG: &str = "afterword.toml";
const RULES: &str = "afterword.rules";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Capture {
    /// Writes through Afterword's GraphQL API
    Api,
    /// Writes by any program, from the log of PostgreSQL, MySQL or MariaDB
    Log,
    /// Rows that your application adds to its own outbox table
    Relay,
}

pub async fn run(url: &str, capture: Capture) -> anyhow::Result<()> {
    for name in [CONFIG, RULES] {
        ensure!(Path::new(name).symlink_metadata().is_err(), "{name} is there already, and `init` never overwrites");
    }
    let parsed = DatabaseUrl::parse(url, Path::new(""));
    ensure!(
        capture != Capture::Log || !matches!(parsed, Ok(DatabaseUrl::Sqlite(_) | DatabaseUrl::SqlServer(_))),
        "`--capture log` needs a `--database` on PostgreSQL, MySQL or MariaDB: on others, use `api` or `relay`"
    );
    if let Ok(DatabaseUrl::Sqlite(path)) = parsed
        && !path.exists()
    {
        db::create_sqlite(&path, "").with_context(|| format!("cannot create {}", path.display()))?;
        say(format!("created the empty database {}", path.display()))?;
    }
    let store = store::open(url, DEFAULT_POOL, Path::new("")).context("the database's URL is wrong")?;
    let catalog = store.database().catalog(&[]).await.context("cannot read the database")?;
    let config = format!(
        include_str!("afterword.toml"),
        url = toml::Value::from(url),
        graphql = capture == Capture::Api,
        jwt_secret = random_secret()?,
        webhook_secret = random_secret()?
    );
    create(CONFIG, &config, 0o600)?;
    create(RULES, &rules::starter(&catalog, capture), 0o644)?;
    let tables = match capture {
        Capture::Api => "the tables to serve",
        Capture::Log => "the tables to capture",
        Capture::Relay => "your outbox table",
    };
    say(format!(
        "wrote {CONFIG} (it holds secrets) and {RULES}\n\nNext:\n  \
         1. In {RULES}, uncomment {tables}.\n  \
         2. In {CONFIG}, uncomment a sink and give it your URL.\n  \
         3. afterword migrate\n  \
         4. afterword serve"
    ))
}

fn create(name: &str, text: &str, mode: u32) -> anyhow::Result<()> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, mode);
    let written = options.write(true).create_new(true).open(name).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write {name}"))
}
