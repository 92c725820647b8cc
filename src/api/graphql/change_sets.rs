//! The GraphQL fields for change sets: their types, their arguments, and the projection of their results.

use std::borrow::Cow;

use super::operation::{Argument, Operation, Selected};
use super::query::parse_count;
use crate::api::change_sets::{Detail, QueuePage, Request, SetSelector, UndoOptions};
use crate::api::write::conflict::Reason;
use crate::db::Page;
use crate::error::{Error, Result};
use crate::model::{Deferral, Model};
use crate::rules::OnConflict;
use crate::value::json::ObjectWriter;
use crate::value::{Json, LazyJson};

pub const CHANGE_SET_ID: &str = "changeSetId";
const DEFAULT_LIMIT: usize = 100;

const SUMMARY: &str = "id: ID! changeSetId: ID! state: String! requester: String tenant: String tables: [String!]! \
    createdAt: DateTimeOffset expiresAt: DateTimeOffset decision: String decidedBy: String reason: String \
    txid: String rowCount: Int! summary: String! refusal: String decisions: [ChangeSetDecision!]!";
const DECISION: &str = "decision: String! by: String at: DateTimeOffset reason: String partial: Boolean!";
const DELTA: &str = "table: String! key: JSON! op: String! before: JSON after: JSON changed: [String!]! \
    undone: Boolean! conflicts: Boolean! conflict: ChangeSetConflict";
/// The fields for which the rows have to be compared with what is stored now.
const COMPARED: [&str; 4] = ["conflicts", "conflict", "undone", "waitsBehind"];

const CONFLICT: &str = "changeSetId: ID! table: String! key: JSON! reason: ChangeSetConflictReason! message: String! \
    columns: [String!]! current: JSON laterChangeSetId: ID";
const UNDO_RESULT: &str = "changeSetId: ID! undoneRows: Int! conflictRows: Int! alreadyUndone: Boolean! \
    refused: Boolean! wasHeld: Boolean! conflictingChangeSetIds: [ID!]! conflicts: [ChangeSetConflict!]!";

/// The definitions that change sets add to the schema. Each entry is a name and the rest of its SDL.
#[derive(Default)]
pub struct Additions {
    pub types: Vec<(&'static str, String)>,
    pub enums: Vec<(&'static str, String)>,
    pub queries: Vec<(&'static str, &'static str)>,
    pub mutations: Vec<(&'static str, &'static str)>,
}

impl Additions {
    pub fn for_model(model: &Model) -> Self {
        let mut all = Self { mutations: vec![(CHANGE_SET_ID, ": ID")], ..Self::default() };
        let rules = || model.tables.iter().filter_map(|table| table.undo_rule());
        // A table that is denied after a schema change may have lost its rules, but still have held change sets.
        let has_lost_rules = model.change_sets.is_some() && model.tables.iter().any(|table| table.denial.is_some());
        if rules().next().is_some() || has_lost_rules {
            all.enums = vec![
                ("UndoOnConflict", OnConflict::NAMED.map(|(name, _)| name.to_uppercase()).join(" ")),
                ("ChangeSetConflictReason", Reason::ALL.map(Reason::as_str).join(" ")),
            ];
            all.types = vec![
                ("ChangeSet", format!("{SUMMARY} deltas: [ChangeSetDelta!]! waitsBehind: [ID]")),
                ("ChangeSetDecision", DECISION.into()),
                ("ChangeSetDelta", DELTA.into()),
                ("ChangeSet_paged", "data: [ChangeSet!]! total: Int! offset: Int! limit: Int!".into()),
                ("ChangeSetConflict", CONFLICT.into()),
                ("DeferredUndoResult", UNDO_RESULT.into()),
            ];
            all.queries = vec![
                ("changeSet", "(id: ID!): ChangeSet"),
                (
                    "changeSets",
                    "(state: String table: String key: ID op: String actor: String since: DateTimeOffset \
                     until: DateTimeOffset txid: String minRows: Int limit: Int offset: Int): ChangeSet_paged!",
                ),
            ];
            all.mutations.extend([
                ("undo", "(changeSetId: ID! onConflict: UndoOnConflict dryRun: Boolean): DeferredUndoResult"),
                ("undoAll", "(changeSetIds: [ID!]! onConflict: UndoOnConflict dryRun: Boolean): DeferredUndoResult"),
            ]);
        }
        if rules().any(Deferral::may_need_review) || has_lost_rules {
            all.types.push(("DeferredReviewItem", format!("{SUMMARY} canDecide: Boolean! cursor: String!")));
            all.queries.push((
                "deferredReviewQueue",
                "(decidable: Boolean limit: Int offset: Int after: String): [DeferredReviewItem!]!",
            ));
            all.mutations.push(("approveDeferredChangeSet", "(changeSetId: ID! reason: String): Boolean"));
            all.mutations.push((
                "rejectDeferredChangeSet",
                "(changeSetId: ID! reason: String force: Boolean onConflict: UndoOnConflict dryRun: Boolean): \
                 DeferredUndoResult",
            ));
            all.mutations.push((
                "rejectAll",
                "(changeSetIds: [ID!]! reason: String force: Boolean onConflict: UndoOnConflict dryRun: Boolean): \
                 DeferredUndoResult",
            ));
        }
        all
    }
}

/// The fields selected from a result. Each entry is a response name, a field name, and the nested selection.
pub struct Projection<'a>(Vec<(&'a str, &'a str, Projection<'a>)>);

