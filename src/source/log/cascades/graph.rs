//! The graph of foreign keys whose actions can affect a captured table, with the columns to index for each. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use serde_json::json;

use crate::event::{Op, stable_hash};
use crate::model::catalog::KeyAction;
use crate::model::{ForeignKey, Model, Table};
use crate::rules::PayloadMode;
use crate::source::CaptureSettings;
use crate::source::log::protocol::CollationWeights;

#[derive(Default)]
pub struct CascadeGraph {
    /// Each table that an action can change, or whose changes trigger an action, by `schema.table`.
    pub nodes: BTreeMap<String, Arc<Node>>,
}

pub struct Node {
    pub table: String,
    pub columns: Vec<KeptColumn>,
    /// The positions in `columns` of the columns that identify a row.
    pub key: Vec<usize>,
    /// The positions of the event key and tenant columns. Changing one turns an update into a delete and an insert.
    pub moving: Vec<usize>,
    /// `columns` includes every column of the event payload.
    pub is_whole: bool,
    pub parents: Vec<Arc<CascadeKey>>,
    pub children: Vec<Arc<CascadeKey>>,
    /// A hash of the index's definition. Stored in the checkpoint.
    pub signature: i64,
}

pub struct KeptColumn {
    pub name: String,
    /// If false, the column is only payload, and an entry may omit it.
    pub is_required: bool,
    /// Events may show the column. For any other column, only a hash is stored.
    pub is_shown: bool,
    pub is_encrypted: bool,
    /// Set for a key whose collation may treat strings as equal that differ in more than trailing spaces.
    pub collation: Option<Arc<CollationWeights>>,
    /// A `char` column, whose values the server returns without trailing spaces.
    pub is_padded: bool,
}

pub struct CascadeKey {
    pub child: String,
    /// Positions in the child's and in the parent's `Node::columns`.
    pub columns: Vec<usize>,
    pub referenced: Vec<usize>,
    pub on_delete: KeyAction,
    pub on_update: KeyAction,
    /// A hash of the foreign key's tables, columns and actions. It is stored.
    pub signature: i64,
}

fn has_action(link: &ForeignKey) -> bool {
    [link.on_delete, link.on_update] != [KeyAction::Refuse; 2]
}

pub fn follows_rows(table: &Table) -> bool {
    table.logged().is_some() && table.events.as_ref().is_some_and(|rule| rule.ops != [Op::Insert])
}

/// Returns the foreign keys that act on a captured table, or that can trigger or interfere with one that does.
pub fn relevant_links(model: &Model) -> Vec<&ForeignKey> {
    let acting = model.links.iter().filter(|link| has_action(link));
    let (mut found, mut others): (Vec<_>, Vec<_>) = acting.partition(|link| follows_rows(&model.tables[link.child]));
    let mut next = 0;
    while let Some(&known) = found.get(next) {
        found.extend(others.extract_if(.., |link| {
            let sets = |columns: &[usize]| columns.iter().any(|column| link.columns.contains(column));
            let passes_deletes_on = link.on_delete == KeyAction::Cascade && known.on_delete != KeyAction::Refuse;
            link.child == known.parent && (passes_deletes_on || sets(&known.referenced))
                || link.child == known.child && sets(&known.columns)
        }));
        next += 1;
    }
    found
}

/// Returns the non-binary collations by which the relevant foreign keys compare strings.
pub fn key_collations(model: &Model) -> impl Iterator<Item = &str> {
    let columns = relevant_links(model).into_iter().flat_map(|link| model.tables[link.child].columns_at(&link.columns));
    columns.filter_map(|column| column.collation.as_deref()).filter(|name| !name.ends_with("_bin"))
}

fn link_signature(model: &Model, link: &ForeignKey) -> i64 {
    let side = |table: usize, columns: &[usize]| {
        let table = &model.tables[table];
        json!([table.aggregate, Vec::from_iter(columns.iter().map(|&column| &table.columns[column].name))])
    };
    let actions = [link.on_delete, link.on_update].map(|action| action as u8);
    stable_hash([&*json!([side(link.child, &link.columns), side(link.parent, &link.referenced), actions]).to_string()])
}

impl CascadeGraph {
    pub fn of(settings: &CaptureSettings, collations: &HashMap<String, Arc<CollationWeights>>) -> Self {
        let model = &settings.model;
        let mut links = relevant_links(model);
        links.sort_by_cached_key(|link| link_signature(model, link));
        let ids = BTreeSet::from_iter(links.iter().flat_map(|link| [link.child, link.parent]));
        let mut nodes =
            BTreeMap::from_iter(ids.iter().map(|&id| (id, Node::new(settings, &model.tables[id], &links, collations))));
        for link in links {
            let positions = |table: usize, columns: &[usize]| nodes[&table].positions(&model.tables[table], columns);
            let key = Arc::new(CascadeKey {
                child: model.tables[link.child].aggregate.clone(),
                columns: positions(link.child, &link.columns),
                referenced: positions(link.parent, &link.referenced),
                on_delete: link.on_delete,
                on_update: link.on_update,
                signature: link_signature(model, link),
            });
            nodes.entry(link.parent).and_modify(|parent| parent.children.push(key.clone()));
            nodes.entry(link.child).and_modify(|child| child.parents.push(key));
        }
        Self { nodes: nodes.into_values().map(|node| (node.table.clone(), Arc::new(node))).collect() }
    }

