//! No schema change or restart widens access, and a routine schema change denies no table.

use super::renames::{OTHERS, assert_denied, migrate, serve, total};
use crate::support::{App, EMIT_ALL, Engine, Project, assert_contains};

on_every_database!(
    a_table_that_takes_over_a_name_needs_the_guards_of_that_name,
    a_table_that_is_renamed_over_another_keeps_needing_its_guards,
    a_denial_outlasts_new_rules_until_they_give_the_guard_back,
    a_guard_on_another_column_does_not_excuse_a_renamed_one,
    a_copy_under_an_unrelated_name_is_denied,
    a_named_view_that_shows_more_of_guarded_tables_is_denied,
    unrelated_new_tables_are_served,
    a_renamed_key_to_the_tenant_denies_nothing,
);
on!(a_secret_column_whose_name_may_be_used_again_is_denied, mysql Mysql);
on!(a_table_whose_tenant_comes_through_another_key_is_denied, postgres Postgres);
on!(a_table_that_leaves_its_parent_is_denied, postgres Postgres);

const SCOPED: &str = "*|has(owner_id) { policy-actions: read; policy-row-scope: owner_id = {user_id} }";
const TENANTS: &str = "others { tenant-filter: none } *|has(org) { tenant-filter: org }";

/// A table with one row, and a text column for each name.
fn table(name: &str, columns: &[&str]) -> String {
    let (texts, values) = (columns.join(" text, "), ", 'bob'".repeat(columns.len()));
    format!("CREATE TABLE {name} (id integer PRIMARY KEY, {texts} text); INSERT INTO {name} VALUES (1{values})")
}

async fn assert_unreadable(app: &App, table: &str) {
    app.as_user("ann", &[], &format!("{{ {table} {{ total }} }}")).await.error("ACCESS_DENIED");
}

async fn a_table_that_takes_over_a_name_needs_the_guards_of_that_name(engine: Engine) {
    // Each case: a table, and its column's name before and after the swap.
    let swaps = [("docs", "owner_id", "user_id"), ("cards", "pin", "code"), ("people", "email", "mail")];
    let all = [&swaps[..], &[("plain", "pin", "pin")]].concat();
    let each = |script: &dyn Fn(&str, &str, &str) -> String| {
        Vec::from_iter(all.iter().map(|(name, old, new)| script(name, old, new))).join(";")
    };
    let schema = each(&|name, old, _| table(name, &[old, &format!("{name}_text")])) + ";" + &table("leads", &["email"]);
    let rules = format!("{EMIT_ALL} {SCOPED} *.*.pin {{ visibility: hidden }}");
    let project = Project::new(engine, &[OTHERS, &schema].concat(), &rules).await;
    let mut app = project.with("sinks.hook.redact = ['email']").serve().await;
    migrate(&app, &each(&|name, _, new| table(&format!("_{name}_new"), &[new, &format!("{name}_text")]))).await;
    let swap = "ALTER TABLE @ RENAME TO _@_old; ALTER TABLE _@_new RENAME TO @";
    migrate(&app, &each(&|name, _, _| swap.replace('@', name))).await;
    for edit in ["", "/* edited */"] {
        for (name, ..) in swaps {
            assert_denied(&app, name).await;
        }
        assert_eq!(total(&app, "plain").await, 1);
        app.set_rules(&format!("{rules} {edit}"));
        app.restart().await;
    }
    migrate(&app, &each(&|name, _, _| format!("DROP TABLE _{name}_old"))).await;
    assert_denied(&app, "cards").await;

    app.set_rules(&format!("{} *.*.code {{ visibility: hidden }}", rules.replace("owner_id", "user_id")));
    app.restart().await;
    assert_eq!([total(&app, "docs").await, total(&app, "cards").await], [0, 1]);
    assert_denied(&app, "people").await;
}

async fn a_table_that_is_renamed_over_another_keeps_needing_its_guards(engine: Engine) {
    let schema = [table("drafts", &["plan"]), table("posts", &["body"]), table("docs", &["owner_id", "a", "b"])];
    let app = serve(engine, &schema.join(";"), &format!("{SCOPED} draft* {{ visibility: hidden }}")).await;
    migrate(&app, "DROP TABLE posts; ALTER TABLE drafts RENAME TO posts; DROP TABLE docs").await;
    assert_denied(&app, "posts").await;
    migrate(&app, &table("docs", &["user_id", "a", "b"])).await;
    assert_denied(&app, "docs").await;
}

