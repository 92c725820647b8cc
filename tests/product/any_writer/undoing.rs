//! Finding and undoing the change sets of plain SQL.

use super::*;
use crate::support::{assert_contains, triggers};

on_every_log!(
    a_transaction_is_one_set_and_its_undo_compensates_each_event,
    a_later_change_of_another_column_survives_and_is_corrected,
    a_conflict_refuses_the_undo_and_names_the_later_set,
    a_row_goes_back_to_a_point_in_time,
    sets_are_found_by_each_selector,
    a_table_needs_neither_events_nor_a_sink,
    a_write_through_the_api_is_one_set_of_its_caller,
    what_cannot_be_put_back_whole_is_refused_by_name,
    a_set_larger_than_a_chunk_is_undone_whole,
    rows_of_different_chunks_get_their_exchanged_unique_values_back,
    inserted_rows_that_reference_themselves_or_each_other_are_deleted,
    what_triggers_change_besides_makes_events,
    a_mark_cannot_be_forged,
    history_comes_from_the_log_and_names_its_set,
);

/// MySQL 8 ignores a `REFERENCES` within a column's definition.
const PARTS: &str = "CREATE TABLE parts (id integer PRIMARY KEY, order_id integer,
    FOREIGN KEY (order_id) REFERENCES orders ON DELETE CASCADE)";

async fn a_transaction_is_one_set_and_its_undo_compensates_each_event(engine: Engine) {
    let app = orders(engine, "").await;
    let writes = "UPDATE orders SET status = 'lost' WHERE id = 1; DELETE FROM orders WHERE id = 2; \
        INSERT INTO orders VALUES (4, 'new', 'd')";
    let id = commit(&app, writes).await;
    let originals = app.logged_events().await;
    let set = show(&app, &id).await;
    assert_eq!(set["summary"], "inserted order 4, updated order 1 (status), deleted order 2");
    assert_eq!((&set["rowCount"], &set["txid"]), (&json!(3), &originals[0]["txid"]));
    assert!(originals.iter().all(|event| event["changeset"] == id));

    assert_eq!(changes(&app, &format!("undo {id}")), "undone 3 rows\n");
    assert_eq!(all_orders(&app).await, PLACED);
    let compensations = app.logged_events().await;
    for original in &originals {
        assert_eq!(compensations.iter().filter(|it| it["compensates"] == original["id"]).count(), 1);
    }
    let expected =
        ["compensate 1 {id:1,note:a,status:placed}", "compensate 2 {id:2,note:b,status:placed}", "compensate 4 {id:4}"];
    assert_eq!(sorted_members(compensations), expected);
    assert_eq!(changes(&app, &format!("undo {id}")), "already undone\n");
    assert_eq!(Vec::from_iter(sets(&app, json!({})).await.iter().map(|it| it["state"].clone())), ["undone"]);
}

fn sorted_members(mut events: Vec<Value>) -> Vec<String> {
    for event in &mut events {
        event["data"].sort_all_objects();
    }
    summaries(events)
}

async fn a_later_change_of_another_column_survives_and_is_corrected(engine: Engine) {
    let app = orders(engine, "").await;
    let id = commit(&app, "UPDATE orders SET status = 'lost' WHERE id = 1").await;
    commit(&app, "UPDATE orders SET note = 'later' WHERE id = 1").await;
    sent(&app).await;
    assert_eq!(undo(&app, &id).await["undoneRows"], 1);
    assert_eq!(all_orders(&app).await[0], "1|placed|later");
    let restored = "1 {id:1,note:later,status:placed}";
    assert_eq!(
        sorted_members(app.logged_events().await),
        [format!("compensate {restored}"), format!("update {restored}")]
    );
}

async fn a_conflict_refuses_the_undo_and_names_the_later_set(engine: Engine) {
    let app = orders(engine, "").await;
    let id = commit(&app, "UPDATE orders SET status = 'lost'").await;
    let later = commit(&app, "UPDATE orders SET status = 'found' WHERE id = 2").await;
    let refused = undo(&app, &id).await;
    assert_eq!((&refused["refused"], &refused["conflicts"][0]["laterChangeSetId"]), (&json!(true), &json!(later)));
    assert_eq!(all_orders(&app).await, ["1|lost|a", "2|found|b", "3|lost|c"]);

    assert_contains(&changes(&app, &format!("undo {id} --on-conflict skip")), &["undone 2 rows; 1 row in conflict"]);
    assert_eq!(all_orders(&app).await, ["1|placed|a", "2|found|b", "3|placed|c"]);
    assert_eq!(show(&app, &id).await["state"], "partial");
    undo(&app, &later).await;
    assert_eq!(undo(&app, &id).await["undoneRows"], 1);
    assert_eq!(all_orders(&app).await, PLACED);
    assert_eq!(sent(&app).await.iter().filter(|it| it.starts_with("compensate")).count(), 4);
}

