//! Documents that an engine refuses, and indexes that are missing or closed to the sink.

use serde_json::json;

use super::{SHOP, WITH_INCLUDES, add_sink, await_backfills};
use crate::support::{App, EMIT_ALL, Engine, Project, SEARCH_KEY, SearchEngine, assert_contains, eventually};

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn meilisearch_refuses_documents_one_by_one_and_gets_a_deleted_index_back() {
    let engine = SearchEngine::meilisearch("--http-payload-size-limit 1MB").await;
    refused_documents_die_alone(&engine).await;
    a_deleted_index_is_filled_again(&engine).await;
}

pub async fn refused_documents_die_alone(engine: &SearchEngine) {
    let schema = r#"CREATE TABLE places (id integer PRIMARY KEY, name text, _geo json);
        CREATE TABLE visits (id integer PRIMARY KEY, place_id integer REFERENCES places, note text);
        INSERT INTO places VALUES (1, 'first', '{"lat": 1, "lng": 2}')"#;
    let mut project = Project::new(Engine::Sqlite, schema, EMIT_ALL).await.with("sinks.hook = {}");
    let index = add_sink(&mut project, engine, "tables = ['places'], include = { places = ['visits'] }", "places");
    if engine.kind == "opensearch" {
        index.call(reqwest::Method::PUT, "", json!({})).await.ok_json();
    }
    let app = project.serve().await;
    await_backfills(&app, 1).await;
    if engine.kind == "meilisearch" {
        index.call(reqwest::Method::PUT, "/settings/sortable-attributes", json!(["_geo"])).await;
    }

    // One request has two bad documents among good ones.
    app.succeed(&["sinks", "pause", "search"]);
    let large = "x ".repeat(600_000);
    app.write_one(r#"places(insert: {id: 2, name: "good"})"#).await;
    app.write_one(r#"places(insert: {id: 3, _geo: {lat: "private", lng: 2}})"#).await;
    app.write_one(r#"places(insert: {id: 4, name: "good"})"#).await;
    let note = json!({ "note": large }).to_string();
    app.with_variables("mutation($note: String) { visits(insert: {id: 1, place_id: 1, note: $note}) }", &note)
        .await
        .data();
    app.write_one(r#"visits(insert: {id: 2, place_id: 2, note: "short"})"#).await;
    app.succeed(&["sinks", "resume", "search"]);
    app.await_dead(2).await;
    app.await_delivery().await;
    let documents = index.documents().await;
    assert_eq!(Vec::from_iter(documents.keys()), ["2", "4"]);
    assert_eq!(documents["2"]["visits"][0]["id"], 2);
    let causes = app.db.rows("SELECT error FROM __afterword_deliveries WHERE state = 'dead' ORDER BY event_id").await;
    assert_contains(&causes[0], &["the document 3 ", if engine.kind == "meilisearch" { "geo" } else { "[_geo.…]" }]);
    assert_contains(&causes[1], &["the document 1 ", "larger than the engine takes"]);
    assert!(!(causes.concat() + &app.log()).contains("private"), "{causes:?}");

    let outcome = app.run(&["sinks", "verify", "search", "--repair"]);
    assert_eq!(outcome.status, Some(1));
    assert_contains(&outcome.stderr, &["repaired 0, refused 2"]);
    app.write_one("places(update: {id: 3, _geo: {lat: 3, lng: 2}})").await;
    app.write_one("visits(delete: {id: 1})").await;
    app.await_delivery().await;
    assert_eq!(app.succeed(&["sinks", "verify", "search"]), "ok: documents 4, differences 0\n");
}

pub async fn a_deleted_index_is_filled_again(engine: &SearchEngine) {
    let mut project = Project::new(Engine::Sqlite, SHOP, EMIT_ALL).await.with("sinks.hook = {}");
    let index = add_sink(&mut project, engine, WITH_INCLUDES, "orders");
    let app = project.serve().await;
    index.await_count(2).await;
    index.delete().await;
    app.write_one("items(update: {id: 2, order_id: 2})").await;
    eventually("the index", async || (app.run(&["sinks", "verify", "search"]).status == Some(0)).then_some(())).await;
    assert_eq!(index.documents().await["2"]["items"][0]["id"], 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_wrong_key_is_an_outage() {
    let engine = SearchEngine::meilisearch("").await;
    let mut project = Project::new(Engine::Sqlite, SHOP, EMIT_ALL).await.with("sinks.hook = {}");
    let index = add_sink(&mut project, &engine, "tables = ['products'], max-attempts = 1", "products");
    let mut app = project.with("sinks.search.api-key = 'a-wrong-secret'").serve().await;
    app.write_one(r#"products(insert: {id: 3, name: "nib"})"#).await;
    app.process.await_log("will be retried").await;
    assert_contains(&app.fail(&["sinks", "verify", "search"]), &["403", "invalid_api_key"]);
    assert!(!app.log().contains("a-wrong-secret"));

    app.configure(&format!("sinks.search.api-key = '{SEARCH_KEY}'"));
    assert!(app.reload().await);
    index.await_count(3).await;
    app.await_dead(0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn rows_that_row_security_hides_for_a_while_keep_their_documents() {
    let engine = SearchEngine::meilisearch("").await;
    let mut project = Project::new(Engine::Postgres, SHOP, EMIT_ALL).await.with("sinks.hook = {}");
    let index = add_sink(&mut project, &engine, "tables = ['orders'], include.orders = ['customers']", "orders");
    let mut project = project.migrated();
    let role = format!("{}_reader", project.db.name());
    project.db.run(&format!("CREATE ROLE {role} LOGIN PASSWORD 'secret'")).await;
    project.db.run(&project.succeed(&["migrate", "--print", "--grant-to", &role])).await;
    let address = project.db.url.split_once('@').unwrap().1.to_owned();
    project.configure(&format!("database.url = 'postgres://{role}:secret@{address}'"));
    let mut app = App::launch(project).await;
    await_backfills(&app, 1).await;

    let change = r#"UPDATE orders SET status = 'paid' WHERE id = 1;
        INSERT INTO __outbox (aggregate, op, payload) VALUES ('public.orders', 'update', '{"id": 1}')"#;
    app.db.run(&format!("ALTER TABLE customers ENABLE ROW LEVEL SECURITY; {change}")).await;
    app.process.await_log("row security may hide rows").await;
    app.db.run(&format!("ALTER ROLE {role} BYPASSRLS")).await;
    app.await_delivery().await;
    let order = &index.documents().await["1"];
    assert_eq!([&order["status"], &order["customers"]["name"]], ["paid", "Ann"]);
}
