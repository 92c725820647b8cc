//! The Meilisearch engine.
//!
//! Meilisearch answers a write with a task, and carries out its tasks in order. So a write is finished only when its
//! task has succeeded, and no version is needed: a request that timed out cannot overtake the next.

use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_util::future::join_all;
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::client::{Answer, Client, reason};
use super::{Changes, Contents, Document, Engine, ID_FIELD, Listing, Page, ROWS_FIELD, Refusal};
use crate::sink::Failure;

const MAX_NAME_BYTES: usize = 400;
const IDS_PER_PAGE: usize = 10_000;
const DOCUMENTS_PER_PAGE: usize = 500;
/// Into how many parts a refused request is split, and how many of those are sent at once.
const SPLIT: usize = 32;
const MIN_POLL: Duration = Duration::from_millis(2);
const MAX_POLL: Duration = Duration::from_millis(500);

pub struct Meilisearch(pub Client);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Index {
    created_at: String,
    primary_key: Option<String>,
}

#[derive(Deserialize)]
struct Error {
    code: String,
    message: String,
}

impl Error {
    fn reason(&self) -> String {
        reason(&self.code, &self.message)
    }

    fn is_about_a_document(&self) -> bool {
        let starts =
            ["invalid_document", "invalid_vector", "document_fields", "malformed_payload", "payload_too_large"];
        starts.iter().any(|start| self.code.starts_with(start))
    }

    fn into_failure(self) -> Failure {
        // A document that trips a fault of the engine must not stop all others.
        if self.code == "internal" { Failure::rejected(self.reason()) } else { Failure::down(self.reason()) }
    }
}

fn explain(body: &[u8]) -> Option<String> {
    serde_json::from_slice::<Error>(body).ok().map(|error| error.reason())
}

impl Meilisearch {
    /// Waits for the task in the answer, for as long as the server keeps responding. Returns the task's error, if any.
    async fn await_task(&self, answer: &Answer) -> Result<Option<Error>, Failure> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Enqueued {
            task_uid: u64,
        }
        #[derive(Deserialize)]
        struct Task {
            status: String,
            error: Option<Error>,
        }
        let uid = answer.parse::<Enqueued>(explain)?.task_uid.to_string();
        let started = Instant::now();
        loop {
            tokio::time::sleep((MIN_POLL + started.elapsed() / 16).min(MAX_POLL)).await;
            let task: Task = self.0.get(&["tasks", &uid], "").await?.parse(explain)?;
            match (&*task.status, task.error) {
                ("enqueued" | "processing", _) => {}
                ("succeeded", _) => return Ok(None),
                (_, Some(error)) => return Ok(Some(error)),
                (status, None) => return Err(Failure::down(format!("the engine's task is {status}"))),
            }
        }
    }

    async fn run_task(&self, method: Method, path: &[&str], body: serde_json::Value) -> Result<(), Failure> {
        let error = self.await_task(&self.0.send_json(method, path, "", body).await?).await?;
        // Another instance may have created the index first.
        error.filter(|error| error.code != "index_already_exists").map_or(Ok(()), |it| Err(Failure::down(it.reason())))
    }

    /// Returns the reason if one of the documents is refused, in which case none is stored.
    async fn add(&self, index: &str, documents: &[Document]) -> Result<Option<String>, Failure> {
        let mut lines = String::with_capacity(documents.iter().map(|it| it.id.len() + it.json.len() + 10).sum());
        for Document { id, json } in documents {
            let separator = if json == "{}" { "" } else { "," };
            lines.extend(["{\"", ID_FIELD, "\":\"", id, "\"", separator, &json[1..], "\n"]);
        }
        let query = format!("primaryKey={ID_FIELD}");
        let answer = self.0.post_lines(&["indexes", index, "documents"], &query, lines).await?;
        let error = match answer.status {
            StatusCode::PAYLOAD_TOO_LARGE => return Ok(Some("it is larger than the engine takes".into())),
            StatusCode::BAD_REQUEST if let Ok(error) = serde_json::from_slice(&answer.body) => Some(error),
            _ => self.await_task(&answer).await?,
        };
        match error {
            Some(error) if !error.is_about_a_document() => Err(error.into_failure()),
            error => Ok(error.map(|error| error.reason())),
        }
    }
}

