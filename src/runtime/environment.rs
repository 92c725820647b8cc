//! Expands `${VAR}` references to environment variables in the configuration and the rules.

use crate::problem::{Problems, Span};

pub fn expand(text: &str, span: Span, problems: &mut Problems) -> Option<String> {
    let mut expanded = Some(String::new());
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        let Some((name, after)) = after.split_once('}') else {
            problems.error(span, "`${` is never closed", "write a variable as `${NAME}`");
            return None;
        };
        match std::env::var(name) {
            Ok(value) => expanded = expanded.map(|so_far| so_far + before + &value),
            Err(_) => {
                let message = format!("the environment variable `{name}` is not set");
                problems.error(span, message, "export it, or write the value in its place");
                expanded = None;
            }
        }
        rest = after;
    }
    expanded.map(|so_far| so_far + rest)
}
