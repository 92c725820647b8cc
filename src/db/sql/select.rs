//! Builds SELECT statements on a user's table. The table has the alias `t`, and the input rows to match have `m`.

use super::{Clauses, Dialect, Query, join, qualified, quote};
use crate::db::{Comparison, Filter, Fold, Page, RowSource, Select, Sort};
use crate::model::TenantKey;
use crate::model::catalog::{Column, Table};
use crate::value::Kind;

/// Builds the query for `select`. Its first column is the number of the matching input row.
pub fn rows<D: Dialect>(select: &Select) -> Query<D> {
    let RowSource { table, matching, .. } = select.source;
    let mut params = Vec::new();
    let columns = table.columns_at(select.columns);
    let [from, condition] = &source::<D>(&mut params, &select.source);
    let is_first_mention = |(at, sort): &(usize, &Sort)| select.sort[..*at].iter().all(|it| it.column != sort.column);
    let sorts = select.sort.iter().enumerate().filter(is_first_mention).map(|(_, sort)| order::<D>(table, sort));
    let matches_many = matching.is_some_and(|matching| matching.values.len() > 1);
    let max_rows = |params: &mut _| select.max_rows.map(|max_rows| D::integer(params, max_rows as i64));

    let text = match select.page {
        Some(page) if matches_many => {
            let limit = max_rows(&mut params);
            let clauses =
                Clauses { from, condition, order: &join(sorts, ", "), limit: limit.as_deref(), ..Clauses::default() };
            page_per_input::<D>(&mut params, &columns, clauses, page)
        }
        page => {
            let number = if matches_many { "m.n" } else { "1" };
            let outputs = &(number.to_owned() + &outputs::<D>(&columns));
            let order = &join(matches_many.then(|| number.to_owned()).into_iter().chain(sorts), ", ");
            let (limit, offset) = match page {
                // An inline limit lets the planner reuse one plan. Offsets vary too much for that, so they are bound.
                Some(Page { limit, offset }) => {
                    let limit = limit.min(select.max_rows.unwrap_or(limit));
                    (Some(limit.to_string()), (offset > 0 && limit > 0).then(|| D::integer(&mut params, offset as i64)))
                }
                None => (max_rows(&mut params), None),
            };
            let clauses =
                Clauses { outputs, from, condition, order, limit: limit.as_deref(), offset: offset.as_deref() };
            match select.lock {
                Some(lock) => D::locking(&mut params, clauses, lock, table.lock_column.as_deref()),
                None => clauses.select::<D>(),
            }
        }
    };
    Query { max_bytes: select.max_bytes, ..Query::new(text, params, numbered_kinds(&columns)) }
}

/// Pages each input's rows with `row_number()`, which takes one pass whether or not the foreign key has an index.
fn page_per_input<D: Dialect>(params: &mut Vec<D::Param>, columns: &[&Column], rows: Clauses, page: Page) -> String {
    let indexed = || columns.iter().enumerate();
    let inner: String = indexed().map(|(index, column)| format!(", {} AS c{index}", qualified(column))).collect();
    let outputs: String =
        indexed().map(|(index, column)| format!(", {}", D::output(column, &format!("p.c{index}")))).collect();
    let Clauses { from, condition, order, limit, .. } = rows;
    let order = if order.is_empty() { D::ANY_ORDER } else { order };
    let order_by = if order.is_empty() { "" } else { " ORDER BY " };
    let first = D::integer(params, page.offset as i64);
    let last = D::integer(params, (page.offset + page.limit) as i64);
    let row_number = format!("row_number() OVER (PARTITION BY m.n{order_by}{order})");
    let clauses = Clauses {
        outputs: &format!("p.n{outputs}"),
        from: &format!("(SELECT m.n, {row_number} AS r{inner} FROM {from} WHERE {condition}) p"),
        condition: &format!("p.r > {first} AND p.r <= {last}"),
        order: "p.n, p.r",
        limit,
        offset: None,
    };
    clauses.select::<D>()
}

