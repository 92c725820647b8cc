//! Finding and deciding the sets of other programs, alone and among those of the API.

use super::*;
use crate::support::client;

on_every_log!(the_queue_is_paged_and_every_decision_is_kept, a_truncate_waits_behind_its_table_and_the_table_behind_it);

fn pluck(list: &Value, member: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[member].clone()).collect()
}

async fn the_queue_is_paged_and_every_decision_is_kept(engine: Engine) {
    let rules = "orders { hold-events: until-approved; approver-role: operator; undo-conflicts: skip }";
    let app = orders(engine, rules).await;
    let first = commit(&app, "UPDATE orders SET status = 'lost' WHERE id < 3").await;
    let second = commit(&app, "UPDATE orders SET status = 'found' WHERE id = 2").await;
    let third = commit(&app, "DELETE FROM orders WHERE id = 3").await;
    let page = call(&app, "queue", json!({"decidable": true, "limit": 2})).await.ok_json();
    assert_eq!(pluck(&page, "summary"), json!(["updated 2 orders (status)", "updated order 2 (status)"]));
    let next = call(&app, "queue", json!({"decidable": true, "after": page[1]["cursor"]})).await.ok_json();
    assert_eq!(pluck(&next, "id"), json!([third]));
    assert_eq!(show(&app, &second).await["waitsBehind"], json!([first]));
    assert_eq!(show(&app, &third).await["waitsBehind"], json!([]));

    assert_eq!(call(&app, "reject", json!({"id": first, "reason": "no\nway"})).await.ok_json()["conflictRows"], 1);
    call(&app, "approve", json!({ "id": first })).await.ok_json();
    undo(&app, &third).await;
    let set = show(&app, &first).await;
    assert_eq!(pluck(&set["decisions"], "decision"), json!(["rejected", "approved"]));
    assert_eq!(pluck(&set["decisions"], "reason"), json!(["no\nway", null]));
    assert_eq!(pluck(&set["deltas"], "undone"), json!([true, false]));
    assert_eq!(set["deltas"][1]["conflict"]["current"]["status"], "found");
    assert_eq!(show(&app, &second).await["waitsBehind"], json!([]));
    assert_eq!(pluck(&show(&app, &third).await["decisions"], "by"), json!(["olga"]));

    // This makes 12,288 sets, which is more than one step examines.
    let copied = "capture, commit_lsn, first_event, last_event, row_count, created_us, expires_us, roles, details";
    for power in 0..12 {
        let id = format!("id + {}", 1_000_000_000_i64 << power);
        let select = format!("SELECT {id}, 'released', '', {copied} FROM __afterword_log_sets");
        app.db.run(&format!("INSERT INTO __afterword_log_sets (id, state, tags, {copied}) {select}")).await;
    }
    let step = call(&app, "list", json!({"op": "delete"})).await.ok_json();
    assert!(step["sets"] == json!([]) && step["searchedTo"].is_string(), "{step}");
    let step = call(&app, "list", json!({"op": "delete", "before": step["next"]})).await.ok_json();
    assert_eq!(json!([pluck(&step["sets"], "id"), step["next"]]), json!([[third], null]));
}

async fn a_truncate_waits_behind_its_table_and_the_table_behind_it(engine: Engine) {
    let app = orders(engine, "orders { hold-events: until-approved; approver-role: operator }").await;
    let insert = commit(&app, "INSERT INTO orders (id) VALUES (8)").await;
    app.db.run("TRUNCATE orders").await;
    let later = commit(&app, "INSERT INTO orders (id) VALUES (9)").await;
    let truncate = sets(&app, json!({})).await[1]["id"].as_str().unwrap().to_owned();
    assert_eq!(show(&app, &truncate).await["waitsBehind"], json!([insert]));
    assert_eq!(show(&app, &later).await["waitsBehind"], json!([truncate]));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn without_tokens_everyone_is_an_operator_and_both_kinds_of_set_are_paged_as_one_list() {
    let schema = format!("{ORDERS}; CREATE TABLE refunds (id {{key}}, version integer)");
    let rules = "orders, refunds { deferrable: enabled; undo-window: 1h; hold-events: until-approved;
            approver-role: operator }
        orders { capture: log } refunds { concurrency-token: version; history: enabled }";
    let project = project(Engine::Postgres, &schema, rules).await;
    let app = project.with("auth = { jwt-secret = {}, disabled = true }").serve().await;
    let anonymously = async |verb: &str, input: Value| {
        let request = client().post(format!("{}/console/api/sets.{verb}", app.url)).header("origin", &app.url);
        Reply::fetch(request.body(input.to_string())).await.ok_json()
    };
    let mut oldest_first = Vec::new();
    for n in 1..=2 {
        commit(&app, &format!("DELETE FROM orders WHERE id = {n}")).await;
        app.write_one("refunds(insert: {version: 1})").await;
        oldest_first.extend([format!("deleted order {n}"), format!("inserted refund {n}")]);
    }
    let [mut after, mut before] = [Value::Null, Value::Null];
    for (older, newer) in oldest_first.iter().zip(oldest_first.iter().rev()) {
        let mut queue = anonymously("queue", json!({"limit": 1, "decidable": true, "after": after})).await;
        let mut step = anonymously("list", json!({"limit": 1, "before": before})).await;
        assert_eq!([&queue[0]["summary"], &step["sets"][0]["summary"]], [older, newer]);
        [after, before] = [queue[0]["cursor"].take(), step["next"].take()];
    }
    assert!(before.is_null() && anonymously("queue", json!({ "after": after })).await == json!([]));

    let id = anonymously("queue", json!({})).await[0]["id"].take();
    assert_eq!(anonymously("undo", json!({ "id": id })).await["undoneRows"], 1);
    assert_eq!(app.query("{ changeSets { total } }").await.data()["changeSets"]["total"], 2, "the API gains no role");
}
