//! Callers that stall, or ask for too much, stop neither the others nor delivery.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::support::Engine::{Postgres, Sqlite};
use crate::support::{
    App, COUNTERS, EMIT_ALL, Engine, Instance, PATIENCE, Project, assert_contains, client, eventually,
};

on_every_database!(large_responses_share_a_budget);

/// Long timeouts, so that no test passes only because something timed out.
const NO_TIMEOUTS: &str = "server.client-timeout = '1h'\nlimits.request-time = '1h'";
const MIB: usize = 1 << 20;

async fn send(app: &App, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(app.url.trim_start_matches("http://")).await.unwrap();
    stream.write_all(text.as_bytes()).await.unwrap();
    stream
}

/// The head of a POST with a valid token. `length` is the header that frames its body.
fn head(app: &App, path: &str, length: &str) -> String {
    let (host, token) = (app.url.trim_start_matches("http://"), App::sign(&json!({"sub": "tester"})));
    let headers = format!("host: {host}\r\norigin: {}\r\nauthorization: Bearer {token}", app.url);
    format!("POST {path} HTTP/1.1\r\n{headers}\r\ncontent-type: application/json\r\n{length}\r\n\r\n")
}

fn request(app: &App, query: &str) -> String {
    let body = json!({ "query": query }).to_string();
    head(app, "/graphql", &format!("content-length: {}", body.len())) + &body
}

async fn read_until_closed(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    _ = timeout(PATIENCE, stream.read_to_end(&mut bytes)).await.expect("the connection stayed open");
    String::from_utf8(bytes).unwrap()
}

/// Returns the process's peak memory in bytes, or `None` on systems other than Linux.
fn peak_memory(app: &App) -> Option<usize> {
    app.process.statistic("status", "VmHWM:").map(|kibibytes| kibibytes << 10)
}

#[track_caller]
fn assert_grew_by_less_than(app: &App, before: Option<usize>, bytes: usize) {
    let growth = peak_memory(app).zip(before).map(|(peak_memory, before)| peak_memory - before);
    assert!(growth < Some(bytes), "grew by {} MiB", growth.unwrap() / MIB);
}

/// Serves a table for which `{ pages { data { body } } }` returns about `megabytes`.
async fn pages(engine: Engine, megabytes: usize, settings: &str) -> App {
    let column = engine.pick("text", "text", "text", "nvarchar(max)");
    let project = Project::new(engine, &format!("CREATE TABLE pages (id {{key}}, body {column})"), "").await;
    project.db.run(&format!("INSERT INTO pages (body) VALUES ('{}')", "x".repeat(125_000))).await;
    let copies = Vec::from_iter((1..8 * megabytes).map(|n| format!("SELECT {n} AS n"))).join(" UNION ALL ");
    project.db.run(&format!("INSERT INTO pages (body) SELECT body FROM pages, ({copies}) copies")).await;
    project.with(settings).serve().await
}

const ALL_PAGES: &str = "{ pages(limit: 1000) { data { body } } }";

#[tokio::test]
async fn stalled_uploads_hold_up_nobody() {
    let app = Project::new(Sqlite, COUNTERS, "").await.with(NO_TIMEOUTS).serve().await;
    let mut stalled = Vec::new();
    for path in ["/graphql", "/console/api/session"].repeat(8) {
        stalled.push(send(&app, &(head(&app, path, "transfer-encoding: chunked") + "1\r\n{\r\n")).await);
    }
    stalled.push(send(&app, &(head(&app, "/graphql", "content-length: 16000000") + "{")).await);
    app.query("{ counters { total } }").await.data();
    app.with_variables("{ __typename }", &json!({ "unused": "x".repeat(MIB) }).to_string()).await.data();
    app.console(&json!({"sub": "tester"}), "session", json!({})).await.ok_json();
}

#[tokio::test]
async fn idle_and_half_sent_connections_time_out() {
    let settings = "server = { client-timeout = '500ms', idle-timeout = '1s' }\nlimits.request-time = '1h'";
    let app = Project::new(Sqlite, COUNTERS, "").await.with(settings).serve().await;
    let cases = [
        (String::new(), ""),
        ("GET /healthz HTTP/1.1\r\nhost:".into(), ""),
        ("GET /healthz HTTP/1.1\r\nhost: test\r\n\r\n".into(), "HTTP/1.1 200"),
        (head(&app, "/graphql", "content-length: 9") + "{", "HTTP/1.1 408"),
        (head(&app, "/console/api/session", "content-length: 9") + "{", "HTTP/1.1 400"),
    ];
    let answers = join_all(cases.iter().map(async |(text, _)| read_until_closed(send(&app, text).await).await)).await;
    for ((text, status), answer) in cases.iter().zip(answers) {
        assert_eq!(answer.get(..12).unwrap_or_default(), *status, "{text}");
    }
}

#[tokio::test]
async fn more_connections_than_files_stop_neither_health_checks_nor_delivery() {
    let project = Project::new(Sqlite, COUNTERS, EMIT_ALL).await.with(NO_TIMEOUTS).migrated();
    let mut app = App::launch(project).await;
    app.process.kill();
    let server = Instance::start_after(&app, "ulimit -Sn 100; ulimit -Hn 200").await;
    (app.process, app.url) = (server.process, server.url);
    assert!(app.process.statistic("limits", "Max open files").is_none_or(|soft_limit| soft_limit == 200));

    let mut silent = Vec::new();
    for text in ["", "GET /", &(head(&app, "/graphql", "content-length: 9") + "{")].repeat(100) {
        silent.push(send(&app, text).await);
    }
    assert_eq!(app.get("/healthz").await.status, 200);
    app.write_one("counters(insert: {})").await;
    assert_eq!(app.events().await.len(), 1);
    assert!(!app.log().contains("Too many open files"));
}

