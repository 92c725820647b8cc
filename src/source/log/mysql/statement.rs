//! Classifies the SQL statements in the binlog, using a tokenizer and keyword matching rather than a full parser.
//!
//! Most statements are irrelevant, since row changes have their own events. Those that matter are transaction control,
//! DDL that changes rows, columns, partitions or foreign keys, and writes that were logged as statements, not as rows.

use serde::{Deserialize, Serialize};

use super::bytes::Bytes;
use super::charsets::{Charsets, encoding};
use crate::source::log::protocol::PartitionStatement;

/// Bits of the `sql_mode` that a statement ran under.
const ANSI_QUOTES: u64 = 4;
const NO_BACKSLASH_ESCAPES: u64 = 1 << 20;
/// `STRICT_TRANS_TABLES` and `STRICT_ALL_TABLES`. Without either, an `ALTER` silently changes values that do not fit.
const STRICT: u64 = 3 << 21;

#[derive(Debug, PartialEq)]
pub enum Statement {
    Begin,
    Commit,
    Rollback,
    Savepoint(String),
    RollbackTo(String),
    /// This variant and the next two contain the name of an XA transaction.
    XaEnd(String),
    XaCommit(String),
    XaRollback(String),
    /// The statement's effects, each with the `schema.table` that it applies to.
    Affects(Vec<(Effect, String)>),
    DropsSchema(String),
    Other,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    /// A column was renamed from the first name to the second.
    Renamed(String, String),
    /// This column may have been given values that its current definition does not explain.
    ColumnAltered(String),
    /// All rows were removed.
    Truncated,
    /// The table's name now refers to different rows, as after RENAME TABLE or EXCHANGE PARTITION.
    Replaced,
    /// The table's partitions changed.
    Repartitioned(PartitionStatement),
    /// The table may have gained or lost a foreign key.
    ForeignKeysAltered { adds_action: bool },
    /// The statement may have changed rows, and the binlog has no row events for them.
    Written,
}

#[derive(PartialEq)]
enum Token {
    Word(String),
    Quoted(String),
    Punct(char),
}

/// Splits SQL into tokens. Skips comments, except for the contents of executable ones (`/*! … */` and `/*M! … */`).
fn tokenize(mut text: &str, mode: u64) -> impl Iterator<Item = Token> {
    let is_in_word = |it: char| it.is_ascii_alphanumeric() || it == '_' || it == '$' || !it.is_ascii();
    std::iter::from_fn(move || {
        loop {
            text = text.trim_start();
            let after = |end| text.split_once(end).map_or("", |(_, rest)| rest);
            text = match text.strip_prefix("/*!").or(text.strip_prefix("/*M!")).or(text.strip_prefix("*/")) {
                Some(rest) => rest.trim_start_matches(|it: char| it.is_ascii_digit()),
                None if text.starts_with("/*") => after("*/"),
                None if ["#", "-- ", "--\n", "--\t", "--\r"].iter().any(|start| text.starts_with(start)) => after("\n"),
                None => break,
            };
        }
        let first = text.chars().next()?;
        if is_in_word(first) {
            let word;
            (word, text) = text.split_at(text.find(|it| !is_in_word(it)).unwrap_or(text.len()));
            return Some(Token::Word(word.to_owned()));
        }
        if !"`\"'".contains(first) {
            text = &text[1..];
            return Some(Token::Punct(first));
        }
        let is_string = first == '\'' || first == '"' && mode & ANSI_QUOTES == 0;
        let mut parts = Vec::new();
        let mut is_escaped = false;
        let mut ends = |it: char| {
            let was_escaped = is_escaped;
            is_escaped = !was_escaped && it == '\\' && is_string && mode & NO_BACKSLASH_ESCAPES == 0;
            it == first && !was_escaped
        };
        while let Some(inside) = text.strip_prefix(first) {
            let part;
            (part, text) = inside.split_once(&mut ends).unwrap_or((inside, ""));
            parts.push(part);
        }
        let name = parts.join(first.encode_utf8(&mut [0]));
        Some(if is_string { Token::Punct(first) } else { Token::Quoted(name) })
    })
}

impl Token {
    /// Returns whether the token is one of the space-separated keywords, ignoring case.
    fn is(&self, words: &str) -> bool {
        matches!(self, Self::Word(word) if words.split(' ').any(|it| it.eq_ignore_ascii_case(word)))
    }

