//! What an index contains after each kind of change.

use serde_json::{Value, json};

use super::{FROM_THE_LOG, SHOP, WITH_INCLUDES, add_sink, await_backfills};
use crate::log::logged;
use crate::support::{EMIT_ALL, Engine, Project, SearchEngine, assert_contains};

on_every_database!(documents_follow_api_writes);
on_every_log!(documents_follow_keys_and_barriers, documents_have_only_what_the_sink_may_see);

async fn documents_follow_api_writes(database: Engine) {
    follow_api_writes(&SearchEngine::meilisearch("").await, database).await;
}

async fn documents_follow_keys_and_barriers(database: Engine) {
    follow_keys_and_barriers(&SearchEngine::meilisearch("").await, database).await;
}

pub async fn follow_api_writes(engine: &SearchEngine, database: Engine) {
    let rules = "* { emit-events: insert, update, delete; event-payload: keys }
        orders { event-payload: changed }";
    let mut project = Project::new(database, SHOP, rules).await;
    let index = add_sink(&mut project, engine, &format!("{WITH_INCLUDES}, redact = ['email']"), "orders");
    let app = project.serve().await;
    let order = |id: u8, status: &str, customer: Option<(u8, &str)>, items: Value| {
        let embedded = customer.map(|(id, name)| json!({ "id": id, "name": name }));
        json!({ "id": id, "customer_id": customer.map(|it| it.0), "status": status, "customers": embedded, "items": items })
    };
    let item = |id: u8, order: u8, product: &str| json!({ "id": id, "order_id": order, "product_id": id, "qty": 4 + id, "products": { "id": id, "name": product } });

    // The sink loads the existing rows by itself, and no other sink hears of that.
    let ann = Some((1, "Ann"));
    let both = json!([item(1, 1, "pen"), item(2, 1, "ink")]);
    index.await_documents(json!({ "1": order(1, "placed", ann, both), "2": order(2, "placed", ann, json!([])) })).await;
    assert_eq!(Vec::from_iter(index.search("ink").await.into_keys()), ["1"]);
    assert_eq!(app.changes().await, [""; 0]);

    // The event of an item that moves names neither order.
    app.write_one("items(update: {id: 2, order_id: 2})").await;
    app.write_one(r#"products(update: {id: 1, name: "quill"})"#).await;
    app.write_one(r#"customers(update: {id: 1, name: "Anne"})"#).await;
    app.write_one(r#"orders(update: {id: 2, status: "paid"})"#).await;
    app.await_delivery().await;
    let anne = Some((1, "Anne"));
    let first = order(1, "placed", anne, json!([item(1, 1, "quill")]));
    assert_eq!(
        json!(index.documents().await),
        json!({ "1": first, "2": order(2, "paid", anne, json!([item(2, 2, "ink")])) })
    );

    app.write_one("items(delete: {id: 2})").await;
    app.write_one("customers(delete: {id: 1})").await;
    app.write_one("orders(delete: {id: 1})").await;
    app.await_delivery().await;
    let left = json!({ "2": order(2, "paid", None, json!([])) });
    assert_eq!(json!(index.documents().await), left);

    // A replay of all earlier states changes nothing.
    app.succeed(&["events", "replay", "--sink", "search", "--since", "2020-01-01T00:00:00Z"]);
    app.db.await_count("__afterword_deliveries WHERE state = 'waiting'", 0).await;
    assert_eq!(json!(index.documents().await), left);
    assert_eq!(app.succeed(&["sinks", "verify", "search"]), "ok: documents 1, differences 0\n");
}

pub async fn follow_keys_and_barriers(engine: &SearchEngine, database: Engine) {
    let long = "é".repeat(200);
    let [uuid, bytes] = ["6f1c2d3e-0000-4000-8000-00000000000a".to_owned(), database.bytes_literal("00ff")];
    let schema = format!(
        r#"{SHOP};
        CREATE TABLE tags (name text, n integer, doc json, PRIMARY KEY (name, n));
        CREATE TABLE prices (amount decimal(6, 2), seen timestamp, raw {}, ratio double precision,
            PRIMARY KEY (amount, seen, raw));
        CREATE TABLE tokens (id uuid PRIMARY KEY);
        INSERT INTO tags VALUES ('a', 1, NULL), ('a_b', 1, NULL), ('a:b c', 1, '{{"x":
            1}}'), ('{long}', 1, NULL);
        INSERT INTO prices VALUES (10, '2026-01-02 03:04:05.5', {bytes}, 1), (1.5, '2026-01-02 03:04:05', {bytes}, 0.1);
        INSERT INTO tokens VALUES ('{uuid}')"#,
        database.bytes()
    );
    let mut project = logged(database, &schema, FROM_THE_LOG).await.with("sinks.hook = {}");
    let keys = "tables = ['orders', 'tags', 'prices', 'tokens'], include = { orders = ['items'] }";
    let orders = add_sink(&mut project, engine, keys, "orders");
    let [tags, prices, tokens] = ["tags", "prices", "tokens"].map(|table| orders.of_table(table));
    let app = project.serve().await;
    for (index, count) in [(&tags, 4), (&prices, 2), (&tokens, 1), (&orders, 2)] {
        index.await_count(count).await;
    }
    await_backfills(&app, 4).await;
    assert_eq!(tags.documents().await["a_1"], json!({ "name": "a", "n": 1, "doc": null }));
    assert_eq!(app.succeed(&["sinks", "verify", "search"]), "ok: documents 9, differences 0\n");

    // No row of this table can have that id, and PostgreSQL refuses even to look for one.
    tokens.put("stranger", json!({ "id": "stranger" })).await;
    assert_contains(&app.succeed(&["sinks", "verify", "search", "--repair"]), &["extra", "stranger", "repaired 1"]);
    assert_eq!(Vec::from_iter(tokens.documents().await.into_keys()), [&*uuid]);

    // MySQL's collation takes the old key for the new one.
    app.db
        .run("UPDATE tags SET name = 'A' WHERE name = 'a'; DELETE FROM prices WHERE amount = 10; TRUNCATE items")
        .await;
    app.logged_events().await;
    let documents = tags.documents().await;
    assert!(documents.len() == 4 && documents.contains_key("A_1"), "{documents:?}");
    assert_eq!(prices.documents().await.len(), 1);
    assert_eq!(orders.documents().await["1"]["items"], json!([]));

    app.db.run("TRUNCATE tags; INSERT INTO tags VALUES ('new', 2, NULL); ALTER TABLE items ADD COLUMN note text").await;
    app.db.run("INSERT INTO items VALUES (3, 2, 1, 7, 'gift')").await;
    tags.await_documents(json!({ "new_2": { "name": "new", "n": 2, "doc": null } })).await;
    let item = json!({ "id": 3, "order_id": 2, "product_id": 1, "qty": 7, "note": "gift" });
    let order = |id: u8, items: Value| json!({ "id": id, "customer_id": 1, "status": "placed", "items": items });
    orders.await_documents(json!({ "1": order(1, json!([])), "2": order(2, json!([item])) })).await;

    // JSON of any shape is taken, also in a column that is newer than the index.
    app.db.run("ALTER TABLE tokens ADD COLUMN doc json").await;
    for (n, doc) in [json!({ "x": 1 }), json!({ "x": "s" }), json!([1, "a"]), json!("s")].into_iter().enumerate() {
        app.db.run(&format!("UPDATE tokens SET doc = '{doc}'; UPDATE tags SET doc = '{doc}', n = {n}")).await;
        tokens.await_documents(json!({ &uuid: { "id": uuid, "doc": doc } })).await;
        tags.await_documents(json!({ format!("new_{n}"): { "name": "new", "n": n, "doc": doc } })).await;
    }
}

async fn documents_have_only_what_the_sink_may_see(database: Engine) {
    let engine = SearchEngine::meilisearch("").await;
    let schema = "
        CREATE TABLE people (id integer PRIMARY KEY, tenant_id text, name text, password text, card text);
        CREATE TABLE posts (id integer PRIMARY KEY, tenant_id text, author_id integer, title text, score integer,
            deleted_at timestamp, FOREIGN KEY (author_id) REFERENCES people);
        INSERT INTO people VALUES (1, 'acme', 'Ann', 'secret', 'secret'), (2, 'other', 'Bob', 'secret', 'secret');
        INSERT INTO posts VALUES (1, 'acme', 1, 'own', 1, NULL), (2, 'acme', 2, 'crossed', 1, NULL),
            (3, 'other', 2, 'foreign', 1, NULL), (4, 'acme', 1, 'low', 0, NULL), (5, 'acme', 1, 'gone', 1, now())";
    let rules = format!(
        "{FROM_THE_LOG} * {{ tenant-filter: tenant_id }} posts {{ soft-delete: deleted_at; event-fields: id, heading = title, score }}
        *.people.password {{ visibility: hidden }} *.people.card {{ encrypt: aes-256-gcm; key-ref: main }}"
    );
    let settings = format!("sinks.hook = {{}}\nencryption.keys.main = '{}='", "A".repeat(43));
    let mut project = logged(database, schema, &rules).await.with(&settings);
    let keys = "tables = ['posts'], include = { posts = ['people'] }, tenant = 'acme', filter = 'data.score > 0', \
        redact = ['score']";
    let index = add_sink(&mut project, &engine, keys, "posts");
    let mut app = project.serve().await;
    let post = |id: u8, heading: &str, author: &Value| json!({ "id": id, "heading": heading, "people": author });
    let ann = json!({ "id": 1, "tenant_id": "acme", "name": "Ann" });
    index.await_documents(json!({ "1": post(1, "own", &ann), "2": post(2, "crossed", &Value::Null) })).await;

    // Rows leave the index when they no longer pass the filter, change their tenant or are soft-deleted.
    app.db
        .run("UPDATE posts SET score = 1 - score WHERE id IN (1, 4); UPDATE posts SET tenant_id = 'other' WHERE id = 2")
        .await;
    index.await_documents(json!({ "4": post(4, "low", &ann) })).await;
    app.db
        .run("UPDATE posts SET deleted_at = now() WHERE id = 4; UPDATE posts SET deleted_at = NULL WHERE id = 5")
        .await;
    index.await_documents(json!({ "5": post(5, "gone", &ann) })).await;

    // A new redaction reaches the documents that are already there.
    app.configure("sinks.search.redact = ['score', 'name']");
    assert!(app.reload().await);
    index.await_documents(json!({ "5": post(5, "gone", &json!({ "id": 1, "tenant_id": "acme" })) })).await;
    app.db.run("UPDATE people SET tenant_id = 'other' WHERE id = 1").await;
    index.await_documents(json!({ "5": post(5, "gone", &Value::Null) })).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_link_follows_its_foreign_key_and_odd_keys_and_names_have_documents() {
    let engine = SearchEngine::meilisearch("").await;
    let schema = "CREATE TABLE orders (id integer PRIMARY KEY); CREATE TABLE дни (id date PRIMARY KEY);
        CREATE TABLE items (id integer PRIMARY KEY, a integer, b integer, CONSTRAINT link FOREIGN KEY (a) REFERENCES orders);
        INSERT INTO orders VALUES (1), (2); INSERT INTO items VALUES (1, 1, 2); SET sql_mode = 'ANSI_QUOTES';
        INSERT INTO дни VALUES ('2020-00-00'), ('0000-00-00'), ('2020-01-01')";
    let mut project = Project::new(Engine::Mysql, schema, EMIT_ALL).await.with("sinks.hook = {}");
    let orders = add_sink(&mut project, &engine, "tables = ['orders', 'дни'], include.orders = ['items']", "orders");
    let app = project.serve().await;
    orders.of_table("u0434u043du0438").await_count(3).await;
    await_backfills(&app, 2).await;
    app.db.run("ALTER TABLE items DROP FOREIGN KEY link, ADD FOREIGN KEY (b) REFERENCES orders").await;
    let item = json!({ "id": 1, "a": 1, "b": 2 });
    orders.await_documents(json!({ "1": { "id": 1, "items": [] }, "2": { "id": 2, "items": [item] } })).await;
}
