//! Generates the GraphQL schema from the model, as SDL.

use std::fmt::Write;

use apollo_compiler::ast::Type;
use apollo_compiler::schema::ExtendedType;
use apollo_compiler::validation::Valid;
use apollo_compiler::{Name, Node, Schema};

use super::change_sets::Additions;
use super::names::{Form, Input, Member, Names, PLACEHOLDER, PRIMARY_KEY, TableNames};
use super::scalars;
use crate::model::{Model, Table};

pub fn reserved_types(additions: &Additions) -> Vec<String> {
    let built_in = ["Query", "Mutation", "Subscription", "ID", "Short", "Byte", scalars::KEY_OR_COUNT];
    let added = additions.types.iter().chain(&additions.enums).map(|(name, _)| *name);
    let names = built_in.into_iter().chain(scalars::COLUMN_TYPES).chain(added).map(str::to_owned);
    names.chain(scalars::COLUMN_TYPES.map(scalars::filter_type)).collect()
}

/// Builds the schema that introspection shows.
pub fn published(model: &Model, names: &Names, additions: &Additions) -> anyhow::Result<Valid<Schema>> {
    let mut sdl = Sdl { text: String::new(), model, names };
    sdl.scalars();
    sdl.roots(additions);
    for (keyword, definitions) in [("type", &additions.types), ("enum", &additions.enums)] {
        for (name, members) in definitions {
            sdl.define(keyword, name, [members.clone()]);
        }
    }
    for (&id, table_names) in &names.tables {
        sdl.read_types(&model.tables[id], table_names);
        sdl.write_types(&model.tables[id], table_names);
    }
    Schema::parse_and_validate(sdl.text, "schema.graphql").map_err(|invalid| anyhow::anyhow!("{}", invalid.errors))
}

/// Builds the schema that documents are validated against: the published one with `scalars::lenient` input types.
pub fn lenient(published: &Valid<Schema>) -> Valid<Schema> {
    let mut schema = published.clone().into_inner();
    for definition in schema.types.values_mut() {
        match definition {
            ExtendedType::InputObject(input) => {
                for field in input.make_mut().fields.values_mut() {
                    loosen(&mut field.make_mut().ty);
                }
            }
            ExtendedType::Object(object) => {
                let fields = object.make_mut().fields.values_mut();
                for argument in fields.flat_map(|field| &mut field.make_mut().arguments) {
                    loosen(&mut argument.make_mut().ty);
                }
            }
            _ => {}
        }
    }
    // The schema is still valid, since each scalar was only replaced by another that it defines.
    Valid::assume_valid(schema)
}

pub fn loosen(declared: &mut Node<Type>) {
    fn replace(declared: &mut Type) {
        match declared {
            Type::List(item) | Type::NonNullList(item) => replace(item),
            Type::Named(name) | Type::NonNullNamed(name) => {
                if let Some(lenient) = scalars::lenient(name) {
                    *name = Name::new_static_unchecked(lenient);
                }
            }
        }
    }
    replace(declared.make_mut());
}

/// Returns the key column whose value a mutation returns. If this is `None`, the mutation returns a row count.
pub fn returned_key(table: &Table) -> Option<usize> {
    match table.key[..] {
        [only] if !table.hidden_columns[only] => Some(only),
        _ => None,
    }
}

struct Sdl<'a> {
    text: String,
    model: &'a Model,
    names: &'a Names,
}