#[async_trait]
impl Engine for Meilisearch {
    fn index_name(&self, wanted: &str) -> Result<String, &'static str> {
        let is_valid = (1..=MAX_NAME_BYTES).contains(&wanted.len());
        is_valid.then(|| wanted.replace('.', "_")).ok_or("it must have at most 400 characters")
    }

    fn lists_a_snapshot(&self) -> bool {
        false
    }

    async fn prepare(&self, index: &str, contents: Contents<'_>) -> Result<String, Failure> {
        let mut answer = self.0.get(&["indexes", index], "").await?;
        if answer.status == StatusCode::NOT_FOUND {
            self.run_task(Method::POST, &["indexes"], json!({ "uid": index, "primaryKey": ID_FIELD })).await?;
            answer = self.0.get(&["indexes", index], "").await?;
        }
        let Index { created_at, primary_key } = answer.parse(explain)?;
        if let Some(key) = primary_key.filter(|key| key != ID_FIELD) {
            return Err(Failure::down(format!(
                "its primary key is `{key}`, and must be `{ID_FIELD}`: name a new `index`"
            )));
        }
        if let Contents::Includes = contents {
            let path = ["indexes", index, "settings", "filterable-attributes"];
            if self.0.get(&path, "").await?.parse::<Vec<serde_json::Value>>(explain)?.is_empty() {
                // An empty list would make every field searchable.
                let settings =
                    json!({ "filterableAttributes": [ID_FIELD, ROWS_FIELD], "searchableAttributes": ["none"] });
                self.run_task(Method::PATCH, &path[..3], settings).await?;
            }
        }
        Ok(created_at)
    }

    async fn write(&self, index: &str, _: i64, changes: Changes<'_>) -> Result<Vec<Refusal>, Failure> {
        if !changes.deleted.is_empty() {
            self.run_task(Method::POST, &["indexes", index, "documents", "delete-batch"], json!(changes.deleted))
                .await?;
        }
        let mut refusals = Vec::new();
        let mut parts = Vec::from_iter(Some(changes.documents).filter(|all| !all.is_empty()));
        // The engine names only one bad document of a task. It runs the tasks that wait together as one batch.
        while !parts.is_empty() {
            let tried = parts.split_off(parts.len().saturating_sub(SPLIT));
            for (part, outcome) in tried.iter().zip(join_all(tried.iter().map(|part| self.add(index, part))).await) {
                match (outcome?, part) {
                    (None, _) => {}
                    (Some(reason), [only]) => refusals.push(Refusal { id: only.id.clone(), reason }),
                    (Some(_), _) => parts.extend(part.chunks(part.len().div_ceil(SPLIT))),
                }
            }
        }
        Ok(refusals)
    }

    async fn list(&self, index: &str, listing: Listing<'_>, cursor: Option<&str>) -> Result<Page, Failure> {
        #[derive(Deserialize)]
        struct Fetched {
            results: Vec<Box<RawValue>>,
        }
        #[derive(Deserialize)]
        struct Identified {
            #[serde(rename = "_id")]
            id: serde_json::Value,
        }
        let is_in = |field: &str, values: &[String]| Some(format!("{field} IN {}", json!(values)));
        let (filter, has_fields, limit) = match listing {
            Listing::Ids => (None, false, IDS_PER_PAGE),
            Listing::Documents => (None, true, DOCUMENTS_PER_PAGE),
            Listing::EntriesOf(ids) => (is_in(ID_FIELD, ids), true, IDS_PER_PAGE),
            Listing::IdsWithRows(rows) => (is_in(ROWS_FIELD, rows), false, IDS_PER_PAGE),
        };
        let offset = cursor.and_then(|cursor| cursor.parse().ok()).unwrap_or(0_usize);
        let fields = (!has_fields).then_some([ID_FIELD]);
        let body = json!({ "filter": filter, "fields": fields, "offset": offset, "limit": limit });
        let answer = self.0.send_json(Method::POST, &["indexes", index, "documents", "fetch"], "", body).await?;
        let Fetched { results } = answer.parse(explain)?;
        let next = (results.len() == limit).then(|| (offset + limit).to_string());
        let with_id = |document: Box<RawValue>| {
            let Identified { id } = serde_json::from_str(document.get()).ok()?;
            Some((id.as_str().map_or_else(|| id.to_string(), str::to_owned), has_fields.then_some(document)))
        };
        let documents = results.into_iter().map(with_id).collect::<Option<_>>();
        Ok(Page { documents: documents.ok_or_else(|| Failure::down("a document of the index has no `_id`"))?, next })
    }

    async fn get(&self, index: &str, id: &str) -> Result<Option<Box<RawValue>>, Failure> {
        let answer = self.0.get(&["indexes", index, "documents", id], "").await?;
        (answer.status != StatusCode::NOT_FOUND).then(|| answer.parse(explain)).transpose()
    }
}
