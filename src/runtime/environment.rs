//! Expands `${VAR}` references to environment variables, and in the configuration `${file:PATH}` references to files.

use std::io::Read;
use std::path::Path;

use crate::problem::{Problems, Span};

const FILE_PREFIX: &str = "file:";
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Expands the variables of a text that cannot refer to files.
pub fn expand(text: &str, span: Span, problems: &mut Problems) -> Option<String> {
    expand_with_files(text, None, span, problems)
}

/// Relative paths start from `directory`.
pub fn expand_with_files(text: &str, directory: Option<&Path>, span: Span, problems: &mut Problems) -> Option<String> {
    let mut expanded = Some(String::new());
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        let Some((name, after)) = after.split_once('}') else {
            problems.error(span, "`${` is never closed", "write a variable as `${NAME}`");
            return None;
        };
        let value = match (name.strip_prefix(FILE_PREFIX).map(str::trim), directory) {
            (Some(path), Some(directory)) => read_secret(&directory.join(path)).map_err(|error| {
                (
                    format!("cannot read `{path}`: {error}"),
                    "name a UTF-8 file, by an absolute path or relative to this one",
                )
            }),
            (Some(_), None) => Err(("the rules cannot refer to files".into(), "set this in the configuration instead")),
            (None, _) => std::env::var(name).map_err(|_| {
                (format!("the environment variable `{name}` is not set"), "export it, or write the value in its place")
            }),
        };
        let value = value.map_err(|(message, hint)| problems.error(span, message, hint)).ok();
        expanded = expanded.zip(value).map(|(so_far, value)| so_far + before + &value);
        rest = after;
    }
    expanded.map(|so_far| so_far + rest)
}

/// Leaves out the byte order mark and the final line break, which editors and `echo` add.
fn read_secret(path: &Path) -> std::io::Result<String> {
    let text = std::io::read_to_string(std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1))?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(std::io::Error::other("it is larger than 1 MiB"));
    }
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
}
