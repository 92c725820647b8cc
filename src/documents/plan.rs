//! What a search sink's documents consist of, checked against the model at load. No I/O.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{checks, ids};
use crate::api::graphql::{LinkTarget, Links};
use crate::config::SinkConfig;
use crate::event::stable_hash;
use crate::model::subscription::Subscription;
use crate::model::{Field, ForeignKey, Model, Table, TableId};
use crate::problem::{Problems, Span, Spanned, suggest};
use crate::sink::search::{ID_FIELD, SearchSink};
use crate::value::Kind;

/// Begins the name of an include index, so that a pattern such as `orders*` does not match it.
const INCLUDE_INDEX_PREFIX: &str = "afterword-includes-";
/// Both engines refuse documents that are nested much deeper.
const MAX_DEPTH: usize = 32;

/// One index, which has a document for each row of one table.
pub struct IndexPlan {
    pub name: String,
    /// The name of its include index, if it has `include`.
    pub include_index: Option<String>,
    pub root: Node,
}

/// One table's place in a document.
#[derive(Clone)]
pub struct Node {
    pub table: TableId,
    pub fields: Vec<Field>,
    pub links: Vec<Link>,
}

#[derive(Clone)]
pub struct Link {
    pub name: String,
    pub foreign_key: ForeignKey,
    /// The link leads to the key's child rows, which are embedded as an array.
    pub is_to_children: bool,
    pub node: Node,
}

impl Link {
    /// Returns the columns that the link joins: those of the row that has it, and those of the embedded rows.
    pub fn columns(&self) -> (&[usize], &[usize]) {
        let ForeignKey { columns, referenced, .. } = &self.foreign_key;
        if self.is_to_children { (referenced, columns) } else { (columns, referenced) }
    }
}

impl Node {
    fn new(table: &Table, subscription: &Subscription) -> Self {
        let is_shown = |field: &&Field| {
            let is_redacted =
                [&table.columns[field.column].name, &field.name].map(|it| subscription.redacts(table, it));
            field.is_key || is_redacted == [false; 2] && !table.unsent_columns.contains(&field.column)
        };
        let is_id = |field: &&Field| field.name == ID_FIELD && ids::key_columns(table) == [field.column];
        let fields = readable_fields(table).filter(is_shown).filter(|field| !is_id(field)).cloned().collect();
        Self { table: table.id, fields, links: Vec::new() }
    }

    /// Returns this node and all below it.
    pub fn descendants(&self) -> Vec<&Self> {
        [self].into_iter().chain(self.links.iter().flat_map(|link| link.node.descendants())).collect()
    }

    pub fn included_tables(&self) -> BTreeSet<TableId> {
        self.descendants()[1..].iter().map(|node| node.table).collect()
    }

    /// Returns each chain of links that leads from this node to the table.
    pub fn paths_to(&self, table: TableId) -> Vec<Vec<&Link>> {
        let mut paths = Vec::new();
        for link in &self.links {
            paths.extend((link.node.table == table).then(|| vec![link]));
            paths.extend(link.node.paths_to(table).into_iter().map(|rest| [vec![link], rest].concat()));
        }
        paths
    }

    /// Returns the dotted path and the kind of each field at any depth.
    pub fn field_kinds(&self, model: &Model) -> Vec<(String, Kind)> {
        let columns = &model.tables[self.table].columns;
        let mut all = Vec::from_iter(self.fields.iter().map(|it| (it.name.clone(), columns[it.column].kind.clone())));
        for link in &self.links {
            let inner = link.node.field_kinds(model).into_iter();
            all.extend(inner.map(|(path, kind)| (format!("{}.{path}", link.name), kind)));
        }
        all
    }

    /// Returns a hash that changes when the same rows would give other documents.
    pub fn digest(&self, model: &Model) -> i64 {
        let table = &model.tables[self.table];
        let column = |&at: &usize| {
            let column = &table.columns[at];
            format!("{} {:?} {} {:?}", column.name, column.number, column.sql_type, column.size)
        };
        let guarding = table.tenant.iter().chain(&table.guards.soft_delete);
        let mut parts = vec![format!("{} {:?} {:?}", table.aggregate, table.object_id, table.tenant.is_some())];
        parts.extend(ids::key_columns(table).iter().chain(guarding).map(column));
        parts.extend(self.fields.iter().flat_map(|field| [field.name.clone(), column(&field.column)]));
        for link in &self.links {
            parts.extend([link.name.clone(), link.node.digest(model).to_string()]);
            parts.extend(link.columns().0.iter().map(column));
            let inner = model.tables[link.node.table].columns_at(link.columns().1);
            parts.extend(inner.iter().map(|it| format!("{} {:?} {}", it.name, it.number, link.is_to_children)));
        }
        stable_hash(parts.iter().map(String::as_str))
    }
}

/// Returns the fields of the table's events, but for the encrypted ones, since ciphertext cannot be searched.
pub fn readable_fields(table: &Table) -> impl Iterator<Item = &Field> {
    let fields = table.events.iter().flat_map(|rule| &rule.fields);
    fields.filter(|field| !table.guards.encrypted.contains_key(&field.column))
}

