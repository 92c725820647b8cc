//! Assigns a GraphQL name to each visible table, column and relationship.

use std::collections::{HashMap, HashSet};

use apollo_compiler::collections::IndexMap;

use crate::api::write::Verb;
use crate::model::{ForeignKey, ForeignKeyId, Model, Table, TableId};

pub const PRIMARY_KEY: &str = "_primaryKey";
/// A dummy field for a type that would otherwise be empty, which GraphQL does not allow.
pub const PLACEHOLDER: &str = "_empty";

pub struct Names {
    pub tables: IndexMap<TableId, TableNames>,
    pub queries: HashMap<String, TableId>,
    pub mutations: IndexMap<String, (TableId, Form)>,
}

/// Which of a table's three mutation fields: `<table>`, `<table>_batch` or `<table>_returning`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Single,
    Batch,
    Returning,
}

pub struct TableNames {
    pub field: String,
    pub members: IndexMap<String, Member>,
    pub row: String,
    pub page: String,
    pub filter: String,
    pub sort: String,
    pub batch: String,
    inputs: [String; 5],
}

#[derive(Clone, Copy)]
pub enum Member {
    Column(usize),
    Parent(ForeignKeyId),
    Children(ForeignKeyId),
}

/// An argument of a mutation field. Each has its own input type for each table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Input {
    Insert,
    Update,
    Upsert,
    Delete,
    Sync,
}

impl Input {
    pub const ALL: [Self; 5] = [Self::Insert, Self::Update, Self::Upsert, Self::Delete, Self::Sync];

    pub fn name(self) -> &'static str {
        ["insert", "update", "upsert", "delete", "sync"][self as usize]
    }

    pub fn verb(self) -> Option<Verb> {
        [Some(Verb::Insert), Some(Verb::Update), Some(Verb::Upsert), Some(Verb::Delete), None][self as usize]
    }

    pub fn is_offered(self, table: &Table) -> bool {
        !table.is_read_only() && (self == Self::Insert || table.has_usable_key())
    }

    pub fn takes_primary_key(self) -> bool {
        matches!(self, Self::Update | Self::Upsert | Self::Delete)
    }

    pub fn takes(self, model: &Model, table: &Table, member: Member) -> bool {
        match (self, member) {
            (Self::Sync, Member::Children(fk)) => self.is_offered(&model.tables[model.foreign_keys[fk].child]),
            (_, Member::Parent(_) | Member::Children(_)) => false,
            (Self::Insert, Member::Column(column)) => table.columns[column].is_writable,
            (Self::Delete, Member::Column(column)) => {
                table.key.contains(&column) || [table.tenant, table.guards.token].contains(&Some(column))
            }
            (Self::Update, Member::Column(column)) if table.guards.frozen.contains(&column) => {
                table.key.contains(&column)
            }
            (_, Member::Column(column)) => table.key.contains(&column) || table.columns[column].is_writable,
        }
    }
}

impl TableNames {
    pub fn input(&self, input: Input) -> &str {
        &self.inputs[input as usize]
    }

    pub fn columns(&self) -> impl Iterator<Item = (&str, usize)> {
        self.members.iter().filter_map(|(name, member)| match member {
            Member::Column(column) => Some((name.as_str(), *column)),
            _ => None,
        })
    }
}

/// Allocates GraphQL names that are valid and distinct.
struct Namespace(HashSet<String>);

impl Namespace {
    fn reserving(names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(names.into_iter().map(Into::into).collect())
    }

    fn allocate(&mut self, wanted: &str) -> String {
        let base = sanitize(wanted);
        let mut name = base.clone();
        let mut number = 1;
        while !self.0.insert(name.clone()) {
            number += 1;
            name = format!("{}_{number}", base.trim_end_matches('_'));
        }
        name
    }

    /// Names that are flagged as original and are already valid go first, so that a derived name never displaces one.
    fn allocate_all(&mut self, wanted: &[(String, bool)]) -> Vec<String> {
        let mut order: Vec<_> = (0..wanted.len()).collect();
        order.sort_by_key(|&at| !(wanted[at].1 && sanitize(&wanted[at].0) == wanted[at].0));
        let mut names = vec![String::new(); wanted.len()];
        for at in order {
            names[at] = self.allocate(&wanted[at].0);
        }
        names
    }
}

fn sanitize(name: &str) -> String {
    // A name in a non-Latin script would become all underscores, so spell it by its code points.
    if !name.contains(|character: char| character.is_ascii_alphanumeric()) {
        let code_points: String = name.chars().map(|character| format!("{:04x}", u32::from(character))).collect();
        return format!("_u{code_points}");
    }
    let name = name.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
    match name.as_bytes() {
        // GraphQL reserves names with two leading underscores.
        [b'_', b'_', ..] => format!("_{}", name.trim_start_matches('_')),
        [b'0'..=b'9', ..] => format!("_{name}"),
        _ => name,
    }
}

