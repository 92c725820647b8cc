//! The search sinks' configuration, and their engines. An engine stores and lists documents, and knows nothing of
//! events: `documents` decides what to write.

mod client;
mod meilisearch;
mod opensearch;

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use secrecy::ExposeSecret;
use serde_json::value::RawValue;

use super::template::{Naming, Template};
use super::{BuildContext, Builder, Failure, Target};
use crate::config::{Section, http_url};
use crate::event::Format;
use crate::problem::Spanned;
use crate::value::Kind;
use client::Client;

/// The field that has a document's id.
pub const ID_FIELD: &str = "_id";
/// The field of an include index that lists the rows in a document.
pub const ROWS_FIELD: &str = "rows";

const INDEX: Naming = Naming {
    what: "an index's name",
    default: "{table}",
    is_legal: |character| character.is_ascii_alphanumeric() || "_-.".contains(character),
    legal: "letters, digits, `_`, `-`, `.`",
    is_per_event: false,
};

pub struct SearchSink {
    pub engine: Box<dyn Engine>,
    /// The server, without credentials. Two sinks that have the same must not share an index.
    pub server: String,
    pub index: Template,
    /// Each table of `include`, with its paths of links.
    pub includes: Vec<Include>,
}

pub struct Include {
    pub table: Spanned<String>,
    pub paths: Vec<Spanned<String>>,
}

#[async_trait]
pub trait Engine: Send + Sync {
    /// Returns the engine's form of an index's name, or else what it requires of one.
    fn index_name(&self, wanted: &str) -> Result<String, &'static str>;
    /// Returns whether a document can have a field with this dotted path, given the paths of `all` of its fields.
    fn takes_field(&self, _path: &str, _all: &[&str]) -> bool {
        true
    }
    /// Returns whether a listing is complete even if documents are deleted between its pages.
    fn lists_a_snapshot(&self) -> bool;
    /// Creates the index if it is missing. Returns a text that changes when the index is replaced by another.
    async fn prepare(&self, index: &str, contents: Contents<'_>) -> Result<String, Failure>;
    /// Returns once the changes are durable, with the documents that the engine has refused. `version` is at least that
    /// of every earlier write, so that the engine can ignore a request that arrives late.
    async fn write(&self, index: &str, version: i64, changes: Changes<'_>) -> Result<Vec<Refusal>, Failure>;
    /// Returns a page of documents. The first page reflects every write that has returned.
    async fn list(&self, index: &str, listing: Listing<'_>, cursor: Option<&str>) -> Result<Page, Failure>;
    async fn get(&self, index: &str, id: &str) -> Result<Option<Box<RawValue>>, Failure>;
}

#[derive(Clone, Copy)]
pub enum Contents<'a> {
    /// Documents, with the path and the kind of each of their fields.
    Documents(&'a [(String, Kind)]),
    /// The entries of an include index.
    Includes,
}

pub struct Document {
    /// Letters, digits, `-` and `_`.
    pub id: String,
    /// An object on one line, without `ID_FIELD`.
    pub json: String,
}

#[derive(Clone, Copy)]
pub struct Changes<'a> {
    pub documents: &'a [Document],
    pub deleted: &'a [String],
}

pub struct Refusal {
    pub id: String,
    /// Logged and stored, so it must not contain a value.
    pub reason: String,
}

#[derive(Clone, Copy)]
pub enum Listing<'a> {
    /// All documents, without their fields.
    Ids,
    Documents,
    /// In an include index, the entries with these ids.
    EntriesOf(&'a [String]),
    /// In an include index, the ids of the entries that list any of these rows.
    IdsWithRows(&'a [String]),
}

pub struct Page {
    /// Each id, with its document if the listing has fields.
    pub documents: Vec<(String, Option<Box<RawValue>>)>,
    pub next: Option<String>,
}

pub fn read_meilisearch_keys(section: &mut Section, _: &Path) -> Option<Builder> {
    read_keys(section, "\"http://127.0.0.1:7700\"", "Bearer", |client| Box::new(meilisearch::Meilisearch(client)))
}

pub fn read_opensearch_keys(section: &mut Section, _: &Path) -> Option<Builder> {
    read_keys(section, "\"http://127.0.0.1:9200\"", "ApiKey", |client| Box::new(opensearch::OpenSearch(client)))
}

/// `scheme` is the HTTP authentication scheme of an `api-key`.
fn read_keys(
    section: &mut Section,
    example_url: &str,
    scheme: &'static str,
    engine: fn(Client) -> Box<dyn Engine>,
) -> Option<Builder> {
    section.require("url", example_url);
    let api_key = section.secret("api-key");
    let index = section.string("index");
    let includes = section.section("include", |section| includes(section, ""));
    let text = section.secret("url")?;
    let Some(url) = http_url(text.value.expose_secret()) else {
        section.problems.error(text.span, "`url` is not an HTTP URL", "begin it with https:// or http://");
        return None;
    };
    Some(Box::new(move |BuildContext { sink, type_prefix, problems, .. }| {
        if sink.format != Format::CloudEvents(Default::default()) {
            let hint = "remove `format`, `previous` and `actor`";
            problems.error(sink.span, "a search index has documents, and no events", hint);
        }
        let index = Template::new(index.as_ref(), INDEX, type_prefix, problems);
        let server = format!("{}{}", url.origin().ascii_serialization(), url.path().trim_end_matches('/'));
        let client = Client::new(url, api_key.as_ref().map(|key| (scheme, key)), sink, problems)?;
        Some(Target::Search(Arc::new(SearchSink { engine: engine(client), server, index: index?, includes })))
    }))
}

/// Flattens the nested tables that TOML makes of an unquoted `schema.table`.
fn includes(section: &mut Section, schema: &str) -> Vec<Include> {
    let mut found = Vec::new();
    for key in section.keys() {
        let table = format!("{schema}{}", key.value);
        if section.is_table(key.value) {
            found.extend(section.section(key.value, |inner| includes(inner, &format!("{table}."))));
        } else {
            let paths = section.one_or_more_strings(key.value);
            found.push(Include { table: Spanned { value: table, span: key.span }, paths });
        }
    }
    found
}
