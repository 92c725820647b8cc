//! Who may use the console, and from which origin.

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use axum::Router;
use axum::routing::get;
use jsonwebtoken::{Algorithm, EncodingKey};
use serde_json::json;

use super::{add_note, operator, project, write};
use crate::auth::{public_jwk, sign};
use crate::support::Engine::Sqlite;
use crate::support::{App, Reply, assert_contains, client};

const DELIVERY: [&str; 7] = ["overview", "events", "timeline", "event", "causes", "replay", "discard"];

#[tokio::test]
async fn delivery_takes_the_role_and_a_tenant_that_can_be_read() {
    let app = project(Sqlite).await.serve().await;
    app.receiver.refuse(400, |_| true);
    add_note(&app, "acme", "a").await;
    app.await_dead(1).await;
    let input = json!({"capture": "__outbox", "sink": "hook", "rows": [1], "table": "notes", "key": "a"});
    let odd_tenant = |tenant| json!({"sub": "olga", "roles": "operator", "tenant_id": tenant});
    let clerk = json!({"sub": "carl", "tenant_id": "acme", "roles": ["admin", "finance"]});
    for (claims, status) in [
        (clerk, 403),
        (odd_tenant(json!(["acme"])), 403),
        (odd_tenant(json!("")), 403),
        (json!({"roles": "operator", "exp": 1}), 401),
    ] {
        for call in DELIVERY {
            assert_eq!(app.console(&claims, &format!("delivery.{call}"), input.clone()).await.status, status, "{call}");
        }
        assert!(app.console(&claims, "session", json!({})).await.json["delivery"].is_null());
    }
    app.await_dead(1).await;
}

#[tokio::test]
async fn delivery_takes_the_role_from_a_token_that_the_issuer_has_signed() {
    let [issued, foreign] = [(); 2].map(|()| {
        let pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
        EncodingKey::from_ec_der(pair.to_pkcs8v1().unwrap().as_ref())
    });
    let keys = json!({"keys": [public_jwk("current", Algorithm::ES256, &issued)]}).to_string();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let settings = format!(
        "auth = {{ jwt-secret = {{}}, jwks-url = 'http://{}/', audience = 'api', roles-claim = '/realm/roles' }}",
        listener.local_addr().unwrap()
    );
    tokio::spawn(axum::serve(listener, Router::new().route("/", get(async move || keys))).into_future());
    let app = project(Sqlite).await.with(&settings).serve().await;
    app.receiver.refuse(400, |_| true);
    let claims = |role| json!({"sub": "olga", "aud": "api", "tenant_id": null, "realm": {"roles": [role]}});
    let changed = |member: &str, value| {
        let mut claims = claims("operator");
        claims[member] = value;
        sign(Algorithm::ES256, "current", &issued, &claims)
    };
    let writer = changed("tenant_id", json!("acme"));
    app.with_token(&writer, r#"mutation { a: notes(insert: {id: "a"}) b: notes(insert: {id: "b"}) }"#).await.data();
    app.await_dead(2).await;
    app.receiver.accept_all();
    let ask = async |token: &str, call: &str, row: i64| {
        let key = if row == 1 { "a" } else { "b" };
        let input = json!({"capture": "__outbox", "sink": "hook", "rows": [row], "table": "notes", "key": key});
        let request = client().post(format!("{}/console/api/delivery.{call}", app.url)).header("origin", &app.url);
        Reply::fetch(request.bearer_auth(token).body(input.to_string())).await
    };

    let calls = || DELIVERY.into_iter().chain(["pause", "resume", "retry"]);
    for (token, status) in [
        (sign(Algorithm::ES256, "current", &issued, &claims("admin")), 403),
        (changed("realm", json!(null)), 403),
        (changed("aud", json!("web")), 401),
        (changed("exp", json!(1)), 401),
        (sign(Algorithm::ES256, "current", &foreign, &claims("operator")), 401),
        (App::sign(&claims("operator")), 401),
    ] {
        for call in calls() {
            assert_eq!(ask(&token, call, 1).await.status, status, "{call} with {token}");
        }
    }
    assert_eq!(app.db.count("__afterword_deliveries WHERE state = 'dead'").await, 2);

    let token = sign(Algorithm::ES256, "current", &issued, &claims("operator"));
    for call in calls().filter(|call| !["discard", "replay"].contains(call)) {
        ask(&token, call, 1).await.ok_json();
    }
    assert_eq!(ask(&token, "replay", 1).await.ok_json()["applied"], 1);
    assert_eq!(app.changes().await, ["notes.insert a"]);
    assert_eq!(ask(&token, "discard", 2).await.ok_json()["applied"], 1);
    assert_contains(&app.log(), &["delivery.pause", "delivery.discard", "olga"]);
}

#[tokio::test]
async fn a_call_must_be_a_post_from_the_consoles_origin() {
    let app = project(Sqlite).await.with("server.cors-origins = ['*']").serve().await;
    write(&app, "acme", "refunds(insert: {cents: 1})").await;
    let (url, token) = (format!("{}/console/api/sets.approve", app.url), App::sign(&operator(Some("acme"))));
    let send = async |headers: &[(&str, &str)]| {
        let request = client().post(&url).bearer_auth(&token).body(r#"{"id": "1"}"#);
        let response =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value)).send().await;
        assert!(!response.as_ref().unwrap().headers().contains_key("access-control-allow-origin"));
        response.unwrap().status()
    };
    for headers in [
        &[][..],
        &[("origin", "null")],
        &[("origin", "https://elsewhere.example")],
        &[("origin", &app.url), ("sec-fetch-site", "same-site")],
    ] {
        assert_eq!(send(headers).await, 403, "{headers:?}");
    }
    assert_eq!(client().get(&url).header("origin", &app.url).bearer_auth(&token).send().await.unwrap().status(), 405);
    assert_eq!(app.db.count("change_sets WHERE state = 'held'").await, 1);
    // As behind a proxy that rewrites `Host`.
    assert_eq!(send(&[("origin", "https://proxy.example"), ("sec-fetch-site", "same-origin")]).await, 200);
    assert_contains(&app.log(), &["in the console: change set 1", "sets.approve", "olga"]);
}

