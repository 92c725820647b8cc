//! The GraphQL over HTTP specification: methods, media types and statuses.

use std::process::Command;

use serde_json::json;

use super::open_shop;
use crate::support::Engine::Sqlite;
use crate::support::{App, Reply, SHOP, assert_contains, client};

const JSON: &str = "application/json";
const GRAPHQL_RESPONSE: &str = "application/graphql-response+json";

#[tokio::test]
async fn every_audit_of_graphql_http_passes() {
    let app = open_shop("").await;
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/product/http/audit.js");
    let output = Command::new("node").args([script, &format!("{}/graphql", app.url)]).output().unwrap();
    assert!(output.status.success(), "run `npm ci` first: {}", String::from_utf8_lossy(&output.stderr));
    let report = String::from_utf8(output.stdout).unwrap();
    let (passed, failed): (Vec<_>, Vec<_>) = report.lines().partition(|line| line.starts_with("ok "));
    assert!(failed.is_empty() && passed.len() >= 60, "{} passed, and not {failed:#?}", passed.len());
}

#[tokio::test]
async fn a_request_error_has_no_data_and_the_status_of_the_preferred_media_type() {
    let app = open_shop("").await;
    let post = |accept, query, variables: &serde_json::Value| {
        app.post(json!({"query": query, "operationName": "B", "variables": variables}).to_string())
            .header("accept", accept)
    };
    for (query, variables) in [
        ("{ nothing }", json!(null)),
        ("query A { __typename }", json!(null)),
        ("query B($n: Int!) { orders(limit: $n) { total } }", json!({})),
        ("query B($n: Int!) { orders(limit: $n) { total } }", json!({"n": "many"})),
        ("query B($n: Int!) { orders(limit: $n) { total } }", json!({"n": 2_000_000_000})),
        ("query B($n: Boolean!) { __typename @skip(if: $n) }", json!({"n": 1})),
        ("query B($n: String!) { __type(name: $n) { name } }", json!({"n": 1})),
        ("mutation B($n: Insert_orders) { orders(insert: $n) }", json!({"n": {"id": []}})),
    ] {
        for (accept, status) in [(JSON, 200), (GRAPHQL_RESPONSE, 400)] {
            let reply = Reply::fetch(post(accept, query, &variables)).await;
            assert!(reply.status == status && reply.json.get("data").is_none(), "{query}: {}", reply.text);
        }
    }
    let refused = post(GRAPHQL_RESPONSE, "mutation B { customers(insert: {}) }", &json!(null));
    let refused = Reply::fetch(refused).await;
    assert!(refused.status == 200 && refused.json.get("data").is_some(), "{}", refused.text);

    for (accept, expected) in [
        ("*/*", JSON),
        ("text/plain", JSON),
        ("no type;;", JSON),
        ("application/graphql-response+json;q=0.5, application/json", JSON),
        ("application/graphql-response+json; q=0, */*", JSON),
        ("application/graphql-response+json;charset=utf-8;q=0.1, application/*;q=0.2", JSON),
        ("application/json;q=0.9, application/graphql-response+json", GRAPHQL_RESPONSE),
        ("application/json;q=0, */*", GRAPHQL_RESPONSE),
        ("*/*, Application/GraphQL-Response+JSON", GRAPHQL_RESPONSE),
        ("application/graphql-response+json, application/json, multipart/mixed", GRAPHQL_RESPONSE),
        ("application/graphql-response+json; charset=utf-8, application/json; charset=utf-8", GRAPHQL_RESPONSE),
    ] {
        let sent =
            post(accept, "query A { a: __typename } query B { b: __typename }", &json!(null)).send().await.unwrap();
        assert_eq!(sent.headers()["content-type"], expected, "{accept}");
        assert_eq!(sent.text().await.unwrap(), r#"{"data":{"b":"Query"}}"#);
    }
}

#[tokio::test]
async fn a_get_needs_a_token_is_not_cached_and_never_writes() {
    let app = App::start(Sqlite, SHOP, "").await;
    let get = |parameters: &str| client().get(format!("{}/graphql?{parameters}", app.url));
    let signed = |parameters: &str| get(parameters).bearer_auth(App::sign(&json!({"sub": "ann"})));
    assert_eq!(Reply::fetch(get("query={__typename}")).await.status, 401);

    let both = "query=query+A($n:Int){orders(limit:$n){limit}}+mutation+B{orders(insert:{})}";
    let read = signed(&format!("{both}&operationName=A&variables=%7B%22n%22:7%7D&extensions=")).send().await.unwrap();
    assert_eq!(read.headers()["cache-control"], "no-store");
    assert_eq!(read.text().await.unwrap(), r#"{"data":{"orders":{"limit":7}}}"#);
    let write = signed(&format!("{both}&operationName=B")).send().await.unwrap();
    assert_eq!((write.status().as_u16(), write.headers()["allow"].to_str().unwrap()), (405, "POST"));
    assert_eq!(app.db.count("orders").await, 0);

    for (parameters, cause) in [
        ("", "`query`"),
        ("query={__typename}&query={a}", "twice"),
        ("query={__typename}&variables={", "`variables`"),
        ("query={__typename}&variables=1", "`variables`"),
        ("query={__typename}%23%FF", "UTF-8"),
    ] {
        let reply = Reply::fetch(signed(parameters).header("accept", JSON)).await;
        assert_eq!(reply.status, 400);
        assert_contains(&reply.error("BAD_INPUT"), &[cause]);
    }
}
