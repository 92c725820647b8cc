//! The console's API calls.

use serde_json::{Value, json};

use super::{add_note, await_answer, operator, pluck, project, write};
use crate::support::{Answer, App, COUNTERS, EMIT_ALL, Engine, Project};

on_every_database!(
    a_tenant_sees_and_touches_only_its_own,
    dead_letters_are_grouped_and_resolved_by_cause,
    a_timeline_says_what_blocks_each_event,
    a_search_goes_in_bounded_steps_and_misses_nothing,
    relayed_events_keep_to_their_tenant,
);
on!(logged_events_keep_to_their_tenant, postgres Postgres, mysql Mysql);

/// `acme` and `ACME` each have one dead letter at `hook`, with the keys `1` and `2`.
async fn assert_tenants_are_apart(app: &App) {
    let ask =
        async |tenant, call: &str, input| app.console(&operator(tenant), &format!("delivery.{call}"), input).await;
    let cause = ask(None, "causes", json!({})).await.ok_json()[0].take();
    assert_eq!(cause["events"], 2);
    let whole = json!({"capture": cause["capture"], "sink": "hook", "error": cause["error"]});
    let all = ask(None, "events", whole.clone()).await.ok_json()["events"].take();
    let theirs = all.as_array().unwrap().iter().find(|event| event["key"] == "2").unwrap();
    let by_row = json!({"capture": cause["capture"], "sink": "hook", "rows": [theirs["row"]]});

    let acme = Some("acme");
    assert_eq!(pluck(&ask(acme, "causes", json!({})).await.ok_json(), "events"), json!([1]));
    assert_eq!(pluck(&ask(acme, "events", whole.clone()).await.ok_json()["events"], "key"), json!(["1"]));
    assert_eq!(
        ask(acme, "timeline", json!({"table": theirs["table"], "key": "2"})).await.ok_json()["events"],
        json!([])
    );
    assert_eq!(ask(acme, "event", by_row.clone()).await.status, 404);
    let overview = ask(acme, "overview", json!({})).await.ok_json();
    assert_eq!(pluck(&overview["sinks"], "dead"), json!([1]));
    assert!(
        [&overview["instances"], &overview["log"], &overview["sinks"][0]["activity"]].iter().all(|it| it.is_null())
    );
    for action in ["replay", "discard"] {
        assert_eq!(ask(acme, action, by_row.clone()).await.ok_json(), 0);
    }
    assert_eq!(ask(acme, "discard", whole.clone()).await.ok_json(), 1);
    assert_eq!(pluck(&ask(None, "events", whole).await.ok_json()["events"], "key"), json!(["2"]));
}

async fn a_tenant_sees_and_touches_only_its_own(engine: Engine) {
    let app = project(engine).await.serve().await;
    app.receiver.refuse(400, |_| true);
    add_note(&app, "acme", "1").await;
    add_note(&app, "ACME", "2").await;
    write(&app, "ACME", "refunds(insert: {cents: 1})").await;
    app.await_dead(2).await;
    assert_tenants_are_apart(&app).await;

    for (tenant, count) in [("acme", 0), ("ACME", 1)] {
        let ask = async |call, input| app.console(&operator(Some(tenant)), call, input).await;
        assert_eq!(ask("delivery.overview", json!({})).await.ok_json()["held"], count);
    }
}

async fn relayed_events_keep_to_their_tenant(engine: Engine) {
    let schema = "CREATE TABLE outbox (id {key}, aggregate_id text, type text, payload text, org text)";
    let project = Project::new(engine, schema, "outbox { relay: poll; relay-tenant: org; relay-done: delete }").await;
    let app = project.with("dispatch.max-attempts = 1").serve().await;
    app.receiver.refuse(400, |_| true);
    app.db.run("INSERT INTO outbox (aggregate_id, payload, org) VALUES ('1', '{}', 'acme'), ('2', '{}', 'ACME')").await;
    app.await_dead(2).await;
    assert_tenants_are_apart(&app).await;
}

async fn logged_events_keep_to_their_tenant(engine: Engine) {
    let schema = "CREATE TABLE items (id integer PRIMARY KEY, org text)";
    let rules = "items { capture: log; emit-events: insert; tenant-filter: org }";
    let project = if engine == Engine::Mysql {
        Project::binlogged(schema, rules).await
    } else {
        Project::logged(schema, rules).await
    };
    let app = project.with("dispatch.max-attempts = 1").serve().await;
    app.receiver.refuse(400, |_| true);
    app.db.run("INSERT INTO items VALUES (1, 'acme'), (2, 'ACME')").await;
    app.await_dead(2).await;
    assert_tenants_are_apart(&app).await;
    let overview = app.console(&operator(None), "delivery.overview", json!({})).await.ok_json();
    assert!(overview["log"]["lag_bytes"].is_u64() && overview["log"]["reader"].is_string(), "{overview}");
}