async fn a_denial_outlasts_new_rules_until_they_give_the_guard_back(engine: Engine) {
    let schema = [table("docs", &["owner_id", "user_id"]), table("notes", &["owner_id"]), table("pay", &["amount"])];
    // A more permissive guard of the same kind does not replace the lost one.
    let rules = format!("pay* {{ policy-actions: read }} pay {{ policy-actions: read(staff) }} {SCOPED}");
    let mut app = serve(engine, &schema.join(";"), &rules).await;
    migrate(&app, &format!("ALTER TABLE docs DROP COLUMN owner_id; {}", table("pay_old", &["amount"]))).await;
    app.process.kill();
    app.db.run("ALTER TABLE notes DROP COLUMN owner_id").await;
    for edit in ["/* edited */", "others { default-limit: 5 }"] {
        app.set_rules(&format!("{rules} {edit}"));
        app.restart().await;
        for name in ["docs", "notes", "pay_old"] {
            assert_denied(&app, name).await;
        }
    }

    let rules = format!("{} pay_old {{ policy-actions: read(staff) }}", rules.replace("owner_id", "user_id"));
    app.set_rules(&rules);
    app.restart().await;
    assert_eq!(total(&app, "docs").await, 0);
    assert_eq!(app.as_user("ann", &["staff"], "{ pay_old { total } }").await.data()["pay_old"]["total"], 1);
    assert_denied(&app, "notes").await;
    assert!(app.reload().await);
    app.set_rules(&format!("{rules} /* edited */"));
    app.restart().await;
    assert_eq!(total(&app, "notes").await, 1);
}

async fn a_guard_on_another_column_does_not_excuse_a_renamed_one(engine: Engine) {
    let hidden = |column: &str| format!("*.*.pin, *.*.{column} {{ visibility: hidden }}");
    let mut app = serve(engine, &table("people", &["pin", "name"]), &hidden("pin")).await;
    app.process.kill();
    app.db.run("ALTER TABLE people RENAME COLUMN pin TO code; ALTER TABLE people ADD ssn text").await;
    app.set_rules(&hidden("ssn"));
    app.restart().await;
    assert_denied(&app, "people").await;
    app.set_rules(&hidden("code"));
    app.restart().await;
    assert_eq!(total(&app, "people").await, 1);
}

async fn a_copy_under_an_unrelated_name_is_denied(engine: Engine) {
    let schema = [
        table("api_keys", &["token"]),
        table("pay", &["owner_id", "amount", "bonus"]),
        table("people", &["email", "pin", "phone"]),
    ];
    let rules = "api_keys { visibility: hidden } *.people.pin { visibility: hidden }
        pay { policy-actions: read; policy-row-scope: owner_id = {user_id} }";
    let app = serve(engine, &schema.join(";"), rules).await;
    let script = "CREATE TABLE bak1 AS SELECT * FROM api_keys; CREATE TABLE bak2 AS SELECT id, amount, bonus FROM pay;
        CREATE TABLE pay_2024 AS SELECT id, owner_id, amount FROM pay;
        CREATE TABLE bak3 AS SELECT id, email, pin FROM people";
    migrate(&app, script).await;
    for name in ["bak1", "bak2", "pay_2024"] {
        assert_unreadable(&app, name).await;
    }
    assert_eq!(total(&app, "bak3").await, 1);
    assert_contains(&app.query("{ bak3 { data { pin } } }").await.text, &["errors", "pin"]);
}

async fn a_named_view_that_shows_more_of_guarded_tables_is_denied(engine: Engine) {
    let views = "CREATE VIEW wider AS SELECT id FROM people; CREATE VIEW narrower AS SELECT id, name FROM people";
    let schema = format!("{}; {}; {views}", table("people", &["name", "pin"]), table("countries", &["name"]));
    let rules = "*.people.pin { visibility: hidden } wider, narrower, countries { visibility: visible }";
    let mut app = serve(engine, &schema, rules).await;
    let script = "DROP VIEW wider; CREATE VIEW wider AS SELECT id, pin FROM people;
        DROP VIEW narrower; CREATE VIEW narrower AS SELECT id FROM people;
        DROP TABLE countries; CREATE VIEW countries AS SELECT id, pin AS name FROM people";
    migrate(&app, script).await;
    for _ in 0..2 {
        assert_unreadable(&app, "wider").await;
        assert_unreadable(&app, "countries").await;
        assert_eq!(total(&app, "narrower").await, 1);
        app.set_rules(&format!("{rules} /* edited */"));
        app.restart().await;
    }
    assert!(app.reload().await);
    assert_eq!(total(&app, "wider").await, 1);
}

async fn unrelated_new_tables_are_served(engine: Engine) {
    let schema = [table("coupons", &["code", "created_at", "updated_at"]), table("teams", &["name"])].join(";");
    let app = serve(engine, &schema, "coupon* { emit-events: insert } teams { policy-actions: read(staff) }").await;
    let script = format!(
        "DROP TABLE coupons; {}; {};
         CREATE TABLE teams_roles (id integer PRIMARY KEY, name text, team_id integer, FOREIGN KEY (team_id) REFERENCES teams (id))",
        table("colours", &["hex", "rgb", "created_at", "updated_at"]),
        table("tags", &["name"])
    );
    migrate(&app, &script).await;
    assert_eq!([total(&app, "colours").await, total(&app, "tags").await, total(&app, "teams_roles").await], [1, 1, 0]);
}

