//! Builds and runs writes in T-SQL. OUTPUT shows rows as they were before any trigger ran, and cannot say which input
//! produced each. So written rows are read back by key wherever the key is known.

use super::SqlServer;
use super::dialect::bytes_of;
use super::input::Param;
use super::session::Session;
use super::types::{is_identity, is_non_unicode, is_uuid, widened};
use crate::db::sql::{Dialect, Query, join, numbered, quote, select};
use crate::db::{Numbered, Write};
use crate::error::{Error, Result};
use crate::event::Op;
use crate::model::catalog::Column;
use crate::value::{Kind, Row, pick};

/// The batch size when each row needs an INSERT of its own.
const INSERTS_PER_ROUND_TRIP: usize = 50;

type Statement = Query<SqlServer>;

pub async fn run(session: &mut Session, write: &Write<'_>) -> Result<Vec<Numbered>> {
    let writer = Writer::new(write);
    let Write { table, op, returning, .. } = write;
    for (column, check) in writer.character_checks() {
        if !session.run(check).await?.is_empty() {
            return Err(Error::bad_input(format!("a text has a character that the code page of `{column}` lacks")));
        }
    }
    match op {
        Op::Insert if table.intercepts_inserts && !returning.is_empty() => Err(Error::bad_input(format!(
            "SQL Server does not say which row of `{}` was stored, since it has an INSTEAD OF trigger",
            table.full_name()
        ))),
        // Only an undo supplies the value of an identity column.
        Op::Insert if writer.sets_identity() => {
            let [on, off] = ["ON", "OFF"].map(|state| format!("SET IDENTITY_INSERT {} {state}", writer.name));
            session.list(&on).await?;
            let outcome = insert(session, &writer).await;
            session.list(&off).await.and(outcome)
        }
        Op::Insert => insert(session, &writer).await,
        Op::Update => session.run(writer.update()).await.map(numbered),
        Op::Delete => {
            let [read, delete] = writer.delete();
            let mut deleted = numbered(session.run(read).await?);
            let kept = numbered(session.run(delete).await?);
            deleted.retain(|(position, _)| kept.binary_search_by_key(position, |(kept, _)| *kept).is_err());
            Ok(deleted)
        }
    }
}

async fn insert(session: &mut Session, writer: &Writer<'_>) -> Result<Vec<Numbered>> {
    let Write { table, rows, returning, .. } = writer.write;
    // OUTPUT cannot name a column that is computed by a function which may read data.
    let mut written = if writer.returned.iter().any(|column| column.is_computed) && !table.key.is_empty() {
        let returning_keys = Write { returning: &table.key, ..*writer.write };
        let keys = run_all(session, Writer::new(&returning_keys).insert_statements()).await?;
        run_all(session, vec![writer.read(&keys)]).await?
    } else {
        run_all(session, writer.insert_statements()).await?
    };
    if returning.is_empty() {
        written = vec![Row::new(); rows.len()];
    }
    if written.len() != rows.len() {
        return Err(Error::constraint(format!("a row of `{}` was not stored as it was given", table.full_name())));
    }
    Ok(written.into_iter().enumerate().collect())
}

async fn run_all(session: &mut Session, statements: Vec<Statement>) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for statement in statements {
        rows.extend(numbered(session.run(statement).await?).into_iter().map(|(_, row)| row));
    }
    Ok(rows)
}

pub struct Writer<'a> {
    write: &'a Write<'a>,
    name: String,
    /// The columns of each input row: the key, unless this is an insert, and then the columns to set.
    inputs: Vec<&'a Column>,
    returned: Vec<&'a Column>,
}

impl<'a> Writer<'a> {
    pub fn new(write: &'a Write<'a>) -> Self {
        let table = write.table;
        Self {
            write,
            name: SqlServer::table(&table.schema, &table.name),
            inputs: table.columns_at(&[write.key(), write.columns].concat()),
            returned: table.columns_at(write.returning),
        }
    }

