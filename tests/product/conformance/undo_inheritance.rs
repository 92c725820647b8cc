//! Change sets of PostgreSQL tables that others inherit from.

use serde_json::json;

use super::undo::{DEFERRABLE, undo, write};
use crate::support::{App, Engine, Project, assert_contains};

on!(a_row_goes_back_into_the_table_that_stored_it, postgres Postgres);
on!(a_deferrable_child_is_never_written_without_a_set, postgres Postgres);
on!(a_row_comes_back_past_a_rule_that_routes_inserts, postgres Postgres);
on!(an_insert_that_is_passed_on_to_a_child_is_undone_there, postgres Postgres);
on!(a_key_that_parent_and_child_share_is_written_in_one_of_them, postgres Postgres);
on!(a_table_whose_rows_could_not_be_inserted_again_is_refused, postgres Postgres);

const DOCS: &str = "CREATE TABLE docs (id integer PRIMARY KEY, org text, title text, version integer);
    CREATE TABLE contracts (fee integer) INHERITS (docs);
    INSERT INTO contracts VALUES (1, 'a', 'lease', 1, 900);";
const STORED: &str = "SELECT tableoid::regclass, id, title FROM docs ORDER BY 1";

async fn a_row_goes_back_into_the_table_that_stored_it(engine: Engine) {
    let rules = format!("docs {{ {DEFERRABLE}; emit-events: insert, update, delete }}");
    let app = App::start(engine, DOCS, &rules).await;
    for (fields, op) in [(r#"update: {id: 1, title: "x", version: 1}"#, "update"), ("delete: {id: 1}", "delete")] {
        let set = write(&app, &format!("docs({fields})")).await;
        assert_eq!(app.changes().await, [format!("docs.{op} 1")]);
        assert_eq!(undo(&app, &set).await, [1, 0]);
        assert_eq!(app.db.rows(STORED).await, ["contracts|1|lease"]);
        assert_eq!(app.db.rows("SELECT fee FROM contracts").await, ["900"]);
        let mut payload = app.payloads().await[0].take();
        payload["version"].take();
        assert_eq!(payload, json!({"id": 1, "org": "a", "title": "lease", "version": null}));
    }
    assert_eq!(app.db.count("__history WHERE entity = 'public.docs'").await, 4);
}

async fn a_deferrable_child_is_never_written_without_a_set(engine: Engine) {
    let deferrable = DEFERRABLE.replace("concurrency-token: version;", "");
    for (tokens, is_written) in [("docs, contracts", true), ("contracts", false)] {
        let rules = format!("{tokens} {{ concurrency-token: version }} contracts {{ {deferrable} }}");
        let app = App::start(engine, DOCS, &rules).await;
        let set = write(&app, "docs(delete: {id: 1})").await;
        if is_written {
            assert_eq!(undo(&app, &set).await, [1, 0]);
        }
        assert_eq!(app.db.rows("SELECT title, fee FROM contracts").await, ["lease|900"]);
    }
}

async fn a_row_comes_back_past_a_rule_that_routes_inserts(engine: Engine) {
    let routing = "INSERT INTO docs VALUES (2, 'a', 'memo', 1), (3, 'a', 'lease', 1);
        CREATE RULE leases AS ON INSERT TO docs WHERE NEW.title = 'lease' DO INSTEAD INSERT INTO contracts VALUES (NEW.*)";
    let app = App::start(engine, &[DOCS, routing].concat(), &format!("docs {{ {DEFERRABLE} }}")).await;
    let set = write(&app, "docs_batch(actions: [{delete: {id: 1}}, {delete: {id: 2}}, {delete: {id: 3}}])").await;
    assert_eq!(undo(&app, &set).await, [2, 1]);
    assert_eq!(app.db.rows(STORED).await, ["docs|2|memo", "contracts|1|lease"]);
}

async fn an_insert_that_is_passed_on_to_a_child_is_undone_there(engine: Engine) {
    let routing = "CREATE FUNCTION route() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO contracts VALUES (NEW.*, 5); RETURN NULL; END';
        CREATE TRIGGER route BEFORE INSERT ON docs FOR EACH ROW WHEN (NEW.title = 'lease') EXECUTE FUNCTION route()";
    let rules = format!("docs {{ {DEFERRABLE}; emit-events: insert }}");
    let app = App::start(engine, &[DOCS, routing].concat(), &rules).await;
    let inserts = r#"docs_batch(actions: [{insert: {id: 2, title: "lease"}}, {insert: {id: 3, title: "memo"}}])"#;
    let set = write(&app, inserts).await;
    assert_eq!(app.changes().await, ["docs.insert 2", "docs.insert 3"]);
    assert_eq!(app.db.rows(STORED).await.len(), 3);
    assert_eq!(undo(&app, &set).await, [2, 0]);
    assert_eq!(app.db.rows(STORED).await, ["contracts|1|lease"]);
}

async fn a_key_that_parent_and_child_share_is_written_in_one_of_them(engine: Engine) {
    let schema = [DOCS, "INSERT INTO docs VALUES (1, 'b', 'memo', 1)"].concat();
    let app =
        App::start(engine, &schema, &format!("docs, contracts {{ tenant-filter: org }} docs {{ {DEFERRABLE} }}")).await;
    for (tenant, left) in [("a", "docs|1|memo"), ("b", "contracts|1|lease")] {
        let set =
            app.as_tenant(tenant, "mutation { docs(delete: {id: 1}) changeSetId }").await.data()["changeSetId"].take();
        assert_eq!(app.db.rows(STORED).await, [left]);
        let undone = app.as_tenant(tenant, &format!("mutation {{ undo(changeSetId: {set}) {{ undoneRows }} }}")).await;
        assert_eq!(undone.data()["undo"]["undoneRows"], 1);
        assert_eq!(app.db.rows(STORED).await, ["docs|1|memo", "contracts|1|lease"]);
    }
}

async fn a_table_whose_rows_could_not_be_inserted_again_is_refused(engine: Engine) {
    let schema = "CREATE TABLE logs (id integer PRIMARY KEY, version integer);
        CREATE RULE no_inserts AS ON INSERT TO logs DO INSTEAD NOTHING";
    let project = Project::new(engine, schema, &format!("logs {{ {DEFERRABLE} }}")).await;
    assert_contains(&project.fail(&["check"]), &["an undo could have to insert rows into `public.logs`"]);

    let role = "DROP RULE no_inserts ON logs; ALTER TABLE logs ENABLE ROW LEVEL SECURITY; CREATE ROLE @ LOGIN PASSWORD 'secret';
        GRANT ALL ON SCHEMA public TO @; GRANT ALL ON logs TO @; CREATE POLICY deletes ON logs FOR DELETE USING (true)";
    project.db.run(&role.replace('@', project.db.name())).await;
    let (_, address) = project.db.url.split_once('@').unwrap();
    let url = format!("database.url = 'postgres://{}:secret@{address}'", project.db.name());
    let project = project.with(&url);
    assert_contains(&project.fail(&["check"]), &["row security policy for INSERT"]);
    project.db.run("CREATE POLICY inserts ON logs FOR INSERT WITH CHECK (true)").await;
    project.succeed(&["migrate"]);
}
