//! Parses a token's roles, and compares them with the roles that rules name.
//!
//! The comparison ignores letter case and Unicode normalization. An ambiguous case fails safe: it does not match a role
//! that grants access, and does match a role that restricts it.

use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

use crate::rules::{Guard, Rules, Setting};

/// The lower case of `I` in Turkish, where other languages have `i`.
const DOTLESS_I: char = 'ı';

/// Returns whether `token_role` has the rights of `rule_role`. An ASCII name is matched only by ASCII, because Unicode
/// folds look-alikes such as `ſ` and the Kelvin sign into ASCII letters.
pub fn grants(token_role: &str, rule_role: &str) -> bool {
    if rule_role.is_ascii() {
        return token_role.eq_ignore_ascii_case(rule_role);
    }
    fold_case(token_role.nfd()).eq(fold_case(rule_role.nfd()))
}

/// Returns whether a restriction on `rule_role` applies to `token_role`. This is true whenever `grants` is.
pub fn restricts(token_role: &str, rule_role: &str) -> bool {
    if token_role.is_ascii() && rule_role.is_ascii() {
        return token_role.eq_ignore_ascii_case(rule_role);
    }
    let loosely = |role: &str| {
        let folded: String = fold_case(role.nfkd()).collect();
        folded.replace(DOTLESS_I, "i").replace("i\u{307}", "i")
    };
    grants(token_role, rule_role) || loosely(token_role) == loosely(rule_role)
}

/// Folds via upper case, which unifies letters that have two lower cases, such as `ς` and `σ`, or `ß` and `ss`.
fn fold_case(text: impl Iterator<Item = char>) -> impl Iterator<Item = char> {
    let upper = |letter: char| {
        let is_kept = letter == DOTLESS_I;
        letter.to_uppercase().map(move |upper| if is_kept { letter } else { upper })
    };
    text.flat_map(char::to_lowercase).flat_map(upper).flat_map(char::to_lowercase).nfd()
}

/// Returns the roles that some rule restricts.
pub fn restricted(rules: &Rules) -> Vec<String> {
    let lists = rules.0.iter().flat_map(|rule| &rule.settings).filter_map(|setting| match &setting.value {
        Setting::Guard(Guard::ReadDenyRoles(roles) | Guard::RowScopeRoles(roles)) => Some(roles),
        _ => None,
    });
    lists.flatten().cloned().collect()
}

/// Returns `None` if the token claim is neither a list of strings nor one role. Treating a malformed value as "no
/// roles" would lift the restrictions on the roles that it contains.
pub fn parse(claim: Option<&Value>, restricted: &[String]) -> Option<Vec<String>> {
    match claim {
        None | Some(Value::Null) => Some(Vec::new()),
        Some(Value::Array(items)) => items.iter().map(|item| item.as_str().map(str::to_owned)).collect(),
        Some(Value::String(text)) => (!is_packed_list(text, restricted)).then(|| vec![text.clone()]),
        Some(_) => None,
    }
}

/// Returns whether the string seems to contain several roles, as some issuers send them. A role's name may contain
/// spaces, so those count as separators only if reading the string as one role would lift a restriction.
fn is_packed_list(text: &str, restricted: &[String]) -> bool {
    let is_restricted = |role: &str| restricted.iter().any(|rule_role| restricts(role, rule_role));
    let mut words = text.split(|it: char| it.is_whitespace() || ";|".contains(it));
    !is_restricted(text) && (text.contains(',') || text.starts_with(['[', '{']) || words.any(is_restricted))
}
