//! An operation that is checked and ready to run.

use bytesize::ByteSize;

use super::change_sets::Projection;
use crate::api::caller::Context;
use crate::api::change_sets::Request;
use crate::api::read::{self, Page};
use crate::api::write::{self, Mutation};
use crate::error::{Error, Result};
use crate::runtime::memory::Reservation;
use crate::value::Chunks;

pub struct Plan<'a> {
    pub(super) context: Context<'a>,
    pub(super) fields: Vec<(&'a str, Root<'a>)>,
    pub(super) pages: Vec<Page<'a>>,
    pub(super) mutations: Vec<Mutation<'a>>,
}

/// Where a root field's JSON comes from.
pub(super) enum Root<'a> {
    Known(String),
    /// The next of the pages or the mutations.
    Table,
    OwnSet,
    ChangeSet(Request, Projection<'a>),
}

impl Plan<'_> {
    pub(super) fn decides(&self) -> bool {
        self.fields.iter().any(|(_, root)| matches!(root, Root::ChangeSet(request, _) if request.writes()))
    }

    pub fn writes(&self) -> bool {
        !self.mutations.is_empty() || self.decides()
    }

    /// Whether it can open or decide a change set. If it fails, it has committed nothing.
    pub fn is_reversible(&self) -> bool {
        self.context.model.changes.is_some() && (self.decides() || write::may_open_a_set(self.context, &self.mutations))
    }

    /// The whole response.
    pub async fn run(&self, memory: &Reservation) -> Result<Chunks> {
        let (answers, own_set) = if self.mutations.is_empty() {
            (memory.count_rows(read::run(self.context, &self.pages)).await?, None)
        } else {
            let (answers, own_set) = memory.count_rows(write::run(self.context, &self.mutations)).await?;
            (answers.into_iter().map(Chunks::from).collect(), own_set)
        };
        let max_bytes = self.context.limits.response_size;
        let too_large =
            || Error::too_large("response-size", ByteSize::b(max_bytes as u64), "select less of the change sets");
        let mut response = Chunks::opening("{\"data\":{", answers.iter().map(Chunks::copied_len).sum::<usize>() + 64);
        let mut answers = answers.into_iter();
        let mut errors = Vec::new();
        let mut has_committed = false;
        for (index, (name, root)) in self.fields.iter().enumerate() {
            // What the last chunk may hold.
            let max_bytes = (max_bytes + response.tail().len()).saturating_sub(response.len());
            let out = response.member(index, name);
            match root {
                Root::Known(json) => out.push_str(json),
                Root::Table => response.append(answers.next().unwrap_or_else(|| "null".to_owned().into())),
                Root::OwnSet => out.push_str(&own_set.map_or("null".into(), |id| format!("\"{id}\""))),
                Root::ChangeSet(request, projection) => {
                    match Box::pin(request.run_within(self.context, memory)).await {
                        Ok(answer) if request.writes() => {
                            has_committed = true;
                            projection.write_decision(answer, out, max_bytes);
                        }
                        Ok(answer) => projection.write(&answer, out, max_bytes).ok_or_else(too_large)?,
                        // What an earlier field decided stands, so its answer must not be lost.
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
        // The answer to a write must be sent, whatever memory is left.
        if !self.writes() {
            memory.grow_to(response.len())?;
        }
        Ok(response)
    }
}
