//! Refuses, at load, the documents that could go stale or could show what they must not.

use super::ids;
use super::plan::{Link, Node, Planner};
use crate::event::Op;
use crate::model::Table;
use crate::sink::search::ID_FIELD;
use crate::value::Kind;

/// A message and a hint.
type Mistake = (String, &'static str);

pub fn check_documents(planner: &mut Planner, root: &Node) {
    let table = &planner.model.tables[root.table];
    let mut mistakes = Vec::from_iter(check_selection(planner, table).err());
    let fields = root.field_kinds(planner.model);
    let paths = Vec::from_iter(fields.iter().map(|(path, _)| &**path));
    for path in paths.iter().filter(|path| **path == ID_FIELD || !planner.sink.engine.takes_field(path, &paths)) {
        let message =
            format!("the documents of `{}` have a field `{path}`, which the engine cannot take", table.aggregate);
        mistakes.push((message, "rename it in `event-fields`, or `redact` it"));
    }
    check_links(planner, root, false, &mut mistakes);
    for node in root.descendants() {
        let table = &planner.model.tables[node.table];
        mistakes.extend(check_table(planner, table, !root.links.is_empty()).err());
    }
    mistakes.sort_unstable();
    mistakes.dedup();
    for (message, hint) in mistakes {
        planner.problems.error(planner.config.span, message, hint);
    }
}

fn refuse_if(is_wrong: bool, message: String, hint: &'static str) -> Result<(), Mistake> {
    if is_wrong { Err((message, hint)) } else { Ok(()) }
}

/// The sink's `tenant` and `filter` choose among the rows of an indexed table.
fn check_selection(planner: &Planner, table: &Table) -> Result<(), Mistake> {
    let name = &table.aggregate;
    refuse_if(
        planner.subscription.needs_tenant_of(table) && table.tenant.is_none(),
        format!("the sink selects rows by tenant, and `{name}` has no tenant column"),
        "give it one, or leave it out of the sink's `tables`",
    )?;
    let Some(filter) = &planner.config.sink_filter.filter else { return Ok(()) };
    refuse_if(
        !filter.reads_tenant && !filter.may_pass("read", name, None) || filter.needs_previous("read", name),
        format!("the `filter` cannot choose among the rows of `{name}`"),
        "a search sink's filter sees each row as a `read`, without `old` or `changed`: test its `data`",
    )
}

fn check_table(planner: &Planner, table: &Table, has_includes: bool) -> Result<(), Mistake> {
    let name = &table.aggregate;
    refuse_if(
        !table.events.as_ref().is_some_and(|rule| Op::ALL.iter().all(|op| rule.ops.contains(op))),
        format!("the index would miss changes of `{name}`"),
        "give it the rule `emit-events: insert, update, delete`",
    )?;
    refuse_if(
        !planner.root_subscription.lists(name),
        format!("`{name}` is included, and the rules keep it from all sinks"),
        "add it to `subscription-tables`",
    )?;
    refuse_if(
        !table.descendants.is_empty() || !table.ancestors.is_empty() && table.logged().is_none(),
        format!("the rows of `{name}` can change through another table, by inheritance"),
        "index the tables that nothing inherits from, with `capture: log`",
    )?;
    refuse_if(
        table.has_row_security,
        format!("row security may hide rows of `{name}` from Afterword"),
        "give its role BYPASSRLS, or exempt it from the policy",
    )?;
    refuse_if(
        table.logged().is_some() && table.partial_publications.iter().any(|it| it == planner.publication),
        format!("the publication has only some rows or columns of `{name}`, and a search sink reads the table itself"),
        "publish all of it, and use the sink's `filter` and `redact`",
    )?;
    refuse_if(
        table.columns_at(ids::key_columns(table)).iter().any(|it| matches!(it.kind, Kind::Json | Kind::Array(_))),
        format!("the key of `{name}` has JSON or an array, by which its rows cannot be found again"),
        "leave the table out of this sink",
    )?;
    refuse_if(
        has_includes && planner.model.may_hold(table),
        format!("changes of `{name}` can be held, and a document with `include` could show them"),
        "leave it out of `include`, or drop `hold-events`",
    )
}

/// `knows_tenant` says whether a row around this node has a tenant column, with which embedded rows can be compared.
fn check_links(planner: &Planner, node: &Node, knows_tenant: bool, mistakes: &mut Vec<Mistake>) {
    let knows_tenant = knows_tenant || planner.model.tables[node.table].tenant.is_some();
    for link in &node.links {
        mistakes.extend(check_link(planner, node, link, knows_tenant).err());
        check_links(planner, &link.node, knows_tenant, mistakes);
    }
}

fn check_link(planner: &Planner, node: &Node, link: &Link, knows_tenant: bool) -> Result<(), Mistake> {
    let [table, other] = [node.table, link.node.table].map(|id| &planner.model.tables[id]);
    let name = &link.name;
    refuse_if(
        node.fields.iter().any(|field| field.name == *name),
        format!("`{}` has both a field and a link `{name}`", table.aggregate),
        "rename the field in `event-fields`",
    )?;
    let (own, others) = link.columns();
    let is_redacted = |table: &Table, column: usize| {
        !table.key.contains(&column) && planner.subscription.redacts(table, &table.columns[column].name)
    };
    refuse_if(
        own.iter().zip(others).any(|(&own, &theirs)| {
            let is_tenant = table.tenant == Some(own) && other.tenant == Some(theirs);
            !is_tenant && is_redacted(table, own) != is_redacted(other, theirs)
        }),
        format!("the link `{name}` of `{}` would reveal a redacted column", table.aggregate),
        "leave it out of `include`, or do not redact the columns of its foreign key",
    )?;
    // Two rows have the same tenant if one takes it from the other.
    let child = if link.is_to_children { other } else { table };
    let shares_tenant =
        child.tenant_via.as_ref().is_some_and(|key| key.is_unambiguous && key.fk.is_same_key(&link.foreign_key));
    refuse_if(
        other.has_tenants() && !shares_tenant && !(knows_tenant && other.tenant.is_some()),
        format!("the link `{name}` of `{}` could put one tenant's rows in another's document", table.aggregate),
        "the indexed table and the included one each need a tenant column, unless one takes its tenant from the other",
    )
}
