//! Views over guarded tables.

use serde_json::json;

use super::child_tables::is_served;
use crate::support::{App, Engine, Project, assert_contains, eventually};

on_every_database!(
    a_view_over_a_guarded_table_needs_a_rule_that_names_it,
    a_view_needs_a_tenant_unless_all_its_tables_are_shared,
    a_view_that_is_replaced_is_judged_again,
    a_view_is_denied_with_the_table_that_loses_its_guard,
);
on!(a_view_with_unknown_sources_is_left_out, sqlite Sqlite, postgres Postgres, mysql Mysql);

const TABLES: &str = "CREATE TABLE people (id {key}, org text, pay text); CREATE TABLE plans (id {key});
    INSERT INTO people (org, pay) VALUES ('a', 'of a'), ('b', 'of b');";
const VIEWS: [&str; 4] = [
    "CREATE VIEW staff AS SELECT * FROM people",
    "CREATE VIEW payroll AS SELECT pay AS amount FROM staff",
    r#"CREATE VIEW sizes AS SELECT id, (SELECT count(*) FROM /* ' */ "people") AS n FROM plans"#,
    "CREATE VIEW offers AS SELECT * FROM plans",
];

async fn start(engine: Engine, rules: &str) -> App {
    let project = Project::new(engine, TABLES, rules).await;
    for view in VIEWS {
        project.db.run(view).await;
    }
    project.serve().await
}

async fn served(app: &App) -> Vec<&'static str> {
    let mut served = Vec::new();
    for view in ["staff", "payroll", "sizes", "offers"] {
        served.extend(is_served(app, view).await.then_some(view));
    }
    served
}

async fn a_view_over_a_guarded_table_needs_a_rule_that_names_it(engine: Engine) {
    let mut app = start(engine, "").await;
    assert_eq!(served(&app).await.len(), 4);
    let hidden = "{schema}.people.pay { visibility: hidden }";
    for (rules, expected) in [
        (format!("{hidden} * {{ visibility: visible }} sta* {{ default-limit: 5 }}"), &["offers"][..]),
        (format!("{hidden} staff {{ visibility: visible }}"), &["staff", "offers"]),
        ("{schema}.staff.pay { visibility: hidden }".into(), &["staff", "sizes", "offers"]),
    ] {
        app.set_rules(&rules);
        assert!(app.reload().await);
        assert_eq!(served(&app).await, expected, "{rules}");
    }
    let warning =
        app.db.expand_schema("`{schema}.payroll` reads `{schema}.staff` without its guards, so it is left out");
    assert_contains(&app.run(&["check"]).stderr, &[&warning]);
}

async fn a_view_needs_a_tenant_unless_all_its_tables_are_shared(engine: Engine) {
    let tenants = "*|has(org) { tenant-filter: org } plans { tenant-filter: none }";
    let mut app = start(engine, tenants).await;
    assert_eq!(served(&app).await, ["offers"]);
    app.set_rules(&format!("{tenants} staff, payroll {{ visibility: visible }} sizes {{ tenant-filter: none }}"));
    assert!(app.reload().await);
    assert_eq!(served(&app).await, ["staff", "sizes", "offers"]);
    assert_eq!(
        app.as_tenant("a", "{ staff { data { pay } } }").await.data()["staff"]["data"],
        json!([{"pay": "of a"}])
    );
}

async fn a_view_that_is_replaced_is_judged_again(engine: Engine) {
    let app = start(engine, "people { visibility: hidden }").await;
    assert!(is_served(&app, "offers").await);
    let replace = engine.pick("DROP VIEW offers; CREATE", "CREATE OR REPLACE", "CREATE OR REPLACE", "ALTER");
    app.db.run(&format!("{replace} VIEW offers AS SELECT id FROM people")).await;
    eventually("the view to be left out", async || (!is_served(&app, "offers").await).then_some(())).await;
}

async fn a_view_is_denied_with_the_table_that_loses_its_guard(engine: Engine) {
    let project = Project::new(engine, TABLES, "*|has(org) { policy-actions: read(staff) }").await;
    project.db.run("CREATE VIEW payroll AS SELECT pay FROM people").await;
    let app = project.serve().await;
    app.db.run("ALTER TABLE people RENAME COLUMN org TO firm").await;
    let has_noticed = async || app.query("{ people { total } }").await.text.contains("SIGHUP").then_some(());
    eventually("the denial", has_noticed).await;
    assert!(!app.query("{ payroll { data { pay } } }").await.text.contains("of a"));
}

async fn a_view_with_unknown_sources_is_left_out(engine: Engine) {
    let schema = engine.pick(
        "CREATE VIRTUAL TABLE search USING fts5(pay, content = 'people');
         CREATE VIEW first AS SELECT pay FROM search; CREATE VIEW second AS SELECT * FROM search_data",
        "CREATE FUNCTION top() RETURNS text LANGUAGE sql AS 'SELECT max(pay) FROM people';
         CREATE VIEW first AS SELECT top(); CREATE MATERIALIZED VIEW second AS SELECT pay FROM people;
         CREATE VIEW third AS SELECT query_to_xml('TABLE people', true, true, '')::text AS x;
         CREATE VIEW fourth AS SELECT histogram_bounds::text FROM pg_stats",
        "CREATE FUNCTION top() RETURNS text READS SQL DATA RETURN (SELECT max(pay) FROM people);
         CREATE VIEW first AS SELECT top() AS x; CREATE DATABASE {schema}_other;
         CREATE VIEW {schema}_other.copied AS SELECT * FROM people;
         CREATE VIEW second AS SELECT pay FROM plans, {schema}_other.copied",
        "",
    );
    let mut app = App::start(engine, &[TABLES, schema].concat(), "").await;
    let views = &["first", "second", "third", "fourth"][..engine.pick(2, 4, 2, 0)];
    for (rules, is_expected) in [("", true), ("{schema}.people.pay { visibility: hidden }", false)] {
        app.set_rules(rules);
        assert!(app.reload().await);
        for view in views {
            assert_eq!(is_served(&app, view).await, is_expected, "{view}");
        }
    }
    assert!(!is_served(&app, "search").await);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn mysql_leaves_out_a_view_over_what_the_user_cannot_see() {
    let views = "CREATE VIEW inner_view AS SELECT pay FROM people; CREATE VIEW outer_view AS SELECT * FROM inner_view;
        CREATE VIEW unshown AS SELECT * FROM plans; CREATE VIEW digits AS SELECT trim(BOTH '0' FROM p.id) AS n FROM plans p";
    let project =
        Project::new(Engine::Mysql, &[TABLES, views].concat(), "people { visibility: hidden }").await.migrated();
    let user = format!("user_{:x}", fastrand::u64(..));
    let mut grants = format!("CREATE USER {user} IDENTIFIED BY 'p'; GRANT SELECT ON unshown TO {user}");
    for table in
        project.db.rows("SHOW TABLES").await.iter().filter(|it| !["inner_view", "unshown"].contains(&it.as_str()))
    {
        grants += &format!("; GRANT SELECT, INSERT, UPDATE, DELETE, SHOW VIEW ON {table} TO {user}");
    }
    project.db.run(&grants).await;
    let url = format!("mysql://{user}:p@{}", project.db.url.split_once('@').unwrap().1);
    let app = App::launch(project.with(&format!("database.url = '{url}'"))).await;
    for (view, is_expected) in [("outer_view", false), ("unshown", false), ("digits", true)] {
        assert_eq!(is_served(&app, view).await, is_expected, "{view}");
    }
}
