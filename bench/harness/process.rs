//! Child processes of the benchmark. Each is killed when its handle is dropped.

use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use super::TIMEOUT;

pub struct Process {
    child: Child,
    log: NamedTempFile,
}

/// A process that serves GraphQL.
pub struct Server {
    pub address: String,
    pub token: String,
    pub process: Process,
}

/// Runs a command that must succeed, and returns its standard output.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        let log = NamedTempFile::new()?;
        let file = log.reopen()?;
        let child = command.stdout(file.try_clone()?).stderr(file).spawn();
        Ok(Self { child: child.with_context(|| format!("cannot run {:?}", command.get_program()))?, log })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_none())
    }

    /// Returns the peak resident memory so far.
    pub fn peak_mebibytes(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id()))?;
        let kibibytes = status.split_once("VmHWM:").and_then(|(_, rest)| rest.split_whitespace().next());
        Ok(kibibytes.context("the process has ended")?.parse::<f64>()? / 1024.0)
    }

    /// Waits for a log line that contains `words`, and returns the rest of that line.
    pub fn await_log(&mut self, words: &str) -> Result<String> {
        let started = Instant::now();
        loop {
            let log = std::fs::read_to_string(&self.log)?;
            if let Some((rest, _)) = log.split_once(words).and_then(|(_, rest)| rest.split_once('\n')) {
                return Ok(rest.to_owned());
            }
            ensure!(self.child.try_wait()?.is_none() && started.elapsed() < TIMEOUT, "no {words:?} in:\n{log}");
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Suspends the process while `work` runs, so that a backlog can build up for a process that is already warm.
    pub async fn frozen_during<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.signal("STOP")?;
        let outcome = work.await;
        self.signal("CONT").and(outcome)
    }

    /// Sends the signal, and waits for the process to exit.
    pub fn stop_with(&mut self, signal: &str) -> Result<()> {
        self.signal(signal)?;
        Ok(self.child.wait().map(drop)?)
    }

    fn signal(&self, name: &str) -> Result<()> {
        output_of(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.id())])).map(drop)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl Server {
    pub fn start(command: &mut Command, token: String) -> Result<Self> {
        let mut process = Process::start(command)?;
        Ok(Self { address: process.await_log("listening on http://")?, token, process })
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }
}
