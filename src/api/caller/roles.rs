//! The roles claim, and how a token's role is compared with a rule's.
//!
//! Letter case is ignored, and so is the way in which an accent is encoded. Where Unicode leaves doubt, a
//! role that grants something does not match, and a role that restricts its holder does.

use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

use crate::rules::{Guard, Rules, Setting};

/// Turkish has it as the lower case of `I`, and other languages have `i`.
const DOTLESS_I: char = 'ı';

/// Whether the `held` role has the rights of the `named` one. A name in ASCII is matched only by ASCII, since
/// Unicode folds look-alikes such as `ſ` and the Kelvin sign into it.
pub fn grants(held: &str, named: &str) -> bool {
    if named.is_ascii() {
        return held.eq_ignore_ascii_case(named);
    }
    fold_case(held.nfd()).eq(fold_case(named.nfd()))
}

/// Whether the `held` role is bound by a restriction on the `named` one. It is whenever `grants` holds.
pub fn restricts(held: &str, named: &str) -> bool {
    if held.is_ascii() && named.is_ascii() {
        return held.eq_ignore_ascii_case(named);
    }
    let loosely = |role: &str| {
        let folded: String = fold_case(role.nfkd()).collect();
        folded.replace(DOTLESS_I, "i").replace("i\u{307}", "i")
    };
    grants(held, named) || loosely(held) == loosely(named)
}

/// Passing through upper case joins letters that have two lower cases, such as `ς` and `σ`, or `ß` and `ss`.
fn fold_case(text: impl Iterator<Item = char>) -> impl Iterator<Item = char> {
    let upper = |letter: char| {
        let is_kept = letter == DOTLESS_I;
        letter.to_uppercase().map(move |upper| if is_kept { letter } else { upper })
    };
    text.flat_map(char::to_lowercase).flat_map(upper).flat_map(char::to_lowercase).nfd()
}

/// The roles to which the rules apply a restriction.
pub fn restricted(rules: &Rules) -> Vec<String> {
    let named = rules.0.iter().flat_map(|rule| &rule.settings).filter_map(|setting| match &setting.value {
        Setting::Guard(Guard::ReadDenyRoles(roles) | Guard::RowScopeRoles(roles)) => Some(roles),
        _ => None,
    });
    named.flatten().cloned().collect()
}

/// `None` if the claim is neither a list of strings nor one role. Reading such a claim as no roles would
/// lift the restrictions on those that it holds.
pub fn read(claim: Option<&Value>, restricted: &[String]) -> Option<Vec<String>> {
    match claim {
        None | Some(Value::Null) => Some(Vec::new()),
        Some(Value::Array(items)) => items.iter().map(|item| item.as_str().map(str::to_owned)).collect(),
        Some(Value::String(text)) => (!is_packed_list(text, restricted)).then(|| vec![text.clone()]),
        Some(_) => None,
    }
}

/// Some issuers pack several roles into one string. A role's own name may have spaces, so those count as
/// separators only where the other reading would lift a restriction.
fn is_packed_list(text: &str, restricted: &[String]) -> bool {
    let is_restricted = |role: &str| restricted.iter().any(|named| restricts(role, named));
    let mut words = text.split(|it: char| it.is_whitespace() || ";|".contains(it));
    !is_restricted(text) && (text.contains(',') || text.starts_with(['[', '{']) || words.any(is_restricted))
}
