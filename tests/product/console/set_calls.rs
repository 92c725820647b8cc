//! The console's `sets.*` calls, and the same facts in GraphQL and the `changes` command.

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use axum::Router;
use axum::routing::get;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};

use super::shop::{RULES, reviewer, shop};
use super::{operator, pluck, write};
use crate::support::{App, EMIT_ALL, Engine, Reply, assert_contains, client, eventually};

on_every_database!(sets_are_found_in_bounded_steps, the_queue_is_paged_and_every_decision_is_kept);

async fn ask(app: &App, verb: &str, input: Value) -> Value {
    app.console(&reviewer(), &format!("sets.{verb}"), input).await.ok_json()
}

/// Returns the ids that each step of a search finds.
async fn steps(app: &App, mut input: Value) -> Value {
    let mut steps = Vec::new();
    while steps.is_empty() || !input["before"].is_null() {
        let mut step = ask(app, "list", input.clone()).await;
        steps.push(pluck(&step["sets"], "id"));
        input["before"] = step["next"].take();
    }
    steps.into()
}

async fn sets_are_found_in_bounded_steps(engine: Engine) {
    let project = shop(engine).await;
    project.db.run("CREATE TABLE ledger (id {key}, org text)").await;
    project.set_rules(&[EMIT_ALL, RULES, "ledger { policy-actions: read(treasury) }"].concat());
    let app = project.serve().await;
    app.db.run("INSERT INTO orders VALUES (27, 'acme', 'placed', NULL, 1); INSERT INTO items VALUES (1, 'acme', 27), (2, 'acme', 27), (3, 'acme', 27)").await;
    app.as_user("dan", &["clerk"], "mutation { orders(delete: {id: 27}) }").await.data();
    for change in [r#"insert: {id: 5, card: "1111-2222"}"#, r#"update: {id: 5, card: "3333-2222", version: 1}"#] {
        app.as_user("ann", &["clerk"], &format!("mutation {{ orders({change}) }}")).await.data();
    }
    write(&app, "acme", "refunds(insert: {cents: 1})").await;
    let sets = ask(&app, "list", json!({})).await["sets"].take();
    let summaries = ["inserted refund 1", "updated order 5 (card)", "inserted order 5", "deleted order 27 and 3 items"];
    assert_eq!(pluck(&sets, "summary"), json!(summaries));
    assert_eq!(pluck(&sets, "canUndo"), json!([false, true, true, true]));
    let reader = json!({"sub": "rob", "tenant_id": "acme"});
    let listed = app.console(&reader, "sets.list", json!({})).await.ok_json();
    assert_eq!(pluck(&listed["sets"], "canUndo"), json!(vec![false; 4]));
    assert_eq!(app.console(&reader, "sets.show", json!({"id": "1"})).await.ok_json()["canUndo"], false);

    let masked = ask(&app, "show", json!({"id": "3"})).await["deltas"][0].take();
    assert_eq!(json!([masked["before"]["card"], masked["after"]["card"]]), json!(["••••2222", "••••2222"]));
    assert_eq!(masked["changed"], json!(["card", "version"]));

    ask(&app, "undo", json!({"id": "3"})).await;
    for (selector, found) in [
        (json!({"limit": 2}), json!([["4", "3"], ["2", "1"]])),
        (json!({"limit": 2, "state": "held"}), json!([["4", "2"], ["1"]])),
        (json!({"table": "orders", "key": "5"}), json!([["3", "2"]])),
        (json!({"table": "items"}), json!([["1"]])),
        (json!({"table": " items "}), json!([["1"]])),
        (json!({"op": "delete"}), json!([["1"]])),
        (json!({"actor": "ann"}), json!([["3", "2"]])),
        (json!({"min_rows": 4}), json!([["1"]])),
        (json!({"since": sets[1]["createdAt"], "until": sets[0]["createdAt"]}), json!([["3"]])),
    ] {
        assert_eq!(steps(&app, selector.clone()).await, found, "{selector}");
    }
    assert_contains(&app.console(&reviewer(), "sets.list", json!({"before": "x"})).await.text, &["not a cursor"]);
    for (table, hint) in [("ordres", "did you mean `orders`?"), ("{schema}.itmes", "did you mean `{schema}.items`?")] {
        let answer = app.console(&reviewer(), "sets.list", json!({"table": app.db.expand_schema(table)})).await;
        assert_contains(&answer.text, &[&app.db.expand_schema(hint)]);
    }
    // Only a treasurer may read the ledger.
    for table in ["ledger", "ledgre", "x"] {
        let answer = app.console(&reviewer(), "sets.list", json!({ "table": table })).await.text;
        let hint = answer.split_once("`: use one of ").expect(&answer).1;
        assert!(hint.contains("`refunds`") && !hint.contains("ledger") && !hint.contains("__"), "{answer}");
    }
    let treasurer = json!({"sub": "tom", "tenant_id": "acme", "roles": ["treasury"]});
    let answer = app.console(&treasurer, "sets.list", json!({"table": "ledgre"})).await;
    assert_contains(&answer.text, &["did you mean `ledger`?"]);

    let stranger = operator(Some("ACME"));
    assert_eq!(app.console(&stranger, "sets.list", json!({})).await.ok_json()["sets"], json!([]));
    assert_eq!(app.console(&stranger, "sets.queue", json!({})).await.ok_json(), json!([]));
    for call in ["sets.show", "sets.undo", "sets.approve", "sets.reject"] {
        assert_eq!(app.console(&stranger, call, json!({"id": "4"})).await.status, 404, "{call}");
    }

    // This makes 16,384 sets, which is more than one step examines.
    let columns = "undo_window_expires_at, tenant, tables, created_at, applied_at";
    let doubling = format!("INSERT INTO change_sets (state, {columns}) SELECT 'released', {columns} FROM change_sets;");
    app.db.run(&doubling.repeat(12)).await;
    assert_eq!(steps(&app, json!({"op": "delete"})).await, json!([[], ["1"]]));
    assert_eq!(steps(&app, json!({"state": "undone"})).await, json!([["3"]]));

    // MySQL counts the rows that it reads, and its planner is the likeliest to scan the settled sets.
    if engine == Engine::Mysql {
        app.db.run("INSERT INTO __afterword_terms (change_set_id) SELECT id FROM change_sets WHERE id > 4").await;
        app.db.rows("ANALYZE TABLE change_sets, __afterword_terms").await;
        let rows_read =
            async || app.db.mysql_rows_read("change_sets").await + app.db.mysql_rows_read("__afterword_terms").await;
        let before = rows_read().await;
        assert_eq!(pluck(&ask(&app, "queue", json!({})).await, "id"), json!(["4"]));
        assert_eq!(steps(&app, json!({"state": "held"})).await, json!([["4", "2", "1"]]));
        let read = rows_read().await - before;
        assert!(read < 5000, "among settled sets: {read}");

        let reopened = "state = 'held', afterword_skips_review = true";
        app.db.run(&format!("UPDATE change_sets SET {reopened} WHERE id > 4")).await;
        app.db.rows("ANALYZE TABLE change_sets").await;
        let before = rows_read().await;
        assert_eq!(pluck(&ask(&app, "queue", json!({})).await, "id"), json!(["4"]));
        let read = rows_read().await - before;
        assert!(read < 5000, "among open sets: {read}");
    }
}

