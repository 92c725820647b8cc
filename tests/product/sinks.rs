//! What each sink sends, and how it handles each kind of response.

pub mod conformance;

use std::process::Command;
use std::time::Duration;

use aws_lc_rs::hmac;
use cloudevents::AttributesReader;
use serde_json::{Value, json};
use standardwebhooks::Webhook;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::conformance::delivery::{assert_ordered, counters, ids};
use crate::support::Engine::Sqlite;
use crate::support::{Answer, App, COUNTERS, JWT_SECRET, Project, WEBHOOK_SECRET, assert_contains, eventually};

#[tokio::test]
async fn each_secret_signs_so_that_they_rotate() {
    let settings = format!(
        r#"sinks.hook = {{ secrets = ["${{TEST_VARIABLE}}", "{WEBHOOK_SECRET}"], headers.X-Team = "billing" }}"#
    );
    let app = counters(Sqlite, &settings).await;
    app.write_one("counters(insert: {})").await;
    app.await_delivery().await;
    let request = &app.receiver.requests()[0];
    let verifies = |webhook: Webhook| webhook.verify(request.body.as_bytes(), &request.headers).is_ok();
    assert!(verifies(Webhook::new(WEBHOOK_SECRET).unwrap()));
    assert!(verifies(Webhook::from_bytes(b"from-the-environment".into()).unwrap()));
    assert!(!verifies(Webhook::from_bytes(b"neither".into()).unwrap()));
    assert_eq!(request.header("x-team"), "billing");
}

#[tokio::test]
async fn a_warning_tells_how_to_convert_a_plain_secret_and_does_not_show_it() {
    let secret = "a plain secret, so long that its base64 takes more than one line of 76 characters";
    let mut app = counters(Sqlite, &format!("sinks.hook.secrets = ['{secret}']")).await;
    let report = app.run(&["check"]).stderr;
    let command = report.split('`').find(|part| part.starts_with("echo")).expect(&report);
    let output = Command::new("sh").args(["-c", command]).env("SECRET", secret).output().unwrap();
    let converted = String::from_utf8(output.stdout).unwrap().trim().to_owned();
    app.db.add_events(1, "1", 0).await;
    app.await_delivery().await;
    let request = &app.receiver.requests()[0];
    Webhook::new(&converted).unwrap().verify(request.body.as_bytes(), &request.headers).unwrap();
    for text in [report, app.log()] {
        assert!(!text.contains("plain secret") && !text.contains(&converted[6..20]), "{text}");
    }
    app.configure(&format!("sinks.hook.secrets = ['{converted}']"));
    assert!(!app.run(&["check"]).stderr.contains("whsec_"));
}

#[tokio::test]
async fn a_configured_content_type_replaces_that_of_the_format() {
    let app = counters(Sqlite, "sinks.hook.headers.Content-Type = 'application/json'").await;
    app.db.add_events(1, "1", 0).await;
    assert_eq!(app.receiver.await_accepted(1).await[0]["specversion"], "1.0");
    assert_eq!(Vec::from_iter(app.receiver.requests()[0].headers.get_all("content-type")), ["application/json"]);
}

#[tokio::test]
async fn control_characters_are_encoded_in_every_attribute_of_a_cloud_event_and_kept_in_plain() {
    let schema = "CREATE TABLE outbox (id text, aggregate_id text, type text, payload text, org text, note text);
        CREATE TABLE counters (id {key}, n integer)";
    let rules = "outbox { relay: poll; relay-tenant: org; relay-headers: note } counters { emit-events: insert }";
    let settings = "sinks.lines = { type = 'file', path = 'plain', format = 'plain' }";
    let app = Project::new(Sqlite, schema, rules).await.with(settings).serve().await;
    let (raw, encoded) = ("a\n\u{7f}\u{85}%0A 5%", "a%0A%7F%C2%85%250A 5%");
    let values = ["?"; 5].join(", ").replace('?', &format!("'{raw}'"));
    app.db.run(&format!("INSERT INTO outbox (id, aggregate_id, type, org, note) VALUES ({values})")).await;
    let event = app.receiver.await_accepted(1).await.remove(0);
    assert_eq!(["id", "subject", "type", "tenant", "note"].map(|name| &event[name]), [encoded; 5]);
    app.db.await_count("outbox WHERE published_at IS NULL", 0).await;
    let plain: Value = serde_json::from_str(&app.read("plain")).unwrap();
    assert_eq!(["id", "key", "type", "tenant"].map(|name| &plain[name]), [raw; 4]);

    let token = App::sign(&json!({"sub": "ann", "tenant_id": raw}));
    app.with_token(&token, "mutation { counters(insert: {}) }").await.data();
    let event = app.receiver.await_accepted(1).await.remove(0);
    assert_eq!(event["tenant"], encoded);
}

