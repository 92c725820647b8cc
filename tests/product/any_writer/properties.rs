//! Random transactions over tables with many types, foreign keys, cascades, unique values, triggers and large values.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::*;
use crate::log::consumer::Consumer;
use crate::support::triggers;

on_every_log!(undoing_newest_first_restores_every_table, no_undo_overwrites_another_write);

/// Each table, and its columns as text that shows every difference. The first is the key.
const TABLES: [(&str, &[&str]); 4] = [
    ("orders", &["id", "code", "total", "md5(big)", "doc", "amount", "ratio", "seen", "md5(raw)", "flag"]),
    ("items", &["id", "order_id", "n"]),
    ("nodes", &["id", "parent_id", "name"]),
    ("tags", &["concat(name, ':', n)", "order_id"]),
];

type Dump = BTreeMap<(&'static str, String), Vec<String>>;

async fn start(engine: Engine, rules: &str) -> App {
    let schema = format!(
        "CREATE TABLE orders (id integer PRIMARY KEY, code text UNIQUE, total integer NOT NULL DEFAULT 0, big text,
            doc json, amount decimal(30, 10), ratio double precision, seen timestamp, raw {bytes}, flag boolean);
        CREATE TABLE items (id integer PRIMARY KEY, order_id integer NOT NULL,
            n integer NOT NULL, FOREIGN KEY (order_id) REFERENCES orders ON DELETE CASCADE);
        CREATE TABLE nodes (id integer PRIMARY KEY, parent_id integer, name text UNIQUE,
             FOREIGN KEY (parent_id) REFERENCES nodes);
        CREATE TABLE tags (name text, n integer, order_id integer,
            PRIMARY KEY (name, n), FOREIGN KEY (order_id) REFERENCES orders ON DELETE SET NULL);
        CREATE TABLE steps (id {{key}}, n integer); {totals}",
        bytes = engine.bytes(),
        totals = triggers::keeping_totals(engine, "items"),
    );
    let app = project(engine, &schema, &format!("{UNDOABLE} {rules}")).await.serve().await;
    app.await_log_read().await;
    app
}

async fn dump(app: &App) -> Dump {
    let mut dump = Dump::new();
    for (table, columns) in TABLES {
        for row in app.db.rows(&format!("SELECT {} FROM {table}", columns.join(", "))).await {
            let cells = Vec::from_iter(row.split('|').map(str::to_owned));
            dump.insert((table, cells[0].clone()), cells);
        }
    }
    dump
}

