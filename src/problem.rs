//! Load-time errors and warnings, each tied to a place in one of the two files.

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
    scope: Scope,
}

/// What an error keeps from working. A server that meets errors in a new schema goes on with the rest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Everything,
    /// These tables, as `schema.table`, lack a column that the rules name. That is what renaming a column leads to.
    MissingColumn(Vec<String>),
    /// These tables do not fit their rules in some other way. There are none if requests are checked one by one.
    Tables(Vec<String>),
}

#[derive(Clone)]
struct File {
    path: PathBuf,
    text: String,
    /// Bytes that may be secret, since reports end up in logs.
    concealed: Vec<bool>,
    line_starts: Vec<usize>,
}

#[derive(Clone, Default)]
pub struct Problems {
    files: Vec<File>,
    found: Vec<Problem>,
}

impl Problems {
    pub fn add_file(&mut self, path: &Path, text: &str) -> FileId {
        let concealed = vec![false; text.len()];
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        self.files.push(File { path: path.to_owned(), text: text.to_owned(), concealed, line_starts });
        FileId(self.files.len() - 1)
    }

    /// The text of the file that was added last, with its secrets starred out.
    pub fn printable_last_file(&self) -> String {
        self.files.last().map(File::printable).unwrap_or_default()
    }

    pub fn conceal(&mut self, span: Span) {
        self.files[span.file.0].concealed[span.start..span.end].fill(true);
    }

    pub fn reveal(&mut self, span: Span) {
        self.files[span.file.0].concealed[span.start..span.end].fill(false);
    }

    pub fn error(&mut self, span: Span, message: impl Into<String>, hint: impl Into<String>) {
        self.found.push(Problem {
            span,
            is_error: true,
            message: message.into(),
            hint: hint.into(),
            scope: Scope::Everything,
        });
    }

    pub fn warn(&mut self, span: Span, message: impl Into<String>, hint: impl Into<String>) {
        self.found.push(Problem {
            span,
            is_error: false,
            message: message.into(),
            hint: hint.into(),
            scope: Scope::Everything,
        });
    }

    /// Gives a scope to the problems that `check` reports without one.
    pub fn scoped<T>(&mut self, scope: impl Fn() -> Scope, check: impl FnOnce(&mut Self) -> T) -> T {
        let earlier = self.found.len();
        let result = check(self);
        for problem in self.found[earlier..].iter_mut().filter(|problem| problem.scope == Scope::Everything) {
            problem.scope = scope();
        }
        result
    }

    /// Each error's scope, and its message with its hint.
    pub fn errors(&self) -> impl Iterator<Item = (&Scope, String)> {
        let errors = self.found.iter().filter(|problem| problem.is_error);
        errors.map(|problem| (&problem.scope, format!("{} ({})", problem.message, problem.hint)))
    }

    pub fn forget_warnings(&mut self) {
        self.found.retain(|problem| problem.is_error);
    }

    pub fn error_count(&self) -> usize {
        self.distinct().iter().filter(|problem| problem.is_error).count()
    }

    /// Every problem in file order, errors last so that they stay on screen.
    pub fn render(&self) -> String {
        let mut problems = self.distinct();
        problems.sort_by_key(|problem| (problem.is_error, problem.span));
        let texts: Vec<_> = self.files.iter().map(File::printable).collect();
        let render = |problem: &Problem| {
            let Span { file, start, end } = problem.span;
            let text = &texts[file.0];
            let file = &self.files[file.0];
            let marked = text.floor_char_boundary(start)..text.ceil_char_boundary(end);
            // Given all of the file, the renderer would read it again for each problem.
            let first = file.line_of(start).saturating_sub(1);
            let shown = file.start_of(first)..file.start_of(file.line_of(end) + 1);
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

    /// Each on one line, for a log, with whether it is an error.
    pub fn lines(&self) -> Vec<(bool, String)> {
        let line = |Problem { span, is_error, message, hint, .. }: &Problem| {
            let file @ File { path, .. } = &self.files[span.file.0];
            let number = 1 + file.line_of(span.start);
            (*is_error, without_controls(&format!("{}:{number}: {message} ({hint})", path.display())))
        };
        self.distinct().into_iter().map(line).collect()
    }

    fn distinct(&self) -> Vec<&Problem> {
        let mut seen = HashSet::new();
        self.found
            .iter()
            .filter(|problem| seen.insert((problem.span, problem.is_error, &problem.message, &problem.hint)))
            .collect()
    }
}

impl File {
    /// From 0.
    fn line_of(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|start| *start <= offset) - 1
    }

    /// Past the last line, the end of the text.
    fn start_of(&self, line: usize) -> usize {
        self.line_starts.get(line).copied().unwrap_or(self.text.len())
    }

    /// The text with secrets starred out, at the same byte offsets.
    fn printable(&self) -> String {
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

/// Text from a database or a file, made safe for a terminal or a one-line comment.
pub fn without_controls(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// A hint for a name that is not among the `known` ones.
pub fn suggest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const LISTED: usize = 16;
    let known: Vec<&str> = known.into_iter().collect();
    let typed = typed.to_lowercase();
    let likeness = |name: &str| strsim::normalized_damerau_levenshtein(&typed, &name.to_lowercase());
    let best = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match best {
        None => "there are none to choose from".to_owned(),
        Some(name) if likeness(name) >= 0.6 => format!("did you mean `{name}`?"),
        Some(_) if known.len() > LISTED => format!("use one of {}, …", quoted(&known[..LISTED])),
        Some(_) => format!("use one of {}", quoted(&known)),
    }
}

/// "`a`, `b`, `c`"
pub fn quoted(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| format!("`{}`", name.as_ref())).collect();
    names.join(", ")
}

impl Spanned<String> {
    /// The choice that this word names, in any letter case.
    pub fn keyword<T: Copy>(&self, key: &str, choices: &[(&str, T)], problems: &mut Problems) -> Option<T> {
        let choice = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(&self.value));
        if choice.is_none() {
            let hint = suggest(&self.value, choices.iter().map(|(word, _)| *word));
            problems.error(self.span, format!("unknown value `{}` for `{key}`", self.value), hint);
        }
        choice.map(|(_, value)| *value)
    }
}