#[tokio::test]
async fn the_bifrost_signature_is_an_hmac_of_the_body_and_none_is_none() {
    let mut app = Project::new(Sqlite, COUNTERS, ":root { webhook-secret: new, whsec_b2xk }")
        .await
        .with("sinks.hook.signature = 'bifrost'")
        .serve()
        .await;
    app.db.add_events(1, "1", 0).await;
    app.await_delivery().await;
    app.configure("sinks.hook.signature = 'none'");
    app.restart().await;
    app.db.add_events(1, "1", 0).await;
    app.await_delivery().await;
    let requests = app.receiver.requests();
    let tag = |secret: &str| {
        hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), requests[0].body.as_bytes()))
    };
    assert_eq!(
        requests[0].header("x-bifrost-signature"),
        format!("sha256={},sha256={}", tag("new"), tag("whsec_b2xk"))
    );
    assert!(!requests[1].headers.keys().any(|name| name.as_str().contains("signature")));
    assert_eq!(requests[1].header("idempotency-key"), "2");
}

#[tokio::test]
async fn batches_are_signed_and_split_until_only_the_bad_event_pays() {
    let app = counters(Sqlite, "sinks.hook = { batch = 16, max-attempts = 2 }").await;
    app.receiver.refuse(422, |request| request.has_id("13"));
    app.db.add_events(100, "n % 5", 0).await;
    assert_ordered(&app.receiver.await_accepted(99).await);
    app.await_delivery().await;
    assert_eq!(app.db.rows("SELECT id, attempts FROM __outbox WHERE dead OR attempts > 0").await, ["13|2"]);
    let requests = app.receiver.requests();
    assert_eq!(requests.iter().map(|request| request.events.len()).max(), Some(16));
    for request in &requests {
        Webhook::new(WEBHOOK_SECRET).unwrap().verify(request.body.as_bytes(), &request.headers).unwrap();
        assert_eq!(request.header("content-type"), "application/cloudevents-batch+json");
        assert_eq!(
            serde_json::from_str::<Vec<cloudevents::Event>>(&request.body).unwrap()[0].source(),
            "main.counters"
        );
        let mut same_id = requests.iter().filter(|other| other.header("webhook-id") == request.header("webhook-id"));
        assert!(same_id.all(|other| other.body == request.body));
    }
}

#[tokio::test]
async fn only_refusals_spend_attempts_and_redirects_are_not_followed() {
    let app = counters(Sqlite, "sinks.hook.max-attempts = 2").await;
    app.receiver.answer(|request| match request.events[0]["subject"].as_str() {
        Some("302") => Answer::WithHeader(302, "location", "/login"),
        Some(status) => Answer::Status(status.parse().unwrap()),
        None => Answer::Status(200),
    });
    for status in [202, 302, 404, 413, 500, 408, 429, 502, 503, 504] {
        app.db.add_events(1, &status.to_string(), 0).await;
    }
    app.db.await_count("__afterword_deliveries WHERE failures > 3 AND attempts = 0", 5).await;
    app.db.await_count("__outbox WHERE dead AND attempts = 2 AND id BETWEEN 2 AND 5", 4).await;
    assert_eq!(ids(&app.receiver.take_accepted()), [1]);
    assert!(app.receiver.requests().iter().all(|request| request.path == "/events"));
}

