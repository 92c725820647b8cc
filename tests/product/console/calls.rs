//! The console's API calls.

use serde_json::{Value, json};

use super::{add_note, await_answer, await_element, operator, pluck, project, signed_in, visit, write};
use crate::support::{Answer, App, COUNTERS, EMIT_ALL, Engine, Project, assert_contains};

on_every_database!(
    a_tenant_sees_and_touches_only_its_own,
    dead_letters_are_grouped_and_resolved_by_cause,
    a_timeline_says_what_blocks_each_event,
    a_search_goes_in_bounded_steps_and_misses_nothing,
    relayed_events_keep_to_their_tenant,
    a_tenant_knows_and_controls_only_its_own_sinks,
);
on_every_log!(logged_events_keep_to_their_tenant, a_search_covers_every_capture);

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
        assert_eq!(ask(acme, action, by_row.clone()).await.ok_json()["applied"], 0);
    }
    assert_eq!(ask(acme, "discard", whole.clone()).await.ok_json()["applied"], 1);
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
    assert_eq!(ask("delivery.discard", whole(&causes[0])).await["applied"], 2);
    assert_eq!(ask("delivery.replay", whole(&causes[1])).await["applied"], 1);
    assert_eq!(app.changes().await, ["notes.insert b"]);
    assert_eq!(pluck(&ask("delivery.events", json!({"state": "dead"})).await["events"], "key"), json!(["d"]));

    // A dead letter whose outbox row is gone is discarded only with its own cause.
    app.db.run("DELETE FROM __outbox WHERE dead").await;
    assert_eq!(ask("delivery.discard", whole(&causes[1])).await["applied"], 0);
    assert_eq!(ask("delivery.discard", whole(&ask("delivery.causes", json!({})).await[0])).await["applied"], 1);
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
    let blocked_reasons = json!({"hook": behind("dead"), "down": behind("retrying")});
    assert_eq!(pluck(&events, "hindrances"), json!([blocked_reasons, {}]));
    assert_eq!(pluck(&events[0]["sinks"], "state"), json!(["pending", "pending", "filtered"]));
    let ask = async |call, input| app.console(&operator(None), call, input).await.ok_json();
    assert_eq!(ask("delivery.event", json!({"rows": [2]})).await["events"][0]["hindrances"], blocked_reasons);
    let held = ask("delivery.events", json!({"state": "held"})).await["events"].take();
    assert_eq!((pluck(&held, "id"), pluck(&held, "change_set")), (json!([3]), json!([1])));

    let findings = ask("delivery.overview", json!({})).await["findings"].take();
    let [failing, blocked] = [&findings[0], &findings[1]];
    assert_eq!(blocked["what"], "hook has 1 event waiting behind dead letters");
    assert_contains(blocked["advice"].as_str().unwrap(), &["Replay or discard the dead letters"]);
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

