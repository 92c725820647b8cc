//! Held events, and the review that releases or suppresses them.

mod release;

use std::collections::HashMap;

use serde_json::{Value, json};

use super::undo::{CLOSE_WINDOWS, DEFERRABLE, REVIEWED, UNDO_RESULT, undo, write};
use crate::support::{App, EMIT_ALL, Engine, Reply, assert_contains};

on_every_database!(
    held_events_and_those_behind_them_wait_for_the_window,
    an_undo_suppresses_held_events_and_frees_their_key,
    a_set_keeps_the_strictest_terms_that_it_was_made_with,
    only_an_eligible_reviewer_decides,
    an_unknown_requester_may_be_the_reviewer,
    a_partly_rejected_set_waits_until_it_is_forced,
    views_of_a_set_obey_its_tables_guards,
    of_racing_outcomes_and_crashes_exactly_one_wins,
    the_commands_follow_the_same_rules,
);

const SCHEMA: &str =
    "CREATE TABLE refunds (id {key}, n integer, owner text, internal text DEFAULT 'hidden value', version integer);
    CREATE TABLE notes (id {key}, n integer, version integer)";

fn rules(refunds: &str, notes: &str) -> String {
    format!("{EMIT_ALL} refunds, notes {{ {DEFERRABLE} }} refunds {{ {refunds} }} notes {{ {notes} }}")
}

async fn run_as(app: &App, user: &str, roles: &[&str], fields: &str) -> Reply {
    app.as_user(user, roles, &format!("mutation {{ {fields} }}")).await
}

async fn request(app: &App, fields: &str) -> Value {
    run_as(app, "ann", &["admin"], &format!("{fields} changeSetId")).await.data()["changeSetId"].take()
}

async fn queue(app: &App, roles: &[&str]) -> Vec<Value> {
    let listed = app.as_user("rev", roles, "{ deferredReviewQueue { changeSetId } }").await.data();
    listed["deferredReviewQueue"].as_array().unwrap().iter().map(|it| it["changeSetId"].clone()).collect()
}

async fn held_events_and_those_behind_them_wait_for_the_window(engine: Engine) {
    let mut app = App::start(engine, SCHEMA, &rules("hold-events: enabled", "")).await;
    write(&app, "notes(insert: {}) refunds(insert: {})").await;
    write(&app, "notes(update: {id: 1, n: 1, version: 1})").await;
    write(&app, "notes(insert: {})").await;
    app.db.await_count("__afterword_deliveries", 3).await;
    app.db.await_count("__outbox WHERE dispatched_at IS NOT NULL", 1).await;
    app.restart().await;
    assert_eq!(super::delivery::ids(&app.receiver.take_accepted()), [4]);
    assert_eq!(app.db.count("__outbox WHERE state = 'pending_hold'").await, 2);
    app.db.run(&format!("{CLOSE_WINDOWS} WHERE id = 1")).await;
    let mut released = super::delivery::ids(&app.receiver.await_accepted(3).await);
    released.retain(|refund| *refund != 2);
    assert_eq!(released, [1, 3]);
    assert_eq!(app.db.rows("SELECT state FROM change_sets ORDER BY id").await, ["released", "held", "held"]);
}

async fn an_undo_suppresses_held_events_and_frees_their_key(engine: Engine) {
    let app = App::start(engine, SCHEMA, &rules("hold-events: enabled", "")).await;
    let set = write(&app, "notes(insert: {id: 1}) refunds(insert: {})").await;
    app.db.await_count("__afterword_deliveries WHERE due_ms > 0", 2).await;
    assert_eq!(undo(&app, &set).await, [2, 0]);
    write(&app, "notes(insert: {id: 1})").await;
    app.db.await_count("__outbox WHERE dispatched_at IS NOT NULL", 1).await;
    app.db.await_count("__afterword_deliveries", 0).await;
    assert_eq!(super::delivery::ids(&app.receiver.take_accepted()), [3]);
    assert_eq!(app.db.count("__outbox WHERE state = 'suppressed'").await, 2);
}