/// Starts a proxy that drops the connection when it sees a padded event, and returns its URL.
async fn proxy_that_resets_padding(url: &str) -> String {
    let behind = url.split('/').nth(2).unwrap().to_owned();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = url.replace(&behind, &listener.local_addr().unwrap().to_string());
    tokio::spawn(async move {
        while let Ok((front, _)) = listener.accept().await {
            let (mut requests, mut to_sender) = front.into_split();
            let (mut answers, mut to_receiver) = TcpStream::connect(&behind).await.unwrap().into_split();
            let forward = async move {
                let mut buffer = [0; 4096];
                while let Ok(length @ 1..) = requests.read(&mut buffer).await
                    && !buffer[..length].ends_with(b"xxxxxxxx")
                    && to_receiver.write_all(&buffer[..length]).await.is_ok()
                {}
            };
            tokio::spawn(async move {
                tokio::select! {
                    () = forward => {}
                    _ = tokio::io::copy(&mut answers, &mut to_sender) => {}
                }
            });
        }
    });
    url
}

#[tokio::test]
async fn a_body_that_is_reset_spends_attempts_once_another_is_accepted() {
    let project = Project::new(Sqlite, COUNTERS, "").await;
    let url = proxy_that_resets_padding(&project.receiver.url).await;
    let app = project.with(&format!("sinks.hook.url = '{url}'")).serve().await;
    app.db.add_events(1, "1", 200_000).await;
    app.db.add_events(1, "1", 0).await;
    // So far the sink looks unavailable, so no attempt is spent.
    app.db.await_count("__afterword_deliveries WHERE failures > 6 AND attempts = 0", 1).await;
    app.db.add_events(1, "2", 0).await;
    app.await_delivery().await;
    assert_eq!(app.db.rows("SELECT id, attempts FROM __outbox WHERE dead").await, ["1|5"]);
    assert_eq!(ids(&app.receiver.take_accepted()), [3, 2]);
}

