//! A sink's `filter`: a CEL expression over an event.

use std::collections::HashMap;
use std::sync::Arc;

use cel::common::ast::{EntryExpr, Expr, IdedExpr, LiteralValue, operators};
use cel::{Context, Env, ExecutionError, Program, Value};

use crate::event::Event;
use crate::problem::{Problems, Spanned, suggest};
use crate::value::Json;
use crate::value::json::{self, MAX_DEPTH, ParseError};

const VARIABLES: [&str; 6] = ["op", "table", "tenant", "data", "old", "changed"];
/// Bounds the recursion of parsing and evaluation, which is as deep as a chain of operators is long.
const MAX_LENGTH: usize = 2000;

pub struct CelFilter {
    pub source: String,
    program: Program,
    env: Arc<Env>,
    reads_data: bool,
    reads_old: bool,
    reads_changed: bool,
    pub reads_tenant: bool,
    reads_op: bool,
    reads_table: bool,
    /// The payload's fields that it reads, if it reads them only as `data.name` or `old.name`.
    fields: Option<Vec<String>>,
}

/// A part of a filter that the filter compares with a literal, such as `data.region` in `data.region == 'eu'`.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    filter: &'a CelFilter,
    expression: &'a IdedExpr,
}

#[derive(PartialEq, Eq, Hash)]
pub enum Literal {
    Integer(i64),
    Text(String),
}

impl PartialEq for Operand<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.expression == other.expression
    }
}

impl Operand<'_> {
    /// Returns whether the comparison of this operand is all that its filter does.
    pub fn is_whole_filter(self) -> bool {
        matches!(&self.filter.program.expression().expr, Expr::Call(call) if call.func_name == operators::EQUALS)
    }

    /// Returns `None` if the evaluation fails, or its result is neither an integer nor a string.
    pub fn evaluate(self, event: &Event) -> Option<Literal> {
        match Value::resolve(self.expression, &self.filter.context(event).ok()?).ok()? {
            Value::Int(number) => Some(Literal::Integer(number)),
            Value::String(text) => Some(Literal::Text(text.to_string())),
            _ => None,
        }
    }
}

impl CelFilter {
    /// Returns a test `operand == literal` that the filter requires: the whole filter, or one term of its `&&`.
    pub fn required_equality(&self) -> Option<(Operand<'_>, Literal)> {
        let mut terms = vec![self.program.expression()];
        while let Some(term) = terms.pop() {
            let Expr::Call(call) = &term.expr else { continue };
            match (&*call.func_name, &call.args[..]) {
                (operators::LOGICAL_AND, both) => terms.extend(both.iter().rev()),
                (operators::EQUALS, [expression, IdedExpr { expr: Expr::Literal(literal), .. }]) => {
                    let literal = match literal {
                        LiteralValue::Int(number) => Literal::Integer(**number),
                        LiteralValue::String(text) => Literal::Text(text.to_string()),
                        _ => continue,
                    };
                    return Some((Operand { filter: self, expression }, literal));
                }
                _ => {}
            }
        }
        None
    }

    pub fn compile(text: &Spanned<String>, problems: &mut Problems) -> Option<Self> {
        let hint = "write a CEL condition, such as `op != 'delete' && data.total > 100`";
        Self::parse(&text.value)
            .map_err(|(message, advice)| problems.error(text.span, message, advice.unwrap_or(hint.into())))
            .ok()
    }

