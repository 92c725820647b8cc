//! A search engine with its default settings: Meilisearch or OpenSearch.

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use reqwest::Method;
use serde_json::Value;
use tempfile::TempDir;

use super::{Process, TIMEOUT};

/// OpenSearch refuses to run as root.
const NOBODY: u32 = 65534;

pub struct SearchEngine {
    /// The `type` of its sink.
    pub kind: &'static str,
    pub url: String,
    client: reqwest::Client,
    _process: Process,
    _directory: TempDir,
}

impl SearchEngine {
    pub async fn start(kind: &'static str) -> Result<Self> {
        let free_port = || anyhow::Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port());
        let port = free_port()?;
        let directory = tempfile::tempdir()?;
        let mut command = Command::new(kind);
        command.current_dir(&directory);
        if kind == "meilisearch" {
            command.args(["--no-analytics", "--log-level", "WARN", "--http-addr", &format!("127.0.0.1:{port}")]);
        } else {
            let path = directory.path().display();
            let settings = format!(
                "network.host: 127.0.0.1\nhttp.port: {port}\ntransport.port: {}\ndiscovery.type: single-node\n\
                 path.data: {path}/data\npath.logs: {path}/logs\ncluster.routing.allocation.disk.threshold_enabled: false",
                free_port()?
            );
            let java = "-Xms1g\n-Xmx1g\n-Djava.io.tmpdir=${OPENSEARCH_TMPDIR}\n-javaagent:agent/opensearch-agent.jar";
            for (name, text) in [("opensearch.yml", &*settings), ("jvm.options", java), ("log4j2.properties", "")] {
                std::fs::write(directory.path().join(name), text)?;
            }
            command.env("OPENSEARCH_PATH_CONF", directory.path()).env("OPENSEARCH_TMPDIR", directory.path());
            if directory.path().metadata()?.uid() == 0 {
                std::os::unix::fs::chown(&directory, Some(NOBODY), Some(NOBODY))?;
                command.uid(NOBODY).gid(NOBODY);
            }
        }
        let mut process = Process::start(&mut command)?;
        let client = reqwest::Client::builder().no_proxy().build()?;
        let url = format!("http://127.0.0.1:{port}");
        let started = Instant::now();
        while !client.get(&url).send().await.is_ok_and(|response| response.status().is_success()) {
            ensure!(process.is_running()? && started.elapsed() < TIMEOUT, "{kind} did not start");
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        Ok(Self { kind, url, client, _process: process, _directory: directory })
    }

    fn is_meilisearch(&self) -> bool {
        self.kind == "meilisearch"
    }

    async fn call(&self, method: Method, path: &str, lines: String) -> Result<Value> {
        let request = self.client.request(method, format!("{}/{path}", self.url));
        let response = request.header("content-type", "application/x-ndjson").body(lines).send().await?;
        Ok(serde_json::from_slice(&response.error_for_status()?.bytes().await?)?)
    }

    /// Returns the body of a bulk request. Each document is its id, a space and a JSON object.
    pub fn bulk_body(&self, documents: &[String]) -> String {
        let line = |(id, json): (&str, &str)| {
            if self.is_meilisearch() {
                format!("{{\"_id\":\"{id}\",{}\n", &json[1..])
            } else {
                format!("{{\"index\":{{\"_id\":\"{id}\",\"version\":1,\"version_type\":\"external_gte\"}}}}\n{json}\n")
            }
        };
        documents.iter().filter_map(|document| document.split_once(' ')).map(line).collect()
    }

    /// Returns once the documents are indexed.
    pub async fn write(&self, index: &str, body: String) -> Result<()> {
        if !self.is_meilisearch() {
            let answer = self.call(Method::POST, &format!("{index}/_bulk?filter_path=errors"), body).await?;
            ensure!(answer["errors"] == false, "a document was refused");
            return Ok(());
        }
        let task = self.call(Method::POST, &format!("indexes/{index}/documents?primaryKey=_id"), body).await?;
        loop {
            tokio::time::sleep(Duration::from_millis(5)).await;
            let task = self.call(Method::GET, &format!("tasks/{}", task["taskUid"]), String::new()).await?;
            ensure!(task["error"].is_null(), "{}", task["error"]);
            if task["status"] == "succeeded" {
                return Ok(());
            }
        }
    }

    pub async fn check_count(&self, index: &str, expected: usize) -> Result<()> {
        let count = if self.is_meilisearch() {
            self.call(Method::GET, &format!("indexes/{index}/stats"), String::new()).await?["numberOfDocuments"].take()
        } else {
            self.call(Method::POST, &format!("{index}/_refresh"), String::new()).await?;
            self.call(Method::GET, &format!("{index}/_count"), String::new()).await?["count"].take()
        };
        (count == expected).then_some(()).with_context(|| format!("the index has {count} of {expected} documents"))
    }
}
