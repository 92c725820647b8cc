//! Turns one table's row changes into the deltas of change sets, and into history entries.

use std::sync::Arc;

use super::history::HistoryRecorder;
use super::{ChangeContext, OldAndNew};
use crate::event::{self, Audience, Event, LogDelta, LogDetails, Op};
use crate::model::system_tables::change_sets::deltas::{EXACT, NATIVE};
use crate::model::{Deferral, Model, Table, UnrecordedCascade};
use crate::source::log::open_sets::OpenSet;
use crate::source::log::protocol::{Image, Verbatim};
use crate::source::log::stream_position::StreamPosition;
use crate::value::cipher::{Keyring, is_ciphertext};
use crate::value::json::{self, ObjectWriter};

pub struct Recorder {
    pub table: RecordedTable,
    /// `None` if the table only keeps history.
    rule: Option<Arc<Deferral>>,
    cascades: Vec<UnrecordedCascade>,
    history: Option<HistoryRecorder>,
}

/// A relation's columns, under the names of the schema history's `revision`.
pub struct RecordedTable {
    pub name: Arc<str>,
    revision: i64,
    pub columns: Vec<RecordedColumn>,
    pub key: Vec<usize>,
}

pub struct RecordedColumn {
    pub name: String,
    /// `"name":`
    member: String,
    keys: Option<Arc<Keyring>>,
}

/// A row image, and the old row as a fallback for values that an update did not change and the log omits.
#[derive(Clone, Copy)]
pub struct Row<'a>(pub &'a Image, pub Option<&'a Image>);

impl<'a> Row<'a> {
    pub fn json(self, column: usize) -> Option<&'a str> {
        self.0.json(column).or_else(|| self.1?.json(column))
    }

    /// Returns `None` if the log lacks a column of the key.
    pub fn subject(self, key: &[usize]) -> Option<String> {
        let key = key.iter().map(|&column| json::scalar_text(self.json(column)?)).collect::<Option<Vec<_>>>();
        key.map(|key| event::subject(&key))
    }

    fn image_with(self, column: usize) -> &'a Image {
        self.1.filter(|_| self.0.json(column).is_none()).unwrap_or(self.0)
    }

    pub fn differs_from(self, other: Self, column: usize) -> bool {
        let exact = |row: Self| {
            (row.json(column), row.image_with(column).is_json_null(column), row.image_with(column).verbatim(column))
        };
        exact(self) != exact(other)
    }
}

impl RecordedTable {
    /// Returns those of the columns that the log has, as a JSON object. Plaintext in an encrypted column is encrypted.
    pub fn to_json(&self, row: Row, columns: impl Iterator<Item = usize>) -> Result<String, String> {
        let mut text = String::with_capacity(row.0.size() + 16 * self.columns.len());
        text.push('{');
        for (RecordedColumn { member, keys, .. }, json) in
            columns.filter_map(|at| Some((&self.columns[at], row.json(at)?)))
        {
            text.extend([if text.len() > 1 { "," } else { "" }, member]);
            let encrypted = keys.as_ref().and_then(|keys| Some((keys, json::scalar_text(json)?)));
            match encrypted.filter(|(_, text)| !is_ciphertext(text)) {
                Some((keys, plain)) => json::write_string(&mut text, &keys.seal(&plain).map_err(|it| it.to_string())?),
                None => text.push_str(json),
            }
        }
        Ok(text + "}")
    }

    /// Like `to_json`, with the members from which an undo restores what JSON cannot represent.
    fn image(&self, row: Row, columns: impl Iterator<Item = usize> + Clone) -> Result<String, String> {
        let mut text = self.to_json(row, columns.clone())?;
        let (mut exact, mut native) = (Vec::new(), Vec::new());
        for at in columns.filter(|&at| self.columns[at].keys.is_none()) {
            let image = row.image_with(at);
            match image.verbatim(at) {
                Some(Verbatim::Json(text)) => exact.push((at, &**text)),
                Some(Verbatim::Native(text)) => native.push((at, &**text)),
                None => {}
            }
            if image.is_json_null(at) && !matches!(image.verbatim(at), Some(Verbatim::Json(_))) {
                exact.push((at, "null"));
            }
        }
        for (member, cells) in [(EXACT, exact), (NATIVE, native)].into_iter().filter(|(_, cells)| !cells.is_empty()) {
            text.pop();
            text.extend([",\"", member, "\":"]);
            let mut object = ObjectWriter::open(&mut text);
            for (at, cell) in cells {
                object.string(&self.columns[at].name, cell);
            }
            object.close();
            text.push('}');
        }
        Ok(text)
    }
}

impl Recorder {
    /// `logged` is the relation with the rules applied, and `known` the model's table. Returns `None` if the table is
    /// neither deferrable nor keeps history.
    pub fn new(model: &Model, logged: &Table, known: Option<&Table>) -> Option<Self> {
        let rule = known.unwrap_or(logged).log_deferral.clone();
        let history = known.and_then(|known| HistoryRecorder::new(logged, known));
        if rule.is_none() && history.is_none() {
            return None;
        }
        let column = |(at, name): (usize, &str)| {
            let mut member = String::new();
            json::write_string(&mut member, name);
            let keys = logged.guards.encrypted.get(&at).map(|it| it.keys.clone());
            RecordedColumn { name: name.to_owned(), member: member + ":", keys }
        };
        let table = RecordedTable {
            name: logged.aggregate.as_str().into(),
            revision: model.schema_history.revision(),
            columns: logged.column_names().enumerate().map(column).collect(),
            key: logged.key.clone(),
        };
        Some(Self { table, rule, cascades: known.map(|it| model.unrecorded_cascades(it)).unwrap_or_default(), history })
    }