    /// Compiles and validates the filter. The error is a message and an optional hint.
    fn parse(text: &str) -> Result<Self, (String, Option<String>)> {
        if text.len() > MAX_LENGTH {
            return Err((format!("the filter is longer than {MAX_LENGTH} bytes"), Some("shorten it".into())));
        }
        let env = Arc::new(Env::stdlib());
        let program = env.compile(text).map_err(|failure| {
            let first = failure.errors.first().map(|it| format!(" at {}:{}: {}", it.pos.0, it.pos.1, it.msg));
            (format!("the filter is not valid CEL{}", first.unwrap_or_default()), None)
        })?;
        let [reads_op, reads_table, reads_tenant, reads_data, reads_old, reads_changed] =
            VARIABLES.map(|name| program.references().has_variable(name));
        let fields = fields_read(program.expression());
        let filter = Self {
            source: text.to_owned(),
            program,
            env,
            reads_data,
            reads_old,
            reads_changed,
            reads_tenant,
            reads_op,
            reads_table,
            fields,
        };
        if let Some(name) = filter.first_unknown(filter.program.expression(), &VARIABLES) {
            return Err((format!("the filter knows nothing called `{name}`"), Some(suggest(name, VARIABLES))));
        }
        let sample = Event { aggregate: "schema.table".into(), op: "insert".into(), ..Event::default() };
        let sample = Event { payload: "{}".into(), tenant: Some(String::new()), ..sample };
        match filter.evaluate(&sample) {
            Err(why) if !filter.reads_row() && !filter.reads_tenant => {
                Err((format!("the filter fails on any event: {why}"), None))
            }
            Ok(Value::Bool(_)) | Err(_) => Ok(filter),
            Ok(_) => Err(("the filter gives something other than true or false".into(), None)),
        }
    }

    /// Returns the first undefined variable or function. The CEL library would report it only when an event reaches it.
    fn first_unknown<'a>(&self, node: &'a IdedExpr, bound: &[&str]) -> Option<&'a str> {
        let search =
            |nodes: Vec<&'a IdedExpr>, bound: &[&str]| nodes.into_iter().find_map(|it| self.first_unknown(it, bound));
        let is_undeclared = |text: &str| {
            let value = self.env.compile(text).map(|program| program.execute(&Context::with_env(self.env.clone())));
            matches!(value, Ok(Err(ExecutionError::UndeclaredReference(_))))
        };
        // An operator is a call too, with a name such as `_&&_`.
        let is_unknown_function = |name: &str| {
            name.starts_with(char::is_alphabetic)
                && is_undeclared(&format!("{name}(0)"))
                && is_undeclared(&format!("''.{name}(0)"))
        };
        match &node.expr {
            Expr::Ident(name) => (!bound.contains(&&**name) && is_undeclared(name)).then_some(name),
            Expr::Call(call) if is_unknown_function(&call.func_name) => Some(&call.func_name),
            Expr::Comprehension(it) => {
                let inner =
                    [bound, &[&it.iter_var, &it.accu_var, it.iter_var2.as_deref().unwrap_or_default()]].concat();
                search(vec![&it.iter_range], bound).or_else(|| search(vec![&it.loop_step, &it.result], &inner))
            }
            Expr::Struct(literal) => Some(&literal.type_name),
            _ => search(children(node), bound),
        }
    }

    /// Returns whether the event passes. The error is stored and logged, so it must not quote the event's data.
    pub fn passes(&self, event: &Event) -> Result<bool, String> {
        let why = match self.evaluate(event) {
            Ok(Value::Bool(passes)) => return Ok(passes),
            Ok(_) => "it gave neither true nor false",
            Err(why) => why,
        };
        Err(format!("the filter failed: {why}"))
    }

    /// Returns `false` only if the filter rejects this operation on the table for any data, and for any tenant if none
    /// is given. An undeclared variable evaluates to an error, which `&&` and `||` ignore if their other side decides.
    pub fn may_pass(&self, op: &str, table: &str, tenant: Option<&str>) -> bool {
        self.decision_without_row(op, table, tenant) != Some(false)
    }

    /// Returns `false` only if the filter rejects every event of the tenant.
    pub fn may_pass_tenant(&self, tenant: &str) -> bool {
        let mut context = Context::with_env(self.env.clone());
        context.add_variable_from_value("tenant", tenant);
        !matches!(self.program.execute(&context), Ok(Value::Bool(false)))
    }

    pub fn reads_row(&self) -> bool {
        self.reads_data || self.reads_old || self.reads_changed
    }

    pub fn may_read(&self, field: &str) -> bool {
        self.reads_row() && self.fields.as_ref().is_none_or(|fields| fields.iter().any(|it| it == field))
    }

    /// Returns whether `old` or `changed` may decide on this operation on the table.
    pub fn needs_previous(&self, op: &str, table: &str) -> bool {
        (self.reads_old || self.reads_changed) && self.decision_without_row(op, table, None).is_none()
    }

    /// Returns `None` if the row, or a tenant that is not given, may decide.
    pub fn decision_without_row(&self, op: &str, table: &str, tenant: Option<&str>) -> Option<bool> {
        let mut context = Context::with_env(self.env.clone());
        context.add_variable_from_value("op", op);
        context.add_variable_from_value("table", table);
        if let Some(tenant) = tenant {
            context.add_variable_from_value("tenant", tenant);
        }
        if let Ok(Value::Bool(passes)) = self.program.execute(&context) { Some(passes) } else { None }
    }

    fn parse_payload(&self, payload: &str) -> Result<Json, ParseError> {
        let Some((fields, members)) = self.fields.as_ref().and_then(|it| Some((it, json::members(payload).ok()?)))
        else {
            return Json::parse(payload, MAX_DEPTH);
        };
        let read = members.into_iter().filter(|(name, _)| fields.iter().any(|field| field == name));
        let parsed = read.map(|(name, raw)| Ok((name.into_owned(), Json::from_raw(raw, MAX_DEPTH - 1)?)));
        parsed.collect::<Result<_, _>>().map(Json::Object)
    }

    /// Binds only the variables that the filter reads, since each costs several allocations for every event.
    fn context(&self, event: &Event) -> Result<Context<'static, 'static>, &'static str> {
        let mut context = Context::with_env(self.env.clone());
        if self.reads_op {
            context.add_variable_from_value("op", event.op.as_str());
        }
        if self.reads_table {
            context.add_variable_from_value("table", &*event.aggregate);
        }
        if self.reads_tenant {
            context.add_variable_from_value("tenant", event.tenant.as_deref());
        }
        let parse = |row| self.parse_payload(row).map_err(|_| "the payload is nested too deep, or is not valid text");
        if self.reads_data {
            context.add_variable_from_value("data", value(parse(&event.payload)?));
        }
        if self.reads_old {
            context.add_variable_from_value("old", value(parse(event.old_row().unwrap_or("null"))?));
        }
        if self.reads_changed {
            context.add_variable_from_value(
                "changed",
                Vec::from_iter(event.changed_fields().iter().map(|it| it.to_string())),
            );
        }
        Ok(context)
    }

    fn evaluate(&self, event: &Event) -> Result<Value, &'static str> {
        self.program.execute(&self.context(event)?).map_err(|error| match error {
            ExecutionError::NoSuchKey(_) => {
                "the event lacks a field that it reads; test for that with `has(data.name)`"
            }
            ExecutionError::NoSuchOverload(_)
            | ExecutionError::ValuesNotComparable(..)
            | ExecutionError::UnsupportedBinaryOperator(..)
            | ExecutionError::UnexpectedType { .. } => "a value is null, or of another type than it expects",
            _ => "an operation or a function could not be carried out on the event's values",
        })
    }
}

