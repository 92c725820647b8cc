//! Builds the events for one table's row changes, so that they equal those of the same write through the API.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::recorder::Row;
use super::{ChangeContext, OldAndNew};
use crate::event::{Event, EventOp, EventSchema, LogExtras, Op, OrderKey};
use crate::model::{EventRule, Field, Table};
use crate::rules::PayloadMode;
use crate::source::log::protocol::{CommitId, Image, LargeValues, Relation};
use crate::source::log::snapshot::Overlay;
use crate::source::{CaptureSettings, event_schema};
use crate::value::Equality;
use crate::value::cipher::{Keyring, is_ciphertext};
use crate::value::json::{self, ObjectWriter};

pub struct RowEvents {
    aggregate: Arc<str>,
    origin: Option<Arc<str>>,
    ops: Vec<Op>,
    mode: PayloadMode,
    keeps_previous: bool,
    /// Pairs of an operation and its event type.
    types: [(EventOp, Arc<str>); 5],
    /// Each field with its keyring, if its column is encrypted.
    fields: Vec<(Field, Option<Arc<Keyring>>)>,
    key: Vec<usize>,
    tenant: Option<usize>,
    tenant_equality: Equality,
    soft_delete: Option<usize>,
    schema: Arc<EventSchema>,
    has_old_key: bool,
    has_old_row: bool,
    pub lacks_old_tenant: bool,
    defers_key: bool,
}

/// By column and plaintext, the ciphertexts in one change's images. A value that did not change must look the same
/// before and after, although each encryption has another nonce.
type Ciphertexts = HashMap<(usize, String), String>;

/// Returns whether the row is not soft-deleted. A row counts as live if the log lacks that column.
pub fn is_live(soft_delete: Option<usize>, row: Row) -> bool {
    soft_delete.and_then(|column| row.json(column)).is_none_or(|mark| matches!(mark, "null" | "false" | "0"))
}

impl RowEvents {
    pub fn new(
        settings: &CaptureSettings,
        table: &Table,
        rule: &EventRule,
        relation: &Relation,
    ) -> Result<Self, String> {
        let key = rule.key.clone();
        let in_old_rows = &relation.in_old_rows;
        if key.is_empty() || key.iter().any(|&column| table.hidden_columns[column]) {
            return Err("it has no key that its events can show: give it one, or name its columns in `event-key`; then send SIGHUP".into());
        }
        let mut fields =
            Vec::from_iter(rule.fields.iter().filter(|field| !table.hidden_columns[field.column]).cloned());
        // Add any key column that is not among the fields, since `event-fields` may know it by another name.
        let uncovered =
            Vec::from_iter(key.iter().filter(|&&column| !fields.iter().any(|field| field.column == column)));
        fields.extend(uncovered.into_iter().map(|&column| Field {
            name: table.columns[column].name.clone(),
            column,
            is_key: true,
        }));
        let config = &settings.config;
        let ops = [EventOp::Insert, EventOp::Update, EventOp::Delete, EventOp::Read, EventOp::Truncate];
        let keys = |field: &Field| table.guards.encrypted.get(&field.column).map(|encrypted| encrypted.keys.clone());
        Ok(Self {
            aggregate: table.aggregate.as_str().into(),
            origin: config.name.as_deref().map(Arc::from),
            ops: rule.ops.clone(),
            mode: rule.mode,
            keeps_previous: rule.keeps_previous,
            types: ops.map(|op| {
                (op.clone(), rule.type_of(&config.dispatch.type_prefix, &table.aggregate, op.as_str()).into())
            }),
            schema: event_schema::build(config, &settings.model, table, &fields, &key),
            fields: fields.iter().map(|field| (field.clone(), keys(field))).collect(),
            tenant: table.tenant,
            tenant_equality: table.tenant_equality().unwrap_or_default(),
            soft_delete: table.guards.soft_delete,
            has_old_key: key.iter().all(|&column| in_old_rows[column]),
            has_old_row: in_old_rows.iter().all(|is_there| *is_there),
            lacks_old_tenant: table.tenant.is_some_and(|column| !in_old_rows[column]),
            defers_key: relation.defers_key,
            key,
        })
    }

    /// Returns the key columns, if two rows can share a key within a transaction and their events' order matters.
    pub fn deferred_key(&self) -> Option<&[usize]> {
        (self.defers_key && self.has_old_key && self.ops != [Op::Insert]).then_some(&self.key)
    }

    pub fn key_and_tenant(&self) -> Option<(&[usize], usize)> {
        Some((&self.key, self.tenant?))
    }

    /// Returns which unchanged TOAST values the events need, since the log omits them.
    pub fn large_values(&self) -> Option<LargeValues> {
        let needed = self.fields.iter().map(|(field, _)| field.column).chain(self.tenant).chain(self.soft_delete);
        // Without the old row, any update may be the restore of a soft-deleted row.
        let needs_row = self.mode == PayloadMode::Full && self.ops.contains(&Op::Update) || self.soft_delete.is_some();
        (self.mode != PayloadMode::Keys).then(|| LargeValues {
            key: self.key.clone(),
            columns: BTreeSet::from_iter(needed).into_iter().collect(),
            is_for_every_update: needs_row,
        })
    }

