//! Parses the rules file into selectors and settings. This needs no database: `model` applies them to the schema.

mod deferring;
mod guards;
mod keys;
mod relaying;
mod selector;
mod syntax;

use std::path::Path;

use secrecy::SecretString;

use crate::problem::{Problems, Span, Spanned, suggest};
use keys::KEYS;
use selector::Level;
use syntax::{Block, Text};

pub use deferring::{HoldRule, OnConflict, UndoCompare, UndoSetting};
pub use guards::{AuditValue, Guard, Mask, Permission};
pub use keys::{Capture, PayloadMode, Setting, TableName, TenantFilter};
pub use relaying::{RelayColumn, RelayField, RelayMode, RelaySetting, Statuses};
pub use selector::{Name, Selector, TableSelector};

/// The largest row count that a rule may set, because row counts are GraphQL `Int`s.
pub const MAX_ROWS: usize = i32::MAX as usize;

#[derive(Default)]
pub struct Rules(pub Vec<Rule>);

pub struct Rule {
    pub selectors: Vec<Selector>,
    /// The span of each setting is that of its key.
    pub settings: Vec<Spanned<Setting>>,
}

impl Setting {
    /// Returns whether the setting can withhold rows or values from a reader.
    pub fn restricts_reads(&self) -> bool {
        match self {
            Self::Guard(guard) => guard.restricts_reads(),
            Self::TenantFilter(filter) => !matches!(filter, TenantFilter::Shared),
            _ => matches!(self, Self::Hidden(true) | Self::Relaying(_)),
        }
    }
}

impl Rules {
    /// Reports and skips invalid parts, so that the rest can still be checked against the database.
    pub fn parse(path: &Path, text: &str, problems: &mut Problems) -> Self {
        let file = problems.add_file(path, text);
        let text = syntax::blank_comments(file, text, problems);
        Self(syntax::parse_blocks(file, &text, problems).iter().map(|block| parse_rule(block, problems)).collect())
    }

    fn settings(&self) -> impl Iterator<Item = &Spanned<Setting>> {
        self.0.iter().flat_map(|rule| &rule.settings)
    }

    pub fn root_settings(&self) -> impl DoubleEndedIterator<Item = &Spanned<Setting>> {
        let is_root = |rule: &&Rule| rule.selectors.iter().any(|selector| matches!(selector, Selector::Root));
        self.0.iter().filter(is_root).flat_map(|rule| &rule.settings)
    }

    /// Returns the result of `pick` for the last `:root` setting for which it returns `Some`.
    pub fn root_setting<'a, T>(&'a self, pick: impl Fn(&'a Setting) -> Option<T>) -> Option<T> {
        self.root_settings().rev().find_map(|setting| pick(&setting.value))
    }

    fn any_setting(&self, predicate: impl Fn(&Setting) -> bool) -> bool {
        self.settings().any(|it| predicate(&it.value))
    }

    /// Returns the database schemas that the rules name without a wildcard.
    pub fn schemas(&self) -> Vec<String> {
        let selected = self.table_selectors().filter_map(|selector| selector.schema.as_ref());
        let of_system_tables = self.settings().filter_map(|setting| match &setting.value {
            Setting::OutboxTable(name) | Setting::HistoryTable(name) => name.schema.as_ref(),
            _ => None,
        });
        selected.chain(of_system_tables).filter(|name| !name.is_wildcard()).map(|name| name.text.clone()).collect()
    }

    /// Returns each table that the rules name without a wildcard, as its schema and its name, with the span at which a
    /// failure to find it is reported.
    pub fn named_tables(&self) -> impl Iterator<Item = (Option<&Name>, &Name, Span)> {
        let selected = self.table_selectors().filter(|selector| selector.names_one_table());
        let system_tables = self.settings().filter_map(|setting| match &setting.value {
            Setting::OutboxTable(name) | Setting::HistoryTable(name) => {
                Some((name.schema.as_ref(), &name.table, name.schema.as_ref()?.span))
            }
            _ => None,
        });
        selected.map(|selector| (selector.schema.as_ref(), &selector.table, selector.span)).chain(system_tables)
    }

