//! `afterword init`: writes a starter configuration, and rules for the tables that the database contains.

use std::fmt::Write as _;
use std::fs::OpenOptions;
use std::io::Write as _;
use std::path::Path;

use anyhow::{Context, ensure};

use super::{random_secret, say};
use crate::config::DEFAULT_POOL;
use crate::db::url::DatabaseUrl;
use crate::model::catalog::{Catalog, Table};
use crate::model::system_tables::{OUTBOX, looks_like, looks_like_system_table};
use crate::problem::without_controls;
use crate::{db, store};

const CONFIG: &str = "afterword.toml";
const RULES: &str = "afterword.rules";

pub async fn run(url: &str) -> anyhow::Result<()> {
    for name in [CONFIG, RULES] {
        ensure!(Path::new(name).symlink_metadata().is_err(), "{name} is there already, and `init` never overwrites");
    }
    if let Ok(DatabaseUrl::Sqlite(path)) = DatabaseUrl::parse(url, Path::new(""))
        && !path.exists()
    {
        db::create_sqlite(&path, "").with_context(|| format!("cannot create {}", path.display()))?;
        say(format!("created the empty database {}", path.display()))?;
    }
    let store = store::open(url, DEFAULT_POOL, Path::new("")).context("the database's URL is wrong")?;
    let catalog = store.database().catalog(&[]).await.context("cannot read the database")?;
    let config = format!(
        include_str!("init.toml"),
        url = toml::Value::from(url),
        jwt_secret = random_secret()?,
        webhook_secret = random_secret()?
    );
    create(CONFIG, &config, 0o600)?;
    create(RULES, &starter_rules(&catalog), 0o644)?;
    say(format!(
        "wrote {CONFIG} (it holds secrets) and {RULES}\n\nNext:\n  \
         1. In {RULES}, uncomment the tables to serve.\n  \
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

fn starter_rules(catalog: &Catalog) -> String {
    let existing = catalog.tables.iter().find(|table| looks_like(catalog, table, &OUTBOX) && !table.is_inaccessible);
    let (outbox, origin) = match existing {
        Some(table) => (selector(table), "This table has the columns of one already."),
        None => (format!("{}.{}", quote_name(&catalog.default_schema), OUTBOX.name), "`afterword migrate` creates it."),
    };
    let mut text = format!(
        "/* What each table does. Of two rules that set a key, the later wins. */\n\n\
         /* Events wait in the outbox until they are delivered. {origin}\n   \
         Remove this rule if all events come from `capture: log` or `relay`. */\n\
         :root {{ outbox-table: {outbox} }}\n\n\
         /* Nothing is served until you name it. */\n\
         *.* {{ visibility: hidden }}\n\n\
         /* Remove the comment marks around each table to serve. Any caller with a valid token can\n   \
         read and write a visible table, within their tenant if it has a tenant filter. Once any\n   \
         table has one, each of the others needs one too, a NOT NULL foreign key to such a table,\n   \
         or `tenant-filter: none`. */\n\n"
    );
    for table in
        catalog.tables.iter().filter(|table| !looks_like_system_table(catalog, table) && !table.is_inaccessible)
    {
        let events = if table.key.is_empty() { "" } else { "; emit-events: insert, update, delete" };
        let has_tenant = table.column_names().any(|column| column.eq_ignore_ascii_case("tenant_id"));
        let tenant = if has_tenant { "; tenant-filter: tenant_id" } else { "" };
        _ = writeln!(text, "/* {} {{ visibility: visible{events}{tenant} }} */", selector(table).replace("*/", "* /"));
    }
    text
}

fn selector(table: &Table) -> String {
    format!("{}.{}", quote_name(&table.schema), quote_name(&table.name))
}

fn quote_name(name: &str) -> String {
    let is_plain = name.chars().all(|character| character.is_alphanumeric() || character == '_');
    if is_plain { name.to_owned() } else { format!("\"{}\"", without_controls(name).replace('"', "\"\"")) }
}
