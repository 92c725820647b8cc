//! What the binary runs on: a directory with `afterword.toml` and `afterword.rules`, a database and a webhook receiver.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use super::{App, Cluster, Database, Engine, Process, Receiver};

pub const JWT_SECRET: &str = "a secret for tests, at least 32 bytes long";
pub const WEBHOOK_SECRET: &str = "whsec_dGhlIHRlc3RzJyBvd24gd2ViaG9vayBzZWNyZXQh";

pub struct Project {
    pub directory: TempDir,
    pub db: Database,
    pub receiver: Receiver,
    pub settings: toml::Table,
}

pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Project {
    /// Creates a project with an outbox, a webhook sink called `hook`, and short retry delays.
    pub async fn new(engine: Engine, schema: &str, rules: &str) -> Self {
        Self::without_files(engine, schema).await.with_files(rules)
    }

    /// Like `new`, but on a database server that the test owns.
    pub async fn on(cluster: &Cluster, schema: &str, rules: &str) -> Self {
        let db = cluster.connect().await;
        db.run(schema).await;
        Self { directory: directory(), db, receiver: Receiver::start(), settings: toml::Table::new() }.with_files(rules)
    }

    fn with_files(self, rules: &str) -> Self {
        self.set_rules(rules);
        let settings = format!(
            r#"database.url = "{}"
               server.listen = "127.0.0.1:0"
               auth.jwt-secret = "{JWT_SECRET}"
               dispatch = {{ backoff-floor = "10ms", backoff-ceiling = "100ms", poll = "20ms" }}
               sinks.hook = {{ type = "webhook", url = "{}", timeout = "2m" }}"#,
            self.db.url, self.receiver.url
        );
        self.with(&settings)
    }

    pub async fn without_files(engine: Engine, schema: &str) -> Self {
        let directory = directory();
        let db = Database::create(engine, directory.path()).await;
        db.run(schema).await;
        Self { directory, db, receiver: Receiver::start(), settings: toml::Table::new() }
    }

    /// Merges TOML into the configuration. A key set to `{}` is removed.
    pub fn with(mut self, settings: &str) -> Self {
        self.configure(settings);
        self
    }

    pub fn configure(&mut self, settings: &str) {
        merge(&mut self.settings, self.db.expand_schema(settings).parse().unwrap());
        self.write("afterword.toml", &self.settings.to_string());
    }

    pub fn set_rules(&self, rules: &str) {
        let root = format!(":root {{ outbox-table: __outbox; webhook-secret: {WEBHOOK_SECRET} }}");
        self.write("afterword.rules", &format!("{root}\n{}\n", self.db.expand_schema(rules)));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path(name), text).unwrap();
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_afterword"));
        command.args(arguments).current_dir(self.directory.path()).env_remove("AFTERWORD_CONFIG");
        command.env("AFTERWORD_LOG", "trace").env("TMPDIR", self.directory.path());
        command.env("TZ", "America/St_Johns").env("TEST_VARIABLE", "from-the-environment");
        // OpenSSL would parse all of the system's authorities in each process that connects to MySQL.
        if let Ok(directory) = std::env::var("AFTERWORD_TEST_CERTIFICATES") {
            command.env("SSL_CERT_FILE", format!("{directory}/other-ca.crt"));
        }
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Outcome {
        let output = self.command(arguments).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// Runs a command that must succeed, and returns its standard output.
    #[track_caller]
    pub fn succeed(&self, arguments: &[&str]) -> String {
        let outcome = self.run(arguments);
        assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
        outcome.stdout
    }

    /// Runs a command with `--json`, and returns the parsed output. `command` is split at spaces.
    #[track_caller]
    pub fn json(&self, command: &str) -> Value {
        serde_json::from_str(&self.succeed(&Vec::from_iter(command.split(' ').chain(["--json"])))).unwrap()
    }

    /// Waits until `count` instances are alive, and each sink's shards are divided evenly among them.
    pub async fn await_instances(&self, count: usize) {
        let is_even = |instance: &Value| {
            let mut counts = instance["shards"].as_object().unwrap().values().map(|it| it.as_u64().unwrap() as usize);
            counts.all(|owned| owned == 64 / count || owned == 64_usize.div_ceil(count))
        };
        super::eventually(&format!("{count} instances"), async || {
            let status = self.json("status");
            status["instances"].as_array().filter(|all| all.len() == count && all.iter().all(is_even)).map(drop)
        })
        .await;
    }

    /// Runs a command that must fail, and returns its standard error.
    #[track_caller]
    pub fn fail(&self, arguments: &[&str]) -> String {
        let outcome = self.run(arguments);
        assert_eq!((outcome.status, &*outcome.stdout), (Some(1), ""), "{}", outcome.stderr);
        outcome.stderr
    }

    pub fn migrated(self) -> Self {
        self.succeed(&["migrate"]);
        self
    }

    /// Starts `afterword serve`, without waiting for it to be ready.
    pub fn spawn(&self) -> Process {
        Process::spawn(&mut self.command(&["serve"]), self.path("serve.log"))
    }

    pub async fn serve(self) -> App {
        App::launch(self.migrated()).await
    }
}

fn directory() -> TempDir {
    super::report_panics_at_once();
    tempfile::Builder::new().prefix("afterword test ").tempdir().unwrap()
}

fn merge(settings: &mut toml::Table, changes: toml::Table) {
    for (key, change) in changes {
        match (settings.get_mut(&key), change) {
            (_, toml::Value::Table(empty)) if empty.is_empty() => _ = settings.remove(&key),
            (Some(toml::Value::Table(inner)), toml::Value::Table(change)) => merge(inner, change),
            (_, change) => _ = settings.insert(key, change),
        }
    }
}