impl Projection<'_> {
    fn selects(&self, field: &str) -> bool {
        self.0.iter().any(|(_, name, inner)| *name == field || inner.selects(field))
    }

    /// Like `write`, for an undo, approval or rejection. That has committed, so only `conflicts` is cut to fit.
    pub fn write_decision(&self, mut result: Json, out: &mut String, max_bytes: usize) {
        let start = out.len();
        while self.write(&result, out, max_bytes).is_none() {
            out.truncate(start);
            match conflicts_in(&mut result).filter(|conflicts| !conflicts.is_empty()) {
                Some(conflicts) => conflicts.truncate(conflicts.len() / 2),
                None => return self.write(&result, out, usize::MAX).unwrap_or_default(),
            }
        }
    }

    /// Appends the selected fields to `out`. Returns `None` once `out` is longer than `max_bytes`.
    pub fn write(&self, result: &Json, out: &mut String, max_bytes: usize) -> Option<()> {
        match result {
            Json::Object(members)
                if members.first().is_some_and(|(name, _)| name == "__typename") && !self.0.is_empty() =>
            {
                let mut object = ObjectWriter::open(out);
                for (name, field, inner) in &self.0 {
                    let member =
                        members.iter().find(|(known, _)| known == field).map_or(&Json::Null, |(_, member)| member);
                    inner.write(member, object.member(name), max_bytes)?;
                }
                object.close();
            }
            Json::List(items) if !self.0.is_empty() => {
                out.push('[');
                for (index, item) in items.iter().enumerate() {
                    out.push_str(if index > 0 { "," } else { "" });
                    self.write(item, out, max_bytes)?;
                }
                out.push(']');
            }
            _ => result.write(out),
        }
        (out.len() <= max_bytes).then_some(())
    }
}

fn conflicts_in(result: &mut Json) -> Option<&mut Vec<Json>> {
    let Json::Object(members) = result else { return None };
    members.iter_mut().find_map(|(name, member)| match member {
        Json::List(conflicts) if name == "conflicts" => Some(conflicts),
        _ => None,
    })
}

