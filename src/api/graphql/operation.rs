//! Resolves an operation against its variables: the fields that it selects, and their arguments as exact JSON.

use std::borrow::Cow;
use std::cell::Cell;

use apollo_compiler::ExecutableDocument;
use apollo_compiler::ast::Value as Literal;
use apollo_compiler::collections::{HashMap, IndexMap};
use apollo_compiler::executable::{self, Field, Selection, SelectionSet};
use apollo_compiler::validation::Valid;
use bytesize::ByteSize;
use serde_json::value::RawValue;

use super::document::{too_deep, too_many_fields};
use super::names::Names;
use crate::api::caller::Context;
use crate::error::{Error, Result};
use crate::value::LazyJson;
use crate::value::json::{self, ObjectWriter, ParseError};

/// Bounds the values of `_in` and `_nin`, which take far more memory than their text. A request body of the default
/// size fits fewer UUIDs than this.
const MAX_LISTED_VALUES: usize = 500_000;
/// Bounds the rows in all of an operation's `sync` trees, which also take far more memory than their text.
const MAX_SYNC_ROWS: usize = 200_000;

pub struct Operation<'a> {
    pub context: Context<'a>,
    pub names: &'a Names,
    pub document: &'a Valid<ExecutableDocument>,
    pub definition: &'a executable::Operation,
    variables: HashMap<&'a str, Variable<'a>>,
    /// The size of the arguments resolved so far. A variable or a fragment counts once for each use.
    expanded_bytes: Cell<usize>,
    conditions: Cell<usize>,
    listed_values: Cell<usize>,
    sync_rows: Cell<usize>,
}

/// An argument's JSON, with its variables filled in.
pub struct Argument<'a>(Cow<'a, str>);

impl Argument<'_> {
    pub fn json(&self) -> LazyJson<'_> {
        LazyJson::from_checked(&self.0)
    }
}

enum Variable<'a> {
    Given(&'a RawValue),
    Default(&'a Literal),
}

/// The merged fields that share one response name. They differ only in their selections.
pub struct Selected<'a> {
    pub name: &'a str,
    pub field: &'a Field,
    pub selections: Vec<&'a SelectionSet>,
}

impl<'a> Operation<'a> {
    pub fn new(
        context: Context<'a>,
        names: &'a Names,
        document: &'a Valid<ExecutableDocument>,
        definition: &'a executable::Operation,
        given: Option<&'a RawValue>,
    ) -> Result<Self> {
        let text = given.map_or("{}", RawValue::get);
        let mut given = HashMap::from_iter(definition.variables.iter().map(|declared| (declared.name.as_str(), None)));
        let keep_if_declared = |name: Cow<str>, value| {
            if let Some(slot) = given.get_mut(&*name) {
                *slot = Some(value);
            }
        };
        json::visit_members(text, keep_if_declared).map_err(|_| Error::bad_input("`variables` must be an object"))?;
        let mut variables = HashMap::default();
        for declared in &definition.variables {
            let name = declared.name.as_str();
            let variable = match given[name] {
                Some(value) if value.get() == "null" && declared.ty.is_non_null() => None,
                Some(value) => Some(Variable::Given(value)),
                None => declared.default_value.as_deref().map(Variable::Default),
            };
            match variable {
                Some(variable) => _ = variables.insert(name, variable),
                None if declared.ty.is_non_null() => {
                    return Err(Error::bad_input(format!("the variable `${name}` needs a value")));
                }
                None => {}
            }
        }
        Ok(Self {
            context,
            names,
            document,
            definition,
            variables,
            expanded_bytes: Cell::new(0),
            conditions: Cell::new(0),
            listed_values: Cell::new(0),
            sync_rows: Cell::new(0),
        })
    }

