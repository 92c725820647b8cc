//! An operation that is checked and ready to run.

use bytesize::ByteSize;

use super::change_sets::Projection;
use crate::caller::Context;
use crate::changeset;
use crate::error::{Error, Result};
use crate::read::{self, Page};
use crate::value::json::ObjectWriter;
use crate::write::{self, Mutation};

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
    ChangeSet(changeset::Request, Projection<'a>),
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
    pub async fn run(&self) -> Result<String> {
        let (answers, own_set) = match self.mutations.is_empty() {
            false => write::run(self.context, &self.mutations).await?,
            true => (read::run(self.context, &self.pages).await?, None),
        };
        let max_bytes = self.context.limits.response_size;
        let too_large =
            || Error::too_large("response-size", ByteSize::b(max_bytes as u64), "select less of the change sets");
        let mut response = String::with_capacity(answers.iter().map(String::len).sum::<usize>() + 64) + "{\"data\":";
        let (mut answers, mut errors, mut has_committed) = (answers.into_iter(), Vec::new(), false);
        let mut data = ObjectWriter::open(&mut response);
        for (name, root) in &self.fields {
            let out = data.member(name);
            match root {
                Root::Known(json) => out.push_str(json),
                Root::Table => out.push_str(answers.next().as_deref().unwrap_or("null")),
                Root::OwnSet => out.push_str(&own_set.map_or("null".into(), |id| format!("\"{id}\""))),
                Root::ChangeSet(request, projection) => match Box::pin(request.run(self.context)).await {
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
                },
            }
        }
        data.close();
        if !errors.is_empty() {
            response += &format!(",\"errors\":{}", serde_json::Value::from(errors));
        }
        Ok(response + "}")
    }
}
