//! Reads one TOML table key by key, and reports what is wrong or left over.

use std::ops::RangeInclusive;
use std::time::Duration;

use bytesize::ByteSize;
use secrecy::SecretString;
use toml::de::{DeTable, DeValue};

use crate::problem::{FileId, Problems, Span, Spanned, suggest};
use crate::runtime::environment;

type Item<'a> = &'a toml::Spanned<DeValue<'a>>;

pub struct Section<'a> {
    pub problems: &'a mut Problems,
    /// The table's name in the file, or the nearest place if it is absent.
    pub span: Span,
    path: String,
    entries: Vec<(Spanned<&'a str>, Item<'a>)>,
    asked: Vec<&'a str>,
}

/// Parses a file and hands its top level to `read`. Values stay out of reports until they are
/// read as something that is not secret.
pub fn read_file<T>(
    file: FileId,
    text: &str,
    problems: &mut Problems,
    read: impl FnOnce(&mut Section) -> T,
) -> Option<T> {
    let (table, errors) = DeTable::parse_recoverable(text);
    if !errors.is_empty() {
        report_syntax(file, text, &errors, problems);
        return None;
    }
    conceal_values(file, table.get_ref(), problems);
    Some(Section::open(problems, file.span(0..0), String::new(), Some(table.get_ref())).read(read))
}

