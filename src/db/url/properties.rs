//! Parses the SQL Server URLs of JDBC and Prisma, whose options follow semicolons: `//host:1433;database=shop`.

use std::path::Path;

use anyhow::Context;
use connection_string::JdbcString;

use super::{Options, host_and_port};

/// Returns whether a semicolon directly follows the host. Anywhere else it is a part of a password or a value.
pub fn is_used_in(text: &str) -> bool {
    let server = text.strip_prefix("//").and_then(|it| it.split_once(';')).map(|(server, _)| server);
    server.is_some_and(|it| !it.contains(['@', '/', '?']) && host_and_port(it).is_some())
}

pub fn parse(text: &str, directory: &Path) -> anyhow::Result<Options> {
    // The parser's own message may quote a part of the password.
    let parsed: JdbcString = format!("jdbc:sqlserver:{text}").parse().ok().context(
        "after its `;` it has an empty value, a character outside ASCII, or a value with one of `:=\\/;[]` that \
         needs braces around it",
    )?;
    // The parser keeps neither the order nor the case of the names, and error messages need both.
    let lowered = text.to_ascii_lowercase();
    let mut pairs = Vec::new();
    for (key, value) in parsed.properties() {
        let start = lowered.rfind(&format!(";{key}="));
        let name = start.map_or(&**key, |start| &text[start + 1..][..key.len()]);
        pairs.push((start, name.to_owned(), value.clone()));
    }
    pairs.sort();
    let mut options = Options::from_pairs(pairs.into_iter().map(|(_, name, value)| (name, value)), directory);
    options.set_default("host", parsed.server_name().unwrap_or_default().trim_matches(['[', ']']).into());
    options.set_default("port", parsed.port().map(|port| port.to_string()).unwrap_or_default());
    options.set_default("instanceName", parsed.instance_name().unwrap_or_default().into());
    Ok(options)
}
