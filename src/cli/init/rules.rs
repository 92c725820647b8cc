//! The text of the starter rules. Each table's rule is commented out, so that nothing is served or sent unasked.

use super::Capture;
use crate::model::catalog::{Catalog, Table};
use crate::model::system_tables::{OUTBOX, looks_like, looks_like_system_table};
use crate::problem::without_controls;

/// Common names of a tenant column, without underscores, and the likeliest first.
const TENANT_COLUMNS: [&str; 8] =
    ["tenantid", "organizationid", "organisationid", "orgid", "workspaceid", "companyid", "accountid", "teamid"];

pub fn starter(catalog: &Catalog, capture: Capture) -> String {
    let is_listed = |table: &&Table| !looks_like_system_table(catalog, table) && !table.is_inaccessible;
    let tables = Vec::from_iter(catalog.tables.iter().filter(is_listed));
    let rules = match capture {
        Capture::Api => api_rules(catalog, &tables) + &tenant_rules(catalog, &tables),
        Capture::Log => log_rules(&tables) + &tenant_rules(catalog, &tables),
        Capture::Relay => relay_rules(&tables),
    };
    format!("/* What each table does. Of two rules that set a key, the later wins. */\n\n{rules}")
}

fn api_rules(catalog: &Catalog, tables: &[&Table]) -> String {
    let existing = catalog.tables.iter().find(|table| looks_like(catalog, table, &OUTBOX) && !table.is_inaccessible);
    let (outbox, origin) = match existing {
        Some(table) => (selector(table), "This table has the columns of one already."),
        None => (format!("{}.{}", quote_name(&catalog.default_schema), OUTBOX.name), "`afterword migrate` creates it."),
    };
    let served = String::from_iter(tables.iter().map(|table| {
        let events = if table.key.is_empty() { "" } else { "; emit-events: insert, update, delete" };
        commented(table, &format!("visibility: visible{events}"))
    }));
    format!(
        "/* Events wait in the outbox until they are delivered. {origin} */\n\
         :root {{ outbox-table: {outbox} }}\n\n\
         /* Nothing is served until you name it. */\n\
         *.* {{ visibility: hidden }}\n\n\
         /* Remove the comment marks around each table to serve. Any caller with a valid token can\n   \
         read and write a visible table, within their tenant if it has a tenant filter. */\n\n{served}"
    )
}

fn log_rules(tables: &[&Table]) -> String {
    let keyed = tables.iter().filter(|table| !table.key.is_empty() || !table.identity_index.is_empty());
    let declarations = "visibility: visible; capture: log; emit-events: insert, update, delete";
    let captured = String::from_iter(keyed.map(|table| commented(table, declarations)));
    format!(
        "*.* {{ visibility: hidden }}\n\n\
         /* Remove the comment marks around each table to capture. Its existing rows are sent first,\n   \
         and then every change. Add `deferrable: enabled` to be able to undo its writes.\n   \
         Tables without a primary key are not listed, because they need an `event-key`. */\n\n{captured}"
    )
}

fn relay_rules(tables: &[&Table]) -> String {
    let may_be_outbox = |table: &&&Table| {
        let has_payload = table.column_names().any(|name| name.eq_ignore_ascii_case("payload"));
        !table.is_view && (has_payload || table.name.to_lowercase().contains("outbox"))
    };
    let mut relayed = String::from_iter(tables.iter().filter(may_be_outbox).map(|table| {
        let tenant = column_like(table, TENANT_COLUMNS[0])
            .map(|column| format!("; relay-tenant: {}", quote_name(&table.columns[column].name)));
        commented(table, &format!("relay: poll{}", tenant.unwrap_or_default()))
    }));
    if relayed.is_empty() {
        relayed = "/* No table looks like an outbox, so put the name of yours here. */\n/* outbox { relay: poll } */\n"
            .into();
    }
    format!(
        "/* Remove the comment marks around your outbox table. If its columns are not id, aggregate_id,\n   \
         type and payload, name them with relay-id, relay-key, relay-type and relay-payload. */\n\n{relayed}"
    )
}

/// Suggests a filter for each table with the likeliest tenant column, and for the table of tenants that it references.
fn tenant_rules(catalog: &Catalog, tables: &[&Table]) -> String {
    let tables_with = |name| {
        let stored = tables.iter().filter(|table| !table.is_view);
        Vec::from_iter(stored.filter_map(|&table| Some((table, column_like(table, name)?))))
    };
    // Only `tenant_id` has no other meaning. Any other name must recur, and its rules are left to the user to enable.
    let is_certain = !tables_with(TENANT_COLUMNS[0]).is_empty();
    let Some(mut filters) = TENANT_COLUMNS.into_iter().map(tables_with).find(|found| is_certain || found.len() > 1)
    else {
        return String::new();
    };
    let parents = Vec::from_iter(filters.iter().flat_map(|&(table, column)| {
        let keys = table.foreign_keys.iter().filter(move |key| key.columns == [column]);
        keys.map(|key| (&catalog.tables[key.parent], key.referenced[0]))
    }));
    for (parent, column) in parents {
        if !parent.is_inaccessible && !filters.iter().any(|(table, _)| std::ptr::eq(*table, parent)) {
            filters.insert(0, (parent, column));
        }
    }
    let rules = String::from_iter(filters.into_iter().map(|(table, column)| {
        let filter = format!("tenant-filter: {}", quote_name(&table.columns[column].name));
        if is_certain { format!("{} {{ {filter} }}\n", selector(table)) } else { commented(table, &filter) }
    }));
    let lead = if is_certain {
        "These columns name the tenant of each row."
    } else {
        "If these columns name the tenant of each row, remove the comment marks around all of them."
    };
    format!(
        "\n/* {lead}\n   \
         A table with one NOT NULL foreign key to a table with tenants gets its parent's tenant.\n   \
         Any other table needs a filter, or `tenant-filter: none` if all tenants share it. */\n\n{rules}"
    )
}

/// Finds a column by its name, whatever its letter case and underscores.
fn column_like(table: &Table, name: &str) -> Option<usize> {
    table.columns.iter().position(|column| column.name.replace('_', "").eq_ignore_ascii_case(name))
}

fn commented(table: &Table, declarations: &str) -> String {
    let rule = format!("{} {{ {declarations} }}", selector(table));
    format!("/* {} */\n", rule.replace("*/", "* /"))
}

fn selector(table: &Table) -> String {
    format!("{}.{}", quote_name(&table.schema), quote_name(&table.name))
}

fn quote_name(name: &str) -> String {
    let is_plain = name.chars().all(|character| character.is_alphanumeric() || character == '_');
    if is_plain { name.to_owned() } else { format!("\"{}\"", without_controls(name).replace('"', "\"\"")) }
}
