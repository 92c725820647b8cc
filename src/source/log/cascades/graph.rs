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

/// A table in the graph. `parents` are its own foreign keys, and `children` are those that reference it.
pub struct Node {
    pub table: String,
    pub columns: Vec<IndexedColumn>,
    /// The positions in `columns` of the columns that identify a row.
    pub key: Vec<usize>,
    /// The positions of the event key and tenant columns. Changing one turns an update into a delete and an insert.
    pub key_and_tenant: Vec<usize>,
    /// `columns` includes every column of the event payload.
    pub stores_payload: bool,
    pub parents: Vec<Arc<CascadeKey>>,
    pub children: Vec<Arc<CascadeKey>>,
    /// A hash of the index's definition. Stored in the checkpoint.
    pub signature: i64,
}

pub struct IndexedColumn {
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

/// An edge of the graph: a foreign key with an `ON DELETE` or `ON UPDATE` action.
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

fn has_action(fk: &ForeignKey) -> bool {
    [fk.on_delete, fk.on_update] != [KeyAction::Restrict; 2]
}

/// Returns whether the table is captured from the log, and is deferrable or emits more than inserts.
pub fn tracks_rows(table: &Table) -> bool {
    table.log_deferral.is_some()
        || table.logged().is_some() && table.events.as_ref().is_some_and(|rule| rule.ops != [Op::Insert])
}

/// Returns the foreign keys that act on a captured table, or that can trigger or interfere with one that does.
pub fn relevant_keys(model: &Model) -> Vec<&ForeignKey> {
    let acting = model.foreign_keys.iter().filter(|fk| has_action(fk));
    let (mut found, mut others): (Vec<_>, Vec<_>) = acting.partition(|fk| tracks_rows(&model.tables[fk.child]));
    let mut next = 0;
    while let Some(&known) = found.get(next) {
        found.extend(others.extract_if(.., |fk| {
            let sets = |columns: &[usize]| columns.iter().any(|column| fk.columns.contains(column));
            let passes_deletes_on = fk.on_delete == KeyAction::Cascade && known.on_delete != KeyAction::Restrict;
            fk.child == known.parent && (passes_deletes_on || sets(&known.referenced))
                || fk.child == known.child && sets(&known.columns)
        }));
        next += 1;
    }
    found
}

/// Returns the non-binary collations by which the relevant foreign keys compare strings.
pub fn key_collations(model: &Model) -> impl Iterator<Item = &str> {
    let columns = relevant_keys(model).into_iter().flat_map(|fk| model.tables[fk.child].columns_at(&fk.columns));
    columns.filter_map(|column| column.collation.as_deref()).filter(|name| !name.ends_with("_bin"))
}

fn key_signature(model: &Model, fk: &ForeignKey) -> i64 {
    let side = |table: usize, columns: &[usize]| {
        let table = &model.tables[table];
        json!([table.aggregate, Vec::from_iter(columns.iter().map(|&column| &table.columns[column].name))])
    };
    let actions = [fk.on_delete, fk.on_update].map(|action| action as u8);
    stable_hash([&*json!([side(fk.child, &fk.columns), side(fk.parent, &fk.referenced), actions]).to_string()])
}

impl CascadeGraph {
    pub fn new(settings: &CaptureSettings, collations: &HashMap<String, Arc<CollationWeights>>) -> Self {
        let model = &settings.model;
        let mut fks = relevant_keys(model);
        fks.sort_by_cached_key(|fk| key_signature(model, fk));
        let ids = BTreeSet::from_iter(fks.iter().flat_map(|fk| [fk.child, fk.parent]));
        let mut nodes =
            BTreeMap::from_iter(ids.iter().map(|&id| (id, Node::new(settings, &model.tables[id], &fks, collations))));
        for fk in fks {
            let positions = |table: usize, columns: &[usize]| nodes[&table].positions(&model.tables[table], columns);
            let key = Arc::new(CascadeKey {
                child: model.tables[fk.child].aggregate.clone(),
                columns: positions(fk.child, &fk.columns),
                referenced: positions(fk.parent, &fk.referenced),
                on_delete: fk.on_delete,
                on_update: fk.on_update,
                signature: key_signature(model, fk),
            });
            nodes.entry(fk.parent).and_modify(|parent| parent.children.push(key.clone()));
            nodes.entry(fk.child).and_modify(|child| child.parents.push(key));
        }
        Self { nodes: nodes.into_values().map(|node| (node.table.clone(), Arc::new(node))).collect() }
    }