    fn statement(&self, text: String, params: Vec<Param>) -> Statement {
        Query::new(text, params, select::numbered_kinds(&self.returned))
    }

    /// Returns, for each non-Unicode column, a query that finds input text that its code page would silently alter.
    pub fn character_checks(&self) -> Vec<(&'a str, Statement)> {
        let check = |(at, column): (usize, &&'a Column)| {
            let is_wide = |row: &&Row| row[at].as_text().is_some_and(|text| !text.is_ascii());
            let texts = Vec::from_iter(self.write.rows.iter().filter(is_wide).map(|row| vec![row[at].clone()]));
            let mut params = Vec::new();
            let texts = (!texts.is_empty()).then(|| SqlServer::rows(&mut params, &[column], &texts))?;
            let [stored, given] = ["CAST(m.c0 AS varchar(max))", "m.c0"].map(bytes_of);
            let text = SqlServer::select_first(1, &format!("1 FROM {texts} m WHERE {stored} <> {given}"));
            Some((&*column.name, Query::of_integers(text, params, 1)))
        };
        let written = self.inputs.iter().enumerate().skip(self.write.key().len());
        written.filter(|(_, column)| is_non_unicode(column)).filter_map(check).collect()
    }

    /// Returns the table aliased as `t`, and the condition that joins it to the keys in `m` within the write's scope.
    fn targets(&self, params: &mut Vec<Param>) -> [String; 2] {
        let Write { table, scope, .. } = self.write;
        let has_key = select::matches::<SqlServer>(&table.columns_at(&table.key));
        [
            format!("{} t{}", self.name, SqlServer::primary_key_hint(table)),
            format!("{has_key} AND {}", select::condition::<SqlServer>(params, table, scope)),
        ]
    }

    fn select_by_keys(&self, params: &mut Vec<Param>, keys: &[Row]) -> String {
        let keys = SqlServer::rows(params, &self.write.table.columns_at(&self.write.table.key), keys);
        let [table, condition] = self.targets(params);
        let outputs = select::outputs::<SqlServer>(&self.returned);
        format!("SELECT m.n{outputs} FROM {keys} m, {table} WHERE {condition} ORDER BY m.n")
    }

    fn read(&self, keys: &[Row]) -> Statement {
        let mut params = Vec::new();
        self.statement(self.select_by_keys(&mut params, keys), params)
    }

    pub fn update(&self) -> Statement {
        let mut params = Vec::new();
        let Write { table, rows, .. } = self.write;
        let source = SqlServer::rows(&mut params, &self.inputs, rows) + " m";
        let written = self.inputs.iter().enumerate().skip(table.key.len());
        let changes = join(written.map(|(at, column)| format!("{} = m.c{at}", quote(&column.name))), ", ");
        let [table, condition] = self.targets(&mut params);
        let read = self.select_by_keys(&mut params, rows);
        let update = SqlServer::update_from(&table, &changes, &source);
        self.statement(format!("{update} WHERE {condition}; {read}"), params)
    }

    /// Returns two statements. The first reads all the rows beforehand, because deleting one may cascade to another.
    /// The second deletes them, and returns those that a trigger has kept.
    pub fn delete(&self) -> [Statement; 2] {
        let mut params = Vec::new();
        let rows = self.write.rows;
        let keys = SqlServer::rows(&mut params, &self.inputs[..self.write.key().len()], rows);
        let [table, condition] = self.targets(&mut params);
        let text = format!(
            "DELETE t FROM {table}, {keys} m WHERE {condition}; SELECT m.n FROM {keys} m, {table} WHERE {condition} ORDER BY m.n"
        );
        [self.read(rows), Query::of_integers(text, params, 1)]
    }

    fn sets_identity(&self) -> bool {
        self.inputs.iter().any(|column| is_identity(column))
    }

