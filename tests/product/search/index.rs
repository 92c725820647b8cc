//! Reads and changes an index directly, as its users would.

use std::collections::BTreeMap;

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{Reply, SEARCH_KEY, SearchEngine, client, eventually};

pub type Documents = BTreeMap<String, Value>;

#[derive(Clone)]
pub struct Index {
    url: String,
    is_meilisearch: bool,
    pub name: String,
}

impl Index {
    pub fn new(engine: &SearchEngine, name: &str) -> Self {
        Self { url: engine.url(), is_meilisearch: engine.kind == "meilisearch", name: name.to_owned() }
    }

    /// Returns the same project's index of another table.
    pub fn of_table(&self, table: &str) -> Self {
        Self { name: format!("{}-{table}", self.name.split('-').next().unwrap()), ..self.clone() }
    }

    /// `path` follows the index's own URL. Waits for the task, if the answer is one.
    pub async fn call(&self, method: Method, path: &str, body: Value) -> Reply {
        let request =
            |method, path: String| client().request(method, format!("{}/{path}", self.url)).bearer_auth(SEARCH_KEY);
        let collection = if self.is_meilisearch { "indexes/" } else { "" };
        let mut call = request(method, format!("{collection}{}{path}", self.name));
        if !body.is_null() {
            call = call.header("content-type", "application/json").body(body.to_string());
        }
        let reply = Reply::fetch(call).await;
        if let Some(task) = reply.json["taskUid"].as_u64() {
            let status =
                async || Reply::fetch(request(Method::GET, format!("tasks/{task}"))).await.json["status"].take();
            eventually("the task", async || (status().await == "succeeded").then_some(())).await;
        }
        reply
    }

    /// Returns the documents that a search for the words finds. An index that is missing has none.
    pub async fn search(&self, words: &str) -> Documents {
        let hits = |hits: &Value| hits.as_array().cloned().unwrap_or_default().into_iter();
        let id = |id: &Value| id.as_str().unwrap().to_owned();
        if self.is_meilisearch {
            let found = self.call(Method::POST, "/search", json!({ "q": words, "limit": 1000 })).await.json;
            return hits(&found["hits"])
                .map(|mut it| (id(&it.as_object_mut().unwrap().remove("_id").unwrap()), it))
                .collect();
        }
        self.call(Method::POST, "/_refresh", Value::Null).await;
        let query = json!({ "query_string": { "query": if words.is_empty() { "*:*" } else { words } } });
        let found = self.call(Method::POST, "/_search", json!({ "query": query, "size": 1000 })).await.json;
        hits(&found["hits"]["hits"]).map(|mut hit| (id(&hit["_id"]), hit["_source"].take())).collect()
    }

    pub async fn documents(&self) -> Documents {
        self.search("").await
    }

    /// Waits until the index has exactly these documents, given as an object by id.
    pub async fn await_documents(&self, expected: Value) {
        let mut last = Value::Null;
        let is_equal = async || {
            let documents = json!(self.documents().await);
            if last != documents {
                println!("{} has {:.3000}", self.name, documents.to_string());
            }
            last = documents;
            (last == expected).then_some(())
        };
        eventually(&format!("{:.1000}", expected.to_string()), is_equal).await;
    }

    pub async fn await_count(&self, count: usize) {
        let what = format!("{count} documents in {}", self.name);
        eventually(&what, async || (self.documents().await.len() == count).then_some(())).await;
    }

    pub async fn put(&self, id: &str, mut document: Value) {
        let reply = if self.is_meilisearch {
            document["_id"] = id.into();
            self.call(Method::POST, "/documents", json!([document])).await
        } else {
            self.call(Method::PUT, &format!("/_doc/{id}"), document).await
        };
        assert!(reply.status < 300, "{}", reply.text);
    }

    pub async fn remove(&self, id: &str) {
        let collection = if self.is_meilisearch { "documents" } else { "_doc" };
        assert!(self.call(Method::DELETE, &format!("/{collection}/{id}"), Value::Null).await.status < 300);
    }

    pub async fn delete(&self) {
        assert!(self.call(Method::DELETE, "", Value::Null).await.status < 300);
    }
}