    fn name(&self) -> Option<&str> {
        match self {
            Self::Word(name) | Self::Quoted(name) => Some(name),
            Self::Punct(_) => None,
        }
    }
}

/// Returns the `schema.table` named at the start of `tokens`. `schema` is the default schema.
fn table_name(tokens: &[Token], schema: &str) -> Option<String> {
    match tokens {
        [schema, Token::Punct('.'), name, ..] => Some(format!("{}.{}", schema.name()?, name.name()?)),
        _ => Some(format!("{schema}.{}", tokens.first()?.name()?)),
    }
}

/// Returns every name in `tokens` that could be a table's.
fn table_names(tokens: &[Token], schema: &str) -> Vec<String> {
    let starts = (0..tokens.len()).filter(|&at| at == 0 || tokens[at - 1] != Token::Punct('.'));
    starts.filter_map(|at| table_name(&tokens[at..], schema)).collect()
}

impl Statement {
    /// Parses a query event. `extra` is the length of the additional header fields that some event types have.
    pub fn from_event(mut event: Bytes, extra: usize, is_compressed: bool, charsets: &Charsets) -> Option<Self> {
        event.take(8)?;
        let schema = event.byte()?;
        let _error = event.take(2)?;
        let settings = event.uint_le(2)?;
        event.take(extra)?;
        let mut settings = Bytes(event.take(settings as usize)?);
        let mut mode = 0;
        let mut charset = None;
        // These status variables come first. Parsing stops at any other, whose length is unknown.
        while let Some(code @ (0 | 1 | 3 | 4 | 6)) = settings.byte() {
            match code {
                1 => mode = settings.uint_le(8)?,
                4 => charset = encoding(charsets.name(Bytes(settings.take(6)?).uint_le(2)? as usize)),
                6 => _ = settings.prefixed(1)?,
                _ => _ = settings.take(4)?,
            }
        }
        let schema = String::from_utf8_lossy(event.take(schema.into())?);
        let _ = event.byte()?;
        let inflated = if is_compressed { Some(event.decompress()?) } else { None };
        let (text, _) =
            charset.unwrap_or(encoding_rs::UTF_8).decode_without_bom_handling(inflated.as_deref().unwrap_or(event.0));
        Some(Self::parse(&text, &schema, mode))
    }

    fn parse(text: &str, schema: &str, mode: u64) -> Self {
        // The server generates these statements itself, so their spelling is fixed.
        match text.split_once(' ').unwrap_or((text, "")) {
            ("BEGIN", "") => return Self::Begin,
            ("COMMIT", "") => return Self::Commit,
            ("ROLLBACK", "") => return Self::Rollback,
            ("XA", rest) => match rest.split_once(' ') {
                Some(("START", _)) => return Self::Begin,
                Some(("END", name)) => return Self::XaEnd(name.into()),
                Some(("COMMIT", name)) => return Self::XaCommit(name.into()),
                Some(("ROLLBACK", name)) => return Self::XaRollback(name.into()),
                _ => {}
            },
            _ => {}
        }
        let mut tokens = tokenize(text, mode).peekable();
        // MariaDB's `SET STATEMENT … FOR`.
        if tokens.next_if(|it| it.is("SET")).is_some()
            && !(tokens.next().is_some_and(|it| it.is("STATEMENT")) && tokens.any(|it| it.is("FOR")))
        {
            return Self::Other;
        }
        tokens.next().and_then(|verb| Self::from_verb(&verb, tokens, schema, mode & STRICT != 0)).unwrap_or(Self::Other)
    }

