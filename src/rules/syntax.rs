//! Splits a rules file into blocks, selectors and declarations, without interpreting any key.

use crate::problem::{FileId, Problems, Span};

/// A slice of the file together with its span.
#[derive(Clone, Copy)]
pub struct Text<'a> {
    pub text: &'a str,
    pub span: Span,
}

pub struct Block<'a> {
    pub selectors: Text<'a>,
    pub declarations: Vec<(Text<'a>, Text<'a>)>,
}

impl<'a> Text<'a> {
    pub fn slice(self, start: usize, end: usize) -> Self {
        Self { text: &self.text[start..end], span: self.span.file.span(self.span.start + start..self.span.start + end) }
    }

    pub fn slice_from(self, start: usize) -> Self {
        self.slice(start, self.text.len())
    }

    pub fn trim(self) -> Self {
        let rest = self.slice_from(self.text.len() - self.text.trim_start().len());
        rest.slice(0, rest.text.trim_end().len())
    }

    /// Returns the offset of the first character in `wanted` that is outside quotes, backticks and braces.
    fn find(self, wanted: &[char]) -> Option<usize> {
        let mut closing = None;
        let mut previous = ' ';
        for (at, character) in self.text.char_indices() {
            // Only backticks may span lines, so that an unclosed quote or brace affects just one line.
            if character == '\n' && closing != Some('`') {
                closing = None;
            }
            match (closing, character) {
                (Some(expected), _) if character == expected => closing = None,
                (Some(_), _) => {}
                (None, '{') if previous == '$' || !wanted.contains(&'{') => closing = Some('}'),
                (None, _) if wanted.contains(&character) => return Some(at),
                (None, '"' | '`') => closing = Some(character),
                (None, _) => {}
            }
            previous = character;
        }
        None
    }

    /// Returns the trimmed text on either side of the first `separator`.
    pub fn split_once(self, separator: char) -> Option<(Self, Self)> {
        let at = self.find(&[separator])?;
        Some((self.slice(0, at).trim(), self.slice_from(at + 1).trim()))
    }

    pub fn split(self, separator: char) -> Vec<Self> {
        let mut parts = Vec::new();
        let mut rest = self.trim();
        while let Some((part, after)) = rest.split_once(separator) {
            parts.push(part);
            rest = after;
        }
        parts.push(rest);
        parts
    }

    /// Returns the items of a comma-separated list, ignoring empty ones.
    pub fn items(self) -> Vec<Self> {
        self.split(',').into_iter().filter(|item| !item.text.is_empty()).collect()
    }

    pub fn strip_quotes(self, quote: char) -> Option<Self> {
        let inner = self.text.strip_prefix(quote)?.strip_suffix(quote)?;
        Some(self.slice(1, 1 + inner.len()))
    }
}

/// Returns the file with its comments replaced by spaces, so that byte offsets are preserved.
pub fn blank_comments(file: FileId, source: &str, problems: &mut Problems) -> String {
    let mut blanked = String::with_capacity(source.len());
    let mut rest = Text { text: source, span: file.span(0..source.len()) };
    let mut quote = None;
    while let Some(character) = rest.text.chars().next() {
        let mut length = character.len_utf8();
        if quote.is_none() && rest.text.starts_with("/*") {
            length = rest.text[2..].find("*/").map_or(rest.text.len(), |end| end + 4);
            if !rest.text[2..length].ends_with("*/") {
                problems.error(rest.slice(0, 2).span, "this comment is never closed", "end it with `*/`");
            }
            // Mask comments in reports, because an old secret is often kept in a comment beside the new one.
            problems.conceal(rest.slice(2, length).span);
            blanked.extend(rest.text[..length].bytes().map(|byte| if byte == b'\n' { '\n' } else { ' ' }));
        } else {
            quote = match (quote, character) {
                (None, '"' | '`') => Some(character),
                (Some('"'), '"' | '\n') | (Some('`'), '`') => None,
                _ => quote,
            };
            blanked.push(character);
        }
        rest = rest.slice_from(length);
    }
    blanked
}

pub fn parse_blocks<'a>(file: FileId, source: &'a str, problems: &mut Problems) -> Vec<Block<'a>> {
    let mut blocks = Vec::new();
    let mut rest = Text { text: source, span: file.span(0..source.len()) }.trim();
    while !rest.text.is_empty() {
        let stop = rest.find(&['{', '}', ';']).unwrap_or(rest.text.len());
        let head = rest.slice(0, stop).trim();
        let opens_block = rest.text[stop..].starts_with('{');
        let ends_file = stop == rest.text.len();
        let delimiter = rest.slice(stop, if ends_file { stop } else { stop + 1 });
        rest = rest.slice_from(stop + delimiter.text.len());
        conceal_value(head, problems);
        if opens_block {
            if !head.text.to_lowercase().replace(":root", "").contains(':') {
                problems.reveal(head.span);
            }
            let declarations = parse_declarations(&mut rest, delimiter.span, problems);
            blocks.push(Block { selectors: head, declarations });
        } else if delimiter.text != ";" || !head.text.is_empty() {
            let span = if head.text.is_empty() { delimiter.span } else { head.span };
            let hint = "write `selector { key: value }`, and comments as /* … */";
            problems.error(span, "this is outside any rule", hint);
        }
        rest = rest.trim();
    }
    blocks
}

fn parse_declarations<'a>(rest: &mut Text<'a>, opening: Span, problems: &mut Problems) -> Vec<(Text<'a>, Text<'a>)> {
    let mut declarations = Vec::new();
    loop {
        *rest = rest.trim();
        if rest.text.is_empty() {
            let hint = "add `}`, and check that quotes and backticks come in pairs";
            problems.error(opening, "this `{` is never closed", hint);
            return declarations;
        }
        if let Some(after) = rest.text.strip_prefix([';', '}']) {
            let is_closed = rest.text.starts_with('}');
            *rest = rest.slice_from(rest.text.len() - after.len());
            if is_closed {
                return declarations;
            }
            continue;
        }
        let end = declaration_end(*rest);
        let declaration = rest.slice(0, end).trim();
        *rest = rest.slice_from(end);
        conceal_value(declaration, problems);
        if let Some(pair) = declaration.split_once(':').filter(|(key, _)| !key.text.contains([' ', '='])) {
            declarations.push(pair);
        } else {
            let hint =
                "write `key: value`; a list continues on the next line only after a comma, and each rule ends with `}`";
            problems.error(declaration.span, "this is not a declaration", hint);
        }
    }
}

fn declaration_end(text: Text) -> usize {
    let mut start = 0;
    loop {
        let rest = text.slice_from(start);
        let Some(at) = rest.find(&[';', '}', '\n']) else { return text.text.len() };
        let line = rest.text[..at].trim_end();
        let continues = rest.text[at..].starts_with('\n') && (line.ends_with(',') || line.is_empty());
        if !continues {
            return start + at;
        }
        start += at + 1;
    }
}

/// Masks a declaration's value in reports, or all of a lone word. Either may be a secret until its key is known.
fn conceal_value(text: Text, problems: &mut Problems) {
    let value = text.text.find([':', '=', ' ', '\t']).map_or(0, |end| end + 1);
    problems.conceal(text.slice_from(value).trim().span);
}