async fn a_row_goes_back_to_a_point_in_time(engine: Engine) {
    let app = orders(engine, "").await;
    let first = commit(&app, "UPDATE orders SET status = 'paid'").await;
    let made: jiff::Timestamp = show(&app, &first).await["createdAt"].as_str().unwrap().parse().unwrap();
    // MariaDB logs whole seconds.
    let ten = made + jiff::SignedDuration::from_secs(1);
    eventually("the next second", async || (jiff::Timestamp::now() > ten).then_some(())).await;
    commit(&app, "UPDATE orders SET status = 'lost'").await;
    commit(&app, "DELETE FROM orders WHERE id < 3").await;

    let command = format!("undo --table orders --key 2 --since {ten}");
    let unconfirmed = app.run(&as_operator(&command));
    assert_contains(&(unconfirmed.stdout + &unconfirmed.stderr), &["deleted 2 orders", "would undo 1 row", "--yes"]);
    assert_eq!(all_orders(&app).await, ["3|lost|c"]);
    changes(&app, &format!("{command} --yes"));
    assert_eq!(all_orders(&app).await, ["2|paid|b", "3|lost|c"]);
    changes(&app, &format!("undo --since {ten} --yes"));
    assert_eq!(all_orders(&app).await, ["1|paid|a", "2|paid|b", "3|paid|c"]);
}

