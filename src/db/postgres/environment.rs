//! Supplies what a URL leaves out from where libpq looks for it: the service file, and then environment variables.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

use crate::db::url::{Options, Setting};

/// Each variable with its option. Those whose options Afterword would ignore are left out.
const VARIABLES: [(&str, &str); 28] = [
    ("PGHOST", "host"),
    ("PGHOSTADDR", "hostaddr"),
    ("PGPORT", "port"),
    ("PGDATABASE", "dbname"),
    ("PGUSER", "user"),
    ("PGPASSWORD", "password"),
    ("PGPASSFILE", "passfile"),
    ("PGOPTIONS", "options"),
    ("PGAPPNAME", "application_name"),
    ("PGCONNECT_TIMEOUT", "connect_timeout"),
    ("PGTARGETSESSIONATTRS", "target_session_attrs"),
    ("PGLOADBALANCEHOSTS", "load_balance_hosts"),
    ("PGCHANNELBINDING", "channel_binding"),
    ("PGREQUIREAUTH", "require_auth"),
    ("PGREQUIREPEER", "requirepeer"),
    ("PGREQUIRESSL", "requiressl"),
    ("PGGSSENCMODE", "gssencmode"),
    ("PGSSLMODE", "sslmode"),
    ("PGSSLNEGOTIATION", "sslnegotiation"),
    ("PGSSLROOTCERT", "sslrootcert"),
    ("PGSSLCERT", "sslcert"),
    ("PGSSLKEY", "sslkey"),
    ("PGSSLCERTMODE", "sslcertmode"),
    ("PGSSLCRL", "sslcrl"),
    ("PGSSLCRLDIR", "sslcrldir"),
    ("PGSSLSNI", "sslsni"),
    ("PGSSLMINPROTOCOLVERSION", "ssl_min_protocol_version"),
    ("PGSSLMAXPROTOCOLVERSION", "ssl_max_protocol_version"),
];

pub fn add_defaults(options: &mut Options) -> anyhow::Result<()> {
    let working_directory = Path::new("");
    if let Some(service) = options.text("service").or_else(|| variable("PGSERVICE")) {
        for (name, value) in read_service(&service)? {
            options.add_default(Setting::new(&name, &name, value, working_directory));
        }
    }
    for (name, option) in VARIABLES {
        if let Some(value) = variable(name) {
            options.add_default(Setting::new(option, name, value, working_directory));
        }
    }
    Ok(())
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Returns the path of a file under the home directory, if it exists.
pub fn home_file(name: &str) -> Option<PathBuf> {
    Some(env::home_dir()?.join(name)).filter(|path| path.is_file())
}

/// Returns the options under `[service]`, in the user's service file or else in the system's.
fn read_service(service: &str) -> anyhow::Result<Vec<(String, String)>> {
    let own = variable("PGSERVICEFILE").map(PathBuf::from).or_else(|| home_file(".pg_service.conf"));
    let shared = variable("PGSYSCONFDIR").map(|it| Path::new(&it).join("pg_service.conf")).filter(|it| it.is_file());
    for path in own.iter().chain(&shared) {
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        if !lines.any(|line| line.starts_with(&format!("[{service}]"))) {
            continue;
        }
        let lines = lines.take_while(|line| !line.starts_with('[')).filter(|it| !it.is_empty() && !it.starts_with('#'));
        let pairs = lines.map(|line| line.split_once('=').map(|(name, value)| (name.into(), value.into())));
        let pairs: Option<_> = pairs.collect();
        return pairs.with_context(|| format!("a line of its service in {} has no `=`", path.display()));
    }
    bail!("the service that `service` or `PGSERVICE` names is in no service file")
}
