//! Applies the rules to one relation: a table as the log describes it, which may differ from its current definition. It
//! decides which events the table produces, and keeps secret columns hidden even if they were renamed since.

use std::sync::Arc;

use super::OldAndNew;
use super::recorder::Recorder;
use super::rows::RowEvents;
use crate::event::{Event, LogDetails, Op, WriteContext};
use crate::model::relay::DoneMarker;
use crate::model::{Table, catalog};
use crate::source::log::protocol::{Image, Relation};
use crate::source::log::rename_history::RenameHistory;
use crate::source::relay::RelayMapper;
use crate::source::{CaptureSettings, GuardedColumn};
use crate::store::LogSet;
use crate::value::{Kind, Value, json};

pub struct TableDecoder {
    pub aggregate: String,
    /// Truncating a partition must not send a `truncate` of its parent.
    pub is_partition: bool,
    /// What the changes are turned into, or why the table's capture has to stop.
    output: Result<Output, String>,
    pub recorder: Option<Box<Recorder>>,
    /// Two rows can share a primary key within a transaction.
    defers_key: bool,
}

enum Output {
    /// The table has only change sets or history.
    Nothing,
    Rows(Box<RowEvents>),
    Relay {
        describer: Box<RelayMapper>,
        columns: Vec<(usize, Kind)>,
        done: Option<(usize, DoneMarker)>,
    },
}

/// The log metadata and the time that the events of one change share.
#[derive(Clone, Default)]
pub struct ChangeContext {
    pub logged: LogDetails,
    pub time: Option<Arc<str>>,
    pub writer: Option<Arc<WriteContext>>,
    /// What the transaction's change set starts from: the id and owner of a write through the API, or the stored set
    /// of a transaction that is read again for a table that was behind.
    pub known_set: Option<Arc<LogSet>>,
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
        let mut definition = relation.table.clone();
        if let Some(known) = known {
            rename_history.rename_columns(&mut definition, known);
            let identity = known.identity_index.iter().map(|&at| definition.column_position(&known.columns[at].name));
            definition.identity_index = identity.collect::<Option<_>>().unwrap_or_default();
        }
        if definition.key.is_empty() {
            let names = || definition.column_names().zip(relation.table.column_names());
            let position = |name: &String| names().position(|(now, then)| name == now || name == then);
            definition.key = rename_history.key.iter().map(position).collect::<Option<_>>().unwrap_or_default();
        }
        let ancestors = || relation.ancestors.iter().filter_map(|id| model.table_by_object_id(Some(*id)));
        let guarded = match known {
            Some(known) => hide_secrets(settings, known, relation, rename_history, &mut definition),
            None => {
                // A table that the model lacks is new or already dropped, and may be a copy of one with secret columns.
                let copied = model.secrets_copied_to(&definition, &settings.rules);
                hide_columns(&mut definition, |name| copied.contains(name) || rename_history.secrets.contains(name));
                Ok(())
            }
        };
        for ancestor in ancestors().filter(|it| known.is_none_or(|known| !known.ancestors.contains(&it.id))) {
            hide_columns(&mut definition, |name| settings.secret_columns(ancestor).any(|secret| secret == name));
        }
        let mut table = model.apply_rules(&definition, &settings.rules, &settings.config.keyrings);
        for guarded in known.into_iter().chain(ancestors()) {
            inherit_guards(&mut table, guarded);
        }
        let recorder = Recorder::new(model, &table, known).map(Box::new);
        // Restore the column names as logged, except for secret columns, which sinks redact by their current names.
        let secrets = Vec::from_iter(known.iter().flat_map(|known| settings.secret_columns(known)));
        for field in table.events.iter_mut().flat_map(|rule| &mut rule.fields) {
            if field.name == definition.columns[field.column].name && !secrets.contains(&&*field.name) {
                field.name.clone_from(&relation.table.columns[field.column].name);
            }
        }
        let output = match guarded.and_then(|()| build_output(settings, &table, known, relation)) {
            Ok(output) => Ok(output.or(recorder.is_some().then_some(Output::Nothing))?),
            // Do not stop for a table that the model lacks: the rules may match it only by accident.
            Err(_) if known.is_none() => return None,
            Err(why) => Err(why),
        };
        if output.is_ok() {
            rename_history.set_key(&definition);
        }
        Some(Self { aggregate, is_partition: relation.is_partition, output, recorder, defers_key: relation.defers_key })
    }

    pub fn stopped(table: &Table, why: String) -> Self {
        Self {
            aggregate: table.aggregate.clone(),
            is_partition: false,
            output: Err(why),
            recorder: None,
            defers_key: false,
        }
    }

    pub fn stop_reason(&self) -> Option<&str> {
        self.output.as_ref().err().map(String::as_str)
    }

    /// Returns `None` for a relay table, and for a table that has stopped.
    pub fn rows(&self) -> Option<&RowEvents> {
        match &self.output {
            Ok(Output::Rows(rows)) => Some(rows),
            _ => None,
        }
    }

    /// Returns the key columns, if two rows can share a key within a transaction and their changes' order matters.
    pub fn deferred_key(&self) -> Option<&[usize]> {
        let recorded = self.recorder.as_ref().filter(|_| self.defers_key).map(|it| &it.table.key[..]);
        self.rows().and_then(RowEvents::deferred_key).or(recorded.filter(|key| !key.is_empty()))
    }

    /// Fails with the reason why the table's capture has to stop, as do `read` and `truncate`.
    pub fn change(
        &self,
        op: Op,
        (old, new): OldAndNew,
        context: &ChangeContext,
        out: &mut Vec<Event>,
    ) -> Result<(), String> {
        match self.output.as_ref()? {
            Output::Nothing => {}
            Output::Rows(rows) => return rows.change(op, (old, new), context, out),
            Output::Relay { describer, columns, .. } => {
                out.extend(new.filter(|_| op == Op::Insert).map(|row| relay_event(describer, columns, row, context)));
            }
        }
        Ok(())
    }

    pub fn read(&self, row: &Image, context: &ChangeContext, out: &mut Vec<Event>) -> Result<(), String> {
        match self.output.as_ref()? {
            Output::Nothing => {}
            Output::Rows(rows) => return rows.read(row, context, out),
            Output::Relay { done: Some((column, marker)), .. }
                if row.json(*column).and_then(json::scalar_text).is_some_and(|text| marker.is_done(&text)) => {}
            Output::Relay { describer, columns, .. } => out.push(relay_event(describer, columns, row, context)),
        }
        Ok(())
    }

    pub fn truncate(&self, context: &ChangeContext, out: &mut Vec<Event>) -> Result<(), String> {
        if !self.is_partition
            && let Output::Rows(rows) = self.output.as_ref()?
        {
            out.extend(rows.truncate(context));
        }
        Ok(())
    }
}

