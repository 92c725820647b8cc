//! Decides how a stored value is shown to a caller: as stored, decrypted, masked, or with some columns removed.

use std::collections::HashMap;

use jiff::Timestamp;

use super::{Caller, Context};
use crate::error::{Error, Result};
use crate::model::schema_history::{FormerName, ResolvedTable};
use crate::model::system_tables::HistoryColumn;
use crate::model::{Encrypted, Table};
use crate::rules::Mask;
use crate::value::Value;
use crate::value::json::{self, ObjectWriter, write_list, write_string};

const REDACTED: &str = "••••••";
const MASK_FILL: &str = "••••";

pub enum Reveal<'a> {
    AsStored,
    Decrypted(&'a Encrypted),
    Masked(&'a Encrypted),
    /// A row as a JSON object, of which only these columns are shown. A column that has since been dropped is left out,
    /// because no rules exist for it any more.
    Image(VisibleColumns<'a>),
    /// A JSON list of column names, filtered in the same way as an `Image`.
    Names(VisibleColumns<'a>),
}

/// The columns that a caller may see, keyed by every name that a history entry or an event may use for them.
pub struct VisibleColumns<'a>(HashMap<&'a str, VisibleColumn<'a>>);

struct VisibleColumn<'a> {
    reveal: Reveal<'a>,
    /// Up to this time the name belonged to another column, which the caller may not read.
    shown_after: Option<Timestamp>,
}

impl<'a> VisibleColumns<'a> {
    /// `present` contains the names that are in use now. A former name is subject to the guards of its column.
    fn new(table: &'a Table, present: &HashMap<&'a str, usize>, reveal: impl Fn(usize) -> Option<Reveal<'a>>) -> Self {
        let member = |column: usize| Some(VisibleColumn { reveal: reveal(column)?, shown_after: None });
        let mut members: HashMap<_, _> =
            present.iter().filter_map(|(&name, &column)| Some((name, member(column)?))).collect();
        for former in table.identity.former_columns.iter().filter(|former| !present.contains_key(&*former.name)) {
            // If several columns have had this name, the most recent one is listed first.
            let latest = table.identity.former_columns.iter().find(|it| it.name == former.name).unwrap_or(former);
            members.extend(latest.position.and_then(member).map(|member| (&*former.name, member)));
        }
        for (at, former) in table.identity.former_columns.iter().enumerate() {
            let is_reused = present.contains_key(&*former.name)
                || table.identity.former_columns[..at].iter().any(|it| it.name == former.name);
            if let Some(member) = members.get_mut(&*former.name).filter(|_| is_reused && !is_readable(former, &reveal))
            {
                member.shown_after = member.shown_after.max(Some(former.last_use()));
            }
        }
        Self(members)
    }

    /// Returns `None` if the column is not shown in a record from `time`. An unknown `time` counts as old.
    fn get(&self, name: &str, time: Option<Timestamp>) -> Option<&Reveal<'a>> {
        let member = self.0.get(name)?;
        member.shown_after.is_none_or(|after| time.is_some_and(|time| time > after)).then_some(&member.reveal)
    }
}

/// Returns whether the caller may read, unmasked, everything that was stored under the former name.
fn is_readable<'a>(former: &FormerName, reveal: impl Fn(usize) -> Option<Reveal<'a>>) -> bool {
    (former.position.is_some() || !former.column.is_secret)
        && former.possible_positions().all(|column| matches!(reveal(column), Some(Reveal::AsStored)))
}

impl Caller {
    pub(super) fn unmasks(&self, encrypted: &Encrypted) -> bool {
        encrypted.unmask_role.as_deref().is_some_and(|role| self.has_role(role))
    }
}

impl<'a> Context<'a> {
    pub fn reveal(&self, table: &'a Table, column: usize) -> Result<Reveal<'a>> {
        self.may_read_column(table, column)?;
        if let Some(subject) =
            self.model.history_subject(table).filter(|_| HistoryColumn::JSON.iter().any(|it| *it as usize == column))
        {
            let reveal = |column: usize| self.reveal(subject, column).ok().filter(|_| !subject.hidden_columns[column]);
            let members = VisibleColumns::new(subject, &subject.column_names().zip(0..).collect(), reveal);
            let is_list = column == HistoryColumn::ChangedColumns as usize;
            return Ok(if is_list { Reveal::Names(members) } else { Reveal::Image(members) });
        }
        Ok(match table.guards.encrypted.get(&column) {
            None => Reveal::AsStored,
            Some(encrypted) if self.caller.unmasks(encrypted) => Reveal::Decrypted(encrypted),
            Some(encrypted) => Reveal::Masked(encrypted),
        })
    }

    /// Decides how to show the payload of one of the table's events. Fails for a caller who has a row scope, because a
    /// payload need not contain the column that the scope tests.
    pub fn reveal_payload(&self, aggregate: &str) -> Result<Reveal<'a>> {
        let Some(table) = self.model.table_by_any_name(aggregate).or_else(|| self.model.find_table(aggregate)) else {
            let was_guarded = matches!(self.model.resolve_table(aggregate, None), ResolvedTable::Dropped(then)
                if then.is_restricted || then.columns.iter().any(|column| column.is_secret));
            // The unknown name may be a former name of a table that has a policy.
            if was_guarded || self.model.tables.iter().any(|table| self.caller.policy(table).is_some()) {
                return Err(Error::denied("cannot tell which policy applies"));
            }
            return Ok(Reveal::AsStored);
        };
        self.may_read(table)?;
        if self.caller.row_scope_in(table)?.is_some() {
            return Err(Error::denied(format!("the caller may read only some rows of `{}`", table.aggregate)));
        }
        if let Some(relay) = &table.relay {
            return self.reveal(table, relay.payload);
        }
        let reveal = |column: usize| match self.reveal(table, column).ok().filter(|_| !table.hidden_columns[column])? {
            // A caller without a tenant may see every tenant's events, but must not decrypt them.
            Reveal::Decrypted(encrypted) if !self.caller.has_tenant_for(table) => Some(Reveal::Masked(encrypted)),
            reveal => Some(reveal),
        };
        if table.all_columns.iter().all(|&column| matches!(reveal(column), Some(Reveal::AsStored)))
            && table.identity.former_columns.iter().all(|former| is_readable(former, reveal))
        {
            return Ok(Reveal::AsStored);
        }
        let mut columns: HashMap<_, _> = table.column_names().zip(0..).collect();
        columns.extend(table.events.iter().flat_map(|rule| &rule.fields).map(|field| (&*field.name, field.column)));
        Ok(Reveal::Image(VisibleColumns::new(table, &columns, reveal)))
    }
}