    fn from_verb(verb: &Token, rest: impl Iterator<Item = Token>, schema: &str, is_strict: bool) -> Option<Self> {
        if verb.is("INSERT REPLACE UPDATE DELETE LOAD WITH") {
            let has_columns = verb.is("INSERT REPLACE");
            let ends = |it: &Token| it.is("SET VALUES SELECT WHERE") || has_columns && *it == Token::Punct('(');
            let head = Vec::from_iter(rest.take_while(|it| verb.is("WITH") || !ends(it)));
            let effects = table_names(&head, schema).into_iter().map(|it| (Effect::Written, it));
            return Some(Self::Affects(effects.collect()));
        }
        verb.is("SAVEPOINT ROLLBACK TRUNCATE RENAME ALTER CREATE DROP").then_some(())?;
        // ONLINE is not reserved, so anywhere else it is a name.
        let rest = rest.skip_while(|it| verb.is("ALTER") && it.is("ONLINE"));
        let all = Vec::from_iter(rest.filter(|it| !it.is("IF EXISTS")));
        let effects = match &all[..] {
            [.., name] if verb.is("SAVEPOINT") => return Some(Self::Savepoint(name.name()?.to_lowercase())),
            [.., name] if verb.is("ROLLBACK") => return Some(Self::RollbackTo(name.name()?.to_lowercase())),
            [first, ..] if verb.is("TRUNCATE") => {
                vec![(Effect::Truncated, table_name(&all[usize::from(first.is("TABLE"))..], schema)?)]
            }
            [_, replace, what, name @ ..] if verb.is("CREATE") && replace.is("REPLACE") && what.is("TABLE") => {
                let table = table_name(name, schema)?;
                let altered = Effect::ForeignKeysAltered { adds_action: false };
                vec![(altered, table.clone()), (Effect::Truncated, table)]
            }
            [what, ..] if verb.is("RENAME") && what.is("TABLE TABLES") => replaced(after(&all, "TO"), schema),
            // Any table that later takes the name will have different rows.
            [what, ..] if verb.is("DROP") && what.is("TABLE TABLES") => {
                let names = (1..all.len()).filter(|&at| at == 1 || all[at - 1] == Token::Punct(','));
                replaced(names.map(|at| &all[at..]), schema)
            }
            [what, name] if verb.is("DROP") && what.is("DATABASE SCHEMA") => {
                return Some(Self::DropsSchema(name.name()?.to_owned()));
            }
            [what, rest @ ..] if verb.is("ALTER") && what.is("TABLE") => alterations(rest, schema, is_strict),
            // ALTER IGNORE drops rows that violate a constraint, and truncates values.
            [ignore, _, rest @ ..] if verb.is("ALTER") && ignore.is("IGNORE") => {
                [alterations(rest, schema, is_strict), replaced([rest].into_iter(), schema)].concat()
            }
            _ => return None,
        };
        Some(Self::Affects(effects))
    }
}

/// Returns the tokens after each occurrence of one of the keywords. No returned slice is empty.
fn after<'a>(tokens: &'a [Token], words: &str) -> impl Iterator<Item = &'a [Token]> {
    (1..tokens.len()).filter(move |&at| tokens[at - 1].is(words)).map(move |at| &tokens[at..])
}

fn replaced<'a>(names: impl Iterator<Item = &'a [Token]>, schema: &str) -> Vec<(Effect, String)> {
    names.filter_map(|name| Some((Effect::Replaced, table_name(name, schema)?))).collect()
}

/// Returns the effects of an ALTER TABLE. `tokens` start at the table's name.
fn alterations(tokens: &[Token], schema: &str, is_strict: bool) -> Vec<(Effect, String)> {
    let moved = after(tokens, "RENAME").filter(|it| !it[0].is("COLUMN INDEX KEY"));
    let mut effects = replaced(moved.map(|it| &it[usize::from(it[0].is("TO AS"))..]), schema);
    let takes_rows = after(tokens, "EXCHANGE IMPORT").any(|it| it[0].is("PARTITION TABLESPACE"))
        || after(tokens, "CONVERT").any(|it| it[0].is("TABLE"));
    if takes_rows {
        effects.extend(replaced(after(tokens, "TABLE").chain([tokens]), schema));
    }
    // MariaDB drops the rows whose values the new lists leave out.
    let drops_rows = after(tokens, "REORGANIZE").any(|it| after(it, "VALUES").any(|it| it[0].is("IN")));
    let replaces_characters = !is_strict && after(tokens, "CONVERT").any(|it| it[0].is("TO"));
    if drops_rows || replaces_characters {
        effects.extend(replaced([tokens].into_iter(), schema));
    }
    let altered = altered_columns(tokens, is_strict);
    effects.extend(altered.filter_map(|name| Some((Effect::ColumnAltered(name), table_name(tokens, schema)?))));
    effects.extend(foreign_key_alteration(tokens).zip(table_name(tokens, schema)));
    effects.extend(repartitioning(tokens).zip(table_name(tokens, schema)));
    let renamed = after(tokens, "RENAME").filter(|it| it[0].is("COLUMN")).map(|it| [it.get(1), it.get(3)]);
    let changed =
        after(tokens, "CHANGE").map(|it| &it[usize::from(it[0].is("COLUMN"))..]).map(|it| [it.first(), it.get(1)]);
    let effect = |[old_name, name]: [Option<&Token>; 2]| {
        let old_name = old_name?.name()?;
        let name = name?.name()?;
        (old_name != name).then_some((Effect::Renamed(old_name.into(), name.into()), table_name(tokens, schema)?))
    };
    effects.extend(renamed.chain(changed).filter_map(effect));
    effects
}