fn children(node: &IdedExpr) -> Vec<&IdedExpr> {
    fn parts(entry: &EntryExpr) -> Vec<&IdedExpr> {
        match entry {
            EntryExpr::MapEntry(entry) => vec![&entry.key, &entry.value],
            EntryExpr::StructField(field) => vec![&field.value],
        }
    }
    match &node.expr {
        Expr::Call(call) => call.target.as_deref().into_iter().chain(&call.args).collect(),
        Expr::Comprehension(it) => vec![&it.iter_range, &it.accu_init, &it.loop_cond, &it.loop_step, &it.result],
        Expr::List(list) => list.elements.iter().collect(),
        Expr::Map(map) => map.entries.iter().flat_map(|entry| parts(&entry.expr)).collect(),
        Expr::Struct(literal) => literal.entries.iter().flat_map(|entry| parts(&entry.expr)).collect(),
        Expr::Select(select) => vec![&select.operand],
        Expr::Ident(_) | Expr::Literal(_) | Expr::Unspecified => Vec::new(),
    }
}

/// Returns `None` if `data` or `old` is used in any other way than `data.name`.
fn fields_read(node: &IdedExpr) -> Option<Vec<String>> {
    let is_data = |node: &IdedExpr| matches!(&node.expr, Expr::Ident(name) if name == "data" || name == "old");
    match &node.expr {
        Expr::Select(select) if is_data(&select.operand) => Some(vec![select.field.clone()]),
        _ if is_data(node) => None,
        _ => children(node).into_iter().map(fields_read).collect::<Option<Vec<_>>>().map(|fields| fields.concat()),
    }
}