async fn dead_letters_are_grouped_and_resolved_by_cause(engine: Engine) {
    let app = project(engine).await.serve().await;
    app.receiver.answer(|request| Answer::Status(if request.has_subject("b") { 500 } else { 400 }));
    for id in ["a", "b", "c"] {
        add_note(&app, "acme", id).await;
    }
    app.await_dead(3).await;
    let ask = async |call, input| app.console(&operator(None), call, input).await.ok_json();
    let causes = ask("delivery.causes", json!({})).await;
    assert_eq!(pluck(&causes, "events"), json!([2, 1]));
    assert_eq!(pluck(&causes, "error"), json!(["HTTP 400 Bad Request", "HTTP 500 Internal Server Error"]));
    let overview = ask("delivery.overview", json!({})).await;
    assert_eq!(pluck(&overview["findings"], "what"), json!(["3 events died at hook"]));
    let failed =
        |part: &Value| part["activity"]["failed"].as_array().unwrap().iter().filter_map(Value::as_u64).sum::<u64>();
    assert_eq!([&overview["sinks"][0], &overview["captures"][0]].map(failed), [3, 3]);

    // An event that dies after the page was shown is not affected.
    add_note(&app, "acme", "d").await;
    app.await_dead(4).await;
    app.receiver.accept_all();
    let whole = |it: &Value| json!({"capture": it["capture"], "sink": it["sink"], "error": it["error"], "seen": it});
    let mut stale = causes[0].clone();
    stale["events"] = 1.into();
    assert_eq!(app.console(&operator(None), "delivery.discard", whole(&stale)).await.status, 409);
    assert_eq!(ask("delivery.discard", whole(&causes[0])).await, 2);
    assert_eq!(ask("delivery.replay", whole(&causes[1])).await, 1);
    assert_eq!(app.changes().await, ["notes.insert b"]);
    assert_eq!(pluck(&ask("delivery.events", json!({"state": "dead"})).await["events"], "key"), json!(["d"]));

    // A dead letter whose outbox row is gone is discarded only with its own cause.
    app.db.run("DELETE FROM __outbox WHERE dead").await;
    assert_eq!(ask("delivery.discard", whole(&causes[1])).await, 0);
    assert_eq!(ask("delivery.discard", whole(&ask("delivery.causes", json!({})).await[0])).await, 1);
}

async fn a_timeline_says_what_blocks_each_event(engine: Engine) {
    let project = project(engine).await;
    let url = &project.receiver.url;
    let sinks = format!(
        "sinks.hook.on-dead = 'block'
         sinks.picky = {{ type = 'webhook', url = '{url}/picky', filter = \"op == 'delete'\" }}
         sinks.down = {{ type = 'webhook', url = '{url}/down', tables = ['notes'] }}"
    );
    let app = project.with(&sinks).serve().await;
    app.receiver.answer(|request| Answer::Status(if request.path.ends_with("down") { 503 } else { 400 }));
    add_note(&app, "acme", "a").await;
    write(&app, "acme", r#"notes(update: {id: "a", body: "more"})"#).await;
    write(&app, "acme", "refunds(insert: {cents: 1})").await;
    app.await_dead(1).await;
    app.db.await_count("__afterword_deliveries WHERE event_id = 2", 3).await;
    // Add more rows than the first step of a search examines.
    let delivered = ["('other.things', 'insert', '{}', CURRENT_TIMESTAMP)"; 750].join(", ");
    app.db
        .run(&format!("INSERT INTO __outbox (aggregate, op, payload, dispatched_at) VALUES {delivered};").repeat(2))
        .await;

    let key = json!({"table": "notes", "key": "a"});
    let events =
        await_answer(&app, "delivery.timeline", key, |it| it.to_string().contains("HTTP 503")).await["events"].take();
    let behind = |state| json!({"kind": "behind", "id": 1, "row": 1, "state": state});
    let blocked_reasons = json!({"hook": behind("dead"), "down": behind("retrying"), "picky": {"kind": "filtered"}});
    assert_eq!(pluck(&events, "hindrances"), json!([blocked_reasons, {"picky": {"kind": "filtered"}}]));
    let ask = async |call, input| app.console(&operator(None), call, input).await.ok_json();
    assert_eq!(ask("delivery.event", json!({"rows": [2]})).await["events"][0]["hindrances"], blocked_reasons);
    let held = ask("delivery.events", json!({"state": "held"})).await["events"].take();
    assert_eq!((pluck(&held, "id"), pluck(&held, "change_set")), (json!([3]), json!([1])));

    let failing = ask("delivery.overview", json!({})).await["findings"][0].take();
    assert_eq!([&failing["what"], &failing["error"]], ["down is failing on 1 event", "HTTP 503 Service Unavailable"]);
}

async fn a_search_goes_in_bounded_steps_and_misses_nothing(engine: Engine) {
    let project = Project::new(engine, COUNTERS, EMIT_ALL).await.with("sinks = {}").migrated();
    project.db.add_events(2500, "n % 40", 0).await;
    project.db.run("UPDATE __outbox SET created_at = '2020-01-01 00:00:00' WHERE id <= 70").await;
    project.db.run("UPDATE __outbox SET aggregate = 'other.things' WHERE id = 5").await;
    let app = App::launch(project).await;
    let search = async |mut input: Value| {
        let (mut ids, mut steps) = (Vec::new(), Vec::new());
        while steps.is_empty() || !input["before"].is_null() {
            let mut found = app.console(&operator(None), "delivery.events", input.clone()).await.ok_json();
            ids.extend(found["events"].as_array().unwrap().iter().map(|event| event["id"].as_i64().unwrap()));
            steps.push(found["looked_at"].as_u64().unwrap());
            input["before"] = found["next"].take();
        }
        assert!(steps[0] <= 1000, "{steps:?}");
        ids
    };
    assert_eq!(search(json!({"key": "7"})).await, Vec::from_iter((1..=2500).rev().filter(|n| n % 40 == 7)));
    assert_eq!(search(json!({"until": "2021-01-01T00:00:00Z"})).await, Vec::from_iter((1..=70).rev()));
    assert_eq!(search(json!({"since": "2021-01-01T00:00:00Z", "key": "7"})).await.last(), Some(&87));
    assert_eq!(search(json!({"table": "other.things", "state": "pending"})).await, [5]);
    assert_eq!(search(json!({"id": "5"})).await, [5]);
    assert!(search(json!({"state": "delivered"})).await.is_empty());
}
