//! Resolves names in the rules to the catalog's schemas, tables and columns.

use super::catalog::Table;
use crate::problem::{ErrorScope, Problems, quoted, suggest};
use crate::rules::Name;

/// Returns the positions of the `known` names that `name` matches. An exact spelling wins over names that differ only
/// by case. Without an exact spelling, several matches are an error.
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

/// Returns the column that a rule's value names, or reports an error if there is none.
pub fn column(table: &Table, name: &Name, problems: &mut Problems) -> Option<usize> {
    let found = matching(name, table.column_names(), problems).first().copied().filter(|_| !name.is_wildcard());
    if found.is_none() {
        let message = format!("`{}` has no column `{}`", table.full_name(), name.text);
        let hint = suggest(&name.text, table.column_names());
        problems.scoped(|| ErrorScope::MissingColumn(vec![table.full_name()]), |it| it.error(name.span, message, hint));
    }
    found
}