async fn a_set_keeps_the_strictest_terms_that_it_was_made_with(engine: Engine) {
    let mut app = App::start(engine, SCHEMA, &rules(REVIEWED, "undo-window: 1s; hold-events: enabled")).await;
    let reviewed = request(&app, "notes(insert: {}) refunds(insert: {})").await;
    request(&app, "notes(insert: {})").await;
    app.set_rules(EMIT_ALL);
    app.restart().await;
    assert_eq!(super::delivery::ids(&app.receiver.await_accepted(1).await), [3]);
    assert_eq!(app.db.rows("SELECT state FROM change_sets ORDER BY id").await, ["held", "released"]);

    app.set_rules(&rules("hold-events: until-approved; approver-role: other", ""));
    app.restart().await;
    run_as(&app, "ann", &[], &format!("undo(changeSetId: {reviewed}) {UNDO_RESULT}")).await.error("EXPIRED");
    let reject = format!("rejectDeferredChangeSet(changeSetId: {reviewed}) {UNDO_RESULT}");
    run_as(&app, "rev", &["other"], &reject).await.error("ACCESS_DENIED");
    assert_eq!(run_as(&app, "rev", &["finance"], &reject).await.data()["rejectDeferredChangeSet"]["undoneRows"], 2);
}

async fn only_an_eligible_reviewer_decides(engine: Engine) {
    let refunds = format!("{REVIEWED}; self-approve: false; policy-actions: read(staff)");
    let app = App::start(engine, SCHEMA, &rules(&refunds, "hold-events: until-approved; approver-role: legal")).await;
    let (both, other) =
        (request(&app, "notes(insert: {}) refunds(insert: {})").await, request(&app, "refunds(insert: {})").await);
    assert_eq!(
        (queue(&app, &["staff"]).await, queue(&app, &[]).await),
        (vec![both.clone(), other.clone()], Vec::new())
    );

    let fit = ["staff", "finance", "legal"];
    let approve = format!(r#"approveDeferredChangeSet(changeSetId: {both}, reason: "fine")"#);
    for field in [&approve, &format!("rejectDeferredChangeSet(changeSetId: {both}) {UNDO_RESULT}")] {
        for (user, roles) in [("rev", &fit[1..]), ("rev", &fit[..2]), ("rev", &["admin"]), ("ann", &fit), ("", &fit)] {
            run_as(&app, user, roles, field).await.error("ACCESS_DENIED");
        }
        let elsewhere = App::sign(&json!({"sub": "rev", "tenant_id": "other", "roles": fit}));
        for query in [
            format!("mutation {{ {field} }}"),
            format!("mutation {{ undo(changeSetId: {both}) {UNDO_RESULT} }}"),
            format!("{{ changeSet(id: {both}) {{ state }} }}"),
        ] {
            app.with_token(&elsewhere, &query).await.error("NOT_FOUND");
        }
    }
    run_as(&app, "rev", &["admin"], &format!("undo(changeSetId: {both}) {UNDO_RESULT}")).await.error("ACCESS_DENIED");
    assert_eq!(app.db.count("__outbox WHERE state = 'pending_hold'").await, 3);

    assert_eq!(run_as(&app, "rev", &fit, &approve).await.data()["approveDeferredChangeSet"], true);
    run_as(&app, "rev", &fit, &approve).await.error("CONFLICT");
    run_as(&app, "rev", &fit[..2], &format!("rejectDeferredChangeSet(changeSetId: {other}) {UNDO_RESULT}"))
        .await
        .data();
    assert_eq!((app.receiver.await_accepted(2).await.len(), app.db.count("refunds").await), (2, 1));
    let decided =
        app.as_user("rev", &["staff"], "{ changeSets { data { state decision decidedBy reason } } }").await.data();
    let expected = json!([
        {"state": "undone", "decision": "rejected", "decidedBy": "rev", "reason": null},
        {"state": "released", "decision": "approved", "decidedBy": "rev", "reason": "fine"},
    ]);
    assert_eq!(decided["changeSets"]["data"], expected);
}

async fn a_partly_rejected_set_waits_until_it_is_forced(engine: Engine) {
    let app = App::start(engine, SCHEMA, &rules(REVIEWED, "")).await;
    let set = request(&app, "refunds_batch(actions: [{insert: {}}, {insert: {}}])").await;
    app.db.run("UPDATE refunds SET n = 1 WHERE id = 1").await;
    for (force, states, waiting) in
        [(false, ["pending_hold", "suppressed"], 1), (true, ["suppressed", "suppressed"], 0)]
    {
        let reject = format!("it: rejectDeferredChangeSet(changeSetId: {set}, force: {force}) {{ conflictRows }}");
        assert_eq!(run_as(&app, "rev", &["finance"], &reject).await.data()["it"]["conflictRows"], 1);
        assert_eq!(
            (app.db.rows("SELECT state FROM __outbox ORDER BY id").await, queue(&app, &[]).await.len()),
            (states.map(String::from).into(), waiting)
        );
    }
    run_as(&app, "rev", &["finance"], &format!("approveDeferredChangeSet(changeSetId: {set})")).await.error("CONFLICT");
    assert_eq!(app.db.rows("SELECT id FROM refunds").await, ["1"]);
}

async fn views_of_a_set_obey_its_tables_guards(engine: Engine) {
    let refunds = "policy-actions: read, delete; policy-read-deny: n; policy-row-scope: owner = {user_id}";
    let hidden = "{schema}.refunds.internal { visibility: hidden }";
    let app = App::start(engine, SCHEMA, &[&rules(refunds, "policy-actions: read(staff)"), hidden].concat()).await;
    let set = request(
        &app,
        r#"notes(insert: {}) refunds_batch(actions: [{insert: {owner: "bob", n: 4242}}, {insert: {owner: "cy"}}])"#,
    )
    .await;
    let shown = app.as_user("bob", &[], "{ changeSets { data { tables deltas { after } } } }").await.data();
    let own = json!({"tables": [app.db.expand_schema("{schema}.refunds")], "deltas": [{"after": {"id": 1, "owner": "bob", "version": 1}}]});
    assert_eq!(shown["changeSets"]["data"], json!([own]));
    run_as(&app, "bob", &[], &format!("undo(changeSetId: {set}) {UNDO_RESULT}")).await.error("ACCESS_DENIED");
    assert_eq!(app.query("{ changeSets { total } }").await.data()["changeSets"]["total"], 0);
    for store in ["change_sets", "change_set_deltas"] {
        app.query(&format!("{{ {store} {{ total }} }}")).await.error("BAD_INPUT");
    }
}

async fn of_racing_outcomes_and_crashes_exactly_one_wins(engine: Engine) {
    let mut app = App::start(engine, SCHEMA, &rules(REVIEWED, "")).await;
    let mut random = fastrand::Rng::with_seed(1);
    let token = App::sign(&json!({"sub": "ann", "tenant_id": "acme", "roles": ["finance"]}));
    for round in 0..30 {
        let (reviewed, timed) = (request(&app, "refunds(insert: {})").await, request(&app, "notes(insert: {})").await);
        let mut fields = [
            format!("approveDeferredChangeSet(changeSetId: {reviewed})"),
            format!("rejectDeferredChangeSet(changeSetId: {reviewed}) {UNDO_RESULT}"),
            format!("undo(changeSetId: {reviewed}) {UNDO_RESULT}"),
            format!("undo(changeSetId: {timed}) {UNDO_RESULT}"),
        ];
        random.shuffle(&mut fields);
        let send = |field| {
            tokio::spawn(
                app.post(json!({"query": format!("mutation {{ {field} }}")}).to_string()).bearer_auth(&token).send(),
            )
        };
        let mut racing = fields.map(send).into_iter();
        if round % 3 == 0 {
            app.db.run(CLOSE_WINDOWS).await;
        }
        for finished in racing.by_ref().take(if round % 2 == 0 { 4 } else { random.usize(..3) }) {
            finished.await.unwrap().unwrap();
        }
        if round % 2 == 1 {
            app.restart().await;
        }
        futures_util::future::join_all(racing).await;
        run_as(&app, "ann", &["finance"], &format!("approveDeferredChangeSet(changeSetId: {reviewed})")).await;
    }
    app.db.run(CLOSE_WINDOWS).await;
    app.db.await_count("change_sets WHERE state NOT IN ('undone', 'released')", 0).await;
    app.db.await_count("__outbox WHERE dispatched_at IS NULL AND state <> 'suppressed'", 0).await;

    let mut arrived: HashMap<String, Vec<(Value, Value)>> = HashMap::new();
    for event in app.receiver.take_accepted() {
        let (seen, it) = (
            arrived.entry(event["changeset"].as_str().unwrap().into()).or_default(),
            (event["id"].clone(), event["compensates"].clone()),
        );
        if !seen.contains(&it) {
            seen.push(it);
        }
    }
    let outcomes = "SELECT s.id, s.state, o.state FROM change_sets s JOIN __outbox o ON o.change_set_id = s.id AND o.op = 'insert'";
    for outcome in app.db.rows(outcomes).await {
        let (id, states) = outcome.split_once('|').unwrap();
        match (states, &arrived.remove(id).unwrap_or_default()[..]) {
            ("undone|suppressed", []) | ("released|pending", [(_, Value::Null)]) => {}
            ("undone|pending", [(original, Value::Null), (_, compensated)]) if original == compensated => {}
            (_, events) => panic!("{outcome}: {events:?}"),
        }
    }
    let standing = app.db.count("refunds").await + app.db.count("notes").await;
    assert_eq!(app.db.count("change_sets WHERE state = 'released'").await, standing);
}

async fn an_unknown_requester_may_be_the_reviewer(engine: Engine) {
    let app = App::start(engine, SCHEMA, &rules(&format!("{REVIEWED}; self-approve: false"), "")).await;
    app.with_token(&App::sign(&json!({"tenant_id": "acme"})), "mutation { refunds(insert: {}) }").await.data();
    run_as(&app, "rev", &["finance"], "approveDeferredChangeSet(changeSetId: 1)").await.error("ACCESS_DENIED");
}

async fn the_commands_follow_the_same_rules(engine: Engine) {
    let app = App::start(engine, SCHEMA, &rules(REVIEWED, "")).await;
    for _ in 0..3 {
        request(&app, r#"refunds(insert: {owner: "\u001b[31m"})"#).await;
    }
    let words = |line: &'static str| Vec::from_iter(["changes"].into_iter().chain(line.split(' ')));
    let listed: Value = serde_json::from_str(&app.succeed(&words("list --json --tenant acme --limit 1"))).unwrap();
    assert_eq!(json!([listed["total"], listed["data"][0]["id"]]), json!([3, "3"]));
    let shown = app.succeed(&words("show 1 --tenant acme -c afterword.toml"));
    assert!(shown.contains("state: held") && shown.contains("op: insert") && !shown.contains('\u{1b}'), "{shown}");
    assert_contains(&app.fail(&words("show 1")), &["NOT_FOUND"]);
    assert_contains(&app.fail(&words("approve 1 --tenant acme --sub rev")), &["ACCESS_DENIED"]);
    app.succeed(&words("approve 1 --tenant acme --sub rev --role finance"));
    app.db.run("UPDATE refunds SET n = 1 WHERE id = 2").await;
    app.succeed(&words("reject 2 --tenant acme --sub rev --role finance --reason no"));
    assert_contains(&app.succeed(&words("show 2 --tenant acme")), &["state: partial"]);
    app.succeed(&words("reject 2 --tenant acme --sub rev --role finance --force"));
    assert_eq!(app.db.count("__outbox WHERE state = 'suppressed'").await, 1);
    assert_contains(&app.succeed(&words("undo 3 --tenant acme --sub ann")), &["undone 1 row"]);
    assert_eq!(
        (app.receiver.await_accepted(1).await[0]["changeset"].clone(), app.db.count("refunds").await),
        (json!("1"), 2)
    );
}
