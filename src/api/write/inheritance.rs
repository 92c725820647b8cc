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
        let Some((descendant, columns)) = self.direct_target(ancestor, object_id, &step.columns)? else {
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

    /// Returns the descendant with this object id and its positions of the ancestor's `columns`, if a write needs the
    /// descendant's full rows or its foreign keys.
    fn direct_target(
        &self,
        ancestor: &Table,
        object_id: i64,
        columns: &[usize],
    ) -> Result<Option<(&'a Table, Vec<usize>)>> {
        let descendant = self.context.model.table_by_object_id(Some(object_id));
        let must_be_whole = self.joins_set(ancestor) || descendant.is_some_and(|it| it.deferral.is_some());
        let direct = descendant
            .filter(|it| it.has_full_images() && (must_be_whole || !it.children.is_empty()))
            .filter(|it| positions_in(it, ancestor, &ancestor.key).as_ref() == Some(&it.key))
            .and_then(|it| Some((it, positions_in(it, ancestor, columns)?)));
        if direct.is_none() && must_be_whole {
            let name = &ancestor.aggregate;
            return Err(Error::constraint(format!(
                "an undo could not restore this row of `{name}`: the table that stores it needs the same primary \
                 key, and Afterword's role must be able to read all of its columns"
            )));
        }
        Ok(direct)
    }

    /// Records the inserts into a table whose trigger or rule may have passed them on to its descendants.
    pub(super) async fn record_inserts_where_stored(&mut self, table: &'a Table, rows: &[Option<Row>]) -> Result<()> {
        let rows = Vec::from_iter(rows.iter().flatten());
        let keys = Vec::from_iter(rows.iter().map(|row| pick(row, &table.key)));
        // The rows that were passed on are those that the table does not store itself.
        let mut object_ids = vec![None; rows.len()];
        if !table.key.is_empty() {
            let own = self.object_ids(table, &keys, &stored_in(table)).await?;
            object_ids = self.object_ids(table, &keys, Filter::EVERYTHING).await?;
            for (object_id, own) in object_ids.iter_mut().zip(own) {
                object_id.take_if(|_| own.is_some());
            }
        }
        let mut start = 0;
        for run in object_ids.chunk_by(|a, b| a == b) {
            let range = start..start + run.len();
            start = range.end;
            match run[0] {
                Some(object_id) => self.record_passed_on(table, object_id, &keys[range.clone()], &rows[range]).await?,
                None => rows[range].iter().try_for_each(|row| self.record(table, None, Some(row)))?,
            }
        }
        Ok(())
    }

    async fn record_passed_on(
        &mut self,
        ancestor: &'a Table,
        object_id: i64,
        keys: &[Row],
        rows: &[&Row],
    ) -> Result<()> {
        let model = self.context.model;
        if ancestor.stricter_descendants.iter().any(|&(id, _)| model.tables[id].object_id == Some(object_id)) {
            let name = &ancestor.aggregate;
            return Err(Error::denied(format!(
                "`{name}` passes this row on to a table with guards of its own: insert it through that table"
            )));
        }
        let Some((descendant, _)) = self.direct_target(ancestor, object_id, &[])? else {
            return rows.iter().try_for_each(|row| self.record(ancestor, None, Some(row)));
        };
        let whole = self.read_stored(descendant, keys, None).await?;
        let outer_route = self.route.replace(Route::ToDescendant { ancestor, descendant });
        let recorded = whole.iter().try_for_each(|row| match row {
            Some(row) => self.record(descendant, None, Some(row)),
            None => Err(Error::constraint(format!("a new row of `{}` cannot be read back", descendant.aggregate))),
        });
        self.route = outer_route;
        recorded
    }

    /// Returns, for each key, the object id of the table that stores the caller's row.
    pub(super) async fn storing_tables(&mut self, table: &Table, keys: &[Row]) -> Result<Vec<Option<i64>>> {
        self.object_ids(table, keys, &self.write_scope(table)?).await
    }

    async fn object_ids(&mut self, table: &Table, keys: &[Row], filter: &Filter) -> Result<Vec<Option<i64>>> {
        let mut definition = catalog::Table::clone(table);
        let wanted = [definition.columns.len()];
        definition.columns.push(catalog::Column::new("tableoid", Kind::Decimal, "oid"));
        let select = Select::matching(&definition, Matching::on(&table.key, keys), filter, &wanted);
        let mut object_ids = vec![None; keys.len()];
        for (at, row) in self.transaction.select(&select).await? {
            object_ids[at] = row[0].as_text().and_then(|text| text.parse().ok());
        }
        Ok(object_ids)
    }
}