fn value(json: Json) -> Value {
    match json {
        Json::Null => Value::Null,
        Json::Bool(truth) => Value::Bool(truth),
        Json::Number(digits) => (digits.parse().map(Value::Int).or_else(|_| digits.parse().map(Value::UInt)))
            .unwrap_or_else(|_| Value::Float(digits.parse().unwrap_or(f64::NAN))),
        Json::String(text) => text.into(),
        Json::List(items) => Vec::from_iter(items.into_iter().map(value)).into(),
        Json::Object(members) => {
            members.into_iter().map(|(name, it)| (name, value(it))).collect::<HashMap<_, _>>().into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(filter: &str, payload: &str) -> Result<bool, String> {
        let event = Event { op: "update".into(), aggregate: "a.b".into(), payload: payload.into(), ..Event::default() };
        CelFilter::parse(filter).map_err(|(message, _)| message)?.passes(&event)
    }

    #[test]
    fn numbers_compare_by_value_and_long_integers_stay_exact() {
        let payload = r#"{"total": 100.50, "n": 9007199254740993, "tags": ["a"], "none": null}"#;
        for filter in [
            "data.total > 100 && data.total < 100.6",
            "data.n == 9007199254740993 && data.n != 9007199254740992",
            "data.tags.exists(tag, tag.startsWith('a')) && size(data.tags) == 1 && type(data.n) == int",
            "tenant == null && op in ['update'] && table.matches('^a[.]') && data.none == null",
            "!has(data.missing) || data.missing > 1",
            "data.n > 1 && size(data) == 4 && data['total'] > 100 && 'tags' in data",
        ] {
            assert_eq!(passes(filter, payload), Ok(true), "{filter}");
        }
    }

    #[test]
    fn only_what_holds_for_any_row_keeps_a_barrier_out() {
        for (filter, may_pass) in [
            ("has(data.paid) && tenant == 'acme'", true),
            ("op == 'insert' || data.n > 1", true),
            ("op == 'insert' && data.n > 1", false),
            ("data.n > 1 && table == 'a.c'", false),
        ] {
            assert_eq!(CelFilter::parse(filter).ok().unwrap().may_pass("delete", "a.b", None), may_pass, "{filter}");
        }
    }

    #[test]
    fn unknown_names_are_found_where_evaluation_would_not_reach() {
        for (filter, name) in [
            ("true || dat.x", "dat"),
            ("op == 'x' && data.x.beginsWith('a')", "beginsWith"),
            ("data.x.all(a, lenght(a) > 1)", "lenght"),
            ("data.x.all(a, true) && a", "a"),
        ] {
            assert_eq!(passes(filter, "{}"), Err(format!("the filter knows nothing called `{name}`")));
        }
    }

    #[test]
    fn a_failure_quotes_no_value_and_no_expression_overflows_the_stack() {
        for filter in ["data.secret > 1", "int(data.secret) > 1", "data[data.secret] == 1", "data.secret"] {
            let why = passes(filter, r#"{"secret": "hunter2"}"#).unwrap_err();
            assert!(why.starts_with("the filter failed") && !why.contains("hunter2"), "{why}");
        }
        let nested = ["(".repeat(MAX_LENGTH / 2 - 4), "true".into(), ")".repeat(MAX_LENGTH / 2 - 4)].concat();
        assert!(passes(&nested, "{}").is_err());
        for chain in ["1+".repeat(MAX_LENGTH / 2 - 4) + "1<0", "data".to_owned() + &".a".repeat(MAX_LENGTH / 2 - 4)] {
            assert_ne!(passes(&chain, "{}"), Ok(true));
        }
    }
}
