//! Pruning of old events and change sets.

use super::delivery::{counters, ids};
use super::undo::{DEFERRABLE, undo, write};
use crate::support::{Answer, App, EMIT_ALL, Engine, Project};

on_every_database!(
    only_rows_that_were_delivered_long_ago_go,
    an_id_is_never_used_twice,
    a_set_and_its_events_stay_until_it_has_settled,
);

const LONG_AGO: &str = "'2020-01-01T00:00:00Z'";

/// Sets the retention and reloads, which starts a pruning pass.
async fn prune(app: &mut App, retention: &str) {
    app.configure(&format!("dispatch.retention = '{retention}'"));
    assert!(app.reload().await);
}

async fn only_rows_that_were_delivered_long_ago_go(engine: Engine) {
    let mut app =
        counters(engine, "dispatch = { retention = 'forever', max-attempts = 1 }\nsinks.hook.batch = 1000").await;
    app.db.add_events(12_000, "n", 0).await;
    app.await_delivery().await;
    app.receiver.answer(|request| Answer::Status(if request.has_subject("1") { 400 } else { 503 }));
    app.db.add_events(1, "1", 0).await;
    app.await_delivery().await;
    app.db.add_events(1, "2", 0).await;
    app.db.run(&format!("UPDATE __outbox SET created_at = {LONG_AGO}")).await;
    app.db.run(&format!("UPDATE __outbox SET dispatched_at = {LONG_AGO} WHERE id BETWEEN 201 AND 12000")).await;
    prune(&mut app, "1d").await;
    app.db.await_count("__outbox WHERE id BETWEEN 201 AND 12000", 0).await;
    assert_eq!(app.db.count("__outbox").await, 202);

    prune(&mut app, "1ms").await;
    app.db.await_count("__outbox", 2).await;
    assert_eq!(app.db.rows("SELECT id FROM __outbox ORDER BY id").await, ["12001", "12002"]);
}

async fn an_id_is_never_used_twice(engine: Engine) {
    let mut app = counters(engine, "dispatch.retention = '1ms'").await;
    for id in 1..=2 {
        app.write_one("counters(insert: {})").await;
        assert_eq!(ids(&app.events().await), [id]);
        app.db.await_count("__outbox", 0).await;
        app.restart().await;
    }
}

async fn a_set_and_its_events_stay_until_it_has_settled(engine: Engine) {
    let schema = "CREATE TABLE sent (id {key}, version integer); CREATE TABLE held (id {key}, version integer);
        CREATE TABLE plain (id {key})";
    let rules = format!(
        "{EMIT_ALL} sent, held {{ {DEFERRABLE} }} held {{ hold-events: until-approved; approver-role: finance }}"
    );
    let app = Project::new(engine, schema, &rules).await.with("dispatch.retention = '1ms'").serve().await;
    let (compensated, suppressed) = (write(&app, "sent(insert: {})").await, write(&app, "held(insert: {})").await);
    let (_expired, open) = (write(&app, "sent(insert: {})").await, write(&app, "sent(insert: {})").await);
    let _unreviewed = write(&app, "held(insert: {})").await;
    app.write_one("plain(insert: {})").await;
    app.receiver.await_accepted(4).await;
    app.db.await_count("__outbox", 5).await;
    assert_eq!(app.db.count("__outbox WHERE change_set_id IS NULL").await, 0);

    assert_eq!([undo(&app, &compensated).await, undo(&app, &suppressed).await], [[1, 0]; 2]);
    app.db.run(&format!("UPDATE change_sets SET undo_window_expires_at = {LONG_AGO} WHERE id IN (3, 5)")).await;
    app.db.await_count("change_sets", 2).await;
    assert_eq!(app.receiver.take_accepted()[0]["type"], app.db.expand_schema("afterword.{schema}.sent.compensate"));
    for store in ["__outbox", "change_set_deltas", "__afterword_terms"] {
        let sets = app.db.rows(&format!("SELECT change_set_id FROM {store} ORDER BY 1")).await;
        assert_eq!(sets, ["4", "5"], "{store}");
    }
    assert_eq!((app.db.count("__afterword_reversals").await, app.db.count("__afterword_claims").await), (0, 1));
    assert_eq!(undo(&app, &open).await, [1, 0]);
}
