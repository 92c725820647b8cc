//! A file as a destination. Its outage is a directory that has taken its place.

use std::fs;
use std::path::PathBuf;

use super::{Contents, Destination, Login};
use crate::support::App;

struct File(PathBuf);

#[tokio::test]
async fn conforms() {
    let directory = tempfile::tempdir().unwrap();
    super::run(&mut File(directory.path().join("events.jsonl"))).await;
}

impl Destination for File {
    const TOO_LARGE: Option<&str> = None;
    const CAN_HANG: bool = false;

    fn settings(&self) -> String {
        format!("type = 'file'\npath = '{}'", self.0.display())
    }

    async fn contents(&mut self) -> Contents {
        let rotated = fs::read_to_string(self.0.with_extension("old")).unwrap_or_default();
        let text = rotated + &fs::read_to_string(&self.0).unwrap();
        Contents::Events(text.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
    }

    async fn crash(&mut self) -> Option<&'static str> {
        fs::rename(&self.0, self.0.with_extension("old")).unwrap();
        fs::create_dir(&self.0).unwrap();
        Some("directory")
    }

    async fn start(&mut self) {
        fs::remove_dir(&self.0).unwrap();
    }

    async fn add_undeliverable(&mut self, _: &App) -> Option<&'static str> {
        None
    }

    async fn secure(&mut self) -> bool {
        false
    }

    fn secure_settings(&self, _: &Login) -> String {
        unreachable!("a file has no login")
    }
}
