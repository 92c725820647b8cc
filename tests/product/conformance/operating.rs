//! `status`, `events` and `tail`.

use serde_json::{Value, json};

use super::delivery::{assert_ordered, counters, ids, second_sink};
use super::undo::{DEFERRABLE, undo, write};
use crate::support::{App, EMIT_ALL, Engine, Process, Project, Receiver, SHOP, assert_contains, eventually};

on_every_database!(
    status_counts_for_each_sink,
    events_are_found_by_each_selector,
    a_dead_letter_is_replayed_to_its_sink_alone,
    delivered_events_are_replayed_in_order_with_their_ids,
    a_blocked_key_goes_on_after_a_replay_or_a_discard,
    held_suppressed_and_compensated_events_are_never_replayed,
    tail_prints_what_is_delivered_and_consumes_nothing,
    neither_an_earlier_replay_nor_a_deleted_row_confuses_a_block,
    delivery_can_be_seen_while_the_rules_do_not_fit,
);

const SLOW_RETRIES: &str = "backoff-floor = '1h', backoff-ceiling = '1h'";

fn listed(app: &App, selector: &str) -> Vec<i64> {
    let events = app.json(format!("events list {selector}").trim());
    events.as_array().unwrap().iter().map(|event| event["id"].as_i64().unwrap()).collect()
}

pub fn replay(app: &App, selector: &str) -> String {
    app.succeed(&Vec::from_iter(["events", "replay"].into_iter().chain(selector.split(' '))))
}

async fn status_counts_for_each_sink(engine: Engine) {
    let second = Receiver::start();
    let settings = format!("sinks.hook = {{ {SLOW_RETRIES} }}\n{}", second_sink(&second));
    let mut app = counters(engine, &settings).await;
    app.receiver.refuse(500, |request| request.has_id("1"));
    second.refuse(400, |request| request.has_id("2"));
    app.db.add_events(6, "n % 2", 0).await;
    app.db.run("UPDATE __outbox SET created_at = '2020-01-01T00:00:00Z' WHERE id = 1").await;
    let counts = |sink: &Value| json!(["name", "backlog", "retrying", "dead", "instances"].map(|name| &sink[name]));
    let expected = [json!(["hook", 3, 1, 0, 1]), json!(["second", 0, 0, 1, 1])];
    let status = eventually("the counts", async || {
        Some(app.json("status")).filter(|status| [0, 1].map(|at| counts(&status["sinks"][at])) == expected)
    })
    .await;
    assert!(status["sinks"][0]["oldest_age_seconds"].as_u64() > Some(86_400), "{status}");
    assert_eq!(status["sinks"][1]["oldest_age_seconds"], Value::Null);
    assert_contains(
        &app.succeed(&["status"]),
        &["BACKLOG", "live instances: 1", &format!(":{}  hook 64/64", app.process.id())],
    );

    app.process.signal("TERM");
    app.process.exit_status().await;
    assert_eq!(app.json("status")["instances"], json!([]));
}

