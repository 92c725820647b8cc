//! Collects and renders load-time errors and warnings. Each points at a span of the configuration or the rules file.

use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FileId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Span {
    pub file: FileId,
    pub start: usize,
    pub end: usize,
}

impl FileId {
    pub fn span(self, range: Range<usize>) -> Span {
        Span { file: self, start: range.start, end: range.end }
    }
}

#[derive(Clone, Debug)]
pub struct Spanned<T> {
    pub value: T,
    pub span: Span,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Problem {
    span: Span,
    is_error: bool,
    message: String,
    hint: String,
    scope: ErrorScope,
}

/// What an error breaks. If a schema change causes errors, the server keeps serving everything outside their scopes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ErrorScope {
    Everything,
    /// These tables (`schema.table`) lack a column that the rules name, typically because the column was renamed.
    MissingColumn(Vec<String>),
    /// These tables violate their rules in some other way. The list is empty if each request is checked instead.
    Tables(Vec<String>),
}

#[derive(Clone)]
struct File {
    path: PathBuf,
    text: String,
    /// For each byte of `text`, whether it may be secret. Reports mask those bytes, because they end up in logs.
    concealed: Vec<bool>,
    line_starts: Vec<usize>,
}

#[derive(Clone, Default)]
pub struct Problems {
    files: Vec<File>,
    reported: Vec<Problem>,
}

impl Problems {
    pub fn add_file(&mut self, path: &Path, text: &str) -> FileId {
        let concealed = vec![false; text.len()];
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        self.files.push(File { path: path.to_owned(), text: text.to_owned(), concealed, line_starts });
        FileId(self.files.len() - 1)
    }

    /// Returns the text of the most recently added file, with its secrets replaced by asterisks.
    pub fn redacted_last_file(&self) -> String {
        self.files.last().map(File::redacted).unwrap_or_default()
    }

    pub fn conceal(&mut self, span: Span) {
        self.files[span.file.0].concealed[span.start..span.end].fill(true);
    }

    pub fn reveal(&mut self, span: Span) {
        self.files[span.file.0].concealed[span.start..span.end].fill(false);
    }

    pub fn error(&mut self, span: Span, message: impl Into<String>, hint: impl Into<String>) {
        self.report(span, true, message.into(), hint.into());
    }

    pub fn warn(&mut self, span: Span, message: impl Into<String>, hint: impl Into<String>) {
        self.report(span, false, message.into(), hint.into());
    }

    fn report(&mut self, span: Span, is_error: bool, message: String, hint: String) {
        self.reported.push(Problem { span, is_error, message, hint, scope: ErrorScope::Everything });
    }

    /// Runs `check`, and assigns `scope` to each problem that it reports without a narrower scope.
    pub fn scoped<T>(&mut self, scope: impl Fn() -> ErrorScope, check: impl FnOnce(&mut Self) -> T) -> T {
        let count_before = self.reported.len();
        let result = check(self);
        for problem in
            self.reported[count_before..].iter_mut().filter(|problem| problem.scope == ErrorScope::Everything)
        {
            problem.scope = scope();
        }
        result
    }

    pub fn has_any_at(&self, span: Span) -> bool {
        self.reported.iter().any(|problem| problem.span == span)
    }

    /// Replaces the message and the hint of each problem at `span`, once more is known about its cause.
    pub fn restate(&mut self, span: Span, restated: impl Fn(&str, &str) -> (String, String)) {
        for problem in self.reported.iter_mut().filter(|problem| problem.span == span) {
            (problem.message, problem.hint) = restated(&problem.message, &problem.hint);
        }
    }

    /// Returns the scope of each error, and its message followed by its hint.
    pub fn errors(&self) -> impl Iterator<Item = (&ErrorScope, String)> {
        let errors = self.reported.iter().filter(|problem| problem.is_error);
        errors.map(|problem| (&problem.scope, format!("{} ({})", problem.message, problem.hint)))
    }

    pub fn clear_warnings(&mut self) {
        self.reported.retain(|problem| problem.is_error);
    }

    pub fn error_count(&self) -> usize {
        self.distinct().iter().filter(|problem| problem.is_error).count()
    }

    pub fn warning_count(&self) -> usize {
        self.distinct().iter().filter(|problem| !problem.is_error).count()
    }

