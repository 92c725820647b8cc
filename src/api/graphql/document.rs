//! Parses and validates GraphQL documents, enforces the limits on their size, and caches the results.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use apollo_compiler::ast::{Definition, Document, Selection, Value};
use apollo_compiler::parser::Parser;
use apollo_compiler::validation::{DiagnosticList, Valid};
use apollo_compiler::{ExecutableDocument, Name, Schema};
use lru::LruCache;
use parking_lot::Mutex;

use super::schema;
use crate::config::Limits;
use crate::error::{Error, Result};

const CACHED_DOCUMENTS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const MAX_CACHED_BYTES: usize = 8 << 10;
/// A lexer token takes far more memory than its text, so large inputs belong in variables.
const MAX_TOKENS: usize = 2_000_000;
/// Bounds the cost of validation, which visits a shared fragment once for each operation.
const MAX_OPERATIONS: usize = 100;

/// Validating an object literal is quadratic in its members. No table has more columns than this.
const MAX_LITERAL_MEMBERS: usize = 2000;
/// Each introspection field can expand to the whole schema. Standard clients use about 250.
const MAX_INTROSPECTION_FIELDS: usize = 1000;

pub struct DocumentCache {
    schema: Valid<Schema>,
    cache: Mutex<LruCache<String, Arc<Valid<ExecutableDocument>>>>,
}

pub fn too_deep(limits: &Limits) -> Error {
    Error::too_large("depth", limits.depth, "nest the query and its inputs less deeply")
}

pub fn too_many_fields(limits: &Limits) -> Error {
    Error::too_large("fields", limits.fields, "use fewer fields, variables and filter conditions")
}

impl DocumentCache {
    pub fn new(published: &Valid<Schema>) -> Self {
        Self { schema: schema::lenient(published), cache: Mutex::new(LruCache::new(CACHED_DOCUMENTS)) }
    }

    pub fn schema(&self) -> &Valid<Schema> {
        &self.schema
    }

    pub fn get(&self, text: &str, limits: &Limits) -> Result<Arc<Valid<ExecutableDocument>>> {
        if text.len() > MAX_CACHED_BYTES {
            return self.validate(text, limits).map(Arc::new);
        }
        if let Some(document) = self.cache.lock().get(text) {
            return Ok(document.clone());
        }
        let document = Arc::new(self.validate(text, limits)?);
        self.cache.lock().put(text.to_owned(), document.clone());
        Ok(document)
    }

    fn validate(&self, text: &str, limits: &Limits) -> Result<Valid<ExecutableDocument>> {
        // An input value nests inside a selection, and each of the two may use the full depth.
        let recursion = 2 * limits.depth + 2;
        let mut parser = Parser::new().recursion_limit(recursion).token_limit(MAX_TOKENS);
        let mut document = parser.parse_ast(text, "query").map_err(|failure| {
            if parser.recursion_reached() > recursion {
                too_deep(limits)
            } else if parser.tokens_reached() > MAX_TOKENS {
                Error::too_large("tokens", MAX_TOKENS, "send large inputs as variables")
            } else {
                invalid_document(&failure.errors)
            }
        })?;
        check_limits(&document, limits)?;
        for definition in &mut document.definitions {
            if let Definition::OperationDefinition(operation) = definition {
                for variable in &mut operation.make_mut().variables {
                    schema::loosen(&mut variable.make_mut().ty);
                }
            }
        }
        document.to_executable_validate(&self.schema).map_err(|failure| invalid_document(&failure.errors))
    }
}

fn invalid_document(errors: &DiagnosticList) -> Error {
    const SHOWN: usize = 5;
    const SHOWN_CHARACTERS: usize = 300;
    let describe = errors.iter().take(SHOWN).map(|error| {
        let location =
            error.line_column_range().map(|at| format!(" (line {}, column {})", at.start.line, at.start.column));
        error.error.to_string().chars().take(SHOWN_CHARACTERS).collect::<String>() + &location.unwrap_or_default()
    });
    Error::bad_input(describe.collect::<Vec<_>>().join("; "))
}