/// Returns the columns whose values may have changed: those added with a default or in place of a dropped column, and
/// those given a new generation expression. Outside strict mode, this includes every redefined column.
fn altered_columns(tokens: &[Token], is_strict: bool) -> impl Iterator<Item = String> {
    let after_verb =
        move |verb| after(tokens, verb).map(|it| &it[it.iter().take_while(|it| it.is("COLUMN NOT")).count()..]);
    let definitions = move |verb| {
        after_verb(verb).flat_map(|rest| match rest {
            [Token::Punct('('), list @ ..] => list_items(list),
            _ => list_items(rest).into_iter().take(1).collect(),
        })
    };
    let is_dropped = move |name: &Token| after_verb("DROP").any(|it| it.first().and_then(Token::name) == name.name());
    let has_default = |definition: &[Token]| after(definition, "DEFAULT").any(|it| !it[0].is("NULL"));
    let is_column = |it: &&[Token]| !it[0].is("INDEX KEY UNIQUE PRIMARY FOREIGN CONSTRAINT CHECK PARTITION");
    let added = definitions("ADD").filter(is_column).filter(move |it| has_default(it) || is_dropped(&it[0]));
    let redefined = definitions("MODIFY CHANGE").filter(move |it| !is_strict || it.iter().any(|it| it.is("AS")));
    added.chain(redefined).filter_map(|definition| definition[0].name().map(str::to_owned))
}

/// Splits at the commas that are outside of brackets, up to a bracket that closes the list. No item is empty.
fn list_items(tokens: &[Token]) -> Vec<&[Token]> {
    let mut items = Vec::new();
    let mut start = 0;
    let mut depth = 0;
    for (at, token) in tokens.iter().chain([&Token::Punct(')')]).enumerate() {
        if depth == 0 && matches!(token, Token::Punct(',' | ')')) {
            items.extend((start < at).then(|| &tokens[start..at]));
            start = at + 1;
        }
        depth += i32::from(*token == Token::Punct('(')) - i32::from(*token == Token::Punct(')'));
        if depth < 0 {
            break;
        }
    }
    items
}

fn foreign_key_alteration(tokens: &[Token]) -> Option<Effect> {
    let adds_action = after(tokens, "DELETE UPDATE").any(|it| it[0].is("CASCADE SET"));
    let drops_one = after(tokens, "DROP").any(|it| it[0].is("FOREIGN CONSTRAINT"));
    (adds_action || drops_one).then_some(Effect::ForeignKeysAltered { adds_action })
}

fn repartitioning(tokens: &[Token]) -> Option<Effect> {
    if after(tokens, "REMOVE").any(|it| it[0].is("PARTITIONING")) {
        return Some(Effect::Repartitioned(PartitionStatement::Redefine));
    }
    let at = (1..tokens.len().saturating_sub(1)).find(|&at| tokens[at].is("PARTITION"))?;
    let verb = &tokens[at - 1];
    let rest = &tokens[at + 1..];
    let listed = (0..rest.len()).step_by(2).take_while(|&at| at == 0 || rest[at - 1] == Token::Punct(','));
    let names = Vec::from_iter(listed.filter_map(|at| rest[at].name().map(str::to_owned)));
    Some(Effect::Repartitioned(if rest[0].is("BY") || verb.is("COALESCE") {
        PartitionStatement::Redefine
    } else if verb.is("TRUNCATE") && rest[0].is("ALL") {
        return Some(Effect::Truncated);
    } else if verb.is("TRUNCATE") {
        PartitionStatement::Truncate(names)
    } else if verb.is("DROP CONVERT") {
        PartitionStatement::Drop(names)
    } else if verb.is("REORGANIZE ADD") {
        PartitionStatement::Reorganize(names)
    } else {
        return None;
    }))
}