fn assignment(engine: Engine, rng: &mut Rng) -> String {
    let n = rng.u32(..1000);
    let (column, value) = match rng.u8(..8) {
        0 => ("code", format!("'c{}'", n % 12)),
        1 => ("big", format!("'{}'", String::from_iter((0..20_000).map(|_| rng.alphanumeric())))),
        2 => ("doc", ["'null'", r#"'{"b": 1.50,  "a": [1e3]}'"#, r#"'"é"'"#][n as usize % 3].to_owned()),
        3 => ("amount", format!("12345678901234567890.{n}")),
        4 => ("ratio", format!("{n}e-7")),
        5 => ("seen", format!("'2026-03-29 02:30:00.{n:06}'")),
        6 => ("raw", engine.bytes_literal(&format!("00ff{n:04x}"))),
        _ => ("flag", n.is_multiple_of(2).to_string()),
    };
    format!("{column} = {}", if rng.u8(..6) == 0 { "NULL" } else { &value })
}

fn statement(engine: Engine, rng: &mut Rng) -> String {
    let [a, b] = [rng.u8(1..7), rng.u8(1..7)];
    match rng.u8(..17) {
        0..=2 => format!(
            "INSERT INTO orders (id) VALUES ({a}); UPDATE orders SET {} WHERE id = {a}",
            assignment(engine, rng)
        ),
        3..=5 => format!("UPDATE orders SET {} WHERE id BETWEEN {a} AND {}", assignment(engine, rng), a.max(b)),
        // The binlog omits cascades, so on MySQL the children go first.
        6 if engine == Engine::Mysql => format!(
            "DELETE FROM items WHERE order_id = {a}; UPDATE tags SET order_id = NULL WHERE order_id = {a}; \
             DELETE FROM orders WHERE id = {a}"
        ),
        6 => format!("DELETE FROM orders WHERE id = {a}"),
        7 | 8 => format!("INSERT INTO items VALUES ({}, {a}, {b})", rng.u8(..30)),
        9 => format!("UPDATE items SET n = n + 1 WHERE order_id = {a}"),
        10 => format!("DELETE FROM items WHERE n = {b}"),
        11 | 12 => format!("INSERT INTO nodes VALUES ({a}, nullif({b} % 3, 0), 'n{}')", rng.u8(..20)),
        13 => format!(
            "UPDATE nodes SET name = NULL WHERE name = 'n{a}'; UPDATE nodes SET name = 'n{a}', parent_id = {a} WHERE id = {b}"
        ),
        14 => format!("DELETE FROM nodes WHERE id = {a}"),
        15 => format!("INSERT INTO tags VALUES ('t:{a}', {b}, {a})"),
        _ => format!("UPDATE tags SET n = n + 10 WHERE order_id = {a}"),
    }
}

/// Commits a random transaction, and returns its set with the tables before and after it.
async fn random_set(app: &App, rng: &mut Rng) -> (String, Dump, Dump) {
    let before = dump(app).await;
    loop {
        let statements = Vec::from_iter((0..rng.u8(1..5)).map(|_| statement(app.db.engine, rng))).join("; ");
        if let Some(id) = try_commit(app, &format!("{statements}; INSERT INTO steps (n) VALUES (0)")).await {
            println!("{id}: {}", Vec::from_iter(statements.split("; ").map(|it| format!("{it:.90}"))).join("; "));
            return (id, before, dump(app).await);
        }
    }
}

async fn check_copy(app: &App, consumer: &mut Consumer) {
    app.db.await_count("__afterword_holds", 0).await;
    consumer.apply(app.logged_events().await);
    for (table, columns) in [
        ("orders", &["id", "code", "total", "big"][..]),
        ("items", &["id", "order_id", "n"]),
        ("nodes", &["id", "parent_id", "name"]),
        ("tags", &["name", "n", "order_id"]),
    ] {
        let mut rows = app.db.rows(&format!("SELECT {} FROM {table}", columns.join(", "))).await;
        rows.sort();
        let copy = consumer.rows(table, columns);
        let short = |rows: &[String]| Vec::from_iter(rows.iter().map(|row| format!("{row:.40}")));
        assert!(copy == rows, "the copy of {table} has {:?}, and not {:?}", short(&copy), short(&rows));
    }
}

/// `AFTERWORD_TEST_SEED` chooses other transactions.
fn seeded() -> Rng {
    Rng::with_seed(std::env::var("AFTERWORD_TEST_SEED").map_or(1, |seed| seed.parse().unwrap()))
}

async fn undoing_newest_first_restores_every_table(engine: Engine) {
    let app = start(engine, "").await;
    let (mut rng, mut consumer) = (seeded(), Consumer::default());
    let mut sets = Vec::new();
    for _ in 0..40 {
        sets.push(random_set(&app, &mut rng).await);
    }
    for (at, (id, before, _)) in sets.iter().enumerate().rev() {
        let result = undo(&app, id).await;
        assert_eq!(result["conflictRows"], 0, "{id}: {result}");
        assert_eq!(dump(&app).await, *before, "{id}");
        if at % 20 == 0 {
            check_copy(&app, &mut consumer).await;
        }
    }
}

async fn no_undo_overwrites_another_write(engine: Engine) {
    let app = start(engine, "orders, items { hold-over: 2 }").await;
    let mut rng = seeded();
    let mut sets = Vec::new();
    let mut undone = 0;
    for step in 0..60 {
        sets.push(random_set(&app, &mut rng).await);
        if step % 2 == 0 {
            continue;
        }
        let (id, before, after) = sets.remove(sets.len() - 1 - rng.usize(..sets.len().min(6)));
        let was = dump(&app).await;
        let verb = if show(&app, &id).await["awaitsReview"] == true { "reject" } else { "undo" };
        let result = call(&app, verb, json!({ "id": id, "on_conflict": "skip" })).await.ok_json();
        println!("{verb} {id}: {} rows, {} conflicts", result["undoneRows"], result["conflictRows"]);
        undone += result["undoneRows"].as_u64().unwrap();
        let now = dump(&app).await;
        for key in was.keys().chain(now.keys()) {
            let [before, after, was, now] = [&before, &after, &was, &now].map(|dump| dump.get(key));
            let Some((was, now)) = was.zip(now) else {
                assert_eq!((was, now.map(|row| &row[0])), (after, before.map(|row| &row[0])), "{id} {key:?}");
                continue;
            };
            // The triggers keep `total`, which is checked below.
            for at in (0..now.len()).filter(|&at| was[at] != now[at] && (key.0, at) != ("orders", 2)) {
                let [before, after] = [before, after].map(|row| row.map(|row| &row[at]));
                assert_eq!((Some(&was[at]), Some(&now[at])), (after, before), "{id} {key:?}");
            }
        }
        let wrong = "orders o WHERE total <> (SELECT coalesce(sum(n), 0) FROM items WHERE order_id = o.id)";
        assert_eq!(app.db.count(wrong).await, 0, "{id}");
    }
    assert!(undone > 40, "{undone}");
    for set in call(&app, "queue", json!({})).await.ok_json().as_array().unwrap() {
        call(&app, "approve", json!({ "id": set["id"] })).await.ok_json();
    }
    check_copy(&app, &mut Consumer::default()).await;
}
