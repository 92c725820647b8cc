//! The OpenSearch engine. It uses only requests that Elasticsearch has too.
//!
//! Requests can overtake each other, for example after a timeout, so every write has an external version.

use std::fmt::Write as _;

use async_trait::async_trait;
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::client::{Answer, Client, reason};
use super::{Changes, Contents, Document, Engine, Listing, Page, ROWS_FIELD, Refusal};
use crate::sink::Failure;
use crate::value::Kind;

const MAX_NAME_BYTES: usize = 255;
const IDS_PER_PAGE: usize = 5000;
const DOCUMENTS_PER_PAGE: usize = 500;
/// How long the server keeps a listing open between two pages.
const SCROLL_TIME: &str = "2m";
/// Marks the indexes whose mappings Afterword may add to.
const CREATOR: &str = "afterword";
const METADATA_FIELDS: &str = "_data_stream_timestamp _doc_count _field_names _ignored _index _nested_path _routing _seq_no _source _type _version";

pub struct OpenSearch(pub Client);

#[derive(Deserialize)]
struct Error {
    #[serde(rename = "type")]
    code: String,
    reason: Option<String>,
}

impl Error {
    fn reason(&self) -> String {
        // The path of a field can continue with the keys of a JSON value.
        let outermost =
            |part: &str| match part.split_once(']').and_then(|(path, rest)| Some((path.split_once('.')?.0, rest))) {
                Some((name, rest)) => format!("{name}.…]{rest}"),
                None => part.to_owned(),
            };
        reason(&self.code, &String::from_iter(self.reason.iter().flat_map(|it| it.split_inclusive('[')).map(outermost)))
    }

    /// The status 400 also reports a closed index, an alias or a pipeline that is wrong, and a limit of the cluster.
    fn is_about_the_document(&self, status: u16) -> bool {
        let reason = self.reason.as_deref().unwrap_or_default();
        let is_about_the_index = ["index_", "invalid_index", "validation_"].iter().any(|it| self.code.starts_with(it))
            || ["no write index", "pipeline with id", "data stream"].iter().any(|words| reason.contains(words));
        status == 400 && !is_about_the_index || self.code == "fail_processor_exception"
    }
}

fn error_in(body: &[u8]) -> Option<Error> {
    #[derive(Deserialize)]
    struct Body {
        error: Error,
    }
    serde_json::from_slice::<Body>(body).ok().map(|body| body.error)
}

fn explain(body: &[u8]) -> Option<String> {
    error_in(body).map(|error| error.reason())
}

#[derive(Deserialize)]
struct Hit {
    #[serde(rename = "_id")]
    id: String,
    /// Absent if it was not asked for, or if there is no such document.
    #[serde(rename = "_source")]
    source: Option<Box<RawValue>>,
    error: Option<Error>,
}

/// Returns the mapping of a field that the engine must not map by its first value. That could be an integer for the
/// price 10, or one shape of JSON, after which it would refuse all others.
fn property(kind: &Kind) -> Option<Value> {
    // A value that the type lacks, such as NaN, stays in the document and is not searchable.
    let lenient = |name| json!({ "type": name, "ignore_malformed": true });
    match kind {
        Kind::Array(element) => property(element),
        Kind::Decimal | Kind::Float | Kind::Unsigned => Some(lenient("double")),
        Kind::Timestamp | Kind::TimestampTz | Kind::Date => Some(lenient("date")),
        Kind::Json => Some(json!({ "type": "object", "enabled": false })),
        _ => None,
    }
}

/// Returns the properties that the existing `mappings` lack.
fn missing_properties(contents: Contents, mappings: &Value) -> serde_json::Map<String, Value> {
    let is_mapped = |path: &str| !path.split('.').fold(mappings, |object, name| &object["properties"][name]).is_null();
    let mut properties = match contents {
        Contents::Documents(fields) => {
            fields.iter().filter_map(|(path, kind)| Some((path.clone(), property(kind)?))).collect()
        }
        Contents::Includes => serde_json::Map::from_iter([(ROWS_FIELD.to_owned(), json!({ "type": "keyword" }))]),
    };
    properties.retain(|path, _| !is_mapped(path));
    properties
}