async fn events_are_found_by_each_selector(engine: Engine) {
    let rules = format!("{EMIT_ALL} :root {{ subscription-tables: *.*; subscription-redact: email }}");
    let project = Project::new(engine, SHOP, &rules).await;
    let app = project.with(&format!("sinks.hook = {{ {SLOW_RETRIES} }}")).serve().await;
    app.receiver.refuse(500, |request| request.has_id("2"));
    app.mutate(
        r#"customers(insert: {name: "\u001b[2J\u009b", email: "hidden"}) a: orders(insert: {})
           b: orders(update: {id: 1, note: "x"}) c: orders(insert: {})"#,
    )
    .await
    .data();
    app.db.await_count("__outbox WHERE dispatched_at IS NOT NULL OR attempts > 0", 3).await;
    app.db.run("UPDATE __outbox SET created_at = '2020-01-01T00:00:00Z' WHERE id = 1").await;
    for (selector, expected) in [
        ("", &[4, 3, 2, 1][..]),
        ("--limit 1", &[4]),
        ("--id 1,3 --id 9", &[3, 1]),
        ("--table ORDERS --key 1", &[3, 2]),
        (&app.db.expand_schema("--table {schema}.customers --sink hook"), &[1]),
        ("--since 1h", &[4, 3, 2]),
        ("--since 2019-12-31", &[4, 3, 2, 1]),
        ("--dead", &[]),
    ] {
        assert_eq!(listed(&app, selector), expected, "{selector}");
    }
    let states = Vec::from_iter(app.json("events list").as_array().unwrap().iter().map(|it| it["state"].clone()));
    assert_eq!(states, ["delivered", "pending", "retrying", "delivered"]);
    assert_eq!(app.json("events show --id 1")[0]["payload"], json!({"id": 1, "name": "\u{1b}[2J\u{9b}"}));
    let shown = app.succeed(&["events", "show"]);
    assert_contains(&shown, &["hook: retrying, attempts 1, next try 2", "HTTP 500"]);
    assert!(!shown.contains(['\u{1b}', '\u{9b}']) && !shown.contains("hidden"), "{shown}");
    assert_contains(&app.succeed(&["events", "list"]), &["STATE", "hook: HTTP 500"]);
    assert_contains(&app.fail(&["events", "list", "--sink", "hok"]), &["no sink `hok`", "`hook`"]);
    assert_contains(&app.fail(&["events", "show", "--id", "9"]), &["no event matches"]);
    assert_eq!(["replay", "discard"].map(|action| app.run(&["events", action]).status), [Some(2); 2]);
}

async fn a_dead_letter_is_replayed_to_its_sink_alone(engine: Engine) {
    let second = Receiver::start();
    let app = counters(engine, &second_sink(&second)).await;
    second.refuse(400, |request| request.has_subject("1"));
    app.db.add_events(4, "n % 2", 0).await;
    assert_eq!((app.events().await.len(), ids(&second.take_accepted())), (4, vec![2, 4]));
    assert_eq!((listed(&app, "--dead --sink second"), listed(&app, "--dead --sink hook")), (vec![3, 1], vec![]));

    // A replay resets the attempts, and the event may die again.
    assert_eq!(replay(&app, "--dead --id 3"), "replayed 1 event\n");
    app.await_delivery().await;
    assert_eq!(second.requests().iter().filter(|request| request.has_id("3")).count(), 4);

    second.accept_all();
    assert_eq!(replay(&app, "--dead"), "replayed 2 events\n");
    assert_eq!((app.events().await.len(), ids(&second.take_accepted())), (0, vec![1, 3]));
    assert_eq!((app.db.count("__outbox WHERE dead").await, app.db.count("__afterword_deliveries").await), (0, 0));
}

async fn delivered_events_are_replayed_in_order_with_their_ids(engine: Engine) {
    let second = Receiver::start();
    let settings = format!("sinks.hook = {{ batch = 100, filter = 'data.n > 100' }}\n{}", second_sink(&second));
    let app = counters(engine, &settings).await;
    app.db.add_events(1500, "n % 3", 0).await;
    let first = app.events().await;
    assert_eq!(replay(&app, "--since 1h --sink hook"), "replayed 1400 events\n100 outside the sink's subscription\n");
    app.await_delivery().await;
    let mut again = app.receiver.take_accepted();
    assert_ordered(&again);
    again.sort_by_key(|event| event["data"]["n"].as_i64());
    assert!(again == first && first.len() == 1400, "{} events came again", again.len());
    assert_eq!(second.take_accepted().len(), 1500);
}

async fn a_blocked_key_goes_on_after_a_replay_or_a_discard(engine: Engine) {
    let app = counters(engine, "sinks.hook = { on-dead = 'block', max-attempts = 1 }").await;
    app.receiver.refuse(400, |request| request.has_id("1") || request.has_id("2"));
    app.db.add_events(6, "n % 2", 0).await;
    app.db.await_count("__outbox WHERE dead", 2).await;
    app.receiver.accept_all();
    assert_contains(&app.fail(&["events", "discard", "--id", "3"]), &["nothing was discarded"]);
    assert_contains(&app.fail(&["events", "replay", "--id", "3"]), &["nothing was replayed"]);
    replay(&app, "--id 1");
    assert_eq!(ids(&app.receiver.await_accepted(3).await), [1, 3, 5]);
    assert_eq!(app.succeed(&["events", "discard", "--dead"]), "discarded 1 event\n");
    assert_eq!(ids(&app.events().await), [4, 6]);
    assert_eq!((app.db.count("__outbox WHERE dead").await, app.db.count("__afterword_deliveries").await), (0, 0));
}