    /// Returns whether a rule with `visibility: hidden` names the whole table without a wildcard.
    pub fn hides_by_name(&self, default_schema: &str, schema: &str, table: &str) -> bool {
        let hiding =
            self.0.iter().filter(|rule| rule.settings.iter().any(|it| matches!(it.value, Setting::Hidden(true))));
        hiding.flat_map(|rule| &rule.selectors).any(|selector| {
            let Selector::Tables(selector) = selector else { return false };
            selector.names_one_table()
                && selector.column.is_none()
                && selector.table.matches(table)
                && selector.matches_schema(default_schema, schema)
        })
    }

    /// Returns the first setting that can withhold rows or values from a reader, even if its rule selects no table.
    pub fn first_read_guard(&self) -> Option<Span> {
        self.settings().find(|it| it.value.restricts_reads()).map(|it| it.span)
    }

    pub fn has_read_guard(&self) -> bool {
        self.first_read_guard().is_some()
    }

    pub fn uses_log(&self) -> bool {
        self.any_setting(|it| {
            matches!(it, Setting::Capture(Capture::Log) | Setting::Relaying(RelaySetting::Mode(RelayMode::Log)))
        })
    }

    pub fn uses_relay_or_log(&self) -> bool {
        self.uses_log() || self.any_setting(|it| matches!(it, Setting::Relaying(RelaySetting::Mode(_))))
    }

    /// Returns the span of the first setting that divides tables by tenant, even if its rule selects no table.
    pub fn first_tenant_filter(&self) -> Option<Span> {
        let is_filter =
            |it: &Setting| matches!(it, Setting::TenantFilter(TenantFilter::Column(_) | TenantFilter::Via(_)));
        self.settings().find(|it| is_filter(&it.value)).map(|it| it.span)
    }

    /// Returns each setting with each table selector of its rule, in the order in which they apply.
    pub fn table_settings(&self) -> impl Iterator<Item = (&TableSelector, &Spanned<Setting>)> {
        self.0.iter().flat_map(|rule| {
            let selectors = rule.selectors.iter().filter_map(Selector::of_tables);
            selectors.flat_map(|selector| rule.settings.iter().map(move |setting| (selector, setting)))
        })
    }

    pub fn table_selectors(&self) -> impl Iterator<Item = &TableSelector> {
        self.0.iter().flat_map(|rule| &rule.selectors).filter_map(Selector::of_tables)
    }

    /// Returns whether any `tenant-filter: via` names this column.
    pub fn is_via_column(&self, column: &str) -> bool {
        self.settings().any(|setting| match &setting.value {
            Setting::TenantFilter(TenantFilter::Via(names)) => names.iter().any(|name| name.matches(column)),
            _ => false,
        })
    }

    pub fn tenant_claim(&self) -> &str {
        let claim = self.root_setting(|setting| match setting {
            Setting::TenantContextKey(claim) => Some(claim.as_str()),
            _ => None,
        });
        claim.unwrap_or("tenant_id")
    }

    pub fn user_claim(&self) -> &str {
        let claim = self.root_setting(|setting| match setting {
            Setting::UserAuditKey(claim) => Some(claim.as_str()),
            _ => None,
        });
        claim.unwrap_or("sub")
    }

    pub fn webhook_secrets(&self) -> &[Spanned<SecretString>] {
        let secrets = self.root_setting(|setting| match setting {
            Setting::WebhookSecret(secrets) => Some(secrets.as_slice()),
            _ => None,
        });
        secrets.unwrap_or_default()
    }
}