impl Sdl<'_> {
    fn define(&mut self, keyword: &str, name: &str, fields: impl IntoIterator<Item = String>) {
        let mut fields: Vec<_> = fields.into_iter().collect();
        if fields.is_empty() {
            let of_type = if keyword == "enum" { "" } else { ": Boolean" };
            fields.push(format!("\"There is nothing else here.\" {PLACEHOLDER}{of_type}"));
        }
        _ = writeln!(self.text, "{keyword} {name} {{\n{}\n}}", fields.join("\n"));
    }

    fn scalars(&mut self) {
        for (name, description) in scalars::CUSTOM {
            _ = writeln!(self.text, "\"{description}\" scalar {name}");
        }
        for scalar in scalars::COLUMN_TYPES {
            let operators = scalars::OPERATORS
                .iter()
                .filter_map(|(name, test, _)| Some(format!("{name}: {}", test.operand(scalar)?)));
            self.define("input", &scalars::filter_type(scalar), operators);
        }
    }

    fn roots(&mut self, additions: &Additions) {
        let added = |(name, rest): &(&str, &str)| [*name, rest].concat();
        let model = self.model;
        let names = self.names;
        let pages = names.tables.iter().map(|(&id, it)| page_field(&it.field, &model.tables[id], it));
        self.define("type", "Query", pages.chain(additions.queries.iter().map(added)));
        let mutation = |(field, &(id, form)): (&String, &(usize, Form))| {
            let table = &model.tables[id];
            let names = &names.tables[&id];
            let arguments = offered(table).map(|input| format!("{}: {} ", input.name(), names.input(input)));
            let arguments = arguments.collect::<String>() + &primary_key(table).unwrap_or_default();
            match form {
                Form::Single => format!("{field}({arguments}): {}", write_result(table)),
                Form::Returning => format!("{field}({arguments}): {}", names.row),
                Form::Batch => format!("{field}(actions: [{}!]!): Int", names.batch),
            }
        };
        if !names.mutations.is_empty() {
            let fields = names.mutations.iter().map(mutation).chain(additions.mutations.iter().map(added));
            self.define("type", "Mutation", fields);
        }
    }

    fn read_types(&mut self, table: &Table, names: &TableNames) {
        let model = self.model;
        let all = self.names;
        let member = |(name, member): (&String, &Member)| match *member {
            Member::Column(column) => {
                let column = &table.columns[column];
                format!("{name}: {}{}", scalars::for_kind(&column.kind), if column.is_nullable { "" } else { "!" })
            }
            Member::Parent(fk) => format!("{name}: {}", all.tables[&model.foreign_keys[fk].parent].row),
            Member::Children(fk) => {
                let child = model.foreign_keys[fk].child;
                page_field(name, &model.tables[child], &all.tables[&child])
            }
        };
        self.define("type", &names.row, names.members.iter().map(member));
        self.define("type", &names.page, [format!("data: [{}!]! total: Int! offset: Int! limit: Int!", names.row)]);
        let comparable = || names.columns().filter(|(_, column)| table.is_comparable(*column));
        let orders = comparable().map(|(name, _)| format!("{name}_asc {name}_desc"));
        self.define("enum", &names.sort, orders);
        let filters = comparable().map(|(name, column)| {
            format!("{name}: {}", scalars::filter_type(scalars::for_kind(&table.columns[column].kind)))
        });
        let joins = format!("and: [{0}!] or: [{0}!]", names.filter);
        self.define("input", &names.filter, filters.chain([joins]).chain(primary_key(table)));
    }

    fn write_types(&mut self, table: &Table, names: &TableNames) {
        let model = self.model;
        let all = self.names;
        for input in offered(table) {
            let taken = names.members.iter().filter(|(_, member)| input.takes(model, table, **member));
            let fields = taken.map(|(name, member)| match *member {
                Member::Column(column) => format!("{name}: {}", scalars::for_kind(&table.columns[column].kind)),
                Member::Parent(fk) | Member::Children(fk) => {
                    format!("{name}: [{}!]", all.tables[&model.foreign_keys[fk].child].input(Input::Sync))
                }
            });
            let key = primary_key(table).filter(|_| input.takes_primary_key());
            self.define("input", names.input(input), fields.chain(key));
        }
        if !table.is_read_only() {
            let actions = offered(table).filter(|input| input.verb().is_some());
            let fields = actions.map(|input| format!("{}: {}", input.name(), names.input(input)));
            self.define("input", &names.batch, fields);
        }
    }
}

fn offered(table: &Table) -> impl Iterator<Item = Input> {
    Input::ALL.into_iter().filter(|input| input.is_offered(table))
}

fn primary_key(table: &Table) -> Option<String> {
    table.has_usable_key().then(|| format!("{PRIMARY_KEY}: [String]"))
}

fn page_field(field: &str, table: &Table, names: &TableNames) -> String {
    let TableNames { filter, sort, page, .. } = names;
    let key = primary_key(table).unwrap_or_default();
    format!("{field}(filter: {filter} sort: [{sort}!] limit: Int offset: Int {key}): {page}!")
}

fn write_result(table: &Table) -> &'static str {
    match returned_key(table).map(|column| &table.columns[column].kind) {
        None => "Int",
        Some(kind) if kind.is_integer() => scalars::for_kind(kind),
        Some(_) => scalars::KEY_OR_COUNT,
    }
}