impl Names {
    pub fn new(model: &Model, reserved_types: Vec<String>, reserved_fields: Vec<&str>) -> Self {
        let visible: Vec<_> = model.tables.iter().filter(|table| !table.is_hidden).collect();
        let wanted = |table: &&Table| {
            let (named, suffix) = model.history_subject(table).map_or((*table, ""), |subject| (subject, "History"));
            if named.schema == model.default_schema {
                (format!("{}{suffix}", named.name), suffix.is_empty())
            } else {
                (format!("{}_{}{suffix}", named.schema, named.name), false)
            }
        };
        let mut root_fields = Namespace::reserving(reserved_fields);
        let fields = root_fields.allocate_all(&visible.iter().map(wanted).collect::<Vec<_>>());
        let field_of: HashMap<_, _> = visible.iter().map(|table| table.id).zip(&fields).collect();
        let mut types = Namespace::reserving(reserved_types);
        let rows: Vec<_> = fields.iter().map(|field| types.allocate(field)).collect();

        let mut names = Self { tables: IndexMap::default(), queries: HashMap::new(), mutations: IndexMap::default() };
        for ((table, field), row) in visible.iter().zip(&fields).zip(rows) {
            names.queries.insert(field.clone(), table.id);
            if !table.is_read_only() {
                names.mutations.insert(field.clone(), (table.id, Form::Single));
                for (suffix, form) in [("batch", Form::Batch), ("returning", Form::Returning)] {
                    names.mutations.insert(root_fields.allocate(&format!("{field}_{suffix}")), (table.id, form));
                }
            }
            let mut allocate = |before: &str, after: &str| types.allocate(&format!("{before}{field}{after}"));
            let table_names = TableNames {
                field: field.clone(),
                members: members(model, table, &field_of),
                row,
                page: allocate("", "_paged"),
                filter: allocate("TableFilter", "Input"),
                sort: allocate("", "SortEnum"),
                batch: allocate("batch_", ""),
                inputs: [
                    allocate("Insert_", ""),
                    allocate("Update_", ""),
                    allocate("Upsert_", ""),
                    allocate("Delete_", ""),
                    allocate("", "_sync_insert"),
                ],
            };
            names.tables.insert(table.id, table_names);
        }
        names
    }
}

fn members(model: &Model, table: &Table, field_of: &HashMap<TableId, &String>) -> IndexMap<String, Member> {
    let mut namespace = Namespace::reserving(["and", "or", PRIMARY_KEY]);
    let columns: Vec<_> = table.all_columns.iter().copied().filter(|&column| !table.hidden_columns[column]).collect();
    let wanted: Vec<_> = columns.iter().map(|&column| (table.columns[column].name.clone(), true)).collect();
    let mut members: IndexMap<_, _> =
        namespace.allocate_all(&wanted).into_iter().zip(columns.into_iter().map(Member::Column)).collect();

    let is_visible = |fk: &ForeignKey| {
        let shows = |table: TableId, columns: &[usize]| {
            field_of.contains_key(&table) && !columns.iter().any(|&column| model.tables[table].would_reveal(column))
        };
        shows(fk.child, &fk.columns) && shows(fk.parent, &fk.referenced)
    };
    let visible = |ids: &[ForeignKeyId]| {
        ids.iter().map(|&id| (id, &model.foreign_keys[id])).filter(|(_, fk)| is_visible(fk)).collect::<Vec<_>>()
    };
    let parents = visible(&table.parents);
    let children = visible(&table.children);
    let mut relationships: Vec<_> =
        parents.iter().map(|&(id, fk)| (field_of[&fk.parent].clone(), fk, Member::Parent(id))).collect();
    for (id, fk) in children {
        let suffix = if parents.iter().any(|(_, up)| up.parent == fk.child) { "_children" } else { "" };
        relationships.push((format!("{}{suffix}", field_of[&fk.child]), fk, Member::Children(id)));
    }
    for (name, fk, member) in &relationships {
        let is_ambiguous =
            members.contains_key(name) || relationships.iter().filter(|(other, ..)| other == name).count() > 1;
        let columns: Vec<_> = fk.columns.iter().map(|&column| &*model.tables[fk.child].columns[column].name).collect();
        let name = if is_ambiguous { &format!("{name}_by_{}", columns.join("_")) } else { name };
        members.insert(namespace.allocate(name), *member);
    }
    members
}