async fn a_renamed_key_to_the_tenant_denies_nothing(engine: Engine) {
    let items =
        "CREATE TABLE items (id {key}, order_id integer NOT NULL, FOREIGN KEY (order_id) REFERENCES orders (id));
        INSERT INTO items (order_id) VALUES (1)";
    let app = serve(engine, &format!("{}; {items}", table("orders", &["org"])), TENANTS).await;
    migrate(&app, "ALTER TABLE orders RENAME TO purchases; ALTER TABLE items RENAME COLUMN order_id TO purchase").await;
    assert_eq!(total(&app, "items").await, 0);
}

async fn a_secret_column_whose_name_may_be_used_again_is_denied(engine: Engine) {
    let names = ["before_it", "after_it", "retyped", "routine"];
    let schema = names.map(|name| table(name, &["pw", "name", "note"])).join(";");
    let mut app = serve(engine, &schema, "*.*.pw { visibility: hidden }").await;
    let script = "ALTER TABLE before_it CHANGE pw legacy text, ADD pw text AFTER legacy;
        ALTER TABLE after_it CHANGE pw legacy_pw text, ADD pw text AFTER id;
        ALTER TABLE retyped CHANGE pw legacy longtext, ADD pw varchar(99) AFTER legacy;
        ALTER TABLE routine ADD age integer AFTER id, ADD nick text AFTER pw";
    migrate(&app, script).await;
    for name in &names[..3] {
        assert_denied(&app, name).await;
    }
    assert_eq!(total(&app, "routine").await, 1);
    assert_contains(&app.process.await_log(".before_it` is denied").await, &["does not tell whether `pw`", "SIGHUP"]);
    assert!(app.reload().await);
    assert_eq!(total(&app, "before_it").await, 1);
}

async fn a_table_whose_tenant_comes_through_another_key_is_denied(engine: Engine) {
    let child = "CREATE TABLE @ (id {key}, order_id integer NOT NULL REFERENCES orders, shop integer REFERENCES shops);
        INSERT INTO @ (order_id, shop) VALUES (1, 1)";
    let children = ["at_once", "in_steps", "restored", "offline"].map(|name| child.replace('@', name)).join(";");
    let schema = format!("{}; {}; {children}", table("orders", &["org"]), table("shops", &["org"]));
    let mut app = serve(engine, &schema, TENANTS).await;
    let (loosen, tighten) = ("ALTER order_id DROP NOT NULL", "ALTER shop SET NOT NULL");
    let script = format!(
        "ALTER TABLE at_once {loosen}, {tighten}; ALTER TABLE in_steps {loosen}; ALTER TABLE restored {loosen}"
    );
    migrate(&app, &script).await;
    let script = "ALTER TABLE restored ALTER order_id SET NOT NULL; ALTER TABLE orders RENAME TO purchases";
    migrate(&app, &format!("ALTER TABLE in_steps {tighten}; {script}")).await;
    app.process.kill();
    app.db.run(&format!("ALTER TABLE offline {loosen}, {tighten}")).await;
    app.set_rules(&format!("{TENANTS} /* edited */"));
    app.restart().await;
    for name in ["at_once", "in_steps", "offline"] {
        assert_denied(&app, name).await;
    }
    assert_eq!(total(&app, "restored").await, 0);
}

async fn a_table_that_leaves_its_parent_is_denied(engine: Engine) {
    let schema = "CREATE TABLE pay (id integer PRIMARY KEY, owner_id text) PARTITION BY LIST (id);
        CREATE TABLE p1 PARTITION OF pay FOR VALUES IN (1); CREATE TABLE docs (id integer, owner_id text, body text);
        CREATE TABLE memos () INHERITS (docs); CREATE TABLE letters () INHERITS (docs)";
    let rules = SCOPED.replace("*|has(owner_id)", "pay, docs");
    let mut app = serve(engine, schema, &rules).await;
    migrate(&app, "ALTER TABLE pay DETACH PARTITION p1; ALTER TABLE memos NO INHERIT docs").await;
    app.process.kill();
    app.db.run("ALTER TABLE letters NO INHERIT docs").await;
    app.set_rules(&format!("{rules} /* edited */"));
    app.restart().await;
    for name in ["p1", "memos", "letters"] {
        assert_unreadable(&app, name).await;
    }
    assert_eq!([total(&app, "pay").await, total(&app, "docs").await], [0, 0]);
}
