//! Runs a planned operation and assembles its response.

use bytesize::ByteSize;

use super::change_sets::Projection;
use crate::api::caller::Context;
use crate::api::change_sets::Request;
use crate::api::read::{self, Page};
use crate::api::write::{self, Mutation};
use crate::error::{Error, Result};
use crate::runtime::memory::Reservation;
use crate::value::JsonChunks;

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

    /// Returns the whole response body.
    pub async fn run(&self, memory: &Reservation) -> Result<JsonChunks> {
        let (results, opened_set) = if self.mutations.is_empty() {
            (memory.count_rows(read::run(self.context, &self.pages)).await?, None)
        } else {
            let (results, opened_set) = memory.count_rows(write::run(self.context, &self.mutations)).await?;
            (results.into_iter().map(JsonChunks::from).collect(), opened_set)
        };
        let max_bytes = self.context.limits.response_size;
        let too_large =
            || Error::too_large("response-size", ByteSize::b(max_bytes as u64), "select less of the change sets");
        let mut response =
            JsonChunks::with_prefix("{\"data\":{", results.iter().map(JsonChunks::copied_len).sum::<usize>() + 64);
        let mut results = results.into_iter();
        let mut errors = Vec::new();
        let mut has_committed = false;
        for (index, (name, root)) in self.fields.iter().enumerate() {
            // The limit for the response's last chunk: the overall limit less the size of the earlier chunks.
            let max_bytes = (max_bytes + response.tail().len()).saturating_sub(response.len());
            let out = response.member(index, name);
            match root {
                RootField::Constant(json) => out.push_str(json),
                RootField::Table => response.append(results.next().unwrap_or_else(|| "null".to_owned().into())),
                RootField::OpenedSetId => out.push_str(&opened_set.map_or("null".into(), |id| format!("\"{id}\""))),
                RootField::ChangeSet(request, projection) => {
                    match Box::pin(request.run_within(self.context, memory)).await {
                        Ok(result) if request.writes() => {
                            has_committed = true;
                            projection.write_decision(result, out, max_bytes);
                        }
                        Ok(result) => projection.write(&result, out, max_bytes).ok_or_else(too_large)?,
                        // An earlier field has committed, so report this error alongside that field's result.
                        Err(error) if has_committed => {
                            out.push_str("null");
                            errors.push(serde_json::json!({ "message": error.message, "path": [name], "extensions": { "code": error.code.as_str() } }));
                        }
                        Err(error) => return Err(error),
                    }
                }
            }
        }
        response.tail().push('}');
        if !errors.is_empty() {
            *response.tail() += &format!(",\"errors\":{}", serde_json::Value::from(errors));
        }
        response.tail().push('}');
        // The response to a committed write must be sent, however little memory is left.
        if !self.writes() {
            memory.grow_to(response.len())?;
        }
        Ok(response)
    }
}
