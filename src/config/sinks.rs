//! The keys of `[sinks.*]` that every kind of sink has, and the retry settings that they share with `[dispatch]`.

use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::CelFilter;
use super::section::{Section, parse_duration};
use crate::event::{Additions, Debezium, Format};
use crate::problem::{Span, Spanned};
use crate::rules::Name;

const SHORTEST_REQUEST_INTERVAL: Duration = Duration::from_micros(10);

pub struct SinkConfig {
    pub name: String,
    pub span: Span,
    /// A hash of the sink's section of the file, which a reload compares to detect a change.
    pub digest: i64,
    pub format: Format,
    pub timeout: Duration,
    pub concurrency: usize,
    /// From `rate`: the shortest time between two requests, of all instances together.
    pub request_interval: Option<Duration>,
    pub on_dead: OnDead,
    pub on_outage: OnOutage,
    pub retries: Retries,
    pub sink_filter: SinkFilter,
}

/// The keys of a sink that narrow its subscription. Each dotted name is split into its parts.
#[derive(Default)]
pub struct SinkFilter {
    pub tables: Option<Vec<Vec<Name>>>,
    pub tenant: Option<String>,
    pub redact: Vec<Vec<Name>>,
    pub filter: Option<Arc<CelFilter>>,
    /// The sink's format cannot represent `purge`, `resync-begin` or `resync-end` events.
    pub omits_markers: bool,
    /// The sink reads the rows that its events name, and uses no payload. It can see a change before its event, so it
    /// must hear of every undo. It has no `tenant` and no `filter`.
    pub reads_rows: bool,
}

impl SinkFilter {
    /// Returns every part of the names in `tables` and `redact`.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tables.iter().flatten().chain(&self.redact).flatten().map(|name| &*name.text)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnDead {
    Continue,
    Block,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnOutage {
    Wait,
    Spend,
}

/// When an event that the sink keeps rejecting becomes a dead letter.
#[derive(Clone, Copy, Debug)]
pub enum RetryLimit {
    Attempts(u32),
    Time(Duration),
}

#[derive(Clone, Copy, Debug)]
pub struct Retries {
    pub limit: RetryLimit,
    pub floor: Duration,
    pub ceiling: Duration,
}

impl Retries {
    pub(super) const DEFAULT: Self =
        Self { limit: RetryLimit::Attempts(5), floor: Duration::from_secs(1), ceiling: Duration::from_mins(5) };

