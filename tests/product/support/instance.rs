//! An additional `afterword serve` for a project, which behaves as if it ran on another machine.

use serde_json::json;

use super::{App, Process, Project, client, eventually};

pub struct Instance {
    pub process: Process,
    pub url: String,
}

impl Instance {
    /// The instance gets its own temporary directory, so other instances can detect its death only by its lease.
    pub async fn start(project: &Project, name: &str) -> Self {
        let temporary = project.path(name);
        std::fs::create_dir_all(&temporary).unwrap();
        let log = project.path(&format!("{name}.log"));
        Self::ready(Process::spawn(project.command(&["serve"]).env("TMPDIR", temporary), log)).await
    }

    /// Starts the instance from a shell that first runs `script`, such as a `ulimit`.
    pub async fn start_after(project: &Project, script: &str) -> Self {
        let mut shell = std::process::Command::new("bash");
        shell.args(["-c", &format!("{script}; exec \"$0\" serve"), env!("CARGO_BIN_EXE_afterword")]);
        shell.current_dir(&project.directory).env_remove("AFTERWORD_CONFIG").env("TMPDIR", project.directory.path());
        Self::ready(Process::spawn(&mut shell, project.path("limited.log"))).await
    }

    pub async fn ready(mut process: Process) -> Self {
        let client = client();
        let url = process.await_log("listening on ").await.trim_end_matches(['"', '}']).to_owned();
        let status = async || client.get(format!("{url}/readyz")).send().await.unwrap().status();
        eventually("/readyz", async || status().await.is_success().then_some(())).await;
        Self { process, url }
    }
}

/// Returns whether the server at `url` confirmed the write.
pub async fn try_mutation(client: &reqwest::Client, url: &str, fields: &str) -> bool {
    let request = client.post(format!("{url}/graphql")).header("content-type", "application/json");
    let body = json!({ "query": format!("mutation {{ {fields} }}") }).to_string();
    let Ok(answer) = request.bearer_auth(App::sign(&json!({ "sub": "tester" }))).body(body).send().await else {
        return false;
    };
    answer.text().await.is_ok_and(|text| text.starts_with(r#"{"data":"#))
}
