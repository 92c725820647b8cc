//! Runs a planned operation and assembles its response.

use bytesize::ByteSize;

use super::change_sets::Projection;
use crate::api::caller::Context;
use crate::api::change_sets::Request;
use crate::api::idempotency::{self, Answer, IdempotencyKey, KeyedCommit, MAX_ANSWER_BYTES};
use crate::api::read::{self, Page};
use crate::api::write::{self, Mutation, Written};
use crate::error::{Code, Error, Result};
use crate::runtime::memory::Reservation;
use crate::value::{Json, JsonChunks};

const RESPONSE_START: &str = "{\"data\":{";

pub struct Plan<'a> {
    pub(super) context: Context<'a>,
    pub(super) fields: Vec<(&'a str, RootField<'a>)>,
    pub(super) pages: Vec<Page<'a>>,
    pub(super) mutations: Vec<Mutation<'a>>,
}

/// Where a root field's JSON comes from.
pub(super) enum RootField<'a> {
    Constant(String),
    /// The next result from `Plan::pages` or `Plan::mutations`.
    Table,
    OpenedSetId,
    ChangeSet(Box<Request>, Projection<'a>),
}

impl Plan<'_> {
    /// Returns whether the operation undoes, approves or rejects a change set.
    pub(super) fn has_decision(&self) -> bool {
        self.fields.iter().any(|(_, root)| matches!(root, RootField::ChangeSet(request, _) if request.writes()))
    }

    pub fn writes(&self) -> bool {
        !self.mutations.is_empty() || self.has_decision()
    }

    /// Returns whether the operation can open or decide a change set. If such a plan fails, it has committed nothing.
    pub fn may_touch_change_set(&self) -> bool {
        self.has_decision()
            || self.context.model.change_sets.is_some() && write::may_open_a_set(self.context, &self.mutations)
    }

    /// Returns the whole response body. Only an operation that writes uses the `key`.
    pub async fn run(&self, memory: &Reservation, key: Option<&IdempotencyKey<'_>>) -> Result<JsonChunks> {
        if self.has_decision() {
            Box::pin(self.decide(memory, key)).await
        } else if self.mutations.is_empty() {
            self.read(memory).await
        } else if let Some(key) = key {
            Box::pin(memory.count_rows(self.write_once(key))).await
        } else {
            let written = memory.count_rows(write::run(self.context, &self.mutations, None)).await?;
            Ok(response([self.write_answer(written)]))
        }
    }

    async fn read(&self, memory: &Reservation) -> Result<JsonChunks> {
        let pages = memory.count_rows(read::run(self.context, &self.pages)).await?;
        let max_bytes = self.context.limits.response_size;
        let too_large =
            || Error::too_large("response-size", ByteSize::b(max_bytes as u64), "select less of the change sets");
        let mut response =
            JsonChunks::with_prefix(RESPONSE_START, pages.iter().map(JsonChunks::copied_len).sum::<usize>() + 64);
        let mut pages = pages.into_iter();
        for (index, (name, root)) in self.fields.iter().enumerate() {
            // The limit for the response's last chunk: the overall limit less the size of the earlier chunks.
            let max_bytes = (max_bytes + response.tail().len()).saturating_sub(response.len());
            let out = response.member(index, name);
            match root {
                RootField::Constant(json) => out.push_str(json),
                RootField::Table => response.append(pages.next().unwrap_or_else(|| "null".to_owned().into())),
                RootField::OpenedSetId => out.push_str("null"),
                RootField::ChangeSet(request, projection) => {
                    let result = Box::pin(request.run_within(self.context, memory)).await?;
                    projection.write(&result, out, max_bytes).ok_or_else(too_large)?;
                }
            }
        }
        response.tail().push_str("}}");
        memory.grow_to(response.len())?;
        Ok(response)
    }

    async fn write_once(&self, key: &IdempotencyKey<'_>) -> Result<JsonChunks> {
        let answer = |written: &Written| self.write_answer(written.clone());
        let commit = KeyedCommit::new(key, 0, &answer);
        let answer = match write::run(self.context, &self.mutations, Some(&commit)).await {
            Ok(written) => self.write_answer(written),
            Err(error) => commit.recover(self.context, error).await?,
        };
        Ok(response([answer]))
    }

    fn write_answer(&self, Written { results, change_set, shown_rows }: Written) -> Answer {
        let mut answer = Answer { shown_rows, ..Answer::default() };
        let mut results = results.into_iter();
        for (index, (_, root)) in self.fields.iter().enumerate() {
            let json = match root {
                RootField::Constant(json) => Some(json.clone()),
                RootField::Table => results.next(),
                RootField::OpenedSetId => change_set.map(|id| format!("\"{id}\"")),
                RootField::ChangeSet(..) => None,
            };
            self.add_member(&mut answer, index);
            answer.members.append(json.unwrap_or_else(|| "null".into()).into());
        }
        answer
    }

    /// Runs each undo, approval or rejection in a transaction of its own. With a key, each one that commits stores the
    /// fields since the last that did, so that a repeat goes on from there.
    async fn decide(&self, memory: &Reservation, key: Option<&IdempotencyKey<'_>>) -> Result<JsonChunks> {
        let mut committed: Vec<Answer> = Vec::new();
        let mut pending = Answer::default();
        let mut has_result = false;
        let mut index = 0;
        while let Some((name, root)) = self.fields.get(index) {
            let RootField::ChangeSet(request, projection) = root else {
                let json = if let RootField::Constant(json) = root { json } else { "null" };
                self.add_member(&mut pending, index).push_str(json);
                index += 1;
                continue;
            };
            let earlier_bytes = committed.iter().map(|answer| answer.members.len()).sum::<usize>();
            let max_bytes = self.context.limits.response_size.saturating_sub(earlier_bytes);
            let max_bytes = if key.is_some() { max_bytes.min(MAX_ANSWER_BYTES) } else { max_bytes };
            let with_result = |result: &Json| {
                let mut answer = pending.clone();
                answer.shown_rows.add_conflicts(result);
                projection.write_decision(result.clone(), self.add_member(&mut answer, index), max_bytes);
                answer
            };
            let commit = key.map(|key| KeyedCommit::new(key, committed.len(), &with_result));
            let context = Context { keyed_decision: commit.as_ref(), ..self.context };
            let outcome = match (request.run_within(context, memory).await, &commit) {
                (Ok(result), _) => Ok((with_result(&result), commit.as_ref().is_none_or(KeyedCommit::is_stored))),
                (Err(error), Some(commit)) => commit.recover(context, error).await.map(|stored| (stored, true)),
                (Err(error), None) => Err(error),
            };
            let (answer, is_final) = match outcome {
                Ok(outcome) => outcome,
                // An earlier field may have committed, so report this error alongside that field's result.
                Err(error) if has_result => {
                    let mut answer = pending.clone();
                    self.add_member(&mut answer, index).push_str("null");
                    answer.errors.push(serde_json::json!({ "message": error.message, "path": [name], "extensions": { "code": error.code.as_str() } }));
                    (answer, false)
                }
                Err(error) => return Err(error),
            };
            has_result = true;
            index = self.fields.len().saturating_sub(answer.remaining_fields);
            pending = answer;
            if is_final {
                committed.push(std::mem::take(&mut pending));
            }
        }
        Ok(response(committed.into_iter().chain([pending])))
    }

    /// Starts the member for the root field at `index`. The caller appends its value.
    fn add_member<'m>(&self, answer: &'m mut Answer, index: usize) -> &'m mut String {
        answer.remaining_fields = self.fields.len() - index - 1;
        answer.members.member(index, self.fields[index].0)
    }
}

/// Returns the first response to a request that cannot be planned, if it committed under an earlier schema or rules.
pub async fn stored_response(context: Context<'_>, key: &IdempotencyKey<'_>) -> Result<Option<JsonChunks>> {
    let mut answers = Vec::new();
    while let Some(answer) = key.stored_answer(context, answers.len()).await? {
        let is_last = answer.remaining_fields == 0;
        answers.push(answer);
        if is_last {
            return Ok(Some(response(answers)));
        }
    }
    let invalid = || idempotency::committed_but(Code::Conflict, "the rest of its operation is no longer valid");
    if answers.is_empty() { Ok(None) } else { Err(invalid()) }
}

/// Reserves no memory, because the response to a committed write must be sent however little is left.
fn response(answers: impl IntoIterator<Item = Answer>) -> JsonChunks {
    let mut response = JsonChunks::with_prefix(RESPONSE_START, 64);
    let mut errors = Vec::new();
    for answer in answers {
        response.append(answer.members);
        errors.extend(answer.errors);
    }
    response.tail().push('}');
    if !errors.is_empty() {
        *response.tail() += &format!(",\"errors\":{}", serde_json::Value::from(errors));
    }
    response.tail().push('}');
    response
}