#[tokio::test]
async fn requests_that_wait_for_a_lock_keep_their_connections_and_leave_some_free() {
    let schema = [COUNTERS, "; INSERT INTO counters (n) VALUES (0)"].concat();
    let project = Project::new(Postgres, &schema, "").await.with(NO_TIMEOUTS);
    let app = project.with("server.max-connections = 4").serve().await;
    let other = app.db.second_connection().await;
    other.run("BEGIN; UPDATE counters SET n = 1").await;
    let update = request(&app, "mutation { counters(update: {id: 1, n: 2}) }");
    let waiting = join_all((0..3).map(|_| send(&app, &update))).await;
    app.db.await_count("pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'", 3).await;
    let _more = join_all((0..5).map(|_| send(&app, &update))).await;
    assert_eq!(app.get("/healthz").await.status, 200);
    other.run("COMMIT").await;
    for mut stream in waiting {
        let mut status = [0; 12];
        stream.read_exact(&mut status).await.unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
    }
}

async fn large_responses_share_a_budget(engine: Engine) {
    let app = pages(engine, 20, &format!("{NO_TIMEOUTS}\nlimits.response-size = '21MiB'")).await;
    app.query("{ pages(limit: 1) { data { body } } }").await.data();
    let before = peak_memory(&app);
    let token = App::sign(&json!({"sub": "tester"}));
    let fetch = async |_| {
        let request = client().post(format!("{}/graphql", app.url)).header("content-type", "application/json");
        let response = request.bearer_auth(&token).body(json!({ "query": ALL_PAGES }).to_string()).send().await;
        response.unwrap().bytes().await.unwrap()
    };
    let expected = json!({"data": {"pages": {"data": vec![json!({"body": "x".repeat(125_000)}); 160]}}}).to_string();
    for response in join_all((0..16).map(fetch)).await {
        assert!(response == expected, "{:?}", response.slice(..response.len().min(200)));
    }
    assert_grew_by_less_than(&app, before, 160 * MIB);
}

#[tokio::test]
async fn clients_that_never_read_are_dropped_and_their_memory_is_used_again() {
    let settings = "server.client-timeout = '500ms'\nlimits = { response-size = '21MiB', request-time = '1h' }";
    let app = pages(Sqlite, 20, settings).await;
    let (before, text) = (peak_memory(&app), request(&app, ALL_PAGES));
    let deaf = join_all((0..8).map(|_| send(&app, &text))).await;
    for stream in &deaf {
        stream.readable().await.unwrap();
    }
    // This query is answered only once an earlier response has freed its memory.
    assert!(app.query(ALL_PAGES).await.text.len() > 20_000_000);
    for stream in deaf {
        // A write to a connection that the server has closed fails, the second time at the latest.
        eventually("the connection to close", async || stream.try_write(b" ").err()).await;
    }
    assert_grew_by_less_than(&app, before, 120 * MIB);
}

#[tokio::test]
async fn a_client_that_reads_slowly_gets_its_whole_response() {
    let app = pages(Sqlite, 8, "server.client-timeout = '1s'").await;
    let mut stream = send(&app, &request(&app, ALL_PAGES)).await;
    let mut part = vec![0; 400_000];
    for _ in 0..20 {
        stream.read_exact(&mut part).await.unwrap();
        tokio::time::sleep(Duration::from_millis(125)).await;
    }
}

#[tokio::test]
async fn a_list_of_tiny_values_takes_at_most_ten_times_its_size() {
    const SIZE: usize = 4 * MIB;
    let schema =
        [COUNTERS, "; CREATE TABLE docs (id {key}, body json, counter_id integer REFERENCES counters)"].concat();
    let project = Project::new(Sqlite, &schema, "").await.with(NO_TIMEOUTS);
    let mut app = project.serve().await;
    for (query, item, limit) in [
        ("mutation($v: JSON) { docs(insert: {body: $v}) }", "1", None),
        ("query($v: [Int]) { counters(filter: {n: {_in: $v}}) { total } }", "1", None),
        ("query($v: [TableFiltercountersInput]) { counters(filter: {or: $v}) { total } }", "{}", Some("fields")),
        ("mutation($v: [batch_counters!]!) { counters_batch(actions: $v) }", "{}", Some("batch-max-size")),
        ("mutation($v: [docs_sync_insert!]) { counters(sync: {docs: $v}) }", "{}", Some("batch-max-size")),
        (
            "query($v: [Int]) { __schema { description } counters(filter: {n: {_in: $v}}) { total } }",
            "1",
            Some("introspection"),
        ),
    ] {
        app.with_variables(query, r#"{"v": []}"#).await;
        let before = peak_memory(&app);
        let items = format!("{item},").repeat(SIZE / (item.len() + 1));
        let reply = app.with_variables(query, &format!(r#"{{"v": [{items}{item}]}}"#)).await;
        match limit {
            Some(limit) => assert_contains(&reply.error("TOO_LARGE"), &[limit]),
            None => _ = reply.data(),
        }
        assert_grew_by_less_than(&app, before, 10 * SIZE);
        app.restart().await;
    }
}