async fn a_tenant_knows_and_controls_only_its_own_sinks(engine: Engine) {
    let project = project(engine).await;
    let url = &project.receiver.url;
    let sinks = format!(
        "sinks.ours = {{ type = 'webhook', url = '{url}', tenant = 'acme' }}
         sinks.globex-1 = {{ type = 'webhook', url = '{url}', tenant = 'globex' }}
         sinks.globex-2 = {{ type = 'webhook', url = '{url}', filter = \"tenant == 'globex' && op == 'insert'\" }}"
    );
    let app = project.with(&sinks).serve().await;
    add_note(&app, "acme", "a").await;
    app.await_delivery().await;
    app.succeed(&["sinks", "pause", "globex-1"]);
    let ask = async |call: &str, input| app.console(&operator(Some("acme")), call, input).await;
    for (call, input) in [
        ("session", json!({})),
        ("delivery.overview", json!({})),
        ("delivery.events", json!({})),
        ("delivery.event", json!({"rows": [1]})),
        ("delivery.timeline", json!({"table": "notes", "key": "a"})),
    ] {
        let answer = ask(call, input).await.text;
        assert!(answer.contains("ours") && !answer.contains("globex"), "{call}: {answer}");
    }
    for call in ["delivery.events", "delivery.resume"] {
        let answer = ask(call, json!({"sink": "globex-1"})).await;
        assert!(answer.status == 404 && !answer.text.contains("globex-2"), "{}", answer.text);
    }
    assert_eq!(ask("delivery.pause", json!({"sink": "hook"})).await.status, 403);
    ask("delivery.pause", json!({"sink": "ours"})).await.ok_json();
    let sinks = ask("delivery.overview", json!({})).await.ok_json()["sinks"].take();
    assert_eq!(
        ["name", "health", "may_control"].map(|it| pluck(&sinks, it)),
        [json!(["hook", "ours"]), json!(["healthy", "paused"]), json!([false, true])]
    );
}

async fn a_search_covers_every_capture(engine: Engine) {
    let schema = "CREATE TABLE items (id integer PRIMARY KEY, n integer); CREATE TABLE counters (id {key}, n integer);
        CREATE TABLE outbox (id {key}, aggregate_id text, type text, payload text)";
    let project = crate::log::logged(engine, schema, "").await;
    project.set_rules(
        "items { capture: log; emit-events: insert } counters { emit-events: insert } outbox { relay: poll }",
    );
    let app = project.with("dispatch = { max-attempts = 1, behind-after = '1s' }").serve().await;
    app.receiver.refuse(400, |_| true);
    app.db.add_events(60, "7", 0).await;
    app.db.run("INSERT INTO items VALUES (7, 1); INSERT INTO outbox (aggregate_id, payload) VALUES ('7', '{}')").await;
    app.await_dead(62).await;
    let search = async |mut input: Value| {
        let mut events = Vec::new();
        while input.get("before").is_none_or(|before| !before.is_null()) {
            let mut found = app.console(&operator(None), "delivery.events", input.clone()).await.ok_json();
            events
                .extend(found["events"].as_array().unwrap().iter().map(|it| format!("{} {}", it["capture"], it["id"])));
            input["before"] = found["next"].take();
        }
        assert_eq!(std::collections::HashSet::<&String>::from_iter(&events).len(), events.len());
        events
    };
    assert_eq!(search(json!({"key": "7 "})).await.len(), 62);
    assert_eq!(search(json!({"state": "dead"})).await.len(), 62);
    let logged = app.json("events list --table items")[0]["id"].take();
    assert_eq!(search(json!({ "id": logged })).await.len(), 1);
    let mistyped = app.console(&operator(None), "delivery.events", json!({"table": "itmes"})).await.ok_json();
    assert_contains(mistyped["hint"].as_str().unwrap(), &["did you mean", "items`"]);
    if engine == Engine::Postgres {
        assert_the_pages_cover_every_capture(&app).await;
    }
}

/// The key `7` has dead letters in the log, the outbox and a relay.
async fn assert_the_pages_cover_every_capture(app: &App) {
    let browser = signed_in(app, &operator(None)).await;
    browser.press("Events").await;
    browser.type_into("//input[@name = 'key']", "7\n").await;
    browser.await_text(&["Clear"]).await;
    browser.press("Look further back").await;
    for table in ["public.items", "public.counters", "public.outbox"] {
        await_element(&browser, "tbody tr", &[table, "Dead"]).await;
    }

    app.receiver.answer(|_| Answer::Hang);
    app.db.run("INSERT INTO items VALUES (8, 1); INSERT INTO outbox (aggregate_id, payload) VALUES ('8', '{}')").await;
    visit(&browser, app, "overview", &["hook is behind by 2 events, and its oldest unsent change is"]).await;
    for (part, health) in [("Database log", "Behind"), ("Relay of", "Behind"), ("Outbox", "Has dead letters")] {
        await_element(&browser, "article .title", &[part, health]).await;
    }
    assert_eq!(browser.page_errors().await, [""; 0]);
}