impl Reveal<'_> {
    /// Returns whether the output depends on when the record was written, because a column name has been reused.
    pub fn needs_time(&self) -> bool {
        let (Self::Image(members) | Self::Names(members)) = self else { return false };
        members.0.values().any(|member| member.shown_after.is_some())
    }

    pub fn write_json(&self, value: &Value, out: &mut String) -> Result<()> {
        self.write_json_at(value, None, out)
    }

    /// Like `write_json`, for a value from a history entry or an event that was written at `time`.
    pub fn write_json_at(&self, value: &Value, time: Option<&str>, out: &mut String) -> Result<()> {
        let time = time.and_then(|time| time.parse().ok());
        let text = match (self, value) {
            (Self::AsStored, _) | (_, Value::Null) => None,
            _ => value.as_text(),
        };
        match (self, text) {
            (Self::AsStored, _) | (_, None) => value.write_json(out),
            (Self::Decrypted(encrypted), Some(text)) => write_string(out, &encrypted.open(&text)?),
            (Self::Masked(encrypted), Some(_)) if encrypted.mask == Mask::Redact => write_string(out, REDACTED),
            (Self::Masked(encrypted), Some(text)) => {
                write_string(out, &masked(&encrypted.open(&text)?, encrypted.mask))
            }
            (Self::Image(shown), Some(text)) => write_image(shown, &text, time, out)?,
            (Self::Names(shown), Some(text)) => {
                let names: Vec<String> = serde_json::from_str(&text).unwrap_or_default();
                let visible = names.iter().filter(|name| shown.get(name, time).is_some());
                write_list(out, visible, |out, name| write_string(out, name));
            }
        }
        Ok(())
    }
}

fn write_image(shown: &VisibleColumns, image: &str, time: Option<Timestamp>, out: &mut String) -> Result<()> {
    let mut object = ObjectWriter::open(out);
    for (name, raw) in json::members(image).unwrap_or_default() {
        match shown.get(&name, time) {
            None => {}
            Some(Reveal::AsStored) => object.member(&name).push_str(raw.get()),
            Some(reveal) => {
                let stored =
                    serde_json::from_str::<Option<String>>(raw.get()).unwrap_or_else(|_| Some(raw.get().to_owned()));
                reveal.write_json(&Value::optional_text(stored), object.member(&name))?;
            }
        }
    }
    object.close();
    Ok(())
}

impl Encrypted {
    /// Returns whether the value looks like an output of `masked`. The stored value is not consulted, so a stale mask
    /// is recognised too, and the result cannot confirm a guess.
    pub fn is_mask(&self, value: &Value) -> bool {
        let Value::Text(text) = value else { return false };
        &**text == REDACTED
            || match self.mask {
                Mask::Redact => false,
                Mask::LastFour => text.strip_prefix(MASK_FILL).is_some_and(|end| end.chars().count() == 4),
                Mask::Email => text
                    .rsplit_once('@')
                    .and_then(|(user, _)| user.strip_suffix(MASK_FILL))
                    .is_some_and(|initial| initial.chars().count() == 1),
            }
    }
}

/// Applies the mask. A value that is too short for it, or has the wrong form, is redacted instead.
fn masked(plaintext: &str, mask: Mask) -> String {
    let shown = match mask {
        Mask::Redact => None,
        Mask::LastFour => plaintext
            .char_indices()
            .nth_back(3)
            .filter(|(at, _)| *at > 0)
            .map(|(at, _)| format!("{MASK_FILL}{}", &plaintext[at..])),
        Mask::Email => plaintext
            .rsplit_once('@')
            .and_then(|(user, domain)| Some(format!("{}{MASK_FILL}@{domain}", user.chars().next()?))),
    };
    shown.unwrap_or_else(|| REDACTED.to_owned())
}
