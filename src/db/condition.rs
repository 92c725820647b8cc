//! An operator's own SQL condition, checked so that it cannot reach beyond the parentheses that are put around it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const MAX_BYTES: usize = 64 << 10;

/// It may still call a function that writes, so it must run only in a read-only transaction.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SqlCondition(String);

impl SqlCondition {
    /// Refuses whatever the database might split into other tokens than this check does. `engine` is `Model::engine`.
    pub fn parse(text: &str, engine: &str) -> Result<Self> {
        let refuse = |why: &str| Err(Error::bad_input(why));
        let text = text.trim().trim_end_matches(';').trim_end();
        if text.is_empty() {
            return refuse("it is empty");
        }
        if text.len() > MAX_BYTES || text.contains('\0') {
            return refuse("it is longer than 64 KiB, or contains a NUL");
        }
        let is_postgres = engine == "postgresql";
        let is_mysql = engine == "mysql";
        let mut depth = 0_usize;
        let mut rest = text;
        while let Some(first) = rest.chars().next() {
            if rest.starts_with("--") || rest.starts_with("/*") || first == '#' && !is_postgres {
                return refuse("it contains a comment");
            }
            rest = &rest[first.len_utf8()..];
            let closing = match first {
                '\'' | '"' => first,
                '`' if is_mysql || engine == "sqlite" => first,
                '[' if !is_postgres && !is_mysql => ']',
                ';' => return refuse("it contains a `;`, and must be one condition"),
                '$' | '`' | '\\' => return refuse(&format!("it contains a `{first}` outside quotes")),
                '(' => {
                    depth += 1;
                    continue;
                }
                ')' if depth == 0 => return refuse("it closes a parenthesis that it has not opened"),
                ')' => {
                    depth -= 1;
                    continue;
                }
                _ => continue,
            };
            let Some((quoted, after)) = rest.split_once(closing) else { return refuse("a quote is not closed") };
            // Whether a backslash escapes depends on the server's settings, and on the kind of string.
            if quoted.ends_with('\\') || closing == ']' && after.starts_with(']') {
                return refuse("a closing quote is escaped: within a string, write a quote as ''");
            }
            rest = after;
        }
        if depth > 0 { refuse("a parenthesis is not closed") } else { Ok(Self(text.to_owned())) }
    }

    pub fn into_text(self) -> String {
        self.0
    }
}

/// Writes the condition in parentheses.
impl fmt::Display for SqlCondition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({})", self.0)
    }
}

#[test]
fn a_condition_stays_within_its_parentheses() {
    for engine in ["postgresql", "mysql", "sqlite", "sqlserver"] {
        for text in ["a > 1;", r#"(a = 'it''s; -- )' OR "b(" LIKE '\_%') AND c IN (SELECT 1)"#] {
            assert!(SqlCondition::parse(text, engine).is_ok(), "{text} on {engine}");
        }
        for text in [" ", "a; b", "a) OR (b", "(a", "a -- b", "a /* b */", "a = 'b", r"a = 'b\'' c '", "$$'$$) OR ('"] {
            assert!(SqlCondition::parse(text, engine).is_err(), "{text} on {engine}");
        }
    }
    assert!(SqlCondition::parse("a #>> '{b}' = c[1]", "postgresql").is_ok());
    assert!(SqlCondition::parse("a # '\n) OR ('", "mysql").is_err());
    assert!(SqlCondition::parse("[a)] = 1", "sqlserver").is_ok());
    assert!(SqlCondition::parse("[a]]'] = 1) OR ('", "sqlserver").is_err());
}
