//! An undo verifies its result, even when triggers change its writes.

use super::undo::{DEFERRABLE, REVIEWED, assert_conflicts, run_undo, undo, write};
use crate::support::triggers::{keeping_totals, now, rewriting, trigger};
use crate::support::{App, EMIT_ALL, Engine};

on_every_database!(
    what_an_insert_trigger_rewrites_is_corrected,
    a_value_that_a_trigger_keeps_is_a_conflict_and_its_event_stays_held,
    a_total_goes_back_to_the_sum_of_its_items,
    a_total_stays_with_an_item_that_conflicts,
    a_total_keeps_what_a_write_outside_the_set_added,
    a_restored_row_gets_no_second_generated_child,
    an_inserted_row_goes_with_its_generated_child,
    a_row_that_a_trigger_adopts_is_never_deleted,
    a_cascade_that_fired_no_trigger_is_not_counted_twice,
    a_time_that_every_update_sets_moves_on_through_a_stack,
    a_recent_time_that_a_trigger_keeps_is_a_conflict,
    a_time_that_only_some_updates_set_is_restored,
    a_generated_childs_own_trigger_is_not_counted_twice,
    a_trigger_that_was_just_created_is_seen,
);
// SQL Server has no trigger that runs before a delete.
on!(children_that_a_delete_trigger_removes_come_back, sqlite Sqlite, postgres Postgres, mysql Mysql);
on!(a_row_that_a_trigger_keeps_from_being_deleted_is_a_conflict, sqlite Sqlite, postgres Postgres; true);
on!(children_that_a_trigger_soft_deletes_come_back, sqlite Sqlite, postgres Postgres, mysql Mysql);
on!(an_on_update_clause_is_corrected, mysql Mysql);
on!(a_deferred_trigger_is_corrected_too, postgres Postgres);

async fn start(engine: Engine, schema: &[&str], deferrable: &str) -> App {
    App::start(engine, &schema.concat(), &format!("{EMIT_ALL} {deferrable} {{ {DEFERRABLE} }}")).await
}

const PRODUCTS: &str = "CREATE TABLE products (id {key}, price integer, status text, made timestamp, version integer);
    INSERT INTO products (price, status, made, version) VALUES (5, 'open', '2020-01-02 03:04:05', 1);";
const PRODUCT: &str = "SELECT price, status FROM products WHERE made = '2020-01-02 03:04:05'";

const ORDERS: &str = "CREATE TABLE orders (id {key}, note text, total integer CHECK (total >= 0), version integer);
    CREATE TABLE items (id {key}, order_id integer NOT NULL REFERENCES orders ON DELETE CASCADE, n integer, version integer);
    INSERT INTO orders (total, version) VALUES (7, 1); INSERT INTO items (order_id, n, version) VALUES (1, 3, 1), (1, 4, 1);";
const TOTALS: &str = "SELECT note, total, (SELECT sum(n) FROM items) FROM orders";

const USERS: &str = "CREATE TABLE users (id {key}, name text, version integer);
    CREATE TABLE wallets (id {key}, owner integer NOT NULL REFERENCES users ON DELETE CASCADE, cents integer);
    CREATE TABLE profiles (id integer PRIMARY KEY REFERENCES users ON DELETE CASCADE, bio text);";

fn generating_children(engine: Engine) -> String {
    let works = ["INSERT INTO wallets (owner, cents) VALUES (NEW.id, 0)", "INSERT INTO profiles (id) VALUES (NEW.id)"];
    works.map(|work| trigger(engine, "AFTER INSERT ON users", work)).concat()
}

async fn what_an_insert_trigger_rewrites_is_corrected(engine: Engine) {
    let rewrites = [("made", now(engine)), ("price", "NEW.price + 10")];
    let triggers = rewrites.map(|(column, value)| rewriting(engine, "INSERT", "products", column, value));
    let app = start(engine, &[PRODUCTS, &triggers.concat()], "products").await;
    let set = write(&app, "products(delete: {id: 1})").await;
    app.events().await;
    assert_eq!(undo(&app, &set).await, [1, 0]);
    assert_eq!(app.db.rows(PRODUCT).await, ["5|open"]);
    assert_eq!(app.payloads().await[0]["price"], 5);
    assert_eq!(app.db.rows("SELECT op FROM __history ORDER BY id").await, ["delete", "insert"]);
}

