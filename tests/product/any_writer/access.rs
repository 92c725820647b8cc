//! Who may see, undo and decide the sets of other programs, and what they are shown.

use super::*;
use crate::support::assert_contains;

on_every_log!(
    only_a_caller_with_the_role_and_no_tenant_reaches_a_set,
    hidden_columns_are_restored_and_never_shown,
    encrypted_columns_are_restored_and_never_shown,
);

async fn only_a_caller_with_the_role_and_no_tenant_reaches_a_set(engine: Engine) {
    let schema = "CREATE TABLE orders (id integer PRIMARY KEY, tenant_id text, status text);
        INSERT INTO orders VALUES (1, 'acme', 'placed'), (2, 'other', 'placed')";
    let rules = format!("{UNDOABLE} orders {{ tenant-filter: tenant_id; hold-over: 1; undo-role: dba }}");
    let app = project(engine, schema, &rules).await.serve().await;
    let context = declare(engine, r#"{"actor": "ann"}"#);
    app.db.run(&format!("BEGIN; {context}; UPDATE orders SET status = 'lost'; COMMIT")).await;
    let dba = json!({ "sub": "dora", "roles": ["dba"] });
    let list = async |claims: &Value| app.console(claims, "sets.list", json!({})).await.ok_json()["sets"].take();
    let id = eventually("the set", async || list(&dba).await[0]["id"].as_str().map(str::to_owned)).await;

    for claims in [
        json!({ "sub": "ann" }),
        json!({ "sub": "ann", "tenant_id": "acme" }),
        json!({ "sub": "ann", "tenant_id": "acme", "roles": ["dba", "operator", "admin"] }),
        json!({ "sub": "ann", "tenant_id": "", "roles": ["dba"] }),
        json!({ "sub": "ann", "tenant_id": ["acme"], "roles": ["dba"] }),
        operator(),
    ] {
        assert_eq!(list(&claims).await, json!([]), "{claims}");
        assert_eq!(app.console(&claims, "sets.queue", json!({})).await.ok_json(), json!([]), "{claims}");
        for verb in ["show", "undo", "approve", "reject"] {
            let reply = app.console(&claims, &format!("sets.{verb}"), json!({ "id": id })).await;
            assert_eq!(reply.json["code"], "NOT_FOUND", "{verb} by {claims}: {}", reply.text);
        }
    }
    assert_eq!(app.db.count("orders WHERE status = 'lost'").await, 2);
    assert_eq!(app.console(&dba, "sets.reject", json!({ "id": id })).await.ok_json()["undoneRows"], 2);
    assert_eq!(app.db.count("orders WHERE status = 'placed'").await, 2);
}

async fn hidden_columns_are_restored_and_never_shown(engine: Engine) {
    let schema =
        format!("{ORDERS}; CREATE TABLE vault (id integer PRIMARY KEY, n integer); INSERT INTO vault VALUES (1, 5)");
    let rules = "* { capture: log; deferrable: enabled; undo-window: 1h } orders { emit-events: update, delete }
        {schema}.orders.note, vault { visibility: hidden }";
    let app = project(engine, &schema, rules).await.serve().await;
    let id =
        commit(&app, "UPDATE orders SET note = 'classified', status = 'lost' WHERE id = 1; DELETE FROM vault").await;
    commit(&app, "UPDATE orders SET note = 'classified too' WHERE id = 1").await;
    let shown = [show(&app, &id).await, undo(&app, &id).await, sets(&app, json!({})).await.into()];
    assert_contains(&shown[0].to_string(), &["lost", "vault"]);
    changes(&app, "undo --since 1h --yes");
    assert_eq!((all_orders(&app).await, app.db.count("vault").await), (PLACED.map(String::from).into(), 1));
    let everything = format!("{shown:?} {:?} {}", app.logged_events().await, app.log());
    assert!(!everything.contains("classified"), "{everything}");
}

async fn encrypted_columns_are_restored_and_never_shown(engine: Engine) {
    let rules = format!(
        "{UNDOABLE} orders {{ history: enabled; event-previous: enabled }}
         {{schema}}.orders.note {{ encrypt: aes-256-gcm; key-ref: main; unmask-role: payments }}"
    );
    let schema = format!("{ORDERS}; UPDATE orders SET note = concat('classified ', note)");
    let keys = "encryption.keys.main = 'AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE='\nsinks.hook.previous = true";
    let app = project(engine, &schema, &rules).await.with(keys).serve().await;
    app.write_one(r#"orders(update: {id: 3, note: "classified by the API"})"#).await;
    let notes = async || app.as_user("pat", &["payments"], "{ orders { data { id status note } } }").await.data();
    let before = notes().await;

    let writes = "UPDATE orders SET note = 'classified anew', status = 'lost' WHERE id <> 2; \
        DELETE FROM orders WHERE id = 2; INSERT INTO orders VALUES (4, 'new', 'classified d')";
    let id = commit(&app, writes).await;
    let later = commit(&app, "UPDATE orders SET note = 'classified later' WHERE id = 1").await;
    let mut shown = vec![show(&app, &id).await, undo(&app, &id).await];
    assert_eq!(shown[1]["refused"], true);
    shown.extend([undo(&app, &later).await, undo(&app, &id).await]);
    assert_eq!((&shown[3]["undoneRows"], notes().await), (&json!(4), before));

    let events = app.logged_events().await;
    app.db.run("UPDATE orders SET note = 'classified' WHERE id = 2; UPDATE orders SET status = 'x' WHERE id = 2").await;
    assert_eq!(app.logged_events().await[1]["data"]["changed"], json!(["status"]));
    let history = app.db.rows("SELECT * FROM __history").await;
    let everything = format!("{shown:?} {events:?} {history:?} {}", app.log());
    assert!(!everything.contains("classified"), "{everything}");
}