    pub(super) fn overridden_by(self, section: &mut Section) -> Self {
        let attempts = section.count("max-attempts", 1..=1_000_000).map(|count| RetryLimit::Attempts(count as u32));
        let time = section.duration("retry-for").map(RetryLimit::Time);
        if attempts.is_some() && time.is_some() {
            section.problems.error(section.span, "`retry-for` takes the place of `max-attempts`", "remove one of them");
        }
        let floor = section.duration("backoff-floor");
        let ceiling = section.duration("backoff-ceiling");
        let retries = Self {
            limit: time.or(attempts).unwrap_or(self.limit),
            floor: floor.unwrap_or(self.floor),
            ceiling: ceiling.unwrap_or(self.ceiling),
        };
        if retries.floor > retries.ceiling && floor.or(ceiling).is_some() {
            let message =
                format!("`backoff-floor` ({:?}) is above `backoff-ceiling` ({:?})", retries.floor, retries.ceiling);
            section.problems.error(section.span, message, "lower the floor or raise the ceiling");
        }
        retries
    }
}

/// A value of `type`, and the function that parses that kind's own keys, given the base directory for relative paths.
pub type SinkKind<T> = (&'static str, fn(&mut Section, &Path) -> Option<T>);

pub fn read_all<T>(
    sinks: &mut Section,
    kinds: &[SinkKind<T>],
    retries: Retries,
    directory: &Path,
    targets: &mut Vec<T>,
) -> Vec<SinkConfig> {
    let mut configs = Vec::new();
    for Spanned { value: name, .. } in sinks.keys() {
        // Skip a name that differs from an earlier one only by letter case, which has already been reported.
        if sinks.has(name)
            && let Some((config, target)) =
                sinks.section(name, |section| sink(section, name, kinds, retries, directory))
        {
            configs.push(config);
            targets.push(target);
        }
    }
    configs
}

fn sink<T>(
    section: &mut Section,
    name: &str,
    kinds: &[SinkKind<T>],
    retries: Retries,
    directory: &Path,
) -> Option<(SinkConfig, T)> {
    let digest = section.digest("");
    section.require("type", "\"webhook\"");
    let Some(read_own_keys) = section.keyword("type", kinds) else {
        section.skip_rest();
        return None;
    };
    let format = format(section);
    let timeout = section.duration("timeout");
    let concurrency = section.count("concurrency", 1..=1024);
    let request_interval =
        section.parsed("rate", "a rate of at most \"100000/s\", such as \"50/s\" or \"1000/5m\"", request_interval);
    let on_dead = section.keyword("on-dead", &[("continue", OnDead::Continue), ("block", OnDead::Block)]);
    let on_outage = section.keyword("on-outage", &[("wait", OnOutage::Wait), ("spend", OnOutage::Spend)]);
    let retries = retries.overridden_by(section);
    let sink_filter = sink_filter(section, format);
    let target = read_own_keys(section, directory)?;
    let config = SinkConfig {
        name: name.to_owned(),
        span: section.span,
        digest,
        format,
        timeout: timeout.unwrap_or(Duration::from_secs(10)),
        concurrency: concurrency.unwrap_or(64),
        request_interval,
        on_dead: on_dead.unwrap_or(OnDead::Continue),
        on_outage: on_outage.unwrap_or(OnOutage::Wait),
        retries,
        sink_filter,
    };
    Some((config, target))
}

fn request_interval(rate: &str) -> Option<Duration> {
    let (count, period) = rate.split_once('/')?;
    let period = period.trim();
    let implied_one = if period.starts_with(|first: char| first.is_ascii_digit()) { "" } else { "1" };
    let period = parse_duration(&format!("{implied_one}{period}"))?;
    let count = count.trim().parse::<NonZeroU32>().ok()?;
    let micros = period.as_micros().div_ceil(count.get().into());
    (period / count.get() >= SHORTEST_REQUEST_INTERVAL).then(|| Duration::from_micros(micros as u64))
}

fn format(section: &mut Section) -> Format {
    let has_options = section.has("decimals") || section.has("expand-payload");
    let debezium = Debezium {
        string_decimals: section.keyword("decimals", &[("precise", false), ("string", true)]).unwrap_or(false),
        expands_payload: section.boolean("expand-payload").unwrap_or(false),
    };
    let [actor, previous] = ["actor", "previous"].map(|key| section.boolean(key).unwrap_or(false));
    let additions = Additions { actor, previous };
    let formats = [
        ("cloudevents", Format::CloudEvents(additions)),
        ("plain", Format::Plain(additions)),
        ("debezium", Format::Debezium(debezium)),
    ];
    let format = section.keyword("format", &formats).unwrap_or(formats[0].1);
    if format.additions() != additions {
        let hint = "remove them, or choose another `format`";
        section.problems.error(section.span, "Debezium's format has no place for `actor` or `previous`", hint);
    }
    if has_options && !matches!(format, Format::Debezium(_)) {
        let hint = "add `format = \"debezium\"`, or remove them";
        section.problems.error(section.span, "`decimals` and `expand-payload` belong to another format", hint);
    }
    format
}

fn sink_filter(section: &mut Section, format: Format) -> SinkFilter {
    let names = |section: &mut Section, key| {
        let strings = section.one_or_more_strings(key);
        Vec::from_iter(strings.iter().filter_map(|string| Name::parse_string(string, section.problems)))
    };
    let has_tables = section.has("tables");
    let tables = names(section, "tables");
    if has_tables && tables.is_empty() {
        section.problems.warn(section.span, "`tables` is empty, so this sink gets nothing", "remove it for all tables");
    }
    SinkFilter {
        tables: has_tables.then_some(tables),
        tenant: section.parsed("tenant", "one tenant, in quotes", |tenant| Some(tenant.to_owned())),
        redact: names(section, "redact"),
        omits_markers: matches!(format, Format::Debezium(_)),
        reads_rows: false,
        filter: section.string("filter").and_then(|text| CelFilter::compile(&text, section.problems)).map(Arc::new),
    }
}

#[test]
fn a_rate_is_a_count_in_a_period() {
    let micros = |rate| request_interval(rate).map(|interval| interval.as_micros());
    assert_eq!(["50/s", " 50 / 1s ", "10/5s"].map(micros), [Some(20_000), Some(20_000), Some(500_000)]);
    assert_eq!(["0/s", "1/0s", "1/", "50", "100001/s"].map(micros), [None; 5]);
}
