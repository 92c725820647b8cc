//! Under random triggers, inheritance and changes of the schema, a row that an undo reports as undone is as it was
//! before the set, and nobody else's change is lost.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::Value;

use super::undo::DEFERRABLE;
use crate::support::triggers::{keeping_totals, now, rewriting, trigger};
use crate::support::{App, Engine};

on_every_database!(an_undo_is_exact_or_says_so);

/// Rows by table and id, each with its cells by column.
type Rows = BTreeMap<(String, String), BTreeMap<&'static str, String>>;

/// One random schema, and the app that serves it.
struct Scenario {
    app: App,
    random: Rng,
    restamps: bool,
    keeps_totals: bool,
    /// The present name of the column `label`, which no trigger mentions.
    label: String,
    /// The tables that store items.
    item_tables: Vec<&'static str>,
    added_columns: usize,
}

impl Scenario {
    async fn new(engine: Engine, seed: u64) -> Self {
        let columns = "stamp timestamp, label integer, version integer";
        let parent = "integer NOT NULL REFERENCES orders ON DELETE CASCADE";
        let mut schema = format!(
            "CREATE TABLE orders (id integer PRIMARY KEY, state integer, total integer DEFAULT 0, {columns});
             CREATE TABLE items (id integer PRIMARY KEY, order_id {parent}, n integer, {columns});
             CREATE TABLE wallets (id {{key}}, order_id {parent}, n integer);"
        );
        let mut item_tables = vec!["items"];
        if engine == Engine::Postgres {
            schema += "CREATE TABLE gifts (wrapping integer DEFAULT 1, PRIMARY KEY (id),
                FOREIGN KEY (order_id) REFERENCES orders ON DELETE CASCADE) INHERITS (items);";
            item_tables.push("gifts");
        }
        let mut random = Rng::with_seed(seed);
        // Seed 0 has every trigger.
        let [stamps, restamps, rewrites, freezes, keeps_totals, adds_children] =
            [(); 6].map(|()| random.bool() || seed == 0);
        let for_items = |make: &dyn Fn(&str) -> String| String::from_iter(item_tables.iter().map(|table| make(table)));
        let stamping = |op| {
            let stamp = |table: &str| rewriting(engine, op, table, "stamp", now(engine));
            stamp("orders") + &for_items(&stamp)
        };
        let frozen = "CASE WHEN OLD.state = 3 THEN 3 ELSE NEW.state END";
        let triggers = [
            (stamps, stamping("INSERT")),
            (restamps, stamping("UPDATE")),
            (rewrites, for_items(&|table| rewriting(engine, "INSERT", table, "n", "NEW.n + 10"))),
            (freezes, rewriting(engine, "UPDATE", "orders", "state", frozen)),
            (keeps_totals, for_items(&|table| keeping_totals(engine, table))),
            (
                adds_children,
                trigger(engine, "AFTER INSERT ON orders", "INSERT INTO wallets (order_id) VALUES (NEW.id)"),
            ),
        ];
        schema.extend(triggers.into_iter().filter(|(is_chosen, _)| *is_chosen).map(|(_, sql)| sql));
        let app = App::start(engine, &schema, &format!("orders, items {{ {DEFERRABLE} }}")).await;
        Self { app, random, restamps, keeps_totals, label: "label".into(), item_tables, added_columns: 0 }
    }

    async fn snapshot(&self) -> Rows {
        let mut snapshot = Rows::new();
        for table in ["orders", "wallets"].iter().chain(&self.item_tables) {
            let columns: &[&str] = match *table {
                "orders" => &["id", "state", "total", "stamp", "label", "version"],
                "wallets" => &["id", "order_id", "n"],
                "items" => &["id", "order_id", "n", "stamp", "label", "version"],
                _ => &["id", "order_id", "n", "stamp", "label", "version", "wrapping"],
            };
            let only = if self.app.db.engine == Engine::Postgres { "ONLY " } else { "" };
            let query = format!("SELECT {} FROM {only}{table}", columns.join(", ").replace("label", &self.label));
            for row in self.app.db.rows(&query).await {
                let cells = BTreeMap::from_iter(columns.iter().copied().zip(row.split('|').map(String::from)));
                snapshot.insert((table.to_string(), cells["id"].clone()), cells);
            }
        }
        snapshot
    }

    /// A write by plain SQL, as another program would make it.
    async fn write_by_hand(&mut self) {
        let now = self.snapshot().await;
        let (order, item, n, label) = (self.random.u8(1..4), self.random.u8(1..7), self.random.u8(1..50), &self.label);
        let has = |table: &str, id: u8| now.contains_key(&(table.to_owned(), id.to_string()));
        let table = self.item_tables[self.random.usize(..self.item_tables.len())];
        let statement = match self.random.u8(..6) {
            _ if !has("orders", order) => format!("INSERT INTO orders (id, state, version) VALUES ({order}, 1, 1)"),
            _ if !self.item_tables.iter().any(|table| has(table, item)) => {
                format!("INSERT INTO {table} (id, order_id, n, version) VALUES ({item}, {order}, {n}, 1)")
            }
            0 | 1 => format!("UPDATE orders SET {label} = {n} WHERE id = {order}"),
            2 => format!("UPDATE items SET n = {n} WHERE id = {item}"),
            3 => format!("UPDATE items SET {label} = {n} WHERE id = {item}"),
            4 => format!("UPDATE wallets SET n = {n} WHERE order_id = {order}"),
            _ => format!("DELETE FROM items WHERE id = {item}"),
        };
        self.app.db.run(&statement).await;
    }

    /// Writes one to three different rows. Returns the change set's id, if the operation succeeded and opened one.
    async fn write_by_api(&mut self, now: &Rows) -> Option<Value> {
        let (mut fields, mut written) = (String::new(), BTreeSet::new());
        for at in 0..self.random.u8(1..4) {
            let (order, n, label) = (self.random.u8(1..4), self.random.u8(1..5), &self.label);
            let (table, id, values) = if self.random.bool() {
                ("orders", order, format!("state: {n}, {label}: {order}"))
            } else {
                ("items", self.random.u8(1..7), format!("n: {n}, {label}: {order}"))
            };
            let storing = if table == "items" { &self.item_tables[..] } else { &["orders"] };
            let stored = storing.iter().find_map(|table| now.get(&(table.to_string(), id.to_string())));
            let verb = match stored {
                None if table == "items" => format!("insert: {{id: {id}, order_id: {order}, {values}}}"),
                None => format!("insert: {{id: {id}, {values}}}"),
                Some(_) if self.random.u8(..3) == 0 => format!("delete: {{id: {id}}}"),
                Some(row) => format!("update: {{id: {id}, version: {}, {values}}}", row["version"]),
            };
            if written.insert((table, id)) {
                fields += &format!("f{at}: {table}({verb}) ");
            }
        }
        let mut reply = self.app.mutate(&format!("{fields} changeSetId")).await.json;
        assert!(reply["errors"].is_null() || reply["errors"][0]["extensions"]["code"] == "CONSTRAINT", "{reply}");
        reply["data"].get_mut("changeSetId").map(Value::take).filter(|set| !set.is_null())
    }

    /// Sometimes changes the schema. Returns whether it did.
    async fn maybe_migrate(&mut self) -> bool {
        match self.random.u8(..10) {
            0 => {
                let name = format!("{}x", self.label);
                for table in ["orders", "items"] {
                    self.app.db.rename_column(table, &self.label, &name).await;
                }
                self.label = name;
            }
            1 => {
                self.added_columns += 1;
                let (table, number) = (["orders", "items"][self.random.usize(..2)], self.added_columns);
                self.app
                    .db
                    .run(&format!("ALTER TABLE {table} ADD COLUMN new{number} integer NOT NULL DEFAULT 4"))
                    .await;
            }
            _ => return false,
        }
        true
    }

    /// Returns the row without the columns that an undo is not expected to restore.
    fn comparable(&self, snapshot: &Rows, name: &(String, String), is_undone: bool) -> Option<Vec<String>> {
        // The total of an order that is not undone follows its items, and is checked against them instead.
        let moves = |column: &str| match column {
            "version" => is_undone,
            "stamp" => self.restamps && (is_undone || self.keeps_totals && name.0 == "orders"),
            "total" => !is_undone,
            _ => false,
        };
        Some(snapshot.get(name)?.iter().filter(|(column, _)| !moves(column)).map(|(_, cell)| cell.clone()).collect())
    }

    /// Writes and undoes once. Returns the numbers of rows undone and in conflict.
    async fn run_round(&mut self, turn: &str) -> [usize; 2] {
        for _ in 0..2 {
            self.write_by_hand().await;
        }
        let before = self.snapshot().await;
        let Some(set) = self.write_by_api(&before).await else { return [0, 0] };
        let left = self.snapshot().await;
        let has_migrated = self.maybe_migrate().await;
        if self.random.bool() {
            self.write_by_hand().await;
        }
        let later = self.snapshot().await;

        let field = |more| format!("undo(changeSetId: {set} {more}) {{ undoneRows conflicts {{ table key reason }} }}");
        let preview = self.app.write_one(&field("dryRun: true")).await;
        assert_eq!(self.snapshot().await, later, "{turn}");
        let result = self.app.write_one(&field("")).await;
        assert_eq!(result, preview, "{turn}");
        let after = self.snapshot().await;

        let deltas = self.app.query(&format!("{{ changeSet(id: {set}) {{ deltas {{ table key }} }} }}")).await.data();
        let conflicting = names(&result["conflicts"]);
        let undone = &names(&deltas["changeSet"]["deltas"]) - &conflicting;
        assert_eq!(result["undoneRows"], undone.len(), "{turn}");
        for name in BTreeSet::from_iter([&before, &later, &after].into_iter().flat_map(Rows::keys)) {
            let is_undone = undone.contains(name);
            let row = |snapshot| self.comparable(snapshot, name, is_undone);
            assert_eq!(row(&after), row(if is_undone { &before } else { &later }), "{turn}: {name:?} {result}");
            assert!(!is_undone || row(&left) == row(&later), "{turn}: a change of {name:?} was overwritten");
            let is_in_set = is_undone || conflicting.contains(name);
            assert!(is_in_set || row(&before) == row(&left), "{turn}: {name:?} changed outside the set");
        }
        let wrong_totals = "orders WHERE total <> (SELECT coalesce(sum(n), 0) FROM items WHERE order_id = orders.id)";
        assert!(!self.keeps_totals || self.app.db.count(wrong_totals).await == 0, "{turn}: {after:?}");
        if has_migrated {
            assert!(self.app.reload().await);
        }
        [undone.len(), conflicting.len()]
    }
}

fn names(rows: &Value) -> BTreeSet<(String, String)> {
    let table = |row: &Value| row["table"].as_str().unwrap().rsplit('.').next().unwrap().to_owned();
    rows.as_array().unwrap().iter().map(|row| (table(row), row["key"]["id"].to_string())).collect()
}

async fn an_undo_is_exact_or_says_so(engine: Engine) {
    let worlds = std::env::var("AFTERWORD_TEST_WORLDS").map_or(5, |count| count.parse().unwrap());
    let (mut undone, mut conflicting) = (0, 0);
    for seed in 0..worlds {
        let mut world = Scenario::new(engine, seed).await;
        for turn in 0..30 {
            let counts = world.run_round(&format!("seed {seed}, turn {turn}")).await;
            (undone, conflicting) = (undone + counts[0], conflicting + counts[1]);
        }
    }
    assert!(undone > 100 && conflicting > 10, "{undone} undone and {conflicting} conflicting rows show too little");
}