fn parse_rule(block: &Block, problems: &mut Problems) -> Rule {
    let texts = block.selectors.items();
    if texts.is_empty() {
        problems.error(block.selectors.span, "this rule has no selector", "name a table, or `:root`, before the `{`");
    }
    let selectors: Vec<_> = texts.into_iter().filter_map(|text| Selector::parse(text, problems)).collect();
    let settings =
        block.declarations.iter().filter_map(|&(key, value)| parse_setting(key, value, &selectors, problems));
    Rule { settings: settings.collect(), selectors }
}

fn parse_setting(name: Text, value: Text, selectors: &[Selector], problems: &mut Problems) -> Option<Spanned<Setting>> {
    let Some(key) = KEYS.iter().find(|key| key.name.eq_ignore_ascii_case(name.text)) else {
        let hint = suggest(name.text, KEYS.iter().map(|key| key.name));
        problems.error(name.span, format!("unknown key `{}`", name.text), hint);
        return None;
    };
    let setting = key.read(value, problems);
    if let Some(wrong) = selectors.iter().map(Selector::level).find(|level| !key.levels.contains(level)) {
        let allowed: Vec<_> = key.levels.iter().copied().map(describe_level).collect();
        let message = format!("`{}` cannot be set on {}", key.name, describe_level(wrong));
        problems.error(name.span, message, format!("move it to a rule for {}", allowed.join(" or ")));
        return None;
    }
    setting.map(|value| Spanned { value, span: name.span })
}

fn describe_level(level: Level) -> &'static str {
    match level {
        Level::Root => "`:root`",
        Level::Table => "a table",
        Level::Column => "a column",
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use secrecy::ExposeSecret;

    use super::*;

    fn parse(text: &str) -> (Rules, String) {
        let mut problems = Problems::default();
        let rules = Rules::parse(Path::new("test.rules"), text, &mut problems);
        (rules, problems.render())
    }

    #[test]
    fn a_declaration_ends_at_a_semicolon_a_line_end_or_a_brace() {
        let (rules, report) = parse(
            "/* { */ a, \"b.c\"|HAS(x) { emit-events: insert, /* why */\n\n delete\n default-limit: 5; batch-max-size: 7 }\n\
             :root { webhook-secret: `a;b}/*`, c{d} }",
        );
        assert_eq!(report, "");
        assert!(
            matches!(&rules.0[0].selectors[1], Selector::Tables(it) if it.table.text == "b.c" && it.has[0].text == "x")
        );
        assert!(matches!(&rules.0[0].settings[0].value, Setting::EmitEvents(ops) if ops.len() == 2));
        assert_eq!(rules.0[0].settings.len(), 3);
        let secrets: Vec<_> = rules.webhook_secrets().iter().map(|secret| secret.value.expose_secret()).collect();
        assert_eq!(secrets, ["a;b}/*", "c{d}"]);
    }

    #[test]
    fn reports_never_show_a_secret() {
        for text in [
            ":root { webhook-secret: hunter2; outbox-tabel: x }",
            ":root { webhook-secrets: hunter2 }",
            ":root { webhook-secret = hunter2 }",
            ":root { webhook-secret:\n  hunter2 }",
            ":root { webhook-secret: new\n  hunter2 }",
            ":root { outbox-table: x webhook-secret: hunter2 }",
            ":root { webhook-secret: `hunter2 }",
            ":root { bad: 1; /* hunter2 */ }",
            "orders { webhook-secret: hunter2 }",
            "webhook-secret: hunter2",
            "webhook-secret: hunter2\norders { emit-events: insert }",
        ] {
            let (_, report) = parse(text);
            assert!(report.contains("error") && !report.contains("hunter2"), "{report}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_text_gives_rules_or_a_located_report(
            text in "(emit-events|event-fields|event-type|outbox-table|webhook-secret|:root|has\\(|/\\*|\\*/|\\$\\{|[a-cé{}:;,.=|*\"`()\n\r \u{a0}]){0,30}"
        ) {
            let (_, report) = parse(&text);
            prop_assert!(report.is_empty() || report.contains("test.rules"));
        }
    }
}