    /// Returns the statements that insert the rows and return them in input order.
    pub fn insert_statements(&self) -> Vec<Statement> {
        let Write { table, columns, rows, .. } = self.write;
        // Whether a key is stored exactly as given. An undo's values came from the column, so they are not rounded.
        let is_stored_exactly = |column: &Column| {
            column.kind.is_integer() || column.kind == Kind::Text || is_uuid(column) || self.sets_identity()
        };
        let position =
            |at: &usize| columns.iter().position(|it| it == at).filter(|_| is_stored_exactly(&table.columns[*at]));
        let key = table.key.iter().map(position).collect::<Option<Vec<_>>>().filter(|key| !key.is_empty());

        let mut params = Vec::new();
        let text = match key {
            _ if self.returned.is_empty() && !columns.is_empty() => self.insert_all(&mut params),
            // Under IGNORE_DUP_KEY, the row found by this key may be an existing one.
            Some(key) if !table.resolves_conflicts => {
                let keys = Vec::from_iter(rows.iter().map(|row| pick(row, &key)));
                format!("{}; {}", self.insert_all(&mut params), self.select_by_keys(&mut params, &keys))
            }
            _ => return rows.chunks(INSERTS_PER_ROUND_TRIP).map(|rows| self.insert_each(rows)).collect(),
        };
        vec![self.statement(text, params)]
    }

    fn insert_prefix(&self, columns: &[&Column]) -> String {
        format!("INSERT INTO {} ({})", self.name, join(columns.iter().map(|column| quote(&column.name)), ", "))
    }

    /// Inserts all rows in one statement. Identity values are assigned in the order of the ORDER BY.
    fn insert_all(&self, params: &mut Vec<Param>) -> String {
        let cells = join((0..self.inputs.len()).map(|at| format!("m.c{at}")), ", ");
        let rows = SqlServer::rows(params, &self.inputs, self.write.rows);
        format!("{} SELECT {cells} FROM {rows} m ORDER BY m.n", self.insert_prefix(&self.inputs))
    }

    fn insert_one(&self, params: &mut Vec<Param>, row: &Row, output: &str) -> String {
        let cells =
            join(self.inputs.iter().zip(row).map(|(column, value)| SqlServer::value(params, column, value)), ", ");
        match self.write.table.columns.iter().find(|column| column.is_writable) {
            _ if !row.is_empty() => format!("{} OUTPUT {output} VALUES ({cells})", self.insert_prefix(&self.inputs)),
            Some(any) => format!("{} OUTPUT {output} VALUES (DEFAULT)", self.insert_prefix(&[any])),
            None => format!("INSERT INTO {} OUTPUT {output} DEFAULT VALUES", self.name),
        }
    }

    fn insert_each(&self, rows: &[Row]) -> Statement {
        let mut params = Vec::new();
        let returned = || self.returned.iter().enumerate();
        let inserted = |column: &Column| format!("inserted.{}", quote(&column.name));
        // On a table with a trigger, OUTPUT requires INTO. So does a cast, which Babelfish does not allow in OUTPUT.
        let is_plain = returned().all(|(_, it)| SqlServer::output(it, "").is_empty());
        if let ([row], true, false) = (rows, is_plain, self.write.table.has_trigger(Op::Insert)) {
            let outputs = String::from_iter(returned().map(|(_, it)| format!(", {}", inserted(it))));
            return self.statement(self.insert_one(&mut params, row, &format!("1{outputs}")), params);
        }
        let readable = || returned().filter(|(_, column)| column.is_readable);
        let declared = String::from_iter(readable().map(|(at, column)| format!(", c{at} {} NULL", widened(column))));
        let cells = String::from_iter(readable().map(|(_, column)| format!(", {}", inserted(column))));
        let outputs =
            String::from_iter(returned().map(|(at, it)| format!(", {}", SqlServer::output(it, &format!("w.c{at}")))));
        let insert = |(row, n): (&Row, usize)| self.insert_one(&mut params, row, &format!("{n}{cells} INTO @written"));
        let inserts = join(rows.iter().zip(1..).map(insert), "; ");
        let text = format!(
            "DECLARE @written TABLE (n int{declared}); {inserts}; SELECT w.n{outputs} FROM @written w ORDER BY w.n"
        );
        self.statement(text, params)
    }
}