/// Spells other characters by their code points, so that tables in another script get indexes of their own.
fn in_ascii(name: &str) -> String {
    let spell = |character: char| {
        if character.is_ascii() { character.to_string() } else { format!("u{:04x}", u32::from(character)) }
    };
    name.chars().map(spell).collect()
}

pub struct Planner<'a> {
    pub model: &'a Model,
    pub config: &'a SinkConfig,
    pub sink: &'a Arc<SearchSink>,
    /// The sink's subscription, which selects the indexed tables and their rows.
    pub subscription: &'a Subscription,
    /// The subscription of the rules' `:root`, which also limits what may be included.
    pub root_subscription: &'a Subscription,
    /// The publication that the log capture reads.
    pub publication: &'a str,
    pub problems: &'a mut Problems,
}

impl<'a> Planner<'a> {
    pub(super) fn indexes(&mut self) -> Vec<IndexPlan> {
        let model = self.model;
        let mut roots = Vec::from_iter(self.indexed_tables().map(|table| Node::new(table, self.subscription)));
        let links = (!self.sink.includes.is_empty()).then(|| Links::new(model));
        for (include, links) in self.sink.includes.iter().zip(links.iter().cycle()) {
            let Spanned { value: name, span } = &include.table;
            let id = model.find_table(name).map(|table| table.id);
            let Some(root) = roots.iter_mut().find(|root| Some(root.table) == id) else {
                let hint = "`include` names a table of the sink's `tables` that emits events, and then its links";
                self.problems.error(*span, format!("the sink has no index of `{name}`"), hint);
                continue;
            };
            for path in &include.paths {
                self.add_path(root, links, path);
            }
        }
        let mut indexes = Vec::new();
        for root in roots {
            checks::check_documents(self, &root);
            indexes.extend(self.name_index(root));
        }
        indexes
    }

    /// A wildcard selects only the tables that emit events, whereas a table that is named must emit them.
    fn indexed_tables(&self) -> impl Iterator<Item = &'a Table> + use<'a> {
        let Self { model, config, subscription, .. } = *self;
        let names = config.sink_filter.tables.iter().flatten().filter_map(|path| path.last());
        let is_named = move |table: &Table| names.clone().any(|name| !name.is_wildcard() && name.matches(&table.name));
        let listed =
            model.tables.iter().filter(|table| table.history_of.is_none() && subscription.lists(&table.aggregate));
        listed.filter(move |table| table.events.is_some() || is_named(table))
    }

    fn add_path(&mut self, root: &mut Node, links: &Links, Spanned { value: path, span }: &Spanned<String>) {
        if path.split('.').count() > MAX_DEPTH {
            return self.problems.error(*span, format!("this has more than {MAX_DEPTH} links"), "shorten it");
        }
        let mut node = root;
        for name in path.split('.').map(str::trim) {
            if !node.links.iter().any(|link| link.name == name) {
                let Some(link) = self.link(&self.model.tables[node.table], links, name, *span) else { return };
                node.links.push(link);
                // The order in the file must not change the documents.
                node.links.sort_by(|a, b| a.name.cmp(&b.name));
            }
            let Some(link) = node.links.iter_mut().find(|link| link.name == name) else { return };
            node = &mut link.node;
        }
    }

    fn link(&mut self, table: &Table, links: &Links, name: &str, span: Span) -> Option<Link> {
        let Some((_, LinkTarget { foreign_key, is_to_children })) = links.of(table).find(|(it, _)| *it == name) else {
            let known = BTreeSet::from_iter(links.of(table).map(|(name, _)| name));
            let hint = if known.is_empty() {
                "a link is a foreign key whose tables and columns the rules leave visible".to_owned()
            } else {
                suggest(name, known)
            };
            self.problems.error(span, format!("`{}` has no link `{name}`", table.aggregate), hint);
            return None;
        };
        let foreign_key = self.model.foreign_keys[foreign_key].clone();
        let other = &self.model.tables[if is_to_children { foreign_key.child } else { foreign_key.parent }];
        Some(Link { name: name.to_owned(), foreign_key, is_to_children, node: Node::new(other, self.subscription) })
    }

    fn name_index(&mut self, root: Node) -> Option<IndexPlan> {
        let table = &self.model.tables[root.table];
        let engine = &self.sink.engine;
        let wanted = self.sink.index.render_table(&in_ascii(&table.schema), &in_ascii(&table.name));
        let named = engine.index_name(&wanted).and_then(|name| {
            let include_index =
                (!root.links.is_empty()).then(|| engine.index_name(&format!("{INCLUDE_INDEX_PREFIX}{name}")));
            Ok(IndexPlan { include_index: include_index.transpose()?, name, root })
        });
        let report = |rule| {
            let message = format!("`{wanted}` cannot be the name of the index of `{}`", table.aggregate);
            self.problems.error(self.config.span, message, format!("change `index`: {rule}"));
        };
        named.map_err(report).ok()
    }
}
