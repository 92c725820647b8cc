//! The options of a URL. A driver takes those that it applies or can ignore, and any that is left over is an error.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ::url::form_urlencoded;
use anyhow::{Context, bail, ensure};

use crate::error::excerpt;
use crate::problem::without_controls;

/// Options that tune a framework's own pool, caches or text conversion, on any database.
const FRAMEWORK_OPTIONS: &str = "\
    connection_limit pool_timeout socket_timeout statement_cache_size max_connection_lifetime \
    max_idle_connection_lifetime \
    pool timeout checkout_timeout idle_timeout reaping_frequency min_connections max_connections reconnect encoding \
    collation prepared_statements statement_limit advisory_locks \
    conn_max_age conn_health_checks atomic_requests autocommit disable_server_side_cursors \
    server_version charset pool_size";

/// One option, from the URL or from a default such as an environment variable.
pub struct Setting {
    /// The name in the form in which names are compared.
    key: String,
    /// The name as it was written.
    pub name: String,
    pub value: String,
    /// The option's number in the URL, if its name may be the rest of a password and so must not be shown.
    secret_position: Option<usize>,
    /// Where a relative path starts.
    directory: PathBuf,
}

impl Setting {
    pub fn new(key: &str, name: &str, value: String, directory: &Path) -> Self {
        Self { key: comparable(key), name: name.into(), value, secret_position: None, directory: directory.into() }
    }

    pub fn path(&self) -> PathBuf {
        self.directory.join(&self.value)
    }

    /// Returns the meaning of the value. Each choice lists its spellings, of which an error shows the first.
    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> anyhow::Result<T> {
        let value = comparable(&self.value);
        let found = choices.iter().find(|(spellings, _)| is_among(&value, spellings));
        found.map(|(_, meaning)| *meaning).with_context(|| {
            let first = |(spellings, _): &(&str, T)| format!("`{}`", spellings.split(' ').next().unwrap_or_default());
            format!("`{}` is none of {}", self.name, Vec::from_iter(choices.iter().map(first)).join(", "))
        })
    }

    pub fn flag(&self) -> anyhow::Result<bool> {
        self.choice(&[("true yes on 1", true), ("false no off 0", false)])
    }

    /// Returns `None` for a number below 1, which asks for the default.
    pub fn count(&self) -> anyhow::Result<Option<u32>> {
        let number =
            self.value.parse::<i32>().ok().with_context(|| format!("`{}` is not a whole number", self.name))?;
        Ok(u32::try_from(number).ok().filter(|number| *number > 0))
    }
}

/// Names are compared without their case and word separators, so `sslMode`, `ssl-mode` and `sslmode` are one option.
fn comparable(name: &str) -> String {
    name.to_lowercase().replace(['-', '_', ' '], "")
}

fn is_among(key: &str, names: &str) -> bool {
    names.split(' ').any(|name| comparable(name) == key)
}

/// Each method's `names` are separated by spaces.
pub struct Options {
    /// Of two settings of one option, the later wins.
    settings: Vec<Setting>,
    directory: PathBuf,
}

impl Options {
    pub(super) fn from_query(query: &str, plus_is_space: bool, directory: &Path) -> Self {
        let query = if plus_is_space { query } else { &query.replace('+', "%2B") };
        Self::from_pairs(form_urlencoded::parse(query.as_bytes()).into_owned(), directory)
    }

    pub(super) fn from_pairs(pairs: impl Iterator<Item = (String, String)>, directory: &Path) -> Self {
        let mut settings = Vec::from_iter(pairs.map(|(name, value)| Setting::new(&name, &name, value, directory)));
        // A password that lacks percent-encoding continues in the options: up to an `@`, or after `password=`.
        let ends_login = |it: &Setting| {
            it.name.contains('@') || it.value.contains('@') && !is_among(&it.key, "user username password")
        };
        let login_end = settings.iter().rposition(ends_login);
        let mut follows_password = false;
        for (index, setting) in settings.iter_mut().enumerate() {
            setting.secret_position = (follows_password || Some(index) <= login_end).then_some(index + 1);
            follows_password = setting.key.ends_with("password") || setting.key == "pwd";
            // JDBC takes a bare `ssl` for `ssl=true`.
            if setting.key == "ssl" && setting.value.is_empty() {
                setting.value = "true".into();
            }
        }
        Self { settings, directory: directory.into() }
    }

