//! Generates the GraphQL schema from the model, and turns requests into read and write plans.

mod change_sets;
mod document;
mod filter;
mod input;
mod links;
mod mutation;
mod names;
mod operation;
mod plan;
mod query;
mod scalars;
mod schema;

use std::borrow::Cow;
use std::sync::Arc;

use apollo_compiler::collections::HashMap;
use apollo_compiler::response::JsonMap;
use apollo_compiler::schema::Implementers;
use apollo_compiler::validation::Valid;
use apollo_compiler::{ExecutableDocument, Name, Schema, executable, introspection, request};
use bytesize::ByteSize;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::caller::Context;
use super::idempotency::RequestText;
use crate::config::Limits;
use crate::error::{Error, Result, excerpt};
use crate::model::Model;
use change_sets::{Additions, CHANGE_SET_ID};
use document::DocumentCache;
use names::Names;
use operation::Operation;
use plan::RootField;

pub use links::{LinkTarget, Links};
pub use plan::{Plan, stored_response};

/// In bytes. Introspection parses all variables into a tree, which takes far more memory than their text.
const MAX_INTROSPECTION_VARIABLES: usize = 256 << 10;

pub struct Api {
    names: Names,
    published: Valid<Schema>,
    implementers: HashMap<Name, Implementers>,
    documents: DocumentCache,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request<'a> {
    #[serde(borrow)]
    query: Cow<'a, str>,
    #[serde(borrow, default)]
    variables: Option<&'a RawValue>,
    #[serde(default)]
    operation_name: Option<String>,
    #[serde(borrow, default)]
    extensions: Option<&'a RawValue>,
}

impl<'a> Request<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self> {
        let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let request: Self = serde_json::from_slice(json).map_err(|error| {
            Error::bad_input(format!("the body is not a JSON object with a `query`: {}", excerpt(&error.to_string())))
        })?;
        // PHP encodes an empty map as `[]`.
        let extensions = request.extensions.filter(|raw| raw.get() != "[]");
        for (name, given) in [("variables", request.variables), ("extensions", extensions)] {
            if given.is_some_and(|raw| !raw.get().starts_with('{')) {
                return Err(Error::bad_input(format!("`{name}` must be an object")));
            }
        }
        Ok(request)
    }

    pub fn text(&self) -> RequestText<'_> {
        RequestText { query: &self.query, operation_name: self.operation_name.as_deref(), variables: self.variables }
    }
}

fn names(model: &Model, additions: &Additions) -> Names {
    let fields = additions.queries.iter().chain(&additions.mutations).map(|(name, _)| *name).collect();
    Names::new(model, schema::reserved_types(additions), fields)
}

impl Api {
    pub fn new(model: &Model) -> anyhow::Result<Self> {
        let additions = Additions::for_model(model);
        let names = names(model, &additions);
        let published = schema::published(model, &names, &additions)?;
        let documents = DocumentCache::new(&published);
        Ok(Self { names, implementers: published.implementers_map(), documents, published })
    }

    pub fn document(&self, request: &Request, limits: &Limits) -> Result<Arc<Valid<ExecutableDocument>>> {
        self.documents.get(&request.query, limits)
    }

    pub fn operation<'a>(
        &'a self,
        context: Context<'a>,
        document: &'a Valid<ExecutableDocument>,
        request: &Request<'a>,
    ) -> Result<Operation<'a>> {
        let definition = document.operations.get(request.operation_name.as_deref()).map_err(bad_request)?;
        Operation::new(context, &self.names, document, definition, request.variables)
    }

    pub fn plan<'a>(&'a self, operation: Operation<'a>, request: &Request<'a>) -> Result<Plan<'a>> {
        let Operation { context, document, definition, .. } = operation;
        let mut plan = Plan { context, fields: Vec::new(), pages: Vec::new(), mutations: Vec::new() };
        let mut introspected = None;
        for selected in operation.select(&[&definition.selection_set])? {
            let name = selected.field.name.as_str();
            let root = if let Some(&(table, form)) = self.names.mutations.get(name).filter(|_| definition.is_mutation())
            {
                plan.mutations.push(operation.mutation(&context.model.tables[table], form, &selected)?);
                RootField::Table
            } else if let Some(&table) = self.names.queries.get(name) {
                plan.pages.push(operation.page(&context.model.tables[table], &selected)?);
                RootField::Table
            } else if let Some((request, projection)) = operation.change_set_request(&selected)? {
                RootField::ChangeSet(Box::new(request), projection)
            } else if name == CHANGE_SET_ID {
                RootField::OpenedSetId
            } else if name == "__typename" {
                RootField::Constant(format!("\"{}\"", definition.object_type()))
            } else {
                let results = match &mut introspected {
                    Some(results) => results,
                    none => none.insert(self.introspect(document, definition, request)?),
                };
                RootField::Constant(serde_json::to_string(&results.get(selected.name)).map_err(Error::internal)?)
            };
            plan.fields.push((selected.name, root));
        }
        if plan.has_decision() && !plan.mutations.is_empty() {
            return Err(Error::bad_input(
                "an undo, an approval or a rejection cannot share an operation with writes to tables",
            ));
        }
        Ok(plan)
    }

    fn introspect(
        &self,
        document: &Valid<ExecutableDocument>,
        operation: &executable::Operation,
        request: &Request,
    ) -> Result<JsonMap> {
        introspection::check_max_depth(document, operation)
            .map_err(|_| Error::too_large("introspection depth", 2, "nest lists of fields and types less deeply"))?;
        let given = request.variables.map_or("{}", RawValue::get);
        if given.len() > MAX_INTROSPECTION_VARIABLES {
            let allowed = ByteSize::b(MAX_INTROSPECTION_VARIABLES as u64);
            return Err(Error::too_large("introspection variables", allowed, "ask for the schema by itself"));
        }
        let given = serde_json::from_str(given);
        let given = given.map_err(|error| Error::bad_input(format!("`variables` is invalid: {error}")))?;
        let variables =
            request::coerce_variable_values(self.documents.schema(), operation, &given).map_err(bad_request)?;
        let response =
            introspection::partial_execute(&self.published, &self.implementers, document, operation, &variables);
        Ok(response.map_err(bad_request)?.data.unwrap_or_default())
    }
}

fn bad_request(error: request::RequestError) -> Error {
    Error::bad_input(error.message().to_string())
}

/// Renders an error response. As GraphQL specifies, it has `"data": null` only if execution had begun.
pub fn error_response(error: &Error, has_run: bool) -> String {
    let errors = serde_json::json!([{ "message": error.message, "extensions": { "code": error.code.as_str() } }]);
    if has_run { format!("{{\"errors\":{errors},\"data\":null}}") } else { format!("{{\"errors\":{errors}}}") }
}