/// Hides columns that are or were secret, under any name. Fails if a secret or tenant column has vanished.
fn hide_secrets(
    settings: &CaptureSettings,
    known: &Table,
    relation: &Relation,
    rename_history: &RenameHistory,
    definition: &mut catalog::Table,
) -> Result<(), String> {
    let present = relation.current.as_ref().unwrap_or(known);
    let is_in = |table: &catalog::Table, name: &str| table.column_named(name).is_some();
    let is_renamed = |name: &str| {
        let now = known.column_named(name).and_then(|column| present.column_numbered(column.number?));
        present.object_id == known.object_id && now.is_some_and(|now| now.name != name)
    };
    let has_vanished = |name: &&str| is_renamed(name) || !is_in(definition, name) && !is_in(present, name);
    if let Some(name) = settings.guarded_columns(known).find(has_vanished) {
        return Err(GuardedColumn::missing_message(name));
    }
    if let Some(cause) = known.denial.as_ref().filter(|_| known.is_capture_denied) {
        return Err(cause.clone());
    }
    let lacks_a_secret = settings.secret_columns(known).any(|name| !is_in(definition, name));
    for (_, column) in definition.columns.iter_mut().enumerate().filter(|(at, _)| !definition.key.contains(at)) {
        let is_hidden = known
            .column_position(&column.name)
            .is_some_and(|at| known.hidden_columns[at] || known.unsent_columns.contains(&at));
        // These changes predate a secret column or its current name, so an unknown column may be that one.
        let may_be_secret = lacks_a_secret && !is_in(present, &column.name);
        let was_secret =
            rename_history.secrets.contains(&column.name) && (lacks_a_secret || !is_in(known, &column.name));
        column.is_readable = !(is_hidden || may_be_secret || was_secret);
    }
    Ok(())
}

