//! Applies the rules to one relation: a table as the log describes it, which may differ from its current definition. It
//! decides which events the table produces, and keeps secret columns hidden even if they were renamed since.

use std::sync::Arc;

use super::rows::RowEvents;
use crate::event::{Event, Logged, Op};
use crate::model::{Table, catalog};
use crate::source::log::protocol::{Image, Relation};
use crate::source::log::rename_history::RenameHistory;
use crate::source::relay::RelayDescriber;
use crate::source::{CaptureSettings, Guarded};
use crate::value::{Kind, Value, json};

pub struct TableDecoder {
    pub aggregate: String,
    /// Truncating a partition must not send a `truncate` of its parent.
    pub is_partition: bool,
    /// What the changes are turned into, or why the table's capture has to stop.
    form: Result<Form, String>,
}

enum Form {
    Rows(Box<RowEvents>),
    Relay { describer: Box<RelayDescriber>, columns: Vec<(usize, Kind)>, done: Option<usize> },
}

/// The log metadata and the time that the events of one change share.
#[derive(Clone, Default)]
pub struct Origin {
    pub logged: Logged,
    pub time: Option<Arc<str>>,
}

impl TableDecoder {
    /// Returns `None` if the rules do not capture the table.
    pub fn new(settings: &CaptureSettings, relation: &Relation, rename_history: &mut RenameHistory) -> Option<Self> {
        let model = &settings.model;
        let aggregate = relation.table.full_name();
        let known = model.table_named(&aggregate);
        if known.is_some_and(|table| table.logged().is_none()) {
            return None;
        }
        let mut shape = relation.table.clone();
        known.iter().for_each(|known| rename_history.update_names(&mut shape, known));
        if shape.key.is_empty() {
            let names = || shape.column_names().zip(relation.table.column_names());
            let position = |name: &String| names().position(|(now, then)| name == now || name == then);
            shape.key = rename_history.key.iter().map(position).collect::<Option<_>>().unwrap_or_default();
        }
        let ancestors = || relation.ancestors.iter().filter_map(|id| model.table_of_object(Some(*id)));
        let guarded = match known {
            Some(known) => withhold(settings, known, relation, rename_history, &mut shape),
            None => {
                // A table that the model lacks is new or already dropped, and may be a copy of one with secret columns.
                let copied = model.secrets_copied_to(&shape, &settings.rules);
                hide(&mut shape, |name| copied.contains(name) || rename_history.secrets.contains(name));
                Ok(())
            }
        };
        for ancestor in ancestors().filter(|it| known.is_none_or(|known| !known.ancestors.contains(&it.id))) {
            hide(&mut shape, |name| settings.secret_columns(ancestor).any(|secret| secret == name));
        }
        let mut table = model.apply_to(&shape, &settings.rules, &settings.config.keyrings);
        for guarded in known.into_iter().chain(ancestors()) {
            adopt_guards(&mut table, guarded);
        }
        // Restore the column names as logged, except for secret columns, which sinks redact by their current names.
        let secrets = Vec::from_iter(known.iter().flat_map(|known| settings.secret_columns(known)));
        for field in table.events.iter_mut().flat_map(|rule| &mut rule.fields) {
            if field.name == shape.columns[field.column].name && !secrets.contains(&&*field.name) {
                field.name.clone_from(&relation.table.columns[field.column].name);
            }
        }
        let form = match guarded.and_then(|()| form(settings, &table, known, relation)) {
            Ok(form) => Ok(form?),
            // Do not stop for a table that the model lacks: the rules may match it only by accident.
            Err(_) if known.is_none() => return None,
            Err(why) => Err(why),
        };
        if form.is_ok() {
            rename_history.note_key(&shape);
        }
        Some(Self { aggregate, is_partition: relation.is_partition, form })
    }

    pub fn stopped(table: &Table, why: String) -> Self {
        Self { aggregate: table.aggregate.clone(), is_partition: false, form: Err(why) }
    }

    pub fn cause_of_stop(&self) -> Option<&str> {
        self.form.as_ref().err().map(String::as_str)
    }

    /// Returns `None` for a relay table, and for a table that has stopped.
    pub fn rows(&self) -> Option<&RowEvents> {
        match &self.form {
            Ok(Form::Rows(rows)) => Some(rows),
            _ => None,
        }
    }

    /// Fails with the reason why the table's capture has to stop, as do `read` and `truncate`.
    pub fn change(
        &self,
        op: Op,
        (old, new): (Option<&Image>, Option<&Image>),
        origin: &Origin,
        out: &mut Vec<Event>,
    ) -> Result<(), String> {
        match self.form.as_ref()? {
            Form::Rows(rows) => return rows.change(op, (old, new), origin, out),
            Form::Relay { describer, columns, .. } => {
                out.extend(new.filter(|_| op == Op::Insert).map(|row| relayed(describer, columns, row, origin)));
            }
        }
        Ok(())
    }

    pub fn read(&self, row: &Image, origin: &Origin, out: &mut Vec<Event>) -> Result<(), String> {
        match self.form.as_ref()? {
            Form::Rows(rows) => return rows.read(row, origin, out),
            Form::Relay { done: Some(done), .. } if !matches!(row.json(*done), Some("null" | "false")) => {}
            Form::Relay { describer, columns, .. } => out.push(relayed(describer, columns, row, origin)),
        }
        Ok(())
    }

