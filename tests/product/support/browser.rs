//! Headless Chromium, driven over WebDriver.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::server::free_port;
use super::{Process, Reply, client, eventually};

const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";

pub struct Browser {
    session: String,
    /// Chromium exits when the driver does, because the pipe between them closes.
    _driver: Process,
    _directory: TempDir,
}

impl Browser {
    pub async fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        // Given port 0, ChromeDriver chooses one that may be free only for IPv6, and then exits.
        let port = free_port();
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}")).env("TMPDIR", directory.path()).env("HOME", directory.path());
        let mut driver = Process::spawn(&mut command, directory.path().join("driver.log"));
        eventually("ChromeDriver", async || {
            driver.assert_running();
            driver.output().contains("successfully on port").then_some(())
        })
        .await;
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
            --disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server --remote-debugging-pipe \
            --window-size=1280,900";
        let is_root = directory.path().metadata().unwrap().uid() == 0;
        let offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1";
        let args = Vec::from_iter(flags.split(' ').chain([offline]).chain(is_root.then_some("--no-sandbox")));
        let capabilities = json!({"goog:chromeOptions": {"args": args}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let mut browser =
            Self { session: format!("http://127.0.0.1:{port}/session"), _driver: driver, _directory: directory };
        let started = browser.send("", json!({"capabilities": {"alwaysMatch": capabilities}})).await.unwrap();
        browser.session += &format!("/{}", started["sessionId"].as_str().unwrap());
        browser
    }

    async fn send(&self, path: &str, body: Value) -> Result<Value, String> {
        let mut reply = Reply::fetch(client().post(format!("{}{path}", self.session)).body(body.to_string())).await;
        if reply.status == 200 { Ok(reply.json["value"].take()) } else { Err(reply.text) }
    }

    pub async fn open(&self, url: &str) {
        self.send("/url", json!({ "url": url })).await.unwrap();
    }

    /// Returns the value of a JavaScript expression, awaiting it if it is a promise.
    pub async fn evaluate(&self, expression: &str) -> Value {
        self.send("/execute/sync", json!({"script": format!("return {expression}"), "args": []})).await.unwrap()
    }

    /// Waits until the page's text contains all of `parts`, and returns that text.
    pub async fn await_text(&self, parts: &[&str]) -> String {
        let mut shown = String::new();
        eventually(&format!("{parts:?} on the page"), async || {
            let text = self.evaluate("document.body.innerText").await.as_str().unwrap_or_default().to_owned();
            if std::mem::replace(&mut shown, text.clone()) != text {
                println!("the page shows {text:?}");
            }
            parts.iter().all(|part| text.contains(part)).then_some(text)
        })
        .await
    }

    /// Retries until the element exists and accepts the action.
    async fn act(&self, xpath: &str, action: &str, body: Value) {
        eventually(&format!("{xpath} to take a {action}"), async || {
            let found = self.send("/element", json!({"using": "xpath", "value": xpath})).await.ok()?;
            self.send(&format!("/element/{}/{action}", found[ELEMENT].as_str()?), body.clone()).await.ok()
        })
        .await;
    }

    pub async fn click(&self, xpath: &str) {
        self.act(xpath, "click", json!({})).await;
    }

    /// Clicks the first link or button with this text. While a dialog is open, only the dialog is searched.
    pub async fn press(&self, text: &str) {
        self.click(&format!("//*[self::a or self::button][ancestor::dialog or not(//dialog)][. = '{text}']")).await;
    }

    /// Types `text` into the element. A line break presses Enter.
    pub async fn type_into(&self, xpath: &str, text: &str) {
        self.act(xpath, "value", json!({ "text": text })).await;
    }

    pub async fn emulate_a_phone(&self) {
        let metrics = json!({"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": true});
        let command = json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": metrics});
        self.send("/goog/cdp/execute", command).await.unwrap();
    }

    /// Returns the uncaught errors and Content Security Policy violations since the last call.
    pub async fn page_errors(&self) -> Vec<String> {
        let log = self.send("/se/log", json!({"type": "browser"})).await.unwrap();
        let entries = log.as_array().unwrap().iter().filter(|entry| entry["source"] != "network");
        entries.map(|entry| entry["message"].to_string()).collect()
    }
}
