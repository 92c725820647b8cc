//! A server process that one test owns, on a loopback port that stays the same across restarts.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use tempfile::TempDir;

use super::{Process, eventually};

const NOBODY: u32 = 65534;

pub struct Server {
    pub port: u16,
    process: Option<Process>,
    /// The signal that ends the server and its children immediately.
    crash_signal: &'static str,
    directory: TempDir,
}

/// Returns a port below the ephemeral range, and never the same one twice, so a stopped server's port stays free.
pub(super) fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let next = || 10_000 + (std::process::id() % 90) as u16 * 100 + TAKEN.fetch_add(1, Ordering::Relaxed);
    std::iter::repeat_with(next).find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok()).unwrap()
}

#[track_caller]
fn succeed(mut command: Command) {
    let output = command.output().unwrap_or_else(|why| panic!("{command:?}: {why}; run the tests with scripts/test"));
    assert!(output.status.success(), "{command:?}: {output:?}");
}

impl Server {
    pub fn new(crash_signal: &'static str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        if directory.path().metadata().unwrap().uid() == 0 {
            std::os::unix::fs::chown(&directory, Some(NOBODY), None).unwrap();
        }
        Self { port: free_port(), process: None, crash_signal, directory }
    }

    pub fn is_run_by_root(&self) -> bool {
        self.directory.path().metadata().unwrap().uid() == NOBODY
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Builds a command that runs in the server's directory. `line` is split at whitespace.
    pub fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(&self.directory);
        command
    }

    /// Like `command`, for programs that refuse to run as root.
    pub fn unprivileged_command(&self, line: &str) -> Command {
        let mut command = self.command(line);
        command.uid(self.directory.path().metadata().unwrap().uid());
        command
    }

    #[track_caller]
    pub fn run(&self, line: &str) {
        succeed(self.command(line));
    }

    #[track_caller]
    pub fn run_unprivileged(&self, line: &str) {
        succeed(self.unprivileged_command(line));
    }

    /// Runs `work` while the server and its children are suspended, so that they cannot change a file.
    pub fn while_frozen(&mut self, work: impl FnOnce()) {
        self.signal("STOP");
        let parent = self.process.as_ref().unwrap().id();
        let children = String::from_utf8(self.command(&format!("pgrep -P {parent}")).output().unwrap().stdout).unwrap();
        let signal_children = |name| {
            for child in children.lines() {
                self.run(&format!("kill -s {name} {child}"));
            }
        };
        signal_children("STOP");
        work();
        signal_children("CONT");
        self.signal("CONT");
    }

    pub async fn start(&mut self, mut command: Command) -> &mut Process {
        let address = self.address();
        let log = self.path("server.log");
        let process = self.process.insert(Process::spawn(&mut command, log));
        eventually("the server to listen", async || {
            process.assert_running();
            TcpStream::connect(&address).ok()
        })
        .await;
        process
    }

    pub fn signal(&mut self, name: &str) {
        self.process.as_mut().unwrap().signal(name);
    }

    pub fn crash(&mut self) {
        self.stop(self.crash_signal);
    }

    pub fn stop(&mut self, signal: &str) {
        if let Some(process) = &mut self.process {
            process.stop(signal);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.crash();
    }
}