#[cfg(test)]
mod tests {
    use super::Effect::*;
    use super::PartitionStatement::*;
    use super::*;

    #[test]
    fn the_tables_that_a_statement_affects_are_found() {
        for (text, effect, expected) in [
            ("truncate /* x */ Orders", Truncated, &["s.Orders"][..]),
            ("-- why\nTRUNCATE TABLE `a``b` . `c d`", Truncated, &["a`b.c d"]),
            ("SET STATEMENT max_statement_time=1 FOR TRUNCATE é", Truncated, &["s.é"]),
            ("TRUNCATE online.orders", Truncated, &["online.orders"]),
            ("ALTER ONLINE TABLE a CHANGE b online int", Renamed("b".into(), "online".into()), &["s.a"]),
            ("ALTER TABLE a DROP CONSTRAINT b", ForeignKeysAltered { adds_action: false }, &["s.a"]),
            (
                "ALTER TABLE a ADD b int REFERENCES c ON DELETE SET NULL",
                ForeignKeysAltered { adds_action: true },
                &["s.a"],
            ),
            ("rename /* gh-ost */ table s.a to s._a_del, _a_gho to `a`", Replaced, &["s._a_del", "s.a"]),
            (r"ALTER TABLE b ADD c text COMMENT 'rename to \'x\\', RENAME TO o.a", Replaced, &["o.a"]),
            ("/*!50100 ALTER TABLE a EXCHANGE PARTITION p WITH TABLE b */", Replaced, &["s.b", "s.a"]),
            ("DROP TABLE IF EXISTS `a`,o.b /* generated by server */", Replaced, &["s.a", "o.b"]),
            ("ALTER TABLE a TRUNCATE PARTITION all", Truncated, &["s.a"]),
            (
                "ALTER TABLE a DROP PARTITION IF EXISTS p, `q`",
                Repartitioned(Drop(vec!["p".into(), "q".into()])),
                &["s.a"],
            ),
            ("ALTER TABLE a CONVERT PARTITION p TO TABLE b", Repartitioned(Drop(vec!["p".into()])), &["s.a"]),
            ("ALTER TABLE a ADD PARTITION (PARTITION p VALUES IN (1))", Repartitioned(Reorganize(vec![])), &["s.a"]),
            ("ALTER TABLE a ADD c int PARTITION BY KEY (c)", Repartitioned(Redefine), &["s.a"]),
            ("ALTER TABLE a CONVERT TABLE b TO PARTITION p", Replaced, &["s.b", "s.a"]),
            ("ALTER TABLE a RENAME COLUMN b TO c, CHANGE d d int", Renamed("b".into(), "c".into()), &["s.a"]),
            ("ALTER TABLE a CHANGE COLUMN `b` c int", Renamed("b".into(), "c".into()), &["s.a"]),
            ("ALTER TABLE a ADD (b int, c decimal(3, 1) DEFAULT 1)", ColumnAltered("c".into()), &["s.a"]),
            ("ALTER TABLE a DROP b, ADD c int DEFAULT NULL, ADD COLUMN `b` int", ColumnAltered("b".into()), &["s.a"]),
            ("ALTER TABLE a MODIFY b int AS (c + 1), MODIFY d int DEFAULT 1", ColumnAltered("b".into()), &["s.a"]),
            ("ALTER ONLINE IGNORE TABLE a ADD UNIQUE (b)", Replaced, &["s.a"]),
            ("REPLACE INTO p.sums (a, b) SELECT 1, 2 FROM a", Written, &["s.INTO", "p.sums"]),
            ("update a, o.b set c = 1", Written, &["s.a", "o.b"]),
        ] {
            let expected = expected.iter().map(|table| (effect.clone(), table.to_string())).collect();
            assert_eq!(Statement::parse(text, "s", STRICT), Statement::Affects(expected), "{text}");
        }
        assert_eq!(Statement::parse("ROLLBACK TO \"A b\"", "s", ANSI_QUOTES), Statement::RollbackTo("a b".into()));
        for text in ["", "`", "/*", "RENAME USER a TO b", "CREATE TABLE a (truncate int)", "SET PASSWORD FOR truncate"]
        {
            assert_eq!(Statement::parse(text, "s", 0), Statement::Other, "{text}");
        }
    }
}