fn report_syntax(file: FileId, text: &str, errors: &[toml::de::Error], problems: &mut Problems) {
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

impl<'a> Section<'a> {
    fn open(problems: &'a mut Problems, span: Span, path: String, table: Option<&'a DeTable<'a>>) -> Self {
        let entry = |(key, item): (&'a toml::Spanned<toml::de::DeString<'a>>, Item<'a>)| {
            (Spanned { value: &**key.get_ref(), span: span.file.span(key.span()) }, item)
        };
        let entries = table.into_iter().flatten().map(entry).collect();
        Self { problems, span, path, entries, asked: Vec::new() }
    }

    fn read<T>(mut self, read: impl FnOnce(&mut Section) -> T) -> T {
        let value = read(&mut self);
        for (key, _) in &self.entries {
            let place = if self.path.is_empty() { String::new() } else { format!(" in [{}]", self.path) };
            let hint = suggest(key.value, self.asked.iter().copied());
            self.problems.error(key.span, format!("unknown key `{}`{place}", key.value), hint);
        }
        value
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.iter().any(|(name, _)| name.value.eq_ignore_ascii_case(key))
    }

    /// The keys not yet read, for a table whose keys the user chooses.
    pub fn keys(&self) -> Vec<Spanned<&'a str>> {
        self.entries.iter().map(|(key, _)| key.clone()).collect()
    }

    /// Accepts the remaining keys unread, when an earlier error leaves their meaning open.
    pub fn skip_rest(&mut self) {
        self.entries.clear();
    }

    pub fn require(&mut self, key: &str, example: &str) {
        if !self.has(key) {
            let message = format!("[{}] has no `{key}`", self.path);
            self.problems.error(self.span, message, format!("add `{key} = {example}` under [{}]", self.path));
        }
    }

    fn take(&mut self, key: &'a str) -> Option<(Span, Item<'a>)> {
        self.asked.push(key);
        let mut matches = self.entries.extract_if(.., |(name, _)| name.value.eq_ignore_ascii_case(key));
        let (name, item) = matches.next()?;
        for (twin, _) in matches {
            self.problems.error(
                twin.span,
                format!("`{key}` is set twice"),
                "keys match in any letter case: remove one",
            );
        }
        Some((name.span, item))
    }

    fn take_plain(&mut self, key: &'a str) -> Option<Item<'a>> {
        let (_, item) = self.take(key)?;
        self.problems.reveal(self.span_of(item));
        Some(item)
    }

    fn span_of(&self, item: Item) -> Span {
        self.span.file.span(item.span())
    }

    fn expect<T>(&mut self, key: &str, item: Item, value: Option<T>, expected: &str) -> Option<T> {
        if value.is_none() {
            self.problems.error(self.span_of(item), format!("wrong value for `{key}`"), format!("write {expected}"));
        }
        value
    }

    fn string_of(&mut self, key: &str, item: Item) -> Option<Spanned<String>> {
        let span = self.span_of(item);
        let text = self.expect(key, item, item.get_ref().as_str(), "a string in double quotes")?;
        let value = environment::expand(text, span, self.problems)?;
        let value = self.expect(key, item, Some(value).filter(|text| !text.is_empty()), "a value that is not empty")?;
        Some(Spanned { value, span })
    }

    fn strings_of(&mut self, key: &str, item: Item) -> Vec<Spanned<String>> {
        let list = self.expect(key, item, item.get_ref().as_array(), "a list of strings, such as [\"a\", \"b\"]");
        list.into_iter().flat_map(|list| list.iter()).filter_map(|item| self.string_of(key, item)).collect()
    }

    pub fn section<T>(&mut self, key: &'a str, read: impl FnOnce(&mut Section) -> T) -> T {
        let path = if self.path.is_empty() { key.to_owned() } else { format!("{}.{key}", self.path) };
        let (span, table) = match self.take(key) {
            Some((span, item)) => {
                (span, self.expect(key, item, item.get_ref().as_table(), &format!("it as a table, [{path}]")))
            }
            None => (self.span, None),
        };
        Section::open(self.problems, span, path, table).read(read)
    }

    pub fn string(&mut self, key: &'a str) -> Option<Spanned<String>> {
        let item = self.take_plain(key)?;
        self.string_of(key, item)
    }

    pub fn strings(&mut self, key: &'a str) -> Vec<Spanned<String>> {
        self.take_plain(key).map(|item| self.strings_of(key, item)).unwrap_or_default()
    }

    pub fn secret(&mut self, key: &'a str) -> Option<Spanned<SecretString>> {
        let (_, item) = self.take(key)?;
        self.string_of(key, item).map(into_secret)
    }

    pub fn secrets(&mut self, key: &'a str) -> Vec<Spanned<SecretString>> {
        let strings = self.take(key).map(|(_, item)| self.strings_of(key, item));
        strings.into_iter().flatten().map(into_secret).collect()
    }

    pub fn one_or_more_secrets(&mut self, key: &'a str) -> Vec<Spanned<SecretString>> {
        if self.is_list(key) { self.secrets(key) } else { Vec::from_iter(self.secret(key)) }
    }

    /// A value of any simple type as its text, for a library that takes only strings.
    pub fn secret_scalar(&mut self, key: &'a str) -> Option<Spanned<SecretString>> {
        let (_, item) = self.take(key)?;
        let text = match item.get_ref() {
            DeValue::Integer(number) => number.to_string(),
            DeValue::Float(number) => number.to_string(),
            DeValue::Boolean(truth) => truth.to_string(),
            _ => return self.string_of(key, item).map(into_secret),
        };
        Some(Spanned { value: text.into(), span: self.span_of(item) })
    }

    pub fn is_table(&self, key: &str) -> bool {
        self.entries.iter().any(|(name, item)| name.value == key && item.get_ref().is_table())
    }

    fn is_list(&self, key: &str) -> bool {
        self.entries.iter().any(|(name, item)| name.value.eq_ignore_ascii_case(key) && item.get_ref().is_array())
    }

    pub fn one_or_more_strings(&mut self, key: &'a str) -> Vec<Spanned<String>> {
        if self.is_list(key) { self.strings(key) } else { Vec::from_iter(self.string(key)) }
    }

    pub fn boolean(&mut self, key: &'a str) -> Option<bool> {
        let item = self.take_plain(key)?;
        self.expect(key, item, item.get_ref().as_bool(), "true or false, without quotes")
    }

    pub fn keyword<T: Copy>(&mut self, key: &'a str, choices: &[(&str, T)]) -> Option<T> {
        self.string(key)?.keyword(key, choices, self.problems)
    }

    /// Reads a string, or a bare integer as its digits, so that `"${POOL}"` works for a number.
    pub fn parsed<T>(&mut self, key: &'a str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let item = self.take_plain(key)?;
        let text = match item.get_ref() {
            DeValue::Integer(number) => {
                i64::from_str_radix(number.as_str(), number.radix()).ok().map(|n| n.to_string())
            }
            DeValue::String(_) => Some(self.string_of(key, item)?.value),
            _ => None,
        };
        self.expect(key, item, text.as_deref().and_then(parse), expected)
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

/// Lower case first, so that `5M` is five minutes rather than five months.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let allowed = Duration::from_millis(1)..=Duration::from_hours(365 * 24);
    humantime::parse_duration(&text.to_lowercase()).ok().filter(|duration| allowed.contains(duration))
}