async fn the_queue_is_paged_and_every_decision_is_kept(engine: Engine) {
    let app = shop(engine).await.serve().await;
    app.as_user("rita", &[], "mutation { refunds(insert: {cents: 1}) }").await.data();
    write(&app, "acme", "payouts(insert: {cents: 2})").await;
    write(&app, "acme", "refunds_batch(actions: [{insert: {cents: 3}}, {insert: {cents: 4}}])").await;
    write(&app, "acme", "refunds(update: {id: 3, cents: 5, version: 1})").await;
    write(&app, "acme", "refunds(insert: {cents: 6})").await;
    let all = ask(&app, "queue", json!({})).await;
    assert_eq!(pluck(&all, "canDecide"), json!([false, false, true, true, true]));
    let first = ask(&app, "queue", json!({"decidable": true, "limit": 2})).await;
    let second = ask(&app, "queue", json!({"decidable": true, "limit": 2, "after": first[1]["cursor"]})).await;
    assert_eq!([pluck(&first, "id"), pluck(&second, "id")], [json!(["3", "4"]), json!(["5"])]);
    let query = r#"{ a: deferredReviewQueue(decidable: true, limit: 1) { id cursor canDecide }
        b: deferredReviewQueue(decidable: true, after: "3") { id } c: deferredReviewQueue(offset: 4) { id } }"#;
    assert_eq!(
        app.as_user("rita", &["finance"], query).await.data(),
        json!({"a": [{"id": "3", "cursor": "3", "canDecide": true}], "b": [{"id": "4"}, {"id": "5"}], "c": [{"id": "5"}]})
    );
    let as_rita = "--sub rita --tenant acme --role finance";
    assert_eq!(pluck(&app.json(&format!("changes queue --decidable {as_rita}")), "id"), json!(["3", "4", "5"]));

    let waits_behind = async |id| ask(&app, "show", json!({ "id": id })).await["waitsBehind"].take();
    eventually("the parked events", async || (waits_behind("4").await == json!(["3"])).then_some(())).await;
    assert_eq!([waits_behind("3").await, waits_behind("5").await], [json!([]), json!([])]);

    assert_eq!(ask(&app, "reject", json!({"id": "3", "dry_run": true})).await["conflictRows"], 1);
    assert_eq!(ask(&app, "reject", json!({"id": "3", "reason": "paid\ntwice"})).await["conflictRows"], 1);
    app.as_user("sam", &["finance"], r#"mutation { approveDeferredChangeSet(changeSetId: 3, reason: "once") }"#)
        .await
        .data();
    assert_eq!(waits_behind("4").await, json!([]));
    let query = "{ changeSet(id: 3) { decision decisions { decision by reason partial }
        deltas { undone conflict { columns } } } }";
    let expected = json!({
        "decision": "approved",
        "decisions": [
            {"decision": "rejected", "by": "rita", "reason": "paid\ntwice", "partial": true},
            {"decision": "approved", "by": "sam", "reason": "once", "partial": false},
        ],
        "deltas": [{"undone": true, "conflict": null}, {"undone": false, "conflict": {"columns": ["cents", "version"]}}],
    });
    assert_eq!(app.as_user("rita", &[], query).await.data()["changeSet"], expected);
    let command = format!("changes show 3 {as_rita}");
    let shown = app.succeed(&Vec::from_iter(command.split(' ')));
    assert_contains(&shown, &["decision: rejected  by: rita  at: ", "by: sam", "undone: true", r#""cents":5"#]);

    ask(&app, "undo", json!({"id": "1"})).await;
    let undone = ask(&app, "show", json!({"id": "1"})).await;
    assert_eq!(json!([undone["decision"], undone["decisions"][0]["decision"]]), json!([null, "undone"]));

    // Storage format 1 has only the latest review.
    app.db.run("UPDATE __afterword_terms SET decision = 'rejected', decided_by = 'old' WHERE change_set_id = 5").await;
    ask(&app, "approve", json!({"id": "5"})).await;
    assert_eq!(pluck(&ask(&app, "show", json!({"id": "5"})).await["decisions"], "by"), json!(["old", "rita"]));
}

#[tokio::test]
async fn a_summary_names_no_row_that_the_caller_may_not_see() {
    let schema = "CREATE TABLE memos (id integer PRIMARY KEY, owner text, version integer);
        CREATE TABLE codes (code text PRIMARY KEY, version integer)";
    let rules = "memos, codes { deferrable: enabled; undo-window: 1d; concurrency-token: version; history: enabled }
        memos { policy-actions: read, create, update, delete; policy-row-scope: owner = {user_id};
            policy-row-scope-roles: member }
        codes { policy-actions: read, create, delete; policy-read-deny: code; policy-read-deny-roles: member }";
    let app = App::start(Engine::Sqlite, schema, rules).await;
    app.db.run("INSERT INTO memos VALUES (7001, 'mia', 1)").await;
    let writes = r#"mutation { a: memos(delete: {id: 7001}) b: memos(insert: {id: 7002, owner: "other"})
        codes(insert: {code: "secret"}) }"#;
    app.as_user("boss", &["admin"], writes).await.data();
    let summary = async |user, role| {
        app.as_user(user, &[role], "{ changeSet(id: 1) { summary } }").await.data()["changeSet"]["summary"].take()
    };
    assert_contains(summary("boss", "admin").await.as_str().unwrap(), &["code secret", "memo 7001", "memo 7002"]);
    let guarded = summary("mia", "member").await.to_string();
    assert!(guarded.contains("1 memo") && !guarded.contains("700") && !guarded.contains("secret"), "{guarded}");
}

