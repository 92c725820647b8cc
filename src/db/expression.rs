//! A minimal SQL tokenizer that finds the columns used by an index or generated-column expression from the catalog.

use crate::model::catalog::{Table, ValueUse};

#[derive(PartialEq)]
enum Token {
    /// A keyword or an unquoted identifier.
    Word(String),
    QuotedName(String),
    Literal,
    Symbol(char),
}

/// What `[` opens in this dialect: a quoted identifier or an array subscript.
#[derive(Clone, Copy, PartialEq)]
pub enum Bracket {
    Name,
    Subscript,
}

pub struct Expression(Vec<Token>);

impl Token {
    fn is_word(&self, word: &str) -> bool {
        matches!(self, Self::Word(text) if text.eq_ignore_ascii_case(word))
    }
}

impl Expression {
    /// Tokenizes `sql`, and never fails. Inside quotes, only doubling escapes a quote; a backslash does not.
    pub fn parse(sql: &str, bracket: Bracket) -> Self {
        let is_in_word = |it: char| it.is_alphanumeric() || it == '_' || it == '$' || !it.is_ascii();
        let mut tokens = Vec::new();
        let mut rest = sql.trim_start();
        while let Some(first) = rest.chars().next() {
            let after = &rest[first.len_utf8()..];
            rest = if let Some(comment) = rest.strip_prefix("--") {
                comment.split_once('\n').map_or("", |(_, next)| next)
            } else if let Some(comment) = rest.strip_prefix("/*") {
                comment.split_once("*/").map_or("", |(_, next)| next)
            } else if "'\"`".contains(first) || first == '[' && bracket == Bracket::Name {
                let (text, next) = unquote(after, if first == '[' { ']' } else { first });
                tokens.push(if first == '\'' { Token::Literal } else { Token::QuotedName(text) });
                next
            } else if is_in_word(first) {
                let (word, next) = rest.split_at(rest.find(|it| !is_in_word(it)).unwrap_or(rest.len()));
                tokens.push(Token::Word(word.to_owned()));
                next
            } else {
                tokens.push(Token::Symbol(first));
                after
            };
            rest = rest.trim_start();
        }
        Self(tokens)
    }

    /// Returns the indexed terms and the predicate of a `CREATE INDEX` statement.
    pub fn index_terms(mut self) -> Self {
        let start = self.0.iter().position(|token| *token == Token::Symbol('(')).unwrap_or(self.0.len());
        Self(self.0.split_off(start))
    }

    /// Returns the expression of each generated column (what follows `AS (`) in a `CREATE TABLE` statement.
    pub fn generated_terms(self) -> Vec<Self> {
        let mut terms = Vec::new();
        let mut depth = 0;
        let mut follows_as = false;
        for token in self.0 {
            let is_inside = depth > 0;
            match token {
                Token::Symbol('(') if is_inside => depth += 1,
                Token::Symbol('(') if follows_as => {
                    depth = 1;
                    terms.push(Self(Vec::new()));
                }
                Token::Symbol(')') if is_inside => depth -= 1,
                _ => {}
            }
            follows_as = token.is_word("AS");
            if let Some(term) = terms.last_mut().filter(|_| is_inside) {
                term.0.push(token);
            }
        }
        terms
    }

    /// Returns whether the expression is just NULL, possibly in parentheses or with a cast.
    pub fn is_null(&self) -> bool {
        let mut tokens = self.0.iter().filter(|token| !matches!(token, Token::Symbol('(' | ')')));
        tokens.next().is_some_and(|token| token.is_word("NULL"))
            && tokens.next().is_none_or(|token| *token == Token::Symbol(':'))
    }

    /// Records `usage` on each column that the expression names, except where it only tests the column for NULL.
    pub fn mark_columns(&self, table: &mut Table, usage: ValueUse) {
        for (at, column) in self.columns(table) {
            if !starts_with_null_test(&self.0[at + 1..]) {
                table.columns[column].value_use = Some(usage);
            }
        }
    }

    /// Records that the column at position `generated` is computed from the columns of this expression.
    pub fn mark_generated_from(&self, table: &mut Table, generated: usize) {
        self.mark_columns(table, ValueUse::Generated);
        table.columns[generated].computed_from = self.columns(table).into_iter().map(|(_, column)| column).collect();
    }

    /// Returns the token index and the column position of each token that names a column.
    fn columns(&self, table: &Table) -> Vec<(usize, usize)> {
        let column = |(at, token): (usize, &Token)| {
            let (Token::Word(name) | Token::QuotedName(name)) = token else { return None };
            let is_type = self.0[..at].last().is_some_and(|it| *it == Token::Symbol(':') || it.is_word("AS"));
            let is_function = self.0.get(at + 1) == Some(&Token::Symbol('('));
            let ignoring_case = || table.column_names().position(|it| it.eq_ignore_ascii_case(name));
            table.column_position(name).or_else(ignoring_case).filter(|_| !is_type && !is_function).map(|it| (at, it))
        };
        self.0.iter().enumerate().filter_map(column).collect()
    }
}

fn starts_with_null_test(tokens: &[Token]) -> bool {
    let starts_with = |words: &[&str]| {
        tokens.len() >= words.len() && words.iter().zip(tokens).all(|(word, token)| token.is_word(word))
    };
    starts_with(&["IS", "NULL"]) || starts_with(&["IS", "NOT", "NULL"])
}

/// Returns the unescaped text up to the closing `quote`, and the rest of the input.
fn unquote(mut rest: &str, quote: char) -> (String, &str) {
    let mut text = String::new();
    loop {
        let (part, after) = rest.split_once(quote).unwrap_or((rest, ""));
        text.push_str(part);
        let Some(after_doubled) = after.strip_prefix(quote) else { return (text, after) };
        text.push(quote);
        rest = after_doubled;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::catalog::Column;
    use crate::value::Kind;

    /// The first three cases use SQL Server's and MySQL's syntax, which no test database produces.
    #[test]
    fn only_columns_whose_values_are_used_are_marked() {
        for (sql, bracket, expected) in [
            ("(right([Card],(4))+[a]]b])", Bracket::Name, &["card", "a]b"][..]),
            ("([card] IS NOT NULL AND [text]<>N'it''s [card]')", Bracket::Name, &["text"]),
            ("concat(_utf8mb4\\'card\\',`text`)", Bracket::Subscript, &["text"]),
            ("(ARRAY[card])::text /* text */ || text(1) -- text", Bracket::Subscript, &["card"]),
            ("'card", Bracket::Name, &[]),
        ] {
            let columns = ["card", "text", "a]b"].map(|name| Column::new(name, Kind::Text, "text"));
            let mut table = Table { columns: columns.into(), ..Table::default() };
            Expression::parse(sql, bracket).mark_columns(&mut table, ValueUse::Unique);
            let marked = table.columns.iter().filter(|column| column.value_use.is_some());
            assert_eq!(Vec::from_iter(marked.map(|column| &*column.name)), expected, "{sql}");
        }
        assert!(Expression::parse("((NULL))", Bracket::Name).is_null());
        assert!(!Expression::parse("('NULL')", Bracket::Name).is_null());
    }
}
