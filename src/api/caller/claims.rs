//! A claim by its name, or by a JSON pointer if that begins with `/`.

use serde_json::{Value, json};

pub fn find<'a>(claims: &'a Value, claim: &str) -> Option<&'a Value> {
    if claim.starts_with('/') { claims.pointer(claim) } else { claims.get(claim) }
}

/// A claim that is empty, or neither a string nor a whole number, names nobody.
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
    let mut place = claims;
    for step in path {
        if !place.is_object() {
            *place = json!({});
        }
        place = &mut place[step];
    }
    *place = value;
}
