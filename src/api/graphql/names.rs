//! The API's name for each visible table, column and link.

use std::collections::{HashMap, HashSet};

use apollo_compiler::collections::IndexMap;

use crate::api::write::Verb;
use crate::model::{ForeignKey, ForeignKeyId, Model, Table, TableId};

pub const PRIMARY_KEY: &str = "_primaryKey";
/// Stands in where GraphQL demands a field and there is none to offer.
pub const PLACEHOLDER: &str = "_empty";

pub struct Names {
    pub tables: IndexMap<TableId, TableNames>,
    pub queries: HashMap<String, TableId>,
    pub mutations: IndexMap<String, (TableId, Form)>,
}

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

/// An argument of a write, and so an input type.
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
            (Self::Sync, Member::Children(link)) => self.is_offered(&model.tables[model.links[link].child]),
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

/// Hands out names that are valid and distinct.
struct Namespace(HashSet<String>);

impl Namespace {
    fn reserving(names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(names.into_iter().map(Into::into).collect())
    }

    fn claim(&mut self, wanted: &str) -> String {
        let base = legal(wanted);
        let mut name = base.clone();
        let mut number = 1;
        while !self.0.insert(name.clone()) {
            number += 1;
            name = format!("{}_{number}", base.trim_end_matches('_'));
        }
        name
    }

    /// A name that needs no change is served first, so it never loses itself to a changed one.
    fn claim_all(&mut self, wanted: &[(String, bool)]) -> Vec<String> {
        let mut order: Vec<_> = (0..wanted.len()).collect();
        order.sort_by_key(|&at| !(wanted[at].1 && legal(&wanted[at].0) == wanted[at].0));
        let mut names = vec![String::new(); wanted.len()];
        order.into_iter().for_each(|at| names[at] = self.claim(&wanted[at].0));
        names
    }
}

fn legal(name: &str) -> String {
    // Nothing would be left of a name in another script, so it is spelled by its code points.
    if !name.contains(|character: char| character.is_ascii_alphanumeric()) {
        return name
            .chars()
            .fold("_u".to_owned(), |spelled, character| format!("{spelled}{:04x}", u32::from(character)));
    }
    let name = name.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
    match name.as_bytes() {
        // GraphQL keeps names with two leading underscores for itself.
        [b'_', b'_', ..] => format!("_{}", name.trim_start_matches('_')),
        [b'0'..=b'9', ..] => format!("_{name}"),
        _ => name,
    }
}

impl Names {
    pub fn new(model: &Model, reserved_types: Vec<String>, reserved_fields: Vec<&str>) -> Self {
        let visible: Vec<_> = model.tables.iter().filter(|table| !table.is_hidden).collect();
        let wanted = |table: &&Table| {
            let (named, suffix) = model.subject_of(table).map_or((*table, ""), |subject| (subject, "History"));
            match named.schema == model.default_schema {
                true => (format!("{}{suffix}", named.name), suffix.is_empty()),
                false => (format!("{}_{}{suffix}", named.schema, named.name), false),
            }
        };
        let mut root_fields = Namespace::reserving(reserved_fields);
        let fields = root_fields.claim_all(&visible.iter().map(wanted).collect::<Vec<_>>());
        let field_of: HashMap<_, _> = visible.iter().map(|table| table.id).zip(&fields).collect();
        let mut types = Namespace::reserving(reserved_types);
        let rows: Vec<_> = fields.iter().map(|field| types.claim(field)).collect();

        let mut names = Self { tables: IndexMap::default(), queries: HashMap::new(), mutations: IndexMap::default() };
        for ((table, field), row) in visible.iter().zip(&fields).zip(rows) {
            names.queries.insert(field.clone(), table.id);
            if !table.is_read_only() {
                names.mutations.insert(field.clone(), (table.id, Form::Single));
                names.mutations.insert(root_fields.claim(&format!("{field}_batch")), (table.id, Form::Batch));
                names.mutations.insert(root_fields.claim(&format!("{field}_returning")), (table.id, Form::Returning));
            }
            let mut claim = |before: &str, after: &str| types.claim(&format!("{before}{field}{after}"));
            let table_names = TableNames {
                field: field.clone(),
                members: members(model, table, &field_of),
                row,
                page: claim("", "_paged"),
                filter: claim("TableFilter", "Input"),
                sort: claim("", "SortEnum"),
                batch: claim("batch_", ""),
                inputs: [
                    claim("Insert_", ""),
                    claim("Update_", ""),
                    claim("Upsert_", ""),
                    claim("Delete_", ""),
                    claim("", "_sync_insert"),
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
        namespace.claim_all(&wanted).into_iter().zip(columns.into_iter().map(Member::Column)).collect();

    let is_visible = |link: &ForeignKey| {
        let shows = |table: TableId, columns: &[usize]| {
            field_of.contains_key(&table) && !columns.iter().any(|&column| model.tables[table].would_reveal(column))
        };
        shows(link.child, &link.columns) && shows(link.parent, &link.referenced)
    };
    let visible = |ids: &[ForeignKeyId]| {
        ids.iter().map(|&id| (id, &model.links[id])).filter(|(_, link)| is_visible(link)).collect::<Vec<_>>()
    };
    let parents = visible(&table.parents);
    let children = visible(&table.children);
    let mut links: Vec<_> =
        parents.iter().map(|&(id, link)| (field_of[&link.parent].clone(), link, Member::Parent(id))).collect();
    for (id, link) in children {
        let suffix = if parents.iter().any(|(_, up)| up.parent == link.child) { "_children" } else { "" };
        links.push((format!("{}{suffix}", field_of[&link.child]), link, Member::Children(id)));
    }
    for (name, link, member) in &links {
        let is_ambiguous = members.contains_key(name) || links.iter().filter(|(other, ..)| other == name).count() > 1;
        let columns: Vec<_> =
            link.columns.iter().map(|&column| &*model.tables[link.child].columns[column].name).collect();
        let name = if is_ambiguous { &format!("{name}_by_{}", columns.join("_")) } else { name };
        members.insert(namespace.claim(name), *member);
    }
    members
}