    /// Adds the change's events, those from `first` on, to the transaction's change set, and gives them its deltas.
    /// Fails with the reason why the table's capture has to stop.
    pub fn change(
        &self,
        op: Op,
        (old, new): OldAndNew,
        context: &ChangeContext,
        (events, first): (&mut Vec<Event>, usize),
        position: &mut StreamPosition,
    ) -> Result<(), String> {
        let before = old.map(|old| Row(old, None));
        let after = new.map(|new| Row(new, old));
        let all = 0..self.table.columns.len();
        let changed =
            Vec::from_iter(all.clone().filter(|&at| before.zip(after).is_some_and(|(a, b)| a.differs_from(b, at))));
        let has_new_key = changed.iter().any(|column| self.table.key.contains(column));
        let is_whole = |row: Row| all.clone().all(|at| row.json(at).is_some());
        let is_complete = (op == Op::Insert || before.is_some())
            && before.into_iter().chain(after).all(is_whole)
            && !self.table.key.is_empty();

        // Whatever can fail comes first, since a stopped table's change is read again.
        let history =
            self.history.as_ref().map(|it| it.entries(&self.table, op, (before, after), context)).transpose()?;
        let rule = self.rule.as_ref().filter(|_| context.logged.undo.is_none());
        let deltas = match (before, after) {
            _ if rule.is_none() || !is_complete => Vec::new(),
            (Some(before), Some(after)) if !has_new_key => {
                let after = self.table.image(after, changed.iter().copied())?;
                vec![(before.subject(&self.table.key), self.table.image(before, all)?, after)]
            }
            _ => {
                let image =
                    |row: Row| Ok::<_, String>((row.subject(&self.table.key), self.table.image(row, all.clone())?));
                let delete = before.map(image).transpose()?.map(|(subject, row)| (subject, row, String::new()));
                let insert = after.map(image).transpose()?.map(|(subject, row)| (subject, String::new(), row));
                delete.into_iter().chain(insert).collect()
            }
        };

        let mut set_id = None;
        if let Some(rule) = rule {
            if op != Op::Insert || !is_complete {
                position.record_completeness(&self.table.name, is_complete, context);
            }
            let set = position.open_set(context);
            let columns = changed.iter().map(|&at| &*self.table.columns[at].name);
            set.changes_of(&self.table.name, rule).add(op, columns, || before.or(after)?.subject(&self.table.key));
            self.check_restorable(set, op, &changed, is_complete);
            set_id = Some(set.set.id);
            for (subject, before, after) in deltas {
                self.attach(
                    LogDelta { revision: self.table.revision, before, after },
                    subject,
                    context,
                    (events, first),
                );
            }
            for event in &mut events[first..] {
                event.change_set = set_id;
            }
        }
        if let Some((recorder, entries)) = self.history.as_ref().zip(history) {
            position.sets.add_history(&recorder.table, entries, set_id);
        }
        Ok(())
    }

    fn check_restorable(&self, set: &mut OpenSet, op: Op, changed: &[usize], is_complete: bool) {
        let table = &self.table.name;
        if !is_complete {
            set.refuse(|| {
                format!(
                    "the log lacks values of `{table}`, which needs a primary key and \
                     REPLICA IDENTITY FULL or `binlog_row_image = FULL`"
                )
            });
        }
        let fires = |it: &&UnrecordedCascade| {
            op == Op::Delete && it.follows_deletes
                || changed.iter().any(|&at| it.follows_columns.contains(&self.table.columns[at].name))
        };
        if let Some(UnrecordedCascade { child, .. }) = self.cascades.iter().find(fires) {
            set.refuse(|| format!("a change of `{table}` may have cascaded to `{child}`, which is not deferrable"));
        }
    }

    /// Gives the delta to the row's first event, or else to a new entry that no sink gets.
    fn attach(
        &self,
        delta: LogDelta,
        subject: Option<String>,
        context: &ChangeContext,
        (events, first): (&mut Vec<Event>, usize),
    ) {
        let delta = Some(Box::new(delta));
        if let Some(logged) =
            events[first..].iter_mut().find(|it| it.subject == subject).and_then(|it| it.logged.as_mut())
        {
            logged.delta = delta;
            return;
        }
        let logged = Some(LogDetails { audience: Audience::Nobody, delta, ..LogDetails::default() });
        events.push(Event {
            aggregate: self.table.name.clone(),
            subject,
            time: context.time.clone(),
            logged,
            ..Event::default()
        });
    }

    /// Adds a truncate and its `events` to the transaction's change set, which then cannot be undone.
    pub fn truncate(&self, context: &ChangeContext, events: &mut [Event], position: &mut StreamPosition) {
        let Some(rule) = self.rule.as_ref().filter(|_| context.logged.undo.is_none()) else { return };
        let table = &self.table.name;
        let set = position.open_set(context);
        set.changes_of(table, rule).is_truncated = true;
        set.refuse(|| format!("the log does not contain the rows that a TRUNCATE of `{table}` deleted"));
        for event in events {
            event.change_set = Some(set.set.id);
        }
    }
}
