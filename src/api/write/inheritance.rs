//! Routes writes to a PostgreSQL table that other tables inherit from.
//!
//! Such a table also shows its descendants' rows, and one key can occur in several of them. Each write is therefore
//! confined to the table that physically stores the locked row.

use std::borrow::Cow;

use super::plan::{Step, Verb};
use super::writer::Writer;
use crate::db::{Filter, Lock, Matching, Select};
use crate::error::{Error, Result};
use crate::model::{Table, catalog};
use crate::value::{Kind, Row, Value, pick};

/// How to write rows that are stored in a descendant of the table that the caller named.
#[derive(Clone, Copy)]
pub enum Route<'a> {
    /// The statements target the `ancestor`, which needs no privilege on the descendant.
    ThroughAncestor { ancestor: &'a Table, object_id: i64 },
    /// The statements target the `descendant`, because its full rows or its foreign keys are needed. Events and history
    /// entries are still recorded for the `ancestor`.
    ToDescendant { ancestor: &'a Table, descendant: &'a Table },
}

/// Matches the rows that the table stores itself. A foreign key applies only to those, not to descendants' rows.
pub fn stored_in(table: &Table) -> Filter {
    let object_id = table.object_id.filter(|_| !table.descendants.is_empty());
    object_id.map_or(Filter::EVERYTHING.clone(), Filter::StoredIn)
}

/// Projects a row of `table` onto the columns of `named`, which is that table or one of its ancestors.
pub fn project_row<'r>(named: &Table, table: &Table, row: &'r Row) -> Cow<'r, Row> {
    let cell = |name| table.column_position(name).map_or(Value::Null, |column| row[column].clone());
    if named.id == table.id { Cow::Borrowed(row) } else { Cow::Owned(named.column_names().map(cell).collect()) }
}

fn positions_in(descendant: &Table, ancestor: &Table, columns: &[usize]) -> Option<Vec<usize>> {
    columns.iter().map(|&column| descendant.column_position(&ancestor.columns[column].name)).collect()
}

impl<'a> Writer<'a> {
    /// Returns a filter that confines the current write to the storing table, and to the caller's rows if keys repeat.
    pub(super) fn target_rows(&self, table: &Table) -> Filter {
        let storage = match self.route {
            Some(Route::ThroughAncestor { ancestor, object_id }) if ancestor.id == table.id => {
                Filter::StoredIn(object_id)
            }
            _ => stored_in(table),
        };
        if table.may_repeat_keys() { Filter::All(vec![storage, self.own_rows(table)]) } else { storage }
    }

    /// Returns the ancestor that the caller named, if the current write was routed from it to `table`.
    pub(super) fn named_ancestor(&self, table: &Table) -> Option<&'a Table> {
        match self.route {
            Some(Route::ToDescendant { ancestor, descendant }) if descendant.id == table.id => Some(ancestor),
            _ => None,
        }
    }

    /// Like `change`, for a table with descendants: routes each run of rows to the table that stores it.
    pub(super) async fn change_where_stored(
        &mut self,
        table: &'a Table,
        step: &Step,
        inputs: &[Row],
        stored: Vec<Option<Row>>,
    ) -> Result<Vec<Option<Row>>> {
        let keys = Vec::from_iter(inputs.iter().map(|row| row[..table.key.len()].to_vec()));
        let object_ids = self.storing_tables(table, &keys).await?;
        let mut written = Vec::new();
        let mut stored = stored.into_iter();
        for run in object_ids.chunk_by(|a, b| a == b) {
            let inputs = &inputs[written.len()..][..run.len()];
            let stored = stored.by_ref().take(run.len()).collect();
            let rows = match run[0].filter(|&object_id| Some(object_id) != table.object_id) {
                Some(object_id) => self.change_in_descendant(table, object_id, step, inputs, stored).await,
                None => self.change(table, step, inputs, stored).await,
            };
            self.route = None;
            written.extend(rows?);
        }
        Ok(written)
    }

    async fn change_in_descendant(
        &mut self,
        ancestor: &'a Table,
        object_id: i64,
        step: &Step,
        inputs: &[Row],
        stored: Vec<Option<Row>>,
    ) -> Result<Vec<Option<Row>>> {
        let descendant = self.context.model.table_by_object_id(Some(object_id));
        let must_be_whole = self.joins_set(ancestor) || descendant.is_some_and(|it| it.deferral.is_some());
        let direct = descendant
            .filter(|it| it.has_full_images() && (must_be_whole || !it.children.is_empty()))
            .filter(|it| positions_in(it, ancestor, &ancestor.key).as_ref() == Some(&it.key))
            .and_then(|it| Some((it, positions_in(it, ancestor, &step.columns)?)));
        let Some((descendant, columns)) = direct else {
            if must_be_whole {
                let name = &ancestor.aggregate;
                return Err(Error::constraint(format!(
                    "an undo could not restore this row of `{name}`: the table that stores it needs the same primary \
                     key, and Afterword's role must be able to read all of its columns"
                )));
            }
            self.route = Some(Route::ThroughAncestor { ancestor, object_id });
            return self.change(ancestor, step, inputs, stored).await;
        };
        self.route = Some(Route::ToDescendant { ancestor, descendant });
        let keys = Vec::from_iter(stored.iter().flatten().map(|row| pick(row, &ancestor.key)));
        let whole = self.read_stored(descendant, &keys, Some(Lock::RowAndKey)).await?;
        // Every row exists, so an upsert is an update.
        let verb = if step.verb == Verb::Upsert { Verb::Update } else { step.verb };
        let step = Step { verb, columns, rows: Vec::new(), emits_if_unchanged: step.emits_if_unchanged };
        let written = self.change(descendant, &step, inputs, whole).await?;
        Ok(written.iter().map(|row| Some(project_row(ancestor, descendant, row.as_ref()?).into_owned())).collect())
    }

    /// Returns, for each key, the object id of the table that stores the caller's row.
    pub(super) async fn storing_tables(&mut self, table: &Table, keys: &[Row]) -> Result<Vec<Option<i64>>> {
        let mut definition = catalog::Table::clone(table);
        let wanted = [definition.columns.len()];
        definition.columns.push(catalog::Column::new("tableoid", Kind::Decimal, "oid"));
        let scope = self.write_scope(table)?;
        let select = Select::matching(&definition, Matching::on(&table.key, keys), &scope, &wanted);
        let mut object_ids = vec![None; keys.len()];
        for (at, row) in self.transaction.select(&select).await? {
            object_ids[at] = row[0].as_text().and_then(|text| text.parse().ok());
        }
        Ok(object_ids)
    }
}