    pub(super) fn join_repeated(&mut self, name: &str) {
        let values = Vec::from_iter(self.settings.extract_if(.., |it| it.key == name).map(|it| it.value));
        self.settings.push(Setting::new(name, name, values.join(","), &self.directory));
    }

    pub(super) fn set_default(&mut self, name: &str, value: String) {
        self.add_default(Setting::new(name, name, value, &self.directory));
    }

    /// Adds a setting that yields to all of those that are there already.
    pub fn add_default(&mut self, setting: Setting) {
        self.settings.insert(0, setting);
    }

    /// Removes the option that has these names, and returns its winning setting. An empty value counts as none.
    pub fn take(&mut self, names: &str) -> Option<Setting> {
        self.settings.extract_if(.., |it| is_among(&it.key, names)).filter(|it| !it.value.is_empty()).last()
    }

    pub fn text(&mut self, names: &str) -> Option<String> {
        self.take(names).map(|it| it.value)
    }

    pub fn path(&mut self, names: &str) -> Option<PathBuf> {
        self.take(names).map(|it| it.path())
    }

    pub fn choice<T: Copy>(&mut self, names: &str, choices: &[(&str, T)]) -> anyhow::Result<Option<T>> {
        self.take(names).map(|it| it.choice(choices)).transpose()
    }

    pub fn flag(&mut self, names: &str) -> anyhow::Result<Option<bool>> {
        self.take(names).map(|it| it.flag()).transpose()
    }

    pub fn count(&mut self, names: &str) -> anyhow::Result<Option<u32>> {
        self.take(names).map_or(Ok(None), |it| it.count())
    }

    pub fn seconds(&mut self, names: &str) -> anyhow::Result<Option<Duration>> {
        Ok(self.count(names)?.map(|seconds| Duration::from_secs(seconds.into())))
    }

    /// Takes `host` and `port`, for a database that can have only one of each.
    pub fn single_host(&mut self) -> anyhow::Result<(Option<String>, Option<u16>)> {
        let host = self.text("host server_name");
        ensure!(!host.as_ref().is_some_and(|it| it.contains(',')), "it has several hosts, or a comma before its port");
        let port = self.text("port port_number").map(|it| it.parse()).transpose().ok().context("it has a bad port")?;
        Ok((host, port))
    }

    /// Returns the name and the value of each option that is left, in order.
    pub(super) fn into_pairs(self) -> Vec<(String, String)> {
        self.settings.into_iter().filter(|it| !it.value.is_empty()).map(|it| (it.key, it.value)).collect()
    }

    pub fn ignore(&mut self, names: &str) {
        self.take(names);
    }

    /// Refuses each of these options, unless its value is among the `harmless` ones.
    pub fn refuse_unless(&mut self, names: &str, harmless: &str, why: &str) -> anyhow::Result<()> {
        for name in names.split(' ') {
            if let Some(setting) = self.take(name).filter(|it| !is_among(&comparable(&it.value), harmless)) {
                bail!("`{}` {why}", setting.name);
            }
        }
        Ok(())
    }

    pub fn refuse(&mut self, names: &str, why: &str) -> anyhow::Result<()> {
        self.take(names).map_or(Ok(()), |setting| bail!("`{}` {why}", setting.name))
    }

    /// Fails if an option is left that could matter.
    pub fn finish(mut self) -> anyhow::Result<()> {
        self.ignore(FRAMEWORK_OPTIONS);
        self.refuse_unless("read_only", "false 0", "is not supported: connect as a user who may only read")?;
        if let Some(position) = self.settings.iter().find_map(|it| it.secret_position) {
            bail!("its option number {position} is unknown, or is the rest of a password that needs escaping");
        }
        let names =
            Vec::from_iter(self.settings.iter().map(|it| format!("`{}`", without_controls(&excerpt(&it.name)))));
        ensure!(names.is_empty(), "Afterword has no option {}", names.join(" or "));
        Ok(())
    }
}
