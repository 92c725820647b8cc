//! Parses and validates the configuration file, `afterword.toml`.

mod auth;
mod filter;
mod log;
mod section;
mod sinks;

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use reqwest::Url;
use secrecy::{ExposeSecret, SecretString};

use crate::problem::{Problems, Spanned};
use crate::rules::MAX_ROWS;
use crate::value::cipher::{Key, Keyring};

pub use auth::{AuthConfig, AuthKeys};
pub use filter::{CelFilter, Literal, Operand};
pub use log::{DEFAULT_SLOT, LogConfig};
pub use section::{DURATION_FORM, Section, parse_duration};
pub use sinks::{OnDead, OnOutage, Retries, RetryLimit, SinkConfig, SinkFilter, SinkKind};

pub struct Config {
    /// The configuration file's directory, against which relative paths are resolved.
    pub directory: PathBuf,
    pub rules: Spanned<PathBuf>,
    pub name: Option<String>,
    /// `None` only after a reported error. The same is true of `auth` if the API or the console is enabled.
    pub database: Option<DatabaseConfig>,
    pub auth: Option<AuthConfig>,
    pub server: ServerConfig,
    pub dispatch: DispatchConfig,
    pub log: LogConfig,
    pub limits: Limits,
    pub keyrings: Vec<Arc<Keyring>>,
    pub sinks: Vec<SinkConfig>,
    /// A hash of everything but the sinks. Loading the rules adds their text to it.
    pub digest: i64,
}

pub struct DatabaseConfig {
    pub url: Spanned<SecretString>,
    /// The maximum number of connections for API requests.
    pub pool: usize,
}

impl DatabaseConfig {
    /// Returns the maximum number of connections for delivery and other background work.
    pub fn delivery_pool(&self) -> usize {
        (self.pool / 2).max(2)
    }
}

#[derive(Clone, PartialEq)]
pub struct ServerConfig {
    pub listen: SocketAddr,
    /// Where the metrics and the probes are served instead of at `listen`.
    pub metrics_listen: Option<SocketAddr>,
    pub graphql: bool,
    pub console: bool,
    pub cors_origins: Vec<String>,
    pub max_connections: usize,
    /// How long a client may stall while it sends a request or reads a response.
    pub client_timeout: Duration,
    /// How long a connection stays open between requests.
    pub idle_timeout: Duration,
}

#[derive(Clone, PartialEq)]
pub struct DispatchConfig {
    pub poll: Duration,
    pub lease: Duration,
    /// How long events wait for a sink that no instance serves.
    pub retire_after: Duration,
    /// How long a capture or a sink may make no progress before it counts as stalled.
    pub stall_after: Duration,
    /// How old a sink's oldest unsent event may be before the sink counts as behind.
    pub behind_after: Duration,
    /// `None` keeps events forever.
    pub retention: Option<Duration>,
    pub type_prefix: String,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub body: usize,
    pub depth: usize,
    pub fields: usize,
    pub page_rows: usize,
    pub response_rows: usize,
    pub response_size: usize,
    pub cascade_rows: usize,
    pub request_time: Duration,
}

const SHORTEST_LEASE: Duration = Duration::from_millis(200);
const LONGEST_RETENTION: Duration = Duration::from_hours(36_500 * 24);
pub const DEFAULT_POOL: usize = 16;

impl Config {
    pub fn sends_actor(&self) -> bool {
        self.sinks.iter().any(|sink| sink.format.additions().actor)
    }

    /// Continues with the default value after an error, so that all errors are reported at once. Also returns, for each
    /// sink, what its `SinkKind` parsed from the keys specific to that kind.
    pub fn parse<T>(path: &Path, text: &str, kinds: &[SinkKind<T>], problems: &mut Problems) -> Option<(Self, Vec<T>)> {
        let file = problems.add_file(path, text);
        let directory = path.parent().unwrap_or(Path::new("")).to_owned();
        section::read_file(file, text, &directory, problems, |top| {
            let digest = top.digest("sinks");
            let mut targets = Vec::new();
            let rules = top.string("rules").unwrap_or(Spanned { value: "afterword.rules".into(), span: top.span });
            let has_auth = top.has("auth");
            let server = top.section("server", |section| server(section, has_auth));
            let (dispatch, retries) = top.section("dispatch", dispatch);
            let config = Self {
                digest,
                rules: Spanned { value: directory.join(rules.value), span: rules.span },
                name: top.parsed("name", "up to 64 letters, digits, hyphens and underscores, in quotes", name),
                database: top.section("database", database),
                auth: top.section("auth", |section| auth::read(section, &server, has_auth)),
                log: top.section("log", log::read),
                limits: top.section("limits", limits),
                keyrings: top.section("encryption", |section| section.section("keys", keyrings)),
                sinks: top
                    .section("sinks", |section| sinks::read_all(section, kinds, retries, &directory, &mut targets)),
                server,
                dispatch,
                directory: directory.clone(),
            };
            (config, targets)
        })
    }

    /// Returns the name of the first changed setting that cannot be reloaded without a restart. It does not compare the
    /// URLs' texts, whose credentials may change.
    pub fn change_needing_restart(&self, other: &Self) -> Option<&'static str> {
        let [our_pool, their_pool] = [self, other].map(|it| it.database.as_ref().map(|it| it.pool));
        let [our_log, their_log] =
            [&self.log, &other.log].map(|it| (&it.slot, &it.publication, it.url.is_some(), it.state_url.is_some()));
        let parts = [
            ("`name`", self.name != other.name),
            ("`pool` in [database]", our_pool != their_pool),
            ("[server]", self.server != other.server),
            ("the slot, the publication or a URL in [log]", our_log != their_log),
        ];
        parts.into_iter().find_map(|(part, differs)| differs.then_some(part))
    }
}

