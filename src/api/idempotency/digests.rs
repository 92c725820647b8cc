//! The SHA-256 digests that identify a key, its request and the caller's permissions. They are stored, so a change to
//! one makes the keys of the last day unknown.

use aws_lc_rs::digest::{self, Digest, SHA256};
use serde_json::json;
use serde_json::value::RawValue;

use crate::api::caller::{Caller, Context, claims};
use crate::value::LazyJson;

/// The token claims that change when a token is renewed.
const RENEWED_CLAIMS: [&str; 4] = ["exp", "iat", "nbf", "jti"];

pub struct RequestText<'a> {
    pub query: &'a str,
    pub operation_name: Option<&'a str>,
    pub variables: Option<&'a RawValue>,
}

/// Each part is preceded by its length, so that no two lists have the same input.
fn digest_of(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Digest {
    let mut context = digest::Context::new(&SHA256);
    for part in parts {
        context.update(&(part.as_ref().len() as u64).to_be_bytes());
        context.update(part.as_ref());
    }
    context.finish()
}

/// A caller is a user of one issuer and tenant. A token without a user is identified by its other claims.
pub fn key(caller: &Caller, key: &str) -> String {
    let mut identity = json!([caller.claims.get("iss"), caller.tenant, caller.user]);
    if let (None, Some(claims)) = (&caller.user, caller.claims.as_object()) {
        identity = claims.iter().filter(|(name, _)| !RENEWED_CLAIMS.contains(&&***name)).map(|it| json!(it)).collect();
    }
    hex::encode(digest_of([&identity.to_string(), key]))
}

/// Includes the key, which is not stored, so that the digest alone cannot confirm a guess at the request's values.
pub fn request(key: &str, request: &RequestText, max_depth: usize) -> String {
    let variables = match request.variables {
        // A variable's own nesting starts one level down.
        Some(raw) if LazyJson::check(raw, max_depth + 1).is_err() => digest_of([raw.get()]),
        given => json_digest(LazyJson::from_checked(given.map_or("{}", RawValue::get))),
    };
    let texts = [key, request.query, request.operation_name.unwrap_or_default()].map(str::as_bytes);
    hex::encode(digest_of(texts.into_iter().chain([variables.as_ref()])))
}

/// Ignores whitespace, escapes and the order of members, which can differ when a client encodes its request again.
fn json_digest(value: LazyJson) -> Digest {
    let mut context = digest::Context::new(&SHA256);
    match value {
        LazyJson::List(items) => {
            context.update(b"[");
            for item in items {
                context.update(json_digest(item).as_ref());
            }
        }
        LazyJson::Object(members) => {
            // A sum does not depend on the order, and needs no memory for sorting. Callers could construct a
            // collision, but only between their own requests.
            let mut sum = [0_u128; 2];
            for (name, value) in members {
                let member = digest_of([name.as_bytes(), json_digest(value).as_ref()]);
                for (total, half) in sum.iter_mut().zip(member.as_ref().as_chunks().0) {
                    *total = total.wrapping_add(u128::from_be_bytes(*half));
                }
            }
            context.update(b"{");
            context.update(sum.map(u128::to_be_bytes).as_flattened());
        }
        scalar => context.update(scalar.to_json().as_bytes()),
    }
    context.finish()
}

/// Covers what decides which rows and columns a user may see: the roles, and the token claims of the row scopes.
pub fn permissions(Context { caller, model, .. }: Context) -> String {
    let scopes = model.tables.iter().filter_map(|table| table.guards.policy.as_ref()?.row_scope.as_ref());
    let scopes = scopes.filter_map(|(_, claim)| Some(json!([claim, claims::find(&caller.claims, claim)?])));
    let mut parts = Vec::from_iter(scopes.chain(caller.roles.iter().map(|role| json!(role))).map(|it| it.to_string()));
    parts.sort();
    parts.dedup();
    hex::encode(digest_of(parts))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(variables: &str) -> String {
        let variables = serde_json::from_str(variables).unwrap();
        request("key", &RequestText { query: "query", operation_name: None, variables }, 4)
    }

    #[test]
    fn only_the_values_of_variables_count() {
        assert_eq!(of(r#"{"a": {"b": 1, "c": "é"}, "d": []}"#), of(r#"{"d":[],"a":{"c":"\u00e9","b":1}}"#));
        assert_eq!(of("null"), of("{}"));
        let different = [
            r#"{"a": 1, "b": 2}"#,
            r#"{"a": 2, "b": 1}"#,
            r#"{"a": "1", "b": 2}"#,
            r#"{"a": [1, 2]}"#,
            r#"{"a": [2, 1]}"#,
            r#"{"a": [[2], 1]}"#,
            r#"{"a": []}"#,
            r#"{"a": {}}"#,
            r#"{"a": null}"#,
            r#"{"a": [[[[[[1]]]]]]}"#,
            r#"{"a": [[[[[[2]]]]]]}"#,
            "{}",
        ];
        assert_eq!(std::collections::HashSet::from(different.map(of)).len(), different.len());
    }
}