async fn sets_are_found_by_each_selector(engine: Engine) {
    let schema = format!("{ORDERS}; CREATE TABLE others (id integer PRIMARY KEY)");
    let app = project(engine, &schema, UNDOABLE).await.serve().await;
    let mass = commit(&app, "UPDATE orders SET status = 'lost'").await;
    let one = commit(&app, "DELETE FROM orders WHERE id = 2; INSERT INTO others VALUES (1)").await;
    let set = show(&app, &mass).await;
    for (selector, expected) in [
        (r#"table: "orders""#.to_owned(), vec![&one, &mass]),
        (r#"table: "others""#.to_owned(), vec![&one]),
        (r#"table: "orders", key: "1""#.to_owned(), vec![&mass]),
        (r#"table: "orders", op: "insert""#.to_owned(), vec![]),
        (r#"op: "delete""#.to_owned(), vec![&one]),
        ("minRows: 3".to_owned(), vec![&mass]),
        (format!("actor: {}", set["requester"]), vec![&mass]),
        (format!("txid: {}", set["txid"]), vec![&mass]),
        (format!("since: {}", set["createdAt"]), vec![&one, &mass]),
        (format!("until: {}", set["createdAt"]), vec![]),
    ] {
        let query = format!("{{ changeSets({selector}) {{ total data {{ id }} }} }}");
        let found = app.with_token(&App::sign(&operator()), &query).await.data();
        let ids = Vec::from_iter(expected.iter().map(|id| json!({ "id": id })));
        assert_eq!(found["changeSets"], json!({ "total": ids.len(), "data": ids }), "{selector}");
    }
    assert_contains(&changes(&app, "list --min-rows 3"), &["WHAT", &mass, "updated 3 orders (status)"]);
    let single = commit(&app, "DELETE FROM orders WHERE id = 1").await;
    let by_key = sets(&app, json!({ "table": "orders", "key": "1" })).await;
    assert_eq!(Vec::from_iter(by_key.iter().map(|set| set["id"].as_str().unwrap())), [single, mass]);
}

async fn a_table_needs_neither_events_nor_a_sink(engine: Engine) {
    let rules = "orders { capture: log; deferrable: enabled; undo-window: 1h }";
    let app = project(engine, ORDERS, rules).await.with("sinks = {}").serve().await;
    let id = commit(&app, "DELETE FROM orders").await;
    let status = app.json("status");
    assert!(status["log"]["undoable_since"][app.db.expand_schema("{schema}.orders")].is_string(), "{status}");
    assert_eq!(undo(&app, &id).await["undoneRows"], 3);
    assert_eq!(all_orders(&app).await, PLACED);
}

async fn a_write_through_the_api_is_one_set_of_its_caller(engine: Engine) {
    let app = orders(engine, "").await;
    let write = r#"mutation { a: orders(update: {id: 1, status: "lost"}) b: orders(delete: {id: 2}) changeSetId }"#;
    let id = app.as_user("ann", &[], write).await.data()["changeSetId"].take();
    let undone = app.as_user("ann", &[], &format!("mutation {{ undo(changeSetId: {id}) {{ undoneRows }} }}")).await;
    assert_eq!(undone.data()["undo"]["undoneRows"], 2);
    assert_eq!(all_orders(&app).await, PLACED);
    let listed = app.as_user("ann", &[], "{ changeSets { data { id requester state } } }").await.data();
    assert_eq!(listed["changeSets"]["data"], json!([{ "id": id, "requester": "ann", "state": "undone" }]));
}

async fn what_cannot_be_put_back_whole_is_refused_by_name(engine: Engine) {
    let schema = format!(
        "{ORDERS}; {PARTS};
        CREATE TABLE others (id integer PRIMARY KEY); INSERT INTO parts VALUES (1, 1); INSERT INTO others VALUES (1)"
    );
    let app = project(engine, &schema, &UNDOABLE.replace('*', "orders, others")).await.serve().await;
    assert_contains(&app.run(&["check"]).stderr, &["cannot be undone, since it cascades to", ".parts`"]);
    let id = commit(&app, "UPDATE orders SET note = 'x'; DELETE FROM orders WHERE id = 1").await;
    assert_contains(&app.fail(&as_operator(&format!("undo {id}"))), &["may have cascaded to", ".parts`"]);
    assert_eq!(all_orders(&app).await, ["2|placed|x", "3|placed|x"]);

    app.db.run("TRUNCATE others").await;
    let set = eventually("the set", async || sets(&app, json!({ "table": "others" })).await.pop()).await;
    assert_contains(&app.fail(&as_operator(&format!("undo {}", set["id"].as_str().unwrap()))), &["TRUNCATE"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_set_with_incomplete_images_is_refused() {
    let app = orders(Engine::Postgres, "").await;
    let writes = "UPDATE orders SET note = 'x' WHERE id = 2; ALTER TABLE orders REPLICA IDENTITY DEFAULT; \
        UPDATE orders SET status = 'lost' WHERE id = 1; ALTER TABLE orders REPLICA IDENTITY FULL";
    let id = commit(&app, writes).await;
    assert_contains(&app.fail(&as_operator(&format!("undo {id}"))), &["REPLICA IDENTITY FULL"]);
    assert_eq!(all_orders(&app).await, ["1|lost|a", "2|placed|x", "3|placed|c"]);
    assert_contains(&app.succeed(&["status"]), &["public.orders cannot be undone"]);

    let id = commit(&app, "DELETE FROM orders WHERE id = 3").await;
    assert_eq!(undo(&app, &id).await["undoneRows"], 1);
    assert_contains(&app.succeed(&["status"]), &["public.orders can be undone since"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_set_with_a_cascade_that_the_binlog_omits_is_refused() {
    let schema = format!(
        "{ORDERS}; {PARTS};
        INSERT INTO parts VALUES (1, 1)"
    );
    let app = project(Engine::Mysql, &schema, UNDOABLE).await.serve().await;
    app.await_log_read().await;
    let id = commit(&app, "DELETE FROM orders WHERE id = 1").await;
    assert_contains(&app.fail(&as_operator(&format!("undo {id}"))), &["binlog", ".parts`"]);
    let childless = commit(&app, "DELETE FROM orders WHERE id = 2").await;
    assert_eq!(undo(&app, &childless).await["undoneRows"], 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_row_with_an_array_is_restored_although_a_trigger_stamps_it() {
    let stamp = triggers::rewriting(Engine::Postgres, "UPDATE", "films", "updated_at", "now()");
    let schema = format!(
        "CREATE TABLE films (id integer PRIMARY KEY, tags text[], doc jsonb, updated_at timestamptz); {stamp}
        INSERT INTO films VALUES (1, '{{a,b}}', '[1, {{\"a\": 2}}]', '2020-01-01')"
    );
    let app = project(Engine::Postgres, &schema, UNDOABLE).await.serve().await;
    let id = commit(&app, "UPDATE films SET tags = '{}', doc = NULL").await;
    assert_eq!(undo(&app, &id).await["undoneRows"], 1);
    assert_eq!(app.db.rows("SELECT tags, doc FROM films").await, [r#"{a,b}|[1, {"a": 2}]"#]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_key_goes_back_with_its_unique_values_and_its_children() {
    let schema = "CREATE TABLE users (id integer PRIMARY KEY, email text UNIQUE); INSERT INTO users VALUES (1, 'a');
        CREATE TABLE posts (id integer PRIMARY KEY, user_id integer REFERENCES users ON UPDATE CASCADE);
        INSERT INTO posts VALUES (1, 1)";
    let app = project(Engine::Postgres, schema, UNDOABLE).await.serve().await;
    let id = commit(&app, "UPDATE users SET id = 5").await;
    let later = commit(&app, "INSERT INTO posts VALUES (2, 5)").await;
    assert_eq!(undo(&app, &id).await["refused"], true);
    undo(&app, &later).await;
    assert_eq!(undo(&app, &id).await["undoneRows"], 3);
    assert_eq!(app.db.rows("SELECT * FROM users u LEFT JOIN posts p ON p.user_id = u.id").await, ["1|a|1|1"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn exchanged_unique_values_go_back_with_their_children() {
    let schema = "CREATE TABLE users (id integer PRIMARY KEY, name text UNIQUE);
        CREATE TABLE posts (id integer PRIMARY KEY, author text REFERENCES users (name) ON UPDATE CASCADE);
        INSERT INTO users VALUES (1, 'a'), (2, 'b'); INSERT INTO posts VALUES (1, 'a')";
    let app = project(Engine::Postgres, schema, UNDOABLE).await.serve().await;
    let rename = |(id, name)| format!("UPDATE users SET name = '{name}' WHERE id = {id}");
    let id = commit(&app, &[(1, "spare"), (2, "a"), (1, "b")].map(rename).join("; ")).await;
    assert_eq!(undo(&app, &id).await["undoneRows"], 3);
    assert_eq!(app.db.rows("SELECT * FROM users u JOIN posts p ON p.author = u.name").await, ["1|a|1|a"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_undo_deletes_no_child_that_row_security_hides() {
    let mut project = project(Engine::Postgres, ORDERS, &UNDOABLE.replace('*', "orders")).await;
    let role = project.slot();
    let script = format!(
        "CREATE ROLE {role} LOGIN REPLICATION PASSWORD 'secret'; ALTER DATABASE {role} OWNER TO {role};
        ALTER TABLE orders OWNER TO {role};
        CREATE TABLE parts (id integer PRIMARY KEY, order_id integer REFERENCES orders ON DELETE CASCADE);
        ALTER TABLE parts ENABLE ROW LEVEL SECURITY; GRANT ALL ON parts TO {role}"
    );
    project.db.run(&script).await;
    let address = project.db.url.split_once('@').unwrap().1.to_owned();
    project.configure(&format!("database.url = 'postgres://{role}:secret@{address}'"));
    let app = project.serve().await;
    assert_contains(&app.run(&["check"]).stderr, &["its child `public.parts` cannot be checked"]);
    let id = commit(&app, "INSERT INTO orders (id) VALUES (4)").await;
    app.db.run("INSERT INTO parts VALUES (1, 4)").await;
    assert_eq!(undo(&app, &id).await["conflicts"][0]["reason"], "DEPENDENTS");
    assert_eq!(app.db.count("parts").await, 1);
}

/// Each row takes the unique value that the next had, and refers to the one before, so the order matters across chunks.
async fn a_set_larger_than_a_chunk_is_undone_whole(engine: Engine) {
    let schema = "CREATE TABLE links (id integer PRIMARY KEY, place integer UNIQUE, prior integer, pad text);
        ALTER TABLE links ADD FOREIGN KEY (prior) REFERENCES links (id);
        INSERT INTO links WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 300)
        SELECT n, n, nullif(n - 1, 0), repeat('x', 30000) FROM numbers";
    let app =
        project(engine, schema, "links { capture: log; deferrable: enabled; undo-window: 1h }").await.serve().await;
    let all = async || app.db.rows("SELECT id, place, prior, length(pad) FROM links ORDER BY id").await;
    let before = all().await;
    let in_order = engine.pick("", "", " ORDER BY id DESC", "");
    let shift = Vec::from_iter((1..=300).map(|id| format!("UPDATE links SET place = place - 1 WHERE id = {id}")));
    for writes in [shift.join("; "), format!("DELETE FROM links{in_order}")] {
        let id = commit(&app, &writes).await;
        assert_eq!(changes(&app, &format!("undo {id}")), "undone 300 rows\n");
        assert_eq!(all().await, before);
    }
}

async fn rows_of_different_chunks_get_their_exchanged_unique_values_back(engine: Engine) {
    let deferrable = engine.pick("", " DEFERRABLE", "", "");
    let schema = format!(
        "CREATE TABLE seats (id integer PRIMARY KEY, place integer UNIQUE, code integer UNIQUE{deferrable}, pad text);
         INSERT INTO seats WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 300)
         SELECT n, n, n, repeat('x', 30000) FROM numbers"
    );
    let app =
        project(engine, &schema, "seats { capture: log; deferrable: enabled; undo-window: 1h }").await.serve().await;
    let restored = async || app.db.count("seats WHERE place = id AND code = id").await;
    let in_two_steps = "UPDATE seats SET place = -place; UPDATE seats SET place = 301 + place";
    let at_once = (engine == Engine::Postgres).then_some("UPDATE seats SET code = 301 - code");
    for writes in at_once.into_iter().chain([in_two_steps]) {
        let id = commit(&app, writes).await;
        assert_eq!(changes(&app, &format!("undo {id}")), "undone 300 rows\n");
        assert_eq!(restored().await, 300);
    }

    let id = commit(&app, in_two_steps).await;
    commit(&app, "UPDATE seats SET place = 1000 WHERE id = 7").await;
    assert_contains(&changes(&app, &format!("undo {id} --on-conflict skip")), &["undone 299 rows; 1 row in conflict"]);
    assert_eq!((restored().await, app.db.count("seats WHERE id = 7 AND place = 1000").await), (299, 1));
}

async fn inserted_rows_that_reference_themselves_or_each_other_are_deleted(engine: Engine) {
    let schema = "CREATE TABLE nodes (id integer PRIMARY KEY, parent integer, FOREIGN KEY (parent) REFERENCES nodes)";
    let app = project(engine, schema, UNDOABLE).await.serve().await;
    let id =
        commit(&app, "INSERT INTO nodes VALUES (1, 1), (2, 1), (3, 2); UPDATE nodes SET parent = 3 WHERE id = 2").await;
    assert_eq!(undo(&app, &id).await["undoneRows"], 3);
    assert_eq!(app.db.count("nodes").await, 0);
}

async fn what_triggers_change_besides_makes_events(engine: Engine) {
    let audit = triggers::trigger(engine, "AFTER UPDATE ON orders", "INSERT INTO audits (status) VALUES (NEW.status)");
    let schema = format!("{ORDERS}; CREATE TABLE audits (id {{key}}, status text); {audit}");
    let rules = format!("{} {}", crate::log::LOG_ALL, UNDOABLE.replace('*', "orders"));
    let app = project(engine, &schema, &rules).await.serve().await;
    let id = commit(&app, "UPDATE orders SET status = 'lost' WHERE id = 1").await;
    sent(&app).await;
    undo(&app, &id).await;
    let events = sorted_members(app.logged_events().await);
    assert_eq!(events, ["insert 2 {id:2,status:placed}", "compensate 1 {id:1,note:a,status:placed}"]);
    assert_eq!(sets(&app, json!({})).await.len(), 1);
}

async fn a_mark_cannot_be_forged(engine: Engine) {
    let app = orders(engine, "").await;
    let id = commit(&app, "UPDATE orders SET status = 'lost' WHERE id = 1").await;
    undo(&app, &id).await;
    sent(&app).await;
    let mark = app.db.rows("SELECT max(id) FROM __afterword_marks").await.remove(0);
    let forged = declare(engine, &format!(r#"{{"mark": {{"id": {mark}, "secret": "guess"}}}}"#));
    app.db.run(&format!("BEGIN; {forged}; UPDATE orders SET status = 'hidden' WHERE id = 1; COMMIT")).await;
    assert_eq!(sorted_members(app.logged_events().await), ["update 1 {id:1,note:a,status:hidden}"]);
    assert_eq!(sets(&app, json!({})).await.len(), 2);
}

async fn history_comes_from_the_log_and_names_its_set(engine: Engine) {
    let app = orders(engine, "orders { history: enabled }").await;
    let id = commit(&app, "UPDATE orders SET status = 'lost' WHERE id = 1").await;
    let actor = show(&app, &id).await["requester"].take();
    app.write_one("orders(delete: {id: 3})").await;
    undo(&app, &id).await;
    app.db.await_count("__history", 3).await;
    let entries = app.db.rows("SELECT op, actor, changed_columns FROM __history ORDER BY id").await;
    let expected = [
        format!("update|{}|[status]", actor.as_str().unwrap()),
        "delete|tester|[id,status,note]".into(),
        "update|olga|[status]".into(),
    ];
    assert_eq!(Vec::from_iter(entries.iter().map(|it| it.replace(['"', ' '], ""))), expected);
    assert_eq!(app.db.rows("SELECT change_set_id FROM __history ORDER BY id").await[0], id);
}