/// Validates the deployment's name, which is used unescaped in URIs and headers.
fn name(text: &str) -> Option<String> {
    let is_plain = text.chars().all(|character| character.is_ascii_alphanumeric() || "-_".contains(character));
    (is_plain && text.len() <= 64).then(|| text.to_owned())
}

fn database(section: &mut Section) -> Option<DatabaseConfig> {
    section.require("url", "\"sqlite:app.db\"");
    let pool = section.count("pool", 1..=1024).unwrap_or(DEFAULT_POOL);
    section.secret("url").map(|url| DatabaseConfig { url, pool })
}

fn server(section: &mut Section, has_auth: bool) -> ServerConfig {
    let address = |text: &str| text.to_socket_addrs().ok()?.next();
    let listen = section.parsed("listen", "an address and a port, such as \"127.0.0.1:8080\"", address);
    let metrics_listen = section.parsed("metrics-listen", "an address and a port, such as \"127.0.0.1:9090\"", address);
    let origins = section.strings("cors-origins");
    let graphql = section.boolean("graphql").unwrap_or(true);
    ServerConfig {
        listen: listen.unwrap_or(([127, 0, 0, 1], 8080).into()),
        metrics_listen,
        graphql,
        // Off by default in a process that only delivers, so that it needs no [auth].
        console: section.boolean("console").unwrap_or(graphql || has_auth),
        max_connections: section.count("max-connections", 4..=1_000_000).unwrap_or(4096),
        client_timeout: section.duration("client-timeout").unwrap_or(Duration::from_secs(10)),
        // Longer than the 60 seconds of common load balancers, which would otherwise send on a closing connection.
        idle_timeout: section.duration("idle-timeout").unwrap_or(Duration::from_secs(75)),
        cors_origins: origins.into_iter().filter_map(|text| origin(text, section.problems)).collect(),
    }
}

/// Normalizes a CORS origin to the form that browsers send.
fn origin(text: Spanned<String>, problems: &mut Problems) -> Option<String> {
    if text.value == "*" {
        return Some(text.value);
    }
    let url = http_url(&text.value).filter(|url| url.path() == "/");
    if url.is_none() {
        let hint = "write a scheme and a host with no path, such as \"https://app.example\", or \"*\"";
        problems.error(text.span, format!("`{}` is not an origin", text.value), hint);
    }
    url.map(|url| url.origin().ascii_serialization())
}

pub fn http_url(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
}

fn dispatch(section: &mut Section) -> (DispatchConfig, Retries) {
    let lease =
        |text: &str| parse_duration(text).filter(|lease| (SHORTEST_LEASE..=Duration::from_hours(1)).contains(lease));
    let retention = |text: &str| match &*text.to_lowercase() {
        "forever" => Some(None),
        duration => humantime::parse_duration(duration).ok().filter(|it| *it <= LONGEST_RETENTION).map(Some),
    };
    let config = DispatchConfig {
        lease: section
            .parsed("lease", "a duration from 200ms to 1h, in quotes", lease)
            .unwrap_or(Duration::from_secs(10)),
        retention: section
            .parsed("retention", "\"forever\", or a duration of up to 36500d, such as \"7d\"", retention)
            .unwrap_or(Some(Duration::from_hours(7 * 24))),
        retire_after: section.duration("retire-after").unwrap_or(Duration::from_hours(24)),
        stall_after: section.duration("stall-after").unwrap_or(Duration::from_secs(30)),
        behind_after: section.duration("behind-after").unwrap_or(Duration::from_mins(1)),
        poll: section.duration("poll").unwrap_or(Duration::from_millis(100)),
        type_prefix: section.string("type-prefix").map_or("afterword".into(), |prefix| prefix.value),
    };
    (config, Retries::DEFAULT.overridden_by(section))
}

fn keyrings(section: &mut Section) -> Vec<Arc<Keyring>> {
    let mut keyrings = Vec::new();
    for name in section.keys() {
        let texts = section.one_or_more_secrets(name.value);
        let key = |text: &Spanned<SecretString>| {
            let key = Key::from_base64(text.value.expose_secret());
            if key.is_none() {
                let hint = "make one with `openssl rand -base64 32`";
                section.problems.error(text.span, "this key is not 32 bytes in base64", hint);
            }
            key
        };
        keyrings.extend(Keyring::new(name.value, texts.iter().filter_map(key).collect()).map(Arc::new));
    }
    keyrings
}

fn limits(section: &mut Section) -> Limits {
    Limits {
        body: section.size("body").unwrap_or(16 << 20),
        depth: section.count("depth", 1..=100).unwrap_or(32),
        fields: section.count("fields", 1..=10_000).unwrap_or(10_000),
        page_rows: section.count("page-rows", 1..=MAX_ROWS).unwrap_or(10_000),
        response_rows: section.count("response-rows", 1..=MAX_ROWS).unwrap_or(100_000),
        response_size: section.size("response-size").unwrap_or(256 << 20),
        cascade_rows: section.count("cascade-rows", 1..=MAX_ROWS).unwrap_or(100_000),
        request_time: section.duration("request-time").unwrap_or(Duration::from_secs(30)),
    }
}
