//! The NATS sink with a credentials file or a token.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use nkeys::KeyPair;
use serde_json::{Value, json};

use super::await_cause;
use crate::support::Engine::Sqlite;
use crate::support::{COUNTERS, EMIT_ALL, Nats, Project, assert_contains};

/// Returns the JWT by which `issuer` vouches for `subject`.
fn jwt(issuer: &KeyPair, subject: &KeyPair, mut details: Value) -> String {
    details["version"] = json!(2);
    let header = json!({"typ": "JWT", "alg": "ed25519-nkey"});
    let claims = json!({"iat": 1, "iss": issuer.public_key(), "sub": subject.public_key(), "nats": details});
    let signed = [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

/// Returns the `.creds` file of a user of the account.
fn credentials(account: &KeyPair, user: &KeyPair) -> String {
    let token = jwt(account, user, json!({"type": "user", "subs": -1, "data": -1, "payload": -1}));
    let block = |name: &str, text: &str| format!("-----BEGIN {name}-----\n{text}\n------END {name}------\n\n");
    block("NATS USER JWT", &token) + &block("USER NKEY SEED", &user.seed().unwrap())
}

async fn project(nats: &Nats, more: &str) -> Project {
    let sink = nats.sink(&format!("stream = 'EVENTS'\nmax-attempts = 1\n{more}"));
    Project::new(Sqlite, COUNTERS, EMIT_ALL).await.with(&format!("sinks.hook = {{}}\n{sink}"))
}

#[tokio::test]
async fn a_credentials_file_logs_in_and_a_reload_reads_it_again() {
    let (operator, user) = (KeyPair::new_operator(), KeyPair::new_user());
    let [system, account, stranger] = [(); 3].map(|()| KeyPair::new_account());
    let limits = json!({"subs": -1, "data": -1, "payload": -1, "conn": -1, "disk_storage": -1, "streams": -1});
    let nats = Nats::create(&format!(
        "operator: '{}', system_account: {1}, resolver: MEMORY, resolver_preload: {{ {1}: '{2}', {3}: '{4}' }}",
        jwt(&operator, &operator, json!({"type": "operator"})),
        system.public_key(),
        jwt(&operator, &system, json!({"type": "account"})),
        account.public_key(),
        jwt(&operator, &account, json!({"type": "account", "limits": limits})),
    ))
    .await;
    let project = project(&nats, "credentials = 'user.creds'").await;
    let seed = user.seed().unwrap();
    project.write("user.creds", &seed);
    let report = project.fail(&["migrate"]);
    assert_contains(&report, &["cannot use this as a credentials file"]);

    project.write("user.creds", &credentials(&stranger, &user));
    let mut app = project.serve().await;
    app.db.add_events(3, "1", 0).await;
    await_cause(&app, "authorization").await;
    let valid = credentials(&account, &user);
    app.write("user.creds", &format!("\u{feff}{}", valid.replace('\n', "\r\n")));
    assert!(app.reload().await);
    app.await_delivery().await;

    let options = async_nats::ConnectOptions::with_credentials(&valid).unwrap();
    let client = options.connect(nats.server.address()).await.unwrap();
    let stream = async_nats::jetstream::new(client).get_stream("EVENTS").await.unwrap();
    assert_eq!(stream.cached_info().state.messages, 3);
    assert!(!report.contains(&seed) && !app.log().contains(&seed));
}

#[tokio::test]
async fn a_token_logs_in() {
    let nats = Nats::create("authorization { token: 'open/sesame' }").await;
    let url = format!("sinks.bus.url = 'nats://open%2Fsesame@{}'", nats.server.address());
    let app = project(&nats, "").await.with(&url).serve().await;
    app.db.add_events(1, "1", 0).await;
    app.db.await_count("__outbox WHERE dispatched_at IS NOT NULL", 1).await;
    assert!(!app.log().contains("sesame"));
}