/// Builds a query for each input's number and row count. Inputs that match no row are left out.
pub fn count<D: Dialect>(rows: &RowSource) -> Query<D> {
    let mut params = Vec::new();
    let [from, condition] = source::<D>(&mut params, rows);
    let text = match rows.matching {
        Some(_) => format!("SELECT m.n, count(*) FROM {from} WHERE {condition} GROUP BY m.n"),
        None => format!("SELECT 1, count(*) FROM {from} WHERE {condition}"),
    };
    Query::of_integers(text, params, 2)
}

/// Returns the columns of `t` for a select list, each preceded by a comma.
pub fn outputs<D: Dialect>(columns: &[&Column]) -> String {
    columns.iter().fold(String::with_capacity(256), |list, column| list + ", " + &D::output(column, &qualified(column)))
}

pub fn numbered_kinds(columns: &[&Column]) -> Vec<Kind> {
    [Kind::BigInt].into_iter().chain(columns.iter().map(|column| column.kind.clone())).collect()
}

/// Returns the FROM and WHERE clauses, without their keywords.
fn source<D: Dialect>(params: &mut Vec<D::Param>, source: &RowSource) -> [String; 2] {
    let table = D::table(&source.table.schema, &source.table.name);
    let filter = condition::<D>(params, source.table, source.filter);
    let Some(matching) = source.matching else { return [table + " t", filter] };
    let columns = source.table.columns_at(matching.columns);
    if let Some((parent, referenced)) = matching.parent.filter(|_| D::PARENT_DECIDES_EQUALITY) {
        let referenced = parent.columns_at(referenced);
        let equal = |(index, (parent_column, child_column)): (usize, (&&Column, &&Column))| {
            let cell = format!("o.{}", quote(&parent_column.name));
            format!(
                "{} AND {cell} = {}",
                D::equals(parent_column, &cell, &format!("m.c{index}")),
                qualified(child_column)
            )
        };
        let inputs = D::rows(params, &referenced, matching.values);
        let parent = D::table(&parent.schema, &parent.name);
        let pairs = join(referenced.iter().zip(&columns).enumerate().map(equal), " AND ");
        return [format!("{inputs} m CROSS JOIN {parent} o CROSS JOIN {table} t"), format!("{pairs} AND {filter}")];
    }
    let inputs = D::rows(params, &columns, matching.values);
    let hint = if matching.columns == source.table.key { D::primary_key_hint(source.table) } else { String::new() };
    [format!("{inputs} m {} {table} t{hint}", D::LOOP_JOIN), format!("{} AND {filter}", matches::<D>(&columns))]
}

/// Returns the condition that `columns` of `t` equal the first columns of `m`.
pub fn matches<D: Dialect>(columns: &[&Column]) -> String {
    let equal = |(index, column): (usize, &&Column)| D::equals(column, &qualified(column), &format!("m.c{index}"));
    join(columns.iter().enumerate().map(equal), " AND ")
}

fn order<D: Dialect>(table: &Table, sort: &Sort) -> String {
    let column = &table.columns[sort.column];
    let expression = D::comparable(column, &qualified(column));
    match (column.is_nullable, sort.is_descending) {
        (true, is_descending) => D::sort_key(&expression, is_descending),
        (false, true) => expression + " DESC",
        (false, false) => expression,
    }
}

