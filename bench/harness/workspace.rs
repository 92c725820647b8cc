//! A temporary directory with `afterword.toml` and `afterword.rules`, in which the binary runs.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::{Meter, Process, Sample, Server, TIMEOUT, output_of};

pub const CONNECTIONS: usize = 32;
pub const JWT_SECRET: &str = "a secret that only this benchmark uses";
pub const EVENTS_FILE: &str = "events.jsonl";
pub const FILE_SINK: &str = "sinks.file = { type = 'file', path = 'events.jsonl' }";
pub const NO_SINK: &str = "";
pub const NO_SNAPSHOT: &str = "log.snapshot = 'never'";

pub struct Workspace {
    pub url: String,
    directory: TempDir,
}

impl Workspace {
    pub fn migrated(directory: TempDir, url: String, rules: &str) -> Result<Self> {
        let workspace = Self { url, directory };
        std::fs::write(workspace.path("afterword.rules"), rules)?;
        workspace.configure(NO_SINK)?;
        workspace.migrate().map(|()| workspace)
    }

    pub fn migrate(&self) -> Result<()> {
        output_of(&mut self.afterword(&["migrate"])).map(drop)
    }

    pub fn reset_log(&self, settings: &str) -> Result<()> {
        std::fs::write(self.path(EVENTS_FILE), "")?;
        self.configure(settings)?;
        output_of(&mut self.afterword(&["log", "reset"])).map(drop)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn afterword(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_afterword"));
        command.args(arguments).current_dir(&self.directory);
        command.env("AFTERWORD_LOG", "info").env("TMPDIR", self.directory.path()).env_remove("AFTERWORD_CONFIG");
        command
    }

    pub fn configure(&self, settings: &str) -> Result<()> {
        let config = format!(
            "database.url = '{}'\nserver.listen = '127.0.0.1:0'\n\
             auth.jwt-secret = '{JWT_SECRET}'\n{settings}",
            self.url
        );
        Ok(std::fs::write(self.path("afterword.toml"), config)?)
    }

    pub fn start(&self, arguments: &[&str]) -> Result<Process> {
        Process::start(&mut self.afterword(arguments))
    }

    pub fn serve(&self, settings: &str) -> Result<Server> {
        self.configure(settings)?;
        Server::start(&mut self.afterword(&["serve"]), token()?)
    }

    /// Measures the log capture from before the process starts until the file sink has `rows` lines on disk.
    pub fn capture_to_the_file(&self, settings: &str, rows: usize) -> Result<Sample> {
        let meter = Meter::start()?;
        let server = self.serve(&format!("{settings}\n{FILE_SINK}"))?;
        self.await_lines(rows)?;
        let sample = meter.sample_of(&server.process, rows)?;
        self.check_delivered(rows, "/id").map(|()| sample)
    }

    /// Waits until the events file has `expected` lines, and syncs it to disk.
    pub fn await_lines(&self, expected: usize) -> Result<()> {
        let mut file = File::open(self.path(EVENTS_FILE))?;
        let mut chunk = vec![0; 1 << 18];
        let mut lines = 0;
        let started = Instant::now();
        while lines < expected {
            let count = file.read(&mut chunk)?;
            lines += std::str::from_utf8(&chunk[..count])?.matches('\n').count();
            if count < chunk.len() && lines < expected {
                ensure!(started.elapsed() < TIMEOUT, "{lines} of {expected} events arrived");
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        Ok(file.sync_data()?)
    }

    /// Returns the number of lines in the events file, and of distinct values at the JSON pointer `id`.
    pub fn count_delivered(&self, id: &str) -> Result<(usize, usize)> {
        let id_of = |line: std::io::Result<String>| {
            let event: serde_json::Value = serde_json::from_str(&line?)?;
            Ok(event.pointer(id).context("an event has no id")?.to_string())
        };
        let lines = BufReader::new(File::open(self.path(EVENTS_FILE))?).lines();
        let ids = lines.map(id_of).collect::<Result<Vec<_>>>()?;
        Ok((ids.len(), HashSet::<_>::from_iter(&ids).len()))
    }

    /// Fails unless the events file contains exactly `expected` events, with no duplicates.
    pub fn check_delivered(&self, expected: usize, id: &str) -> Result<()> {
        let (all, distinct) = self.count_delivered(id)?;
        ensure!([all, distinct] == [expected; 2], "{distinct} of {expected} events arrived, in {all} lines");
        Ok(())
    }
}

pub fn token() -> Result<String> {
    let expiry = jsonwebtoken::get_current_timestamp() + 3600;
    let claims = serde_json::json!({ "sub": "bench", "roles": ["operator"], "exp": expiry });
    let key = jsonwebtoken::EncodingKey::from_secret(JWT_SECRET.as_bytes())?;
    Ok(jsonwebtoken::encode(&jsonwebtoken::Header::default(), &claims, &key)?)
}
