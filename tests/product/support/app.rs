//! A running `afterword serve`.

use std::ops::{Deref, DerefMut};

use jsonwebtoken::{EncodingKey, Header};
use reqwest::{Client, RequestBuilder};
use serde_json::{Value, json};

use super::{Engine, Instance, JWT_SECRET, PATIENCE, Process, Project};

pub struct App {
    pub process: Process,
    project: Project,
    pub url: String,
    client: Client,
}

pub struct Reply {
    pub status: u16,
    /// The raw body, for checking digits that JSON parsing would round.
    pub text: String,
    pub json: Value,
}

pub fn client() -> Client {
    Client::builder().no_proxy().tls_certs_only([]).timeout(PATIENCE).build().unwrap()
}

impl Reply {
    pub async fn fetch(request: RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        let status = response.status().as_u16();
        let text = response.text().await.unwrap();
        Self { status, json: serde_json::from_str(&text).unwrap_or_default(), text }
    }

    #[track_caller]
    pub fn data(mut self) -> Value {
        assert!(self.status == 200 && self.json.get("errors").is_none(), "{}", self.text);
        self.json["data"].take()
    }

    /// Asserts HTTP 200 and returns the body. For console calls, which have no GraphQL envelope.
    #[track_caller]
    pub fn ok_json(self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        self.json
    }

    /// Asserts that the response is a GraphQL error with this code, and returns its message.
    #[track_caller]
    pub fn error(self, code: &str) -> String {
        let error = &self.json["errors"][0];
        assert!(error["extensions"]["code"] == code && self.json["data"].is_null(), "not {code}: {}", self.text);
        error["message"].as_str().unwrap().to_owned()
    }
}

impl App {
    pub async fn start(engine: Engine, schema: &str, rules: &str) -> Self {
        Project::new(engine, schema, rules).await.serve().await
    }

    pub async fn launch(project: Project) -> Self {
        let Instance { process, url } = Instance::ready(project.spawn()).await;
        Self { process, project, url, client: client() }
    }

    /// Kills the process with SIGKILL and starts another with the same temporary directory, as on the same machine.
    pub async fn restart(&mut self) {
        self.process.kill();
        Instance { process: self.process, url: self.url } = Instance::ready(self.spawn()).await;
    }

    /// Sends SIGHUP. Returns whether the new configuration and rules were loaded.
    pub async fn reload(&mut self) -> bool {
        let outcomes = |log: String| {
            let lines = log.lines().filter(|line| line.contains(" the configuration and the rules"));
            Vec::from_iter(lines.map(|line| line.contains("reloaded")))
        };
        let before = outcomes(self.log()).len();
        self.process.signal("HUP");
        super::eventually("the reload", async || outcomes(self.log()).get(before).copied()).await
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::fetch(self.client.get(format!("{}{path}", self.url))).await
    }

    /// Builds a JSON POST to `/graphql`, without a token.
    pub fn post(&self, body: impl Into<reqwest::Body>) -> RequestBuilder {
        self.client.post(format!("{}/graphql", self.url)).header("content-type", "application/json").body(body)
    }

    pub fn sign(claims: &Value) -> String {
        jsonwebtoken::encode(&Header::default(), claims, &EncodingKey::from_secret(JWT_SECRET.as_bytes()).unwrap())
            .unwrap()
    }

    pub async fn with_token(&self, token: &str, query: &str) -> Reply {
        Reply::fetch(self.post(json!({ "query": query }).to_string()).bearer_auth(token.trim())).await
    }

    pub async fn as_tenant(&self, tenant: &str, query: &str) -> Reply {
        self.with_token(&Self::sign(&json!({ "sub": "tester", "tenant_id": tenant })), query).await
    }

    /// Runs the query as a user of the tenant `acme`.
    pub async fn as_user(&self, user: &str, roles: &[&str], query: &str) -> Reply {
        self.with_token(&Self::sign(&json!({ "sub": user, "tenant_id": "acme", "roles": roles })), query).await
    }

    /// Calls the console's API in the way that its own pages do.
    pub async fn console(&self, claims: &Value, call: &str, input: Value) -> Reply {
        let request = self.client.post(format!("{}/console/api/{call}", self.url)).header("origin", &self.url);
        Reply::fetch(request.bearer_auth(Self::sign(claims)).body(input.to_string())).await
    }

    /// `variables` is JSON text.
    pub async fn with_variables(&self, query: &str, variables: &str) -> Reply {
        let body = format!(r#"{{"query":{},"variables":{variables}}}"#, json!(query));
        Reply::fetch(self.post(body).bearer_auth(Self::sign(&json!({ "sub": "tester" })))).await
    }

    pub async fn query(&self, query: &str) -> Reply {
        self.with_variables(query, "null").await
    }

    pub async fn mutate(&self, fields: &str) -> Reply {
        self.query(&format!("mutation {{ {fields} }}")).await
    }

    /// Runs one mutation field that must succeed, and returns its result.
    pub async fn write_one(&self, field: &str) -> Value {
        self.mutate(&format!("result: {field}")).await.data()["result"].take()
    }

    pub async fn await_delivery(&self) {
        self.db.await_count("__outbox WHERE dispatched_at IS NULL AND NOT dead", 0).await;
    }

    pub async fn await_dead(&self, count: usize) {
        self.db.await_count("__afterword_deliveries WHERE state = 'dead'", count).await;
    }

    /// Waits until no outbox event is pending. Returns the events accepted since the last call, sorted by id.
    pub async fn events(&self) -> Vec<Value> {
        self.await_delivery().await;
        let mut events = self.receiver.take_accepted();
        events.sort_by_key(|event| event["id"].as_str().unwrap().parse::<i64>().unwrap());
        events
    }

    /// Like `events`, but formats each as `table.op subject`.
    pub async fn changes(&self) -> Vec<String> {
        let prefix = self.db.expand_schema("afterword.{schema}.");
        let change = |event: &Value| {
            let table_and_op = event["type"].as_str().unwrap().trim_start_matches(&prefix);
            format!("{table_and_op} {}", event["subject"].as_str().unwrap_or("-"))
        };
        self.events().await.iter().map(change).collect()
    }

    /// Like `events`, but returns only the `data` of each.
    pub async fn payloads(&self) -> Value {
        self.events().await.iter().map(|event| event["data"].clone()).collect()
    }
}

impl Deref for App {
    type Target = Project;

    fn deref(&self) -> &Project {
        &self.project
    }
}

impl DerefMut for App {
    fn deref_mut(&mut self) -> &mut Project {
        &mut self.project
    }
}
