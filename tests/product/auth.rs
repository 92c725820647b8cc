//! Authentication: tokens, signing keys and roles.

use std::sync::{Arc, Mutex};

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::{rsa, signature};
use axum::Router;
use axum::routing::get;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp};
use serde_json::{Value, json};

use crate::support::Engine::Sqlite;
use crate::support::{App, COUNTERS, Project, Reply, assert_contains, eventually};

const QUERY: &str = "{ counters { total } }";

#[track_caller]
fn assert_refused(reply: Reply) {
    assert_eq!(reply.status, 401, "{}", reply.text);
    reply.error("UNAUTHENTICATED");
}

pub fn sign(algorithm: Algorithm, id: &str, key: &EncodingKey, claims: &Value) -> String {
    let mut header = Header::new(algorithm);
    header.kid = Some(id.to_owned());
    jsonwebtoken::encode(&header, claims, key).unwrap()
}

#[tokio::test]
async fn only_a_current_and_rightly_signed_token_passes() {
    let app = App::start(Sqlite, COUNTERS, "").await;
    let now = get_current_timestamp();
    app.with_token(&App::sign(&json!({"exp": now + 600, "nbf": now + 5})), QUERY).await.data();
    assert_refused(Reply::fetch(app.post(r#"{"query": "{ __typename }"}"#)).await);
    let unsigned =
        format!("{}.{}.", BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#), BASE64_URL_SAFE_NO_PAD.encode("{}"));
    for token in [
        App::sign(&json!({"exp": now - 2})),
        App::sign(&json!({"exp": "never"})),
        App::sign(&json!({"nbf": now + 600})),
        sign(Algorithm::HS256, "", &EncodingKey::from_secret(b"another secret").unwrap(), &json!({})),
        unsigned,
        "nonsense".to_owned(),
    ] {
        assert_refused(app.with_token(&token, QUERY).await);
    }
}

#[tokio::test]
async fn a_token_that_has_passed_still_expires_and_vouches_for_no_other() {
    let app = App::start(Sqlite, COUNTERS, "").await;
    let token = eventually("a token to pass before it expires", async || {
        let token = App::sign(&json!({"exp": get_current_timestamp() + 1}));
        (app.with_token(&token, QUERY).await.status == 200).then_some(token)
    })
    .await;
    assert_refused(app.with_token(&format!("{}.", token.rsplit_once('.').unwrap().0), QUERY).await);
    let refusal = async || Some(app.with_token(&token, QUERY).await).filter(|reply| reply.status != 200);
    assert_contains(&eventually("the token to expire", refusal).await.error("UNAUTHENTICATED"), &["expired"]);
}

#[tokio::test]
async fn the_token_command_follows_the_configuration() {
    let settings = r#"auth = { issuer = "us", audience = "api", roles-claim = "/realm/roles" }"#;
    let app = Project::new(Sqlite, COUNTERS, ":root { tenant-context-key: org }").await.with(settings).serve().await;
    let token = app.succeed(&["token", "--sub", "u1", "--tenant", "acme", "--role", "a", "--role", "b"]);
    app.with_token(&token, QUERY).await.data();
    let claims: Value =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1).unwrap()).unwrap()).unwrap();
    assert_eq!(json!([claims["sub"], claims["org"], claims["realm"]["roles"]]), json!(["u1", "acme", ["a", "b"]]));
    assert!(claims["exp"].as_u64() > Some(get_current_timestamp()));
    for claims in [
        json!({"iss": "us"}),
        json!({"aud": "api"}),
        json!({"iss": "them", "aud": "api"}),
        json!({"iss": "us", "aud": "web"}),
    ] {
        assert_refused(app.with_token(&App::sign(&claims), QUERY).await);
    }
}

#[tokio::test]
async fn with_auth_disabled_every_caller_is_anonymous() {
    let schema = [COUNTERS, "; CREATE TABLE notes (id {key}, org text)"].concat();
    let project = Project::new(Sqlite, &schema, "notes { tenant-filter: org } counters { tenant-filter: none }").await;
    let app = project.with("auth = { jwt-secret = {}, disabled = true }").serve().await;
    Reply::fetch(app.post(json!({"query": QUERY}).to_string())).await.data();
    app.as_tenant("acme", "{ notes { total } }").await.error("ACCESS_DENIED");
    assert_contains(&app.fail(&["token", "--sub", "u"]), &["jwt-secret"]);
}

pub fn public_jwk(id: &str, algorithm: Algorithm, key: &EncodingKey) -> Value {
    let mut jwk = serde_json::to_value(Jwk::from_encoding_key(key, algorithm).unwrap()).unwrap();
    jwk["kid"] = json!(id);
    jwk
}

#[tokio::test]
async fn keys_come_from_the_issuer_and_are_fetched_again_on_an_unknown_id() {
    const PKCS8_HEADER: usize = 26;
    let rsa = EncodingKey::from_rsa_der(
        &rsa::KeyPair::generate(rsa::KeySize::Rsa2048).unwrap().as_der().unwrap().as_ref()[PKCS8_HEADER..],
    );
    let curve = signature::EcdsaKeyPair::generate(&signature::ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
    let curve = EncodingKey::from_ec_der(curve.to_pkcs8v1().unwrap().as_ref());
    let shared = EncodingKey::from_secret(b"listed for all to see").unwrap();
    let altered = |id, member: &str, value| {
        let mut jwk = public_jwk(id, Algorithm::ES256, &curve);
        jwk[member] = json!(value);
        jwk
    };
    let unusable = [
        (json!({"kty": "strange", "kid": "unknown-type"}), "`kty`"),
        (public_jwk("shared", Algorithm::HS256, &shared), "a shared secret"),
        (altered("for-encryption", "use", "enc"), "`use` is not"),
        (altered("long-curve", "crv", "P-521"), "`crv`"),
        (altered("key-wrapping", "alg", "RSA-OAEP"), "not a supported signature"),
        (altered("mismatched", "alg", "RS256"), "does not fit"),
        (altered("garbled", "x", "!"), "malformed"),
    ];
    let listed = unusable.iter().map(|(jwk, _)| jwk.clone()).chain([public_jwk("old", Algorithm::RS256, &rsa)]);
    let listed = json!({"keys": Vec::from_iter(listed)});

    let issuer = Arc::new(Mutex::new((listed, 0)));
    let served = issuer.clone();
    let answer = async move || {
        let (listed, fetches) = &mut *served.lock().unwrap();
        *fetches += 1;
        listed.to_string()
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let settings = format!(
        r#"auth = {{ jwt-secret = {{}}, jwks-url = "http://{}/", audience = "api" }}"#,
        listener.local_addr().unwrap()
    );
    tokio::spawn(axum::serve(listener, Router::new().route("/", get(answer))).into_future());
    let app = Project::new(Sqlite, COUNTERS, "").await.with(&settings).serve().await;
    let claims = json!({"aud": "api"});
    let ask = async |algorithm, id, key| app.with_token(&sign(algorithm, id, key, &claims), QUERY).await;

    for _ in 0..3 {
        ask(Algorithm::RS256, "old", &rsa).await.data();
    }
    assert_eq!(issuer.lock().unwrap().1, 1);
    assert_refused(app.with_token(&sign(Algorithm::RS256, "old", &rsa, &json!({"aud": "web"})), QUERY).await);
    let refused =
        [(Algorithm::HS256, "shared", &shared), (Algorithm::HS256, "old", &shared), (Algorithm::ES256, "new", &curve)];
    let attempts = refused.iter().cycle().take(30).map(|&(algorithm, id, key)| ask(algorithm, id, key));
    futures_util::future::join_all(attempts).await.into_iter().for_each(assert_refused);
    assert!(issuer.lock().unwrap().1 < 10);
    let log = app.log();
    let lines = Vec::from_iter(log.lines().filter(|line| line.contains("cannot be used")));
    assert_eq!(lines.len(), unusable.len(), "{log}");
    for (jwk, cause) in &unusable {
        assert_contains(lines.iter().find(|line| line.contains(&jwk["kid"].to_string())).unwrap(), &[cause]);
    }
    assert!(!log.contains(unusable[1].0["k"].as_str().unwrap()));

    issuer.lock().unwrap().0 = json!({"keys": [public_jwk("new", Algorithm::ES256, &curve)]});
    ask(Algorithm::ES256, "new", &curve).await.data();
    assert_refused(ask(Algorithm::RS256, "old", &rsa).await);

    issuer.lock().unwrap().0 = json!("broken");
    assert_eq!(ask(Algorithm::RS256, "old", &rsa).await.status, 503);
    ask(Algorithm::ES256, "new", &curve).await.data();
}

#[tokio::test]
async fn a_token_for_an_audience_needs_that_audience_in_the_configuration() {
    let mut app = App::start(Sqlite, COUNTERS, "").await;
    for audience in [json!("api"), json!(["web", "api"]), json!([]), json!(7)] {
        let reply = app.with_token(&App::sign(&json!({"aud": audience})), QUERY).await;
        assert_contains(&reply.text, &["`audience`"]);
        assert_refused(reply);
    }
    app.configure("auth.audience = 'api'");
    app.restart().await;
    app.with_token(&App::sign(&json!({"aud": ["web", "api"]})), QUERY).await.data();
    assert_refused(app.with_token(&App::sign(&json!({"aud": 7})), QUERY).await);
}

#[tokio::test]
async fn roles_match_in_any_letter_case_and_a_look_alike_gains_nothing() {
    // Each case: the role in a rule, the role in a token, whether the rule's rights apply, and its restrictions.
    let cases = [
        ("étudiant", "Étudiant", true, true),
        ("étudiant", "E\u{301}TUDIANT", true, true),
        ("straße", "STRASSE", true, true),
        ("οδός", "ΟΔΌΣ", true, true),
        ("Учитель", "учитель", true, true),
        ("étudiant", "etudiant", false, false),
        ("étudiant", "étudıant", false, true),
        ("yönetici", "YÖNETİCİ", false, true),
        ("support", "ſupport", false, true),
        ("keeper", "\u{212a}eeper", false, true),
        ("staff", "admın", false, false),
        ("staff", "ADMİN", false, false),
        ("staff", "ａｄｍｉｎ", false, false),
    ];
    let (mut schema, mut rules) = (String::new(), String::new());
    for (at, (role, ..)) in cases.iter().enumerate() {
        for table in ["granted", "denied", "scoped", "masked"] {
            schema +=
                &format!("CREATE TABLE {table}{at} (id {{key}}, a text); INSERT INTO {table}{at} VALUES (1, 'x');");
        }
        rules += &format!(
            "granted{at} {{ policy-actions: read({role}) }} denied{at}, scoped{at} {{ policy-actions: read }}
             denied{at} {{ policy-read-deny: a; policy-read-deny-roles: {role} }}
             scoped{at} {{ policy-row-scope: a = {{user_id}}; policy-row-scope-roles: {role} }}
             main.masked{at}.a {{ encrypt: aes-256-gcm; key-ref: main; unmask-role: {role} }}"
        );
    }
    let key = "encryption.keys.main = 'AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE='";
    let app = Project::new(Sqlite, &schema, &rules).await.with(key).serve().await;
    for (at, (named, held, is_granted, is_restricted)) in cases.into_iter().enumerate() {
        let reads = async |table: &str| {
            app.as_user("ann", &[held], &format!("{{ {table}{at} {{ data {{ a }} }} }}")).await.text.contains(r#""x""#)
        };
        assert_eq!(
            [reads("granted").await, reads("masked").await, !reads("denied").await, !reads("scoped").await],
            [is_granted, is_granted, is_restricted, is_restricted],
            "{held} as {named}"
        );
    }
}

#[tokio::test]
async fn a_roles_claim_that_is_not_understood_refuses_the_token() {
    let rules = "counters { policy-actions: read; policy-read-deny: n; policy-read-deny-roles: guest }";
    let app = App::start(Sqlite, COUNTERS, rules).await;
    let ask = async |roles| app.with_token(&App::sign(&json!({"roles": roles})), "{ counters { data { n } } }").await;
    let packed = ["staff,guest", "staff Guest", "staff;guest", r#"["guest"]"#].map(Value::from);
    let others = [json!({"guest": true}), json!([{"name": "guest"}]), json!([["guest"]]), json!(["a", 1]), json!(true)];
    for roles in packed.into_iter().chain(others) {
        let reply = ask(roles).await;
        assert_contains(&reply.text, &["`roles`"]);
        assert_refused(reply);
    }
    for roles in [json!(null), json!([]), json!("Domain Users"), json!(["guest speaker", "CN=staff,DC=example"])] {
        ask(roles).await.data();
    }
    ask(json!("guest")).await.error("ACCESS_DENIED");
}
