//! The manual's examples of configuration and rules, and its links.

use std::path::{Path, PathBuf};

use regex::Regex;

use crate::support::{Engine, Project};

/// Every table and column that an example names.
const SCHEMA: &str = "
    CREATE SCHEMA legacy; CREATE SCHEMA audit;
    CREATE TABLE customers (id {key}, email text, password_hash text, tenant_id text);
    CREATE TABLE legacy.customers (id {key});
    CREATE TABLE orders (id {key}, status text, total numeric, note text, version integer, tenant_id text,
        created_at timestamptz, created_by text, deleted_at timestamptz, deleted_by text);
    CREATE TABLE order_lines (id {key}, order_id integer REFERENCES orders);
    CREATE VIEW open_orders AS SELECT * FROM orders;
    CREATE TABLE refunds (id {key}, version integer, tenant_id text);
    CREATE TABLE invoices (id {key}, invoice_no text, status text, total numeric, margin numeric, approved boolean,
        owner_id text, tenant_id text);
    CREATE TABLE accounts (id {key}, version integer);
    CREATE TABLE cards (id {key}, number text);
    CREATE TABLE outbox (id uuid PRIMARY KEY, aggregate_id text, type text, payload jsonb)";

/// Configuration that an example may assume.
const SETTINGS: &str = "
    encryption.keys.main = '${KEY}'
    sinks.billing = { type = 'webhook', url = 'http://127.0.0.1:1' }";

fn pages() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let paths = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.chain(["README.md", "examples/README.md"].map(|name| root.join(name)));
    let read = |path: PathBuf| (path.clone(), std::fs::read_to_string(path).unwrap());
    paths.filter(|path| path.extension().is_some_and(|it| it == "md")).map(read).collect()
}

fn examples(language: &str) -> Vec<String> {
    let block = Regex::new(&format!("(?s)```{language}\n(.*?)```")).unwrap();
    // The rules for outbox libraries need those libraries' tables, on which `conformance::relays` runs them.
    let pages = Vec::from_iter(pages().into_iter().filter(|(path, _)| !path.ends_with("outbox-libraries.md")));
    pages.iter().flat_map(|(_, page)| block.captures_iter(page).map(|found| found[1].to_owned())).collect()
}

fn assert_loads(project: &Project, arguments: &[&str], example: &str) {
    let (mut command, files) = (project.command(arguments), project.read("afterword.toml") + example);
    for (variable, number) in Regex::new(r"\$\{(\w+)\}").unwrap().captures_iter(&files).zip(0..) {
        command.env(&variable[1], format!("{number:042}A="));
    }
    let output = command.output().unwrap();
    assert!(output.status.success(), "{example}{}", String::from_utf8_lossy(&output.stderr));
}

#[tokio::test]
async fn every_example_of_rules_loads() {
    let project = Project::new(Engine::Postgres, SCHEMA, "").await.with_own_slot().with(SETTINGS);
    let examples = examples("css");
    assert!(examples.len() >= 15);
    for example in examples {
        project.set_rules(&example);
        assert_loads(&project, &["migrate", "--print"], &example);
    }
}

#[tokio::test]
async fn every_example_of_configuration_loads() {
    let mut project = Project::new(Engine::Postgres, SCHEMA, "").await.with(SETTINGS);
    project.set_rules("orders, order_lines { emit-events: insert, update, delete }");
    let (examples, base) = (examples("toml"), project.settings.clone());
    assert!(examples.len() >= 10);
    for example in examples {
        project.settings = base.clone();
        project.configure(&example);
        // `token` is the only command that reads the files and connects to nothing.
        assert_loads(&project, &["token", "--sub", "reader"], &example);
        project.configure(&format!("database.url = '{}'", project.db.url));
        assert_loads(&project, &["migrate", "--print"], &example);
    }
}

#[test]
fn every_link_leads_to_a_file_and_its_heading() {
    let link = Regex::new(r"\]\(([^)#:]*)#?([^):]*)\)").unwrap();
    let anchor = |heading: &str| {
        heading.trim().to_lowercase().replace(' ', "-").replace(|it: char| !it.is_alphanumeric() && it != '-', "")
    };
    for (path, page) in pages() {
        for (whole, [file, part]) in link.captures_iter(&page).map(|found| found.extract()) {
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let text = std::fs::read_to_string(&target).unwrap_or_default();
            let mut headings = text.lines().filter(|line| line.starts_with('#')).map(|it| it.trim_start_matches('#'));
            let is_found = target.exists() && (part.is_empty() || headings.any(|heading| anchor(heading) == part));
            assert!(is_found, "{whole} in {}", path.display());
        }
    }
}
