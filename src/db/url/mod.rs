//! Parses a database's URL, in the forms that common frameworks and hosts write. Each driver then takes the options that
//! it knows. No error quotes a value, or anything else that may be a part of the password.

mod options;
#[cfg(feature = "sqlserver")]
mod properties;
mod sqlite;

use std::path::{Path, PathBuf};

use ::url::Url;
use anyhow::{Context, bail, ensure};
use percent_encoding::percent_decode_str;

pub use options::{Options, Setting};

const UNKNOWN_SCHEME: &str = "it begins with none of `postgres://`, `mysql://`, `sqlserver://` and `sqlite:`";
const MALFORMED: &str = "it has a bad host or port, or a password that needs percent-encoding";

/// The drivers that SQLAlchemy names after a `+`. Any other suffix might ask for encryption, as `pysqlcipher` does.
const PYTHON_DRIVERS: &str = "psycopg psycopg_async psycopg2 psycopg2cffi asyncpg pg8000 pymysql mysqldb cymysql \
    mysqlconnector mariadbconnector aiomysql asyncmy pyodbc aioodbc pymssql mssqlpython pysqlite aiosqlite";

pub enum DatabaseUrl {
    Sqlite(PathBuf),
    Postgres(ServerUrl),
    Mysql(ServerUrl),
    SqlServer(ServerUrl),
}

pub struct ServerUrl {
    pub style: Style,
    /// Includes `host`, `port`, `user`, `password` and `database`. The first two are lists, separated by commas.
    pub options: Options,
}

/// The convention that a URL follows, as far as its form shows. Some options mean different things in each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Plain,
    Jdbc,
    SqlAlchemy,
}

impl DatabaseUrl {
    /// Relative paths start from `directory`.
    pub fn parse(text: &str, directory: &Path) -> anyhow::Result<Self> {
        let (scheme, style, rest) = split_scheme(text.trim()).context(UNKNOWN_SCHEME)?;
        let server = |plus_is_space| {
            let rest = rest.strip_prefix("//").context(UNKNOWN_SCHEME)?;
            anyhow::Ok(ServerUrl { style, options: server_options(rest, plus_is_space, directory)? })
        };
        // libpq takes a `+` in the query literally. Java and Python write a space that way.
        let plus_is_space = style != Style::Plain;
        Ok(match scheme.trim_start_matches("pdo-") {
            "postgres" | "postgresql" | "pgsql" | "psql" | "postgis" | "timescale" | "timescalegis" => {
                Self::Postgres(server(plus_is_space)?)
            }
            "mysql" | "mariadb" | "mysql2" | "mysqli" | "mysqlgis" | "mysql-connector" | "trilogy" => {
                Self::Mysql(server(plus_is_space)?)
            }
            #[cfg(feature = "sqlserver")]
            "sqlserver" if properties::is_used_in(rest) => {
                Self::SqlServer(ServerUrl { style: Style::Jdbc, options: properties::parse(rest, directory)? })
            }
            "sqlserver" | "mssql" | "mssqlms" | "sqlsrv" => Self::SqlServer(server(true)?),
            "sqlite" | "sqlite3" | "spatialite" | "file" => Self::Sqlite(sqlite::path(rest, style, directory)?),
            _ => bail!(UNKNOWN_SCHEME),
        })
    }

    /// Returns whether the two differ at most in the user and the password.
    pub fn has_same_target(self, other: Self) -> bool {
        let target = |mut url: ServerUrl, is_user_a_database: bool| {
            let user = url.options.text("user username uid");
            url.options.ignore("password pwd");
            let database = url.options.text("dbname database").or(user.filter(|_| is_user_a_database));
            (url.style, database, url.options.into_pairs())
        };
        match (self, other) {
            (Self::Sqlite(one), Self::Sqlite(other)) => one == other,
            // PostgreSQL's default database is the one with the user's name.
            (Self::Postgres(one), Self::Postgres(other)) => target(one, true) == target(other, true),
            (Self::Mysql(one), Self::Mysql(other)) | (Self::SqlServer(one), Self::SqlServer(other)) => {
                target(one, false) == target(other, false)
            }
            _ => false,
        }
    }
}

/// Returns the scheme in lower case, without `jdbc:` or a driver's name, and the text after its colon.
fn split_scheme(text: &str) -> Option<(String, Style, &str)> {
    let (scheme, rest) = text.split_once(':')?;
    let scheme = scheme.to_ascii_lowercase();
    if scheme == "jdbc" {
        let (scheme, rest) = rest.split_once(':')?;
        return Some((scheme.to_ascii_lowercase(), Style::Jdbc, rest));
    }
    let Some((scheme, driver)) = scheme.split_once('+') else { return Some((scheme, Style::Plain, rest)) };
    PYTHON_DRIVERS.split(' ').any(|known| known == driver).then(|| (scheme.to_owned(), Style::SqlAlchemy, rest))
}

/// Parses what follows the `://`. The login and the hosts are cut out first, because the URL standard allows neither
/// several hosts, nor a login without a host, nor the `#` and `/` that database clients accept in a password.
fn server_options(text: &str, plus_is_space: bool, directory: &Path) -> anyhow::Result<Options> {
    let (location, query) = text.split_once('?').unwrap_or((text, ""));
    let (login, location) = location.rsplit_once('@').unwrap_or(("", location));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    ensure!(
        !user.contains('/') && !password.split_once('@').is_some_and(|(_, after)| after.contains('/')),
        "an `@` or a `/` in its login or its database's name needs percent-encoding"
    );
    let (hosts, database) = location.split_once('/').unwrap_or((location, ""));
    let hosts: Option<Vec<_>> = hosts.split(',').map(host_and_port).collect();
    let (hosts, ports): (Vec<_>, Vec<_>) = hosts.context(MALFORMED)?.into_iter().unzip();

    let mut options = Options::from_query(query, plus_is_space, directory);
    // SQLAlchemy repeats `host` for each one.
    options.join_repeated("host");
    options.set_default("host", hosts.join(","));
    options.set_default("port", ports.join(","));
    for (name, value) in [("user", user), ("password", password), ("database", database)] {
        options.set_default(name, decoded(value).context("a `%` in it needs percent-encoding, as `%25`")?);
    }
    Ok(options)
}

/// Splits `host:port`. Either part may be empty.
pub fn host_and_port(text: &str) -> Option<(String, String)> {
    if let Some(port) = text.strip_prefix(':') {
        return port.parse::<u16>().ok().map(|port| (String::new(), port.to_string()));
    }
    // A backslash comes before the name of a SQL Server instance.
    let url = Url::parse(&format!("database://{}", text.replace('\\', "%5C"))).ok()?;
    let host = url.host_str().unwrap_or_default();
    if host.contains(';') || url.fragment().is_some() {
        return None;
    }
    Some((decoded(host.trim_matches(['[', ']']))?, url.port().map(|port| port.to_string()).unwrap_or_default()))
}

fn decoded(text: &str) -> Option<String> {
    percent_decode_str(text).decode_utf8().ok().map(Into::into)
}
