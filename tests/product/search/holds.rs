//! Held changes stay out of an index, and undone ones leave it.

use serde_json::{Map, Value, json};

use super::add_sink;
use super::index::Index;
use crate::log::logged;
use crate::support::{App, Cluster, Engine, Project, SearchEngine, eventually};

on_every_database!(held_api_writes_stay_out_and_undone_ones_leave);
on_every_log!(held_logged_writes_stay_out_and_undone_ones_leave, other_programs_held_changes_stay_out);

const ITEMS: &str = "CREATE TABLE items (id integer PRIMARY KEY, a text, b text, version integer);
    INSERT INTO items VALUES (1, 'a', 'b', 1), (2, 'a', 'b', 1), (3, 'a', 'b', 1), (4, 'a', 'b', 1), (5, 'a', 'b', 1)";
/// A change of one row goes out, and one of more is held.
const RULES: &str = "items { emit-events: insert, update, delete; deferrable: enabled; undo-window: 1h; hold-over: 1 }";
const FOR_THE_API: &str = "items { concurrency-token: version; history: enabled }";
const LOGGED: &str = "items { capture: log }";
const SINK: &str = "tables = ['items']";

struct Shop {
    app: App,
    index: Index,
    engine: SearchEngine,
}

impl Shop {
    async fn open(mut project: Project) -> Self {
        let engine = SearchEngine::meilisearch("").await;
        let index = add_sink(&mut project, &engine, SINK, "items");
        let shop = Self { app: project.serve().await, index, engine };
        shop.await_table().await;
        shop
    }

    async fn table(&self) -> Value {
        let document = |row: &String| {
            let [id, a, b, version] = row.split('|').collect::<Vec<_>>()[..] else { panic!("{row}") };
            let [number, version] = [id, version].map(|it| it.parse::<i64>().unwrap());
            (id.to_owned(), json!({ "id": number, "a": a, "b": b, "version": version }))
        };
        Map::from_iter(self.app.db.rows("SELECT id, a, b, version FROM items").await.iter().map(document)).into()
    }

    async fn await_table(&self) {
        self.await_documents(&self.table().await).await;
    }

    async fn await_documents(&self, documents: &Value) {
        self.index.await_documents(documents.clone()).await;
        self.run("sinks verify search");
    }

    fn run(&self, command: &str) -> String {
        self.app.succeed(&Vec::from_iter(command.split(' ')))
    }

    fn decide(&self, command: &str) {
        self.run(&format!("changes {command} --role operator"));
    }