    pub fn truncate(&self, origin: &Origin, out: &mut Vec<Event>) -> Result<(), String> {
        if let Form::Rows(rows) = self.form.as_ref()? {
            out.extend(rows.truncate(origin));
        }
        Ok(())
    }
}

/// Hides columns that are or were secret, under any name. Fails if a secret or tenant column has vanished.
fn withhold(
    settings: &CaptureSettings,
    known: &Table,
    relation: &Relation,
    rename_history: &RenameHistory,
    shape: &mut catalog::Table,
) -> Result<(), String> {
    let present = relation.present.as_ref().unwrap_or(known);
    let is_in = |table: &catalog::Table, name: &str| table.column_named(name).is_some();
    let is_renamed = |name: &str| {
        let now = known.column_named(name).and_then(|column| present.column_numbered(column.number?));
        present.object_id == known.object_id && now.is_some_and(|now| now.name != name)
    };
    let has_vanished = |name: &&str| is_renamed(name) || !is_in(shape, name) && !is_in(present, name);
    if let Some(name) = settings.guarded_columns(known).find(has_vanished) {
        return Err(Guarded::vanished(name));
    }
    if let Some(cause) = known.denial.as_ref().filter(|_| known.is_capture_denied) {
        return Err(cause.clone());
    }
    let lacks_a_secret = settings.secret_columns(known).any(|name| !is_in(shape, name));
    for (_, column) in shape.columns.iter_mut().enumerate().filter(|(at, _)| !shape.key.contains(at)) {
        let is_hidden = known
            .column_position(&column.name)
            .is_some_and(|at| known.hidden_columns[at] || known.unsent_copies.contains(&at));
        // These changes predate a secret column or its current name, so an unknown column may be that one.
        let may_be_secret = lacks_a_secret && !is_in(present, &column.name);
        let was_secret =
            rename_history.secrets.contains(&column.name) && (lacks_a_secret || !is_in(known, &column.name));
        column.is_readable = !(is_hidden || may_be_secret || was_secret);
    }
    Ok(())
}

fn hide(shape: &mut catalog::Table, is_secret: impl Fn(&str) -> bool) {
    for (_, column) in shape.columns.iter_mut().enumerate().filter(|(at, _)| !shape.key.contains(at)) {
        column.is_readable &= !is_secret(&column.name);
    }
}

/// Copies the tenant, soft-delete and encryption settings of `guarded`. Matching rules to the relation alone misses
/// inherited settings, and those of a `has()` condition that the table meets only now.
fn adopt_guards(table: &mut Table, guarded: &Table) {
    let positions = Vec::from_iter(guarded.column_names().map(|name| table.column_position(name)));
    table.tenant = table.tenant.or_else(|| positions[guarded.tenant?]);
    table.guards.soft_delete = table.guards.soft_delete.or_else(|| positions[guarded.guards.soft_delete?]);
    for (&column, encrypted) in &guarded.guards.encrypted {
        if let Some(column) = positions[column] {
            table.guards.encrypted.entry(column).or_insert_with(|| encrypted.clone());
        }
    }
}

fn form(
    settings: &CaptureSettings,
    table: &Table,
    known: Option<&Table>,
    relation: &Relation,
) -> Result<Option<Form>, String> {
    if let Some(relay) = table.relay.as_ref().filter(|_| table.logged().is_some()) {
        return Ok(Some(Form::Relay {
            describer: Box::new(RelayDescriber::new(&settings.config, table, relay)),
            columns: relay.columns().into_iter().map(|column| (column, table.columns[column].kind.clone())).collect(),
            done: table.column_names().position(|name| Some(name) == relay.done.column()),
        }));
    }
    match table.events.as_ref().filter(|rule| rule.logged.is_some()) {
        Some(rule) => Ok(Some(Form::Rows(Box::new(RowEvents::new(settings, table, rule, relation)?)))),
        None if known.is_some_and(|known| known.relay.is_some()) => {
            Err("it lacks a column that its relay needs: name the one to use, and send SIGHUP".into())
        }
        None => Ok(None),
    }
}

fn relayed(describer: &RelayDescriber, columns: &[(usize, Kind)], row: &Image, origin: &Origin) -> Event {
    let cell = |(column, kind): &(usize, Kind)| match row.json(*column) {
        None | Some("null") if !row.is_json_null(*column) => Value::Null,
        Some(json) if *kind != Kind::Json && json.starts_with('"') => Value::optional_text(json::scalar_text(json)),
        json => Value::Json(json.unwrap_or_default().into()),
    };
    let mut event = describer.describe(columns.iter().map(cell).collect());
    let at = origin.logged.position;
    event
        .relayed
        .iter_mut()
        .filter(|it| it.id.is_empty())
        .for_each(|it| it.id = format!("{:016X}-{:08X}", at.lsn.0, at.place));
    Event { time: event.time.or(origin.time.clone()), logged: Some(origin.logged.clone()), ..event }
}
