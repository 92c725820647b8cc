//! Reads one TOML table key by key, and reports invalid values and unknown keys.

use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use secrecy::SecretString;
use toml::de::{DeTable, DeValue};

use crate::event::stable_hash;
use crate::problem::{FileId, Problems, Span, Spanned, suggest};
use crate::runtime::environment;

type Item<'a> = &'a toml::Spanned<DeValue<'a>>;

pub struct Section<'a> {
    pub problems: &'a mut Problems,
    /// The span of the table's name. If the table is absent from the file, the span of its parent.
    pub span: Span,
    /// The directory of the file.
    directory: &'a Path,
    path: String,
    unread: Vec<(Spanned<&'a str>, Item<'a>)>,
    known_keys: Vec<&'a str>,
}

/// Parses a TOML file and passes its top-level table to `read`. Returns `None` on a syntax error. Every value is masked
/// in reports until it has been read as something that is not secret.
pub fn read_file<T>(
    file: FileId,
    text: &str,
    directory: &Path,
    problems: &mut Problems,
    read: impl FnOnce(&mut Section) -> T,
) -> Option<T> {
    let (table, errors) = DeTable::parse_recoverable(text);
    if !errors.is_empty() {
        report_syntax_errors(file, text, &errors, problems);
        return None;
    }
    conceal_values(file, table.get_ref(), problems);
    Some(Section::open(problems, file.span(0..0), directory, String::new(), Some(table.get_ref())).read(read))
}

fn report_syntax_errors(file: FileId, text: &str, errors: &[toml::de::Error], problems: &mut Problems) {
    let mut start = 0;
    for line in text.split_inclusive('\n') {
        let is_header = line.starts_with('[') && !line.contains(['"', '\'']);
        let is_key = |key: &str| !key.contains(['"', '\'']);
        let shown = line.split_once('=').filter(|(key, _)| is_key(key)).map_or(0, |(key, _)| key.len() + 1);
        if !is_header {
            problems.conceal(file.span(start + shown..start + line.len()));
        }
        start += line.len();
    }
    for error in errors {
        let hint = "write one `key = value` to a line, with strings in double quotes";
        problems.error(file.span(error.span().unwrap_or(0..0)), format!("invalid TOML: {}", error.message()), hint);
    }
}

fn conceal_values(file: FileId, table: &DeTable, problems: &mut Problems) {
    for item in table.values() {
        match item.get_ref() {
            DeValue::Table(inner) => conceal_values(file, inner, problems),
            DeValue::Boolean(_) => {}
            _ => problems.conceal(file.span(item.span())),
        }
    }
}

fn flatten(value: &DeValue, expand: &impl Fn(&str) -> String, parts: &mut Vec<String>) {
    match value {
        DeValue::Array(items) => {
            for item in items.iter() {
                flatten(item.get_ref(), expand, parts);
            }
        }
        DeValue::Table(table) => {
            for (key, item) in table {
                parts.push(key.get_ref().to_string());
                flatten(item.get_ref(), expand, parts);
            }
        }
        DeValue::String(text) => parts.push(expand(text)),
        scalar => parts.push(format!("{scalar:?}")),
    }
    parts.push(value.type_str().into());
}

impl<'a> Section<'a> {
    fn open(
        problems: &'a mut Problems,
        span: Span,
        directory: &'a Path,
        path: String,
        table: Option<&'a DeTable<'a>>,
    ) -> Self {
        let entry = |(key, item): (&'a toml::Spanned<toml::de::DeString<'a>>, Item<'a>)| {
            (Spanned { value: &**key.get_ref(), span: span.file.span(key.span()) }, item)
        };
        let unread = table.into_iter().flatten().map(entry).collect();
        Self { problems, span, directory, path, unread, known_keys: Vec::new() }
    }

    fn read<T>(mut self, read: impl FnOnce(&mut Section) -> T) -> T {
        let value = read(&mut self);
        for (key, _) in &self.unread {
            let in_section = if self.path.is_empty() { String::new() } else { format!(" in [{}]", self.path) };
            let hint = suggest(key.value, self.known_keys.iter().copied());
            self.problems.error(key.span, format!("unknown key `{}`{in_section}", key.value), hint);
        }
        value
    }