#[tokio::test]
async fn without_tokens_it_answers_only_under_a_loopback_name() {
    let app = project(Sqlite).await.with("auth = { jwt-secret = {}, disabled = true }").serve().await;
    for (host, status) in
        [("localhost:1234", 200), ("[::1]", 200), ("rebound.example", 403), ("localhost.example", 403)]
    {
        let page = client().get(format!("{}/console", app.url));
        let call = client().post(format!("{}/console/api/delivery.overview", app.url)).body("{}");
        for request in [page, call] {
            let request = request.header("host", host).header("origin", format!("http://{host}"));
            assert_eq!(Reply::fetch(request).await.status, status, "{host}");
        }
    }
    let mut app = app;
    app.configure("server.listen = '0.0.0.0:0'");
    assert_contains(&app.run(&["check"]).stderr, &["the console is closed off loopback"]);
}

#[tokio::test]
async fn it_is_served_with_or_without_the_api_unless_it_is_off() {
    for (settings, status) in
        [("server.graphql = false", 200), ("server.console = false", 404), ("server.graphql = false\nauth = {}", 404)]
    {
        let app = project(Sqlite).await.with(settings).serve().await;
        assert_eq!(app.get("/console/").await.status, status, "{settings}");
        assert_eq!(app.console(&operator(None), "delivery.overview", json!({})).await.status, status, "{settings}");
    }
    let unguarded = project(Sqlite).await.with("server = { graphql = false, console = true }\nauth = {}");
    assert_contains(&unguarded.fail(&["migrate"]), &["[auth] does not say how callers are checked"]);
}

#[tokio::test]
async fn bad_input_is_refused_with_its_cause() {
    let app = project(Sqlite).await.serve().await;
    for (call, input, status, words) in [
        ("delivery.events", json!({"since": "soon"}), 400, "`soon` is not a time"),
        ("delivery.events", json!({"colour": "red"}), 400, "colour"),
        ("delivery.events", json!({"sink": "hok"}), 404, "hook"),
        ("delivery.events", json!({"capture": "log:none"}), 404, "no capture"),
        ("delivery.events", json!({"key": "k".repeat(70_000)}), 413, "64"),
        ("delivery.event", json!({"rows": [7]}), 404, "no such event"),
        ("delivery.timeline", json!({"table": "notes"}), 400, "a key"),
        ("delivery.discard", json!({}), 400, "name a `capture`"),
        ("sets.undo", json!({"id": "one"}), 400, "whole number"),
        ("sets.forget", json!({}), 404, "no call"),
    ] {
        let reply = app.console(&operator(None), call, input).await;
        assert!(reply.status == status && reply.text.contains(words), "{call}: {} {}", reply.status, reply.text);
    }
}