    fn is_live(&self, row: &Row) -> bool {
        is_live(self.soft_delete, *row)
    }

    pub fn read(&self, row: &Image, context: &ChangeContext, out: &mut Vec<Event>) -> Result<(), String> {
        let row = Some(Row(row, None)).filter(|row| self.is_live(row));
        out.extend(row.map(|row| self.event(EventOp::Read, row, None, context, &mut Ciphertexts::new())).transpose()?);
        Ok(())
    }

    pub fn truncate(&self, context: &ChangeContext) -> Option<Event> {
        self.ops
            .contains(&Op::Delete)
            .then(|| Event { payload: "null".into(), ..self.envelope(EventOp::Truncate, None, context) })
    }

    pub fn has_tenants(&self) -> bool {
        self.tenant.is_some()
    }

    /// Records the row's new state in a snapshot's overlay, whether or not the table emits that operation.
    pub fn update_overlay(&self, op: Op, (old, new): OldAndNew, context: &ChangeContext, overlay: &mut Overlay) {
        let commit = CommitId { lsn: context.logged.position.lsn, txid: context.logged.txid.unwrap_or(0) };
        if !overlay.needs(commit) {
            return;
        }
        let after = new.map(|new| Row(new, old));
        let subject = after.and_then(|row| row.subject(&self.key));
        let vacated = old.and_then(|old| Row(old, None).subject(&self.key)).filter(|it| Some(it) != subject.as_ref());
        let is_new = op == Op::Insert || vacated.is_some();
        if let Some(vacated) = vacated {
            overlay.record(vacated, commit, None, true);
        }
        if let Some((subject, row)) = subject.zip(after) {
            let read = self
                .is_live(&row)
                .then(|| self.event(EventOp::Read, row, None, context, &mut Ciphertexts::new()).ok())
                .flatten();
            overlay.record(subject, commit, read, is_new);
        }
    }

    /// An update has no `old` if it kept its key and the table's replica identity is only the key.
    pub fn change(
        &self,
        op: Op,
        (old, new): OldAndNew,
        context: &ChangeContext,
        out: &mut Vec<Event>,
    ) -> Result<(), String> {
        let before = old.map(|old| Row(old, None));
        let after = new.map(|new| Row(new, old));
        if op != Op::Insert && !self.has_old_key && self.ops != [Op::Insert] {
            return Err("its replica identity did not cover its key, so the log does not say which row changed: \
                 fix that, remove the table from the rules, send SIGHUP, add it back, and send SIGHUP again"
                .into());
        }
        let mut emit = |op: Op, row, before, context: &ChangeContext, other: Option<Row>| {
            if self.ops.contains(&op) {
                let sealed = &mut Ciphertexts::new();
                let mut event = self.event(op.into(), row, before, context, sealed)?;
                let previous = if op == Op::Delete { old.map(|old| Row(old, None)) } else { before };
                if let Some(previous) = previous.filter(|_| self.keeps_previous && self.has_old_row) {
                    event.previous = Some(self.to_json(previous, |_| true, sealed)?.0);
                }
                if let (Some(logged), Some(other)) = (&mut event.logged, other) {
                    logged.extras.get_or_insert_default().other_key =
                        Some(self.to_json(other, |it| it.is_key, sealed)?.0);
                }
                if op == Op::Insert
                    && let Some((logged, old)) = event.logged.as_mut().zip(old)
                    && let Some(former) =
                        Row(old, None).subject(&self.key).filter(|it| Some(it) != event.subject.as_ref())
                {
                    logged.extras.get_or_insert_default().former_subject = Some(former);
                }
                out.push(event);
            }
            Ok::<_, String>(())
        };
        let was_live = before.is_none_or(|row| self.is_live(&row));
        if let Some((old, new)) = before.zip(after) {
            let has_new_key = self.has_old_key && self.key.iter().any(|&at| old.json(at) != new.json(at));
            let has_new_tenant = self.has_new_tenant(old, new);
            // The row leaves one key or tenant and enters another. Neither event may reveal another tenant's key.
            if has_new_key || has_new_tenant {
                let other = |row| (!has_new_tenant).then_some(row);
                let mut second = context.clone();
                second.logged.position.ordinal += 1;
                was_live.then(|| emit(Op::Delete, old, None, context, other(new))).transpose()?;
                let is_insert = has_new_key || !was_live || self.ops.contains(&Op::Insert);
                let op = if is_insert { Op::Insert } else { Op::Update };
                return if self.is_live(&new) { emit(op, new, None, &second, other(old)) } else { Ok(()) };
            }
        }
        let existed = op != Op::Insert && was_live;
        match (existed, after.filter(|row| self.is_live(row)), after.or(before)) {
            (true, Some(row), _) => emit(Op::Update, row, before, context, None),
            (false, Some(row), _) => emit(Op::Insert, row, None, context, None),
            (true, None, Some(row)) => emit(Op::Delete, row, None, context, None),
            _ => Ok(()),
        }
    }