/// Returns a string's content or a number's digits, and `None` for any other value.
fn text_of(given: LazyJson<'_>) -> Option<Cow<'_, str>> {
    match given {
        LazyJson::String(text) => Some(text),
        LazyJson::Number(digits) => Some(digits.into()),
        _ => None,
    }
}

fn parse_set_id(argument: &str, given: Option<LazyJson>) -> Result<i64> {
    let id = given.and_then(text_of).and_then(|text| text.parse().ok());
    id.ok_or_else(|| Error::bad_input(format!("`{argument}` takes a change set's id")))
}

impl<'a> Operation<'a> {
    fn projection(&self, selected: &Selected<'a>) -> Result<Projection<'a>> {
        let mut members = Vec::new();
        for member in self.select(&selected.selections)? {
            members.push((member.name, member.field.name.as_str(), self.projection(&member)?));
        }
        if members.is_empty() && !selected.field.selection_set.selections.is_empty() {
            return Err(Error::bad_input(format!("select at least one field of `{}`", selected.name)));
        }
        Ok(Projection(members))
    }

    /// Returns `None` if the field is not a change set field.
    pub fn change_set_request(&self, selected: &Selected<'a>) -> Result<Option<(Request, Projection<'a>)>> {
        let argument = |name| self.argument(selected.field, name);
        let page_rows = self.context.limits.page_rows;
        let text = |name| {
            let no_string = || Error::bad_input(format!("`{name}` takes a string"));
            argument(name)?.map(|given| text_of(given.json()).map(String::from).ok_or_else(no_string)).transpose()
        };
        let id = |name| parse_set_id(name, argument(name)?.as_ref().map(Argument::json));
        let ids = || match argument(CHANGE_SET_ID)?.or(argument("changeSetIds")?).as_ref().map(Argument::json) {
            // Read only one id past the limit, which is enough for the request to be rejected later.
            Some(LazyJson::List(items)) => {
                items.take(page_rows + 1).map(|item| parse_set_id("changeSetIds", Some(item))).collect()
            }
            only => parse_set_id(CHANGE_SET_ID, only).map(|id| vec![id]),
        };
        // A variable of the wrong type must not be read as false, or a dry run would commit.
        let flag = |name| match argument(name)?.as_ref().map(Argument::json) {
            None => Ok(false),
            Some(LazyJson::Bool(flag)) => Ok(flag),
            Some(_) => Err(Error::bad_input(format!("`{name}` takes true or false"))),
        };
        let options = || {
            let unknown = || Error::bad_input("`onConflict` takes SKIP or REFUSE");
            let on_conflict =
                text("onConflict")?.map(|word| OnConflict::named(&word).ok_or_else(unknown)).transpose()?;
            Result::<_>::Ok(UndoOptions { on_conflict, is_dry_run: flag("dryRun")? })
        };
        let number = |name, default| argument(name)?.map_or(Ok(default), |given| parse_count(name, &given.json()));
        let detail = || {
            let projection = self.projection(selected)?;
            let detail = if projection.selects("deltas") { Detail::Deltas } else { Detail::Summary };
            Result::<_>::Ok(if COMPARED.iter().any(|field| projection.selects(field)) {
                Detail::Conflicts
            } else {
                detail
            })
        };
        let request = match selected.field.name.as_str() {
            "changeSet" => Request::Show { id: id("id")?, detail: detail()?, max_deltas: None },
            "changeSets" => {
                let page = Page { limit: number("limit", DEFAULT_LIMIT.min(page_rows))?, offset: number("offset", 0)? };
                let time = |name| text(name)?.as_deref().map(SetSelector::parse_time).transpose();
                let selector = SetSelector {
                    state: text("state")?,
                    table: text("table")?,
                    key: text("key")?,
                    op: text("op")?.as_deref().map(SetSelector::parse_op).transpose()?,
                    actor: text("actor")?,
                    since: time("since")?,
                    until: time("until")?,
                    txid: text("txid")?,
                    min_rows: Some(number("minRows", 0)? as u64).filter(|rows| *rows > 0),
                };
                Request::List { selector, catches_up: false, page, detail: detail()? }
            }
            "deferredReviewQueue" => Request::ReviewQueue(QueuePage {
                page: Page { limit: number("limit", page_rows)?, offset: number("offset", 0)? },
                after: text("after")?,
                is_decidable: flag("decidable")?,
            }),
            "undo" | "undoAll" => Request::Undo { ids: ids()?, row: None, options: options()? },
            "approveDeferredChangeSet" => Request::Approve { id: id(CHANGE_SET_ID)?, reason: text("reason")? },
            "rejectDeferredChangeSet" | "rejectAll" => {
                Request::Reject { ids: ids()?, options: options()?, reason: text("reason")?, is_forced: flag("force")? }
            }
            _ => return Ok(None),
        };
        Ok(Some((request, self.projection(selected)?)))
    }
}
