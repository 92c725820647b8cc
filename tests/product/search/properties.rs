//! Random SQL on parents, children and grandchildren, with schema changes, undos, kills and a restart of the engine.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use super::{FROM_THE_LOG, SHOP, add_sink, await_backfills};
use crate::log::logged;
use crate::support::{App, Engine, SearchEngine, assert_contains};

const STEPS: usize = 120;

on_every_log!(meilisearch_ends_equal_to_the_join);

async fn meilisearch_ends_equal_to_the_join(database: Engine) {
    the_index_ends_equal_to_the_join(&mut SearchEngine::meilisearch("").await, database).await;
}

fn statement(rng: &mut Rng) -> String {
    let [a, b, c] = [(); 3].map(|()| rng.u8(1..7));
    let item = rng.u8(1..15);
    let word = format!("'w{}'", rng.u16(..));
    match rng.u8(..20) {
        0 | 1 | 19 => format!("INSERT INTO customers (id, name) VALUES ({a}, {word})"),
        2 => format!("UPDATE customers SET name = {word} WHERE id <= {a}"),
        3 => format!("DELETE FROM customers WHERE id = {a}"),
        4..=6 => format!("INSERT INTO orders (id, customer_id, status) VALUES ({a}, {b}, {word})"),
        7 => format!("UPDATE orders SET customer_id = {b} WHERE id = {a}"),
        8 => format!("UPDATE orders SET status = {word} WHERE id >= {a}"),
        9 => format!("DELETE FROM orders WHERE id = {a}"),
        10..=13 => {
            format!("INSERT INTO items (id, order_id, product_id, qty) VALUES ({item}, {a}, {}, {c})", b % 3 + 1)
        }
        14 => format!("UPDATE items SET order_id = {a} WHERE order_id = {b}"),
        15 => format!("UPDATE items SET id = {item}, product_id = {b} WHERE id = {c}"),
        16 => format!("DELETE FROM items WHERE id = {item}"),
        17 => format!("INSERT INTO products (id, name) VALUES ({a}, {word})"),
        _ => format!("UPDATE products SET name = {word} WHERE id = {}", a % 3 + 1),
    }
}

/// Returns the table's rows in the order of their ids. Each of the `columns` has numbers or words.
async fn objects(app: &App, table: &str, columns: &str) -> Vec<Value> {
    let cell = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| json!(text));
    let object =
        |row: &String| Value::Object(columns.split(", ").map(str::to_owned).zip(row.split('|').map(cell)).collect());
    app.db.rows(&format!("SELECT {columns} FROM {table} ORDER BY id")).await.iter().map(object).collect()
}

/// The columns that schema changes affect.
struct Columns {
    customers: &'static str,
    products: &'static str,
    quantity: &'static str,
}

/// Returns each customer, with their orders, the orders' items, and the items' products.
async fn join(app: &App, columns: &Columns) -> Value {
    let products = objects(app, "products", columns.products).await;
    let mut items = objects(app, "items", &format!("id, order_id, product_id, {}", columns.quantity)).await;
    let mut orders = objects(app, "orders", "id, customer_id, status").await;
    let children = |all: &[Value], column: &str, parent: &Value| {
        json!(Vec::from_iter(all.iter().filter(|it| it[column] == parent["id"])))
    };
    for item in &mut items {
        item["products"] = json!(products.iter().find(|product| product["id"] == item["product_id"]));
    }
    for order in &mut orders {
        order["items"] = children(&items, "order_id", order);
    }
    let mut documents = Map::new();
    for mut customer in objects(app, "customers", columns.customers).await {
        customer["orders"] = children(&orders, "customer_id", &customer);
        documents.insert(customer["id"].to_string(), customer);
    }
    documents.into()
}

pub async fn the_index_ends_equal_to_the_join(engine: &mut SearchEngine, database: Engine) {
    let seed = std::env::var("AFTERWORD_TEST_SEED").map_or(19, |seed| seed.parse().unwrap());
    let rng = &mut Rng::with_seed(seed);
    let rules = format!("{FROM_THE_LOG} * {{ deferrable: enabled; undo-window: 1h }}");
    let mut project = logged(database, SHOP, &rules).await.with("sinks.hook = {}");
    let keys = "tables = ['customers'], include = { customers = ['orders.items.products'] }";
    let index = add_sink(&mut project, engine, keys, "customers");
    let mut app = project.serve().await;
    let mut undone = 0;
    let mut columns = Columns { customers: "id, name, email", products: "id, name", quantity: "qty" };
    for step in 1..=STEPS {
        let statements = Vec::from_iter((0..rng.u8(1..3)).map(|_| statement(rng).replace("qty", columns.quantity)));
        app.db.try_transaction(&statements.join("; ")).await;
        match step {
            23 => {
                app.db.run("ALTER TABLE products ADD COLUMN colour varchar(9) DEFAULT 'red'").await;
                columns.products = "id, name, colour";
            }
            63 => {
                app.db.rename_column("items", "qty", "amount").await;
                columns.quantity = "amount";
            }
            93 => {
                app.db.run("ALTER TABLE customers DROP COLUMN email").await;
                columns.customers = "id, name";
            }
            47 => engine.restart().await,
            26 | 76 | 106 => app.restart().await,
            // A later backfill would hide a fault, so the index is compared all along.
            _ if step % 10 == 0 => index.await_documents(join(&app, &columns).await).await,
            // An undo may meet a conflict.
            _ if step % 10 == 1 => {
                let listed = app.succeed(&["changes", "list", "--role", "operator"]);
                let Some(id) = listed.lines().nth(1).and_then(|line| line.split_whitespace().next()) else { continue };
                let outcome = app.run(&["changes", "undo", id, "--role", "operator"]);
                println!("{}{}", outcome.stdout, outcome.stderr);
                undone += usize::from(outcome.status == Some(0));
            }
            _ => {}
        }
    }
    let expected = join(&app, &columns).await;
    assert!(
        undone > 2 && expected.to_string().contains("colour"),
        "seed {seed} tests too little: {undone} undos, {expected}"
    );
    let verify = ["sinks", "verify", "search"];
    await_backfills(&app, 1).await;
    app.logged_events().await;
    assert_contains(&app.succeed(&verify), &["differences 0"]);

    let ids = Vec::from_iter(expected.as_object().unwrap().keys());
    let mut changed = expected[ids[0]].clone();
    changed["name"] = json!("planted");
    index.put(ids[0], changed).await;
    index.remove(ids[1]).await;
    index.put("99", json!({ "id": 99 })).await;
    let outcome = app.run(&verify);
    let mut lines = Vec::from_iter(
        outcome.stdout.lines().map(|line| line.replace(&index.name, "").split_whitespace().collect::<String>()),
    );
    lines.sort();
    assert_eq!(
        (outcome.status, lines),
        (Some(1), vec![format!("different{}", ids[0]), "extra99".into(), format!("missing{}", ids[1])])
    );
    assert_contains(&app.succeed(&["sinks", "verify", "search", "--repair"]), &["repaired 3"]);
    assert_eq!(json!(index.documents().await), expected);
}