    /// Returns the action that sets the column `a` of a row.
    async fn update(&self, id: u8, a: &str) -> String {
        let version = self.app.db.rows(&format!("SELECT version FROM items WHERE id = {id}")).await.remove(0);
        format!(r#"{{update: {{id: {id}, a: "{a}", version: {version}}}}}"#)
    }

    /// Runs the actions through the API, and returns their change set.
    async fn write(&self, actions: &[&str]) -> String {
        let batch = format!("items_batch(actions: [{}]) changeSetId", actions.join(" "));
        self.app.mutate(&batch).await.data()["changeSetId"].to_string().replace('"', "")
    }

    /// Runs a statement as another program, and returns its change set, which must await review.
    async fn hold(&self, statement: &str) -> String {
        let queue = || self.app.json("changes queue --role operator").as_array().unwrap().clone();
        let earlier = queue().len();
        self.app.db.run(statement).await;
        let set = eventually("the change set", async || queue().get(earlier).cloned()).await;
        set["changeSetId"].to_string().replace('"', "")
    }

    /// Other sinks must get nothing that stands in for a suppressed event.
    async fn assert_hook_was_spared(&self) {
        self.app.db.await_count("__afterword_deliveries", 0).await;
        let sent = json!(self.app.receiver.take_accepted()).to_string();
        assert!(sent.contains("approved"), "{sent}");
        assert!(["reread", "rejected", "unclaimed"].iter().all(|word| !sent.contains(word)), "{sent}");
    }
}

async fn held_api_writes_stay_out_and_undone_ones_leave(database: Engine) {
    hold_and_undo(Project::new(database, ITEMS, &[RULES, FOR_THE_API].concat()).await).await;
}

async fn held_logged_writes_stay_out_and_undone_ones_leave(database: Engine) {
    hold_and_undo(logged(database, ITEMS, &[RULES, FOR_THE_API, LOGGED].concat()).await).await;
}

async fn hold_and_undo(project: Project) {
    let mut shop = Shop::open(project).await;

    // The sink gets earlier events of three rows only once these have a held update, delete and insert.
    shop.run("sinks pause search");
    for action in [shop.update(1, "sent").await, shop.update(2, "sent").await, "{delete: {id: 3}}".into()] {
        shop.write(&[&action]).await;
    }
    let released = shop.table().await;
    let insert = r#"{insert: {id: 3, a: "rejected", b: "b"}}"#;
    let set = shop.write(&[&shop.update(1, "rejected").await, "{delete: {id: 2, version: 2}}", insert]).await;
    shop.run("sinks resume search");
    shop.await_documents(&released).await;

    // The sink gets a new index, which it fills while the changes are held.
    shop.index = add_sink(&mut shop.app, &shop.engine, SINK, "items");
    shop.app.restart().await;
    eventually("the backfill", async || shop.index.documents().await.contains_key("5").then_some(())).await;
    shop.run("sinks verify search --repair");
    let documents = shop.index.documents().await;
    assert_eq!((&documents["1"], documents.get("3")), (&released["1"], None));

    // The rejection advances the rows' versions.
    shop.decide(&format!("reject {set}"));
    shop.await_table().await;

    let released = shop.table().await;
    let set = shop.write(&[&shop.update(1, "approved").await, &shop.update(2, "approved").await]).await;
    shop.await_documents(&released).await;
    shop.decide(&format!("approve {set}"));
    shop.await_table().await;

    // A forced rejection leaves a row that conflicts as it is.
    let set = shop.write(&[&shop.update(4, "rejected").await, &shop.update(5, "left").await]).await;
    shop.app.db.run("UPDATE items SET a = 'conflicting' WHERE id = 5").await;
    shop.app.run(&["changes", "reject", &set, "--force", "--role", "operator"]);
    assert_eq!(shop.app.db.rows("SELECT a FROM items WHERE id > 3 ORDER BY id").await, ["a", "conflicting"]);
    shop.await_table().await;

    // The index has a change whose event the paused sink has not claimed. Another sink has, and then none.
    for (a, paused) in [("claimed", &["search"][..]), ("unclaimed", &["search", "hook"])] {
        for sink in paused {
            shop.run(&format!("sinks pause {sink}"));
        }
        let set = shop.write(&[&shop.update(1, a).await]).await;
        shop.app.run(&["sinks", "verify", "search", "--repair"]);
        assert_eq!(shop.index.documents().await["1"]["a"], a);
        shop.decide(&format!("undo {set}"));
        for sink in paused {
            shop.run(&format!("sinks resume {sink}"));
        }
        shop.await_table().await;
    }
    shop.write(&[&shop.update(1, "last").await]).await;
    shop.app.receiver.await_requests(1, |request| request.body.contains("last")).await;
    shop.assert_hook_was_spared().await;
}

async fn other_programs_held_changes_stay_out(database: Engine) {
    let shop = Shop::open(logged(database, ITEMS, &[RULES, LOGGED].concat()).await).await;
    let db = &shop.app.db;

    // The second set's before-images show the first's values, also once those have been rejected.
    let released = shop.table().await;
    let first = shop.hold("UPDATE items SET a = 'rejected' WHERE id < 3").await;
    let second = shop.hold("UPDATE items SET b = 'approved' WHERE id < 3").await;
    shop.decide(&format!("reject {first}"));
    shop.await_documents(&released).await;

    // A change of key waits behind the held update, and shows it.
    db.run("UPDATE items SET id = 9 WHERE id = 1").await;
    shop.await_documents(&released).await;
    shop.decide(&format!("approve {second}"));
    shop.await_table().await;

    // A hold of several journal blocks, which the capture is still reading when the rows are compared.
    let released = shop.table().await;
    let many =
        "INSERT INTO items WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 80)
        SELECT a.n * 100 + b.n, 'rejected', 'b', 1 FROM numbers a, numbers b";
    assert!(db.try_transaction(&format!("{many}; UPDATE items SET a = 'rejected' WHERE id < 100")).await);
    shop.await_documents(&released).await;
    shop.decide(
        &format!("reject {}", shop.app.json("changes queue --role operator")[0]["changeSetId"]).replace('"', ""),
    );
    shop.await_table().await;

    // The rows of a held truncate are not stored, so their documents stay as they are.
    let truncate = shop.hold("TRUNCATE TABLE items").await;
    db.run("INSERT INTO items VALUES (2, 'behind', 'b', 1)").await;
    shop.run("sinks verify search --repair");
    shop.await_documents(&released).await;
    shop.app.run(&["changes", "reject", &truncate, "--force", "--role", "operator"]);
    shop.await_table().await;
    shop.app.receiver.await_requests(1, |request| request.body.contains("behind")).await;
    shop.assert_hook_was_spared().await;
}

/// The commit is in the log, but other sessions do not see it yet.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_row_is_not_read_while_its_commit_waits_for_a_standby() {
    let cluster = Cluster::with_synchronous_standbys("absent").await;
    let shop = Shop::open(Project::on(&cluster, ITEMS, super::FROM_THE_LOG).await.with_own_slot()).await;
    let db = &shop.app.db;
    let writer = db.second_connection().await;
    let end_wait = async {
        let waiting = "pg_stat_activity WHERE query LIKE 'SELECT 1 FROM pg_locks%'";
        eventually("the sink to wait", async || (db.count(waiting).await > 0).then_some(())).await;
        db.run("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'").await;
    };
    tokio::join!(writer.run("SET synchronous_commit = on; UPDATE items SET a = 'late' WHERE id = 1"), end_wait);
    assert_eq!(shop.table().await["1"]["a"], "late");
    shop.await_table().await;
}
