//! The HTTP routes, and bad requests that must be rejected without harming the server.

mod editor;
mod fairness;
mod protocol;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use serde_json::json;

use crate::support::Engine::Sqlite;
use crate::support::{App, Project, Reply, SHOP, assert_contains, client};

async fn open_shop(settings: &str) -> App {
    let schema = [SHOP, "CREATE TABLE docs (id {key}, body json)"].concat();
    let project = Project::new(Sqlite, &schema, "").await;
    project.with("auth = { jwt-secret = {}, disabled = true }").with(settings).serve().await
}

#[tokio::test]
async fn malformed_requests_get_their_code_and_the_server_goes_on() {
    let app = open_shop("").await;
    for body in [&b""[..], b"{", b"null", b"[]", b"{}", br#"{"query": 1}"#, b"{\"query\": \"\xff\"}"] {
        let reply = Reply::fetch(app.post(body)).await;
        assert_eq!(reply.status, 400);
        reply.error("BAD_INPUT");
    }
    for query in [
        "",
        "{",
        "{ nothing }",
        "{ orders }",
        "\0é🚀",
        "{ orders(filter: {status: {_eq: \"\\ud800\"}}) { total } }",
        "subscription { orders { total } }",
        "query A { __typename } query B { __typename }",
        "{ ...A } fragment A on Query { ...A }",
        "{ a: orders { total } a: customers { total } }",
        "type Extra { a: Int }",
        "mutation { orders(insert: {id: 1e400}) }",
        "mutation { orders(insert: {note: \"a\", note: \"b\"}) }",
        "mutation { docs(insert: {body: {a: 1e99999999999999999999}}) }",
    ] {
        app.query(query).await.error("BAD_INPUT");
    }
    for variables in [
        "[]",
        "7",
        r#"{"v": 7}"#,
        r#"{"v": [{}]}"#,
        r#"{"v": {"id": "x"}}"#,
        r#"{"v": {"note": "\ud800"}}"#,
        r#"{"v": {"x": 1}}"#,
    ] {
        app.with_variables("mutation($v: Insert_orders) { orders(insert: $v) }", variables).await.error("BAD_INPUT");
    }
    let as_form = client()
        .post(format!("{}/graphql", app.url))
        .header("content-type", "text/plain")
        .body(r#"{"query": "{ __typename }"}"#);
    assert_eq!(Reply::fetch(as_form).await.status, 415);
    assert_eq!(app.query("{ orders { total } }").await.data()["orders"]["total"], 0);
    assert!(!app.log().contains("panic"));
}

fn nested(open: &str, middle: &str, close: &str, depth: usize) -> String {
    [open.repeat(depth), middle.to_owned(), close.repeat(depth)].concat()
}

#[tokio::test]
async fn nesting_is_allowed_up_to_the_limit_and_no_further() {
    let app = open_shop("").await;
    let selection = |last: &str| {
        format!(
            "{{ {} }}",
            nested("customers { orders { data { ", last, "} } }", 10).replacen("customers {", "customers { data {", 1)
                + "}"
        )
    };
    app.query(&selection("id")).await.data();
    assert_contains(&app.query(&selection("customers { id }")).await.error("TOO_LARGE"), &["`depth` of 32"]);

    let by_variable = "mutation($v: JSON) { docs(insert: {body: $v}) }";
    for (depth, is_allowed) in [(31, true), (32, false), (100_000, false)] {
        let list = nested("[", "1", "]", depth);
        for reply in [
            app.mutate(&format!("docs(insert: {{body: {list}}})")).await,
            app.with_variables(by_variable, &format!(r#"{{"v": {list}}}"#)).await,
        ] {
            if is_allowed { drop(reply.data()) } else { assert_contains(&reply.error("TOO_LARGE"), &["depth"]) }
        }
    }
    let chain: String = (0..5000).map(|n| format!("fragment F{n} on Query {{ ...F{} }}", n + 1)).collect();
    for query in [
        nested("{ a ", "", "}", 100_000),
        format!("{{ ...F0 }} {chain}"),
        format!("query($v: {}) {{ a }}", nested("[", "Int", "]", 100_000)),
    ] {
        assert_contains(&app.query(&query).await.error("TOO_LARGE"), &["depth"]);
    }
    app.query("{ __typename }").await.data();
}

#[tokio::test]
async fn a_request_that_is_or_grows_too_large_is_refused() {
    let app = open_shop(r#"limits.body = "64KiB""#).await;
    let body = json!({"query": format!("{{ __typename }} #{}", "x".repeat(70_000))}).to_string();
    let unsized_body = reqwest::Body::wrap_stream(futures_util::stream::iter([std::io::Result::Ok(body.clone())]));
    for reply in [Reply::fetch(app.post(body)).await, Reply::fetch(app.post(unsized_body)).await] {
        assert_eq!(reply.status, 413);
        assert_contains(&reply.error("TOO_LARGE"), &["`body`"]);
    }
    let doubling: String = (0..30).map(|n| format!("fragment F{n} on Query {{ ...F{0} ...F{0} }}", n + 1)).collect();
    assert_contains(
        &app.query(&format!("{{ ...F0 }} {doubling} fragment F30 on Query {{ __typename }}")).await.error("TOO_LARGE"),
        &["`fields`"],
    );
    let schemas: String = (0..400).map(|n| format!("s{n}: __schema {{ types {{ fields {{ name }} }} }}")).collect();
    assert_contains(&app.query(&format!("{{ {schemas} }}")).await.error("TOO_LARGE"), &["introspection"]);
    let members: String = (0..2001).map(|n| format!("a{n}: 1 ")).collect();
    assert_contains(
        &app.mutate(&format!("docs(insert: {{body: {{{members}}}}})")).await.error("TOO_LARGE"),
        &["variable"],
    );
    let reused = format!("mutation($v: String) {{ orders_batch(actions: [{}]) }}", "{insert: {note: $v}}".repeat(100));
    assert_contains(
        &app.with_variables(&reused, &json!({"v": "x".repeat(1000)}).to_string()).await.error("TOO_LARGE"),
        &["`body`"],
    );
    app.query("{ __typename }").await.data();
}

#[tokio::test]
async fn a_client_that_sends_all_before_it_reads_gets_its_413() {
    let app = open_shop("").await;
    let mut stream = TcpStream::connect(app.url.trim_start_matches("http://")).unwrap();
    let body = " ".repeat(40 << 20);
    let head = format!(
        "POST /graphql HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\ncontent-length: {}",
        body.len()
    );
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
    assert_contains(&BufReader::new(stream).lines().next().unwrap().unwrap(), &["413"]);
}

#[tokio::test]
async fn a_connection_outlasts_an_answer_that_needed_no_body() {
    let app = open_shop("").await;
    let mut stream = TcpStream::connect(app.url.trim_start_matches("http://")).unwrap();
    let body = " ".repeat(20 << 20);
    for path in ["/graphql", "/console/api/delivery.events", "/healthz", "/nowhere"] {
        write!(stream, "POST {path} HTTP/1.1\r\nhost: test\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
    }
    write!(stream, "GET /healthz HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n").unwrap();
    let answers = std::io::read_to_string(stream).unwrap();
    assert_eq!((answers.matches("HTTP/1.1 4").count(), answers.matches("HTTP/1.1 200").count()), (4, 1), "{answers}");
}

#[tokio::test]
async fn introspection_answers_a_query_as_deep_as_stock_clients_send() {
    let app = open_shop("").await;
    let query = format!(
        "query($old: Boolean = true) {{ orders {{ total }} __schema {{ queryType {{ name }} mutationType {{ name }} subscriptionType {{ name }}
           directives {{ name locations args {{ ...Input }} }}
           types {{ kind name description inputFields {{ ...Input }} enumValues(includeDeprecated: $old) {{ name }}
             interfaces {{ ...Ref }} possibleTypes {{ ...Ref }} fields {{ name isDeprecated args {{ ...Input }} type {{ ...Ref }} }} }} }} }}
         fragment Input on __InputValue {{ name defaultValue type {{ ...Ref }} }}
         fragment Ref on __Type {{ {} }}",
        nested("kind name ofType { ", "name", "}", 9)
    );
    let data = app.query(&query).await.data();
    assert_eq!(json!([data["orders"]["total"], data["__schema"]["mutationType"]["name"]]), json!([0, "Mutation"]));
    let input = data["__schema"]["types"].as_array().unwrap().iter().find(|it| it["name"] == "Update_orders").unwrap();
    assert_eq!(
        json!([input["inputFields"][0]["name"], input["inputFields"][0]["type"]["name"]]),
        json!(["id", "BigInt"])
    );
}

#[tokio::test]
async fn only_listed_origins_may_call_from_a_browser() {
    let app = open_shop(r#"server.cors-origins = ["https://App.example/"]"#).await;
    for (origin, is_allowed) in [("https://app.example", true), ("https://other.example", false)] {
        let preflight = client().request(reqwest::Method::OPTIONS, format!("{}/graphql", app.url));
        let response =
            preflight.header("origin", origin).header("access-control-request-method", "POST").send().await.unwrap();
        assert_eq!(response.headers().contains_key("access-control-allow-origin"), is_allowed);
        assert_contains(response.headers()["access-control-allow-headers"].to_str().unwrap(), &["idempotency-key"]);
    }
}

#[tokio::test]
async fn without_the_api_it_needs_no_auth_and_still_delivers() {
    let app = Project::new(Sqlite, "", "").await.with("auth = {}\nserver.graphql = false").serve().await;
    assert_eq!((app.get("/healthz").await.status, app.query("{ __typename }").await.status), (200, 404));
    app.db.add_events(1, "1", 0).await;
    assert_eq!(app.events().await.len(), 1);
}