fn hide_columns(definition: &mut catalog::Table, is_secret: impl Fn(&str) -> bool) {
    for (_, column) in definition.columns.iter_mut().enumerate().filter(|(at, _)| !definition.key.contains(at)) {
        column.is_readable &= !is_secret(&column.name);
    }
}

/// Copies the tenant, soft-delete and encryption settings of `guarded`. Matching rules to the relation alone misses
/// inherited settings, and those of a `has()` condition that the table meets only now.
fn inherit_guards(table: &mut Table, guarded: &Table) {
    let positions = Vec::from_iter(guarded.column_names().map(|name| table.column_position(name)));
    table.tenant = table.tenant.or_else(|| positions[guarded.tenant?]);
    table.guards.soft_delete = table.guards.soft_delete.or_else(|| positions[guarded.guards.soft_delete?]);
    for (&column, encrypted) in &guarded.guards.encrypted {
        if let Some(column) = positions[column] {
            table.guards.encrypted.entry(column).or_insert_with(|| encrypted.clone());
        }
    }
}

fn build_output(
    settings: &CaptureSettings,
    table: &Table,
    known: Option<&Table>,
    relation: &Relation,
) -> Result<Option<Output>, String> {
    if let Some(relay) = table.relay.as_ref().filter(|_| table.logged().is_some() && !has_renamed_part(table, known)) {
        // The log does not describe a column's default or nullability, on which the marker depends.
        let done = &known.and_then(|known| known.relay.as_ref()).unwrap_or(relay).done;
        return Ok(Some(Output::Relay {
            describer: Box::new(RelayMapper::new(&settings.config, table, relay)),
            columns: relay.columns().into_iter().map(|column| (column, table.columns[column].kind.clone())).collect(),
            done: done.column().and_then(|name| Some((table.column_position(name)?, done.clone()))),
        }));
    }
    match table.events.as_ref().filter(|rule| rule.logged.is_some()) {
        Some(rule) => Ok(Some(Output::Rows(Box::new(RowEvents::new(settings, table, rule, relation)?)))),
        None if known.is_some_and(|known| known.relay.is_some()) => {
            Err("it lacks a column that its relay needs: name the one to use, and send SIGHUP".into())
        }
        None => Ok(None),
    }
}

/// Returns whether a relay's relation lacks the key or the type that the model knows, and may have it under another
/// name. A relation that merely predates such a column is relayed without it.
fn has_renamed_part(table: &Table, known: Option<&Table>) -> bool {
    let Some(known) = known else { return false };
    let unmatched_count = |table: &Table| table.relay.as_ref().map_or(0, |relay| relay.unmatched_keys.len());
    unmatched_count(table) > unmatched_count(known) && table.column_names().any(|it| known.column_named(it).is_none())
}

fn relay_event(describer: &RelayMapper, columns: &[(usize, Kind)], row: &Image, context: &ChangeContext) -> Event {
    let cell = |(column, kind): &(usize, Kind)| match row.json(*column) {
        None | Some("null") if !row.is_json_null(*column) => Value::Null,
        Some(json) if *kind != Kind::Json && json.starts_with('"') => Value::optional_text(json::scalar_text(json)),
        json => Value::Json(json.unwrap_or_default().into()),
    };
    let mut event = describer.map_cells(columns.iter().map(cell).collect());
    let at = context.logged.position;
    if let Some(relayed) = event.relayed.as_mut().filter(|it| it.id.is_empty()) {
        relayed.id = format!("{:016X}-{:08X}", at.lsn.0, at.ordinal);
    }
    Event {
        time: event.time.or(context.time.clone()),
        logged: Some(context.logged.clone()),
        context: context.writer.clone(),
        ..event
    }
}