    /// A hash of the keys that have not been read yet and of their values, with the files that those refer to. Comments
    /// and layout do not change it.
    pub fn digest(&self, except: &str) -> i64 {
        // A failure is reported when the value is read.
        let expand = |text: &str| {
            environment::expand_with_files(text, Some(self.directory), self.span, &mut Problems::default())
                .unwrap_or_default()
        };
        let mut parts = Vec::new();
        for (key, item) in self.unread.iter().filter(|(key, _)| !key.value.eq_ignore_ascii_case(except)) {
            parts.push(key.value.to_owned());
            flatten(item.get_ref(), &expand, &mut parts);
        }
        stable_hash(parts.iter().map(String::as_str))
    }

    pub fn has(&self, key: &str) -> bool {
        self.unread.iter().any(|(name, _)| name.value.eq_ignore_ascii_case(key))
    }

    /// Returns the keys that have not been read yet, for a table whose keys the user chooses.
    pub fn keys(&self) -> Vec<Spanned<&'a str>> {
        self.unread.iter().map(|(key, _)| key.clone()).collect()
    }

    /// Drops the unread keys without reporting them as unknown, for when an earlier error makes their meaning unclear.
    pub fn skip_rest(&mut self) {
        self.unread.clear();
    }

    pub fn require(&mut self, key: &str, example: &str) {
        if !self.has(key) {
            let message = format!("[{}] has no `{key}`", self.path);
            self.problems.error(self.span, message, format!("add `{key} = {example}` under [{}]", self.path));
        }
    }

    /// Removes a key from the unread entries, and returns the key's span and its value. The value stays masked.
    fn take_entry(&mut self, key: &'a str) -> Option<(Span, Item<'a>)> {
        self.known_keys.push(key);
        let mut matches = self.unread.extract_if(.., |(name, _)| name.value.eq_ignore_ascii_case(key));
        let (name, item) = matches.next()?;
        for (duplicate, _) in matches {
            let hint = "keys match in any letter case: remove one";
            self.problems.error(duplicate.span, format!("`{key}` is set twice"), hint);
        }
        Some((name.span, item))
    }

    fn take_revealed(&mut self, key: &'a str) -> Option<Item<'a>> {
        let (_, item) = self.take_entry(key)?;
        self.problems.reveal(self.span_of(item));
        Some(item)
    }

    fn span_of(&self, item: Item) -> Span {
        self.span.file.span(item.span())
    }

    /// Returns `value`. If it is `None`, also reports that `item` should have been written as `expected`.
    fn or_report<T>(&mut self, key: &str, item: Item, value: Option<T>, expected: &str) -> Option<T> {
        if value.is_none() {
            self.problems.error(self.span_of(item), format!("wrong value for `{key}`"), format!("write {expected}"));
        }
        value
    }

    fn parse_string(&mut self, key: &str, item: Item) -> Option<Spanned<String>> {
        let span = self.span_of(item);
        let text = self.or_report(key, item, item.get_ref().as_str(), "a string in double quotes")?;
        let value = environment::expand_with_files(text, Some(self.directory), span, self.problems)?;
        let value =
            self.or_report(key, item, Some(value).filter(|text| !text.is_empty()), "a value that is not empty")?;
        Some(Spanned { value, span })
    }

    fn parse_strings(&mut self, key: &str, item: Item) -> Vec<Spanned<String>> {
        let list = self.or_report(key, item, item.get_ref().as_array(), "a list of strings, such as [\"a\", \"b\"]");
        list.into_iter().flat_map(|list| list.iter()).filter_map(|item| self.parse_string(key, item)).collect()
    }

    pub fn section<T>(&mut self, key: &'a str, read: impl FnOnce(&mut Section) -> T) -> T {
        let path = if self.path.is_empty() { key.to_owned() } else { format!("{}.{key}", self.path) };
        let (span, table) = match self.take_entry(key) {
            Some((span, item)) => {
                (span, self.or_report(key, item, item.get_ref().as_table(), &format!("it as a table, [{path}]")))
            }
            None => (self.span, None),
        };
        Section::open(self.problems, span, self.directory, path, table).read(read)
    }

    pub fn string(&mut self, key: &'a str) -> Option<Spanned<String>> {
        let item = self.take_revealed(key)?;
        self.parse_string(key, item)
    }

    pub fn strings(&mut self, key: &'a str) -> Vec<Spanned<String>> {
        self.take_revealed(key).map(|item| self.parse_strings(key, item)).unwrap_or_default()
    }

    pub fn secret(&mut self, key: &'a str) -> Option<Spanned<SecretString>> {
        let (_, item) = self.take_entry(key)?;
        self.parse_string(key, item).map(into_secret)
    }

    pub fn secrets(&mut self, key: &'a str) -> Vec<Spanned<SecretString>> {
        let strings = self.take_entry(key).map(|(_, item)| self.parse_strings(key, item));
        strings.into_iter().flatten().map(into_secret).collect()
    }

    pub fn one_or_more_secrets(&mut self, key: &'a str) -> Vec<Spanned<SecretString>> {
        if self.is_list(key) { self.secrets(key) } else { Vec::from_iter(self.secret(key)) }
    }

    /// Reads a string, number or boolean as secret text, for a library that accepts only strings.
    pub fn secret_scalar(&mut self, key: &'a str) -> Option<Spanned<SecretString>> {
        let (_, item) = self.take_entry(key)?;
        let text = match item.get_ref() {
            DeValue::Integer(number) => number.to_string(),
            DeValue::Float(number) => number.to_string(),
            DeValue::Boolean(flag) => flag.to_string(),
            _ => return self.parse_string(key, item).map(into_secret),
        };
        Some(Spanned { value: text.into(), span: self.span_of(item) })
    }

    pub fn is_table(&self, key: &str) -> bool {
        self.unread.iter().any(|(name, item)| name.value == key && item.get_ref().is_table())
    }

    fn is_list(&self, key: &str) -> bool {
        self.unread.iter().any(|(name, item)| name.value.eq_ignore_ascii_case(key) && item.get_ref().is_array())
    }

    pub fn one_or_more_strings(&mut self, key: &'a str) -> Vec<Spanned<String>> {
        if self.is_list(key) { self.strings(key) } else { Vec::from_iter(self.string(key)) }
    }

    pub fn boolean(&mut self, key: &'a str) -> Option<bool> {
        let item = self.take_revealed(key)?;
        self.or_report(key, item, item.get_ref().as_bool(), "true or false, without quotes")
    }

    pub fn keyword<T: Copy>(&mut self, key: &'a str, choices: &[(&str, T)]) -> Option<T> {
        self.string(key)?.keyword(key, choices, self.problems)
    }

    /// Parses a string, or the digits of a bare integer. Accepting strings lets `"${POOL}"` work for a number.
    pub fn parsed<T>(&mut self, key: &'a str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let item = self.take_revealed(key)?;
        let text = match item.get_ref() {
            DeValue::Integer(number) => {
                i64::from_str_radix(number.as_str(), number.radix()).ok().map(|n| n.to_string())
            }
            DeValue::String(_) => Some(self.parse_string(key, item)?.value),
            _ => None,
        };
        self.or_report(key, item, text.as_deref().and_then(parse), expected)
    }

    pub fn count(&mut self, key: &'a str, range: RangeInclusive<usize>) -> Option<usize> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.parsed(key, &expected, |text| text.parse().ok().filter(|count| range.contains(count)))
    }

    pub fn size(&mut self, key: &'a str) -> Option<usize> {
        self.parsed(key, "a size of at most 1GiB, such as \"16MiB\"", |text| {
            let size = text.parse().ok().filter(|size| (ByteSize::b(1)..=ByteSize::gib(1)).contains(size))?;
            usize::try_from(size.as_u64()).ok()
        })
    }

    pub fn duration(&mut self, key: &'a str) -> Option<Duration> {
        self.parsed(key, &format!("{DURATION_FORM}, in quotes"), parse_duration)
    }
}

fn into_secret(text: Spanned<String>) -> Spanned<SecretString> {
    Spanned { value: text.value.into(), span: text.span }
}

pub const DURATION_FORM: &str = "a duration from 1ms to 365d, such as 50ms, 1s, 5m or 7d";

/// Converts the text to lower case before parsing, so that `5M` is five minutes rather than five months.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let allowed = Duration::from_millis(1)..=Duration::from_hours(365 * 24);
    humantime::parse_duration(&text.to_lowercase()).ok().filter(|duration| allowed.contains(duration))
}
