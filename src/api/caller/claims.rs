//! Reads and sets token claims. A token claim is addressed by name, or by a JSON pointer if that begins with `/`.

use serde_json::{Value, json};

pub fn find<'a>(claims: &'a Value, claim: &str) -> Option<&'a Value> {
    if claim.starts_with('/') { claims.pointer(claim) } else { claims.get(claim) }
}

/// Returns the token claim as an identifier, or `None` if it is missing, empty, or neither a string nor an integer.
pub fn text(claims: &Value, claim: &str) -> Option<String> {
    match find(claims, claim)? {
        Value::String(text) if !text.is_empty() => Some(text.clone()),
        Value::Number(number) if !number.is_f64() => Some(number.to_string()),
        _ => None,
    }
}

pub fn set(claims: &mut Value, claim: &str, value: Value) {
    let path: Vec<String> = match claim.strip_prefix('/') {
        Some(pointer) => pointer.split('/').map(|step| step.replace("~1", "/").replace("~0", "~")).collect(),
        None => vec![claim.to_owned()],
    };
    let mut target = claims;
    for step in path {
        if !target.is_object() {
            *target = json!({});
        }
        target = &mut target[step];
    }
    *target = value;
}