async fn held_suppressed_and_compensated_events_are_never_replayed(engine: Engine) {
    let schema = "CREATE TABLE sent (id {key}, version integer); CREATE TABLE held (id {key}, version integer)";
    let app = App::start(
        engine,
        schema,
        &format!("{EMIT_ALL} sent, held {{ {DEFERRABLE} }} held {{ hold-events: enabled }}"),
    )
    .await;
    let compensated = write(&app, "sent(insert: {})").await;
    app.await_delivery().await;
    let suppressed = write(&app, "held(insert: {})").await;
    write(&app, "held(insert: {})").await;
    undo(&app, &suppressed).await;
    undo(&app, &compensated).await;
    app.db.await_count("__outbox WHERE dispatched_at IS NOT NULL", 2).await;
    assert_eq!((ids(&app.receiver.take_accepted()), &app.json("status")["held"]), (vec![1, 4], &json!(1)));

    assert_contains(
        &app.fail(&["events", "replay", "--id", "1,2,3"]),
        &["1 held by a change set; 2 suppressed or compensated"],
    );
    assert_contains(&replay(&app, "--since 1h"), &["replayed 1 event\n", "1 held"]);
    app.db.await_count("__outbox WHERE dispatched_at IS NOT NULL", 2).await;
    assert_eq!(ids(&app.receiver.take_accepted()), [4]);
}

async fn tail_prints_what_is_delivered_and_consumes_nothing(engine: Engine) {
    let app = counters(engine, "").await;
    app.write_one("counters(insert: {})").await;
    app.events().await;
    let mut tail = Process::spawn(&mut app.command(&["tail"]), app.path("tail.log"));
    tail.await_log("Waiting for new events").await;
    let printed = async |count| {
        let output =
            eventually("lines", async || Some(tail.output()).filter(|it| it.matches('\n').count() >= count)).await;
        Vec::from_iter(output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()))
    };
    app.receiver.refuse(503, |request| request.has_id("2"));
    app.db.add_events(2, "n", 0).await;
    assert_eq!(ids(&printed(1).await), [3]);
    app.receiver.accept_all();
    assert_eq!(printed(2).await, app.receiver.await_accepted(2).await);
    tail.signal("INT");
    assert_eq!(tail.exit_status().await, Some(0));
}

async fn neither_an_earlier_replay_nor_a_deleted_row_confuses_a_block(engine: Engine) {
    let app = counters(engine, "sinks.hook = { on-dead = 'block', max-attempts = 1 }").await;
    app.receiver.refuse(400, |request| request.has_id("2"));
    app.db.add_events(4, "1", 0).await;
    app.db.await_count("__outbox WHERE dead", 1).await;
    replay(&app, "--id 1");
    app.db.await_count("__afterword_deliveries", 3).await;
    assert_eq!(ids(&app.receiver.take_accepted()), [1, 1]);

    app.db.run("DELETE FROM __outbox WHERE dead").await;
    assert_eq!(app.succeed(&["events", "discard", "--dead"]), "discarded 1 event\n");
    assert_eq!(ids(&app.events().await), [3, 4]);
}

async fn delivery_can_be_seen_while_the_rules_do_not_fit(engine: Engine) {
    let mut app = counters(engine, "name = 'a'\nsinks.hook.max-attempts = 1").await;
    app.receiver.refuse(400, |_| true);
    app.db.add_events(1, "1", 0).await;
    app.await_delivery().await;
    assert_contains(&app.fail(&["events", "replay", "--table", "countres"]), &["did you mean", "counters`?"]);
    assert_contains(&app.fail(&["events", "replay", "--id", "9"]), &["no event matches"]);
    app.configure("name = 'b'");
    assert_contains(&app.fail(&["events", "discard", "--sink", "a/hook"]), &["another deployment's sink"]);

    app.configure("sinks.hook.redact = 'gone'");
    assert_eq!((listed(&app, "--dead"), &app.json("status")["sinks"][0]["dead"]), (vec![1], &json!(1)));
    assert_contains(&app.fail(&["events", "show"]), &["no column `gone`"]);
}