    /// Returns the cascade closure: the table, and every table that its changes can cascade to.
    pub fn descendants<'a>(&'a self, table: &'a str) -> BTreeSet<&'a str> {
        let mut found = BTreeSet::new();
        let mut open = vec![table];
        while let Some(table) = open.pop() {
            if found.insert(table) {
                open.extend(self.nodes.get(table).into_iter().flat_map(|node| &node.children).map(|key| &*key.child));
            }
        }
        found
    }

    /// Returns, for each table, a hash of all foreign keys whose actions can cascade to it.
    pub fn reaching_keys(&self) -> BTreeMap<&str, i64> {
        let mut signatures = BTreeMap::<_, i64>::new();
        for key in self.nodes.values().flat_map(|node| &node.parents) {
            for table in self.descendants(&key.child) {
                *signatures.entry(table).or_default() ^= key.signature;
            }
        }
        signatures
    }

    pub fn is_same(&self, other: &Self) -> bool {
        let signature = |node: &Arc<Node>| node.signature;
        self.reaching_keys() == other.reaching_keys()
            && self.nodes.values().map(signature).eq(other.nodes.values().map(signature))
    }
}

impl Node {
    fn new(
        settings: &CaptureSettings,
        table: &Table,
        links: &[&ForeignKey],
        collations: &HashMap<String, Arc<CollationWeights>>,
    ) -> Self {
        let rule = table.events.as_ref().filter(|_| follows_rows(table));
        let own = Vec::from_iter(links.iter().filter(|link| link.child == table.id));
        let referenced = links.iter().filter(|link| link.parent == table.id).flat_map(|link| &link.referenced);
        let linked = Vec::from_iter(own.iter().flat_map(|link| &link.columns).chain(referenced).copied());
        let key = Some(&table.key).filter(|key| !key.is_empty()).or(rule.map(|rule| &rule.key)).unwrap_or(&linked);
        let moving = Vec::from_iter(rule.iter().flat_map(|rule| rule.key.iter().copied().chain(table.tenant)));
        let mut required = BTreeSet::from_iter(key.iter().chain(&linked).chain(&moving).copied());
        required.extend(rule.and(table.guards.soft_delete));

        let sets_null = own.iter().any(|link| link.on_delete == KeyAction::SetNull);
        let is_filtered = settings.subscriptions.iter().any(|it| it.filters_data_of(table));
        let whole = rule.filter(|rule| {
            rule.mode == PayloadMode::Full && (is_filtered || sets_null && rule.ops.contains(&Op::Update))
        });
        let is_shown =
            |column: usize| rule.is_some() && !table.hidden_columns[column] && !table.unsent_copies.contains(&column);
        let payload = whole.iter().flat_map(|rule| &rule.fields).map(|field| field.column).filter(|it| is_shown(*it));
        let kept = BTreeSet::from_iter(payload.chain(required.iter().copied()));

        let describe = |&at: &usize| KeptColumn {
            name: table.columns[at].name.clone(),
            is_required: required.contains(&at),
            is_shown: is_shown(at) || rule.is_some() && [table.tenant, table.guards.soft_delete].contains(&Some(at)),
            is_encrypted: table.guards.encrypted.contains_key(&at),
            collation: table.columns[at].collation.as_ref().and_then(|name| collations.get(name)).cloned(),
            is_padded: table.columns[at].sql_type == "char",
        };
        let mut node = Self {
            table: table.aggregate.clone(),
            columns: kept.iter().map(describe).collect(),
            key: Vec::new(),
            moving: Vec::new(),
            is_whole: whole.is_some(),
            parents: Vec::new(),
            children: Vec::new(),
            signature: 0,
        };
        (node.key, node.moving) = (node.positions(table, key), node.positions(table, &moving));
        let columns = Vec::from_iter(kept.iter().zip(&node.columns).map(|(&at, it)| {
            let column = &table.columns[at];
            json!([it.name, column.sql_type, column.collation, it.is_shown, it.is_encrypted])
        }));
        let keys = Vec::from_iter(own.iter().map(|link| link_signature(&settings.model, link)));
        // Any change of a column's definition can change its value in a payload.
        let definitions = node.is_whole.then_some(table.fingerprint.columns);
        node.signature = stable_hash([&*json!([node.table, columns, definitions, node.key, keys]).to_string()]);
        node
    }

    fn positions(&self, table: &Table, columns: &[usize]) -> Vec<usize> {
        let position = |&at: &usize| self.columns.iter().position(|kept| kept.name == table.columns[at].name);
        columns.iter().filter_map(position).collect()
    }

    pub fn has_index(&self) -> bool {
        self.parents.iter().any(|key| key.is_indexed())
    }
}

impl CascadeKey {
    /// Returns false for a key with only an `ON UPDATE` action. Many schemas put one on every key and never use it.
    pub fn is_indexed(&self) -> bool {
        self.on_delete != KeyAction::Refuse
    }
}
