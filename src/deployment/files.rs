//! Reads and validates the configuration file and the rules file, without a database.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;

use crate::config::{Config, SinkConfig};
use crate::event::stable_hash;
use crate::model::system_tables;
use crate::problem::Problems;
use crate::rules::Rules;
use crate::runtime::environment;
use crate::sink::search::SearchSink;
use crate::sink::{self, BuildContext, Builder, Target};

/// The parsed configuration and rules, which a schema change does not affect.
pub struct Files {
    pub(super) path: PathBuf,
    pub config: Arc<Config>,
    pub rules: Arc<Rules>,
    /// Keyed by sink name.
    pub sinks: HashMap<String, Target>,
    /// The files were reloaded on SIGHUP, so an operator has confirmed what they expose.
    pub is_reloaded: bool,
    /// A hash of the rules and of the tables and columns that sinks name, which together decide what is guarded.
    pub(super) digest: i64,
    /// The files' texts and the problems found in them alone. Each check against a new schema starts from a copy.
    pub file_problems: Problems,
}

impl Files {
    /// Returns whether `other` has this sink with the same settings.
    pub fn shares_sink_with(&self, other: &Self, sink: &SinkConfig) -> bool {
        let is_same = |it: &SinkConfig| it.name == sink.name && it.digest == sink.digest;
        other.config.sinks.iter().any(is_same) && !self.sinks[&sink.name].reads_files()
    }

    pub fn search_sink(&self, name: &str) -> Option<&Arc<SearchSink>> {
        self.sinks.get(name)?.as_search()
    }

    pub(super) fn read(path: &Path, problems: &mut Problems) -> anyhow::Result<Option<Self>> {
        let Some((mut config, rules, builders)) = parse_files(path, problems)? else { return Ok(None) };
        let type_prefix = &config.dispatch.type_prefix;
        let mut sinks = HashMap::new();
        for (sink, build) in config.sinks.iter_mut().zip(builders) {
            let built = build(BuildContext { sink, type_prefix, rules: &rules, problems });
            sink.sink_filter.reads_rows = matches!(built, Some(Target::Search(_)));
            sinks.extend(built.map(|built| (sink.name.clone(), built)));
        }
        if problems.error_count() == 0 {
            warn_of_undelivered_events(&config, &rules, problems);
        }
        let digest = digest(&config, &sinks, problems);
        let config = Arc::new(config);
        let rules = Arc::new(rules);
        Ok(Some(Self {
            path: path.to_owned(),
            config,
            rules,
            sinks,
            digest,
            is_reloaded: false,
            file_problems: problems.clone(),
        }))
    }
}

/// The rules must be the last file in `problems`. They are hashed without secrets, and with other variables expanded.
fn digest(config: &Config, sinks: &HashMap<String, Target>, problems: &Problems) -> i64 {
    let rules = problems.redacted_last_file();
    let rules = environment::expand(&rules, config.rules.span, &mut Problems::default()).unwrap_or(rules);
    let of_sinks = config.sinks.iter().flat_map(|sink| sink.sink_filter.names().flat_map(|name| [&*sink.name, name]));
    let search_sinks = config.sinks.iter().filter_map(|sink| sinks.get(&sink.name)?.as_search());
    let included = search_sinks.flat_map(|sink| &sink.includes).flat_map(|it| it.paths.iter().chain([&it.table]));
    stable_hash(of_sinks.chain(included.map(|name| &*name.value)).chain([&*rules]))
}

/// Parses the configuration and the rules, without building the sinks.
pub fn parse_files(path: &Path, problems: &mut Problems) -> anyhow::Result<Option<(Config, Rules, Vec<Builder>)>> {
    let hint = || if path.exists() { "" } else { " (`afterword init` writes one)" };
    let text = read(path).with_context(|| format!("cannot read {}{}", path.display(), hint()))?;
    let Some((mut config, builders)) = Config::parse(path, &text, sink::KINDS, problems) else { return Ok(None) };
    let rules = match read(&config.rules.value) {
        Ok(text) => {
            config.digest ^= stable_hash([&*text]);
            Rules::parse(&config.rules.value, &text, problems)
        }
        Err(error) => {
            let message = format!("cannot read {}: {error}", config.rules.value.display());
            problems.error(config.rules.span, message, "`rules` names a UTF-8 file, relative to this one");
            Rules::default()
        }
    };
    Ok(Some((config, rules, builders)))
}

fn read(path: &Path) -> std::io::Result<String> {
    std::fs::read_to_string(path)
        .map(|text| text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn warn_of_undelivered_events(config: &Config, rules: &Rules, problems: &mut Problems) {
    if let (Some(outbox), Some(_)) = (system_tables::named_outbox(rules), &config.log.state_url) {
        let hint = "remove `outbox-table` if the database is only to be read: the log needs none";
        problems.warn(outbox.table.span, "the outbox is in the database itself, whatever `state-url` says", hint);
    }
    match (system_tables::named_outbox(rules), config.sinks.first()) {
        (Some(outbox), None) => {
            let hint = "add a `[sinks.NAME]` table to the configuration";
            problems.warn(outbox.table.span, "there is no sink, so events will wait in the outbox", hint);
        }
        (None, Some(sink)) if !rules.uses_relay_or_log() => {
            let hint = "set `outbox-table` and `emit-events` in the rules";
            problems.warn(sink.span, "no event will reach this sink", hint);
        }
        (None, None) if rules.uses_relay_or_log() => {
            let hint = "add a `[sinks.NAME]` table to the configuration";
            problems.warn(config.rules.span, "there is no sink, so events will wait in their table or the log", hint);
        }
        _ => {}
    }
}