pub fn condition<D: Dialect>(params: &mut Vec<D::Param>, table: &Table, filter: &Filter) -> String {
    let left = |column: usize| D::comparable(&table.columns[column], &qualified(&table.columns[column]));
    match filter {
        Filter::All(parts) => balanced::<D>(params, table, parts, "AND", "1 = 1"),
        Filter::Any(parts) => balanced::<D>(params, table, parts, "OR", "1 = 0"),
        Filter::Not(inner) => format!("NOT ({})", condition::<D>(params, table, inner)),
        Filter::IsNull(column) => format!("{} IS NULL", qualified(&table.columns[*column])),
        Filter::HasInitialValue(position) => {
            let column = &table.columns[*position];
            D::equals_literal(column, &qualified(column), column.initial_sql.as_deref().unwrap_or("NULL"))
        }
        Filter::Sql(condition) => condition.to_string(),
        // Only PostgreSQL has inheritance.
        Filter::StoredIn(object_id) => format!("t.tableoid = {object_id}::oid"),
        Filter::JsonMember(column, name, value) => {
            D::has_member(params, &qualified(&table.columns[*column]), name, value)
        }
        Filter::ReferencedBy { column, from, by, filter } => format!(
            "EXISTS (SELECT 1 FROM (SELECT {} AS pointer FROM {} t WHERE {}) p WHERE p.pointer = {})",
            qualified(&from.columns[*by]),
            D::table(&from.schema, &from.name),
            condition::<D>(params, from, filter),
            qualified(&table.columns[*column]),
        ),
        Filter::References { columns, key, filter } => references::<D>(params, &table.columns_at(columns), key, filter),
        Filter::Folded { column, member, fold, text } => {
            let whole = qualified(&table.columns[*column]);
            let actual = member.as_ref().map_or(whole.clone(), |name| D::member_text(&whole, name));
            let function = match fold {
                Fold::TrailingSpaces => "rtrim",
                Fold::Case => "lower",
            };
            let [actual, given] = [actual, D::text(params, text)].map(|text| format!("{function}({text})"));
            D::identical(&Column::new("", Kind::Text, "text"), &actual, &given)
        }
        Filter::Like(column, pattern) => {
            D::like(params, &table.columns[*column], &qualified(&table.columns[*column]), pattern)
        }
        Filter::Compare(position, comparison, value) => {
            let column = &table.columns[*position];
            let given = D::comparable(column, &D::value(params, column, value));
            let operator = match comparison {
                Comparison::Identical => return D::identical(column, &left(*position), &given),
                Comparison::Equal => "=",
                Comparison::Less => "<",
                Comparison::AtMost => "<=",
                Comparison::Greater => ">",
                Comparison::AtLeast => ">=",
            };
            format!("{} {operator} {given}", left(*position))
        }
        Filter::In(position, values) => {
            let column = &table.columns[*position];
            let rows: Vec<_> = values.iter().map(|value| vec![value.clone()]).collect();
            let list = D::rows(params, &[column], &rows);
            format!("{} IN (SELECT {} FROM {list} l)", left(*position), D::comparable(column, "l.c0"))
        }
    }
}

/// Builds `Filter::References`. The parent is also aliased `t`, inside a subquery that planners flatten into a join.
fn references<D: Dialect>(params: &mut Vec<D::Param>, columns: &[&Column], key: &TenantKey, filter: &Filter) -> String {
    let referenced = key.parent.columns_at(&key.fk.referenced).into_iter().enumerate();
    let outputs = join(referenced.map(|(index, column)| format!("{} AS c{index}", qualified(column))), ", ");
    // Only PostgreSQL has inheritance.
    let only = if key.parent_has_descendants { "ONLY " } else { "" };
    // The parent's column goes on the left, so that it decides the collation, as it does for the foreign key.
    let pairs = columns.iter().enumerate().map(|(index, column)| format!("p.c{index} = {}", qualified(column)));
    format!(
        "EXISTS (SELECT 1 FROM (SELECT {outputs} FROM {only}{} t WHERE {}) p WHERE {})",
        D::table(&key.parent.schema, &key.parent.name),
        condition::<D>(params, &key.parent, filter),
        join(pairs, " AND "),
    )
}

/// Joins `parts` with `operator` as a balanced tree, because some databases limit the depth of an expression.
fn balanced<D: Dialect>(
    params: &mut Vec<D::Param>,
    table: &Table,
    parts: &[Filter],
    operator: &str,
    empty: &str,
) -> String {
    match parts {
        [] => empty.to_owned(),
        [only] => condition::<D>(params, table, only),
        _ => {
            let branches = parts.chunks(parts.len().div_ceil(D::MAX_OPERANDS));
            let branches = branches.map(|parts| balanced::<D>(params, table, parts, operator, empty));
            format!("({})", join(branches, &format!(" {operator} ")))
        }
    }
}