    pub fn select(&self, sets: &[&'a SelectionSet]) -> Result<Vec<Selected<'a>>> {
        let mut selected = IndexMap::default();
        sets.iter().try_for_each(|set| self.collect(set, &mut selected))?;
        Ok(selected.into_values().collect())
    }

    /// Ignores type conditions: the schema has no interfaces or unions, so every valid fragment applies.
    fn collect(&self, set: &'a SelectionSet, selected: &mut IndexMap<&'a str, Selected<'a>>) -> Result<()> {
        for selection in &set.selections {
            if !self.is_included(selection)? {
                continue;
            }
            match selection {
                Selection::Field(field) => {
                    let name = field.response_key().as_str();
                    let entry =
                        selected.entry(name).or_insert_with(|| Selected { name, field, selections: Vec::new() });
                    entry.selections.push(&field.selection_set);
                }
                Selection::InlineFragment(inline) => self.collect(&inline.selection_set, selected)?,
                Selection::FragmentSpread(spread) => {
                    if let Some(fragment) = spread.fragment_def(self.document) {
                        self.collect(&fragment.selection_set, selected)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn is_included(&self, selection: &'a Selection) -> Result<bool> {
        for (name, excludes_on) in [("skip", true), ("include", false)] {
            let Some(condition) = selection.directives().get(name).and_then(|it| it.specified_argument_by_name("if"))
            else {
                continue;
            };
            match self.resolve(condition, 1)?.as_deref().map(LazyJson::from_checked) {
                Some(LazyJson::Bool(value)) if value == excludes_on => return Ok(false),
                Some(LazyJson::Bool(_)) => {}
                _ => return Err(Error::bad_input(format!("`@{name}` takes true or false"))),
            }
        }
        Ok(true)
    }

    /// Returns `None` if the argument is omitted, null, or a variable that was not supplied.
    pub fn argument(&self, field: &Field, name: &str) -> Result<Option<Argument<'a>>> {
        let Some(literal) = field.specified_argument_by_name(name) else { return Ok(None) };
        Ok(self.resolve(literal, self.context.limits.depth)?.filter(|json| json != "null").map(Argument))
    }

    /// Converts the literal to JSON that `Lazy` can read. Returns `None` for a variable that was not supplied.
    fn resolve(&self, literal: &Literal, depth: usize) -> Result<Option<Cow<'a, str>>> {
        let inner = || depth.checked_sub(1).ok_or_else(|| too_deep(self.context.limits));
        let mut out = String::new();
        self.count_bytes(1)?;
        match literal {
            Literal::Null => return Ok(Some("null".into())),
            Literal::Boolean(value) => return Ok(Some(if *value { "true" } else { "false" }.into())),
            Literal::Int(digits) => out.push_str(self.counted(digits.as_str())?),
            Literal::Float(digits) => out.push_str(self.counted(digits.as_str())?),
            Literal::String(string) => json::write_string(&mut out, self.counted(string)?),
            Literal::Enum(name) => json::write_string(&mut out, self.counted(name)?),
            Literal::List(items) => {
                let depth = inner()?;
                out.push('[');
                for (index, item) in items.iter().enumerate() {
                    out.push_str(if index > 0 { "," } else { "" });
                    out.push_str(self.resolve(item, depth)?.as_deref().unwrap_or("null"));
                }
                out.push(']');
            }
            Literal::Object(fields) => {
                let depth = inner()?;
                let mut object = ObjectWriter::open(&mut out);
                for (name, value) in fields {
                    if let Some(value) = self.resolve(value, depth)? {
                        let out = object.member(self.counted(name)?);
                        // Reserve a byte for the closing brace, so that a large last member is not copied again.
                        out.reserve(value.len() + 1);
                        out.push_str(&value);
                    }
                }
                object.close();
            }
            Literal::Variable(name) => return self.variable(name, depth),
        }
        Ok(Some(out.into()))
    }

    fn variable(&self, name: &str, depth: usize) -> Result<Option<Cow<'a, str>>> {
        match self.variables.get(name) {
            None => Ok(None),
            Some(Variable::Default(literal)) => self.resolve(literal, depth),
            Some(Variable::Given(raw)) => {
                let json = self.counted(raw.get())?;
                LazyJson::check(raw, depth).map_err(|error| match error {
                    ParseError::TooDeep => too_deep(self.context.limits),
                    ParseError::Invalid(error) => {
                        Error::bad_input(format!("the variable `${name}` is invalid: {error}"))
                    }
                })?;
                Ok(Some(json.into()))
            }
        }
    }

    fn counted<'t>(&self, text: &'t str) -> Result<&'t str> {
        self.count_bytes(text.len()).map(|()| text)
    }

    fn count_bytes(&self, bytes: usize) -> Result<()> {
        let allowed = self.context.limits.body;
        if increase(&self.expanded_bytes, bytes) > allowed {
            let hint = "each use of a variable or a fragment counts";
            return Err(Error::too_large("body", ByteSize::b(allowed as u64), hint));
        }
        Ok(())
    }

    /// Counts one distinct value of an `_in` or a `_nin` against the limit.
    pub fn count_listed_value(&self) -> Result<()> {
        if increase(&self.listed_values, 1) > MAX_LISTED_VALUES {
            return Err(Error::too_large("listed values", MAX_LISTED_VALUES, "give `_in` and `_nin` fewer values"));
        }
        Ok(())
    }

    pub fn count_sync_row(&self, batch_max_size: usize) -> Result<()> {
        let allowed = MAX_SYNC_ROWS.max(batch_max_size);
        if increase(&self.sync_rows, 1) > allowed {
            return Err(Error::too_large("sync rows", allowed, "send the rows in several operations"));
        }
        Ok(())
    }

    pub fn count_condition(&self) -> Result<()> {
        let limits = self.context.limits;
        if increase(&self.conditions, 1) > limits.fields { Err(too_many_fields(limits)) } else { Ok(()) }
    }
}

fn increase(counter: &Cell<usize>, amount: usize) -> usize {
    counter.update(|so_far| so_far + amount);
    counter.get()
}