impl OpenSearch {
    /// Returns `None` if the request is too large.
    async fn bulk(&self, index: &str, version: i64, changes: Changes<'_>) -> Result<Option<Vec<Refusal>>, Failure> {
        #[derive(Deserialize)]
        struct Bulk<'a> {
            errors: bool,
            #[serde(borrow)]
            items: &'a RawValue,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "lowercase")]
        enum Item {
            Index(ItemResult),
            Delete(ItemResult),
        }
        #[derive(Deserialize)]
        struct ItemResult {
            status: u16,
            error: Option<Error>,
        }
        let Changes { documents, deleted } = changes;
        let mut lines = String::with_capacity(documents.iter().map(|it| it.json.len() + 100).sum());
        let versioned = format!(r#""version":{version},"version_type":"external_gte""#);
        for Document { id, json } in documents {
            lines.extend([r#"{"index":{"_id":""#, id, "\",", &versioned, "}}\n", json, "\n"]);
        }
        for id in deleted {
            // Another program may have chosen the id.
            _ = writeln!(lines, r#"{{"delete":{{"_id":{},{versioned}}}}}"#, json!(id));
        }
        let query = "filter_path=error,errors,items.*.status,items.*.error";
        let answer = self.0.post_lines(&[index, "_bulk"], query, lines).await?;
        if answer.status == StatusCode::PAYLOAD_TOO_LARGE {
            return Ok(None);
        }
        let Bulk { errors, items } = answer.parse(explain)?;
        let mut refusals = Vec::new();
        if errors {
            let items = serde_json::from_str::<Vec<Item>>(items.get());
            let items = items.map_err(|_| Failure::down("the answer to a bulk request is malformed"))?;
            for (position, Item::Index(result) | Item::Delete(result)) in items.into_iter().enumerate() {
                let Some(error) = result.error else { continue };
                match documents.get(position).filter(|_| error.is_about_the_document(result.status)) {
                    Some(document) => refusals.push(Refusal { id: document.id.clone(), reason: error.reason() }),
                    None => return Err(Failure::down(error.reason())),
                }
            }
        }
        Ok(Some(refusals))
    }

    async fn get_all(&self, index: &str, ids: &[String]) -> Result<Vec<Hit>, Failure> {
        #[derive(Deserialize)]
        struct Found {
            docs: Vec<Hit>,
        }
        let answer = self.0.send_json(Method::POST, &[index, "_mget"], "", json!({ "ids": ids })).await?;
        let Found { mut docs } = answer.parse(explain)?;
        if let Some(error) = docs.iter().find_map(|hit| hit.error.as_ref()) {
            return Err(Failure::down(error.reason()));
        }
        docs.retain(|hit| hit.source.is_some());
        Ok(docs)
    }

    async fn begin_search(&self, index: &str, body: Value) -> Result<Answer, Failure> {
        // A search sees only what was written before the last refresh.
        let refreshed: Sharded = self.0.get(&[index, "_refresh"], "").await?.parse(explain)?;
        refreshed.check()?;
        self.0.send_json(Method::POST, &[index, "_search"], &format!("scroll={SCROLL_TIME}"), body).await
    }
}

/// An answer that may lack the part of some shards.
#[derive(Deserialize)]
struct Sharded {
    #[serde(rename = "_shards")]
    shards: Shards,
    #[serde(default)]
    timed_out: bool,
}

#[derive(Deserialize)]
struct Shards {
    failed: u32,
}

impl Sharded {
    fn check(&self) -> Result<(), Failure> {
        let is_whole = self.shards.failed == 0 && !self.timed_out;
        is_whole.then_some(()).ok_or_else(|| Failure::down("some shards of the index did not answer"))
    }
}

#[async_trait]
impl Engine for OpenSearch {
    fn index_name(&self, wanted: &str) -> Result<String, &'static str> {
        let is_valid =
            wanted.len() <= MAX_NAME_BYTES && wanted.starts_with(|first: char| first.is_ascii_alphanumeric());
        is_valid.then(|| wanted.to_lowercase()).ok_or("it must begin with a letter or a digit, and have at most 255")
    }

    /// A dot in a name makes an object of what precedes it.
    fn takes_field(&self, path: &str, all: &[&str]) -> bool {
        let is_inside_a_value =
            all.iter().any(|other| path.strip_prefix(other).is_some_and(|rest| rest.starts_with('.')));
        !is_inside_a_value
            && !METADATA_FIELDS.split(' ').any(|it| it == path)
            && !path.split('.').any(|it| it.trim().is_empty())
    }

    fn lists_a_snapshot(&self) -> bool {
        true
    }

    async fn prepare(&self, index: &str, contents: Contents<'_>) -> Result<String, Failure> {
        let query = "filter_path=error,*.mappings,*.settings.index.uuid";
        let mut answer = self.0.get(&[index], query).await?;
        if answer.status == StatusCode::NOT_FOUND {
            let properties = missing_properties(contents, &Value::Null);
            let mappings =
                json!({ "_meta": { "created_by": CREATOR }, "date_detection": false, "properties": properties });
            let created = self.0.send_json(Method::PUT, &[index], "", json!({ "mappings": mappings })).await?;
            // Another instance may have created the index first.
            if error_in(&created.body).is_none_or(|error| error.code != "resource_already_exists_exception") {
                created.parse::<IgnoredAny>(explain)?;
            }
            answer = self.0.get(&[index], query).await?;
        }
        // The answer names the index behind an alias too.
        let indexes: serde_json::Map<_, _> = answer.parse(explain)?;
        let [found] = Vec::from_iter(indexes.values())[..] else {
            return Err(Failure::down("it must be one index, or an alias of only one"));
        };
        let properties = missing_properties(contents, &found["mappings"]);
        if found["mappings"]["_meta"]["created_by"] == CREATOR && !properties.is_empty() {
            let body = json!({ "properties": properties });
            self.0.send_json(Method::PUT, &[index, "_mapping"], "", body).await?.parse::<IgnoredAny>(explain)?;
        }
        Ok(found["settings"].to_string())
    }

    async fn write(&self, index: &str, version: i64, changes: Changes<'_>) -> Result<Vec<Refusal>, Failure> {
        let mut refusals = Vec::new();
        let mut parts = vec![changes];
        while let Some(part) = parts.pop() {
            let Changes { documents, deleted } = part;
            if documents.is_empty() && deleted.is_empty() {
                continue;
            }
            match (self.bulk(index, version, part).await?, documents, deleted) {
                (Some(refused), ..) => refusals.extend(refused),
                (None, [only], []) => {
                    refusals.push(Refusal { id: only.id.clone(), reason: "it is larger than the engine takes".into() });
                }
                (None, [], [_]) => return Err(Failure::down("the engine takes no request, however small")),
                (None, ..) => {
                    let (first, second) = documents.split_at(documents.len().div_ceil(2));
                    let (first_deleted, second_deleted) = deleted.split_at(deleted.len() / 2);
                    parts.push(Changes { documents: first, deleted: first_deleted });
                    parts.push(Changes { documents: second, deleted: second_deleted });
                }
            }
        }
        Ok(refusals)
    }

    async fn list(&self, index: &str, listing: Listing<'_>, cursor: Option<&str>) -> Result<Page, Failure> {
        #[derive(Deserialize)]
        struct Found {
            #[serde(rename = "_scroll_id")]
            scroll_id: Option<String>,
            hits: Hits,
        }
        #[derive(Deserialize)]
        struct Hits {
            hits: Vec<Hit>,
        }
        let page =
            |hits: Vec<Hit>, next| Page { documents: hits.into_iter().map(|it| (it.id, it.source)).collect(), next };
        let (query, has_fields, size) = match listing {
            Listing::EntriesOf(ids) => return Ok(page(self.get_all(index, ids).await?, None)),
            Listing::Ids => (json!({ "match_all": {} }), false, IDS_PER_PAGE),
            Listing::Documents => (json!({ "match_all": {} }), true, DOCUMENTS_PER_PAGE),
            Listing::IdsWithRows(rows) => (json!({ "terms": { ROWS_FIELD: rows } }), false, IDS_PER_PAGE),
        };
        let answer = match cursor {
            Some(id) => {
                let body = json!({ "scroll": SCROLL_TIME, "scroll_id": id });
                self.0.send_json(Method::POST, &["_search", "scroll"], "", body).await?
            }
            None => {
                let body = json!({ "query": query, "_source": has_fields, "size": size, "sort": ["_doc"] });
                self.begin_search(index, body).await?
            }
        };
        answer.parse::<Sharded>(explain)?.check()?;
        let Found { mut scroll_id, hits: Hits { hits } } = answer.parse(explain)?;
        if let Some(id) = scroll_id.take_if(|_| hits.len() < size) {
            // The server allows only a few hundred open listings.
            self.0.send_json(Method::DELETE, &["_search", "scroll"], "", json!({ "scroll_id": id })).await?;
        }
        Ok(page(hits, scroll_id))
    }

    async fn get(&self, index: &str, id: &str) -> Result<Option<Box<RawValue>>, Failure> {
        Ok(self.get_all(index, &[id.to_owned()]).await?.pop().and_then(|hit| hit.source))
    }
}
