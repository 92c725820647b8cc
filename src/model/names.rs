//! Finds what a name in the rules refers to.

use super::catalog::Table;
use crate::problem::{Problems, Scope, quoted, suggest};
use crate::rules::Name;

/// The positions of the `known` names that `name` matches. An exact spelling wins over those that
/// differ by case; without one, two such names are an error.
pub fn matching<'a>(name: &Name, known: impl Iterator<Item = &'a str>, problems: &mut Problems) -> Vec<usize> {
    let mut found: Vec<_> = known.enumerate().filter(|(_, known)| name.matches(known)).collect();
    if !name.is_wildcard() && found.len() > 1 {
        if found.iter().any(|(_, known)| *known == name.text) {
            found.retain(|(_, known)| *known == name.text);
        } else {
            let choices = quoted(found.iter().map(|(_, known)| known));
            problems.error(name.span, format!("`{}` could mean any of {choices}", name.text), "match its letter case");
        }
    }
    found.into_iter().map(|(position, _)| position).collect()
}

/// The one column that a value names.
pub fn column(table: &Table, name: &Name, problems: &mut Problems) -> Option<usize> {
    let found = matching(name, table.column_names(), problems).first().copied().filter(|_| !name.is_wildcard());
    if found.is_none() {
        let message = format!("`{}` has no column `{}`", table.full_name(), name.text);
        let hint = suggest(&name.text, table.column_names());
        problems.scoped(|| Scope::MissingColumn(vec![table.full_name()]), |it| it.error(name.span, message, hint));
    }
    found
}