    /// Returns whether the row moved to another tenant, or `false` if the log does not say.
    fn has_new_tenant(&self, old: Row, new: Row) -> bool {
        let Some((old, new)) = self.tenant.and_then(|column| old.json(column).zip(new.json(column))) else {
            return false;
        };
        let is_equivalent = |(old, new): (Cow<str>, Cow<str>)| self.tenant_equality.same_text(&old, &new);
        old != new && !json::scalar_text(old).zip(json::scalar_text(new)).is_some_and(is_equivalent)
    }

    fn event(
        &self,
        op: EventOp,
        row: Row,
        before: Option<Row>,
        context: &ChangeContext,
        sealed: &mut Ciphertexts,
    ) -> Result<Event, String> {
        let has_changed =
            |column| row.json(column).is_some_and(|new| before.and_then(|old| old.json(column)) != Some(new));
        let is_wanted = |field: &Field| match (self.mode, &op) {
            _ if field.is_key => true,
            (PayloadMode::Changed, EventOp::Update) => has_changed(field.column),
            (PayloadMode::Keys, _) | (PayloadMode::Changed, EventOp::Delete) => false,
            _ => true,
        };
        let mut event = self.envelope(op.clone(), row.subject(&self.key), context);
        let tenant = self.tenant.and_then(|column| json::scalar_text(row.json(column)?));
        event.tenant = tenant.map(|tenant| self.tenant_equality.canonical(&tenant).into_owned());
        let is_tenant_unknown = self.tenant.is_some_and(|column| row.json(column).is_none());
        let mut extras = LogExtras { is_tenant_unknown, ..LogExtras::default() };
        (event.payload, extras.json_nulls[0]) = self.to_json(row, is_wanted, sealed)?;
        let missing = self.fields.iter().filter(|(field, _)| row.json(field.column).is_none() && is_wanted(field));
        extras.missing = missing.map(|(field, _)| field.name.clone()).collect();
        if let Some(before) = before.filter(|_| self.has_old_row && self.mode != PayloadMode::Keys) {
            let (json, nulls) = self.to_json(before, is_wanted, sealed)?;
            (extras.before, extras.json_nulls[1]) = (Some(json), nulls);
        }
        event.logged.get_or_insert_default().extras = (extras != LogExtras::default()).then(|| Box::new(extras));
        Ok(event)
    }

    fn envelope(&self, op: EventOp, subject: Option<String>, context: &ChangeContext) -> Event {
        let (op, event_type) = self.types.iter().find(|(named, _)| *named == op).unwrap_or(&self.types[0]).clone();
        Event {
            key: OrderKey::new(&self.aggregate, subject.as_deref()),
            origin: self.origin.clone(),
            aggregate: self.aggregate.clone(),
            op,
            event_type,
            subject,
            time: context.time.clone(),
            schema: Some(self.schema.clone()),
            logged: Some(context.logged.clone()),
            // `..Event::default()` would contend on the reference counts of empty strings that all threads share.
            id: 0,
            tenant: None,
            change_set: None,
            compensates: None,
            context: context.writer.clone(),
            payload: String::new(),
            previous: None,
            relayed: None,
            recipient: None,
            erasure: None,
            replay: None,
            send_error: None,
        }
    }

    /// Returns the row as JSON and the fields that are JSON `null`. Encrypts any plaintext in encrypted columns.
    fn to_json(
        &self,
        row: Row,
        is_wanted: impl Fn(&Field) -> bool,
        sealed: &mut Ciphertexts,
    ) -> Result<(String, Vec<String>), String> {
        let cells =
            || self.fields.iter().filter(|it| is_wanted(&it.0)).filter_map(|it| Some((it, row.json(it.0.column)?)));
        let size = cells().map(|((field, _), json)| field.name.len() + json.len() + 4).sum::<usize>();
        let mut text = String::with_capacity(size + 1);
        let mut json_nulls = Vec::new();
        let mut object = ObjectWriter::open(&mut text);
        for ((field, keys), json) in cells() {
            let encrypted = keys.as_ref().and_then(|keys| Some((keys, json::scalar_text(json)?)));
            match encrypted.filter(|(_, text)| !is_ciphertext(text)) {
                Some((keys, plain)) => {
                    let fresh = keys.seal(&plain).map_err(|error| error.to_string())?;
                    object.string(&field.name, sealed.entry((field.column, plain.into_owned())).or_insert(fresh));
                }
                None => object.member(&field.name).push_str(json),
            }
            json_nulls.extend(row.0.is_json_null(field.column).then(|| field.name.clone()));
        }
        object.close();
        Ok((text, json_nulls))
    }
}