    /// Returns the cascade closure: the table, and every table that its changes can cascade to.
    pub fn closure<'a>(&'a self, table: &'a str) -> BTreeSet<&'a str> {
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
    pub fn closure_signatures(&self) -> BTreeMap<&str, i64> {
        let mut signatures = BTreeMap::<_, i64>::new();
        for key in self.nodes.values().flat_map(|node| &node.parents) {
            for table in self.closure(&key.child) {
                *signatures.entry(table).or_default() ^= key.signature;
            }
        }
        signatures
    }

    pub fn is_same(&self, other: &Self) -> bool {
        let signature = |node: &Arc<Node>| node.signature;
        self.closure_signatures() == other.closure_signatures()
            && self.nodes.values().map(signature).eq(other.nodes.values().map(signature))
    }
}

impl Node {
    fn new(
        settings: &CaptureSettings,
        table: &Table,
        fks: &[&ForeignKey],
        collations: &HashMap<String, Arc<CollationWeights>>,
    ) -> Self {
        let rule = table.events.as_ref().filter(|_| tracks_rows(table));
        let own = Vec::from_iter(fks.iter().filter(|fk| fk.child == table.id));
        let referenced = fks.iter().filter(|fk| fk.parent == table.id).flat_map(|fk| &fk.referenced);
        let fk_columns = Vec::from_iter(own.iter().flat_map(|fk| &fk.columns).chain(referenced).copied());
        let key = Some(&table.key).filter(|key| !key.is_empty()).or(rule.map(|rule| &rule.key)).unwrap_or(&fk_columns);
        let key_and_tenant = Vec::from_iter(rule.iter().flat_map(|rule| rule.key.iter().copied().chain(table.tenant)));
        let mut required = BTreeSet::from_iter(key.iter().chain(&fk_columns).chain(&key_and_tenant).copied());
        required.extend(rule.and(table.guards.soft_delete));

        let sets_null = own.iter().any(|fk| fk.on_delete == KeyAction::SetNull);
        let is_filtered = settings.subscriptions.values().any(|it| it.filters_data_of(table));
        let payload_rule = rule.filter(|rule| {
            rule.keeps_previous
                || rule.mode == PayloadMode::Full && (is_filtered || sets_null && rule.ops.contains(&Op::Update))
        });
        let is_shown =
            |column: usize| rule.is_some() && !table.hidden_columns[column] && !table.unsent_columns.contains(&column);
        let payload = payload_rule.iter().flat_map(|rule| &rule.fields).map(|it| it.column).filter(|it| is_shown(*it));
        let kept = BTreeSet::from_iter(payload.chain(required.iter().copied()));

        let describe = |&at: &usize| IndexedColumn {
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
            key_and_tenant: Vec::new(),
            stores_payload: payload_rule.is_some(),
            parents: Vec::new(),
            children: Vec::new(),
            signature: 0,
        };
        (node.key, node.key_and_tenant) = (node.positions(table, key), node.positions(table, &key_and_tenant));
        let columns = Vec::from_iter(kept.iter().zip(&node.columns).map(|(&at, it)| {
            let column = &table.columns[at];
            json!([it.name, column.sql_type, column.collation, it.is_shown, it.is_encrypted])
        }));
        let keys = Vec::from_iter(own.iter().map(|fk| key_signature(&settings.model, fk)));
        // Any change of a column's definition can change its value in a payload.
        let definitions = node.stores_payload.then_some(table.fingerprint.columns);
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
        self.on_delete != KeyAction::Restrict
    }
}