    /// Renders every problem with a source snippet, in file order. Errors come last so that they stay on screen.
    pub fn render(&self) -> String {
        let mut problems = self.distinct();
        problems.sort_by_key(|problem| (problem.is_error, problem.span));
        let texts: Vec<_> = self.files.iter().map(File::redacted).collect();
        let render = |problem: &Problem| {
            let Span { file, start, end } = problem.span;
            let text = &texts[file.0];
            let file = &self.files[file.0];
            let marked = text.floor_char_boundary(start)..text.ceil_char_boundary(end);
            // Pass only the nearby lines. Otherwise the renderer would scan the whole file for each problem.
            let first = file.line_at(start).saturating_sub(1);
            let shown = file.line_start(first)..file.line_start(file.line_at(end) + 1);
            let marked = marked.start - shown.start..marked.end - shown.start;
            let snippet = Snippet::source(&text[shown])
                .line_start(first + 1)
                .path(file.path.to_string_lossy())
                .annotation(AnnotationKind::Primary.span(marked));
            let level = if problem.is_error { Level::ERROR } else { Level::WARNING };
            let group = Group::with_title(level.primary_title(&problem.message))
                .element(snippet)
                .element(Level::HELP.message(without_controls(&problem.hint)));
            Renderer::plain().render(&[group]) + "\n\n"
        };
        problems.into_iter().map(render).collect()
    }

    /// Returns each problem as `(is_error, text)`, with the text on one line for logging.
    pub fn log_lines(&self) -> Vec<(bool, String)> {
        let line = |Problem { span, is_error, message, hint, .. }: &Problem| {
            let file = &self.files[span.file.0];
            let number = 1 + file.line_at(span.start);
            (*is_error, without_controls(&format!("{}:{number}: {message} ({hint})", file.path.display())))
        };
        self.distinct().into_iter().map(line).collect()
    }

    fn distinct(&self) -> Vec<&Problem> {
        let mut seen = HashSet::new();
        self.reported
            .iter()
            .filter(|problem| seen.insert((problem.span, problem.is_error, &problem.message, &problem.hint)))
            .collect()
    }
}

impl File {
    /// Returns the zero-based number of the line that contains the byte at `offset`.
    fn line_at(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|start| *start <= offset) - 1
    }

    /// Returns the byte offset at which `line` starts, or the length of the text if there is no such line.
    fn line_start(&self, line: usize) -> usize {
        self.line_starts.get(line).copied().unwrap_or(self.text.len())
    }

    /// Returns the text with its secrets replaced by asterisks. Byte offsets are preserved.
    fn redacted(&self) -> String {
        let mut text = String::with_capacity(self.text.len());
        for (at, character) in self.text.char_indices() {
            if self.concealed[at] && !matches!(character, '\n' | '\r') {
                text.extend(std::iter::repeat_n('*', character.len_utf8()));
            } else {
                text.push(character);
            }
        }
        text
    }
}

/// Replaces control characters, so that text from a database or a file is safe in a terminal or a one-line comment.
pub fn without_controls(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// Returns a hint for a name that is not among the `known` ones: the closest match, or else a list of choices.
pub fn suggest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const MAX_LISTED: usize = 16;
    let known: Vec<&str> = known.into_iter().collect();
    let typed = typed.to_lowercase();
    let similarity = |name: &str| strsim::normalized_damerau_levenshtein(&typed, &name.to_lowercase());
    let best = known.iter().max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
    match best {
        None => "there are none to choose from".to_owned(),
        Some(name) if similarity(name) >= 0.6 => format!("did you mean `{name}`?"),
        Some(_) if known.len() > MAX_LISTED => format!("use one of {}, …", quoted(&known[..MAX_LISTED])),
        Some(_) => format!("use one of {}", quoted(&known)),
    }
}

/// Formats names as "`a`, `b`, `c`".
pub fn quoted(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| format!("`{}`", name.as_ref())).collect();
    names.join(", ")
}

impl Spanned<String> {
    /// Returns the choice that this word names, ignoring case. Reports an error if there is none.
    pub fn keyword<T: Copy>(&self, key: &str, choices: &[(&str, T)], problems: &mut Problems) -> Option<T> {
        let choice = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(&self.value));
        if choice.is_none() {
            let hint = suggest(&self.value, choices.iter().map(|(word, _)| *word));
            problems.error(self.span, format!("unknown value `{}` for `{key}`", self.value), hint);
        }
        choice.map(|(_, value)| *value)
    }
}
