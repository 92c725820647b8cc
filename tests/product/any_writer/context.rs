//! The actor and the trace context that a writer declares.

use super::*;
use crate::support::{EMIT_ALL, Receiver};

const TRACE: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

on_every_log!(
    a_context_applies_to_the_later_changes_of_its_transaction,
    a_malformed_context_is_ignored,
    a_request_passes_its_context_through_the_log,
);
on_every_database!(a_request_passes_its_context_through_the_outbox);

/// Adds a sink that asks for the actor.
fn with_auditor(project: Project) -> (Project, Receiver) {
    let auditor = Receiver::start();
    (project.with(&format!("sinks.audit = {{ type = 'webhook', url = '{}', actor = true }}", auditor.url)), auditor)
}

async fn a_context_applies_to_the_later_changes_of_its_transaction(engine: Engine) {
    let (project, auditor) = with_auditor(project(engine, ORDERS, UNDOABLE).await);
    let app = project.serve().await;
    let context = declare(engine, &json!({ "actor": "user-17", "reason": "refund", "traceparent": TRACE }).to_string());
    let delete = |id| format!("DELETE FROM orders WHERE id = {id}");
    app.db.run(&format!("BEGIN; {}; {context}; {}; COMMIT; {}", delete(1), delete(2), delete(3))).await;

    let declared = |mut events: Vec<Value>| {
        events.sort_by_key(|event| event["subject"].to_string());
        Value::from_iter(events.iter().map(|event| json!([event["actor"], event["traceparent"]])))
    };
    assert_eq!(declared(auditor.await_accepted(3).await), json!([[null, null], ["user-17", TRACE], [null, null]]));
    assert_eq!(declared(app.logged_events().await), json!([[null, null], [null, TRACE], [null, null]]));
    assert_eq!(app.receiver.count(|request| request.header("traceparent") == TRACE), 1);
    let set = &sets(&app, json!({ "actor": "user-17" })).await[0];
    assert_eq!((&set["reason"], &set["rowCount"]), (&json!("refund"), &json!(2)));
    if engine == Engine::Mysql {
        app.db.await_count("__afterword_context WHERE id > 0", 0).await;
    }
}

async fn a_malformed_context_is_ignored(engine: Engine) {
    let app = orders(engine, "").await;
    let long = json!({ "actor": "private".repeat(1000) }).to_string();
    let all =
        ["", "private", "[]", r#"{"actor": {"private": 1}}"#, r#"{"traceparent": "private"}"#, r#"{"mark": 1}"#, &long];
    for (context, id) in all.iter().zip(10..) {
        app.db
            .run(&format!("BEGIN; {}; INSERT INTO orders (id) VALUES ({id}); COMMIT", declare(engine, context)))
            .await;
    }
    assert_eq!(sent(&app).await.len(), all.len());
    assert!(sets(&app, json!({})).await.iter().all(|set| set["requester"].is_null()));
    assert!(app.log().contains("context") && !app.log().contains("private"), "{}", app.log());
}

async fn check_request(project: Project) {
    let (project, auditor) = with_auditor(project);
    let app = project.serve().await;
    for (id, trace, expected) in [(1, TRACE, json!(TRACE)), (2, "junk", Value::Null)] {
        let body = json!({ "query": format!("mutation {{ orders(delete: {{id: {id}}}) }}") }).to_string();
        let request = app.post(body).bearer_auth(App::sign(&json!({ "sub": "ann" }))).header("traceparent", trace);
        Reply::fetch(request).await.data();
        let [plain, audited] =
            [app.receiver.await_accepted(1).await.remove(0), auditor.await_accepted(1).await.remove(0)];
        assert_eq!((&plain["actor"], &plain["traceparent"]), (&Value::Null, &expected));
        assert_eq!((&audited["actor"], &audited["data"]), (&json!("ann"), &plain["data"]));
    }
    assert_eq!(app.receiver.count(|request| request.header("traceparent") == TRACE), 1);
}

async fn a_request_passes_its_context_through_the_log(engine: Engine) {
    check_request(project(engine, ORDERS, crate::log::LOG_ALL).await).await;
}

async fn a_request_passes_its_context_through_the_outbox(engine: Engine) {
    check_request(Project::new(engine, ORDERS, EMIT_ALL).await).await;
}
