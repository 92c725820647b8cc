//! Builds and validates a table's `emit-events` rule: the operations, types, key and fields of its events.

use super::catalog::{KeyAction, Table};
use super::guards::DeclaredGuard;
use super::names;
use super::settings::Settings;
use crate::event::Op;
use crate::problem::{Problems, Span};
use crate::rules::{Guard, Name, PayloadMode};

pub struct EventRule {
    pub ops: Vec<Op>,
    pub mode: PayloadMode,
    /// An update or a delete also has the old values of all `fields`.
    pub keeps_previous: bool,
    pub types: Vec<(Op, String)>,
    pub fields: Vec<Field>,
    /// The fields are listed in `event-fields`, instead of being all visible columns.
    pub are_fields_named: bool,
    /// The primary key, or the columns of `event-key`, or those of the index that is the table's replica identity.
    pub key: Vec<usize>,
    /// Only the replica identity says what the key is, so changing that identity would leave the events without one.
    pub is_key_implied: bool,
    /// The `capture: log` declaration, if the events come from the database's log.
    pub logged: Option<Span>,
}

#[derive(Clone)]
pub struct Field {
    pub name: String,
    pub column: usize,
    pub is_key: bool,
}

impl EventRule {
    /// Returns the event `type` for an operation.
    pub fn type_of(&self, prefix: &str, aggregate: &str, op: &str) -> String {
        let named = self.types.iter().find(|(named, _)| named.as_str() == op);
        named.map_or_else(|| [prefix, aggregate, op].join("."), |(_, name)| name.clone())
    }

    /// Returns the fields of an event for `op`, or `None` if they depend on which columns the write changed.
    pub fn fixed_fields(&self, op: Op) -> Option<impl Iterator<Item = &Field>> {
        let has_all_fields = match (self.mode, op) {
            (PayloadMode::Changed, Op::Update) => return None,
            (PayloadMode::Full, _) | (PayloadMode::Changed, Op::Insert) => true,
            (PayloadMode::Keys, _) | (PayloadMode::Changed, Op::Delete) => false,
        };
        Some(self.fields.iter().filter(move |field| has_all_fields || field.is_key))
    }
}

pub(super) fn rule(table: &Table, settings: &Settings, problems: &mut Problems) -> Option<EventRule> {
    let emit = settings.emit.as_ref()?;
    let key = event_key(table, settings, problems);
    check_key(table, &key, settings, emit.span, problems);
    let mut fields = match &settings.event_fields {
        Some(named) => named_fields(table, &key, settings, named.value, named.span, problems),
        None => {
            let visible = (0..table.columns.len()).filter(|&column| !settings.hides(table, column));
            visible.map(|column| field(&table.columns[column].name, column)).collect()
        }
    };
    for field in &mut fields {
        field.is_key = key.contains(&field.column);
    }
    if let Some(span) = settings.previous.filter(|_| settings.payload == PayloadMode::Keys) {
        let message = format!("`{}` has `event-previous`, but its events have only keys", table.full_name());
        problems.error(span, message, "drop this, or `event-payload: keys`");
    }
    let keeps_previous = settings.previous.is_some() && settings.payload != PayloadMode::Keys;
    let ops = emit.value.to_vec();
    let types = settings.event_types.to_vec();
    let are_fields_named = settings.event_fields.is_some();
    Some(EventRule {
        ops,
        mode: settings.payload,
        keeps_previous,
        types,
        fields,
        are_fields_named,
        is_key_implied: table.key.is_empty() && settings.event_key.is_none(),
        key,
        logged: settings.logged,
    })
}

fn field(name: &str, column: usize) -> Field {
    Field { name: name.to_owned(), column, is_key: false }
}

fn event_key(table: &Table, settings: &Settings, problems: &mut Problems) -> Vec<usize> {
    let Some(named) = &settings.event_key else {
        return if settings.logged.is_some() { table.row_key() } else { &table.key }.to_vec();
    };
    let name = table.full_name();
    if settings.logged.is_none() {
        let message = format!("`{name}` has an `event-key` without `capture: log`");
        problems.error(named.span, message, "add that, or drop this");
    }
    if !table.key.is_empty() {
        problems.warn(named.span, format!("`{name}` has a primary key, which its events use"), "drop `event-key`");
        return table.key.clone();
    }
    named.value.iter().filter_map(|name| names::column(table, name, problems)).collect()
}

fn check_key(table: &Table, key: &[usize], settings: &Settings, emit: Span, problems: &mut Problems) {
    let name = table.full_name();
    if key.is_empty() && settings.event_key.is_none() {
        let instead = if settings.logged.is_some() { "name its columns in `event-key`, " } else { "" };
        let hint = format!("events are ordered and named by it: add one, {instead}or leave the table out of this rule");
        problems.error(emit, format!("`{name}` emits events and has no primary key"), hint);
    }
    for &column in key {
        if settings.hides(table, column) {
            let span = settings.hidden_columns[column].unwrap_or(emit);
            let message = format!(
                "the key column `{}` of `{name}` is hidden, and its events need it",
                table.columns[column].name
            );
            problems.error(span, message, "make the column visible, or drop `emit-events`");
        }
        let is_encrypted = |(on, guard): &DeclaredGuard| *on == Some(column) && matches!(guard.value, Guard::Encrypt);
        if let Some(named) = settings.event_key.as_ref().filter(|_| settings.guards.iter().any(is_encrypted)) {
            let message = format!("the `event-key` column `{}` of `{name}` is encrypted", table.columns[column].name);
            problems.error(named.span, message, "an event's subject holds its key in the clear: name other columns");
        }
    }
    let mut set_default_fks =
        table.foreign_keys.iter().filter(|key| [key.on_delete, key.on_update].contains(&KeyAction::SetDefault));
    if settings.logged.is_none() && set_default_fks.any(|fk| fk.columns.iter().any(|column| table.key.contains(column)))
    {
        let message = format!("a foreign key of `{name}` can SET DEFAULT its primary key, which events cannot follow");
        problems.error(emit, message, "give that foreign key another action, or drop `emit-events`");
    }
}

fn named_fields(
    table: &Table,
    key: &[usize],
    settings: &Settings,
    named: &[(Name, Name)],
    span: Span,
    problems: &mut Problems,
) -> Vec<Field> {
    let mut fields: Vec<Field> = Vec::new();
    for (field_name, column_name) in named {
        let Some(column) = names::column(table, column_name, problems) else { continue };
        // A field that is not renamed takes its column's spelling, whatever letter case the rule used.
        let name = if field_name.span == column_name.span { &table.columns[column].name } else { &field_name.text };
        if settings.hides(table, column) {
            let hint = "a hidden column is absent from events: make it visible, or drop this field";
            problems.error(column_name.span, format!("the column `{}` is hidden", column_name.text), hint);
        }
        if fields.iter().any(|field| field.name == *name) {
            problems.error(field_name.span, format!("the field `{name}` is named twice"), "rename or remove one");
        }
        fields.push(field(name, column));
    }
    for &column in key.iter().filter(|&&column| !fields.iter().any(|field| field.column == column)) {
        let name = &table.columns[column].name;
        let message = format!("`event-fields` does not cover the key of `{}`", table.full_name());
        problems.error(span, message, format!("add `{name}`, or `some_field = {name}`"));
    }
    fields
}
