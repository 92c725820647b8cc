//! Search sinks that are refused at load, because their documents could be wrong.

use super::{FROM_THE_LOG, SHOP};
use crate::log::logged;
use crate::support::{EMIT_ALL, Engine, Project, assert_contains};

#[tokio::test]
async fn documents_that_could_go_stale_or_leak_are_refused() {
    let schema = format!(
        "{SHOP}; ALTER TABLE orders ADD tenant_id text; CREATE TABLE notes (id {{key}}, _id text); \
        CREATE TABLE prices (id {{key}}, price integer, \"price.net\" integer)"
    );
    let mut project = Project::new(Engine::Sqlite, &schema, "").await;
    let tenants = "* { tenant-filter: none } orders { tenant-filter: tenant_id }";
    let held = "items { deferrable: enabled; undo-window: 1h; hold-events: enabled }";
    let cases = [
        ("", "tables = ['orders'], include.orders = ['item']", "has no link `item`"),
        ("", "tables = ['orders'], include.items = ['orders']", "no index of `items`"),
        ("items { emit-events: insert }", "tables = ['orders'], include.orders = ['items']", "would miss changes of"),
        ("orders { emit-events: insert }", "tables = ['orders']", "would miss changes of"),
        (":root { subscription-tables: orders }", "include.orders = ['items']", "keep it from all sinks"),
        (held, "tables = ['orders'], include.orders = ['items']", "can be held"),
        (tenants, "tables = ['customers'], include.customers = ['orders']", "one tenant's rows in another's"),
        (tenants, "tables = ['customers'], tenant = 'acme'", "has no tenant column"),
        ("", "tables = ['orders'], include.orders = ['customers'], redact = ['customer_id']", "reveal a redacted"),
        (
            "*.orders.customer_id { visibility: hidden }",
            "tables = ['orders'], include.orders = ['customers']",
            "no link",
        ),
        ("", "tables = ['orders'], filter = \"op == 'insert'\"", "cannot choose among the rows"),
        ("", "tables = ['orders', 'items'], index = 'shop'", "more than one table"),
        ("", "tables = ['orders'], index = '{tenant}'", "not an index's name"),
        ("", "tables = ['orders'], index = '_all'", "begin with a letter or a digit"),
        ("", "tables = ['notes']", "have a field `_id`"),
        ("", "tables = ['prices']", "have a field `price.net`"),
        ("", "tables = ['orders'], format = 'debezium'", "has documents, and no events"),
    ];
    for (rules, keys, words) in cases {
        project.set_rules(&format!("{EMIT_ALL} {rules}"));
        project.configure("sinks.search = {}");
        project.configure(&format!("sinks.search = {{ type = 'opensearch', url = 'http://127.0.0.1:1', {keys} }}"));
        assert_contains(&project.fail(&["migrate", "--print"]), &[words]);
    }
}

#[test_with::no_env(AFTERWORD_TEST_POSTGRES_BEFORE_15)]
#[tokio::test]
async fn a_table_that_the_log_or_its_key_shows_only_in_part_is_refused() {
    let schema = format!("{SHOP}; CREATE TABLE lists (id text[] PRIMARY KEY)");
    let mut project = logged(Engine::Postgres, &schema, FROM_THE_LOG).await;
    project.db.run("CREATE PUBLICATION afterword FOR TABLE customers (id, name), items WHERE (id > 1), orders").await;
    for (keys, words) in [
        ("tables = ['customers']", "only some rows or columns of `public.customers`"),
        ("tables = ['orders'], include.orders = ['items']", "only some rows or columns of `public.items`"),
        ("tables = ['lists']", "has JSON or an array"),
    ] {
        project.configure("sinks.search = {}");
        project.configure(&format!("sinks.search = {{ type = 'meilisearch', url = 'http://127.0.0.1:1', {keys} }}"));
        assert_contains(&project.fail(&["migrate", "--print"]), &[words]);
    }
}