#[tokio::test]
async fn the_calls_take_an_issuers_tokens() {
    let new_key = || {
        let pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
        EncodingKey::from_ec_der(pair.to_pkcs8v1().unwrap().as_ref())
    };
    let key = new_key();
    let mut jwk = json!(Jwk::from_encoding_key(&key, Algorithm::ES256).unwrap());
    jwk["kid"] = json!("main");
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let issuer = Router::new().route("/", get(json!({"keys": [jwk]}).to_string()));
    tokio::spawn(axum::serve(listener, issuer).into_future());
    let settings = format!("auth = {{ jwt-secret = {{}}, jwks-url = 'http://{address}/', audience = 'api' }}");
    let app = shop(Engine::Sqlite).await.with(&settings).serve().await;
    let sign = |key: &EncodingKey, user: &str, audience: &str, expiry: u64| {
        let mut header = Header::new(Algorithm::ES256);
        header.kid = Some("main".into());
        let claims = json!({"sub": user, "tenant_id": "acme", "roles": ["finance"], "aud": audience, "exp": expiry});
        jsonwebtoken::encode(&header, &claims, key).unwrap()
    };
    let call = async |token: &str, verb: &str, input: Value| {
        let request = client().post(format!("{}/console/api/sets.{verb}", app.url)).header("origin", &app.url);
        Reply::fetch(request.bearer_auth(token).body(input.to_string())).await
    };
    let later = jsonwebtoken::get_current_timestamp() + 3600;
    let [ann, rita] = ["ann", "rita"].map(|user| sign(&key, user, "api", later));
    for _ in 0..3 {
        app.with_token(&ann, "mutation { refunds(insert: {cents: 1}) }").await.data();
    }
    let others =
        [sign(&key, "rita", "api", 1), sign(&key, "rita", "web", later), sign(&new_key(), "rita", "api", later)];
    for token in others.into_iter().chain([App::sign(&reviewer())]) {
        for verb in ["list", "queue", "show", "undo", "approve", "reject"] {
            assert_eq!(call(&token, verb, json!({"id": "1"})).await.status, 401, "{verb}");
        }
    }
    assert_eq!(pluck(&call(&rita, "queue", json!({"decidable": true})).await.ok_json(), "id"), json!(["1", "2", "3"]));
    assert_eq!(call(&ann, "approve", json!({"id": "1"})).await.status, 403);
    assert_eq!(call(&rita, "approve", json!({"id": "1", "dry_run": true})).await.status, 400);
    for (token, verb, id, user) in
        [(&rita, "approve", "1", "rita"), (&rita, "reject", "2", "rita"), (&ann, "undo", "3", "ann")]
    {
        call(token, verb, json!({ "id": id })).await.ok_json();
        assert_eq!(call(token, "show", json!({ "id": id })).await.ok_json()["decisions"][0]["by"], user);
    }
    let sets = call(&rita, "list", json!({})).await.ok_json()["sets"].take();
    assert_eq!(pluck(&sets, "state"), json!(["undone", "undone", "released"]));
}