/// Checks the document, with its fragments expanded, against `depth`, `fields` and the fixed limits above.
fn check_limits(document: &Document, limits: &Limits) -> Result<()> {
    let fragments = document.definitions.iter().filter_map(Definition::as_fragment_definition);
    let fragments = fragments.map(|fragment| (&fragment.name, &fragment.selection_set[..])).collect();
    let mut checker = LimitChecker { limits, fragments, expanding: Vec::new(), fields: 0, introspection_fields: 0 };
    let operations: Vec<_> = document.definitions.iter().filter_map(Definition::as_operation_definition).collect();
    if operations.len() > MAX_OPERATIONS {
        return Err(Error::too_large("operations", MAX_OPERATIONS, "send only the operation that is to run"));
    }
    for operation in operations {
        checker.fields += operation.variables.len();
        checker.selections(&operation.selection_set, 1)?;
    }
    if checker.introspection_fields > MAX_INTROSPECTION_FIELDS {
        return Err(Error::too_large("introspection fields", MAX_INTROSPECTION_FIELDS, "ask for the schema once"));
    }
    let is_wide = |definition: &Definition| match definition {
        Definition::OperationDefinition(operation) => has_wide_literal(&operation.selection_set),
        Definition::FragmentDefinition(fragment) => has_wide_literal(&fragment.selection_set),
        _ => false,
    };
    if document.definitions.iter().any(is_wide) {
        return Err(Error::too_large("literal members", MAX_LITERAL_MEMBERS, "send a large object as a variable"));
    }
    Ok(())
}

fn has_wide_literal(selections: &[Selection]) -> bool {
    fn is_wide(value: &Value) -> bool {
        match value {
            Value::Object(members) => members.len() > MAX_LITERAL_MEMBERS || members.iter().any(|(_, it)| is_wide(it)),
            Value::List(items) => items.iter().any(|item| is_wide(item)),
            _ => false,
        }
    }
    selections.iter().any(|selection| match selection {
        Selection::Field(field) => {
            field.arguments.len() > MAX_LITERAL_MEMBERS
                || field.arguments.iter().any(|argument| is_wide(&argument.value))
                || has_wide_literal(&field.selection_set)
        }
        Selection::InlineFragment(inline) => has_wide_literal(&inline.selection_set),
        Selection::FragmentSpread(_) => false,
    })
}

struct LimitChecker<'a> {
    limits: &'a Limits,
    fragments: HashMap<&'a Name, &'a [Selection]>,
    expanding: Vec<&'a Name>,
    fields: usize,
    introspection_fields: usize,
}

impl<'a> LimitChecker<'a> {
    fn selections(&mut self, selections: &'a [Selection], depth: usize) -> Result<()> {
        if !selections.is_empty() && depth.max(self.expanding.len()) > self.limits.depth {
            return Err(too_deep(self.limits));
        }
        self.fields += selections.len();
        if self.fields > self.limits.fields {
            return Err(too_many_fields(self.limits));
        }
        for selection in selections {
            match selection {
                Selection::Field(field) => {
                    let before = self.fields;
                    self.selections(&field.selection_set, depth + 1)?;
                    self.introspection_fields += if field.name.starts_with("__") { self.fields - before } else { 0 };
                }
                Selection::InlineFragment(inline) => self.selections(&inline.selection_set, depth)?,
                // Validation reports a fragment that is missing or that spreads itself.
                Selection::FragmentSpread(spread) if self.expanding.contains(&&spread.fragment_name) => {}
                Selection::FragmentSpread(spread) => {
                    self.expanding.push(&spread.fragment_name);
                    self.selections(self.fragments.get(&spread.fragment_name).copied().unwrap_or_default(), depth)?;
                    self.expanding.pop();
                }
            }
        }
        Ok(())
    }
}