async fn a_value_that_a_trigger_keeps_is_a_conflict_and_its_event_stays_held(engine: Engine) {
    let keep = "CASE WHEN OLD.status = 'closed' THEN OLD.status ELSE NEW.status END";
    let schema = [PRODUCTS, &rewriting(engine, "UPDATE", "products", "status", keep)].concat();
    let app = App::start(engine, &schema, &format!("{EMIT_ALL} products {{ {DEFERRABLE}; {REVIEWED} }}")).await;
    let set = write(&app, r#"products(update: {id: 1, status: "closed", price: 6, version: 1})"#).await;
    let result = run_undo(&app, &format!("rejectDeferredChangeSet(changeSetId: {set})")).await;
    assert_eq!(result, (0, vec!["products 1 TRIGGER status".into()]));
    assert_eq!(app.db.rows("SELECT price, status, version FROM products").await, ["6|closed|2"]);
    assert_eq!(app.db.rows("SELECT state FROM __outbox").await, ["pending_hold"]);
    assert_eq!(app.db.count("__history").await, 1);
}

async fn a_total_goes_back_to_the_sum_of_its_items(engine: Engine) {
    let app = start(engine, &[ORDERS, &keeping_totals(engine, "items")], "orders, items").await;
    let (insert, update) = ("items(insert: {order_id: 1, n: 9})", r#"orders(update: {id: 1, note: "x", version: @})"#);
    let sync = "orders(sync: {id: 1, version: @, note: \"x\", items: [{id: 1}, {n: 9}]})";
    for fields in [
        format!("{insert} {update}"),
        format!("{update} {insert}"),
        format!("a: items(delete: {{id: 1}}) {update} b: {insert}"),
        format!("{insert} orders(delete: {{id: 1}})"),
        "orders(delete: {id: 1})".into(),
        sync.into(),
    ] {
        let version = app.db.rows("SELECT version FROM orders").await.remove(0);
        let set = write(&app, &fields.replace('@', &version)).await;
        assert_eq!(undo(&app, &set).await[1], 0, "{fields}");
        assert_eq!(app.db.rows(TOTALS).await, ["null|7|7"], "{fields}");
    }
}

async fn a_total_stays_with_an_item_that_conflicts(engine: Engine) {
    let app = start(engine, &[ORDERS, &keeping_totals(engine, "items")], "orders, items").await;
    let set = write(&app, r#"items(insert: {order_id: 1, n: 5}) orders(update: {id: 1, note: "x", version: 1})"#).await;
    app.db.run("UPDATE items SET version = 9 WHERE id = 3").await;
    assert_conflicts(&app, &set, &["items 3 CHANGED version", "orders 1 RELATED_ROW"]).await;
    assert_eq!(app.db.rows(TOTALS).await, ["x|12|12"]);
}

async fn a_total_keeps_what_a_write_outside_the_set_added(engine: Engine) {
    let app = start(engine, &[ORDERS, &keeping_totals(engine, "items")], "orders").await;
    let set = write(&app, r#"items(insert: {order_id: 1, n: 5}) orders(update: {id: 1, note: "x", version: 1})"#).await;
    assert_eq!(undo(&app, &set).await, [1, 0]);
    assert_eq!(app.db.rows(TOTALS).await, ["null|12|12"]);
    let set = write(&app, r#"orders(update: {id: 1, note: "y", version: 3}) items(insert: {order_id: 1, n: 5})"#).await;
    assert_conflicts(&app, &set, &["orders 1 CHANGED total"]).await;
}

async fn a_restored_row_gets_no_second_generated_child(engine: Engine) {
    let rows = "INSERT INTO users (version) VALUES (1); UPDATE wallets SET cents = 50; UPDATE profiles SET bio = 'old'";
    let app = start(engine, &[USERS, &generating_children(engine)], "users").await;
    app.db.run(rows).await;
    assert_eq!(undo(&app, &write(&app, "users(delete: {id: 1})").await).await, [3, 0]);
    assert_eq!(app.db.rows("SELECT w.id, cents, bio FROM wallets w, profiles").await, ["1|50|old"]);
}

async fn an_inserted_row_goes_with_its_generated_child(engine: Engine) {
    let entries = "CREATE TABLE entries (id {key}, wallet integer NOT NULL REFERENCES wallets);";
    let opening = trigger(engine, "AFTER INSERT ON wallets", "INSERT INTO entries (wallet) VALUES (NEW.id)");
    let opening = opening.replace("TRIGGER_NESTLEVEL() = 1", "1 = 1");
    let app = start(engine, &[USERS, entries, &opening, &generating_children(engine)], "users").await;
    assert_eq!(undo(&app, &write(&app, "users(insert: {})").await).await, [4, 0]);
    assert_eq!([app.db.count("users").await, app.db.count("wallets").await], [0, 0]);
    let set = write(&app, "users(insert: {})").await;
    app.db.run("UPDATE wallets SET cents = 50").await;
    assert_eq!(undo(&app, &set).await, [0, 4]);
    assert_eq!(app.db.rows("SELECT cents FROM wallets").await, ["50"]);
}

async fn a_row_that_a_trigger_adopts_is_never_deleted(engine: Engine) {
    let tables =
        "CREATE TABLE users (id {key}, name text, version integer); INSERT INTO users (name, version) VALUES ('a', 1);
        CREATE TABLE invitations (id {key}, name text, invited integer REFERENCES users ON DELETE CASCADE);";
    let adopt =
        trigger(engine, "AFTER INSERT ON users", "UPDATE invitations SET invited = NEW.id WHERE name = NEW.name");
    let app = start(engine, &[tables, &adopt], "users").await;
    let deleted = write(&app, "users(delete: {id: 1})").await;
    app.db.run("INSERT INTO invitations (name) VALUES ('a'), ('b')").await;
    assert_conflicts(&app, &deleted, &["users 1 DEPENDENTS"]).await;
    let inserted = write(&app, r#"users(insert: {name: "b"})"#).await;
    assert_eq!(undo(&app, &inserted).await, [0, 1]);
    assert_eq!(app.db.count("invitations").await, 2);
}

async fn a_cascade_that_fired_no_trigger_is_not_counted_twice(engine: Engine) {
    let stock = "CREATE TABLE stock (id {key}, n integer); INSERT INTO stock (n) VALUES (100);";
    let take = trigger(engine, "AFTER INSERT ON items", "UPDATE stock SET n = n - NEW.n");
    let give = trigger(engine, "AFTER DELETE ON items", "UPDATE stock SET n = n + OLD.n");
    let app = start(engine, &[ORDERS, "DELETE FROM items WHERE id = 2;", stock, &take, &give], "orders").await;
    let set = write(&app, "orders(delete: {id: 1})").await;
    if engine == Engine::Mysql {
        assert_conflicts(&app, &set, &["items 1 TRIGGER", "orders 1 RELATED_ROW"]).await;
    } else {
        assert_eq!(undo(&app, &set).await, [2, 0]);
    }
    assert_eq!(app.db.rows("SELECT n FROM stock").await, ["100"]);
}

async fn a_time_that_every_update_sets_moves_on_through_a_stack(engine: Engine) {
    let schema = [PRODUCTS, &rewriting(engine, "UPDATE", "products", "made", now(engine))].concat();
    let app = App::start(engine, &schema, &format!("products {{ {DEFERRABLE}; undo-stack: enabled }}")).await;
    let first = write(&app, "products(update: {id: 1, price: 6, version: 1})").await;
    let second = write(&app, "products(update: {id: 1, price: 7, version: 2})").await;
    assert_eq!([undo(&app, &second).await, undo(&app, &first).await], [[1, 0], [1, 0]]);
    assert_eq!(app.db.rows("SELECT price FROM products").await, ["5"]);
}

async fn a_recent_time_that_a_trigger_keeps_is_a_conflict(engine: Engine) {
    let keep = rewriting(engine, "UPDATE", "products", "made", "coalesce(OLD.made, NEW.made)");
    let app = start(engine, &[PRODUCTS, "UPDATE products SET made = NULL;", &keep], "products").await;
    let now = jiff::Timestamp::now().strftime("%FT%T");
    let set = write(&app, &format!(r#"products(update: {{id: 1, made: "{now}", version: 1}})"#)).await;
    assert_conflicts(&app, &set, &["products 1 TRIGGER made"]).await;
}

async fn children_that_a_delete_trigger_removes_come_back(engine: Engine) {
    let work = "DELETE FROM items WHERE order_id = OLD.id";
    let by_hand = trigger(engine, "BEFORE DELETE ON orders", work);
    let by_hand = by_hand.replace("SELECT RAISE(IGNORE);", "").replace("RETURN NULL", "RETURN OLD");
    let app = start(engine, &[&ORDERS.replace(" ON DELETE CASCADE", ""), &by_hand], "orders").await;
    assert_eq!(undo(&app, &write(&app, "orders(delete: {id: 1})").await).await, [3, 0]);
    assert_eq!(app.db.rows(TOTALS).await, ["null|7|7"]);
}

async fn a_row_that_a_trigger_keeps_from_being_deleted_is_a_conflict(engine: Engine) {
    let keep = trigger(engine, "BEFORE DELETE ON products", "UPDATE products SET status = 'gone' WHERE id = OLD.id");
    let app = start(engine, &[PRODUCTS, &keep], "products").await;
    let set = write(&app, r#"products(insert: {status: "new"})"#).await;
    assert_conflicts(&app, &set, &["products 2 TRIGGER"]).await;
    assert_eq!(app.db.rows("SELECT status FROM products WHERE id = 2").await, ["new"]);
}

async fn an_on_update_clause_is_corrected(engine: Engine) {
    let table = PRODUCTS.replace("made timestamp", "made timestamp ON UPDATE now()");
    let app = start(engine, &[&table, &rewriting(engine, "INSERT", "products", "price", "0")], "products").await;
    for fields in ["products(update: {id: 1, price: 6, version: 1})", "products(delete: {id: 1})"] {
        assert_eq!(undo(&app, &write(&app, fields).await).await, [1, 0]);
        assert_eq!(app.db.rows(PRODUCT).await, ["5|open"], "{fields}");
    }
}

async fn a_deferred_trigger_is_corrected_too(engine: Engine) {
    let raise = trigger(engine, "AFTER INSERT ON products", "UPDATE products SET price = price + 10 WHERE id = NEW.id");
    let deferred = raise.replace("CREATE TRIGGER", "CREATE CONSTRAINT TRIGGER");
    let app =
        start(engine, &[PRODUCTS, &deferred.replace("FOR EACH", "INITIALLY DEFERRED FOR EACH")], "products").await;
    assert_eq!(undo(&app, &write(&app, "products(delete: {id: 1})").await).await, [1, 0]);
    assert_eq!(app.db.rows(PRODUCT).await, ["5|open"]);
}

async fn a_time_that_only_some_updates_set_is_restored(engine: Engine) {
    let on_change = format!("CASE WHEN NEW.status <> OLD.status THEN {} ELSE NEW.made END", now(engine));
    let app =
        start(engine, &[PRODUCTS, &rewriting(engine, "UPDATE", "products", "made", &on_change)], "products").await;
    let set = write(&app, r#"products(update: {id: 1, status: "void", version: 1})"#).await;
    assert_eq!(undo(&app, &set).await, [1, 0]);
    assert_eq!(app.db.rows(PRODUCT).await, ["5|open"]);
}

async fn a_generated_childs_own_trigger_is_not_counted_twice(engine: Engine) {
    let counter = "CREATE TABLE counts (id {key}, n integer); INSERT INTO counts (n) VALUES (0);";
    let counting = [("INSERT", '+'), ("DELETE", '-')].map(|(op, sign)| {
        trigger(engine, &format!("AFTER {op} ON profiles"), &format!("UPDATE counts SET n = n {sign} 1"))
            .replace("TRIGGER_NESTLEVEL() = 1", "EXISTS (SELECT 1 FROM inserted UNION SELECT 1 FROM deleted)")
    });
    let app = start(engine, &[USERS, counter, &counting.concat(), &generating_children(engine)], "users").await;
    app.db.run("INSERT INTO users (version) VALUES (1)").await;
    let result = undo(&app, &write(&app, "users(delete: {id: 1})").await).await;
    assert_eq!(result, if engine == Engine::Mysql { [0, 3] } else { [3, 0] });
    assert_eq!(app.db.rows("SELECT n FROM counts").await, ["1"]);
}

async fn a_trigger_that_was_just_created_is_seen(engine: Engine) {
    let app = start(engine, &[ORDERS], "orders, items").await;
    app.db.run(&keeping_totals(engine, "items")).await;
    let set = write(&app, r#"items(insert: {order_id: 1, n: 5}) orders(update: {id: 1, note: "x", version: 1})"#).await;
    assert_eq!(undo(&app, &set).await, [2, 0]);
    assert_eq!(app.db.rows(TOTALS).await, ["null|7|7"]);
}

async fn children_that_a_trigger_soft_deletes_come_back(engine: Engine) {
    let flags = "ALTER TABLE orders ADD COLUMN gone timestamp; ALTER TABLE items ADD COLUMN gone timestamp;";
    let work = "UPDATE items SET gone = NEW.gone WHERE order_id = NEW.id AND NEW.gone IS NOT NULL";
    let schema = [ORDERS, flags, &trigger(engine, "AFTER UPDATE ON orders", work)].concat();
    let app = App::start(engine, &schema, &format!("orders {{ {DEFERRABLE}; soft-delete: gone }}")).await;
    assert_eq!(undo(&app, &write(&app, "orders(delete: {id: 1})").await).await, [3, 0]);
    assert_eq!(app.db.count("items WHERE gone IS NULL").await, 2);
}