#[tokio::test]
async fn a_timeout_kills_an_event_only_while_others_are_answered() {
    let app = counters(Sqlite, r#"sinks.hook = { timeout = "200ms", max-attempts = 2 }"#).await;
    app.receiver.answer(|_| Answer::Hang);
    app.db.add_events(1, "1", 0).await;
    app.db.await_count("__afterword_deliveries WHERE failures > 4 AND attempts = 0", 1).await;
    app.receiver.answer(|request| if request.has_id("1") { Answer::Hang } else { Answer::Status(200) });
    app.db.add_events(2, "n", 0).await;
    app.await_delivery().await;
    assert_eq!(app.db.rows("SELECT id, attempts FROM __outbox WHERE dead").await, ["1|2"]);
    assert_eq!(ids(&app.receiver.take_accepted()), [3, 2]);
}

#[tokio::test]
async fn timeouts_and_outages_spend_attempts_on_request() {
    let app = counters(Sqlite, r#"sinks.hook = { timeout = "200ms", max-attempts = 2, on-outage = "spend" }"#).await;
    app.receiver.answer(|request| match ids(&request.events)[0] {
        1 => Answer::Hang,
        2 => Answer::Stall,
        _ => Answer::Status(503),
    });
    app.db.add_events(3, "n", 0).await;
    app.db.await_count("__outbox WHERE dead AND attempts = 2", 3).await;
    let causes = app.db.rows("SELECT error FROM __afterword_deliveries ORDER BY event_id").await;
    assert_eq!(causes, ["timed out", "timed out", "HTTP 503 Service Unavailable"]);
}

#[tokio::test]
async fn retry_after_is_a_minimum() {
    let app = counters(Sqlite, r#"dispatch.backoff-ceiling = "1m""#).await;
    app.receiver.answer(|request| {
        Answer::WithHeader(429, "retry-after", if request.has_id("1") { "1" } else { "Fri, 01 Jan 2100 00:00:00 GMT" })
    });
    app.db.add_events(2, "n", 0).await;
    app.receiver.await_requests(2, |request| request.has_id("1")).await;
    let (first, second): (Vec<_>, Vec<_>) =
        app.receiver.requests().into_iter().partition(|request| request.has_id("1"));
    assert!(first[1].at - first[0].at >= Duration::from_millis(995));
    assert_eq!(second.len(), 1);
    let in_a_minute = jiff::Timestamp::now().as_millisecond() + 61_000;
    assert_eq!(app.db.count(&format!("__afterword_deliveries WHERE due_ms < {in_a_minute}")).await, 2);
}

#[tokio::test]
async fn concurrency_bounds_the_requests_and_a_failing_sink_is_probed() {
    let app =
        counters(Sqlite, r#"sinks.hook = { concurrency = 5, backoff-floor = "1d", backoff-ceiling = "1d" }"#).await;
    app.receiver.answer(|_| Answer::Hang);
    app.db.add_events(1000, "n", 0).await;
    app.receiver.await_requests(5, |_| true).await;
    assert_eq!(app.receiver.requests().len(), 5);
    app.receiver.refuse(500, |_| true);
    eventually("the failures to be recorded", async || {
        let recorded = app.db.count("__afterword_deliveries").await;
        (recorded >= 16 && recorded == app.receiver.requests().len()).then_some(())
    })
    .await;
    assert!(app.receiver.requests().len() <= 20);
}

#[tokio::test]
async fn logs_hold_no_payload_and_no_secret() {
    let project = Project::new(Sqlite, COUNTERS, "* { emit-events: insert }").await;
    let settings = format!(
        r#"sinks.hook = {{ url = "{}?key=url-token", headers.Authorization = "header-token", max-attempts = 2 }}
           sinks.down = {{ type = "webhook", url = "{}?key=url-token" }}"#,
        project.receiver.url,
        crate::support::Receiver::unreachable().url,
    );
    let app: App = project.with(&settings).serve().await;
    app.receiver.refuse(500, |_| true);
    app.write_one("counters(insert: {n: 987654321})").await;
    app.mutate("counters(insert: {id: 1, n: 987654321})").await.error("CONSTRAINT");
    let log = eventually("both sinks to fail", async || {
        Some(app.log()).filter(|log| log.contains("dead") && log.contains("\"down\""))
    })
    .await;
    assert_contains(&log, &[r#"sink="hook" table="main.counters" op="insert" id="1" attempts=2 cause="HTTP 500"#]);
    for secret in ["987654321", "url-token", "header-token", JWT_SECRET, WEBHOOK_SECRET] {
        assert!(!log.contains(secret), "{log}");
    }
}

#[tokio::test]
async fn files_and_standard_output_get_one_line_for_each_event() {
    let sinks = r#"sinks = { hook = {}, file = { type = "file", path = "out.jsonl" }, terminal = { type = "stdout", format = "plain" } }"#;
    let app = counters(Sqlite, sinks).await;
    app.as_tenant("acme", "mutation { counters(insert: {n: 1}) }").await.data();
    app.db
        .run("INSERT INTO __outbox (aggregate, op, payload) VALUES ('a', 'b', '{\n}'), ('a', 'b', 'not\nJSON')")
        .await;
    app.await_delivery().await;
    let lines = |name| Vec::from_iter(app.read(name).lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!(
        Vec::from_iter(lines("out.jsonl").iter().map(|event| event["data"].clone())),
        [json!({"id": 1, "n": 1}), json!({}), json!("not\nJSON")]
    );
    let mut plain = lines("serve.out").swap_remove(0);
    assert!(plain["created_at"].take().is_string());
    assert_eq!(
        plain,
        json!({"id": 1, "aggregate": "main.counters", "op": "insert", "tenant": "acme", "created_at": null,
            "sequence": "0000000000000001", "payload": {"id": 1, "n": 1}})
    );
}
